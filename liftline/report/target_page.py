"""The verdict and the report of a campaign's list."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

from markupsafe import Markup

from liftline.errors import listed
from liftline.report import page, plots
from liftline.report.figures import Figures, counted, direction, number, with_interval
from liftline.schemas.record import Record
from liftline.stats.intervals import Metric
from liftline.stats.policy import EVERYBODY, LIKELIEST, NOBODY, POLICY, RANDOM

UNLIKE = 0.25  # the gap between the profits expected of the list and of its test
RIVALS = {
    POLICY: "this list",
    LIKELIEST: "the likeliest buyers",
    RANDOM: "a random list",
    EVERYBODY: "treating everybody",
    NOBODY: "treating nobody",
}


@dataclasses.dataclass(frozen=True)
class Plan:
    budget: float | None
    count: int | None
    outcome: str
    observational: bool
    arms: list[str]
    metrics: list[Metric]
    curves: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    averaged: list[str] = dataclasses.field(default_factory=list)  # columns that the held-out rows lack

    def total(self, metric: str) -> float:
        return float(sum(each.estimate.value for each in self.metrics if each.metric == metric))

    def rival(self, metric: Metric) -> str:
        name = RIVALS[metric.model.removeprefix(f"{POLICY} - ")]
        return f'{name} with "{metric.arm}"' if metric.arm and len(self.arms) > 1 else name


def verdict(plan: Plan, rows: Mapping[str, int]) -> list[str]:
    figures, spend = Figures(plan.metrics), plan.total("spend")
    of_budget = "" if plan.budget is None else f" of the budget of {plan.budget:,.2f}"
    paragraphs = [f"Treat {rows['treated']:,} of {rows['eligible']:,} units, for {spend:,.2f}{of_budget}."]
    expects = f"The model expects a profit of {number(plan.total('expected_gain') - spend)}."
    if not rows["treated"]:
        paragraphs = [f"Treat none of the {rows['eligible']:,} units: no arm is both within reach and expected to pay."]
    elif not plan.curves:
        paragraphs.append(f"{expects} That is untested: give the run's folder, not only its model, to test it.")
    else:
        paragraphs.append(f"{expects} {_tested(plan, figures)}")
        if plan.averaged:
            paragraphs[-1] += f" The test uses the mean of {listed(plan.averaged)}: see `uplift run --keep`."
    if plan.observational:
        paragraphs.append("Nothing was randomised, so this rests on the assumptions and warnings in the run's report.")
    notes = {
        "held_back": "Held back at random",
        "suppressed": "Suppressed",
        "suppression_ids_not_found": "Entries of the suppression list that match nobody",
        "repeats": "Repeated rows, counted once",
    }
    left_out = " ".join(counted(notes, rows))
    return [*paragraphs, *filter(None, [left_out])]


def render(answer: Sequence[str], plan: Plan, record: Record) -> str:
    values = {"title": f"Whom to treat, for more {plan.outcome}", "answer": answer, "record": record}
    plot = _profit(plan) if plan.curves else None
    return page.render("target.html", **values, plan=plan, figures=Figures(plan.metrics), plot=plot)


def _tested(plan: Plan, figures: Figures) -> str:
    profit = figures.get("profit", model=POLICY)
    if math.isnan(profit.value):
        return "That is untested: a list this short stands for too few of the trial's held-out rows."
    there, here = figures.get("expected_profit", model=POLICY).value, plan.total("expected_gain") - plan.total("spend")
    if abs(there - here) > UNLIKE * max(there, here):
        return (
            "That is untested, because these units, or their values and costs, are unlike the trial's held-out rows. "
            f"Among those, the same budget is expected to earn {number(there)}, and earns {with_interval(profit)}."
        )
    pays = {1: "so it pays", 0: "so it is not proven to pay", -1: "so it loses money"}[direction(profit)]
    text = f"Held-out rows put its profit at {with_interval(profit, label='95% interval ')}, {pays}."
    at_equal_cost = [f"{POLICY} - {rival}" for rival in (RANDOM, LIKELIEST)]
    differences = [each for each in figures.all("profit_difference") if each.model in at_equal_cost]
    for sign, verb in ((1, "it beats"), (-1, "it loses to"), (0, "it cannot be told from")):
        rivals = [plan.rival(each) for each in differences if direction(each.estimate) == sign]
        text += f" For the same outlay {verb} {' and '.join(rivals)}." if rivals else ""
    return text


def _profit(plan: Plan) -> Markup:
    with page.axes("Budget" if plan.count is None else "Units treated", "Profit") as plot:
        plots.profit(plot, {RIVALS[curve["model"]]: curve for curve in plan.curves})
        plot.axvline(plan.total("spend" if plan.count is None else "treated"), color=page.GREY, linestyle=":")
        return page.svg(plot)
