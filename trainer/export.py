"""Save a trained network, behind its preprocessing, as one SavedModel that takes raw columns."""

import os
from typing import Any

import tensorflow as tf
import tf_keras as keras

from liftline import prepared
from liftline.features import model_inputs
from liftline.stored import to_json
from liftline.trainer.layers import InverseLink
from liftline.trainer.outcome import Outcome


def export(
    network: keras.layers.Layer, outcome: Outcome, card: prepared.ModelCard, transform: str, folder: str
) -> None:
    inputs = model_inputs(card.features)
    specs = {
        each.name: tf.RaggedTensorSpec([None, None], dtype) if each.ragged else tf.TensorSpec([None], dtype)
        for each in inputs
        for dtype in [tf.string if each.text else tf.float32]
    }
    # Only the weights are attached, not the layers: saving those traces each of them several times over.
    model = tf.Module()
    model.preprocessing, model.weights = tf.saved_model.load(transform), list(network.weights)

    def predict(columns: dict[str, Any]) -> dict[str, tf.Tensor]:
        rows = model.preprocessing.transform_fn({each.key: columns[each.name] for each in inputs})
        predicted = InverseLink(outcome.link)(network(rows, training=False))
        uplifts = tf.unstack(predicted["uplift"] * outcome.scale, axis=1)
        return {
            **dict(zip(card.uplift_columns.values(), uplifts, strict=True)),
            "baseline": predicted["baseline"] * outcome.scale + outcome.shift,
            **({prepared.UNSEEN: rows[prepared.UNSEEN]} if prepared.UNSEEN in rows else {}),
        }

    model.__call__ = tf.function(predict, input_signature=[specs], autograph=False)
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    tf.saved_model.save(model, folder, signatures=model.__call__, options=options)
    with tf.io.gfile.GFile(os.path.join(folder, prepared.MODEL_CARD), "w") as file:
        file.write(to_json(card))
