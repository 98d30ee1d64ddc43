"""Beam transforms that score batches with an uplift model, and profile the scores for the drift gates.

TensorFlow is loaded only where a model is, so a launcher whose workers do the scoring never waits for it.
"""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import apache_beam as beam
import pyarrow as pa
from apache_beam.ml.inference.base import ModelHandler, RunInference

from liftline import storage
from liftline.artifacts.prepared import read_model_card
from liftline.artifacts.trial import Trial
from liftline.ingest.features import Feature
from liftline.transforms.combiners import Summarise
from liftline.transforms.parallel import LargeElement, worker_accelerator
from liftline.uplift.drift_profile import ProfileSample
from liftline.uplift.reasons import Explainer, Reference, read_reference
from liftline.uplift.scores import ScoredBatch

if TYPE_CHECKING:
    from liftline.uplift.scorer import Scorer


class ScoreUplift(beam.PTransform):
    """Predict every row's uplift with a trained model.

    Each worker loads the model once. It scores on the CPU, unless Dataflow's `worker_accelerator` gives it a GPU.

    Args:
        model: The `model/` folder of an uplift run.
        trial: The trial that the model was trained on, if the batches are its rows. They are then also cross-fitted.
        explain: The number of features to name for each row, as those that moved its uplift most.
        reference: The rows that a row is then compared with, if not those that the model's run has stored.
    """

    def __init__(
        self, model: str, trial: Trial | None = None, explain: int = 0, reference: Reference | None = None
    ) -> None:
        super().__init__()
        self._model, self._trial, self._explain = storage.absolute(str(model)), trial, explain
        if explain and not reference:
            reference = read_reference(self._model, read_model_card(self._model), ())
        self._reference = reference

    def expand(self, batches: beam.PCollection) -> beam.PCollection:
        """Score the batches.

        Args:
            batches: Arrow record batches that have the model's features, as raw columns.

        Returns:
            A `ScoredBatch` for each, which holds the `batch`, its `scores` and any `reasons`.
        """
        has_gpu = bool(worker_accelerator(batches.pipeline.options))
        handler = _UpliftModelHandler(self._model, self._trial, has_gpu, self._explain, self._reference)
        return batches | RunInference(handler).with_output_types(LargeElement())


class _UpliftModelHandler(ModelHandler[pa.RecordBatch, ScoredBatch, "Scorer"]):
    """Lets `RunInference` share one `Scorer` among a worker's threads."""

    def __init__(
        self, model: str, trial: Trial | None, has_gpu: bool, explain: int, reference: Reference | None
    ) -> None:
        super().__init__()
        self._model, self._trial, self._has_gpu = model, trial, has_gpu
        self._explain, self._reference = explain, reference

    def load_model(self) -> "Scorer":
        from liftline.uplift.scorer import Scorer

        scorer = Scorer(self._model, self._trial, self._has_gpu)
        if self._explain and self._reference:
            scorer.explain = Explainer(scorer, self._reference, self._explain).reasons
        return scorer

    def run_inference(
        self, batch: Sequence[pa.RecordBatch], model: "Scorer", inference_args: dict[str, Any] | None = None
    ) -> Iterable[ScoredBatch]:
        return [model(element) for element in batch]

    def batch_elements_kwargs(self) -> dict[str, int]:
        return {"min_batch_size": 1, "max_batch_size": 1}  # an element is a batch already

    def get_num_bytes(self, batch: Sequence[pa.RecordBatch]) -> int:
        return sum(element.nbytes for element in batch)  # the default pickles them to find out


class ProfileScores(beam.PTransform):
    """Sketch the distributions of the features and the scores.

    Args:
        features: The features to sketch.
        id_column: Rows that share a value of it count as one unit when the profile is redacted.
    """

    def __init__(self, features: Sequence[Feature], id_column: str | None) -> None:
        super().__init__()
        self._features, self._id_column = tuple(features), id_column

    def expand(self, scored: beam.PCollection) -> beam.PCollection:
        """Return one `DataProfile` for all the `ScoredBatch`es."""
        sample = scored | Summarise(ProfileSample.from_batch, self._features, self._id_column)
        return sample | "Sketch" >> beam.Map(ProfileSample.profile, self._features)
