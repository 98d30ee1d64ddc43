"""The size of the next trial: to detect each arm's effect, and to show that targeting pays.

Both are `Contrast`s, which come from a run or from the user's assumptions. `liftline.stats.uplift.power` sizes them.

Targeting pays if a list, fixed before the trial, earns more than treating everybody and than treating nobody. Without
a cost it need only beat a random list of its size.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import numpy as np

from liftline.aggregates import HashSample
from liftline.artifacts.checks import Checks
from liftline.errors import UsageError
from liftline.report.formatting import MetricLookup
from liftline.stats.common.intervals import Estimate
from liftline.stats.uplift.budget import NO_ARM
from liftline.stats.uplift.policy import PolicyValue
from liftline.stats.uplift.power import Contrast, Design, required_units
from liftline.uplift.targeting.campaign import Campaign
from liftline.uplift.targeting.held_out_sample import held_out_offers, read_amounts
from liftline.uplift.targeting.settings import PlanSettings

DESIGN_OPTIONS = ("base_rate", "deviation", "top_effect", "treated_arms", "control_share", "cluster_size", "icc")
DEFAULT_RESPONSE_RATIO = 2.0  # of the targeted units' effect to that of the rest


@dataclasses.dataclass(frozen=True)
class Goal:
    """Something that the trial is to show: that all `contrasts` are above zero.

    Attributes:
        contrasts: At their assumed or measured values. There are none if they could not be measured.
        alpha: The level of each test.
        cautious: If they were measured, the same at the ends of their intervals that are nearest to zero.
    """

    contrasts: list[Contrast]
    alpha: float
    cautious: list[Contrast] | None = None

    def units(self, power: float, cautious: bool = False) -> float:
        """Return the size that has this power, or NaN if none has."""
        contrasts = self.cautious if cautious else self.contrasts
        return required_units(contrasts, power, self.alpha) if contrasts else math.nan


@dataclasses.dataclass(frozen=True)
class ArmPlan:
    """The comparison of one arm with the control. `effect` is NaN if only a size was given."""

    design: Design
    effect: float
    goal: Goal


@dataclasses.dataclass(frozen=True)
class TrialPlan:
    """What a trial is to show.

    Attributes:
        arms: By label. Without a run, "" stands for each of the equal arms.
        direction: The sign of a good effect.
        targeting: The goal of showing that targeting pays, if there is one.
        subgroup_effects: If that rests on assumptions, the effects on the targeted units and on the rest.
        outcome: Its name.
    """

    arms: dict[str, ArmPlan]
    direction: int
    targeting: Goal | None = None
    subgroup_effects: tuple[float, ...] = ()
    outcome: str = "the outcome"


def validate(options: PlanSettings) -> None:
    """Raise for options that do not go together."""
    for name in DESIGN_OPTIONS if options.run else ():
        if getattr(options, name) is not None:
            option = "--" + name.replace("_", "-")
            raise UsageError(f"RUN brings its own design, so it takes no {option}. Leave out one of the two.")
    for name in ("base_rate", "deviation", "effect", "lift", "top_effect"):
        if not abs(getattr(options, name) or 0) < 1e18:
            raise UsageError(f"--{name.replace('_', '-')} cannot be {getattr(options, name)}. Give a number.")
    if options.effect is not None and options.lift is not None:
        raise UsageError("Give --effect or --lift, not both.")
    if (options.value is None) != (not options.cost):
        raise UsageError("Give both --value and --cost, or neither.")
    if options.run:
        return
    if options.base_rate is None:
        raise UsageError("Give a RUN, or the --base-rate of the outcome.")
    if options.deviation is None and not 0 < options.base_rate < 1:
        raise UsageError(
            f"--base-rate cannot be {options.base_rate:g}. Write a rate of 2% as 0.02, or give an amount's --deviation."
        )
    if options.deviation is not None and options.deviation <= 0:
        raise UsageError("--deviation must be above 0.")
    if options.effect is None and options.lift is None and options.units is None:
        raise UsageError("Give the --effect or the --lift to detect, or the --units that you can afford.")
    if (options.cluster_size is None) != (options.icc is None):
        raise UsageError("Give both --cluster-size and --icc, or neither.")


def plan_from_assumptions(options: PlanSettings) -> TrialPlan:
    """Return the plan for a base rate."""
    assert options.base_rate is not None
    arms, cluster_size = options.treated_arms or 1, options.cluster_size or 1
    control = options.control_share or 1 / (arms + 1)
    design_effect = 1 + (cluster_size - 1) * (options.icc or 0)
    design = Design(options.base_rate, options.deviation, control, (1 - control) / arms, design_effect, cluster_size)
    arm = _plan_arm(design, options, options.alpha / arms, Estimate(math.nan))
    if math.isnan(arm.effect):
        return TrialPlan({"": arm}, 1)

    direction, share = 1 if arm.effect > 0 else -1, options.top_share
    top = (
        arm.effect / (share + (1 - share) / DEFAULT_RESPONSE_RATIO)
        if options.top_effect is None
        else options.top_effect
    )
    rest = (arm.effect - share * top) / (1 - share)
    if options.top_effect is not None and not (
        direction * (top - rest) > 0 and design.is_possible(top) and design.is_possible(rest)
    ):
        raise UsageError(
            f"--top-effect {top:g} would leave an effect of {rest:g} on the other units. "
            f"It must be further from 0 than the average of {arm.effect:g}, and leave both rates between 0 and 1."
        )
    if not design.is_possible(top):
        return TrialPlan({"": arm}, direction)
    listed, others = design.contrast(top, share), design.contrast(rest, 1 - share)
    if options.value is None:
        variances = listed.variance + others.variance, listed.null_variance + others.null_variance
        contrasts = [Contrast(direction * (top - rest), *variances, cluster_size, min(listed.shares, others.shares))]
    else:  # the list beats nobody if its own units pay, and everybody if the rest do not
        break_even = _break_even(options.value, options.cost)
        margins = (listed, direction * top - break_even), (others, break_even - direction * rest)
        contrasts = [dataclasses.replace(part, value=margin, null_variance=part.variance) for part, margin in margins]
    return TrialPlan({"": arm}, direction, Goal(contrasts, arm.goal.alpha), (top, rest))


def _break_even(value: str, cost: Sequence[str]) -> float:
    try:
        worth, (price,) = float(value), map(float, cost)
    except ValueError:
        worth = price = math.nan
    if not (0 < worth < math.inf and 0 <= price < math.inf):
        raise UsageError("Without RUN, --value must be one number above 0, and --cost one of 0 or more.")
    return price / worth


def plan_from_run(
    options: PlanSettings,
    checks: Checks,
    effects: Mapping[str, Estimate],
    means: Mapping[str, float],
    targeting: Goal | None,
) -> TrialPlan:
    """Return the plan for a trial like a run's, given its arms' measured `effects` and mean outcomes.

    The variances are those that the run found, so they hold whatever its strata, clusters and weights do. After an
    observational study they are those of randomising the same units in the same shares, and the base rate is the
    adjusted one, since the units that went untreated are unlike a randomised control.
    """
    trial, metrics, arms = checks.trial, MetricLookup(checks.metrics), {}
    mean, difference = ("raw_mean", "raw_difference") if trial.observational else ("mean_outcome", "effect")
    units = checks.rows["used"]
    # A rate's variance is then known, where the run's estimate of it is a few percent off.
    is_plain = checks.rows_a_unit == 1 and not (trial.weight or trial.strata or trial.propensity)
    for arm in trial.arms:
        shares = (metrics.get("rows", label).value / units for label in (trial.control, arm))
        design = Design(metrics.get(mean, trial.control).value, None if checks.binary else 1.0, *shares)
        measured = metrics.get(difference, arm)
        base = means.get(arm, math.nan) - effects[arm].value if trial.observational else design.mean
        if trial.observational and math.isnan(base):
            raise UsageError(
                f"The study has no adjusted base rate for {arm!r}, and its raw one may be confounded. "
                "Give the folder of an `uplift run` that measured the effect, or a --base-rate instead of RUN."
            )
        if not (measured.error > 0 and ((0 < design.mean < 1 and 0 < base < 1) or not checks.binary)):
            raise UsageError(f"The run has too little data on {arm!r} to plan from. Give a --base-rate instead of RUN.")
        ratio = units * measured.error**2 / design.contrast(measured.value).variance
        scale = {"design_effect": 1 if is_plain else ratio} if checks.binary else {"deviation": math.sqrt(ratio)}
        design = dataclasses.replace(design, mean=base, cluster_size=checks.rows_a_unit, **scale)
        arms[arm] = _plan_arm(design, options, options.alpha / len(trial.arms), effects[arm])
    return TrialPlan(arms, trial.direction, targeting, outcome=trial.outcome)


def _plan_arm(design: Design, options: PlanSettings, alpha: float, measured: Estimate) -> ArmPlan:
    """Return the plan for the effect that the options give, or else for the `measured` one."""
    effect = options.effect if options.lift is None else options.lift * abs(design.mean)
    if effect is None:
        if math.isnan(measured.value):
            return ArmPlan(design, math.nan, Goal([], alpha))
        nearest = float(np.clip(0, measured.low, measured.high))
        return ArmPlan(
            design, measured.value, Goal([design.contrast(measured.value)], alpha, [design.contrast(nearest)])
        )
    if not effect:
        raise UsageError("No trial detects an effect of 0. Give the smallest one that would matter.")
    if not design.is_possible(effect):
        raise UsageError(
            f"An effect of {effect:g} would take the rate of {design.mean:.3g} to {design.mean + effect:.3g}. "
            "Write half a percentage point as --effect 0.005, and a tenth more as --lift 0.1."
        )
    return ArmPlan(design, effect, Goal([design.contrast(effect)], alpha))


def measure_targeting(
    sample: HashSample,
    labels: Sequence[str],
    campaign: Campaign,
    top_share: float | None,
    cluster_size: float,
    alpha: float,
) -> Goal:
    """Return the leads of the model's list on a sample of held-out rows, as a goal for the next trial.

    The list is the `top_share` of the rows, against a random one. With None it is all who are expected to pay, against
    nobody and against everybody with each arm.
    """
    (rows,) = sample.rows().to_batches()
    if (held_out := held_out_offers(rows, read_amounts(rows, campaign), labels, campaign, 1)) is None:
        return Goal([], alpha)
    profit, count = held_out.offers.profit, len(held_out.weight)
    everybody = held_out.values_of_everybody()
    if top_share is None:
        arms, alternatives = held_out.offers.arms_at(0), [held_out.value_of(np.full(count, NO_ARM)), *everybody]
    else:
        order, arms = np.argsort(-profit.max(axis=1), stable=True), profit.argmax(axis=1)
        arms[order[np.cumsum(held_out.weight[order]) * held_out.scale > top_share]] = NO_ARM
        random = sum(held_out.population_total(arms == arm) * value.replicates for arm, value in enumerate(everybody))
        alternatives = [PolicyValue(np.asarray(random), min(value.degrees for value in everybody))]
    leads = [held_out.value_of(arms).lead_over(other) for other in alternatives]
    if any(np.isnan(lead.degrees) for lead in leads):
        return Goal([], alpha)

    # A sample of the rows has all of the clusters, and so most of the precision of the whole.
    units = count / (sample.trimmed().rate if cluster_size > 1 else 1)
    contrasts, cautious = [], []
    for lead in leads:
        variance = units * lead.estimate().error ** 2  # the next trial's list is fixed, so it needs no widening
        contrasts.append(Contrast(lead.estimate().value, variance, variance, cluster_size))
        cautious.append(
            Contrast(float(lead._replace(share=0).estimate(held_out.out_of_fold).low), variance, variance, cluster_size)
        )
    return Goal(contrasts, alpha, cautious)
