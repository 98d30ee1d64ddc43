"""What the checks say of an observational study's overlap and balance, before any model is trained."""

import numpy as np
import pytest
import statsmodels.api as sm
from scipy.special import expit

from liftline.stats.common.disclosure import MIN_UNITS
from trials import checks_of, estimate_of, levels_of, log_of


@pytest.fixture(params=range(2))
def random(request):
    return np.random.default_rng(request.param)


def study(random, propensity, rows=5000):
    x = random.normal(size=rows)
    return log_of(random.random(rows) < propensity(x), x + random.normal(size=rows), x=x)


@pytest.mark.parametrize(
    ("propensity", "stopped"),
    [
        (expit, []),
        (lambda x: 0.01, []),  # a small arm that overlaps perfectly
        (lambda x: expit(np.minimum(4 * x - 6, 0)), ["all"]),
        (lambda x: expit(np.maximum(6 * x + 5, 0)), ["all", "treated"]),
        (lambda x: x > 0, ["all", "treated", "overlap"]),
    ],
)
def test_a_study_stops_for_the_estimands_that_lack_overlap(propensity, stopped, random):
    log = study(random, propensity)
    if "overlap" in stopped:
        log["x"] += np.sign(log.x)
    for estimand in ("all", "treated", "overlap"):
        checks = checks_of(log, observational=True, estimand=estimand)
        assert bool(checks.stops) == (estimand in stopped)
        assert all(
            message.startswith("Lack of overlap") and "after treatment" not in message for message in checks.stops
        )
        assert "recorded-after-treatment" not in levels_of(checks)
        assert not checks.stops or estimand == "overlap" or "--estimand overlap" in checks.stops[-1]


def test_many_features_that_say_nothing_do_not_pass_for_a_lack_of_overlap(random):
    columns = {f"x{number}": random.normal(size=200) for number in range(100)}
    log = log_of(np.arange(200) % 2 == 0, random.normal(size=200), **columns)
    assert "overlap" not in levels_of(checks_of(log, columns, observational=True))


def test_weighting_removes_the_standardised_difference_and_no_bin_gives_a_few_units_away(random):
    log = study(random, lambda x: expit(x - 1))
    checks, x = checks_of(log, observational=True), log.groupby("arm").x
    expected = (x.mean()["T"] - x.mean()["C"]) / np.sqrt(x.var().mean())
    assert estimate_of(checks.metrics, "standardised_difference", slice="x").value == pytest.approx(expected, rel=1e-3)
    assert abs(estimate_of(checks.metrics, "standardised_difference_weighted", slice="x").value) < 0.15 < expected
    assert [histogram.received for histogram in checks.overlap] == ["C", "T"]
    for histogram in checks.overlap:
        assert sum(histogram.shares) == pytest.approx(1)
        assert round(min(histogram.shares) * x.size()[histogram.received]) >= MIN_UNITS


def test_the_benchmark_is_the_strongest_confounder_by_its_partial_r_squared(random):
    x, z, w = random.normal(size=(3, 5000))
    treated = random.random(5000) < expit(x + 0.3 * z)
    log = log_of(treated, x + z + 3 * w + random.normal(size=5000), x=x, z=z, w=w)
    (benchmark,) = (m for m in checks_of(log, "xzw", observational=True).metrics if m.metric == "benchmark_strength")
    features = sm.add_constant(np.column_stack([x, z, w]))
    fits = sm.OLS(treated * 1.0, features).fit(), sm.OLS(log.y.to_numpy(), np.column_stack([features, treated])).fit()
    with_arm, with_outcome = (fit.tvalues[1] ** 2 / (fit.tvalues[1] ** 2 + fit.df_resid) for fit in fits)
    strength = benchmark.estimate.value
    assert benchmark.slice == "x"
    assert strength**2 / (1 - strength) == pytest.approx(with_outcome * with_arm / (1 - with_arm), rel=0.01)
