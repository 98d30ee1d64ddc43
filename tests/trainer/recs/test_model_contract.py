"""What every model promises."""

import dataclasses

import numpy as np
import pytest

from liftline.artifacts.click_files import ModelSettings
from liftline.config.settings import RECS_MODELS
from liftline.stats.ranking import csr
from liftline.stats.ranking.interactions import Interactions
from liftline.trainer.recs.als import WMF, RelMF
from liftline.trainer.recs.blend import Blend
from liftline.trainer.recs.item_to_item import EASE
from liftline.trainer.recs.model import Popularity
from liftline.trainer.recs.registry import model_from_settings
from tests.helpers.rankings import all_scores, top_items

USERS, ITEMS = 120, 60
ALL = [model_from_settings(ModelSettings(name)) for name in RECS_MODELS]
ALL.append(Blend((EASE(), WMF(), RelMF(), Popularity()), (0.3, 0.3, 0.3, 0.1)))
PERSONAL = [model for model in ALL if model.name != "popularity"]


def for_models(models):
    return pytest.mark.parametrize("model", models, ids=lambda model: model.name)


def two_tastes(n_users=USERS, n_items=ITEMS):
    """Even users click even items and odd users odd ones. User 0 and item 0 have no clicks."""
    users, items = np.nonzero(np.random.default_rng(0).random((USERS, ITEMS)) < 0.5)
    kept = ((users + items) % 2 == 0) & (users > 0) & (items > 0)
    return Interactions(csr.from_pairs(users[kept], items[kept], (n_users, n_items)))


def share_to_taste(fit, log):
    users = np.arange(1, USERS)
    lists = top_items(fit, 3, log.clicks)[users]
    return np.mean((lists + users[:, None]) % 2 == 0)


@for_models(ALL)
def test_factors_are_complete_and_seeded(model):
    fit, again = model.fit(two_tastes(), seed=3), model.fit(two_tastes(), seed=3)
    width = len(fit.fallback)
    assert (fit.users.shape, fit.items.shape) == ((USERS, width), (ITEMS, width))
    assert {fit.users.dtype, fit.items.dtype, fit.fallback.dtype} == {np.dtype(np.float32)}
    np.testing.assert_array_equal(all_scores(fit), all_scores(again))
    np.testing.assert_array_equal(fit.users[0], fit.fallback)
    assert (fit.items @ fit.fallback).argmax() != 0


@for_models(PERSONAL)
def test_lists_follow_each_users_taste(model):
    assert share_to_taste(model.fit(two_tastes()), two_tastes()) > 0.95


@for_models(PERSONAL)
def test_a_warm_start_takes_new_users_and_items_and_leaves_the_start_alone(model):
    start = model.fit(two_tastes())
    before = start.users.copy(), start.items.copy()
    shape = USERS + 1, ITEMS + 2
    grown = two_tastes(*shape) + Interactions(csr.from_pairs([USERS] * 14, range(1, 29, 2), shape))
    fit = model.fit(grown, start=start)
    assert share_to_taste(fit, grown) > 0.95
    assert all_scores(fit)[USERS].argmax() % 2 == 1
    np.testing.assert_equal((start.users, start.items), before)


@for_models([model for model in PERSONAL if model.parameters.keys() & {"sweeps", "steps"}])
def test_a_warm_start_is_used(model):
    start = model.fit(two_tastes())
    brief = dataclasses.replace(model, **({"sweeps": 1} if "sweeps" in model.parameters else {"steps": 1}))
    warm, cold = (brief.fit(two_tastes(), start=earlier, seed=1) for earlier in (start, None))
    scores = [(fit.users @ fit.items.T).ravel() for fit in (start, warm, cold)]
    assert np.linalg.norm(scores[1] - scores[0]) < np.linalg.norm(scores[2] - scores[0])


@for_models(ALL)
@pytest.mark.parametrize("shape", [(1, 1), (1, 30), (30, 1), (4, 4)])
def test_a_log_with_nothing_to_learn_gives_finite_factors(model, shape):
    fit = model.fit(Interactions(csr.from_pairs(*np.ones(shape).nonzero(), shape)))
    assert np.isfinite(all_scores(fit)).all()


@for_models([model for model in ALL if "eta" in model.parameters])
def test_given_propensities_lift_the_items_that_were_seldom_seen(model):
    seldom = np.arange(ITEMS) >= 45

    def share_of_seldom_seen(propensities):
        fit = model.fit(two_tastes(), propensities=propensities)
        return seldom[top_items(fit, 3)].mean()

    assert share_of_seldom_seen(np.where(seldom, 0.01, 0.02)) > 0.8
    assert share_of_seldom_seen(np.where(seldom, 0.02, 0.01)) < 0.2
