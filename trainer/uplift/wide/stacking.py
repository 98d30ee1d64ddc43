"""The weights with which several models are averaged, from their out-of-fold predictions (Wolpert 1992).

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
    shares = _simplex(len(predictions))
    prior = (1 - CONSTANT_EFFECT_PROBABILITY) * softmax(-(((SCALES - 1) / SCALE_DEVIATION) ** 2) / 2)
    prior[0] += CONSTANT_EFFECT_PROBABILITY
    candidates = np.vstack([scale * shares for scale in SCALES])
    log_prior = np.add.outer(np.log(prior), np.log(shares + 0.3 / GRID_STEPS) @ (EFFECT_CONCENTRATIONS - 1)).ravel()
    return _posterior_mean(candidates, log_prior, predictions, residuals, EFFECT_EVIDENCE_WEIGHT * precision)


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
