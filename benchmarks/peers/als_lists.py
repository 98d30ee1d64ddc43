"""From a click log to top-K lists with pandas and implicit's ALS: `als_lists.py CLICKS K FACTORS SWEEPS OUT`."""

import sys

import numpy as np
import pandas as pd
import scipy.sparse
import threadpoolctl
from implicit.cpu.als import AlternatingLeastSquares
from lists import write

ALPHA, REGULARIZATION = 10, 200  # the best in als_grid.py, with 16 factors and with 64


def main(clicks: str, k: int, factors: int, sweeps: int, out: str) -> None:
    log = pd.read_parquet(clicks, columns=["user", "item"])
    (user, users), (item, items) = pd.factorize(log["user"]), pd.factorize(log["item"])
    matrix = scipy.sparse.csr_matrix((np.ones(len(log), np.float32), (user, item)))
    matrix.data[:] = 1
    with threadpoolctl.threadpool_limits(1, "blas"):  # implicit's fastest: it has threads of its own
        model = AlternatingLeastSquares(factors, REGULARIZATION, ALPHA, iterations=sweeps, random_state=0)
        model.fit(matrix, show_progress=False)
        write(out, users.to_numpy(), items.to_numpy(), *model.recommend(np.arange(len(users)), matrix, N=k))


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:5]), sys.argv[5])
