"""`uplift run`, and the three commands that each do a part of it.

    stage           ingest   check   prepare   train   score   explain
    uplift run      x        x       x         x       x       x
    uplift check             x
    uplift prepare  x        x       x
    uplift train                               x       x       x

`check` and `train` read the features only once, so they make no typed copy of the table. `run` and `prepare` take over
the results of a `check` of the same files with the same options.
"""

import dataclasses
import math
from collections.abc import Sequence

from liftline import progress, storage
from liftline.artifacts.checks import Checks
from liftline.artifacts.prepared import MANIFEST, EpochLosses, Manifest, read_model_card
from liftline.artifacts.record import CHECKS_FILE, HELD_OUT, MODEL, PREPARED, REPORT_FILES, SCORES
from liftline.artifacts.serialization import from_json, to_json
from liftline.artifacts.trial import Trial
from liftline.errors import UsageError, quote_names
from liftline.ingest.features import Feature
from liftline.ingest.preview import Preview
from liftline.ingest.table import Table
from liftline.pipelines.uplift import RunFolders, check_trial, prepare_trial, require_tensorflow_access, score_trial
from liftline.runtime.job import Job, resume_job, start_job
from liftline.runtime.result import Result
from liftline.uplift.batches import TrialBatch, for_warm_start
from liftline.uplift.checks.other_columns import select_other_columns
from liftline.uplift.commands.score import record_scoring
from liftline.uplift.commands.trial_inputs import declare_trial_types, describe_trial
from liftline.uplift.drift_profile import write_training_profile
from liftline.uplift.report import UpliftReport
from liftline.uplift.score_evaluation import read_scores
from liftline.uplift.score_ranges import ScoreRanges, write_score_ranges
from liftline.uplift.scores import OUT_OF_FOLD, PROPENSITY, RowIdentity, score_columns
from liftline.uplift.settings import CheckSettings, UpliftPrepareSettings, UpliftRunSettings, UpliftTrainSettings

CHECK_OUTPUTS = (*REPORT_FILES, CHECKS_FILE)
OUTPUTS = (*CHECK_OUTPUTS, PREPARED, MODEL, HELD_OUT, "tensorboard", SCORES, "curve.csv")
MODEL_NAMES = {"auto": "two_tower", "plain": "two_tower"}  # where metrics.csv does not use the name in --model


def run(options: UpliftRunSettings) -> Result:
    """Check a trial, train a model on it, score every row and report on the held-out ones."""
    with start_job("uplift run", options.out, options, OUTPUTS, follows="uplift check", same=CheckSettings) as job:
        job.write_report(run_stages(job, options).render(job.record))
    return Result(options.out)


def run_stages(job: Job, options: UpliftRunSettings) -> UpliftReport:
    """Run all stages of `uplift run` in a job that the caller has started, and leave the report to the caller."""
    table, checks = check_and_prepare(job, options, kept_columns=options.keep)
    return _train_and_score(job, options, table, checks, job.path(PREPARED))


def check(options: CheckSettings) -> Result:
    """Check a trial and estimate its average effects. The report is written even if a check stops the trial."""
    with start_job("uplift check", options.out, options, CHECK_OUTPUTS) as job:
        table, trial, features = _open_trial(job, options)
        _row_identity(table, trial, ())
        others = select_other_columns(table, trial.columns_with(features))
        checks = check_trial(job.engine, table, trial, features, others)
        _record_checks(job, checks)
        job.write_report(UpliftReport(checks).render(job.record))
    result = Result(options.out)
    checks.raise_if_stopped(f" See {result.report}.")
    return result


def prepare(options: UpliftPrepareSettings) -> Result:
    """Check a trial, and write the trainer's input for a later `uplift train`."""
    with start_job("uplift prepare", options.out, options, OUTPUTS, follows="uplift check", same=CheckSettings) as job:
        _, checks = check_and_prepare(job, options, trains_later=True)
        job.write_report(UpliftReport(checks).render(job.record))
    return Result(options.out)


def train(options: UpliftTrainSettings) -> Result:
    """Finish a prepared run: train a model, score every row and report on the held-out ones."""
    with resume_job("uplift train", options.run, options, OUTPUTS, kept=(CHECKS_FILE, PREPARED)) as job:
        checks = _read_checks(job.out)
        table = declare_trial_types(job.tables.reopen(), checks.trial, checks.features)
        report = _train_and_score(job, options, table, checks, storage.join(job.out, PREPARED))
        job.write_report(report.render(job.record))
    return Result(options.run)


def check_and_prepare(
    job: Job,
    options: UpliftPrepareSettings,
    kept_columns: Sequence[str] = (),
    trains_later: bool = False,
    scores: Sequence[str] = (),
) -> tuple[Table, Checks]:
    """Run the stages up to training, and return the ingested table and its checks.

    Args:
        job: The command's job.
        options: Its options.
        kept_columns: Those of --keep.
        trains_later: Whether another command will train.
        scores: Those of --score, for `uplift evaluate`. That needs no test rows, so it cross-fits at any size.
    """
    # Whatever can be refused is refused before any job is paid for.
    require_tensorflow_access(job.engine, job.path())
    if start := options.start and job.open_model(options.start):
        read_model_card(start)
    table, trial, features = _open_trial(job, options, trains_later)
    copied = list(_row_identity(table, trial, kept_columns).copied)

    if scores := table.expand(scores, trial.columns):
        table, trial = (
            declare_trial_types(table, trial, features, scores),
            dataclasses.replace(trial, cross_fitted=True),
        )
        for batch in Preview.from_table(table, [*trial.columns, *scores]).batches:
            for name in scores:
                read_scores(TrialBatch.from_batch(batch, trial), name)

    columns = [*trial.columns_with(features), *scores]
    earlier = job.followed if job.followed and job.followed.inputs == list(table.files) else None
    others = [] if earlier else select_other_columns(table, columns)
    table = job.ingest(table, [*columns, *trial.segments, *copied], others, verbatim=[*trial.label_columns, *copied])

    if earlier:
        checks = _read_checks(job.out)
        job.record.timings |= earlier.timings
    else:
        checks = check_trial(job.engine, table, trial, features, others)
    if start:
        checks = dataclasses.replace(checks, trial=for_warm_start(checks.trial, read_model_card(start)))
    _record_checks(job, checks)
    checks.raise_if_stopped()

    manifest = prepare_trial(job.engine, table, checks, job.path(PREPARED), start)
    job.record.rows |= {split: sum(by_arm) for split, by_arm in manifest.rows.items()}
    return table, checks


def _train_and_score(
    job: Job, options: UpliftRunSettings | UpliftTrainSettings, table: Table, checks: Checks, prepared: str
) -> UpliftReport:
    """Run the stages from training on, given the folder that was `prepared`."""
    identity = _row_identity(table, checks.trial, options.keep)
    manifest = from_json(Manifest, storage.read(storage.join(prepared, MANIFEST)), prepared)
    _require_test_rows(manifest, checks)

    losses = job.train(prepared, list[EpochLosses], options)

    name = MODEL_NAMES.get(options.model, options.model)
    folders = RunFolders(job.path(MODEL), job.path(SCORES), job.path(HELD_OUT))
    scored = score_trial(job.engine, table, checks, identity, folders, {name: manifest.card.uplift_columns})
    record_scoring(job, scored.summary)
    write_training_profile(folders.model, scored.summary.profile)
    ranges = ScoreRanges({arm: scored.evaluation.ranges[arm, name] for arm in checks.trial.arms})
    write_score_ranges(folders.model, ranges)

    effects, checks = scored.aipw.estimate_effects(checks)
    checks.raise_if_stopped()

    with progress.stage("explain"):
        explanation = scored.groups.explain(folders.model, name, checks, scored.evaluation.metrics)
    metrics = effects + scored.evaluation.metrics + explanation.metrics
    report = UpliftReport(checks, metrics, scored.evaluation.curves, losses, explanation.traits)
    return dataclasses.replace(report, main_features=explanation.main_features, ranges=ranges.by_arm)


def _open_trial(job: Job, options: CheckSettings, trains_later: bool = False) -> tuple[Table, Trial, list[Feature]]:
    """Open DATA and any --test as one table. If another command trains later, a table in memory is kept for it."""
    data = job.tables.open(options.data, keep=trains_later)
    test = None if options.test is None else job.tables.open(options.test, "test", keep=trains_later)
    return describe_trial(data, test, options)


def _row_identity(table: Table, trial: Trial, keep: Sequence[str]) -> RowIdentity:
    """Return the columns to copy into scores/. One that is missing, or named like a score, raises a `UsageError`."""
    scores = score_columns(trial.labels, trial.guardrails)
    taken = [*scores, *map(OUT_OF_FOLD.format, scores), *map(PROPENSITY.format, trial.labels * trial.observational)]
    return RowIdentity.from_table(table, trial.id, table.expand(keep), taken)


def _record_checks(job: Job, checks: Checks) -> None:
    job.write(CHECKS_FILE, to_json(checks))
    job.record.rows |= checks.rows


def _read_checks(run: str) -> Checks:
    path = storage.join(run, CHECKS_FILE)
    return from_json(Checks, storage.read(path), path)


def _require_test_rows(manifest: Manifest, checks: Checks) -> None:
    """Raise unless every arm has rows to hold out. Under cross-fitting, that takes a second unit to train on."""
    trial = checks.trial
    untested = [arm for arm, rows in zip(trial.labels, manifest.rows["test"], strict=True) if not rows]
    if trial.cross_fitted:
        means = (metric for metric in checks.metrics if metric.metric in ("mean_outcome", "raw_mean"))
        untested = [mean.arm for mean in means if math.isnan(mean.estimate.error)]
    if untested:
        raise UsageError(
            f"There are too few {'clusters' if trial.cluster else 'rows'} to judge a model: no test row is in "
            f"{quote_names(untested)}. Give more, or leave a stray arm out by naming the others with --arms."
        )
