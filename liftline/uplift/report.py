"""What an uplift command says of a trial: the verdict, and the page with the tables, the plots and the checks."""

import dataclasses
from collections.abc import Mapping, Sequence

from markupsafe import Markup

from liftline.artifacts.checks import Checks, Levels
from liftline.artifacts.csv_tables import CommandReport
from liftline.artifacts.prepared import EpochLosses
from liftline.artifacts.record import RunRecord
from liftline.report import page
from liftline.report.formatting import MetricLookup, significant_sign
from liftline.stats.common.intervals import ALPHA, Metric
from liftline.stats.uplift.curves import ScoreRange
from liftline.uplift import report_plots, report_tables
from liftline.uplift.verdict import POPULATIONS, name_arm, ranked_arms, ranked_gains, verdict

PLOTTED_ARMS = 6  # the best ones. The tables have all
MAX_OPEN_ARMS = 2  # with more, only those whose ranking is proven start unfolded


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
        main_features: For each arm, the levels of the features that move its scores most.
        ranges: For each arm, the ranges of its scores with the uplift that was measured in each.
    """

    checks: Checks
    metrics: list[Metric] = dataclasses.field(default_factory=list)
    curves: report_plots.Curves = ()
    losses: Sequence[EpochLosses] = ()
    traits: Mapping[tuple[str, str], list[str]] = dataclasses.field(default_factory=dict)
    own_model: bool = True
    main_features: Mapping[str, list[Levels]] = dataclasses.field(default_factory=dict)
    ranges: Mapping[str, list[ScoreRange]] = dataclasses.field(default_factory=dict)

    def render(self, record: RunRecord) -> CommandReport:
        """Return the verdict, the page and the tables. The page also shows the command's `record`."""
        checks, trial = self.checks, self.checks.trial
        figures = MetricLookup([*checks.metrics, *self.metrics, *checks.segment_metrics], checks.binary)
        answer, has_effects = verdict(checks, figures, self.own_model), bool(figures.all("effect") and not checks.stops)
        has_curve, has_scores = figures.all("dose_response"), len({curve["model"] for curve in self.curves}) > 1
        plotted = list(dict.fromkeys(gain.arm for gain in ranked_gains(figures)))[:PLOTTED_ARMS]
        html = page.render(
            "uplift.html",
            title=f"The effect of {trial.treatment} on {trial.outcome}",
            answer=answer,
            trial=trial,
            figures=figures,
            checks=checks,
            own_model=self.own_model,
            effect_label=report_plots.effect_label(trial.outcome, figures),
            uplift_label=report_plots.uplift_label(trial, figures),
            score_plot=report_plots.plot_scores(trial, figures) if has_scores else None,
            arm_plot=report_plots.plot_arms(trial, figures) if has_effects and len(trial.arms) > 1 else None,
            dose_plot=report_plots.plot_dose(trial, figures) if has_effects and has_curve else None,
            effects=report_tables.effects(trial, figures),
            arm_differences=report_tables.arm_differences(trial, figures) if has_effects else None,
            guardrails=[report_tables.guardrail(checks, figures, name) for name in trial.guardrails * has_effects],
            segments=[self._segment(figures, levels) for levels in checks.segments if checks.segment_metrics],
            gains=report_tables.gains(figures, self.own_model),
            gain_differences=report_tables.gain_differences(trial, figures),
            rankings=[self._ranking(figures, arm, arm == plotted[0]) for arm in plotted],
            overlap_plots={
                arm: (report_plots.plot_overlap(checks, arm), report_plots.plot_balance(figures, arm))
                for arm in dict.fromkeys(histogram.arm for histogram in checks.overlap)
            },
            population=POPULATIONS[trial.estimand].format(arm="that arm") if trial.is_reweighted else None,
            loss_plot=report_plots.plot_losses(self.losses) if self.losses else None,
            record=record,
        )
        return CommandReport(answer, html, figures.metrics, self.curves)

    def _segment(self, figures: MetricLookup, levels: Levels) -> "_SegmentSection":
        trial = self.checks.trial
        tests = [test for test in figures.all("segment_difference_p") if test.slice in levels.slices]
        # The arm that the verdict names for this column comes first, and then the best.
        differing = sorted((test.estimate.value, test.arm) for test in tests if test.estimate.value < ALPHA)
        arms = list(dict.fromkeys([*(arm for _, arm in differing), *ranked_arms(trial, figures)]))[:MAX_OPEN_ARMS]
        plots = {name_arm(trial, arm, ""): report_plots.plot_segment(trial, figures, levels, arm) for arm in arms}
        table = report_tables.segment(trial, figures, levels)
        return _SegmentSection(levels.feature.name, {arm: plot for arm, plot in plots.items() if plot}, table)

    def _ranking(self, figures: MetricLookup, arm: str, is_best: bool) -> "_RankingSection":
        trial, gains = self.checks.trial, figures.all("gain")
        curves = [curve for curve in self.curves if curve["arm"] == arm]
        model = curves[0]["model"]
        is_proven = any(significant_sign(gain.estimate, len(gains)) > 0 for gain in gains if gain.arm == arm)
        is_open = is_proven or len(trial.arms) <= MAX_OPEN_ARMS
        features = {
            levels.feature.name: report_plots.plot_feature(trial, figures, levels, arm, model)
            for levels in self.main_features.get(arm, ())
            if is_open or is_best
        }
        return _RankingSection(
            name=name_arm(trial, arm, ""),
            is_proven=is_proven,
            is_open=is_open,
            curve=report_plots.plot_curves(curves, trial, self.own_model),
            deciles=report_plots.plot_deciles(curves, trial, figures, self.own_model),
            ranges=report_tables.score_ranges(figures, self.ranges[arm]) if self.ranges else None,
            groups=report_tables.groups(figures, arm, model, self.traits, is_proven) if self.traits else None,
            top_traits=self.traits.get((arm, "top"), []),  # `explanation.TOP`, whose module loads TensorFlow
            importances=report_plots.plot_importances(figures, arm) if self.traits else None,
            features={name: plot for name, plot in features.items() if plot},
        )


@dataclasses.dataclass(frozen=True)
class _SegmentSection:
    """The page's part on one column of --segments, with its `plots` by arm."""

    name: str
    plots: dict[str, Markup]
    table: report_tables.Table


@dataclasses.dataclass(frozen=True)
class _RankingSection:
    """The page's part on how one arm is targeted. What follows the `deciles` is only for a run's own model."""

    name: str
    is_proven: bool
    is_open: bool
    curve: Markup
    deciles: Markup
    ranges: report_tables.Table | None
    groups: report_tables.Table | None
    top_traits: list[str]
    importances: Markup | None
    features: dict[str, Markup]
