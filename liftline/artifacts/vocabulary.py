"""The vocabulary of a log's users or items: the map between their ids and the rows of a model's matrices.

An id has three forms:

- The *id* is what the user's files hold, of any type.
- Its *key* is a stable 64-bit hash, the same for 7, "7" and 7.0. Jobs shuffle and count keys, never ids.
- Its *index* is its place among the vocabulary's keys in rising order. Since keys are hashes, the first n indices
  are a random sample of the ids.
"""

import dataclasses
import functools
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from liftline import storage
from liftline.aggregates import KEY
from liftline.ingest import casts, values
from liftline.stats.common.hashing import argsort_keys, run_starts

ID, COUNT = "id", "count"
MAX_UNMERGED_GROWTH = 4  # merging waits until the rows have grown so much, which keeps its total cost linear


class Vocabulary:
    """Distinct ids, in the order of their keys.

    Attributes:
        ids: The id at each index.
        keys: The key at each index.
    """

    def __init__(self, ids: pa.Array | pa.ChunkedArray) -> None:
        self.ids = ids.combine_chunks() if isinstance(ids, pa.ChunkedArray) else ids
        self.keys = casts.to_keys(self.ids)

    @classmethod
    def read(cls, path: str) -> "Vocabulary":
        """Read the Parquet file that `write` wrote."""
        return cls(storage.read_parquet(path)[ID])

    def write(self, path: str) -> None:
        """Write the ids as a Parquet file."""
        storage.write_parquet(path, pa.table({ID: self.ids}))

    def __len__(self) -> int:
        return len(self.ids)

    def indices(self, keys: pa.Array | np.ndarray) -> np.ndarray:
        """Return the index of each key, or -1 for one that is not in the vocabulary."""
        if len(self) <= len(keys):  # this hashes the whole vocabulary, which is too slow for a large one in each batch
            return pc.index_in(keys, self.keys).fill_null(-1).to_numpy()
        keys = pa.array(keys, pa.uint64())
        wanted, (known, known_indices) = keys.fill_null(0).to_numpy(), self._sorted_keys
        order, places = argsort_keys(wanted), np.empty(len(keys), np.intp)  # sorted, they are found in the cache
        places[order] = np.searchsorted(known, wanted[order]).clip(max=len(known) - 1)
        is_known = (known[places] == wanted) & keys.is_valid().to_numpy(zero_copy_only=False)
        return np.where(is_known, known_indices[places], -1)

    @functools.cached_property
    def _sorted_keys(self) -> tuple[np.ndarray, np.ndarray]:
        """The keys in rising order, and their indices. Lookups thus never rely on the order of a stored file."""
        keys = self.keys.fill_null(0).to_numpy()
        order = argsort_keys(keys)
        return keys[order], order.astype(np.int32)


@dataclasses.dataclass(frozen=True)
class DistinctKeys:
    """A set of keys, each with its `ID` or its `COUNT`. Adding two gives their union, and adds their counts.

    Attributes:
        runs: Rows, in runs that are each sorted by `KEY`. A key may be in several until `rows` merges them.
        merged_rows: The length of the largest merged run.
    """

    runs: pa.Table
    merged_rows: int = 0

    @classmethod
    def from_ids(cls, batch: pa.RecordBatch, name: str, id_type: pa.DataType) -> "DistinctKeys":
        """Collect the distinct ids of the column `name` as `id_type`, leaving out blanks."""

        def distinct(column: pa.Array) -> pa.Array:
            ids = casts.to_plain(column.unique())
            return casts.to_text(ids) if id_type == pa.string() else casts.cast_exactly(ids, id_type)

        ids = values.convert_column(batch, name, distinct, f"one {id_type} id a row")
        rows = pa.table({KEY: casts.to_keys(ids), ID: ids}).drop_null()
        return cls(rows.take(argsort_keys(rows[KEY].to_numpy())))

    @classmethod
    def from_keys(cls, keys: np.ndarray) -> "DistinctKeys":
        """Count how often each key occurs."""
        rows = pa.table(list(np.unique(keys, return_counts=True)), [KEY, COUNT])
        return cls(rows, len(rows))

    def __add__(self, other: "DistinctKeys") -> "DistinctKeys":
        union = DistinctKeys(pa.concat_tables([self.runs, other.runs]), max(self.merged_rows, other.merged_rows))
        if len(union.runs) <= MAX_UNMERGED_GROWTH * union.merged_rows:
            return union
        rows = union.rows()
        return DistinctKeys(rows, len(rows))

    def __reduce__(self) -> tuple[Any, ...]:
        """Merge before Beam sends the set to another worker."""
        rows = self.rows()
        return DistinctKeys, (rows, len(rows))

    def rows(self) -> pa.Table:
        """Return one row for each key, in rising order."""
        if len(self.runs) == self.merged_rows:
            return self.runs
        keys = self.runs[KEY].to_numpy()
        order = np.argsort(keys, stable=True)  # which merges the runs that are sorted already
        starts = run_starts(keys[order])
        rows = self.runs.take(order[starts]).combine_chunks()
        if COUNT not in rows.schema.names or not len(rows):
            return rows
        counts = np.add.reduceat(self.runs[COUNT].to_numpy()[order], starts)
        return rows.drop_columns(COUNT).append_column(COUNT, [counts])
