"""`recs run`, and its stages one at a time."""

import dataclasses

from liftline import storage
from liftline.job import OUTPUTS, Job
from liftline.recs import counting, settings
from liftline.recs.counting import LOG, PREPARED, PROPENSITIES
from liftline.recs.evaluation import HELD_OUT, SEARCH, judge_held_out
from liftline.recs.serving import write_lists
from liftline.recs.summary import Summary, sample_lists
from liftline.result import Result
from liftline.stored import to_json


def run(options: settings.Run) -> Result:
    job = Job("recs run", options.out, options)
    with job.running():
        run_in(job, options).write(job)
    return Result(options.out)


def run_in(job: Job, options: settings.Run) -> Summary:
    job.claim(OUTPUTS)
    counting.prepare(job, counting.count(job, options), options.split_at)
    return _train(job, job.path(""), options)


def propensities(options: settings.Log) -> Result:
    job = Job("recs propensities", options.out, options)
    job.claim([PROPENSITIES, LOG, "report.html"])
    with job.running():
        counting.count(job, options)
        Summary.of_log(job.path("")).write(job)
    return Result(options.out)


def prepare(options: settings.Prepare) -> Result:
    job = Job("recs prepare", options.out, options)
    job.claim(OUTPUTS, continues=job.continues("recs propensities", settings.Log))
    with job.running():
        counting.prepare(job, counting.count(job, options), options.split_at)
        Summary.of_log(job.path("")).write(job)
    return Result(options.out)


def train(options: settings.Train) -> Result:
    job = Job.finishing("recs", options.run, options, kept=(LOG, PREPARED, PROPENSITIES))
    with job.running():
        _train(job, job.out, options.inheriting(job.record.settings)).write(job)
    return Result(options.run)


def _train(job: Job, counted: str, options: settings.Run | settings.Train) -> Summary:
    """`counted` is the folder that has the earlier stages' outputs."""
    prepared = storage.join(counted, PREPARED)
    with job.stage("train"):
        from liftline.trainer.recs import task

        search = task.train(prepared, job.path(""), options)
    job.write(SEARCH, to_json(search))
    judged = judge_held_out(job, job.path(HELD_OUT), prepared, options)
    write_lists(job, job.path("model"), options.k)
    samples = sample_lists(job.path("model"), options.k)
    return dataclasses.replace(Summary.of_log(counted), search=search, judged=judged, samples=samples)
