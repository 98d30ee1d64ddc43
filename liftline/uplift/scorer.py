"""Batch inference with an exported uplift model: from an Arrow batch of raw columns to each row's predicted CATE.

The SavedModel holds its own preprocessing, so scoring only turns columns into tensors and calls it. Importing this
module loads TensorFlow.
"""

import dataclasses
import hashlib
import pathlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import tensorflow as tf
from tfx_bsl.tfxio.tensor_adapter import TensorAdapter

from liftline import devices, storage
from liftline.artifacts import prepared
from liftline.artifacts.prepared import read_model_card
from liftline.artifacts.trial import Split, Trial
from liftline.errors import UsageError
from liftline.ingest.features import Kind, feature_number, model_inputs
from liftline.ingest.values import feature_values
from liftline.tensors import adapter_config, to_input_columns
from liftline.uplift.batches import TEST_FOLD, TrialBatch
from liftline.uplift.scores import ScoredBatch, scores_from

if TYPE_CHECKING:
    from liftline.trainer.uplift.export import RawInputModel

LETTER_CASES = (pc.utf8_lower, pc.utf8_upper, pc.utf8_title, pc.utf8_capitalize)
MAX_RECASED_ROWS = 250  # of a batch, on which other letter cases are tried
SHUFFLED_ROWS_PER_CALL = 16_000

_last_loaded: dict[tuple[Any, ...], Any] = {}


class Scorer:
    """A loaded uplift model, which is called with a batch: the plain function behind `ScoreUplift`.

    Args:
        model: The model's folder, or a model that was fitted in this process.
        trial: The trial that the model was trained on, if the batches are its rows. They are then also cross-fitted.
        gpu_worker: Whether this is a cluster's worker that was given GPUs. Anywhere else the CPU is faster.

    Attributes:
        explain: Once this is set to `Explainer.reasons`, scored batches also have their `reasons`.
    """

    def __init__(self, model: "str | RawInputModel", trial: Trial | None = None, gpu_worker: bool = False) -> None:
        self.card, self._trial = read_model_card(model) if isinstance(model, str) else model.card, trial
        self.device = devices.scoring_device(gpu_worker)
        with tf.device(self.device):
            self._model = _load(model, self.device) if isinstance(model, str) else model
        self._adapter = TensorAdapter(adapter_config(self.card.features))
        self._inputs = model_inputs(self.card.features)
        self.explain: Callable[[pa.RecordBatch, np.ndarray], pa.RecordBatch] | None = None

    def __call__(self, batch: pa.RecordBatch) -> ScoredBatch:
        """Score a batch that has the model's features, with all that the drift gates need to know of it."""
        units, folds = None, None
        if self._trial:
            units = TrialBatch.from_batch(batch, self._trial)
            folds = _folds(len(batch), units, self._trial, self.card)
        return dataclasses.replace(self.score(batch, folds, count_recased=True), units=units)

    def score(self, batch: pa.RecordBatch, folds: np.ndarray | None = None, count_recased: bool = False) -> ScoredBatch:
        """Score a batch. It is cross-fitted if the `folds` are given, and has `recased` only if that is asked for."""
        columns = self.input_columns(batch)
        outputs = self.predict(self.tensors(columns), folds)

        categorical = [feature.name for feature in self.card.features if feature.is_categorical]
        unseen, recased = {}, {}
        if categorical:
            unseen = dict(zip(categorical, np.count_nonzero(outputs[prepared.UNSEEN], axis=0).tolist(), strict=True))
        if count_recased and any(unseen.values()):
            recased = dict(zip(categorical, self._count_recased(columns, outputs[prepared.UNSEEN]), strict=True))
        cross_fitted = {name: outputs[name] for name in outputs.keys() & {"outcomes", "propensities", "guardrails"}}
        scores = scores_from(self.card, outputs)
        reasons = self.explain(columns, scores["best_arm"].indices.to_numpy()) if self.explain else None
        return ScoredBatch(batch, scores, unseen, cross_fitted, None, recased, self.card, reasons)

    def input_columns(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Return a batch's features as the model takes them."""
        return self.inputs_from_values([feature_values(batch, feature) for feature in self.card.features])

    def inputs_from_values(self, values: Sequence[pa.Array]) -> pa.RecordBatch:
        """Return the `input_columns`, given each feature's `feature_values`."""
        keys = [model_input.key for model_input in self._inputs]
        return pa.record_batch(to_input_columns(values, self.card.features), keys)

    def tensors(self, columns: pa.RecordBatch) -> dict[str, Any]:
        """Return a batch of `input_columns` as tensors."""
        return dict(self._adapter.ToBatchTensors(columns))

    def predict(self, tensors: Mapping[str, Any], folds: np.ndarray | None = None) -> dict[str, np.ndarray]:
        """Return the model's outputs. Given each row's fold, they include its out-of-fold predictions."""
        named = {model_input.name: tensors[model_input.key] for model_input in self._inputs}
        with tf.device(self.device):
            outputs = self._model(named) if folds is None else self._model.cross_fitted(named, tf.constant(folds))
        return {name: tensor.numpy() for name, tensor in outputs.items()}

    def uplifts(self, tensors: Mapping[str, Any]) -> np.ndarray:
        """Return the scores by [row, treated arm]."""
        outputs = self.predict(tensors)
        return np.column_stack([outputs[name] for name in self.card.uplift_columns.values()])

    def shuffled_changes(self, columns: pa.RecordBatch) -> Iterator[np.ndarray]:
        """Yield for each feature how far the `uplifts` of some `input_columns` move when it alone is shuffled.

        A call has a fixed cost for each column, so on wide data one takes a copy of the rows for each of many features.
        """
        rows, features = len(columns), len(self.card.features)
        before, shuffled = self.uplifts(self.tensors(columns)), np.random.default_rng(0).permutation(rows)
        copies = max(SHUFFLED_ROWS_PER_CALL // max(rows, 1), 1)
        for numbers in np.split(np.arange(features), range(copies, features, copies)):
            unmoved, changed = np.tile(np.arange(rows), len(numbers)), {}
            for key in columns.schema.names:
                is_own = np.repeat(numbers == feature_number(key), rows) if feature_number(key) in numbers else None
                changed[key] = columns[key].take(
                    unmoved if is_own is None else np.where(is_own, shuffled[unmoved], unmoved)
                )
            yield from (
                self.uplifts(self.tensors(pa.record_batch(changed))).reshape(len(numbers), *before.shape) - before
            )

    def training_moments(self) -> dict[str, tuple[float, float]]:
        """Return the mean and standard deviation of each numeric feature in training.

        The graph holds them only as constants, so they are read off the z-scores that it gives to a grid of values.
        """
        steps = np.geomspace(1e-9, 1e15, 2000)
        grid = np.concatenate([-steps[::-1], steps]).astype(np.float32)
        features = self.card.features
        batch = pa.record_batch(
            {feature.name: grid if feature.kind is Kind.NUMBER else pa.nulls(len(grid)) for feature in features}
        )
        dense = self._model.preprocessing.transform_fn(self.tensors(self.input_columns(batch)))[prepared.DENSE]
        moments, column = {}, 0
        for feature in features:
            if feature.kind is Kind.CATEGORY:
                continue
            z = dense[:, column].numpy().astype(float)
            unclipped = np.flatnonzero((z > z.min()) & (z < z.max()))
            if feature.kind is Kind.NUMBER and len(unclipped) > 1:
                deviation = float(np.ptp(grid[unclipped]) / np.ptp(z[unclipped]))
                moments[feature.name] = float(grid[unclipped[0]] - z[unclipped[0]] * deviation), deviation
            column += (feature.width or 4) if feature.kind is Kind.NUMBER_LIST else 1  # as preprocessing lays them out
        return moments

    def _count_recased(self, columns: pa.RecordBatch, unseen: np.ndarray) -> list[float]:
        """Estimate, for each categorical feature, the rows with a value that is known in another letter case.

        The vocabulary holds only hashes, so the model is asked about other spellings of some of the `unseen` rows.
        """
        rows = np.flatnonzero(unseen.any(axis=1))
        tried = rows[np.linspace(0, len(rows) - 1, min(len(rows), MAX_RECASED_ROWS)).astype(int)]
        sample = columns.take(tried)
        variants = pa.concat_batches(
            pa.record_batch([_change_case(column, case) for column in sample.columns], schema=sample.schema)
            for case in LETTER_CASES
        )
        still_unseen = self.predict(self.tensors(variants))[prepared.UNSEEN].reshape(len(LETTER_CASES), len(tried), -1)
        return list((still_unseen.min(axis=0) < unseen[tried]).mean(axis=0) * len(rows))


def _load(folder: str, device: str) -> Any:
    """Load a SavedModel, unless it is the same as the last one. A run needs its model in two stages."""
    with storage.local_copy(folder) as copy:
        try:
            files = sorted([*pathlib.Path(copy).glob("*.pb"), *pathlib.Path(copy).glob("*/*")])
            key = folder, device, *(hashlib.sha256(file.read_bytes()).digest() for file in files if file.is_file())
            if (model := _last_loaded.get(key)) is None:
                _last_loaded.clear()
                model = _last_loaded[key] = tf.saved_model.load(copy)
            return model
        except (OSError, ValueError, IndexError, tf.errors.OpError) as error:
            raise UsageError(f"The model in {folder} is damaged. Copy it whole, or train it again.") from error


def _change_case(column: pa.LargeListArray, case: Callable[[pa.Array], pa.Array]) -> pa.LargeListArray:
    """Return an input column with its text in another letter case. A numeric one is returned as it is."""
    if column.type.value_type != pa.large_binary():
        return column
    text = case(column.values.cast(pa.large_string()))
    return pa.LargeListArray.from_arrays(column.offsets, text.cast(pa.large_binary()))


def _folds(rows: int, units: TrialBatch, trial: Trial, card: prepared.ModelCard) -> np.ndarray:
    """Return the cross-fitting fold of each row. Test rows, and rows that are not in the trial, have none.

    An earlier model of all rows may have seen this trial's test units, so only its member that left those out is asked.
    """
    if card.cross_fitted and not trial.cross_fitted:
        return np.full(rows, TEST_FOLD, np.int32)
    folds = np.full(rows, prepared.NO_FOLD, np.int32)
    split, fold = units.split_and_fold(trial)
    folds[units.rows] = np.where(split == Split.TEST, prepared.NO_FOLD, fold)
    return folds
