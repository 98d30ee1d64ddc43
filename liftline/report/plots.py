"""The reports' plot style, and the main plot of each kind of result. A report and `Result.plot` both draw those.

A report embeds a plot as SVG:

    with new_axes("Budget", "Profit") as axes:
        draw_profit_curves(axes, curves)
        return to_svg(axes)
"""

import contextlib
import io
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from matplotlib.transforms import Bbox
from numpy.typing import ArrayLike

COLOURS = ["#1f6feb", "#d9620f", "#1a7f37", "#8250df", "#bf3989", "#7d6608"]
GREY = "#6e7781"
SIZE = (5.6, 3.4)  # inches
STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "liftline",  # so that the same plot gives the same bytes
    "text.parse_math": False,  # a "$" in a user's label is only a dollar
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.formatter.useoffset": False,
    "axes.formatter.limits": (-5, 10),
    "legend.frameon": False,
}
MAX_PLOTTED_POINTS = 250
DOT_PIXELS = 5  # how near a label may come to a point

Curves = Mapping[str, Mapping[str, Any]]  # each curve's columns, by its name in the legend


def colour(index: int) -> str:
    """Return the colour of the series with this index."""
    return COLOURS[index % len(COLOURS)]


@contextlib.contextmanager
def new_axes(x: str, y: str, left: float = 0.15, height: float = SIZE[1]) -> Iterator[Axes]:
    """Open a figure in the reports' style, with the axis labels `x` and `y`, a `left` margin and a `height`."""
    with matplotlib.rc_context(STYLE):
        axes = Figure((SIZE[0], height)).subplots(
            gridspec_kw={"left": left, "right": 0.97, "top": 1 - 0.14 / height, "bottom": 0.51 / height}
        )
        axes.set(xlabel=x, ylabel=y)
        yield axes


def to_svg(axes: Axes) -> Markup:
    """Return the figure as an `<svg>` element. Call it inside `new_axes`, where the style applies.

    The picture grows to hold any label that reaches beyond it.
    """
    document = io.StringIO()
    figure = axes.get_figure(root=True)
    assert figure is not None
    FigureCanvasAgg(figure)  # which measures text
    labelled = axes.get_tightbbox()
    assert labelled is not None
    box = Bbox.union([figure.bbox_inches, labelled.transformed(figure.dpi_scale_trans.inverted()).padded(0.04)])
    metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
    figure.savefig(document, format="svg", bbox_inches=box, metadata=metadata)
    return Markup("<svg" + document.getvalue().partition("<svg")[2])


def draw_uplift_curves(axes: Axes, curves: Curves) -> None:
    """Draw uplift curves with their confidence bands, and each arm's straight line of random targeting."""
    for index, curve in enumerate(curves.values()):
        known = np.flatnonzero(~np.isnan(curve["incremental"]))
        points = known[np.unique(np.linspace(0, len(known) - 1, MAX_PLOTTED_POINTS).round().astype(int))]
        _draw_line(axes, index, *(curve[name][points] for name in ("fraction", "incremental", "low", "high")))
    lines = list(axes.lines)[-len(curves) :]
    for total in {curve["arm"]: curve["incremental"][-1] for curve in curves.values()}.values():
        random_line = axes.plot([0, 1], [0, total], color=GREY, linestyle="--")
    axes.legend([*lines, *random_line], [*curves, "random targeting"])
    axes.xaxis.set_major_formatter(PercentFormatter(1))


def draw_profit_curves(axes: Axes, curves: Curves) -> None:
    """Draw profit against budget. Only the first curve gets its confidence band."""
    for index, curve in enumerate(curves.values()):
        band = [] if index else [curve["low"], curve["high"]]
        _draw_line(axes, index, curve["budget"], curve["profit"], *band)
    axes.legend(list(axes.lines)[-len(curves) :], list(curves), frameon=True, edgecolor="none")
    axes.axhline(0, color=GREY, linewidth=0.8)


def draw_bars(axes: Axes, names: Sequence[str], values: Sequence[float], margins: ArrayLike) -> None:
    """Draw horizontal bars with error bars. The first is at the top, and highlighted.

    The `margins` are one for each bar, or two rows with those below and above.
    """
    axes.barh(names, values, xerr=margins, color=[colour(0)] + [GREY] * (len(names) - 1), alpha=0.6)
    axes.invert_yaxis()
    axes.set_xlim(left=min(0, *values))


def draw_intervals(axes: Axes, names: Sequence[str], figures: np.ndarray, highlighted: Sequence[bool]) -> None:
    """Draw estimates from the top down beside a line at zero, given `figures` by [estimate, value or low or high]."""
    rows, colours = np.arange(len(names)), [colour(0) if highlight else GREY for highlight in highlighted]
    axes.hlines(rows, figures[:, 1], figures[:, 2], colours, linewidth=2)
    axes.scatter(figures[:, 0], rows, color=colours, zorder=3)
    axes.axvline(0, color=GREY, linewidth=0.8)
    axes.set_yticks(rows, list(map(wrap_label, names)))
    axes.set_ylim(len(names) - 0.5, -0.5)


def height_for(names: Sequence[str]) -> float:
    """Return the height of a figure that has a row for each of these names."""
    lines = max((wrap_label(name).count("\n") + 1 for name in names), default=1)
    return 0.9 + max(0.27, 0.17 * lines + 0.04) * len(names)


def wrap_label(text: str, width: int = 26) -> str:
    """Break a user's label into lines. Only the middle of a very long one is left out, since ends tell labels apart."""
    if len(text) > 3 * width:
        text = f"{text[: 3 * width // 2]} … {text[-width:]}"
    return textwrap.fill(text, width)


def label_points(axes: Axes, x: Sequence[float], y: Sequence[float], labels: Sequence[str]) -> None:
    """Join a label to each point, at the nearest place where it covers no other label and no point."""
    axes.autoscale_view()
    dots = axes.transData.transform(np.column_stack([x, y]))
    taken = [Bbox([dot - DOT_PIXELS, dot + DOT_PIXELS]) for dot in dots]
    places = [(side * 9, level * height) for height in range(12, 100, 12) for level in (1, -1) for side in (1, -1)]
    for label, point in zip(labels, zip(x, y, strict=True), strict=True):
        text = axes.annotate(label, point, (0, 0), textcoords="offset points", va="center", fontsize=9)
        for place in places:
            text.set(position=place, horizontalalignment="left" if place[0] > 0 else "right")
            box = text.get_window_extent()
            if not box.count_overlaps(taken) and axes.bbox.count_contains(box.corners()) == len(box.corners()):
                break
        taken.append(box)
        leader = {"arrowstyle": "-", "linewidth": 0.5, "shrinkA": 0}
        axes.annotate("", point, place, textcoords="offset points", arrowprops=leader)


def _draw_line(axes: Axes, index: int, x: np.ndarray, y: np.ndarray, *band: np.ndarray) -> None:
    if band:
        axes.fill_between(x, *band, color=colour(index), alpha=0.15, linewidth=0)  # type: ignore[arg-type]
    axes.plot(x, y, color=colour(index))
