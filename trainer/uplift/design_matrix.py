"""The design matrix: the columns that the networks and the linear models of the default all learn from."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from liftline.artifacts import prepared
from liftline.trainer.uplift.data import TensorBatch, row_count, slice_rows, token_bags

ONE_HOT_TOKENS = 128  # the commonest tokens have the lowest ids
MIN_ONE_HOT_SHARE = 1 / 2000  # of the rows. Among more tokens than that, a rarer one has only its embedding
MIN_INDICATOR_SCALE = 0.35  # so that standardising does not blow up a rare value's column
# A numeric input gets a logarithm beside it if it has more than this skewness, and at least so many distinct values.
MIN_SKEWNESS = 1.5
MIN_DISTINCT_VALUES = 12
FEATURE_SAMPLE_ROWS = 20_000

# A numeric input with so few values may be a code. One with more must show it in the outcome.
FEW_VALUES = 12
MIN_ROUGHNESS_Z_SCORE = 4.0
MAX_CODE_VALUES = 256
MIN_CODE_ROWS = 10  # for a value to get an indicator
MAX_CODE_COLUMNS = 160  # over all inputs


class DesignMatrix:
    """Turns prepared rows into one standardised matrix, for the towers and the wide part alike.

    Its columns are the numeric inputs, a logarithm of each skewed one, an indicator for each value of those that may be
    codes, and a count of each of the commonest tokens.

    Attributes:
        block_widths: The number of columns of each of those four kinds.
    """

    def __init__(self, sample: TensorBatch, tokens: int) -> None:
        numeric = (
            sample[prepared.DENSE][:FEATURE_SAMPLE_ROWS].numpy().T if prepared.DENSE in sample else np.empty((0, 0))
        )
        logs = {column: _fit_log_transform(values) for column, values in enumerate(numeric) if _is_skewed(values)}
        self._skewed_columns = list(logs)
        self._log_transforms = np.array(list(logs.values()), np.float32).T
        outcome, arm = (np.asarray(sample[name][:FEATURE_SAMPLE_ROWS]) for name in (prepared.OUTCOME, prepared.ARM))
        self._code_columns, self._code_values = _find_codes(numeric, outcome, arm)
        self._token_columns = min(tokens - 1, ONE_HOT_TOKENS)
        if self._code_columns:
            self._code_mean, self._code_scale = _indicator_moments(self._match_codes(numeric.T).numpy())
        if self._token_columns:
            counts = self._count_tokens(slice_rows(sample, 0, min(FEATURE_SAMPLE_ROWS, row_count(sample)))).numpy()
            if tokens - 1 > ONE_HOT_TOKENS:
                self._token_columns = max(int(np.sum((counts != 0).mean(axis=0) >= MIN_ONE_HOT_SHARE)), 1)
            self._token_mean, self._token_scale = _indicator_moments(counts[:, : self._token_columns])
        self.block_widths = len(numeric), len(logs), len(self._code_columns), self._token_columns

    def __call__(self, rows: TensorBatch) -> tf.Tensor:
        """Return the matrix, by [row, column]."""
        parts = [rows[prepared.DENSE]] if prepared.DENSE in rows else []
        if self._skewed_columns:
            origin, scale, mean, deviation = self._log_transforms
            distance = tf.nn.relu((tf.gather(parts[0], self._skewed_columns, axis=1) - origin) * scale)
            parts.append((tf.math.log(1 + distance) - mean) / deviation)
        if self._code_columns:
            parts.append((self._match_codes(parts[0]) - self._code_mean) / self._code_scale)
        if self._token_columns:
            parts.append((self._count_tokens(rows) - self._token_mean) / self._token_scale)
        return tf.concat(parts, axis=1)

    def _match_codes(self, numeric: tf.Tensor) -> tf.Tensor:
        """Return whether each row has each code, by [row, code]. Devices may round the scaled numbers differently."""
        distance = tf.abs(tf.gather(numeric, self._code_columns, axis=1) - self._code_values)
        return tf.cast(distance <= 1e-6 * np.abs(self._code_values) + 1e-9, tf.float32)

    def _count_tokens(self, rows: TensorBatch) -> tf.Tensor:
        """Return the weighted count of each common token, by [row, token - 1]."""
        count, width = tf.cast(row_count(rows), tf.int64), self._token_columns
        occurrences = [
            (tokens.value_rowids(), tokens.flat_values, None if weights is None else weights.flat_values)
            for tokens, weights in token_bags(rows)
        ]
        if prepared.CODES in rows:
            occurrences.append((tf.range(count)[:, tf.newaxis], rows[prepared.CODES], None))
        total = 0
        for row, token, weight in occurrences:
            cell = tf.where((token > 0) & (token <= width), row * width + token - 1, -1)  # the sum drops cell -1
            weight = tf.ones_like(token, tf.float32) if weight is None else weight
            total += tf.math.unsorted_segment_sum(weight, cell, count * width)
        return tf.reshape(total, [-1, width])


def midranks(values: np.ndarray) -> np.ndarray:
    """Return the ranks from 1, with ties at their mean. Importing SciPy's `rankdata` takes 0.4 s."""
    _, level, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray((np.cumsum(counts) - (counts - 1) / 2)[level])


def _indicator_moments(indicators: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return indicators.mean(axis=0), np.maximum(indicators.std(axis=0), MIN_INDICATOR_SCALE)


def _find_codes(numeric: np.ndarray, outcome: np.ndarray, arm: np.ndarray) -> tuple[list[int], np.ndarray]:
    """Return the column and the value of each indicator. If there are too many, short and rough columns come first.

    A column with many values shows that it is a code in the outcome, or in the difference between the arms. Noise
    passes that test too seldom to bias the cross-fitting.
    """
    ranks = midranks(outcome) - (len(outcome) + 1) / 2
    signals, candidates = (ranks, ranks * ((arm > 0) - np.mean(arm > 0))), []
    for column, numbers in enumerate(numeric):
        values, level, counts = np.unique(numbers, return_inverse=True, return_counts=True)
        if 2 < len(values) <= MAX_CODE_VALUES:
            roughness = max(_roughness(np.bincount(level, y) / counts, (y.var() or 1) / counts) for y in signals)
            if len(values) <= FEW_VALUES or roughness > MIN_ROUGHNESS_Z_SCORE:
                common = np.flatnonzero(counts >= MIN_CODE_ROWS)
                candidates += [(len(values) > FEW_VALUES, -roughness, -counts[at], column, values[at]) for at in common]
    kept = sorted(candidates)[:MAX_CODE_COLUMNS]
    return [column for *_, column, _ in kept], np.array([value for *_, value in kept], np.float32)


def _roughness(means: np.ndarray, variances: np.ndarray) -> float:
    """Return a z-score of how far the means stray from the average of their two neighbours, beyond their noise."""
    kernel = np.array([-0.5, 1, -0.5])
    squares = np.convolve(means, kernel, "valid") ** 2 / np.convolve(variances, kernel**2, "valid")
    # One kink, as at a value of zero, is no sign of a code. Neighbouring squares are correlated, hence the 4.
    return float((np.minimum(squares, 9).mean() - 1) / np.sqrt(4 / len(squares)))


class _LogTransform(NamedTuple):
    """`(log(1 + (x - origin) * scale) - mean) / deviation`. The scale is negative for a long left tail."""

    origin: float
    scale: float
    mean: float
    deviation: float


def _fit_log_transform(values: np.ndarray) -> _LogTransform:
    """Return the transform, among a few scales, that leaves the values least skewed."""
    sign = np.sign(_skewness(values))
    origin = (sign * values).min()
    distance = sign * values - origin
    scales = np.array([0.3, 1, 3, 10, 30]) / np.median(distance[distance > 0])
    best_scale = min(scales, key=lambda scale: abs(_skewness(np.log1p(distance * scale))))
    logs = np.log1p(distance * best_scale)
    return _LogTransform(sign * origin, sign * best_scale, logs.mean(), logs.std())


def _is_skewed(values: np.ndarray) -> bool:
    return abs(_skewness(values)) > MIN_SKEWNESS and len(np.unique(values)) >= MIN_DISTINCT_VALUES


def _skewness(values: np.ndarray) -> float:
    centred = values - values.mean(dtype=float)
    return float((centred * centred * centred).mean() / (centred.std() ** 3 + 1e-100))
