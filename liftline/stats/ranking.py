"""Ranking metrics as functions of sums that shards can merge.

Every metric is a ratio of two sums over the users who have a relevant item. Each has a weighted form too, which counts
an item `1 / propensity` times.
"""

import dataclasses

import numpy as np

from liftline.stats import list_metrics
from liftline.stats.clicks import Clicks
from liftline.stats.intervals import BUCKETS, Estimate, Metric, buckets, ratio, replicates
from liftline.stats.list_metrics import Hits

PLAIN: dict[str, list_metrics.Measure] = {
    "dcg": list_metrics.dcg,
    "ndcg": list_metrics.ndcg,
    "recall": list_metrics.recall,
    "precision": list_metrics.precision,
    "map": list_metrics.average_precision,
}
METRICS = (*PLAIN, *(f"{name}_weighted" for name in PLAIN))
SLICES = ("all", "head", "tail")
HEAD_SHARE = 0.2
WEIGHT_ETA, WEIGHT_CLIP = 0.75, 0.05  # milder weights ranked models unlike the truth, in simulations


def tail_items(clickers: np.ndarray) -> np.ndarray:
    """A mask of the items outside the most clicked fifth. Ties go to the head by lower index."""
    tail = np.ones(len(clickers), bool)
    tail[np.argsort(-clickers, kind="stable")[: int(np.ceil(HEAD_SHARE * len(clickers)))]] = False
    return tail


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
        found, listed_tail = Hits.among(lists, relevant), tail[lists]
        slices = (
            (found, relevant),
            (found & ~listed_tail, relevant.where(~in_tail)),
            (found & listed_tail, relevant.where(in_tail)),
        )
        by_slice = [_terms(own, lists, part, weights) for own, part in slices]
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


def _terms(found: np.ndarray, lists: np.ndarray, relevant: Clicks, weights: np.ndarray) -> np.ndarray:
    """By [user, metric, numerator or denominator]."""
    both = (Hits(found, lists, relevant, each) for each in (np.ones_like(weights), weights))
    return np.array([measure(hits) for hits in both for measure in PLAIN.values()]).transpose(2, 0, 1)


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
