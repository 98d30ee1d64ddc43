"""The part of a Beam job that prepares the attributes of items and users. Without any, it loads no TensorFlow."""

import tempfile
import uuid
from collections.abc import Sequence

import apache_beam as beam

from liftline import devices, storage
from liftline.recs.attributes import AttributeSource
from liftline.runtime.engine import Engine
from liftline.runtime.runners import DIRECT
from liftline.transforms.io import ReadTable


def write_attributes(
    engine: Engine, pipeline: beam.Pipeline, sources: Sequence[AttributeSource], folder: str
) -> list[beam.pvalue.AsSingleton]:
    """Add the steps that write each source's files to `folder`.

    Returns:
        Side inputs, each a dictionary of counts for run.json. A step that takes them runs once the files are there.
    """
    return [beam.pvalue.AsSingleton(_prepare(engine, pipeline, source, folder)) for source in sources]


def prepare_attributes(engine: Engine, source: AttributeSource, folder: str) -> dict[str, int]:
    """Write one source's files in a job of their own, and return its counts of rows."""
    return engine.run(lambda pipeline: _prepare(engine, pipeline, source, folder))


def _prepare(engine: Engine, pipeline: beam.Pipeline, source: AttributeSource, folder: str) -> beam.PCollection:
    from liftline.pipelines.uplift import require_tensorflow_access
    from liftline.transforms.attributes import PrepareAttributes

    require_tensorflow_access(engine, engine.work)
    devices.configure(devices.may_have_gpu())  # for the fits that follow
    # TensorFlow has fewer file systems than Beam, and workers on this machine can share its disk.
    on_disk = engine.runner.kind == DIRECT and not storage.is_local(engine.work)
    temporary = storage.join(tempfile.gettempdir() if on_disk else engine.work, f"liftline-{uuid.uuid4().hex}")
    batches = pipeline | f"Read {source.side} attributes" >> ReadTable(source.table, list(source.stored_types))
    return batches | f"Prepare {source.side} attributes" >> PrepareAttributes(source, folder, engine.work, temporary)
