"""JSON Lines: one object a line, cut between lines.

Left to guess types, Arrow's reader would round long ids and turn text into dates. So it is told the types that a sample
of each block has. Where it refuses a block, or might read it otherwise, the lines are parsed one by one.
"""

import codecs
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json
import pydantic_core

from liftline.errors import UsageError, quote_names
from liftline.ingest.formats.arrays import CELL_TYPES, cells_to_array, make_batch
from liftline.ingest.formats.base import (
    BATCH_BYTES,
    MAX_ROW_BYTES,
    FileHeader,
    FileSource,
    FileSpan,
    MalformedRow,
    ParsedBatch,
    check_width,
    cut_bytes,
    damaged_file_error,
    long_row_error,
)
from liftline.ingest.formats.names import normalize_column_name
from liftline.ingest.formats.quotes import line_starts_in
from liftline.ingest.formats.text import can_cut, open_text

SUFFIXES = ("jsonl", "ndjson", "json")
SIGNATURE = None
TYPED = False

USUAL_START = rb'(\xef\xbb\xbf)?\s*\{\s*"[^"]*"\s*:'  # no signature, since a CSV file may start so too

SAMPLED_LINES = 200
MAX_FLAT_KEYS = 2000  # Arrow stores a null for every key that a row lacks
MAX_EXACT_FLOAT = 2.0**53
_PLAIN_TYPES: dict[frozenset[type], pa.DataType] = {
    frozenset(): pa.null(),
    frozenset({int, float}): pa.float64(),
    **{frozenset({kind}): arrow_type for kind, arrow_type in CELL_TYPES.items()},
}

JsonObject = dict[str, Any]


@functools.lru_cache(64)
def header(source: FileSource) -> FileHeader:
    """Return the keys of the first objects, and the paths such as `geo.region` that the command names.

    Writers leave out the keys of blanks, so the search goes on while an expected column is missing.
    """
    expected_paths = {name for name in source.expected_columns if "." in name}
    names: dict[str, None] = {}
    first_malformed = None
    for block in _line_blocks(source, FileSpan()):
        objects, malformed = _parse_lines(block.partition(b"\n")[:1])
        if (table := _parse_flat(block)) is None or [table.schema.names] != list(
            map(list, objects)
        ):  # the first lacks a key
            objects, malformed = _parse_lines(block.split(b"\n"))
        names |= dict.fromkeys(itertools.chain.from_iterable(objects))
        if not expected_paths <= set(map(normalize_column_name, names)):
            paths = dict.fromkeys(itertools.chain.from_iterable(map(_nested_values, objects)))
            names |= {path: None for path in paths if normalize_column_name(path) in expected_paths}
        first_malformed = first_malformed or next(iter(malformed), None)
        check_width(source.file, names)
        if first_malformed and not names:
            raise UsageError(
                f"{source.file.name} is not JSON Lines: it starts with {first_malformed.text[:40]!r}. "
                "Write one object on each line, with no array around them."
            )
        if names and source.expected_columns <= set(map(normalize_column_name, names)):
            break
    return FileHeader(list(names))


def cut(source: FileSource, size: int) -> Iterator[FileSpan]:
    """Yield spans of bytes. JSON escapes the line breaks within a value, so any other ends a row."""
    return (
        cut_bytes(source, size, lambda data: data.find(b"\n") + 1 or None)
        if can_cut(source, size)
        else iter([FileSpan()])
    )


def count(source: FileSource, span: FileSpan) -> FileSpan:
    """Return the span with its rows counted, which are the lines that are not blank."""
    lines = itertools.chain.from_iterable(block.split(b"\n") for block in _line_blocks(source, span))
    return FileSpan(span.start, span.stop, sum(map(bool, map(bytes.strip, lines))))


def read(source: FileSource, span: FileSpan, columns: Sequence[str]) -> Iterator[ParsedBatch]:
    """Yield the span's rows, with null for a missing key."""
    by_normal_form = {normalize_column_name(name): name for name in columns}
    for block in _line_blocks(source, span):
        table = _parse_flat(block)
        others = set(table.schema.names).difference(columns) if table else set()
        if table and by_normal_form.keys().isdisjoint(map(normalize_column_name, others)):
            yield ParsedBatch(make_batch({name: _column(table, name) for name in columns}, len(table)))
            continue
        objects, malformed = _parse_lines(block.split(b"\n"))
        keys = set().union(*objects)
        if any("." in name and name not in keys for name in columns):
            objects = [_nested_values(row) | row for row in objects]
            keys = set().union(*objects)
        for key in keys.difference(columns):
            name = by_normal_form.get(normalize_column_name(key))
            if name and any(key in row and name not in row for row in objects):
                raise UsageError(f"{source.file.name} spells one key as {quote_names([name, key])}. Spell it one way.")
        arrays = {name: cells_to_array([row.get(name) for row in objects]) for name in columns}
        yield ParsedBatch(make_batch(arrays, len(objects)), malformed)


def _nested_values(row: JsonObject) -> JsonObject:
    """Return the values within an object's objects, by their paths."""
    nested: JsonObject = {}
    for key, value in row.items():
        if isinstance(value, dict):
            nested |= {f"{key}.{path}": inner for path, inner in (_nested_values(value) | value).items()}
    return nested


def _line_blocks(source: FileSource, span: FileSpan) -> Iterator[bytes]:
    """Yield whole lines, about `BATCH_BYTES` at a time, with only line feeds between them and none at the end."""
    with open_text(source, span) as stream:
        rest = stream.read(len(codecs.BOM_UTF8)).removeprefix(codecs.BOM_UTF8)
        while block := stream.read(BATCH_BYTES):
            text = rest + block
            lines, _, rest = (text.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in text else text).rpartition(
                b"\n"
            )
            if len(rest) >= MAX_ROW_BYTES:
                raise long_row_error(source.file)
            yield lines
    if rest.lstrip().startswith(b"{") and (malformed := _parse_lines([rest])[1]):
        raise damaged_file_error(source.file, f"it ends within the row {malformed[0].text[:80]!r}")
    yield rest


def _parse_flat(block: bytes) -> pa.Table | None:
    """Return lines that are all objects of plain values as `cells_to_array` would type them, or else None."""
    data = np.frombuffer(block, np.uint8)
    starts = line_starts_in(data, b"\n")
    stops = np.append(starts[1:] - 1, len(data))
    # No object then spans two lines, and the number of rows will show whether two share one.
    if (starts == stops).any() or (data[starts] != ord("{")).any() or (data[stops - 1] != ord("}")).any():
        return None
    step = len(starts) // SAMPLED_LINES + 1
    sample, _ = _parse_lines([block[start:stop] for start, stop in zip(starts[::step], stops[::step], strict=True)])
    if not (schema := _flat_schema(sample)):
        return None
    try:
        table = pyarrow.json.read_json(
            pa.BufferReader(block),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(block) + 1),
            pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="error"),
        )
        table.validate(full=True)  # the reader does not check UTF-8
    except pa.ArrowInvalid:
        return None
    floats = (column for column in table.columns if pa.types.is_floating(column.type))
    # A long id among fractions would be rounded. And Arrow takes more spellings of NaN and infinity than Python does.
    is_exact = all(pc.all(pc.less(pc.abs(column), MAX_EXACT_FLOAT)).as_py() for column in floats)
    return table if is_exact and len(table) == len(starts) else None


def _flat_schema(objects: Sequence[JsonObject]) -> pa.Schema | None:
    """Return the type of each key, or None unless each has values of one plain type."""
    fields: dict[str, pa.DataType] = {}
    for key in dict.fromkeys(itertools.chain.from_iterable(objects)):
        kinds = frozenset(type(row.get(key)) for row in objects) - {type(None)}
        if kinds not in _PLAIN_TYPES or len(fields) == MAX_FLAT_KEYS:
            return None
        fields[key] = _PLAIN_TYPES[kinds]
    return pa.schema(fields)


def _column(table: pa.Table, name: str) -> pa.Array:
    return table[name].combine_chunks() if table.schema.get_field_index(name) >= 0 else pa.nulls(len(table))


def _parse_lines(lines: Iterable[bytes]) -> tuple[list[JsonObject], list[MalformedRow]]:
    objects: list[JsonObject] = []
    malformed = []
    for line in filter(bytes.strip, lines):
        try:
            value = pydantic_core.from_json(line)
        except ValueError:
            value = None
        if isinstance(value, dict):
            objects.append(value)
        else:
            malformed.append(MalformedRow(len(objects), "is not a JSON object", line.decode()))
    return objects, malformed
