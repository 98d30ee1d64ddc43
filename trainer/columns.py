"""Prepared rows as one matrix of numbers, for the towers and the wide path alike."""

import numpy as np
import tensorflow as tf

from liftline.schemas import prepared
from liftline.trainer.feed import Rows, bags, row_count, row_range

COMMON_TOKENS = 128
LEAST_SPREAD = 0.35  # so that a rare token is not blown up
SKEWED, FEWEST_VALUES = 1.5, 12
SAMPLED_ROWS = 20_000


class Columns:
    """The dense inputs, a logarithm of each skewed one, and a column for each of the commonest tokens."""

    def __init__(self, sample: Rows, tokens: int) -> None:
        self._common = min(tokens - 1, COMMON_TOKENS)
        dense = sample[prepared.DENSE][:SAMPLED_ROWS].numpy().T if prepared.DENSE in sample else []
        logs = {column: _logarithm(values) for column, values in enumerate(dense) if _is_skewed(values)}
        self._skewed, self._logs = list(logs), np.array(list(logs.values()), np.float32).T
        if self._common:
            counts = self._token_columns(row_range(sample, 0, min(SAMPLED_ROWS, row_count(sample)))).numpy()
            self._usual, self._spread = counts.mean(axis=0), np.maximum(counts.std(axis=0), LEAST_SPREAD)

    def __call__(self, rows: Rows) -> tf.Tensor:
        parts = [rows[prepared.DENSE]] if prepared.DENSE in rows else []
        if self._skewed:
            origin, stretch, mean, deviation = self._logs
            distance = tf.nn.relu((tf.gather(parts[0], self._skewed, axis=1) - origin) * stretch)
            parts.append((tf.math.log(1 + distance) - mean) / deviation)
        if self._common:
            parts.append((self._token_columns(rows) - self._usual) / self._spread)
        return tf.concat(parts, axis=1)

    def _token_columns(self, rows: Rows) -> tf.Tensor:
        count = tf.cast(row_count(rows), tf.int64)
        found = [
            (bag.value_rowids(), bag.flat_values, None if by is None else by.flat_values) for bag, by in bags(rows)
        ]
        if prepared.CODES in rows:
            found.append((tf.range(count)[:, tf.newaxis], rows[prepared.CODES], None))
        total = 0
        for row, token, weight in found:
            cell = tf.where((token > 0) & (token <= self._common), row * self._common + token - 1, -1)
            weight = tf.ones_like(token, tf.float32) if weight is None else weight
            total += tf.math.unsorted_segment_sum(weight, cell, count * self._common)
        return tf.reshape(total, [-1, self._common])


def _skew(values: np.ndarray) -> float:
    centred = values - values.mean(dtype=float)
    return float((centred * centred * centred).mean() / (centred.std() ** 3 + 1e-100))


def _is_skewed(values: np.ndarray) -> bool:
    return abs(_skew(values)) > SKEWED and len(np.unique(values)) >= FEWEST_VALUES


def _logarithm(values: np.ndarray) -> tuple[float, float, float, float]:
    """The origin and stretch that leave `log(1 + (x - origin) * stretch)` least skewed, and its mean and deviation."""
    sign = np.sign(_skew(values))
    origin = (sign * values).min()
    distance = sign * values - origin
    stretches = np.array([0.3, 1, 3, 10, 30]) / np.median(distance[distance > 0])
    stretch = min(stretches, key=lambda each: abs(_skew(np.log1p(distance * each))))
    logs = np.log1p(distance * stretch)
    return sign * origin, sign * stretch, logs.mean(), logs.std()
