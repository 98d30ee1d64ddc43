"""The estimators of what an impression causes, against truths that are known by construction."""

import dataclasses

import numpy as np
import pytest

from liftline.stats.common.intervals import JACKKNIFE_BUCKETS, Estimate
from liftline.stats.incremental.effects import (
    ListEffectSums,
    PotentialOutcomes,
    WeightedArmSums,
    impression_outcomes,
    ips_weights,
    widen_for_adjustment,
)
from liftline.stats.incremental.pairs import HELD_OUT_SHARE, SHOWN, HeldOutPairs, ImpressionPairs, sample_absent_pairs
from liftline.stats.incremental.propensity import ImpressionPropensity
from liftline.stats.incremental.windows import (
    ImpressionCalendar,
    Purchases,
    bought_between,
    matched_outcomes,
    seasonal_index,
    window_ends,
)


def shown_pairs(shown):
    pairs = ImpressionPairs.absent(*np.nonzero(shown))
    return dataclasses.replace(pairs, arm=pairs.arm + SHOWN)


def test_a_weighted_sample_of_absent_pairs_expects_the_sum_over_all_of_them():
    rng = np.random.default_rng(0)
    is_stored, worth, importance = rng.random((6, 30)) < 0.4, rng.random((6, 30)), rng.lognormal(size=30)
    pairs, sums, held_out = shown_pairs(is_stored), [], HeldOutPairs.from_keys(np.arange(6), np.arange(30))
    users, wanted = np.arange(6), ~is_stored & held_out(np.arange(6)[:, None], np.arange(30))
    for _ in range(2000):
        sample, weights = sample_absent_pairs(pairs, users, 0 * users, users * 5 + 3, importance, rng, held_out)
        assert not is_stored[sample.user, sample.item].any()
        sums.append(weights @ worth[sample.user, sample.item])
    assert np.mean(sums) == pytest.approx(worth[wanted].sum(), abs=3 * np.std(sums) / np.sqrt(len(sums)))


def test_every_user_and_item_has_its_share_of_held_out_pairs_even_if_ids_coincide():
    ids = np.arange(2000)
    held = HeldOutPairs.from_keys(ids, ids)(ids[:, None], ids)
    for shares in (held.mean(axis=0), held.mean(axis=1), held.diagonal().mean()):
        assert np.abs(shares - HELD_OUT_SHARE).max() < 0.05


def test_propensities_match_active_users_with_active_users():
    rng = np.random.default_rng(0)
    activity, prominence = rng.lognormal(0, 1.3, (3000, 1)), rng.lognormal(-3, 1, 100)
    shown = rng.random((3000, 100)) < -np.expm1(-activity * prominence)
    shown[shown.any(axis=1), 0], shown[:, 1] = True, False
    propensity = ImpressionPropensity.fit(shown_pairs(shown), shown.shape)(
        *np.indices(shown.shape).reshape(2, -1)
    ).reshape(shown.shape)
    assert (propensity[shown.any(axis=1), 0] == 1).all() and not propensity[:, 1].any()
    buys, comparable = activity * prominence**0.5, propensity < 0.9
    matched = np.average(buys, weights=(comparable & ~shown) * propensity / (1.000001 - propensity))
    assert buys[comparable & shown].mean() > 2 * buys[~shown].mean()
    assert buys[comparable & shown].mean() == pytest.approx(matched, rel=0.02)


@pytest.mark.parametrize(
    ("days", "after", "before"),
    [([9.9], 0, 1), ([10], 1, 0), ([17], 1, 0), ([17.1], 0, 0), ([2.9], 0, 0), ([4, 11, 12], 1, 1)],
)
def test_a_window_holds_both_its_ends_and_counts_repeats_once(days, after, before):
    zeros = np.zeros(len(days), int)
    purchases = Purchases(zeros, zeros, zeros, np.array(days, float))
    pair, start = zeros[:1], np.array([10.0])
    assert bought_between(purchases, pair, start, window_ends(pair, start, 7))[0] == after
    assert bought_between(purchases, pair, start - 7, start)[0] == before


def test_a_window_closes_as_the_pairs_next_one_opens_and_ties_share_theirs():
    ends = window_ends(np.array([0, 0, 0, 0, 1, 2]), np.array([1.0, 3, 3, 20, 21, 21]), 7)
    assert ends == pytest.approx([3, 10, 10, 27, 28, 28]) and ends[0] < 3


def test_matched_outcomes_are_the_weighted_mean_over_a_users_impressions():
    rng = np.random.default_rng(0)
    user, item, day = rng.integers(4, size=48), rng.integers(3, size=48), rng.integers(20, size=48).astype(float)
    calendar, pair = ImpressionCalendar.from_impressions(0, 20, item, day, 3), np.arange(12).repeat(3)
    bought = np.sort(rng.integers(25, size=(12, 3))).astype(float)
    matched = matched_outcomes(Purchases(pair, pair // 3, pair % 3, bought.ravel()), (user, day), calendar, 12, 4)
    for row in range(12):
        starts = day[user == row // 3, None]
        hit = ((starts <= bought[row]) & (bought[row] <= starts + 4)).any(axis=1)
        assert matched[row] == pytest.approx(
            np.mean(hit * seasonal_index(calendar.counts)[row % 3, calendar.season(starts[:, 0])])
        )


@pytest.mark.parametrize("uplift", [0, 0.1])
def test_the_interval_for_a_list_covers_the_truth_although_the_model_is_wrong(uplift):
    rng, user, covered = np.random.default_rng(0), np.arange(1500).repeat(3), []
    bucket, users = user % JACKKNIFE_BUCKETS, np.bincount(np.arange(1500) % JACKKNIFE_BUCKETS)
    for _ in range(300):
        activity = rng.lognormal(0, 0.7, 1500)[user]
        propensity, baseline = np.minimum(0.05 * activity, 0.9), np.minimum(0.04 * activity, 0.8)
        arm = (rng.random(len(user)) < propensity).astype(int)
        outcome, wrong = rng.random(len(user)) < baseline + uplift * arm, np.tile([0.02, 0.3], (len(user), 1))
        sums = ListEffectSums.from_pairs(
            bucket, arm, outcome, propensity, wrong, np.ones(len(user)), {"users": users, "slots": 10 * users}
        )
        effect = sums.potential_outcomes(users > 0).effect()
        covered.append(effect.low <= 10 * uplift <= effect.high)
    assert 0.92 <= np.mean(covered) <= 0.99


@pytest.mark.parametrize("right", ["propensities", "model"])
def test_the_effect_of_an_impression_is_the_att_if_either_the_propensities_or_the_model_is_right(right):
    rng, size = np.random.default_rng(0), 200_000
    is_active = rng.random(size) < 0.5
    propensity, baseline, uplift = (np.where(is_active, *pair) for pair in ((0.6, 0.1), (0.4, 0.1), (0.2, 0.0)))
    arm = (rng.random(size) < propensity).astype(int)
    outcome = rng.random(size) < baseline + uplift * arm
    propensity = propensity if right == "propensities" else np.full(size, 0.5)
    baseline = baseline if right == "model" else np.full(size, 0.9)
    weight, bucket = propensity * ips_weights(arm, propensity), np.arange(size) % JACKKNIFE_BUCKETS
    sums = WeightedArmSums.from_pairs(bucket, arm, weight, baseline=baseline, residual=outcome - baseline)
    effect = impression_outcomes(sums, np.ones(JACKKNIFE_BUCKETS, bool)).effect()
    assert effect.value == pytest.approx(0.2 * 0.6 / 0.7, abs=0.015)  # the ATE is 0.1, and the naive difference 0.34


def test_the_overturning_bias_is_where_the_interval_reaches_zero():
    noise = np.r_[np.zeros((1, 2)), np.random.default_rng(0).normal(0, 1e-4, (100, 2))]
    helps, harms, idle = (
        PotentialOutcomes(rates + noise, np.array([1e5, 1e5])) for rates in ([0.1, 0.3], [0.2, 0.1], [0.1, 0.1])
    )
    assert 2.8 < helps.overturning_bias() < 3 and 0.5 < harms.overturning_bias() < 0.55
    assert helps.effect(helps.overturning_bias()).low == pytest.approx(0, abs=1e-5)
    assert idle.overturning_bias() == 1


def test_what_only_a_model_vouches_for_widens_the_interval_on_its_side():
    measured = Estimate(5.0, 0.1, 200)
    up, down = widen_for_adjustment(measured, 1.0, 0.0), widen_for_adjustment(measured, -1.0, -1.0)
    assert (up.value, up.low, up.high) == pytest.approx((5, measured.low, measured.high + 1))
    assert (down.value, down.low, down.high) == pytest.approx((4, measured.low - 1, measured.high))
    beyond = widen_for_adjustment(measured, -1.0, -1.5)  # as in a difference, when only the rival's change is counted
    assert (beyond.value, beyond.low, beyond.high) == pytest.approx((3.5, measured.low - 1.5, measured.high))


def test_a_few_heavy_pairs_without_outcomes_do_not_narrow_the_interval_from_below():
    noise = np.r_[np.zeros((1, 2)), np.random.default_rng(0).normal(0, 1e-3, (200, 2))]
    arms = PotentialOutcomes(np.array([0.02, 0.04]) + noise, np.array([1e4, 20]))
    plain = Estimate.from_replicates(arms.effect_replicates())
    assert arms.effect().low == pytest.approx(plain.low) and plain.low < 0
    assert arms.effect().high > 2 * plain.high
