"""The binary encoding of a job's results and partial sums, which travel between processes as files.

It is MessagePack, with an extension for each kind of value that sums are made of. Unlike a pickle, a file can only
describe data: decoding builds containers, arrays, and the records, named tuples and enums that it names, and
calls no function of the file's choosing. These files last no longer than their job, so they carry no version.
"""

import collections
import dataclasses
import datetime
import enum
import importlib
import itertools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import msgpack
import numpy as np
import pyarrow as pa

_BUFFER = 127  # the extension code of a reference to a block of bytes
_LENGTH_BYTES = 8
_UNICODE_ERRORS = "surrogatepass"  # a file's name need not be UTF-8


class _Extension(NamedTuple):
    """A kind of value that MessagePack lacks, with its way to simpler values and back."""

    applies: Callable[[Any], bool]
    to_parts: Callable[[Any], Any]
    from_parts: Callable[[Any], Any]


def encode(value: Any) -> bytes:
    """Return the bytes that `decode` turns back into `value`.

    Raises:
        TypeError: The value holds something that is not data, such as a function or an open file.
    """
    buffers: list[memoryview] = []  # kept beside the tree, or each level of nesting would copy them
    tree = _pack(value, buffers)
    # The buffers follow the message, since nothing in one can be longer than 4 GiB.
    header = msgpack.packb([tree, [buffer.nbytes for buffer in buffers]])
    return b"".join([len(header).to_bytes(_LENGTH_BYTES), header, *buffers])


def decode(content: bytes | memoryview) -> Any:
    """Return the value that `encode` was given."""
    view = memoryview(content)
    header_end = _LENGTH_BYTES + int.from_bytes(view[:_LENGTH_BYTES])
    tree, lengths = msgpack.unpackb(view[_LENGTH_BYTES:header_end])
    bounds = list(itertools.accumulate(lengths, initial=header_end))
    if bounds[-1] != len(view):
        raise ValueError(f"The encoded value has {len(view):,} bytes, and should have {bounds[-1]:,}.")
    return _unpack(tree, [bytes(view[start:stop]) for start, stop in itertools.pairwise(bounds)])


def _pack(value: Any, buffers: list[memoryview]) -> bytes:
    def extend(part: Any) -> msgpack.ExtType:
        if isinstance(part, pa.Buffer):
            buffers.append(memoryview(part))
            return msgpack.ExtType(_BUFFER, _pack(len(buffers) - 1, buffers))
        for code, extension in enumerate(_EXTENSIONS):
            if extension.applies(part):
                return msgpack.ExtType(code, _pack(extension.to_parts(part), buffers))
        raise TypeError(f"A {type(part).__qualname__} cannot be stored as data. Make it a dataclass.")

    return msgpack.packb(value, default=extend, strict_types=True, unicode_errors=_UNICODE_ERRORS)


def _unpack(tree: bytes, buffers: list[bytes]) -> Any:
    def restore(code: int, content: bytes) -> Any:
        parts = _unpack(content, buffers)
        return buffers[parts] if code == _BUFFER else _EXTENSIONS[code].from_parts(parts)

    return msgpack.unpackb(tree, ext_hook=restore, strict_map_key=False, unicode_errors=_UNICODE_ERRORS)


def _array_parts(array: np.ndarray) -> list[Any]:
    flat = array.ravel()
    content = flat.tolist() if array.dtype.hasobject else pa.py_buffer(flat.view(np.uint8))
    return [np.lib.format.dtype_to_descr(array.dtype), array.shape, content]


def _array(parts: list[Any]) -> np.ndarray:
    descriptor, shape, content = parts
    dtype = np.lib.format.descr_to_dtype(descriptor)
    flat = np.fromiter(content, dtype, len(content)) if dtype.hasobject else np.frombuffer(content, dtype).copy()
    return flat.reshape(shape)


def ipc_stream(rows: pa.Table | pa.RecordBatch) -> pa.Buffer:
    """Return the rows as an Arrow IPC stream."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, rows.schema) as writer:
        writer.write(rows)
    return sink.getvalue()


def _table(content: bytes) -> pa.Table:
    return pa.ipc.open_stream(content).read_all()


def _batch(content: bytes) -> pa.RecordBatch:
    return pa.ipc.open_stream(content).read_next_batch()


def _schema(content: bytes) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(content))


def _class_name(value: Any) -> list[str]:
    return [type(value).__module__, type(value).__qualname__]


def _find_class(module: str, name: str, is_allowed: Callable[[type], bool]) -> Any:
    """Look up a class that a file names. Only Liftline's own modules are imported for it."""
    owner: Any = importlib.import_module(module) if module.startswith("liftline.") else sys.modules.get(module)
    for part in name.split("."):
        owner = getattr(owner, part, None)
    if not (isinstance(owner, type) and is_allowed(owner)):
        raise ValueError(f"{module}.{name} is no class of data.")
    return owner


def _is_named_tuple(kind: type) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "_fields")


def _is_record(kind: type) -> bool:
    """Return whether a class is just its attributes: a dataclass, or one of Liftline's own that extends no other."""
    return dataclasses.is_dataclass(kind) or (kind.__module__.startswith("liftline.") and kind.__base__ is object)


def _record_parts(value: Any) -> list[Any]:
    kind = type(value)
    names = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else vars(value)
    return [*_class_name(value), {name: getattr(value, name) for name in names}]


def _record(parts: list[Any]) -> Any:
    """Set the attributes as they were, without the constructor, which may derive or check them."""
    module, name, attributes = parts
    instance: Any = object.__new__(_find_class(module, name, _is_record))
    for attribute, value in attributes.items():
        object.__setattr__(instance, attribute, value)
    return instance


def _csr(parts: list[Any]) -> Any:
    import scipy.sparse

    return scipy.sparse.csr_array(tuple(parts[:3]), shape=parts[3])


def _instance_of(kind: type) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, kind)


# A value's code is its place here. The first that applies is taken, so subclasses come before their bases.
_EXTENSIONS = (
    _Extension(lambda value: type(value) is np.ndarray, _array_parts, _array),
    _Extension(_instance_of(np.generic), np.asarray, lambda array: array[()]),
    _Extension(lambda value: _is_record(type(value)), _record_parts, _record),
    _Extension(
        lambda value: _is_named_tuple(type(value)),
        lambda value: [*_class_name(value), list(value)],
        lambda parts: _find_class(parts[0], parts[1], _is_named_tuple)._make(parts[2]),
    ),
    _Extension(
        _instance_of(enum.Enum),
        lambda member: [*_class_name(member), member.value],
        lambda parts: _find_class(parts[0], parts[1], lambda kind: issubclass(kind, enum.Enum))(parts[2]),
    ),
    _Extension(_instance_of(tuple), list, tuple),
    _Extension(_instance_of(set), list, set),
    _Extension(_instance_of(frozenset), list, frozenset),
    _Extension(lambda value: type(value) is collections.Counter, dict, collections.Counter),
    _Extension(_instance_of(int), str, int),  # one of more than 64 bits
    _Extension(_instance_of(datetime.datetime), datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    _Extension(_instance_of(datetime.date), datetime.date.isoformat, datetime.date.fromisoformat),
    _Extension(_instance_of(pa.Table), ipc_stream, _table),
    _Extension(_instance_of(pa.RecordBatch), ipc_stream, _batch),
    _Extension(_instance_of(pa.Array), lambda array: pa.record_batch({"": array}), lambda batch: batch[0]),
    _Extension(_instance_of(pa.ChunkedArray), lambda array: pa.table({"": array}), lambda table: table[0]),
    _Extension(_instance_of(pa.Schema), pa.Schema.serialize, _schema),
    _Extension(_instance_of(pa.DataType), lambda kind: pa.schema({"": kind}), lambda schema: schema[0].type),
    _Extension(
        lambda value: type(value).__name__ == "csr_array",  # by name, to spare other jobs the import
        lambda matrix: [matrix.data, matrix.indices, matrix.indptr, matrix.shape],
        _csr,
    ),
)
