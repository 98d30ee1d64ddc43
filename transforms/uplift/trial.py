"""The PTransforms that check a trial and evaluate scores on it. Neither loads TensorFlow."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import apache_beam as beam

from liftline.artifacts.checks import Checks
from liftline.artifacts.trial import Trial
from liftline.ingest.features import Feature
from liftline.transforms.combiners import Summarise
from liftline.uplift.checks.survey import run_checks, survey_batch
from liftline.uplift.score_evaluation import (
    CurvePlan,
    ScoreColumns,
    UpliftEvaluation,
    evaluate_sums,
    plan_curves,
    sum_curves,
    survey_scores,
)
from liftline.uplift.segments import sum_segments, with_segments

# One PCollection, which the runner keeps between two passes, or a pair that read the same rows twice.
TwoPasses: TypeAlias = beam.PCollection | tuple[beam.PCollection, beam.PCollection]


class CheckTrial(beam.PTransform):
    """Check a trial and estimate its average effects, in one pass.

    It takes Arrow record batches and gives one `Checks`. It looks at all their columns, also those that have no role.
    A check that fails does not raise: see `Checks.stops`.

    A trial with `segments` takes a second pass, as `EvaluateUplift` does. That needs no features.

    Args:
        trial: The trial's columns and design.
        features: A `liftline.Feature` for each column that was known before the treatment.
    """

    def __init__(self, trial: Trial, features: Sequence[Feature]) -> None:
        super().__init__()
        self._trial, self._features = trial, tuple(features)

    def expand(self, batches: TwoPasses) -> beam.PCollection:
        """Return a collection of one `Checks`."""
        first, second = batches if isinstance(batches, tuple) else (batches, batches)
        survey = first | Summarise(survey_batch, self._trial, self._features)
        checks = survey | "RunChecks" >> beam.Map(run_checks, self._trial, self._features)
        return _add_segments(checks, second) if self._trial.segments and not self._trial.observational else checks


class EvaluateUplift(beam.PTransform):
    """Compute the uplift curves of scores, and their metrics with intervals, in two passes.

    It takes Arrow record batches and gives one `UpliftEvaluation`. The trial must pass its checks, with the scores as
    its features.

    Apply it to one PCollection, which the runner then keeps between the passes, or to a pair that read the same rows
    twice. The `direct` runner keeps things in memory, so give it a pair for large inputs.

    Args:
        trial: The trial's columns and design.
        scores: The columns that hold scores, where higher means treat first. Or, by a model's name, its one column or
            its column for each treated arm.
        out_of_fold: Whether the scores come from cross-validation on these same rows, which widens the intervals.
    """

    def __init__(self, trial: Trial, scores: Sequence[str] | ScoreColumns, out_of_fold: bool = False) -> None:
        super().__init__()
        self._trial, self._out_of_fold = trial, out_of_fold
        self._models = scores if isinstance(scores, Mapping) else {column: column for column in scores}

    def expand(self, batches: TwoPasses) -> beam.PCollection:
        """Return a collection of one `UpliftEvaluation`."""
        first, second = batches if isinstance(batches, tuple) else (batches, batches)
        survey = first | Summarise(survey_scores, self._trial, self._models)
        plans = survey | "PlanCurves" >> beam.Map(plan_curves, self._trial, self._models)
        plan = beam.pvalue.AsSingleton(plans)
        sums = second | Summarise(sum_curves, plan)
        evaluated = sums | "EvaluateCurves" >> beam.Map(evaluate_sums, plan, self._out_of_fold)
        if not self._trial.segments or self._trial.is_settled or self._trial.observational:
            return evaluated
        checks = _add_segments(plans | "Checks" >> beam.Map(_checks_of), second)
        return evaluated | "Join segments" >> beam.Map(_with_checks, beam.pvalue.AsSingleton(checks))


def _add_segments(checks: beam.PCollection, batches: beam.PCollection) -> beam.PCollection:
    """Return the `Checks` with the effects in their segments, from another pass over the trial's `batches`."""
    planned = beam.pvalue.AsSingleton(checks)
    return batches | Summarise(sum_segments, planned) | "EstimateSegments" >> beam.Map(with_segments, planned)


def _checks_of(plan: CurvePlan) -> Checks:
    assert plan.checks
    return plan.checks


def _with_checks(evaluated: UpliftEvaluation, checks: Checks) -> UpliftEvaluation:
    checks.raise_if_stopped()
    return dataclasses.replace(evaluated, checks=checks)
