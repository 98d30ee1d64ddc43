"""What an uplift model must provide, and the SavedModel that is made of it.

The SavedModel holds the preprocessing too, so it takes raw columns and needs only TensorFlow. It has three entries:

    model(columns)                       `baseline`, `uplift_<arm>` for each treated arm, and any `unseen` counts
    model.cross_fitted(columns, folds)   the same, with out-of-fold `outcomes` and any `propensities` by [row, arm]
    signatures["serving_default"]        the first again, on dense tensors with plain names, for TensorFlow Serving

An uplift is the effect times the card's `direction`. Each guardrail adds `effect_<guardrail>_<arm>` and
`baseline_<guardrail>`, and the second entry then has `guardrails` by [row, guardrail, arm]. Those, the baselines and
the `outcomes` are never negated.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import tensorflow as tf
import tf_keras as keras

from liftline import storage
from liftline.artifacts import prepared
from liftline.artifacts.serialization import to_json
from liftline.ingest.features import ModelInput, model_inputs
from liftline.stats.uplift.promotion import LevelShift
from liftline.trainer.uplift.data import BLOCK_ROWS, TensorBatch, row_count, slice_rows, spec_of_any_length, to_tensors
from liftline.trainer.uplift.family import OutcomeFamily
from liftline.trainer.uplift.loop import EpochCallback

INFERENCE_BLOCK_ROWS = 2048  # few enough to stay in the processor's cache
MAX_EAGER_ROWS = 50_000  # up to which a call takes less time than tracing its graph would

# The keys of a model's predictions. The last two are also outputs of the SavedModel.
PREDICTED = "predicted"
PUBLISHED_PROPENSITIES = "published_propensities"  # on observational data, those that go with `PREDICTED`
OUTCOMES = "outcomes"
PROPENSITIES = "propensities"


def outcome_key(key: str, number: int) -> str:
    """Return the key of `PREDICTED` or `OUTCOMES` for the outcome, which has the number 0, or for a guardrail."""
    return f"{key}_{number}" if number else key


class UpliftPredictor(Protocol):
    """A fitted uplift model, which can be exported."""

    network: keras.layers.Layer  # holds all TensorFlow variables that `predict` reads

    def predict(self, rows: TensorBatch, folds: tf.Tensor | None) -> dict[str, tf.Tensor]:
        """Predict each row's outcome in every arm. It must be traceable by `tf.function`.

        Returns:
            Tensors by [row, arm]. `PREDICTED` has the best predictions, from which the scores are made. If the rows'
            `folds` are given, `OUTCOMES` and any `PROPENSITIES` have predictions that were fitted without those folds.
        """


class UpliftEstimator(UpliftPredictor, Protocol):
    """A model that `--model` can name. Its constructor takes the prepared folder, its manifest and a NumPy generator.

    It serves `--observational` only if it sets `estimates_propensities = True`, and then predicts propensities.
    """

    family: OutcomeFamily
    members: int  # the fits that make the out-of-fold predictions. A row's member is its fold modulo this

    def fit(self, max_epochs: int, on_epoch: EpochCallback) -> list[prepared.EpochLosses]:
        """Fit the model, calling `on_epoch` after each epoch, and return the epochs' losses."""


def cross_fitting_function(
    model: UpliftPredictor, manifest: prepared.Manifest, example: TensorBatch
) -> Callable[[pa.RecordBatch], dict[str, np.ndarray]]:
    """Return a function that gives all of a model's predictions for prepared rows like the `example`.

    It runs as a graph if the manifest counts enough rows to pay for tracing one.
    """

    def predict(rows: TensorBatch) -> dict[str, tf.Tensor]:
        return _predict_in_blocks(model, rows, manifest.card)

    call = predict
    if manifest.fitted_rows > MAX_EAGER_ROWS:
        specs = {name: spec_of_any_length(tensor) for name, tensor in example.items()}
        call = tf.function(predict, autograph=False).get_concrete_function(specs)
    return lambda batch: {name: tensor.numpy() for name, tensor in call(to_tensors(batch)).items()}


class RawInputModel:
    """A fitted model behind its preprocessing. It is called like the SavedModel that `export_model` makes of it.

    Args:
        model: The fitted model.
        card: What it takes and gives.
        preprocessing: A module whose `transform_fn` turns raw tensors into prepared rows, as tf.Transform's does.

    Attributes:
        specs: The type of each raw column's tensor, by name.
    """

    def __init__(self, model: UpliftPredictor, card: prepared.ModelCard, preprocessing: tf.Module) -> None:
        self.model, self.card, self.preprocessing = model, card, preprocessing
        self._inputs = model_inputs(card.features)
        self.specs = {column.name: _input_spec(column) for column in self._inputs}
        self._graphs = _graph_functions(self.predict, self.specs)

    def __call__(self, columns: dict[str, Any]) -> dict[str, tf.Tensor]:
        """Return the scores of raw columns."""
        return self._graphs[0](columns) if _are_many(columns) else self.predict(columns)

    def cross_fitted(self, columns: dict[str, Any], folds: tf.Tensor) -> dict[str, tf.Tensor]:
        """Return the scores of raw columns, and their out-of-fold predictions."""
        return (self._graphs[1] if _are_many(columns) else self.predict)(columns, folds)

    def predict(self, columns: dict[str, Any], folds: tf.Tensor | None = None) -> dict[str, tf.Tensor]:
        """Return what either of those does, eagerly or inside a graph."""
        rows = self.preprocessing.transform_fn({column.key: columns[column.name] for column in self._inputs})
        unseen = {prepared.UNSEEN: rows.pop(prepared.UNSEEN)} if prepared.UNSEEN in rows else {}
        outputs = _predict_in_blocks(self.model, rows if folds is None else rows | {prepared.FOLD: folds}, self.card)
        card, numbers = self.card, range(1, len(self.card.guardrails) + 1)
        scores = _name_effects(outputs.pop(PREDICTED), "baseline", card.uplift_columns, card.direction)
        for number, name in zip(numbers, card.guardrails, strict=True):
            predicted = outputs.pop(outcome_key(PREDICTED, number))
            scores |= _name_effects(predicted, prepared.GUARDRAIL_BASELINE.format(name), card.guardrail_columns(name))
        if card.guardrails and folds is not None:
            outputs["guardrails"] = tf.stack([outputs.pop(outcome_key(OUTCOMES, number)) for number in numbers], axis=1)
        return scores | unseen | outputs


def _name_effects(outcomes: tf.Tensor, baseline: str, names: Mapping[str, str], sign: int = 1) -> dict[str, tf.Tensor]:
    """Return the control's outcome and each treated arm's effect times `sign`, given outcomes by [row, arm]."""
    control, *treated = tf.unstack(outcomes, axis=1)
    effects = (outcome - control if sign > 0 else control - outcome for outcome in treated)
    return dict(zip(names.values(), effects, strict=True)) | {baseline: control}


def _input_spec(column: ModelInput) -> tf.TypeSpec:
    """Return the type of a raw input's tensor."""
    dtype = tf.string if column.text else tf.float32
    return tf.RaggedTensorSpec([None, None], dtype) if column.ragged else tf.TensorSpec([None], dtype)


def export_model(model: RawInputModel, folder: str) -> None:
    """Write `model` as a SavedModel, with its card."""
    module = tf.Module()
    module.preprocessing = model.preprocessing
    # Only the weights are attached, not the layers: saving those traces each of them several times over.
    module.weights = list(model.model.network.weights)
    _save(module, model.predict, model.specs, model.card, folder)


def recalibrate(source: str, folder: str, card: prepared.ModelCard, shift: LevelShift) -> None:
    """Write the SavedModel in `source` to `folder` with its predictions shifted, and its ranking unchanged.

    The shift is of the outcome times the card's `direction`. Both folders must be local.
    """
    loaded, module = tf.saved_model.load(source), tf.Module()
    # A model that was recalibrated before gains a step, so that wrappers do not nest.
    module.network = getattr(loaded, "network", loaded)
    earlier_steps = loaded.steps.numpy() if module.network is not loaded else ()
    steps = np.array([*earlier_steps, np.array([shift.by, shift.above])], np.float32)
    module.steps = tf.Variable(steps, trainable=False)

    def apply_steps(baseline: tf.Tensor, uplifts: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        for by, above in steps:
            baseline += card.direction * by[0]
            baseline = tf.clip_by_value(baseline, 0, 1) if card.binary else baseline
            uplifts += tf.where(uplifts >= above[1:], by[1:], 0.0)
        return baseline, uplifts

    def predict(columns: dict[str, Any], folds: tf.Tensor | None = None) -> dict[str, tf.Tensor]:
        outputs = dict(module.network(columns) if folds is None else module.network.cross_fitted(columns, folds))
        names = list(card.uplift_columns.values())
        outputs["baseline"], uplifts = apply_steps(outputs["baseline"], tf.stack([outputs[name] for name in names], 1))
        if folds is not None:
            control = outputs[OUTCOMES][:, :1]
            control, shifted = apply_steps(control, card.direction * (outputs[OUTCOMES][:, 1:] - control))
            outputs[OUTCOMES] = tf.concat([control, control + card.direction * shifted], 1)
        return outputs | {name: uplifts[:, arm] for arm, name in enumerate(names)}

    (specs,), _ = module.network.__call__.concrete_functions[0].structured_input_signature
    _save(module, predict, specs, card, folder)


def _save(
    module: tf.Module, predict: Callable[..., Any], specs: Mapping[str, Any], card: prepared.ModelCard, folder: str
) -> None:
    """Write a SavedModel and its card. `predict` takes the columns of `specs`, and optionally the rows' folds."""
    module.__call__, module.cross_fitted = _graph_functions(predict, specs)
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    tf.saved_model.save(module, folder, signatures=_serving_signature(module, specs), options=options)
    storage.write(storage.join(folder, prepared.MODEL_CARD), to_json(card))


def _graph_functions(predict: Callable[..., Any], specs: Mapping[str, Any]) -> tuple[Any, Any]:
    """Return `predict` as a graph function of the columns, and as one of the columns and the folds."""
    folds_spec = tf.TensorSpec([None], tf.int32)
    return (
        tf.function(lambda columns: predict(columns), input_signature=[specs], autograph=False),
        tf.function(predict, input_signature=[specs, folds_spec], autograph=False),
    )


def _are_many(columns: Mapping[str, Any]) -> bool:
    return bool(next(iter(columns.values())).shape[0] > MAX_EAGER_ROWS)


def _predict_in_blocks(model: UpliftPredictor, rows: TensorBatch, card: prepared.ModelCard) -> dict[str, tf.Tensor]:
    """Predict any number of rows, a few blocks of `INFERENCE_BLOCK_ROWS` at a time."""
    keys = (PREDICTED, OUTCOMES) if prepared.FOLD in rows else (PREDICTED,)
    names = [outcome_key(key, number) for key in keys for number in range(1 + len(card.guardrails))]
    names += [PROPENSITIES] if card.observational and prepared.FOLD in rows else []
    if tf.executing_eagerly() and row_count(rows) <= BLOCK_ROWS:
        outputs = model.predict(rows, rows.get(prepared.FOLD))
        return {name: outputs[name] for name in names}

    count = row_count(rows)
    blocks = tf.maximum(-(-count // INFERENCE_BLOCK_ROWS), 1)

    def body(number: tf.Tensor, results: list[tf.TensorArray]) -> tuple[tf.Tensor, list[tf.TensorArray]]:
        start = number * INFERENCE_BLOCK_ROWS
        block = slice_rows(rows, start, tf.minimum(INFERENCE_BLOCK_ROWS, count - start))
        outputs = model.predict(block, block.get(prepared.FOLD))
        return number + 1, [array.write(number, outputs[name]) for name, array in zip(names, results, strict=True)]

    shape = [None, len(card.labels)]
    empty = [tf.TensorArray(tf.float32, blocks, infer_shape=False, element_shape=shape) for _ in names]
    _, results = tf.while_loop(lambda number, _: number < blocks, body, (0, empty), parallel_iterations=4)
    return {name: array.concat() for name, array in zip(names, results, strict=True)}


def _serving_signature(module: tf.Module, specs: Mapping[str, tf.TypeSpec]) -> Any:
    """Wrap the model for TensorFlow Serving, which takes only dense tensors with plain names.

    A ragged column becomes two inputs: its values, and its row lengths under `<name>_lengths`.
    """
    dense_specs: dict[str, tf.TensorSpec] = {}
    inputs_of_column = {}
    for column, spec in specs.items():
        name = re.sub(r"^(?![a-z])", "x", re.sub(r"[^a-z0-9_]", "_", column.lower()))
        while name in dense_specs or f"{name}_lengths" in dense_specs:
            name += "_"
        dtypes = {name: spec.dtype} | ({f"{name}_lengths": tf.int64} if isinstance(spec, tf.RaggedTensorSpec) else {})
        dense_specs |= {part: tf.TensorSpec([None], dtype, part) for part, dtype in dtypes.items()}
        inputs_of_column[column] = list(dtypes)

    def serve(tensors: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        columns = {}
        for column, names in inputs_of_column.items():
            values, *lengths = (tensors[name] for name in names)
            columns[column] = tf.RaggedTensor.from_row_lengths(values, *lengths) if lengths else values
        return module.__call__(columns)

    return tf.function(serve, input_signature=[dense_specs], autograph=False)
