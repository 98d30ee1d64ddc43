"""Save a trained network, behind its preprocessing, as one SavedModel that takes raw columns."""

import re
from collections.abc import Mapping
from typing import Any

import tensorflow as tf
import tf_keras as keras

from liftline import prepared
from liftline.features import model_inputs
from liftline.stored import to_json
from liftline.trainer import files
from liftline.trainer.feed import Rows, row_range
from liftline.trainer.layers import InverseLink
from liftline.trainer.outcome import Outcome

BLOCK_ROWS = 4096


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
        predicted = InverseLink(outcome.link)(_in_blocks(network, rows))
        uplifts = tf.unstack(predicted["uplift"] * outcome.scale, axis=1)
        return {
            **dict(zip(card.uplift_columns.values(), uplifts, strict=True)),
            "baseline": predicted["baseline"] * outcome.scale + outcome.shift,
            **({prepared.UNSEEN: rows[prepared.UNSEEN]} if prepared.UNSEEN in rows else {}),
        }

    model.__call__ = tf.function(predict, input_signature=[specs], autograph=False)

    def cross_fitted(columns: dict[str, Any], folds: tf.Tensor) -> dict[str, tf.Tensor]:
        outputs = model.__call__(columns)
        uplifts = [tf.zeros_like(outputs["baseline"]), *(outputs[name] for name in card.uplift_columns.values())]
        return outputs | {"outcomes": tf.transpose(tf.stack(uplifts) + outputs["baseline"])}

    folds = tf.TensorSpec([None], tf.int32)
    model.cross_fitted = tf.function(cross_fitted, input_signature=[specs, folds], autograph=False)
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    tf.saved_model.save(model, folder, signatures=_signature(model, specs), options=options)
    files.write(to_json(card), folder, prepared.MODEL_CARD)


def _in_blocks(network: keras.layers.Layer, rows: Rows) -> tf.Tensor:
    """The logits of a few blocks at a time, each small enough for the processor's cache."""
    count = tf.shape(rows.get(prepared.DENSE, rows.get(prepared.UNSEEN)))[0]
    blocks = tf.maximum(-(-count // BLOCK_ROWS), 1)

    def block(number: tf.Tensor, done: tf.TensorArray) -> tuple[tf.Tensor, tf.TensorArray]:
        start = number * BLOCK_ROWS
        logits = network(row_range(rows, start, tf.minimum(BLOCK_ROWS, count - start)), training=False)
        return number + 1, done.write(number, logits)

    empty = tf.TensorArray(tf.float32, blocks, infer_shape=False, element_shape=[None, len(network.heads.heads)])
    return tf.while_loop(lambda number, _: number < blocks, block, (0, empty), parallel_iterations=4)[1].concat()


def _signature(model: tf.Module, specs: Mapping[str, tf.TypeSpec]) -> Any:
    """For TensorFlow Serving, which takes only dense tensors with plain names."""
    flat: dict[str, tf.TensorSpec] = {}
    parts = {}
    for column, spec in specs.items():
        name = re.sub(r"^(?![a-z])", "x", re.sub(r"[^a-z0-9_]", "_", column.lower()))
        while name in flat or f"{name}_lengths" in flat:
            name += "_"
        dtypes = {name: spec.dtype} | ({f"{name}_lengths": tf.int64} if isinstance(spec, tf.RaggedTensorSpec) else {})
        flat |= {part: tf.TensorSpec([None], dtype, part) for part, dtype in dtypes.items()}
        parts[column] = list(dtypes)

    def serve(tensors: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        given = {column: [tensors[part] for part in names] for column, names in parts.items()}
        join = tf.RaggedTensor.from_row_lengths
        return model.__call__({column: join(*each) if len(each) > 1 else each[0] for column, each in given.items()})

    return tf.function(serve, input_signature=[flat], autograph=False)
