"""Sparse factors' scores of pairs and of one user, against their dense product."""

import numpy as np
import pytest
from scipy.sparse import random_array

from liftline.stats.ranking import factorization
from liftline.stats.ranking.factorization import SparseFactors


@pytest.mark.parametrize("limit", [0, 10**6])
def test_every_way_gives_the_product(monkeypatch, limit):
    monkeypatch.setattr(factorization, "MAX_GATHERED_TERMS", limit)
    monkeypatch.setattr(factorization, "SCORES_PER_BLOCK", limit)
    rng = np.random.default_rng(0)
    users, items = (
        random_array(shape, density=0.05, format="csr", dtype="f4", rng=rng) for shape in ((150, 60), (60, 30))
    )
    factors, expected = SparseFactors(users, items), np.vstack([(users @ items).toarray(), np.zeros(30)])
    pairs = rng.integers(-1, 150, 2000), rng.integers(0, 30, 2000)
    np.testing.assert_allclose(factors.scores(*pairs), expected[pairs], rtol=1e-5)
    assert not len(factors.scores(pairs[0][:0], pairs[1][:0]))
    for user in range(150):
        row = users[[user]]
        np.testing.assert_allclose(factors.user_scores(row.indices, row.data), expected[user], rtol=1e-5)
