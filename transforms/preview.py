"""The first rows of a table: enough to find mistakes early, and to tell what each column holds."""

import dataclasses
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from liftline.errors import UsageError
from liftline.features import Feature, Kind
from liftline.transforms import values
from liftline.transforms.formats import format_of
from liftline.transforms.table import Piece, Table

PREVIEW_FILES = 8
PREVIEW_ROWS = 50_000
FEW_LABELS = 20
WIDEST_VECTOR = 2048
LOOKS_NUMERIC = r"^[-+\x{2212}(]?[$€£¥]?\s?[-+]?\d[\d.,' ]*\s?[-%$€£)]?$"
LOOKS_LIKE_DATE = r"^(\d{1,4}[-/. ](\d\d?|\pL{3,9}\.?)[-/. ]\d{2,4}|\pL{3,9}\.? \d\d?,? \d{4})(,? \d\d?:\d\d.*)?$"


@dataclasses.dataclass(frozen=True)
class Preview:
    batches: list[pa.RecordBatch]
    typed: list[bool]  # for each batch, whether its file declares types

    @classmethod
    def of(cls, table: Table, columns: Sequence[str]) -> "Preview":
        """The first batch of a few files, spread evenly, and of one file of each format."""
        pieces = [Piece(file, number) for number, file in enumerate(table.files)]
        by_format = {format_of(piece.file): piece for piece in pieces}
        chosen = dict.fromkeys([*pieces[:: -(-len(pieces) // PREVIEW_FILES)], *by_format.values()])
        batches: list[pa.RecordBatch] = []
        typed = []
        for piece in dict.fromkeys([*chosen, *pieces]):
            if batches and piece not in chosen:
                break
            if (batch := next(piece.batches(columns), None)) is not None:
                batches.append(batch[:PREVIEW_ROWS])
                typed.append(format_of(piece.file).TYPED)
        if not batches:
            raise table.no_rows
        return cls(batches, typed)

    def stored_type(self, name: str) -> pa.DataType:
        """The type in which a column passes through unchanged: its own, or text where files differ."""
        kinds = {values.plain(batch[name][:0]).type for batch in self.batches} - {pa.null()}
        return kinds.pop() if len(kinds) == 1 else pa.string()

    def feature(self, name: str, categorical: bool = False) -> Feature:
        columns = [
            (batch[name], typed)
            for batch, typed in zip(self.batches, self.typed, strict=True)
            if not pa.types.is_null(batch[name].type)
        ]
        if lists := [column for column, _ in columns if values.is_list(column.type)]:
            return _list_feature(name, lists, categorical)
        declared = next((column.type for column, typed in columns if typed), None)
        if declared is not None and pa.types.is_map(declared):
            return Feature(name, Kind.WEIGHTED_CATEGORIES)
        if declared is not None and pa.types.is_nested(declared):
            raise UsageError(f"Feature {name!r} has the type {declared}. Split it into plain columns.")
        if categorical:
            return Feature(name, Kind.CATEGORY)
        if declared is not None:
            return Feature(name, _declared_kind(declared))
        return Feature(name, guessed_kind(pa.chunked_array([column for column, _ in columns], pa.string())))


def _declared_kind(kind: pa.DataType) -> Kind:
    if pa.types.is_timestamp(kind) or pa.types.is_date(kind):
        return Kind.TIME
    numeric = pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean
    return Kind.NUMBER if any(test(kind) for test in numeric) else Kind.CATEGORY


def guessed_kind(column: pa.ChunkedArray) -> Kind:
    words = values.without_missing_words(column.unique()).drop_null()
    if pc.any(pc.match_substring_regex(words, r"^0\d+$")).as_py():  # a code such as 01234
        return Kind.CATEGORY
    if values.converts(words, values.to_number):
        return Kind.NUMBER
    if values.converts(words, values.to_days):
        return Kind.TIME
    # Dates and amounts in other spellings are no categories. As what they are, they stop the run with a message.
    for pattern, kind in ((LOOKS_LIKE_DATE, Kind.TIME), (LOOKS_NUMERIC, Kind.NUMBER)):
        if len(words) > FEW_LABELS and 2 * pc.match_substring_regex(words, pattern).true_count > len(words):
            return kind
    return Kind.CATEGORY


def _list_feature(name: str, lists: list[pa.Array], categorical: bool) -> Feature:
    """Lists of whole numbers are taken as ids, as in tf.Example's sparse features."""
    if categorical or not pa.types.is_floating(lists[0].type.value_type):
        return Feature(name, Kind.CATEGORY_LIST)
    lengths = {length for column in lists for length in pc.list_value_length(column).unique().to_pylist()}
    lengths -= {None, 0}
    fixed = len(lengths) == 1 and max(lengths) <= WIDEST_VECTOR
    return Feature(name, Kind.NUMBER_LIST, width=max(lengths) if fixed else 0)
