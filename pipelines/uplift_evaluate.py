"""The job behind `uplift evaluate`."""

import apache_beam as beam

from liftline.pipelines.engine import Engine
from liftline.transforms import held_out
from liftline.transforms.evaluate import Evaluated, EvaluateUplift, Models, score_columns
from liftline.transforms.read import read_again
from liftline.transforms.table import Table
from liftline.trial import Trial


def run(engine: Engine, table: Table, trial: Trial, models: Models) -> Evaluated:
    columns = [*trial.columns, *score_columns(models)]
    return engine.run(lambda job: read_again(job, table, columns) | EvaluateUplift(trial, models))


def on_held_out(engine: Engine, rows: Table, trial: Trial, models: Models) -> Evaluated:
    """Judge a run's held-out rows. `trial` is the one that they came from."""
    if not trial.observational:
        return run(engine, rows, held_out.as_trial(trial), models)
    robust = [held_out.ROBUST.format(arm) for arm in range(len(trial.labels))]
    columns = [held_out.UNIT, *robust, *score_columns(models), *([held_out.WEIGHT] if trial.weight else [])]

    def build(job: beam.Pipeline) -> beam.PCollection:
        reads = enumerate(read_again(job, rows, columns))
        both = tuple(
            each | f"In every arm {number}" >> beam.Map(held_out.as_randomised, trial) for number, each in reads
        )
        return both | EvaluateUplift(held_out.as_trial(trial), models)

    return engine.run(build)
