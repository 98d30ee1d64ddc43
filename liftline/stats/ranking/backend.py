"""The array operations that NumPy and TensorFlow spell differently, so that one solver or search runs on either.

Arithmetic, `@` and slices are the same in both, and `np.asarray` brings a result back to the host.
`liftline.trainer.recs.gpu` has the backend for a GPU, and chooses between the two.
"""

from typing import Any

import numpy as np

Array = Any  # of the backend that made it


class Backend:
    """Computes in NumPy. `tanh`, `clip` and `add_at` may overwrite their first argument.

    Attributes:
        on_gpu: Whether each call has a high fixed cost, so that work should come in large blocks.
    """

    on_gpu = False

    def put(self, array: Array) -> Array:
        """Return the array as this backend holds it."""
        return np.asarray(array)

    def take(self, table: Array, rows: Array) -> Array:
        """Return `table[rows]`."""
        return table.take(rows, axis=0)

    def tanh(self, array: Array) -> Array:
        """Return the hyperbolic tangent of each entry."""
        return np.tanh(array, out=array)

    def clip(self, array: Array, limit: float) -> Array:
        """Return the entries, each held within `+-limit`."""
        return array.clip(-limit, limit, out=array)

    def normal(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
        """Return standard normal draws in float32, which the state of `rng` decides."""
        return rng.standard_normal(shape, np.float32)

    def column_means(self, matrix: Array) -> np.ndarray:
        """Return the mean of each column."""
        return np.asarray(matrix.mean(axis=0))

    def add_at(self, matrix: Array, places: np.ndarray, values: np.ndarray) -> Array:
        """Return the matrix with `values` added at these `places` of its flattened form."""
        np.add.at(matrix.reshape(-1), places, values)
        return matrix

    def kth_largest(self, matrix: Array, k: int) -> np.ndarray:
        """Return the `k`-th largest entry of each row."""
        return np.partition(matrix, -k)[:, -k]

    def at_least(self, matrix: Array, thresholds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the rising flat places and the values of the entries that reach their row's threshold."""
        places = np.flatnonzero(matrix >= thresholds[:, None])
        return places, matrix.reshape(-1)[places]


NUMPY = Backend()
