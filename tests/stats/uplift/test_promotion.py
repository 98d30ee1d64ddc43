"""The comparison of a new uplift model with the current one, on trials whose true effects are known."""

import dataclasses

import numpy as np
import pytest

from liftline.stats.uplift.promotion import EvaluationRows, LevelShift, ModelComparison

NOBODY = (np.empty((0, 2)),) * 2


def compared(seed, current, new, rows=20_000, others=NOBODY):
    """A tenth is held back. The models are functions of the true uplift and of noise."""
    random = np.random.default_rng(seed)
    uplift, noise, arm = random.uniform(0, 0.4, rows), random.normal(0, 0.1, (2, rows)), random.random(rows) < 0.9
    outcome = (random.random(rows) < 0.2 + arm * uplift).astype(float)
    uplifts = current(uplift, noise[0]), new(uplift, noise[1])
    models = (np.column_stack([np.full(rows, 0.25), 0.25 + predicted]) for predicted in uplifts)
    design = np.ones(rows), np.where(arm, 0.9, 0.1), np.ones((rows, 1), bool)
    comparison = ModelComparison.from_rows(
        EvaluationRows(np.arange(rows), arm.astype(int), outcome, *design, *models), others
    )
    return comparison, np.mean((uplifts[0] - uplift) ** 2 - (uplifts[1] - uplift) ** 2)


def true(uplift, noise):
    return uplift


def noisy(uplift, noise):
    return uplift + noise


def test_the_interval_covers_the_true_gain():
    comparisons = [compared(seed, noisy, true, 4000) for seed in range(100)]
    assert (
        sum(comparison.error_gain.low < truth < comparison.error_gain.high for comparison, truth in comparisons) >= 89
    )


@pytest.mark.parametrize(
    ("current", "new", "objection"),
    [
        (noisy, true, None),
        (true, true, None),
        (true, noisy, "further from"),
        (true, lambda uplift, _: 2 * uplift, "further from"),  # the same ranking, and twice the spend
        (lambda uplift, _: uplift + 0.3, lambda uplift, noise: 0.2 + noise / 100, "ranks"),
        (lambda uplift, _: uplift + 0.3, lambda uplift, _: 0 * uplift + 0.2, "the same score"),
        (true, lambda uplift, _: uplift * np.nan, "not all finite"),
    ],
)
def test_only_a_model_that_is_no_worse_is_promoted(current, new, objection):
    reason = compared(0, current, new)[0].objection
    assert reason is None if objection is None else objection in reason


def test_a_model_that_ranks_all_but_alike_is_not_refused_by_chance():
    def stale(uplift, _):
        return uplift - 0.15

    comparisons = [compared(seed, stale, lambda uplift, noise: uplift + noise / 100)[0] for seed in range(100)]
    assert not any(comparison.objection for comparison in comparisons)


def test_a_better_level_does_not_buy_a_worse_ranking():
    def stale(uplift, _):
        return uplift - 0.15

    comparisons = [compared(seed, stale, lambda uplift, noise: uplift + noise / 2, 4000)[0] for seed in range(100)]
    assert sum(comparison.error_gain.value > 0 for comparison in comparisons) > 90
    assert sum(not dataclasses.replace(comparison, strict=True).objection for comparison in comparisons) <= 3


@pytest.mark.parametrize("change", [0.15, 0.0, -0.15])
def test_a_shift_finds_the_level_keeps_the_order_and_raises_no_untried_unit(change):
    random, rows = np.random.default_rng(0), 50_000
    uplift, arm = random.uniform(0.2, 0.4, rows), (random.random(rows) < 0.7).astype(int)
    current, outcome = np.column_stack([np.full(rows, 0.2), 0.2 + uplift]), 0.2 + arm * (uplift + change)
    design = np.ones(rows), np.where(arm, 0.7, 0.3), np.ones((rows, 1), bool)
    sums = LevelShift.sums(
        EvaluationRows(np.arange(rows), arm, random.random(rows) < outcome, *design, current, current)
    )
    shift, scores = LevelShift.from_sums(sums, np.array([0.2])), np.linspace(0, 0.4, 100)
    after = np.diff(shift(np.column_stack([0 * scores, scores])))[:, 0]
    assert bool(shift) == bool(change) and (np.diff(after) > 0).all()
    assert np.abs(after - scores - change)[scores >= 0.2].max() < 0.02 and (after <= scores)[scores < 0.2].all()


def test_a_worse_model_seldom_passes_on_few_rows():
    assert sum(not compared(seed, true, noisy, 1500)[0].objection for seed in range(100)) <= 5
    assert "only" in compared(0, noisy, true, 500)[0].objection


def test_a_model_may_not_stray_where_there_are_no_rows():
    others = np.tile([0.2, 0.15], (50, 1)), np.tile([0.2, 0.4], (50, 1))
    assert "does not cover" in compared(0, noisy, true, others=others)[0].objection
