"""A regression of a model's residuals, where its shrinkage would otherwise leave confounding in an effect."""

import numpy as np
import tensorflow as tf
from scipy.sparse.linalg import LinearOperator, cg

from liftline.artifacts import prepared
from liftline.trainer.uplift.data import TensorBatch, row_count

RIDGE_PENALTY = 0.05  # in rows
MAX_SOLVER_STEPS = 40
SOLVER_TOLERANCE = 1e-4


class ResidualRidge:
    """A barely shrunk, cross-fitted linear regression of a model's residuals, for observational data.

    The model shrinks weak features and rare categories away, which suits predictions. But if they are confounders,
    what it leaves of them is taken for an effect. This fit trades that bias for a little variance. For each member of
    the ensemble, on the rows that the member trained on, it minimises

        sum_i weight_i * (residual_i - numbers_i . b - c[arm_i] - sum of d[token] over the row's categories)^2
            + RIDGE_PENALTY * (|b|^2 + |c|^2 + |d|^2)

    Args:
        rows: Prepared rows.
        residuals: By [member, row]: each row's outcome, less each member's prediction for the row's arm.
        arms: The number of arms.
        tokens: The size of the vocabulary.
    """

    def __init__(self, rows: TensorBatch, residuals: np.ndarray, arms: int, tokens: int) -> None:
        numbers, codes = (tensor.numpy() for tensor in _numbers_and_codes(rows))
        in_arm = np.eye(arms, dtype=np.float32)[rows[prepared.ARM]]
        dense, weight = np.hstack([numbers, in_arm]), rows[prepared.WEIGHT].numpy()
        left_out_by = rows[prepared.FOLD].numpy() % len(residuals)
        fits = [
            solve_ridge(dense, codes, tokens, target, weight * (left_out_by != member))
            for member, target in enumerate(residuals)
        ]
        coefficients = np.array(fits, np.float32).T  # [coefficient, member]
        self._by_number, _, self._by_token = np.split(coefficients, [numbers.shape[1], dense.shape[1]])

    def __call__(self, rows: TensorBatch, member_weights: tf.Tensor) -> tf.Tensor:
        """Return the correction of all arms' predictions by [row, 1], given `out_of_fold_weights`."""
        numbers, codes = _numbers_and_codes(rows)
        by_member = numbers @ self._by_number + tf.reduce_sum(tf.gather(self._by_token, codes), axis=1)
        return tf.reduce_sum(by_member * tf.transpose(member_weights[..., 0]), axis=1, keepdims=True)


def _numbers_and_codes(rows: TensorBatch) -> tuple[tf.Tensor, tf.Tensor]:
    """Return the numeric inputs and the categories' tokens. Either may have no columns."""
    empty = tf.zeros([row_count(rows), 0])
    return rows.get(prepared.DENSE, empty), rows.get(prepared.CODES, tf.cast(empty, tf.int64))


def solve_ridge(
    dense: np.ndarray, codes: np.ndarray, tokens: int, target: np.ndarray, weight: np.ndarray
) -> np.ndarray:
    """Return the weighted ridge coefficients of the `dense` columns, and then of the tokens in `codes`.

    The normal equations are solved by conjugate gradients, scaled to a unit diagonal. The tokens' one-hot columns are
    never built.
    """
    width = dense.shape[1]

    def transposed_product(by_row: np.ndarray, columns: np.ndarray = dense) -> np.ndarray:
        weighted = (weight * by_row).astype(np.float32)
        return np.append(weighted @ columns, np.bincount(codes.ravel(), weighted.repeat(codes.shape[1]), tokens))

    scale = 1 / np.sqrt(transposed_product(np.ones(len(target)), np.square(dense)) + RIDGE_PENALTY)

    def scaled_gram_product(scaled: np.ndarray) -> np.ndarray:
        coefficients = scale * scaled
        fitted = dense @ coefficients[:width].astype(np.float32) + coefficients[width:][codes].sum(axis=1)
        return np.asarray(scale * (transposed_product(fitted) + RIDGE_PENALTY * coefficients))

    gram = LinearOperator((len(scale), len(scale)), scaled_gram_product, dtype=np.float64)
    solution, _ = cg(gram, scale * transposed_product(target), rtol=SOLVER_TOLERANCE, maxiter=MAX_SOLVER_STEPS)
    return np.asarray(scale * solution)
