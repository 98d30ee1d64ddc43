"""The ingest stage parses text once, and a pass over its copy sees what a pass over the files would."""

import datetime
import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from liftline import Feature, Kind, UsageError
from liftline.config.read_options import ReadOptions
from liftline.ingest import typed_copy, values
from liftline.ingest.formats import csv, json_lines
from liftline.ingest.table import Table
from liftline.ingest.values import FILE, FILE_NUMBER, ROW
from liftline.pipelines.ingest import ingest_table
from liftline.runtime.engine import Engine
from liftline.transforms import ReadTable, io
from support import output_of

COLUMNS = ["id", "spend", "day"]
FEATURES = [Feature("spend", Kind.NUMBER), Feature("day", Kind.TIME)]


def german_csv(rows, note=False):
    lines = (f"{row:03};{row},50;{13 + row % 9}.01.2026{';x' * note}\n" for row in rows)
    return f"id;spend;day{';note' * note}\n" + "".join(lines)


@pytest.fixture
def data(tmp_path):
    (tmp_path / "data").mkdir()
    return tmp_path / "data"


@pytest.fixture
def ingest(tmp_path):
    def run(table, columns=COLUMNS, **more):
        return ingest_table(Engine(str(tmp_path / "beam")), table, columns, str(tmp_path / "copy"), **more)

    return run


def read(table, columns=COLUMNS, **more):
    return output_of(lambda job: job | ReadTable(table, columns, **more))


def contents(batches, columns):
    return [batch.select([*columns, FILE, FILE_NUMBER, ROW]) for batch in batches]


def test_the_copy_has_the_same_batches_as_the_files_and_replaces_them(data, ingest, monkeypatch):
    monkeypatch.setattr(csv, "BATCH_BYTES", 1 << 20)
    monkeypatch.setattr(typed_copy, "PART_BYTES", 2000)
    (data / "a.csv.gz").write_bytes(gzip.compress(german_csv(range(140_000)).encode(), 1))
    (data / "b.csv").write_text(german_csv([]))
    pq.write_table(pa.table({"id": [7], "spend": [0.5], "day": [datetime.date(2026, 1, 1)]}), data / "c.parquet")
    table = Table.from_path(str(data)).with_types(FEATURES)
    direct, copied = read(table), ingest(table)
    (data / "a.csv.gz").unlink()
    (data / "b.csv").unlink()

    assert len(direct) > 3 and contents(read(copied), COLUMNS) == contents(direct, COLUMNS)
    assert [len(parts) > 1 for parts in copied.typed_copy.parts.values()] == [True, False]  # none of Parquet
    assert direct[0].select(COLUMNS).to_pylist()[1] == {
        "id": "001",
        "spend": 1.5,
        "day": datetime.datetime(2026, 1, 14),
    }
    assert not any(field.metadata for field in direct[0].schema)


def test_workers_that_share_a_file_keep_its_row_numbers(data, ingest, monkeypatch):
    monkeypatch.setattr(io, "local_workers", lambda _: None)
    monkeypatch.setattr(io, "SPLIT_BYTES", 700)
    (data / "a.csv").write_text(german_csv(range(300)))
    copied = ingest(Table.from_path(str(data)).with_types(FEATURES))
    rows = pa.Table.from_batches(copied.batches(COLUMNS))
    assert len(copied.typed_copy.parts[copied.files[0]]) > 3
    assert rows[ROW].to_pylist() == [int(text) for text in rows["id"].to_pylist()] == list(range(300))


def test_typed_files_need_no_job(data):
    pq.write_table(pa.table({"x": [1]}), data / "a.parquet")
    table = Table.from_path(str(data))
    assert ingest_table(None, table, ["x"], "unused") is table


def test_a_feature_that_is_kept_or_an_id_too_has_its_stored_text(data, ingest):
    (data / "a.csv").write_text("spend;id\n1,50;007\n2,00;7\n")
    table = Table.from_path(str(data)).with_types(numbers=["spend", "id"])
    for source in (table, ingest(table, [], verbatim=["spend", "id", None])):
        (batch,) = read(source, ["spend", "id"])
        assert values.numbers(batch, "spend").tolist() == [1.5, 2]
        assert values.stored_column(batch, "spend", pa.string()).to_pylist() == ["1,50", "2,00"]
        assert len(values.keys(batch, "id").unique()) == 2


def test_optional_columns_come_from_the_files_that_have_them(data, ingest):
    (data / "a.csv").write_text(german_csv(range(3), note=True))
    (data / "b.csv").write_text(german_csv(range(3)))
    copied = ingest(Table.from_path(str(data)).with_types(FEATURES), optional=["note"])
    for path in data.iterdir():
        path.unlink()
    assert ["note" in batch.schema.names for batch in read(copied, optional=["note"])] == [True, False]
    assert not any("note" in batch.schema.names for batch in read(copied))


def test_a_column_that_was_not_copied_comes_from_the_files(data, ingest):
    (data / "a.csv").write_text(german_csv(range(2), note=True))
    copied = ingest(Table.from_path(str(data)).with_types(FEATURES))
    assert read(copied, ["spend", "note"])[0].select(["spend", "note"]).to_pylist()[1] == {"spend": 1.5, "note": "x"}


def test_a_column_may_change_its_type_within_a_file(data, ingest, monkeypatch):
    monkeypatch.setattr(json_lines, "BATCH_BYTES", 64)
    ids = [*range(20), *[None] * 20, *"abcdefghij"]
    (data / "a.jsonl").write_text("".join(json.dumps({"id": value}) + "\n" for value in ids))
    table = Table.from_path(str(data))
    assert contents(ingest(table, ["id"]).batches(["id"]), ["id"]) == contents(table.batches(["id"]), ["id"])


def test_rejects_are_noted_by_the_stage_and_judged_on_the_whole_table(data, ingest, tmp_path):
    (data / "a.csv").write_text("x\n1\nnone of it\n3\n")
    pq.write_table(pa.table({"x": range(97)}), data / "b.parquet")
    table = Table.from_path(str(data)).with_options(ReadOptions(max_rejects=0.1), [], str(tmp_path / "notes"))
    copied, log = ingest(table.with_types(numbers=["x"]), ["x"]), table.plan.rejects
    assert list(log.check(table.files, 0.1).values()) == [1]  # a third of the rows that were read so far

    assert read(copied, ["x"])[0][ROW].to_pylist() == [0, 2]
    assert [rejects["text"].to_pylist() for rejects in log.tables(table.files)] == [["none of it"]]
    with pytest.raises(UsageError, match="1 of 100 rows are malformed"):
        log.check(table.files, 0.001)


def test_a_bad_value_stops_the_stage_with_its_row(data, ingest):
    (data / "a.csv").write_text("x\n" + "1\n" * 60_000 + "soon\n")
    with pytest.raises(UsageError, match=r"data row 60,001 of .*a\.csv holds 'soon'"):
        ingest(Table.from_path(str(data)).with_types(numbers=["x"]), ["x"])
