"""TFRecord files of tf.Example, cut between records and decoded by tfx-bsl."""

import dataclasses
import functools
import re
import struct
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import google_crc32c
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from liftline import threads
from liftline.errors import UsageError
from liftline.ingest.formats.arrays import make_batch
from liftline.ingest.formats.base import (
    BATCH_BYTES,
    PROBE_BYTES,
    FileHeader,
    FileSource,
    FileSpan,
    ParsedBatch,
    cut_bytes,
    damaged_file_error,
    is_compressed,
    long_row_error,
    open_span,
)

SUFFIXES = ("tfrecord", "tfrecords")
SIGNATURE = rb".{4}\x00{4}.{4}\n"  # a length, its checksum, and the tag of an Example's one field
TYPED = True

MAX_RECORD_BYTES = 8 * BATCH_BYTES

# A record is framed by its length and that length's checksum before it, and its own checksum after it.
_LENGTH, _PREFIX, CHECKSUM_BYTES = struct.Struct("<Q"), struct.Struct("<QI"), 4
_SHORT_LENGTH = re.compile(rb"(?=.{4}\x00{4}.{4})", re.DOTALL)


def header(source: FileSource) -> FileHeader:
    """Return the features of the first records."""
    return _header(dataclasses.replace(source, expected_columns=frozenset()))  # so that the cache is shared


@functools.lru_cache(64)
def _header(source: FileSource) -> FileHeader:
    return FileHeader(next((_decode(records).schema.names for records in _read_records(source, FileSpan())), []))


def cut(source: FileSource, size: int) -> Iterator[FileSpan]:
    """Yield spans of bytes that start with a length and its checksum. `count` tells whether that was in a record."""
    if source.file.size <= size or is_compressed(source):
        return iter([FileSpan()])
    return cut_bytes(source, size, _find_prefix, _PREFIX.size)


def _find_prefix(data: bytes) -> int | None:
    for match in _SHORT_LENGTH.finditer(data):
        length, checksum = _PREFIX.unpack_from(data, match.start())
        if checksum == _length_checksum(length):
            return match.start()
    return None


def count(source: FileSource, span: FileSpan) -> FileSpan:
    """Return the span with its records counted, and extended to the end of the last."""
    stop, rows = span.start, 0
    for _, bounds in _read_frames(source, span):
        stop, rows = stop + int(bounds[-1]), rows + len(bounds) - 1
    return FileSpan(span.start, stop, rows)


def read(source: FileSource, span: FileSpan, columns: Sequence[str]) -> Iterator[ParsedBatch]:
    """Yield the span's rows, with null for a missing feature."""
    ahead = 0 if span.is_preview else threads.spare()  # tfx-bsl releases the GIL
    for examples in threads.map_ahead(_decode, _read_records(source, span), ahead):
        rows = len(examples)
        features = set(examples.schema.names)
        arrays = {name: _unwrap(examples[name]) if name in features else pa.nulls(rows) for name in columns}
        yield ParsedBatch(make_batch(arrays, rows))


def _decode(records: list[bytes]) -> pa.RecordBatch:
    from tfx_bsl.coders.example_coder import ExamplesToRecordBatchDecoder  # slow to load

    try:
        return ExamplesToRecordBatchDecoder().DecodeBatch(records)
    except RuntimeError as error:
        raise pa.ArrowInvalid(f"its records are not tf.Example messages of one shape ({error})") from error


def _unwrap(column: pa.Array) -> pa.Array:
    """Return a feature that never has two values as a plain column. tf.Example has only lists."""
    if pa.types.is_null(column.type) or (pc.max(pc.list_value_length(column)).as_py() or 0) > 1:
        return column
    has_value = pc.greater(pc.list_value_length(column), 0)
    return column.values.take(pc.if_else(has_value, column.offsets[:-1], None))


def _read_records(source: FileSource, span: FileSpan) -> Iterator[list[bytes]]:
    """Yield records that match their checksums, about `BATCH_BYTES` at a time."""
    for block, bounds in _read_frames(source, span):
        starts, stops = bounds[:-1] + _PREFIX.size, bounds[1:] - CHECKSUM_BYTES
        records = [block[start:stop] for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)]
        checksums = np.fromiter(map(google_crc32c.value, records), np.int64, len(records))
        if (_masked(checksums) != _integers_at(block, stops, "<u4")).any():
            raise _mismatch_error(source)
        yield records


def _read_frames(source: FileSource, span: FileSpan) -> Iterator[tuple[bytes, np.ndarray]]:
    """Yield blocks with the bounds of the framed records in each, for all records that start within the span."""
    left = sys.maxsize if span.stop is None else span.stop - span.start
    with open_span(source, FileSpan(span.start, span.stop and source.file.size)) as stream:
        block = b""
        while left > 0 and (more := stream.read(min(max(left - len(block), PROBE_BYTES), BATCH_BYTES))):
            block += more
            bounds = _frame_bounds(block, left)
            _check_lengths(source, block, bounds[bounds + _PREFIX.size <= min(len(block), left + _PREFIX.size - 1)])
            if len(bounds) > 1:
                yield block, bounds
            block, left = block[bounds[-1] :], left - int(bounds[-1])
    if block and left > 0:
        raise _mismatch_error(source)


def _frame_bounds(block: bytes, until: int) -> np.ndarray:
    """Return 0, and the end of each whole framed record that starts before `until`."""
    size, framing, read_length = len(block), _PREFIX.size + CHECKSUM_BYTES, _LENGTH.unpack_from
    bounds, position, until = [0], 0, min(until, size - framing + 1)
    while position < until and (position := position + read_length(block, position)[0] + framing) <= size:
        bounds.append(position)
    return np.array(bounds)


def _check_lengths(source: FileSource, block: bytes, starts: np.ndarray) -> None:
    lengths, which = np.unique(_integers_at(block, starts, "<u8"), return_inverse=True)
    expected = np.array([_length_checksum(length) for length in lengths.tolist()], np.int64)
    if (expected[which] != _integers_at(block, starts + _LENGTH.size, "<u4")).any():
        raise _mismatch_error(source)
    if lengths.max(initial=0) > MAX_RECORD_BYTES:
        raise long_row_error(source.file)


def _integers_at(block: bytes, offsets: np.ndarray, kind: str) -> np.ndarray:
    at_every_byte = np.ndarray(max(len(block) - np.dtype(kind).itemsize + 1, 0), kind, block, strides=1)
    return at_every_byte[offsets]


def _mismatch_error(source: FileSource) -> UsageError:
    return damaged_file_error(source.file, "a record does not match its checksum")


@functools.lru_cache(4096)
def _length_checksum(length: int) -> int:
    return int(_masked(google_crc32c.value(length.to_bytes(8, "little"))))


def _masked(crc: Any) -> Any:
    """Return a CRC, or an array of them, as TFRecord stores it."""
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
