"""An array of any type as numbers or as days. Text takes the quickest way that its spelling allows."""

import contextlib
import re
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from liftline.schemas.features import Spelling
from liftline.transforms.columns import dates, numerals
from liftline.transforms.columns.texts import holds, is_text, plain

# Only where a number is expected: as a category, NA is Namibia or North America.
MISSING_WORDS = pa.array(
    ["", "na", "n/a", "#n/a", "#nv", "#n/d", "#div/0!", "nan", "nat", "<na>", "null", "none", "\\n"]
)
FLAGS = ("false", "true", "no", "yes", "falsch", "wahr", "nein", "ja", "faux", "vrai", "non", "oui")  # in pairs
FLAG_LETTERS = (("f", "t"), ("n", "y"))  # only where there is nothing else: beside numbers, F is a grade
MICROSECONDS_A_DAY = 86_400e6
CAST_ERRORS = (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError)
NAME = re.compile(rf"(?!(eur|usd|gbp|chf|kr|zł)\d|({'|'.join(FLAGS)}|inf|infinity)$)([^\W\d]\w*([ &/-]+|$))+")
PLAIN = Spelling()

Convert = Callable[[pa.Array], pa.Array]


def to_number(array: pa.Array, spelling: Spelling = PLAIN) -> pa.Array:
    array = plain(array)
    if not is_text(array.type):
        if pa.types.is_duration(array.type):
            return pa.array(array.to_numpy(zero_copy_only=False) / np.timedelta64(1, "D"), from_pandas=True)
        if pa.types.is_temporal(array.type):
            raise pa.ArrowInvalid("a date is not a number")
        if pa.types.is_decimal(array.type):  # by way of text, to get the nearest float
            array = array.cast(pa.string())
        return array if array.type == pa.float32() else array.cast(pa.float64(), safe=False)
    with contextlib.suppress(pa.ArrowInvalid):
        return _simple_numbers(array, spelling)
    encoded = array.dictionary_encode()
    words = _number_words(encoded.dictionary)
    with contextlib.suppress(pa.ArrowInvalid):
        return _simple_numbers(words, spelling).take(encoded.indices)
    return _where_valid(words, numerals.Readings.of(words.drop_null()).chosen(spelling)).take(encoded.indices)


def _simple_numbers(text: pa.Array, spelling: Spelling) -> pa.Array:
    """Those with nothing but a sign, digits, a power and the column's decimal mark."""
    if spelling.unit == "%" or (spelling.decimal != "." and holds(text, ".")):
        raise pa.ArrowInvalid("not simple")
    return (pc.replace_substring(text, ",", ".") if spelling.decimal == "," else text).cast(pa.float64())


def _number_words(text: pa.Array) -> pa.Array:
    words = words_of(text)
    flags = next((pair for pair in FLAG_LETTERS if pc.is_in(words.drop_null(), pa.array(pair)).false_count == 0), FLAGS)
    return pc.coalesce(pc.bit_wise_and(pc.index_in(words, pa.array(flags)), 1).cast(pa.string()), words)


def _where_valid(words: pa.Array, numbers: np.ndarray) -> pa.Array:
    return pc.replace_with_mask(pa.nulls(len(words), pa.float64()), words.is_valid(), pa.array(numbers, pa.float64()))


def to_days(array: pa.Array, spelling: Spelling = PLAIN) -> pa.Array:
    """Days since 1970 of dates and times. A time without a zone is taken as UTC."""
    array = plain(array)
    if is_text(array.type):
        for kind in (pa.timestamp("us"), pa.timestamp("us", "UTC")):
            with contextlib.suppress(pa.ArrowInvalid):  # ISO 8601. A cast is slow to fail, so try a few first
                array[:16].cast(kind)
                return to_days(array.cast(kind))
        encoded = array.dictionary_encode()
        words = words_of(encoded.dictionary)
        microseconds = _where_valid(words, dates.Readings.of(words.drop_null()).chosen(spelling)).take(encoded.indices)
    elif pa.types.is_timestamp(array.type) or pa.types.is_date(array.type) or pa.types.is_null(array.type):
        microseconds = array.cast(pa.timestamp("us"), safe=False).cast(pa.int64()).cast(pa.float64(), safe=False)
    else:
        raise pa.ArrowInvalid("not a date")
    return pc.divide(microseconds, MICROSECONDS_A_DAY)


def unreadable(array: pa.Array, convert: Convert) -> np.ndarray:
    """Which texts `convert`, which is `to_number` or `to_days`, refuses in every spelling."""
    if not is_text(array.type) or converts(array, convert):
        return np.zeros(len(array), bool)
    encoded, is_time = plain(array).dictionary_encode(), convert is to_days
    words = words_of(encoded.dictionary) if is_time else _number_words(encoded.dictionary)
    readings = dates.Readings.of(words) if is_time else numerals.Readings.of(words)
    refused = pc.and_(readings.unreadable, words.is_valid()).take(encoded.indices)
    return np.asarray(refused.fill_null(False).to_numpy(zero_copy_only=False))


def words_of(text: pa.Array) -> pa.Array:
    """Trimmed and in lower case, and null where a number or date would be missing."""
    words = pc.ascii_lower(pc.utf8_trim_whitespace(text))
    return pc.if_else(pc.is_in(words, MISSING_WORDS), None, words)


def are_names(words: pa.Array) -> bool:
    """Whether the first are mostly plain labels. It spares a wide table the far slower tests for numbers and dates."""
    first = words[:100].to_pylist()
    return 2 * sum(NAME.fullmatch(word[:100]) is not None for word in first) > len(first)


def converts(array: pa.Array, convert: Convert) -> bool:
    try:
        convert(array)
    except CAST_ERRORS:
        return False
    return True
