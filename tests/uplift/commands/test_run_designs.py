"""Whole runs under each design. An effect equals its definition, or lies within four standard errors of the truth."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from liftline import UsageError, simulate, uplift
from liftline.uplift import preprocessing
from support import figure
from trials import log_of, stratified_difference

OPTIONS = {"treatment": "arm", "control": "C", "outcome": "y", "features": "x*"}
SEED = 0


@pytest.fixture
def random():
    return np.random.default_rng(SEED)


def standard_error(row):
    return (row.high - row.low) / 2 / 1.96


def assert_efficient(row, truth, best_error, slack=0.15):
    """The standard error must be the best that the design allows, so that a wide interval cannot excuse a bias."""
    assert standard_error(row) == pytest.approx(best_error, rel=slack)
    assert abs(row.value - truth) < 4 * best_error


@pytest.mark.parametrize("model", ["auto", pytest.param("plain", marks=pytest.mark.slow)])
def test_training_honours_weights_and_strata_that_are_no_feature(model, random, tmp_path):
    rows = 8000
    x, (busy, heavy) = random.normal(size=rows), random.integers(2, size=(2, rows))
    treated, units = random.random(rows) < np.where(busy, 0.8, 0.2), 1 + 2 * heavy
    y = 4 * busy + 3 * x + treated * (x + 4 * heavy) + random.normal(size=rows)
    log = log_of(treated, y, x=x, busy=busy, units=units)
    result = uplift.run(log, **OPTIONS, strata="busy", weight="units", model=model, out=tmp_path)
    assert np.abs(result.scores.uplift - (x + 3)).mean() < 0.5  # 2.4 too high without strata, 1 too low unweighted

    plain, adjusted = figure(result, "effect"), figure(result, "effect_adjusted")
    assert plain.value == pytest.approx(stratified_difference(log, "busy", weight="units"))
    if model == "auto":
        # Beside the features, the treated vary by 1 + 3 and the control by 1. The effect varies by 1 with x.
        variance = (4 + 1) * (1 / 0.8 + 1 / 0.2) / 2 + 1
        assert_efficient(adjusted, 3, np.sqrt(variance * np.mean(units**2) / np.mean(units) ** 2 / rows))
    else:
        assert abs(adjusted.value - 3) < 4 * standard_error(adjusted) < 4.4 * standard_error(plain)


@pytest.mark.slow
def test_an_observational_log_of_three_arms_gives_the_true_effects(random, tmp_path):
    rows = 6000
    x = random.uniform(-1.5, 1.5, rows)
    odds = np.exp(np.outer(x, [0, 1, -1]))
    arm, propensities = (np.log(odds) + random.gumbel(size=(rows, 3))).argmax(axis=1), odds / odds.sum(1, keepdims=True)
    y = 3 * x + np.choose(arm, [0, 1 + x, -2]) + random.normal(size=rows)
    log = pd.DataFrame({"arm": np.array(["C", "A", "B"])[arm], "y": y, "x": x, "cost": x + 2 * (arm == 2)})
    result = uplift.run(log, **OPTIONS, observational=True, segments="x", guardrails="cost", out=tmp_path)
    in_top_quarter = result.metrics.query("metric == 'effect' and arm == 'A'").iloc[-1]
    assert in_top_quarter.slice.startswith("x=over") and in_top_quarter.value == pytest.approx(2.125, abs=0.4)
    assert figure(result, "effect_cost", arm="B").value == pytest.approx(2, abs=0.05)
    for number, label, truth in ((1, "A", 1 + x), (2, "B", np.full(rows, -2))):
        efficiency_bound = np.mean(1 / propensities[:, 0] + 1 / propensities[:, number]) + truth.var()
        assert_efficient(figure(result, "effect", arm=label), truth.mean(), np.sqrt(efficiency_bound / rows))
        assert abs(figure(result, "raw_difference", arm=label).value - truth.mean()) > 1
        assert np.abs(result.scores[f"uplift_{label}"] - truth).mean() < 0.2
        assert np.abs(result.scores[f"propensity_{label}"] - propensities[:, number]).mean() < 0.03
    assert "a hidden confounder would have to explain" in result.verdict


def test_arms_without_overlap_stop_the_run_and_the_plain_network_refuses_them(random, tmp_path):
    x = random.normal(size=(2000, 6))  # no one feature gives the arm away, but together they do
    log = pd.DataFrame(x).add_prefix("x").assign(arm=np.where(x.sum(axis=1) > 0, "T", "C"), y=np.sin(x[:, 0]))
    with pytest.raises(UsageError, match="too unlike to compare"):
        uplift.check(log, **OPTIONS, observational=True, out=tmp_path / "a")
    with pytest.raises(UsageError, match="--model auto"):
        uplift.run(log, **OPTIONS, observational=True, estimand="overlap", model="plain", out=tmp_path / "b")
    with pytest.raises(UsageError, match="is for --observational"):
        uplift.check(log.assign(p=0.5), **OPTIONS, propensity="p", estimand="treated", out=tmp_path / "c")


@pytest.mark.slow
def test_a_lack_of_overlap_that_only_the_model_sees_stops_the_run(random, tmp_path):
    x = random.normal(size=(4000, 2))
    log = pd.DataFrame(x).add_prefix("x").assign(arm=np.where(x.prod(axis=1) > 0, "T", "C"), y=np.sin(x[:, 0]))
    uplift.prepare(log, **OPTIONS, observational=True, out=tmp_path)
    with pytest.raises(UsageError, match="too unlike to compare"):
        uplift.train(tmp_path)


@pytest.mark.slow
def test_a_run_on_the_treated_claims_no_profit_from_units_unlike_them(random, tmp_path):
    x = random.normal(size=8000)
    treated = random.random(8000) < expit(np.minimum(4 * x - 5, 0))
    log = log_of(treated, x + 2 * treated + random.normal(size=8000), x=x)
    result = uplift.run(log, **OPTIONS, observational=True, estimand="treated", out=tmp_path / "run")
    for row in (figure(result, "effect"), figure(result, "uplift_at_100")):
        assert abs(row.value - 2) < 4 * standard_error(row) < 0.4
    for name, units in (("unlike", log[x < 0]), ("like", log[x > 1])):
        listed = uplift.target(result.folder, units, value=1, cost=0.1, out=tmp_path / name)
        assert ("lacks overlap" in listed.verdict) == (name == "unlike")


@pytest.mark.slow
@pytest.mark.parametrize("outcome", ["revenue", "count"])
def test_skewed_outcomes_are_predicted_by_their_mean(outcome, tmp_path):
    trial = simulate.campaign(20_000, effect="linear", outcome=outcome, numbers=8, seed=SEED + 1)
    result = uplift.run(trial.table, **trial.options, out=tmp_path)
    log, scores = trial.table.to_pandas(), result.scores
    error = log.outcome.std() / np.sqrt(len(log)) / 2  # the model has seen these rows, so it is nearer than chance
    assert abs((scores.baseline + log.mailed * scores.uplift).mean() - log.outcome.mean()) < 4 * error
    assert np.corrcoef(scores.baseline, trial.baseline)[0, 1] > 0.6
    # Revenue is so noisy that the model need only beat "no effect". On counts it must beat the best constant by far.
    to_beat = np.mean(trial.uplift**2) if outcome == "revenue" else np.var(trial.uplift) / 2
    assert np.mean((scores.uplift - trial.uplift) ** 2) < to_beat


@pytest.mark.slow
def test_a_confounder_with_many_levels_is_not_taken_for_an_effect(random, tmp_path):
    rows = 6000
    store = random.integers(600, size=rows)
    level = random.normal(size=600)[store]
    treated = random.random(rows) < expit(level)
    log = log_of(treated, level + random.normal(size=rows), x=store)
    result = uplift.run(log, **OPTIONS, categorical="x", observational=True, out=tmp_path)
    assert figure(result, "raw_difference").value > 0.6
    within_stores = treated - pd.Series(treated).groupby(store).transform("mean")
    assert_efficient(figure(result, "effect"), 0, 1 / np.sqrt(within_stores @ within_stores), slack=0.25)
    assert abs(result.scores.uplift.mean()) < 0.2


@pytest.mark.slow
def test_a_trial_of_few_large_clusters_is_scaled_on_all_of_them(random, tmp_path, monkeypatch):
    monkeypatch.setattr(preprocessing, "ANALYSED_ROWS", 1000)  # fewer than one store has
    store = np.arange(45_000) % 30
    outlet, treated = store < 14, store % 2 == 0
    log = log_of(treated, random.random(45_000) < 0.2 + 0.1 * outlet * treated, store=store, x_outlet=outlet * 1.0)
    result = uplift.run(log, **OPTIONS, cluster="store", keep="x_outlet", out=tmp_path)
    assert result.scores.groupby("x_outlet").uplift.mean().tolist() == pytest.approx([0, 0.1], abs=0.03)
    assert "each 'store' was randomised" in result.verdict


@pytest.mark.slow
def test_an_arm_that_ended_early_is_not_credited_with_the_drift(random, tmp_path):
    rows = 6000
    quarter = random.integers(4, size=rows)
    arm = np.array(["C", "T", "early"])[random.integers(np.where(quarter < 2, 3, 2))]
    y = quarter + (arm != "C") + random.normal(size=rows)
    log = pd.DataFrame({"arm": arm, "quarter": quarter, "y": y, "x": random.normal(size=rows)})
    result = uplift.run(log, **OPTIONS, strata="quarter", out=tmp_path)
    held_out = (
        pd.read_parquet(tmp_path / "held_out").astype({"arm": str, "stratum": str}).rename(columns={"outcome": "y"})
    )
    for label, compared in (("T", 2500), ("early", 1000)):  # rows of each of the two arms. Pooling would give early 0
        error = np.sqrt(2 / compared)
        assert figure(result, "effect", arm=label).value == pytest.approx(stratified_difference(log, "quarter", label))
        assert_efficient(figure(result, "effect", arm=label), 1, error)
        assert_efficient(figure(result, "effect_adjusted", arm=label), 1, error)
        on_test_rows = figure(result, "uplift_at_100", arm=label)
        assert on_test_rows.value == pytest.approx(stratified_difference(held_out, "stratum", label))
        assert_efficient(on_test_rows, 1, error)
        assert result.scores[f"uplift_{label}"].mean() == pytest.approx(1, abs=0.25)


def test_a_stray_arm_is_refused_with_the_way_to_leave_it_out(tmp_path):
    log = pd.DataFrame({"arm": ["C", "T"] * 200 + ["undefined"], "y": np.arange(401) % 3, "x": np.arange(401) % 7})
    with pytest.raises(UsageError, match=r"'undefined'.*--arms"):
        uplift.run(log, **OPTIONS, out=tmp_path)
