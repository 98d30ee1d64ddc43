"""The estimands of an observational study, its propensities, and its sensitivity to hidden confounders.

Each estimand is a weighted average of the conditional effect, E[h(X) * CATE(X)] / E[h(X)] (Li, Morgan and Zaslavsky
2018). With p the propensity of one treated arm among the rows of that arm and the control, and D whether a row got it:

| estimand | it is the effect among        | tilt h    | population weight g | needs overlap for |
|----------|-------------------------------|-----------|---------------------|-------------------|
| all      | all rows (ATE)                | 1         | 1                   | every row         |
| treated  | the arm's own rows (ATT)      | p         | D                   | the treated rows  |
| overlap  | rows that could go either way | p (1 - p) | (D - p)^2           | some rows         |

With m_a the predicted outcome in arm a, and e the propensity of the row's own arm, an arm's mean outcome is

    sum(g * m_a) / sum(g)  +  sum_a(h / e * (y - m_a)) / sum_a(h / e)

where g = h + h'(p) * (D - p) takes the first-order error of p out of the first term. For `treated` this is the doubly
robust ATT. For `overlap` it is, up to the normalisation, Robinson's (1988) regression of residuals on residuals. That
population is defined by the propensities, so it changes if they are wrong.
"""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np
from scipy import sparse
from scipy.special import expit

from liftline.stats.common.intervals import Estimate

ALL, TREATED, OVERLAP = "all", "treated", "overlap"
MIN_PROPENSITY = 0.02  # an estimate below this counts as a lack of overlap,
MIN_RELATIVE_PROPENSITY = 0.25  # if it is also below this part of the arm's share. A small arm may overlap perfectly
SMALLEST_PROPENSITY = 1e-6  # which only keeps a division finite


def propensity_floors(shares: Sequence[float]) -> np.ndarray:
    """Return the propensity of each arm below which a row lacks overlap with it, given the arms' shares."""
    return np.asarray(np.minimum(MIN_PROPENSITY, MIN_RELATIVE_PROPENSITY * np.array(shares)))


@dataclasses.dataclass(frozen=True)
class EstimandWeights:
    """Each row's terms in the module's formula.

    Attributes:
        tilt: h.
        population: g.
        propensity: e. It is raised to its floor only where h / e would otherwise be unbounded. So under `treated`, a
            control that had no chance of treatment keeps its weight of nearly zero.
    """

    tilt: np.ndarray
    population: np.ndarray
    propensity: np.ndarray

    @classmethod
    def from_propensities(
        cls, estimand: str, propensities: np.ndarray, arm: np.ndarray, shares: Sequence[float]
    ) -> "EstimandWeights":
        """Weigh rows by their `arm` and `propensities` by [row, arm]. Unless it is `all`, there must be two arms."""
        propensities = np.maximum(propensities.astype(np.float64), SMALLEST_PROPENSITY)
        own, floor = propensities[np.arange(len(arm)), arm], propensity_floors(shares)[arm]
        if estimand == TREATED:
            return cls(propensities[:, 1], arm.astype(np.float64), np.where(arm, own, np.maximum(own, floor)))
        if estimand == OVERLAP:
            return cls(propensities.prod(axis=1), (1 - own) ** 2, own)
        return cls(np.ones(len(arm)), np.ones(len(arm)), np.maximum(own, floor))

    @property
    def balancing(self) -> np.ndarray:
        """The weights h / e, under which every arm resembles the estimand's population."""
        return np.asarray(self.tilt / self.propensity)


def pair_propensities(propensities: np.ndarray, arms: Sequence[int]) -> np.ndarray:
    """Return the propensities of some `arms` among the rows of those arms, by [row, arm]."""
    chosen = np.maximum(propensities[:, list(arms)].astype(np.float64), 1e-30)
    return np.asarray(chosen / chosen.sum(axis=1, keepdims=True))


# A quick propensity model

LOGISTIC_FOLDS = 4
MAX_ITERATIONS = 100


def cross_fit_log_odds(
    design: sparse.csr_array, arm: np.ndarray, weight: np.ndarray, draw: np.ndarray, treated: int
) -> np.ndarray:
    """Return every row's out-of-fold log odds of one arm against the control, by ridge logistic regression.

    They are then calibrated (Platt 1999), so that features which say nothing give equal odds, however many they are.

    Args:
        design: The features by [row, column], of about unit scale.
        arm: Each row's arm. The control is 0.
        weight: Each row's weight, of about 1.
        draw: A uniform draw for each row's unit, which sets its fold.
        treated: The arm's number.
    """
    compared, fold, log_odds = np.isin(arm, (0, treated)), (draw * LOGISTIC_FOLDS).astype(int), np.zeros(len(arm))
    for left_out in range(LOGISTIC_FOLDS):
        fitted, rest = np.flatnonzero(compared & (fold != left_out)), np.flatnonzero(fold == left_out)
        if len(np.unique(arm[fitted])) == 2:
            slopes, intercept = _ridge_logistic(design[fitted], arm[fitted] > 0, weight[fitted])
            log_odds[rest] = design[rest] @ slopes + intercept
    column = sparse.csr_array(log_odds[compared, np.newaxis])
    (slope,), intercept = _ridge_logistic(column, arm[compared] > 0, weight[compared], lowest_slope=0)
    return np.asarray(slope * log_odds + intercept)


def _ridge_logistic(
    design: sparse.csr_array, label: np.ndarray, weight: np.ndarray, lowest_slope: float = -np.inf
) -> tuple[np.ndarray, float]:
    """Return the slopes and the intercept of a logistic regression whose slopes have standard normal priors."""

    def loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        slopes, logit = parameters[:-1], design @ parameters[:-1] + parameters[-1]
        residual = weight * (expit(logit) - label)
        loss = weight @ (np.logaddexp(0, logit) - label * logit) + slopes @ slopes / 2
        return loss, np.append(residual @ design + slopes, residual.sum())

    from scipy import optimize  # it takes 0.2 s, which a trial need not pay

    bounds = [(lowest_slope, np.inf)] * design.shape[1] + [(-np.inf, np.inf)]
    start, options = np.zeros(len(bounds)), {"maxiter": MAX_ITERATIONS}
    fit = optimize.minimize(loss_and_gradient, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options)
    return fit.x[:-1], float(fit.x[-1])


# Sensitivity to a hidden confounder


def robustness_values(
    effect: Estimate, residuals: np.ndarray, weights: EstimandWeights, sampling_weight: np.ndarray
) -> tuple[float, float]:
    """Return how strong a hidden confounder must be to move an effect to zero, and to move its interval to zero.

    A confounder that explains a share R of the outcome's residual variance, and the same share of the variation in the
    balancing weights, biases the effect by at most

        R / sqrt(1 - R) * sqrt(E[(y - m)^2] * E[(h / e)^2]) / E[g]

    (Chernozhukov, Cinelli, Newey, Sharma and Syrgkanis 2022). The robustness value is the R at which that reaches the
    effect. In a linear model it is that of Cinelli and Hazlett (2020). The interval is moved as it stands.

    Args:
        effect: The effect of one arm.
        residuals: y - m, for the rows of that arm and the control. They may be a uniform sample of those.
        weights: Their weights under the estimand.
        sampling_weight: Their sampling weights, each divided by W * E[g]^2, where W is the weight of all rows.
    """
    variance = np.average(residuals**2, weights=sampling_weight)
    scale = np.sqrt(variance * (sampling_weight @ weights.balancing**2))
    distances = np.array([abs(effect.value), np.maximum(np.maximum(effect.low, -effect.high), 0)])
    of_estimate, of_interval = _equal_strength(distances / max(scale, 1e-300))
    return float(of_estimate), float(of_interval)


def feature_strengths(
    design: np.ndarray, features: Sequence[np.ndarray], treated: np.ndarray, outcome: np.ndarray, weight: np.ndarray
) -> Iterator[float]:
    """Yield how strong each feature would be as a hidden confounder, on the scale of `robustness_values`.

    It goes by the feature's partial R² with the arm and with the outcome in linear regressions on all features, less
    what chance would give (Cinelli and Hazlett 2020).

    Args:
        design: The features by [row, column].
        features: The indices of each feature's columns.
        treated: Whether each row is in the treated arm.
        outcome: Each row's outcome.
        weight: Each row's sampling weight.
    """
    columns = np.column_stack([design, treated, outcome / (outcome.std() or 1)])
    covariance = np.cov(columns, rowvar=False, aweights=weight)
    covariance += 1e-8 * np.eye(len(covariance))  # a category's columns add up to 1
    degrees = max(weight.sum() ** 2 / (weight @ weight) - len(covariance), 1)
    of_arm, of_outcome = np.linalg.inv(covariance[:-1, :-1]), np.linalg.inv(covariance)

    def partial_r2(precision: np.ndarray, own: np.ndarray) -> float:
        """Return the share of the last column's residual variance that the `own` columns explain."""
        share = (
            precision[-1, own] @ np.linalg.solve(precision[np.ix_(own, own)], precision[own, -1]) / precision[-1, -1]
        )
        return float(np.clip(share - len(own) / degrees, 0, 1 - 1e-9))

    for own in features:
        with_arm = partial_r2(of_arm, own)
        yield float(_equal_strength(np.sqrt(partial_r2(of_outcome, own) * with_arm / (1 - with_arm))))


def _equal_strength(bias_factor: np.ndarray) -> np.ndarray:
    """Return the R at which R / sqrt(1 - R) is the `bias_factor`."""
    factor = np.minimum(bias_factor, 1e9)
    return np.asarray(2 * factor / (factor + np.sqrt(factor**2 + 4)))
