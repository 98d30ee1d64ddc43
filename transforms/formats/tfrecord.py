"""TFRecord files of tf.Example, decoded by tfx-bsl."""

import io
import itertools
import struct
from collections.abc import Iterator, Sequence

import google_crc32c
import pyarrow as pa
import pyarrow.compute as pc
from tfx_bsl.coders.example_coder import ExamplesToRecordBatchDecoder

from liftline import storage
from liftline.errors import UsageError
from liftline.transforms.formats.span import BATCH_BYTES, Span, is_compressed, open_span

SUFFIX = "tfrecords?"
TYPED = True
HEAD, CHECKSUM = struct.Struct("<QI"), struct.Struct("<I")
FRAME_BYTES = HEAD.size + CHECKSUM.size


def names(file: storage.File) -> list[str]:
    return next((_decode(records).schema.names for records in _blocks(file, Span())), [])


def cut(file: storage.File, size: int) -> Iterator[Span]:
    start = stop = rows = 0
    if not is_compressed(file) and file.size > size:
        for record in itertools.chain.from_iterable(_blocks(file, Span())):
            if stop - start >= size:
                yield Span(start, stop, rows)
                start, rows = stop, 0
            stop, rows = stop + len(record) + FRAME_BYTES, rows + 1
    yield Span(start)


def read(file: storage.File, span: Span, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
    for records in _blocks(file, span):
        decoded = _decode(records)
        batch = pa.record_batch([pa.nulls(len(records))], ["length"]).select([])
        for name in columns:
            found = name in decoded.schema.names
            batch = batch.append_column(name, _unwrapped(decoded[name]) if found else pa.nulls(len(records)))
        yield batch


def _decode(records: list[bytes]) -> pa.RecordBatch:
    try:
        return ExamplesToRecordBatchDecoder().DecodeBatch(records)
    except RuntimeError as error:
        raise pa.ArrowInvalid(f"its records are not tf.Example messages of one shape ({error})") from error


def _unwrapped(column: pa.Array) -> pa.Array:
    """tf.Example has only lists: one that never holds two values is a plain column."""
    if pa.types.is_null(column.type) or (pc.max(pc.list_value_length(column)).as_py() or 0) > 1:
        return column
    filled = pc.greater(pc.list_value_length(column), 0)
    return column.values.take(pc.if_else(filled, column.offsets[:-1], None))


def _blocks(file: storage.File, span: Span) -> Iterator[list[bytes]]:
    """Checked records, about `BATCH_BYTES` at a time."""
    damaged = UsageError(f"{file.name} is cut off, damaged or not a TFRecord file. Write it again.")
    records, taken = [], 0
    with open_span(file, span) as unbuffered:
        stream = io.BufferedReader(unbuffered, 1 << 20)
        while head := stream.read(HEAD.size):
            length, checksum = HEAD.unpack(head.ljust(HEAD.size))
            if checksum != _checksum(head[:8]):
                raise damaged
            records.append(stream.read(length))
            if stream.read(CHECKSUM.size) != CHECKSUM.pack(_checksum(records[-1])):
                raise damaged
            taken += length
            if taken >= BATCH_BYTES:
                yield records
                records, taken = [], 0
    if records:
        yield records


def _checksum(data: bytes) -> int:
    crc = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
