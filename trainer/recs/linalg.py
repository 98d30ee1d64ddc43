"""Linear algebra on tall matrices of factors. None of it forms the users x items matrix of scores.

This module loads no TensorFlow.
"""

from collections.abc import Callable, Sequence

import numpy as np

from liftline.stats.ranking.backend import Array
from liftline.trainer.recs.cpu import in_parallel

MAX_COMPARED_USERS = 4096
ROWS_PER_PRODUCT = 16_384
MIN_SINGULAR_VALUE = 0.01  # of a column that `compact` keeps, relative to the largest


def ridge_gram(factors: np.ndarray, ridge: float) -> np.ndarray:
    """Return `F'F + ridge * I`, in float64 for the factorisation that follows."""
    grams = in_parallel(lambda rows: factors[rows].T @ factors[rows], _row_slices(factors))
    return np.asarray(np.sum(grams, axis=0, dtype=np.float64) + ridge * np.eye(factors.shape[1]))


def transform(factors: np.ndarray, matrix: np.ndarray, out: np.ndarray) -> np.ndarray:
    """Write `factors @ matrix` to `out`, which may be `factors`, and return that."""
    matrix = matrix.astype(np.float32)
    in_parallel(lambda rows: np.matmul(factors[rows], matrix, out=out[rows]), _row_slices(factors))
    return out


def _row_slices(factors: np.ndarray) -> list[slice]:
    return [slice(start, start + ROWS_PER_PRODUCT) for start in range(0, len(factors), ROWS_PER_PRODUCT)]


def conjugate_gradient(matvec: Callable[[Array], Array], solution: Array, residual: Array, steps: int) -> Array:
    """Take conjugate-gradient steps on many positive definite systems `A[r] @ x[r] = b[r]` at once.

    Warm-started from the last sweep, a few steps serve alternating least squares as well as an exact solve. For a
    single system, use `scipy.sparse.linalg.cg`. The arrays are those of any `Backend`, and may be overwritten.

    Args:
        matvec: Gives `A[r] @ v[r]` for every row `r` of a matrix `v`.
        solution: The starting `x`, with a row for each system.
        residual: `b - matvec(solution)`, which callers can often compute more cheaply than its parts.
        steps: How many to take. As many as `x` has columns give the exact solution, up to rounding.

    References:
        Takács, Pilászy and Tikk (2011), "Applications of the conjugate gradient method for implicit feedback
        collaborative filtering", RecSys.
    """

    def row_dot(left: Array, right: Array) -> Array:
        # The constant keeps a system that is already solved from dividing 0 by 0.
        return (left[:, None, :] @ right[:, :, None])[:, 0] + 1e-20

    direction, squared_norm = residual, row_dot(residual, residual)
    for steps_left in reversed(range(steps)):
        product = matvec(direction)
        step_size = squared_norm / row_dot(direction, product)
        solution += step_size * direction
        if not steps_left:
            break
        residual = residual - step_size * product
        squared_norm, previous_norm = row_dot(residual, residual), squared_norm
        direction = residual + squared_norm / previous_norm * direction
    return solution


def balance(users: np.ndarray, items: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Turn factors, in place, into those of least norm that give the same scores, with the strongest column first.

    If the scores have the singular value decomposition `U S V'`, those are `U sqrt(S)` and `V sqrt(S)`.
    """
    user_root, item_root = (_symmetric_sqrt(ridge_gram(side, 0.0)) for side in (users, items))
    left, values, right = np.linalg.svd(user_root @ item_root)
    scale = 1 / np.sqrt(np.maximum(values, 1e-6 * values[0] + 1e-20))
    return transform(users, item_root @ right.T * scale, users), transform(items, user_root @ left * scale, items)


def compact(users: np.ndarray, items: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return balanced factors without their negligible columns: nearly the same scores, served faster."""
    users, items = balance(users.copy(), items.copy())
    singular_values = np.einsum("nd,nd->d", items, items)
    kept = np.count_nonzero(singular_values >= MIN_SINGULAR_VALUE * singular_values[0])
    return np.ascontiguousarray(users[:, :kept]), np.ascontiguousarray(items[:, :kept])


def compared_users(users: np.ndarray) -> np.ndarray:
    """Return a copy of an evenly spaced sample of the users' factors. That of a sample is the whole sample."""
    return users[:: -(-len(users) // MAX_COMPARED_USERS)].copy()


def relative_change(before: Sequence[np.ndarray], after: Sequence[np.ndarray]) -> float:
    """Return `|after - before| / |after|` in the Frobenius norm, for score matrices given as (users, items).

    Of many users, only the `compared_users` count.
    """
    before, after = ((compared_users(users), items) for users, items in (before, after))

    def inner(first: Sequence[np.ndarray], second: Sequence[np.ndarray]) -> float:
        users, items = (a.T @ b for a, b in zip(first, second, strict=True))
        return float(np.sum(users * items, dtype=np.float64))

    squared_norm = inner(after, after)
    squared_distance = squared_norm - 2 * inner(before, after) + inner(before, before)
    return float(np.sqrt(max(squared_distance, 0) / (squared_norm + 1e-20)))


def _symmetric_sqrt(gram: np.ndarray) -> np.ndarray:
    """Return the square root of a Gram matrix, which may be singular, or slightly indefinite from rounding."""
    values, vectors = np.linalg.eigh(gram)
    return np.asarray(vectors * np.sqrt(np.maximum(values, 0)) @ vectors.T)
