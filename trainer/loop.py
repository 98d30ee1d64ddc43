"""The training loop. A whole chunk of steps runs inside one graph call, so Python is never the bottleneck."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf
import tf_keras as keras

from liftline import prepared, progress
from liftline.errors import UsageError
from liftline.threads import prefetch
from liftline.trainer.feed import Rows, Shards, bags, parts, row_range, tensors

TABLE_LEARNING_RATE = 0.05
SMALLEST_BATCH, LARGEST_BATCH = 64, 4096
VALIDATION_ROWS = 500_000
STRETCH_BYTES = 8 << 20  # of rows for one graph call
COMPILED_FROM_ROWS = 1_000_000  # XLA doubles the speed, but takes a second or two to compile
PATIENCE_EPOCHS = 2
LEAST_IMPROVEMENT = 1e-4  # relative


@dataclasses.dataclass(frozen=True)
class Epoch:
    train_loss: float
    validation_loss: float


@dataclasses.dataclass(frozen=True)
class Plan:
    rows: int
    batch: int
    learning_rate: float
    epochs: int  # at most
    patience: int  # in steps without a lower validation loss


OnEpoch = Callable[[int, Epoch], None]


def batch_size(rows: int, steps: int) -> int:
    """For about so many `steps` an epoch."""
    return min(rows, int(np.clip(2 ** round(math.log2(rows / steps)), SMALLEST_BATCH, LARGEST_BATCH)))


def fit(
    network: keras.layers.Layer,
    train: Shards,
    validation: pa.RecordBatch,
    plan: Plan,
    random: np.random.Generator,
    on_epoch: OnEpoch,
) -> list[Epoch]:
    """Train until the validation loss stops falling, and leave `network` with its best weights.

    `network.loss(rows, training)` gives the mean loss, and a penalty that is minimised with it but not reported.
    """
    held_out, batch = list(parts(validation)), plan.batch
    stepper = Stepper(network, held_out[0], plan)
    stretch = batch * -(-min(STRETCH_BYTES * len(validation) // validation.nbytes + 1, plan.rows) // batch)
    patience = max(PATIENCE_EPOCHS, plan.patience * batch // plan.rows)
    history: list[Epoch] = []
    best_loss, best_weights, waited = math.inf, None, 0
    while len(history) < plan.epochs and waited < patience:
        losses, sizes = [], []
        for size, chunk in prefetch((len(each), _padded(each, stretch)) for each in train.stretches(random, stretch)):
            losses.append(float(stepper.train(chunk, -(-size // batch))))
            sizes.append(size)
            progress.advance(size)
        stepper.swap_averages()
        epoch = Epoch(float(np.average(losses, weights=sizes)), stepper.validate(held_out))
        waited = 0 if epoch.validation_loss < best_loss * (1 - LEAST_IMPROVEMENT) else waited + 1
        if epoch.validation_loss < best_loss:
            best_loss, best_weights = epoch.validation_loss, network.get_weights()
        stepper.swap_averages()
        history.append(epoch)
        on_epoch(len(history), epoch)
    if best_weights is None:
        raise UsageError("Training gave no finite loss. Look for extreme values in the outcome.")
    network.set_weights(best_weights)
    return history


class Stepper:
    """Gradient steps, and a running average of the weights over about the last half epoch.

    The average has little of the steps' noise, so no schedule of learning rates is needed.
    """

    def __init__(self, network: keras.layers.Layer, example: Rows, plan: Plan) -> None:
        self._network, self._batch, self._memory = network, plan.batch, max(plan.rows // plan.batch // 2, 1)
        network(row_range(example, 0, 1))
        # Adagrad touches only the rows of an embedding table that a step used; Adam would touch them all.
        self._tables = [weight for weight in network.trainable_weights if "table" in weight.name]
        self._dense = [weight for weight in network.trainable_weights if "table" not in weight.name]
        self._adam = keras.optimizers.legacy.Adam(plan.learning_rate)
        self._adagrad = keras.optimizers.legacy.Adagrad(TABLE_LEARNING_RATE, initial_accumulator_value=1e-3)
        for optimiser, weights in ((self._adam, self._dense), (self._adagrad, self._tables)):
            if weights:  # a step of zero makes the optimiser's variables, which saves tracing the loop twice
                optimiser.apply_gradients((tf.zeros_like(weight), weight) for weight in weights)
        self._averages = [tf.Variable(weight) for weight in self._dense]
        signature = [{name: _any_length(tensor) for name, tensor in example.items()}]
        compiled = plan.rows >= COMPILED_FROM_ROWS and not self._tables and not bags(example)
        self.train = tf.function(
            self._train,
            input_signature=[*signature, tf.TensorSpec([], tf.int32)],
            autograph=False,
            jit_compile=compiled,
        )
        self._mean_loss = tf.function(lambda rows: network.loss(rows)[0], input_signature=signature, autograph=False)

    def validate(self, held_out: list[Rows]) -> float:
        sizes = [len(part[prepared.ARM]) for part in held_out]
        return float(np.average([self._mean_loss(part) for part in held_out], weights=sizes))

    def swap_averages(self) -> None:
        for weight, average in zip(self._dense, self._averages, strict=True):
            current = weight.numpy()
            weight.assign(average)
            average.assign(current)

    def _train(self, chunk: Rows, steps: tf.Tensor) -> tf.Tensor:
        def step(number: tf.Tensor, total: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            return number + 1, total + self._step(row_range(chunk, number * self._batch, self._batch))

        _, total = tf.while_loop(lambda number, _: number < steps, step, (0, 0.0), parallel_iterations=1)
        return total / tf.cast(steps, tf.float32)

    def _step(self, rows: Rows) -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss, penalty = self._network.loss(rows, training=True)
            objective = loss + penalty
        dense, tables = tape.gradient(objective, (self._dense, self._tables))
        self._adam.apply_gradients(zip(dense, self._dense, strict=True))
        if tables:
            self._adagrad.apply_gradients(zip(tables, self._tables, strict=True))
        share = tf.maximum(1 / self._memory, 2 / (1 + tf.cast(self._adam.iterations, tf.float32)))
        for weight, average in zip(self._dense, self._averages, strict=True):
            average.assign_add(share * (weight - average))
        return loss


def _padded(rows: pa.RecordBatch, length: int) -> Rows:
    """Repeating rows gives an epoch's last stretch the shape of the others, so that XLA compiles only once."""
    return tensors(rows if len(rows) == length else rows.take(np.arange(length) % len(rows)))


def _any_length(tensor: Any) -> tf.TypeSpec:
    if isinstance(tensor, tf.RaggedTensor):
        return tf.RaggedTensorSpec([None, None], tensor.dtype)
    return tf.TensorSpec([None, *tensor.shape[1:]], tensor.dtype)
