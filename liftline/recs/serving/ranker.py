"""The one ranking function. Batch jobs and loaded models both call it, for lists and for similar items.

`Ranker.rank` makes one list, in four steps:

1. Her profile: the stored one, moved by any clicks that the model has not seen.
2. Her eligible items: her candidates or the catalogue, less all that a rule leaves out.
3. The best of those, within the caps. A list is short rather than break a rule.
4. For each listed item, her own items without which its score would fall most.

`Ranker.rank_block` gives the same for many users, and shares the search for the best items among those who can.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.special import expit

from liftline.recs.recommender import Recommender
from liftline.recs.serving.caps import DEPTH_FACTOR, Caps
from liftline.recs.serving.sessions import Profile, Sessions, clicks_of
from liftline.stats.ranking import csr
from liftline.stats.ranking.backend import NUMPY, Backend
from liftline.stats.ranking.calibration import ClickLink, sample_size
from liftline.stats.ranking.fold_in import rows_by_activity
from liftline.stats.ranking.interactions import ITEM, Interactions, Rows, select
from liftline.stats.ranking.single_search import SingleUserIndex
from liftline.stats.ranking.topk import best_first, empty_lists

REASONS = 3  # for each listed item
MIN_CONTRIBUTION = 1e-5  # as a share of the largest score in the list. Less is rounding
SAMPLED_USERS = 2000  # Users are numbered by hash, so the first are a random few.
MAX_MARGIN = 1e30  # Scores are float32.
HIDDEN_SHARE = 0.2  # of a user's clicks, to fit a link that a model lacks


class Rules(NamedTuple):
    """What holds for all lists of a request.

    Attributes:
        k: The length of a list.
        allowed: A mask of the items that may be listed, if not all.
        margins: What each item earns, in float32. An item with NaN is left out.
        caps: How many items of one kind a list may have.
        include_seen: Whether to list a user's own items too.
        any_item: For a model of logged candidates, whether to list items beyond each user's own.
        explain: Whether to give reasons.
    """

    k: int
    allowed: np.ndarray | None = None
    margins: np.ndarray | None = None
    caps: Caps | None = None
    include_seen: bool = False
    any_item: bool = False
    explain: bool = False


class Query(NamedTuple):
    """What is particular to one list.

    Attributes:
        user: Her index, or -1 if she is unknown.
        candidates: The only items that she may get, in rising order. None is all.
        exclude: Items that she may not get.
        history: Clicks that the model has not seen, as `sessions.merge_clicks` gives them.
    """

    user: int
    candidates: np.ndarray | None = None
    exclude: np.ndarray | None = None
    history: Rows | None = None


class Ranked(NamedTuple):
    """One list, or several with a leading axis of users. Where it must be padded, the item is -1.

    Attributes:
        items: From the best.
        scores: Theirs.
        is_capped: Whether the list is short although eligible items were left, since each would break a cap.
        reasons: If asked for, her own items by [listed item, reason], from the one that did most.
        contributions: How far the listed item's score would fall without each of those.
    """

    items: np.ndarray
    scores: np.ndarray
    is_capped: bool | np.ndarray
    reasons: np.ndarray | None = None
    contributions: np.ndarray | None = None


class Ranker:
    """Ranks with one model. Several threads may use it at once.

    Args:
        model: The scores.
        seen: The pairs that lists leave out, unless `repeats`.
        sessions: Gives the model's `Sessions`. It is called only once they are needed.
        repeats: Whether users click items again.
        logged: For a model of logged candidates, the pairs that the log covers. A user without any may get all items.
        link: For a model of relevance, the one that was fitted to held-out clicks.
    """

    def __init__(
        self,
        model: Recommender,
        seen: csr_array,
        sessions: Callable[[], Sessions],
        repeats: bool = False,
        logged: csr_array | None = None,
        link: ClickLink | None = None,
    ) -> None:
        self.model, self._factors, self._seen, self._sessions = model, model.factors, seen, sessions
        self._repeats, self._logged, self._held_out_link = repeats, logged, link

    @functools.cached_property
    def sessions(self) -> Sessions:
        """The maker of profiles."""
        return self._sessions()

    @functools.cached_property
    def index(self) -> SingleUserIndex:
        """The one index on which single lists are searched, whatever their rules."""
        users = self._factors.users[:SAMPLED_USERS]
        fallbacks = np.tile(self._factors.fallback, (len(users) // 20 + 1, 1))  # New sessions lie between the two.
        return SingleUserIndex(self._factors.items, np.vstack([users, fallbacks]))

    def rank(self, rules: Rules, query: Query) -> Ranked:
        """Return one list."""
        profile = self.sessions.profile(query.user, query.history)
        listable, candidates = self._listable(rules, query, profile), query.candidates
        if candidates is None and self._logged is not None and not rules.any_item:
            logged = self._logged.indices[csr.row_of(self._logged, query.user)]
            candidates = logged if len(logged) else None
        lifts, ranked = self._sparse_scores(profile), None
        if candidates is None and self._factors.unshown is None:
            worth = None if rules.margins is None else functools.partial(self._expected_margins, rules.margins)
            ranked = _from_best(*self.index.top(profile.dense, _depth(rules), listable, lifts, worth), rules)
        if ranked is None:
            items = np.flatnonzero(listable) if candidates is None else candidates[listable[candidates]]
            ranked = _from_all(items, self._scores(profile.dense, lifts, items, rules.margins), rules)
        return self._explained(ranked, profile, lifts, rules) if rules.explain else ranked

    def rank_block(
        self,
        rules: Rules,
        users: np.ndarray,
        candidates: csr_array | None = None,
        exclude: csr_array | None = None,
        history: Interactions | None = None,
        backend: Backend = NUMPY,
        threads: int | None = None,
    ) -> Ranked:
        """Return the list that `rank` gives for each of many users.

        Args:
            rules: For all of them.
            users: Their indices.
            candidates: With a row for each of `users`. See `Query` for this and the next two.
            exclude: Likewise.
            history: Likewise.
            backend: Where to search the catalogue.
            threads: On how many, if not one for each core.
        """

        def query(row: int) -> Query:
            own = [None if pairs is None else pairs.indices[csr.row_of(pairs, row)] for pairs in (candidates, exclude)]
            return Query(int(users[row]), own[0], own[1], clicks_of(history, row) if history else None)

        # One search serves all users whose stored factors and plain scores stand.
        is_shared = np.full(len(users), rules.margins is None or self._factors.unshown is not None)
        if history:
            is_shared &= csr.row_counts(history.pairs) == 0
        if exclude is not None and self.model.use_shortlist:  # which may hold little that such a user can get
            is_shared &= csr.row_counts(exclude) == 0
        among = candidates
        if candidates is None and self._logged is not None and not rules.any_item:
            among = csr.take_rows(self._logged, users)
            is_shared &= csr.row_counts(among) > 0
        items, scores = empty_lists(len(users), _depth(rules))
        if len(rows := np.flatnonzero(is_shared)):
            own = (pairs if pairs is None or is_shared.all() else pairs[rows] for pairs in (among, exclude))
            items[rows], scores[rows] = self._search(rules, users[rows], *own, backend=backend, threads=threads)

        shape = len(users), rules.k, REASONS
        reasons = (np.full(shape, -1, np.int32), np.zeros(shape, np.float32)) if rules.explain else ()
        block = Ranked(items[:, : rules.k], scores[:, : rules.k], np.zeros(len(users), bool), *reasons)
        for row in np.flatnonzero(~is_shared | bool(rules.caps or rules.explain)).tolist():
            found = items[row] >= 0
            ranked = _from_best(items[row, found], scores[row, found], rules) if is_shared[row] else None
            if ranked is None:
                ranked = self.rank(rules, query(row))
            elif rules.explain:
                profile = self.sessions.profile(int(users[row]))
                ranked = self._explained(ranked, profile, self._sparse_scores(profile), rules)
            _set_row(block, row, ranked)
        return block

    def shared_filter(self, rules: Rules) -> tuple[np.ndarray | None, np.ndarray | None]:
        """Return the allowed items and the margins, as `Recommender.lists` takes them."""
        margins = None if self._factors.unshown is None else rules.margins
        return None if rules.allowed is None else np.flatnonzero(rules.allowed), margins

    @functools.cached_property
    def link(self) -> ClickLink:
        """A relevance model's link from scores to probabilities.

        A model of format 1, or of a tiny log, has none stored. Then a sample of users is placed anew, each without a
        fifth of her clicks, and the link is fitted to those. The items' factors have seen them, so it orders items
        nearly as well but makes the best seem likelier than they are.
        """
        if self._held_out_link:
            return self._held_out_link
        rng, counts = np.random.default_rng(0), csr.row_counts(self._seen)

        def hidden_choices(user: int) -> tuple[np.ndarray, np.ndarray]:
            clicks = self.sessions.stored_clicks(user)
            is_hidden = rng.permutation(len(clicks[ITEM])) < HIDDEN_SHARE * len(clicks[ITEM])
            profile = self.sessions.profile(-1, select(clicks, ~is_hidden))
            lifts, is_open = self._sparse_scores(profile), self.model.known.copy()
            is_open[profile.clicks] = False
            open_and_chosen = np.flatnonzero(is_open), clicks[ITEM][is_hidden]
            open_scores, chosen_scores = (self._scores(profile.dense, lifts, items) for items in open_and_chosen)
            return open_scores, chosen_scores

        return ClickLink.fit(
            map(hidden_choices, rows_by_activity(counts, sample_size(len(self._factors.items))).tolist())
        )

    def _search(
        self,
        rules: Rules,
        users: np.ndarray,
        among: csr_array | None = None,
        exclude: csr_array | None = None,
        *,
        backend: Backend,
        threads: int | None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the best eligible items of users without a history, as many as caps first look at."""
        if not (rules.include_seen or self._repeats):
            seen = csr.take_rows(self._seen, users)
            exclude = seen if exclude is None else seen + exclude
        return self.model.lists(users, _depth(rules), exclude, *self.shared_filter(rules), among, backend, threads)

    def _listable(self, rules: Rules, query: Query, profile: Profile) -> np.ndarray:
        """Return a mask of the items that no rule keeps from a user."""
        listable = self.model.known.copy() if rules.allowed is None else self.model.known & rules.allowed
        if rules.margins is not None:
            listable &= ~np.isnan(rules.margins)
        if not (rules.include_seen or self._repeats):
            listable[profile.clicks] = False
        if query.exclude is not None:
            listable[query.exclude] = False
        return listable

    def _sparse_scores(self, profile: Profile) -> np.ndarray | None:
        """Return a user's sparse score of every item, or None if she has no sparse factors."""
        sparse = self._factors.sparse
        return sparse.user_scores(profile.factors, profile.weights) if sparse and len(profile.factors) else None

    def _scores(
        self, dense: np.ndarray, lifts: np.ndarray | None, items: np.ndarray, margins: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the scores of `items` for one user, given her dense factors and `_sparse_scores`."""
        return self._values(dense, 0 if lifts is None else lifts[items], items, margins)

    def _values(
        self, dense: np.ndarray, sparse: np.ndarray | int, items: np.ndarray, margins: np.ndarray | None
    ) -> np.ndarray:
        """Return what `items` are ranked by, for one row of `dense` factors and `sparse` scores or for several."""

        def products(tower: np.ndarray) -> np.ndarray:
            # Copying a row out takes about as long as multiplying three.
            return np.asarray((dense @ tower.T)[..., items] if 3 * len(items) > len(tower) else dense @ tower[items].T)

        scores = products(self._factors.items) + sparse
        if self._factors.unshown is not None:
            scores = expit(scores) - expit(products(self._factors.unshown))
        elif margins is not None:
            return self._expected_margins(margins, scores, items)
        return np.asarray(scores if margins is None else scores * margins[items], np.float32)

    def _expected_margins(self, margins: np.ndarray, scores: np.ndarray, items: np.ndarray) -> np.ndarray:
        """Return what a relevance model expects `items` with these scores to earn from a user's next click."""
        return np.asarray(self.link(scores) * margins[items], np.float32)

    def _explained(self, ranked: Ranked, profile: Profile, lifts: np.ndarray | None, rules: Rules) -> Ranked:
        """Return a list with its reasons: the clicks without which each score would fall most."""
        shape = len(ranked.items), REASONS
        reasons, contributions = np.full(shape, -1, np.int32), np.zeros(shape, np.float32)
        if len(profile.clicks) and len(ranked.items):
            dense_loss, sparse_loss = self.sessions.without_each_click(profile, ranked.items)
            sparse = (0 if lifts is None else lifts[ranked.items]) - sparse_loss
            falls = (ranked.scores - self._values(profile.dense - dense_loss, sparse, ranked.items, rules.margins)).T
            order = np.argsort(-falls, stable=True)[:, :REASONS]
            falls = np.take_along_axis(falls, order, axis=1)
            is_reason = falls > MIN_CONTRIBUTION * np.abs(ranked.scores).max()
            reasons[:, : order.shape[1]] = np.where(is_reason, profile.clicks[order], -1)
            contributions[:, : order.shape[1]] = falls * is_reason
        return ranked._replace(reasons=reasons, contributions=contributions)


def _depth(rules: Rules) -> int:
    """Return how many of a user's best items to search for at first."""
    return rules.k * (DEPTH_FACTOR if rules.caps else 1)


def _from_all(items: np.ndarray, scores: np.ndarray, rules: Rules) -> Ranked:
    """Return the list of a user who has these eligible items."""
    chosen = rules.caps.select(items, scores, rules.k) if rules.caps else best_first(items, scores, rules.k)
    return Ranked(items[chosen], scores[chosen], len(chosen) < min(rules.k, len(items)))


def _from_best(items: np.ndarray, scores: np.ndarray, rules: Rules) -> Ranked | None:
    """Return the list of a user whose best eligible items these are, in order, or None if it needs further ones."""
    if not rules.caps:
        return Ranked(items, scores, False)
    ranked = _from_all(items, scores, rules)
    return None if ranked.is_capped and len(items) == _depth(rules) else ranked


def _set_row(block: Ranked, row: int, ranked: Ranked) -> None:
    """Write one user's list into a block of them."""
    length = len(ranked.items)
    block.items[row], block.scores[row], np.asarray(block.is_capped)[row] = -1, -np.inf, ranked.is_capped
    block.items[row, :length], block.scores[row, :length] = ranked.items, ranked.scores
    if block.reasons is not None and block.contributions is not None:
        block.reasons[row, :length], block.contributions[row, :length] = ranked.reasons, ranked.contributions
