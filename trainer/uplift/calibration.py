"""Shift a fitted model so that its scores average to the trial's adjusted effect.

A model shrinks, which suits the differences between units but not their mean: a decision to treat everybody or nobody
should follow what the trial measured. So each arm's scores get one constant added, which leaves their order alone. With
m the out-of-fold predictions, it makes their mean equal the AIPW estimate

    mean of (m_a - m_0)  +  mean of (y - m_a) in arm a  -  mean of (y - m_0) in the control

where the last two means are under inverse propensity weights. Only the strata that have the arm count, since a model
would take their differences from the others for an effect. On observational data all three means are under overlap
weights, e_0 * e_a / (e_0 + e_a), which stay bounded where the propensities do not (Li, Morgan and Zaslavsky 2018,
"Balancing covariates via propensity score weighting").
"""

import numpy as np
import pyarrow as pa
import tensorflow as tf

from liftline import threads
from liftline.artifacts import prepared
from liftline.trainer.uplift.data import (
    BLOCK_ROWS,
    ShardReader,
    TensorBatch,
    mix_members,
    out_of_fold_weights,
    row_count,
    stratum_arms,
    to_tensors,
)
from liftline.trainer.uplift.export import OUTCOMES, PREDICTED, PROPENSITIES, UpliftEstimator, predict_cross_fitted

BATCH_ROWS = 8 * BLOCK_ROWS


class CalibratedModel:
    """An `UpliftPredictor` that adds a constant to each arm's predictions.

    Every member also gets the published model's mean, so that out-of-fold scores compare across the folds.

    Args:
        model: The fitted model.
        shards: All rows that it was fitted to.
        rng: The source of their order.
    """

    def __init__(self, model: UpliftEstimator, shards: ShardReader, rng: np.random.Generator) -> None:
        self._model = model
        self.network = model.network
        rows = to_tensors(shards.sample(rng, BLOCK_ROWS))
        by_member = (model.predict(rows, tf.fill([row_count(rows)], member)) for member in range(model.members))
        gaps = [tf.reduce_mean(outputs[PREDICTED] - outputs[OUTCOMES], axis=0) for outputs in by_member]
        self._member_offsets = np.array(gaps)[:, np.newaxis]  # [member, 1, arm]
        self._offsets = np.zeros(len(gaps[0]), np.float32)

        sums = list(threads.map_ahead(self._sum_residuals, shards.batches(rng, BATCH_ROWS), threads.count()))
        totals, weights = np.sum(sums, axis=0).swapaxes(0, 1)
        gap, treated, control = np.divide(totals, weights, out=np.zeros_like(totals), where=weights > 0)
        self._offsets += control[weights[2].argmax()] + np.append(0, gap + treated - control)

    def predict(self, rows: TensorBatch, folds: tf.Tensor | None) -> dict[str, tf.Tensor]:
        """Return the model's predictions with the constants added, and within the outcome's range."""
        predictions, clip = self._model.predict(rows, folds), self._model.family.clip_outcomes
        predictions[PREDICTED] = clip(predictions[PREDICTED] + self._offsets)
        if folds is not None:
            offsets = mix_members(self._member_offsets, out_of_fold_weights(folds, self._model.members))
            predictions[OUTCOMES] = clip(predictions[OUTCOMES] + offsets + self._offsets)
        return predictions

    def _sum_residuals(self, batch: pa.RecordBatch) -> np.ndarray:
        """Return weighted totals and their weights, by [quantity, total or weight, treated arm].

        The quantities are the out-of-fold effect less the published one, the arm's residual, and the control's. The
        outcomes are winsorised as in training, so that one wild value does not move every score.
        """
        predictions = predict_cross_fitted(self, batch)
        outcomes, gaps = predictions[OUTCOMES].astype(float), predictions[OUTCOMES] - predictions[PREDICTED]
        arm, arms = batch[prepared.ARM].to_numpy(), outcomes.shape[1]
        factual = np.arange(len(batch)), arm
        residuals = batch[prepared.OUTCOME].to_numpy().clip(*self._model.family.outcome_limits) - outcomes[factual]

        weight = batch[prepared.WEIGHT].to_numpy().astype(float)[:, np.newaxis] * stratum_arms(batch, arms)[:, 1:]
        propensity = batch[prepared.PROPENSITY].to_numpy()
        if PROPENSITIES in predictions:
            by_arm = predictions[PROPENSITIES].astype(float) + 1e-12
            weight, propensity = weight / (1 / by_arm[:, :1] + 1 / by_arm[:, 1:]), by_arm[factual]
        inverse, in_arm = weight / propensity[:, np.newaxis], arm[:, np.newaxis] == np.arange(arms)
        parts = [
            (gaps[:, 1:] - gaps[:, :1], weight),
            (residuals[:, np.newaxis], inverse * in_arm[:, 1:]),
            (residuals[:, np.newaxis], inverse * in_arm[:, :1]),
        ]
        return np.array([[(values * weights).sum(axis=0), weights.sum(axis=0)] for values, weights in parts])
