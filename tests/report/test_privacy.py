"""Plant private values in the inputs, and search every summary of every command for them."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import liftline
from liftline import recs, uplift
from liftline.ingest.features import Feature, Kind
from liftline.uplift import explanation
from liftline.uplift.levels import find_levels
from nights import Shop

EXTREME = 87_654_321.0
PRIVATE = {
    "a user's id": r"zq-\d",
    "an e-mail address": r"@example\.org",
    "an IP address": r"198\.51\.100\.",
    "a phone number": r"(?<![\d.])41555\d{5}|4\.1555\d+e",
    "a rare category": "Vatican",
    "a rare item": "private-link",
    "an extreme": r"(?<![\d.])87,?65\d,?\d{3}|8\.765\d*e",
    "the earliest time": "1999-03-07",
}
ROW_LEVEL = {"targets.csv"}
TRIAL = {"treatment": "arm", "control": "none", "outcome": "spend", "id": "id"}
FEATURES = ["age", "country", "income", "email", "phone"]


def people(numbers):
    """A row for each of the `numbers`. User 0 has the extreme, and 19 users the rare category."""
    numbers = np.asarray(numbers)
    return pd.DataFrame(
        {
            "id": [f"zq-{n}" for n in numbers],
            "email": [f"p{n}@example.org" for n in numbers],
            "ip": [f"198.51.100.{n // 19}" for n in numbers],
            "phone": 4_155_510_000 + numbers,
            "country": np.where(numbers < 19, "Vatican", np.where(numbers % 2, "Italy", "Spain")),
            "age": 20 + numbers % 40,
            "income": np.where(numbers == 0, EXTREME, 1000 + 7.5 * numbers),
        }
    )


def assert_private(*results):
    """Of each result: what is printed, what --json prints, and each text file that is not keyed by id."""
    leaks = []
    for result in results:
        if isinstance(result, Path):
            folder, texts = result, {}
        else:
            folder, texts = Path(result.folder), {"printed": str(result), "--json": json.dumps(result.to_dict())}
        files = [path for path in folder.rglob("*") if path.suffix in (".json", ".html", ".csv")]
        texts |= {str(path): path.read_text() for path in files if path.name not in ROW_LEVEL}
        assert files
        leaks += [
            f"{name} shows {what}: {text[max(match.start() - 60, 0) : match.end() + 20]!r}"
            for name, text in texts.items()
            for what, pattern in PRIVATE.items()
            if (match := re.search(pattern, text))
        ]
    assert not leaks, "\n".join(leaks)


@pytest.fixture(scope="module")
def campaign():
    """User 1 is so busy that her values fill many rows."""
    random, numbers = np.random.default_rng(0), np.append(np.arange(3000), np.full(40, 1))
    treated = random.integers(2, size=3000)[numbers]
    spend = np.where(numbers == 0, EXTREME, random.normal(10 + treated * (numbers % 2)))
    return people(numbers).assign(arm=np.where(treated, "mail", "none"), spend=spend)


@pytest.fixture(scope="module")
def log():
    clicks = liftline.simulate.clicks(users=300, items=100, clicks=2500).table.to_pandas()
    clicks = pd.concat([clicks, *[clicks[clicks.user == 1]] * 300], ignore_index=True)
    log = people(clicks.user).assign(item=clicks["item"].astype(str), at=clicks.time)
    log.loc[log.country == "Vatican", "item"] += "-private-link"
    log.loc[0, "at"] = pd.Timestamp("1999-03-07")
    return log


def test_summaries_of_a_trial_show_only_what_many_share(campaign, tmp_path):
    checked = uplift.check(campaign, **TRIAL, features=FEATURES, out=tmp_path / "checked")
    assert "Italy" in Path(checked.report).read_text()
    assert_private(checked, uplift.evaluate(campaign, **TRIAL, score=["income", "phone"], out=tmp_path / "evaluated"))


def test_summaries_of_a_click_log_show_only_what_many_share(log, tmp_path):
    run = recs.run(log, user="id", item="item", time="at", model="popularity", out=tmp_path / "run")
    assert "Italy" in Path(run.report).read_text() and "The most recommended items" in Path(run.report).read_text()
    test = log.drop_duplicates("id").assign(item=log["item"].iloc[-1].partition("-")[0])
    assert_private(
        run,
        recs.recommend(run.folder, users=log, out=tmp_path / "lists"),
        recs.evaluate(run.folder, test=test, lists=run.lists, out=tmp_path / "evaluated"),
    )


def test_a_groups_traits_name_no_rare_label_and_no_extreme():
    units = np.append(np.arange(1000), np.full(500, 1))
    rows, features = people(units), (Feature("email", Kind.CATEGORY), Feature("country", Kind.CATEGORY))
    columns = [pa.array(rows[name], pa.binary()) for name in ("email", "country")] + [pa.array(rows.income)]
    inputs = pa.record_batch(
        {f"x{at}": pa.FixedSizeListArray.from_arrays(table, 1) for at, table in enumerate(columns)}
    )
    features += (Feature("income", Kind.NUMBER),)
    assert explanation._traits(features, inputs, units, units < 30) == []
    assert explanation._traits(features, inputs, units, (units > 19) & (units % 2 == 0))[0].startswith(
        "country is Spain"
    )


def test_a_plotted_feature_spells_no_number_that_single_precision_has_merged():
    feature, units = Feature("phone", Kind.NUMBER), np.arange(3000)
    column = explanation._plotted_values(pa.array(people(units).phone.astype(np.float32)), feature)
    assert not re.search(PRIVATE["a phone number"], " ".join(find_levels(feature, column, units).names))


@pytest.mark.slow
def test_summaries_of_a_model_and_its_nights_show_only_what_many_share(campaign, tmp_path):
    campaign = campaign.assign(spend=campaign.spend.clip(upper=20))
    run = uplift.run(campaign, **TRIAL, features=FEATURES, model="plain", epochs=3, out=tmp_path / "run")
    shop = Shop(tmp_path, run.folder)
    shop.deliver(1, pa.Table.from_pandas(campaign))
    shop.night(1)
    assert_private(
        run,
        uplift.score(run.folder, campaign, out=tmp_path / "scored"),
        uplift.target(run.folder, campaign, value=1, cost="0.1", csv=True, out=tmp_path / "targets"),
        shop.out,
    )


@pytest.mark.slow
def test_summaries_of_impressions_show_only_what_many_share(tmp_path):
    shop = liftline.simulate.shop("hits", timed=True, users=800, items=80, showings=30_000, tastes=2, hits=6)
    shown, bought = (table.to_pandas() for table in (shop.shown, shop.outcomes))
    shown, bought = (table.join(people(table.user)).assign(user=lambda rows: rows.id) for table in (shown, bought))
    assert_private(recs.incremental(shown, bought, **shop.options | {"factors": 3}, out=tmp_path))
