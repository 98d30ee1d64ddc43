"""The options of `recs evaluate`."""

from liftline.config.options import Data, Names, option, settings_class
from liftline.config.settings import (
    OutputSettings,
    PropensitySettings,
)
from liftline.recs.settings import ClickFilterSettings, RankingTestSettings


@settings_class
class RecsEvaluateSettings(OutputSettings, RankingTestSettings, PropensitySettings, ClickFilterSettings):
    """The options of `recs evaluate`."""

    clicked: str | None = option(
        "In --test or --log: the column that is true or above 0 in clicks, or a column and their labels.",
        "COL[=A,B]",
        None,
    )
    accept: Names = option(
        "Checks to overrule. `clicks` says that every row of --test is a click. Those of --log are `impressions`, "
        "`users`, `leak`, `coverage`, `support`, `sample-size` and `weights`.",
        "CHECK",
        (),
    )
    run: str | None = option(
        "The folder of a run. To evaluate only --lists, `recs prepare` is enough, and on a --log none is needed.",
        "RUN",
        None,
        positional=True,
    )
    test: Data = option("Relevant user-item pairs that are not in the log, instead of held-out clicks.", "DATA", None)
    liked: str | None = option("If --test has randomly shown items: the column of 1 for liked, 0 for not.", "COL", None)
    lists: Data = option("Another tool's lists (user, item and `rank`), to evaluate on --test or --log.", "DATA", None)
    log: Data = option(
        "A log of shown items with their propensities, on which to estimate what a policy would have earned.",
        "DATA",
        None,
    )
    policy: Data = option(
        "A policy to evaluate on --log, as a table: item, position and `probability`, and perhaps the user.",
        "DATA",
        None,
    )
    context: Names = option("Other columns of --log on which --policy depends, and which it has too.", "COL,...", ())
    user: str | None = option(
        "The column of --log that names the user, if not the run's or a usual one such as `user_id`.", "COL", None
    )
    item: str | None = option(
        "The column of --log that names the item, if not the run's, `item` or `item_id`.", "COL", None
    )
    position: str | None = option(
        "The column of --log with each item's position in its list, if not the run's or `position`.", "COL", None
    )
    propensity: str | None = option(
        "The column of --log with the probability of that item in that position, if not `propensity` or "
        "`propensity_score`.",
        "COL",
        None,
    )
    reward: str | None = option(
        "The column of --log with what each row earned, such as revenue, in place of --clicked.", "COL", None
    )
    time: str | None = option(
        "The column of --log with each row's time, if not the run's. Rows up to the run's last click are left out.",
        "COL",
        None,
    )
    first_position: int | None = option(
        "The number that --log gives to the top of a list, where its rows leave that in doubt.", "N", None, minimum=0
    )
