"""Ranking metrics as functions of sums that shards can merge.

Every metric is a ratio of two sums over the users who have a relevant item. The weighted forms count an item
`1 / propensity` times. Weighted NDCG, recall and MAP divide by the weighted ideal only after summing over
users: dividing user by user would cancel the weight of anyone with a single relevant item.
"""

import dataclasses

import numpy as np

from liftline.stats.clicks import Clicks
from liftline.stats.intervals import BUCKETS, Estimate, Metric, buckets, ratio, replicates

PLAIN = ("dcg", "ndcg", "recall", "precision", "map")
METRICS = (*PLAIN, *(f"{name}_weighted" for name in PLAIN))
SLICES = ("all", "head", "tail")
HEAD_SHARE = 0.2
WEIGHT_ETA, WEIGHT_CLIP = 0.75, 0.05  # milder weights ranked models unlike the truth, in simulations


def tail_items(clickers: np.ndarray) -> np.ndarray:
    """A mask of the items outside the most clicked fifth. Ties go to the head by lower index."""
    tail = np.ones(len(clickers), bool)
    tail[np.argsort(-clickers, kind="stable")[: int(np.ceil(HEAD_SHARE * len(clickers)))]] = False
    return tail


def user_terms(lists: np.ndarray, relevant: Clicks, weights: np.ndarray) -> np.ndarray:
    """Each user's numerator and denominator of each `PLAIN` metric, as `[users, metrics, 2]`."""
    n_users, k = lists.shape
    discounts = 1 / np.log2(np.arange(k) + 2)
    hits = relevant.contains(np.arange(n_users)[:, None], lists)
    gains = np.where(hits, weights[lists], 0.0)
    dcg, found = gains @ discounts, gains.sum(axis=1)
    precisions = (gains * hits.cumsum(axis=1)) @ (1 / np.arange(1, k + 1))

    rows, worth = relevant.users, weights[relevant.items]
    worth = worth[np.lexsort((-worth, rows))]
    ideal_rank = np.minimum(np.arange(len(rows)) - relevant.indptr[rows], k)
    ideal_dcg = np.bincount(rows, worth * np.append(discounts, 0)[ideal_rank], n_users)
    ideal_found = np.bincount(rows, worth * (ideal_rank < k), n_users)

    judged, count = relevant.degrees > 0, np.maximum(relevant.degrees, 1)
    most_hits = np.minimum(count, k)
    plain_ideal = discounts.cumsum()[most_hits - 1]
    terms = (
        (dcg, judged),
        (dcg / plain_ideal, ideal_dcg / plain_ideal),
        (found / count, np.bincount(rows, worth, n_users) / count),
        (found / k, judged),
        (precisions / most_hits, ideal_found / most_hits),
    )
    return np.array(terms).transpose(2, 0, 1)


@dataclasses.dataclass(frozen=True, eq=False)
class RankingSums:
    """What one model's lists add up to. Each user must be in one block only."""

    terms: np.ndarray  # [bucket, slice, metric, numerator or denominator]
    listed: np.ndarray  # how many lists hold each item
    weights: np.ndarray  # the relevant pairs' count, sum of weights and sum of squared weights

    @classmethod
    def zero(cls, n_items: int) -> "RankingSums":
        terms = np.zeros((BUCKETS, len(SLICES), len(METRICS), 2))
        return cls(terms, np.zeros(n_items, np.int64), np.zeros(3))

    @classmethod
    def of(
        cls,
        lists: np.ndarray,
        relevant: Clicks,
        user_keys: np.ndarray,
        propensities: np.ndarray,
        tail: np.ndarray,
    ) -> "RankingSums":
        """From lists `[users, k]` of distinct items, padded with -1, and the same users' relevant items.

        A slice keeps the lists whole and counts only its own items as relevant. For a test on randomly
        shown items, take the lists from `topk.top_among` and give propensities of 1.
        """
        weights, in_tail = 1 / np.asarray(propensities, np.float64), tail[relevant.items]
        by_slice = [
            np.hstack([user_terms(lists, part, np.ones_like(weights)), user_terms(lists, part, weights)])
            for part in (relevant, relevant.where(~in_tail), relevant.where(in_tail))
        ]
        terms = cls.zero(0).terms
        np.add.at(terms, buckets(user_keys), np.stack(by_slice, axis=1))
        used = weights[relevant.items]
        listed = np.bincount(lists[lists >= 0], minlength=relevant.n_items)
        return cls(terms, listed, np.array([len(used), used.sum(), used @ used]))

    def __add__(self, other: "RankingSums") -> "RankingSums":
        return RankingSums(self.terms + other.terms, self.listed + other.listed, self.weights + other.weights)

    @property
    def users(self) -> int:
        """How many users have a relevant item."""
        return int(self._users_by_bucket.sum())

    def metrics(self, model: str = "") -> list[Metric]:
        """Every ranking metric by slice, then the figures that have no interval."""
        _, total, squares = self.weights
        whole: dict[str, float | np.ndarray] = {
            "coverage": ratio(np.count_nonzero(self.listed), len(self.listed)),
            "gini": gini(self.listed),
            "effective_sample_size": ratio(total**2, squares),
        }
        return _rows(self._figures(self._users_by_bucket > 0), "", model) + [
            Metric(name, Estimate(float(value)), model=model) for name, value in whole.items()
        ]

    def differences(self, baseline: "RankingSums", model: str = "") -> list[Metric]:
        """This model minus `baseline` on the same users, paired, as `ndcg_difference` and so on."""
        used = self._users_by_bucket + baseline._users_by_bucket > 0
        return _rows(self._figures(used) - baseline._figures(used), "_difference", model)

    @property
    def _users_by_bucket(self) -> np.ndarray:
        return self.terms[:, SLICES.index("all"), METRICS.index("dcg"), 1]

    def _figures(self, used: np.ndarray) -> np.ndarray:
        sums = replicates(self.terms, used)
        return ratio(sums[..., 0], sums[..., 1])


def gini(counts: np.ndarray) -> float:
    """0 where every item is listed equally often, and near 1 where a few take all the places."""
    n = len(counts)
    return float(ratio((2.0 * np.arange(n) - n + 1) @ np.sort(counts), float(n) * counts.sum()))


def _rows(figures: np.ndarray, suffix: str, model: str) -> list[Metric]:
    return [
        Metric(name + suffix, Estimate.of(figures[:, row, column]), model=model, slice=part)
        for row, part in enumerate(SLICES)
        for column, name in enumerate(METRICS)
    ]
