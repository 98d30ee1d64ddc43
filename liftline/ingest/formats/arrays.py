"""The many types that files hold, as the plain Arrow columns that the rest of Liftline reads.

In a typed file, each field of a struct is a column of its own, named like `geo.region`, and a UUID is text. In JSON and
workbooks each cell has a type of its own, so a column is typed only where its cells agree.
"""

import contextlib
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from liftline.ingest.formats.base import BATCH_BYTES

MAX_BATCH_ROWS = 1 << 18
UUID_BYTES = 16

CELL_TYPES = {int: pa.int64(), float: pa.float64(), bool: pa.bool_(), str: pa.string()}
_BINARY_TYPES = frozenset(kind.id for kind in (pa.binary(), pa.large_binary(), pa.binary_view(), pa.binary(1)))
# All extension types have the id of UUIDs.
_CONVERTED_TYPES = _BINARY_TYPES | {pa.struct([]).id, pa.uuid().id, pa.string_view().id}


def make_batch(columns: dict[str, pa.Array], rows: int) -> pa.RecordBatch:
    """Return a batch of the `columns`, which has its length even if there are none."""
    return pa.record_batch(columns) if columns else pa.record_batch([pa.nulls(rows)], ["length"]).select([])


def rebatch(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Yield the same rows in batches of about `BATCH_BYTES`, by slicing large batches and joining small ones."""
    pending: list[pa.RecordBatch] = []
    pending_rows = 0
    for batch in filter(len, batches):
        max_rows = min(max(BATCH_BYTES * len(batch) // max(batch.nbytes, 1), 1), MAX_BATCH_ROWS)
        for start in range(0, len(batch), max_rows):
            part = batch[start : start + max_rows]
            if pending and (pending_rows + len(part) > max_rows or part.schema != pending[0].schema):
                yield pa.concat_batches(pending)
                pending, pending_rows = [], 0
            pending.append(part)
            pending_rows += len(part)
    if pending:
        yield pa.concat_batches(pending)


def leaf_names(fields: Iterable[pa.Field]) -> list[str]:
    """Return the names of a schema's columns, with each struct replaced by the paths to its fields."""
    names = []
    for field in fields:
        if pa.types.is_struct(field.type):
            names += [f"{field.name}.{name}" for name in leaf_names(field.type)]
        else:
            names.append(field.name)
    return names


def root_names(schema: pa.Schema, columns: Sequence[str]) -> list[str]:
    """Return the top-level columns that hold some `leaf_names`."""
    wanted = set(columns)
    return [field.name for field in schema if wanted.intersection(leaf_names([field]))]


def select_leaves(batch: pa.RecordBatch, columns: Sequence[str]) -> pa.RecordBatch:
    """Return the `columns`, which are among the batch's `leaf_names`, in plain types."""
    if not any(kind.id in _CONVERTED_TYPES or _holds_views(kind) for kind in batch.schema.types):
        return batch if batch.schema.names == list(columns) else batch.select(columns)
    leaves = dict(_leaves(batch.schema.names, batch.columns))
    return make_batch({name: _to_plain_type(leaves[name]) for name in columns}, len(batch))


def _leaves(names: Iterable[str], columns: Iterable[pa.Array]) -> Iterator[tuple[str, pa.Array]]:
    for name, column in zip(names, columns, strict=True):
        if pa.types.is_struct(column.type):
            yield from _leaves((f"{name}.{field.name}" for field in column.type), column.flatten())
        else:
            yield name, column


def _to_plain_type(column: pa.Array) -> pa.Array:
    if column.type == pa.uuid():
        return _map_distinct(column.storage, _uuid_text)
    if isinstance(column, pa.ExtensionArray):
        return column.storage
    if column.type == pa.string_view():  # as Polars writes text; Arrow has few functions for it
        return column.cast(pa.string())
    if _holds_views(column.type):
        if pa.types.is_dictionary(column.type):
            return column.dictionary.cast(pa.string()).take(column.indices)
        offsets = pc.subtract(column.offsets, column.offsets[0])
        return pa.LargeListArray.from_arrays(offsets, _to_plain_type(column.flatten()), mask=column.is_null())
    if column.type == pa.binary(UUID_BYTES):
        return _map_distinct(column, _binary_text)
    if column.type.id in _BINARY_TYPES:
        try:
            column.cast(pa.string())
        except pa.ArrowInvalid:  # such as a hash, or a UUID that is not marked as one
            return _map_distinct(column, _binary_text)
    return column


def _holds_views(kind: pa.DataType) -> bool:
    is_container = isinstance(kind, pa.DictionaryType | pa.LargeListType)
    return is_container and (kind.value_type == pa.string_view() or _holds_views(kind.value_type))


def _map_distinct(column: pa.Array, to_text: Callable[[bytes], str]) -> pa.Array:
    encoded = column.cast(pa.binary()).dictionary_encode()
    return pa.array(map(to_text, encoded.dictionary.to_pylist()), pa.string()).take(encoded.indices)


def _uuid_text(value: bytes) -> str:
    digits = value.hex()
    return f"{digits[:8]}-{digits[8:12]}-{digits[12:16]}-{digits[16:20]}-{digits[20:]}"


def _binary_text(value: bytes) -> str:
    """Return the bytes as text if they are UTF-8, and else in hexadecimal. A value reads the same in every batch.

    Only some programs mark a UUID as one, so any 16 bytes that are no printable text are written as a UUID.
    """
    with contextlib.suppress(UnicodeDecodeError):
        if (text := value.decode()).isprintable() or len(value) != UUID_BYTES:
            return text
    return _uuid_text(value) if len(value) == UUID_BYTES else value.hex()


def pandas_range_index(schema: pa.Schema, rows: Callable[[], int]) -> dict[str, range]:
    """Return a named index that pandas stored only as its bounds, by its name.

    `rows` counts the file's rows. Programs that copy a part of a file keep its bounds, which are then of no use.
    """
    stored = (schema.pandas_metadata or {}).get("index_columns", [])
    ranges = [index for index in stored if isinstance(index, dict) and index.get("name") is not None]
    indexes = {str(index["name"]): range(index["start"], index["stop"], index["step"]) for index in ranges}
    return {name: index for name, index in indexes.items() if name not in schema.names and len(index) == rows()}


def with_range_index(batch: pa.RecordBatch, indexes: dict[str, range], first_row: int) -> pa.RecordBatch:
    """Return the batch with its part of each index as a further column."""
    for name, index in indexes.items():
        rows = np.arange(first_row, first_row + len(batch))
        batch = batch.append_column(name, pa.array(index.start + index.step * rows))
    return batch


def cells_to_array(cells: Sequence[Any]) -> pa.Array:
    """Return a column that is typed where the cells agree, and otherwise text with every digit. None is a blank."""
    kinds = set(map(type, cells)) - {type(None)}
    with contextlib.suppress(pa.ArrowInvalid, pa.ArrowTypeError, OverflowError):
        if kinds == {dict}:
            return pa.array(cells, pa.map_(pa.string(), pa.float64()))
        if kinds in ({list}, {int, float}, set()):
            return pa.array(cells)
        if len(kinds) == 1 and (kind := CELL_TYPES.get(kinds.pop())):
            return pa.array(cells, kind)
    return pa.array([None if cell is None else cell_to_text(cell) for cell in cells], pa.string())


def cell_to_text(cell: Any) -> str:
    """Return a cell's value as text that reads back as the same value."""
    if isinstance(cell, bool | list | dict):
        return json.dumps(cell, ensure_ascii=False)
    if isinstance(cell, float):  # with a fourth place, 1.234 can never be taken for thousands
        return re.sub(r"\.\d{3}$", r"\g<0>0", repr(cell)).replace("e", "E")
    return "" if cell is None else str(cell)
