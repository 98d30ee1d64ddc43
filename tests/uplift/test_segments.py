"""Effects in segments, between arms, on guardrails and along a dose, against statsmodels and against known truths."""

import dataclasses
import importlib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import statsmodels.formula.api as smf
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit
from statsmodels.stats.multitest import multipletests
from statsmodels.stats.proportion import confint_proportions_2indep

from liftline.artifacts.trial import Trial
from liftline.errors import UsageError
from liftline.ingest.features import Feature, Kind
from liftline.ingest.table import Table
from liftline.stats.common.intervals import Estimate, fieller_interval, holm_adjusted
from liftline.uplift.aipw import AipwSums, CrossFittedBatch
from liftline.uplift.batches import TrialBatch
from liftline.uplift.commands.trial_inputs import with_segment_columns
from liftline.uplift.levels import assign_levels, find_levels
from trials import batch_of, checks_of, estimate_of, levels_of, log_of, stratified_difference, tally_of


@pytest.fixture(params=range(2))
def random(request):
    return np.random.default_rng(request.param)


def plans(random, rows=3000, **columns):
    """Return a trial whose effect is 1 on the plan "a", and 0 on "b" and "c"."""
    treated, plan = random.random(rows) < 0.5, random.choice([*"abc"], rows, p=[0.5, 0.3, 0.2])
    y = treated * (plan == "a") + random.normal(size=rows)
    return log_of(treated, y, x=random.normal(size=rows), plan=plan, **columns)


def test_effects_and_their_differences_are_those_of_a_regression_with_interactions(random):
    log = plans(random)
    metrics = checks_of(log, segments=("plan",)).segment_metrics
    fit = smf.ols("y ~ 0 + plan + plan:t", log.assign(t=1.0 * (log.arm == "T"))).fit(cov_type="HC2")
    sizes, p_values = log.plan.value_counts().sort_index().to_numpy(), []
    for level, own in zip("abc", np.eye(3), strict=True):
        others = sizes * (1 - own) / (sizes @ (1 - own))
        for name, weights in (("effect", own), ("segment_difference", own - others)):
            ours, theirs = estimate_of(metrics, name, slice=f"plan={level}"), fit.t_test(np.append([0] * 3, weights))
            assert ours.value == pytest.approx(theirs.effect.item())
            assert ours.error == pytest.approx(theirs.sd.item(), rel=0.01)
        p_values.append(ours.p_value)
        assert np.log(ours.p_value) == pytest.approx(np.log(theirs.pvalue), rel=0.1)
    adjusted = [estimate_of(metrics, "segment_difference_p", slice=f"plan={level}").value for level in "abc"]
    np.testing.assert_allclose(adjusted, multipletests(p_values, method="holm")[1])


def test_rates_get_newcombes_interval_and_two_levels_make_one_comparison(random):
    log = plans(random).assign(y=lambda log: 1.0 * (log.y > 1.5), member=lambda log: log.plan == "a")
    metrics = checks_of(log, segments=("member",)).segment_metrics
    (control, control_rows), (treated, treated_rows) = log[log.member].groupby("arm").y.agg(["sum", "size"]).to_numpy()
    effect = estimate_of(metrics, slice="member=1")
    expected = confint_proportions_2indep(treated, treated_rows, control, control_rows, method="newcomb")
    assert (effect.low, effect.high) == pytest.approx(expected, abs=3e-4)
    difference, test = (estimate_of(metrics, f"segment_difference{p}", slice="member=0") for p in ("", "_p"))
    assert test.value == pytest.approx(difference.p_value)


def test_levels_that_share_clusters_are_compared_within_them(random):
    store = random.integers(80, size=4000)
    log = plans(random, 4000, store=store).assign(arm=np.where(store % 2, "T", "C"))
    log = log.assign(y=random.normal(size=4000) + 2 * random.normal(size=80)[store], a=log.plan == "a", t=store % 2)
    metrics = checks_of(log, cluster="store", segments=("a",)).segment_metrics
    fit = smf.ols("y ~ a * t", log).fit(cov_type="cluster", cov_kwds={"groups": store})
    difference = estimate_of(metrics, "segment_difference", slice="a=1")
    assert difference.value == pytest.approx(fit.params["a[T.True]:t"])
    assert difference.error == pytest.approx(fit.bse["a[T.True]:t"], rel=0.1)
    assert difference.error < estimate_of(metrics, slice="a=1").error / 3


def test_strata_are_compared_within_and_shards_do_not_matter(random):
    day = random.integers(4, size=3000)
    log = plans(random, day=day, id=np.arange(3000), w=random.integers(1, 4, 3000))
    log = log.assign(arm=np.where(random.random(3000) < 0.2 + 0.2 * day, "T", "C"), y=log.y + 5 * day)
    log.loc[(day == 0) & (random.random(3000) < 0.3), "arm"] = "U"  # an arm that only one stratum has
    design = {"strata": "day", "id": "id", "weight": "w", "segments": ("plan", "day")}
    whole = checks_of(log, **design).segment_metrics
    parts = checks_of({f"{day}.csv": rows for day, rows in log[::-1].groupby("day")}, **design).segment_metrics
    for arm in "TU":
        expected = stratified_difference(log[log.plan == "b"], "day", arm, "w")
        assert estimate_of(whole, arm=arm, slice="plan=b").value == pytest.approx(expected)
    assert np.isnan(estimate_of(whole, arm="U", slice="day=1").value)
    np.testing.assert_allclose(*([(row.estimate.value, row.estimate.low) for row in rows] for rows in (whole, parts)))


def test_a_level_that_splits_pairs_keeps_all_its_rows(random):
    log = plans(random, pair=np.arange(3000) // 2).assign(arm=np.resize(["C", "T"], 3000))
    metrics = checks_of(log, strata="pair", segments=("plan",)).segment_metrics
    means = log[log.plan == "c"].groupby("arm").y.mean()
    assert estimate_of(metrics, slice="plan=c").value == pytest.approx(means["T"] - means["C"])


def test_too_few_rows_are_not_estimable_and_rare_labels_are_not_named(random):
    log = plans(random)
    log.loc[:24, "plan"], log.loc[25:29, "plan"], log.loc[30:229, "plan"] = "few", "ann@example.com", None
    log.loc[230:429, ["plan", "y"]] = "idle", 0.0
    metrics = checks_of(log, segments=("plan",)).segment_metrics
    effects = {row.slice: row.estimate.value for row in metrics if row.metric == "effect"}
    assert {name for name, value in effects.items() if np.isnan(value)} == {"plan=few", "plan=idle", "plan=(other)"}
    assert "plan=(blank)" in effects and "ann@" not in str(metrics)
    assert sum(row.estimate.value for row in metrics if row.metric == "rows") == len(log)


def test_a_segment_from_after_the_treatment_stops_unless_accepted(random):
    log = plans(random).assign(opened=lambda log: log.y > 1)
    stopped = checks_of(log, segments=("plan", "opened"))
    assert levels_of(stopped)["recorded-after-treatment:opened"] == "stop" and len(stopped.stops) == 1
    assert not stopped.segment_metrics
    assert checks_of(log, segments=("opened",), accept=("recorded-after-treatment:opened",)).segment_metrics


@given(st.integers(0, 99), st.sampled_from([0.0, 0.5, 0.9]), st.sampled_from([-9.0, 9.0]))
def test_ranges_of_a_number_hold_the_rows_that_their_names_say(seed, tied, at):
    random = np.random.default_rng(seed)
    numbers = np.where(random.random(1000) < tied, at, random.normal(size=1000).round(2))
    levels = find_levels(Feature("x", Kind.NUMBER), pa.array(numbers), np.arange(1000))
    assigned = assign_levels(levels, pa.array(numbers.astype(np.float32)))
    assert len(levels.names) >= 4
    for level, name in enumerate(levels.names[:-2]):
        low, _, high = name.removeprefix("over").partition("up to")
        inside = (numbers > float(low.strip() or "-inf")) & (numbers <= float(high or "inf"))
        assert inside.any() and (inside == (assigned == level)).all()


@pytest.mark.parametrize("words", [("yes", "no"), ("Ja", "Nein"), ("vrai", "faux")])
def test_yes_and_no_are_labels_in_every_language_that_is_read(words, tmp_path):
    pd.DataFrame({"member": words * 20}).to_csv(path := tmp_path / "log.csv", index=False)
    trial = with_segment_columns(Table.from_path(str(path)), Trial("arm", "C", "y", segments=("member",)), (), ())
    assert trial.segment_features[0].kind is Kind.CATEGORY


def test_times_are_cut_at_whole_days():
    levels = find_levels(Feature("day", Kind.TIME), pa.array(20454 + np.arange(4000) / 100), np.arange(4000))
    assert levels.slices[0] == "day=up to 2026-01-11"


def test_days_are_cut_finely_though_most_rows_hold_a_far_off_one(random):
    days = np.append(20454.0 + random.integers(400, size=1000), np.full(5000, 2_932_896))  # 9999-12-31
    levels = find_levels(Feature("ends", Kind.TIME), pa.array(days), np.arange(len(days)))
    assert levels.edges == pytest.approx([20554, 20654, 20754], abs=25)


@given(st.lists(st.floats(0, 1), min_size=1, max_size=8))
def test_holms_adjustment_skips_what_is_not_estimable(p_values):
    order = np.argsort(p_values)
    expected = np.minimum(np.maximum.accumulate(np.sort(p_values) * np.arange(len(p_values), 0, -1)), 1)
    adjusted = holm_adjusted([np.nan, *p_values])
    assert np.isnan(adjusted[0]) and adjusted[1:][order] == pytest.approx(expected)


def test_arms_are_compared_with_each_other_and_the_lift_is_relative_to_the_control(random):
    arm = random.choice([*"CTUV"], 4000)
    log = pd.DataFrame({"arm": arm, "y": 10 + (arm == "U") + random.normal(size=4000)})
    metrics = tally_of(batch_of(log), Trial("arm", "C", "y")).metrics()
    fit = smf.ols("y ~ 0 + arm", log).fit(cov_type="HC2")
    ours, theirs = estimate_of(metrics, "arm_difference", "T - U"), fit.t_test([0, 1, -1, 0])
    assert (ours.value, ours.error) == pytest.approx((theirs.effect.item(), theirs.sd.item()), rel=0.01)
    assert estimate_of(metrics, "arm_difference_p", "T - U").value < 1e-9

    (control, _, treated, _), lift = fit.params, estimate_of(metrics, "relative_lift", "U")
    by_delta_method = fit.t_test([-treated / control**2, 0, 1 / control, 0]).sd.item()
    assert (lift.value, lift.error) == pytest.approx((treated / control - 1, by_delta_method), rel=0.01)


@given(st.floats(-3, 3), st.floats(-0.3, 0.3), st.floats(0, 6), st.floats(-1, 1))
def test_a_relative_lift_excludes_zero_just_when_its_effect_does(value, shift, mean, correlation):
    effect = Estimate(value, 0.5, 30, shift)
    lift = fieller_interval(effect, Estimate(mean, 1, 30), correlation)
    if mean < 2.04:
        assert np.isnan(lift.value)
    elif mean > 2.05:
        assert (lift.low > 0, lift.high < 0) == (effect.low > 0, effect.high < 0)


def test_the_smallest_detectable_fall_mirrors_the_smallest_detectable_rise(random):
    log = log_of(np.arange(2000) >= 200, (random.random(2000) < 0.1) * random.lognormal(3, 1, 2000))
    rise, fall = (
        estimate_of(tally_of(batch_of(rows), Trial("arm", "C", "y", minimize=lower)).metrics(), "smallest_detectable")
        for rows, lower in ((log, False), (log.assign(y=-log.y), True))
    )
    assert fall.value == pytest.approx(rise.value, rel=0.01)


def test_a_guardrail_has_the_effect_that_it_would_have_as_the_outcome(random):
    log = plans(random, day=random.integers(5, size=3000), left=1.0 * (random.random(3000) < 0.1))
    log.loc[log.day == 0, "arm"] = "T"  # a stratum that is left out
    checks = checks_of(log, strata="day", guardrails=("left",), minimize=True)
    as_outcome = checks_of(log.drop(columns="y"), strata="day", outcome="left")
    assert checks.binary_guardrails == ("left",)
    assert vars(estimate_of(checks.metrics, "effect_left")) == pytest.approx(vars(estimate_of(as_outcome.metrics)))


@pytest.mark.parametrize("estimand", ["all", "treated"])
def test_segments_and_guardrails_of_an_observational_study_are_doubly_robust(random, estimand):
    x = random.uniform(-1.5, 1.5, 6000)
    treated, means = random.random(6000) < expit(x), np.column_stack([3 * x, 4 * x + 1])
    y = np.where(treated, means[:, 1], means[:, 0]) + random.normal(size=6000)
    log = log_of(treated, y, x=x, high=x > 0, cost=-2 * y)
    design = {"observational": True, "estimand": estimand, "segments": ("high",), "guardrails": ("cost",)}
    checks = checks_of(log, ("x", "high"), **design)
    units, wrong = TrialBatch.from_batch(batch_of(log), checks.trial), 0.5 * means
    scored = SimpleNamespace(cross_fitted={"guardrails": -2 * wrong[:, np.newaxis]})
    fitted = CrossFittedBatch(checks.trial, units, wrong, np.column_stack([expit(-x), expit(x)]), scored)
    metrics, checks = AipwSums.from_batch(fitted, checks).estimate_effects(checks)

    assert estimate_of(metrics, "effect_cost").value == pytest.approx(-2 * estimate_of(metrics).value)
    for high in (0, 1):
        effect = estimate_of(checks.segment_metrics, slice=f"high={high}")
        truth = 1 + x[(log.high == high) & (treated | (estimand == "all"))].mean()
        assert abs(effect.value - truth) < 4 * effect.error < 0.4


def doses(random, response, amounts):
    dose = random.choice(amounts, 6000)
    log = pd.DataFrame({"arm": dose.astype(str), "y": response(dose) + random.normal(size=6000), "dose": dose})
    metrics = tally_of(batch_of(log), dataclasses.replace(Trial("arm", "0", "y"), dose=True)).metrics()
    return log, metrics, [row for row in metrics if row.metric == "dose_response"]


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (("none", "5% off", "7,5% off"), (0, 5, 7.5)),
        (("$0", "$5", "$1,000"), (0, 5, 1000)),
        (("0", "0.500", "1.500"), (0, 0.5, 1.5)),
        (("none", "500 €", "1.000 €"), "thousands or decimals"),
        (("none", "$5", "10%"), "in one unit"),
        (("none", "low", "5"), "arms that are amounts"),
    ],
)
def test_doses_are_read_as_they_are_written_or_refused(labels, expected):
    trial = Trial("arm", labels[0], "y", arms=labels[1:])
    if isinstance(expected, str):
        with pytest.raises(UsageError, match=expected):
            _ = trial.doses
    else:
        assert trial.doses == expected


def test_a_constant_guardrail_and_one_that_a_single_value_sways_are_warned_of(random):
    log = plans(random, 400, dead=0.0, refund=np.append(1e6, np.arange(399)), calls=np.arange(400))
    findings = checks_of(log, guardrails=("dead", "refund", "calls")).findings
    dead, refund = (finding.message for finding in findings if finding.check == "Guardrails")
    assert "'dead' is the same in every row" in dead and "largest 'refund' sways" in refund


def test_days_that_few_people_share_are_cut_at_their_quartiles(random):
    samples = random.integers(400, size=(100, 2000)).astype(float)
    cuts = [find_levels(Feature("day", Kind.TIME), pa.array(days), np.arange(2000)) for days in samples]
    assert sum(len(levels.edges) == 3 for levels in cuts) >= 98
    assert cuts[0].names[0].startswith("up to 1970-") and cuts[0].names[-3].startswith("after 1970-")


def test_the_trend_over_doses_is_the_regression_among_the_treated(random):
    log, metrics, curve = doses(random, np.sqrt, [0, 1, 2, 3, 5, 8, 10, 15, 20])
    fit = smf.ols("y ~ dose", log[log.dose > 0]).fit()
    slope = estimate_of(metrics, "dose_slope", "")
    assert slope.value == pytest.approx(fit.params["dose"])
    assert slope.error == pytest.approx(np.sqrt(1 / fit.nobs / log.dose[log.dose > 0].var()), rel=0.05)
    assert [row.slice for row in curve[:2]] == ["dose=1", "dose=2"]
    assert all(abs(row.estimate.value - np.sqrt(float(row.arm))) < 4 * row.estimate.error for row in curve)
    assert curve[3].estimate.error < estimate_of(metrics, arm="5").error


def test_the_curve_bends_as_far_as_the_doses_ask_for(random):
    _, _, curve = doses(random, lambda dose: 1.0 * (dose == 3), [0, 1, 2, 3, 4, 5])
    assert all(abs(row.estimate.value - (row.arm == "3")) < 4 * row.estimate.error for row in curve)


@pytest.mark.slow
@pytest.mark.parametrize("outcome", ["rare", "heavy-tailed"])
@pytest.mark.parametrize("design", range(7))
def test_levels_are_covered_and_those_that_are_alike_seldom_differ(design, outcome, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    benchmark = importlib.import_module("segment_coverage")
    name, *rest = benchmark.DESIGNS[design]
    rates = benchmark.measure(benchmark.Cell(name, outcome, *rest), range(100))
    assert rates.coverage > 0.91 and rates.false_difference < 0.13 and not rates.false_stop
