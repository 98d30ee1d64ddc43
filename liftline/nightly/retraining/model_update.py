"""Bring a stored recommender up to date with more days of clicks.

Most nights need no TensorFlow. They fold the new clicks into the trained factors, and compute the model's other parts
anew: similarities, weighted histories, trends and the like. So older clicks fade just as they would in a new run.
Folding in drifts from a true fit as clicks mount, so once they have grown by `MAX_FOLDED_SHARE`, the whole model is
fitted anew with its stored settings.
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
from liftline.recs.ids import extend_vocabulary
from liftline.recs.recommender import ModelFolder
from liftline.stats.ranking import csr
from liftline.stats.ranking.fold_in import fold_in
from liftline.stats.ranking.interactions import COUNT, FIRST, LAST, Interactions, Rows
from liftline.trainer.recs.blend import add_fits
from liftline.trainer.recs.model import Factors
from liftline.trainer.recs.registry import direct_part, model_from_settings

MAX_FOLDED_SHARE = 0.08  # new clicks, as a share of those in the last fit

NumberedClicks = tuple[Vocabulary, Vocabulary, Interactions]  # users, items, and pairs by their indices in those


@dataclasses.dataclass(frozen=True)
class UpdateOutcome:
    """How an update went.

    Attributes:
        clicks_in_last_fit: The number of clicks in the model's last true fit: all of them, if it was fitted just now.
        warnings: Why a fit that was due did not take place.
    """

    clicks_in_last_fit: int
    warnings: tuple[str, ...] = ()


class ModelUpdate:
    """A stored model with more clicks, and so perhaps more users and items.

    Ids are numbered in the order of their keys, so new ones fall between the old, and every row moves with its id.

    Args:
        model: The model so far.
        days: The events to add. Their counts and weights add up, so none may be in the model or in another day.

    Attributes:
        users: The old and the new.
        items: Likewise.
        before: The model's own clicks, numbered by those.
        added: The clicks that it lacks.
        clicks: Both together.
    """

    def __init__(self, model: ModelFolder, days: Sequence[NumberedClicks]) -> None:
        self._model = model
        self.users = extend_vocabulary(model.users, [users for users, _, _ in days])
        self.items = extend_vocabulary(model.items, [items for _, items, _ in days])
        held = self._renumber(model.users, model.items, click_files.read_interactions(model.folder, model.card))
        rows = [_with_times(self._renumber(*day), held) for day in days]
        self._log = Interactions.from_rows(itertools.chain(held.blocks(), rows), held.shape)
        self.before, self.clicks = held.clicks, self._log.clicks
        self.added = self.clicks > self.before  # of booleans: the set difference
        self._propensities = self._given_propensities(model)

    def write(self, folder: str, base: str, clicks_in_last_fit: int) -> UpdateOutcome:
        """Fit the model anew if that is due, or else fold the clicks in, and write the result as a model folder.

        A fit that fails is a warning, and the clicks are folded in instead.

        Args:
            folder: Where to write.
            base: The folder of the model that the nightly job is configured with. Its run has the settings of a fit.
            clicks_in_last_fit: From the outcome of the last update, or else the number of clicks in `base`.
        """
        settings, warnings = read_recs_card(base).settings, []
        direct = direct_part(settings) if settings else None
        if direct and direct.to_settings() == settings:  # nothing needs training, so every night is a new fit
            with progress.stage("fit"):
                self._write_model(folder, direct.fit(self._log, propensities=self._propensities))
            return UpdateOutcome(self.clicks.nnz)
        if self.clicks.nnz > (1 + MAX_FOLDED_SHARE) * clicks_in_last_fit:
            try:
                with progress.stage("fit"):
                    fit = self._refit(settings, run_of(base))
                self._write_model(folder, fit)
                return UpdateOutcome(self.clicks.nnz)
            except (UsageError, FloatingPointError) as error:
                cause = str(error).partition(". ")[0].rstrip(".")
                warnings.append(
                    f"The model is due for a new fit, which failed ({cause}). Renew it with `liftline recs run`."
                )
        with progress.stage("fold in"):
            fits = [self._fold_in(), *([direct.fit(self._log, propensities=self._propensities)] if direct else [])]
            # Only clicks are folded in, so a new item that was merely shown has no factors until the next fit.
            known = csr.column_counts(self.clicks) > 0
            known[self.items.indices(self._model.items.keys)] |= self._model.model(click_files.PUBLISHED).known
            self._write_model(folder, add_fits(fits), known)
        return UpdateOutcome(clicks_in_last_fit, tuple(warnings))

    def _fold_in(self) -> Factors:
        """Return the trained factors, moved by the added clicks. A new user starts from the fallback."""
        stored = self._model.model(click_files.PUBLISHED).factors
        trained = slice(stored.trained)
        users = np.tile(stored.fallback[trained], (len(self.users), 1))
        items = np.zeros((len(self.items), users.shape[1]), np.float32)
        users[self.users.indices(self._model.users.keys)] = stored.users[:, trained]
        items[self.items.indices(self._model.items.keys)] = stored.items[:, trained]
        users, items = fold_in(users, items, self.before, self.added)
        return Factors(users, items, users.mean(axis=0, dtype=np.float64).astype(np.float32), trained=users.shape[1])

    def _refit(self, settings: ModelSettings | None, run: str) -> Factors:
        """Fit the run's chosen model to the whole log, with the run's seed and propensities, and no search."""
        if settings is None:
            raise UsageError(f"{run} lacks the settings of its model")
        options, propensities = read_record(run).settings, self._propensities
        if propensities is None and options.get("propensities"):  # format 1 kept them only in the prepared folder
            prepared = ModelFolder(storage.join(run, PREPARED))
            if (propensities := self._given_propensities(prepared)) is None:
                raise UsageError(f"{prepared.folder} lacks the propensities that the run was given")
        model = model_from_settings(settings)
        model.require_memory(self._log)
        return model.fit(self._log, propensities=propensities, seed=options.get("seed", 0))

    def _given_propensities(self, folder: ModelFolder) -> np.ndarray | None:
        """Return any propensities that the user gave, with their median for each new item."""
        if (given := folder.given_propensities) is None:
            return None
        return np.asarray(np.append(given, np.median(given))[folder.items.indices(self.items.keys)])

    def _write_model(self, folder: str, fit: Factors, known: np.ndarray | None = None) -> None:
        known = csr.column_counts(self._log.pairs) > 0 if known is None else known
        factors = StoredFactors(fit.users, fit.items, fit.fallback, known, trained=fit.trained, sparse=fit.sparse)
        self.users.write(storage.join(folder, click_files.USERS))
        self.items.write(storage.join(folder, click_files.ITEMS))
        click_files.write_factors(folder, click_files.PUBLISHED, factors)
        click_files.write_interactions(folder, self._log)
        click_files.write_given_propensities(folder, self._propensities)
        card = dataclasses.replace(self._model.card, users=len(self.users), items=len(self.items))
        click_files.write_card(folder, card, models=[click_files.PUBLISHED])

    def _renumber(self, users: Vocabulary, items: Vocabulary, log: Interactions) -> Interactions:
        """Return a log of these users and items, numbered by the extended vocabularies."""
        shape = len(self.users), len(self.items)
        return log.renumbered(self.users.indices(users.keys), self.items.indices(items.keys), shape)


def _with_times(day: Interactions, held: Interactions) -> Rows:
    """Return a day's rows. If it lacks the times that the `held` log has, its clicks come just after that log's end."""
    rows = day.rows()
    if LAST in held.columns and LAST not in rows:
        now = np.full(day.pairs.nnz, np.nextafter(held.end, np.inf))
        rows[FIRST] = rows[LAST] = np.where(rows[COUNT] > 0, now, np.nan) if COUNT in rows else now
    return rows
