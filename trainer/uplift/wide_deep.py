"""`WideDeepEnsemble`, the default uplift model.

Estimand. The conditional average treatment effect of each treated arm a,

    CATE_a(x) = E[Y(a) - Y(0) | X = x] = mu_a(x) - mu_0(x),    where mu_a(x) = E[Y | X = x, arm = a].

The second equality needs the arm to be independent of the potential outcomes: by randomisation, or on observational
data by the assumption that the features hold every confounder. The model fits mu_a(x) = inverse_link(z(x, a)).

Loss. The loss of the outcome's family (`family.py`) on the arm that each row was in, weighted by the row's weight
over its propensity. So strata and logged propensities hold even if they depend on something that is no feature.

Three models that fail in different ways are each cross-fitted, and then averaged:

1. Small neural networks (`deep.py`), which learn smooth interactions and categories with many values.
2. A sparse regression (`wide/search.py`), which finds a few strong lines, steps and products of those.
3. A ridge regression (`wide/ridge.py`), which adds up many weak effects of single features.

Their out-of-fold predictions set the weights of the average (`wide/model.py`), and how far its heterogeneity is shrunk.
On observational data the same three models estimate the propensities first, and a barely shrunk regression takes up
what the average left of the outcome (`residual_ridge.py`). The largest trials get the networks alone.

Cross-fitting. Each model is fitted once for each member of the ensemble, without that member's folds, and the published
model is the mean of the members. Given a row's fold, `predict` uses only the member that left it out. The members share
the stopping epoch, the stacking weights and the out-of-fold level that the regressions take as a feature.

References:
    Cheng et al. (2016). Wide & deep learning for recommender systems. DLRS.
    Chernozhukov et al. (2018). Double/debiased machine learning for treatment and structural parameters. The
        Econometrics Journal 21(1).
    Hahn, Murray and Carvalho (2020). Bayesian regression tree models for causal inference. Bayesian Analysis 15(3).
"""

import math

import numpy as np
import tensorflow as tf
from scipy.special import chdtri
from threadpoolctl import threadpool_limits

from liftline import storage
from liftline.artifacts import prepared
from liftline.artifacts.prepared import FITTED_SPLITS, EpochLosses
from liftline.trainer.distribution import current_group
from liftline.trainer.uplift.data import (
    ShardReader,
    TensorBatch,
    design_weights,
    mix_members,
    out_of_fold_weights,
    row_count,
    stratum_arms,
    tensor_blocks,
    to_tensors,
)
from liftline.trainer.uplift.deep import PROPENSITY_FAMILY, DeepEnsemble, continuation_labels, continuation_propensities
from liftline.trainer.uplift.export import OUTCOMES, PREDICTED, PROPENSITIES, cross_fitting_function
from liftline.trainer.uplift.family import OutcomeFamily
from liftline.trainer.uplift.loop import EpochCallback, TrainingPlan, choose_batch_size, fit_network
from liftline.trainer.uplift.residual_ridge import ResidualRidge
from liftline.trainer.uplift.warm_start import DistillationTargets
from liftline.trainer.uplift.wide.data import WideTrainingData
from liftline.trainer.uplift.wide.model import StackedEffects, StackedRegression
from liftline.trainer.uplift.wide.ridge import RidgeBasis

# The number of steps and the learning rate up to `BASE_ROWS` rows. More rows get more steps, and gentler ones.
BASE_STEPS = 1000
BASE_LEARNING_RATE = 0.01
BASE_ROWS = 200_000
MIN_STEPS_PER_EPOCH = 48
PATIENCE_STEPS = 250

LARGE_DATA_MEMBERS = 2  # which divides the number of folds
LARGE_DATA_ROWS = 400_000

MAX_WIDE_SAMPLE_ROWS = 600_000  # the wide part's sample is held in memory
MAX_WIDE_SAMPLE_VALUES = 40_000_000
# Beyond so many rows the networks know more than a wide part that is fitted to that sample could. But they take rows
# to be independent, so with few clusters only the wide part knows how far to trust them.
MAX_ROWS_FOR_WIDE = 1_500_000
MAX_UNITS_FOR_WIDE = 10_000


class WideDeepEnsemble:
    """The default `UpliftEstimator`: an average of networks, a sparse regression and a ridge regression.

    Args:
        source: The prepared folder.
        manifest: That folder's manifest.
        rng: The source of all samples and shuffles.
        distillation: For a warm start, the targets to train on in place of the outcomes.
    """

    estimates_propensities = True

    def __init__(
        self,
        source: str,
        manifest: prepared.Manifest,
        rng: np.random.Generator,
        distillation: DistillationTargets | None = None,
    ) -> None:
        self._manifest = manifest
        self._rng = rng
        self._rows = sum(sum(manifest.rows[split]) for split in FITTED_SPLITS)
        self._shards = ShardReader(*(storage.join(source, split) for split in FITTED_SPLITS), transform=distillation)
        self._sample = self._shards.sample(rng)
        outcomes = self._sample[prepared.OUTCOME].to_numpy()
        self.family = distillation.family if distillation else OutcomeFamily.infer(outcomes, manifest.card.binary)
        is_large = self._rows >= LARGE_DATA_ROWS and not manifest.card.cross_fitted
        self.members = LARGE_DATA_MEMBERS if is_large else prepared.CROSS_FITTED_MEMBERS
        self.network = DeepEnsemble(to_tensors(self._sample), manifest, self.family, self.members)
        self._effect_model: StackedEffects | None = None
        self._propensity_models: list[StackedRegression] = []  # one for each arm but the last
        self._residual_ridge: ResidualRidge | None = None

    def fit(self, max_epochs: int, on_epoch: EpochCallback) -> list[EpochLosses]:
        """Fit all stages, and return the losses of the networks' epochs."""
        history = fit_network(self.network, self._shards, self._sample, self._plan(max_epochs), self._rng, on_epoch)
        if current_group().is_chief:  # the other stages take no gradient steps
            if self._rows <= max(MAX_ROWS_FOR_WIDE, MAX_UNITS_FOR_WIDE * self._manifest.rows_a_unit):
                with threadpool_limits(1, "blas"):  # the matrices are small, and its threads would fight TensorFlow's
                    self._fit_wide_models()
            if self._manifest.card.observational:
                self._fit_residual_ridge()
        del self._shards  # it holds files open, and a fitted model may outlive them
        return history

    def predict(self, rows: TensorBatch, folds: tf.Tensor | None) -> dict[str, tf.Tensor]:
        """Return the outputs that `UpliftEstimator.predict` describes."""
        features = tf.transpose(self.network.backbone.design_matrix(rows)) if self._effect_model else None
        by_member = self.network.call_unstacked(rows)
        predictions = {PREDICTED: self._combine(features, by_member, None)[OUTCOMES]}
        if folds is None:
            return predictions
        member_weights = out_of_fold_weights(folds, self.members)
        predictions |= self._combine(features, by_member, member_weights)
        if self._residual_ridge is not None:
            predictions[OUTCOMES] += self._residual_ridge(rows, member_weights)
        return predictions

    def distillation_targets(self) -> DistillationTargets:
        """Estimate what the earlier model of a warm start can add to this cold fit.

        Only the chief has the whole fit, so it sends its estimates to the other workers.
        """
        group, estimates = current_group(), np.zeros(3)
        if group.is_chief:
            cold = cross_fitting_function(self, self._manifest, to_tensors(self._sample[:1]))(self._sample)[OUTCOMES]
            targets = DistillationTargets.estimate(self._sample, cold, self.network.arm_shares, self.family)
            estimates = np.array([targets.teacher_weight, targets.scale, targets.shift])
        return DistillationTargets(self.family, *group.all_reduce(estimates).tolist())

    def _plan(self, max_epochs: int) -> TrainingPlan:
        growth = math.sqrt(max(self._rows / BASE_ROWS, 1))
        batch_size = choose_batch_size(self._rows, max(MIN_STEPS_PER_EPOCH, math.isqrt(self._rows) // 3))
        epochs = min(max_epochs, max(round(BASE_STEPS * growth * batch_size / self._rows), 1))
        return TrainingPlan(self._rows, batch_size, BASE_LEARNING_RATE / math.sqrt(growth), epochs, PATIENCE_STEPS)

    def _combine(
        self, features: tf.Tensor | None, by_member: list[tf.Tensor], member_weights: tf.Tensor | None
    ) -> dict[str, tf.Tensor]:
        """Return `OUTCOMES` and any `PROPENSITIES`, from the design matrix by [column, row] and the networks' outputs.

        They are those of the published model or, given `out_of_fold_weights`, of each row's member.
        """
        network_outputs, *propensity_logits = (mix_members(output, member_weights) for output in by_member)
        propensities = [self._propensities(features, logits, member_weights) for logits in propensity_logits]
        logits, shares = self.network.arm_logits(network_outputs), self.network.arm_shares[1:, np.newaxis]
        if self._effect_model is None:
            targets = self.family.mean_target(logits)
        else:
            columns = _wide_columns(self.family, features, network_outputs[:, :1], *propensities)
            level, effects = self._effect_model(columns, logits, member_weights)
            targets = level - tf.matmul(effects, shares) + tf.pad(effects, [[0, 0], [1, 0]])
        outcomes = self.family.shift + self.family.scale * targets
        return dict(zip((OUTCOMES, PROPENSITIES), [outcomes, *propensities], strict=False))

    def _propensities(
        self, features: tf.Tensor | None, network_logits: tf.Tensor, member_weights: tf.Tensor | None
    ) -> tf.Tensor:
        """Return propensities by [row, arm], given the networks' logits of the `continuation_labels`."""
        if not self._propensity_models:
            return continuation_propensities(PROPENSITY_FAMILY.mean(network_logits))
        passes = [
            model.average(model(_wide_columns(PROPENSITY_FAMILY, features, logit), logit, member_weights))
            for model, logit in zip(
                self._propensity_models, tf.split(network_logits, len(self._propensity_models), 1), strict=True
            )
        ]
        return continuation_propensities(tf.concat(passes, axis=1))

    def _fit_wide_models(self) -> None:
        """Fit any propensity models, and then the effect model, to a sample of the rows.

        The propensities are forced into the sparse regression's baseline. Shrinking a confounder away then biases the
        effect less (Hahn, Murray and Carvalho 2020).
        """
        network, design_matrix = self.network, self.network.backbone.design_matrix
        limit = min(MAX_WIDE_SAMPLE_ROWS, MAX_WIDE_SAMPLE_VALUES // sum(design_matrix.block_widths))
        sample = self._sample[:limit] if len(self._sample) == self._rows else self._shards.sample(self._rng, limit)
        by_block = [self._wide_inputs(block) for block in tensor_blocks(sample)]
        features, network_outputs, *propensity_logits = (np.vstack(parts) for parts in zip(*by_block, strict=True))
        features, basis = features.T, RidgeBasis(features.T, design_matrix.block_widths)
        design = to_tensors(sample.select([prepared.ARM, prepared.WEIGHT, prepared.PROPENSITY, prepared.FOLD]))
        arm, fold, arms = design[prepared.ARM].numpy(), design[prepared.FOLD].numpy(), len(network.arm_shares)
        weight = design_weights(design, network.arm_shares).numpy()

        def training_data(
            family: OutcomeFamily, inputs: list[np.ndarray], target: np.ndarray, included: np.ndarray, group: np.ndarray
        ) -> WideTrainingData:
            """Return the `included` rows, with `group` as the arm, given the inputs of `_wide_columns`."""
            residuals = included * weight * np.asarray(family.gradient(target, inputs[0][:, 0]))
            return WideTrainingData(
                family,
                _wide_columns(family, features, *inputs).numpy(),
                design_matrix.block_widths,
                arms=arms if group.any() else 1,
                arm=group,
                target=target,
                weight=included * weight,
                members=self.members,
                member=fold % self.members,
                design_effect=estimate_design_effect(residuals, group, fold, self._manifest.rows_a_unit),
            )

        # Under the design weights, a row's propensities are the shares of the arms that its stratum has.
        propensities, inputs = network.arm_shares * stratum_arms(sample, arms), [network_outputs[:, :1]]
        if propensity_logits:
            reached, passed = (labels.numpy().T for labels in continuation_labels(arm, arms))
            for step, logit in enumerate(np.hsplit(propensity_logits[0], arms - 1)):
                data = training_data(PROPENSITY_FAMILY, [logit], passed[step], reached[step], np.zeros_like(arm))
                self._propensity_models.append(StackedRegression(data, basis, logit, self._rng))
            passes = [model.average(model.out_of_fold) for model in self._propensity_models]
            propensities = continuation_propensities(tf.concat(passes, axis=1)).numpy()
            inputs.append(propensities)
        target = self.family.to_target(sample[prepared.OUTCOME].to_numpy())
        data = training_data(self.family, inputs, target, np.ones_like(weight), arm).reweighted_by_variance()
        propensities = (propensities / propensities.sum(axis=1, keepdims=True)).astype(np.float32)
        logits = network.arm_logits(network_outputs).numpy()
        self._effect_model = StackedEffects(data, basis, logits, propensities, self._rng)

    def _wide_inputs(self, rows: TensorBatch) -> list[tf.Tensor]:
        """Return the rows' design matrix, and the outputs of the networks that did not train on them."""
        member_weights = out_of_fold_weights(rows[prepared.FOLD], self.members)
        out_of_fold = [mix_members(output, member_weights) for output in self.network(rows)]
        return [self.network.backbone.design_matrix(rows), *out_of_fold]

    def _fit_residual_ridge(self) -> None:
        """Fit the ridge regression to the residuals that each member's predictions leave on all sampled rows."""
        rows, residuals = to_tensors(self._sample), []
        outcome, arm = rows[prepared.OUTCOME].numpy(), rows[prepared.ARM].numpy()
        for member in range(self.members):
            blocks = tensor_blocks(self._sample)
            predicted = np.vstack(
                [self.predict(block, tf.fill([row_count(block)], member))[OUTCOMES] for block in blocks]
            )
            residuals.append(outcome - predicted[np.arange(len(arm)), arm])
        arms = len(self.network.arm_shares)
        self._residual_ridge = ResidualRidge(rows, np.array(residuals), arms, self._manifest.tokens)


def _wide_columns(family: OutcomeFamily, features: tf.Tensor, level: tf.Tensor, *propensities: tf.Tensor) -> tf.Tensor:
    """Return `WideTrainingData.columns`. The networks' level is by [row, 1], and any propensities by [row, arm]."""
    others = [level, *(by_arm[:, 1:] for by_arm in propensities), family.additive_scale(level)]
    return tf.concat([features, tf.transpose(tf.concat(others, axis=1))], axis=0)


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
