"""What a log holds about each user-item pair, as summaries that merge.

A plain click log is only a set of pairs. A richer one gives each pair some of these columns:

    count          the number of clicks. It is 0 for a pair that was only shown
    weight         the sum of the clicks' weights
    first, last    the times of the first and of the latest click, which are NaN without one
    impressions    the number of impressions, each counted by the probability that its position is examined

One row of a log, a day and a whole log all take this form, so counting, splitting and adding a night are one merge.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np
from scipy.sparse import csr_array

from liftline.stats.common.hashing import run_starts
from liftline.stats.ranking import csr

USER, ITEM = "user", "item"
COUNT, WEIGHT, FIRST, LAST, IMPRESSIONS = "count", "weight", "first", "last", "impressions"
MERGES = {COUNT: np.add, WEIGHT: np.add, FIRST: np.fmin, LAST: np.fmax, IMPRESSIONS: np.add}

Rows = dict[str, np.ndarray]  # `USER` and `ITEM` indices, and any of the columns


def merge_runs(columns: Mapping[str, np.ndarray], starts: np.ndarray) -> Rows:
    """Merge each run of rows that begins at one of `starts`. A column outside `MERGES` keeps the run's first value."""
    return {
        name: MERGES[name].reduceat(column, starts) if name in MERGES and len(starts) else column[starts]
        for name, column in columns.items()
    }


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
    def from_rows(cls, parts: Sequence[Rows], shape: tuple[int, int]) -> Self:
        """Merge rows in any order. Of the columns, those that all `parts` have are kept."""
        names = [name for name in MERGES if all(name in part for part in parts)]
        user, item = (np.concatenate([part[name] for part in parts]) for name in (USER, ITEM))
        pairs = csr.from_pairs(user, item, shape)
        if not names:
            return cls(pairs)
        keys = user.astype(np.int64) * shape[1] + item
        order = np.argsort(keys)
        starts = run_starts(keys[order])
        columns: Rows = {}
        for name in names:  # one at a time, to save memory
            columns |= merge_runs({name: np.concatenate([part[name] for part in parts])[order]}, starts)
        return cls(pairs, columns)

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of users and of items."""
        return self.pairs.shape

    @functools.cached_property
    def clicked(self) -> "Interactions":
        """Only the pairs that were clicked."""
        return self.filter(self.columns[COUNT] > 0) if IMPRESSIONS in self.columns else self

    @property
    def clicks(self) -> csr_array:
        """The set of the pairs that were clicked."""
        return self.clicked.pairs

    @functools.cached_property
    def end(self) -> float:
        """The time by which all but a thousandth of the pairs had their last click, so wrong dates do not move it."""
        return float(np.quantile(self.clicked.columns[LAST], 0.999, method="lower"))

    def ages(self, column: str) -> np.ndarray:
        """Return the time from each clicked pair's `FIRST` or `LAST` click to the `end`."""
        return np.asarray(np.maximum(self.end - self.clicked.columns[column], 0))

    def rows(self) -> Rows:
        """Return a row for each pair: the inverse of `from_rows`."""
        return {USER: csr.row_indices(self.pairs), ITEM: self.pairs.indices, **self.columns}

    def filter(self, keep: np.ndarray) -> "Interactions":
        """Return the pairs for which `keep`, a mask in the order of `pairs.indices`, is true."""
        columns = {name: column[keep] for name, column in self.columns.items()}
        return Interactions(csr.filter_pairs(self.pairs, keep), columns)

    def without(self, pairs: csr_array) -> "Interactions":
        """Return all but the given pairs."""
        return self.filter(~csr.contains(pairs, csr.row_indices(self.pairs), self.pairs.indices))

    def renumbered(self, users: np.ndarray, items: np.ndarray, shape: tuple[int, int]) -> "Interactions":
        """Return the log with user `u` as `users[u]` and item `i` as `items[i]`, less any that lie outside `shape`."""
        rows = self.rows()
        rows[USER], rows[ITEM] = users[rows[USER]], items[rows[ITEM]]
        inside = (rows[USER] < shape[0]) & (rows[ITEM] < shape[1])
        return self.from_rows([{name: column[inside] for name, column in rows.items()}], shape)

    def __add__(self, other: "Interactions") -> "Interactions":
        return self.from_rows([self.rows(), other.rows()], self.shape)
