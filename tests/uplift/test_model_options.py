"""`--minimize`, `--guardrails` and `--dose` in one run, from the model to its files, against a known truth."""

import shutil

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import liftline

DOSES = (5, 10, 20)
DESIGN = {"treatment": "discount", "control": "0", "outcome": "days_late", "id": "id", "features": "debt,age,region"}


def simulate(rows, seed):
    """Return a trial, and each row's reduction of the outcome and rise in complaints for one point of discount."""
    rng = np.random.default_rng(seed)
    debt, age, region = rng.normal(size=rows), rng.normal(size=rows), rng.choice(["north", "south"], rows)
    discount, benefit, harm = rng.choice((0, *DOSES), rows), 0.1 + 0.08 * debt, 0.02 * (region == "north")
    frame = pd.DataFrame({"id": np.arange(rows), "debt": debt, "age": age, "region": region, "discount": discount})
    frame["days_late"] = 30 + age - discount * benefit + rng.normal(size=rows)
    frame["complained"] = rng.random(rows) < 0.1 + discount * harm
    return frame, benefit, harm


TRIAL, BENEFIT, HARM = simulate(4000, seed=0)
NEW, NEW_BENEFIT, NEW_HARM = simulate(500, seed=1)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    liftline.uplift.run(TRIAL, **DESIGN, minimize=True, guardrails="complained", dose=True, out=out)
    return out


@pytest.fixture(scope="module")
def new_scores(run, tmp_path_factory):
    out = tmp_path_factory.mktemp("scores")
    liftline.uplift.score(run, NEW, explain=5, out=out)
    return pd.read_parquet(out / "scores").sort_values("id")


def rmse(predicted, truth):
    return np.sqrt(np.mean((np.asarray(predicted) - truth) ** 2))


@pytest.mark.parametrize("prefix", ["", "out_of_fold_"])
def test_uplift_is_the_reduction_and_a_guardrails_effect_keeps_its_sign(run, prefix):
    scores = pd.read_parquet(run / "scores").sort_values("id")
    for dose in DOSES:
        assert rmse(scores[f"{prefix}uplift_{dose}"], dose * BENEFIT) < 0.25
        assert rmse(scores[f"{prefix}effect_complained_{dose}"], dose * HARM) < 0.07
    assert rmse(scores[f"{prefix}baseline"], 30 + TRIAL.age) < 0.25
    assert rmse(scores[f"{prefix}baseline_complained"], 0.1) < 0.05
    assert (scores[f"{prefix}best_arm"][BENEFIT > 0.1] == "20").mean() > 0.95


def test_held_out_rows_have_the_guardrails_out_of_fold_effects(run):
    scores, held_out = pd.read_parquet(run / "scores"), pd.read_parquet(run / "held_out")
    stored = np.sort(held_out.effect_complained_20)
    np.testing.assert_array_equal(stored, np.sort(scores.out_of_fold_effect_complained_20))
    assert not np.allclose(stored, np.sort(scores.effect_complained_20), atol=1e-4)


def test_new_rows_get_the_same_columns_from_the_command_and_from_the_saved_model(run, new_scores):
    assert rmse(new_scores.uplift_20, 20 * NEW_BENEFIT) < 0.25
    assert rmse(new_scores.effect_complained_20, 20 * NEW_HARM) < 0.07
    model = tf.saved_model.load(str(run / "model"))
    tensors = {"debt": np.float32(NEW.debt), "age": np.float32(NEW.age), "region": list(NEW.region)}
    served = model.signatures["serving_default"](**{name: tf.constant(values) for name, values in tensors.items()})
    for name in ("uplift_5", "baseline", "effect_complained_10", "baseline_complained"):
        np.testing.assert_allclose(served[name], new_scores[name], atol=1e-5)


def test_the_reasons_name_the_true_cause_with_its_direction_and_add_up(new_scores):
    truth = 20 * 0.08 * (NEW.debt - TRIAL.debt.mean())
    clear = ((truth.abs() > 0.5) & (NEW_BENEFIT > 0.05)).to_numpy()
    assert (new_scores.reason_1[clear] == "debt").all()
    assert rmse(new_scores.contribution_1[clear], truth[clear]) < 0.25
    contributions = new_scores.filter(like="contribution_")
    assert contributions.shape[1] == 3 and (np.diff(contributions.abs(), axis=1) <= 0).all()
    np.testing.assert_allclose(new_scores.reference_uplift + contributions.sum(axis=1), new_scores.uplift, atol=1e-4)


def test_the_interval_of_like_scores_covers_their_true_mean(new_scores):
    groups = new_scores.assign(truth=20 * NEW_BENEFIT).groupby(["similar_low_20", "similar_high_20"]).truth.mean()
    covered = [low < truth < high for (low, high), truth in groups.items()]
    assert len(covered) >= 5 and np.mean(covered) >= 0.7


def test_a_row_is_explained_alike_alone_by_the_estimator_and_by_a_model_without_its_run(run, new_scores, tmp_path):
    row, expected = NEW[:1], new_scores.iloc[0]
    model = liftline.UpliftModel.load(run)
    assert model.minimize and model.dose
    explained = model.explain(row).iloc[0]
    assert explained[expected.reason_1] == pytest.approx(expected.contribution_1, abs=1e-4)
    with pytest.raises(liftline.UsageError, match="`arm` must be one of"):
        model.explain(row, arm="0")
    with pytest.warns(UserWarning, match="no values of 'region'"):
        moved = liftline.UpliftModel.load(shutil.copytree(run / "model", tmp_path / "moved")).explain(row).iloc[0]
    np.testing.assert_allclose(moved, explained, atol=0.2)


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["observational", "plain", "warm"])
def test_guardrails_are_modelled_in_every_kind_of_run(run, variant, tmp_path):
    options = {"observational": {"observational": True}, "plain": {"model": "plain", "epochs": 8}}
    trial = simulate(2500, seed=2)[0].assign(tags=lambda rows: [[region] for region in rows.region], refund=0.0)
    trial.loc[:2, "refund"] = -20  # too rare to model, which must do no harm
    design = DESIGN | {"features": "debt,age,region,tags", "guardrails": "complained,refund"}
    more = options.get(variant, {"start": run})
    result = liftline.uplift.run(trial, **design, minimize=True, dose=True, **more, out=tmp_path / "run")
    scores = liftline.uplift.score(result, trial[:300], explain=2, out=tmp_path / "scores").scores.sort_values("id")
    assert rmse(scores.effect_complained_20, 0.4 * (trial.region[:300] == "north")) < 0.1
    assert np.corrcoef(scores.uplift_20, trial.debt[:300])[0, 1] > 0.8 and scores.reason_1.mode()[0] == "debt"
    assert scores.effect_refund_20.abs().max() < 0.5
