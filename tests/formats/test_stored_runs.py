"""Today's code opens the runs that earlier formats stored, and gives the results that their own code gave."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from stored_runs import FEATURES, TRIAL, USES, night, unpack

import liftline
from liftline import recs, storage, uplift

ARCHIVES = sorted(Path(__file__).parent.glob("version-*.tar.xz"))
LABELS = ["metric", "arm", "model", "slice"]


@pytest.fixture(params=ARCHIVES, ids=lambda archive: archive.name.partition(".")[0])
def root(request, tmp_path):
    return unpack(request.param, tmp_path)


def expected(root, use, table):
    return pd.read_parquet(root / "expected" / use / f"{table}.parquet")


def assert_same_rows(found, stored):
    """Columns may have been added since. Floats may differ as they do between processors."""
    keys = [name for name in ("customer", "user", "rank") if name in stored]
    found, stored = (each.sort_values(keys, ignore_index=True) for each in (found[stored.columns], stored))
    pd.testing.assert_frame_equal(found, stored, rtol=1e-3, atol=1e-4)


def assert_same_estimates(found, stored):
    """Intervals may have been corrected since, and metrics added."""
    found, stored = (each.set_index(LABELS).value for each in (found, stored))
    pd.testing.assert_series_equal(found.reindex(stored.index), stored, rtol=1e-3, atol=1e-4)


def files_in(folder):
    """Without the random part of their names."""
    return sorted(re.sub(r"[0-9a-f]{32}", "", str(path.relative_to(folder))) for path in folder.rglob("*"))


def test_every_stored_folder_opens_whole(root):
    records = sorted(root.rglob("run.json"))
    assert len(records) >= 16
    for path in records:
        result, stored = liftline.Result(path.parent), json.loads(path.read_text())
        opened = result.to_dict()
        opened["inputs"] = [{name: file[name] for name in stored["inputs"][0]} for file in opened["inputs"]]
        assert {name: opened[name] for name in stored} == stored
        assert stored["verdict"] in str(result) and result._repr_html_()
        for name in stored["outputs"]:
            assert (path.parent / name).exists()
            if name != "report.html" and hasattr(liftline.Result, table := name.removesuffix(".csv")):
                assert len(getattr(result, table))


@pytest.mark.parametrize("run", ["uplift", "recs", "incremental"])
def test_a_stored_run_is_plotted(root, run):
    assert liftline.Result(root / run).plot().has_data()


@pytest.mark.parametrize(
    ("use", "tables"),
    [
        ("uplift score", ["scores"]),
        ("uplift target", ["targets", "assignments"]),
        ("uplift next night", ["targets", "assignments"]),
        ("uplift rollback", ["targets", "assignments"]),
        ("recs recommend", ["lists"]),
        ("recs next night", ["lists"]),
        ("recs rollback", ["lists"]),
        ("incremental recommend", ["lists"]),
    ],
)
def test_a_stored_model_serves_the_same_rows(root, use, tables):
    result = USES[use](root)
    for table in tables:
        assert_same_rows(getattr(result, table), expected(root, use, table))


def test_a_stored_recommender_is_evaluated_as_before(root):
    assert_same_estimates(USES["recs evaluate"](root).metrics, expected(root, "recs evaluate", "metrics"))


@pytest.mark.parametrize("job", ["mailer", "site"])
def test_a_finished_night_is_unchanged_when_run_again(root, job):
    folders = set((root / job).rglob("run.json"))
    assert [night(root, job, day).nights[0].state for day in (1, 2)] == ["unchanged", "unchanged"]
    assert set((root / job).rglob("run.json")) == folders


@pytest.mark.parametrize("use", ["uplift train", pytest.param("uplift train without ids", marks=pytest.mark.slow)])
def test_a_prepared_trial_is_finished_with_the_split_that_it_was_prepared_with(root, use):
    result, scores = USES[use](root), expected(root, use, "scores")
    held_out, stored = pd.read_parquet(Path(result.folder, "held_out")), expected(root, use, "held_out")
    exact = [name for name in stored if name.endswith("recency")]
    assert exact and sorted(held_out[exact[0]]) == sorted(stored[exact[0]])
    for arm in ("uplift_mail", "uplift_call"):  # training need not repeat on another processor
        assert np.corrcoef(result.scores[arm], scores[arm])[0, 1] > 0.98
    effects = (each.query("metric == 'effect'") for each in (result.metrics, expected(root, use, "metrics")))
    assert_same_estimates(*effects)


def test_a_prepared_log_is_finished_with_the_same_lists(root):
    lists, stored = USES["recs train"](root).lists, expected(root, "recs train", "lists")
    assert len(lists) == len(stored) and len(lists.merge(stored, on=["user", "item"])) > 0.98 * len(stored)


@pytest.mark.slow
def test_training_starts_from_a_stored_model(root, capfd):
    scores, stored = USES["uplift start"](root).scores, expected(root, "uplift start", "scores")
    assert "will not start from" not in capfd.readouterr().err
    for arm in ("uplift_mail", "uplift_call"):
        assert np.corrcoef(scores[arm], stored[arm])[0, 1] > 0.95


@pytest.mark.slow
def test_a_stored_retrained_model_is_retrained_again(root):
    assert night(root, "mailer", 9).nights[0].state == "published"
    (decision,) = (json.loads(path.read_text()) for path in root.glob("mailer/models/2027-01-09/*/decision.json"))
    assert decision["state"] == "promoted" and "models/2027-01-02" in decision["parent"]


def test_a_stored_check_is_continued_without_overwrite(root):
    result = uplift.prepare(root / "in/trial.parquet", **TRIAL, features=FEATURES, out=root / "uplift-checked")
    assert "prepared" in result.record.outputs


def test_every_file_of_a_stored_run_is_known_as_its_own(root):
    for path in root.rglob("run.json"):
        record = liftline.Result(path.parent).record
        assert record.written_files(str(path.parent)) == storage.files_in(str(path.parent), record.outputs)


def test_overwrite_replaces_a_stored_run_and_spares_the_users_files(root):
    options = {"user": "user", "item": "item", "model": "popularity"}
    mine = [root / name for name in ("uplift/scores/mine.parquet", "recs/model/mine.npz", "recs/lists/notes.txt")]
    for path in mine:
        path.write_text("mine")
    for out in ("recs", "uplift", "fresh"):
        recs.run(root / "in/clicks.parquet", **options, out=root / out, overwrite=True)
    for path in mine:
        assert path.read_text() == "mine"
        path.unlink()
    (root / "uplift/scores").rmdir()
    assert files_in(root / "recs") == files_in(root / "uplift") == files_in(root / "fresh")
