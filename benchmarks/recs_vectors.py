"""`recs export` on real logs: how much of the default model's lists the vectors give, and what that does to NDCG@10.

It prints the table of docs/quality.md. `click_splits` has the logs and the tests.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from click_splits import PAIR, TESTS
from real_logs import K, SplitMatrices

import liftline

NAMES = [name for name in TESTS if "observed" not in name and "impressions" not in name]


def compare(test: str, data: Path, dimensions: list[int], work: Path) -> str:
    """Return a test's row: the model's NDCG, and for each size the vectors' NDCG and their two overlaps."""
    matrices = SplitMatrices(split := TESTS[test](data, 1))
    options = {"time": "time", "repeats": True} if split.repeats else {}
    cells = [test, f"{matrices.ndcg(matrices.our_lists(options, work)).mean():.3f}"]
    for size in dimensions:
        result = liftline.recs.export(work / "run", dimensions=size, k=K, out=work / str(size), quiet=True)
        users, items = (
            np.stack(pd.Series(rows["vector"].to_numpy(), rows[name])[ids])
            for name, rows, ids in zip(
                PAIR, (result.user_vectors, result.item_vectors), (matrices.users, matrices.items), strict=True
            )
        )
        ndcg, counts = matrices.ndcg(matrices._top(users @ items.T)).mean(), result.record.rows
        shares = (counts[f"{prefix}entries_found"] / counts[f"{prefix}entries"] for prefix in ("", "filtered_"))
        cells.append(", ".join([f"{ndcg:.3f}", *(f"{share:.1%}" for share in shares)]))
    return f"| {' | '.join(cells)} |"


def main() -> None:
    """Run the tests that the command line names, or all of them."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder with Jester and KuaiRec")
    parser.add_argument("--dimensions", type=int, nargs="+", default=[64, 256])
    parser.add_argument("--tests", nargs="+", default=NAMES, choices=NAMES, metavar="NAME")
    options = parser.parse_args()
    print(f"| Test | Model's NDCG@10 | {' | '.join(f'{size} dimensions' for size in options.dimensions)} |")
    print("|---" * (len(options.dimensions) + 2) + "|")
    for test in options.tests:
        with tempfile.TemporaryDirectory() as work:
            print(compare(test, options.data, options.dimensions, Path(work)), flush=True)


if __name__ == "__main__":
    main()
