"""Statistical tests of whether the arms were assigned at random, as declared.

In a randomised trial, nothing that was known before the treatment can predict a unit's arm. This module tests that in
three ways:

* `randomisation_test` asks whether the features together predict the arm (covariate balance).
* `Crosstab` and the functions after it look at one column at a time, for uneven shares, clusters and values that only
  the treated have.
* `is_sample_ratio_mismatch` and its neighbours ask whether the arms have the sizes that were planned.

Columns arrive as levels: small integers that stand for a bin or a category. `liftline.uplift.checks` decides what a
result means for a run.
"""

import dataclasses
from collections.abc import Iterator

import numpy as np
from scipy.special import betainc, betaln, chdtrc, logsumexp, ndtri

from liftline.stats.common.bins import assign_bins, quantile_edges
from liftline.stats.common.hashing import Salt, hash_uniform
from liftline.stats.common.intervals import (
    JACKKNIFE_BUCKETS,
    Estimate,
    jackknife_buckets,
    jackknife_replicates,
    safe_divide,
    t_quantile,
)
from liftline.stats.uplift.curves import CONTROL, TREATED

BOOSTING_ROUNDS = 12
PAIRED_FEATURES = 12  # how many of the strongest features each round tries to pair with the very strongest
PRIOR_ROWS = 10  # that shrink each cell's mean toward zero
MIN_LEARNING_RATE = 0.02
AUC_BINS = 200
CONCENTRATIONS = (0.1, 2, 10, 50, 300, 3000)  # of beta distributions, from one arm a level to nearly even shares
# The usual shares of the control or of the treated. 45% is not among them: a 50% arm that lost rows is likelier.
ROUND_SHARES = (0.5, 0.4, 1 / 3, 0.3, 0.25, 0.2, 1 / 6, 0.15, 0.125, 0.1, 0.05, 0.03, 0.025, 0.02, 0.01, 0.005, 0.001)
NEAR_SPLIT = 0.2  # the largest gap, relative to an arm's planned share, at which a split is near a round one


# All features together


@dataclasses.dataclass(frozen=True)
class RandomisationTest:
    """How well the features tell the arms apart on held-out units. Random assignment gives an AUC of 0.5.

    Attributes:
        auc: The AUC of a classifier on all features.
        feature_aucs: The AUC of each feature alone.
        null_error: The standard error that an AUC has under random assignment.
    """

    auc: Estimate
    feature_aucs: list[Estimate]
    null_error: float = np.nan

    def exceeds_chance(self, auc: Estimate, alpha: float) -> bool:
        """Return whether one of these AUCs is above 0.5, by a one-sided z-test of size `alpha`.

        It takes the larger of the two standard errors. The jackknife's alone will not do: a thin arm whose rows happen
        to be alike has a high AUC and a small error at once.
        """
        return bool(auc.value - 0.5 > -ndtri(alpha) * np.fmax(auc.error, self.null_error))


def randomisation_test(
    levels: np.ndarray, treated: np.ndarray, keys: np.ndarray, weight: np.ndarray
) -> RandomisationTest:
    """Test covariate balance with a classifier two-sample test (Lopez-Paz and Oquab 2017).

    The null hypothesis is that the weighted features have the same distribution in both arms. Boosted tables of one or
    two features learn to predict the arm on half of the units, and the statistic is their AUC on the other half.

    Args:
        levels: The features, by [feature, row].
        treated: Whether each row is in the treated arm.
        keys: The key of each row's randomised unit. A unit's rows stay in one half.
        weight: Each row's IPW weight, which undoes any uneven assignment that the design declares.

    Returns:
        The held-out AUCs. They are NaN if a half lacks an arm.
    """
    # Each arm's units go to the halves in turn, since a hash might put all of a few clusters in one.
    distinct, first, unit = np.unique(keys, return_index=True, return_inverse=True)
    train = (np.argsort(np.argsort(treated[first] + hash_uniform(distinct, Salt.FOLD))) % 2 == 1)[unit]
    test = ~train
    if len(np.unique(treated[train])) < 2 or len(np.unique(treated[test])) < 2:
        return RandomisationTest(Estimate(np.nan), [Estimate(np.nan)] * len(levels))
    residual = weight[train] * (treated[train] - np.average(treated[train], weights=weight[train]))
    alone = [_fit_table(cells[train], residual, cells.max() + 1)[0][cells[test]] for cells in levels]
    together = _boost_tables(levels[:, train], residual, levels[:, test], int(levels.max()) + 1)
    bucket = jackknife_buckets(keys[test])
    joint, *by_feature = (auc(score, treated[test], bucket, weight[test]) for score in [together, *alone])
    return RandomisationTest(joint, by_feature, _auc_null_error(treated[test], keys[test], weight[test]))


def auc(score: np.ndarray, positive: np.ndarray, bucket: np.ndarray, weight: np.ndarray | None = None) -> Estimate:
    """Estimate the area under the ROC curve, with a jackknife interval over the rows' `bucket`.

    That is the probability that a positive row outscores a negative one, with ties counting half.
    """
    edges = quantile_edges(score, AUC_BINS)
    bins = len(edges) + 1
    cell = (bucket * 2 + positive) * bins + assign_bins(score, edges)
    counts = np.bincount(cell, weight, JACKKNIFE_BUCKETS * 2 * bins).reshape(JACKKNIFE_BUCKETS, 2, bins)
    rows = jackknife_replicates(counts, counts.any(axis=(1, 2)))
    positives_above = rows[:, TREATED].cumsum(axis=1) - rows[:, TREATED] / 2
    ordered_pairs = (rows[:, CONTROL] * positives_above).sum(axis=1)
    return Estimate.from_replicates(safe_divide(ordered_pairs, rows.sum(axis=2).prod(axis=1)))


def _auc_null_error(treated: np.ndarray, keys: np.ndarray, weight: np.ndarray) -> float:
    """Return Mann and Whitney's sqrt((m + n + 1) / (12 * m * n)), with m and n the arms' effective numbers of units."""
    by_unit = (np.bincount(np.unique(keys[arm], return_inverse=True)[1], weight[arm]) for arm in (treated, ~treated))
    m, n = (weights.sum() ** 2 / (weights @ weights) for weights in by_unit)
    return float(np.sqrt((m + n + 1) / (12 * m * n)))


def _boost_tables(train: np.ndarray, residual: np.ndarray, test: np.ndarray, width: int) -> np.ndarray:
    """Boost tables of means over one feature or two, each with under `width` levels, and score the `test` rows."""
    score = np.zeros(test.shape[1])
    for _ in range(BOOSTING_ROUNDS):
        z_scores = [_fit_table(cells, residual, width)[1] for cells in train]
        strongest = np.argsort(z_scores)[::-1][:PAIRED_FEATURES]
        leading = train[strongest[0]] * width  # paired with itself, the leader stands alone
        tables = [_fit_table(leading + train[partner], residual, width**2) for partner in strongest]
        best = int(np.argmax([z_score for _, z_score in tables]))
        means = tables[best][0]
        residual = residual - means[leading + train[strongest[best]]]
        score += means[test[strongest[0]] * width + test[strongest[best]]]
    return score


def _fit_table(cells: np.ndarray, residual: np.ndarray, size: int) -> tuple[np.ndarray, float]:
    """Return each cell's mean, shrunk by how much of the table looks like noise, and the table's z-score."""
    rows, totals = np.bincount(cells, minlength=size), np.bincount(cells, residual, size)
    means, degrees = totals / (rows + PRIOR_ROWS), np.count_nonzero(rows)
    variance = max(float(np.square(residual).mean()), 1e-12)
    chi_square = max(float(totals @ means) / variance, 1e-12)
    return means * max(1 - degrees / chi_square, MIN_LEARNING_RATE), (chi_square - degrees) / np.sqrt(2 * degrees)


# One column at a time. A negative level is a blank.


def rejection_sample(weight: np.ndarray, treated: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Return which rows to keep, in proportion to their weights within each arm, so that those kept need none."""
    largest = np.where(treated, *(np.quantile(weight[arm], 0.99) for arm in (treated, ~treated)))
    return np.asarray(hash_uniform(keys, Salt.THINNING) * largest < weight)


@dataclasses.dataclass(frozen=True)
class Crosstab:
    """A column's levels against the arm.

    Attributes:
        units: The number of units in each level.
        treated: How many of them are treated.
    """

    units: np.ndarray
    treated: np.ndarray

    @classmethod
    def from_units(cls, levels: np.ndarray, treated: np.ndarray) -> "Crosstab":
        """Count the units, given one row for each. Levels with a single unit say nothing, and are left out."""
        known = levels >= 0
        units = np.bincount(levels[known])
        return cls(units, np.bincount(levels[known], treated[known], len(units)))[units > 1]

    def __getitem__(self, levels: np.ndarray) -> "Crosstab":
        return Crosstab(self.units[levels], self.treated[levels])

    @property
    def shares(self) -> np.ndarray:
        """The treated share of each level."""
        return np.asarray(self.treated / self.units)

    @property
    def mixed_levels(self) -> int:
        """The number of levels that have both arms."""
        return int(np.count_nonzero((self.treated > 0) & (self.treated < self.units)))

    @property
    def kappa(self) -> float:
        """Fleiss's (1971) kappa: 1 if a level's units are always in one arm, and 0 if only as often as by chance."""
        control = self.units - self.treated
        by_chance = safe_divide(self.treated.sum() * control.sum(), self.units.sum())
        return float(1 - safe_divide((self.treated * control / (self.units - 1)).sum(), by_chance))

    def shares_differ(self, alpha: float) -> bool:
        """Return whether the treated share depends on the level, by a test of size `alpha`.

        The statistic is the likelihood of beta-binomial shares, averaged over the `CONCENTRATIONS`, over that of one
        common share. By Markov's inequality it passes 1 / `alpha` with a probability below `alpha` at any sample size
        (Wasserman, Ramdas and Balakrishnan 2020), which a chi-square test would not hold in thin cells.
        """
        treated, control = self.treated, self.units - self.treated
        if not treated.any() or not control.any():
            return False
        share = treated.sum() / self.units.sum()
        common = treated.sum() * np.log(share) + control.sum() * np.log1p(-share)
        priors = [(size * share, size * (1 - share)) for size in CONCENTRATIONS]
        varying = [(betaln(treated + a, control + b) - betaln(a, b)).sum() for a, b in priors]
        return bool(logsumexp(varying) - np.log(len(priors)) - common > -np.log(alpha))


def design_effect(levels: np.ndarray, outcome: np.ndarray, rate: float) -> Estimate:
    """Estimate how many times the variance of a mean outcome grows if the levels are clusters (Kish 1965).

    With r the outcome less its mean, it is 1 + sum(r_i * r_j over pairs in one level) / (rate * sum(r_i^2)), where
    `rate` is that at which the rows were sampled. The standard error is the one that holds if they are no clusters.
    """
    levels, residuals = levels[levels >= 0], (outcome - outcome.mean())[levels >= 0]
    sums, squares = np.bincount(levels, residuals), np.bincount(levels, residuals**2)
    excess, variance = (sums**2 - squares).sum(), 2 * (squares @ squares - (residuals**4).sum())
    scale = rate * squares.sum()
    return Estimate(1 + safe_divide(excess, scale), safe_divide(np.sqrt(max(variance, 0)), scale))


def kruskal_wallis_p_value(levels: np.ndarray, outcome: np.ndarray) -> float:
    """Test whether the outcome is alike in all levels (Kruskal and Wallis 1952). With only one level, return NaN.

    Unlike SciPy's test, this allows for the longer tail that a rare outcome gives the statistic, by matching a scaled
    chi-square distribution to its variance.
    """
    levels, outcome = levels[levels >= 0], outcome[levels >= 0]
    _, value, ties = np.unique(outcome, return_inverse=True, return_counts=True)
    ranks = (ties.cumsum() - ties / 2)[value] - len(outcome) / 2
    rows = np.bincount(levels)
    if (degrees := np.count_nonzero(rows) - 1) < 1 or len(ties) < 2:
        return np.nan
    statistic = (np.bincount(levels, ranks)[rows > 0] ** 2 / rows[rows > 0]).sum() / ranks.var(ddof=1)
    kurtosis = max((ranks**4).mean() / ranks.var() ** 2 - 3, 0)
    scale = 1 + kurtosis * (1 / rows[rows > 0]).sum() / degrees / 2
    return float(chdtrc(degrees / scale, statistic / scale))


def confounding_bias(levels: np.ndarray, treated: np.ndarray, outcome: np.ndarray) -> float:
    """Return the difference in means minus the one within levels, which a regression with fixed effects gives."""
    levels = levels + 1
    demeaned = treated - safe_divide(np.bincount(levels, treated), np.bincount(levels))[levels]
    within = safe_divide(demeaned @ outcome, demeaned @ demeaned)
    return float(outcome[treated].mean() - outcome[~treated].mean() - within)


def treated_only_share(levels: np.ndarray, treated: np.ndarray, weight: np.ndarray, alpha: float) -> float:
    """Return the share of treated rows whose level never occurs in the control, beyond chance.

    A level with a share p of the weight is absent from n control rows with probability (1 - p)^n. It counts if that is
    below `alpha` over the number of levels (Bonferroni). The rows must be of distinct units, and no level negative.
    """
    rows, control_rows = np.bincount(levels), np.bincount(levels[~treated], minlength=levels.max() + 1)
    # Control rows are scarcest where their weight is largest, so that sets how many draws they are worth.
    draws = weight[~treated].sum() / weight[~treated].max(initial=1e-12)
    p_absent = np.maximum(1 - np.bincount(levels, weight) / weight.sum(), 0) ** draws
    significant = (control_rows == 0) & (p_absent < alpha / len(rows))
    return float(rows[significant].sum() / max(treated.sum(), 1))


# The arms' sizes. `units` counts the units in each arm, with the control first.


def is_sample_ratio_mismatch(units: np.ndarray, shares: np.ndarray, alpha: float) -> bool:
    """Return whether any arm is off its planned share, by two-sided exact binomial tests of joint size `alpha`.

    Such a sample-ratio mismatch means that rows were lost or added (Fabijan et al. 2019). The counts may be effective
    ones, which are no whole numbers.
    """
    rest = units.sum() - units
    at_most, at_least = betainc(rest, units + 1, 1 - shares), betainc(units, rest + 1, shares)
    tests = len(units) if len(units) > 2 else 1
    return bool(2 * np.fmin(at_most, at_least).min() < alpha / tests)


def fits_round_split(units: np.ndarray, alpha: float) -> bool:
    """Return whether the arms may have been planned with round shares, such as 90 : 10."""
    return not all(is_sample_ratio_mismatch(units, split, alpha) for split in _round_splits(units / units.sum()))


def missed_round_split(units: np.ndarray, alpha: float) -> np.ndarray | None:
    """Return the round split that the arms are near, if they certainly fit none."""
    if fits_round_split(units, alpha):
        return None
    observed = units / units.sum()

    def distance(split: np.ndarray) -> float:
        return float(np.abs(observed / split - 1).max())

    splits = list(_round_splits(observed))
    even = splits[0]  # by far the commonest plan, so it is named wherever it is near
    return next((split for split in (even, min(splits, key=distance)) if distance(split) <= NEAR_SPLIT), None)


def cluster_sizes_differ(first: np.ndarray, second: np.ndarray, alpha: float) -> bool:
    """Return whether two arms' clusters differ in size, by a conservative t-test of the sizes' logarithms."""
    if (degrees := min(len(first), len(second)) - 1) < 1:
        return False
    first_logs, second_logs = np.log(first), np.log(second)
    # Sizes are counts, so they vary at least as Poisson counts do.
    variance = max(first_logs.var(ddof=1), second_logs.var(ddof=1), 1 / first.mean())
    error = np.sqrt(variance * (1 / len(first) + 1 / len(second)))
    return bool(abs(first_logs.mean() - second_logs.mean()) > t_quantile(1 - alpha / 2, degrees) * error)


def _round_splits(observed: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the splits that people plan, beginning with the even one."""
    treated_arms = len(observed) - 1
    yield np.full(len(observed), 1 / len(observed))
    for share in ROUND_SHARES:
        for control in (share, 1 - share):
            yield np.array([control, *[(1 - control) / treated_arms] * treated_arms])
    twentieths = np.round(20 * observed)
    if treated_arms > 1 and twentieths.all() and twentieths.sum() == 20:
        yield twentieths / 20


def share_differences(
    level: np.ndarray, treated: np.ndarray, cluster: np.ndarray, weight: np.ndarray, squares: np.ndarray
) -> Estimate:
    """Estimate each level's share of the treated arm minus its share of the control, for a test of zero.

    The variance is the larger of the cluster-robust one and that of independent rows, both about the pooled share. The
    first alone will not do, since a thin arm that happens to lack a level shows no variance in it.

    Args:
        level: Each cell's level, numbered from 0.
        treated: Whether it is in the treated arm.
        cluster: Its cluster, numbered from 0.
        weight: The sum of its rows' IPW weights.
        squares: The sum of their squares.
    """
    levels, clusters, arm_weight = level.max() + 1, cluster.max() + 1, np.bincount(treated, weight)[treated.astype(int)]
    signed, pooled = np.where(treated, weight, -weight) / arm_weight, np.bincount(level, weight) / weight.sum()
    by_cluster = np.bincount(cluster * levels + level, signed, clusters * levels).reshape(clusters, levels)
    robust = np.square(by_cluster - np.outer(by_cluster.sum(axis=1), pooled)).sum(axis=0)
    independent = pooled * (1 - pooled) * (squares / arm_weight**2).sum()
    degrees = min(len(np.unique(cluster[treated == side])) for side in (False, True)) - 1
    return Estimate(by_cluster.sum(axis=0), np.sqrt(np.maximum(robust, independent)) + 1e-9, degrees)
