"""Shift a fitted model so that its scores average to the trial's adjusted effect.

A model shrinks, which suits the differences between units but not their mean: a decision to treat everybody or nobody
should follow what the trial measured. So each arm's scores get one constant added, which leaves their order alone. With
m the out-of-fold predictions, it makes their mean equal the AIPW estimate

    mean of (m_a - m_0)  +  mean of (y - m_a) in arm a  -  mean of (y - m_0) in the control

where the last two means are under inverse propensity weights. Only the strata that have the arm count, since a model
would take their differences from the others for an effect. On observational data the means have the weights of the
study's estimand, so under `treated` it is the scores of the treated that average to the effect.
"""

from typing import Any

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
    to_tensors,
)
from liftline.trainer.uplift.export import OUTCOMES, PREDICTED, PROPENSITIES, UpliftEstimator, cross_fitting_function

BATCH_ROWS = 8 * BLOCK_ROWS


class CalibratedModel:
    """An `UpliftPredictor` that adds a constant to each arm's predictions. `calibrate` makes one.

    Args:
        model: The fitted model.
        offsets: The published model's constants, by arm.
        member_offsets: Those of the out-of-fold predictions, by [member, arm].
    """

    def __init__(self, model: UpliftEstimator, offsets: np.ndarray, member_offsets: np.ndarray) -> None:
        self.network = model.network
        self._model = model
        self._offsets = offsets.astype(np.float32)
        self._by_member = np.vstack([member_offsets, member_offsets.mean(axis=0)]).astype(np.float32)

    def predict(self, rows: TensorBatch, folds: tf.Tensor | None) -> dict[str, tf.Tensor]:
        """Return the model's predictions with the constants added, and within the outcome's range."""
        predictions, clip = self._model.predict(rows, folds), self._model.family.clip_outcomes
        predictions[PREDICTED] = clip(tf.nn.bias_add(predictions[PREDICTED], self._offsets))
        if folds is not None:
            folds, members = tf.cast(folds, tf.int32), self._model.members
            member = tf.where(folds == prepared.NO_FOLD, members, folds % members)
            predictions[OUTCOMES] = clip(predictions[OUTCOMES] + tf.gather(self._by_member, member))
        return predictions


def calibrate(
    model: UpliftEstimator, shards: ShardReader, manifest: prepared.Manifest, rng: np.random.Generator
) -> CalibratedModel:
    """Calibrate a model on all the `shards` that it was fitted to.

    Every member also gets the published model's mean, so that out-of-fold scores compare across the folds.
    """
    rows = to_tensors(shards.sample(rng, BLOCK_ROWS))
    by_member = (model.predict(rows, tf.fill([row_count(rows)], member)) for member in range(model.members))
    centring = np.array([tf.reduce_mean(outputs[PREDICTED] - outputs[OUTCOMES], axis=0) for outputs in by_member])
    centred = CalibratedModel(model, np.zeros(centring.shape[1]), centring)

    predict = cross_fitting_function(centred, manifest, rows)

    def sum_batch(batch: pa.RecordBatch) -> np.ndarray:
        return _sum_residuals(batch, predict(batch), model.family.outcome_limits, manifest)

    sums = np.sum(list(threads.map_ahead(sum_batch, shards.batches(rng, BATCH_ROWS), threads.count())), axis=0)
    totals, weights = sums.T
    gap, treated, control = np.divide(totals, weights, out=np.zeros_like(totals), where=weights > 0)
    # The control has a mean residual for each treated arm. Its own offset is the one that rests on the most rows.
    offsets = control[weights[2].argmax()] + np.append(0, gap + treated - control)
    return CalibratedModel(model, offsets, centring + offsets)


def _sum_residuals(
    batch: pa.RecordBatch, predictions: dict[str, np.ndarray], limits: tuple[float, float], manifest: prepared.Manifest
) -> np.ndarray:
    """Return weighted totals and their weights, by [treated arm, quantity, total or weight].

    The quantities are the out-of-fold effect less the published one, the arm's residual, and the control's. Outcomes
    are winsorised at the `limits`, as in training, so that a few wild values do not move every score.
    """
    arm, gaps = batch[prepared.ARM].to_numpy(), predictions[OUTCOMES] - predictions[PREDICTED]
    residuals = batch[prepared.OUTCOME].to_numpy().clip(*limits) - predictions[OUTCOMES][np.arange(len(arm)), arm]
    weight = batch[prepared.WEIGHT].to_numpy().astype(float) * stratum_arms(batch, gaps.shape[1]).T
    sums = []
    for treated in range(1, gaps.shape[1]):
        population, balancing = 1.0, 1 / batch[prepared.PROPENSITY].to_numpy()
        if PROPENSITIES in predictions:
            population, balancing = _estimand_weights(predictions[PROPENSITIES], arm, treated, manifest)
        parts = [(gaps[:, treated] - gaps[:, 0], population)]
        parts += [(residuals, balancing * (arm == own)) for own in (treated, 0)]
        sums.append([[weight[treated] * by_row @ values, np.sum(weight[treated] * by_row)] for values, by_row in parts])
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
