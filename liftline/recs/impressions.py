"""A log's impressions: read their positions, and find how its rows count as exposure.

`ImpressionSums` is summed in the pass that counts the log. It tells whether a click is a row of its own beside its
impression, and it holds what `liftline.stats.ranking.position_bias` needs.
"""

import dataclasses

import numpy as np
import pyarrow as pa

from liftline.aggregates import KEY, Mergeable
from liftline.artifacts import vocabulary
from liftline.artifacts.click_log import Exposure
from liftline.artifacts.vocabulary import DistinctKeys
from liftline.errors import UsageError
from liftline.ingest import values
from liftline.recs.events import NON_CLICKS, POSITION, Events, starts_of_runs
from liftline.stats.common import disclosure
from liftline.stats.common.intervals import JACKKNIFE_BUCKETS, jackknife_buckets
from liftline.stats.ranking.interactions import COUNT, ITEM, USER, select
from liftline.stats.ranking.position_bias import (
    BIN_STARTS,
    MAX_POSITION,
    PositionComparisons,
    estimate_position_bias,
    position_bins,
)

# The informative clicks that an estimate needs. One within pairs needs more, since the one within items that it
# replaces is more precise.
MIN_CLICKS_WITHIN_PAIRS, MIN_CLICKS_WITHIN_ITEMS = 200, 20
# Clicks are rows of their own if clicked pairs without any other row are this much rarer than they would otherwise be.
MAX_LONE_CLICK_RATIO, MIN_EXPECTED_LONE_CLICKS = 0.1, 20
BIN_BITS = np.uint64(0xFF)  # of an item's key, which give way to the bin of a position


def read_position_bins(batch: pa.RecordBatch, name: str, needed: np.ndarray) -> np.ndarray:
    """Return the bin of each row's position, or -1 for a blank. A bad position in a `needed` row stops the run."""
    positions = values.numbers(batch, name)
    is_valid = np.isnan(positions) | ((positions >= 0) & (positions <= MAX_POSITION) & (positions == positions.round()))
    problem = f"The position {name!r} is not a whole number from 0 to {MAX_POSITION:,}"
    values.refuse_rows(batch, needed & ~is_valid, problem, "Correct it, or leave it blank if it is unknown.")
    return position_bins(positions)


@dataclasses.dataclass(frozen=True)
class PositionSums(Mergeable):
    """Sums over the events that have a position.

    Attributes:
        within_pairs: The comparisons, for each value of `Exposure.separate_clicks`.
        item_clicks: The clicks of each item in each bin. Items span the ranges of pairs, so they are compared last.
        item_non_clicks: Likewise.
        user_buckets: By [bin, bucket], whether a user of the bucket was shown the bin. It bounds their number below.
    """

    within_pairs: dict[bool, PositionComparisons]
    item_clicks: DistinctKeys
    item_non_clicks: DistinctKeys
    user_buckets: np.ndarray

    @classmethod
    def from_events(cls, events: Events) -> "PositionSums":
        """Sum the events of whole pairs."""
        events = select(events, events[POSITION] >= 0)
        bins, clicks, non_clicks = events[POSITION], events[COUNT], events[NON_CLICKS]
        starts = starts_of_runs(events[USER], events[ITEM])
        pairs = np.repeat(np.arange(len(starts)), np.diff(starts, append=len(bins)))
        within_pairs = {separate: _compare(pairs, bins, clicks, non_clicks, separate) for separate in (False, True)}

        cells = (events[ITEM] & ~BIN_BITS) | bins.astype(np.uint64)
        user_buckets = np.zeros((len(BIN_STARTS), JACKKNIFE_BUCKETS), bool)
        user_buckets[bins, jackknife_buckets(events[USER])] = True
        return cls(within_pairs, _sum_by_key(cells, clicks), _sum_by_key(cells, non_clicks), user_buckets)

    def to_exposure(self, separate_clicks: bool, column: str) -> Exposure:
        """Estimate the position bias within pairs if the log allows it, or else within items, or else stop."""
        item_clicks, item_non_clicks = self.item_clicks.rows(), self.item_non_clicks.rows()
        clicks, non_clicks = item_clicks[vocabulary.COUNT].to_numpy(), item_non_clicks[vocabulary.COUNT].to_numpy()
        if not (clicks.any() and non_clicks.any()):
            rows = "row that was only shown" if clicks.any() else "click"
            raise UsageError(
                f"No {rows} has a position in {column!r}. Give every row its position, or leave out --position."
            )
        cells = item_clicks[KEY].to_numpy()
        items = np.unique(cells & ~BIN_BITS, return_inverse=True)[1]
        bins = (cells & BIN_BITS).astype(np.int8)
        if clicks[np.bincount(bins, non_clicks)[bins] == 0].sum() > clicks.sum() / 2:
            raise UsageError(
                f"Most clicks are at values of {column!r} at which every row is a click, so the rows that were only "
                "shown seem to have a filler there. Give every row its real position, or leave out --position."
            )
        within_items = _compare(items, bins, clicks, non_clicks, separate_clicks)

        # The curve is published, so a position that few users saw is pooled with the one before.
        kept = np.flatnonzero(self.user_buckets.sum(axis=1) >= disclosure.MIN_UNITS)
        if len(kept) < 2:
            raise UsageError(
                f"Position bias cannot be estimated, since {column!r} lacks two positions that "
                f"{disclosure.MIN_UNITS} users were shown. Leave out --position."
            )
        within_pairs, within_items = self.within_pairs[separate_clicks].pooled(kept), within_items.pooled(kept)
        if within_pairs.informative_clicks >= MIN_CLICKS_WITHIN_PAIRS and within_pairs.clicks_recur:
            return Exposure(separate_clicks, estimate_position_bias(within_pairs, BIN_STARTS[kept]), "pairs")
        if within_items.informative_clicks >= MIN_CLICKS_WITHIN_ITEMS:
            return Exposure(separate_clicks, estimate_position_bias(within_items, BIN_STARTS[kept]), "items")
        raise UsageError(
            f"Position bias cannot be estimated, since too few clicks are on items that change their {column!r}. So a "
            "good position cannot be told from a good item. Leave out --position, or shuffle some of the lists."
        )


def _sum_by_key(keys: np.ndarray, counts: np.ndarray) -> DistinctKeys:
    rows = DistinctKeys(pa.table({KEY: keys, vocabulary.COUNT: counts.astype(np.int64)})).rows()
    return DistinctKeys(rows, len(rows))


def _compare(
    strata: np.ndarray, bins: np.ndarray, clicks: np.ndarray, non_clicks: np.ndarray, separate_clicks: bool
) -> PositionComparisons:
    return PositionComparisons.from_counts(strata, bins, non_clicks if separate_clicks else non_clicks + clicks, clicks)


@dataclasses.dataclass(frozen=True)
class ImpressionSums(Mergeable):
    """Sums over the events of a log of impressions.

    Attributes:
        clicks: The rows that are clicks.
        non_clicks: The other rows.
        blank_positions: The rows without a position, if the log has positions.
        single_row_pairs: The pairs that have only one row.
        clicked_pairs: The pairs that have a click.
        lone_clicks: The pairs that have nothing but clicks.
        positions: If the log has positions.
    """

    clicks: int
    non_clicks: int
    blank_positions: int
    single_row_pairs: int
    clicked_pairs: int
    lone_clicks: int
    positions: PositionSums | None

    @classmethod
    def from_events(cls, events: Events) -> "ImpressionSums":
        """Sum the events of whole pairs."""
        starts = starts_of_runs(events[USER], events[ITEM])
        clicks, non_clicks = (np.add.reduceat(events[name], starts) for name in (COUNT, NON_CLICKS))
        is_blank = events[POSITION] < 0 if POSITION in events else False
        return cls(
            clicks=int(clicks.sum()),
            non_clicks=int(non_clicks.sum()),
            blank_positions=int((events[COUNT] + events[NON_CLICKS]).sum(where=is_blank)),
            single_row_pairs=int((clicks + non_clicks == 1).sum()),
            clicked_pairs=int((clicks > 0).sum()),
            lone_clicks=int((non_clicks == 0).sum()),
            positions=PositionSums.from_events(events) if POSITION in events else None,
        )

    def to_exposure(self, position: str | None) -> Exposure | None:
        """Return how the rows count as impressions, or None if all are clicks, so that no exposure is observed."""
        if not self.non_clicks:
            if position:
                raise UsageError("--position needs rows that were shown and not clicked, and the log has none.")
            return None
        # If a row were an impression with its outcome, pairs that were shown once would have their share of clicks.
        expected = min(self.single_row_pairs * self.clicks / (self.clicks + self.non_clicks), self.clicked_pairs)
        separate_clicks = expected >= MIN_EXPECTED_LONE_CLICKS and self.lone_clicks < MAX_LONE_CLICK_RATIO * expected
        if self.positions and position:
            return self.positions.to_exposure(separate_clicks, position)
        return Exposure(separate_clicks)
