"""Correct the scores of an arm that some strata lack, such as one that ended early."""

import numpy as np
import pyarrow as pa
import tensorflow as tf

from liftline.schemas import prepared
from liftline.trainer.export import OUTCOMES, PREDICTED, Trained
from liftline.trainer.feed import Rows, parts
from liftline.trainer.loop import OnEpoch


class Recentred:
    """A fitted model whose mean uplift for each such arm is that of the strata which have it.

    A model sees the control in all strata and the arm in some, so it would take the strata's differences for an effect.
    """

    def __init__(self, model: Trained, sample: pa.RecordBatch) -> None:
        self._model, self.network = model, model.network
        outcomes = np.vstack([model.predict(part, part[prepared.FOLD])[OUTCOMES] for part in parts(sample)])
        arm, offered = sample[prepared.ARM].to_numpy(), sample[prepared.ARMS_OF_STRATUM].to_numpy()
        errors = sample[prepared.OUTCOME].to_numpy() - outcomes[np.arange(len(arm)), arm]
        weight = sample[prepared.WEIGHT].to_numpy() / sample[prepared.PROPENSITY].to_numpy()
        self._offsets = np.zeros(outcomes.shape[1], np.float32)
        for number in range(1, outcomes.shape[1]):
            compared = (offered >> number) & 1 > 0
            own, control = arm == number, compared & (arm == 0)
            if not compared.all() and own.any() and control.any():
                means = [np.average(errors[rows], weights=weight[rows]) for rows in (own, control)]
                self._offsets[number] = means[0] - means[1]

    def fit(self, epochs: int, on_epoch: OnEpoch) -> list[prepared.Epoch]:
        return self._model.fit(epochs, on_epoch)

    def predict(self, rows: Rows, folds: tf.Tensor | None) -> dict[str, tf.Tensor]:
        predictions = self._model.predict(rows, folds)
        return predictions | {PREDICTED: predictions[PREDICTED] + self._offsets}
