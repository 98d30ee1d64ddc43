"""The options of `recs evaluate`."""

from liftline.config.options import Data, option, settings_class
from liftline.config.settings import (
    OutputSettings,
    PropensitySettings,
)
from liftline.recs.settings import ClickFilterSettings, RankingTestSettings


@settings_class
class RecsEvaluateSettings(OutputSettings, RankingTestSettings, PropensitySettings, ClickFilterSettings):
    """The options of `recs evaluate`."""

    run: str = option(
        "The folder of a run. To evaluate only --lists, `recs prepare` is enough.", "RUN", positional=True
    )
    test: Data = option("Relevant user-item pairs that are not in the log, instead of held-out clicks.", "DATA", None)
    liked: str | None = option("If --test has randomly shown items: the column of 1 for liked, 0 for not.", "COL", None)
    lists: Data = option("Another tool's lists (user, item and `rank`), to evaluate on --test.", "DATA", None)
