"""The content of checks.json: what the checks found of a trial. The gates of other commands report `Finding`s too."""

import dataclasses
import shlex
from collections.abc import Collection
from typing import Literal

from liftline.artifacts.trial import Trial
from liftline.config.settings import TrialCheck
from liftline.errors import CheckFailed
from liftline.ingest.features import Feature
from liftline.stats.common.intervals import Metric

# The probability that one kind of check stops a sound trial, so that all together stay under 1 in 1,000.
FALSE_STOP_RATE = 1e-4

Level = Literal["pass", "warn", "stop", "accepted"]


@dataclasses.dataclass(frozen=True)
class Finding:
    """The result of one check.

    Attributes:
        check: The check's name.
        level: What it means for the run. "accepted" is a warning or a stop that --accept overruled.
        message: What was found and what to do about it, in words for the user.
        column: The column that it is about, if the check looks at each of several.
    """

    check: str
    level: Level
    message: str
    column: str | None = None

    @property
    def option(self) -> str | None:
        """What --accept takes to overrule just this finding of a trial, or None if nothing can."""
        name = next((check.option for check in TrialCheck if check == self.check), None)
        return f"{name}:{self.column}" if name and self.column else name

    def with_overrides(self, accept: Collection[str]) -> "Finding":
        """Return the finding as accepted if --accept names it. A stop that stands says how to overrule it."""
        if self.level not in ("warn", "stop") or not (option := self.option):
            return self
        if {option.casefold(), option.partition(":")[0]} & {name.casefold() for name in accept}:
            return dataclasses.replace(self, level="accepted")
        way_out = f" To overrule this check, pass --accept {shlex.quote(option)}." if self.level == "stop" else ""
        return dataclasses.replace(self, message=self.message + way_out)


@dataclasses.dataclass(frozen=True)
class FeatureProfile:
    """A description of one feature in one arm. For a list, the numbers describe its length.

    Attributes:
        feature: The feature's name.
        arm: The arm's label.
        count: The number of rows that have a value.
        missing: The number that have none.
        mean: The mean, unless it would give a few units away.
        deviation: The standard deviation, likewise.
        quantiles: Quantiles of the sampled rows, under names such as "25%".
        commonest: The commonest values, with their shares of the sampled rows.
        screened: Whether all these keep to the disclosure rule, which those of format 1 did not.
    """

    feature: str
    arm: str
    count: int
    missing: int
    mean: float | None
    deviation: float | None
    quantiles: dict[str, float]
    commonest: list[tuple[str, float]]
    screened: bool = False


@dataclasses.dataclass(frozen=True)
class PropensityHistogram:
    """How the estimated propensity for a treated arm is spread, in bins that keep to the disclosure rule.

    Attributes:
        arm: The treated arm. Its propensity is that among the rows of this arm and the control.
        received: The arm of the rows that are counted, which is one of those two.
        edges: The bins' edges.
        shares: Each bin's share of the rows.
    """

    arm: str
    received: str
    edges: list[float]
    shares: list[float]


@dataclasses.dataclass(frozen=True)
class Levels:
    """How a column's values are grouped into levels, within the disclosure rule.

    Attributes:
        feature: The column, and how to read it.
        names: Each level's name, which for a category is its label. The last two are for other values and for blanks.
        values: For a number or a time that has few values, that of each level.
        edges: For one that has many, the largest value of each range but the last.
    """

    feature: Feature
    names: tuple[str, ...]
    values: tuple[float, ...] = ()
    edges: tuple[float, ...] = ()

    @property
    def slices(self) -> list[str]:
        """Each level's `slice` in metrics.csv, such as plan=prepaid."""
        return [f"{self.feature.name}={name}" for name in self.names]


@dataclasses.dataclass(frozen=True)
class Checks:
    """Everything that one pass over a trial finds out. `CheckTrial` gives it, and `PrepareTrial` takes it.

    Attributes:
        trial: The settled trial.
        features: The features, each knowing whether it has missing values.
        binary: Whether every outcome is 0 or 1.
        rows: The numbers of rows that were read, used, sampled, and left out for each reason.
        metrics: The arms' sizes, mean outcomes and average effects, and the AUC of the randomisation test.
        findings: The result of each check.
        profiles: Each feature in each arm.
        mean_weight: The mean sampling weight of the rows in use.
        rows_a_unit: The number of rows in the typical row's cluster or id.
        uneven_arms: Whether some usable stratum lacks a treated arm.
        post_treatment_columns: Other columns that differ by arm, and were taken to be recorded after the treatment.
        overlap: In an observational study, the estimated propensities by arm.
        binary_guardrails: The guardrails that are 0 or 1 in every row.
        segments: The levels of each column of `Trial.segments`.
        main_strata: The keys of the largest strata that are not blocks, largest first, if there are segments.
        segment_metrics: The effects in the segments' levels, and the tests of their differences.
    """

    trial: Trial
    features: tuple[Feature, ...]
    binary: bool
    rows: dict[str, int]
    metrics: list[Metric]
    findings: list[Finding]
    profiles: list[FeatureProfile]
    mean_weight: float
    rows_a_unit: float
    uneven_arms: bool = False
    post_treatment_columns: tuple[str, ...] = ()
    overlap: tuple[PropensityHistogram, ...] = ()
    binary_guardrails: tuple[str, ...] = ()
    segments: tuple[Levels, ...] = ()
    main_strata: tuple[int, ...] = ()
    segment_metrics: tuple[Metric, ...] = ()

    @property
    def stops(self) -> list[str]:
        """The messages of the findings that stop a run."""
        return [finding.message for finding in self.findings if finding.level == "stop"]

    def raise_if_stopped(self, postscript: str = "") -> None:
        """Raise `CheckFailed` with the `stops` and the `postscript`, if there are any."""
        if self.stops:
            raise CheckFailed(" ".join(self.stops) + postscript)
