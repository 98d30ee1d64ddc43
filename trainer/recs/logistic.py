"""Matrix factorisation with a logistic link: exposure-mf, and Rel-MF with log loss.

Both rest on `P(click) = P(seen) * P(relevant)`, and rank by the second factor. Exposure-mf fits that likelihood
itself, while Rel-MF weights each click by its inverse propensity. Each states the derivatives of one pair's loss as a
`PairLoss`, and `optimizer.minimize` does the rest.

In the formulas, `y[u, i]` is 1 for a click and 0 otherwise, and the score is
`s[u, i] = users[u] @ items[i] + user_bias[u] + item_bias[i]`.
"""

import dataclasses

import numpy as np
import tensorflow as tf
from scipy.sparse import csr_array

from liftline.stats.ranking import csr
from liftline.stats.ranking.interactions import Interactions
from liftline.trainer.recs.als import RelMF
from liftline.trainer.recs.gradients import BIAS, EXPOSURE, FACTORS, PairLoss
from liftline.trainer.recs.linalg import compact
from liftline.trainer.recs.model import DebiasedModel, Factors, noise_level
from liftline.trainer.recs.optimizer import STEP_COPIES, EmbeddingParams, minimize

# The standard deviations of exposure-mf's priors, in log odds.
USER_BIAS_STD, ITEM_BIAS_STD, EXPOSURE_STD = 0.3, 0.7, 1.0
GIVEN_EXPOSURE_STD = 0.3  # how far an item's exposure is first thought to stray from a given propensity

MAX_LOGIT = 8.0  # of Rel-MF with log loss


@dataclasses.dataclass(frozen=True)
class ExposureMF(DebiasedModel):
    """A likelihood of exposure times relevance, fitted by variational inference.

        P(y[u, i] = 1) = sigmoid(user_exposure[u] + item_exposure[i]) * sigmoid(s[u, i])

    It minimises the expected negative log likelihood of all pairs, plus `regularization` times the Kullback-Leibler
    divergence of a factorised Gaussian posterior from Gaussian priors. Unlike inverse weights, a likelihood adds no
    variance in the tail.

    Clicks only weakly tell an item's exposure from its appeal, so the ranking discounts just a part of it. With
    `e = sigmoid(item_exposure)`, items are ranked by

        s[u, i] + log e[i] - log theta[i],    theta = max((e / max(e)) ** eta, clip)

    Given propensities take the place of `theta`, and centre the prior of the items' exposure. The scores only rank:
    they are not probabilities.

    Attributes:
        eta: The share of an item's log exposure that the ranking discounts. 1 ranks by relevance alone.
        clip: The floor of `theta`.
        factors: The most factors. The result drops those that are negligible.
        level: The log odds that a typical user likes a typical item.
        taste: The prior standard deviation of the personal part of those log odds.
        prune: Learn each factor's prior variance, starting from `taste`, so that those without support fade.
        regularization: The weight of the prior. 1 is Bayes' rule.
        steps: The most steps to take. A warm start takes three fifths of them.
        tolerance: Stop once ten steps change the scores by less than this share of their norm.

    References:
        The model is this project's own. The split of a click into exposure and relevance is that of Liang et al.
        (2016), "Modeling user exposure in recommendation", WWW, and of Saito et al. (2020), "Unbiased recommender
        learning from missing-not-at-random implicit feedback", WSDM.
    """

    name = "exposure-mf"
    factor_copies = STEP_COPIES
    clip: float = 0.0
    factors: int = 32
    level: float = -2.5
    taste: float = 2.0
    prune: bool = True
    regularization: float = 0.95
    steps: int = 70
    tolerance: float = 0.05

    def fit(
        self, log: Interactions, *, propensities: np.ndarray | None = None, start: Factors | None = None, seed: int = 0
    ) -> Factors:
        """Fit by stochastic variational inference. See `RelevanceModel.fit`."""
        clicks = log.clicks
        log_given = None if propensities is None else np.log(self.clipped_propensities(clicks, propensities))
        users, items = self._initial_params(clicks, log_given, seed)
        if start is not None:
            users.warm_start(start.state[0])
            items.warm_start(start.state[1])
        minimize(
            EXPOSURE_LIKELIHOOD,
            clicks,
            users,
            items,
            prior_weight=self.regularization,
            variational=True,
            steps=self.steps if start is None else self.steps * 3 // 5,
            tolerance=self.tolerance,
            seed=seed,
        )
        log_exposure = -np.logaddexp(0, -items.mean[:, EXPOSURE])
        theta = np.maximum(np.exp(self.eta * (log_exposure - log_exposure.max())), self.clip)
        appeal = items.mean[:, BIAS] + log_exposure - (np.log(theta) if log_given is None else log_given)
        user_factors, item_factors = compact(
            np.c_[users.mean[:, FACTORS], np.ones(clicks.shape[0], np.float32)],
            np.c_[items.mean[:, FACTORS], appeal - appeal.mean()],
        )
        return Factors.from_fit(user_factors, item_factors, clicks, (users, items))

    def _initial_params(
        self, clicks: csr_array, log_given: np.ndarray | None, seed: int
    ) -> tuple[EmbeddingParams, EmbeddingParams]:
        """Return the users' and the items' starting values and priors. Exposure starts at what the counts imply."""
        n_users, n_items = clicks.shape
        user_factors, item_factors = _spectral_start(clicks, self.factors, seed)

        activity = _log_relative(csr.row_counts(clicks))
        users = EmbeddingParams.initial(
            activity, 0, user_factors, exposure_std=EXPOSURE_STD, bias_std=USER_BIAS_STD, factor_std=1
        )
        users.prior_mean[:, EXPOSURE] = activity.mean()
        users.learns_variance[EXPOSURE] = True

        popularity = _log_relative(csr.column_counts(clicks))
        popularity += np.log((clicks.nnz + 1) / n_users / n_items) - self.level - 0.5
        items = EmbeddingParams.initial(
            popularity, self.level, item_factors, exposure_std=EXPOSURE_STD, bias_std=ITEM_BIAS_STD, factor_std=0
        )
        items.prior_mean[:, EXPOSURE] = popularity.mean()
        items.prior_variance[FACTORS] = self.taste**2 * item_factors.var(axis=0) + 1e-4
        items.learns_variance[FACTORS] = self.prune
        if log_given is not None:
            items.prior_mean[:, EXPOSURE] += log_given - log_given.mean()
            items.prior_variance[EXPOSURE] = GIVEN_EXPOSURE_STD**2
            items.learns_variance[[EXPOSURE, BIAS]] = True
        return users, items


def _log_relative(counts: np.ndarray) -> np.ndarray:
    """Return the log of each count over their mean, smoothed by one."""
    return np.asarray(np.log((counts + 1) / (counts.mean() + 1)))


def _likelihood_parts(score: tf.Tensor, exposure: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Return the probabilities of a dislike and of not being seen, and the odds of a click."""
    liked, seen = tf.sigmoid(score), tf.sigmoid(exposure)
    click = liked * seen
    return 1 - liked, 1 - seen, click / (1.0001 - click)


def _likelihood_unclicked(score: tf.Tensor, exposure: tf.Tensor) -> tuple[tf.Tensor, ...]:
    """Return the gradients of `-log(1 - P(click))`, and the Fisher information as the curvatures."""
    disliked, unseen, odds = _likelihood_parts(score, exposure)
    by_score, by_exposure = odds * disliked, odds * unseen
    return by_score, by_exposure, by_score * disliked, by_exposure * unseen


def _likelihood_click(score: tf.Tensor, exposure: tf.Tensor) -> tuple[tf.Tensor, ...]:
    """Return the gradients of the log odds of a click, which a click takes off the loss."""
    disliked, unseen, odds = _likelihood_parts(score, exposure)
    return (1 + odds) * disliked, (1 + odds) * unseen


EXPOSURE_LIKELIHOOD = PairLoss(_likelihood_unclicked, _likelihood_click)


@dataclasses.dataclass(frozen=True)
class RelMFLog(DebiasedModel):
    """Relevance matrix factorisation with log loss. `sigmoid(bounded_logit(score))` estimates `P(relevant)`.

        minimise  sum softplus(z[u, i]) - y[u, i] / theta[i] * z[u, i],  plus Gaussian priors

    where `z = bounded_logit(s)` and `theta` is the item's propensity. With `clip=0`, this inverse propensity scoring
    (IPS) loss has the expectation of the log loss on true relevance. With `z = s`, as in the paper, it would fall
    without end as a clicked pair's score grows. The bound prevents that, keeps the loss unbiased, and leaves the order
    of the scores as it is.

    Attributes:
        eta: The exponent that turns relative popularity into a propensity.
        clip: The floor of the propensities.
        factors: The length of each user's and item's vector, besides the biases.
        regularization: The precision of the factors' prior, in units of the `noise_level` of the weighted clicks.
        steps: The most steps to take.
        tolerance: Stop once ten steps change the scores by less than this share of their norm.

    References:
        Saito et al. (2020), "Unbiased recommender learning from missing-not-at-random implicit feedback", WSDM.
    """

    name = "rel-mf-log"
    factor_copies = STEP_COPIES
    factors: int = 32
    regularization: float = 0.9
    steps: int = 80
    tolerance: float = 0.05

    def fit(
        self, log: Interactions, *, propensities: np.ndarray | None = None, start: Factors | None = None, seed: int = 0
    ) -> Factors:
        """Find the maximum a posteriori fit. See `RelevanceModel.fit`."""
        clicks = log.clicks
        users, items = self._initial_params(clicks, self.clipped_propensities(clicks, propensities), seed)
        if start is not None:
            users.warm_start(start.state[0])
            items.warm_start(start.state[1])
        minimize(
            UNBIASED_LOG_LOSS,
            clicks,
            users,
            items,
            prior_weight=1.0,
            variational=False,
            steps=self.steps,
            tolerance=self.tolerance,
            seed=seed,
        )
        n_users, n_items = clicks.shape
        return Factors.from_fit(
            np.c_[users.mean[:, FACTORS], users.mean[:, BIAS], np.ones(n_users, np.float32)],
            np.c_[items.mean[:, FACTORS], np.ones(n_items, np.float32), items.mean[:, BIAS]],
            clicks,
            (users, items),
        )

    def _initial_params(
        self, clicks: csr_array, theta: np.ndarray, seed: int
    ) -> tuple[EmbeddingParams, EmbeddingParams]:
        """Return the users' and the items' starting values and priors. A pair's exposure is held at `log theta`."""
        n_users, n_items = clicks.shape
        relevant_share = np.clip(csr.column_counts(clicks) @ (1 / theta) / n_users / n_items, 1e-9, 0.5)
        level = MAX_LOGIT * np.arctanh(max(np.log(relevant_share / (1 - relevant_share)) / MAX_LOGIT, -0.9))
        factor_std = 1 / np.sqrt(self.regularization * noise_level(clicks, 1 / theta))
        priors = {"exposure_std": 0, "bias_std": 1, "factor_std": factor_std}
        user_factors, item_factors = _spectral_start(clicks, self.factors, seed)
        return (
            EmbeddingParams.initial(np.zeros(n_users), 0, 0.3 * user_factors, **priors),
            EmbeddingParams.initial(np.log(theta), level, item_factors, **priors),
        )


def bounded_logit(score: tf.Tensor) -> tf.Tensor:
    """Squash a score into `+-MAX_LOGIT`, leaving a small one nearly as it is."""
    return MAX_LOGIT * tf.tanh(score / MAX_LOGIT)


def _bound_derivative(logit: tf.Tensor) -> tf.Tensor:
    """Return the derivative of `bounded_logit` where its result is `logit`."""
    return 1 - tf.square(logit / MAX_LOGIT)


def _log_loss_unclicked(score: tf.Tensor, log_theta: tf.Tensor) -> tuple[tf.Tensor, ...]:
    """Return the gradient of `softplus(z)`, and the same as a generous curvature, which keeps steps short."""
    logit, zeros = bounded_logit(score), tf.zeros_like(score)
    gradient = tf.sigmoid(logit) * _bound_derivative(logit)
    return gradient, zeros, gradient, zeros


def _log_loss_click(score: tf.Tensor, log_theta: tf.Tensor) -> tuple[tf.Tensor, ...]:
    """Return the gradient of `z / theta`, which a click takes off the loss."""
    return _bound_derivative(bounded_logit(score)) * tf.exp(-log_theta), tf.zeros_like(score)


UNBIASED_LOG_LOSS = PairLoss(_log_loss_unclicked, _log_loss_click)


def _spectral_start(clicks: csr_array, factors: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return user and item factors along the log's main directions, scaled so that scores spread by about 0.7."""
    fit = RelMF(clip=0, factors=factors, regularization=0.3, sweeps=4).fit(Interactions(clicks), seed=seed)
    users, items = fit.users / np.sqrt(csr.row_counts(clicks) + 1, dtype=np.float32)[:, None], fit.items
    users, items = users - users.mean(axis=0), items - items.mean(axis=0)
    return 0.7 * users / (users.std(axis=0) + 1e-6), items / (np.linalg.norm(items.std(axis=0)) + 1e-6)
