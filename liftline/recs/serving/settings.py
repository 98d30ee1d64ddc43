"""The options of the commands that serve a stored recommender."""

from liftline.config.options import Data, option, settings_class
from liftline.config.settings import (
    ExportOptions,
    ListLengthSettings,
    OutputSettings,
)


@settings_class
class RecommendSettings(OutputSettings, ExportOptions, ListLengthSettings):
    """The options of `recs recommend`."""

    run: str = option("The folder of a run, or its model/ folder.", "RUN", positional=True)
    users: Data = option("A list of the users to serve, if not every user of the log.", "DATA", None)
    items: Data = option("A list of the items that may be recommended, if not all.", "DATA", None)
    include_seen: bool = option("List items that the user has clicked or bought, too.", default=False)
    margins: Data = option(
        "For a run of `recs incremental`: the item column and `margin`, to rank by uplift times margin.", "DATA", None
    )
    any_item: bool = option("For a run on logged candidates: list other items too, by extrapolation.", default=False)
