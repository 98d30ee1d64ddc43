"""A job's results come back exactly as they were, from files that hold only data."""

import collections
import dataclasses
import datetime
import pickle
import subprocess
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pytest
import scipy.sparse

from liftline.artifacts import codec
from liftline.artifacts.trial import Split


@dataclasses.dataclass(frozen=True)
class Sums:
    rows: int
    parts: dict


class Pair(NamedTuple):
    low: float
    high: float


def restored(value):
    return codec.decode(codec.encode(value))


@pytest.mark.parametrize(
    "value",
    [
        None,
        [True, 1, 1.0, "1", b"1", float("inf"), -(2**70), 2**64 - 1, "\udcff.csv"],
        {("a", 1): {2}, 3: frozenset({4}), None: (), Split.TEST: collections.Counter("aab")},
        Sums(3, {"inner": Sums(1, {}), "pair": Pair(0.1, 0.2)}),
        [datetime.date(2027, 1, 2), datetime.datetime(2027, 1, 2, 3, tzinfo=datetime.UTC)],
        [np.float32(0.1), np.float64("nan"), np.uint64(2**63), np.bool_(True), np.str_("a")],
        [pa.int8(), pa.timestamp("us", "UTC"), pa.schema({"a": pa.list_(pa.string())})],
    ],
    ids=["none", "scalars", "containers", "records", "dates", "numpy scalars", "arrow types"],
)
def test_a_value_keeps_its_content_and_its_types(value):
    assert repr(restored(value)) == repr(value)


@pytest.mark.parametrize(
    "array",
    [
        np.arange(24.0).reshape(2, 3, 4).T[::2],
        np.zeros((0, 3), np.uint64),
        np.array(7),
        np.array(["a", "héé"]),
        np.array(["2027-01-02"], "datetime64[D]"),
        np.array([[None, "a"], [1.5, b""]], object),
        np.array([(1, 2.0)], [("key", "u8"), ("sum", "f4")]),
    ],
    ids=["strided", "empty", "scalar", "text", "dates", "objects", "structured"],
)
def test_an_array_keeps_its_shape_and_type_and_can_be_added_to(array):
    copy = restored(array)
    np.testing.assert_array_equal(copy, array, strict=True)
    assert copy.flags.writeable


def test_arrow_and_sparse_data_come_back_equal():
    batch = pa.record_batch({"id": pa.array(["a", None, "a"]).dictionary_encode(), "tags": [[1], [], None]})
    for rows in (batch, batch[:0], batch[1:], pa.Table.from_batches([batch, batch]), batch[1], pa.table(batch)["id"]):
        assert type(restored(rows)) is type(rows) and restored(rows).equals(rows)
    matrix = scipy.sparse.csr_array(np.eye(2, 3, dtype=bool))
    np.testing.assert_array_equal(restored(matrix).toarray(), matrix.toarray(), strict=True)


def test_what_is_not_data_is_refused():
    with pytest.raises(TypeError, match="A function cannot be stored as data"):
        codec.encode(Sums(1, {"add": restored}))


def test_a_file_can_name_no_class_but_one_of_data(monkeypatch):
    monkeypatch.setattr(codec, "_class_name", lambda _: [subprocess.__name__, "Popen"])
    for value in (Sums(1, {}), Pair(0, 1), Split.TEST):
        with pytest.raises(ValueError, match=r"subprocess\.Popen is no class of data"):
            restored(value)
    with pytest.raises(ValueError):
        codec.decode(pickle.dumps(Sums(1, {})))


def test_a_value_that_was_cut_short_is_refused():
    with pytest.raises(ValueError, match="should have"):
        codec.decode(codec.encode(np.arange(5))[:-8])


def test_no_buffer_is_inside_the_message_where_it_could_have_only_4_gib():
    content = codec.encode({"keys": np.ones(10_000), "ids": pa.array(["a" * 10_000])})
    assert int.from_bytes(content[:8]) < 200 and len(content) > 90_000
