"""Logs as shops really export them. Most tests stop once the pairs are prepared."""

import numpy as np
import pandas as pd
import pytest

from liftline import UsageError, recs, storage
from liftline.artifacts.click_files import SHARDS
from liftline.artifacts.record import PREPARED
from liftline.artifacts.serialization import from_npz
from liftline.config.options import build_settings
from liftline.incremental.run import check_prepared, open_logs
from liftline.incremental.settings import IncrementalSettings
from liftline.pipelines.incremental import prepare_impressions
from liftline.runtime.job import start_job
from liftline.stats.incremental.pairs import SHOWN, ImpressionPairs
from support import figure

COLUMNS, TIMED = {"user": "user", "item": "item"}, {"time": "day", "window": 7}


def prepared(shown, bought, folder, **given):
    """Run the command up to its training, and return the pairs."""
    options = build_settings(IncrementalSettings, COLUMNS | given | {"shown": shown, "outcomes": bought, "out": folder})
    with start_job("recs incremental", options.out, options, [PREPARED]) as job:
        logs = open_logs(job.tables, options)
        check_prepared(prepare_impressions(job.engine, logs, job.path(PREPARED)), logs)
        shards = storage.find(storage.join(job.path(PREPARED), SHARDS))
        return ImpressionPairs.concatenate([ImpressionPairs(**from_npz(storage.read(file.path))) for file in shards])


def distinct_pairs(rng, rows):
    user, item = np.divmod(rng.choice(500 * 40, rows, replace=False), 40)
    return pd.DataFrame({"user": user, "item": item, "day": rng.uniform(1000, 1030, rows)})


def candidates(propensities, shares=None):
    """`p` is the propensity of the arm that the row received."""
    rng = np.random.default_rng(0)
    log, propensity = distinct_pairs(rng, 5000), rng.choice(propensities, 5000, p=shares)
    shown = rng.random(5000) < propensity
    return log.assign(shown=shown, p=np.where(shown, propensity, 1 - propensity)), np.sort(propensity)


def test_dates_alone_stray_times_and_a_short_log_of_outcomes_lose_no_purchase(tmp_path):
    shown = distinct_pairs(np.random.default_rng(0), 3000)
    bought = shown[shown.item < 20].query("1010 <= day < 1025").assign(day=lambda rows: rows.day // 1)
    strays = pd.DataFrame({"user": [1], "item": [99]})
    logs = pd.concat([shown, strays.assign(day=0)]), pd.concat([bought, strays.assign(day=9999)])
    pairs, whole = prepared(*logs, tmp_path, **TIMED), shown.query("1010 <= day < 1018")
    counted = pairs[pairs.arm == SHOWN]
    assert (len(counted), counted.outcome.sum()) == (len(whole), (whole.item < 20).sum())
    assert len(np.unique(counted.season)) == 8


TIME_FORMS = {
    "iso": lambda times: times.dt.strftime("%Y-%m-%d %H:%M:%S"),
    "day first": lambda times: times.dt.strftime("%d.%m.%Y %H:%M:%S"),
    "digits": lambda times: times.dt.strftime("%Y%m%d%H%M%S"),
    "date digits": lambda times: times.dt.strftime("%Y%m%d"),
    **{unit: lambda times, unit=unit: times.dt.as_unit(unit).astype("int64") for unit in ("s", "ms", "us", "ns")},
}


def write_timed_logs(folder, shown_form, bought_form, resolution="s"):
    """Write logs across the end of a month, in which a third of the shown pairs are bought up to ten days later."""
    rng, start = np.random.default_rng(0), pd.Timestamp("2026-01-15")
    shown, others = (distinct_pairs(rng, rows).assign(day=lambda log: log.day - 1000) for rows in (1500, 500))
    bought = pd.concat([shown[:500].assign(day=lambda log: log.day + rng.uniform(0, 10, 500)), others])
    for name, log, form in (("shown.csv", shown, shown_form), ("bought.csv", bought, bought_form)):
        times = (start + pd.to_timedelta(log.day, "D")).dt.floor(resolution)
        log.assign(day=TIME_FORMS[form](times)).to_csv(folder / name, index=False)
    return folder / "shown.csv", folder / "bought.csv", folder / "run"


@pytest.fixture(scope="module")
def iso_pairs(tmp_path_factory):
    return {
        resolution: prepared(*write_timed_logs(tmp_path_factory.mktemp("iso"), "iso", "iso", resolution), **TIMED)
        for resolution in ("s", "D")
    }


@pytest.mark.parametrize(
    ("shown_form", "bought_form", "resolution"),
    [
        ("s", "ms", "s"),
        ("us", "iso", "s"),
        ("date digits", "us", "D"),
        pytest.param("digits", "ns", "s", marks=pytest.mark.slow),
        pytest.param("day first", "s", "s", marks=pytest.mark.slow),
    ],
)
def test_times_in_any_form_give_the_pairs_and_windows_of_iso_dates(
    iso_pairs, shown_form, bought_form, resolution, tmp_path
):
    pairs = prepared(*write_timed_logs(tmp_path, shown_form, bought_form, resolution), **TIMED)
    expected = iso_pairs[resolution]
    assert 0.15 < expected.outcome[expected.arm == SHOWN].mean() < 0.3  # seven tenths of a third
    np.testing.assert_equal(vars(pairs), vars(expected))


def test_a_zero_among_unix_times_is_a_stray_and_stops_nothing(iso_pairs, tmp_path):
    shown, bought, out = write_timed_logs(tmp_path, "s", "s")
    shown.write_text(shown.read_text() + "1,99,0\n")
    assert (prepared(shown, bought, out, **TIMED).arm == SHOWN).sum() == (iso_pairs["s"].arm == SHOWN).sum()


def test_unnamed_times_in_different_units_still_show_that_purchases_came_first(tmp_path):
    bought, shown, out = write_timed_logs(tmp_path, "s", "ms")  # swapped, so that the purchases come first
    shown.write_text(shown.read_text().replace("day", "served_at"))
    with pytest.raises(UsageError, match=r"bought beforehand.*--time served_at --outcome-time day"):
        prepared(shown, bought, out)


def test_the_propensity_of_the_arm_received_is_read_as_such(tmp_path):
    log, propensities = candidates([0.56, 0.44])
    pairs = prepared(log, log[:500], tmp_path, propensity="p")
    assert np.sort(pairs.logged) == pytest.approx(propensities)


@pytest.mark.slow
def test_propensities_that_fit_both_conventions_must_be_named(tmp_path):
    log, propensities = candidates([0.8, 0.2], [0.8, 0.2])
    with pytest.raises(UsageError, match=r"does not tell.*chance_of_arm"):
        prepared(log, log[:500], tmp_path / "unclear", propensity="p")
    pairs = prepared(log.assign(chance_of_arm=log.p), log[:500], tmp_path / "named", propensity="chance_of_arm")
    assert np.sort(pairs.logged) == pytest.approx(propensities)


@pytest.mark.slow
def test_a_copy_of_the_impressions_is_no_log_of_outcomes(tmp_path):
    shown = distinct_pairs(np.random.default_rng(0), 300)
    with pytest.raises(UsageError, match="Every impression is in OUTCOMES"):
        prepared(shown, shown.copy(), tmp_path)


@pytest.mark.slow
def test_a_shop_that_never_shows_what_was_bought_is_not_said_to_do_harm(tmp_path):
    rng = np.random.default_rng(0)
    bought = pd.concat([distinct_pairs(rng, 2000)] * 5).assign(day=rng.uniform(990, 1040, 10_000))
    shown = distinct_pairs(rng, 6000).join(bought.groupby(["user", "item"]).day.min().rename("first"), ["user", "item"])
    result = recs.incremental(shown[~(shown["first"] < shown.day)], bought, **COLUMNS, **TIMED, factors=2, out=tmp_path)
    effect = figure(result, "effect")
    assert effect.value < -0.04 and effect.high > -0.01  # the interval reaches from the biased figure to the truth
    assert [line[:11] for line in result.verdict.splitlines()[:2]] == ["No evidence"] * 2
    assert "avoid what was bought" in result.verdict and "not swapped" in result.verdict


@pytest.mark.slow
def test_max_rejects_covers_bad_times_in_both_logs(tmp_path):
    shown = distinct_pairs(np.random.default_rng(0), 3000)
    for name, log in (("shown.csv", shown), ("bought.csv", shown[:1000])):
        (tmp_path / name).write_text(log.to_csv(index=False) + "1,1,soon\n")
    logs, given = (tmp_path / "shown.csv", tmp_path / "bought.csv"), COLUMNS | TIMED | {"factors": 2}
    with pytest.raises(UsageError, match="soon"):
        recs.incremental(*logs, **given, out=tmp_path / "strict")
    rows = recs.incremental(*logs, **given, max_rejects=0.01, out=tmp_path / "run").record.rows
    assert (rows["shown_rows"], rows["outcome_rows"]) == (3000, 1000)
