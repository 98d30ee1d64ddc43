"""`liftline nightly`: go through the dates, and tell what came of each."""

import dataclasses
import datetime
import traceback
from typing import Any

from liftline import storage
from liftline.errors import Failure, InputChanged, NoInput, StorageFault, UsageError, no_room
from liftline.nights import arrival, mistakes, models, retention
from liftline.nights.attempt import Attempt
from liftline.nights.jobs import KINDS
from liftline.nights.ledger import Ledger
from liftline.nights.schedule import Schedule, dated
from liftline.nights.settings import Nightly
from liftline.nights.status import FAILURES, NotReady, Outcome, State, Status, post
from liftline.pipelines.engine import Step, Submitted, Unfinished
from liftline.pipelines.runners import Runner

STEPS = {"submit": Step.SUBMIT, "publish": Step.COLLECT}


def run(options: Nightly) -> Outcome:
    schedule = Schedule.read(options)
    ledger = Ledger(schedule.file.out)
    with storage.opened_with(schedule.execution["beam_args"], schedule.execution["dry_run"]):
        Runner(schedule.execution["runner"], schedule.execution["beam_args"]).check(ledger.folder)
        dates = _dates(options, ledger)
        mistakes.check(_job_options(schedule, dates[0], schedule.model_folder()), schedule, dates[-1])
        models.check(ledger, schedule, dates[0])
        if schedule.execution["dry_run"]:
            _attempt(ledger, schedule, dates[0], options).run("", Step.WHOLE)
        if options.rollback:
            models.roll_back(ledger, schedule)
        outcome = Outcome(ledger.folder, [_told(ledger, schedule, date, options) for date in dates])
    for state, failure in FAILURES.items():
        if any(night.state == state for night in outcome.nights):
            raise failure(str(outcome))
    return outcome


def _dates(options: Nightly, ledger: Ledger) -> list[datetime.date]:
    served = (ledger.latest() or "").partition("/")[0] if options.rollback else ""
    given = options.date or served
    if not given:
        raise UsageError("Missing --date. See --help.")
    first, last = _date(given), _date(options.until or given)
    if last < first:
        raise UsageError(f"--until {last} comes before --date {first}.")
    dates = [first + datetime.timedelta(day) for day in range((last - first).days + 1)]
    return [*dates, _date(served)] if served > str(last) else dates  # readers must not keep a withdrawn model


def _date(text: str) -> datetime.date:
    today = datetime.datetime.now(datetime.UTC).date()
    named = {"today": today, "yesterday": today - datetime.timedelta(1)}
    try:
        return named.get(text) or datetime.date.fromisoformat(text)
    except ValueError as error:
        raise UsageError(f"{text!r} is no date. Write it like 2027-01-31.") from error


def _job_options(schedule: Schedule, date: datetime.date, model: str, took_data: bool = False) -> Any:
    kind = KINDS[schedule.file.job]
    data = {kind.data: dated(schedule.file.data, date)} if schedule.file.data and not took_data else {}
    return schedule.options(kind.settings, date, run=model, out=schedule.file.out, **data)


def _attempt(ledger: Ledger, schedule: Schedule, date: datetime.date, options: Nightly) -> Attempt:
    model = models.serving(ledger, schedule, date, options)
    return Attempt(ledger, schedule, date, model, _job_options(schedule, date, model.folder, model.took_data))


def _told(ledger: Ledger, schedule: Schedule, date: datetime.date, options: Nightly) -> Status:
    """Run a night, and leave word of it whatever happens."""
    post(ledger, Status(state="running", date=date))
    try:
        status = _night(ledger, schedule, date, options)
        ledger.advance()
        if schedule.file.keep_nights and status.state in ("published", "unchanged"):
            retention.prune(ledger, schedule, spared=_dates(options, ledger))
    except Submitted:
        status = Status(state="submitted", date=date, message="The job was submitted. The publish step comes next.")
    except Exception as error:
        state, message = _diagnosis(error)
        status = Status(state=state, date=date, message=schedule.storable(message) if state == "stopped" else message)
        if not isinstance(error, Failure | Unfinished) and not no_room(error):
            post(ledger, dataclasses.replace(status, traceback=traceback.format_exc()))
            raise
        return dataclasses.replace(post(ledger, status), message=message)
    return post(ledger, status)


def _diagnosis(error: Exception) -> tuple[State, str]:
    if reason := no_room(error):
        return "crashed", f"Cannot write: {reason}. Free some space, and run again."
    if isinstance(error, NoInput | InputChanged | Unfinished | NotReady):
        return "waiting", f"Not ready. {error}"
    if isinstance(error, UsageError) and not isinstance(error, StorageFault):
        return "stopped", f"Not published. {error}"
    return "crashed", str(error) if isinstance(error, Failure) else f"Crashed: {type(error).__name__}: {error}"


def _night(ledger: Ledger, schedule: Schedule, date: datetime.date, options: Nightly) -> Status:
    name = ledger.published().get(str(date))
    finished = ledger.whole(name) if name and not (options.force or options.overwrite) else None
    unchanged = Status(state="unchanged", date=date, message=f"{name} is published already.")
    try:
        arrival.require(ledger, schedule, date)
        attempt = _attempt(ledger, schedule, date, options)
        if options.step == "retrain":
            message = f"{attempt.model.folder} will serve. {attempt.model.news}".strip()
            return _with_renewal(Status(state="retrained", date=date, message=message), attempt.model)
        fingerprint = attempt.fingerprint()
    except NoInput as error:
        if options.rollback:
            raise NoInput(f"The model is withdrawn, but LATEST cannot follow without its input. {error}") from error
        if finished:
            return dataclasses.replace(unchanged, warnings=["Its input is no longer there."])
        raise
    if finished and finished.fingerprint == fingerprint:
        return _with_renewal(unchanged, attempt.model)
    return _with_renewal(attempt.run(fingerprint, STEPS.get(options.step, Step.WHOLE)), attempt.model)


def _with_renewal(status: Status, model: models.Serving) -> Status:
    """Add what came of renewing the model. A crash there does not withhold the night, but monitoring must see it."""
    status = dataclasses.replace(status, warnings=[*model.warnings, *status.warnings], renewal=model.renewal)
    if not model.traceback:
        return status
    message = f"{status.message} Retraining crashed."
    return dataclasses.replace(status, state="crashed", message=message, traceback=model.traceback)
