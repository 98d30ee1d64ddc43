"""The job after a nightly retraining: score the window's held-out rows with the new model, beside the current one."""

import dataclasses

import apache_beam as beam
import numpy as np
import pyarrow as pa

from liftline.pipelines.engine import Engine
from liftline.schemas.prepared import ModelCard
from liftline.stats.promotion import Comparison, LevelShift
from liftline.transforms.sample import Sample
from liftline.transforms.sums import Summarise
from liftline.transforms.tables.read import ReadTable
from liftline.transforms.tables.table import Table
from liftline.transforms.uplift import stand_ins
from liftline.transforms.uplift.score import Scored, ScoreUplift
from liftline.transforms.uplift.stand_ins import PREDICTED
from liftline.transforms.uplift.units import Labels
from liftline.transforms.uplift.window import ARM, CHANCE, KEY, OFFERED, WEIGHT

MOST_ROWS = 2_000_000
NEW = "liftline.new_{}"


def run(
    engine: Engine, judged: Table, others: Table | None, model: str, card: ModelCard, shift: LevelShift
) -> tuple[Comparison, Comparison]:
    """Compare `model` with the current one, and likewise the current one after `shift`.

    The rows hold the current model's predictions. `card` is that model's.
    """
    shared = [KEY, *(PREDICTED.format(arm) for arm in range(len(card.labels)))]

    def sampled(job: beam.Pipeline, label: str, table: Table, columns: list[str]) -> beam.PCollection:
        rows = job | f"Read {label}" >> ReadTable(table, [*columns, *(each.name for each in card.features)])
        scored = rows | f"Score {label}" >> ScoreUplift(model)
        return scored | f"Sample {label}" >> Summarise(_sample, columns, card)

    def build(job: beam.Pipeline) -> beam.PCollection:
        rows = sampled(job, "judged", judged, [*shared, card.outcome, ARM, CHANCE, WEIGHT, OFFERED])
        rest = others and beam.pvalue.AsSingleton(sampled(job, "others", others, shared))
        return rows | "Compare" >> beam.Map(_compare, rest, card, shift)

    return engine.run(build)


def _sample(scored: Scored, columns: list[str], card: ModelCard) -> Sample:
    batch, new = scored.batch, enumerate(stand_ins.predicted(scored, card).T)
    kept = {name: batch[name] for name in columns} | {NEW.format(arm): outcomes for arm, outcomes in new}
    if ARM in kept:
        kept[ARM] = Labels.of(batch, ARM, "--treatment").numbered(card.labels)
    return Sample.of(kept, batch[KEY].to_numpy(), MOST_ROWS).trimmed()


def _compare(
    judged: Sample, others: Sample | None, card: ModelCard, shift: LevelShift
) -> tuple[Comparison, Comparison]:
    def new(rows: pa.Table) -> np.ndarray:
        return np.column_stack([rows[NEW.format(arm)].to_numpy() for arm in range(len(card.labels))])

    rows = judged.rows()
    held_out, rest = (
        stand_ins.judged(rows, rows[ARM].to_numpy(), card, new(rows)),
        others.rows() if others else rows[:0],
    )
    before, strict = stand_ins.predictions_in(rest, card), bool(shift or others or not held_out.possible.all())
    shifted = dataclasses.replace(held_out, new=shift(held_out.current))
    return Comparison.of(held_out, (before, new(rest)), strict), Comparison.of(shifted, (before, before))
