"""Distribution drift: small sketches of a column, and a lower confidence bound on the distance between two.

A `ColumnSketch` holds the quantiles of a numeric column, or the shares of a categorical column's commonest labels,
and its share of blanks. Two sketches are compared by the Kolmogorov-Smirnov distance (numbers) or the total variation
distance (labels). What sampling error could explain is subtracted, so the result reads as "at least this share of the
rows moved", and a small sample shows no drift rather than a noisy one.

A `DataProfile` is the sketches of a table's features and scores. Profiles are stored in night.json and training.json,
so their fields' names are part of the stored format. Only a redacted profile may be stored: see `disclosure`.
"""

import dataclasses
import math
from typing import Self

import numpy as np

from liftline.stats.common import disclosure

QUANTILES = 200  # in a sketch of numbers
MAX_LABELS = 30  # in a sketch of labels
MAX_DIGITS = 7  # of a stored quantile; the model's 32-bit inputs hold no more
FALSE_ALARM_RATE = 1e-6  # the probability that sampling error alone exceeds a margin
MILD, SEVERE = 0.1, 0.3  # levels of drift, as shares of the rows: see `ColumnSketch.distance`


def dkw_margin(rows: int, other_rows: int) -> float:
    """Return by how much the empirical distributions of two samples of one population may differ.

    This is the Dvoretzky-Kiefer-Wolfowitz bound with Massart's (1990) constant, at the effective size of two samples:

        sqrt(log(2 / FALSE_ALARM_RATE) / 2 * (1 / rows + 1 / other_rows))
    """
    return math.sqrt(math.log(2 / FALSE_ALARM_RATE) / 2 * (1 / rows + 1 / other_rows))


@dataclasses.dataclass(frozen=True)
class QuantileSketch:
    """Evenly spaced quantiles of a sample of numbers.

    Attributes:
        rows: The size of the sample, or 0 if nothing is known.
        quantiles: The values at the midpoints of `QUANTILES` equal steps of probability.
        clipped: The larger of the shares of rows that redaction moved in from the two ends.
        whole: Whether every number is an integer.
    """

    rows: int = 0
    quantiles: tuple[float, ...] = ()
    clipped: float = 0.0
    whole: bool = False

    @classmethod
    def from_values(cls, numbers: np.ndarray) -> Self:
        """Return the exact quantiles of finite `numbers`."""
        if not len(numbers):
            return cls()
        quantiles = np.quantile(numbers, (np.arange(QUANTILES) + 0.5) / QUANTILES, method="inverted_cdf")
        return cls(len(numbers), tuple(quantiles.astype(float).tolist()), whole=not np.mod(numbers, 1).any())

    @classmethod
    def redacted(cls, numbers: np.ndarray, units: np.ndarray) -> Self:
        """Return quantiles that are safe to store, given the key of each row's unit.

        The ends are clipped, and a value that few units hold gives way to the rounded mean of its neighbours. The
        sketch is empty if there are too few units to show anything.
        """
        span = disclosure.safe_range(numbers, units, digits=17)
        if not span:
            return cls()
        order, rows = np.argsort(numbers), len(numbers)
        exact = numbers[order].astype(float)
        clipped = exact.clip(min(span), max(span))

        # A column that varies little for its size, as dates do, needs more digits to keep its shape.
        size = abs(np.median(clipped))
        width = np.ptp(np.quantile(clipped, [0.25, 0.75])) or np.ptp(clipped)
        digits = disclosure.DIGITS + int(math.log10(max(size / width, 1)) if width else 0)
        if digits > MAX_DIGITS:  # serial or phone numbers, of which any rounding is some unit's
            return cls()

        ranks = ((np.arange(QUANTILES) + 0.5) * rows / QUANTILES).astype(int)
        reach = math.ceil(disclosure.MIN_UNITS / 2 * rows / (1 + np.count_nonzero(np.diff(np.sort(units)))))
        means = [clipped[max(rank - reach, 0) : rank + reach + 1].mean() for rank in ranks]
        codes = np.cumsum(np.append(False, exact[1:] != exact[:-1]))
        is_common = disclosure.may_show_codes(codes, units[order])[codes[ranks]]
        quantiles = np.where(is_common, exact[ranks], [disclosure.round_significant(mean, digits) for mean in means])
        clipped_share = max(np.mean(exact < clipped), np.mean(exact > clipped))
        return cls(rows, tuple(np.sort(quantiles).tolist()), float(clipped_share), not np.mod(exact, 1).any())

    def ks_distance(self, other: Self) -> float:
        """Return a lower bound on the Kolmogorov-Smirnov distance between the two samples.

        It allows for the step between quantiles and for clipped ends, and so may be slightly negative.
        """
        points = self.quantiles + other.quantiles
        own_cdf, other_cdf = (np.searchsorted(sketch.quantiles, points, "right") for sketch in (self, other))
        return float(np.abs(own_cdf - other_cdf).max() - 1) / QUANTILES - max(self.clipped, other.clipped)

    def distance(self, other: Self) -> float:
        """Return the Kolmogorov-Smirnov distance less its `dkw_margin`, and at least 0."""
        if not (self.rows and other.rows):
            return 0.0
        return max(self.ks_distance(other) - dkw_margin(self.rows, other.rows), 0.0)


@dataclasses.dataclass(frozen=True)
class ColumnSketch:
    """The distribution of one column in a sample.

    Attributes:
        rows: The size of the sample.
        blank: The share of rows without a value.
        unseen: The share of rows with a category that the model does not know.
        numbers: The quantiles of a numeric column.
        nonzero: Those of its values other than 0. Where most rows are 0, a change of unit shows only here.
        labels: The shares of the commonest categories, by their hash in hexadecimal.
        known: False if other samples are not to be compared with the shares in `labels`.
        dates: Whether the numbers count days.
        zeros: The share of rows that hold 0.
        recased: The share of rows whose category the model knows only in another letter case.
        moments: The mean and the standard deviation, where no quantiles are known.
    """

    rows: int
    blank: float = 0.0
    unseen: float = 0.0
    numbers: QuantileSketch = dataclasses.field(default_factory=QuantileSketch)
    nonzero: QuantileSketch = dataclasses.field(default_factory=QuantileSketch)
    labels: dict[str, float] = dataclasses.field(default_factory=dict)
    known: bool = True
    dates: bool = False
    zeros: float = 0.0
    recased: float = 0.0
    moments: tuple[float, float] | None = None

    @classmethod
    def from_numbers(cls, numbers: np.ndarray, units: np.ndarray | None = None) -> Self:
        """Sketch a numeric column, in which NaN is blank. Given the key of each row's unit, redact the sketch."""

        def quantiles(rows: np.ndarray) -> QuantileSketch:
            if units is None:
                return QuantileSketch.from_values(numbers[rows])
            return QuantileSketch.redacted(numbers[rows], units[rows])

        finite = np.isfinite(numbers)
        of_all = quantiles(finite)
        return cls(
            len(numbers),
            blank=1 - int(finite.sum()) / max(len(numbers), 1),
            numbers=of_all,
            nonzero=of_all if numbers.all() else quantiles(finite & (numbers != 0)),
            zeros=float(np.mean(numbers == 0)) if len(numbers) else 0.0,
        )

    @classmethod
    def from_labels(cls, keys: np.ndarray, rows: int, units: np.ndarray | None = None) -> Self:
        """Sketch a categorical column of `rows` rows, from the hashed `keys` of those that are not blank.

        Given those rows' `units`, labels that few units hold are left out.
        """
        labels, codes, counts = np.unique(keys, return_inverse=True, return_counts=True)
        commonest = np.argsort(-counts, stable=True)[:MAX_LABELS]
        if units is not None:
            commonest = commonest[disclosure.may_show_codes(codes, units)[commonest]]
        shares = {f"{labels[code]:x}": float(counts[code] / rows) for code in commonest}
        return cls(rows, blank=1 - len(keys) / max(rows, 1), labels=shares)

    def with_effective_size(self, units: int) -> Self:
        """Return the sketch with a sample size of at most `units`, for rows that come several to a unit."""
        numbers, nonzero = (
            dataclasses.replace(sketch, rows=min(sketch.rows, units)) for sketch in (self.numbers, self.nonzero)
        )
        return dataclasses.replace(self, rows=min(self.rows, units), numbers=numbers, nonzero=nonzero)

    def shifted(self, offset: float) -> Self:
        """Return the sketch with `offset` added to every quantile."""
        numbers, nonzero = (
            dataclasses.replace(sketch, quantiles=tuple(quantile + offset for quantile in sketch.quantiles))
            for sketch in (self.numbers, self.nonzero)
        )
        return dataclasses.replace(self, numbers=numbers, nonzero=nonzero)

    @property
    def constant(self) -> bool:
        """Whether the column has a single value."""
        return max(self.labels.values(), default=0) == 1 or len(set(self.numbers.quantiles)) == 1

    @property
    def max_unlisted_share(self) -> float:
        """The largest share that a label can have without being among `labels`."""
        return min([*self.labels.values(), max(1 - self.blank - sum(self.labels.values()), 0)])

    def distance(self, baseline: Self) -> float:
        """Return about the share of rows that surely moved since `baseline`, from 0 to 1.

        It is the largest of these, each less its sampling error: the Kolmogorov-Smirnov distances of all numbers and
        of those other than 0, the total variation distance of the labels, the change in the share of blanks, and the
        rise in the share of unseen categories.
        """
        if not (self.rows and baseline.rows):
            return 0.0
        margin = dkw_margin(self.rows, baseline.rows)
        # Total variation is biased upwards, the more so the more labels there are.
        bias = math.sqrt(len(self.labels | baseline.labels) * (1 / self.rows + 1 / baseline.rows)) / 2
        total_variation = max(self._excess_over(baseline), baseline._excess_over(self))
        return max(
            self.numbers.distance(baseline.numbers),
            self.nonzero.distance(baseline.nonzero),
            total_variation - margin - bias if baseline.known else 0,
            abs(self.blank - baseline.blank) - margin,
            self.unseen - baseline.unseen - margin,
        )

    def _excess_over(self, other: Self) -> float:
        """Return the sum of the amounts by which labels are commoner here than they can be in `other`."""
        unlisted = other.max_unlisted_share
        return sum(max(share - other.labels.get(label, unlisted), 0) for label, share in self.labels.items())


@dataclasses.dataclass(frozen=True)
class DataProfile:
    """The distributions of a table's features and scores.

    Attributes:
        features: A sketch of each feature.
        scores: A sketch of each score. The first is the one that readers rank by.
        not_finite: The rows with a score that is not finite, among all rows and not only the sample.
        constant: Whether the first score is the same in every row.
        mean: The mean of the first score.
        rescaled_amounts: The columns of value or cost whose mean fits no segment of the run's held-out rows.
        redacted: The same profile without what `disclosure` keeps out of files.
    """

    features: dict[str, ColumnSketch]
    scores: dict[str, ColumnSketch]
    not_finite: int = 0
    constant: bool = False
    mean: float | None = None
    rescaled_amounts: tuple[str, ...] = ()
    redacted: "DataProfile | None" = None
