"""Time single calls of implicit's `recommend`: `als_requests.py CLICKS.npz USERS.npy FACTORS`.

It prints the median microseconds for a known user and for a new session. Each is the better of BLAS on one thread and
on all. implicit is given its own indices and each user's row ready made.
"""

import json
import sys
import time

import numpy as np
import scipy.sparse
import threadpoolctl
from implicit.cpu.als import AlternatingLeastSquares

ROUNDS = 3


def main(clicks: str, users: str, factors: int) -> None:
    matrix = scipy.sparse.csr_matrix(scipy.sparse.load_npz(clicks), dtype=np.float32)
    with threadpoolctl.threadpool_limits(1, "blas"):  # The time of a call does not depend on how well it is fitted.
        model = AlternatingLeastSquares(factors, 200, 10, iterations=1, random_state=0)
        model.fit(matrix, show_progress=False)
    rows = [(int(user), matrix[user]) for user in np.load(users)]

    def median(is_new: bool, threads: int | None) -> float:
        seconds = []
        with threadpoolctl.threadpool_limits(threads, "blas"):
            for user, row in rows:
                started = time.perf_counter()
                model.recommend(user, row, N=10, recalculate_user=is_new)
                seconds.append(time.perf_counter() - started)
        return float(np.median(seconds) * 1e6)

    best = [min(median(is_new, threads) for threads in (1, None) * ROUNDS) for is_new in (False, True)]
    print(json.dumps(best))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
