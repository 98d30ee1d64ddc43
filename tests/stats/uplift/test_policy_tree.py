import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from liftline.stats.uplift import policy_tree
from liftline.stats.uplift.budget import NO_ARM, select_arm
from liftline.stats.uplift.policy_tree import BinnedFeature, fit_policy_tree, rows_in_leaf


def thresholds(bins, levels):
    return BinnedFeature(bins, np.tri(levels - 1, levels, dtype=bool), np.ones(levels - 1))


def problem(seed, arms, levels=(3, 3, 2), rows=60):
    random = np.random.default_rng(seed)
    features = [thresholds(random.integers(count, size=rows), count) for count in levels]
    return features, random.normal(size=(rows, arms)), random.exponential(size=(rows, arms)), random.random(rows) < 0.8


def every_tree(features, reward, cost, counted, rows, depth, penalty, min_rows):
    """The value and the cost of every tree, by plain enumeration."""
    trees = [np.zeros((1, 2)), np.column_stack([reward[rows & counted].sum(axis=0), cost[rows].sum(axis=0)])]
    for left in (split[feature.bins] for feature in features for split in feature.splits) if depth else ():
        if min((rows & counted & left).sum(), (rows & counted & ~left).sum()) >= min_rows:
            one, other = (
                every_tree(features, reward, cost, counted, rows & side, depth - 1, penalty, min_rows)
                for side in (left, ~left)
            )
            trees.append((one[:, np.newaxis] + other).reshape(-1, 2) - [penalty, 0])
    return np.unique(np.vstack(trees).round(9), axis=0)


def applied(tree, features, reward, cost, counted, penalty):
    """The tree's value and cost, from the arms that its leaves give the rows."""
    arms, hits, leaves = np.full(len(reward), NO_ARM), 0, list(tree.leaves(features))
    for arm, path in leaves:
        members = rows_in_leaf(features, path, len(reward))
        arms[members], hits = arm, hits + members
    assert (hits == 1).all()
    earned, spent = (select_arm(by_arm, np.arange(len(arms)), arms) for by_arm in (reward, cost))
    return earned[counted].sum() - penalty * (len(leaves) - 1), spent.sum()


@given(
    st.integers(0, 10**6), st.integers(1, 2), st.integers(1, 2), st.floats(0, 2), st.sampled_from([np.inf, 30, 9, 0])
)
def test_a_tree_of_up_to_two_levels_is_the_best_of_all(seed, arms, depth, penalty, budget):
    data = problem(seed, arms)
    tree = fit_policy_tree(*data, depth=depth, penalty=penalty, min_rows=4, budget=budget)
    value, spent = applied(tree, *data, penalty)
    values, costs = every_tree(*data, np.ones(60, bool), depth, penalty, 4).T
    assert spent <= budget and value == pytest.approx(values[costs <= budget].max(), abs=1e-6)


@pytest.mark.parametrize("seed", range(3))
def test_a_small_tree_of_three_levels_is_too_and_a_budget_holds_at_any_depth(seed):
    data = problem(seed, 1, (3, 2, 2))
    value, _ = applied(fit_policy_tree(*data, depth=3, penalty=0.2, min_rows=3), *data, 0.2)
    assert value == pytest.approx(every_tree(*data, np.ones(60, bool), 3, 0.2, 3)[:, 0].max(), abs=1e-6)
    trees = (fit_policy_tree(*data, depth=depth, penalty=0.2, min_rows=3, budget=20) for depth in (2, 3, 4))
    values, costs = np.transpose([applied(tree, *data, 0.2) for tree in trees])
    assert (costs <= 20).all() and (values[1:] >= values[0] - 1e-9).all()


def test_an_interaction_that_no_single_split_shows_is_found():
    features, noise, cost, _ = problem(0, 1, (2, 8, 2), 2000)
    agree = features[0].bins == features[2].bins
    reward = noise + np.where(agree, 1, -1)[:, np.newaxis]
    tree = fit_policy_tree(features, reward, cost, np.ones(2000, bool), depth=2, penalty=20, min_rows=10)
    treated = [rows_in_leaf(features, path, 2000) for arm, path in tree.leaves(features) if arm == 0]
    assert (np.any(treated, axis=0) == agree).all()


def test_of_many_features_the_telling_ones_are_searched(monkeypatch):
    monkeypatch.setattr(policy_tree, "MAX_FEATURES", 3)
    features, noise, cost, counted = problem(0, 1, (4,) * 30, 2000)
    reward = noise + np.where((features[17].bins > 1) & (features[29].bins > 0), 1, -1)[:, np.newaxis]
    tree = fit_policy_tree(features, reward, cost, counted, depth=2, penalty=20, min_rows=10)
    assert [set(path) for arm, path in tree.leaves(features) if arm == 0] == [{17, 29}]
