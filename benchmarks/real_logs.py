"""Compare Liftline's default recommender with tuned peers on real logs, and print the tables of docs/quality.md.

`click_splits` has the logs and the tests. Tuning the peers takes most of the time, so their lists are kept.
"""

import argparse
import hashlib
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from click_splits import PAIR, TESTS, Split
from measure import DATA, LIFTLINE, PEERS, measure

import liftline

K, SPLITS = 10, 3
DISCOUNTS = 1 / np.log2(np.arange(K) + 2)
PEER_NAMES = ("popularity", "ALS", "BPR", "EASE", "item-kNN", "RP3beta", "likes per impression", "own counts")
PRIOR_IMPRESSIONS = 5  # at the overall rate, by which likes per impression are smoothed

# The options with which Liftline takes a test, if not only without any.
OPTIONS: dict[str, list[dict[str, Any]]] = {
    "MovieLens, later likes": [{}, {"time": "time", "weight": "rating"}],
    "Complete Journey, later first purchases": [{}, {"time": "time"}],
    "Jester, held-out likes": [{}, {"weight": "rating"}],
    "Jester, fully observed": [{}, {"clicked": "liked"}],
    "KuaiRec, held-out impressions": [{}, {"clicked": "liked"}],
    "Complete Journey, all later purchases": [{"time": "time", "repeats": True}],
}


class SplitMatrices:
    """One split as dense matrices. Only users and items with a training click count."""

    def __init__(self, split: Split) -> None:
        self.split, liked = split, split.train[split.train.liked]
        self.users, self.items = (pd.Index(np.unique(liked[name])) for name in PAIR)
        self.counts = self.matrix(liked)
        self.clicks = self.counts > 0
        self.candidates = self.matrix(split.test) > 0 if split.labelled else ~self.clicks | split.repeats
        self.relevant = (self.matrix(split.test[split.test.liked]) > 0) & self.candidates

    def matrix(self, rows: pd.DataFrame) -> np.ndarray:
        """Count the rows of each user and item."""
        user, item = self.users.get_indexer(rows["user"]), self.items.get_indexer(rows["item"])
        known, counts = (user >= 0) & (item >= 0), np.zeros((len(self.users), len(self.items)), np.int16)
        np.add.at(counts, (user[known], item[known]), 1)
        return counts

    def write(self, path: Path) -> None:
        """Write the input of `peers/recommenders.py`."""
        users, items = self.clicks.nonzero()
        np.savez(path, users=users, items=items, shape=self.clicks.shape, candidates=self.candidates)

    def peer_lists(self, python: str) -> dict[str, np.ndarray]:
        """Return the lists of the tuned peers, which see the clicks alone."""
        script = PEERS / "recommenders.py"
        digest = hashlib.sha256(script.read_bytes() + np.packbits([self.clicks, self.candidates]).tobytes())
        kept = DATA / "peer-lists" / f"{digest.hexdigest()[:16]}.npz"
        if not kept.exists():
            kept.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory() as work:
                self.write(Path(work, "split.npz"))
                subprocess.run([python, script, Path(work, "split.npz"), kept], check=True)
        return dict(np.load(kept))

    def baseline_lists(self) -> dict[str, np.ndarray]:
        """Return the lists of the one-line baseline that suits the test, if one does."""
        clickers = self.clicks.sum(axis=0)
        if self.split.repeats:  # Popularity breaks the many ties, which is better than leaving them to chance.
            return {"own counts": self._top(self.counts + clickers / (clickers.max() + 1))}
        if self.split.labelled:
            shown = self.matrix(self.split.train).sum(axis=0)
            rates = (clickers + PRIOR_IMPRESSIONS * clickers.sum() / shown.sum()) / (shown + PRIOR_IMPRESSIONS)
            return {"likes per impression": self._top(rates)}
        return {}

    def _top(self, scores: np.ndarray) -> np.ndarray:
        best = np.argsort(np.where(self.candidates, -scores, np.inf), stable=True)[:, :K]
        return np.where(np.take_along_axis(self.candidates, best, axis=1), best, -1)

    def our_lists(self, options: dict[str, Any], work: Path) -> np.ndarray:
        """Run Liftline with these options on the training rows, through its Python API, and return its lists."""
        rows = self.split.train if "clicked" in options else self.split.train[self.split.train.liked]
        columns = [*PAIR, *(options[name] for name in ("time", "weight", "clicked") if name in options)]
        run = liftline.recs.run(rows[columns], user="user", item="item", out=work / "run", quiet=True, **options)
        listed = run.lists
        if self.split.labelled:
            listed = liftline.recs.recommend(run, k=rows["item"].nunique(), out=work / "lists", quiet=True).lists
        listed = listed.assign(user=self.users.get_indexer(listed["user"]), item=self.items.get_indexer(listed["item"]))
        listed = listed[(listed["user"] >= 0) & (listed["item"] >= 0)]
        listed = listed[self.candidates[listed["user"], listed["item"]]].sort_values("rank").groupby("user").head(K)
        lists = np.full((len(self.users), K), -1)
        lists[listed["user"], listed.groupby("user").cumcount()] = listed["item"]
        return lists

    def ndcg(self, lists: np.ndarray) -> pd.Series:
        """Return the NDCG@10 of each user who has a relevant item."""
        counts = self.relevant.sum(axis=1)
        gains = (np.take_along_axis(self.relevant, lists, axis=1) & (lists >= 0)) @ DISCOUNTS
        return pd.Series(gains / DISCOUNTS.cumsum()[counts.clip(1, K) - 1], self.users)[counts > 0]


def lead(ours: pd.Series, theirs: pd.Series) -> str:
    """Format our relative lead in NDCG with its 95% interval. The splits share users, so it is clustered by user."""
    difference = (ours - theirs.to_numpy()) / theirs.mean()
    mean = difference.mean()
    margin = 1.96 * np.linalg.norm((difference - mean).groupby(level=0).sum()) / len(difference)
    return f"{mean:+.1%} ({mean - margin:+.1%} to {mean + margin:+.1%})"


def compare(test: str, data: Path, python: str) -> tuple[str, list[str]]:
    """Run one test on every split. Return its row in the table of peers, and its rows in Liftline's."""
    ours = {" ".join(f"`--{name}`" for name in options) or "none": options for options in OPTIONS.get(test, [{}])}
    scores, distinct = [], []
    for number in range(SPLITS):
        matrices = SplitMatrices(TESTS[test](data, number))
        lists = matrices.baseline_lists() | ({} if matrices.split.repeats else matrices.peer_lists(python))
        for name, options in ours.items():
            with tempfile.TemporaryDirectory() as work:
                lists[name] = matrices.our_lists(options, Path(work))
        scores.append(pd.DataFrame({name: matrices.ndcg(top) for name, top in lists.items()}))
        distinct.append({name: len(np.unique(top[top >= 0])) for name, top in lists.items()})

    ndcg, items, rows = pd.concat(scores), pd.DataFrame(distinct).mean(), []
    peers = ndcg.mean().drop(list(ours))
    for name, options in ours.items():
        # A model that is not told the impressions is not held against a baseline that is.
        best = (peers if "clicked" in options else peers.drop("likes per impression", errors="ignore")).idxmax()
        cells = [test, name, f"{ndcg[name].mean():.3f}", best, lead(ndcg[name], ndcg[best])]
        cells += (
            [lead(ndcg[name], ndcg["ALS"]), f"{items[name]:,.0f} and {items['ALS']:,.0f}"]
            if "ALS" in peers
            else [""] * 2
        )
        rows.append(f"| {' | '.join(cells)} |")
    return f"| {test} | {' | '.join(f'{peers[name]:.3f}' if name in peers else '' for name in PEER_NAMES)} |", rows


def race(data: Path, python: str) -> None:
    """Time `recs run` against tuning ALS and EASE, as whole processes, on the one log of over 200,000 clicks."""
    matrices = SplitMatrices(TESTS["Complete Journey, later first purchases"](data, 1))
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        matrices.write(work / "split.npz")
        matrices.split.train[PAIR].to_parquet(work / "log.parquet")
        ours = measure(
            *LIFTLINE, "recs", "run", work / "log.parquet", "--user=user", "--item=item", f"--out={work}/run"
        )
        theirs = measure(python, PEERS / "recommenders.py", work / "split.npz", work / "lists.npz", "ALS", "EASE")
    print(f"\n{matrices.clicks.sum():,} clicks: Liftline {ours.seconds:.0f} s, ALS and EASE {theirs.seconds:.0f} s")


def main() -> None:
    """Run the tests that the command line names, or all of them and the race."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder with Jester and KuaiRec")
    parser.add_argument("--peers", default=".venv-peers/bin/python", help="the peers' interpreter")
    parser.add_argument("--tests", nargs="+", default=[*TESTS, "race"], choices=[*TESTS, "race"], metavar="NAME")
    options = parser.parse_args()
    print("| Test | Options | NDCG@10 | Best peer | Lead over it | Lead over ALS | Distinct items, ours and ALS's |")
    print("|---" * 7 + "|")
    peer_rows = [f"\n| Test | {' | '.join(PEER_NAMES)} |", "|---" * (len(PEER_NAMES) + 1) + "|"]
    for test in (test for test in options.tests if test in TESTS):
        peer_row, rows = compare(test, options.data, options.peers)
        peer_rows.append(peer_row)
        print(*rows, sep="\n", flush=True)
    print(*peer_rows, sep="\n")
    if "race" in options.tests:
        race(options.data, options.peers)


if __name__ == "__main__":
    main()
