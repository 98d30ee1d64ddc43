"""pandas and a LightGBM T-learner: `t_learner.py run|fit|score DATA MODEL SCORES`.

`run` fits on three quarters of the rows, as Liftline does, and then scores them all. `fit` does the least that gives
a tested model: it fits all rows but the last million, and scores only those.
"""

import sys
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd

TESTED = 1_000_000


def main(verb: str, data: str, model: Path, out: str) -> None:
    rows = pd.read_parquet(data, columns=[f"f{number}" for number in range(12)] if verb == "score" else None)
    features = rows.filter(regex="^f")
    if verb != "score":
        model.mkdir(exist_ok=True)
        fitted = np.random.default_rng(0).random(len(rows)) < 0.75 if verb == "run" else rows.index < len(rows) - TESTED
        for arm in (0, 1):
            own = fitted & (rows["treatment"] == arm)
            trees = lightgbm.train(
                {"objective": "binary", "verbose": -1}, lightgbm.Dataset(features[own], rows["visit"][own])
            )
            trees.save_model(model / f"{arm}.txt")
    if verb == "fit":
        features = features[-TESTED:]
    baseline, treated = (lightgbm.Booster(model_file=model / f"{arm}.txt").predict(features) for arm in (0, 1))
    scores = pd.DataFrame(
        {"row": features.index, "uplift": np.float32(treated - baseline), "baseline": np.float32(baseline)}
    )
    scores.to_parquet(out, use_dictionary=False, compression={"row": "snappy"})


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]), sys.argv[4])
