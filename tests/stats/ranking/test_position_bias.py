"""The examination curve, on simulated logs whose ranker puts attractive items on top."""

import numpy as np
import pytest

from liftline.recs.impressions import PositionSums
from liftline.stats.common.hashing import splitmix64
from liftline.stats.ranking.position_bias import MIN_EXAMINATION, position_bins

EXAMINATION = np.array([0.9, 1, 0.6, 0.45, 0.5, 0.3])  # no power law, and not monotone
N_ITEMS = 40


def simulate(seed, users, visits, personal=0.0, click_ends_pair=False):
    """Return the user, item, position and click of each impression.

    Each user has her own items, which the ranker sorts at each visit by a noisy view of their attractiveness.
    """
    rng, slots = np.random.default_rng(seed), len(EXAMINATION)
    items = rng.random((users, N_ITEMS)).argsort(axis=1)[:, :slots]
    log_appeal = rng.normal(0, 0.6, N_ITEMS)[items] + personal * rng.normal(size=items.shape)
    appeal = np.minimum(0.1 * np.exp(log_appeal), 1)
    positions = (-log_appeal + rng.normal(0, 0.6, (visits, *items.shape))).argsort(axis=2).argsort(axis=2)
    clicks = rng.random(positions.shape) < EXAMINATION[positions] * appeal
    is_shown = clicks.cumsum(axis=0) == clicks if click_ends_pair else np.ones_like(clicks)
    columns = np.broadcast_arrays(np.arange(users)[:, np.newaxis], items, positions + 1, clicks)
    return [column[is_shown] for column in columns]


def sums(user, item, position, click):
    events = {"user": splitmix64(user), "item": splitmix64(item), "position": position_bins(position.astype(float))}
    events |= {"count": click.astype(int), "non_clicks": 1 - click}
    order = np.lexsort([item, user])
    return PositionSums.from_events({name: column[order] for name, column in events.items()})


def estimate(*log):
    return sums(*log).to_exposure(separate_clicks=False, column="position")


@pytest.mark.parametrize(
    ("visits", "personal", "within"), [(1, 0.0, "items"), (8, 0.7, "pairs")], ids=["one ranker", "personal ranker"]
)
def test_the_curve_is_found_where_click_rates_mislead(visits, personal, within):
    log = _, _, position, click = simulate(0, 80_000 // visits, visits, personal)
    exposure = estimate(*log)
    assert exposure.compared_within == within
    np.testing.assert_allclose(exposure.position_bias.examination, EXAMINATION, rtol=0.2)
    rates = np.bincount(position - 1, click)
    assert rates[-1] / rates.max() < EXAMINATION[-1] / 2


def test_pairs_are_not_compared_if_a_click_ends_their_impressions():
    assert estimate(*simulate(0, 3000, 5, click_ends_pair=True)).compared_within == "items"


def test_sums_of_parts_give_the_curve_of_the_whole():
    log = simulate(0, 2000, 3)
    first, second = (sums(*(column[log[0] % 2 == part] for column in log)) for part in (0, 1))
    assert (second + first).to_exposure(separate_clicks=False, column="position") == estimate(*log)


def test_a_thin_position_without_clicks_stays_near_its_neighbour_and_a_rare_one_is_not_named():
    user, item, position, click = simulate(0, 3000, 1)
    position[-200::6], click[-200::6] = 7, False
    position[0] = 5000
    bias = estimate(user, item, position, click).position_bias
    assert bias.positions == (1, 2, 3, 4, 5, 6, 7)
    assert bias.examination[-1] > max(bias.examination[-2] / 2, MIN_EXAMINATION)
    assert bias.by_bin()[position_bins(np.array([5000, np.nan]))].tolist() == [bias.examination[-1], bias.average]


@pytest.mark.slow
@pytest.mark.parametrize(("users", "visits"), [(5000, 1), (2000, 6)])
def test_the_intervals_hold_the_truth(users, visits):
    curves = [estimate(*simulate(seed, users, visits)).position_bias for seed in range(200)]
    covered = [(np.array(curve.low) <= EXAMINATION) & (np.array(curve.high) >= EXAMINATION) for curve in curves]
    assert np.mean(covered) > 0.85
