"""The PTransforms of recommendation: they count and pack a click log, and make and evaluate top-K lists.

Models reach the workers as paths. Each worker process loads one once, and its threads share it.
"""

import math
from collections.abc import Iterator

import apache_beam as beam
import numpy as np
import pyarrow as pa
from apache_beam.utils.shared import Shared

from liftline import devices, progress, storage, threads
from liftline.artifacts import click_files
from liftline.artifacts.click_log import ClickColumns
from liftline.artifacts.parking import fetch, park
from liftline.artifacts.serialization import from_npz, to_npz
from liftline.artifacts.trial import Split
from liftline.artifacts.vocabulary import narrow_ids
from liftline.recs.click_counts import ClickCounts, KeyedClicks, PairSums, RowSums, SplitBoundaries
from liftline.recs.evaluation import ListEvaluationSums, ListEvaluator, MetricSettings, UserBlock
from liftline.recs.events import SPLIT, clicks_among, first_of_pairs, merge_events, to_interactions
from liftline.recs.ids import IdTypes
from liftline.recs.recommender import ListBatch, ListMaker, ListRequest, ModelFolder
from liftline.stats.ranking.interactions import COUNT, ITEM, USER
from liftline.trainer.recs.cpu import thread_count
from liftline.transforms.combiners import SumGlobally, Summarise
from liftline.transforms.parallel import LargeElement, MapBatches, Redistribute, is_local, local_workers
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


ROWS_PER_BLOCK = 500_000  # of lists
MIN_USERS_PER_WORKER = 4096  # Fewer do not repay loading the model again.


class Recommend(beam.PTransform):
    """Lists the best items for each user.

    The input is Arrow arrays of distinct user ids. The output is `ListBatch`es, whose `rows` have the columns `user`,
    `rank`, `item`, `score` and `source`. A user whom the model does not know gets the list of the average user.

    Args:
        model: The `model` folder of a run of `recs run` or `recs incremental`.
        k: The length of a list.
        include_seen: Whether to list items that the user has clicked or bought, too.
        items: A PCollection with one Arrow array: the ids of the items that may be listed, if not all.
        margins: For an incremental model, the path of an .npz file whose array `margin` has a factor on the uplift of
            each of the model's items. An item with NaN is left out.
        any_item: For a model of logged candidates, whether to list items beyond each user's own.
    """

    def __init__(
        self,
        model: str,
        k: int,
        include_seen: bool = False,
        items: beam.PCollection | None = None,
        margins: str | None = None,
        any_item: bool = False,
    ) -> None:
        super().__init__()
        self._request = ListRequest(storage.absolute(str(model)), k, include_seen, margins, any_item)
        self._items = items

    def expand(self, users: beam.PCollection) -> beam.PCollection:
        """Cut the users into blocks, spread those over the workers, and make their lists."""
        items = None if self._items is None else beam.pvalue.AsSingleton(self._items)
        lister, size = _BlockLister(self._request), max(ROWS_PER_BLOCK // self._request.k, 1)
        blocks = users | "Blocks" >> beam.FlatMap(_numbered_blocks, size, local_workers(users.pipeline) or 1)
        if is_local(users.pipeline) and devices.may_have_gpu():
            blocks |= "Place" >> beam.Map(lister.keep_with_gpu, items)
        return blocks | Redistribute() | beam.Values() | "List" >> MapBatches(lister.make_lists, size, items)


_Block = tuple[pa.Array, int]  # some users' ids, and the number of all users


def _numbered_blocks(users: pa.Array, size: int, workers: int) -> Iterator[tuple[int, _Block]]:
    """Cut users into blocks of at most `size`, and into one for each local worker, since that has only one core."""
    size = min(size, max(math.ceil(len(users) / workers), MIN_USERS_PER_WORKER))
    for number, start in enumerate(range(0, len(users), size)):
        # A plain slice would be shuffled with its parent.
        yield number, (narrow_ids(pa.concat_arrays([users[start : start + size]])), len(users))


class _BlockLister:
    """Runs a `ListMaker`, which each process makes once it has the side input of items."""

    def __init__(self, request: ListRequest) -> None:
        self._request, self._shared = request, Shared()

    def keep_with_gpu(self, keyed: tuple[int, _Block], item_ids: pa.Array | None) -> tuple[int, _Block]:
        """Give all blocks one key if they suit the GPU. They then stay in the launcher, which alone may use it."""
        number, block = keyed
        return 0 if self._acquire(item_ids).suits_gpu(block[1]) else number, block

    def make_lists(self, block: _Block, size: int, item_ids: pa.Array | None) -> ListBatch:
        """Return a block's lists, on its share of the cores."""
        user_ids, all_users = block
        blocks_at_once = min(math.ceil(all_users / size), threads.count())
        lists = self._acquire(item_ids).make_lists(user_ids, all_users, math.ceil(thread_count() / blocks_at_once))
        progress.advance(len(user_ids))
        return lists

    def _acquire(self, item_ids: pa.Array | None) -> ListMaker:
        # It is kept for as long as something refers to it.
        self._maker: ListMaker = self._shared.acquire(lambda: ListMaker(self._request, item_ids))
        return self._maker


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
