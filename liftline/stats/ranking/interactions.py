"""What a log holds about each user-item pair, as summaries that merge.

A plain click log is only a set of pairs. A richer one gives each pair some of these columns:

    count          the number of clicks. It is 0 for a pair that was only shown
    weight         the sum of the clicks' weights
    first, last    the times of the first and of the latest click, which are NaN without one
    impressions    the number of impressions, each counted by the probability that its position is examined

One row of a log, a day and a whole log all take this form, so counting, splitting and adding a night are one merge.
That merge is an external sort, and every method works block by block, so a log need not fit in memory.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Self

import numpy as np
from scipy.sparse import csr_array

from liftline.errors import UsageError
from liftline.stats.common.hashing import run_starts
from liftline.stats.ranking import csr, spool

USER, ITEM = "user", "item"
COUNT, WEIGHT, FIRST, LAST, IMPRESSIONS = "count", "weight", "first", "last", "impressions"
MERGES = {COUNT: np.add, WEIGHT: np.add, FIRST: np.fmin, LAST: np.fmax, IMPRESSIONS: np.add}
MAX_PAIRS = 2**31 - 1  # Past this, SciPy copies a matrix's indices into memory, as int64.
END_QUANTILE = 0.999
SAMPLED_KEYS_PER_BLOCK = 256  # by which sorted runs are cut into blocks
_KEY = "key"  # a pair as one int64: the user's index in the upper 32 bits, and the item's in the lower

Rows = dict[str, np.ndarray]  # `USER` and `ITEM` indices, and any of the columns


def merge_runs(columns: Mapping[str, np.ndarray], starts: np.ndarray) -> Rows:
    """Merge each run of rows that begins at one of `starts`. A column outside `MERGES` keeps the run's first value."""
    return {
        name: MERGES[name].reduceat(column, starts) if name in MERGES and len(starts) else column[starts]
        for name, column in columns.items()
    }


def select(columns: Rows, rows: np.ndarray | slice) -> Rows:
    """Return some rows, given as a mask, as indices or as a slice."""
    return {name: column[rows] for name, column in columns.items()}


def check_pair_count(pairs: int) -> None:
    """Raise a `UsageError` if a log has more distinct pairs than a model can be trained on."""
    if pairs > MAX_PAIRS:
        raise UsageError(
            f"The log has {pairs:,} distinct pairs, and a model takes at most {MAX_PAIRS:,}. "
            "Train on recent clicks, or on a sample of the users."
        )


@dataclasses.dataclass(frozen=True, eq=False)
class Interactions:
    """The distinct pairs of a log, with their columns.

    Attributes:
        pairs: All that were clicked or shown, in the form that `csr` describes.
        columns: By name, each in the order of `pairs.indices`. With `IMPRESSIONS` there is always a `COUNT`.
    """

    pairs: csr_array
    columns: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)

    @classmethod
    def from_rows(cls, parts: Iterable[Rows], shape: tuple[int, int]) -> Self:
        """Merge rows in any order, holding one part at a time. Of the columns, those that all `parts` have are kept.

        Raises:
            ValueError: If an index is negative, or outside `shape`.
        """
        runs, bounds = _spool_rows(_sorted_by_key(_with_keys(part, shape)) for part in parts)
        counts = np.zeros(shape[0] + 1, np.int64)

        def without_users(rows: Rows) -> Rows:
            if len(keys := rows.pop(_KEY)):
                users = np.arange(keys[0] >> 32, (keys[-1] >> 32) + 1)
                counts[users + 1] += np.diff(np.searchsorted(keys, users << 32), append=len(keys))
            return rows | {ITEM: keys.astype(np.int32)}

        columns, _ = _spool_rows(map(without_users, _merge_sorted_runs(runs, bounds)))
        check_pair_count(len(columns[ITEM]))
        return cls(csr.from_indices(counts.cumsum(), columns.pop(ITEM), shape[1]), columns)

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of users and of items."""
        return self.pairs.shape

    @functools.cached_property
    def clicked(self) -> "Interactions":
        """Only the pairs that were clicked."""
        return self.where(lambda rows: rows[COUNT] > 0) if IMPRESSIONS in self.columns else self

    @property
    def clicks(self) -> csr_array:
        """The set of the pairs that were clicked."""
        return self.clicked.pairs

    @functools.cached_property
    def end(self) -> float:
        """The time by which all but a thousandth of the pairs had their last click, so wrong dates do not move it."""
        times = self.clicked.columns[LAST]
        n_latest, latest = len(times) - int(END_QUANTILE * (len(times) - 1)), times[:0]
        for block in spool.blocks(len(times)):
            latest = np.sort(np.append(latest, times[block]))[-n_latest:]
            spool.release(times)
        return float(latest[0])

    def rows(self, users: slice = slice(None)) -> Rows:
        """Return a row for each pair, or for those of a range of `users`: the inverse of `from_rows`."""
        start, stop, _ = users.indices(self.shape[0])
        pairs = slice(self.pairs.indptr[start], self.pairs.indptr[stop])
        return {USER: csr.row_indices(self.pairs, users), **select({ITEM: self.pairs.indices, **self.columns}, pairs)}

    def blocks(self) -> Iterator[Rows]:
        """Yield the `rows`, one range of users after another."""
        for users, _ in csr.row_blocks(self.pairs):
            yield self.rows(users)
            spool.release(*self.columns.values())

    def where(self, keep: Callable[[Rows], np.ndarray]) -> "Interactions":
        """Return the pairs for which `keep`, given a block with all the rows of some users, is true."""
        return self.from_rows((select(rows, keep(rows)) for rows in self.blocks()), self.shape)

    def without(self, pairs: csr_array) -> "Interactions":
        """Return all but the given pairs."""

        def is_new(rows: Rows) -> np.ndarray:
            spool.release(pairs.indices, pairs.data)
            return ~csr.contains(pairs, rows[USER], rows[ITEM])

        return self.where(is_new)

    def renumbered(self, users: np.ndarray, items: np.ndarray, shape: tuple[int, int]) -> "Interactions":
        """Return the log with user `u` as `users[u]` and item `i` as `items[i]`, less any that lie outside `shape`."""

        def renumber(rows: Rows) -> Rows:
            rows |= {USER: users.take(rows[USER]), ITEM: items.take(rows[ITEM])}
            inside = (rows[USER] < shape[0]) & (rows[ITEM] < shape[1])
            return rows if inside.all() else select(rows, inside)

        return self.from_rows(map(renumber, self.blocks()), shape)

    def __add__(self, other: "Interactions") -> "Interactions":
        return self.from_rows(itertools.chain(self.blocks(), other.blocks()), self.shape)


def transpose(pairs: csr_array) -> csr_array:
    """Return a set of pairs with a row for each item, without holding it in memory."""
    swapped = ({USER: rows[ITEM], ITEM: rows[USER]} for rows in Interactions(pairs).blocks())
    return Interactions.from_rows(swapped, pairs.shape[::-1]).pairs


def _with_keys(rows: Rows, shape: tuple[int, int]) -> Rows:
    """Return the columns that merge, and each pair's `_KEY`."""
    for side, size in zip((USER, ITEM), shape, strict=True):
        if len(rows[side]) and not 0 <= rows[side].min() <= rows[side].max() < size:
            raise ValueError(f"A {side}'s index is not from 0 to {size - 1}.")
    keys = rows[USER].astype(np.int64)
    keys <<= 32
    np.add(keys, rows[ITEM], out=keys, casting="unsafe")
    return {_KEY: keys, **{name: rows[name] for name in MERGES if name in rows}}


def _sorted_by_key(rows: Rows) -> Rows:
    """Return the rows in the order of their keys, which it may sort in place."""
    if (rows[_KEY][1:] >= rows[_KEY][:-1]).all():
        return rows
    if len(rows) > 1:
        return select(rows, np.argsort(rows[_KEY]))
    rows[_KEY].sort()
    return rows


def _spool_rows(parts: Iterable[Rows]) -> tuple[Rows, list[int]]:
    """Return the columns that all parts have, end to end, and where each part begins and the last ends."""
    spools: dict[str, spool.Spool] = {}
    bounds = [0]
    for part in parts:
        spools = {name: spools.get(name) or spool.Spool() for name in part if name in spools or not spools}
        for name, column in spools.items():
            column.append(part[name])
        bounds.append(bounds[-1] + len(next(iter(part.values()))))
    return {name: column.finish() for name, column in spools.items()}, bounds


def _merge_sorted_runs(runs: Rows, bounds: list[int]) -> Iterator[Rows]:
    """Yield one row for each key of the sorted runs that lie between `bounds`, in rising order and in blocks."""
    keys, step = runs[_KEY], max(spool.BLOCK_ENTRIES // SAMPLED_KEYS_PER_BLOCK, 1)
    sample = []
    for block in spool.blocks(len(keys)):
        sample.append(keys[block][::step].copy())
        spool.release(keys)
    limits = np.sort(np.concatenate(sample))[SAMPLED_KEYS_PER_BLOCK::SAMPLED_KEYS_PER_BLOCK]
    cuts = []  # by run, and then by block
    for start, stop in itertools.pairwise(bounds):
        cuts.append([start, *(start + np.searchsorted(keys[start:stop], limits)).tolist(), stop])
        spool.release(keys)
    for starts, stops in itertools.pairwise(zip(*cuts, strict=True)):
        pieces = list(map(slice, starts, stops))
        rows = _sorted_by_key({name: np.concatenate([run[piece] for piece in pieces]) for name, run in runs.items()})
        spool.release(*runs.values())
        has_repeats = (rows[_KEY][1:] == rows[_KEY][:-1]).any()
        yield merge_runs(rows, run_starts(rows[_KEY])) if has_repeats else rows
