"""Evaluate scores by their uplift curves, in two passes over the rows and with no sort.

    pass 1:  survey_scores -> (+) -> plan_curves      checks the trial, and places the bins on a sample of the scores
    pass 2:  sum_curves    -> (+) -> evaluate_sums    fills the bins, and computes the curves and their metrics

`EvaluateUplift` runs these steps on Beam. The estimators are in `liftline.stats.uplift.curves`.
"""

import dataclasses
from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from liftline.aggregates import HashSample, Mergeable
from liftline.artifacts.checks import Checks
from liftline.artifacts.trial import Trial
from liftline.errors import UsageError
from liftline.ingest import values
from liftline.ingest.features import Feature, Kind
from liftline.stats.common.bins import quantile_edges
from liftline.stats.common.hashing import pair_keys
from liftline.stats.common.intervals import jackknife_buckets
from liftline.stats.uplift.curves import CURVE_BINS, CurveEvaluation, CurveSums, evaluate_curves
from liftline.stats.uplift.strata import LARGE_ARM, ShareShifts, arm_shares
from liftline.uplift.batches import TrialBatch
from liftline.uplift.checks.survey import TrialSurvey, check_settled
from liftline.uplift.tally import OutcomeShape, SettledTally, TrialTally

SAMPLED_SCORES = 200_000

# For each model: its score column, or its column for each treated arm.
ScoreColumns = Mapping[str, str | Mapping[str, str]]


@dataclasses.dataclass(frozen=True)
class UpliftEvaluation:
    """The result of `EvaluateUplift`.

    Attributes:
        checks: The trial's checks, with the scores as its features. None if the trial was given settled, which means
            that these are some rows of a trial that was checked whole.
        evaluation: The `metrics` and the `curves` of every score.
    """

    checks: Checks | None
    evaluation: CurveEvaluation


@dataclasses.dataclass(frozen=True)
class ScoreSurvey(Mergeable):
    """What the first pass gathers.

    Attributes:
        trial: The survey for the checks or, if the trial was checked whole before, only the tally of these rows.
        scores: A sample of each score column.
    """

    trial: TrialSurvey | TrialTally
    scores: dict[str, HashSample]


@dataclasses.dataclass(frozen=True)
class CurvePlan:
    """What the first pass tells the second.

    Attributes:
        trial: The settled trial, with these rows' own shares in the large strata.
        checks: As in `UpliftEvaluation`.
        outcome: The distribution of the outcome.
        large_strata: The sorted keys of the large strata.
        shifts: How the jackknife re-estimates their shares.
        columns: The score column of each curve, by (arm, model).
        edges: The edges of each score column's bins.
    """

    trial: Trial
    checks: Checks | None
    outcome: OutcomeShape
    large_strata: np.ndarray
    shifts: ShareShifts
    columns: dict[tuple[str, str], str]
    edges: dict[str, np.ndarray]


def column_names(models: ScoreColumns) -> list[str]:
    """Return the distinct score columns of all models."""
    by_model = ([column] if isinstance(column, str) else column.values() for column in models.values())
    return list(dict.fromkeys(name for names in by_model for name in names))


def survey_scores(batch: pa.RecordBatch, trial: Trial, models: ScoreColumns) -> ScoreSurvey:
    """Survey one batch, and sample its scores."""
    units, samples = TrialBatch.from_batch(batch, trial), {}
    for column in column_names(models):
        score = read_scores(units, column)
        row_keys = pair_keys(units.keys, score.view(np.uint64))  # the rows of one id are drawn singly
        samples[column] = HashSample.from_columns({"score": score}, row_keys, SAMPLED_SCORES)
    if trial.is_settled:
        return ScoreSurvey(TrialTally.from_batch(units, trial), samples)
    return ScoreSurvey(TrialSurvey.from_batch(units, trial, _as_features(models)), samples)


def plan_curves(survey: ScoreSurvey | None, trial: Trial, models: ScoreColumns) -> CurvePlan:
    """Check the trial and place the bins, given the survey of all rows. A finding that stops raises `UsageError`."""
    if survey is None:
        raise UsageError("There are no rows to evaluate.")
    if isinstance(survey.trial, TrialTally):
        tally, checks = survey.trial.settle(trial), None
    else:  # a score comes from before the treatment, so it must be balanced as a feature must
        tally = survey.trial.tally.settle(trial)
        checks = check_settled(survey.trial, tally, _as_features(models), are_scores=True)
        checks.raise_if_stopped()
    trial, large = _with_own_shares(tally)
    columns = {
        (arm, model): column if isinstance(column, str) else column[arm]
        for arm in trial.arms
        for model, column in models.items()
    }
    edges = {
        column: quantile_edges(sample.rows()["score"].to_numpy(), CURVE_BINS, fine_tails=True)
        for column, sample in survey.scores.items()
    }
    shifts = ShareShifts.from_cells(tally.cells, large)
    return CurvePlan(trial, checks, tally.outcome, tally.stratum_keys[large], shifts, columns, edges)


def sum_curves(batch: pa.RecordBatch, plan: CurvePlan) -> dict[tuple[str, str], CurveSums]:
    """Return one batch's sums for each curve, by (arm, model)."""
    trial, large = plan.trial, plan.large_strata
    units = TrialBatch.from_batch(batch, trial)
    received, bucket = units.arm.indices_in(trial.labels), jackknife_buckets(units.resampling_keys(trial))
    keys, shares = units.stratum.name_keys, units.shares(trial) if trial.strata else None
    large_index = np.where(np.isin(keys, large), np.searchsorted(large, keys), len(large))
    scores = {column: read_scores(units, column) for column in plan.edges}
    sums = {}
    for (arm, model), column in plan.columns.items():
        number, propensity = trial.labels.index(arm), units.logged_propensity
        rows = slice(None) if len(trial.arms) == 1 else (received == 0) | (received == number)
        if shares is not None:  # the propensities between these two arms, in the strata that have both
            rows = ((received == 0) | (received == number)) & (shares[:, number] > 0)
            propensity = np.where(received > 0, shares[:, number], shares[:, 0]) / (shares[:, 0] + shares[:, number])
        sums[arm, model] = CurveSums.from_rows(
            plan.edges[column],
            scores[column][rows],
            received[rows] > 0,
            units.outcome[rows],
            bucket[rows],
            mass=None if units.weight is None else units.weight[rows],
            propensity=None if propensity is None else propensity[rows],
            strata=(large_index[units.stratum.codes[rows]], plan.shifts.for_arm(number)) if len(large) else None,
        )
    return sums


def evaluate_sums(
    sums: Mapping[tuple[str, str], CurveSums], plan: CurvePlan, out_of_fold: bool = False
) -> UpliftEvaluation:
    """Compute the curves and their metrics, given the sums of all rows. `out_of_fold` is as in `evaluate_curves`."""
    ordered, outcome = {key: sums[key] for key in plan.columns}, plan.outcome
    evaluation = evaluate_curves(
        ordered, outcome.population, outcome.binary, outcome.tail_weight, out_of_fold, plan.trial.direction
    )
    return UpliftEvaluation(plan.checks, evaluation)


def _with_own_shares(tally: SettledTally) -> tuple[Trial, np.ndarray]:
    """Return the trial with these rows' own shares in the large strata, and for each stratum whether it is large.

    In the others the whole trial's shares count as known, since a few held-out rows may well lack an arm.
    """
    trial, keys = tally.trial, tally.stratum_keys
    known = trial.stratum_shares(keys)
    large = ((tally.cluster_counts >= LARGE_ARM) | (known == 0)).all(axis=1) & ~trial.is_block(keys)
    if not trial.strata or not large.any():
        return trial, np.zeros(len(keys), bool)
    assert trial.shares is not None
    own = arm_shares(tally.cells, len(keys))[large]
    return dataclasses.replace(trial, shares=trial.shares.updated(keys[large], own)), large


def _as_features(models: ScoreColumns) -> list[Feature]:
    return [Feature(name, Kind.NUMBER) for name in column_names(models)]


def read_scores(units: TrialBatch, column: str) -> np.ndarray:
    """Return a column of scores. A blank or infinite one raises a `UsageError` that names its row."""
    score = values.numbers(units.batch, column)
    problem, fix = f"The score {column!r} is blank or infinite", "Score every row, or remove those without a score."
    values.refuse_rows(units.batch, ~np.isfinite(score), problem, fix)
    return score
