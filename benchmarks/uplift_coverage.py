"""How often the adjusted effect's 95% interval covers the truth. Shards are written directly, to save Beam's time."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import tf_keras as keras

from liftline import simulate
from liftline.schemas import prepared
from liftline.stats.effects import OutcomeSums, adjusted_means
from liftline.stats.intervals import Estimate, buckets
from liftline.trainer.default import Default
from liftline.trainer.export import OUTCOMES, PROPENSITIES
from liftline.trainer.feed import tensors
from liftline.transforms.uplift.fitted import LEAST_PROPENSITY

ROWS, SPLITS = 4000, {"train": (0, 2400), "validation": (2400, 3000)}  # the rest are test rows
KINDS = [("smooth", "amount"), ("stepped", "binary"), ("linear", "count")]


def prepared_rows(log: pd.DataFrame) -> pa.RecordBatch:
    numbers = log.filter(regex="^x").to_numpy(np.float32)
    arm, store = log.mailed.to_numpy(), 1 + pd.factorize(log.store)[0]
    columns = {
        prepared.DENSE: pa.FixedSizeListArray.from_arrays(((numbers - numbers.mean(0)) / numbers.std(0)).ravel(), 8),
        prepared.CODES: pa.FixedSizeListArray.from_arrays(store, 1),
        prepared.ARM: arm,
        prepared.OUTCOME: log.outcome.to_numpy(np.float32),
        prepared.WEIGHT: np.ones(ROWS, np.float32),
        prepared.PROPENSITY: (np.bincount(arm) / ROWS)[arm].astype(np.float32),
        prepared.FOLD: np.where(np.arange(ROWS) < 3000, np.arange(ROWS) % prepared.FOLDS, prepared.NO_FOLD),
    }
    return pa.record_batch(columns)


def cross_fitted(rows: pa.RecordBatch, card: prepared.ModelCard, seed: int) -> dict[str, np.ndarray]:
    counts = {split: np.bincount(rows[prepared.ARM][start:stop]).tolist() for split, (start, stop) in SPLITS.items()}
    with tempfile.TemporaryDirectory() as folder:
        for split, (start, stop) in SPLITS.items():
            Path(folder, split).mkdir()
            with pa.ipc.new_file(f"{folder}/{split}/part.arrow", rows.schema) as shard:
                for pile in np.array_split(np.arange(start, stop), prepared.PILES):
                    shard.write_batch(rows.take(pile))
        keras.utils.set_random_seed(seed)
        tokens = 1 + int(np.max(rows[prepared.CODES].flatten()))
        model = Default(folder, prepared.Manifest(card, tokens, counts), np.random.default_rng(seed))
        model.fit(100, lambda *_: None)
    given = tensors(rows)
    return {name: each.numpy() for name, each in model.predict(given, given[prepared.FOLD]).items()}


def effect(arm: np.ndarray, y: np.ndarray, outcomes: np.ndarray, chances: np.ndarray) -> Estimate:
    bucket, errors, predicted = buckets(np.arange(ROWS)), {}, {}
    for number, label in enumerate("CT"):
        own, chance = arm == number, np.maximum(chances[:, number], LEAST_PROPENSITY)
        errors[label] = OutcomeSums.of(bucket[own], (y - outcomes[:, number])[own], propensity=chance[own])
        predicted[label] = OutcomeSums.of(bucket, outcomes[:, number])
    means = adjusted_means(errors, predicted)
    return Estimate.of(means["T"] - means["C"])


def replicate(design: str, seed: int) -> dict[str, float]:
    shape, outcome = KINDS[seed % len(KINDS)]
    trial = simulate.campaign(ROWS, effect=shape, outcome=outcome, design=design, numbers=8, seed=seed)
    log, truth, even = trial.table.to_pandas(), trial.uplift.mean(), np.full((ROWS, 2), 0.5)
    card = prepared.ModelCard(1, (), ("C", "T"), "outcome", outcome == "binary", None, design == "observational")
    fitted, arm, y = cross_fitted(prepared_rows(log), card, seed), log.mailed.to_numpy(), log.outcome.to_numpy(float)
    plain, adjusted = effect(arm, y, 0 * even, even), effect(arm, y, fitted[OUTCOMES], fitted.get(PROPENSITIES, even))
    return {
        "covered": adjusted.low < truth < adjusted.high,
        "covered unadjusted": plain.low < truth < plain.high,
        "width over unadjusted": adjusted.error / plain.error,
        "error in standard errors": (adjusted.value - truth) / adjusted.error,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("design", choices=["random", "observational"])
    parser.add_argument("--seeds", type=int, default=100)
    options = parser.parse_args()
    found = pd.DataFrame([replicate(options.design, seed) for seed in range(1000, 1000 + options.seeds)])
    print(found.astype(float).agg(["mean", "std"]).T.to_string(float_format="{:.3f}".format))


if __name__ == "__main__":
    main()
