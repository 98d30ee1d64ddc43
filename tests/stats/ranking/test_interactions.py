"""Merging a log by external sort, against pandas. Blocks are tiny here, and every array lies in a file."""

import mmap

import numpy as np
import pandas as pd
import pytest

from liftline.errors import UsageError
from liftline.stats.ranking import csr, interactions, spool
from liftline.stats.ranking.interactions import END_QUANTILE, Interactions, select, transpose

SHAPE = 40, 25


@pytest.fixture(autouse=True)
def tiny_blocks(monkeypatch):
    monkeypatch.setattr(spool, "MAX_HELD_BYTES", 16)
    monkeypatch.setattr(spool, "BLOCK_ENTRIES", 37)
    monkeypatch.setattr(interactions, "SAMPLED_KEYS_PER_BLOCK", 4)


def random_rows(rng, n):
    times = rng.random(n)
    skewed = {
        side: (size * rng.random(n) ** 3).astype(np.int32) for side, size in zip(("user", "item"), SHAPE, strict=True)
    }
    return skewed | {"count": rng.integers(3, size=n), "first": times, "last": times, "impressions": np.ones(n)}


def merged(rows):
    how = {"count": "sum", "first": "min", "last": "max", "impressions": "sum"}
    return pd.DataFrame(rows).groupby(["user", "item"], as_index=False).agg(how)


def assert_rows(log, expected):
    pd.testing.assert_frame_equal(pd.DataFrame(log.rows()), expected.reset_index(drop=True), check_dtype=False)


@pytest.mark.parametrize("n", [0, 1, 36, 37, 38, 300, 2000])
def test_rows_in_any_order_and_any_parts_merge_as_in_pandas(n):
    rng = np.random.default_rng(n)
    rows, part = random_rows(rng, n), rng.integers(5, size=n)
    log, expected = Interactions.from_rows((select(rows, part == p) for p in range(6)), SHAPE), merged(rows)
    assert_rows(log, expected)
    assert_rows(log.clicked, expected[expected["count"] > 0])
    assert_rows(log + log, merged(pd.concat([expected, expected])))
    assert_rows(log.without(log.clicks), expected[expected["count"] == 0])
    np.testing.assert_array_equal(transpose(log.pairs).toarray(), log.pairs.toarray().T)
    np.testing.assert_array_equal(csr.column_counts(log.pairs), log.pairs.toarray().sum(axis=0))

    users, items = (rng.permutation(size) for size in SHAPE)
    moved = expected.assign(user=users[expected["user"]], item=items[expected["item"]]).query("user < 30 & item < 20")
    assert_rows(log.renumbered(users, items, (30, 20)), merged(moved))


def test_a_long_log_lies_in_files_and_survives_their_release():
    rows = random_rows(np.random.default_rng(0), 5000)
    log = Interactions.from_rows([rows], SHAPE)
    for array in (log.pairs.indices, log.pairs.data, *log.columns.values()):
        spool.release(array)
        while isinstance(array, np.ndarray):
            array = array.base
        assert isinstance(array, mmap.mmap)
    assert_rows(log, merged(rows))
    assert log.end == np.quantile(log.clicked.columns["last"], END_QUANTILE, method="lower")


def test_the_highest_item_numbers_keep_their_pairs_apart():
    items = np.array([2**30 - 1, 2**29, 0, 2**29 - 1, 2**29], np.int32)
    log = Interactions.from_rows([{"user": np.array([0, 0, 1, 1, 1], np.int32), "item": items}], (2, 2**30))
    assert log.pairs.indptr.tolist() == [0, 2, 5]
    assert log.pairs.indices.tolist() == [2**29, 2**30 - 1, 0, 2**29 - 1, 2**29]


def test_an_index_outside_the_shape_and_too_many_pairs_are_refused(monkeypatch):
    with pytest.raises(ValueError, match="item's index is not from 0 to 24"):
        Interactions.from_rows([{"user": np.array([0]), "item": np.array([25])}], SHAPE)
    monkeypatch.setattr(interactions, "MAX_PAIRS", 1)
    with pytest.raises(UsageError, match="2 distinct pairs"):
        Interactions.from_rows([{"user": np.array([0, 1]), "item": np.array([0, 0])}], SHAPE)
