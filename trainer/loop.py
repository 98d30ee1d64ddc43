"""The training loop. A whole chunk of steps runs inside one graph call, so Python is never the bottleneck."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
import tf_keras as keras

from liftline import prepared, progress
from liftline.errors import UsageError
from liftline.threads import prefetch
from liftline.trainer.feed import Rows, Shards, tensors
from liftline.trainer.losses import uplift_labels

LEARNING_RATE = 0.003
TABLE_LEARNING_RATE = 0.05
STEPS_AN_EPOCH, SMALLEST_BATCH, LARGEST_BATCH = 100, 64, 4096
VALIDATION_ROWS, PREDICTED_AT_ONCE = 500_000, 16_384
PATIENCE_EPOCHS, PATIENCE_STEPS = 2, 500
LEAST_IMPROVEMENT = 1e-4  # relative

Loss = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]  # from labels and logits to the mean loss


@dataclasses.dataclass(frozen=True)
class Epoch:
    train_loss: float
    validation_loss: float


def fit(
    network: keras.layers.Layer,
    loss: Loss,
    train: Shards,
    validation: Shards,
    *,
    rows: int,
    epochs: int,
    seed: int,
    on_epoch: Callable[[int, Epoch], None],
) -> list[Epoch]:
    """Train until the validation loss stops falling, and leave `network` with its best weights."""
    random = np.random.default_rng(seed)
    held_out = [tensors(chunk) for chunk in validation.sample(random, VALIDATION_ROWS)]
    batch = min(rows, int(np.clip(2 ** round(math.log2(rows / STEPS_AN_EPOCH)), SMALLEST_BATCH, LARGEST_BATCH)))
    stepper = Stepper(network, loss, held_out[0], batch, memory=rows // batch // 2)
    patience = max(PATIENCE_EPOCHS, PATIENCE_STEPS * batch // rows)
    history: list[Epoch] = []
    best_loss, best_weights, waited = math.inf, None, 0
    while len(history) < epochs and waited < patience:
        losses, sizes = [], []
        for chunk in prefetch(map(tensors, train.chunks(random))):
            losses.append(float(stepper.train(chunk)))
            sizes.append(len(chunk[prepared.ARM]))
            progress.advance(sizes[-1])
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
    """Gradient steps, and a running average of the weights over about the last `memory` steps.

    The average has little of the steps' noise, so no schedule of learning rates is needed.
    """

    def __init__(self, network: keras.layers.Layer, loss: Loss, example: Rows, batch: int, memory: int) -> None:
        self._network, self._loss, self._batch, self._memory = network, loss, batch, max(memory, 1)
        network(_rows(example, 0, 1))
        # Adagrad touches only the rows of an embedding table that a step used; Adam would touch them all.
        self._tables = [weight for weight in network.trainable_weights if "table" in weight.name]
        self._dense = [weight for weight in network.trainable_weights if "table" not in weight.name]
        self._adam = keras.optimizers.legacy.Adam(LEARNING_RATE)
        self._adagrad = keras.optimizers.legacy.Adagrad(TABLE_LEARNING_RATE, initial_accumulator_value=1e-3)
        self._averages = [tf.Variable(weight) for weight in self._dense]
        signature = [{name: _any_length(tensor) for name, tensor in example.items()}]
        self.train = tf.function(self._train, input_signature=signature, autograph=False)
        self._mean_loss = tf.function(self._loss_of, input_signature=signature, autograph=False)

    def validate(self, chunks: list[Rows]) -> float:
        parts = [
            _rows(chunk, start, start + PREDICTED_AT_ONCE)
            for chunk in chunks
            for start in range(0, len(chunk[prepared.ARM]), PREDICTED_AT_ONCE)
        ]
        sizes = [len(part[prepared.ARM]) for part in parts]
        return float(np.average([self._mean_loss(part) for part in parts], weights=sizes))

    def swap_averages(self) -> None:
        for weight, average in zip(self._dense, self._averages, strict=True):
            current = weight.numpy()
            weight.assign(average)
            average.assign(current)

    def _train(self, chunk: Rows) -> tf.Tensor:
        size = tf.size(chunk[prepared.ARM])
        steps = tf.maximum(size // self._batch, 1)

        def step(number: tf.Tensor, total: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            start = number * self._batch
            return number + 1, total + self._step(_rows(chunk, start, start + self._batch))

        _, total = tf.while_loop(lambda number, _: number < steps, step, (0, 0.0), parallel_iterations=1)
        return total / tf.cast(steps, tf.float32)

    def _step(self, rows: Rows) -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = self._loss_of(rows, training=True)
        dense, tables = tape.gradient(loss, (self._dense, self._tables))
        self._adam.apply_gradients(zip(dense, self._dense, strict=True))
        if tables:
            self._adagrad.apply_gradients(zip(tables, self._tables, strict=True))
        share = tf.maximum(1 / self._memory, 2 / (1 + tf.cast(self._adam.iterations, tf.float32)))
        for weight, average in zip(self._dense, self._averages, strict=True):
            average.assign_add(share * (weight - average))
        return loss

    def _loss_of(self, rows: Rows, training: bool = False) -> tf.Tensor:
        labels = uplift_labels(rows[prepared.ARM], rows[prepared.OUTCOME])
        return self._loss(labels, self._network(rows, training=training))


def _rows(rows: Rows, start: Any, stop: Any) -> Rows:
    return {name: tensor[start:stop] for name, tensor in rows.items()}


def _any_length(tensor: Any) -> tf.TypeSpec:
    if isinstance(tensor, tf.RaggedTensor):
        return tf.RaggedTensorSpec([None, None], tensor.dtype)
    return tf.TensorSpec([None, *tensor.shape[1:]], tensor.dtype)
