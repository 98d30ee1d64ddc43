"""Rel-MF with squared loss (Saito et al. 2020).

Over all pairs, the unbiased loss is `(y / theta - score) ** 2` plus a constant. Every pair has the same
weight, so one Gram matrix serves all rows and each half sweep is exact.
"""

import dataclasses

import numpy as np
import tensorflow as tf

from liftline.stats.clicks import Clicks
from liftline.trainer.recs import als, linalg
from liftline.trainer.recs.blocks import INDICES, MATRIX, SCALAR
from liftline.trainer.recs.model import Debiased, Factors


@dataclasses.dataclass(frozen=True)
class RelMF(Debiased):
    """Unbiased with `clip=0`; a higher floor trades bias for variance."""

    name = "rel-mf"
    nested = True
    factors: int = 64
    regularization: float = 0.95  # in units of `als.noise_level`
    sweeps: int = 15
    tolerance: float = 0.05

    def fit(
        self, clicks: Clicks, *, propensities: np.ndarray | None = None, start: Factors | None = None, seed: int = 0
    ) -> Factors:
        weights = 1 / self.theta(clicks, propensities)
        ridge = self.regularization * als.noise_level(clicks, weights)
        by_user, by_item = ((tf.constant(c.users), tf.constant(c.items)) for c in (clicks, clicks.transposed))
        item_weights, one = tf.constant(weights[:, None]), tf.ones([1, 1])
        return als.alternate(
            self,
            lambda users, items: _solve(users, items, *by_user, one, item_weights, ridge),
            lambda items, users: _solve(items, users, *by_item, item_weights, one, ridge),
            clicks,
            start,
            seed,
        )


@tf.function(input_signature=[MATRIX, MATRIX, INDICES, INDICES, MATRIX, MATRIX, SCALAR], autograph=False)
def _solve(
    own: tf.Tensor,
    fixed: tf.Tensor,
    rows: tf.Tensor,
    columns: tf.Tensor,
    row_weights: tf.Tensor,
    column_weights: tf.Tensor,
    ridge: tf.Tensor,
) -> tf.Tensor:
    weighted, middle = fixed * column_weights, tf.size(rows) // 2
    # The op uses one core, so it runs as two halves side by side.
    sums = tf.add_n(
        [
            tf.sparse.segment_sum(weighted, columns[half], rows[half], num_segments=tf.shape(own)[0])
            for half in (slice(None, middle), slice(middle, None))
        ]
    )
    return row_weights * (sums @ tf.cast(tf.linalg.inv(linalg.ridge_gram(fixed, ridge)), tf.float32))
