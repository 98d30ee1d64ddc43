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

import dataclasses
import math

import numpy as np
import tensorflow as tf
from threadpoolctl import threadpool_limits

from liftline import storage
from liftline.artifacts import prepared
from liftline.artifacts.prepared import FITTED_SPLITS, EpochLosses
from liftline.trainer.distribution import current_group
from liftline.trainer.uplift.data import (
    ShardReader,
    TensorBatch,
    mix_members,
    out_of_fold_weights,
    row_count,
    tensor_blocks,
    to_tensors,
)
from liftline.trainer.uplift.deep import PROPENSITY_FAMILY, DeepEnsemble, continuation_labels, continuation_propensities
from liftline.trainer.uplift.export import (
    OUTCOMES,
    PREDICTED,
    PROPENSITIES,
    PUBLISHED_PROPENSITIES,
    cross_fitting_function,
)
from liftline.trainer.uplift.family import OutcomeFamily
from liftline.trainer.uplift.loop import EpochCallback, TrainingPlan, choose_batch_size, fit_network
from liftline.trainer.uplift.residual_ridge import ResidualRidge
from liftline.trainer.uplift.warm_start import DistillationTargets
from liftline.trainer.uplift.wide.model import StackedEffects, StackedRegression
from liftline.trainer.uplift.wide.sample import MAX_SAMPLE_VALUES, WideSample, wide_columns

# The number of steps and the learning rate up to `BASE_ROWS` rows. More rows get more steps, and gentler ones.
BASE_STEPS = 1000
BASE_LEARNING_RATE = 0.01
BASE_ROWS = 200_000
MIN_STEPS_PER_EPOCH = 48
PATIENCE_STEPS = 250

LARGE_DATA_MEMBERS = 2  # which divides the number of folds

MAX_WIDE_SAMPLE_ROWS = 600_000  # the wide part's sample is held in memory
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

    Attributes:
        suggested_targets: After the cold fit of a warm start, the targets with which to fit again, if that is worth it.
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
        self._rows = manifest.fitted_rows
        self._may_distil = manifest.warm and not distillation
        self._shards = fitted_shards(source, distillation)
        self._sample = self._shards.sample(rng)
        outcomes = self._sample[prepared.OUTCOME].to_numpy()
        self.family = distillation.family if distillation else OutcomeFamily.infer(outcomes, manifest.card.binary)
        is_large = self._rows >= prepared.MAX_CROSS_FITTED_ROWS and not manifest.card.cross_fitted
        self.members = LARGE_DATA_MEMBERS if is_large else prepared.CROSS_FITTED_MEMBERS
        self.network = DeepEnsemble(to_tensors(self._sample), manifest, self.family, self.members)
        self._effect_model: StackedEffects | None = None
        self._propensity_models: list[StackedRegression] = []  # one for each arm but the last
        self._residual_ridge: ResidualRidge | None = None
        self.suggested_targets: DistillationTargets | None = None

    def fit(self, max_epochs: int, on_epoch: EpochCallback) -> list[EpochLosses]:
        """Fit all stages, and return the losses of the networks' epochs."""
        history = fit_network(self.network, self._shards, self._sample, self._plan(max_epochs), self._rng, on_epoch)
        if current_group().is_chief:  # the other stages take no gradient steps
            if self._rows <= max(MAX_ROWS_FOR_WIDE, MAX_UNITS_FOR_WIDE * self._manifest.rows_a_unit):
                with threadpool_limits(1, "blas"):  # the matrices are small, and its threads would fight TensorFlow's
                    self._fit_wide_models()
            if self._manifest.card.observational:
                self._fit_residual_ridge()
        if self._may_distil and (targets := self._distillation_targets()).teacher_weight:
            self.suggested_targets = targets
        del self._shards, self._sample  # a fitted model may outlive the files, and needs none of their rows
        return history

    def predict(self, rows: TensorBatch, folds: tf.Tensor | None) -> dict[str, tf.Tensor]:
        """Return the outputs that `UpliftEstimator.predict` describes."""
        features = tf.transpose(self.network.backbone.design_matrix(rows)) if self._effect_model else None
        by_member = self.network.call_unstacked(rows)
        published = self._combine(features, by_member, None).values()
        predictions = dict(zip((PREDICTED, PUBLISHED_PROPENSITIES), published, strict=False))
        if folds is None:
            return predictions
        member_weights = out_of_fold_weights(folds, self.members)
        predictions |= self._combine(features, by_member, member_weights)
        if self._residual_ridge is not None:
            predictions[OUTCOMES] += self._residual_ridge(rows, member_weights)
        return predictions

    def _distillation_targets(self) -> DistillationTargets:
        """Estimate what the earlier model of a warm start can add to this cold fit.

        Only the chief has the whole fit, so it sends its estimates to the other workers.
        """
        group, estimates = current_group(), np.zeros(3)
        if group.is_chief:
            card = dataclasses.replace(self._manifest.card, guardrails=())  # those are fitted later
            manifest = dataclasses.replace(self._manifest, card=card)
            cold = cross_fitting_function(self, manifest, to_tensors(self._sample[:1]))(self._sample)[OUTCOMES]
            targets = DistillationTargets.estimate(self._sample, cold, self.network.arm_shares, self.family)
            estimates = np.array([targets.teacher_weight, targets.scale, targets.shift])
        return DistillationTargets(self.family, *group.all_reduce(estimates).tolist())

    def _plan(self, max_epochs: int) -> TrainingPlan:
        growth = math.sqrt(max(self._rows / BASE_ROWS, 1))
        batch_size = choose_batch_size(self._rows, max(MIN_STEPS_PER_EPOCH, math.isqrt(self._rows) // 3))
        epochs = min(max_epochs, max(round(BASE_STEPS * growth * batch_size / self._rows), 1))
        plan = TrainingPlan(self._rows, batch_size, BASE_LEARNING_RATE / math.sqrt(growth), epochs, PATIENCE_STEPS)
        return plan.with_larger_batches() if self.network.backbone.embed is None else plan  # embeddings need the steps

    def _combine(
        self, features: tf.Tensor | None, by_member: list[tf.Tensor], member_weights: tf.Tensor | None
    ) -> dict[str, tf.Tensor]:
        """Return `OUTCOMES` and any `PROPENSITIES`, from the design matrix by [column, row] and the networks' outputs.

        They are those of the published model or, given `out_of_fold_weights`, of each row's member.
        """
        network_outputs, *propensity_logits = (mix_members(output, member_weights) for output in by_member)
        propensities = [self._propensities(features, logits, member_weights) for logits in propensity_logits]
        logits = self.network.arm_logits(network_outputs)
        if self._effect_model is None:
            outcomes = self.family.mean(logits)
        else:
            columns = wide_columns(self.family, features, network_outputs[:, :1], *propensities)
            outcomes = self._effect_model.outcomes(columns, logits, member_weights)
        return dict(zip((OUTCOMES, PROPENSITIES), [outcomes, *propensities], strict=False))

    def _propensities(
        self, features: tf.Tensor | None, network_logits: tf.Tensor, member_weights: tf.Tensor | None
    ) -> tf.Tensor:
        """Return propensities by [row, arm], given the networks' logits of the `continuation_labels`."""
        if not self._propensity_models:
            return continuation_propensities(PROPENSITY_FAMILY.mean(network_logits))
        passes = [
            model.average(model(wide_columns(PROPENSITY_FAMILY, features, logit), logit, member_weights))
            for model, logit in zip(
                self._propensity_models, tf.split(network_logits, len(self._propensity_models), 1), strict=True
            )
        ]
        return continuation_propensities(tf.concat(passes, axis=1))

    def _fit_wide_models(self) -> None:
        """Fit any propensity models, and then the effect model, to a sample of the rows."""
        network, widths = self.network, self.network.backbone.design_matrix.block_widths
        limit = min(MAX_WIDE_SAMPLE_ROWS, MAX_SAMPLE_VALUES // sum(widths))
        rows = self._sample[:limit] if len(self._sample) == self._rows else self._shards.sample(self._rng, limit)
        by_block = [self._wide_inputs(block) for block in tensor_blocks(rows)]
        features, network_outputs, *propensity_logits = (np.vstack(parts) for parts in zip(*by_block, strict=True))
        sample, arms = WideSample(rows, features.T, widths, self._manifest, self.members), len(network.arm_shares)

        propensities = None
        if propensity_logits:
            (reached, passed), passes = (labels.numpy().T for labels in continuation_labels(sample.arm, arms)), []
            for step, logit in enumerate(np.hsplit(propensity_logits[0], arms - 1)):
                data = sample.training_data(PROPENSITY_FAMILY, [logit], passed[step], reached[step])
                model, out_of_fold = StackedRegression.fit(data, sample.basis, logit, self._rng)
                self._propensity_models.append(model)
                passes.append(model.average(out_of_fold))
            propensities = continuation_propensities(tf.concat(passes, axis=1)).numpy()
        first = network_outputs[:, :1], network.arm_logits(network_outputs).numpy()
        self._effect_model = sample.fit_effects(self.family, prepared.OUTCOME, first, propensities, self._rng)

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


def fitted_shards(source: str, distillation: DistillationTargets | None) -> ShardReader:
    """Return the training and validation rows of a prepared folder, with any warm start's targets as the outcome."""
    return ShardReader(*(storage.join(source, split) for split in FITTED_SPLITS), transform=distillation)
