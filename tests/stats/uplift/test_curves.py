"""The uplift and Qini curves and their metrics, against hand-worked cases, a global sort and scikit-uplift."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklift.metrics import qini_curve, uplift_at_k, uplift_curve

from liftline.report.formatting import significant_sign
from liftline.stats.common.bins import quantile_edges
from liftline.stats.common.intervals import Estimate
from liftline.stats.uplift import curves
from liftline.stats.uplift.curves import CURVE_BINS, CurveSums, UpliftCurve, evaluate_curves
from support import curve_sums, merged_every_way, sorted_gain

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def figures(*columns, **options):
    evaluation = evaluate_curves({("T", "m"): curve_sums(*columns, **options)})
    return {(row.metric, row.slice): row.estimate for row in evaluation.metrics}, evaluation.curves[0]


def simulated(rows, seed=0):
    random = np.random.default_rng(seed)
    quality, treated = random.normal(size=rows), random.random(rows) < 0.7
    return quality, treated, (random.random(rows) < 0.2 + 0.1 * treated * np.tanh(quality)).astype(float)


def test_one_score_gives_no_increment():
    metrics, curve = figures([5] * 4, [1, 0, 1, 0], [1, 0, 0, 1])
    assert curve["incremental"].tolist() == [0, 0]
    assert metrics["gain", "all"].value == metrics["uplift_at_10", "all"].value == 0


def test_a_zero_end_point_leaves_normalised_figures_undefined():
    metrics, curve = figures([1, 1, -1, -1], [1, 0, 1, 0], [1, 0, 0, 1])
    assert dict(zip(curve["fraction"], curve["incremental"], strict=True)) == {0: 0, 0.5: 2, 1: 0}
    assert metrics["gain", "all"].value == 0.25
    assert np.isnan([metrics["auuc_normalised", "all"].value, metrics["qini_normalised", "all"].value]).all()


def test_a_slice_without_control_rows_is_not_estimable():
    sums = curve_sums([4, 3, 2, 1], [1, 1, 0, 0], [1, 1, 0, 1])
    curve = UpliftCurve(sums)
    np.testing.assert_array_equal(curve.incremental[0], [0, np.nan, np.nan, 3, 2])
    assert np.isnan([curve.uplift_at(0.5)[0], curve.uplift_between(0.8, 0.9)[0]]).all()
    assert curve.gain()[0] == pytest.approx((3 * 3 / 2 + 2.5 - 4) / 16)  # straight to the third row


@pytest.mark.slow
def test_noise_gives_no_evidence():
    covered, no_evidence = [], []
    for seed in range(200):
        score, arm, outcome = np.random.default_rng(seed).random((3, 2000))
        gain = Estimate.from_replicates(
            UpliftCurve(curve_sums(score, arm < 0.5, outcome < 0.3, np.arange(2000) + 2000 * seed)).gain()
        )
        covered.append(gain.low < 0 < gain.high)
        no_evidence.append(significant_sign(gain, 1) <= 0)
    assert 0.92 <= np.mean(covered) <= 0.98
    assert np.mean(no_evidence) >= np.mean(covered)


@pytest.mark.parametrize(("rows", "decimals"), [(900, 12), (20_000, 1), (20_000, 12)])
def test_curves_match_scikit_uplift(rows, decimals):
    score, treated, outcome = simulated(rows)
    score = score.round(decimals)
    _, ours = figures(score, treated, outcome)
    known = ~np.isnan(ours["incremental"])
    for name, oracle in (("incremental", uplift_curve), ("qini", qini_curve)):
        theirs = dict(zip(*oracle(outcome, score, treated.astype(int)), strict=True))
        np.testing.assert_allclose(ours[name][known], [theirs[n] for n in ours["n"][known]], atol=1e-8)


def test_top_slices_and_deciles_match_their_definitions():
    score, treated, outcome = simulated(20_000)
    metrics, curve = figures(score, treated, outcome)
    theirs = uplift_at_k(outcome, score, treated.astype(int), "overall", 0.3)
    assert metrics["uplift_at_30", "all"].value == pytest.approx(theirs)
    third = np.argsort(-score)[4000:6000]
    observed = outcome[third][treated[third]].mean() - outcome[third][~treated[third]].mean()
    assert metrics["observed_uplift", "decile_3"].value == pytest.approx(observed)
    assert metrics["predicted_uplift", "decile_3"].value == pytest.approx(score[third].mean())
    end = curve["incremental"][-1] / 20_000
    auuc = (metrics["gain", "all"].value + end / 2) / abs(end)
    assert metrics["auuc_normalised", "all"].value == pytest.approx(auuc)


SHAPES = {
    "tied": lambda z: z.round(),
    "mostly zero": lambda z: np.where(z > 1.5, z, 0),
    "bunched": lambda z: 0.5 + 1e-12 * z,
    "two far bunches": lambda z: 1e6 * np.sign(z) + 1e-6 * z,
    "heavy-tailed": lambda z: np.sign(z) * np.exp(40 * np.abs(z)),
    "tiny": lambda z: 1e-200 * z,
}


@pytest.mark.parametrize("shape", SHAPES)
def test_binned_gain_is_within_2_percent_of_its_margin_of_the_sorted_answer(shape):
    quality, treated, outcome = simulated(600_000)
    score = SHAPES[shape](quality)
    edges = quantile_edges(score[:50_000], CURVE_BINS, fine_tails=True)
    gain = Estimate.from_replicates(UpliftCurve(curve_sums(score, treated, outcome, edges=edges)).gain())
    assert abs(gain.value - sorted_gain(score, treated, outcome)) < 0.02 * gain.margin()


@given(st.lists(st.tuples(st.integers(-3, 3), st.booleans(), st.integers(-5, 5), st.integers(0, 2)), max_size=30))
def test_sums_are_equal_in_any_sharding_and_order(rows):
    score, treated, outcome, shard = np.array([(0, 1, 1, 0), (1, 0, 0, 1), *rows]).T
    ids, edges = np.arange(len(score)), quantile_edges(score, CURVE_BINS)
    whole = curve_sums(score, treated, outcome, ids, edges)
    parts = [curve_sums(*(column[shard == at] for column in (score, treated, outcome, ids)), edges) for at in range(3)]
    for total in merged_every_way(parts):
        np.testing.assert_array_equal(total.by_bucket.arrays, whole.by_bucket.arrays)
    assert UpliftCurve(whole).gain()[0] == pytest.approx(sorted_gain(score, treated > 0, outcome), abs=1e-12)


def test_copying_rows_within_ids_does_not_narrow_the_interval():
    columns = simulated(5000)
    once = Estimate.from_replicates(UpliftCurve(curve_sums(*columns)).gain())
    copied = curve_sums(*(np.tile(column, 9) for column in columns), np.tile(np.arange(5000), 9))
    assert Estimate.from_replicates(UpliftCurve(copied).gain()).error == pytest.approx(once.error, rel=0.02)


def test_a_paired_difference_is_narrower_than_either_gain():
    score, treated, outcome = simulated(40_000)
    blurred = score + 0.2 * np.random.default_rng(1).normal(size=len(score))
    sums = {("T", name): curve_sums(scores, treated, outcome) for name, scores in (("a", score), ("b", blurred))}
    metrics = {(row.metric, row.model): row.estimate for row in evaluate_curves(sums).metrics}
    difference = metrics["gain_difference", "a - b"]
    assert difference.value == pytest.approx(metrics["gain", "a"].value - metrics["gain", "b"].value)
    assert difference.error < metrics["gain", "a"].error / 3


def test_a_metric_is_added_by_one_function(monkeypatch):
    def bottom_uplift(curve):
        yield "uplift_in_bottom_30", "all", curve.estimate_effect(curve.uplift_between(0.7, 1), 0.7, 1)

    monkeypatch.setattr(curves, "CURVE_METRICS", (*curves.CURVE_METRICS, bottom_uplift))
    score, treated, outcome = simulated(20_000)
    estimate, bottom = figures(score, treated, outcome)[0]["uplift_in_bottom_30", "all"], np.argsort(score)[:6000]
    arms = outcome[bottom][treated[bottom]], outcome[bottom][~treated[bottom]]
    assert estimate.value == pytest.approx(arms[0].mean() - arms[1].mean())
    assert estimate.error == pytest.approx(np.sqrt(sum(arm.var() / len(arm) for arm in arms)), rel=0.2)


def test_out_of_fold_scores_of_a_model_that_found_nothing_are_significant_no_more_often_than_by_chance():
    random, rows, trials = np.random.default_rng(0), 600, 300
    fold, treated, misses = np.arange(rows) % 5, np.arange(rows) // 5 % 2 == 0, np.zeros(2)
    for _ in range(trials):
        x, y = random.normal(size=(rows, 20)), random.normal(size=rows)
        slopes = np.stack([(y * (treated - 0.5) * (fold != left_out)) @ x for left_out in range(5)])
        score = (x * slopes[fold]).sum(axis=1)
        sums = CurveSums.from_rows(quantile_edges(score, 20), score, treated, y, np.arange(rows) % 61)
        for out_of_fold in (0, 1):
            curve = UpliftCurve(sums, out_of_fold=bool(out_of_fold))
            gain = curve.estimate(curve.gain())
            misses[out_of_fold] += not gain.low < 0 < gain.high
    naive, widened = misses / trials
    assert widened < 0.09 < naive
