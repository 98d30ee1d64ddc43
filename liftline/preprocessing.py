"""The preprocessing graph, which scales numbers and gives each category a token.

Uplift's features and the attributes of items and users all go through `preprocess`. On Beam, tf.Transform fits and
applies it (`transforms.preprocessing`). `liftline.tensors` makes its inputs. This module loads TensorFlow.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import tensorflow as tf

from liftline.artifacts import prepared
from liftline.ingest.features import Feature, Kind

MAX_TOKENS = 1_000_000
MAX_Z_SCORE = 10.0  # one wild value must not throw a model


class Analyzers(Protocol):
    """The two steps of `preprocess` that depend on all training rows. It calls each at most once."""

    def moments(self, columns: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Return the mean and the variance of each column over the training rows, without its NaNs."""

    def vocabulary(self, keys: tf.Tensor) -> Sequence[tf.Tensor]:
        """Return the `KeyCounts.vocabulary` of the training rows' keys."""


@dataclasses.dataclass(frozen=True)
class KeyCounts:
    """How often each category's fingerprint occurs. `+` merges two.

    tf.Transform's own vocabulary makes a Beam element of each key, which is slow for a million of them.

    Attributes:
        keys: The distinct keys, sorted.
        counts: Their numbers of occurrences.
    """

    keys: np.ndarray
    counts: np.ndarray

    @classmethod
    def from_keys(cls, keys: np.ndarray) -> "KeyCounts":
        """Count some keys."""
        return cls(*np.unique(keys, return_counts=True))

    def __add__(self, other: "KeyCounts") -> "KeyCounts":
        keys, counts = np.append(self.keys, other.keys), np.append(self.counts, other.counts)
        order = np.argsort(keys, kind="stable")  # which merges two sorted runs in linear time
        starts = np.flatnonzero(np.diff(keys[order], prepend=-1))
        return KeyCounts(keys[order[starts]], np.add.reduceat(counts[order], starts))

    def vocabulary(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the `MAX_TOKENS` commonest keys, sorted, and their tokens. The commoner, the lower the token.

        A last entry gives the keys beyond all others a place too.
        """
        commonest = np.argsort(-self.counts, stable=True)[:MAX_TOKENS]
        order = np.argsort(commonest)
        keys, tokens = self.keys[commonest[order]], prepared.UNSEEN_TOKEN + 1 + order
        return np.append(keys, np.iinfo(np.int64).max), np.append(tokens, prepared.UNSEEN_TOKEN).astype(np.int32)


def preprocess(inputs: Mapping[str, Any], features: Sequence[Feature], analyzers: Analyzers) -> dict[str, Any]:
    """Turn raw features into z-scores, missing flags and tokens. This is tf.Transform's preprocessing function.

    All numbers share one analyzer and all categories one vocabulary, since each analyzer has a fixed cost of its own.
    """
    numbers, flags, texts, outputs = [], [], {}, {}
    for number, feature in enumerate(features):
        raw = inputs[f"x{number}"]
        if feature.is_categorical:
            texts[number] = raw
        if feature.kind is not Kind.CATEGORY:
            columns, missing = _numeric_columns(raw, feature)
            numbers += columns
            flags += [missing] if feature.flag_missing else []
        if feature.kind is Kind.WEIGHTED_CATEGORIES:
            weights = inputs[f"x{number}_weights"]
            outputs[prepared.BAG_WEIGHTS.format(number)] = weights.with_flat_values(_signed_log(weights.flat_values))
    if numbers:
        scaled = _z_scores(_stack_columns(numbers), analyzers)
        outputs[prepared.DENSE] = (
            tf.concat([scaled, tf.cast(_stack_columns(flags), tf.float32)], 1) if flags else scaled
        )
    return outputs | (_tokenize(texts, analyzers) if texts else {})


def dense_width(feature: Feature) -> int:
    """Return how many z-scores stand for a feature. `DENSE` has those of all features, and then their missing flags."""
    if feature.kind is Kind.NUMBER_LIST:
        return feature.width or 4
    return int(feature.kind is not Kind.CATEGORY)


def _stack_columns(columns: Sequence[tf.Tensor]) -> tf.Tensor:
    return tf.transpose(tf.stack(columns))  # several times faster than stacking along the last axis


def _numeric_columns(raw: Any, feature: Feature) -> tuple[list[tf.Tensor], tf.Tensor]:
    """Return the numbers that stand for a feature, and where it is missing.

    A list of categories has its length, a vector its entries, and another list of numbers its length, mean and range.
    """
    if not feature.is_list:
        return [raw], tf.math.is_nan(raw)
    length = tf.cast(raw.row_lengths(), tf.float32)
    if feature.kind is not Kind.NUMBER_LIST:
        return [length], length == 0
    if feature.width:
        return tf.unstack(raw.to_tensor(np.nan, shape=[None, feature.width]), axis=1), length == 0
    known = tf.ragged.boolean_mask(raw, tf.math.is_finite(raw))
    summaries = [reduce(known, axis=1) for reduce in (tf.reduce_mean, tf.reduce_min, tf.reduce_max)]
    return [length, *(tf.where(known.row_lengths() > 0, summary, np.nan) for summary in summaries)], length == 0


def _z_scores(columns: tf.Tensor, analyzers: Analyzers) -> tf.Tensor:
    """Standardise the columns. Missing values become 0, and so does all of a column that was constant in training."""
    mean, variance = analyzers.moments(tf.cast(columns, tf.float64))
    deviation = tf.sqrt(variance)
    scale = tf.where(deviation > 1e-12 * tf.abs(mean), 1 / deviation, tf.zeros_like(deviation))
    z = (columns - tf.cast(mean, tf.float32)) * tf.cast(scale, tf.float32)
    return tf.where(tf.math.is_finite(z), tf.clip_by_value(z, -MAX_Z_SCORE, MAX_Z_SCORE), 0.0)


def _signed_log(weights: tf.Tensor) -> tf.Tensor:
    return tf.where(tf.math.is_finite(weights), tf.sign(weights) * tf.math.log1p(tf.abs(weights)), 0.0)


def _tokenize(texts: Mapping[int, Any], analyzers: Analyzers) -> dict[str, Any]:
    """Return the tokens of the categorical features, given by their numbers, and each row's count of unseen values.

    The vocabulary holds fingerprints, so a model shows none of the users' labels.
    """
    flat = [raw.flat_values if isinstance(raw, tf.RaggedTensor) else raw for raw in texts.values()]
    fingerprints = [
        tf.strings.to_hash_bucket_fast(text, 2**62) + number for number, text in zip(texts, flat, strict=True)
    ]
    keys = tf.concat(fingerprints, 0)
    known, known_tokens = analyzers.vocabulary(keys)
    place = tf.searchsorted(known, keys)
    is_known = tf.equal(tf.gather(known, place), keys)
    all_tokens = tf.cast(tf.where(is_known, tf.gather(known_tokens, place), prepared.UNSEEN_TOKEN), tf.int64)
    by_feature = tf.split(all_tokens, tf.stack([tf.size(text) for text in flat]), num=len(flat))
    outputs, codes, unseen = {}, [], []
    for (number, raw), text, tokens in zip(texts.items(), flat, by_feature, strict=True):
        is_unseen = tf.cast(tf.equal(tokens, prepared.UNSEEN_TOKEN) & tf.not_equal(text, ""), tf.int64)
        if isinstance(raw, tf.RaggedTensor):
            outputs[prepared.BAG.format(number)] = raw.with_flat_values(tokens)
            unseen.append(tf.reduce_sum(raw.with_flat_values(is_unseen), axis=1))
        else:
            codes.append(tokens)
            unseen.append(is_unseen)
    outputs[prepared.UNSEEN] = _stack_columns(unseen)
    return outputs | ({prepared.CODES: _stack_columns(codes)} if codes else {})


def to_plain_columns(transformed: tuple[pa.RecordBatch, object], passthrough: Sequence[pa.Field]) -> pa.RecordBatch:
    """Return tf.Transform's output in the shards' types. It gives every column as lists, and only the bags stay so."""
    batch = transformed[0]
    columns = dict(zip(batch.schema.names, batch.columns, strict=True))
    for field in passthrough:
        columns[field.name] = columns[field.name].flatten()
    for name in columns.keys() & {prepared.DENSE, prepared.CODES}:
        flat = columns[name].flatten()
        columns[name] = pa.FixedSizeListArray.from_arrays(flat, len(flat) // len(batch))
    return pa.record_batch(dict(sorted(columns.items())))
