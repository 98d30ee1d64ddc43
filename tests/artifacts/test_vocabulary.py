import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from liftline.artifacts import codec
from liftline.artifacts.vocabulary import ID, DistinctKeys, Vocabulary, id_keys, narrow_ids
from liftline.errors import UsageError
from liftline.ingest import casts


@pytest.mark.parametrize("lookups", [0, 1, 50, 5000])
def test_ids_are_found_as_in_a_dictionary_whatever_the_batch_size(lookups):
    random, ids = np.random.default_rng(lookups), pa.array([f"u{number}" for number in range(500)])
    vocabulary = Vocabulary(ids)
    index = {name: number for number, name in enumerate(vocabulary.ids.to_pylist())}
    wanted = [None if number % 10 == 0 else f"u{number}" for number in random.integers(1000, size=lookups)]
    keys = casts.to_keys(pa.array(wanted, pa.string()))
    assert vocabulary.indices(keys).tolist() == [index.get(name, -1) for name in wanted]
    assert vocabulary.indices(pa.chunked_array([keys, keys])).tolist() == 2 * vocabulary.indices(keys).tolist()
    assert vocabulary.indices(vocabulary.keys.to_numpy()[::-7]).tolist() == list(range(500))[::-7]


@pytest.mark.parametrize(("parts", "length"), [(3, 8), pytest.param(110, 1000, marks=pytest.mark.slow)])
def test_text_ids_are_gathered_stored_and_found_also_past_2_gib(parts, length, tmp_path, monkeypatch):
    monkeypatch.setattr("liftline.artifacts.vocabulary.IDS_PER_PIECE", 7000)

    def part(number):
        return pc.utf8_lpad(pa.array(np.arange(20_000) + 20_000 * number).cast(pa.string()), length, "u")

    distinct = DistinctKeys.from_ids(pa.record_batch({"user": part(0)}), "user", pa.string())
    for number in range(parts):
        distinct += DistinctKeys.from_ids(pa.record_batch({"user": part(number)}), "user", pa.string())
    distinct = distinct.rows()
    distinct = codec.encode(distinct)
    distinct = codec.decode(distinct)
    Vocabulary(distinct[ID]).write(path := str(tmp_path / "ids.parquet"))
    del distinct
    stored, last = Vocabulary.read(path), part(parts - 1)
    assert len(stored) == parts * 20_000 and pq.read_schema(path).types == [pa.string()] == [stored.id_type]
    assert narrow_ids(stored.ids.take(stored.indices(id_keys(last)))).equals(last)


def test_ids_that_lie_past_2_gib_in_their_array_can_be_narrowed():
    data = np.zeros(2**31 + 2, np.uint8)  # Pages that are never touched take no memory.
    data[-2:] = list(b"ab")
    offsets = pa.py_buffer(np.array([0, 2**31, 2**31 + 1, 2**31 + 2]))
    ids = pa.LargeStringArray.from_buffers(3, offsets, pa.py_buffer(data))[1:]
    assert narrow_ids(ids).equals(pa.array(["a", "b"])) and id_keys(ids).equals(casts.to_keys(pa.array(["a", "b"])))


def test_more_ids_than_can_be_numbered_are_refused():
    with pytest.raises(UsageError, match="at most 1,073,741,824"):
        Vocabulary(pa.chunked_array([pa.array(np.zeros(2**20, np.int8))] * 1025))
