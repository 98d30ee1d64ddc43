"""The rows of a sparse matrix in dense, padded blocks, so that work on each row becomes batched matrix products.

Neighbouring rows are sorted by their number of entries, so that those of a block are about equally long and little is
padding. A block is an int32 matrix of column indices. The usual work on it is to gather those columns' factors from a
table that ends in a row of zeros, and to combine them with `row_scores` and `weighted_sum`.

This module loads no TensorFlow.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
from scipy.sparse import csr_array

from liftline.stats.ranking import csr, spool
from liftline.stats.ranking.backend import Array
from liftline.trainer.recs.cpu import in_parallel

CELLS_PER_BLOCK = 16_384  # With more, the gathered factors leave the cache. With fewer, threads wait for the GIL.
MIN_MEAN_WIDTH = 16  # A block of shorter rows has fewer cells, since each row has a cost of its own.
SORTED_BLOCKS = 64  # The rows of at least so many blocks are sorted together.


class PaddedBlocks(NamedTuple):
    """All blocks of a matrix. Short rows are padded with the index one past the last column.

    Attributes:
        order: The rows, block after block.
        row_starts: Where each block begins in `order`, and where the last ends.
        columns: All blocks, flattened. Those of a large log lie in a file.
        column_starts: Where each block begins in `columns`, and where the last ends.
    """

    order: np.ndarray
    row_starts: np.ndarray
    columns: np.ndarray
    column_starts: np.ndarray

    @classmethod
    def from_matrix(cls, matrix: csr_array, scale: int = 1) -> Self:
        """Cut the matrix into blocks of up to `scale` times `CELLS_PER_BLOCK` cells, or of one longer row."""
        cells, columns = scale * CELLS_PER_BLOCK, spool.Spool()
        orders, heights, widths = [], [], []
        for rows, _ in csr.row_blocks(matrix, at_least=SORTED_BLOCKS * cells):
            lengths = np.diff(matrix.indptr[rows.start : rows.stop + 1])
            order = np.argsort(-lengths, stable=True)
            orders.append(rows.start + order)
            ordered, lengths, start, padded = matrix[orders[-1]], lengths[order], 0, []
            while start < len(order):
                width = max(int(lengths[start]), 1)
                stop = min(start + max(cells // max(width, MIN_MEAN_WIDTH), 1), len(order))
                block = np.full((stop - start, width), matrix.shape[1], np.int32)
                entries = ordered.indices[ordered.indptr[start] : ordered.indptr[stop]]
                block[np.arange(width) < lengths[start:stop, None]] = entries
                padded.append(block.ravel())
                heights.append(stop - start)
                widths.append(width)
                start = stop
            columns.append(np.concatenate(padded))
        return cls(
            np.concatenate(orders).astype(np.int32),
            np.cumulative_sum(heights, dtype=np.int32, include_initial=True),
            columns.finish(),
            np.cumulative_sum(np.multiply(heights, widths), include_initial=True),
        )

    def update(self, factors: np.ndarray, function: Callable[[np.ndarray, np.ndarray], Array]) -> np.ndarray:
        """Replace each block's rows of `factors` with `function(those rows, block)`, on all cores, and return them."""

        def update_block(number: int) -> None:
            rows = self.order[self.row_starts[number] : self.row_starts[number + 1]]
            block = self.columns[self.column_starts[number] : self.column_starts[number + 1]].reshape(len(rows), -1)
            factors[rows] = function(factors[rows], block)
            if not number % SORTED_BLOCKS:
                spool.release(self.columns)

        in_parallel(update_block, range(len(self.row_starts) - 1))
        return factors


def row_scores(gathered: Array, rows: Array) -> Array:
    """Return the dot products [row, width] of `rows` [row, factor] with their own `gathered` [row, width, factor]."""
    return (gathered @ rows[:, :, None])[:, :, 0]


def weighted_sum(gathered: Array, weights: Array) -> Array:
    """Return the sums [row, factor] of `gathered` [row, width, factor] under `weights` [row, width]."""
    return (weights[:, None, :] @ gathered)[:, 0, :]
