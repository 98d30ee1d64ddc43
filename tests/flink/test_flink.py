import concurrent.futures
import glob
import shutil
import time

import bandit_logs
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import served_models

import liftline
from liftline.errors import Failure
from liftline.recs.off_policy import policies
from nights import Shop, customers
from support import has_only_loopback


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    folder, table = tmp_path_factory.mktemp("log"), liftline.simulate.clicks(300, 200, 6000).table
    for part in range(3):
        pq.write_table(table[part::3], folder / f"{part}.parquet")
    return folder


@pytest.fixture(scope="module")
def parts(trial, tmp_path_factory):
    folder = tmp_path_factory.mktemp("parts")
    for part in range(6):
        pq.write_table(trial.table[part::6], folder / f"{part}.parquet")
    return folder


def same(ours, theirs, *key, **tolerance):
    ours, theirs = (each.sort_values(list(key), ignore_index=True) for each in (ours, theirs))
    pd.testing.assert_frame_equal(ours, theirs, **tolerance)


def same_metrics(ours, theirs, **tolerance):
    same(ours.metrics, theirs.metrics, "metric", "arm", "model", "slice", **tolerance)


def on_both(cluster, folder, command, *inputs, **options):
    """Return a command's result on Flink and its local one, which must count the same rows."""
    where = {"flink": cluster.options, "local": {}}
    remote, local = (command(*inputs, **options, out=folder / command.__name__ / on, **where[on]) for on in where)
    assert remote.record.rows == local.record.rows
    return remote, local


@pytest.mark.slow
def test_propensities_equal_the_local_ones(cluster, log, tmp_path):
    columns = {"user": "user", "item": "item"}
    remote = liftline.recs.propensities(log, **columns, out=tmp_path / "flink", **cluster.options)
    same(remote.propensities, liftline.recs.propensities(log, **columns, out=tmp_path / "local").propensities, "item")


def test_evaluation_equals_the_local_one(cluster, trial, parts, tmp_path):
    options = {name: value for name, value in trial.options.items() if name != "features"}
    options["score"] = "past_spend"
    remote = liftline.uplift.evaluate(parts, **options, out=tmp_path / "flink", **cluster.options)
    same_metrics(remote, liftline.uplift.evaluate(parts, **options, out=tmp_path / "local"))
    assert [job["state"] for job in cluster.ask("jobs/overview")["jobs"]].count("FINISHED") >= 1


def test_nothing_but_loopback_can_reach_the_cluster(cluster):
    assert has_only_loopback()


@pytest.mark.slow
def test_a_workers_usage_error_is_reported_as_it_is_locally(cluster, trial, parts, tmp_path):
    messages = []
    for options in (cluster.options, {}):
        with pytest.raises(liftline.UsageError) as error:
            liftline.uplift.check(parts, **trial.options | {"control": "nobody"}, out=tmp_path / "out", **options)
        messages.append(str(error.value))
    assert messages[0] == messages[1]


@pytest.mark.slow
def test_a_recommendation_run_equals_the_local_one(cluster, log, tmp_path):
    options = {"user": "user", "item": "item", "time": "time", "model": "rel-mf"}
    remote = liftline.recs.run(log, **options, out=tmp_path / "flink", **cluster.options)
    local = liftline.recs.run(log, **options, out=tmp_path / "local")
    same(remote.lists, local.lists, "user", "rank")
    same_metrics(remote, local)
    stock = pd.DataFrame({"item": local.propensities["item"][:50]})
    served = [
        liftline.recs.recommend(local.folder, items=stock, out=tmp_path / name, **where).lists
        for name, where in (("there", cluster.options), ("here", {}))
    ]
    same(*served, "user", "rank")


@pytest.mark.slow
def test_joined_lists_similar_items_and_vectors_equal_the_local_ones(cluster, tmp_path):
    served_models.write_model(model := tmp_path / "model", "blend")
    rng, users = np.random.default_rng(0), [*served_models.USERS[:100], 1, 2]
    tables = {
        name: pd.DataFrame({"user": rng.choice(users, rows), "item": rng.choice(served_models.ITEMS, rows)})
        for name, rows in (("candidates", 6000), ("exclude", 2000), ("history", 300))
    }
    barred = pd.DataFrame({name: rng.choice(served_models.ITEMS, 3000) for name in ("item", "similar")})

    remote, local = on_both(cluster, tmp_path, liftline.recs.recommend, model, **tables, cap="genre=2", explain=True)
    same(remote.lists, local.lists, "user", "rank", atol=1e-5)
    remote, local = on_both(cluster, tmp_path, liftline.recs.similar, model, exclude=barred, cap="brand=2")
    same(remote.similar, local.similar, "item", "rank", atol=1e-5)
    remote, local = on_both(cluster, tmp_path, liftline.recs.export, model)
    ours, theirs = (
        np.stack(run.user_vectors.sort_values("user").vector) @ np.stack(run.item_vectors.sort_values("item").vector).T
        for run in (remote, local)
    )
    np.testing.assert_allclose(ours, theirs, atol=1e-3)


@pytest.mark.slow
def test_an_uplift_run_equals_the_local_one_but_for_the_order_of_training_rows(
    cluster, trial, parts, finished, tmp_path
):
    remote = liftline.uplift.run(parts, **trial.options, out=tmp_path / "flink", **cluster.options)
    effects = [each.metrics.query("metric in ('effect', 'rows', 'mean_outcome')") for each in (remote, finished)]
    same(*effects, "metric", "arm")
    assert remote.record.rows == finished.record.rows
    key = trial.options["id"]
    again = liftline.uplift.score(remote.folder, parts, out=tmp_path / "again")
    shared = [key, "uplift", "baseline"]  # a run adds its out-of-fold scores, and `score` the uplift of like ones
    same(remote.scores[shared], again.scores[shared], key, atol=1e-6)
    assert np.corrcoef(*(each.scores.sort_values(key)["uplift"] for each in (remote, finished)))[0, 1] > 0.9


@pytest.mark.slow
def test_targeting_equals_the_local_one(cluster, trial, parts, finished, tmp_path):
    campaign = {"value": 20, "cost": "0.5", "budget": 2000, "holdback": 0.1}
    remote = liftline.uplift.target(finished.folder, parts, **campaign, out=tmp_path / "flink", **cluster.options)
    local = liftline.uplift.target(finished.folder, parts, **campaign, out=tmp_path / "local")
    same(remote.targets, local.targets, trial.options["id"])
    same(remote.assignments, local.assignments, trial.options["id"])
    same_metrics(remote, local)


@pytest.mark.slow
def test_an_incremental_run_equals_the_local_one(cluster, tmp_path):
    shop = liftline.simulate.shop("hits", users=300, items=40, showings=5000, hits=5, browsed=6.0, tastes=3)
    options = shop.options | {"factors": 2, "k": 3}
    remote, local = on_both(cluster, tmp_path, liftline.recs.incremental, shop.shown, shop.outcomes, **options)
    same(remote.lists, local.lists, "user", "rank", atol=1e-5)
    same_metrics(remote, local, atol=1e-5)


@pytest.mark.slow
def test_a_rotation_with_attributes_equals_the_local_one(cluster, tmp_path):
    rng, shape = np.random.default_rng(0), (100, 24, 20)  # users, items and weeks
    shown = np.broadcast_to(rng.random(shape[1:]) < 0.2, shape)
    logs = [
        pd.DataFrame(np.argwhere(rows) * (1, 1, 7), columns=["user", "item", "day"])
        for rows in (shown, rng.random(shape) < 0.05 + 0.05 * shown)
    ]
    products = pd.DataFrame({"item": range(30), "brand": rng.choice(list("abc"), 30)})
    options = {"user": "user", "item": "item", "time": "day", "period": 7, "item_features": products, "factors": 2}
    remote, local = on_both(cluster, tmp_path, liftline.recs.incremental, *logs, **options)
    same(remote.lists, local.lists, "user", "rank", atol=1e-4)
    same_metrics(remote, local, atol=1e-4)


@pytest.mark.slow
def test_off_policy_estimates_of_a_held_table_and_of_joined_lists_equal_the_local_ones(cluster, tmp_path):
    bandit = bandit_logs.simulate(0, rows=50_000, items=10, rows_per_user=5)
    user, rank = np.indices((policies.MAX_HELD_ROWS // 2, 3)).reshape(2, -1)
    lists = pd.DataFrame({"user": user, "rank": rank + 1, "item": (user + rank) % 10})
    options = {"log": bandit.log, "policy": bandit.policy, "context": "segment", "lists": lists, "clicked": "reward"}
    same_metrics(*on_both(cluster, tmp_path, liftline.recs.evaluate, **options))


@pytest.mark.slow
def test_segments_rules_and_plans_equal_the_local_ones(cluster, trial, parts, finished, tmp_path):
    same_metrics(*on_both(cluster, tmp_path, liftline.uplift.check, parts, **trial.options, segments="region,age"))
    same_metrics(*on_both(cluster, tmp_path, liftline.uplift.rules, finished.folder, value=20, cost=1))
    same_metrics(*on_both(cluster, tmp_path, liftline.uplift.plan, finished.folder, lift=0.1))


@pytest.mark.slow
def test_a_night_equals_the_local_one_and_a_doubled_file_stops_the_next(cluster, finished, tmp_path):
    shops = []
    for name, options in (("flink", cluster.options), ("local", {})):
        (folder := tmp_path / name).mkdir()
        shops.append(shop := Shop(folder, finished.folder))
        shop.deliver(1, customers(1), files=4)
        assert shop.night(1, **options).nights[0].state == "published"
    same(*(shop.served() for shop in shops), "customer", atol=1e-6)

    shop = shops[0]
    folder = shop.deliver(2, customers(2), files=4)
    shutil.copy(folder / "0.parquet", folder / "again.parquet")
    with pytest.raises(Failure, match="a repeat in 20% of rows"):
        shop.night(2, **cluster.options)
    assert shop.latest.startswith("2027-01-01")


@pytest.mark.slow
@pytest.mark.parametrize("again_and_again", [False, True])
def test_killed_workers_lose_and_double_no_row(cluster, trial, parts, finished, tmp_path, again_and_again):
    out, killed = tmp_path / "flink", set()
    with concurrent.futures.ThreadPoolExecutor() as thread:
        scoring = thread.submit(liftline.uplift.score, finished.folder, parts, out=out, **cluster.options, verbose=True)
        while not scoring.done() and (again_and_again or not killed):
            time.sleep(0.002)
            if writing := set(glob.glob(f"{out}/_unfinished*/scores/beam-temp*/*")) - killed:
                for worker in cluster.workers():
                    worker.kill()
                killed |= writing
    assert killed
    if again_and_again:
        with pytest.raises(Failure, match=r"Flink job liftline-uplift-score-\w+ failed"):
            scoring.result()
        assert not out.exists()
    else:
        local = liftline.uplift.score(finished.folder, parts, out=tmp_path / "local")
        same(scoring.result().scores, local.scores, trial.options["id"], atol=1e-6)
