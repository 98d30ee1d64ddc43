"""The options of the commands that serve a stored recommender."""

from liftline.config.options import Data, Names, option, settings_class
from liftline.config.settings import MAX_INT32, ExecutionSettings, ExportOptions, ListLengthSettings, OutputSettings

RUN_HELP = "The folder of a run, or its model/ folder."
CAP_HELP = "The most items in a list that share a value of this column of the run's --item-features, such as brand=2."


@settings_class
class RecommendSettings(OutputSettings, ExportOptions, ListLengthSettings):
    """The options of `recs recommend`."""

    run: str = option(RUN_HELP, "RUN", positional=True)
    users: Data = option(
        "A list of the users to serve. By default they are those of --candidates, or else of --history, or else all "
        "of the log.",
        "DATA",
        None,
    )
    items: Data = option("A list of the items that may be recommended, if not all.", "DATA", None)
    include_seen: bool = option("List items that the user has clicked or bought, too.", default=False)
    margins: Data = option(
        "The item column and `margin`, to rank by the margin times the chance of a click, or times the uplift.",
        "DATA",
        None,
    )
    any_item: bool = option("For a run on logged candidates: list other items too, by extrapolation.", default=False)
    candidates: Data = option("The only items that each user may get: the user and item columns.", "DATA", None)
    exclude: Data = option("The items that each user must not get: the user and item columns.", "DATA", None)
    history: Data = option(
        "Clicks that the model has not seen, of new or known users, in the log's columns.", "DATA", None
    )
    cap: Names = option(CAP_HELP, "COL=N", ())
    explain: bool = option("Name the user's own items that did most to put each item on the list.", default=False)


@settings_class
class SimilarSettings(OutputSettings, ExportOptions):
    """The options of `recs similar`."""

    run: str = option(RUN_HELP, "RUN", positional=True)
    k: int = option("The number of similar items for each item.", "N", 10, minimum=1, maximum=MAX_INT32)
    for_items: Data = option(
        "A list of the items that get a list. By default they are those of --candidates, or else all.", "DATA", None
    )
    items: Data = option("A list of the items that may be listed as similar, if not all.", "DATA", None)
    candidates: Data = option("The only items that each item may get: the item column and `similar`.", "DATA", None)
    exclude: Data = option("The items that each item must not get: the item column and `similar`.", "DATA", None)
    cap: Names = option(CAP_HELP, "COL=N", ())


@settings_class
class VectorSettings(ExecutionSettings):
    """The options of `recs export`."""

    run: str = option(RUN_HELP, "RUN", positional=True)
    out: str = option("The folder for the results.", "DIR")
    dimensions: int = option("The most dimensions that a vector may have.", "N", 256, minimum=1, maximum=4096)
    k: int = option("The length of the lists that the vectors should give.", "N", 10, minimum=1, maximum=200)
