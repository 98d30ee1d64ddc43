"""What `uplift check` finds: the content of checks.json."""

import dataclasses
from typing import Literal

from liftline.errors import UsageError
from liftline.schemas.features import Feature
from liftline.schemas.trial import Trial
from liftline.stats.intervals import Metric


@dataclasses.dataclass(frozen=True)
class Finding:
    check: str
    level: Literal["pass", "warn", "stop"]
    message: str


@dataclasses.dataclass(frozen=True)
class Profile:
    """One feature in one arm. Of a list, the numbers describe its length."""

    feature: str
    arm: str
    count: int
    missing: int
    mean: float | None
    deviation: float | None
    quantiles: dict[str, float]  # "min" and "max" are exact, the rest from the sample
    commonest: list[tuple[str, float]]  # values with their shares of the sample


@dataclasses.dataclass(frozen=True)
class Checks:
    trial: Trial  # with the labels spelled as in the data
    features: tuple[Feature, ...]
    binary: bool
    rows: dict[str, int]
    metrics: list[Metric]
    findings: list[Finding]
    profiles: list[Profile]
    mean_weight: float
    rows_a_unit: float  # of the typical row's id

    @property
    def stops(self) -> list[str]:
        return [finding.message for finding in self.findings if finding.level == "stop"]

    def raise_if_stopped(self, more: str = "") -> None:
        if self.stops:
            raise UsageError(" ".join(self.stops) + more)
