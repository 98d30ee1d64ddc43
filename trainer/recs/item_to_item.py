"""Item-to-item models, which score an item by its similarity to those in the user's history: EASE and RP3beta.

    score[u, i] = sum_j history[u, j] * similarity[j, i]

Each item keeps only its strongest similarities, so memory and serving grow in step with the catalogue. The similarities
are learned from the clicks alone. Times and weights shape the history: learning from weighted clicks as well made
lists worse on real logs.

This module loads no TensorFlow.
"""

import abc
import dataclasses
import math

import numpy as np
from scipy.linalg import lapack
from scipy.sparse import csr_array, csr_matrix, vstack
from sparse_dot_topn import sp_matmul_topn

from liftline.artifacts.click_files import ModelSettings
from liftline.stats.common.hashing import run_starts
from liftline.stats.ranking import csr, spool
from liftline.stats.ranking.factorization import SparseFactors
from liftline.stats.ranking.interactions import LAST, USER, WEIGHT, Interactions, Rows, transpose
from liftline.trainer.recs.cpu import in_parallel, thread_count
from liftline.trainer.recs.model import Factors, RelevanceModel, noise_level

RECENT_CLICKS = 3  # about as many of a user's latest clicks count alike, whatever the recency
MAX_WEIGHT_RATIO = 20  # of a click's weight to the user's typical one, either way
TIE_BREAK = 1e-4  # the share of the average user's scores that everyone gets, so that no list ends in zeros
MIN_EASE_ITEMS, MAX_EASE_ITEMS = 4000, 8000
MAX_WALKED_CLICKS = 1000  # of one user. Her work grows with their square
FULLY_WALKED_ITEMS, MAX_TAIL_SIMILARITIES, MIN_TAIL_NEIGHBOURS = 20_000, 5_000_000, 10
ROWS_PER_BLOCK = 512
HELD_CLICKS = 16_000_000  # in one product of sparse matrices


@dataclasses.dataclass(frozen=True)
class ItemToItemModel(RelevanceModel):
    """A model of similarities between items, applied to each user's weighted history.

        history[u, j] = (1 + later[u, j] / 3) ** -recency * (weight[u, j] / typical_weight[u]) ** strength

    for each item that she clicked, where `later` counts the items that she has clicked since. Age is counted in clicks
    rather than days, since one user does in an hour what another does in a year. Each user's history is then scaled to
    the norm that it would have without weights.

    Attributes:
        neighbours: The most similarities that an item keeps.
        recency: How fast older clicks fade. 0 counts all alike.
        strength: How much the log's weights count. 0 ignores them.
    """

    neighbours: int = 200
    recency: float = 0.0
    strength: float = 0.0

    @abc.abstractmethod
    def similarities(self, clicks: csr_array, seed: int) -> csr_array:
        """Return how much a click on each item (row) speaks for each other item (column), in float32."""

    def fit(
        self, log: Interactions, *, propensities: np.ndarray | None = None, start: Factors | None = None, seed: int = 0
    ) -> Factors:
        """Compute the similarities and the histories, ignoring `propensities`. See `RelevanceModel.fit`."""
        return self.with_similarities(self.similarities(log.clicks, seed), log)

    def with_similarities(self, similarities: csr_array, log: Interactions) -> Factors:
        """Return the fit that applies these similarities to the log's histories.

        Its one dense factor holds the scores of the average history, which a user without clicks gets.
        """
        history, is_active = self.history(log), csr.row_counts(log.clicks) > 0
        average = (history.sum(axis=0) / max(is_active.sum(), 1)).astype(np.float32) @ similarities
        spool.release(history.data, history.indices)
        users = np.where(is_active, TIE_BREAK, 1).astype(np.float32)[:, None]
        return Factors(users, average[:, None], np.ones(1, np.float32), sparse=SparseFactors(history, similarities))

    def history(self, log: Interactions) -> csr_array:
        """Return the weight of each click in its user's history."""
        return csr.with_values(log.clicks, spool.concatenate(map(self.history_weights, log.clicked.blocks())))

    def history_weights(self, clicks: Rows) -> np.ndarray:
        """Return the weights of all clicks of some users."""
        user = clicks[USER] - clicks[USER][:1]
        values, counts = np.ones(len(user), np.float32), np.maximum(np.bincount(user), 1)
        if self.recency and LAST in clicks:
            values *= (1 + later_clicks(user, clicks[LAST]) / RECENT_CLICKS) ** -self.recency
        if self.strength and WEIGHT in clicks:
            log_weights, limit = np.log(clicks[WEIGHT]), math.log(MAX_WEIGHT_RATIO)
            log_ratios = log_weights - (np.bincount(user, log_weights) / counts)[user]
            values *= np.exp(self.strength * log_ratios.clip(-limit, limit))
        mean_squares = np.bincount(user, np.square(values)) / counts
        return np.asarray(values / np.sqrt(mean_squares.astype(np.float32))[user])


def history_weighting(settings: ModelSettings) -> dict[str, float]:
    """Return the `recency` and the `strength` of a stored model's item-to-item parts, or nothing if it has none."""
    names = "recency", "strength"  # The first alone is also a coefficient of `Repurchase`.
    for part in settings.parts or [settings]:
        if all(name in part.parameters for name in names):
            return {name: part.parameters[name] for name in names}
    return {}


def later_clicks(user: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Return how many of its `user`'s clicks came after each click. Simultaneous ones get the mean of their places.

    The clicks must be sorted by user.
    """
    order = np.lexsort((-times, user))
    starts = np.union1d(run_starts(times[order]), run_starts(user))
    lengths = np.diff(starts, append=len(user))
    later = np.empty(len(user), np.float32)
    later[order] = np.repeat(starts - np.searchsorted(user, user[starts]) + (lengths - 1) / 2, lengths)
    return later


@dataclasses.dataclass(frozen=True)
class EASE(ItemToItemModel):
    """A ridge regression of each item's clicks on those of all other items, in closed form.

        minimise  sum_u w[u] * |y[u] - y[u] @ B|^2 + sum_j ridge[j] * |B[j]|^2,  with diag(B) = 0
        B = -P / diag(P) off the diagonal,  P = inverse(Y' W Y + diag(ridge))

    The inverse is dense, so only the most clicked items take part: 4,000, rising to 8,000 with the size of the log.
    The others have no similarities, and are left to the other parts of a blend.

    Attributes:
        regularization: The typical ridge, in units of the squared `noise_level`.
        activity: `w` falls as the user's number of clicks to this power, so that heavy users count less.
        popularity: An item's ridge rises as its number of clicks to this power, as dropout would make it.

    References:
        Steck (2019), "Embarrassingly shallow autoencoders for sparse data", WWW.
        Steck (2020), "Autoencoders that don't overfit towards the identity", NeurIPS.
    """

    name = "ease"
    neighbours: int = 300
    regularization: float = 2.0
    activity: float = 0.4
    popularity: float = 0.25

    def similarities(self, clicks: csr_array, seed: int) -> csr_array:
        """Return the largest coefficients, of either sign, in each row of `B`."""
        size = np.clip(int(5 * math.sqrt(clicks.nnz)), MIN_EASE_ITEMS, MAX_EASE_ITEMS)
        head = np.sort(np.argsort(-csr.column_counts(clicks), stable=True)[:size])
        gram = self._gram(clicks, head)
        own = np.maximum(gram.diagonal(), 1)
        relative = (own / np.average(own, weights=own)) ** self.popularity
        gram[np.diag_indices(len(head))] += self.regularization * noise_level(clicks) ** 2 * relative

        # The matrix is symmetric, so its transpose is the Fortran array that LAPACK can overwrite.
        root, failed = lapack.spotrf(gram.T, overwrite_a=True)
        if failed:
            raise FloatingPointError("EASE's system is singular. It needs more regularization.")
        inverse = lapack.spotri(root, overwrite_c=True)[0].T  # only its lower triangle is filled
        scale, kept = -1 / inverse.diagonal(), min(self.neighbours, len(head))
        columns, values = np.empty((len(head), kept), np.int32), np.empty((len(head), kept), np.float32)
        for start in range(0, len(head), ROWS_PER_BLOCK):
            rows = slice(start, start + ROWS_PER_BLOCK)
            block = (inverse[rows] + inverse[:, rows].T) * scale
            np.fill_diagonal(block[:, rows], 0)
            columns[rows] = np.argpartition(-np.abs(block), kept - 1)[:, :kept]
            values[rows] = np.take_along_axis(block, columns[rows], axis=1)
        head = head.astype(np.int32)
        return csr_array((values.ravel(), (head.repeat(kept), head[columns.ravel()])), (clicks.shape[1],) * 2)

    def _gram(self, clicks: csr_array, head: np.ndarray) -> np.ndarray:
        """Return `Y' W Y` for the `head` items, with `w` scaled to average 1 over the clicks."""
        counts = np.maximum(csr.row_counts(clicks), 1)
        weights = counts**-self.activity
        weights /= np.average(weights, weights=counts)
        gram = np.zeros((len(head), len(head)), np.float32)

        def add_users(by_user: csr_array, user_weights: np.ndarray) -> None:
            weighted = csr.with_values(by_user, user_weights[csr.row_indices(by_user)])
            by_item = by_user.T.tocsr().astype(np.float32)

            def add_block(start: int) -> None:
                rows = slice(start, start + ROWS_PER_BLOCK)
                gram[rows] += (by_item[rows] @ weighted).toarray()

            in_parallel(add_block, range(0, len(head), ROWS_PER_BLOCK))

        for users, _ in csr.row_blocks(clicks, at_least=HELD_CLICKS):
            add_users(clicks[users][:, head], weights[users])
        return gram


@dataclasses.dataclass(frozen=True)
class RP3Beta(ItemToItemModel):
    """A random walk from an item through its clickers to their other items, with popular ends discounted.

        similarity[j, i] = sum_u y[u, j] * y[u, i] / (clickers[j] * clicks[u]) ** alpha / clickers[i] ** beta

    It forms no dense matrix, so it reaches every item of a catalogue of any size. Past the 20,000 most clicked,
    items share 5 million similarities, with at least 10 each. Of a user with over 1,000 clicks, a random 1,000 or so
    are walked.

    Attributes:
        alpha: The power of the walk's transition probabilities.
        beta: The discount of popular items.

    References:
        Paudel, Christoffel, Newell and Bernstein (2016), "Updatable, accurate, diverse, and scalable recommendations
        for interactive applications", ACM TiiS.
    """

    name = "rp3beta"
    alpha: float = 0.5
    beta: float = 0.3

    def similarities(self, clicks: csr_array, seed: int) -> csr_array:
        """Return the likeliest ends of the walks from each item."""
        of_user, of_item = (np.maximum(counts, 1) for counts in (csr.row_counts(clicks), csr.column_counts(clicks)))
        if of_user.max() > MAX_WALKED_CLICKS:
            rng = np.random.default_rng(seed)

            def is_walked(rows: Rows) -> np.ndarray:
                return rng.random(len(rows[USER]), np.float32) * of_user[rows[USER]] < MAX_WALKED_CLICKS

            clicks = Interactions(clicks).where(is_walked).pairs
        from_item, from_user, discount = of_item**-self.alpha, of_user**-self.alpha, of_item**-self.beta
        by_item = transpose(clicks)
        to_items = csr_matrix(csr.map_values(clicks, lambda user, item: from_user[user] * discount[item]))

        def walk(items: np.ndarray, kept: int) -> csr_matrix:
            clickers = by_item[items]
            spool.release(by_item.indices, by_item.data)
            to_users = csr_matrix(csr.with_values(clickers, from_item[items][csr.row_indices(clickers)]))
            return sp_matmul_topn(to_users, to_items, kept + 1, n_threads=thread_count())

        by_popularity = np.argsort(-of_item, stable=True)
        head, tail = by_popularity[:FULLY_WALKED_ITEMS], by_popularity[FULLY_WALKED_ITEMS:]
        tail_neighbours = min(max(MAX_TAIL_SIMILARITIES // max(len(tail), 1), MIN_TAIL_NEIGHBOURS), self.neighbours)
        parts = [
            walk(items[some], kept)
            for items, kept in ((head, self.neighbours), (tail, tail_neighbours))
            for some in csr.row_ranges(np.cumulative_sum(of_item[items], include_initial=True), HELD_CLICKS)
            if len(items)
        ]
        spool.release(clicks.indices)
        walks = csr_array(vstack(parts, "csr"))[np.argsort(by_popularity)]
        walks.data[walks.indices == csr.row_indices(walks)] = 0  # those that return to their start
        walks.eliminate_zeros()
        return walks
