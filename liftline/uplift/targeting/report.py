"""The verdict and the report of `uplift target`.

The verdict gives the list's size and cost, its profit on held-out rows or the reason why that is untested, and every
baseline policy that clearly earns more.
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
from liftline.stats.common.intervals import Metric
from liftline.stats.uplift.policy import EVERYBODY, LIKELIEST, MIN_OVERLAP, NOBODY, POLICY, RANDOM
from liftline.uplift.targeting.evaluation import PolicyEvaluation
from liftline.uplift.targeting.offers import Campaign

PROFIT_CURVES = "profit.csv"
MAX_EXPECTED_PROFIT_GAP = 0.25  # between the list and the held-out rows, as a share, for those to count as its test

POLICY_NAMES = {
    POLICY: "this list",
    LIKELIEST: "the likeliest buyers",
    RANDOM: "a random list",
    EVERYBODY: "treating everybody",
    NOBODY: "treating nobody",
}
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

    budget: float | None
    count: int | None
    outcome: str
    observational: bool
    arms: list[str]
    metrics: list[Metric]  # the list's totals, and those of any `PolicyEvaluation`
    curves: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    missing_columns: list[str] = dataclasses.field(default_factory=list)  # see `PolicyEvaluation`
    counts: dict[str, int] = dataclasses.field(default_factory=dict)  # of rows, for run.json
    out_of_fold: bool = False  # see `PolicyEvaluation`

    @classmethod
    def from_results(
        cls, campaign: Campaign, card: ModelCard, totals: list[Metric], evaluation: PolicyEvaluation | None
    ) -> "CampaignSummary":
        """Join the list's `totals` by arm with the evaluation of its policy, if there is one."""
        summary = cls(campaign.budget, campaign.count, card.outcome, card.observational, list(campaign.costs), totals)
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
        )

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
        name = POLICY_NAMES[metric.model.removeprefix(f"{POLICY} - ")]
        return f'{name} with "{metric.arm}"' if metric.arm and len(self.arms) > 1 else name


def build_report(summary: CampaignSummary, record: RunRecord) -> CommandReport:
    """Return the verdict, the page, and the tables behind them. The counts of rows come from `record`."""
    paragraphs = verdict(summary, record.rows)
    html = page.render(
        "target.html",
        title=f"Whom to treat, for more {summary.outcome}",
        answer=paragraphs,
        record=record,
        summary=summary,
        metrics=summary.lookup,
        plot=_profit_plot(summary) if summary.curves else None,
    )
    return CommandReport(paragraphs, html, summary.metrics, summary.curves, PROFIT_CURVES)


def verdict(summary: CampaignSummary, rows: Mapping[str, int]) -> list[str]:
    """Return the verdict's paragraphs, given the counts of `rows`."""
    if rows["treated"]:
        spend = _format_money(summary.total("spend"))
        of_budget = "" if summary.budget is None else f" of the budget of {_format_money(summary.budget)}"
        paragraphs = [
            f"Treat {rows['treated']:,} of {rows['eligible']:,} units, for {spend}{of_budget}.",
            f"The model expects a profit of {format_number(summary.expected_profit)}. {_describe_evaluation(summary)}",
        ]
    else:
        paragraphs = [
            f"Treat none of the {rows['eligible']:,} units: no arm is both within reach and expected to pay.",
            " ".join(_baselines_earning_over(summary, 0)),
        ]
    if summary.observational:
        paragraphs.append("Nothing was randomised, so this rests on the assumptions and warnings in the run's report.")
    paragraphs.append(" ".join(describe_counts(COUNT_NOTES, rows)))
    return [paragraph for paragraph in paragraphs if paragraph]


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

    of_list, of_held_out = summary.expected_profit, summary.lookup.get("expected_profit", model=POLICY).value
    if not abs(of_held_out - of_list) <= MAX_EXPECTED_PROFIT_GAP * max(of_held_out, of_list):
        text = (
            "That is untested, because these units, or their values and costs, are unlike the trial's held-out rows. "
            f"Among those, the same budget is expected to earn {format_number(of_held_out)}, "
            f"and earns {format_interval(profit)}."
        )
        return " ".join([text, *_baselines_beating_list(summary)])

    pays = {1: "so it pays", 0: "so it is not proven to pay", -1: "so it loses money"}[significant_sign(profit)]
    sentences = [f"Held-out rows put its profit at {format_interval(profit, label='95% interval ')}, {pays}."]
    plotted = {(curve["arm"], f"{POLICY} - {curve['model']}") for curve in summary.curves}
    leads = [lead for lead in _estimable_leads(summary) if (lead.arm, lead.model) in plotted]
    for sign, verb in ((1, "it beats"), (0, "it cannot be told from")):
        if names := [summary.policy_name(lead) for lead in leads if significant_sign(lead.estimate) == sign]:
            sentences.append(f"For the same outlay {verb} {' and '.join(names)}.")
    return " ".join([*sentences, *_baselines_beating_list(summary)])


def _estimable_leads(summary: CampaignSummary) -> list[Metric]:
    return [lead for lead in summary.lookup.all("profit_difference") if not math.isnan(lead.estimate.low)]


def _baselines_beating_list(summary: CampaignSummary) -> Iterator[str]:
    """Yield a sentence for each baseline that clearly earns more than the list, the best first."""
    for lead in sorted(_estimable_leads(summary), key=lambda lead: lead.estimate.value):
        if significant_sign(lead.estimate) < 0:
            loss = dataclasses.replace(lead.estimate, value=-lead.estimate.value, shift=-lead.estimate.shift)
            yield f"It loses to {summary.policy_name(lead)} by {format_interval(loss)}{_outlay_note(summary, lead)}."


def _baselines_earning_over(summary: CampaignSummary, amount: float) -> Iterator[str]:
    """Yield a sentence for each baseline whose profit is clearly over `amount`, for a list that has no test."""
    for profit in summary.lookup.all("profit"):
        if profit.model != POLICY and profit.estimate.low > amount:
            yield (
                f"On held-out rows, {summary.policy_name(profit)} would earn more: "
                f"{format_interval(profit.estimate)}{_outlay_note(summary, profit)}."
            )


def _outlay_note(summary: CampaignSummary, baseline: Metric) -> str:
    if baseline.model.endswith((RANDOM, LIKELIEST)):
        return ", for the same outlay"
    if baseline.model.endswith(EVERYBODY) and (summary.budget is not None or summary.count is not None):
        return f", with no limit on the {'budget' if summary.count is None else 'count'}"
    return ""


def _format_money(amount: float) -> str:
    """Write two decimals, or as many more as show three digits of a small amount."""
    return format_number(amount) if 0 < amount < 0.1 else f"{amount:,.2f}"


def _profit_plot(summary: CampaignSummary) -> Markup:
    label, metric = ("Budget", "spend") if summary.count is None else ("Units treated", "treated")
    with plots.new_axes(label, "Profit") as axes:
        plots.draw_profit_curves(axes, {POLICY_NAMES[curve["model"]]: curve for curve in summary.curves})
        axes.axvline(summary.total(metric), color=plots.GREY, linestyle=":")
        return plots.to_svg(axes)
