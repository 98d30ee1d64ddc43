"""Options that several commands share."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, Self

from liftline import models
from liftline.options import Names, option, settings
from liftline.reading import Exporting, Reading

ETA, CLIP = 0.5, 0.05
DATA_HELP = (
    "A file, folder or glob of Parquet, CSV, Excel, JSON Lines or TFRecord files, or bq://PROJECT.DATASET.TABLE."
)
SEED_HELP = "Seeds the training. The split does not depend on it."

if TYPE_CHECKING:
    UpliftModel = str
    RecsModel = str
else:
    UpliftModel = Literal[*models.UPLIFT]
    RecsModel = Literal["auto", *models.RECS]


@settings
class Execution(Reading, Exporting):
    overwrite: bool = option("Replace earlier results, once the new ones are complete.", default=False)
    runner: str = option("Where Beam runs: direct, flink, dataflow or a Beam runner's name.", "NAME", "direct")
    beam_args: Names = option("Options for Beam. On the command line they follow `--`.", default=())
    dry_run: bool = option("Build and validate the work, print the plan, and contact nothing.", default=False)
    quiet: bool = option("Show no progress.", default=False)
    verbose: bool = option("Show TensorFlow's and Beam's logs.", default=False)


@settings
class Output(Execution):
    out: str = option("The folder for the results.", "DIR")


@settings
class Training:
    model: UpliftModel = option("auto needs no tuning; plain is the reference two-tower network.", default="auto")
    epochs: int = option(
        "The most passes over the training rows; validation usually stops it sooner.", "N", 100, least=1
    )
    seed: int = option(SEED_HELP, "N", 0, least=0, most=2**31 - 1)


@settings
class Debiasing:
    eta: float | None = option(
        f"The power of popularity in a propensity: {ETA}, or a model's own.", "X", None, least=0, most=10
    )
    clip: float | None = option(f"The floor for propensities: {CLIP}, or a model's own.", "X", None, least=0, most=1)

    def or_else(self, eta: float, clip: float) -> tuple[float, float]:
        return eta if self.eta is None else self.eta, clip if self.clip is None else self.clip

    def inheriting(self, earlier: Mapping[str, Any]) -> Self:
        """With an earlier stage's values, where none are given now."""
        unset = [name for name in ("eta", "clip") if getattr(self, name) is None]
        return dataclasses.replace(self, **{name: earlier.get(name) for name in unset})


@settings
class Choosing(Debiasing):
    model: RecsModel = option(f"auto searches among the others: {', '.join(models.RECS)}.", "NAME", "auto")
    factors: int | None = option(
        "The most factors that a model has, if not its own number.", "N", None, least=1, most=1024
    )
    seed: int = option(SEED_HELP, "N", 0, least=0, most=2**31 - 1)
