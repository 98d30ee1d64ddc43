"""The link from scores to probabilities, on clicks that are drawn from known ones."""

import numpy as np
import pytest
from scipy.sparse import csr_array

from liftline.stats.ranking.calibration import ClickLink, held_out_link
from liftline.stats.ranking.factorization import Factorization


@pytest.mark.parametrize("truth", [np.exp, lambda scores: np.maximum(scores, 0) + 0.02], ids=["logit", "linear"])
@pytest.mark.parametrize("unit", [1e-3, 50])
def test_it_finds_the_probabilities_of_logits_and_of_linear_scores(truth, unit):
    rng = np.random.default_rng(0)
    users, items = rng.normal(size=(400, 4)).astype("f4"), rng.normal(size=(600, 4)).astype("f4")
    users /= np.linalg.norm(users, axis=1, keepdims=True)
    chances = truth(users @ items.T) / truth(users @ items.T).sum(axis=1, keepdims=True)
    fit = Factorization(users * np.float32(unit), items, users[0])
    link = held_out_link(fit, csr_array(rng.random(chances.shape) < 8 * chances), None)
    assert np.abs(link(fit.users @ items.T) - chances).sum(axis=1).mean() / 2 < 0.1  # the total variation distance


def test_it_is_positive_and_never_falls():
    chances = ClickLink(0.0, 2.0, 0.1)(np.linspace(-1e4, 1e4, 100_001, dtype=np.float32))
    assert chances.min() > 0 and np.isfinite(chances).all() and (np.diff(chances) >= 0).all()


def test_equal_scores_give_equal_shares_and_few_users_give_no_link():
    assert ClickLink.fit([(np.ones(5), np.ones(1))])(np.ones(1)) == pytest.approx(0.2)
    ones = np.ones((3, 1), np.float32)
    assert held_out_link(Factorization(ones, ones, ones[0]), csr_array(np.eye(3, dtype=bool)), None) is None
