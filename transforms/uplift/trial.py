"""The PTransforms that check a trial and evaluate scores on it. Neither loads TensorFlow."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import apache_beam as beam

from liftline.artifacts.trial import Trial
from liftline.ingest.features import Feature
from liftline.transforms.combiners import Summarise
from liftline.uplift.checks.survey import run_checks, survey_batch
from liftline.uplift.score_evaluation import ScoreColumns, evaluate_sums, plan_curves, sum_curves, survey_scores

# One PCollection, which the runner keeps between two passes, or a pair that read the same rows twice.
TwoPasses: TypeAlias = beam.PCollection | tuple[beam.PCollection, beam.PCollection]


class CheckTrial(beam.PTransform):
    """Check a trial and estimate its average effects, in one pass.

    It takes Arrow record batches and gives one `Checks`. It looks at all their columns, also those that have no role.
    A check that fails does not raise: see `Checks.stops`.

    Args:
        trial: The trial's columns and design.
        features: A `liftline.Feature` for each column that was known before the treatment.
    """

    def __init__(self, trial: Trial, features: Sequence[Feature]) -> None:
        super().__init__()
        self._trial, self._features = trial, tuple(features)

    def expand(self, batches: beam.PCollection) -> beam.PCollection:
        """Return a collection of one `Checks`."""
        survey = batches | Summarise(survey_batch, self._trial, self._features)
        return survey | "RunChecks" >> beam.Map(run_checks, self._trial, self._features)


class EvaluateUplift(beam.PTransform):
    """Compute the uplift curves of scores, and their metrics with intervals, in two passes.

    It takes Arrow record batches and gives one `UpliftEvaluation`. The trial must pass its checks, with the scores as
    its features.

    Apply it to one PCollection, which the runner then keeps between the passes, or to a pair that read the same rows
    twice. The in-process runner keeps things in memory, so give it a pair for large inputs.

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
        plan = beam.pvalue.AsSingleton(survey | "PlanCurves" >> beam.Map(plan_curves, self._trial, self._models))
        sums = second | Summarise(sum_curves, plan)
        return sums | "EvaluateCurves" >> beam.Map(evaluate_sums, plan, self._out_of_fold)
