"""Outcome windows of equal length for shown and unshown pairs.

A shown pair's window opens at its first impression on the occasion. An unshown pair has no such moment, and to count
its purchases over the whole occasion would give it more time to be bought. It therefore borrows the times at which its
user was shown other items. Epidemiologists call this time-distribution matching.

All times are in days.
"""

import dataclasses

import numpy as np

from liftline.stats.common.intervals import safe_divide
from liftline.stats.incremental.pairs import cross_tabulate

SEASONS = 64
MAX_STARTS_PER_PURCHASE = 16  # more starts than this are thinned evenly, and weighted up
TIME_TOLERANCE = 1e-8  # under a millisecond, so that rounding moves no purchase across the end of a window


@dataclasses.dataclass(frozen=True, eq=False)
class ImpressionCalendar:
    """How often each item was shown in each of some equal seasons. Calendars of the same span add up.

    Attributes:
        first: When the span of the impressions begins.
        last: When it ends.
        counts: The impressions, indexed by [item, season].
    """

    first: float
    last: float
    counts: np.ndarray

    @classmethod
    def from_impressions(
        cls, first: float, last: float, item: np.ndarray, time: np.ndarray, n_items: int, seasons: int = SEASONS
    ) -> "ImpressionCalendar":
        """Count impressions, given as item indices and times."""
        return cls(first, last, cross_tabulate(item, _season(time, first, last, seasons), (n_items, seasons)))

    def __add__(self, other: "ImpressionCalendar") -> "ImpressionCalendar":
        return ImpressionCalendar(self.first, self.last, self.counts + other.counts)

    def season(self, time: np.ndarray) -> np.ndarray:
        """Return the season of each time. One outside the span gets the nearest season."""
        return _season(time, self.first, self.last, self.counts.shape[1])


def _season(time: np.ndarray, first: float, last: float, seasons: int) -> np.ndarray:
    """Cut the span at midnights, since promotions begin and end with a day. A short span also cuts each day."""
    days = np.ceil(last) - np.floor(first)
    length = np.ceil(days / seasons) if days > seasons / 2 else 1 / (seasons // max(days, 1))
    return np.clip((time - np.floor(first)) / length, 0, seasons - 1).astype(np.int64)


def seasonal_index(counts: np.ndarray) -> np.ndarray:
    """Return each item's share of the impressions in each season, divided by its share of all impressions.

    `counts` and the result are indexed by [item, season]. An index of 1 is as prominent as usual, and it is 0 where
    the item was not shown.
    """
    expected = np.outer(counts.sum(axis=1) / max(counts.sum(), 1), counts.sum(axis=0))
    return np.nan_to_num(safe_divide(counts, expected)).astype(np.float32)


@dataclasses.dataclass(frozen=True, eq=False)
class Purchases:
    """Outcome events as parallel arrays, sorted by `pair` and then by `time`. `pair` is the row of their pair."""

    pair: np.ndarray
    user: np.ndarray
    item: np.ndarray
    time: np.ndarray

    def start_ranges(self, window: float, before: bool) -> tuple[np.ndarray, np.ndarray]:
        """Return, for each purchase, the range (low, high] of the starts whose window holds it.

        A start whose window holds an earlier purchase of the same pair is left to that one, so the ranges of a pair
        never overlap and repeats count once. With `before`, the window ends at the start instead of opening there.
        """
        high = self.time + TIME_TOLERANCE + (window if before else 0)
        low = high - window - (0 if before else 2 * TIME_TOLERANCE)
        is_repeat = np.diff(self.pair, prepend=-1) == 0
        return np.where(is_repeat, np.maximum(low, np.roll(high, 1)), low), high


def bought_between(purchases: Purchases, pair: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Return whether each `pair` has a purchase from the time `low` up to, but not at, `high`."""
    keys = np.append(purchases.pair + 1j * purchases.time, np.inf)  # complex numbers sort by their two parts in turn
    following = keys[np.searchsorted(keys, pair + 1j * low)]
    return np.asarray((following.real == pair) & (following.imag < high))


def window_ends(pair: np.ndarray, start: np.ndarray, window: float) -> np.ndarray:
    """Return when each window closes: after its full length, or as the same pair's next window opens.

    So a purchase counts for the last draw before it alone. That a next draw comes may depend on this one's arm, but
    not on the next one's, so the arms of every draw stay comparable. Draws of one instant share their window.

    Args:
        pair: The pair of each window.
        start: When it opens. The two are sorted by pair and then by start.
        window: Its full length. A purchase at its very end is inside.
    """
    is_new = (np.diff(pair, append=-1) != 0) | (np.diff(start, append=np.inf) != 0)
    following = np.flatnonzero(is_new)[np.cumsum(is_new) - is_new] + 1
    next_start = np.where(np.append(pair, -1)[following] == pair, np.append(start, 0)[following], np.inf)
    return np.asarray(np.minimum(start + window + TIME_TOLERANCE, next_start - TIME_TOLERANCE))


def matched_outcomes(
    purchases: Purchases,
    impressions: tuple[np.ndarray, np.ndarray],
    calendar: ImpressionCalendar,
    n_pairs: int,
    window: float,
    before: bool = False,
) -> np.ndarray:
    """Return each unshown pair's weighted outcome over the windows that it could have had.

    Estimand: the probability that user u buys item i, unshown, in a window that opens when an impression of it would
    have come. With t_1 ... t_n the times of her impressions of other items, the value is

        (1 / n) sum_j s_i(t_j) * 1[she bought i in [t_j, t_j + window]]

    where s_i is the item's `seasonal_index`. Her own times match on visits, during which people both see and buy
    things. The index matches on seasons, in which items are both promoted and bought. The weights average to the
    pair's `ImpressionPropensity.timing`, which the caller must divide by to get a probability.

    Reference: Zhou, Rahme, Abrahamowicz and Pilote (2005), "Survival bias associated with time-to-treatment
    initiation in drug effectiveness evaluation", for giving controls the start times of the treated.

    Args:
        purchases: Those of the unshown pairs.
        impressions: The users and the times of the impressions. With periods, each of a user's counts as a user.
        calendar: The impressions of the whole log.
        n_pairs: The length of the result.
        window: The length of a window.
        before: Whether windows end at the impressions instead of opening there.
    """
    user, time = impressions
    starts = np.sort(user + 1j * time)  # complex numbers sort by their two parts in turn
    low, high = (
        np.searchsorted(starts, purchases.user + 1j * bound, "right")
        for bound in purchases.start_ranges(window, before)
    )

    # Those with the most starts come first, so that each round takes the next start of a shrinking prefix.
    n_sampled = np.minimum(high - low, MAX_STARTS_PER_PURCHASE).astype(np.int8)
    order = np.argsort(-n_sampled, stable=True)[: np.count_nonzero(n_sampled)]
    n_sampled, low, stride = n_sampled[order], low[order], (high - low)[order] / n_sampled[order]
    season, index = calendar.season(starts.imag).astype(np.uint8), seasonal_index(calendar.counts)
    first_cell, total = purchases.item[order].astype(np.int64) * index.shape[1], np.zeros(len(order), np.float32)
    for position in range(MAX_STARTS_PER_PURCHASE):
        rows = slice(np.count_nonzero(n_sampled > position))
        start = low[rows] + ((position + 0.5) * stride[rows]).astype(np.int64)
        total[rows] += index.take(first_cell[rows] + season.take(start))
    return np.bincount(purchases.pair[order], total * stride / np.bincount(user)[purchases.user[order]], n_pairs)
