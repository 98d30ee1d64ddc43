"""Count, mean, deviation and range of a column, mergeable without loss of precision."""

import dataclasses
import math

import numpy as np


@dataclasses.dataclass(frozen=True)
class Moments:
    count: int = 0
    mean: float = 0.0
    squares: float = 0.0  # about the mean, so that a large offset cannot cancel the spread
    low: float = math.inf
    high: float = -math.inf

    @classmethod
    def of(cls, values: np.ndarray) -> "Moments":
        """The moments of the values that are not NaN."""
        missing = np.isnan(values)
        present = (values[~missing] if missing.any() else values).astype(np.float64)
        if not len(present):
            return cls()
        mean, low, high = float(present.mean()), float(present.min()), float(present.max())
        present -= mean
        return cls(len(present), mean, float(np.square(present, out=present).sum()), low, high)

    def __add__(self, other: "Moments") -> "Moments":
        count = self.count + other.count
        if not count:
            return self
        share, gap = other.count / count, other.mean - self.mean
        squares = self.squares + other.squares + gap * gap * self.count * share
        return Moments(count, self.mean + gap * share, squares, min(self.low, other.low), max(self.high, other.high))

    @property
    def deviation(self) -> float:
        return math.sqrt(self.squares / self.count) if self.count else math.nan
