import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linprog

from liftline.stats.common.intervals import jackknife_buckets
from liftline.stats.uplift import policy
from liftline.stats.uplift.budget import NO_ARM, BudgetCutoff, Offers, quantise, select_arm, spend_by_bin
from liftline.uplift.targeting.campaign import Campaign


def offers_of(gain, cost, keys=None):
    gain, cost = np.broadcast_arrays(np.array(gain, float), np.array(cost, float))
    keys = np.arange(len(gain)) if keys is None else keys
    return Offers(keys.astype(np.uint64), gain - cost, cost, np.ones(len(gain), bool))


def allocate(offers, budget, bins=4, shards=3):
    """Allocate as the Beam job does, shard by shard."""
    limit = None if budget is None else float(quantise(budget, budget, up=False))
    if budget is not None:
        offers = dataclasses.replace(offers, size=quantise(offers.size, budget, up=True))
    priorities = np.sort(offers.upgrades().priority)
    edges = np.unique(priorities[:: len(priorities) // bins + 1])
    parts = [offers[rows] for rows in np.array_split(np.arange(len(offers.keys)), shards)]
    cutoff = BudgetCutoff.from_histogram(sum(spend_by_bin(part, edges) for part in parts), edges, limit)
    contenders = cutoff.contenders(parts[0])
    for part in parts[1:]:
        contenders = cutoff.contenders(contenders + cutoff.contenders(part))
    arms = dict(zip(offers.keys, offers.arms_at(cutoff.high), strict=True))
    return np.array(list((arms | dict(zip(contenders.keys, cutoff.fill(contenders), strict=True))).values()))


def total(by_arm, arms):
    return select_arm(by_arm, np.arange(len(arms)), arms).sum()


def test_each_segment_gets_its_best_arm_or_none():
    offers = offers_of([[4, 0], [0, 6], [-1, -1]], 0)
    arms = allocate(offers, None)
    assert arms.tolist() == [0, 1, NO_ARM]
    assert (total(offers.profit, arms) / 3, offers.profit[:, 1].mean()) == pytest.approx((10 / 3, 5 / 3))


def test_money_stays_unspent_when_nothing_profitable_fits():
    assert allocate(offers_of([[10], [6], [5], [1]], [[8], [2], [2], [2]]), 8).tolist() == [NO_ARM, 0, 0, NO_ARM]


def test_equal_units_fill_the_budget_exactly_and_by_id_alone(monkeypatch):
    monkeypatch.setattr("liftline.stats.uplift.budget.MAX_SPARE_UNITS", 5)
    keys = np.arange(1000)
    forwards, backwards = (allocate(offers_of(np.ones((1000, 1)), 0.1, order), 30) for order in (keys, keys[::-1]))
    assert (forwards == 0).sum() == 300 and (forwards == backwards[::-1]).all()
    assert 100 < (forwards[:500] == 0).sum() < 200


@given(st.integers(0, 10**6), st.integers(1, 3), st.floats(0, 150), st.booleans())
def test_the_allocation_is_within_one_unit_of_the_linear_programme(seed, arms, budget, rounded):
    random = np.random.default_rng(seed)
    gain, cost = random.normal(3, 3, (60, arms)), random.exponential(2, (60, arms))
    if rounded:  # ties and free arms
        gain, cost = gain.round(), cost.round()
    offers = offers_of(gain, cost)
    chosen = allocate(offers, budget)
    profit, spent = (select_arm(by_arm, np.arange(60), chosen) for by_arm in (offers.profit, cost))
    assert spent.sum() <= budget + 1e-9 and (profit[chosen != NO_ARM] > 0).all()
    better_and_fits = (offers.profit > profit[:, None]) & (cost - spent[:, None] < budget - spent.sum() - 1e-4)
    assert not better_and_fits.any()
    limits = np.vstack([cost.ravel(), np.kron(np.eye(60), np.ones(arms))])
    best = -linprog(-offers.profit.ravel(), limits, [budget, *[1] * 60]).fun
    assert best - max(offers.profit.max(), 0) - 1e-6 <= profit.sum() <= best + 1e-6


def test_the_interval_covers_a_policys_true_profit():
    covered = []
    for seed in range(300):
        random = np.random.default_rng(seed)
        effect = random.random((2000, 1))  # at a cost of 0.25, a budget for a quarter earns 0.25 * (0.875 - 0.25)
        aipw_profit = effect - 0.25 + random.normal(size=(2000, 1))
        offers = offers_of(effect, 0.25, np.arange(2000) + 2000 * seed)
        design = jackknife_buckets(offers.keys), aipw_profit[:, 0], np.arange(2000) % 2 - 1
        held_out = policy.HeldOutOffers(offers, aipw_profit, random.random(2000), np.ones(2000), 16_000, *design)
        metrics, _ = policy.compare_policies(held_out, ["mail"], 1000)
        estimates = {row.model: row.estimate for row in metrics if row.metric.startswith("profit")}
        truths = {"policy": 2500, "random": 1000, "likeliest_buyers": 1000, "everybody": 4000, "policy - random": 1500}
        covered.append([estimates[name].low < truth < estimates[name].high for name, truth in truths.items()])
    assert (np.abs(np.mean(covered, axis=0) - 0.95) < 0.03).all()


def test_costs_that_add_up_to_far_more_than_any_integer_do_not_pass_the_budget():
    arms = allocate(offers_of(np.full((30_000, 1), 6e15), 2e15), 1e18)
    assert (arms == 0).sum() == 500


@given(st.integers(-18, 12), st.integers(1, 99_999), st.integers(1, 50))
def test_a_budget_buys_the_same_in_any_currency(exponent, price, units):
    cost, budget = float(f"{price}e{exponent}"), float(f"{price * units}e{exponent}")
    offers = offers_of(np.full((60, 1), 3 * cost), cost)
    assert (allocate(offers, budget) == 0).sum() == units
    assert (allocate(offers, budget * (1 - 1e-13)) == 0).sum() == units - 1


def test_no_budget_at_all_buys_only_what_is_free():
    assert allocate(offers_of([[1], [1]], [[1e-18], [0]]), 0).tolist() == [NO_ARM, 0]


def test_a_unit_that_costs_more_than_the_budget_does_not_block_the_others(monkeypatch):
    monkeypatch.setattr("liftline.stats.uplift.budget.MAX_SPARE_UNITS", 2)
    cost, gain = np.r_[1e6, np.ones(199)][:, None], np.r_[1e9, np.linspace(2, 3, 199)][:, None]
    offers = Campaign(1.0, {"mail": "cost"}, budget=150).offers(np.arange(200, dtype=np.uint64), gain, cost)
    assert np.flatnonzero(allocate(offers, 150, bins=20) == 0).tolist() == list(range(50, 200))


def trial_of_stores(random, stores, effect):
    """Whole stores were randomised, and each has a level of its own."""
    store = random.integers(stores, size=len(effect))
    treated, keys = store % 2 == 0, random.integers(2**58, size=stores)[store]
    outcome = random.normal(0, 0.3, stores)[store] + effect * treated + random.normal(size=len(effect))
    aipw_profit = effect + 2 * np.where(treated, outcome - effect, -outcome) - 0.25
    offers, ones = offers_of(effect[:, None], 0.25, np.arange(len(effect))), np.ones(len(effect))
    return policy.HeldOutOffers(
        offers, aipw_profit[:, None], ones, ones, 16_000, jackknife_buckets(keys), outcome, treated - 1
    )


def profit_of(held_out, budget=2000):
    return next(row.estimate for row in policy.compare_policies(held_out, ["mail"], budget)[0] if row.model == "policy")


def test_the_interval_covers_the_true_profit_when_a_few_stores_hold_all_rows():
    random = np.random.default_rng(0)
    profits = [profit_of(trial_of_stores(random, 10, random.random(1000))) for _ in range(200)]
    assert np.mean([profit.low < 4000 < profit.high for profit in profits]) > 0.88


def test_stores_with_other_scores_count_as_the_nearest_held_out_ones():
    random = np.random.default_rng(0)
    held_out = trial_of_stores(random, 10, np.repeat([0.3, 0.5, 0.9], 400))
    alike = held_out.post_stratify(np.repeat([0.31, 0.52, 0.86], [100, 200, 700]) - 0.25)
    assert alike.weight.reshape(3, -1).sum(axis=1) == pytest.approx([100, 200, 700])


def test_a_profit_is_not_estimable_from_one_store_in_an_arm_or_from_a_handful_of_outcomes():
    random = np.random.default_rng(0)
    sound = trial_of_stores(random, 20, random.random(1000))
    rare = dataclasses.replace(sound, outcome=np.arange(1000) < 5)
    assert np.isfinite(profit_of(sound).low) and np.isnan(profit_of(rare).value)
    assert np.isnan(profit_of(trial_of_stores(random, 3, random.random(1000))).value)
