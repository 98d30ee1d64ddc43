"""The verdict and the page of `recs incremental`: what lists would cause, and what that rests on.

This module only words and draws. What may be claimed is decided by `checks.Evidence`.
"""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from markupsafe import Markup

from liftline.artifacts.csv_tables import CommandReport
from liftline.artifacts.impression_files import POPULARITY, RANKINGS, RELEVANCE, UPLIFT
from liftline.artifacts.record import RunRecord
from liftline.incremental.checks import (
    EARLIER_OUTCOMES_CHECK,
    FRESH_DRAWS_CHECK,
    PLACEBO_CHECK,
    Evidence,
    list_findings,
)
from liftline.incremental.inputs import Occasions
from liftline.ingest.casts import to_text
from liftline.recs.attributes import describe_attributes
from liftline.recs.verdict import VERBS
from liftline.report import page, plots
from liftline.report.formatting import MetricLookup, describe_counts, format_interval, format_number, significant_sign
from liftline.stats.common import disclosure
from liftline.stats.common.intervals import Estimate, Metric
from liftline.stats.incremental.assignment import Assignment

GOOD_OVERLAP = 0.8  # below it, the verdict says how many pairs an estimate leaves out
MAX_NAMED_ITEMS = 10
SELLS_ANYWAY_SHARE = 0.5  # of an item's outcomes when it is shown
RIVALS = {RELEVANCE: "a list by relevance", POPULARITY: "a list of bestsellers"}
NOTES = {
    "items_shown_to_everybody": "Items shown to everybody, which have no estimable effect and are never listed",
    "items_shown_to_nobody": "Items shown to nobody, which have no estimable effect and are never listed",
    "items_not_comparable": "Other items without both shown and unshown pairs to compare, which are never listed",
    "unfinished_windows": "Pairs left out because OUTCOMES does not cover their window",
    "item_periods_off_sale": "Item-periods in which an item seems not to have been on sale, which were left out",
    "chances_of_arm": "Held-back rows, whose propensity is the chance of being held back",
    "drawn_again": "Candidates drawn again with another result, which count by their first draw",
    "fallback_users": "Eligible users who were shown nothing, and get the fallback list",
    "ineligible_users": "Users of SHOWN who are not in --users, and were left out",
    "outcomes_of_other_users": "Outcomes of users who were shown nothing or are not eligible, which were left out",
    "rejected": "Rows with a blank user or item, which were left out",
}


@dataclasses.dataclass(frozen=True)
class IncrementalReport:
    """What a run found.

    Attributes:
        metrics: The rows of metrics.csv.
        curves: Each ranking's uplift curve over the logged impressions.
        items: The result of `evaluation.predict_item_effects`.
        counts: Numbers of rows, users, items and pairs, by their names in run.json.
        k: The length of a list.
        occasions: What the units are, as the options say.
        logged: Whether the propensities were logged, and not estimated.
        by_day: Whether times were cut to dates.
        assignment: How the impressions were assigned.
    """

    metrics: list[Metric]
    curves: Sequence[Mapping[str, Any]]
    items: pa.Table
    counts: Mapping[str, int]
    k: int
    occasions: Occasions
    logged: bool
    by_day: bool = False
    assignment: Assignment = dataclasses.field(default_factory=Assignment)

    @property
    def evidence(self) -> Evidence:
        """What the metrics allow the run to claim."""
        return Evidence(self.metrics, self.logged, self.assignment)


def build_report(findings: IncrementalReport, record: RunRecord) -> CommandReport:
    """Return the verdict, the page, the metrics and the curves."""
    answer = verdict(findings)
    items = findings.items.set_column(0, "item", to_text(findings.items["item"].combine_chunks()))
    items = items.drop_null().to_pandas()
    items = items[items.shown >= disclosure.MIN_UNITS]
    sells_anyway = items.baseline / (items.baseline + items.uplift) > SELLS_ANYWAY_SHARE
    html = page.render(
        "incremental.html",
        title="What showing an item causes",
        answer=answer,
        record=record,
        findings=findings,
        evidence=findings.evidence,
        rankings=RANKINGS,
        plots=(_plot_lists(findings), _plot_curves(findings)),
        gainers=items[items.uplift > 0].nlargest(MAX_NAMED_ITEMS, "uplift").to_dict("records"),
        sellers=items[sells_anyway].nlargest(MAX_NAMED_ITEMS, "baseline").to_dict("records"),
        checks=list_findings(findings.evidence, timed=findings.occasions.window is not None),
        over_time=_over_time(findings),
    )
    return CommandReport(answer, html, findings.metrics, findings.curves)


def verdict(findings: IncrementalReport) -> list[str]:
    """Return the paragraphs of the verdict, the most important first."""
    evidence = findings.evidence
    paragraphs = [
        _describe_lists(evidence, findings.k),
        " ".join([_describe_impressions(evidence), *_describe_later(evidence), *_describe_fading(evidence)]),
        " ".join([_describe_assumptions(findings), *_describe_sensitivity(evidence), *_warn_of_order(findings)]),
    ]
    ours, best = (evidence.get("true_caused_per_list", ranking).value for ranking in (UPLIFT, "best"))
    if not math.isnan(ours):
        paragraphs.append(
            f"This shop is simulated, so the truth is known: each list causes {format_number(ours)} outcomes, "
            f"and the best possible {format_number(best)}."
        )
    return [*paragraphs, " ".join(_describe_log(findings))]


def _describe_log(findings: IncrementalReport) -> Iterator[str]:
    counts, occasions = findings.counts, findings.occasions
    periods = f", in {counts['periods']:,} periods of {occasions.period:g} days" if "periods" in counts else ""
    items, users = (counts[side] - counts.get(f"cold_{side}", 0) for side in ("items", "users"))
    yield f"The log has {counts['showings']:,} distinct impressions of {items:,} items to {users:,} users{periods}."
    if findings.assignment.by_item_period:
        yield "Users were shown an item together, so intervals are clustered by its runs of periods, or by period."
    yield from describe_attributes(counts)
    if counts.get("cold_items") or counts.get("cold_users"):
        yield "No impression tests the uplift that their attributes predict."
    yield from describe_counts(NOTES, counts)
    if not occasions.repeat and counts.get("drawn_again"):
        yield "With --occasion, every draw would count."
    if not occasions.repeat and not findings.logged and counts.get("items_shown_to_everybody", 0) > 1:
        yield "If the items take turns, --period would compare each with its other periods."


def _describe_lists(evidence: Evidence, k: int) -> str:
    caused, sign = evidence.get("caused_per_list", UPLIFT), evidence.sign(UPLIFT)
    subject = f"a list of {k} items ranked by uplift"
    if evidence.logged:
        subject += ", from each user's logged candidates, bought or not,"
    estimate = format_interval(caused, unit=" outcomes", label="95% interval ")
    if not evidence.has_overlap(UPLIFT):
        text = f"No evidence on what {subject} causes."
    elif math.isnan(caused.low) or not evidence.has_enough_impressions(UPLIFT):
        text = f"No evidence on what {subject} causes: the log holds too few of its pairs, shown or unshown."
    elif not sign:
        text = f"No evidence that showing {subject} causes outcomes. The estimate is {estimate}{_doubt(caused)}."
    else:
        harm = "" if sign > 0 else ", so it does harm, and showing no list is better"
        text = f"Showing {subject} causes {estimate} a user{harm}."
    comparisons = [_describe_rival(evidence, rival) for rival in RIVALS]
    return " ".join(filter(None, [text, *comparisons, _describe_overlap(evidence, UPLIFT)]))


def _describe_rival(evidence: Evidence, rival: str) -> str:
    """Return how the list by uplift compares with a rival. One that is clearly better is named whatever else holds."""
    difference = evidence.get("caused_per_list_difference", f"{UPLIFT} - {rival}")
    theirs, lead = evidence.get("caused_per_list", rival), significant_sign(difference)
    if lead < 0 or (evidence.sign(UPLIFT) and not math.isnan(difference.low)):
        return f"It {VERBS[lead]} {RIVALS[rival]} ({format_number(theirs.value)})."
    if evidence.sign(rival) > 0:
        return f"There is evidence for {RIVALS[rival]}, which causes {format_interval(theirs)}."
    return ""


def _describe_impressions(evidence: Evidence) -> str:
    effect, rate = evidence.get("effect"), evidence.get("mean_outcome").value
    if math.isnan(effect.value):
        text = "No evidence on the logged impressions: their effect is not estimable."
    elif not evidence.sign():
        estimate = format_interval(effect, 100)
        text = f"No evidence that the logged impressions had an effect: {estimate} outcomes per 100{_doubt(effect)}."
    else:
        anyway = min(max(rate - effect.value, 0), 1)
        text = (
            f"Of 100 logged impressions, {format_number(100 * rate)} had an outcome, "
            f"where {format_number(100 * anyway)} would have had one anyway. "
            f"The effect is {format_interval(effect, 100)}."
        )
    return f"{text} {_describe_overlap(evidence)}".strip()


def _describe_later(evidence: Evidence) -> Iterator[str]:
    """Yield whether the outcomes of impressions were only pulled forward, if the log can tell."""
    later, net = evidence.get("later_effect"), evidence.get("net_effect")
    if math.isnan(later.low) or math.isnan(evidence.get("effect").value):
        if evidence.has_placebo:
            yield "The rotation is too regular to tell whether outcomes were only pulled forward."
        return
    lifts = [row for row in MetricLookup(evidence.metrics).all("lift") if int(_slice_value(row)) > 0]
    span = (
        "the next window" if not lifts else "the next period" if len(lifts) == 1 else f"the next {len(lifts)} periods"
    )
    change = f"{format_interval(later, 100)} outcomes per 100 impressions"
    if significant_sign(later) < 0:
        extent = "Some outcomes were" if significant_sign(net) > 0 else "All those outcomes may have been"
        or_fading = ", or taken from the pair's next impression" if evidence.logged else ""
        yield f"{extent} only pulled forward{or_fading}: the effect on {span} is {change}."
        yield f"That leaves a net effect of {format_interval(net, 100)}."
        if not lifts or significant_sign(lifts[-1].estimate) < 0:
            yield "The dip may last longer than that, and leave less."
    elif significant_sign(later) > 0:
        yield f"Outcomes were not pulled forward from {span}, where the effect is another {change}."
    else:
        yield f"There is no evidence that outcomes were only pulled forward: the effect on {span} is {change}."


def _describe_fading(evidence: Evidence) -> Iterator[str]:
    """Yield how the effect of an impression changes with the number of earlier ones."""
    if FRESH_DRAWS_CHECK.finds_imbalance(evidence.metrics):
        yield (
            "The holdback was not drawn afresh each time, so this compares pairs that were always shown with pairs "
            "that never were, and cannot tell how the effect fades."
        )
    if len(by_repeats := MetricLookup(evidence.metrics).all("effect_by_repeats")) > 1:
        figures = (f"{format_interval(row.estimate, 100)} after {_slice_value(row)}" for row in by_repeats)
        yield f"By the number of earlier impressions of the pair, the effect is {', '.join(figures)}."


def _slice_value(metric: Metric) -> str:
    return metric.slice.partition("=")[2]


def _doubt(unclaimed: Estimate) -> str:
    """Return why an effect is not claimed although its interval leaves out zero, if it does."""
    return ", which the bias that the checks allow for could explain" if significant_sign(unclaimed) else ""


def _describe_overlap(evidence: Evidence, ranking: str = "") -> str:
    """Return how many pairs an estimate leaves out, if they are many."""
    overlap = evidence.get("overlap", ranking).value
    if not overlap < GOOD_OVERLAP:
        return ""
    if ranking:
        return f"{1 - overlap:.0%} of the listed pairs had too little chance of being shown, or unshown, to judge."
    return f"{1 - overlap:.0%} of the impressions had too little chance of going unshown to judge."


def _describe_assumptions(findings: IncrementalReport) -> str:
    no_interference = "that showing one item takes no sales from another."
    if findings.logged:
        return f"This assumes that candidates were held back at random, with the logged chances, and {no_interference}"
    if findings.assignment.rotates:
        return (
            "This compares each item's shown periods with its others, allowing for the user and the period. It "
            "assumes that nothing else changed for the item just then. A mailer often comes with a price cut or a "
            "display, or falls in the item's season, and the figures are then the effect of all of them together. "
            f"It also assumes {no_interference}"
        )
    return (
        "This assumes that showing depended only on how much each user and each item was shown"
        f"{', and when' if findings.occasions.window else ''}. Tests found no personalisation that matters, "
        f"but no test finds every kind. It also assumes {no_interference}"
    )


def _describe_sensitivity(evidence: Evidence) -> list[str]:
    """Return a sentence on the hidden bias that would overturn the first claim, if the verdict makes any."""
    for ranking, claim in ((UPLIFT, "the finding on lists"), ("", "the finding on the logged impressions")):
        if evidence.sign(ranking):
            bias = format_number(evidence.get("overturning_bias", ranking).value, 2)
            return [
                f"To overturn {claim}, a hidden bias would have to make shown pairs {bias} times as "
                "likely to be bought anyway as the unshown pairs that they are compared with."
            ]
    return []


def _warn_of_order(findings: IncrementalReport) -> list[str]:
    """Return sentences on why some purchases may have come before their impressions."""
    check, metrics, sentences = EARLIER_OUTCOMES_CHECK, findings.metrics, []
    if check.finds_imbalance(metrics):
        habit = "follow interest" if check.statistic(metrics).value > 0 else "avoid what was bought"
        sentences.append(f"Take care: showing seems to {habit}, which biases the figures.")
        sentences += ["Their intervals allow for it.", check.describe(metrics)]
    placebo, has_window = PLACEBO_CHECK.statistic(metrics), findings.occasions.window is not None
    if findings.evidence.has_placebo:
        if significant_sign(placebo):
            sentences += ["Take care: sales were already moving.", PLACEBO_CHECK.describe(metrics)]
            sentences.append("The intervals allow for twice that.")
        else:
            sentences.append("A placebo finds no effect in the period before an impression.")
    elif not has_window and findings.occasions.are_named:
        sentences.append("Without --window, an outcome counts only on the occasion of its impression.")
    elif not has_window:
        sentences.append("Without --time, a purchase may have come first, and led to the impression.")
    elif not check.is_computable(metrics):
        sentences.append(
            "No pair was bought in the window before an impression, so earlier outcomes could not be compared."
        )
    if findings.by_day:
        sentences.append(
            "With dates alone, a purchase on the day of an impression counts as after it, but may have come first."
        )
    order_is_unclear = not has_window or check.finds_imbalance(metrics)
    if order_is_unclear and findings.counts.get("outcome_rows", 0) > findings.counts.get("shown_rows", 0):
        sentences.append("OUTCOMES has more rows than SHOWN: check that the two are not swapped.")
    return sentences


def _plot_lists(findings: IncrementalReport) -> Markup:
    """Plot what each ranking's lists cause, with its interval."""
    effects = [findings.evidence.get("caused_per_list", ranking) for ranking in RANKINGS]
    lows, highs = [effect.low for effect in effects], [effect.high for effect in effects]
    colours = [plots.colour(index) for index in range(len(RANKINGS))]
    with plots.new_axes(f"Outcomes caused by a list of {findings.k}", "", left=0.2) as axes:
        axes.barh(RANKINGS, np.nan_to_num([effect.value for effect in effects]), color=colours, alpha=0.6)
        axes.hlines(range(len(effects)), lows, highs, color="#1f2328")
        axes.axvline(0, color=plots.GREY, linewidth=0.8)
        axes.invert_yaxis()
        return plots.to_svg(axes)


def _over_time(findings: IncrementalReport) -> dict[str, Any] | None:
    """Return the plot and the rows of the lift around an impression, or of the effect by repeats, if there are any."""
    lookup = MetricLookup(findings.metrics)
    if not (rows := lookup.all("lift") or lookup.all("effect_by_repeats")):
        return None
    labels, estimates = list(map(_slice_value, rows)), [row.estimate for row in rows]
    if findings.evidence.has_placebo:
        titles = "Periods since the impression", "Outcomes above the baseline, %"
    else:
        titles = "Earlier impressions of the pair", "Outcomes caused per 100"
    values, lows, highs = 100 * np.array([(each.value, each.low, each.high) for each in estimates]).T
    with plots.new_axes(*titles) as axes:
        axes.bar(range(len(labels)), values, tick_label=labels, color=plots.colour(0), alpha=0.6)
        axes.vlines(range(len(labels)), lows, highs, color="#1f2328")
        axes.axhline(0, color=plots.GREY, linewidth=0.8)
        return {"plot": plots.to_svg(axes), "titles": titles, "rows": list(zip(labels, estimates, strict=True))}


def _plot_curves(findings: IncrementalReport) -> Markup:
    """Plot each ranking's uplift curve over the logged impressions."""
    if np.isnan(findings.evidence.get("gain", UPLIFT).value):  # on the held-out pairs, so `effect` may still have one
        return Markup("<p>Not estimable.</p>")
    with plots.new_axes("Share of the logged impressions, highest scores first", "Outcomes caused") as axes:
        plots.draw_uplift_curves(axes, {curve["model"]: curve for curve in findings.curves})
        return plots.to_svg(axes)
