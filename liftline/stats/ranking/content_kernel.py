"""Learn which attributes make two items have the same clickers, for nearest neighbours by content."""

import dataclasses
from typing import Self

import numpy as np
from scipy.optimize import minimize
from scipy.sparse import csr_array

from liftline.stats.ranking import csr

MAX_KERNEL_WEIGHT = 8.0
KERNEL_PRECISION = 10.0  # of the prior on the kernel's weights, which are 1 before the clicks have a say


@dataclasses.dataclass(frozen=True, eq=False)
class ContentKernel:
    """How much a click on each of an item's neighbours speaks for a click on the item.

        affinity[i, j] = exp(sum_a weights[a] * cosine_a(i, j))
        rate[i, j] = scale * affinity[i, j] / (sum_j affinity[i, j]) ** normalization
        E[clicks[u, i]] = sum_j clicks[u, j] * rate[i, j] + background * activity[u]

    Attributes:
        weights: One for each attribute. One that says nothing of who clicks gets about 0.
        normalization: At 1 an item's rates add up to `scale`. Below it, one with closer neighbours is clicked more.
        scale: The factor on all rates.
    """

    weights: np.ndarray
    normalization: float
    scale: float

    @classmethod
    def fit(cls, similarities: np.ndarray, neighbours: np.ndarray, clickers: csr_array, clicks: csr_array) -> Self:
        """Fit the model by Poisson likelihood, predicting some items' clickers from those of their neighbours.

        Args:
            similarities: Of those items and their neighbours, by [item, neighbour, attribute].
            neighbours: Their indices, by [item, neighbour]. No item is its own.
            clickers: Of those items, by [item, user].
            clicks: All of them, by [user, item].
        """
        item, user = csr.row_indices(clickers), clickers.indices
        click, place = np.nonzero(csr.contains(clicks, user[:, None], neighbours[item]))
        shared = csr.from_pairs(click, item[click] * neighbours.shape[1] + place, (len(item), neighbours.size))
        shared, activity = shared.astype(float), csr.row_counts(clicks)[user] / clicks.nnz
        n_clickers = csr.column_counts(clicks)[neighbours]

        def loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
            (log_scale, normalization, log_background), weights = parameters[:3], parameters[3:]
            affinities, background = np.exp(similarities @ weights), np.exp(log_background)
            totals = affinities.sum(axis=1, keepdims=True)
            rates = np.exp(log_scale) * affinities / totals**normalization
            expected = shared @ rates.ravel() + background * activity
            loss = np.sum(rates * n_clickers) + background * len(neighbours) - np.log(expected).sum()
            by_pair = rates * (n_clickers - (shared.T @ (1 / expected)).reshape(rates.shape))  # by its log rate
            by_item = by_pair.sum(axis=1, keepdims=True)
            by_weight = np.einsum("in,ina->a", by_pair - normalization * by_item * affinities / totals, similarities)
            by_background = background * (len(neighbours) - np.sum(activity / expected))
            pull = KERNEL_PRECISION * (weights - 1)
            gradient = np.r_[by_item.sum(), -np.sum(by_item * np.log(totals)), by_background, by_weight + pull]
            return loss + pull @ (weights - 1) / 2, gradient

        n_attributes = similarities.shape[2]
        bounds = [(-60, 5), (0, 1), (-10, 20), *[(0, MAX_KERNEL_WEIGHT)] * n_attributes]
        start = np.r_[-1, 1, 0, np.ones(n_attributes)]
        best = minimize(loss_and_gradient, start, jac=True, method="L-BFGS-B", bounds=bounds).x
        return cls(best[3:], float(best[1]), float(np.exp(best[0])))

    def rates(self, similarities: np.ndarray) -> np.ndarray:
        """Return the rates by [item, neighbour], given their `similarities`."""
        affinities = np.exp(similarities @ self.weights)
        return np.asarray(self.scale * affinities / affinities.sum(axis=1, keepdims=True) ** self.normalization)
