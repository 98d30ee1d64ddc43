"""AIPW estimates of what impressions cause, from sums over held-out pairs.

Throughout, A is 1 if a pair was shown, Y is its outcome, e is its propensity, and m_0 and m_1 are a model's
probabilities of an outcome without and with an impression. The model never saw the pairs that it is applied to here.

Every sum is kept by a hash bucket of its cluster, which is the user unless `assignment` finds otherwise. Estimates are
computed on each jackknife replicate of the buckets, so their intervals are clustered, and two estimates subtract
replicate by replicate. An argument named `used` is the mask of the buckets that hold any cluster.
"""

import dataclasses
import math
from collections.abc import Mapping

import numpy as np

from liftline.stats.common.intervals import (
    JACKKNIFE_BUCKETS,
    Estimate,
    jackknife_replicates,
    safe_divide,
    welch_degrees,
)
from liftline.stats.incremental.pairs import SHOWN, UNSHOWN

MIN_UNSHOWN_PROBABILITY = 0.02  # an impression that was more nearly certain than this has too few controls
MAX_HIDDEN_BIAS = 100.0
BISECTION_STEPS = 20
# A bought item suits its buyer better than a model can tell. In simulated shops, leaving such items out of lists
# costs about twice what the model says.
BOUGHT_ITEM_LOSS_FACTOR = 2.0


def ips_weights(arm: np.ndarray, propensity: np.ndarray) -> np.ndarray:
    """Return the inverse propensity score (IPS) weights: 1 / e for a shown pair, and 1 / (1 - e) for an unshown one.

    Under them each arm stands for all pairs. A pair whose arm was certain says nothing about the other arm, and
    gets 0.

    Reference: Horvitz and Thompson (1952), "A generalization of sampling without replacement from a finite universe".
    """
    of_own_arm = np.where(arm == SHOWN, propensity, 1 - propensity)
    return np.where((propensity > 0) & (propensity < 1), 1 / np.maximum(of_own_arm, 1e-300), 0)


@dataclasses.dataclass(frozen=True)
class WeightedArmSums:
    """Weighted sums of some columns over pairs, each indexed by [bucket, arm]. They add up.

    Besides the given columns, `sums` has the sums of the weights, "weight", and of their squares, "squared".
    """

    sums: dict[str, np.ndarray]

    @classmethod
    def from_pairs(
        cls, bucket: np.ndarray, arm: np.ndarray, weight: np.ndarray, **columns: np.ndarray | float
    ) -> "WeightedArmSums":
        """Sum `weight * column` for each of the `columns`."""
        cell = bucket * 2 + arm
        return cls(
            {
                name: np.bincount(cell, weight * column, 2 * JACKKNIFE_BUCKETS).reshape(-1, 2)
                for name, column in ({"weight": 1.0, "squared": weight} | columns).items()
            }
        )

    def __add__(self, other: "WeightedArmSums") -> "WeightedArmSums":
        return WeightedArmSums({name: sums + other.sums[name] for name, sums in self.sums.items()})

    def totals(self, name: str, used: np.ndarray) -> np.ndarray:
        """Return a column's weighted totals, indexed by [replicate, arm]."""
        return jackknife_replicates(self.sums[name], used)

    def means(self, name: str, used: np.ndarray) -> np.ndarray:
        """Return a column's weighted means, indexed by [replicate, arm]."""
        return safe_divide(self.totals(name, used), self.totals("weight", used))

    def mean_difference(self, name: str, used: np.ndarray) -> np.ndarray:
        """Return a column's weighted mean over shown pairs less that over unshown ones, for each replicate."""
        return np.diff(self.means(name, used))[:, 0]

    @property
    def effective_sizes(self) -> np.ndarray:
        """Kish's effective sample size of each arm: how many equally weighted pairs it is worth."""
        return safe_divide(self.sums["weight"].sum(axis=0) ** 2, self.sums["squared"].sum(axis=0))

    @property
    def effective_users(self) -> float:
        """Kish's effective number of buckets in the thinner arm, which is about its clusters while they are few."""
        weight = self.sums["weight"]
        return float(np.nan_to_num(safe_divide(weight.sum(axis=0) ** 2, (weight**2).sum(axis=0))).min())

    @property
    def degrees(self) -> float:
        """The Welch-Satterthwaite degrees of freedom of a difference between the arms."""
        return float(welch_degrees(self.sums["weight"]))


def aipw_means(sums: WeightedArmSums, predicted: np.ndarray, used: np.ndarray) -> np.ndarray:
    """Return the augmented IPS (AIPW) estimate of each arm's mean outcome, indexed by [replicate, arm].

    Estimand: E[Y(a)] for a = 0 and 1, over the population that the weights w in `sums` make each arm stand for.

        mean(m_a)  +  sum(w * (Y - m_a)) / sum(w),   with both sums over the pairs of arm a

    It is doubly robust: consistent if either the propensities or the model is right. The weights are normalised
    within each arm, as in Hajek's estimator.

    Reference: Robins, Rotnitzky and Zhao (1994), "Estimation of regression coefficients when some regressors are not
    always observed".

    Args:
        sums: They must have the column "residual", which is Y - m_a.
        predicted: mean(m_a) over that population, indexed by [replicate, arm].
        used: The buckets that hold any cluster.
    """
    return np.asarray(predicted + sums.means("residual", used))


@dataclasses.dataclass(frozen=True)
class PotentialOutcomes:
    """The estimated outcome rates of some pairs if none were shown and if all were.

    Attributes:
        rates: E[Y(a)], indexed by [replicate, arm].
        effective_sizes: Kish's effective sample size of each arm.
        scale: What an effect is multiplied by, in each replicate: the length of a list, for the effect of a list.
        degrees: The degrees of freedom of the difference.
    """

    rates: np.ndarray
    effective_sizes: np.ndarray
    scale: np.ndarray | float = 1.0
    degrees: float = math.inf

    def effect_replicates(self, bias: float = 1.0) -> np.ndarray:
        """Return `scale * (E[Y(1)] - bias * E[Y(0)])` for each replicate.

        That is the effect if, without any impression, shown pairs were `bias` times as likely to be bought as the
        unshown pairs that they are compared with.
        """
        return np.asarray((self.rates[:, SHOWN] - bias * self.rates[:, UNSHOWN]) * self.scale)

    def effect(self, bias: float = 1.0) -> Estimate:
        """Return the effect under a hidden `bias`, with its 95% interval.

        The interval is the union of the jackknife's and one with Wilson's score correction for rare outcomes. Wilson's
        alone would be narrower on one side, but the effective sizes reflect the heaviest pairs, and the outcomes may
        all lie among light ones.
        """
        skew = np.mean(self.scale) * (1 - 2 * np.clip(self.rates[0], 0, 1)) / self.effective_sizes
        plain = Estimate.from_replicates(self.effect_replicates(bias), self.degrees)
        corrected = plain.with_score_correction(float(skew[SHOWN] - bias * skew[UNSHOWN]))
        low, high = min(plain.low, corrected.low), max(plain.high, corrected.high)
        if not high > low:
            return corrected
        return plain.with_margins(plain.value - low, high - plain.value)

    def overturning_bias(self) -> float:
        """Return the hidden bias at which the effect's interval first holds zero.

        It is 1 if the interval holds zero already, and under 1 for a harmful effect. This is a sensitivity analysis
        on the scale of a risk ratio, in the manner of Cornfield et al. (1959).
        """
        effect = self.effect()
        sign = 1 if effect.low > 0 else -1 if effect.high < 0 else 0

        def stays_significant(log_bias: float) -> bool:
            biased = self.effect(math.exp(sign * log_bias))
            return bool(biased.low > 0 if sign > 0 else biased.high < 0)

        low, high = 0.0, math.log(MAX_HIDDEN_BIAS)
        for _ in range(BISECTION_STEPS):
            middle = (low + high) / 2
            low, high = (middle, high) if stays_significant(middle) else (low, middle)
        return math.exp(sign * low)


def impression_outcomes(sums: WeightedArmSums, used: np.ndarray) -> PotentialOutcomes:
    """Return the potential outcomes of the pairs that were shown, whose difference is the effect of an impression.

    Estimand: the average treatment effect on the treated (ATT), E[Y(1) - Y(0) | A = 1]. Shown pairs weigh 1 and
    unshown ones e / (1 - e), and the effect is the difference between the arms' weighted means of Y - m_0. This is
    `aipw_means` with m_0 as the prediction in both arms, since the shown pairs' own outcomes need no model.

    References: Hirano, Imbens and Ridder (2003), "Efficient estimation of average treatment effects using the
    estimated propensity score", for the weights; `aipw_means` for the augmentation.

    Args:
        sums: With those weights, and the columns "baseline", which is m_0, and "residual", which is Y - m_0.
        used: The buckets that hold any cluster.
    """
    baseline_of_shown = sums.means("baseline", used)[:, [SHOWN]]
    return PotentialOutcomes(aipw_means(sums, baseline_of_shown, used), sums.effective_sizes, degrees=sums.degrees)


@dataclasses.dataclass(frozen=True)
class ListEffectSums:
    """Sums for the effect of showing every user her list under one ranking. They add up.

    Estimand: the mean over users of the sum of Y(1) - Y(0) over the items in her list, if an impression of one item
    changes no other item's outcome. The held-out pairs are a random share of all slots in the lists. So the estimate
    is the `aipw_means` difference over them, with `ips_weights`, times the mean length of a list. Where a pair has
    several occasions each counts, and the effect is that of showing the list on one of them.

    Each pair also has an overlap weight, which is 1 unless one of its arms was very unlikely. It applies to both arms
    alike, so it moves the estimand toward the pairs that can be compared, and creates no effect where there is none.

    References: Sato, Takemori, Singh and Ohkuma (2020), "Unbiased learning for the causal effect of recommendation",
    for the estimand; Li, Morgan and Zaslavsky (2018), "Balancing covariates via propensity score weighting", for
    weights of that kind.

    Attributes:
        residuals: The weighted sums of Y - m_A.
        bucket_sums: Further sums, each indexed by bucket.
    """

    residuals: WeightedArmSums
    bucket_sums: dict[str, np.ndarray]

    @classmethod
    def from_pairs(
        cls,
        bucket: np.ndarray,
        arm: np.ndarray,
        outcome: np.ndarray,
        propensity: np.ndarray,
        predicted: np.ndarray,
        overlap: np.ndarray,
        list_sums: Mapping[str, np.ndarray],
    ) -> "ListEffectSums":
        """Sum over the held-out pairs that are in lists.

        Args:
            bucket: The jackknife bucket of each pair's cluster.
            arm: Each pair's A.
            outcome: Its Y.
            propensity: Its e.
            predicted: m_0 and m_1, indexed by [pair, arm].
            overlap: Its overlap weight.
            list_sums: Sums by bucket over the whole lists: the number of "users" and of filled "slots", and those
                that `serving_adjustment` names.
        """
        residual = outcome - predicted[np.arange(len(arm)), arm]
        residuals = WeightedArmSums.from_pairs(bucket, arm, overlap * ips_weights(arm, propensity), residual=residual)
        columns = {
            "pairs": None,
            "overlap": overlap,
            "predicted_unshown": overlap * predicted[:, UNSHOWN],
            "predicted_shown": overlap * predicted[:, SHOWN],
        }
        pair_sums = {name: np.bincount(bucket, column, JACKKNIFE_BUCKETS) for name, column in columns.items()}
        return cls(residuals, {**pair_sums, **list_sums})

    def __add__(self, other: "ListEffectSums") -> "ListEffectSums":
        bucket_sums = {name: sums + other.bucket_sums[name] for name, sums in self.bucket_sums.items()}
        return ListEffectSums(self.residuals + other.residuals, bucket_sums)

    def ratio(self, numerator: str, denominator: str, used: np.ndarray) -> np.ndarray:
        """Return the ratio of two of the `bucket_sums`, for each replicate."""
        return safe_divide(
            jackknife_replicates(self.bucket_sums[numerator], used),
            jackknife_replicates(self.bucket_sums[denominator], used),
        )

    def potential_outcomes(self, used: np.ndarray) -> PotentialOutcomes:
        """Return the potential outcomes of a slot, with the scale that makes their difference the effect of a list."""
        predicted = [self.ratio(name, "overlap", used) for name in ("predicted_unshown", "predicted_shown")]
        return PotentialOutcomes(
            rates=aipw_means(self.residuals, np.stack(predicted, axis=1), used),
            effective_sizes=self.residuals.effective_sizes,
            scale=self.ratio("slots", "users", used),
            degrees=self.residuals.degrees,
        )

    def serving_adjustment(self, used: np.ndarray) -> float:
        """Return how much more a served list causes than an evaluated one, as the published model predicts it.

        Served lists come from a model that was refitted on all pairs, they lack what the user has bought, and pairs
        with little overlap count in full in them. The sums are of predicted uplift, for a sample of users:

        - "evaluated_uplift" over "evaluated_pairs", in the held-out slots and with overlap weights;
        - "served_uplift" over "served_users", in the served lists;
        - "unfiltered_uplift", in the same lists if bought items stayed in.
        """
        evaluated = self.ratio("evaluated_uplift", "evaluated_pairs", used) * self.ratio("slots", "users", used)
        unfiltered = self.ratio("unfiltered_uplift", "served_users", used)
        # It is negative where the bought items are hits that sell anyway.
        loss = unfiltered - self.ratio("served_uplift", "served_users", used)
        return float(np.nan_to_num(unfiltered - evaluated - np.maximum(BOUGHT_ITEM_LOSS_FACTOR * loss, loss))[0])


def widen_for_adjustment(estimate: Estimate, adjustment: float, applied: float) -> Estimate:
    """Return the estimate moved by `applied`, with an interval that holds with the `adjustment` and without it.

    It is for an adjustment that only a model vouches for. An estimate without an interval is returned as it is.
    """
    if not estimate.margin() > 0:
        return estimate
    lowest, highest = min(0, adjustment, applied), max(0, adjustment, applied)
    error = estimate.error * (1 + (highest - lowest) / 2 / estimate.margin())
    shift = estimate.shift + (lowest + highest) / 2 - applied
    return Estimate(estimate.value + applied, error, estimate.degrees, shift)


def clip_estimate(estimate: Estimate, minimum: float, maximum: float) -> Estimate:
    """Return the estimate with both its value and its interval cut to a range."""
    value = np.clip(estimate.value, minimum, maximum)
    moved = dataclasses.replace(estimate, value=value, shift=estimate.shift + estimate.value - value)
    return moved.clipped(minimum, maximum) if np.isfinite(estimate.low) else moved
