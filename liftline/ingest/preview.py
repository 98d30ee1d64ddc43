"""The first rows of a table: enough to find mistakes early, and to tell what each column holds.

A column of a typed file has the kind that its type says. For text, the kind is guessed from the distinct values.
Numbers and dates with a few faults among them are still taken for what they are, so that a fault stops the run with
its row instead of turning the column into thousands of categories.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from liftline.errors import UsageError
from liftline.ingest import casts, parsing, values
from liftline.ingest.features import ColumnFormat, Feature, Kind
from liftline.ingest.formats.names import normalize_column_name
from liftline.ingest.schema import TableSchema
from liftline.ingest.table import Table

MAX_LABELS_LIKE_NUMBERS = 20  # a few such as 1, 2 and 3+ are categories
MAX_VERSIONS_LIKE_DATES = 5
GLANCE_TOKENS, MAX_TESTED_TOKENS = 100, 10_000
TESTED_TIMES = 1000  # of each file
MAX_VECTOR_WIDTH = 2048
UNKNOWN_FORMAT = ColumnFormat(decimal="")
LOOKS_NUMERIC = r"^[-+\x{2212}(]?[$€£¥]?\s?[-+]?\d[\d.,' ]*\s?[-%$€£)]?$"
LOOKS_LIKE_DATE = r"^(\d{1,4}[-/. ]+(\d\d?|\pL{3,9}\.?)[-/. ]\d{2,4}|\pL{3,9}\.? \d\d?,? \d{4})(,? \d\d?:\d\d.*)?$"
VERSION = r"^\d\d?\.\d\d?\.\d{1,3}$"
SHORT_DATE = r"^(0?[1-9]|[12]\d|3[01])\.(0?[1-9]|1[012])\.\d\d$"  # 31.1.26, unless a few such are versions
SPREADSHEET_ERROR = r"^#([^!?]{3,12}[!?]|#+)$"  # #VALUE!, #WERT!, #NAME?


@dataclasses.dataclass(frozen=True)
class Preview:
    """Some columns of the first rows of a few files.

    Attributes:
        stored_batches: One for each file, as it stores the rows.
        declares_types: Whether each file's text was meant as text.
        schemas: How to convert each file's rows.
        partition_columns: The normalized names of the columns that stand in folders' names, which declare no type.
    """

    stored_batches: list[pa.RecordBatch]
    declares_types: list[bool]
    schemas: Sequence[TableSchema] = (TableSchema(),)
    partition_columns: frozenset[str] = frozenset()

    @classmethod
    def from_table(cls, table: Table, columns: Sequence[str]) -> "Preview":
        """Read the first rows, or raise a `UsageError` if a column is missing or there are no rows."""
        if not (starts := table.first_rows(columns)):
            raise table.no_rows
        splits = [split for split, _ in starts]
        return cls(
            [batch for _, batch in starts],
            [split.format.TYPED for split in splits],
            [split.schema() for split in splits],
            frozenset(map(normalize_column_name, splits[0].partition_values(splits[0].header()))),
        )

    @functools.cached_property
    def batches(self) -> list[pa.RecordBatch]:
        """The rows as a pass will see them, with the table's declared columns in their types."""
        pairs = zip(self.stored_batches, self.schemas, strict=True)
        return [schema.convert(batch, batch.schema.names) for batch, schema in pairs]

    def stored_type(self, name: str) -> pa.DataType:
        """Return the type in which a column passes through unchanged: the files' own, or text if there is not one."""
        types = {
            casts.to_plain(column[:0]).type if is_declared else pa.string()
            for column, is_declared in self._columns(name)
        }
        return types.pop() if len(types) == 1 else pa.string()

    def feature(self, name: str, categorical: bool = False) -> Feature:
        """Return what a column is as a feature. `categorical` says that its values are labels in any case."""
        columns = self._columns(name)
        if lists := [column for column, _ in columns if casts.is_list(column.type)]:
            return _list_feature(name, lists, categorical)
        declared = next((column.type for column, is_declared in columns if is_declared), None)
        if declared is not None and pa.types.is_map(declared):
            return Feature(name, Kind.WEIGHTED_CATEGORIES)
        if declared is not None and pa.types.is_nested(declared):
            raise UsageError(f"Feature {name!r} has the type {declared}. Split it into plain columns.")
        if categorical:
            is_converted = declared is not None and (pa.types.is_temporal(declared) or pa.types.is_float32(declared))
            return Feature(name, Kind.CATEGORY, is_converted=is_converted)
        if declared is not None:
            flag_words = casts.FLAGS[:2] if pa.types.is_boolean(declared) else ()
            return Feature(
                name, _declared_kind(declared), flag_words=flag_words, is_converted=pa.types.is_duration(declared)
            )
        texts = [casts.cast_exactly(column, pa.string()) for column, _ in columns]
        return _guess_feature(name, pa.chunked_array(texts, pa.string()), self.column_format(name))

    def time(self, name: str) -> Feature:
        """Return what a log's column of times holds.

        Unix times and numbers such as 20260131 are dates. Any other numbers, such as days or ranks, stay numbers.
        """
        kind = self.feature(name).kind
        columns = [batch[name] for batch in self.stored_batches]
        spread = [column[:: len(column) // TESTED_TIMES + 1] for column in columns]
        unit = parsing.infer_time_unit(np.concatenate([casts.numbers_among(column) for column in spread]))
        if kind is Kind.NUMBER and not unit:
            return Feature(name, Kind.NUMBER)
        seen = ColumnFormat("", False, unit, self.column_format(name).day_first)
        return Feature(name, Kind.TIME, spelling=None if seen == UNKNOWN_FORMAT else seen)

    def column_format(self, name: str) -> ColumnFormat:
        """Return how a column of text writes its numbers or dates."""
        return self.schemas[0].formats.get(name, casts.PLAIN)

    def _columns(self, name: str) -> list[tuple[pa.Array, bool]]:
        """Return the column from each file in which it has a type, with whether that type was meant."""
        in_path = normalize_column_name(name) in self.partition_columns
        return [
            (batch[name], (declares_types and not in_path) or pa.types.is_nested(batch[name].type))
            for batch, declares_types in zip(self.stored_batches, self.declares_types, strict=True)
            if not pa.types.is_null(batch[name].type)
        ]


def with_inferred_types(table: Table, columns: Sequence[str]) -> Table:
    """Declare those of the `columns` whose numbers or dates would be misread as the text that programs write.

    This is for a reader that does not know what its columns are for. Ids and labels stay text.
    """
    if table.is_typed or not table.first_rows(columns):
        return table
    preview, localized = Preview.from_table(table, columns), []
    for name in columns:
        first = preview.stored_batches[0][name]
        if preview.column_format(name) == casts.PLAIN or pa.types.is_nested(first.type):
            continue
        feature = Feature(name, preview.feature(name).kind)
        if feature.kind in (Kind.NUMBER, Kind.TIME) and any(
            _try_parse(batch[name], feature, casts.PLAIN)
            != _try_parse(batch[name], feature, preview.column_format(name))
            for batch in preview.stored_batches
        ):
            localized.append(feature)
    return table.with_types(localized)


def _try_parse(column: pa.Array, feature: Feature, column_format: ColumnFormat) -> pa.Array | None:
    try:
        return values.parse_feature(column, feature, column_format)
    except casts.CAST_ERRORS:
        return None


def guess_kind(texts: pa.Array) -> Kind:
    """Return whether distinct texts are numbers, times or categories."""
    tokens = casts.to_tokens(texts).drop_null()
    if casts.are_names(tokens) or casts.has_leading_zero(tokens):
        return Kind.CATEGORY
    if casts.is_convertible(tokens, lambda text: text.cast(pa.float64())):
        return Kind.NUMBER
    tokens = _without_spreadsheet_errors(tokens)
    for convert, kind in ((casts.to_number, Kind.NUMBER), (casts.to_days, Kind.TIME)):
        if not any(casts.unparseable(part, convert).any() for part in (tokens[:GLANCE_TOKENS], tokens)):
            return kind
    tokens, are_many = tokens[:MAX_TESTED_TOKENS], len(tokens) > MAX_LABELS_LIKE_NUMBERS
    if len(tokens) > MAX_VERSIONS_LIKE_DATES and pc.match_substring_regex(tokens, SHORT_DATE).false_count == 0:
        return Kind.TIME
    if _mostly(tokens, LOOKS_LIKE_DATE, casts.to_days):
        return Kind.TIME
    return Kind.NUMBER if are_many and _mostly(tokens, LOOKS_NUMERIC, casts.to_number) else Kind.CATEGORY


def _mostly(tokens: pa.Array, pattern: str, convert: casts.Convert) -> bool:
    """Return whether most tokens can be converted, or match the pattern and are no version numbers."""
    alike = pc.and_not(pc.match_substring_regex(tokens, pattern), pc.match_substring_regex(tokens, VERSION))
    return bool(2 * pc.or_(alike, ~casts.unparseable(tokens, convert)).true_count > len(tokens))


def _without_spreadsheet_errors(tokens: pa.Array) -> pa.Array:
    """Drop the tokens that start with #, if all of those are errors such as #VALUE!."""
    marked = pc.starts_with(tokens, "#")
    are_errors = pc.match_substring_regex(tokens.filter(marked), SPREADSHEET_ERROR).false_count == 0
    return tokens.filter(pc.invert(marked)) if are_errors else tokens


def _declared_kind(arrow_type: pa.DataType) -> Kind:
    if pa.types.is_timestamp(arrow_type) or pa.types.is_date(arrow_type):
        return Kind.TIME
    is_numeric = casts.is_number(arrow_type) or pa.types.is_boolean(arrow_type) or pa.types.is_duration(arrow_type)
    return Kind.NUMBER if is_numeric else Kind.CATEGORY


def _guess_feature(name: str, column: pa.ChunkedArray, column_format: ColumnFormat) -> Feature:
    distinct = column.unique()
    if (kind := guess_kind(distinct)) is Kind.CATEGORY:
        return Feature(name, kind)
    tokens = casts.to_tokens(distinct).drop_null()
    may_be_code = pc.ascii_is_decimal(tokens).false_count == 0
    # Only what was seen is handed on: a column without a comma says nothing of what one would mean.
    shows = {mark: kind is Kind.NUMBER and pc.match_substring(tokens, mark).true_count > 0 for mark in ".,"}
    seen = dataclasses.replace(
        column_format,
        decimal=column_format.decimal if any(shows.values()) else "",
        grouped=column_format.grouped and shows["," if column_format.decimal == "." else "."],
    )
    written = pc.is_in(pa.array(casts.FLAGS), pc.utf8_lower(tokens)).to_pylist() if kind is Kind.NUMBER else ()
    spelling, flag_words = None if seen == UNKNOWN_FORMAT else seen, tuple(itertools.compress(casts.FLAGS, written))
    return Feature(name, kind, spelling=spelling, may_be_code=may_be_code, flag_words=flag_words)


def _list_feature(name: str, lists: list[pa.Array], categorical: bool) -> Feature:
    """Describe a column of lists. Those of whole numbers are taken as ids, as in tf.Example's sparse features."""
    if categorical or not any(_has_fractions(column.type.value_type) for column in lists):
        return Feature(name, Kind.CATEGORY_LIST)
    lengths = {length for column in lists for length in pc.list_value_length(column).unique().to_pylist()}
    lengths -= {None, 0}
    is_vector = len(lengths) == 1 and max(lengths) <= MAX_VECTOR_WIDTH
    return Feature(name, Kind.NUMBER_LIST, width=max(lengths) if is_vector else 0)


def _has_fractions(arrow_type: pa.DataType) -> bool:
    """Warehouses such as Snowflake store every integer as a decimal without places."""
    return bool(pa.types.is_floating(arrow_type) or (pa.types.is_decimal(arrow_type) and arrow_type.scale > 0))


@dataclasses.dataclass(frozen=True)
class IdList:
    """The column of a table that holds ids. `transforms.io.ReadIds` reads it."""

    table: Table
    column: str
    id_type: pa.DataType
    headless: bool = False  # the column's "name" is its first id

    @classmethod
    def from_table(cls, table: Table, names: Sequence[str], is_id: Callable[[str], bool]) -> "IdList":
        """Find the column with one of the `names` or, in a file of one column, that one, which needs no header.

        Args:
            table: The list's files.
            names: What the column may be called, the likeliest first.
            is_id: Says whether the first line of a file of one column is an id rather than a header.
        """
        table = table.without_rejects()  # to skip a row of a suppression list is to contact somebody
        column = table.column(*names)
        header = table.header(column)
        if len(header) == 1 and normalize_column_name(header[0]) != normalize_column_name(column):
            column = header[0]
            if table.splits([column])[0].header().names_may_be_data and is_id(column):
                return cls(table, column, pa.string(), headless=True)
        return cls(table, column, Preview.from_table(table, [column]).stored_type(column))
