"""The stored events of a day of clicks, and those of them that a model does not hold yet.

A click that is added twice changes nothing in a set of pairs, but it does in a count, a weight or a number of
impressions. Days do overlap: the first night often repeats the end of the run's log, and an export may repeat
yesterday's rows. So a day is kept as its `liftline.recs.events`, which can be recognised by their pairs and times.
Without times, only a day that is a repeat as a whole can be recognised.
"""

import dataclasses
import datetime
from typing import Self

import numpy as np
import pyarrow as pa

from liftline import storage
from liftline.artifacts import click_files, serialization
from liftline.artifacts.click_files import RecsModelCard
from liftline.artifacts.vocabulary import Vocabulary
from liftline.ingest.features import Kind
from liftline.nightly import fingerprints
from liftline.nightly.retraining.model_update import NumberedClicks
from liftline.recs.click_counts import ClickCounts
from liftline.recs.events import NON_CLICKS, POSITION, TIME, Events, clicks_among, to_interactions
from liftline.recs.ids import write_vocabularies
from liftline.stats.common.hashing import pair_keys
from liftline.stats.ranking import csr
from liftline.stats.ranking.interactions import COUNT, ITEM, LAST, USER, WEIGHT, Interactions, select

PAIRS = "pairs.parquet"
FILES = (click_files.USERS, click_files.ITEMS, PAIRS)
READING = b"liftline.reading"  # in the metadata of `PAIRS`: the `reading_digest` under which the day was counted
EPOCH = datetime.date(1970, 1, 1)


def reading_digest(card: RecsModelCard) -> str:
    """Return a digest of what a model reads of a day besides its ids, or "" if that is nothing."""
    time, clicked = card.time and [card.time.name, card.time.kind], card.clicked and vars(card.clicked)
    reading = [time, clicked, card.weight, card.event, card.event_weights, card.position, card.repeats]
    return fingerprints.digest(*reading, card.exposure is not None) if any(reading) else ""


def write_day(folder: str, clicks: ClickCounts, card: RecsModelCard) -> None:
    """Write a day's vocabularies, and its events with their indices in those."""
    parts = [serialization.from_npz(storage.read(path)) for path in clicks.pair_files]
    events = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    events |= {USER: clicks.users.indices(events[USER]), ITEM: clicks.items.indices(events[ITEM])}
    storage.write_parquet(storage.join(folder, PAIRS), pa.table(events, metadata={READING: reading_digest(card)}))
    write_vocabularies(folder, clicks.users, clicks.items)


@dataclasses.dataclass(frozen=True)
class DayEvents:
    """A day's events, with the columns that a model reads.

    Attributes:
        users: The day's vocabulary, by which the events number their users.
        items: Likewise.
        events: They have times if the files had, or else the day's date if the model's times are dates.
        has_own_times: Whether the files had.
    """

    users: Vocabulary
    items: Vocabulary
    events: Events
    has_own_times: bool

    @classmethod
    def read(cls, folder: str, date: datetime.date, card: RecsModelCard, usual_weight: float = 1.0) -> Self:
        """Read what `write_day` wrote.

        Of a day that was counted for a run with other options, only the clicks are known. Each has the `usual_weight`.
        """
        users, items = (Vocabulary.read(storage.join(folder, name)) for name in (click_files.USERS, click_files.ITEMS))
        table = storage.read_parquet(storage.join(folder, PAIRS))
        events = {name: table[name].to_numpy() for name in table.schema.names}
        if (table.schema.metadata or {}).get(READING, b"").decode() != reading_digest(card):
            events = _as_plain_clicks(events, card, usual_weight)
        has_own_times = TIME in events
        if not has_own_times and card.time and card.time.kind is Kind.TIME:
            events[TIME] = np.full(len(events[USER]), float((date - EPOCH).days))
        return cls(users, items, events, has_own_times)

    @property
    def n_clicks(self) -> int:
        """The number of clicks. Those of one event are one, unless the model counts them."""
        return int(self.events[COUNT].sum()) if COUNT in self.events else len(self.events[USER])

    def to_interactions(self, card: RecsModelCard) -> NumberedClicks:
        """Return the day's users, its items, and its pairs by their indices in those."""
        rows = to_interactions(self.events, card.exposure, card.repeats)
        return self.users, self.items, Interactions.from_rows([rows], (len(self.users), len(self.items)))

    def without_log(self, users: Vocabulary, items: Vocabulary, log: Interactions) -> Self:
        """Return the events that are not in a run's `log`, which has these vocabularies.

        A click is in it if its pair was clicked there at that time or later. The log has no times of impressions, so
        an impression is in it if its pair is, and it precedes one of those clicks.
        """
        user, item = (
            users.indices(self.users.keys)[self.events[USER]],
            items.indices(self.items.keys)[self.events[ITEM]],
        )
        is_click = self.events[COUNT] > 0 if COUNT in self.events else np.ones(len(user), bool)
        is_held = np.where(is_click, csr.contains(log.clicks, user, item), csr.contains(log.pairs, user, item))
        if TIME not in self.events or LAST not in log.columns:
            return self._without(is_held) if is_held.all() else self
        times, clicks = self.events[TIME], np.flatnonzero(is_held & is_click)
        pairs = csr.row_indices(log.pairs).astype(np.int64) * len(items) + log.pairs.indices  # rising
        places = np.searchsorted(pairs, user[clicks].astype(np.int64) * len(items) + item[clicks])
        is_held[clicks] = times[clicks] <= log.columns[LAST][places]
        end = np.inf if is_held[is_click].all() else times[is_held & is_click].max(initial=-np.inf)
        return self._without(is_held & (times <= end))

    def without_day(self, other: "DayEvents") -> Self:
        """Return the events that another day does not have too."""
        by_time = self.has_own_times and other.has_own_times
        is_held = np.isin(self._keys(by_time), other._keys(by_time))
        return self._without(is_held) if by_time or is_held.all() else self

    def _keys(self, by_time: bool) -> np.ndarray:
        """Return a hash of each event's pair, of whether it has a click, and perhaps of its time."""
        keys = pair_keys(self.users.keys.to_numpy()[self.events[USER]], self.items.keys.to_numpy()[self.events[ITEM]])
        if COUNT in self.events:
            keys = pair_keys(keys, self.events[COUNT] > 0)
        return pair_keys(keys, self.events[TIME].view(np.uint64)) if by_time else keys

    def _without(self, is_held: np.ndarray) -> Self:
        return dataclasses.replace(self, events=select(self.events, ~is_held))


def _as_plain_clicks(events: Events, card: RecsModelCard, weight: float) -> Events:
    """Return the clicks among some events, with a neutral value in each column that the model reads."""
    clicks = clicks_among(events)
    neutral = {
        COUNT: (card.repeats or card.exposure, 1),
        NON_CLICKS: (card.exposure, 0),
        POSITION: (card.position, -1),
        WEIGHT: (card.weight or card.event, weight),
    }
    filled = {name: np.full(len(clicks[USER]), value) for name, (is_read, value) in neutral.items() if is_read}
    return {USER: clicks[USER], ITEM: clicks[ITEM], **filled}
