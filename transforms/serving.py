"""The PTransforms that serve a stored recommender: its lists, its similar items and its vectors.

Models reach the workers as paths. Each worker process loads one once, and its threads share it.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Generic, TypeVar

import apache_beam as beam
import pyarrow as pa
from apache_beam.pvalue import AsSingleton
from apache_beam.utils.shared import Shared

from liftline import devices, progress, storage, threads
from liftline.aggregates import add
from liftline.artifacts.click_files import read_recs_card
from liftline.artifacts.parking import fetch, park
from liftline.artifacts.vocabulary import id_pieces, narrow_ids
from liftline.errors import UsageError
from liftline.recs.recommender import ModelFolder
from liftline.recs.serving import pairs
from liftline.recs.serving.export import Exporter
from liftline.recs.serving.lists import ListBatch, ListMaker, ListRequest
from liftline.recs.serving.pairs import PairPacker, QueryBlock, Role
from liftline.trainer.recs.cpu import one_blas_thread, thread_count
from liftline.transforms.combiners import sum_collections
from liftline.transforms.parallel import LargeElement, MapBatches, Redistribute, is_local, local_workers
from liftline.transforms.spill import GroupByKeyRange

ROWS_PER_BLOCK = 500_000  # of lists
MIN_USERS_PER_WORKER = 4096  # Fewer do not repay loading the model again.
# Candidates can compress to almost nothing, so the size of their files says little of how many they are.
MIN_JOIN_PARTITIONS, JOINED_BYTES_PER_BYTE = 256, 4
USERS_PER_VECTOR_BLOCK = 4096

T = TypeVar("T")


class Recommend(beam.PTransform):
    """Lists the best items for each user.

    The input is Arrow arrays of distinct user ids. It may also be the pipeline itself, to serve the users of
    `candidates`, or else those of `history`, or else all that the model knows.

    The output is `ListBatch`es, whose `rows` have the columns `user`, `rank`, `item`, `score` and `source`. A user whom
    the model does not know, and who has no history, gets the list of the average user.

    Args:
        model: The `model` folder of a run of `recs run` or `recs incremental`.
        k: The length of a list.
        include_seen: Whether to list items that the user has clicked or bought, too.
        items: A PCollection with one Arrow array: the ids of the items that may be listed, if not all.
        margins: The path of an .npz file whose array `margin` has a factor on the chance of a click, or on the uplift,
            of each of the model's items. An item with NaN is left out.
        any_item: For a model of logged candidates, whether to list items beyond each user's own.
        candidates: A PCollection of record batches with the run's user and item columns, or with `user` and `item`:
            the only items that each user may get.
        exclude: Likewise, the items that each user must not get.
        history: Likewise, clicks that the model has not seen.
        cap: For columns of the run's item features, the most items in a list that may share a value.
        explain: Whether to add columns with the user's own items that did most for each listed one.
        work: With `candidates`, `exclude` or `history`, a folder that all workers can reach, for rows to spill to.
            Delete it after the job.
    """

    def __init__(
        self,
        model: str,
        k: int,
        include_seen: bool = False,
        items: beam.PCollection | None = None,
        margins: str | None = None,
        any_item: bool = False,
        *,
        candidates: beam.PCollection | None = None,
        exclude: beam.PCollection | None = None,
        history: beam.PCollection | None = None,
        cap: Mapping[str, int] | None = None,
        explain: bool = False,
        work: str | None = None,
    ) -> None:
        super().__init__()
        caps = tuple((cap or {}).items())
        self._request = ListRequest(storage.absolute(str(model)), k, include_seen, margins, any_item, caps, explain)
        given = {Role.CANDIDATES: candidates, Role.EXCLUDE: exclude, Role.HISTORY: history}
        tables = {role: batches for role, batches in given.items() if batches is not None}
        if tables and work is None:
            raise UsageError("With `candidates`, `exclude` or `history`, give `work`: a folder for rows to spill to.")
        self._items, self._join = items, Join(tables, storage.absolute(str(work))) if tables else None

    def expand(self, users: beam.PCollection | beam.pvalue.PBegin) -> beam.PCollection:
        """Return the lists."""
        return (users | ServeLists(self._request, self._items, self._join))[0]


@dataclasses.dataclass(frozen=True)
class Join:
    """The tables of pairs that bear on some lists.

    Attributes:
        tables: The record batches of each.
        work: A folder that all workers can reach, for their rows to spill to.
        input_bytes: The size of their files, if it is known.
        id_type: The type in which the ids come out, if a table names the queries and its batches may differ in that.
    """

    tables: Mapping[Role, beam.PCollection]
    work: str
    input_bytes: int = 0
    id_type: pa.DataType | None = None


class ServeLists(beam.PTransform):
    """Makes a list for each query, which is a user or, with `of_items`, an item whose similar items are wanted.

    The input is as for `Recommend`. It gives two collections: the `ListBatch`es, and the sum of all counts. The job
    fails if the ids of a joined table match nothing.
    """

    def __init__(
        self, request: ListRequest, items: beam.PCollection | None, join: Join | None, of_items: bool = False
    ) -> None:
        super().__init__()
        self._request, self._items, self._join, self._of_items = request, items, join, of_items

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return beam.PTransform, ()  # Beam pickles composites too, but workers run only their parts

    def expand(self, given: beam.PCollection | beam.pvalue.PBegin) -> tuple[beam.PCollection, beam.PCollection]:
        """Cut the queries into blocks, spread those over the workers, and make their lists."""
        model, roles = self._request.model, list(self._join.tables if self._join else ())
        queries = given if isinstance(given, beam.PCollection) else None
        if queries is None and pairs.role_that_names_queries(roles) is None:
            known = beam.Map(_known_ids, self._of_items).with_output_types(LargeElement())
            queries = given | beam.Create([model]) | known
        items = None if self._items is None else AsSingleton(self._items)
        lister, size = _BlockLister(self._request, self._of_items), max(ROWS_PER_BLOCK // self._request.k, 1)

        if self._join:
            joined = self._joined_blocks(queries, self._join, min(size, MIN_USERS_PER_WORKER))
            blocks = joined | "With queries" >> beam.FlatMap(_if_serving).with_output_types(LargeElement())
            other_counts = [joined | "Without" >> beam.FlatMap(lambda block: [] if len(block.ids) else [block.counts])]
        else:
            blocks = queries | "Blocks" >> beam.FlatMap(_numbered_blocks, size, local_workers(given.pipeline) or 1)
            if is_local(given.pipeline) and devices.may_have_gpu() and not self._of_items:
                blocks |= "Place" >> beam.Map(lister.keep_with_gpu, items)
            blocks, other_counts = blocks | Redistribute() | beam.Values(), []
        lists = blocks | "List" >> MapBatches(lister.make_lists, size, items)
        counts = sum_collections(lists | "Counts" >> beam.Map(lambda batch: batch.counts), *other_counts)
        return lists, counts | "Check ids" >> beam.Map(_checked_counts, roles, model, self._of_items)

    def _joined_blocks(self, queries: beam.PCollection | None, join: Join, size: int) -> beam.PCollection:
        """Return `QueryBlock`s, in which each query has all its rows of every table."""
        model, of_items, roles = self._request.model, self._of_items, list(join.tables)
        packer = _PerProcess(lambda: PairPacker(ModelFolder(model), of_items))

        def pack(batch: pa.RecordBatch, role: Role, id_type: pa.DataType | None, serves: bool) -> list[pa.RecordBatch]:
            return [packer.get().pack(batch, role), *([packer.get().pack_queries(batch, id_type)] if serves else [])]

        naming, rows = pairs.role_that_names_queries(roles) if queries is None else None, []
        for role, batches in join.tables.items():
            packed = batches | f"Pack {role.option}" >> MapBatches(pack, role, join.id_type, role is naming)
            rows.append(packed | f"Rows of {role.option}" >> beam.FlatMap(iter).with_output_types(LargeElement()))
        if queries is not None:
            pack_ids = beam.FlatMap(lambda ids: map(packer.get().pack_list, id_pieces(ids)))
            rows.append(queries | "Pack ids" >> pack_ids.with_output_types(LargeElement()))
        regroup = GroupByKeyRange(
            join.work, join.input_bytes * JOINED_BYTES_PER_BYTE, pairs.merge_rows, MIN_JOIN_PARTITIONS
        )
        cut = beam.FlatMap(lambda merged: pairs.to_blocks(merged, roles, packer.get(), size))
        return tuple(rows) | regroup | "Blocks" >> cut.with_output_types(LargeElement())


class _PerProcess(Generic[T]):
    """Makes an object once in each worker process, from the arguments of the first call there."""

    def __init__(self, make: Callable[..., T]) -> None:
        self._make, self._shared = make, Shared()

    def get(self, *arguments: Any) -> T:
        # It is kept for as long as something refers to it.
        self._held: T = self._shared.acquire(lambda: self._make(*arguments))
        return self._held


_Block = tuple[QueryBlock, int]  # and the number of all queries, or 0 if that is not known


def _known_ids(model: str, of_items: bool) -> pa.Array:
    folder = ModelFolder(model)
    return (folder.items if of_items else folder.users).ids


def _if_serving(block: QueryBlock) -> list[_Block]:
    return [(block, 0)] if len(block.ids) else []


def _numbered_blocks(ids: pa.Array, size: int, workers: int) -> Iterator[tuple[int, _Block]]:
    """Cut queries into blocks of at most `size`, and into one for each local worker, since that has only one core."""
    size = min(size, max(math.ceil(len(ids) / workers), MIN_USERS_PER_WORKER))
    for number, start in enumerate(range(0, len(ids), size)):
        # A plain slice would be shuffled with its parent.
        yield number, (QueryBlock(narrow_ids(pa.concat_arrays([ids[start : start + size]]))), len(ids))


def _checked_counts(counts: dict[str, int] | None, roles: list[Role], model: str, of_items: bool) -> dict[str, int]:
    if roles:
        PairPacker(ModelFolder(model), of_items).refuse_unmatched(counts or {}, roles)
    return counts or {}


class _BlockLister:
    """Runs a `ListMaker`, which each process makes once it has the side input of items."""

    def __init__(self, request: ListRequest, of_items: bool) -> None:
        self._maker, self._of_items = _PerProcess(lambda item_ids: ListMaker(request, item_ids)), of_items

    def keep_with_gpu(self, keyed: tuple[int, _Block], item_ids: pa.Array | None) -> tuple[int, _Block]:
        """Give all blocks one key if they suit the GPU. They then stay in the launcher, which alone may use it."""
        number, block = keyed
        return 0 if self._maker.get(item_ids).suits_gpu(block[1]) else number, block

    def make_lists(self, sized: _Block, size: int, item_ids: pa.Array | None) -> ListBatch:
        """Return a block's lists, on its share of the cores."""
        (block, all_queries), maker = sized, self._maker.get(item_ids)
        blocks_at_once = min(math.ceil(all_queries / size) or math.inf, threads.count())
        share = math.ceil(thread_count() / blocks_at_once)
        if self._of_items:
            lists = maker.similar_items(block.ids, share, **block.pairs)
        else:
            lists = maker.make_lists(block.ids, all_queries, share, **block.pairs)
        progress.advance(len(block.ids))
        return ListBatch(lists.rows, add(lists.counts, block.counts))


class ExportVectors(beam.PTransform):
    """Makes the vectors that `liftline.recs.serving.export` describes, from the start of a pipeline.

    It gives three collections: the items' rows, the users' rows with their counts, and the unknown user's vector.
    """

    def __init__(self, model: str, dimensions: int, k: int, work: str) -> None:
        super().__init__()
        self._arguments, self._work = (model, dimensions, k), work

    def expand(self, begin: beam.pvalue.PBegin) -> tuple[beam.PCollection, beam.PCollection, beam.PCollection]:
        """Fit the items' vectors on one worker, and the users' on all."""
        arguments, work = self._arguments, self._work
        exporter = _PerProcess(lambda parked: Exporter(*arguments, fetch(parked)))

        def user_blocks(parked: str) -> Iterator[tuple[int, tuple[str, int, int]]]:
            users = read_recs_card(arguments[0]).users
            for start in range(0, users, USERS_PER_VECTOR_BLOCK):
                yield start, (parked, start, min(start + USERS_PER_VECTOR_BLOCK, users))

        def user_rows(block: tuple[str, int, int]) -> tuple[pa.RecordBatch, dict[str, int]]:
            with one_blas_thread():
                rows, counts = exporter.get(block[0]).user_rows(range(*block[1:]))
            progress.advance(len(rows))
            return rows, counts

        fitted = begin | beam.Create([None]) | "Fit" >> beam.Map(lambda _: park(Exporter(*arguments).fit_items(), work))
        items = beam.FlatMap(lambda parked: exporter.get(parked).item_rows()).with_output_types(LargeElement())
        blocks = fitted | beam.FlatMap(user_blocks) | Redistribute() | beam.Values()
        fallback = fitted | "Fallback" >> beam.Map(lambda parked: exporter.get(parked).fallback_vector())
        return fitted | "Items" >> items, blocks | "Users" >> MapBatches(user_rows), fallback
