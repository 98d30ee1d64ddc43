import numpy as np
import pyarrow as pa
import pytest

from liftline.artifacts.vocabulary import Vocabulary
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
