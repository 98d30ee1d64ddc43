"""Choose a few rules for whom to treat on some of a run's held-out rows, and measure them on the others.

The rules are the leaves of a policy tree (`liftline.stats.uplift.policy_tree`). Two thirds of the randomised units
choose it. The other third has no say, so its estimates of the profit and of each rule's effect are honest (Athey and
Imbens 2016): they hold for these very rules, however hard the search has looked.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from liftline.aggregates import HashSample
from liftline.errors import UsageError, quote_names
from liftline.ingest.features import Feature
from liftline.stats.common.intervals import Estimate, Metric, safe_divide
from liftline.stats.uplift.budget import NO_ARM
from liftline.stats.uplift.policy import EVERYBODY, NOBODY, POLICY, HeldOutOffers
from liftline.stats.uplift.policy_tree import fit_policy_tree, rows_in_leaf
from liftline.uplift import held_out
from liftline.uplift.targeting.campaign import Campaign
from liftline.uplift.targeting.conditions import Condition, all_of, bin_feature
from liftline.uplift.targeting.held_out_sample import held_out_offers, read_amounts, stored_name

RULES = "rules"  # their name in the `model` column of metrics.csv
RULE = "rule {}"  # the `slice` of each, by its number from 1
MEASURING_EVERY = 3  # one jackknife bucket in so many measures the rules
PENALTY = 0.5  # for a split, in standard errors of the profit of treating as many as the budget allows
MIN_LEAF_ROWS, MIN_LEAF_SHARE = 250, 0.01  # of the rows that choose, so that a rule's effect can be measured


@dataclasses.dataclass(frozen=True)
class RuleSearch:
    """What to look for.

    Attributes:
        labels: The trial's arms, with the control first.
        features: Those that the rules may use.
        campaign: The value, the costs and the budget.
        depth: The most conditions in a rule.
        units: The number of units that the budget and the profit are for.
    """

    labels: tuple[str, ...]
    features: tuple[Feature, ...]
    campaign: Campaign
    depth: int
    units: int


@dataclasses.dataclass(frozen=True)
class Rule:
    """The units that meet a condition, their `share` of all, their `arm`, and its effect on them against control."""

    condition: Condition
    arm: str
    share: float
    effect: Estimate


@dataclasses.dataclass(frozen=True)
class RuleSet:
    """Rules that exclude each other and cover all units, with what was measured of them."""

    rules: list[Rule]  # those that treat come first
    metrics: list[Metric]
    counts: dict[str, int]  # of the rows that chose them, and that measured them


def find_rules(sample: HashSample, search: RuleSearch) -> RuleSet:
    """Choose and measure rules on a sample of held-out rows."""
    (rows,), campaign = sample.rows().to_batches(), search.campaign
    offers = held_out_offers(rows, read_amounts(rows, campaign), search.labels, campaign, search.units)
    if offers is None:
        raise UsageError(
            f"No held-out row has a number in {quote_names(campaign.columns)}. Give --value and --cost as numbers."
        )
    rows, measures = rows.take(offers.row), offers.bucket % MEASURING_EVERY == 0
    if measures.all() or not measures.any():
        raise UsageError("The run has too few randomised units to choose rules on some and measure them on others.")

    leaves = _choose_leaves(rows, offers, ~measures, search)
    arms, rules, metrics = np.full(len(rows), NO_ARM), [], []
    for number, (arm, condition, members) in enumerate(leaves, 1):
        arms[members] = arm
        share = float(np.average(members, weights=offers.weight))
        effects = _effects(rows.filter(members & measures), offers[members & measures], search)
        label = search.labels[0] if arm == NO_ARM else list(campaign.costs)[arm]
        rules.append(Rule(condition, label, share, effects.get(label, Estimate(0, 0, np.inf))))
        metrics.append(Metric("share", Estimate(share), label, RULES, RULE.format(number)))
        metrics += [Metric("effect", effect, name, RULES, RULE.format(number)) for name, effect in effects.items()]
    treated, outlay = offers.outlay(arms)
    metrics += [
        Metric("treated", Estimate(treated), model=RULES),
        Metric("spend", Estimate(0.0 if campaign.is_free else outlay), model=RULES),
    ]
    metrics += _compare_with_model(offers[measures], arms[measures], campaign)
    return RuleSet(rules, metrics, {"chose": int((~measures).sum()), "test": int(measures.sum())})


def _choose_leaves(
    rows: pa.RecordBatch, offers: HeldOutOffers, chooses: np.ndarray, search: RuleSearch
) -> list[tuple[int, Condition, np.ndarray]]:
    """Return each leaf's arm, condition and rows. All rows give the features and the costs, which are no outcomes."""
    weight, units = offers.weight[:, np.newaxis], rows[held_out.UNIT].to_numpy()
    reward = np.where(chooses[:, np.newaxis], weight * offers.aipw_profit, 0)
    columns = {feature: rows[stored_name(rows.schema.names, feature.name)] for feature in search.features}
    features = [binned for feature, column in columns.items() for binned in bin_feature(feature, column, units, reward)]

    choosing = dataclasses.replace(offers[chooses], population=float(weight[chooses].sum()))
    errors = [Estimate.from_replicates(value.replicates).error for value in choosing.values_of_everybody()]
    budget = np.inf if search.campaign.budget is None else search.campaign.budget
    # A budget for a share of the units bounds what noise can seem to earn, by the root of that share.
    affordable = np.fmin(safe_divide(budget, offers.population_total(offers.offers.size)), 1)
    tree = fit_policy_tree(
        features,
        reward,
        weight * offers.offers.size,
        chooses,
        depth=search.depth,
        # The floor keeps rounding errors from deciding anything where the scores have no noise.
        penalty=PENALTY * max(np.nan_to_num(np.mean(errors * np.sqrt(affordable))), 1e-9 * np.abs(reward).sum()),
        min_rows=max(MIN_LEAF_ROWS, round(MIN_LEAF_SHARE * chooses.sum())),
        budget=budget / offers.scale,
    )
    leaves = [
        (
            arm,
            all_of([features[number].condition(bins) for number, bins in path.items()]),
            rows_in_leaf(features, path, len(rows)),
        )
        for arm, path in tree.leaves(features)
    ]
    return sorted(leaves, key=lambda leaf: (leaf[0] == NO_ARM, -leaf[2].sum()))


def _effects(rows: pa.RecordBatch, offers: HeldOutOffers, search: RuleSearch) -> dict[str, Estimate]:
    """Return the mean effect of each arm on offer among some rows, as treated minus control."""
    arms: Sequence[str] = list(search.campaign.costs)
    if not len(rows):
        return dict.fromkeys(arms, Estimate(np.nan))
    scores = [
        rows[held_out.AIPW_SCORE.format(search.labels.index(arm))].to_numpy() for arm in (search.labels[0], *arms)
    ]
    means = dataclasses.replace(offers, population=1).values_of_everybody((np.array(scores[1:]) - scores[0]).T)
    return {arm: mean.estimate() for arm, mean in zip(arms, means, strict=True)}


def _compare_with_model(offers: HeldOutOffers, arms: np.ndarray, campaign: Campaign) -> list[Metric]:
    """Return the profit of the rules' `arms` on the rows that measure them, paired with that of other policies."""
    rules, upgrades = offers.value_of(arms), offers.offers.upgrades()
    budget = np.inf if campaign.budget is None else campaign.budget
    others = {(POLICY, ""): offers.value_within(upgrades, budget)}
    others |= {(EVERYBODY, arm): value for arm, value in zip(campaign.costs, offers.values_of_everybody(), strict=True)}
    others[NOBODY, ""] = offers.value_of(np.full(len(arms), NO_ARM))
    metrics = [Metric("profit", rules.estimate(), model=RULES)]
    for (name, arm), value in others.items():
        widen = offers.out_of_fold and name == POLICY  # only the model's scores rest on these rows' outcomes
        metrics.append(Metric("profit", value.estimate(widen), arm, name))
        metrics.append(Metric("profit_difference", rules.lead_over(value).estimate(widen), arm, f"{RULES} - {name}"))
    for name, amounts in offers.side_effects.items():
        metrics.append(Metric(name, offers.value_of(arms, amounts).estimate(), model=RULES))
    return metrics
