import csv
import datetime
import gzip
import io

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf
from apache_beam.metrics import MetricsFilter
from hypothesis import given
from hypothesis import strategies as st

from liftline import UsageError
from liftline.ingest.rejects import RejectLog
from liftline.ingest.splits import number_rows
from liftline.ingest.table import Table
from liftline.ingest.values import FILE, ROW
from liftline.pipelines import pipeline
from liftline.transforms import ReadTable
from support import output_of


def read(data, columns, piece_bytes=None):
    batches = output_of(lambda job: job | ReadTable(str(data), columns, piece_bytes))
    rows = [row for batch in batches for row in batch.to_pylist()]
    return sorted(rows, key=lambda row: (row[FILE], row[ROW]))


def values(rows, *columns):
    return [tuple(row[name] for name in columns) for row in rows]


def in_splits(path, columns, size):
    splits = list(number_rows(split.count_rows() for split in Table.from_path(str(path)).splits(columns)[0].cut(size)))
    return len(splits), [row for split in splits for batch in split.batches(columns) for row in batch.to_pylist()]


def write_examples(path, count, compression=None):
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for number in range(count):
            example = tf.train.Example()
            example.features.feature["n"].int64_list.value.append(number)
            example.features.feature["tags"].bytes_list.value.extend([b"a", b"b"])
            if number % 2 == 0:
                example.features.feature["x"].float_list.value.append(number / 2)
            writer.write(example.SerializeToString())


def test_files_without_rows_add_none(tmp_path):
    for name, text in {"a": "x\n1\n2\n", "b": "x\n", "c": "x\n3\n4\n5", "d": "", "e": "x"}.items():
        (tmp_path / f"{name}.csv").write_text(text)
    (tmp_path / "_SUCCESS").touch()
    (tmp_path / ".a.csv").write_text("x\n9\n")
    assert values(read(tmp_path, ["x"]), "x", ROW) == [("1", 0), ("2", 1), ("3", 0), ("4", 1), ("5", 2)]
    with pytest.raises(UsageError, match="No file matches"):
        Table.from_path(str(tmp_path / "*.parquet"))


@pytest.mark.parametrize("kind", ["csv", "parquet", "tfrecord"])
def test_a_large_file_is_shared_out_and_keeps_its_row_numbers(tmp_path, kind):
    path = tmp_path / f"log.{kind}"
    if kind == "csv":
        path.write_text("n,note\n" + "".join(f'{n},"line\n""{n}"",1\nend"\n,\n\n' for n in range(300)))
    elif kind == "parquet":
        pq.write_table(pa.table({"n": range(300)}), path, row_group_size=20)
    else:
        write_examples(path, 300)
    assert in_splits(path, ["n"], 500)[0] > 3
    assert [(int(row["n"]), row[ROW]) for row in read(path, ["n"], 500)] == [(n, n) for n in range(300)]


@given(
    st.lists(st.text('ab,;"\n é', min_size=1, max_size=8), min_size=1, max_size=25),
    st.sampled_from(",;\t|"),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["utf-8", "utf-8-sig"]),
    st.integers(8, 60),
)
def test_any_cut_gives_the_rows_that_were_written(tmp_path_factory, notes, separator, ending, quoting, encoding, size):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, lineterminator=ending, quoting=quoting)
    writer.writerows([("note", "n"), *((note, str(n)) for n, note in enumerate(notes))])
    path = tmp_path_factory.mktemp("csv") / "log.csv"
    path.write_bytes(text.getvalue().encode(encoding))
    assert [row["note"] for row in in_splits(path, ["note"], size)[1]] == notes


def test_a_stray_quote_does_not_move_a_cut_into_a_field(tmp_path):
    path = tmp_path / "log.csv"
    path.write_text('item,n\n5" disk,0\n' + '"a\nb",1\n' * 50)
    assert len(in_splits(path, ["item"], 16)[1]) == 51


def test_headers_match_in_any_case_and_order(tmp_path):
    (tmp_path / "a.CSV").write_text("\nArm ;Y\r\nT;1\r\n;\r\n")
    (tmp_path / "b.csv.gz").write_bytes(gzip.compress(b"y,arm\n0,") + gzip.compress(b"C\n"))
    assert values(read(tmp_path, ["arm", "y"]), "arm", "y") == [("T", "1"), ("C", "0")]


def test_a_row_that_is_blank_only_in_the_chosen_columns_stays(tmp_path):
    (tmp_path / "a.csv").write_text("id,x\n1,\n2,NA\n")
    assert values(read(tmp_path, ["x"]), "x") == [(None,), ("NA",)]


def test_examples_give_plain_columns_and_lists(tmp_path):
    write_examples(tmp_path / "log.tfrecord-00000-of-00001.gz", 2, "GZIP")
    assert values(read(tmp_path, ["n", "x", "tags"]), "n", "x", "tags") == [
        (0, 0, [b"a", b"b"]),
        (1, None, [b"a", b"b"]),
    ]


def test_a_name_with_brackets_is_no_glob(tmp_path):
    for name in ("a[1].csv", "a1.csv"):
        (tmp_path / name).write_text(f"x\n{name}\n")
    assert values(read(tmp_path / "a[1].csv", ["x"]), "x") == [("a[1].csv",)]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv.gz", gzip.compress(b"x,y\n" + b"1,2\n" * 9999)[:-20], "Cannot read"),
        ("a.csv", b"x,y\n1,2\n3\n", "data row 2 of .* has one field"),
        ("a.csv", b'x\n"ann\nbo"\njo\n', "swallows whole rows"),
        ("a.csv", b"x,y\n" + "Житомир".encode("cp1251") + b",2\n", "--encoding"),
        ("a.csv", "x,y\né,2\n".encode() + b"\xe9,3\n", "--encoding"),
        ("a.csv", b"x,x\n1,2\n", "2 columns named"),
        ("a.csv", b"xx,y\n1,2\n", "Did you mean 'xx'"),
        ("a.parquet", b"PAR1 cut off", "Cannot read"),
        ("a.tfrecord", b"not a record at all", "damaged"),
        ("a.pdf", b"", "Cannot tell the format"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UsageError, match=message) as raised:
        read(tmp_path, ["x"])
    assert name in str(raised.value) and "while running" not in str(raised.value)


def test_a_path_gives_numbers_and_dates_only_where_their_text_would_be_misread(tmp_path):
    (tmp_path / "a.csv").write_text(
        "id;spend;visits;day;city\n007;1.234,5;1.234;31/01/2026;Ulm\n8;2;5;01/02/2026;Hof\n"
    )
    columns = ["id", "spend", "visits", "day", "city"]
    assert values(read(tmp_path, columns), *columns) == [
        ("007", 1234.5, 1234, datetime.datetime(2026, 1, 31), "Ulm"),
        ("8", 2, 5, datetime.datetime(2026, 2, 1), "Hof"),
    ]


def test_rows_read_and_rejected_are_counted(tmp_path):
    (tmp_path / "a.csv").write_text("x,y\n1,a\n2\nthree,b\n4,c\n5,d\n")
    job = pipeline()
    _ = job | ReadTable(Table.from_path(str(tmp_path)).with_plan(rejects=RejectLog()).with_types(numbers=["x"]), ["x"])
    counters = job.run().metrics().query(MetricsFilter().with_namespace("liftline"))["counters"]
    counts = {counter.key.metric.name: counter.result for counter in counters}
    assert counts.pop("milliseconds") >= 0 and counts == {"rows_read": 3, "rows_rejected": 2}
