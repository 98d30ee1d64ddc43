"""The job before a nightly retraining: write a window of a log as one trial, and see whom it covers."""

import dataclasses
from collections.abc import Iterator

import apache_beam as beam
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from liftline import storage
from liftline.pipelines.engine import Engine
from liftline.schemas.prepared import ModelCard
from liftline.stats.hashing import pair_keys
from liftline.stats.promotion import Judged, LevelShift
from liftline.transforms.columns import values
from liftline.transforms.sample import DRAW, Sample
from liftline.transforms.sums import Summarise, Summary
from liftline.transforms.tables.read import ReadTable, read_again
from liftline.transforms.tables.table import Table
from liftline.transforms.tables.write import WriteParquet
from liftline.transforms.uplift import stand_ins, window
from liftline.transforms.uplift.score import ScoreUplift
from liftline.transforms.uplift.units import unit_keys
from liftline.transforms.uplift.window import ARM, CLUSTER, JUDGED, KEY, WEIGHT, Log, Tally

# Inside the window's folder. The first two make the trial, and the others are copies on which models are compared.
FITTED, TEST, JUDGED_ROWS, OTHERS = "trial/fitted", "trial/test", "judged", "others"
SAMPLED_ROWS, MOST_STAND_INS = 20_000, 200_000


@dataclasses.dataclass(frozen=True)
class Kept(Summary):
    rows: int
    weight: float
    judged: int
    sample: Sample
    residuals: np.ndarray  # as `LevelShift.sums` gives them

    @classmethod
    def of(cls, rows: pa.RecordBatch, card: ModelCard) -> "Kept":
        keys = pair_keys(rows[KEY].to_numpy(), np.arange(len(rows)))
        weight, judged = float(rows[WEIGHT].to_numpy().sum()), rows[JUDGED].true_count
        residuals = LevelShift.sums(_as_judged(rows, card))
        return cls(len(rows), weight, judged, _sample(rows, keys, SAMPLED_ROWS), residuals)


@dataclasses.dataclass(frozen=True)
class Written:
    tally: Tally
    rows: int = 0
    judged: int = 0
    uncovered: float = 0.0  # the share of the night's units
    shift: LevelShift = dataclasses.field(default_factory=lambda: LevelShift((), ()))


def run(engine: Engine, table: Table, log: Log, model: str, night: Table, night_id: str | None, folder: str) -> Written:
    card, names = log.card, [*filter(None, [night_id]), *(each.name for each in log.card.features)]

    def build(job: beam.Pipeline) -> beam.PCollection:
        first, second = read_again(job, table, log.columns)
        tally, known = first | Summarise(Tally.of, log), beam.pvalue.AsSingleton
        rows = second | beam.FlatMap(window.window_rows, log, known(tally)) | "Window" >> _Predict(model, card)
        whole = rows | beam.FlatMap(stand_ins.completed, card)
        for name, source in ((FITTED, whole), (TEST, whole), (JUDGED_ROWS, rows)):
            part = source | f"Only {name}" >> beam.FlatMap(_only, name)
            _ = part | f"Write {name}" >> WriteParquet(storage.join(folder, name))
        units = job | "Read night" >> ReadTable(night, names) | beam.Map(_units, card, night_id)
        tonight = units | "Night" >> _Predict(model, card) | Summarise(_night_sample)
        return tally | beam.Map(_conclude, known(rows | Summarise(Kept.of, card)), known(tonight), card, folder)

    return engine.run(build)


class _Predict(beam.PTransform):
    def __init__(self, model: str, card: ModelCard) -> None:
        super().__init__()
        self._model, self._card = model, card

    def expand(self, rows: beam.PCollection) -> beam.PCollection:
        return rows | ScoreUplift(self._model) | beam.Map(stand_ins.with_predictions, self._card)


def _as_judged(rows: pa.RecordBatch | pa.Table, card: ModelCard) -> Judged:
    return stand_ins.judged(rows, pc.index_in(rows[ARM], pa.array(card.labels)).to_numpy(), card)


def _shift(kept: Kept, card: ModelCard, covers_all: bool) -> LevelShift:
    rows = _as_judged(kept.sample.rows(), card)
    lowest = np.where(rows.possible, rows.current[:, 1:] - rows.current[:, :1], np.inf).min(axis=0)
    # A unit of the window must not fall below its own uplift by a rounding error.
    return LevelShift.of(kept.residuals, np.full_like(lowest, -np.inf) if covers_all else lowest - 1e-5 * abs(lowest))


def _only(rows: pa.RecordBatch, part: str) -> Iterator[pa.RecordBatch]:
    wanted = rows[JUDGED] if part == JUDGED_ROWS else window.is_test(rows[KEY].to_numpy()) == (part != FITTED)
    if len(chosen := rows.filter(wanted)):
        yield chosen


def _units(batch: pa.RecordBatch, card: ModelCard, id_column: str | None) -> pa.RecordBatch:
    """Units without an id get one, if the model's rows must have it."""
    keys, columns = unit_keys(batch, id_column), window.plain_columns(batch, card, id_column)
    if card.id and not id_column:
        columns[card.id] = pa.array(keys).cast(pa.string())
        keys = values.to_keys(columns[card.id]).to_numpy()
    return pa.record_batch(columns | {KEY: keys})


def _sample(rows: pa.RecordBatch, keys: np.ndarray, limit: int) -> Sample:
    return Sample.of(dict(zip(rows.schema.names, rows.columns, strict=True)), keys, limit).trimmed()


def _night_sample(rows: pa.RecordBatch) -> Sample:
    return _sample(rows, rows[KEY].to_numpy(), MOST_STAND_INS)


def _conclude(tally: Tally, kept: Kept | None, tonight: Sample | None, card: ModelCard, folder: str) -> Written:
    """Write stand-ins for the units that are not covered: no more units than the window has rows."""
    if kept is None or tonight is None:
        return Written(tally)
    night = tonight.rows()
    lacking = stand_ins.uncovered(kept.sample.rows(), night, card)
    share, shift = float(lacking.mean()), _shift(kept, card, not lacking.any())
    others = night.filter(lacking)[: round(kept.rows * min(share / max(1 - share, 1e-9), 1))].drop_columns(DRAW)
    for units in others.combine_chunks().to_batches() if len(others) else ():
        units = stand_ins.shifted(units, card, shift).append_column(
            WEIGHT, pa.repeat(kept.weight / kept.rows, len(units))
        )
        if CLUSTER in kept.sample.held.column_names:  # each stands alone
            units = units.append_column(CLUSTER, units[KEY].cast(pa.string()))
        rows = stand_ins.in_every_arm(units, card)
        for name, source in ((FITTED, rows), (TEST, rows), (OTHERS, units)):
            for part in _only(source, name):
                storage.write_parquet(storage.join(folder, name, "stand-ins.parquet"), pa.table(part))
    return Written(tally, kept.rows, kept.judged, share, shift)
