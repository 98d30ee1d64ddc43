"""Parquet, cut between row groups."""

from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.parquet as pq

from liftline import storage
from liftline.transforms.formats.span import BATCH_BYTES, Span

SUFFIX = "parquet|pq"
TYPED = True
MOST_BATCH_ROWS = 1 << 18
READ_BUFFER_BYTES = 1 << 18  # for each column; without it a row group of any size is read whole


def names(file: storage.File) -> list[str]:
    with storage.open_input(file.path) as raw:
        return pq.read_schema(raw).names


def cut(file: storage.File, size: int) -> Iterator[Span]:
    with storage.open_input(file.path) as raw:
        metadata = pq.read_metadata(raw)
    start = rows = taken = 0
    for group in range(metadata.num_row_groups):
        if taken >= size:
            yield Span(start, group, rows)
            start, rows, taken = group, 0, 0
        rows += metadata.row_group(group).num_rows
        taken += metadata.row_group(group).total_byte_size
    yield Span(start, None, rows)


def read(file: storage.File, span: Span, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
    with storage.open_input(file.path) as raw:
        reader = pq.ParquetFile(raw, buffer_size=READ_BUFFER_BYTES, pre_buffer=False)
        for group in range(reader.num_row_groups)[span.start : span.stop]:
            rows = _batch_rows(reader.metadata.row_group(group), columns)
            yield from reader.iter_batches(rows, [group], columns, use_threads=False)


def _batch_rows(group: pq.RowGroupMetaData, columns: Sequence[str]) -> int:
    chunks = [group.column(number) for number in range(group.num_columns)]
    wanted = set(columns)
    size = sum(
        max(chunk.total_uncompressed_size, 4 * chunk.num_values)
        for chunk in chunks
        if chunk.path_in_schema in wanted or chunk.path_in_schema.split(".")[0] in wanted
    )
    return min(max(BATCH_BYTES * group.num_rows // max(size, 1), 1), MOST_BATCH_ROWS)
