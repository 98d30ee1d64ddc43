"""Check a trial in one pass, with exact sums over all rows and hash samples for the rest.

`survey_batch` turns each batch into a `TrialSurvey`. Those are added up, and `run_checks` turns the total into
`Checks`. `CheckTrial` does just that on Beam.
"""

import dataclasses
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from liftline.aggregates import COUNT, DRAW, HashSample, Mergeable, commonest_values
from liftline.artifacts.checks import Checks, FeatureProfile, Finding, Levels
from liftline.artifacts.prepared import MAX_CROSS_FITTED_ROWS
from liftline.artifacts.trial import KeyedRows, Trial
from liftline.config.settings import TrialCheck
from liftline.errors import UsageError
from liftline.ingest import casts, values
from liftline.ingest.features import Feature, Kind
from liftline.stats.common import disclosure
from liftline.stats.common.intervals import Metric
from liftline.stats.common.moments import Moments
from liftline.stats.uplift.effects import ipw_weights
from liftline.uplift import segments
from liftline.uplift.batches import TrialBatch, assign_splits
from liftline.uplift.checks import assignment, named_columns, other_columns, overlap
from liftline.uplift.checks.samples import KEY, OUTCOME, PERSON, STRATUM, WEIGHT, ArmComparison, list_items
from liftline.uplift.levels import find_levels
from liftline.uplift.tally import IS_TEST, UNIT, UNIT_STRATUM, SettledTally, TrialTally, guardrail_metrics

SAMPLED_ROWS = 100_000  # of each arm, or fewer where their features would have more than SAMPLED_VALUES
SAMPLED_VALUES = 4_000_000
MAX_DEALT_UNITS = 200  # of an arm. A hash splits more than that evenly enough

_SEGMENT = "liftline.segment.{}"  # in the sample of rows


@dataclasses.dataclass(frozen=True)
class FeatureSums(Mergeable):
    """The number of rows in which a feature has a value, and the moments of a number or of a list's length."""

    present: int
    moments: Moments

    @classmethod
    def from_column(cls, column: pa.Array) -> "FeatureSums":
        """Sum one batch's values of a feature."""
        if casts.is_text(column.type):
            return cls(pc.not_equal(column, "").true_count, Moments())
        if casts.is_list(column.type):
            lengths = pc.list_value_length(column).to_numpy()
            return cls(int(np.count_nonzero(lengths)), Moments.from_values(lengths))
        moments = Moments.from_values(column.to_numpy())
        return cls(int(moments.count), moments)


@dataclasses.dataclass(frozen=True)
class TrialSurvey(Mergeable):
    """All that the checks need from some batches of a trial. `+` merges two surveys.

    Attributes:
        tally: The sums of the outcome, and the sample of units.
        features: The sums of the features, by (arm, feature).
        rows: A sample of rows with all their columns. Each arm has its own, so a small one is sampled as well as any.
        guardrails: The sums of each guardrail.
    """

    tally: TrialTally
    features: dict[tuple[str, str], FeatureSums]
    rows: dict[str, HashSample]
    guardrails: dict[str, TrialTally]

    @classmethod
    def from_batch(cls, units: TrialBatch, trial: Trial, features: Sequence[Feature]) -> "TrialSurvey":
        """Sum and sample a batch. Its columns that have no role are sampled too."""
        row_keys, weight = units.row_keys(trial), ipw_weights(units.weight, units.logged_propensity)
        design = {
            KEY: units.keys,
            STRATUM: units.stratum.row_keys,
            OUTCOME: units.outcome,
            WEIGHT: np.ones(len(row_keys), np.float32) if weight is None else weight,
            PERSON: units.person_keys(trial),
        }
        named = {feature.name: values.feature_values(units.batch, feature) for feature in features}
        for segment in trial.segments_as(features):
            design[_SEGMENT.format(segment.name)] = values.feature_values(units.batch, segment)
        rows = pa.record_batch(design | named | other_columns.columns_to_sample(units.batch, [*trial.columns, *named]))

        sums: dict[tuple[str, str], FeatureSums] = {}
        samples, limit = {}, min(SAMPLED_ROWS, SAMPLED_VALUES // len(features))
        for label, indices in units.arm.groups():
            of_arm = dict(zip(rows.schema.names, rows.take(indices).columns, strict=True))
            sums |= {(label, name): FeatureSums.from_column(of_arm[name]) for name in named}
            samples[label] = HashSample.from_columns(of_arm, row_keys[indices], limit)
        guardrails = {
            name: TrialTally.from_batch(dataclasses.replace(units, outcome=column), trial, sample_units=False)
            for name, column in zip(trial.guardrails, units.guardrails.T, strict=True)
        }
        return cls(TrialTally.from_batch(units, trial), sums, samples, guardrails)


def survey_batch(batch: pa.RecordBatch, trial: Trial, features: Sequence[Feature]) -> TrialSurvey:
    """Survey one batch of a trial's log."""
    return TrialSurvey.from_batch(TrialBatch.from_batch(batch, trial), trial, features)


def run_checks(survey: TrialSurvey | None, trial: Trial, features: Sequence[Feature]) -> Checks:
    """Settle the design, estimate the average effects and run every check, given the survey of all rows."""
    if survey is None:
        raise UsageError("There are no rows to check.")
    return check_settled(survey, survey.tally.settle(trial), features)


def check_settled(
    survey: TrialSurvey, tally: SettledTally, features: Sequence[Feature], are_scores: bool = False
) -> Checks:
    """Estimate the average effects and run every check.

    Args:
        survey: The survey of all rows.
        tally: Its tally, settled.
        features: The columns that must be balanced between the arms.
        are_scores: Whether those are scores to evaluate. The findings then say so, and those that only concern
            training a model are left out.
    """
    trial, metrics = tally.trial, tally.metrics()
    trimmed = {arm: survey.rows[arm].trimmed() for arm in trial.labels}
    samples = {arm: sample.rows() for arm, sample in trimmed.items()}
    rates = {arm: sample.rate for arm, sample in trimmed.items()}
    comparisons = [ArmComparison.from_samples(samples, rates, arm, trial) for arm in trial.arms]

    profiles = _profile_features(survey, samples, features)
    incomplete = {profile.feature for profile in profiles if profile.missing}
    features = tuple(dataclasses.replace(feature, flag_missing=feature.name in incomplete) for feature in features)

    errors = {metric.arm: metric.estimate.error for metric in metrics if metric.metric == "effect"}
    assignments = [assignment.check_assignment(pair, features, errors[pair.arm]) for pair in comparisons]
    balance, aucs = named_columns.check_balance(comparisons, features, are_scores)
    units = _UnitSummary.from_samples(survey.tally.units, tally)
    findings = [
        *assignment.gravest_findings(assignments),
        *([assignment.check_propensities(tally)] if trial.propensity else []),
        *balance,
        *assignment.check_allocation(tally, units.counts),
        *([] if are_scores else named_columns.check_unlikely_features(samples, features)),
        *(finding for finding in named_columns.check_outcome(tally) if not (are_scores and finding.level == "stop")),
        *assignment.check_arm_sizes(metrics, trial),
        *units.findings,
    ]
    guardrails = {name: tally.with_outcome(sums) for name, sums in survey.guardrails.items()}
    for name, of_guardrail in guardrails.items():
        metrics += guardrail_metrics(name, of_guardrail.estimator(), trial)
        findings += named_columns.check_guardrail(name, of_guardrail)
    is_small = tally.rows["used"] < MAX_CROSS_FITTED_ROWS and trial.first_test_file is None
    checks = Checks(
        trial=dataclasses.replace(trial, fixed_splits=units.fixed_splits, cross_fitted=trial.cross_fitted or is_small),
        features=features,
        binary=tally.outcome.binary,
        rows=tally.rows | {"sampled": sum(map(len, samples.values()))},
        metrics=(_as_raw_differences(metrics) if trial.observational else metrics) + aucs,
        findings=_root_causes([finding.with_overrides(trial.accept) for finding in findings], features),
        profiles=profiles,
        mean_weight=float(tally.cells.mass.sum()) / tally.rows["used"],
        rows_a_unit=units.rows_per_unit,
        uneven_arms=not tally.cluster_counts.all(),
        post_treatment_columns=tuple(dict.fromkeys(name for of_arm in assignments for name in of_arm.post_treatment)),
        binary_guardrails=tuple(name for name, sums in guardrails.items() if sums.outcome.binary),
        segments=_find_segments(trimmed.values(), trial.segments_as(features)),
        main_strata=segments.main_strata(tally) if trial.segments else (),
    )
    return overlap.check_overlap(checks, samples) if trial.observational else checks


@dataclasses.dataclass(frozen=True)
class _UnitSummary:
    """What the sample of clusters or ids shows.

    Attributes:
        findings: Those about repeated ids and the clusters' sizes.
        counts: The number of independent draws that went to each arm, or numbers in proportion to those.
        rows_per_unit: The number of rows in the typical row's unit.
        fixed_splits: The value for `Trial.fixed_splits`.
    """

    findings: list[Finding]
    counts: np.ndarray
    rows_per_unit: float
    fixed_splits: KeyedRows

    @classmethod
    def from_samples(cls, samples: Mapping[str, HashSample], tally: SettledTally) -> "_UnitSummary":
        trial, cells = tally.trial, tally.cells
        effective_rows = tally.sum_by_arm(cells.mass)
        if trial.weight:  # Kish's effective sample size
            effective_rows *= cells.weight.sum() ** 2 / cells.squares.sum() / effective_rows.sum()
        if not trial.unit:
            return cls([], effective_rows, 1.0, trial.fixed_splits)

        trimmed = [samples[arm].trimmed() for arm in trial.labels]
        rate = min(sample.rate for sample in trimmed)
        by_arm = [sample.below(rate) for sample in trimmed]
        sizes = _unit_sizes(pa.concat_tables(by_arm))
        rows_per_unit = float(sizes @ sizes / sizes.sum())
        findings = named_columns.check_ids(by_arm, sizes, rate < 1, trial)
        if trial.cluster and not (trial.crossover or trial.weight or trial.propensity or trial.observational):
            findings += assignment.check_cluster_sizes([_unit_sizes(units) for units in by_arm], trial)

        counts = effective_rows / rows_per_unit
        if rows_per_unit == 1 or trial.crossover:
            return cls(findings, counts, rows_per_unit, trial.fixed_splits)
        if not trial.weight:
            counts = np.array([len(units[UNIT].unique()) for units in by_arm], float)
        return cls(findings, counts, rows_per_unit, _deal_few_units([sample.table for sample in trimmed], trial))


def _find_segments(by_arm: Collection[HashSample], columns: Sequence[Feature]) -> tuple[Levels, ...]:
    """Group each segment's values into levels, on a sample that has every arm at the same rate."""
    if not columns:
        return ()
    rate = min(sample.rate for sample in by_arm)
    rows = pa.concat_tables((sample.below(rate) for sample in by_arm), promote_options="permissive").sort_by(DRAW)
    persons = rows[PERSON].to_numpy()
    return tuple(
        find_levels(column, rows[_SEGMENT.format(column.name)].combine_chunks(), persons) for column in columns
    )


def _unit_sizes(units: pa.Table) -> np.ndarray:
    """Return the number of rows of each distinct unit in a sample of units."""
    return np.bincount(np.unique(units[UNIT].to_numpy(), return_inverse=True)[1], units[COUNT].to_numpy())


def _deal_few_units(by_arm: Sequence[pa.Table], trial: Trial) -> KeyedRows:
    """Deal out the units of the arms that have few, and the blocks if those are few."""
    groups, blocks = [], []
    for units in by_arm:
        strata, to_split = units[UNIT_STRATUM].to_numpy(), ~units[IS_TEST].to_numpy()
        is_block = trial.is_block(strata)
        blocks.append(strata[is_block & to_split])
        groups.append(np.unique(units[UNIT].to_numpy()[~is_block & to_split]))
    few = [group for group in (*groups, np.unique(np.concatenate(blocks))) if 0 < len(group) <= MAX_DEALT_UNITS]
    return assign_splits(few, with_test=trial.first_test_file is None) if few else trial.fixed_splits


def _profile_features(
    survey: TrialSurvey, samples: Mapping[str, pa.Table], features: Sequence[Feature]
) -> list[FeatureProfile]:
    rows = {arm: survey.tally.cells.count_rows(arm) for arm in samples}
    return [
        _profile_feature(feature, arm, rows[arm], survey.features[arm, feature.name], sample)
        for feature in features
        for arm, sample in samples.items()
    ]


def _profile_feature(feature: Feature, arm: str, rows: int, sums: FeatureSums, sample: pa.Table) -> FeatureProfile:
    """Describe a feature in an arm of so many `rows`, within the disclosure rule."""
    column, units = sample[feature.name].combine_chunks(), sample[PERSON].to_numpy()
    if feature.is_list:
        numbers = pc.list_value_length(column).to_numpy()
        commonest = commonest_values(list_items(column), units.repeat(numbers))
    else:
        numbers = np.full(len(column), np.nan) if feature.kind is Kind.CATEGORY else column.to_numpy()
        commonest = commonest_values(column, units)
    mean = deviation = None
    if disclosure.may_show_moments(numbers, units, sums.moments):
        mean, deviation = disclosure.safe_mean(sums.moments.mean), sums.moments.deviation
    quantiles, missing = disclosure.safe_quantiles(numbers, units), rows - sums.present
    return FeatureProfile(
        feature.name, arm, sums.present, missing, mean, deviation, quantiles, commonest, screened=True
    )


def _root_causes(findings: list[Finding], features: Sequence[Feature]) -> list[Finding]:
    """Return the findings without those that merely follow from another, and would mislead."""
    results = {(finding.check, finding.level) for finding in findings}
    if results & {(TrialCheck.CLUSTERS, "stop"), (TrialCheck.PROPENSITIES, "stop")}:
        effects = TrialCheck.RANDOMISATION, TrialCheck.AFTER_TREATMENT, TrialCheck.ALLOCATION, TrialCheck.SHARES
        return [finding for finding in findings if finding.check not in effects]
    if results & {(TrialCheck.RANDOMISATION, "stop"), (TrialCheck.RANDOMISATION, "accepted")}:
        names = {None, *(feature.name for feature in features)}
        return [finding for finding in findings if not (finding.check == TrialCheck.SHARES and finding.column in names)]
    return findings


def _as_raw_differences(metrics: list[Metric]) -> list[Metric]:
    """Rename the metrics, since without random assignment a difference in means must not pass for an effect."""
    names = {"rows": "rows", "share": "share", "mean_outcome": "raw_mean", "effect": "raw_difference"}
    return [dataclasses.replace(metric, metric=names[metric.metric]) for metric in metrics if metric.metric in names]
