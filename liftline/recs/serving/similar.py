"""Similar items, as a model whose users are the items themselves, so that they are ranked like any list."""

import numpy as np
from scipy.sparse import csr_array, eye_array

from liftline.artifacts.click_files import StoredFactors
from liftline.stats.ranking import csr
from liftline.stats.ranking.factorization import SparseFactors
from liftline.stats.ranking.fold_in import MAX_REGRESSION_ROWS, rows_by_activity


def item_similarities(factors: StoredFactors, seen: csr_array) -> StoredFactors:
    """Return the model in which item `j`'s score of item `i` is how similar `i` is to it."""
    users = factors.user_factors(rows_by_activity(csr.row_counts(seen), MAX_REGRESSION_ROWS)).astype(np.float64)
    users -= users.mean(axis=0)
    variances, directions = np.linalg.eigh(users.T @ users)
    vectors = (factors.items @ (directions * np.sqrt(variances.clip(0)))).astype(np.float32)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-30
    sparse = None
    if factors.sparse:
        n_items = len(vectors)
        sparse = SparseFactors(eye_array(n_items, dtype=np.float32, format="csr"), factors.sparse.items[-n_items:])
    return StoredFactors(vectors, vectors, np.zeros(vectors.shape[1], np.float32), factors.known, sparse=sparse)
