"""CSV, read as text: what a column means is decided once for the whole input, never block by block."""

import csv
import dataclasses
import functools
import io
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from liftline.errors import UsageError
from liftline.storage import File
from liftline.transforms.formats.span import BATCH_BYTES, Span, is_compressed, open_span

SUFFIX = "csv|tsv|txt"
TYPED = False
SEPARATORS = ",;\t|"
HEADER_BYTES = 1 << 20
QUOTE, NEWLINE = ord('"'), ord("\n")


@dataclasses.dataclass(frozen=True)
class _Header:
    names: list[str]
    separator: str
    lines: int  # up to the first row of data


def names(file: File) -> list[str]:
    return _header(file).names


def cut(file: File, size: int) -> Iterator[Span]:
    """Cut at line breaks that follow an even number of quotes, and so stand outside any field."""
    start = 0
    if not is_compressed(file) and file.size > size:
        may_open = np.frombuffer(f'"\n\r{_header(file).separator}'.encode(), np.uint8)
        offset, quotes_before, previous = 0, 0, NEWLINE
        with open_span(file, Span()) as stream:
            while len(block := np.frombuffer(stream.read(min(size, BATCH_BYTES)), np.uint8)):
                quotes = np.flatnonzero(block == QUOTE)
                opening = quotes[quotes_before % 2 :: 2]
                opening = opening[offset + opening > 3]  # past a byte-order mark
                if not np.isin(np.where(opening, block[opening - 1], previous), may_open).all():
                    break  # a quote inside an unquoted field (5" disk) spoils the count: keep the rest whole
                if offset - start >= size:
                    breaks = np.flatnonzero(block == NEWLINE)
                    outside = breaks[(np.searchsorted(quotes, breaks) + quotes_before) % 2 == 0]
                    if len(outside) and (stop := offset + int(outside[0]) + 1) < file.size:
                        yield Span(start, stop)
                        start = stop
                offset, quotes_before, previous = offset + len(block), quotes_before + len(quotes), block[-1]
    yield Span(start)


def read(file: File, span: Span, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
    header = _header(file)
    # By position, because names may repeat. Other columns stay bytes: they only tell which rows are empty.
    types = {str(at): pa.string() if name in columns else pa.binary() for at, name in enumerate(header.names)}
    last_field = b""
    with open_span(file, span) as stream:
        for batch in _parse(stream, header, types, skip=0 if span.start else header.lines):
            if len(batch):
                last_field = batch.column(len(types) - 1)[-1:].cast(pa.binary())[0].as_py() or b""
            _refuse_swallowed_rows(batch, file, header.separator)
            wanted = batch.select([header.names.index(name) for name in columns])
            wanted = wanted.rename_columns(list(columns)) if columns else wanted
            if all(column.null_count for column in batch.columns):
                filled = functools.reduce(pc.or_, map(pc.is_valid, batch.columns))
                wanted = wanted.filter(filled) if columns else wanted[: filled.true_count]
            yield wanted
    if b"\n" in last_field and not _ends_in_quote(file, span):  # Arrow lets the end of the file close a quote
        raise UsageError(f"{file.name} has a quote that is never closed, and it swallows the rows after it.")


def _refuse_swallowed_rows(batch: pa.RecordBatch, file: File, separator: str) -> None:
    """Two stray quotes are valid CSV, but make one field of all the rows between them."""
    fewest, separators = 1 if batch.num_columns > 3 else 3, batch.num_columns - 1
    for column in batch.columns:
        if separators and (np.frombuffer(column.buffers()[2] or b"", np.uint8) == NEWLINE).any():
            for field in column.filter(pc.match_substring(column, "\n")).cast(pa.binary()).to_pylist():
                inner = [line for line in field.splitlines()[1:-1] if line]
                if len(inner) >= fewest and all(line.count(separator.encode()) == separators for line in inner):
                    raise UsageError(
                        f"{file.name} has a quoted field that swallows whole rows, starting at "
                        f"{field[:40].decode(errors='replace')!r}. Remove the stray quote, or save the file as Parquet."
                    )


def _ends_in_quote(file: File, span: Span) -> bool:
    last = b""
    with open_span(file, span) as stream:
        while block := stream.read(BATCH_BYTES):
            last = block.rstrip(f"{SEPARATORS} \r\n".encode()) or last
    return last.endswith(b'"')


def _parse(
    stream: pa.NativeFile, header: _Header, types: dict[str, pa.DataType], skip: int
) -> Iterator[pa.RecordBatch]:
    try:
        yield from pyarrow.csv.open_csv(
            stream,
            pyarrow.csv.ReadOptions(
                column_names=list(types), skip_rows=skip, block_size=BATCH_BYTES, use_threads=False
            ),
            pyarrow.csv.ParseOptions(
                delimiter=header.separator,
                newlines_in_values=True,
                invalid_row_handler=lambda row: "error" if row.text.strip(SEPARATORS + " ") else "skip",
            ),
            pyarrow.csv.ConvertOptions(column_types=types, null_values=[""], strings_can_be_null=True),
        )
    except pa.ArrowInvalid as error:
        if "Empty CSV file" not in str(error) and "Could not skip initial" not in str(error):
            raise


def _header(file: File) -> _Header:
    with open_span(file, Span()) as stream:
        text = stream.read(HEADER_BYTES).decode("utf-8-sig", errors="replace")
    if "\0" in text:
        raise UsageError(f"{file.name} is not UTF-8 text. Save it as CSV in UTF-8.")
    first = next((line for line in text.splitlines() if line.strip(SEPARATORS + " ")), "")
    separator = max(SEPARATORS, key=lambda each: len(next(csv.reader([first], delimiter=each))))
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator)
    found = next((row for row in reader if "".join(row).strip()), [])
    return _Header(found, separator, reader.line_num)
