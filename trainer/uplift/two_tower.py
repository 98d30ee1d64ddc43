"""`TwoTowerModel`, the reference network behind `--model plain`. It is built from the public Keras layers.

It estimates CATE_a(x) = mu_a(x) - mu_0(x) with a shared backbone and a tower for each arm's expected outcome mu_a,
trained on the loss of each row's own arm. That is TARNet (Shalit, Johansson and Sontag 2017, "Estimating individual
treatment effect: generalization bounds and algorithms"). Nothing shrinks the difference between the towers.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import tensorflow as tf
import tf_keras as keras

from liftline import storage
from liftline.artifacts import prepared
from liftline.artifacts.prepared import EpochLosses
from liftline.trainer.keras.layers import EmbedTokens, LogitHeads, TableDropout, Towers
from liftline.trainer.keras.losses import TrueLogitLoss, uplift_labels
from liftline.trainer.uplift.data import (
    ShardReader,
    TensorBatch,
    design_weights,
    embed_categories,
    mix_members,
    out_of_fold_weights,
)
from liftline.trainer.uplift.export import OUTCOMES, PREDICTED
from liftline.trainer.uplift.family import OutcomeFamily
from liftline.trainer.uplift.loop import EpochCallback, TrainingPlan, choose_batch_size, fit_network

BACKBONE_WIDTHS = (64, 32)
TOWER_WIDTHS = (16,)
DROPOUT_RATE = 0.1
LEARNING_RATE = 0.003
STEPS_PER_EPOCH = 100
PATIENCE_STEPS = 500


class TwoTowerModel:
    """An `UpliftEstimator` of one network, trained on the training split and stopped on the validation split.

    A cross-fitted trial needs out-of-fold scores, so it gets a network for each member, and their mean is published.
    """

    def __init__(self, source: str, manifest: prepared.Manifest, rng: np.random.Generator) -> None:
        self._source = source
        self._rows = sum(manifest.rows["train"])
        self._rng = rng
        outcomes = self._shards("train").sample(rng)[prepared.OUTCOME].to_numpy()
        self.family = OutcomeFamily.standard(outcomes, manifest.card.binary)
        self.members = prepared.CROSS_FITTED_MEMBERS if manifest.card.cross_fitted else 1
        self.network = keras.layers.Layer(name="members")
        self.network.by_member = [TwoTowerNetwork(manifest, self.family) for _ in range(self.members)]

    def fit(self, max_epochs: int, on_epoch: EpochCallback) -> list[EpochLosses]:
        """Train the networks, and return the losses of the first one's epochs."""
        batch_size = choose_batch_size(self._rows, STEPS_PER_EPOCH)
        plan = TrainingPlan(self._rows, batch_size, LEARNING_RATE, max_epochs, PATIENCE_STEPS)
        histories = []
        for member, network in enumerate(self.network.by_member):
            without = member if self.members > 1 else None
            validation = self._shards("validation", without).sample(self._rng)
            if not len(validation):  # all its few units are the member's own
                validation = self._shards("train", without).sample(self._rng)
            report = (lambda *_: None) if member else on_epoch
            histories.append(fit_network(network, self._shards("train", without), validation, plan, self._rng, report))
        return histories[0]

    def predict(self, rows: TensorBatch, folds: tf.Tensor | None) -> dict[str, tf.Tensor]:
        """Return the outputs that `UpliftEstimator.predict` describes.

        A single network has seen every fold, so its out-of-fold prediction for a row with a fold is the mean outcome.
        """
        by_member = self.family.mean(tf.stack([network(rows, training=False) for network in self.network.by_member]))
        predicted = tf.reduce_mean(by_member, axis=0)
        if folds is None:
            return {PREDICTED: predicted}
        out_of_fold = self.family.mean(tf.constant(self.family.mean_logit))
        if self.members > 1:
            out_of_fold = mix_members(by_member, out_of_fold_weights(folds, self.members))
        is_new = folds[:, tf.newaxis] == prepared.NO_FOLD
        return {PREDICTED: predicted, OUTCOMES: tf.where(is_new, predicted, out_of_fold)}

    def _shards(self, split: str, without_member: int | None = None) -> ShardReader:
        def drop_folds(rows: pa.RecordBatch) -> pa.RecordBatch:
            return rows.filter(rows[prepared.FOLD].to_numpy() % self.members != without_member)

        return ShardReader(storage.join(self._source, split), transform=None if without_member is None else drop_folds)


class TwoTowerNetwork(keras.layers.Layer):
    """The network: embeddings, a shared backbone, and a tower and a head for each arm."""

    def __init__(self, manifest: prepared.Manifest, family: OutcomeFamily) -> None:
        super().__init__(name="two_tower")
        arm_rows = np.array(manifest.rows["train"], np.float32)
        self._family = family
        self._arm_shares = arm_rows / arm_rows.sum()
        self.embed = EmbedTokens(manifest.tokens) if manifest.tokens > 1 else None
        towers = [_perceptron(TOWER_WIDTHS, seed=10 * (arm + 1)) for arm in range(len(arm_rows))]
        self.towers = Towers(_perceptron(BACKBONE_WIDTHS, seed=0), towers)
        self.heads = LogitHeads(len(arm_rows), start=family.mean_logit)

    def call(self, rows: TensorBatch, training: bool | None = None) -> tf.Tensor:
        """Return logits by [row, arm]."""
        inputs = [rows[prepared.DENSE]] if prepared.DENSE in rows else []
        if self.embed is not None:
            inputs += embed_categories(self.embed, rows)
        return self.heads(self.towers(tf.concat(inputs, axis=1), training=training))

    def loss(self, rows: TensorBatch, training: bool = False) -> tuple[tf.Tensor, float]:
        """Return the mean loss of the rows' own arms under the design weights, and a penalty of zero."""
        labels = uplift_labels(rows[prepared.ARM], self._family.to_target(rows[prepared.OUTCOME]))
        logits = self(rows, training=training)
        return TrueLogitLoss(self._family.loss)(labels, logits, design_weights(rows, self._arm_shares)), 0.0


def _perceptron(widths: Sequence[int], seed: int) -> keras.Sequential:
    layers = []
    for depth, width in enumerate(widths):
        layers += [keras.layers.Dense(width, "relu"), TableDropout(DROPOUT_RATE, seed + depth)]
    return keras.Sequential(layers)
