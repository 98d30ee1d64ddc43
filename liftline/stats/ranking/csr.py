"""Sets of user-item pairs, held as SciPy's `csr_array`.

A click log is a boolean matrix with a row for each user and a column for each item. All code that takes such a
matrix relies on its canonical form, which the functions here give: every stored value is True, and the column
indices of each row are int32 and rise strictly. Where pairs count unequally, such as the relevant ones of a test,
the values are positive floats instead.

SciPy does the rest. `clicks.nnz` counts the pairs, `clicks.indices` has the item of each, `first + second` is the
union, and `clicks @ item_factors` adds up the factors of what each user clicked. A product of two boolean matrices
is boolean too, so to count co-clicks, begin with `clicks.astype(np.float32)`.

A large log's arrays lie in files (see `spool`). Code that must not hold them walks the matrix with `row_blocks`.
"""

import itertools
from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csr_array

from liftline.stats.ranking import spool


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
    ones = spool.concatenate(np.ones(block.stop - block.start, bool) for block in spool.blocks(len(indices)))
    return csr_array((ones, indices, indptr), (len(indptr) - 1, n_columns))


def row_ranges(indptr: np.ndarray, at_least: int = 0) -> list[slice]:
    """Cut a matrix's rows into ranges, each of about one `spool` block of pairs or `at_least` so many."""
    size = max(spool.BLOCK_ENTRIES, at_least)
    cuts = np.searchsorted(indptr, np.arange(size, indptr[-1], size, dtype=indptr.dtype))
    bounds = sorted({0, *cuts.tolist(), len(indptr) - 1})
    return list(itertools.starmap(slice, itertools.pairwise(bounds))) or [slice(0, 0)]


def row_blocks(matrix: csr_array, at_least: int = 0) -> Iterator[tuple[slice, slice]]:
    """Yield each of the `row_ranges`, with the places of its pairs in `matrix.indices`, and release it afterwards."""
    for rows in row_ranges(matrix.indptr, at_least):
        yield rows, slice(matrix.indptr[rows.start], matrix.indptr[rows.stop])
        spool.release(matrix.indices, matrix.data)


def map_values(matrix: csr_array, function: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> csr_array:
    """Return `with_values(matrix, function(row of each pair, column of each pair))`, computed block by block."""
    blocks = (function(row_indices(matrix, rows), matrix.indices[pairs]) for rows, pairs in row_blocks(matrix))
    return with_values(matrix, spool.concatenate(values.astype(np.float32) for values in blocks))


def with_values(matrix: csr_array, values: np.ndarray) -> csr_array:
    """Return a float32 matrix with the same pairs, and these `values` in the order of `matrix.indices`."""
    return csr_array((np.asarray(values, np.float32), matrix.indices, matrix.indptr), matrix.shape)


def row_counts(matrix: csr_array) -> np.ndarray:
    """Return the number of pairs in each row: how many items each user clicked."""
    return np.diff(matrix.indptr).astype(np.int64)


def column_counts(matrix: csr_array) -> np.ndarray:
    """Return the number of pairs in each column: how many users clicked each item."""
    counts = np.zeros(matrix.shape[1], np.int64)
    for _, pairs in row_blocks(matrix, at_least=len(counts)):
        counts += np.bincount(matrix.indices[pairs], minlength=len(counts))
    return counts


def row_indices(matrix: csr_array, rows: slice = slice(None)) -> np.ndarray:
    """Return the row of each pair, or of those in a range of `rows`, in the order of `matrix.indices`."""
    start, stop, _ = rows.indices(matrix.shape[0])
    return np.repeat(np.arange(start, stop, dtype=np.int32), np.diff(matrix.indptr[start : stop + 1]))


def take_rows(matrix: csr_array, rows: np.ndarray) -> csr_array:
    """Return `matrix[rows]`, except that row -1 stands for an unknown user and is empty."""
    known = rows >= 0
    taken = matrix[rows[known]]
    spool.release(matrix.indices, matrix.data)
    indptr = taken.indptr[np.append(0, np.cumsum(known))]
    return csr_array((taken.data, taken.indices, indptr), (len(rows), matrix.shape[1]))


def row_of(matrix: csr_array, row: int) -> slice:
    """Return the places of one row's pairs in `matrix.indices`. Row -1 is empty, as in `take_rows`."""
    return slice(matrix.indptr[row], matrix.indptr[row + 1]) if row >= 0 else slice(0, 0)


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
