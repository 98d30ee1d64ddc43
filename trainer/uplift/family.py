"""The outcome's family, as in a generalised linear model: a link function, and the loss that goes with it.

    outcome                       link       loss of the logit z, for the scaled outcome y
    0 or 1                        logit      softplus(z) - y * z
    skewed counts and revenue     log        exp(z) - y * z
    any other                     identity   (y - z)^2 / 2

Each link is its loss's canonical one, so the gradient is always `prediction - y`, and the loss is least at the
outcome's mean whatever its real distribution. That is why Poisson's loss suits revenue, refunds included (Gourieroux,
Monfort and Trognon 1984, "Pseudo maximum likelihood methods"). "Logit" means the linear predictor under any link.
"""

import dataclasses
import functools
import math
from typing import Any

import numpy as np
import tensorflow as tf

from liftline.trainer.keras.layers import inverse_link

MAX_REFUND_SHARE = 0.25  # refunds over sales, up to which every unit's mean is taken to be positive
# An outcome is winsorised at `OUTLIER_FACTOR` times the distance from the median of the one with this rank.
OUTLIER_RANK = 5
OUTLIER_FACTOR = 4.0
LOGIT_RANGE = 12.0
MAX_ADDITIVE_SCALE = 6.0


@dataclasses.dataclass(frozen=True)
class OutcomeFamily:
    """A link and the scaling of an outcome. A prediction is `shift + scale * inverse_link(logit)`."""

    link: str
    mean_logit: float = 0.0  # the logit of the mean outcome, at which training starts
    shift: float = 0.0
    scale: float = 1.0
    logit_limits: tuple[float, float] = (-math.inf, math.inf)
    outcome_limits: tuple[float, float] = (-math.inf, math.inf)  # at which training winsorises

    @classmethod
    def standard(cls, sample: np.ndarray, binary: bool) -> "OutcomeFamily":
        """Return the logit link for a binary outcome, and else the identity link on the standardised outcome."""
        if binary:
            rate = (sample.sum(dtype=float) + 0.5) / (len(sample) + 1)
            logit = math.log(rate / (1 - rate))
            return cls("logit", logit, logit_limits=(min(logit, 0) - LOGIT_RANGE, max(logit, 0) + LOGIT_RANGE))
        return cls("identity", shift=float(sample.mean(dtype=float)), scale=float(sample.std(dtype=float)) or 1.0)

    @classmethod
    def infer(cls, sample: np.ndarray, binary: bool) -> "OutcomeFamily":
        """Choose the family that suits a sample of outcomes, and the limits beyond which one is an outlier.

        Counts and revenue get the log link, since their noise grows with their mean. They are recognised by having
        few negative values, and a standard deviation above their mean.
        """
        limits = _winsorising_limits(sample)
        sample = sample.clip(*limits)
        standard = dataclasses.replace(cls.standard(sample, binary), outcome_limits=limits)
        mean, deviation = standard.shift, standard.scale
        refunds, sales = -sample[sample < 0].sum(), sample[sample > 0].sum()
        is_positive = not refunds or (refunds < MAX_REFUND_SHARE * sales and np.median(sample) == 0)
        if binary or not is_positive or not 0 < mean < deviation:
            return standard
        return cls("log", scale=mean, logit_limits=(-LOGIT_RANGE, math.log(sample.max() / mean)), outcome_limits=limits)

    def to_target(self, outcome: Any) -> Any:
        """Winsorise and scale outcomes, given as an array or a tensor, into the targets of the loss."""
        clip = np.clip if isinstance(outcome, np.ndarray) else tf.clip_by_value
        return (clip(outcome, *self.outcome_limits) - self.shift) / self.scale

    def mean(self, logits: tf.Tensor) -> tf.Tensor:
        """Return the expected outcomes that `logits` stand for, on the outcome's own scale."""
        return self.shift + self.scale * self.mean_target(logits)

    def mean_target(self, logits: tf.Tensor) -> tf.Tensor:
        """Return the expected targets that `logits` stand for."""
        return inverse_link(self.link, tf.clip_by_value(logits, *self.logit_limits))

    def clip_outcomes(self, outcomes: tf.Tensor) -> tf.Tensor:
        """Bring expected outcomes by [row, arm] into their range. A row's arms move together, so its effects stay."""
        if self.link == "identity":
            return outcomes
        arms = tf.unstack(outcomes, axis=1)  # reducing or broadcasting along so short an axis is several times slower
        rise = -functools.reduce(tf.minimum, arms, 0.0)
        if self.link == "logit":
            rise = tf.minimum(rise, 1 - functools.reduce(tf.maximum, arms))
        return tf.stack([tf.nn.relu(arm + rise) for arm in arms], axis=1)

    def variance(self, mean_target: Any) -> Any:
        """Return the variance of targets with these means, up to a factor, as an array or a tensor like them.

        Under a canonical link it is also the inverse link's slope, and the loss's second derivative by the logit.
        """
        if self.link == "identity":
            return (np if isinstance(mean_target, np.ndarray) else tf).ones_like(mean_target)
        return mean_target * (1 - mean_target) if self.link == "logit" else mean_target

    def loss(self, target: tf.Tensor, logit: tf.Tensor) -> tf.Tensor:
        """Return each row's loss."""
        if self.link == "identity":
            return tf.square(target - logit) / 2
        if self.link == "logit":
            return tf.nn.softplus(logit) - target * logit
        # The floor keeps a refund, whose target is negative, from lowering the loss without end.
        return tf.exp(logit) - target * tf.maximum(logit, self.logit_limits[0])

    def gradient(self, target: tf.Tensor, logit: tf.Tensor) -> tf.Tensor:
        """Return the first derivative of each row's loss by its logit."""
        return inverse_link(self.link, logit) - target

    def additive_scale(self, logit: tf.Tensor) -> tf.Tensor:
        """Return how much further the logit must move here than at `mean_logit`, for the same change in the outcome.

        A term that is multiplied by this adds about the same to every row's outcome, rather than to its logit.
        """
        at_mean = self.variance(self.mean_target(tf.constant(self.mean_logit)))
        at_logit = self.variance(self.mean_target(logit))
        return at_mean / tf.maximum(at_logit, at_mean / MAX_ADDITIVE_SCALE)


def _winsorising_limits(sample: np.ndarray) -> tuple[float, float]:
    """Return limits that lie beyond an ordinary heavy tail, but short of a lone wild value."""
    median = float(np.median(sample))
    distance = float(np.sort(np.abs(sample - median))[-OUTLIER_RANK:][0]) * OUTLIER_FACTOR or math.inf
    return median - distance, median + distance
