"""Renewing an uplift model: retrain it on a sliding window of logs, and promote the result only if it is no worse.

The stages of a retraining are in `_retrain`. The window is written as one trial (`liftline.uplift.retraining_window`),
`uplift run` trains on it from the current model, and the two models are compared on the held-out rows
(`liftline.stats.uplift.promotion`). If the new one loses but the window shows another level of effect, the current
model is promoted with that level instead.
"""

import contextlib
import dataclasses
import datetime
import math
import traceback
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from liftline import progress, storage
from liftline.artifacts.checks import Checks
from liftline.artifacts.prepared import MODEL_CARD, ModelCard, read_model_card
from liftline.artifacts.publishing import RECORD
from liftline.artifacts.record import CHECKS_FILE, HELD_OUT, MODEL, REPORT_FILES, RunRecord, read_record, run_of
from liftline.artifacts.serialization import from_json, to_json
from liftline.artifacts.trial import Trial
from liftline.config.options import build_settings, option_names
from liftline.config.read_options import ReadOptions
from liftline.config.settings import TrainerSettings, UpliftModelSettings
from liftline.errors import CheckFailed, Failure, NoInput, StorageFault, UsageError, quote_names
from liftline.ingest.features import Feature
from liftline.ingest.formats import stable_path
from liftline.ingest.formats.names import normalize_column_name
from liftline.ingest.preview import Preview
from liftline.ingest.table import Table
from liftline.nightly import fingerprints
from liftline.nightly.retraining.lineage import Lineage, ModelVersion, RenewalDecision
from liftline.nightly.schedule import Schedule, fill_date
from liftline.nightly.settings import RetrainSettings
from liftline.runtime.job import Job
from liftline.stats.common.corruption import UNIT_CHANGE_FACTOR
from liftline.stats.uplift.promotion import MIN_UNITS_PER_ARM, LevelShift, ModelComparison
from liftline.uplift import held_out, retraining_window
from liftline.uplift.commands.run import run_stages
from liftline.uplift.commands.score import row_identity
from liftline.uplift.commands.trial_inputs import declare_trial_types
from liftline.uplift.drift_gates import STOP_SIGMAS
from liftline.uplift.drift_profile import PROFILE_ROWS, inherit_training_profile
from liftline.uplift.fitted_rows import StoredRows
from liftline.uplift.retraining_window import WindowLog, WindowSummary
from liftline.uplift.score_ranges import SCORE_RANGES
from liftline.uplift.settings import UpliftRunSettings

EVALUATION_FILES = (*REPORT_FILES, "curve.csv", CHECKS_FILE, HELD_OUT)  # what `uplift run` says of the new model
OUTPUTS = (MODEL, *EVALUATION_FILES)
# The options that do not change what a window's files give.
UNHASHED_OPTIONS = {"every"} | option_names(TrainerSettings)
FORMAT_FIELDS = "spelling", "may_be_code", "flag_words", "is_converted"  # of a `Feature`
CURRENT_MODEL_SERVES = "The current model serves."

WindowFiles = Mapping[storage.File, datetime.date]  # each with its day


def renew(lineage: Lineage, schedule: Schedule, date: datetime.date, again: bool) -> None:
    """Retrain if that is due, or `again` for a finished night, and store the decision.

    A failure is stored too, and is tried again the next night. One that is no fault of the data or the options is
    stored with its traceback, which makes the night exit with 1.
    """
    assert schedule.retrain
    if not _is_due(lineage, schedule.retrain, date, again):
        return
    fingerprints.input_files(schedule.data_path(date))  # a night that must wait for its units retrains once they come
    current = lineage.model_before(date)
    undecided = RenewalDecision(
        date=date, state="failed", reason="", base=lineage.base.fingerprint, parent=current.folder, inputs=""
    )
    try:
        files = _window_files(schedule.retrain, date)
        options = fingerprints.hashed_options(schedule.retrain, UNHASHED_OPTIONS)
        inputs = fingerprints.digest(options, fingerprints.file_versions(files))
        if not _is_decided(lineage, date, inputs):
            _retrain(lineage, schedule, current, files, dataclasses.replace(undecided, inputs=inputs))
    except Exception as error:
        decision = _with_failure(undecided, error, schedule)
        with lineage.store.new_attempt(date, "uplift retrain", schedule.execution, ()) as job:
            lineage.store.write_record(job, decision, ())


def _retrain(
    lineage: Lineage, schedule: Schedule, current: ModelVersion, files: WindowFiles, decision: RenewalDecision
) -> None:
    """Run the stages of a retraining, and store the `decision` with their outcome."""
    from liftline.pipelines import retraining  # loads TensorFlow

    retrain = schedule.retrain
    assert retrain
    card, base_run = read_model_card(current.folder), _read_run(lineage.base)
    settings = _run_settings(retrain, card, base_run, schedule.file.out, current.folder)
    with lineage.store.new_attempt(decision.date, "uplift run", settings, OUTPUTS) as job:
        segments = _run_segments(lineage.base)
        table, log = _open_log(job, files, retrain, card, current, base_run, segments)
        log = _with_kept_columns(log, table, lineage.base)
        night, night_id = _open_night(job, schedule, decision.date, card)
        verbatim = [log.trial.id, log.trial.strata, log.trial.cluster, *log.trial.segments, *log.kept]
        table = job.ingest(table, log.columns, verbatim=verbatim)

        folder, current_model = job.scratch("window"), job.open_model(current.folder)
        fitted = None if _is_split_by_id(log.trial, card, base_run) else _stored_rows(job, lineage.base, card)
        with progress.stage("window"):
            window = retraining.write_window(job.engine, table, log, current_model, night, night_id, folder, fitted)
        _refuse_small_window(window, log)
        if "drift" not in schedule.file.accept:
            _refuse_rescaled_outcome(folder, card)

        # A report on pseudo-labels would pass predictions off as evidence.
        has_pseudo_labels = bool(window.uncovered or log.offered)
        if not has_pseudo_labels:
            settings = _with_reported_columns(settings, segments, log)
        _train_on_window(job, settings, folder, log)

        with progress.stage("compare"):
            retrained, shifted = retraining.compare_models(job.engine, folder, job.path(MODEL), card, window.shift)
        recalibrates = bool(retrained.objection and window.shift and shifted.units >= MIN_UNITS_PER_ARM)
        if recalibrates:
            _recalibrate(current.folder, job.path(MODEL), card, window.shift)
        decision = _with_outcome(decision, window, retrained, shifted if recalibrates else None)

        keeps_report = not (recalibrates or has_pseudo_labels)  # after a shift it is of another model
        job.record.verdict = f"{decision.reason}\n{job.record.verdict}" if keeps_report else decision.reason
        for name in [
            *(() if keeps_report else (*EVALUATION_FILES, storage.join(MODEL, SCORE_RANGES))),
            *(() if decision.state == "promoted" else (MODEL, HELD_OUT)),
        ]:
            storage.remove(job.path(name))
        decision = dataclasses.replace(decision, fingerprint=fingerprints.model_digest(job.path(MODEL)))
        lineage.store.write_record(job, decision, OUTPUTS)


def _is_due(lineage: Lineage, retrain: RetrainSettings, date: datetime.date, again: bool) -> bool:
    """Return whether to retrain. A backfill never does, since that would change which model later nights had."""
    newest_night = max(lineage.nights.last_by_date(), default="")
    if str(date) < newest_night or (str(date) == newest_night and not again):
        return False
    last = next((decision.date for _, decision in lineage.decisions()), None)
    return last is None or last == date or (date - last).days >= retrain.every


def _is_decided(lineage: Lineage, date: datetime.date, inputs: str) -> bool:
    """Return whether the date has been retrained on these `inputs`. Raise `UsageError` if an earlier date has."""
    if lineage.is_rolled_back(date, inputs):
        return True
    last = next((decision for _, decision in lineage.decisions()), None)
    if not last or last.inputs != inputs:
        return False
    if last.date != date:
        raise UsageError(f"The window has no files but those of the retraining on {last.date}.")
    return True


def _window_files(retrain: RetrainSettings, date: datetime.date) -> WindowFiles:
    """Return the files of the window that ends with `date`, each with the first day that names it."""
    files: dict[storage.File, datetime.date] = {}
    for day in (date - datetime.timedelta(back) for back in reversed(range(retrain.days))):
        with contextlib.suppress(NoInput):  # a day may have none
            for file in Table.from_path(fill_date(retrain.data, day)).files:
                files.setdefault(file, day)
    if not files:
        raise NoInput(f"No file matches {retrain.data!r} in the {retrain.days} days up to {date}.")
    return files


def _read_run(model: ModelVersion) -> RunRecord | None:
    """Return the record of a model's run, unless the model was moved out of it."""
    folder = run_of(model.folder)
    return read_record(folder) if storage.exists(storage.join(folder, RECORD)) else None


def _run_segments(model: ModelVersion) -> list[Feature]:
    """Return the segments that a model's run reported on."""
    path = storage.join(run_of(model.folder), CHECKS_FILE)
    if not storage.exists(path):
        return []
    checks = from_json(Checks, storage.read(path), path)
    return checks.trial.segments_as(checks.features)


def _with_reported_columns(
    settings: UpliftRunSettings, segments: Sequence[Feature], log: WindowLog
) -> UpliftRunSettings:
    """Return the settings with those of the `segments` that the window has, and the columns that it keeps."""
    names = tuple(part.name for part in segments if part.name in (*settings.features, *log.trial.segments))
    categories = (part.name for part in log.trial.segment_features if part.is_categorical)
    return dataclasses.replace(
        settings, segments=names, keep=tuple(log.kept), categorical=(*settings.categorical, *categories)
    )


def _with_kept_columns(log: WindowLog, table: Table, model: ModelVersion) -> WindowLog:
    """Return the log with those of its columns that a model's run kept, such as costs or a policy to compare with."""
    folder = storage.join(run_of(model.folder), HELD_OUT)
    stored, prefix = Table.from_path(folder).header() if storage.exists(folder) else (), held_out.COLUMN.format("")
    used = set(map(normalize_column_name, filter(None, [*log.columns, log.card.id, log.card.outcome])))
    unused = set(map(normalize_column_name, table.header(*log.columns))) - used
    names = [name.removeprefix(prefix) for name in stored if name.startswith(prefix)]
    if not (names := [name for name in names if normalize_column_name(name) in unused]):
        return log
    preview = Preview.from_table(table, names)
    return dataclasses.replace(log, kept={name: preview.stored_type(name) for name in names})


def _run_settings(
    retrain: RetrainSettings, card: ModelCard, base_run: RunRecord | None, out: str, start: str
) -> UpliftRunSettings:
    """Return the settings of `uplift run` for the trial that a window is written as."""
    base = base_run.settings if base_run else {}
    given = {name: getattr(retrain, name) for name in option_names(TrainerSettings) | option_names(ReadOptions)}
    for name in option_names(UpliftModelSettings):
        given[name] = base.get(name) if getattr(retrain, name) is None else getattr(retrain, name)
    trial = {
        "data": retrain.data,
        "treatment": retraining_window.ARM,
        "control": card.labels[0],
        "arms": card.labels[1:],
        "outcome": card.outcome,
        "id": card.id,
        "minimize": card.minimize,
        "guardrails": card.guardrails,
        "dose": card.dose,
        "propensity": retraining_window.PROPENSITY,
        "weight": retraining_window.WEIGHT,
        "crossover": True,  # a unit may be drawn into another arm on another day
        "accept": (*base.get("accept", ()), *retrain.accept),
        "features": [feature.name for feature in card.features],
        "categorical": [feature.name for feature in card.features if feature.is_categorical],
    }
    return build_settings(UpliftRunSettings, given | trial | {"out": out, "start": start})


def _open_log(
    job: Job,
    files: WindowFiles,
    retrain: RetrainSettings,
    card: ModelCard,
    current: ModelVersion,
    base_run: RunRecord | None,
    segments: Sequence[Feature],
) -> tuple[Table, WindowLog]:
    """Return the window's files as a table, and what its columns mean. Any of the `segments` may be missing."""
    job.engine.require_reachable(retrain.data)
    job.record.inputs += files
    # The job's options name the columns of the written window, which the log does not have.
    table = job.tables.adopt(Table(tuple(files)), "log").with_plan(named=frozenset())
    trial, offered = _log_design(table, retrain, card, base_run.settings if base_run else {})
    features = [feature.name for feature in card.features]
    in_log = set(map(normalize_column_name, table.header(*features)))
    others = tuple(
        part for part in segments if part.name not in features and normalize_column_name(part.name) in in_log
    )
    trial = dataclasses.replace(trial, segments=tuple(part.name for part in others), segment_features=others)
    root = retrain.data.partition("{")[0]  # left out of the keys, so that a log may move
    log = WindowLog(
        card,
        trial,
        offered,
        days=tuple(map(str, files.values())),
        file_keys=tuple(zlib.crc32(file.name.removeprefix(root).encode()) for file in files),
        fresh=_fresh_files(files, trial, card, current, base_run),
    )
    table = declare_trial_types(table, trial, card.features)
    Preview.from_table(table, log.columns)  # raises for a column that is missing
    return table, log


def _log_design(
    table: Table, retrain: RetrainSettings, card: ModelCard, base: Mapping[str, Any]
) -> tuple[Trial, str | None]:
    """Return the log's design, and its column with the arm that each unit was offered, if it has one.

    A column that [nightly.retrain] does not name is the one in the `base` run's settings or, if the log lacks that,
    the one that the `assignments/` of `uplift target` have.
    """
    features = {normalize_column_name(feature.name) for feature in card.features}
    header = set(map(normalize_column_name, table.header(*features)))

    def in_log(name: str | None) -> str | None:
        return name if name and normalize_column_name(name) in header else None

    def from_assignments(name: str) -> str | None:
        return None if name in features else in_log(name)

    propensity = retrain.propensity or in_log(base.get("propensity")) or from_assignments("propensity")
    if not propensity and not retrain.randomised:
        raise UsageError(
            "The log has no propensities, and a targeted campaign's log is no trial. In [nightly.retrain], name their "
            "column with `propensity`, or say `randomised = true` if every row's arm was drawn by chance."
        )
    treatment = retrain.treatment or in_log(base.get("treatment")) or (propensity and from_assignments("arm"))
    if not treatment:
        raise UsageError("The log lacks the run's column of arms. Name it with `treatment` in [nightly.retrain].")
    id_column = retrain.id or card.id
    cluster = (base.get("cluster") if retrain.cluster is None else retrain.cluster) or None
    if cluster and not in_log(cluster):
        raise UsageError(
            f"The log lacks {cluster!r}, the unit that was randomised. Add it or, if a holdback drew units singly, "
            'say `cluster = ""` in [nightly.retrain].'
        )
    if cluster and normalize_column_name(cluster) == normalize_column_name(id_column or ""):
        cluster = None
    trial = Trial(
        treatment=treatment,
        control=retrain.control or card.labels[0],
        outcome=retrain.outcome or card.outcome,
        id=id_column,
        arms=card.labels[1:],
        blank_outcome=retrain.blank_outcome or base.get("blank_outcome", "stop"),
        weight=retrain.weight or in_log(base.get("weight")),
        strata=None if propensity else retrain.strata or base.get("strata"),
        propensity=propensity,
        cluster=cluster,
        minimize=card.minimize,
        guardrails=card.guardrails,
    )
    return trial, from_assignments("offered") if propensity and len(card.labels) > 2 else None


def _fresh_files(
    files: WindowFiles, trial: Trial, card: ModelCard, current: ModelVersion, base_run: RunRecord | None
) -> tuple[bool, ...]:
    """Return, for each file, whether the current model is sure not to have trained on its test rows.

    An id keeps a unit out of every model's training, or out of that of the member which stands for a model of all rows.
    Without one, only days after the last retraining are sure. The base run's own files are sure only if that run was
    split by id alone. Those that it does not name are recognised later, by `liftline.uplift.fitted_rows`.
    """
    since = current.decision.date if current.decision and not (card.id or trial.cluster) else datetime.date.min
    trained_on = (
        set(map(stable_path, base_run.inputs)) if base_run and not _is_split_by_id(trial, card, base_run) else ()
    )
    return tuple(day > since and stable_path(file) not in trained_on for file, day in files.items())


def _is_split_by_id(trial: Trial, card: ModelCard, base_run: RunRecord | None) -> bool:
    """Return whether a unit's id alone tells if the base run held it out."""
    settings = base_run.settings if base_run else {}
    return bool(card.id and not trial.cluster and not any(map(settings.get, ("test", "cluster", "strata"))))


def _stored_rows(job: Job, model: ModelVersion, card: ModelCard) -> StoredRows | None:
    """Return the rows that a model's run kept of its trial, unless the model was moved out of it."""
    folder = storage.join(run_of(model.folder), HELD_OUT)
    if not storage.exists(folder):
        return None
    job.engine.require_reachable(folder)
    return StoredRows.from_folder(folder, card)


def _open_night(job: Job, schedule: Schedule, date: datetime.date, card: ModelCard) -> tuple[Table, str | None]:
    """Return the units that the night will score, to be read as the night reads them, and their id column."""
    table = job.tables.open(schedule.data_path(date), "night")
    table = table.with_plan(options=schedule.read_options, named=frozenset()).with_types(card.features)
    return table, row_identity(table, card, schedule.job_options.get("id"), (), ()).id


def _refuse_small_window(window: WindowSummary, log: WindowLog) -> None:
    """Raise `UsageError` if the window lacks an arm, or has too few rows to compare two models on."""
    counts, labels = window.counts, log.trial.labels
    by_arm = sum(counts.cells.values(), np.zeros(len(labels), int))
    if not window.rows or not by_arm.all():
        other_arms = f" The other rows have the arms {quote_names(counts.labels)}." if counts.labels else ""
        raise UsageError(
            f"The window holds no trial of the arms {quote_names(labels)}: of its {counts.read:,} rows, "
            f"{counts.certain:,} have a propensity that is blank or 1.{other_arms} Randomise some units, as `holdback` "
            "does."
        )
    if window.evaluated < MIN_UNITS_PER_ARM * len(labels):
        raise UsageError(
            f"The window has only {window.evaluated:,} fresh held-out rows, in files that the current model was not "
            "fitted on. Give it more `days`, or wait for newer ones."
        )


def _refuse_rescaled_outcome(folder: str, card: ModelCard) -> None:
    """Raise `UsageError` if the outcome of the window in `folder` seems to be in another unit than the model's.

    A model that has learnt cents would win any comparison in cents, and promise a hundred times too much.
    """
    if card.binary:
        return
    files = Table.from_path(storage.join(folder, retraining_window.EVALUATION)).files
    rows = storage.sample_parquet(files, [card.outcome, *retraining_window.prediction_columns(card)], PROFILE_ROWS)
    outcomes, predicted = rows[card.outcome].to_numpy(), retraining_window.read_predictions(rows, card)
    # An outcome's size is at least that of its prediction, but may be far more where gains and losses cancel.
    predicted_sizes = np.abs(predicted).mean(axis=0)
    least_mean = abs(outcomes.mean()) - STOP_SIGMAS * outcomes.std() / np.sqrt(len(outcomes))
    too_large = least_mean > UNIT_CHANGE_FACTOR * predicted_sizes.max()
    too_small = np.abs(outcomes).mean() * UNIT_CHANGE_FACTOR < predicted_sizes.min()
    if too_large or (too_small and np.count_nonzero(outcomes) > STOP_SIGMAS**2):
        raise UsageError(
            f"The window's {card.outcome!r} averages {outcomes.mean():.4g}, where the model expects "
            f"{card.direction * predicted.mean():.4g}. Look for a new unit. If the change is real, run with "
            "--force --accept drift."
        )


def _train_on_window(job: Job, settings: UpliftRunSettings, folder: str, log: WindowLog) -> None:
    """Run the stages of `uplift run` on the window in `folder`, into the job's draft."""
    if log.card.id or log.trial.cluster:  # the run then holds out the same units by itself
        cluster = retraining_window.CLUSTER if log.trial.cluster else None
        settings = dataclasses.replace(settings, data=storage.join(folder, retraining_window.TRIAL), cluster=cluster)
    else:
        fitted, test = (storage.join(folder, name) for name in (retraining_window.FITTED, retraining_window.TEST))
        settings = dataclasses.replace(settings, data=fitted, test=test)
    users_files = list(job.record.inputs)
    try:
        job.write_report(run_stages(job, settings).render(job.record))
    except CheckFailed as error:
        raise UsageError(f"{error} For a retraining, any `accept` goes in [nightly.retrain].") from error
    job.record.inputs = users_files  # the window's own files are not kept
    _inherit_column_formats(job.path(MODEL), log.card)


def _inherit_column_formats(model: str, parent: ModelCard) -> None:
    """Copy to a new model's card how the user's files write numbers and dates, which the typed window does not show."""
    card, known = read_model_card(model), {feature.name: feature for feature in parent.features}
    features = tuple(
        dataclasses.replace(feature, **{name: getattr(known[feature.name], name) for name in FORMAT_FIELDS})
        for feature in card.features
    )
    storage.write(storage.join(model, MODEL_CARD), to_json(dataclasses.replace(card, features=features)))


def _recalibrate(current: str, folder: str, card: ModelCard, shift: LevelShift) -> None:
    """Replace the model in `folder` with the `current` one, shifted."""
    from liftline.trainer.uplift.export import recalibrate  # loads TensorFlow

    storage.remove(folder)
    with storage.local_copy(current) as source, storage.written_locally(folder) as destination:
        recalibrate(source, destination, card, shift)
    inherit_training_profile(folder, current)


def _with_outcome(
    decision: RenewalDecision, window: WindowSummary, retrained: ModelComparison, recalibrated: ModelComparison | None
) -> RenewalDecision:
    """Return the decision on a retrained model, or on the `recalibrated` current one if that took its place."""
    comparison, objection = recalibrated or retrained, retrained.objection
    if recalibrated:
        verdict = f"The current model was promoted at the window's level. A retrained one was set aside: {objection}."
    elif objection:
        verdict = f"The retrained model was not promoted: {objection}."
    else:
        verdict = "The retrained model was promoted."
    reason = (
        f"{verdict} The held-out rows show a mean uplift of {comparison.effect.value:.3g}; "
        f"the old model said {comparison.levels[0]:.3g} and the new one {comparison.levels[1]:.3g}."
    )
    decision = dataclasses.replace(decision, reason=reason, figures=_figures(window, comparison))
    if objection and not recalibrated:
        warnings = [f"{reason} {CURRENT_MODEL_SERVES}", *_window_notes(window)]
        return dataclasses.replace(decision, state="refused", warnings=warnings)
    return dataclasses.replace(decision, state="promoted", warnings=_window_notes(window))


def _with_failure(decision: RenewalDecision, error: Exception, schedule: Schedule) -> RenewalDecision:
    """Return the decision on a retraining that raised `error`, which must be being handled."""
    is_users = isinstance(error, UsageError) and not isinstance(error, StorageFault)
    reason = str(error) if isinstance(error, Failure) else f"{type(error).__name__}: {error}"
    if is_users and not isinstance(error, NoInput):
        reason = schedule.redact(reason)
    return dataclasses.replace(
        decision,
        state="failed",
        reason=reason,
        warnings=[f"Retraining failed. {reason} {CURRENT_MODEL_SERVES}"],
        traceback="" if is_users else traceback.format_exc(),
    )


def _figures(window: WindowSummary, comparison: ModelComparison) -> dict[str, float]:
    """Return the figures of decision.json, without those that could not be estimated."""
    figures = {
        "rows_read": window.counts.read,
        "rows_not_randomised": window.counts.certain,
        "rows_used": window.rows,
        "rows_judged": window.evaluated,
        "uncovered": window.uncovered,
        "current_mean_uplift": comparison.levels[0],
        "new_mean_uplift": comparison.levels[1],
        "stray": comparison.stray,
    }
    for name in ("error_gain", "shape_gain", "ranking_gain", "effect"):
        estimate = getattr(comparison, name)
        figures |= {name: estimate.value, f"{name}_low": estimate.low, f"{name}_high": estimate.high}
    return {name: value for name, value in figures.items() if math.isfinite(value)}


def _window_notes(window: WindowSummary) -> list[str]:
    """Return what the user should know of the rows that were left out, and of the units that are not covered."""
    read, certain, notes = window.counts.read, window.counts.certain, []
    if certain:
        notes.append(f"Retraining left out {certain:,} of {read:,} rows, whose propensity is blank or 1.")
    if unusable := read - certain - window.rows:
        notes.append(
            f"Retraining left out {unusable:,} rows for their arm, a blank outcome, or a day that lacks an arm."
        )
    if window.uncovered:
        notes.append(
            f"The window has hardly a row like {window.uncovered:.0%} of the night's units. "
            "For those, the retrained model was held to the old one's scores."
        )
    return notes
