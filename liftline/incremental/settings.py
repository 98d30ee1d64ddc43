"""The options of `recs incremental`."""

from liftline.artifacts.impression_files import IncrementalModelSettings
from liftline.config.options import Data, option, settings_class
from liftline.config.settings import DATA_HELP, ExportOptions, ListLengthSettings, OutputSettings, TrainerSettings
from liftline.recs.settings import AttributeSettings


@settings_class
class IncrementalSettings(
    AttributeSettings, OutputSettings, ListLengthSettings, IncrementalModelSettings, TrainerSettings, ExportOptions
):
    """A log of impressions, a log of outcomes, and how the two are matched."""

    shown: Data = option(f"The log of impressions: what was shown to whom. {DATA_HELP}", "SHOWN", positional=True)
    outcomes: Data = option(
        "The log of outcomes: what was bought, or whichever outcome counts, by whom.", "OUTCOMES", positional=True
    )
    user: str = option("The column that names the user, in both logs.", "COL")
    item: str = option("The column that names the item, in both logs.", "COL")
    time: str | None = option(
        "The column with each row's time. It needs --window, --period or --occasion.", "COL", None
    )
    outcome_time: str | None = option("The time column of OUTCOMES, if it has another name there.", "COL", None)
    window: float | None = option(
        "How many days after an impression an outcome counts. It needs --time.", "DAYS", None, minimum=1e-5, maximum=1e5
    )
    users: Data = option(
        "A list of the users who might have been shown something, if not those in SHOWN.", "DATA", None
    )
    propensity: str | None = option(
        "In a log of candidates: the column with the probability of being shown, or of the arm received.", "COL", None
    )
    was_shown: str | None = option(
        "In a log of candidates: the column of 1 for shown and 0 for held back, if not `shown`.", "COL", None
    )
    period: float | None = option(
        "Cut time into periods of so many days, from the day of the first impression. A pair is a unit in each, so "
        "an item's periods out of a mailer are its controls. It needs --time, and is the --window unless one is given.",
        "DAYS",
        None,
        minimum=1e-3,
        maximum=1e5,
    )
    occasion: str | None = option(
        "In a log of candidates: the column that names the visit or request, so that every draw of a pair counts. "
        "Without --window, OUTCOMES must have it too.",
        "COL",
        None,
    )
