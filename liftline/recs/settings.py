"""The options of the commands that count a click log and train on it."""

from liftline.config.options import Data, Names, option, settings_class
from liftline.config.settings import (
    DATA_HELP,
    ExportOptions,
    ListLengthSettings,
    OutputSettings,
    PropensitySettings,
    RecsModelSettings,
    TrainerSettings,
)


@settings_class
class ClickFilterSettings:
    """Which rows of a table are clicks."""

    clicked: str | None = option(
        "If some rows were only shown: the column that is true or above 0 in clicks, or a column and their labels.",
        "COL[=A,B]",
        None,
    )
    accept: Names = option("`clicks` says that every row is a click, whatever another column suggests.", "CHECK", ())


@settings_class
class ClickLogSettings(OutputSettings, ExportOptions, PropensitySettings, ClickFilterSettings):
    """The options of `recs propensities`: a click log, and its propensities."""

    data: Data = option(f"The click log, with a row for each click. {DATA_HELP}", "CLICKS", positional=True)
    user: str = option("The column that names the user.", "COL")
    item: str = option("The column that names the item.", "COL")
    time: str | None = option("The column with each click's time. The latest clicks are then the test.", "COL", None)
    propensities: Data = option(
        "Your own propensities, instead of those from popularity: the item column and `propensity`.", "DATA", None
    )
    weight: str | None = option("The column with each click's strength, such as a quantity or a rating.", "COL", None)
    event: str | None = option("The column with each row's kind of event, to weigh by --event-weights.", "COL", None)
    event_weights: Names = option(
        "The weight of each label in --event, such as view=1,buy=5. A weight of 0 leaves its rows out.", "LABEL=X", ()
    )
    position: str | None = option(
        "With --clicked, the column with each impression's position in its list, to correct for position bias.",
        "COL",
        None,
    )
    repeats: bool = option(
        "With --time, say that users click or buy items again, so that lists and tests include those.", default=False
    )


@settings_class
class AttributeSettings:
    """The attributes by which items and users without clicks are placed."""

    item_features: Data = option(
        "A table with the item column and a column for each attribute. Items without clicks are placed by those.",
        "DATA",
        None,
    )
    user_features: Data = option("The same for users: the user column, and their attributes.", "DATA", None)
    categorical: Names = option("Attributes whose numbers are labels, such as postal codes.", "A,B", ())


@settings_class
class RecsPrepareSettings(AttributeSettings, ClickLogSettings):
    """The options of `recs prepare`."""

    split_at: str | None = option(
        "With --time, when the test begins, if not at the last tenth of the clicks.", "TIME", None
    )
    unbiased: Data = option(
        "A sample of randomly shown items (user, item and --liked), on which to choose and test the model.",
        "DATA",
        None,
    )
    liked: str | None = option("The column of --unbiased that is 1 for a liked item, and 0 otherwise.", "COL", None)


@settings_class
class RankingTestSettings(ListLengthSettings):
    """For a command that evaluates lists on held-out clicks."""

    test_users: int = option("The most users to evaluate on held-out clicks, chosen by hash.", "N", 20_000, minimum=1)


@settings_class
class RecsRunSettings(RecsPrepareSettings, RecsModelSettings, RankingTestSettings, TrainerSettings):
    """The options of `recs run`."""


@settings_class
class RecsTrainSettings(TrainerSettings, ExportOptions, RecsModelSettings, RankingTestSettings):
    """The options of `recs train`."""

    run: str = option("The folder that `recs prepare` wrote.", "RUN", positional=True)
