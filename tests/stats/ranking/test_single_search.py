"""One user's search, against sorting all her scores."""

import numpy as np
import pytest

from liftline.stats.ranking.single_search import SingleUserIndex


@pytest.mark.parametrize("seed", range(12))
def test_the_bounds_never_rule_out_an_item_of_the_list(seed):
    rng, n_items, n_factors = np.random.default_rng(seed), 3000, [1, 8, 70][seed % 3]
    scales = rng.lognormal(0, seed % 2, (n_items, 1)) * rng.lognormal(0, 1, n_factors)
    items, users = (
        (rng.normal(size=(n_items, n_factors)) * scales).astype("f4"),
        rng.normal(size=(30, n_factors)).astype("f4"),
    )
    items[::10], users[0] = items[0], 0  # ties
    index, margins = SingleUserIndex(items, users), rng.normal(1, 1, n_items).astype("f4")

    def worth(scores, some):
        return np.logaddexp(0, scores / 20) * margins[some]

    for user in users:
        k, listable = rng.choice([1, 10, 400]), rng.random(n_items) < rng.choice([0, 0.002, 0.5, 1])
        lifts = (rng.normal(0, 30, n_items) * (rng.random(n_items) < 0.05)).astype("f4") if rng.random() < 0.5 else None
        transform, eligible = worth if rng.random() < 0.3 else None, np.flatnonzero(listable)
        scores = np.vecdot(items, user) + (0 if lifts is None else lifts)
        scores = worth(scores, np.arange(n_items)) if transform else scores
        expected = eligible[np.argsort(-scores[eligible], stable=True)[:k]]
        found, found_scores = index.top(user, k, listable, lifts, transform)
        assert found.tolist() == expected.tolist()
        np.testing.assert_allclose(found_scores, scores[expected], rtol=1e-5)
