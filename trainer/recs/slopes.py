"""The gradient and curvature of a loss over all user-item pairs, in time linear in the log.

The loss is split into a term for every pair, as if none were clicked, and a correction for each click. The
clicks are summed exactly. The rest is summed over a sample of columns, weighted to keep its expectation.

A row of parameters is an exposure term, a bias, then the factors. A pair's score is the dot product of the
factors plus both biases, and its exposure is the sum of both exposure terms.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from liftline.trainer.recs.blocks import BLOCKS, INDICES, MATRIX, VECTOR, Blocks, padded, scores_of, weighted_sum

EXPOSURE, BIAS, FACTORS = 0, 1, slice(2, None)


class PairLoss(NamedTuple):
    """Functions of `(score, exposure)`. Each gives derivatives by the score and then by the exposure."""

    unclicked: Callable[[tf.Tensor, tf.Tensor], tuple[tf.Tensor, ...]]  # two slopes, then two curvatures
    click: Callable[[tf.Tensor, tf.Tensor], tuple[tf.Tensor, ...]]  # what a click takes off the two slopes


def sample_columns(degrees: np.ndarray, size: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """About `size` distinct columns, the busier ones more often, and the inverse of each one's chance."""
    importance = degrees + degrees.mean() / 2 + 1e-9
    chance = np.minimum(size * importance / importance.sum(), 1) if size < len(degrees) else np.ones(len(degrees))
    order = rng.permutation(len(degrees))
    chosen = order[np.diff(np.floor(np.cumsum(chance[order]) + rng.random()), prepend=0) > 0]
    return chosen.astype(np.int32), (1 / chance[chosen]).astype(np.float32)


@functools.cache
def slopes_of(loss: PairLoss) -> Callable[..., list[tf.Tensor]]:
    """`(own, fixed, own's blocks, *sample_columns) -> (gradient, diagonal curvature)`, shaped as `own`."""

    @tf.function(input_signature=[MATRIX, MATRIX, BLOCKS, INDICES, VECTOR], autograph=False)
    def slopes(
        own: tf.Tensor, fixed: tf.Tensor, blocks: Blocks, sample: tf.Tensor, weights: tf.Tensor
    ) -> list[tf.Tensor]:
        # With these columns, scores and exposures are both plain dot products with a row and a trailing 1.
        own_ones, ones = tf.ones_like(own[:, :1]), tf.ones_like(fixed[:, :1])
        own_scoring = tf.concat([own[:, BIAS:], own_ones], axis=1)
        scoring = padded(tf.concat([ones, fixed[:, FACTORS], fixed[:, BIAS, None]], axis=1))
        own_exposures, exposures = own[:, EXPOSURE, None], tf.pad(fixed[:, EXPOSURE], [[0, 1]])
        sampled, sampled_exposures = tf.gather(scoring, sample), tf.gather(exposures, sample)
        weights = weights[:, None]
        weighted = weights * sampled[:, :-1]
        weighted_squares = weighted * sampled[:, :-1]

        def of_block(rows: tf.Tensor, columns: tf.Tensor) -> tf.Tensor:
            row, exposure = tf.gather(own_scoring, rows), tf.gather(own_exposures, rows)
            by_score, by_exposure, score_curve, exposure_curve = loss.unclicked(
                tf.matmul(row, sampled, transpose_b=True), exposure + sampled_exposures
            )
            clicked, real = tf.gather(scoring, columns), tf.cast(columns < tf.shape(fixed)[0], tf.float32)
            off_score, off_exposure = loss.click(scores_of(clicked, row), exposure + tf.gather(exposures, columns))
            return tf.concat(
                [
                    by_exposure @ weights - tf.reduce_sum(real * off_exposure, axis=1, keepdims=True),
                    by_score @ weighted - weighted_sum(clicked, off_score)[:, :-1],
                    exposure_curve @ weights,
                    score_curve @ weighted_squares,
                ],
                axis=1,
            )

        return list(tf.split(blocks.map(of_block), 2, axis=1))

    return slopes
