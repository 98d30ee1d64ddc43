"""Confidence intervals. Start here to see how any `low` and `high` in metrics.csv is computed.

Every figure is an `Estimate`, and its 95% interval is

    value + shift ± t(0.975, degrees) * error

Four steps fill in those fields:

1. The standard error and the degrees of freedom come from one of two places.

   * A trial's mean outcomes and average treatment effects (ATE) have a cluster-robust variance in closed form. See
     `liftline.stats.uplift.effects`.
   * Every other figure (curves, policies, ranking metrics) uses the grouped jackknife below. Sums are kept by a hash
     bucket of the unit (`jackknife_buckets`). The figure is computed on all buckets and again without each one
     (`jackknife_replicates`), and `Estimate.from_replicates` turns those into a standard error. A unit's rows share a
     bucket, so the interval is clustered by unit. Two figures of the same rows subtract replicate by replicate, so
     their difference has a paired interval with no further pass over the data.

2. A symmetric interval fails for rare outcomes and heavy tails: a thin arm that happens to lack the large outcomes
   shows a low mean and a low variance at once. These corrections then set `shift` and widen `error`:

   | figure                                  | correction                       |
   |-----------------------------------------|----------------------------------|
   | a rate                                  | `wilson_interval`                |
   | a difference of two rates               | `newcombe_interval`              |
   | another mean, or a difference of means  | `skew_corrected_interval`        |
   | a weighted sum of many such differences | `Estimate.with_score_correction` |
   | a weighted sum of a few                 | `mover_interval`                 |
   | a difference over a mean                | `fieller_interval`               |

3. An estimate that may be biased is widened for that: by `widen_for_bias` and `widen_for_adjustment` for impressions,
   and by the fixed-effects correction in `liftline.uplift.aipw` for observational data. One that rests on
   out-of-fold scores is widened by `Estimate.widened_for_cross_fitting`.

4. `Estimate.clipped` cuts the interval to the values that are possible.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import ndtri, stdtr, stdtrit

from liftline.stats.common.hashing import Salt, splitmix64

ALPHA = 0.05  # the probability that a reported interval misses the truth
JACKKNIFE_BUCKETS = 256  # a power of two
PRIOR_EVENTS = 10  # the weight, in events, of the design's effective sample size against the one that the data imply
MIN_SHORT_SIDE = 0.85  # of the plain margin. Skewness shortens one side, but is itself too noisy to be trusted further

_Z = float(ndtri(1 - ALPHA / 2))


@dataclasses.dataclass(frozen=True)
class Estimate:
    """A figure, or an array of figures, with its confidence interval. NaN means not estimable.

    Attributes:
        value: The point estimate.
        error: Its standard error. After a correction, this is the interval's half-width over the t quantile.
        degrees: The degrees of freedom of that t quantile.
        shift: How far the middle of the interval lies above the value.
    """

    value: Any
    error: Any = math.nan
    degrees: Any = 0.0
    shift: Any = 0.0

    def __post_init__(self) -> None:
        # A single figure is a plain float, which JSON's null stands for if NaN.
        for name in ("value", "error", "degrees", "shift"):
            if np.ndim(figure := getattr(self, name)) == 0:
                object.__setattr__(self, name, math.nan if figure is None else float(figure))

    @classmethod
    def from_replicates(cls, figures: np.ndarray, degrees: Any = math.inf) -> "Estimate":
        """Estimate a figure's standard error by the delete-a-group jackknife (Kott 2001).

        With G buckets, and x_g the figure without bucket g, the variance is (G - 1) / G * sum_g (x_g - mean(x))^2.

        Args:
            figures: The figure on each of the `jackknife_replicates`, along the first axis.
            degrees: The most degrees of freedom to grant, such as `welch_degrees`. They never exceed G - 1.

        Returns:
            The figure on all rows, with its interval. With fewer than two buckets it has none.
        """
        value, left_out = figures[0], figures[1:]
        count = len(left_out)
        if count < 2:
            return cls(value, value * np.nan)
        return cls(value, np.sqrt((count - 1) * left_out.var(axis=0)), np.minimum(count - 1, degrees))

    def margin(self, alpha: float = ALPHA) -> Any:
        """Return half the width of the interval that misses with probability `alpha`."""
        return t_quantile(1 - alpha / 2, self.degrees) * self.error

    def bounds(self, alpha: float = ALPHA) -> tuple[Any, Any]:
        """Return the ends of the interval that misses with probability `alpha`."""
        middle, margin = self.value + self.shift, self.margin(alpha)
        return middle - margin, middle + margin

    @property
    def low(self) -> Any:
        """The lower end of the 95% interval."""
        return self.bounds()[0]

    @property
    def high(self) -> Any:
        """The upper end of the 95% interval."""
        return self.bounds()[1]

    @property
    def p_value(self) -> float:
        """The least `alpha` at which the `bounds` of a single figure exclude zero."""
        return float(2 * stdtr(self.degrees, -np.abs(safe_divide(self.value + self.shift, self.error))))

    def with_margins(self, below: Any, above: Any) -> "Estimate":
        """Return the same value, with a 95% interval that reaches so far below and above it."""
        error = (below + above) / 2 / t_quantile(1 - ALPHA / 2, self.degrees)
        return dataclasses.replace(self, error=error, shift=(above - below) / 2)

    def clipped(self, lowest: float, highest: float) -> "Estimate":
        """Return the same value, with its 95% interval cut to a range. The interval still holds the value."""
        low, high = np.clip(self.bounds(), np.minimum(lowest, self.value), np.maximum(highest, self.value))
        return self.with_margins(self.value - low, high - self.value)

    def widened_for_cross_fitting(self, share: Any = 0.0) -> "Estimate":
        """Return the same value, with an interval that allows for out-of-fold scores having chosen the rows.

        Row i's outcome helps to rank row j, and j's helps to rank i. So where the scores are noise, each pair of rows
        counts twice, as in a degenerate U-statistic, and a contrast of chosen rows with all has up to twice the
        variance that the jackknife finds. An effect among a share q of the rows is the average effect, which no ranking
        touches, plus such a contrast, which makes up 1 - q of its variance. Hence

            variance = (2 - q) * jackknife variance

        The bound is reached if the model found nothing, and is on the safe side otherwise.

        Args:
            share: The share q of all rows that the figure is of. Pass 0 for a contrast, such as `gain`.
        """
        factor = np.sqrt(2 - np.clip(share, 0, 1))
        return dataclasses.replace(self, error=self.error * factor, shift=self.shift * factor)

    def with_score_correction(self, step: float, shifted: bool = True) -> "Estimate":
        """Return the score interval of a figure that each rare outcome moves by `step`.

        This is the formula of `_score_shift` alone, for figures that are no plain difference of two means. For one
        rate it gives very nearly Wilson's interval, and it fades as the rows grow.

        Args:
            step: How far one rare outcome moves the figure, with its sign. If it is not finite, nothing changes.
            shifted: Whether to move the interval as well as widen it. Pass False if the sign is unknown.
        """
        if not math.isfinite(step):
            return self
        shift = _score_shift(_Z, step)
        return dataclasses.replace(self, error=np.hypot(self.error, shift / _Z), shift=shift if shifted else 0.0)


@dataclasses.dataclass(frozen=True)
class Metric:
    """One row of metrics.csv: a named estimate, and the arm, the model and the slice of the rows that it is about."""

    metric: str
    estimate: Estimate
    arm: str = ""
    model: str = ""
    slice: str = "all"


def safe_divide(numerator: Any, denominator: Any) -> np.ndarray:
    """Divide, giving NaN (not estimable) wherever the denominator is zero."""
    return np.asarray(numerator / np.where(denominator == 0, np.nan, denominator))


def t_quantile(probability: float, degrees: Any) -> Any:
    """Return SciPy's quantile of Student's t, or NaN below one degree of freedom."""
    return stdtrit(np.where(np.less(degrees, 1), np.nan, degrees), probability)


# The grouped jackknife


def jackknife_buckets(keys: np.ndarray) -> np.ndarray:
    """Return the jackknife bucket of each unit key."""
    return (splitmix64(keys, Salt.BUCKET) & np.uint64(JACKKNIFE_BUCKETS - 1)).view(np.int64)


def jackknife_replicates(by_bucket: np.ndarray, used: np.ndarray | np.bool) -> np.ndarray:
    """Turn sums by bucket into sums by replicate, along the first axis.

    Replicate 0 is the total over all buckets. Each of the others is the total without one of the `used` buckets,
    which are those that have rows.
    """
    total = by_bucket.sum(axis=0, keepdims=True)
    return np.concatenate([total, total - by_bucket[used]])


def welch_degrees(mass: np.ndarray) -> Any:
    """Return the Welch-Satterthwaite degrees of freedom of a difference in means.

    They are (sum_a 1 / k_a)^2 / sum_a (1 / (k_a^2 * (k_a - 1))), where k_a is Kish's effective number of buckets in
    arm a. So the thinner arm and the largest clusters decide.

    Args:
        mass: Sums of the row weights, by [bucket, arm, ...].
    """
    count = np.maximum(safe_divide(mass.sum(axis=0) ** 2, np.square(mass, dtype=float).sum(axis=0)), 2)
    return np.nan_to_num((1 / count).sum(axis=0) ** 2 / (1 / (count**2 * (count - 1))).sum(axis=0))


# Corrections for rare outcomes and heavy tails


@dataclasses.dataclass(frozen=True)
class SampleMean:
    """An arm's mean outcome, and how many independent rows of equal weight it is worth by the design."""

    estimate: Estimate
    effective_rows: float


@dataclasses.dataclass(frozen=True)
class OutcomeSkew:
    """What the skewness correction needs to know of an outcome, from all arms together.

    Attributes:
        scale: The outcome's `Moments.skew_scale`. Zero turns the correction off.
        deviation: Its standard deviation.
        tail_weight: The typical sampling weight of the rows with large outcomes. It is low if the rest were thinned.
        frequencies: For the treated and for the control, how many times as often as in all arms its outcome is not
            zero, and at least 1.
    """

    scale: float = 0.0
    deviation: float = 0.0
    tail_weight: float = 1.0
    frequencies: tuple[float, float] = (1.0, 1.0)


def wilson_interval(rate: SampleMean) -> Estimate:
    """Return a rate with Wilson's (1927) score interval.

    The interval is (p + z^2 / 2n ± sqrt(t^2 * p * (1 - p) / n + (z^2 / 2n)^2)) / (1 + z^2 / n). Under weights and
    clusters, n is the effective sample size p * (1 - p) / error^2 (Korn and Graubard 1998).
    """
    return rate.estimate.with_margins(*_wilson_margins(rate, rate.estimate.degrees))


def newcombe_interval(difference: Estimate, treated: SampleMean, control: SampleMean) -> Estimate:
    """Return a difference of two rates with Newcombe's (1998) score interval.

    Each side is sqrt(a^2 + b^2 - 2 * r * a * b), where a is how far the treated rate's Wilson interval reaches that
    way, and b how far the control's reaches the other way. The rates' correlation r follows from the three standard
    errors, and is positive in matched pairs.
    """
    treated_below, treated_above = _wilson_margins(treated, difference.degrees)
    control_below, control_above = _wilson_margins(control, difference.degrees)
    first, second = treated.estimate.error, control.estimate.error
    correlation = safe_divide(first**2 + second**2 - difference.error**2, 2 * first * second)
    correlation = np.nan_to_num(correlation).clip(-1, 1)

    def combine(one: float, other: float) -> float:
        return float(np.sqrt(max(one**2 + other**2 - 2 * correlation * one * other, 0)))

    return difference.with_margins(combine(treated_below, control_above), combine(treated_above, control_below))


def skew_corrected_interval(difference: Estimate, skew: OutcomeSkew, treated_rows: Any, control_rows: Any) -> Estimate:
    """Return a difference in means with its interval corrected for the outcome's skewness.

    Either arm may have missed the tail. So each side reaches at least as far as the difference would stray if both
    arms were drawn from the pooled outcomes, as in a permutation test. That distribution is taken to be a shifted
    log-normal one with the right variance and skewness. A side is never stretched beyond a score interval for its arm,
    so arms that truly differ in variance keep their own:

        side = max(min(pooled quantile, score margin), plain margin * a factor from MIN_SHORT_SIDE to 1)

    This correction is Liftline's own. `benchmarks/uplift_coverage.py` measures how often it covers the truth.

    Args:
        difference: The treated mean minus the control mean, with its plain interval.
        skew: The shape of the outcome.
        treated_rows: The effective number of rows in the treated arm.
        control_rows: The same for the control. For a single mean, pass infinity.
    """
    if not skew.scale:
        return difference
    quantile, margin = t_quantile(1 - ALPHA / 2, difference.degrees), difference.margin()
    # The weight of one row in each arm's mean.
    treated, control = (safe_divide(1, np.asarray(rows, float)) for rows in (treated_rows, control_rows))

    def short_tail(own: Any, other: Any, min_error: Any = 0.0) -> tuple[Any, Any]:
        """Return the pooled standard error, and the share of a normal margin by which one arm's mean may fall short."""
        other = np.minimum(own, other)
        error = skew.deviation * np.sqrt(own + other)
        skewness = safe_divide(abs(skew.scale) * (own - other), np.maximum(error, min_error))
        return error, _lognormal_short_tail(np.nan_to_num(skewness))

    def side(own: Any, other: Any, frequency: float) -> Any:
        """Return the margin on the side where the truth lies if the `own` arm has missed the tail."""
        error, share = short_tail(own, other)
        shift = _score_shift(quantile, abs(skew.scale) * own)
        pooled = np.minimum(_Z * error * share * frequency, np.hypot(margin, shift) + shift)
        return np.maximum(pooled, margin * np.maximum(short_tail(other, own, difference.error)[1], MIN_SHORT_SIDE))

    treated_frequency, control_frequency = skew.frequencies
    below, above = side(control, treated, control_frequency), side(treated, control, treated_frequency)
    return difference.with_margins(below, above) if skew.scale > 0 else difference.with_margins(above, below)


def mover_interval(
    combination: Estimate, terms: Sequence[Estimate], weights: np.ndarray, correlations: Any
) -> Estimate:
    """Return a weighted sum of estimates with an interval that is recovered from theirs (MOVER, Zou and Donner 2008).

    This is Newcombe's rule for any number of terms, so whatever corrections they have carry over.

    Args:
        combination: The weighted sum, with its degrees of freedom.
        terms: The estimates.
        weights: Their coefficients in the sum.
        correlations: The matrix of their correlations.
    """
    below, above = np.array([(term.value - term.low, term.high - term.value) for term in terms]).T
    sides = weights * np.where(weights > 0, [below, above], [above, below])
    return combination.with_margins(*(np.sqrt(max(side @ correlations @ side, 0)) for side in sides))


def fieller_interval(difference: Estimate, mean: Estimate, correlation: float) -> Estimate:
    """Return a difference over a mean with Fieller's (1954) interval, or NaN unless the mean is clearly above zero.

    It holds each ratio r for which the interval of difference - r * mean holds zero. Each side uses the difference's
    own margin there, so the ratio's interval excludes zero just when the difference's does.
    """
    value, level, spread = difference.value, mean.value, mean.margin()
    if not level > spread or math.isnan(difference.low):
        return Estimate(math.nan)

    def end(margin: float, side: int) -> float:
        square, cross = level**2 - spread**2, value * level - correlation * margin * spread
        return float(cross + side * math.sqrt(max(cross**2 - square * (value**2 - margin**2), 0))) / square

    ratio, low, high = value / level, end(value - difference.low, -1), end(difference.high - value, 1)
    return Estimate(ratio, degrees=difference.degrees).with_margins(ratio - low, high - ratio)


def holm_adjusted(p_values: Sequence[float], comparisons: int = 0) -> np.ndarray:
    """Return p-values that allow for their number, or for more `comparisons`, by Holm's (1979) method. NaN stays."""
    plain = np.asarray(p_values, float)
    order = np.argsort(plain)[: np.count_nonzero(~np.isnan(plain))]
    remaining = max(len(order), comparisons) - np.arange(len(order))
    adjusted = np.full(len(plain), np.nan)
    adjusted[order] = np.minimum(np.maximum.accumulate(plain[order] * remaining), 1)
    return adjusted


def _score_shift(quantile: Any, step: Any) -> Any:
    """Return how far the middle of a score interval lies from the estimate. All the corrections rest on this.

    A score interval takes the variance at the true value rather than at the estimate. If one rare outcome moves the
    estimate by `step`, then at a distance d the variance is error^2 + step * d. Solving d^2 = quantile^2 * variance
    gives d = shift ± hypot(quantile * error, shift).
    """
    return quantile**2 * step / 2


def _wilson_margins(rate: SampleMean, degrees: float) -> tuple[float, float]:
    """Return how far Wilson's interval reaches below and above a rate."""
    share, error, rows = float(np.clip(rate.estimate.value, 0, 1)), rate.estimate.error, rate.effective_rows
    variance = share * (1 - share)
    size = variance / error**2 if error > 1e-9 and variance > 1e-12 else rows
    # A few events that happen to fall on light rows imply too large a size, so it is shrunk toward the design's.
    events = rows * min(share, 1 - share)
    size = min(size, (events + PRIOR_EVENTS) / (events / size + PRIOR_EVENTS / rows))
    pull = _score_shift(_Z, 1 / size)
    shift = pull * (1 - 2 * share)
    margin = np.hypot(t_quantile(1 - ALPHA / 2, degrees) * np.sqrt(variance / size), pull)
    return (margin - shift) / (1 + 2 * pull), (margin + shift) / (1 + 2 * pull)


def _lognormal_short_tail(skewness: Any) -> Any:
    """Return the 2.5% quantile of a standardised log-normal distribution with this skewness, over a normal one's."""
    variation = 2 * np.sinh(np.arcsinh(np.maximum(skewness, 1e-6) / 2) / 3)  # its coefficient of variation
    sigma = np.sqrt(np.log1p(variation**2))
    return -np.expm1(-sigma * _Z - sigma**2 / 2) / variation / _Z
