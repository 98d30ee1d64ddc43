"""Train any model from its prepared folder: `python -m liftline.trainer.task PREPARED OUT`.

This is the one entry point of training: in the launcher's own process, on Vertex AI and on any other cluster. Every
worker of a cluster runs the same command, and `TF_CONFIG` tells them apart. TensorFlow is loaded only by the models
that use it.
"""

import argparse
import contextlib
import importlib
import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import pydantic_core

from liftline import devices, storage
from liftline.artifacts import prepared
from liftline.artifacts.serialization import from_json
from liftline.config import options
from liftline.errors import StorageFault, UsageError
from liftline.trainer import checkpoints, distribution
from liftline.trainer.kinds import ONE_MACHINE, RESULT_FILE, TASK_KINDS, USAGE_ERROR_FILE, TaskKind, detect_task_kind

USAGE_ERROR_EXIT_CODE = 2


def train(source: str, out: str, settings: Any, checkpoint_folder: str | None = None) -> Any:
    """Train on the prepared folder `source`. Write the model to `out`, and last the `RESULT_FILE`.

    Returns:
        What the task's own `train` returns. Workers other than the chief write nothing, and return None.
    """
    kind = detect_task_kind(source)
    module, group = importlib.import_module(kind.module), distribution.current_group() if kind.is_distributed else None
    if group and not group.is_chief:
        module.assist(source, settings)
        return None
    for stale in (RESULT_FILE, USAGE_ERROR_FILE):
        storage.remove(storage.join(out, stale))
    with checkpoints.checkpointing(
        checkpoint_folder, source, kind.select_options(settings), group.size if group else 1
    ):
        result = module.train(source, out, settings)
        report = {"devices": describe_devices(kind), "result": result}
        storage.write(storage.join(out, RESULT_FILE), pydantic_core.to_json(report, indent=2, inf_nan_mode="constants"))
    return result


def choose_devices(source: str) -> contextlib.AbstractContextManager[None]:
    """Return a context in which this process trains the prepared folder `source` on the devices that suit its size."""
    if not detect_task_kind(source).is_distributed:
        return contextlib.nullcontext()  # a recommender chooses for each fit
    manifest = from_json(prepared.Manifest, storage.read(storage.join(source, prepared.MANIFEST)), source)
    return distribution.group_for_trial(sum(map(sum, manifest.rows.values())))


def describe_devices(kind: TaskKind) -> str:
    """Return what this process trains a kind of task on, in words."""
    if kind.is_distributed:
        return str(distribution.current_group())
    return "1 CPU device, and 1 GPU for large fits" if devices.may_have_gpu() else "1 CPU device"


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the task from command-line arguments. After a user's mistake, write `USAGE_ERROR_FILE` and exit with 2."""
    parser = _build_parser()
    model_options = vars(parser.parse_intermixed_args(arguments))
    source = model_options.pop("prepared")
    out = model_options.pop("out") or _output_folder(os.environ.get("AIP_MODEL_DIR", ""))
    if not out:
        parser.error("Give OUT, or set AIP_MODEL_DIR.")
    checkpoint_folder = model_options.pop("checkpoints") or os.environ.get("AIP_CHECKPOINT_DIR") or out
    try:
        with _reachable_by_tensorflow(parser, source, out, checkpoint_folder):
            kind = detect_task_kind(source)
            settings: Any = options.build_settings(kind.settings, model_options)
            if not kind.is_distributed and distribution.configured_cluster()[1]:
                print(f"{ONE_MACHINE}, so this worker has nothing to do. Start only one.", file=sys.stderr, flush=True)
                return
            with distribution.join_cluster() if kind.is_distributed else contextlib.nullcontext():
                devices.check_gpus()
                print(f"Training on {describe_devices(kind)}.", file=sys.stderr, flush=True)
                train(source, out, settings, checkpoint_folder)
    except UsageError as error:
        print(f"Error: {error}", file=sys.stderr, flush=True)
        with contextlib.suppress(StorageFault):  # the mistake may be that `out` is out of reach
            storage.write(storage.join(out, USAGE_ERROR_FILE), str(error))
        sys.exit(USAGE_ERROR_EXIT_CODE)


@contextlib.contextmanager
def _reachable_by_tensorflow(parser: argparse.ArgumentParser, *folders: str) -> Iterator[None]:
    """Exit with a message if TensorFlow, which reads and writes SavedModels by itself, cannot use a remote folder."""
    if not (remote := [folder for folder in folders if "://" in folder]):
        yield
        return
    import tensorflow as tf

    for folder in remote:
        if folder.partition("://")[0] not in tf.io.gfile.get_registered_schemes():
            parser.error(f"TensorFlow cannot open {folder}. Mount it as a local folder, or use `liftline ... train`.")
    try:
        yield
    except (tf.errors.PermissionDeniedError, tf.errors.UnauthenticatedError) as error:
        parser.error(
            f"TensorFlow was refused access: {error.message[:300]} For gs:// it cannot use impersonated or federated "
            "credentials. Give this machine's own account access, or use `liftline ... train`."
        )


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m liftline.trainer.task",
        description="Train on this machine. Uplift also uses any other workers that TF_CONFIG names.",
        epilog="It also takes the model's options, such as --model and --seed, as its `train` command does.",
        allow_abbrev=False,
    )
    parser.add_argument("prepared", help="The `prepared` folder of a run.")
    parser.add_argument("out", nargs="?", help="Where to write `model`, if not as AIP_MODEL_DIR says.")
    parser.add_argument("--checkpoints", metavar="DIR", help="If not AIP_CHECKPOINT_DIR, or else OUT.")
    # Every kind's options are declared from the start, or the value of one would be taken for OUT.
    flags = (options.cli_name(field) for kind in TASK_KINDS for field in options.fields(kind.settings))
    for flag in dict.fromkeys(flags):
        parser.add_argument(flag, help=argparse.SUPPRESS, default=argparse.SUPPRESS)
    return parser


def _output_folder(model_folder: str) -> str:
    """Return the job's own folder. Vertex AI names the `model` inside it; any other name is the folder itself."""
    parent, name = os.path.split(model_folder.rstrip("/"))
    return (parent or ".") if name == "model" else model_folder


if __name__ == "__main__":
    main()
