"""Place the items and users that have attributes and no clicks into a fitted model, whichever algorithm made it.

They get factors like any other, so serving knows nothing of attributes. No score of a user and an item that both have
clicks changes. A cold item scores

    the user's dense factors @ the item's, as regressed on its attributes
    + spread * (history * (her clicks on the items most like it, over what is typical) + offset)

where `spread` is that of a user's best scores. So the weights of a `Placement` still hold when the model is fitted to
more clicks. Last, all cold items are shifted alike until their share of the slots is within limits. A catalogue may
list far more items than anybody wants, and an item that is never shown can never earn a click.

A cold user gets the fallback's factors, plus how the factors of users with her attributes differ from the mean.

This module loads no TensorFlow.
"""

import dataclasses
import functools
from typing import Self

import numpy as np
from scipy import sparse
from scipy.sparse import csr_array, csr_matrix
from sparse_dot_topn import sp_matmul_topn

from liftline.artifacts import attribute_files
from liftline.artifacts.click_files import ModelSettings, Placement, StoredFactors
from liftline.artifacts.vocabulary import Vocabulary
from liftline.stats.ranking import csr
from liftline.stats.ranking.content import ContentFeatures, regress, regress_with_interactions, regression_rows
from liftline.stats.ranking.content_kernel import ContentKernel
from liftline.stats.ranking.factorization import Factorization, SparseFactors
from liftline.stats.ranking.interactions import ITEM, USER, Interactions
from liftline.stats.ranking.topk import TopKIndex, top_scored
from liftline.trainer.recs.blend import TOP_ITEMS
from liftline.trainer.recs.cpu import in_parallel, one_blas_thread, thread_count
from liftline.trainer.recs.item_to_item import history_weighting

NEIGHBOURS = 50
MAX_POSTINGS = 1000  # the items that are found through one feature, which keeps the search linear in the catalogue
ITEMS_PER_BLOCK = 512
MAX_KERNEL_ITEMS, MAX_KERNEL_CLICKS, MAX_KERNEL_LOG = 1500, 100_000, 2_000_000
SAMPLED_USERS = 2000
SHARE_K = 10  # the length of the lists in which `Placement.max_share` is measured
SPARSE_RANK, MAX_SPARSE_USERS = 16, 20_000
COLUMN_SIZE = 0.3  # of an added column against the others' norm, so that `TopKIndex` still rules as many items out


@dataclasses.dataclass(frozen=True)
class Attributes:
    """The features of a model's items and of its users, each in the order of its vocabulary, if there are any."""

    items: ContentFeatures | None
    users: ContentFeatures | None

    @classmethod
    def read(cls, folder: str, users: Vocabulary | None = None, items: Vocabulary | None = None) -> Self | None:
        """Return those of a folder, or None if it has neither. The vocabularies are the folder's own, unless given."""
        features = (
            attribute_files.read_features(folder, ITEM, items),
            attribute_files.read_features(folder, USER, users),
        )
        return cls(*features) if any(features) else None


def place(
    factors: StoredFactors, settings: ModelSettings, log: Interactions, attributes: Attributes, placement: Placement
) -> StoredFactors:
    """Return a model with its cold users and its cold items placed.

    Args:
        factors: The fitted model, which does not know those items, and gives those users the fallback.
        settings: What kind of model it is.
        log: What it was fitted to, in the same numbering.
        attributes: Likewise.
        placement: The weights.
    """
    factors = place_users(factors, log, attributes.users, placement.user_ridge)
    cold = ColdItems.from_fit(factors, settings, log, attributes.items)
    return factors if cold is None else cold.place(placement)


def top_items(
    fit: Factorization, users: np.ndarray, k: int, allowed: np.ndarray | None, seen: csr_array | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return some users' best `allowed` items and their scores. `seen` has a row for every user of the fit."""
    left_out, terms = None if seen is None else seen[users], fit.sparse and fit.sparse.take(users)
    with one_blas_thread():
        return TopKIndex(fit.items, allowed).top(fit.users[users], k, left_out, sparse=terms, threads=thread_count())


# Items


@dataclasses.dataclass(frozen=True, eq=False)
class ColdItems:
    """The terms of the cold items' scores, before they are weighted.

    Attributes:
        factors: The model, which does not know them.
        items: Their indices.
        regression: Their factors as regressed on their attributes.
        rates: How much a click on each item (row) speaks for each of them (column), over the log's density of clicks.
        clicks: Those that the model was fitted to.
        has_history: Whether the last block of the model's sparse factors is the users' histories.
    """

    factors: StoredFactors
    items: np.ndarray
    regression: np.ndarray
    rates: csr_array
    clicks: csr_array
    has_history: bool

    @classmethod
    def from_fit(
        cls, factors: StoredFactors, settings: ModelSettings, log: Interactions, features: ContentFeatures | None
    ) -> Self | None:
        """Compute the terms. It is None if there is no cold item, or if fewer than two clicked items are described."""
        if features is None:
            return None
        clicks, clickers = log.clicks, csr.column_counts(log.clicks)
        items, fitted = np.flatnonzero(features.described & ~factors.known), regression_rows(features, clickers > 0)
        if not len(items) or len(fitted) < 2:
            return None
        density = clicks.nnz / np.count_nonzero(clickers) / np.count_nonzero(csr.row_counts(clicks))
        # SciPy would divide in float64.
        rates = _neighbour_rates(features, clicks, clickers, items) * np.float32(1 / density)
        targets = factors.items[fitted]
        regression = targets.mean(axis=0) + regress_with_interactions(features, fitted, targets, items)
        return cls(factors, items, regression, rates, clicks, bool(history_weighting(settings)))

    @functools.cached_property
    def spread(self) -> np.float32:
        """The standard deviation of a user's best scores, averaged over users."""
        scores = np.ma.masked_invalid(self._sample[1])
        return np.float32(max(scores.std(axis=1).mean(), 1e-6))

    def weighted(self, placement: Placement) -> Factorization:
        """Return the cold items' scores before any limit on their share, with those items numbered from 0."""
        factors = self.factors
        constant = np.float32(COLUMN_SIZE * np.median(np.linalg.norm(factors.users[self._sample[0]], axis=1)) + 1e-12)
        bias = np.full(len(self.items), self.spread * placement.offset / constant)
        return Factorization(
            np.pad(factors.users, ((0, 0), (0, 1)), constant_values=constant),
            np.column_stack([self.regression, bias]).astype(np.float32),
            np.append(factors.fallback, constant),
            sparse=SparseFactors(self._histories, np.float32(self.spread * placement.history) * self.rates),
        )

    def in_vocabulary(self, lists: np.ndarray) -> np.ndarray:
        """Return lists of cold items, which are numbered from 0, by their indices in the model. Padding stays -1."""
        return np.where(lists >= 0, self.items[lists], -1)

    def shifts(self, cold: Factorization, min_exposure: float, max_shares: np.ndarray) -> np.ndarray:
        """Return what to add to the `weighted` scores to keep the items' share of the slots under each of `max_shares`.

        It is 0 if they are within their limits already. A user's r-th best cold item enters her list just if it beats
        her r-th worst listed item, so a share is a quantile of those margins.
        """
        users, warm = self._sample
        worst_first = np.nan_to_num(warm[:, SHARE_K - 1 :: -1], neginf=np.nan)
        margins = top_items(cold, users, SHARE_K, None)[1] - worst_first
        margins = np.nan_to_num(margins, nan=-np.inf, neginf=-np.inf)  # to fill an empty slot costs nothing
        of_catalogue = len(self.items) / (len(self.items) + np.count_nonzero(self.factors.known))
        shares = np.append(min(min_exposure * of_catalogue, Placement.max_share), max_shares)
        # The small addition keeps out items that would otherwise tie for more than their share.
        needed = -np.quantile(margins, 1 - shares, method="inverted_cdf") - 1e-4 * self.spread
        lift = max(needed[0], 0) if min_exposure and np.isfinite(needed[0]) else 0
        return np.asarray(np.minimum(lift, needed[1:]))

    def place(self, placement: Placement) -> StoredFactors:
        """Return the model with the cold items in it."""
        factors, cold, n_items = self.factors, self.weighted(placement), len(self.factors.items)
        items, known = np.pad(factors.items, ((0, 0), (0, 1))), factors.known.copy()
        items[self.items], known[self.items] = cold.items, True
        items[self.items, -1] += (
            self.shifts(cold, placement.min_exposure, np.array([placement.max_share]))[0] / cold.fallback[-1]
        )

        assert cold.sparse
        left, rates = cold.sparse.users, cold.sparse.items
        right = csr_array((rates.data, self.items.astype(np.int32)[rates.indices], rates.indptr), (n_items, n_items))
        if own := factors.sparse:
            above = own.items.shape[0] - n_items * self.has_history
            left = own.users if self.has_history else sparse.hstack([own.users, left], "csr")
            right = sparse.vstack([own.items[:above], right + own.items[above:] if self.has_history else right], "csr")
        return dataclasses.replace(
            factors,
            users=cold.users,
            items=items,
            fallback=cold.fallback,
            known=known,
            sparse=SparseFactors(left, right),
        )

    @functools.cached_property
    def _histories(self) -> csr_array:
        """The weight of each click in its user's history: the model's own, or else 1."""
        if self.has_history and self.factors.sparse:
            histories, n_items = self.factors.sparse.users, len(self.factors.items)
            return histories if histories.shape[1] == n_items else histories[:, -n_items:]
        return self.clicks.astype(np.float32)

    @functools.cached_property
    def _sample(self) -> tuple[np.ndarray, np.ndarray]:
        """Some users with clicks, and their best scores among the known items that they have not clicked."""
        users = np.flatnonzero(csr.row_counts(self.clicks))[:SAMPLED_USERS]  # indices follow a hash
        return users, top_items(self.factors, users, TOP_ITEMS, self.factors.known, self.clicks)[1]


def _neighbour_rates(features: ContentFeatures, clicks: csr_array, clickers: np.ndarray, cold: np.ndarray) -> csr_array:
    """Learn a `ContentKernel` from the clicked items, and return its rates by [item, cold item]."""
    warm = np.flatnonzero(features.described & (clickers > 0))
    search = _NeighbourSearch(features, warm[np.argsort(-clickers[warm], stable=True)])
    sample = clicks[: max(np.searchsorted(clicks.indptr, MAX_KERNEL_LOG), 1)]
    anchors = warm[:MAX_KERNEL_ITEMS]
    anchors = anchors[: np.searchsorted(csr.column_counts(sample)[anchors].cumsum(), MAX_KERNEL_CLICKS) + 1]
    neighbours, similarities = search.nearest(anchors, np.ones(features.n_attributes))
    kernel = ContentKernel.fit(similarities, neighbours, sample[:, anchors].T.tocsr(), sample)

    rows, rates = np.empty((len(cold), search.k), np.int32), np.empty((len(cold), search.k), np.float32)

    def fill_block(start: int) -> None:
        block = slice(start, start + ITEMS_PER_BLOCK)
        rows[block], cosines = search.nearest(cold[block], kernel.weights)
        rates[block] = np.maximum(kernel.rates(cosines), 1e-30)

    in_parallel(fill_block, range(0, len(cold), ITEMS_PER_BLOCK))
    columns = np.arange(len(cold), dtype=np.int32).repeat(search.k)
    return csr_array((rates.ravel(), (rows.ravel(), columns)), (len(clickers), len(cold)))


class _NeighbourSearch:
    """Finds the clicked items whose attributes are most like an item's, through an inverted index of the features.

    A feature that very many items share lists only some, so twice the neighbours are found and then compared in full.

    Args:
        features: Of all items.
        warm: The items to search, the most clicked first.

    Attributes:
        k: The number of neighbours.
    """

    def __init__(self, features: ContentFeatures, warm: np.ndarray) -> None:
        self._features, self._warm, self.k = features, warm, min(NEIGHBOURS, len(warm) - 1)
        postings = features.matrix[warm].T.tocsr()
        rows = csr.row_indices(postings)
        order = np.lexsort((-np.abs(postings.data), rows))
        is_kept = np.empty(postings.nnz, bool)
        is_kept[order] = np.arange(postings.nnz) - postings.indptr[rows] < MAX_POSTINGS
        # A last feature, which all items have, fills the places of an item that is like no other with popular ones.
        popular = csr_array((np.arange(len(warm)) <= 2 * self.k)[None], dtype=np.float32)
        self._postings = csr_matrix(sparse.vstack([csr.filter_pairs(postings, is_kept), popular], "csr"))

    def nearest(self, items: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the items' neighbours by the weighted sum of the attributes' cosines, and those cosines."""
        rows = self._features.matrix[items]
        weighted = csr.with_values(rows, rows.data * (weights + 1e-3)[self._features.attribute[rows.indices]])
        queries = csr_matrix(sparse.hstack([weighted, np.full((len(items), 1), 1e-4, np.float32)], "csr"))
        n_found = min(2 * self.k + 1, len(self._warm))
        found = csr_array(sp_matmul_topn(queries, self._postings, n_found)).sorted_indices()
        found = self._warm[top_scored(found, found.data, n_found)[0]]
        cosines = self._features.similarities(items, found)
        best = np.argsort(np.where(found == items[:, None], np.inf, -cosines @ weights), stable=True)[:, : self.k]
        return np.take_along_axis(found, best, 1), np.take_along_axis(cosines, best[..., None], 1)


# Users


def place_users(
    factors: StoredFactors, log: Interactions, features: ContentFeatures | None, ridge: float | None
) -> StoredFactors:
    """Return the model with factors for the described users who are not in its log.

    They have no history for an item-to-item model to go by. So the leading directions of the other users' sparse
    scores are regressed too, and become dense columns in which only the cold users are not zero.
    """
    if features is None or ridge is None:
        return factors
    cold = np.flatnonzero(features.described & (csr.row_counts(log.pairs) == 0))
    fitted = regression_rows(features, csr.row_counts(log.clicks) > 0)
    if not len(cold) or len(fitted) < 2:
        return factors
    items, targets = factors.items, factors.users[fitted]
    if terms := factors.sparse:
        directions = _leading_directions(terms.take(fitted[:MAX_SPARSE_USERS]))
        scale = COLUMN_SIZE * np.median(np.linalg.norm(items[factors.known], axis=1)) + 1e-12
        scale = np.float32(scale / max(np.linalg.norm(directions, axis=1).max(), 1e-12))
        items = np.hstack([items, scale * directions])
        targets = np.hstack([targets, terms.users[fitted] @ (terms.items @ directions) / scale])
    added = 0, items.shape[1] - len(factors.fallback)
    users, fallback = np.pad(factors.users, ((0, 0), added)), np.pad(factors.fallback, added)
    users[cold] = fallback + regress(features, fitted, targets, cold, ridge)
    return dataclasses.replace(factors, users=users, items=items, fallback=fallback)


def _leading_directions(scores: SparseFactors) -> np.ndarray:
    """Return about the first principal axes of some users' sparse scores, by [item, axis], by subspace iteration."""
    rank = min(SPARSE_RANK, scores.users.shape[0], scores.items.shape[1])
    by_user = np.random.default_rng(0).standard_normal((scores.users.shape[0], rank), np.float32)
    for _ in range(3):
        axes = np.linalg.qr(scores.items.T @ (scores.users.T @ (by_user - by_user.mean(axis=0))))[0]
        by_user = scores.users @ (scores.items @ axes)
    return np.asarray(axes, np.float32)
