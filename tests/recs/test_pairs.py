"""The join of candidates, exclusions and history, without Beam."""

import dataclasses
import types

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from liftline import UsageError
from liftline.aggregates import add
from liftline.artifacts.click_files import RecsModelCard
from liftline.artifacts.click_log import ClickFilter
from liftline.artifacts.vocabulary import Vocabulary
from liftline.ingest import values
from liftline.ingest.features import Feature, Kind
from liftline.recs.serving import pairs
from liftline.recs.serving.pairs import PairPacker, Role
from liftline.transforms import spill

CARD = RecsModelCard(2, "who", "sku", 4, 5, None, None)


def packer(users=(0, 1, 2, 3), items=(0, 1, 2, 3, 4), **card):
    users, items = (Vocabulary(pa.array(ids)) for ids in (users, items))
    model = types.SimpleNamespace(card=dataclasses.replace(CARD, **card), users=users, items=items)
    return PairPacker(model, of_items=False)


def batch(rows, *others):
    return pa.RecordBatch.from_pandas(pd.DataFrame(rows, columns=["who", "sku", *others]), preserve_index=False)


def joined(packing, served, tables, size=100):
    """Spill each table apart, as different workers would, and gather them."""
    packed = [pairs.pack_ids(pa.array(served, pa.int64())), *(packing.pack(rows, role) for role, rows in tables)]
    merged = spill._sort([spill._sort([rows], pairs.merge_rows) for rows in packed], pairs.merge_rows)
    return list(pairs.to_blocks(merged, list(dict(tables)), packing, size))


def key(number):
    return values.to_keys(pa.array([number]))[0].as_py()


IDS = st.one_of(st.none(), st.integers(0, 6))
ROWS = st.lists(st.tuples(IDS, IDS), min_size=1, max_size=30)


@given(st.sets(st.integers(0, 6), min_size=1), ROWS, ROWS, ROWS, st.integers(1, 4))
def test_every_row_reaches_its_own_users_block_or_is_counted(served, candidates, more, exclude, size):
    tables = [(Role.CANDIDATES, candidates), (Role.CANDIDATES, more), (Role.EXCLUDE, exclude)]
    blocks = joined(packer(), list(served), [(role, batch(rows)) for role, rows in tables], size)
    assert sorted(user for block in blocks for user in block.ids.to_pylist()) == sorted(served)
    assert max(len(block.ids) for block in blocks) <= size
    counts = None
    for block in blocks:
        counts = add(counts, block.counts)
    for name, rows in (("candidates", candidates + more), ("exclude", exclude)):
        whole = [row for row in rows if None not in row]
        usable = [(user, item) for user, item in whole if user in served and item < 5]
        for block in blocks:
            own = {(key(user), key(item)) for user, item in usable if user in block.ids.to_pylist()}
            assert sorted(zip(block.pairs[name].user, block.pairs[name].item, strict=True)) == sorted(own)
        assert counts[f"{name}_rows"] == len(rows) and counts[f"{name}_blank"] == len(rows) - len(whole)
        assert counts[f"{name}_repeated"] == len(usable) - len(set(usable))
        assert counts[f"{name}_unknown_items"] == sum(item >= 5 for _, item in whole)
        assert counts[f"{name}_other_users"] == sum(user not in served for user, _ in whole)


def test_a_bots_rows_shrink_to_the_catalogue_before_they_are_spilled():
    rows = pa.record_batch({"who": np.zeros(200_000, int), "sku": np.arange(200_000) % 1000})
    merged = pairs.merge_rows(packer().pack(rows, Role.CANDIDATES))
    assert len(merged) == 6 and merged["count"].sum().as_py() == 200_000


def test_a_history_counts_what_the_log_would_with_its_weights_and_times():
    packing = packer(clicked=ClickFilter("hit"), weight="qty", time=Feature("at", Kind.NUMBER))
    rows = [(1, 2, 1, 2, 5), (1, 2, 1, 3, 9), (1, 2, 0, 7, 11), (1, 3, 0, 1, None), (1, 4, 1, 0, 1), (1, 2, 1, 1, 3)]
    tables = [(Role.HISTORY, batch(rows, "hit", "qty", "at")), (Role.EXCLUDE, batch([(1, 2), (1, 2)]))]
    (block,) = joined(packing, [1], tables)
    history = {name: column.tolist() for name, column in vars(block.pairs["history"]).items()}
    assert history == {"user": [key(1)], "item": [key(2)], "count": [3], "weight": [6], "first": [3], "time": [9]}
    assert block.counts["history_not_clicks"] == 3
    (bare,) = joined(packing, [1], [(Role.HISTORY, batch([(1, 3)]))])
    assert bare.pairs["history"].item.tolist() == [key(3)] and bare.pairs["history"].time is None


@pytest.mark.parametrize(
    ("known", "row"),
    [
        ({"items": ["007", "120"]}, (1, 7)),
        ({"items": [7, 120]}, (1, "007")),
        ({"items": ["AB-1", "AB-2"]}, (1, "ab-1")),
        ({"users": ["0042", "1000"]}, (42.0, 1)),
    ],
)
def test_ids_that_lost_their_zeros_or_their_case_are_refused_and_not_passed_over(known, row):
    with pytest.raises(UsageError, match="leading zeros or letter case"):
        packer(**known).pack(batch([row]), Role.EXCLUDE)


@pytest.mark.parametrize(
    ("items", "respelled", "is_refused"),
    [(["007", "aB"], "7", True), (["AB", "CD"], "ab", True), (["aB", "Cd"], "ab", False)],
)
def test_many_unknown_ids_hide_a_respelled_one_only_if_it_may_be_chance(items, respelled, is_refused):
    rows = batch([(1, f"gone{number}") for number in range(100)] + [(1, respelled)])
    if is_refused:
        with pytest.raises(UsageError, match=f"is '{respelled}' in a row, and the model has '{items[0]}'"):
            packer(items=items).pack(rows, Role.EXCLUDE)
    else:
        assert set(packer(items=items).pack(rows, Role.EXCLUDE)["item"].to_pylist()) == {pairs.Unusable.UNKNOWN_ITEM}


def test_a_served_user_who_lost_her_zeros_does_not_escape_her_exclusions():
    with pytest.raises(UsageError, match="the model has '0042'"):
        packer(users=["0042", "1000"]).pack_list(pa.array([1000, 42]))


def test_ids_may_differ_in_their_case_if_the_logs_own_do():
    rows = packer(items=["ab", "aB"]).pack(batch([(1, "AB")]), Role.EXCLUDE)
    assert rows["item"].to_pylist() == [pairs.Unusable.UNKNOWN_ITEM]


@pytest.mark.parametrize(
    ("role", "rows", "message"),
    [
        (Role.EXCLUDE, [(1, 9), (1, None)], "none of the items"),
        (Role.EXCLUDE, [(9, 1)], "of a user that gets a list"),
        (Role.HISTORY, [(9, 1)], "of a user that gets a list"),
        (Role.CANDIDATES, [(2, 1)], "of a user that gets a list"),
        (Role.EXCLUDE, [(None, 1)], "no row with both ids"),
        (Role.EXCLUDE, [(2, 1)], None),  # a known user, who is not served this time
        (Role.EXCLUDE, [(8, 1), (9, 9)], None),
    ],
)
def test_a_table_that_matches_nothing_is_refused(role, rows, message):
    (block,) = joined(packing := packer(), [1, 8], [(role, batch(rows))])
    if message is None:
        packing.refuse_unmatched(block.counts, [role])
    else:
        with pytest.raises(UsageError, match=message):
            packing.refuse_unmatched(block.counts, [role])
