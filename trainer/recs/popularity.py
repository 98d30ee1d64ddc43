"""The same list for everyone: the most clicked items first."""

import dataclasses

import numpy as np

from liftline.stats.clicks import Clicks
from liftline.trainer.recs.model import Factors, Model


@dataclasses.dataclass(frozen=True)
class Popularity(Model):
    """Scores an item by the share of users who clicked it."""

    name = "popularity"

    def fit(
        self, clicks: Clicks, *, propensities: np.ndarray | None = None, start: Factors | None = None, seed: int = 0
    ) -> Factors:
        return Factors.of(np.ones((clicks.n_users, 1)), clicks.clickers[:, None] / clicks.n_users, clicks)
