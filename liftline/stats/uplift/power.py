"""The power of a planned trial, and the size that gives it a chosen power.

A trial of n units estimates a contrast d with variance v / n, and tests it with the variance v0 / n that it would have
if d were 0. With t the critical value of a two-sided test, and F the distribution of Student's t,

    power = F((|d| * sqrt(n) - t * sqrt(v0)) / sqrt(v))

For two rates this is the formula of Fleiss, Levin and Paik (2003, chapter 4) without a correction for continuity.
Randomising clusters of m units multiplies both variances by the design effect 1 + (m - 1) * ICC (Donner and Klar 2000),
and the degrees of freedom are Welch's, for the clusters of the two arms that are compared.
"""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
from scipy import optimize
from scipy.special import stdtr

from liftline.stats.common.intervals import t_quantile

MIN_CLUSTERS = 2  # in each arm, without which it has no variance
MAX_UNITS = 1e15


@dataclasses.dataclass(frozen=True)
class Contrast:
    """A figure that a trial is to show to be above zero.

    Attributes:
        value: Its true value.
        variance: That of its estimate, times the trial's size.
        null_variance: The same as the test takes it.
        cluster_size: The units that are randomised together.
        shares: Of the trial's units, those that it compares in control and in the treated arm.
    """

    value: float
    variance: float
    null_variance: float
    cluster_size: float = 1.0
    shares: tuple[float, float] = (0.5, 0.5)

    @property
    def least_units(self) -> int:
        """The smallest trial that gives an interval."""
        return math.ceil(MIN_CLUSTERS * self.cluster_size / min(self.shares) - 1e-9)

    def power(self, units: float, alpha: float) -> float:
        """Return the probability that a trial of this size gives an interval above zero."""
        if units < self.least_units:
            return 0.0
        clusters = np.array(self.shares) * units / self.cluster_size
        degrees = float((1 / clusters).sum() ** 2 / (1 / (clusters**2 * (clusters - 1))).sum())
        margin = t_quantile(1 - alpha / 2, degrees) * math.sqrt(self.null_variance)
        return float(stdtr(degrees, (self.value * math.sqrt(units) - margin) / (math.sqrt(self.variance) or 1e-300)))


@dataclasses.dataclass(frozen=True)
class Design:
    """How one arm of a planned trial is compared with the control.

    Attributes:
        mean: The outcome under control.
        deviation: Its standard deviation, or None for a rate.
        control_share: Of all units of the trial.
        treated_share: The arm's share of them.
        design_effect: The variance over that of randomising units one by one.
        cluster_size: The units that are randomised together.
    """

    mean: float
    deviation: float | None
    control_share: float
    treated_share: float
    design_effect: float = 1.0
    cluster_size: float = 1.0

    def is_possible(self, effect: float) -> bool:
        """Return whether an effect leaves a rate between 0 and 1."""
        return self.deviation is not None or 0 <= self.mean + effect <= 1

    def contrast(self, effect: float, share: float = 1.0) -> Contrast:
        """Return the size of an `effect` as it is estimated from a `share` of the units."""
        control, treated = self.control_share, self.treated_share
        if self.deviation is None:
            rate, pooled = self.mean + effect, self.mean + effect * treated / (control + treated)
            variance = self.mean * (1 - self.mean) / control + rate * (1 - rate) / treated
            null_variance = pooled * (1 - pooled) * (1 / control + 1 / treated)
        else:
            variance = null_variance = self.deviation**2 * (1 / control + 1 / treated)
        scale, shares = self.design_effect / share, (share * control, share * treated)
        return Contrast(abs(effect), scale * variance, scale * null_variance, self.cluster_size, shares)

    def detectable_effect(self, units: float, power: float, alpha: float, direction: int = 1) -> float:
        """Return the smallest effect in a direction that a trial of this size detects with this power, or NaN."""
        largest = 1e3 * self.deviation if self.deviation else 1 - self.mean if direction > 0 else self.mean

        def shortfall(size: float) -> float:
            return self.contrast(direction * size).power(units, alpha) - power

        if shortfall(largest) < 0:
            return math.nan
        return direction * float(optimize.brentq(shortfall, 0, largest, xtol=1e-15 * largest))


def joint_power(contrasts: Sequence[Contrast], units: float, alpha: float) -> float:
    """Return the probability that all intervals lie above zero, if the estimates are independent."""
    return math.prod(contrast.power(units, alpha) for contrast in contrasts)


def required_units(contrasts: Sequence[Contrast], power: float, alpha: float) -> float:
    """Return the smallest trial with this `joint_power`, or NaN if there is none, as when a contrast is not above 0."""
    if not all(contrast.value > 0 for contrast in contrasts) or not joint_power(contrasts, MAX_UNITS, alpha) >= power:
        return math.nan
    least = max(contrast.least_units for contrast in contrasts)
    if joint_power(contrasts, least, alpha) >= power:
        return float(least)
    log_units = optimize.brentq(lambda x: joint_power(contrasts, np.exp(x), alpha) - power, *np.log([least, MAX_UNITS]))
    return float(math.ceil(np.exp(log_units)))
