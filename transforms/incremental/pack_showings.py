"""From a log of showings and a log of outcomes to numbered pairs with their arms and outcomes, in one job.

Rows are regrouped by user into files. Three passes over those count the ids, tally when each item was shown, and
write the shards. Each waits for the sums of the one before, and only the files' paths wait with it.
"""

import dataclasses
import uuid

import apache_beam as beam
import numpy as np
import pyarrow as pa
from apache_beam.pvalue import AsSingleton

from liftline import storage
from liftline.schemas import click_files
from liftline.schemas.showing_files import ShowingColumns
from liftline.stats import logged_chances
from liftline.stats.moments import Moments
from liftline.stats.showings import SHOWN
from liftline.stats.sorting import run_starts
from liftline.stats.windows import Calendar
from liftline.transforms.incremental.events import EVENT, LOGGED, Event, Events, without_repeats
from liftline.transforms.incremental.pairing import paired, showings_of
from liftline.transforms.incremental.showing_plan import Plan, hours, plan_of
from liftline.transforms.parallel import MapBatches
from liftline.transforms.recs.count_clicks import ITEM, TIME
from liftline.transforms.recs.ids import Distinct
from liftline.transforms.spill import KEY, Regroup
from liftline.transforms.sums import Summarise, total
from liftline.transforms.tables.read import Spread


@dataclasses.dataclass(frozen=True)
class Packed:
    counts: dict[str, int]
    showings: np.ndarray  # of each item, those with unfinished windows included
    by_day: bool


class PackShowings(beam.PTransform):
    """From a dictionary of record batches, by `Event` name, to one `Packed`. `folder` gets the ids and shards."""

    def __init__(
        self,
        columns: dict[str, ShowingColumns],
        window: float | None,
        id_types: tuple[pa.DataType, pa.DataType],
        folder: str,
        work: str,
        input_bytes: int,
    ) -> None:
        super().__init__()
        self._columns, self._window, self._id_types = columns, window, id_types
        self._folder, self._work, self._input_bytes = folder, work, input_bytes

    def expand(self, logs: dict[str, beam.PCollection]) -> beam.PCollection:
        rows, read = [], []
        for name, batches in logs.items():
            events = batches | f"Keys {name}" >> MapBatches(Events.of, self._columns[name], Event[name])
            read.append(events | f"Read {name}" >> MapBatches(_read, Event[name], self._columns[name], self._id_types))
            rows.append(events | f"Rows {name}" >> beam.Map(lambda each: each.rows))
        stored = (
            tuple(rows)
            | Regroup(self._work, self._input_bytes, without_repeats)
            | "Store" >> MapBatches(_store, self._work, Event.ELIGIBLE.name in logs)
        )
        found = total(*read, stored | "Found" >> beam.Values())
        propensity = self._columns[Event.SHOWN.name].propensity
        plan = AsSingleton(found | "Plan" >> beam.Map(plan_of, self._window, propensity, self._folder))
        paths = stored | "Paths" >> beam.MapTuple(lambda path, _: (path, path)) | Spread() | beam.Values()
        calendar = AsSingleton(paths | Summarise(_calendar, plan))
        return paths | Summarise(_pack, plan, calendar, self._folder) | "Conclude" >> beam.Map(_conclude, plan)


def _read(events: Events, event: Event, columns: ShowingColumns, id_types: tuple[pa.DataType, pa.DataType]) -> dict:
    name, batch = {Event.SHOWN: "shown", Event.OUTCOME: "outcome"}.get(event, "user"), events.batch
    found: dict = {"counts": {f"{name}_rows": len(batch), "rejected": len(batch) - len(events.rows)}}
    if event is Event.SHOWN:
        found["user ids"], found["item ids"] = map(
            Distinct.spellings, (batch, batch), (columns.user, columns.item), id_types
        )
    time = events.rows[TIME].to_numpy()
    if event is not Event.ELIGIBLE:
        found["times of day"] = {name: int(np.count_nonzero(time % 1))}
    if event is Event.OUTCOME:
        found["outcome times"], found["outcome hours"] = Moments.of(time), hours(time)
    if columns.propensity:
        shown = events.rows[EVENT].to_numpy() == Event.SHOWN
        found["chances"] = logged_chances.tally(events.rows[LOGGED].to_numpy(), shown)
    return found


def _store(batch: pa.RecordBatch, work: str, listed: bool) -> tuple[str, dict]:
    """Keep the rows of eligible users who were shown something, or might have been. Buying makes nobody eligible."""
    rows = {name: batch[name].to_numpy() for name in batch.schema.names}
    event, starts = rows[EVENT], run_starts(rows[KEY])
    offered, eligible = (
        np.logical_or.reduceat(each, starts) for each in (event <= Event.SHOWN, event == Event.ELIGIBLE)
    )
    eligible = eligible if listed else offered
    kept = np.repeat(offered & eligible, np.diff(starts, append=len(event))) & (event != Event.ELIGIBLE)
    counts = {
        "eligible_users": eligible.sum(),
        "ineligible_users": (offered & ~eligible).sum(),
        "outcomes_of_other_users": (~kept & (event == Event.OUTCOME)).sum(),
    }
    path = storage.join(work, f"users-{rows[KEY][0]:020}-{uuid.uuid4().hex}.npz")
    storage.write(path, click_files.packed(**{name: column[kept] for name, column in rows.items()}))
    return path, {
        "counts": {name: int(count) for name, count in counts.items()},
        "users": Distinct.counts(rows[KEY][starts][offered & eligible]),
        "items": Distinct.counts(rows[ITEM][kept & (event <= Event.SHOWN)]),
        "bought": Distinct.counts(rows[ITEM][kept & (event == Event.OUTCOME)]),
        "hours": hours(rows[TIME][kept & (event <= Event.SHOWN)]),
    }


def _calendar(path: str, plan: Plan) -> Calendar:
    _, item, day = showings_of(click_files.unpacked(storage.read(path)), plan)
    return Calendar.of(*plan.span, item, day, len(plan.items))


def _pack(path: str, plan: Plan, calendar: Calendar, folder: str) -> dict:
    rows = click_files.unpacked(storage.read(path))
    pairs, counts = paired(rows, plan, calendar)
    if len(pairs):
        name = f"{pairs.user[0]:010}.npz"  # a retry writes the same file
        storage.replace(storage.join(folder, click_files.SHARDS, name), click_files.packed(**vars(pairs)))
    counts |= {"showings": (pairs.arm == SHOWN).sum(), "outcomes_in_windows": (pairs.outcome > 0).sum()}
    counts["showings_with_outcomes"] = (pairs.outcome[pairs.arm == SHOWN] > 0).sum()
    item = np.searchsorted(plan.items, rows[ITEM][rows[EVENT] == Event.SHOWN])
    return {
        "counts": {name: int(n) for name, n in counts.items()},
        "items": np.bincount(item, minlength=len(plan.items)),
    }


def _conclude(packed: dict, plan: Plan) -> Packed:
    return Packed(plan.counts | packed["counts"], packed["items"], plan.by_day)
