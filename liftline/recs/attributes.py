"""The tables of `--item-features` and `--user-features`: what their columns hold, and how they match a log.

A table has a column of ids, and every other column is an attribute, of any kind that uplift's features can have. Text
counts both as a label and as a list of its words. `transforms.attributes` encodes the rows. This module loads no
TensorFlow.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Protocol, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from liftline.aggregates import KEY, Mergeable
from liftline.artifacts.attribute_files import read_described_ids
from liftline.artifacts.vocabulary import Vocabulary
from liftline.config.options import Data
from liftline.errors import UsageError, quote_names, suggestion
from liftline.ingest import casts, values
from liftline.ingest.features import ID_NAME, Feature, Kind
from liftline.ingest.formats.names import normalize_column_name
from liftline.ingest.preview import Preview
from liftline.ingest.table import Table
from liftline.recs.ids import extend_vocabulary, fitting_ids
from liftline.recs.serving.spellings import Spellings
from liftline.recs.settings import AttributeSettings
from liftline.report.formatting import describe_counts
from liftline.stats.common.hashing import run_starts
from liftline.stats.ranking.interactions import ITEM, USER

SIDES = (ITEM, USER)
WORD_BREAK = r"[^\pL\pM\pN]+"
EXAMPLE_IDS = 3


@dataclasses.dataclass(frozen=True)
class AttributeSource:
    """A user's table of attributes, with the types of its columns declared and ready to be read.

    Attributes:
        side: Whom it describes: "item" or "user".
        table: The files.
        id: Its column of ids.
        columns: Its other columns.
        texts: The names of those that also count as lists of words.
        stored_types: The type in which each column is kept, the ids first.
    """

    side: str
    table: Table
    id: str
    columns: tuple[Feature, ...]
    texts: tuple[str, ...]
    stored_types: dict[str, pa.DataType] = dataclasses.field(hash=False)

    @classmethod
    def from_table(cls, table: Table, side: str, id_name: str, categorical: Sequence[str] = ()) -> Self:
        """Look at a table's first rows, and settle what its columns hold. The ids may be called `side` instead."""
        id_name = table.column(id_name, side)
        header = table.header(id_name)
        names = [name for name in header if name and normalize_column_name(name) != normalize_column_name(id_name)]
        if normalize_column_name(id_name) not in map(normalize_column_name, header):
            raise UsageError(
                f"--{side}-features has no column {id_name!r}. Name its ids as the log does. Its columns are "
                f"{quote_names(header)}."
            )
        if not names:
            raise UsageError(f"--{side}-features has only the column {id_name!r}. Add a column for each attribute.")
        preview, labels = Preview.from_table(table, [id_name, *names]), set(map(normalize_column_name, categorical))
        columns = [
            preview.feature(name, normalize_column_name(name) in labels or bool(ID_NAME.search(name))) for name in names
        ]
        labelled = [column for column in columns if column.kind is Kind.CATEGORY]
        texts = tuple(column.name for column in labelled if _has_several_words(preview, column))
        types = {name: preview.stored_type(name) for name in (id_name, *names)}
        return cls(side, table.with_types(columns), id_name, tuple(columns), texts, types)

    @property
    def features(self) -> list[Feature]:
        """What the preprocessing takes: the columns, and then the words of each text."""
        return [*self.columns, *(Feature(f"{name}.words", Kind.CATEGORY_LIST) for name in self.texts)]


def _has_several_words(preview: Preview, column: Feature) -> bool:
    words = (to_words(values.feature_values(batch, column)) for batch in preview.stored_batches)
    return any((pc.max(pc.list_value_length(lists)).as_py() or 0) > 1 for lists in words)


def to_words(texts: pa.Array) -> pa.LargeListArray:
    """Return each text's words in lower case: its runs of letters and digits."""
    pieces = pc.split_pattern_regex(pc.utf8_lower(texts), WORD_BREAK)
    is_word = pc.not_equal(pieces.flatten(), "")
    before = np.cumulative_sum(is_word.to_numpy(zero_copy_only=False), dtype=np.int64, include_initial=True)
    return pa.LargeListArray.from_arrays(before[pieces.offsets.to_numpy()], pieces.flatten().filter(is_word))


class TableOpener(Protocol):
    """What opens a command's inputs: its job's `TableIO`."""

    def open(self, data: Data, name: str, *, columns: Sequence[str]) -> Table:
        """Return the table that an option stands for."""


def open_attributes(tables: TableOpener, options: AttributeSettings, user: str, item: str) -> list[AttributeSource]:
    """Open the tables of attributes that the options name, for a log with the columns `user` and `item`."""
    given: dict[str, tuple[Data, str]] = {ITEM: (options.item_features, item), USER: (options.user_features, user)}
    sources = [
        AttributeSource.from_table(
            tables.open(data, f"{side}_features", columns=[name]), side, name, options.categorical
        )
        for side, (data, name) in given.items()
        if data is not None
    ]
    names = [column.name for source in sources for column in source.columns]
    for name in options.categorical if sources else ():
        if normalize_column_name(name) not in map(normalize_column_name, names):
            raise UsageError(f"--categorical names {name!r}, which is no attribute.{suggestion(name, names)}")
    return sources


@dataclasses.dataclass(frozen=True)
class AttributeRows(Mergeable):
    """Some rows of a table of attributes. Parts add up.

    Attributes:
        stored: Batches of the ids and the attributes, as the files hold them.
        typed: The same rows' `KEY`, and the `feature_values` of each attribute under its number.
        counts: For run.json.
    """

    stored: list[pa.RecordBatch]
    typed: list[pa.RecordBatch]
    counts: dict[str, int]

    @classmethod
    def from_batch(cls, batch: pa.RecordBatch, source: AttributeSource) -> Self:
        """Read a batch. A row without an id is left out."""
        n_read = len(batch)
        batch = batch.filter(values.keys(batch, source.id).is_valid())
        stored = {name: values.stored_column(batch, name, kind) for name, kind in source.stored_types.items()}
        typed = {str(number): values.feature_values(batch, column) for number, column in enumerate(source.columns)}
        counts = {f"{source.side}_features_read": n_read, f"{source.side}_features_blank_id": n_read - len(batch)}
        return cls([pa.record_batch(stored)], [pa.record_batch({KEY: values.keys(batch, source.id)} | typed)], counts)


@dataclasses.dataclass(frozen=True)
class DistinctAttributes:
    """A whole table of attributes, with one row for each id, in the order of their keys. See `AttributeRows`."""

    stored: pa.Table
    typed: pa.Table
    counts: dict[str, int]

    @classmethod
    def from_rows(cls, rows: AttributeRows | None, source: AttributeSource) -> Self:
        """Drop the rows that repeat another. Stop if there are no rows, or if two of one id differ."""
        if rows is None or not sum(map(len, rows.typed)):
            raise UsageError(f"No row of --{source.side}-features has a {source.id!r}.")
        stored = pa.Table.from_batches(rows.stored)
        typed = pa.concat_tables((pa.table(batch) for batch in rows.typed), promote_options="permissive")
        keys = typed[KEY].to_numpy()
        order = np.argsort(keys, stable=True)
        starts = run_starts(keys[order])
        repeats = np.setdiff1d(np.arange(len(keys)), starts)
        for number, column in enumerate(source.columns if len(repeats) else ()):
            earlier, later = (typed[str(number)].take(order[places]) for places in (repeats - 1, repeats))
            if (differs := _differs(earlier, later)).any():
                ids = casts.to_text(stored[0].take(order[repeats[differs]]).combine_chunks()).unique()
                raise UsageError(
                    f"--{source.side}-features has rows of one id that differ in {column.name!r}, for {len(ids):,} "
                    f"ids such as {quote_names(ids[:EXAMPLE_IDS].to_pylist())}. Give each {source.side} one row, with "
                    "several values as a list or as one text."
                )
        counts = rows.counts | {f"{source.side}_features_repeats": len(repeats)}
        typed = typed.take(order[starts]).drop_columns(KEY)
        counts[f"{source.side}_features_blank_values"] = sum(map(_count_blanks, typed.columns))
        return cls(stored.take(order[starts]), typed, counts)


def _differs(first: pa.ChunkedArray, second: pa.ChunkedArray) -> np.ndarray:
    """Return where two columns of `feature_values` differ. Two missing values are alike."""
    if casts.is_list(first.type):
        return np.array(
            [repr(one) != repr(other) for one, other in zip(first.to_pylist(), second.to_pylist(), strict=True)]
        )
    both_missing = pc.and_(first.is_null(nan_is_null=True), second.is_null(nan_is_null=True))
    return np.asarray(pc.and_not(pc.not_equal(first, second), both_missing).to_numpy())


def _count_blanks(column: pa.ChunkedArray) -> int:
    if pa.types.is_floating(column.type):
        return int(pc.sum(pc.is_nan(column)).as_py())
    lengths = pc.list_value_length(column) if casts.is_list(column.type) else pc.binary_length(column)
    return int(pc.sum(pc.equal(lengths, 0)).as_py())


def check_attribute_ids(folder: str, users: Vocabulary, items: Vocabulary) -> None:
    """Raise `UsageError` if a table in `folder` has none of a log's ids, or spells some of them in another way.

    A respelled id would enter the model as a second item or user, who does not exist.
    """
    for side, logged in ((ITEM, items), (USER, users)):
        if (described := read_described_ids(folder, side)) is None:
            continue
        new = described.ids.filter(logged.indices(described.keys) < 0)
        lacking = Vocabulary(logged.ids.filter(described.indices(logged.keys) < 0))
        try:
            if len(lacking):
                Spellings(lacking).refuse_respelled_ids(new)
        except UsageError as error:
            raise UsageError(f"--{side}-features spells ids otherwise than the log. {error}") from error
        if len(new) == len(described):
            theirs, ours = (
                quote_names(casts.to_text(ids.ids[:EXAMPLE_IDS]).to_pylist()) for ids in (described, logged)
            )
            raise UsageError(
                f"None of the {len(described):,} ids of --{side}-features is in the log. They are like {theirs}, and "
                f"the log's are like {ours}. Spell them alike, and describe the {side}s that have clicks too."
            )


def add_attribute_ids(
    folder: str, users: Vocabulary, items: Vocabulary
) -> tuple[Vocabulary, Vocabulary, dict[str, int]]:
    """Return a log's vocabularies with the ids that only the attributes in `folder` have, and counts for run.json.

    The ids keep the log's type. One that does not fit it, such as the "Total" of a spreadsheet, is left out.
    """
    vocabularies = {USER: users, ITEM: items}
    counts: dict[str, int] = {}
    for side, logged in vocabularies.items():
        if (described := read_described_ids(folder, side)) is None:
            continue
        is_new = logged.indices(described.keys) < 0
        new = Vocabulary(fitting_ids(described.ids.filter(is_new), logged.id_type))
        vocabularies[side] = extend_vocabulary(logged, [new])
        counts |= {
            f"{side}s_with_attributes": int((~is_new).sum()),
            f"{side}s_without_attributes": len(logged) - int((~is_new).sum()),
            f"cold_{side}s": len(new),
            f"{side}_features_other_type": int(is_new.sum()) - len(new),
        }
    return vocabularies[USER], vocabularies[ITEM], counts


def describe_attributes(counts: Mapping[str, int]) -> list[str]:
    """Return sentences on how each table of attributes matches the log, and on what was left out of it."""
    sentences = []
    for side in SIDES:
        if (matched := counts.get(f"{side}s_with_attributes")) is None:
            continue
        logged, cold = matched + counts[f"{side}s_without_attributes"], counts[f"cold_{side}s"]
        more = f", and {cold:,} more that have no clicks" if cold else ""
        sentences.append(f"--{side}-features describes {matched:,} of the log's {logged:,} {side}s{more}.")
        notes = {
            "blank_id": "Its rows without an id, which were left out",
            "repeats": "Its rows that repeat another, which were left out",
            "other_type": "Its ids that are of another type than the log's, which were left out",
            "blank_values": "Its blank values, which count as a value of their own",
        }
        sentences += describe_counts({f"{side}_features_{name}": note for name, note in notes.items()}, counts)
    return sentences
