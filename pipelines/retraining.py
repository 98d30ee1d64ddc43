"""The two Beam jobs around a nightly retraining.

`write_window` comes first. It writes a window of the log as one trial, with pseudo-labels where the window does not
cover the night's units. `uplift run` then trains on that trial. `compare_models` comes last, and scores the window's
held-out rows with the new model, beside the current model's predictions that they already hold.
"""

import dataclasses
from typing import Self

import apache_beam as beam
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from liftline import storage
from liftline.aggregates import DRAW, HashSample, Mergeable
from liftline.artifacts.prepared import ModelCard
from liftline.artifacts.trial import Trial
from liftline.ingest import values
from liftline.ingest.table import Table
from liftline.runtime.engine import Engine
from liftline.stats.common.hashing import pair_keys
from liftline.stats.uplift.promotion import EvaluationRows, LevelShift, ModelComparison
from liftline.transforms.combiners import Summarise
from liftline.transforms.io import ReadTable, WriteParquet, read_passes
from liftline.transforms.uplift.scoring import ScoreUplift
from liftline.uplift import fitted_rows, retraining_window
from liftline.uplift.batches import LabelColumn, unit_keys
from liftline.uplift.fitted_rows import FittedRows, StoredRows
from liftline.uplift.retraining_window import (
    ARM,
    CLUSTER,
    EVALUATED,
    EVALUATION,
    FITTED,
    KEY,
    OFFERED,
    PROPENSITY,
    TEST,
    UNCOVERED,
    WEIGHT,
    WindowCounts,
    WindowLog,
    WindowSummary,
    evaluation_rows,
    model_columns,
    predicted_outcomes,
    prediction_columns,
    read_predictions,
    rows_for,
    window_rows,
    with_predictions,
)
from liftline.uplift.scores import ScoredBatch

WINDOW_SAMPLE_ROWS = 20_000  # from which the window's coverage is told
MAX_PSEUDO_LABELLED = 200_000  # of the night's units
MAX_COMPARED_ROWS = 2_000_000
NEW_PREDICTED = "liftline.new_{}"  # by arm number: the new model's predicted outcome


def write_window(
    engine: Engine,
    table: Table,
    log: WindowLog,
    model: str,
    night: Table,
    night_id: str | None,
    folder: str,
    fitted: StoredRows | None = None,
) -> WindowSummary:
    """Write a window of a log as one trial, and return what it holds and whom it covers.

    Args:
        engine: Runs the job.
        table: The files of the window.
        log: How to read them.
        model: The current model's folder.
        night: The units that the night will score.
        night_id: Their id column, if they have one.
        folder: Where to write the window's folders.
        fitted: Rows that the model was fitted on, if its held-out units are not known by their ids.
    """
    card = log.card
    night_columns = [*filter(None, [night_id]), *(feature.name for feature in card.features)]

    def build(pipeline: beam.Pipeline) -> beam.PCollection:
        first_pass, second_pass = read_passes(pipeline, table, log.columns)
        counts = first_pass | Summarise(WindowCounts.from_batch, log)
        checked_log = _find_fitted_files(pipeline, table, log, fitted) if fitted else log
        rows = second_pass | beam.FlatMap(window_rows, checked_log, beam.pvalue.AsSingleton(counts))
        rows = rows | "Window" >> _AddPredictions(model, card)
        in_all_arms = rows | beam.FlatMap(retraining_window.add_unoffered_arms, card)
        for name, source in ((FITTED, in_all_arms), (TEST, in_all_arms), (EVALUATION, rows)):
            part = source | f"Only {name}" >> beam.FlatMap(rows_for, name)
            if name == EVALUATION and card.cross_fitted and card.id:
                # A model of all rows may have trained on these units, so the member that left them out stands for it.
                trial = Trial(ARM, card.labels[0], card.outcome, card.id)
                part = part | "Without test units" >> _AddPredictions(model, card, trial)
            _ = part | f"Write {name}" >> WriteParquet(storage.join(folder, name))

        units = pipeline | "Read night" >> ReadTable(night, night_columns) | beam.Map(_night_units, card, night_id)
        night_sample = units | "Night" >> _AddPredictions(model, card) | Summarise(_sample_night)
        sums = rows | Summarise(_WindowSums.from_batch, card)
        return counts | beam.Map(_finish_window, *map(beam.pvalue.AsSingleton, (sums, night_sample)), card, folder)

    return engine.run(build)


def _find_fitted_files(
    pipeline: beam.Pipeline, table: Table, log: WindowLog, stored: StoredRows
) -> beam.pvalue.AsSingleton:
    """Return the log as a side input, in which no file that holds the `stored` rows is fresh."""
    fitted = (
        pipeline
        | "Read fitted" >> ReadTable(stored.table, stored.columns)
        | "Sample fitted" >> Summarise(fitted_rows.sample_stored_rows, stored.features, log.card)
        | beam.Map(FittedRows.from_sample, stored.features)
    )
    return beam.pvalue.AsSingleton(
        pipeline
        | "Read to pair" >> ReadTable(table, log.columns)
        | "Pair" >> Summarise(fitted_rows.count_disagreements, log, beam.pvalue.AsSingleton(fitted))
        | beam.Map(fitted_rows.without_fitted_files, log)
    )


class _AddPredictions(beam.PTransform):
    """Add a model's predicted outcome under each arm to every batch. With a `trial` it is out-of-fold."""

    def __init__(self, model: str, card: ModelCard, trial: Trial | None = None) -> None:
        super().__init__()
        self._model, self._card, self._trial = model, card, trial

    def expand(self, rows: beam.PCollection) -> beam.PCollection:
        return rows | ScoreUplift(self._model, self._trial) | beam.Map(with_predictions, self._card)


@dataclasses.dataclass(frozen=True)
class _WindowSums(Mergeable):
    """Totals and a sample of the rows that were written."""

    rows: int
    weight: float
    evaluated: int
    sample: HashSample
    residuals: np.ndarray  # as `LevelShift.sums` gives them

    @classmethod
    def from_batch(cls, rows: pa.RecordBatch, card: ModelCard) -> Self:
        keys = pair_keys(rows[KEY].to_numpy(), np.arange(len(rows)))
        return cls(
            rows=len(rows),
            weight=float(rows[WEIGHT].to_numpy().sum()),
            evaluated=rows[EVALUATED].true_count,
            sample=_sample_rows(rows, keys, WINDOW_SAMPLE_ROWS),
            residuals=LevelShift.sums(_as_evaluation_rows(rows, card)),
        )


def _as_evaluation_rows(rows: pa.RecordBatch | pa.Table, card: ModelCard) -> EvaluationRows:
    return evaluation_rows(rows, pc.index_in(rows[ARM], pa.array(card.labels)).to_numpy(), card)


def _night_units(batch: pa.RecordBatch, card: ModelCard, id_column: str | None) -> pa.RecordBatch:
    """Return the night's units with a window's columns. Those without an id get one, if the model has an id column."""
    keys, columns = unit_keys(batch, id_column), model_columns(batch, card, id_column)
    if card.id and not id_column:
        columns[card.id] = pa.array(keys).cast(pa.string())
        keys = values.to_keys(columns[card.id]).to_numpy()
    return pa.record_batch(columns | {KEY: keys})


def _sample_rows(rows: pa.RecordBatch, keys: np.ndarray, limit: int) -> HashSample:
    return HashSample.from_columns(dict(zip(rows.schema.names, rows.columns, strict=True)), keys, limit).trimmed()


def _sample_night(units: pa.RecordBatch) -> HashSample:
    return _sample_rows(units, units[KEY].to_numpy(), MAX_PSEUDO_LABELLED)


def _finish_window(
    counts: WindowCounts, sums: _WindowSums | None, night_sample: HashSample | None, card: ModelCard, folder: str
) -> WindowSummary:
    """Estimate the window's level and coverage, and write pseudo-labels for the units that it does not cover."""
    if sums is None or night_sample is None:
        return WindowSummary(counts)
    night = night_sample.rows()
    is_uncovered = retraining_window.find_uncovered(sums.sample.rows(), night, card)
    share, shift = float(is_uncovered.mean()), _level_shift(sums, card, covers_all=not is_uncovered.any())

    # Uncovered units get the share of the trial that they have of the night, but at most half.
    limit = round(sums.rows * min(share / max(1 - share, 1e-9), 1))
    uncovered = night.filter(is_uncovered)[:limit].drop_columns(DRAW)
    for units in uncovered.combine_chunks().to_batches() if len(uncovered) else ():
        units = retraining_window.shift_predictions(units, card, shift)
        units = units.append_column(WEIGHT, pa.repeat(sums.weight / sums.rows, len(units)))
        if CLUSTER in sums.sample.table.column_names:  # each unit is a cluster of its own
            units = units.append_column(CLUSTER, units[KEY].cast(pa.string()))
        labelled = retraining_window.label_every_arm(units, card)
        for name, source in ((FITTED, labelled), (TEST, labelled), (UNCOVERED, units)):
            for part in rows_for(source, name):
                storage.write_parquet(storage.join(folder, name, "pseudo-labels.parquet"), pa.table(part))
    return WindowSummary(counts, sums.rows, sums.evaluated, share, shift)


def _level_shift(sums: _WindowSums, card: ModelCard, covers_all: bool) -> LevelShift:
    """Estimate the shift. Unless the window covers all units, a rise applies only from its lowest uplift."""
    rows = _as_evaluation_rows(sums.sample.rows(), card)
    lowest = np.where(rows.possible, rows.current[:, 1:] - rows.current[:, :1], np.inf).min(axis=0)
    # A unit of the window must not fall below its own uplift by a rounding error.
    floor = np.full_like(lowest, -np.inf) if covers_all else lowest - 1e-5 * abs(lowest)
    return LevelShift.from_sums(sums.residuals, floor)


def compare_models(
    engine: Engine, folder: str, model: str, card: ModelCard, shift: LevelShift
) -> tuple[ModelComparison, ModelComparison]:
    """Compare two challengers with the current model, on the held-out rows of the window in `folder`.

    Args:
        engine: Runs the job.
        folder: Where `write_window` wrote the window.
        model: The new model's folder.
        card: The current model's card.
        shift: The window's level, relative to the current model's.

    Returns:
        The comparison of the new model, and that of the current model after `shift`.
    """
    shared = [KEY, *prediction_columns(card)]
    has_uncovered = storage.exists(storage.join(folder, UNCOVERED))

    def sample(pipeline: beam.Pipeline, name: str, columns: list[str]) -> beam.PCollection:
        table = Table.from_path(storage.join(folder, name))
        rows = pipeline | f"Read {name}" >> ReadTable(table, [*columns, *(feature.name for feature in card.features)])
        scored = rows | f"Score {name}" >> ScoreUplift(model)
        return scored | f"Sample {name}" >> Summarise(_sample_predictions, columns, card)

    def build(pipeline: beam.Pipeline) -> beam.PCollection:
        held_out = sample(pipeline, EVALUATION, [*shared, card.outcome, ARM, PROPENSITY, WEIGHT, OFFERED])
        uncovered = beam.pvalue.AsSingleton(sample(pipeline, UNCOVERED, shared)) if has_uncovered else None
        return held_out | "Compare" >> beam.Map(_compare, uncovered, card, shift)

    return engine.run(build)


def _sample_predictions(scored: ScoredBatch, columns: list[str], card: ModelCard) -> HashSample:
    """Sample a batch's `columns` with the new model's predictions. Arms are given by number."""
    batch = scored.batch
    kept = {name: batch[name] for name in columns}
    kept |= dict(zip(prediction_columns(card, NEW_PREDICTED), predicted_outcomes(scored, card).T, strict=True))
    if ARM in kept:
        kept[ARM] = LabelColumn.from_batch(batch, ARM, "--treatment").indices_in(card.labels)
    return HashSample.from_columns(kept, batch[KEY].to_numpy(), MAX_COMPARED_ROWS).trimmed()


def _compare(
    held_out: HashSample, uncovered: HashSample | None, card: ModelCard, shift: LevelShift
) -> tuple[ModelComparison, ModelComparison]:
    table = held_out.rows()
    rows = evaluation_rows(table, table[ARM].to_numpy(), card, read_predictions(table, card, NEW_PREDICTED))
    others = uncovered.rows() if uncovered else table[:0]
    current, new = read_predictions(others, card), read_predictions(others, card, NEW_PREDICTED)
    strict = bool(shift or uncovered or not rows.possible.all())
    retrained = ModelComparison.from_rows(rows, (current, new), strict)
    recalibrated = ModelComparison.from_rows(dataclasses.replace(rows, new=shift(rows.current)), (current, current))
    return retrained, recalibrated
