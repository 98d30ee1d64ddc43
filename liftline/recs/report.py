"""The report on a click log: the verdict, the models side by side, what debiasing trades, and the log itself."""

import dataclasses
import shlex
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from markupsafe import Markup
from matplotlib.ticker import MaxNLocator, PercentFormatter

from liftline import storage
from liftline.artifacts.attribute_files import read_item_attributes
from liftline.artifacts.click_files import PUBLISHED, CorrectionRecord, SearchRecord
from liftline.artifacts.click_log import LOG_FILE, PROPENSITIES, LogStatistics
from liftline.artifacts.csv_tables import CommandReport
from liftline.artifacts.record import RunRecord
from liftline.artifacts.serialization import from_json
from liftline.config.options import fields
from liftline.ingest.casts import is_text, to_text
from liftline.recs.recommender import ModelFolder
from liftline.recs.settings import RecsTrainSettings
from liftline.recs.verdict import COLD_TESTS, VALIDATION_DATA, RankingEvaluation, verdict
from liftline.report import page, plots
from liftline.stats.common import disclosure
from liftline.stats.ranking import csr
from liftline.stats.ranking.metrics import HEAD_SHARE, tail_items
from liftline.stats.ranking.position_bias import PositionBias

PLOTTED_POINTS = 300
SAMPLED_USERS = 200  # whose lists tell the most recommended items
MAX_TOP_ITEMS = 10
TITLE_WORDS = ("title", "name", "desc")  # in a column's name, the likeliest first
MIN_DISTINCT_TITLES = 0.5  # as a share of the items, which tells the names of items from those of brands
WORDS = r"\pL \pL"  # which codes, dates and addresses of pages lack
TRAINING_OPTIONS = ("clip", "factors", "seed", "k", "test_users")  # which `recs train` does not take over from a run


@dataclasses.dataclass(frozen=True)
class TopItem:
    """An item that many users are recommended."""

    item: str
    share: float  # of the lists
    clickers: int
    in_tail: bool
    title: str = ""


@dataclasses.dataclass(frozen=True)
class RecsReport:
    """What a command found about a click log, and about any models of it.

    Attributes:
        log: The log's statistics.
        clickers: The distinct clickers of each item that has any, the largest first.
        search: How the model was chosen, if one was trained.
        evaluations: How the models did on each test, with the headline's first.
        top_items: The most recommended items, if lists were made.
    """

    log: LogStatistics
    clickers: np.ndarray
    search: SearchRecord | None = None
    evaluations: Sequence[RankingEvaluation] = ()
    top_items: Sequence[TopItem] = ()

    @classmethod
    def from_folder(
        cls,
        folder: str,
        search: SearchRecord | None = None,
        evaluations: Sequence[RankingEvaluation] = (),
        top_items: Sequence[TopItem] = (),
    ) -> "RecsReport":
        """Read the statistics and the clickers from a run's folder, and add what is known of its models."""
        clickers = storage.read_parquet(storage.join(folder, PROPENSITIES))["clickers"].to_numpy()
        log = from_json(LogStatistics, storage.read(storage.join(folder, LOG_FILE)), folder)
        return cls(log, clickers[clickers > 0], search, evaluations, top_items)


def most_recommended(model: str, k: int) -> list[TopItem]:
    """Return the items that the published model lists most often, for a random sample of the users.

    An item with so few clickers that its name could give them away is left out.
    """
    folder = ModelFolder(model)
    users = np.arange(min(SAMPLED_USERS, folder.card.users))  # indices follow a hash, so the first are random
    seen = None if folder.card.repeats else csr.take_rows(folder.seen, users)
    lists, _ = folder.model(PUBLISHED).lists(users, min(k, folder.card.items), seen)
    clickers = csr.column_counts(folder.seen)
    n_lists, in_tail = (
        np.bincount(lists[lists >= 0], minlength=len(clickers)),
        tail_items(clickers, folder.card.cold_items),
    )
    nameable = np.flatnonzero((n_lists > 0) & (clickers >= disclosure.MIN_UNITS))
    top = nameable[np.argsort(-n_lists[nameable], stable=True)[:MAX_TOP_ITEMS]]
    names, titles = to_text(folder.items.ids.take(top)).to_pylist(), find_titles(read_item_attributes(model))
    return [
        TopItem(name, n_lists[item] / len(users), int(clickers[item]), bool(in_tail[item]), title or "")
        for item, name, title in zip(
            top, names, [""] * len(top) if titles is None else titles.take(top).to_pylist(), strict=True
        )
    ]


def find_titles(attributes: pa.Table | None) -> pa.ChunkedArray | None:
    """Return the column that names the items, if any: text that is called a title or a name, or that seldom repeats."""
    if attributes is None:
        return None
    texts = {name: attributes[name] for name in attributes.column_names if is_text(attributes[name].type)}
    distinct = {name: pc.count_distinct(texts[name]).as_py() / max(pc.count(texts[name]).as_py(), 1) for name in texts}
    varied = sorted((name for name in texts if distinct[name] >= MIN_DISTINCT_TITLES), key=lambda name: -distinct[name])
    named = [name for word in TITLE_WORDS for name in varied if word in name.casefold()]
    worded = [
        name
        for name in varied
        if 2 * pc.sum(pc.match_substring_regex(texts[name], WORDS)).as_py() > pc.count(texts[name]).as_py()
    ]
    return next((texts[name] for name in (*named, *worded)), None)


def build_report(findings: RecsReport, record: RunRecord, run: RunRecord | None = None) -> CommandReport:
    """Return the verdict, the page and any metrics.

    Args:
        findings: What to report.
        record: Of the command that reports.
        run: Of the command that made the run, if that is another.
    """
    evaluations, search, run = findings.evaluations, findings.search, run or record
    position_bias = findings.log.exposure.position_bias if findings.log.exposure else None
    answer = verdict(findings.log, findings.clickers, search, evaluations, run)
    html = page.render(
        "recs.html",
        title="What users like" if evaluations else "The click log",
        answer=answer,
        record=record,
        log=findings.log,
        search=search,
        validation_data=search and VALIDATION_DATA[search.evidence],
        tests=[(evaluation, _plot_test(evaluation)) for evaluation in evaluations if not evaluation.slice],
        cold_tests=[(evaluation, COLD_TESTS[evaluation.slice]) for evaluation in evaluations if evaluation.slice],
        trade_offs=_plot_trade_offs(search) if search else {},
        train_command=_train_command(run),
        position_bias=position_bias and _plot_position_bias(position_bias),
        top_items=findings.top_items,
        long_tail=_plot_long_tail(findings.clickers),
        concentration=_plot_concentration(findings.clickers),
    )
    return CommandReport(answer, html, [row for evaluation in evaluations for row in evaluation.csv_rows] or None)


def _train_command(run: RunRecord) -> str:
    """Return the command that trains a run again just as it was, but for the strength of its correction."""
    words = ["liftline", "recs", "train", "RUN", "--eta", "X", "--overwrite"]
    for field in fields(RecsTrainSettings):
        if field.name in TRAINING_OPTIONS and (value := run.settings.get(field.name)) not in (None, field.default):
            words += [f"--{field.name.replace('_', '-')}", str(value)]
    return shlex.join(words)


def _plot_test(evaluation: RankingEvaluation) -> tuple[Markup, Markup]:
    """Plot the models' accuracy on one test, and their recall in the long tail."""
    return (
        _plot_models(evaluation, "ndcg", "all", f"NDCG@{evaluation.k}"),
        _plot_models(evaluation, "recall", "tail", f"Recall@{evaluation.k} of long-tail items"),
    )


def _plot_trade_offs(search: SearchRecord) -> dict[str, Markup]:
    """Plot accuracy against coverage and against tail recall, for each of those that was measured twice or more."""
    labels = {"coverage": "Share of the catalogue in any list", "tail_recall": "Recall@10 of long-tail items"}
    measured = {name: [point for point in search.corrections if vars(point)[name] is not None] for name in labels}
    return {
        name: _plot_corrections(points, name, labels[name], search.eta)
        for name, points in measured.items()
        if len(points) > 1
    }


def _plot_corrections(points: Sequence[CorrectionRecord], reach: str, label: str, chosen: float | None) -> Markup:
    """Plot NDCG against the field `reach` as the correction grows, with each point's eta, and a ring on the chosen."""
    x, y = [vars(point)[reach] for point in points], [point.ndcg for point in points]
    with plots.new_axes(label, "NDCG@10") as axes:
        margins = [point.margin or 0 for point in points]
        axes.errorbar(x, y, margins, color=plots.colour(0), marker="o", markersize=4, ecolor=plots.GREY, elinewidth=0.8)
        axes.margins(0.12, 0.18)
        axes.xaxis.set_major_locator(MaxNLocator(6))
        axes.xaxis.set_major_formatter(lambda share, _: f"{100 * share:.4g}%")
        names = [f"{point.eta:g}" for point in points]
        for index, point in enumerate(points):
            if point.eta == chosen:
                axes.plot(x[index], y[index], "o", color=plots.colour(1), markersize=12, fillstyle="none", mew=2)
                names[index] += " (chosen)"
        plots.label_points(axes, x, y, names)
        return plots.to_svg(axes)


def _plot_models(evaluation: RankingEvaluation, metric: str, item_slice: str, label: str) -> Markup:
    """Plot one metric as a bar for each model, with the served one first."""
    models = list(dict.fromkeys([evaluation.served_model, *evaluation.models]))
    estimates = [evaluation.lookup.get(metric, model=model, slice=item_slice) for model in models]
    heights, margins = [estimate.value for estimate in estimates], [estimate.margin() for estimate in estimates]
    with plots.new_axes(label, "", left=0.22) as axes:
        plots.draw_bars(axes, models, heights, margins)
        axes.locator_params("x", nbins=6)
        return plots.to_svg(axes)


def _plot_position_bias(bias: PositionBias) -> Markup:
    """Plot how often each position is examined, with its confidence band."""
    with plots.new_axes("Position", "Examination, against the best position") as axes:
        axes.fill_between(bias.positions, bias.low, bias.high, color=plots.colour(0), alpha=0.15, linewidth=0)
        axes.plot(bias.positions, bias.examination, color=plots.colour(0), marker="o", markersize=4)
        axes.set_ylim(bottom=0)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        return plots.to_svg(axes)


def _plot_long_tail(clickers: np.ndarray) -> Markup:
    """Plot each item's clickers against its rank."""
    ranks = np.unique(np.linspace(0, len(clickers) - 1, PLOTTED_POINTS).astype(int))
    with plots.new_axes("Items, most clicked first", "Distinct clickers") as axes:
        axes.plot(ranks + 1, clickers[ranks], color=plots.colour(0))
        axes.axvspan(0, HEAD_SHARE * len(clickers), color=plots.GREY, alpha=0.12, linewidth=0)
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:,.0f}")
        axes.minorticks_off()
        return plots.to_svg(axes)


def _plot_concentration(clickers: np.ndarray) -> Markup:
    """Plot the Lorenz curve of clicks over items, with the most clicked first."""
    click_shares = np.cumulative_sum(clickers, include_initial=True) / clickers.sum()
    item_shares = np.linspace(0, 1, PLOTTED_POINTS)
    curve = np.interp(item_shares, np.linspace(0, 1, len(click_shares)), click_shares)
    with plots.new_axes("Share of items, most clicked first", "Share of clicks") as axes:
        axes.plot(item_shares, curve, color=plots.colour(0))
        axes.plot([0, 1], [0, 1], color=plots.GREY, linestyle="--")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(PercentFormatter(1))
        return plots.to_svg(axes)
