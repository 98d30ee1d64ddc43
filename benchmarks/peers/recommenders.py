"""The usual recommenders, each tuned by NDCG@10 on a tenth of the training clicks and then fitted to all of them.

    python recommenders.py SPLIT.npz LISTS.npz [PEER ...]

SPLIT holds `users`, `items` and `shape`, and a matrix of the `candidates` that each user's list may draw on.
"""

import itertools
import sys
from collections.abc import Callable

import numpy as np
import scipy.linalg
from implicit.cpu.als import AlternatingLeastSquares
from implicit.cpu.bpr import BayesianPersonalizedRanking
from implicit.nearest_neighbours import all_pairs_knn
from scipy import sparse
from threadpoolctl import threadpool_limits

K = 10
DISCOUNTS = 1 / np.log2(np.arange(K) + 2)


def popularity(clicks: sparse.csr_matrix) -> np.ndarray:
    """Score each item by its number of clickers."""
    return np.broadcast_to(clicks.getnnz(axis=0).astype(np.float32), clicks.shape)


def als(clicks: sparse.csr_matrix, factors: int, weights: tuple[float, float]) -> np.ndarray:
    """Score by implicit's ALS. `weights` are the confidence of a click and the regularization."""
    confidence, regularization = weights
    return _factor_scores(AlternatingLeastSquares(factors, regularization, confidence, random_state=0), clicks)


def bpr(clicks: sparse.csr_matrix, factors: int, learning_rate: float, regularization: float) -> np.ndarray:
    """Score by implicit's Bayesian personalised ranking."""
    return _factor_scores(BayesianPersonalizedRanking(factors, learning_rate, regularization, random_state=0), clicks)


def _factor_scores(
    model: AlternatingLeastSquares | BayesianPersonalizedRanking, clicks: sparse.csr_matrix
) -> np.ndarray:
    model.fit(clicks, show_progress=False)
    return model.user_factors @ model.item_factors.T


def ease(clicks: sparse.csr_matrix, ridge: float) -> np.ndarray:
    """Score by EASE (Steck 2019): `X - X P / diag(P)`, where `P` is the inverse of `X'X + ridge * I`.

    These logs have few users, so Woodbury's identity gives the exact scores from a system of that size.
    """
    dense = clicks.toarray()
    gram = (clicks @ clicks.T).toarray() + ridge * np.eye(len(dense))
    with threadpool_limits(2, "blas"):
        solved = scipy.linalg.inv(gram).astype(np.float32) @ dense
    return dense - solved * ridge / (1 - np.einsum("ui,ui->i", dense, solved))


def item_knn(clicks: sparse.csr_matrix, neighbours: int, shrinkage: float) -> np.ndarray:
    """Score by the summed cosine similarity to the user's items, shrunk for items with few clicks."""
    scaled = clicks @ sparse.diags((clicks.getnnz(axis=0) + shrinkage).clip(1) ** -0.5)
    return (clicks @ all_pairs_knn(scaled.tocsr(), neighbours, show_progress=False).tocsr()).toarray()


def rp3beta(clicks: sparse.csr_matrix, neighbours: int, alpha: float, beta: float) -> np.ndarray:
    """Score by RP3beta (Paudel et al. 2016): a random walk of three steps, over the item's popularity to `beta`."""
    of_user, of_item = (clicks.getnnz(axis=axis).clip(1).astype(float) for axis in (1, 0))
    scaled = sparse.diags(of_user ** (-alpha / 2)) @ clicks @ sparse.diags(of_item**-beta)
    walks = sparse.diags(of_item ** (beta - alpha)) @ all_pairs_knn(scaled.tocsr(), neighbours, show_progress=False)
    return (clicks @ walks.tocsr()).toarray()


# Each peer's function, and the values to try for each of its parameters.
PEERS: dict[str, tuple[Callable[..., np.ndarray], list[tuple]]] = {
    "popularity": (popularity, []),
    "ALS": (als, [(4, 16, 64, 128), ((1, 1), (1, 10), (3, 10), (3, 30), (10, 30), (10, 100), (30, 300))]),
    "BPR": (bpr, [(16, 64), (0.01, 0.05), (0.001, 0.01, 0.05)]),
    "EASE": (ease, [(10, 30, 100, 300, 1000, 3000, 10_000, 30_000)]),
    "item-kNN": (item_knn, [(30, 100, 500, 2000), (0, 10, 100)]),
    "RP3beta": (rp3beta, [(100, 500, 2000), (0.5, 1), (0, 0.3, 0.6)]),
}


def top_lists(scores: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """Return each user's K best candidates, best first, and -1 where there are too few."""
    costs = np.where(candidates, -scores, np.inf)
    best = np.argpartition(costs, K, axis=1)[:, :K]
    best = np.take_along_axis(best, np.take_along_axis(costs, best, axis=1).argsort(axis=1), axis=1)
    return np.where(np.take_along_axis(candidates, best, axis=1), best, -1)


def ndcg_by_user(lists: np.ndarray, relevant: np.ndarray) -> np.ndarray:
    """Return the NDCG@K of each user who has a relevant item."""
    hits = np.take_along_axis(relevant, lists, axis=1) & (lists >= 0)
    counts = relevant.sum(axis=1)
    return (hits @ DISCOUNTS)[counts > 0] / DISCOUNTS.cumsum()[counts[counts > 0].clip(max=K) - 1]


def main(source: str, target: str, *names: str) -> None:
    """Write the lists of the named peers, or of all, under their names."""
    split = np.load(source)
    held_out = np.random.default_rng(0).random(len(split["users"])) < 0.1
    train, validation = (
        sparse.csr_matrix(
            (np.ones(rows.sum(), np.float32), (split["users"][rows], split["items"][rows])), split["shape"]
        )
        for rows in (~held_out, held_out)
    )
    unseen, relevant = train.toarray() == 0, validation.toarray() > 0
    results = {}
    for name in names or PEERS:
        score, grid = PEERS[name]
        figures = {
            setting: ndcg_by_user(top_lists(score(train, *setting), unseen), relevant).mean()
            for setting in itertools.product(*grid)
        }
        best = max(figures, key=figures.__getitem__)
        results[name] = top_lists(score(train + validation, *best), split["candidates"])
        print(name, best, file=sys.stderr)
    np.savez(target, **results)


if __name__ == "__main__":
    with threadpool_limits(1, "blas"):  # implicit has threads of its own
        main(*sys.argv[1:])
