"""The semi-synthetic experiment of Saito et al. (2020), on MovieLens 100K.

    python examples/semi_synthetic.py u.data

Relevance is `sigmoid(predicted rating - 5)`, exposure is the predicted probability of being rated to a power, and a
click needs both. The higher the power, the more uneven and rare is exposure. Each model gets the setting with
its best DCG on one draw of clicks, and is then reported on fresh draws. As in the paper, Rel-MF is told the
true exposure, but here only as each item's mean, since Liftline's propensities are per item.
"""

import argparse
import dataclasses

import numpy as np
import tensorflow as tf

from liftline.stats.ranking import csr
from liftline.stats.ranking.interactions import Interactions
from liftline.trainer.recs.als import WMF, ExpoMF, RelMF
from liftline.trainer.recs.logistic import ExposureMF, RelMFLog, bounded_logit
from liftline.trainer.recs.model import RelevanceModel

POWERS = (0.5, 1, 2, 3, 4)
DEPTHS = (1, 5, 10)
RANK, DRAWS = 10, 3
PENALTIES = (0.4, 0.7, 1.0, 1.4)
GRIDS: dict[str, list[RelevanceModel]] = {
    "wmf": [WMF(RANK, regularization=penalty) for penalty in PENALTIES],
    "expomf": [ExpoMF(RANK, regularization=penalty) for penalty in PENALTIES],
    "rel-mf": [RelMF(clip=0, factors=RANK, regularization=penalty) for penalty in PENALTIES],
    "rel-mf-log": [RelMFLog(clip=0, factors=RANK, regularization=penalty) for penalty in PENALTIES],
    "rel-mf-log, clip 0.1": [RelMFLog(clip=0.1, factors=RANK, regularization=penalty) for penalty in PENALTIES],
    "exposure-mf": [ExposureMF()],
}


@dataclasses.dataclass(frozen=True)
class World:
    """The true probabilities, by [user, item], that a pair is relevant and that it is seen."""

    relevance: np.ndarray
    exposure: np.ndarray

    def evaluate(self, model: RelevanceModel, seed: int) -> list[float]:
        """Fit one draw of clicks, and return the log loss against true relevance, then the DCG at each depth."""
        clicked = np.random.default_rng(seed).random(self.exposure.shape) < self.exposure * self.relevance
        clicks = csr.from_pairs(*clicked.nonzero(), clicked.shape)
        theta = self.exposure.mean(axis=0)
        fit = model.fit(Interactions(clicks), propensities=theta)
        scores = fit.users @ fit.items.T
        probability = tf.sigmoid(bounded_logit(scores)).numpy() if isinstance(model, RelMFLog) else scores
        if isinstance(model, RelMF | RelMFLog):
            probability = probability / theta.max()  # The models take propensities relative to the largest.
        probability = probability.clip(1e-3, 1 - 1e-3)
        log_loss = -np.mean(self.relevance * np.log(probability) + (1 - self.relevance) * np.log(1 - probability))
        gains = np.take_along_axis(self.relevance, np.argsort(-scores)[:, : max(DEPTHS)], axis=1).mean(axis=0)
        dcg = np.cumsum(gains / np.log2(np.arange(len(gains)) + 2))
        # The scores of exposure-mf only rank.
        return [np.nan if isinstance(model, ExposureMF) else log_loss, *(dcg[k - 1] for k in DEPTHS)]


def read_ratings(path: str) -> np.ndarray:
    """Return a users x items matrix with 0 where there is no rating, from `user item rating` lines."""
    with open(path) as file:
        users, items, ratings = np.loadtxt([line for line in file if line[0].isdigit()], usecols=(0, 1, 2)).T
    users, items = (np.unique(ids, return_inverse=True)[1] for ids in (users, items))
    matrix = np.zeros((users.max() + 1, items.max() + 1), np.float32)
    matrix[users, items] = ratings
    return matrix


def predicted_ratings(ratings: np.ndarray, ridge: float = 10.0, sweeps: int = 10) -> np.ndarray:
    """Predict every rating: matrix factorisation with biases, by least squares on the known ratings."""
    known, mean = ratings > 0, ratings[ratings > 0].mean()

    def solve(mask: np.ndarray, targets: np.ndarray, fixed: np.ndarray) -> np.ndarray:
        design = np.c_[np.ones(len(fixed)), fixed[:, 1:]]
        grams = np.tensordot(mask, design[:, :, None] * design[:, None, :], 1) + ridge * np.eye(RANK + 1)
        return np.linalg.solve(grams, ((mask * (targets - mean - fixed[:, 0])) @ design)[..., None])[..., 0]

    items = np.random.default_rng(0).normal(0, 0.1, (ratings.shape[1], RANK + 1))
    for _ in range(sweeps):
        users = solve(known, ratings, items)
        items = solve(known.T, ratings.T, users)
    return mean + users[:, :1] + items[:, 0] + users[:, 1:] @ items[:, 1:].T


def rating_probabilities(ratings: np.ndarray) -> np.ndarray:
    """Predict which pairs were rated, by logistic matrix factorisation: Rel-MF with every propensity 1."""
    rated = csr.from_pairs(*ratings.nonzero(), ratings.shape)
    fit = RelMFLog(eta=0, factors=RANK, regularization=0.3).fit(Interactions(rated))
    return tf.sigmoid(bounded_logit(fit.users @ fit.items.T)).numpy()


def main() -> None:
    """Print a Markdown table of every model at every power."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("ratings", help="MovieLens 100K's u.data, with or without a header line")
    ratings = read_ratings(parser.parse_args().ratings)
    relevance, rated = 1 / (1 + np.exp(5 - predicted_ratings(ratings))), rating_probabilities(ratings)
    print("| power | clicks | model | log loss |", *(f"DCG@{k} |" for k in DEPTHS))
    print("|---" * (4 + len(DEPTHS)) + "|")
    for power in POWERS:
        world = World(relevance, rated.astype(np.float64) ** power)
        for name, grid in GRIDS.items():
            model = grid[np.argmax([world.evaluate(candidate, seed=0)[-1] for candidate in grid])]
            metrics = np.mean([world.evaluate(model, seed + 1) for seed in range(DRAWS)], axis=0)
            clicks = np.sum(world.exposure * relevance)
            print(f"| {power} | {clicks:,.0f} | {name} |", *(f"{metric:.3f} |" for metric in metrics), flush=True)


if __name__ == "__main__":
    main()
