"""Weighted matrix factorisation (Hu, Koren and Volinsky 2008): squared loss, with clicks counted more."""

import dataclasses

import numpy as np
import tensorflow as tf

from liftline.stats.clicks import Clicks
from liftline.trainer.recs import als, linalg
from liftline.trainer.recs.blocks import BLOCKS, MATRIX, SCALAR, Blocks, padded, scores_of, weighted_sum
from liftline.trainer.recs.model import Factors, Model

STEPS = 2


@dataclasses.dataclass(frozen=True)
class WMF(Model):
    """Predicts clicks, with no regard to exposure."""

    name = "wmf"
    nested = True
    factors: int = 64
    confidence: float = 6.0  # the weight of a click, where any other pair has 1
    regularization: float = 0.6  # in units of `confidence * als.noise_level`
    sweeps: int = 15
    tolerance: float = 0.15

    def ridge(self, clicks: Clicks) -> float:
        return self.regularization * self.confidence * als.noise_level(clicks)

    def fit(
        self, clicks: Clicks, *, propensities: np.ndarray | None = None, start: Factors | None = None, seed: int = 0
    ) -> Factors:
        by_user, by_item, ridge = Blocks.of(clicks), Blocks.of(clicks.transposed), self.ridge(clicks)
        return als.alternate(
            self,
            lambda users, items: _solve(users, items, by_user, self.confidence, ridge),
            lambda items, users: _solve(items, users, by_item, self.confidence, ridge),
            clicks,
            start,
            seed,
        )


@tf.function(input_signature=[MATRIX, MATRIX, BLOCKS, SCALAR, SCALAR], autograph=False)
def _solve(own: tf.Tensor, fixed: tf.Tensor, blocks: Blocks, confidence: tf.Tensor, ridge: tf.Tensor) -> tf.Tensor:
    # Whitened by the Gram matrix, each row's system is the identity plus its few clicks: two steps suffice.
    root = tf.linalg.cholesky(linalg.ridge_gram(fixed, ridge))
    inverse = tf.cast(tf.linalg.inv(root), tf.float32)
    whitened, current = padded(tf.matmul(fixed, inverse, transpose_b=True)), own @ tf.cast(root, tf.float32)
    extra = confidence - 1

    def solve_block(rows: tf.Tensor, columns: tf.Tensor) -> tf.Tensor:
        clicked, solution = tf.gather(whitened, columns), tf.gather(current, rows)
        residual = weighted_sum(clicked, confidence - extra * scores_of(clicked, solution)) - solution
        return linalg.conjugate_gradient(
            lambda step: step + weighted_sum(clicked, extra * scores_of(clicked, step)),
            solution,
            residual,
            STEPS,
        )

    return blocks.map(solve_block) @ inverse
