"""The recommendation report: the answer, the models side by side, the long tail and the most recommended items."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from markupsafe import Markup
from matplotlib.ticker import PercentFormatter

from liftline.report import page, plots
from liftline.report.recs_verdict import Judged
from liftline.schemas.click_files import Search
from liftline.schemas.click_log import LogStatistics
from liftline.schemas.record import Record
from liftline.stats.ranking import HEAD_SHARE

PLOTTED_POINTS = 300


@dataclasses.dataclass(frozen=True)
class Favourite:
    """An item that many users are recommended."""

    item: str
    share: float  # of the lists
    clickers: int
    in_tail: bool


def render(
    answer: Sequence[str],
    log: LogStatistics,
    clickers: np.ndarray,
    search: Search | None,
    judged: Judged | None,
    favourites: Sequence[Favourite],
    record: Record,
) -> str:
    subject = "What users like, with popularity taken out" if search and search.debiased else "What users like"
    return page.render(
        "recs.html",
        title=subject if judged else "The click log",
        answer=answer,
        log=log,
        search=search,
        judged=judged,
        favourites=favourites,
        record=record,
        long_tail=_long_tail(clickers),
        concentration=_concentration(clickers),
        bars=judged
        and (
            _bars(judged, "ndcg_weighted", "all", judged.measure),
            _bars(judged, "recall", "tail", f"Recall@{judged.k} of long-tail items"),
        ),
    )


def _bars(judged: Judged, metric: str, part: str, label: str) -> Markup:
    models = list(dict.fromkeys([judged.served, *judged.models]))  # the first bar stands out
    estimates = [judged.figures.get(metric, model=model, slice=part) for model in models]
    with page.axes(label, "", left=0.22) as plot:
        plots.bars(plot, models, [each.value for each in estimates], [each.margin() for each in estimates])
        return page.svg(plot)


def _long_tail(clickers: np.ndarray) -> Markup:
    ranks = np.unique(np.linspace(0, len(clickers) - 1, PLOTTED_POINTS).astype(int))
    with page.axes("Items, most clicked first", "Distinct clickers") as plot:
        plot.plot(ranks + 1, clickers[ranks], color=page.colour(0))
        plot.axvspan(0, HEAD_SHARE * len(clickers), color=page.GREY, alpha=0.12, linewidth=0)
        plot.set_yscale("log")
        plot.yaxis.set_major_formatter("{x:,.0f}")
        plot.minorticks_off()
        return page.svg(plot)


def _concentration(clickers: np.ndarray) -> Markup:
    shares = np.cumulative_sum(clickers, include_initial=True) / clickers.sum()
    x = np.linspace(0, 1, PLOTTED_POINTS)
    with page.axes("Share of items, most clicked first", "Share of clicks") as plot:
        plot.plot(x, np.interp(x, np.linspace(0, 1, len(shares)), shares), color=page.colour(0))
        plot.plot([0, 1], [0, 1], color=page.GREY, linestyle="--")
        for axis in (plot.xaxis, plot.yaxis):
            axis.set_major_formatter(PercentFormatter(1))
        return page.svg(plot)
