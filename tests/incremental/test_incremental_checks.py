"""Logs that cannot tell what an impression causes, and what may be said of them."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import liftline
from liftline import UsageError, recs
from liftline.artifacts.impression_files import ImpressionColumns
from liftline.incremental import checks
from liftline.incremental.inputs import Occasions
from liftline.incremental.report import IncrementalReport, verdict
from liftline.ingest.features import Feature, Kind
from liftline.stats.common.intervals import Estimate, Metric
from liftline.stats.incremental.effects import clip_estimate
from liftline.stats.incremental.metrics import clip_to_possible
from liftline.stats.incremental.pairs import SHOWN, ImpressionPairs
from liftline.stats.incremental.propensity import ImpressionPropensity

COLUMNS = {"user": "user", "item": "item", "factors": 2}
SOUND = {"overlap": 0.95, "effective_users": 100, "taste_imbalance": 0, "pattern_imbalance": 0, "timing_adjustment": 0}


def campaigns(rng, reach):
    """Each campaign shows its items on one day, to its own audience. A pair is shown with the probability `reach`."""
    parts = []
    for number, (users, items) in enumerate([(300, 25), (12, 6), (300, 25), (20, 4), (250, 25)]):
        user, item = rng.choice(500, users, replace=False), rng.choice(40, items, replace=False)
        part = pd.DataFrame({"user": user.repeat(items), "item": np.tile(item, users), "day": 10 + 20 * number})
        parts.append(part[rng.random(len(part)) < reach])
    return pd.concat(parts).drop_duplicates(["user", "item"]).sort_values(["user", "item"])


def purchases(rng, rows=8000):
    user, item, day = (rng.integers(size, size=rows) for size in (500, 40, 120))
    return pd.DataFrame({"user": user, "item": item, "day": day})


def metrics_of(figures, model=""):
    estimates = {name: x if isinstance(x, Estimate) else Estimate(x, 0.001, 200) for name, x in figures.items()}
    return [Metric(name, estimate, "shown", model) for name, estimate in estimates.items()]


def verdict_of(metrics):
    counts = dict.fromkeys(["showings", "items", "users"], 1000)
    return verdict(IncrementalReport(metrics, [], pa.table({}), counts, 10, Occasions(), logged=False))


@pytest.mark.parametrize("reach", [0.5, 1.0])
def test_only_impressions_with_unshown_matches_are_compared_and_the_two_weigh_the_same(reach):
    shown = campaigns(np.random.default_rng(0), reach)
    pairs = ImpressionPairs.absent(shown.user.to_numpy(), shown.item.to_numpy())
    pairs.arm[:], pairs.season[:] = SHOWN, shown.day // 20
    every = pairs.lookup(*np.indices((500, 40)).reshape(2, -1))
    propensity, is_shown = ImpressionPropensity.fit(pairs, (500, 40))(every.user, every.item), every.arm == SHOWN
    matched, others = (propensity[is_shown] < 1).sum(), propensity[~is_shown & (propensity < 1)]
    assert (others / (1 - others)).sum() == pytest.approx(matched, rel=0.1, abs=20)
    assert matched > 0.9 * len(shown) if reach < 1 else matched < 0.3 * len(shown)


def test_campaigns_that_show_everybody_in_them_the_same_items_stop_for_want_of_overlap(tmp_path):
    rng = np.random.default_rng(0)
    with pytest.raises(UsageError, match=r"Too little overlap.*--propensity"):
        recs.incremental(campaigns(rng, 1.0), purchases(rng), **COLUMNS, time="day", window=7, out=tmp_path)


@pytest.mark.slow
def test_certain_impressions_are_not_evaluated_while_lists_of_the_others_are(tmp_path):
    shop = liftline.simulate.shop("aligned", users=1500, items=60, showings=15_000, tastes=2, browsed=3.0)
    user, item = np.divmod(np.arange(15 * 1500), 15)
    banners = pd.DataFrame({"user": user, "item": 100 + item}).query("user != item")
    shown = pd.concat([shop.shown.to_pandas(), banners])
    result = recs.incremental(shown, shop.outcomes, **COLUMNS, out=tmp_path)
    lists, impressions = result.verdict.splitlines()[:2]
    assert lists.startswith("Showing a list") and "not estimable" in impressions
    assert result.curve.incremental.isna().all()


@pytest.mark.parametrize("name", ["taste_imbalance", "pattern_imbalance"])
@pytest.mark.parametrize("estimate", [Estimate(np.nan), Estimate(0.0), Estimate(0.0, np.inf, 9)])
def test_a_check_that_cannot_be_computed_fails(name, estimate):
    metrics = metrics_of(SOUND | {name: estimate})
    with pytest.raises(UsageError, match="could not be computed"):
        checks.check_comparability(checks.Evidence(metrics, logged=False))
    levels = [finding.level for finding in checks.list_findings(checks.Evidence(metrics, logged=False), timed=False)]
    assert sorted(levels) == ["pass", "warn"]


@pytest.mark.parametrize(
    ("figures", "message"),
    [
        ({"overlap": 0.13}, "13% of the impressions"),
        ({"overlap": np.nan}, "overlap"),
        ({"effective_users": 1}, "users"),
    ],
)
def test_a_comparison_that_rests_on_little_stops_the_run(figures, message):
    checks.check_comparability(checks.Evidence(metrics_of(SOUND), logged=False))
    with pytest.raises(UsageError, match=message):
        checks.check_comparability(checks.Evidence(metrics_of(SOUND | figures), logged=False))


def test_no_figure_or_bound_is_outside_what_is_possible():
    wide = {"mean_outcome": Estimate(0.05, 0.04, 50), "effect": Estimate(0.3, 2, 50)}
    wide |= {"caused_per_list": Estimate(-12, 3, 50), "anyway_per_list": Estimate(0.1, 0.2, 50)}
    rate, effect, caused, anyway = (metric.estimate for metric in clip_to_possible(metrics_of(wide), k=10))
    assert (rate.low, effect.low, caused.value, caused.low, anyway.low) == pytest.approx((0, -1, -10, -10, 0))
    assert (effect.high, caused.high) == pytest.approx((wide["mean_outcome"].high, wide["caused_per_list"].high))
    assert effect.value <= effect.high + 1e-12 and np.isnan(clip_estimate(Estimate(np.nan), 0, 1).value)


@pytest.mark.parametrize("ours", [0.0, 0.5, -0.5])
def test_a_list_that_is_clearly_better_is_named_whatever_the_finding(ours):
    def of_list(model, caused):
        figures = {"caused_per_list": caused, "overturning_bias": 1 + caused, "effective_showings": 500, "overlap": 1}
        return metrics_of(figures, model)

    metrics = [*metrics_of(SOUND), *of_list("uplift", ours), *of_list("popularity", 2.0)]
    metrics += metrics_of({"caused_per_list_difference": ours - 2}, "uplift - popularity")
    assert "loses to a list of bestsellers (2.00)" in verdict_of(metrics)[0]
    assert ("showing no list is better" in verdict_of(metrics)[0]) == (ours < 0)


def test_a_sound_shop_passes_the_check_on_the_order_of_events_also_on_a_sample(monkeypatch):
    monkeypatch.setattr(checks, "SAMPLED_EVENTS", 20_000)
    shop, time = liftline.simulate.shop("hits", timed=True, users=800, showings=40_000), Feature("time", Kind.TIME)
    shown, bought = (
        checks.sample_events(pa.concat_batches(log.to_batches()), ImpressionColumns("user", "item"), time, is_shown)
        for log, is_shown in ((shop.shown, True), (shop.outcomes, False))
    )
    assert checks.estimate_earlier_purchases(shown + bought).bounds(checks.CHECK_ALPHA)[0] < 0


@pytest.mark.parametrize("as_dates", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_purchases_that_led_to_impressions_stop_a_run_that_names_no_time(tmp_path, as_dates):
    rng = np.random.default_rng(0)
    bought = purchases(rng, 2000)
    shown = pd.concat([purchases(rng, 3000), bought[:400].assign(day=lambda rows: rows.day + 2)])
    for name, log in (("shown.csv", shown), ("bought.csv", bought)):
        days = np.datetime64("2026-01-01") + log.day.to_numpy() if as_dates else log.day
        (tmp_path / name).write_text(log.assign(day=days).to_csv(index=False) + "1,1,\n1,2,soon\n")
    with pytest.raises(UsageError, match=r"bought beforehand.*--time day and a --window"):
        recs.incremental(tmp_path / "shown.csv", tmp_path / "bought.csv", **COLUMNS, out=tmp_path / "run")


def test_rows_of_outcomes_that_a_column_marks_as_none_stop_the_run(tmp_path):
    rng = np.random.default_rng(0)
    bought = purchases(rng, 2000).assign(purchased=(rng.random(2000) < 0.1).astype(int))
    with pytest.raises(UsageError, match=r"'purchased' of OUTCOMES.*Remove those rows"):
        recs.incremental(purchases(rng, 3000), bought, **COLUMNS, out=tmp_path)
