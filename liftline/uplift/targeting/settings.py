"""The options of the commands that decide whom to treat."""

from liftline.config.options import Data, Names, option, settings_class
from liftline.config.settings import MAX_INT32
from liftline.uplift.settings import ApplyModelSettings


@settings_class
class TargetSettings(ApplyModelSettings):
    """The options of `uplift target`."""

    value: str = option("What one unit of the outcome is worth: a number, or a column.", "X|COL")
    cost: Names = option(
        "What it costs to give a unit each arm: a number, or a column. Without ARM=, all arms cost that.",
        "ARM=X|COL",
        (),
    )
    budget: float | None = option(
        "The most to spend. Without a limit, every unit whose gain exceeds its cost is treated.",
        "X",
        None,
        minimum=0,
        maximum=1e18,
    )
    count: int | None = option("The most units to treat, instead of a budget.", "N", None, minimum=0, maximum=10**12)
    leave_out: Names = option("Arms not to offer.", "A,B", ())
    suppress: Data = option("A list of ids that must not be treated.", "DATA", None)
    holdback: float = option(
        "The share of the chosen units to hold back at random, which makes the campaign a trial too.",
        "SHARE",
        0.0,
        minimum=0,
        maximum=0.95,
    )
    seed: int = option("Seeds the choice of the units that are held back.", "N", 0, minimum=0, maximum=MAX_INT32)
    csv: bool = option("Write the targets as targets.csv too.", default=False)
