"""The default recommender against implicit's tuned ALS, on simulated logs with known relevance.

Both tune on the same validation clicks and refit on all clicks. The peer is tuned by two metrics, and on each
log is credited with whichever of the two lists has the higher true NDCG.
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from scipy.sparse import csr_array

from liftline.simulate.click_logs import SCENARIOS, SimulatedClicks
from liftline.simulate.click_logs import clicks as simulate
from liftline.stats.ranking import csr
from liftline.stats.ranking.factorization import Factorization
from liftline.stats.ranking.interactions import Interactions
from liftline.stats.ranking.metrics import WEIGHT_CLIP, WEIGHT_ETA, tail_items
from liftline.stats.ranking.propensities import popularity_propensities
from liftline.stats.ranking.topk import TopKIndex
from liftline.trainer.recs.search import select_model
from liftline.trainer.recs.selection import Holdout

K, WEIGHTED_K = 10, 50

DISCOUNTS = 1 / np.log2(np.arange(K) + 2)
PEER = Path(__file__).parent / "peers" / "als_tuned.py"


def quality(log: SimulatedClicks, clicks: csr_array, fit: Factorization) -> tuple[float, float]:
    """Return NDCG with true relevance as the gain, and recall of relevant tail items, over unclicked pairs."""
    lists, _ = TopKIndex(fit.items).top(fit.users, K, clicks, sparse=fit.sparse)
    relevance = log.truth.relevance(np.arange(log.n_users)) * ~clicks.toarray()
    ndcg = np.take_along_axis(relevance, lists, 1) @ DISCOUNTS / (-np.sort(-relevance)[:, :K] @ DISCOUNTS)
    in_tail = relevance * tail_items(csr.column_counts(clicks))
    return float(ndcg.mean()), float((np.take_along_axis(in_tail, lists, 1).sum(1) / in_tail.sum(1)).mean())


def peer_fits(python: str, clicks: csr_array, held_out: np.ndarray) -> list[Factorization]:
    """Run the peer in its own Python, and return its factors as tuned by the plain and by the weighted metric."""
    training_clickers = csr.column_counts(csr.filter_pairs(clicks, ~held_out))
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "clicks.npz"), Path(folder, "factors.npz")
        np.savez(
            source,
            users=csr.row_indices(clicks),
            items=clicks.indices,
            shape=clicks.shape,
            held_out=held_out,
            weights=1 / popularity_propensities(training_clickers, WEIGHT_ETA, WEIGHT_CLIP),
            k=WEIGHTED_K,
        )
        subprocess.run([python, PEER, source, target], check=True)
        with np.load(target) as fits:
            sides = [(fits[f"{metric}_users"], fits[f"{metric}_items"]) for metric in ("plain", "weighted")]
    return [Factorization(users, items, users.mean(axis=0)) for users, items in sides]


def compare(
    scenario: str, seed: int, python: str, eta: float | None
) -> tuple[tuple[float, float], tuple[float, float]]:
    """Return the `quality` of our lists and of the peer's, on one simulated log."""
    log = simulate(scenario=scenario, seed=seed)
    clicks = csr.from_pairs(log.table["user"], log.table["item"], (log.n_users, log.n_items))
    held_out = np.random.default_rng([seed, 1]).random(clicks.nnz) < 0.1
    holdout = Holdout(*(Interactions(csr.filter_pairs(clicks, part)) for part in (~held_out, held_out)))
    ours = select_model(holdout, eta=eta).model.fit(Interactions(clicks))
    peer = max(quality(log, clicks, fit) for fit in peer_fits(python, clicks, held_out))
    return quality(log, clicks, ours), peer


def main() -> None:
    """Print a Markdown table with a row for each scenario."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", default=".venv-peers/bin/python", help="a Python that has implicit")
    parser.add_argument("--scenarios", nargs="+", default=list(SCENARIOS), choices=SCENARIOS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[101, 102, 103])
    parser.add_argument("--eta", type=float, help="the correction for popularity, if not the default's own choice")
    options = parser.parse_args()
    print("| scenario | NDCG@10 | peer | gain | worst seed | tail recall@10 | peer | ratio |\n" + "|---" * 8 + "|")
    gains = []
    for scenario in options.scenarios:
        results = np.array([compare(scenario, seed, options.peers, options.eta) for seed in options.seeds])
        (ndcg, tail), (peer_ndcg, peer_tail) = results.mean(axis=0)
        gains.append(ndcg / peer_ndcg - 1)
        worst = (results[:, 0, 0] / results[:, 1, 0]).min() - 1
        print(
            f"| {scenario} | {ndcg:.3f} | {peer_ndcg:.3f} | {gains[-1]:+.1%} | {worst:+.1%} "
            f"| {tail:.4f} | {peer_tail:.4f} | {tail / peer_tail:.1f}x |",
            flush=True,
        )
    print(f"\nMean gain in NDCG@10: {np.mean(gains):+.1%}")


if __name__ == "__main__":
    main()
