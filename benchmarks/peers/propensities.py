"""Each item's distinct clickers and propensity: `propensities.py pandas|duckdb CLICKS OUT`."""

import sys

ETA, CLIP = 0.5, 0.05


def with_pandas(clicks: str, out: str) -> None:
    import pandas as pd

    clickers = pd.read_parquet(clicks, columns=["user", "item"]).drop_duplicates()["item"].value_counts()
    propensity = ((clickers / clickers.max()) ** ETA).clip(lower=CLIP)
    pd.DataFrame({"clickers": clickers, "propensity": propensity}).reset_index().to_parquet(out)


def with_duckdb(clicks: str, out: str) -> None:
    import duckdb

    counted = duckdb.read_parquet(clicks).aggregate('item, count(DISTINCT "user") AS clickers')
    counted.select(f"*, greatest((clickers / max(clickers) OVER ()) ** {ETA}, {CLIP}) AS propensity").to_parquet(out)


if __name__ == "__main__":
    {"pandas": with_pandas, "duckdb": with_duckdb}[sys.argv[1]](*sys.argv[2:])
