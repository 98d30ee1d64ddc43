"""Placing items and users by their attributes, in models of every kind."""

import dataclasses

import catalogues
import numpy as np
import pandas as pd
import pytest
from catalogues import GENRES, ITEMS, NEW_ITEMS, NEW_USERS, USERS

from liftline.artifacts.click_files import ModelSettings, Placement
from liftline.config.settings import RECS_MODELS
from liftline.stats.ranking import content, csr
from liftline.stats.ranking.content import ContentFeatures
from liftline.stats.ranking.interactions import Interactions
from liftline.trainer.recs.als import WMF
from liftline.trainer.recs.blend import Blend
from liftline.trainer.recs.cold_search import ColdStudy, place_held_out
from liftline.trainer.recs.cold_start import Attributes, place, top_items
from liftline.trainer.recs.item_to_item import EASE
from liftline.trainer.recs.model import Popularity
from liftline.trainer.recs.order import TrainingOrder
from liftline.trainer.recs.registry import model_from_settings
from liftline.trainer.recs.repeats import OwnCounts, Repurchase
from liftline.trainer.recs.selection import Holdout

QUICK = ("wmf", "ease", "rp3beta", "popularity")
MIXED = {"blend": Blend((WMF(factors=8), EASE()), (0.5, 0.5))}
WARM_USERS, COLD_USERS = np.arange(NEW_USERS), np.arange(NEW_USERS, USERS)
IS_COLD = np.arange(ITEMS) >= NEW_ITEMS


def to_log(rows):
    return Interactions(csr.from_pairs(rows["user"], rows["item"], (USERS, ITEMS)))


def features(labels):
    rows = np.arange(len(labels))
    return ContentFeatures.from_attributes([content.encode_tokens(rows, labels, None, len(rows))])


def fit(model, log):
    return TrainingOrder(log.pairs).fit(model, log, None, 0)


LOG = to_log(catalogues.clicks())
BY_GENRE = Attributes(features(np.arange(ITEMS) % GENRES), features(np.arange(USERS) % GENRES))


def in_own_genre(factors, users, allowed):
    return (top_items(factors, users, 5, allowed)[0] % GENRES == users[:, None] % GENRES).mean()


@pytest.mark.parametrize(
    "name",
    ["blend", *(name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in RECS_MODELS)],
)
def test_cold_items_and_users_are_placed_in_their_genre_and_no_other_score_changes(name):
    model = MIXED.get(name) or model_from_settings(ModelSettings(name)).with_parameters(factors=8)
    before = fit(model, LOG)
    after = place(before, model.to_settings(), LOG, BY_GENRE, Placement())
    assert after.known.all() and not before.known[IS_COLD].any()
    assert {array.dtype for array in after.arrays.values() if array.dtype.kind == "f"} == {np.dtype(np.float32)}
    users, items = np.indices((NEW_USERS, NEW_ITEMS)).reshape(2, -1)[:, ::17]
    np.testing.assert_allclose(after.scores(users, items), before.scores(users, items), atol=1e-5)
    assert in_own_genre(after, WARM_USERS, IS_COLD) > 0.9
    assert name == "popularity" or in_own_genre(after, COLD_USERS, ~IS_COLD) > 0.8


@pytest.mark.parametrize("share", [0.005, 0.05])
def test_cold_items_take_their_share_of_the_slots_and_no_more_however_well_they_score(share):
    model = MIXED["blend"]
    placed = place(fit(model, LOG), model.to_settings(), LOG, BY_GENRE, Placement(offset=50, max_share=share))
    assert 0.8 * share < IS_COLD[top_items(placed, WARM_USERS, 10, None, LOG.clicks)[0]].mean() <= share


@pytest.mark.parametrize(("exposure", "share"), [(0, 0), (0.01, 0.001), (1, Placement.max_share)])
def test_cold_items_that_score_badly_get_only_their_least_share(exposure, share):
    model = MIXED["blend"]
    placed = place(fit(model, LOG), model.to_settings(), LOG, BY_GENRE, Placement(offset=-50, min_exposure=exposure))
    assert IS_COLD[top_items(placed, WARM_USERS, 10, None, LOG.clicks)[0]].mean() == pytest.approx(share, abs=3e-4)


@pytest.mark.parametrize("part", [OwnCounts(), Repurchase()])
def test_a_block_of_own_items_stays_first_and_the_histories_follow(part):
    own = Interactions(LOG.pairs, dict.fromkeys(("count", "first", "last"), np.ones(LOG.pairs.nnz, np.int32)))
    model = Blend((WMF(factors=8), part), (1, 0.01))
    before = fit(model, own)
    after = place(before, model.to_settings(), own, BY_GENRE, Placement())
    assert after.sparse.items.shape == (2 * ITEMS, ITEMS)
    assert (after.sparse.items[:ITEMS] != before.sparse.items).nnz == 0
    assert (after.sparse.users[:, ITEMS:] != LOG.clicks).nnz == 0


def choose(attributes, validation, placement=None):
    model, holdout = WMF(factors=8), Holdout(LOG, to_log(validation).without(LOG.clicks))
    placement = placement or ColdStudy(holdout, attributes, model.to_settings(), lambda log: fit(model, log)).choose()
    return place_held_out(fit(model, LOG), model.to_settings(), holdout, attributes, placement)


def test_cold_items_get_more_slots_only_where_validation_shows_that_they_are_clicked():
    later = catalogues.clicks(1, each=2)
    arrivals = catalogues.clicks(2, items=ITEMS - NEW_ITEMS, each=2).eval(f"item = item + {NEW_ITEMS}")
    assert choose(BY_GENRE, later, Placement(offset=5))[1].max_share == Placement.max_share
    assert choose(BY_GENRE, pd.concat([later, arrivals]), Placement(offset=5))[1].max_share > 0.02


def test_attributes_that_are_noise_get_hardly_a_slot():
    rng = np.random.default_rng(0)
    noise = dataclasses.replace(BY_GENRE, items=features(rng.integers(40, size=ITEMS)))
    placed, placement = choose(noise, catalogues.clicks(1, each=2))
    assert IS_COLD[top_items(placed, WARM_USERS, 10, None, LOG.clicks)[0]].mean() < 0.001 and not placement.min_exposure


def study(items, log=LOG):
    model = Popularity()
    holdout = Holdout(log, to_log(catalogues.clicks(1, each=2)).without(log.clicks))
    return ColdStudy(holdout, Attributes(items, None), model.to_settings(), lambda part: fit(model, part))


def test_a_constant_attribute_is_not_taken_for_informative_where_some_items_are_far_more_popular():
    constant, rng, passed = features(np.zeros(ITEMS)), np.random.default_rng(0), []
    for _ in range(12):
        rates = rng.permutation(np.arange(1, NEW_ITEMS + 1)) ** -0.8
        one = study(
            constant, Interactions(csr.from_pairs(*np.nonzero(rng.random((USERS, NEW_ITEMS)) < rates), LOG.shape))
        )
        placement = one.choose()
        passed += [placement.min_exposure > 0, one.test_items(placement) <= 0.05]
    assert sum(passed) <= 4
    informative = study(BY_GENRE.items)
    assert informative.choose().min_exposure and informative.test_items(Placement()) == 0.001


def test_attributes_of_too_few_items_to_test_get_no_slots_that_they_do_not_earn():
    few = study(dataclasses.replace(BY_GENRE.items, described=np.arange(ITEMS) >= NEW_ITEMS - 100))
    assert few.choose().min_exposure == 0 and few.test_items(Placement()) is None


def test_the_hidden_items_and_users_have_no_click_in_the_fit_that_is_tested():
    fitted, holdout = [], Holdout(LOG, to_log(catalogues.clicks(1, each=2)))
    ColdStudy(holdout, BY_GENRE, WMF().to_settings(), lambda log: fitted.append(log) or fit(WMF(factors=4), log))
    (log,) = fitted
    assert np.count_nonzero(csr.column_counts(log.pairs)) == NEW_ITEMS - NEW_ITEMS // 5
    assert np.count_nonzero(csr.row_counts(log.pairs)) == NEW_USERS - NEW_USERS // 5
