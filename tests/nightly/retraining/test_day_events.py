"""What a model's update is given of days that have weights, times and impressions: all of it, and only once."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import liftline
from liftline.artifacts.click_files import read_recs_card
from liftline.nightly.retraining import recommender
from liftline.nightly.retraining.model_update import ModelUpdate
from nights import Shop, date

PAIR = ["user", "item"]
OPTIONS = {"user": "user", "item": "item", "model": "popularity", "weight": "amount"}
TIMED = {"time": "at", "repeats": True, "clicked": "clicked", "position": "slot"}
TIMED |= {"event": "event", "event_weights": "view=1,buy=5"}
LOG_END = pd.Timestamp(f"{date(1)} 12:00")


@pytest.fixture(scope="module")
def log():
    """Twenty days that end with the fourth night's, in which most pairs recur."""
    rng, n = np.random.default_rng(0), 12_000
    rows = pd.DataFrame({"user": rng.integers(100, size=n), "item": rng.integers(60, size=n)})
    rows["at"] = pd.Timestamp(date(5)) - pd.to_timedelta(1 + rng.choice(20 * 86_400, n, replace=False), "s")
    rows["slot"], rows["amount"] = rng.integers(1, 4, size=n), rng.integers(1, 5, size=n)
    return rows.assign(clicked=rng.random(n) < 0.8 / rows.slot, event=rng.choice(["view", "buy"], n))


@pytest.fixture(scope="module")
def run(log, tmp_path_factory):
    return liftline.recs.run(log[log["at"] < LOG_END], **OPTIONS, **TIMED, out=tmp_path_factory.mktemp("run"))


@pytest.fixture
def night(tmp_path, monkeypatch):
    """A function that runs a night on some rows, and returns its status and the pairs that the update was given."""
    given = []

    def update(model, days):
        for users, items, pairs in days:
            rows = pd.DataFrame(pairs.rows())
            given.append(rows.assign(user=np.array(users.ids)[rows.user], item=np.array(items.ids)[rows["item"]]))
        return ModelUpdate(model, days)

    def run_night(run, day, rows, **options):
        given.clear()
        shop = Shop(tmp_path, run.folder, "recs recommend", k=5)
        shop.deliver(day, pa.Table.from_pandas(rows, preserve_index=False))
        status = shop.night(day, **options).nights[0]
        return status, pd.concat(given).set_index(PAIR).sort_index() if given else None

    monkeypatch.setattr(recommender, "ModelUpdate", update)
    return run_night


def days(log, *numbers):
    return log[log["at"].dt.strftime("%Y-%m-%d").isin(map(date, numbers))]


def summarise(rows, run):
    """Return what the rows say of each pair."""
    examination = np.array(read_recs_card(f"{run.folder}/model").exposure.position_bias.examination)
    rows = rows.assign(
        weight=rows.amount * rows.event.map({"view": 1, "buy": 5}) * rows.clicked,
        time=((rows["at"] - pd.Timestamp(0)) / pd.Timedelta(days=1)).where(rows.clicked),
        seen=examination[rows.slot - 1],
    )
    sums = {"count": ("clicked", "sum"), "weight": ("weight", "sum"), "impressions": ("seen", "sum")}
    return rows.groupby(PAIR).agg(**sums, first=("time", "min"), last=("time", "max"))


def assert_same(given, expected):
    pd.testing.assert_frame_equal(given, expected, check_dtype=False, check_like=True, rtol=0, atol=1e-5)


def test_rows_that_the_log_or_the_day_before_has_are_not_added_again(log, run, night):
    first = days(log, 1)
    status, given = night(run, 1, first)
    last_click = log["at"][log.clicked & (log["at"] < LOG_END)].max()
    between = first.set_index(PAIR).index[first["at"].between(last_click, LOG_END, inclusive="right")]
    assert_same(given.drop(between), summarise(first[first["at"] > last_click], run).drop(between))
    assert f"held {(first.clicked & (first['at'] < LOG_END)).sum()} of the clicks already" in status.message

    _, given = night(run, 2, days(log, 1, 2))
    assert_same(given, summarise(days(log, 2), run))


def test_a_day_may_lack_its_times_but_no_other_column(log, run, night):
    rows = days(log, 2)
    status, given = night(run, 2, rows.drop(columns="amount"))
    assert given is None and "lacks 'amount', which the run had as --weight" in status.warnings[0]
    _, given = night(run, 2, rows.drop(columns="at"))
    assert_same(given, summarise(rows.assign(at=pd.Timestamp(date(2))), run))


@pytest.mark.slow
def test_a_new_kind_of_event_is_left_out_with_a_warning_or_if_common_stops_the_day(log, run, night):
    rows = days(log, 2)
    status, given = night(run, 2, rows.assign(event=rows.event.replace("view", "look")))
    assert given is None and "--accept schema" in status.warnings[0]
    new = rows.index[rows.clicked][:3]
    status, given = night(run, 2, rows.assign(event=rows.event.mask(rows.index.isin(new), "share")))
    assert "3 rows whose event is not in --event-weights" in status.warnings[0]
    assert_same(given, summarise(rows.drop(new), run))


@pytest.mark.slow
def test_a_day_of_only_clicks_keeps_its_impressions_and_a_late_day_is_added_once(log, run, night):
    clicks = log[log.clicked]
    night(run, 2, days(clicks, 2))
    _, given = night(run, 4, days(clicks, 3, 4), accept="rows")
    assert_same(given, summarise(days(clicks, 3, 4), run))
    night(run, 3, days(clicks, 3))
    _, given = night(run, 5, days(clicks, 4), accept="rows")
    assert given.empty


@pytest.mark.slow
def test_without_times_a_copy_of_the_log_or_of_the_day_before_is_not_added(log, night, tmp_path):
    clicks = log[[*PAIR, "amount"]]
    run = liftline.recs.run(clicks[:3000], **OPTIONS, out=tmp_path / "run")
    assert night(run, 1, clicks[2500:3000])[1].empty
    assert night(run, 2, clicks[3000:3500])[1].weight.sum() == clicks.amount[3000:3500].sum()
    assert night(run, 3, clicks[3000:3500])[1].empty


@pytest.mark.slow
def test_days_are_counted_again_for_a_run_with_other_columns(log, run, night, tmp_path):
    earlier = log[log["at"] < LOG_END]
    plain = liftline.recs.run(earlier[PAIR], user="user", item="item", model="popularity", out=tmp_path / "plain")
    for day in (2, 3):
        night(plain, day, days(log, day), accept="clicks")
    (tmp_path / "in" / date(2) / "0.parquet").unlink()  # so only its pairs are known
    _, given = night(run, 4, days(log, 4), accept="rows")
    assert not given[["count", "weight", "impressions"]].isna().any(axis=None)
    assert given["count"].sum() == len(days(log, 2).drop_duplicates(PAIR)) + days(log, 3, 4).clicked.sum()
