import datetime
import decimal

import pyarrow as pa
import pytest
from fake_bigquery import bigquery

from liftline import Result, UsageError, recs, simulate, storage, uplift
from liftline.pipelines.bigquery import BigQueryIO
from liftline.runtime.engine import Engine


@pytest.fixture
def server(monkeypatch):
    with bigquery(monkeypatch) as server:
        yield server


@pytest.fixture
def staging(tmp_path):
    return [f"--temp_location={tmp_path / 'staging'}"]


def fields(**kinds):
    return [{"name": name, "type": kind, "mode": "NULLABLE"} for name, kind in kinds.items()]


def test_a_command_reads_one_table_and_writes_another(server, staging, tmp_path):
    clicks = [{"user": user, "item": 2**62 + item} for item, count in enumerate([100, 25, 1]) for user in range(count)]
    server.tables["shop.logs.clicks"] = fields(user="INTEGER", item="INTEGER"), clicks
    options = {"user": "user", "item": "item", "eta": 0.5, "clip": 0, "to_bigquery": "shop.out.may_"}
    recs.propensities("bq://shop.logs.clicks", **options, out=tmp_path / "a", beam_args=staging)
    expected = [(2**62, 100, 1), (2**62 + 1, 25, 0.5), (2**62 + 2, 1, 0.1)]
    assert [tuple(row.values()) for row in server.tables["shop.out.may_propensities"][1]] == expected

    with pytest.raises(UsageError, match=r"already has shop:out.may_propensities.*--overwrite"):
        recs.propensities("bq://shop.logs.clicks", **options, out=tmp_path / "b", beam_args=staging)
    server.refusal = "Quota exceeded"
    with pytest.raises(UsageError, match=r"Quota exceeded.*results are complete"):
        recs.propensities(
            pa.Table.from_pylist(clicks), **options, out=tmp_path / "b", beam_args=staging, overwrite=True
        )
    assert len(Result(tmp_path / "b").propensities) == 3


def test_a_command_touches_only_the_tables_that_it_writes(server, staging, tmp_path):
    live = {name: (fields(id="STRING"), [{"id": "live"}]) for name in ("shop.out.lists", "shop.out.scores")}
    server.tables |= live
    options = {"to_bigquery": "shop.out", "beam_args": staging, "user": "user", "item": "item"}
    clicks = simulate.clicks(100, 50, 400).table
    for overwrite in (False, True):
        recs.prepare(clicks, **options, out=tmp_path / "run", overwrite=overwrite)
        assert {name: server.tables[name] for name in live} == live
        (tmp_path / "run/propensities/notes.txt").write_text("no part of the table")
    assert len(server.tables["shop.out.propensities"][1]) == len(clicks["item"].unique())
    with pytest.raises(UsageError, match="would replace the input"):
        recs.propensities("bq://shop.out.propensities", **options, out=tmp_path / "other", overwrite=True)


def test_a_campaign_without_a_holdback_leaves_earlier_assignments(server, staging, tmp_path, finished, trial):
    server.tables["shop.out.assignments"] = earlier = fields(id="STRING"), [{"id": "held back"}]
    options = {"to_bigquery": "shop.out", "beam_args": staging, "overwrite": True}
    uplift.target(finished, trial.table[:2000], value=20, count=50, **options, out=tmp_path / "out")
    assert server.tables["shop.out.assignments"] == earlier and len(server.tables["shop.out.targets"][1]) == 50


def test_every_type_makes_the_round_trip(server, staging, tmp_path):
    row = {
        "id": "007",
        "price": decimal.Decimal("12345678901234567890.123456789"),
        "member": True,
        "day": datetime.date(2026, 1, 31),
        "seen": datetime.datetime(2026, 1, 31, 10, tzinfo=datetime.UTC),
        "local": "2026-01-31T10:00:00",
        "tags": ["a", "b"],
    }
    blank = dict.fromkeys(row) | {"id": "東京", "tags": []}
    columns = fields(id="STRING", price="NUMERIC", member="BOOLEAN", day="DATE", seen="TIMESTAMP", local="DATETIME")
    server.tables["shop.data.t"] = [*columns, {"name": "tags", "type": "STRING", "mode": "REPEATED"}], [row, blank]
    server.tables["shop.data.targets"] = fields(id="STRING"), [{"id": "stale"}]
    warehouse = BigQueryIO(Engine(str(tmp_path / "work")), staging, overwrite=True)
    warehouse.fetch("bq://shop.data.t", str(tmp_path / "copy"))
    copy = storage.read_parquet(str(tmp_path / "copy")).rename_columns({"price": "uplift_10% off"})
    storage.write_parquet(str(tmp_path / "scores/part.parquet"), copy)
    warehouse.export("shop.data", ["scores", "targets"], str(tmp_path))
    loaded = sorted(server.tables["shop.data.scores"][1], key=lambda each: each["id"])
    assert [list(each.values()) for each in loaded] == [[*(row | {"local": row["seen"]}).values()], [*blank.values()]]
    assert "uplift_10__off" in loaded[0] and "shop.data.targets" not in server.tables


def test_rows_that_are_still_in_the_streaming_buffer_are_read(server, staging, tmp_path):
    server.tables["shop.data.t"], server.streamed["shop.data.t"] = (fields(id="STRING"), [{"id": "a"}]), [{"id": "b"}]
    BigQueryIO(Engine(str(tmp_path / "work")), staging, False).fetch("bq://shop.data.t", str(tmp_path / "copy"))
    assert sorted(storage.read_parquet(str(tmp_path / "copy"))["id"].to_pylist()) == ["a", "b"]
    assert server.datasets == {"shop.out", "shop.data"}  # the query's own is gone


def test_a_missing_dataset_is_named_before_the_work(server, staging, tmp_path):
    clicks = pa.table({"user": [1], "item": [2]})
    with pytest.raises(UsageError, match="no dataset shop:typo"):
        recs.propensities(
            clicks, user="user", item="item", to_bigquery="shop.typo", out=tmp_path / "a", beam_args=staging
        )
    assert not (tmp_path / "a").exists()


def test_mistakes_are_named_before_any_job(server, staging, tmp_path):
    for data, beam_args, message in [
        ("bq://shop.logs.missing", staging, "no table shop:logs.missing"),
        ("bq://clicks", staging, "PROJECT.DATASET.TABLE"),
        ("bq://shop.logs.clicks", [], "--temp_location"),
    ]:
        with pytest.raises(UsageError, match=message):
            recs.propensities(data, user="user", item="item", out=tmp_path / "out", beam_args=beam_args)
    assert not server.jobs
