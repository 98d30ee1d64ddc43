"""Several small two-tower networks, trained as one. Each leaves out its own folds, and is validated on them."""

from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf
import tf_keras as keras

from liftline.schemas import prepared
from liftline.trainer.feed import Rows, design_weights, row_range
from liftline.trainer.members import Backbone, Tower
from liftline.trainer.outcome import Outcome

OUTCOME_TOWER, EFFECT_TOWER, ASSIGNMENT_TOWER = (32, 16), (16, 8), (16, 8)
OUTCOME_PENALTY, EFFECT_PENALTY = 0.2, 0.2  # in standard errors of a gradient
EMBEDDING_PENALTY = 5.0
UNEVEN = 0.01  # a share of the rows, which land in the wrong half and sit out an epoch
ASSIGNMENT = Outcome("logit", limits=(-12.0, 12.0))


class Ensemble(keras.layers.Layer):
    """Gives, by [member, row, ...]: the mean arm's logit with each treated arm's effect on it, and if the arms were
    not randomised, the logits of `passing` each arm but the last."""

    def __init__(self, sample: Rows, manifest: prepared.Manifest, outcome: Outcome, members: int) -> None:
        super().__init__()
        counts = np.add(manifest.rows["train"], manifest.rows["validation"])
        self.members, self.outcome, self.shares = members, outcome, (counts / counts.sum()).astype(np.float32)
        self._trained_rows = counts.sum() * (1 - 1 / members)
        # Of two members, only one trains on a row. If they have about as many rows, each gets half of every batch.
        self._halved = members == 2 and abs(np.mean(sample[prepared.FOLD] % members) - 0.5) < UNEVEN
        self.backbone = Backbone(sample, manifest.tokens, members, counts.sum())
        towers = [Tower((*OUTCOME_TOWER, 1), outcome.start), Tower((*EFFECT_TOWER, len(counts) - 1), 0.0)]
        if manifest.card.observational:
            later = np.cumsum(counts[::-1])[::-1][1:]
            towers.append(Tower((*ASSIGNMENT_TOWER, len(counts) - 1), np.log(later / counts[:-1])))
        self.towers = towers
        self._noise = self.add_weight("noise", (), initializer="zeros", trainable=False)  # a running mean square

    def call(self, rows: Rows) -> list[tf.Tensor]:
        inputs = self.backbone(rows)
        return self._joined([tower(inputs) for tower in self.towers])

    def by_member(self, rows: Rows) -> list[tf.Tensor]:
        """The same outputs, twice as fast on many rows, but with more operations to trace and to start."""
        inputs = self.backbone.by_member(rows)
        return self._joined([tower.by_member(inputs) for tower in self.towers])

    def _joined(self, outputs: list[tf.Tensor]) -> list[tf.Tensor]:
        level, effects, *assignment = outputs
        return [tf.concat([level, effects], axis=2), *assignment]

    def arm_logits(self, guides: tf.Tensor) -> tf.Tensor:
        """From the first output's [..., level and effects] to [..., arm]."""
        return tf.matmul(guides, self._loadings.T)

    @property
    def _loadings(self) -> np.ndarray:
        """Effects are centred on the arms' shares, so that an error in the level does not pull on them."""
        arms = len(self.shares)
        return np.column_stack([np.ones(arms), (np.eye(arms) - self.shares)[:, 1:]]).astype(np.float32)

    def mix(self, folds: Any) -> tf.Tensor:
        """Weights by [member, row, 1] that pick the member that leaves a row out, or for `NO_FOLD` take the mean."""
        folds = tf.cast(folds, tf.int32)
        own = tf.one_hot(folds % self.members, self.members, axis=0)
        return tf.where(folds == prepared.NO_FOLD, 1 / self.members, own)[..., tf.newaxis]

    def arranged(self, rows: pa.RecordBatch, batch: int) -> pa.RecordBatch:
        """The rows in the order in which `loss` takes them in training."""
        if not self._halved:
            return rows
        left_out_by = rows[prepared.FOLD].to_numpy() % self.members
        steps, order = len(rows) // batch, np.argsort(1 - left_out_by, stable=True)
        halves = np.split(order, [steps * (batch // 2)])
        return rows.take(np.vstack([half.reshape(-1, steps) for half in halves]).ravel("F"))

    def loss(self, rows: Rows, training: bool = False) -> tuple[tf.Tensor, tf.Tensor]:
        """The mean loss, and the penalty. Outside training, each row is judged by the member that left it out."""
        own = self.mix(rows[prepared.FOLD])[..., 0]
        weight = design_weights(rows, self.shares) * ((1 - own) / (self.members - 1) if training else own)
        arm, outcome = tf.cast(rows[prepared.ARM], tf.int32), rows[prepared.OUTCOME]
        count, halved = tf.cast(tf.size(arm), tf.float32), training and self._halved
        if halved:
            half = tf.size(arm) // 2
            inputs = tf.stack([self.backbone.by_member(row_range(rows, at * half, half))[at] for at in range(2)])
            weight, arm, outcome = _halves(*tf.unstack(weight)), _halves(arm, arm), _halves(outcome, outcome)
        else:
            inputs = self.backbone(rows)
        guides, *assignment = self._joined([tower(inputs) for tower in self.towers])
        logit = tf.reduce_sum(guides * tf.gather(self._loadings, arm), axis=2)
        target = self.outcome.scaled(outcome)
        losses = self.outcome.losses(target, logit)
        for logits in assignment:
            reached, passed = passing(arm, len(self.shares))
            losses += tf.reduce_sum(reached * ASSIGNMENT.losses(passed, logits), axis=2)
        loss = tf.reduce_sum(weight * losses) / count
        if not training:
            return loss, tf.zeros(())
        errors = tf.stop_gradient(weight * self.outcome.gradient(target, logit))
        squares = tf.reduce_sum((errors if halved else tf.reduce_sum(errors, axis=0)) ** 2)
        noise = self._noise.assign_add(0.05 * (squares / count - self._noise))
        return loss, self._penalty(rows, noise) / self.members

    def _penalty(self, rows: Rows, noise: tf.Tensor) -> tf.Tensor:
        """In proportion to the noise in a gradient, so that one setting serves any outcome and number of rows."""
        contrast = np.sqrt(np.mean(self.shares[1:] * (1 - self.shares[1:])))
        level, effect, *assignment = (tower.size() / np.sqrt(self._trained_rows) for tower in self.towers)
        towers = tf.sqrt(noise) * (OUTCOME_PENALTY * level + EFFECT_PENALTY * contrast * effect)
        towers += OUTCOME_PENALTY * contrast * sum(assignment)
        return towers + EMBEDDING_PENALTY * noise * self.backbone.size(rows)


def _halves(first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
    half = tf.shape(first)[0] // 2
    return tf.stack([first[:half], second[half : 2 * half]])


def passing(arm: Any, arms: int) -> tuple[tf.Tensor, tf.Tensor]:
    """Assignment as a chain of binary choices. By [row, arm but the last]: did it reach this arm, and pass it?"""
    steps = tf.cast(arm, tf.float32)[..., tf.newaxis] - np.arange(arms - 1, dtype=np.float32)
    return tf.cast(steps >= 0, tf.float32), tf.cast(steps > 0, tf.float32)


def propensities(logits: tf.Tensor) -> tf.Tensor:
    """From the logits of `passing` to the chance of each arm."""
    onward = tf.pad(ASSIGNMENT.expected(logits), [[0, 0], [0, 1]])
    return tf.math.cumprod(onward, axis=1, exclusive=True) * (1 - onward)
