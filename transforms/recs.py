"""The PTransforms of recommendation: they count and pack a click log, and evaluate top-K lists.

Models reach the workers as paths. Each worker process loads one once, and its threads share it.
"""

from collections.abc import Iterator

import apache_beam as beam
import numpy as np
import pyarrow as pa
from apache_beam.utils.shared import Shared

from liftline import progress, storage
from liftline.artifacts import click_files
from liftline.artifacts.click_log import ClickColumns
from liftline.artifacts.parking import fetch, park
from liftline.artifacts.serialization import from_npz, to_npz
from liftline.artifacts.trial import Split
from liftline.recs.click_counts import ClickCounts, KeyedClicks, PairSums, RowSums, SplitBoundaries
from liftline.recs.evaluation import ListEvaluationSums, ListEvaluator, MetricSettings, UserBlock
from liftline.recs.events import SPLIT, clicks_among, first_of_pairs, merge_events, to_interactions
from liftline.recs.ids import IdTypes
from liftline.recs.recommender import ModelFolder
from liftline.stats.ranking.interactions import COUNT, ITEM, USER
from liftline.transforms.combiners import SumGlobally, Summarise
from liftline.transforms.parallel import LargeElement, MapBatches, Redistribute
from liftline.transforms.spill import GroupByKeyRange

TEXT_IDS = pa.string(), pa.string()


class CountClicks(beam.PTransform):
    """Count a click log: from record batches to one `ClickCounts`, with its `statistics`, ids and `clickers`.

    Pairs are grouped by a hash of both ids, so neither a blockbuster nor a bot makes a hot key.

    Args:
        columns: The log's columns.
        work: A folder that all workers can reach, for the pairs to spill to.
        input_bytes: The size of the log's files. The larger it is, the more partitions the pairs are spread over.
        id_types: The types in which the ids of users and of items come out.
        keeps_pairs: Whether to leave the pairs' events in `work`, as `ClickCounts.pair_files`.
    """

    def __init__(
        self,
        columns: ClickColumns,
        work: str,
        input_bytes: int = 0,
        id_types: IdTypes = TEXT_IDS,
        keeps_pairs: bool = False,
    ) -> None:
        super().__init__()
        self._columns, self._id_types = columns, id_types
        self._work, self._input_bytes, self._keeps_pairs = work, input_bytes, keeps_pairs

    def expand(self, batches: beam.PCollection) -> beam.PCollection:
        """Sum the rows and the distinct pairs in one pass, and join the two totals."""
        keyed = batches | "Keys" >> MapBatches(KeyedClicks.from_batch, self._columns)
        row_sums = keyed | Summarise(RowSums.from_clicks, self._columns, self._id_types)
        pair_sums = (
            keyed
            | "Pairs" >> beam.Map(lambda clicks: clicks.events).with_output_types(LargeElement())
            | GroupByKeyRange(self._work, self._input_bytes, merge_events)
            | Summarise(PairSums.from_events, self._columns.repeats, self._work if self._keeps_pairs else None)
        )
        rows = row_sums | "Park row sums" >> beam.Map(park, self._work)
        pairs = beam.pvalue.AsSingleton(pair_sums | "Park pair sums" >> beam.Map(park, self._work))
        return rows | "Join" >> beam.Map(_join_sums, pairs, self._columns).with_output_types(LargeElement())


def _join_sums(rows: str, pairs: str, columns: ClickColumns) -> ClickCounts:
    return ClickCounts.from_sums(fetch(rows), fetch(pairs), columns)


class PackClicks(beam.PTransform):
    """Write the trainer's shards: from the paths in `ClickCounts.pair_files` to the number of pairs in each split.

    Those are the pairs that were clicked in the split or, unless the model lists repeats, first clicked in it.

    Args:
        folder: The prepared folder, which must hold the model card and the vocabularies already.
        boundaries: Where the splits begin.
    """

    def __init__(self, folder: str, boundaries: SplitBoundaries | beam.pvalue.AsSingleton) -> None:
        super().__init__()
        self._folder, self._boundaries = folder, boundaries

    def expand(self, paths: beam.PCollection) -> beam.PCollection:
        """Spread the files over the workers, and write a shard for each."""
        spread = paths | beam.WithKeys(lambda path: path) | Redistribute() | beam.Values()
        return spread | Summarise(_write_shard, self._folder, self._boundaries, Shared())


def _write_shard(path: str, folder: str, boundaries: SplitBoundaries, shared: Shared) -> np.ndarray:
    """Write one file's events as a row of indices for each pair and split, and return the size of each split."""
    prepared, events = shared.acquire(lambda: ModelFolder(folder)), from_npz(storage.read(path))
    events[SPLIT] = boundaries.assign(events)
    rows = to_interactions(events, prepared.card.exposure, prepared.card.repeats)
    shard = rows | {USER: prepared.users.indices(rows[USER]), ITEM: prepared.items.indices(rows[ITEM])}
    storage.write(storage.join(folder, click_files.SHARDS, path.rpartition("/")[2]), to_npz(**shard))
    counted = rows[SPLIT][rows[COUNT] > 0] if prepared.card.repeats else first_of_pairs(clicks_among(events))[SPLIT]
    return np.bincount(counted, minlength=len(Split))


class EvaluateLists(beam.PTransform):
    """Evaluates every model in the model `folders`: from `UserBlock`s to one `ListEvaluationSums`, or None."""

    def __init__(self, folders: list[str], settings: MetricSettings) -> None:
        super().__init__()
        self._folders, self._settings = folders, settings

    def expand(self, blocks: beam.PCollection) -> beam.PCollection:
        """Evaluate each block, and add up the sums."""
        return blocks | beam.ParDo(_EvaluateListsFn(self._folders, self._settings)) | SumGlobally()


class _EvaluateListsFn(beam.DoFn):
    """Runs a `ListEvaluator`."""

    def __init__(self, folders: list[str], settings: MetricSettings) -> None:
        self._folders, self._settings, self._shared = folders, settings, Shared()

    def setup(self) -> None:
        self._evaluator = self._shared.acquire(lambda: ListEvaluator(self._folders, self._settings))

    def process(self, block: UserBlock) -> Iterator[ListEvaluationSums]:
        yield self._evaluator.evaluate(block)
        progress.advance(len(block.users))
