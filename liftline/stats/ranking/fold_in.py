"""Fold new clicks into a factor model without fitting it again, whichever algorithm made it.

The classic fold-in solves a new user's least-squares problem against fixed item factors, which needs the model's
own loss. A blend has none. But in every model here, a row's factors are roughly the mean factors of what it
clicked, shrunk by how few those are. So that relation is learned from the model itself, by regression, and then
applied to the rows that have new clicks.
"""

import numpy as np
from scipy.sparse import csr_array

from liftline.stats.ranking import csr

MAX_REGRESSION_ROWS = 20_000
RIDGE = 1e-4  # relative to each term's own sum of squares
SESSION_RIDGE = 0.03  # likewise, for the many terms that tie factors to each other
MAX_EXTRAPOLATION = 1.2  # along the range of log click counts, where 1 is the busiest row


def fold_in(users: np.ndarray, items: np.ndarray, before: csr_array, added: csr_array) -> tuple[np.ndarray, np.ndarray]:
    """Return the user and item factors, moved to take in the clicks `added`.

    The target is what a new fit on `before + added` would give. With `f` the regression of a row's factors on its
    clicks (see `_FactorRegression`), users are updated first and items second, by

        new row:  f(its clicks)
        old row:  its factors + f(all its clicks) - f(its earlier clicks)

    A row without a new click stays exactly as it is. So does a new user who clicked only new items.

    Args:
        users: The user factors. A row without clicks in `before` is new.
        items: The item factors, likewise.
        before: The clicks to which the factors were fitted.
        added: The new clicks, in the same shape. None of them is in `before`.
    """
    on_old_items = csr.filter_pairs(added, csr.column_counts(before)[added.indices] > 0)
    new_users = _update_rows(users, items, items, before, on_old_items)
    new_items = _update_rows(items, users, new_users, before.T.tocsr(), added.T.tocsr())
    return new_users, new_items


def _update_rows(
    factors: np.ndarray, other_before: np.ndarray, other_now: np.ndarray, before: csr_array, added: csr_array
) -> np.ndarray:
    """Return the `factors` of the rows after the fold-in, given those of the columns as they were and as they are."""
    counts, added_counts = csr.row_counts(before), csr.row_counts(added)

    sample = rows_by_activity(counts, MAX_REGRESSION_ROWS)
    regression = _FactorRegression(before[sample] @ other_before, counts[sample], factors[sample])

    rows = np.flatnonzero(added_counts)
    old_sums, old_counts = before[rows] @ other_before, counts[rows]
    predicted = regression.predict(old_sums + added[rows] @ other_now, old_counts + added_counts[rows])
    residuals = np.where(old_counts[:, None] > 0, factors[rows] - regression.predict(old_sums, old_counts), 0)
    updated = factors.copy()
    updated[rows] = predicted + residuals
    return updated


def rows_by_activity(counts: np.ndarray, size: int) -> np.ndarray:
    """Return up to `size` rows with clicks, at even quantiles of their `counts`, from the quietest to the busiest."""
    active = np.flatnonzero(counts)
    by_activity = active[np.argsort(counts[active], stable=True)]
    return np.asarray(by_activity[np.linspace(0, len(active) - 1, min(len(active), size)).astype(int)])


class _FactorRegression:
    """Predicts a row's factors from the sum of the factors of what it clicked, and from how many those are.

    For each factor separately, `factor = gain(n) * mean + offset(n)`, where `mean` is over the row's `n` clicked
    columns. The gain and the offset are quadratics in `log n`, fitted by ridge regression.
    """

    def __init__(self, sums: np.ndarray, counts: np.ndarray, factors: np.ndarray) -> None:
        self._min_count = counts.min()
        self._log_range = max(np.log(counts.max() / counts.min()), 1e-9)
        means, basis = sums / counts[:, None], self._basis(counts)
        self._typical_mean = means.mean(axis=0)
        coefficients = []
        for mean, factor in zip(means.T, factors.T, strict=True):
            design = np.hstack([basis * mean[:, None], basis])
            gram = design.T @ design
            coefficients.append(np.linalg.solve(gram + np.diag(RIDGE * np.diag(gram) + 1e-30), design.T @ factor))
        self._gains, self._offsets = np.split(np.transpose(coefficients), 2)

    def predict(self, sums: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Return the predicted factors. A row with fewer clicks than any fitted one is padded with typical ones."""
        padded = np.maximum(counts, self._min_count)
        means = (sums + (padded - counts)[:, None] * self._typical_mean) / padded[:, None]
        basis = self._basis(padded)
        return np.asarray(basis @ self._gains * means + basis @ self._offsets)

    def _basis(self, counts: np.ndarray) -> np.ndarray:
        """Return the three quadratic Bernstein polynomials of `log(counts)`, scaled so that the fitted range is 1."""
        limit = MAX_EXTRAPOLATION if self._log_range > 1 else 1
        position = np.minimum(np.log(counts / self._min_count) / self._log_range, limit)
        if self._log_range <= 1e-9:
            position = np.zeros(len(counts))
        return np.column_stack([(1 - position) ** 2, 2 * position * (1 - position), position**2])


class SessionRegression(_FactorRegression):
    """Predicts one user's factors from her clicks alone, for a user whom the model has not seen.

    `_FactorRegression` takes each factor by itself, which suffices for the change that a few more clicks make. The
    factors of a whole user are tied to each other, above all across the parts of a blend. So a second ridge regression
    predicts the first one's residuals from all factors, and the two add up to

        factors = mean @ gains(n) + offsets(n)

    where `gains(n)` is a square matrix. A factor that all users share is predicted exactly.

    Args:
        sums: For each of some users, the sum of the factors of the items that she clicked.
        counts: How many those are, which is at least 1.
        factors: Her factors in the model.
    """

    def __init__(self, sums: np.ndarray, counts: np.ndarray, factors: np.ndarray) -> None:
        centre = factors.mean(axis=0, dtype=np.float64)
        super().__init__(sums, counts, factors - centre)
        residuals, basis = factors - centre - self.predict(sums, counts), self._basis(counts)
        means = (sums / counts[:, None] - self._typical_mean).astype(np.float32)
        design = np.hstack([*(term[:, None] * means for term in basis.T.astype(np.float32)), basis], dtype=np.float32)
        gram = (design.T @ design).astype(np.float64)
        ridge = np.diag(SESSION_RIDGE * np.diag(gram) + 1e-12)
        coefficients = np.linalg.solve(gram + ridge, design.T @ residuals.astype(np.float32))
        gains, offsets = coefficients[:-3].reshape(3, means.shape[1], -1), coefficients[-3:]
        self._all_offsets = (centre + self._offsets + offsets - self._typical_mean @ gains).astype(np.float32)
        self._all_gains = (gains + self._gains[:, None] * np.eye(means.shape[1])).astype(np.float32)
        self._max_count = int(counts.max() * np.exp((MAX_EXTRAPOLATION - 1) * self._log_range)) + 1
        self._bases = self._basis(np.arange(self._min_count, self._max_count + 1)).astype(np.float32)

    def user_factors(self, sums: np.ndarray, count: int) -> np.ndarray:
        """Return the factors for one sum over `count` clicks, or for each row of several such sums."""
        if count < self._min_count:
            sums, count = sums + np.float32(self._min_count - count) * self._typical_mean, self._min_count
        basis = self._bases[min(count, self._max_count) - self._min_count]
        by_term = sums.astype(np.float32) / np.float32(count) @ self._all_gains
        return np.asarray((basis @ by_term.reshape(3, -1)).reshape(sums.shape) + basis @ self._all_offsets)
