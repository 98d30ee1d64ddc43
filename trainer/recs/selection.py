"""Validation: score fitted models on held-out data, and compare them in pairs.

All models are scored by NDCG on the same users. Each score is kept for every jackknife replicate, so the difference
between two has a paired standard error, which is far smaller than that of either score. A search can therefore ask
for a significant gain, and noise alone picks nothing.

This module knows no particular model. Which to try, and which to prefer, is up to `search.py`.
"""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np
from scipy.sparse import csr_array

from liftline.stats.common.intervals import (
    JACKKNIFE_BUCKETS,
    Estimate,
    jackknife_buckets,
    jackknife_replicates,
    safe_divide,
)
from liftline.stats.ranking import csr
from liftline.stats.ranking.factorization import Factorization
from liftline.stats.ranking.interactions import COUNT, FIRST, IMPRESSIONS, LAST, USER, WEIGHT, Interactions, Rows
from liftline.stats.ranking.metrics import WEIGHT_CLIP, Hits, find_hits, ndcg, recall, tail_items
from liftline.stats.ranking.propensities import item_propensities
from liftline.stats.ranking.topk import TopKIndex, top_scored
from liftline.trainer.recs.cpu import one_blas_thread, thread_count
from liftline.trainer.recs.item_to_item import later_clicks
from liftline.trainer.recs.stacking import Choices

VALIDATION_K = 30  # Longer lists have more hits, and so tell models apart sooner than lists of 10.
MAX_USERS, MAX_SHOWN_PAIRS = 5000, 1_000_000
MIN_RETURNING_USERS, MIN_RETURNING_SHARE = 500, 1 / 3  # A later period needs one or the other, to validate on.
# The parts that best predict held-out clicks are not quite the best for future ones, so the prior always keeps a say.
CLICK_SHRINKAGE = 0.2
MAX_GAIN_RATIO = 20  # of a held-out click's worth to the median, so that a few do not decide
VALIDATION_SHARE = 1 / 9  # of the clicks before the test


@dataclasses.dataclass(frozen=True)
class Holdout:
    """A log before its test, in a part to fit on and a part to validate on.

    Attributes:
        train: The first part.
        validation: The second, in the same shape. Unless users repeat, it has no pair that was clicked in `train`.
        repeats: Whether users click items again, so that their lists may hold those that they have clicked.
        period: For how long `validation` runs on after `train`, if it is a later period for all users.
        graded: Whether the log's weights say what a click is worth, as those of events do.
    """

    train: Interactions
    validation: Interactions
    repeats: bool = False
    period: float | None = None
    graded: bool = False

    def relevant(self, log: Interactions) -> csr_array:
        """Return the clicks of a held-out `log`, with what each is worth if that differs. The mean is 1.

        If relevance is `graded`, a pair is worth its weight. In a log of impressions it is worth that, or its clicks,
        per impression. Those count by their examination, so a click at a poor position is worth more, and a model
        gains nothing by predicting what was put on top.
        """
        if not (self.graded or IMPRESSIONS in log.columns):
            return log.clicks
        columns = log.clicked.columns
        gains = columns[WEIGHT if self.graded else COUNT] / np.maximum(columns.get(IMPRESSIONS, 1.0), 1e-3)
        if not len(gains) or not np.ptp(gains):
            return log.clicks
        gains = np.minimum(gains, MAX_GAIN_RATIO * np.median(gains))
        return csr.with_values(log.clicks, gains / gains.mean())

    @classmethod
    def from_splits(cls, train: Interactions, validation: Interactions, repeats: bool) -> "Holdout":
        """Return the holdout for a prepared log's first two splits.

        With times, the second is a later period. Where users come once and leave, that has too few known users to
        choose on, so each user's own latest clicks take its place.
        """
        new = validation if repeats else validation.without(train.clicks)
        if LAST not in train.columns or not (train.clicks.nnz and validation.clicks.nnz):
            return cls(train, new, repeats)
        is_known = csr.row_counts(train.clicks) > 0
        returning = np.count_nonzero(csr.row_counts(new.clicks)[is_known])
        enough = min(MIN_RETURNING_USERS, MIN_RETURNING_SHARE * is_known.sum())
        if returning >= enough or repeats or IMPRESSIONS in train.columns:
            period = validation.end - train.end
            return cls(train, new, repeats, period if period > 0 else None)
        log = train + validation
        latest = log.where(functools.partial(_is_among_latest, rng=np.random.default_rng(0)))
        return cls(log.without(latest.pairs), latest)


def _is_among_latest(rows: Rows, rng: np.random.Generator) -> np.ndarray:
    """Return whether each click is in the last `VALIDATION_SHARE` of its user's, and is not her first."""
    user = rows[USER] - rows[USER][:1]
    counts = np.bincount(user)
    # The jitter breaks ties, and rounds each user's share up or down at random.
    places = later_clicks(user, later_clicks(user, rows[FIRST]) * -2.0 + rng.random(len(user)))
    return places < np.minimum(np.floor(VALIDATION_SHARE * counts + rng.random(len(counts))), counts - 1)[user]


class Validation:
    """Scores fits on the held-out data of one fixed sample of users.

    Args:
        holdout: Gives the clicks that lists leave out, and the long tail.
        relevant: The pairs that count as hits.
        shown: If given, each user's items to rank among themselves, in place of the whole catalogue.
        propensities: The user's own, if any. A held-out click then counts by its inverse propensity.
        seed: Of the sample of users.

    Attributes:
        users: The sample. With `shown`, only users with both a relevant and another item are in it.
    """

    def __init__(
        self,
        holdout: Holdout,
        relevant: csr_array,
        shown: csr_array | None = None,
        propensities: np.ndarray | None = None,
        seed: int = 0,
    ) -> None:
        counts, clicks = csr.row_counts(relevant), holdout.train.clicks
        usable = counts > 0 if shown is None else (counts > 0) & (counts < csr.row_counts(shown))
        users = np.random.default_rng(seed).permutation(np.flatnonzero(usable))[:MAX_USERS]
        if shown is not None:
            users = users[: np.searchsorted(np.cumsum(csr.row_counts(shown)[users]), MAX_SHOWN_PAIRS) + 1]
        self.users, self._relevant = users, relevant[users]
        self._seen = None if holdout.repeats else csr.take_rows(clicks, users)
        self._shown = None if shown is None else csr.take_rows(shown, users)
        clickers = csr.column_counts(clicks)
        self._tail = tail_items(clickers)
        self._weights = 1 / item_propensities(clickers, propensities if shown is None else None, 0, WEIGHT_CLIP)

    def lists(self, fit: Factorization, k: int = VALIDATION_K) -> np.ndarray:
        """Return the users' lists by [user, rank]: of their shown items if there are any, or else of the catalogue."""
        if self._shown is None:
            return self._catalogue_lists(fit, k)
        scores = fit.scores(self.users[csr.row_indices(self._shown)], self._shown.indices)
        return top_scored(self._shown, scores, k)[0]

    def ndcg(self, lists: np.ndarray) -> np.ndarray:
        """Return the NDCG of all the `lists`, and then that of each jackknife replicate of the users."""
        terms = ndcg(Hits(find_hits(lists, self._relevant), lists, self._relevant, self._weights))
        buckets = jackknife_buckets(self.users)
        sums = np.column_stack([np.bincount(buckets, term, JACKKNIFE_BUCKETS) for term in terms])
        return safe_divide(*jackknife_replicates(sums, sums[:, 1] > 0).T)

    def reach(self, fit: Factorization, lists: np.ndarray) -> tuple[float, float]:
        """Return the coverage and the long-tail recall of the fit's `lists`, or of as long ones from the catalogue.

        Coverage is the share of the items that are in any list.
        """
        if self._shown is not None:
            lists = self._catalogue_lists(fit, lists.shape[1])
        relevant = csr.filter_pairs(self._relevant, self._tail[self._relevant.indices])
        found, possible = recall(Hits(find_hits(lists, relevant), lists, relevant, np.ones(len(self._tail))))
        return len(np.unique(lists[lists >= 0])) / len(self._tail), float(safe_divide(found.sum(), possible.sum()))

    def choices(self, lists: Sequence[np.ndarray]) -> Choices:
        """Return the users' choices: among their shown items, or else among all that any of the `lists` has."""
        if self._shown is not None:
            return Choices(self._shown, self._relevant)
        listed = np.hstack(lists)
        candidates = csr.from_pairs(np.nonzero(listed >= 0)[0], listed[listed >= 0], self._relevant.shape)
        return Choices(candidates, self._relevant, 0 if self._seen is None else CLICK_SHRINKAGE)

    def _catalogue_lists(self, fit: Factorization, k: int) -> np.ndarray:
        users, sparse = fit.users[self.users], fit.sparse and fit.sparse.take(self.users)
        with one_blas_thread():
            return TopKIndex(fit.items).top(users, k, self._seen, sparse=sparse, threads=thread_count())[0]


def is_gain(replicates: np.ndarray, baseline: np.ndarray, standard_errors: float) -> bool:
    """Return whether one score of `Validation.ndcg` beats another by so many paired standard errors.

    It does not where there is too little validation data to tell.
    """
    gain = Estimate.from_replicates(replicates - baseline)
    return bool(gain.value > standard_errors * gain.error)
