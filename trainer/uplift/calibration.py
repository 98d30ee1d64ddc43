"""Shift a fitted model so that its scores average to the trial's adjusted effect.

A model shrinks, which suits the differences between units but not their mean: a decision to treat everybody or nobody
should follow what the trial measured. So each arm's scores get one constant added, which leaves their order alone. With
m the out-of-fold predictions, it makes their mean equal the AIPW estimate

    mean of (m_a - m_0)  +  mean of (y - m_a) in arm a  -  mean of (y - m_0) in the control

where the last two means are under inverse propensity weights. Only the strata that have the arm count, since a model
would take their differences from the others for an effect. On observational data the means have the weights of the
study's estimand, so under `treated` it is the scores of the treated that average to the effect.

Each guardrail is calibrated in the same way. The effects of doses are first smoothed along their response curve.

In a randomised trial any m gives an unbiased estimate. So on large data m is a linear approximation of the model, which
has the model's mean in a sample of the rows, and costs next to nothing on the others.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import tensorflow as tf

from liftline import threads
from liftline.artifacts import prepared
from liftline.stats.uplift.observational import ALL, EstimandWeights, pair_propensities
from liftline.trainer.uplift.data import (
    BLOCK_ROWS,
    ShardReader,
    TensorBatch,
    row_count,
    stratum_arms,
    tensor_blocks,
    to_tensors,
)
from liftline.trainer.uplift.dose import smooth_effects
from liftline.trainer.uplift.export import (
    OUTCOMES,
    PREDICTED,
    PROPENSITIES,
    UpliftPredictor,
    cross_fitting_function,
    outcome_key,
)
from liftline.trainer.uplift.family import OutcomeFamily

BATCH_ROWS = 8 * BLOCK_ROWS
MAX_PREDICTED_ROWS = 1_000_000  # beyond which the model is approximated
APPROXIMATION_ROWS = 16 * BLOCK_ROWS


class FittedModel(UpliftPredictor, Protocol):
    """An `UpliftEstimator` after its fit, or a `GuardrailModel`, which also has `guardrail_families`."""

    family: OutcomeFamily
    members: int


class CalibratedModel:
    """An `UpliftPredictor` that adds a constant to each arm's predictions. `calibrate` makes one.

    Args:
        model: The fitted model.
        offsets: The published model's constants, by [outcome, arm].
        member_offsets: Those of the out-of-fold predictions, by [member, outcome, arm].
    """

    def __init__(self, model: FittedModel, offsets: np.ndarray, member_offsets: np.ndarray) -> None:
        self.network = model.network
        self._model = model
        self._offsets = offsets.astype(np.float32)
        self._by_member = np.vstack([member_offsets, member_offsets.mean(axis=0, keepdims=True)]).astype(np.float32)

    def predict(self, rows: TensorBatch, folds: tf.Tensor | None) -> dict[str, tf.Tensor]:
        """Return the model's predictions with the constants added, and within each outcome's range."""
        predictions, members = self._model.predict(rows, folds), self._model.members
        for number, family in enumerate(_families(self._model)):
            key = outcome_key(PREDICTED, number)
            predictions[key] = family.clip_outcomes(tf.nn.bias_add(predictions[key], self._offsets[number]))
            if folds is not None:
                key, folds = outcome_key(OUTCOMES, number), tf.cast(folds, tf.int32)
                member = tf.where(folds == prepared.NO_FOLD, members, folds % members)
                offsets = tf.gather(self._by_member[:, number], member)
                predictions[key] = family.clip_outcomes(predictions[key] + offsets)
        return predictions


def calibrate(
    model: FittedModel, shards: ShardReader, manifest: prepared.Manifest, rng: np.random.Generator
) -> CalibratedModel:
    """Calibrate a model on all the `shards` that it was fitted to.

    Every member also gets the published model's mean, so that out-of-fold scores compare across the folds.
    """
    rows, families = to_tensors(shards.sample(rng, BLOCK_ROWS)), _families(model)
    keys = [(outcome_key(PREDICTED, number), outcome_key(OUTCOMES, number)) for number in range(len(families))]
    by_member = (model.predict(rows, tf.fill([row_count(rows)], member)) for member in range(model.members))
    centring = np.array(
        [[tf.reduce_mean(outputs[first] - outputs[second], axis=0) for first, second in keys] for outputs in by_member]
    )
    centred = CalibratedModel(model, np.zeros(centring.shape[1:]), centring)

    if manifest.fitted_rows <= MAX_PREDICTED_ROWS or manifest.card.observational or manifest.uneven_arms:
        predict = cross_fitting_function(centred, manifest, rows)
    else:
        predict = _linear_approximation(centred, shards.sample(rng, APPROXIMATION_ROWS), keys)

    def sum_batch(batch: pa.RecordBatch) -> list[np.ndarray]:
        predictions = predict(batch)
        return [
            _sum_residuals(batch, predictions, number, family.outcome_limits, manifest)
            for number, family in enumerate(families)
        ]

    sums = sum(map(np.array, threads.map_ahead(sum_batch, shards.unshuffled(BATCH_ROWS), threads.count())))
    offsets = np.array([_offsets(of_outcome, manifest.doses) for of_outcome in np.asarray(sums)])
    return CalibratedModel(model, offsets, centring + offsets)


def _families(model: FittedModel) -> list[OutcomeFamily]:
    return [model.family, *getattr(model, "guardrail_families", ())]


def _linear_approximation(
    model: UpliftPredictor, sample: pa.RecordBatch, keys: Sequence[tuple[str, str]]
) -> Callable[[pa.RecordBatch], dict[str, np.ndarray]]:
    """Regress a model's published predictions on the numeric inputs, and return the fit under both keys of each."""

    def numbers(rows: pa.RecordBatch) -> np.ndarray:
        has_any = prepared.DENSE in rows.schema.names
        return (rows[prepared.DENSE].flatten().to_numpy() if has_any else np.empty(0)).reshape(len(rows), -1)

    by_block = [model.predict(block, None) for block in tensor_blocks(sample)]
    predicted = np.hstack([np.vstack([outputs[key] for outputs in by_block]) for key, _ in keys], dtype=float)
    inputs, weight = numbers(sample), sample[prepared.WEIGHT].to_numpy().astype(float)
    mean = np.average(predicted, axis=0, weights=weight)
    slopes = np.linalg.lstsq(inputs.T @ inputs, inputs.T @ (predicted - mean).astype(np.float32), rcond=1e-4)[0]
    constants = mean - np.average(inputs @ slopes, axis=0, weights=weight)

    def predict(rows: pa.RecordBatch) -> dict[str, np.ndarray]:
        by_outcome = np.split((slopes.T @ numbers(rows).T + constants[:, np.newaxis]).T, len(keys), axis=1)
        return {key: outcomes for pair, outcomes in zip(keys, by_outcome, strict=True) for key in pair}

    return predict


def _offsets(sums: np.ndarray, doses: Sequence[float]) -> np.ndarray:
    """Return each arm's constant, given the `_sum_residuals` of all rows."""
    totals, weights, _ = sums.sum(axis=3).T
    published, out_of_fold, treated, control = np.divide(totals, weights, out=np.zeros_like(totals), where=weights > 0)
    effects = out_of_fold + treated - control
    # The control has a mean residual for each treated arm. Its own offset is the one that rests on the most rows.
    widest = weights[3].argmax()
    if doses:
        effects = smooth_effects(doses, effects, _mean_variances(np.vstack([sums[widest, 3:], sums[:, 2]])))
    return np.asarray(control[widest] + np.append(0, effects - published))


def _mean_variances(sums: np.ndarray) -> np.ndarray:
    """Return the sampling variance of each arm's mean residual, given its sums by [arm, sum, fold].

    The residuals' variance is pooled over the arms, since a small arm may have seen no event. It comes from the folds'
    totals, which allows for clusters.
    """
    totals, weights, squared_weights = sums.transpose(1, 0, 2)
    mass, cells = weights.sum(axis=1), np.count_nonzero(weights)
    deviations = totals - weights * (totals.sum(axis=1) / mass)[:, np.newaxis]
    pooled = (deviations**2).sum() / squared_weights.sum() * cells / max(cells - len(sums), 1)
    return np.asarray(pooled * squared_weights.sum(axis=1) / mass**2)


def _sum_residuals(
    batch: pa.RecordBatch,
    predictions: dict[str, np.ndarray],
    number: int,
    limits: tuple[float, float],
    manifest: prepared.Manifest,
) -> np.ndarray:
    """Return the sums of the outcome with this `number`, by [treated arm, quantity, sum, fold].

    The quantities are the published effect, the out-of-fold effect, the arm's residual, and the control's. The sums are
    the weighted total, that of the weights, and that of their squares. Only doses need the folds apart. Outcomes are
    winsorised at the `limits`, as in training, so that a few wild values do not move every score.
    """
    published, out_of_fold = (predictions[outcome_key(key, number)] for key in (PREDICTED, OUTCOMES))
    arm, fold, arms = batch[prepared.ARM].to_numpy(), batch[prepared.FOLD].to_numpy(), published.shape[1]
    outcome, weight = (
        batch[manifest.outcome_columns[number]].to_numpy().clip(*limits),
        batch[prepared.WEIGHT].to_numpy(),
    )
    has_arm = stratum_arms(batch, arms)

    def add_up(values: np.ndarray, weights: np.ndarray) -> Any:
        if manifest.doses:
            return [np.bincount(fold, weights * factor, prepared.FOLDS) for factor in (values, 1, weights)]
        return [[weights @ values], [weights.sum()], [weights @ weights]]

    sums = []
    for treated in range(1, arms):
        population, balancing = 1.0, 1 / batch[prepared.PROPENSITY].to_numpy()
        if PROPENSITIES in predictions:
            population, balancing = _estimand_weights(predictions[PROPENSITIES], arm, treated, manifest)
        counted = weight.astype(float) * has_arm[:, treated]
        population, balancing = counted * population, counted * balancing
        parts = [(outcomes[:, treated] - outcomes[:, 0], population) for outcomes in (published, out_of_fold)]
        parts += [(outcome - out_of_fold[:, own], balancing * (arm == own)) for own in (treated, 0)]
        sums.append([add_up(*part) for part in parts])
    return np.array(sums)


def _estimand_weights(
    propensities: np.ndarray, arm: np.ndarray, treated: int, manifest: prepared.Manifest
) -> tuple[Any, np.ndarray]:
    """Return the rows' weights in the population of one treated arm's effect, and those that balance the arms."""
    arm_rows = np.sum(list(manifest.rows.values()), axis=0)
    is_compared: Any = True
    if manifest.estimand != ALL:
        pair, is_compared = [0, treated], np.isin(arm, (0, treated))
        propensities, arm, arm_rows = pair_propensities(propensities, pair), np.sign(arm), arm_rows[pair]
    weights = EstimandWeights.from_propensities(manifest.estimand, propensities, arm, arm_rows / arm_rows.sum())
    return weights.population * is_compared, weights.balancing
