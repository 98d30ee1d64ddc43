"""`recs incremental` from files to lists, on 10M simulated showings: time and peak memory."""

import argparse
from pathlib import Path

from measure import DATA, LIFTLINE, apart, measure, record

SHOWINGS_A_USER, SHOWINGS_AN_ITEM = 50, 200


def simulated(showings: int, seed: int) -> object:
    import liftline

    sizes = {"users": showings // SHOWINGS_A_USER, "items": showings // SHOWINGS_AN_ITEM, "showings": showings}
    return liftline.simulate.shop("hits", seed, timed=True, **sizes)


def write_logs(shown: Path, outcomes: Path, showings: int, seed: int) -> None:
    import pyarrow.parquet as pq

    shop = simulated(showings, seed)
    pq.write_table(shop.shown, shown)
    pq.write_table(shop.outcomes, outcomes)


def true_value(lists: Path, showings: int, seed: int) -> float:
    import pandas as pd

    rows = pd.read_parquet(lists)
    return simulated(showings, seed).caused(rows["user"].to_numpy(), rows["item"].to_numpy())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("showings", nargs="*", type=int, default=[10_000_000])
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    DATA.mkdir(exist_ok=True)
    for showings in options.showings:
        logs = [DATA / f"{name}-{showings}-{options.seed}.parquet" for name in ("shown", "outcomes")]
        if not all(log.exists() for log in logs):
            apart(write_logs, *logs, showings, options.seed)
        out, columns = DATA / "incremental", ["--user", "user", "--item", "item", "--time", "time", "--window", 7]
        measured = measure(*LIFTLINE, "recs", "incremental", *logs, *columns, "--out", out, "--overwrite")
        print(f"{showings:,} showings: {measured}; {record(out)['timings']}")
        print(f"  {record(out)['verdict'].splitlines()[0]}")
        print(f"  The truth is {apart(true_value, out / 'lists', showings, options.seed):.2f}.")


if __name__ == "__main__":
    main()
