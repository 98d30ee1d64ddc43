"""The options of the commands that decide whom to treat."""

from liftline.config.options import Data, Names, option, settings_class
from liftline.config.settings import MAX_INT32, ExecutionSettings
from liftline.uplift.settings import ApplyModelSettings

VALUE_HELP = "What one more unit of the outcome is worth, or one less with --minimize: a number, or a column."
COST_HELP = "What it costs to give a unit each arm: a number, or a column. Without ARM=, all arms cost that."
COST_PER_OUTCOME_HELP = (
    "What an arm costs for each unit of the outcome, as a voucher does when it is used. "
    "Those who would have bought anyway cost it too."
)


@settings_class
class TargetSettings(ApplyModelSettings):
    """The options of `uplift target`."""

    value: str = option(VALUE_HELP, "X|COL")
    cost: Names = option(COST_HELP, "ARM=X|COL", ())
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
    cost_per_outcome: Names = option(COST_PER_OUTCOME_HELP, "ARM=X|COL", ())
    limit: Names = option(
        "The most that the list may add to a guardrail of the run, in total. 'GUARDRAIL>=-X' limits a fall instead.",
        "GUARDRAIL=X",
        (),
    )
    compare: str | None = option(
        "A column with your own policy, to evaluate beside the list: arms, yes and no, or a score. "
        "It must be a feature of the run, or have been named in its --keep.",
        "NAME",
        None,
    )


@settings_class
class RulesSettings(ExecutionSettings):
    """The options of `uplift rules`."""

    run: str = option("The folder of a run.", "RUN", positional=True)
    out: str = option("The folder for the results.", "DIR")
    depth: int = option("The most conditions in a rule. That makes at most 2^N rules.", "N", 2, minimum=1, maximum=4)
    value: str = option(VALUE_HELP, "X|COL", "1")
    cost: Names = option(f"{COST_HELP} By default they are free.", "ARM=X|COL", ())
    cost_per_outcome: Names = option(COST_PER_OUTCOME_HELP, "ARM=X|COL", ())
    budget: float | None = option("The most to spend on --units units.", "X", None, minimum=0, maximum=1e18)
    units: int | None = option(
        "The number of units that the budget and the profit are for, if not the trial's.",
        "N",
        None,
        minimum=1,
        maximum=10**12,
    )
    leave_out: Names = option("Arms not to offer.", "A,B", ())
    features: Names = option("The run's features that rules may use, if not all. Wildcards work.", "A,B,F*", ())


@settings_class
class PlanSettings(ExecutionSettings):
    """The options of `uplift plan`."""

    run: str | None = option(
        "The folder of a run or a check, whose design the next trial is to have.", "RUN", None, positional=True
    )
    out: str = option("The folder for the results.", "DIR")
    base_rate: float | None = option(
        "Without RUN, the outcome under control: a rate such as 0.02, or a mean with --deviation.", "X", None
    )
    deviation: float | None = option("Without RUN, the standard deviation of an outcome that is an amount.", "X", None)
    effect: float | None = option(
        "The effect to detect, as treated minus control: 0.005 is half a point. By default it is the run's.", "X", None
    )
    lift: float | None = option("The effect to detect as a share of the base rate: 0.1 is a tenth more.", "X", None)
    units: int | None = option(
        "A size to find the power of, and the effect that it detects.", "N", None, minimum=4, maximum=10**12
    )
    power: float = option("The probability with which the trial is to succeed.", "P", 0.8, minimum=0.5, maximum=0.999)
    alpha: float = option(
        "The probability of a false finding, two-sided and over all arms.", "P", 0.05, minimum=1e-6, maximum=0.4
    )
    value: str | None = option(
        f"{VALUE_HELP} With --cost, targeting must then earn more than all or nobody.", "X|COL", None
    )
    cost: Names = option(COST_HELP, "ARM=X|COL", ())
    top_share: float = option(
        "The share of the units that targeting picks. With RUN and --cost, it picks all who are expected to pay.",
        "SHARE",
        0.5,
        minimum=0.01,
        maximum=0.99,
    )
    top_effect: float | None = option(
        "Without RUN, the effect on the units that targeting picks. By default it is twice that on the rest.", "X", None
    )
    treated_arms: int | None = option(
        "Without RUN, the number of treated arms, if not one.", "N", None, minimum=1, maximum=100
    )
    control_share: float | None = option(
        "Without RUN, the control's share of the units, if the arms are not equal.",
        "SHARE",
        None,
        minimum=0.001,
        maximum=0.999,
    )
    cluster_size: float | None = option(
        "Without RUN, the number of units that are randomised together, as in a store.",
        "N",
        None,
        minimum=1,
        maximum=1e9,
    )
    icc: float | None = option(
        "With --cluster-size, the correlation of the outcomes within a cluster.", "X", None, minimum=0, maximum=1
    )
