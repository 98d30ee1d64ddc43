"""The training loop: epochs until validation stops them, on every replica of the team, with checkpoints."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import tf_keras as keras

from liftline import progress
from liftline.errors import UsageError
from liftline.schemas.prepared import Epoch
from liftline.trainer import team
from liftline.trainer.checkpoints import Checkpoint, listed, noted, notes, numbered
from liftline.trainer.feed import Shards
from liftline.trainer.replicas import Replicas
from liftline.trainer.stepper import Plan

SMALLEST_BATCH, LARGEST_BATCH = 64, 4096  # the largest is for each replica
VALIDATION_ROWS = 500_000
PATIENCE_EPOCHS = 2
LEAST_IMPROVEMENT = 1e-4  # relative

OnEpoch = Callable[[int, Epoch], None]


@dataclasses.dataclass
class _Reached:
    """How far training has come, apart from the weights."""

    random: Any  # the generator's state as the epoch began
    history: list[tuple[float, float]] = dataclasses.field(default_factory=list)
    rounds: list[tuple[int, float]] = dataclasses.field(default_factory=list)  # of this epoch: rows and mean loss
    best_loss: float = math.inf
    waited: int = 0


def batch_size(rows: int, steps: int) -> int:
    """For about so many `steps` an epoch."""
    largest = LARGEST_BATCH * team.current().size
    return min(rows, int(np.clip(2 ** round(math.log2(rows / steps)), SMALLEST_BATCH, largest)))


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
    together, checkpoint = team.current(), Checkpoint()
    replicas = Replicas(network, validation, plan, together)
    patience = max(PATIENCE_EPOCHS, plan.patience * plan.batch // plan.rows)
    reached, best = _Reached(random.bit_generator.state), []
    if saved := together.from_chief(checkpoint.load()):
        reached, best = _Reached(**notes(saved)), listed("best", saved)
        random.bit_generator.state = reached.random
        replicas.restore(listed("state", saved))

    def save(finished: bool = False) -> None:
        if checkpoint.due(finished):
            checkpoint.save(noted(**vars(reached)) | numbered("best", best) | numbered("state", replicas.state()))

    while len(reached.history) < plan.epochs and reached.waited < patience:
        for rows, loss in replicas.epoch(train, random, len(reached.rounds)):
            reached.rounds.append((rows, loss))
            progress.advance(rows)
            save()
        sizes, losses = zip(*reached.rounds, strict=True)
        loss, weights = replicas.validate()
        reached.waited = 0 if loss < reached.best_loss * (1 - LEAST_IMPROVEMENT) else reached.waited + 1
        if loss < reached.best_loss:
            reached.best_loss, best = loss, weights
        reached.history.append((float(np.average(losses, weights=sizes)), loss))
        reached.random, reached.rounds = random.bit_generator.state, []
        on_epoch(len(reached.history), Epoch(*reached.history[-1]))
    if not best:
        raise UsageError("Training gave no finite loss. Look for extreme values in the outcome.")
    save(finished=True)
    network.set_weights(best)
    return [Epoch(*losses) for losses in reached.history]
