"""What a targeting policy and its simpler rivals earn on held-out trial rows."""

import dataclasses
from typing import Any

import numpy as np

from liftline.stats.bins import bin_of, rank_edges
from liftline.stats.budget import NO_ARM, Offers, Steps, ranked, rise
from liftline.stats.intervals import BUCKETS, Estimate, Metric, buckets, replicates

CURVE_POINTS = 41
LIKENESS_BINS = 20
FEWEST_TREATED = 100  # held-out rows that the policy would treat, below which its profit is not estimable
POLICY, NOBODY, EVERYBODY, RANDOM, LIKELIEST = "policy", "nobody", "everybody", "random", "likeliest_buyers"


@dataclasses.dataclass(frozen=True)
class TestedOffers:
    """Held-out rows that stand for a `population` of units."""

    offers: Offers  # as the model predicts them
    earned: np.ndarray  # [row, arm]: an unbiased, noisy estimate of the real profit
    baseline: np.ndarray  # the predicted value without treatment
    weight: np.ndarray
    population: float

    def resembling(self, best_profits: np.ndarray) -> "TestedOffers":
        """Reweighted to the population's spread of predicted profits, since a campaign's units are not a trial's."""
        own = self.offers.profit.max(axis=1)
        edges = rank_edges(own, min(LIKENESS_BINS, len(own) // FEWEST_TREATED + 1))
        bins = bin_of(own, edges[1:])
        theirs = np.bincount(bin_of(best_profits, edges[1:]), minlength=len(edges))
        weight = self.weight * theirs[bins] / np.bincount(bins, self.weight)[bins]
        kept = np.flatnonzero(weight) if weight.any() else np.arange(len(weight))
        weight = weight if weight.any() else self.weight
        return TestedOffers(self.offers[kept], self.earned[kept], self.baseline[kept], weight[kept], self.population)

    def earnings(self, steps: Steps, budgets: np.ndarray) -> np.ndarray:
        """The population's profit from taking `steps` in order within each rising budget, as [replicate, budget]."""
        order, bucket = np.argsort(~steps.priority, stable=True), buckets(self.offers.keys)
        size, predicted, earned = (
            (rise(each, steps) * self.weight[steps.unit])[order]
            for each in (self.offers.size, self.offers.profit, self.earned)
        )
        spent, mass = np.cumsum(size) * self.scale, np.bincount(bucket, self.weight, BUCKETS)
        cell = bucket[steps.unit[order]] * (len(budgets) + 1) + np.searchsorted(budgets * (1 + 1e-9), spent)

        def within_budgets(amounts: np.ndarray) -> np.ndarray:
            running = np.bincount(cell, amounts, BUCKETS * (len(budgets) + 1)).reshape(BUCKETS, -1).cumsum(axis=1)
            return self.population * replicates(running[:, :-1], mass > 0) / replicates(mass, mass > 0)[:, np.newaxis]

        # Without a bucket, the same steps cost more or less than the budget, and the margin would make that up.
        ends, reach = np.searchsorted(spent, budgets, "right"), len(order) // 40 + 1
        margins = [slice(max(end - reach, 0), end + reach) if end < len(order) else slice(0) for end in ends]
        rate = np.array([predicted[margin].sum() / max(size[margin].sum(), 1) for margin in margins])
        spend = within_budgets(size)
        return np.asarray(within_budgets(earned) + rate * (spend[0] - spend))

    @property
    def scale(self) -> float:
        return self.population / float(self.weight.sum())

    def total(self, by_row: np.ndarray) -> Any:
        return self.weight @ by_row * self.scale

    def likeliest_first(self, arm: int) -> Steps:
        rows = np.arange(len(self.weight))
        priority = ranked(self.baseline - self.baseline.min(), self.offers.keys)
        return Steps(rows, np.full(len(rows), arm), np.full(len(rows), NO_ARM), priority)


def compare(tested: TestedOffers, arms: list[str], budget: float) -> tuple[list[Metric], list[dict[str, Any]]]:
    """Profits within `budget`, and against the budget. Rivals spend what the policy does, on one arm."""
    steps, full_cost = tested.offers.steps(), tested.total(tested.offers.size)
    sizes = rise(tested.offers.size, steps) * tested.weight[steps.unit]
    most = float(sizes.sum()) * tested.scale
    spend = min(budget, most)
    budgets = np.union1d(np.linspace(0, max(most, full_cost.min()), CURVE_POINTS), [spend])
    here = int(np.searchsorted(budgets, spend))
    reach = np.where(budgets[:, np.newaxis] >= full_cost, 1, budgets[:, np.newaxis] / np.maximum(full_cost, 1))
    favourite = int(np.argmax(reach[here] * tested.total(tested.offers.profit)))  # by prediction, not by the test
    everybody = [tested.earnings(tested.likeliest_first(arm), np.array([np.inf]))[:, 0] for arm in range(len(arms))]
    curves = {
        (POLICY, ""): tested.earnings(steps, budgets),
        (LIKELIEST, arms[favourite]): tested.earnings(tested.likeliest_first(favourite), budgets),
        (RANDOM, arms[favourite]): np.outer(everybody[favourite], reach[:, favourite]),
    }
    order = np.argsort(~steps.priority, stable=True)
    taken = order[np.cumsum(sizes[order]) * tested.scale <= spend * (1 + 1e-9)]
    expected = rise(tested.offers.profit, steps)[taken] @ tested.weight[steps.unit[taken]] * tested.scale
    estimable = 1 if len(np.unique(steps.unit[taken])) >= FEWEST_TREATED else np.nan
    profits = {name: curve[:, here] * estimable for name, curve in curves.items()}
    profits |= {(EVERYBODY, arm): profit for arm, profit in zip(arms, everybody, strict=True)}
    profits[NOBODY, ""] = np.zeros_like(everybody[0])
    metrics = [Metric("profit", Estimate.of(profit), arm, model) for (model, arm), profit in profits.items()]
    metrics += [
        Metric("profit_difference", Estimate.of(profits[POLICY, ""] - profit), arm, f"{POLICY} - {model}")
        for (model, arm), profit in profits.items()
        if model != POLICY
    ]
    metrics.append(Metric("expected_profit", Estimate(expected), model=POLICY))
    points = [
        {"arm": arm, "model": model, "budget": budgets, "profit": found.value, "low": found.low, "high": found.high}
        for (model, arm), curve in curves.items()
        for found in [Estimate.of(curve)]
    ]
    return metrics, points
