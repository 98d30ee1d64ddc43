"""Bring a stored recommender up to date with more days of clicks.

Most nights need no TensorFlow. They fold the new clicks into the trained factors, and compute the model's other parts
anew: similarities, weighted histories, trends and the like. So older clicks fade just as they would in a new run.
Folding in drifts from a true fit as clicks mount, so once they have grown by `MAX_FOLDED_SHARE`, the whole model is
fitted anew with its stored settings. Either way, the items and users that have only attributes are then placed anew.
"""

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np

from liftline import progress, storage
from liftline.artifacts import click_files
from liftline.artifacts.click_files import ModelSettings, StoredFactors, read_recs_card
from liftline.artifacts.record import PREPARED, read_record, run_of
from liftline.artifacts.vocabulary import Vocabulary
from liftline.errors import UsageError
from liftline.recs.attributes import add_attribute_ids
from liftline.recs.ids import extend_vocabulary, write_vocabularies
from liftline.recs.recommender import ModelFolder
from liftline.stats.ranking import csr
from liftline.stats.ranking.fold_in import fold_in
from liftline.stats.ranking.interactions import COUNT, FIRST, LAST, Interactions, Rows
from liftline.trainer.recs.blend import add_fits
from liftline.trainer.recs.cold_start import Attributes, place
from liftline.trainer.recs.model import Factors
from liftline.trainer.recs.order import TrainingOrder
from liftline.trainer.recs.registry import direct_part, model_from_settings

MAX_FOLDED_SHARE = 0.08  # new clicks, as a share of those in the last fit

NumberedClicks = tuple[Vocabulary, Vocabulary, Interactions]  # users, items, and pairs by their indices in those


@dataclasses.dataclass(frozen=True)
class UpdateOutcome:
    """How an update went.

    Attributes:
        clicks_in_last_fit: The number of clicks in the model's last true fit: all of them, if it was fitted just now.
        warnings: Why a fit that was due did not take place.
        cold_users: How many users have only attributes.
        cold_items: Likewise.
    """

    clicks_in_last_fit: int
    warnings: tuple[str, ...]
    cold_users: int
    cold_items: int


class ModelUpdate:
    """A stored model with more clicks, and so perhaps more users and items.

    Ids are numbered in the order of their keys, so new ones fall between the old, and every row moves with its id.

    Args:
        model: The model so far.
        days: The events to add. Their counts and weights add up, so none may be in the model or in another day.

    Attributes:
        users: The old and the new, without those that have only attributes.
        items: Likewise.
        new_users: How many of them the model's log lacks.
        new_items: Likewise.
        before: The model's own clicks, numbered by those.
        added: The clicks that it lacks.
        clicks: Both together.
    """

    def __init__(self, model: ModelFolder, days: Sequence[NumberedClicks]) -> None:
        self._model = model
        held = click_files.read_interactions(model.folder, model.card)
        self._old_users, self._old_items = (
            np.flatnonzero(count(held.pairs)) for count in (csr.row_counts, csr.column_counts)
        )
        self.users = extend_vocabulary(_subset(model.users, self._old_users), [users for users, _, _ in days])
        self.items = extend_vocabulary(_subset(model.items, self._old_items), [items for _, items, _ in days])
        self.new_users, self.new_items = len(self.users) - len(self._old_users), len(self.items) - len(self._old_items)
        held = self._renumber(model.users, model.items, held)
        rows = [_with_times(self._renumber(*day), held) for day in days]
        self._log = Interactions.from_rows(itertools.chain(held.blocks(), rows), held.shape)
        self.before, self.clicks = held.clicks, self._log.clicks
        self.added = self.clicks > self.before  # of booleans: the set difference
        self._propensities = _given_propensities(model, self.items)

    def write(self, folder: str, base: str, clicks_in_last_fit: int) -> UpdateOutcome:
        """Fit the model anew if that is due, or else fold the clicks in, and write the result as a model folder.

        A fit that fails is a warning, and the clicks are folded in instead.

        Args:
            folder: Where to write. It has the files of any attributes already.
            base: The folder of the model that the nightly job is configured with. Its run has the settings of a fit.
            clicks_in_last_fit: From the outcome of the last update, or else the number of clicks in `base`.
        """
        settings, warnings = read_recs_card(base).settings, []
        direct = direct_part(settings) if settings else None
        if direct and direct.to_settings() == settings:  # nothing needs training, so every night is a new fit
            with progress.stage("fit"):
                fit = direct.fit(self._log, propensities=self._propensities)
            return UpdateOutcome(self.clicks.nnz, (), *self._write_model(folder, fit))
        if self.clicks.nnz > (1 + MAX_FOLDED_SHARE) * clicks_in_last_fit:
            try:
                with progress.stage("fit"):
                    fit = self._refit(settings, run_of(base))
                return UpdateOutcome(self.clicks.nnz, (), *self._write_model(folder, fit))
            except (UsageError, FloatingPointError) as error:
                cause = str(error).partition(". ")[0].rstrip(".")
                warnings.append(
                    f"The model is due for a new fit, which failed ({cause}). Renew it with `liftline recs run`."
                )
        with progress.stage("fold in"):
            fits = [self._fold_in(), *([direct.fit(self._log, propensities=self._propensities)] if direct else [])]
            # Only clicks are folded in, so a new item that was merely shown has no factors until the next fit.
            known = csr.column_counts(self.clicks) > 0
            was_known = self._model.model(click_files.PUBLISHED).known[self._old_items]
            known[self.items.indices(self._model.items.keys)[self._old_items]] |= was_known
            cold = self._write_model(folder, add_fits(fits), known)
        return UpdateOutcome(clicks_in_last_fit, tuple(warnings), *cold)

    def _fold_in(self) -> Factors:
        """Return the trained factors, moved by the added clicks. A new user starts from the fallback."""
        stored = self._model.model(click_files.PUBLISHED).factors
        trained = slice(stored.trained)
        users = np.tile(stored.fallback[trained], (len(self.users), 1))
        items = np.zeros((len(self.items), users.shape[1]), np.float32)
        users[self.users.indices(self._model.users.keys)[self._old_users]] = stored.users[self._old_users, trained]
        items[self.items.indices(self._model.items.keys)[self._old_items]] = stored.items[self._old_items, trained]
        users, items = fold_in(users, items, self.before, self.added)
        return Factors(users, items, users.mean(axis=0, dtype=np.float64).astype(np.float32), trained=users.shape[1])

    def _refit(self, settings: ModelSettings | None, run: str) -> Factors:
        """Fit the run's chosen model to the whole log, with the run's seed and propensities, and no search."""
        if settings is None:
            raise UsageError(f"{run} lacks the settings of its model")
        options, propensities = read_record(run).settings, self._propensities
        if propensities is None and options.get("propensities"):  # format 1 kept them only in the prepared folder
            prepared = ModelFolder(storage.join(run, PREPARED))
            if (propensities := _given_propensities(prepared, self.items)) is None:
                raise UsageError(f"{prepared.folder} lacks the propensities that the run was given")
        model = model_from_settings(settings)
        model.require_memory(self._log)
        return model.fit(self._log, propensities=propensities, seed=options.get("seed", 0))

    def _write_model(self, folder: str, fit: Factors, known: np.ndarray | None = None) -> tuple[int, int]:
        """Write a fit, with any attributes' ids placed in it, and return how many users and items those add."""
        card, log = self._model.card, self._log
        known = csr.column_counts(log.pairs) > 0 if known is None else known
        factors = StoredFactors(fit.users, fit.items, fit.fallback, known, trained=fit.trained, sparse=fit.sparse)
        users, items, _ = add_attribute_ids(folder, self.users, self.items)
        if card.placement and card.settings and (attributes := Attributes.read(folder, users, items)):
            log = log.renumbered(
                users.indices(self.users.keys), items.indices(self.items.keys), (len(users), len(items))
            )
            known = np.append(known, False)[self.items.indices(items.keys)]
            factors = dataclasses.replace(TrainingOrder(log.pairs).to_stored(fit), known=known)
            factors = place(factors, card.settings, log, attributes, card.placement)
        write_vocabularies(folder, users, items)
        click_files.write_factors(folder, click_files.PUBLISHED, factors)
        click_files.write_interactions(folder, log)
        click_files.write_given_propensities(folder, _given_propensities(self._model, items))
        card = dataclasses.replace(card, users=len(users), items=len(items), cold_items=len(items) - len(self.items))
        click_files.write_card(folder, card, models=[click_files.PUBLISHED])
        return len(users) - len(self.users), card.cold_items

    def _renumber(self, users: Vocabulary, items: Vocabulary, log: Interactions) -> Interactions:
        """Return a log of these users and items, numbered by the extended vocabularies."""
        shape = len(self.users), len(self.items)
        return log.renumbered(self.users.indices(users.keys), self.items.indices(items.keys), shape)


def _subset(vocabulary: Vocabulary, indices: np.ndarray) -> Vocabulary:
    return vocabulary if len(indices) == len(vocabulary) else Vocabulary(vocabulary.ids.take(indices))


def _given_propensities(folder: ModelFolder, items: Vocabulary) -> np.ndarray | None:
    """Return any propensities that the user gave, for these `items`. A new item gets their median."""
    if (given := folder.given_propensities) is None:
        return None
    return np.asarray(np.append(given, np.median(given))[folder.items.indices(items.keys)])


def _with_times(day: Interactions, held: Interactions) -> Rows:
    """Return a day's rows. If it lacks the times that the `held` log has, its clicks come just after that log's end."""
    rows = day.rows()
    if LAST in held.columns and LAST not in rows:
        now = np.full(day.pairs.nnz, np.nextafter(held.end, np.inf))
        rows[FIRST] = rows[LAST] = np.where(rows[COUNT] > 0, now, np.nan) if COUNT in rows else now
    return rows
