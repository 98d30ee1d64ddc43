"""The incremental model: user and item embeddings under an unshown and a shown tower, fitted variationally.

A user-item pair is a unit on each of its occasions, and an impression is its treatment. The estimand is the pair's
conditional average treatment effect (CATE) on one occasion, which the outputs call its uplift:

    uplift[u, i] = P(outcome | shown) - P(outcome | unshown)
                 = sigmoid(users[u] @ shown[i]) - sigmoid(users[u] @ unshown[i])

It is causal if, given the user and the item, whether a pair was shown has nothing to do with what would have come of it
(unconfoundedness). Two free towers would make the difference mostly noise, so both rest on one item embedding:

    unshown[i] = traits[i] @ unshown_trend + items[i]
    shown[i]   = traits[i] @ shown_trend + scale * items[i] + offsets[i]

`traits` are known features of the item. The prior variance of `offsets` is learned, so the towers differ only as far as
the log supports it. The loss is `PairLikelihood`'s log loss on each unit's own arm, plus Gaussian priors.

References:
    The model is this project's own. Sato et al. (2019), "Uplift-based evaluation and optimization of recommenders",
    RecSys, rank by the same estimand. Bonner and Vasile (2018), "Causal embeddings for recommendation", RecSys, also
    shrink two sets of item embeddings toward each other.
"""

import dataclasses

import numpy as np
from scipy.sparse import csr_array

from liftline import progress
from liftline.stats.incremental.pairs import SHOWN, UNSHOWN, ImpressionPairs
from liftline.stats.ranking import csr
from liftline.trainer.checkpoints import Checkpoint
from liftline.trainer.incremental.likelihood import PairLikelihood
from liftline.trainer.recs.optimizer import (
    FIXED_VARIANCE,
    EmbeddingParams,
    OptimizerState,
    restore_progress,
    save_progress,
)

# A user's embedding is a constant 1, her known activity, a learned bias, and then her tastes. A tower's row holds
# what multiplies each of those.
INTERCEPT, BIAS, TASTES = 0, 2, slice(3, None)
PRIOR_WEIGHT = 0.95  # 1 is Bayes' rule, under which a variational fit drops weak factors too readily
INITIAL_TASTE_STD = 1.2  # of the personal part of a logit
POWER_ITERATIONS, OVERSAMPLING = 6, 4  # of the randomised singular value decomposition


@dataclasses.dataclass(frozen=True, eq=False)
class TowerFactors:
    """A fit: the logit of an outcome is `users[u] @ shown[i]` after an impression, else `users[u] @ unshown[i]`."""

    users: np.ndarray
    unshown: np.ndarray
    shown: np.ndarray


class IncrementalModel:
    """The parameters of the model, which each call of `fit` moves on.

    Args:
        pairs: The training pairs, which give the starting values.
        user_impressions: How many impressions each user had, by [user, period].
        item_impressions: How many each item had.
        candidates_only: Whether the log lists every pair that might have been shown.
        factors: The most factors of taste. Those that the log does not support fade.
        rng: Draws the starting values.
    """

    def __init__(
        self,
        pairs: ImpressionPairs,
        user_impressions: np.ndarray,
        item_impressions: np.ndarray,
        candidates_only: bool,
        factors: int,
        rng: np.random.Generator,
    ) -> None:
        n_users, n_items = shape = len(user_impressions), len(item_impressions)
        shown, unshown = pairs.arm == SHOWN, pairs.arm == UNSHOWN
        shown_outcomes = np.bincount(pairs.item[shown], pairs.outcome[shown], n_items)
        unshown_outcomes = np.bincount(pairs.item[unshown], pairs.outcome[unshown], n_items)
        if candidates_only:
            unshown_pairs = np.bincount(pairs.item[unshown], minlength=n_items)
        else:
            unshown_pairs = np.count_nonzero(user_impressions) - item_impressions

        # An impression's effect is expected to vary with how much an item is shown, and with how well it sells unshown.
        baseline = _standardize(np.log((unshown_outcomes + 1) / (unshown_pairs + 1)))
        self._traits = np.c_[
            np.ones(n_items),
            _standardize(np.log1p(item_impressions)),
            baseline,
            _standardize(np.maximum(baseline, 0) ** 2),
        ].astype(np.float32)
        self._trends = [  # by arm. The unshown tower must not have its own outcomes, the baseline, as a trait.
            _trend_state(2, factors, unshown_outcomes.sum(), unshown_pairs.sum()),
            _trend_state(4, factors, shown_outcomes.sum(), item_impressions.sum()),
        ]

        user_tastes, item_tastes = correspondence_factors(pairs.to_matrix(pairs.outcome > 0, shape), factors, rng)
        user_tastes = 0.7 * user_tastes / (user_tastes.std(axis=0) + 1e-6)
        item_tastes = 0.7 * item_tastes / (np.linalg.norm(item_tastes.std(axis=0)) + 1e-6)
        taste_std = INITIAL_TASTE_STD * item_tastes.std(axis=0) / 0.7 + 0.01

        activity = _standardize(np.log1p(user_impressions.sum(axis=1)))
        user_prior = np.c_[np.ones(n_users), activity, np.zeros((n_users, 1 + factors))]
        self._users = _state(user_prior + _as_tastes(user_tastes), user_prior, np.r_[0, 0, 1, np.ones(factors)])
        self._items = _state(_as_tastes(item_tastes), 0, np.r_[1, 0.1, 0.1, taste_std], learns_variance=True)
        self._offsets = _state(0 * self._items.draw, 0, np.r_[0.3, 0.05, 0.05, 0.15 * taste_std], learns_variance=True)
        self._scale = _state(np.ones((1, TASTES.start + factors)), 1, np.r_[0.3, 0.3, 0.3, np.full(factors, 0.05)])

    def fit(self, likelihood: PairLikelihood, steps: int, rng: np.random.Generator) -> TowerFactors:
        """Take `steps` from wherever the parameters are, and return their mean over the later half of those.

        The towers are then flattened by `1 / sqrt(1 + pi * variance / 8)`, where the variance is that of the logit over
        what is unknown of a user. The sigmoid of the result is about the posterior mean probability (MacKay 1992, "The
        evidence framework applied to classification networks", Neural Computation).
        """
        averaged_steps = steps // 2
        users, towers = np.zeros_like(self._users.draw), np.zeros_like(self._towers())
        checkpoint, states = Checkpoint(), [self._users, self._items, self._offsets, self._scale, *self._trends]
        if saved := restore_progress(checkpoint, states, rng):
            steps, users, towers = saved[0]
        for left in reversed(range(steps)):
            self._step(likelihood, rng)
            if left < averaged_steps:
                users += self._users.params.mean / averaged_steps
                towers += self._towers(at_mean=True) / averaged_steps
            if checkpoint.is_due(finished=not left):
                save_progress(checkpoint, states, rng, [left, users, towers])
            progress.advance(len(users))
        logit_variance = np.square(towers) @ np.square(self._users.draw - self._users.params.mean).mean(axis=0)
        unshown, shown = np.split(towers / np.sqrt(1 + np.pi / 8 * logit_variance)[:, None], 2)
        return TowerFactors(users, unshown, shown)

    def _towers(self, at_mean: bool = False) -> np.ndarray:
        """Return the unshown tower stacked on the shown one, at the current draws or at the posterior means."""
        items, offsets = (state.params.mean if at_mean else state.draw for state in (self._items, self._offsets))
        unshown, shown = (self._traits[:, : len(trend.draw)] @ trend.draw for trend in self._trends)
        return np.concatenate([unshown + items, shown + self._scale.draw * items + offsets])

    def _step(self, likelihood: PairLikelihood, rng: np.random.Generator) -> None:
        """Step the users, then carry the towers' gradients back to each of their parts by the chain rule.

        The trends and the scale are few and well determined, so they are point estimates.
        """
        towers, items, scale = self._towers(), self._items.draw, self._scale.draw
        self._users.step(*likelihood.user_gradients(self._users.draw, towers, rng), PRIOR_WEIGHT, rng)

        stacked = likelihood.tower_gradients(self._users.draw, towers, rng)
        gradients, curvatures = (np.split(array, 2) for array in stacked)
        for trend, gradient, curvature in zip(self._trends, gradients, curvatures, strict=True):
            traits = self._traits.T[: len(trend.draw)]
            # Traits are correlated, so their steps add up. Their number makes the diagonal an upper bound.
            trend.step(traits @ gradient, len(traits) * traits**2 @ curvature, 1, None)

        scale_gradient = (items * gradients[SHOWN]).sum(axis=0, keepdims=True)
        scale_curvature = (items**2 * curvatures[SHOWN]).sum(axis=0, keepdims=True)
        self._scale.step(scale_gradient, scale_curvature, 1, None)

        item_gradient = gradients[UNSHOWN] + scale * gradients[SHOWN]
        item_curvature = curvatures[UNSHOWN] + scale**2 * curvatures[SHOWN]
        self._items.step(item_gradient, item_curvature, PRIOR_WEIGHT, rng)
        self._offsets.step(gradients[SHOWN], curvatures[SHOWN], 1, rng)
        for params in (self._items.params, self._offsets.params):  # free of its start, a factor without support fades
            params.initial_variance = params.prior_variance


def _state(
    initial: np.ndarray, prior_mean: np.ndarray | float, prior_std: np.ndarray, learns_variance: bool = False
) -> OptimizerState:
    """Return a table of parameters at its `initial` values. A column whose `prior_std` is 0 stays at its prior mean."""
    variance = np.maximum(np.square(prior_std), FIXED_VARIANCE).astype(np.float32)
    learned = (variance > FIXED_VARIANCE) & learns_variance
    initial, prior_mean = np.asarray(initial, np.float32), np.asarray(prior_mean, np.float32)
    return OptimizerState(EmbeddingParams(initial, prior_mean, variance, variance, learned))


def _trend_state(n_traits: int, factors: int, outcomes: float, pairs: float) -> OptimizerState:
    """Return one tower's coefficients of the first `n_traits`, starting near the log of its arm's outcome rate."""
    initial = np.zeros((n_traits, TASTES.start + factors))
    initial[0, INTERCEPT], initial[0, BIAS] = np.log((outcomes + 1) / (pairs + 2)) - 0.5, 0.3
    return _state(initial, initial, np.r_[1, 0.5, 0.3, np.zeros(factors)])


def _as_tastes(factors: np.ndarray) -> np.ndarray:
    """Return an embedding that has `factors` in the columns of taste, and 0 in the others."""
    return np.pad(factors, [(0, 0), (TASTES.start, 0)])


def _standardize(values: np.ndarray) -> np.ndarray:
    return np.asarray((values - values.mean()) / (values.std() + 1e-6))


def correspondence_factors(pairs: csr_array, rank: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return user and item factors for the main ways in which `pairs` depart from what their counts alone would give.

    This is correspondence analysis, with smoothed counts: a truncated singular value decomposition of
    `(observed - expected) / sqrt(user count * item count)`. The product of the factors is about
    `observed / expected - 1`. Columns past the rank of a small matrix are 0.

    References:
        Halko, Martinsson and Tropp (2011), "Finding structure with randomness", SIAM Review, for the randomised
        decomposition.
    """
    user_counts = csr.row_counts(pairs).astype(np.float32)[:, None]
    item_counts = csr.column_counts(pairs).astype(np.float32)[:, None]
    user_scale, item_scale = (1 / np.sqrt(counts + counts.mean() / 4 + 1e-9) for counts in (user_counts, item_counts))
    observed, total = pairs.astype(np.float32), max(pairs.nnz, 1)

    def residuals_times(items: np.ndarray) -> np.ndarray:
        scaled = items * item_scale
        return np.asarray((observed @ scaled - user_counts * (item_counts.T @ scaled) / total) * user_scale)

    def transposed_residuals_times(users: np.ndarray) -> np.ndarray:
        scaled = users * user_scale
        return np.asarray((observed.T @ scaled - item_counts * (user_counts.T @ scaled) / total) * item_scale)

    items = rng.standard_normal((pairs.shape[1], rank + OVERSAMPLING), np.float32)
    for _ in range(POWER_ITERATIONS):
        users = np.linalg.qr(residuals_times(items))[0]
        items = transposed_residuals_times(users)
    left, values, right = np.linalg.svd(items, full_matrices=False)
    users, items = users @ right.T * user_scale * total**0.5, left * values * item_scale * total**0.5
    users, items = (np.pad(side, [(0, 0), (0, rank)])[:, :rank].astype(np.float32) for side in (users, items))
    return users, items
