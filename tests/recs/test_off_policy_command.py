"""`recs evaluate --log`, from files to the report."""

import pathlib

import bandit_logs
import numpy as np
import pandas as pd
import pytest

import liftline
from liftline.errors import CheckFailed, UsageError
from liftline.pipelines import off_policy
from liftline.recs.off_policy import policies

ITEMS, USERS = 20, 400


def value(result, metric, model="policy"):
    return result.metrics.set_index(["metric", "model"]).loc[(metric, model), "value"]


def test_a_log_as_open_bandit_saves_it(tmp_path):
    bandit = bandit_logs.simulate(0, rows=6000, items=12, rate=0.1)
    names = {"item": "item_id", "propensity": "propensity_score", "reward": "<b>click"}
    bandit.log.to_pandas().drop(columns="user").rename(columns=names).to_csv(tmp_path / "log.csv")
    bandit.policy.to_pandas().eval("position = position - 1").to_csv(tmp_path / "policy.csv", sep=";", decimal=",")
    files = {"log": tmp_path / "log.csv", "policy": tmp_path / "policy.csv", "out": tmp_path / "out"}
    result = liftline.recs.evaluate(**files, clicked="<b>click", context="segment")

    plan = liftline.recs.evaluate(**files, clicked="<b>click", context="segment", dry_run=True, overwrite=True)
    assert "Beam jobs: 3 (ingest; count; evaluate)" in str(plan)

    expected = bandit_logs.evaluate(bandit.log.drop_columns("user"), bandit.policy)[1].sums.estimates()
    for name, estimate in expected.values.items():
        assert value(result, f"value_{name}") == pytest.approx(estimate.value)
    assert f"effective sample size is {expected.effective_rows:,.0f}" in result.verdict
    assert "'position' 0 is the log's position 1" in result.verdict
    assert "<b>click" not in pathlib.Path(result.report).read_text()
    assert result.plot().patches[0].get_width() == value(result, "value_dr")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Missing RUN"),
        ({"policy": "p.csv"}, "--policy needs --log"),
        ({"run": "r", "reward": "a"}, "--reward needs --log"),
        ({"log": "l.csv", "lists": "p.csv", "time": "a"}, "--time leaves out"),
        ({"log": "l.csv"}, "no policy to evaluate"),
        ({"log": "l.csv", "test": "t.csv"}, "leave out --test"),
        ({"log": "l.csv", "clicked": "a", "reward": "b"}, "Give one of them"),
        ({"log": "l.csv", "lists": "p.csv", "context": "a"}, "--context names columns of --policy"),
    ],
)
def test_options_that_do_not_fit_are_refused(tmp_path, options, message):
    with pytest.raises(UsageError, match=message):
        liftline.recs.evaluate(**options, out=tmp_path / "out")


def click_rates(user, item):
    return np.where(user % 4 == item % 4, 0.3, 0.01)


def random_impressions(day):
    """Return a day on which items were shown at random, in two positions that count from 0."""
    random = np.random.default_rng(day)
    user, item, position = (random.integers(size, size=8000) for size in (USERS, ITEMS, 2))
    columns = {"visitor": user, "sku": item, "position": position, "propensity": 1 / ITEMS, "day": day}
    return pd.DataFrame(columns | {"click": random.random(len(user)) < click_rates(user, item)})


@pytest.mark.parametrize(("name", "message"), [("slot", "--position slot"), ("shown", "held back")])
def test_a_column_that_changes_what_a_row_means_is_not_passed_over(tmp_path, name, message):
    log, lists = random_impressions(1).rename(columns={"position": name}), pd.DataFrame({"sku": [1], "rank": [1]})
    with pytest.raises(UsageError, match=message):
        liftline.recs.evaluate(log=log, lists=lists, item="sku", clicked="click", out=tmp_path / "out")


def test_clicks_that_may_be_rows_of_their_own_stop(tmp_path):
    log, lists = random_impressions(1), pd.DataFrame({"sku": [1, 2], "rank": [1, 2]})
    log = pd.concat([log.assign(event="view"), log.query("click").assign(event="click")])
    with pytest.raises(CheckFailed, match="--accept impressions"):
        liftline.recs.evaluate(log=log, lists=lists, item="sku", clicked="event=click", out=tmp_path / "out")


def train(out, **options):
    clicks = pd.concat(map(random_impressions, (1, 2, 3))).query("click")[["visitor", "sku", "day"]]
    return liftline.recs.run(clicks, user="visitor", item="sku", model="ease", out=out, **options)


def test_a_run_is_judged_only_on_later_rows_and_equals_its_lists(tmp_path, monkeypatch):
    run = train(tmp_path / "run", time="day", repeats=True)
    monkeypatch.setattr(policies, "MAX_HELD_ROWS", 100)
    monkeypatch.setattr(off_policy, "RANGE_ROWS", 5000)
    log = pd.concat(map(random_impressions, (3, 4, 5))).eval("day = day + 0.5")  # the run's days have no hours
    log = log[log["visitor"].isin(run.lists["user"])]
    result = liftline.recs.evaluate(run, log=log, lists=run.lists, clicked="click", out=tmp_path / "out")

    assert result.record.rows["not_after_training"] == (log["day"] < 4).sum()
    assert value(result, "value_dr", "published") == pytest.approx(value(result, "value_dr", "lists"))
    assert result.verdict.startswith("The run's lists would have earned more")
    top = run.lists.query("rank <= 2")
    estimate = result.metrics.set_index(["metric", "model"]).loc["value_dr", "published"]
    truth = click_rates(top["user"], top["item"]).mean()
    assert estimate["value"] == pytest.approx(truth, abs=estimate["high"] - estimate["low"])
    padded = log.assign(visitor=log["visitor"].astype(str).mask(log["visitor"] == 7, "007"))
    with pytest.raises(UsageError, match="'007'"):
        liftline.recs.evaluate(run, log=padded, clicked="click", out=tmp_path / "respelled")
    with pytest.raises(UsageError, match="No row of --log is later"):
        liftline.recs.evaluate(run, log=random_impressions(3), clicked="click", out=tmp_path / "leak")
    with pytest.raises(CheckFailed, match=r"100\.0% of the rewards .* --accept leak"):
        untimed = random_impressions(3).drop(columns="day")
        liftline.recs.evaluate(run, log=untimed, clicked="click", out=tmp_path / "leak")


@pytest.mark.slow
def test_the_lists_of_a_run_are_not_judged_on_its_own_file(tmp_path):
    random_impressions(1).to_parquet(log := tmp_path / "log.parquet")
    columns = {"user": "visitor", "item": "sku", "clicked": "click"}
    liftline.recs.run(log, **columns, model="ease", out=tmp_path / "run")
    liftline.recs.recommend(tmp_path / "run", out=tmp_path / "served")
    for policy in (*({"lists": tmp_path / name / "lists"} for name in ("run", "served")), {"run": tmp_path / "run"}):
        with pytest.raises(CheckFailed, match="--accept leak"):
            liftline.recs.evaluate(**policy, log=log, **columns, out=tmp_path / "out")


@pytest.mark.slow
def test_worker_processes_give_the_same_figures(tmp_path):
    bandit = bandit_logs.simulate(0, amounts=True, rate=0.1, rows_per_user=5)
    options = {"log": bandit.log, "policy": bandit.policy, "reward": "reward", "context": "segment"}
    alone = liftline.recs.evaluate(**options, out=tmp_path / "alone")
    shared = liftline.recs.evaluate(**options, out=tmp_path / "shared", beam_args=["--direct_num_workers=2"])
    pd.testing.assert_frame_equal(alone.metrics, shared.metrics)
    assert "mean 'reward' per impression" in alone.verdict


@pytest.mark.slow
def test_an_incremental_run_equals_its_lists_on_a_later_log(tmp_path):
    random, (user, item) = np.random.default_rng(0), np.indices((USERS, ITEMS)).reshape(2, -1)
    pairs = pd.DataFrame({"visitor": user, "sku": item, "shown": random.integers(2, size=len(user)), "p": 0.5})
    was_bought = random.random(len(user)) < 0.02 + pairs["shown"].to_numpy() * click_rates(user, item)
    bought = pairs.loc[was_bought, ["visitor", "sku"]]
    run = liftline.recs.incremental(pairs, bought, user="visitor", item="sku", propensity="p", out=tmp_path / "run")
    lists, log = liftline.recs.recommend(run, out=tmp_path / "top").lists, random_impressions(4)
    with pytest.raises(CheckFailed, match="--accept leak"):
        liftline.recs.evaluate(run, log=log, clicked="click", out=tmp_path / "leak")
    log["click"] &= ~was_bought[log["visitor"] * ITEMS + log["sku"]]
    result = liftline.recs.evaluate(run, log=log, lists=lists, clicked="click", out=tmp_path / "out")
    assert value(result, "value_dr", "published") == pytest.approx(value(result, "value_dr", "lists"))
