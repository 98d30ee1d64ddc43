"""Off-policy evaluation: what a policy would have earned, from a log that another policy made.

Each row of the log is an impression: in a context x and a position k, the logging policy showed item a with the
propensity p(a | x, k), and earned the reward r. The estimand is the value of the target policy pi, per impression:

    V = E[ sum_a pi(a | x, k) * E[r | x, k, a] ]

With the importance weight w = pi(a | x, k) / p(a | x, k), and a reward model q, the estimators are

    IPS    mean(w * r)                                                  (Horvitz and Thompson 1952)
    SNIPS  sum(w * r) / sum(w)                                          (Swaminathan and Joachims 2015)
    DR     mean(sum_a pi(a | x, k) * q(a, k) + w * (r - q(a, k)))       (Dudik, Langford and Li 2011)

All assume that an item's reward depends on its position but not on its neighbours (the item-position model of Li et
al. 2018), and that the logging policy could have shown whatever the target policy shows. No weight is clipped.
"""

import dataclasses
import math
from typing import Self

import numpy as np
from scipy.special import gammaincinv, ndtri

from liftline.stats.common.intervals import (
    ALPHA,
    JACKKNIFE_BUCKETS,
    PRIOR_EVENTS,
    Estimate,
    jackknife_replicates,
    mover_interval,
    safe_divide,
)

FOLDS = 4  # a power of two. A unit's fold is its jackknife bucket modulo this
ESTIMATORS = ("dr", "snips", "ips")
MAX_HEAVY_ROWS = 4  # the most effective rows that a heavy row counts for. More only widens intervals that cover
BIAS_ERRORS = 3.0  # the standard errors by which a sign of bias must stand out before it widens an interval


@dataclasses.dataclass(frozen=True)
class RewardModel:
    """The cross-fitted reward model q(item, position) = the position's mean reward * the item's factor.

    An item's factor is its reward over what its positions lead one to expect, shrunk toward 1 as in a Poisson-gamma
    model whose variance is estimated by moments (Marshall 1991). Each fold's figures are fitted to the other folds.

    Attributes:
        position_means: By [fold, position].
        item_factors: By [fold, item]. The last is 1, for item -1, which the log does not have.
    """

    position_means: np.ndarray
    item_factors: np.ndarray

    @classmethod
    def fit(
        cls,
        fold: np.ndarray,
        item: np.ndarray,
        position: np.ndarray,
        rows: np.ndarray,
        reward: np.ndarray,
        reward_size: float,
    ) -> Self:
        """Fit the model to cells of a log.

        Args:
            fold: Each cell's fold.
            item: Its item's index.
            position: Its position's index.
            rows: Its impressions.
            reward: The sum of their rewards.
            reward_size: sum(r^2) / sum(r), which is 1 for clicks. It turns amounts into counts of equal noise.
        """
        means, factors = [], []
        for held_out in range(FOLDS):
            shown, events = rows * (fold != held_out), reward * (fold != held_out) / reward_size
            prior_rows = PRIOR_EVENTS * shown.sum() / events.sum() if events.any() else math.inf
            rates = (np.bincount(position, events) + PRIOR_EVENTS) / (np.bincount(position, shown) + prior_rows)
            observed, expected = np.bincount(item, events), np.bincount(item, shown * rates[position])
            excess = np.square(observed - expected).sum() - expected.sum()
            variance = excess / np.square(expected).sum() if excess > 0 else 0.0
            means.append(rates * reward_size)
            factors.append(np.append((1 + variance * observed) / (1 + variance * expected), 1))
        return cls(np.array(means), np.array(factors))


@dataclasses.dataclass(frozen=True)
class OffPolicyEstimates:
    """What a log says of one policy.

    Attributes:
        logging: The logging policy's mean reward, on the same rows.
        values: The policy's value, by each of the `ESTIMATORS`.
        differences: Each of those minus `logging`, paired.
        mean_weight: Its expectation is 1 if the propensities are right and the log supports the policy.
        unsupported: The share of the policy's impressions that the logging policy never makes.
        rows: The impressions.
        effective_rows: Kish's effective sample size, sum(w)^2 / sum(w^2).
        effective_rewards: How many rewards so many impressions hold, at the logging policy's rate.
        buckets: The jackknife buckets that have a row with a weight, which is a lower bound on such units.
    """

    logging: Estimate
    values: dict[str, Estimate]
    differences: dict[str, Estimate]
    mean_weight: Estimate
    unsupported: Estimate
    rows: int
    effective_rows: float
    effective_rewards: float
    buckets: int


@dataclasses.dataclass(frozen=True)
class OffPolicySums:
    """Sums over impressions, from which every estimate follows. They add up.

    Attributes:
        by_bucket: By [jackknife bucket, term], for the terms 1, r, w, w * r, that of DR, and that of `unsupported`.
        powers: The sums of w^2, w^3, r^2 and r^3.
    """

    by_bucket: np.ndarray
    powers: np.ndarray

    @classmethod
    def from_rows(
        cls,
        buckets: np.ndarray,
        reward: np.ndarray,
        weight: np.ndarray,
        predicted: np.ndarray,
        policy_predicted: np.ndarray,
        unshown: np.ndarray,
        shown_once: np.ndarray,
    ) -> Self:
        """Sum some impressions.

        A large catalogue has pairs of an item and a position that a log lacks by chance alone, which does no harm.
        As in Good's (1953) estimate of unseen mass, their expected share of the policy is the mean of w over the rows
        whose pair was shown just once. What `unshown` has beyond that is unsupported.

        Args:
            buckets: Each row's jackknife bucket.
            reward: Its r, which is not negative.
            weight: Its w.
            predicted: The reward model's prediction for the item that was shown.
            policy_predicted: The mean of its predictions under the policy.
            unshown: The policy's probability, in this row, of items that the log never has in this position, or
                of all other items if the row's propensity is 1.
            shown_once: Whether this is the log's only row with its item and position.
        """
        doubly_robust = policy_predicted + weight * (reward - predicted)
        terms = (None, reward, weight, weight * reward, doubly_robust, unshown - weight * shown_once)
        by_bucket = np.stack([np.bincount(buckets, term, JACKKNIFE_BUCKETS) for term in terms], axis=1, dtype=float)
        powers = [(np.einsum("i,i", term, term), np.einsum("i,i,i", term, term, term)) for term in (weight, reward)]
        return cls(by_bucket, np.ravel(powers))

    def __add__(self, other: Self) -> Self:
        return type(self)(self.by_bucket + other.by_bucket, self.powers + other.powers)

    def estimates(self) -> OffPolicyEstimates:
        """Return the estimates, with intervals that are clustered by unit. There must be a row with a reward."""
        bucket_rows, _, bucket_weights = self.by_bucket.T[:3]
        rows, reward, weight, weighted, robust, unsupported = jackknife_replicates(self.by_bucket, bucket_rows > 0).T
        weight_2, weight_3, reward_2, reward_3 = self.powers
        n, logged = rows[0], safe_divide(reward, rows)
        effective_rows = float(np.nan_to_num(safe_divide(weight[0] ** 2, weight_2)))
        shape = _RewardShape(logged[0], reward_2 / n, reward_3 / reward_2)
        effective_rewards = effective_rows * shape.mean**2 / shape.mean_square
        # With few rewards, the score correction of one effective row is wide enough already.
        heavy_rows = min(1 + effective_rewards / PRIOR_EVENTS, MAX_HEAVY_ROWS)
        heavy_share = float(min(safe_divide(weight_3, weight_2 * weight[0]), safe_divide(heavy_rows, effective_rows)))
        highest = 1 if reward_2 == reward_3 == reward[0] else math.inf

        mean_weight = Estimate.from_replicates(safe_divide(weight, rows))
        lacking = Estimate.from_replicates(safe_divide(unsupported, rows))
        # As a share of the value: what the impressions that the weights miss, or count twice, may have earned.
        bias = max(
            0, abs(mean_weight.value - 1) - BIAS_ERRORS * mean_weight.error, lacking.value - BIAS_ERRORS * lacking.error
        )
        plain_logging = Estimate.from_replicates(logged, _degrees(bucket_rows))
        logging, degrees = shape.corrected(plain_logging, n, 1 / n), _degrees(bucket_weights)
        replicates = safe_divide(robust, rows), safe_divide(weighted, weight), safe_divide(weighted, rows)
        values, differences = {}, {}
        for name, figures in zip(ESTIMATORS, replicates, strict=True):
            plain, difference = (Estimate.from_replicates(each, degrees) for each in (figures, figures - logged))
            value, slack = shape.corrected(plain, effective_rows, heavy_share), bias * max(plain.value, logged[0])
            covariance = (plain.error**2 + plain_logging.error**2 - difference.error**2) / 2
            values[name] = _widened(value, slack).clipped(0, highest)
            differences[name] = _widened(_paired(difference, value, logging, covariance), slack).clipped(
                -highest, highest
            )
        return OffPolicyEstimates(
            logging=logging.clipped(0, highest),
            values=values,
            differences=differences,
            mean_weight=mean_weight,
            unsupported=lacking,
            rows=int(n),
            effective_rows=effective_rows,
            effective_rewards=effective_rewards,
            buckets=int(np.count_nonzero(bucket_weights)),
        )


def _degrees(mass: np.ndarray) -> float:
    """Return one less than Kish's effective number of buckets, given each one's weight."""
    return float(np.fmax(safe_divide(mass.sum() ** 2, mass @ mass) - 1, 1))


def _widened(estimate: Estimate, slack: float) -> Estimate:
    return estimate.with_margins(estimate.value - estimate.low + slack, estimate.high - estimate.value + slack)


def _paired(difference: Estimate, value: Estimate, logging: Estimate, covariance: float) -> Estimate:
    """Return `value` - `logging` with the MOVER interval, but with no side shorter than the jackknife's own.

    Where the two are closely correlated, a long side of one would otherwise cancel a short side of the other.
    """
    correlation = np.nan_to_num(safe_divide(covariance, value.error * logging.error)).clip(-1, 1)
    correlations = np.array([[1, correlation], [correlation, 1]])
    mover = mover_interval(difference, [value, logging], np.array([1, -1]), correlations)
    sides = np.maximum([mover.value - mover.low, mover.high - mover.value], difference.margin())
    return difference.with_margins(*sides)


@dataclasses.dataclass(frozen=True)
class _RewardShape:
    """The distribution of the log's rewards. `size` is sum(r^3) / sum(r^2), which is 1 for clicks."""

    mean: float
    mean_square: float
    size: float

    def corrected(self, estimate: Estimate, effective_rows: float, heavy_share: float) -> Estimate:
        """Return a weighted mean of rewards with an interval that allows for their being rare.

        The lower end is that of a gamma distribution with the estimate's mean and variance (Fay and Feuer 1997).

        The upper end must allow for the few heavy rows having earned nothing, which makes the estimate and its variance
        both too low. So the variance is raised toward the one that it would have if rewards fell on light and heavy
        rows alike, the more so the fewer they are. It then gets the score correction of a reward on a heavy row.

        Args:
            estimate: The mean, with its jackknife interval.
            effective_rows: The effective sample size of its weights.
            heavy_share: The share of all weight that a typical heavy row has: sum(w^3) / sum(w^2) / sum(w), capped.
        """
        level, step = max(estimate.value, 0), heavy_share * self.size
        scale = safe_divide((estimate.margin() / ndtri(1 - ALPHA / 2)) ** 2, level)
        low = np.nan_to_num(scale * gammaincinv(safe_divide(level, scale), ALPHA / 2))

        by_design = safe_divide(max(self.mean_square * level / self.mean - level**2, 0), effective_rows)
        events = level / step
        variance = (events * estimate.error**2 + PRIOR_EVENTS * by_design) / (events + PRIOR_EVENTS)
        raised = dataclasses.replace(estimate, value=level, error=np.maximum(estimate.error, np.sqrt(variance)))
        return estimate.with_margins(level - low, raised.with_score_correction(step).high - estimate.value)
