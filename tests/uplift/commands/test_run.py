"""`uplift run` and its stages, from the files that go in to the folder that comes out."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

import liftline
from liftline import Trial, UsageError, uplift
from liftline.artifacts.trial import Split
from liftline.uplift.batches import TrialBatch
from support import figure, sorted_gain

TRIAL = Trial("group", "holdout", "bought", "customer")


def test_a_run_finds_the_true_effects(finished, trial):
    scores = finished.scores
    names = ["uplift_offer", "uplift", "best_arm", "baseline"]
    assert list(scores) == ["customer", *names, *(f"out_of_fold_{name}" for name in names)]
    assert np.corrcoef(scores.out_of_fold_uplift, trial.uplift)[0, 1] > 0.75
    assert scores.customer.tolist() == trial.table["customer"].to_pylist()
    assert np.corrcoef(scores.uplift, trial.uplift)[0, 1] > 0.8
    assert np.abs(scores.baseline - trial.baseline).mean() < 0.025
    assert finished.verdict.splitlines()[1].startswith("Targeting by the model beats random")
    page = Path(finished.report).read_text()
    assert "Persuadables" in page and "(others: " in page and "Uplift by past_spend" in page and "two_tower" not in page


def assert_gain_is_of(result, scores, frame):
    gain = figure(result, "gain")
    expected = sorted_gain(scores.to_numpy(), (frame.group == "offer").to_numpy(), frame.bought.to_numpy())
    assert abs(gain.value - expected) < 0.01 * (gain.high - gain.low)


def test_a_small_trial_trains_on_all_rows_and_is_evaluated_by_their_out_of_fold_scores(finished, trial, tmp_path):
    frame, scores = trial.table.to_pandas(), finished.scores
    rates = frame.groupby("group").bought.mean()
    assert figure(finished, "effect").value == pytest.approx(rates["offer"] - rates["holdout"])
    assert_gain_is_of(finished, scores.out_of_fold_uplift, frame)
    assert [finished.record.rows[part.name.lower()] for part in Split] == pytest.approx([51_000, 9000, 0], rel=0.03)
    held_out = pd.read_parquet(Path(finished.folder, "held_out"))
    assert sorted(held_out.uplift) == sorted(scores.out_of_fold_uplift) != sorted(scores.uplift)
    assert "held out in turn" in finished.verdict

    options = {"score": "uplift", "treatment": "arm", "control": "holdout", "outcome": "outcome", "id": "unit"}
    as_if_fresh = uplift.evaluate(held_out[["uplift", "arm", "outcome", "unit"]], **options, out=tmp_path)
    for metric, variance_ratio in (("gain", 2), ("uplift_at_30", 1.7), ("uplift_at_100", 1)):
        widened, plain = (figure(result, metric) for result in (finished, as_if_fresh))
        assert ((widened.high - widened.low) / (plain.high - plain.low)) ** 2 == pytest.approx(variance_ratio, rel=0.01)


@pytest.mark.slow
def test_a_warm_start_keeps_the_test_quarter_and_learns_from_the_member_that_left_it_out(finished, trial, tmp_path):
    from liftline.uplift.scorer import Scorer

    table = trial.table[:4000]
    (batch,) = table.to_batches()
    split = TrialBatch.from_batch(batch, TRIAL).split(TRIAL)
    test = split == Split.TEST
    teacher = Scorer(f"{finished.folder}/model", TRIAL)(batch).cross_fitted["outcomes"]
    np.testing.assert_allclose(teacher[test, 0], finished.scores.out_of_fold_baseline[:4000][test], atol=1e-6)

    result = uplift.run(table, **trial.options, start=finished.folder, out=tmp_path)
    assert [result.record.rows[part.name.lower()] for part in Split] == np.bincount(split).tolist()
    assert_gain_is_of(result, result.scores.uplift[test], table.to_pandas()[test])
    assert "out_of_fold_uplift" not in result.scores and "held out in turn" not in result.verdict


def test_the_folder_has_the_promised_files(finished):
    folder = Path(finished.folder)
    assert list(finished.metrics) == ["metric", "arm", "model", "slice", "value", "low", "high"]
    assert list(finished.curve)[:7] == ["arm", "model", "fraction", "n", "incremental", "low", "high"]
    record = json.loads((folder / "run.json").read_text())
    assert record["format_version"] == 2 and record["rows"]["read"] == record["rows"]["scored"] == 60_000
    assert list(record["timings"]) == ["check", "prepare", "train", "score", "explain"]
    assert not list(folder.glob("_*"))
    assert not re.search(r"<script|<link|(src|href)=\"[^#]", (folder / "report.html").read_text())


def test_the_stages_one_at_a_time_equal_the_run(finished, trial, tmp_path):
    options = {**trial.options, "out": tmp_path / "run"}
    assert "passed its checks" in uplift.check(trial.table, **options).verdict
    with pytest.raises(UsageError, match="prepare` first"):
        uplift.train(tmp_path / "run")
    uplift.prepare(trial.table, **options)
    moved = shutil.move(tmp_path / "run", tmp_path / "moved")
    staged = uplift.train(moved)
    pd.testing.assert_frame_equal(staged.scores, finished.scores, atol=1e-5)
    with pytest.raises(UsageError, match="--overwrite"):
        uplift.train(moved)


def test_order_and_files_change_neither_split_nor_scores(finished, trial, tmp_path):
    backwards = trial.table.take(np.arange(60_000)[::-1])
    for number, batch in enumerate(backwards.to_batches(15_000)):
        pyarrow.csv.write_csv(batch, tmp_path / f"{number}.csv")
    prepared = uplift.prepare(tmp_path / "*.csv", **trial.options, out=tmp_path / "prepared")
    assert prepared.record.rows.items() <= finished.record.rows.items()
    assert figure(prepared, "effect").equals(figure(finished, "effect"))
    scores = uplift.score(finished.folder, tmp_path / "*.csv", out=tmp_path / "scored").scores
    np.testing.assert_allclose(scores.uplift[::-1], finished.scores.uplift, atol=1e-6)
    pyarrow.csv.write_csv(backwards[:9], tmp_path / "0.csv")
    with pytest.raises(UsageError, match="has changed"):
        uplift.train(tmp_path / "prepared")


def test_unseen_categories_are_scored_and_counted(finished, tmp_path):
    path = tmp_path / "new.csv"
    header = "customer,days_since_order,past_spend,age,region,member,note\n"
    path.write_text(header + "007,5,90,40,north,yes,a\n9223372036854775809,5,90,40,APAC,no,\n,,,,,,c\n")
    model = shutil.copytree(Path(finished.folder) / "model", tmp_path / "model [copy]")
    scored = uplift.score(model, path, keep="note", out=tmp_path / "scored")
    assert scored.record.unseen == {"region": 1}
    assert scored.scores.customer.fillna("").tolist() == ["007", "9223372036854775809", ""]
    assert np.isfinite(scored.scores[["uplift", "baseline"]]).all(axis=None) and "note" in scored.scores


def test_a_second_scoring_leaves_no_stale_shard_and_a_failed_one_loses_nothing(finished, trial, tmp_path):
    out = tmp_path / "out"
    uplift.score(finished.folder, trial.table[:50], out=out)
    (out / "notes.txt").write_text("mine")
    with pytest.raises(UsageError, match="--overwrite"):
        uplift.score(finished.folder, trial.table[:7], out=out)
    with pytest.raises(UsageError, match="'age' should hold plain numbers"):
        bad = trial.table[:7].set_column(3, "age", pa.array(["old"] * 7))
        uplift.score(finished.folder, bad, out=out, overwrite=True)
    assert len(liftline.Result(out).scores) == 50
    assert len(uplift.score(finished.folder, trial.table[:7], id="", out=out, overwrite=True).scores.row) == 7
    assert sorted(path.name for path in out.iterdir()) == ["notes.txt", "run.json", "scores"]


@pytest.mark.slow
def test_unequal_arms_with_equal_rates_give_no_uplift(tmp_path):
    frame = pd.DataFrame({"arm": ["T"] * 900 + ["C"] * 100, "y": [1] * 90 + [0] * 810 + [1] * 10 + [0] * 90, "x": 1})
    result = uplift.run(frame, treatment="arm", control="C", outcome="y", features=["x"], out=tmp_path)
    assert figure(result, "effect").value == 0
    assert abs(result.scores.uplift.mean()) < 0.04
    assert result.verdict.count("No evidence") == 2


@pytest.mark.slow
def test_several_arms_amounts_lists_odd_names_and_a_test_set(tmp_path):
    random, rows = np.random.default_rng(0), 16_000
    arm, (likes_tea, heavy) = np.sort(random.integers(3, size=rows)), random.random((2, rows)) < 0.5
    effects = np.stack([np.zeros(rows), 40 * likes_tea - 10, 40 * heavy - 10])
    table = pa.table(
        {
            "Arm": np.array(["none", "=mail <b>", "10% off/$x$"])[arm],
            "spend €": 500 + effects[arm, np.arange(rows)] + 20 * random.normal(size=rows),
            "Bought so far": [["milk", "tea"] if likes else ["milk"] for likes in likes_tea],
            "0/basket": pa.array([[("kg", 9.0 * flag)] for flag in heavy], pa.map_(pa.string(), pa.float64())),
            "prices": [[1.0] * (row % 3) for row in range(rows)],
        }
    )
    test = np.arange(rows) % 4 == 0
    pq.write_table(table.filter(test), tmp_path / "test.parquet")
    options = {"treatment": "arm", "control": "none", "outcome": "spend €", "features": table.column_names[2:]}
    result = uplift.run(table.filter(~test), **options, test=tmp_path / "test.parquet", out=tmp_path / "run")
    scores, truth = result.scores, np.concatenate([effects[1:, ~test], effects[1:, test]], axis=1)
    assert result.record.rows["test"] == 4000 and list(scores)[:2] == ["file", "row"]
    assert np.abs(scores[["uplift_=mail <b>", "uplift_10% off/$x$"]].to_numpy().T - truth).mean() < 3
    assert (scores.best_arm[truth[0] > truth[1]] == "=mail <b>").all() and (scores.uplift[truth.max(0) < 0] < 0).all()
    assert figure(result, "gain", arm="=mail <b>").low > 0
    assert ",'=mail <b>," in (tmp_path / "run" / "metrics.csv").read_text()
    assert "<b>" not in Path(result.report).read_text()


@pytest.mark.slow  # `make check-install` runs the demo too
def test_the_demo_shows_the_truth_inside_its_intervals(tmp_path):
    demos = liftline.demo(out=tmp_path)
    result, true_ndcg = demos.uplift, demos.recs.metrics.query("metric == 'true_ndcg'").value.tolist()
    assert true_ndcg == sorted(true_ndcg, reverse=True) and len(true_ndcg) == 3
    for metric in ("effect", "gain", "uplift_at_30"):
        assert figure(result, metric).low < figure(result, f"true_{metric}").value < figure(result, metric).high
    assert "the truth is known" in Path(result.report).read_text()


@pytest.mark.slow
def test_several_workers_with_retried_bundles_give_the_same_results(finished, trial, tmp_path):
    for number, batch in enumerate(trial.table.to_batches(20_000)):
        pyarrow.csv.write_csv(batch, tmp_path / f"{number}.csv")
    retried = ["--direct_num_workers=2", "--direct_runner_bundle_repeat=1"]
    scored = uplift.score(
        finished.folder, tmp_path / "*.csv", keep="group,bought", out=tmp_path / "a", beam_args=retried
    )
    assert len(list((tmp_path / "a" / "scores").iterdir())) > 1
    assert sorted(scored.scores.customer.astype(int)) == finished.scores.customer.tolist()
    options = {"score": "uplift", "treatment": "group", "control": "holdout", "outcome": "bought", "id": "customer"}
    one, many = (
        uplift.evaluate(tmp_path / "a" / "scores", **options, out=tmp_path / name, beam_args=arguments)
        for name, arguments in (("b", ()), ("c", retried))
    )
    pd.testing.assert_frame_equal(one.metrics, many.metrics)


def test_a_trained_run_is_replaced_only_by_another_and_is_no_recs_run(finished, trial):
    with pytest.raises(UsageError, match="holds a trained run"):
        uplift.score(finished.folder, trial.table, out=finished.folder, overwrite=True)
    with pytest.raises(UsageError, match="written by `liftline uplift run`"):
        liftline.recs.recommend(finished.folder, out=f"{finished.folder}/lists")


def test_a_checked_folder_goes_on_to_be_prepared(trial, tmp_path):
    pq.write_table(trial.table[:2000], path := tmp_path / "trial.parquet")
    options = {**trial.options, "segments": "member,age", "strata": "region", "out": tmp_path / "run"}
    checked = uplift.check(path, **options)
    metrics, prepared = checked.metrics, uplift.prepare(path, **options)
    assert prepared.record.timings["check"] == checked.record.timings["check"]
    assert "member=true" in set(metrics.slice)
    pd.testing.assert_frame_equal(prepared.metrics, metrics)
