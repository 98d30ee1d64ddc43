"""The log loss of the incremental model over all units, as its gradient and its diagonal curvature.

    loss = sum over units of  weight * softplus(z) - outcome * z,    z = users[u] @ tower_of_its_arm[i]

A shown unit has the weight 1. So does an unshown one in a log of candidates. In any other log, every pair that is not
listed is unshown, and weighs as much as the item was being shown while the user was there, so that both towers learn
from the same times. Those pairs are too many to sum: each step takes a fresh sample of columns, weighted by the
inverses of their inclusion probabilities to keep the expectation.
"""

import dataclasses
from collections.abc import Callable

import numpy as np
import tensorflow as tf
from scipy.sparse import csr_array

from liftline import devices
from liftline.stats.incremental.pairs import LEFT_OUT, SHOWN, UNSHOWN, HeldOutPairs, ImpressionPairs
from liftline.stats.incremental.propensity import ImpressionPropensity
from liftline.stats.ranking import csr
from liftline.stats.ranking.backend import Array, Backend
from liftline.stats.ranking.factorization import dot_products
from liftline.trainer.recs import gpu
from liftline.trainer.recs.blocks import PaddedBlocks, row_scores, weighted_sum
from liftline.trainer.recs.cpu import in_parallel
from liftline.trainer.recs.gradients import GPU_BLOCK_SCALE, GPU_BYTES_PER_PAIR, sample_columns

LARGE_LOG = 1_000_000  # listed pairs
SAMPLED_ITEMS, SAMPLED_USERS = 256, 512  # in a large log, half as many
SAMPLED_CELLS_PER_BLOCK = 131_072  # With more, they leave the cache.
WHOLE = 255  # a share of 1, in a byte


@dataclasses.dataclass(frozen=True, eq=False)
class ListedBlock:
    """Some rows of one side, with the `columns` of their listed pairs and, unless all are 1, the units of each."""

    rows: np.ndarray
    columns: Array
    counts: Array | None

    @classmethod
    def cut(cls, counts: csr_array, backend: Backend) -> list["ListedBlock"]:
        """Cut a matrix of the pairs' numbers of units into `PaddedBlocks`, which the backend then holds."""
        padded, blocks = PaddedBlocks.from_matrix(counts, GPU_BLOCK_SCALE if backend.on_gpu else 1), []
        has_repeats = (counts.data > 1).any()
        for rows, cells in zip(
            np.split(padded.order, padded.row_starts[1:-1]),
            np.split(padded.columns, padded.column_starts[1:-1]),
            strict=True,
        ):
            columns = cells.reshape(len(rows), -1)
            if columns.min() < counts.shape[1]:  # else it is all padding
                units = backend.put(csr.values_at(counts, rows[:, None], columns)) if has_repeats else None
                # TensorFlow keeps int32 tensors on the host.
                blocks.append(cls(rows, backend.put(columns.astype(np.int64) if backend.on_gpu else columns), units))
        return blocks


class PairLikelihood:
    """Gives the loss's gradient and diagonal curvature, for the users or for the towers.

    The two towers are stacked into one matrix, `towers`: a row for each item unshown, then one for each item shown.

    Args:
        pairs: The units in either log, without any that are `held_out`.
        propensity: Gives the users' visits and the items' seasons, whose product weights an unlisted pair.
        candidates_only: Whether the log lists every pair that might have been shown. Then no unlisted pair counts.
        held_out: The units that must not count, listed or not.

    Attributes:
        is_large: Whether the log is a `LARGE_LOG`.
    """

    def __init__(
        self,
        pairs: ImpressionPairs,
        propensity: ImpressionPropensity,
        candidates_only: bool,
        held_out: HeldOutPairs | None,
    ) -> None:
        n_users, n_items = shape = len(propensity.visits), len(propensity.seasons)
        self._candidates_only, self._held_out = candidates_only, held_out
        self._visits, self._seasons = propensity.visits, propensity.seasons
        if held_out and held_out.item_periods is not None:
            self._held_out, self._seasons = None, self._seasons * ~held_out.item_periods

        stacked_shape, counted = (n_users, 2 * n_items), pairs.arm != LEFT_OUT
        tower_row = pairs.item + (pairs.arm == SHOWN) * np.int32(n_items)
        exact = counted if candidates_only else pairs.arm == SHOWN
        listed = csr_array((np.ones(exact.sum(), np.float32), (pairs.user[exact], tower_row[exact])), stacked_shape)
        self.is_large = bool(listed.nnz >= LARGE_LOG)
        self._backend = gpu.choose_backend(gpu.suits_steps(listed.nnz), 2 * GPU_BYTES_PER_PAIR * listed.nnz)
        devices.configure(use_gpu=self._backend.on_gpu)
        self._user_blocks = ListedBlock.cut(listed, self._backend)
        self._tower_blocks = ListedBlock.cut(listed.T.tocsr(), self._backend)

        outcome, others = pairs.outcome, pairs.arm != UNSHOWN
        not_unshown = pairs.to_matrix(others, shape) * np.uint8(WHOLE)
        if propensity.has_periods and not candidates_only:
            weight = self._visits[pairs.user, pairs.period] * self._seasons[pairs.item, pairs.period]
            outcome = np.where(others, outcome, outcome * weight)
            lost = csr_array((weight[others], (pairs.user[others], pairs.item[others])), shape)
            total = dot_products(self._visits, self._seasons, csr.row_indices(lost), lost.indices)
            not_unshown = csr.with_values(lost, np.round(WHOLE * lost.data / np.maximum(total, 1e-9))).astype(np.uint8)
        self._not_unshown_by_user, self._not_unshown_by_item = not_unshown, not_unshown.T.tocsr()

        has_outcome = counted & (outcome > 0)
        self._user_outcomes = np.bincount(pairs.user[has_outcome], minlength=n_users)
        self._item_outcomes = np.bincount(pairs.item[has_outcome], minlength=n_items)
        coordinates = pairs.user[has_outcome], tower_row[has_outcome]
        self._outcomes = csr_array((outcome[has_outcome], coordinates), stacked_shape)

    def user_gradients(
        self, users: np.ndarray, towers: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the gradient and the curvature of the user embeddings."""
        gradient, curvature = self._outcomes @ -towers, np.zeros_like(users)
        self._add_listed(gradient, curvature, users, towers, self._user_blocks)
        if not self._candidates_only:
            sample, weights = sample_columns(self._item_outcomes, SAMPLED_ITEMS // (1 + self.is_large), rng)
            shares = self._unshown_shares(np.arange(len(users))[:, None], sample, self._not_unshown_by_item[sample])
            times = self._visits, weights[:, None] * self._seasons[sample]
            self._add_sampled(gradient, curvature, users, towers[sample], shares, times)
        return gradient, curvature

    def tower_gradients(
        self, users: np.ndarray, towers: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the gradient and the curvature of the stacked towers."""
        gradient, curvature, n_items = self._outcomes.T @ -users, np.zeros_like(towers), len(self._seasons)
        self._add_listed(gradient, curvature, towers, users, self._tower_blocks)
        if not self._candidates_only:
            sample, weights = sample_columns(self._user_outcomes, SAMPLED_USERS // (1 + self.is_large), rng)
            shares = self._unshown_shares(sample, np.arange(n_items)[:, None], self._not_unshown_by_user[sample])
            times = self._seasons, weights[:, None] * self._visits[sample]
            self._add_sampled(gradient, curvature, towers[:n_items], users[sample], shares, times)
        return gradient, curvature

    def _unshown_shares(self, user: np.ndarray, item: np.ndarray, not_unshown: csr_array) -> np.ndarray:
        """Return the share of each pair's weight that is unshown and not held out, by [row, sampled column].

        `not_unshown` has the other shares, with a row for each sampled column. All are in parts of `WHOLE`.
        """
        if self._held_out is None:
            shares = np.full(np.broadcast_shapes(user.shape, item.shape), WHOLE, np.uint8)
        else:
            shares = self._held_out(user, item).view(np.uint8)
            shares -= 1  # which wraps from False to `WHOLE`
        shares[not_unshown.indices, csr.row_indices(not_unshown)] = WHOLE - not_unshown.data
        return shares

    def _add_listed(
        self, gradient: np.ndarray, curvature: np.ndarray, own: np.ndarray, fixed: np.ndarray, blocks: list[ListedBlock]
    ) -> None:
        """Add the `softplus` terms of the listed pairs, given the parameters of this side and of the other."""
        backend, table = self._backend, self._backend.put(np.pad(fixed, [(0, 1), (0, 0)]))

        def add_block(block: ListedBlock) -> None:
            listed = backend.take(table, block.columns)
            probability = self._sigmoid(row_scores(listed, backend.put(own[block.rows])))
            weighted = probability if block.counts is None else probability * block.counts
            gradient[block.rows] += np.asarray(weighted_sum(listed, weighted))
            listed *= listed
            curvature[block.rows] += np.asarray(weighted_sum(listed, weighted * (1 - probability)))

        in_parallel(add_block, blocks)

    def _add_sampled(
        self,
        gradient: np.ndarray,
        curvature: np.ndarray,
        own: np.ndarray,
        sampled: np.ndarray,
        shares: np.ndarray,
        times: tuple[np.ndarray, np.ndarray],
    ) -> None:
        """Add the `softplus` terms of the unshown pairs, as a sample of the other side estimates them.

        Args:
            gradient: Of this side. Its first rows are those of `own`.
            curvature: Likewise.
            own: The parameters of this side.
            sampled: The sampled rows of the other side.
            shares: The `_unshown_shares`.
            times: By [row, season] and by [sampled column, season]. Their product is a pair's weight.
        """
        put, own_times = self._backend.put, times[0]
        columns, sampled_times, rows_of, squares = map(put, (sampled.T, times[1].T / WHOLE, sampled, sampled**2))
        height = SAMPLED_CELLS_PER_BLOCK * (GPU_BLOCK_SCALE if self._backend.on_gpu else 1) // len(sampled)

        def add_block(start: int) -> None:
            rows = slice(start, min(start + height, len(own)))
            probability, weighted = self._sigmoid(put(own[rows]) @ columns), put(own_times[rows]) @ sampled_times
            weighted *= put(shares[rows].astype(np.float32))
            weighted *= probability
            gradient[rows] += np.asarray(weighted @ rows_of)
            probability *= weighted
            weighted -= probability
            curvature[rows] += np.asarray(weighted @ squares)

        in_parallel(add_block, range(0, len(own), height))

    @property
    def _sigmoid(self) -> Callable[[Array], Array]:
        return tf.sigmoid if self._backend.on_gpu else _sigmoid_in_place


def _sigmoid_in_place(logits: np.ndarray) -> np.ndarray:
    """Return the logistic function, several times as fast as SciPy's. A form with tanh would lose rare outcomes."""
    with np.errstate(over="ignore"):
        np.exp(np.negative(logits, out=logits), out=logits)
    logits += 1
    return np.asarray(np.reciprocal(logits, out=logits))
