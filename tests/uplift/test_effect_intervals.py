"""The average effect and its interval under each design, against statsmodels, SciPy and known truths."""

import dataclasses
import importlib
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import stats
from statsmodels.stats.proportion import confint_proportions_2indep

from liftline.artifacts.checks import Checks
from liftline.artifacts.prepared import ModelCard
from liftline.artifacts.serialization import from_json, to_json
from liftline.artifacts.trial import Split, Trial
from liftline.errors import UsageError
from liftline.stats.common.moments import Moments
from liftline.stats.uplift import strata
from liftline.stats.uplift.curves import evaluate_curves
from liftline.uplift import tally
from liftline.uplift.batches import TrialBatch, for_warm_start
from support import curve_sums
from trials import batch_of, checks_of, effect_of, log_of


@pytest.fixture(params=range(3))
def random(request):
    return np.random.default_rng(request.param)


@pytest.fixture
def coverage(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module("uplift_coverage")


def test_single_rows_give_welchs_standard_error(random):
    treated = random.random(3000) < 0.8
    y = random.normal(size=3000) * (1 + treated)
    estimate, welch = effect_of(log_of(treated, y)), stats.ttest_ind(y[treated], y[~treated], equal_var=False)
    assert (estimate.low, estimate.high) == pytest.approx(
        tuple(welch.confidence_interval()), abs=0.02 * estimate.margin()
    )


def test_matched_pairs_give_the_paired_t_test(random):
    treated = np.arange(800) % 2 == 1
    y = 5 * random.normal(size=400).repeat(2) + random.normal(size=800)
    estimate = effect_of(log_of(treated, y, pair=np.arange(800) // 2), strata="pair")
    paired = stats.ttest_rel(y[treated], y[~treated]).confidence_interval()
    assert (estimate.low, estimate.high) == pytest.approx(tuple(paired), abs=1e-3)


def test_clusters_of_one_size_give_the_t_test_of_their_means(random):
    store = np.arange(1200) % 12
    y = random.normal(size=12)[store] + random.normal(size=1200)
    estimate, means = effect_of(log_of(store < 6, y, store=store), cluster="store"), np.bincount(store, y) / 100
    assert (estimate.low, estimate.high) == pytest.approx(
        tuple(stats.ttest_ind(means[:6], means[6:]).confidence_interval())
    )


def test_many_uneven_clusters_give_the_cluster_robust_standard_error(random):
    store = np.sqrt(random.random(20_000) * 300**2).astype(int)
    treated, y = store % 2 == 0, random.normal(size=300)[store] + random.normal(size=20_000)
    fit = sm.OLS(y, sm.add_constant(treated * 1.0)).fit(cov_type="cluster", cov_kwds={"groups": store})
    estimate = effect_of(log_of(treated, y, store=store), cluster="store")
    assert (estimate.value, estimate.error) == pytest.approx((fit.params[1], fit.bse[1]), rel=0.01)


@pytest.mark.parametrize("exact", [True, False])
def test_clusters_with_rows_in_many_strata_count_once(exact, random, monkeypatch):
    monkeypatch.setattr(tally, "EXACT_CELLS", tally.EXACT_CELLS if exact else 500)
    day, store = np.divmod(np.arange(20 * 100), 20)
    log = log_of(store < 10, random.normal(size=20)[store] + day + random.normal(size=2000), store=store, day=day)
    means = log.groupby("store").y.mean()
    expected = stats.ttest_ind(means[:10], means[10:]).confidence_interval()
    estimate = effect_of(log, cluster="store", strata="day")
    assert estimate.high - estimate.low == pytest.approx(expected.high - expected.low, rel=0.02 if exact else 0.3)
    assert np.isnan(effect_of(log.assign(arm=np.where(store == 0, "T", "C")), cluster="store", strata="day").error)


@pytest.mark.parametrize("amounts", [False, True])
def test_thinned_non_buyers_keep_the_width_of_weighted_least_squares(amounts, random):
    treated, bought = random.random(100_000) < 0.8, random.random(100_000) < 0.02
    log = log_of(treated, bought * random.lognormal(0, amounts, 100_000), w=np.where(bought, 1, 50))
    log = log[bought | (random.random(100_000) < 1 / 50)]
    fit = sm.WLS(log.y, sm.add_constant((log.arm == "T") * 1.0), log.w).fit(cov_type="HC2")
    assert effect_of(log, weight="w").margin() == pytest.approx(1.96 * fit.bse.iloc[1], rel=0.15)


def test_logged_propensities_give_weighted_least_squares(random):
    share = random.uniform(0.2, 0.8, 4000)
    treated, y = random.random(4000) < share, 3 * share + random.normal(size=4000)
    received = np.where(treated, share, 1 - share)
    fit = sm.WLS(y, sm.add_constant(treated * 1.0), 1 / received).fit(cov_type="HC2")
    estimate = effect_of(log_of(treated, y, p=received), propensity="p")
    assert (estimate.value, estimate.error) == pytest.approx((fit.params[1], fit.bse[1]), rel=0.01)


@pytest.mark.parametrize("counts", [(0, 60, 182, 2000), (12, 400, 3, 380), (150, 150, 90, 120), (0, 500, 1, 500)])
def test_rates_give_newcombes_interval(counts):
    hits, rows, control_hits, control_rows = counts
    y = np.concatenate([np.arange(rows) < hits, np.arange(control_rows) < control_hits])
    estimate = effect_of(log_of(np.arange(len(y)) < rows, y))
    assert (estimate.low, estimate.high) == pytest.approx(
        confint_proportions_2indep(*counts, method="newcomb"), abs=0.002
    )


@pytest.mark.parametrize("outcomes", [(0, 0), (0, 1), (1, 1)])
def test_an_arm_of_two_rows_stays_within_what_is_possible(outcomes):
    estimate = effect_of(log_of(np.arange(2002) < 2, [*outcomes, *(np.arange(2000) % 10 == 0)]))
    assert -1 <= estimate.low < estimate.value < estimate.high <= 1


def test_an_arm_of_one_cluster_has_no_interval_and_does_not_pass(random):
    store = random.integers(8, size=800)
    checks = checks_of(log_of(store == 0, random.normal(size=800), x=0, store=store), cluster="store")
    assert any("has a single store" in finding.message for finding in checks.findings if finding.level == "warn")


def test_each_arm_uses_every_stratum_that_has_it_and_the_control(random):
    quarter = random.integers(4, size=6000)
    arm = np.array(["C", "T", "early"])[random.integers(np.where(quarter < 2, 3, 2))]
    log = pd.DataFrame({"arm": arm, "quarter": quarter, "y": 5 * quarter + (arm != "C") + random.normal(size=6000)})
    for label in ("T", "early"):
        estimate, alone = (
            effect_of(log, label, strata="quarter"),
            effect_of(log, label, strata="quarter", arms=(label,)),
        )
        assert (estimate.value, estimate.error) == pytest.approx((alone.value, alone.error), rel=1e-3)
        assert abs(estimate.value - 1) < 5 * estimate.error < 0.3
    assert checks_of(log.assign(x=0), strata="quarter").rows["used"] == 6000


@pytest.mark.parametrize("strata_column", [None, "day", "pair"])
def test_a_large_trial_pools_its_units_alike_in_any_sharding(strata_column, monkeypatch):
    random, row = np.random.default_rng(0), np.arange(20_000)
    log = log_of(row % 2 == 0, random.normal(size=20_000), id=row, day=row // 4000, pair=row // 2)
    exact = effect_of(log, id="id", strata=strata_column)
    monkeypatch.setattr(tally, "EXACT_CELLS", 9000)
    whole, *sharded = (effect_of(log, parts=parts, id="id", strata=strata_column) for parts in (1, 3, 40))
    for estimate in sharded:
        assert dataclasses.astuple(estimate) == pytest.approx(dataclasses.astuple(whole))
    assert whole.value == pytest.approx(exact.value) and whole.error == pytest.approx(exact.error, rel=0.2)


def test_strata_beyond_the_largest_count_as_one_observation_each(monkeypatch):
    random, day = np.random.default_rng(0), np.arange(12_000) // 100
    log = log_of(np.arange(12_000) % 2 == 0, day + random.normal(size=12_000), day=day)
    within = effect_of(log, strata="day")
    monkeypatch.setattr(strata, "MAX_LARGE_STRATA", 10)
    assert effect_of(log, strata="day").error == pytest.approx(within.error, rel=0.3)


def test_the_tally_of_many_pairs_travels_in_proportion_to_them():
    log = log_of(np.arange(200_000) % 2 == 0, 0.0, pair=np.arange(200_000) // 2)
    table = tally.CellTable.from_batch(
        TrialBatch.from_batch(batch_of(log), Trial("arm", "C", "y", strata="pair"))
    ).compacted()
    assert len(pickle.dumps(table)) < 100 * len(log)


def test_too_many_cells_are_refused(monkeypatch):
    monkeypatch.setattr(tally, "MAX_CELLS", 50)
    with pytest.raises(UsageError, match="--propensity"):
        effect_of(log_of(np.arange(100) % 2 == 0, np.arange(100), pair=np.arange(100) // 2), strata="pair")


def test_only_a_small_trial_is_cross_fitted_and_its_first_member_leaves_out_the_test_quarter(random, monkeypatch):
    log = log_of(np.arange(8000) % 2 == 0, random.normal(size=8000), x=0)
    small = checks_of(log).trial
    monkeypatch.setattr("liftline.uplift.checks.survey.MAX_CROSS_FITTED_ROWS", 8000)
    large, units = checks_of(log).trial, TrialBatch.from_batch(batch_of(log), small)
    split, fold = units.split_and_fold(small)
    assert Split.TEST not in split and set(fold) == set(range(20))
    assert ((fold % 5 == 0) == (units.split(large) == Split.TEST)).all()
    assert np.bincount(fold % 5) == pytest.approx([2000, 1500, 1500, 1500, 1500], rel=0.1)


def test_pairs_stay_whole_in_the_split_and_take_no_room_in_the_stored_checks(random):
    pair = np.char.add("pair ", (np.arange(6000) // 2).astype(str))
    log = log_of(np.arange(6000) % 2 == 0, random.normal(size=6000), x=0, pair=pair)[1:]
    stored = to_json(checks_of(log, strata="pair"))
    trial = from_json(Checks, stored, "checks.json").trial
    fold = TrialBatch.from_batch(batch_of(log), trial).split_and_fold(trial)[1]
    assert (fold[::2] == fold[1::2]).all()
    trial = dataclasses.replace(trial, cross_fitted=False)
    units = TrialBatch.from_batch(batch_of(log), trial)
    assert len(stored) < 10_000 and len(units.keys) == 5998
    assert (units.split(trial)[::2] == units.split(trial)[1::2]).all() and len(set(units.split(trial))) == len(Split)


@pytest.mark.parametrize(
    ("stores", "treated", "paired"), [(6, 3, False), (12, 6, False), (300, 3, False), (12, 6, True)]
)
def test_every_arm_gets_its_share_of_few_clusters(stores, treated, paired):
    for seed in range(8):
        random, store = np.random.default_rng(seed), np.arange(1200) % stores
        log = log_of(store < treated, random.normal(size=1200), x=0, store=store + 1000 * seed, pair=store % 6)
        trial = checks_of(log, id="store", strata="pair" if paired else None).trial
        split, fold = TrialBatch.from_batch(batch_of(log), trial).split_and_fold(trial)
        by_member = log.assign(member=fold % 5).groupby(["arm", "member"]).store.nunique().unstack(fill_value=0)
        few = by_member[by_member.sum(axis=1) <= 200].reindex(columns=range(5), fill_value=0)
        assert Split.TEST not in split and (few.max(axis=1) - few.min(axis=1) <= 1).all()
        warm = for_warm_start(trial, ModelCard(2, (), trial.labels, "y", False, "store", False, cross_fitted=True))
        is_test = TrialBatch.from_batch(batch_of(log), warm).split(warm) == Split.TEST
        assert set(fold[is_test] % 5) == {0} and log.arm[is_test].nunique() == 2

        trial = dataclasses.replace(trial, cross_fitted=False)
        split = log.assign(split=TrialBatch.from_batch(batch_of(log), trial).split(trial))
        assert split.groupby("store").split.nunique().max() == 1
        counts = split.groupby(["arm", "split"]).store.nunique().unstack()
        assert counts.notna().all().all() and (counts[Split.TEST] <= 0.4 * counts.sum(axis=1)).all()


@pytest.mark.parametrize(
    "cell",
    [
        ("simple", "heavy-tailed", 0.05),
        ("stratified", "rare", 0.05),
        pytest.param(("blocks of four", "count", 0.5), marks=pytest.mark.slow),
        ("clustered", "binary", 0.05, 40, False),
        ("clustered", "count", 0.05, 100, True),
        pytest.param(("logged propensities", "binary", 0.05), marks=pytest.mark.slow),
    ],
)
def test_intervals_cover_in_the_hardest_designs(cell, coverage):
    measured = coverage.measure(coverage.Cell(*cell), range(250))
    assert measured.ours > 0.9 and measured.width < 1.35  # three standard errors below 95%


@pytest.mark.slow
def test_the_curves_band_covers_from_its_start():
    covered = []
    for seed in range(150):
        score, arm, draw = np.random.default_rng(seed).random((3, 3000))
        outcome = (draw < 0.02 + 0.01 * (arm < 0.5)) * 1.0
        sums = curve_sums(score, arm < 0.5, outcome, np.arange(3000) + 3000 * seed, np.linspace(0, 1, 60))
        curve = {
            name: column[1:3]
            for name, column in evaluate_curves({("T", "m"): sums}, Moments.from_values(outcome), True)
            .curves[0]
            .items()
        }
        covered.append((curve["low"] < 0.01 * curve["n"]) & (0.01 * curve["n"] < curve["high"]))
    assert np.mean(covered, axis=0).min() > 0.9
