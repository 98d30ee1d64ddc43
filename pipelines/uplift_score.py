"""The job behind `uplift score`. On a run's own rows it also keeps the test rows, and adjusts the effects."""

import dataclasses

import apache_beam as beam
import pyarrow as pa

from liftline.checks import Checks
from liftline.pipelines.engine import Engine
from liftline.stats.groups import Grouping
from liftline.transforms.explain import Groups
from liftline.transforms.fitted import Adjustment, Fitted, held_out_rows
from liftline.transforms.identity import Identity
from liftline.transforms.model_card import read_card
from liftline.transforms.read import ReadTable
from liftline.transforms.score import Scored, ScoreUplift
from liftline.transforms.sums import Summary, total
from liftline.transforms.table import Table
from liftline.transforms.write import WriteParquet


@dataclasses.dataclass(frozen=True)
class OwnRows:
    checks: Checks
    grouping: Grouping
    folder: str  # for the test rows


@dataclasses.dataclass(frozen=True)
class Totals(Summary):
    rows: int = 0
    unseen: dict[str, int] = dataclasses.field(default_factory=dict)
    adjustment: Adjustment | None = None
    groups: Groups | None = None


def run(
    engine: Engine, table: Table, model: str, folder: str, identity: Identity, own: OwnRows | None = None
) -> Totals:
    """Write each row's `identity` and scores to `folder`."""
    columns = [*identity.copied, *(feature.name for feature in read_card(model).features)]
    columns += own.checks.trial.columns if own else []

    def build(job: beam.Pipeline) -> beam.PCollection:
        scored = job | ReadTable(table, columns) | ScoreUplift(model, own.checks.trial if own else None)
        _ = scored | beam.Map(_output, identity) | "WriteScores" >> WriteParquet(folder)
        totals = [scored | "Count" >> beam.Map(lambda each: Totals(len(each.scores), each.unseen))]
        if own:
            fitted = scored | beam.Map(Fitted.of, own.checks)
            _ = fitted | beam.FlatMap(held_out_rows, own.checks, identity.kept) | WriteParquet(own.folder)
            totals.append(fitted | beam.Map(_own_totals, own))
        return total(*totals)

    return engine.run(build)


def _output(scored: Scored, identity: Identity) -> pa.RecordBatch:
    scores = dict(zip(scored.scores.schema.names, scored.scores.columns, strict=True))
    return pa.record_batch({**identity.columns(scored.batch), **scores})


def _own_totals(fitted: Fitted, own: OwnRows) -> Totals:
    return Totals(adjustment=Adjustment.of(fitted, own.checks), groups=Groups.of(fitted, own.checks, own.grouping))
