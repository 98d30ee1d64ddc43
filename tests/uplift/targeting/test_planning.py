import dataclasses

import numpy as np
import pytest
from held_out_rows import LABELS, held_out_sample
from scipy import stats
from statsmodels.stats.power import TTestIndPower
from statsmodels.stats.proportion import samplesize_proportions_2indep_onetail

from liftline import UsageError, uplift
from liftline.stats.common.intervals import Estimate
from liftline.uplift.targeting import planning
from liftline.uplift.targeting.campaign import Campaign
from liftline.uplift.targeting.plan_report import verdict
from liftline.uplift.targeting.settings import PlanSettings
from support import figure
from trials import checks_of, log_of

TRIALS = 20_000


def plan_of(**options):
    planning.validate(settings := PlanSettings(out="", **options))
    return planning.plan_from_assumptions(settings)


def simulated_effect(random, base, effect, units):
    """Each simulated trial's difference in rates, and its estimated variance."""
    rows = round(units / 2)
    control, treated = (random.binomial(rows, rate, TRIALS) / rows for rate in (base, base + effect))
    return treated - control, (treated * (1 - treated) + control * (1 - control)) / rows


@pytest.mark.parametrize(("rate", "effect", "control", "power"), [(0.02, 0.004, 0.5, 0.8), (0.3, -0.02, 0.1, 0.9)])
def test_the_size_for_a_rate_is_that_of_statsmodels(rate, effect, control, power):
    arm = plan_of(base_rate=rate, effect=effect, control_share=control).arms[""]
    treated = samplesize_proportions_2indep_onetail(effect, rate, power, control / (1 - control))
    assert (units := arm.goal.units(power)) == pytest.approx(treated / (1 - control), rel=5e-4)
    assert arm.design.detectable_effect(units, power, 0.05, np.sign(effect)) == pytest.approx(effect, rel=1e-4)


@pytest.mark.parametrize(("effect", "arms"), [(0.1, 1), (8, 1), (1, 3)])
def test_the_size_for_an_amount_is_that_of_statsmodels(effect, arms):
    units = plan_of(base_rate=50, deviation=10, effect=effect, treated_arms=arms).arms[""].goal.units(0.8)
    each = TTestIndPower().solve_power(effect / 10, alpha=0.05 / arms, power=0.8)
    assert units == pytest.approx((arms + 1) * each, abs=arms + 1)


def test_simulated_trials_of_the_planned_sizes_succeed_as_often_as_planned():
    random, terms = np.random.default_rng(0), {"base_rate": 0.05, "lift": 0.2, "top_share": 0.3}
    free, priced = plan_of(**terms), plan_of(**terms, top_effect=0.025, value="20", cost=("0.2",))
    effect, variance = simulated_effect(random, 0.05, 0.01, free.arms[""].goal.units(0.8))
    successes = [effect > 1.96 * np.sqrt(variance)]
    for plan in (free, priced):
        units = plan.targeting.units(0.8)
        (top, top_variance), (rest, rest_variance) = (
            simulated_effect(random, 0.05, effect, share * units)
            for effect, share in zip(plan.subgroup_effects, (0.3, 0.7), strict=True)
        )
        pays = (top - 0.01 > 1.96 * np.sqrt(top_variance)) & (0.01 - rest > 1.96 * np.sqrt(rest_variance))
        successes.append(pays if plan is priced else top - rest > 1.96 * np.sqrt(top_variance + rest_variance))
    assert np.mean(successes, axis=1) == pytest.approx(0.8, abs=0.015)


def test_a_simulated_trial_of_stores_does_too():
    units = plan_of(base_rate=0, deviation=1, effect=0.4, cluster_size=50, icc=0.1).arms[""].goal.units(0.8)
    means = np.random.default_rng(0).normal(0, np.sqrt(0.1 + 0.9 / 50), (2, TRIALS, int(np.ceil(units / 100))))
    assert 0.79 < (stats.ttest_ind(means[0] + 0.4, means[1], axis=1).pvalue < 0.05).mean() < 0.84


@pytest.mark.parametrize("design", [{"control_share": 0.1, "effect": 0.4}, {"treated_arms": 5, "effect": 0.5}])
def test_every_arm_of_a_trial_of_few_stores_has_enough_of_them(design):
    arm = plan_of(base_rate=0, deviation=1, cluster_size=500, icc=0.02, **design).arms[""]
    shares, random = (arm.design.control_share, arm.design.treated_share), np.random.default_rng(0)
    stores = np.ceil(np.array(shares) * arm.goal.units(0.8) / 500).astype(int)
    control, treated = (random.normal(0, np.sqrt(0.02 + 0.98 / 500), (TRIALS, count)) for count in stores)
    p_values = stats.ttest_ind(treated + arm.effect, control, axis=1, equal_var=stores[0] == stores[1]).pvalue
    assert 0.78 < (p_values < arm.goal.alpha).mean() < 0.97  # rounding up to whole stores adds power
    assert np.isnan(arm.design.detectable_effect(1500, 0.8, 0.05))


@pytest.mark.parametrize(
    ("options", "direction", "words"),
    [
        ({"base_rate": 0.02, "lift": 0.1, "units": 161_365}, 1, "the planned effect with a probability of 80%"),
        ({"base_rate": 0.5, "lift": 0.001}, 1, "from 50.000% to 50.050%"),
        ({"base_rate": 0.3, "lift": 0.1}, -1, "for the worse, since lower is better"),
        ({"base_rate": 0.9, "lift": 0.1}, 1, "give a --top-effect"),
        ({"base_rate": 0.3, "units": 500, "top_effect": 0.1}, 1, "give the average effect"),
    ],
)
def test_the_verdict_answers_what_was_asked(options, direction, words):
    plan = dataclasses.replace(plan_of(**options), direction=direction)
    assert words in " ".join(verdict(plan, PlanSettings(out="", **options)))


@pytest.mark.parametrize("top_share", [0.5, None])
def test_a_trial_as_large_as_a_run_says_shows_that_targeting_pays(top_share):
    random, campaign = np.random.default_rng(0), Campaign(1.0, {"mail": 0.05})

    def goal(rows):
        sample = held_out_sample(random, {}, np.where(np.arange(rows) % 2, 0.2, -0.1))
        return planning.measure_targeting(sample, LABELS, campaign, top_share, 1, 0.05)

    earlier = goal(200_000)
    units = earlier.units(0.8)
    assert units < earlier.units(0.8, cautious=True)
    shown = [all(lead.value > 0 for lead in goal(int(units)).cautious) for _ in range(150)]
    assert np.mean(shown) == pytest.approx(0.8, abs=0.1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Give a RUN"),
        ({"base_rate": 2, "lift": 0.1}, "2% as 0.02"),
        ({"base_rate": 0.1}, "Give the --effect"),
        ({"base_rate": 0.1, "effect": 2}, "--effect 0.005"),
        ({"base_rate": 0.1, "effect": 0}, "effect of 0"),
        ({"base_rate": 0.1, "effect": np.nan}, "cannot be nan"),
        ({"base_rate": 0.1, "lift": 0.1, "top_effect": 0.005}, "further from 0"),
        ({"base_rate": 0.1, "lift": 0.1, "cluster_size": 9}, "--icc"),
        ({"base_rate": 0.1, "lift": 0.1, "value": "margin", "cost": ("1",)}, "one number"),
        ({"run": "run", "base_rate": 0.1}, "its own design"),
    ],
)
def test_a_mistake_is_named(options, message):
    with pytest.raises(UsageError, match=message):
        plan_of(**options)


def test_a_plan_from_an_observational_study_starts_from_the_adjusted_base_rate():
    random = np.random.default_rng(0)
    keen = random.random(2000) < 0.5
    treated = random.random(2000) < np.where(keen, 0.8, 0.2)
    checks = checks_of(log_of(treated, random.random(2000) < 0.1 + 0.4 * keen, x=keen), observational=True)
    options = PlanSettings(out="", run="run", lift=0.1)
    plan = planning.plan_from_run(options, checks, {"T": Estimate(0.05)}, {"T": 0.35}, None)
    expected = plan_of(base_rate=0.3, lift=0.1, control_share=1 - treated.mean())
    assert plan.arms["T"].goal.units(0.8) == pytest.approx(expected.arms[""].goal.units(0.8), abs=1)
    with pytest.raises(UsageError, match="no adjusted base rate"):  # as after `uplift check`
        planning.plan_from_run(options, checks, {"T": Estimate(np.nan)}, {}, None)


def test_the_command_plans_from_a_run_as_from_its_base_rate(finished, tmp_path):
    rate, share = (figure(finished, name, arm="holdout").value for name in ("mean_outcome", "share"))
    from_run = uplift.plan(finished, lift=0.05, units=30_000, value=20, cost=0.7, out=tmp_path / "a")
    from_rate = uplift.plan(base_rate=rate, control_share=share, lift=0.05, units=30_000, out=tmp_path / "b")
    for metric in ("units_for_effect", "power_for_effect", "smallest_detectable"):
        assert figure(from_run, metric).value == pytest.approx(figure(from_rate, metric).value, rel=0.01)
    needed = figure(from_run, "units_for_targeting", slice="all").value
    assert f"Randomise {needed:,.0f} units to show that treating the model's list beats both" in from_run.verdict
