import dataclasses
import itertools

import numpy as np
import pytest
import statsmodels.api as sm
from scipy.linalg import block_diag
from scipy.stats import multivariate_normal

from liftline.trainer.uplift.family import OutcomeFamily
from liftline.trainer.uplift.wide.averaging import (
    SLAB_PROBABILITIES,
    SLAB_VARIANCES,
    NormalEquations,
    SpikeSlabPrior,
    average_models,
    prune_terms,
)
from liftline.trainer.uplift.wide.data import WideTrainingData
from liftline.trainer.uplift.wide.ridge import RidgeBasis, fit_ridge_effects, fit_ridge_glm, posterior_mean
from liftline.trainer.uplift.wide.search import fit_sparse_model
from liftline.trainer.uplift.wide.stacking import effect_weights, outcome_weights, upper_tail
from liftline.trainer.uplift.wide.terms import Term, TermProposer, arm_scopes


def test_the_sampler_agrees_with_enumerating_every_model():
    random = np.random.default_rng(0)
    x = random.normal(size=(40, 3)) + random.normal(size=(40, 1))
    y, odds, unit = 0.4 * x[:, 0] + random.normal(size=40), np.array([0.3, 1, 0.5]), 1 / (x**2).sum(axis=0)
    total, mean, inclusion = 0, 0, 0
    for slabs in map(np.array, itertools.product(range(-1, len(SLAB_VARIANCES)), repeat=3)):
        variances = np.where(slabs < 0, 0, SLAB_VARIANCES[slabs, 0] * unit)
        covariance = np.eye(40) + x * variances @ x.T
        weight = multivariate_normal(cov=covariance).pdf(y) * (odds * SLAB_PROBABILITIES[slabs, 0])[slabs >= 0].prod()
        total, inclusion = total + weight, inclusion + weight * (slabs >= 0)
        mean += weight * variances * (x.T @ np.linalg.solve(covariance, y))
    posterior = average_models(
        NormalEquations(x.T @ x, x.T @ y), SpikeSlabPrior(odds, unit, np.ones(3), np.zeros(3, bool)), {}, 1500, random
    )
    np.testing.assert_allclose(posterior.inclusion, inclusion / total, atol=0.04)
    np.testing.assert_allclose(posterior.mean, mean / total, atol=0.02)


def test_pruning_drops_duplicates_and_keeps_the_predictions():
    x = np.random.default_rng(0).normal(size=(200, 3))[:, [0, 0, 1, 2, 1]]
    coefficients = np.array([1, 1, 2, -1, 0.5])
    chosen, fewer = prune_terms(x.T @ x, coefficients, max_terms=5)
    assert len(chosen) == 3
    np.testing.assert_allclose(x[:, chosen] @ fewer, x @ coefficients)


def training_data(x, arm, y, level=0.0, link="identity"):
    """Return rows with the features `x`, by [column, row], for two members."""
    ones, family = (
        np.ones(len(y), np.float32),
        OutcomeFamily.standard(y, True) if link == "logit" else OutcomeFamily(link),
    )
    columns = np.vstack([x, level * ones, family.additive_scale(np.float32(level * ones))]).astype(np.float32)
    member = np.arange(len(y)) % 2
    return WideTrainingData(family, columns, (len(x), 0, 0, 0), arm.max() + 1, arm, np.float32(y), ones, 2, member, 1.0)


def sparse_effects(data, random):
    return np.diff(fit_sparse_model(data, random)(data.columns))[:, 0]


@pytest.mark.parametrize("size", [0, 1])
def test_the_search_finds_a_stepped_interaction_and_invents_none(size):
    random, rows = np.random.default_rng(0), 16_000
    x, arm = random.normal(size=(10, rows)), random.integers(2, size=rows)
    effect = size * (x[0] > 0.3) * (x[1] < 0.5)
    data = training_data(x, arm, x[2] + np.abs(x[3]) + arm * effect + random.normal(size=rows))
    assert np.sqrt(np.mean((sparse_effects(data, random) - effect) ** 2)) < (0.15 if size else 0.04)


@pytest.mark.parametrize("thin_arm", [0, 1])
def test_a_handful_of_rows_gives_its_group_no_large_effect(thin_arm):
    random, rows = np.random.default_rng(0), 4000
    in_group, arm = np.arange(rows) < 80, random.integers(2, size=rows)
    arm[:80] = np.where(np.arange(80) < 6, thin_arm, 1 - thin_arm)
    y = random.normal(size=rows) + 3 * (np.arange(rows) < 6)
    data = training_data(np.vstack([in_group, random.normal(size=(3, rows))]), arm, y)
    assert abs(sparse_effects(data, random)[in_group].mean()) < 0.3


def test_rows_are_weighted_down_where_an_amount_scatters_more():
    random = np.random.default_rng(0)
    level, arm = random.normal(size=20_000), random.integers(2, size=20_000)
    for slope in (0, 0.7):
        data = training_data(level[None], arm, level + np.exp(slope * level) * random.normal(size=len(arm)), level)
        weight, compared = data.reweighted_by_variance().weight, (level > -0.5) & (level < 2)
        np.testing.assert_allclose(np.log(weight[compared]), -2 * slope * level[compared], atol=0.25)


def test_a_step_that_would_overshoot_is_shortened():
    y = np.arange(1000) % 50 == 0
    data = training_data(np.zeros((1, 1000)), np.zeros(1000, int), y, link="logit")
    current = data.linearise(np.full(1000, -8.0))
    newton = current.logit + current.score.sum() / current.information.sum()
    assert newton[0] > 40 and -8 < -8 + data.step_length(current, newton) * (newton[0] + 8) < -2
    assert data.step_length(data.linearise(np.full(1000, -4.0)), np.full(1000, -3.9)) == 1


def test_a_members_fit_does_not_depend_on_the_outcomes_that_it_leaves_out():
    random, rows = np.random.default_rng(0), 2000
    x, arm = random.normal(size=(4, rows)), random.integers(2, size=rows)
    y, first_member = arm * x[0] + random.normal(size=rows), np.float32([1, 0])[:, None, None]
    predictions = []
    for outcome in (y, np.where(np.arange(rows) % 2, y, 5 * arm * x[1])):
        data = training_data(x, arm, outcome, level=x[3])
        basis, propensities = RidgeBasis(data.columns, data.block_widths), np.full((rows, 2), 0.5)
        ridge = fit_ridge_effects(data, basis, outcome, np.ones(rows), propensities)
        sparse = fit_sparse_model(data, np.random.default_rng(0))
        predictions.append(np.hstack([model(data.columns, first_member) for model in (ridge, sparse)]))
    np.testing.assert_allclose(*predictions, atol=1e-4)


def test_the_ridge_posterior_agrees_with_a_mixture_of_gaussian_processes():
    random, scales = np.random.default_rng(0), np.array([1.0, 10, 100])
    x, root = random.normal(size=(30, 4)), random.normal(size=(4, 6))
    y = 2 + 0.4 * x[:, 0] + random.normal(size=30)
    design = np.column_stack([np.ones(30), x])
    trace = (((x - x.mean(axis=0)) @ root) ** 2).sum()
    priors = [block_diag(1e6, scale / trace * root @ root.T) for scale in scales]
    covariances = [np.eye(30) + design @ prior @ design.T for prior in priors]
    evidence = [multivariate_normal(cov=covariance).pdf(y) for covariance in covariances]
    means = [prior @ design.T @ np.linalg.solve(cov, y) for prior, cov in zip(priors, covariances, strict=True)]
    expected = np.average(means, axis=0, weights=evidence)
    np.testing.assert_allclose(posterior_mean(design.T @ design, design.T @ y, root, scales), expected, atol=1e-5)


def test_the_ridge_glm_is_near_maximum_likelihood_on_many_rows():
    random, rows = np.random.default_rng(0), 20_000
    x, arm = (random.random((3, rows)) < 0.4) * 2.0, random.integers(2, size=rows)
    y = random.logistic(size=rows) < x[0] - 0.5 * x[1] + 0.7 * arm - 2
    data = training_data(x, arm, y, link="logit")
    logits = fit_ridge_glm(data, RidgeBasis(data.columns, data.block_widths))(data.columns).numpy()
    expected = sm.Logit(y, np.column_stack([np.ones(rows), arm, *x])).fit(disp=False).fittedvalues
    np.testing.assert_allclose(logits[np.arange(rows), arm], expected, atol=0.02)


def test_arms_share_the_effect_that_they_have_in_common_and_keep_their_own():
    random, rows = np.random.default_rng(0), 20_000
    x, arm = random.uniform(-1, 1, size=(3, rows)), random.integers(4, size=rows)
    effects = np.column_stack([0 * x[0], x[0], x[0], x[0] + x[1]])
    residuals = effects[np.arange(rows), arm] - effects.mean(axis=1) + random.normal(size=rows)
    data, propensities = training_data(x, arm, residuals), np.full((rows, 4), 0.25)
    model = fit_ridge_effects(data, RidgeBasis(data.columns, data.block_widths), residuals, np.ones(rows), propensities)
    assert np.sqrt(np.mean((model(data.columns) - effects[:, 1:]) ** 2, axis=0)).max() < 0.16


@pytest.mark.parametrize(("rows", "is_trusted"), [(6, False), (300, True)])
def test_extreme_effects_stand_only_if_many_rows_bear_them_out(rows, is_trusted):
    random = np.random.default_rng(0)
    effects = np.append(random.uniform(0, 0.1, 3000), np.geomspace(1, 50, rows))
    contrast = np.arange(len(effects)) % 2 - 0.5
    start, factor = upper_tail(effects, contrast, effects * contrast + random.normal(size=len(effects)), contrast**0)
    highest = start + factor * (50 - start)
    assert highest > 45 if is_trusted else highest < 8


def test_stacking_follows_the_model_that_predicts_and_shrinks_noise():
    random = np.random.default_rng(0)
    predictions, noise, precision = random.normal(size=(3, 5000)), random.normal(size=5000), np.ones(5000)
    np.testing.assert_allclose(effect_weights(predictions, predictions[0] + noise, precision), [1, 0, 0], atol=0.06)
    np.testing.assert_allclose(outcome_weights(predictions, predictions[2] + noise, precision), [0, 0, 1], atol=0.06)
    assert effect_weights(predictions, noise, precision).sum() < 0.05


def test_among_hundreds_of_columns_screening_still_proposes_a_step_and_a_valley():
    random, rows = np.random.default_rng(0), 3000
    x, arm = random.normal(size=(300, rows)).astype(np.float32), random.integers(2, size=rows)
    residuals = (arm - 0.5) * (x[170] > 0.5) + 0.5 * (np.abs(x[290]) - 0.8) + random.normal(size=rows)
    proposer = TermProposer(x, arm_scopes(2)[:, arm], [Term(0), Term(1)], np.ones(300), random)
    proposed = proposer.screen({}, np.float32(residuals), np.ones(rows, np.float32))
    assert {(1, 170), (0, 290)} <= {(term.scope, ramp.column) for term in proposed for ramp in term.ramps}


def test_a_ridge_regression_of_doses_finds_a_curve_whose_size_varies():
    random, rows, doses = np.random.default_rng(0), 6000, np.arange(13)
    x, arm = random.normal(size=(3, rows)), random.integers(13, size=rows)
    truth = np.outer(0.5 * x[0], doses / 12)
    residuals = truth[np.arange(rows), arm] - truth.mean(axis=1) + random.normal(size=rows)
    data, errors = training_data(x, arm, residuals), []
    for given in ((), tuple(doses)):
        basis, propensities = RidgeBasis(data.columns[:3], data.block_widths), np.full((rows, 13), 1 / 13)
        model = fit_ridge_effects(dataclasses.replace(data, doses=given), basis, residuals, np.ones(rows), propensities)
        errors.append(np.mean((model(data.columns) - truth[:, 1:]) ** 2))
    assert errors[1] < 0.7 * errors[0]
