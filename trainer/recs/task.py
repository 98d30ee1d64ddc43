"""Train a relevance model: from a prepared folder to the two model folders of a run."""

import dataclasses
import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from scipy.sparse import csr_array

from liftline import progress, storage, threads
from liftline.artifacts import click_files
from liftline.artifacts.click_files import RecsModelCard, SearchRecord, StoredFactors
from liftline.artifacts.record import HELD_OUT, MODEL
from liftline.artifacts.serialization import to_npz
from liftline.artifacts.trial import Split
from liftline.config.settings import RecsModelSettings
from liftline.errors import UsageError
from liftline.stats.ranking import csr
from liftline.stats.ranking.factorization import SparseFactors
from liftline.stats.ranking.interactions import IMPRESSIONS, Interactions, select
from liftline.trainer.recs.blend import Blend
from liftline.trainer.recs.model import Factors
from liftline.trainer.recs.search import select_model
from liftline.trainer.recs.selection import Holdout

MIN_TRAINING_CLICKS = 100


def train(source: str, out: str, options: RecsModelSettings) -> SearchRecord:
    """Choose a model on the training part of a log, and fit it again to all of the log.

    Args:
        source: The prepared folder.
        out: Gets `held_out/`, with the models that saw only the training part, and `model/`, with the published one.
        options: Which model to fit, or "auto" for a blend.

    Returns:
        How the model was chosen.
    """
    card = click_files.read_recs_card(source)
    training, validation, test = threads.map_ahead(functools.partial(_read_split, source, card), Split, len(Split))
    holdout = dataclasses.replace(Holdout.from_splits(training, validation, card.repeats), graded=bool(card.event))
    if (n_clicks := holdout.train.clicks.nnz) < MIN_TRAINING_CLICKS:
        raise UsageError(
            f"Only {n_clicks} distinct clicks are left for training, and a model needs {MIN_TRAINING_CLICKS}. "
            "Give a log of 1,000 clicks or more."
        )
    order = _TrainingOrder(holdout.train.pairs)
    given, sample = click_files.read_given_propensities(source), click_files.read_sample_half(source, Split.VALIDATION)
    propensities = None if given is None else given[order.items]
    with ThreadPoolExecutor(1) as thread:  # Merging takes only one core, so it runs beside the search.
        whole = thread.submit(_write_logs, out, holdout, training, validation, test, order)
        train_part, validation_part = threads.map_ahead(order.known, (holdout.train, holdout.validation), 2)
        holdout = dataclasses.replace(holdout, train=train_part, validation=validation_part)
        del training, validation, test, train_part, validation_part
        result = select_model(
            holdout,
            options.model,
            unbiased=sample
            and (order.known(Interactions(sample[0])).pairs, order.known(Interactions(sample[1])).pairs),
            eta=options.eta,
            clip=options.clip,
            factors=options.factors,
            propensities=None if propensities is None else propensities[: holdout.train.shape[1]],
            seed=options.seed,
            on_fit=lambda: progress.advance(n_clicks),
        )
    card = dataclasses.replace(card, settings=result.model.to_settings())
    _write_models(source, storage.join(out, HELD_OUT), card, order, result.fits)

    model, record = result.model, result.record
    start = None if isinstance(model, Blend) else result.factors.spooled()
    del result, holdout  # These fits are as large as the next.
    published = model.fit(whole.result(), propensities=propensities, start=start, seed=options.seed)
    del start
    click_files.write_given_propensities(storage.join(out, MODEL), given)
    _write_models(source, storage.join(out, MODEL), card, order, {click_files.PUBLISHED: published})
    return record


def _read_split(source: str, card: RecsModelCard, split: Split) -> Interactions:
    """Return one part of a prepared log, read shard by shard."""
    parts = (select(shard, np.flatnonzero(shard["split"] == split)) for shard in click_files.read_shards(source))
    return Interactions.from_rows(parts, (card.users, card.items))


def _write_logs(
    out: str,
    holdout: Holdout,
    training: Interactions,
    validation: Interactions,
    test: Interactions,
    order: "_TrainingOrder",
) -> Interactions:
    """Write the pairs that both model folders hold, and return the whole log in the training `order`."""
    before_test = training + validation
    _write_test(storage.join(out, HELD_OUT), holdout, before_test.clicks, test)
    log = before_test + test
    click_files.write_interactions(storage.join(out, MODEL), log)
    return order.whole(log)


def _write_test(folder: str, holdout: Holdout, seen: csr_array, test: Interactions) -> None:
    """Write what the held-out models are evaluated with. Unless users repeat, a pair that was `seen` is no test."""
    test = test if holdout.repeats else test.without(seen)
    click_files.write_clicks(folder, click_files.SEEN, seen)
    click_files.write_clicks(folder, click_files.TEST_CLICKS, holdout.relevant(test))
    if IMPRESSIONS in test.columns:
        click_files.write_clicks(folder, click_files.TEST_IMPRESSIONS, test.pairs)
    storage.write(storage.join(folder, click_files.CLICKERS), to_npz(clickers=csr.column_counts(holdout.train.clicks)))


def _write_models(
    source: str, folder: str, card: RecsModelCard, order: "_TrainingOrder", fits: dict[str, Factors]
) -> None:
    click_files.copy_ids(source, folder)
    for name, fit in fits.items():
        click_files.write_factors(folder, name, order.to_stored(fit))
    click_files.write_card(folder, card, models=list(fits))


class _TrainingOrder:
    """A numbering of the users and the items in which those of the training part, the known ones, come first.

    Held-out models see only those, and a warm start finds the others added at the end.

    Attributes:
        users: The vocabulary's index of each user, in this order.
        items: Likewise.
    """

    def __init__(self, training: csr_array) -> None:
        user_counts, item_counts = csr.row_counts(training), csr.column_counts(training)
        self.users, self.items = np.argsort(user_counts == 0, stable=True), np.argsort(item_counts == 0, stable=True)
        self._numbers = [np.argsort(order).astype(np.int32) for order in (self.users, self.items)]
        self._known_shape = int(np.count_nonzero(user_counts)), int(np.count_nonzero(item_counts))

    def whole(self, log: Interactions) -> Interactions:
        """Return all of a log in this numbering."""
        return log.renumbered(self._numbers[0], self._numbers[1], log.shape)

    def known(self, log: Interactions) -> Interactions:
        """Return the pairs of known users and known items, in this numbering."""
        return log.renumbered(self._numbers[0], self._numbers[1], self._known_shape)

    def to_stored(self, fit: Factors) -> StoredFactors:
        """Return a fit in the vocabularies' numbering. A user whom it lacks gets the fallback, and an item zeros."""
        user_rows = np.where(self._numbers[0] < len(fit.users), self._numbers[0], -1)
        items, known = np.zeros((len(self.items), len(fit.fallback)), np.float32), np.zeros(len(self.items), bool)
        fitted_items = self.items[: len(fit.items)].astype(np.int32)
        items[fitted_items], known[fitted_items] = fit.items, True
        sparse = None
        if fit.sparse:
            # The sparse factors are whole blocks of items, and are renumbered too, so that sessions can be scored.
            left, right = csr.take_rows(fit.sparse.users, user_rows), fit.sparse.items.tocoo()
            blocks = right.shape[0] // len(fit.items)
            inner = (np.arange(blocks, dtype=np.int32)[:, None] * len(items) + fitted_items).ravel()
            size = blocks * len(items)
            sparse = SparseFactors(
                csr_array((left.data, inner[left.indices], left.indptr), (len(user_rows), size)),
                csr_array((right.data, (inner[right.row], fitted_items[right.col])), (size, len(items))),
            )
        return StoredFactors(
            fit.user_factors(user_rows), items, fit.fallback, known, trained=fit.trained, sparse=sparse
        )
