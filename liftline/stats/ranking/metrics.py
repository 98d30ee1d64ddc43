"""Ranking metrics at K, plain and weighted by inverse propensity, as sums that shards can merge.

Every metric is a ratio of two sums over the users who have a relevant item in the test:

    metric = sum_u numerator(u) / sum_u denominator(u)

The plain form gives every relevant item the weight `w = 1`, and is the textbook mean over users. On held-out clicks
it favours popular items, since those were seen more. The weighted form sets `w = 1 / propensity`. Its estimand is
the metric on all the items that users like, seen or not:

- `dcg` and `precision` divide by the number of users. They are inverse propensity scoring (IPS) estimators, up to
  a constant factor that is the same for all models, because propensities are only relative.
- `ndcg`, `recall` and `map` divide by a weighted sum too, which cancels that factor. They are self-normalised
  (SNIPS) estimators. The division comes after the sums, since user by user it would cancel the weight of anyone
  with a single relevant item.

Weighted metrics are only as right as the propensities. Intervals are a grouped jackknife over buckets of users.

In the formulas, `r` is a rank from 1 to K, `hit[r]` is 1 if the item there is relevant, `w[r]` is that item's
weight, `n` is the user's number of relevant items, and `v[1] >= v[2] >= ... >= v[n]` are their weights.

To add a metric, write a function from `Hits` to each user's numerator and denominator, and name it in
`LIST_METRICS`. It then gets its weighted form, slices, intervals and paired differences.

References:
    Schnabel et al. (2016), "Recommendations as treatments: debiasing learning and evaluation", ICML.
    Yang et al. (2018), "Unbiased offline recommender evaluation for missing-not-at-random implicit feedback", RecSys.
    Swaminathan and Joachims (2015), "The self-normalized estimator for counterfactual learning", NeurIPS.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Self

import numpy as np
from scipy.sparse import csr_array

from liftline.stats.common.intervals import (
    JACKKNIFE_BUCKETS,
    Estimate,
    Metric,
    jackknife_buckets,
    jackknife_replicates,
    safe_divide,
)
from liftline.stats.ranking import csr

SLICES = ("all", "head", "tail")
REPEAT_SLICES = ("repeat", "first")  # follow those, where lists may hold what their users have clicked before
COLD_ITEMS, COLD_USERS = "cold_items", "cold_users"  # the slices of those that a model has no clicks of
HEAD_SHARE = 0.2
WEIGHT_ETA, WEIGHT_CLIP = 0.75, 0.05  # milder weights ranked models unlike the truth, in simulations

RatioTerms = tuple[np.ndarray, np.ndarray]  # each user's numerator and denominator


def find_hits(lists: np.ndarray, relevant: csr_array) -> np.ndarray:
    """Return whether each item of the `lists` is among its user's `relevant` items. Padding never is."""
    return csr.contains(relevant, np.arange(len(lists))[:, None], lists)


class Hits:
    """Users' lists beside their relevant items: all that a metric needs.

    Args:
        is_hit: By [user, rank], from `find_hits`.
        lists: Item indices by [user, rank], padded with -1.
        relevant: The same users' relevant items. Any values multiply the `weights`, which gives graded relevance.
        weights: What each item is worth where it is relevant.

    Attributes:
        k: The length of a list.
        gains: By [user, rank]: the item's weight if it is relevant, and otherwise 0.
        discounts: By rank: `1 / log2(r + 1)`.
        has_relevant: Whether each user has a relevant item. Any other must add 0 to both sums.
        n_relevant: Each user's number of relevant items, but at least 1, so that it can divide.
        max_hits: The most hits that each list could have: `min(n_relevant, k)`.
    """

    def __init__(self, is_hit: np.ndarray, lists: np.ndarray, relevant: csr_array, weights: np.ndarray) -> None:
        counts = csr.row_counts(relevant)
        self.is_hit = is_hit
        self.k = lists.shape[1]
        self.gains = np.where(is_hit, weights[lists], 0.0)
        if relevant.dtype != bool:
            self.gains *= csr.values_at(relevant, np.arange(len(lists))[:, None], lists)
        self.discounts = 1 / np.log2(np.arange(self.k) + 2)
        self.has_relevant = counts > 0
        self.n_relevant = np.maximum(counts, 1)
        self.max_hits = np.minimum(self.n_relevant, self.k)
        self._relevant, self._weights = relevant, weights

    def ideal_gain(self, by_rank: np.ndarray, beyond_k: float = 0.0) -> np.ndarray:
        """Return each user's `sum_r v[r] * by_rank[r]`: the gain of the best possible list.

        Relevant items that do not fit into the list count `beyond_k` times.
        """
        users, gains = self._ideal_order
        ranks = np.minimum(np.arange(len(users)) - self._relevant.indptr[users], self.k)
        return np.bincount(users, gains * np.append(by_rank, beyond_k)[ranks], len(self.is_hit))

    @functools.cached_property
    def _ideal_order(self) -> tuple[np.ndarray, np.ndarray]:
        """The user and the weight of each relevant pair, with each user's heaviest first."""
        users, gains = csr.row_indices(self._relevant), self._weights[self._relevant.indices] * self._relevant.data
        return users, gains[np.lexsort((-gains, users))]


def dcg(hits: Hits) -> RatioTerms:
    """Return the terms of discounted cumulative gain: `sum_r hit[r] * w[r] / log2(r + 1)`, over 1.

    References:
        Järvelin and Kekäläinen (2002), "Cumulated gain-based evaluation of IR techniques", ACM TOIS.
    """
    return hits.gains @ hits.discounts, hits.has_relevant


def ndcg(hits: Hits) -> RatioTerms:
    """Return the terms of normalised DCG: the list's DCG, over that of the best list, `sum_r v[r] / log2(r + 1)`.

    Both are divided by the best list's unweighted DCG, so that each user counts once in the plain form.
    """
    plain_ideal = hits.discounts.cumsum()[hits.max_hits - 1]
    return hits.gains @ hits.discounts / plain_ideal, hits.ideal_gain(hits.discounts) / plain_ideal


def recall(hits: Hits) -> RatioTerms:
    """Return the terms of recall: `sum_r hit[r] * w[r] / n`, over the mean weight of all `n` relevant items."""
    return hits.gains.sum(axis=1) / hits.n_relevant, hits.ideal_gain(np.ones(hits.k), beyond_k=1) / hits.n_relevant


def precision(hits: Hits) -> RatioTerms:
    """Return the terms of precision: `sum_r hit[r] * w[r] / K`, over 1."""
    return hits.gains.sum(axis=1) / hits.k, hits.has_relevant


def average_precision(hits: Hits) -> RatioTerms:
    """Return the terms of mean average precision: `sum_r hit[r] * w[r] * (hits up to r) / r`, over `sum_r v[r]`.

    Both are divided by `min(n, K)`. The hits up to a rank are not weighted, so the weighted form removes only a
    part of the bias for a user with several relevant items.
    """
    precisions = (hits.gains * hits.is_hit.cumsum(axis=1)) @ (1 / np.arange(1, hits.k + 1))
    return precisions / hits.max_hits, hits.ideal_gain(np.ones(hits.k)) / hits.max_hits


LIST_METRICS: dict[str, Callable[[Hits], RatioTerms]] = {
    "dcg": dcg,
    "ndcg": ndcg,
    "recall": recall,
    "precision": precision,
    "map": average_precision,
}
METRICS = (*LIST_METRICS, *(f"{name}_weighted" for name in LIST_METRICS))


def tail_items(clickers: np.ndarray, unlogged: int = 0) -> np.ndarray:
    """Return a mask of the items outside the most clicked fifth. Ties go to the head by lower index.

    The fifth is of the log's items, so it does not grow with the `unlogged` ones, which have only attributes.
    """
    tail = np.ones(len(clickers), bool)
    tail[np.argsort(-clickers, kind="stable")[: int(np.ceil(HEAD_SHARE * (len(clickers) - unlogged)))]] = False
    return tail


def gini(counts: np.ndarray) -> float:
    """Return the Gini coefficient of how often items are listed: 0 if equally, and near 1 if a few take all places."""
    n = len(counts)
    return float(safe_divide((2.0 * np.arange(n) - n + 1) @ np.sort(counts), float(n) * counts.sum()))


@dataclasses.dataclass(frozen=True, eq=False)
class RankingSums:
    """What one model's lists add up to. Sums of disjoint sets of users merge with `+`.

    Attributes:
        terms: By [jackknife bucket, slice, metric, numerator or denominator].
        times_listed: How many lists hold each item.
        weight_moments: The relevant pairs' count, sum of weights and sum of squared weights.
        slices: The names of the slices in `terms`.
    """

    terms: np.ndarray
    times_listed: np.ndarray
    weight_moments: np.ndarray
    slices: tuple[str, ...] = SLICES

    @classmethod
    def from_lists(
        cls,
        lists: np.ndarray,
        relevant: csr_array,
        user_keys: np.ndarray,
        propensities: np.ndarray,
        tail: np.ndarray,
        repeats: csr_array | None = None,
        cold: tuple[np.ndarray, np.ndarray] | None = None,
    ) -> Self:
        """Sum the terms of every metric over some users.

        Args:
            lists: Distinct item indices by [user, rank], padded with -1. For a test on randomly shown items, take
                them from `topk.top_scored`.
            relevant: The same users' relevant items.
            user_keys: The users' 64-bit keys, which decide their jackknife buckets.
            propensities: Of each item. They are all 1 for a test on randomly shown items.
            tail: From `tail_items`. A slice keeps the lists whole, and counts only its own items as relevant.
            repeats: Those of the relevant pairs that were clicked before. If given, they add the `REPEAT_SLICES`.
            cold: Masks of these users and of the items that have no clicks. They add `COLD_USERS` and `COLD_ITEMS`.
        """
        weights = 1 / np.asarray(propensities, np.float64)
        is_hit = find_hits(lists, relevant)
        # For each slice: which listed and which relevant pairs are in it.
        users, items = csr.row_indices(relevant), relevant.indices
        parts = {"head": (~tail[lists], ~tail[items]), "tail": (tail[lists], tail[items])}
        if repeats is not None:
            listed, is_repeat = find_hits(lists, repeats), csr.contains(repeats, users, items)
            parts |= zip(REPEAT_SLICES, [(listed, is_repeat), (~listed, ~is_repeat)], strict=True)
        if cold is not None:
            parts |= {COLD_USERS: (cold[0][:, None], cold[0][users]), COLD_ITEMS: (cold[1][lists], cold[1][items])}
        by_slice = [_user_terms(is_hit, lists, relevant, weights)] + [
            _user_terms(is_hit & listed, lists, csr.filter_pairs(relevant, pairs), weights)
            for listed, pairs in parts.values()
        ]
        terms = np.zeros((JACKKNIFE_BUCKETS, len(by_slice), len(METRICS), 2))
        np.add.at(terms, jackknife_buckets(user_keys), np.stack(by_slice, axis=1))
        times_listed = np.bincount(lists[lists >= 0], minlength=relevant.shape[1])
        pair_weights = weights[relevant.indices] * relevant.data
        moments = np.array([len(pair_weights), pair_weights.sum(), pair_weights @ pair_weights])
        return cls(terms, times_listed, moments, ("all", *parts))

    def __add__(self, other: "RankingSums") -> "RankingSums":
        return RankingSums(
            self.terms + other.terms,
            self.times_listed + other.times_listed,
            self.weight_moments + other.weight_moments,
            self.slices,
        )

    @property
    def users(self) -> int:
        """The number of users who have a relevant item."""
        return int(self._users_by_bucket.sum())

    def metrics(self, model: str = "") -> list[Metric]:
        """Return every ranking metric by slice with its interval, then the three that have none.

        Those are the share of items in any list, the `gini` of their listings, and Kish's effective sample size of
        the weighted test pairs, `sum(w) ** 2 / sum(w ** 2)`.
        """
        _, total, squares = self.weight_moments
        without_interval: dict[str, float | np.ndarray] = {
            "coverage": safe_divide(np.count_nonzero(self.times_listed), len(self.times_listed)),
            "gini": gini(self.times_listed),
            "effective_sample_size": safe_divide(total**2, squares),
        }
        return _metric_rows(self._replicates(self._users_by_bucket > 0), self.slices, "", model) + [
            Metric(name, Estimate(float(value)), model=model) for name, value in without_interval.items()
        ]

    def differences(self, baseline: "RankingSums", model: str = "") -> list[Metric]:
        """Return this model's metrics minus those of `baseline`, paired by user, as `ndcg_difference` and so on."""
        used = self._users_by_bucket + baseline._users_by_bucket > 0
        return _metric_rows(self._replicates(used) - baseline._replicates(used), self.slices, "_difference", model)

    @property
    def _users_by_bucket(self) -> np.ndarray:
        return self.terms[:, SLICES.index("all"), METRICS.index("dcg"), 1]

    def _replicates(self, used_buckets: np.ndarray) -> np.ndarray:
        """Return the metrics by [jackknife replicate, slice, metric]."""
        sums = jackknife_replicates(self.terms, used_buckets)
        return safe_divide(sums[..., 0], sums[..., 1])


def _user_terms(is_hit: np.ndarray, lists: np.ndarray, relevant: csr_array, weights: np.ndarray) -> np.ndarray:
    """Return the terms by [user, metric in the order of `METRICS`, numerator or denominator]."""
    plain, weighted = Hits(is_hit, lists, relevant, np.ones_like(weights)), Hits(is_hit, lists, relevant, weights)
    terms = [metric(hits) for hits in (plain, weighted) for metric in LIST_METRICS.values()]
    return np.array(terms).transpose(2, 0, 1)


def _metric_rows(replicates: np.ndarray, slices: tuple[str, ...], suffix: str, model: str) -> list[Metric]:
    """Return a row of metrics.csv for each slice and metric."""
    return [
        Metric(name + suffix, Estimate.from_replicates(replicates[:, row, column]), model=model, slice=slice_name)
        for row, slice_name in enumerate(slices)
        for column, name in enumerate(METRICS)
    ]
