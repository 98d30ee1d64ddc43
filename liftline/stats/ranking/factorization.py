"""The form in which every recommender's scores are held: a product of dense factors, plus one of sparse factors.

Matrix factorisation gives the first and item-to-item models the second. A weighted sum of such scores has the same
form again, so a blend is stored, served and evaluated like any single model.
"""

import dataclasses

import numpy as np
from scipy.sparse import csr_array

from liftline.stats.ranking import csr, spool

MAX_USERS_PER_BLOCK, SCORES_PER_BLOCK, PAIRS_PER_BLOCK = 64, 1 << 18, 2048
MAX_GATHERED_TERMS = 12_000  # of one user's sparse scores. NumPy adds up fewer in the time that SciPy takes to start


@dataclasses.dataclass(frozen=True, eq=False)
class SparseFactors:
    """The scores `users @ items`, which are 0 for most pairs.

    In an item-to-item model, `users` holds each user's weighted history and `items` each item's similarities. Scores
    of a user's own items take the same form, with the identity as `items`.

    Attributes:
        users: By [user, factor], in float32.
        items: By [factor, item], in float32.
    """

    users: csr_array
    items: csr_array

    def take(self, users: np.ndarray) -> "SparseFactors":
        """Return the factors of only these users. User -1 is unknown, and scores 0."""
        return SparseFactors(csr.take_rows(self.users, users), self.items)

    def scores(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        """Return the score of each pair `(users[p], items[p])`."""
        order = np.argsort(users, stable=True)
        distinct, row = np.unique(users[order], return_inverse=True)
        scores = np.zeros(len(users), np.float32)
        block_users = int(np.clip(SCORES_PER_BLOCK // self.items.shape[1], 1, MAX_USERS_PER_BLOCK))
        own = csr.take_rows(self.users, distinct)
        for start in range(0, len(distinct), block_users):
            pairs = slice(*np.searchsorted(row, [start, start + block_users]))
            bounds = own.indptr[start : start + block_users + 1]
            entries = slice(bounds[0], bounds[-1])
            # Adding the terms up in a dense block is several times quicker than a sparse product.
            terms = self.items[own.indices[entries]]
            terms.data *= own.data[entries].repeat(np.diff(terms.indptr))
            shape = len(bounds) - 1, self.items.shape[1]
            block = csr_array((terms.data, terms.indices, terms.indptr[bounds - bounds[0]]), shape).toarray()
            scores[order[pairs]] = block[row[pairs] - start, items[order[pairs]]]
        return scores

    def user_scores(self, factors: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return the scores of all items for one user, who has these `weights` on these `factors`."""
        starts = self.items.indptr[factors]
        lengths = self.items.indptr[factors + 1] - starts
        if (n_terms := lengths.sum()) > MAX_GATHERED_TERMS:
            return np.asarray(self.items[factors].T @ weights)
        places = (starts - lengths.cumsum() + lengths).repeat(lengths) + np.arange(n_terms)
        scores = np.zeros(self.items.shape[1], np.float32)
        np.add.at(scores, self.items.indices.take(places), self.items.data.take(places) * weights.repeat(lengths))
        return scores


@dataclasses.dataclass(frozen=True, eq=False)
class Factorization:
    """A score for every pair: `users[u] @ items[i]`, plus that of any sparse factors.

    Attributes:
        users: By [user, factor]. Biases are columns like any other.
        items: By [item, factor].
        fallback: The factors of a user whom the model does not know, and whose index is -1.
        sparse: The sparse factors, if there are any.
    """

    users: np.ndarray
    items: np.ndarray
    fallback: np.ndarray
    sparse: SparseFactors | None = dataclasses.field(default=None, kw_only=True)

    def user_factors(self, users: np.ndarray) -> np.ndarray:
        """Return the dense factors of these users."""
        factors = self.users[users]
        spool.release(self.users)
        factors[users < 0] = self.fallback
        return np.asarray(factors)

    def scores(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        """Return the score of each pair `(users[p], items[p])`."""
        distinct, rows = np.unique(users, return_inverse=True)
        dense = dot_products(self.user_factors(distinct), self.items, rows, items)
        return dense + self.sparse.scores(users, items) if self.sparse else dense


def dot_products(user_factors: np.ndarray, item_factors: np.ndarray, rows: np.ndarray, items: np.ndarray) -> np.ndarray:
    """Return `user_factors[rows[p]] @ item_factors[items[p]]` for each pair `p`."""
    scores = np.empty(len(rows), np.float32)
    for start in range(0, len(rows), PAIRS_PER_BLOCK):
        block = slice(start, start + PAIRS_PER_BLOCK)
        scores[block] = np.einsum("pd,pd->p", user_factors[rows[block]], item_factors[items[block]])
    return scores
