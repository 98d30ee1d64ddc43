"""The job that follows training: score a run's own rows, adjust its effects, and keep and judge its test rows."""

import dataclasses

import apache_beam as beam

from liftline.pipelines.engine import Engine
from liftline.pipelines.uplift_score import Totals, totals, write_scores
from liftline.schemas.checks import Checks
from liftline.stats.evaluation import Evaluation
from liftline.stats.groups import Grouping
from liftline.transforms.parallel import MapBatches
from liftline.transforms.sums import Summarise
from liftline.transforms.tables.read import ReadTable
from liftline.transforms.tables.table import Table
from liftline.transforms.tables.write import WriteParquet, read_back
from liftline.transforms.uplift import held_out
from liftline.transforms.uplift.adjustment import Adjustment
from liftline.transforms.uplift.evaluate import Evaluated, EvaluateUplift, Models, score_columns
from liftline.transforms.uplift.explain import Groups
from liftline.transforms.uplift.fitted import Fitted, fitted_adjustment, held_out_rows
from liftline.transforms.uplift.identity import Identity
from liftline.transforms.uplift.score import ScoreUplift


@dataclasses.dataclass(frozen=True)
class Folders:
    model: str
    scores: str
    held_out: str


@dataclasses.dataclass(frozen=True)
class Finished:
    totals: Totals
    adjustment: Adjustment
    groups: Groups
    tested: Evaluation


def run(
    engine: Engine, table: Table, checks: Checks, identity: Identity, folders: Folders, models: Models, by: Grouping
) -> Finished:
    trial = checks.trial
    columns = [*identity.copied, *(feature.name for feature in checks.features), *trial.columns]

    def build(job: beam.Pipeline) -> beam.PCollection:
        scored = job | ReadTable(table, columns) | ScoreUplift(folders.model, trial)
        fitted = scored | "Fitted" >> MapBatches(Fitted.of, checks)
        kept = fitted | MapBatches(held_out_rows, checks, identity.kept) | WriteParquet(folders.held_out)
        rows = read_back(kept, "test rows", 2, held_out.judged_columns(trial, score_columns(models)))
        if trial.observational:
            rows = tuple(
                each | f"In every arm {number}" >> beam.Map(held_out.as_randomised, trial)
                for number, each in enumerate(rows)
            )
        parts = (
            fitted | Summarise(fitted_adjustment, checks),
            fitted | Summarise(Groups.of, checks, by),
            rows | EvaluateUplift(held_out.as_trial(trial), models),
        )
        write_scores(scored, identity, folders.scores)
        counted = totals(scored, checks.features, identity.id)
        return counted | "Finish" >> beam.Map(_finished, *map(beam.pvalue.AsSingleton, parts))

    return engine.run(build)


def _finished(scored: Totals, adjustment: Adjustment, groups: Groups, tested: Evaluated) -> Finished:
    return Finished(scored, adjustment, groups, tested.evaluation)
