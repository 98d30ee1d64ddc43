"""Stacking: learn the weights of a blend from held-out data.

Each user chooses her relevant items from a set of candidates, by a conditional logit on the blend's scores. The
weights maximise that likelihood. It is convex and uses every relevant item, where NDCG is a step function of the few
at the top, so it finds good weights from far fewer clicks than a search on the metric would.

References:
    McFadden (1974), "Conditional logit analysis of qualitative choice behavior", Frontiers in Econometrics.
    Breiman (1996), "Stacked regressions", Machine Learning, on why weights should not be negative.
"""

import numpy as np
from scipy.optimize import minimize
from scipy.sparse import csr_array

from liftline.stats.ranking import csr

PRIOR_PRECISION = 100.0  # of the weights of standardised scores. It outweighs the first few hundred choices
MIN_OPTIONAL_GAIN = 4.0  # in log posterior
MIN_SCALE, MAX_SCALE = 0.05, 10.0  # of the prior blend, so that choices that are all noise, or all sure, have a fit


class Choices:
    """Some users' candidates, and which of them they chose.

    Args:
        candidates: With a row for each user. Only rows with both chosen and other candidates are kept.
        relevant: The same users' relevant items, which need not all be candidates. Any values weigh them.
        shrinkage: What each choice adds to the prior's precision, so that the prior keeps a say on any amount of data.

    Attributes:
        users: The row of each candidate that was kept.
        items: Its item.
    """

    def __init__(self, candidates: csr_array, relevant: csr_array, shrinkage: float = 0.0) -> None:
        n_chosen = csr.row_counts(candidates.multiply(relevant))
        rows = np.flatnonzero((n_chosen > 0) & (n_chosen < csr.row_counts(candidates)))
        kept = candidates[rows]
        self._starts, self._lengths = kept.indptr[:-1], csr.row_counts(kept)
        self.users, self.items = rows.repeat(self._lengths), kept.indices
        # One user's choices are alike, so together they count as the root of their number.
        self._chosen = csr.values_at(relevant, self.users, self.items) / np.sqrt(csr.row_counts(relevant))[self.users]
        self._precision = PRIOR_PRECISION + shrinkage * self._chosen.sum()

    def spreads(self, scores: np.ndarray) -> np.ndarray:
        """Return the standard deviation within a user's candidates, averaged over users, of each column of `scores`."""
        return np.asarray(self._user_spreads(scores).mean(axis=0))

    def stack(self, scores: np.ndarray, prior: np.ndarray, optional: np.ndarray | None = None) -> np.ndarray:
        """Return the weights that best explain the choices. None is negative, and the blend is a typical user's logit.

        Users' scores differ in scale, so each user's are divided by the spread that the prior blend has for her. The
        prior on the weights is Gaussian around a multiple of `prior`, and that multiple is fitted too.

        Args:
            scores: By [candidate, part].
            prior: The weights to fall back on, on the scale of `scores`.
            optional: A mask of the parts that get no weight unless, together, they raise the likelihood clearly.
        """
        spreads = self.spreads(scores) + 1e-12
        centre = prior * spreads / (prior @ spreads)
        temperatures = self._user_spreads(scores @ (centre / spreads)[:, None])[:, 0]
        typical = max(float(np.median(temperatures)), 1e-6)
        design = self._centred(scores) / spreads / np.maximum(temperatures, typical / 4).repeat(self._lengths)[:, None]
        weights, loss = self._maximise(design, centre)
        if optional is not None and optional.any():
            required_weights, required_loss = self._maximise(design[:, ~optional], centre[~optional])
            if required_loss - loss < MIN_OPTIONAL_GAIN:
                weights[optional], weights[~optional] = 0, required_weights
        return np.asarray(weights / spreads / typical)

    def fit_logit(self, design: np.ndarray) -> np.ndarray:
        """Return the coefficients, of either sign, of the columns of `design`, under a standard normal prior."""
        design = self._centred(design)

        def loss_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
            loss, gradient = self._log_loss(design, weights)
            return loss + weights @ weights / 2, gradient + weights

        return np.asarray(minimize(loss_and_gradient, np.zeros(design.shape[1]), jac=True, method="L-BFGS-B").x)

    def _log_loss(self, design: np.ndarray, weights: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the negative log likelihood of the choices, and its gradient."""
        logits, n_chosen = design @ weights, np.add.reduceat(self._chosen, self._starts)
        highest = np.maximum.reduceat(logits, self._starts)
        odds = np.exp(logits - highest.repeat(self._lengths))
        totals = np.add.reduceat(odds, self._starts)
        loss = n_chosen @ (np.log(totals) + highest) - self._chosen @ logits
        return loss, (odds * (n_chosen / totals).repeat(self._lengths) - self._chosen) @ design

    def _maximise(self, design: np.ndarray, centre: np.ndarray) -> tuple[np.ndarray, float]:
        """Return the most probable weights of the columns of `design`, and their negative log posterior."""

        def loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
            scale, weights = parameters[0], parameters[1:]
            (loss, gradient), departure = self._log_loss(design, weights), weights - scale * centre
            pull = self._precision * departure
            return loss + pull @ departure / 2, np.append(-pull @ centre, gradient + pull)

        bounds = [(MIN_SCALE, MAX_SCALE), *[(0, None)] * len(centre)]
        best = minimize(loss_and_gradient, np.append(0.5, centre / 2), jac=True, method="L-BFGS-B", bounds=bounds)
        return best.x[1:] if best.x[1:].any() else MIN_SCALE * centre, float(best.fun)

    def _centred(self, scores: np.ndarray) -> np.ndarray:
        means = np.add.reduceat(scores, self._starts, dtype=np.float64) / self._lengths[:, None]
        return np.asarray(scores - means.repeat(self._lengths, axis=0))

    def _user_spreads(self, scores: np.ndarray) -> np.ndarray:
        """Return the standard deviations by [user, column]."""
        squares = np.add.reduceat(np.square(self._centred(scores)), self._starts)
        return np.asarray(np.sqrt(squares / self._lengths[:, None]))
