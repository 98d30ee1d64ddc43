"""Outcome rates and average effects under a design, from sums by resampling bucket."""

import dataclasses
from collections.abc import Mapping
from statistics import NormalDist

import numpy as np

from liftline.stats.intervals import BUCKETS, Estimate, Metric, ratio, replicates

POWER = 0.8


@dataclasses.dataclass(frozen=True)
class OutcomeSums:
    """One arm's sums, indexed by [bucket] or by [stratum, bucket]."""

    rows: np.ndarray
    mass: np.ndarray  # of the row weights
    weight: np.ndarray  # of the row weights over the propensities
    total: np.ndarray  # of the outcomes, weighted likewise

    @classmethod
    def of(
        cls,
        cell: np.ndarray,
        outcome: np.ndarray,
        mass: np.ndarray | None = None,
        propensity: np.ndarray | None = None,
        cells: int = BUCKETS,
    ) -> "OutcomeSums":
        """None stands for all ones, and saves the work."""
        weight = inverse_weights(mass, propensity)
        rows = np.bincount(cell, minlength=cells)
        masses, weights = (rows if each is None else np.bincount(cell, each, cells) for each in (mass, weight))
        return cls(rows, masses, weights, np.bincount(cell, outcome if weight is None else outcome * weight, cells))

    def __add__(self, other: "OutcomeSums") -> "OutcomeSums":
        return OutcomeSums(*(mine + theirs for mine, theirs in zip(self.arrays, other.arrays, strict=True)))

    @property
    def arrays(self) -> tuple[np.ndarray, ...]:
        return self.rows, self.mass, self.weight, self.total

    def means(self, used: np.ndarray) -> np.ndarray:
        return ratio(replicates(self.total, used), replicates(self.weight, used))


def inverse_weights(mass: np.ndarray | None, propensity: np.ndarray | None) -> np.ndarray | None:
    return mass if propensity is None else (1 if mass is None else mass) / propensity


@dataclasses.dataclass(frozen=True)
class Strata:
    """The arms' shares of each stratum, which stand in for propensities.

    They are estimated from the rows, so leaving a bucket out changes them. Intervals that ignored this would
    count the differences between strata as noise, and be too wide.
    """

    shares: np.ndarray  # [arm, stratum]
    shifts: np.ndarray  # [arm, stratum, bucket]: the relative rise in a row's weight without that bucket

    @classmethod
    def of(cls, arms: list[OutcomeSums]) -> "Strata":
        weight, mass = np.stack([arm.weight for arm in arms]), np.sum([arm.mass for arm in arms], axis=0)
        of_arm, of_all = weight.sum(axis=2, keepdims=True), mass.sum(axis=1, keepdims=True)
        shifts = weight / of_arm - mass / of_all
        return cls((of_arm / of_all)[..., 0], shifts if len(mass) > 1 else np.zeros_like(shifts))

    def pair(self, arm: int) -> "Strata":
        """Of the control and one treated arm."""
        return Strata(self.shares[[0, arm]], self.shifts[[0, arm]])

    def pooled(self, arm: int, sums: OutcomeSums) -> OutcomeSums:
        weight, total = (each / self.shares[arm, :, np.newaxis] for each in (sums.weight, sums.total))
        reweighted = (self.allowed_for(arm, each.sum(axis=0), each.sum(axis=1)) for each in (weight, total))
        return OutcomeSums(sums.rows.sum(axis=0), sums.mass.sum(axis=0), *reweighted)

    def allowed_for(self, arm: int, by_bucket: np.ndarray, by_stratum: np.ndarray) -> np.ndarray:
        """Sums by bucket with the same total, such that leaving one out also re-estimates the shares."""
        return np.asarray(by_bucket - self.shifts[arm].T @ by_stratum)


def adjusted_means(residuals: Mapping[str, OutcomeSums], predicted: Mapping[str, OutcomeSums]) -> dict[str, np.ndarray]:
    """Each arm's mean prediction over all rows, plus the weighted mean error on its own, for each replicate.

    This is doubly robust: right if either the predictions or the propensities are.
    """
    used = next(iter(predicted.values())).rows > 0
    return {arm: predicted[arm].means(used) + residuals[arm].means(used) for arm in residuals}


def detectable(estimate: Estimate) -> float:
    """The smallest true effect for which the interval would exclude zero in `POWER` of such trials."""
    return estimate.margin() - estimate.shift + NormalDist().inv_cdf(POWER) * estimate.error


def size_metrics(arms: Mapping[str, OutcomeSums]) -> list[Metric]:
    rows = {arm: int(sums.rows.sum()) for arm, sums in arms.items()}
    return [
        Metric(name, Estimate(value), arm)
        for arm, count in rows.items()
        for name, value in (("rows", count), ("share", count / sum(rows.values())))
    ]


def effect_metrics(means: Mapping[str, np.ndarray], arms: Mapping[str, OutcomeSums], lump: float) -> list[Metric]:
    """From each arm's mean outcome in each replicate. The first arm is the control. See `Moments.lump`."""
    control, *treated = means
    lumps = {arm: lump / sums.rows.sum() for arm, sums in arms.items()}
    metrics = [Metric("mean_outcome", Estimate.of(figures).lumpy(lumps[arm]), arm) for arm, figures in means.items()]
    for arm in treated:
        found = Estimate.of(means[arm] - means[control]).lumpy(lumps[arm] - lumps[control])
        metrics += [Metric("effect", found, arm), Metric("smallest_detectable", Estimate(detectable(found)), arm)]
    return metrics
