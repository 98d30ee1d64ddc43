"""What `recs incremental` adds to the files that `liftline.artifacts.click_files` describes.

Each of its prepared shards holds the columns of `ImpressionPairs` for a range of users. Its models of uplift have both
towers, and their seen pairs are those that were bought. It also writes

    prepared/keys.npz        the keys of the `users` and the `items`, which decide what is held out
    held_out/spells.npz      the keys of the `spells` by [item, period], if those are the clusters and are held out
    held_out/exposure.npz    the fields of the fitted `ImpressionPropensity`
    held_out/probes.npz      factors of taste and of audiences, which must not predict a held-out impression

`--help` loads this module, so it imports no NumPy.
"""

import dataclasses

from liftline.config.options import option, settings_class
from liftline.config.settings import SEED_HELP
from liftline.ingest.features import Feature

MIN_IMPRESSIONS = 200  # that a model needs
KEYS = "keys.npz"
SPELLS = "spells.npz"
EXPOSURE = "exposure.npz"
PROBES = "probes.npz"
UPLIFT, RELEVANCE, POPULARITY = RANKINGS = "uplift", "relevance", "popularity"  # the held-out models


@settings_class
class IncrementalModelSettings:
    """The options that bear on training the incremental model."""

    factors: int = option(
        "The most factors of taste. Those that the log does not support fade.", "N", 16, minimum=1, maximum=256
    )
    seed: int = option(SEED_HELP, "N", 0, minimum=0, maximum=2**31 - 1)


@dataclasses.dataclass(frozen=True)
class ImpressionColumns:
    """The columns to read from a log of impressions, or from one of outcomes.

    Attributes:
        user: The column of users.
        item: The column of items.
        time: The column of times, if one was named.
        was_shown: In a log of candidates, the column of 1 for shown and 0 for held back.
        propensity: In such a log, the column of logged propensities.
        unnamed_time: Without `time`, a column that looks like one, to check the order of events.
        others: In a log of outcomes, the columns that may show some rows to be none.
        occasion: The column of visits or requests, if it is read from this log.
    """

    user: str
    item: str
    time: Feature | None = None
    was_shown: str | None = None
    propensity: str | None = None
    unnamed_time: Feature | None = None
    others: tuple[str, ...] = ()
    occasion: str | None = None

    @property
    def required(self) -> list[str]:
        """The names of the columns that every file must have."""
        time = self.time or self.unnamed_time
        optional = time.name if time else None, self.was_shown, self.propensity, self.occasion
        return [self.user, self.item, *filter(None, optional)]
