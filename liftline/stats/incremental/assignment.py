"""How a log's impressions were assigned, as the log itself shows it.

A mailer gives an item to everybody for a week. A million impressions are then a few hundred decisions, and whatever
else moved that item in that week (a price cut, the weather) moved all its buyers at once. So intervals must be
clustered by what was assigned, and a model must be tested on assignments that it has not seen.

Reference: Abadie, Athey, Imbens and Wooldridge (2023), "When should you adjust standard errors for clustering?".
"""

import dataclasses

import numpy as np
from scipy.ndimage import binary_dilation

from liftline.stats.common.hashing import pair_keys
from liftline.stats.common.intervals import safe_divide
from liftline.stats.incremental.pairs import LEFT_OUT, SHOWN, ImpressionPairs, cross_tabulate

ROTATION_REACH = 0.8  # the share of a period's users from which too few are left to be an item's controls
UNIVERSAL_REACH = 0.98  # the mean share from which nobody was singled out
MIN_BLOCK_CORRELATION = 0.1  # between the arms of two users in one item-period
HORIZON = 2  # the periods before and after an impression that are looked at, unless a dip lasts longer
OFF_SALE_ALPHA = 1e-3  # the probability that chance leaves an item which is on sale without outcomes for so long
MIN_MISSING_OUTCOMES = 30  # expected in a period, from which none at all is no mere lull


@dataclasses.dataclass(frozen=True)
class Assignment:
    """The kind of a log's assignment. The defaults are those of a log with one period.

    Attributes:
        rotates: Whether most impressions went to most users of their period, so that an item's controls are its other
            periods. Otherwise they are the other users in the same period.
        by_item_period: Whether users were shown an item together, which makes item-periods the clusters, and not users.
        may_be_personal: Whether some users were shown what others were not.
    """

    rotates: bool = False
    by_item_period: bool = False
    may_be_personal: bool = True


@dataclasses.dataclass(frozen=True, eq=False)
class ItemPeriods:
    """The units of each item in each period.

    Attributes:
        shown: The number of those that were shown, indexed by [item, period].
        units: The number of those that might have been.
        outcomes: The sum of their outcomes.
        expected_reach: The share that would be shown if each unit were drawn by itself: the mean of the logged
            propensities, or else the item's share over all periods.
        logged: Whether the units are logged candidates.
    """

    shown: np.ndarray
    units: np.ndarray
    outcomes: np.ndarray
    expected_reach: np.ndarray
    logged: bool

    @classmethod
    def from_pairs(cls, pairs: ImpressionPairs, shape: tuple[int, int], logged: bool) -> "ItemPeriods":
        """Count the units of a whole log. Without candidates, a period's users are those who were shown anything."""

        def count(rows: np.ndarray) -> np.ndarray:
            return cross_tabulate(pairs.item[rows], pairs.period[rows], (shape[1], pairs.n_periods))

        def total(values: np.ndarray) -> np.ndarray:
            rows = (values > 0) & (pairs.arm != LEFT_OUT)
            cell = np.ravel_multi_index((pairs.item[rows], pairs.period[rows]), shown.shape)
            return np.bincount(cell, values[rows], shown.size).reshape(shown.shape)

        shown = count(pairs.arm == SHOWN)
        outcomes = total(pairs.outcome)
        if logged:
            units = count(pairs.arm != LEFT_OUT)
            return cls(shown, units, outcomes, total(pairs.logged) / np.maximum(units, 1), logged)
        users = np.count_nonzero(pairs.impressions_by_period(shape[0]), axis=0)
        units = np.maximum(users - count(pairs.arm == LEFT_OUT), 0)
        return cls(shown, units, outcomes, (shown.sum(axis=1) / np.maximum(units.sum(axis=1), 1))[:, None], logged)

    @property
    def reach(self) -> np.ndarray:
        """The share of each item-period's units that were shown."""
        return np.asarray(self.shown / np.maximum(self.units, 1))

    def classify(self) -> Assignment:
        """Return the kind of assignment.

        The correlation within item-periods is the moment estimator: the excess of their squared deviations from the
        expected reach over the binomial variance, as a share of the excess if all users were treated alike.
        """
        if self.shown.shape[1] == 1 or not self.shown.any():
            return Assignment()
        variance = self.units * self.expected_reach * (1 - self.expected_reach)
        excess = (self.shown - self.units * self.expected_reach) ** 2 - variance
        is_blocked = bool(safe_divide(excess.sum(), (variance * (self.units - 1)).sum()) >= MIN_BLOCK_CORRELATION)
        if self.logged:
            return Assignment(by_item_period=is_blocked)
        rotates = bool(np.average(self.reach > ROTATION_REACH, weights=self.shown) > 0.5)
        may_be_personal = bool(np.average(self.reach, weights=self.shown) < UNIVERSAL_REACH)
        return Assignment(rotates, rotates or is_blocked, may_be_personal)

    def periods_without_outcomes(self) -> np.ndarray:
        """Return the numbers of the periods that have no outcome at all, although their units should have many."""
        units, outcomes = self.units.sum(axis=0), self.outcomes.sum(axis=0)
        expected = units * outcomes.sum() / max(units.sum(), 1)
        return np.flatnonzero((outcomes == 0) & (expected >= MIN_MISSING_OUTCOMES))

    def on_sale(self) -> np.ndarray:
        """Return whether each [item, period] was on sale, so that it may be compared with the item's others.

        Before its launch, out of its season and after its delisting, an item cannot be bought. Such periods would lower
        its baseline, and all items that are shown while on sale would seem to gain. They are the runs of periods with
        no unshown outcome, if the chance that none of the item's n such outcomes falls into a run with a share s of its
        exposure, (1 - s) ** n, is under `OFF_SALE_ALPHA`. Shown outcomes count only for an item that has no others.

        The `HORIZON` periods after an impression do not count toward a run, since their outcomes may have been pulled
        forward. Shown periods at either end of a run were on sale, as at a launch. So was an item that only paused for
        up to `HORIZON` periods.
        """
        is_shown = self.shown > 0
        counted = ~is_shown | ~np.any(self.outcomes * ~is_shown, axis=1, keepdims=True)
        sells = counted & (self.outcomes > 0)
        exposure = counted * self.units * self.outcomes.sum(axis=0) / np.maximum(self.units.sum(axis=0), 1)
        share = exposure / np.maximum(exposure.sum(axis=1, keepdims=True), 1e-300)

        run = np.cumsum(sells, axis=1)
        n_outcomes = np.sum(self.outcomes * counted, axis=1, keepdims=True)
        just_shown = binary_dilation(is_shown, np.arange(-HORIZON, HORIZON + 1)[None] >= 0)
        is_idle = ~sells & ~just_shown
        is_by_chance = np.maximum(1 - _sum_over_runs(share * is_idle, run), 0) ** n_outcomes >= OFF_SALE_ALPHA
        is_pause = (_sum_over_runs(is_idle, run) <= HORIZON) & (run > 0) & (run < run[:, -1:])
        beside_a_sale = binary_dilation(sells, np.ones((1, 3), bool), iterations=0, mask=is_shown)
        return np.asarray(beside_a_sale | is_by_chance | is_pause)

    def spell_keys(self, item_keys: np.ndarray) -> np.ndarray:
        """Return the key of each item-period's cluster, indexed by [item, period].

        Periods in a row in which an item stayed on, or off, are one cluster, since they were one decision and since
        demand is correlated over time (Bertrand, Duflo and Mullainathan 2004, "How much should we trust
        differences-in-differences estimates?").
        """
        is_on = self.reach > self.expected_reach
        spell = np.cumsum(np.diff(is_on, axis=1, prepend=is_on[:, :1]), axis=1)
        return pair_keys(item_keys.repeat(spell.shape[1]), spell.ravel()).reshape(spell.shape)


def _sum_over_runs(values: np.ndarray, run: np.ndarray) -> np.ndarray:
    """Return, for each [item, period], the sum of the item's values over the periods with the same `run` number."""
    key = run + np.arange(len(run))[:, None] * (run.shape[1] + 1)
    return np.asarray(np.bincount(key.ravel(), values.ravel())[key])
