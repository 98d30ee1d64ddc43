"""Dated folders beside the nights, written as a night is: each attempt has a new one, which counts once it is whole."""

import contextlib
import dataclasses
import datetime
from collections.abc import Collection, Iterator
from typing import Generic, TypeVar

from liftline import storage
from liftline.job import Job
from liftline.nights.ledger import Ledger, new_attempt, read_json
from liftline.schemas.record import RECORD
from liftline.settings import Execution
from liftline.stored import to_json

DRAFT = "_unfinished-{}"
EMPTY_FOLDERS = ("model/assets",)  # that TensorFlow makes

C = TypeVar("C")


@dataclasses.dataclass(frozen=True)
class Shelf(Generic[C]):
    """`<folder>/<date>/<attempt>/`, each described by the file `card`, which holds a `kind` with `files`."""

    ledger: Ledger
    folder: str
    card: str
    kind: type[C]

    def path(self, *names: str) -> str:
        return self.ledger.path(self.folder, *names)

    def newest_first(self, until: datetime.date = datetime.date.max, whole: bool = True) -> Iterator[tuple[str, C]]:
        """Names and cards, read as they are asked for. Those not `whole` were cut short, or are still being written."""
        for name in reversed(self.ledger.holding(RECORD if whole else self.card, self.folder)):
            if name.partition("/")[0] <= str(until) and (card := read_json(self.kind, self.path(name, self.card))):
                yield name, card

    def damaged(self, since: str, until: datetime.date) -> list[str]:
        """Return the cards that cannot be read, of the dates' last attempts after the attempt `since`."""
        last = {name.partition("/")[0]: name for name in self.ledger.holding(RECORD, self.folder)}
        paths = (self.path(name, self.card) for date, name in last.items() if name > since and date <= str(until))
        return [path for path in paths if not read_json(self.kind, path)]

    @contextlib.contextmanager
    def adding(self, date: datetime.date, command: str, settings: Execution, outputs: Collection[str]) -> Iterator[Job]:
        """The block must `describe` what it wrote."""
        earlier = [name for name in self.ledger.holding(self.card, self.folder) if name.startswith(str(date))]
        attempt = new_attempt(max(earlier, default=""))
        job = Job(command, self.path(str(date), attempt), settings, self.ledger.path(DRAFT.format(f"{date}-{attempt}")))
        with job.writing([self.card, *outputs]):
            yield job

    def describe(self, job: Job, card: C, outputs: Collection[str]) -> C:
        files = job.sizes(outputs)
        card = dataclasses.replace(card, files=files)  # type: ignore[type-var]
        for name in files:
            storage.sync(job.path(name))
        job.write(self.card, to_json(card))
        return card

    def delete(self, name: str, files: Collection[str]) -> None:
        delete(self.ledger, f"{self.folder}/{name}", self.card, files)


def delete(ledger: Ledger, name: str, card: str, listed: Collection[str]) -> None:
    """Without run.json the folder no longer counts, and with its `card` a later run can finish deleting it."""
    files = [file for file in storage.sizes(ledger.path(name)) if file in listed]
    for file in (RECORD, *files, card):
        storage.remove(ledger.path(name, file))
    inner = {file.rpartition("/")[0] for file in listed if ".." not in file} - {""} | {*EMPTY_FOLDERS}
    for folder in (*(f"{name}/{each}" for each in sorted(inner, reverse=True)), name, name.rpartition("/")[0]):
        storage.remove_if_empty(ledger.path(folder))
