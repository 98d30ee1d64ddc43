"""The exact top-K list of one user, in as few NumPy calls and bytes read as will do.

`TopKIndex` spreads the cost of reading each item's factors over a block of users. For one user that reading is the
whole cost, so this search reads few of them. Two upper bounds on a score rule items out:

    user @ item <= |user| * |item|
    user @ item <= user[head] @ item[head] + |user[rest]| * |item[rest]|

where the head is the few directions in which factors are largest. The first needs no reading, since items are sorted by
norm. Only the items that pass both get their exact score.

References:
    Li, Chan, Yiu and Mamoulis (2017), "FEXIPRO: fast and exact inner product retrieval in recommender systems", SIGMOD.
"""

import math
from collections.abc import Callable

import numpy as np

from liftline.stats.ranking.topk import best_first

HEAD_FACTORS = 31
FIRST_ITEMS = 512  # among which a first threshold is found
MAX_CONTENDERS = 32  # for each place in the list. With more, a higher threshold is sought first
SLACK = 1e-4  # relative to the product of the norms: far more than float32 loses

Worth = Callable[[np.ndarray, np.ndarray], np.ndarray]


class SingleUserIndex:
    """Item factors, prepared to find the best items of one user at a time, whatever she may not get.

    Args:
        item_factors: By [item, factor], in float32.
        sample: The factors of some users. They affect only the speed.
    """

    def __init__(self, item_factors: np.ndarray, sample: np.ndarray) -> None:
        self._factors = np.ascontiguousarray(item_factors)
        # A factor that is huge on one side and tiny on the other would loosen both bounds, so they are evened out.
        of_users, of_items = (
            np.sqrt(np.square(side).mean(axis=0, dtype=np.float64)) for side in (sample, item_factors)
        )
        is_used = (of_users > 0) & (of_items > 0)
        self._scales = np.sqrt(np.divide(of_users, of_items, out=np.ones(len(is_used)), where=is_used)).astype(
            np.float32
        )
        item_factors, sample = item_factors * self._scales, sample / self._scales
        norms = np.linalg.norm(item_factors, axis=1)
        self._items = np.argsort(-norms, stable=True)
        self._norms = norms * np.float32(1 + SLACK)
        self._rising_norms, self._position = self._norms[self._items[::-1]], np.argsort(self._items)

        grams = [side.T @ side for side in (item_factors, sample)]
        directions = np.linalg.eigh(sum(gram.astype(np.float64) / (gram.trace() or 1) for gram in grams))[1]
        self._basis = np.ascontiguousarray(directions[:, -HEAD_FACTORS:], np.float32)
        head = item_factors @ self._basis
        rest = np.linalg.norm(item_factors - head @ self._basis.T, axis=1)
        # In column order, the product with one vector runs along whole cache lines.
        self._bounds = np.asfortranarray(np.column_stack([head, rest + SLACK * norms, SLACK * norms])[self._items])

    def top(
        self,
        user: np.ndarray,
        k: int,
        listable: np.ndarray,
        lifts: np.ndarray | None = None,
        worth: Worth | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return a user's `k` best items and their scores. A short list is not padded.

        Args:
            user: Her factors.
            k: The length of the list.
            listable: A mask of the items that she may get.
            lifts: Sparse scores to add, as one for every item.
            worth: From some items' scores and the items, to what they are ranked by instead. Where that is positive, it
                must rise with the score. Norms then rule out no item.
        """
        scaled = user / self._scales
        head, norm = scaled @ self._basis, math.sqrt(scaled @ scaled)
        rest = scaled - self._basis @ head
        bounding = np.concatenate([head, np.array([math.sqrt(rest @ rest), norm], np.float32)])

        def finished(products: np.ndarray, items: np.ndarray) -> np.ndarray:
            scores = products if lifts is None else products + lifts[items]
            return worth(scores, items) if worth else scores

        def scores_of(items: np.ndarray) -> np.ndarray:
            # Unlike a matrix product, this gives equal factors equal scores wherever they stand.
            return finished(np.vecdot(self._factors.take(items, axis=0), user), items)

        def bounded(stop: int) -> tuple[np.ndarray, np.ndarray]:
            bounds = finished(self._bounds[:stop] @ bounding, self._items[:stop])
            return self._items[:stop], np.maximum(bounds, 0) if worth else bounds

        def reached_by_k(items: np.ndarray, bounds: np.ndarray) -> float:
            likeliest = items[bounds.argpartition(-2 * k)[-2 * k :]] if len(items) > 2 * k else items
            return float(np.sort(scores_of(likeliest))[-k]) if len(items) >= k else -math.inf

        items, bounds = bounded(max(FIRST_ITEMS, 4 * k))
        is_listable = listable[items]
        threshold = reached_by_k(items[is_listable], bounds[is_listable])

        needed_norm = np.float32(0 if worth else min(max(threshold, 0) / (norm + 1e-30), 1e30))
        if (stop := len(self._items) - int(self._rising_norms.searchsorted(needed_norm))) > len(items):
            items, bounds = bounded(stop)
        stop, places = len(items), (bounds >= threshold).nonzero()[0]
        places = places[listable[items[places]]]
        items, bounds = items[places], bounds[places]
        if len(items) > MAX_CONTENDERS * k:
            threshold = max(threshold, reached_by_k(items, bounds))
            items = items[bounds >= threshold]

        if lifts is not None and stop < len(self._items):  # Past `stop`, only a lift can bring an item into the list.
            bounds = norm * self._norms
            bounds += lifts
            lifted = (bounds >= threshold).nonzero()[0]
            items = np.concatenate([items, lifted[(self._position[lifted] >= stop) & listable[lifted]]])
        scores = scores_of(items)
        best = best_first(items, scores, k)
        return items[best], scores[best]
