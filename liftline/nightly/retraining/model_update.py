"""Bring a stored recommender up to date with more days of clicks.

Most nights fold the new clicks in, which takes seconds and needs no TensorFlow. Folding in drifts from a true fit as
clicks mount, so once they have grown by `MAX_FOLDED_SHARE`, the model is fitted anew with its stored settings.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from scipy.sparse import csr_array

from liftline import progress, storage
from liftline.artifacts import click_files
from liftline.artifacts.click_files import ModelSettings, StoredFactors, read_recs_card
from liftline.artifacts.record import PREPARED, read_record, run_of
from liftline.artifacts.vocabulary import Vocabulary
from liftline.errors import UsageError
from liftline.ingest import values
from liftline.recs.recommender import ModelFolder
from liftline.stats.ranking import csr
from liftline.stats.ranking.fold_in import fold_in
from liftline.stats.ranking.interactions import Interactions
from liftline.trainer.recs.model import Factors, Popularity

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
        days: The clicks to add. They may repeat each other's, and the model's.

    Attributes:
        users: The old and the new.
        items: Likewise.
        before: The model's own clicks, numbered by those.
        added: The clicks that it lacks.
        clicks: Both together.
    """

    def __init__(self, model: ModelFolder, days: Sequence[NumberedClicks]) -> None:
        self._model = model
        self.users = _extend_vocabulary(model.users, [users for users, _, _ in days])
        self.items = _extend_vocabulary(model.items, [items for _, items, _ in days])
        self.before = self._renumber([(model.users, model.items, Interactions(model.seen))])
        self.added = self._renumber(days) > self.before  # of booleans: the set difference
        self.clicks = self.before + self.added

    def write(self, folder: str, base: str, clicks_in_last_fit: int) -> UpdateOutcome:
        """Fit the model anew if that is due, or else fold the clicks in, and write the result as a model folder.

        A fit that fails is a warning, and the clicks are folded in instead.

        Args:
            folder: Where to write.
            base: The folder of the model that the nightly job is configured with. Its run has the settings of a fit.
            clicks_in_last_fit: From the outcome of the last update, or else the number of clicks in `base`.
        """
        settings, warnings = read_recs_card(base).settings, []
        is_popularity = settings is not None and settings.name == Popularity.name  # counting is as cheap as folding in
        if is_popularity or self.clicks.nnz > (1 + MAX_FOLDED_SHARE) * clicks_in_last_fit:
            try:
                with progress.stage("fit"):
                    fit = Popularity().fit(self.clicks) if is_popularity else self._refit(settings, run_of(base))
                self._write_model(folder, fit)
                return UpdateOutcome(self.clicks.nnz)
            except (UsageError, FloatingPointError) as error:
                cause = str(error).partition(". ")[0].rstrip(".")
                warnings.append(
                    f"The model is due for a new fit, which failed ({cause}). Renew it with `liftline recs run`."
                )
        with progress.stage("fold in"):
            self._write_model(folder, self._fold_in())
        return UpdateOutcome(clicks_in_last_fit, tuple(warnings))

    def _fold_in(self) -> Factors:
        """Return the stored factors, moved by the added clicks. A new user starts from the fallback."""
        stored = click_files.read_factors(self._model.folder, click_files.PUBLISHED)
        users = np.tile(stored.fallback, (len(self.users), 1))
        items = np.zeros((len(self.items), users.shape[1]), np.float32)
        users[self.users.indices(self._model.users.keys)] = stored.users
        items[self.items.indices(self._model.items.keys)] = stored.items
        users, items = fold_in(users, items, self.before, self.added)
        return Factors(users, items, users.mean(axis=0, dtype=np.float64).astype(np.float32))

    def _refit(self, settings: ModelSettings | None, run: str) -> Factors:
        """Fit the run's chosen model to all clicks, with the run's seed and propensities, and no search."""
        if settings is None:
            raise UsageError(f"{run} lacks the settings of its model")
        options = read_record(run).settings
        propensities = self._given_propensities(run) if options.get("propensities") else None

        from liftline.trainer.recs import search  # loads TensorFlow

        model = search.model_from_settings(settings)
        return model.fit(self.clicks, propensities=propensities, seed=options.get("seed", 0))

    def _given_propensities(self, run: str) -> np.ndarray:
        """Return the propensities that the run was given, with their median for each new item."""
        prepared = ModelFolder(storage.join(run, PREPARED))
        if (given := prepared.given_propensities) is None:
            raise UsageError(f"{prepared.folder} lacks the propensities that the run was given")
        return np.asarray(np.append(given, np.median(given))[prepared.items.indices(self.items.keys)])

    def _write_model(self, folder: str, fit: Factors) -> None:
        factors = StoredFactors(fit.users, fit.items, fit.fallback, known=csr.column_counts(self.clicks) > 0)
        self.users.write(storage.join(folder, click_files.USERS))
        self.items.write(storage.join(folder, click_files.ITEMS))
        click_files.write_factors(folder, click_files.PUBLISHED, factors)
        click_files.write_clicks(folder, click_files.SEEN, self.clicks)
        card = dataclasses.replace(self._model.card, users=len(self.users), items=len(self.items))
        click_files.write_card(folder, card, models=[click_files.PUBLISHED])

    def _renumber(self, parts: Sequence[NumberedClicks]) -> csr_array:
        """Return the union of some sets of clicks, numbered by the extended vocabularies."""
        rows, columns = [np.empty(0, np.int32)], [np.empty(0, np.int32)]
        for users, items, log in parts:
            clicks = log.clicks
            rows.append(self.users.indices(users.keys)[csr.row_indices(clicks)])
            columns.append(self.items.indices(items.keys)[clicks.indices])
        return csr.from_pairs(np.concatenate(rows), np.concatenate(columns), (len(self.users), len(self.items)))


def ids_fit_type(ids: pa.Array, id_type: pa.DataType) -> bool:
    """Return whether all the ids can be stored as `id_type` without changing."""
    return not len(ids) or values.is_convertible(ids, lambda column: values.cast_exactly(column, id_type))


def _extend_vocabulary(old: Vocabulary, others: Sequence[Vocabulary]) -> Vocabulary:
    """Return the union of vocabularies. Ids keep the old type, or all become text if a new one does not fit it."""
    parts = [old.ids, *(other.ids.filter(old.indices(other.keys) < 0) for other in others)]
    id_type = old.ids.type if all(ids_fit_type(part, old.ids.type) for part in parts) else pa.string()
    ids = pa.concat_arrays([values.cast_exactly(part, id_type) for part in parts if len(part)])
    _, first_of_key = np.unique(values.to_keys(ids).to_numpy(), return_index=True)
    return Vocabulary(ids.take(first_of_key))
