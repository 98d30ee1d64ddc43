"""The stacked average of the networks, a sparse regression and a ridge regression."""

import dataclasses
from collections.abc import Sequence
from typing import Self

import numpy as np
import tensorflow as tf

from liftline.stats.uplift.observational import pair_propensities
from liftline.trainer.uplift.family import OutcomeFamily
from liftline.trainer.uplift.wide import stacking
from liftline.trainer.uplift.wide.data import WideTrainingData
from liftline.trainer.uplift.wide.ridge import RidgeBasis, fit_ridge_effects, fit_ridge_glm
from liftline.trainer.uplift.wide.search import fit_sparse_model
from liftline.trainer.uplift.wide.terms import BLOCK_ROWS, WideModel


@dataclasses.dataclass
class StackedRegression:
    """The expected target in each arm, by three models, and the weights that average them.

    Attributes:
        family: The target's link.
        sparse: The sparse regression.
        ridge: The ridge regression, or None if that stands in for the networks too.
        weights: Those of the networks, the sparse regression and the ridge regression.
    """

    family: OutcomeFamily
    sparse: WideModel
    ridge: WideModel | None
    weights: np.ndarray

    @classmethod
    def fit(
        cls, data: WideTrainingData, basis: RidgeBasis | None, network_logits: np.ndarray, rng: np.random.Generator
    ) -> tuple[Self, np.ndarray]:
        """Return the fitted regression, and its models' out-of-fold predictions by [model, row, arm].

        Args:
            data: The rows to fit to.
            basis: The ridge regression's terms, or None if the `network_logits` are a ridge regression's.
            network_logits: The networks' out-of-fold logits, by [row, arm].
            rng: The source of the sparse regression's random choices.
        """
        model = cls(
            data.family, fit_sparse_model(data, rng), fit_ridge_glm(data, basis) if basis else None, np.empty(0)
        )
        out_of_fold = np.hstack(
            [model(data.columns[:, rows], network_logits[rows], weights) for rows, weights in _blocks(data)]
        )
        factual = out_of_fold[:, np.arange(len(data.arm)), data.arm]
        model.weights = stacking.outcome_weights(factual, data.target, data.precision(factual.mean(axis=0)))
        return model, out_of_fold

    def __call__(self, columns: tf.Tensor, network_logits: tf.Tensor, member_weights: tf.Tensor | None) -> tf.Tensor:
        """Return expected targets by [model, row, arm]. See `WideModel` for the columns and the weights."""
        sparse = self.family.mean_logit + self.sparse(columns, member_weights)
        ridge = self.ridge(columns, member_weights) if self.ridge else network_logits
        return self.family.mean_target(tf.stack([network_logits, sparse, ridge]))

    def average(self, by_model: tf.Tensor) -> tf.Tensor:
        """Return the weighted average of the models' predictions."""
        return _weighted_sum(by_model, self.weights)


class StackedEffects:
    """The outcome's level and the effects' heterogeneity, each averaged over three models with weights of its own.

    The weights of the effects minimise the R-loss (Nie and Wager 2021), in which the level only takes out noise.
    The most extreme effects are then drawn in, unless enough rows bear them out.

    Args:
        data: The rows to fit to.
        basis: The ridge regression's terms.
        network_logits: The networks' out-of-fold logits, by [row, arm].
        propensities: By [row, arm], under the rows' weights.
        rng: The source of the sparse regression's random choices.
        from_ridge: Whether the `network_logits` are a ridge regression's, which then need not be fitted again.

    Attributes:
        weights: Those of the three models' heterogeneity. Their sum is the factor by which it is shrunk.
    """

    def __init__(
        self,
        data: WideTrainingData,
        basis: RidgeBasis,
        network_logits: np.ndarray,
        propensities: np.ndarray,
        rng: np.random.Generator,
        from_ridge: bool = False,
    ) -> None:
        self._level_column, self._family = data.level_column, data.family
        self._arm_shares = propensities.mean(axis=0)[:, np.newaxis]
        self._outcomes, by_model = StackedRegression.fit(data, None if from_ridge else basis, network_logits, rng)
        outcomes = np.asarray(self._outcomes.average(by_model))
        expected = (outcomes * propensities).sum(axis=1)
        precision = data.precision(expected, outcomes[np.arange(len(data.arm)), data.arm])
        data = dataclasses.replace(data, columns=self._ridge_columns(data.columns, outcomes @ self._arm_shares).numpy())
        self._ridge = fit_ridge_effects(data, basis, data.target - expected, precision, propensities)

        effects = np.hstack(
            [self._effects(data.columns[:, rows], by_model[:, rows], weights) for rows, weights in _blocks(data)]
        )
        mean_effects = effects.mean(axis=1)
        # A member's mean effect is lower the higher that of its own folds is, which would count against the model.
        for member in np.unique(data.member):
            effects[:, data.member == member] -= effects[:, data.member == member].mean(axis=1, keepdims=True)

        # A constant effect is fitted freely, by taking it out of the residuals and of each model's predictions.
        contrasts = (np.eye(data.arms)[data.arm] - propensities)[:, 1:]
        variables = np.column_stack([data.target - expected, *(effects * contrasts).sum(axis=2)])
        root_precision = np.sqrt(precision)[:, np.newaxis]
        constants = np.linalg.lstsq(contrasts * root_precision, variables * root_precision)[0].T
        residuals, *predictions = (variables - contrasts @ constants.T).T
        self.weights = stacking.effect_weights(np.array(predictions), residuals, precision)
        self._centre = self.weights @ mean_effects
        self._constant = (constants[0] - self.weights @ constants[1:]).astype(np.float32)

        tails = []
        for arm, stacked in enumerate(np.tensordot(self.weights, effects, 1).T, 1):
            rows = np.flatnonzero((data.arm == arm) | (data.arm == 0))
            contrast = (data.arm == arm)[rows] - pair_propensities(propensities[rows], (0, arm))[:, 1]
            for sign in (1, -1):
                tails.append(
                    stacking.upper_tail(sign * stacked[rows], contrast, sign * residuals[rows], precision[rows])
                )
        self._tails = np.array(tails, np.float32).reshape(-1, 2, 2).transpose(1, 2, 0)  # [side, start or factor, arm]

    def __call__(
        self, columns: tf.Tensor, network_logits: tf.Tensor, member_weights: tf.Tensor | None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Return the level by [row, 1], and the effects by [row, treated arm]."""
        by_model = self._outcomes(columns, network_logits, member_weights)
        level = tf.matmul(self._outcomes.average(by_model), self._arm_shares)
        effects = self._effects(self._ridge_columns(columns, level), by_model, member_weights)
        centred = _weighted_sum(effects, self.weights) - self._centre
        (high, high_factor), (low, low_factor) = self._tails
        excess = (1 - high_factor) * tf.nn.relu(centred - high) - (1 - low_factor) * tf.nn.relu(-centred - low)
        return level, self._constant + centred - excess

    def outcomes(self, columns: tf.Tensor, network_logits: tf.Tensor, member_weights: tf.Tensor | None) -> tf.Tensor:
        """Return the expected outcomes by [row, arm], on their own scale."""
        arms = len(self._arm_shares)
        contrasts = np.vstack([np.ones(arms), (np.eye(arms) - self._arm_shares)[1:]]) * self._family.scale
        level_and_effects = tf.concat(self(columns, network_logits, member_weights), axis=1)
        return self._family.shift + tf.matmul(level_and_effects, contrasts.astype(np.float32))

    def _ridge_columns(self, columns: tf.Tensor, level: tf.Tensor) -> tf.Tensor:
        """Return the columns that `fit_ridge_effects` describes, given the stacked level by [row, 1]."""
        level = tf.transpose(level)
        scale = self._family.variance(level) if self._family.link == "logit" else tf.ones_like(level)
        return tf.concat([columns[: self._level_column], level, scale], axis=0)

    def _effects(self, columns: tf.Tensor, by_model: tf.Tensor, member_weights: tf.Tensor | None) -> tf.Tensor:
        """Return the effects by [model, row, treated arm]. The last, the ridge's, come from its R-learner."""
        ridge = self._ridge(columns, member_weights)[tf.newaxis]
        others = by_model[:-1]
        return tf.concat([others[..., 1:] - others[..., :1], ridge], axis=0)


def predict_out_of_fold(data: WideTrainingData, model: WideModel) -> np.ndarray:
    """Return the outputs of the members that left each row out, by [row, output]."""
    return np.vstack([model(data.columns[:, rows], weights) for rows, weights in _blocks(data)])


def _weighted_sum(by_model: tf.Tensor, weights: np.ndarray) -> tf.Tensor:
    return tf.add_n([weight * part for weight, part in zip(weights.tolist(), tf.unstack(by_model), strict=True)])


def _blocks(data: WideTrainingData) -> Sequence[tuple[slice, np.ndarray]]:
    """Return slices of the rows, each with the weights that select every row's own member."""
    member_weights, step = np.eye(data.members, dtype=np.float32)[:, data.member, np.newaxis], 4 * BLOCK_ROWS
    return [(slice(at, at + step), member_weights[:, at : at + step]) for at in range(0, len(data.arm), step)]
