"""The job behind `uplift check`."""

from collections.abc import Sequence

from liftline.checks import Checks
from liftline.features import Feature
from liftline.pipelines.engine import Engine
from liftline.transforms.check import CheckTrial
from liftline.transforms.read import ReadTable
from liftline.transforms.table import Table
from liftline.trial import Trial


def run(engine: Engine, table: Table, trial: Trial, features: Sequence[Feature]) -> Checks:
    columns = [*trial.columns, *(feature.name for feature in features)]
    return engine.run(lambda job: job | ReadTable(table, columns) | CheckTrial(trial, features))
