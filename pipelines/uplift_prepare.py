"""The job behind `uplift prepare`."""

import contextlib

from liftline import storage
from liftline.errors import UsageError
from liftline.pipelines.engine import Engine
from liftline.pipelines.runners import DIRECT
from liftline.schemas.checks import Checks
from liftline.schemas.prepared import Manifest
from liftline.transforms.tables.read import read_again
from liftline.transforms.tables.table import Table


def refuse_unreadable(engine: Engine, folder: str) -> None:
    """tf.Transform hands its graphs from step to step through TensorFlow, which has fewer file systems than Beam."""
    if engine.runner.kind != DIRECT and not (storage.is_local(folder) or folder.startswith("gs://")):
        raise UsageError(
            f"TensorFlow cannot open {folder.partition('://')[0]}:// on a cluster's workers. Put --out in gs:// or on "
            "a shared disk. DATA can stay where it is, and the finished run can be moved."
        )


def run(engine: Engine, table: Table, checks: Checks, folder: str, start: str | None) -> Manifest:
    from liftline.transforms.uplift.prepare import PrepareTrial  # TensorFlow loads only once the trial is found sound

    columns = [*checks.trial.columns, *(feature.name for feature in checks.features)]
    with storage.written_locally(folder) if engine.runner.kind == DIRECT else contextlib.nullcontext(folder) as near:
        return engine.run(lambda job: read_again(job, table, columns) | PrepareTrial(checks, near, start))
