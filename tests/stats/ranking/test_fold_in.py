"""Folding in, against a new fit and against doing nothing."""

import numpy as np
import pytest

import liftline
from liftline.artifacts.click_files import ModelSettings
from liftline.config.settings import RECS_MODELS
from liftline.stats.ranking import csr
from liftline.stats.ranking.fold_in import fold_in
from liftline.stats.ranking.interactions import Interactions
from liftline.stats.ranking.topk import TopKIndex
from liftline.trainer.recs.registry import direct_part, model_from_settings

TRAINED = [name for name in RECS_MODELS if not direct_part(ModelSettings(name))]


@pytest.mark.parametrize(
    "name", [name if name == "wmf" else pytest.param(name, marks=pytest.mark.slow) for name in TRAINED]
)
def test_new_users_are_served_nearly_as_by_a_new_fit(name):
    log, new_users = liftline.simulate.clicks(800, 300, 16_000, seed=5), np.arange(60)
    clicks = csr.from_pairs(log.table["user"], log.table["item"], (800, 300))
    is_new = csr.row_indices(clicks) < len(new_users)
    before, added = csr.filter_pairs(clicks, ~is_new), csr.filter_pairs(clicks, is_new)
    old, refit = (model_from_settings(ModelSettings(name)).fit(Interactions(part)) for part in (before, clicks))

    def true_precision(users, items):
        lists, _ = TopKIndex(items).top(users[new_users], 10, clicks[new_users])
        return np.take_along_axis(log.truth.relevance(new_users), lists, 1).mean()

    users, items = fold_in(old.users, old.items, before, added)
    assert true_precision(users, items) > 0.93 * true_precision(refit.users, refit.items)
    assert true_precision(users, items) > 1.1 * true_precision(old.users, old.items)  # the fallback list
    np.testing.assert_array_equal(users[len(new_users) :], old.users[len(new_users) :])


def test_factors_that_are_the_mean_of_what_was_clicked_stay_so():
    rng = np.random.default_rng(0)
    dense = rng.random((400, 60)) < rng.uniform(0.1, 0.6, (400, 1))
    items = rng.standard_normal((60, 3), np.float32)
    is_added = dense & (np.arange(400) < 20)[:, None] & (np.arange(60) % 2 == 0)
    is_added[:10] = dense[:10]  # ten new users, and ten old ones with more clicks

    def mean_factors(clicked):
        return (clicked @ items / np.maximum(clicked.sum(axis=1, keepdims=True), 1)).astype(np.float32)

    before, added = (csr.from_pairs(*part.nonzero(), dense.shape) for part in (dense & ~is_added, is_added))
    users, _ = fold_in(mean_factors(dense & ~is_added), items, before, added)
    np.testing.assert_allclose(users, mean_factors(dense), atol=0.01)


@pytest.mark.parametrize("seed", range(30))
def test_any_small_log_gives_finite_factors(seed):
    rng = np.random.default_rng(seed)
    shape, count = tuple(rng.integers(1, 8, 2)), rng.integers(1, 20)
    before, later = (csr.from_pairs(*rng.integers(shape, size=(count, 2)).T, shape) for _ in range(2))
    users, items = (rng.normal(size=(rows, 3)).astype(np.float32) * [0, 1, 1] for rows in shape)
    assert all(np.abs(factors).max() < 1e3 for factors in fold_in(users, items, before, later > before))
