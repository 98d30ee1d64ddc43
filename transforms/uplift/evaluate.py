"""Evaluate scores in two passes with no sort: one samples them to place the bins, one fills the bins."""

import dataclasses
from collections.abc import Mapping, Sequence

import apache_beam as beam
import numpy as np
import pyarrow as pa

from liftline.errors import UsageError
from liftline.schemas.checks import Checks
from liftline.schemas.features import Feature, Kind
from liftline.schemas.trial import Trial
from liftline.stats import evaluation, strata
from liftline.stats.bins import rank_edges
from liftline.stats.curve import CURVE_BINS, CurveSums
from liftline.stats.hashing import pair_keys
from liftline.stats.intervals import buckets
from liftline.stats.moments import Moments
from liftline.transforms.columns import values
from liftline.transforms.sample import Sample
from liftline.transforms.sums import Summarise, Summary
from liftline.transforms.uplift import check
from liftline.transforms.uplift.arms import Outcomes, Tally
from liftline.transforms.uplift.units import Units

SAMPLED_SCORES = 200_000

# For each model: its score column, or the column for each treated arm.
Models = Mapping[str, str | Mapping[str, str]]


@dataclasses.dataclass(frozen=True)
class Evaluated:
    checks: Checks | None  # unless these are some rows of a trial that was checked whole
    evaluation: evaluation.Evaluation


class EvaluateUplift(beam.PTransform):
    """From record batches to one `Evaluated`. The trial must pass its checks, with the scores as its features.

    Apply it to one PCollection, which the runner then keeps between the passes, or to a pair that read the
    same rows twice. The in-process runner keeps things in memory, so give it a pair for large inputs.
    """

    def __init__(self, trial: Trial, scores: Sequence[str] | Models) -> None:
        super().__init__()
        self._trial = trial
        self._models = scores if isinstance(scores, Mapping) else {column: column for column in scores}

    def expand(self, batches: beam.PCollection | tuple[beam.PCollection, beam.PCollection]) -> beam.PCollection:
        first, second = batches if isinstance(batches, tuple) else (batches, batches)
        arguments = self._trial, self._models
        plan = first | Summarise(_survey, *arguments) | "PlaceBins" >> beam.Map(_plan, *arguments)
        known = beam.pvalue.AsSingleton(plan)
        return second | Summarise(_curve_sums, known) | "Figures" >> beam.Map(_figures, known)


def score_columns(models: Models) -> list[str]:
    return [name for each in models.values() for name in ([each] if isinstance(each, str) else each.values())]


@dataclasses.dataclass(frozen=True)
class _Survey(Summary):
    trial: check.Survey | Tally  # a trial that was checked whole needs only the tally of these rows
    scores: dict[str, Sample]


@dataclasses.dataclass(frozen=True)
class _Plan:
    trial: Trial
    checks: Checks | None
    moments: Moments
    binary: bool
    tail_weight: float
    large_strata: np.ndarray  # their sorted keys
    shifts: strata.ShareShifts
    columns: dict[tuple[str, str], str]  # by (arm, model)
    edges: dict[str, np.ndarray]  # by column


def _as_features(models: Models) -> list[Feature]:
    return [Feature(name, Kind.NUMBER) for name in dict.fromkeys(score_columns(models))]


def _survey(batch: pa.RecordBatch, trial: Trial, models: Models) -> _Survey:
    units = Units.of(batch, trial)
    samples = {}
    for column in score_columns(models):
        score = _scores(units, column)
        row_keys = pair_keys(units.keys, score.view(np.uint64))  # the rows of one id are drawn singly
        samples[column] = Sample.of({"score": score}, row_keys, SAMPLED_SCORES)
    return _Survey(Tally.of(units) if trial.shares else check.surveyed(units, trial, _as_features(models)), samples)


def _plan(survey: _Survey | None, trial: Trial, models: Models) -> _Plan:
    if survey is None:
        raise UsageError("There are no rows to evaluate.")
    if isinstance(survey.trial, Tally):
        outcomes, checks = survey.trial.settle(trial), None
    else:  # a score comes from before the treatment, so it must be balanced as a feature must
        outcomes = survey.trial.tally.settle(trial)
        checks = check.checked(survey.trial, outcomes, _as_features(models), are_scores=True)
        checks.raise_if_stopped()
    trial, large = _with_own_shares(outcomes)
    columns = {
        (arm, model): column if isinstance(column, str) else column[arm]
        for arm in trial.arms
        for model, column in models.items()
    }
    edges = {
        column: rank_edges(sample.rows()["score"].to_numpy(), CURVE_BINS, fine_tails=True)
        for column, sample in survey.scores.items()
    }
    shifts = strata.ShareShifts.of(outcomes.cells, large)
    outcome = outcomes.population, outcomes.binary, outcomes.tail_weight
    return _Plan(trial, checks, *outcome, outcomes.strata[large], shifts, columns, edges)


def _with_own_shares(outcomes: Outcomes) -> tuple[Trial, np.ndarray]:
    """The trial with these rows' own shares in the large strata, and which those are.

    In the others the whole trial's shares count as known, since a few held-out rows may well lack an arm.
    """
    trial, cells, count = outcomes.trial, outcomes.cells, len(outcomes.strata)
    assert trial.shares is not None
    known = trial.shares[outcomes.strata]
    large = ((cells.by_arm(None, count) >= strata.LARGE_ARM) | (known == 0)).all(axis=1) & ~outcomes.blocks
    if not trial.strata or not large.any():
        return trial, np.zeros(count, bool)
    shares = np.where(large[:, np.newaxis], strata.shares_of(cells, count), known)
    return dataclasses.replace(trial, shares=trial.shares.updated(outcomes.strata[large], shares[large])), large


def _curve_sums(batch: pa.RecordBatch, plan: _Plan) -> dict[tuple[str, str], CurveSums]:
    trial = plan.trial
    units = Units.of(batch, trial)
    number, bucket = units.arm.numbered(trial.labels), buckets(units.resampled_keys(trial))
    keys, shares = units.stratum.keys, units.shares(trial) if trial.strata else None
    stratum = np.where(
        np.isin(keys, plan.large_strata), np.searchsorted(plan.large_strata, keys), len(plan.large_strata)
    )
    scores = {column: _scores(units, column) for column in plan.edges}
    sums = {}
    for (arm, model), column in plan.columns.items():
        place, propensity = trial.labels.index(arm), units.logged
        rows = slice(None) if len(trial.arms) == 1 else (number == 0) | (number == place)
        if shares is not None:  # the chances between these two arms, in the strata that have both
            rows = ((number == 0) | (number == place)) & (shares[:, place] > 0)
            propensity = np.where(number > 0, shares[:, place], shares[:, 0]) / (shares[:, 0] + shares[:, place])
        sums[arm, model] = CurveSums.of(
            plan.edges[column],
            scores[column][rows],
            number[rows] > 0,
            units.outcome[rows],
            bucket[rows],
            mass=None if units.weight is None else units.weight[rows],
            propensity=None if propensity is None else propensity[rows],
            strata=(stratum[units.stratum.codes[rows]], plan.shifts.pair(place)) if len(plan.large_strata) else None,
        )
    return sums


def _figures(sums: dict[tuple[str, str], CurveSums], plan: _Plan) -> Evaluated:
    ordered = {key: sums[key] for key in plan.columns}
    return Evaluated(plan.checks, evaluation.evaluate(ordered, plan.moments, plan.binary, plan.tail_weight))


def _scores(units: Units, column: str) -> np.ndarray:
    score = values.numbers(units.batch, column)
    problem = f"The score {column!r} is blank or infinite"
    values.refuse(units.batch, ~np.isfinite(score), problem, "Score every row, or remove those without a score.")
    return score
