"""A copy of a network on each of a team's devices.

The networks are so small that exchanging gradients would cost more than computing them. So each replica takes a
round of steps on rows of its own, and then all meet and average where they got to.
"""

import copy
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import tensorflow as tf
import tf_keras as keras

from liftline.threads import prefetch
from liftline.trainer.checkpoints import listed, numbered
from liftline.trainer.feed import PART_ROWS, Rows, Shards, row_count, tensors
from liftline.trainer.stepper import Plan, Stepper
from liftline.trainer.team import Team

STRETCH_BYTES = 8 << 20  # of rows for one graph call
ROUNDS_AN_EPOCH, MOST_STEPS_APART = 12, 32  # at least, and at most: replicas that drift far apart average badly

Stretch = tuple[int, Rows]  # with its number of rows before padding


class Replicas:
    def __init__(self, network: keras.layers.Layer, validation: pa.RecordBatch, plan: Plan, team: Team) -> None:
        self._team, plan = team, plan.shared(team.size)
        steps = -(-min(STRETCH_BYTES * len(validation) // validation.nbytes + 1, plan.rows) // plan.batch)
        if team.size > 1:
            steps = min(steps, MOST_STEPS_APART, -(-plan.rows // plan.batch // ROUNDS_AN_EPOCH))
        self._arranged = getattr(network, "arranged", lambda rows, _: rows)
        self._batch, self._stretch = plan.batch, steps * plan.batch
        pieces = [validation[start : start + PART_ROWS] for start in range(0, len(validation), PART_ROWS)]
        self._held_out = team.each(lambda replica: list(map(tensors, pieces[replica :: team.size])), team.replicas)
        self._steppers: list[Stepper] = []
        for number, device in reversed(list(enumerate(team.devices))):  # the copies first, while `network` is unbuilt
            with tf.device(device):
                own = copy.deepcopy(network) if number else network
                self._steppers.insert(0, Stepper(own, tensors(pieces[0]), plan, team.on_gpu))
        if team.size > 1:
            self.restore(listed("state", team.from_chief(numbered("state", self.state()))))

    def state(self) -> list[np.ndarray]:
        """Weights, optimisers and averages. Between rounds, every replica has the same."""
        return [variable.numpy() for variable in self._steppers[0].variables]

    def restore(self, state: Sequence[np.ndarray]) -> None:
        for stepper in self._steppers:
            for variable, value in zip(stepper.variables, state, strict=True):
                variable.assign(value)
        self._agreed = np.concatenate([np.ravel(each) for each in state], dtype=np.float32)

    def epoch(self, train: Shards, random: np.random.Generator, done: int = 0) -> Iterator[tuple[int, float]]:
        """Train on every row once, but for the rounds that are `done`. Yields each round's rows and mean loss."""
        team = self._team
        seed = None if team.size == 1 else int(random.integers(2**63))
        feeds = []
        for replica, device in zip(team.replicas, team.devices, strict=True):
            own = random if seed is None else np.random.default_rng([seed, replica])
            stretches = train.share(replica, team.size).stretches(own, self._stretch)
            feeds.append(prefetch(map(self._sent, itertools.islice(stretches, done, None), itertools.repeat(device))))
        while True:  # a replica that has run out of rows keeps coming to the meetings, so none waits for ever
            results = np.array(team.each(self._train, self._steppers, [next(feed, None) for feed in feeds]))
            rows, loss = team.sum(results.sum(axis=0))
            if not rows:
                return
            if team.size > 1:
                self._meet(results[:, 0] / rows)
            yield int(rows), loss / rows

    def validate(self) -> tuple[float, list[np.ndarray]]:
        """The validation loss of the running average of the weights, and the network's weights at that average."""

        def sums(stepper: Stepper, held_out: list[Rows]) -> np.ndarray:
            stepper.swap_averages()
            by_part = [int(row_count(part)) * np.array([1, float(stepper.mean_loss(part))]) for part in held_out]
            return sum(by_part, np.zeros(2))

        rows, loss = self._team.sum(np.sum(self._team.each(sums, self._steppers, self._held_out), axis=0))
        weights = self._steppers[0].network.get_weights()
        self._team.each(Stepper.swap_averages, self._steppers)
        return float(loss / rows), weights

    def _sent(self, rows: pa.RecordBatch, device: str) -> Stretch:
        """Repeating rows gives an epoch's last stretch the shape of the others, so that XLA compiles only once."""
        with tf.device(device):
            whole = rows if len(rows) == self._stretch else rows.take(np.arange(self._stretch) % len(rows))
            return len(rows), tensors(self._arranged(whole, self._batch))

    def _train(self, stepper: Stepper, stretch: Stretch | None) -> tuple[float, float]:
        if stretch is None:
            return 0.0, 0.0
        size, rows = stretch
        return size, size * float(stepper.train(rows, -(-size // self._batch)))

    def _meet(self, shares: np.ndarray) -> None:
        """Move each number by the mean of the replicas that moved it, so that a rare token's step stays whole."""
        moves = np.array(self._team.each(lambda stepper: stepper.flat().numpy(), self._steppers)) - self._agreed
        shares = shares.astype(np.float32)
        total, movers = self._team.sum(np.array([shares @ moves, shares @ (moves != 0)]))
        self._agreed += total / np.where(movers > 0, movers, 1)
        self._team.each(lambda stepper: stepper.set_flat(tf.constant(self._agreed)), self._steppers)
