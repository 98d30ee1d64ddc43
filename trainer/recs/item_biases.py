"""Scores of items that are the same for all users. Each is a logarithm, and so adds to a blend's logits.

This module loads no TensorFlow.
"""

import abc
import dataclasses
import functools
from collections.abc import Iterable

import numpy as np

from liftline.stats.ranking import csr
from liftline.stats.ranking.interactions import COUNT, IMPRESSIONS, ITEM, LAST, USER, Interactions
from liftline.trainer.recs.model import Factors, RelevanceModel

SMOOTHING_CLICKERS = 20
MIN_PRIOR_CLICKS, MAX_PRIOR_CLICKS = 0.5, 1000.0  # that a smoothed rate is given, at the overall rate


@dataclasses.dataclass(frozen=True)
class ItemBias(RelevanceModel):
    """A model with one score for each item."""

    is_logit = True

    @abc.abstractmethod
    def biases(self, log: Interactions, propensities: np.ndarray | None) -> np.ndarray:
        """Return each item's score."""

    def fit(
        self, log: Interactions, *, propensities: np.ndarray | None = None, start: Factors | None = None, seed: int = 0
    ) -> Factors:
        """Compute the `biases`. See `RelevanceModel.fit`."""
        return Factors.from_item_scores(self.biases(log, propensities), log.shape[0])


@dataclasses.dataclass(frozen=True)
class PopularityCorrection(ItemBias):
    """Minus the log of each item's propensity. Added to the logits of clicks, it gives those of relevance.

    That follows from `P(click) = theta * P(relevant)`. With `p = clickers + mean(clickers) + 20`, the propensity is

        theta[i] = max((p[i] / max(p)) ** eta * min(p[i] / ninth_decile(p), 1) ** tail_eta, clip)

    The smoothing levels it off among the rarest items. Without that, a correction would most lift the items that were
    clicked once, of which nothing is known. A constant is taken off the scores, so that the rarest items get 0.

    Attributes:
        eta: The exponent that turns relative popularity into a propensity. Given propensities stand in for `p`.
        clip: The floor of the propensities.
        tail_eta: A further exponent, for items outside the most popular tenth.
    """

    name = "correction"
    eta: float = 1.0
    clip: float = 0.0
    tail_eta: float = 0.0

    @property
    def is_debiased(self) -> bool:
        """Whether it corrects at all."""
        return self.eta > 0 and self.clip < 1

    def biases(self, log: Interactions, propensities: np.ndarray | None) -> np.ndarray:
        """Return `log(min(theta) / theta)`."""
        clickers = csr.column_counts(log.clicks)
        if IMPRESSIONS in log.columns:
            # An eta that is fitted to impressions says nothing of items that have few, so those count as typical.
            shown = csr.column_counts(log.pairs)
            over_pairs = functools.partial(np.quantile, weights=shown, method="inverted_cdf")
            clickers = np.where(shown < over_pairs(shown, 0.05) / 2, over_pairs(clickers, 0.5), clickers)
        exposure = clickers + clickers.mean() + SMOOTHING_CLICKERS if propensities is None else propensities
        in_tail = np.minimum(exposure / np.quantile(exposure, 0.9), 1)
        theta = np.maximum((exposure / exposure.max()) ** self.eta * in_tail**self.tail_eta, max(self.clip, 1e-30))
        return np.asarray(np.log(theta.min() / theta))


@dataclasses.dataclass(frozen=True)
class Trend(ItemBias):
    """The log of how much of an item's clicks is recent, relative to all items.

        score[i] = log((recent[i] + 1) / (expected[i] + 1))

    where `recent` counts each click by `0.5 ** (age / half_life)`, and `expected` is that count if the item's clicks
    were as old as the log's. Added to a blend, it turns popularity over the whole log into that of late.

    Attributes:
        half_life: In days, or on the scale of the log's times if those are plain numbers.
    """

    name = "trend"
    half_life: float = 7.0

    def biases(self, log: Interactions, propensities: np.ndarray | None) -> np.ndarray:
        """Return each item's trend as of the log's latest clicks."""
        recent = np.zeros(log.shape[1])
        for rows in log.clicked.blocks():
            np.add.at(recent, rows[ITEM], 0.5 ** (np.maximum(log.end - rows[LAST], 0) / self.half_life))
        expected = csr.column_counts(log.clicks) * recent.sum() / log.clicks.nnz
        return np.asarray(np.log((recent + 1) / (expected + 1)))


@dataclasses.dataclass(frozen=True)
class ClickRate(ItemBias):
    """The log of each item's smoothed clicks per impression, allowing for how readily its viewers click."""

    name = "click-rate"

    def biases(self, log: Interactions, propensities: np.ndarray | None) -> np.ndarray:
        """Return the log of the items' `relative_click_rates`."""
        return np.asarray(np.log(relative_click_rates(log)[1]))


def relative_click_rates(log: Interactions) -> tuple[np.ndarray, np.ndarray]:
    """Return each user's clicks per impression of an average item, and each item's factor on that.

    The model is `E[clicks[u, i]] = impressions[u, i] * user_rate[u] * item_factor[i]`. Impressions count by the
    examination probability of their positions, so position bias is taken out. The two sides are fitted in turn.
    """
    totals = [(rows[COUNT].sum(), rows[IMPRESSIONS].sum(dtype=float)) for rows in log.blocks()]
    clicks, impressions = np.sum(totals, axis=0)
    overall, (n_users, n_items) = clicks / impressions, log.shape

    def ratios(side: str, other: str, other_factors: np.ndarray, n_groups: int) -> np.ndarray:
        counts = ((rows[side], rows[COUNT], rows[IMPRESSIONS] * other_factors[rows[other]]) for rows in log.blocks())
        return smoothed_ratios(counts, n_groups)

    items = np.ones(n_items)
    for _ in range(3):
        users = overall * ratios(USER, ITEM, overall * items, n_users)
        items = ratios(ITEM, USER, users, n_items)
    return users, items


def smoothed_ratios(blocks: Iterable[tuple[np.ndarray, np.ndarray, np.ndarray]], n_groups: int) -> np.ndarray:
    """Return each group's ratio of observed to expected counts, shrunk toward 1 by empirical Bayes.

    It is the posterior mean `(observed + a) / (expected + a)` under a gamma prior of variance `1 / a`. That variance
    is what the groups' squared residuals have beyond the rows' own, so counts need not be Poisson.

    Args:
        blocks: For some rows each: their groups, their observed counts and their expected ones.
        n_groups: The number of groups.
    """
    observed, expected, prior = gamma_posterior(blocks, n_groups)
    return np.asarray((observed + prior) / (expected + prior))


def gamma_posterior(
    blocks: Iterable[tuple[np.ndarray, np.ndarray, np.ndarray]], n_groups: int
) -> tuple[np.ndarray, np.ndarray, float]:
    """Return the terms of `smoothed_ratios`: each group's observed and expected totals, and the prior's `a`."""
    observed_totals, totals, squared_residuals, squared_expected = sums = np.zeros((4, n_groups))
    for groups, observed, expected in blocks:
        for total, term in zip(sums, (observed, expected, (observed - expected) ** 2, expected**2), strict=True):
            np.add.at(total, groups, term.astype(float, copy=False))
    excess, pairs = np.square(observed_totals - totals) - squared_residuals, np.square(totals) - squared_expected
    weights = 1 / np.square(totals + 10)  # so that a few large groups do not decide
    variance = float(weights @ excess) / max(float(weights @ pairs), 1e-12)
    return observed_totals, totals, float(1 / np.clip(variance, 1 / MAX_PRIOR_CLICKS, 1 / MIN_PRIOR_CLICKS))
