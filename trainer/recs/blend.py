"""A weighted sum of other models' scores, which is again a product of factors."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from liftline.stats.clicks import Clicks
from liftline.trainer.recs.linalg import compact
from liftline.trainer.recs.model import Factors, Model


@dataclasses.dataclass(frozen=True)
class Blend(Model):
    """Each part's scores are scaled to unit spread over the items before they are weighted."""

    name = "blend"
    parts: tuple[Model, ...]
    weights: tuple[float, ...]

    def fit(
        self,
        clicks: Clicks,
        *,
        propensities: np.ndarray | None = None,
        start: Factors | None = None,
        seed: int = 0,
    ) -> Factors:
        starts = [None] * len(self.parts) if start is None else start.state
        fits = [
            part.fit(clicks, propensities=propensities, start=earlier, seed=seed)
            for part, earlier in zip(self.parts, starts, strict=True)
        ]
        return self.combine(fits, clicks)

    def combine(self, fits: Sequence[Factors], clicks: Clicks) -> Factors:
        """The blend of parts that are already fitted."""
        users, items = [], []
        for fit, weight in zip(fits, self.weights, strict=True):
            centred = fit.items - fit.items.mean(axis=0)
            variance = np.sum((fit.users.T @ fit.users / clicks.n_users) * (centred.T @ centred / clicks.n_items))
            users.append(fit.users * np.float32(weight / np.sqrt(max(variance, 1e-12))))
            items.append(centred)
        return Factors.of(*compact(np.hstack(users), np.hstack(items)), clicks, tuple(fits))

    @property
    def settings(self) -> dict[str, Any]:
        return {str(part): weight for part, weight in zip(self.parts, self.weights, strict=True)}

    def __str__(self) -> str:
        return " + ".join(f"{weight:.2f} * {part}" for part, weight in self.settings.items())
