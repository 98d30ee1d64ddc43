"""The profiles that the drift gates compare: of rows as they are scored, and of the rows that a model trained on.

Scoring keeps a `ProfileSample`, a hash sample of `PROFILE_ROWS` rows that merges across workers, and sketches it at
the end. A run stores the redacted profile of its own rows as training.json in the model's folder. A model of format 1
has no such file, so as much of it as possible is rebuilt from its run, or from its graph.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from liftline import storage, threads
from liftline.aggregates import HashSample, Mergeable
from liftline.artifacts.checks import Checks
from liftline.artifacts.prepared import ModelCard, read_model_card
from liftline.artifacts.publishing import RECORD
from liftline.artifacts.record import CHECKS_FILE, HELD_OUT, read_record, run_of
from liftline.artifacts.serialization import from_json, to_json
from liftline.ingest import values
from liftline.ingest.features import Feature, Kind
from liftline.ingest.table import Table
from liftline.stats.common import disclosure
from liftline.stats.common.drift import ColumnSketch, DataProfile
from liftline.uplift import held_out
from liftline.uplift.batches import TRAIN_SHARE
from liftline.uplift.scores import ScoredBatch

PROFILE_ROWS = 20_000
PROFILED_SCORES = ("uplift", "baseline")
FEATURE, UNIT = "feature_{}", "unit"  # the other columns of a `ProfileSample`
TRAINING_PROFILE = "training.json"  # in the model's folder, so that it moves with the model
MAX_HELD_OUT_FILES = 16  # that are read to rebuild a profile
ASSUMED_UNSEEN_SHARE = 0.2  # where it is not known: as if half of the held-out rows had had a new category


@dataclasses.dataclass(frozen=True)
class ProfileSample(Mergeable):
    """What a profile is made from: exact counts over all rows, and a hash sample of their features and scores."""

    rows: int
    not_finite: int
    unseen: dict[str, int]
    recased: dict[str, float]
    sample: HashSample

    @classmethod
    def from_batch(cls, scored: ScoredBatch, features: Sequence[Feature], id_column: str | None) -> Self:
        """Count and sample one batch. Only the sampled rows' features are converted."""
        batch, scores = scored.batch, scored.scores
        positions = {"at": np.arange(len(batch))}
        sample = HashSample.from_columns(positions, values.position_keys(batch), PROFILE_ROWS).trimmed()
        rows = sample.table["at"].to_numpy()
        sampled = batch.take(rows)

        columns = {FEATURE.format(feature.name): values.feature_values(sampled, feature) for feature in features}
        if id_column:
            columns[UNIT] = values.keys(sampled, id_column).fill_null(0)
        else:
            columns[UNIT] = pa.array(values.position_keys(sampled))
        columns |= {name: scores[name].take(rows) for name in PROFILED_SCORES}

        finite = (np.isfinite(score.to_numpy()) for score in scores.columns if pa.types.is_floating(score.type))
        not_finite = int((~functools.reduce(np.logical_and, finite)).sum())
        return cls(len(batch), not_finite, scored.unseen, scored.recased, sample.with_columns(columns))

    def profile(self, features: Sequence[Feature]) -> DataProfile:
        """Sketch the sample's `features` and scores."""
        sample = self.sample.rows()

        def sketch_features(units: np.ndarray | None) -> dict[str, ColumnSketch]:
            columns = (sample[FEATURE.format(feature.name)].combine_chunks() for feature in features)
            sketches = threads.map_ahead(functools.partial(sketch_column, units=units), columns, threads.spare())
            return {
                feature.name: dataclasses.replace(
                    sketch,
                    unseen=self.unseen.get(feature.name, 0) / self.rows,
                    recased=self.recased.get(feature.name, 0) / self.rows,
                    dates=feature.kind is Kind.TIME,
                )
                for feature, sketch in zip(features, sketches, strict=True)
            }

        scores = {name: sample[name].combine_chunks() for name in PROFILED_SCORES}
        return build_profile(sketch_features, scores, sample[UNIT].to_numpy(), self.not_finite)


def sketch_column(column: pa.Array, units: np.ndarray | None = None) -> ColumnSketch:
    """Sketch a column of `feature_values` or of scores, redacted if the rows' `units` are given.

    A list goes by its length, and an empty one is blank.
    """
    if values.is_text(column.type):
        keys = values.to_keys(column)
        units = None if units is None else units[keys.is_valid().to_numpy(zero_copy_only=False)]
        return ColumnSketch.from_labels(keys.drop_null().to_numpy(), len(column), units)
    if values.is_list(column.type):
        lengths = pc.list_value_length(column).to_numpy()
        return ColumnSketch.from_numbers(np.where(lengths, lengths, np.nan), units)
    return ColumnSketch.from_numbers(column.to_numpy(zero_copy_only=False), units)


def build_profile(
    sketch_features: Callable[[np.ndarray | None], dict[str, ColumnSketch]],
    scores: dict[str, pa.Array],
    units: np.ndarray,
    not_finite: int = 0,
) -> DataProfile:
    """Return the profile of a sample, with its redacted twin.

    Args:
        sketch_features: Gives the features' sketches, redacted if it is passed the rows' units.
        scores: The sample's scores. The first is the one that readers rank by.
        units: The key of each row's unit.
        not_finite: The number of all rows with a score that is not finite, if that is known.
    """
    main = next(iter(scores.values())).to_numpy(zero_copy_only=False)
    not_finite = not_finite or int((~np.isfinite(main)).sum())
    constant = len(main) > 1 and bool(np.ptp(main) <= 1e-6 * np.abs(main).max())
    mean = float(main.mean()) if len(main) and not not_finite else None

    def profile(keys: np.ndarray | None, shown_mean: float | None) -> DataProfile:
        sketches = {name: sketch_column(column, keys) for name, column in scores.items()}
        return DataProfile(sketch_features(keys), sketches, not_finite, constant, shown_mean)

    redacted = profile(units, mean if disclosure.has_enough_units(units) else None)
    return dataclasses.replace(profile(None, mean), redacted=redacted)


def write_training_profile(model: str, profile: DataProfile | None) -> None:
    """Store the redacted profile of a run's own rows in its model's folder."""
    assert profile and profile.redacted
    features = dict(profile.redacted.features)
    for name, exact in profile.features.items():
        # Too few units for quantiles, as when --id names a dozen stores. The model's graph holds these two anyway.
        quantiles = np.array(exact.numbers.quantiles)
        if len(quantiles) and not features[name].numbers.rows and quantiles.std() > abs(quantiles.mean()) / 100:
            moments = disclosure.round_significant(quantiles.mean()), disclosure.round_significant(quantiles.std())
            features[name] = dataclasses.replace(features[name], moments=moments)
    stored = dataclasses.replace(profile.redacted, features=features)
    storage.write(storage.join(model, TRAINING_PROFILE), to_json(stored))


def inherit_training_profile(model: str, parent: str) -> None:
    """Give a recalibrated model its parent's profile, less the scores, which have changed."""
    inherited = dataclasses.replace(_stored_profile(parent), scores={})
    storage.write(storage.join(model, TRAINING_PROFILE), to_json(inherited))


def read_training_profile(model: str) -> DataProfile:
    """Return what the gates expect of new rows for the model in the folder `model`."""
    profile = _stored_profile(model)
    # Only the rows that did not make the vocabulary can have a category that it lacks.
    features = {
        name: dataclasses.replace(
            sketch,
            unseen=min(sketch.unseen / (1 - TRAIN_SHARE), 1),
            recased=min(sketch.recased / (1 - TRAIN_SHARE), 1),
            known=False,
        )
        for name, sketch in profile.features.items()
    }
    return dataclasses.replace(profile, features=features)


def _stored_profile(model: str) -> DataProfile:
    """Return the profile of a model's training rows. For a model of format 1, rebuild as much of it as is known."""
    path, run = storage.join(model, TRAINING_PROFILE), run_of(model)
    if storage.exists(path):
        return from_json(DataProfile, storage.read(path), path)
    if _is_finished_run(run):
        return _rebuild_from_run(run, read_model_card(model))
    return _rebuild_from_graph(model)


def _is_finished_run(folder: str) -> bool:
    return all(storage.exists(storage.join(folder, name)) for name in (CHECKS_FILE, HELD_OUT, RECORD))


def _rebuild_from_run(run: str, card: ModelCard) -> DataProfile:
    """Take numbers from the run's held-out rows, and blanks and common categories from its checks."""
    numbers = [feature.name for feature in card.features if feature.kind is Kind.NUMBER]
    features, scores = (
        {name: sketch_column(sample[name], np.arange(len(sample))) for name in sample.schema.names}
        for sample in (
            sample_held_out(run, numbers, PROFILE_ROWS),
            sample_held_out(run, PROFILED_SCORES, PROFILE_ROWS, pattern="{}"),
        )
    )
    return DataProfile(_sketches_from_checks(run, card) | features, scores)


def sample_held_out(run: str, names: Sequence[str], rows: int, pattern: str = held_out.COLUMN) -> pa.RecordBatch:
    """Return a hash sample of a run's held-out rows, with those of the `names` that they store under the `pattern`.

    It has no columns if there are none such, or the folder is no run.
    """
    if not _is_finished_run(run):
        return pa.record_batch({})
    table = Table.from_path(storage.join(run, HELD_OUT))
    header = table.header()
    if not (stored := {name: column for name in names if (column := pattern.format(name)) in header}):
        return pa.record_batch({})
    samples = (
        HashSample.from_columns(
            {name: batch[column] for name, column in stored.items()}, values.position_keys(batch), rows
        )
        for batch in Table(table.files[:: len(table.files) // MAX_HELD_OUT_FILES + 1]).batches(list(stored.values()))
    )
    return functools.reduce(operator.add, samples).rows().select(list(stored)).to_batches()[0]


def _sketches_from_checks(run: str, card: ModelCard) -> dict[str, ColumnSketch]:
    """Return each feature's blanks and common categories in the control arm, and its share of unseen ones."""
    checks, record = from_json(Checks, storage.read(storage.join(run, CHECKS_FILE)), run), read_record(run)
    categories = {feature.name for feature in card.features if feature.kind is Kind.CATEGORY}
    sketches = {}
    for summary in checks.profiles:
        if summary.arm != card.labels[0]:
            continue
        rows = summary.count + summary.missing
        shares = dict(summary.commonest if summary.feature in categories else ())
        keys = values.to_keys(pa.array(list(shares), pa.string())).to_pylist()
        sketches[summary.feature] = ColumnSketch(
            min(rows, PROFILE_ROWS),
            blank=summary.missing / rows,
            unseen=record.unseen.get(summary.feature, 0) / record.rows["scored"],
            labels={f"{key:x}": share for key, share in zip(keys, shares.values(), strict=True) if key is not None},
        )
    return sketches


def _rebuild_from_graph(model: str) -> DataProfile:
    """Take the mean and the standard deviation by which the model scales each number, which is all that it holds."""
    from liftline.uplift.scorer import Scorer  # loads TensorFlow

    scorer = Scorer(model)
    moments = scorer.training_moments()
    features = {
        feature.name: ColumnSketch(
            0 if feature.flag_missing else PROFILE_ROWS,
            unseen=ASSUMED_UNSEEN_SHARE if feature.is_categorical else 0,
            known=False,
            moments=moments.get(feature.name),
        )
        for feature in scorer.card.features
    }
    return DataProfile(features, {})
