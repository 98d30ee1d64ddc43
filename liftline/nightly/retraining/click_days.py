"""Days of clicks: each is counted once, put to the gates, and kept as its events and ids.

A model cannot unlearn a click, so a day is checked before any model learns from it. Its folder in `days/` records a
stop too, so that later steps and nights know of it without counting again. A day's record is a `NightRecord`, which
lets the gates of a night compare it with other days. Its `model` is the fingerprint of the configured model.

Every night also looks back for days that came late or were corrected, and counts a stopped day again once the change
that stopped it has proved real.
"""

import dataclasses
import datetime
import functools
import math
import zlib
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from liftline import progress, storage
from liftline.artifacts.checks import Finding
from liftline.artifacts.click_files import RecsModelCard, read_recs_card
from liftline.artifacts.click_log import LOG_FILE, ClickColumns, LeftOut, LogStatistics, describe_left_out
from liftline.artifacts.record import run_of
from liftline.artifacts.serialization import from_json
from liftline.errors import InputChanged, NoInput, StorageFault, UsageError
from liftline.ingest.formats.names import normalize_column_name, partition_values
from liftline.ingest.table import Table
from liftline.nightly import fingerprints, gates
from liftline.nightly.gates import CLICKS, COMPARED_NIGHTS, DISTINCT_CLICKS, MIN_COUNT_FACTOR
from liftline.nightly.retraining.day_events import FILES, DayEvents, reading_digest, write_day
from liftline.nightly.retraining.lineage import Lineage
from liftline.nightly.schedule import Schedule, fill_date
from liftline.nightly.store import ArtifactStore, NightRecord, start_time
from liftline.pipelines.recs import count_clicks
from liftline.recs import non_clicks
from liftline.recs.click_counts import ClickCounts, ClickLog, describe_click_log
from liftline.recs.ids import ids_fit_type
from liftline.recs.recommender import ModelFolder
from liftline.stats.common.drift import ColumnSketch, DataProfile
from liftline.uplift.drift_gates import MIN_GATED_ROWS, STOP_SIGMAS, apply_accept, stop_message, stops_among

DAYS, DAY_RECORD = "days", "day.json"
COMMAND = "recs count"  # as a day's run.json names it
INPUT_GATE = "input"  # stops files that cannot be read as clicks
LOOKBACK_DAYS = 14  # in which late and corrected files are noticed
MAX_UNKNOWN_SHARE = 0.9  # of a day's users or items, at which their ids seem to be spelled differently
MIN_FIRST_DAY_SHARE = 0.1  # of an average day in the run's log
MAX_UNUSABLE_SHARE = 0.1  # of a day's clicks, that are left out for an unknown event or a blank
ONE_DAY = datetime.timedelta(1)


@dataclasses.dataclass(frozen=True)
class ClickDay:
    """One count of a day's files: its folder and its record."""

    folder: str
    record: NightRecord

    @property
    def stops(self) -> list[Finding]:
        """Why the day was stopped, or nothing if it passed the gates."""
        return stops_among(self.record.findings)

    def read(self, card: RecsModelCard, usual_weight: float = 1.0) -> DayEvents:
        """Return the day's events, as `DayEvents.read` gives them for the model of this card."""
        try:
            return DayEvents.read(self.folder, self.record.date, card, usual_weight)
        except (OSError, ValueError) as error:
            advice = f"Delete it, and run {self.record.date} again."
            raise UsageError(f"{self.folder} is damaged ({error}). {advice}") from error


def find_click_columns(table: Table, card: RecsModelCard) -> ClickColumns | None:
    """Return a table's user and item columns, or None if it lacks either and so holds no clicks."""
    columns = ClickColumns(table.column(card.user, "user"), table.column(card.item, "item"))
    return None if _lacking(table, columns) else columns


def _lacking(table: Table, columns: ClickColumns) -> dict[str, str]:
    """Return those of `ClickColumns.by_option` that a table does not have."""
    header = set(map(normalize_column_name, [*table.header(*columns.required), *partition_values(table.files[0])]))
    return {option: name for option, name in columns.by_option.items() if normalize_column_name(name) not in header}


def _describe_day(table: Table, card: RecsModelCard) -> ClickLog:
    """Return a day's table, to be read as the run's log was. Of the run's columns, it may lack only the time."""
    if not (ids := find_click_columns(table, card)):
        raise UsageError(
            f"The data lacks {card.user!r} or {card.item!r}, so it holds no clicks. "
            "If it is whom to serve, run with --accept schema."
        )
    columns = dataclasses.replace(
        ids,
        time=card.time,
        clicked=card.clicked,
        weight=card.weight,
        event=card.event,
        event_weights=card.event_weights,
        position=card.position,
        repeats=card.repeats,
        impressions=card.exposure is not None,
        exposure=card.exposure,
    )
    lacking = _lacking(table, columns)
    if lacking.pop("time", None):
        columns = dataclasses.replace(columns, time=None)
    for option, name in lacking.items():
        raise UsageError(f"The data lacks {name!r}, which the run had as --{option}. Add it, or make a run without it.")
    return describe_click_log(table, columns)


class ClickDays:
    """The days of clicks that a nightly job has counted.

    Attributes:
        store: Their folders.
        counted: Every count, oldest first. A date has several if its files changed or it was stopped.
    """

    def __init__(self, lineage: Lineage, schedule: Schedule) -> None:
        self._base, self._schedule = lineage.base, schedule
        self.store = ArtifactStore(lineage.nights.root, DAYS, DAY_RECORD, NightRecord)
        self.counted = [ClickDay(self.store.path(name), day) for name, day in self.store.records(self.store.names())]

    def passed(self, until: datetime.date = datetime.date.max) -> dict[str, ClickDay]:
        """Return the last count of each date that passed the gates, oldest first."""
        days = sorted(self.counted, key=lambda day: day.folder)
        return {str(day.record.date): day for day in days if not day.stops and day.record.date <= until}

    def has_passed(self, date: datetime.date) -> bool:
        """Return whether the date's files, as they are now, have passed the gates."""
        day = self.passed().get(str(date))
        return day is not None and day.record.fingerprint == self._fingerprint(date)

    def stop_warnings(self, date: datetime.date) -> list[str]:
        """Return a warning if the date's files, as they are now, were stopped by a gate."""
        day = self._last_count(date)
        if not day or not day.stops or self.has_passed(date):
            return []
        return [f"The clicks of {date} are left out of the model. {stop_message(day.stops)}"]

    def count_through(self, date: datetime.date, model: ModelFolder) -> list[str]:
        """Count the date's files, and before them any that came late or were corrected. Return the warnings."""
        warnings, accept = list(self._catch_up(date, model)), self._schedule.file.accept
        if self._needs_count(date, accept) and self._count(date, model, accept).accepted:
            warnings = list(self._catch_up(date, model))  # days that were stopped for the same change now pass
        findings = self.passed()[str(date)].record.findings if self.has_passed(date) else []
        return warnings + [finding.message for finding in findings]

    def _catch_up(self, date: datetime.date, model: ModelFolder) -> Iterator[str]:
        """Count the earlier days that are not in yet, and yield a warning for each that stays out."""
        ready = self._schedule.file.ready
        for earlier in self._lookback_dates(date):
            if ready and not storage.exists(fill_date(ready, earlier)):
                continue
            try:
                if self._needs_count(earlier, accept=()):
                    self._count(earlier, model, accept=())
                yield from self.stop_warnings(earlier)
            except NoInput:
                continue
            except InputChanged as error:
                yield f"The clicks of {earlier} are left out of the model. {error}"

    def _lookback_dates(self, date: datetime.date) -> list[datetime.date]:
        """Return the dates of the last `LOOKBACK_DAYS`, or all since the last count if that is longer ago.

        None is before the first date that was counted, and none has files that are a neighbouring day's too.
        """
        counted = [day.record.date for day in self.counted if day.record.date < date]
        if not counted:
            return []
        first, path = max(min(counted), min(max(counted), date - LOOKBACK_DAYS * ONE_DAY)), self._schedule.data_path
        dates = (first + number * ONE_DAY for number in range((date - first).days))
        return [day for day in dates if path(day) not in (path(day - ONE_DAY), path(day + ONE_DAY))]

    def _needs_count(self, date: datetime.date, accept: Collection[str]) -> bool:
        """Return whether to count a day. A stopped one is counted again only if it may pass now."""
        if self.has_passed(date):
            return False
        last = self._last_count(date)
        if not last or not last.stops:
            return True
        stopped_by = {stop.check for stop in last.stops}
        since = [day.record for day in self.passed().values() if start_time(day.folder) > start_time(last.folder)]
        if stopped_by & {INPUT_GATE, *accept} or any(stopped_by & day.accepted for day in since):
            return True
        return stopped_by == {"rows"} and any(  # a day of its size has passed since
            1 / MIN_COUNT_FACTOR <= day.counts[CLICKS] / last.record.counts[CLICKS] <= MIN_COUNT_FACTOR for day in since
        )

    def _last_count(self, date: datetime.date) -> ClickDay | None:
        """Return the last count of the date's files as they are now."""
        key = date, self._fingerprint(date)
        return next((day for day in reversed(self.counted) if (day.record.date, day.record.fingerprint) == key), None)

    @functools.cached_property
    def _reading(self) -> list[str]:
        """What the model adds to a day's fingerprint, so that a run with other columns has the days counted again."""
        return list(filter(None, [reading_digest(read_recs_card(self._base.folder))]))

    def _fingerprint(self, date: datetime.date) -> str:
        """Return the fingerprint of a date's files and of how they are read. Raise `NoInput` if there are none."""
        files = fingerprints.input_files(self._schedule.data_path(date))
        options = fingerprints.hashed_options(self._schedule.read_options)
        return fingerprints.digest(options, fingerprints.file_versions(files), *self._reading)

    def _count(self, date: datetime.date, model: ModelFolder, accept: Collection[str]) -> NightRecord:
        """Count a day's files, and return its record. Files that cannot be read as clicks are a stop, and no error."""
        last = self._last_count(date)
        record = NightRecord(
            date=date,
            job="recs recommend",
            fingerprint=self._fingerprint(date),
            model=self._base.fingerprint,
            profile=DataProfile({}, {}),
        )
        try:
            day = self._count_and_check(record, model, accept)
        except (NoInput, InputChanged, StorageFault):
            raise
        except UsageError as error:
            fingerprints.require_unchanged(record.fingerprint, self._fingerprint(date))
            stop = Finding(INPUT_GATE, "stop", self._schedule.redact(str(error)))
            record = dataclasses.replace(record, findings=[stop])
            if last and last.record.findings == record.findings:
                return record
            with self.store.new_attempt(date, COMMAND, self._schedule.execution, ()) as job:
                day = ClickDay(job.out, self.store.write_record(job, record, ()))
        self.counted.append(day)
        return day.record

    def _count_and_check(self, record: NightRecord, model: ModelFolder, accept: Collection[str]) -> ClickDay:
        """Run the stages of a day: count its clicks in one pass, put them to the gates, and keep them if they pass."""
        date, card = record.date, model.card
        with self.store.new_attempt(date, COMMAND, self._schedule.execution, FILES) as job:
            table = job.tables.open(self._schedule.data_path(date), columns=[card.user, card.item])
            log = _describe_day(table, card)
            with progress.stage(f"count {date}"):
                clicks = count_clicks(job.engine, log, keeps_pairs=True)
            fingerprints.require_unchanged(record.fingerprint, self._fingerprint(date))

            record, others = _with_counts(record, clicks, model), [day.record for day in self.passed().values()]
            findings = apply_accept(gates.check_history(self.store.damaged_records(date - ONE_DAY), others), accept)
            findings += _check_day(record, clicks, model, others, self._base.folder, accept)
            if not stops_among(findings):
                write_day(job.path(), clicks, card)
            record = self.store.write_record(job, dataclasses.replace(record, findings=findings), FILES)
        return ClickDay(job.out, record)


class _IdColumn(NamedTuple):
    """A day's users or items, beside the model's."""

    name: str
    distinct: int
    unknown: pa.Array  # the ids that the model does not have
    model_type: pa.DataType


def _id_columns(clicks: ClickCounts, model: ModelFolder) -> list[_IdColumn]:
    sides = (model.card.user, clicks.users, model.users), (model.card.item, clicks.items, model.items)
    return [
        _IdColumn(name, len(ids), ids.ids.filter(known.indices(ids.keys) < 0), known.id_type)
        for name, ids, known in sides
    ]


def _with_counts(record: NightRecord, clicks: ClickCounts, model: ModelFolder) -> NightRecord:
    """Return a day's record with its counts. Unknown ids count once each, so that one new bestseller is no drift."""
    log = clicks.statistics
    features = {
        column.name: ColumnSketch(column.distinct, unseen=len(column.unknown) / column.distinct)
        for column in _id_columns(clicks, model)
    }
    checksums = [zlib.crc32(np.asarray(ids.keys).tobytes()) for ids in (clicks.users, clicks.items)]
    return dataclasses.replace(
        record,
        counts={CLICKS: log.clicks, DISTINCT_CLICKS: log.pairs},
        profile=DataProfile(features, {}),
        content=fingerprints.digest(log.rows, log.pairs, checksums) if log.pairs >= MIN_GATED_ROWS else "",
    )


def _check_day(
    day: NightRecord,
    clicks: ClickCounts,
    model: ModelFolder,
    others: Sequence[NightRecord],
    base: str,
    accept: Collection[str],
) -> list[Finding]:
    """Put a day to the gates of a night, and to those for clicks.

    Args:
        day: Its record, with its counts.
        clicks: Its clicks.
        model: The model that would learn from them.
        others: The days that passed, oldest first.
        base: The folder of the configured model.
        accept: The gates whose stops are overruled.
    """
    before = [other for other in reversed(others) if other.date < day.date]
    # Later days count too, since a change that they show to be real may have begun on this one.
    after = [other for other in others if other.date > day.date]
    neighbours = [*before[:COMPARED_NIGHTS], *after[:COMPARED_NIGHTS]]

    findings = list(_check_ids(clicks, model, neighbours))
    if not neighbours:
        findings += _check_first_day(day.counts[CLICKS], base)
    if problem := non_clicks.describe_non_clicks(clicks.non_clicks, model.card.accepted_columns):
        message = f"{problem} Remove them, or train the model with --clicked."
        findings.append(Finding(non_clicks.CLICKS_CHECK, "stop", message))
    if blank := clicks.statistics.rejected:
        findings.append(Finding("blank", "warn", f"{blank:,} rows lack a user or an item, and were left out."))
    findings += _check_left_out(clicks.statistics)
    return apply_accept(findings, accept) + gates.check_night(day, neighbours, None, accept)


def _check_left_out(log: LogStatistics) -> Iterator[Finding]:
    """Yield a warning of rows with an unknown event or a blank, or a stop if they are many of the clicks."""
    for gate, reasons in (("schema", [LeftOut.UNNAMED_EVENT]), ("blank", [LeftOut.BLANK_EVENT, LeftOut.BLANK_WEIGHT])):
        if left_out := {reason: rows for reason, rows in log.left_out.items() if reason in reasons}:
            is_many = sum(left_out.values()) > MAX_UNUSABLE_SHARE * (sum(left_out.values()) + log.clicks)
            yield Finding(gate, "stop" if is_many else "warn", describe_left_out(left_out))


def _check_ids(clicks: ClickCounts, model: ModelFolder, neighbours: Sequence[NightRecord]) -> Iterator[Finding]:
    """Yield a stop if nearly all users or items are unknown for the first time, or if new ids are of another type."""
    for name, distinct, unknown, model_type in _id_columns(clicks, model):
        usual = max(
            (day.profile.features[name].unseen for day in neighbours if name in day.profile.features), default=0
        )
        if distinct >= MIN_GATED_ROWS and len(unknown) / distinct >= MAX_UNKNOWN_SHARE > usual:
            message = f"The model does not know {len(unknown):,} of the {distinct:,} ids in {name!r}."
            yield Finding("drift", "stop", f"{message} See whether they are spelled as in the run's log.")
        if not ids_fit_type(unknown, model_type):
            message = f"The schema changed: some new ids in {name!r} are not {model_type}, so all would become text."
            yield Finding("schema", "stop", message)


def _check_first_day(count: int, base: str) -> Iterator[Finding]:
    """Yield a stop if a first day has far fewer clicks than an average day of the run's log.

    That is not known for a model that was moved out of its run, or for a log without dates.
    """
    path = storage.join(run_of(base), LOG_FILE)
    log = from_json(LogStatistics, storage.read(path), path) if storage.exists(path) else None
    if log and log.days:
        usual = log.clicks / log.days
        if count < MIN_FIRST_DAY_SHARE * usual and usual - count > STOP_SIGMAS * math.sqrt(usual + count):
            yield Finding("rows", "stop", f"There are {count:,} clicks, where the run's log had {usual:,.0f} a day.")
