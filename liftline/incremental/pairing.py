"""From the logs to the study's units: user-item pairs, each with its arm and its outcome.

Rows of all inputs become events of one schema: the user's `KEY`, the key of the `ITEM`, the `EVENT`, its `TIME` in
days, and any `LOGGED` propensity. Events are grouped by user, rid of repeats, and stored in files for the later passes.
On the way, `LogSums` gathers what those passes must know of the logs as a whole.

Pairing one file's events needs facts about both logs as a whole, so it takes three steps:

1. `plan_pairing` turns the sums of the first pass into a `PairingPlan`, and writes the vocabularies.
2. `count_impressions` tallies when each item was shown, for the matched windows of unshown pairs.
3. `write_pairs` pairs each file's events, and writes them as a shard for the trainer.
"""

import dataclasses
import enum
import uuid

import numpy as np
import pyarrow as pa

from liftline import storage
from liftline.aggregates import KEY, Mergeable
from liftline.artifacts import click_files, impression_files
from liftline.artifacts.impression_files import ImpressionColumns
from liftline.artifacts.serialization import from_npz, to_npz
from liftline.artifacts.vocabulary import COUNT, DistinctKeys
from liftline.errors import UsageError
from liftline.ingest import values
from liftline.ingest.features import Feature, Kind
from liftline.ingest.formats.names import normalize_name
from liftline.recs.click_counts import required_times
from liftline.recs.events import TIME
from liftline.recs.ids import IdCounts, IdTypes, write_vocabularies
from liftline.stats.common.hashing import argsort_keys, pair_keys, run_starts
from liftline.stats.common.moments import Moments
from liftline.stats.incremental.pairs import LEFT_OUT, SHOWN, UNSHOWN, ImpressionPairs
from liftline.stats.incremental.propensity import PropensityCalibration, PropensityConvention
from liftline.stats.incremental.windows import ImpressionCalendar, Purchases, matched_outcomes, observed_outcomes
from liftline.stats.ranking.interactions import ITEM

EVENT, LOGGED = "event", "logged"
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
    def from_batch(cls, batch: pa.RecordBatch, columns: ImpressionColumns, source: Event) -> "EventBatch":
        """Turn a batch of the input `source` into events. A time, flag or propensity that cannot be stops the run."""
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
        return cls(batch, pa.record_batch(events).filter(has_ids))


def _read_days(batch: pa.RecordBatch, time: Feature, has_ids: np.ndarray) -> np.ndarray:
    """Return the times in days. Plain numbers are taken as days, since --window is in days."""
    days = required_times(batch, time, has_ids, "Fill it in, or leave out --time and --window.")
    if time.kind is Kind.NUMBER:
        fix = "Give dates such as 2026-12-31, Unix times, or numbers of days, and the same kind in every row."
        values.refuse_rows(batch, np.abs(days) > MAX_DAY_NUMBER, f"The unit of the time {time.name!r} is unclear", fix)
    return days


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


def drop_repeats(events: pa.RecordBatch) -> pa.RecordBatch:
    """Keep a pair's earliest event of each kind, and one outcome for each distinct time. The order stays."""
    user, item, event, day = (events[name].to_numpy() for name in (KEY, ITEM, EVENT, TIME))
    outcome_time = np.where(event == Event.OUTCOME, day, 0).view(np.uint64)
    keys = pair_keys(pair_keys(pair_keys(user, item), event), outcome_time)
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


WINDOW_SLACK = 0.1  # of a window, since the last outcome comes a little before its log ends
STRAY_SHARE = 0.001  # of the outcomes at either end, whose times may be wrong
HOUR = 1 / 24
CONVENTIONS_BY_NAME = {
    "chance_shown": PropensityConvention.OF_IMPRESSION,
    "chance_of_arm": PropensityConvention.OF_RECEIVED_ARM,
}


@dataclasses.dataclass(frozen=True, eq=False)
class PairingPlan:
    """What must be known of both logs before any of their events can be paired.

    Attributes:
        user_keys: The keys of the vocabulary of users.
        item_keys: Those of the items.
        window: The length of an outcome window in days, or None if the logs have no times.
        by_day: Whether times are cut to dates. If one log has dates alone, the other's times of day would put a
            purchase before the impression of the same day.
        span: The first and the last time of the candidates that count.
        covered_starts: The earliest and the latest start of a window that the log of outcomes covers.
        convention: What any logged propensities mean.
        counts: Numbers of rows, users and items, by their names in run.json.
    """

    user_keys: np.ndarray
    item_keys: np.ndarray
    window: float | None
    by_day: bool
    span: tuple[float, float]
    covered_starts: tuple[float, float]
    convention: PropensityConvention
    counts: dict[str, int]

    def round_times(self, day: np.ndarray) -> np.ndarray:
        """Return times at the resolution that both logs have."""
        return np.floor(day) if self.by_day else day

    def covers(self, start: np.ndarray) -> np.ndarray:
        """Return whether the log of outcomes covers the window from each `start`."""
        return (start >= self.covered_starts[0]) & (start <= self.covered_starts[1])


def plan_pairing(sums: LogSums, window: float | None, propensity: str | None, folder: str) -> PairingPlan:
    """Make the plan from the sums over all inputs, and write the vocabularies and their keys to `folder`.

    Logs that share no pair stop the run, as do logged propensities whose meaning cannot be told.
    """
    ids = sums.ids.finish() if sums.ids else None
    if ids is None:
        raise UsageError("No row of SHOWN has both an eligible user and an item. Check --user, --item and any --users.")
    assert sums.bought_items and sums.candidate_hours and sums.times_of_day  # they are summed along with the ids
    user_keys, item_keys = ids.users.keys.to_numpy(), ids.items.keys.to_numpy()
    write_vocabularies(folder, ids.users, ids.items)
    storage.write(storage.join(folder, impression_files.KEYS), to_npz(users=user_keys, items=item_keys))

    was_candidate = np.isin(sums.bought_items.rows()[KEY], item_keys)
    if not was_candidate.any():
        user, item = _mask_id(ids.users.ids[0].as_py()), _mask_id(ids.items.ids[0].as_py())
        raise UsageError(
            f"No row of OUTCOMES has a user and an item of SHOWN, whose ids have shapes like {user!r} and {item!r}. "
            "Spell them alike in both logs."
        )
    counts = sums.counts | {"users": len(user_keys), "items": len(item_keys)}
    counts["items_only_bought"] = int((~was_candidate).sum())

    convention = PropensityConvention.OF_IMPRESSION
    if propensity and sums.calibration:
        convention = _choose_convention(sums.calibration, propensity)
        if convention is PropensityConvention.OF_RECEIVED_ARM:
            counts["chances_of_arm"] = sums.calibration.held_back

    by_day = window is not None and not all(sums.times_of_day.values())
    covered_starts = (-np.inf, np.inf) if window is None else _covered_starts(sums, window, by_day)
    span = _candidate_span(sums.candidate_hours.rows()[KEY].to_numpy() / 24, covered_starts)
    return PairingPlan(user_keys, item_keys, window, by_day, span, covered_starts, convention, counts)


def _mask_id(value: object) -> str:
    """Return an id with x or X for each letter and 9 for each digit, which shows its form and names nobody."""
    return "".join("9" if c.isdigit() else "X" if c.isupper() else "x" if c.isalpha() else c for c in str(value))


def _choose_convention(calibration: PropensityCalibration, column: str) -> PropensityConvention:
    """Return the convention that the column's name declares, or else the one that fits the log."""
    convention = CONVENTIONS_BY_NAME.get(normalize_name(column), calibration.infer_convention())
    if convention is None:
        raise UsageError(
            f"The log does not tell whether {column!r}, on a row that was held back, is its probability of being "
            "shown or of being held back. Name the column chance_shown for the first, or chance_of_arm for the second."
        )
    if count := calibration.impossible[convention]:
        raise UsageError(
            f"SHOWN has rows that were held back although {column!r} gives them no chance of that: {count:,}. "
            "Correct them, or leave them out."
        )
    return convention


def _covered_starts(sums: LogSums, window: float, by_day: bool) -> tuple[float, float]:
    """Return the range of starts whose windows lie between the first and the last outcome, strays aside."""
    assert sums.outcome_times and sums.outcome_hours  # some item was bought
    times, hours = sums.outcome_times, sums.outcome_hours.rows()
    n_strays = int(STRAY_SHARE * times.count + 0.9)
    end_hours = np.searchsorted(np.cumsum(hours[COUNT].to_numpy()), [n_strays + 1, times.count - n_strays])
    first, last = np.clip(hours[KEY].to_numpy()[end_hours] / 24 + [0, 0.9999 * HOUR], times.low, times.high)
    if by_day:
        first, last = np.floor(first), np.floor(last)
    return float(first - WINDOW_SLACK * window), float(last - (1 - WINDOW_SLACK) * window)


def _candidate_span(days: np.ndarray, covered_starts: tuple[float, float]) -> tuple[float, float]:
    """Return the span of the sorted hours with candidates. A stray time must not stretch the calendar's periods."""
    is_near = (days >= covered_starts[0] - 1) & (days <= covered_starts[1] + 1)
    days = days[is_near] if is_near.any() else days
    return float(days[0]), float(days[-1]) + HOUR


def count_impressions(path: str, plan: PairingPlan) -> ImpressionCalendar:
    """Return the calendar of those impressions in a file of events whose windows are covered."""
    events = from_npz(storage.read(path))
    day = plan.round_times(events[TIME])
    kept = (events[EVENT] == Event.SHOWN) & plan.covers(day)
    item = np.searchsorted(plan.item_keys, events[ITEM][kept])
    return ImpressionCalendar.from_impressions(*plan.span, item, day[kept], len(plan.item_keys))


@dataclasses.dataclass(frozen=True)
class ShardSums(Mergeable):
    """Counts of pairs, by their names in run.json, and each item's impressions, covered or not."""

    counts: dict[str, int]
    item_impressions: np.ndarray


def write_pairs(path: str, plan: PairingPlan, calendar: ImpressionCalendar, folder: str) -> ShardSums:
    """Pair a file of events, and write the pairs as a shard of the prepared `folder`."""
    events = from_npz(storage.read(path))
    pairs, counts = pair_events(events, plan, calendar)
    if len(pairs):
        name = f"{pairs.user[0]:010}.npz"  # a retry writes the same file
        storage.replace(storage.join(folder, click_files.SHARDS, name), to_npz(**vars(pairs)))
    is_shown, has_outcome = pairs.arm == SHOWN, pairs.outcome > 0
    counts |= {
        "showings": int(is_shown.sum()),
        "outcomes_in_windows": int(has_outcome.sum()),
        "showings_with_outcomes": int((is_shown & has_outcome).sum()),
    }
    item = np.searchsorted(plan.item_keys, events[ITEM][events[EVENT] == Event.SHOWN])
    return ShardSums(counts, np.bincount(item, minlength=len(plan.item_keys)))


def pair_events(
    events: dict[str, np.ndarray], plan: PairingPlan, calendar: ImpressionCalendar
) -> tuple[ImpressionPairs, dict[str, int]]:
    """Return the pairs of some users, given all their events, and counts of what became of the candidates.

    A candidate's arm is that of its first draw, and its window opens then. A pair with only outcomes is unshown, and
    gets matched windows. Outcomes of items that were never a candidate are dropped.
    """
    order, keys = _sort_by_pair(events, plan)
    event, day = events[EVENT][order], events[TIME][order]
    is_outcome = event == Event.OUTCOME
    first = run_starts(keys)  # each pair's first draw or, failing that, its first outcome
    pair = np.repeat(np.arange(len(first)), np.diff(first, append=len(keys)))  # of each event

    redraws = np.flatnonzero(~is_outcome & (np.diff(keys, prepend=-1) == 0))
    if (day[redraws] == day[first[pair[redraws]]]).any():
        raise UsageError(
            "SHOWN has a pair as both shown and held back, and no time tells which came first. "
            "Keep each pair's first draw, or give --time and --window."
        )

    day = plan.round_times(day)
    user, item, start = (keys[first] >> 32).astype(np.int32), keys[first].astype(np.int32), day[first]
    is_candidate, is_shown = ~is_outcome[first], event[first] == Event.SHOWN
    propensity = plan.convention.to_impression_propensity(events[LOGGED][order[first]], is_shown)
    is_uncovered = is_candidate & ~plan.covers(start)
    arm = np.where(is_shown, SHOWN, UNSHOWN).astype(np.int8)
    arm[is_uncovered] = LEFT_OUT
    if not np.isnan(events[LOGGED]).all():  # in a log of candidates, only those that chance decided can be compared
        arm[~((propensity > 0) & (propensity < 1))] = LEFT_OUT

    def purchases_of(chosen_pairs: np.ndarray) -> Purchases:
        rows = is_outcome & chosen_pairs[pair]
        return Purchases(pair[rows], user[pair[rows]], item[pair[rows]], day[rows])

    bought = np.bincount(pair, is_outcome, len(first)) > 0
    outcome, earlier = bought, np.zeros(len(first))
    if plan.window is not None:
        observed, matched = purchases_of(is_candidate), purchases_of(~is_candidate & (arm == UNSHOWN))
        impressions = user[arm == SHOWN], start[arm == SHOWN]
        outcome, earlier = (
            observed_outcomes(observed, start, plan.window, before)
            + matched_outcomes(matched, impressions, calendar, len(first), plan.window, before)
            for before in (False, True)
        )

    pairs = ImpressionPairs(
        user=user,
        item=item,
        arm=arm,
        bought=bought,
        outcome=outcome.astype(np.float32),
        earlier=earlier.astype(np.float32),
        logged=propensity,
        period=np.where(arm == SHOWN, calendar.period(start), 0).astype(np.uint8),
    )
    counts = {
        "unfinished_windows": int(is_uncovered.sum()),
        "drawn_again": len(redraws),
        "held_back": int((is_candidate & (arm == UNSHOWN)).sum()),
    }
    return pairs, counts


def _sort_by_pair(events: dict[str, np.ndarray], plan: PairingPlan) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows of known items, sorted by pair, then draws before outcomes, then by time.

    Beside them comes each row's pair, as the user's index in the upper 32 bits and the item's in the lower.
    """
    item = np.minimum(np.searchsorted(plan.item_keys, events[ITEM]), len(plan.item_keys) - 1)
    keys = np.searchsorted(plan.user_keys, events[KEY]) << 32 | item
    known = np.flatnonzero(plan.item_keys[item] == events[ITEM])
    order = known[np.lexsort((events[TIME][known], events[EVENT][known] == Event.OUTCOME, keys[known]))]
    return order, keys[order]


@dataclasses.dataclass(frozen=True)
class PackedImpressions:
    """What packing the logs finds.

    Attributes:
        counts: Numbers of rows, users, items and pairs, by their names in run.json.
        item_impressions: The users who were shown each item, also where the window is not covered.
        by_day: Whether times were cut to dates.
    """

    counts: dict[str, int]
    item_impressions: np.ndarray
    by_day: bool

    @classmethod
    def from_sums(cls, shards: ShardSums, plan: PairingPlan) -> "PackedImpressions":
        """Join the total over all shards with the plan."""
        return cls(plan.counts | shards.counts, shards.item_impressions, plan.by_day)
