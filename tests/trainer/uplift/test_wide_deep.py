import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf
import tf_keras as keras

import liftline
from liftline.artifacts import prepared
from liftline.trainer.uplift import wide_deep
from liftline.trainer.uplift.data import to_tensors
from liftline.trainer.uplift.deep import DeepEnsemble
from liftline.trainer.uplift.design_matrix import DesignMatrix
from liftline.trainer.uplift.export import OUTCOMES, PREDICTED
from liftline.trainer.uplift.family import OutcomeFamily
from liftline.trainer.uplift.wide.sample import estimate_design_effect


def predictions(folder, features, arm, outcome, fold, tokens=1):
    """Train on shards of these rows, and predict them."""
    ones = np.ones(len(arm), np.float32)
    design = {"arm": arm, "outcome": outcome.astype(np.float32), "weight": ones, "propensity": ones / 2, "fold": fold}
    rows, counts = pa.record_batch(features | design), {}
    for split, half in zip(("train", "validation"), np.split(np.arange(len(arm)), 2), strict=True):
        (folder / split).mkdir()
        counts[split] = np.bincount(arm[half]).tolist()
        with pa.ipc.new_file(folder / split / "part.arrow", rows.schema) as shard:
            for bucket in np.array_split(half, prepared.SHUFFLE_BUCKETS):
                shard.write_batch(rows.take(bucket))
    keras.utils.set_random_seed(0)
    card = prepared.ModelCard(1, (), ("C", "T"), "y", False, None, False)
    model = wide_deep.WideDeepEnsemble(str(folder), prepared.Manifest(card, tokens, counts), np.random.default_rng(0))
    model.fit(100, lambda *_: None)
    return {name: tensor.numpy() for name, tensor in model.predict(to_tensors(rows), to_tensors(rows)["fold"]).items()}


@pytest.mark.parametrize("large", [pytest.param(prepared.MAX_CROSS_FITTED_ROWS, marks=pytest.mark.slow), 0])
def test_rare_tokens_are_learned_but_a_unit_is_never_predicted_from_its_own_rows(tmp_path, monkeypatch, large):
    monkeypatch.setattr(prepared, "MAX_CROSS_FITTED_ROWS", large)
    random, rows = np.random.default_rng(0), 12_000
    arm, shop, unit = random.integers(2, size=rows), random.integers(1, 300, rows), random.integers(300, 900, rows)
    of_token = random.normal(size=900)
    features = {
        prepared.CODES: pa.FixedSizeListArray.from_arrays(shop, 1),
        prepared.BAG.format(1): pa.LargeListArray.from_arrays(np.arange(rows + 1), unit),
    }
    outcome = arm * 2 * of_token[shop] + of_token[unit] + random.normal(size=rows)
    predicted = predictions(tmp_path, features, arm, outcome, unit % prepared.FOLDS, tokens=900)
    assert np.corrcoef(np.diff(predicted[PREDICTED])[:, 0], of_token[shop])[0, 1] > 0.85
    assert abs(np.corrcoef(predicted[OUTCOMES][:, 0], of_token[unit])[0, 1]) < 0.15


@pytest.mark.parametrize("only_in_effect", [False, True])
def test_numbers_that_are_codes_get_indicators_and_amounts_do_not(only_in_effect):
    random, rows = np.random.default_rng(0), 8000
    plan, store, age, arm = (random.integers(values, size=rows) for values in (4, 40, 60, 2))
    of_store = random.normal(size=40)[store] * (arm - 0.5 if only_in_effect else 1)
    outcome = of_store + np.sin(age / 10) + 2 * (age == 0) + random.normal(size=rows)
    dense = tf.constant(np.column_stack([plan, store, age]), tf.float32)
    sample = {prepared.DENSE: dense, prepared.OUTCOME: outcome, prepared.ARM: arm}
    matrix = DesignMatrix(sample, tokens=1)
    assert matrix.block_widths == (3, 0, 44, 0)
    indicators = {tuple(column > 0) for column in matrix(sample).numpy().T[3:]}
    assert indicators == {tuple(codes == code) for codes in (plan, store) for code in np.unique(codes)}


@pytest.mark.slow
def test_out_of_fold_scores_find_no_gain_where_the_effect_is_constant():
    z_scores = []
    for seed in range(30):
        random = np.random.default_rng(seed)
        x, treated = random.normal(size=(1500, 15)), random.integers(2, size=1500)
        model = liftline.UpliftModel(accept=["randomisation"])
        model.fit(x, x[:, 0] + 0.3 * treated + random.normal(size=1500), treated)
        gain = model.metrics_.query("metric == 'gain'").iloc[0]
        z_scores.append(1.96 * gain.value / (gain.high - gain.value))
    assert np.mean(z_scores) < 0.45 and np.sum(np.array(z_scores) > 1.96) <= 3


@pytest.mark.slow
def test_a_constant_outcome_has_no_uplift(tmp_path):
    features = {prepared.DENSE: pa.FixedSizeListArray.from_arrays(np.linspace(-1, 1, 300, dtype=np.float32), 1)}
    predicted = predictions(tmp_path, features, np.arange(300) % 2, np.full(300, 5), np.arange(300) % prepared.FOLDS)
    np.testing.assert_allclose(predicted[PREDICTED], 5, atol=0.01)


@pytest.mark.parametrize(
    ("sample", "link"),
    [([0, 0, 0, 120, -8], "log"), ([0, 1, 1, 9], "log"), ([9, 10, 11], "identity"), ([-1, 1, 2, 14], "identity")],
)
def test_only_skewed_outcomes_with_positive_means_get_a_log_link(sample, link):
    assert OutcomeFamily.infer(np.array(sample, np.float32), binary=False).link == link


def test_only_a_wild_outlier_is_winsorised():
    revenue = np.random.default_rng(0).lognormal(3.5, 1.5, 5000) * (np.arange(5000) % 10 == 0)
    assert OutcomeFamily.infer(revenue, binary=False).outcome_limits[1] > revenue.max()
    assert OutcomeFamily.infer(np.append(revenue, 1e7), binary=False).scale < 1.5 * revenue.mean()


@pytest.mark.parametrize("odd_share", [0.5, 0.7])
def test_each_of_two_members_meets_nearly_all_its_rows_and_some_in_every_batch(odd_share):
    fold = (np.random.default_rng(0).random(40_000) < odd_share).astype(np.int8)
    ones = np.ones(len(fold), np.float32)
    dense = pa.FixedSizeListArray.from_arrays(ones, 1)
    columns = {"arm": fold * 0, "outcome": ones, "weight": ones, "propensity": ones / 2, "fold": fold}
    rows = pa.record_batch({prepared.DENSE: dense} | columns)
    card = prepared.ModelCard(1, (), ("C", "T"), "y", False, None, False)
    manifest = prepared.Manifest(card, 1, dict.fromkeys(["train", "validation"], (10_000, 10_000)))
    network = DeepEnsemble(to_tensors(rows), manifest, OutcomeFamily("identity"), members=2)
    ordered = network.order_rows(rows, 1000)
    assert ordered["fold"].to_numpy().reshape(40, -1).mean(axis=1) == pytest.approx(odd_share, abs=0.06)
    for tower in network.towers:  # every row then has the same loss, so the mean shows the share that counted
        tower(network.backbone(to_tensors(rows)))
        tower.set_weights([0 * weight for weight in tower.get_weights()])
    batches = (to_tensors(ordered[at : at + 1000]) for at in range(0, 40_000, 1000))
    trained = [float(network.loss(batch, training=True)[0]) for batch in batches]
    assert trained == pytest.approx([float(network.loss(to_tensors(rows))[0])] * 40, rel=0.01)


@pytest.mark.parametrize(("shared_variance", "expected"), [(0.0, 1.0), (0.2, 1 + 49 * 0.2)])
def test_the_design_effect_is_a_little_above_kishs(shared_variance, expected):
    random, unit = np.random.default_rng(0), np.arange(20_000) // 50
    estimates = []
    for _ in range(50):
        of_unit, of_row = random.normal(size=400)[unit], random.normal(size=len(unit))
        residuals = np.sqrt(shared_variance) * of_unit + np.sqrt(1 - shared_variance) * of_row
        estimates.append(estimate_design_effect(residuals, unit % 2, unit // 2 % prepared.FOLDS, 50))
    assert expected <= np.mean(estimates) < 1.6 * expected
