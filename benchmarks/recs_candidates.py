"""`recs recommend --candidates`: time and peak memory of re-ranking, which should grow linearly and not at all.

The model is the default one for a simulated log. Each user has 200 candidates, but one has a twentieth of all rows.
Users past those of the log are unknown to the model.
"""

import argparse
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from measure import DATA, LIFTLINE, apart, measure, record

import liftline

ITEMS, CLICKS_PER_USER, CANDIDATES_PER_USER, PART_ROWS, BOT_SHARE = 20_000, 10, 200, 1_000_000, 0.05


def train(folder: Path, users: int, model: str) -> None:
    """Train a model on a simulated log."""
    log = liftline.simulate.clicks(users, ITEMS, users * CLICKS_PER_USER).table
    liftline.recs.run(log, user="user", item="item", model=model, out=folder, quiet=True)


def write_candidates(path: Path, rows: int) -> None:
    """Write candidates in random order, which is the hardest for the join."""
    random = np.random.default_rng(0)
    with pq.ParquetWriter(path, pa.schema({"user": pa.int64(), "item": pa.int64()})) as writer:
        for _ in range(rows // PART_ROWS):
            users = random.integers(rows // CANDIDATES_PER_USER, size=PART_ROWS) * (
                random.random(PART_ROWS) > BOT_SHARE
            )
            writer.write_table(pa.table({"user": users, "item": random.integers(ITEMS, size=PART_ROWS)}))


def main() -> None:
    """Re-rank each size once. Options that this script does not know go to `recs recommend`."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--millions", type=int, nargs="+", default=[10, 30, 100], help="of candidates")
    parser.add_argument("--users", type=int, help="in the model's log, if not all who have candidates")
    parser.add_argument("--model", default="auto")
    options, others = parser.parse_known_args()
    DATA.mkdir(exist_ok=True)
    users = options.users or max(options.millions) * PART_ROWS // CANDIDATES_PER_USER
    if not (run := DATA / f"candidates-{options.model}-{users}").exists():
        apart(train, run, users, options.model)
    candidates, out = DATA / "candidates.parquet", DATA / "reranked"
    for millions in options.millions:
        apart(write_candidates, candidates, millions * PART_ROWS)
        ran = measure(*LIFTLINE, "recs", "recommend", run, f"--candidates={candidates}", f"--out={out}", *others)
        counts = record(out)["rows"]
        print(f"{counts['candidates_rows']:,} candidates of {counts['users_served']:,} users: {ran}", flush=True)
        shutil.rmtree(out)
        candidates.unlink()


if __name__ == "__main__":
    main()
