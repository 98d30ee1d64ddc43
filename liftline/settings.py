"""Options that several commands share."""

from liftline.errors import UsageError
from liftline.options import Names, option, settings


@settings
class Execution:
    overwrite: bool = option("Replace earlier results, once the new ones are complete.", default=False)
    runner: str = option("Where Beam runs: direct, flink, dataflow or a Beam runner's name.", "NAME", "direct")
    beam_args: Names = option("Options for Beam. On the command line they follow `--`.", default=())
    quiet: bool = option("Show no progress.", default=False)
    verbose: bool = option("Show TensorFlow's and Beam's logs.", default=False)


@settings
class Output(Execution):
    out: str = option("The folder for the results.", "DIR")


@settings
class Training:
    epochs: int = option("The most passes over the training rows; validation usually stops it sooner.", "N", 100)
    seed: int = option("Seeds the training. The split does not depend on it.", "N", 0)

    def __post_init__(self) -> None:
        if self.epochs < 1 or not 0 <= self.seed < 2**31:
            raise UsageError("--epochs must be 1 or more, and --seed from 0 to 2147483647.")
