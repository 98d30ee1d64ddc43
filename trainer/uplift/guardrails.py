"""Predict the guardrails, which are other outcomes of the same trial, beside any model of the main one.

The estimand is each guardrail's CATE, E[G(a) - G(0) | X = x]. A guardrail gets the default model's regressions
(`wide/model.py`) on a sample of the rows, with a generalised linear model in the place of the networks. If the
guardrail is mostly 0, as complaints are, the sample favours its other values.

The main model's baseline and mean effect are two more features. Lists are chosen by that effect, so a harm that comes
with the benefit is found however the benefit depends on the features.
"""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import tensorflow as tf

from liftline.artifacts import prepared
from liftline.trainer.uplift.data import ShardReader, TensorBatch, out_of_fold_weights, tensor_blocks, to_tensors
from liftline.trainer.uplift.design_matrix import DesignMatrix
from liftline.trainer.uplift.export import (
    OUTCOMES,
    PREDICTED,
    PROPENSITIES,
    PUBLISHED_PROPENSITIES,
    UpliftEstimator,
    outcome_key,
)
from liftline.trainer.uplift.family import OutcomeFamily
from liftline.trainer.uplift.wide.model import StackedEffects, predict_out_of_fold
from liftline.trainer.uplift.wide.ridge import fit_ridge_glm
from liftline.trainer.uplift.wide.sample import MAX_SAMPLE_VALUES, WideSample, wide_columns
from liftline.trainer.uplift.wide.terms import WideModel

MAX_SAMPLE_ROWS = 200_000
MAX_EVENT_SHARE = 0.2  # below which a sample favours the rows with an event
SCAN_ROWS = 1 << 16
MAIN_FEATURES = 2  # the main model's baseline and mean effect, which come before the design matrix


class _Regressions(NamedTuple):
    family: OutcomeFamily
    linear: WideModel
    effects: StackedEffects


class GuardrailModel:
    """A fitted model of the outcome, whose predictions also have each guardrail's under its `outcome_key`.

    Args:
        model: The fitted model.
        shards: The rows that it was fitted to.
        manifest: Their manifest.
        rng: The source of the sample, and of the regressions' random choices.

    Attributes:
        guardrail_families: Each guardrail's link and scaling.
    """

    def __init__(
        self, model: UpliftEstimator, shards: ShardReader, manifest: prepared.Manifest, rng: np.random.Generator
    ) -> None:
        self.network, self.family, self.members = model.network, model.family, max(model.members, 2)
        self._model, self._arm_shares = model, np.array(manifest.arm_shares, np.float32)[:, np.newaxis]
        # Other runs are evaluated on test rows, and so few coefficients do not fit the noise of their training rows.
        self._is_cross_fitted = manifest.card.cross_fitted or manifest.card.observational

        self._manifest, uniform = manifest, shards.sample(rng, MAX_SAMPLE_ROWS)
        self._design_matrix = DesignMatrix(to_tensors(uniform), manifest.tokens)
        numeric, *others = self._design_matrix.block_widths
        self._widths = MAIN_FEATURES + numeric, *others
        limit = min(len(uniform), MAX_SAMPLE_VALUES // sum(self._widths))

        self._regressions = []
        for column in manifest.outcome_columns[1:]:
            outcomes, rows = uniform[column].to_numpy(), uniform[:limit]
            if limit < manifest.fitted_rows and np.mean(outcomes != 0) < MAX_EVENT_SHARE:
                event_share = (np.count_nonzero(outcomes) + 1) / len(outcomes)
                rows = case_control_sample(shards, column, event_share, limit / manifest.fitted_rows, rng)
            is_binary = all(np.isin(part[column], (0, 1)).all() for part in (uniform, rows))
            self._regressions.append(self._fit(rows, column, OutcomeFamily.infer(outcomes, is_binary), rng))
        self.guardrail_families = [regressions.family for regressions in self._regressions]

    def _fit(self, rows: pa.RecordBatch, column: str, family: OutcomeFamily, rng: np.random.Generator) -> _Regressions:
        """Fit one guardrail's regressions to a sample."""
        features, propensities = [], []
        for block in tensor_blocks(rows):
            predictions = self._model.predict(block, block[prepared.FOLD])
            features.append(self._features(block, predictions[OUTCOMES if self._model.members > 1 else PREDICTED]))
            propensities += [predictions[PROPENSITIES]] if self._manifest.card.observational else []
        sample = WideSample(rows, np.hstack(features), self._widths, self._manifest, self.members)
        start = np.full((len(rows), 1), family.mean_logit, np.float32)
        data = sample.training_data(family, [start], family.to_target(rows[column].to_numpy()))
        linear = fit_ridge_glm(data, sample.basis)
        logits = predict_out_of_fold(data, linear)
        first, estimated = (logits @ self._arm_shares, logits), np.vstack(propensities) if propensities else None
        return _Regressions(family, linear, sample.fit_effects(family, column, first, estimated, rng, from_ridge=True))

    def predict(self, rows: TensorBatch, folds: tf.Tensor | None) -> dict[str, tf.Tensor]:
        """Return the outputs that `UpliftPredictor.predict` describes."""
        main = self._model.predict(rows, folds)
        published = self._predict(rows, main[PREDICTED], main.get(PUBLISHED_PROPENSITIES), None)
        by_key = {PREDICTED: published}
        if folds is not None:
            by_key[OUTCOMES] = published
            if self._is_cross_fitted:
                member_weights = out_of_fold_weights(folds, self.members)
                by_key[OUTCOMES] = self._predict(rows, main[OUTCOMES], main.get(PROPENSITIES), member_weights)
        return main | {
            outcome_key(key, number): outcomes
            for key, by_guardrail in by_key.items()
            for number, outcomes in enumerate(by_guardrail, 1)
        }

    def _predict(
        self, rows: TensorBatch, main: tf.Tensor, propensities: tf.Tensor | None, member_weights: tf.Tensor | None
    ) -> list[tf.Tensor]:
        """Return each guardrail's expected value by [row, arm], given the `main` outcome's."""
        features, covariates, outcomes = self._features(rows, main), [] if propensities is None else [propensities], []
        for family, linear, effects in self._regressions:
            logits = linear(features, member_weights)
            columns = wide_columns(family, features, tf.matmul(logits, self._arm_shares), *covariates)
            outcomes.append(effects.outcomes(columns, logits, member_weights))
        return outcomes

    def _features(self, rows: TensorBatch, main: tf.Tensor) -> tf.Tensor:
        """Return the regressions' inputs by [column, row], given the `main` outcome's predictions by [row, arm]."""
        control = np.eye(len(self._arm_shares), 1, dtype=np.float32)
        contrasts = np.hstack([control, self._arm_shares - control])
        scaled = tf.matmul((main - self.family.shift) / self.family.scale, contrasts)
        return tf.transpose(tf.concat([scaled, self._design_matrix(rows)], axis=1))


def case_control_sample(
    shards: ShardReader, column: str, event_share: float, rate: float, rng: np.random.Generator
) -> pa.RecordBatch:
    """Return a shuffled sample of about the share `rate` of the rows, up to half of which have an event.

    An event is a value other than 0 in the `column`. Where those are rare, nearly all the information is in them. Each
    row's weight is divided by its probability of being drawn, so the regressions have the same estimand (Manski and
    Lerman 1977, "The estimation of choice probabilities from choice based samples").
    """
    of_events = min(rate / 2 / event_share, 1)
    rates, parts = np.array([(rate - of_events * event_share) / (1 - event_share), of_events], np.float32), []
    for batch in shards.unshuffled(SCAN_ROWS):
        probability = np.where(batch[column].to_numpy() == 0, *rates)
        drawn = np.flatnonzero(rng.random(len(batch), np.float32) < probability)
        weight = batch[prepared.WEIGHT].to_numpy()[drawn] * np.float32(rate) / probability[drawn]
        parts.append(batch.take(drawn).drop_columns(prepared.WEIGHT).append_column(prepared.WEIGHT, pa.array(weight)))
    rows = pa.concat_batches(parts)
    return rows.take(rng.permutation(len(rows)))
