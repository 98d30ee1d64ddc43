"""What `PrepareTrial` writes for the trainer, and that scoring sees the same features."""

import dataclasses

import apache_beam as beam
import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf
from tfx_bsl.tfxio.tensor_adapter import TensorAdapter

from liftline import Trial
from liftline.artifacts import prepared
from liftline.artifacts.trial import Split
from liftline.tensors import adapter_config, input_columns
from liftline.trainer.uplift.data import ShardReader
from liftline.transforms import PrepareTrial
from liftline.uplift.batches import TrialBatch
from liftline.uplift.checks.survey import run_checks, survey_batch
from support import output_of
from trials import features_of

TRIAL = Trial("arm", "C", "y", "id")
TRAINING = {
    "number": [10, None, 20, 30],
    "constant": [0.1] * 4,
    "blank": pa.nulls(4),
    "region": ["NA", "EU", None, "two\nlines"],
    "tags": [["a", "b"], [], None, ["b"]],
    "prices": [[1.0, 3.0], [], [5.0], [2.0, None, 8.0]],
    "vector": [[1.0, 2.0], [3.0, 4.0], None, [5.0, 6.0]],
    "basket": pa.array([[("tea", 3)], [], None, [("tea", 1), ("jam", 2)]], pa.map_(pa.string(), pa.int32())),
}


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    """Four training rows, and held-out rows with other values that must not reach the statistics."""
    pool = pa.record_batch({"id": np.arange(99), "arm": ["C"] * 99, "y": [0] * 99})
    split = TrialBatch.from_batch(pool, TRIAL).split(TRIAL)
    ids = np.concatenate([np.flatnonzero(split == part)[:count] for part, count in zip(Split, (4, 1, 1), strict=True)])
    columns = pa.record_batch(TRAINING).take([0, 1, 2, 3, 0, 0]).to_pydict()
    columns["number"][4:], columns["region"][4:] = [1000, 2000], ["APAC", "LATAM"]
    batch = pa.record_batch(columns, pa.record_batch(TRAINING).schema)
    for name, column in {"id": ids, "arm": ["C", "T"] * 3, "y": np.arange(6.0)}.items():
        batch = batch.append_column(name, pa.array(column))
    features = features_of(batch, TRAINING)
    checks, folder = run_checks(survey_batch(batch, TRIAL, features), TRIAL, features), tmp_path_factory.mktemp("rows")
    checks = dataclasses.replace(checks, trial=dataclasses.replace(checks.trial, cross_fitted=False))
    (manifest,) = output_of(lambda job: job | beam.Create([batch]) | PrepareTrial(checks, str(folder)))
    return batch, manifest, folder


def stored(folder, split):
    (rows,) = ShardReader(str(folder / split)).chunks(np.random.default_rng(0))
    return rows.sort_by(prepared.OUTCOME).to_pydict()


def test_scaling_comes_from_training_rows_and_stays_finite(fitted):
    _, manifest, folder = fitted
    dense = np.array(stored(folder, "train")[prepared.DENSE])
    np.testing.assert_allclose(dense[:, 0], [-1.2247, 0, 0, 1.2247], atol=1e-4)
    assert not dense[:, 1:3].any() and np.isfinite(dense).all()
    assert [0, 1, 0, 0] in dense.T.tolist()  # its missing flag
    assert manifest.rows == {"train": [2, 2], "validation": [1, 0], "test": [0, 1]}


def test_every_training_category_has_a_token_and_no_other_has(fitted):
    codes = np.ravel(stored(fitted[2], "train")[prepared.CODES])
    assert len(set(codes)) == 4 and prepared.UNSEEN_TOKEN not in codes
    assert stored(fitted[2], "validation")[prepared.CODES] == [[prepared.UNSEEN_TOKEN]]


def test_lists_keep_every_value(fitted):
    rows = stored(fitted[2], "train")
    (a, b), *rest = rows[prepared.BAG.format(4)]
    assert a != b and rest == [[], [], [b]]
    np.testing.assert_allclose(rows[prepared.BAG_WEIGHTS.format(7)][3], np.log1p([1, 2]), rtol=1e-6)


def test_features_are_equal_at_training_and_scoring_time(fitted):
    batch, manifest, folder = fitted
    config = adapter_config(manifest.card.features)
    raw = pa.record_batch(input_columns(batch[:4], manifest.card.features), schema=config.arrow_schema)
    preprocessing = tf.saved_model.load(str(folder / prepared.TRANSFORM))
    at_scoring = preprocessing.transform_fn(TensorAdapter(config).ToBatchTensors(raw))
    at_training = stored(folder, "train")
    assert at_training.keys() - at_scoring.keys() == {"arm", "outcome", "weight", "propensity", "fold"}
    for name in at_scoring.keys() - {prepared.UNSEEN}:
        assert [row.numpy().tolist() for row in at_scoring[name]] == at_training[name]


def test_a_column_that_is_blank_in_whole_batches_is_still_scaled(tmp_path):
    x = np.where(np.arange(400) // 100 == 2, np.arange(400.0), np.nan)
    batch = pa.record_batch({"id": np.arange(400), "arm": ["C", "T"] * 200, "y": np.arange(400.0), "x": x})
    features = features_of(batch, ["x"])
    checks = run_checks(survey_batch(batch, TRIAL, features), TRIAL, features)
    batches = [batch.take(np.arange(start, start + 100)) for start in range(0, 400, 100)]
    output_of(lambda job: job | beam.Create(batches, reshuffle=False) | PrepareTrial(checks, str(tmp_path)))
    scaled, missing = np.array(stored(tmp_path, "train")[prepared.DENSE]).T
    assert (scaled[missing == 0].mean(), scaled[missing == 0].std()) == pytest.approx((0, 1), abs=1e-4)
