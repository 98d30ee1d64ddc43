"""When recommendation uses a GPU, and its array operations there.

Loading TensorFlow and starting CUDA takes seconds, and each call to a GPU has a fixed cost. So small work stays on
the CPU, and this module loads TensorFlow only for work that is large.
"""

import numpy as np

from liftline import devices
from liftline.stats.ranking.backend import NUMPY, Array, Backend
from liftline.trainer.recs.cpu import thread_count

# The least work that goes to a GPU, for each CPU core. It takes that core 20 to 30 seconds.
MIN_ALS_PRODUCTS = 2 * 10**9  # pairs times factors
MIN_LIST_PRODUCTS = 10**12  # the scores that a search computes, times factors
MIN_STEP_PAIRS = 1_000_000  # in all, for gradient steps. They load TensorFlow anyway, and need only fill its blocks.
WORKING_BYTES = 6 << 30  # on a GPU, for the blocks that are being computed


def suits_als(pairs: int, factors: int) -> bool:
    """Return whether ALS has enough work to repay starting a GPU."""
    return pairs * factors >= MIN_ALS_PRODUCTS * thread_count()


def suits_lists(scores: float, factors: int) -> bool:
    """Return whether a search for top-K lists that computes so many scores does."""
    return scores * factors >= MIN_LIST_PRODUCTS * thread_count()


def suits_steps(pairs: int) -> bool:
    """Return whether a fit by gradient steps does."""
    return pairs >= MIN_STEP_PAIRS


def choose_backend(is_large: bool, held_bytes: float = 0) -> Backend:
    """Return the backend of the first GPU, if the work is large and it has room, or else that of NumPy.

    Args:
        is_large: Whether the work suits a GPU.
        held_bytes: What would stay on the GPU from one block to the next.
    """
    if is_large and devices.may_have_gpu() and devices.is_gpu(device := devices.available_devices()[0]):
        backend = TensorBackend(device)
        if not held_bytes or backend.has_room(held_bytes + WORKING_BYTES):
            return backend
    return NUMPY


class TensorBackend(Backend):
    """Computes in TensorFlow, on arrays that lie on its default device, whose name is given."""

    on_gpu = True

    def __init__(self, device: str) -> None:
        import tensorflow as tf

        self._tf, self._device = tf, device

    def has_room(self, n_bytes: float) -> bool:
        """Return whether the device can allocate so much. TensorFlow tells that only by trying."""
        try:
            with self._tf.device(self._device):
                self._tf.raw_ops.Empty(shape=[int(n_bytes) >> 20, 1 << 18], dtype=self._tf.float32)
        except self._tf.errors.ResourceExhaustedError:
            return False
        return True

    def put(self, array: Array) -> Array:
        """Copy the array to the device, unless it is there."""
        with self._tf.device(self._device):  # also where a pipeline has made the CPU the default
            return self._tf.identity(array)

    def take(self, table: Array, rows: Array) -> Array:
        """Return `table[rows]`."""
        return self._tf.gather(table, rows)

    def tanh(self, array: Array) -> Array:
        """Return the hyperbolic tangent of each entry."""
        return self._tf.tanh(array)

    def clip(self, array: Array, limit: float) -> Array:
        """Return the entries, each held within `+-limit`."""
        return self._tf.clip_by_value(array, -limit, limit)

    def normal(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
        """Draw on the device, from a seed that `rng` gives."""
        return self._tf.random.stateless_normal(shape, rng.integers(2**31, size=2, dtype=np.int32))

    def column_means(self, matrix: Array) -> np.ndarray:
        """Return the mean of each column."""
        return np.asarray(self._tf.reduce_mean(matrix, axis=0))

    def add_at(self, matrix: Array, places: np.ndarray, values: np.ndarray) -> Array:
        """Return the matrix with `values` added at these `places` of its flattened form."""
        return self._tf.tensor_scatter_nd_add(matrix, np.column_stack(np.divmod(places, matrix.shape[1])), values)

    def kth_largest(self, matrix: Array, k: int) -> np.ndarray:
        """Return the `k`-th largest entry of each row."""
        return np.asarray(self._tf.math.top_k(matrix, k).values[:, -1])

    def at_least(self, matrix: Array, thresholds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Compare on the device, so that only the few entries that pass are copied back."""
        tf = self._tf
        places = tf.where(tf.reshape(matrix >= thresholds[:, None], [-1]))[:, 0]
        return np.asarray(places), np.asarray(tf.gather(tf.reshape(matrix, [-1]), places))
