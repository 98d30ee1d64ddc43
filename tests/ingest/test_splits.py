"""Cutting a file reads little of it, and the splits give the rows and row numbers of the whole."""

import csv
import io
import struct

import google_crc32c
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from cloud_storage import Traffic
from hypothesis import given
from hypothesis import strategies as st

import clouds
from liftline import UsageError
from liftline.config.read_options import ReadOptions
from liftline.ingest.formats import json_lines, parquet
from liftline.ingest.formats.base import FileSpan
from liftline.ingest.rejects import RejectLog
from liftline.ingest.splits import number_rows
from liftline.ingest.table import Table
from liftline.ingest.values import ROW


def whole_file(path, columns, **options):
    return Table.from_path(str(path), ReadOptions(**options)).with_plan(rejects=RejectLog()).splits(columns)[0]


def rows_of(splits, columns):
    batches = (batch for split in splits for batch in split.batches(columns))
    return [row for batch in batches for row in batch.select([*columns, ROW]).to_pylist()]


def shared_out(file, size):
    return list(number_rows([split.count_rows() for split in file.cut(size)]))


def framed(record):
    def masked(data):
        crc = google_crc32c.value(data)
        return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)

    length = struct.pack("<Q", len(record))
    return length + masked(length) + record + masked(record)


def example(value):
    """A tf.Example whose feature x has some bytes."""
    for prefix in (b"\n", b"\n", b"\n\x01x\x12", b"\n", b"\n"):
        value = prefix + bytes([len(value)]) + value
    return value


@pytest.mark.parametrize("name", ["a.csv", "a.tfrecord"])
def test_cutting_reads_only_a_little_at_each_cut(monkeypatch, name):
    content = b"x,y\n" + b'1,"a\nb"\n' * 1_000_000 if name == "a.csv" else framed(example(b"a" * 50)) * 100_000
    with clouds.cloud_storage(monkeypatch) as server:
        server.put("shop", name, content)
        file = whole_file(f"gs://shop/{name}", ["x"])
        list(file.cut(1 << 22))  # the layout is then known
        server.traffic = Traffic()
        splits = list(file.cut(1 << 21))
        assert len(splits) >= 4 and server.traffic.downloaded < len(content) / 20
        assert splits[1].count_rows().span.stop == splits[2].span.start  # the guess was right


LINES = ["1,a,b", '2,"a,b",c', '3,"a\nb",c', '"",4,', ",,", "", "  ", "n,text,other", "5,short", '6,5" disk,c', "7,é,c"]


@given(
    st.lists(st.sampled_from([*LINES, '8,"a, b\nc, d, e\nf, g\nh\ni",c', r'9,"a\"b",c']), max_size=40),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["utf-8", "cp1252"]),
    st.integers(25, 120),
)
def test_splits_of_a_messy_csv_file_give_the_whole_files_rows(tmp_path_factory, lines, ending, encoding, size):
    path = tmp_path_factory.mktemp("csv") / "a.csv"
    path.write_bytes(ending.join(["n,text,other", *["0,café,b"] * 5, *lines, *["0,a,b"] * 5, ""]).encode(encoding))
    file = whole_file(path, columns := ["n", "text", "other"], encoding=encoding)
    assert rows_of(shared_out(file, size), columns) == rows_of([file], columns)


def test_a_cut_within_quotes_is_moved_to_the_end_of_the_row(tmp_path):
    note = "\n".join(["a letter", *["so, then"] * 4, *["and so on"] * 30, "the end"])
    csv.writer(text := io.StringIO()).writerows([("n", "note"), *((number, note) for number in range(20))])
    (tmp_path / "a.csv").write_text(text.getvalue())
    file = whole_file(tmp_path, ["n", "note"])
    splits = shared_out(file, 100)
    assert {split.span.start for split in file.cut(100)} - {split.span.start for split in splits}
    assert rows_of(splits, ["n", "note"]) == [{"n": str(n), "note": note, ROW: n} for n in range(20)]


def test_a_swallowing_quote_is_reported_wherever_the_file_is_cut(tmp_path):
    (tmp_path / "a.csv").write_text(
        "a,b,c,d\n" + "1,2,3,4\n" * 30 + '1,"2\n' + "1,2,3,4\n" * 30 + '1,2"\n' + "1,2,3,4\n" * 9
    )
    file = whole_file(tmp_path, ["a"])
    for splits in (lambda: [file], lambda: shared_out(file, 50)):
        with pytest.raises(UsageError, match="swallows whole rows"):
            rows_of(splits(), ["a"])


@pytest.mark.parametrize("size", [30, 77, 200])
def test_a_record_within_a_record_is_not_taken_for_a_row(tmp_path, size):
    values = [b"%d" % number + framed(example(b"inner")) for number in range(30)]
    (tmp_path / "a.tfrecord").write_bytes(b"".join(framed(example(value)) for value in values))
    splits = shared_out(whole_file(tmp_path, ["x"]), size)
    assert len(splits) > 5 and rows_of(splits, ["x"]) == [{"x": value, ROW: n} for n, value in enumerate(values)]


@pytest.mark.parametrize("position", [0, 9, 20, -2, -30])
def test_any_damaged_byte_of_a_tfrecord_file_is_found(tmp_path, position):
    content = bytearray(framed(example(b"abcd")) * 10)
    content[position] ^= 1
    (tmp_path / "a.tfrecord").write_bytes(content)
    with pytest.raises(UsageError, match="does not match its checksum"):
        rows_of(shared_out(whole_file(tmp_path, ["x"]), 100), ["x"])


@pytest.mark.parametrize(("rows_a_group", "parts"), [(5000, 8), (2000, 10), (300, 17)])
def test_a_huge_row_group_is_shared_out_in_a_few_parts(tmp_path, monkeypatch, rows_a_group, parts):
    monkeypatch.setattr(parquet, "MIN_PART_ROWS", 500)
    monkeypatch.setattr(parquet, "BATCH_BYTES", 3000)
    table = pa.table({"n": np.arange(5000), "tags": [[n] * (n % 3) for n in range(5000)]})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=rows_a_group)
    splits = shared_out(whole_file(tmp_path, ["n", "tags"]), 1000)
    assert len(splits) == parts and rows_of(splits, ["n", "tags"]) == table.append_column(ROW, table["n"]).to_pylist()


CELLS = ["1", "-7", "2.5", "1e3", "null", "true", '"a"', '"2026-01-31"', '"\\u00e9"', '"\\udc00"', "[1]", '{"c":1}']
CELLS += ["9007199254740993", "18446744073709551615", "NaN", "Inf", "01", '1,"a":2', '1,"A":2', '1}{"a":2', "1\n"]


@given(st.sampled_from(CELLS[:9]), st.lists(st.sampled_from(CELLS), max_size=2))
def test_json_lines_read_the_same_in_bulk_as_one_by_one(tmp_path_factory, usual, rare):
    path = tmp_path_factory.mktemp("json") / "a.jsonl"
    path.write_text("".join(f'{{"b":0,"a":{cell}}}\n' for cell in [usual, *rare, usual, usual]))
    source, results = whole_file(path, ["a"]).source, []
    for change in ({"SAMPLED_LINES": 1}, {"_parse_flat": lambda _: None}):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(json_lines, *change.popitem())
            blocks = list(json_lines.read(source, FileSpan(), ["a", "missing"]))
        results.append([(block.batch.schema, repr(block.batch.to_pylist()), [*block.malformed]) for block in blocks])
    assert results[0] == results[1]


def test_flat_json_lines_are_read_in_bulk():
    table = json_lines._parse_flat(b'{"id":9007199254740993,"day":"2026-01-31"}\n{"id":1,"x":0.5}')
    assert table.to_pydict() == {"id": [2**53 + 1, 1], "day": ["2026-01-31", None], "x": [None, 0.5]}
