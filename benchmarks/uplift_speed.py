"""Uplift on simulated rows of Criteo's shape, beside the reference two-tower library."""

import json
import shutil
import time
from pathlib import Path

from measure import DATA, LIFTLINE, PEERS, apart, arguments, measure, record

SMALL, LARGE = 1_400_000, 14_000_000
TRIAL = ["--treatment", "treatment", "--control", "0", "--outcome", "visit", "--features", "f*"]


def write_trial(path: Path, rows: int, seed: int) -> None:
    import numpy as np
    import pyarrow.parquet as pq

    import liftline

    trial = liftline.simulate.criteo_like(rows, seed=seed)
    pq.write_table(trial.table, path)
    np.save(path.with_suffix(".npy"), trial.uplift)


def effect_error(data: Path, run: Path) -> float:
    import numpy as np
    import pandas as pd

    predicted = pd.read_parquet(run / "scores", columns=["row", "uplift"])
    return float(np.sqrt(np.mean((predicted.uplift - np.load(data.with_suffix(".npy"))[predicted.row]) ** 2)))


def train_reference_network(prepared: Path, epochs: int) -> tuple[float, int, float]:
    """Seconds and rows, with reading, shuffling, compiling and validation; and the loss on all validation rows."""
    import numpy as np

    from liftline.schemas.prepared import MANIFEST, Manifest
    from liftline.stored import from_json
    from liftline.trainer.feed import Shards, tensors
    from liftline.trainer.plain import Plain

    manifest, random = from_json(Manifest, (prepared / MANIFEST).read_text(), MANIFEST), np.random.default_rng(0)
    started = time.perf_counter()
    model = Plain(str(prepared), manifest, random)
    history = model.fit(epochs, lambda *_: None)
    seconds = time.perf_counter() - started
    chunks = Shards(str(prepared / "validation")).chunks(random)
    total = sum(float(model.network.loss(tensors(chunk))[0]) * len(chunk) for chunk in chunks)
    return seconds, sum(manifest.rows["train"]) * len(history), total / sum(manifest.rows["validation"])


def score_after_imports(run: Path, data: Path) -> float:
    import liftline.pipelines.uplift_score
    import liftline.uplift.scoring

    shutil.rmtree(DATA / "scored", ignore_errors=True)
    started = time.perf_counter()
    liftline.uplift.score(run, data, out=DATA / "scored", quiet=True)
    return time.perf_counter() - started


def main() -> None:
    options, run = arguments(__doc__), DATA / "uplift"
    DATA.mkdir(exist_ok=True)
    print(f"--help: {measure(*LIFTLINE, '--help')}")
    for rows in (SMALL, LARGE):
        data = DATA / f"trial-{rows}-{options.seed}.parquet"
        if not data.exists():
            apart(write_trial, data, rows, options.seed)
        whole = measure(*LIFTLINE, "uplift", "run", data, *TRIAL, "--out", run, "--overwrite")
        print(f"run, {rows:,} rows: {whole}; effect RMSE {apart(effect_error, data, run):.4f}")
        print(f"  {record(run)['timings']}")

    peer = json.loads(measure(options.peers, PEERS / "two_tower.py", run / "prepared").output)
    theirs = peer["trained_rows"] / peer["train_seconds"]
    seconds, trained, loss = apart(train_reference_network, run / "prepared", 3)
    print(f"train: {trained / seconds:,.0f} rows/s against {theirs:,.0f}, {trained / seconds / theirs:.1f}x")
    print(f"  validation loss {loss:.5f} against {peer['validation_loss']:.5f}")

    process = measure(*LIFTLINE, "uplift", "score", run, data, "--out", DATA / "scored", "--overwrite")
    for label, seconds in (
        ("whole process", process.seconds),
        ("after imports", apart(score_after_imports, run, data)),
    ):
        print(f"score, {label}: {seconds:.2f} s, {LARGE / seconds:,.0f} rows/s")
        for batch in (1024, 65_536):
            theirs = peer[f"predicted_a_second_at_{batch}"]
            print(f"  against predict's {theirs:,.0f} at batch {batch}: {LARGE / seconds / theirs:.1f}x")


if __name__ == "__main__":
    main()
