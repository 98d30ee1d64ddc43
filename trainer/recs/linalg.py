"""Linear algebra on tall matrices of factors."""

from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

PROBED_USERS = 4096
NEGLIGIBLE = 0.01  # of the largest singular value


def ridge_gram(factors: tf.Tensor, ridge: tf.Tensor) -> tf.Tensor:
    """`F'F + ridge * I`, in float64 for the factorisation that follows."""
    gram = tf.cast(tf.matmul(factors, factors, transpose_a=True), tf.float64)
    return gram + tf.cast(ridge, tf.float64) * tf.eye(tf.shape(gram)[0], dtype=tf.float64)


def conjugate_gradient(
    apply: Callable[[tf.Tensor], tf.Tensor], solution: tf.Tensor, residual: tf.Tensor, steps: int
) -> tf.Tensor:
    """Improve each row's `solution` of its own system, given the residual and the systems' product."""

    def dot(left: tf.Tensor, right: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(left * right, axis=1, keepdims=True) + 1e-20

    direction, size = residual, dot(residual, residual)
    for _ in range(steps):
        applied = apply(direction)
        length = size / dot(direction, applied)
        solution += length * direction
        residual -= length * applied
        size, previous = dot(residual, residual), size
        direction = residual + size / previous * direction
    return solution


def balanced(users: tf.Tensor, items: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The same scores from factors of the least norm, with the strongest column first."""
    user_root, item_root = (_root(ridge_gram(side, 0.0).numpy()) for side in (users, items))
    left, values, right = np.linalg.svd(user_root @ item_root)
    scale = 1 / np.sqrt(np.maximum(values, 1e-6 * values[0] + 1e-20))
    return (
        users @ (item_root @ right.T * scale).astype(np.float32),
        items @ (user_root @ left * scale).astype(np.float32),
    )


def compact(users: np.ndarray, items: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Nearly the same scores from fewer columns, which serve faster."""
    users, items = (side.numpy() for side in balanced(tf.constant(users), tf.constant(items)))
    strength = np.einsum("nd,nd->d", items, items)
    kept = np.count_nonzero(strength >= NEGLIGIBLE * strength[0])
    return np.ascontiguousarray(users[:, :kept]), np.ascontiguousarray(items[:, :kept])


def _root(gram: np.ndarray) -> np.ndarray:
    values, vectors = np.linalg.eigh(gram)
    return np.asarray(vectors * np.sqrt(np.maximum(values, 0)) @ vectors.T)


def relative_change(before: Sequence[np.ndarray], after: Sequence[np.ndarray]) -> float:
    """The Frobenius distance between two score matrices over the later one's norm, from (users, items)."""

    probe = slice(None, None, len(after[0]) // PROBED_USERS + 1)
    before, after = (before[0][probe], before[1]), (after[0][probe], after[1])

    def inner(first: Sequence[np.ndarray], second: Sequence[np.ndarray]) -> float:
        users, items = (tf.matmul(a, b, transpose_a=True).numpy() for a, b in zip(first, second, strict=True))
        return float(np.sum(users * items, dtype=np.float64))

    size = inner(after, after)
    return float(np.sqrt(max(size - 2 * inner(before, after) + inner(before, before), 0) / (size + 1e-20)))
