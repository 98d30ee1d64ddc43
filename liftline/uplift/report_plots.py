"""The plots of an uplift report, each as an SVG element."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from markupsafe import Markup
from matplotlib.ticker import MaxNLocator
from scipy.special import logit

from liftline.artifacts.checks import Checks, Levels
from liftline.artifacts.prepared import EpochLosses
from liftline.artifacts.trial import Trial
from liftline.report import plots
from liftline.report.formatting import MetricLookup, significant_sign
from liftline.stats.common.intervals import ALPHA, Estimate
from liftline.stats.uplift.curves import DECILES
from liftline.uplift.checks.overlap import BALANCE_METRICS
from liftline.uplift.verdict import name_arm, ranked_arms, ranked_gains

PLOTTED_FEATURES, MAX_DOSE_TICKS = 10, 5
BALANCED = 0.1  # the customary limit of a standardised difference
ABOVE: Any = {"loc": "lower right", "bbox_to_anchor": (1, 0.97), "ncols": 3}  # for a legend that covers no data
PREDICTED: Any = {"marker": "D", "linestyle": "", "color": "#1f2328", "markersize": 4}

Curves = Sequence[Mapping[str, Any]]


def effect_label(outcome: str, figures: MetricLookup) -> str:
    """Return what an effect on an outcome is called on an axis or in a heading."""
    return ", ".join(filter(None, (f"Effect on {outcome}", figures.unit)))


def uplift_label(trial: Trial, figures: MetricLookup) -> str:
    """Return the same for an uplift, which is a reduction if a lower outcome is better."""
    name = f"Reduction in {trial.outcome}" if trial.minimize else f"Effect on {trial.outcome}"
    return ", ".join(filter(None, (name, figures.unit)))


def plot_arms(trial: Trial, figures: MetricLookup) -> Markup:
    """Plot the arms' effects, the best first."""
    arms = ranked_arms(trial, figures)
    effects, label = [figures.get("effect", arm) for arm in arms], effect_label(trial.outcome, figures)
    clear = [bool(significant_sign(effect, len(arms))) for effect in effects]
    names = [name_arm(trial, arm, "") for arm in arms]
    return _plot_intervals(label + " (lower is better)" * trial.minimize, names, _to_array(effects, figures), clear)


def plot_scores(trial: Trial, figures: MetricLookup) -> Markup:
    """Plot the scores' gains, the best first."""
    gains, label = ranked_gains(figures), ", ".join(filter(None, ("Gain over random targeting", figures.unit)))
    names = [gain.model + f", {name_arm(trial, gain.arm, '')}" * (len(trial.arms) > 1) for gain in gains]
    clear = [significant_sign(gain.estimate, len(gains)) > 0 for gain in gains]
    return _plot_intervals(label, names, _to_array((gain.estimate for gain in gains), figures), clear)


def plot_segment(trial: Trial, figures: MetricLookup, levels: Levels, arm: str) -> Markup | None:
    """Plot an arm's effect in the estimable levels of one column, if there are two."""
    by_name = zip(levels.names, levels.slices, strict=True)
    known = {name: part for name, part in by_name if np.isfinite(figures.get("effect", arm, slice=part).value)}
    if len(known) < 2:
        return None
    effects = _to_array((figures.get("effect", arm, slice=part) for part in known.values()), figures)
    clear = [figures.get("segment_difference_p", arm, slice=part).value < ALPHA for part in known.values()]
    average = figures.get("effect", arm).value * figures.scale
    return _plot_intervals(effect_label(trial.outcome, figures), _tick_labels(levels, known), effects, clear, average)


def plot_dose(trial: Trial, figures: MetricLookup) -> Markup:
    """Plot the effect that was measured at each dose, and the response curve with its band."""
    doses, points = dict(zip(trial.labels, trial.doses, strict=True)), figures.all("dose_response")
    x = [doses[point.arm] for point in points]
    value, low, high = _to_array((figures.get("effect", point.arm) for point in points), figures).T
    curve = _to_array((point.estimate for point in points), figures).T
    label = effect_label(trial.outcome, figures) + " (lower is better)" * trial.minimize
    with plots.new_axes(_wrap(trial.treatment), _wrap(label)) as axes:
        axes.fill_between(x, curve[1], curve[2], color=plots.colour(0), alpha=0.15, linewidth=0)
        axes.plot(x, curve[0], color=plots.colour(0), label="response curve")
        axes.vlines(x, low, high, color=plots.GREY, linewidth=1, alpha=0.6)
        axes.plot([doses[trial.control], *x], [0, *value], "o", color=plots.GREY, markersize=4, label="measured")
        axes.axhline(0, color=plots.GREY, linewidth=0.8)
        if len(x) <= MAX_DOSE_TICKS:
            axes.set_xticks([doses[trial.control], *x])
        axes.legend(**ABOVE)
        return plots.to_svg(axes)


def plot_curves(curves: Curves, trial: Trial, own_model: bool) -> Markup:
    """Plot the uplift curves of one arm."""
    label = f"Total reduction in {trial.outcome}" if trial.minimize else f"Extra {trial.outcome} in total"
    with plots.new_axes("Share treated, highest scores first", _wrap(label)) as axes:
        names = ["the model"] if own_model else [plots.wrap_label(curve["model"]) for curve in curves]
        plots.draw_uplift_curves(axes, dict(zip(names, curves, strict=True)))
        return plots.to_svg(axes)


def plot_deciles(curves: Curves, trial: Trial, figures: MetricLookup, scores_are_effects: bool) -> Markup:
    """Plot the observed and the predicted uplift in each tenth of each ranking.

    Another tool's scores need not be effects, so they are drawn only if they are of the effects' size.
    """
    deciles, width = np.arange(1, DECILES + 1), 0.8 / len(curves)

    def by_decile(metric: str, curve: Mapping[str, Any]) -> np.ndarray:
        estimates = [figures.get(metric, curve["arm"], curve["model"], f"decile_{decile}") for decile in deciles]
        return _to_array(estimates, figures).T

    with plots.new_axes("Tenths of the rows, highest scores first", _wrap(uplift_label(trial, figures))) as axes:
        legend: dict[str, Any] = {}
        for index, curve in enumerate(curves):
            x = deciles + (index - (len(curves) - 1) / 2) * width
            (height, low, high), score = by_decile("observed_uplift", curve), by_decile("predicted_uplift", curve)[0]
            name = "measured" if len(curves) == 1 else plots.wrap_label(curve["model"])
            legend[name] = axes.bar(x, height, width, color=plots.colour(index), alpha=0.55)
            axes.vlines(x, low, high, color=plots.GREY, linewidth=1)
            if scores_are_effects or np.abs(score).max() <= 2 * np.nan_to_num(np.abs([height, low, high])).max():
                legend["predicted"] = axes.plot(x, score, **PREDICTED)[0]
        axes.axhline(0, color=plots.GREY, linewidth=0.8)
        axes.set_xticks(deciles)
        axes.legend(legend.values(), legend.keys(), **ABOVE)
        return plots.to_svg(axes)


def plot_importances(figures: MetricLookup, arm: str) -> Markup:
    """Plot how far each of the main features moves an arm's scores."""
    of_arm = [metric for metric in figures.all("importance") if metric.arm == arm]
    top = sorted(of_arm, key=lambda metric: metric.estimate.value)[-PLOTTED_FEATURES:]
    lengths, names = [metric.estimate.value * figures.scale for metric in top], [metric.slice for metric in top]
    label = ", ".join(filter(None, ("Spread in predicted uplift", figures.unit)))
    with plots.new_axes(label, "", left=0.33, height=plots.height_for(names)) as axes:
        labels = list(map(plots.wrap_label, names))
        axes.barh(range(len(top)), lengths, tick_label=labels, color=plots.colour(0), alpha=0.55)
        return plots.to_svg(axes)


def plot_feature(trial: Trial, figures: MetricLookup, levels: Levels, arm: str, model: str) -> Markup | None:
    """Plot the predicted and the measured uplift in the levels of one feature, if it has two."""
    by_name = zip(levels.names, levels.slices, strict=True)
    known = {
        name: part for name, part in by_name if np.isfinite(figures.get("feature_predicted", arm, model, part).value)
    }
    if len(known) < 2:
        return None
    predicted, observed = (
        _to_array((figures.get(metric, arm, model, part) for part in known.values()), figures)
        for metric in ("feature_predicted", "feature_observed")
    )
    label, height = _wrap(uplift_label(trial, figures)), plots.height_for(list(known)) + 0.3
    with plots.new_axes(label, "", left=0.33, height=height) as axes:
        plots.draw_intervals(axes, _tick_labels(levels, known), observed, [True] * len(known))
        marks = [axes.collections[-1], *axes.plot(predicted[:, 0], np.arange(len(known)), zorder=4, **PREDICTED)]
        axes.legend(marks, ["measured", "predicted"], **ABOVE)
        return plots.to_svg(axes)


def plot_overlap(checks: Checks, arm: str) -> Markup:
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
        axes.legend(axes.patches, [name_arm(checks.trial, histogram.received) for histogram in histograms])
        return plots.to_svg(axes)


def plot_balance(figures: MetricLookup, arm: str) -> Markup:
    """Plot the standardised differences of the least balanced features, before and after weighting."""
    names = [metric.slice for metric in figures.all(BALANCE_METRICS[0]) if metric.arm == arm]
    gaps = {name: [abs(figures.get(metric, arm, slice=name).value) for metric in BALANCE_METRICS] for name in names}
    top = sorted(names, key=lambda name: np.nan_to_num(gaps[name]).max())[-PLOTTED_FEATURES:]
    with plots.new_axes(
        "Standardised difference", "", left=0.33, height=max(plots.height_for(top), plots.SIZE[1])
    ) as axes:
        for when, (label, colour) in enumerate({"as logged": plots.GREY, "weighted": plots.colour(0)}.items()):
            axes.plot([gaps[name][when] for name in top], range(len(top)), "o", color=colour, label=label)
        axes.axvline(BALANCED, color=plots.GREY, linestyle=":")
        axes.set_yticks(range(len(top)), list(map(plots.wrap_label, top)))
        axes.set_xlim(left=0)
        axes.legend()
        return plots.to_svg(axes)


def plot_losses(losses: Sequence[EpochLosses]) -> Markup:
    """Plot the losses in each epoch of training."""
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


def _plot_intervals(
    label: str, names: Sequence[str], figures: np.ndarray, highlighted: Sequence[bool], average: float | None = None
) -> Markup:
    with plots.new_axes(_wrap(label, 56), "", left=0.27, height=plots.height_for(names)) as axes:
        plots.draw_intervals(axes, names, figures, highlighted)
        if average is not None:
            axes.axvline(average, color=plots.GREY, linestyle=":")
        return plots.to_svg(axes)


def _tick_labels(levels: Levels, names: Iterable[str]) -> list[str]:
    """Return the names of some levels. A bare 0 or 1 gets its column's name."""
    return [
        f"{levels.feature.name} = {name}" if name.isdigit() and len(levels.feature.name) < 20 else name
        for name in names
    ]


def _to_array(estimates: Iterable[Estimate], figures: MetricLookup) -> np.ndarray:
    """Return the figures to draw, by [estimate, value or low or high]."""
    return figures.scale * np.array([(estimate.value, estimate.low, estimate.high) for estimate in estimates])


def _wrap(label: str, width: int = 42) -> str:
    return plots.wrap_label(label, width)
