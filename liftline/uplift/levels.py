"""Group a column's values into named levels: a category's commonest labels, or a number's values or quantiles.

The levels are found on a sample of rows, and their names keep to the disclosure rule. So a value that too few units
hold is never named. It joins `OTHER`.
"""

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

    numbers = _to_numbers(feature, column)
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
    numbers = _to_numbers(levels.feature, column)
    level = np.full(len(numbers), 0 if levels.edges else other, np.int8)
    for edge in levels.edges:  # for so few, much faster than a binary search
        level += numbers > edge
    for index, value in enumerate(levels.values):
        level[numbers == value] = index
    level[np.isnan(numbers)] = blank
    return level


def _to_numbers(feature: Feature, column: pa.Array) -> np.ndarray:
    numbers = column.to_numpy(zero_copy_only=False).astype(np.float64)
    return np.floor(numbers) if feature.kind is Kind.TIME else _round(numbers)


def _round(numbers: np.ndarray) -> np.ndarray:
    """Round fractions to single precision, so that 0.1 is one value however a file stores it."""
    return np.where(numbers == np.floor(numbers), numbers, numbers.astype(np.float32))


def _quantile_edges(feature: Feature, numbers: np.ndarray, units: np.ndarray, ranges: int) -> list[float]:
    origin = np.floor(np.median(numbers)) if feature.kind is Kind.TIME else 0  # so that rounding keeps single days
    for rows in (slice(None), numbers < numbers.max()):  # if most rows hold the largest value, the others are cut
        quantiles = disclosure.safe_quantiles(numbers[rows] - origin, units[rows], list(np.arange(1, ranges) / ranges))
        edges = np.array(list(quantiles.values())) + origin
        edges = np.unique(np.floor(edges) if (numbers == np.floor(numbers)).all() else _round(edges))
        below, first = np.unique(np.searchsorted(np.sort(numbers), edges, "right"), return_index=True)
        if len(edges := edges[first][(below > 0) & (below < len(numbers))]):  # so that no range is empty
            break
    return list(map(float, edges))


def _write(feature: Feature, number: float) -> str:
    if feature.kind is Kind.TIME:
        return str(np.datetime64(int(number), "D"))
    return f"{number:z.0f}" if number.is_integer() else np.format_float_positional(np.float32(number), trim="-")
