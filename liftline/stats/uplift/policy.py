"""Off-policy evaluation: what a targeting policy and simpler baselines earn, from a trial's held-out rows.

Estimand. For a policy pi that gives each unit an arm or none within a budget, the incremental profit over N units:

    V(pi) = N * E[ value * (Y(pi(X)) - Y(0)) - cost(pi(X)) ]

Estimator. The doubly robust (AIPW) policy value. A held-out row i has an AIPW score for each arm a,

    G_ia = mu_a(x_i) + 1[arm_i = a] * (y_i - mu_a(x_i)) / propensity_ia

whose mean is the arm's mean outcome. The policy is run on the held-out rows with the same budget a head, and

    V_hat = N * sum_i w_i * (value_i * (G_i,pi(i) - G_i0) - cost_i,pi(i)) / sum_i w_i

The model only ranks the rows, so a wrong model costs profit but does not bias its estimate. The weights w
post-stratify the held-out rows to the campaign's units on predicted profit.

Intervals. A grouped jackknife over hash buckets of the randomised units, with Welch's degrees of freedom. All policies
share the buckets, so their differences are paired. With out-of-fold scores they are widened.

References:
    Robins, Rotnitzky and Zhao (1994). Estimation of regression coefficients when some regressors are not always
        observed. Journal of the American Statistical Association 89(427).
    Dudík, Langford and Li (2011). Doubly robust policy evaluation and learning. ICML.
    Athey and Wager (2021). Policy learning with observational data. Econometrica 89(1).
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from liftline.stats.common.bins import assign_bins, quantile_edges
from liftline.stats.common.intervals import (
    JACKKNIFE_BUCKETS,
    Estimate,
    Metric,
    jackknife_replicates,
    safe_divide,
    welch_degrees,
)
from liftline.stats.uplift.budget import NO_ARM, Offers, Upgrades, select_arm, to_priorities

CURVE_POINTS = 41
MAX_STRATA = 20  # of predicted profit
BUDGET_TOLERANCE = 1 + 1e-9  # for the rounding of a running sum

# A profit is estimable if the held-out rows that would be treated are at least so many,
MIN_TREATED_ROWS = 100
MIN_OVERLAP = 0.5  # if this share of them could have been in every arm,
MIN_EVENTS = 10  # if so many of them have another outcome than the commonest,
MIN_RANDOMISED_UNITS = 2  # and if the trial had so many of their units in control, and in the arms on offer.

# The policies' names in the `model` column of metrics.csv.
POLICY = "policy"
NOBODY = "nobody"
EVERYBODY = "everybody"
RANDOM = "random"
LIKELIEST = "likeliest_buyers"


@dataclasses.dataclass(frozen=True)
class HeldOutOffers:
    """Held-out rows of a trial, which stand for a population of units."""

    offers: Offers  # as the model predicts them
    aipw_profit: np.ndarray  # [row, arm]: an unbiased, noisy estimate of the real profit
    baseline: np.ndarray  # the predicted value without treatment
    weight: np.ndarray
    population: float  # its number of units
    bucket: np.ndarray  # for the jackknife. The rows of one randomised unit share one
    outcome: np.ndarray
    trial_arm: np.ndarray  # its number among the offers, `NO_ARM` for the control, or any other if it is not on offer
    out_of_fold: bool = False  # whether the offers were fitted to the other rows' outcomes
    overlaps: np.ndarray | None = None  # in an observational study, whether the row could have been in every arm
    # Other amounts by [row, arm], whose totals a policy's evaluation gives too, by the name of their metric.
    side_effects: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)
    row: np.ndarray | None = None  # each row's index in the table that it came from

    def __getitem__(self, rows: np.ndarray) -> "HeldOutOffers":
        by_row = (name for name, column in vars(self).items() if isinstance(column, np.ndarray | Offers))
        side_effects = {name: amounts[rows] for name, amounts in self.side_effects.items()}
        return dataclasses.replace(
            self, side_effects=side_effects, **{name: getattr(self, name)[rows] for name in by_row}
        )

    @property
    def scale(self) -> float:
        """The factor from a weighted sum over the rows to a total over the population."""
        return self.population / float(self.weight.sum())

    def population_total(self, by_row: np.ndarray) -> Any:
        """Return the population's total of an amount that is given by [row, ...]."""
        return self.weight @ by_row * self.scale

    def weighted_increase(self, upgrades: Upgrades, by_arm: np.ndarray) -> np.ndarray:
        """Return what each upgrade adds to an amount by [row, arm], times its row's weight."""
        return np.asarray(upgrades.increase(by_arm) * self.weight[upgrades.unit])

    def post_stratify(self, best_profits: np.ndarray) -> "HeldOutOffers":
        """Reweight the rows to the population's distribution of predicted profit, of which `best_profits` is a sample.

        A campaign's units need not be like a trial's. Rows in a stratum that the population lacks are dropped.
        """
        own_profits = self.offers.profit.max(axis=1)
        edges = quantile_edges(own_profits, min(MAX_STRATA, len(own_profits) // MIN_TREATED_ROWS + 1))
        strata, population_strata = assign_bins(own_profits, edges[1:]), assign_bins(best_profits, edges[1:])
        # Where a few stores share a few scores, other stores' scores fall between them, and count as the nearest.
        distinct = np.unique(own_profits)
        nearest = distinct[np.searchsorted((distinct[:-1] + distinct[1:]) / 2, best_profits)]
        has_rows = np.isin(population_strata, strata)
        population_strata = np.where(has_rows, population_strata, assign_bins(nearest, edges[1:]))
        population_counts = np.bincount(population_strata, minlength=len(edges))
        weight = self.weight * population_counts[strata] / np.bincount(strata, self.weight)[strata]
        return dataclasses.replace(self, weight=weight)[np.flatnonzero(weight)]

    def profit_replicates(self, upgrades: Upgrades, budgets: np.ndarray) -> np.ndarray:
        """Estimate the population's profit from taking `upgrades` in order of priority, within each rising budget.

        Without a jackknife bucket, the same upgrades cost more or less than the budget. Each replicate makes that up at
        the predicted rate of the upgrades near the cutoff, so that the interval allows for the cutoff's own noise.

        Returns:
            The profit by [jackknife replicate, budget].
        """
        order = upgrades.order()
        size, predicted, observed = (
            self.weighted_increase(upgrades, by_arm)[order]
            for by_arm in (self.offers.size, self.offers.profit, self.aipw_profit)
        )
        spent = np.cumsum(size) * self.scale
        bucket_weight = np.bincount(self.bucket, self.weight, JACKKNIFE_BUCKETS)
        is_used, columns = bucket_weight > 0, len(budgets) + 1
        cell = self.bucket[upgrades.unit[order]] * columns + np.searchsorted(budgets * BUDGET_TOLERANCE, spent)

        def total_within_budgets(amounts: np.ndarray) -> np.ndarray:
            running = np.bincount(cell, amounts, JACKKNIFE_BUCKETS * columns).reshape(-1, columns).cumsum(axis=1)
            totals = jackknife_replicates(running[:, :-1], is_used)
            return self.population * safe_divide(totals, jackknife_replicates(bucket_weight, is_used)[:, None])

        cutoffs, radius = np.searchsorted(spent, budgets, "right"), len(order) // 40 + 1
        margins = [slice(max(end - radius, 0), end + radius) if end < len(order) else slice(0) for end in cutoffs]
        marginal_rate = np.array([predicted[margin].sum() / (size[margin].sum() or np.inf) for margin in margins])
        spend = total_within_budgets(size)
        return np.asarray(total_within_budgets(observed) + marginal_rate * (spend[0] - spend))

    def within_budget(self, upgrades: Upgrades, budget: float) -> np.ndarray:
        """Return the indices of the upgrades that the population's `budget` buys."""
        order = upgrades.order()
        spent = np.cumsum(self.weighted_increase(upgrades, self.offers.size)[order]) * self.scale
        return order[spent <= budget * BUDGET_TOLERANCE]

    def degrees_of_freedom(self, upgrades: Upgrades, taken: np.ndarray | slice) -> float:
        """Return the degrees of freedom of the profit from the `taken` upgrades, or NaN if it is not estimable."""
        rows, arms = np.unique(upgrades.unit[taken]), np.unique(upgrades.arm[taken])
        if len(rows) < MIN_TREATED_ROWS or (self.overlaps is not None and self.overlaps[rows].mean() < MIN_OVERLAP):
            return np.nan
        events = len(rows) - np.unique(self.outcome[rows], return_counts=True)[1].max()
        groups = rows[self.trial_arm[rows] == NO_ARM], rows[np.isin(self.trial_arm[rows], arms)]
        by_group = [np.bincount(self.bucket[group], self.weight[group], JACKKNIFE_BUCKETS) for group in groups]
        bucket_weight = np.stack(by_group, axis=1)
        if events < MIN_EVENTS or np.count_nonzero(bucket_weight, axis=0).min() < MIN_RANDOMISED_UNITS:
            return np.nan
        return float(welch_degrees(bucket_weight))

    def share_treated_alike(self, upgrades: Upgrades, taken: np.ndarray) -> float:
        """Return the share of the rows that get the same arm from the `taken` upgrades as a typical treated row."""
        shape = self.aipw_profit.shape
        moved = (self.weighted_increase(upgrades, np.broadcast_to(is_arm, shape)) for is_arm in np.eye(shape[1]))
        shares = np.array([increase[taken].sum() for increase in moved]) / self.weight.sum()
        return float(shares @ shares / (shares.sum() or 1))

    def arms_after(self, upgrades: Upgrades, taken: np.ndarray) -> np.ndarray:
        """Return each row's arm after the `taken` upgrades, which are in order of priority."""
        arms = np.full(len(self.weight), NO_ARM)
        arms[upgrades.unit[taken]] = upgrades.arm[taken]
        return arms

    def upgrades_to(self, arms: np.ndarray, score: np.ndarray | None = None) -> Upgrades:
        """Return the upgrades that give each row its arm, by falling `score` or else by predicted profit per outlay."""
        rows = np.flatnonzero(arms != NO_ARM)
        if score is None:
            profit, size = (by_arm[rows, arms[rows]] for by_arm in (self.offers.profit, self.offers.size))
            rate = np.nan_to_num(safe_divide(np.maximum(profit, 0), size), nan=np.inf)
        else:
            rate = np.unique(score[rows], return_inverse=True)[1]
        return Upgrades(rows, arms[rows], np.full(len(rows), NO_ARM), to_priorities(rate, self.offers.keys[rows]))

    def value_of(self, arms: np.ndarray, by_arm: np.ndarray | None = None) -> "PolicyValue":
        """Estimate the population's profit, or its total of another amount by [row, arm], if each row gets its arm."""
        by_row = select_arm(self.aipw_profit if by_arm is None else by_arm, np.arange(len(arms)), arms)
        totals, weight = (np.bincount(self.bucket, self.weight * each, JACKKNIFE_BUCKETS) for each in (by_row, 1))
        means = safe_divide(*(jackknife_replicates(sums, weight > 0) for sums in (totals, weight)))
        degrees = np.inf if (arms == NO_ARM).all() else self.degrees_of_freedom(self.upgrades_to(arms), slice(None))
        return PolicyValue(self.population * means, degrees)

    def values_of_everybody(self, by_arm: np.ndarray | None = None) -> list["PolicyValue"]:
        """Return for each arm the `value_of` giving it to everybody."""
        return [self.value_of(np.full(len(self.weight), arm), by_arm) for arm in range(self.aipw_profit.shape[1])]

    def value_within(self, upgrades: Upgrades, budget: float) -> "PolicyValue":
        """Estimate the population's profit from taking `upgrades` in order of priority, within a budget."""
        taken = self.within_budget(upgrades, budget)
        degrees = self.degrees_of_freedom(upgrades, taken) if len(upgrades.unit) else np.inf
        replicates = self.profit_replicates(upgrades, np.array([budget]))[:, 0]
        return PolicyValue(replicates, degrees, self.share_treated_alike(upgrades, taken))

    def outlay(self, arms: np.ndarray) -> tuple[float, float]:
        """Return how many of the population's units get an arm, and what they take from the budget."""
        size = select_arm(self.offers.size, np.arange(len(arms)), arms)
        return float(self.population_total(arms != NO_ARM)), float(self.population_total(size))

    def likeliest_first(self, arm: int) -> Upgrades:
        """Return the upgrades of a response model's policy: `arm` for everybody, the highest baseline first."""
        rows = np.arange(len(self.weight))
        priority = to_priorities(self.baseline - self.baseline.min(), self.offers.keys)
        return Upgrades(rows, np.full(len(rows), arm), np.full(len(rows), NO_ARM), priority)


class PolicyValue(NamedTuple):
    """One policy's profit on each jackknife replicate, and its degrees of freedom."""

    replicates: np.ndarray
    degrees: float  # NaN if the profit is not estimable
    share: Any = 1.0  # as `Estimate.widened_for_cross_fitting` takes it

    def estimate(self, out_of_fold: bool = False) -> Estimate:
        """Return the profit with its interval, which is wider if out-of-fold scores chose the rows."""
        if np.isnan(self.degrees):
            return Estimate(np.nan)
        estimate = Estimate.from_replicates(self.replicates, self.degrees)
        return estimate.widened_for_cross_fitting(self.share) if out_of_fold else estimate

    def lead_over(self, other: "PolicyValue") -> "PolicyValue":
        """Return the paired difference. It is exactly 0 for one list that was added up in two orders."""
        is_same = np.isclose(self.replicates, other.replicates, rtol=1e-9, atol=0)
        difference = np.where(is_same, 0, self.replicates - other.replicates)
        is_against_nobody = not other.replicates.any()
        return PolicyValue(difference, np.minimum(self.degrees, other.degrees), self.share * is_against_nobody)


@dataclasses.dataclass(frozen=True)
class GivenPolicy:
    """A policy that does not come from the model.

    Attributes:
        name: For the `model` column of metrics.csv.
        arm: For its `arm` column.
        arms: The arm that it would give each held-out row.
        score: If it is a ranking, each row's score. It then spends what the model's policy does, on the highest.
    """

    name: str
    arm: str
    arms: np.ndarray
    score: np.ndarray | None = None


def compare_policies(
    held_out: HeldOutOffers,
    arms: list[str],
    budget: float,
    upgrades: Upgrades | None = None,
    given: Sequence[GivenPolicy] = (),
) -> tuple[list[Metric], list[dict[str, Any]]]:
    """Estimate the profit of the model's policy within `budget`, and that of the baseline policies.

    The baselines are to treat nobody and, with each arm, everybody, a random list and the likeliest buyers. The last
    two spend what the policy does.

    Args:
        held_out: The rows.
        arms: The labels of the arms on offer.
        budget: For the population.
        upgrades: Those of the model's policy, if it is not simply the most profitable one.
        given: Other policies to compare it with.

    Returns:
        The metrics `profit`, `profit_difference`, `expected_profit`, any `overlap_share` and those of the rows'
        `side_effects`; and curves of profit against budget. The baselines' curves are for the arm that the model
        expects to pay best.
    """
    offers = held_out.offers
    upgrades, cost_of_everybody = upgrades or offers.upgrades(), held_out.population_total(offers.size)
    max_spend = float(held_out.weighted_increase(upgrades, offers.size).sum()) * held_out.scale
    spend = min(budget, max_spend)
    budgets = np.union1d(np.linspace(0, max(max_spend, cost_of_everybody.min()), CURVE_POINTS), [spend])
    at_spend = int(np.searchsorted(budgets, spend))
    by_budget = budgets[:, np.newaxis]
    random_share = np.where(by_budget >= cost_of_everybody, 1, safe_divide(by_budget, cost_of_everybody))
    # By prediction, not by the held-out outcomes.
    plotted_arm = int(np.argmax(random_share[at_spend] * held_out.population_total(offers.profit)))

    taken = held_out.within_budget(upgrades, spend)
    curves = {(POLICY, ""): held_out.profit_replicates(upgrades, budgets)}
    share = held_out.share_treated_alike(upgrades, taken)
    policy_value = PolicyValue(curves[POLICY, ""][:, at_spend], held_out.degrees_of_freedom(upgrades, taken), share)
    values = {(POLICY, ""): policy_value}
    for number, arm in enumerate(arms):
        likeliest = held_out.likeliest_first(number)
        profits = held_out.profit_replicates(likeliest, np.append(budgets, np.inf))
        everybody = PolicyValue(profits[:, -1], held_out.degrees_of_freedom(likeliest, slice(None)))
        degrees = held_out.degrees_of_freedom(likeliest, held_out.within_budget(likeliest, spend))
        values[LIKELIEST, arm] = PolicyValue(profits[:, at_spend], degrees, random_share[at_spend, number])
        values[RANDOM, arm] = PolicyValue(everybody.replicates * random_share[at_spend, number], everybody.degrees)
        values[EVERYBODY, arm] = everybody
        if number == plotted_arm:
            curves[LIKELIEST, arm] = profits[:, :-1]
            curves[RANDOM, arm] = np.outer(everybody.replicates, random_share[:, number])
    values[NOBODY, ""] = PolicyValue(np.zeros_like(policy_value.replicates), np.inf)

    out_of_fold, assigned = held_out.out_of_fold, {(POLICY, ""): held_out.arms_after(upgrades, taken)}
    for policy in given:
        key, own = (policy.name, policy.arm), held_out.upgrades_to(policy.arms, policy.score)
        outlay = np.inf if policy.score is None else spend
        values[key] = held_out.value_within(own, outlay)._replace(share=1.0)
        assigned[key] = held_out.arms_after(own, held_out.within_budget(own, outlay))
    metrics = [Metric("profit", value.estimate(out_of_fold), arm, name) for (name, arm), value in values.items()]
    if held_out.overlaps is not None and len(listed := np.unique(upgrades.unit[taken])):
        metrics.append(Metric("overlap_share", Estimate(float(held_out.overlaps[listed].mean())), model=POLICY))
    metrics += [
        Metric("profit_difference", policy_value.lead_over(value).estimate(out_of_fold), arm, f"{POLICY} - {name}")
        for (name, arm), value in values.items()
        if name != POLICY
    ]
    expected = upgrades.increase(offers.profit)[taken] @ held_out.weight[upgrades.unit[taken]] * held_out.scale
    metrics.append(Metric("expected_profit", Estimate(expected), model=POLICY))
    for (name, arm), chosen in assigned.items():
        for metric, amounts in held_out.side_effects.items():
            total = held_out.value_of(chosen, amounts)._replace(share=values[name, arm].share)
            metrics.append(Metric(metric, total.estimate(out_of_fold), arm, name))
        if name != POLICY:
            metrics.append(Metric("held_out_treated", Estimate(held_out.outlay(chosen)[0]), arm, name))

    points = []
    for (name, arm), replicates in curves.items():
        value = values[name, arm]
        # The share of the rows is taken to grow with the outlay, until nothing more pays.
        outlays = np.minimum(budgets, max_spend) if name == POLICY else budgets
        shares = 1.0 if name == RANDOM else value.share * (outlays / spend if spend else 1)
        curve = PolicyValue(replicates, np.nan_to_num(value.degrees, nan=np.inf), shares).estimate(out_of_fold)
        points.append(
            {"arm": arm, "model": name, "budget": budgets, "profit": curve.value, "low": curve.low, "high": curve.high}
        )
    return metrics, points
