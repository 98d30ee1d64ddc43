"""A weighted sum of other models' scores, which is again a factorisation.

This module loads no TensorFlow.
"""

import dataclasses
import functools
import operator
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from liftline.artifacts.click_files import ModelSettings
from liftline.stats.ranking.factorization import Factorization, SparseFactors
from liftline.stats.ranking.interactions import Interactions
from liftline.stats.ranking.topk import TopKIndex
from liftline.trainer.recs.item_biases import PopularityCorrection
from liftline.trainer.recs.item_to_item import ItemToItemModel
from liftline.trainer.recs.model import Factors, RelevanceModel

TOP_ITEMS, MAX_SAMPLED_USERS = 50, 500  # over which the spread of a part's scores is measured


@dataclasses.dataclass(frozen=True)
class Blend(RelevanceModel):
    """A linear ensemble of standardised scores.

        score[u, i] = sum_m weights[m] * s_m[u, i] / spread_m

    where `spread_m` is the part's `top_spread`. So the weights still hold when the parts are fitted to more clicks,
    which changes their scales.

    Attributes:
        parts: The models. The item-to-item ones must weight the history alike, since they share it.
        weights: One for each part.
    """

    name = "blend"
    factor_copies = 4
    parts: tuple[RelevanceModel, ...]
    weights: tuple[float, ...]

    @property
    def is_debiased(self) -> bool:
        """Whether any part corrects for exposure."""
        return any(part.is_debiased for part in self.parts)

    def peak_bytes(self, log: Interactions) -> float:
        """Return the memory of the hungriest part, or that of combining all, whichever is more."""
        combining = self.factor_copies * sum(part.factor_bytes(log) for part in self.parts)
        return max(combining, *(part.peak_bytes(log) for part in self.parts))

    def fit(
        self, log: Interactions, *, propensities: np.ndarray | None = None, start: Factors | None = None, seed: int = 0
    ) -> Factors:
        """Fit every part, and combine them. See `RelevanceModel.fit`.

        There is no warm start, since the weights were learned for fits from a cold one, and suit others less. If a
        part is a correction, only that gets the `propensities`.
        """
        debiasing = [part for part in self.parts if isinstance(part, PopularityCorrection)] or self.parts
        fits = [
            part.fit(log, propensities=propensities if part in debiasing else None, seed=seed) for part in self.parts
        ]
        return self.combine(fits, [top_spread(part, fit) for part, fit in zip(self.parts, fits, strict=True)])

    def combine(self, fits: Sequence[Factors], spreads: ArrayLike) -> Factors:
        """Return the blend of parts that are already fitted, given the `top_spread` of each."""
        scales = np.divide(self.weights, spreads).astype(np.float32)
        dense, similarities, others, history = [], [], [], None
        for part, fit, scale in zip(self.parts, fits, scales, strict=True):
            dense.append(_scaled(fit, scale))
            if fit.sparse and isinstance(part, ItemToItemModel):
                history = fit.sparse.users
                similarities.append(scale * fit.sparse.items)
            elif fit.sparse:
                others.append(SparseFactors(fit.sparse.users, scale * fit.sparse.items))
        if history is not None:
            others.append(SparseFactors(history, functools.reduce(operator.add, similarities)))
        return dataclasses.replace(add_fits(dense), sparse=_add_sparse(others))

    def to_settings(self) -> ModelSettings:
        """Return the settings of every part, with the weights."""
        return ModelSettings(self.name, parts=tuple(part.to_settings() for part in self.parts), weights=self.weights)

    def __str__(self) -> str:
        return " + ".join(f"{weight:.2f} * {part.name}" for part, weight in zip(self.parts, self.weights, strict=True))


def top_spread(model: RelevanceModel, fit: Factorization) -> float:
    """Return the standard deviation of a user's 50 best scores, averaged over a sample of users.

    The spread over all items would not do: squared-loss scores are near 0 for most items and far out for a few, so a
    small weight on them would decide the whole list. A model whose scores are logits has a scale already, and gets 1.
    """
    if model.is_logit:
        return 1.0
    users = np.arange(0, len(fit.users), len(fit.users) // MAX_SAMPLED_USERS + 1)
    k, sparse_factors = min(TOP_ITEMS, len(fit.items)), fit.sparse and fit.sparse.take(users)
    _, scores = TopKIndex(fit.items).top(fit.users[users], k, sparse=sparse_factors)
    return max(float(scores.std(axis=1).mean()), 1e-6)


def add_fits(fits: Sequence[Factors]) -> Factors:
    """Return the sum of the fits' scores, by setting their factors side by side, with the trained ones first."""
    fits = sorted(fits, key=lambda fit: not fit.trained)
    users, items, fallback = (
        np.hstack([getattr(fit, side) for fit in fits]) for side in ("users", "items", "fallback")
    )
    sparse_factors = _add_sparse([fit.sparse for fit in fits if fit.sparse])
    return Factors(users, items, fallback, sparse=sparse_factors, trained=sum(fit.trained for fit in fits))


def _add_sparse(terms: Sequence[SparseFactors]) -> SparseFactors | None:
    if len(terms) < 2:
        return terms[0] if terms else None
    return SparseFactors(
        sparse.hstack([term.users for term in terms], "csr"), sparse.vstack([term.items for term in terms], "csr")
    )


def _scaled(fit: Factors, scale: float) -> Factors:
    """Return the dense factors with their scores times `scale`.

    A typical user's factors get the norm of the longest item's. Otherwise one part would swell the norms by which
    `TopKIndex` rules items out.
    """
    user_norm, item_norm = np.median(np.linalg.norm(fit.users, axis=1)), np.linalg.norm(fit.items, axis=1).max()
    for_users = np.float32(np.sqrt(scale * item_norm / max(user_norm, 1e-12)) + 1e-12)
    return Factors(
        fit.users * for_users, fit.items * (scale / for_users), fit.fallback * for_users, trained=fit.trained
    )
