"""Group a column's values into named levels: a category's commonest labels, or a number's values or quantiles.

The levels are found on a sample of rows, and their names keep to the disclosure rule. So a value that too few units
hold is never named. It joins `OTHER`.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from liftline.artifacts.checks import Levels
from liftline.ingest.features import Feature, Kind
from liftline.stats.common import disclosure

OTHER, BLANK = "(other)", "(blank)"
MAX_LABELS = 60
MAX_VALUES = 10  # of a number. One with more is cut at its quantiles
RANGES = 4


def find_levels(
    feature: Feature, column: pa.Array, units: np.ndarray, max_labels: int = MAX_LABELS, ranges: int = RANGES
) -> Levels:
    """Choose a column's levels.

    Args:
        feature: What the column is. It must have one value a row.
        column: A sample of its `feature_values`.
        units: The key of each sampled row's unit.
        max_labels: The most labels of a category to name.
        ranges: Into how many ranges of about equal size to cut a number. Ties may leave fewer.
    """
    if feature.kind is Kind.CATEGORY:
        encoded = pc.dictionary_encode(column)
        codes = encoded.indices.to_numpy()
        shown = np.flatnonzero(disclosure.may_show_codes(codes, units))
        by_size = sorted(zip(-np.bincount(codes)[shown], encoded.dictionary.take(shown).to_pylist(), strict=True))
        labels = [label for _, label in by_size if label not in ("", OTHER, BLANK)][:max_labels]
        return Levels(feature, (*sorted(labels), OTHER, BLANK))

    numbers = to_numbers(feature, column)
    numbers, units = numbers[~np.isnan(numbers)], units[~np.isnan(numbers)]
    distinct, codes = np.unique(numbers, return_inverse=True)
    edges = _quantile_edges(feature, numbers, units, ranges) if len(distinct) > MAX_VALUES else []
    if not edges:
        values = distinct[disclosure.may_show_codes(codes, units)][:MAX_VALUES].tolist()
        return Levels(feature, (*(_write(feature, value) for value in values), OTHER, BLANK), values=tuple(values))
    texts = [_write(feature, edge) for edge in edges]
    over = "after" if feature.kind is Kind.TIME else "over"
    starts, ends = ["", *(f"{over} {text}" for text in texts)], [*(f"up to {text}" for text in texts), ""]
    names = (f"{start} {end}".strip() for start, end in zip(starts, ends, strict=True))
    return Levels(feature, (*names, OTHER, BLANK), edges=tuple(edges))


def assign_levels(levels: Levels, column: pa.Array) -> np.ndarray:
    """Return the index among `levels.names` of each of a column's `feature_values`."""
    other, blank = len(levels.names) - 2, len(levels.names) - 1
    if levels.feature.kind is Kind.CATEGORY:
        labels = pa.array([*levels.names[:-1], ""], column.type)
        return np.asarray(pc.index_in(column, labels).fill_null(other).to_numpy().astype(np.int8))
    numbers = to_numbers(levels.feature, column)
    level = np.full(len(numbers), 0 if levels.edges else other, np.int8)
    for edge in levels.edges:  # for so few, much faster than a binary search
        level += numbers > edge
    for index, value in enumerate(levels.values):
        level[numbers == value] = index
    level[np.isnan(numbers)] = blank
    return level


def to_numbers(feature: Feature, column: pa.Array) -> np.ndarray:
    """Return a number's or a time's `feature_values` as they are compared with cuts. A time is its day."""
    numbers = column.to_numpy(zero_copy_only=False).astype(np.float64)
    return np.floor(numbers) if feature.kind is Kind.TIME else _round(numbers)


def safe_cuts(feature: Feature, numbers: np.ndarray, units: np.ndarray, shares: Sequence[float]) -> np.ndarray:
    """Return the distinct quantiles of `to_numbers` that may be shown. Those of whole numbers or days are whole."""
    distinct = np.unique(numbers[~np.isnan(numbers)])
    # Days are counted from the middle one, so that rounding keeps single days, even if most rows hold 9999-12-31.
    origin = distinct[len(distinct) // 2] if feature.kind is Kind.TIME and len(distinct) else 0
    cuts = np.array(list(disclosure.safe_quantiles(numbers - origin, units, shares).values())) + origin
    return np.unique(_round(cuts) if (distinct % 1).any() else np.floor(cuts))


def _round(numbers: np.ndarray) -> np.ndarray:
    """Round fractions to single precision, so that 0.1 is one value however a file stores it."""
    return np.where(numbers == np.floor(numbers), numbers, numbers.astype(np.float32))


def _quantile_edges(feature: Feature, numbers: np.ndarray, units: np.ndarray, ranges: int) -> list[float]:
    for rows in (slice(None), numbers < numbers.max()):  # if most rows hold the largest value, the others are cut
        edges = safe_cuts(feature, numbers[rows], units[rows], list(np.arange(1, ranges) / ranges))
        below, first = np.unique(np.searchsorted(np.sort(numbers), edges, "right"), return_index=True)
        if len(edges := edges[first][(below > 0) & (below < len(numbers))]):  # so that no range is empty
            break
    return list(map(float, edges))


def write_day(day: float) -> str:
    """Return the date of a day since 1970."""
    return str(np.datetime64(int(day), "D"))


def _write(feature: Feature, number: float) -> str:
    if feature.kind is Kind.TIME:
        return write_day(number)
    return f"{number:z.0f}" if number.is_integer() else np.format_float_positional(np.float32(number), trim="-")
