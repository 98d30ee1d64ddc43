"""`liftline.recs.load`: what it opens, the ids that it takes, and the web service that shows it."""

import json
import runpy
import shutil
import subprocess
import sys
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import flask
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import werkzeug.serving
from hypothesis import assume, given
from hypothesis import strategies as st
from served_models import GENRES, ITEMS, USERS, write_model
from stored_runs import unpack

from liftline import UsageError, recs
from liftline.artifacts import click_files
from liftline.artifacts.vocabulary import Vocabulary
from liftline.ingest.values import to_keys
from liftline.recs import recommender
from liftline.recs.serving import loaded
from liftline.recs.serving import model as published

ROOT = Path(__file__).parents[3]
MARGINS = {item: 1 + number % 5 for number, item in enumerate(ITEMS)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_model(path := tmp_path_factory.mktemp("model"), "repeats")
    return path


@pytest.fixture(scope="module")
def model(folder):
    return recs.load(folder)


def everything(model, number=0):
    ruled = model.with_rules(caps={"brand": 1}, margins=MARGINS, items=ITEMS[number % 7 :])
    return (
        model.recommend(USERS[number], explain=True),
        ruled.recommend(USERS[number], history=ITEMS[number : number + 3], times=[99, 100, 101]),
        model.rank(None, ITEMS[:9], history=[ITEMS[number]]),
        ruled.similar(ITEMS[number]),
    )


def test_it_loads_neither_beam_nor_tensorflow(folder):
    program = f"""
import sys, liftline
model = liftline.recs.load({str(folder)!r}).with_rules(caps={{"brand": 1}}, margins={{"sku1": 1, "sku2": 2}})
assert model.recommend(1000, history=["sku3", "new"], times=[1, 2], explain=True).items and model.similar("sku1").items
assert not {{"apache_beam", "tensorflow", "tf_keras", "tfx_bsl"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_threads_get_the_answers_of_one(folder, model):
    fresh, interval = recs.load(folder), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as pool:
            found = list(pool.map(lambda number: everything(fresh, number), range(60)))
    finally:
        sys.setswitchinterval(interval)
    assert found == [everything(model, number) for number in range(60)]


def test_it_works_on_after_its_folder_is_gone(folder, model, tmp_path):
    copied = recs.load(shutil.copytree(folder, tmp_path / "model"))
    shutil.rmtree(tmp_path / "model")
    assert everything(copied) == everything(model)


def test_a_run_that_is_replaced_while_it_is_read_is_read_again(folder, tmp_path, monkeypatch):
    path, read = shutil.copytree(folder, tmp_path / "model"), published.read_item_attributes

    def replace_once(model_folder):
        monkeypatch.setattr(published, "read_item_attributes", read)
        write_model(path, "wmf")
        (tmp_path / "run.json").write_text("{}")
        return read(model_folder)

    monkeypatch.setattr(published, "read_item_attributes", replace_once)
    assert recs.load(path).recommend(1000) == recs.load(path).recommend(1000)


def test_many_filters_keep_few_indexes(folder):
    scores = recommender.ModelFolder(str(folder)).model("published")
    for first in range(10):
        assert scores.lists(np.arange(2), 1, None, allowed=np.array([first]))[0].tolist() == [[first]] * 2
    assert len(scores._indexes) == recommender.MAX_INDEXES


@pytest.mark.parametrize("max_hashed", [0, loaded.MAX_HASHED_IDS])
def test_an_id_may_be_spelled_as_in_any_file(folder, model, monkeypatch, max_hashed):
    monkeypatch.setattr(loaded, "MAX_HASHED_IDS", max_hashed)
    other, expected = recs.load(folder), model.rank(1001, ["sku1", "sku2"])
    assert all(other.rank(user, ["sku1", " sku2 "]) == expected for user in ("1001", 1001.0, np.int32(1001), "1001.0"))
    for kind in (tuple, set, iter, np.array, pd.Series, pa.array):
        assert other.rank(1001, kind(["sku2", "sku1"])) == expected
    mixed = other.rank(10**30, ["sku1", "sku1", None, 7, -1.5, float("nan"), "", "gone"])
    assert (mixed.items, mixed.source) == (["sku1"], "fallback")
    assert mixed.counts == {"candidates_unknown_items": 6, "candidates_repeated": 1, "short_lists": 1}


SPELLINGS = st.one_of(st.integers(-12, 12), st.text("01aA.- é", max_size=3))


@given(st.lists(SPELLINGS, min_size=1, max_size=8), SPELLINGS)
def test_the_shortcuts_for_ids_give_what_their_keys_do(known, asked):
    ids = pa.array(known if all(isinstance(each, int) for each in known) else list(map(str, known)))
    first_by_key = {key: place for place, key in enumerate(to_keys(ids).to_pylist()) if key is not None}
    vocabulary = Vocabulary(ids.take(pa.array(first_by_key.values(), pa.int64())))
    assume(len(vocabulary))

    def answer(max_hashed):
        with mock.patch.object(loaded, "MAX_HASHED_IDS", max_hashed):
            try:
                return loaded._IdIndex(vocabulary).index(asked)
            except UsageError as error:
                return str(error)

    assert answer(100) == answer(0)


def test_a_number_is_an_id_of_text_unless_it_has_lost_its_zeros(folder, tmp_path):
    shutil.copytree(folder, copy := tmp_path / "model")
    Vocabulary(pa.array([f"{number:03}" for number in range(len(ITEMS))])).write(str(copy / click_files.ITEMS))
    model = recs.load(copy)
    assert model.rank(1000, [100, 101, 999]).items == model.rank(1000, ["100", "101"]).items != []
    assert model.recommend(1000, candidates=["100", "101"], exclude=[100]).items == ["101"]
    with pytest.raises(UsageError, match="the model has '007'"):
        model.recommend(1000, exclude=[100, 7])


def test_what_cannot_be_listed_is_reported(model):
    assert model.rank(1000, []).counts["empty_candidate_sets"] == 1
    assert model.recommend(history=["gone"]).source == "fallback"
    assert model.recommend(history=[], times=[], weights=[]).source == "fallback"
    gone = model.similar("gone")
    assert (gone.items, gone.source, gone.counts) == ([], "unknown", {"unknown_queries": 1})
    assert model.with_rules(items=[]).recommend(1000).items == []
    assert len(model.recommend(1000, 10**12).items) == len(ITEMS) - 1


def test_a_later_click_counts_for_more(model):
    def share_of_first_genre(times):
        sessions = ([ITEMS[first], ITEMS[first + 1]] for first in range(0, 100, 5))
        return np.mean(
            [
                GENRES[ITEMS.index(item)] == 0
                for two in sessions
                for item in model.recommend(history=two, times=times).items
            ]
        )

    assert share_of_first_genre([99, 98]) > share_of_first_genre([98, 99])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.recommend(1000, 0), "at least 1"),
        (lambda model: model.recommend(1000, "3"), "whole number"),
        (lambda model: model.recommend([1000, 1001]), "one number or text"),
        (lambda model: model.recommend("\ud800"), "Cannot take ids"),
        (lambda model: model.recommend(history="sku1"), "must be a list"),
        (lambda model: model.recommend(history={"sku1": 3}), "must be a list"),
        (lambda model: model.recommend(history=["sku1"], times=[1, 2]), "as many"),
        (lambda model: model.recommend(history=["sku1"], times=["soon"]), "should hold numbers"),
        (lambda model: model.recommend(history=["sku1"], weights=[0]), "above 0"),
        (lambda model: model.recommend(1000, times=[1]), "those of a history"),
        (lambda model: model.recommend(1000, exclude=["gone", "SKU1"]), "'SKU1', and the model has 'sku1'"),
        (lambda model: model.recommend("01000"), "leading zeros"),
        (lambda model: model.with_rules(items=["a", "b"]), "like 'sku0'"),
        (lambda model: model.with_rules(margins={"sku1": float("nan")}), "finite"),
        (lambda model: model.with_rules(margins=pd.Series([1, 2], ["sku1", "sku1"])), "two different"),
        (lambda model: model.with_rules(margins=[1, 2]), "dict"),
        (lambda model: model.with_rules(caps=["brand=2"]), "dict"),
    ],
)
def test_a_mistake_is_named(model, call, message):
    with pytest.raises(UsageError, match=message):
        call(model)


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    return unpack(ROOT / "tests/formats/version-1.tar.xz", tmp_path_factory.mktemp("released"))


@pytest.mark.parametrize("run", ["recs", "incremental"])
def test_a_released_model_gives_its_stored_lists_and_takes_every_rule(released, run):
    model, stored = recs.load(released / run), pd.read_parquet(released / "expected" / f"{run} recommend/lists.parquet")
    for user, rows in stored.sort_values("rank").groupby("user"):
        assert model.recommend(user, 5).items == rows["item"].tolist()
    items = stored["item"].unique().tolist()
    ruled = model.with_rules(margins=dict.fromkeys(items, 2))
    found = ruled.recommend(None, 2, history=items[:2], explain=True)
    assert found.source == "history" and len(found.reasons) == 2 and set(found.items) <= set(items[2:])
    assert len(model.similar(items[0], 3).items) == 3
    with pytest.raises(UsageError, match="--item-features"):
        model.with_rules(caps={"brand": 1})


def test_a_nightly_folder_gives_its_latest_lists_wherever_it_lies(released, tmp_path):
    copied = shutil.copytree(released / "site", tmp_path / "mounted")
    model, lists = recs.load(copied), pd.read_parquet(copied / (copied / "LATEST").read_text().strip() / "lists")
    assert model.folder.startswith(f"{copied}/models/2027-01-02")
    for user, rows in lists.sort_values("rank").groupby("user"):
        assert model.recommend(user, len(rows)).items == rows["item"].tolist()


@pytest.mark.parametrize("name", ["uplift", "mailer", "recs-prepared", "recs/held_out", "nothing"])
def test_a_folder_without_a_published_recommender_is_refused(released, name):
    with pytest.raises(UsageError, match=name):
        recs.load(released / name)


def test_the_example_service_answers_on_loopback(folder, model, monkeypatch):
    started = []
    monkeypatch.setattr(flask.Flask, "run", lambda app, host, port: started.extend([app, host]))
    monkeypatch.setattr(sys, "argv", ["web_service.py", str(folder), "--cap", "genre=1"])
    runpy.run_path(str(ROOT / "examples/web_service.py"), run_name="__main__")
    app, host = started
    assert host == "127.0.0.1"
    server = werkzeug.serving.make_server(host, 0, app, threaded=True)
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    try:
        body, headers = b'{"user": "1000", "k": 3}', {"Content-Type": "application/json"}
        request = urllib.request.Request(f"http://{host}:{server.server_port}/recommend", body, headers)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
            assert json.load(response)["items"] == model.with_rules(caps={"genre": 1}).recommend(1000, 3).items
    finally:
        server.shutdown()

    client = app.test_client()
    assert len(client.post("/similar", json={"item": "sku1", "k": 2}).json["items"]) == 2
    assert client.post("/rank", json={"user": None, "items": ["sku1"], "explain": True}).json["reasons"] == [[]]
    for body in ([1], {"colour": 1}, {"k": 10**6}, {"k": "3"}, {"history": "sku1"}, {"user": {"a": 1}}):
        assert client.post("/recommend", json=body).status_code == 400
