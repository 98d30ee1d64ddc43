"""The estimator for logs with periods, against statsmodels and against truths that are known by construction."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf

from liftline import UsageError
from liftline.incremental import checks
from liftline.stats.common.intervals import Estimate, Metric
from liftline.stats.incremental.assignment import Assignment, ItemPeriods
from liftline.stats.incremental.metrics import most_cautious
from liftline.stats.incremental.pairs import HeldOutPairs, ImpressionPairs
from liftline.stats.incremental.panel import FixedEffects, Panel, estimate_panel
from liftline.stats.incremental.propensity import ImpressionPropensity

USERS, ITEMS, PERIODS = SHAPE = 40, 30, 16


def to_pairs(shown, outcome):
    """`shown` and `outcome` are by [user, item, period]."""
    shown = np.broadcast_to(shown, outcome.shape)
    stored = shown | (outcome > 0)
    user, item, period = np.int32(np.nonzero(stored))
    pairs = ImpressionPairs.absent(user, item, period + 1)
    pairs.arm[:], pairs.outcome[:] = shown[stored], outcome[stored]
    return pairs


def to_panel(shown, outcome):
    pairs, (users, items) = to_pairs(shown, outcome), map(np.arange, outcome.shape[:2])
    item_periods = ItemPeriods.from_pairs(pairs, outcome.shape[:2], logged=False)
    assignment = item_periods.classify()
    spells = item_periods.spell_keys(items) if assignment.by_item_period else None
    on_sale = item_periods.on_sale() if assignment.rotates else None
    return Panel.from_pairs(pairs, users, len(items), on_sale, spells), assignment


def evidence_of(shown, outcome):
    panel, assignment = to_panel(shown, outcome)
    return checks.Evidence(estimate_panel(panel), False, assignment)


def baseline(rng, shocks=0.0, shape=SHAPE):
    """Rates that differ by item, by user and period, and by `shocks` that all users of an item-period share."""
    users, items, periods = shape
    rates = 0.06 * rng.lognormal(0, 0.4, (users, 1, periods)) * rng.lognormal(0, 0.5, (items, 1))
    return rates * np.linspace(0.7, 1.4, periods) * rng.lognormal(0, shocks, (items, periods))


def rotation(rng, share=0.2):
    """Later periods have larger mailers, and each has at least one item."""
    shown = rng.random((ITEMS, PERIODS)) < share * np.linspace(0.5, 1.5, PERIODS)
    shown[np.arange(PERIODS), np.arange(PERIODS)] = True
    return shown


def shifted(shown, periods):
    """The unshown item-periods that lie so many periods after a shown one."""
    return np.roll(np.pad(shown, [(0, 0), (0, 2)]), periods, axis=1)[:, :-2] & ~shown


def test_the_baseline_and_its_clustered_error_are_those_of_a_poisson_regression():
    rng, shape = np.random.default_rng(0), (6, 10, 5)
    shown = np.broadcast_to((np.add.outer(range(10), range(5)) % 4 == 0) | (rng.random(shape[1:]) < 0.1), shape)
    outcome = rng.uniform(0.2, 1, shape).astype(np.float32)
    panel, _ = to_panel(shown, outcome)
    now, after = panel.at_distance(0), panel.at_distance(1)
    sums = FixedEffects(panel, [after], now).impute(now)[0]

    user, item, period = np.indices(shape).reshape(3, -1)
    rows = pd.DataFrame({"row": user * 5 + period, "item": item, "y": outcome.ravel(), "shown": shown.ravel()})
    rows["after"] = shifted(shown[0], 1)[item, period] * 1.0
    model = smf.glm("y ~ C(row) + C(item) + after", rows, family=sm.families.Poisson())
    controls, clusters = ~rows.shown.to_numpy(), panel.clusterings[0][1][(period + 1) * 10 + item]
    oracle = sm.GLM(model.endog[controls], model.exog[controls], family=sm.families.Poisson())
    fit = oracle.fit(cov_type="cluster", cov_kwds={"groups": clusters[controls], "use_correction": False})
    predicted = fit.predict(model.exog[~controls])
    gradient, by_cluster = predicted @ model.exog[~controls], np.bincount(clusters[~controls], predicted, 256)
    assert sums.baseline.sum() == pytest.approx(predicted.sum(), rel=1e-5)
    assert np.square(sums.baseline - by_cluster).sum() == pytest.approx(
        gradient @ fit.cov_params() @ gradient, rel=0.01
    )


DESIGNS = {
    "random": rotation,
    "staggered": lambda _: np.arange(PERIODS) >= np.r_[0, np.arange(1, ITEMS) % (PERIODS + 6)][:, None],
    **{f"every {n}": lambda _, n=n: np.add.outer(range(ITEMS), range(PERIODS)) % n == 0 for n in (3, 4, 5)},
    "user by user": lambda rng: rng.random(SHAPE) < rng.uniform(0.2, 0.4, (USERS, 1, PERIODS)),
}


@pytest.mark.parametrize("design", DESIGNS)
def test_without_noise_every_design_gives_the_true_effect(design):
    """Effects grow with time and differ by item, which misleads a regression with one coefficient."""
    rng = np.random.default_rng(0)
    shown, rates = np.broadcast_to(DESIGNS[design](rng), SHAPE), baseline(rng)
    effects = 0.01 * shown.cumsum(axis=2) * rng.uniform(0, 2, (ITEMS, 1))
    evidence = evidence_of(shown, rates + shown * effects)
    comparable = shown & ~shown.all(axis=2, keepdims=True)
    assert evidence.get("effect").value == pytest.approx(effects[comparable].mean(), rel=1e-3)
    assert evidence.get("overlap").value == pytest.approx(comparable.sum() / shown.sum())
    assert evidence.get("placebo").value == pytest.approx(0, abs=1e-3)


def test_items_that_are_in_neither_log_change_no_figure():
    rng = np.random.default_rng(0)
    shown = rotation(rng, share=0.4)
    outcome = rng.random(SHAPE) < baseline(rng) + 0.05 * shown
    padded = evidence_of(np.pad(shown, [(0, 100), (0, 0)]), np.pad(outcome, [(0, 0), (0, 100), (0, 0)]))
    plain = evidence_of(shown, outcome)
    for name in ("effect", "later_effect", "placebo"):
        assert padded.get(name).bounds() == pytest.approx(plain.get(name).bounds())


def test_two_sets_of_items_that_alternate_stop_the_run():
    """Outcomes that were only pulled forward would count twice, and no placebo could tell."""
    shown = np.add.outer(range(ITEMS), range(PERIODS)) % 2 == 0
    evidence = evidence_of(shown, baseline(np.random.default_rng(0)) * np.where(shown, 1.4, 0.6))
    assert np.isnan(evidence.get("effect").value)
    for check in (checks.check_comparability, checks.check_placebo):
        with pytest.raises(UsageError, match="placebo check could not be computed"):
            check(evidence)


@pytest.mark.parametrize("off_sale", [slice(0, 6), slice(5, 11), slice(10, None)], ids=["launch", "season", "end"])
def test_periods_in_which_an_item_was_not_on_sale_are_no_controls(off_sale):
    rng, on_sale = np.random.default_rng(0), np.ones(SHAPE[1:], bool)
    on_sale[PERIODS:, off_sale] = False
    shown, rates = rotation(rng) & on_sale, 5 * baseline(rng) * on_sale
    evidence = evidence_of(shown, rates * (1 + 0.5 * shown))
    assert evidence.get("effect").value == pytest.approx(0.5 * rates[:, shown].mean(), rel=0.01)

    pairs = to_pairs(shown, rates)
    found = ItemPeriods.from_pairs(pairs, SHAPE[:2], logged=False).on_sale()
    item, period = np.indices(on_sale.shape)
    propensity = ImpressionPropensity.fit(pairs, SHAPE[:2], found)(0, item, period + 1)
    assert not propensity[~found[:, 1:]].any() and (found[:, 1:] == on_sale).mean() > 0.98
    assert propensity.sum() == pytest.approx(shown.sum(), rel=0.02)


def test_an_impression_in_the_midst_of_periods_off_sale_is_left_out_with_them():
    rng, on_sale = np.random.default_rng(0), np.ones(SHAPE[1:], bool)
    on_sale[PERIODS:, :7] = False
    shown = rotation(rng) & on_sale
    shown[PERIODS:, 3] = True
    evidence = evidence_of(shown, 5 * baseline(rng) * on_sale)
    assert evidence.get("effect").value == pytest.approx(0, abs=1e-4)
    assert evidence.get("overlap").value == pytest.approx((shown & on_sale).sum() / shown.sum())


def test_rare_items_and_a_dip_to_nothing_after_an_impression_stay_controls():
    rng = np.random.default_rng(0)
    shown = rotation(rng)
    rare = to_pairs(shown, 1.0 * (rng.random(SHAPE) < 0.005))
    assert ItemPeriods.from_pairs(rare, SHAPE[:2], logged=False).on_sale()[:, 1:].mean() > 0.99
    dipping = to_pairs(shown, 5 * baseline(rng) * ~shifted(shown, 1))
    assert ItemPeriods.from_pairs(dipping, SHAPE[:2], logged=False).on_sale()[:, 1:].all()


def test_a_season_around_an_impression_does_not_pass_for_a_later_effect():
    rng = np.random.default_rng(0)
    shown = rotation(rng, 0.1)
    season = shown | shifted(shown, -1) | shifted(shown, 1)
    plain = evidence_of(shown, baseline(rng, 0.05) * (1 + 0.3 * season + 2 * shown))
    later = checks.Evidence(checks.widen_for_bias(plain.metrics), False).get("later_effect")
    assert later.low < 0 < plain.get("later_effect").low


def test_another_clustering_widens_an_effect_if_it_has_enough_clusters_and_never_a_check():
    def metrics(error, clusters):
        rows = {"effective_users": Estimate(clusters), "effect": Estimate(1, error, 30)}
        rows |= {"taste_imbalance": Estimate(1, error, 30), "overturning_bias": Estimate(1 + 1 / error)}
        return [Metric(name, estimate) for name, estimate in rows.items()]

    narrow, wide = metrics(1, 50), metrics(2, 20)
    assert most_cautious([narrow, wide]) == [narrow[0], wide[1], narrow[2], wide[3]]
    assert most_cautious([narrow, metrics(2, 5)]) == narrow


def test_users_of_the_same_period_are_the_controls_where_there_are_any():
    rng = np.random.default_rng(0)
    seasons = rng.lognormal(0, 0.5, (ITEMS, PERIODS))
    shown = rng.random(SHAPE) < np.minimum(0.2 * seasons, 0.6)
    evidence = evidence_of(shown, baseline(rng) * seasons)
    assert not evidence.assignment.rotates and evidence.get("effect").value == pytest.approx(0, abs=1e-5)


def test_outcomes_that_were_only_pulled_forward_are_not_counted_twice_and_leave_no_net_effect():
    rng = np.random.default_rng(0)
    shown, rates = rotation(rng), baseline(rng)
    lost = 0.4 * rates * shifted(shown, 1)
    gain = lost.sum() / shown.sum() / USERS
    evidence = evidence_of(shown, rates + gain * shown - lost)
    figures = [evidence.get(name).value for name in ("effect", "later_effect", "net_effect")]
    assert figures == pytest.approx([gain, -gain, 0], abs=1e-5)
    assert evidence.get("carryover").value == pytest.approx(-lost.sum() / ((rates - lost) * ~shown).sum(), rel=1e-3)
    assert evidence.get("lift", slice="period=1").value == pytest.approx(-0.4, abs=0.01)


@pytest.mark.parametrize("length", [3, 4])
def test_a_dip_is_followed_to_its_end(length):
    rng = np.random.default_rng(0)
    shown, rates = rotation(rng, 0.1), baseline(rng)
    is_after = np.any([np.pad(shown, [(0, 0), (lag, 0)])[:, :PERIODS] for lag in range(1, length + 1)], axis=0)
    lost = 0.3 * rates * (is_after & ~shown)
    gain = lost.sum() / shown.sum() / USERS
    evidence = evidence_of(shown, rates + gain * shown - lost)
    assert [evidence.get(name).value for name in ("effect", "net_effect")] == pytest.approx([gain, 0], abs=1e-4)


@pytest.mark.parametrize(("before", "during", "stops"), [(0.6, 0.7, True), (-0.4, 0.3, True), (0.3, 2.0, False)])
def test_a_placebo_that_rivals_the_effect_stops_the_run_and_a_smaller_one_widens_the_interval(before, during, stops):
    rng = np.random.default_rng(0)
    shown = rotation(rng, 0.15)
    evidence = evidence_of(shown, baseline(rng, 0.05) * (1 + during * shown + before * shifted(shown, -1)))
    if stops:
        with pytest.raises(UsageError, match="placebo check failed"):
            checks.check_placebo(evidence)
    else:
        checks.check_placebo(evidence)
        plain, widened = evidence.get("effect"), checks.Evidence(checks.widen_for_bias(evidence.metrics), False)
        assert widened.get("effect").low < plain.low - before * (evidence.get("mean_outcome").value - plain.value)


@pytest.mark.slow
@pytest.mark.parametrize("design", ["random", "staggered", "every 3", "every 4", "user by user"])
def test_intervals_cover_the_truth_although_all_users_share_an_items_shocks(design):
    rng, covered = np.random.default_rng(0), []
    for _ in range(100):
        shown, rates, draw = np.broadcast_to(DESIGNS[design](rng), SHAPE), baseline(rng, 0.4), rng.random(SHAPE)
        outcome = draw < rates * (1 + 0.5 * shown)
        evidence, comparable = evidence_of(shown, outcome * 1.0), shown & ~shown.all(axis=2, keepdims=True)
        checks.check_placebo(evidence)
        effect = evidence.get("effect")
        covered.append(effect.low <= (outcome & (draw >= rates))[comparable].mean() <= effect.high)
    assert np.mean(covered) >= 0.9


def test_items_that_are_promoted_and_bought_in_groups_widen_the_interval():
    rng = np.random.default_rng(0)
    shown = (np.add.outer(range(6), range(40)) % 6 == 0) | (rng.random((6, 40)) < 0.1)
    rates = baseline(rng, shape=(5, 6, 40)) * rng.lognormal(0, 0.3, (6, 40))
    once, copied = (evidence_of(shown.repeat(n, axis=0), rates.repeat(n, axis=1)).get("effect") for n in (1, 10))
    assert copied.value == pytest.approx(once.value, abs=1e-6) and copied.error > 0.7 * once.error


@pytest.mark.parametrize(
    ("design", "expected"),
    [
        ("random", Assignment(rotates=True, by_item_period=True, may_be_personal=False)),
        ("user by user", Assignment()),
        ("two regions", Assignment(by_item_period=True)),
    ],
)
def test_the_log_shows_what_was_assigned(design, expected):
    rng = np.random.default_rng(0)
    regions = np.array([rotation(rng), np.roll(rotation(rng), 9, axis=0)])[np.arange(USERS) % 2]
    assert to_panel(regions if design == "two regions" else DESIGNS[design](rng), np.zeros(SHAPE))[1] == expected


@pytest.mark.parametrize("together", [False, True])
def test_a_holdback_is_clustered_by_item_period_only_if_its_users_were_drawn_together(together):
    rng, propensity = np.random.default_rng(0), np.linspace(0.2, 0.9, PERIODS)
    pairs = to_pairs(rng.random(SHAPE[1:] if together else SHAPE) < propensity, np.ones(SHAPE))
    pairs.logged[:] = propensity[pairs.period - 1]
    assert ItemPeriods.from_pairs(pairs, SHAPE[:2], logged=True).classify() == Assignment(by_item_period=together)


def test_a_run_of_periods_is_held_out_for_all_users_and_a_rotating_item_has_overlap():
    shown = np.arange(PERIODS) // 2 % 4 == np.arange(ITEMS)[:, None] % 4
    pairs = to_pairs(shown, np.zeros(SHAPE))
    spells = ItemPeriods.from_pairs(pairs, SHAPE[:2], logged=False).spell_keys(np.arange(ITEMS))
    held_out = HeldOutPairs.from_keys(np.arange(USERS), np.arange(ITEMS), spells)(pairs.user, pairs.item, pairs.period)
    by_run = pd.Series(held_out).groupby([pairs.item, (pairs.period - 1) // 2]).mean()
    assert set(by_run) == {0, 1}
    on_sale = np.ones(spells.shape, bool)
    propensity = ImpressionPropensity.fit(pairs, SHAPE[:2], on_sale)(pairs.user, pairs.item, pairs.period)
    assert propensity == pytest.approx(0.25, abs=0.02)
