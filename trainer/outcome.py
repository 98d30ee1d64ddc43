"""How a network's logits stand for the outcome, and the loss that fits them."""

import dataclasses
import math

import numpy as np
import tensorflow as tf
import tf_keras as keras

from liftline.trainer.losses import TrueLogitLoss


@dataclasses.dataclass(frozen=True)
class Outcome:
    """A prediction is `shift + scale * inverse_link(logit)`."""

    link: str
    start: float = 0.0  # the logit of the mean outcome
    shift: float = 0.0
    scale: float = 1.0

    @classmethod
    def of(cls, sample: np.ndarray, binary: bool) -> "Outcome":
        if binary:
            rate = (sample.sum(dtype=float) + 0.5) / (len(sample) + 1)
            return cls("logit", start=math.log(rate / (1 - rate)))
        return cls("identity", shift=float(sample.mean(dtype=float)), scale=float(sample.std(dtype=float)) or 1.0)

    def loss(self, labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        if self.link == "logit":
            return TrueLogitLoss(tf.nn.sigmoid_cross_entropy_with_logits)(labels, logits)
        return TrueLogitLoss(keras.losses.mse)((labels - [0, self.shift]) / [1, self.scale], logits)
