"""Tests, on held-out pairs, that shown pairs and their weighted matches are alike but for the showing."""

import dataclasses
import math
from collections.abc import Sequence

from liftline.errors import UsageError
from liftline.report.figures import Figures
from liftline.schemas.checks import Finding
from liftline.stats.intervals import Estimate, Metric
from liftline.stats.showing_metrics import ARM

CERTAIN = 1e-4  # the chance that one check fails a sound log
# A model learns only a part of each user's taste, and showing that follows that part follows the rest too.
UNSEEN_TASTE = 4.0
UNSEEN_TIMING = 0.25  # times are matched by periods, which leaves a part of what seasons do
UNSEEN_MATCHING = 0.03  # matching by classes leaves up to half of this, which a large log would find significant
UNSEEN_EARLIER = 2.0  # interest that rises toward a showing is only partly there in the window before


@dataclasses.dataclass(frozen=True)
class Check:
    name: str
    metric: str
    limit: float  # the size that matters
    either_way: bool
    finding: str  # with the figure, or its exponential as `times`

    def figure(self, metrics: Sequence[Metric]) -> Estimate:
        return Figures(metrics).get(self.metric, ARM)

    def fails(self, metrics: Sequence[Metric]) -> bool:
        estimate = self.figure(metrics)
        low, high = estimate.bounds(CERTAIN)
        return bool((low > 0 or (self.either_way and high < 0)) and abs(estimate.value) > self.limit)

    def found(self, metrics: Sequence[Metric]) -> str:
        value = self.figure(metrics).value
        return self.finding.format(figure=value, times=math.exp(value))


WEIGHTS = Check(
    "Propensities",
    "weight_imbalance",
    0.1,
    True,
    "There are {times:.2f} times as many showings as the propensities imply.",
)
TASTE = Check(
    "Taste",
    "taste_imbalance",
    0.1,
    True,
    "Going by each user's other purchases, the odds that she buys an item anyway are {times:.2f} times as high "
    "if it was shown to her.",
)
PATTERN = Check(
    "Audiences",
    "pattern_imbalance",
    0.2,
    False,
    "A user's other showings tell shown pairs from their matches by {figure:z.2f} standard deviations.",
)
EARLIER = Check(
    "Earlier outcomes",
    "earlier_imbalance",
    0.1,
    True,
    "In the window before the showing, shown pairs were bought {times:.2f} times as often as their matches.",
)


def _stopping(logged: bool) -> list[Check]:
    return [WEIGHTS, TASTE, PATTERN] if logged else [TASTE, PATTERN]


def stop_if_targeted(metrics: Sequence[Metric], logged: bool) -> None:
    found = " ".join(check.found(metrics) for check in _stopping(logged) if check.fails(metrics))
    if found and logged:
        raise UsageError(
            f"The logged propensities do not fit the log. {found} Give the chances by which candidates were drawn, "
            "and keep every candidate in SHOWN, also those held back."
        )
    if found:
        raise UsageError(
            f"Showing was personalised, so what users would have bought anyway would pass for its effect. {found} "
            "Hold back a random share of the candidates, log them all with 1 or 0 in `shown` and their chance of "
            "being shown, and name that column with --propensity. Or give a log of a slot that is not personalised."
        )


def measured_bias(metrics: Sequence[Metric], logged: bool) -> tuple[float, float]:
    """The least and the most that shown pairs may differ from their matches, as ratios, going by the checks."""
    found = [0.0]
    if not logged:
        timing = Figures(metrics).get("timing_adjustment", ARM).value
        found.append(sum(filter(math.isfinite, [UNSEEN_TASTE * TASTE.figure(metrics).value, UNSEEN_TIMING * timing])))
    if EARLIER.fails(metrics):
        found.append(UNSEEN_EARLIER * EARLIER.figure(metrics).value)
    always = 0 if logged else UNSEEN_MATCHING
    return math.exp(min(found) - always), math.exp(max(found) + always)


def findings(metrics: Sequence[Metric], logged: bool) -> list[Finding]:
    checks = [*_stopping(logged), EARLIER]
    return [
        Finding(check.name, "warn" if check.fails(metrics) else "pass", check.found(metrics))
        for check in checks
        if math.isfinite(check.figure(metrics).value)
    ]
