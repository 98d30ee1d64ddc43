"""How good a contender's results are, from the files that it wrote."""

from pathlib import Path

import numpy as np
import pandas as pd


def effect_error(scores: Path, data: Path) -> float:
    predicted, true = pd.read_parquet(scores, columns=["row", "uplift"]), np.load(data.with_suffix(".npy"))
    assert len(predicted) in (len(true), 1_000_000)  # one peer scores only its test rows
    return float(np.sqrt(np.mean((predicted["uplift"] - true[predicted["row"]]) ** 2)))


def interval_width(metrics: Path) -> float:
    gain = pd.read_csv(metrics).query("metric == 'gain'").iloc[0]
    return float(gain["high"] - gain["low"])


def same_counts(counts: Path, others: Path) -> float:
    mine, theirs = (pd.read_parquet(each).set_index("item")["clickers"] for each in (counts, others))
    return float((mine.sub(theirs) == 0).mean())


def recall(lists: Path, later: Path) -> float:
    """The share of the later clicks that are in their user's list."""
    return float(np.isin(_pairs(later), _pairs(lists)).mean())


def same_lists(lists: Path, others: Path) -> float:
    return recall(lists, others)


def _pairs(path: Path) -> np.ndarray:
    rows = pd.read_parquet(path, columns=["user", "item"])
    return rows["user"].to_numpy() << 32 | rows["item"].to_numpy()
