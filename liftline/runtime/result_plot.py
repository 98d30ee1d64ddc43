"""The main figure of a finished folder, for `Result.plot`. It is chosen by what the folder holds."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import pyplot, rc_context
from matplotlib.axes import Axes

from liftline.artifacts.record import RunRecord
from liftline.errors import UsageError
from liftline.report import plots

HISTOGRAM_BINS = 40
MAX_PLOTTED_ITEMS = 15


def draw(record: RunRecord, read_table: Callable[[str], pd.DataFrame], axes: Axes | None) -> Axes:
    """Draw the first of a run's outputs that has a figure, on `axes` or on new ones, and return the axes."""
    figures = {
        "profit.csv": _draw_profit,
        "curve.csv": _draw_uplift,
        "metrics.csv": _draw_metrics,
        "scores": _draw_scores,
        "lists": _draw_lists,
        "propensities": _draw_propensities,
    }
    output = next((name for name in figures if name in record.outputs), None)
    if output is None or record.command in ("uplift rules", "uplift plan"):  # their metrics are of other kinds
        raise UsageError(f"`liftline {record.command}` wrote nothing to plot.")
    with rc_context({"text.parse_math": False}):
        axes = axes or pyplot.subplots(figsize=plots.SIZE, layout="constrained")[1]
        figures[output](axes, read_table(output), record)
    return axes


def _draw_profit(axes: Axes, points: pd.DataFrame, record: RunRecord) -> None:
    plots.draw_profit_curves(axes, _curves(points))
    axes.set(xlabel="Budget" if record.settings.get("count") is None else "Units treated", ylabel="Profit")


def _draw_uplift(axes: Axes, points: pd.DataFrame, record: RunRecord) -> None:
    plots.draw_uplift_curves(axes, _curves(points))
    label = "Outcomes avoided" if record.settings.get("minimize") else "Extra outcomes"
    axes.set(xlabel="Share treated, highest scores first", ylabel=label)


def _draw_metrics(axes: Axes, metrics: pd.DataFrame, record: RunRecord) -> None:
    if record.settings.get("log"):
        metric, label, title = "value_dr", "model", "Reward per impression"
    elif record.product == "recs":
        # The test that the verdict leads with comes first, and the names of its metrics may have a prefix.
        metric, label, title = next(name for name in metrics["metric"] if name.endswith("ndcg")), "model", "NDCG"
    else:
        metric, label, title = "mean_outcome", "arm", "Mean outcome"
        title += " (lower is better)" if record.settings.get("minimize") else ""
    rows = metrics[(metrics["metric"] == metric) & (metrics["slice"] == "all")]
    margins = np.maximum([rows["value"] - rows["low"], rows["high"] - rows["value"]], 0)
    plots.draw_bars(axes, list(rows[label]), list(rows["value"]), margins)
    axes.set(xlabel=title)


def _draw_scores(axes: Axes, scores: pd.DataFrame, _record: RunRecord) -> None:
    axes.hist(scores["uplift"], HISTOGRAM_BINS, color=plots.colour(0))
    axes.set(xlabel="Predicted uplift", ylabel="Rows")


def _draw_lists(axes: Axes, lists: pd.DataFrame, _record: RunRecord) -> None:
    counts = lists["item"].value_counts()[:MAX_PLOTTED_ITEMS][::-1]
    axes.barh(list(map(str, counts.index)), counts, color=plots.colour(0))
    axes.set(xlabel="Lists that hold the item")


def _draw_propensities(axes: Axes, items: pd.DataFrame, _record: RunRecord) -> None:
    axes.hist(items["propensity"], HISTOGRAM_BINS, color=plots.colour(0))
    axes.set(xlabel="Propensity", ylabel="Items")


def _curves(points: pd.DataFrame) -> dict[str, dict[str, Any]]:
    """Return the curves of a CSV file as the report's plots take them: by title, each with its arrays and its arm."""
    curves = {}
    for (arm, model), rows in points.groupby(["arm", "model"], sort=False):
        arrays = {name: column.to_numpy() for name, column in rows.items()}
        curves[": ".join(filter(None, (arm, model)))] = arrays | {"arm": arm}
    return curves
