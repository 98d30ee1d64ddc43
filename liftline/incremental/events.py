"""The first pass over the logs of `recs incremental`: from rows to stored events, and their sums.

Rows of all inputs become events of one schema: the user's `KEY`, the key of the `ITEM`, the `EVENT`, its `TIME` in
days, any `LOGGED` propensity, and the key of its `OCCASION` if a column names those. Events are grouped by user, rid of
repeats, and stored in files for the later passes. On the way, `LogSums` gathers what those passes must know of the logs
as a whole.
"""

import dataclasses
import enum
import uuid

import numpy as np
import pyarrow as pa

from liftline import storage
from liftline.aggregates import KEY, Mergeable
from liftline.artifacts.impression_files import ImpressionColumns
from liftline.artifacts.serialization import to_npz
from liftline.artifacts.vocabulary import DistinctKeys
from liftline.incremental.inputs import Occasions
from liftline.ingest import values
from liftline.ingest.features import Feature, Kind
from liftline.recs.click_counts import required_times
from liftline.recs.events import TIME
from liftline.recs.ids import IdCounts, IdTypes
from liftline.stats.common.hashing import argsort_keys, pair_keys, run_starts
from liftline.stats.common.moments import Moments
from liftline.stats.incremental.propensity import PropensityCalibration
from liftline.stats.ranking.interactions import ITEM

EVENT, LOGGED, OCCASION = "event", "logged", "occasion"
MAX_DAY_NUMBER = 1e6


class Event(enum.IntEnum):
    """What a row stands for. The first two are the candidates, which are the rows of SHOWN."""

    HELD_BACK = 0
    SHOWN = 1
    OUTCOME = 2
    ELIGIBLE = 3


# What each input's rows are called in run.json.
ROW_COUNTS = {Event.SHOWN: "shown_rows", Event.OUTCOME: "outcome_rows", Event.ELIGIBLE: "user_rows"}


@dataclasses.dataclass(frozen=True)
class EventBatch:
    """A batch as it was read, and the events of those of its rows that have both ids."""

    rows: pa.RecordBatch
    events: pa.RecordBatch

    @classmethod
    def from_batch(
        cls, batch: pa.RecordBatch, columns: ImpressionColumns, source: Event, occasions: Occasions
    ) -> "EventBatch":
        """Turn a batch of the input `source` into events. An impossible cell in a named column stops the run."""
        user = values.keys(batch, columns.user)
        item = user if source is Event.ELIGIBLE else values.keys(batch, columns.item)
        has_ids = np.logical_and(*(keys.is_valid().to_numpy(zero_copy_only=False) for keys in (user, item)))
        day = _read_days(batch, columns.time, has_ids) if columns.time else np.zeros(len(batch))
        event, logged = np.full(len(batch), source, np.int8), np.full(len(batch), np.nan)
        if columns.was_shown:
            event = _read_flags(batch, columns.was_shown, has_ids, may_hold_back=bool(columns.propensity))
        if columns.propensity:
            logged = _read_propensities(batch, columns.propensity, has_ids, event)
        events = {KEY: user, ITEM: item, EVENT: event, TIME: day, LOGGED: logged.astype(np.float32)}
        if occasions.are_named:
            events[OCCASION] = _read_occasions(batch, columns.occasion, has_ids)
        return cls(batch, pa.record_batch(events).filter(has_ids))


def _read_days(batch: pa.RecordBatch, time: Feature, has_ids: np.ndarray) -> np.ndarray:
    """Return the times in days. Plain numbers are taken as days, since --window is in days."""
    days = required_times(batch, time, has_ids, "Fill it in, or leave out --time and --window.")
    if time.kind is Kind.NUMBER:
        fix = "Give dates such as 2026-12-31, Unix times, or numbers of days, and the same kind in every row."
        values.refuse_rows(batch, np.abs(days) > MAX_DAY_NUMBER, f"The unit of the time {time.name!r} is unclear", fix)
    return days


def _read_occasions(batch: pa.RecordBatch, name: str | None, has_ids: np.ndarray) -> np.ndarray:
    """Return the keys of the occasions, or zeros for an input that does not name them."""
    if name is None:
        return np.zeros(len(batch), np.uint64)
    keys = values.keys(batch, name)
    is_blank = has_ids & keys.is_null().to_numpy(zero_copy_only=False)
    values.refuse_rows(batch, is_blank, f"The occasion {name!r} is blank", "Name the visit or request in every row.")
    return np.asarray(keys.fill_null(0))


def _read_flags(batch: pa.RecordBatch, name: str, has_ids: np.ndarray, may_hold_back: bool) -> np.ndarray:
    """Return `Event.SHOWN` or `Event.HELD_BACK` for each candidate."""
    flag = values.numbers(batch, name)
    fix = "Give 1 for shown and 0 for held back."
    values.refuse_rows(batch, has_ids & (flag != 0) & (flag != 1), f"{name!r} is neither 0 nor 1", fix)
    if not may_hold_back:  # the holdback would go unused, and candidates be compared with all pairs
        fix = (
            "Name the column with each candidate's probability of being shown with --propensity. "
            "If chance did not decide, leave out the rows that were not shown."
        )
        values.refuse_rows(batch, has_ids & (flag == 0), "SHOWN has a candidate that was held back", fix)
    return np.asarray(flag == 1).astype(np.int8)


def _read_propensities(batch: pa.RecordBatch, name: str, has_ids: np.ndarray, event: np.ndarray) -> np.ndarray:
    logged = values.numbers(batch, name)
    possible = (logged >= 0) & (logged <= 1) & ((logged > 0) | (event == Event.HELD_BACK))
    fix = "Give every candidate a probability from 0 to 1, and one above 0 if it was shown."
    values.refuse_rows(batch, has_ids & ~possible, f"The propensity {name!r} is blank or impossible", fix)
    return logged


def drop_repeats(events: pa.RecordBatch, occasions: Occasions) -> pa.RecordBatch:
    """Keep a pair's earliest event of each kind on each occasion, and one outcome for each time. The order stays.

    Periods are not yet known, so with those a candidate is kept for each time too.
    """
    user, item, event, day = (events[name].to_numpy() for name in (KEY, ITEM, EVENT, TIME))
    distinct_time = np.where((event == Event.OUTCOME) | bool(occasions.period), day, 0).view(np.uint64)
    keys = pair_keys(pair_keys(pair_keys(user, item), event), distinct_time)
    if occasions.are_named:
        keys = pair_keys(keys, events[OCCASION].to_numpy())
    order = argsort_keys(keys)
    keys = keys[order]
    starts = run_starts(keys)
    if len(starts) == len(events):
        return events
    # Among repeats of one time the lowest propensity stays, so that the order of the rows never decides.
    kept, lengths = np.ones(len(events), bool), np.diff(starts, append=len(events))
    for column in (day[order], np.nan_to_num(events[LOGGED].to_numpy()[order])):
        kept &= column == np.repeat(np.minimum.reduceat(np.where(kept, column, np.inf), starts), lengths)
    return events.take(np.sort(order[kept][run_starts(keys[kept])]))


@dataclasses.dataclass(frozen=True)
class LogSums(Mergeable):
    """Sums over the inputs. Each part fills the fields that it knows, and parts add up.

    Attributes:
        counts: Numbers of rows and users, by their names in run.json.
        ids: The users and items of SHOWN.
        bought_items: The items with an outcome of an eligible user.
        times_of_day: For each log, the number of its times that are not midnight.
        candidate_hours: The candidates in each hour.
        outcome_hours: The outcomes in each hour.
        outcome_times: The number of outcomes, with the earliest and the latest time.
        calibration: How well any logged propensities predict the impressions.
    """

    counts: dict[str, int]
    ids: IdCounts | None = None
    bought_items: DistinctKeys | None = None
    times_of_day: dict[str, int] | None = None
    candidate_hours: DistinctKeys | None = None
    outcome_hours: DistinctKeys | None = None
    outcome_times: Moments | None = None
    calibration: PropensityCalibration | None = None

    @classmethod
    def from_batch(cls, batch: EventBatch, columns: ImpressionColumns, source: Event, id_types: IdTypes) -> "LogSums":
        """Sum what needs a batch as it was read, before repeats and ineligible users are dropped."""
        rows, events = batch.rows, batch.events
        counts = {ROW_COUNTS[source]: len(rows), "rejected": len(rows) - len(events)}
        if source is Event.ELIGIBLE:
            return cls(counts)
        day = events[TIME].to_numpy()
        times_of_day = {source.name: int(np.count_nonzero(day % 1))}
        if source is Event.OUTCOME:
            hours, times = _count_hours(day), Moments.from_values(day)
            return cls(counts, times_of_day=times_of_day, outcome_hours=hours, outcome_times=times)
        calibration = None
        if columns.propensity:
            is_shown = events[EVENT].to_numpy() == Event.SHOWN
            calibration = PropensityCalibration.from_rows(events[LOGGED].to_numpy(), is_shown)
        ids = IdCounts.from_columns(rows, columns.user, columns.item, id_types)
        return cls(counts, ids, times_of_day=times_of_day, calibration=calibration)


def store_events(events: pa.RecordBatch, folder: str, has_user_list: bool) -> tuple[str, LogSums]:
    """Store the events of those users who are eligible and have a candidate, and return the file with its sums.

    The batch must hold all events of its users, sorted by user. Without a list of users, whoever has a candidate is
    eligible. Buying makes nobody eligible, since that would select users by their outcomes.
    """
    columns = {name: events[name].to_numpy() for name in events.schema.names}
    event, user_starts = columns[EVENT], run_starts(columns[KEY])
    is_candidate, is_outcome = event <= Event.SHOWN, event == Event.OUTCOME
    has_candidate = np.logical_or.reduceat(is_candidate, user_starts)
    is_eligible = np.logical_or.reduceat(event == Event.ELIGIBLE, user_starts) if has_user_list else has_candidate
    is_kept_user = has_candidate & is_eligible
    kept = np.repeat(is_kept_user, np.diff(user_starts, append=len(event))) & (event != Event.ELIGIBLE)

    path = storage.join(folder, f"users-{columns[KEY][0]:020}-{uuid.uuid4().hex}.npz")
    storage.write(path, to_npz(**{name: column[kept] for name, column in columns.items()}))
    counts = {
        "eligible_users": int(is_eligible.sum()),
        "ineligible_users": int((has_candidate & ~is_eligible).sum()),
        "outcomes_of_other_users": int((~kept & is_outcome).sum()),
    }
    return path, LogSums(
        counts,
        ids=IdCounts.from_keys(columns[KEY][user_starts][is_kept_user], columns[ITEM][kept & is_candidate]),
        bought_items=DistinctKeys.from_keys(columns[ITEM][kept & is_outcome]),
        candidate_hours=_count_hours(columns[TIME][kept & is_candidate]),
    )


def _count_hours(day: np.ndarray) -> DistinctKeys:
    """Count times by the hour, in a histogram whose range need not be known beforehand."""
    return DistinctKeys.from_keys(np.floor(day * 24).astype(np.int64))
