"""The PTransform that prepares a trial for training, with tf.Transform. Its steps are in `uplift.preprocessing`."""

from collections.abc import Iterable, Iterator
from typing import Any

import apache_beam as beam
import numpy as np
import tensorflow_transform as tft
import tensorflow_transform.beam as tft_beam

from liftline import devices, progress, storage
from liftline.artifacts import prepared
from liftline.artifacts.checks import Checks
from liftline.artifacts.serialization import to_json
from liftline.artifacts.trial import Split
from liftline.transforms.combiners import Summarise
from liftline.transforms.io import WriteShards
from liftline.transforms.parallel import MapBatches
from liftline.transforms.preprocessing import analyze_and_transform
from liftline.transforms.uplift.scoring import ScoreUplift
from liftline.transforms.uplift.trial import TwoPasses
from liftline.uplift import preprocessing
from liftline.uplift.preprocessing import RowsToPrepare, warm_start_obstacle

_TEMPORARY = "_tft"  # the workers' folder inside the prepared one


class PrepareTrial(beam.PTransform):
    """Split a trial, fit the preprocessing to its training rows, and write shuffled shards for the trainer.

    It takes Arrow record batches and gives one `Manifest`. It makes two passes, so like `EvaluateUplift` it can be
    applied to a pair of PCollections that read the same rows twice.

    Args:
        checks: What `CheckTrial` gave for the same rows.
        folder: Where to write the shards, the tf.Transform graph and the manifest.
        start: The folder of an earlier model. If that suits the trial, each row gets its predictions for a warm start.
    """

    def __init__(self, checks: Checks, folder: str, start: str | None = None) -> None:
        super().__init__()
        self._checks, self._folder, self._start = checks, folder, start
        if start and (reason := warm_start_obstacle(start, checks)):
            progress.say(f"Training will not start from {start}: {reason}.")
            self._start = None

    def expand(self, batches: TwoPasses) -> beam.PCollection:
        """Return a collection of one `Manifest`, which is written last."""
        devices.configure(devices.gpu_suits_trial(self._checks.rows["read"]))
        first, second = batches if isinstance(batches, tuple) else (batches, batches)
        checks, trial, folder = self._checks, self._checks.trial, self._folder
        teacher_arms = len(trial.labels) if self._start else 0

        sample = first | "TrainingSample" >> MapBatches(preprocessing.analysis_inputs, checks, teacher_arms)
        if self._start:
            scored = second | "Teacher" >> ScoreUplift(self._start, trial)
            rows = scored | "Split" >> MapBatches(RowsToPrepare.from_scored, trial)
        else:
            rows = second | "Split" >> MapBatches(RowsToPrepare.from_batch, trial)
        inputs = rows | "Inputs" >> MapBatches(preprocessing.transform_inputs, checks)

        passthrough = preprocessing.passthrough_fields(checks, teacher_arms)
        temporary = storage.join(folder, _TEMPORARY)
        shard_rows, graph = analyze_and_transform(sample, inputs, checks.features, passthrough, temporary)

        written = map(beam.pvalue.AsIter, [*self._write_graph(*graph), *self._write_shards(shard_rows)])
        counts = rows | Summarise(preprocessing.count_rows, trial)
        size = shard_rows | beam.Map(preprocessing.largest_token) | beam.CombineGlobally(_largest)
        arguments = checks, beam.pvalue.AsSingleton(size), folder, bool(self._start), *written
        return counts | "Manifest" >> beam.Map(_write_manifest, *arguments)

    def _write_graph(self, saved_model: beam.PCollection, metadata: Any) -> Iterator[beam.PCollection]:
        # tf.Transform's own WriteTransformFn renames folders, and so fails for good once it is retried.
        graph_folder = storage.join(self._folder, prepared.TRANSFORM)
        metadata_folder = storage.join(self._folder, tft.TFTransformOutput.TRANSFORMED_METADATA_DIR)
        yield saved_model | "Write graph" >> beam.Map(storage.copy_folder, graph_folder)
        yield metadata | tft_beam.WriteMetadata(metadata_folder, saved_model.pipeline)

    def _write_shards(self, shard_rows: beam.PCollection) -> Iterator[beam.PCollection]:
        for split in (Split.TRAIN, Split.VALIDATION):
            name = split.name.lower()
            of_split = shard_rows | f"Only {name}" >> MapBatches(preprocessing.select_split, split)
            yield of_split | f"Write {name}" >> WriteShards(storage.join(self._folder, name))


def _largest(numbers: Iterable[int]) -> int:
    return max(numbers, default=0)


def _write_manifest(
    counts: np.ndarray, checks: Checks, vocabulary_size: int, folder: str, warm: bool, *_written: object
) -> prepared.Manifest:
    """Write the manifest and delete the temporary files. The side inputs make Beam wait for all else to be written."""
    manifest = preprocessing.build_manifest(counts, checks, vocabulary_size, warm)
    storage.write(storage.join(folder, prepared.MANIFEST), to_json(manifest))
    storage.remove(storage.join(folder, _TEMPORARY))
    return manifest
