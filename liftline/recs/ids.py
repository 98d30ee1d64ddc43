"""The users and items of a log: count them into vocabularies, and read and write tables with a row for each item.

Logs of clicks and logs of impressions are counted alike, in two halves that add up to one `IdCounts`. The batches, as
they are read, tell which id each key stands for. The rows that are left after filtering and deduplication, which have
only keys, tell which keys count and how often.
"""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from liftline import storage
from liftline.aggregates import KEY, Mergeable
from liftline.artifacts import click_files
from liftline.artifacts.vocabulary import COUNT, ID, DistinctKeys, Vocabulary, id_keys, id_pieces, narrow_ids, widen_ids
from liftline.errors import UsageError
from liftline.ingest import values
from liftline.ingest.casts import are_whole_ids
from liftline.ingest.table import Table
from liftline.stats.common.hashing import invert_splitmix64

IdTypes = tuple[pa.DataType, pa.DataType]  # in which the ids of users and of items are published


@dataclasses.dataclass(frozen=True)
class CountedIds:
    """The vocabularies of a log, and how often each user and each item was counted."""

    users: Vocabulary
    items: Vocabulary
    per_user: np.ndarray
    per_item: np.ndarray


@dataclasses.dataclass(frozen=True)
class IdCounts(Mergeable):
    """The ids and the counts of the users and items in a part of a log. Parts add up."""

    user_ids: DistinctKeys | None = None
    item_ids: DistinctKeys | None = None
    user_counts: DistinctKeys | None = None
    item_counts: DistinctKeys | None = None

    @classmethod
    def from_columns(cls, batch: pa.RecordBatch, user: str, item: str, id_types: IdTypes) -> "IdCounts":
        """Note the ids in a batch's columns `user` and `item`, without counting them."""
        return cls(user_ids=_collect_ids(batch, user, id_types[0]), item_ids=_collect_ids(batch, item, id_types[1]))

    @classmethod
    def from_keys(cls, users: np.ndarray, items: np.ndarray) -> "IdCounts":
        """Count keys of users and of items. The two arrays need not be equally long."""
        return cls(user_counts=DistinctKeys.from_keys(users), item_counts=DistinctKeys.from_keys(items))

    def finish(self) -> CountedIds | None:
        """Return the vocabularies of the keys that were counted, or None if no user was.

        An id that was noted and never counted, such as one that stands only beside blanks, gets no index.
        """
        if not (self.user_ids and self.item_ids and self.user_counts and self.item_counts):
            return None
        users, items = self.user_counts.rows(), self.item_counts.rows()
        if not len(users):
            return None
        return CountedIds(
            users=_build_vocabulary(users[KEY].to_numpy(), self.user_ids),
            items=_build_vocabulary(items[KEY].to_numpy(), self.item_ids),
            per_user=users[COUNT].to_numpy(),
            per_item=items[COUNT].to_numpy(),
        )


def _collect_ids(batch: pa.RecordBatch, name: str, id_type: pa.DataType) -> DistinctKeys:
    """Collect a column's ids, unless they are whole numbers. The hash of those can be inverted, which is cheaper."""
    is_invertible = id_type in (batch[name].type, pa.string()) and are_whole_ids(batch[name])
    return DistinctKeys.from_ids(batch[:0] if is_invertible else batch, name, id_type)


def _build_vocabulary(keys: np.ndarray, collected: DistinctKeys) -> Vocabulary:
    """Return the vocabulary of sorted `keys`. Those without a `collected` id stand for whole numbers."""
    known = collected.rows()
    ids = known[ID].take(pc.index_in(keys, known[KEY].combine_chunks()))
    if ids.null_count:
        whole = pa.array(invert_splitmix64(keys), mask=ids.is_valid().to_numpy())
        if not are_whole_ids(whole.drop_null()):  # an id changed when it was given the type of the others
            id_type = narrow_ids(widen_ids(ids[:0])).type
            raise UsageError(f"Some files hold ids that are not {id_type}, as the others are. Give all one type.")
        ids = pc.coalesce(ids, whole.cast(ids.type))
    return Vocabulary(ids)


def ids_fit_type(ids: pa.Array, id_type: pa.DataType) -> bool:
    """Return whether all the ids can be stored as `id_type` without changing."""
    return not len(ids) or values.is_convertible(ids, lambda column: _cast_ids(column, id_type))


def fitting_ids(ids: pa.Array, id_type: pa.DataType) -> pa.Array:
    """Return those of the ids that can be stored as `id_type` without changing."""
    if ids_fit_type(ids, id_type):
        return ids
    if len(ids) == 1:
        return ids[:0]
    halves = ids[: len(ids) // 2], ids[len(ids) // 2 :]
    return pa.concat_arrays([fitting_ids(half, id_type) for half in halves])


def _cast_ids(ids: pa.Array, id_type: pa.DataType) -> pa.Array:
    """Return any number of ids as `id_type`, widened, or raise if one would change."""
    return widen_ids(pa.chunked_array([values.cast_exactly(piece, id_type) for piece in id_pieces(ids)]))


def extend_vocabulary(old: Vocabulary, others: Sequence[Vocabulary]) -> Vocabulary:
    """Return the union of vocabularies. Ids keep the old type, or all become text if a new one does not fit it."""
    parts = [old.ids, *(other.ids.filter(old.indices(other.keys) < 0) for other in others)]
    id_type = old.id_type if all(ids_fit_type(part, old.id_type) for part in parts) else pa.string()
    ids = pa.concat_arrays([_cast_ids(part, id_type) for part in parts if len(part)])
    _, first_of_key = np.unique(id_keys(ids).to_numpy(), return_index=True)
    return Vocabulary(ids.take(first_of_key))


def write_vocabularies(folder: str, users: Vocabulary, items: Vocabulary) -> None:
    """Write a log's two vocabularies, under the names by which models and prepared folders hold them."""
    users.write(storage.join(folder, click_files.USERS))
    items.write(storage.join(folder, click_files.ITEMS))


def read_item_values(
    table: Table, item: str, name: str, items: Vocabulary, valid: Callable[[np.ndarray], np.ndarray], problem: str
) -> np.ndarray:
    """Read a user's table that has one number for each item, such as its margin.

    Args:
        table: The table. Rows of items that are not in the vocabulary are passed over.
        item: The name of the log's item column. The table may call it `item` instead.
        name: The column of numbers.
        items: The vocabulary of items.
        valid: Tells which numbers are allowed.
        problem: What is wrong with the others, to follow "The margin is".

    Returns:
        The number at each index of `items`, or NaN for an item without a row.
    """
    item = table.column(item, "item")
    by_item = np.full(len(items) + 1, np.nan)  # the last takes the values of unknown items, whose index is -1
    for batch in table.with_types(numbers=[name]).batches([item, name]):
        numbers, indices = values.numbers(batch, name), items.indices(values.keys(batch, item))
        values.refuse_rows(batch, ~valid(numbers), f"The {name} is {problem}", "Correct it.")
        earlier = by_item[indices]
        by_item[indices] = numbers
        differs = (by_item[indices] != numbers) | (np.isfinite(earlier) & (earlier != numbers))
        conflict = f"An item has two different values of {name!r}, one"
        values.refuse_rows(batch, differs & (indices >= 0), conflict, "Give each item one.")
    return by_item[:-1]


def write_item_table(folder: str, table: pa.Table, largest_first: str) -> None:
    """Write an output that has a row for each `item`, sorted by the column `largest_first`."""
    rows = table.sort_by([(largest_first, "descending"), ("item", "ascending")])
    items = pa.chunked_array(id_pieces(widen_ids(rows["item"])))
    rows = rows.set_column(rows.schema.get_field_index("item"), "item", items)
    storage.write_parquet(storage.join(folder, "part-00000-of-00001.parquet"), rows)
