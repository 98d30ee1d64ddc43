"""The verdict, the metrics and the page of an off-policy evaluation."""

from collections.abc import Iterator, Sequence

import numpy as np
from markupsafe import Markup

from liftline.artifacts.csv_tables import CommandReport
from liftline.artifacts.record import RunRecord
from liftline.recs.off_policy.checks import PolicyResult
from liftline.recs.off_policy.log import BanditLog, LogProfile
from liftline.recs.off_policy.policies import PolicyTable, describe_positions
from liftline.report import page, plots
from liftline.report.formatting import MetricLookup, format_interval, significant_sign
from liftline.stats.common.intervals import Estimate, Metric
from liftline.stats.ranking.off_policy import ESTIMATORS

LOGGING = "logging"  # the name of the policy that made the log, as a model in metrics.csv
ESTIMATOR_NAMES = {"dr": "Doubly robust", "snips": "Self-normalised IPS", "ips": "IPS"}
COMPARISONS = {
    1: "{} would have earned more than the logging policy.",
    0: "{} cannot be told apart from the logging policy on this log.",
    -1: "{} would have earned less than the logging policy.",
}


def build_report(
    results: Sequence[PolicyResult], log: BanditLog, profile: LogProfile, record: RunRecord
) -> CommandReport:
    """Return the verdict, the page and the metrics of some policies on one log."""
    metrics = [metric for result in results for metric in _metrics(result)]
    units = MetricLookup(metrics, profile.binary)
    reward = log.clicked.column if log.clicked else log.reward
    measure = f"rate of {reward!r}" if profile.binary else f"mean {reward!r} per impression"
    answer = [line for result in results for line in _verdict(result, units, measure, profile)]
    if skipped := profile.read - profile.rows:
        answer.append(f"{skipped:,} rows were left out, since they are not later than the run's last click.")
    if log.user is None:
        answer.append("The intervals take rows to be independent. If the log has users, name their column with --user.")
    html = page.render(
        "off_policy.html",
        title="What a policy would have earned",
        answer=answer,
        record=record,
        results=[(result.policy.title.capitalize(), result, _plot(result, units)) for result in results],
        estimators=ESTIMATOR_NAMES,
        units=units,
        measure=measure,
        log=log,
    )
    return CommandReport(answer, html, metrics)


def _metrics(result: PolicyResult) -> Iterator[Metric]:
    name, estimates = result.policy.name, result.estimates
    for estimator in ESTIMATORS:
        yield Metric(f"value_{estimator}", estimates.values[estimator], model=name)
        yield Metric(f"value_{estimator}_difference", estimates.differences[estimator], model=f"{name} - {LOGGING}")
    yield Metric("logged_value", estimates.logging, model=name)
    yield Metric("impressions", Estimate(estimates.rows), model=name)
    yield Metric("effective_sample_size", Estimate(estimates.effective_rows), model=name)
    yield Metric("mean_weight", estimates.mean_weight, model=name)
    yield Metric("unsupported_share", estimates.unsupported, model=name)


def _verdict(result: PolicyResult, units: MetricLookup, measure: str, log: LogProfile) -> Iterator[str]:
    policy, estimates = result.policy, result.estimates
    value, difference = estimates.values[ESTIMATORS[0]], estimates.differences[ESTIMATORS[0]]
    doubts = [finding for finding in result.findings if finding.level == "accepted"]
    overruled = " But a check was overruled, so this may be wrong." if doubts else ""
    yield COMPARISONS[significant_sign(difference)].format(policy.title.capitalize()) + overruled
    yield (
        f"The {measure} would have been {format_interval(value, units.scale, '%' * units.binary, '95% interval ')}, "
        f"against {units.level(estimates.logging)} in the log: a difference of {units.change(difference, units.unit)}."
    )
    yield (
        f"That is the doubly robust estimate from {estimates.rows:,} impressions, whose effective sample size is "
        f"{estimates.effective_rows:,.0f}."
    )
    yield from (finding.message for finding in result.findings if finding.level != "pass")
    if policy.shift and isinstance(policy.source, PolicyTable):
        table, first = policy.source, policy.positions[0]
        yield f"In {table.option}, {table.position!r} {first - policy.shift} is the log's position {first}."
    if len(policy.positions) < len(log.positions):
        yield f"Only the log's positions {describe_positions(policy.positions)} count, since no others are filled."
    if unknown := result.counts.get("unknown_users"):
        yield f"{unknown:,} rows are of users that the run does not know, who get the fallback list."


def _plot(result: PolicyResult, units: MetricLookup) -> Markup:
    estimates = [*result.estimates.values.values(), result.estimates.logging]
    names = [*(ESTIMATOR_NAMES[name] for name in ESTIMATORS), "Logging policy"]
    figures = units.scale * np.array([(estimate.value, estimate.low, estimate.high) for estimate in estimates])
    label = "Rate (%)" if units.binary else "Mean reward per impression"
    with plots.new_axes(label, "", left=0.3, height=plots.height_for(names)) as axes:
        plots.draw_intervals(axes, names, figures, [name == names[0] for name in names])
        return plots.to_svg(axes)
