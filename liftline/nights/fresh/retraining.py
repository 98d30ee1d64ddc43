"""Renew an uplift model: train on a sliding window, and promote the result only if it is no worse."""

import dataclasses
import datetime
import math
import traceback

from liftline import storage, training
from liftline.errors import Failure, NoInput, StorageFault, UsageError
from liftline.folder import MODEL
from liftline.job import HELD_OUT, SUMMARY
from liftline.nights import fingerprints
from liftline.nights.fresh import trial_log
from liftline.nights.fresh.candidate import Candidate, Trained
from liftline.nights.fresh.lineage import Lineage, Renewal
from liftline.nights.ledger import Ledger
from liftline.nights.schedule import Schedule, dated
from liftline.options import fields
from liftline.placement import Placement
from liftline.reading import Reading
from liftline.settings import Execution
from liftline.uplift.study import CHECKS

OUTPUTS = (MODEL, *SUMMARY, "curve.csv", CHECKS, HELD_OUT)
SERVES = "The current model serves."


def check(ledger: Ledger, schedule: Schedule) -> None:
    assert schedule.retrain
    training.check(ledger.folder, schedule.retrain)


def renew(lineage: Lineage, schedule: Schedule, date: datetime.date, again: bool) -> None:
    """Retrain if that is due. A failure is recorded, and tried again the next night.

    One that is no fault of the data or the options is recorded with its traceback, and makes the night exit with 1.
    """
    if not _is_due(lineage, schedule, date, again):
        return
    storage.find(dated(schedule.file.data, date))  # a night that must wait for its units retrains once they are there
    current = lineage.current(date - datetime.timedelta(1))[0]
    renewal = Renewal(
        date=date, state="failed", reason="", base=lineage.base.fingerprint, parent=current.folder, inputs=""
    )
    try:
        _retrain(lineage, schedule, Candidate(schedule, date, lineage.base, current), renewal)
    except Exception as error:
        expected = isinstance(error, UsageError) and not isinstance(error, StorageFault)
        reason = str(error) if isinstance(error, Failure) else f"{type(error).__name__}: {error}"
        reason = schedule.storable(reason) if expected and not isinstance(error, NoInput) else reason
        renewal = dataclasses.replace(
            renewal,
            reason=reason,
            warnings=[f"Retraining failed. {reason} {SERVES}"],
            traceback="" if expected else traceback.format_exc(),
        )
        with lineage.shelf.adding(date, "uplift retrain", Execution(**schedule.execution), ()) as job:
            lineage.shelf.describe(job, renewal, ())


def _is_due(lineage: Lineage, schedule: Schedule, date: datetime.date, again: bool) -> bool:
    """Never for a backfill or a finished night, since that would change which model later nights had."""
    assert schedule.retrain
    newest = max(lineage.ledger.published(), default="")
    if str(date) < newest or (str(date) == newest and not again):
        return False
    last = next((renewal.date for _, renewal in lineage.decided()), None)
    return last is None or last == date or (date - last).days >= schedule.retrain.every


def _retrain(lineage: Lineage, schedule: Schedule, candidate: Candidate, renewal: Renewal) -> None:
    assert schedule.retrain
    days = trial_log.files_in(schedule.retrain, renewal.date)
    ignored = {field.name for field in fields(Placement)} - vars(Reading()).keys() | {"every"}
    settings = fingerprints.hashed_options(schedule.retrain, ignored)
    inputs = fingerprints.of(settings, [(file.path, file.size, file.modified) for file in days])
    last = next((each for _, each in lineage.decided()), None)
    if lineage.rolled_back(renewal.date, inputs) or (last and last.date == renewal.date and last.inputs == inputs):
        return
    if last and last.inputs == inputs:
        raise UsageError(f"The window has no files but those of the retraining on {last.date}.")
    options = candidate.options()
    with lineage.shelf.adding(renewal.date, "uplift run", options, OUTPUTS) as job:
        trained = candidate.train(job, options, days)
        renewal, is_real = _decided(dataclasses.replace(renewal, inputs=inputs), trained), trained.is_real
        # A report on stand-ins would pass predictions off as evidence.
        for name in [*(() if is_real else OUTPUTS[1:]), *(() if renewal.state == "promoted" else (MODEL, HELD_OUT))]:
            storage.remove(job.path(name))
        job.record.verdict = f"{renewal.reason}\n{job.record.verdict}" if is_real else renewal.reason
        renewal = dataclasses.replace(renewal, fingerprint=fingerprints.of_model(job.path(MODEL)))
        lineage.shelf.describe(job, renewal, OUTPUTS)


def _decided(renewal: Renewal, trained: Trained) -> Renewal:
    found, rows, notes = trained.recalibrated or trained.comparison, trained.rows, trained.notes
    objection = trained.comparison.objection
    figures = {"current_mean_uplift": found.levels[0], "new_mean_uplift": found.levels[1], "stray": found.stray}
    for name in ("error_gain", "shape_gain", "ranking_gain", "effect"):
        estimate = getattr(found, name)
        figures |= {name: estimate.value, f"{name}_low": estimate.low, f"{name}_high": estimate.high}
    figures = {name: value for name, value in {**rows, **figures}.items() if math.isfinite(value)}
    levels = "The held-out rows show a mean uplift of {:.3g}; the old model said {:.3g} and the new one {:.3g}."
    reason = f"The retrained model was {f'not promoted: {objection}' if objection else 'promoted'}."
    if trained.recalibrated:
        reason = f"The current model was promoted at the window's level. A retrained one was set aside: {objection}."
    reason += " " + levels.format(found.effect.value, *found.levels)
    if objection and not trained.recalibrated:
        return dataclasses.replace(
            renewal, state="refused", reason=reason, figures=figures, warnings=[f"{reason} {SERVES}", *notes]
        )
    return dataclasses.replace(renewal, state="promoted", reason=reason, figures=figures, warnings=notes)
