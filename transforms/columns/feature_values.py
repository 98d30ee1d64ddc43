"""A feature's column in the one form that the checks, the preprocessing and the scorer all read."""

import functools

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from liftline.schemas.features import Feature, Kind, Spelling
from liftline.transforms.columns import values
from liftline.transforms.columns.numerals import Unclear
from liftline.transforms.columns.texts import text_bytes

AS_CATEGORY = ", or name the column in --categorical if it holds labels"


def feature_values(batch: pa.RecordBatch, feature: Feature) -> pa.Array:
    """Floats with NaN for missing, text with "" for missing, or lists of those, with [] for missing."""
    spelling = _spelling(values.spelling_of(batch, feature.name), feature.spelling)

    def numbers(array: pa.Array) -> pa.Array:
        if feature.may_be_code and array.type == pa.string() and has_leading_zero(array):
            raise Unclear("A leading zero marks a code. Remove it")
        return _floats(values.to_number(array, spelling))

    forms: dict[Kind, tuple[values.Convert, str, str]] = {
        Kind.NUMBER: (numbers, "plain numbers", AS_CATEGORY),
        Kind.TIME: (lambda array: _floats(values.to_days(array, spelling)), "dates such as 2026-12-31", AS_CATEGORY),
        Kind.CATEGORY: (values.to_label, "one UTF-8 label a row", ""),
        Kind.NUMBER_LIST: (functools.partial(_lists, convert=_floats), "lists of numbers", ""),
        Kind.CATEGORY_LIST: (functools.partial(_lists, convert=values.to_label), "lists of labels", ""),
        Kind.WEIGHTED_CATEGORIES: (_entries, "maps from a label to a number", ""),
    }
    return values.converted(batch, feature.name, *forms[feature.kind])


def has_leading_zero(text: pa.Array) -> bool:
    """Whether some value is like 01234."""
    if not len(data := text_bytes(text)):
        return False
    bounds = np.frombuffer(text.buffers()[1], np.int32, text.offset + len(text) + 1)[text.offset :]
    padded = (data.take(bounds[:-1] - bounds[0], mode="clip") == ord("0")) & (np.diff(bounds) > 1)
    return bool(padded.any() and pc.ascii_is_decimal(text.filter(padded)).true_count)


def _spelling(found: Spelling, trained: Spelling | None) -> Spelling:
    """What the files at hand show. Where they leave it open, what the training files showed."""
    if trained is None:
        return found
    decimal, grouped = found.decimal, found.grouped
    by_custom = decimal == "." and not grouped
    if not decimal or (by_custom and trained.decimal == "."):
        decimal, grouped = trained.decimal, trained.grouped
    elif by_custom and trained.grouped:  # 1.234 was thousands in training
        decimal = ""
    day_first = trained.day_first if found.day_first is None else found.day_first
    return Spelling(decimal, grouped, trained.unit if found.unit and trained.unit else found.unit, day_first)


def _floats(array: pa.Array) -> pa.Array:
    """An infinity, as from a division by zero, is as unknown as a blank."""
    numbers = values.to_number(array).to_numpy(zero_copy_only=False)
    largest = np.finfo(np.float32).max
    plain = -largest <= numbers.min(initial=0) and numbers.max(initial=0) <= largest
    return pa.array(numbers if plain else np.where(np.abs(numbers) > largest, np.nan, numbers))


def _lists(array: pa.Array, convert: values.Convert) -> pa.LargeListArray:
    if values.is_list(array.type):
        lengths, items = pc.list_value_length(array).fill_null(0), array.flatten()
    else:  # a tf.Example list that happens to be short, or a column of nulls
        lengths, items = array.is_valid().cast(pa.int8()), array.drop_null()
    offsets = np.cumulative_sum(lengths.to_numpy(), dtype=np.int64, include_initial=True)
    return pa.LargeListArray.from_arrays(offsets, convert(items))


def _entries(array: pa.Array) -> pa.LargeListArray:
    kind = pa.map_(pa.string(), pa.float64()) if pa.types.is_null(array.type) else array.type
    if not pa.types.is_map(kind):
        raise pa.ArrowInvalid("not a map")
    return _lists(
        array.cast(pa.large_list(pa.struct([kind.key_field, kind.item_field]))),
        lambda entries: pa.StructArray.from_arrays(
            [values.to_label(entries.field(0)), _floats(entries.field(1))], ["key", "weight"]
        ),
    )
