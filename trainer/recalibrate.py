"""Save a model again with its predictions shifted to a new level, and its ranking unchanged."""

from typing import Any

import numpy as np
import tensorflow as tf

from liftline.schemas import prepared
from liftline.stats.promotion import LevelShift
from liftline.trainer.export import OUTCOMES, save


def recalibrate(source: str, folder: str, card: prepared.ModelCard, shift: LevelShift) -> None:
    """Write to `folder` the model in `source`, followed by `shift`. Both folders are local."""
    loaded, model = tf.saved_model.load(source), tf.Module()
    # A model that was recalibrated before gains a step, so that wrappers do not nest.
    model.network = getattr(loaded, "network", loaded)
    steps = [*(loaded.steps.numpy() if model.network is not loaded else ()), np.array([shift.by, shift.above])]
    model.steps = tf.Variable(np.array(steps, np.float32), trainable=False)

    def shifted(baseline: tf.Tensor, uplifts: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        for by, above in np.array(steps, np.float32):
            baseline = tf.clip_by_value(baseline + by[0], 0, 1) if card.binary else baseline + by[0]
            uplifts += tf.where(uplifts >= above[1:], by[1:], 0.0)
        return baseline, uplifts

    def predict(columns: dict[str, Any], folds: tf.Tensor | None = None) -> dict[str, tf.Tensor]:
        outputs = dict(model.network(columns) if folds is None else model.network.cross_fitted(columns, folds))
        names = list(card.uplift_columns.values())
        outputs["baseline"], uplifts = shifted(outputs["baseline"], tf.stack([outputs[name] for name in names], 1))
        if folds is not None:
            control = outputs[OUTCOMES][:, :1]
            control, effects = shifted(control, outputs[OUTCOMES][:, 1:] - control)
            outputs[OUTCOMES] = tf.concat([control, control + effects], 1)
        return outputs | {name: uplifts[:, arm] for arm, name in enumerate(names)}

    (specs,), _ = model.network.__call__.concrete_functions[0].structured_input_signature
    save(model, predict, specs, card, folder)
