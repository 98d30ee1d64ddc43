"""`uplift evaluate`."""

from liftline.job import SUMMARY, Job
from liftline.pipelines import uplift_evaluate
from liftline.result import Result
from liftline.transforms.tables.preview import Preview
from liftline.uplift import settings
from liftline.uplift.inputs import expecting, trial_of
from liftline.uplift.summary import Summary


def evaluate(options: settings.Evaluate) -> Result:
    job = Job("uplift evaluate", options.out, options)
    with job.writing([*SUMMARY, "curve.csv"]):
        table, trial = job.table(options.data), trial_of(options)
        scores = table.expand(options.score, trial.columns)
        table = expecting(table, trial, scores=scores)
        Preview.of(table, [*trial.columns, *scores])
        with job.stage("evaluate"):
            evaluated = uplift_evaluate.run(job.engine, table, trial, {name: name for name in scores})
        checks, tested = evaluated.checks, evaluated.evaluation
        assert checks
        job.record.rows = checks.rows
        Summary(checks, tested.metrics, tested.curves, own_model=False).write(job)
    return Result(options.out)
