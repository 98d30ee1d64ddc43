"""Train a relevance model: from a prepared folder to the two model folders of a run."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator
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
from liftline.stats.ranking.calibration import held_out_link
from liftline.stats.ranking.interactions import IMPRESSIONS, Interactions, select
from liftline.trainer.recs.blend import Blend
from liftline.trainer.recs.cold_search import ColdStudy, place_held_out
from liftline.trainer.recs.cold_start import Attributes, place
from liftline.trainer.recs.order import TrainingOrder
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
    order = TrainingOrder(holdout.train.pairs, training.pairs, validation.pairs, test.pairs)
    attributes = Attributes.read(source)
    described = attributes and holdout  # in the vocabularies' numbering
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
    link = held_out_link(result.factors, holdout.validation.clicks, None if card.repeats else holdout.train.clicks)
    card = dataclasses.replace(card, settings=result.model.to_settings(), link=link)
    model, record, held_out = result.model, result.record, storage.join(out, HELD_OUT)
    fits: Iterator[tuple[str, StoredFactors]] = ((name, order.to_stored(fit)) for name, fit in result.fits.items())
    if attributes and described:

        def refit(log: Interactions) -> StoredFactors:
            return TrainingOrder(log.pairs).fit(model, log, given, options.seed)

        study = ColdStudy(described, attributes, model.to_settings(), refit)
        placement = study.choose()
        study.write_tests(source, held_out, card, placement)
        record = dataclasses.replace(record, cold_items_p_value=study.test_items(placement))
        del study
        name, chosen = next(fits)
        chosen, placement = place_held_out(chosen, model.to_settings(), described, attributes, placement)
        fits = itertools.chain([(name, chosen)], fits)
        card, record = dataclasses.replace(card, placement=placement), dataclasses.replace(record, placement=placement)
    _write_models(source, held_out, card, fits)

    start = None if isinstance(model, Blend) else result.factors.spooled()
    del result, holdout, fits, described  # These fits are as large as the next.
    log = whole.result()
    propensities = None if propensities is None else propensities[: log.shape[1]]
    published = order.to_stored(model.fit(log, propensities=propensities, start=start, seed=options.seed))
    del start, log
    if attributes and card.placement:
        log = click_files.read_interactions(storage.join(out, MODEL), card)
        published = place(published, model.to_settings(), log, attributes, card.placement)
    click_files.write_given_propensities(storage.join(out, MODEL), given)
    _write_models(source, storage.join(out, MODEL), card, [(click_files.PUBLISHED, published)])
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
    order: TrainingOrder,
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


def _write_models(source: str, folder: str, card: RecsModelCard, fits: Iterable[tuple[str, StoredFactors]]) -> None:
    click_files.copy_ids(source, folder)
    names = []
    for name, fit in fits:
        click_files.write_factors(folder, name, fit)
        names.append(name)
    click_files.write_card(folder, card, models=names)
