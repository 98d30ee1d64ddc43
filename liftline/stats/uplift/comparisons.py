"""How effects differ: between arms, between the levels of a segment, and along a dose.

Two arms are compared directly, as an arm is with the control. The other figures are weighted sums of effects. Those are
correlated where they share a control, a cluster or a pair, and the correlations follow from `Contrast.influence`.

Every interval is a plain 95% one. It is the p-values that allow for the number of comparisons, by Holm's method.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from liftline.stats.common.intervals import ALPHA, Estimate, Metric, holm_adjusted, mover_interval, safe_divide
from liftline.stats.uplift.effects import Contrast, EffectEstimator

MAX_PAIRED_ARMS = 10  # with more, only the best is compared with each of the others
DOSE_DEGREES = range(2, 7)  # of the response curve, which takes the first that fits
MIN_TESTED_ROWS = 30  # of a dose, for its distance from the curve to be tested


def with_p_values(differences: Sequence[Metric], comparisons: int = 0) -> list[Metric]:
    """Follow each difference by `<its name>_p`: its p-value, allowing for all these or more `comparisons`."""
    adjusted = holm_adjusted([difference.estimate.p_value for difference in differences], comparisons)
    tests = (
        dataclasses.replace(difference, metric=f"{difference.metric}_p", estimate=Estimate(p_value))
        for difference, p_value in zip(differences, adjusted, strict=True)
    )
    return list(itertools.chain(*zip(differences, tests, strict=True)))


def arm_differences(
    estimator: EffectEstimator, effects: Mapping[int, Estimate], labels: Sequence[str], direction: int
) -> list[Metric]:
    """Return `arm_difference`, the ATE of one treated arm against another, under an arm such as "mail - voucher".

    Args:
        estimator: Compares the arms.
        effects: The effect of each arm to compare, by its number.
        labels: The names of all arms.
        direction: -1 if a lower outcome is better.
    """
    pairs = list(itertools.combinations(effects, 2))
    if len(effects) > MAX_PAIRED_ARMS:
        best = max(effects, key=lambda arm: np.nan_to_num(direction * effects[arm].value, nan=-np.inf))
        pairs = [pair for pair in pairs if best in pair]
    return [
        Metric(
            "arm_difference",
            estimator.compare(first, second).effect if estimator.can_compare(first, second) else Estimate(np.nan),
            f"{labels[first]} - {labels[second]}",
        )
        for first, second in pairs
    ]


def level_differences(contrasts: Sequence[Contrast], sizes: np.ndarray) -> Iterator[Estimate]:
    """Yield each level's effect minus the average effect of the other levels, weighted by their `sizes`."""
    correlations = _correlations(contrasts)
    for own in np.eye(len(contrasts)):
        yield _corrected_sum(contrasts, own - sizes * (1 - own) / (sizes @ (1 - own)), correlations)


def dose_metrics(
    contrasts: Sequence[Contrast], labels: Sequence[str], doses: np.ndarray, rows: np.ndarray
) -> list[Metric]:
    """Return the response curve at each dose, and its trend.

    `dose_response` is the least-squares fit of the treated arms' effects, each weighted by its rows, by a polynomial in
    the square root of the dose. So it may jump from the control to the smallest dose, level off, or turn. It is a
    quadratic unless some dose lies significantly off that, and up to three doses keep their own effects. Its interval
    is for the best such fit to the true effects.

    `dose_slope` is the slope of the same fit by a straight line in the dose itself. The control takes no part in it,
    so it says whether more does more, and not whether some does more than none.

    Args:
        contrasts: Each treated arm against the control.
        labels: The arms' names, with the control first.
        doses: Each arm's dose.
        rows: Each arm's number of rows.
    """
    arms = [arm for arm in np.argsort(doses) if arm and np.isfinite(contrasts[arm - 1].error)]
    if len(arms) < 2:
        return [Metric("dose_slope", Estimate(np.nan))]
    contrasts, distance, rows = [contrasts[arm - 1] for arm in arms], doses[arms] - doses[0], rows[arms]
    correlations, root = _correlations(contrasts), np.sign(distance) * np.sqrt(np.abs(distance))

    curve = [contrast.effect for contrast in contrasts]
    for degree in (degree for degree in DOSE_DEGREES if degree < len(arms) - 1):
        basis = np.polynomial.legendre.legvander(2 * (root - root.min()) / np.ptp(root) - 1, degree)
        hat = basis @ _least_squares(basis, rows)
        residuals = (np.eye(len(arms)) - hat)[rows >= MIN_TESTED_ROWS]
        p_values = (_corrected_sum(contrasts, row, correlations).p_value for row in residuals)
        if degree == DOSE_DEGREES[-1] or not any(p_value < ALPHA / len(residuals) for p_value in p_values):
            curve = [_weighted_sum(contrasts, row, correlations) for row in hat]
            break
    slope = _least_squares(np.vander(distance - distance.mean(), 2), rows)[0]
    points = (
        Metric("dose_response", point, labels[arm], slice=f"dose={doses[arm]:.12g}")
        for arm, point in zip(arms, curve, strict=True)
    )
    return [*points, Metric("dose_slope", _weighted_sum(contrasts, slope, correlations))]


def _least_squares(basis: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Return the matrix that turns values into the coefficients of their weighted fit."""
    return np.asarray(np.linalg.pinv(basis * np.sqrt(weight)[:, np.newaxis]) * np.sqrt(weight))


def _correlations(contrasts: Sequence[Contrast]) -> np.ndarray:
    length = max(len(contrast.influence) for contrast in contrasts)
    influences = np.array([np.pad(part.influence, (0, length - len(part.influence))) for part in contrasts])
    covariances = influences @ influences.T
    errors = np.sqrt(covariances.diagonal())
    correlations = np.nan_to_num(safe_divide(covariances, np.outer(errors, errors)))
    np.fill_diagonal(correlations, 1)
    return correlations


def _weighted_sum(contrasts: Sequence[Contrast], weights: np.ndarray, correlations: np.ndarray) -> Estimate:
    """Return a weighted sum of effects with its plain interval.

    Its degrees of freedom are the harmonic mean of theirs, by their shares of the variance. Satterthwaite's would be
    more, and too many for terms that share clusters.
    """
    values, errors, degrees = np.array([(part.effect.value, part.error, part.effect.degrees) for part in contrasts]).T
    terms = weights * errors
    shares, error = terms**2 + 1e-200, np.sqrt(max(terms @ correlations @ terms, 0))
    return Estimate(weights @ values, error, max(shares.sum() / (shares / degrees).sum(), 1))


def _corrected_sum(contrasts: Sequence[Contrast], weights: np.ndarray, correlations: np.ndarray) -> Estimate:
    """Return a weighted sum of effects, with an interval that keeps their corrections for rare outcomes."""
    effects = [contrast.effect for contrast in contrasts]
    return mover_interval(_weighted_sum(contrasts, weights, correlations), effects, weights, correlations)
