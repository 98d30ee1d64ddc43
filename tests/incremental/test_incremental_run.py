"""`recs incremental` on simulated shops, whose true effects are known."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import liftline
from liftline import UsageError, recs
from liftline.cli import main
from liftline.incremental.inputs import Occasions
from liftline.incremental.report import IncrementalReport, verdict
from liftline.stats.common.intervals import Estimate, Metric
from liftline.transforms import spill
from support import figure

SMALL = {"users": 800, "items": 80, "showings": 30_000, "tastes": 2, "hits": 6, "browsed": 4.0}
COLUMNS = {"user": "user", "item": "item", "factors": 3}


def run(shop, out, **options):
    return recs.incremental(shop.shown, shop.outcomes, **shop.options | {"factors": 3} | options, out=out)


def caused(shop, result):
    return shop.caused(result.lists["user"].astype(int).to_numpy(), result.lists["item"].astype(int).to_numpy())


@pytest.fixture(scope="module")
def shop():
    return liftline.simulate.shop("hits", timed=True, **SMALL)


@pytest.fixture(scope="module")
def result(shop, tmp_path_factory):
    """From CSV files by the command line, with an item for everybody, one for nobody, and users of every kind."""
    folder, shown, outcomes = tmp_path_factory.mktemp("shop"), shop.shown.to_pandas(), shop.outcomes.to_pandas()
    day = shown.time.iloc[0]
    banner = shown.drop_duplicates("user").assign(item="<banner>")
    others = pd.DataFrame({"user": ["staff", None], "item": 1, "time": day})
    repeats = shown[:500].assign(time=lambda rows: rows.time + pd.Timedelta(days=30))
    pd.concat([repeats, shown, banner, others]).to_csv(folder / "shown.csv", index=False)
    strays = pd.DataFrame({"user": [1, "walk-in"], "item": ["unlisted", 1], "time": day})
    pd.concat([outcomes, strays]).rename(columns={"time": "paid"}).to_csv(folder / "bought.csv", index=False)
    (folder / "users.csv").write_text("\n".join(map(str, range(1000))))
    (folder / "job.toml").write_text('user = "user"\nitem = "item"\ntime = "time"\noutcome-time = "paid"\nfactors = 3')
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr(spill, "PARTITION_BYTES", 400_000)
        main_options = "--config job.toml --window 7 --users users.csv --out run"
        with pytest.raises(SystemExit, match="0"):
            main(f"recs incremental shown.csv bought.csv {main_options}".split())
    return liftline.Result(folder / "run")


def test_lists_cause_most_of_what_is_possible_and_the_interval_holds_the_truth(shop, result):
    lists = result.lists.query("source == 'model'")
    truth = shop.caused(lists["user"].astype(int).to_numpy(), lists["item"].astype(int).to_numpy())
    ours, bestsellers = (figure(result, "caused_per_list", model=name) for name in ("uplift", "popularity"))
    assert truth > 0.8 * shop.best()
    assert bestsellers.high < ours.low < truth < ours.high
    assert "beats a list of bestsellers" in result.verdict and "hidden bias" in result.verdict
    assert "may have come first" not in result.verdict


def test_the_curve_ends_at_what_the_logged_impressions_caused(shop, result):
    truth = shop.truth.uplift(shop.shown["user"].to_numpy(), shop.shown["item"].to_numpy())
    end, effect = result.curve.query("model == 'uplift'").iloc[-1], figure(result, "effect")
    assert end.low < truth.sum() < end.high
    assert effect.low < truth.mean() < effect.high


def test_users_and_items_without_a_comparison_are_counted_and_never_listed(shop, result):
    expected = {"items_shown_to_everybody": 1, "items_shown_to_nobody": 1, "ineligible_users": 1, "rejected": 1}
    expected |= {"eligible_users": 1000, "fallback_users": 200, "showings": len(shop.shown) + 800}
    assert {name: result.record.rows[name] for name in expected} == expected
    assert "shown to everybody" in result.verdict and "shown to nobody" in result.verdict
    assert not {"<banner>", "unlisted", "staff", "walk-in"} & {*result.lists["item"], *result.lists["user"]}
    assert result.propensities.set_index("item").propensity["<banner>"] == 0.8


def test_a_list_of_users_without_a_header_is_ingested_whole(result):
    assert list(result.record.timings) == ["ingest", "prepare", "train", "evaluate"]
    assert result.record.rows["user_rows"] == 1000


def test_the_report_names_the_hits_as_selling_anyway(shop, result):
    with open(result.report) as page:
        gainers, sellers = page.read().split("Gain most from being shown")[1].split("Sell anyway")
    for hit in np.flatnonzero(shop.truth.browsed == 1):
        assert f'"text">{hit}<' in sellers and f'"text">{hit}<' not in gainers


def test_recommend_ranks_by_uplift_times_margin(result, tmp_path):
    users, margins = (
        pd.DataFrame({"user": ["3", "new"]}),
        pd.DataFrame({"item": range(70), "margin": np.arange(70) + 1.0}),
    )
    every = recs.recommend(result.folder, k=100, users=users, out=tmp_path / "all").lists
    served = recs.recommend(result.folder, k=5, users=users, margins=margins, out=tmp_path / "best")
    every["score"] *= every["item"].astype(int).map(margins.margin)
    best = every.sort_values(["user", "score"], ascending=[True, False]).groupby("user").head(5)
    lists = served.lists.sort_values(["user", "rank"])
    assert lists["item"].tolist() == best["item"].tolist()
    assert lists.score.tolist() == pytest.approx(best.score.tolist(), rel=1e-4)
    assert "without a margin, which were left out: 11" in served.verdict
    with pytest.raises(UsageError, match="clicks cannot judge"):
        recs.evaluate(result.folder, out=tmp_path / "judged")


def test_no_effect_is_found_where_active_users_visit_in_season(tmp_path):
    rng = np.random.default_rng(0)
    visits, peaks, activity = rng.uniform(0, 60, (1000, 3)), rng.uniform(0, 60, 60), rng.lognormal(0, 1.2, 1000)

    def log(rows, lag):
        user, item = rng.choice(1000, rows, p=activity / activity.sum()), rng.integers(60, size=rows)
        day = visits[user, rng.integers(3, size=rows)]
        kept = rng.random(rows) < np.where(np.abs(day - peaks[item]) < 8, 1, 0.15)
        return pd.DataFrame({"user": user, "item": item, "at": 1.7e9 + 86_400 * (day + lag)})[kept]

    result = recs.incremental(log(40_000, 0), log(30_000, 0.01), **COLUMNS, time="at", window=3, out=tmp_path)
    assert [line[:11] for line in result.verdict.splitlines()[:2]] == ["No evidence"] * 2
    assert figure(result, "timing_adjustment").low > 0.05 and result.record.rows["unfinished_windows"] > 0


def test_personalised_showing_stops_and_asks_for_logged_propensities(tmp_path):
    with pytest.raises(UsageError, match=r"personalised.*--propensity"):
        run(liftline.simulate.shop("personalised", **SMALL), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_random_holdback_makes_personalised_showing_measurable(tmp_path):
    shop = liftline.simulate.shop("holdback", **SMALL)
    result = run(shop, tmp_path)
    ours = figure(result, "caused_per_list", model="uplift")
    assert 0 < ours.low < caused(shop, result) < ours.high
    assert len(result.lists.merge(shop.shown.to_pandas())) == len(result.lists)
    assert "held back at random" in result.verdict and "may have come first" in result.verdict


@pytest.mark.parametrize(
    ("check", "size", "stands"),
    [
        ("overturning_bias", 1.02, False),
        ("taste_imbalance", 0.01, True),
        ("taste_imbalance", 0.08, False),
        ("earlier_imbalance", 0.5, False),
    ],
)
def test_an_effect_must_survive_the_bias_that_the_checks_measure(check, size, stands):
    figures = {"effect": 0.02, "mean_outcome": 0.1, "overturning_bias": 1.2, "timing_adjustment": 0, check: size}
    metrics = [Metric(name, Estimate(value, 0.001, 200), "shown") for name, value in figures.items()]
    counts = dict.fromkeys(["showings", "items", "users"], 1000)
    answer = verdict(IncrementalReport(metrics, [], pa.table({}), counts, 10, Occasions(7), logged=False))
    assert ("could explain" not in answer[1]) == ("1.2 times as likely" in answer[2]) == stands


@pytest.mark.parametrize(
    ("shown", "bought", "options", "message"),
    [
        ({}, {}, {"time": "day"}, "go together"),
        ({}, {}, {"item": "user"}, "different columns"),
        ({}, {}, {"item": "sku"}, "no column 'sku'"),
        ({"p": 0.5}, {}, {"propensity": "p"}, "cover unshown pairs"),
        ({"p": 0.5, "shown": 1}, {}, {"propensity": "p"}, "no pair that was held back"),
        ({"p": 0.0, "shown": [0, 1]}, {}, {"propensity": "p"}, "impossible in data row 2"),
        ({"shown": ["?!", "0"]}, {}, {}, "'shown'.*data row 1"),
        ({"shown": ["yes", "no"]}, {}, {}, "held back in data row 2.*--propensity"),
        ({"is_shown": [1, 0]}, {}, {}, "held back in data row 2"),
        ({}, {"user": ["u1", "u2"]}, {}, "Spell them alike"),
        ({"day": 5_000_000}, {}, {"time": "day", "window": 7}, "unit of the time"),
        ({}, {"day": 99}, {"time": "day", "window": 7}, "cover the same days"),
        ({}, {}, {}, "Only 2 impressions"),
    ],
)
def test_mistakes_name_their_cause(shown, bought, options, message, tmp_path):
    logs = (pd.DataFrame({"user": [1, 2], "item": [1, 2], "day": 1} | changes) for changes in (shown, bought))
    with pytest.raises(UsageError, match=message):
        recs.incremental(*logs, **COLUMNS | options, out=tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("scenario", ["hits", "holdback"])
def test_ids_that_only_attributes_name_change_no_estimate_and_get_lists(scenario, tmp_path):
    shop = liftline.simulate.shop(scenario, **SMALL)
    people = pd.DataFrame({"user": range(8000), "region": np.arange(8000) % 3})
    products = pd.DataFrame({"item": range(800), "kind": ["treat", "staple"] * 400})
    plain = run(shop, tmp_path / "plain")
    described = run(shop, tmp_path / "described", user_features=people, item_features=products)
    for name, model in [("effect", ""), ("caused_per_held_out_list", "uplift"), ("gain", "uplift")]:
        assert figure(described, name, model=model).value == pytest.approx(figure(plain, name, model=model).value)
    items = [pd.read_parquet(tmp_path / name / "items").query("shown > 0") for name in ("plain", "described")]
    pd.testing.assert_frame_equal(*(rows.set_index("item").sort_index() for rows in items), atol=1e-6)
    for user in (3, "new"):
        lists = [recs.load(result.folder).rank(user, range(80)) for result in (plain, described)]
        assert lists[1].scores == pytest.approx(lists[0].scores, abs=1e-5)
    assert described.lists["user"].nunique() == len(people)
