import sys

import pandas as pd
import pytest

import clouds
import liftline
from liftline import storage
from liftline.errors import StorageFault, UsageError


@pytest.fixture
def s3(monkeypatch):
    with clouds.s3_bucket(monkeypatch) as path:
        yield path


def test_empty_files_are_written_copied_moved_and_removed(s3):
    storage.write(f"{s3}/a/empty[1]", "")
    storage.copy_folder(f"{s3}/a", f"{s3}/b")
    storage.move(f"{s3}/b", f"{s3}/c")
    storage.remove(f"{s3}/a/empty[1]")
    assert storage.sizes(s3) == {"c/empty[1]": 0} and storage.read(f"{s3}/c/empty[1]") == b""
    with pytest.raises(FileNotFoundError):
        storage.read(f"{s3}/a/empty[1]")
    with pytest.raises(StorageFault, match="NoSuchBucket"):
        storage.write(f"{s3}-not/a", "text")


def test_without_boto3_the_extra_is_named(monkeypatch, tmp_path, no_sockets):
    monkeypatch.setitem(sys.modules, "boto3", None)
    with pytest.raises(UsageError, match=r"pip install '\.\[s3\]'"):
        liftline.recs.propensities("s3://shop/clicks", user="user", item="item", out=tmp_path)


def test_a_command_reads_from_s3_and_replaces_its_results_there(s3, tmp_path):
    clicks, options = liftline.simulate.clicks(200, 100, 1500).table, {"user": "user", "item": "item"}
    storage.write_parquet(f"{s3}/clicks/a.parquet", clicks[:500])
    liftline.recs.propensities(f"{s3}/clicks", **options, out=f"{s3}/out")
    storage.write_parquet(f"{s3}/clicks/b.parquet", clicks[500:])
    remote = liftline.recs.propensities(f"{s3}/clicks", **options, out=f"{s3}/out", overwrite=True)
    local = liftline.recs.propensities(clicks, **options, out=tmp_path)
    pd.testing.assert_frame_equal(remote.propensities, local.propensities)
    assert storage.sizes(f"{s3}/out").keys() == storage.sizes(str(tmp_path)).keys()


@pytest.mark.slow
def test_an_uplift_run_and_its_campaign_on_s3_equal_the_local_ones(s3, tmp_path):
    trial = liftline.simulate.trial(4000)
    storage.write(data := f"{s3}/trial.csv", trial.table.to_pandas().to_csv(index=False))
    found = []
    for folder in (s3, tmp_path):
        run = liftline.uplift.run(data, **trial.options, model="plain", epochs=1, out=f"{folder}/run")
        campaign = liftline.uplift.target(run.folder, data, value=9, count=50, csv=True, out=f"{folder}/campaign")
        found.append((run.metrics, campaign.targets))
    for remote, local in zip(*found, strict=True):
        pd.testing.assert_frame_equal(remote, local)


@pytest.mark.slow
def test_recommendations_are_prepared_trained_and_listed_on_s3(s3):
    storage.write_parquet(f"{s3}/clicks.parquet", liftline.simulate.clicks(200, 100, 1500).table)
    liftline.recs.prepare(f"{s3}/clicks.parquet", user="user", item="item", out=f"{s3}/run")
    users = liftline.recs.train(f"{s3}/run", model="wmf").lists["user"].nunique()
    assert len(liftline.recs.recommend(f"{s3}/run", k=2, out=f"{s3}/lists").lists) == 2 * users
