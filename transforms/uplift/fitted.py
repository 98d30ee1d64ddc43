"""A run's own rows, scored: the test rows to keep, and the sums that adjust the average effect."""

import dataclasses
import functools
from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from liftline.schemas.checks import Checks, Finding
from liftline.schemas.features import Kind
from liftline.schemas.trial import Split, Trial
from liftline.stats.effects import OutcomeSums, adjusted_means, effect_metrics
from liftline.stats.intervals import Metric, buckets
from liftline.transforms.columns import values
from liftline.transforms.sums import Summary
from liftline.transforms.uplift.arms import Tally
from liftline.transforms.uplift.held_out import ARM, COLUMN, LOGGED, OUTCOME, ROBUST, STRATUM, UNIT, WEIGHT
from liftline.transforms.uplift.score import Scored
from liftline.transforms.uplift.units import Units

LEAST_PROPENSITY = 0.02  # an estimate below this is raised to it, and counts as a lack of overlap
WARN_NO_OVERLAP, STOP_NO_OVERLAP = 0.05, 0.5


@dataclasses.dataclass(frozen=True)
class Fitted:
    """The trial's rows of a batch, with predictions from networks that did not train on them."""

    trial: Trial
    units: Units
    scored: Scored
    arm: np.ndarray
    test: np.ndarray  # indices into `units`
    outcomes: np.ndarray  # [row, arm]
    propensities: np.ndarray | None  # likewise, if they were estimated

    @classmethod
    def of(cls, scored: Scored, checks: Checks) -> "Fitted":
        units, estimated = scored.units, scored.cross_fitted
        assert units
        test = np.flatnonzero(units.split(checks.trial) == Split.TEST)
        propensities = estimated["propensities"][units.rows] if checks.trial.observational else None
        arm = units.arm.numbered(checks.trial.labels)
        return cls(checks.trial, units, scored, arm, test, estimated["outcomes"][units.rows], propensities)

    def own(self, by_arm: np.ndarray) -> np.ndarray:
        return np.take_along_axis(by_arm, self.arm[:, np.newaxis], 1)[:, 0].astype(np.float64)

    @functools.cached_property
    def errors(self) -> Units:
        """The units with the prediction's error as their outcome, and any estimated propensity as if logged."""
        units = dataclasses.replace(self.units, outcome=self.units.outcome - self.own(self.outcomes))
        if self.propensities is None:
            return units
        return dataclasses.replace(units, logged=np.maximum(self.own(self.propensities), LEAST_PROPENSITY))

    @functools.cached_property
    def robust(self) -> np.ndarray:
        """For each [test row, arm], a noisy outcome whose mean is right if the predictions or propensities are."""
        errors = self.errors
        chance = errors.propensity(self.trial) if self.propensities is None else errors.logged
        robust = self.outcomes[self.test].astype(np.float64)
        robust[np.arange(len(self.test)), self.arm[self.test]] += (errors.outcome / chance)[self.test]
        return robust


def held_out_rows(fitted: Fitted, checks: Checks, kept: Mapping[str, pa.DataType]) -> pa.RecordBatch | None:
    """As `liftline.transforms.uplift.held_out` describes them."""
    units, test = fitted.units, fitted.test
    scores, raw = fitted.scored.scores.take(units.rows[test]), units.batch.take(test)
    design = {WEIGHT: units.weight, LOGGED: units.logged}
    numeric = [feature.name for feature in checks.features if feature.kind is Kind.NUMBER]
    columns = {
        UNIT: (units.keys[test] >> np.uint64(5)).view(np.int64),  # short enough to be keyed as a number
        ARM: units.arm[test].arrow(),
        STRATUM: units.stratum[test].arrow(),
        OUTCOME: units.outcome[test],
        **{name: column[test] for name, column in design.items() if column is not None},
        **dict(zip(scores.schema.names, scores.columns, strict=True)),
        **{ROBUST.format(arm): column for arm, column in enumerate(fitted.robust.T)},
        **{COLUMN.format(name): values.unchanged(raw, name, kind) for name, kind in kept.items()},
        **{
            COLUMN.format(name): pa.array(values.numbers(raw, name), pa.float32(), from_pandas=True) for name in numeric
        },
    }
    return pa.record_batch(columns) if len(test) else None


@dataclasses.dataclass(frozen=True)
class Adjustment(Summary):
    """Sums over all rows for the regression-adjusted effects."""

    errors: Tally
    predicted: dict[str, OutcomeSums]
    without_overlap: int

    @classmethod
    def of(cls, fitted: Fitted, checks: Checks) -> "Adjustment":
        bucket, weight = buckets(fitted.units.keys), fitted.units.weight
        by_arm = zip(checks.trial.labels, fitted.outcomes.T, strict=True)
        predicted = {arm: OutcomeSums.of(bucket, outcomes, weight) for arm, outcomes in by_arm}
        scarce = 0 if fitted.propensities is None else (fitted.propensities < LEAST_PROPENSITY).any(axis=1).sum()
        return cls(Tally.of(fitted.errors), predicted, int(scarce))

    def metrics(self, checks: Checks) -> list[Metric]:
        """Without random assignment these are the only effects there are; with it they stand beside the plain ones."""
        errors = self.errors.settle(checks.trial)
        found = effect_metrics(adjusted_means(errors.arms, self.predicted), errors.arms, errors.moments.lump)
        adjusted = [dataclasses.replace(each, metric="effect_adjusted") for each in found if each.metric == "effect"]
        return found + adjusted if checks.trial.observational else adjusted

    def overlap(self, checks: Checks) -> Finding:
        share = self.without_overlap / checks.rows["used"]
        message = f"{share:.1%} of rows had an estimated chance below {LEAST_PROPENSITY:.0%} of one of the arms."
        if share > STOP_NO_OVERLAP:
            fix = "Keep only rows that could have received every arm, and leave out features that came after treatment."
            return Finding("Overlap", "stop", f"{message} The arms are too unlike to compare. {fix}")
        if share > WARN_NO_OVERLAP:
            return Finding("Overlap", "warn", f"{message} For them the effects rest on the model, not on like rows.")
        return Finding("Overlap", "pass", message)
