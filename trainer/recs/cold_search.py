"""Choose a `Placement` on validation data, and make the tests on cold items and cold users.

A log may have no item that arrives late, and one without times has none. So a fifth of the described items and users
are hidden, and the chosen model is fitted again without any of their clicks. Half of them serve for the choice:

1. The two terms of a cold item's score are weighted by how well they rank the hidden items among themselves.
2. A conditional logit shifts their sum against the other items' scores, so that equal scores are equally likely
   to be clicked. Unless the attributes pass a permutation test, cold items lose their least share of the slots.
3. The hidden users' clicks decide whether attributes do better than the fallback.

The other half is the test. Hidden items are like any that gets clicks, whereas a catalogue also has items that nobody
wants. So the share of the slots that cold items may take is chosen apart, with all of those competing in the lists.
"""

import dataclasses
from collections.abc import Callable, Mapping

import numpy as np
from scipy.sparse import csr_array

from liftline import storage
from liftline.artifacts import click_files
from liftline.artifacts.click_files import ModelSettings, Placement, RecsModelCard, StoredFactors
from liftline.stats.common.intervals import ALPHA
from liftline.stats.ranking import csr
from liftline.stats.ranking.content import ContentFeatures
from liftline.stats.ranking.factorization import Factorization
from liftline.stats.ranking.interactions import ITEM, USER, Interactions
from liftline.stats.ranking.metrics import COLD_ITEMS, COLD_USERS
from liftline.stats.ranking.permutation import ndcg_p_value
from liftline.trainer.recs.cold_start import SHARE_K, Attributes, ColdItems, place_users, top_items
from liftline.trainer.recs.selection import VALIDATION_K, Holdout, Validation, is_gain
from liftline.trainer.recs.stacking import Choices

HIDDEN_SHARE, MIN_HIDDEN, MAX_HIDDEN = 0.2, 30, 4000  # of the described items, and of the described users
OTHER_HISTORY_WEIGHTS = (0.0, 0.15, 1.5, 5.0)
ITEM_STANDARD_ERRORS = 4.0  # They are of users, and leave out the larger noise that comes of the choice of items.
MIN_SLOPE = 0.01  # of the log odds of a click, for a score that is higher by its spread
SHARES = np.array([Placement.max_share, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5])
WEAK_USER_RIDGE = 1.0
STANDARD_ERRORS = 2.0  # paired ones, by which a larger share or a weaker ridge must win
RANDOM_FACTORS = 16
UNTESTED = Placement(min_exposure=0.0)  # default weights, and no slot that the scores do not earn


@dataclasses.dataclass(frozen=True)
class Hidden:
    """Masks of the items or users that are hidden from training: those for the choice, and those for the test."""

    validation: np.ndarray
    test: np.ndarray

    @classmethod
    def draw(cls, features: ContentFeatures | None, counts: np.ndarray) -> "Hidden":
        """Hide some described rows whose `counts` of clicks are above 0, or none if they would be too few."""
        eligible = np.flatnonzero(features.described & (counts > 0)) if features else np.empty(0, int)
        size = min(int(HIDDEN_SHARE * len(eligible)), MAX_HIDDEN)
        drawn = np.random.default_rng(0).permutation(eligible)[: size if size >= MIN_HIDDEN else 0]
        return cls(*(np.isin(np.arange(len(counts)), drawn[half::2]) for half in (0, 1)))

    @property
    def all(self) -> np.ndarray:
        """The mask of both halves."""
        return np.asarray(self.validation | self.test)


class ColdStudy:
    """A model that has not seen some items and users, and what can be learned from their clicks.

    Args:
        holdout: The log, in the vocabularies' numbering.
        attributes: Likewise.
        settings: Of the chosen model.
        fit: Fits that model to a part of the log.
    """

    def __init__(
        self,
        holdout: Holdout,
        attributes: Attributes,
        settings: ModelSettings,
        fit: Callable[[Interactions], StoredFactors],
    ) -> None:
        self._holdout, self._attributes, self._settings = holdout, attributes, settings
        self._items = Hidden.draw(attributes.items, csr.column_counts(holdout.train.clicks))
        self._users = Hidden.draw(attributes.users, csr.row_counts(holdout.train.clicks))
        items, users = self._items.all, self._users.all
        self._cold: ColdItems | None = None
        if not (items.any() or users.any()):
            return
        self._log = holdout.train.where(lambda rows: ~(items[rows[ITEM]] | users[rows[USER]]))
        self._clicks, self._is_warm = (holdout.train + holdout.validation).clicks, csr.row_counts(self._log.clicks) > 0
        self._factors = fit(self._log)
        if attributes.items and items.any():
            only_hidden = attributes.items.described & (items | self._factors.known)
            features = dataclasses.replace(attributes.items, described=only_hidden)
            self._cold = ColdItems.from_fit(self._factors, settings, self._log, features)

    def choose(self) -> Placement:
        """Return the weights of cold items and the ridge of cold users."""
        placement = self._choose_weights(self._cold) if self._cold else UNTESTED
        return dataclasses.replace(placement, user_ridge=self._choose_ridge()) if self._users.all.any() else placement

    def test_items(self, placement: Placement) -> float | None:
        """Return the p-value of the permutation test on the test's hidden items, or None if none was hidden."""
        return self._p_value(self._cold, placement, self._items.test) if self._cold else None

    def write_tests(self, source: str, held_out: str, card: RecsModelCard, placement: Placement) -> None:
        """Write a model folder into `held_out` for each side that was hidden. `source` has the ids."""

        def write(name: str, test: csr_array, models: Mapping[str, StoredFactors]) -> None:
            if not test.nnz:
                return
            folder = storage.join(held_out, name)
            click_files.copy_ids(source, folder, with_attributes=False)
            click_files.write_clicks(folder, click_files.SEEN, csr_array(test.shape, dtype=bool))
            click_files.write_clicks(folder, click_files.TEST_CLICKS, test)
            for model, factors in models.items():
                click_files.write_factors(folder, model, factors)
            click_files.write_card(folder, dataclasses.replace(card, repeats=False), models=list(models))

        if self._cold:
            ours = dataclasses.replace(self._cold.place(placement), known=self._items.test)
            at_random = dataclasses.replace(_random_factors(self._clicks.shape), known=ours.known)
            models = {self._settings.name: ours, click_files.RANDOM: at_random}
            write(COLD_ITEMS, _among(self._clicks, self._is_warm, self._items.test), models)
        if self._users.all.any():
            ours = place_users(self._factors, self._log, self._attributes.users, placement.user_ridge)
            models = {self._settings.name: ours, click_files.FALLBACK: self._factors}
            write(COLD_USERS, _among(self._clicks, self._users.test, ours.known), models)

    def _choose_weights(self, cold: ColdItems) -> Placement:
        """Weigh the two terms, and calibrate their sum."""
        allowed = self._items.validation[cold.items]
        validation = Validation(self._holdout, _among(self._clicks, self._is_warm, self._items.validation))
        if not len(validation.users):
            return UNTESTED

        def ndcg(scores: Factorization) -> np.ndarray:
            lists = top_items(scores, validation.users, VALIDATION_K, allowed)[0]
            return validation.ndcg(cold.in_vocabulary(lists))

        history, default = Placement.history, ndcg(cold.weighted(Placement()))
        others = {weight: ndcg(cold.weighted(Placement(history=weight))) for weight in OTHER_HISTORY_WEIGHTS}
        if is_gain(others[best := max(others, key=lambda weight: others[weight][0])], default, ITEM_STANDARD_ERRORS):
            history = best
        placement = Placement(history, self._calibrate(cold, cold.weighted(Placement(history))))
        is_informative = self._p_value(cold, placement, self._items.validation) <= ALPHA
        return placement if is_informative else dataclasses.replace(placement, min_exposure=0.0)

    def _p_value(self, cold: ColdItems, placement: Placement, hidden: np.ndarray) -> float:
        """Return how often the items of the mask `hidden` would be ranked as well if their attributes were shuffled."""
        relevant, allowed = _among(self._clicks, self._is_warm, hidden), hidden[cold.items]
        users = Validation(self._holdout, relevant).users
        if not len(users):
            return 1.0
        lists = top_items(cold.weighted(placement), users, VALIDATION_K, allowed)[0]
        return ndcg_p_value(np.where(lists >= 0, allowed.cumsum()[lists] - 1, -1), relevant[users][:, hidden])

    def _calibrate(self, cold: ColdItems, scored: Factorization) -> float:
        """Return the offset with which cold and warm items of equal scores are equally likely to be clicked.

        Users choose their validation clicks among their best warm and their best cold items. It is 0 if the scores do
        not tell which.
        """
        factors, seen = self._factors, None if self._holdout.repeats else self._holdout.train.clicks
        relevant = _among(self._holdout.validation.clicks, self._is_warm, factors.known | self._items.validation)
        users = Validation(self._holdout, relevant).users
        warm, warm_scores = top_items(factors, users, VALIDATION_K, factors.known, seen)
        clicked = self._holdout.train.clicks[:, cold.items]  # a first click on those could not come in validation
        best = top_items(scored, users, VALIDATION_K, self._items.validation[cold.items], clicked)[0]
        choices = Choices(_to_pairs(np.hstack([warm, cold.in_vocabulary(best)]), len(factors.items)), relevant[users])
        if not len(choices.users):
            return 0.0
        user, is_cold = users[choices.users], ~factors.known[choices.items]
        scores = factors.scores(user, choices.items)
        scores[is_cold] = scored.scores(user[is_cold], np.searchsorted(cold.items, choices.items[is_cold]))
        temperatures = np.maximum(np.ma.masked_invalid(warm_scores).std(axis=1).filled(0), cold.spread / 4)
        design = np.column_stack([scores, cold.spread * is_cold]) / temperatures[choices.users, None]
        slope, offset = choices.fit_logit(design)
        return float(offset / slope) if slope > MIN_SLOPE else 0.0

    def _choose_ridge(self) -> float | None:
        """Return the ridge with which the hidden users get the best lists, or None if the fallback's are better."""
        validation = Validation(self._holdout, _among(self._clicks, self._users.validation, self._factors.known))

        def ndcg(ridge: float | None) -> np.ndarray:
            fit = place_users(self._factors, self._log, self._attributes.users, ridge)
            return validation.ndcg(top_items(fit, validation.users, VALIDATION_K, fit.known)[0])

        fallback, default, weak = map(ndcg, (None, Placement.user_ridge, WEAK_USER_RIDGE))
        if is_gain(weak, default, STANDARD_ERRORS) and weak[0] > fallback[0]:
            return WEAK_USER_RIDGE
        return None if default[0] < fallback[0] else Placement.user_ridge


def place_held_out(
    factors: StoredFactors, settings: ModelSettings, holdout: Holdout, attributes: Attributes, placement: Placement
) -> tuple[StoredFactors, Placement]:
    """Do as `cold_start.place` does with the fit to the training part, but choose the share, and return that too."""
    factors = place_users(factors, holdout.train, attributes.users, placement.user_ridge)
    if (cold := ColdItems.from_fit(factors, settings, holdout.train, attributes.items)) is None:
        return factors, placement
    placement = _choose_share(cold, placement, holdout)
    return cold.place(placement), placement


def _choose_share(cold: ColdItems, placement: Placement, holdout: Holdout) -> Placement:
    """Return the placement with the share of the slots under which the validation clicks are predicted best.

    All items without a training click compete, as those without any will in the published model. More than the least
    share is given only if that makes the lists significantly better than they are without cold items.
    """
    validation, factors = Validation(holdout, holdout.relevant(holdout.validation)), cold.factors
    if not len(validation.users):
        return placement
    seen, weighted = None if holdout.repeats else holdout.train.clicks, cold.weighted(placement)
    warm, warm_scores = top_items(factors, validation.users, SHARE_K, factors.known, seen)
    best, cold_scores = top_items(weighted, validation.users, SHARE_K, None)
    items = np.hstack([warm, cold.in_vocabulary(best)])
    ndcg = []
    for shift in cold.shifts(weighted, placement.min_exposure, SHARES):
        order = np.argsort(-np.hstack([warm_scores, cold_scores + shift]), stable=True)[:, :SHARE_K]
        ndcg.append(validation.ndcg(np.take_along_axis(items, order, 1)))
    chosen = int(np.argmax([replicates[0] for replicates in ndcg]))
    is_better = is_gain(ndcg[chosen], validation.ndcg(warm), STANDARD_ERRORS)
    return dataclasses.replace(placement, max_share=float(SHARES[chosen if is_better else 0]))


def _among(clicks: csr_array, users: np.ndarray, items: np.ndarray) -> csr_array:
    """Return the clicks of the users in one mask on the items in another."""
    return Interactions(clicks).where(lambda rows: users[rows[USER]] & items[rows[ITEM]]).pairs


def _random_factors(shape: tuple[int, int]) -> StoredFactors:
    """Return a model that gives each of so many users another random order of so many items."""
    rng = np.random.default_rng(0)
    users, items = (rng.standard_normal((size, RANDOM_FACTORS), np.float32) for size in shape)
    return StoredFactors(users, items, users[0], np.ones(shape[1], bool))


def _to_pairs(lists: np.ndarray, n_items: int) -> csr_array:
    return csr.from_pairs(np.nonzero(lists >= 0)[0], lists[lists >= 0], (len(lists), n_items))
