"""Whether features give the arm away, which in a randomised trial they cannot.

Features arrive as `levels[feature, row]`: small integers that stand for a bin or a category.
"""

import dataclasses

import numpy as np

from liftline.stats.bins import bin_of, rank_edges
from liftline.stats.curve import CONTROL, TREATED
from liftline.stats.hashing import Salt, uniform
from liftline.stats.intervals import BUCKETS, Estimate, buckets, ratio, replicates

ROUNDS = 12
PARTNERS = 12
PRIOR_ROWS = 10
LEAST_STEP = 0.02
AUC_BINS = 200


@dataclasses.dataclass(frozen=True)
class Randomisation:
    """Held-out AUCs for telling the arms apart: with all features, and with each alone."""

    auc: Estimate
    feature_aucs: list[Estimate]


def randomisation_test(levels: np.ndarray, treated: np.ndarray, keys: np.ndarray, weight: np.ndarray) -> Randomisation:
    """Fit on half of the units, and measure on the other half. `weight` undoes any known uneven assignment."""
    fitted = uniform(keys, Salt.FOLD) < 0.5
    held_out, bucket = ~fitted, buckets(keys[~fitted])
    if len(np.unique(treated[fitted])) < 2 or len(np.unique(treated[held_out])) < 2:
        return Randomisation(Estimate(np.nan), [Estimate(np.nan)] * len(levels))
    residual = weight[fitted] * (treated[fitted] - np.average(treated[fitted], weights=weight[fitted]))
    alone = [_cell_means(cells[fitted], residual, cells.max() + 1)[0][cells[held_out]] for cells in levels]
    together = _boost(levels[:, fitted], residual, levels[:, held_out], int(levels.max()) + 1)
    first, *rest = (auc(score, treated[held_out], bucket, weight[held_out]) for score in [together, *alone])
    return Randomisation(first, rest)


def auc(score: np.ndarray, treated: np.ndarray, bucket: np.ndarray, weight: np.ndarray | None = None) -> Estimate:
    """The chance that a treated row outscores a control row, with ties counting half."""
    edges = rank_edges(score, AUC_BINS)
    bins = len(edges) + 1
    cell = (bucket * 2 + treated) * bins + bin_of(score, edges)
    counts = np.bincount(cell, weight, BUCKETS * 2 * bins).reshape(BUCKETS, 2, bins)
    rows = replicates(counts, counts.any(axis=(1, 2)))
    treated_above = rows[:, TREATED].cumsum(axis=1) - rows[:, TREATED] / 2
    return Estimate.of(ratio((rows[:, CONTROL] * treated_above).sum(axis=1), rows.sum(axis=2).prod(axis=1)))


def treated_only_share(levels: np.ndarray, treated: np.ndarray, weight: np.ndarray, alpha: float) -> float:
    """The share of treated rows whose level of one feature never occurs in control, beyond chance.

    Rows must be of distinct units. `alpha` bounds the chance of any finding in a randomised trial.
    """
    rows, control_rows = np.bincount(levels), np.bincount(levels[~treated], minlength=levels.max() + 1)
    # Control rows are scarcest where their weight is largest, so that sets how many draws they are worth.
    draws = weight[~treated].sum() / weight[~treated].max(initial=1e-12)
    chance_of_none = (1 - np.bincount(levels, weight) / weight.sum()) ** draws
    certain = (control_rows == 0) & (chance_of_none < alpha / len(rows))
    return float(rows[certain].sum() / max(treated.sum(), 1))


def _boost(levels: np.ndarray, residual: np.ndarray, held_out: np.ndarray, width: int) -> np.ndarray:
    """Boost tables of means over one feature or two, and return the held-out rows' scores."""
    score = np.zeros(held_out.shape[1])
    for _ in range(ROUNDS):
        strength = [_cell_means(cells, residual, width)[1] for cells in levels]
        partners = np.argsort(strength)[::-1][:PARTNERS]
        leading = levels[partners[0]] * width  # paired with itself, the leader stands alone
        tables = [_cell_means(leading + levels[partner], residual, width**2) for partner in partners]
        best = int(np.argmax([strength for _, strength in tables]))
        means = tables[best][0]
        residual = residual - means[leading + levels[partners[best]]]
        score += means[held_out[partners[0]] * width + held_out[partners[best]]]
    return score


def _cell_means(cells: np.ndarray, residual: np.ndarray, size: int) -> tuple[np.ndarray, float]:
    """Each cell's mean, shrunk by how much of the table looks like noise, and the table's z-score."""
    rows, totals = np.bincount(cells, minlength=size), np.bincount(cells, residual, size)
    means, degrees = totals / (rows + PRIOR_ROWS), np.count_nonzero(rows)
    variance = max(float(np.square(residual).mean()), 1e-12)
    chi_square = max(float(totals @ means) / variance, 1e-12)
    return means * max(1 - degrees / chi_square, LEAST_STEP), (chi_square - degrees) / np.sqrt(2 * degrees)
