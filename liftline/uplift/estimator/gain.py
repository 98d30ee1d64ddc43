"""The metric `gain` of rows in memory, by the steps with which `uplift evaluate` computes it."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from liftline.artifacts.trial import Trial
from liftline.errors import UsageError, quote_names
from liftline.uplift import held_out, score_evaluation
from liftline.uplift.aipw import CrossFittedBatch
from liftline.uplift.batches import TrialBatch
from liftline.uplift.estimator.inputs import FeatureTable, TrialColumns, to_batches
from liftline.uplift.estimator.session import reworded
from liftline.uplift.tally import TrialTally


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

    Returns:
        The gain or, with several treated arms, the mean of theirs.
    """
    arguments = {"y": y, "treatment": treatment, "sample_weight": sample_weight, "cluster": cluster}
    with reworded():
        scores = FeatureTable.from_scores(uplift)
        arguments |= {"strata": strata, "propensity": propensity}
        columns = TrialColumns.from_arguments(arguments, len(scores.table), scores.index, of="uplift")
        trial, table = columns.declare(control, scores.table)
        (batch,) = to_batches(table, whole=True)
        trial = settle(batch, trial)
        return mean_gain(batch, trial, _columns_by_arm(scores, trial))


def settle(batch: pa.RecordBatch, trial: Trial) -> Trial:
    """Return the trial with the labels and the shares of these rows, without checking it."""
    return TrialTally.from_batch(TrialBatch.from_batch(batch, trial), trial).settle(trial).trial


def mean_gain(batch: pa.RecordBatch, trial: Trial, columns: Mapping[str, str]) -> float:
    """Return the mean over the treated arms of the gain of each one's score column. The trial must be settled."""
    models = {"model": columns}
    plan = score_evaluation.plan_curves(score_evaluation.survey_scores(batch, trial, models), trial, models)
    metrics = score_evaluation.evaluate_sums(score_evaluation.sum_curves(batch, plan), plan).evaluation.metrics
    return float(np.mean([metric.estimate.value for metric in metrics if metric.metric == "gain"]))


def observational_gain(fitted: CrossFittedBatch) -> float:
    """Return `mean_gain` with the rows' AIPW scores as their outcomes, which is how a run evaluates such a study."""
    rows = held_out.held_out_rows(fitted, (), {})
    columns = {arm: held_out.PUBLISHED.format(f"uplift_{arm}") for arm in fitted.trial.arms}
    return mean_gain(held_out.as_randomised(rows, fitted.trial, fitted.trial), held_out.as_trial(fitted.trial), columns)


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
