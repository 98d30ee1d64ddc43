"""Avro container files, cut between blocks. fastavro gives Python values, to which the file's schema gives types."""

import contextlib
import io
from collections.abc import Iterator, Sequence
from typing import Any

import cramjam
import fastavro
import pyarrow as pa

from liftline.errors import UsageError
from liftline.ingest.formats import arrays
from liftline.ingest.formats.base import (
    FileHeader,
    FileSource,
    FileSpan,
    ParsedBatch,
    cut_bytes,
    describe_error,
    is_compressed,
    open_seekable,
)

SUFFIXES = ("avro",)
SIGNATURE = rb"Obj\x01"
TYPED = True

READ_BUFFER_BYTES = 1 << 20
SYNC_BYTES = 16

_PRIMITIVE_TYPES = {
    "null": pa.null(),
    "boolean": pa.bool_(),
    "int": pa.int32(),
    "long": pa.int64(),
    "float": pa.float32(),
    "double": pa.float64(),
    "bytes": pa.binary(),
    "fixed": pa.binary(),
    "string": pa.string(),
    "enum": pa.string(),
}
_LOGICAL_TYPES = {
    "date": pa.date32(),
    "time-millis": pa.time64("us"),
    "time-micros": pa.time64("us"),
    "timestamp-millis": pa.timestamp("us", "UTC"),
    "timestamp-micros": pa.timestamp("us", "UTC"),
    "timestamp-nanos": pa.timestamp("ns", "UTC"),
    "local-timestamp-millis": pa.timestamp("us"),
    "local-timestamp-micros": pa.timestamp("us"),
    "local-timestamp-nanos": pa.timestamp("ns"),
}


def header(source: FileSource) -> FileHeader:
    """Return the fields of the file's records, and those of the records within them."""
    with _open_blocks(source) as (blocks, _):
        return FileHeader(arrays.leaf_names(_schema(source, blocks)))


def cut(source: FileSource, size: int) -> Iterator[FileSpan]:
    """Yield spans of bytes that hold whole blocks. Each block ends with the same marker, and so does the file."""
    if source.file.size <= max(size, SYNC_BYTES) or is_compressed(source):
        return iter([FileSpan()])
    with open_seekable(source) as stored:
        marker = stored.read_at(SYNC_BYTES, source.file.size - SYNC_BYTES)
    return cut_bytes(source, size, lambda data: data.find(marker) + SYNC_BYTES if marker in data else None, SYNC_BYTES)


def count(source: FileSource, span: FileSpan) -> FileSpan:
    """Return the span with its rows counted, which each block states."""
    with _open_blocks(source) as (blocks, stream):
        rows = sum(block.num_records for block in _blocks_in(span, blocks, stream))
        return FileSpan(span.start, stream.tell(), rows)


def read(source: FileSource, span: FileSpan, columns: Sequence[str]) -> Iterator[ParsedBatch]:
    """Yield the span's rows."""
    with _open_blocks(source) as (blocks, stream):
        schema = _schema(source, blocks)
        fields = [schema.field(name) for name in arrays.root_names(schema, columns)]
        own_blocks = _blocks_in(span, blocks, stream)
        for batch in arrays.rebatch(_to_batch(list(block), fields) for block in own_blocks):
            yield ParsedBatch(arrays.select_leaves(batch, columns))


def _blocks_in(span: FileSpan, blocks: fastavro.block_reader, stream: io.BufferedReader) -> Iterator[Any]:
    if span.start:
        stream.seek(span.start)
    remaining = iter(blocks)
    while (span.stop is None or stream.tell() < span.stop) and (block := next(remaining, None)):
        yield block


@contextlib.contextmanager
def _open_blocks(source: FileSource) -> Iterator[tuple[fastavro.block_reader, io.BufferedReader]]:
    with open_seekable(source) as stored:
        stream = io.BufferedReader(stored, READ_BUFFER_BYTES)
        try:
            yield fastavro.block_reader(stream), stream
        except UsageError:
            raise
        except (ValueError, IndexError, OverflowError, cramjam.DecompressionError) as error:
            # The file is damaged, or has a rare codec, whose library the error names.
            raise UsageError(f"Cannot read {source.file.name} as Avro: {describe_error(error)}.") from error


def _schema(source: FileSource, blocks: fastavro.block_reader) -> pa.Schema:
    record = _arrow_type(blocks.writer_schema, {})
    if not pa.types.is_struct(record):
        raise UsageError(f"{source.file.name} holds Avro values that are no records, so it has no columns.")
    return pa.schema(record)


def _arrow_type(schema: Any, named: dict[str, pa.DataType]) -> pa.DataType:
    """Return the Arrow type for an Avro schema. `named` gathers the types that it defines and may refer to later."""
    if isinstance(schema, str):
        return (_PRIMITIVE_TYPES | named).get(schema, pa.string())  # any other is a record within itself
    if isinstance(schema, list):
        types = {_arrow_type(branch, named) for branch in schema} - {pa.null()}
        if len(types) > 1 and types <= {pa.int32(), pa.int64()}:
            return pa.int64()
        if len(types) > 1 and all(pa.types.is_integer(kind) or pa.types.is_floating(kind) for kind in types):
            return pa.float64()
        return types.pop() if len(types) == 1 else pa.string()

    if schema.get("logicalType") == "decimal":
        kind = pa.decimal256(76, schema.get("scale", 0))
    elif schema.get("logicalType") in _LOGICAL_TYPES:
        kind = _LOGICAL_TYPES[schema["logicalType"]]
    elif schema["type"] == "record":
        kind = pa.struct({field["name"]: _arrow_type(field["type"], named) for field in schema["fields"]})
    elif schema["type"] == "array":
        kind = pa.list_(_arrow_type(schema["items"], named))
    elif schema["type"] == "map":
        kind = pa.map_(pa.string(), _arrow_type(schema["values"], named))
    elif schema.get("logicalType") == "uuid" and schema["type"] == "fixed":
        kind = pa.uuid()
    else:
        kind = _arrow_type(schema["type"], named)
    if "name" in schema:
        named[schema["name"]] = kind
    return kind


def _to_batch(records: list[Any], fields: Sequence[pa.Field]) -> pa.RecordBatch:
    columns = {}
    for field in fields:
        values = [record[field.name] for record in records]
        try:
            columns[field.name] = pa.array(values, field.type)
        except (pa.ArrowInvalid, pa.ArrowTypeError):
            columns[field.name] = pa.array([_with_text(value, field.type) for value in values], field.type)
    return arrays.make_batch(columns, len(records))


def _with_text(value: Any, kind: pa.DataType) -> Any:
    """Return the value with text wherever its type has text: for a UUID, or a union of several types."""
    if value is None:
        return None
    if pa.types.is_struct(kind):
        return {field.name: _with_text(value[field.name], field.type) for field in kind}
    if pa.types.is_list(kind):
        return [_with_text(item, kind.value_type) for item in value]
    if pa.types.is_map(kind):
        return {key: _with_text(item, kind.item_type) for key, item in value.items()}
    return str(value) if kind == pa.string() else value
