"""Malformed rows, damaged files and the limits."""

import gzip
import io
import random

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from liftline import UsageError, storage
from liftline.ingest.formats import base, csv, json_lines
from liftline.ingest.preview import IdList
from liftline.ingest.rejects import RejectLog
from liftline.ingest.splits import number_rows
from liftline.ingest.table import Table
from liftline.ingest.values import ROW
from liftline.transforms import ReadTable
from support import output_of

SOUND = {"csv": '{0},"a\nb"', "jsonl": '{{"n": {0}, "note": "a"}}'}
MALFORMED = {"csv": ["7", "7,a,b", "seven,a"], "jsonl": ['{"n": 7,}', "[7]", '{"n": "seven"}']}


def with_malformed_rows(folder, kind, seed):
    rng = random.Random(seed)
    bad = {*rng.sample(range(100), 12), *rng.choice([(), (0, 1, 99)])}
    lines = [rng.choice(MALFORMED[kind]) if row in bad else SOUND[kind].format(row) for row in range(100)]
    fillers = ["", "", "\n", "  \n", *([",\n"] if kind == "csv" else [])]
    text = "".join(f"{rng.choice(fillers)}{line}\n" for line in lines)
    storage.write(f"{folder}/log.{kind}", "Title\n\nn,note\n" * (kind == "csv") + text)
    table = Table.from_path(f"{folder}/log.{kind}").with_plan(rejects=RejectLog(f"{folder}/notes"))
    return table.with_types(numbers=["n"]), sorted(bad)


def gathered(table):
    ((_, rows, rejects),) = table.plan.rejects.gathered(table.files)
    return rows, rejects["row"].to_pylist()


@pytest.mark.parametrize("kind", ["csv", "jsonl"])
@pytest.mark.parametrize("seed", range(3))
def test_rejects_are_the_same_however_and_however_often_a_file_is_read(tmp_path, monkeypatch, kind, seed):
    monkeypatch.setattr({"csv": csv, "jsonl": json_lines}[kind], "BATCH_BYTES", 256)
    table, bad = with_malformed_rows(tmp_path, kind, seed)
    for columns, size in [(["n"], 10**6), (["note"], 400), (["n", "note"], 90)]:
        splits = list(number_rows(split.count_rows() for split in table.splits(columns)[0].cut(size)))
        next(splits[0].batches(columns), None)  # a bundle that dies
        rows = [row for split in splits for batch in split.batches(columns) for row in batch.to_pylist()]
        assert [row[ROW] for row in rows] == [row for row in range(100) if row not in bad]
        assert all(int(row.get("n", row[ROW])) == row[ROW] for row in rows)
        assert gathered(table) == (100, bad)


def test_workers_leave_their_rejects_on_an_object_store(bucket):
    table, bad = with_malformed_rows(bucket, "csv", 0)
    assert sum(map(len, output_of(lambda job: job | ReadTable(table, ["n"], 600)))) == 100 - len(bad)
    assert gathered(table) == (100, bad)


def test_a_list_of_ids_allows_no_rejects(tmp_path):
    table, _ = with_malformed_rows(tmp_path, "csv", 0)
    with pytest.raises(UsageError, match=r"malformed.*no row of this table may be left out"):
        IdList.from_table(table, ["n"], lambda _: True)


def workbook(*cells):
    book, content = openpyxl.Workbook(), io.BytesIO()
    for place, value in [("A1", "x"), *cells]:
        book.active[place] = value
    book.save(content)
    return content.getvalue()


def parquet(column, **options):
    content = io.BytesIO()
    pq.write_table(pa.table({"x": column}), content, **options)
    return content.getvalue()


def flipped(content):
    return content[:100] + bytes([content[100] ^ 1]) + content[101:]


ROWS = b"x,y\n" + b"1,2\n" * 999
BAD_FILES = {
    "cut.csv": (lambda: ROWS[:-3], "cut off"),
    "cut.csv.gz": (lambda: gzip.compress(ROWS) + gzip.compress(ROWS)[:-9], "cut off"),
    "cut.csv.zst": (lambda: pa.compress(ROWS, "zstd", asbytes=True)[:-3], "cut off"),
    "cut.jsonl": (lambda: b'{"x": 1}\n{"x": 2', "cut off"),
    "cut.xlsx": (lambda: workbook(("A2", 1))[:-99], "cut off"),
    "flipped.parquet": (lambda: flipped(parquet(range(99), compression=None, write_page_checksum=True)), "damaged"),
    "stray.csv": (lambda: b'x\n"ann\nbo"\njo\n', "swallows whole rows"),
    "array.json": (lambda: b'[\n{"x": 1},\n{"x": 2}\n]\n'.replace(b"}\n]", b"}]"), "not JSON Lines"),
    "keys.jsonl": (lambda: b'{"x": 1}\n{"X": 2}\n', "one key"),
    "wide.csv": (lambda: b"x" + b",y" * base.MAX_COLUMNS, "20,000 columns"),
    "field.csv": (lambda: b"x\n" + b"a" * (base.MAX_FIELD_BYTES + 1), "more than 1 MiB"),
    "field.parquet": (lambda: parquet(["a" * (base.MAX_FIELD_BYTES + 1)]), "more than 1 MiB"),
    "row.csv": (lambda: b"x\n1\n" + b"a" * (17 << 20), "more than 8 MiB"),
    "far.xlsx": (lambda: workbook(("CL1000000", 1)), "limit for a workbook"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_no_share_of_rejects_excuses_a_damaged_file_or_one_past_a_limit(tmp_path, name):
    content, message = BAD_FILES[name]
    (tmp_path / name).write_bytes(content())
    with pytest.raises(UsageError, match=message) as raised:
        list(Table.from_path(str(tmp_path)).with_plan(rejects=RejectLog()).batches(["x"]))
    assert name in str(raised.value)


def test_a_long_text_that_repeats_is_unpacked_a_little_at_a_time(tmp_path):
    repeated = pa.DictionaryArray.from_arrays([0] * 100_000, ["a" * 100_000])
    (tmp_path / "a.parquet").write_bytes(parquet(repeated, store_schema=False))
    assert next(Table.from_path(str(tmp_path)).batches(["x"])).nbytes < 9 << 20
