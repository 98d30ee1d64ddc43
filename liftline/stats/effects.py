"""Outcome rates and average effects, from sums by resampling bucket."""

import dataclasses
from collections.abc import Mapping
from statistics import NormalDist

import numpy as np

from liftline.stats.intervals import BUCKETS, Estimate, Metric, ratio, replicates

POWER = 0.8


@dataclasses.dataclass(frozen=True)
class OutcomeSums:
    """One arm's rows and total outcome in each bucket."""

    rows: np.ndarray
    total: np.ndarray

    @classmethod
    def of(cls, bucket: np.ndarray, outcome: np.ndarray) -> "OutcomeSums":
        return cls(np.bincount(bucket, minlength=BUCKETS), np.bincount(bucket, outcome, BUCKETS))

    def __add__(self, other: "OutcomeSums") -> "OutcomeSums":
        return OutcomeSums(self.rows + other.rows, self.total + other.total)

    def means(self, used: np.ndarray) -> np.ndarray:
        return ratio(replicates(self.total, used), replicates(self.rows, used))


def effect(treated: OutcomeSums, control: OutcomeSums) -> Estimate:
    """The difference in mean outcome."""
    used = treated.rows + control.rows > 0
    return Estimate.of(treated.means(used) - control.means(used))


def detectable(estimate: Estimate) -> float:
    """The smallest true effect for which the interval would exclude zero in `POWER` of such trials."""
    return estimate.margin() + NormalDist().inv_cdf(POWER) * estimate.error


def trial_metrics(arms: Mapping[str, OutcomeSums]) -> list[Metric]:
    """Each arm's size and rate, and each treated arm's effect. The first arm is the control."""
    control = next(iter(arms.values()))
    all_rows = sum(int(sums.rows.sum()) for sums in arms.values())
    metrics = []
    for arm, sums in arms.items():
        rows = int(sums.rows.sum())
        figures = {
            "rows": Estimate(rows),
            "share": Estimate(rows / all_rows),
            "mean_outcome": Estimate.of(sums.means(sums.rows > 0)),
        }
        if sums is not control:
            figures["effect"] = effect(sums, control)
            figures["smallest_detectable"] = Estimate(detectable(figures["effect"]))
        metrics += [Metric(name, estimate, arm) for name, estimate in figures.items()]
    return metrics
