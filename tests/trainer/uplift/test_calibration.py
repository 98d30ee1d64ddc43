import types

import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf

from liftline.artifacts import prepared
from liftline.trainer.uplift import calibration
from liftline.trainer.uplift.data import to_tensors
from liftline.trainer.uplift.export import OUTCOMES, PREDICTED, PROPENSITIES
from liftline.trainer.uplift.family import OutcomeFamily


class LinearModel:
    """A model whose predictions are `constants + slopes * x`. Member 1 adds 1 to the last arm's."""

    network, members = None, 2

    def __init__(self, constants, slopes=0.0, link="identity"):
        self.constants, self.slopes, self.family = np.float32(constants), np.float32(slopes), OutcomeFamily(link)

    def predict(self, rows, folds):
        predicted = self.constants + self.slopes * rows[prepared.DENSE]
        if folds is None:
            return {PREDICTED: predicted}
        extra = tf.cast(folds % 2, tf.float32)[:, None] * np.eye(len(self.constants), dtype=np.float32)[-1]
        estimated = {PROPENSITIES: tf.stack([1 - rows["e"], rows["e"]], 1)} if "e" in rows else {}
        return {PREDICTED: predicted, OUTCOMES: predicted + extra} | estimated


def calibrated(model, x, estimand="all", doses=(), **columns):
    dense = pa.FixedSizeListArray.from_arrays(np.float32(x), 1)
    rows = pa.record_batch({"dense": dense, "weight": np.ones(len(x)), "fold": np.arange(len(x)) // 6 % 2} | columns)
    shards = types.SimpleNamespace(sample=lambda *_: rows, unshuffled=lambda *_: [rows[:100], rows[100:]])
    tensors = to_tensors(rows)
    card = prepared.ModelCard(2, (), tuple(map(str, model.constants)), "y", False, None, "e" in columns)
    counts = dict.fromkeys(prepared.FITTED_SPLITS, np.bincount(columns["arm"]) // 2)
    manifest = prepared.Manifest(card, 1, counts, estimand=estimand, doses=doses)
    outputs = calibration.calibrate(model, shards, manifest, None).predict(tensors, tensors["fold"])
    return {name: tensor.numpy() for name, tensor in outputs.items()}


def test_an_arm_that_ran_only_in_a_good_season_is_not_credited_with_the_season():
    in_season = np.arange(600) < 300
    arm = np.where(in_season, np.arange(600) % 3, np.arange(600) % 2)
    design = {"arm": arm, "outcome": 10.0 * in_season + arm, "propensity": np.where(in_season, 1 / 3, 1 / 2)}
    design[prepared.ARMS_OF_STRATUM] = np.where(in_season, 0b111, 0b011)
    for outcomes in calibrated(LinearModel([5, 6, 12]), np.zeros(600), **design).values():
        np.testing.assert_allclose(outcomes, [[5, 6, 7]] * 600, atol=1e-4)


@pytest.mark.parametrize("predicted_rows", [calibration.MAX_PREDICTED_ROWS, 0])
def test_scores_average_to_aipw_and_keep_their_differences(monkeypatch, predicted_rows):
    monkeypatch.setattr(calibration, "MAX_PREDICTED_ROWS", predicted_rows)
    random = np.random.default_rng(0)
    x, arm = random.normal(size=500), random.integers(2, size=500)
    y, propensity = x + 3 * arm + random.normal(size=500), (np.bincount(arm) / 500)[arm]
    outputs = calibrated(LinearModel([0, 0], [1, 1.5]), x, arm=arm, outcome=y, propensity=propensity)
    aipw = 0.5 * x.mean() + (y - 1.5 * x)[arm == 1].mean() - (y - x)[arm == 0].mean()
    np.testing.assert_allclose(np.diff(outputs[PREDICTED])[:, 0], aipw + 0.5 * (x - x.mean()), atol=1e-4)


def test_the_mean_scores_of_small_doses_are_drawn_to_one_curve():
    random, doses = np.random.default_rng(0), tuple(range(13))
    arm, errors = np.arange(1300) % 13, []
    for _ in range(8):
        design = {"arm": arm, "outcome": arm / 12 + random.normal(size=len(arm)), "propensity": np.full(1300, 1 / 13)}
        scores = [
            calibrated(LinearModel([0] * 13), 0 * arm, doses=given, **design)[PREDICTED][0] for given in ((), doses)
        ]
        errors.append([np.var(outcomes - np.arange(13) / 12) for outcomes in scores])
    apart, shared = np.mean(errors, axis=0)
    assert shared < 0.6 * apart


@pytest.mark.parametrize("estimand", ["all", "treated", "overlap"])
def test_observational_scores_average_to_the_estimand(estimand):
    random = np.random.default_rng(0)
    x = random.uniform(-2, 2, size=60_000)
    e = np.float32(1 / (1 + np.exp(1.5 - x)))
    arm = (random.random(len(x)) < e).astype(int)
    design = {"arm": arm, "outcome": x + (2 + x) * arm, "propensity": np.full(len(x), 0.5), "e": e}
    expected = np.average(2 + x, weights={"all": None, "treated": e, "overlap": e * (1 - e)}[estimand])
    scores = np.diff(calibrated(LinearModel([0, 0]), x, estimand, **design)[PREDICTED])
    assert scores.mean() == pytest.approx(expected, abs=0.12)


def test_probabilities_stay_in_range_without_changing_the_effect():
    outcomes = OutcomeFamily("logit").clip_outcomes(tf.constant([[-0.1, 0.1], [0.9, 1.2], [0.3, 0.2], [-0.2, 1.1]]))
    np.testing.assert_allclose(outcomes, [[0, 0.2], [0.7, 1], [0.3, 0.2], [0, 1]], atol=1e-6)
