"""What an uplift command says of a trial: the verdict, and the page with the plots and the checks.

The verdict is for whoever decides on the campaign, so it is in plain words. It answers three questions in turn: does
the treatment work, can it be targeted, and is the trial sound.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from markupsafe import Markup
from matplotlib.ticker import MaxNLocator
from scipy.special import logit

from liftline.artifacts.checks import Checks
from liftline.artifacts.csv_tables import CommandReport
from liftline.artifacts.prepared import EpochLosses
from liftline.artifacts.record import RunRecord
from liftline.artifacts.trial import Trial
from liftline.errors import quote_names
from liftline.report import page, plots
from liftline.report.formatting import MetricLookup, format_number, significant_sign
from liftline.stats.common.intervals import Estimate, Metric
from liftline.stats.uplift.curves import DECILES
from liftline.stats.uplift.observational import OVERLAP, TREATED
from liftline.uplift.checks.overlap import BALANCE_METRICS

PLOTTED_FEATURES = 10
BALANCED = 0.1  # the customary limit of a standardised difference
POPULATIONS = {
    TREATED: "the rows that received {arm}",
    OVERLAP: "the rows that could have received {arm} or the control",
}

Curves = Sequence[Mapping[str, Any]]


@dataclasses.dataclass(frozen=True)
class UpliftReport:
    """All that a command has found out about a trial. `uplift check` has only the checks.

    Attributes:
        checks: The trial's checks, with its average effects.
        metrics: The metrics besides those of the checks.
        curves: For each arm and model, the columns of curve.csv.
        losses: The losses in each epoch of training.
        traits: By (arm, predicted group), what sets the group apart.
        own_model: Whether any curves are of the run's model on held-out rows, rather than of the user's scores.
    """

    checks: Checks
    metrics: list[Metric] = dataclasses.field(default_factory=list)
    curves: Curves = ()
    losses: Sequence[EpochLosses] = ()
    traits: Mapping[tuple[str, str], list[str]] = dataclasses.field(default_factory=dict)
    own_model: bool = True

    def render(self, record: RunRecord) -> CommandReport:
        """Return the verdict, the page and the tables. The page also shows the command's `record`."""
        trial, figures = (
            self.checks.trial,
            MetricLookup([*self.checks.metrics, *self.metrics, *self.checks.segment_metrics], self.checks.binary),
        )
        answer, ranking_plots = verdict(self.checks, figures, self.own_model), {}
        for arm in trial.arms if self.curves else ():
            curves = [curve for curve in self.curves if curve["arm"] == arm]
            ranking_plots[arm] = _plot_curves(curves, trial.outcome), _plot_deciles(curves, figures, self.own_model)
        html = page.render(
            "uplift.html",
            title=f"The effect of {trial.treatment} on {trial.outcome}",
            answer=answer,
            trial=trial,
            figures=figures,
            checks=self.checks,
            own_model=self.own_model,
            ranking_plots=ranking_plots,
            traits=self.traits,
            importance_plots={arm: _plot_importances(figures, arm) for arm in trial.arms if self.traits},
            overlap_plots={
                arm: (_plot_overlap(self.checks, arm), _plot_balance(figures, arm))
                for arm in dict.fromkeys(histogram.arm for histogram in self.checks.overlap)
            },
            population=POPULATIONS[trial.estimand].format(arm="that arm") if trial.is_reweighted else None,
            loss_plot=_plot_losses(self.losses) if self.losses else None,
            record=record,
        )
        return CommandReport(answer, html, figures.metrics, self.curves)


# The verdict


def verdict(checks: Checks, figures: MetricLookup, own_model: bool = True) -> list[str]:
    """Return the verdict's paragraphs, the most important first."""
    if checks.stops:
        return ["This trial cannot be analysed as it stands.", *checks.stops]
    trial, paragraphs = checks.trial, []
    describe_effect = _describe_effect if figures.all("effect") else _describe_raw_difference
    for arm in trial.arms:
        paragraphs.append(describe_effect(trial, figures, arm))
        if trial.is_reweighted and figures.all("effect"):
            paragraphs[-1] += (
                f" This is the effect among {POPULATIONS[trial.estimand].format(arm='it')}, not among all."
            )
        paragraphs += [_describe_gain(figures, gain, own_model) for gain in figures.all("gain") if gain.arm == arm]
    paragraphs += [_compare_scores(figures, difference) for difference in figures.all("gain_difference")]
    if own_model and trial.cross_fitted and figures.all("gain"):
        paragraphs.append(
            "The model is fitted to all rows. To test it, each was held out in turn and scored by the rest."
        )
    paragraphs.append(_describe_assumptions(checks))
    paragraphs += [_describe_sensitivity(trial, figures, value.arm) for value in figures.all("robustness_value")]
    paragraphs += _describe_findings(checks)
    if figures.all("true_effect"):
        paragraphs.append(_describe_truth(figures, trial.arms[0]))
    return paragraphs


def _name_arm(trial: Trial, arm: str) -> str:
    """Quote an arm's label. A bare 1 or True says nothing without its column."""
    is_word = any(map(str.isalpha, arm)) and arm.lower() not in ("true", "yes")
    return f'"{arm}"' if is_word else f"{trial.treatment} = {arm}"


def _describe_effect(trial: Trial, figures: MetricLookup, arm: str) -> str:
    effect, name, outcome = figures.get("effect", arm), _name_arm(trial, arm), trial.outcome
    treated = figures.get("mean_outcome", arm)
    control = Estimate(round(treated.value - effect.value, 12))  # in this comparison's strata, which need not be all
    before, after = figures.level(control), figures.level(treated)
    size = figures.change(effect, figures.unit, "95% interval ")
    if sign := significant_sign(effect, len(trial.arms)):
        return f"{name} {'raised' if sign > 0 else 'lowered'} {outcome} from {before} to {after}: a change of {size}."
    caveat = f"once the {len(trial.arms)} arms are allowed for" if significant_sign(effect) else "on average"
    text = f"No evidence that {name} changed {outcome} {caveat}: {after} against {before}, a difference of {size}."
    if (detectable := figures.get("smallest_detectable", arm)).value > 0:
        text += f" These rows could reliably show {figures.change(detectable, figures.unit)}."
    return text


def _describe_raw_difference(trial: Trial, figures: MetricLookup, arm: str) -> str:
    name, difference = _name_arm(trial, arm), figures.change(figures.get("raw_difference", arm), figures.unit)
    return f"{name} differs from control by {difference}. That is no effect: `uplift run` estimates one."


def _describe_gain(figures: MetricLookup, gain: Metric, own_model: bool) -> str:
    """Say whether targeting by one score beats random targeting."""
    gains = figures.all("gain")
    arm = f' "{gain.arm}"' if _has_several_arms(gains) else ""
    subject = f"targeting{arm} by the model" if own_model else f'targeting{arm} by "{gain.model}"'
    sign = significant_sign(gain.estimate, len(gains))
    if math.isnan(gain.estimate.low):
        return f"No evidence that {subject} beats random: an arm has too few units to test it on."
    if sign < 0:
        return f"No evidence that {subject} beats random. On these rows it does worse."
    if sign == 0 and significant_sign(gain.estimate) > 0:
        return f"No evidence that {subject} beats random, once the {len(gains)} comparisons are allowed for."
    if sign == 0:
        return f"No evidence that {subject} beats random. The effect may be alike for all, or the rows too few to tell."
    top, everyone = (figures.get(f"uplift_at_{percent}", gain.arm, gain.model) for percent in (30, 100))
    return (
        f"T{subject[1:]} beats random. In the 30% of {'held-out rows' if own_model else 'rows'} that it ranks highest, "
        f"the effect is {figures.change(top, figures.unit)}, against {figures.change(everyone)} in all of them."
    )


def _compare_scores(figures: MetricLookup, difference: Metric) -> str:
    models = [gain.model for gain in figures.all("gain")]
    first, second = next((a, b) for a in models for b in models if f"{a} - {b}" == difference.model)
    arm = f' for "{difference.arm}"' if _has_several_arms(figures.all("gain")) else ""
    sign = significant_sign(difference.estimate, len(figures.all("gain_difference")))
    if not sign:
        return f'These rows cannot tell whether "{first}" or "{second}" targets better{arm}.'
    better, worse = (first, second) if sign > 0 else (second, first)
    return f'"{better}" targets better than "{worse}"{arm}.'


def _has_several_arms(metrics: Sequence[Metric]) -> bool:
    return len({metric.arm for metric in metrics}) > 1


def _describe_assumptions(checks: Checks) -> str:
    trial = checks.trial
    if trial.observational:
        text = (
            "Nothing was randomised. These figures assume that the features hold everything that bore on both who "
            "was treated and the outcome, which no check can confirm."
        )
    else:
        unit = "row" if trial.crossover or not trial.unit else repr(trial.unit)
        design = "the same chances for all"
        if trial.strata:
            design = f"the same chances within each {trial.strata!r}"
        elif trial.propensity:
            design = f"the chances in {trial.propensity!r}"
        text = f"These figures assume that each {unit} was randomised on its own, with {design}."
    if checks.post_treatment_columns:
        text += f" The arms differ in {quote_names(checks.post_treatment_columns)}, taken to have come after treatment."
    return text


def _describe_sensitivity(trial: Trial, figures: MetricLookup, arm: str) -> str:
    """Say how strong a hidden confounder would have to be to overturn an arm's effect."""

    def percent(estimate: Estimate) -> str:
        return f"{format_number(100 * estimate.value, 2)}%"

    of_estimate, of_interval = (figures.get(name, arm) for name in ("robustness_value", "robustness_value_interval"))
    text = (
        f"To erase the estimated effect of {_name_arm(trial, arm)}, a hidden confounder would have to explain "
        f"{percent(of_estimate)} of what the features leave unexplained, both of who was treated and of "
        f"{trial.outcome}."
    )
    if of_interval.value > 0:
        text += f" With {percent(of_interval)}, the interval would reach zero."
    for benchmark in figures.all("benchmark_strength"):
        if benchmark.arm == arm:
            text += (
                f" On that scale the strongest feature, {benchmark.slice!r}, has about {percent(benchmark.estimate)}."
            )
    return text


def _describe_findings(checks: Checks) -> list[str]:
    """Give the warnings and the overruled checks. Say "passed" only if there are none."""
    warnings = [finding.message for finding in checks.findings if finding.level == "warn"]
    paragraphs = [" ".join(["Take care.", *warnings])] if warnings else []
    paragraphs += [
        f"A check failed and was overruled with --accept {finding.option}. {finding.message}"
        for finding in checks.findings
        if finding.level == "accepted"
    ]
    return paragraphs or [f"The {'log' if checks.trial.observational else 'trial'} passed its checks."]


def _describe_truth(figures: MetricLookup, arm: str) -> str:
    """Set the true figures of the demo's simulated trial beside the estimates."""
    effect, top = figures.get("true_effect", arm), figures.get("true_uplift_at_30", arm)
    earned = figures.get("true_gain", arm).value / figures.get("best_possible_gain", arm).value
    correlation = figures.get("true_correlation", arm).value
    return (
        f"This trial is simulated, so the truth is known. The average effect is {figures.change(effect, figures.unit)},"
        f" and {figures.change(top)} in the model's top 30%. Its ranking earns {earned:.0%} of the"
        f" best possible gain, and its predictions correlate {correlation:.2f} with the true effects."
    )


# The plots


def _plot_curves(curves: Curves, outcome: str) -> Markup:
    with plots.new_axes("Share treated, highest scores first", f"Extra {outcome}") as axes:
        plots.draw_uplift_curves(axes, {curve["model"]: curve for curve in curves})
        return plots.to_svg(axes)


def _plot_deciles(curves: Curves, figures: MetricLookup, scores_are_effects: bool) -> Markup:
    """Plot the observed and the predicted uplift in each tenth of each ranking.

    Another tool's scores need not be effects, so they are drawn only if they are of the effects' size.
    """
    deciles, width = np.arange(1, DECILES + 1), 0.8 / len(curves)

    def by_decile(metric: str, curve: Mapping[str, Any]) -> np.ndarray:
        estimates = [figures.get(metric, curve["arm"], curve["model"], f"decile_{decile}") for decile in deciles]
        return figures.scale * np.array([(estimate.value, estimate.low, estimate.high) for estimate in estimates]).T

    with plots.new_axes("Tenths of the rows, highest scores first", f"Effect, {figures.unit}") as axes:
        legend: dict[str, Any] = {}
        for index, curve in enumerate(curves):
            x = deciles + (index - (len(curves) - 1) / 2) * width
            (height, low, high), score = by_decile("observed_uplift", curve), by_decile("predicted_uplift", curve)[0]
            name = "observed" if len(curves) == 1 else curve["model"]
            legend[name] = axes.bar(x, height, width, color=plots.colour(index), alpha=0.55)
            axes.vlines(x, low, high, color=plots.GREY, linewidth=1)
            if scores_are_effects or np.abs(score).max() <= 2 * np.nan_to_num(np.abs([height, low, high])).max():
                legend["predicted"] = axes.plot(x, score, "D", color="#1f2328", markersize=4)[0]
        axes.axhline(0, color=plots.GREY, linewidth=0.8)
        axes.set_xticks(deciles)
        axes.legend(legend.values(), legend.keys())
        return plots.to_svg(axes)


def _plot_importances(figures: MetricLookup, arm: str) -> Markup:
    of_arm = [metric for metric in figures.all("importance") if metric.arm == arm]
    top = sorted(of_arm, key=lambda metric: metric.estimate.value)[-PLOTTED_FEATURES:]
    lengths, names = [metric.estimate.value * figures.scale for metric in top], [metric.slice[:24] for metric in top]
    with plots.new_axes(f"Spread in predicted uplift, {figures.unit}", "", left=0.33) as axes:
        axes.barh(range(len(top)), lengths, tick_label=names, color=plots.colour(0), alpha=0.55)
        return plots.to_svg(axes)


def _plot_overlap(checks: Checks, arm: str) -> Markup:
    """Plot how the propensity for an arm is spread in it and in the control, on the scale of log odds."""
    with plots.new_axes("Estimated propensity", "Density of the arm's rows") as axes:
        histograms = [histogram for histogram in checks.overlap if histogram.arm == arm]
        for histogram in histograms:
            edges, colour = logit(histogram.edges), plots.colour(0) if histogram.received == arm else plots.GREY
            axes.stairs(histogram.shares / np.diff(edges), edges, fill=True, alpha=0.5, color=colour)
        limits, ticks = axes.get_xlim(), np.array([0.001, 0.01, 0.1, 0.5, 0.9, 0.99, 0.999])
        if np.ptp(limits) < 6:
            ticks = np.union1d(ticks, [0.003, 0.03, 0.25, 0.75, 0.97])
        axes.set_xticks(logit(ticks), [f"{100 * tick:g}%" for tick in ticks])
        axes.set_xlim(limits)
        axes.legend(axes.patches, [_name_arm(checks.trial, histogram.received) for histogram in histograms])
        return plots.to_svg(axes)


def _plot_balance(figures: MetricLookup, arm: str) -> Markup:
    """Plot the standardised differences of the least balanced features, before and after weighting."""
    names = [metric.slice for metric in figures.all(BALANCE_METRICS[0]) if metric.arm == arm]
    gaps = {name: [abs(figures.get(metric, arm, slice=name).value) for metric in BALANCE_METRICS] for name in names}
    top = sorted(names, key=lambda name: np.nan_to_num(gaps[name]).max())[-PLOTTED_FEATURES:]
    with plots.new_axes("Standardised difference", "", left=0.33) as axes:
        for when, (label, colour) in enumerate({"as logged": plots.GREY, "weighted": plots.colour(0)}.items()):
            axes.plot([gaps[name][when] for name in top], range(len(top)), "o", color=colour, label=label)
        axes.axvline(BALANCED, color=plots.GREY, linestyle=":")
        axes.set_yticks(range(len(top)), [name[:24] for name in top])
        axes.set_xlim(left=0)
        axes.legend()
        return plots.to_svg(axes)


def _plot_losses(losses: Sequence[EpochLosses]) -> Markup:
    series = {
        "train loss": [epoch.train_loss for epoch in losses],
        "validation loss": [epoch.validation_loss for epoch in losses],
    }
    with plots.new_axes("Epoch", "Loss") as axes:
        for index, (name, values) in enumerate(series.items()):
            axes.plot(range(1, len(losses) + 1), values, ".-", color=plots.colour(index), label=name)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.legend()
        return plots.to_svg(axes)
