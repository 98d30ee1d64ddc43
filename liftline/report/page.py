"""Templates and plots for one offline page. Users' text is escaped, and never read as markup or maths."""

import contextlib
import io
from collections.abc import Iterator
from typing import Any

import jinja2
import matplotlib
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from liftline.disclosure import FEWEST_UNITS
from liftline.report import figures

COLOURS = ["#1f6feb", "#d9620f", "#1a7f37", "#8250df", "#bf3989", "#7d6608"]
GREY = "#6e7781"
SIZE = (5.6, 3.4)  # inches
WITHHELD = f"For privacy, extremes and values that fewer than {FEWEST_UNITS} people share are left out or rounded."
STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "liftline",
    "text.parse_math": False,
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.formatter.useoffset": False,
    "axes.formatter.limits": (-5, 10),
    "legend.frameon": False,
}


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def render(template: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("liftline.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "number": figures.number,
        "interval": figures.with_interval,
        "whole": "{:,.0f}".format,
    }
    environment.globals["withheld"] = WITHHELD
    return environment.get_template(template).render(values)


@contextlib.contextmanager
def axes(x: str, y: str, left: float = 0.15) -> Iterator[Axes]:
    with matplotlib.rc_context(STYLE):
        plot = Figure(SIZE).subplots(gridspec_kw={"left": left, "right": 0.97, "top": 0.96, "bottom": 0.15})
        plot.set(xlabel=x, ylabel=y)
        yield plot


def svg(plot: Axes) -> Markup:
    """Call it inside `axes`."""
    drawing = io.StringIO()
    figure = plot.get_figure(root=True)
    assert figure is not None
    figure.savefig(drawing, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    return Markup("<svg" + drawing.getvalue().partition("<svg")[2])
