"""Policy trees: the shallow decision tree whose leaves' arms earn the most on doubly robust scores.

With R_ia the AIPW estimate of what arm a earns on row i over no arm, and c_ia its cost, the tree pi maximises

    sum_i R_i,pi(i) - penalty * complexity(pi)    subject to  sum_i c_i,pi(i) <= budget

and every leaf has a least number of rows. The complexity is the sum of that of the tree's splits. The penalty keeps out
splits that earn no more than the search would find in noise.

Up to depth 2 the search is exact, with or without a budget. The sums of every pair of splits follow from histograms of
pairs of features, and under a budget the Pareto fronts of the two subtrees are joined. A deeper tree tries the roots
whose trees of depth 2 are best, and searches below each in the same way. Without a budget that is exact too, where the
problem is small enough to try all roots.

References:
    Athey and Wager (2021). Policy learning with observational data. Econometrica 89(1).
    Zhou, Athey and Wager (2023). Offline multi-action policy learning. Operations Research 71(1).
"""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from liftline.stats.uplift.budget import NO_ARM

MAX_FEATURES = 24  # that are searched in pairs. Of more, those whose single splits differ most in reward are kept
WORK = 3e8  # about the array elements that the search of a deep tree may touch, which limits the roots that it tries
WORK_OF_A_FRONT = 10_000


@dataclasses.dataclass(frozen=True)
class BinnedFeature:
    """A feature, and the ways in which a tree may split it.

    Attributes:
        bins: Each row's bin.
        splits: By [split, bin], whether the bin goes to the left.
        complexity: Of each split. That of a threshold is 1.
    """

    bins: np.ndarray
    splits: np.ndarray
    complexity: np.ndarray


@dataclasses.dataclass(frozen=True)
class PolicyTree:
    """A leaf with its `arm`, or a `split` of a `feature` with two `children`. `value` is net of the penalty."""

    value: float
    cost: float
    arm: int = NO_ARM
    feature: int = -1
    split: int = -1
    children: tuple["PolicyTree", ...] = ()

    def leaves(self, features: Sequence[BinnedFeature]) -> Iterator[tuple[int, dict[int, np.ndarray]]]:
        """Yield each leaf's arm, and which bins of each feature on its path lead to it."""
        if not self.children:
            yield self.arm, {}
            return
        left = features[self.feature].splits[self.split]
        for child, bins in zip(self.children, (left, ~left), strict=True):
            for arm, path in child.leaves(features):
                yield arm, {self.feature: bins} | path | {self.feature: bins & path.get(self.feature, True)}


def rows_in_leaf(features: Sequence[BinnedFeature], path: dict[int, np.ndarray], rows: int) -> np.ndarray:
    """Return which of the `rows` follow a path that `PolicyTree.leaves` gave."""
    return np.all([np.ones(rows, bool), *(bins[features[number].bins] for number, bins in path.items())], axis=0)


def fit_policy_tree(
    features: Sequence[BinnedFeature],
    reward: np.ndarray,
    cost: np.ndarray,
    counted: np.ndarray,
    *,
    depth: int,
    penalty: float,
    min_rows: int,
    budget: float = np.inf,
) -> PolicyTree:
    """Return the best tree.

    Args:
        features: Of the rows.
        reward: By [row, arm].
        cost: By [row, arm], and never negative.
        counted: Which rows' rewards are used. The others only take from the budget.
        depth: The most splits on the way to a leaf.
        penalty: What a split of complexity 1 must earn.
        min_rows: The fewest counted rows in a leaf.
        budget: The most that the tree's arms may cost on all rows.
    """
    is_limited = budget < cost.max(axis=1).sum()
    amounts = np.vstack([counted, np.where(counted, reward.T, 0), *([cost.T] if is_limited else [])])
    searched = [number for number, feature in enumerate(features) if len(feature.splits)]
    if len(searched) > MAX_FEATURES:
        strengths = {number: _strength(features[number], amounts[: reward.shape[1] + 1]) for number in searched}
        searched = sorted(sorted(searched, key=lambda number: -strengths[number])[:MAX_FEATURES])
    search = _Search(features, searched, amounts, reward.shape[1], penalty, min_rows)
    return search.best(np.arange(len(reward)), depth, budget if is_limited else np.inf, WORK)


def _histogram(cells: np.ndarray, amounts: np.ndarray, size: int) -> np.ndarray:
    return np.array([np.bincount(cells, amount, size) for amount in amounts])


def _strength(feature: BinnedFeature, amounts: np.ndarray) -> float:
    """Return the largest standardised difference in an arm's mean reward that one of the feature's splits makes."""
    count, *rewards = _histogram(feature.bins, amounts, feature.splits.shape[1]) @ feature.splits.T
    total, *totals = amounts.sum(axis=1)
    excess = np.abs(np.array(rewards) - np.outer(totals, count / total)).max(axis=0)
    return float((excess / np.sqrt(count * (1 - count / total) + 1) / feature.complexity).max())


@dataclasses.dataclass(frozen=True)
class _Stumps:
    """Trees of at most one split. A leaf has the split -1, and its arm on the left."""

    value: np.ndarray
    cost: np.ndarray
    split: np.ndarray
    left: np.ndarray
    right: np.ndarray

    def __getitem__(self, index: np.ndarray) -> "_Stumps":
        return _Stumps(*(column[index] for column in vars(self).values()))


class _Search:
    """The search for one tree. Sums are by [amount, ...]: the count, each arm's reward and, with a budget, its cost."""

    def __init__(
        self,
        features: Sequence[BinnedFeature],
        searched: Sequence[int],
        amounts: np.ndarray,
        arms: int,
        penalty: float,
        min_rows: int,
    ) -> None:
        self._features, self._searched = features, searched
        self._amounts, self._arms, self._min_rows = amounts, arms, max(min_rows, 1)
        self._splits = [(number, split) for number in searched for split in range(len(features[number].splits))]
        self._penalties = np.array([penalty * features[number].complexity[split] for number, split in self._splits])

    def best(self, rows: np.ndarray, depth: int, budget: float, work: float) -> PolicyTree:
        """Return the best tree for these rows."""
        amounts = self._amounts[:, rows]
        total = amounts.sum(axis=1)
        sums = [_histogram(f.bins[rows], amounts, f.splits.shape[1]) @ f.splits.T for f in self._searched_features]
        left = np.hstack([np.zeros((len(total), 0)), *sums])
        stump = self._tree(self._front(total, left, budget), -1)
        if depth < 2:
            return stump
        trees = sorted(self._two_levels(rows, total, left, budget), key=lambda tree: -tree.value)
        if depth > 2 and trees:
            level = len(rows) * len(self._searched) ** 2 / 2 + len(self._splits) * (left.size + WORK_OF_A_FRONT)
            roots = int(np.clip(work / (level * len(total)), 1, len(trees)))
            trees = [self._deepen(tree, rows, depth, budget, work / roots / 2) for tree in trees[:roots]]
        return max([stump, *trees], key=lambda tree: tree.value)  # the simpler wins a tie

    @property
    def _searched_features(self) -> list[BinnedFeature]:
        return [self._features[number] for number in self._searched]

    def _deepen(self, tree: PolicyTree, rows: np.ndarray, depth: int, budget: float, work: float) -> PolicyTree:
        """Search below a tree's root again, on each side within what the other leaves of the budget."""
        feature, (left, right) = self._features[tree.feature], tree.children
        goes_left = feature.splits[tree.split][feature.bins[rows]]
        left = self.best(rows[goes_left], depth - 1, max(budget - right.cost, 0), work)
        right = self.best(rows[~goes_left], depth - 1, max(budget - left.cost, 0), work)
        return self._join(self._splits.index((tree.feature, tree.split)), left, right)

    def _two_levels(self, rows: np.ndarray, total: np.ndarray, left: np.ndarray, budget: float) -> Iterator[PolicyTree]:
        """Yield the best tree of depth 2 for each root."""
        features, amounts = self._searched_features, self._amounts[:, rows]
        bins, joint = [feature.bins[rows].astype(np.intp) for feature in features], {}
        for first, second in itertools.combinations_with_replacement(range(len(features)), 2):
            shape = features[first].splits.shape[1], features[second].splits.shape[1]
            pairs = _histogram(bins[first] * shape[1] + bins[second], amounts, shape[0] * shape[1]).reshape(-1, *shape)
            joint[first, second], joint[second, first] = pairs, pairs.transpose(0, 2, 1)
        root = itertools.count()
        for first, feature in enumerate(features):
            by_bin = np.dstack([joint[first, second] @ other.splits.T for second, other in enumerate(features)])
            for goes_left, number in zip(feature.splits, root, strict=False):
                if min(left[0, number], total[0] - left[0, number]) < self._min_rows:
                    continue
                both = goes_left @ by_bin
                one = self._front(left[:, number], both, budget)
                other = self._front(total - left[:, number], left - both, budget)
                partner = np.searchsorted(other.cost, budget - one.cost, "right") - 1
                best = int(np.argmax(one.value + other.value[partner]))
                yield self._join(number, self._tree(one, best), self._tree(other, partner[best]))

    def _front(self, total: np.ndarray, left: np.ndarray, budget: float) -> _Stumps:
        """Return a node's Pareto front within the budget, by rising cost and value. Without one, that is its best.

        `total` has the node's sums, and `left` those that each split sends to the left.
        """
        splits = np.flatnonzero(np.minimum(left[0], total[0] - left[0]) >= self._min_rows)
        # A leaf is a split that sends everything to the left, at no penalty.
        left = np.hstack([total[:, np.newaxis], left[:, splits]])
        penalty, splits = np.append(0, self._penalties[splits]), np.append(-1, splits)
        (reward, cost), (other_reward, other_cost) = self._by_option(left), self._by_option(total[:, np.newaxis] - left)
        if np.isinf(budget):
            value = reward.max(axis=0) + other_reward.max(axis=0) - penalty
            split = value.argmax(keepdims=True)
            one, other = reward[:, split].argmax(axis=0), other_reward[:, split].argmax(axis=0)
        else:
            is_none = np.arange(self._arms + 1)[:, np.newaxis] == 0
            split, one, other = np.nonzero(
                (is_none | (reward > 0)).T[:, :, None] & (is_none | (other_reward > 0)).T[:, None]
            )
        value = reward[one, split] + other_reward[other, split] - penalty[split]
        spent = cost[one, split] + other_cost[other, split]
        order = np.flatnonzero((spent <= budget) & (value >= 0))
        order = order[np.argsort(spent[order], stable=True)]
        is_record = np.diff(np.maximum.accumulate(value[order]), prepend=-1) > 0
        return _Stumps(value, spent, splits[split], one + NO_ARM, other + NO_ARM)[order[is_record]]

    def _by_option(self, sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the reward and the cost by [option, split], where option 0 is no arm."""
        reward, cost = np.zeros((2, self._arms + 1, sums.shape[1]))
        reward[1:] = sums[1 : self._arms + 1]
        if len(sums) > self._arms + 1:
            cost[1:] = np.maximum(sums[self._arms + 1 :], 0)  # a difference of sums may round to below zero
        return reward, cost

    def _tree(self, stumps: _Stumps, index: int) -> PolicyTree:
        value, cost, split, left, right = (column[index].item() for column in vars(stumps).values())
        if split < 0:
            return PolicyTree(value, cost, left)
        leaves = PolicyTree(np.nan, np.nan, left), PolicyTree(np.nan, np.nan, right)
        feature, split = self._splits[split]
        return PolicyTree(value, cost, NO_ARM, feature, split, leaves)

    def _join(self, root: int, left: PolicyTree, right: PolicyTree) -> PolicyTree:
        value = left.value + right.value - self._penalties[root]
        return PolicyTree(value, left.cost + right.cost, NO_ARM, *self._splits[root], (left, right))
