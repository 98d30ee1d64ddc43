"""The options of `liftline nightly`, and the keys of its job file."""

from typing import Any, Literal, Self

from liftline.config.options import Names, option, settings_class
from liftline.config.settings import GATES, MAX_INT32, ReadingSettings, TrainerSettings, UpliftModelName

ACCEPT_HELP = f"Gates to overrule, because the change is real: {', '.join(GATES)}."


@settings_class
class NightlySettings(ReadingSettings):
    """The command line of `liftline nightly`. Its options for running and reading override the job file's."""

    job_file: str = option("A TOML file with a [nightly] table: job, model, data and out.", "JOB.toml", positional=True)
    date: str | None = option("The night to run: a date, or today or yesterday in UTC.", "YYYY-MM-DD", None)
    until: str | None = option("Run every night from --date to this one.", "YYYY-MM-DD", None)
    force: bool = option("Run a finished night again, into a new folder.", default=False)
    overwrite: bool = option("The same as --force. A published night is never replaced.", default=False)
    accept: Names = option(ACCEPT_HELP, "A,B", ())
    rollback: bool = option("Go back to the model before the last promotion, and publish with it.", default=False)
    step: Literal["all", "retrain", "submit", "publish"] = option(
        "Run only this step of the night, for a scheduler that has a task for each.", default="all"
    )

    def __new__(cls, **given: Any) -> Self:
        """Remember which options were passed, since one that is given at its default still overrides the job file."""
        self = super().__new__(cls)
        vars(self)["_given"] = given
        return self

    @property
    def given(self) -> dict[str, Any]:
        """The options that were passed."""
        return dict(vars(self)["_given"])

    @property
    def runs_again(self) -> bool:
        """Whether a finished night is run again although nothing has changed."""
        return self.force or self.overwrite


@settings_class
class JobFile:
    """The [nightly] table. Its other keys are options of the `job`."""

    job: Literal["uplift score", "uplift target", "recs recommend"] = option("The command to run.")
    model: str = option("The folder of a run, or its model/ folder.")
    out: str = option("The folder in which nights are published.")
    data: str | None = option("The night's input. {date} stands for its date.", default=None)
    ready: str | None = option("A file, such as _SUCCESS, that says that the input is complete.", default=None)
    keep_nights: int | None = option("Delete all but this many nights.", default=None, minimum=1)
    accept: Names = option(ACCEPT_HELP, default=())
    item_features: str | None = option("The current table of item attributes, to place new items by.", default=None)
    user_features: str | None = option("The current table of user attributes, to place new users by.", default=None)


@settings_class
class RetrainSettings(TrainerSettings, ReadingSettings):
    """The [nightly.retrain] table. What it leaves out is as in the configured run.

    The order of these fields enters the fingerprint of a retraining.
    """

    data: str = option("A day of the trial's log, with its outcomes. {date} stands for the day.")
    days: int = option("The length of the window, which ends with the night's date.", "N", 28, minimum=1, maximum=1000)
    every: int = option("The days from one retraining to the next.", "N", 7, minimum=1)
    randomised: bool = option("The log has no propensities, but every row's arm was drawn by chance.", default=False)
    treatment: str | None = option("The column that holds each row's arm.", "COL", None)
    control: str | None = option("The label of the control arm.", "LABEL", None)
    outcome: str | None = option("The column that holds the outcome.", "COL", None)
    id: str | None = option("The column that names the unit.", "COL", None)
    cluster: str | None = option("The column of the unit that was randomised, if not the id. '' for none.", "COL", None)
    accept: Names = option("Checks of `uplift run` to overrule on the window, besides the run's.", "CHECK,...", ())
    weight: str | None = option("The column of sampling weights.", "COL", None)
    strata: str | None = option("If randomised: the column of groups with equal propensities.", "COL", None)
    propensity: str | None = option("The column with each row's probability of the arm that it received.", "COL", None)
    blank_outcome: Literal["stop", "zero", "drop"] | None = option("What a blank outcome means.", default=None)
    model: UpliftModelName | None = option("auto, or plain for the reference network.", default=None)
    epochs: int | None = option("The most passes over the training rows.", "N", None, minimum=1)
    seed: int | None = option("Seeds the training.", "N", None, minimum=0, maximum=MAX_INT32)
