"""Turn a relevance model's scores into probabilities, so that they can be multiplied by margins.

Scores only rank. Some are log odds and some are least-squares fits to clicks, and either kind may be negative, where
a larger margin would push an item down. The estimand is the probability that a user's next click is on an item:

    P(item i | user u) = scale * softplus(intercept + slope * score[u, i])

Softplus is exponential far below 0 and linear far above, so this one family holds the right link for both kinds. It
is positive and rises strictly, so items with equal margins keep their order.

References:
    McFadden (1974), "Conditional logit analysis of qualitative choice behavior", Frontiers in Econometrics, for the
    likelihood. Platt (1999), "Probabilistic outputs for support vector machines", for calibration by a fitted link.
"""

import dataclasses
from collections.abc import Iterable
from typing import Self

import numpy as np
from scipy.optimize import minimize
from scipy.sparse import csr_array

from liftline.stats.ranking import csr
from liftline.stats.ranking.factorization import Factorization
from liftline.stats.ranking.fold_in import rows_by_activity

MIN_USERS, MAX_USERS, MAX_SCORES = 30, 500, 20_000_000  # on which a link is fitted
HEAD_POINTS, TAIL_POINTS = 32, 64  # by which one user's sum over all items is taken
LOWEST_ARGUMENT = -60.0  # below which float32 would soon round all probabilities to 0
PRIOR_PRECISION = 0.1  # of the intercept and the log slope, for standardised scores


@dataclasses.dataclass(frozen=True)
class ClickLink:
    """The link from a score to the probability of a click. The module has the formula."""

    intercept: float
    slope: float
    scale: float

    def __call__(self, scores: np.ndarray) -> np.ndarray:
        """Return the probability of each score."""
        return np.asarray(self.scale * _softplus(self.intercept + self.slope * scores))

    @classmethod
    def fit(cls, users: Iterable[tuple[np.ndarray, np.ndarray]]) -> Self:
        """Fit the link by the likelihood of each user's choices among her items, given how many she made.

        A user's choices are alike, so together they count as the root of their number. The scale makes the median
        user's probabilities add up to 1.

        Args:
            users: For at least one user, the scores of all items that she might have clicked and of those that she
                did, from a model that did not know of those clicks.
        """
        summaries = [(*_quadrature(scores), chosen) for scores, chosen in users]
        points, weights = (np.array([summary[part] for summary in summaries]) for part in (0, 1))
        counts = np.array([len(summary[2]) for summary in summaries])
        chosen, chosen_weights = np.concatenate([summary[2] for summary in summaries]), counts.repeat(counts) ** -0.5
        centre = np.average(points, weights=weights)
        spread = np.sqrt(np.average((points - centre) ** 2, weights=weights)) or 1.0

        def link(parameters: np.ndarray, scores: np.ndarray) -> np.ndarray:
            return _softplus(parameters[0] + np.exp(parameters[1]) * (scores - centre) / spread)

        def totals(parameters: np.ndarray) -> np.ndarray:
            return np.asarray((link(parameters, points) * weights).sum(axis=1))

        def loss(parameters: np.ndarray) -> float:
            fit = chosen_weights @ np.log(link(parameters, chosen)) - np.sqrt(counts) @ np.log(totals(parameters))
            return float(PRIOR_PRECISION * parameters @ parameters / 2 - fit)

        best = minimize(loss, np.zeros(2), method="L-BFGS-B", bounds=[(-20, 20), (-5, 5)]).x
        slope = np.exp(best[1]) / spread
        return cls(float(best[0] - slope * centre), float(slope), float(1 / np.median(totals(best))))


def held_out_link(fit: Factorization, held_out: csr_array, left_out: csr_array | None) -> ClickLink | None:
    """Return the link that best predicts a sample of users' `held_out` clicks, or None if too few have any.

    Args:
        fit: A model that has not seen them.
        held_out: The clicks, by the model's users and items.
        left_out: The pairs that lists leave out, and that are not among those.
    """
    users = rows_by_activity(csr.row_counts(held_out), sample_size(len(fit.items)))

    def choices(user: int) -> tuple[np.ndarray, np.ndarray]:
        scores = fit.items @ fit.users[user]
        if fit.sparse:
            own = csr.row_of(fit.sparse.users, user)
            scores += fit.sparse.user_scores(fit.sparse.users.indices[own], fit.sparse.users.data[own])
        is_open = np.ones(len(scores), bool)
        if left_out is not None:
            is_open[left_out.indices[csr.row_of(left_out, user)]] = False
        return scores[is_open], scores[held_out.indices[csr.row_of(held_out, user)]]

    return ClickLink.fit(map(choices, users.tolist())) if len(users) >= MIN_USERS else None


def sample_size(n_items: int) -> int:
    """Return on how many users to fit a link. Each needs the scores of all items."""
    return int(np.clip(MAX_SCORES // n_items, MIN_USERS, MAX_USERS))


def _softplus(values: np.ndarray) -> np.ndarray:
    """Return `log(1 + exp(values))`. `np.logaddexp` takes several times as long."""
    values = np.maximum(values, LOWEST_ARGUMENT)
    return np.asarray(np.maximum(values, 0) + np.log1p(np.exp(-np.abs(values))))


def _quadrature(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a fixed number of points, and how many scores each stands for: the best alone, the rest in rising runs."""
    falling = np.sort(scores)[::-1]
    tail = np.geomspace(HEAD_POINTS, max(len(scores), HEAD_POINTS), TAIL_POINTS + 1).round()
    bounds = np.minimum(np.append(np.arange(HEAD_POINTS), tail), len(scores)).astype(int)
    weights, sums = np.diff(bounds), np.cumulative_sum(falling, dtype=np.float64, include_initial=True)
    return np.diff(sums[bounds]) / np.maximum(weights, 1), weights
