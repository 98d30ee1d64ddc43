"""Join tables of candidates, exclusions and history to the lists that they are for, in bounded memory.

A list is made for a *query*: a user or, for similar items, an item. Each table has a row for a pair of a query and an
item. `PairPacker` turns every table, and the queries to serve, into rows of one form:

    key      the query's key, by which `transforms.spill` brings its rows together
    role     the `Role` of the table that the row is from
    item     the item's index in the model, or a negative `Unusable`
    count    how many of the table's rows it stands for
    id       the query's id, in the rows that say to serve it
    weight   in a history with weights, the sum of those rows' weights
    first    in a history with times, the earliest of theirs, and likewise `last`

`merge_rows` adds up equal rows, so a query never has more rows than the catalogue has items, however many its files
have. `to_blocks` then gives each table as the `Pairs` of a block of queries, and counts what it could not use.
"""

import dataclasses
import enum
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from liftline.aggregates import KEY, Columns
from liftline.artifacts.click_files import RecsModelCard
from liftline.artifacts.click_log import ClickColumns
from liftline.artifacts.vocabulary import ID, DistinctKeys, narrow_ids
from liftline.errors import UsageError
from liftline.ingest import values
from liftline.recs.click_counts import required_times
from liftline.recs.non_clicks import find_clicks
from liftline.recs.recommender import ModelFolder
from liftline.recs.serving.lists import Pairs
from liftline.recs.serving.spellings import Spellings, first_unknown
from liftline.recs.weights import weigh_clicks
from liftline.stats.common.hashing import argsort_keys, run_starts
from liftline.stats.ranking.interactions import COUNT, FIRST, ITEM, LAST, MERGES, WEIGHT

ROLE = "role"
MAX_BLOCK_ROWS = 1_000_000  # but for those of its last query
SIMILAR = "similar"  # the column of listed items, where the queries are items too


class Role(enum.IntEnum):
    """What a row says of its query."""

    SERVE = 0
    CANDIDATES = 1
    EXCLUDE = 2
    HISTORY = 3

    @property
    def option(self) -> str:
        """The name of the option that gives such a table, with which the names of its counts begin too."""
        return self.name.lower()


class Unusable(enum.IntEnum):
    """Why a row has no item's index."""

    UNKNOWN_ITEM = -1
    BLANK = -2
    NOT_CLICK = -3


def role_that_names_queries(roles: Collection[Role]) -> Role | None:
    """Return the table whose queries are served if no list of them is given, or None if all of the model's are."""
    return next((role for role in (Role.CANDIDATES, Role.HISTORY) if role in roles), None)


def column_names(card: RecsModelCard, of_items: bool) -> tuple[list[str], list[str]]:
    """Return what a table may call its column of queries and its column of items, the likeliest name first."""
    return ([card.item, "item"], [SIMILAR]) if of_items else ([card.user, "user"], [card.item, "item"])


def history_columns(card: RecsModelCard) -> list[str]:
    """Return the log's other columns that count in a history too, if it has them."""
    names = (
        card.clicked.column if card.clicked else None,
        card.event,
        card.weight,
        card.time.name if card.time else None,
    )
    return list(dict.fromkeys(filter(None, names)))


class PairPacker:
    """Turns batches of a user's tables into the rows that are joined. Several threads may use it at once.

    Args:
        folder: The model's.
        of_items: Whether the queries are items, and not users.

    Attributes:
        queries: The queries that the model knows.
        items: Its items.
    """

    def __init__(self, folder: ModelFolder, of_items: bool) -> None:
        self.queries, self.items = folder.items if of_items else folder.users, folder.items
        self._card, self._of_items, self._names = folder.card, of_items, column_names(folder.card, of_items)
        self._query_spellings, self._item_spellings = Spellings(self.queries), Spellings(self.items)

    def pack(self, batch: pa.RecordBatch, role: Role) -> pa.RecordBatch:
        """Return a row for each of a table's."""
        query, item = (_first_present(batch, names) for names in self._names)
        keys, item_keys = values.keys(batch, query), values.keys(batch, item)
        items = self.items.indices(item_keys).astype(np.int32)
        is_blank = np.asarray(pc.or_(keys.is_null(), item_keys.is_null()))
        self._query_spellings.refuse_respelled(batch, query, first_unknown(keys, self.queries))
        self._item_spellings.refuse_respelled(batch, item, np.flatnonzero((items < 0) & ~is_blank))
        details: dict[str, np.ndarray] = {}
        if role is Role.HISTORY:
            is_click, details = self._read_clicks(batch, ~is_blank)
            items[~is_click] = Unusable.NOT_CLICK
        items[is_blank] = Unusable.BLANK
        return _rows(keys.fill_null(0), role, items, details)

    def pack_list(self, ids: pa.Array) -> pa.RecordBatch:
        """Return rows that say to serve these queries. Stop at a respelled one, which would escape its rules."""
        self._query_spellings.refuse_respelled_ids(ids.take(first_unknown(values.to_keys(ids), self.queries)))
        return pack_ids(ids)

    def pack_queries(self, batch: pa.RecordBatch, id_type: pa.DataType | None) -> pa.RecordBatch:
        """Return rows that say to serve the queries of a table, with ids of `id_type` or else of the batch's own."""
        name = _first_present(batch, self._names[0])
        distinct = DistinctKeys.from_ids(batch, name, id_type or values.to_plain(batch[name][:0]).type).rows()
        return pack_ids(narrow_ids(distinct[ID].combine_chunks()))

    def refuse_unmatched(self, counts: Mapping[str, int], roles: Sequence[Role]) -> None:
        """Stop if a table's ids match none of the others, going by the summed `counts` of all blocks.

        Exclusions and a history may have no rows, or only those of known queries that are not served this time.
        """
        noun, one = ("item", "an item") if self._of_items else ("user", "a user")
        for role in roles:
            rows, blank, not_clicks, unknown_items, other_users, unmatched = (
                counts.get(f"{role.option}_{kind}", 0)
                for kind in ("rows", "blank", "not_clicks", "unknown_items", "other_users", "unmatched")
            )
            if blank == rows and (rows or role is Role.CANDIDATES):
                raise UsageError(f"--{role.option} has no row with both ids.")
            if not (pairs := rows - blank - not_clicks):
                continue
            if unknown_items == pairs:
                raise UsageError(
                    f"The model knows none of the items of --{role.option}, so its rows would have no effect. "
                    f"Its ids are like {self.items.ids[0].as_py()!r}."
                )
            if (other_users if role is Role.CANDIDATES else unmatched) == pairs:
                raise UsageError(
                    f"None of the rows of --{role.option} is of {one} that gets a list, so they would have no effect. "
                    f"The model's {noun}s are like {self.queries.ids[0].as_py()!r}."
                )

    def _read_clicks(self, batch: pa.RecordBatch, is_click: np.ndarray) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Return which of the rows would count as clicks in the run's log, and any weights and times of theirs."""
        card, names, details = self._card, batch.schema.names, {}
        if card.clicked and card.clicked.column in names:
            is_click = is_click & find_clicks(batch, card.clicked)[0]
        weight, event = (name if name in names else None for name in (card.weight, card.event))
        if weight or event:
            columns = ClickColumns(card.user, card.item, weight=weight, event=event, event_weights=card.event_weights)
            details[WEIGHT] = weigh_clicks(batch, is_click, columns)[0]
            is_click = details[WEIGHT] > 0
        if card.time and card.time.name in names:
            fix = "Fill it in, or take the column out of the history."
            details[FIRST] = details[LAST] = required_times(batch, card.time, is_click, fix)
        return is_click, details


def pack_ids(ids: pa.Array) -> pa.RecordBatch:
    """Return rows that say to serve these queries. Blanks are left out."""
    keys = values.to_keys(ids)
    ids = values.to_plain(ids).filter(keys.is_valid())
    return _rows(keys.drop_null(), Role.SERVE, np.zeros(len(ids), np.int32), {ID: ids})


def _rows(keys: pa.Array, role: Role, items: np.ndarray, details: Columns) -> pa.RecordBatch:
    """Return the rows that are joined. The columns that a table lacks have the type null, which takes no space."""
    roles, counts = np.full(len(keys), role, np.int8), np.ones(len(keys), np.uint32)
    others = {name: details.get(name, pa.nulls(len(keys))) for name in (ID, WEIGHT, FIRST, LAST)}
    return pa.record_batch({KEY: keys, ROLE: roles, ITEM: items, COUNT: counts, **others})


def _first_present(batch: pa.RecordBatch, names: Sequence[str]) -> str:
    return next((name for name in names if name in batch.schema.names), names[0])


def merge_rows(rows: pa.RecordBatch) -> pa.RecordBatch:
    """Sort the rows of each key by role and item, and add up the equal ones. They must be sorted by key."""
    keys, items = rows[KEY].to_numpy(), rows[ITEM].to_numpy().astype(np.int64) - min(Unusable)
    places = np.cumulative_sum(keys[1:] != keys[:-1], include_initial=True) * len(Role) + rows[ROLE].to_numpy()
    places = (places * (items.max() + 1) + items).view(np.uint64)
    order = argsort_keys(places)
    starts = run_starts(places[order])
    merged = rows.take(order[starts])
    for name in (COUNT, WEIGHT, FIRST, LAST):
        if len(merged) < len(rows) and rows[name].type != pa.null():
            column = rows[name].to_numpy(zero_copy_only=False)[order]
            column = MERGES[name].reduceat(column, starts, dtype=column.dtype)
            merged = merged.set_column(rows.schema.get_field_index(name), name, pa.array(column))
    return merged


@dataclasses.dataclass(frozen=True)
class QueryBlock:
    """Some queries to serve, with their own rows of each table.

    Attributes:
        ids: The queries' distinct ids.
        pairs: The usable rows of each table that was given, by its option's name.
        counts: What became of the tables' rows. See `describe_tables`.
    """

    ids: pa.Array
    pairs: dict[str, Pairs] = dataclasses.field(default_factory=dict)
    counts: dict[str, int] = dataclasses.field(default_factory=dict)


def to_blocks(rows: pa.RecordBatch, roles: Sequence[Role], packer: PairPacker, size: int) -> Iterator[QueryBlock]:
    """Cut the `merge_rows` of whole queries into blocks that serve at most `size`. A block may serve none."""
    served = np.flatnonzero(rows[ROLE].to_numpy() == Role.SERVE)  # which is the first row of its query
    cuts = {0, *served[size::size].tolist(), *served[run_starts(served // MAX_BLOCK_ROWS)[1:]].tolist(), len(rows)}
    for start, stop in itertools.pairwise(sorted(cuts)):
        yield _to_block(rows[start:stop], roles, packer)


def _to_block(rows: pa.RecordBatch, roles: Sequence[Role], packer: PairPacker) -> QueryBlock:
    keys, row_roles, items, row_counts = (rows[name].to_numpy() for name in (KEY, ROLE, ITEM, COUNT))
    starts = run_starts(keys)
    lengths, serves = np.diff(starts, append=len(keys)), row_roles[starts] == Role.SERVE
    is_served, is_pair = np.repeat(serves, lengths), items >= Unusable.UNKNOWN_ITEM
    is_stranger = np.repeat(~serves & (packer.queries.indices(keys[starts]) < 0), lengths)
    kinds = {
        "rows": np.True_,
        "blank": items == Unusable.BLANK,
        "not_clicks": items == Unusable.NOT_CLICK,
        "unknown_items": items == Unusable.UNKNOWN_ITEM,
        "other_users": is_pair & ~is_served,
        "unmatched": is_pair & is_stranger,
    }
    pairs, counts = {}, dict[str, int]()
    for role in roles:
        is_own = row_roles == role
        used = np.flatnonzero(is_own & is_served & (items >= 0))
        details = _history_details(rows.take(used)) if role is Role.HISTORY else {}
        pairs[role.option] = Pairs(keys[used], packer.items.keys.to_numpy()[items[used]], **details)
        counts |= {f"{role.option}_{kind}": int(row_counts[is_own & mask].sum()) for kind, mask in kinds.items()}
        counts[f"{role.option}_repeated"] = int(row_counts[used].sum()) - len(used)
    return QueryBlock(rows[ID].take(starts[serves]), pairs, counts)


def _history_details(rows: pa.RecordBatch) -> dict[str, np.ndarray]:
    """Return those of the optional fields of `Pairs` that a history has."""
    fields = {"count": rows[COUNT], "weight": rows[WEIGHT], "first": rows[FIRST], "time": rows[LAST]}
    return {name: np.asarray(column) for name, column in fields.items() if column.type != pa.null()}


def describe_tables(counts: Mapping[str, int], of_items: bool) -> list[str]:
    """Return sentences on the rows of each table that was given, and on those that had no effect."""
    sentences, noun = [], "items" if of_items else "users"
    notes = {
        "repeated": "repeated",
        "blank": "with a blank id",
        "not_clicks": "not clicks",
        "unknown_items": "with an item that the model does not know",
        "other_users": f"of {noun} that got no list",
    }
    for role in Role:
        if (rows := counts.get(f"{role.option}_rows")) is not None:
            parts = [f"{n:,} {note}" for kind, note in notes.items() if (n := counts[f"{role.option}_{kind}"])]
            sentences.append(f"Rows of --{role.option}: {rows:,}" + (f" ({', '.join(parts)})." if parts else "."))
    return sentences
