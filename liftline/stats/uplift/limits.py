"""Allocation under several limits: a budget, and bounds on what the list adds to guardrails.

The problem is a multidimensional multiple-choice knapsack. With use_iak for what arm a takes of resource k on unit i:

    maximise  sum d_ia * profit_ia    subject to  sum d_ia * use_iak <= limit_k,  and at most one arm for each unit.

A use may be negative, as when an arm helps a guardrail. No limit is, so treating nobody is always feasible.

Its linear relaxation is solved by a price on each resource: every unit gets the arm with the largest positive
`profit - prices @ use`. With several prices there is no one ranking to cut, so the histogram of `budget` does not
apply. These steps take its place, in bounded memory:

1. `candidate_policies` finds the prices on a sample, by column generation, for the limits and for slightly other ones.
2. `CoreProblem` adds up over batches. It holds the units nearest to indifference one by one, and for all others the
   exact totals of each candidate policy in each hash bucket.
3. `CoreProblem.solve` gives each core unit an arm, and each bucket a policy, by a linear programme that it rounds.

The totals are exact, so a bad sample could cost profit but cannot break a limit.

References:
    Dantzig and Wolfe (1960). Decomposition principle for linear programs. Operations Research 8(1).
    Puchinger, Raidl and Pferschy (2010). The multidimensional knapsack problem: structure and algorithms. INFORMS
        Journal on Computing 22(2).
"""

import dataclasses
import itertools
from typing import Any

import numpy as np
from scipy import optimize, sparse

from liftline.stats.common.hashing import Salt, hash_uniform, splitmix64
from liftline.stats.uplift.budget import NO_ARM

MAX_CORE_UNITS = 2000
BUCKETS = 256
SAMPLING_SIGMAS = 4.0  # how far the candidates' limits lie from the given ones, in the sample's standard errors
MAX_COLUMNS = 400  # of one column generation
DUALITY_GAP = 1e-6  # relative, at which it stops
TIE_TOLERANCE = 1e-4  # of a unit's profit
MAX_ROUNDINGS = 12
MAX_COMBINATIONS = 50_000  # of the options of the items that a linear programme has split


@dataclasses.dataclass(frozen=True)
class Choices:
    """Items, each of which takes one of several options. An item is a unit, or a bucket of units.

    Attributes:
        keys: Of the items.
        amounts: By [item, option, amount]: the profit, and then the use of each resource. Option 0 is to do nothing,
            so a unit's option is its arm less `NO_ARM`.
    """

    keys: np.ndarray
    amounts: np.ndarray

    @classmethod
    def from_arms(cls, keys: np.ndarray, profit: np.ndarray, use: np.ndarray) -> "Choices":
        """Return units' choices, from their `profit` by [unit, arm] and their `use` by [unit, arm, resource]."""
        # Single precision lets the profits add up exactly, so that the order of the batches breaks no tie.
        amounts = np.dstack([profit.astype(np.float32), use]).astype(np.float64)
        return cls(keys, np.pad(amounts, ((0, 0), (1, 0), (0, 0))))

    def __getitem__(self, items: np.ndarray) -> "Choices":
        return Choices(self.keys[items], self.amounts[items])

    def __add__(self, other: "Choices") -> "Choices":
        options = max(self.amounts.shape[1], other.amounts.shape[1])
        padded = (
            np.pad(part.amounts, ((0, 0), (0, options - part.amounts.shape[1]), (0, 0))) for part in (self, other)
        )
        return Choices(np.concatenate([self.keys, other.keys]), np.concatenate(list(padded)))

    @property
    def buckets(self) -> np.ndarray:
        """Each item's hash bucket."""
        return (splitmix64(self.keys, Salt.TIE) % np.uint64(BUCKETS)).astype(np.intp)

    def net_profit(self, policy: np.ndarray) -> np.ndarray:
        """Return the weighted sum of each option's amounts.

        A policy is a weight for each amount, such as 1 and the negated prices, by [amount] or [item, amount].
        """
        # A matrix product may round the same row differently in two passes, and so break a tie both ways.
        weights = np.atleast_2d(policy).T[:, :, np.newaxis]
        return np.asarray(sum(self.amounts[:, :, number] * weight for number, weight in enumerate(weights)))

    def best(self, policy: np.ndarray) -> np.ndarray:
        """Return the option that a policy gives each item. One whose weights are all 0 does nothing."""
        return np.asarray(self.net_profit(policy).argmax(axis=1))

    def taken(self, options: np.ndarray) -> np.ndarray:
        """Return the amounts of one option of each item, by [item, amount]."""
        return np.asarray(self.amounts[np.arange(len(options)), options])

    def bucket_totals(self, policy: np.ndarray) -> np.ndarray:
        """Return the amounts that a policy takes, by [bucket, amount]."""
        buckets = self.buckets
        return np.array([np.bincount(buckets, amount, BUCKETS) for amount in self.taken(self.best(policy)).T], float).T

    def scales(self, limits: np.ndarray, weight: np.ndarray) -> np.ndarray:
        """Return a unit for each resource in which a solver's tolerances are small beside its limit."""
        scales = np.maximum(np.abs(limits), 1e-6 * weight @ np.abs(self.amounts[:, :, 1:]).max(axis=1))
        return np.where(scales > 0, scales, 1)


@dataclasses.dataclass(frozen=True)
class PolicyMixture:
    """A solution of the linear relaxation: a few policies, each for a random share of the units.

    Where many units are alike, no one set of prices takes just a part of them, but a mixture does.

    Attributes:
        policies: By [policy, amount], as `Choices.net_profit` takes them.
        shares: Of the units that each gets.
        optimal: The policy with the optimal prices.
    """

    policies: np.ndarray
    shares: np.ndarray
    optimal: np.ndarray

    def arms(self, units: Choices) -> np.ndarray:
        """Return each unit's arm, under the policy that its key draws."""
        drawn = np.searchsorted(np.cumsum(self.shares[:-1]), hash_uniform(units.keys, Salt.TIE), "right")
        return units.best(self.policies[drawn]) + NO_ARM


class ColumnGeneration:
    """Solves the linear relaxation for items with these weights. It keeps its columns for the next limits."""

    def __init__(self, choices: Choices, weight: np.ndarray) -> None:
        self._choices, self._weight = choices, weight
        self._policies: list[np.ndarray] = []
        self._totals: list[np.ndarray] = []
        profit, *uses = np.eye(choices.amounts.shape[2])
        for policy in (0 * profit, profit, *np.negative(uses)):  # the last ones can meet a limit below zero
            self._add(policy)

    def solve(self, limits: np.ndarray) -> PolicyMixture:
        """Return the best mixture within the limits. Raise `ValueError` if a negative one cannot be met."""
        scales, optimal = self._choices.scales(limits, self._weight), self._policies[1]
        value = bound = self._totals[1][0]
        for _ in range(MAX_COLUMNS):
            totals, unit = np.array(self._totals), max(value, 1e-6 * self._totals[1][0]) or 1
            uses, ones = (totals[:, 1:] / scales).T, np.ones((1, len(totals)))
            master = optimize.linprog(-totals[:, 0] / unit, uses, limits / scales, ones, [1])
            if not master.success:
                raise ValueError(master.message)
            value, policy = -master.fun * unit, np.append(1, master.ineqlin.marginals * unit / scales)
            if (dual := self._add(policy) @ policy - policy[1:] @ limits) < bound:
                bound, optimal = dual, policy
            if bound - value <= DUALITY_GAP * unit or (totals == self._totals[-1]).all(axis=1).any():
                break
        used = np.flatnonzero(master.x > 1e-12)
        return PolicyMixture(np.array(self._policies)[used], master.x[used], optimal)

    def _add(self, policy: np.ndarray) -> np.ndarray:
        self._policies.append(policy)
        self._totals.append(self._weight @ self._choices.taken(self._choices.best(policy)))
        return self._totals[-1]


def candidate_policies(sample: Choices, rate: float, limits: np.ndarray) -> np.ndarray:
    """Return policies of which some mixture is all but optimal for the population of a sample at this `rate`.

    The first does nothing, and the second has the sample's optimal prices.
    """
    solver = ColumnGeneration(sample, np.full(len(sample.keys), 1 / rate))
    mixture = solver.solve(limits)
    policies = [mixture.policies]
    if rate < 1:
        errors = np.linalg.norm(sample.taken(mixture.arms(sample) - NO_ARM)[:, 1:], axis=0) / rate
        for shift in (*np.diag(errors), *np.diag(-errors)):
            try:
                policies.append(solver.solve(limits + SAMPLING_SIGMAS * shift).policies)
            except ValueError:
                continue
    return np.vstack([0 * mixture.optimal, mixture.optimal, np.unique(np.vstack(policies), axis=0)])


@dataclasses.dataclass(frozen=True)
class LimitedAllocation:
    """Who gets which arm within the limits.

    Attributes:
        core_keys: The core units' keys, sorted.
        core_arms: Their arms.
        bucket_policies: The policy for the other units of each bucket.
        mixture: For the units that were left out of the problem, since they will be held back.
    """

    core_keys: np.ndarray
    core_arms: np.ndarray
    bucket_policies: np.ndarray
    mixture: PolicyMixture

    def arms(self, units: Choices, charged: np.ndarray) -> np.ndarray:
        """Return each unit's arm. Those that are not `charged` are chosen at the same prices as the rest."""
        arms, in_core = units.best(self.bucket_policies[units.buckets]) + NO_ARM, np.isin(units.keys, self.core_keys)
        arms[in_core] = self.core_arms[np.searchsorted(self.core_keys, units.keys[in_core])]
        arms[~charged] = self.mixture.arms(units[~charged])
        return arms


@dataclasses.dataclass(frozen=True)
class CoreProblem:
    """The allocation, reduced to a bounded size. Those of batches add up.

    Attributes:
        policies: The `candidate_policies`.
        core: The units that are nearest to indifference between two options.
        totals: The amounts of all other units, by [bucket, policy, amount].
    """

    policies: np.ndarray
    core: Choices
    totals: np.ndarray

    @classmethod
    def from_units(cls, units: Choices, policies: np.ndarray) -> "CoreProblem":
        """Reduce the problem of some units."""
        second, best = np.sort(units.net_profit(policies[1]), axis=1)[:, -2:].T
        # Several kinds of alike units may be indifferent but for rounding, and the core needs some of each.
        is_tied = best - second < TIE_TOLERANCE * np.abs(units.amounts[:, :, 0]).max(axis=1)
        order = np.lexsort((splitmix64(units.keys, Salt.TIE), np.where(is_tied, 0, best - second)))
        # A unit takes the same option at all prices, unless they move its options by half of the gap between them.
        is_priced = policies[:, 0] == 1
        reach = np.abs(units.amounts).max(axis=1) @ np.abs(policies[is_priced] - policies[1]).max(axis=0)
        others = order[MAX_CORE_UNITS:]
        is_settled = (~is_tied & (best - second > 2.001 * reach))[others]
        settled, unsettled = units[others[is_settled]], units[others[~is_settled]]
        common = settled.bucket_totals(policies[1])
        totals = [
            unsettled.bucket_totals(policy) + (common if priced else settled.bucket_totals(policy))
            for policy, priced in zip(policies, is_priced, strict=True)
        ]
        return cls(policies, units[order[:MAX_CORE_UNITS]], np.stack(totals, axis=1))

    def __add__(self, other: "CoreProblem") -> "CoreProblem":
        merged = CoreProblem.from_units(self.core + other.core, self.policies)
        return dataclasses.replace(merged, totals=merged.totals + self.totals + other.totals)

    def solve(self, limits: np.ndarray) -> LimitedAllocation:
        """Return the allocation, given the problem of all units."""
        items = Choices(np.arange(BUCKETS, dtype=np.uint64), self.totals) + self.core
        options = _fill(items, _round_relaxation(items, limits), limits)
        order = np.argsort(self.core.keys)
        mixture = ColumnGeneration(items, np.ones(len(options))).solve(limits)
        core_arms = options[BUCKETS:][order] + NO_ARM
        return LimitedAllocation(self.core.keys[order], core_arms, self.policies[options[:BUCKETS]], mixture)


def _round_relaxation(items: Choices, limits: np.ndarray) -> np.ndarray:
    """Return an option for each item, within the limits and near the linear programme's optimum.

    A vertex splits at most one item for each limit, so every way to round those can be tried. If none of them fits,
    the limits that they pass are tightened, and the programme is solved again.
    """
    best, best_profit, slack = np.zeros(len(items.keys), np.intp), 0.0, np.zeros(len(limits))
    for _ in range(MAX_ROUNDINGS):
        if (shares := _solve_relaxation(items, limits - slack)) is None:
            break
        options, split = shares.argmax(axis=1), np.flatnonzero(shares.max(axis=1) < 1 - 1e-7)
        whole = np.delete(items.taken(options), split, axis=0).sum(axis=0)
        supports = ([*np.flatnonzero(shares[item] > 1e-7), 0] for item in split)
        roundings = np.array(list(itertools.islice(itertools.product(*supports), MAX_COMBINATIONS)), np.intp)
        totals = whole + items.amounts[split, roundings].sum(axis=1)
        fits = (totals[:, 1:] <= limits).all(axis=1)
        excess = np.maximum(items.taken(options)[:, 1:].sum(axis=0) - limits, 0)
        if fits.any() and totals[chosen := np.where(fits, totals[:, 0], -np.inf).argmax(), 0] > best_profit:
            options[split] = roundings[chosen]
            best, best_profit = options, totals[chosen, 0]
        if (fits & (shares[split, roundings] > 1e-7).all(axis=1)).any():
            break
        slack = np.where(excess > 0, 2 * slack + excess, slack)
    return best


def _solve_relaxation(items: Choices, limits: np.ndarray) -> Any:
    """Return the optimal share of each option by [item, option], or None if the limits cannot be met."""
    shares = np.zeros(items.amounts.shape[:2])
    item, option = np.nonzero((items.amounts[:, :, 0] > 0) | (items.amounts[:, :, 1:] < 0).any(axis=2))
    if len(item):
        amounts, scales = items.amounts[item, option], items.scales(limits, np.ones(len(shares)))
        one_each = sparse.coo_array((np.ones(len(item)), (item, np.arange(len(item)))), (len(shares), len(item)))
        rows = sparse.vstack([sparse.coo_array((amounts[:, 1:] / scales).T), one_each])
        unit = np.median(np.abs(amounts[:, 0])) or 1
        solution = optimize.linprog(-amounts[:, 0] / unit, rows, np.append(limits / scales, np.ones(len(shares))))
        if not solution.success:
            return None
        shares[item, option] = solution.x
    shares[:, 0] = 1 - shares.sum(axis=1)
    return shares


def _fill(items: Choices, options: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """Take the most profitable change of one item's option that fits, until there is none."""
    while True:
        taken = items.taken(options)
        change = items.amounts - taken[:, np.newaxis]
        gain = np.where((change[:, :, 1:] <= limits - taken[:, 1:].sum(axis=0)).all(axis=2), change[:, :, 0], 0)
        item, option = np.unravel_index(gain.argmax(), gain.shape)
        if gain[item, option] <= 0:
            return options
        options[item] = option
