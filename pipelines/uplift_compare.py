"""The job after a nightly retraining: score the window's held-out rows with the new model, beside the current one."""

import apache_beam as beam
import numpy as np
import pyarrow as pa

from liftline.pipelines.engine import Engine
from liftline.schemas.prepared import ModelCard
from liftline.stats.promotion import Comparison, Judged
from liftline.transforms.sample import Sample
from liftline.transforms.sums import Summarise
from liftline.transforms.tables.read import ReadTable
from liftline.transforms.tables.table import Table
from liftline.transforms.uplift import stand_ins
from liftline.transforms.uplift.score import Scored, ScoreUplift
from liftline.transforms.uplift.stand_ins import PREDICTED
from liftline.transforms.uplift.units import Labels
from liftline.transforms.uplift.window import ANY_ARM, ARM, CHANCE, KEY, OFFERED, WEIGHT

MOST_ROWS = 2_000_000
NEW = "liftline.new_{}"


def run(engine: Engine, judged: Table, others: Table | None, model: str, card: ModelCard) -> Comparison:
    """The rows hold the current model's predictions. `card` is that model's."""
    shared = [KEY, *(PREDICTED.format(arm) for arm in range(len(card.labels)))]

    def sampled(job: beam.Pipeline, label: str, table: Table, columns: list[str]) -> beam.PCollection:
        rows = job | f"Read {label}" >> ReadTable(table, [*columns, *(each.name for each in card.features)])
        scored = rows | f"Score {label}" >> ScoreUplift(model)
        return scored | f"Sample {label}" >> Summarise(_sample, columns, card)

    def build(job: beam.Pipeline) -> beam.PCollection:
        rows = sampled(job, "judged", judged, [*shared, card.outcome, ARM, CHANCE, WEIGHT, OFFERED])
        rest = others and beam.pvalue.AsSingleton(sampled(job, "others", others, shared))
        return rows | "Compare" >> beam.Map(_compare, rest, card)

    return engine.run(build)


def _sample(scored: Scored, columns: list[str], card: ModelCard) -> Sample:
    batch, new = scored.batch, enumerate(stand_ins.predicted(scored, card).T)
    kept = {name: batch[name] for name in columns} | {NEW.format(arm): outcomes for arm, outcomes in new}
    if ARM in kept:
        kept[ARM] = Labels.of(batch, ARM, "--treatment").numbered(card.labels)
    return Sample.of(kept, batch[KEY].to_numpy(), MOST_ROWS).trimmed()


def _compare(judged: Sample, others: Sample | None, card: ModelCard) -> Comparison:
    def both(rows: pa.Table) -> tuple[np.ndarray, np.ndarray]:
        new = np.column_stack([rows[NEW.format(arm)].to_numpy() for arm in range(len(card.labels))])
        return stand_ins.predictions_in(rows, card), new

    rows = judged.rows()
    offered = rows[OFFERED].to_numpy()[:, None]
    possible = (offered == ANY_ARM) | (offered == np.arange(1, len(card.labels)))
    keys, arm, outcome, weight, chance = (rows[name].to_numpy() for name in (KEY, ARM, card.outcome, WEIGHT, CHANCE))
    held_out = Judged(keys, arm, outcome, weight, chance, possible, *both(rows))
    return Comparison.of(held_out, both(others.rows() if others else rows[:0]))
