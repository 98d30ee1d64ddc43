"""A user's factors from clicks that the model has not seen, and how they would change without each of her clicks.

Her dense factors come from a `SessionRegression`, `f`, which the stored users teach:

    with clicks in the model:  her stored factors + f(all her clicks) - f(those that the model saw)
    without:                   (n * f(her n new clicks) + 2 * prior) / (n + 2)

The prior is the fallback or, if she has a row in the model, that. It is needed because a stored user with three clicks
is one who rarely clicks, whereas a session of three is only the start of anybody's. On real logs, lists from `f` alone
were worse for such sessions than the fallback's.

Her sparse factors are computed by the model's own parts, just as in training. They come in blocks with a factor for
each item: first that of `Repurchase`, if the model has it, and then those of her weighted history.
"""

import functools
from typing import NamedTuple

import numpy as np

from liftline.artifacts.click_files import ModelSettings, StoredFactors
from liftline.stats.common.hashing import run_starts
from liftline.stats.ranking import csr
from liftline.stats.ranking.fold_in import MAX_REGRESSION_ROWS, SessionRegression, rows_by_activity
from liftline.stats.ranking.interactions import (
    COUNT,
    FIRST,
    ITEM,
    LAST,
    USER,
    WEIGHT,
    Interactions,
    Rows,
    merge_runs,
    select,
)
from liftline.trainer.recs.item_to_item import EASE, history_weighting
from liftline.trainer.recs.repeats import RepeatHabits, Repurchase

PRIOR_CLICKS = 2  # how many clicks a new user's prior counts as
NO_FACTORS, NO_WEIGHTS = np.empty(0, np.int32), np.empty(0, np.float32)


class Profile(NamedTuple):
    """One user, as a model scores her.

    Attributes:
        dense: Her dense factors.
        factors: The indices of her sparse factors.
        weights: Their values.
        clicks: Her items, in rising order.
        prior: Her dense factors without any click, if all her clicks are new to the model.
    """

    dense: np.ndarray
    factors: np.ndarray
    weights: np.ndarray
    clicks: np.ndarray
    prior: np.ndarray | None = None


def merge_clicks(clicks: Rows) -> Rows:
    """Return one row for each `ITEM` of one user's clicks, in rising order."""
    clicks = select(clicks, clicks[ITEM].argsort())
    items = clicks[ITEM]
    if not (items[1:] == items[:-1]).any():
        return clicks
    return merge_runs({COUNT: np.ones(len(items), np.int32)} | clicks, run_starts(items))


def clicks_of(log: Interactions, user: int) -> Rows:
    """Return one user's rows of a log, in the form that `merge_clicks` gives. User -1 has none."""
    return select({ITEM: log.pairs.indices, **log.columns}, csr.row_of(log.pairs, user))


def reads_log(settings: ModelSettings | None) -> bool:
    """Return whether sessions of a model with these settings need the times, counts or weights of its log."""
    weighting, repurchase = _sparse_parts(settings)
    return bool(repurchase or weighting.recency or weighting.strength)


class Sessions:
    """Makes the profiles of one model's users.

    Args:
        factors: The model's arrays.
        log: The clicks that it saw, with their columns if `reads_log` says so.
        settings: Of the model, if it is one of relevance.
    """

    def __init__(self, factors: StoredFactors, log: Interactions, settings: ModelSettings | None = None) -> None:
        self._factors, self._log, self._clicks = factors, log.clicked, log.clicks
        self._weighting, self._repurchase = _sparse_parts(settings)
        self._items, self._n_items = np.ascontiguousarray(factors.items), len(factors.items)  # or `take` copies all
        blocks = factors.sparse.items.shape[0] // self._n_items if factors.sparse else 0
        self._block_starts = np.arange(blocks)[:, None] * self._n_items

    def profile(self, user: int, history: Rows | None = None) -> Profile:
        """Return the profile of a user, who is -1 if unknown.

        Args:
            user: Her index.
            history: Clicks that the model has not seen, as `merge_clicks` gives them. Without a time a click counts
                as just made, and without a weight as typical of her.
        """
        seen = self._clicks.indices[csr.row_of(self._clicks, user)]
        dense = self._factors.users[user] if user >= 0 else self._factors.fallback
        if history is None or not len(history[ITEM]):
            if not (sparse := self._factors.sparse):
                return Profile(dense, NO_FACTORS, NO_WEIGHTS, seen)
            row = csr.row_of(sparse.users, user)
            return Profile(dense, sparse.users.indices[row], sparse.users.data[row], seen)

        clicks = self._all_clicks(user, history)
        items, prior = clicks[ITEM], None if len(seen) else dense
        estimate = self._estimate(self._total(items), len(items), prior)
        if len(seen):
            estimate = dense + (estimate - self._estimate(self._total(seen), len(seen)))
        return Profile(estimate, *self._sparse_factors(clicks), items, prior)

    def without_each_click(self, profile: Profile, items: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return what a user would lose without each of her clicks, while the others keep their weights.

        Returns:
            The loss in her dense factors by [click, factor], and that in her sparse scores by [click, one of `items`].
        """
        total, count, prior = self._total(profile.clicks), len(profile.clicks), profile.prior
        if count == 1:
            dense = (profile.dense - (self._factors.fallback if prior is None else prior))[None]
        else:
            others = total - self._items[profile.clicks]
            dense = self._estimate(total, count, prior) - self._estimate(others, count - 1, prior)
        sparse = np.zeros((count, len(items)), np.float32)
        if self._factors.sparse and len(profile.factors):
            scores = self._factors.sparse.items[profile.factors][:, items].toarray() * profile.weights[:, None]
            np.add.at(sparse, profile.clicks.searchsorted(profile.factors % self._n_items), scores)
        return dense, sparse

    def stored_clicks(self, user: int) -> Rows:
        """Return the clicks of a user that the model saw, in the form of a history."""
        return clicks_of(self._log, user)

    @functools.cached_property
    def regression(self) -> SessionRegression | None:
        """The regression of users' dense factors on their clicks, or None if nobody has any."""
        counts = csr.row_counts(self._clicks)
        if not len(sample := rows_by_activity(counts, MAX_REGRESSION_ROWS)):
            return None
        clicks = csr.take_rows(self._clicks, sample)
        return SessionRegression(clicks @ self._items, counts[sample], self._factors.user_factors(sample))

    @functools.cached_property
    def habits(self) -> RepeatHabits | None:
        """How the log's items are repeated, if the model predicts that."""
        return RepeatHabits(self._log, self._repurchase.horizon) if self._repurchase else None

    def _total(self, items: np.ndarray) -> np.ndarray:
        return np.asarray(self._items.take(items, axis=0).sum(axis=0))

    def _estimate(self, totals: np.ndarray, count: int, prior: np.ndarray | None = None) -> np.ndarray:
        """Return the dense factors for one `_total` of `count` clicks or for several, shrunk toward any `prior`."""
        if not self.regression:
            return np.broadcast_to(self._factors.fallback, totals.shape)
        estimate = self.regression.user_factors(totals, count)
        return estimate if prior is None else estimate + PRIOR_CLICKS / (count + PRIOR_CLICKS) * (prior - estimate)

    def _all_clicks(self, user: int, history: Rows) -> Rows:
        """Return a user's stored clicks, merged with her history."""
        stored, added = clicks_of(self._log, user), history
        if self._log.columns:
            count = history.get(COUNT, np.ones(len(history[ITEM]), np.int32))
            last = np.nan_to_num(history.get(LAST, np.full(len(count), np.nan)), nan=np.inf)
            typical = np.exp(np.log(stored[WEIGHT]).mean()) if len(stored.get(WEIGHT, ())) else 1.0
            added = {WEIGHT: typical * count} | history
            added |= {COUNT: count, LAST: last, FIRST: np.fmin(history.get(FIRST, last), last)}
        names = stored.keys() & added.keys()
        if not len(stored[ITEM]):
            return {name: added[name] for name in names}
        return merge_clicks({name: np.concatenate([stored[name], added[name]]) for name in names})

    def _sparse_factors(self, clicks: Rows) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices and the values of the sparse factors of a user with these clicks."""
        if not len(self._block_starts):
            return NO_FACTORS, NO_WEIGHTS
        weights = np.ones((len(self._block_starts), len(clicks[ITEM])), np.float32)
        if self._log.columns:
            clicks = clicks | {USER: np.zeros(len(clicks[ITEM]), np.int32)}
            weights[:] = self._weighting.history_weights(clicks)
            if self._repurchase and self.habits:
                weights[0] = self._repurchase.own_scores(clicks, self.habits)
        return (self._block_starts + clicks[ITEM]).ravel(), weights.ravel()


def _sparse_parts(settings: ModelSettings | None) -> tuple[EASE, Repurchase | None]:
    """Return an item-to-item model that weights histories as the stored one does, and any model of repeats."""
    if settings is None:
        return EASE(), None
    parts = settings.parts or (settings,)
    repurchase = next((Repurchase(**part.parameters) for part in parts if part.name == Repurchase.name), None)
    return EASE().with_parameters(**history_weighting(settings)), repurchase
