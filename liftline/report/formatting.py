"""Look up metrics, and write numbers and intervals as verdicts and reports show them."""

import dataclasses
import functools
import math
import statistics
from collections.abc import Iterable, Mapping, Sequence

from liftline.stats.common.intervals import ALPHA, Estimate, Metric

NOT_ESTIMABLE = "not estimable"
ROUNDING_ERROR = 1e-12


def format_number(value: float | None, digits: int = 3) -> str:
    """Write a number to at least `digits` significant digits, without an exponent at everyday sizes."""
    if value is None or math.isnan(value):
        return NOT_ESTIMABLE
    if not 1e-7 <= abs(value) < 1e15:
        return f"{value + 0:.{digits}g}"  # adding 0 drops the sign of -0.0
    return f"{value:,.{_places(abs(value), digits)}f}"


def format_interval(estimate: Estimate, scale: float = 1.0, unit: str = "", label: str = "") -> str:
    """Write an estimate times `scale` as "value<unit> (<label>low to high)", or without an interval if it has none.

    All three figures are rounded to where the interval's width has two digits.
    """
    if not (places := _interval_places(estimate, scale)):
        return format_number(estimate.value * scale) + ("" if math.isnan(estimate.value) else unit)
    return _write(estimate, scale, places[0], unit, label)


def format_column(estimates: Iterable[Estimate], scale: float = 1.0, unit: str = "") -> list[str]:
    """Write estimates as `format_interval` does, but all to one precision.

    That is the one that the typical figure asks for, or one digit more if some interval is narrower than that.
    """
    estimates = list(estimates)
    of_intervals = [places for estimate in estimates for places in _interval_places(estimate, scale)]
    sizes = (abs(estimate.value * scale) for estimate in estimates)
    wanted = of_intervals or [_places(size, 3) for size in sizes if 1e-7 <= size < 1e15] or [0]
    places = min(max(wanted), statistics.median_low(wanted) + 1) if of_intervals else statistics.median_high(wanted)
    return [_write(estimate, scale, places, unit) for estimate in estimates]


def format_p_value(p_value: float) -> str:
    """Write a p-value to three places."""
    return "" if math.isnan(p_value) else "< 0.001" if p_value < 0.001 else f"{p_value:.3f}"


def _places(size: float, digits: int) -> int:
    return max(digits - 1 - math.floor(math.log10(size)), 0)


def _interval_places(estimate: Estimate, scale: float) -> list[int]:
    """Return the decimal places at which an interval's width has two digits, or nothing if there is no interval."""
    margin = estimate.margin() * abs(scale)
    return [_places(2 * margin, 2)] if 1e-9 < margin < 1e15 else []


def _write(estimate: Estimate, scale: float, places: int, unit: str = "", label: str = "") -> str:
    if math.isnan(estimate.value):
        return NOT_ESTIMABLE
    ends = sorted((estimate.low * scale, estimate.high * scale))
    middle, low, high = (f"{figure:z,.{places}f}" for figure in (estimate.value * scale, *ends))
    return middle + unit + ("" if math.isnan(ends[0]) else f" ({label}{low} to {high})")


def describe_counts(notes: Mapping[str, str], counts: Mapping[str, int]) -> list[str]:
    """Return the sentence "<note>: <count>." for each of the `notes` whose count, under the same key, is not zero."""
    return [f"{text}: {counts[name]:,}." for name, text in notes.items() if counts.get(name)]


def significant_sign(estimate: Estimate, comparisons: int = 1) -> int:
    """Return 1 or -1 if the interval lies above or below zero, and else 0.

    The interval has Bonferroni's correction for so many `comparisons`.
    """
    low, high = estimate.bounds(ALPHA / comparisons)
    return int(low > ROUNDING_ERROR) - int(high < -ROUNDING_ERROR)


@dataclasses.dataclass(frozen=True)
class MetricLookup:
    """The rows of metrics.csv, to be looked up by name and written in the outcome's units."""

    metrics: Sequence[Metric]
    binary: bool = False  # whether the outcome is a rate, whose differences are percentage points

    def all(self, metric: str) -> list[Metric]:
        """Return every row of the named metric."""
        return [row for row in self.metrics if row.metric == metric]

    def get(self, metric: str, arm: str = "", model: str = "", slice: str = "all") -> Estimate:
        """Return one row's estimate, or NaN if there is no such row."""
        return self._estimates.get((metric, arm, model, slice), Estimate(math.nan))

    @functools.cached_property
    def _estimates(self) -> dict[tuple[str, str, str, str], Estimate]:
        return {(row.metric, row.arm, row.model, row.slice): row.estimate for row in reversed(self.metrics)}

    @property
    def scale(self) -> float:
        """The factor from the outcome's values to the figures that are shown."""
        return 100.0 if self.binary else 1.0

    @property
    def unit(self) -> str:
        """The unit of a difference in the outcome. An amount keeps its own, which has no name here."""
        return "percentage points" if self.binary else ""

    def level(self, estimate: Estimate) -> str:
        """Write a mean outcome, without its interval."""
        return format_number(estimate.value * self.scale) + ("%" if self.binary else "")

    def levels(self, estimates: Iterable[Estimate]) -> list[str]:
        """Write mean outcomes to one precision, without their intervals."""
        return format_column((Estimate(mean.value) for mean in estimates), self.scale, "%" if self.binary else "")

    def changes(self, estimates: Iterable[Estimate]) -> list[str]:
        """Write differences in the outcome to one precision, with their intervals."""
        return format_column(estimates, self.scale)

    def change(self, estimate: Estimate, unit: str = "", label: str = "") -> str:
        """Write a difference in the outcome, with its interval."""
        return format_interval(estimate, self.scale, unit and f" {unit}", label)
