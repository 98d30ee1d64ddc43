"""The permutation test of lists."""

import itertools

import numpy as np
import pytest
from scipy.sparse import csr_array
from sklearn.metrics import ndcg_score

from liftline.stats.ranking.permutation import ndcg_p_value


def test_it_matches_the_share_of_all_permutations_that_do_as_well():
    rng = np.random.default_rng(0)
    scores, relevant = rng.random((30, 4)), rng.random((30, 4)) < [0.2, 0.7, 0.4, 0.5]
    ndcg = [ndcg_score(relevant, scores[:, order], k=2) for order in itertools.permutations(range(4))]
    expected = np.mean(np.array(ndcg) >= ndcg[0])
    assert ndcg_p_value(np.argsort(-scores)[:, :2], csr_array(relevant)) == pytest.approx(expected, abs=0.05)


def test_one_arbitrary_list_for_everybody_is_seldom_significant_and_the_bestsellers_are():
    rng = np.random.default_rng(0)
    relevant = csr_array(rng.random((500, 40)) < 0.5 / np.arange(1, 41))
    p_values = np.array([ndcg_p_value(np.tile(rng.permutation(40)[:10], (500, 1)), relevant) for _ in range(200)])
    assert 0.01 <= (p_values <= 0.05).mean() <= 0.1
    assert ndcg_p_value(np.tile(np.arange(10), (500, 1)), relevant) == 0.001
