"""The training loop of the uplift networks, in three levels.

`DeviceTrainer` takes gradient steps on one device, many in each graph call, so that Python is never the bottleneck.

`ReplicatedTrainer` has one of those on each replica. The networks are so small that exchanging gradients would cost
more than computing them, so it uses local SGD (Stich 2019, "Local SGD converges fast and communicates little"): in
each round every replica makes one call on rows of its own, and then all average their weights and optimisers.

`fit_network` runs epochs until the validation loss stops falling, with checkpoints.

A network is a Keras layer with a method `loss(rows, training)`. That returns the mean loss, and a penalty that is
minimised with it but not reported. A network may also have `order_rows(rows, batch_size)`, to choose which of a
call's rows share a batch.
"""

import copy
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf
import tf_keras as keras

from liftline import progress, threads
from liftline.artifacts.prepared import EpochLosses
from liftline.errors import UsageError
from liftline.trainer.checkpoints import Checkpoint, decode_list, decode_metadata, encode_list, encode_metadata
from liftline.trainer.distribution import ReplicaGroup, current_group
from liftline.trainer.uplift.data import (
    BLOCK_ROWS,
    ShardReader,
    TensorBatch,
    row_count,
    slice_rows,
    spec_of_any_length,
    to_tensors,
    token_bags,
)

MIN_BATCH_SIZE = 64
MAX_BATCH_SIZE = 4096  # for each replica, before `TrainingPlan.with_larger_batches`
MAX_BATCH_GROWTH = 8
MIN_STEPS_OF_LARGER_BATCHES = 1500
EMBEDDING_LEARNING_RATE = 0.05
MIN_ROWS_FOR_XLA = 1_000_000  # on a CPU, XLA doubles the speed, but takes a second or two to compile

MAX_BYTES_PER_CALL = 8 << 20  # of rows
FEED_THREADS = 2  # that copy rows to a device. More would wait for the threads that read and shuffle
# Replicas that drift far apart average badly, so several replicas have these limits too.
MAX_STEPS_PER_ROUND = 32
MIN_ROUNDS_PER_EPOCH = 12

MIN_PATIENCE_EPOCHS = 2
MIN_RELATIVE_IMPROVEMENT = 1e-4

EpochCallback = Callable[[int, EpochLosses], None]  # takes the epoch's number, from 1, and its losses


@dataclasses.dataclass(frozen=True)
class TrainingPlan:
    """The hyperparameters of one fit."""

    rows: int  # in an epoch
    batch_size: int  # over all replicas
    learning_rate: float
    max_epochs: int
    patience_steps: int  # without a lower validation loss, before training stops

    def with_larger_batches(self) -> "TrainingPlan":
        """Return a plan that sees as many rows in fewer, larger steps, if this one has steps to spare.

        A step on a few thousand rows is too small to share among many cores, and costs a GPU only the launches of its
        kernels. The learning rate grows with the batch (Goyal et al. 2017, "Accurate, large minibatch SGD").
        """
        spare = self.rows * self.max_epochs // (self.batch_size * MIN_STEPS_OF_LARGER_BATCHES)
        growth = min(2 ** int(math.log2(max(spare, 1))), MAX_BATCH_GROWTH)
        return dataclasses.replace(self, batch_size=self.batch_size * growth, learning_rate=self.learning_rate * growth)

    def for_replica(self, replicas: int) -> "TrainingPlan":
        """Return one replica's plan: as many steps, on its share of each batch."""
        rows, batch_size = math.ceil(self.rows / replicas), math.ceil(self.batch_size / replicas)
        return dataclasses.replace(self, rows=rows, batch_size=batch_size)


def choose_batch_size(rows: int, steps_per_epoch: int) -> int:
    """Return the power of two that gives about `steps_per_epoch` steps, within the limits on a batch's size."""
    power_of_two = 2 ** round(math.log2(rows / steps_per_epoch))
    return min(rows, int(np.clip(power_of_two, MIN_BATCH_SIZE, MAX_BATCH_SIZE * current_group().size)))


@dataclasses.dataclass
class _LoopState:
    """How far training has come. With the weights, it is what a checkpoint holds."""

    rng_state: Any  # as the current epoch began
    history: list[tuple[float, float]] = dataclasses.field(default_factory=list)  # training and validation losses
    rounds: list[tuple[int, float]] = dataclasses.field(default_factory=list)  # of this epoch: rows and mean loss
    best_loss: float = math.inf
    epochs_without_improvement: int = 0


def fit_network(
    network: keras.layers.Layer,
    shards: ShardReader,
    validation: pa.RecordBatch,
    plan: TrainingPlan,
    rng: np.random.Generator,
    on_epoch: EpochCallback,
) -> list[EpochLosses]:
    """Train `network` with early stopping, leave it with its best weights, and return each epoch's losses."""
    group, checkpoint = current_group(), Checkpoint()
    trainer = ReplicatedTrainer(network, validation, plan, group)
    patience = max(MIN_PATIENCE_EPOCHS, plan.patience_steps * plan.batch_size // plan.rows)
    state, best_weights = _LoopState(rng.bit_generator.state), []
    if saved := group.broadcast(checkpoint.load()):
        state, best_weights = _LoopState(**decode_metadata(saved)), decode_list("best", saved)
        rng.bit_generator.state = state.rng_state
        trainer.set_state(decode_list("state", saved))

    def save_if_due(finished: bool = False) -> None:
        if checkpoint.is_due(finished):
            arrays = encode_list("best", best_weights) | encode_list("state", trainer.get_state())
            checkpoint.save(encode_metadata(**vars(state)) | arrays)

    while len(state.history) < plan.max_epochs and state.epochs_without_improvement < patience:
        for rows, loss in trainer.run_epoch(shards, rng, skip_rounds=len(state.rounds)):
            state.rounds.append((rows, loss))
            progress.advance(rows)
            save_if_due()
        round_rows, round_losses = zip(*state.rounds, strict=True)
        train_loss = float(np.average(round_losses, weights=round_rows))
        validation_loss, weights = trainer.validate()
        improved = validation_loss < state.best_loss * (1 - MIN_RELATIVE_IMPROVEMENT)
        state.epochs_without_improvement = 0 if improved else state.epochs_without_improvement + 1
        if validation_loss < state.best_loss:
            state.best_loss, best_weights = validation_loss, weights
        state.history.append((train_loss, validation_loss))
        state.rng_state, state.rounds = rng.bit_generator.state, []
        on_epoch(len(state.history), EpochLosses(train_loss, validation_loss))
    if not best_weights:
        raise UsageError("Training gave no finite loss. Look for extreme values in the outcome.")
    save_if_due(finished=True)
    network.set_weights(best_weights)
    return [EpochLosses(*losses) for losses in state.history]


class ReplicatedTrainer:
    """Trains a copy of a network on each device of a group, and averages the copies after every round."""

    def __init__(
        self, network: keras.layers.Layer, validation: pa.RecordBatch, plan: TrainingPlan, group: ReplicaGroup
    ) -> None:
        plan = plan.for_replica(group.size)
        self._group = group
        self._batch_size = plan.batch_size
        self._rows_per_call = _steps_per_call(plan, validation, group.size) * plan.batch_size
        self._order_rows = getattr(network, "order_rows", lambda rows, _: rows)
        blocks = [validation[start : start + BLOCK_ROWS] for start in range(0, len(validation), BLOCK_ROWS)]
        self._validation_blocks = group.map(
            lambda replica: list(map(to_tensors, blocks[replica :: group.size])), group.replicas
        )
        self._trainers: list[DeviceTrainer] = []
        # The first device trains `network` itself. It comes last, since the copies must be made while that is unbuilt.
        for number, device in reversed(list(enumerate(group.devices))):
            with tf.device(device):
                replica_network = copy.deepcopy(network) if number else network
                self._trainers.insert(0, DeviceTrainer(replica_network, to_tensors(blocks[0]), plan, group.on_gpu))
        if group.size > 1:
            self.set_state(decode_list("state", group.broadcast(encode_list("state", self.get_state()))))

    def get_state(self) -> list[np.ndarray]:
        """Return the values of all variables. Between rounds, every replica has the same."""
        return [variable.numpy() for variable in self._trainers[0].variables]

    def set_state(self, state: Sequence[np.ndarray]) -> None:
        """Give every replica the values from `get_state`."""
        for trainer in self._trainers:
            for variable, value in zip(trainer.variables, state, strict=True):
                variable.assign(value)
        self._shared_state = np.concatenate([np.ravel(value) for value in state], dtype=np.float32)

    def run_epoch(
        self, shards: ShardReader, rng: np.random.Generator, skip_rounds: int = 0
    ) -> Iterator[tuple[int, float]]:
        """Train on every row once, and yield each round's number of rows and mean loss.

        The first `skip_rounds` are read but not trained on, to resume an epoch.
        """
        group = self._group
        seed = None if group.size == 1 else int(rng.integers(2**63))
        feeds = []
        for replica, device in zip(group.replicas, group.devices, strict=True):
            replica_rng = rng if seed is None else np.random.default_rng([seed, replica])
            batches = shards.for_replica(replica, group.size).batches(replica_rng, self._rows_per_call)
            remaining = itertools.islice(batches, skip_rounds, None)
            to_device = functools.partial(self._to_device, device=device)
            feeds.append(threads.map_ahead(to_device, threads.prefetch(remaining), min(threads.spare(), FEED_THREADS)))
        while True:  # a replica that has run out of rows still takes part in each round, so that none waits for ever
            by_replica = np.array(group.map(self._train, self._trainers, [next(feed, None) for feed in feeds]))
            rows, total_loss = group.all_reduce(by_replica.sum(axis=0))
            if not rows:
                return
            if group.size > 1:
                self._average_replicas(by_replica[:, 0] / rows)
            yield int(rows), total_loss / rows

    def validate(self) -> tuple[float, list[np.ndarray]]:
        """Return the validation loss at the moving average of the weights, and the network's weights there."""

        def rows_and_total_loss(trainer: DeviceTrainer, blocks: list[TensorBatch]) -> np.ndarray:
            by_block = [int(row_count(block)) * np.array([1, float(trainer.mean_loss(block))]) for block in blocks]
            return sum(by_block, np.zeros(2))

        self._group.map(DeviceTrainer.swap_averages, self._trainers)
        by_replica = self._group.map(rows_and_total_loss, self._trainers, self._validation_blocks)
        rows, total_loss = self._group.all_reduce(np.sum(by_replica, axis=0))
        weights = self._trainers[0].network.get_weights()
        self._group.map(DeviceTrainer.swap_averages, self._trainers)
        return float(total_loss / rows), weights

    def _to_device(self, rows: pa.RecordBatch, device: str) -> tuple[int, TensorBatch]:
        """Return the number of rows, and their tensors on `device`.

        An epoch's last call is padded with repeated rows to the shape of the others, so that XLA compiles only once.
        """
        count = len(rows)
        if count != self._rows_per_call:
            rows = rows.take(np.arange(self._rows_per_call) % count)
        with tf.device(device):
            return count, to_tensors(self._order_rows(rows, self._batch_size))

    def _train(self, trainer: "DeviceTrainer", fed: tuple[int, TensorBatch] | None) -> tuple[float, float]:
        """Make one call on a result of `_to_device`, if there is one. Return the rows' number and total loss."""
        if fed is None:
            return 0.0, 0.0
        count, rows = fed
        return count, count * float(trainer.train_steps(rows, math.ceil(count / self._batch_size)))

    def _average_replicas(self, row_shares: np.ndarray) -> None:
        """Move each parameter by the mean update of the replicas that updated it, so a rare token's stays whole."""
        states = np.array(self._group.map(lambda trainer: trainer.get_flat_state().numpy(), self._trainers))
        updates, row_shares = states - self._shared_state, row_shares.astype(np.float32)
        total, updating_share = self._group.all_reduce(np.array([row_shares @ updates, row_shares @ (updates != 0)]))
        self._shared_state += total / np.where(updating_share > 0, updating_share, 1)
        self._group.map(lambda trainer: trainer.set_flat_state(tf.constant(self._shared_state)), self._trainers)


def _steps_per_call(plan: TrainingPlan, sample: pa.RecordBatch, replicas: int) -> int:
    """Return how many gradient steps one graph call takes, given a replica's plan and a sample of the rows."""
    rows_that_fit = MAX_BYTES_PER_CALL * len(sample) // sample.nbytes + 1
    steps = math.ceil(min(rows_that_fit, plan.rows) / plan.batch_size)
    if replicas == 1:
        return steps
    return min(steps, MAX_STEPS_PER_ROUND, math.ceil(plan.rows / (plan.batch_size * MIN_ROUNDS_PER_EPOCH)))


class DeviceTrainer:
    """Takes gradient steps on one device, and keeps a moving average of the weights over about half an epoch.

    The average has little of the steps' noise, so no schedule of learning rates is needed (Polyak and Juditsky 1992,
    "Acceleration of stochastic approximation by averaging").

    Attributes:
        network: The network that it trains.
        variables: The weights, the optimisers' variables and the moving averages.
        train_steps: A graph function of rows and a number of steps, which returns the steps' mean loss.
        mean_loss: A graph function that returns the validation loss of some rows.
        get_flat_state: A graph function that returns `variables` as one vector, which leaves a device in one copy.
        set_flat_state: Its inverse.
    """

    def __init__(
        self, network: keras.layers.Layer, example: TensorBatch, plan: TrainingPlan, on_gpu: bool = False
    ) -> None:
        self.network = network
        self._batch_size = plan.batch_size
        self._averaged_steps = max(plan.rows // plan.batch_size // 2, 1)
        network(slice_rows(example, 0, 1))  # builds the weights

        # Adagrad touches only the rows of an embedding table that a step used; Adam would touch them all.
        self._embeddings = [weight for weight in network.trainable_weights if "table" in weight.name]
        self._dense = [weight for weight in network.trainable_weights if "table" not in weight.name]
        self._adam = keras.optimizers.legacy.Adam(plan.learning_rate)
        self._adagrad = keras.optimizers.legacy.Adagrad(EMBEDDING_LEARNING_RATE, initial_accumulator_value=1e-3)
        for optimizer, weights in ((self._adam, self._dense), (self._adagrad, self._embeddings)):
            if weights:  # a step of zero makes the optimiser's variables, which saves tracing the loop twice
                _apply_gradients(optimizer, map(tf.zeros_like, weights), weights)
        self._averages = [tf.Variable(weight) for weight in self._dense]
        self.variables = [*network.weights, *self._adam.weights, *self._adagrad.weights, *self._averages]

        # XLA needs shapes that do not depend on the data, as those of bags do.
        xla_pays = on_gpu or (plan.rows >= MIN_ROWS_FOR_XLA and not self._embeddings)
        self._uses_xla = xla_pays and not token_bags(example)
        rows_spec = {name: spec_of_any_length(tensor) for name, tensor in example.items()}
        self.train_steps = tf.function(
            self._train_steps,
            input_signature=[rows_spec, tf.TensorSpec([], tf.int32)],
            autograph=False,
            jit_compile=self._uses_xla,
        )
        self.mean_loss = tf.function(lambda rows: network.loss(rows)[0], input_signature=[rows_spec], autograph=False)
        self.get_flat_state = tf.function(self._get_flat_state, autograph=False)
        self.set_flat_state = tf.function(self._set_flat_state, autograph=False)

    def swap_averages(self) -> None:
        """Exchange the dense weights with their moving averages. A second call undoes it."""
        for weight, average in zip(self._dense, self._averages, strict=True):
            current = weight.numpy()
            weight.assign(average)
            average.assign(current)

    def _get_flat_state(self) -> tf.Tensor:
        return tf.concat([tf.reshape(tf.cast(variable, tf.float32), [-1]) for variable in self.variables], axis=0)

    def _set_flat_state(self, flat: tf.Tensor) -> None:
        values = tf.split(flat, [int(np.prod(variable.shape)) for variable in self.variables])
        for variable, value in zip(self.variables, values, strict=True):
            exact = tf.round(value) if variable.dtype.is_integer else value
            variable.assign(tf.reshape(tf.cast(exact, variable.dtype), variable.shape))

    def _train_steps(self, rows: TensorBatch, steps: tf.Tensor) -> tf.Tensor:
        def body(step: tf.Tensor, total_loss: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            return step + 1, total_loss + self._step(slice_rows(rows, step * self._batch_size, self._batch_size))

        _, total_loss = tf.while_loop(lambda step, _: step < steps, body, (0, 0.0), parallel_iterations=1)
        return total_loss / tf.cast(steps, tf.float32)

    def _step(self, rows: TensorBatch) -> tf.Tensor:
        """Take one gradient step, update the moving averages, and return the batch's loss."""
        with tf.GradientTape() as tape:
            loss, penalty = self.network.loss(rows, training=True)
            objective = loss + penalty
        dense_gradients, embedding_gradients = tape.gradient(objective, (self._dense, self._embeddings))
        _apply_gradients(self._adam, dense_gradients, self._dense)
        if embedding_gradients:
            # XLA has no sparse Adagrad. The dense one takes the same step, since a gradient of zero moves nothing.
            if self._uses_xla:
                embedding_gradients = map(tf.convert_to_tensor, embedding_gradients)
            _apply_gradients(self._adagrad, embedding_gradients, self._embeddings)
        rate = tf.maximum(1 / self._averaged_steps, 2 / (1 + tf.cast(self._adam.iterations, tf.float32)))
        for weight, average in zip(self._dense, self._averages, strict=True):
            average.assign_add(rate * (weight - average))
        return loss


def _apply_gradients(optimizer: Any, gradients: Iterable[Any], weights: Sequence[tf.Variable]) -> None:
    # Aggregating registers a custom gradient, which keeps the whole graph alive. Replicas are averaged elsewhere.
    optimizer.apply_gradients(zip(gradients, weights, strict=True), experimental_aggregate_gradients=False)
