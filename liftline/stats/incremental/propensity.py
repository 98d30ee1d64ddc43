"""The propensity of a user-item pair: the probability that it gets an impression.

A plain log of impressions has no propensities, so `ImpressionPropensity` estimates them from how much each user and
each item was shown, and when. It cannot see personalisation; `liftline.incremental.checks` tests for that.

A log of candidates with a random holdback has them in a column. Tools disagree on what that column means on a
held-back row, and `PropensityCalibration` tells the two conventions apart.
"""

import dataclasses
import enum

import numpy as np

from liftline.stats.incremental.pairs import LEFT_OUT, SHOWN, UNSHOWN, ImpressionPairs, cross_tabulate
from liftline.stats.incremental.windows import seasonal_index

CLASS_WIDTH = 0.2  # in log odds of being shown
ODDS_BINS, TIMING_BINS = 64, 32  # the strata within which propensities are calibrated
EVEN_ODDS_BIN = 44
MAX_HAZARD = 7.0  # a propensity of 0.999. Only the log, and never the formula, may call an impression certain
CALIBRATION_PAIRS = 500_000
CHUNK_PAIRS = 16_384


@dataclasses.dataclass(frozen=True, eq=False)
class ImpressionPropensity:
    """A model of each pair's propensity, fitted to a log of impressions. Call it with users, items and periods.

    Estimand: e(u, i) = P(u is shown i | how much u was shown, how much i was shown, and when both were).

    1. Users whose log odds of being shown an item are about equal form a class, and so do items. The first estimate,
       p(u, i), is the share that was shown of all pairs in the two classes. No formula is assumed for how a user's
       activity and an item's prominence combine.
    2. A user who was away while an item was promoted could not be shown it. If impressions arrived independently,
       the propensity would be 1 - (1 - p) ** m, where m(u, i) is the pair's `timing`.
    3. The impressions of a campaign are not independent. So within strata of like odds and timing, the odds are
       multiplied by the factor at which the unshown pairs, weighted by their odds, add up to the shown ones.

    A log without times has one season, and stops after the first step. So does a log with periods, in which each user
    has a class for each period, and so has each item unless the items rotate.

    Reference: Rosenbaum and Rubin (1983), "The central role of the propensity score in observational studies for
    causal effects".

    Attributes:
        user_class: The class of each [user, period].
        item_class: The class of each [item, period].
        shares: p, indexed by [user class, item class].
        showings: The number of impressions of each item.
        visits: The share of each user's impressions that fell in each season, indexed by [user, season]. In a log
            with periods those are the seasons, and this is 1 wherever she had any.
        seasons: The `seasonal_index`, indexed by [item, season]. If the items rotate, it is 1 while on sale.
        corrections: The factor on the odds in each stratum: 0 if no pair was shown, and infinite if all were.
    """

    # These names are stored, in held_out/exposure.npz.
    user_class: np.ndarray
    item_class: np.ndarray
    shares: np.ndarray
    showings: np.ndarray
    visits: np.ndarray
    seasons: np.ndarray
    corrections: np.ndarray

    @classmethod
    def fit(
        cls, pairs: ImpressionPairs, shape: tuple[int, int], on_sale: np.ndarray | None = None
    ) -> "ImpressionPropensity":
        """Fit the model to all pairs of a log.

        `shape` is the number of users and the number of items. If the items rotate, give `ItemPeriods.on_sale`.
        """
        (n_users, n_items), n_periods = shape, pairs.n_periods
        is_unit = True if on_sale is None else on_sale[pairs.item, pairs.period]
        shown, left_out = (pairs.arm == SHOWN) & is_unit, (pairs.arm == LEFT_OUT) & is_unit

        def count(ids: np.ndarray, size: int, rows: np.ndarray) -> np.ndarray:
            return cross_tabulate(ids[rows], pairs.period[rows], (size, n_periods))

        def pooled(by_item: np.ndarray) -> np.ndarray:
            return by_item if on_sale is None else np.sum(by_item * on_sale, axis=1, keepdims=True) * on_sale

        # Only users and items with some impression count as possible partners.
        per_user, per_item = count(pairs.user, n_users, shown), count(pairs.item, n_items, shown)
        unshown_per_user = np.count_nonzero(pooled(per_item), axis=0) - per_user - count(pairs.user, n_users, left_out)
        unshown_per_item = np.count_nonzero(per_user, axis=0) - per_item - count(pairs.item, n_items, left_out)
        user_class = _odds_classes(per_user, unshown_per_user)
        item_class = _odds_classes(pooled(per_item), pooled(unshown_per_item))
        cell_sizes = _class_sizes(user_class) @ _class_sizes(item_class).T

        def count_by_cell(rows: np.ndarray) -> np.ndarray:
            user, item, period = pairs.user[rows], pairs.item[rows], pairs.period[rows]
            return cross_tabulate(user_class[user, period], item_class[item, period], cell_sizes.shape)

        if n_periods > 1:
            visits, seasons = per_user > 0, seasonal_index(per_item) if on_sale is None else on_sale.astype(np.float32)
        else:
            season = pairs.season[shown]
            n_seasons = int(season.max(initial=0)) + 1
            visits = cross_tabulate(pairs.user[shown], season, (n_users, n_seasons)) / np.maximum(per_user, 1)
            seasons = seasonal_index(cross_tabulate(pairs.item[shown], season, (n_items, n_seasons)))
        model = cls(
            user_class=user_class,
            item_class=item_class,
            shares=count_by_cell(shown) / np.maximum(cell_sizes - count_by_cell(left_out), 1),
            showings=per_item.sum(axis=1),
            visits=visits.astype(np.float32),
            seasons=seasons,
            corrections=np.ones(ODDS_BINS * TIMING_BINS),
        )
        return model._calibrated(pairs, per_user[:, 0]) if model.is_timed else model

    @property
    def has_periods(self) -> bool:
        """Whether the log is cut into periods."""
        return bool(self.user_class.shape[1] > 1)

    @property
    def is_timed(self) -> bool:
        """Whether a pair's `timing` enters its propensity, and its matched outcome."""
        return not self.has_periods and self.visits.shape[1] > 1

    def __call__(self, user: np.ndarray, item: np.ndarray, period: np.ndarray | int = 0) -> np.ndarray:
        """Return the propensity of each unit."""
        share = self.class_share(user, item, period)
        if not self.is_timed:
            return share
        odds, stratum = self._uncalibrated_odds(user, item)
        calibrated = 1 - 1 / (1 + odds * np.where(odds > 0, self.corrections[stratum], 0))
        return np.asarray(np.where(share < 1, calibrated, 1))

    def class_share(self, user: np.ndarray, item: np.ndarray, period: np.ndarray | int = 0) -> np.ndarray:
        """Return each unit's propensity before timing is allowed for: the share shown in its two classes."""
        return np.asarray(self.shares[self.user_class[user, period], self.item_class[item, period]])

    def timing(self, user: np.ndarray, item: np.ndarray) -> np.ndarray:
        """Return the item's seasonal index, weighted by the user's `visits`. 1 is as prominent as usual."""
        chunks = (slice(start, start + CHUNK_PAIRS) for start in range(0, len(user) + 1, CHUNK_PAIRS))
        return np.concatenate(
            [np.einsum("pt,pt->p", self.visits[user[chunk]], self.seasons[item[chunk]]) for chunk in chunks]
        )

    def _uncalibrated_odds(self, user: np.ndarray, item: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each pair's odds by the formula of step 2, and its stratum. They are 0 where its share is 0 or 1."""
        share, timing = self.class_share(user, item), self.timing(user, item)
        hazard = -np.log1p(-np.where(share < 1, share, 0)) * timing
        odds = np.expm1(np.minimum(hazard, MAX_HAZARD))
        odds_bin = np.clip(EVEN_ODDS_BIN + np.log(odds + 1e-12) / (2 * CLASS_WIDTH), 0, ODDS_BINS - 1)
        timing_bin = np.clip(TIMING_BINS // 2 + np.log(timing + 1e-9) / CLASS_WIDTH, 0, TIMING_BINS - 1)
        return odds, odds_bin.astype(np.int64) * TIMING_BINS + timing_bin.astype(np.int64)

    def _calibrated(self, pairs: ImpressionPairs, per_user: np.ndarray) -> "ImpressionPropensity":
        """Return the model with the corrections of step 3, estimated on samples.

        A stratum that lacks either arm gets a propensity of 0 or 1, and so leaves every comparison. Otherwise its
        impressions would be compared with the unshown pairs of other strata, however few and unlike.
        """
        n_strata, rng = len(self.corrections), np.random.default_rng(0)
        shown = np.flatnonzero(pairs.arm == SHOWN)

        # An importance sample of all pairs: users and items are drawn apart, in proportion to their impressions.
        user = pairs.user[rng.choice(shown, CALIBRATION_PAIRS)]
        item = pairs.item[rng.choice(shown, CALIBRATION_PAIRS)]
        sampling_weight = len(shown) ** 2 / CALIBRATION_PAIRS / per_user[user] / self.showings[item]
        row = pairs.find_rows(user, item)
        is_unshown = (row < 0) | (pairs.arm[row] == UNSHOWN)
        odds, stratum = self._uncalibrated_odds(user, item)
        unshown_mass = np.bincount(stratum, sampling_weight * odds * is_unshown, n_strata)

        thinned = shown[:: -(-len(shown) // CALIBRATION_PAIRS)]
        odds, stratum = self._uncalibrated_odds(pairs.user[thinned], pairs.item[thinned])
        shown_mass = np.bincount(stratum, odds > 0, n_strata) * per_user.sum() / len(thinned)

        without_controls = np.where(shown_mass > 0, np.inf, 0)
        corrections = np.divide(shown_mass, unshown_mass, out=without_controls, where=unshown_mass > 0)
        return dataclasses.replace(self, corrections=corrections)


def _odds_classes(shown: np.ndarray, unshown: np.ndarray) -> np.ndarray:
    """Number the ids' bins of log odds of being shown. Always and never are classes of their own."""
    with np.errstate(divide="ignore"):
        log_odds = np.log(shown / np.maximum(unshown, 1e-9))
    return np.unique(np.floor(log_odds / CLASS_WIDTH), return_inverse=True)[1].astype(np.int16)


def _class_sizes(classes: np.ndarray) -> np.ndarray:
    """Return the number of ids by [class, period], given their classes by [id, period]."""
    return np.stack([np.bincount(column, minlength=classes.max() + 1) for column in classes.T], axis=1)


CALIBRATION_BINS = 20
MIN_MISFIT_RATIO = 4  # a holdback of whole users makes even the right convention fit badly, so misfits are compared
NEGLIGIBLE_DIFFERENCE = 0.002  # between the two conventions, on the average held-back row


class PropensityConvention(enum.IntEnum):
    """What a logged propensity is the probability of. The two agree on the rows that were shown."""

    OF_IMPRESSION = 0
    OF_RECEIVED_ARM = 1

    def to_impression_propensity(self, logged: np.ndarray, shown: np.ndarray) -> np.ndarray:
        """Return the probability of an impression that each logged value implies."""
        return logged if self is PropensityConvention.OF_IMPRESSION else np.where(shown, logged, 1 - logged)


@dataclasses.dataclass(frozen=True)
class PropensityCalibration:
    """Sums that tell how well logged propensities predict impressions, under each convention. They add up.

    Attributes:
        surplus: Impressions less their expected number, indexed by [convention, bin of the implied propensity].
        variance: The binomial variance of that.
        impossible: For each convention, the rows that were held back although their implied propensity is 1.
        disagreement: The sum of the absolute differences between the two implied propensities.
        held_back: The number of rows that were held back.
    """

    surplus: np.ndarray
    variance: np.ndarray
    impossible: np.ndarray
    disagreement: float
    held_back: int

    @classmethod
    def from_rows(cls, logged: np.ndarray, shown: np.ndarray) -> "PropensityCalibration":
        """Sum over candidates, given each one's logged value and whether it was shown."""
        logged = logged.astype(np.float64)
        implied = [convention.to_impression_propensity(logged, shown) for convention in PropensityConvention]
        surplus, variance = [], []
        for propensity in implied:
            # Rounded, since 0.2 and 1 - 0.8 must share a bin.
            bins = np.minimum(np.round(propensity * CALIBRATION_BINS, 3), CALIBRATION_BINS - 1).astype(np.int64)
            surplus.append(np.bincount(bins, shown - propensity, CALIBRATION_BINS))
            variance.append(np.bincount(bins, propensity * (1 - propensity), CALIBRATION_BINS))
        return cls(
            surplus=np.array(surplus),
            variance=np.array(variance),
            impossible=np.array([(~shown & (propensity == 1)).sum() for propensity in implied]),
            disagreement=float(np.abs(implied[0] - implied[1]).sum()),
            held_back=int((~shown).sum()),
        )

    def __add__(self, other: "PropensityCalibration") -> "PropensityCalibration":
        return PropensityCalibration(**{name: value + vars(other)[name] for name, value in vars(self).items()})

    def infer_convention(self) -> PropensityConvention | None:
        """Return the convention under which rows were shown as often as predicted, or None if the log cannot tell.

        Each convention's misfit is a chi-squared statistic over the bins, as in Hosmer and Lemeshow's test.
        """
        if self.disagreement <= NEGLIGIBLE_DIFFERENCE * self.held_back:
            return PropensityConvention.OF_IMPRESSION
        misfit = (self.surplus**2 / (self.variance + 1)).sum(axis=1)
        degrees = np.count_nonzero(self.variance, axis=1).max()
        critical_value = 2 * degrees + 16  # chi-squared exceeds it less than once in 10,000
        if misfit.max() > max(MIN_MISFIT_RATIO * misfit.min(), critical_value):
            return PropensityConvention(int(misfit.argmin()))
        possible = np.flatnonzero(self.impossible == 0)
        return PropensityConvention(int(possible[0])) if len(possible) == 1 else None
