"""A sample of prepared rows with their design matrix, to which the wide models of any outcome are fitted."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import tensorflow as tf
from scipy.special import chdtri

from liftline.artifacts import prepared
from liftline.trainer.uplift.data import design_weights, stratum_arms, to_tensors
from liftline.trainer.uplift.family import OutcomeFamily
from liftline.trainer.uplift.wide.data import WideTrainingData
from liftline.trainer.uplift.wide.model import StackedEffects
from liftline.trainer.uplift.wide.ridge import RidgeBasis

MAX_SAMPLE_VALUES = 40_000_000  # of the design matrix, which is held in memory


class WideSample:
    """Prepared rows, and what all regressions on them share.

    Args:
        rows: The rows, in random order.
        features: Their design matrix, by [column, row].
        block_widths: See `DesignMatrix`.
        manifest: That of the prepared folder.
        members: The number of fits that make the out-of-fold predictions.
    """

    def __init__(
        self,
        rows: pa.RecordBatch,
        features: np.ndarray,
        block_widths: Sequence[int],
        manifest: prepared.Manifest,
        members: int,
    ) -> None:
        self._rows, self._features, self._block_widths = rows, features, block_widths
        self._manifest, self._members = manifest, members
        self.basis = RidgeBasis(features, block_widths)
        self.arm = rows[prepared.ARM].to_numpy()
        design = to_tensors(rows.select([prepared.ARM, prepared.WEIGHT, prepared.PROPENSITY]))
        self._arm_shares = np.array(manifest.arm_shares, np.float32)
        self._weight = design_weights(design, self._arm_shares).numpy()

    def training_data(
        self,
        family: OutcomeFamily,
        inputs: Sequence[np.ndarray],
        target: np.ndarray,
        included: np.ndarray | None = None,
    ) -> WideTrainingData:
        """Return the rows with a `target`, given the level and any propensities that `wide_columns` takes.

        A regression of the arm itself says which rows are `included`, and then has no arms.
        """
        weight, arm = (self._weight, self.arm) if included is None else (self._weight * included, 0 * self.arm)
        residuals = weight * np.asarray(family.gradient(target, inputs[0][:, 0]))
        fold = self._rows[prepared.FOLD].to_numpy()
        return WideTrainingData(
            family,
            wide_columns(family, self._features, *inputs).numpy(),
            self._block_widths,
            arms=len(self._arm_shares) if included is None else 1,
            arm=arm,
            target=target,
            weight=weight,
            members=self._members,
            member=fold % self._members,
            design_effect=estimate_design_effect(residuals, arm, fold, self._manifest.rows_a_unit),
            doses=self._manifest.doses if included is None else (),
        )

    def fit_effects(
        self,
        family: OutcomeFamily,
        column: str,
        first: tuple[np.ndarray, np.ndarray],
        propensities: np.ndarray | None,
        rng: np.random.Generator,
        from_ridge: bool = False,
    ) -> StackedEffects:
        """Fit the regressions of an outcome, and average them with a first model.

        Estimated propensities are forced into the sparse regression's baseline. Shrinking a confounder away then biases
        the effect less (Hahn, Murray and Carvalho 2020).

        Args:
            family: The outcome's link and scaling.
            column: The outcome's column.
            first: The first model's out-of-fold level by [row, 1], and its logits by [row, arm].
            propensities: On observational data, the out-of-fold estimates by [row, arm].
            rng: The source of the sparse regression's random choices.
            from_ridge: Whether the first model is the ridge regression.
        """
        level, logits = first
        inputs = [level] if propensities is None else [level, propensities]
        data = self.training_data(family, inputs, family.to_target(self._rows[column].to_numpy()))
        if propensities is None:  # under the design weights, they are the shares of the arms that the stratum has
            propensities = self._arm_shares * stratum_arms(self._rows, data.arms)
        propensities = (propensities / propensities.sum(axis=1, keepdims=True)).astype(np.float32)
        return StackedEffects(data.reweighted_by_variance(), self.basis, logits, propensities, rng, from_ridge)


def wide_columns(family: OutcomeFamily, features: tf.Tensor, level: tf.Tensor, *propensities: tf.Tensor) -> tf.Tensor:
    """Return `WideTrainingData.columns`. A first model's level is by [row, 1], and any propensities by [row, arm]."""
    level = tf.reshape(level, [1, -1])
    covariates = [tf.transpose(by_arm)[1:] for by_arm in propensities]
    return tf.concat([features, level, *covariates, family.additive_scale(level)], axis=0)


def estimate_design_effect(residuals: np.ndarray, arm: np.ndarray, fold: np.ndarray, rows_per_unit: float) -> float:
    """Estimate how many clustered rows are worth one independent row (Kish 1965, "Survey Sampling").

    A unit's rows share a fold. So the design effect is the sum of the squared totals of the residuals by arm and fold,
    over the sum of their squares. A few clusters often show too little of it, so its excess over 1 is raised to its
    upper 90% confidence bound. The result is at most `rows_per_unit`.
    """
    centred = residuals - (np.bincount(arm, residuals) / np.maximum(np.bincount(arm), 1))[arm]
    totals = np.bincount(arm.astype(int) * prepared.FOLDS + fold, centred)
    cells, arms = np.count_nonzero(totals), len(np.unique(arm))
    excess = max(float(totals @ totals / max(centred @ centred, 1e-12)) - 1, 0)
    return float(min(1 + excess * cells / chdtri(max(cells - arms, 1), 0.9), rows_per_unit))
