"""Each fast solver against a slow, plain statement of its objective."""

import numpy as np
import pytest
import tensorflow as tf
from scipy.special import expit
from scipy.stats import norm

from liftline.errors import UsageError
from liftline.stats.incremental.pairs import LEFT_OUT, SHOWN, UNSHOWN, HeldOutPairs, ImpressionPairs
from liftline.stats.incremental.propensity import ImpressionPropensity
from liftline.stats.ranking import csr
from liftline.stats.ranking.interactions import Interactions
from liftline.stats.ranking.propensities import popularity_propensities
from liftline.trainer.incremental.likelihood import PairLikelihood
from liftline.trainer.recs import als, blocks, linalg
from liftline.trainer.recs.als import WMF, ExpoMF, RelMF
from liftline.trainer.recs.gradients import RowBlocks, gradient_function, sample_columns
from liftline.trainer.recs.logistic import EXPOSURE_LIKELIHOOD, UNBIASED_LOG_LOSS, RelMFLog, bounded_logit


@pytest.fixture
def clicks():
    rng = np.random.default_rng(0)
    probability = rng.beta(0.5, 1, (70, 3)) @ rng.beta(0.5, 1, (3, 40)) * np.linspace(0.05, 1, 40)
    return csr.from_pairs(*np.nonzero(rng.random(probability.shape) < probability), (70, 40))


def solve_rows(targets, weights, fixed, ridge):
    """The reference half sweep: each row's weighted ridge regression on `fixed`, solved exactly."""
    rows = []
    for target, weight in zip(targets, weights, strict=True):
        gram = fixed.T @ np.diag(weight) @ fixed + ridge * np.eye(fixed.shape[1])
        rows.append(np.linalg.solve(gram, fixed.T @ (weight * target)))
    return np.array(rows)


def reference_wmf(clicked, confidence, ridge, factors):
    """The scores that exact alternating least squares converges to, from a start of its own."""
    weights = np.where(clicked, confidence, 1.0)
    items = np.random.default_rng(1).normal(size=(clicked.shape[1], factors))
    for _ in range(100):
        users = solve_rows(clicked, weights, items, ridge)
        items = solve_rows(clicked.T, weights.T, users, ridge)
    return users @ items.T


def reference_expomf(clicked, exposure, ridge, factors):
    """The scores that expectation-maximisation converges to, as Liang et al. (2016) state it, at precision 1."""
    users, items = np.zeros((len(clicked), factors)), np.random.default_rng(1).normal(size=(clicked.shape[1], factors))

    def posterior():
        seen_and_ignored = exposure * norm.pdf(0, users @ items.T)
        return np.where(clicked, 1, seen_and_ignored / (seen_and_ignored + 1 - exposure))

    for _ in range(100):
        users = solve_rows(clicked, posterior(), items, ridge)
        seen = posterior()
        items = solve_rows(clicked.T, seen.T, users, ridge)
        exposure = (seen.sum(axis=0) + 1) / (len(users) + 2)
    return users @ items.T


def assert_scores(fit, expected, clicks):
    """Users without clicks are left out, since they get the fallback."""
    active = csr.row_counts(clicks) > 0
    assert np.abs(expected).max() > 0.3
    np.testing.assert_allclose((fit.users @ fit.items.T)[active], expected[active], atol=5e-3)


def test_conjugate_gradients_solve_each_system_in_as_many_steps_as_it_has_unknowns():
    rng = np.random.default_rng(0)
    roots, targets, start = rng.normal(size=(5, 4, 4)), rng.normal(size=(5, 4)), rng.normal(size=(5, 4))
    matrices = roots @ roots.mT + np.eye(4)
    targets[0] = start[0] = 0  # a system that is solved already

    def matvec(rows):
        return np.matvec(matrices, rows)

    solution = linalg.conjugate_gradient(matvec, start.copy(), targets - matvec(start), 4)
    np.testing.assert_allclose(solution, np.linalg.solve(matrices, targets[..., None])[..., 0], atol=1e-9)


def test_wmf_converges_to_the_scores_of_exact_alternating_least_squares(clicks, monkeypatch):
    monkeypatch.setattr(blocks, "CELLS_PER_BLOCK", 30)
    model = WMF(factors=2, regularization=0.2, sweeps=150, tolerance=-1)
    assert_scores(
        model.fit(Interactions(clicks)),
        reference_wmf(clicks.toarray(), model.confidence, model.ridge(clicks), 2),
        clicks,
    )


def test_expomf_converges_to_the_scores_of_exact_expectation_maximisation(clicks):
    model = ExpoMF(factors=1, sweeps=100, tolerance=-1)
    ridge = model.regularization * als.noise_level(clicks)
    assert_scores(model.fit(Interactions(clicks)), reference_expomf(clicks.toarray(), model.exposure, ridge, 1), clicks)


@pytest.mark.parametrize(("eta", "clip", "factors"), [(0.5, 0, 40), (1, 0.3, 40), (0.5, 0, 2)])
def test_rel_mf_is_the_soft_thresholded_svd(clicks, eta, clip, factors):
    theta = popularity_propensities(csr.column_counts(clicks), eta, clip)
    left, values, right = np.linalg.svd(clicks.toarray() / theta, full_matrices=False)
    shrunk = np.maximum(values - 0.6 * als.noise_level(clicks, 1 / theta), 0) * (np.arange(40) < factors)
    fit = RelMF(eta, clip, factors, regularization=0.6, sweeps=300, tolerance=-1).fit(Interactions(clicks))
    assert_scores(fit, left * shrunk @ right, clicks)


def test_als_stops_once_converged(clicks):
    np.testing.assert_array_equal(
        RelMF(sweeps=20).fit(Interactions(clicks)).items, RelMF(sweeps=2000).fit(Interactions(clicks)).items
    )


def exposure_likelihood(clicked, score, exposure):
    probability = tf.sigmoid(score) * tf.sigmoid(exposure)
    return -tf.math.log(tf.where(clicked > 0, probability, 1 - probability))


def unbiased_log_loss(clicked, score, log_theta):
    target, logit = clicked / tf.exp(tf.stop_gradient(log_theta)), bounded_logit(score)
    return -target * tf.math.log_sigmoid(logit) - (1 - target) * tf.math.log_sigmoid(-logit)


@pytest.mark.parametrize(
    ("loss", "formula"), [(EXPOSURE_LIKELIHOOD, exposure_likelihood), (UNBIASED_LOG_LOSS, unbiased_log_loss)]
)
def test_gradients_equal_autodiff_over_all_pairs(clicks, loss, formula):
    rng = np.random.default_rng(1)
    users, items = (tf.constant(rng.normal(0, 0.7, (n, 5)), tf.float32) for n in (70, 40))
    with tf.GradientTape() as tape:
        tape.watch(users)
        score = users[:, 2:] @ tf.transpose(items[:, 2:]) + users[:, 1:2] + items[:, 1]
        total = tf.reduce_sum(formula(np.float32(clicks.toarray()), score, users[:, :1] + items[:, 0]))
    every_column = sample_columns(csr.column_counts(clicks), 40, rng)
    gradient, _ = gradient_function(loss)(users, items, RowBlocks.from_matrix(clicks), *map(tf.constant, every_column))
    np.testing.assert_allclose(gradient, tape.gradient(total, users), rtol=5e-3, atol=1e-2)


@pytest.mark.parametrize(("candidates_only", "on_gpu"), [(False, False), (True, False), (False, True)])
def test_incremental_gradients_equal_those_of_the_log_loss_on_each_pairs_own_tower(candidates_only, on_gpu, request):
    if on_gpu:
        request.getfixturevalue("cpu_as_gpu")
    rng, shape = np.random.default_rng(0), (30, 20)  # so few that every column is sampled
    held_out = HeldOutPairs.from_keys(np.arange(30), np.arange(20))
    in_training = ~held_out(np.arange(30)[:, None], np.arange(20))
    listed = (rng.random(shape) < 0.5) & in_training
    arm = np.where(listed, rng.choice([UNSHOWN, SHOWN, LEFT_OUT], shape), UNSHOWN)
    outcome = listed & (rng.random(shape) < 0.4)
    pairs = ImpressionPairs.absent(*np.int32(listed.nonzero()))
    pairs = ImpressionPairs(**vars(pairs) | {"arm": np.int8(arm[listed]), "outcome": np.float32(outcome[listed])})
    propensity = ImpressionPropensity.fit(pairs, shape)
    users, towers = rng.standard_normal((30, 3), np.float32), rng.standard_normal((40, 3), np.float32)

    unshown_weight = listed if candidates_only else in_training * (propensity.visits @ propensity.seasons.T)
    weights = np.hstack([(arm == UNSHOWN) * unshown_weight, arm == SHOWN])
    by_logit = weights * expit(users @ towers.T) - np.hstack([outcome & (arm == UNSHOWN), outcome & (arm == SHOWN)])
    likelihood = PairLikelihood(pairs, propensity, candidates_only, held_out)
    np.testing.assert_allclose(likelihood.user_gradients(users, towers, rng)[0], by_logit @ towers, atol=1e-4)
    np.testing.assert_allclose(likelihood.tower_gradients(users, towers, rng)[0], by_logit.T @ users, atol=1e-4)


def test_sampled_columns_keep_the_expectation():
    rng, totals = np.random.default_rng(0), np.zeros(30)
    for _ in range(5000):
        sample, weights = sample_columns(np.arange(30) ** 3, 12, rng)
        totals[sample] += weights
    np.testing.assert_allclose(totals / 5000, 1, atol=0.12)


def test_the_log_loss_does_not_diverge_with_extreme_weights_and_little_penalty(clicks):
    def largest_score(steps):
        fit = RelMFLog(eta=1, clip=0, regularization=0.01, steps=steps, tolerance=0).fit(Interactions(clicks))
        return np.abs(fit.users @ fit.items.T).max()

    assert largest_score(600) < min(1.5 * largest_score(200), 200)


def test_expomf_names_its_limit():
    with pytest.raises(UsageError, match="20,000,000"):
        ExpoMF().fit(Interactions(csr.from_pairs([0], [0], (5000, 4001))))


def test_relative_change_is_the_distance_between_score_matrices():
    a, b, c, d = np.random.default_rng(0).standard_normal((4, 9, 3), np.float32)
    expected = np.linalg.norm(a @ b.T - c @ d.T) / np.linalg.norm(c @ d.T)
    assert linalg.relative_change((a, b), (c, d)) == pytest.approx(expected, rel=1e-4)
