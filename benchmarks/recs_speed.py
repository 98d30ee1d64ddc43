"""`recs run` on 10M simulated clicks, from the file to lists, beside pandas and implicit's ALS."""

from pathlib import Path

from measure import DATA, LIFTLINE, PEERS, apart, arguments, measure, record

USERS, ITEMS, CLICKS, K = 200_000, 50_000, 10_000_000, 10
JUDGED_USERS = 1000


def write_log(path: Path, seed: int) -> None:
    import numpy as np
    import pyarrow.parquet as pq

    import liftline

    log = liftline.simulate.clicks(USERS, ITEMS, CLICKS, seed=seed)
    pq.write_table(log.table.select(["user", "item"]), path)
    np.save(path.with_suffix(".npy"), log.truth.relevance(np.arange(JUDGED_USERS)))


def true_precision(log: Path, lists: Path) -> float:
    """The mean true chance that a user likes an item in her list."""
    import numpy as np
    import pandas as pd

    rows = pd.read_parquet(lists, filters=[("user", "<", JUDGED_USERS)])
    return float(np.load(log.with_suffix(".npy"))[rows["user"], rows["item"]].mean())


def main() -> None:
    options = arguments(__doc__)
    DATA.mkdir(exist_ok=True)
    log, out, theirs = DATA / f"clicks-{options.seed}.parquet", DATA / "recs", DATA / "als.parquet"
    if not log.exists():
        apart(write_log, log, options.seed)
    for sweeps in (15, 3):
        peer = measure(options.peers, PEERS / "als_lists.py", log, theirs, K, sweeps)
        print(f"implicit, {sweeps} sweeps: {peer}; true precision {apart(true_precision, log, theirs):.3f}")
    for model in ("rel-mf", "auto"):
        columns = ["--user", "user", "--item", "item", "--k", K, "--model", model]
        ours = measure(*LIFTLINE, "recs", "run", log, *columns, "--out", out, "--overwrite")
        print(f"{model}: {ours}; true precision {apart(true_precision, log, out / 'lists'):.3f}")
        print(f"  {record(out)['timings']}")


if __name__ == "__main__":
    main()
