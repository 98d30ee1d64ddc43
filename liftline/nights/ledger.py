"""The folder of published nights. Each attempt has a new folder, and LATEST only ever moves forward."""

import dataclasses
import datetime
import functools
import glob
import re
import uuid
from collections.abc import Iterator
from typing import TypeVar

from liftline import storage
from liftline.errors import UsageError
from liftline.gates import ACCEPTED
from liftline.schemas.checks import Finding
from liftline.schemas.record import RECORD
from liftline.stats.drift import Profile
from liftline.stored import FORMAT_VERSION, from_json

LATEST, NIGHT = "LATEST", "night.json"
RETIRED = "_log/retired"  # night.json of the deleted nights with which the gates still compare
STAMP = "%Y%m%dT%H%M%S%fZ"
DATE, ATTEMPT = r"\d{4}-\d\d-\d\d", r"\d{8}T\d{12}Z-[0-9a-f]{6}"

C = TypeVar("C")


@dataclasses.dataclass(frozen=True)
class Delivery:
    """The size of a night's `data`."""

    files: int
    bytes: int


@dataclasses.dataclass(frozen=True)
class Ids:
    """Of a sample's `rows`, the `spare` ones have no id, or that of another row."""

    rows: int
    spare: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class Night:
    """night.json: what an attempt read and wrote, and what the gates made of it."""

    format_version: int = FORMAT_VERSION
    date: datetime.date
    job: str
    fingerprint: str  # of its inputs, model and settings
    model: str  # its folder
    scale: str  # scores can be compared among nights that share it
    counts: dict[str, int]
    schema: dict[str, str]  # the types of the columns that it read and wrote
    other_columns: list[str]
    profile: Profile
    files: dict[str, int]  # their sizes
    findings: list[Finding] = dataclasses.field(default_factory=list)
    inputs: str = ""  # the fingerprint of its files alone
    options: str = ""  # and that of its other settings
    content: str = ""  # the same for a copy of its data, if that should differ from night to night
    ids: Ids | None = None
    delivery: Delivery | None = None
    amounts: dict[str, float] = dataclasses.field(default_factory=dict)  # typical, in the columns of value and cost

    @property
    def accepted(self) -> set[str]:
        """The gates that were overruled."""
        return {each.check for each in self.findings if each.message.startswith(ACCEPTED)}


def read_json(kind: type[C], path: str) -> C | None:
    """Return a folder's JSON record, or None if it is gone or damaged. A store that is out of reach raises."""
    try:
        text = storage.read(path)
    except OSError:
        if storage.exists(path):
            raise
        return None
    try:
        return from_json(kind, text, path)
    except UsageError:
        return None


def new_attempt(after: str = "") -> str:
    """A name that sorts after earlier ones, even if this machine's clock is behind the one that made `after`."""
    now = datetime.datetime.now(datetime.UTC).replace(tzinfo=None)
    if after:
        now = max(now, started(after) + datetime.timedelta(microseconds=1))
    return f"{now:{STAMP}}-{uuid.uuid4().hex[:6]}"


def started(attempt: str) -> datetime.datetime:
    return datetime.datetime.strptime(attempt.rpartition("/")[2].partition("-")[0], STAMP)


@dataclasses.dataclass(frozen=True)
class Ledger:
    """A night's name is `<date>/<attempt>`, so names sort from the oldest to the newest."""

    folder: str

    def path(self, *names: str) -> str:
        return storage.join(self.folder, *names)

    def holding(self, file: str, folder: str = "") -> list[str]:
        """The names that have `file`, oldest first."""
        root = self.path(folder).rstrip("/") + "/"
        found = storage.matching(f"{glob.escape(root)}*/*/{file}")
        names = (each.path.removeprefix(root).removesuffix(f"/{file}") for each in found)
        return sorted(name for name in names if re.fullmatch(f"{DATE}/{ATTEMPT}", name))

    def published(self) -> dict[str, str]:
        """The newest night of each date, oldest date first."""
        return {name.partition("/")[0]: name for name in self.holding(RECORD)}

    def retired(self) -> dict[str, str]:
        """Like `published`, but these have only their night.json."""
        files = storage.matching(f"{glob.escape(self.path(RETIRED))}/*/{NIGHT}")
        dates = sorted(file.path.split("/")[-2] for file in files)
        return {date: f"{RETIRED}/{date}" for date in dates if re.fullmatch(DATE, date)}

    def read(self, name: str) -> Night | None:
        return read_json(Night, self.path(name, NIGHT))

    def readable(self, names: list[str]) -> Iterator[Night]:
        """Yield the nights whose night.json is there and whole."""
        return filter(None, map(self.read, names))

    def whole(self, name: str) -> Night | None:
        """The night, if every file that it wrote is there."""
        night = self.read(name)
        return night if night and night.files.items() <= storage.sizes(self.path(name)).items() else None

    def latest(self) -> str | None:
        path = self.path(LATEST)
        return storage.read(path).decode(errors="replace").strip() if storage.exists(path) else None

    def advance(self) -> None:
        """Point LATEST at the newest whole night. Any run may do so, which mends what a kill left undone."""
        named = None
        while (newest := next(filter(self.whole, reversed(self.holding(RECORD))), None)) != named:
            if (named := newest) is None:
                return
            storage.sync(self.path(named))
            storage.revise(self.path(LATEST), functools.partial(self._forward, named))

    def _forward(self, newest: str, content: str) -> str | None:
        now = content.strip()
        overtaken = now > newest and re.fullmatch(f"{DATE}/{ATTEMPT}", now) and self.whole(now)
        return None if now == newest or overtaken else f"{newest}\n"
