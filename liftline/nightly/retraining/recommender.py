"""Renewing a recommender: give the last sound model the days of clicks that it lacks, and any current attributes.

Each renewal's decision lists the fingerprints of the days that its model holds. So a missed day is simply one that the
model lacks, and a corrected day is one that it holds under another fingerprint. `model_update` has the arithmetic.
"""

import datetime
import functools
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from liftline import storage
from liftline.artifacts.click_files import read_interactions, read_recs_card
from liftline.artifacts.record import MODEL
from liftline.errors import NoInput, StorageFault, UsageError
from liftline.ingest.table import Table
from liftline.nightly import fingerprints
from liftline.nightly.retraining import attribute_tables
from liftline.nightly.retraining.click_days import ClickDay, ClickDays, find_click_columns
from liftline.nightly.retraining.day_events import DayEvents
from liftline.nightly.retraining.lineage import Lineage, ModelVersion, RenewalDecision
from liftline.nightly.retraining.model_update import ModelUpdate, NumberedClicks
from liftline.nightly.schedule import Schedule
from liftline.recs.recommender import ModelFolder
from liftline.stats.ranking.interactions import WEIGHT, Interactions

CLICKS_IN_LAST_FIT = "clicks_in_last_fit"  # among a decision's figures


def data_is_clicks(lineage: Lineage, schedule: Schedule, date: datetime.date) -> bool:
    """Return whether the night's `data` is the day's clicks, and not the users to serve."""
    if schedule.file.job != "recs recommend" or not schedule.file.data:
        return False
    card, data = read_recs_card(lineage.base.folder), schedule.data_path(date)
    names_users = "users" in schedule.job_options
    if schedule.execution.dry_run and not storage.is_local(data):
        return names_users

    # Once nights bring clicks, a file that shows none is a bad day of them, which must not withhold the lists.
    counted = {str(day.record.date) for day in ClickDays(lineage, schedule).counted}
    last_night = max((night for night in lineage.nights.last_by_date() if night <= str(date)), default="")
    expects_clicks = last_night in counted and (names_users or "schema" not in schedule.file.accept)
    try:
        if find_click_columns(Table.from_path(data, schedule.read_options), card) or expects_clicks:
            return True
    except NoInput:
        if str(date) in counted:
            return True
        raise
    except UsageError as error:
        if isinstance(error, StorageFault) or not (expects_clicks or names_users):
            raise
        return True
    if names_users:
        raise UsageError(
            f"The night's data lacks {card.user!r} or {card.item!r}, so it holds no clicks, and `users` already says "
            "whom to serve. Give clicks, or leave one of them out."
        )
    return False


def refuse_incremental(lineage: Lineage) -> None:
    """Raise `UsageError` if the configured model is one that cannot learn from clicks."""
    if read_recs_card(lineage.base.folder).incremental:
        raise UsageError(
            "`data` holds clicks, but a model of `recs incremental` learns from impressions and their outcomes, so it "
            "cannot fold them in. Give only the users to serve, and renew it with `liftline recs incremental`."
        )


def renew(lineage: Lineage, schedule: Schedule, date: datetime.date) -> list[str]:
    """Count the days up to `date`, and promote a model that holds them all.

    Returns:
        Nothing, or why the date's own clicks were stopped. The model then stays as it is.
    """
    click_days = ClickDays(lineage, schedule)
    warnings = click_days.count_through(date, ModelFolder(lineage.model_before(date).folder))
    if not click_days.has_passed(date):
        return click_days.stop_warnings(date) + warnings
    days = click_days.passed(date)
    wanted, tables = _fingerprints(days), attribute_tables.table_fingerprints(schedule, date)
    if _is_renewed(lineage, date, wanted, tables):
        return []

    parent = _choose_parent(lineage, date, wanted)
    base = _BaseLog(lineage.base.folder)
    inherited = {str(day.record.date) for day in click_days.counted if day.record.model != lineage.base.fingerprint}
    held = parent.days if parent.decision else _days_in_base(base, days, inherited)
    new_days, repeated = _read_new_days(base, days, held)
    _promote(lineage, schedule, date, parent, tables, _NewClicks(held | wanted, new_days, repeated, warnings))
    return []


def renew_attributes(lineage: Lineage, schedule: Schedule, date: datetime.date) -> None:
    """Promote a model with the date's tables of attributes, unless it has them. This is for nights without clicks."""
    tables, parent = attribute_tables.table_fingerprints(schedule, date), _choose_parent(lineage, date, {})
    if not (tables.items() <= parent.attributes.items() or _is_renewed(lineage, date, {}, tables)):
        _promote(lineage, schedule, date, parent, tables, None)


class _NewClicks(NamedTuple):
    """What a night's clicks add to a model."""

    held: dict[str, str]  # the fingerprints of all the days that it then holds
    days: list[NumberedClicks]  # those that it lacks
    repeated: int  # the clicks that were dropped from those, since it has them
    warnings: list[str]


def _promote(
    lineage: Lineage,
    schedule: Schedule,
    date: datetime.date,
    parent: ModelVersion,
    tables: dict[str, str],
    clicks: _NewClicks | None,
) -> None:
    """Write and promote the `parent` with any new clicks, and with the tables that have these fingerprints."""
    model = ModelFolder(parent.folder)
    update = ModelUpdate(model, clicks.days if clicks else [])
    paths = {
        side: path
        for side, path in schedule.attribute_paths(date).items()
        if parent.attributes.get(side) != tables[side]
    }
    fitted = int(parent.decision.figures[CLICKS_IN_LAST_FIT]) if parent.decision else update.before.nnz
    with lineage.store.new_attempt(date, "recs fold", schedule.execution, [MODEL]) as job:
        logged = update.users, update.items
        left_out = attribute_tables.write_current(job, schedule, paths, parent.folder, logged, job.path(MODEL))
        fingerprints.require_unchanged(
            *map(fingerprints.digest, (tables, attribute_tables.table_fingerprints(schedule, date)))
        )
        outcome = update.write(job.path(MODEL), lineage.base.folder, fitted)
        sentences = []
        if clicks:
            sentences.append(
                f"The model {'was fitted anew with' if outcome.clicks_in_last_fit > fitted else 'folded in'} "
                f"{update.added.nnz:,} new clicks, {update.new_users:,} new users and {update.new_items:,} new items."
            )
        if clicks and clicks.repeated:
            sentences.append(f"It held {clicks.repeated:,} of the clicks already, and did not add those again.")
        if model.card.placement:
            sentences.append(
                f"{outcome.cold_items:,} items and {outcome.cold_users:,} users without clicks are placed by their "
                "attributes."
            )
        job.record.verdict = " ".join(sentences)
        decision = RenewalDecision(
            date=date,
            state="promoted",
            reason=job.record.verdict,
            base=lineage.base.fingerprint,
            parent=parent.folder,
            inputs=_inputs(date, clicks.held if clicks else {}, tables),
            fingerprint=fingerprints.model_digest(job.path(MODEL)),
            days=clicks.held if clicks else parent.days,
            figures={"clicks": update.clicks.nnz, CLICKS_IN_LAST_FIT: outcome.clicks_in_last_fit},
            warnings=[*(clicks.warnings if clicks else ()), *left_out.values(), *outcome.warnings],
            attributes=parent.attributes | {side: tables[side] for side in paths if side not in left_out},
        )
        lineage.store.write_record(job, decision, [MODEL])


def require_renewed(lineage: Lineage, schedule: Schedule, date: datetime.date) -> list[str]:
    """Return what `renew` did, for the steps that renew nothing. Raise `UsageError` if it has not run."""
    days = ClickDays(lineage, schedule)
    if warnings := days.stop_warnings(date):
        return warnings
    tables = attribute_tables.table_fingerprints(schedule, date)
    if not (days.has_passed(date) and _is_renewed(lineage, date, _fingerprints(days.passed(date)), tables)):
        raise UsageError("The night's clicks are not in the model yet. Run it with --step retrain first.")
    return []


def _fingerprints(days: Mapping[str, ClickDay]) -> dict[str, str]:
    return {date: day.record.fingerprint for date, day in days.items()}


def _inputs(date: datetime.date, days: Mapping[str, str], tables: Mapping[str, str]) -> str:
    """Return the fingerprint of what a date itself brings: any day of clicks, and any tables of attributes."""
    return fingerprints.digest(days.get(str(date)), tables) if tables else days[str(date)]


def _is_renewed(lineage: Lineage, date: datetime.date, wanted: Mapping[str, str], tables: Mapping[str, str]) -> bool:
    """Return whether the date has a model with the `wanted` days and its `tables`, or had one that was rolled back."""
    inputs = _inputs(date, wanted, tables)
    if lineage.is_rolled_back(date, inputs):
        return True
    model = next(lineage.promoted_models(date))
    is_for_date = model.decision is not None and (model.decision.date, model.decision.inputs) == (date, inputs)
    return is_for_date and wanted.items() <= model.days.items() and lineage.is_intact(model)


def _choose_parent(lineage: Lineage, date: datetime.date, wanted: Mapping[str, str]) -> ModelVersion:
    """Return the last intact model that holds no day as it was before a correction, since it could not unlearn that."""
    return next(
        model
        for model in lineage.promoted_models(date)
        if all(wanted.get(day, held) == held for day, held in model.days.items()) and lineage.is_intact(model)
    )


class _BaseLog:
    """The log of the configured run, which is read only if it is needed."""

    def __init__(self, folder: str) -> None:
        self._model = ModelFolder(folder)
        self.card = self._model.card

    @functools.cached_property
    def _log(self) -> Interactions:
        return read_interactions(self._model.folder, self.card)

    @functools.cached_property
    def _usual_weight(self) -> float:
        return float(np.median(self._log.clicked.columns[WEIGHT])) if self.card.weight or self.card.event else 1.0

    def read_day(self, day: ClickDay) -> DayEvents:
        """Return a day's events, with the columns of this log."""
        return day.read(self.card, self._usual_weight)

    def remove_from(self, day: DayEvents) -> DayEvents:
        """Return the events of a day that this log does not hold."""
        return day.without_log(self._model.users, self._model.items, self._log)


def _days_in_base(base: _BaseLog, days: Mapping[str, ClickDay], inherited: Collection[str]) -> dict[str, str]:
    """Return the days, of the dates `inherited` from an earlier run, that a newly configured run is not to be given.

    They are the last day that its log holds whole, and all before it. So the new run's own window of clicks is kept
    to, and the days between its log and its first night are not lost.
    """
    days = {date: day for date, day in days.items() if date in inherited}
    for last, day in reversed(days.items()):
        if not base.remove_from(base.read_day(day)).n_clicks:
            return _fingerprints({date: earlier for date, earlier in days.items() if date <= last})
    return {}


def _read_new_days(
    base: _BaseLog, days: Mapping[str, ClickDay], held: Collection[str]
) -> tuple[list[NumberedClicks], int]:
    """Return the days that a model lacks, and the number of their clicks that were dropped because it has them.

    Those are the clicks that the run's log has too, or the day before, or a later day that came in first. They matter
    only to a model that sums something.
    """
    card, new_days, repeated = base.card, [], 0
    for date, day in days.items():
        if date in held:
            continue
        events = whole = base.read_day(day)
        if card.weight or card.event or card.repeats or card.exposure:
            before = [other for other in days if other < date][-1:]
            after = [other for other in days if other > date and other in held][:1]
            events = base.remove_from(whole)
            for other in before + after:
                events = events.without_day(base.read_day(days[other]))
        new_days.append(events.to_interactions(card))
        repeated += whole.n_clicks - events.n_clicks
    return new_days, repeated
