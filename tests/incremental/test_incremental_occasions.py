"""Logs with periods, and holdbacks that are drawn at every visit."""

from unittest import mock

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from liftline import UsageError, recs
from liftline.aggregates import KEY
from liftline.artifacts.impression_files import ImpressionColumns
from liftline.incremental import checks, pairing
from liftline.incremental.events import (
    EVENT,
    LOGGED,
    OCCASION,
    ROW_COUNTS,
    Event,
    EventBatch,
    LogSums,
    drop_repeats,
    store_events,
)
from liftline.incremental.inputs import Occasions
from liftline.incremental.pairing import PairingPlan, pair_events
from liftline.ingest.features import Feature, Kind
from liftline.recs.events import TIME
from liftline.stats.common.intervals import JACKKNIFE_BUCKETS, jackknife_buckets
from liftline.stats.incremental import metrics
from liftline.stats.incremental.effects import ips_weights
from liftline.stats.incremental.metrics import DrawSums
from liftline.stats.incremental.pairs import LEFT_OUT, SHOWN, UNSHOWN, ImpressionPairs
from liftline.stats.incremental.propensity import PropensityConvention
from liftline.stats.incremental.windows import ImpressionCalendar
from liftline.stats.ranking.interactions import ITEM
from support import figure

COLUMNS = {"user": "user", "item": "item", "factors": 2}
MONDAY = pd.Timestamp("2026-01-05")


def units(shown, bought, occasions):
    """Pair logs whose ids are indices, without Beam, and return the units that count."""
    log = pd.concat([shown.assign(event=shown.get("shown", 1)), bought.assign(event=Event.OUTCOME, visit=0)])
    events = {KEY: log.user, ITEM: log["item"], EVENT: log.event, TIME: log.day, LOGGED: log.get("p", log.day * np.nan)}
    events |= {OCCASION: log.visit} if occasions.are_named else {}
    ids, span = (np.arange(log[name].max() + 1) for name in ("user", "item")), (0.0, 99.0)
    plan = PairingPlan(*ids, occasions, 0.0, False, span, span, PropensityConvention.OF_IMPRESSION, {"periods": 15})
    calendar = ImpressionCalendar(*span, np.ones((len(plan.item_keys), 1)))
    pairs = pair_events({name: column.to_numpy() for name, column in events.items()}, plan, calendar)[0]
    return pairs[pairs.arm != LEFT_OUT]


def mailers(rng, users=120, items=24, weeks=20, effect=0.08, before=0.0):
    """Return a weekly mailer that everybody gets, the purchases, and the true effect. Only even items gain."""
    on, shape = rng.random((items, weeks + 1)) < 0.2, (users, items, weeks)
    on[0, 0] = True
    rates = 0.04 * rng.lognormal(0, 0.4, (users, 1, 1)) * rng.lognormal(0, 0.3, (items, 1))
    rates = rates * rng.lognormal(0, 0.2, shape[1:]) * np.linspace(0.7, 1.3, weeks) + before * (on[:, 1:] | on[:, :-1])
    shown, draw = np.broadcast_to(on[:, :-1], shape), rng.random(shape)
    bought = draw < rates + 2 * effect * shown * (np.arange(items) % 2 == 0)[:, None]

    def log(rows, days):
        user, item, week = np.nonzero(rows)
        day = MONDAY + pd.to_timedelta(7 * week + rng.integers(days, size=len(week)), "D")
        return pd.DataFrame({"user": user, "item": item, "day": day})

    return log(shown, 1), log(bought, 7), (bought & (draw >= rates))[shown].mean()


def visits(rng, users=1500, sticky=False):
    """Return six visits' draws of four items, the purchases on those visits, and the effect after each repeat."""
    user, item, visit = np.indices((users, 4, 6)).reshape(3, -1)
    shown = (rng.random((users, 1)) if sticky else rng.random((users, 24))) < np.full((users, 24), 0.7)
    log = pd.DataFrame(
        {"user": user, "item": item, "visit": user * 6 + visit + 1, "shown": shown.ravel() * 1, "p": 0.7}
    )
    log["day"] = visit * 3 + rng.uniform(0, 1, users)[user]
    effects = np.array([0.2, 0.1, 0.05, 0.0])
    repeats = (log.groupby(["user", "item"]).shown.cumsum() - log.shown).clip(upper=3)
    bought = rng.random(len(log)) < 0.05 * rng.lognormal(0, 0.5, users)[user] + log.shown * effects[repeats]
    return log, log.loc[bought, ["user", "item", "visit", "day"]], effects


def draw_metrics(pairs):
    sums = DrawSums.from_pairs(pairs, jackknife_buckets(pairs.user), 0.7 * ips_weights(pairs.arm, pairs.logged))
    return checks.Evidence(checks.combine_metrics(list(sums.metrics(1, np.ones(JACKKNIFE_BUCKETS, bool))), []), True)


def test_a_purchase_belongs_to_the_period_of_the_last_mailer_before_it():
    shown = pd.DataFrame({"user": 0, "item": [0, 0, 1], "day": [3.0, 4.0, 10.0]})
    bought = pd.DataFrame({"user": 0, "item": [0, 1, 0, 1], "day": [8.0, 9.9, 10.0, 17.5]})
    pairs = units(shown, bought, Occasions(6.99, 7))
    rows = list(zip(pairs.item, pairs.period, pairs.arm, pairs.outcome, strict=True))
    assert rows == [(0, 1, SHOWN, 1), (0, 2, UNSHOWN, 1), (1, 1, UNSHOWN, 1), (1, 2, SHOWN, 0)]


def test_repeats_in_a_log_that_fits_into_one_period_count_once(tmp_path):
    columns, occasions = ImpressionColumns("user", "item", Feature("day", Kind.NUMBER)), Occasions(1, 30)
    rows = pa.record_batch({"user": [1] * 9, "item": [1] * 9, "day": np.arange(9.0)})
    logs = {event: EventBatch.from_batch(rows, columns, event, occasions) for event in ROW_COUNTS}
    events = drop_repeats(pa.concat_batches([log.events for log in logs.values()]), occasions)
    path, sums = store_events(events, str(tmp_path), has_user_list=True)
    for event, log in logs.items():
        sums += LogSums.from_batch(log, columns, event, (pa.int64(), pa.int64()))
    plan = pairing.plan_pairing(sums, occasions, None, str(tmp_path), {})
    calendar = pairing.count_impressions(path, plan)
    assert pairing.write_pairs(path, plan, calendar, str(tmp_path)).item_impressions.tolist() == [1]
    assert calendar.counts.sum() <= 1


def test_an_item_that_only_attributes_name_is_bought_but_has_no_outcome_to_fit():
    events = {KEY: [0, 1, 1], ITEM: [0, 0, 1], EVENT: [Event.SHOWN, Event.OUTCOME, Event.OUTCOME]}
    events = {name: np.array(column) for name, column in (events | {TIME: [0.0] * 3, LOGGED: [np.nan] * 3}).items()}
    ids, span = np.arange(2), (0.0, 1.0)
    plan = PairingPlan(ids, ids, Occasions(), 0.0, False, span, span, PropensityConvention.OF_IMPRESSION, {})
    pairs, _ = pair_events(events, plan, ImpressionCalendar(*span, np.array([[1], [0]])))
    assert (pairs.bought.tolist(), pairs.outcome.tolist()) == ([False, True, True], [0, 1, 0])


def test_every_draw_counts_and_a_purchase_is_credited_to_the_last_one_alone():
    shown = pd.DataFrame({"user": 0, "item": 0, "visit": [9, 5, 7], "day": [1.0, 2, 20], "shown": [1, 0, 1], "p": 0.5})
    pairs = units(shown, pd.DataFrame({"user": 0, "item": 0, "day": [3.0, 4.0]}), Occasions(7, are_named=True))
    rows = list(zip(pairs.arm, pairs.repeats, pairs.outcome, pairs.later, strict=True))
    assert rows == [(UNSHOWN, 1, 1, 0), (SHOWN, 1, 0, 0), (SHOWN, 0, 0, 1)]  # in the order of the visits' keys


@pytest.mark.parametrize("occasions", [Occasions(7, are_named=True), Occasions(2.9, 3)], ids=["visits", "periods"])
def test_the_effect_of_each_repeat_is_found_although_windows_overlap(occasions):
    shown, bought, effects = visits(np.random.default_rng(0))
    evidence = draw_metrics(units(shown, bought, occasions))
    for label, effect in zip(("0", "1", "2", "3+"), effects, strict=True):
        low, high = evidence.get("effect_by_repeats", slice=f"repeats={label}").bounds(1e-3)
        assert low < effect < high < low + 0.06
    assert evidence.get("later_effect").high < 0  # an impression uses up some of the next one's effect


def test_a_holdback_of_whole_users_has_an_effect_but_no_figures_on_repeats():
    shown, bought, effects = visits(np.random.default_rng(0), sticky=True)
    evidence = draw_metrics(units(shown, bought, Occasions(1, are_named=True)))
    assert evidence.get("effect").value == pytest.approx(effects.sum() / 6, abs=0.015)
    assert not {metric.metric for metric in evidence.metrics} & set(checks.REPEAT_METRICS)


def test_a_shard_of_format_1_has_one_period():
    pairs = vars(ImpressionPairs.absent(np.arange(3), np.arange(3)))
    old = {name: pairs[name] for name in ("user", "item", "arm", "bought", "outcome", "earlier", "logged")}
    read = ImpressionPairs.from_shard(old | {"period": np.uint8([5, 6, 7])})
    assert (read.n_periods, read.season.tolist()) == (1, [5, 6, 7])


def test_a_rotating_mailer_gets_its_effect_and_lists_of_the_items_that_gain(tmp_path):
    shown, bought, truth = mailers(np.random.default_rng(0))
    result = recs.incremental(shown, bought, **COLUMNS, time="day", period=7, k=5, out=tmp_path)
    effect, rows = figure(result, "effect"), result.record.rows
    assert 0 < effect.low < truth < effect.high and effect.value == pytest.approx(truth, rel=0.15)
    assert (rows["periods"], rows["showings"], rows["items_shown_to_everybody"]) == (20, len(shown), 0)
    assert (result.lists["item"] % 2 == 0).all() and len(result.lists) == 5 * 120
    assert all(words in result.verdict for words in ("price cut", "runs of periods", "pulled forward", "placebo"))


@pytest.mark.slow
def test_items_that_were_already_rising_stop_the_run(tmp_path):
    shown, bought, _ = mailers(np.random.default_rng(0), effect=0.0, before=0.05)
    with pytest.raises(UsageError, match="placebo check failed"):
        recs.incremental(shown, bought, **COLUMNS, time="day", period=7, out=tmp_path)


@pytest.mark.slow
def test_outcomes_that_end_early_leave_an_effect_although_too_few_periods_are_held_out_for_curves(tmp_path):
    shown, bought, truth = mailers(np.random.default_rng(3))
    early = bought[bought.day < MONDAY + pd.Timedelta(days=80)]
    result = recs.incremental(shown, early, **COLUMNS, time="day", period=7, out=tmp_path)
    assert result.record.rows["periods"] == 11 and figure(result, "effect").low < truth < figure(result, "effect").high
    assert "<p>Not estimable.</p>" in (tmp_path / "report.html").read_text()


@pytest.mark.slow
def test_items_that_are_shown_from_their_launch_on_gain_nothing_by_it(tmp_path):
    shown, bought, _ = mailers(np.random.default_rng(0), users=200, items=60, weeks=30, effect=0.0)
    launched = (log[(log["item"] < 20) | (log.day >= MONDAY + pd.Timedelta(weeks=18))] for log in (shown, bought))
    result = recs.incremental(*launched, **COLUMNS, time="day", period=7, out=tmp_path)
    early_weeks = shown.day[(shown["item"] < 20) & (shown.day < MONDAY + pd.Timedelta(weeks=18))].nunique()
    assert result.record.rows["item_periods_off_sale"] == (result.record.rows["items"] - 20) * early_weeks
    assert abs(figure(result, "effect").value) < 0.005 and result.verdict.startswith("No evidence")
    assert abs(pd.read_parquet(tmp_path / "items").uplift.mean()) < 0.005


@pytest.mark.slow
def test_copies_of_items_that_are_promoted_and_bought_together_do_not_narrow_the_intervals_of_lists(tmp_path):
    shown, bought, _ = mailers(np.random.default_rng(0), users=60, items=6, weeks=150)
    copies = pd.DataFrame({"copy": range(12)})
    logs = (
        log.merge(copies, how="cross").eval("item = item * 12 + copy").drop(columns="copy") for log in (shown, bought)
    )
    with mock.patch.object(metrics, "most_cautious", wraps=metrics.most_cautious) as merge:
        result = recs.incremental(*logs, **COLUMNS, time="day", period=7, k=12, out=tmp_path)
    by_run = checks.Evidence(merge.call_args.args[0][0], False).get("caused_per_held_out_list", "uplift")
    reported = result.metrics.query("metric == 'caused_per_held_out_list' and model == 'uplift'").iloc[0]
    assert reported.high - reported.low > 1.3 * (by_run.high - by_run.low)


@pytest.mark.slow
def test_weeks_that_are_missing_from_the_outcomes_stop_the_run(tmp_path):
    shown, bought, _ = mailers(np.random.default_rng(0))
    with_gap = bought[~((bought.day - MONDAY).dt.days // 7).between(5, 7)]
    with pytest.raises(UsageError, match=r"gap: 3 of the periods.*number 6"):
        recs.incremental(shown, with_gap, **COLUMNS, time="day", period=7, out=tmp_path)


@pytest.mark.slow
def test_one_long_period_is_the_whole_log(tmp_path):
    shown, bought, _ = visits(np.random.default_rng(0), users=300)
    given = COLUMNS | {"time": "day", "window": 1, "propensity": "p"}
    whole = recs.incremental(shown, bought, **given, out=tmp_path / "whole")
    pd.testing.assert_frame_equal(
        recs.incremental(shown, bought, **given, period=90, out=tmp_path / "one").metrics, whole.metrics
    )
    assert "With --occasion, every draw would count" in whole.verdict


@pytest.mark.slow
@pytest.mark.parametrize("times", [{}, {"time": "day"}, {"time": "day", "window": 1}], ids=str)
def test_a_holdback_at_every_visit_counts_every_draw(times, tmp_path):
    shown, bought, _ = visits(np.random.default_rng(0), users=600)
    bought = bought.assign(visit=bought.visit.astype(str))
    result = recs.incremental(shown, bought, **COLUMNS, **times, propensity="p", occasion="visit", k=2, out=tmp_path)
    assert result.record.rows["showings"] + result.record.rows["held_back"] > 0.75 * len(shown)
    assert figure(result, "effect").value == pytest.approx(0.09, abs=0.02)
    assert ("number of earlier impressions" in result.verdict) == bool(times)


@pytest.mark.slow
def test_attributes_place_new_items_and_let_lists_be_capped(tmp_path):
    shown, bought, _ = mailers(np.random.default_rng(0))
    features = pd.DataFrame({"item": range(26), "kind": ["treat", "staple"] * 13})
    people = pd.DataFrame({"user": range(121), "region": np.arange(121) % 3})
    given = {"time": "day", "period": 7, "item_features": features, "user_features": people}
    result = recs.incremental(shown, bought, **COLUMNS, **given, out=tmp_path / "run")
    uplift = pd.read_parquet(tmp_path / "run/items").set_index("item").uplift
    assert uplift[24] > 0.08 > uplift[25] and "of 24 items to 120 users" in result.verdict
    capped = recs.recommend(result.folder, k=4, cap={"kind": 2}, out=tmp_path / "capped").lists
    assert (capped["item"] % 2).groupby(capped["user"]).sum().eq(2).all() and capped["user"].nunique() == 121


HOLDBACK = {"p": 0.5, "shown": [1, 0], "visit": 1}
BY_VISIT = {"propensity": "p", "occasion": "visit"}


@pytest.mark.parametrize(
    ("shown", "bought", "options", "message"),
    [
        ({}, {}, {"period": 7}, "--period needs --time"),
        ({}, {}, {"time": "day", "period": 0}, "--period"),
        ({}, {}, {"time": "day", "period": float("nan")}, "--period"),
        ({}, {}, {"time": "day", "period": 7, "window": 14}, "credit a purchase twice"),
        ({"day": [1, 900]}, {"day": [1, 900]}, {"time": "day", "period": 1}, "900 periods.*limit is 400"),
        ({"day": [1, 9]}, {"day": [1, 9]}, {"time": "day", "period": 0.5}, "whole number of days"),
        (HOLDBACK, {}, BY_VISIT | {"time": "day", "period": 7}, "Give one of them"),
        ({"visit": 1}, {}, {"occasion": "visit"}, "needs --propensity"),
        (HOLDBACK, {}, BY_VISIT | {"occasion": "user"}, "different columns"),
        (HOLDBACK, {}, BY_VISIT, "OUTCOMES has no column 'visit'"),
        (HOLDBACK | {"visit": ["a", None]}, {"visit": "a"}, BY_VISIT, "'visit' is blank in data row 2"),
        (HOLDBACK, {"visit": 5}, BY_VISIT, "user, item and occasion"),
        (HOLDBACK | {"user": 1, "item": 1}, {"visit": 1}, BY_VISIT, "both shown and held back on one occasion"),
        ({"p": 0.5}, {}, {"propensity": "p"}, "recs evaluate --log"),
    ],
)
def test_bad_periods_and_occasions_name_their_cause(shown, bought, options, message, tmp_path):
    logs = (pd.DataFrame({"user": [1, 2], "item": [1, 2], "day": 1} | changes) for changes in (shown, bought))
    with pytest.raises(UsageError, match=message):
        recs.incremental(*logs, **COLUMNS | options, out=tmp_path)


def test_a_log_of_shown_rows_without_users_is_sent_to_the_off_policy_evaluation(tmp_path):
    log = pd.DataFrame({"item": [1, 2], "click": [0, 1], "propensity_score": 0.5})
    with pytest.raises(UsageError, match="recs evaluate --log"):
        recs.incremental(log, log[1:], **COLUMNS, propensity="propensity_score", out=tmp_path)
