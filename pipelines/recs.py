"""The Beam jobs of recommendation: they count and pack a click log, and evaluate lists.

The functions for lists return a builder for `Engine.run`, so that a command can also run several in one job.
"""

import dataclasses
import functools
import operator
from collections.abc import Iterator, Sequence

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
from liftline.pipelines.attributes import write_attributes
from liftline.recs.attributes import AttributeSource, add_attribute_ids, check_attribute_ids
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
from liftline.recs.recommender import ModelFolder
from liftline.recs.settings import RecsPrepareSettings
from liftline.runtime.engine import Engine, PipelineBuilder
from liftline.stats.ranking.interactions import check_pair_count
from liftline.transforms.combiners import Summarise
from liftline.transforms.io import ReadTable
from liftline.transforms.parallel import LargeElement, Redistribute
from liftline.transforms.recs import CountClicks, EvaluateLists, PackClicks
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
    engine: Engine,
    log: ClickLog,
    split_at: float | None,
    options: RecsPrepareSettings,
    folder: str,
    attributes: Sequence[AttributeSource] = (),
) -> PreparedClicks:
    """Count and split a log in one job, and write the trainer's input to `folder`. This is the stage "prepare"."""
    columns = log.columns
    stored = options.eta, options.clip, options.categorical if attributes else ()

    def choose_boundaries(counts: ClickCounts) -> SplitBoundaries:
        return SplitBoundaries.choose(counts.click_times, columns.time, split_at)

    def build(pipeline: beam.Pipeline) -> beam.PCollection:
        counts = _read_and_count(pipeline, log, engine.work, keeps_pairs=True)
        boundaries = AsSingleton(counts | "Choose boundaries" >> beam.Map(choose_boundaries))
        if written := write_attributes(engine, pipeline, attributes, folder):
            extend = beam.Map(_add_attribute_ids, folder, *written).with_output_types(LargeElement())
            counts = counts | "Park log" >> beam.Map(park, engine.work) | "Add ids" >> extend
        pair_files = counts | "Write ids" >> beam.FlatMap(_write_ids, columns, *stored, folder)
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


def _add_attribute_ids(path: str, folder: str, *written: dict[str, int]) -> ClickCounts:
    """Return the parked counts with the ids that have only attributes, and with the attributes' counts of rows."""
    counts: ClickCounts = fetch(path)
    check_attribute_ids(folder, counts.users, counts.items)
    users, items, matched = add_attribute_ids(folder, counts.users, counts.items)
    clickers = np.append(counts.clickers, 0)[counts.items.indices(items.keys)]
    rows = functools.reduce(operator.or_, [*written, matched])
    return dataclasses.replace(counts, users=users, items=items, clickers=clickers, attribute_rows=rows)


def _write_ids(
    counts: ClickCounts,
    columns: ClickColumns,
    eta: float | None,
    clip: float | None,
    categorical: tuple[str, ...],
    folder: str,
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
        categorical=categorical,
        cold_items=counts.attribute_rows.get("cold_items", 0),
    )
    storage.write(storage.join(folder, click_files.CARD), to_json(card))
    write_vocabularies(folder, counts.users, counts.items)
    storage.write(storage.join(folder, click_files.CLICKERS), to_npz(clickers=counts.clickers))
    return counts.pair_files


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
