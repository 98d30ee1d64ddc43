"""How far to trust each of several models, judged by their out-of-fold predictions (Wolpert 1992).

Least squares would give noisy weights, since the models predict much alike and effects are hard to see. So the weights
are a posterior mean. They start near each other, and move as far as the evidence takes them.
"""

import itertools

import numpy as np
from scipy.special import softmax

GRID_STEPS = 10
# The factor on the average's heterogeneity. Its prior has a peak at 1, and another at 0 for an effect that is constant.
SCALES = np.linspace(0, 1.6, 17)
SCALE_DEVIATION = 0.25
CONSTANT_EFFECT_PROBABILITY = 0.25
# The Dirichlet prior of the shares of the networks, the sparse regression and the ridge regression. On real trials of
# some thousand rows the networks rank worst.
EFFECT_CONCENTRATIONS = np.array([1, 2, 2])
# Each fold's noise is in the other folds' predictions, so cross-validation sees every chance pattern twice.
EFFECT_EVIDENCE_WEIGHT = 0.5

TAIL_ROWS = 15
TAIL_Z_SCORES = (2.0, 3.5)  # between which a tail's factor rises to 1
MIN_TAIL_FACTOR = 0.05  # above zero, so that the order stays


def outcome_weights(predictions: np.ndarray, target: np.ndarray, precision: np.ndarray) -> np.ndarray:
    """Return weights that sum to 1, for `predictions` by [model, row] of a `target` with that precision."""
    candidates = _simplex(len(predictions))
    return _posterior_mean(candidates, 0.0, predictions - predictions[0], target - predictions[0], precision)


def effect_weights(predictions: np.ndarray, residuals: np.ndarray, precision: np.ndarray) -> np.ndarray:
    """Return the weights of the models' heterogeneity. Their sum is the factor by which that is shrunk.

    Args:
        predictions: By [model, row]: what the model's centred effects add to the row's residual, given its arm.
        residuals: Each row's outcome, less its expectation under a constant effect.
        precision: The inverse of each residual's variance.
    """
    # Where the rows with the most extreme predictions also scatter most, the evidence is overstated.
    information = precision * predictions.mean(axis=0) ** 2
    overdispersion = max(information @ (precision * residuals**2) / max(information.sum(), 1e-30), 1)
    shares = _simplex(len(predictions))
    prior = (1 - CONSTANT_EFFECT_PROBABILITY) * softmax(-(((SCALES - 1) / SCALE_DEVIATION) ** 2) / 2)
    prior[0] += CONSTANT_EFFECT_PROBABILITY
    candidates = np.vstack([scale * shares for scale in SCALES])
    log_prior = np.add.outer(np.log(prior), np.log(shares + 0.3 / GRID_STEPS) @ (EFFECT_CONCENTRATIONS - 1)).ravel()
    return _posterior_mean(
        candidates, log_prior, predictions, residuals, EFFECT_EVIDENCE_WEIGHT / overdispersion * precision
    )


def upper_tail(
    effects: np.ndarray, contrast: np.ndarray, residuals: np.ndarray, precision: np.ndarray
) -> tuple[float, float]:
    """Return where the highest predicted effects begin, and the factor by which their excess over that is shrunk.

    The tail is the smallest that holds `TAIL_ROWS` rows of both arms. Its factor rests on a z-score whose variance is
    the sum of the rows' own squared scores, so that k rows, however wild, cannot raise it above the root of k.

    Args:
        effects: The out-of-fold effects of one arm, for the rows of that arm and the control.
        contrast: Whether each row is in the arm, less its propensity for that.
        residuals: Each row's outcome, less its expectation under a constant effect.
        precision: The inverse of each residual's variance.
    """
    by_arm = [np.sort(effects[rows])[-TAIL_ROWS:][0] for rows in (contrast > 0, contrast < 0) if rows.any()]
    start = max(min(by_arm), np.median(effects))
    scores = np.maximum(effects - start, 0) * contrast * precision * (residuals - start * contrast)
    z_score = scores.sum() / max(np.linalg.norm(scores), 1e-30)
    return float(start), float(np.interp(z_score, TAIL_Z_SCORES, (MIN_TAIL_FACTOR, 1)))


def _simplex(models: int) -> np.ndarray:
    """Return an even grid of weights that sum to 1, by [point, model]."""
    points = itertools.product(range(GRID_STEPS + 1), repeat=models)
    return np.array([point for point in points if sum(point) == GRID_STEPS]) / GRID_STEPS


def _posterior_mean(
    candidates: np.ndarray,
    log_prior: np.ndarray | float,
    predictions: np.ndarray,
    target: np.ndarray,
    precision: np.ndarray,
) -> np.ndarray:
    weighted = predictions.astype(float) * precision
    gram, moment = weighted @ predictions.T, weighted @ target
    log_likelihood = candidates @ moment - (candidates @ gram * candidates).sum(axis=1) / 2
    return np.asarray(softmax(log_prior + log_likelihood) @ candidates, np.float32)
