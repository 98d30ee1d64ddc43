"""The Beam jobs of recommendation: they count and pack a click log, and serve and evaluate lists.

The functions for lists return a builder for `Engine.run`, so that a command can also run several in one job.
"""

import dataclasses
from collections.abc import Iterator

import apache_beam as beam
import numpy as np
import pyarrow as pa
from apache_beam.pvalue import AsSingleton
from apache_beam.utils.shared import Shared

from liftline import progress, storage
from liftline.artifacts import click_files
from liftline.artifacts.click_files import RecsModelCard, read_sample_half
from liftline.artifacts.click_log import ClickColumns
from liftline.artifacts.parking import fetch, park
from liftline.artifacts.serialization import FORMAT_VERSION, to_json, to_npz
from liftline.artifacts.trial import Split
from liftline.artifacts.vocabulary import ID, DistinctKeys, Vocabulary, id_keys
from liftline.config.settings import PropensitySettings
from liftline.errors import UsageError
from liftline.ingest.preview import IdList
from liftline.recs.click_counts import ClickCounts, ClickLog, SplitBoundaries
from liftline.recs.evaluation import (
    MetricSettings,
    NonClickSurvey,
    OwnTest,
    PairTable,
    UserBlock,
    given_blocks,
)
from liftline.recs.ids import write_vocabularies
from liftline.recs.recommender import ListRequest, ModelFolder
from liftline.runtime.engine import Engine, PipelineBuilder
from liftline.stats.ranking.interactions import check_pair_count
from liftline.transforms.combiners import Summarise, sum_collections
from liftline.transforms.io import ReadIds, ReadTable, WriteParquet
from liftline.transforms.parallel import LargeElement, Redistribute
from liftline.transforms.recs import CountClicks, EvaluateLists, PackClicks, Recommend
from liftline.transforms.spill import GroupByKeyRange


@dataclasses.dataclass(frozen=True)
class PreparedClicks:
    """What preparing a click log finds: its counts, where its splits begin, and the number of pairs in each."""

    counts: ClickCounts
    boundaries: SplitBoundaries
    split_sizes: np.ndarray

    @property
    def split_rows(self) -> dict[str, int]:
        """The number of pairs in each split, by the names in run.json."""
        return {split.name.lower(): int(self.split_sizes[split]) for split in Split}


def count_clicks(engine: Engine, log: ClickLog, keeps_pairs: bool = False) -> ClickCounts:
    """Count a log. With `keeps_pairs`, its distinct pairs stay in the engine's work folder."""
    return engine.run(lambda pipeline: _read_and_count(pipeline, log, engine.work, keeps_pairs))


def prepare_clicks(
    engine: Engine, log: ClickLog, split_at: float | None, options: PropensitySettings, folder: str
) -> PreparedClicks:
    """Count and split a log in one job, and write the trainer's input to `folder`. This is the stage "prepare"."""
    columns = log.columns

    def choose_boundaries(counts: ClickCounts) -> SplitBoundaries:
        return SplitBoundaries.choose(counts.click_times, columns.time, split_at)

    def build(pipeline: beam.Pipeline) -> beam.PCollection:
        counts = _read_and_count(pipeline, log, engine.work, keeps_pairs=True)
        boundaries = AsSingleton(counts | "Choose boundaries" >> beam.Map(choose_boundaries))
        pair_files = counts | "Write ids" >> beam.FlatMap(_write_ids, columns, options.eta, options.clip, folder)
        split_sizes = AsSingleton(pair_files | PackClicks(folder, boundaries))
        finish = beam.Map(lambda path, *others: PreparedClicks(fetch(path), *others), boundaries, split_sizes)
        return counts | "Park" >> beam.Map(park, engine.work) | "Finish" >> finish.with_output_types(LargeElement())

    with progress.stage("prepare"):
        return engine.run(build)


def _read_and_count(pipeline: beam.Pipeline, log: ClickLog, work: str, keeps_pairs: bool) -> beam.PCollection:
    return (
        pipeline
        | ReadTable(log.table, log.columns.required, optional=log.columns.others)
        | CountClicks(log.columns, storage.join(work, "pairs"), log.table.bytes, log.id_types, keeps_pairs)
    )


def _write_ids(
    counts: ClickCounts, columns: ClickColumns, eta: float | None, clip: float | None, folder: str
) -> list[str]:
    """Write the card, the vocabularies and the clickers. Return the files of pairs, whose packing needs those."""
    check_pair_count(counts.statistics.pairs)
    card = RecsModelCard(
        format_version=FORMAT_VERSION,
        user=columns.user,
        item=columns.item,
        users=len(counts.users),
        items=len(counts.items),
        eta=eta,
        clip=clip,
        clicked=columns.clicked,
        accepted_columns=counts.statistics.accepted_columns,
        repeats=columns.repeats,
        time=columns.time,
        weight=columns.weight,
        event=columns.event,
        event_weights=columns.event_weights,
        position=columns.position,
        exposure=counts.statistics.exposure,
    )
    storage.write(storage.join(folder, click_files.CARD), to_json(card))
    write_vocabularies(folder, counts.users, counts.items)
    storage.write(storage.join(folder, click_files.CLICKERS), to_npz(clickers=counts.clickers))
    return counts.pair_files


USER_ROWS, ITEM_ROWS = "rows_of_users", "rows_of_items"


def write_lists(
    request: ListRequest, folder: str, users: IdList | None = None, items: IdList | None = None
) -> PipelineBuilder:
    """Return a pipeline that writes lists to Parquet files, and gives a dictionary of counts.

    The counts are those of `ListBatch`. With `items` they include the `unknown_items`, and with both tables the
    `USER_ROWS` and `ITEM_ROWS` that those have.

    Args:
        request: Which lists to make.
        folder: Where to write them.
        users: Whom to serve, if not every user whom the model knows.
        items: The items that may be listed, if not all.
    """

    def build(pipeline: beam.Pipeline) -> beam.PCollection:
        counts, item_ids = [], None
        if users:
            user_batches = pipeline | "Read users" >> ReadIds(users)
            user_ids = _distinct_ids(user_batches, users, "users")
        else:
            user_ids = (
                pipeline | beam.Create([request.model]) | beam.Map(_known_user_ids).with_output_types(LargeElement())
            )
        if items:
            item_batches = pipeline | "Read items" >> ReadIds(items)
            item_ids = _distinct_ids(item_batches, items, "items")
            counts.append(item_ids | beam.Map(_count_unknown_items, request.model))
        if users and items:
            counts.append(user_batches | "Rows of users" >> beam.Map(lambda batch: {USER_ROWS: len(batch)}))
            counts.append(item_batches | "Rows of items" >> beam.Map(lambda batch: {ITEM_ROWS: len(batch)}))

        lists = user_ids | Recommend(**vars(request), items=item_ids)
        _ = lists | "Rows" >> beam.Map(lambda batch: batch.rows) | WriteParquet(folder)
        return sum_collections(lists | "Counts" >> beam.Map(lambda batch: batch.counts), *counts)

    return build


def _distinct_ids(batches: beam.PCollection, id_list: IdList, label: str) -> beam.PCollection:
    """Return a collection of one array: the distinct ids, in the order of their keys."""
    return (
        batches
        | f"Distinct {label}" >> Summarise(DistinctKeys.from_ids, id_list.column, id_list.id_type)
        | f"In order {label}" >> beam.Map(_to_id_array, id_list).with_output_types(LargeElement())
    )


def _to_id_array(distinct: DistinctKeys | None, id_list: IdList) -> pa.Array:
    if distinct is None or not len(rows := distinct.rows()):
        raise UsageError(f"There are no ids in {id_list.table.files[0].name}.")
    return rows[ID].combine_chunks()


def _known_user_ids(model: str) -> pa.Array:
    return Vocabulary.read(storage.join(model, click_files.USERS)).ids


def _count_unknown_items(item_ids: pa.Array, model: str) -> dict[str, int]:
    known = Vocabulary.read(storage.join(model, click_files.ITEMS))
    return {"unknown_items": int((known.indices(id_keys(item_ids)) < 0).sum())}


def evaluate_on_own_test(test: OwnTest, settings: MetricSettings) -> PipelineBuilder:
    """Return a pipeline that evaluates a run's models on one of its own tests.

    It gives one `ListEvaluationSums`, or None if the test is empty.
    """
    return lambda pipeline: (
        pipeline
        | beam.Create([None])
        | "Blocks" >> beam.FlatMap(lambda _: enumerate(test.blocks()))
        | Redistribute()
        | beam.Values()
        | EvaluateLists(test.model_folders, settings)
    )


def evaluate_on_test_set(
    test: PairTable,
    other_lists: PairTable | None,
    surveyed: ClickColumns | None,
    *,
    ids_folder: str,
    sample_folder: str | None,
    model_folders: list[str],
    settings: MetricSettings,
    work: str,
) -> PipelineBuilder:
    """Return a pipeline that evaluates models, and any other tool's lists, on the user's own test set.

    It gives a pair: the `ListEvaluationSums`, or None if there are no rows, and the `NonClickSurvey`, if there is one.

    Args:
        test: The relevant pairs, or the randomly shown ones.
        other_lists: Another tool's lists. With them, all models rank the whole catalogue, as that tool did.
        surveyed: The columns of the test to survey for rows that are not clicks, if that is in doubt.
        ids_folder: The folder of the run that has its ids and, if it has a model, all its clicks.
        sample_folder: The prepared folder, if the model was chosen on its sample of randomly shown items.
        model_folders: The folders whose models to evaluate.
        settings: What to measure them with.
        work: A folder for the rows while they are regrouped by user.
    """
    among_shown, shared = test.liked is not None and other_lists is None, Shared()

    def to_blocks(rows: pa.RecordBatch) -> Iterator[UserBlock]:
        run = shared.acquire(lambda: ModelFolder(ids_folder))
        sample = read_sample_half(sample_folder, Split.VALIDATION) if sample_folder else None
        return given_blocks(rows, run, settings.k, among_shown, other_lists is not None, sample[1] if sample else None)

    def build(pipeline: beam.Pipeline) -> beam.PCollection:
        optional = surveyed.others if surveyed else ()
        batches = pipeline | "Read test" >> ReadTable(test.table, test.columns, optional=optional)
        rows, size = [batches | "Pack test" >> beam.Map(test.pack)], test.table.bytes
        if other_lists:
            list_batches = pipeline | "Read lists" >> ReadTable(other_lists.table, other_lists.columns)
            rows.append(list_batches | "Pack lists" >> beam.Map(other_lists.pack))
            size += other_lists.table.bytes
        blocks = tuple(rows) | GroupByKeyRange(work, size) | beam.FlatMap(to_blocks)
        sums = blocks | EvaluateLists(model_folders, settings)
        survey = None
        if surveyed:
            survey = beam.pvalue.AsSingleton(batches | Summarise(NonClickSurvey.from_batch, surveyed))
        return sums | "Join" >> beam.Map(lambda *results: results, survey)

    return build
