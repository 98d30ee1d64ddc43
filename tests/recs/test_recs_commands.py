"""The commands on a click log, from a table to lists and metrics."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.metrics import ndcg_score

from liftline import UsageError, recs, simulate
from liftline.artifacts.vocabulary import Vocabulary
from liftline.config.settings import ExecutionSettings
from liftline.demos.runs import recs_demo
from liftline.recs.commands import recommend
from liftline.recs.recommender import ModelFolder
from liftline.transforms import spill
from support import figure

COLUMNS = {"user": "who", "item": "sku"}


@pytest.fixture(scope="module")
def shop():
    return simulate.clicks(users=400, items=200, clicks=5000, seed=3)


@pytest.fixture(scope="module")
def log(shop):
    frame = shop.table.to_pandas()
    return pd.DataFrame({"who": frame.user, "sku": [f"{item:04}" for item in frame["item"]], "at": frame.time})


@pytest.fixture(scope="module")
def run(log, tmp_path_factory):
    return recs.run(log, **COLUMNS, model="rel-mf", k=5, out=tmp_path_factory.mktemp("recs"))


def pairs(*rows):
    return pd.DataFrame(rows, columns=["who", "sku", "at"][: len(rows[0])])


def listed(result):
    return result.lists.sort_values(["user", "rank"]).groupby("user")["item"].agg(list).to_dict()


def test_propensities_count_distinct_clickers(tmp_path):
    rows = [(user, "a") for user in range(100)] + [(user, "b") for user in range(25)] + [(0, "c")] * 500
    result = recs.propensities(pairs(*rows, (None, "d"), (1, " ")), **COLUMNS, eta=0.5, clip=0, out=tmp_path)
    assert result.propensities.to_numpy().tolist() == [["a", 100, 1], ["b", 25, 0.5], ["c", 1, 0.1]]
    assert result.record.rows == {"read": 627, "rejected": 2, "repeats": 499, "pairs": 126}
    assert "2 rows with a blank" in result.verdict


def test_counts_match_pandas_over_many_spills_and_partitions(log, tmp_path, monkeypatch):
    monkeypatch.setattr(spill, "SPILLED_ROWS", 1500)
    monkeypatch.setattr(spill, "PARTITION_BYTES", 20_000)
    repeated = pd.concat([log, log[::3]]).assign(price=lambda frame: frame.who % 4, note="x")
    repeated.to_parquet(tmp_path / "log.parquet", row_group_size=1000, index=False)
    result = recs.propensities(tmp_path / "log.parquet", **COLUMNS, time="at", out=tmp_path / "out")
    assert result.propensities.set_index("item").clickers.to_dict() == log.groupby("sku").who.nunique().to_dict()
    statistics = json.loads((tmp_path / "out" / "log.json").read_text())
    assert (statistics["users"], statistics["repeats"]) == (log.who.nunique(), len(log[::3]))
    assert statistics["clicks_per_user"]["mean"] == pytest.approx(log.who.value_counts().mean())
    first, last = pd.to_datetime(statistics["time_range"])
    assert log["at"].min() < first and last < log["at"].max() and log["at"].between(first, last).mean() > 0.95
    price, note = statistics["columns"]
    assert statistics["days"] == (last - first).days + 1
    assert (price["quantiles"]["99%"], note["commonest"]) == (3, [["x", 1]])


def test_an_item_is_one_item_in_parquet_and_csv(tmp_path):
    pairs((1, 2), (2, 3)).to_parquet(tmp_path / "day1.parquet")
    (tmp_path / "day2.csv").write_text("who,sku\n1,2\n3,2\n3,02\n")
    counts = recs.propensities(tmp_path / "day*", **COLUMNS, out=tmp_path / "out").propensities
    assert dict(zip(counts["item"], counts.clickers, strict=True)) == {"2": 2, "3": 1, "02": 1}


def test_a_repeat_is_no_test_and_held_out_propensities_use_earlier_days(log, tmp_path):
    early = log.assign(at=pd.Timestamp("2026-01-01") + pd.to_timedelta(np.arange(len(log)) % 7, "D"))
    day = {number: pd.Timestamp(f"2026-01-0{number}") for number in (1, 9)}
    late = pairs((0, "a", day[1]), (0, "a", day[9]), (0, "b", day[9]))
    result = recs.run(pd.concat([early, late]), **COLUMNS, time="at", split_at="2026-01-08", model="wmf", out=tmp_path)
    models = ModelFolder(f"{result.folder}/held_out")
    items = models.items.ids.to_pylist()
    assert [items[item] for item in models.held_out.indices] == ["b"]
    assert models.clickers[[items.index("a"), items.index("b")]].tolist() == [1, 0]
    assert figure(result, "recall", model="wmf").value == 0  # no held-out model can know of b
    assert "b" in result.propensities["item"].tolist()


def test_lists_are_the_exact_best_unclicked_items(run, log):
    assert list(run.lists) == ["user", "rank", "item", "score", "source"] and set(run.lists.source) == {"model"}
    models, factors = ModelFolder(f"{run.folder}/model"), np.load(f"{run.folder}/model/published.npz")
    scores = pd.DataFrame(
        factors["users"] @ factors["items"].T, models.users.ids.to_pylist(), models.items.ids.to_pylist()
    )
    lists = run.lists.groupby("user")
    assert set(lists.groups) == set(log.who)
    for user, clicked in log.groupby("who").sku:
        best = scores.loc[user].drop(clicked).nlargest(5)
        assert lists.get_group(user)["rank"].tolist() == [1, 2, 3, 4, 5]
        np.testing.assert_allclose(scores.loc[user, lists.get_group(user)["item"]], best, atol=1e-6)


def test_the_stages_equal_the_run_whatever_the_order_of_rows(run, log, tmp_path):
    recs.propensities(log[::-1], **COLUMNS, out=tmp_path)
    recs.prepare(log[::-1], **COLUMNS, out=tmp_path)
    staged = recs.train(tmp_path, model="rel-mf", k=5)
    assert listed(staged) == listed(run)
    pd.testing.assert_frame_equal(staged.metrics, run.metrics)
    pd.testing.assert_frame_equal(recs.evaluate(tmp_path, k=5, out=tmp_path / "again").metrics, run.metrics)


def test_lists_keep_to_the_given_items_and_unknown_users_get_the_fallback(run, log, tmp_path):
    user = int(log.who[0])
    clicked = log.sku[log.who == user].tolist()[:2]
    d, e = sorted(set(log.sku) - set(log.sku[log.who == user]))[:2]
    (tmp_path / "items.csv").write_text("\n".join(["sku", *clicked, d, d, e, "brand new"]))
    (tmp_path / "users.csv").write_text(f"{user}\nstranger\n{user}\n")
    options = {"users": tmp_path / "users.csv", "items": tmp_path / "items.csv"}
    result = recs.recommend(run.folder, **options, k=4, out=tmp_path / "out")
    assert {name: sorted(items) for name, items in listed(result).items()} == {
        str(user): [d, e],
        "stranger": sorted([*clicked, d, e]),
    }
    assert result.lists.groupby("user").source.first().to_dict() == {str(user): "model", "stranger": "fallback"}
    assert [result.record.rows[name] for name in ("short_lists", "fallback_users", "unknown_items")] == [1, 1, 1]
    everything = recs.recommend(run.folder, **options, k=10**6, include_seen=True, out=tmp_path / "all")
    assert len(everything.lists) == 8


def test_lists_in_many_blocks_on_a_gpu_equal_those_of_the_run(run, tmp_path, monkeypatch, cpu_as_gpu):
    monkeypatch.setattr("liftline.transforms.serving.ROWS_PER_BLOCK", 300)
    lists = recs.recommend(run.folder, k=5, out=tmp_path).lists
    pd.testing.assert_frame_equal(lists, run.lists, atol=1e-5)
    assert cpu_as_gpu


def test_each_users_own_candidates_are_refused_not_pooled(run, log, tmp_path):
    own = log[["who", "sku"]][:60].assign(who=np.repeat(log.who.unique()[:20], 3))
    own.to_csv(tmp_path / "own.csv", index=False)
    for users, items in [
        (tmp_path / "own.csv", tmp_path / "own.csv"),
        (own[["who"]].drop_duplicates(), own.rename(columns={"who": "CustomerID"})),
        (None, own),
        (own[["who"]], own[["sku"]]),
    ]:
        with pytest.raises(UsageError, match="each other's candidates"):
            recs.recommend(run.folder, users=users, items=items, out=tmp_path / "out")
    stock = own.rename(columns={"who": "store"})
    assert set(recs.recommend(run.folder, users=own, items=stock, out=tmp_path / "out").lists.user) == set(own.who)


def test_a_column_of_users_is_known_by_its_values_unless_they_are_whole_numbers():
    known = Vocabulary(pa.array(["ann", "bo", "1", "2"]))
    assert recommend.holds_users(pa.array(["ann", "bo", "new"]), known)
    assert not any(recommend.holds_users(pa.array(column), known) for column in ([1, 2], ["red", "ann", "blue"], [[1]]))


def test_a_factor_that_is_not_finite_fails_the_run(run, tmp_path):
    model = shutil.copytree(Path(run.folder) / "model", tmp_path / "model")
    factors = dict(np.load(model / "published.npz"))
    factors["items"][3, 0] = np.nan
    np.savez(model / "published.npz", **factors)
    with pytest.raises(UsageError, match="not finite"):
        recs.recommend(model, out=tmp_path / "out")


def test_another_tools_lists_are_ordered_by_rank_and_a_repeated_item_counts_once(log, tmp_path):
    recs.prepare(log, **COLUMNS, out=tmp_path / "run")
    w, x, y, z = sorted(set(log.sku))[:4]
    lists = pd.DataFrame({"user": 7, "item": [z, w, x, w, y], "rank": [9, 0, 1, 2, 3]})
    result = recs.evaluate(tmp_path / "run", test=pairs((7, x), (7, "q")), lists=lists, k=4, out=tmp_path / "out")
    values = [figure(result, metric, model="lists").value for metric in ("precision", "recall", "ndcg")]
    assert values == pytest.approx([0.25, 0.5, 0.3869], abs=1e-4)


def test_our_lists_given_as_anothers_score_the_same(run, log, tmp_path):
    test = pd.DataFrame({"who": np.repeat(np.arange(300), 20), "sku": np.resize(log.sku.unique(), 6000)})
    test = test[test.who.isin(log.who)]
    result = recs.evaluate(run.folder, test=test, lists=Path(run.folder) / "lists", k=5, out=tmp_path)
    assert figure(result, "ndcg", model="lists").value == figure(result, "ndcg", model="published").value > 0
    assert "cannot be told from the other lists" in result.verdict


def test_randomly_shown_items_are_ranked_among_themselves(run, shop, tmp_path):
    models, factors = ModelFolder(f"{run.folder}/model"), np.load(f"{run.folder}/model/published.npz")
    shown = np.random.default_rng(0).permuted(np.tile(np.arange(models.card.items), (models.card.users, 1)), axis=1)[
        :, :12
    ]
    users, items = np.repeat(models.users.ids.to_numpy(), 12), np.array(models.items.ids.to_pylist())[shown.ravel()]
    liked = shop.truth.likes(users, items.astype(int))
    test = pd.DataFrame({"who": users, "sku": items, "liked": liked})
    result = recs.evaluate(run.folder, test=test, liked="liked", k=5, out=tmp_path)
    scores, liked = np.take_along_axis(factors["users"] @ factors["items"].T, shown, 1), liked.reshape(shown.shape)
    some = liked.any(axis=1)
    assert figure(result, "ndcg", model="published").value == pytest.approx(ndcg_score(liked[some], scores[some], k=5))


def test_own_propensities_are_published_and_must_cover_every_item(log, tmp_path):
    own = pd.DataFrame({"sku": sorted(set(log.sku))}).assign(propensity=lambda frame: 0.1 + frame.index / 1000)
    result = recs.run(log, **COLUMNS, propensities=own, model="rel-mf", out=tmp_path / "run")
    assert result.propensities.sort_values("item").propensity.tolist() == own.propensity.tolist()
    for bad, message in [
        (own[1:], "none for the clicked items"),
        (pd.concat([own, own[:1].assign(propensity=1)]), "two"),
    ]:
        with pytest.raises(UsageError, match=message):
            recs.propensities(log, **COLUMNS, propensities=bad, out=tmp_path / "other")


def test_auto_works_on_a_thousand_clicks_and_keeps_ids_as_text(tmp_path):
    frame = simulate.clicks(users=120, items=80, clicks=1000).table.to_pandas()
    frame["item"] = [f"<i>{item}</i>" for item in frame["item"]]
    result = recs.run(frame, user="user", item="item", out=tmp_path)
    assert {"blend", "blend - wmf", "blend - popularity"} <= set(result.metrics.model)
    html = Path(result.report).read_text()
    assert "The correction for popularity is eta" in result.verdict and "<i>" not in html

    # The report's command gives the point that it plots.
    points = json.loads((tmp_path / "search.json").read_text())["corrections"]
    assert "liftline recs train RUN --eta X --overwrite" in html
    again = recs.train(tmp_path, eta=0.75, overwrite=True)
    assert "eta 0.75, as --eta says" in again.verdict and listed(again) != listed(result)
    assert json.loads((tmp_path / "search.json").read_text())["corrections"] == [pytest.approx(one) for one in points]


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda log: log[:40], {}, "1,000 clicks or more"),
        (lambda log: log.assign(who=None), {}, "No row has both"),
        (lambda log: log.assign(at=1), {"time": "at"}, "same 'at'"),
        (lambda log: log.assign(at="yesterday"), {"time": "at"}, "dates such as"),
        (lambda log: log, {"time": "at", "split_at": "2030-01-01"}, "one side empty"),
        (lambda log: log, {"item": "skew"}, "no column 'skew'"),
        (lambda log: log, {"model": "relmf"}, "rel-mf"),
        (lambda log: log, {"clip": 2}, "--clip cannot be 2"),
    ],
)
def test_a_mistake_is_named(log, change, options, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        recs.run(change(log), **COLUMNS | options, out=tmp_path / "out")


def test_a_test_that_does_not_match_the_run_is_counted_or_refused(run, log, tmp_path):
    fresh = pd.DataFrame({"who": log.who.unique(), "sku": log.sku[0]})
    for options, message in [
        ({"test": log}, "in the log already"),
        ({"test": fresh.assign(who=fresh.who + 10**6)}, "users are not in the log"),
        ({"test": fresh, "lists": run.lists.assign(user="u" + run.lists.user.astype(str))}, "in the other lists"),
    ]:
        with pytest.raises(UsageError, match=message):
            recs.evaluate(run.folder, **options, out=tmp_path)
    half = recs.evaluate(run.folder, test=fresh, lists=run.lists[run.lists.user % 2 == 0], out=tmp_path)
    assert f"{(fresh.who % 2).sum()} of the test's {len(fresh)} users have no item" in half.verdict
    assert "unfair to the other lists" in half.verdict and "shorter than --k" in half.verdict


def test_train_publishes_the_propensities_of_its_own_settings(log, tmp_path):
    recs.prepare(log, **COLUMNS, clip=0.4, out=tmp_path)
    assert recs.train(tmp_path, model="popularity", clip=0.7).propensities.propensity.min() == 0.7
    assert recs.train(tmp_path, model="popularity", overwrite=True).propensities.propensity.min() == 0.4


@pytest.mark.slow
def test_a_demo_replaces_an_earlier_demo_unasked(log, tmp_path):
    recs.prepare(log, **COLUMNS, time="at", out=tmp_path)
    with pytest.raises(UsageError, match="--overwrite"):
        recs_demo(str(tmp_path), ExecutionSettings())
    record = tmp_path / "run.json"
    record.write_text(record.read_text().replace('"recs prepare"', '"recs demo"'))
    assert "is simulated" in recs_demo(str(tmp_path), ExecutionSettings()).verdict
