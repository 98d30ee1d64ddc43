"""Metrics of an uplift curve. Each gives rows of a name, a slice and an estimate."""

from collections.abc import Callable, Iterator

import numpy as np

from liftline import disclosure
from liftline.stats.curve import Curve
from liftline.stats.intervals import Estimate, ratio

TOP_PERCENTS = (10, 20, 30, 100)
DECILES = 10

Figures = Iterator[tuple[str, str, Estimate]]
Measure = Callable[[Curve], Figures]


def gain(curve: Curve) -> Figures:
    # An outcome moves the gain by up to half of what it moves the effect, in a direction set by its rank.
    yield "gain", "all", curve.estimate(curve.gain()).lumpy(curve.imbalance() / 2, shifted=False)


def areas(curve: Curve) -> Figures:
    qini_end = curve.qini[:, -1]
    yield "auuc_normalised", "all", _normalised(curve, curve.mean_height(curve.incremental), curve.incremental[:, -1])
    yield "qini_normalised", "all", _normalised(curve, curve.mean_height(curve.qini) - qini_end / 2, qini_end)


def tops(curve: Curve) -> Figures:
    for percent in TOP_PERCENTS:
        yield f"uplift_at_{percent}", "all", curve.effect(curve.uplift_at(percent / 100), 0, percent / 100)


def deciles(curve: Curve) -> Figures:
    for decile in range(DECILES):
        span, name = (decile / DECILES, (decile + 1) / DECILES), f"decile_{decile + 1}"
        yield "predicted_uplift", name, Estimate(disclosure.mean_shown(curve.predicted(*span)))
        yield "observed_uplift", name, curve.effect(curve.observed(*span), *span)


def _normalised(curve: Curve, area: np.ndarray, end: np.ndarray) -> Estimate:
    """An area over the size of the curve's end point. If that may be zero, no interval bounds the ratio."""
    rounding = 1e-9 * np.abs(area)
    estimate = curve.estimate(ratio(area, np.where(np.abs(end) <= rounding, 0, np.abs(end))))
    end_point = curve.estimate(end)
    return estimate if abs(end_point.value) > end_point.margin() else Estimate(estimate.value)
