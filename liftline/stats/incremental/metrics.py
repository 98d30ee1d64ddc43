"""The rows of metrics.csv and curve.csv for a log of impressions.

`HeldOutSums` holds everything that is summed over the held-out pairs, and turns it into four kinds of metric: the
effect of each ranking's lists, the effect of the logged impressions, the uplift curves over those impressions, and
the balance statistics that `liftline.incremental.checks` tests. An effect that rests on too little overlap or too few
users is NaN, which the outputs show as not estimable.
"""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from liftline.stats.common.intervals import Estimate, Metric, safe_divide
from liftline.stats.common.moments import Moments
from liftline.stats.incremental.effects import (
    ListEffectSums,
    PotentialOutcomes,
    WeightedArmSums,
    clip_estimate,
    impression_outcomes,
    widen_for_adjustment,
)
from liftline.stats.incremental.pairs import SHOWN, UNKNOWN, UNSHOWN, ImpressionPairs
from liftline.stats.uplift.curves import CurveEvaluation, CurveSums, evaluate_curves

SHOWN_LABEL = "shown"  # the `arm` of every row
MIN_OVERLAP = 0.5  # a metric must describe most of the pairs that it speaks of
MIN_EFFECTIVE_USERS = 10  # or other clusters, in each arm of the held-out pairs
REPORTED_CURVE_METRICS = ("gain", "gain_difference")
CURVE_HEIGHTS = ("incremental", "low", "high", "qini")
REPEAT_LABELS = ("0", "1", "2", "3+")  # how often a pair had been shown before a draw


@dataclasses.dataclass(frozen=True)
class DrawSums:
    """Sums over all draws in a log of candidates, held out or not, since chance makes them comparable without a model.

    Estimand: the effect of one draw's impression, given the pair's history and with later draws as they were logged.
    The estimate is `impression_outcomes` with a baseline of 0.

    Reference: Boruvka, Almirall, Witkiewitz and Murphy (2018), "Assessing time-varying causal effect moderation in
    mobile health", where it is the causal excursion effect.

    Attributes:
        every: Sums over all draws.
        later: Those of the later outcome, over the draws that have one.
        by_repeats: Those of the draws under each of the `REPEAT_LABELS`.
    """

    every: WeightedArmSums
    later: WeightedArmSums
    by_repeats: dict[str, WeightedArmSums]

    @classmethod
    def from_pairs(cls, pairs: ImpressionPairs, bucket: np.ndarray, weight: np.ndarray) -> "DrawSums":
        """Sum over draws, given the weights under which both arms stand for the impressions."""
        repeats = np.minimum(pairs.repeats, len(REPEAT_LABELS) - 1)

        def sums(rows: np.ndarray, outcome: np.ndarray) -> WeightedArmSums:
            columns = {"residual": outcome[rows], "repeats": repeats[rows]}
            return WeightedArmSums.from_pairs(bucket[rows], pairs.arm[rows], weight[rows], baseline=0.0, **columns)

        by_repeats = {label: sums(repeats == count, pairs.outcome) for count, label in enumerate(REPEAT_LABELS)}
        return cls(sums(weight > 0, pairs.outcome), sums(pairs.later != UNKNOWN, pairs.later), by_repeats)

    def __add__(self, other: "DrawSums") -> "DrawSums":
        by_repeats = {label: sums + other.by_repeats[label] for label, sums in self.by_repeats.items()}
        return DrawSums(self.every + other.every, self.later + other.later, by_repeats)

    def metrics(self, overlap: float, used: np.ndarray) -> Iterator[Metric]:
        """Yield the effect of an impression and, if pairs were drawn again, what followed it and how it fades.

        `repeat_imbalance` is how many more earlier impressions a shown draw had than a held-back one. It is 0 if
        every draw was made afresh.
        """
        outcomes = impression_outcomes(self.every, used)
        yield from effect_metrics(outcomes, overlap, self.every.effective_users)
        if not self.every.sums["repeats"].any():
            return
        imbalance = Estimate.from_replicates(self.every.mean_difference("repeats", used))
        yield Metric("repeat_imbalance", imbalance, SHOWN_LABEL)
        if is_estimable(overlap, self.later.effective_users):
            yield from later_metrics(outcomes, self.later.mean_difference("residual", used))
        for label, sums in self.by_repeats.items():
            if is_estimable(overlap, sums.effective_users):
                effect = impression_outcomes(sums, used).effect()
                yield Metric("effect_by_repeats", effect, SHOWN_LABEL, slice=f"repeats={label}")


@dataclasses.dataclass(frozen=True)
class HeldOutSums:
    """All sums over the held-out pairs of some users. They add up.

    Attributes:
        lists: The sums for each ranking's lists. The first ranking is compared with the others.
        curves: The sums for each ranking's uplift curve over the logged impressions.
        impressions: Sums over the shown pairs, and over unshown ones that are weighted to resemble them. Their columns
            are those that `impression_outcomes` and `_balance_statistics` name.
        overlap_mass: The sum of the overlap weights of the impressions of estimable items.
        n_impressions: The number of those impressions.
        draws: In a log of candidates, the sums over all of them.
    """

    lists: dict[str, ListEffectSums]
    curves: dict[str, CurveSums]
    impressions: WeightedArmSums
    overlap_mass: float
    n_impressions: int
    draws: DrawSums | None = None

    def __add__(self, other: "HeldOutSums") -> "HeldOutSums":
        return HeldOutSums(
            {name: sums + other.lists[name] for name, sums in self.lists.items()},
            {name: sums + other.curves[name] for name, sums in self.curves.items()},
            self.impressions + other.impressions,
            self.overlap_mass + other.overlap_mass,
            self.n_impressions + other.n_impressions,
            self.draws + other.draws if self.draws and other.draws else None,
        )

    def evaluate(self) -> CurveEvaluation:
        """Return all metrics and curves."""
        used = next(iter(self.lists.values())).bucket_sums["users"] > 0
        used |= (self.draws.every if self.draws else self.impressions).sums["weight"].any(axis=1)
        overlap, users = float(safe_divide(self.overlap_mass, self.n_impressions)), self.impressions.effective_users
        if self.draws:
            of_impressions = self.draws.metrics(overlap, used)
        else:
            of_impressions = effect_metrics(impression_outcomes(self.impressions, used), overlap, users)
        balance = _balance_statistics(self.impressions, used)
        curves = self._evaluate_curves(is_estimable(overlap, users))
        metrics = [
            *(Metric(name, estimate, SHOWN_LABEL, ranking) for name, ranking, estimate in self._list_metrics(used)),
            *of_impressions,
            *(Metric(name, estimate, SHOWN_LABEL) for name, estimate in balance.items()),
            *curves.metrics,
        ]
        return CurveEvaluation(metrics, curves.curves)

    def _list_metrics(self, used: np.ndarray) -> Iterator[tuple[str, str, Estimate]]:
        """Yield the name, the ranking and the estimate of each metric of lists."""
        outcomes = {}
        for ranking, sums in self.lists.items():
            overlap, users = sums.ratio("overlap", "pairs", used)[0], sums.residuals.effective_users
            outcomes[ranking] = _blank_unless(is_estimable(overlap, users), sums.potential_outcomes(used))
            yield "effective_showings", ranking, Estimate(outcomes[ranking].effective_sizes[SHOWN])
            yield "effective_users", ranking, Estimate(users)
            yield "overlap", ranking, Estimate(overlap)

        first, *rivals = self.lists
        adjustments = {ranking: sums.serving_adjustment(used) for ranking, sums in self.lists.items()}
        applied = adjustments | {first: min(adjustments[first], 0)}  # the model takes no credit on its own word
        for ranking, outcome in outcomes.items():
            effect = outcome.effect()
            yield "caused_per_list", ranking, widen_for_adjustment(effect, adjustments[ranking], applied[ranking])
            yield "caused_per_held_out_list", ranking, effect
            yield "anyway_per_list", ranking, Estimate.from_replicates(outcome.rates[:, UNSHOWN] * outcome.scale)
            yield "overturning_bias", ranking, Estimate(outcome.overturning_bias())

        for rival in rivals:
            ours, theirs = outcomes[first], outcomes[rival]
            paired = Estimate.from_replicates(
                ours.effect_replicates() - theirs.effect_replicates(), min(ours.degrees, theirs.degrees)
            )
            difference = widen_for_adjustment(
                paired, adjustments[first] - adjustments[rival], applied[first] - applied[rival]
            )
            yield "caused_per_list_difference", f"{first} - {rival}", difference

    def _evaluate_curves(self, estimable: bool) -> CurveEvaluation:
        """Return the uplift curves and their gains. They keep their rows, but blank, if they are not `estimable`."""
        totals = self.impressions.sums
        rate = float(np.clip(safe_divide(totals["outcome"].sum(), totals["weight"].sum()), 0, 1))
        by_arm_and_ranking = {(SHOWN_LABEL, ranking): sums for ranking, sums in self.curves.items()}
        evaluation = evaluate_curves(by_arm_and_ranking, _bernoulli_moments(rate), binary=True)
        metrics = [metric for metric in evaluation.metrics if metric.metric in REPORTED_CURVE_METRICS]
        if estimable:
            return CurveEvaluation(metrics, evaluation.curves)
        return CurveEvaluation(
            [dataclasses.replace(metric, estimate=Estimate(np.nan)) for metric in metrics],
            [curve | dict.fromkeys(CURVE_HEIGHTS, curve["n"] * np.nan) for curve in evaluation.curves],
        )


def evaluate_clusterings(sums: Mapping[int, HeldOutSums]) -> CurveEvaluation:
    """Return the `most_cautious` metrics and the first curves, given the sums under each numbered clustering."""
    evaluations = [sums[clustering].evaluate() for clustering in sorted(sums)]
    return CurveEvaluation(most_cautious([each.metrics for each in evaluations]), evaluations[0].curves)


def most_cautious(by_clustering: Sequence[Sequence[Metric]]) -> list[Metric]:
    """Return the metrics of the first clustering, each with the interval that claims least under any clustering.

    Another clustering counts for a ranking only if it has `MIN_EFFECTIVE_USERS` clusters. Balance statistics keep their
    first interval, since a wider one would make their checks easier to pass.
    """
    first, *others = by_clustering
    versions = {(metric.metric, metric.model, metric.slice): [metric.estimate] for metric in first}
    for metrics in others:
        clusters = {metric.model: metric.estimate.value for metric in metrics if metric.metric == "effective_users"}
        for metric in metrics:
            if clusters.get(metric.model, np.inf) >= MIN_EFFECTIVE_USERS and not metric.metric.endswith("_imbalance"):
                versions.get((metric.metric, metric.model, metric.slice), []).append(metric.estimate)

    def choose(name: str, estimates: Sequence[Estimate]) -> Estimate:
        if name == "overturning_bias":
            return min(estimates, key=lambda estimate: abs(np.log(estimate.value)))
        if name == "placebo":  # far out in the tail, a t distribution of few periods would let anything pass
            return dataclasses.replace(estimates[0], error=np.max([estimate.error for estimate in estimates]))
        return max(estimates, key=Estimate.margin)  # the first, if they have no interval

    return [
        dataclasses.replace(metric, estimate=choose(metric.metric, versions[metric.metric, metric.model, metric.slice]))
        for metric in first
    ]


def effect_metrics(outcomes: PotentialOutcomes, overlap: float, clusters: float) -> Iterator[Metric]:
    """Yield the effect of the logged impressions, with what it rests on: its overlap and its effective clusters."""
    outcomes = _blank_unless(is_estimable(overlap, clusters), outcomes)
    estimates = {
        "effect": outcomes.effect(),
        "mean_outcome": Estimate.from_replicates(outcomes.rates[:, SHOWN]),
        "overturning_bias": Estimate(outcomes.overturning_bias()),
        "effective_users": Estimate(clusters),
        "overlap": Estimate(overlap),
    }
    return (Metric(name, estimate, SHOWN_LABEL) for name, estimate in estimates.items())


def later_metrics(outcomes: PotentialOutcomes, later: np.ndarray) -> Iterator[Metric]:
    """Yield what an impression adds after its window, given for each replicate, and the sum of both effects."""
    for name, replicates in (("later_effect", later), ("net_effect", outcomes.effect_replicates() + later)):
        yield Metric(name, Estimate.from_replicates(replicates, outcomes.degrees), SHOWN_LABEL)


def is_estimable(overlap: float, effective_users: float) -> bool:
    """Return whether enough of some pairs have counterparts in the other arm, among enough users, for an effect."""
    return bool(overlap >= MIN_OVERLAP and effective_users >= MIN_EFFECTIVE_USERS)


def clip_to_possible(metrics: Sequence[Metric], k: int) -> list[Metric]:
    """Return the metrics cut to their possible ranges: a pair has one outcome or none, and a list has `k` pairs."""
    rate = next(metric.estimate for metric in metrics if metric.metric == "mean_outcome")
    ranges = {
        "caused_per_list": (-k, k),
        "caused_per_held_out_list": (-k, k),
        "caused_per_list_difference": (-2 * k, 2 * k),
        "anyway_per_list": (0, k),
        "mean_outcome": (0, 1),
        "effect": (np.fmax(rate.low, 0) - 1, np.fmin(rate.high, 1)),
    }
    return [
        dataclasses.replace(metric, estimate=clip_estimate(metric.estimate, *ranges[metric.metric]))
        if metric.metric in ranges
        else metric
        for metric in metrics
    ]


def _balance_statistics(sums: WeightedArmSums, used: np.ndarray) -> dict[str, Estimate]:
    """Compare the shown pairs with the weighted unshown ones, on things that an impression cannot have changed.

    - `pattern_imbalance`: the standardised mean difference in "pattern", a score from the user's other impressions.
    - `taste_imbalance`: the mean difference in "taste", log odds of buying from her other purchases.
    - `weight_imbalance`: the log ratio of the arms' total weights, which right propensities make equal.
    - `timing_adjustment`: the log of how much the unshown rate rose when timing entered the propensities. The columns
      "untimed" and "untimed_outcome" take it out of the weights again.
    - `earlier_imbalance`: the log ratio of the rates of "earlier" outcomes, a negative control.
    """
    pattern_variance = sums.means("pattern_squared", used) - sums.means("pattern", used) ** 2
    pattern_deviation = np.sqrt(np.maximum(pattern_variance, 0))[:, UNSHOWN]
    pattern_gap = sums.mean_difference("pattern", used)
    standardised_gap = np.where(pattern_gap == 0, 0, safe_divide(pattern_gap, pattern_deviation))

    untimed_rates = safe_divide(sums.totals("untimed_outcome", used), sums.totals("untimed", used))
    unshown_rates = np.c_[untimed_rates[:, UNSHOWN], sums.means("outcome", used)[:, UNSHOWN]]
    never_bought = (unshown_rates == 0).all(axis=1)  # which timing does not change

    return {
        "pattern_imbalance": Estimate.from_replicates(standardised_gap),
        "taste_imbalance": Estimate.from_replicates(sums.mean_difference("taste", used)),
        "weight_imbalance": Estimate.from_replicates(_log_ratio(sums.totals("weight", used))),
        "timing_adjustment": Estimate.from_replicates(np.where(never_bought, 0, _log_ratio(unshown_rates))),
        "earlier_imbalance": smoothed_log_ratio(sums.means("earlier", used), sums.effective_sizes[SHOWN]),
    }


def _blank_unless(estimable: bool, outcomes: PotentialOutcomes) -> PotentialOutcomes:
    return outcomes if estimable else dataclasses.replace(outcomes, rates=outcomes.rates * np.nan)


def _bernoulli_moments(rate: float) -> Moments:
    """Return the moments of one outcome that is 1 with this probability, and else 0."""
    variance = rate * (1 - rate)
    return Moments(1, rate, variance, 0, 1, variance * (1 - 2 * rate))


def _log_ratio(amounts: np.ndarray) -> np.ndarray:
    """Return the log of the second column over the first, or NaN where either is not positive."""
    return np.diff(np.log(np.where(amounts > 0, amounts, np.nan)))[:, 0]


def smoothed_log_ratio(rates: np.ndarray, size: float) -> Estimate:
    """Estimate the log of the shown rate over the unshown, with one outcome added to each in a sample of `size`.

    That keeps it finite for a shop that never shows what was bought, which is the very case to find. Its error is at
    least the Poisson error of the smaller count.
    """
    if not rates[0].sum() > 0:
        return Estimate(np.nan)
    estimate = Estimate.from_replicates(np.diff(np.log(rates * size + 1))[:, 0])
    return dataclasses.replace(estimate, error=max(estimate.error, (rates[0].min() * size + 1) ** -0.5))
