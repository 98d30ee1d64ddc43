"""Exact top-K lists, block by block. The factors reach workers as files."""

import dataclasses
from collections.abc import Iterator

import apache_beam as beam
import numpy as np
import pyarrow as pa
from apache_beam.utils.shared import Shared

from liftline import progress, storage
from liftline.errors import UsageError
from liftline.schemas import click_files
from liftline.transforms.columns import values
from liftline.transforms.parallel import Bulk
from liftline.transforms.recs.recommender import Fits
from liftline.transforms.tables.read import Spread

LISTED_AT_ONCE = 500_000
SOURCES = pa.array(["model", "fallback"])


@dataclasses.dataclass(frozen=True)
class Listed:
    rows: pa.RecordBatch  # user, rank, item, score, source
    counts: dict[str, int]


class Recommend(beam.PTransform):
    """From arrays of distinct user ids to `Listed`.

    `items` is a PCollection with one array, of the ids that may be listed. Each worker loads `model` once.
    For a model of uplift, `margins` is the path of an .npz with each item's `margin`, and `any_item` lists
    beyond a user's logged candidates.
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
        self._margins, self._any_item = margins, any_item
        self._model, self._k, self._include_seen, self._items = storage.absolute(str(model)), k, include_seen, items

    def expand(self, users: beam.PCollection) -> beam.PCollection:
        items = None if self._items is None else beam.pvalue.AsSingleton(self._items)
        return (
            users
            | "Blocks" >> beam.FlatMap(_blocks, max(LISTED_AT_ONCE // self._k, 1))
            | Spread()
            | beam.Values()
            | "List"
            >> beam.ParDo(
                _List(self._model, self._k, self._include_seen, self._margins, self._any_item), items
            ).with_output_types(Bulk())
        )


def _blocks(users: pa.Array, size: int) -> Iterator[tuple[int, pa.Array]]:
    for number, start in enumerate(range(0, len(users), size)):
        yield number, pa.concat_arrays([users[start : start + size]])  # a slice would be shuffled with its parent


class _List(beam.DoFn):
    def __init__(self, model: str, k: int, include_seen: bool, margins: str | None, any_item: bool) -> None:
        self._margins_path, self._any_item = margins, any_item
        self._model, self._k, self._include_seen, self._shared = model, k, include_seen, Shared()

    def setup(self) -> None:
        self._fits = self._shared.acquire(lambda: Fits(self._model))
        self._allowed: np.ndarray | None = None
        path = self._margins_path
        self._margins = click_files.unpacked(storage.read(path))["margin"] if path else None

    def process(self, ids: pa.Array, items: pa.Array | None) -> Iterator[Listed]:
        fits = self._fits
        if items is not None and self._allowed is None:
            numbers = fits.items.numbers(values.to_keys(items))
            if not (numbers >= 0).any():
                example = fits.items.ids[0].as_py()
                raise UsageError(
                    f"The model knows none of the {len(items):,} items given. Its ids are like {example!r}."
                )
            self._allowed = numbers[numbers >= 0]
        users = fits.users.numbers(values.to_keys(ids))
        seen = None if self._include_seen else fits.seen.take(users)
        k = min(self._k, fits.card.items)
        among = fits.candidates.take(users) if fits.card.candidates and not self._any_item else None
        lists, scores = fits.model(click_files.PUBLISHED).lists(users, k, seen, self._allowed, self._margins, among)
        filled = lists >= 0
        row, rank = np.nonzero(filled)
        rows = {
            "user": ids.take(row),
            "rank": (rank + 1).astype(np.int32),
            "item": fits.items.ids.take(lists[filled]),
            "score": scores[filled],
            "source": pa.DictionaryArray.from_arrays((users < 0).astype(np.int8)[row], SOURCES),
        }
        counts = {
            "users_served": len(users),
            "fallback_users": int((users < 0).sum()),
            "short_lists": int((filled.sum(axis=1) < self._k).sum()),
            "listed": len(row),
        }
        yield Listed(pa.record_batch(rows), counts)
        progress.advance(len(users))
