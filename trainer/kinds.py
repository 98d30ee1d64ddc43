"""The kinds of model that the training task knows. The launcher reads this too, so it loads no TensorFlow."""

import dataclasses
import os
from collections.abc import Callable
from typing import Any

from liftline import options
from liftline.errors import UsageError
from liftline.schemas import click_files, prepared, showing_files
from liftline.settings import Choosing, Training

# What a task leaves beside its model, for whoever launched it.
RESULT = "trained.json"  # the `devices` that it used, and the `result` of its kind's `train`
MISTAKE = "mistake.txt"  # instead: the message of a `UsageError`


@dataclasses.dataclass(frozen=True)
class Kind:
    """A module with `train(source, out, options)`. Of several workers, only the chief runs that.

    The others run the module's `assist(source, options)` if it has one, and work out any slopes that the chief spreads.
    """

    marker: str  # a file or folder in its prepared folder that no later kind's has
    module: str
    settings: type

    def own(self, given: Any) -> dict[str, Any]:
        """Those of a command's settings that bear on training."""
        return {field.name: getattr(given, field.name) for field in options.fields(self.settings)}


KINDS = (
    Kind(prepared.MANIFEST, "liftline.trainer.uplift", Training),
    Kind(showing_files.KEYS, "liftline.trainer.incremental.task", showing_files.Fitting),
    Kind(click_files.SHARDS, "liftline.trainer.recs.task", Choosing),
)


def kind_of(source: str, exists: Callable[[str], bool]) -> Kind:
    for kind in KINDS:
        if exists(os.path.join(source, kind.marker)):
            return kind
    raise UsageError(
        f"{source} holds no prepared shards. Give the `prepared` folder inside a run, which `prepare` writes."
    )
