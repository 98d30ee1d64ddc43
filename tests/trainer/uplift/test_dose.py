import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from liftline.trainer.uplift.dose import dose_components, dose_scopes, smooth_effects

DOSES = st.lists(st.integers(-50, 50), min_size=3, max_size=14, unique=True)


@given(DOSES)
def test_only_the_baseline_applies_to_the_control_and_the_components_are_uncorrelated(doses):
    scopes, shares = dose_scopes(doses), np.arange(1, len(doses) + 1) / sum(range(len(doses) + 1))
    assert (scopes[0] == 1).all() and not scopes[1:, 0].any() and scopes[1:].any(axis=1).all()
    components = dose_components(doses, shares)
    covariance = np.cov(components, aweights=shares, bias=True)
    np.testing.assert_allclose(covariance, np.eye(len(components)), atol=1e-6)
    assert not components[:, 0].any()


@pytest.mark.parametrize("unit", [1e-4, 1, 1e4])
def test_precise_effects_keep_any_shape_in_any_unit(unit):
    zigzag = unit * np.array([1.0, -1, 2, 0])
    smoothed = smooth_effects([0, 1, 2, 3, 4], zigzag, np.full(5, (unit / 100) ** 2))
    np.testing.assert_allclose(smoothed, zigzag, atol=unit / 100)
