"""The rows of metrics.csv and curve.csv for one or more scores."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from liftline import disclosure
from liftline.stats import curve_metrics
from liftline.stats.curve import CONTROL, TREATED, Curve, CurveSums
from liftline.stats.intervals import Estimate, Metric
from liftline.stats.moments import Moments
from liftline.stats.skewness import Tail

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


def evaluate(
    sums: Mapping[tuple[str, str], CurveSums],
    outcome: Moments | None = None,
    binary: bool = False,
    tail_weight: float = 1.0,
) -> Evaluation:
    """Evaluate each (arm, model), and compare the models of one arm on the same rows.

    The `outcome`'s weighted moments and the `tail_weight` correct the intervals for skewness: see `Tail`.
    """
    tail = Tail(outcome.lump, outcome.deviation, tail_weight) if outcome else None
    metrics, curves, gains, degrees = [], [], {}, {}
    for (arm, model), curve_sums in sums.items():
        curve = Curve(curve_sums, tail, binary)
        gains[arm, model], degrees[arm] = curve.gain(), curve.estimate(curve.gain()).degrees
        for measure in MEASURES:
            metrics += [Metric(name, estimate, arm, model, part) for name, part, estimate in measure(curve)]
        curves.append({"arm": arm, "model": model, **_points(curve, None if binary else outcome)})
    for (arm, first), (other_arm, second) in itertools.combinations(gains, 2):
        if arm == other_arm:
            difference = Estimate.of(gains[arm, first] - gains[arm, second], degrees[arm])
            metrics.append(Metric("gain_difference", difference, arm, f"{first} - {second}"))
    return Evaluation(metrics, curves)


def _points(curve: Curve, amounts: Moments | None) -> dict[str, np.ndarray]:
    """The columns of curve.csv. A sum that is all but one extreme of the `amounts` is left blank."""
    incremental, total, qini = curve.band(), curve.total[0], curve.qini[0]
    if amounts and curve.rows[0, :, -1].sum() >= 2 * disclosure.FEWEST_UNITS:
        total, qini = (
            np.where(disclosure.dominated(each, amounts.low, amounts.high), np.nan, each) for each in (total, qini)
        )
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
    shown = _far_apart(curve.rows[0])
    return {name: column[shown] for name, column in columns.items()}


def _far_apart(rows: np.ndarray) -> list[int]:
    """The points to show, from the running numbers of rows by [arm, point]. Two close ones would give outcomes away.

    A curve of only a few rows keeps them all, since the arms' means tell as much.
    """
    total, fewest = rows.sum(axis=0), disclosure.FEWEST_UNITS
    if total[-1] < 2 * fewest:
        return list(range(len(total)))
    started = (rows >= np.minimum(fewest, rows[:, -1:] / 4)).all(axis=0)
    shown = [0]
    for point in np.flatnonzero(started & (total <= total[-1] - fewest)).tolist():
        if total[point] - total[shown[-1]] >= fewest:
            shown.append(point)
    return [*shown, len(total) - 1]
