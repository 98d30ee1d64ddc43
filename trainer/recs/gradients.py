"""The gradient and diagonal curvature of a loss over all user-item pairs, in time linear in the log.

The loss is split into a term for every pair, as if none were clicked, and a correction for each click. The clicks
are summed exactly. The rest is summed over a sample of columns, each weighted by the inverse of its inclusion
probability, so the gradient is unbiased (a Horvitz-Thompson sum).

A row of parameters is an exposure term, a bias, then the factors. A pair's score is the dot product of the factors
plus both biases, and its exposure is the sum of both exposure terms.

One device computes them. Sharing the rows among several would send all factors to each at every step, which costs
more than it saves.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from scipy.sparse import csr_array

from liftline import devices
from liftline.stats.ranking.backend import NUMPY, Array, Backend
from liftline.stats.ranking.interactions import transpose
from liftline.trainer.recs import gpu
from liftline.trainer.recs.blocks import PaddedBlocks, row_scores, weighted_sum

EXPOSURE, BIAS, FACTORS = 0, 1, slice(2, None)  # the columns of a row of parameters
USERS, ITEMS = 0, 1  # the two sides
PARALLEL_BLOCKS = 16
GPU_BYTES_PER_PAIR = 17  # an int64 on either side, with padding
GPU_BLOCK_SCALE = 32  # A GPU pays for each call, however small.

# Takes `own` parameters, their `blocks` and more, by keyword. Gives a gradient and a curvature, shaped as `own`.
GradientFunction = Callable[..., list[tf.Tensor]]


class RowBlocks(NamedTuple):
    """The `PaddedBlocks` of a matrix, as tensors for a graph."""

    order: tf.Tensor
    row_starts: tf.Tensor
    columns: tf.Tensor
    column_starts: tf.Tensor

    @classmethod
    def from_matrix(cls, matrix: csr_array, backend: Backend = NUMPY) -> "RowBlocks":
        """Cut the matrix into blocks. On the CPU, the tensors share the arrays' memory, or their file."""
        with tf.device("CPU"):
            blocks = cls(
                *map(_shared_tensor, PaddedBlocks.from_matrix(matrix, GPU_BLOCK_SCALE if backend.on_gpu else 1))
            )
            # TensorFlow keeps int32 tensors on the host, and would copy all of them to a GPU at every step.
            return blocks._replace(columns=backend.put(tf.cast(blocks.columns, tf.int64))) if backend.on_gpu else blocks

    def map(self, function: Callable[[tf.Tensor, tf.Tensor], tf.Tensor]) -> tf.Tensor:
        """Apply `function(rows, block)` to every block, and return its result rows in the matrix's own order."""
        count = tf.size(self.row_starts) - 1

        def step(block: tf.Tensor, results: tf.TensorArray) -> tuple[tf.Tensor, tf.TensorArray]:
            rows = self.order[self.row_starts[block] : self.row_starts[block + 1]]
            columns = self.columns[self.column_starts[block] : self.column_starts[block + 1]]
            return block + 1, results.write(block, function(rows, tf.reshape(columns, [tf.size(rows), -1])))

        results = tf.TensorArray(tf.float32, count, infer_shape=False, element_shape=[None, None])
        _, results = tf.while_loop(
            lambda block, _: block < count, step, (0, results), parallel_iterations=PARALLEL_BLOCKS
        )
        return tf.gather(results.concat(), tf.math.invert_permutation(self.order))


def _shared_tensor(array: np.ndarray) -> tf.Tensor:
    """Return an array as a tensor, without a copy if it is aligned as TensorFlow needs, as a mapped file is."""
    return tf.constant(array) if array.ctypes.data % 64 else tf.experimental.dlpack.from_dlpack(array.__dlpack__())


def with_padding_row(factors: tf.Tensor) -> tf.Tensor:
    """Append a row of zeros, which a block's padding gathers."""
    return tf.pad(factors, [[0, 1], [0, 0]])


class PairLoss(NamedTuple):
    """The derivatives of one pair's loss, as two functions of `(score, exposure)`.

    Attributes:
        unclicked: Gives, for a pair without a click, the gradients by the score and by the exposure, then the
            curvatures in the same order.
        click: Gives what a click takes off those two gradients.
    """

    unclicked: Callable[[tf.Tensor, tf.Tensor], tuple[tf.Tensor, ...]]
    click: Callable[[tf.Tensor, tf.Tensor], tuple[tf.Tensor, ...]]


def sample_columns(counts: np.ndarray, size: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Draw about `size` distinct columns, and return them with the inverses of their inclusion probabilities.

    This is systematic sampling in a random order, in which columns with higher click `counts` are likelier.
    """
    importance = counts + counts.mean() / 2 + 1e-9
    inclusion = np.minimum(size * importance / importance.sum(), 1) if size < len(counts) else np.ones(len(counts))
    order = rng.permutation(len(counts))
    sample = order[np.diff(np.floor(np.cumsum(inclusion[order]) + rng.random()), prepend=0) > 0]
    return sample.astype(np.int32), (1 / inclusion[sample]).astype(np.float32)


@functools.cache
def gradient_function(loss: PairLoss) -> GradientFunction:
    """Return a function that gives one side's gradient and curvature of the sum of `loss` over all pairs.

    That function takes the side's `own` parameters, the other side's `fixed` ones, the `blocks` of its clicks, and
    the `sample` and `weights` of `sample_columns`.
    """

    def gradients(
        own: tf.Tensor, fixed: tf.Tensor, blocks: RowBlocks, sample: tf.Tensor, weights: tf.Tensor
    ) -> list[tf.Tensor]:
        # A score is the plain dot product of (bias, factors, 1) and the other side's (1, factors, bias).
        own_ones, ones = tf.ones_like(own[:, :1]), tf.ones_like(fixed[:, :1])
        own_scoring = tf.concat([own[:, BIAS:], own_ones], axis=1)
        scoring = with_padding_row(tf.concat([ones, fixed[:, FACTORS], fixed[:, BIAS, None]], axis=1))
        own_exposures, exposures = own[:, EXPOSURE, None], tf.pad(fixed[:, EXPOSURE], [[0, 1]])
        sampled, sampled_exposures = tf.gather(scoring, sample), tf.gather(exposures, sample)
        weights, padding = weights[:, None], tf.shape(fixed, blocks.columns.dtype)[0]
        weighted = weights * sampled[:, :-1]
        weighted_squares = weighted * sampled[:, :-1]

        def block_gradients(rows: tf.Tensor, columns: tf.Tensor) -> tf.Tensor:
            row, exposure = tf.gather(own_scoring, rows), tf.gather(own_exposures, rows)
            by_score, by_exposure, score_curvature, exposure_curvature = loss.unclicked(
                tf.matmul(row, sampled, transpose_b=True), exposure + sampled_exposures
            )
            clicked, not_padding = tf.gather(scoring, columns), tf.cast(columns < padding, tf.float32)
            off_score, off_exposure = loss.click(row_scores(clicked, row), exposure + tf.gather(exposures, columns))
            return tf.concat(
                [
                    by_exposure @ weights - tf.reduce_sum(not_padding * off_exposure, axis=1, keepdims=True),
                    by_score @ weighted - weighted_sum(clicked, off_score)[:, :-1],
                    exposure_curvature @ weights,
                    score_curvature @ weighted_squares,
                ],
                axis=1,
            )

        return list(tf.split(blocks.map(block_gradients), 2, axis=1))

    return gradients


class PairGradients:
    """Applies a `GradientFunction` to either side of a set of pairs: on a GPU if they are many, and else on the CPU.

    Args:
        function: It is compiled once for logs of all sizes.
        pairs: Those that it sums exactly.
        state_bytes: The memory that the parameters and their optimizer would take on a GPU.

    Attributes:
        backend: That of the results. Arguments that it holds are not copied.
    """

    def __init__(self, function: GradientFunction, pairs: csr_array, state_bytes: float) -> None:
        self.backend = gpu.choose_backend(gpu.suits_steps(pairs.nnz), state_bytes + GPU_BYTES_PER_PAIR * pairs.nnz)
        devices.configure(use_gpu=self.backend.on_gpu)
        self._function = function
        self._blocks = [RowBlocks.from_matrix(matrix, self.backend) for matrix in (pairs, transpose(pairs))]

    def __call__(self, side: int, **arguments: Array) -> list[Array]:
        """Return the gradient and the curvature of the parameters of `USERS` or of `ITEMS`."""
        with contextlib.nullcontext() if self.backend.on_gpu else tf.device("CPU"):
            tensors = tf.nest.map_structure(tf.convert_to_tensor, arguments | {"blocks": self._blocks[side]})
            specs = tf.nest.map_structure(lambda array: tf.TensorSpec([None] * array.ndim, array.dtype), tensors)
            results = _compiled(self._function, **specs)(**tensors)
        return results if self.backend.on_gpu else [tensor.numpy() for tensor in results]


@functools.cache
def _compiled(function: GradientFunction, **specs: object) -> GradientFunction:
    """Return a function as a graph for arguments of these types. No size is fixed, so no other log traces it again."""
    return tf.function(function, autograph=False).get_concrete_function(**specs)
