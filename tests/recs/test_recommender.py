"""Stored models, as they are loaded and asked for lists."""

import numpy as np
import pytest

from liftline import storage
from liftline.artifacts import click_files
from liftline.artifacts.click_files import RecsModelCard, StoredFactors
from liftline.artifacts.serialization import to_npz
from liftline.errors import UsageError
from liftline.recs import recommender
from liftline.recs.recommender import ModelFolder, Recommender
from liftline.stats.ranking import csr
from liftline.stats.ranking.topk import UpliftTopKIndex


def test_own_candidates_bind_known_and_unknown_users():
    items = np.float32([[4], [3], [2], [1]])
    model = Recommender(StoredFactors(np.ones((1, 1), np.float32), items, np.float32([1]), np.ones(4, bool)))
    among, seen = csr.from_pairs([0, 0, 0, 1], [1, 2, 3, 2], (2, 4)), csr.from_pairs([0], [2], (2, 4))
    lists, _ = model.lists(np.array([0, -1]), 3, seen, among=among)
    assert lists.tolist() == [[1, 3, -1], [2, -1, -1]]


def test_a_large_model_lists_from_a_shortlist_that_loses_almost_nothing(monkeypatch):
    monkeypatch.setattr(recommender, "SHORTLIST_USERS", 400)
    rng = np.random.default_rng(0)
    users, shown, unshown = (rng.normal(0, 0.6, (size, 5)).astype(np.float32) for size in (900, 9000, 9000))
    margins, known, others = rng.uniform(1, 3, 9000), np.ones(9000, bool), np.arange(400, 900)
    factors = StoredFactors(users, shown, users[0], known, unshown)
    shortlist = UpliftTopKIndex(shown, unshown, known, margins).shortlist(users[:400], 10)

    _, exact_scores = Recommender(factors).lists(others, 10, None, margins=margins)
    lists, scores = Recommender(factors, use_shortlist=True).lists(others, 10, None, margins=margins)
    assert len(shortlist) < 5000 and np.isin(lists, shortlist).all()
    assert exact_scores.sum() >= scores.sum() > 0.999 * exact_scores.sum()


@pytest.fixture
def folder(tmp_path):
    click_files.write_card(str(tmp_path), RecsModelCard(1, "user", "item", 1, 2, None, None), ["published"])
    return str(tmp_path)


def test_clicks_on_items_that_the_model_lacks_are_reported_as_damage(folder):
    click_files.write_clicks(folder, click_files.SEEN, csr.from_pairs([0], [7], (1, 8)))
    with pytest.raises(UsageError, match=r"seen\.npz is missing or damaged"):
        _ = ModelFolder(folder).seen


def test_factors_that_are_not_finite_are_reported_as_damage(folder):
    arrays = {"users": np.ones((1, 1)), "items": np.full((2, 1), np.nan), "fallback": np.ones(1), "known": np.ones(2)}
    storage.write(storage.join(folder, "published.npz"), to_npz(**arrays))
    with pytest.raises(UsageError, match=r"published\.npz is missing or damaged"):
        ModelFolder(folder).model("published")
