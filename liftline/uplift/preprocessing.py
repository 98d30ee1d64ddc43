"""Turn a trial's rows into the trainer's: the tf.Transform graph, and the batches that go in and come out of it.

    record batch -> RowsToPrepare -> transform_inputs -> (tf.Transform: preprocess) -> to_shard_rows -> shards

The graph scales the numbers and gives each category a token. It is fitted to a sample of the training rows only, and
is exported with the model, so scoring applies the very same one. The design's columns pass by it untouched.
`PrepareTrial` runs these steps on Beam, and `liftline.artifacts.prepared` describes the result. `UpliftModel` runs the
same steps in its own process, where `liftline.uplift.estimator.analyzers` stands in for tf.Transform's analyzers.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import tensorflow as tf

from liftline.artifacts import prepared
from liftline.artifacts.checks import Checks
from liftline.artifacts.prepared import read_model_card
from liftline.artifacts.serialization import FORMAT_VERSION
from liftline.artifacts.trial import Split, Trial
from liftline.errors import UsageError
from liftline.ingest.features import Feature, Kind
from liftline.stats.common.hashing import Salt, hash_uniform
from liftline.uplift.batches import TRAIN_SHARE, TrialBatch
from liftline.uplift.scores import ScoredBatch
from liftline.uplift.tensors import adapter_config, input_columns

ANALYSED_ROWS = 1_000_000  # scaling and vocabularies come from a hash sample of about this many
MIN_ANALYSED_UNITS = 10_000
MAX_TOKENS = 1_000_000
MAX_Z_SCORE = 10.0  # one wild value must not throw the network

_SPLIT = "split"


# The batches that go in and come out


@dataclasses.dataclass(frozen=True)
class RowsToPrepare:
    """A batch of the trial, split.

    Attributes:
        units: The rows that the trial uses.
        split: Each row's `Split`.
        fold: Each row's fold.
        teacher: With a warm start, the earlier model's predictions by [row, arm]. Without one, it has no columns.
    """

    units: TrialBatch
    split: np.ndarray
    fold: np.ndarray
    teacher: np.ndarray

    @classmethod
    def from_batch(cls, batch: pa.RecordBatch, trial: Trial, teacher_arms: int = 0) -> "RowsToPrepare":
        """Split a raw batch. It gets zeros for so many `teacher_arms`, if its columns must match a warm start's."""
        units = TrialBatch.from_batch(batch, trial)
        return cls(units, *units.split_and_fold(trial), np.zeros((len(units.rows), teacher_arms)))

    @classmethod
    def from_scored(cls, scored: ScoredBatch, trial: Trial) -> "RowsToPrepare":
        """Split a batch that the earlier model of a warm start has scored."""
        units = scored.units
        assert units
        return cls(units, *units.split_and_fold(trial), scored.cross_fitted["outcomes"][units.rows])


def passthrough_fields(checks: Checks, teacher_arms: int) -> list[pa.Field]:
    """Return the columns that go past tf.Transform into the shards, in the order in which they are given to it."""
    types = {
        prepared.ARM: pa.int8(),
        prepared.OUTCOME: pa.float32(),
        prepared.WEIGHT: pa.float32(),
        prepared.PROPENSITY: pa.float32(),
        prepared.FOLD: pa.int8(),
        _SPLIT: pa.int8(),
        **{prepared.GUARDRAIL.format(number): pa.float32() for number, _ in enumerate(checks.trial.guardrails, 1)},
        **{prepared.TEACHER_PREDICTION.format(arm): pa.float32() for arm in range(teacher_arms)},
        **({prepared.ARMS_OF_STRATUM: pa.int64()} if checks.uneven_arms else {}),
    }
    return [pa.field(name, pa.large_list(kind)) for name, kind in types.items()]


def analysis_inputs(batch: pa.RecordBatch, checks: Checks, teacher_arms: int) -> pa.RecordBatch | None:
    """Return a batch's part of the sample of training rows to which the graph is fitted."""
    rows = RowsToPrepare.from_batch(batch, checks.trial, teacher_arms)
    # Whole units keep the sample the same in any order of rows, but a few large ones would not stand for the rest.
    by_unit = checks.rows_a_unit * MIN_ANALYSED_UNITS <= ANALYSED_ROWS
    keys = rows.units.keys if by_unit else rows.units.row_keys(checks.trial)
    sampled = hash_uniform(keys, Salt.SAMPLE) < ANALYSED_ROWS / (TRAIN_SHARE * checks.rows["used"])
    return _graph_inputs(rows, (rows.split == Split.TRAIN) & sampled, checks)


def transform_inputs(rows: RowsToPrepare, checks: Checks) -> pa.RecordBatch | None:
    """Return a batch's training and validation rows, to which the graph is applied."""
    return _graph_inputs(rows, rows.split != Split.TEST, checks)


def to_shard_rows(transformed: tuple[pa.RecordBatch, object], passthrough: Sequence[pa.Field]) -> pa.RecordBatch:
    """Return tf.Transform's output in the shards' types. It gives every column as lists, and only the bags stay so."""
    batch = transformed[0]
    columns = dict(zip(batch.schema.names, batch.columns, strict=True))
    for field in passthrough:
        columns[field.name] = columns[field.name].flatten()
    for name in columns.keys() & {prepared.DENSE, prepared.CODES}:
        flat = columns[name].flatten()
        columns[name] = pa.FixedSizeListArray.from_arrays(flat, len(flat) // len(batch))
    return pa.record_batch(dict(sorted(columns.items())))


def select_split(shard_rows: pa.RecordBatch, split: Split) -> pa.RecordBatch | None:
    """Return the rows of one split, if there are any."""
    rows = np.flatnonzero(shard_rows[_SPLIT].to_numpy() == split)
    return shard_rows.drop_columns(_SPLIT).take(rows) if len(rows) else None


def largest_token(shard_rows: pa.RecordBatch) -> int:
    """Return the largest token of some rows. Over all rows it is the vocabulary's size, as that was made of them."""
    columns = (column for column in shard_rows.columns if getattr(column.type, "value_type", None) == pa.int64())
    return max((pc.max(column.flatten()).as_py() or 0 for column in columns), default=0)


def count_rows(rows: RowsToPrepare, trial: Trial) -> np.ndarray:
    """Return a batch's numbers of rows, by [split, arm]."""
    arms = len(trial.labels)
    cell = rows.split.astype(int) * arms + rows.units.arm.indices_in(trial.labels)
    return np.bincount(cell, minlength=len(Split) * arms).reshape(len(Split), arms)


def build_manifest(counts: np.ndarray, checks: Checks, vocabulary_size: int, warm: bool) -> prepared.Manifest:
    """Describe a prepared folder for the trainer. `counts` are of all rows."""
    if not counts[Split.TRAIN].any():
        raise UsageError(f"None of the {counts.sum():,} rows fell to training. A trial needs far more rows.")
    trial, tokens = checks.trial, 1 + vocabulary_size
    design = trial.id, trial.observational, trial.cross_fitted, trial.minimize, trial.guardrails, trial.dose
    card = prepared.ModelCard(FORMAT_VERSION, checks.features, trial.labels, trial.outcome, checks.binary, *design)
    rows = {split.name.lower(): counts[split].tolist() for split in Split}
    doses = trial.doses if trial.dose and len(trial.arms) > 1 else ()
    return prepared.Manifest(card, tokens, rows, checks.rows_a_unit, warm, checks.uneven_arms, trial.estimand, doses)


def _graph_inputs(rows: RowsToPrepare, chosen: np.ndarray, checks: Checks) -> pa.RecordBatch | None:
    """Return the `chosen` rows as tf.Transform takes them: the features, then the `passthrough_fields`."""
    if not len(indices := np.flatnonzero(chosen)):
        return None
    trial, features, units = checks.trial, checks.features, rows.units
    weight = np.ones(len(chosen)) if units.weight is None else units.weight / checks.mean_weight
    columns = [
        units.arm.indices_in(trial.labels),
        units.outcome,
        weight,
        units.propensity(trial),
        rows.fold,
        rows.split,
    ]
    columns += [*units.guardrails.T, *rows.teacher.T]
    if checks.uneven_arms:
        columns.append((units.shares(trial) > 0) @ (1 << np.arange(len(trial.labels))))
    fields, one_per_row = passthrough_fields(checks, rows.teacher.shape[1]), pa.array(np.arange(len(indices) + 1))
    passthrough = [
        pa.LargeListArray.from_arrays(one_per_row, column[indices].astype(field.type.value_type.to_pandas_dtype()))
        for column, field in zip(columns, fields, strict=True)
    ]
    inputs = input_columns(units.batch.select([feature.name for feature in features]).take(indices), features)
    return pa.record_batch([*inputs, *passthrough], schema=adapter_config(features, fields).arrow_schema)


# The graph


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


def warm_start_obstacle(model: str, checks: Checks) -> str | None:
    """Return why training on a checked trial cannot start from the model in the folder `model`, or None if it can."""
    card, trial = read_model_card(model), checks.trial
    given = {(feature.name, feature.kind) for feature in checks.features}
    reasons = {
        "it has other arms": card.labels != trial.labels,
        "it has another outcome": (card.outcome, card.binary) != (trial.outcome, checks.binary),
        "it needs other features": any((feature.name, feature.kind) not in given for feature in card.features),
        "it has another id column, and so may have trained on the test rows": card.id != trial.id,
        "observational estimates need a fit of their own": card.observational or trial.observational,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)
