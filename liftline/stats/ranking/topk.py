"""Exact top-K lists from factors, without ever holding a users x items matrix.

A list is a pair of arrays by [user, rank]: item indices and their scores, best first. Ties go to the lower item
index, and a short list ends in item -1 with score -inf.

`TopKIndex` searches the whole catalogue (maximum inner product search), and can add sparse scores to the products.
`top_scored` ranks only each user's own candidates.
"""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
from scipy.sparse import csr_array

from liftline.stats.ranking import csr
from liftline.stats.ranking.backend import NUMPY, Array, Backend
from liftline.stats.ranking.factorization import SparseFactors, dot_products

USERS_PER_BLOCK, FIRST_CHUNK_ITEMS, MAX_CHUNK_ITEMS = 1024, 512, 1024
GPU_USERS_SCALE, GPU_ITEMS_SCALE = 4, 16  # A GPU pays for each call, however small.
MIN_SHORTLIST = 4096
SHORTLIST_RECALL = 0.99  # the share of the entries of exact lists that a shortlist must hold
_NORM_SLACK = 1 + 1e-4  # A float32 dot product can pass the product of the norms by a little.
_LOWEST = np.finfo(np.float32).min


class TopKIndex:
    """Item factors, prepared once to find the best items of any number of users.

    Items are scanned in chunks, by falling norm. A score is at most `|user| * |item|` (Cauchy-Schwarz), so a user
    leaves the scan once that bound is below her K-th best score so far.

    Args:
        item_factors: By [item, factor].
        allowed: The items that may be listed, as a mask or as indices, which may repeat. None allows all.
        backend: Scores each chunk, and finds the entries that may enter a list. The lists stay on the host.
    """

    def __init__(self, item_factors: np.ndarray, allowed: np.ndarray | None = None, backend: Backend = NUMPY) -> None:
        factors = _checked_float32(item_factors, "item")
        items = np.arange(len(factors))
        if allowed is not None:
            items = np.unique(items[allowed]) if len(allowed) else items[:0]
        norms = _row_norms(factors)[items]
        order = np.argsort(-norms, kind="stable")
        self._items, self._norms = items[order], (norms[order] * _NORM_SLACK).astype(np.float32)
        self._factors = factors[self._items]
        self._backend, self._columns = backend, backend.put(self._factors.T)
        self._position = np.full(len(factors), len(items), np.int32)  # of each item in the scan, or past its end
        self._position[self._items] = np.arange(len(items))

    def __len__(self) -> int:
        return len(self._items)

    def top(
        self,
        user_factors: np.ndarray,
        k: int,
        seen: csr_array | None = None,
        *,
        sparse: SparseFactors | None = None,
        threads: int = 1,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each user's `k` best items and their scores.

        Args:
            user_factors: By [user, factor].
            k: The length of a list.
            seen: The items to leave out, with a row for each of these users.
            sparse: Factors whose scores are added, with a row for each of these users.
            threads: How many blocks of users to scan at once. With several, hold BLAS to one thread, or the two
                pools compete.
        """
        users = _checked_float32(user_factors, "user")
        if seen is None:
            seen = csr_array((len(users), len(self._position)), dtype=bool)
        if seen.shape[0] != len(users):
            raise ValueError(f"There are {len(users)} users, but seen items for {seen.shape[0]}.")
        items, scores = empty_lists(len(users), k)
        length, block_users = min(k, len(self)), USERS_PER_BLOCK * (GPU_USERS_SCALE if self._backend.on_gpu else 1)

        def fill_block(start: int) -> None:
            rows = slice(start, start + block_users)
            left_out = seen[rows]
            offsets = csr.with_values(left_out, np.full(left_out.nnz, -np.inf))
            if sparse:
                offsets = sparse.users[rows] @ sparse.items + offsets
            best = self._scan(users[rows], length, offsets)
            items[rows, :length], scores[rows, :length] = _unpack(best[:, ::-1])

        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(fill_block, range(0, len(users) if length else 0, block_users)))
        return items, scores

    def mean_scanned(self, sample: np.ndarray, k: int) -> float:
        """Return about how many items the norms do not rule out for a user, going by a `sample` of user factors."""
        thresholds = self.top(sample, k)[1][:, -1] / (_row_norms(sample) + 1e-30)
        return float(np.searchsorted(-self._norms, -thresholds, "right").mean())

    def shortlist(self, sample: np.ndarray, k: int) -> np.ndarray:
        """Return the indices of enough items for nearly exact lists, going by a `sample` of user factors.

        Items are ordered by how near they come to a list of the first half of the sample. The second half decides
        where to cut, so that the shortlist holds `SHORTLIST_RECALL` of their exact lists.
        """
        items, scores = self.top(sample, k)
        half = len(sample) // 2
        users, threshold = _checked_float32(sample[:half], "user"), scores[:half, -1:]
        chunks = (slice(start, start + MAX_CHUNK_ITEMS) for start in range(0, len(self), MAX_CHUNK_ITEMS))
        nearness = np.concatenate([np.max(np.asarray(self._scores(users, chunk)) - threshold, 0) for chunk in chunks])
        order = np.argsort(-nearness, stable=True)
        needed = np.quantile(np.argsort(order)[self._position[items[half:]]], SHORTLIST_RECALL)
        return np.asarray(self._items[order[: max(int(needed) + 1, MIN_SHORTLIST)]])

    def _scores(self, users: np.ndarray, positions: slice) -> Array:
        """Return the scores by [user, item], for the items at these positions of the scan."""
        return self._backend.put(users) @ self._columns[:, positions]

    def _scan(self, users: np.ndarray, k: int, offsets: csr_array) -> np.ndarray:
        """Return the packed entries of each user's list, worst first. `offsets` are added to the scores."""
        best = np.full((len(users), k), _NO_ENTRY)
        threshold = np.full(len(users), _LOWEST)  # each user's k-th best score so far
        user_norms, scanned = _row_norms(users).astype(np.float32), np.zeros(len(users), np.int32)
        # By position in the scan, with a last column for all the items that are not allowed.
        by_position = csr_array(
            (offsets.data, self._position[offsets.indices], offsets.indptr), (len(users), len(self) + 1)
        ).tocsc()
        rows_of, values = by_position.indices, by_position.data
        positions = np.repeat(np.arange(len(self) + 1, dtype=np.int32), np.diff(by_position.indptr))

        backend, scale = self._backend, GPU_ITEMS_SCALE if self._backend.on_gpu else 1
        start, stop = 0, min(max(scale * FIRST_CHUNK_ITEMS, 2 * k), len(self))
        while start < len(self):
            is_active = user_norms * self._norms[start] >= threshold
            active = np.flatnonzero(is_active)
            if not len(active):
                break
            scores, scanned[active] = self._scores(users[active], slice(start, stop)), stop

            chunk: slice | np.ndarray = slice(by_position.indptr[start], by_position.indptr[stop])
            if len(active) < len(users):
                chunk = by_position.indptr[start] + np.flatnonzero(is_active[rows_of[chunk]])
            row_starts = (np.cumsum(is_active) - 1) * scores.shape[1] - start
            scores = backend.add_at(scores, row_starts[rows_of[chunk]] + positions[chunk], values[chunk])

            if start == 0:
                threshold = np.maximum(backend.kth_largest(scores, k), _LOWEST)
            places, contenders = backend.at_least(scores, threshold[active])
            rows, columns = np.divmod(places, stop - start)
            if len(rows):
                entries = _pack(self._items[start + columns], contenders)
                changed = _merge(best, active[rows], entries)
                threshold[changed] = np.maximum(_unpack(best[changed, 0])[1], _LOWEST)
            start, stop = stop, min(stop + min(stop, scale * MAX_CHUNK_ITEMS), len(self))

        # Past the point at which a user left the scan, only a positive offset can lift an item into her list.
        rest = slice(by_position.indptr[scanned.min()], by_position.indptr[-2])
        rows, columns, lifts = rows_of[rest], positions[rest], values[rest]
        hopeful = np.flatnonzero(columns >= scanned[rows])
        rows, columns, lifts = rows[hopeful], columns[hopeful], lifts[hopeful]
        hopeful = np.flatnonzero(lifts + user_norms[rows] * self._norms[columns] >= threshold[rows])
        if len(hopeful):
            hopeful = hopeful[np.argsort(rows[hopeful], stable=True)]
            rows, columns = rows[hopeful], columns[hopeful]
            scores = dot_products(users, self._factors, rows, columns) + lifts[hopeful]
            _merge(best, rows, _pack(self._items[columns], scores))
        return np.sort(best)


class UpliftTopKIndex(TopKIndex):
    """Ranks by uplift: `(sigmoid(user @ shown[i]) - sigmoid(user @ unshown[i])) * margins[i]`.

    Norms bound no such score, so every item is scanned.

    Args:
        shown: The item factors of the tower that predicts an outcome after an impression.
        unshown: Those of the tower that predicts one without.
        allowed: As for `TopKIndex`.
        margins: What an outcome of each item is worth. None is 1 for all.
        backend: As for `TopKIndex`.
    """

    def __init__(
        self,
        shown: np.ndarray,
        unshown: np.ndarray,
        allowed: np.ndarray,
        margins: np.ndarray | None,
        backend: Backend = NUMPY,
    ) -> None:
        super().__init__(shown, allowed, backend)
        self._norms = np.full(len(self), np.inf)
        # `sigmoid(x) = (tanh(x / 2) + 1) / 2`, and tanh is the quicker.
        towers = self._factors, _checked_float32(unshown, "item")[self._items]
        self._half_towers = [backend.put(tower.T / 2) for tower in towers]
        margins = np.ones(len(self)) if margins is None else margins[self._items]
        self._half_margins = backend.put(margins.astype(np.float32) / 2)

    def _scores(self, users: np.ndarray, positions: slice) -> Array:
        factors = self._backend.put(users)
        scores, unshown = (self._backend.tanh(factors @ tower[:, positions]) for tower in self._half_towers)
        scores -= unshown
        scores *= self._half_margins[positions]
        return scores


def top_scored(candidates: csr_array, scores: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each user's `k` best items and their scores, from a score for each pair of `candidates`."""
    users, scores = csr.row_indices(candidates), np.asarray(scores)
    if candidates.nnz > 2 * k * candidates.shape[0]:
        # Sorting plain integers is ten times quicker than finding an order, so that first rules out most pairs.
        keys = (users.astype(np.int64) << 32) - _sortable_bits(
            (scores.astype(np.float32) + np.float32(0)).view(np.int32)
        )
        last = np.minimum(candidates.indptr[:-1].astype(np.int64) + k, candidates.indptr[1:]) - 1
        contenders = keys <= np.sort(keys)[last][users]
        candidates, scores, users = csr.filter_pairs(candidates, contenders), scores[contenders], users[contenders]
    order = np.lexsort((-scores, users))
    ranks = np.arange(candidates.nnz) - candidates.indptr[users]
    listed = ranks < k
    places, pairs = (users[listed], ranks[listed]), order[listed]
    items, best_scores = empty_lists(candidates.shape[0], k)
    items[places], best_scores[places] = candidates.indices[pairs], scores[pairs]
    return items, best_scores


def best_first(items: np.ndarray, scores: np.ndarray, k: int) -> np.ndarray:
    """Return the places of the `k` best of one user's `items`, in the order of a list."""
    if len(scores) <= k + 32:
        return np.lexsort((items, -scores))[:k]
    contenders = (scores >= np.partition(scores, -k)[-k]).nonzero()[0]
    return contenders[np.lexsort((items[contenders], -scores[contenders]))[:k]]


def empty_lists(n_users: int, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the items and the scores of lists that are all padding."""
    return np.full((n_users, k), -1, np.int32), np.full((n_users, k), -np.inf, np.float32)


def _merge(best: np.ndarray, rows: np.ndarray, entries: np.ndarray) -> np.ndarray:
    """Merge packed `entries` into their `rows` of `best`, and return the distinct rows. `rows` must be sorted.

    Each row keeps its length, and has its worst entry first.
    """
    changed, first, counts = np.unique(rows, return_index=True, return_counts=True)
    extra = counts.max()
    merged = np.full((len(changed), extra + best.shape[1]), _NO_ENTRY)
    merged[:, extra:] = best[changed]
    slots = np.repeat(np.arange(len(changed)) * merged.shape[1] - first, counts) + np.arange(len(rows))
    merged.ravel()[slots] = entries
    merged.partition(extra)
    best[changed] = merged[:, extra:]
    return changed


def _pack(items: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Return one int64 for each entry, which is larger for a higher score and then for a lower item."""
    bits = (scores + np.float32(0)).view(np.int32)  # Adding zero turns -0.0 into 0.0.
    return (_sortable_bits(bits).astype(np.int64) << 32) | (~items).astype(np.uint32)


def _unpack(entries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the items and the scores of packed entries."""
    return ~entries.astype(np.int32), _sortable_bits((entries >> 32).astype(np.int32)).view(np.float32)


def _sortable_bits(bits: np.ndarray) -> np.ndarray:
    """Make the bits of floats sort as the floats do. This is its own inverse."""
    return np.asarray(bits ^ ((bits >> 31) & 0x7FFFFFFF))


_NO_ENTRY = _pack(np.array([-1]), np.array([-np.inf], np.float32))[0]


def _row_norms(factors: np.ndarray) -> np.ndarray:
    return np.asarray(np.sqrt(np.einsum("nd,nd->n", factors, factors, dtype=np.float64)))


def _checked_float32(factors: np.ndarray, side: str) -> np.ndarray:
    """Return the factors as float32, or raise if any is not finite."""
    if not np.isfinite(factors).all():
        raise FloatingPointError(f"Some {side} factors are not finite, so the model is damaged. Train it again.")
    return np.asarray(factors, np.float32)
