"""The uplift curves and the `gain` of rows in memory, by the steps with which `uplift evaluate` computes them."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from liftline.aggregates import add
from liftline.artifacts.prepared import NO_FOLD
from liftline.artifacts.trial import Trial
from liftline.errors import UsageError, quote_names
from liftline.stats.uplift.curves import CurveEvaluation
from liftline.uplift import held_out
from liftline.uplift.aipw import CrossFittedBatch
from liftline.uplift.batches import TrialBatch
from liftline.uplift.estimator.inputs import FeatureTable, TrialColumns, to_batches
from liftline.uplift.estimator.session import reworded
from liftline.uplift.score_evaluation import ScoreColumns, evaluate_sums, plan_curves, sum_curves, survey_scores
from liftline.uplift.tally import TrialTally

if TYPE_CHECKING:
    from liftline.uplift.scorer import Scorer

_MODEL = "model"


def gain_score(
    y: Any,
    uplift: Any,
    treatment: Any = None,
    *,
    control: str | float | None = None,
    sample_weight: Any = None,
    cluster: Any = None,
    strata: Any = None,
    propensity: Any = None,
    minimize: bool = False,
) -> float:
    """Return the `gain` of anyone's scores, on rows of a randomised trial that their model did not train on.

    The estimand is the integral over q from 0 to 1 of q * (the average effect among the top share q - that among all):
    the Qini coefficient of Yadlowsky et al. (2021). It is 0 for scores that say nothing, and higher is better.
    `liftline.uplift.evaluate` gives the same figure with its interval, and checks the trial too.

    Args:
        y: Each row's outcome, as for `UpliftModel.fit`.
        uplift: Each row's score, where higher means treat first. With several treated arms it may have a column for
            each, named `uplift_ARM` or in the sorted order of the arms.
        treatment: Each row's arm.
        control: The label of the control arm, if it cannot be inferred.
        sample_weight: How many units each row stands for.
        cluster: The unit that was randomised.
        strata: The groups within which all rows had the same propensities.
        propensity: Each row's logged probability of the arm that it received.
        minimize: A lower outcome is better, so the gain is in its reduction.

    Returns:
        The gain or, with several treated arms, the mean of theirs.
    """
    arguments = {"y": y, "treatment": treatment, "sample_weight": sample_weight, "cluster": cluster}
    with reworded():
        scores = FeatureTable.from_scores(uplift)
        arguments |= {"strata": strata, "propensity": propensity}
        columns = TrialColumns.from_arguments(arguments, len(scores.table), scores.index, of="uplift")
        trial, table = columns.declare(control, scores.table, minimize=minimize)
        (batch,) = to_batches(table, whole=True)
        trial = settle(batch, trial)
        return _mean_gain(evaluate([batch], trial, {_MODEL: _columns_by_arm(scores, trial)}))


def settle(batch: pa.RecordBatch, trial: Trial) -> Trial:
    """Return the trial with the labels and the shares of these rows, without checking it."""
    return TrialTally.from_batch(TrialBatch.from_batch(batch, trial), trial).settle(trial).trial


def evaluate(
    batches: Sequence[pa.RecordBatch], trial: Trial, models: ScoreColumns, out_of_fold: bool = False
) -> CurveEvaluation:
    """Return the curves of some scores and their metrics, as `EvaluateUplift` does. The trial must be settled."""
    survey = functools.reduce(add, (survey_scores(batch, trial, models) for batch in batches))
    plan = plan_curves(survey, trial, models)
    sums = functools.reduce(add, (sum_curves(batch, plan) for batch in batches))
    return evaluate_sums(sums, plan, out_of_fold).evaluation


def evaluate_held_out(
    batches: Sequence[pa.RecordBatch], trial: Trial, models: ScoreColumns, out_of_fold: bool = False
) -> CurveEvaluation:
    """Return `evaluate` of a trial's `held_out_rows`. Those of an observational study go by their AIPW scores."""
    evaluations = []
    for comparison in trial.comparisons:
        rows = [held_out.as_randomised(batch, trial, comparison) if trial.observational else batch for batch in batches]
        evaluations.append(evaluate(rows, held_out.as_trial(comparison), models, out_of_fold))
    return functools.reduce(add, evaluations)


def model_gain(scorer: "Scorer", batch: pa.RecordBatch, trial: Trial) -> float:
    """Return the gain of a model on rows that it has not seen. The trial must be settled, with the model's arms."""
    trial = dataclasses.replace(trial, cross_fitted=True)  # so that all rows count as held out
    scored = scorer.score(batch, np.full(len(batch), NO_FOLD, np.int32))
    scored = dataclasses.replace(scored, units=TrialBatch.from_batch(batch, trial))
    rows = held_out.held_out_rows(CrossFittedBatch.from_scored(scored, trial), (), {})
    columns = {arm: held_out.PUBLISHED.format(column) for arm, column in scorer.card.uplift_columns.items()}
    return _mean_gain(evaluate_held_out([rows], trial, {_MODEL: columns}))


def _mean_gain(evaluation: CurveEvaluation) -> float:
    return float(np.mean([metric.estimate.value for metric in evaluation.metrics if metric.metric == "gain"]))


def _columns_by_arm(scores: FeatureTable, trial: Trial) -> dict[str, str]:
    names, by_name = scores.table.column_names, {arm: f"uplift_{arm}" for arm in trial.arms}
    for named in (by_name, {arm: arm for arm in trial.arms}):
        if set(named.values()) <= set(names):
            return named
    if len(names) == 1:
        return dict.fromkeys(trial.arms, names[0])
    if scores.is_named or len(names) != len(trial.arms):
        raise UsageError(
            f"uplift has the columns {quote_names(names)}. Give one column, or one for each treated arm: "
            f"{quote_names(by_name.values())}."
        )
    return dict(zip(trial.arms, names, strict=True))
