"""Parquet, cut between row groups or, if one is huge, within it.

A span's unit is the row. Arrow cannot seek within a row group, so the reader of a later part decodes the earlier rows
and drops them. That costs far less than what is done with the rows afterwards, as long as the parts are few.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from liftline import storage
from liftline.ingest.formats import arrays
from liftline.ingest.formats.base import (
    BATCH_BYTES,
    FileHeader,
    FileSource,
    FileSpan,
    ParsedBatch,
    check_fields,
    group_parts,
    open_seekable,
)

SUFFIXES = ("parquet", "pq", "parq")
SIGNATURE = rb"PAR1"
TYPED = True

# Each column of a batch has a fixed cost, so a wide table gets larger batches.
COLUMNS_PER_BATCH_SIZE, MAX_BATCH_SIZES = 128, 4
MIN_PART_ROWS, MAX_PARTS = 1 << 20, 8  # of one row group
READ_AHEAD_BYTES = 128 << 20  # of a remote file
USUAL_PAGE_BYTES = 1 << 20
READER_OPTIONS = {
    "buffer_size": 1 << 18,  # for each column; without it a row group of any size is read whole
    "pre_buffer": False,
    "page_checksum_verification": True,
    "coerce_int96_timestamp_unit": "us",  # in nanoseconds, Spark's 9999-12-31 wraps round to 1816
}


def header(source: FileSource) -> FileHeader:
    """Return the columns, the fields of struct columns, and a named index of pandas."""
    metadata = _metadata(source)
    with open_seekable(source) as stored:
        schema = pq.ParquetFile(stored, metadata=metadata).schema_arrow
    return FileHeader([*arrays.leaf_names(schema), *_range_index(metadata)])


def cut(source: FileSource, size: int) -> Iterator[FileSpan]:
    """Yield spans of rows."""
    metadata, parts = _metadata(source), []
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        count = max(min(group.total_byte_size // size, group.num_rows // MIN_PART_ROWS, MAX_PARTS), 1)
        bounds = [part * group.num_rows // count for part in range(count + 1)]
        parts += [(group.total_byte_size // count, stop - start) for start, stop in itertools.pairwise(bounds)]
    parts = [(part_bytes, rows) for part_bytes, rows in parts if rows]
    first_rows = [0, *itertools.accumulate(rows for _, rows in parts)]
    for span in group_parts(parts, size):
        yield FileSpan(first_rows[span.start], span.stop and first_rows[span.stop], span.rows)


def read(source: FileSource, span: FileSpan, columns: Sequence[str]) -> Iterator[ParsedBatch]:
    """Yield the span's rows."""
    if span.is_preview and not storage.is_local(source.file.path):
        start = _first_batch(FileSource(source.file, member=source.member), tuple(columns))
        yield from start
        span = FileSpan(sum(len(parsed.batch) for parsed in start))
    yield from _read_span(source, span, columns)


@functools.lru_cache(8)
def _first_batch(source: FileSource, columns: tuple[str, ...]) -> list[ParsedBatch]:
    """Return a file's first batch, if it has one. A command looks at it several times, and it costs whole pages."""
    return list(itertools.islice(_read_span(source, FileSpan(is_preview=True), list(columns)), 1))


def _read_span(source: FileSource, span: FileSpan, columns: Sequence[str]) -> Iterator[ParsedBatch]:
    metadata, row = _metadata(source), span.start
    indexes = {name: index for name, index in _range_index(metadata).items() if name in columns}
    with open_seekable(source) as stored:
        for batch in _read_groups(source, stored, metadata, span, [name for name in columns if name not in indexes]):
            yield ParsedBatch(arrays.select_leaves(arrays.with_range_index(batch, indexes, row), columns))
            row += len(batch)


def _metadata(source: FileSource) -> pq.FileMetaData:
    return _read_footer(FileSource(source.file, member=source.member))  # so that the cache is shared


@functools.lru_cache(8)
def _read_footer(source: FileSource) -> pq.FileMetaData:
    with open_seekable(source) as stored:
        return pq.read_metadata(stored)


def _range_index(metadata: pq.FileMetaData) -> dict[str, range]:
    if b'"range"' not in (metadata.metadata or {}).get(b"pandas", b"")[:100]:  # spares a wide file the parsing
        return {}
    return arrays.pandas_range_index(metadata.schema.to_arrow_schema(), lambda: metadata.num_rows)


@dataclasses.dataclass(frozen=True)
class _RowGroup:
    """A row group with the chunks of the wanted columns, and those of its rows that lie within a span."""

    number: int
    size: int  # in rows
    wanted_rows: range
    chunks: list[pq.ColumnChunkMetaData]

    @property
    def stored_bytes(self) -> int:
        return sum(chunk.total_compressed_size for chunk in self.chunks)

    @property
    def batch_rows(self) -> int:
        decoded_bytes = sum(max(chunk.total_uncompressed_size, 4 * chunk.num_values) for chunk in self.chunks)
        batch_bytes = BATCH_BYTES * min(1 + len(self.chunks) // COLUMNS_PER_BATCH_SIZE, MAX_BATCH_SIZES)
        return int(min(max(batch_bytes * self.size // max(decoded_bytes, 1), 1), arrays.MAX_BATCH_ROWS))


def _read_groups(
    source: FileSource, stored: pa.NativeFile, metadata: pq.FileMetaData, span: FileSpan, columns: Sequence[str]
) -> Iterator[pa.RecordBatch]:
    @functools.cache
    def reader(*dictionary_columns: str) -> pq.ParquetFile:
        return pq.ParquetFile(stored, metadata=metadata, read_dictionary=dictionary_columns, **READER_OPTIONS)

    wanted = set(columns)
    groups = _groups_in(span, metadata, wanted)
    for group in groups if storage.is_local(source.file.path) else _fetched_ahead(groups, stored, span.is_preview):
        paths = (chunk.path_in_schema for chunk in group.chunks if _may_be_long(chunk))
        encoded = [path for path in paths if path in wanted]
        batches = reader(*encoded).iter_batches(group.batch_rows, [group.number], columns, use_threads=False)
        for batch in _sliced(batches, group.wanted_rows):
            yield from _decode_gradually(source, arrays.select_leaves(batch, columns), encoded) if encoded else [batch]


def _groups_in(span: FileSpan, metadata: pq.FileMetaData, columns: set[str]) -> Iterator[_RowGroup]:
    first = 0
    for number, group in enumerate(map(metadata.row_group, range(metadata.num_row_groups))):
        stop = group.num_rows if span.stop is None else min(span.stop - first, group.num_rows)
        if rows := range(max(span.start - first, 0), stop):
            chunks = [chunk for chunk in map(group.column, range(group.num_columns)) if _is_within(chunk, columns)]
            yield _RowGroup(number, group.num_rows, rows, chunks)
        first += group.num_rows


def _fetched_ahead(groups: Iterable[_RowGroup], stored: pa.NativeFile, is_preview: bool) -> Iterator[_RowGroup]:
    """Yield row groups, having announced their chunks to the file: those of as many at a time as fit in memory."""
    groups = list(groups)
    sizes = [(group.stored_bytes, None) for group in groups]
    for span in group_parts(sizes, 1 if is_preview else READ_AHEAD_BYTES // 2) if groups else ():
        together = groups[span.start : span.stop]
        last = together[-1]
        needed = (last.batch_rows if is_preview else last.wanted_rows.stop) / last.size if len(together) == 1 else 1
        share = min(needed, READ_AHEAD_BYTES / max(sum(group.stored_bytes for group in together), 1))
        storage.read_ahead(stored, (_byte_range(chunk, share) for group in together for chunk in group.chunks))
        yield from together


def _byte_range(chunk: pq.ColumnChunkMetaData, share: float) -> storage.ByteRange:
    """Return a chunk's bytes, with a window that holds its dictionary and the pages of that `share` of its rows."""
    start = min(filter(None, [chunk.dictionary_page_offset, chunk.data_page_offset]), default=0)
    dictionary, size = max(chunk.data_page_offset - start, 0), chunk.total_compressed_size
    return storage.ByteRange(start, start + size, dictionary + int(share * (size - dictionary)) + USUAL_PAGE_BYTES)


def _sliced(batches: Iterable[pa.RecordBatch], rows: range) -> Iterator[pa.RecordBatch]:
    first = 0
    for batch in batches:
        if first + len(batch) > rows.start:
            yield batch[max(rows.start - first, 0) : rows.stop - first]
        if (first := first + len(batch)) >= rows.stop:
            return


def _is_within(chunk: pq.ColumnChunkMetaData, columns: set[str]) -> bool:
    path = chunk.path_in_schema
    while path and path not in columns:
        path = path.rpartition(".")[0]
    return bool(path)


def _may_be_long(chunk: pq.ColumnChunkMetaData) -> bool:
    """Return whether a chunk may hold a long text that repeats, which is small in the file and huge once decoded."""
    repeats = chunk.physical_type == "BYTE_ARRAY" and chunk.has_dictionary_page
    return bool(repeats and not (chunk.is_stats_set and chunk.statistics.has_min_max))  # long texts get no range


def _decode_gradually(source: FileSource, batch: pa.RecordBatch, encoded: Sequence[str]) -> Iterator[pa.RecordBatch]:
    """Yield the batch with its `encoded` columns as plain text, about `BATCH_BYTES` at a time."""
    check_fields(source.file, batch)
    texts = {name: batch[name] for name in encoded if pa.types.is_dictionary(batch[name].type)}
    size = sum(pc.sum(pc.binary_length(text.dictionary).take(text.indices)).as_py() or 0 for text in texts.values())
    rows = max(BATCH_BYTES * len(batch) // max(size, 1), 1)
    for start in range(0, len(batch), rows):
        part = batch[start : start + rows]
        yield pa.record_batch(
            {name: part[name].dictionary_decode() if name in texts else part[name] for name in part.schema.names}
        )
