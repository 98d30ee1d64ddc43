"""The verdict, the metrics and the report of `uplift plan`."""

import math
from collections.abc import Iterator

import numpy as np
from markupsafe import Markup
from matplotlib.ticker import PercentFormatter

from liftline.artifacts.csv_tables import CommandReport
from liftline.artifacts.record import RunRecord
from liftline.report import page, plots
from liftline.report.formatting import format_number
from liftline.stats.common.intervals import Estimate, Metric
from liftline.stats.uplift.power import Design, joint_power
from liftline.uplift.targeting.planning import ArmPlan, Goal, TrialPlan
from liftline.uplift.targeting.settings import PlanSettings

CAUTIOUS = "cautious"  # the `slice` of a size for the end of a measured interval
TABLE_POWERS = (0.5, 0.8, 0.9, 0.95)
MAX_LISTED_ARMS = 3  # in the verdict


def build_report(plan: TrialPlan, options: PlanSettings, record: RunRecord) -> CommandReport:
    """Return the verdict, the page and the metrics."""
    paragraphs = verdict(plan, options)
    goals = {f"The effect{_of(arm)}": part.goal for arm, part in plan.arms.items()}
    goals |= {"That targeting pays": plan.targeting} if plan.targeting else {}
    goals = {name: goal for name, goal in goals.items() if not math.isnan(goal.units(options.power))}
    powers = sorted({*TABLE_POWERS, options.power})
    html = page.render(
        "plan.html",
        title="The size of the next trial",
        answer=paragraphs,
        record=record,
        powers=powers,
        sizes={name: [goal.units(power) for power in powers] for name, goal in goals.items()},
        plot=_power_plot(goals, options.power) if goals else None,
    )
    return CommandReport(paragraphs, html, list(_metrics(plan, options)))


def verdict(plan: TrialPlan, options: PlanSettings) -> list[str]:
    """Return the verdict's paragraphs."""
    sizes = [*_describe_effects(plan, options), *_describe_targeting(plan, options)]
    return [*sizes, *_describe_given_size(plan, options), _describe_design(plan, options)]


def _metrics(plan: TrialPlan, options: PlanSettings) -> Iterator[Metric]:
    goals = [("effect", arm, part.goal) for arm, part in plan.arms.items()]
    for name, arm, goal in [*goals, *([("targeting", "", plan.targeting)] if plan.targeting else [])]:
        yield Metric(f"units_for_{name}", Estimate(goal.units(options.power)), arm)
        if goal.cautious:
            yield Metric(f"units_for_{name}", Estimate(goal.units(options.power, cautious=True)), arm, slice=CAUTIOUS)
        if options.units and goal.contrasts:
            yield Metric(f"power_for_{name}", Estimate(joint_power(goal.contrasts, options.units, goal.alpha)), arm)
    for arm, part in plan.arms.items():
        yield Metric("planned_effect", Estimate(part.effect), arm)
        if options.units:
            yield Metric("smallest_detectable", Estimate(_detectable(plan, part, options)), arm)


def _detectable(plan: TrialPlan, part: ArmPlan, options: PlanSettings) -> float:
    assert options.units
    return part.design.detectable_effect(options.units, options.power, part.goal.alpha, plan.direction)


def _of(arm: str) -> str:
    return f' of "{arm}"' if arm else ""


def _percent(share: float) -> str:
    return f"{100 * share:.3g}%"


def _levels(design: Design, effect: float) -> str:
    """Write the outcome without and with an effect, to as many digits as show the effect."""
    digits = int(np.clip(math.log10(abs(design.mean / effect) or 1) + 2, 3, 12)) if effect else 3
    scale, unit = (1, "") if design.deviation else (100, "%")
    before, after = (format_number(scale * level, digits) + unit for level in (design.mean, design.mean + effect))
    return f"from {before} to {after}"


def _change(design: Design, effect: float) -> str:
    return format_number(effect) if design.deviation else f"{format_number(100 * effect)} percentage points"


def _describe_effects(plan: TrialPlan, options: PlanSettings) -> Iterator[str]:
    sizes = {arm: part.goal.units(options.power) for arm, part in plan.arms.items() if part.goal.contrasts}
    is_measured = any(part.goal.cautious for part in plan.arms.values())
    order = sorted(sizes, key=lambda arm: np.nan_to_num(sizes[arm], nan=np.inf))
    # One effect for all arms has one answer: the size that is enough for each.
    for arm in order[:MAX_LISTED_ARMS] if is_measured else order[-1:]:
        part = plan.arms[arm]
        design, named = part.design, _of(arm) if is_measured else " in each arm" * (len(sizes) > 1)
        effect = (
            f"{'the measured' if is_measured else 'an'} effect{named}, which takes {plan.outcome} "
            f"{_levels(design, part.effect)}"
        )
        if math.isnan(sizes[arm]):
            yield f"No trial is large enough to detect {effect}. Give the smallest one that matters as --effect."
        else:
            yield f"Randomise {_units(sizes[arm], design)} to detect {effect}.{_describe_caution(part.goal, options)}"
    if not is_measured and any(plan.direction * part.effect < 0 for part in plan.arms.values()):
        better, sign = ("higher", "positive") if plan.direction > 0 else ("lower", "negative")
        option = "--effect" if options.lift is None else "--lift"
        yield f"That is a change for the worse, since {better} is better in the run. For a gain, make {option} {sign}."
    if is_measured and len(order) > MAX_LISTED_ARMS:
        yield "The other arms need more. The report has them."


def _units(size: float, design: Design) -> str:
    clusters = f", in about {math.ceil(size / design.cluster_size):,} clusters," if design.cluster_size >= 2 else ""
    return f"{size:,.0f} units{clusters}"


def _describe_caution(goal: Goal, options: PlanSettings) -> str:
    if not goal.cautious:
        return ""
    if math.isnan(size := goal.units(options.power, cautious=True)):
        return " But the run's interval for it reaches zero, so this could be far too few."
    return f" If the truth is at the weak end of the run's interval, it takes {size:,.0f}."


def _describe_targeting(plan: TrialPlan, options: PlanSettings) -> Iterator[str]:
    if (goal := plan.targeting) is None:
        if options.run:
            yield "To plan a test of targeting too, give the folder of `uplift run`, which has a model's held-out rows."
        elif options.effect is not None or options.lift is not None:
            yield "To plan a test of targeting too, give a --top-effect. The default would take the rate past 0 or 1."
        elif options.cost or options.top_effect is not None:
            yield "To plan a test of targeting too, give the average effect as --effect or --lift."
        return
    design, share = next(iter(plan.arms.values())).design, _percent(options.top_share)
    picked = f"the {share} who respond most" if not options.run else "the model's list"
    picked = f"the model's top {share}" if options.run and not options.cost else picked
    rival = "both treating everybody and treating nobody" if options.cost else "a random list"
    assumed = ""
    if plan.subgroup_effects:
        top, rest = (_change(design, effect) for effect in plan.subgroup_effects)
        assumed = f" That is if their effect is {top}, against {rest} for the rest, and they are known beforehand."
    if not goal.contrasts:
        yield "The run's held-out rows are too few, or its model's list too short, to plan a test of targeting."
    elif math.isnan(size := goal.units(options.power)):
        evidence = "On the run's held-out rows" if options.run else "With these figures"
        yield f"{evidence}, treating {picked} does not beat {rival}, so no size would show that it does.{assumed}"
    else:
        caution = _describe_caution(goal, options)
        yield f"Randomise {_units(size, design)} to show that treating {picked} beats {rival}.{assumed}{caution}"


def _describe_given_size(plan: TrialPlan, options: PlanSettings) -> Iterator[str]:
    if not options.units:
        return
    effects = [(_detectable(plan, part, options), part.design) for part in plan.arms.values()]
    effect, design = max(effects, key=lambda pair: np.nan_to_num(abs(pair[0]), nan=np.inf))
    detects = (
        "too few to detect any effect"
        if math.isnan(effect)
        else f"enough to detect an effect of {_change(design, effect)}"
    )
    text = f"{options.units:,} units are {detects}{' in each arm' * (len(effects) > 1)}."
    if options.effect is not None or options.lift is not None:
        power = min(joint_power(part.goal.contrasts, options.units, part.goal.alpha) for part in plan.arms.values())
        text += f" They would detect the planned effect with a probability of {_probability(power)}."
    if (goal := plan.targeting) and not math.isnan(goal.units(options.power)):
        power = joint_power(goal.contrasts, options.units, goal.alpha)
        text += f" They would show that targeting pays with a probability of {_probability(power)}."
    yield text


def _probability(power: float) -> str:
    return "over 99%" if power > 0.99 else "under 1%" if power < 0.01 else f"{power:.0%}"


def _describe_design(plan: TrialPlan, options: PlanSettings) -> str:
    design, arms = next(iter(plan.arms.values())).design, options.treated_arms or len(plan.arms)
    rest = f"{_percent(design.treated_share)} in each treated arm" if arms > 1 else "the rest treated"
    return (
        f"Sizes count all arms, with {_percent(design.control_share)} in control and "
        f"{'the rest as in the run' if options.run else rest}. Such a trial shows each true finding "
        f"{_percent(options.power)} of the time, and a false one {_percent(options.alpha)} of the time"
        f"{f', over the {arms} treated arms together' if arms > 1 else ''}."
    )


def _power_plot(goals: dict[str, Goal], power: float) -> Markup:
    needed = [goal.units(power) for goal in goals.values()]
    sizes = np.geomspace(min(needed) / 10, max(needed) * 4, 80)
    with plots.new_axes("Units in the trial", "Probability of success") as axes:
        for index, (name, goal) in enumerate(goals.items()):
            powers = [joint_power(goal.contrasts, size, goal.alpha) for size in sizes]
            axes.plot(sizes, powers, color=plots.colour(index), label=name)
        axes.axhline(power, color=plots.GREY, linestyle=":")
        axes.set(xscale="log", ylim=(0, 1.02))
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.xaxis.set_minor_formatter("")
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.legend(fontsize=9, loc="lower right")
        return plots.to_svg(axes)
