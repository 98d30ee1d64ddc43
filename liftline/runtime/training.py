"""Launch the training task where `--trainer` says. Wherever that is, its results come back as files."""

import contextlib
import ctypes
import dataclasses
import os
from typing import Any, Generic, TypeVar

import pyarrow as pa
import pydantic

from liftline import progress, storage
from liftline.config.settings import TrainerSettings
from liftline.devices import GPUS_VARIABLE, NVIDIA_DRIVER, check_gpus
from liftline.errors import Failure, UsageError
from liftline.runtime.vertex_job import VertexJob
from liftline.trainer.kinds import ONE_MACHINE, RESULT_FILE, USAGE_ERROR_FILE, detect_task_kind, trains_alone

T = TypeVar("T")


class _TaskOutput(pydantic.BaseModel, Generic[T]):
    """The file that a task writes last."""

    devices: str
    result: T


def check(out: str, options: TrainerSettings) -> list[str]:
    """Raise what would keep a run in `out` from training, and return the lines for a plan. It contacts nothing."""
    if options.trainer == "local":
        if options.checkpoints and not all(map(storage.is_local, (out, options.checkpoints))):
            raise UsageError("With --trainer local, --checkpoints and the run must both be local folders.")
        return ["Training: on this machine"]
    job, notes = _vertex_job(options)
    lines = [f"Training: on {job}", *notes]
    for folder in filter(job.unreachable, filter(None, (out, options.checkpoints))):
        if not options.dry_run:
            raise UsageError(f"Vertex AI cannot reach {folder}. Use a folder in gs://, or --trainer local.")
        lines.append(f"Note: Vertex AI cannot reach {folder}.")
    return lines


def check_access(options: TrainerSettings) -> None:
    """Raise unless the GPUs that this machine should have are found, and any Vertex AI lets this user in."""
    # Looking for a GPU takes seconds. Where one is likely to be found, that waits until there is work for it.
    if not os.path.exists(NVIDIA_DRIVER) or GPUS_VARIABLE in os.environ:
        check_gpus()
    if options.trainer == "vertex":
        from liftline.runtime import vertex_client  # Google's library is slow to load

        vertex_client.check_access(VertexJob(options))


def train(prepared: str, out: str, options: TrainerSettings, result_type: Any) -> Any:
    """Train the model that a folder was `prepared` for, into `out`, and return what the task reports."""
    if options.trainer == "local":
        _train_locally(prepared, out, options)
    else:
        _train_on_vertex(prepared, out, options)
    path = storage.join(out, RESULT_FILE)
    if not storage.exists(path):
        raise Failure(f"Training ended without writing {path}. See its logs.")
    output = _TaskOutput[result_type].model_validate_json(storage.read(path))
    if options.trainer != "local":
        progress.say(f"Trained on {output.devices}.")
    return output.result


def _train_locally(prepared: str, out: str, options: TrainerSettings) -> None:
    """Run the task in this process, on local folders, since TensorFlow lacks Beam's file systems and options."""
    from liftline.trainer import task

    _release_freed_memory()
    readable = contextlib.nullcontext(prepared) if storage.is_local(prepared) else storage.local_copy(prepared)
    with readable as local_prepared, storage.written_locally(out) as local_out, task.choose_devices(prepared):
        progress.say(f"Training on this machine, with {task.describe_devices(detect_task_kind(prepared))}.")
        task.train(local_prepared, local_out, options, _checkpoint_folder(options))


def _release_freed_memory() -> None:
    """Return to the system what the Beam job's threads have freed, and Arrow's allocator and glibc's still keep."""
    pa.default_memory_pool().release_unused()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _train_on_vertex(prepared: str, out: str, options: TrainerSettings) -> None:
    from liftline.runtime import vertex_client

    check(out, options)
    (job, notes), task_options = _vertex_job(options), detect_task_kind(prepared).select_options(options)
    task_options["checkpoints"] = _checkpoint_folder(options)
    for line in (*notes, f"Training on {job}."):
        progress.say(line)
    try:
        vertex_client.run(job, job.request(prepared, out, task_options))
    except Failure as error:
        if storage.exists(message := storage.join(out, USAGE_ERROR_FILE)):
            raise UsageError(storage.read(message).decode()) from error
        raise


def _vertex_job(options: TrainerSettings) -> tuple[VertexJob, list[str]]:
    """Return the job, without any machines that would stand idle, and notes on what was asked for in vain."""
    if not trains_alone(options):
        return VertexJob(options), []
    counts = {"--vertex-workers": options.vertex_workers, "--vertex-gpus": options.vertex_gpus}
    notes = [f"Note: {ONE_MACHINE}, so {flag} {count} gains nothing." for flag, count in counts.items() if count > 1]
    return VertexJob(dataclasses.replace(options, vertex_workers=1)), notes


def _checkpoint_folder(options: TrainerSettings) -> str | None:
    return options.checkpoints and storage.absolute(options.checkpoints)
