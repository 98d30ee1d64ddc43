"""Train a relevance model: from a prepared folder to the two model folders of a run."""

import dataclasses

import numpy as np
from scipy.sparse import csr_array

from liftline import progress, storage
from liftline.artifacts import click_files
from liftline.artifacts.click_files import CandidateRecord, RecsModelCard, SearchRecord, StoredFactors
from liftline.artifacts.record import HELD_OUT, MODEL
from liftline.artifacts.serialization import to_npz
from liftline.artifacts.trial import Split
from liftline.config.settings import RecsModelSettings
from liftline.errors import UsageError
from liftline.stats.ranking import csr
from liftline.stats.ranking.interactions import IMPRESSIONS, Interactions
from liftline.trainer.recs.model import Factors, Popularity
from liftline.trainer.recs.search import select_model
from liftline.trainer.recs.selection import VALIDATION_METRIC

MIN_TRAINING_CLICKS = 100


def train(source: str, out: str, options: RecsModelSettings) -> SearchRecord:
    """Choose a model on the training clicks, and fit it again to all of them.

    Args:
        source: The prepared folder.
        out: Gets `held_out/`, with the models that saw only training clicks, and `model/`, with the published one.
        options: Which model to fit, or "auto" for a search.

    Returns:
        How the model was chosen.
    """
    card = click_files.read_recs_card(source)
    logs = _read_splits(source, card)
    training, clicks = logs[0].clicks, logs[0].clicks + logs[1].clicks + logs[2].clicks
    later = [
        log if card.repeats else log.without(seen)
        for log, seen in zip(logs[1:], (training, training + logs[1].clicks), strict=True)
    ]
    validation, test = (log.clicks for log in later)
    if training.nnz < MIN_TRAINING_CLICKS:
        raise UsageError(
            f"Only {training.nnz} distinct clicks are left for training, and a model needs {MIN_TRAINING_CLICKS}. "
            "Give a log of 1,000 clicks or more."
        )
    order = _TrainingOrder(training)
    given = click_files.read_given_propensities(source)
    propensities = None if given is None else given[order.items]

    result = select_model(
        order.known_part(training),
        order.known_part(validation),
        options.model,
        eta=options.eta,
        clip=options.clip,
        factors=options.factors,
        propensities=None if propensities is None else propensities[: order.known_items],
        seed=options.seed,
        on_candidate=lambda _: progress.advance(training.nnz),
    )
    card = dataclasses.replace(card, settings=result.model.to_settings())
    fits = {result.model.name: result.factors} | result.fits  # the chosen one first
    if Popularity.name not in fits:  # every report compares with it
        fits[Popularity.name] = Popularity().fit(order.known_part(training))

    folder = storage.join(out, HELD_OUT)
    click_files.copy_ids(source, folder)
    for name, fit in fits.items():
        click_files.write_factors(folder, name, order.to_stored(fit))
    click_files.write_clicks(folder, click_files.SEEN, training + validation)
    click_files.write_clicks(folder, click_files.TEST_CLICKS, test)
    if IMPRESSIONS in later[1].columns:
        click_files.write_clicks(folder, click_files.TEST_IMPRESSIONS, later[1].pairs)
    storage.write(storage.join(folder, click_files.CLICKERS), to_npz(clickers=csr.column_counts(training)))
    click_files.write_card(folder, card, models=list(fits))

    published = result.refit(order.reorder(clicks), propensities)
    folder = storage.join(out, MODEL)
    click_files.copy_ids(source, folder)
    click_files.write_factors(folder, click_files.PUBLISHED, order.to_stored(published))
    click_files.write_interactions(folder, logs[0] + logs[1] + logs[2])
    click_files.write_card(folder, card, models=[click_files.PUBLISHED])

    candidates = [CandidateRecord(str(tried.model), tried.score.value, tried.seconds) for tried in result.candidates]
    return SearchRecord(result.model.name, result.model.is_debiased, VALIDATION_METRIC, candidates, result.notes)


def _read_splits(source: str, card: RecsModelCard) -> list[Interactions]:
    """Return the training, the validation and the test part of a prepared log."""
    shards = click_files.read_shards(source)
    return [
        Interactions.from_rows(
            [{name: column[shard["split"] == split] for name, column in shard.items()} for shard in shards],
            (card.users, card.items),
        )
        for split in Split
    ]


class _TrainingOrder:
    """A numbering of the users and the items in which those with training clicks, the known ones, come first.

    Held-out models see only those, and a warm start finds the others added at the end.

    Attributes:
        users: The vocabulary's index of each user, in this order.
        items: Likewise.
        known_users: How many have training clicks.
        known_items: Likewise.
    """

    def __init__(self, training: csr_array) -> None:
        user_counts, item_counts = csr.row_counts(training), csr.column_counts(training)
        self.users, self.known_users = np.argsort(user_counts == 0, stable=True), np.count_nonzero(user_counts)
        self.items, self.known_items = np.argsort(item_counts == 0, stable=True), np.count_nonzero(item_counts)

    def reorder(self, clicks: csr_array) -> csr_array:
        """Return all the clicks in this numbering."""
        return _submatrix(clicks, self.users, self.items)

    def known_part(self, clicks: csr_array) -> csr_array:
        """Return the clicks of known users on known items, in this numbering."""
        return _submatrix(clicks, self.users[: self.known_users], self.items[: self.known_items])

    def to_stored(self, fit: Factors) -> StoredFactors:
        """Return a fit in the vocabularies' numbering. A user whom it lacks gets the fallback, and an item zeros."""
        fitted_users, fitted_items = self.users[: len(fit.users)], self.items[: len(fit.items)]
        users = np.tile(fit.fallback, (len(self.users), 1))
        items, known = np.zeros((len(self.items), len(fit.fallback)), np.float32), np.zeros(len(self.items), bool)
        users[fitted_users], items[fitted_items], known[fitted_items] = fit.users, fit.items, True
        return StoredFactors(users, items, fit.fallback, known)


def _submatrix(clicks: csr_array, users: np.ndarray, items: np.ndarray) -> csr_array:
    """Return these rows and columns in canonical form, copying the matrix only for an axis that changes."""
    if not np.array_equal(users, np.arange(clicks.shape[0])):
        clicks = clicks[users]
    if not np.array_equal(items, np.arange(clicks.shape[1])):
        clicks = clicks[:, items]
        clicks.sort_indices()
    return clicks
