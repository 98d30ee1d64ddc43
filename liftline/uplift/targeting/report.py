"""The verdict and the report of `uplift target`.

The verdict gives the list's size and cost, its profit on held-out rows or the reason why that is untested, and every
baseline policy that clearly earns more. It then turns to guardrails, to the user's own policy, and to who is listed.
"""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

from markupsafe import Markup

from liftline.artifacts.csv_tables import CommandReport
from liftline.artifacts.prepared import ModelCard
from liftline.artifacts.record import RunRecord
from liftline.errors import quote_names
from liftline.report import page, plots
from liftline.report.formatting import MetricLookup, describe_counts, format_interval, format_number, significant_sign
from liftline.stats.common.intervals import Estimate, Metric
from liftline.stats.uplift.policy import EVERYBODY, LIKELIEST, MIN_OVERLAP, NOBODY, POLICY, RANDOM
from liftline.uplift.targeting.campaign import Amount, Campaign
from liftline.uplift.targeting.composition import Composition
from liftline.uplift.targeting.evaluation import PolicyEvaluation
from liftline.uplift.targeting.held_out_sample import GUARDRAIL_EFFECT, SPEND
from liftline.uplift.targeting.offers import EXPECTED_EFFECT
from liftline.uplift.targeting.own_policy import OwnPolicy

PROFIT_CURVES = "profit.csv"
MAX_EXPECTED_PROFIT_GAP = 0.25  # between the list and the held-out rows, as a share, for those to count as its test
OWN_OVERRUN = 1.1  # of a budget, from which the verdict says that the user's own policy passes it

POLICY_NAMES = {
    POLICY: "this list",
    LIKELIEST: "the likeliest buyers",
    RANDOM: "a random list",
    EVERYBODY: "treating everybody",
    NOBODY: "treating nobody",
}
PAYS = {1: "so it pays", 0: "so it is not proven to pay", -1: "so it loses money"}  # by the sign of a profit
LIMIT_NOTES = {
    1: ", so the list would break that limit. Set a tighter one",
    0: ", so the limit is not proven to hold",
    -1: ", so the limit holds",
}
OBSERVATIONAL_NOTE = "Nothing was randomised, so this rests on the assumptions and warnings in the run's report."
COUNT_NOTES = {
    "held_back": "Held back at random",
    "suppressed": "Suppressed",
    "suppressed_by_prefix": "Of those, in doubt, since an entry differs from the id by a prefix",
    "suppression_ids_not_found": "Entries of the suppression list that match nobody",
    "repeats": "Repeated rows, counted once",
}


@dataclasses.dataclass(frozen=True)
class CampaignSummary:
    """Everything that the verdict and the report say of a campaign."""

    campaign: Campaign
    outcome: str
    observational: bool
    metrics: list[Metric]  # the list's totals, and those of any `PolicyEvaluation`
    curves: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    missing_columns: list[str] = dataclasses.field(default_factory=list)  # see `PolicyEvaluation`
    counts: dict[str, int] = dataclasses.field(default_factory=dict)  # of rows, for run.json
    out_of_fold: bool = False  # see `PolicyEvaluation`
    own_policy: OwnPolicy | None = None
    composition: Composition = dataclasses.field(default_factory=Composition)

    @classmethod
    def from_results(
        cls,
        campaign: Campaign,
        card: ModelCard,
        totals: list[Metric],
        evaluation: PolicyEvaluation | None,
        composition: Composition,
    ) -> "CampaignSummary":
        """Join the list's `totals` by arm with the evaluation of its policy, if there is one."""
        summary = cls(campaign, card.outcome, card.observational, totals, composition=composition)
        treated, held_back = round(summary.total("treated")), round(summary.total("held_back"))
        randomised = treated + held_back if campaign.holdback else 0
        counts = {"treated": treated, "held_back": held_back, "randomised": randomised}
        if evaluation is None:
            return dataclasses.replace(summary, counts=counts)
        return dataclasses.replace(
            summary,
            metrics=totals + evaluation.metrics,
            curves=evaluation.curves,
            missing_columns=evaluation.missing_columns,
            counts=counts | {"test": evaluation.rows},
            out_of_fold=evaluation.out_of_fold,
            own_policy=evaluation.own_policy,
        )

    @property
    def arms(self) -> list[str]:
        """The arms on offer."""
        return list(self.campaign.costs)

    @property
    def lookup(self) -> MetricLookup:
        """The metrics, by name."""
        return MetricLookup(self.metrics)

    @property
    def expected_profit(self) -> float:
        """The list's profit as the model predicts it."""
        return self.total("expected_gain") - self.total("spend")

    def total(self, metric: str) -> float:
        """Return the sum of a metric over the arms."""
        return float(sum(row.estimate.value for row in self.lookup.all(metric)))

    def policy_name(self, metric: Metric) -> str:
        """Return in words the policy whose profit a metric is, or with which it compares the list."""
        name = self.model_name(metric.model.removeprefix(f"{POLICY} - "))
        return f'{name} with "{metric.arm}"' if metric.arm and len(self.arms) > 1 else name

    def model_name(self, model: str) -> str:
        """Return in words a policy that the `model` column of metrics.csv names."""
        if self.own_policy and model == self.own_policy.name:
            return f"your rule {self.own_policy.column!r}"
        return "those most at risk" if model == LIKELIEST and self.campaign.direction < 0 else POLICY_NAMES[model]

    def is_own(self, metric: Metric) -> bool:
        """Return whether a metric is of the user's own policy, or compares the list with it."""
        return self.own_policy is not None and metric.model.removeprefix(f"{POLICY} - ") == self.own_policy.name

    def profit_rows(self, main: bool) -> list[Metric]:
        """Return the profits of the list, the user's own policy and the plotted arm's baselines, or else the rest."""
        plotted = {curve["arm"] for curve in self.curves}
        rows = [row for row in self.lookup.all("profit") if (row.arm in plotted or self.is_own(row)) == main]
        return sorted(rows, key=lambda row: (row.model != POLICY, not self.is_own(row)))

    def guardrail_rows(self) -> Iterator[tuple[str, float, Estimate, str]]:
        """Yield each guardrail, the list's expected and measured total effect on it, and its limits in words."""
        for name in self.campaign.guardrails:
            limits = (limit for limit in self.campaign.guardrail_limits if limit.guardrail == name)
            words = " and ".join(f"at {'most' if limit.sign > 0 else 'least'} {limit.bound:,.10g}" for limit in limits)
            measured = self.lookup.get(GUARDRAIL_EFFECT.format(name), model=POLICY)
            yield name, self.total(EXPECTED_EFFECT.format(name)), measured, words


def build_report(summary: CampaignSummary, record: RunRecord) -> CommandReport:
    """Return the verdict, the page, and the tables behind them. The counts of rows come from `record`."""
    paragraphs = verdict(summary, record.rows)
    html = page.render(
        "target.html",
        title=f"Whom to treat, for {'more' if summary.campaign.direction > 0 else 'less'} {summary.outcome}",
        answer=paragraphs,
        record=record,
        summary=summary,
        metrics=summary.lookup,
        terms=describe_terms(summary.campaign, summary.outcome),
        plot=_profit_plot(summary) if summary.curves else None,
    )
    return CommandReport(paragraphs, html, summary.metrics, summary.curves, PROFIT_CURVES)


def verdict(summary: CampaignSummary, rows: Mapping[str, int]) -> list[str]:
    """Return the verdict's paragraphs, given the counts of `rows`."""
    if rows["treated"]:
        spend, budget = format_money(summary.total("spend")), summary.campaign.budget
        spend = f"an expected {spend}" if summary.campaign.outcome_costs else spend
        of_budget = "" if budget is None else f" of the budget of {format_money(budget)}"
        arms = _describe_arms(summary)
        paragraphs = [
            f"Treat {rows['treated']:,} of {rows['eligible']:,} units, for {spend}{of_budget}.{arms}",
            f"The model expects a profit of {format_number(summary.expected_profit)}. {_describe_evaluation(summary)}",
            _describe_spend(summary),
            " ".join(_describe_guardrails(summary)),
            _describe_composition(summary.composition),
        ]
    else:
        limited = [limit.guardrail for limit in summary.campaign.guardrail_limits]
        reach = f"the limits, such as that on {limited[0]}," if limited else "reach"
        paragraphs = [
            f"Treat none of the {rows['eligible']:,} units: no arm is both within {reach} and expected to pay.",
            " ".join(_baselines_earning_over(summary, 0)),
        ]
    paragraphs.append(" ".join(_describe_own_policy(summary)))
    if summary.observational:
        paragraphs.append(OBSERVATIONAL_NOTE)
    paragraphs.append(" ".join(describe_counts(COUNT_NOTES, rows)))
    return [paragraph for paragraph in paragraphs if paragraph]


def describe_terms(campaign: Campaign, outcome: str) -> str:
    """Return a sentence on what an outcome is worth, and what the arms cost."""

    def write(amount: Amount) -> str:
        return f"the unit's {amount}" if isinstance(amount, str) else f"{amount:,.10g}"

    costs = {arm: write(cost) for arm, cost in campaign.costs.items()}
    for arm, cost in campaign.outcome_costs.items():
        costs[arm] += f" plus {write(cost)} times its {outcome}"
    named = ", ".join(f'{cost} for "{arm}"' for arm, cost in costs.items())
    return (
        f"One {'more' if campaign.direction > 0 else 'less'} of {outcome} is worth {write(campaign.value)}, and "
        f"treating a unit costs {next(iter(costs.values())) if len(set(costs.values())) == 1 else named}."
    )


def describe_lead(subject: str, other: str, lead: Estimate) -> str:
    """Return a sentence on whether one policy beats another, given the paired difference in their profits."""
    if (sign := significant_sign(lead)) < 0:
        loss = dataclasses.replace(lead, value=-lead.value, shift=-lead.shift)
        return f"{subject} loses to {other} by {format_interval(loss)}."
    return f"{subject} beats {other} by {format_interval(lead)}." if sign else f"{subject} cannot be told from {other}."


def _describe_arms(summary: CampaignSummary) -> str:
    treated = [row for row in summary.lookup.all("treated") if row.estimate.value]
    given = ", ".join(f'"{row.arm}" to {row.estimate.value:,.0f}' for row in treated)
    return f" Give {given}." if len(summary.arms) > 1 and treated else ""


def _describe_spend(summary: CampaignSummary) -> str:
    if not summary.campaign.outcome_costs:
        return ""
    text = f"The cost depends on all {summary.outcome}, not only on the extra part, so it may come out higher."
    spend = summary.lookup.get(SPEND, model=POLICY)
    return (
        f"{text} Held-out rows put it at {format_interval(spend)}." if _is_tested(summary) and spend.error > 0 else text
    )


def _describe_guardrails(summary: CampaignSummary) -> Iterator[str]:
    for name, expected, measured, limits in summary.guardrail_rows():
        within = f", where the limit is {limits}" if limits else ""
        yield f"The model expects the list to change {name} by {format_number(expected)} in all{within}."
        bounds = [limit for limit in summary.campaign.guardrail_limits if limit.guardrail == name]
        if len(bounds) == 1 and bounds[0].sign > 0 and expected < -bounds[0].bound < 0:  # the sign may be a slip
            yield f"That limit is only on a rise. To limit the fall, write '{name}>={-bounds[0].bound:.10g}'."
        if not (_is_tested(summary) and measured.error > 0):
            yield "That is untested."
            continue
        # The list takes the units whose harm the model puts lowest, and so tends to have more than it expects.
        beyond = [
            limit.sign * significant_sign(dataclasses.replace(measured, value=measured.value - limit.bound))
            for limit in bounds
        ]
        yield f"Held-out rows put that at {format_interval(measured)}{LIMIT_NOTES[max(beyond)] if beyond else ''}."


def _describe_composition(composition: Composition) -> str:
    """Say what most sets the list apart, or the units of its different arms."""
    names = [
        "the rest" if group is None else f'those given "{group}"' if group else "the list"
        for group in composition.groups
    ]
    sentences = []
    for trait in [trait for trait in composition.traits if not any(map(math.isnan, trait.shares))][:2]:
        shares = sorted(zip(trait.shares, names, strict=True), reverse=True)
        (high, most), (low, least) = shares[0], shares[-1]
        sentences.append(f"{trait.text} for {high:.0%} of {most}, against {low:.0%} of {least}")
    return f"Who is on it: {'; '.join(sentences)}." if sentences else ""


def _describe_own_policy(summary: CampaignSummary) -> Iterator[str]:
    """Say what the user's own policy would earn. Where it names no arm, that is with its best one."""
    if not (own := summary.own_policy):
        return
    profits = [row for row in summary.lookup.all("profit") if summary.is_own(row) and not math.isnan(row.estimate.low)]
    if not profits:
        yield f"Your rule {own.column!r} cannot be tested: it treats too few held-out rows, or their profit is unknown."
        return
    profit = max(profits, key=lambda row: row.estimate.value)
    name, lookup = summary.policy_name(profit), summary.lookup
    treated, spend = (lookup.get(metric, profit.arm, own.name).value for metric in ("held_out_treated", SPEND))
    reading = {"arms": "as each unit's arm", "flags": "as whom to treat", "scores": "as a score, the highest first"}
    yield (
        f"Read {reading[own.kind]}, {name} would treat about {treated:,.0f} units for {format_money(spend)}, "
        f"and earn {format_interval(profit.estimate)}."
    )
    lead = lookup.get("profit_difference", profit.arm, f"{POLICY} - {own.name}")
    if not math.isnan(lead.low) and _is_tested(summary):
        yield describe_lead("The list", "it", lead)
    campaign = summary.campaign
    if campaign.limit is not None and (spend if campaign.count is None else treated) > OWN_OVERRUN * campaign.limit:
        yield f"Your rule does not keep to the {'budget' if campaign.count is None else 'count'}."
    if campaign.guardrail_limits:
        effects = (
            f"{name} by {format_interval(lookup.get(GUARDRAIL_EFFECT.format(name), profit.arm, own.name))}"
            for name in dict.fromkeys(limit.guardrail for limit in campaign.guardrail_limits)
        )
        yield f"No limit is put on your rule, which would change {' and '.join(effects)}."


def _is_tested(summary: CampaignSummary) -> bool:
    """Return whether the model expects of the held-out rows about what it expects of the list."""
    of_list, of_held_out = summary.expected_profit, summary.lookup.get("expected_profit", model=POLICY).value
    return bool(abs(of_held_out - of_list) <= MAX_EXPECTED_PROFIT_GAP * max(of_held_out, of_list))


def _describe_evaluation(summary: CampaignSummary) -> str:
    """Say what the held-out rows show of the list's profit, or why they cannot test it."""
    if summary.missing_columns:
        return (
            "That is untested: the trial's held-out rows lack a value or cost, and the mean of "
            f"{quote_names(summary.missing_columns)} would test another list. "
            "Train with `uplift run --keep` to store it."
        )
    if not summary.curves:
        return "That is untested: give the run's folder, not only its model, to test it."
    profit = summary.lookup.get("profit", model=POLICY)
    if math.isnan(profit.low):
        text = "That is untested: the list stands for too few of the trial's held-out rows, outcomes or units."
        if any(overlap.estimate.value < MIN_OVERLAP for overlap in summary.lookup.all("overlap_share")):
            text = "That is untested: most of the list lacks overlap, so it had next to no chance of one of the arms."
        return " ".join([text, *_baselines_earning_over(summary, summary.expected_profit)])

    if not _is_tested(summary):
        of_held_out = summary.lookup.get("expected_profit", model=POLICY).value
        text = (
            "That is untested, because these units, or their values and costs, are unlike the trial's held-out rows. "
            f"Among those, the same budget is expected to earn {format_number(of_held_out)}, "
            f"and earns {format_interval(profit)}."
        )
        return " ".join([text, *_baselines_beating_list(summary)])

    pays = PAYS[significant_sign(profit)]
    sentences = [f"Held-out rows put its profit at {format_interval(profit, label='95% interval ')}, {pays}."]
    plotted = {(curve["arm"], f"{POLICY} - {curve['model']}") for curve in summary.curves}
    leads = [lead for lead in _estimable_leads(summary) if (lead.arm, lead.model) in plotted]
    for sign, verb in ((1, "it beats"), (0, "it cannot be told from")):
        if names := [summary.policy_name(lead) for lead in leads if significant_sign(lead.estimate) == sign]:
            sentences.append(f"For the same outlay {verb} {' and '.join(names)}.")
    return " ".join([*sentences, *_baselines_beating_list(summary)])


def _estimable_leads(summary: CampaignSummary) -> list[Metric]:
    """Return the list's leads over the baselines. The user's own policy has a paragraph of its own."""
    leads = summary.lookup.all("profit_difference")
    return [lead for lead in leads if not (math.isnan(lead.estimate.low) or summary.is_own(lead))]


def _baselines_beating_list(summary: CampaignSummary) -> Iterator[str]:
    """Yield a sentence for each baseline that clearly earns more than the list, the best first."""
    for lead in sorted(_estimable_leads(summary), key=lambda lead: lead.estimate.value):
        if significant_sign(lead.estimate) < 0:
            loses = describe_lead("It", summary.policy_name(lead), lead.estimate)
            yield f"{loses.removesuffix('.')}{_outlay_note(summary, lead)}."


def _baselines_earning_over(summary: CampaignSummary, amount: float) -> Iterator[str]:
    """Yield a sentence for each baseline whose profit is clearly over `amount`, for a list that has no test."""
    for profit in summary.lookup.all("profit"):
        if profit.model != POLICY and not summary.is_own(profit) and profit.estimate.low > amount:
            yield (
                f"On held-out rows, {summary.policy_name(profit)} would earn more: "
                f"{format_interval(profit.estimate)}{_outlay_note(summary, profit)}."
            )


def _outlay_note(summary: CampaignSummary, baseline: Metric) -> str:
    campaign = summary.campaign
    ignored = ["count"] if campaign.count is not None else ["budget"] if campaign.budget is not None else []
    guardrails = ["guardrails"] if campaign.guardrail_limits else []
    if baseline.model.endswith((RANDOM, LIKELIEST)):
        return ", for the same outlay" + " but with no limit on the guardrails" * len(guardrails)
    if baseline.model.endswith(EVERYBODY) and ignored + guardrails:
        return f", with no limit on the {' or the '.join(ignored + guardrails)}"
    return ""


def format_money(amount: float) -> str:
    """Write two decimals, or as many more as show three digits of a small amount."""
    return format_number(amount) if 0 < amount < 0.1 else f"{amount:,.2f}"


def _profit_plot(summary: CampaignSummary) -> Markup:
    label, metric = ("Units treated", "treated") if summary.campaign.counts_units else ("Budget", "spend")
    with plots.new_axes(label, "Profit") as axes:
        plots.draw_profit_curves(axes, {summary.model_name(curve["model"]): curve for curve in summary.curves})
        axes.axvline(summary.total(metric), color=plots.GREY, linestyle=":")
        return plots.to_svg(axes)
