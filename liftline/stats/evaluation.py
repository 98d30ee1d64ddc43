"""The rows of metrics.csv and curve.csv for one or more scores."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from liftline.stats.curve import CONTROL, TREATED, Curve, CurveSums
from liftline.stats.intervals import Estimate, Metric, ratio

TOP_PERCENTS = (10, 20, 30, 100)
DECILES = 10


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
        metrics += [Metric(name, estimate, arm, model, part) for name, part, estimate in _figures(curve, lump)]
        curves.append({"arm": arm, "model": model, **_points(curve)})
    for (arm, first), (other_arm, second) in itertools.combinations(gains, 2):
        if arm == other_arm:
            difference = Estimate.of(gains[arm, first] - gains[arm, second])
            metrics.append(Metric("gain_difference", difference, arm, f"{first} - {second}"))
    return Evaluation(metrics, curves)


def _figures(curve: Curve, lump: float) -> Iterator[tuple[str, str, Estimate]]:
    # An outcome moves the gain by up to half of what it moves the effect, in a direction set by its rank.
    yield "gain", "all", Estimate.of(curve.gain()).lumpy(lump * curve.imbalance(0, 1) / 2, shifted=False)
    yield (
        "auuc_normalised",
        "all",
        _normalised(curve.mean_height(curve.incremental), curve.incremental[:, -1]),
    )
    qini_end = curve.qini[:, -1]
    yield "qini_normalised", "all", _normalised(curve.mean_height(curve.qini) - qini_end / 2, qini_end)
    for percent in TOP_PERCENTS:
        top = Estimate.of(curve.uplift_at(percent / 100))
        yield f"uplift_at_{percent}", "all", top.lumpy(lump * curve.imbalance(0, percent / 100))
    for decile in range(DECILES):
        span, name = (decile / DECILES, (decile + 1) / DECILES), f"decile_{decile + 1}"
        yield "predicted_uplift", name, Estimate(curve.predicted(*span))
        yield "observed_uplift", name, Estimate.of(curve.observed(*span)).lumpy(lump * curve.imbalance(*span))


def _normalised(area: np.ndarray, end: np.ndarray) -> Estimate:
    """An area over the size of the curve's end point. If that may be zero, no interval bounds the ratio."""
    rounding = 1e-9 * np.abs(area)
    estimate = Estimate.of(ratio(area, np.where(np.abs(end) <= rounding, 0, np.abs(end))))
    end_point = Estimate.of(end)
    return estimate if abs(end_point.value) > end_point.margin() else Estimate(estimate.value)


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
