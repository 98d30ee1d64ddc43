"""LightFM and content-based kNN on items without clicks, each tuned by NDCG@10 on a fifth of the training items.

    python cold_items.py SPLIT.npz LISTS.npz SETTINGS.json

SPLIT holds the clicks as `users`, `items` and `shape`, the `cold` items to rank, and each item's attributes as 0/1
`features`, by their coordinates. A peer that SETTINGS lacks is tuned, and added there.
"""

import itertools
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from lightfm import LightFM
from scipy import sparse
from sklearn.preprocessing import normalize

K = 10
DISCOUNTS = 1 / np.log2(np.arange(K) + 2)
EPOCHS = (2, 5, 10, 20, 40)

# Each parameter is tuned in turn, from the first values, with the best so far of the others.
GRIDS: dict[str, dict[str, tuple[Any, ...]]] = {
    "LightFM": {
        "identity": (False, True),
        "norm": ("l2", "l1", "max"),
        "min_items": (2, 10),
        "learning_rate": (0.05, 0.02, 0.15),
        "no_components": (64, 16, 128),
        "alpha": (0, 1e-5, 1e-4),
        "loss": ("warp", "bpr"),
    },
    "content kNN": {"idf": (1, 0, 0.5), "min_items": (2, 10), "neighbours": (100, 20, 500, 2000), "power": (1, 2, 4)},
}

Scored = Iterator[tuple[dict[str, Any], np.ndarray]]  # settings, and the scores by [user, cold item]


def lightfm(clicks: sparse.csr_matrix, warm: sparse.csr_matrix, cold: sparse.csr_matrix, settings: dict) -> Scored:
    """Yield LightFM's scores after each number of `EPOCHS`, or after that of the settings."""
    warm, cold = normalize(warm, settings["norm"]), normalize(cold, settings["norm"])
    if settings["identity"]:
        cold = sparse.hstack([cold, sparse.csr_matrix((cold.shape[0], warm.shape[0]))], "csr")
        warm = sparse.hstack([warm, sparse.identity(warm.shape[0])], "csr")
    own = {name: settings[name] for name in ("no_components", "learning_rate", "loss")}
    model = LightFM(**own, item_alpha=settings["alpha"], user_alpha=settings["alpha"], random_state=0)
    for done, epochs in itertools.pairwise([0, *([settings["epochs"]] if "epochs" in settings else EPOCHS)]):
        model.fit_partial(clicks, item_features=warm, epochs=epochs - done)
        biases, factors = model.get_item_representations(cold)
        yield settings | {"epochs": epochs}, model.user_embeddings @ factors.T + biases


def knn(clicks: sparse.csr_matrix, warm: sparse.csr_matrix, cold: sparse.csr_matrix, settings: dict) -> Scored:
    """Yield the sum of each cold item's TF-IDF cosines with those of its neighbours that the user clicked."""
    idf = sparse.diags(np.log(warm.shape[0] / warm.getnnz(axis=0)) ** settings["idf"])
    cosines = (normalize(warm @ idf) @ normalize(cold @ idf).T).astype(np.float32).toarray()
    cosines[cosines < np.sort(cosines, axis=0)[-min(settings["neighbours"], len(cosines))]] = 0
    yield settings, clicks @ cosines ** settings["power"]


PEERS = {"LightFM": lightfm, "content kNN": knn}


def score(
    name: str, clicks: sparse.csr_matrix, features: sparse.csr_matrix, cold: np.ndarray, settings: dict
) -> Scored:
    """Yield a peer's scores of the `cold` items, learned from the other items that have clicks."""
    warm = np.setdiff1d(clicks.indices, cold)
    features = features[:, features[warm].getnnz(axis=0) >= settings["min_items"]]
    return PEERS[name](clicks[:, warm], features[warm], features[cold], settings)


def top(scores: np.ndarray) -> np.ndarray:
    """Return each user's best columns."""
    return np.argsort(-scores, axis=1, kind="stable")[:, :K]


def tune(name: str, clicks: sparse.csr_matrix, features: sparse.csr_matrix) -> dict[str, Any]:
    """Return the settings that best rank a held-out fifth of the items."""
    clicked = np.unique(clicks.indices)
    cold = np.random.default_rng(0).permutation(clicked)[: len(clicked) // 5]
    relevant = clicks[:, cold].toarray() > 0
    counts = relevant.sum(axis=1)

    def measure(settings: dict[str, Any]) -> tuple[float, dict[str, Any]]:
        results = []
        for tried, scores in score(name, clicks, features, cold, settings):
            gains = np.take_along_axis(relevant, top(scores), axis=1) @ DISCOUNTS
            results.append((np.mean((gains / DISCOUNTS.cumsum()[counts.clip(1, K) - 1])[counts > 0]), tried))
            if len(results) > 2 and results[-1][0] < results[-2][0] < results[-3][0]:
                break
        print(name, *(best := max(results, key=lambda result: result[0])), file=sys.stderr, flush=True)
        return best

    best = measure({parameter: values[0] for parameter, values in GRIDS[name].items()})
    for parameter, values in GRIDS[name].items():
        others = {key: best[1][key] for key in GRIDS[name]}
        best = max([best, *(measure(others | {parameter: value}) for value in values[1:])], key=lambda tried: tried[0])
    return best[1]


def main(split_file: str, lists_file: str, settings_file: str) -> None:
    """Write each peer's lists of the cold items."""
    split, path = np.load(split_file), Path(settings_file)
    ones = np.ones(len(split["users"]), np.float32)
    clicks = sparse.csr_matrix((ones, (split["users"], split["items"])), split["shape"])
    features = sparse.csr_matrix((np.ones(split["features"].shape[1], np.float32), tuple(split["features"])))
    chosen = json.loads(path.read_text()) if path.exists() else {}
    lists = {}
    for name in PEERS:
        chosen[name] = chosen.get(name) or tune(name, clicks, features)
        ((_, scores),) = score(name, clicks, features, split["cold"], chosen[name])
        lists[name] = split["cold"][top(scores)]
    path.write_text(json.dumps(chosen))
    np.savez(lists_file, **lists)


if __name__ == "__main__":
    main(*sys.argv[1:])
