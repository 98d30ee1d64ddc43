"""`--item-features` and `--user-features`: reading the tables, a whole run, and its nights."""

import datetime
import json
import shutil
import subprocess
import sys
from pathlib import Path

import catalogues
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from catalogues import GENRES, ITEMS, NEW_ITEMS, NEW_USERS, USERS, in_own_genre

import liftline
from liftline.artifacts import attribute_files
from liftline.artifacts.vocabulary import Vocabulary
from liftline.errors import UsageError
from liftline.ingest.features import Kind
from liftline.ingest.table import Table
from liftline.recs.attributes import (
    AttributeRows,
    AttributeSource,
    DistinctAttributes,
    add_attribute_ids,
    check_attribute_ids,
)
from liftline.recs.report import find_titles
from nights import Shop, date

COLUMNS = {"user": "user", "item": "item", "model": "wmf", "factors": 8, "quiet": True}


def read(tmp_path, text, **options):
    (path := tmp_path / "items.csv").write_text(text)
    source = AttributeSource.from_table(Table.from_path(str(path)), "item", "sku", **options)
    parts = [AttributeRows.from_batch(batch, source) for batch in source.table.batches(list(source.stored_types))]
    return source, DistinctAttributes.from_rows(sum(parts[1:], parts[0]), source)


def test_columns_get_their_kinds_and_text_of_several_words_counts_as_those_too(tmp_path):
    text = "SKU;price;added;brand_id;zip;tags\n1;2,5;31.01.2026;7;101;Drama|War\n2;3,5;01.02.2026;8;102;War\n"
    source, _ = read(tmp_path, text, categorical=["zip"])
    assert {feature.name: feature.kind for feature in source.features} == {
        "price": Kind.NUMBER,
        "added": Kind.TIME,
        "brand_id": Kind.CATEGORY,
        "zip": Kind.CATEGORY,
        "tags": Kind.CATEGORY,
        "tags.words": Kind.CATEGORY_LIST,
    }


def test_repeated_rows_blank_ids_and_blank_values_are_counted(tmp_path):
    _, attributes = read(tmp_path, "sku,brand,price\n1,a,\n1.0,a,\n,b,2\n2,,3\n")
    assert len(attributes.stored) == 2
    assert list(attributes.counts.values()) == [4, 1, 1, 2]  # read, without an id, repeats, blank values


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sku,brand\n1,a\n2,b\n1,c\n", "differ in 'brand', for 1 ids such as '1'"),
        ("code,brand\n1,a\n", "has no column 'sku'"),
        ("sku\n1\n", "has only the column"),
        ("sku,brand\n,a\n", "No row of --item-features has a 'sku'"),
    ],
)
def test_a_table_that_cannot_be_used_is_refused(tmp_path, text, message):
    with pytest.raises(UsageError, match=message):
        read(tmp_path, text)


def match(tmp_path, described, logged):
    pq.write_table(pa.table({"id": described}), tmp_path / attribute_files.ITEM_ATTRIBUTES)
    arguments = str(tmp_path), *[Vocabulary(pa.array(logged))] * 2
    check_attribute_ids(*arguments)
    return add_attribute_ids(*arguments)[1:]


def test_ids_match_as_numbers_or_text_and_keep_the_logs_type(tmp_path):
    items, counts = match(tmp_path, ["2", "3", "Total"], [1, 2])
    assert sorted(items.ids.to_pylist()) == [1, 2, 3]
    assert list(counts.values()) == [1, 1, 1, 1]  # with attributes, without, cold, of another type


@pytest.mark.parametrize(
    ("described", "logged", "message"),
    [
        (["P1", "P2"], [1, 2], r"None of the 2 ids.* like 'P1'.* like '1'"),
        ([12, 3456], ["0012", "3456"], "--item-features spells.* 12, .* '0012'"),
        (["0012", "3456"], [12, 3456], "--item-features spells.* '0012', .* 12"),
        (["ab1", "77"], ["AB1", "77"], "--item-features spells.* 'ab1', .* 'AB1'"),
    ],
)
def test_ids_that_the_log_spells_in_another_way_are_refused(tmp_path, described, logged, message):
    with pytest.raises(UsageError, match=message):
        match(tmp_path, described, logged)


def test_a_table_that_has_both_spellings_describes_two_items(tmp_path):
    items, _ = match(tmp_path, ["ab1", "AB1"], ["AB1", "CD2"])
    assert sorted(items.ids.to_pylist()) == ["AB1", "CD2", "ab1"]


def test_titles_are_text_that_is_called_so_or_that_seldom_repeats():
    columns = {"brand_name": ["a"] * 3, "url": ["/a", "/b", "/c"], "label": ["Red hat", "Blue hat", "Old hat"]}
    assert find_titles(pa.table(columns)).to_pylist() == columns["label"]
    assert find_titles(pa.table(columns | {"Product name": list("xyz")})).to_pylist() == list("xyz")
    assert find_titles(pa.table(columns).drop_columns("label")) is None


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """The items' ids are text in a CSV file, which lacks one clicked item and repeats a row."""
    folder, items = tmp_path_factory.mktemp("attributes"), catalogues.item_table()
    pd.concat([items[1:], items[-1:]]).to_csv(folder / "items.csv", index=False)
    tables = {"item_features": folder / "items.csv", "user_features": catalogues.user_table()}
    return liftline.recs.run(catalogues.clicks(), **COLUMNS, **tables, out=folder / "run")


def test_cold_users_get_lists_of_their_genre_and_cold_items_get_slots(run):
    lists = run.lists
    assert lists["user"].nunique() == USERS and lists["item"].dtype == np.int64
    assert in_own_genre(lists[lists["user"] >= NEW_USERS]) > 0.9
    assert in_own_genre(lists[lists["item"] >= NEW_ITEMS]) > 0.9


def test_the_run_reports_its_cold_slices_its_counts_and_the_titles_as_text(run):
    gains = run.metrics.query("metric == 'ndcg_difference' and slice.str.startswith('cold')")
    assert dict(zip(gains["slice"], gains["model"], strict=True)) == {
        "cold_items": "wmf - random",
        "cold_users": "wmf - fallback",
    }
    assert (gains["low"] > 0).all()
    assert f"describes {NEW_ITEMS - 1} of the log's {NEW_ITEMS} items, and {ITEMS - NEW_ITEMS} more" in run.verdict
    assert "repeat another, which were left out: 1." in run.verdict
    page = Path(run.folder, "report.html").read_text()
    assert "&lt;b&gt;Film&lt;/b&gt; &amp; no." in page and "<b>Film" not in page


def test_the_verdict_claims_no_win_that_shuffled_attributes_match(run, tmp_path):
    assert "It beats a random order" in run.verdict
    shutil.copytree(run.folder, copy := tmp_path / "run")
    search = json.loads((copy / "search.json").read_text())
    assert search["cold_items_p_value"] == 0.001
    (copy / "search.json").write_text(json.dumps(search | {"cold_items_p_value": 0.3}))
    verdict = liftline.recs.evaluate(copy, out=tmp_path / "out", quiet=True).verdict
    assert "as well in 30% of tries" in verdict and "beats a random order" not in verdict


def test_the_model_has_the_items_raw_attributes_in_their_order_and_nobodys_own(run):
    model = Path(run.folder, "model")
    ids = Vocabulary.read(str(model / "items.parquet")).ids.to_pylist()
    genres = attribute_files.read_item_attributes(str(model))["genre"].to_pylist()
    assert genres == [f"g{item % GENRES}" if item else None for item in ids]
    assert pq.read_schema(model / "user_attributes.parquet").names == ["user"]


def served_model(shop):
    return json.loads((shop.out / shop.latest.strip() / "night.json").read_text())["model"]


def new_items_fit(shop, out):
    new = pd.DataFrame({"item": range(ITEMS, ITEMS + 50)})
    return in_own_genre(liftline.recs.recommend(served_model(shop), items=new, k=3, out=out, quiet=True).lists)


@pytest.mark.slow
def test_a_night_without_clicks_places_the_new_items_of_its_table_once(run, tmp_path):
    catalogues.item_table(ITEMS + 50).to_parquet(tmp_path / "items.parquet")
    shop = Shop(tmp_path, run.folder, "recs recommend", data=None, item_features=f"{tmp_path}/items.parquet")
    shop.night(1)
    assert "90 items and 30 users without clicks are placed" in shop.status["message"]
    assert new_items_fit(shop, tmp_path / "new") > 0.9
    first = served_model(shop)
    shop.night(2)
    assert served_model(shop) == first


@pytest.mark.slow
@pytest.mark.parametrize("clickers", [20, 300])  # whose clicks are folded in, or make the model due for a new fit
def test_a_night_of_clicks_places_new_items_and_users_and_keeps_its_attributes_if_a_table_is_bad(
    run, tmp_path, clickers
):
    tables = {f"{side}_features": f"{tmp_path}/{side}s-{{date}}.csv" for side in ("item", "user")}
    shop = Shop(tmp_path, run.folder, "recs recommend", **tables)
    for day, items in ((1, catalogues.item_table(ITEMS + 50)), (2, catalogues.item_table()[300:])):
        items.to_csv(tmp_path / f"items-{date(day)}.csv", index=False)
        catalogues.user_table(USERS + 20).to_csv(tmp_path / f"users-{date(day)}.csv", index=False)
        shop.deliver(day, pa.Table.from_pandas(catalogues.clicks(day, range(clickers), ITEMS, each=5)))
        shop.night(day)
        lists = shop.served("lists")
        assert in_own_genre(lists[lists["user"] >= USERS]) > 0.9
        assert new_items_fit(shop, tmp_path / f"new{day}") > 0.9
        assert any("`item_features` are left out" in warning for warning in shop.status["warnings"]) == (day == 2)
    assert shop.night(2).nights[0].state == "unchanged"


def test_a_night_of_uplift_refuses_attributes(run, tmp_path):
    shop = Shop(tmp_path, run.folder, "uplift score", item_features="items.csv")
    with pytest.raises(UsageError, match="are for `recs recommend`"):
        shop.night(1)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["time", "tags", "embedding", "sizes", "map", "flag", "nothing"])
def test_each_kind_of_column_places_items(tmp_path, kind):
    genre, rng = np.arange(ITEMS) % GENRES, np.random.default_rng(0)
    columns = {
        "time": lambda: pa.array([datetime.date(2020 + g, 1, 1) for g in genre]),
        "tags": lambda: pa.array([[f"g{g}", "all"] for g in genre]),
        "embedding": lambda: pa.array(list(rng.normal(size=(GENRES, 40))[genre] + rng.normal(size=(ITEMS, 40)) / 3)),
        "sizes": lambda: pa.array([[g + 0.5] * (1 + g) for g in genre]),
        "map": lambda: pa.array([[(f"g{g}", 2.0)] for g in genre], pa.map_(pa.string(), pa.float64())),
        "flag": lambda: pa.array(genre == 0),
        "nothing": lambda: pa.array([f"u{item}" for item in range(ITEMS)]),
    }
    blank = np.arange(ITEMS) % 37 == 1
    items = pa.table({"item": range(ITEMS), kind: columns[kind]().take(pa.array(np.arange(ITEMS), mask=blank))})
    items = items.append_column("empty", pa.nulls(ITEMS))
    run = liftline.recs.run(catalogues.clicks(), **COLUMNS, item_features=items, out=tmp_path / "run")
    new = pd.DataFrame({"item": range(NEW_ITEMS, ITEMS)})
    lists = liftline.recs.recommend(run, items=new, k=3, out=tmp_path / "new", quiet=True).lists
    assert len(lists) == 3 * NEW_USERS
    assert in_own_genre(lists) > {"flag": 0.3, "nothing": 0.1}.get(kind, 0.9)


@pytest.mark.slow
def test_a_given_test_has_slices_for_its_cold_items_and_users(run, tmp_path):
    test = catalogues.clicks(5, range(USERS), ITEMS, each=4)
    result = liftline.recs.evaluate(run, test=test, out=tmp_path, quiet=True)
    lists = run.lists.query(f"user >= {NEW_USERS}").merge(test.drop_duplicates())
    precision = result.metrics.query("metric == 'precision' and model == 'published'").set_index("slice")["value"]
    assert precision["cold_users"] == pytest.approx(len(lists) / 10 / (USERS - NEW_USERS), abs=1e-5)
    assert 0 <= precision["cold_items"] < precision["all"]


@pytest.mark.slow
def test_serving_a_model_with_attributes_loads_no_tensorflow(run, tmp_path):
    script = (
        f"import sys, liftline; liftline.recs.recommend({run.folder!r}, out={str(tmp_path)!r}, quiet=True); "
        "assert 'tensorflow' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
