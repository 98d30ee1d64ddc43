"""The kinds of training task, and the files in which a task reports back.

The launcher imports this too, so it loads no TensorFlow.
"""

import dataclasses
from typing import Any

from liftline import storage
from liftline.artifacts import click_files, impression_files, prepared
from liftline.config import options
from liftline.config.settings import RecsModelSettings, UpliftModelSettings
from liftline.errors import UsageError

# A task leaves one of these beside its model.
RESULT_FILE = "trained.json"  # the `devices` that it used, and the `result` of its kind's `train`
USAGE_ERROR_FILE = "mistake.txt"  # the message of a `UsageError`

ONE_MACHINE = "Recommendation trains on one machine, with at most one GPU"


@dataclasses.dataclass(frozen=True)
class TaskKind:
    """One product's training task.

    Attributes:
        marker: A file or folder that its prepared folder has, and that of no later kind in `TASK_KINDS`.
        module: The module with its `train(source, out, settings)`, which only the chief runs. Other workers run the
            module's `assist(source, settings)`.
        settings: The class of those settings.
        is_distributed: Whether several workers or GPUs train together. Recommenders do not: every step needs all
            factors of the other side, and sending those costs more than sharing the step saves.
    """

    marker: str
    module: str
    settings: type
    is_distributed: bool = False

    def select_options(self, command_settings: Any) -> dict[str, Any]:
        """Return those of a command's settings that bear on training."""
        return {field.name: getattr(command_settings, field.name) for field in options.fields(self.settings)}


TASK_KINDS = (
    TaskKind(prepared.MANIFEST, "liftline.trainer.uplift.task", UpliftModelSettings, is_distributed=True),
    TaskKind(impression_files.KEYS, "liftline.trainer.incremental.task", impression_files.IncrementalModelSettings),
    TaskKind(click_files.SHARDS, "liftline.trainer.recs.task", RecsModelSettings),
)


def trains_alone(settings: object) -> bool:
    """Return whether a command's settings are for a kind of task that one machine trains."""
    return any(isinstance(settings, kind.settings) for kind in TASK_KINDS if not kind.is_distributed)


def detect_task_kind(source: str) -> TaskKind:
    """Return the kind of task that the prepared folder `source` is for."""
    for kind in TASK_KINDS:
        if storage.exists(storage.join(source, kind.marker)):
            return kind
    raise UsageError(
        f"{source} holds no prepared shards. Give the `prepared` folder inside a run, which `prepare` writes."
    )
