"""The parts of a blend, against their definitions and against simulations with known truth."""

import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.sparse import csr_array
from scipy.special import expit, softmax

from liftline.stats.ranking import csr
from liftline.stats.ranking.interactions import Interactions
from liftline.trainer.recs import item_to_item, stacking
from liftline.trainer.recs.als import WMF, ImpressionMF
from liftline.trainer.recs.blend import Blend
from liftline.trainer.recs.item_biases import ClickRate, PopularityCorrection, Trend, smoothed_ratios
from liftline.trainer.recs.item_to_item import EASE, RP3Beta
from liftline.trainer.recs.model import Popularity, noise_level
from liftline.trainer.recs.repeats import LOWEST_LOGIT, OwnCounts, Repurchase
from liftline.trainer.recs.stacking import Choices
from tests.helpers.rankings import all_scores, top_items

SEEDS = pytest.mark.parametrize("seed", range(3))


def pairs_of(mask):
    return csr.from_pairs(*mask.nonzero(), mask.shape)


def random_clicks(seed, shape=(80, 25)):
    return np.random.default_rng(seed).random(shape) < np.linspace(0.1, 0.5, shape[1])


def log_of(shape, user, item, **columns):
    rows = {"user": user, "item": item, **columns}
    return Interactions.from_rows([{name: np.asarray(column) for name, column in rows.items()}], shape)


@SEEDS
def test_ease_is_a_weighted_ridge_regression_of_each_item_on_the_others(seed, monkeypatch):
    monkeypatch.setattr(item_to_item, "ROWS_PER_BLOCK", 7)
    y, model = random_clicks(seed).astype(float), EASE(regularization=0.5)
    counts = np.maximum(y.sum(axis=1), 1)
    weighted = y * (counts**-model.activity / np.average(counts**-model.activity, weights=counts))[:, None]
    own = weighted.sum(axis=0)
    ridge = 0.5 * noise_level(pairs_of(y)) ** 2 * (own / np.average(own, weights=own)) ** model.popularity
    expected = np.zeros((25, 25))
    for item in range(25):
        others = np.arange(25) != item
        system = weighted[:, others].T @ y[:, others] + np.diag(ridge[others])
        expected[others, item] = np.linalg.solve(system, weighted[:, others].T @ y[:, item])
    np.testing.assert_allclose(model.similarities(pairs_of(y), 0).toarray(), expected, atol=1e-5)

    pruned = model.with_parameters(neighbours=5).similarities(pairs_of(y), 0).toarray()
    is_large = np.abs(expected) >= np.sort(np.abs(expected))[:, [-5]]
    np.testing.assert_allclose(pruned, expected * is_large, atol=1e-5)


def test_ease_takes_only_the_most_clicked_items_of_a_large_catalogue(monkeypatch):
    monkeypatch.setattr(item_to_item, "MAX_EASE_ITEMS", 10)
    y = random_clicks(0)
    head = np.sort(np.argsort(-y.sum(axis=0), stable=True)[:10])
    similarities = EASE().similarities(pairs_of(y), 0).toarray()
    np.testing.assert_equal([np.flatnonzero(similarities.any(axis=axis)) for axis in (0, 1)], [head, head])


@SEEDS
def test_rp3beta_is_the_walk_of_its_formula(seed):
    y = random_clicks(seed).astype(float)
    of_user, of_item = np.maximum(y.sum(axis=1), 1), y.sum(axis=0)
    expected = (y / of_item**0.7).T @ (y / of_user[:, None] ** 0.7) / of_item**0.4 * (1 - np.eye(25))
    np.testing.assert_allclose(RP3Beta(alpha=0.7, beta=0.4).similarities(pairs_of(y), 0).toarray(), expected, 1e-5)


def test_item_to_item_models_fit_a_million_items_and_a_user_who_clicked_a_tenth_of_them(monkeypatch):
    monkeypatch.setattr(item_to_item, "MAX_EASE_ITEMS", 500)
    items = np.r_[np.arange(1_000_000), np.arange(0, 1_000_000, 10)]
    users = np.r_[np.arange(1_000_000) // 4, np.full(100_000, 250_000)]  # four items each, and the bot
    log = Interactions(csr.from_pairs(users, items, (250_001, 1_000_000)))
    fit = Blend((EASE(), RP3Beta()), (0.5, 0.5)).fit(log)
    assert fit.sparse.items.nnz < 4_000_000
    assert set(fit.sparse.items[[999_999]].indices) == {999_996, 999_997, 999_998}


def test_a_history_fades_by_later_clicks_and_keeps_its_norm():
    log = log_of((3, 4), [0, 0, 0, 0, 2], [0, 1, 2, 3, 1], last=[9.0, 1, 5, 5, 1], weight=[1.0, 1, 4, 4, 7])
    by_time, by_weight = (EASE(**setting).history(log).toarray() for setting in ({"recency": 1}, {"strength": 0.5}))
    np.testing.assert_allclose(by_time[0] / by_time[0, 0], [1, 3 / 6, 3 / 4.5, 3 / 4.5], 1e-6)
    np.testing.assert_allclose(by_weight[0] / by_weight[0, 0], [1, 1, 2, 2], 1e-6)
    np.testing.assert_allclose(
        [np.square(history).sum(axis=1) for history in (by_time, by_weight)], [[4, 0, 1]] * 2, 1e-6
    )


def test_a_blend_is_the_weighted_sum_of_standardised_scores():
    y = random_clicks(0) | np.eye(80, 25, dtype=bool)
    log = log_of(y.shape, *y.nonzero(), count=1 + np.arange(y.sum()) % 3)
    parts = EASE(), WMF(factors=3), Popularity(), RP3Beta(), OwnCounts(), PopularityCorrection(0.5)
    weights, scores = (0.3, 0.2, 0.1, 0.4, 0.5, 1.0), [all_scores(part.fit(log)) for part in parts]
    spreads = [score.std(axis=1).mean() for score in scores[:-1]] + [1]
    fit = Blend(parts, weights).fit(log)
    np.testing.assert_allclose(all_scores(fit), np.tensordot(np.divide(weights, spreads), scores, 1), atol=1e-4)
    trained = fit.users[:, : fit.trained] @ fit.items[:, : fit.trained].T
    np.testing.assert_allclose(trained, 0.2 * scores[1] / spreads[1], atol=1e-4)


def test_the_correction_divides_by_smoothed_popularity_or_by_given_propensities():
    log = log_of((8, 3), [*range(8), 0, 1, 2, 0], [0] * 8 + [1] * 3 + [2])
    np.testing.assert_allclose(np.exp(-PopularityCorrection(2).biases(log, None)), np.square([32 / 25, 27 / 25, 1]))
    tail_only = PopularityCorrection(0, tail_eta=1).biases(log, None)
    np.testing.assert_allclose(np.exp(-tail_only), [31 / 25, 27 / 25, 1])  # The ninth decile is 31.
    given = np.array([0.01, 0.2, 0.4])
    np.testing.assert_allclose(np.exp(-PopularityCorrection(1, clip=0.25).biases(log, given)), [1, 2, 4])


def test_a_trend_lifts_what_is_clicked_of_late_and_a_wrong_date_does_not_change_that():
    times = np.r_[np.linspace(0, 50, 1000), np.linspace(0, 100, 1000), np.linspace(90, 100, 1000)]
    users, items = np.tile(np.arange(1000), 3), np.repeat([0, 1, 2], 1000)
    clean = Trend(10).biases(log_of((1000, 3), users, items, last=times), None)
    assert clean[0] < -2 < clean[1] < 0 < clean[2]
    times[0] = 40_000
    np.testing.assert_allclose(Trend(10).biases(log_of((1000, 3), users, items, last=times), None), clean, atol=0.3)


@SEEDS
def test_smoothed_ratios_are_nearly_the_posterior_means_under_the_true_prior(seed):
    rng = np.random.default_rng(seed)
    truth, groups = rng.gamma(4, 1 / 4, 3000), rng.integers(3000, size=60_000)
    expected = rng.uniform(0, 0.5, len(groups))
    observed = rng.poisson(expected * truth[groups])
    best = (np.bincount(groups, observed) + 4) / (np.bincount(groups, expected) + 4)
    np.testing.assert_allclose(smoothed_ratios([(groups, observed, expected)], 3000), best, rtol=0.12)


@SEEDS
def test_impression_models_find_appeal_and_taste_whatever_the_positions(seed):
    """Even items are shown five times as often, at a position that is examined four times as often."""
    rng, shape = np.random.default_rng(seed), (1500, 40)
    appeal, taste = rng.uniform(0.2, 0.5, 40), np.outer(rng.choice([-1, 1], 1500), rng.choice([-1, 1], 40))
    user, item = np.nonzero(rng.random(shape) < np.where(np.arange(40) % 2, 0.2, 1))
    examined = np.where(item % 2, 0.25, 1)
    clicked = rng.random(len(user)) < examined * appeal[item] * (1 + 0.8 * taste[user, item])
    log = log_of(shape, user, item, count=clicked.astype(int), impressions=examined)
    error = ClickRate().biases(log, None) - np.log(appeal)
    assert abs(error[::2].mean() - error[1::2].mean()) < 0.15  # where raw rates differ by log(4)
    assert np.corrcoef(ClickRate().biases(log, None)[::2], appeal[::2])[0, 1] > 0.9
    assert np.mean(np.sign(all_scores(ImpressionMF().fit(log))) == taste) > 0.8


@SEEDS
def test_repurchase_learns_that_what_was_just_bought_is_not_due(seed):
    """Every item is bought every 30 days, so counts say nothing of who buys in the next 10."""
    rng, shape = np.random.default_rng(seed), (300, 20)
    user, item = np.indices(shape).reshape(2, -1)
    last = rng.uniform(90, 120, len(user))
    log = log_of(shape, user, item, count=np.full(len(user), 4), first=last - 90, last=last)
    due = (last + rng.normal(30, 2, len(user)) < 130).reshape(shape)
    model = Repurchase(horizon=10).learn(log, pairs_of(due))
    assert np.take_along_axis(due, top_items(model.fit(log), 3), 1).mean() > 0.9
    assert expit(np.log(np.expm1(all_scores(model.fit(log)))) + LOWEST_LOGIT).mean() == pytest.approx(
        due.mean(), abs=0.02
    )


@SEEDS
def test_stacking_finds_the_conditional_logit_and_gives_a_useless_part_no_weight(seed, monkeypatch):
    monkeypatch.setattr(stacking, "PRIOR_PRECISION", 1e-3)
    rng, shape = np.random.default_rng(seed), (3000, 40)
    scores = rng.normal(size=(*shape, 3)) * [1, 10, 1]
    chosen = (scores @ [1.0, 0.05, -0.5] + rng.gumbel(size=shape)).argmax(axis=1)
    choices = Choices(csr_array(np.ones(shape, bool)), csr.from_pairs(np.arange(3000), chosen, shape))
    weights = choices.stack(scores.reshape(-1, 3), np.array([1, 0.1, 1]))

    def loss(two):
        return -np.log(softmax(scores[..., :2] @ two, axis=1)[np.arange(3000), chosen]).mean()

    np.testing.assert_allclose(weights, [*minimize(loss, [0, 0]).x, 0], rtol=0.06)


@SEEDS
@pytest.mark.parametrize("effect", [0, 0.3])
def test_an_optional_part_gets_weight_only_if_it_explains_the_choices(seed, effect):
    rng, shape = np.random.default_rng(seed), (1000, 20)
    scores = rng.normal(size=(*shape, 2))
    chosen = (scores @ [1.0, effect] + rng.gumbel(size=shape)).argmax(axis=1)
    choices = Choices(csr_array(np.ones(shape, bool)), csr.from_pairs(np.arange(1000), chosen, shape))
    weights = choices.stack(scores.reshape(-1, 2), np.array([1, 0.2]), optional=np.array([False, True]))
    assert weights[1] == pytest.approx(effect, rel=0.4)


def test_stacking_on_a_few_choices_stays_near_the_prior():
    scores = np.random.default_rng(0).normal(size=(3, 40, 2))
    choices = Choices(csr_array(np.ones((3, 40), bool)), csr.from_pairs(range(3), scores[..., 0].argmax(1), (3, 40)))
    first, second = choices.stack(scores.reshape(-1, 2), np.ones(2))
    assert 1 < first / second < 1.5
