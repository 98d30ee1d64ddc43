"""The rows of metrics.csv and curve.csv for one or more scores."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from liftline.stats import curve_metrics
from liftline.stats.curve import CONTROL, TREATED, Curve, CurveSums
from liftline.stats.intervals import Estimate, Metric

MEASURES: tuple[curve_metrics.Measure, ...] = (
    curve_metrics.gain,
    curve_metrics.areas,
    curve_metrics.tops,
    curve_metrics.deciles,
)


@dataclasses.dataclass(frozen=True)
class Evaluation:
    metrics: list[Metric]
    curves: list[dict[str, Any]]  # for each arm and model, the columns of curve.csv


def evaluate(sums: Mapping[tuple[str, str], CurveSums], lump: float = 0.0) -> Evaluation:
    """Evaluate each (arm, model), and compare the models of one arm on the same rows. See `Moments.lump`."""
    metrics, curves, gains = [], [], {}
    for (arm, model), curve_sums in sums.items():
        curve = Curve(curve_sums)
        gains[arm, model] = curve.gain()
        for measure in MEASURES:
            metrics += [Metric(name, estimate, arm, model, part) for name, part, estimate in measure(curve, lump)]
        curves.append({"arm": arm, "model": model, **_points(curve)})
    for (arm, first), (other_arm, second) in itertools.combinations(gains, 2):
        if arm == other_arm:
            difference = Estimate.of(gains[arm, first] - gains[arm, second])
            metrics.append(Metric("gain_difference", difference, arm, f"{first} - {second}"))
    return Evaluation(metrics, curves)


def _points(curve: Curve) -> dict[str, np.ndarray]:
    incremental = Estimate.of(curve.incremental)
    return {
        "fraction": curve.fraction[0],
        "n": curve.n[0],
        "incremental": incremental.value,
        "low": incremental.low,
        "high": incremental.high,
        "treated_n": curve.rows[0, TREATED],
        "control_n": curve.rows[0, CONTROL],
        "treated_sum": curve.total[0, TREATED],
        "control_sum": curve.total[0, CONTROL],
        "treated_weight": curve.weight[0, TREATED],
        "control_weight": curve.weight[0, CONTROL],
        "qini": curve.qini[0],
    }
