"""Turn a trial's rows into the trainer's: the batches that go into the graph of `liftline.preprocessing`, and out.

    record batch -> RowsToPrepare -> transform_inputs -> (tf.Transform: preprocess) -> to_plain_columns -> shards

The graph is fitted to a sample of the training rows only, and is exported with the model, so scoring applies the very
same one. The design's columns pass by it untouched.
`PrepareTrial` runs these steps on Beam, and `liftline.artifacts.prepared` describes the result. `UpliftModel` runs the
same steps in its own process, where `liftline.uplift.estimator.analyzers` stands in for tf.Transform's analyzers.
"""

import dataclasses

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from liftline.artifacts import prepared
from liftline.artifacts.checks import Checks
from liftline.artifacts.prepared import read_model_card
from liftline.artifacts.serialization import FORMAT_VERSION
from liftline.artifacts.trial import Split, Trial
from liftline.errors import UsageError
from liftline.stats.common.hashing import Salt, hash_uniform
from liftline.tensors import adapter_config, input_columns
from liftline.uplift.batches import TRAIN_SHARE, TrialBatch
from liftline.uplift.scores import ScoredBatch

ANALYSED_ROWS = 1_000_000  # scaling and vocabularies come from a hash sample of about this many
MIN_ANALYSED_UNITS = 10_000

_SPLIT = "split"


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
