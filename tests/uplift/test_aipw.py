"""The AIPW estimates from given predictions, against their definitions and against statsmodels."""

import dataclasses
import weakref

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import stats
from scipy.special import expit, softmax

from liftline.uplift.aipw import AipwSums, CrossFittedBatch
from liftline.uplift.batches import TrialBatch
from trials import batch_of, checks_of, estimate_of, log_of


@pytest.fixture(params=range(3))
def random(request):
    return np.random.default_rng(request.param)


def cross_fitted(log, checks, predictions, propensities=None):
    return CrossFittedBatch(checks.trial, TrialBatch.from_batch(batch_of(log), checks.trial), predictions, propensities)


def aipw(log, checks, *estimates):
    """Return the metrics and the final checks, from sums that were added up over two parts of the rows."""
    batch, halves = batch_of(log), np.array_split(np.arange(len(log)), 2)
    first, second = (
        CrossFittedBatch(
            checks.trial, TrialBatch.from_batch(batch.take(rows), checks.trial), *(e[rows] for e in estimates)
        )
        for rows in halves
    )
    return (AipwSums.from_batch(first, checks) + AipwSums.from_batch(second, checks)).estimate_effects(checks)


@pytest.fixture
def study(random):
    """An observational log whose effect is 1 + x, with its true mean outcomes and propensities by [row, arm]."""
    x = random.uniform(-1.5, 1.5, 5000)
    means, propensities = np.column_stack([3 * x, 4 * x + 1]), np.column_stack([expit(-x), expit(x)])
    treated = random.random(5000) < propensities[:, 1]
    log = log_of(treated, np.where(treated, means[:, 1], means[:, 0]) + random.normal(size=5000), x=x)
    return log, checks_of(log, observational=True), means, propensities


def test_a_summed_batch_is_freed_without_the_garbage_collector(study):
    log, _, means, _ = study
    fitted = cross_fitted(log, checks := checks_of(log), means)
    AipwSums.from_batch(fitted, checks)
    assert fitted.comparisons[0] is fitted
    reference = weakref.ref(fitted)
    del fitted
    assert reference() is None


def test_the_effect_is_the_mean_of_the_aipw_scores_with_their_standard_error(study):
    log, checks, means, propensities = study
    received = np.column_stack([log.arm == "C", log.arm == "T"])
    scores = means + received * (log.y.to_numpy()[:, np.newaxis] - means) / propensities
    fitted = cross_fitted(log, checks, means, propensities)
    np.testing.assert_allclose(fitted.aipw_scores, scores[fitted.test_rows])

    effect, differences = estimate_of(aipw(log, checks, means, propensities)[0]), scores[:, 1] - scores[:, 0]
    weights = received / propensities  # normalised to add up to the number of rows
    normalised = means.mean(axis=0) + (scores - means).sum(axis=0) / weights.sum(axis=0)
    assert effect.value == pytest.approx(normalised[1] - normalised[0])
    assert effect.error == pytest.approx(stats.sem(differences), rel=0.05)


@pytest.mark.parametrize("wrong", ["outcomes", "propensities"])
def test_the_effect_is_right_if_either_model_is(wrong, study):
    log, checks, means, propensities = study
    estimates = (0 * means, propensities) if wrong == "outcomes" else (means, np.full_like(means, 0.5))
    effect = estimate_of(aipw(log, checks, *estimates)[0])
    assert abs(effect.value - 1) < 4 * effect.error < 0.6
    assert estimate_of(checks.metrics, "raw_difference").value > 2.5


@pytest.mark.parametrize("categorical", [True, False])
def test_what_a_model_leaves_of_a_confounder_with_thin_levels_is_taken_out(categorical, random):
    store = random.permutation(np.arange(3000) // 4)
    level = random.normal(size=750)[store]
    treated, x = random.random(3000) < expit(level), store.astype(str) if categorical else store
    log = log_of(treated, level + 0.5 * treated + random.normal(size=3000), x=x)
    checks, nothing = checks_of(log, observational=True), np.zeros((3000, 2))
    metrics, final = aipw(log, checks, nothing, nothing + 0.5)

    columns = log.assign(treated=treated * 1.0)[["y", "treated"]]
    demeaned = columns - columns.groupby(store).transform("mean")
    within, effect = sm.OLS(demeaned.y, demeaned.treated).fit(cov_type="HC0"), estimate_of(metrics)
    assert effect.value == pytest.approx(within.params.iloc[0])
    # Each store's mean costs one of its four rows, and the correction never narrows the interval.
    pooled = sm.OLS(log.y, sm.add_constant(columns.treated)).fit(cov_type="HC2")
    assert effect.error == pytest.approx(max(within.bse.iloc[0] * np.sqrt(4 / 3), pooled.bse.iloc[1]), rel=0.02)
    assert abs(effect.value - 0.5) < 4 * effect.error < estimate_of(checks.metrics, "raw_difference").value - 0.5
    assert categorical != any("--categorical" in message for message in final.stops)


@pytest.mark.parametrize(("stores", "adjusted"), [(12, False), (100, True)])
def test_only_a_trial_of_enough_clusters_is_adjusted(stores, adjusted, random):
    store, noise = np.arange(1200) % stores, random.normal(size=1200)
    level = random.normal(size=stores)[store]
    log = log_of(store % 2 == 0, level + noise, x=0, store=store)
    checks = checks_of(log, cluster="store")
    effect = estimate_of(aipw(log, checks, np.column_stack([level, level]))[0], "effect_adjusted")
    if adjusted:  # only the noise is left
        means = np.bincount(store, noise) / np.bincount(store)
        expected = stats.ttest_ind(means[::2], means[1::2]).confidence_interval()
        assert (effect.low, effect.high) == pytest.approx(tuple(expected), abs=0.01 * effect.margin())
    else:
        assert effect == estimate_of(checks.metrics)


def lopsided_study(random, rows=4000):
    """Most rows had next to no chance of treatment. Returns the log, its true means and its true propensities."""
    x = random.normal(size=rows)
    propensity, means = expit(np.minimum(3 * x - 4, 1)), np.column_stack([3 * x, 4 * x + 1])
    treated = random.random(rows) < propensity
    log = log_of(treated, np.where(treated, means[:, 1], means[:, 0]) + random.normal(size=rows), x=x)
    return log, means, np.column_stack([1 - propensity, propensity])


@pytest.mark.parametrize("wrong", ["outcomes", "propensities"])
def test_the_effect_on_the_treated_is_doubly_robust_where_most_controls_had_no_chance(wrong, random):
    log, means, propensities = lopsided_study(random, 20_000)
    estimates = (0 * means, propensities) if wrong == "outcomes" else (means, np.full_like(means, 0.5))
    metrics, checks = aipw(log, checks_of(log, observational=True, estimand="treated"), *estimates)
    effect, treated = estimate_of(metrics), log[log.arm == "T"]
    assert abs(effect.value - (1 + treated.x.mean())) < 4 * effect.error < 0.5 and not checks.stops
    assert estimate_of(metrics, "mean_outcome").value == pytest.approx(treated.y.mean())
    if wrong == "outcomes":  # it is then plain weighting by the odds, with no floor under them
        weight = np.where(log.arm == "T", 1, propensities[:, 1] / propensities[:, 0])
        fit = sm.WLS(log.y, sm.add_constant((log.arm == "T") * 1.0), weight).fit(cov_type="HC2")
        assert effect.value == pytest.approx(fit.params.iloc[1], rel=1e-4)
        assert effect.error == pytest.approx(fit.bse.iloc[1], rel=0.03)


def test_overlap_weights_and_the_robustness_value_are_those_of_a_linear_regression(random):
    x = random.uniform(0.1, 0.9, 6000)
    treated = random.random(6000) < x
    log = log_of(treated, 0.3 * treated + 2 * x + random.normal(size=6000), x=x)
    design = np.column_stack([np.ones(6000), x, treated])
    fit, propensity = sm.OLS(log.y.to_numpy(), design).fit(), sm.OLS(treated * 1.0, design[:, :2]).fit().fittedvalues
    means = (design[:, :2] @ fit.params[:2])[:, np.newaxis] + [0, fit.params[2]]
    checks = checks_of(log, observational=True, estimand="overlap")
    metrics, _ = aipw(log, checks, means, np.column_stack([1 - propensity, propensity]))
    assert estimate_of(metrics).value == pytest.approx(fit.params[2])
    assert estimate_of(metrics).error == pytest.approx(fit.HC2_se[2], rel=0.01)
    for name, t in (("robustness_value", fit.tvalues[2]), ("robustness_value_interval", fit.tvalues[2] - 1.96)):
        f = t / np.sqrt(fit.df_resid)  # Cinelli and Hazlett's partial Cohen's f
        assert estimate_of(metrics, name).value == pytest.approx((np.sqrt(f**4 + 4 * f**2) - f**2) / 2, rel=0.01)


@pytest.mark.parametrize("estimand", ["all", "treated", "overlap"])
def test_each_estimand_has_its_coverage_with_several_arms_weights_and_clusters(estimand):
    random, stores, studies = np.random.default_rng(0), 300, 100

    def population(size):
        x = random.uniform(-1.5, 1.5, size)
        means = np.column_stack([3 * x, 5 * x + 1, 3 * x + x**2])
        return x, 1 + (x > 0), means, softmax(np.outer(x, [0, 1, -0.7]), axis=1)

    _, weight, means, e = population(400_000)
    tilts = {"all": np.ones_like(e), "treated": e, "overlap": e * e[:, :1] / (e + e[:, :1])}[estimand]
    truth = [np.average(means[:, arm] - means[:, 0], weights=weight * tilts[:, arm]) for arm in (1, 2)]
    z, checks = [], None
    for _ in range(studies):
        x, weight, means, e = population(stores)
        store, arm = np.repeat(np.arange(stores), 3), (np.log(e) + random.gumbel(size=e.shape)).argmax(axis=1)
        y = (means[np.arange(stores), arm] + random.normal(size=stores))[store] + random.normal(size=len(store))
        log = pd.DataFrame({"arm": np.array([*"CAB"])[arm], "x": x, "w": weight}).iloc[store].assign(y=y, store=store)
        checks = checks or checks_of(log, observational=True, estimand=estimand, cluster="store", weight="w")
        metrics, _ = aipw(log, dataclasses.replace(checks, features=()), means[store], e[store])
        effects = (estimate_of(metrics, arm=label) for label in "AB")
        z += [(effect.value - true) / effect.error for effect, true in zip(effects, truth, strict=True)]
    assert abs(np.mean(z)) < 0.3 and 0.8 < np.std(z) < 1.15
