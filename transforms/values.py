"""A column's values as numbers, text or lists, whatever type its file gave it.

A value that does not fit stops the run with its place. Nothing is retyped or dropped in silence.
"""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from liftline.errors import UsageError
from liftline.stats.hashing import mix, pair_keys, text_keys
from liftline.transforms.table import FILE, FILE_NUMBER, ROW

# Only where a number is expected: as a category, NA is Namibia or North America.
MISSING_WORDS = pa.array(["", "na", "n/a", "#n/a", "nan", "null", "none", "\\n"])
NO_ID = pa.array(["", "NULL", "\\N"])  # as databases export it
FLAG_WORDS = pa.array(["false", "no", "true", "yes"])
MICROSECONDS_A_DAY = 86_400e6
WHOLE_DIGITS = 18  # always fit an int64
CAST_ERRORS = (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError)

Convert = Callable[[pa.Array], pa.Array]


def plain(array: pa.Array) -> pa.Array:
    """Without dictionary encoding, and with text of every flavour as `string`."""
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    return array.cast(pa.string()) if is_text(array.type) else array


def is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary())


def is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def to_number(array: pa.Array) -> pa.Array:
    array = plain(array)
    if not is_text(array.type):
        if pa.types.is_temporal(array.type) and not pa.types.is_duration(array.type):
            raise pa.ArrowInvalid("a date is not a number")
        return array if array.type == pa.float32() else array.cast(pa.float64(), safe=False)
    try:
        return array.cast(pa.float64())
    except pa.ArrowInvalid:
        words = pc.ascii_lower(without_missing_words(array))
        flag = pc.divide(pc.index_in(words, FLAG_WORDS), 2).cast(pa.string())
        return pc.coalesce(flag, words).cast(pa.float64())


def to_days(array: pa.Array) -> pa.Array:
    """Days since 1970 of dates, times and their ISO 8601 spellings. A time without a zone is taken as UTC."""
    array = plain(array)
    if is_text(array.type):
        words = pc.replace_substring(without_missing_words(array), " UTC", "Z")
        zoned = pc.any(pc.match_substring_regex(words, r":\d\d(\.\d+)?(Z|[+-]\d\d(:?\d\d)?)$")).as_py()
        unit = "ns" if pc.any(pc.match_substring_regex(words, r"\.\d{7}")).as_py() else "us"
        array = words.cast(pa.timestamp(unit, "UTC" if zoned else None))
    elif not (pa.types.is_timestamp(array.type) or pa.types.is_date(array.type) or pa.types.is_null(array.type)):
        raise pa.ArrowInvalid("not a date")
    microseconds = array.cast(pa.timestamp("us"), safe=False).cast(pa.int64())
    return pc.divide(microseconds.cast(pa.float64(), safe=False), MICROSECONDS_A_DAY)


def to_text(array: pa.Array) -> pa.Array:
    """Text without spaces around it, and "" for a blank. The number 2, "2" and "2.0" are one value."""
    array = plain(array)
    if is_text(array.type):
        text = pc.utf8_trim_whitespace(array).fill_null("")
        return (
            pc.replace_substring_regex(text, r"^(-?\d+)\.0$", r"\1")
            if pc.any(pc.ends_with(text, ".0")).as_py()
            else text
        )
    if pa.types.is_floating(array.type):  # pandas turns whole numbers into floats once one is missing
        array = pc.if_else(pc.is_nan(array), None, array)
        whole = pc.and_(pc.equal(pc.floor(array), array), pc.less(pc.abs(array), 2.0**63))
        digits = pc.if_else(whole, array, None).cast(pa.int64(), safe=False).cast(pa.string())
        return pc.coalesce(digits, array.cast(pa.string()), "")
    return array.cast(pa.string()).fill_null("")


def without_missing_words(array: pa.Array) -> pa.Array:
    words = pc.utf8_trim_whitespace(array)
    return pc.if_else(pc.is_in(pc.ascii_lower(words), MISSING_WORDS), None, words)


def converted(batch: pa.RecordBatch, name: str, convert: Convert, expected: str, fix: str = "") -> pa.Array:
    """`convert` applied to a column, or an error that names the first value that it refuses."""
    if name not in batch.schema.names:
        raise UsageError(f"The batches have no column {name!r}.")
    column = batch[name]
    try:
        return convert(column)
    except CAST_ERRORS as error:
        good, bad = 0, len(column)
        while bad - good > 1:
            middle = (good + bad) // 2
            good, bad = (middle, bad) if converts(column[:middle], convert) else (good, middle)
        raise UsageError(
            f"Column {name!r} should hold {expected}, but {place(batch, good)} holds "
            f"{str(column[good].as_py())[:80]!r}. Correct the value{fix}."
        ) from error


def converts(array: pa.Array, convert: Convert) -> bool:
    try:
        convert(array)
    except CAST_ERRORS:
        return False
    return True


def numbers(batch: pa.RecordBatch, name: str) -> np.ndarray:
    """A column as float64, with NaN for a blank."""
    return converted(batch, name, to_number, "numbers").to_numpy(zero_copy_only=False).astype(np.float64)


def unchanged(batch: pa.RecordBatch, name: str, kind: pa.DataType) -> pa.Array:
    """A column to copy to an output whose files must agree on its type."""
    return converted(batch, name, lambda array: plain(array).cast(kind), f"{kind} values, as in the other files")


def refuse(batch: pa.RecordBatch, bad: np.ndarray, problem: str, fix: str) -> None:
    """Stop at the first `bad` row, if there is one."""
    if bad.any():
        raise UsageError(f"{problem} in {place(batch, int(bad.argmax()))}. {fix}")


def place(batch: pa.RecordBatch, index: int) -> str:
    if ROW not in batch.schema.names:
        return "a row"
    return f"data row {batch[ROW][index].as_py() + 1:,} of {batch[FILE][index].as_py()}"


def to_keys(array: pa.Array) -> pa.Array:
    """The stable 64-bit key of each id, null for a blank. Ids whose `to_text` is equal have equal keys."""
    if pa.types.is_integer(array.type) and not array.null_count:
        whole = array.to_numpy()
        if not len(whole) or 0 <= whole.min() <= whole.max() < 10**WHOLE_DIGITS:
            return pa.array(mix(whole))
    labels = to_text(array)
    _, offsets, data = labels.buffers()
    bounds = np.frombuffer(offsets, np.int32)[labels.offset : labels.offset + len(labels) + 1]
    keys, length = text_keys(np.frombuffer(data or b"", np.uint8), bounds), np.diff(bounds)
    digits, padded = (
        test.to_numpy(zero_copy_only=False) for test in (pc.ascii_is_decimal(labels), pc.starts_with(labels, "0"))
    )
    is_whole = digits & (length <= WHOLE_DIGITS) & (~padded | (length == 1))
    keys[is_whole] = mix(labels.filter(is_whole).cast(pa.int64()).to_numpy())
    return pa.array(keys, mask=pc.is_in(labels, NO_ID).to_numpy(zero_copy_only=False))


def keys(batch: pa.RecordBatch, name: str) -> pa.Array:
    return converted(batch, name, to_keys, "one id a row")


def position_keys(batch: pa.RecordBatch) -> np.ndarray:
    """A key for each row's place. A file counts by its number, so renaming or moving it changes nothing."""
    if ROW not in batch.schema.names:
        raise UsageError("These batches do not come from ReadTable, so they need an id column.")
    return pair_keys(batch[FILE_NUMBER].to_numpy(), batch[ROW].to_numpy())
