"""Build tf.Transform's part of a pipeline without TensorFlow opening the workers' folder on the launcher."""

import contextlib
import tempfile
import threading
from collections.abc import Collection, Iterator
from typing import Any

import tensorflow_transform.beam as tft_beam
from tensorflow_transform.beam.common import ConstructBeamPipelineVisitor

_WorkerArguments = ConstructBeamPipelineVisitor.ExtraArgs
_building = threading.Lock()


@contextlib.contextmanager
def transform_context(folder: str, passthrough_keys: Collection[str]) -> Iterator[None]:
    """Like `tft_beam.Context`, but only the workers keep their temporary files in `folder`.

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
