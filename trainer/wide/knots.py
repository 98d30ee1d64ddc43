"""Where along a column ramps may start and end."""

import itertools

import numpy as np

from liftline.trainer.wide.terms import Ramp

FINE, COARSE = 512, 14  # quantiles
SAMPLED_ROWS = 50_000


class Knots:
    """A column's quantiles. Screening tries every ramp between the coarse ones, on binned rows."""

    def __init__(self, column: int, values: np.ndarray) -> None:
        sample = np.sort(values[:SAMPLED_ROWS])
        self._column, self._quantiles = column, sample[np.linspace(0, len(sample) - 1, FINE + 1).astype(int)]
        self._fine = np.unique(self._quantiles)
        coarse = np.unique(self._quantiles[np.linspace(0, FINE, COARSE + 1).astype(int)])
        steps = [(low, self._fine[np.searchsorted(self._fine, low) + 1]) for low in coarse[:-1]]
        line = (coarse[0], coarse[-1])
        self.spans = [line, *sorted({*itertools.combinations(coarse, 2), *steps} - {line})]
        self.bins = np.searchsorted(coarse[:-1], values).astype(np.uint8)
        some = self.bins[:SAMPLED_ROWS]
        counts = np.maximum(np.bincount(some, minlength=len(coarse)), 1)
        centres = np.bincount(some, values[:SAMPLED_ROWS], len(coarse)) / counts
        self.binned = np.array([np.clip(centres, low, high) - low for low, high in self.spans])  # [span, bin]

    @property
    def line(self) -> Ramp:
        return self.ramps(*self.spans[0])[0]

    def is_line(self, ramp: Ramp) -> bool:
        return (ramp.low, ramp.high) == self.spans[0]

    def ramps(self, low: float, high: float) -> list[Ramp]:
        """A span's ramps that are zero on average, below it and above it. In a product these differ."""
        zeros = np.clip(self._quantiles, low, high).mean(), low, high
        return [Ramp(self._column, float(low), float(high), float(zero)) for zero in zeros]

    def nudged(self, ramp: Ramp, random: np.random.Generator) -> Ramp:
        """With one end moved or both, or narrowed to a step."""
        last, ends = len(self._fine) - 1, np.searchsorted(self._fine, [ramp.low, ramp.high])
        reach = max(last * 10 ** random.uniform(-2.5, -0.7), 1) * random.standard_normal()
        moves = [(reach, 0), (0, reach), (reach, reach), ends.mean() + reach - ends + (0, 1)]
        low, high = np.sort(np.clip(np.round(ends + moves[random.integers(len(moves))]), 0, last).astype(int))
        if low == high:
            return ramp
        return self.ramps(self._fine[low], self._fine[high])[{ramp.low: 1, ramp.high: 2}.get(ramp.zero, 0)]
