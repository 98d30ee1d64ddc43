"""What the alternating least-squares models share: the loop, its start, and the unit of regularization."""

from collections.abc import Callable
from typing import Protocol

import numpy as np
import tensorflow as tf

from liftline.stats.clicks import Clicks
from liftline.trainer.checkpoints import Checkpoint
from liftline.trainer.recs.linalg import balanced, relative_change
from liftline.trainer.recs.model import Factors, resumed

HalfSweep = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]


class Alternating(Protocol):
    @property
    def factors(self) -> int: ...
    @property
    def sweeps(self) -> int: ...
    @property
    def tolerance(self) -> float: ...


def alternate(
    model: Alternating, solve_users: HalfSweep, solve_items: HalfSweep, clicks: Clicks, start: Factors | None, seed: int
) -> Factors:
    """Solve each side from `(its factors, the other's)` until a sweep moves the scores very little."""
    rng = np.random.default_rng(seed)
    users = np.zeros((clicks.n_users, model.factors), np.float32)
    items = rng.standard_normal((clicks.n_items, model.factors), np.float32)
    # The leading singular vectors grow with the root of popularity, so a start that does is nearer to them.
    items *= np.sqrt((clicks.clickers[:, None] + 1) / (len(clicks) + clicks.n_items), dtype=np.float32)
    if start is not None:
        # The little noise that is kept lets a factor that had shrunk to nothing grow again.
        items = resumed(np.zeros_like(items), start.items) + 0.01 * items
        users = resumed(users, start.users)
    checkpoint, left = Checkpoint(), model.sweeps
    if saved := checkpoint.load():
        users, items, left = saved["users"], saved["items"], int(saved["left"])
    users, items = tf.constant(users), tf.constant(items)
    while left > 0:
        before = users.numpy(), items.numpy()
        users = solve_users(users, items)
        items = solve_items(items, users)
        users, items = balanced(users, items)  # Alternating alone takes many sweeps to even out the sides.
        after = users.numpy(), items.numpy()
        left = 0 if relative_change(before, after) < model.tolerance else left - 1
        if checkpoint.due(finished=not left):
            checkpoint.save({"users": after[0], "items": after[1], "left": np.array(left)})
    return Factors.of(users.numpy(), items.numpy(), clicks)


def noise_level(clicks: Clicks, weights: np.ndarray | float = 1.0) -> float:
    """About the largest singular value of as many clicks placed at random: the unit of regularization."""
    energy = max(float(np.sum(clicks.clickers * np.square(weights))), 1.0)
    return float(np.sqrt(energy / clicks.n_users) + np.sqrt(energy / clicks.n_items))
