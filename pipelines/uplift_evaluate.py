"""The job behind `uplift evaluate`."""

from liftline.pipelines.engine import Engine
from liftline.schemas.trial import Trial
from liftline.transforms.tables.read import read_again
from liftline.transforms.tables.table import Table
from liftline.transforms.uplift.evaluate import Evaluated, EvaluateUplift, Models, score_columns


def run(engine: Engine, table: Table, trial: Trial, models: Models) -> Evaluated:
    columns = [*trial.columns, *score_columns(models)]
    return engine.run(lambda job: read_again(job, table, columns) | EvaluateUplift(trial, models))
