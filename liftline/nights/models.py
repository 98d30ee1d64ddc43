"""Which model serves a night."""

import contextlib
import dataclasses
import datetime
import itertools
from collections.abc import Collection
from typing import Literal

from liftline.errors import UsageError
from liftline.folder import MODEL
from liftline.nights import fingerprints
from liftline.nights.fresh import days, folding, retraining
from liftline.nights.fresh.lineage import Lineage, Model
from liftline.nights.ledger import Ledger
from liftline.nights.schedule import Schedule
from liftline.nights.settings import Nightly

KEPT_MODELS = 2  # the current one, and one to roll back to


@dataclasses.dataclass(frozen=True)
class Serving:
    folder: str  # a model/ folder
    fingerprint: str
    scale: str  # scores can be compared among nights that share it
    warnings: tuple[str, ...] = ()
    took_data: bool = False  # the night's data went into the model, and is no input of the job
    news: str = ""  # of tonight's promotion
    renewal: Literal["stopped", "failed", "crashed"] | None = None  # why tonight's did not come about
    traceback: str = ""  # of a crash in it


def check(ledger: Ledger, schedule: Schedule, date: datetime.date) -> None:
    """Raise for a job file that cannot work on any night. What is wrong with one night's data waits for that night."""
    if schedule.retrain:
        retraining.check(ledger, schedule)
    lineage, clicks = Lineage(ledger, Model(schedule.model_folder(), "")), False
    with contextlib.suppress(UsageError):
        clicks = folding.brings_clicks(lineage, schedule, date)
    if clicks:
        folding.refuse_incremental(lineage)


def serving(ledger: Ledger, schedule: Schedule, date: datetime.date, options: Nightly) -> Serving:
    """The model as of `date`, renewed first if that is due and is this step's work."""
    lineage, renews = _lineage(ledger, schedule), options.step in ("all", "retrain")
    clicks = folding.brings_clicks(lineage, schedule, date)
    untouched = options.rollback or schedule.execution["dry_run"]
    left_out: list[str] = []
    if clicks and not untouched:
        folding.refuse_incremental(lineage)
        left_out = (folding.renew if renews else folding.require)(lineage, schedule, date)
    elif schedule.retrain and renews and not untouched:
        retraining.renew(lineage, schedule, date, again=options.force or options.overwrite)
    model, warnings = lineage.current(date)
    if not clicks and lineage.has_gap(date):
        warnings.append("Retention has deleted old models, so this night may be served by an earlier one than it had.")
    found = Serving(model.folder, model.fingerprint, model.fingerprint, (*left_out, *warnings), clicks)
    if left_out:
        return dataclasses.replace(found, renewal="stopped")
    last = next((each.renewal for each in lineage.attempts(date)), None)
    if not last or last.date != date or lineage.rolled_back(date, last.inputs):
        return found
    found = dataclasses.replace(found, warnings=(*warnings, *last.warnings))
    if last.state == "failed" and not options.rollback:
        return dataclasses.replace(found, renewal="crashed" if last.traceback else "failed", traceback=last.traceback)
    return dataclasses.replace(found, news=last.reason if last.state == "promoted" else "")


def roll_back(ledger: Ledger, schedule: Schedule) -> None:
    """Withdraw the last promotion, unless an earlier rollback was cut short before it had published."""
    lineage = _lineage(ledger, schedule)
    for night in ledger.readable([ledger.latest() or ""]):
        served = next((each.renewal for each in lineage.attempts(night.date) if each.folder == night.model), None)
        if served and lineage.rolled_back(served.date, served.inputs):
            return
    if not (renewal := next(lineage.standing()).renewal):
        raise UsageError("No promoted model is serving, so there is none to roll back.")
    lineage.roll_back(renewal)


def prune(ledger: Ledger, schedule: Schedule, used: Collection[str], before: str) -> None:
    """Delete what is dated `before`, unless it is `used` by a kept night or needed to go on or to roll back."""
    lineage = _lineage(ledger, schedule)
    needed = {*used, *(each.folder for each in itertools.islice(lineage.standing(), KEPT_MODELS))}
    needed |= {lineage.base.folder, *(model.folder for model, _ in itertools.islice(lineage.decided(), 1))}
    for name, renewal in reversed(list(lineage.shelf.newest_first(whole=False))):
        if str(renewal.date) < before and lineage.shelf.path(name, MODEL) not in needed:
            lineage.shelf.delete(name, renewal.files)
    shelf, sound = days.shelf_of(ledger), days.Days(lineage, schedule).sound()
    for name, card in list(shelf.newest_first(whole=False)):
        last = sound.get(str(card.date))
        if str(card.date) < before and last and shelf.path(name) < last.folder:
            shelf.delete(name, card.files)


def _lineage(ledger: Ledger, schedule: Schedule) -> Lineage:
    folder = schedule.model_folder()
    return Lineage(ledger, Model(folder, fingerprints.of_model(folder)))
