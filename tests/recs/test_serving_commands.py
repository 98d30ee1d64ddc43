"""`recs recommend` with each user's own rows and with rules, `recs similar` and `recs export`, from files to files."""

import json

import apache_beam as beam
import faiss
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import served_models

from liftline import UsageError, cli, recs, simulate
from liftline.recs.serving.export import Exporter
from liftline.transforms import Recommend, serving, spill
from nights import Shop, date
from support import output_of

USERS, ITEMS, NEW_USER = 300, 150, 9000


@pytest.fixture(scope="module")
def log():
    frame = simulate.clicks(users=USERS, items=ITEMS, clicks=4000, seed=5).table.to_pandas()
    return pd.DataFrame({"who": frame.user, "sku": frame["item"]}).drop_duplicates()


@pytest.fixture(scope="module")
def model(log, tmp_path_factory):
    """A model with dense and sparse factors, whose items have one of four brands."""
    brands = log[["sku"]].drop_duplicates().eval("brand = sku % 4")
    out = tmp_path_factory.mktemp("run")
    recs.run(log, user="who", item="sku", item_features=brands, model="ease", out=out)
    return out / "model"


@pytest.fixture(scope="module")
def ranking(model, log, tmp_path_factory):
    """Each user's ranking of the whole catalogue, with that of a user whom the model does not know."""
    users = pd.DataFrame({"who": [*log.who.unique(), NEW_USER]})
    return recs.recommend(model, users=users, k=ITEMS, out=tmp_path_factory.mktemp("all")).lists


def random_pairs(log, rows, seed):
    rng, users = np.random.default_rng(seed), [*log.who.unique()[:40], NEW_USER]
    return pd.DataFrame({"who": rng.choice(users, rows), "sku": rng.choice(log.sku.unique(), rows)})


def among(lists, pairs, columns=("user", "item")):
    return pd.MultiIndex.from_frame(lists[list(columns)]).isin(pd.MultiIndex.from_frame(pairs))


def assert_same_scores(lists, expected, query="user"):
    """Compare scores, since items may tie."""
    ours, theirs = (each.astype({query: int}).sort_values([query, "rank"]) for each in (lists, expected))
    assert ours[query].tolist() == theirs[query].tolist()
    np.testing.assert_allclose(ours.score, theirs.score, atol=1e-5)


def test_lists_are_the_best_candidates_that_no_rule_bars(model, log, ranking, tmp_path, monkeypatch):
    monkeypatch.setattr(spill, "SPILLED_ROWS", 500)
    monkeypatch.setattr(spill, "GATHERED_BYTES", 20_000)
    candidates, exclude = random_pairs(log, 1500, 0), random_pairs(log, 1500, 1)
    lonely = log.who.unique()[50]
    (tmp_path / "candidates").mkdir()
    candidates[:700].to_parquet(tmp_path / "candidates/a.parquet", row_group_size=200)
    text = candidates[700:].to_csv(index=False, sep=";", header=["WHO", "Sku"])
    (tmp_path / "candidates/b.csv").write_text(f"{text}{lonely};gone\n;1\n")
    floats = exclude.astype(float).set_axis(["user", "item"], axis=1)
    stock = pd.DataFrame({"sku": range(20, ITEMS)})
    given = {"candidates": tmp_path / "candidates", "exclude": floats, "items": stock, "cap": {"brand": 2}}
    result = recs.recommend(model, **given, k=8, out=tmp_path / "out")

    eligible = ranking[among(ranking, candidates) & ~among(ranking, exclude) & (ranking["item"] >= 20)]
    expected = eligible.groupby(["user", eligible["item"] % 4]).head(2)
    lists = result.lists.astype({"user": int})
    assert_same_scores(lists, expected)
    assert (
        among(lists, eligible[["user", "item"]]).all() and lists.groupby(["user", lists["item"] % 4]).size().max() == 2
    )
    lengths, pools = expected.groupby("user").size(), eligible.groupby("user").size()
    counts = {
        "users_served": 42,
        "fallback_users": 1,
        "candidates_rows": 1502,
        "candidates_repeated": candidates.duplicated().sum(),
        "candidates_unknown_items": 1,
        "candidates_blank": 1,
        "exclude_repeated": exclude.duplicated().sum(),
        "empty_candidate_sets": 1,
        "capped_lists": ((lengths < 8) & (lengths < pools)).sum(),
    }
    assert {name: result.record.rows[name] for name in counts} == counts and counts["capped_lists"]
    assert "Rows of --candidates: 1,502" in result.verdict and "would break a cap" in result.verdict


@pytest.mark.slow
def test_exclusions_alone_leave_every_user_served_and_bad_ones_stop_the_job(model, log, ranking, tmp_path):
    best = ranking.query("rank == 1")[["user", "item"]]
    result = recs.recommend(model, exclude=best, k=2, out=tmp_path / "out")
    assert_same_scores(result.lists, ranking.query("rank in (2, 3) and user != @NEW_USER"))
    assert result.record.rows["exclude_other_users"] == 1
    with pytest.raises(UsageError, match=r"None of the rows of --exclude"):
        recs.recommend(model, exclude=best.assign(user="u" + best.user.astype(str)), out=tmp_path / "bad")
    assert not (tmp_path / "bad").exists()


def test_a_history_places_a_new_user_and_explains_her_list(model, log, ranking, tmp_path):
    twin = log.who.value_counts().index[0]
    history = log[log.who == twin].assign(who=NEW_USER)
    history.to_csv(tmp_path / "history.csv", index=False)
    with pytest.raises(SystemExit, match="0"):
        cli.main(
            ["recs", "recommend", str(model), f"--history={tmp_path}/history.csv", "--explain", f"--out={tmp_path}/o"]
        )
    lists = pd.read_parquet(tmp_path / "o/lists")
    assert set(lists.user) == {str(NEW_USER)} and set(lists.source) == {"history"}
    assert lists["item"].tolist() == ranking[ranking.user == twin]["item"][:10].tolist()
    assert lists.reason_1.isin(history.sku).all() and (lists.contribution_1 > 0).all()


def test_a_history_counts_the_items_that_the_model_has_only_the_ids_of(tmp_path):
    served_models.write_model(tmp_path / "model", "popularity")
    history = pd.DataFrame({"user": 1000, "item": ["sku1", "gone", served_models.ITEMS[-1]]})
    result = recs.recommend(tmp_path / "model", history=history, out=tmp_path / "out")
    assert result.record.rows["history_unknown_items"] == 2


def test_the_transform_joins_a_pipelines_own_batches(model, log, ranking, tmp_path):
    candidates = random_pairs(log, 600, 2)
    served = [int(log.who.iloc[0]), NEW_USER, NEW_USER + 1]

    def build(job):
        pairs = job | "Pairs" >> beam.Create([pa.RecordBatch.from_pandas(candidates)])
        return job | beam.Create([pa.array(served)]) | Recommend(model, 3, candidates=pairs, work=tmp_path)

    (lists,) = output_of(build)
    expected = ranking[among(ranking, candidates) & ranking.user.isin(served)].groupby("user").head(3)
    assert_same_scores(lists.rows.to_pandas(), expected)
    assert lists.counts["empty_candidate_sets"] == 1


def test_similar_items_keep_to_the_same_filters(model, log, tmp_path):
    whole = recs.similar(model, k=ITEMS, out=tmp_path / "all").similar
    assert list(whole) == ["item", "rank", "similar", "score"] and (whole["item"] != whole.similar).all()
    asked, exclude = log.sku.unique()[:20].tolist(), whole.query("rank == 1")[["item", "similar"]]
    given = {"for_items": pd.DataFrame({"sku": [*asked, 10**6]}), "items": pd.DataFrame({"sku": range(100)})}
    result = recs.similar(model, **given, exclude=exclude, cap="brand=1", k=3, out=tmp_path / "some")
    eligible = whole.query("item in @asked and rank > 1 and similar < 100")
    expected = eligible.groupby(["item", eligible.similar % 4]).head(1).groupby("item").head(3)
    assert_same_scores(result.similar, expected, "item")
    assert (result.record.rows["items_served"], result.record.rows["unknown_queries"]) == (20, 1)
    with pytest.raises(UsageError, match="give the table as --candidates"):
        recs.similar(model, items=exclude, out=tmp_path / "pooled")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cap": "brand"}, "as in brand=2"),
        ({"cap": "brand=0"}, "above 0"),
        ({"cap": "brand=1,Brand=2"}, "twice"),
        ({"cap": "colour=1"}, "colour"),
        ({"exclude": pd.DataFrame({"sku": [1]})}, "who"),
        ({"users": pd.DataFrame({"who": ["5", "007"]})}, "'007' in data row 2 .* the model has 7"),
        ({"items": pd.DataFrame({"sku": ["5", "007"]})}, "leading zeros"),
        ({"margins": pd.DataFrame({"sku": ["5", "007"], "margin": 1})}, "leading zeros"),
    ],
)
def test_a_mistake_is_named(model, options, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        recs.recommend(model, **options, out=tmp_path / "out")


def test_no_option_sets_a_malformed_exclusion_aside(model, tmp_path):
    (tmp_path / "returned.csv").write_text("user,item\n1,2\n3,4,5\n6,7\n")
    with pytest.raises(UsageError, match="no row of this table may be left out"):
        recs.recommend(model, exclude=tmp_path / "returned.csv", max_rejects=0.5, out=tmp_path / "out")


@pytest.mark.parametrize("option", ["--exclude", "--items", "--config"])
def test_a_second_file_does_not_replace_the_first(option, tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["recs", "recommend", "run", option, "returned.csv", option, "blocked.csv", f"--out={tmp_path}/o"])
    assert f"{option} is given more than once" in capsys.readouterr().err


def searched(result, seen, k):
    """Return the pairs that FAISS finds in exported vectors, without those that are `seen`."""
    users, items = result.user_vectors, result.item_vectors
    index = faiss.IndexFlatIP(result.record.rows["dimensions"])
    index.add(np.stack(items.vector))
    scores, found = index.search(np.stack(users.vector), len(items))
    pairs = {"user": users.user.repeat(len(items)), "item": items["item"].to_numpy()[found.ravel()]}
    pairs = pd.DataFrame(pairs | {"score": scores.ravel()})
    return pairs[~among(pairs, seen)].groupby("user").head(k)


@pytest.mark.parametrize(("dimensions", "least"), [pytest.param(256, 0.999, marks=pytest.mark.slow), (32, 0.8)])
def test_faiss_finds_the_share_of_the_lists_that_the_export_says(
    model, log, ranking, dimensions, least, tmp_path, monkeypatch
):
    monkeypatch.setattr(serving, "USERS_PER_VECTOR_BLOCK", 128)
    result = recs.export(model, dimensions=dimensions, k=5, out=tmp_path)
    counts, lists = result.record.rows, ranking.query("rank <= 5 and user != @NEW_USER")
    overlap = among(lists, searched(result, log, 5)[["user", "item"]]).mean()
    assert overlap == pytest.approx(counts["entries_found"] / counts["entries"], abs=0.003) and overlap >= least
    assert counts["dimensions"] == len(json.loads((tmp_path / "fallback_vector.json").read_text())) <= dimensions
    assert (counts["user_vectors"], counts["item_vectors"]) == (log.who.nunique(), log.sku.nunique())


@pytest.mark.parametrize("kind", served_models.KINDS)
def test_vectors_give_the_lists_of_every_kind_of_model(kind, tmp_path):
    factors = served_models.write_model(tmp_path, kind)
    arguments = str(tmp_path), 96, 10
    exporter = Exporter(*arguments, Exporter(*arguments).fit_items())
    users = np.append(np.arange(served_models.N_USERS), -1)
    scores, products = served_models.all_scores(factors), exporter.user_vectors(users) @ exporter.item_vectors.T
    if kind != "repeats":
        log = served_models.simulate()[1]
        scores[log["user"], log["item"]] = products[log["user"], log["item"]] = -np.inf
    scores, products = scores[:, factors.known], products[:, factors.known]
    found = np.take_along_axis(scores, np.argsort(-products)[:, :10], axis=1)
    assert (found >= np.sort(scores)[:, -10:-9] - 1e-6).mean() > 0.98


@pytest.mark.slow
def test_a_night_takes_each_users_rows_and_rules(model, log, ranking, tmp_path):
    shop = Shop(tmp_path, model, "recs recommend", data=None, cap="brand=1", explain=True, k=4)
    shop.configure(**{name: f"{tmp_path}/{name}-{{date}}.parquet" for name in ("candidates", "exclude", "history")})
    tables = {"candidates": random_pairs(log, 2000, 0), "exclude": random_pairs(log, 900, 1), "history": log[:5]}
    for name, table in tables.items():
        table.to_parquet(tmp_path / f"{name}-{date(1)}.parquet")
    assert shop.night(1).nights[0].state == "published" and shop.night(1).nights[0].state == "unchanged"
    lists = shop.served("lists")
    assert among(lists, tables["candidates"]).all() and not among(lists, tables["exclude"]).any()
    assert not lists.assign(brand=lists["item"] % 4).duplicated(["user", "brand"]).any() and "reason_1" in lists
    lists[["user", "item"]].to_parquet(tmp_path / f"exclude-{date(1)}.parquet")
    shop.night(1, accept="rows,drift")
    assert not among(shop.served("lists"), lists[["user", "item"]]).any()
