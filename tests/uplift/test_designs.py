"""Effects and curves under strata, logged propensities and sampling weights."""

import dataclasses

import numpy as np
import pyarrow as pa
import pytest
from scipy import stats
from statsmodels.stats.proportion import confint_proportions_2indep

from liftline import Feature, Kind, Trial
from liftline.stats.common.intervals import Estimate
from liftline.stats.uplift import effects
from liftline.stats.uplift.curves import UpliftCurve
from liftline.uplift import score_evaluation
from liftline.uplift.checks.survey import run_checks, survey_batch
from trials import estimate_of, stratified_difference, tally_of

TRIAL = Trial("arm", "C", "y", "id")
DESIGNS = {
    "strata": {"strata": "region"},
    "propensity": {"propensity": "p"},
    "weighted strata": {"strata": "region", "weight": "w"},
}


def uneven(rows, seed=0):
    """Regions differ in outcome, in effect and in propensity. The effect is `score`."""
    random = np.random.default_rng(seed)
    region, x = random.integers(2, size=rows), random.random(rows)
    propensity, score = np.where(region, 0.8, 0.3), region + x
    treated = random.random(rows) < propensity
    columns = {"id": np.arange(rows) + seed * rows, "region": region, "score": score, "w": random.integers(1, 4, rows)}
    columns |= {"arm": np.where(treated, "T", "C"), "y": 8 * region + treated * score + random.normal(size=rows)}
    return pa.record_batch(columns | {"p": np.where(treated, propensity, 1 - propensity), "p_treated": propensity})


def effect(batch, **design):
    return estimate_of(tally_of(batch, dataclasses.replace(TRIAL, **design)).metrics())


def curve(batch, **design):
    trial = tally_of(batch, dataclasses.replace(TRIAL, **design)).trial  # a settled trial is spared the checks
    models = {"m": "score"}
    plan = score_evaluation.plan_curves(score_evaluation.survey_scores(batch, trial, models), trial, models)
    return UpliftCurve(score_evaluation.sum_curves(batch, plan)["T", "m"])


def check(batch, **design):
    trial, features = dataclasses.replace(TRIAL, **design), [Feature("score", Kind.NUMBER)]
    return run_checks(survey_batch(batch.select([*trial.columns, "score"]), trial, features), trial, features)


def assert_calibrated(estimates, truth):
    """The bias, the mean standard error and the coverage must each be within four standard errors of what is right."""
    draws, values = len(estimates), np.array([estimate.value for estimate in estimates])
    assert abs(values.mean() - truth) < 4 * stats.sem(values)
    mean_error = np.mean([estimate.error for estimate in estimates])
    assert mean_error == pytest.approx(values.std(ddof=1), rel=4 / np.sqrt(2 * draws))
    coverage = np.mean([estimate.low < truth < estimate.high for estimate in estimates])
    assert coverage == pytest.approx(0.95, abs=4 * np.sqrt(0.95 * 0.05 / draws))


def test_strata_undo_the_bias_of_pooling():
    columns = {
        "arm": list("TTTTTTTTTC" + "TTTTTCCCCC"),
        "y": [10] * 10 + [2] * 10,
        "region": ["north"] * 10 + ["south"] * 10,
    }
    batch = pa.record_batch(columns | {"id": range(20)})
    assert effect(batch).value == pytest.approx(3.81, abs=0.005)
    assert effect(batch, strata="region").value == pytest.approx(0, abs=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("design", DESIGNS)
def test_intervals_cover_under_each_design(design, monkeypatch):
    monkeypatch.setattr(score_evaluation, "CURVE_BINS", 40)
    batches = [uneven(1500, seed) for seed in range(600)]
    assert_calibrated([effect(batch, **DESIGNS[design]) for batch in batches], 1)
    gains = [Estimate.from_replicates(curve(batch, **DESIGNS[design]).gain()) for batch in batches]
    assert_calibrated(gains, 1 / 6)  # the effect is uniform from 0 to 2


@pytest.mark.parametrize("seed", range(3))
def test_a_weight_counts_like_copies_of_the_row_under_one_id(seed, monkeypatch):
    # The correction for skewness goes by the rows that were observed, so only the plain intervals can be equal.
    monkeypatch.setattr(effects, "skew_corrected_interval", lambda difference, *_: difference)
    batch = uneven(400, seed)
    copies = batch.take(np.repeat(np.arange(400), batch["w"].to_numpy()))
    weighted, copied = effect(batch, weight="w", strata="region"), effect(copies, strata="region")
    assert weighted.value == pytest.approx(stratified_difference(batch.to_pandas(), "region", weight="w"))
    assert (weighted.value, weighted.error) == pytest.approx((copied.value, copied.error), rel=1e-9)
    unrelated = copies.set_column(0, "id", pa.array(np.arange(len(copies))))
    assert effect(unrelated, strata="region").error < 0.8 * weighted.error
    np.testing.assert_allclose(curve(batch, weight="w").incremental[0], curve(copies).incremental[0])


def test_the_curve_weights_each_mean_by_inverse_propensities():
    frame = uneven(500).to_pandas().nlargest(200, "score")
    means = {arm: np.average(rows.y, weights=1 / rows.p) for arm, rows in frame.groupby("arm")}
    assert curve(uneven(500), propensity="p").incremental[0, 200] == pytest.approx(200 * (means["T"] - means["C"]))


def test_uneven_assignment_stops_unless_a_design_explains_it():
    batch = uneven(8000)
    assert all(word in check(batch).stops[0] for word in ("'score'", "--strata", "--propensity", "--observational"))
    assert not any(check(batch, **design).stops for design in [*DESIGNS.values(), {"observational": True}])
    assert "does not explain" in check(batch, strata="w").stops[0]
    assert "effect" not in {metric.metric for metric in check(batch, observational=True).metrics}


def test_the_probability_of_being_treated_is_not_taken_for_a_propensity():
    batch = uneven(8000).filter(uneven(8000)["region"].cast(pa.bool_()))
    assert "probability of being treated" in check(batch, propensity="p_treated").stops[0]


def test_a_stratum_that_lacks_an_arm_is_left_out_and_counted():
    batch = uneven(1000)
    lone = batch.filter(np.array(batch["arm"].to_pylist()) == "T")[:30]
    both = pa.concat_batches([batch, lone.set_column(1, "region", pa.array([7] * 30))])
    assert effect(both, strata="region").value == pytest.approx(effect(batch, strata="region").value)
    assert check(both, strata="region").rows["in_strata_lacking_an_arm"] == 30


def thin_control(control, outcome):
    """A trial of 6,000 rows, of which the first few are the control."""
    arm = pa.array(["C", "T"]).take((np.arange(6000) >= control).astype(int))
    return pa.record_batch({"id": np.arange(6000), "arm": arm, "y": outcome})


@pytest.mark.parametrize(("control", "events"), [(200, 30), (200, 60), (500, 30), (500, 60), (1500, 60)])
def test_a_rare_event_in_a_small_control_is_not_taken_for_an_effect(control, events):
    """Without an effect, the control's share of the events is hypergeometric, so the error rates are exact."""
    row, false_gain, false_loss = np.arange(6000), 0, 0
    for in_control in range(int(stats.hypergeom.isf(1e-9, 6000, events, control)) + 1):
        in_treated = events - in_control
        estimate = effect(thin_control(control, (row < in_control) | (row >= 6000 - in_treated)))
        newcombe = confint_proportions_2indep(in_treated, 6000 - control, in_control, control, method="newcomb")
        assert (estimate.low, estimate.high) == pytest.approx(newcombe, abs=0.02 * estimate.margin())
        probability = stats.hypergeom.pmf(in_control, 6000, events, control)
        false_gain += probability * (estimate.low > 0)
        false_loss += probability * (estimate.high < 0)
    assert false_gain < 0.025 and false_gain + false_loss < 0.08


@pytest.mark.slow
def test_rare_amounts_in_a_small_control_are_not_taken_for_an_effect():
    random, draws = np.random.default_rng(0), 1000
    outcomes = ((random.random(6000) < 0.03) * random.lognormal(0, 0.7, 6000) for _ in range(draws))
    estimates = [effect(thin_control(500, outcome)) for outcome in outcomes]
    value, low, high = np.array([(estimate.value, estimate.low, estimate.high) for estimate in estimates]).T
    true_error = np.sqrt((0.03 * np.exp(2 * 0.7**2) - 0.03**2 * np.exp(0.7**2)) * (1 / 500 + 1 / 5500))
    allowed = 0.025 + 4 * np.sqrt(0.025 * 0.975 / draws)
    assert np.mean(low > 0) < allowed and np.mean(high < 0) < allowed
    # The side on which the control may have missed the tail is as long as the truth asks for, and the other shorter.
    assert np.median(value - low) == pytest.approx(1.96 * true_error, rel=0.08)
    assert np.median(high - value) < 1.96 * true_error
