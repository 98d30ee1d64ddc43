"""`uplift run`, and its stages one at a time."""

import dataclasses

from liftline import storage
from liftline.errors import UsageError, listed
from liftline.folder import MODEL
from liftline.job import HELD_OUT, PREPARED, SUMMARY, Job
from liftline.pipelines import uplift_check, uplift_prepare
from liftline.result import Result
from liftline.schemas.checks import Checks
from liftline.schemas.prepared import MANIFEST, Epoch, Manifest
from liftline.stats.groups import Grouping
from liftline.stats.intervals import Metric
from liftline.stored import FORMAT_VERSION, from_json, to_json
from liftline.transforms.tables.table import Table
from liftline.transforms.uplift.identity import Identity
from liftline.transforms.uplift.model_card import read_card
from liftline.transforms.uplift.reference import write_reference
from liftline.uplift import settings
from liftline.uplift.inputs import expecting, open_study
from liftline.uplift.scoring import note_scored, score_columns
from liftline.uplift.summary import Summary

CHECKS, MODEL_NAME = "checks.json", "two_tower"
TWO_TOWERS = ("auto", "plain")  # the models that metrics.csv calls by that name
OUTPUTS = (*SUMMARY, CHECKS, PREPARED, MODEL, HELD_OUT, "tensorboard", "scores", "curve.csv")


def run(options: settings.Run) -> Result:
    job = Job("uplift run", options.out, options)
    with job.writing(OUTPUTS, job.follows("uplift check", settings.Study)):
        run_in(job, options).write(job)
    return Result(options.out)


def run_in(job: Job, options: settings.Run) -> Summary:
    table, checks = _prepare(job, options)
    return _train(job, table, checks, job.path(PREPARED), options)


def check(options: settings.Study) -> Result:
    job = Job("uplift check", options.out, options)
    with job.writing((*SUMMARY, CHECKS)):
        _, checks = _check(job, options)
        Summary(checks).write(job)
    result = Result(options.out)
    checks.raise_if_stopped(f" See {result.report}.")
    return result


def prepare(options: settings.Prepare) -> Result:
    job = Job("uplift prepare", options.out, options)
    with job.writing(OUTPUTS, job.follows("uplift check", settings.Study)):
        _, checks = _prepare(job, options, keep=True)
        Summary(checks).write(job)
    return Result(options.out)


def train(options: settings.Train) -> Result:
    job = Job("uplift train", options.run, options)
    with job.finishing(OUTPUTS, kept=(CHECKS, PREPARED)):
        source = storage.join(job.folder.path, PREPARED)
        checks = _stored_checks(job)
        table = expecting(job.exchange.adopt(_same_table(job)), checks.trial, checks.features)
        _train(job, table, checks, source, options).write(job)
    return Result(options.run)


def _check(job: Job, options: settings.Study, keep: bool = False) -> tuple[Table, Checks]:
    table, trial, features = open_study(job, options, keep)
    Identity.of(table, trial.id, table.expand(getattr(options, "keep", ())), score_columns(trial.labels))
    earlier = job.folder.earlier
    same = earlier and earlier.format_version == FORMAT_VERSION and earlier.inputs == list(table.files)
    if earlier and same and job.follows("uplift check", settings.Study):
        checks, job.record.timings = _stored_checks(job), earlier.timings
    else:
        with job.stage("check"):
            checks = uplift_check.run(job.engine, table, trial, features)
    job.write(CHECKS, to_json(checks))
    job.record.rows |= checks.rows
    return table, checks


def _prepare(job: Job, options: settings.Prepare, keep: bool = False) -> tuple[Table, Checks]:
    uplift_prepare.refuse_unreadable(job.engine, job.path())
    if start := options.start and job.model_of(options.start):
        read_card(start)  # a run without a model is refused before any job
    table, checks = _check(job, options, keep)
    checks.raise_if_stopped()
    with job.stage("prepare", 2 * checks.rows["read"]):
        manifest = uplift_prepare.run(job.engine, table, checks, job.path(PREPARED), start)
    job.record.rows |= {split: sum(by_arm) for split, by_arm in manifest.rows.items()}
    return table, checks


def _train(job: Job, table: Table, checks: Checks, source: str, options: settings.Run | settings.Train) -> Summary:
    trial, model = checks.trial, job.path(MODEL)
    identity = Identity.of(table, trial.id, table.expand(options.keep), score_columns(trial.labels))
    manifest = from_json(Manifest, storage.read(storage.join(source, MANIFEST)), source)
    if untested := [arm for arm, rows in zip(trial.labels, manifest.rows["test"], strict=True) if not rows]:
        raise UsageError(
            f"There are too few {'clusters' if trial.cluster else 'rows'} to judge a model: no test row is in "
            f"{listed(untested)}. Give more, or leave a stray arm out by naming the others with --arms."
        )
    history = job.train(source, options, list[Epoch])
    means = (each for each in checks.metrics if each.metric in ("mean_outcome", "raw_mean"))
    name = MODEL_NAME if options.model in TWO_TOWERS else options.model
    grouping, models = Grouping(next(means).estimate.value), {name: manifest.card.uplift_columns}
    with job.stage("score", checks.rows["read"]):
        from liftline.pipelines import uplift_finish

        folders = uplift_finish.Folders(model, job.path("scores"), job.path(HELD_OUT))
        found = uplift_finish.run(job.engine, table, checks, identity, folders, models, grouping)
    note_scored(job, found.totals)
    write_reference(model, found.totals.profile)
    adjusted, findings = found.adjustment.conclude(checks)
    checks = dataclasses.replace(checks, findings=[*checks.findings, *findings])
    checks.raise_if_stopped()
    with job.stage("explain"):
        explained = found.groups.explain(model, name, grouping)
    metrics = adjusted + found.tested.metrics + _no_surer(explained.metrics, found.tested.metrics)
    losses = [dataclasses.asdict(epoch) for epoch in history]
    return Summary(checks, metrics, found.tested.curves, losses, explained.traits)


def _no_surer(groups: list[Metric], curves: list[Metric]) -> list[Metric]:
    """The groups' figures with at most the degrees of freedom of their arm's curve, which follow the thinner arm."""
    degrees = {each.arm: each.estimate.degrees for each in curves if each.metric == "gain"}
    return [
        dataclasses.replace(each, estimate=dataclasses.replace(each.estimate, degrees=least))
        for each in groups
        for least in [min(each.estimate.degrees, degrees[each.arm])]
    ]


def _stored_checks(job: Job) -> Checks:
    path = storage.join(job.folder.path, CHECKS)
    return from_json(Checks, storage.read(path), path)


def _same_table(job: Job) -> Table:
    """The files that were prepared. Without --id the split goes by position, so they must be unchanged."""
    files = []
    for file in job.record.inputs:
        in_folder = file.name.startswith("<")
        path = storage.join(job.folder.path, file.path) if in_folder else file.path
        now = storage.find(path)[0] if storage.exists(path) else None
        if now is None or now.size != file.size or (now.modified != file.modified and not in_folder):
            raise UsageError(f"{file.name} is gone or has changed. Run `liftline uplift prepare` again.")
        files.append(dataclasses.replace(file, path=path))
    for file in (files[0], files[-1]):  # of DATA, and of any --test
        job.engine.needs(file.path)
    return Table(tuple(files))
