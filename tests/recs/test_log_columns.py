"""Weights, events, times and impressions, from a user's rows to the trainer's shards, against pandas."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from liftline import UsageError, recs
from liftline.aggregates import KEY
from liftline.artifacts import click_files
from liftline.artifacts.click_log import ClickColumns, ClickFilter
from liftline.recs.click_counts import ClickCounts, KeyedClicks, PairSums, RowSums
from liftline.recs.events import merge_events
from liftline.recs.recommender import ModelFolder
from liftline.recs.weights import parse_event_weights
from liftline.transforms import spill

IDS = {"user": "user", "item": "item"}
EVENT_WEIGHTS = {"view": 1, "buy": 5, "refund": 0}
PAIR = ["user", "item", "split"]


@pytest.fixture(scope="module")
def log():
    """A shop's log, in which users and items from 100 on are shown and never clicked."""
    rng, n = np.random.default_rng(0), 6000
    rows = pd.DataFrame({"user": rng.integers(110, size=n), "item": rng.integers(70, 103, size=n)})
    rows["at"], rows["slot"] = rng.integers(100, size=n), rng.integers(1, 5, size=n)
    rows["clicked"] = (rng.random(n) < 0.6 / rows.slot) & (rows.user < 100) & (rows["item"] < 100)
    rows["event"] = rng.choice(["view", "buy", "refund", None], n, p=[0.6, 0.3, 0.05, 0.05])
    rows["amount"] = rng.choice([0.5, 1, 3, 0, -1, np.nan], n, p=[0.3, 0.3, 0.25, 0.05, 0.05, 0.05])
    return rows


def shard_rows(result):
    """Return the rows of all shards, by their ids and split."""
    prepared = ModelFolder(f"{result.folder}/prepared")
    rows = pd.concat(map(pd.DataFrame, click_files.read_shards(prepared.folder)))
    for name, ids in (("user", prepared.users.ids), ("item", prepared.items.ids)):
        rows[name] = np.array(ids.to_pylist(), int)[rows[name]]
    return rows.astype({"split": int}).set_index(PAIR).sort_index()


def split_by_time(rows, shards):
    """Give each row the split of its own time, by the earliest click of each split in the shards."""
    return rows.assign(split=np.searchsorted(shards["first"].groupby("split").min()[1:], rows["at"], "right"))


def count(rows, **columns):
    """Count a log in two batches, without Beam."""
    columns, id_types = ClickColumns("user", "item", **columns), (pa.int64(), pa.int64())
    table = pa.Table.from_pandas(rows, preserve_index=False)
    halves = (table.take(np.arange(start, len(rows), 2)).combine_chunks().to_batches()[0] for start in (0, 1))
    first, second = (KeyedClicks.from_batch(half, columns) for half in halves)
    events = merge_events(pa.concat_batches([first.events, second.events]).sort_by(KEY))
    row_sums = RowSums.from_clicks(first, columns, id_types) + RowSums.from_clicks(second, columns, id_types)
    counts = ClickCounts.from_sums(
        row_sums, PairSums.from_events(events, False, None) if len(events) else None, columns
    )
    counts.rows.weights.refuse_lost_clicks(columns, counts.rows.clicks)
    return counts.statistics


def test_every_column_is_summed_in_the_split_of_its_own_time_however_the_files_are_written(log, tmp_path, monkeypatch):
    options = {"time": "at", "clicked": "clicked", "position": "slot", "repeats": True, "weight": "amount"}
    options |= {"event": "event", "event_weights": EVENT_WEIGHTS, **IDS}
    result = recs.prepare(log, **options, out=tmp_path / "run")
    shards, card = shard_rows(result), click_files.read_recs_card(f"{result.folder}/prepared")

    rows = split_by_time(log, shards).assign(weight=(log.amount * log.event.map(EVENT_WEIGHTS)).where(log.clicked, 0))
    rows = rows[~rows.clicked | (rows.weight > 0)]
    rows["time"] = rows["at"].where(rows.clicked)
    rows["seen"] = np.array(card.exposure.position_bias.examination)[rows.slot - 1]
    summaries = {"count": ("clicked", "sum"), "weight": ("weight", "sum"), "impressions": ("seen", "sum")}
    expected = rows.groupby(PAIR).agg(**summaries, first=("time", "min"), last=("time", "max"))
    pd.testing.assert_frame_equal(shards, expected, check_dtype=False, check_like=True, rtol=1e-6)
    assert (card.users, card.items, card.repeats) == (110, 33, True)
    np.testing.assert_allclose(shards["count"].groupby("split").sum() / rows.clicked.sum(), [0.8, 0.1, 0.1], atol=0.02)

    counted, statistics = result.record.rows, json.loads(Path(result.folder, "log.json").read_text())
    fates = ["pairs", "repeats", "rejected", "not_clicked", *statistics["left_out"]]
    assert sum(counted[name] for name in fates) == counted["read"] == len(log)
    assert counted["blank_event"] == (log.clicked & log.event.isna()).sum()
    assert counted["test"] == (expected.xs(2, level="split")["count"] > 0).sum()
    assert (statistics["items"], statistics["items_without_clicks"]) == (30, 3)

    untidy = log.sample(frac=1, random_state=0).assign(event=log.event.str.upper() + " ")
    untidy["clicked"] = untidy.clicked.map({True: "Yes", False: "No"})
    for number in range(3):
        untidy[number::3].to_csv(tmp_path / f"log-{number}.csv", index=False, sep=";", decimal=",")
    monkeypatch.setattr(spill, "PARTITION_BYTES", 500)  # so many ranges of pairs that some have no click
    again = recs.prepare(tmp_path / "log-*.csv", **options, out=tmp_path / "again")
    pd.testing.assert_frame_equal(shard_rows(again), shards, check_exact=True)


def test_without_repeats_first_clicks_set_the_boundaries_and_the_counts(log, tmp_path):
    clicks = log.loc[log.clicked, ["user", "item", "at"]]
    result = recs.prepare(clicks, **IDS, time="at", out=tmp_path)
    shards = shard_rows(result)
    rows = split_by_time(clicks, shards)
    expected = rows.groupby(PAIR)["at"].agg(first="min", last="max")
    pd.testing.assert_frame_equal(shards, expected, check_dtype=False)
    sizes = rows.groupby(["user", "item"]).split.min().value_counts().sort_index()
    assert [result.record.rows[name] for name in ("train", "validation", "test")] == sizes.tolist()
    np.testing.assert_allclose(sizes / sizes.sum(), [0.8, 0.1, 0.1], atol=0.02)


def test_a_log_in_which_every_row_is_a_click_gives_plain_shards(log, tmp_path):
    clicks = log.loc[log.clicked, ["user", "item", "clicked"]]
    shards = shard_rows(recs.prepare(clicks, **IDS, clicked="clicked", out=tmp_path))
    assert shards.columns.empty and len(shards) == len(clicks.drop_duplicates())


def test_a_click_beside_its_impression_is_not_a_second_impression(log):
    flagged = {"clicked": ClickFilter("clicked"), "impressions": True, "position": "slot"}
    one_row = count(log, **flagged)
    two_rows = count(pd.concat([log.assign(clicked=False), log[log.clicked]]), **flagged)
    assert two_rows.exposure == dataclasses.replace(one_row.exposure, separate_clicks=True) != one_row.exposure
    assert one_row.impressions == two_rows.impressions == len(log)


def test_blank_positions_are_counted_and_numbering_from_0_changes_nothing(log):
    flagged = {"clicked": ClickFilter("clicked"), "impressions": True, "position": "slot"}
    gaps = log.assign(slot=log.slot.mask(log.index < 500))
    from_1, from_0 = count(gaps, **flagged), count(gaps.assign(slot=gaps.slot - 1), **flagged)
    assert (from_1.blank_positions, from_1.impressions) == (500, len(log))
    assert from_0.exposure.position_bias == dataclasses.replace(from_1.exposure.position_bias, positions=(0, 1, 2, 3))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda log: log.assign(slot=log.slot.mask(log.index == 7, -1)), "not a whole number from 0"),
        (lambda log: log.assign(slot=log.slot / 2), "not a whole number from 0"),
        (lambda log: log.assign(slot=log.slot * 10**9), "not a whole number from 0"),
        (lambda log: log.assign(slot=log.slot.where(log.clicked)), "No row that was only shown has a position"),
        (lambda log: log.assign(slot=log.slot.mask(log.clicked)), "No click has a position"),
        (lambda log: log.assign(slot=(log.slot + 1) * log.clicked), "seem to have a filler"),
        (lambda log: log.assign(slot=1), "lacks two positions"),
        (lambda log: log.assign(slot=log["item"] % 4), "good position cannot be told from a good item"),
        (lambda log: log[log.clicked], "--position needs rows that were shown and not clicked"),
    ],
)
def test_positions_that_tell_nothing_stop_the_run(log, change, message):
    with pytest.raises(UsageError, match=message):
        count(change(log), clicked=ClickFilter("clicked"), impressions=True, position="slot")


@pytest.mark.parametrize(
    ("amount", "event_weights", "message"),
    [
        (1, {"view": 1, "byu": 5, "refund": 0}, "no weight to 'buy' in 'event'. Did you mean 'byu'"),
        (1, EVENT_WEIGHTS | {"cart": 2}, "No click has 'cart'"),
        (1, {"other": 1}, "no weight to 'view', 'buy', 'refund'"),
        (np.inf, EVENT_WEIGHTS, "infinite"),
        (np.nan, EVENT_WEIGHTS, "'amount' is blank in .* most of them"),
        (-2, EVENT_WEIGHTS, "its --weight is above 0"),
    ],
)
def test_weights_that_would_lose_clicks_stop_the_run(log, amount, event_weights, message):
    with pytest.raises(UsageError, match=message):
        count(log.assign(amount=amount), weight="amount", event="event", event_weights=event_weights)


@pytest.mark.parametrize("entries", ["view", "view=", "=1", "view=-1", "view=nan", "view=inf", "a=1,A=2", "view=0"])
def test_malformed_event_weights_are_refused(entries):
    with pytest.raises(UsageError, match="--event-weights"):
        parse_event_weights(entries.split(","))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"event": "event"}, "--event needs --event-weights"),
        ({"event_weights": "view=1"}, "--event-weights needs --event"),
        ({"position": "slot"}, "--position needs --clicked"),
        ({"repeats": True}, "--repeats needs --time"),
        ({"weight": "Item"}, "--item and --weight must name different columns"),
    ],
)
def test_options_that_need_others_say_so(log, options, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        recs.prepare(log, **IDS, **options, out=tmp_path)


def test_the_check_for_non_clicks_offers_event_weights_which_then_satisfy_it(log, tmp_path):
    events = log[["user", "item", "event"]].assign(rating=log.slot - 1)
    with pytest.raises(UsageError, match=r"--clicked .* weigh them with --event event"):
        recs.propensities(events, **IDS, out=tmp_path)
    options = {"weight": "rating", "event": "event", "event_weights": "view=1,buy=5,refund=0"}
    rows = recs.propensities(events, **IDS, **options, out=tmp_path).record.rows
    assert rows["non_positive_weight"] == (events.event.isin(["view", "buy"]) & (events.rating == 0)).sum()
