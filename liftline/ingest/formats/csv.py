"""CSV and other delimited text, cut between rows.

Every column is read as text: what it means is decided once for the whole table, and never block by block. `dialect`
finds the layout, `quotes` gives blocks of whole rows, Arrow parses those, and `non_data_rows` drops what is no data.
"""

import codecs
import functools
import itertools
from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from liftline.errors import UsageError
from liftline.ingest.formats.arrays import make_batch
from liftline.ingest.formats.base import (
    BATCH_BYTES,
    MAX_FIELD_BYTES,
    FileHeader,
    FileSource,
    FileSpan,
    MalformedRow,
    ParsedBatch,
    cut_bytes,
    damaged_file_error,
    open_span,
)
from liftline.ingest.formats.dialect import (
    COMMON_SEPARATORS,
    RARE_SEPARATORS,
    CsvLayout,
    detect_layout,
    single_byte,
    unnamed_field_error,
)
from liftline.ingest.formats.non_data_rows import count_plain_lines, count_rows, drop_non_data_rows
from liftline.ingest.formats.text import can_cut, encoding_of, open_text

SUFFIXES = ("csv", "tsv", "txt", "tab", "psv", "dat", "data", "inter")
SIGNATURE = None
TYPED = False

MAX_MALFORMED_IN_A_ROW = 10_000


def header(source: FileSource) -> FileHeader:
    """Return the names in the file's header, or those of `--columns`."""
    if not (layout := detect_layout(source)):
        return FileHeader([])
    marks = [*COMMON_SEPARATORS, RARE_SEPARATORS[0]]
    may_be_unsplit = len(layout.names) == 1 or any(mark in name for name in layout.names for mark in marks)
    fix = " If they are split wrongly, give --separator." if may_be_unsplit else ""
    return FileHeader(layout.names, layout.separator == ",", fix + layout.fix, layout.has_own_names)


def cut(source: FileSource, size: int) -> Iterator[FileSpan]:
    """Yield spans of bytes that end with a line. `count` tells whether that was within quotes."""
    if not (can_cut(source, size) and (layout := detect_layout(source)) and layout.separator.isascii()):
        return iter([FileSpan()])
    least_last = max(min(size // 2, BATCH_BYTES), 1)  # totals are found by the rows above them
    return cut_bytes(source, max(size, len(layout.preamble)), layout.quoting.guess_row_start, least_last=least_last)


def count(source: FileSource, span: FileSpan) -> FileSpan:
    """Return the span with its rows counted, and extended if its last line break is within quotes."""
    layout, encoding = detect_layout(source), encoding_of(source)
    assert layout and span.stop
    preamble = 0 if span.start else len(layout.preamble if encoding == "utf-8" else layout.preamble.decode())
    rows, stop, length = 0, span.stop, span.stop - span.start
    # How a quote is meant can depend on whether a later one closes it.
    with open_span(source, FileSpan(span.start, min(span.stop + 2 * MAX_FIELD_BYTES, source.file.size))) as stream:
        for block in layout.quoting.blocks(stream, BATCH_BYTES, preamble, until=length):
            text = bytes(block.text) if encoding == "utf-8" else codecs.decode(block.text, encoding).encode()
            lines = count_plain_lines(text, layout) if block.is_regular else None
            rows += count_rows(iter([_parse_block(text, layout)]), layout, source.file) if lines is None else lines
            stop = span.start + max(block.end, length)
    return FileSpan(span.start, stop, rows)


def read(source: FileSource, span: FileSpan, columns: Sequence[str]) -> Iterator[ParsedBatch]:
    """Yield the span's rows as text, with null for an empty field."""
    if not (layout := detect_layout(source)):
        return
    positions = {name: position for position, name in enumerate(layout.names)}
    whole_file = functools.partial(_parse_span, source, FileSpan(), layout)
    for parsed in drop_non_data_rows(_parse_span(source, span, layout), layout, source.file, span, whole_file):
        if layout.has_trailing_separator and _has_values(parsed.batch.columns[-1]):
            raise unnamed_field_error(source.file.name, layout.names[:-1])
        texts = {name: _decode(parsed.batch.column(positions[name]), layout) for name in columns}
        for name, text in texts.items():
            layout.quoting.refuse_unclear_backslashes(name, text)
        yield ParsedBatch(make_batch(texts, len(parsed.batch)), parsed.malformed)


def _has_values(column: pa.Array) -> bool:
    return column.null_count < len(column) and pc.match_substring_regex(column, r"\S").true_count > 0


def _parse_span(source: FileSource, span: FileSpan, layout: CsvLayout) -> Iterator[ParsedBatch]:
    """Yield all columns as bytes, by position, since names may repeat. Those not asked for tell what a row is."""
    with open_text(source, span) as stream:
        for block in layout.quoting.blocks(stream, BATCH_BYTES, 0 if span.start else len(layout.preamble)):
            parsed = _parse_block(block.text, layout)
            if parsed.malformed and (last := parsed.malformed[-1]).position == len(parsed.batch):
                if block.text[-1] not in b"\r\n":
                    raise damaged_file_error(source.file, f"it ends within the row {last.text[:80]!r}")
                if not len(parsed.batch) and len(parsed.malformed) > MAX_MALFORMED_IN_A_ROW:
                    raise UsageError(
                        f"{source.file.name} has {len(parsed.malformed):,} malformed rows on end. The last "
                        f"{last.problem}: {last.text[:200]!r}. Correct the header, or give --separator."
                    )
            yield parsed


def _parse_block(text: bytes | memoryview, layout: CsvLayout) -> ParsedBatch:
    delimiter, malformed, skipped = single_byte(layout.separator), [], itertools.count(1)
    if delimiter != layout.separator:
        text = bytes(text).replace(layout.separator.encode(), delimiter.encode())

    def skip(row: pyarrow.csv.InvalidRow) -> str:
        position = row.number - next(skipped)
        if row.text.strip(f"{COMMON_SEPARATORS}{delimiter} "):
            fields = "one field" if row.actual_columns == 1 else f"{row.actual_columns} fields"
            problem = f"has {fields}, where the header has {row.expected_columns}"
            malformed.append(MalformedRow(position, problem, row.text.replace(delimiter, layout.separator)))
        return "skip"

    types = {str(position): pa.binary() for position in range(len(layout.names))}
    table = pyarrow.csv.read_csv(
        pa.BufferReader(text),
        pyarrow.csv.ReadOptions(column_names=list(types), block_size=len(text) + 1, use_threads=False),
        pyarrow.csv.ParseOptions(delimiter=delimiter, newlines_in_values=True, invalid_row_handler=skip),
        pyarrow.csv.ConvertOptions(column_types=types, null_values=[""], strings_can_be_null=True),
    )
    batches = table.combine_chunks().to_batches()
    return ParsedBatch(batches[0] if batches else pa.RecordBatch.from_pylist([], table.schema), malformed)


def _decode(column: pa.Array, layout: CsvLayout) -> pa.Array:
    try:
        text = column.cast(pa.string())
    except pa.ArrowInvalid as error:
        raise UnicodeError from error
    if (delimiter := single_byte(layout.separator)) != layout.separator:  # it was replaced within quotes too
        text = pc.replace_substring(text, delimiter, layout.separator)
    if layout.padded:
        text = pc.utf8_ltrim(text, " ")
        text = pc.if_else(pc.equal(text, ""), None, text)
    return text
