import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from liftline.stats.hashing import Salt, mix, pair_keys, uniform
from liftline.stats.intervals import buckets
from liftline.transforms.values import keys_of


def test_mix_is_splitmix64():
    assert mix(np.array([0]))[0] == 0xE220A8397B1DCDAF  # the generator's first output for seed 0


def test_keys_never_change_since_stored_splits_depend_on_them():
    keys = keys_of(pa.array(["", "7", "a customer id over sixteen bytes"]))
    assert keys.tolist() == [12035550249420947055, 7415455699457463782, 597224559958629369]


@given(st.lists(st.text(max_size=30), min_size=1, max_size=20), st.integers(0, 19))
def test_a_key_depends_on_its_text_alone(texts, start):
    alone = [keys_of(pa.array([text]))[0] for text in texts]
    assert keys_of(pa.array(texts)[start:]).tolist() == alone[start:]
    assert len(set(alone)) == len(set(texts))


def test_draws_from_consecutive_ids_are_uniform_and_independent_across_salts():
    keys = keys_of(pa.array(np.arange(200_000)).cast(pa.string()))
    split = uniform(keys, Salt.SPLIT)
    assert stats.kstest(split, "uniform").pvalue > 0.001
    table = stats.contingency.crosstab((split * 4).astype(int), buckets(keys)).count
    assert stats.chi2_contingency(table).pvalue > 0.001


def test_pairs_have_distinct_keys():
    first, second = np.divmod(np.arange(250_000), 500)
    assert len(np.unique(pair_keys(first, second))) == 250_000
