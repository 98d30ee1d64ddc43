"""The deep part of the default model: an ensemble of small networks that are trained as one.

Each member has a level tower m(x) and an effect tower t(x), with an output for each treated arm. The logit of arm a is

    z(x, a) = m(x) + sum over treated arms b of (1[a = b] - p_b) * t_b(x)

where p_b is arm b's share of the rows. Centring on the shares makes m the logit of the average arm, so that an error
in the level does not pull on the effects. It also lets the two have penalties of their own (Hahn, Murray and Carvalho
2020, "Bayesian regression tree models for causal inference", split a regression in the same way). On observational
data a third tower predicts the propensities.

The ensemble is also the cross-fitting. Member k never trains on the units whose fold is k modulo the number of
members, and its predictions for those units are the validation loss and the out-of-fold predictions.

All members' weights are stacked along a first axis, so a step costs few operations. Tensors are [member, row, ...].
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf
import tf_keras as keras

from liftline.artifacts import prepared
from liftline.trainer.keras.layers import EmbedTokens
from liftline.trainer.uplift.data import (
    TensorBatch,
    design_weights,
    embed_categories,
    out_of_fold_weights,
    slice_rows,
    token_bags,
)
from liftline.trainer.uplift.design_matrix import ONE_HOT_TOKENS, DesignMatrix
from liftline.trainer.uplift.family import OutcomeFamily

LEVEL_WIDTHS = (32, 16)
EFFECT_WIDTHS = (16, 8)
PROPENSITY_WIDTHS = (16, 8)
EMBEDDING_SIZE = 4

LEVEL_PENALTY = 0.2  # in standard errors of a gradient
EFFECT_PENALTY = 0.2
EMBEDDING_PENALTY = 5.0
NOISE_UPDATE_RATE = 0.05  # of the moving mean of the squared gradients
MAX_HALF_IMBALANCE = 0.01  # the share of rows that may land in the wrong half of a batch, and sit out an epoch

PROPENSITY_FAMILY = OutcomeFamily("logit", logit_limits=(-12.0, 12.0))


class DeepEnsemble(keras.layers.Layer):
    """The members' networks, and their loss.

    The layer returns a list of tensors by [member, row, ...]. The first has the level m(x) and then each effect
    t_b(x). On observational data a second has the logits of the `continuation_labels`.

    Attributes:
        members: The number of networks.
        family: The outcome's link and loss.
        arm_shares: Each arm's share of the rows.
    """

    def __init__(self, sample: TensorBatch, manifest: prepared.Manifest, family: OutcomeFamily, members: int) -> None:
        super().__init__(name="ensemble")
        arm_rows = np.add(manifest.rows["train"], manifest.rows["validation"])
        treated_arms = len(arm_rows) - 1
        self.members = members
        self.family = family
        self.arm_shares = (arm_rows / arm_rows.sum()).astype(np.float32)
        self._rows_per_member = arm_rows.sum() * (1 - 1 / members)
        # Of two members, only one trains on a row. If they have about as many rows, each gets half of every batch.
        self._splits_batches = members == 2 and abs(np.mean(sample[prepared.FOLD] % members) - 0.5) < MAX_HALF_IMBALANCE
        self.backbone = Backbone(sample, manifest.tokens, members, arm_rows.sum())
        towers = [
            Tower(members, (*LEVEL_WIDTHS, 1), family.mean_logit),
            Tower(members, (*EFFECT_WIDTHS, treated_arms), 0.0),
        ]
        if manifest.card.observational:
            rows_in_later_arms = np.cumsum(arm_rows[::-1])[::-1][1:]
            towers.append(
                Tower(members, (*PROPENSITY_WIDTHS, treated_arms), np.log(rows_in_later_arms / arm_rows[:-1]))
            )
        self.towers = towers
        self._gradient_variance = self.add_weight("noise", (), initializer="zeros", trainable=False)

    def call(self, rows: TensorBatch) -> list[tf.Tensor]:
        """Return every member's outputs."""
        inputs = self.backbone(rows)
        return _join_level_and_effects([tower(inputs) for tower in self.towers])

    def call_unstacked(self, rows: TensorBatch) -> list[tf.Tensor]:
        """Return the same as `call`. It is twice as fast on many rows, but has more operations to trace and start."""
        inputs = self.backbone.call_unstacked(rows)
        return _join_level_and_effects([tower.call_unstacked(inputs) for tower in self.towers])

    def arm_logits(self, level_and_effects: tf.Tensor) -> tf.Tensor:
        """Turn the first output, by [..., level and effects], into logits by [..., arm]."""
        return tf.matmul(level_and_effects, self._contrasts.T)

    @property
    def _contrasts(self) -> np.ndarray:
        """The coefficients of the level and of each effect in z(x, a), by [arm, level and effects]."""
        arms = len(self.arm_shares)
        return np.column_stack([np.ones(arms), (np.eye(arms) - self.arm_shares)[:, 1:]]).astype(np.float32)

    def order_rows(self, rows: pa.RecordBatch, batch_size: int) -> pa.RecordBatch:
        """Reorder the rows of a training call so that, where batches are split, each half has one member's rows."""
        if not self._splits_batches:
            return rows
        left_out_by = rows[prepared.FOLD].to_numpy() % self.members
        steps, order = len(rows) // batch_size, np.argsort(1 - left_out_by, stable=True)
        halves = np.split(order, [steps * (batch_size // 2)])
        return rows.take(np.vstack([half.reshape(-1, steps) for half in halves]).ravel("F"))

    def loss(self, rows: TensorBatch, training: bool = False) -> tuple[tf.Tensor, tf.Tensor]:
        """Return the mean loss of the rows' own arms under the design weights, and the penalty.

        In training, a row counts for the members that may train on it. Otherwise it counts for the one that may not.
        """
        leaves_out = out_of_fold_weights(rows[prepared.FOLD], self.members)[..., 0]
        member_weight = (1 - leaves_out) / (self.members - 1) if training else leaves_out
        weight = design_weights(rows, self.arm_shares) * member_weight
        arm, outcome = tf.cast(rows[prepared.ARM], tf.int32), rows[prepared.OUTCOME]
        count = tf.cast(tf.size(arm), tf.float32)
        is_split = training and self._splits_batches
        if is_split:
            half = tf.size(arm) // 2
            inputs = tf.stack(
                [self.backbone.call_unstacked(slice_rows(rows, member * half, half))[member] for member in range(2)]
            )
            weight = _stack_halves(*tf.unstack(weight))
            arm, outcome = _stack_halves(arm, arm), _stack_halves(outcome, outcome)
        else:
            inputs = self.backbone(rows)

        level_and_effects, *propensity_logits = _join_level_and_effects([tower(inputs) for tower in self.towers])
        logit = tf.reduce_sum(level_and_effects * tf.gather(self._contrasts, arm), axis=2)
        target = self.family.to_target(outcome)
        losses = self.family.loss(target, logit)
        for logits in propensity_logits:
            reached, passed = continuation_labels(arm, len(self.arm_shares))
            losses += tf.reduce_sum(reached * PROPENSITY_FAMILY.loss(passed, logits), axis=2)
        loss = tf.reduce_sum(weight * losses) / count
        if not training:
            return loss, tf.zeros(())

        gradients = tf.stop_gradient(weight * self.family.gradient(target, logit))
        squares = tf.reduce_sum((gradients if is_split else tf.reduce_sum(gradients, axis=0)) ** 2)
        variance = self._gradient_variance.assign_add(NOISE_UPDATE_RATE * (squares / count - self._gradient_variance))
        return loss, self._penalty(rows, variance) / self.members

    def _penalty(self, rows: TensorBatch, gradient_variance: tf.Tensor) -> tf.Tensor:
        """Return the penalty. It scales with a gradient's standard error, so it suits any outcome and any size."""
        arm_deviation = np.sqrt(np.mean(self.arm_shares[1:] * (1 - self.arm_shares[1:])))
        level, effect, *propensity = (tower.weight_norm() / np.sqrt(self._rows_per_member) for tower in self.towers)
        penalty = tf.sqrt(gradient_variance) * (LEVEL_PENALTY * level + EFFECT_PENALTY * arm_deviation * effect)
        penalty += LEVEL_PENALTY * arm_deviation * sum(propensity)
        return penalty + EMBEDDING_PENALTY * gradient_variance * self.backbone.embedding_norm(rows)


def _join_level_and_effects(tower_outputs: list[tf.Tensor]) -> list[tf.Tensor]:
    level, effects, *propensity_logits = tower_outputs
    return [tf.concat([level, effects], axis=2), *propensity_logits]


def _stack_halves(first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
    """Stack the first half of `first` on the second half of `second`."""
    half = tf.shape(first)[0] // 2
    return tf.stack([first[:half], second[half : 2 * half]])


def continuation_labels(arm: Any, arms: int) -> tuple[tf.Tensor, tf.Tensor]:
    """Write each row's arm as a chain of binary choices, as in a continuation-ratio model.

    A row goes past arms 0, 1, ... until it stops at its own. Each choice is then an ordinary binary regression.

    Returns:
        Whether the row reached each arm, and whether it passed it, both by [row, arm but the last].
    """
    arms_to_go = tf.cast(arm, tf.float32)[..., tf.newaxis] - np.arange(arms - 1, dtype=np.float32)
    return tf.cast(arms_to_go >= 0, tf.float32), tf.cast(arms_to_go > 0, tf.float32)


def continuation_propensities(passes: tf.Tensor) -> tf.Tensor:
    """Turn the probabilities of passing each arm but the last into propensities by [row, arm]."""
    passes = tf.pad(passes, [[0, 0], [0, 1]])
    return tf.math.cumprod(passes, axis=1, exclusive=True) * (1 - passes)


class Tower(keras.layers.Layer):
    """A multilayer perceptron for each member, on inputs by [member, row, input] or by [row, input].

    Args:
        members: The number of perceptrons.
        widths: The width of each layer, the output's included.
        output_bias: The initial bias of the outputs.
    """

    def __init__(self, members: int, widths: Sequence[int], output_bias: Any) -> None:
        super().__init__()
        self._members = members
        self._widths = widths
        self._output_bias = output_bias

    def build(self, input_shape: tf.TensorShape) -> None:
        """Create the weights. The last layer's start small, so that the first predictions are near the bias."""
        members, inputs = self._members, input_shape[-1]
        self.kernels, self.biases = [], []
        for depth, (fan_in, fan_out) in enumerate(itertools.pairwise((inputs, *self._widths)), 1):
            is_last = depth == len(self._widths)
            kernel = keras.initializers.RandomNormal(stddev=(0.3 if is_last else 1) / np.sqrt(fan_in))
            bias = keras.initializers.Constant(np.resize(self._output_bias if is_last else 0.0, (members, 1, fan_out)))
            self.kernels.append(self.add_weight(f"kernel_{depth}", [members, fan_in, fan_out], initializer=kernel))
            self.biases.append(self.add_weight(f"bias_{depth}", [members, 1, fan_out], initializer=bias))

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        """Return the outputs by [member, row, output]."""
        return _perceptron(inputs, self.kernels, self.biases, tf.add)

    def call_unstacked(self, inputs: list[tf.Tensor]) -> tf.Tensor:
        """Return the same as `call`, from a separate input for each member.

        TensorFlow fuses a plain matrix product with its `bias_add` and `relu`, but not a batch of products.
        """
        kernels = zip(*[tf.unstack(kernel) for kernel in self.kernels], strict=True)
        biases = zip(*[tf.unstack(bias[:, 0]) for bias in self.biases], strict=True)
        return tf.stack([_perceptron(*member, tf.nn.bias_add) for member in zip(inputs, kernels, biases, strict=True)])

    def weight_norm(self) -> tf.Tensor:
        """Return the group lasso norm of the first layer plus the ridge penalty of the others.

        An input's weights form a group, so an input that predicts nothing is dropped altogether (Yuan and Lin 2006,
        "Model selection and estimation in regression with grouped variables").
        """
        first, *others = self.kernels
        return tf.reduce_sum(tf.sqrt(tf.reduce_sum(first**2, axis=2) + 1e-8)) + sum(map(tf.nn.l2_loss, others))


def _perceptron(inputs: tf.Tensor, kernels: Sequence[Any], biases: Sequence[Any], add: Callable[..., Any]) -> tf.Tensor:
    for depth, (kernel, bias) in enumerate(zip(kernels, biases, strict=True)):
        inputs = add(_product(tf.nn.relu(inputs) if depth else inputs, kernel), bias)
    return inputs


def _product(inputs: tf.Tensor, kernel: Any) -> tf.Tensor:
    """Return `inputs @ kernel`. Inputs that all members share are read once, in one wide product."""
    is_shared = inputs.shape.rank < kernel.shape.rank
    return tf.einsum("ri,mio->mro", inputs, kernel) if is_shared else tf.matmul(inputs, kernel)


class Backbone(keras.layers.Layer):
    """The towers' input: the design matrix and, if that has no column for some tokens, each member's embeddings."""

    def __init__(self, sample: TensorBatch, tokens: int, members: int, rows: int) -> None:
        super().__init__()
        self.design_matrix = DesignMatrix(sample, tokens)
        self._members = members
        self.embed = EmbedTokens(tokens, members * EMBEDDING_SIZE) if tokens - 1 > ONE_HOT_TOKENS else None
        if self.embed is not None:
            counts = np.bincount(_all_tokens(sample), minlength=tokens) * rows / len(sample[prepared.ARM])
            self._inverse_counts = tf.constant(1 / np.maximum(counts, 1), tf.float32)

    def call(self, rows: TensorBatch) -> tf.Tensor:
        """Return the inputs by [member, row, input], or by [row, input] if the members share them."""
        return self.design_matrix(rows) if self.embed is None else tf.stack(self.call_unstacked(rows))

    def call_unstacked(self, rows: TensorBatch) -> list[tf.Tensor]:
        """Return each member's inputs by [row, input]."""
        shared = self.design_matrix(rows)
        if self.embed is None:
            return [shared] * self._members
        joined = tf.concat(embed_categories(self.embed, rows), axis=1)
        by_member = tf.unstack(tf.reshape(joined, [-1, joined.shape[1] // self._members, self._members]), axis=2)
        return [tf.concat([shared, embeddings], axis=1) for embeddings in by_member]

    def embedding_norm(self, rows: TensorBatch) -> tf.Tensor:
        """Estimate the embedding table's squared norm over the number of training rows.

        It uses only the tokens in `rows`, each divided by its frequency, so that the gradient stays sparse.
        """
        if self.embed is None:
            return tf.zeros(())
        tokens = _all_tokens(rows)
        squares = tf.reduce_sum(tf.gather(self.embed.table, tokens) ** 2, axis=1)
        total = tf.reduce_sum(squares * tf.gather(self._inverse_counts, tokens))
        return total / tf.cast(tf.size(rows[prepared.ARM]), tf.float32)


def _all_tokens(rows: TensorBatch) -> tf.Tensor:
    single = [tf.reshape(rows[prepared.CODES], [-1])] if prepared.CODES in rows else []
    return tf.concat([*single, *(tokens.flat_values for tokens, _ in token_bags(rows))], axis=0)
