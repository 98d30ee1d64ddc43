"""Top-K lists without clicked items, from the factors of a Liftline model: `lists.py implicit|faiss MODEL K OUT`."""

import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import scipy.sparse
import threadpoolctl

BLOCK_USERS = 4096

Lists = tuple[np.ndarray, np.ndarray]  # item numbers and scores, by [user, rank]


def with_implicit(users: np.ndarray, items: np.ndarray, seen: scipy.sparse.csr_matrix, k: int) -> Lists:
    from implicit.cpu.als import AlternatingLeastSquares

    with threadpoolctl.threadpool_limits(1, "blas"):  # implicit's fastest: it has threads of its own
        model = AlternatingLeastSquares(users.shape[1])
        model.user_factors, model.item_factors = users, items
        return model.recommend(np.arange(len(users)), seen, N=k)


def with_faiss(users: np.ndarray, items: np.ndarray, seen: scipy.sparse.csr_matrix, k: int) -> Lists:
    """FAISS has no filter for each user. So users with about as many clicks go together, and ask for that many more."""
    import faiss

    index, clicks = faiss.IndexFlatIP(items.shape[1]), seen.getnnz(axis=1)
    index.add(items)
    lists, best = np.empty((len(users), k), np.int64), np.empty((len(users), k), np.float32)
    for block in np.array_split(np.argsort(clicks), -(-len(users) // BLOCK_USERS)):
        scores, found = index.search(users[block], k + int(clicks[block].max()))
        clicked = seen[block][np.arange(len(block))[:, None], found].toarray() > 0
        kept = np.argsort(clicked, axis=1, kind="stable")[:, :k]
        lists[block], best[block] = np.take_along_axis(found, kept, 1), np.take_along_axis(scores, kept, 1)
    return lists, best


def write(out: str, users: np.ndarray, items: np.ndarray, lists: np.ndarray, scores: np.ndarray) -> None:
    k = lists.shape[1]
    columns = {"user": users.repeat(k), "rank": np.tile(np.arange(1, k + 1, dtype=np.int32), len(users))}
    pq.write_table(
        pa.table(columns | {"item": items[lists.ravel()], "score": scores.ravel()}),
        out,
        use_dictionary=False,
        compression=dict.fromkeys(["user", "rank", "item"], "snappy"),
    )


def main(peer: str, model: Path, k: int, out: str) -> None:
    factors, clicks = np.load(model / "published.npz"), np.load(model / "seen.npz")
    users, items = (pq.read_table(model / f"{side}.parquet")["id"].to_numpy() for side in ("users", "items"))
    seen = scipy.sparse.csr_matrix((np.ones(len(clicks["items"]), np.float32), clicks["items"], clicks["indptr"]))
    search = {"implicit": with_implicit, "faiss": with_faiss}[peer]
    write(out, users, items, *search(factors["users"], factors["items"], seen, k))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), sys.argv[4])
