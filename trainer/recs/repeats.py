"""Models of which of her own items a user will click, or buy, again.

This module loads no TensorFlow.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Self

import numpy as np
from scipy.sparse import csr_array, eye_array
from scipy.special import expit

from liftline.stats.ranking import csr
from liftline.stats.ranking.factorization import SparseFactors
from liftline.stats.ranking.interactions import COUNT, FIRST, ITEM, LAST, USER, Interactions, Rows
from liftline.trainer.recs.item_biases import gamma_posterior, smoothed_ratios
from liftline.trainer.recs.model import Factors, RelevanceModel

LOWEST_LOGIT = -4.5  # about that of an item which the user has never clicked, whose score is 0
MAX_COUNTED_REPEATS = 3  # of one pair, toward its item's and its user's repeat rates
MAX_FITTED_PAIRS, PRIOR_PRECISION, NEWTON_STEPS = 500_000, 3.0, 12


@dataclasses.dataclass(frozen=True)
class OwnCounts(RelevanceModel):
    """The baseline that lists each user's own items by her number of clicks, and then by popularity."""

    name = "own-counts"

    def fit(
        self, log: Interactions, *, propensities: np.ndarray | None = None, start: Factors | None = None, seed: int = 0
    ) -> Factors:
        """Count. See `RelevanceModel.fit`."""
        return _own_scores(log, log.clicked.columns[COUNT], tie_break=0.5)


@dataclasses.dataclass(frozen=True)
class Repurchase(RelevanceModel):
    """A logistic regression of whether a user clicks one of her items again within the `horizon`.

    It sees each pair's frequency, recency and age, which are what buy-till-you-die models take to be sufficient, and
    how far the pair is from being due. The fields after `horizon` are its coefficients, which `learn` sets. The score
    is the logit, less that of an item that the user has never clicked.

    Attributes:
        horizon: In days, or on the scale of the log's times if those are plain numbers.
        intercept: The constant.
        frequency: Of the log of the pair's number of clicks.
        repeated: Of whether that is above 1.
        recency: Of the log of the time since its latest click.
        age: Of the log of the time since its first.
        lapse: Of the product of the terms of frequency and recency: a habit that has stopped.
        off_rhythm: Of the squared log ratio of the time since the latest click to the pair's mean gap.
        too_soon: Of the log ratio of the time since the latest click to the item's mean gap, while that is below 0.
        item_rate: Of the log of how often the item is repeated, relative to all items.
        item_habit: Of the product of the terms of the item's rate and of frequency.
        user_rate: Of the log of how often the user repeats, relative to all users.
        item_clicks: Of the log of the item's recent clicks.

    References:
        Fader, Hardie and Lee (2005), "Counting your customers the easy way", Marketing Science.
        Bhagat et al. (2018), "Buy it again: modeling repeat purchase recommendations", KDD.
    """

    name = "repurchase"
    is_logit = True
    pair_bytes = 100
    horizon: float = 14.0
    intercept: float = -2.5
    frequency: float = 1.5
    repeated: float = 0.0
    recency: float = -0.2
    age: float = 0.0
    lapse: float = 0.0
    off_rhythm: float = 0.0
    too_soon: float = 0.0
    item_rate: float = 0.3
    item_habit: float = 0.0
    user_rate: float = 0.0
    item_clicks: float = 0.0

    def fit(
        self, log: Interactions, *, propensities: np.ndarray | None = None, start: Factors | None = None, seed: int = 0
    ) -> Factors:
        """Apply the coefficients to the log as of its latest clicks. See `RelevanceModel.fit`."""
        return _own_scores(log, self.own_scores(log.clicked.rows(), RepeatHabits(log, self.horizon)), tie_break=1e-4)

    def learn(self, log: Interactions, later: csr_array, seed: int = 0) -> Self:
        """Return the model whose coefficients best predict which of the log's pairs are in `later`.

        They are fitted by Newton's method, under a Gaussian prior around the present ones.
        """
        clicks = log.clicks
        sample = np.random.default_rng(seed).permutation(clicks.nnz)[:MAX_FITTED_PAIRS]
        outcomes = csr.contains(later, csr.row_indices(clicks)[sample], clicks.indices[sample])
        terms = {name: term[sample] for name, term in RepeatHabits(log, self.horizon).terms(log.clicked.rows())}
        design, prior = np.column_stack(list(terms.values())), np.array([getattr(self, name) for name in terms])
        coefficients = prior.copy()
        for _ in range(NEWTON_STEPS):
            fitted = expit(design @ coefficients)
            hessian = (design.T * (fitted * (1 - fitted))) @ design + PRIOR_PRECISION * np.eye(len(prior))
            step = np.linalg.solve(hessian, design.T @ (fitted - outcomes) + PRIOR_PRECISION * (coefficients - prior))
            coefficients -= step / max(np.abs(step).max(), 1)  # a full step can overshoot
        return self.with_parameters(**dict(zip(terms, coefficients.round(3).tolist(), strict=True)))

    def own_scores(self, clicks: Rows, habits: "RepeatHabits") -> np.ndarray:
        """Return the score of each pair, given all the clicked pairs of some users and the `habits` of the log."""
        logits = sum(getattr(self, name) * term for name, term in habits.terms(clicks))
        return np.asarray(np.logaddexp(0, logits - LOWEST_LOGIT))


class RepeatHabits:
    """How a log's items are repeated: all that `Repurchase` needs besides a user's own clicks.

    Args:
        log: With counts and times.
        horizon: The unit of time.
    """

    def __init__(self, log: Interactions, horizon: float) -> None:
        self._end, self._horizon = log.end, horizon
        clicks, (n_users, n_items) = log.clicked.rows(), log.shape
        user, item, count = clicks[USER], clicks[ITEM], clicks[COUNT]
        since_last, since_first = self._ages(clicks)
        active_time = since_first - since_last
        by_item = functools.partial(np.bincount, item, minlength=n_items)

        overall_gap = (active_time.sum() + 1) / ((count - 1).sum() + 1)
        self._item_gaps = np.log((by_item(active_time) + overall_gap) / (by_item(count - 1) + 1))
        self._item_clicks = np.log1p(by_item(0.5**since_last))

        repeats = np.minimum(count - 1, MAX_COUNTED_REPEATS)
        self._overall_rate = (repeats.sum() + 1) / since_first.sum()
        expected = since_first * self._overall_rate
        self._item_rates = np.log(smoothed_ratios([(item, repeats, expected)], n_items))
        self._user_prior = gamma_posterior([(user, repeats, expected)], n_users)[-1]

    def terms(self, clicks: Rows) -> Iterator[tuple[str, np.ndarray]]:
        """Yield the name of each coefficient of `Repurchase`, and its term for each of some users' clicked pairs."""
        user, item, count = clicks[USER], clicks[ITEM], clicks[COUNT]
        since_last, since_first = self._ages(clicks)
        frequency, recency, active_time = np.log(count), np.log(since_last), since_first - since_last
        yield "intercept", np.ones(len(count))
        yield "frequency", frequency
        yield "repeated", count > 1
        yield "recency", recency
        yield "age", np.log(since_first)
        yield "lapse", frequency * recency
        yield "off_rhythm", (count > 1) * np.square(recency - np.log((active_time + 2) / count))
        yield "too_soon", np.minimum(recency - self._item_gaps[item], 0)
        yield "item_rate", self._item_rates[item]
        yield "item_habit", self._item_rates[item] * frequency
        repeats, expected = np.minimum(count - 1, MAX_COUNTED_REPEATS), since_first * self._overall_rate
        observed, expected = (np.bincount(user, term) + self._user_prior for term in (repeats, expected))
        yield "user_rate", np.log(observed / expected)[user]
        yield "item_clicks", self._item_clicks[item]

    def _ages(self, clicks: Rows) -> list[np.ndarray]:
        """Return the time since each pair's latest click, and that since its first, in horizons."""
        return [np.maximum(self._end - clicks[name], 0) / self._horizon + 0.15 for name in (LAST, FIRST)]


def _own_scores(log: Interactions, scores: np.ndarray, tie_break: float) -> Factors:
    """Return a fit with these scores for the clicked pairs, plus up to `tie_break` for an item's popularity."""
    clickers = csr.column_counts(log.clicks)
    dense = Factors.from_item_scores(tie_break * clickers / clickers.max(), log.shape[0])
    identity = eye_array(log.shape[1], dtype=np.float32, format="csr")
    return dataclasses.replace(dense, sparse=SparseFactors(csr.with_values(log.clicks, scores), identity))
