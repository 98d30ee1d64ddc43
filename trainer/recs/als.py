"""What the alternating least-squares models share: the loop, its start, and the linear algebra."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from liftline.stats.clicks import Clicks
from liftline.trainer.recs.model import Factors, resumed

PROBED_USERS = 4096

HalfSweep = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]


def alternate(
    solve_users: HalfSweep,
    solve_items: HalfSweep,
    clicks: Clicks,
    *,
    factors: int,
    sweeps: int,
    tolerance: float,
    start: Factors | None,
    seed: int,
) -> Factors:
    """Solve each side from `(its factors, the other's)` until a sweep moves the scores by under `tolerance`."""
    rng = np.random.default_rng(seed)
    users = np.zeros((clicks.n_users, factors), np.float32)
    items = rng.standard_normal((clicks.n_items, factors), np.float32)
    # The leading singular vectors grow with the root of popularity, so a start that does is nearer to them.
    items *= np.sqrt((clicks.clickers[:, None] + 1) / (len(clicks) + clicks.n_items), dtype=np.float32)
    if start is not None:
        # The little noise that is kept lets a factor that had shrunk to nothing grow again.
        items = resumed(np.zeros_like(items), start.items) + 0.01 * items
        users = resumed(users, start.users)
    probe = rng.permutation(clicks.n_users)[:PROBED_USERS]
    users, items = tf.constant(users), tf.constant(items)
    for _ in range(sweeps):
        before = users.numpy()[probe], items.numpy()
        users = solve_users(users, items)
        items = solve_items(items, users)
        users, items = _balanced(users, items)
        if _relative_change(before, (users.numpy()[probe], items.numpy())) < tolerance:
            break
    return Factors.of(users.numpy(), items.numpy(), clicks)


def noise_level(clicks: Clicks, weights: np.ndarray | float = 1.0) -> float:
    """About the largest singular value of as many clicks placed at random: the unit of regularization."""
    energy = max(float(np.sum(clicks.clickers * np.square(weights))), 1.0)
    return float(np.sqrt(energy / clicks.n_users) + np.sqrt(energy / clicks.n_items))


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


def _balanced(users: tf.Tensor, items: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The same scores at the least penalty. Alternating alone takes many sweeps to even out the two sides."""
    user_root, item_root = (_root(ridge_gram(side, 0.0).numpy()) for side in (users, items))
    left, values, right = np.linalg.svd(user_root @ item_root)
    scale = 1 / np.sqrt(np.maximum(values, 1e-6 * values[0] + 1e-20))
    return (
        users @ (item_root @ right.T * scale).astype(np.float32),
        items @ (user_root @ left * scale).astype(np.float32),
    )


def _root(gram: np.ndarray) -> np.ndarray:
    values, vectors = np.linalg.eigh(gram)
    return np.asarray(vectors * np.sqrt(np.maximum(values, 0)) @ vectors.T)


def _relative_change(before: tuple[np.ndarray, ...], after: tuple[np.ndarray, ...]) -> float:
    """The Frobenius distance between two score matrices over the later one's norm, from their factors."""

    def inner(first: tuple[np.ndarray, ...], second: tuple[np.ndarray, ...]) -> float:
        users, items = (tf.matmul(a, b, transpose_a=True).numpy() for a, b in zip(first, second, strict=True))
        return float(np.sum(users * items, dtype=np.float64))

    size = inner(after, after)
    return float(np.sqrt(max(size - 2 * inner(before, after) + inner(before, before), 0) / (size + 1e-20)))
