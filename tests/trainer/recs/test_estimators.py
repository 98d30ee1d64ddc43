"""What each model's scores estimate, in a world where all items are liked equally but seen very unequally."""

import numpy as np
import pytest
import tensorflow as tf

from liftline.stats.ranking import csr
from liftline.stats.ranking.interactions import Interactions
from liftline.trainer.recs.als import WMF, ExpoMF, RelMF
from liftline.trainer.recs.logistic import RelMFLog, bounded_logit

RELEVANCE = 0.3
THETA = np.repeat([0.1, 1.0], 100)  # the rarely seen items come first


def simulate(seed, users=2000):
    clicked = np.random.default_rng(seed).random((users, len(THETA))) < THETA * RELEVANCE
    return csr.from_pairs(*clicked.nonzero(), clicked.shape)


def item_scores(model, clicks):
    """Each item's mean score, as a probability if the model has a link, by [rarely or always seen, item]."""
    fit = model.fit(Interactions(clicks), propensities=THETA)
    scores = fit.users @ fit.items.T
    if isinstance(model, RelMFLog):
        scores = tf.sigmoid(bounded_logit(scores)).numpy()
    return scores.mean(axis=0).reshape(2, -1)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    "model", [RelMF(clip=0, factors=1, regularization=0.01), RelMFLog(clip=0, factors=1, regularization=3)], ids=str
)
def test_unclipped_rel_mf_estimates_relevance_however_rarely_an_item_is_seen(model, seed):
    assert item_scores(model, simulate(seed)).mean(axis=1) == pytest.approx([RELEVANCE, RELEVANCE], rel=0.1)


@pytest.mark.parametrize("model", [WMF(factors=1), ExpoMF(factors=1)], ids=str)
def test_models_without_propensities_mistake_exposure_for_relevance(model):
    rarely_seen, always_seen = item_scores(model, simulate(0)).mean(axis=1)
    assert 0 < rarely_seen < 0.75 * always_seen


def test_clipping_trades_bias_for_variance():
    clicks, clips = simulate(0), np.array([0.1, 0.2, 0.5, 1])
    rarely_seen = np.array([item_scores(RelMF(clip=clip, factors=1, regularization=0.01), clicks)[0] for clip in clips])
    assert rarely_seen.mean(axis=1) == pytest.approx(RELEVANCE * THETA[0] / clips, rel=0.1)
    assert (np.diff(rarely_seen.var(axis=1)) < 0).all()
