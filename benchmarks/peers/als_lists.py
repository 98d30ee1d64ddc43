"""From a click log to top-K lists with pandas and implicit's ALS: als_lists.py CLICKS OUT K SWEEPS."""

import sys

import numpy as np
import pandas as pd
import scipy.sparse
import threadpoolctl
from implicit.als import AlternatingLeastSquares


def main(clicks: str, out: str, k: int, sweeps: int) -> None:
    log = pd.read_parquet(clicks, columns=["user", "item"])
    (user, users), (item, items) = pd.factorize(log["user"]), pd.factorize(log["item"])
    matrix = scipy.sparse.csr_matrix((np.ones(len(log), np.float32), (user, item)))
    matrix.data[:] = 1
    with threadpoolctl.threadpool_limits(1, "blas"):  # implicit's fastest: it has threads of its own
        model = AlternatingLeastSquares(factors=64, regularization=30, alpha=10, iterations=sweeps, random_state=0)
        model.fit(matrix, show_progress=False)
        lists, scores = model.recommend(np.arange(len(users)), matrix, N=k)
    columns = {"user": users.repeat(k), "rank": np.tile(np.arange(1, k + 1), len(users)), "item": items[lists.ravel()]}
    pd.DataFrame(columns | {"score": scores.ravel()}).to_parquet(out)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4]))
