"""A sampled feature as small integers, which is how the checks' tests take it."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from liftline.stats.bins import bin_of, rank_edges
from liftline.transforms.columns import values

NUMBER_BINS = 8
CATEGORY_LEVELS = 30


def items(lists: pa.Array) -> pa.Array:
    """The values in a list feature; of weighted categories, the keys."""
    flat = lists.flatten()
    return flat.field("key") if pa.types.is_struct(flat.type) else flat


def views_of(column: pa.Array) -> list[pa.Array]:
    """Plain columns that stand for a feature: for a list, its length and its first value."""
    if not values.is_list(column.type):
        return [column]
    lengths = pc.list_value_length(column)
    starts = pa.array(column.offsets[:-1].to_numpy() - column.offsets[0].as_py(), mask=lengths.to_numpy() == 0)
    return [lengths, items(column).take(starts)]


def levels_of(column: pa.Array) -> np.ndarray:
    """Small integers for the classifier: the commonest categories or rank bins, with one more for the rest."""
    if values.is_text(column.type):
        keys = values.to_keys(column).fill_null(0).to_numpy()  # so that ties go by hash, not by which arm came first
        _, codes, counts = np.unique(keys, return_inverse=True, return_counts=True)
        rank = np.argsort(np.argsort(-counts, kind="stable"))
        return np.minimum(rank, CATEGORY_LEVELS)[codes].astype(np.int16)
    numbers = column.to_numpy(zero_copy_only=False)
    missing = np.isnan(numbers)
    return np.where(missing, 0, 1 + bin_of(numbers, rank_edges(numbers[~missing], NUMBER_BINS))).astype(np.int16)
