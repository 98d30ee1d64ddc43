"""Fit and apply the graph of `liftline.preprocessing` with tf.Transform. This module loads TensorFlow."""

import contextlib
import functools
import operator
import tempfile
import threading
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import apache_beam as beam
import numpy as np
import pyarrow as pa
import tensorflow as tf
import tensorflow_transform as tft
import tensorflow_transform.beam as tft_beam
from tensorflow_transform.beam.common import ConstructBeamPipelineVisitor

from liftline.artifacts import prepared
from liftline.ingest.features import Feature
from liftline.preprocessing import KeyCounts, preprocess, to_plain_columns
from liftline.tensors import adapter_config
from liftline.transforms.combiners import Summarise
from liftline.transforms.parallel import MapBatches

_WorkerArguments = ConstructBeamPipelineVisitor.ExtraArgs
_building = threading.Lock()


def analyze_and_transform(
    sample: beam.PCollection,
    inputs: beam.PCollection,
    features: Sequence[Feature],
    passthrough: Sequence[pa.Field],
    folder: str,
) -> tuple[beam.PCollection, Any]:
    """Fit the graph to one collection of batches, and apply it to another.

    Args:
        sample: The batches to fit it to, in the schema of `adapter_config`.
        inputs: Those to apply it to.
        features: What they hold.
        passthrough: The fields that follow the features, and go by the graph.
        folder: For the workers' temporary files.

    Returns:
        The transformed batches, and tf.Transform's pair of the graph and its metadata.
    """
    config = adapter_config(features, passthrough)
    preprocessing_fn = functools.partial(preprocess, features=features, analyzers=_BeamAnalyzers())
    with transform_context(folder, {field.name for field in passthrough}):
        graph = (sample, config) | tft_beam.AnalyzeDataset(preprocessing_fn)
        transformed, _ = ((inputs, config), graph) | tft_beam.TransformDataset(
            exclude_outputs=[prepared.UNSEEN], output_record_batches=True
        )
    return transformed | "PlainColumns" >> MapBatches(to_plain_columns, passthrough), graph


class _BeamAnalyzers:
    """The `Analyzers` of tf.Transform, which Beam computes over the rows and the graph then holds as constants."""

    def moments(self, columns: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return tft.mean(columns, reduce_instance_dims=False), tft.var(columns, reduce_instance_dims=False)

    def vocabulary(self, keys: tf.Tensor) -> Sequence[tf.Tensor]:
        return list(
            tft.experimental.ptransform_analyzer([keys], _BuildVocabulary(), [tf.int64, tf.int32], [[None]] * 2)
        )


class _BuildVocabulary(beam.PTransform):
    """From 1-tuples of batches of keys, give the two arrays of their `KeyCounts.vocabulary`."""

    def expand(self, batches: beam.PCollection) -> tuple[beam.PCollection, ...]:
        counts = batches | "Keys" >> beam.Map(operator.itemgetter(0)) | Summarise(KeyCounts.from_keys)
        vocabulary = counts | "Rank" >> beam.Map(
            lambda total: (total or KeyCounts.from_keys(np.empty(0, np.int64))).vocabulary()
        )
        return tuple(vocabulary | f"Array {number}" >> beam.Map(operator.itemgetter(number)) for number in range(2))


@contextlib.contextmanager
def transform_context(folder: str, passthrough_keys: Collection[str]) -> Iterator[None]:
    """Act as `tft_beam.Context`, but with only the workers keeping their temporary files in `folder`.

    tf.Transform has one temporary folder for tracing the graph here and for the workers, and opens it through
    TensorFlow. That signs in to Google by itself, and cannot use the impersonated or federated credentials that
    launchers often have. Workers trace the graph again, so they need none of the launcher's files.
    """

    def for_workers(**arguments: Any) -> Any:
        return _WorkerArguments(**arguments | {"base_temp_dir": folder})

    with _building, tempfile.TemporaryDirectory() as local, tft_beam.Context(local, passthrough_keys=passthrough_keys):
        ConstructBeamPipelineVisitor.ExtraArgs = for_workers
        try:
            yield
        finally:
            ConstructBeamPipelineVisitor.ExtraArgs = _WorkerArguments
