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
from liftline.transforms.recs.fits import Fits
from liftline.transforms.tables.read import Spread

LISTED_AT_ONCE = 500_000
SOURCES = pa.array(["model", "fallback"])


@dataclasses.dataclass(frozen=True)
class Listed:
    rows: pa.RecordBatch  # user, rank, item, score, source
    counts: dict[str, int]


@dataclasses.dataclass(frozen=True)
class Wanted:
    """Which lists to make. The last two are for a model of uplift."""

    model: str
    k: int
    include_seen: bool = False
    margins: str | None = None  # the path of an .npz with each item's `margin`
    any_item: bool = False  # also beyond a user's logged candidates


class Recommend(beam.PTransform):
    """From arrays of distinct user ids to `Listed`. Each worker loads `model` once.

    `items` is a PCollection with one array, of the ids that may be listed. See `Wanted` for the rest.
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
        self._wanted, self._items = Wanted(storage.absolute(str(model)), k, include_seen, margins, any_item), items

    def expand(self, users: beam.PCollection) -> beam.PCollection:
        items = None if self._items is None else beam.pvalue.AsSingleton(self._items)
        return (
            users
            | "Blocks" >> beam.FlatMap(_blocks, max(LISTED_AT_ONCE // self._wanted.k, 1))
            | Spread()
            | beam.Values()
            | "List" >> beam.ParDo(_List(self._wanted), items).with_output_types(Bulk())
        )


def _blocks(users: pa.Array, size: int) -> Iterator[tuple[int, pa.Array]]:
    for number, start in enumerate(range(0, len(users), size)):
        yield number, pa.concat_arrays([users[start : start + size]])  # a slice would be shuffled with its parent


class _List(beam.DoFn):
    def __init__(self, wanted: Wanted) -> None:
        self._wanted, self._shared = wanted, Shared()

    def setup(self) -> None:
        self._fits = self._shared.acquire(lambda: Fits(self._wanted.model))
        self._allowed: np.ndarray | None = None
        path = self._wanted.margins
        self._margins = click_files.unpacked(storage.read(path))["margin"] if path else None

    def process(self, ids: pa.Array, items: pa.Array | None) -> Iterator[Listed]:
        fits, wanted = self._fits, self._wanted
        if items is not None and self._allowed is None:
            numbers = fits.items.numbers(values.to_keys(items))
            if not (numbers >= 0).any():
                example = fits.items.ids[0].as_py()
                raise UsageError(
                    f"The model knows none of the {len(items):,} items given. Its ids are like {example!r}."
                )
            self._allowed = numbers[numbers >= 0]
        users = fits.users.numbers(values.to_keys(ids))
        seen = None if wanted.include_seen else fits.seen.take(users)
        k = min(wanted.k, fits.card.items)
        among = fits.candidates.take(users) if fits.card.candidates and not wanted.any_item else None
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
            "short_lists": int((filled.sum(axis=1) < wanted.k).sum()),
            "listed": len(row),
        }
        yield Listed(pa.record_batch(rows), counts)
        progress.advance(len(users))
