"""The checks of how the arms were assigned: each finds its fault in many spellings, and passes what is sound."""

import dataclasses
import importlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from liftline import uplift
from liftline.artifacts.trial import Trial
from liftline.errors import UsageError
from liftline.stats.common.intervals import Estimate
from liftline.uplift import tally
from liftline.uplift.checks import assignment, survey
from support import figure
from trials import batch_of, checks_of, levels_of, log_of, tally_of

ROWS = 6000
DAYS = pd.Timestamp("2026-03-01") + pd.to_timedelta(np.arange(20), "D")
COLUMNS = {"treatment": "arm", "control": "C", "outcome": "y"}


@pytest.fixture
def random():
    return np.random.default_rng(0)


@pytest.fixture
def sound(random):
    return log_of(random.random(ROWS) < 0.5, random.random(ROWS) < 0.2, x=random.normal(size=ROWS))


@pytest.fixture
def ramp(random):
    """The treated share and the base rate both rise, and there is no effect. Also each row's day."""
    day = random.integers(20, size=ROWS)
    treated = random.random(ROWS) < 0.05 + 0.45 * day / 19
    return log_of(treated, random.random(ROWS) < 0.1 + 0.02 * day, x=random.normal(size=ROWS)), day


@pytest.fixture
def stores(random):
    store = random.integers(12, size=ROWS)
    return log_of(
        store % 2 == 0, random.normal(size=12)[store] + random.normal(size=ROWS), x=random.normal(size=ROWS)
    ), store


def seconds(day):
    return DAYS[day] + pd.to_timedelta(np.arange(len(day)) * 14, "s")


@pytest.mark.parametrize(
    ("name", "column_of"),
    [
        ("date", lambda day: DAYS[day].strftime("%Y-%m-%d")),
        ("when", lambda day: DAYS[day].date),
        ("Tag der Zuweisung", lambda day: DAYS[day].strftime("%d.%m.%Y")),
        ("seen", lambda day: DAYS[day].strftime("%m/%d/%Y")),
        ("logged", seconds),
        ("stamp", lambda day: seconds(day).strftime("%Y-%m-%dT%H:%M:%SZ")),
        ("event_ts", lambda day: seconds(day).astype("datetime64[ms]").astype("int64")),
        ("key", lambda day: DAYS[day].strftime("%Y%m%d").astype(int)),
        ("created", lambda day: seconds(day).astype("datetime64[s]").astype("int64")),
        ("access", lambda day: seconds(day).strftime("%d/%b/%Y:%H:%M:%S +0000")),
        ("sent_date", lambda day: 46_000 + day),
        ("day_of_test", lambda day: day),
        ("campaign_id", lambda day: 100 + day // 7),
        ("date", lambda day: np.where(day < 6, None, DAYS[day].strftime("%Y-%m-%d"))),
        ("Week", lambda day: day // 7),
        ("wave", lambda day: np.where(day < 10, "first", "second")),
        ("countryCode", lambda day: np.array(["de", "fr", "it", "pl"])[day // 5]),
    ],
)
def test_a_ramp_along_a_column_that_was_not_named_stops(name, column_of, ramp):
    log, day = ramp
    checks = checks_of(log.assign(**{name: column_of(day)}))
    assert checks.stops[0].count(repr(name)) and "--strata" in checks.stops[0]


def test_a_ramp_passes_by_strata_and_a_later_date_can_be_accepted(ramp):
    log = ramp[0].assign(date=DAYS[ramp[1]])
    assert not levels_of(checks_of(log, strata="date"))
    assert levels_of(checks_of(log, accept=("unequal-shares:date",)))["unequal-shares:date"] == "accepted"
    assert checks_of(log, accept=("unequal-shares:other", "clusters")).stops


def test_a_ramp_over_partitions_or_files_stops(ramp, tmp_path):
    log, day = ramp
    assert "file to file" in checks_of({f"{number}.csv": log[day == number] for number in range(20)}).stops[0]
    log.assign(run=day).to_parquet(tmp_path / "log", partition_cols=["run"])
    with pytest.raises(UsageError, match="--strata run"):
        uplift.check(tmp_path / "log", **COLUMNS, features="x", out=tmp_path / "out")


def test_a_ramp_in_a_record_or_from_a_control_only_start_stops(ramp):
    log, day = ramp
    assert "'context.date'" in checks_of(log.assign(context=[{"date": date} for date in DAYS[day].date])).stops[0]
    log = log.assign(arm=log.arm.where(day >= 5, "C"))
    assert checks_of({f"{week}.csv": log[day // 5 == week] for week in range(4)}).stops


def test_arms_that_ran_at_different_times_are_not_told_to_cluster_by_date(ramp):
    (stop,) = checks_of(ramp[0].assign(arm=np.where(ramp[1] < 10, "C", "T"), date=DAYS[ramp[1]])).stops
    assert "different times" in stop and "--cluster" not in stop


def test_arms_that_differ_in_many_other_columns_are_no_trial(sound, random):
    wealth = random.normal(size=ROWS) + (sound.arm == "T")
    log = sound.assign(y=wealth, **{name: wealth + random.normal(size=ROWS) for name in "abcd"})
    assert "no randomised trial" in checks_of(log).stops[0]


def test_unequal_shares_along_unknown_columns_never_pass(ramp):
    assert levels_of(checks_of(ramp[0].assign(customer=ramp[1] * 1000 + np.arange(ROWS) % 1000)))[
        "unequal-shares:customer"
    ]
    assert levels_of(checks_of(ramp[0].assign(source=np.array(list("abcd"))[ramp[1] // 5])))["unequal-shares:source"]


def test_rows_sorted_by_arm_pass(sound):
    log = sound.sort_values("arm").assign(row=np.arange(ROWS), variant=lambda log: log.arm + "1")
    assert not levels_of(checks_of(log))
    assert not levels_of(checks_of({f"{start}.csv": log[start : start + 700] for start in range(0, ROWS, 700)}))


def test_columns_from_after_the_treatment_pass_and_are_named_in_the_verdict(sound, random, tmp_path):
    treated, day = sound.arm == "T", random.integers(np.where(sound.arm == "T", 3, 20))
    log = sound.assign(
        opened=treated & (random.random(ROWS) < 0.4),
        coupon=np.where(treated, random.choice(list("abcdefgh"), ROWS), "none"),
        bought_on=pd.Series(DAYS[day]).where(sound.y),
        sent_at=pd.Series(seconds(day)).where(treated),
        order_state=np.where(sound.y, "paid", "none"),
        purchase_date=np.where(sound.y, DAYS[day].strftime("%Y-%m-%d"), "9999-12-31"),
        batch=treated * random.integers(1, 5, ROWS),
        embedding=sound.x.astype("float16"),
        visits=random.poisson(1 + treated),
        notes=[b"\xff\xfe"] * ROWS,
    )
    verdict = uplift.check(log, **COLUMNS, features="x", out=tmp_path).verdict
    assert "passed its checks" in verdict and "'visits'" in verdict and "each row was randomised" in verdict


@pytest.mark.parametrize(
    ("name", "column_of"),
    [("store", lambda store: store), ("f7", lambda store: np.char.add("S", store.astype(str))), ("on", DAYS.take)],
)
def test_clusters_that_were_not_declared_stop(name, column_of, stores):
    log = stores[0].assign(**{name: column_of(stores[1]), "id": np.arange(ROWS)})
    for features in (("x",), ("x", name))[: 1 if name == "on" else 2]:
        (stop,) = checks_of(log, features, id="id").stops
        assert f"--cluster {name}" in stop
    assert not checks_of(log, id="id", cluster=name).stops


def test_small_or_contaminated_clusters_stop_also_in_a_sample(random, monkeypatch):
    monkeypatch.setattr(survey, "SAMPLED_ROWS", 1500)
    home = np.arange(ROWS) // 3
    treated = (random.random(ROWS) < 0.5)[home] ^ (random.random(ROWS) < 0.01)
    log = log_of(treated, random.normal(size=ROWS)[home] + random.normal(size=ROWS), x=0, address=home)
    assert "--cluster address" in checks_of(log).stops[0]


@pytest.mark.parametrize(("name", "treated"), [("pilot", 1), ("pilot", 11), ("country", 6)])
def test_clusters_stop_however_few_an_arm_has(name, treated, stores):
    log, store = stores
    labels = np.where(store < 6, "de", "fr") if name == "country" else np.char.add("R", store.astype(str))
    assert (
        f"--cluster {name}" in checks_of(log.assign(arm=np.where(store < treated, "T", "C"), **{name: labels})).stops[0]
    )


def test_assignment_by_buckets_of_a_hash_is_not_stopped(sound, random):
    assert not checks_of(sound.assign(digits=random.integers(50, size=ROWS) + 50 * (sound.arm == "T"))).stops


def test_a_few_large_clusters_are_all_seen_in_the_sample_of_ids(stores, monkeypatch):
    monkeypatch.setattr(tally, "SAMPLED_UNITS", 100)
    log = stores[0].assign(store=stores[1])
    checks = checks_of({f"{start}.csv": log[start : start + 500] for start in range(0, ROWS, 500)}, id="store")
    assert checks.rows_a_unit == pytest.approx(500, rel=0.02)
    assert any(finding.message == "Each of 12 ids is in one arm." for finding in checks.findings)


@pytest.mark.parametrize("share", [1.0, 0.4])
@pytest.mark.parametrize("varied", ["x", "y", "amount"])
def test_duplicate_rows_stop_wherever_the_rows_vary(varied, share, sound, random, monkeypatch):
    monkeypatch.setattr(survey, "SAMPLED_ROWS", 2500)
    log = sound.assign(x=random.integers(3, size=ROWS)).assign(**{varied: random.normal(size=ROWS)})
    assert not levels_of(checks_of(log))
    assert levels_of(checks_of(pd.concat([log, log.sample(frac=share, random_state=0)])))["duplicate-rows"] == "stop"


def test_rows_that_vary_little_stop_only_if_most_are_doubled(sound, random):
    log = sound.assign(x=random.integers(18, 80, ROWS))
    assert not levels_of(checks_of(log))
    for copies in (log, log[:-10], log[log.arm == "T"]):
        assert "2 times" in checks_of(pd.concat([log, copies])).stops[0]


def test_an_observational_arm_of_capped_values_is_no_copy(random):
    treated = np.arange(ROWS) < 600
    income = np.where(treated, random.normal(size=ROWS), np.minimum(random.normal(1, 1, ROWS), 1.5))
    log = log_of(treated, np.where(income == 1.5, 9, income + random.normal(size=ROWS)), x=income)
    study = {"observational": True, "estimand": "treated"}
    assert "duplicate-rows" not in levels_of(checks_of(log, **study))
    plain = log.assign(x=random.normal(size=ROWS))
    assert levels_of(checks_of(pd.concat([plain, plain[::2]]), **study))["duplicate-rows"] == "stop"


def test_copies_of_the_buyers_alone_stop(sound, random):
    log = sound.assign(y=random.random(ROWS) < 0.03)
    assert levels_of(checks_of(pd.concat([log, log[log.y]])))["duplicate-rows"] == "stop"


@pytest.mark.parametrize("plan", [{"C": 0.5, "T": 0.5}, {"C": 0.2, "T": 0.8}, {"C": 1 / 3, "T": 1 / 3, "U": 1 / 3}])
def test_lost_rows_are_a_sample_ratio_mismatch(plan, random):
    log = pd.DataFrame({"arm": random.choice(list(plan), 60_000, p=list(plan.values())), "x": 0})
    log["y"] = random.random(60_000) < 0.15
    lost = log[(log.arm != "T") | log.y | (random.random(60_000) > 0.1)]
    assert not levels_of(checks_of(log)) and not levels_of(checks_of(log, allocation=tuple(plan.items())))
    assert levels_of(checks_of(lost)) == {"allocation": "warn"}
    assert levels_of(checks_of(lost, allocation=tuple(plan.items()))) == {"allocation": "stop"}


def test_the_allocation_counts_clusters_and_not_their_rows(random):
    store = np.repeat(np.arange(20), [*[100] * 18, 900, 50])
    log = log_of(store % 2 == 0, random.normal(size=len(store)), x=random.normal(size=len(store)), store=store)
    assert not checks_of(log, cluster="store", allocation=(("C", 1), ("T", 1))).stops


def test_rows_lost_from_one_arms_clusters_are_a_sample_ratio_mismatch(stores, random):
    log = stores[0].assign(store=stores[1])
    lost = log[(log.arm == "C") | (random.random(ROWS) < 0.5)]
    assert levels_of(checks_of(lost, cluster="store"))["allocation"] == "warn"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"allocation": "C=50%,T=half"}, "cannot take 'T=half'"),
        ({"allocation": "C=1/2"}, "no share for 'T'"),
        ({"allocation": "C=1,T=1,mail=1"}, "'mail' is not a label"),
        ({"allocation": {"c": 0.1, "T": 0.9}}, "Sample-ratio mismatch"),
        ({"accept": "randomization"}, "Did you mean 'randomisation'"),
    ],
)
def test_mistakes_in_the_design_options_are_named(options, message, sound, tmp_path):
    with pytest.raises(UsageError, match=message):
        uplift.check(sound, **COLUMNS, features="x", **options, out=tmp_path)


def test_propensities_that_are_exactly_the_arms_shares_pass():
    tally = tally_of(batch_of(log_of(np.arange(300) % 3 == 0, 0.0, p=1 / 3)), Trial("arm", "C", "y", propensity="p"))
    tally = dataclasses.replace(
        tally, cells=dataclasses.replace(tally.cells, squares=tally.cells.squares * (1 + 1e-15))
    )
    assert assignment._check_convention(Estimate(1 + 2e-16, 0.0, 255), 1.0, tally) is None


def test_the_other_convention_of_propensities_stops_even_where_the_weights_add_up(random):
    share = random.uniform(0.35, 0.65, ROWS)
    treated = random.random(ROWS) < share
    log = log_of(treated, share + random.normal(size=ROWS), x=0)
    assert not levels_of(checks_of(log.assign(p=np.where(treated, share, 1 - share)), propensity="p"))
    (stop,) = checks_of(log.assign(p=share), propensity="p").stops
    assert "probability of being treated" in stop and "arm that the row received" in stop
    strays = log.assign(p=share, arm=log.arm.where(np.arange(ROWS) > 2, ""))
    assert checks_of(strays, propensity="p", arms=("T",)).stops
    three = log.assign(arm=log.arm.where(~treated | (np.arange(ROWS) % 2 == 0), "U"))
    assert not checks_of(three.assign(p=np.where(treated, share / 2, 1 - share)), propensity="p").stops
    assert checks_of(three.assign(p=np.where(treated, share / 2, share)), propensity="p").stops


def test_evaluate_stops_on_a_score_that_differs_by_arm_unless_that_is_accepted(sound, tmp_path):
    log = sound.assign(income=sound.x + (sound.arm == "T"))
    with pytest.raises(UsageError, match=r"the score 'income'.*no randomised trial"):
        uplift.evaluate(log, **COLUMNS, score="income", out=tmp_path)
    result = uplift.evaluate(log, **COLUMNS, score="income", accept="randomisation", out=tmp_path)
    assert "overruled with --accept randomisation" in result.verdict and "passed" not in result.verdict
    assert figure(result, "randomisation_auc").low > 0.7


@pytest.mark.parametrize("control", ["0", "false"])
def test_true_and_false_in_one_file_and_1_and_0_in_another_are_two_arms(control, sound, tmp_path):
    treated, in_first = sound.arm == "T", sound.index < ROWS // 2
    sound.assign(arm=np.where(treated, "true", "false"))[in_first].to_csv(tmp_path / "a.csv", index=False)
    sound.assign(arm=treated.astype(int))[~in_first].to_csv(tmp_path / "b.csv", index=False)
    options = COLUMNS | {"control": control}
    checked = uplift.check(tmp_path / "*.csv", **options, features="x", out=tmp_path / "checked")
    evaluated = uplift.evaluate(tmp_path / "*.csv", **options, score="x", out=tmp_path / "evaluated")
    for result in (checked, evaluated):
        assert result.metrics.query("metric == 'rows'").value.tolist() == [(~treated).sum(), treated.sum()]
        assert figure(result, "effect").value == pytest.approx(sound.y[treated].mean() - sound.y[~treated].mean())


def test_two_spellings_of_one_truth_value_in_a_callers_own_batches_are_not_four_arms(sound):
    with pytest.raises(UsageError, match="two spellings"):
        checks_of(sound.assign(arm=np.resize(["0", "1", "false", "true"], ROWS)), control="0")


@pytest.mark.slow
def test_sound_trials_of_every_design_are_not_stopped(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "benchmarks")
    benchmark = importlib.import_module("uplift_false_stops")
    stopped = [design for design in benchmark.DESIGNS for seed in range(12) if benchmark.checked(design, seed).stops]
    assert len(stopped) <= 1, stopped
