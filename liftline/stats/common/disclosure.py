"""Statistical disclosure control: what a report, a verdict, metrics.csv or a JSON file may show of the data.

Summaries get passed around, so they follow a threshold rule. They show no value that fewer than `MIN_UNITS` units
hold, no minimum or maximum, and no id. A unit is a distinct user or id, not a row, since one busy user's e-mail address
can fill many rows. This is not differential privacy: two summaries that differ by one person can still reveal her.

A function's `units` are the integer key of each row's unit. A sample of rows is safe to pass, since it can only
undercount the units that hold a value.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from liftline.stats.common.moments import Moments

MIN_UNITS = 20
DIGITS = 4  # significant digits: too few for a figure to spell a phone or account number
MIN_ID_LIKE_NUMBER = 100_000
QUANTILES = (0.01, 0.25, 0.5, 0.75, 0.99)
MAX_VARIANCE_SHARE = 0.9  # of one value, beyond which the standard deviation gives that value away
WITHHELD = "(withheld)"


def may_show(unit_count: float) -> bool:
    """Return whether a value that this many distinct units hold may be shown."""
    return unit_count >= MIN_UNITS


def has_enough_units(units: np.ndarray) -> bool:
    """Return whether some rows have enough distinct units for a value that they share, or their mean, to be shown."""
    return _rows_to_reach_threshold(units) is not None


def may_show_codes(codes: np.ndarray, units: np.ndarray) -> np.ndarray:
    """Return for each code, from 0 to the largest in `codes`, whether the value that it stands for may be shown."""
    # Keys that agree in their low 32 bits count as one unit, which errs on the safe side.
    pairs = np.sort((codes.astype(np.int64) << 32) | units.astype(np.uint32))
    distinct = pairs[np.diff(pairs, prepend=-1) != 0]
    return np.bincount(distinct >> 32) >= MIN_UNITS


def may_show_moments(numbers: np.ndarray, units: np.ndarray, whole: Moments | None = None) -> bool:
    """Return whether a column's mean and standard deviation may be shown.

    They would give a few units away where all others hold one value, or where one value dwarfs the rest. NaN is a
    blank. If `numbers` are a sample, `whole` has the moments of all rows.
    """
    numbers, units = _drop_blanks(numbers, units)
    whole = whole or Moments.from_values(numbers)
    if not len(numbers) or whole.low == whole.high:
        return has_enough_units(units)
    is_dominated = max(whole.high - whole.mean, whole.mean - whole.low) ** 2 > MAX_VARIANCE_SHARE * whole.squares
    return not is_dominated and has_enough_units(units[numbers != np.quantile(numbers, 0.5, method="nearest")])


def reveals_extreme(sums: np.ndarray, *extremes: float) -> np.ndarray:
    """Return which sums are within a thousandth of a column's minimum or maximum, and so would give it away."""
    is_close = np.isclose(sums[..., np.newaxis], [extreme for extreme in extremes if extreme], rtol=1e-3, atol=0)
    return np.asarray(is_close.any(axis=-1))


def safe_mean(mean: float) -> float:
    """Return a mean as it may be shown. A large one is rounded, since the mean of a run of ids is another id."""
    return round_significant(mean) if abs(mean) >= MIN_ID_LIKE_NUMBER else mean


def safe_quantiles(numbers: np.ndarray, units: np.ndarray, shares: Sequence[float] = QUANTILES) -> dict[str, float]:
    """Return those quantiles of the rows that may be shown, under names such as "25%". NaN is a blank.

    A quantile is exact if enough units hold it. Otherwise it is the rounded mean of the nearest units' values
    (microaggregation), and it is left out if too few units lie beyond it.
    """
    column, quantiles = _SortedColumn(numbers, units), {}
    for share in shares if column.inner_rows else ():
        nearest = round(share * (len(column.numbers) - 1))
        rows = np.clip(nearest + np.array([0, 1, -1]), 0, len(column.numbers) - 1).tolist()
        # A mean may land on some unit's own value, and often does among days or other whole numbers.
        for row, digits in itertools.product(rows, (DIGITS, DIGITS + 1, DIGITS - 1)):
            if (value := column.safe_value(row, digits)) is not None and not column.is_rare(value):
                quantiles[f"{share:.0%}"] = value
                break
    return quantiles


def safe_range(numbers: np.ndarray, units: np.ndarray, digits: int = DIGITS) -> tuple[float, float] | None:
    """Return what stands in for the minimum and the maximum, or None if there are too few units.

    That is the range without the outermost units, microaggregated as in `safe_quantiles`.
    """
    column = _SortedColumn(numbers, units)
    low, high = (column.safe_value(row, digits) for row in column.inner_rows) if column.inner_rows else (None, None)
    return None if low is None or high is None else (low, high)


def round_significant(figure: float, digits: int = DIGITS) -> float:
    """Round `figure` to so many significant digits."""
    return float(f"{figure:.{digits}g}")


class _SortedColumn:
    """A column's finite numbers in rising order, with their units."""

    def __init__(self, numbers: np.ndarray, units: np.ndarray) -> None:
        numbers, units = _drop_blanks(numbers, units)
        order = np.argsort(numbers)
        self.numbers, self.units = numbers[order].astype(np.float64), units[order]
        below, above = _rows_to_reach_threshold(self.units), _rows_to_reach_threshold(self.units[::-1])
        # The first row with enough units up to it, and the last with enough from it on.
        self.inner_rows: tuple[int, ...] = (below - 1, len(order) - above) if below and above else ()

    def holders(self, value: float) -> np.ndarray:
        """Return the unit of each row that has this value."""
        return self.units[np.searchsorted(self.numbers, value) : np.searchsorted(self.numbers, value, "right")]

    def is_rare(self, value: float) -> bool:
        """Return whether some units hold this value, but too few."""
        return len(holders := self.holders(value)) > 0 and not has_enough_units(holders)

    def safe_value(self, row: int, digits: int) -> float | None:
        """Return what may be shown for the number in this row, if anything."""
        if has_enough_units(self.holders(self.numbers[row])):
            return float(self.numbers[row])
        first, last = self.inner_rows
        if not first <= row <= last or self.numbers[first] == self.numbers[last]:
            return None
        radius = MIN_UNITS // 2
        while not has_enough_units(self.units[near := slice(max(row - radius, 0), row + radius + 1)]):
            radius *= 2
        one_per_unit = self.numbers[near][np.unique(self.units[near], return_index=True)[1]]
        return round_significant(one_per_unit.clip(self.numbers[first], self.numbers[last]).mean(), digits)


def _drop_blanks(numbers: np.ndarray, units: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    finite = np.isfinite(numbers)
    return numbers[finite], units[finite]


def _rows_to_reach_threshold(units: np.ndarray) -> int | None:
    """Return how many of the first rows it takes to reach `MIN_UNITS` distinct units, or None if all are too few."""
    for head in (units[: 50 * MIN_UNITS], units):  # the first rows nearly always settle it
        first_rows = np.sort(np.unique(head, return_index=True)[1])
        if len(first_rows) >= MIN_UNITS:
            return int(first_rows[MIN_UNITS - 1]) + 1
    return None
