"""What a night makes of a blend: its trained factors are folded in, and its other parts follow the latest clicks."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import liftline
from liftline.artifacts import click_files
from liftline.recs.recommender import ModelFolder
from liftline.trainer.recs import search, selection
from liftline.trainer.recs.als import WMF
from liftline.trainer.recs.item_to_item import EASE
from nights import Shop, date

USERS, GENRES, STEPS = 400, 8, 20  # A genre has 40 items.


@pytest.fixture(scope="module")
def log():
    """Each user clicks once a day, and changes her genre after 12 days."""
    rng = np.random.default_rng(0)
    genres = np.where(np.arange(STEPS) < 12, *rng.integers(GENRES, size=(2, USERS, 1)))
    user, step = np.indices(genres.shape).reshape(2, -1)
    at = pd.Timestamp(date(1)) - pd.to_timedelta(STEPS - step, "D")
    return pd.DataFrame({"user": user, "item": 40 * genres.ravel() + rng.integers(40, size=len(user)), "at": at})


@pytest.fixture(scope="module")
def run(log, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(search, "CLICK_PARTS", [(WMF(factors=GENRES), 0.3, np.inf), (EASE(), 0.7, np.inf)])
        patch.setattr(selection, "CLICK_SHRINKAGE", 100)  # so that both parts keep their weight
        return liftline.recs.run(log, user="user", item="item", time="at", out=tmp_path_factory.mktemp("run"))


@pytest.mark.parametrize(("movers", "is_refitted"), [(30, False), (150, True)])
def test_lists_follow_the_nights_clicks_and_the_stored_log_keeps_their_times(log, run, tmp_path, movers, is_refitted):
    rng, users = np.random.default_rng(1), np.append(np.arange(movers), USERS)  # The last is new.
    genres = rng.integers(GENRES, size=len(users))
    items = 40 * genres[:, None] + rng.random((len(users), 40)).argsort()[:, :6]
    day = pd.DataFrame({"user": users.repeat(6), "item": items.ravel(), "at": pd.Timestamp(date(1))})
    shop = Shop(tmp_path, run.folder, "recs recommend", k=5)
    shop.deliver(1, pa.Table.from_pandas(day))
    shop.night(1, accept=["rows"])

    night = shop.out / shop.latest.strip()
    lists = pd.read_parquet(night / "lists").merge(pd.DataFrame({"user": users, "genre": genres}))
    assert len(lists) == 5 * len(users)
    assert (lists["item"] // 40 == lists.genre).mean() > 0.8  # though most of their clicks are in other genres

    model = ModelFolder(json.loads((night / "night.json").read_text())["model"])
    assert ("fitted anew" in liftline.Result(Path(model.folder).parent).verdict) == is_refitted
    stored, expected = click_files.read_interactions(model.folder, model.card), pd.concat([log, day])
    latest = (expected.groupby(["user", "item"])["at"].max() - pd.Timestamp(0)).dt.days
    np.testing.assert_array_equal(np.sort(stored.columns["last"]), np.sort(latest))
    before, after = (click_files.read_factors(folder, "published") for folder in (f"{run.folder}/model", model.folder))
    assert 0 < after.trained == before.trained < after.users.shape[1] == before.users.shape[1]


def test_an_item_that_a_night_only_showed_is_not_listed_and_a_wrong_date_does_not_set_the_clock(log, tmp_path):
    rows = log.assign(clicked=log["item"] % 3 > 0, at=np.where(log.index == 1, 9999, log.index % STEPS))
    rows.loc[1, "clicked"] = True
    run = liftline.recs.run(
        rows, user="user", item="item", time="at", clicked="clicked", model="wmf", out=tmp_path / "r"
    )
    day = pd.DataFrame({"user": np.arange(120), "item": np.repeat([9999, 1], 60), "clicked": np.arange(120) >= 60})
    shop = Shop(tmp_path, run.folder, "recs recommend", k=40 * GENRES + 1)
    shop.deliver(1, pa.Table.from_pandas(day))
    shop.night(1, accept=["rows"])

    night = shop.out / shop.latest.strip()
    model = ModelFolder(json.loads((night / "night.json").read_text())["model"])
    assert 9999 in model.items.ids.to_pylist()
    assert 9999 not in set(pd.read_parquet(night / "lists")["item"])
    assert click_files.read_interactions(model.folder, model.card).end == pytest.approx(STEPS - 1)
