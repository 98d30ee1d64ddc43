"""The effect of impressions in a log with periods and no holdback, by imputation from fixed effects.

Estimand: the average treatment effect on the treated (ATT), E[Y(1) - Y(0)] over the shown units. It assumes parallel
trends on the scale of ratios. Without impressions,

    E[Y(0) of user u, item i, period t] = level[i] * activity[u, t]

which allows for the item, the user, the period, and the user's visits in that period. Where items do not rotate, each
has a level for each period, and only users of the same period are compared.

The model is fitted by Poisson pseudo-likelihood to the unshown units alone, and predicts what the shown ones would have
done. A regression on all units with one coefficient would instead use shown units as controls, and weigh some effects
negatively. No earlier outcome is conditioned on, which would add regression to the mean.

The periods just after an impression get a factor of their own. Otherwise sales that were only pulled forward would
lower the baseline, and count as an effect twice. A second fit does the same for the periods just before, where the
factor must be 1: the placebo.

References:
    Borusyak, Jaravel and Spiess (2024), "Revisiting event-study designs: robust and efficient estimation", for the
    imputation, its variance and the placebo. Wooldridge (2023), "Simple approaches to nonlinear
    difference-in-differences with panel data", for the Poisson form. De Chaisemartin and D'Haultfoeuille (2020),
    "Two-way fixed effects estimators with heterogeneous treatment effects", for the negative weights.
"""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.linalg import LinearOperator, cg

from liftline.stats.common.intervals import (
    JACKKNIFE_BUCKETS,
    Estimate,
    Metric,
    jackknife_buckets,
    jackknife_replicates,
    safe_divide,
)
from liftline.stats.incremental.assignment import HORIZON, Assignment
from liftline.stats.incremental.effects import MIN_UNSHOWN_PROBABILITY, PotentialOutcomes
from liftline.stats.incremental.metrics import (
    SHOWN_LABEL,
    effect_metrics,
    later_metrics,
    most_cautious,
    smoothed_log_ratio,
)
from liftline.stats.incremental.pairs import LEFT_OUT, SHOWN, UNSHOWN, ImpressionPairs

MAX_LATER_SHARE = 0.5  # of the unshown units. If more lie within the horizon after an impression, it is one period
MAX_DIP, MAX_DIP_SHARE = 12, 0.9  # a dip is followed for so many periods, or until it takes in this share of them
MAX_ITERATIONS, TOLERANCE = 200, 1e-6
ROWS, COLUMNS = 0, 1
NOW = 0  # the distance in periods of a shown unit from its impression


@dataclasses.dataclass(frozen=True, eq=False)
class Panel:
    """All units of a log as one matrix, with a row for each user-period and a column for each item-period.

    A row exists where the user was shown something. Its units are its entries in the columns of its period, and sparse
    matrices of ones mark sets of them.

    Attributes:
        row_period: The period of each row.
        stratum: For each column, the index of its level. Columns are ordered by period, and then by item.
        on_sale: Whether each column has units at all.
        n_items: The number of items.
        outcomes: Each unit's outcome.
        left_out: The units that do not count.
        impressions: The `user`, `item` and `period` of the shown units, in the order of `ImpressionPairs`.
        row_index: The row of each [user, period], or -1.
        clusterings: The ways to cluster the units, each as the `ROWS` or the `COLUMNS` and their jackknife buckets.
            The first is by what was assigned. Items are often promoted in groups, so item-periods are also clustered
            by period.
    """

    row_period: np.ndarray
    stratum: np.ndarray
    on_sale: np.ndarray
    n_items: int
    outcomes: csr_array
    left_out: csr_array
    impressions: tuple[np.ndarray, np.ndarray, np.ndarray]
    row_index: np.ndarray
    clusterings: list[tuple[int, np.ndarray]]

    @classmethod
    def from_pairs(
        cls,
        pairs: ImpressionPairs,
        user_keys: np.ndarray,
        n_items: int,
        on_sale: np.ndarray | None,
        spells: np.ndarray | None,
    ) -> "Panel":
        """Lay out a whole log.

        Args:
            pairs: All its stored units.
            user_keys: The keys of its users.
            n_items: The number of its items.
            on_sale: If the items rotate, the result of `ItemPeriods.on_sale`.
            spells: The keys of the clusters by [item, period], or None to cluster by user.
        """
        is_present = pairs.impressions_by_period(len(user_keys)) > 0
        row_user, row_period = np.nonzero(is_present)
        row_index = np.full(is_present.shape, -1, np.int32)
        row_index[is_present] = np.arange(len(row_user))
        columns, shown = np.arange(n_items * pairs.n_periods), pairs.arm == SHOWN

        def matrix(rows: np.ndarray, values: np.ndarray) -> csr_array:
            return _to_matrix(row_index, n_items, pairs.user[rows], pairs.item[rows], pairs.period[rows], values[rows])

        # An item that only attributes name has no units, since the number of unshown ones sets the horizon.
        in_logs = np.bincount(pairs.item[shown | (pairs.outcome > 0)], minlength=n_items) > 0
        has_units = in_logs[:, None] & (np.ones(pairs.n_periods, bool) if on_sale is None else on_sale)
        is_unit = has_units[pairs.item, pairs.period]
        clusterings = [(ROWS, jackknife_buckets(user_keys)[row_user])]
        if spells is not None:
            by_period = columns // n_items % JACKKNIFE_BUCKETS
            clusterings = [(COLUMNS, jackknife_buckets(spells.T.ravel())), (COLUMNS, by_period)]
        return cls(
            row_period=row_period,
            stratum=columns if on_sale is None else columns % n_items,
            on_sale=has_units.T.ravel(),
            n_items=n_items,
            outcomes=matrix((pairs.outcome > 0) & (pairs.arm != LEFT_OUT) & is_unit, pairs.outcome),
            left_out=matrix((pairs.arm == LEFT_OUT) & is_unit, np.ones(len(pairs), bool)),
            impressions=(pairs.user[shown], pairs.item[shown], pairs.period[shown]),
            row_index=row_index,
            clusterings=clusterings,
        )

    def at_distance(self, distance: int, lags: int = 0) -> csr_array:
        """Return the units that lie so many periods after their pair's last impression, or before its next one.

        A negative `distance` is before. Such a unit must not also lie within `lags` periods after an impression.
        """
        user, item, period = self.impressions
        is_same_pair = (user[1:] == user[:-1]) & (item[1:] == item[:-1])
        gaps, far = np.diff(period), np.iinfo(period.dtype).max
        gaps[~is_same_pair] = far
        kept = np.append(gaps, far) > distance if distance >= 0 else np.append(far, gaps) > lags - distance
        kept &= (period + distance >= 0) & (period + distance < self.row_index.shape[1])
        kept[kept] = self.on_sale.reshape(-1, self.n_items)[period[kept] + distance, item[kept]]
        ones = np.ones(np.count_nonzero(kept), bool)
        units = _to_matrix(self.row_index, self.n_items, user[kept], item[kept], period[kept] + distance, ones)
        return units - units.multiply(self.left_out)

    def sum_by_row(self, by_column: np.ndarray) -> np.ndarray:
        """Return the sum of a value of the columns over all units of each row."""
        by_period = (by_column * self.on_sale).reshape(-1, self.n_items).sum(axis=1)
        return np.asarray(by_period[self.row_period] - self.left_out @ by_column)

    def sum_by_column(self, by_row: np.ndarray) -> np.ndarray:
        """Return the sum of a value of the rows over all units of each column."""
        by_period = np.bincount(self.row_period, by_row, self.row_index.shape[1])
        return np.asarray(by_period.repeat(self.n_items) * self.on_sale - self.left_out.T @ by_row)

    def sum_by_stratum(self, by_column: np.ndarray) -> np.ndarray:
        """Add up the columns that share a level."""
        return np.bincount(self.stratum, by_column)

    def sum_by_bucket(self, by_row: np.ndarray, by_column: np.ndarray) -> np.ndarray:
        """Return a sum by [clustering, jackknife bucket], given the same sum by row and by column."""
        sums = by_row, by_column
        return np.array([np.bincount(buckets, sums[axis], JACKKNIFE_BUCKETS) for axis, buckets in self.clusterings])

    def comparable(self, shown: csr_array) -> csr_array:
        """Return those of the `shown` units whose row and whose level both have enough unshown units to be fitted."""
        by_row, by_column = np.ones(shown.shape[0]), np.ones(shown.shape[1])
        most = 1 - MIN_UNSHOWN_PROBABILITY
        rows = shown @ by_column <= most * self.sum_by_row(by_column)
        strata = self.sum_by_stratum(shown.T @ by_row) <= most * self.sum_by_stratum(self.sum_by_column(by_row))
        return shown.multiply(rows[:, None]).multiply(strata[self.stratum]).tocsr()


def _to_matrix(
    row_index: np.ndarray, n_items: int, user: np.ndarray, item: np.ndarray, period: np.ndarray, values: np.ndarray
) -> csr_array:
    """Return units as a matrix of the `Panel`, without those that have no row."""
    row, column = row_index[user, period], period.astype(np.int32) * np.int32(n_items) + item
    shape, kept = (row_index.max() + 1, n_items * row_index.shape[1]), row >= 0
    return csr_array((values[kept].astype(np.float64), (row[kept], column[kept])), shape)


@dataclasses.dataclass(frozen=True)
class ImputedSums:
    """Sums over a set of units, each by [clustering, jackknife bucket]. The methods need one clustering picked.

    Attributes:
        units: Their number.
        outcomes: Their outcomes.
        baseline: Their predicted outcomes without impressions. A bucket also holds the linearised share that its
            unshown units have in all predictions, so that leaving it out is like fitting the model without it.
    """

    units: np.ndarray
    outcomes: np.ndarray
    baseline: np.ndarray

    def __getitem__(self, clustering: int) -> "ImputedSums":
        return ImputedSums(self.units[clustering], self.outcomes[clustering], self.baseline[clustering])

    @property
    def effective_clusters(self) -> float:
        """Kish's effective number of buckets, which is about the number of clusters while they are few."""
        return float(np.nan_to_num(safe_divide(self.units.sum() ** 2, np.square(self.units).sum())))

    def rates(self, used: np.ndarray, per: "ImputedSums | None" = None) -> np.ndarray:
        """Return the baseline and the outcomes by [replicate, arm], for each unit of this set or of `per`."""
        totals = jackknife_replicates(np.c_[self.baseline, self.outcomes], used)
        return safe_divide(totals, jackknife_replicates((per or self).units, used)[:, None])

    def log_ratio(self, used: np.ndarray) -> Estimate:
        """Estimate the log of the outcomes over the baseline."""
        estimate = smoothed_log_ratio(np.maximum(self.rates(used), 0), float(self.units.sum()))
        return dataclasses.replace(estimate, degrees=min(estimate.degrees, self.effective_clusters - 1))


class FixedEffects:
    """The model `level[stratum] * activity[row] * factor[group]`, fitted by iterative proportional fitting.

    Args:
        panel: The units.
        groups: Sets of units that do not overlap, each with a factor of its own.
        excluded: Further units, which the model does not see.
    """

    def __init__(self, panel: Panel, groups: Iterable[csr_array], excluded: csr_array) -> None:
        self._panel, self._groups, self._excluded = panel, list(groups), excluded
        self._outcomes = panel.outcomes - panel.outcomes.multiply(excluded)
        self._group_outcomes = [self._outcomes.multiply(group) for group in self._groups]
        row_totals, stratum_totals = self._outcomes.sum(axis=1), panel.sum_by_stratum(self._outcomes.sum(axis=0))
        group_totals = np.array([outcomes.sum() for outcomes in self._group_outcomes])

        self._activity, self._factors = np.ones(len(row_totals)), np.ones(len(self._groups))
        for _ in range(MAX_ITERATIONS):
            exposure = panel.sum_by_stratum(self._by_column(self._activity))
            self._level = _ratio(stratum_totals, exposure)[panel.stratum]
            earlier, self._activity = self._activity, _ratio(row_totals, self._by_row(self._level))
            expected = np.array([self._activity @ (group @ self._level) for group in self._groups])
            self._factors = _ratio(group_totals, expected)
            if np.abs(self._activity - earlier).sum() <= TOLERANCE * earlier.sum():
                break

    def impute(self, target: csr_array) -> ImputedSums | None:
        """Return the sums over the `target` units, or None if the fitted units do not determine their baseline.

        The baseline is G = sum(level * activity) over the target. To first order, a fitted unit moves it by
        v * (outcome - mean), where v is a sum of terms for its stratum, its row and its group. They solve H v = dG,
        with H the Hessian of the likelihood. That has no solution if the design leaves G open.
        """
        panel, activity, level = self._panel, self._activity, self._level
        by_row, by_column = activity * (target @ level), level * (target.T @ activity)
        terms = self._solve(np.r_[by_row, panel.sum_by_stratum(by_column), np.zeros(len(self._groups))])
        if terms is None:
            return None
        of_row, of_column, of_group = self._split(terms)
        mean_by_row, mean_by_column, _ = self._weighted_means(terms)
        by_row += of_row * self._outcomes.sum(axis=1) + self._outcomes @ of_column - mean_by_row
        by_column += of_column * self._outcomes.sum(axis=0) + self._outcomes.T @ of_row - mean_by_column
        for term, outcomes in zip(of_group, self._group_outcomes, strict=True):
            by_row += term * outcomes.sum(axis=1)
            by_column += term * outcomes.sum(axis=0)
        observed = panel.outcomes.multiply(target)
        return ImputedSums(
            units=panel.sum_by_bucket(target.sum(axis=1), target.sum(axis=0)),
            outcomes=panel.sum_by_bucket(observed.sum(axis=1), observed.sum(axis=0)),
            baseline=panel.sum_by_bucket(by_row, by_column),
        )

    def _by_row(self, by_column: np.ndarray) -> np.ndarray:
        """Sum `factor * by_column` over the fitted units of each row."""
        return self._panel.sum_by_row(by_column) + sum(weight * (units @ by_column) for weight, units in self._changes)

    def _by_column(self, by_row: np.ndarray) -> np.ndarray:
        """Sum `factor * by_row` over the fitted units of each column."""
        return self._panel.sum_by_column(by_row) + sum(weight * (units.T @ by_row) for weight, units in self._changes)

    @property
    def _changes(self) -> list[tuple[float, csr_array]]:
        """The sets of units whose factor is not 1, each with the difference."""
        return [(-1.0, self._excluded), *zip(self._factors - 1, self._groups, strict=True)]

    def _split(self, terms: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the terms of the rows, of the columns and of the groups."""
        of_row, of_stratum, of_group = np.split(terms, [len(self._activity), len(terms) - len(self._groups)])
        return of_row, of_stratum[self._panel.stratum], of_group

    @functools.cached_property
    def _means(self) -> tuple[np.ndarray, np.ndarray, list[tuple[np.ndarray, np.ndarray]]]:
        """The sums of the fitted means by row and by column, and the same two for each group."""
        activity, level = self._activity, self._level
        of_groups = [
            (factor * activity * (group @ level), factor * level * (group.T @ activity))
            for factor, group in zip(self._factors, self._groups, strict=True)
        ]
        return activity * self._by_row(level), level * self._by_column(activity), of_groups

    def _weighted_means(self, terms: np.ndarray) -> tuple[np.ndarray, np.ndarray, list[float]]:
        """Return the sums of `v * mean` over the fitted units, by row, by column and by group. This is H v."""
        (of_row, of_column, of_group), (row_means, column_means, group_means) = self._split(terms), self._means
        by_row = of_row * row_means + self._activity * self._by_row(self._level * of_column)
        by_column = of_column * column_means + self._level * self._by_column(self._activity * of_row)
        by_group = []
        for term, (rows, columns) in zip(of_group, group_means, strict=True):
            by_row += term * rows
            by_column += term * columns
            by_group.append(of_row @ rows + of_column @ columns + term * rows.sum())
        return by_row, by_column, by_group

    def _solve(self, gradient: np.ndarray) -> np.ndarray | None:
        """Return a solution of H v = gradient by conjugate gradients, or None if there is none."""

        def stacked(by_row: np.ndarray, by_column: np.ndarray, by_group: list[float]) -> np.ndarray:
            return np.asarray(np.r_[by_row, self._panel.sum_by_stratum(by_column), by_group])

        row_means, column_means, group_means = self._means
        diagonal = stacked(row_means, column_means, [rows.sum() for rows, _ in group_means])
        inverse, shape = _ratio(diagonal > TOLERANCE, diagonal), (len(diagonal),) * 2
        hessian = LinearOperator(shape, lambda terms: stacked(*self._weighted_means(terms)), dtype=float)
        with np.errstate(all="ignore"):  # without a solution, the steps grow without bound
            preconditioner = LinearOperator(shape, lambda residual: inverse * residual, dtype=float)
            terms, failed = cg(hessian, gradient, rtol=100 * TOLERANCE, maxiter=MAX_ITERATIONS, M=preconditioner)
        return None if failed else terms


def _ratio(totals: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Return totals / expected, which is 0 for a total of 0 even if nothing was expected."""
    return np.divide(totals, expected, out=np.zeros(len(totals)), where=(totals > 0) & (expected > 0))


@dataclasses.dataclass(frozen=True)
class DesignFindings:
    """What only a process that holds all units can tell.

    Attributes:
        assignment: How the log was assigned.
        panel: The result of `estimate_panel`, if the log has periods and no holdback.
        off_sale: The number of item-periods that are not `ItemPeriods.on_sale`.
    """

    assignment: Assignment
    panel: list[Metric]
    off_sale: int


def estimate_panel(panel: Panel) -> list[Metric]:
    """Return the effect of the logged impressions, what followed them, and the placebo.

    A regular rotation may leave too few kinds of period to tell all of these apart. The horizon is then shortened.
    It is lengthened while its last period has a significant dip, whose end would otherwise lower the baseline.
    A figure that the design still leaves open is NaN, as the effect and the placebo are if two sets of items alternate.

    `carryover` is the share of all unshown outcomes that earlier impressions caused, or took away if it is negative.
    """
    shown = panel.at_distance(NOW)
    compared = panel.comparable(shown)
    after = {distance: panel.at_distance(distance) for distance in range(1, HORIZON + 1)}
    n_unshown = panel.sum_by_row(np.ones(shown.shape[1])).sum() - shown.nnz
    has_distant = sum(units.nnz for units in after.values()) <= MAX_LATER_SHARE * n_unshown

    used = panel.sum_by_bucket(np.ones(shown.shape[0]), panel.sum_by_column(np.ones(shown.shape[0]))) > 0

    imputed: dict[int, ImputedSums] = {}
    for lags in range(HORIZON if has_distant else 1, -1, -1):
        after = {distance: units for distance, units in after.items() if distance <= lags}
        if imputed := _impute_all(FixedEffects(panel, after.values(), shown), {NOW: compared} | after):
            break

    while 0 < lags < MAX_DIP and lags in imputed and imputed[lags][0].log_ratio(used[0]).high < 0:
        longer = after | {lags + 1: panel.at_distance(lags + 1)}
        if sum(units.nnz for units in longer.values()) > MAX_DIP_SHARE * n_unshown:
            break
        if not (refitted := _impute_all(FixedEffects(panel, longer.values(), shown), {NOW: compared} | longer)):
            break
        lags, after, imputed = lags + 1, longer, refitted

    for leads, placebo_lags in dict.fromkeys([(min(max(lags, 1), HORIZON), lags), (1, min(lags, 1)), (1, 0)]):
        before = {-distance: panel.at_distance(-distance, placebo_lags) for distance in range(1, leads + 1)}
        groups = [*before.values(), *(units for distance, units in after.items() if distance <= placebo_lags)]
        if placebos := _impute_all(FixedEffects(panel, groups, shown), before):
            imputed |= placebos
            break

    overlap = float(compared.sum() / len(panel.impressions[0]))
    imputed.setdefault(NOW, ImputedSums(*np.zeros((3, *used.shape))))
    by_clustering = [
        list(_metrics({distance: sums[clustering] for distance, sums in imputed.items()}, used[clustering], overlap))
        for clustering in range(len(used))
    ]
    unshown = panel.outcomes.sum() - panel.outcomes.multiply(shown).sum()
    carried = sum((sums.outcomes - sums.baseline)[0].sum() for distance, sums in imputed.items() if distance > 0)
    carryover = Metric("carryover", Estimate(safe_divide(carried, unshown)), SHOWN_LABEL)
    return [*most_cautious(by_clustering), carryover]


def _impute_all(model: FixedEffects, targets: Mapping[int, csr_array]) -> dict[int, ImputedSums]:
    """Return the sums of those targets that have units, or nothing if the baseline of one is left open."""
    imputed = {}
    for distance, units in targets.items():
        if units.sum():
            if (sums := model.impute(units)) is None:
                return {}
            imputed[distance] = sums
    return imputed


def _metrics(imputed: Mapping[int, ImputedSums], used: np.ndarray, overlap: float) -> Iterator[Metric]:
    """Yield the rows of metrics.csv, given the sums at each distance from an impression."""
    now = imputed[NOW]
    clusters = now.effective_clusters
    outcomes = PotentialOutcomes(now.rates(used), np.full(2, max(now.units.sum(), 1)), degrees=clusters - 1)
    yield from effect_metrics(outcomes, overlap, clusters)
    if later := [sums.rates(used, per=now) for distance, sums in imputed.items() if distance > 0]:
        yield from later_metrics(outcomes, np.diff(np.sum(later, axis=0))[:, 0])
        yield Metric("anyway_later", Estimate.from_replicates(np.sum(later, axis=0)[:, UNSHOWN]), SHOWN_LABEL)
    log_ratios = {distance: imputed[distance].log_ratio(used) for distance in sorted(imputed)}
    yield Metric("placebo", log_ratios.get(-1, Estimate(np.nan)), SHOWN_LABEL)
    for distance, log_ratio in log_ratios.items():
        ratio, low, high = np.exp([log_ratio.value, *log_ratio.bounds()])
        lift = Estimate(ratio - 1, degrees=log_ratio.degrees).with_margins(ratio - low, high - ratio)
        yield Metric("lift", lift, SHOWN_LABEL, slice=f"period={distance}")
