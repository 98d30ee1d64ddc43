"""ExpoMF (Liang et al. 2016): squared loss, with each pair weighted by the chance that it was seen.

That chance depends on the pair's score, so every sweep touches every pair.
"""

import dataclasses
import math

import numpy as np
import tensorflow as tf

from liftline.errors import UsageError
from liftline.stats.clicks import Clicks
from liftline.trainer.recs import als, linalg
from liftline.trainer.recs.blocks import MATRIX, SCALAR
from liftline.trainer.recs.model import Factors, Model

MOST_PAIRS = 20_000_000
STEPS = 3


@dataclasses.dataclass(frozen=True)
class ExpoMF(Model):
    """Learns each item's exposure by expectation-maximisation."""

    name = "expomf"
    factors: int = 32
    exposure: float = 0.1  # every item's exposure at the start
    precision: float = 1.0  # of a click around its score, once the item is seen
    regularization: float = 0.5  # in units of `als.noise_level`
    sweeps: int = 10
    tolerance: float = 0.05

    def obstacle(self, clicks: Clicks) -> str | None:
        pairs = clicks.n_users * clicks.n_items
        if pairs <= MOST_PAIRS:
            return None
        return f"it touches every user-item pair, and this log has {pairs:,}, past its limit of {MOST_PAIRS:,}"

    def fit(
        self, clicks: Clicks, *, propensities: np.ndarray | None = None, start: Factors | None = None, seed: int = 0
    ) -> Factors:
        if obstacle := self.obstacle(clicks):
            raise UsageError(f"Cannot fit expomf: {obstacle}. Use the model wmf, rel-mf or auto.")
        by_user = tf.constant(clicks.dense())
        by_item = tf.transpose(by_user)
        ridge = self.regularization * als.noise_level(clicks)
        exposure = tf.fill([1, clicks.n_items], self.exposure)

        def solve_users(users: tf.Tensor, items: tf.Tensor) -> tf.Tensor:
            return _solve(users, items, by_user, exposure, self.precision, ridge)[0]

        def solve_items(items: tf.Tensor, users: tf.Tensor) -> tf.Tensor:
            nonlocal exposure
            items, seen = _solve(items, users, by_item, tf.transpose(exposure), self.precision, ridge)
            exposure = (seen[None, :] + 1) / (clicks.n_users + 2)
            return items

        return als.alternate(self, solve_users, solve_items, clicks, start, seed)


def seen_chance(clicked: tf.Tensor, scores: tf.Tensor, exposure: tf.Tensor, precision: tf.Tensor) -> tf.Tensor:
    """The posterior chance that each pair was seen, which is its weight in the loss."""
    log_odds = tf.math.log(exposure / (1 - exposure) * tf.sqrt(precision / (2 * math.pi)))
    return tf.maximum(clicked, tf.sigmoid(log_odds - precision / 2 * tf.square(scores)))


@tf.function(input_signature=[MATRIX, MATRIX, MATRIX, MATRIX, SCALAR, SCALAR], autograph=False)
def _solve(
    own: tf.Tensor,
    fixed: tf.Tensor,
    clicked: tf.Tensor,
    exposure: tf.Tensor,
    precision: tf.Tensor,
    ridge: tf.Tensor,
) -> tuple[tf.Tensor, tf.Tensor]:
    """The new factors, and how many of each row's pairs were seen in expectation."""
    scores = tf.matmul(own, fixed, transpose_b=True)
    seen = seen_chance(clicked, scores, exposure, precision)
    solution = linalg.conjugate_gradient(
        lambda step: (seen * tf.matmul(step, fixed, transpose_b=True)) @ fixed + ridge * step,
        own,
        (clicked - seen * scores) @ fixed - ridge * own,
        STEPS,
    )
    return solution, tf.reduce_sum(seen, axis=1)
