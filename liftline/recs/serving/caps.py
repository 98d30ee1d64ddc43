"""Caps: at most so many items with one value of an attribute in a list, such as two of a brand.

A list is made greedily. Going down the ranking, an item is taken unless that would break a cap.

No doubt about an item's value may break a cap. So an item with a list of values counts toward each of them, also if the
list is written as text. Letter case plays no part, and all items without a value count as having the same one.
"""

import dataclasses
import itertools
import re
from collections.abc import Sequence
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import csr_array

from liftline.errors import UsageError
from liftline.ingest import casts
from liftline.stats.ranking import csr
from liftline.stats.ranking.topk import best_first

DEPTH_FACTOR = 4  # how many of the best items are looked at first, for each place in a list
BRACKETED_LIST = re.compile(r"[\[{]([^\[\]{}]*)[\]}]")  # as JSON, pandas and PostgreSQL write one
LIST_ELEMENT = re.compile(r"""'([^']*)'|"([^"]*)"|([^,\s][^,]*)""")


@dataclasses.dataclass(frozen=True, eq=False)
class Groups:
    """The items that share each value of one attribute.

    Attributes:
        of_item: For each item, the numbers of its values. It has at least one.
        members: By [value, item].
    """

    of_item: list[tuple[int, ...]]
    members: csr_array

    @classmethod
    def from_column(cls, name: str, column: pa.Array) -> Self:
        """Group the items by a column of single values, of lists, or of maps, whose keys count."""
        if pa.types.is_map(column.type):
            column = pa.ListArray.from_arrays(column.offsets, column.keys)
        items, flat = np.arange(len(column)), column
        if casts.is_list(column.type):
            items, flat = items.repeat(pc.list_value_length(column).fill_null(0).to_numpy()), column.flatten()
        if not casts.is_convertible(flat, casts.to_label):
            raise UsageError(f"Cannot cap {name!r}, which holds {column.type}. A cap needs labels, or lists of them.")
        labels = pc.utf8_lower(casts.to_label(flat))
        if casts.is_text(casts.to_plain(column[:0]).type):
            encoded = labels.dictionary_encode()
            lists = pa.array(_split_lists(encoded.dictionary.to_pylist()), pa.list_(pa.string())).take(encoded.indices)
            items, labels = items.repeat(pc.list_value_length(lists).to_numpy()), lists.flatten()
        present = ~pc.is_in(labels, casts.MISSING_WORDS).to_numpy(zero_copy_only=False)
        items, values = items[present], labels.filter(present).dictionary_encode().indices.to_numpy() + 1
        missing = np.flatnonzero(np.bincount(items, minlength=len(column)) == 0)
        shape = len(column), values.max(initial=0) + 1
        by_item = csr.from_pairs(np.append(items, missing), np.pad(values, (0, len(missing))), shape)
        numbers = by_item.indices.tolist()
        of_item = [tuple(numbers[start:stop]) for start, stop in itertools.pairwise(by_item.indptr.tolist())]
        return cls(of_item, by_item.T.tocsr())


def _split_lists(texts: list[str]) -> list[list[str]]:
    """Return the values in each of a column's distinct texts, such as `Drama|War` or `["Drama", "War"]`.

    Names have commas and semicolons too, as in "Acme, Inc.". So those separate values only if most texts that have one
    have a part that also stands alone in the column.
    """
    alone, separators = set(texts) - {""}, "|"
    for mark in ",;":
        has_lone_part = [any(part.strip() in alone for part in text.split(mark)) for text in texts if mark in text]
        if sum(has_lone_part) > len(has_lone_part) / 2:
            separators += mark
    separator = re.compile(f"[{separators}]")

    def split(text: str) -> list[str]:
        if bracketed := BRACKETED_LIST.fullmatch(text):
            return ["".join(groups).strip() for groups in LIST_ELEMENT.findall(bracketed[1])]
        return [part.strip() for part in separator.split(text)]

    return list(map(split, texts))


class Caps:
    """Several caps, which all hold at once.

    Args:
        limits: Each attribute's groups, and the most items of one group that a list may have. That is at least 1.
    """

    def __init__(self, limits: Sequence[tuple[Groups, int]]) -> None:
        self._limits = limits

    def select(self, items: np.ndarray, scores: np.ndarray, k: int) -> np.ndarray:
        """Return the places of the list's items among one user's `items`, which are in any order.

        It takes a few of the best at a time, and then drops all items of the groups that are full. The best of the
        rest always fits, so there are at most `k` rounds however deep the list lies.
        """
        tallies: list[tuple[Groups, int, dict[int, int]]] = [(groups, limit, {}) for groups, limit in self._limits]
        places, chosen = np.arange(len(items)), []
        while True:
            best = best_first(items, scores, DEPTH_FACTOR * k)
            for place, item in zip(places[best].tolist(), items[best].tolist(), strict=True):
                if _take(item, tallies):
                    chosen.append(place)
                    if len(chosen) == k:
                        return np.array(chosen)
            if len(best) == len(items):
                return np.array(chosen, np.intp)
            is_left = ~_in_full_groups(tallies)[items]
            is_left[best] = False
            places, items, scores = places[is_left], items[is_left], scores[is_left]


def _take(item: int, tallies: list[tuple[Groups, int, dict[int, int]]]) -> bool:
    """Count an item toward its groups if all of them have room, and return whether they had."""
    for groups, limit, counts in tallies:
        for group in groups.of_item[item]:
            if counts.get(group, 0) >= limit:
                return False
    for groups, _, counts in tallies:
        for group in groups.of_item[item]:
            counts[group] = counts.get(group, 0) + 1
    return True


def _in_full_groups(tallies: list[tuple[Groups, int, dict[int, int]]]) -> np.ndarray:
    """Return a mask of the items that no longer fit."""
    is_blocked = np.zeros(len(tallies[0][0].of_item), bool)
    for groups, limit, counts in tallies:
        for group, count in counts.items():
            if count >= limit:
                is_blocked[groups.members.indices[csr.row_of(groups.members, group)]] = True
    return is_blocked
