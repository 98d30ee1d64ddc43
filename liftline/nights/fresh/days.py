"""A day's clicks, counted once and put to the gates: `days/<date>/<attempt>/` holds its distinct pairs and ids."""

import dataclasses
import datetime
from collections.abc import Collection, Iterator

import numpy as np
import pyarrow as pa

from liftline import storage
from liftline.errors import InputChanged, NoInput, StorageFault, UsageError
from liftline.gates import accepting, reasons
from liftline.job import Job
from liftline.nights import fingerprints, gates
from liftline.nights.counts import CLICKS, NARROWEST
from liftline.nights.fresh import day_gates
from liftline.nights.fresh.lineage import Lineage
from liftline.nights.fresh.shelf import Shelf
from liftline.nights.ledger import Ledger, Night, started
from liftline.nights.schedule import Schedule, dated
from liftline.pipelines import recs_propensities
from liftline.reading import Reading
from liftline.recs import click_tables
from liftline.schemas import click_files
from liftline.schemas.checks import Finding
from liftline.schemas.click_files import ClickCard
from liftline.schemas.click_log import ClickColumns
from liftline.settings import Execution
from liftline.stats.clicks import Clicks
from liftline.transforms.formats.names import loose
from liftline.transforms.recs.count_clicks import ITEM, USER, CountedClicks
from liftline.transforms.recs.fits import Fits
from liftline.transforms.recs.ids import Vocabulary
from liftline.transforms.tables.preview import Preview
from liftline.transforms.tables.table import Table

DAYS, DAY, PAIRS = "days", "day.json", "pairs.parquet"
OUTPUTS = (click_files.USERS, click_files.ITEMS, PAIRS)
WATCHED_DAYS = 14  # in which late and corrected files are noticed
ONE_DAY = datetime.timedelta(1)
INPUT = "input"  # the gate of files that cannot be read as clicks


@dataclasses.dataclass(frozen=True)
class Day:
    folder: str
    card: Night  # its `model` is the fingerprint of the one that was configured when it was counted

    def read(self) -> tuple[Vocabulary, Vocabulary, Clicks]:
        try:
            users, items = (Vocabulary.read(storage.join(self.folder, name)) for name in OUTPUTS[:2])
            pairs = storage.read_parquet(storage.join(self.folder, PAIRS))
        except (OSError, ValueError) as error:
            fix = f"Delete it, and run {self.card.date} again."
            raise UsageError(f"{self.folder} is damaged ({error}). {fix}") from error
        return users, items, Clicks.from_pairs(pairs[USER].to_numpy(), pairs[ITEM].to_numpy(), len(users), len(items))


def shelf_of(ledger: Ledger) -> Shelf[Night]:
    return Shelf(ledger, DAYS, DAY, Night)


def passed(card: Night) -> bool:
    return all(each.level != "stop" for each in card.findings)


def click_columns(table: Table, card: ClickCard) -> ClickColumns | None:
    """Those of a table that holds clicks."""
    columns = ClickColumns(table.column(card.user, "user"), table.column(card.item, "item"))
    header = set(map(loose, table.header(*columns.required)))
    return columns if header >= set(map(loose, columns.required)) else None


class Days:
    def __init__(self, lineage: Lineage, schedule: Schedule) -> None:
        self._lineage, self._schedule, self._shelf = lineage, schedule, shelf_of(lineage.ledger)
        self.counted = [Day(self._shelf.path(name), card) for name, card in self._shelf.newest_first()][::-1]

    def sound(self, until: datetime.date = datetime.date.max) -> dict[str, Day]:
        """The last count of each date that passed the gates, oldest first."""
        days = sorted(self.counted, key=lambda day: day.folder)
        return {str(day.card.date): day for day in days if passed(day.card) and day.card.date <= until}

    def is_counted(self, date: datetime.date) -> bool:
        """Whether the date's files, as they are now, have passed the gates."""
        day = self.sound().get(str(date))
        return bool(day and day.card.fingerprint == self._fingerprint(date))

    def left_out(self, date: datetime.date) -> list[str]:
        """Return a warning if the date's files, as they are now, were stopped by a gate."""
        day = self._last(date)
        if not day or passed(day.card) or self.is_counted(date):
            return []
        stops = [each for each in day.card.findings if each.level == "stop"]
        return [f"The clicks of {date} are left out of the model. {reasons(stops)}"]

    def bring_in(self, date: datetime.date, known: Fits) -> list[str]:
        """Count the night's files, and before them any that came late or were corrected. Return warnings."""
        warnings, accept = list(self._catch_up(date, known)), self._schedule.file.accept
        if not self.is_counted(date) and self._is_due(date, accept) and self._count(date, known, accept).accepted:
            warnings = list(self._catch_up(date, known))  # days that were stopped for the same change now pass
        own = self.sound()[str(date)].card.findings if self.is_counted(date) else []
        return warnings + [each.message for each in own]

    def _last(self, date: datetime.date) -> Day | None:
        """Return the last count of the date's files as they are now."""
        fingerprint = self._fingerprint(date)
        same = (day for day in reversed(self.counted) if day.card.date == date)
        return next((day for day in same if day.card.fingerprint == fingerprint), None)

    def _is_due(self, date: datetime.date, accept: Collection[str]) -> bool:
        """Whether to count a day: a stopped one again only if it may pass now, by `accept` or beside later days."""
        if not (last := self._last(date)) or passed(last.card):
            return True
        stopped = {each.check for each in last.card.findings if each.level == "stop"}
        later = [day.card for day in self.sound().values() if started(day.folder) > started(last.folder)]
        sizes = (card.counts[CLICKS] for card in later)
        if stopped == {"rows"} and any(1 / NARROWEST <= each / last.card.counts[CLICKS] <= NARROWEST for each in sizes):
            return True
        return bool(stopped & {INPUT, *accept}) or any(stopped & card.accepted for card in later)

    def _catch_up(self, date: datetime.date, known: Fits) -> Iterator[str]:
        """Count the earlier days that are not in yet, and yield a warning for each that stays out."""
        for earlier in self._watched(date):
            try:
                if (ready := self._schedule.file.ready) and not storage.exists(dated(ready, earlier)):
                    continue
                if not self.is_counted(earlier) and self._is_due(earlier, ()):
                    self._count(earlier, known, ())
                yield from self.left_out(earlier)
            except NoInput:
                continue
            except InputChanged as error:
                yield f"The clicks of {earlier} are left out of the model. {error}"

    def _watched(self, date: datetime.date) -> list[datetime.date]:
        """None before the first that was counted, and none whose files are another day's too."""
        counted, one = [day.card.date for day in self.counted if day.card.date < date], ONE_DAY
        first = max(min(counted), min(max(counted), date - WATCHED_DAYS * one)) if counted else date
        dates = (first + number * one for number in range((date - first).days))
        return [each for each in dates if self._data(each) not in (self._data(each - one), self._data(each + one))]

    def _data(self, date: datetime.date) -> str:
        return str(dated(self._schedule.file.data, date))

    def _fingerprint(self, date: datetime.date) -> str:
        reading = fingerprints.hashed_options(Reading(**self._schedule.reading))
        return fingerprints.of(reading, fingerprints.of_files(self._data(date)))

    def _count(self, date: datetime.date, known: Fits, accept: Collection[str]) -> Night:
        """Count a day's files and put them to the gates. Its folder records a stop too, so that later steps know."""
        base, last = self._lineage.base, self._last(date)
        card = day_gates.uncounted(date, self._fingerprint(date), base.fingerprint)
        try:
            with self._shelf.adding(date, "recs count", Execution(**self._schedule.execution), OUTPUTS) as job:
                clicks = self._clicks(job, date, known)
                fingerprints.require_same(card.fingerprint, self._fingerprint(date))
                card = day_gates.described(card, clicks, known)
                others = [day.card for day in self.sound().values()]
                findings = accepting(gates.lost_history(self._shelf.damaged("", date - ONE_DAY), others), accept)
                findings += day_gates.judge(card, clicks, known, others, base.folder, accept)
                card = dataclasses.replace(card, findings=findings)
                if passed(card):
                    _write(job.path(), clicks)
                card = self._shelf.describe(job, card, OUTPUTS)
        except (NoInput, InputChanged, StorageFault):
            raise
        except UsageError as error:
            fingerprints.require_same(card.fingerprint, self._fingerprint(date))
            card = dataclasses.replace(card, findings=[Finding(INPUT, "stop", self._schedule.storable(str(error)))])
            if last and last.card.findings == card.findings:
                return card
            with self._shelf.adding(date, "recs count", Execution(**self._schedule.execution), ()) as job:
                self._shelf.describe(job, card, ())
        self.counted.append(Day(job.folder.path, card))
        return card

    def _clicks(self, job: Job, date: datetime.date, known: Fits) -> CountedClicks:
        table = job.table(self._data(date), columns=[known.card.user, known.card.item])
        if not (columns := click_columns(table, known.card)):
            raise UsageError(
                f"The data lacks {known.card.user!r} or {known.card.item!r}, so it holds no clicks. "
                "If it is whom to serve, run with --accept schema."
            )
        columns = click_tables.click_columns(table, columns.user, columns.item, known.card.clicked)
        preview = Preview.of(table, columns.required)
        id_types = preview.stored_type(columns.user), preview.stored_type(columns.item)
        with job.stage(f"count {date}"):
            return job.engine.run(recs_propensities.counting(job.engine, table, columns, id_types, keeps_pairs=True))


def _write(folder: str, clicks: CountedClicks) -> None:
    parts = [click_files.unpacked(storage.read(path)) for path in clicks.pair_files]
    sides = {USER: clicks.users, ITEM: clicks.items}
    pairs = {name: ids.numbers(np.concatenate([part[name] for part in parts])) for name, ids in sides.items()}
    storage.write_parquet(storage.join(folder, PAIRS), pa.table(pairs))
    clicks.users.write(storage.join(folder, click_files.USERS))
    clicks.items.write(storage.join(folder, click_files.ITEMS))
