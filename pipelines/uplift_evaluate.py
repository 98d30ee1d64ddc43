"""The job behind `uplift evaluate`."""

from liftline.pipelines.engine import Engine
from liftline.schemas.trial import Trial
from liftline.transforms.tables.read import ReadTable
from liftline.transforms.tables.table import Table
from liftline.transforms.uplift.evaluate import Evaluated, EvaluateUplift, Models, score_columns
from liftline.transforms.uplift.other_columns import worth_reading


def run(engine: Engine, table: Table, trial: Trial, models: Models) -> Evaluated:
    columns = [*trial.columns, *score_columns(models)]
    first, second = ReadTable(table, columns, optional=worth_reading(table, columns)), ReadTable(table, columns)
    return engine.run(lambda job: (job | "Read 1" >> first, job | "Read 2" >> second) | EvaluateUplift(trial, models))
