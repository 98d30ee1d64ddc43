"""From the logs to the study's units: user-item pairs on each occasion, with their arms and their outcomes.

Pairing one file's events needs facts about both logs as a whole, so it takes three steps:

1. `plan_pairing` turns the sums of the first pass into a `PairingPlan`, and writes the vocabularies.
2. `count_impressions` tallies when each item was shown, for the outcomes of unshown pairs.
3. `write_pairs` pairs each file's events, and writes them as a shard for the trainer.
"""

import dataclasses

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from liftline import storage
from liftline.aggregates import KEY, Mergeable
from liftline.artifacts import click_files, impression_files
from liftline.artifacts.serialization import from_npz, to_npz
from liftline.artifacts.vocabulary import COUNT
from liftline.errors import UsageError
from liftline.incremental.events import EVENT, LOGGED, OCCASION, Event, LogSums, drop_repeats
from liftline.incremental.inputs import Occasions
from liftline.ingest.formats.names import normalize_name
from liftline.recs.attributes import add_attribute_ids
from liftline.recs.events import TIME
from liftline.recs.ids import write_vocabularies
from liftline.stats.common.hashing import pair_keys, run_starts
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
