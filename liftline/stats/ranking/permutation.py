"""A permutation test of whether lists know anything about the items that they rank."""

import numpy as np
from scipy.sparse import csr_array

from liftline.stats.ranking import csr

PERMUTATIONS = 999


def ndcg_p_value(lists: np.ndarray, relevant: csr_array) -> float:
    """Return the probability of so high an NDCG if the items were renamed at random, alike in all the lists.

    Users share the items, so lists that happen to lead with a popular one do well for all of them. An interval over
    users takes that luck for skill. This test is exact if the items are exchangeable, as they are when the ranker has
    only attributes that say nothing of their clicks. With `gains[i, j]` the NDCG that item j would earn in the places
    of item i, a permutation `p` has the NDCG `sum_i gains[i, p(i)]`.

    Args:
        lists: Item indices by [user, rank], padded with -1.
        relevant: The same users' relevant items. It has a column for each item that could be listed, and no other.

    References:
        Phipson and Smyth (2010), "Permutation p-values should never be zero", Statistical Applications in Genetics
        and Molecular Biology.
    """
    discounts, n_items = 1 / np.log2(np.arange(lists.shape[1]) + 2), relevant.shape[1]
    ideal = discounts.cumsum()[csr.row_counts(relevant).clip(1, len(discounts)) - 1]
    users, ranks = np.nonzero(lists >= 0)
    places = csr_array((discounts[ranks] / ideal[users], (lists[users, ranks], users)), (n_items, len(lists)))
    gains, items = (places @ relevant).toarray(), np.arange(n_items)
    permuted = np.random.default_rng(0).permuted(np.tile(items, (PERMUTATIONS, 1)), axis=1)
    as_high = gains[items, permuted].sum(axis=1) >= gains.trace() * (1 - 1e-9)  # a tie counts, however it is rounded
    return float((1 + as_high.sum()) / (1 + PERMUTATIONS))
