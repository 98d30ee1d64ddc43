"""Similar items, as a model whose users are the items themselves, so that they are ranked like any list.

    similarity[j, i] = cosine(vector[j], vector[i]) * support[i] + 0.3 * links[j, i] / max(links[j])

An item's vector is its dense factors in a basis that depends only on the scores, and not on how a model splits them
between its two sides: with `U S V'` the singular value decomposition of the scores, less each item's mean, it is the
item's row of `V sqrt(S)`. So popularity, which moves all users' scores alike, makes no two items similar. The vector of
a rarely clicked item is mostly noise, which `support = sqrt((clickers + 1) / (clickers + 6))` discounts.

The links are the model's own item-to-item similarities, if it has any. A model without personal dense factors, such
as that of popularity, also gets those of RP3beta from its clicks.
"""

import numpy as np
from scipy.sparse import csr_array, eye_array

from liftline.artifacts.click_files import StoredFactors
from liftline.stats.ranking import csr
from liftline.stats.ranking.factorization import SparseFactors
from liftline.stats.ranking.fold_in import MAX_REGRESSION_ROWS, rows_by_activity
from liftline.trainer.recs.item_to_item import RP3Beta

LINK_WEIGHT, PRIOR_CLICKERS = 0.3, 5
MIN_VARIANCE_SHARE = 1e-6  # of a direction, in the first's
WALK = RP3Beta(neighbours=100, beta=0.5)


def item_similarities(factors: StoredFactors, seen: csr_array) -> StoredFactors:
    """Return the model in which item `j`'s score of item `i` is how similar `i` is to it."""
    vectors, n_items = _unit_vectors(factors, seen), len(factors.items)
    links = _scaled_rows(factors.sparse.items[-n_items:]) if factors.sparse else None
    if not vectors.any():
        walks = _scaled_rows(WALK.similarities(seen, seed=0))
        links = walks if links is None else links + walks
    sparse = None
    if links is not None:
        # An item that nobody has clicked has no links of its own, but its attributes may give others links to it.
        inward = links.T.tocsr()
        inward = csr.filter_pairs(inward, (csr.row_counts(links) == 0)[csr.row_indices(inward)])
        weights = LINK_WEIGHT * eye_array(n_items, dtype=np.float32, format="csr")
        sparse = SparseFactors(weights, _scaled_rows(links + inward))
    clickers = csr.column_counts(seen) + 1
    support = np.sqrt(clickers / (clickers + PRIOR_CLICKERS), dtype=np.float32)[:, None]
    return StoredFactors(vectors, vectors * support, np.zeros_like(vectors[0]), factors.known, sparse=sparse)


def _unit_vectors(factors: StoredFactors, seen: csr_array) -> np.ndarray:
    """Return each item's vector with the norm 1, or zeros if users' dense factors do not differ."""
    users = factors.user_factors(rows_by_activity(csr.row_counts(seen), MAX_REGRESSION_ROWS)).astype(np.float64)
    if not len(users) or not np.ptp(users, axis=0).any():
        return np.zeros((len(factors.items), 1), np.float32)
    users -= users.mean(axis=0)
    variances, directions = np.linalg.eigh(users.T @ users)
    vectors = factors.items @ (directions * np.sqrt(variances.clip(0))).astype(np.float32)  # `V S`, rotated
    variances, directions = np.linalg.eigh((vectors.T @ vectors).astype(np.float64))
    kept = variances >= MIN_VARIANCE_SHARE * variances[-1]
    vectors = vectors @ (directions[:, kept] * (variances[kept] + 1e-4 * variances[-1] + 1e-30) ** -0.25).astype(
        np.float32
    )
    return np.asarray(vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + np.float32(1e-30)))


def _scaled_rows(links: csr_array) -> csr_array:
    """Return the positive links, with the largest of each row as 1."""
    links = csr.filter_pairs(links, links.data > 0)
    return csr.with_values(links, links.data / links.max(axis=1).toarray()[csr.row_indices(links)])
