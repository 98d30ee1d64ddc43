"""implicit's ALS, tuned on validation clicks and refitted on all of them.

    python als_tuned.py CLICKS.npz FACTORS.npz

It is tuned twice over one grid: by plain NDCG@10, and by NDCG that is weighted by inverse propensity.
"""

import itertools
import sys

import numpy as np
from implicit.cpu.als import AlternatingLeastSquares
from scipy import sparse
from threadpoolctl import threadpool_limits

FACTORS = (4, 8, 16, 64)
CONFIDENCE_AND_REGULARIZATION = (
    (1, 1), (1, 5), (3, 10), (3, 30), (10, 10), (10, 30), (10, 100), (30, 100), (30, 300),
)  # fmt: skip


def fit(clicks: sparse.csr_matrix, factors: int, alpha: float, regularization: float) -> AlternatingLeastSquares:
    model = AlternatingLeastSquares(factors, regularization, alpha, random_state=0)
    model.fit(clicks, show_progress=False)
    return model


def ndcg(lists: np.ndarray, relevant: np.ndarray, weights: np.ndarray) -> float:
    k = lists.shape[1]
    discounts = 1 / np.log2(np.arange(k) + 2)
    gains, plain_ideal = relevant * weights, discounts.cumsum()[np.clip(relevant.sum(axis=1), 1, k) - 1]
    found = np.take_along_axis(gains, lists, axis=1) @ discounts
    ideal = -np.sort(-gains)[:, :k] @ discounts
    return float((found / plain_ideal).sum() / (ideal / plain_ideal).sum())


def main(source: str, target: str) -> None:
    log = np.load(source)
    train, validation = (
        sparse.csr_matrix((np.ones(part.sum(), np.float32), (log["users"][part], log["items"][part])), log["shape"])
        for part in (~log["held_out"], log["held_out"])
    )
    judged = np.flatnonzero(validation.getnnz(axis=1))
    relevant, weights = validation[judged].toarray() > 0, log["weights"]
    scores: dict[str, dict[tuple, float]] = {"plain": {}, "weighted": {}}
    for factors, rest in itertools.product(FACTORS, CONFIDENCE_AND_REGULARIZATION):
        lists, _ = fit(train, factors, *rest).recommend(judged, train[judged], N=int(log["k"]))
        scores["plain"][factors, *rest] = ndcg(lists[:, :10], relevant, np.ones_like(weights))
        scores["weighted"][factors, *rest] = ndcg(lists, relevant, weights)
    results = {}
    for metric, by_setting in scores.items():
        model = fit(train + validation, *max(by_setting, key=by_setting.__getitem__))
        results |= {f"{metric}_users": model.user_factors, f"{metric}_items": model.item_factors}
    np.savez(target, **results)


if __name__ == "__main__":
    with threadpool_limits(1, "blas"):
        main(*sys.argv[1:])
