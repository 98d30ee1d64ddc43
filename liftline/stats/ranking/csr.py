"""Sets of user-item pairs, held as SciPy's `csr_array`.

A click log is a boolean matrix with a row for each user and a column for each item. All code that takes such a
matrix relies on its canonical form, which the functions here give: every stored value is True, and the column
indices of each row are int32 and rise strictly. Where pairs count unequally, such as the relevant ones of a test,
the values are positive floats instead.

SciPy does the rest. `clicks.nnz` counts the pairs, `clicks.indices` has the item of each, `first + second` is the
union, and `clicks @ item_factors` adds up the factors of what each user clicked. A product of two boolean matrices
is boolean too, so to count co-clicks, begin with `clicks.astype(np.float32)`.
"""

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csr_array


def from_pairs(rows: ArrayLike, columns: ArrayLike, shape: tuple[int, int]) -> csr_array:
    """Build the matrix from row and column indices in any order. A repeated pair counts once.

    Raises:
        ValueError: If an index is negative, or outside `shape`.
    """
    rows, columns = np.asarray(rows, np.int32), np.asarray(columns, np.int32)
    return csr_array((np.ones(len(rows), bool), (rows, columns)), shape)


def from_indices(indptr: np.ndarray, indices: np.ndarray, n_columns: int) -> csr_array:
    """Build the matrix whose row `r` has the columns `indices[indptr[r]:indptr[r + 1]]`, which must rise strictly."""
    # Given an int64 `indptr`, SciPy would widen the far longer `indices` to match.
    if len(indices) <= np.iinfo(np.int32).max:
        indptr = indptr.astype(np.int32, copy=False)
    return csr_array((np.ones(len(indices), bool), indices, indptr), (len(indptr) - 1, n_columns))


def with_values(matrix: csr_array, values: np.ndarray) -> csr_array:
    """Return a float32 matrix with the same pairs, and these `values` in the order of `matrix.indices`."""
    return csr_array((np.asarray(values, np.float32), matrix.indices, matrix.indptr), matrix.shape)


def row_counts(matrix: csr_array) -> np.ndarray:
    """Return the number of pairs in each row: how many items each user clicked."""
    return np.diff(matrix.indptr).astype(np.int64)


def column_counts(matrix: csr_array) -> np.ndarray:
    """Return the number of pairs in each column: how many users clicked each item."""
    return np.bincount(matrix.indices, minlength=matrix.shape[1])


def row_indices(matrix: csr_array) -> np.ndarray:
    """Return the row of each pair, in the order of `matrix.indices`."""
    return np.repeat(np.arange(matrix.shape[0], dtype=np.int32), np.diff(matrix.indptr))


def take_rows(matrix: csr_array, rows: np.ndarray) -> csr_array:
    """Return `matrix[rows]`, except that row -1 stands for an unknown user and is empty."""
    known = rows >= 0
    taken = matrix[rows[known]]
    indptr = taken.indptr[np.append(0, np.cumsum(known))]
    return csr_array((taken.data, taken.indices, indptr), (len(rows), matrix.shape[1]))


def filter_pairs(matrix: csr_array, keep: np.ndarray) -> csr_array:
    """Return the matrix with only the pairs for which `keep`, a mask in the order of `matrix.indices`, is true."""
    kept = np.flatnonzero(keep)
    indptr = np.searchsorted(kept, matrix.indptr).astype(matrix.indptr.dtype)
    return csr_array((matrix.data[kept], matrix.indices[kept], indptr), matrix.shape)


def values_at(matrix: csr_array, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return the value of each pair, after broadcasting `rows` against `columns`.

    A pair with the index -1, or with a column past the last, has 0, like any other that is not in the matrix.
    """
    rows, columns = np.broadcast_arrays(rows, columns)
    inside = (rows >= 0) & (columns >= 0) & (columns < matrix.shape[1])
    values = np.zeros(inside.shape, matrix.dtype)
    if inside.any():  # SciPy answers an empty query with a sparse array
        values[inside] = matrix[rows[inside], columns[inside]]
    return values


def contains(matrix: csr_array, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return whether each pair is in the matrix. See `values_at`."""
    return values_at(matrix, rows, columns).astype(bool, copy=False)
