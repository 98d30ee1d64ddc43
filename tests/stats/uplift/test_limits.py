import functools
import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from scipy.optimize import linprog

from liftline.stats.common.hashing import splitmix64
from liftline.stats.uplift import limits
from liftline.stats.uplift.budget import NO_ARM
from liftline.stats.uplift.limits import Choices, CoreProblem, candidate_policies


def choices_of(profit, *uses):
    return Choices.from_arms(splitmix64(np.arange(len(profit))), profit, np.dstack(uses))


def allocate(units, bounds, sampled=None, shards=3, charged=None):
    """Allocate as the Beam job does, from a sample of the first units and then shard by shard."""
    bounds, charged = np.array(bounds, float), np.ones(len(units.keys), bool) if charged is None else charged
    counted = units[charged]
    rows = np.arange(len(counted.keys))
    policies = candidate_policies(counted[rows[:sampled]], len(rows[:sampled]) / len(rows), bounds)
    parts = (CoreProblem.from_units(counted[part], policies) for part in np.array_split(rows, shards))
    return functools.reduce(operator.add, parts).solve(bounds).arms(units, charged)


def totals(units, arms):
    return units.taken(arms - NO_ARM).sum(axis=0)


def optimum(units, bounds):
    count, options, amounts = units.amounts.shape
    profit, *uses = units.amounts.reshape(-1, amounts).T
    rows = sparse.vstack([sparse.coo_array(np.array(uses)), sparse.kron(sparse.eye(count), np.ones((1, options)))])
    return -linprog(-profit, rows, [*bounds, *[1] * count], method="highs-ipm").fun


@settings(max_examples=20)
@given(st.integers(0, 10**6), st.integers(1, 3), st.lists(st.floats(0, 40), min_size=1, max_size=3), st.booleans())
def test_the_list_keeps_every_limit_and_is_within_a_few_units_of_the_linear_programme(seed, arms, bounds, rounded):
    random = np.random.default_rng(seed)
    amounts = [
        random.normal(1, 2, (60, arms)),
        random.exponential(2, (60, arms)),
        *random.normal(0.5, 1, (2, 60, arms)),
    ]
    units = choices_of(*(np.round(amounts) if rounded else amounts)[: len(bounds) + 1])
    profit, *used = totals(units, allocate(units, bounds))
    assert (np.array(used) <= np.array(bounds) + 1e-9).all()
    best = optimum(units, bounds)
    assert best - len(bounds) * np.abs(units.amounts[:, :, 0]).max() <= profit <= best + 1e-5


@pytest.mark.parametrize("bounds", [(1500, 200, 300), (1500, 0, 1e18), (20, 3, 3)])
def test_a_small_sample_and_a_small_core_cost_little_and_break_no_limit(bounds, monkeypatch):
    monkeypatch.setattr(limits, "MAX_CORE_UNITS", 200)
    random = np.random.default_rng(0)
    profit, cost = random.normal(1, 2, (5000, 2)), random.exponential(1, (5000, 2))
    units = choices_of(profit, cost, 0.2 * profit + random.normal(0, 0.5, (5000, 2)), random.random((5000, 2)))
    arms = allocate(units, bounds, sampled=1000)
    assert (totals(units, arms)[1:] <= bounds).all() and totals(units, arms)[0] > 0.99 * optimum(units, bounds)
    assert (arms == allocate(units, bounds, sampled=1000, shards=7)).all()


def test_alike_units_share_the_limits_and_those_held_back_are_chosen_like_the_rest():
    segment, charged = np.arange(20_000) % 2, np.random.default_rng(0).random(20_000) < 0.7
    units = choices_of(*(np.array(pair, float)[segment, np.newaxis] for pair in ((3, 2), (1, 1), (2, 0.5))))
    treated = allocate(units, [6000, 6000], charged=charged) == 0
    assert np.bincount(segment[treated & charged]) == pytest.approx([2000, 4000], rel=2 / limits.BUCKETS)
    for members in (segment == 0, segment == 1):
        assert charged[treated & members].mean() == pytest.approx(0.7, abs=0.03)


@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
def test_a_limit_that_does_not_bind_changes_nothing_in_any_unit(scale):
    profit = np.random.default_rng(0).normal(size=(300, 1))
    units = choices_of(profit * scale, np.ones((300, 1)), np.full((300, 1), scale))
    assert set(np.flatnonzero(allocate(units, [40, 50 * scale]) == 0)) == set(np.argsort(-profit[:, 0])[:40])


def test_nobody_is_treated_if_nothing_pays_or_every_offer_harms():
    ones = np.ones((50, 2))
    assert (allocate(choices_of(-ones, ones), [10]) == NO_ARM).all()
    assert (allocate(choices_of(ones, ones), [0]) == NO_ARM).all()
