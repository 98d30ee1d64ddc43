"""An array of any type as text, as labels, or as the keys of ids."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from liftline.stats.hashing import mix, text_keys
from liftline.transforms.columns.numerals import Unclear

NO_ID = pa.array(["", "NULL", "\\N"])  # as databases export it
ROUNDED_ID = r"^\d(?:[.,]\d+)?E\+\d\d$"  # as spreadsheets save a long number
LOOSE_ACCENT = r"[\x{300}-\x{33f}\x{1160}-\x{117f}\x{3099}\x{309a}]"  # Latin, Greek, Cyrillic, Korean, Japanese
LOOSE_ACCENT_STARTS = (b"\xcc", b"\xe1\x85", b"\xe3\x82\x99", b"\xe3\x82\x9a")  # in UTF-8
WHOLE_DIGITS = 18  # always fit an int64


def plain(array: pa.Array) -> pa.Array:
    """Without dictionary encoding, and with text of every flavour as `string`."""
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if array.type == pa.uuid():
        return pa.array([each and str(each) for each in array.to_pylist()], pa.string())
    return array.cast(pa.string()) if is_text(array.type) else array


def is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary())


def is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def text_bytes(text: pa.Array) -> np.ndarray:
    """The bytes of all values of a `string` array, end to end: far quicker to search than each value."""
    _, offsets, data = text.buffers()
    start, stop = np.frombuffer(offsets, np.int32)[[text.offset, text.offset + len(text)]] if len(text) else (0, 0)
    return np.frombuffer(data or b"", np.uint8)[start:stop]


def holds(text: pa.Array, mark: str) -> bool:
    return bool((text_bytes(text) == ord(mark)).any())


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
    text = array.cast(pa.string()).fill_null("")
    return pc.replace_substring_regex(text, r"\.0+$|^(0)E-\d+$", r"\1") if pa.types.is_decimal(array.type) else text


def to_label(array: pa.Array) -> pa.Array:
    """`to_text`, for comparing: an accent is the same whether or not it is stored apart from its letter."""
    text = to_text(array)
    data = text_bytes(text)
    if data.max(initial=0) < 0xCC or not any(map(data.tobytes().__contains__, LOOSE_ACCENT_STARTS)):
        return text
    return pc.if_else(pc.match_substring_regex(text, LOOSE_ACCENT), pc.utf8_normalize(text, "NFC"), text)


def as_stored(array: pa.Array, kind: pa.DataType) -> pa.Array:
    """The same values as `kind`. A cast alone would turn 007 into 7."""
    array = plain(array)
    if array.type == kind:
        return array
    if kind == pa.string():
        return pc.if_else(array.is_null(nan_is_null=True), None, to_text(array))
    stored = array.cast(kind)
    if is_text(array.type) and not to_text(stored).equals(to_text(array)):
        raise pa.ArrowInvalid("it would change")
    return stored


def are_whole_ids(array: pa.Array) -> bool:
    """Whether every id is a whole number that `unmix` gives back from its key."""
    if not pa.types.is_integer(array.type) or array.null_count:
        return False
    whole = array.to_numpy()
    return not len(whole) or bool(0 <= whole.min() <= whole.max() < 10**WHOLE_DIGITS)


def to_keys(array: pa.Array) -> pa.Array:
    """The stable 64-bit key of each id, null for a blank. Ids whose `to_label` is equal have equal keys."""
    if are_whole_ids(array):
        return pa.array(mix(array.to_numpy()))
    labels = to_label(array)
    _refuse_rounded(array, labels)
    _, offsets, data = labels.buffers()
    bounds = np.frombuffer(offsets, np.int32)[labels.offset : labels.offset + len(labels) + 1]
    keys, length = text_keys(np.frombuffer(data or b"", np.uint8), bounds), np.diff(bounds)
    digits, padded = (
        test.to_numpy(zero_copy_only=False) for test in (pc.ascii_is_decimal(labels), pc.starts_with(labels, "0"))
    )
    is_whole = digits & (length <= WHOLE_DIGITS) & (~padded | (length == 1))
    keys[is_whole] = mix(labels.filter(is_whole).cast(pa.int64()).to_numpy())
    return pa.array(keys, mask=pc.is_in(labels, NO_ID).to_numpy(zero_copy_only=False))


def _refuse_rounded(array: pa.Array, labels: pa.Array) -> None:
    if pa.types.is_floating(array.type):
        exact = 2 ** (np.finfo(array.type.to_pandas_dtype()).nmant + 1)
        rounded = (pc.max(pc.abs(array)).as_py() or 0) > exact
    else:
        rounded = holds(labels, "+") and pc.match_substring_regex(labels, ROUNDED_ID).true_count
    if rounded:
        raise Unclear("It was stored as a number too long to keep its last digits. Export the ids again, as text")
