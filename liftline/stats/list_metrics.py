"""Metrics of ranked lists. Each gives every user's numerator and denominator, which are divided only once summed.

Dividing user by user would cancel the weight of anyone with a single relevant item.
"""

import functools
from collections.abc import Callable

import numpy as np

from liftline.stats.clicks import Clicks

Terms = tuple[np.ndarray, np.ndarray]


class Hits:
    """Lists `[users, k]`, padded with -1, beside the same users' relevant items, each of which is worth its weight."""

    def __init__(self, found: np.ndarray, lists: np.ndarray, relevant: Clicks, weights: np.ndarray) -> None:
        self.found, self.gains, self.k = found, np.where(found, weights[lists], 0.0), lists.shape[1]
        self.judged, self.count = relevant.degrees > 0, np.maximum(relevant.degrees, 1)
        self.most_hits = np.minimum(self.count, self.k)
        self.discounts = 1 / np.log2(np.arange(self.k) + 2)
        self._relevant, self._weights = relevant, weights

    @staticmethod
    def among(lists: np.ndarray, relevant: Clicks) -> np.ndarray:
        """`found`: whether each listed item is relevant."""
        return relevant.contains(np.arange(len(lists))[:, None], lists)

    def ideal(self, by_rank: np.ndarray, beyond: float = 0.0) -> np.ndarray:
        """Each user's worth if her relevant items came in the best order, times a factor for each rank."""
        rows, worth = self._ideal_order
        rank = np.minimum(np.arange(len(rows)) - self._relevant.indptr[rows], self.k)
        return np.bincount(rows, worth * np.append(by_rank, beyond)[rank], len(self.found))

    @functools.cached_property
    def _ideal_order(self) -> tuple[np.ndarray, np.ndarray]:
        rows, worth = self._relevant.users, self._weights[self._relevant.items]
        return rows, worth[np.lexsort((-worth, rows))]


def dcg(hits: Hits) -> Terms:
    return hits.gains @ hits.discounts, hits.judged


def ndcg(hits: Hits) -> Terms:
    plain_ideal = hits.discounts.cumsum()[hits.most_hits - 1]
    return hits.gains @ hits.discounts / plain_ideal, hits.ideal(hits.discounts) / plain_ideal


def recall(hits: Hits) -> Terms:
    return hits.gains.sum(axis=1) / hits.count, hits.ideal(np.ones(hits.k), beyond=1) / hits.count


def precision(hits: Hits) -> Terms:
    return hits.gains.sum(axis=1) / hits.k, hits.judged


def average_precision(hits: Hits) -> Terms:
    precisions = (hits.gains * hits.found.cumsum(axis=1)) @ (1 / np.arange(1, hits.k + 1))
    return precisions / hits.most_hits, hits.ideal(np.ones(hits.k)) / hits.most_hits


Measure = Callable[[Hits], Terms]
