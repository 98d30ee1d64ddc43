"""Evaluate a campaign's policy on the held-out rows that its model's run stored.

`liftline.stats.uplift.policy` has the estimator.
"""

import dataclasses

import numpy as np
import pyarrow as pa

from liftline.aggregates import HashSample
from liftline.artifacts.serialization import StoredCurve
from liftline.stats.common.corruption import is_rescaled_amount
from liftline.stats.common.intervals import Estimate, Metric
from liftline.stats.uplift.budget import Upgrades
from liftline.stats.uplift.limits import Choices, ColumnGeneration
from liftline.stats.uplift.policy import HeldOutOffers, compare_policies
from liftline.uplift.targeting.campaign import Campaign
from liftline.uplift.targeting.held_out_sample import held_out_offers, read_amounts, read_score
from liftline.uplift.targeting.offers import OfferSummary
from liftline.uplift.targeting.own_policy import OwnPolicy, read_own_policy


@dataclasses.dataclass(frozen=True)
class PolicyEvaluation:
    """What the policy and the baselines earn on held-out rows."""

    metrics: list[Metric]
    curves: list[StoredCurve]  # the points of profit.csv
    rows: int  # that were used
    missing_columns: list[str]  # value and cost columns that the held-out rows lack, so that no profit is estimable
    rescaled_columns: tuple[str, ...] = ()  # those that seem to be in another unit than in the held-out rows
    out_of_fold: bool = False  # whether the rows are all of a cross-fitted trial
    own_policy: OwnPolicy | None = None  # how the column of --compare was read


def evaluate_policy(
    sample: HashSample, population: OfferSummary, labels: tuple[str, ...], campaign: Campaign, compare: str | None
) -> PolicyEvaluation:
    """Estimate what the campaign's policy earns on its `population`, from a sample of held-out rows.

    `labels` are the trial's arms, with the control first, and `compare` is any column with the user's own policy.
    """
    (rows,) = sample.rows().to_batches()
    amounts, missing = read_amounts(rows, campaign), []
    for name, moments in population.amounts.items():
        if not np.isfinite(amounts[name]).any():  # the population's mean is a substitute only if all units have it
            amounts[name] = np.full(len(rows), moments.mean)
            missing += [name] if moments.high > moments.low else []
    rescaled = tuple(name for name in amounts if is_rescaled_amount(population.amounts[name].mean, amounts[name]))

    size = population.counts["eligible"] * (1 - campaign.holdback)
    if (usable := held_out_offers(rows, amounts, labels, campaign, size)) is None:
        return PolicyEvaluation([], [], 0, campaign.columns)
    assert population.best_profits
    offers = usable.post_stratify(population.best_profits.rows()["profit"].to_numpy())
    own, given = (
        read_own_policy(rows.take(offers.row), compare, labels, list(campaign.costs)) if compare else (None, [])
    )
    limit, upgrades = np.inf if campaign.limit is None else campaign.limit, None
    if campaign.guardrail_limits:
        limit, upgrades = np.inf, _upgrades_within_limits(offers, rows, campaign)
    metrics, curves = compare_policies(offers, list(campaign.costs), limit, upgrades, given)
    if missing:  # with one value for all, the policy would rank other units first, and price their outcomes wrongly
        metrics, curves = [dataclasses.replace(metric, estimate=Estimate(np.nan)) for metric in metrics], []
    return PolicyEvaluation(metrics, curves, len(usable.weight), missing, rescaled, offers.out_of_fold, own)


def _upgrades_within_limits(held_out: HeldOutOffers, rows: pa.RecordBatch, campaign: Campaign) -> Upgrades:
    """Return the policy that the campaign's limits allow on held-out rows, with the same limits a head."""
    offers = held_out.offers
    effects = {
        guardrail: np.stack([read_score(rows, name)[held_out.row] for name in scores], axis=1)
        for guardrail, scores in campaign.guardrails.items()
    }
    choices = Choices.from_arms(offers.keys, offers.profit, campaign.resource_use(offers.size, effects))
    solver = ColumnGeneration(choices, held_out.weight * held_out.scale)
    return held_out.upgrades_to(solver.solve(campaign.resource_limits(campaign.limit)).arms(choices))
