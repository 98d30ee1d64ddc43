"""The uplift and Qini curves, as functions of fixed-size sums."""

import dataclasses
from functools import cached_property

import numpy as np

from liftline.stats.bins import bin_of
from liftline.stats.intervals import BUCKETS, ratio, replicates

CURVE_BINS = 1000
CONTROL, TREATED = 0, 1


@dataclasses.dataclass(frozen=True)
class CurveSums:
    """One treated arm and the control, indexed by [bucket, CONTROL or TREATED, score bin]."""

    rows: np.ndarray
    total: np.ndarray
    score: np.ndarray  # by bin alone: predictions need no interval

    @classmethod
    def of(
        cls,
        edges: np.ndarray,
        score: np.ndarray,
        treated: np.ndarray,
        outcome: np.ndarray,
        bucket: np.ndarray,
    ) -> "CurveSums":
        bins, score_bin = len(edges) + 1, bin_of(score, edges)
        shape, cell = (BUCKETS, 2, bins), (bucket * 2 + treated) * bins + score_bin
        return cls(
            np.bincount(cell, minlength=BUCKETS * 2 * bins).reshape(shape),
            np.bincount(cell, outcome, BUCKETS * 2 * bins).reshape(shape),
            np.bincount(score_bin, score, bins),
        )

    def __add__(self, other: "CurveSums") -> "CurveSums":
        return CurveSums(self.rows + other.rows, self.total + other.total, self.score + other.score)


class Curve:
    """The curve at the origin and at the end of each bin.

    Arrays are indexed by [replicate, ..., point]: replicate 0 is the whole, the rest each lack one bucket.
    """

    def __init__(self, sums: CurveSums) -> None:
        used, filled = sums.rows.any(axis=(1, 2)), sums.rows.any(axis=(0, 1))
        self.rows = _running(replicates(sums.rows[..., filled], used))
        self.total = _running(replicates(sums.total[..., filled], used))
        self.score = _running(sums.score[np.newaxis, filled])
        self.n = self.rows.sum(axis=1)
        self.fraction = ratio(self.n, self.n[:, -1:])

    @cached_property
    def incremental(self) -> np.ndarray:
        """n x (treated mean - control mean) over the top n; NaN where those lack an arm."""
        return np.where(self.n == 0, 0.0, self.n * _difference(self.total, self.rows))

    @cached_property
    def qini(self) -> np.ndarray:
        """The same difference in means, times the treated rows alone."""
        return self.incremental * self.rows[:, TREATED] / np.maximum(self.n, 1)

    def mean_height(self, heights: np.ndarray) -> np.ndarray:
        """The area under `incremental` or `qini`, with the fraction as its width."""
        return np.trapezoid(self._bridged(heights), self.fraction, axis=1)

    def gain(self) -> np.ndarray:
        """The area between the curve and random targeting, over N squared."""
        return ratio(self.mean_height(self.incremental) - self.incremental[:, -1] / 2, self.n[:, -1])

    def uplift_at(self, fraction: float) -> np.ndarray:
        """The effect per row among the top `fraction`."""
        per_row = ratio(self._at(self._bridged(self.incremental), fraction), fraction * self.n[:, -1])
        return np.where((self._at(self.rows, fraction) > 0).all(axis=1), per_row, np.nan)

    def observed(self, start: float, stop: float) -> np.ndarray:
        """The effect per row between two fractions. A tied block that straddles one is shared pro rata."""
        return _difference(*(self._at(sums, stop) - self._at(sums, start) for sums in (self.total, self.rows)))

    def predicted(self, start: float, stop: float) -> float:
        """The mean score between two fractions."""
        first, last = np.interp([start, stop], self.fraction[0], self.score[0])
        return (last - first) / ((stop - start) * self.n[0, -1])

    def _bridged(self, heights: np.ndarray) -> np.ndarray:
        """Run straight from the origin to the first point that is estimable."""
        first = np.argmax(~np.isnan(heights) & (self.n > 0), axis=1)[:, np.newaxis]
        slope = ratio(np.take_along_axis(heights, first, 1), np.take_along_axis(self.n, first, 1))
        return np.where(np.isnan(heights), slope * self.n, heights)

    def _at(self, values: np.ndarray, fraction: float) -> np.ndarray:
        """Interpolate each replicate's points."""
        series = values.reshape(len(values), -1, values.shape[-1])
        found = [[np.interp(fraction, x, y) for y in ys] for x, ys in zip(self.fraction, series, strict=True)]
        return np.reshape(found, values.shape[:-1])


def _running(by_bin: np.ndarray) -> np.ndarray:
    return np.cumulative_sum(by_bin, axis=-1, include_initial=True)


def _difference(total: np.ndarray, rows: np.ndarray) -> np.ndarray:
    means = ratio(total, rows)
    return means[:, TREATED] - means[:, CONTROL]
