"""A column's values as numbers, text or lists, whatever type its file gave it.

A value that does not fit stops the run with its place. Nothing is retyped or dropped in silence.
"""

import dataclasses
import functools
import json
from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from liftline.errors import UsageError
from liftline.schemas.features import Spelling
from liftline.stats.hashing import pair_keys
from liftline.transforms.columns.numerals import Unclear
from liftline.transforms.columns.places import FILE_NUMBER, ROW, place
from liftline.transforms.columns.quantities import (
    CAST_ERRORS,
    PLAIN,
    Convert,
    converts,
    to_days,
    to_number,
    unreadable,
    words_of,
)
from liftline.transforms.columns.texts import as_stored, is_list, is_text, plain, to_keys, to_label, to_text

# With the functions below, these make this the one module that callers need.
__all__ = [
    "Convert",
    "as_stored",
    "converts",
    "is_list",
    "is_text",
    "plain",
    "to_days",
    "to_keys",
    "to_label",
    "to_number",
    "to_text",
    "unreadable",
    "words_of",
]

SPELLING = b"liftline.spelling"


def with_spellings(batch: pa.RecordBatch, spellings: Mapping[str, Spelling]) -> pa.RecordBatch:
    """The batch, with each column's spelling in its field, where it outlasts any choice of rows."""
    if all(spelling == PLAIN for spelling in spellings.values()):
        return batch
    fields = [
        field.with_metadata({SPELLING: json.dumps(dataclasses.astuple(spellings[field.name]))})
        if spellings.get(field.name, PLAIN) != PLAIN
        else field
        for field in batch.schema
    ]
    return pa.RecordBatch.from_arrays(batch.columns, schema=pa.schema(fields))


def _has(batch: pa.RecordBatch, name: str) -> bool:
    return bool(batch.schema.get_field_index(name) >= 0)  # listing the names takes long in a wide table


def spelling_of(batch: pa.RecordBatch, name: str) -> Spelling:
    stored = (batch.schema.field(name).metadata or {}).get(SPELLING) if _has(batch, name) else None
    return Spelling(*json.loads(stored)) if stored else PLAIN


def converted(batch: pa.RecordBatch, name: str, convert: Convert, expected: str, fix: str = "") -> pa.Array:
    """`convert` applied to a column, or an error that names the first value that it refuses.

    `to_number` and `to_days` are given the column's spelling.
    """
    if not _has(batch, name):
        raise UsageError(f"The batches have no column {name!r}.")
    if convert in (to_number, to_days):
        convert = functools.partial(convert, spelling=spelling_of(batch, name))
    column = batch[name]
    try:
        return convert(column)
    except CAST_ERRORS as error:
        good, bad, advice = 0, len(column), "Correct the value"
        while bad - good > 1:
            middle = (good + bad) // 2
            good, bad = (middle, bad) if converts(column[good:middle], convert) else (good, middle)
        try:
            convert(column[good:bad])
        except CAST_ERRORS as own:
            advice = str(own) if isinstance(own, Unclear) else advice
        raise UsageError(
            f"Column {name!r} should hold {expected}, but {place(batch, good)} holds "
            f"{str(column[good].as_py())[:80]!r}. {advice}{fix}."
        ) from error


def numbers(batch: pa.RecordBatch, name: str) -> np.ndarray:
    """A column as float64, with NaN for a blank."""
    return converted(batch, name, to_number, "numbers").to_numpy(zero_copy_only=False).astype(np.float64)


def unchanged(batch: pa.RecordBatch, name: str, kind: pa.DataType) -> pa.Array:
    """A column to copy to an output whose files must agree on its type."""
    return converted(batch, name, functools.partial(as_stored, kind=kind), f"{kind} values, as in the other files")


def refuse(batch: pa.RecordBatch, bad: np.ndarray, problem: str, fix: str) -> None:
    """Stop at the first `bad` row, if there is one."""
    if bad.any():
        raise UsageError(f"{problem} in {place(batch, int(bad.argmax()))}. {fix}")


def keys(batch: pa.RecordBatch, name: str) -> pa.Array:
    return converted(batch, name, to_keys, "one id a row")


def position_keys(batch: pa.RecordBatch) -> np.ndarray:
    """A key for each row's place. A file counts by its number, so renaming or moving it changes nothing."""
    if ROW not in batch.schema.names:
        raise UsageError("These batches do not come from ReadTable, so they need an id column.")
    files = batch[FILE_NUMBER].to_numpy()
    return pair_keys(files if (files != files[:1]).any() else files[:1], batch[ROW].to_numpy())
