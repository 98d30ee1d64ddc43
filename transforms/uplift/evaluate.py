"""Evaluate scores in two passes with no sort: one samples them to place the bins, one fills the bins."""

import dataclasses
from collections.abc import Mapping, Sequence

import apache_beam as beam
import numpy as np
import pyarrow as pa

from liftline.errors import UsageError
from liftline.schemas.trial import Trial
from liftline.stats import evaluation
from liftline.stats.bins import rank_edges
from liftline.stats.curve import CURVE_BINS, CurveSums
from liftline.stats.hashing import pair_keys
from liftline.stats.intervals import buckets
from liftline.transforms.columns import values
from liftline.transforms.sample import Sample
from liftline.transforms.sums import Summarise, Summary
from liftline.transforms.uplift.arms import Outcomes, Tally
from liftline.transforms.uplift.units import Units

SAMPLED_SCORES = 200_000

# For each model: its score column, or the column for each treated arm.
Models = Mapping[str, str | Mapping[str, str]]


@dataclasses.dataclass(frozen=True)
class Evaluated:
    outcomes: Outcomes
    evaluation: evaluation.Evaluation


class EvaluateUplift(beam.PTransform):
    """From record batches to one `Evaluated`.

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
    tally: Tally
    scores: dict[str, Sample]


@dataclasses.dataclass(frozen=True)
class _Plan:
    outcomes: Outcomes
    columns: dict[tuple[str, str], str]  # by (arm, model)
    edges: dict[str, np.ndarray]  # by column


def _survey(batch: pa.RecordBatch, trial: Trial, models: Models) -> _Survey:
    units = Units.of(batch, trial)
    samples = {}
    for column in score_columns(models):
        score = _scores(units, column)
        row_keys = pair_keys(units.keys, score.view(np.uint64))  # the rows of one id are drawn singly
        samples[column] = Sample.of({"score": score}, row_keys, SAMPLED_SCORES)
    return _Survey(Tally.of(units), samples)


def _plan(survey: _Survey | None, trial: Trial, models: Models) -> _Plan:
    if survey is None:
        raise UsageError("There are no rows to evaluate.")
    outcomes = survey.tally.settle(trial)
    if trial.shares is None:  # else these are some rows of a trial that was checked whole
        survey.tally.check_propensities(outcomes.trial)
    columns = {
        (arm, model): column if isinstance(column, str) else column[arm]
        for arm in outcomes.trial.arms
        for model, column in models.items()
    }
    edges = {
        column: rank_edges(sample.rows()["score"].to_numpy(), CURVE_BINS, fine_tails=True)
        for column, sample in survey.scores.items()
    }
    return _Plan(outcomes, columns, edges)


def _curve_sums(batch: pa.RecordBatch, plan: _Plan) -> dict[tuple[str, str], CurveSums]:
    trial = plan.outcomes.trial
    units = Units.of(batch, trial)
    stratum = units.stratum.numbered(list(trial.shares or ()))
    number, bucket = units.arm.numbered(trial.labels), buckets(units.keys)
    propensity = units.propensity(trial) if trial.strata else units.logged
    scores = {column: _scores(units, column) for column in plan.edges}
    sums = {}
    for (arm, model), column in plan.columns.items():
        rows = slice(None) if len(trial.arms) == 1 else (number == 0) | (number == trial.labels.index(arm))
        sums[arm, model] = CurveSums.of(
            plan.edges[column],
            scores[column][rows],
            number[rows] > 0,
            units.outcome[rows],
            bucket[rows],
            mass=None if units.weight is None else units.weight[rows],
            propensity=None if propensity is None else propensity[rows],
            strata=(stratum[rows], plan.outcomes.strata.pair(trial.labels.index(arm))) if trial.strata else None,
        )
    return sums


def _figures(sums: dict[tuple[str, str], CurveSums], plan: _Plan) -> Evaluated:
    ordered = {key: sums[key] for key in plan.columns}
    return Evaluated(plan.outcomes, evaluation.evaluate(ordered, plan.outcomes.moments.lump))


def _scores(units: Units, column: str) -> np.ndarray:
    score = values.numbers(units.batch, column)
    problem = f"The score {column!r} is blank or infinite"
    values.refuse(units.batch, ~np.isfinite(score), problem, "Score every row, or remove those without a score.")
    return score
