"""From the logs to the study's units: user-item pairs on each occasion, with their arms and their outcomes.

Rows of all inputs become events of one schema: the user's `KEY`, the key of the `ITEM`, the `EVENT`, its `TIME` in
days, any `LOGGED` propensity, and the key of its `OCCASION` if a column names those. Events are grouped by user, rid of
repeats, and stored in files for the later passes. On the way, `LogSums` gathers what those passes must know of the logs
as a whole.

Pairing one file's events needs facts about both logs as a whole, so it takes three steps:

1. `plan_pairing` turns the sums of the first pass into a `PairingPlan`, and writes the vocabularies.
2. `count_impressions` tallies when each item was shown, for the outcomes of unshown pairs.
3. `write_pairs` pairs each file's events, and writes them as a shard for the trainer.
"""

import dataclasses
import enum
import uuid

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from liftline import storage
from liftline.aggregates import KEY, Mergeable
from liftline.artifacts import click_files, impression_files
from liftline.artifacts.impression_files import ImpressionColumns
from liftline.artifacts.serialization import from_npz, to_npz
from liftline.artifacts.vocabulary import COUNT, DistinctKeys
from liftline.errors import UsageError
from liftline.incremental.inputs import Occasions
from liftline.ingest import values
from liftline.ingest.features import Feature, Kind
from liftline.ingest.formats.names import normalize_name
from liftline.recs.attributes import add_attribute_ids
from liftline.recs.click_counts import required_times
from liftline.recs.events import TIME
from liftline.recs.ids import IdCounts, IdTypes, write_vocabularies
from liftline.stats.common.hashing import argsort_keys, pair_keys, run_starts
from liftline.stats.common.moments import Moments
from liftline.stats.incremental.pairs import LEFT_OUT, MAX_IDS, MAX_PERIODS, SHOWN, UNKNOWN, UNSHOWN, ImpressionPairs
from liftline.stats.incremental.propensity import PropensityCalibration, PropensityConvention
from liftline.stats.incremental.windows import (
    SEASONS,
    TIME_TOLERANCE,
    ImpressionCalendar,
    Purchases,
    bought_between,
    matched_outcomes,
    window_ends,
)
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
        occasions: What the units are. A log that fits into one period has none, and a window ends within a period.
        first_period: When the first period that counts begins.
        by_day: Whether times are cut to dates. If one log has dates alone, the other's times of day would put a
            purchase before the impression of the same day.
        span: The first and the last time of the candidates that count.
        covered_starts: The earliest and the latest start of a window that the log of outcomes covers.
        convention: What any logged propensities mean.
        counts: Numbers of rows, users and items, by their names in run.json.
        is_one_period: Whether periods were asked for, and the log fits into one.
    """

    user_keys: np.ndarray
    item_keys: np.ndarray
    occasions: Occasions
    first_period: float
    by_day: bool
    span: tuple[float, float]
    covered_starts: tuple[float, float]
    convention: PropensityConvention
    counts: dict[str, int]
    is_one_period: bool = False

    def round_times(self, day: np.ndarray) -> np.ndarray:
        """Return times at the resolution that both logs have."""
        return np.floor(day) if self.by_day else day

    def period(self, day: np.ndarray) -> np.ndarray:
        """Return the number of each time's period, from 1. Times before the span get 0, and those after it one more."""
        assert self.occasions.period
        number = np.floor((day - self.first_period + TIME_TOLERANCE) / self.occasions.period) + 1
        return np.asarray(np.clip(number, 0, self.counts["periods"] + 1).astype(np.int16))

    def covers(self, start: np.ndarray) -> np.ndarray:
        """Return whether the log of outcomes covers the window from each `start`."""
        return (start >= self.covered_starts[0]) & (start <= self.covered_starts[1])


def plan_pairing(
    sums: LogSums, occasions: Occasions, propensity: str | None, folder: str, attribute_counts: dict[str, int]
) -> PairingPlan:
    """Make the plan from the sums over all inputs, and write the vocabularies and their keys to `folder`.

    The vocabularies also get the ids of any attributes in `folder`. Logs that share no pair stop the run, as do logged
    propensities whose meaning cannot be told.
    """
    ids = sums.ids.finish() if sums.ids else None
    if ids is None:
        raise UsageError("No row of SHOWN has both an eligible user and an item. Check --user, --item and any --users.")
    assert sums.bought_items and sums.candidate_hours and sums.times_of_day  # they are summed along with the ids
    users, items, matched = add_attribute_ids(folder, ids.users, ids.items)
    if max(len(users), len(items)) > MAX_IDS:
        raise UsageError(f"SHOWN has more than {MAX_IDS:,} users or items, which is the limit. Give a sample of users.")
    user_keys, item_keys = users.keys.to_numpy(), items.keys.to_numpy()
    write_vocabularies(folder, users, items)
    storage.write(storage.join(folder, impression_files.KEYS), to_npz(users=user_keys, items=item_keys))

    bought = sums.bought_items.rows()[KEY]
    if not np.isin(bought, ids.items.keys).any():
        user, item = _mask_id(ids.users.ids[0].as_py()), _mask_id(ids.items.ids[0].as_py())
        raise UsageError(
            f"No row of OUTCOMES has a user and an item of SHOWN, whose ids have shapes like {user!r} and {item!r}. "
            "Spell them alike in both logs."
        )
    counts = sums.counts | attribute_counts | matched
    counts |= {"users": len(user_keys), "items": len(item_keys)}
    counts["items_only_bought"] = int(np.isin(bought, item_keys, invert=True).sum())

    convention = PropensityConvention.OF_IMPRESSION
    if propensity and sums.calibration:
        convention = _choose_convention(sums.calibration, propensity)
        if convention is PropensityConvention.OF_RECEIVED_ARM:
            counts["chances_of_arm"] = sums.calibration.held_back

    by_day = occasions.window is not None and not all(sums.times_of_day.values())
    days = sums.candidate_hours.rows()[KEY].to_numpy() / 24
    asked, occasions = occasions, _fit_window_into_period(occasions, by_day, days)
    is_one_period = occasions.period != asked.period
    covered_starts = (-np.inf, np.inf) if occasions.window is None else _covered_starts(sums, occasions.window, by_day)
    span, first_period = _candidate_span(days, covered_starts), 0.0
    if occasions.period:
        first_period, counts["periods"] = _cut_into_periods(days, span, occasions.period)
    return PairingPlan(
        user_keys, item_keys, occasions, first_period, by_day, span, covered_starts, convention, counts, is_one_period
    )


def _fit_window_into_period(occasions: Occasions, by_day: bool, days: np.ndarray) -> Occasions:
    """Return the occasions with a window that stops short of the next period, or without periods if there is one."""
    period, window = occasions.period, occasions.window
    if period is None or window is None or days[-1] + HOUR <= np.floor(days[0]) + period:
        return dataclasses.replace(occasions, period=None)
    if by_day and period % 1:
        raise UsageError(
            f"A log has dates without times of day, so it cannot be cut into periods of {period:g} days. "
            "Give a whole number of days."
        )
    return dataclasses.replace(occasions, window=min(window, period - (1 if by_day else 2 * TIME_TOLERANCE)))


def _cut_into_periods(days: np.ndarray, span: tuple[float, float], period: float) -> tuple[float, int]:
    """Return when the first period of the span begins, and how many it has, given the sorted hours with candidates.

    Periods run from the midnight before the first impression, so that a mailing which goes out a little earlier next
    week is still next week's. A stray time, long before the others, does not count as the first.
    """
    origin = np.floor(days[days >= span[0] - MAX_PERIODS * period][0])
    first = float(origin + (span[0] - origin + TIME_TOLERANCE) // period * period)
    count = int(np.ceil((span[1] - first) / period - TIME_TOLERANCE))
    if count > MAX_PERIODS:
        raise UsageError(
            f"The impressions span {span[1] - span[0]:,.0f} days, which are {count:,} periods of {period:g} days. "
            f"The limit is {MAX_PERIODS}. Give a longer --period, or a shorter log."
        )
    return first, count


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


def _read_events(path: str, plan: PairingPlan) -> dict[str, np.ndarray]:
    """Read a file of `store_events`, without any repeats that were kept for periods which the log does not have."""
    events = from_npz(storage.read(path))
    if not plan.is_one_period:
        return events
    distinct = drop_repeats(pa.record_batch(events), plan.occasions)
    return {name: distinct[name].to_numpy() for name in events}


def count_impressions(path: str, plan: PairingPlan) -> ImpressionCalendar:
    """Return the calendar of those impressions in a file of events whose windows are covered."""
    events = _read_events(path, plan)
    day = plan.round_times(events[TIME])
    kept = (events[EVENT] == Event.SHOWN) & plan.covers(day)
    item = np.searchsorted(plan.item_keys, events[ITEM][kept])
    seasons = 1 if plan.occasions.period else SEASONS  # a period is its own season
    return ImpressionCalendar.from_impressions(*plan.span, item, day[kept], len(plan.item_keys), seasons)


@dataclasses.dataclass(frozen=True)
class ShardSums(Mergeable):
    """Counts of pairs, by their names in run.json, and the users who were shown each item, covered or not."""

    counts: dict[str, int]
    item_impressions: np.ndarray


def write_pairs(path: str, plan: PairingPlan, calendar: ImpressionCalendar, folder: str) -> ShardSums:
    """Pair a file of events, and write the pairs as a shard of the prepared `folder`."""
    events = _read_events(path, plan)
    pairs, counts = pair_events(events, plan, calendar)
    if len(pairs):
        name = f"{pairs.user[0]:010}.npz"  # a retry writes the same file
        storage.replace(storage.join(folder, click_files.SHARDS, name), to_npz(**vars(pairs)))
    is_shown, has_outcome = pairs.arm == SHOWN, (pairs.outcome > 0) & (pairs.arm != LEFT_OUT)
    counts |= {
        "showings": int(is_shown.sum()),
        "outcomes_in_windows": int(has_outcome.sum()),
        "showings_with_outcomes": int((is_shown & has_outcome).sum()),
    }
    is_impression = events[EVENT] == Event.SHOWN
    user, item = events[KEY][is_impression], events[ITEM][is_impression]
    if plan.occasions.repeat:
        item = item[np.unique(pair_keys(user, item), return_index=True)[1]]
    return ShardSums(counts, np.bincount(np.searchsorted(plan.item_keys, np.sort(item)), minlength=len(plan.item_keys)))


def pair_events(
    events: dict[str, np.ndarray], plan: PairingPlan, calendar: ImpressionCalendar
) -> tuple[ImpressionPairs, dict[str, int]]:
    """Return the units of some users, given all their events, and counts of what became of the candidates.

    A candidate's arm is that of its first draw on the occasion, and its window opens then. A pair with only outcomes
    is unshown, and gets matched windows. Outcomes of items that were never a candidate are dropped, or only mark their
    pairs as bought if attributes put those items into the vocabulary.
    """
    is_logged = not np.isnan(events[LOGGED]).all()
    order, keys, occasion = _sort_by_unit(events, plan, is_logged)
    event, day = events[EVENT][order], events[TIME][order]
    is_outcome = event == Event.OUTCOME
    is_first = np.diff(keys, prepend=-1) != 0
    is_first[1:] |= occasion[1:] != occasion[:-1]
    first, unit = np.flatnonzero(is_first), np.cumsum(is_first) - 1  # a unit's first draw or else its first outcome

    redraws = np.flatnonzero(~is_outcome & ~is_first & (event != event[first][unit]))
    if (day[redraws] == day[first[unit[redraws]]]).any():
        raise UsageError(
            "SHOWN has a pair as both shown and held back on one occasion. Give a finer --occasion."
            if plan.occasions.are_named
            else "SHOWN has a pair as both shown and held back, and no time tells which came first. "
            "Name the visit with --occasion, give --time and --window, or keep each pair's first draw."
        )

    day = plan.round_times(day)
    user, item, start = (keys[first] >> 32).astype(np.int32), keys[first].astype(np.int32), day[first]
    is_candidate, is_shown = ~is_outcome[first], event[first] == Event.SHOWN
    pairs = ImpressionPairs.absent(user, item, occasion[first] if plan.occasions.period else 0)
    pairs.logged[:] = plan.convention.to_impression_propensity(events[LOGGED][order[first]], is_shown)
    is_uncovered = is_candidate & ~plan.covers(start)
    pairs.arm[is_shown] = SHOWN
    pairs.arm[is_uncovered] = LEFT_OUT
    if is_logged:  # in a log of candidates, only those that chance decided can be compared
        pairs.arm[~((pairs.logged > 0) & (pairs.logged < 1))] = LEFT_OUT
    pairs.season[:] = np.where(pairs.arm == SHOWN, calendar.season(start), 0)
    pairs.bought[:] = np.bincount(unit, is_outcome, len(first)) > 0
    # The unshown pairs of an item without impressions have no weight, so a model could never fit their outcomes.
    pairs.outcome[:] = pairs.bought & (is_candidate | (calendar.counts.sum(axis=1) > 0)[item])

    # A pair's draws compete for its purchases. Without draws, each purchase already has its user's period.
    owner = np.cumsum(np.diff(keys[first], prepend=-1) != 0) if is_logged else np.arange(len(first))
    draws = np.flatnonzero(is_candidate)
    if plan.occasions.are_named:
        draws = draws[np.lexsort((events[TIME][order[first[draws]]], owner[draws]))]
    if is_logged and plan.occasions.repeat and events[TIME].any():  # without times, draws have no order
        pairs.repeats[draws] = np.minimum(_count_earlier(is_shown[draws], owner[draws]), 255)
    if (window := plan.occasions.window) is not None:
        visitor = (user - user[:1]).astype(np.int64) * pairs.n_periods + pairs.period  # a user in one period

        def purchases_of(rows: np.ndarray) -> Purchases:
            return Purchases(owner[unit[rows]], visitor[unit[rows]], item[unit[rows]], day[rows])

        pairs.outcome[:] = 0
        _observe_windows(pairs, draws, owner[draws], start[draws], purchases_of(is_outcome), plan, is_logged)
        if not is_logged:
            matched = purchases_of(is_outcome & ~is_candidate[unit])
            impressions = visitor[pairs.arm == SHOWN], start[pairs.arm == SHOWN]
            for column, before in ((pairs.outcome, False), (pairs.earlier, True)):
                column += matched_outcomes(matched, impressions, calendar, len(first), window, before)

    counts = {
        "unfinished_windows": int(is_uncovered.sum()),
        "drawn_again": len(np.unique(unit[redraws])),
        "held_back": int((is_candidate & (pairs.arm == UNSHOWN)).sum()),
    }
    return pairs, counts


def _count_earlier(is_counted: np.ndarray, group: np.ndarray) -> np.ndarray:
    """Return, for each row, how many earlier rows of its group are counted. The rows are sorted by group."""
    earlier, starts = np.cumsum(is_counted) - is_counted, run_starts(group)
    return np.asarray(earlier - np.repeat(earlier[starts], np.diff(starts, append=len(group))))


def _observe_windows(
    pairs: ImpressionPairs,
    draws: np.ndarray,
    owner: np.ndarray,
    start: np.ndarray,
    purchases: Purchases,
    plan: PairingPlan,
    is_logged: bool,
) -> None:
    """Fill in the outcomes of the rows `draws`, given the `pair` that each has among the purchases, and its start.

    Only a pair's first draw has an earlier outcome, since an earlier draw may have caused that of another.
    """
    window = plan.occasions.window
    assert window is not None
    opening, end = start - TIME_TOLERANCE, window_ends(owner, start, window)
    pairs.outcome[draws] = bought_between(purchases, owner, opening, end)
    is_first = np.diff(owner, prepend=-1) != 0
    pairs.earlier[draws] = is_first & bought_between(purchases, owner, opening - window, opening)
    if is_logged and plan.occasions.repeat:
        length = window + plan.by_day  # a window of dates holds its last day too
        later = bought_between(purchases, owner, end, start + length + window + TIME_TOLERANCE)
        pairs.later[draws] = np.where(plan.covers(start + length), later, UNKNOWN)


def _sort_by_unit(
    events: dict[str, np.ndarray], plan: PairingPlan, is_logged: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the rows of known items, sorted by pair, by occasion, then draws before outcomes, then by time.

    Beside them come each row's pair, as the user's index in the upper 32 bits and the item's in the lower, and its
    occasion.
    """
    item = pc.index_in(events[ITEM], pa.array(plan.item_keys)).fill_null(-1).to_numpy()
    user, is_outcome = np.searchsorted(plan.user_keys, events[KEY]), events[EVENT] == Event.OUTCOME
    occasion = events.get(OCCASION, np.zeros(len(user), np.int16))
    if plan.occasions.period:
        day = plan.round_times(events[TIME])
        occasion = np.where(is_outcome, np.int16(0), plan.period(day))
        if not is_logged:
            occasion[is_outcome] = _period_of_outcomes(user, day, is_outcome, occasion)
    keys, known = user << 32 | item, np.flatnonzero(item >= 0)
    order = known[np.argsort(keys[known])]

    # Most pairs have one row, so the slow sort by all four is left to the others.
    is_repeat = np.diff(keys[order], prepend=-1) == 0
    places = np.flatnonzero(is_repeat | np.roll(is_repeat, -1))
    rows = order[places]
    order[places] = rows[np.lexsort((events[TIME][rows], is_outcome[rows], occasion[rows], keys[rows]))]
    return order, keys[order], occasion[order]


def _period_of_outcomes(user: np.ndarray, day: np.ndarray, is_outcome: np.ndarray, period: np.ndarray) -> np.ndarray:
    """Return for each outcome the period of its user's last impression before it, or 0 if it precedes them all.

    So a mailer that goes out in the middle of a period still has its whole window, and no outcome has two periods.
    """
    order = np.lexsort((is_outcome, day + is_outcome * TIME_TOLERANCE, user))
    latest = np.empty(len(user), np.int64)
    latest[order] = np.maximum.accumulate((user << 16 | period)[order])
    return np.asarray(latest[is_outcome] & 0xFFFF)


@dataclasses.dataclass(frozen=True)
class PackedImpressions:
    """What packing the logs finds.

    Attributes:
        counts: Numbers of rows, users, items and pairs, by their names in run.json.
        item_impressions: The users who were shown each item, also where the window is not covered.
        by_day: Whether times were cut to dates.
        occasions: What the units are, as the `PairingPlan` has it.
    """

    counts: dict[str, int]
    item_impressions: np.ndarray
    by_day: bool
    occasions: Occasions

    @classmethod
    def from_sums(cls, shards: ShardSums, plan: PairingPlan) -> "PackedImpressions":
        """Join the total over all shards with the plan."""
        return cls(plan.counts | shards.counts, shards.item_impressions, plan.by_day, plan.occasions)
