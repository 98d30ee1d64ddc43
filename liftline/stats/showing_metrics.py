"""The rows of metrics.csv and curve.csv for a log of showings."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from liftline.stats import evaluation
from liftline.stats.caused import Arms, Contrast, ListSums, allowing_for, clipped, doubly_robust
from liftline.stats.curve import CurveSums
from liftline.stats.intervals import Estimate, Metric, ratio
from liftline.stats.moments import Moments
from liftline.stats.showings import SHOWN, UNSHOWN

ARM = "shown"
CURVE_METRICS = ("gain", "gain_difference")
LEAST_OVERLAP = 0.5  # a figure must describe most of the pairs that it speaks of
FEWEST_USERS = 10  # effective ones, in each arm of the held-out pairs
HEIGHTS = ("incremental", "low", "high", "qini")  # of a curve


@dataclasses.dataclass(frozen=True)
class ShowingSums:
    lists: dict[str, ListSums]  # by ranking, the model's first
    curves: dict[str, CurveSums]
    showings: Contrast  # the shown pairs, beside unshown ones that are weighted to resemble them
    covered: np.ndarray  # the showings that have unshown pairs to compare with, and all showings of estimable items

    def __add__(self, other: "ShowingSums") -> "ShowingSums":
        return ShowingSums(
            {name: each + other.lists[name] for name, each in self.lists.items()},
            {name: each + other.curves[name] for name, each in self.curves.items()},
            self.showings + other.showings,
            self.covered + other.covered,
        )

    def evaluated(self) -> evaluation.Evaluation:
        used = next(iter(self.lists.values())).plain["users"] > 0
        weight, outcomes = (self.showings.sums[name].sum() for name in ("weight", "outcome"))
        outcome = _moments_of_rate(float(np.clip(ratio(outcomes, weight), 0, 1)))
        curves = evaluation.evaluate({(ARM, name): sums for name, sums in self.curves.items()}, outcome, binary=True)
        figures = [*self._of_lists(used), *self._of_showings(used)]
        metrics = [Metric(name, estimate, ARM, model) for name, model, estimate in figures]
        of_curves = [each for each in curves.metrics if each.metric in CURVE_METRICS]
        if self._showings_are_comparable:
            return evaluation.Evaluation(metrics + of_curves, curves.curves)
        blanks = [dataclasses.replace(each, estimate=Estimate(np.nan)) for each in of_curves]
        points = [curve | dict.fromkeys(HEIGHTS, curve["n"] * np.nan) for curve in curves.curves]
        return evaluation.Evaluation(metrics + blanks, points)

    @property
    def _showings_are_comparable(self) -> bool:
        return comparable(float(ratio(*self.covered)), self.showings.effective_users)

    def _of_lists(self, used: np.ndarray) -> Iterator[tuple[str, str, Estimate]]:
        arms = {}
        for name, sums in self.lists.items():
            overlap, users = sums.per("overlap", "pairs", used)[0], sums.errors.effective_users
            arms[name] = _if_comparable(sums.arms(used), comparable(overlap, users))
            yield "effective_showings", name, Estimate(arms[name].sizes[SHOWN])
            yield "effective_users", name, Estimate(users)
            yield "overlap", name, Estimate(overlap)
        (first, ours), *others = arms.items()
        changes = {name: sums.served_less_judged(used) for name, sums in self.lists.items()}
        counted = changes | {first: min(changes[first], 0)}  # the model takes no credit on its own word
        for name, each in arms.items():
            yield "caused_per_list", name, allowing_for(each.effect(), changes[name], counted[name])
            yield "caused_per_held_out_list", name, each.effect()
            yield "anyway_per_list", name, Estimate.of(each.rates[:, UNSHOWN] * each.scale)
            yield "overturning_bias", name, Estimate(each.overturning_bias())
        for name, theirs in others:
            paired = Estimate.of(ours.figures() - theirs.figures(), min(ours.degrees, theirs.degrees))
            difference = allowing_for(paired, changes[first] - changes[name], counted[first] - counted[name])
            yield "caused_per_list_difference", f"{first} - {name}", difference

    def _of_showings(self, used: np.ndarray) -> Iterator[tuple[str, str, Estimate]]:
        sums = self.showings
        rates = doubly_robust(sums, sums.means("baseline", used)[:, [SHOWN]], used)
        arms = _if_comparable(Arms(rates, sums.sizes, degrees=sums.degrees), self._showings_are_comparable)
        yield "effect", "", arms.effect()
        yield "mean_outcome", "", Estimate.of(arms.rates[:, SHOWN])
        yield "overturning_bias", "", Estimate(arms.overturning_bias())
        yield "effective_users", "", Estimate(sums.effective_users)
        yield "overlap", "", Estimate(ratio(*self.covered))

        spread = np.sqrt(np.maximum(sums.means("pattern_squared", used) - sums.means("pattern", used) ** 2, 0))
        gap = sums.difference("pattern", used)
        yield "pattern_imbalance", "", Estimate.of(np.where(gap == 0, 0, ratio(gap, spread[:, UNSHOWN])))
        yield "taste_imbalance", "", Estimate.of(sums.difference("taste", used))
        yield "weight_imbalance", "", Estimate.of(_log_difference(sums.totals("weight", used)))
        untimed = ratio(sums.totals("untimed_outcome", used), sums.totals("untimed", used))
        unshown_rates = np.c_[untimed[:, UNSHOWN], sums.means("outcome", used)[:, UNSHOWN]]
        never_bought = (unshown_rates == 0).all(axis=1)  # which matching times does not change
        yield "timing_adjustment", "", Estimate.of(np.where(never_bought, 0, _log_difference(unshown_rates)))
        yield "earlier_imbalance", "", _log_ratio(sums.means("earlier", used), sums.sizes[SHOWN])


def comparable(overlap: float, effective_users: float) -> bool:
    """Whether enough of some pairs have matches in the other arm, among enough users, to estimate their effect."""
    return bool(overlap >= LEAST_OVERLAP and effective_users >= FEWEST_USERS)


def within_possible(metrics: Sequence[Metric], k: int) -> list[Metric]:
    """The metrics, cut to their possible ranges: a pair has one outcome or none, and a list has `k` pairs."""
    rate = next(each.estimate for each in metrics if each.metric == "mean_outcome")
    ranges = {
        "caused_per_list": (-k, k),
        "caused_per_held_out_list": (-k, k),
        "caused_per_list_difference": (-2 * k, 2 * k),
        "anyway_per_list": (0, k),
        "mean_outcome": (0, 1),
        "effect": (np.fmax(rate.low, 0) - 1, np.fmin(rate.high, 1)),
    }
    return [
        dataclasses.replace(each, estimate=clipped(each.estimate, *ranges[each.metric]))
        if each.metric in ranges
        else each
        for each in metrics
    ]


def _if_comparable(arms: Arms, is_comparable: bool) -> Arms:
    return arms if is_comparable else dataclasses.replace(arms, rates=arms.rates * np.nan)


def _moments_of_rate(rate: float) -> Moments:
    """The moments of one outcome that is 1 with this probability, and else 0."""
    variance = rate * (1 - rate)
    return Moments(1, rate, variance, 0, 1, variance * (1 - 2 * rate))


def _log_difference(amounts: np.ndarray) -> np.ndarray:
    return np.diff(np.log(np.where(amounts > 0, amounts, np.nan)))[:, 0]


def _log_ratio(rates: np.ndarray, size: float) -> Estimate:
    """Shown over unshown. Each has one outcome more, so that a shop that never shows what was bought is found."""
    if not rates[0].sum() > 0:
        return Estimate(np.nan)
    found = Estimate.of(np.diff(np.log(rates * size + 1))[:, 0])
    return dataclasses.replace(found, error=max(found.error, (rates[0].min() * size + 1) ** -0.5))
