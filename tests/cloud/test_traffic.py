"""How many requests, connections and bytes it takes to read from a bucket."""

import io

import apache_beam as beam
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from cloud_storage import Traffic
from hypothesis import given
from hypothesis import strategies as st

import clouds
from liftline import storage
from liftline.aggregates import KEY
from liftline.ingest.formats import parquet
from liftline.ingest.table import Table
from liftline.storage import ranges
from liftline.transforms import spill
from support import output_of

WIDE = pa.table({f"x{number}": np.random.default_rng(number).normal(size=12_000) for number in range(100)})


@pytest.fixture
def server(monkeypatch):
    with clouds.cloud_storage(monkeypatch) as server:
        yield server


def stored(server, table, **options):
    pq.write_table(table, file := io.BytesIO(), **options)
    server.put("shop", "a.parquet", file.getvalue())
    found, server.traffic = Table.from_path("gs://shop/a.parquet"), Traffic()
    return found


def rows_of(table, columns):
    return pa.Table.from_batches(table.batches(columns)).select(columns)


@pytest.mark.parametrize("row_group_size", [None, 1000])
def test_remote_parquet_is_read_once_in_a_few_requests(server, row_group_size):
    table = stored(server, WIDE, row_group_size=row_group_size)
    assert rows_of(table, WIDE.column_names) == WIDE
    assert server.traffic.requests <= 6 and server.traffic.downloaded < 1.02 * table.bytes


def test_only_the_wanted_columns_are_fetched(server):
    table, columns = stored(server, WIDE), WIDE.column_names[::10]
    assert rows_of(table, columns) == WIDE.select(columns)
    assert server.traffic.requests <= 13 and server.traffic.downloaded < 0.11 * table.bytes


def test_a_row_group_that_is_too_large_to_hold_is_still_fetched_once(server, monkeypatch):
    monkeypatch.setattr(parquet, "READ_AHEAD_BYTES", 1 << 20)
    long = pa.table({"a": np.arange(1_000_000), "b": -np.arange(1_000_000)})
    table = stored(server, long, use_dictionary=False, compression="none")
    assert rows_of(table, ["b", "a"]) == long.select(["b", "a"])
    assert 8 < server.traffic.requests < 20 and server.traffic.downloaded < 1.01 * table.bytes


def test_a_look_at_the_first_rows_fetches_only_those_and_only_once(server):
    table = stored(server, pa.table({"a": np.arange(3_000_000)}), row_group_size=1 << 22, compression="none")
    for _ in range(3):
        assert table.first_batches(["a"])[0]["a"][:3].to_pylist() == [0, 1, 2]
    assert server.traffic.requests == 2 and server.traffic.downloaded < table.bytes / 4


def test_file_operations_share_a_connection(server):
    for number in range(5):
        storage.write(path := f"gs://shop/{number}", "text")
        assert storage.exists(path) and storage.read(path) == b"text"
    assert server.traffic.connections == 1


@pytest.mark.parametrize(("is_local", "uploads"), [(True, 1), (False, 0)])
def test_a_spilled_piece_takes_one_request_or_on_a_cluster_none(server, monkeypatch, is_local, uploads):
    monkeypatch.setattr(spill, "is_local", lambda _: is_local)
    keys = np.random.default_rng(0).integers(2**64, size=3000, dtype=np.uint64)
    rows = pa.record_batch({KEY: keys, "label": pa.array((keys % 3).astype(str)).dictionary_encode()})
    group = spill.GroupByKeyRange("gs://shop/spill", 7 * spill.PARTITION_BYTES)
    batches = output_of(lambda job: job | beam.Create([rows[:1000], rows[1000:]]) | group)
    ordered = pa.Table.from_batches(sorted(batches, key=lambda batch: batch[KEY][0].as_py()))
    assert len(batches) == 8 and ordered.to_pylist() == rows.sort_by(KEY).to_pylist()
    assert len(server.objects) == uploads and server.traffic.requests == uploads * (2 + 8)


@given(
    st.lists(st.tuples(st.integers(0, 300), st.integers(0, 300), st.integers(1, 50)), max_size=6),
    st.lists(st.tuples(st.integers(0, 300), st.integers(-1, 100)), max_size=10),
)
def test_any_reads_give_the_files_bytes_whatever_was_announced(announced, reads):
    content = bytes(range(256))
    reader = ranges.RangeReader(lambda start, stop: content[start:stop], len(content))
    reader.read_ahead(announced)
    for position, size in reads:
        reader.seek(position)
        assert reader.read(size) == content[position:][: None if size < 0 else size]
