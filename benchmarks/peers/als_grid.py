"""Choose the settings of `als_lists.py` by recall on later clicks: `als_grid.py FACTORS CLICKS LATER`."""

import itertools
import sys

import numpy as np
import pandas as pd
import scipy.sparse
import threadpoolctl
from implicit.cpu.als import AlternatingLeastSquares

ALPHAS, REGULARIZATIONS_AN_ALPHA = (3, 10, 30), (3, 10, 20, 30, 45)
SWEEPS, K, JUDGED_USERS = 3, 50, 10_000


def main(factors: str, *paths: str) -> None:
    clicks, later = (
        scipy.sparse.csr_matrix((np.ones(len(log), np.float32), (log["user"], log["item"])))
        for log in map(pd.read_parquet, paths)
    )
    users = np.arange(JUDGED_USERS)
    for alpha, regularization in itertools.product(ALPHAS, REGULARIZATIONS_AN_ALPHA):
        model = AlternatingLeastSquares(int(factors), alpha * regularization, alpha, iterations=SWEEPS, random_state=0)
        model.fit(clicks, show_progress=False)
        lists, _ = model.recommend(users, clicks[users], N=K)
        recall = later[users[:, None], lists].sum() / later[users].sum()
        print(f"alpha {alpha}, regularization {alpha * regularization}: recall {recall:.4f}", flush=True)


if __name__ == "__main__":
    with threadpoolctl.threadpool_limits(1, "blas"):
        main(*sys.argv[1:])
