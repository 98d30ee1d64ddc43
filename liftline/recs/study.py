"""`recs run`, and its stages one at a time."""

import dataclasses

from liftline import storage
from liftline.folder import MODEL
from liftline.job import HELD_OUT, PREPARED, SUMMARY, Job
from liftline.pipelines import recs_recommend
from liftline.recs import counting, settings
from liftline.recs.counting import LOG, PROPENSITIES
from liftline.recs.evaluation import SEARCH, judge_held_out
from liftline.recs.summary import Summary, most_recommended
from liftline.result import Result
from liftline.schemas.click_files import Search
from liftline.stored import to_json
from liftline.transforms.recs.fits import Fits
from liftline.transforms.recs.recommend import Wanted

OUTPUTS = (*SUMMARY, LOG, PROPENSITIES, PREPARED, MODEL, HELD_OUT, SEARCH, "lists")


def run(options: settings.Run) -> Result:
    job = Job("recs run", options.out, options)
    with job.writing(OUTPUTS, job.follows("recs propensities", settings.Log)):
        run_in(job, options).write(job)
    return Result(options.out)


def run_in(job: Job, options: settings.Run) -> Summary:
    counting.prepare(job, options)
    return _train(job, job.path(PREPARED), options)


def propensities(options: settings.Log) -> Result:
    job = Job("recs propensities", options.out, options)
    with job.writing([PROPENSITIES, LOG, "report.html"]):
        counting.count(job, options)
        Summary.of_log(job.path()).write(job)
    return Result(options.out)


def prepare(options: settings.Prepare) -> Result:
    job = Job("recs prepare", options.out, options)
    with job.writing(OUTPUTS, job.follows("recs propensities", settings.Log)):
        counting.prepare(job, options)
        Summary.of_log(job.path()).write(job)
    return Result(options.out)


def train(options: settings.Train) -> Result:
    job = Job("recs train", options.run, options)
    with job.finishing(OUTPUTS, kept=(PREPARED,)):
        prepared = Fits(storage.join(job.folder.path, PREPARED))
        options = options.inheriting(vars(prepared.card))
        job.record.settings |= {"eta": options.eta, "clip": options.clip}
        counting.write_propensities(job, prepared.items, prepared.clickers, prepared.given_propensities, options)
        storage.write(job.path(LOG), storage.read(storage.join(job.folder.path, LOG)))
        _train(job, prepared.folder, options).write(job)
    return Result(options.run)


def _train(job: Job, prepared: str, options: settings.Run | settings.Train) -> Summary:
    search = job.train(prepared, options, Search)
    job.write(SEARCH, to_json(search))
    listing = recs_recommend.listing(Wanted(job.path(MODEL), options.k), job.path("lists"))
    judged = judge_held_out(job, job.path(HELD_OUT), prepared, options, listing)
    favourites = most_recommended(job.path(MODEL), options.k)
    return dataclasses.replace(Summary.of_log(job.path()), search=search, judged=judged, favourites=favourites)
