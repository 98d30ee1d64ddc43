"""Train the incremental model: from a prepared folder to the two model folders of a run."""

import dataclasses

import numpy as np

from liftline import storage
from liftline.artifacts import click_files, impression_files
from liftline.artifacts.attribute_files import read_features
from liftline.artifacts.click_files import RecsModelCard, StoredFactors
from liftline.artifacts.impression_files import MIN_IMPRESSIONS, POPULARITY, RELEVANCE, UPLIFT, IncrementalModelSettings
from liftline.artifacts.record import HELD_OUT, MODEL
from liftline.artifacts.serialization import from_npz, to_npz
from liftline.errors import UsageError
from liftline.stats.incremental.assignment import ItemPeriods
from liftline.stats.incremental.pairs import LEFT_OUT, SHOWN, UNSHOWN, HeldOutPairs, ImpressionPairs
from liftline.stats.incremental.panel import DesignFindings, Panel, estimate_panel
from liftline.stats.incremental.propensity import ImpressionPropensity
from liftline.stats.ranking.content import impute_rows
from liftline.stats.ranking.interactions import ITEM, USER
from liftline.trainer.incremental.likelihood import PairLikelihood
from liftline.trainer.incremental.towers import (
    TASTES,
    IncrementalModel,
    TowerFactors,
    correspondence_factors,
)
from liftline.trainer.recs import memory

STEPS, REFIT_STEPS = 120, 60
LARGE_STEPS, LARGE_REFIT_STEPS = 80, 30  # of a large log. In simulated shops its lists lose 0.2% to 1.4% by that
AUDIENCE_FACTORS = 8
SHARD_COPIES, FACTOR_COPIES = 3, 8  # that are held at the peak of a fit
BYTES_PER_ID_PERIOD, PANEL_BYTES = 64, 100  # of the tables by id and period, and of each stored unit in a `Panel`


@dataclasses.dataclass(frozen=True, eq=False)
class FittedIds:
    """Masks of the users and items that the model is fitted to, which are those with candidates.

    Attributes may name many more. In a fit, those would set the scales of the traits and the learned priors.
    """

    users: np.ndarray
    items: np.ndarray

    @classmethod
    def from_pairs(cls, pairs: ImpressionPairs, shape: tuple[int, int]) -> "FittedIds":
        """Find the ids of all impressions and logged candidates."""
        rows = (pairs.arm == SHOWN) | ~np.isnan(pairs.logged)
        return cls(
            np.bincount(pairs.user[rows], minlength=shape[0]) > 0, np.bincount(pairs.item[rows], minlength=shape[1]) > 0
        )

    def renumber(self, pairs: ImpressionPairs) -> ImpressionPairs:
        """Return the pairs of these ids, with their indices among them."""
        if not (is_fitted := self.users[pairs.user] & self.items[pairs.item]).all():
            pairs = pairs[is_fitted]
        users, items = (np.cumsum(mask, dtype=np.int32) - 1 for mask in (self.users, self.items))
        return dataclasses.replace(pairs, user=users[pairs.user], item=items[pairs.item])

    def restrict(self, propensity: ImpressionPropensity) -> ImpressionPropensity:
        """Return the propensity model of the renumbered pairs."""
        by_user = {name: vars(propensity)[name][self.users] for name in ("user_class", "visits")}
        by_item = {name: vars(propensity)[name][self.items] for name in ("item_class", "showings", "seasons")}
        return dataclasses.replace(propensity, **by_user, **by_item)

    def expand(self, fit: TowerFactors) -> TowerFactors:
        """Return a fit with a row for every id."""
        return TowerFactors(
            _expand_rows(fit.users, self.users), *(_expand_rows(rows, self.items) for rows in (fit.unshown, fit.shown))
        )


def _expand_rows(rows: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return the `rows` in the places of the `mask`, and their mean in the others."""
    expanded = np.tile(rows.mean(axis=0), (len(mask), 1))
    expanded[mask] = rows
    return expanded


def train(source: str, out: str, options: IncrementalModelSettings) -> DesignFindings:
    """Fit the model without the held-out quarter of the pairs, and then go on with all of them.

    Args:
        source: The prepared folder.
        out: Gets `held_out/`, with the first fit and its two baselines, and `model/`, with the published fit.
        options: The number of factors and the seed.

    Returns:
        How the units were assigned, and any `estimate_panel`.
    """
    card = click_files.read_recs_card(source)
    _require_memory(source, card, options.factors)
    pairs = ImpressionPairs.concatenate(
        [ImpressionPairs.from_shard(shard) for shard in click_files.read_shards(source)]
    )
    keys = from_npz(storage.read(storage.join(source, impression_files.KEYS)))
    shape, folder = (card.users, card.items), storage.join(out, HELD_OUT)
    if pairs.n_periods > 1:
        table_bytes = BYTES_PER_ID_PERIOD * sum(shape) * pairs.n_periods
        memory.require_memory("the periods", shape, table_bytes + PANEL_BYTES * len(pairs), "Give a longer --period")
    item_periods = ItemPeriods.from_pairs(pairs, shape, card.candidates)
    _require_outcomes(item_periods)
    assignment, panel_metrics = item_periods.classify(), []
    spells = item_periods.spell_keys(keys["items"]) if assignment.by_item_period else None
    if spells is not None:
        storage.write(storage.join(folder, impression_files.SPELLS), to_npz(spells=spells))
    on_sale = item_periods.on_sale() if assignment.rotates else None
    propensity, rng = ImpressionPropensity.fit(pairs, shape, on_sale), np.random.default_rng(options.seed)
    known = _estimable_items(pairs, propensity, card)
    by_period = pairs.impressions_by_period(card.users)
    if not card.candidates:  # without an impression, a user has no windows to match
        pairs.arm[by_period[pairs.user, pairs.period] == 0] = LEFT_OUT
        if propensity.has_periods:
            panel_metrics = estimate_panel(Panel.from_pairs(pairs, keys["users"], card.items, on_sale, spells))

    ids = FittedIds.from_pairs(pairs, shape)
    held_out = HeldOutPairs.from_keys(
        keys["users"][ids.users], keys["items"][ids.items], None if spells is None else spells[ids.items]
    )
    training, exposure = ids.renumber(pairs), ids.restrict(propensity)
    training = training[~held_out(training.user, training.item, training.period)]
    # The counts are those that propensities rest on. Counts of training pairs alone would be one lower for a
    # held-out pair that was shown than for its match, and so tilt the predictions by which the two are compared.
    model = IncrementalModel(training, by_period[ids.users], exposure.showings, card.candidates, options.factors, rng)
    likelihood = PairLikelihood(training, exposure, card.candidates, held_out)
    steps, refit_steps = (LARGE_STEPS, LARGE_REFIT_STEPS) if likelihood.is_large else (STEPS, REFIT_STEPS)
    fit = model.fit(likelihood, steps, rng)
    del likelihood
    probes, fit = _probes(fit, training, ids, rng), ids.expand(fit)
    sales = np.zeros(card.items, np.float32)
    sales[ids.items] = np.bincount(training.item[training.bought], minlength=ids.items.sum())
    rankings = {
        UPLIFT: _to_stored(fit.users, fit.shown, known, fit.unshown),
        RELEVANCE: _to_stored(fit.users, fit.shown, known),
        POPULARITY: _to_stored(np.ones((card.users, 1), np.float32), sales[:, None], known),
    }
    _write_model_folder(source, folder, card, rankings, pairs)
    storage.write(storage.join(folder, impression_files.EXPOSURE), to_npz(**vars(propensity)))
    storage.write(storage.join(folder, impression_files.PROBES), to_npz(**probes))

    del training
    fit = ids.expand(model.fit(PairLikelihood(ids.renumber(pairs), exposure, card.candidates, None), refit_steps, rng))
    has_candidates = np.bincount(pairs.user[pairs.arm != LEFT_OUT], minlength=card.users) > 0
    published = _place_by_attributes(source, fit, has_candidates, known, propensity.showings == 0)
    _write_model_folder(source, storage.join(out, MODEL), card, {click_files.PUBLISHED: published}, pairs)
    off_sale = 0 if on_sale is None else np.count_nonzero(~on_sale & (item_periods.units > 0))
    return DesignFindings(assignment, panel_metrics, int(off_sale))


def _require_memory(source: str, card: RecsModelCard, factors: int) -> None:
    """Stop unless the machine can hold all pairs, as this model does, and the factors with their optimizer's state."""
    pair_bytes = SHARD_COPIES * sum(storage.sizes(storage.join(source, click_files.SHARDS)).values())
    factor_bytes = FACTOR_COPIES * 4 * (TASTES.start + factors) * (card.users + 2 * card.items)
    shape = card.users, card.items
    memory.require_memory("the incremental model", shape, pair_bytes + factor_bytes, "Give fewer --factors")


def _require_outcomes(item_periods: ItemPeriods) -> None:
    """Stop if the log of outcomes has a gap, whose impressions would count as having had no effect."""
    if len(periods := item_periods.periods_without_outcomes()):
        raise UsageError(
            f"OUTCOMES has a gap: {len(periods):,} of the periods with impressions have no outcome at all, and the "
            f"first is number {periods[0]}. Add the missing rows, or take those periods out of SHOWN."
        )


def _estimable_items(pairs: ImpressionPairs, propensity: ImpressionPropensity, card: RecsModelCard) -> np.ndarray:
    """Return a mask of the items with overlap: some users were shown them, and comparable users were not."""
    if card.candidates:
        known = (propensity.showings > 0) & (np.bincount(pairs.item[pairs.arm == UNSHOWN], minlength=card.items) > 0)
    else:
        known = (
            np.any((propensity.shares > 0) & (propensity.shares < 1), axis=0).take(propensity.item_class).any(axis=1)
        )
    if (count := propensity.showings[known].sum()) < MIN_IMPRESSIONS:
        raise UsageError(
            f"Only {count:,} impressions are of items that some users were shown and comparable users were not, and "
            f"a model needs {MIN_IMPRESSIONS}. Give a longer log, or hold some impressions back at random."
            + ("" if card.candidates or card.repeats else " If the items take turns, as in a mailer, give --period.")
        )
    return known


def _to_stored(
    users: np.ndarray, items: np.ndarray, known: np.ndarray, unshown: np.ndarray | None = None
) -> StoredFactors:
    """Return a model to store, in which the average user stands in for an unknown one."""
    return StoredFactors(users, items, users.mean(axis=0), known, unshown)


def _place_by_attributes(
    source: str, fit: TowerFactors, has_candidates: np.ndarray, known: np.ndarray, never_shown: np.ndarray
) -> StoredFactors:
    """Return the model to publish, in which attributes predict the rows of users and items without impressions."""
    users, towers = fit.users, np.hstack([fit.shown, fit.unshown])
    if features := read_features(source, USER):
        users, _ = impute_rows(features, users, has_candidates)
    if features := read_features(source, ITEM):
        towers, is_placed = impute_rows(features, towers, known)
        known = known | (is_placed & never_shown)
    shown, unshown = map(np.ascontiguousarray, np.hsplit(towers, 2))
    return StoredFactors(users, shown, fit.users.mean(axis=0), known, unshown)


def _probes(
    fit: TowerFactors, training: ImpressionPairs, ids: FittedIds, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Return factors for what the training pairs tell of a user's taste, and of what she tends to be shown.

    If either predicts which held-out pairs were shown, impressions were personalised and the comparison is confounded.
    """
    users, items = (side[:, TASTES] - side[:, TASTES].mean(axis=0) for side in (fit.users, fit.unshown))
    impressions = training.to_matrix(training.arm == SHOWN, (len(users), len(items)))
    pattern_users, pattern_items = correspondence_factors(impressions, AUDIENCE_FACTORS, rng)
    return {
        "taste_users": _expand_rows(users, ids.users),
        "taste_items": _expand_rows(items, ids.items),
        "pattern_users": _expand_rows(pattern_users, ids.users),
        "pattern_items": _expand_rows(pattern_items, ids.items),
    }


def _write_model_folder(
    source: str, folder: str, card: RecsModelCard, models: dict[str, StoredFactors], pairs: ImpressionPairs
) -> None:
    """Write the models with their ids, the bought pairs to leave out of lists, and any logged candidates."""
    click_files.copy_ids(source, folder)
    for name, factors in models.items():
        click_files.write_factors(folder, name, factors)
    shape = card.users, card.items
    click_files.write_clicks(folder, click_files.SEEN, pairs.to_matrix(pairs.bought, shape))
    if card.candidates:
        click_files.write_clicks(folder, click_files.CANDIDATES, pairs.to_matrix(pairs.arm != LEFT_OUT, shape))
    click_files.write_card(folder, card, models=list(models))
