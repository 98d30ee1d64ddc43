"""The uplift report: the answer, then plots, then the checks."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from markupsafe import Markup
from matplotlib.ticker import MaxNLocator

from liftline.report import page, plots
from liftline.report.figures import Figures
from liftline.schemas.checks import Checks
from liftline.schemas.record import Record
from liftline.stats.curve_metrics import DECILES

PLOTTED_DRIVERS = 10

Curves = Sequence[Mapping[str, Any]]


def render(
    answer: Sequence[str],
    checks: Checks,
    figures: Figures,
    own_model: bool,
    curves: Curves,
    losses: Sequence[Mapping[str, float]],
    traits: Mapping[tuple[str, str], list[str]],
    record: Record,
) -> str:
    trial, drawn = checks.trial, {}
    for arm in trial.arms if curves else ():
        of_arm = [curve for curve in curves if curve["arm"] == arm]
        drawn[arm] = (
            _uplift_curve(of_arm, trial.outcome),
            _deciles(of_arm, figures, predicted=own_model),
        )
    return page.render(
        "uplift.html",
        title=f"The effect of {trial.treatment} on {trial.outcome}",
        answer=answer,
        trial=trial,
        figures=figures,
        checks=checks,
        own_model=own_model,
        plots=drawn,
        traits=traits,
        drivers={arm: _drivers(figures, arm) for arm in trial.arms if traits},
        learning=_learning(losses) if losses else None,
        record=record,
    )


def _uplift_curve(curves: Curves, outcome: str) -> Markup:
    with page.axes("Share treated, highest scores first", f"Extra {outcome}") as plot:
        plots.uplift(plot, {curve["model"]: curve for curve in curves})
        return page.svg(plot)


def _deciles(curves: Curves, figures: Figures, predicted: bool) -> Markup:
    """Another tool's scores need not be effects, so they are drawn only if they are of the effects' size."""
    deciles, width = np.arange(1, DECILES + 1), 0.8 / len(curves)
    with page.axes("Tenths of the rows, highest scores first", f"Effect, {figures.unit}") as plot:
        legend: dict[str, Any] = {}
        for index, curve in enumerate(curves):
            x = deciles + (index - (len(curves) - 1) / 2) * width
            observed, scores = (
                [figures.get(metric, curve["arm"], curve["model"], f"decile_{decile}") for decile in deciles]
                for metric in ("observed_uplift", "predicted_uplift")
            )
            height, low, high, score = (
                figures.scale
                * np.array(
                    [(seen.value, seen.low, seen.high, said.value) for seen, said in zip(observed, scores, strict=True)]
                ).T
            )
            name = "observed" if len(curves) == 1 else curve["model"]
            legend[name] = plot.bar(x, height, width, color=page.colour(index), alpha=0.55)
            plot.vlines(x, low, high, color=page.GREY, linewidth=1)
            if predicted or np.abs(score).max() <= 2 * np.nan_to_num(np.abs([height, low, high])).max():
                legend["predicted"] = plot.plot(x, score, "D", color="#1f2328", markersize=4)[0]
        plot.axhline(0, color=page.GREY, linewidth=0.8)
        plot.set_xticks(deciles)
        plot.legend(legend.values(), legend.keys())
        return page.svg(plot)


def _drivers(figures: Figures, arm: str) -> Markup:
    of_arm = [each for each in figures.all("importance") if each.arm == arm]
    top = sorted(of_arm, key=lambda each: each.estimate.value)[-PLOTTED_DRIVERS:]
    with page.axes(f"Spread in predicted uplift, {figures.unit}", "", left=0.33) as plot:
        heights = [each.estimate.value * figures.scale for each in top]
        plot.barh(
            range(len(top)), heights, tick_label=[each.slice[:24] for each in top], color=page.colour(0), alpha=0.55
        )
        return page.svg(plot)


def _learning(losses: Sequence[Mapping[str, float]]) -> Markup:
    with page.axes("Epoch", "Loss") as plot:
        for index, name in enumerate(losses[0]):
            series = [epoch[name] for epoch in losses]
            plot.plot(
                range(1, len(losses) + 1),
                series,
                ".-",
                color=page.colour(index),
                label=name.replace("_", " "),
            )
        plot.xaxis.set_major_locator(MaxNLocator(integer=True))
        plot.legend()
        return page.svg(plot)
