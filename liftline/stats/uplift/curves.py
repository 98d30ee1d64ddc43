"""The uplift and Qini curves of a score, and their metrics, computed from sums of a fixed size.

Rank the rows of one treated arm and the control by score, highest first. Among the top n:

    uplift curve(n) = n         * (treated mean - control mean)        Gutierrez and Gérardy (2017)
    Qini curve(n)   = n_treated * (treated mean - control mean)        Radcliffe (2007)

The uplift curve estimates the extra outcome from treating just those n rows, which is n times their conditional average
treatment effect (CATE). Random targeting is the straight line to its end. The means are weighted by inverse
propensities, and n counts sampling weights. Where a lower outcome is better, the curves and their metrics are of its
reduction.

Nothing is sorted. Each row falls into one of about `CURVE_BINS` quantile bins of the score, and `CurveSums` keeps the
sums by bin, arm and jackknife bucket. `UpliftCurve` accumulates them for every jackknife replicate at once, so any
function of the curve gets an interval.

To add a metric, write a function of an `UpliftCurve` that yields a name, a slice and an `Estimate`, and list it in
`CURVE_METRICS`. Compute the figure on the curve's arrays, whose first axis is the jackknife replicate, and let the
curve add the interval:

    def bottom_uplift(curve: UpliftCurve) -> MetricRows:
        yield "uplift_in_bottom_30", "all", curve.estimate_effect(curve.uplift_between(0.7, 1), 0.7, 1)

It then stands in metrics.csv for every arm and score of `uplift run` and `uplift evaluate`.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from liftline.stats.common import disclosure
from liftline.stats.common.bins import assign_bins
from liftline.stats.common.intervals import (
    JACKKNIFE_BUCKETS,
    Estimate,
    Metric,
    OutcomeSkew,
    jackknife_replicates,
    safe_divide,
    skew_corrected_interval,
    welch_degrees,
)
from liftline.stats.common.moments import Moments
from liftline.stats.uplift.effects import OutcomeSums, ipw_weights
from liftline.stats.uplift.strata import ShareShifts

CURVE_BINS = 1000
DECILES = 10
MIN_RANGE_ROWS = 100  # of the thinner arm in a range of scores, on average
CONTROL, TREATED = 0, 1


@dataclasses.dataclass(frozen=True)
class CurveSums:
    """All that a curve needs from the rows of one treated arm and the control. `+` merges those of two batches.

    Attributes:
        by_bucket: The outcomes' sums by [jackknife bucket, CONTROL or TREATED, score bin].
        score: The scores' sums by bin alone, since predictions need no interval.
    """

    by_bucket: OutcomeSums
    score: np.ndarray

    @classmethod
    def from_rows(
        cls,
        edges: np.ndarray,
        score: np.ndarray,
        treated: np.ndarray,
        outcome: np.ndarray,
        bucket: np.ndarray,
        mass: np.ndarray | None = None,
        propensity: np.ndarray | None = None,
        strata: tuple[np.ndarray, ShareShifts] | None = None,
    ) -> "CurveSums":
        """Sum a batch of rows by score bin.

        Args:
            edges: The edges of the score bins, from `quantile_edges`.
            score: Each row's score. Higher means treat first.
            treated: Whether each row is in the treated arm.
            outcome: Each row's outcome.
            bucket: Each row's jackknife bucket.
            mass: Each row's sampling weight, unless all are 1.
            propensity: Each row's probability of the arm that it received, unless that is constant within each arm.
            strata: If the propensities are estimated shares of strata: each row's index among the large strata (or
                their number, if it is in none), and the `ShareShifts` of these two arms.
        """
        bins, score_bin, weight = len(edges) + 1, assign_bins(score, edges), ipw_weights(mass, propensity)

        def sum_by(group: np.ndarray, groups: int) -> OutcomeSums:
            cell = (group * 2 + treated) * bins + score_bin
            sums = OutcomeSums.from_rows(cell, outcome, mass, weight, groups * 2 * bins)
            return OutcomeSums(*(array.reshape(groups, 2, bins) for array in sums.arrays))

        sums = sum_by(bucket, JACKKNIFE_BUCKETS)
        if strata:
            stratum, shifts = strata
            by_stratum = sum_by(stratum, shifts.strata + 1)
            sums = dataclasses.replace(
                sums,
                weight=shifts.adjust(sums.weight, by_stratum.weight[:-1]),
                total=shifts.adjust(sums.total, by_stratum.total[:-1]),
            )
        return cls(sums, np.bincount(score_bin, score if mass is None else score * mass, bins))

    def __add__(self, other: "CurveSums") -> "CurveSums":
        return CurveSums(self.by_bucket + other.by_bucket, self.score + other.score)


@dataclasses.dataclass(frozen=True)
class ScoreRange:
    """Some rows that are next to each other in a ranking.

    Attributes:
        lowest: The score that parts them from the next range, or None if they are the last.
        share: Their share of all rows.
        uplift: The uplift that was measured among them.
        mean_score: Their mean score.
    """

    lowest: float | None
    share: float
    uplift: Estimate
    mean_score: float


class UpliftCurve:
    """A score's curves at the origin and at the end of each bin, for every jackknife replicate.

    The first axis of every array is the replicate: 0 is all rows, and each of the others lacks one bucket. To give a
    figure of the replicates its interval, pass it to `estimate`, or to `estimate_effect` if it is an effect per row.
    Those widen it if the scores are `out_of_fold`.

    Attributes:
        rows: The running number of rows, by [replicate, arm, point].
        mass: Likewise, the running sum of sampling weights.
        weight: Likewise, of IPW weights.
        total: Likewise, of IPW-weighted outcomes.
        n: The running sum of sampling weights in both arms, by [replicate, point].
        fraction: `n` as a share of all rows.
    """

    def __init__(
        self, sums: CurveSums, skew: OutcomeSkew | None = None, binary: bool = False, out_of_fold: bool = False
    ) -> None:
        self._out_of_fold = out_of_fold
        self._skew, self._max_effect = skew or OutcomeSkew(), 1.0 if binary else math.inf
        used_buckets, used_bins = sums.by_bucket.rows.any(axis=(1, 2)), sums.by_bucket.rows.any(axis=(0, 1))
        self.rows, self.mass, self.weight, self.total = (
            _accumulate(jackknife_replicates(array[..., used_bins], used_buckets)) for array in sums.by_bucket.arrays
        )
        self._score = _accumulate(sums.score[used_bins])
        self.n = self.mass.sum(axis=1)
        self.fraction = safe_divide(self.n, self.n[:, -1:])

    @cached_property
    def incremental(self) -> np.ndarray:
        """The uplift curve by [replicate, point]. It is NaN where the top n rows lack an arm."""
        return np.where(self.rows.any(axis=1), self.n * _difference_in_means(self.total, self.weight, self.rows), 0.0)

    @cached_property
    def qini(self) -> np.ndarray:
        """The Qini curve by [replicate, point]."""
        return self.incremental * np.nan_to_num(safe_divide(self.mass[:, TREATED], self.n))

    def area(self, heights: np.ndarray) -> np.ndarray:
        """Return the area under `incremental` or `qini` for fractions from 0 to 1, which is its mean height."""
        return np.trapezoid(self._fill_start(heights), self.fraction, axis=1)

    def gain(self) -> np.ndarray:
        """Return the area between the uplift curve and random targeting, over the squared number of rows."""
        return safe_divide(self.area(self.incremental) - self.incremental[:, -1] / 2, self.n[:, -1])

    def uplift_at(self, fraction: float) -> np.ndarray:
        """Return the effect per row among the top `fraction` of the rows."""
        height = self._interpolate(self._fill_start(self.incremental), fraction)
        has_both_arms = (self._interpolate(self.rows, fraction) > 0).all(axis=1)
        return np.where(has_both_arms, safe_divide(height, self._interpolate(self.n, fraction)), np.nan)

    def uplift_between(self, start: float, stop: float) -> np.ndarray:
        """Return the effect per row between two fractions. Tied rows that straddle one are shared pro rata."""
        return _difference_in_means(
            *(self._between(sums, start, stop) for sums in (self.total, self.weight, self.rows))
        )

    def mean_score(self, start: float, stop: float) -> float:
        """Return the mean score between two fractions, of all rows rather than by replicate."""
        first, last = np.interp([start, stop], self.fraction[0], self._score)
        return (last - first) / ((stop - start) * self.n[0, -1])

    def score_ranges(self) -> Iterator[ScoreRange]:
        """Yield up to ten ranges of about equal size, from the highest scores down. Tied rows stay together."""
        rows, fraction = self.rows[0], self.fraction[0]
        count = int(np.clip(rows[:, -1].min() // MIN_RANGE_ROWS, 1, DECILES))
        points = np.unique(np.abs(fraction[:, np.newaxis] - np.linspace(0, 1, count + 1)).argmin(axis=0))
        bin_scores = np.diff(self._score) / np.diff(self.n[0])
        for first, last in itertools.pairwise(points):
            start, stop = fraction[first], fraction[last]
            uplift = self.estimate_effect(self.uplift_between(start, stop), start, stop)
            if np.isnan(uplift.low) or not disclosure.may_show((rows[:, last] - rows[:, first]).min()):
                uplift = Estimate(np.nan)
            lowest = float(bin_scores[last - 1 : last + 1].mean()) if last < len(bin_scores) else None
            mean_score = (self._score[last] - self._score[first]) / (self.n[0, last] - self.n[0, first])
            yield ScoreRange(lowest, float(stop - start), uplift, float(mean_score))

    def estimate(self, figures: np.ndarray) -> Estimate:
        """Return a figure of the whole curve with its jackknife interval, given its value in each replicate."""
        return self._widened(_jackknife(figures, self.mass[..., -1]), 0)

    def estimate_effect(self, figures: np.ndarray, start: float, stop: float) -> Estimate:
        """Return an effect per row between two fractions with its jackknife interval, corrected for skewness."""
        return self._skew_corrected(figures, self._between(self.mass, start, stop))

    def band(self) -> Estimate:
        """Return the uplift curve with its pointwise interval."""
        n = self.n[0]
        effect = self._skew_corrected(safe_divide(self.incremental, n), self.mass)
        error, shift = (n * np.where(n > 0, per_row, 0) for per_row in (effect.error, effect.shift))
        return Estimate(self.incremental[0], error, np.maximum(effect.degrees, 1), shift)

    def rare_outcome_step(self) -> float:
        """Return how much further one rare outcome moves the treated mean than it moves the control mean."""
        row_share = safe_divide(self._skew.tail_weight, self.mass[0, :, -1])
        return self._skew.scale * float(row_share[TREATED] - row_share[CONTROL])

    def _skew_corrected(self, figures: np.ndarray, mass: np.ndarray) -> Estimate:
        """Estimate a difference in means among rows with this `mass`, by [replicate, arm, ...]."""
        rows = mass[0] / self._skew.tail_weight
        corrected = skew_corrected_interval(_jackknife(figures, mass), self._skew, rows[TREATED], rows[CONTROL])
        share = mass[0].sum(axis=0) / self.n[0, -1]
        return self._widened(corrected, share).clipped(-self._max_effect, self._max_effect)

    def _widened(self, estimate: Estimate, share: Any) -> Estimate:
        return estimate.widened_for_cross_fitting(share) if self._out_of_fold else estimate

    def _fill_start(self, heights: np.ndarray) -> np.ndarray:
        """Replace a curve's leading NaNs by the straight line from the origin to its first estimable point."""
        first = np.argmax(~np.isnan(heights) & self.rows.any(axis=1), axis=1)[:, np.newaxis]
        slope = safe_divide(np.take_along_axis(heights, first, 1), np.take_along_axis(self.n, first, 1))
        return np.where(np.isnan(heights), slope * self.n, heights)

    def _between(self, running: np.ndarray, start: float, stop: float) -> np.ndarray:
        """Return the part of a running sum that lies between two fractions."""
        return np.asarray(self._interpolate(running, stop) - self._interpolate(running, start))

    def _interpolate(self, values: np.ndarray, fraction: float) -> np.ndarray:
        """Interpolate every replicate at the score where all rows together reach `fraction`.

        Replicates that each found their own score would swap rows at the edge, which is noise that a slice's effect
        does not have.
        """
        point = float(np.interp(fraction, self.fraction[0], np.arange(values.shape[-1])))
        before, after = values[..., math.floor(point)], values[..., math.ceil(point)]
        return np.asarray(before + (after - before) * (point % 1))


def _jackknife(figures: np.ndarray, mass: np.ndarray) -> Estimate:
    """Estimate a figure with Welch's degrees of freedom for rows of this `mass`, by [replicate, arm, ...]."""
    mass_by_bucket = mass[0] - mass[1:]
    return Estimate.from_replicates(figures, welch_degrees(mass_by_bucket))


def _accumulate(by_bin: np.ndarray) -> np.ndarray:
    return np.cumulative_sum(by_bin, axis=-1, include_initial=True)


def _difference_in_means(total: np.ndarray, weight: np.ndarray, rows: np.ndarray) -> np.ndarray:
    means = safe_divide(total, np.where(rows > 0, weight, 0))
    return means[:, TREATED] - means[:, CONTROL]


TOP_PERCENTS = (10, 20, 30, 100)

MetricRows = Iterator[tuple[str, str, Estimate]]  # each a name, a slice and an estimate
CurveMetric = Callable[[UpliftCurve], MetricRows]


def gain(curve: UpliftCurve) -> MetricRows:
    """Yield `gain`, the area between the uplift curve and random targeting, over the squared number of rows.

    Its estimand is the integral over q from 0 to 1 of q * (the ATE among the top share q - the ATE among all). That is
    the Qini coefficient as Yadlowsky et al. (2021) define it, and is zero for a score that says nothing.
    """
    # An outcome moves the gain by up to half of what it moves the effect, in a direction set by its rank.
    step = curve.rare_outcome_step() / 2
    yield "gain", "all", curve.estimate(curve.gain()).with_score_correction(step, shifted=False)


def normalised_areas(curve: UpliftCurve) -> MetricRows:
    """Yield the area under the uplift curve (AUUC), and the Qini curve's area above its own diagonal.

    Each is divided by the size of its curve's end point. So for a helpful treatment, random targeting has an
    `auuc_normalised` of 0.5 and a `qini_normalised` of 0.
    """
    qini_end = curve.qini[:, -1]
    yield "auuc_normalised", "all", _normalise(curve, curve.area(curve.incremental), curve.incremental[:, -1])
    yield "qini_normalised", "all", _normalise(curve, curve.area(curve.qini) - qini_end / 2, qini_end)


def top_uplifts(curve: UpliftCurve) -> MetricRows:
    """Yield `uplift_at_K`, the ATE among the K% of rows with the highest scores."""
    for percent in TOP_PERCENTS:
        fraction = percent / 100
        yield f"uplift_at_{percent}", "all", curve.estimate_effect(curve.uplift_at(fraction), 0, fraction)


def decile_uplifts(curve: UpliftCurve) -> MetricRows:
    """Yield the mean score and the ATE in each tenth of the ranking. They agree if the score is a calibrated CATE."""
    for decile in range(DECILES):
        start, stop, name = decile / DECILES, (decile + 1) / DECILES, f"decile_{decile + 1}"
        yield "predicted_uplift", name, Estimate(disclosure.safe_mean(curve.mean_score(start, stop)))
        yield "observed_uplift", name, curve.estimate_effect(curve.uplift_between(start, stop), start, stop)


CURVE_METRICS: tuple[CurveMetric, ...] = (gain, normalised_areas, top_uplifts, decile_uplifts)


@dataclasses.dataclass(frozen=True)
class CurveEvaluation:
    """How well one or more scores rank the rows by their uplift.

    Attributes:
        metrics: The rows of metrics.csv.
        curves: For each arm and model, the columns of curve.csv.
        ranges: By (arm, model), the ranges of the scores with the uplift in each.
    """

    metrics: list[Metric]
    curves: list[dict[str, Any]]
    ranges: dict[tuple[str, str], list[ScoreRange]] = dataclasses.field(default_factory=dict)

    def __add__(self, other: "CurveEvaluation") -> "CurveEvaluation":
        return CurveEvaluation(self.metrics + other.metrics, self.curves + other.curves, self.ranges | other.ranges)


def evaluate_curves(
    sums: Mapping[tuple[str, str], CurveSums],
    outcome: Moments | None = None,
    binary: bool = False,
    tail_weight: float = 1.0,
    out_of_fold: bool = False,
    direction: int = 1,
) -> CurveEvaluation:
    """Compute the `CURVE_METRICS` of each score, and compare the scores of one arm by their paired `gain_difference`.

    Args:
        sums: The curves' sums by (arm, model). Those of one arm must be of the same rows.
        outcome: The outcome's weighted moments. Without them, the intervals are not corrected for skewness.
        binary: Whether the outcome is 0 or 1.
        tail_weight: As in `OutcomeSkew`.
        out_of_fold: Whether each row's score was fitted to the other rows' outcomes.
        direction: -1 if a lower outcome is better. Only the arms' sums in curve.csv then keep the outcome's sign.
    """
    skew = OutcomeSkew(direction * outcome.skew_scale, outcome.deviation, tail_weight) if outcome else None
    metrics, curves, ranges, gains, of_arm = [], [], {}, {}, {}
    for (arm, model), curve_sums in sums.items():
        improvements = dataclasses.replace(curve_sums.by_bucket, total=direction * curve_sums.by_bucket.total)
        curve = of_arm[arm] = UpliftCurve(CurveSums(improvements, curve_sums.score), skew, binary, out_of_fold)
        for curve_metric in CURVE_METRICS:
            metrics += [Metric(name, estimate, arm, model, part) for name, part, estimate in curve_metric(curve)]
        curves.append({"arm": arm, "model": model, **_curve_columns(curve, None if binary else outcome, direction)})
        gains[arm, model], ranges[arm, model] = curve.gain(), list(curve.score_ranges())
    for (arm, first), (other_arm, second) in itertools.combinations(gains, 2):
        if arm == other_arm:
            difference = of_arm[arm].estimate(gains[arm, first] - gains[arm, second])
            metrics.append(Metric("gain_difference", difference, arm, f"{first} - {second}"))
    return CurveEvaluation(metrics, curves, ranges)


def _normalise(curve: UpliftCurve, area: np.ndarray, end: np.ndarray) -> Estimate:
    """Estimate an area over the size of the curve's end point. If that may be zero, no interval bounds the ratio."""
    rounding = 1e-9 * np.abs(area)
    estimate = curve.estimate(safe_divide(area, np.where(np.abs(end) <= rounding, 0, np.abs(end))))
    end_point = curve.estimate(end)
    return estimate if abs(end_point.value) > end_point.margin() else Estimate(estimate.value)


def _curve_columns(curve: UpliftCurve, amounts: Moments | None, direction: int) -> dict[str, np.ndarray]:
    """Return the columns of curve.csv. A sum that would spell out an extreme of the `amounts` is left blank."""
    incremental, total, qini = curve.band(), direction * curve.total[0] + 0.0, curve.qini[0]
    if amounts and curve.rows[0, :, -1].sum() >= 2 * disclosure.MIN_UNITS:
        total = np.where(disclosure.reveals_extreme(total, amounts.low, amounts.high), np.nan, total)
        qini = np.where(disclosure.reveals_extreme(direction * qini, amounts.low, amounts.high), np.nan, qini)
    columns = {
        "fraction": curve.fraction[0],
        "n": curve.n[0],
        "incremental": incremental.value,
        "low": incremental.low,
        "high": incremental.high,
        "treated_n": curve.rows[0, TREATED],
        "control_n": curve.rows[0, CONTROL],
        "treated_sum": total[TREATED],
        "control_sum": total[CONTROL],
        "treated_weight": curve.weight[0, TREATED],
        "control_weight": curve.weight[0, CONTROL],
        "qini": qini,
    }
    shown = _points_to_show(curve.rows[0])
    return {name: column[shown] for name, column in columns.items()}


def _points_to_show(rows: np.ndarray) -> list[int]:
    """Choose points so far apart that none gives outcomes away, from the running numbers of rows by [arm, point].

    A curve of only a few rows keeps them all, since the arms' means tell as much.
    """
    total, min_gap = rows.sum(axis=0), disclosure.MIN_UNITS
    if total[-1] < 2 * min_gap:
        return list(range(len(total)))
    has_both_arms = (rows >= np.minimum(min_gap, rows[:, -1:] / 4)).all(axis=0)
    shown = [0]
    for point in np.flatnonzero(has_both_arms & (total <= total[-1] - min_gap)).tolist():
        if total[point] - total[shown[-1]] >= min_gap:
            shown.append(point)
    return [*shown, len(total) - 1]
