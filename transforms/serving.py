"""The PTransforms that serve a stored recommender.

Models reach the workers as paths. Each worker process loads one once, and its threads share it.
"""

import math
from collections.abc import Iterator

import apache_beam as beam
import pyarrow as pa
from apache_beam.utils.shared import Shared

from liftline import devices, progress, storage, threads
from liftline.artifacts.vocabulary import narrow_ids
from liftline.recs.serving.lists import ListBatch, ListMaker, ListRequest
from liftline.trainer.recs.cpu import thread_count
from liftline.transforms.parallel import MapBatches, Redistribute, is_local, local_workers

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
        caps: Columns of the items' attributes, each with the most items of one value that a list may have.
        explain: Whether to give each listed item's reasons.
    """

    def __init__(
        self,
        model: str,
        k: int,
        include_seen: bool = False,
        items: beam.PCollection | None = None,
        margins: str | None = None,
        any_item: bool = False,
        caps: tuple[tuple[str, int], ...] = (),
        explain: bool = False,
    ) -> None:
        super().__init__()
        self._request = ListRequest(storage.absolute(str(model)), k, include_seen, margins, any_item, caps, explain)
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
