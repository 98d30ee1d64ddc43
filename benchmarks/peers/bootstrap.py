"""The gain of a score by scikit-uplift, with 100 bootstrap samples on all cores: `bootstrap.py DATA OUT`."""

import sys
from concurrent.futures import ThreadPoolExecutor
from os import cpu_count

import numpy as np
import pandas as pd
from sklift.metrics import uplift_curve

SAMPLES = 100


def gain(outcome: np.ndarray, score: np.ndarray, treated: np.ndarray) -> float:
    n, incremental = uplift_curve(outcome, score, treated)
    return float((np.trapezoid(incremental, n) - incremental[-1] * n[-1] / 2) / n[-1] ** 2)


def main(data: str, out: str) -> None:
    rows = pd.read_parquet(data)
    columns = [rows[name].to_numpy() for name in ("visit", "score", "treatment")]

    def resampled(seed: int) -> float:
        drawn = np.random.default_rng(seed).integers(len(rows), size=len(rows))
        return gain(*(column[drawn] for column in columns))

    with ThreadPoolExecutor(cpu_count()) as threads:
        low, high = np.quantile(list(threads.map(resampled, range(SAMPLES))), [0.025, 0.975])
    pd.DataFrame({"metric": ["gain"], "value": gain(*columns), "low": low, "high": high}).to_csv(out)


if __name__ == "__main__":
    main(*sys.argv[1:])
