"""Vectors of users and items whose dot products give a model's lists, for a vector store.

A plain factorisation is such vectors already. The default blend adds sparse item-to-item scores, and a model of uplift
is a difference of two sigmoids, so those are approximated in two steps:

1. Item vectors come from a truncated SVD of a sample of users' scores. Each item is weighted by how often it comes
   near the top of a list, since errors elsewhere change no list.
2. A user's vector is the weighted least-squares fit of her scores. It is then moved as little as possible to give the
   exact scores of her best items, and to keep below those any others that it would put among them.

With `--repeats`, most of a list is the user's own items, which have no structure of low rank. Some dimensions then hold
a random code of each item instead, by which the second step can single any item out.

`Exporter.overlap` measures what is left: how much of the model's lists an exact search of the vectors finds.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from scipy.sparse import csc_array, csr_array
from scipy.special import expit

from liftline.artifacts import click_files
from liftline.artifacts.click_files import StoredFactors
from liftline.artifacts.vocabulary import narrow_ids
from liftline.recs.recommender import ModelFolder
from liftline.stats.ranking import csr
from liftline.stats.ranking.topk import TopKIndex

USER_VECTORS, ITEM_VECTORS, FALLBACK_VECTOR = "user_vectors", "item_vectors", "fallback_vector.json"

SAMPLED_USERS, HEAD_ITEMS = 4096, 8192  # Users and items are numbered by hash, so the first are a random few.
NEAR_THE_TOP = 50  # the ranks by which items are weighted
MIN_SINGULAR_VALUE = 1e-5  # relative to the largest. Below it is the noise of float32.
CORRECTIONS, RIDGE = 2, 1e-3
CEILING = 0.8  # how far from its own score toward the last of the best ones another item may be scored
CODED_SHARE, CODE_NORM = 0.375, 0.2  # of the dimensions, and in the orthonormal basis
ITEMS_PER_CHUNK, USERS_PER_CHUNK, MAX_SOLVED_ENTRIES = 4096, 1024, 1 << 23
MEASURED_USERS, FILTER_STEP = 2048, 10


@dataclasses.dataclass(frozen=True)
class ItemVectors:
    """The item vectors of an export, with what it takes to find a user's.

    Attributes:
        vectors: By [item, dimension].
        head: The items to whose scores a user's vector is fitted.
        projection: By [item of the head, dimension]. It takes those scores to the least-squares vector.
        scales: The singular values. `vectors / scales` is the orthonormal basis in which corrections are least.
    """

    vectors: np.ndarray
    head: np.ndarray
    projection: np.ndarray
    scales: np.ndarray


class Exporter:
    """Makes the vectors of a folder's published model. Several threads may use it at once.

    Args:
        model: The path of the model folder.
        dimensions: The most that a vector may have.
        k: The length of the lists that the vectors should give.
        items: What `fit_items` gave, if it has been called already and gave anything.
    """

    def __init__(self, model: str, dimensions: int, k: int, items: ItemVectors | None = None) -> None:
        self._folder, self._dimensions, self._items = ModelFolder(model), dimensions, items
        self._model, self._k = self._folder.model(click_files.PUBLISHED), min(k, self._folder.card.items)
        self._factors = self._model.factors

    def fit_items(self) -> ItemVectors | None:
        """Return the item vectors, or None if the model's own factors are exact and few enough."""
        factors, (n_items, n_factors) = self._factors, self._factors.items.shape
        if factors.sparse is None and factors.unshown is None and n_factors <= self._dimensions:
            return None
        sample = np.arange(min(self._folder.card.users, SAMPLED_USERS))
        lists = self._model.lists(sample, min(max(NEAR_THE_TOP, self._k), n_items), self._seen(sample))[0]
        listed = np.bincount(lists[lists >= 0], minlength=n_items)
        head = np.sort(np.argsort(-listed, stable=True)[:HEAD_ITEMS])
        weights = np.sqrt((listed[head] + 0.3) / (listed[head] + 10)).astype(np.float32)

        by_item = _by_item(factors)
        scores = _ScoreMatrix(factors, head, by_item).of(sample) * weights
        user_weights = 1 / np.maximum(np.linalg.norm(scores, axis=1, keepdims=True), 1e-30)
        scores *= user_weights
        needs_codes = self._folder.card.repeats and min(scores.shape) > self._dimensions
        coded = int(CODED_SHARE * self._dimensions) if needs_codes else 0
        basis, scales = _leading_singular_vectors(scores, self._dimensions - coded)
        basis *= user_weights
        chunks = np.array_split(np.arange(n_items), n_items // ITEMS_PER_CHUNK + 1)
        vectors = np.vstack([_ScoreMatrix(factors, chunk, by_item).of(sample).T @ basis for chunk in chunks])
        projection = np.pad(vectors[head] * (weights**2)[:, None] / scales**2, ((0, 0), (0, coded)))
        size = np.float32(scales[-1] * CODE_NORM / math.sqrt(coded or 1))
        codes = np.random.default_rng(0).choice(np.array([-size, size]), (n_items, coded))
        return ItemVectors(np.hstack([vectors, codes]), head, projection, np.pad(scales, (0, coded), "edge"))

    @property
    def item_vectors(self) -> np.ndarray:
        """The vectors by [item, dimension]."""
        return self._items.vectors if self._items else self._factors.items

    def user_vectors(self, users: np.ndarray) -> np.ndarray:
        """Return the vectors of these users, by index. User -1 is unknown."""
        if self._items is None:
            return self._factors.user_factors(users)
        # More than the list is fitted, so that it survives a few exclusions, unless it takes all that codes can hold.
        spare = 0 if self._folder.card.repeats else max(min(self._k + 20, self._dimensions // 4 - self._k), 0)
        depth = min(self._k + spare, len(self._items.vectors))
        size = max(min(USERS_PER_CHUNK, MAX_SOLVED_ENTRIES // (depth * max(depth, self._dimensions))), 1)
        chunks = (users[start : start + size] for start in range(0, len(users), size))
        return np.vstack([self._fit_users(chunk, self._items, depth) for chunk in chunks])

    def fallback_vector(self) -> list[float]:
        """Return the vector of a user whom the model does not know."""
        return list(self.user_vectors(np.array([-1]))[0].tolist())

    def item_rows(self) -> Iterator[pa.RecordBatch]:
        """Yield the `item` and the `vector` of each item that the model can list."""
        known = np.flatnonzero(self._model.known)
        for chunk in np.array_split(known, len(known) // ITEMS_PER_CHUNK + 1):
            yield _to_rows("item", self._folder.items.ids.take(chunk), self.item_vectors[chunk])

    def user_rows(self, users: range) -> tuple[pa.RecordBatch, dict[str, int]]:
        """Return the `user` and the `vector` of a range of users, and counts, with the `overlap` of the first few."""
        indices = np.arange(users.start, users.stop)
        vectors, measured = self.user_vectors(indices), indices < MEASURED_USERS
        counts = {"user_vectors": len(indices)} | self.overlap(indices[measured], vectors[measured])
        return _to_rows("user", self._folder.users.ids.take(indices), vectors), counts

    def overlap(self, users: np.ndarray, vectors: np.ndarray) -> dict[str, int]:
        """Count the entries of these users' lists, and those that an exact search of their `vectors` finds too.

        Both leave out the items that `recs recommend` leaves out as seen. The `filtered_` counts are of lists from a
        random tenth of the items, as behind a strict filter, to which no vector was fitted.
        """
        if not len(users):
            return {}
        counts, seen, known = {"measured_users": len(users)}, self._seen(users), np.flatnonzero(self._model.known)
        for prefix, allowed in (("", known), ("filtered_", known[::FILTER_STEP])):
            lists = self._model.lists(users, self._k, seen, allowed)[0]
            found = TopKIndex(self.item_vectors, allowed).top(vectors, self._k, seen)[0]
            rows, ranks = np.nonzero(found >= 0)
            matrix = csr.from_pairs(rows, found[rows, ranks], (len(users), len(self.item_vectors)))
            counts[f"{prefix}entries"] = int((lists >= 0).sum())
            counts[f"{prefix}entries_found"] = int(csr.contains(matrix, np.arange(len(users))[:, None], lists).sum())
        return counts

    def _fit_users(self, users: np.ndarray, items: ItemVectors, depth: int) -> np.ndarray:
        """Return vectors that fit the users' scores, and those of their best `depth` items nearly exactly.

        With `B` the vectors of some items in the orthonormal basis, and `r` the errors of their scores, the ridge
        correction is `B' (B B' + RIDGE I)^-1 r`. The items are her best, and as in an active-set method those others
        that a search has returned and that reach their `CEILING`. With too few dimensions a correction can do harm, so
        each user keeps the vector that finds most of her list.
        """
        seen = self._seen(users)
        best, best_scores = self._model.lists(users, depth, seen)
        last = np.where(best >= 0, best_scores, best_scores.max(initial=0)).min(axis=1, keepdims=True)
        vectors = fitted = self._head_scores.of(users) @ items.projection
        others, kept, most_hits = best[:, :0], fitted.copy(), np.zeros(len(users), int)
        for correction in range(CORRECTIONS + 1):
            found = self._index.top(vectors, depth + self._k, seen)[0]
            hits = (found[:, : self._k, None] == best[:, None, : self._k]).any(axis=2).sum(axis=1)
            kept[hits >= most_hits], most_hits = vectors[hits >= most_hits], np.maximum(hits, most_hits)
            if correction == CORRECTIONS:
                break
            others = np.hstack([others, found])
            others = _compacted(np.where((others[:, :, None] == best[:, None]).any(axis=2), -1, others))
            rows, places = np.nonzero(others >= 0)
            own = np.zeros(others.shape, np.float32)
            own[rows, places] = self._model.scores(users[rows], others[rows, places])
            now = (items.vectors[others] @ vectors[:, :, None])[:, :, 0]
            is_active = now > own + (CEILING - 0.02) * (last - own)  # one that was held lies at its ceiling
            chosen = np.hstack([best, np.where(is_active, others, -1)])
            targets = np.where(chosen >= 0, np.hstack([best_scores, own + CEILING * (last - own)]), 0)
            design = items.vectors[chosen] * (chosen >= 0)[:, :, None] / items.scales
            errors = targets[:, :, None] - design @ (fitted * items.scales)[:, :, None]
            gram = (design @ design.mT).astype(np.float64) + RIDGE * np.eye(chosen.shape[1])
            vectors = fitted + (design.mT @ np.linalg.solve(gram, errors).astype(np.float32))[:, :, 0] / items.scales
        return np.asarray(kept, np.float32)

    def _seen(self, users: np.ndarray) -> csr_array | None:
        return None if self._folder.card.repeats else csr.take_rows(self._folder.seen, users)

    @functools.cached_property
    def _index(self) -> TopKIndex:
        return TopKIndex(self.item_vectors, self._model.known)

    @functools.cached_property
    def _head_scores(self) -> "_ScoreMatrix":
        assert self._items is not None
        return _ScoreMatrix(self._factors, self._items.head, _by_item(self._factors))


class _ScoreMatrix:
    """The scores of some items, as a dense matrix for any users. `by_item` is what `_by_item` gives."""

    def __init__(self, factors: StoredFactors, items: np.ndarray, by_item: csc_array | None) -> None:
        self._factors, self._dense = factors, factors.items[items].T
        self._unshown = None if factors.unshown is None else factors.unshown[items].T
        self._sparse = None if by_item is None else by_item[:, items].tocsr()

    def of(self, users: np.ndarray) -> np.ndarray:
        """Return the scores by [user, item]."""
        user_factors = self._factors.user_factors(users)
        scores = user_factors @ self._dense
        if self._unshown is not None:
            scores = expit(scores) - expit(user_factors @ self._unshown)
        if self._factors.sparse:
            for start in range(0, len(users), USERS_PER_CHUNK):
                rows = slice(start, start + USERS_PER_CHUNK)
                scores[rows] += (self._factors.sparse.take(users[rows]).users @ self._sparse).toarray()
        return np.asarray(scores, np.float32)


def _compacted(items: np.ndarray) -> np.ndarray:
    """Return the distinct items of each row, padded with -1 to as few columns as hold them."""
    items = np.sort(items)
    items[:, 1:][items[:, 1:] == items[:, :-1]] = -1
    return np.sort(items)[:, items.shape[1] - (items >= 0).sum(axis=1).max() :]


def _by_item(factors: StoredFactors) -> csc_array | None:
    return factors.sparse.items.tocsc() if factors.sparse else None


def _leading_singular_vectors(matrix: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    """Return at least one leading left singular vector, and the singular values, by subspace iteration.

    References:
        Halko, Martinsson and Tropp (2011), "Finding structure with randomness", SIAM Review, algorithm 4.4.
    """
    sketch = np.random.default_rng(0).standard_normal((matrix.shape[1], most + 16), np.float32)
    for _ in range(3):
        basis = np.linalg.qr(matrix @ sketch)[0]
        sketch, triangle = np.linalg.qr(matrix.T @ basis)
    rotation, values, _ = np.linalg.svd(triangle.T, full_matrices=False)
    kept = int(np.clip((values > MIN_SINGULAR_VALUE * values[0]).sum(), 1, most))
    return basis @ rotation[:, :kept], np.maximum(values[:kept], 1e-15)


def _to_rows(name: str, ids: pa.Array, vectors: np.ndarray) -> pa.RecordBatch:
    flat = np.ascontiguousarray(vectors, np.float32).ravel()
    return pa.record_batch({name: narrow_ids(ids), "vector": pa.FixedSizeListArray.from_arrays(flat, vectors.shape[1])})
