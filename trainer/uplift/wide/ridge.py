"""Ridge regressions on a smooth curve of every feature, for the many weak signals that a sparse model drops.

The coefficients have a normal prior, whose shape is fixed and whose scale is not: the estimate is the posterior mean
over a grid of scales (Wood 2017, "Generalized additive models", section 5.8). So no penalty is tuned, and nothing in
the fit is random. All fits come from the normal equations of each member's folds, which are summed once.
"""

import itertools
from collections.abc import Callable, Sequence

import numpy as np
from scipy.linalg import block_diag
from scipy.special import softmax

from liftline.trainer.uplift.dose import dose_components
from liftline.trainer.uplift.wide.data import WideTrainingData, sum_normal_equations
from liftline.trainer.uplift.wide.terms import BASELINE, BLOCK_ROWS, Ramp, Term, TermEvaluator, WideModel

MAX_SEGMENTS = 6  # of a numeric input's piecewise-linear curve
MAX_NUMERIC_TERMS = 500  # beyond which the curves get fewer segments, and then the last inputs are left out
KNOT_SAMPLE_ROWS = 20_000

# Prior variances, over that of a numeric input's straight line in its ranks.
CURVE_VARIANCE = 0.5
CODE_VARIANCE = 0.05
TOKEN_VARIANCE = 0.25
LEVEL_SHARE = 0.4  # the level's prior variance in an effect, over that of all features

# The prior variance of the whole fitted function, in sampling variances of its mean. All are equally likely.
LEVEL_SCALES = np.geomspace(1, 1e8, 48)
EFFECT_SCALES = np.geomspace(0.6, 1e6, 48)
MAX_NEWTON_STEPS = 10
NEWTON_TOLERANCE = 1.0  # in squared standard errors, over all rows


class RidgeBasis:
    """The terms of a ridge regression, and the shape of their prior.

    A numeric input has a ramp between each two of its knots. The prior is a straight line in the input's ranks, plus a
    random walk. An indicator has one term.

    Args:
        features: The design matrix, by [column, row].
        block_widths: See `DesignMatrix`.

    Attributes:
        terms: A constant, and then the ramps.
        prior_root: By [ramp, standard normal]: a square root of the ramps' prior covariance.
    """

    def __init__(self, features: np.ndarray, block_widths: Sequence[int]) -> None:
        numeric, logarithms, codes, tokens = block_widths
        segments = int(np.clip(MAX_NUMERIC_TERMS // max(numeric, 1), 1, MAX_SEGMENTS))
        parts = [_curve(column, features[column], segments) for column in range(min(numeric, MAX_NUMERIC_TERMS))]
        for column, variance in enumerate([CODE_VARIANCE] * codes + [TOKEN_VARIANCE] * tokens, numeric + logarithms):
            values = features[column]
            parts.append(([Ramp(column, values.min(), values.max(), 0.0)], np.sqrt([[variance]])))
        self.terms = [Term(BASELINE), *(Term(BASELINE, (ramp,)) for ramps, _ in parts for ramp in ramps)]
        self.prior_root = block_diag(*(root for _, root in parts))


def _curve(column: int, values: np.ndarray, segments: int) -> tuple[list[Ramp], np.ndarray]:
    """Return the ramps of one numeric input, and a square root of their prior covariance."""
    ordered = np.sort(values[:KNOT_SAMPLE_ROWS])
    knots = np.unique(ordered[(np.linspace(0.01, 0.99, segments + 1) * (len(ordered) - 1)).astype(int)])
    knots = knots if len(knots) > 1 else ordered[[0, -1]]
    ramps = [Ramp(column, low, high, ordered.clip(low, high).mean()) for low, high in itertools.pairwise(knots)]
    if knots[0] == knots[-1]:
        return ramps, np.zeros((1, 1))
    shares = (np.searchsorted(ordered, knots) + np.searchsorted(ordered, knots, "right")) / (2 * len(ordered))
    rises, widths = np.diff(shares), np.diff(knots)
    line = rises / max(np.interp(ordered, knots, shares).std(), 0.175)  # a rare flag is not blown up
    if len(ramps) == 1:
        return ramps, (line / widths)[:, np.newaxis]
    return ramps, np.column_stack([line, np.diag(np.sqrt(6 * CURVE_VARIANCE * rises))]) / widths[:, np.newaxis]


def fit_ridge_glm(data: WideTrainingData, basis: RidgeBasis) -> WideModel:
    """Return a generalised linear model with a constant for each arm. Its outputs are each arm's logit.

    The members' fits are one Newton step from the fit to all rows.
    """
    treated = np.eye(data.arms, dtype=np.float32)[1:, data.arm]
    evaluate, logit = TermEvaluator(basis.terms), data.columns[data.level_column]

    def design(rows: np.ndarray) -> np.ndarray:
        return np.vstack([treated.take(rows, axis=1), evaluate(data.columns.take(rows, axis=1))])

    def predict(rows: slice) -> np.ndarray:
        by_arm, by_term = np.split(coefficients, [len(treated)])
        return np.asarray(by_arm @ treated[:, rows] + by_term @ evaluate(data.columns[:, rows]))

    for step in range(MAX_NEWTON_STEPS):
        current = data.linearise(logit)
        grams, moments = _sum_equations(design, current.working_response, current.information, data)
        coefficients = posterior_mean(grams[-1], moments[-1], basis.prior_root, LEVEL_SCALES).astype(np.float32)
        logit = np.hstack([predict(slice(at, at + BLOCK_ROWS)) for at in range(0, len(logit), BLOCK_ROWS)])
        if data.family.link == "identity":  # the equations are exact, but for the dispersion of the first guess
            factor = current.dispersion / data.linearise(logit).dispersion
            grams, moments = factor * grams, factor * moments
            break
        change = logit.clip(*data.family.logit_limits) - current.logit
        if step and current.information @ change**2 < NEWTON_TOLERANCE:
            break
    fits = np.array(
        [posterior_mean(*sums, basis.prior_root, LEVEL_SCALES) for sums in zip(grams, moments, strict=True)]
    )
    kernels = np.repeat(fits[:, data.arms - 1 :, np.newaxis], data.arms, axis=2)
    kernels[:, 0, 1:] += fits[:, : data.arms - 1]
    return WideModel(basis.terms, kernels)


def fit_ridge_effects(
    data: WideTrainingData, basis: RidgeBasis, residuals: np.ndarray, precision: np.ndarray, propensities: np.ndarray
) -> WideModel:
    """Return an R-learner (Nie and Wager 2021). Its outputs are each treated arm's effect, on the outcome's own scale.

    It regresses the residuals on the terms times the centred treatment. One regression compares all treated arms with
    the control. If there are several, one more for each compares it with the others, so arms share what they can.
    Doses have a regression for each of their `dose_components` instead.

    Args:
        data: The rows. After the design matrix they have two columns. The first is the expected outcome, on which an
            effect often depends. The second scales the features' terms: for a binary outcome it is the logistic
            function's slope, since on real trials features change an effect's log odds more evenly than its points.
        basis: The features' terms.
        residuals: Each row's outcome, less its out-of-fold expectation over the arms.
        precision: The inverse of each residual's variance, times the row's weight.
        propensities: By [row, arm].
    """
    levels = data.columns[data.level_column]
    level = Ramp(data.level_column, levels.min(), levels.max(), levels.mean())
    terms = [basis.terms[0], *(term._replace(scaled=True) for term in basis.terms[1:]), Term(BASELINE, (level,))]
    evaluate = TermEvaluator(terms)
    sample = evaluate(data.columns[:, :BLOCK_ROWS])[1:-1]
    level_deviation = np.sqrt(LEVEL_SHARE * (basis.prior_root.T @ sample).var(axis=1).sum())
    root = block_diag(basis.prior_root, level_deviation / (levels.std() or 1))

    def regress(contrast: np.ndarray, target: np.ndarray) -> np.ndarray:
        def design(rows: np.ndarray) -> np.ndarray:
            return evaluate(data.columns.take(rows, axis=1)) * contrast[rows].astype(np.float32)

        equations = zip(*_sum_equations(design, target, precision * (contrast != 0), data), strict=True)
        return np.array([posterior_mean(*sums, root, EFFECT_SCALES) for sums in equations])

    if data.doses:
        # The arms' mean effects go first. Where propensities vary, one component would take another's for a feature's.
        contrasts, root_precision = np.eye(data.arms)[data.arm] - propensities, np.sqrt(precision)
        means = np.linalg.lstsq(contrasts[:, 1:] * root_precision[:, np.newaxis], residuals * root_precision)[0]
        residuals = residuals - contrasts[:, 1:] @ means
        curves = dose_components(data.doses, propensities.mean(axis=0, dtype=float))
        by_curve = np.stack([regress(contrasts @ curve, residuals) for curve in curves], axis=2)
        return WideModel(terms, by_curve @ curves[:, 1:])

    is_treated, treated_propensity = data.arm > 0, 1 - propensities[:, 0]
    kernels = np.repeat(regress(is_treated - treated_propensity, residuals)[..., np.newaxis], data.arms - 1, axis=2)
    for arm in range(1, data.arms) if data.arms > 2 else ():
        share = propensities[:, arm] / np.maximum(treated_propensity, 1e-12)
        kernels[..., arm - 1] += (1 - share.mean()) * regress((data.arm == arm) - is_treated * share, residuals)
    return WideModel(terms, kernels)


def _sum_equations(
    design: Callable[[np.ndarray], np.ndarray], target: np.ndarray, weight: np.ndarray, data: WideTrainingData
) -> tuple[np.ndarray, np.ndarray]:
    """Return the Gram matrices and moments of weighted least squares: without each member's folds, then of all rows.

    `design` gives the regressors of some rows, by [regressor, row].
    """
    of_members = (np.flatnonzero((data.member == member) & (weight > 0)) for member in range(data.members + 1))
    sums = [sum_normal_equations(design, rows, target, weight) for rows in of_members]  # the last has no rows
    grams, moments = map(np.array, zip(*sums, strict=True))
    return grams.sum(axis=0) - grams, moments.sum(axis=0) - moments


def posterior_mean(gram: np.ndarray, moment: np.ndarray, prior_root: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Return the coefficients' posterior mean. The first ones, which `prior_root` has no rows for, are not shrunk."""
    free = len(moment) - len(prior_root)
    solved = np.linalg.pinv(gram[:free, :free], hermitian=True) @ np.column_stack([gram[:free, free:], moment[:free]])
    projection, free_coefficients = solved[:, :-1], solved[:, -1]
    information = prior_root.T @ (gram[free:, free:] - gram[free:, :free] @ projection) @ prior_root
    eigenvalues, eigenvectors = np.linalg.eigh(information)
    eigenvalues, directions = eigenvalues.clip(0), prior_root @ eigenvectors
    score = directions.T @ (moment[free:] - gram[free:, :free] @ free_coefficients)

    variances = scales[:, np.newaxis] / max(eigenvalues.sum(), 1e-6)
    shrinkage = variances / (1 + variances * eigenvalues)  # [scale, direction]
    log_likelihood = (score**2 * shrinkage - np.log1p(variances * eigenvalues)).sum(axis=1) / 2
    shrunk = directions @ (score * (softmax(log_likelihood) @ shrinkage))
    return np.concatenate([free_coefficients - projection @ shrunk, shrunk])
