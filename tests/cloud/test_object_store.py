import gzip

import pandas as pd
import pytest

import clouds
import liftline
from liftline import storage


@pytest.fixture(params=[clouds.bucket, clouds.third_party_bucket])
def any_bucket(request, monkeypatch):
    with request.param(monkeypatch) as path:
        yield path


def test_files_are_found_moved_and_removed_without_touching_their_neighbours(any_bucket):
    bucket = any_bucket
    for name in ("run/a", "run/in/b", "run2/c", "run.txt"):
        storage.write(f"{bucket}/{name}", name)
    storage.move(f"{bucket}/run", f"{bucket}/moved")
    storage.remove(f"{bucket}/run")
    storage.remove(f"{bucket}/moved/in")
    assert [file.path.removeprefix(bucket) for file in storage.find(bucket)] == ["/moved/a", "/run.txt", "/run2/c"]
    with pytest.raises(liftline.UsageError, match="No file matches"):
        storage.find(f"{bucket}/ru")
    assert list(map(bytes, storage.read_ranges([(f"{bucket}/run.txt", 1, 5)]))) == [b"un.t"]
    for read in (storage.read, storage.open_input):
        with pytest.raises(FileNotFoundError):
            read(f"{bucket}/run/a")


@pytest.mark.slow
def test_an_uplift_run_goes_from_a_bucket_to_a_bucket(bucket, tmp_path):
    trial, run = liftline.simulate.trial(4000), f"{bucket}/runs/offer"
    storage.write_parquet(f"{bucket}/trial/a.parquet", trial.table[:3000])
    storage.write(
        f"{bucket}/trial/b.csv.gz", gzip.compress(trial.table[3000:].to_pandas().to_csv(index=False).encode())
    )
    result = liftline.uplift.run(f"{bucket}/trial", **trial.options, model="plain", epochs=1, out=run)
    again = liftline.uplift.score(run, trial.table, out=tmp_path)
    ordered = [
        each.scores.astype({"customer": int}).sort_values("customer", ignore_index=True) for each in (result, again)
    ]
    shared = ["customer", "uplift", "baseline"]  # each command adds columns of its own
    pd.testing.assert_frame_equal(ordered[0][shared], ordered[1][shared], atol=1e-6)
    assert not storage.matching(f"{run}/_unfinished*/**")


def test_a_recommendation_run_replaces_an_earlier_one_in_a_bucket(bucket):
    storage.write_parquet(f"{bucket}/clicks.parquet", liftline.simulate.clicks(200, 100, 1500).table)
    options = {"user": "user", "item": "item", "model": "popularity", "out": f"{bucket}/run"}
    users = liftline.recs.run(f"{bucket}/clicks.parquet", **options).lists["user"].nunique()
    storage.write(f"{bucket}/run/lists/part-00009-of-00010.parquet", "a stale shard")
    assert len(liftline.recs.run(f"{bucket}/clicks.parquet", **options, k=2, overwrite=True).lists) == 2 * users


def test_the_empty_objects_that_stand_for_folders_are_no_files(bucket):
    """TensorFlow, Hadoop and Google's console all leave them."""
    for name in ("model/", "model/assets/", "model/variables/", "model/variables/a", "empty/"):
        storage.write(f"{bucket}/draft/{name}", "")
    assert [file.path for file in storage.find(f"{bucket}/draft")] == [f"{bucket}/draft/model/variables/a"]
    with storage.local_copy(f"{bucket}/draft/model") as copy:
        assert list(storage.sizes(copy)) == ["variables/a"]
    storage.move(f"{bucket}/draft/model", f"{bucket}/model")
    assert list(storage.sizes(bucket)) == ["model/variables/a"] and not storage.exists(f"{bucket}/draft/model")
    storage.remove(f"{bucket}/draft")
    assert not storage.exists(f"{bucket}/draft")
