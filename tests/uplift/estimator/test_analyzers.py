"""That `UpliftModel` prepares a trial as `uplift run` does, with tf.Transform as the oracle."""

import collections
import functools
import itertools
import operator
from unittest import mock

import apache_beam as beam
import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from liftline import Trial, preprocessing
from liftline.artifacts import prepared
from liftline.trainer.uplift.data import ShardReader
from liftline.transforms import PrepareTrial
from liftline.uplift.checks.survey import run_checks, survey_batch
from liftline.uplift.estimator import fitting
from liftline.uplift.estimator.inputs import to_batches
from support import output_of
from trials import features_of


def test_the_shards_are_those_that_tf_transform_gives(tmp_path):
    rng, rows = np.random.default_rng(0), 300
    words = [f"w{number}" for number in range(150)]  # many are tied in frequency, and some are only in validation
    features = {
        "number": np.where(rng.random(rows) < 0.2, np.nan, rng.lognormal(5, 2, rows)),
        "constant": np.full(rows, 0.1),
        "blank": pa.nulls(rows),
        "word": rng.choice([*words, ""], rows),
        "tags": [rng.choice(words, size).tolist() for size in rng.integers(0, 3, rows)],
        "prices": [rng.random(size).tolist() for size in rng.integers(0, 3, rows)],
        "basket": pa.array([[(word, 2)] for word in rng.choice(words, rows)], pa.map_(pa.string(), pa.int32())),
    }
    design = {"arm": rng.choice(["C", "T"], rows), "y": np.arange(rows), "weight": rng.integers(1, 4, rows)}
    (batch,) = to_batches(pa.table(features | design))
    trial, typed = Trial("arm", "C", "y", weight="weight"), features_of(batch, features)
    checks = run_checks(survey_batch(batch, trial, typed), trial, typed)

    (on_beam,) = output_of(lambda job: job | beam.Create([batch]) | PrepareTrial(checks, str(tmp_path / "beam")))
    (tmp_path / "eager").mkdir()
    eager, _ = fitting.prepare([batch[:100], batch[100:]], checks, str(tmp_path / "eager"))

    assert eager == on_beam
    for split in prepared.FITTED_SPLITS:
        expected, actual = (
            ShardReader(str(tmp_path / name / split)).sample(rng).sort_by(prepared.OUTCOME)
            for name in ("beam", "eager")
        )
        assert actual.schema == expected.schema
        assert actual.drop_columns(prepared.DENSE) == expected.drop_columns(prepared.DENSE)
        np.testing.assert_allclose(actual[prepared.DENSE].flatten(), expected[prepared.DENSE].flatten(), atol=1e-5)


@given(st.lists(st.lists(st.integers(0, 9)), min_size=1), st.integers(1, 12))
def test_the_vocabulary_keeps_the_commonest_keys_of_all_batches(batches, limit):
    counts = functools.reduce(operator.add, (preprocessing.KeyCounts.from_keys(np.int64(keys)) for keys in batches))
    with mock.patch.object(preprocessing, "MAX_TOKENS", limit):
        keys, tokens = counts.vocabulary()
    commonest = collections.Counter(sorted(itertools.chain(*batches))).most_common(limit)
    assert dict(zip(keys[:-1], tokens[:-1], strict=True)) == {key: rank for rank, (key, _) in enumerate(commonest, 1)}
    assert (np.diff(keys) > 0).all() and tokens[-1] == prepared.UNSEEN_TOKEN
