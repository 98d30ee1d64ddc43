"""The options that several commands share, and the models, checks and gates that they can name.

A command inherits only the groups that do something for it. The order of a class's bases sets the order of its
fields, which enters the fingerprint of a night: add new options at the end of a class.
"""

import dataclasses
import enum
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, Self

from liftline.config.options import Names, option, settings_class
from liftline.config.read_options import ReadOptions
from liftline.errors import UsageError, quote_names, suggestion

# The models that --model can name. Each is given by its path, so that listing them loads no TensorFlow.
UPLIFT_MODELS = {
    "auto": "liftline.trainer.uplift.wide_deep:WideDeepEnsemble",
    "plain": "liftline.trainer.uplift.two_tower:TwoTowerModel",
}
RECS_MODELS = {
    "exposure-mf": "liftline.trainer.recs.logistic:ExposureMF",
    "rel-mf": "liftline.trainer.recs.als:RelMF",
    "rel-mf-log": "liftline.trainer.recs.logistic:RelMFLog",
    "wmf": "liftline.trainer.recs.als:WMF",
    "expomf": "liftline.trainer.recs.als:ExpoMF",
    "ease": "liftline.trainer.recs.item_to_item:EASE",
    "rp3beta": "liftline.trainer.recs.item_to_item:RP3Beta",
    "popularity": "liftline.trainer.recs.model:Popularity",
}


DEFAULT_ETA, DEFAULT_CLIP = 0.5, 0.05
MAX_INT32 = 2**31 - 1
DATA_HELP = (
    "A file, folder or glob of Parquet, CSV, Excel, JSON Lines or other table files (see --format), "
    "a Delta or Iceberg table, or bq://PROJECT.DATASET.TABLE."
)
SEED_HELP = "Seeds the training. The split into training and test rows does not depend on it."

if TYPE_CHECKING:
    UpliftModelName = str
    RecsModelName = str
else:
    UpliftModelName = Literal[*UPLIFT_MODELS]
    RecsModelName = Literal["auto", *RECS_MODELS]


@settings_class
class ExportOptions:
    """Where else the results go, for a command that writes tables."""

    to_bigquery: str | None = option(
        "Also write each table of results, such as scores, to this BigQuery dataset. PREFIX starts their names.",
        "PROJECT.DATASET[.PREFIX]",
        default=None,
    )


@settings_class
class ExecutionSettings:
    """Where a command runs and what it shows. Every command has these."""

    overwrite: bool = option(
        "Replace earlier results once the new ones are complete, but no file that you added or edited.", default=False
    )
    runner: str = option("Where Beam runs: direct, flink, dataflow or a Beam runner's name.", "NAME", "direct")
    beam_args: Names = option("Options for Beam. On the command line they follow `--`.", default=())
    dry_run: bool = option("Build and validate the work, print the plan, and contact nothing.", default=False)
    quiet: bool = option("Show no progress.", default=False)
    verbose: bool = option("Show TensorFlow's and Beam's logs.", default=False)


@settings_class
class ReadingSettings(ExecutionSettings, ReadOptions):
    """For a command that reads the user's tables."""


@settings_class
class OutputSettings(ReadingSettings):
    """For a command that writes to a folder of the user's choice."""

    out: str = option("The folder for the results.", "DIR")


@settings_class
class TrainerSettings(ExecutionSettings):
    """Where training runs, and on what machines."""

    trainer: Literal["local", "vertex"] = option(
        "Where training runs: on this machine, or as a job on Vertex AI.", default="local"
    )
    checkpoints: str | None = option(
        "A folder for checkpoints, from which a killed `train` resumes when it is run again.", "DIR", None
    )
    vertex_project: str | None = option("The project for Vertex AI, if not Beam's --project.", "ID", None)
    vertex_region: str | None = option("The region for Vertex AI, if not Beam's --region.", "NAME", None)
    vertex_machine: str | None = option(
        "The type of each Vertex AI machine. By default it is chosen to suit the GPUs.", "TYPE", None
    )
    vertex_gpu: str | None = option(
        "The type of GPU on Vertex AI. The default is NVIDIA_L4, or NVIDIA_TESLA_T4 on an n1 machine.", "TYPE", None
    )
    vertex_gpus: int = option("The GPUs of each Vertex AI machine; 0 trains on its CPU.", "N", 1, minimum=0, maximum=16)
    vertex_workers: int = option("The Vertex AI machines that train uplift together.", "N", 1, minimum=1, maximum=256)
    vertex_image: str | None = option(
        "A container image with Liftline's libraries, which saves installing them on Vertex AI.", "URI", None
    )
    vertex_account: str | None = option("The service account to train as, if not Vertex AI's own.", "EMAIL", None)
    vertex_endpoint: str | None = option("The address of Vertex AI, if not the region's.", "URL", None)


@settings_class
class UpliftModelSettings:
    """Which uplift model to train, and for how long."""

    model: UpliftModelName = option(
        "The uplift model: auto needs no tuning, and plain is the reference two-tower network.", default="auto"
    )
    epochs: int = option(
        "The most passes over the training rows. Validation usually stops training sooner.", "N", 100, minimum=1
    )
    seed: int = option(SEED_HELP, "N", 0, minimum=0, maximum=MAX_INT32)


@settings_class
class PropensitySettings:
    """How an item's propensity, the probability that a user has seen it, follows from its popularity."""

    eta: float | None = option(
        f"An item's propensity is its popularity, relative to the most popular item's, to this power. "
        f"The default is {DEFAULT_ETA}, or a model's own. The model auto chooses its own, unless you give one.",
        "X",
        None,
        minimum=0,
        maximum=10,
    )
    clip: float | None = option(
        f"The least propensity, which bounds an item's weight. The default is {DEFAULT_CLIP}, or a model's own.",
        "X",
        None,
        minimum=0,
        maximum=1,
    )

    def eta_and_clip(self, eta: float, clip: float) -> tuple[float, float]:
        """Return the user's `eta` and `clip`, with these defaults for any that she did not give."""
        return eta if self.eta is None else self.eta, clip if self.clip is None else self.clip

    def inheriting(self, earlier: Mapping[str, Any]) -> Self:
        """Return these settings with an earlier stage's `eta` and `clip`, where none is given now."""
        unset = [name for name in ("eta", "clip") if getattr(self, name) is None]
        return dataclasses.replace(self, **{name: earlier.get(name) for name in unset})


@settings_class
class RecsModelSettings(PropensitySettings):
    """Which relevance model to train."""

    model: RecsModelName = option(
        f"The relevance model: {', '.join(RECS_MODELS)}, or auto for a blend that suits the log.", "NAME", "auto"
    )
    factors: int | None = option(
        "The most latent factors that a model has, if not its own number.", "N", None, minimum=1, maximum=1024
    )
    seed: int = option(SEED_HELP, "N", 0, minimum=0, maximum=MAX_INT32)


@settings_class
class ListLengthSettings:
    """For a command that makes or evaluates lists of items."""

    k: int = option("The number of items in each user's list.", "N", 10, minimum=1, maximum=MAX_INT32)


GATES = ("schema", "rows", "blank", "constant", "drift", "stale", "clicks")  # those that a user may overrule


class TrialCheck(enum.StrEnum):
    """The checks of a trial that `--accept` may overrule, by their titles in the report."""

    RANDOMISATION = "Randomisation"
    AFTER_TREATMENT = "Recorded after treatment"
    SHARES = "Unequal shares"
    CLUSTERS = "Clusters"
    DUPLICATES = "Duplicate rows"
    ALLOCATION = "Allocation"
    SHARED_IDS = "Ids in two arms"
    PROPENSITIES = "Propensities"
    OVERLAP = "Overlap"
    CONFOUNDING = "Confounding"

    @property
    def option(self) -> str:
        """The check's name after `--accept`."""
        return self.lower().replace(" ", "-")


CHECKS = tuple(check.option for check in TrialCheck)


def validate_accepted(accept: Iterable[str], own: tuple[str, ...] = GATES) -> None:
    """Raise for a name in `--accept` that no command knows. Another command's may come from a shared config file."""
    for name in sorted({entry.partition(":")[0].casefold() for entry in accept} - {*GATES, *CHECKS}):
        kind = "gate" if own is GATES else "check"
        raise UsageError(f"There is no {kind} {name!r} to accept.{suggestion(name, own)} They are {quote_names(own)}.")
