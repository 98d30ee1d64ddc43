"""The vocabulary of a log's users or items: the map between their ids and the rows of a model's matrices.

An id has three forms:

- The *id* is what the user's files hold, of any type.
- Its *key* is a stable 64-bit hash, the same for 7, "7" and 7.0. Jobs shuffle and count keys, never ids.
- Its *index* is its place among the vocabulary's keys in rising order. Since keys are hashes, the first n indices
  are a random sample of the ids.

An Arrow `string` array holds 2 GiB, which is some 60 million UUIDs. So wherever all ids are gathered, text is held as
`large_string`. It is `string` again in every batch and file.
"""

import dataclasses
import functools
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from liftline import storage
from liftline.aggregates import KEY
from liftline.errors import UsageError
from liftline.ingest import casts, values
from liftline.stats.common.hashing import argsort_keys, run_starts

ID, COUNT = "id", "count"
MAX_UNMERGED_GROWTH = 4  # merging waits until the rows have grown so much, which keeps its total cost linear
MAX_IDS = 2**30  # Indices are int32, and an incremental model has two rows for each item.
IDS_PER_PIECE = 1 << 16


def widen_ids(ids: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Return ids as one array, in a type that holds any amount of text."""
    ids = ids.cast(pa.large_string()) if ids.type == pa.string() else ids
    return ids.combine_chunks() if isinstance(ids, pa.ChunkedArray) else ids


def narrow_ids(ids: pa.Array) -> pa.Array:
    """Return a batch's worth of ids in the type that files have: the inverse of `widen_ids`."""
    # A slice is copied first, since its offsets may lie past the range of `string`.
    return pa.concat_arrays([ids]).cast(pa.string()) if ids.type == pa.large_string() else ids


def id_pieces(ids: pa.Array) -> list[pa.Array]:
    """Return any number of ids as arrays of `narrow_ids`. There is at least one."""
    return [narrow_ids(ids[start : start + IDS_PER_PIECE]) for start in range(0, len(ids) or 1, IDS_PER_PIECE)]


def id_keys(ids: pa.Array) -> pa.Array:
    """Return the keys of any number of ids."""
    return pa.concat_arrays(list(map(casts.to_keys, id_pieces(ids))))


class Vocabulary:
    """Distinct ids, in the order of their keys.

    Attributes:
        ids: The id at each index, as `widen_ids` gives them.
        keys: The key at each index.
    """

    def __init__(self, ids: pa.Array | pa.ChunkedArray) -> None:
        if len(ids) > MAX_IDS:
            raise UsageError(
                f"The log has {len(ids):,} distinct users or items, and at most {MAX_IDS:,} of either can be numbered. "
                "Use recent rows, or a sample of the users."
            )
        self.ids = widen_ids(ids)
        self.keys = id_keys(self.ids)

    @classmethod
    def read(cls, path: str) -> "Vocabulary":
        """Read the Parquet file that `write` wrote."""
        return cls(storage.read_parquet(path)[ID])

    def write(self, path: str) -> None:
        """Write the ids as a Parquet file."""
        storage.write_parquet(path, pa.table({ID: pa.chunked_array(id_pieces(self.ids))}))

    @property
    def id_type(self) -> pa.DataType:
        """The type of the ids in files."""
        return narrow_ids(self.ids[:0]).type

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
        rows = pa.table({KEY: casts.to_keys(ids), ID: widen_ids(ids)}).drop_null()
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
