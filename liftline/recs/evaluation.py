"""`recs evaluate`."""

import dataclasses

import numpy as np

from liftline import click_files, storage
from liftline.click_files import Search
from liftline.errors import UsageError
from liftline.folder import MODEL
from liftline.job import HELD_OUT, PREPARED, SUMMARY, Job
from liftline.pipelines import recs_evaluate
from liftline.pipelines.recs_evaluate import Pairs, Sums
from liftline.record import read_record
from liftline.recs import settings
from liftline.recs.counting import PROPENSITIES, weights
from liftline.recs.summary import Summary
from liftline.report.recs_verdict import Judged
from liftline.result import Result
from liftline.settings import Debiasing
from liftline.stats.ranking import tail_items
from liftline.stored import from_json
from liftline.transforms import values
from liftline.transforms.evaluate_lists import Yardstick
from liftline.transforms.recommender import Fits
from liftline.transforms.user_blocks import OTHER_LISTS

SEARCH = "search.json"
BASELINES = ("popularity", "wmf", OTHER_LISTS)


def evaluate(options: settings.Evaluate) -> Result:
    run, earlier = storage.absolute(options.run), read_record(options.run, "recs")
    job = Job("recs evaluate", options.out, options)
    if job.folder.path == run:
        raise UsageError("--out is the run's own folder, and the results would replace it. Choose another.")
    if options.test is None and (options.liked or options.lists is not None):
        raise UsageError("--liked and --lists need --test, since another tool may have trained on the held-out clicks.")
    folders = [path for name in (HELD_OUT, MODEL) if storage.exists(path := storage.join(run, name))]
    if not folders and options.lists is None:
        raise UsageError(f"{options.run} has no model. Run `liftline recs train` first, or give --lists.")
    options = options.inheriting(earlier.settings)
    with job.writing(SUMMARY):
        prepared, path = storage.join(run, PREPARED), storage.join(run, SEARCH)
        if options.test is None:
            judged = judge_held_out(job, storage.join(run, HELD_OUT), prepared, options)
        else:
            judged = _judge_given(job, run, folders, options)
        search = from_json(Search, storage.read(path), path) if storage.exists(path) else None
        dataclasses.replace(Summary.of_log(run), search=search, judged=judged).write(job)
    return Result(options.out)


def judge_held_out(
    job: Job, folder: str, prepared: str, options: settings.Run | settings.Train | settings.Evaluate
) -> Judged:
    fits = Fits(folder)
    yardstick = _yardstick(fits.training_clickers, prepared, options.k, options)
    with job.stage("evaluate"):
        sums = recs_evaluate.on_held_out(job.engine, folder, yardstick, options.test_users)
    return _judged(job, sums, "held-out clicks", yardstick)


def _judge_given(job: Job, run: str, folders: list[str], options: settings.Evaluate) -> Judged:
    prepared = storage.join(run, PREPARED)
    ids = Fits(folders[0] if folders else prepared)

    def pairs(data: object, name: str, **columns: str | None) -> Pairs:
        table = job.table(data, name)
        return Pairs(table, table.column(ids.card.user, "user"), table.column(ids.card.item, "item"), **columns)

    test = pairs(options.test, "test", liked=options.liked)
    lists = None if options.lists is None else pairs(options.lists, "lists", rank="rank")
    counted = storage.read_parquet(storage.join(run, PROPENSITIES)).combine_chunks()
    clickers = np.zeros(len(ids.items), np.int64)
    clickers[ids.items.numbers(values.to_keys(counted["item"].chunk(0)))] = counted["clickers"].to_numpy()
    yardstick = _yardstick(clickers, prepared, options.k, options)
    if options.liked:  # shown at random, so equally likely to be seen
        yardstick = dataclasses.replace(yardstick, propensities=np.ones(len(clickers)))
    with job.stage("evaluate"):
        sums = recs_evaluate.on_given(job.engine, ids.folder, folders, yardstick, test, lists)
    among = ", each user's ranked among themselves" if options.liked and not lists else ""
    return _judged(job, sums, f"randomly shown items{among}" if options.liked else "the test set", yardstick)


def _yardstick(clickers: np.ndarray, prepared: str, k: int, options: Debiasing) -> Yardstick:
    path = storage.join(prepared, click_files.GIVEN)
    given = click_files.unpacked(storage.read(path))["propensity"] if storage.exists(path) else None
    return Yardstick(min(k, len(clickers)), weights(clickers, given, options), tail_items(clickers))


def _judged(job: Job, sums: Sums | None, on: str, yardstick: Yardstick) -> Judged:
    """Every model's metrics, and the first model's paired differences from the baselines."""
    if not sums:
        raise UsageError("The test has no relevant pair to judge lists by.")
    first = next(iter(sums))
    metrics = [metric for name, each in sums.items() for metric in each.metrics(name)]
    for baseline in (name for name in BASELINES if name in sums):
        ours = click_files.PUBLISHED if baseline == OTHER_LISTS and click_files.PUBLISHED in sums else first
        if ours != baseline:
            metrics += sums[ours].differences(sums[baseline], f"{ours} - {baseline}")
    job.record.rows["users_judged"] = sums[first].users
    return Judged(list(sums), metrics, on, yardstick.k, sums[first].users, bool(np.ptp(yardstick.propensities)))
