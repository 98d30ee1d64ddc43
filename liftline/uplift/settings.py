"""The options of the uplift commands. Each command's settings extend those of the stage before it."""

from typing import Literal

from liftline.config.options import Data, Names, option, settings_class
from liftline.config.settings import (
    CHECKS,
    DATA_HELP,
    ExportOptions,
    OutputSettings,
    TrainerSettings,
    UpliftModelSettings,
)

Estimand = Literal["all", "treated", "overlap"]
CATEGORICAL_HELP = "Features whose numbers are labels, such as store numbers."
OBSERVATIONAL_HELP = "Nothing was randomised, so estimate the propensities from the features."
ESTIMAND_HELP = (
    "With --observational, whose average effect to estimate: that of all rows, of each arm's treated rows, or of the "
    "rows that could have been in either arm."
)


@settings_class
class TrialSettings(OutputSettings):
    """A trial's log, and its design."""

    data: Data = option(f"The trial's log. {DATA_HELP}", "DATA", positional=True)
    treatment: str = option("The column that holds each row's arm.", "COL")
    control: str = option("The label of the control arm.", "LABEL")
    outcome: str = option("The column that holds the outcome: 0 and 1, yes and no, or an amount.", "COL")
    id: str | None = option(
        "The column that names the unit, such as a customer. Its rows stay in one split and count as one in intervals.",
        "COL",
        None,
    )
    cluster: str | None = option(
        "The column of the unit that was randomised, such as a store, if not --id.", "COL", None
    )
    crossover: bool = option("Rows were randomised singly, so an id may be in several arms.", default=False)
    arms: Names = option("The treated arms to use, if not all. Rows of other arms are left out.", "A,B", ())
    blank_outcome: Literal["stop", "zero", "drop"] = option(
        "What to do with a blank outcome: stop the run, count it as zero, or drop the row.", default="stop"
    )
    weight: str | None = option("The column of sampling weights. Each row is still one observation.", "COL", None)
    strata: str | None = option(
        "The column of strata, such as days or matched pairs, within which all rows had the same propensities.",
        "COL",
        None,
    )
    propensity: str | None = option(
        "The column with each row's logged probability of the arm that it received.", "COL", None
    )
    allocation: Names = option(
        "The planned share of each arm. The run stops if the log's shares differ by more than chance.",
        "ARM=SHARE,...",
        (),
    )
    accept: Names = option(
        f"Checks to overrule, as their messages name them. The verdict says so. They are {', '.join(CHECKS)}.",
        "CHECK,...",
        (),
    )
    minimize: bool = option(
        "A lower outcome is better, as with churn or cost. Uplift then means its reduction.", default=False
    )
    segments: Names = option(
        "Columns known before treatment. The effect is estimated in each level, or each quantile of a number.",
        "COL,...",
        (),
    )
    guardrails: Names = option("Other outcomes, which the treatment should not harm.", "COL,...", ())
    dose: bool = option("The arms are amounts, such as discounts, and share one response curve.", default=False)


@settings_class
class CheckSettings(TrialSettings):
    """The options of `uplift check`: a trial, and its features."""

    features: Names = option("The columns that were known before treatment. Wildcards such as f* work.", "A,B,F*")
    categorical: Names = option(CATEGORICAL_HELP, "A,B", ())
    test: Data = option("Test rows of your own, instead of cross-fitting or a quarter of DATA.", "DATA", None)
    observational: bool = option(OBSERVATIONAL_HELP, default=False)
    estimand: Estimand = option(ESTIMAND_HELP, default="all")


@settings_class
class KeepSettings:
    """For a command that writes a row of results for each row of its input."""

    keep: Names = option("Other columns of the input to copy into the results.", "A,B", ())


@settings_class
class UpliftPrepareSettings(CheckSettings):
    """The options of `uplift prepare`."""

    start: str | None = option("A run or model to start from, which helps when there are few new rows.", "RUN", None)


@settings_class
class UpliftRunSettings(UpliftPrepareSettings, UpliftModelSettings, KeepSettings, TrainerSettings, ExportOptions):
    """The options of `uplift run`."""


@settings_class
class UpliftTrainSettings(TrainerSettings, ExportOptions, UpliftModelSettings, KeepSettings):
    """The options of `uplift train`, which reads the trial as `uplift prepare` was told to."""

    run: str = option("The folder that `uplift prepare` wrote.", "RUN", positional=True)


@settings_class
class ApplyModelSettings(OutputSettings, ExportOptions, KeepSettings):
    """The options of a command that applies a run's model to new rows."""

    run: str = option("The folder of a run, or its model/ folder.", "RUN", positional=True)
    data: Data = option(f"The rows to score, with the model's features. {DATA_HELP}", "DATA", positional=True)
    id: str | None = option("The id column, if not the run's. '' identifies rows by file and number.", "COL", None)
    accept: Names = option(
        "Gates to overrule, as their messages name them, once you know that what they found is real.", "GATE,...", ()
    )


@settings_class
class ScoreSettings(ApplyModelSettings):
    """The options of `uplift score`."""

    explain: int = option(
        "For each row, name the N features that moved its uplift most, and by how much.", "N", 0, minimum=0, maximum=100
    )


@settings_class
class UpliftEvaluateSettings(TrialSettings):
    """The options of `uplift evaluate`."""

    score: Names = option("The columns that hold scores. Higher means treat first.", "A,B")
    observational: bool = option(OBSERVATIONAL_HELP, default=False)
    features: Names = option("With --observational, the columns that were known before treatment.", "A,B,F*", ())
    categorical: Names = option(CATEGORICAL_HELP, "A,B", ())
    estimand: Estimand = option(ESTIMAND_HELP, default="all")
