"""Champion against challenger: whether a new uplift model is no worse than the current one, on held-out rows.

The true CATE of a row is never observed, but its AIPW (doubly robust) score is an unbiased, if noisy, estimate of it.
So the difference between two models' squared distances from that score is an unbiased estimate of the difference
between their mean squared errors. That counts the level and scale of the uplift, on which money is spent, as well as
its order.

A change in the average effect would let any new model win that comparison, however badly it ranks. So the level is
estimated apart, as a `LevelShift` of the current model, and a new model must also be no worse once each model's mean
uplift is set aside.
"""

import dataclasses
import itertools
from typing import Self

import numpy as np

from liftline.stats.common.intervals import (
    JACKKNIFE_BUCKETS,
    Estimate,
    jackknife_buckets,
    jackknife_replicates,
    safe_divide,
)

MIN_UNITS_PER_ARM = 100
PROMOTION_ALPHA = 0.2  # two-sided, so one bound is passed by chance one time in ten
STRICT_ALPHA = 0.02  # where a new model is likely to be noisier than the current one
SHIFT_ALPHA = 0.002  # the probability of shifting a level that has not changed
NON_INFERIORITY_MARGIN = 0.1  # how much worse a promoted model might be, relative to the size of the uplifts
# A loss in the area under the uplift curve that does not matter, in standard deviations of the current uplifts. A
# calibrated model's whole area is about 0.28 of those. Without it, chance would refuse one equal model in ten.
NEGLIGIBLE_AREA = 0.003
MAX_STRAY = 0.5  # of the typical uplift: how far a model may move where no row bears it out


@dataclasses.dataclass(frozen=True)
class EvaluationRows:
    """Rows of a trial, with two models' predictions for them.

    Attributes:
        keys: The hash of each row's unit.
        arm: The number of its arm, with 0 for the control.
        outcome: Its observed outcome.
        weight: Its sampling weight.
        propensity: The probability of the arm that it received.
        possible: By [row, treated arm], whether the row might have received that arm.
        current: The current model's predicted outcomes by [row, arm].
        new: The new model's.
    """

    keys: np.ndarray
    arm: np.ndarray
    outcome: np.ndarray
    weight: np.ndarray
    propensity: np.ndarray
    possible: np.ndarray
    current: np.ndarray
    new: np.ndarray


@dataclasses.dataclass(frozen=True)
class LevelShift:
    """A recalibration of a model's level, which keeps the order of every arm's uplifts.

    The estimand is the mean error of the model's baseline, and that of each arm's uplift. With the residual
    r = outcome - prediction and w = weight / propensity, each arm's error is the self-normalised (Hajek) IPW mean
    sum(w * r) / sum(w) over its rows. An uplift's error is that of its arm less that of the control rows that might
    have received the arm.

    Attributes:
        by: What to add to the baseline, and then to each treated arm's uplift.
        above: For each of those, the least uplift to which it applies. A rise among targeted units is no evidence
            for those that were never tried. A fall applies to all, or those would overtake the targeted.
    """

    by: tuple[float, ...]
    above: tuple[float, ...]

    @staticmethod
    def sums(rows: EvaluationRows) -> np.ndarray:
        """Return the mergeable sums behind a shift of the current model, by [bucket, arm, 4].

        The four are sum(w * r) and sum(w) over the arm's rows, then over the control rows that might have had it.
        """
        weight, bucket = rows.weight / rows.propensity, jackknife_buckets(rows.keys)
        residual = weight * (rows.outcome - rows.current[np.arange(len(weight)), rows.arm])
        sums = np.zeros((JACKKNIFE_BUCKETS, rows.current.shape[1], 4))
        for arm in range(sums.shape[1]):
            controls = (rows.arm == 0) & rows.possible[:, arm - 1] & (arm > 0)
            for term, (chosen, values) in enumerate(itertools.product((rows.arm == arm, controls), (residual, weight))):
                sums[:, arm, term] = np.bincount(bucket[chosen], values[chosen], JACKKNIFE_BUCKETS)
        return sums

    @classmethod
    def from_sums(cls, sums: np.ndarray, lowest: np.ndarray) -> Self:
        """Estimate the shifts, and keep those that are significant at `SHIFT_ALPHA`.

        `lowest` is each treated arm's lowest uplift that the rows cover.
        """
        replicates, by = jackknife_replicates(sums, sums[:, :, 1].any(axis=1)), []
        for arm, (residual, weight, control_residual, control_weight) in enumerate(replicates.transpose(1, 2, 0)):
            control_error = safe_divide(control_residual, control_weight) if arm else 0
            error = Estimate.from_replicates(safe_divide(residual, weight) - control_error)
            by.append(error.value if abs(error.value) > error.margin(SHIFT_ALPHA) else 0.0)
        above = np.where(np.array(by[1:]) > 0, lowest, -np.inf)
        return cls(tuple(by), (-np.inf, *above.tolist()))

    def __bool__(self) -> bool:
        return any(self.by)

    def __call__(self, outcomes: np.ndarray) -> np.ndarray:
        """Return predicted outcomes by [row, arm], shifted."""
        uplifts = outcomes - outcomes[:, :1]
        return outcomes + self.by[0] + np.where(uplifts >= self.above, (0, *self.by[1:]), 0)


@dataclasses.dataclass(frozen=True)
class ModelComparison:
    """A paired comparison of a new uplift model with the current one. A gain is the new model's advantage.

    Attributes:
        units: The number of units in the smallest arm.
        error_gain: In the mean squared error of the CATE.
        shape_gain: In the same, with each model's mean uplift set aside.
        ranking_gain: In the area between the uplift curve and random targeting.
        effect: The AIPW estimate of the ATE.
        levels: The mean uplift that the current model predicts, and that of the new one.
        mean_square: The mean squared uplift of the two.
        variance: The variance of the current model's uplifts.
        stray: On units like none in the rows, the models' root mean squared difference over the typical uplift.
        flattened: Whether the new model gives every row the same uplift, while the current one does not.
        strict: Whether the level has shifted, or the new model was partly trained on pseudo-labels.
    """

    units: int
    error_gain: Estimate
    shape_gain: Estimate
    ranking_gain: Estimate
    effect: Estimate
    levels: tuple[float, float]
    mean_square: float
    variance: float
    stray: float
    flattened: bool
    strict: bool = False

    @classmethod
    def from_rows(cls, rows: EvaluationRows, uncovered: tuple[np.ndarray, np.ndarray], strict: bool = False) -> Self:
        """Compare the two models on rows that neither trained on.

        The estimand of `error_gain` is E[(current(X) - tau(X))^2 - (new(X) - tau(X))^2], where tau is the CATE. It is
        estimated by putting the AIPW score in the place of tau:

            mu_a(X) + 1{A = a} (Y - mu_a(X)) / e  -  mu_0(X) - 1{A = 0} (Y - mu_0(X)) / e

        Here e is the propensity, and the outcome model mu is the mean of the two models, so that neither is favoured.
        Intervals come from a jackknife over buckets of units. See Robins, Rotnitzky and Zhao (1994) for the score, and
        Saito and Yasui (2020), "Counterfactual Cross-Validation", for its use in choosing between CATE models.

        Args:
            rows: The held-out rows.
            uncovered: The current and the new model's predicted outcomes for units like none in `rows`.
            strict: Whether to demand more confidence that the new model tells the units apart as well.
        """
        aipw_outcomes, received = (rows.current + rows.new) / 2, (np.arange(len(rows.arm)), rows.arm)
        aipw_outcomes[received] += (rows.outcome - aipw_outcomes[received]) / rows.propensity
        row, arm = np.nonzero(rows.possible)
        aipw, current, new = (_uplifts(outcomes)[row, arm] for outcomes in (aipw_outcomes, rows.current, rows.new))
        weight, bucket = rows.weight[row], jackknife_buckets(rows.keys)[row]

        def mean(values: np.ndarray) -> Estimate:
            sums = np.column_stack([np.bincount(bucket, term, JACKKNIFE_BUCKETS) for term in (values * weight, weight)])
            return Estimate.from_replicates(safe_divide(*jackknife_replicates(sums, sums[:, 1] > 0).T))

        def centred(values: np.ndarray) -> np.ndarray:
            arm_means = np.bincount(arm, values * weight) / np.bincount(arm, weight).clip(1e-300)
            return np.asarray(values - arm_means[arm])

        ate, mean_square = mean(aipw), mean((current**2 + new**2) / 2).value
        rank_change = _midranks(new, arm, weight) - _midranks(current, arm, weight)
        return cls(
            units=min(len(np.unique(rows.keys[rows.arm == number])) for number in range(rows.current.shape[1])),
            error_gain=mean((current - aipw) ** 2 - (new - aipw) ** 2),
            shape_gain=mean(centred(current - aipw) ** 2 - centred(new - aipw) ** 2),
            ranking_gain=mean(rank_change * (aipw - ate.value)),
            effect=ate,
            levels=(mean(current).value, mean(new).value),
            mean_square=mean_square,
            variance=0.0 if _is_flat(rows.current) else mean(centred(current) ** 2).value,
            stray=_stray(*uncovered, mean_square),
            flattened=_is_flat(rows.new) and not _is_flat(rows.current),
            strict=strict,
        )

    @property
    def objection(self) -> str | None:
        """The first reason not to promote the new model, or None if it may be promoted."""
        if self.units < MIN_UNITS_PER_ARM:
            return f"one arm has only {self.units:,} held-out units, and a comparison needs {MIN_UNITS_PER_ARM}"
        error_is_non_inferior = self.error_gain.bounds(PROMOTION_ALPHA)[0] >= -NON_INFERIORITY_MARGIN * self.mean_square
        least_shape_gain = self.shape_gain.bounds(STRICT_ALPHA if self.strict else PROMOTION_ALPHA)[0]
        shape_is_non_inferior = least_shape_gain >= -NON_INFERIORITY_MARGIN * self.variance
        ranks_worse = self.ranking_gain.bounds(PROMOTION_ALPHA)[1] < -NEGLIGIBLE_AREA * np.sqrt(self.variance)
        objections = {
            "its scores are not all finite": not np.isfinite([self.error_gain.value, self.stray]).all(),
            "its uplifts are further from the held-out outcomes": self.error_gain.value < 0,
            "it gives every row the same score": self.flattened,
            "it ranks the held-out rows worse": ranks_worse,
            "the held-out rows are too few to show that it is no worse": not error_is_non_inferior,
            "the held-out rows do not show that it tells the units apart as well": (
                self.variance > 0 and not shape_is_non_inferior
            ),
            "it scores very differently the units that the window does not cover": self.stray > MAX_STRAY,
        }
        return next((reason for reason, holds in objections.items() if holds), None)


def _uplifts(outcomes: np.ndarray) -> np.ndarray:
    """Return the uplifts by [row, treated arm], from outcomes by [row, arm]."""
    return np.asarray(outcomes[:, 1:] - outcomes[:, :1])


def _is_flat(outcomes: np.ndarray) -> bool:
    """Return whether every row's best uplift is the same, but for rounding."""
    best = _uplifts(outcomes).max(axis=1)
    return bool(np.ptp(best) <= 1e-5 * np.abs(best).max())


def _stray(current: np.ndarray, new: np.ndarray, mean_square: float) -> float:
    """Return the root mean squared difference of two models' uplifts, over the size of a typical uplift."""
    if not len(current):
        return 0.0
    before, after = _uplifts(current), _uplifts(new)
    return float(np.sqrt(np.mean((after - before) ** 2) / max(mean_square, np.mean(before**2), 1e-30)))


def _midranks(scores: np.ndarray, arm: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Return the share of its arm's weight that scores lower than each row, with half of that which ties."""
    ranks = np.empty(len(scores))
    for rows in (arm == number for number in np.unique(arm)):
        level = np.unique(scores[rows], return_inverse=True)[1]
        mass = np.bincount(level, weight[rows])
        ranks[rows] = ((np.cumsum(mass) - mass / 2) / mass.sum())[level]
    return ranks
