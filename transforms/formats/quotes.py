"""What a CSV file's quotes decide: where it can be cut, and whether a stray one swallows rows."""

import re
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from liftline.errors import UsageError
from liftline.storage import File
from liftline.transforms.formats.layout import Layout
from liftline.transforms.formats.span import BATCH_BYTES, Span, open_span

QUOTE, NEWLINE = ord('"'), ord("\n")


def row_starts(file: File, layout: Layout, size: int) -> Iterator[int]:
    """Offsets about `size` apart, after line breaks that follow an even number of quotes and so end a row."""
    may_open = np.frombuffer(f'"\n\r{layout.separator}'.encode(), np.uint8)
    start, offset, quotes_before, previous, header_lines = 0, 0, 0, NEWLINE, layout.lines
    last_start = file.size - min(size // 2, BATCH_BYTES)  # a row of sums is found by comparing it with those above
    with open_span(file, Span()) as stream:
        while len(block := np.frombuffer(stream.read(min(size, BATCH_BYTES)), np.uint8)):
            quotes = np.flatnonzero(block == QUOTE)
            opening = quotes[quotes_before % 2 :: 2]
            opening = opening[offset + opening > 3]  # past a byte-order mark
            if not np.isin(np.where(opening, block[opening - 1], previous), may_open).all():
                break  # a quote inside an unquoted field (5" disk) spoils the count: keep the rest whole
            if header_lines > 0:
                header_lines -= int(np.count_nonzero(block == NEWLINE))
            elif offset - start >= size:
                breaks = np.flatnonzero(block == NEWLINE)
                outside = breaks[(np.searchsorted(quotes, breaks) + quotes_before) % 2 == 0]
                if len(outside) and (stop := offset + int(outside[0]) + 1) < last_start:
                    yield (start := stop)
            offset, quotes_before, previous = offset + len(block), quotes_before + len(quotes), block[-1]


def refuse_swallowed_rows(batch: pa.RecordBatch, file: File, separator: str) -> None:
    """Two stray quotes are valid CSV, but make one field of all the rows between them."""
    for at, column in enumerate(batch.columns):
        if (np.frombuffer(column.buffers()[2] or b"", np.uint8) == NEWLINE).any():
            for field in column.filter(pc.match_substring(column, "\n")).cast(pa.binary()).to_pylist():
                if _holds_rows(field, separator.encode(), at, batch.num_columns - 1):
                    raise swallowing(file, field[:40].decode(errors="replace"))


def _holds_rows(field: bytes, separator: bytes, before: int, separators: int) -> bool:
    """Whether a field of several lines has the shape of rows. Each row has `separators`, some `before` this field."""
    counts = [line.count(separator) for line in field.splitlines() if line]
    if len(counts) < 2 or any(count != separators for count in counts[1:-1]):
        return False
    if len(counts) - 2 >= (1 if separators > 2 else 3):
        return True
    # A few lines must also complete the rows at both ends.
    # Prose has white space after a comma, and rows have digits.
    prose = re.search(re.escape(separator) + rb"\s", field) or not re.search(rb"\d", field)
    may_be_prose = prose and separators and separator != b"\t"
    return (counts[0], counts[-1]) == (separators - before, before) and not may_be_prose


def swallowing(file: File, text: str) -> UsageError:
    return UsageError(
        f"{file.name} has a quote that is never closed or swallows whole rows, starting at {text[:60]!r}. "
        "Remove the stray quote, or save the file as Parquet."
    )
