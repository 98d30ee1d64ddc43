"""Batch inference with an exported uplift model."""

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import apache_beam as beam
import numpy as np
import pyarrow as pa
import tensorflow as tf
from apache_beam.ml.inference.base import ModelHandler, RunInference
from tfx_bsl.tfxio.tensor_adapter import TensorAdapter

from liftline import devices, storage
from liftline.errors import UsageError
from liftline.schemas import prepared
from liftline.schemas.features import model_inputs
from liftline.schemas.trial import Split, Trial
from liftline.transforms.parallel import Bulk
from liftline.transforms.uplift.model_card import read_card
from liftline.transforms.uplift.tensors import adapter_config, input_columns
from liftline.transforms.uplift.units import Units


@dataclasses.dataclass(frozen=True)
class Scored:
    """A batch as it came, and row for row its scores."""

    batch: pa.RecordBatch
    scores: pa.RecordBatch
    unseen: dict[str, int]  # for each feature, the rows with a category that training did not see
    cross_fitted: dict[str, np.ndarray]  # only on a run's own rows: `outcomes` and `propensities`, by [row, arm]
    units: Units | None = None  # likewise


class ScoreUplift(beam.PTransform):
    """From record batches of raw columns to `Scored`. Each worker loads `model` once, on a GPU if it has one.

    If the rows are those of the `trial` that the model was trained on, each is also cross-fitted.
    """

    def __init__(self, model: str, trial: Trial | None = None) -> None:
        super().__init__()
        self._model, self._trial = storage.absolute(str(model)), trial

    def expand(self, batches: beam.PCollection) -> beam.PCollection:
        return batches | RunInference(_Handler(self._model, self._trial)).with_output_types(Bulk())


class Scorer:
    """A loaded model: the plain function behind `ScoreUplift`."""

    def __init__(self, model: str, trial: Trial | None = None) -> None:
        self.card, self._trial = read_card(model), trial
        own = devices.available()
        self.device = own[os.getpid() % len(own)]  # a machine's processes spread over its GPUs
        with storage.local_copy(model) as copy, tf.device(self.device):
            try:
                self._model = tf.saved_model.load(copy)
            except (OSError, ValueError, IndexError, tf.errors.OpError) as error:
                raise UsageError(f"The model in {model} is damaged. Copy it whole, or train it again.") from error
        self._adapter = TensorAdapter(adapter_config(self.card.features))
        self._inputs = model_inputs(self.card.features)

    def __call__(self, batch: pa.RecordBatch) -> Scored:
        columns = pa.record_batch(input_columns(batch, self.card.features), [each.key for each in self._inputs])
        units = Units.of(batch, self._trial) if self._trial else None
        folds = _folds(len(batch), units, self._trial) if units and self._trial else None
        outputs = self.predict(self.tensors(columns), folds)
        uplifts = {column: outputs[column] for column in self.card.uplift_columns.values()}
        by_arm = np.stack(list(uplifts.values()))
        best = by_arm.argmax(axis=0).astype(np.int8) if len(by_arm) > 1 else np.zeros(len(batch), np.int8)
        scores = {
            **uplifts,
            "uplift": by_arm.max(axis=0),
            "best_arm": pa.DictionaryArray.from_arrays(best, list(self.card.uplift_columns)),
            "baseline": outputs["baseline"],
        }
        names = [feature.name for feature in self.card.features if feature.is_categorical]
        unseen = np.count_nonzero(outputs[prepared.UNSEEN], axis=0).tolist() if names else []
        cross_fitted = {name: outputs[name] for name in outputs.keys() & {"outcomes", "propensities"}}
        return Scored(batch, pa.record_batch(scores), dict(zip(names, unseen, strict=True)), cross_fitted, units)

    def tensors(self, columns: pa.RecordBatch) -> dict[str, Any]:
        """From a batch of `input_columns`."""
        return dict(self._adapter.ToBatchTensors(columns))

    def predict(self, tensors: Mapping[str, Any], folds: np.ndarray | None = None) -> dict[str, np.ndarray]:
        named = {each.name: tensors[each.key] for each in self._inputs}
        with tf.device(self.device):
            outputs = self._model(named) if folds is None else self._model.cross_fitted(named, folds)
        return {name: tensor.numpy() for name, tensor in outputs.items()}


def _folds(rows: int, units: Units, trial: Trial) -> np.ndarray:
    folds = np.full(rows, prepared.NO_FOLD, np.int32)
    folds[units.rows] = np.where(units.split(trial) == Split.TEST, prepared.NO_FOLD, units.fold)
    return folds


class _Handler(ModelHandler[pa.RecordBatch, Scored, Scorer]):
    def __init__(self, model: str, trial: Trial | None) -> None:
        super().__init__()
        self._model, self._trial = model, trial

    def load_model(self) -> Scorer:
        return Scorer(self._model, self._trial)

    def run_inference(
        self, batch: Sequence[pa.RecordBatch], model: Scorer, inference_args: dict[str, Any] | None = None
    ) -> Iterable[Scored]:
        return [model(element) for element in batch]

    def batch_elements_kwargs(self) -> dict[str, int]:
        return {"min_batch_size": 1, "max_batch_size": 1}  # an element is a batch already

    def get_num_bytes(self, batch: Sequence[pa.RecordBatch]) -> int:
        return sum(element.nbytes for element in batch)  # the default pickles them to find out
