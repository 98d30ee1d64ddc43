"""`UpliftModel` at work: fitted, scored, saved and used by scikit-learn and by the commands."""

import copy
import gc
import os
import pathlib
import pickle
import random
import shutil
import tempfile
import weakref

import numpy as np
import pandas as pd
import polars as pl
import pytest
import sklearn
import tensorflow as tf
from sklearn.model_selection import GridSearchCV, KFold, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from stored_runs import unpack

import liftline
from liftline import UpliftModel, UsageError, gain_score, gain_scorer
from liftline.stats.uplift.policy import POLICY


def simulate(rows, seed=0):
    """Return the features, the outcome, the treatment and the true uplift, whose mean is 1."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(
        {
            "age": rng.normal(size=rows),
            "spend": np.where(rng.random(rows) < 0.1, np.nan, rng.lognormal(size=rows)),
            "region": rng.choice(["north", "south"], rows),
        },
        pd.Index(rng.permutation(rows) + 1000, name="customer"),
    )
    uplift, treated = X.age + 2.0 * (X.region == "north"), pd.Series(rng.integers(2, size=rows), X.index)
    return X, X.age + treated * uplift + rng.normal(size=rows), treated, uplift


X, Y, T, UPLIFT = simulate(2000)
NEW_X, NEW_Y, NEW_T, NEW_UPLIFT = simulate(2000, seed=1)


def rmse(predicted, truth):
    return np.sqrt(np.mean((predicted - truth) ** 2))


@pytest.fixture(scope="module")
def model():
    return UpliftModel().fit(X, Y, T)


@pytest.fixture(scope="module")
def saved(model, tmp_path_factory):
    model.save(folder := tmp_path_factory.mktemp("saved"))
    return folder


def test_it_finds_the_effects_from_all_rows_and_keeps_the_index(model):
    predicted = model.predict(NEW_X)
    assert predicted.index.equals(NEW_X.index) and model.oof_uplift_.index.equals(X.index)
    assert max(rmse(predicted, NEW_UPLIFT), rmse(model.oof_uplift_, UPLIFT)) < NEW_UPLIFT.std() / 3
    assert not np.allclose(model.oof_uplift_, model.predict(X), atol=1e-4)
    low, high = model.effect_interval_
    assert abs(model.effect_ - UPLIFT.mean()) < high - low < 0.3
    assert model.metrics_.query("metric == 'rows'").value.sum() == len(X)
    gain = model.metrics_.query("metric == 'gain'").iloc[0]
    assert gain.low > 0 and gain.value == pytest.approx(gain_score(Y, model.oof_uplift_, T), rel=0.01)
    assert (model.control_, model.arms_, list(model.feature_names_in_)) == ("0", ["1"], list(X))


def test_any_form_of_the_same_rows_gets_the_same_scores(model):
    expected = model.predict(NEW_X).to_numpy()
    np.testing.assert_array_equal(model.predict(NEW_X.assign(other=object()).iloc[:, ::-1]), expected)
    np.testing.assert_array_equal(model.predict(pl.from_pandas(NEW_X)), expected)
    with pytest.warns(UserWarning, match="matched by position"):
        np.testing.assert_array_equal(model.predict(NEW_X.to_numpy()), expected)
    np.testing.assert_allclose(model.predict(NEW_X[:1]), expected[:1], atol=1e-5)
    assert model.predict(NEW_X[:0]).empty
    with pytest.warns(UserWarning, match="100% of the rows have a category in 'region'"):
        model.predict(NEW_X.assign(region=1))
    with pytest.raises(UsageError, match="'age' should hold plain numbers"):
        model.predict(NEW_X.assign(age="old"))


def test_a_fit_is_repeatable_and_leaves_nothing_behind(model, tmp_path, monkeypatch, capfd, recwarn):
    def draws():
        return random.random(), np.random.random(), float(tf.random.uniform([]))  # noqa: NPY002

    def seed():
        random.seed(1), np.random.seed(1), tf.random.set_seed(1)  # noqa: NPY002

    monkeypatch.chdir(tmp_path), monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    seed()
    expected = draws(), draws()
    seed()
    first = draws()
    again = UpliftModel().fit(pl.from_pandas(X), Y.tolist(), T.to_numpy())
    np.testing.assert_array_equal(again.predict(NEW_X), model.predict(NEW_X))
    assert (first, draws()) == expected
    assert not os.listdir(tmp_path) and capfd.readouterr() == ("", "") and not recwarn

    network = weakref.ref(again._run._fit.model.model.network)
    del again
    gc.collect()
    assert network() is None


@pytest.mark.slow
def test_fits_in_a_loop_leave_no_graphs():
    def count_graphs():
        gc.collect(), gc.collect()
        return sum(issubclass(type(found), tf.Graph) for found in gc.get_objects())

    before = count_graphs()
    UpliftModel(epochs=1).fit(X, Y, T).predict(X)
    assert count_graphs() <= before


def test_copies_and_loaded_models_give_the_same_results(model, saved, tmp_path):
    shutil.copytree(saved, tmp_path / "first")
    loaded = UpliftModel.load(tmp_path / "first")
    shutil.rmtree(tmp_path / "first")
    loaded.save(tmp_path / "second")
    for other in (
        copy.deepcopy(model),
        pickle.loads(pickle.dumps(model)),
        loaded,
        UpliftModel.load(tmp_path / "second"),
    ):
        pd.testing.assert_frame_equal(other.predict_scores(NEW_X), model.predict_scores(NEW_X), atol=1e-6)
        assert other.effect_interval_ == pytest.approx(model.effect_interval_) and other.findings_ == model.findings_


def test_the_commands_take_what_it_saves(model, saved, tmp_path):
    rows = NEW_X.reset_index()
    scores = liftline.uplift.score(saved, rows, id="customer", out=tmp_path / "scored").scores.set_index("customer")
    np.testing.assert_allclose(scores.uplift[NEW_X.index], model.predict(NEW_X), atol=1e-6)
    with pytest.raises(UsageError, match="'age'"):
        liftline.uplift.score(saved, rows.assign(age=rows.age * 100 + 4000), out=tmp_path / "drifted")

    campaign = liftline.uplift.target(saved, rows, id="customer", value=1, cost=1, out=tmp_path / "campaign")
    profit = campaign.metrics.query(f"metric == 'profit' and model == '{POLICY}'").iloc[0]
    assert abs(profit.value - (NEW_UPLIFT[campaign.targets.customer] - 1).sum()) < profit.high - profit.low < 1000


def test_what_it_saves_has_a_report_and_the_design(saved):
    result = liftline.Result(saved)
    assert result.verdict and os.path.exists(result.report) and len(result.curve)
    assert {"treatment": "treatment", "cluster": None, "seed": 0}.items() <= result.record.settings.items()


@pytest.mark.slow
def test_the_plain_model_is_cross_fitted_and_calibrated_too():
    model = UpliftModel(model="plain").fit(X, Y, T)
    assert np.corrcoef(model.oof_uplift_, UPLIFT)[0, 1] > 0.5
    assert model.predict(X).mean() == pytest.approx(model.effect_, abs=0.01)


def test_saving_replaces_only_an_earlier_run_and_only_if_asked(model, tmp_path):
    (tmp_path / "run").mkdir(), (tmp_path / "other/model").mkdir(parents=True)
    (tmp_path / "run/notes.txt").write_text("mine"), (tmp_path / "other/model/saved_model.pb").write_text("mine")
    model.save(tmp_path / "run")
    with pytest.raises(UsageError, match="pass `overwrite=True`"):
        model.save(tmp_path / "run")
    model.save(tmp_path / "run", overwrite=True)
    with pytest.raises(UsageError, match="which no run there recorded"):
        model.save(tmp_path / "other", overwrite=True)
    assert (tmp_path / "run/notes.txt").read_text() == (tmp_path / "other/model/saved_model.pb").read_text() == "mine"
    with pytest.raises(UsageError, match="holds no finished run"):
        UpliftModel.load(tmp_path / "other")


def test_it_loads_a_run_and_a_model_that_was_moved_out_of_one(finished, trial, tmp_path):
    rows = trial.table[:500].to_pandas()
    expected = finished.scores.set_index("customer").uplift[rows.customer]
    shutil.copytree(f"{finished.folder}/model", tmp_path / "moved")
    of_run, moved = UpliftModel.load(finished), UpliftModel.load(tmp_path / "moved")
    for loaded in (of_run, moved):
        np.testing.assert_allclose(loaded.predict(rows), expected, atol=1e-6)
    assert of_run.effect_ == finished.metrics.query("metric == 'effect_adjusted'").value.item()
    assert np.isnan(moved.effect_) and moved.control == "holdout"


def test_its_score_is_the_gain_of_its_predictions(model):
    expected = pytest.approx(gain_score(NEW_Y, model.predict(NEW_X), NEW_T))
    assert model.score(NEW_X, NEW_Y, NEW_T) == gain_scorer(model, NEW_X, np.column_stack([NEW_Y, NEW_T])) == expected
    with pytest.raises(UsageError, match="but the model has '1'"):
        model.score(NEW_X, NEW_Y, NEW_T * 2)


@pytest.mark.slow
def test_a_pipeline_is_cross_validated_with_routing_and_without():
    pipeline, numbers = make_pipeline(StandardScaler(), UpliftModel(epochs=3)), X[["age", "spend"]]
    one_split = {"cv": [next(KFold(2).split(X))], "error_score": "raise"}
    plain = cross_validate(pipeline, numbers, pd.concat([Y, T], axis=1), **one_split)
    with sklearn.config_context(enable_metadata_routing=True):
        search = GridSearchCV(pipeline, {"upliftmodel__epochs": [3]}, scoring=gain_scorer, refit=False, **one_split)
        search.fit(numbers, Y, treatment=T)
    assert plain["test_score"][0] == search.best_score_ > 0.1


@pytest.mark.slow
def test_several_arms_with_strata_get_a_column_each():
    rng = np.random.default_rng(2)
    late = rng.random(len(X)) < 0.5
    arm = np.where(late, rng.choice([0, 2, 10], len(X), p=[0.2, 0.4, 0.4]), rng.choice([0, 2, 10], len(X)))
    y = arm / 2 + 5 * late + rng.normal(size=len(X))
    model = UpliftModel(epochs=5).fit(X, y, arm, strata=late)
    assert model.predict(X).mean().to_dict() == pytest.approx({"uplift_2": 1, "uplift_10": 5}, abs=0.5)
    assert model.effect_ == pytest.approx([1, 5], abs=0.3) and model.oof_uplift_.shape == (len(X), 2)
    assert abs(model.score(X, y, arm, strata=late)) < 0.2
    with pytest.raises(UsageError, match="a gain without them would be biased"):
        model.score(X, y, arm)


@pytest.mark.slow
def test_an_observational_study_is_adjusted_for_its_confounder():
    def confounded(features, uplift, seed):
        rng = np.random.default_rng(seed)
        treated = rng.random(len(features)) < 1 / (1 + np.exp(-features.age))
        return features, 3 * features.age + treated * uplift + rng.normal(size=len(features)), treated

    model = UpliftModel(observational=True).fit(*confounded(X, UPLIFT, 3))
    assert model.effect_ == pytest.approx(UPLIFT.mean(), abs=0.3)  # the raw difference is over 3
    assert rmse(model.oof_propensity_, 1 / (1 + np.exp(-X.age))) < 0.1
    ranked = NEW_UPLIFT.to_numpy()[np.argsort(-model.predict(NEW_X).to_numpy())]
    true_gain = np.mean(np.cumsum(ranked - ranked.mean())) / len(ranked)
    assert model.score(*confounded(NEW_X, NEW_UPLIFT, 4)) == pytest.approx(true_gain, abs=0.07)


def test_it_loads_a_run_of_format_1_and_saves_it_again(tmp_path):
    root = unpack(pathlib.Path(__file__).parents[2] / "formats/version-1.tar.xz", tmp_path)
    UpliftModel.load(root / "uplift").save(root / "again")
    rows = pd.read_parquet(root / "in/customers/2027-01-01").set_index("customer")
    expected = pd.read_parquet(root / "expected/uplift score/scores.parquet").set_index("customer")
    predicted = UpliftModel.load(root / "again").predict(rows)
    np.testing.assert_allclose(predicted, expected.loc[rows.index, predicted.columns], atol=1e-4)
