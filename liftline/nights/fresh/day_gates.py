"""Judge a day of clicks before any model learns from it."""

import dataclasses
import datetime
import math
import zlib
from collections.abc import Collection, Iterator, Sequence

import numpy as np
import pyarrow as pa

from liftline import storage
from liftline.folder import run_of
from liftline.gates import FEWEST_ROWS, SURE, accepting
from liftline.nights import fingerprints, gates
from liftline.nights.counts import CLICKS, DISTINCT_CLICKS
from liftline.nights.ledger import Night
from liftline.recs import click_tables
from liftline.recs.counting import LOG
from liftline.schemas.checks import Finding
from liftline.schemas.click_log import LogStatistics
from liftline.stats.drift import Profile, Sketch
from liftline.stored import from_json
from liftline.transforms.recs.count_clicks import CountedClicks
from liftline.transforms.recs.fits import Fits
from liftline.transforms.recs.grown import fit_type
from liftline.transforms.recs.ids import Vocabulary

NEARLY_ALL = 0.9
FIRST_DAY = 0.1  # the least share of an average day in the run's log


def uncounted(date: datetime.date, fingerprint: str, base: str) -> Night:
    """Return the record of a day before its clicks are counted."""
    return Night(
        date=date,
        job="recs recommend",
        fingerprint=fingerprint,
        model=base,
        scale="",
        counts={},
        schema={},
        other_columns=[],
        profile=Profile({}, {}),
        files={},
    )


def described(day: Night, clicks: CountedClicks, known: Fits) -> Night:
    """Add the counts to a day's record. Unknown ids count once each, so that one new bestseller is no drift."""
    log = clicks.statistics
    features = {name: Sketch(count, unseen=len(new) / count) for name, new, count, _ in _sides(clicks, known)}
    keys = [zlib.crc32(np.asarray(ids.keys).tobytes()) for ids in (clicks.users, clicks.items)]
    return dataclasses.replace(
        day,
        counts={CLICKS: log.clicks, DISTINCT_CLICKS: log.pairs},
        profile=Profile(features, {}),
        content=fingerprints.of(log.rows, log.pairs, keys) if log.pairs >= FEWEST_ROWS else "",
    )


def judge(
    day: Night, clicks: CountedClicks, known: Fits, others: Sequence[Night], base: str, accept: Collection[str]
) -> list[Finding]:
    """`others` are the days that passed, oldest first, and `base` is the folder of the configured model."""
    before, after = [each for each in others if each.date < day.date], [each for each in others if each.date > day.date]
    # Later days count too, since a change that they show to be real may have begun on this one.
    earlier = [*before[::-1][: gates.COMPARED_NIGHTS], *after[: gates.COMPARED_NIGHTS]]
    own = [*_ids(clicks, known, earlier), *(() if earlier else _first_day(day.counts[CLICKS], base))]
    if problem := click_tables.non_clicks_problem(clicks.non_clicks, known.card.accepted_columns):
        own.append(Finding(click_tables.CHECK, "stop", f"{problem} Remove them, or train the model with --clicked."))
    if blank := clicks.statistics.rejected:
        own.append(Finding("blank", "warn", f"{blank:,} rows lack a user or an item, and were left out."))
    return accepting(own, accept) + gates.judge(day, earlier, None, accept)


def _sides(clicks: CountedClicks, known: Fits) -> Iterator[tuple[str, pa.Array, int, Vocabulary]]:
    """For users and items: the column, the day's new ids, the number of its ids, and the model's."""
    for name, ids, old in ((known.card.user, clicks.users, known.users), (known.card.item, clicks.items, known.items)):
        yield name, ids.ids.filter(old.numbers(ids.keys) < 0), len(ids), old


def _ids(clicks: CountedClicks, known: Fits, earlier: Sequence[Night]) -> Iterator[Finding]:
    for name, new, count, old in _sides(clicks, known):
        usual = max((each.profile.features.get(name, Sketch(0)).unseen for each in earlier), default=0)
        if count >= FEWEST_ROWS and len(new) / count >= NEARLY_ALL > usual:
            message = f"The model does not know {len(new):,} of the {count:,} ids in {name!r}."
            yield Finding("drift", "stop", f"{message} See whether they are spelled as in the run's log.")
        if not fit_type(new, old.ids.type):
            message = f"The schema changed: some new ids in {name!r} are not {old.ids.type}, so all would become text."
            yield Finding("schema", "stop", message)


def _first_day(count: int, base: str) -> Iterator[Finding]:
    """A model that left its run, or a log without dates, says nothing of how many clicks a day has."""
    path = storage.join(run_of(base), LOG)
    log = from_json(LogStatistics, storage.read(path), path) if storage.exists(path) else None
    if log and log.time_range:
        first, last = map(datetime.datetime.fromisoformat, log.time_range)
        usual = log.clicks / ((last - first).days + 1)
        if count < FIRST_DAY * usual and usual - count > SURE * math.sqrt(usual + count):
            yield Finding("rows", "stop", f"There are {count:,} clicks, where the run's log had {usual:,.0f} a day.")
