"""Fit the default model to a simulated observational study. Shards are written directly, to save Beam's time."""

import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa

from liftline.artifacts import prepared
from liftline.artifacts.serialization import FORMAT_VERSION
from liftline.config.settings import UpliftModelSettings
from liftline.trainer.uplift.data import to_tensors
from liftline.trainer.uplift.export import OUTCOMES, PROPENSITIES
from liftline.trainer.uplift.task import fit_model

SPLITS = {"train": (0.0, 0.6), "validation": (0.6, 0.75)}  # the rest are test rows


def cross_fitted(log: pa.RecordBatch, binary: bool, seed: int) -> np.ndarray:
    """Return the predicted outcomes and propensities, as [which of the two, row, arm]."""
    rows = _prepared(log)
    places = {split: np.arange(int(start * len(log)), int(stop * len(log))) for split, (start, stop) in SPLITS.items()}
    counts = {split: np.bincount(rows[prepared.ARM].take(at)).tolist() for split, at in places.items()}
    card = prepared.ModelCard(FORMAT_VERSION, (), ("C", "T"), "y", binary, None, observational=True)
    with tempfile.TemporaryDirectory() as folder:
        for split, at in places.items():
            Path(folder, split).mkdir()
            with pa.ipc.new_file(f"{folder}/{split}/part.arrow", rows.schema) as shard:
                for bucket in np.array_split(at, prepared.SHUFFLE_BUCKETS):
                    shard.write_batch(rows.take(bucket))
        model, _ = fit_model(folder, prepared.Manifest(card, 1, counts), UpliftModelSettings(seed=seed))
    given = to_tensors(rows)
    predicted = model.predict(given, given[prepared.FOLD])
    return np.stack([predicted[OUTCOMES], predicted[PROPENSITIES]])


def _prepared(log: pa.RecordBatch) -> pa.RecordBatch:
    features = np.column_stack([log[name] for name in log.schema.names if name.startswith("x")]).astype(np.float32)
    arm, row = (log["arm"].to_numpy(zero_copy_only=False) == "T").astype(np.int8), np.arange(len(log))
    columns = {
        prepared.DENSE: pa.FixedSizeListArray.from_arrays(features.ravel(), features.shape[1]),
        prepared.ARM: arm,
        prepared.OUTCOME: log["y"].cast(pa.float32(), safe=False),
        prepared.WEIGHT: np.ones(len(log), np.float32),
        prepared.PROPENSITY: (np.bincount(arm) / len(log))[arm].astype(np.float32),
        prepared.FOLD: np.where(row < SPLITS["validation"][1] * len(log), row % prepared.FOLDS, prepared.NO_FOLD),
    }
    return pa.record_batch(columns)
