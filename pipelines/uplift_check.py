"""The job behind `uplift check`."""

from collections.abc import Sequence

from liftline.pipelines.engine import Engine
from liftline.schemas.checks import Checks
from liftline.schemas.features import Feature
from liftline.schemas.trial import Trial
from liftline.transforms.tables.read import ReadTable
from liftline.transforms.tables.table import Table
from liftline.transforms.uplift.check import CheckTrial
from liftline.transforms.uplift.other_columns import worth_reading


def run(engine: Engine, table: Table, trial: Trial, features: Sequence[Feature]) -> Checks:
    columns = [*trial.columns, *(feature.name for feature in features)]
    read = ReadTable(table, columns, optional=worth_reading(table, columns))
    return engine.run(lambda job: job | read | CheckTrial(trial, features))
