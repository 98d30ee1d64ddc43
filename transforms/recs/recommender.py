"""A stored model, loaded for making lists. No TensorFlow is needed."""

import threading

import numpy as np
import threadpoolctl

from liftline import threads
from liftline.stats.clicks import Clicks
from liftline.stats.topk import SHORTEST, Catalogue, UpliftCatalogue, top_among, top_scored

MOST_SCANNED = 10**9  # user-item pairs
SAMPLED_USERS, LONGEST_SHORTLISTED = 4096, 200
# Lists are made on threads of our own, and BLAS's limit holds for the whole process.
_BLAS, _ONE_AT_A_TIME = threadpoolctl.ThreadpoolController().select(user_api="blas"), threading.Lock()


class Recommender:
    """One model. Users are given by number, and user -1 is unknown. With `unshown` factors it ranks by uplift.

    Norms rule out no item for a model of chances, so a large one is `shortlisted` to keep time linear.
    """

    def __init__(
        self,
        users: np.ndarray,
        items: np.ndarray,
        fallback: np.ndarray,
        known: np.ndarray,
        unshown: np.ndarray | None = None,
        shortlisted: bool = False,
    ) -> None:
        if not all(factors is None or np.isfinite(factors).all() for factors in (users, items, fallback, unshown)):
            raise ValueError("some factors are not finite")
        self._users, self._items, self._unshown, self._fallback, self.known = users, items, unshown, fallback, known
        self._shortlisted = shortlisted and len(users) * len(items) > MOST_SCANNED
        self._catalogues: dict[tuple[int | bytes | None, ...], Catalogue] = {}

    def lists(
        self,
        users: np.ndarray,
        k: int,
        seen: Clicks | None,
        allowed: np.ndarray | None = None,
        margins: np.ndarray | None = None,
        among: Clicks | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """The best `k` items of each user and their scores, among the item numbers `allowed`. See `Catalogue`.

        `margins` multiply uplifts, and an item whose margin is NaN is left out. So is one outside a known user's
        row of `among`.
        """
        if among is not None:
            rows, items = among.users, among.items
            kept = self._listable(allowed, margins)[items] & (True if seen is None else ~seen.contains(rows, items))
            scores = self.scores(users[rows[kept]], items[kept]) * (1 if margins is None else margins[items[kept]])
            lists, best = top_scored(among.where(kept), scores, k)
            lists[users < 0], best[users < 0] = self.lists(users[users < 0], k, None, allowed, margins)
            return lists, best
        key = k, *(None if each is None else each.tobytes() for each in (allowed, margins))
        with _ONE_AT_A_TIME, _BLAS.limit(limits=1):
            if key not in self._catalogues:
                catalogue = self._catalogue(allowed, margins)
                if self._shortlisted and len(catalogue) > SHORTEST and k <= LONGEST_SHORTLISTED:
                    # Users are numbered by hash, so the first are a random few.
                    catalogue = self._catalogue(catalogue.shortlist(self._users[:SAMPLED_USERS], k), margins)
                self._catalogues[key] = catalogue
            return self._catalogues[key].top(self._factors(users), k, seen, threads=threads.count())

    def scores(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        """Of single pairs."""
        if self._unshown is None:
            return np.asarray(np.einsum("pd,pd->p", self._factors(users), self._items[items]))
        return np.diff(self.chances(users, items))[:, 0]

    def chances(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        """Of an outcome for single pairs, unshown and shown, as [pair, arm]."""
        assert self._unshown is not None
        factors = self._factors(users)
        logits = [np.einsum("pd,pd->p", factors, tower[items]) for tower in (self._unshown, self._items)]
        return np.asarray(np.exp(-np.logaddexp(0, -np.stack(logits, axis=1, dtype=np.float64))))

    def ranked(self, users: np.ndarray, shown: Clicks, k: int) -> np.ndarray:
        """The best `k` of each user's row of `shown`, which may name items past those that the model has."""
        shown = shown.where(np.append(self.known, False)[np.minimum(shown.items, len(self.known))])
        return top_among(self._factors(users), self._items, shown, k)

    def _catalogue(self, allowed: np.ndarray | None, margins: np.ndarray | None) -> Catalogue:
        if self._unshown is None:
            return Catalogue(self._items, self.known if allowed is None else allowed)
        return UpliftCatalogue(self._items, self._unshown, self._listable(allowed, margins), margins)

    def _listable(self, allowed: np.ndarray | None, margins: np.ndarray | None) -> np.ndarray:
        listable = self.known if allowed is None else self.known & np.isin(np.arange(len(self.known)), allowed)
        return listable if margins is None else listable & ~np.isnan(margins)

    def _factors(self, users: np.ndarray) -> np.ndarray:
        return np.where(users[:, np.newaxis] < 0, self._fallback, self._users[users])
