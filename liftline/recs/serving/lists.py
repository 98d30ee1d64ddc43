"""The lists of a batch job: blocks of ids go in, and Arrow rows and counts come out.

Only very many lists on a GPU load TensorFlow.
"""

import dataclasses
import functools

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from liftline import devices, storage
from liftline.artifacts.serialization import from_npz
from liftline.artifacts.vocabulary import id_keys, narrow_ids
from liftline.errors import UsageError
from liftline.ingest import values
from liftline.recs.serving.model import PublishedModel
from liftline.recs.serving.ranker import REASONS, Ranked, Rules
from liftline.stats.ranking import csr
from liftline.stats.ranking.interactions import COUNT, FIRST, ITEM, LAST, USER, WEIGHT, Interactions, select
from liftline.trainer.recs import cpu, gpu

SOURCES = pa.array(["model", "fallback", "history"])
MODEL, FALLBACK, HISTORY = range(len(SOURCES))


@dataclasses.dataclass(frozen=True)
class ListRequest:
    """Which lists to make.

    Attributes:
        model: The path of the model folder.
        k: The length of a list.
        include_seen: Whether to list items that the user has clicked or bought, too.
        margins: The path of an .npz file with each item's `margin`.
        any_item: For a model of logged candidates, whether to list items beyond each user's own.
        caps: Columns of the items' attributes, each with the most items of one value that a list may have.
        explain: Whether to give each listed item's reasons.
    """

    model: str
    k: int
    include_seen: bool = False
    margins: str | None = None
    any_item: bool = False
    caps: tuple[tuple[str, int], ...] = ()
    explain: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class Pairs:
    """Pairs of a user and an item, in any order. They may repeat. Only a history needs more than the two keys.

    Attributes:
        user: The key of the user, or for similar items that of the item which is asked about.
        item: The key of the item.
        time: Of the pair's latest click, on the scale of the log's times. None or NaN is just now.
        weight: The sum of its clicks' weights.
        count: Its number of clicks, if not 1.
        first: The time of its first click, if that differs.
    """

    user: np.ndarray
    item: np.ndarray
    time: np.ndarray | None = None
    weight: np.ndarray | None = None
    count: np.ndarray | None = None
    first: np.ndarray | None = None


@dataclasses.dataclass(frozen=True)
class ListBatch:
    """The lists of some users, or of some items.

    Attributes:
        rows: As `ListMaker.make_lists` or `ListMaker.similar_items` describes them.
        counts: These add up over batches. They include `listed`, the rows; `short_lists` and `empty_lists`;
            `capped_lists`, which a cap made short; with candidates, `empty_candidate_sets`, of which none was
            eligible; and in a job, the `QueryBlock.counts` of each table of pairs.
    """

    rows: pa.RecordBatch
    counts: dict[str, int]


class ListMaker:
    """Makes the lists of a request with the published model, block by block. Several threads may use it at once.

    Args:
        request: Which lists to make.
        item_ids: The items that may be listed, if not all. Those that the model does not know are left out.
    """

    def __init__(self, request: ListRequest, item_ids: pa.Array | None = None) -> None:
        self._request, self._model = request, PublishedModel(request.model)
        self._ranker, self._users, self._items = self._model.ranker, self._model.users, self._model.items
        self._rules = Rules(
            min(request.k, len(self._items)),
            None if item_ids is None else self._known_items(item_ids),
            from_npz(storage.read(request.margins))["margin"].astype(np.float32) if request.margins else None,
            self._model.caps(request.caps),
            request.include_seen,
            request.any_item,
            request.explain,
        )

    def suits_gpu(self, n_users: int) -> bool:
        """Return whether the lists of so many users are enough work for a GPU."""
        card, (n_items, n_factors) = self._model.card, self._ranker.model.factors.items.shape
        is_searched = (self._rules.any_item or not card.candidates) and (
            self._rules.margins is None or card.incremental
        )
        if not (is_searched and gpu.suits_lists(n_users * n_items, n_factors)):
            return False
        return gpu.suits_lists(n_users * self._scores_per_list, n_factors)

    @functools.cached_property
    def _scores_per_list(self) -> float:
        return self._ranker.model.scores_per_list(self._rules.k, *self._ranker.shared_filter(self._rules))

    def make_lists(
        self,
        user_ids: pa.Array,
        all_users: int = 0,
        threads: int | None = None,
        *,
        candidates: Pairs | None = None,
        exclude: Pairs | None = None,
        history: Pairs | None = None,
    ) -> ListBatch:
        """Return the lists of these users, who must be distinct.

        Args:
            user_ids: Their ids.
            all_users: How many users the whole job serves. For very many, any GPU is used.
            threads: On how many to search, if not one for each core.
            candidates: The only items that each may get. A user without any gets no list.
            exclude: Items that each may not get.
            history: Clicks that the model has not seen.

        Returns:
            The rows `user`, `rank` (from 1), `item`, `score`, `source` and any `reason_<n>` and `contribution_<n>`.
            The source of an unknown user is "history" if that placed her, and otherwise "fallback". The counts
            include `users_served`, `history_users` and `fallback_users`.
        """
        keys, counts = values.to_keys(user_ids), dict[str, int]()
        users = self._users.indices(keys)
        among, excluded = (
            self._join(keys, *named, counts) for named in (("candidates", candidates), ("exclude", exclude))
        )
        clicks = self._join(keys, "history", history, counts)
        backend = gpu.choose_backend(candidates is None and devices.may_have_gpu() and self.suits_gpu(all_users))
        with cpu.one_blas_thread():
            ranked = self._ranker.rank_block(
                self._rules, users, among and among.pairs, excluded and excluded.pairs, clicks, backend, threads
            )

        has_history = csr.row_counts(clicks.pairs) > 0 if clicks else False
        sources = np.where(users >= 0, MODEL, np.where(has_history, HISTORY, FALLBACK)).astype(np.int8)
        filled = ranked.items >= 0
        rows = self._columns(user_ids, ranked, "user", "item")
        rows["source"] = pa.DictionaryArray.from_arrays(sources.repeat(filled.sum(axis=1)), SOURCES)
        if ranked.reasons is not None and ranked.contributions is not None:
            for number in range(REASONS):
                reasons, contributions = ranked.reasons[filled, number], ranked.contributions[filled, number]
                rows[f"reason_{number + 1}"] = narrow_ids(self._items.ids.take(pa.array(reasons, mask=reasons < 0)))
                rows[f"contribution_{number + 1}"] = pa.array(contributions, mask=reasons < 0)
        counts |= {"users_served": len(users), "fallback_users": int((sources == FALLBACK).sum())}
        if clicks:
            counts["history_users"] = int((sources == HISTORY).sum())
        return ListBatch(pa.record_batch(rows), counts | self._list_counts(ranked, candidates is not None))

    def similar_items(
        self,
        item_ids: pa.Array,
        threads: int | None = None,
        *,
        candidates: Pairs | None = None,
        exclude: Pairs | None = None,
    ) -> ListBatch:
        """Return the items that are most like each of these, which must be distinct. Margins play no part.

        Args:
            item_ids: The ids of those that are asked about.
            threads: On how many to search, if not one for each core.
            candidates: The only items that each may get.
            exclude: Items that each may not get.

        Returns:
            The rows `item`, `rank`, `similar` and `score`. The counts include `items_served`, and `unknown_queries`,
            which get no rows.
        """
        items, ranker = self._items.indices(values.to_keys(item_ids)), self._model.item_ranker
        is_known = (items >= 0) & ranker.model.known[items]
        item_ids, counts = item_ids.filter(is_known), {"items_served": int(is_known.sum())}
        keys, counts["unknown_queries"] = values.to_keys(item_ids), int((~is_known).sum())
        among, excluded = (
            self._join(keys, *named, counts) for named in (("candidates", candidates), ("exclude", exclude))
        )
        rules = Rules(self._rules.k, self._rules.allowed, caps=self._rules.caps)
        with cpu.one_blas_thread():
            pairs = among and among.pairs, excluded and excluded.pairs
            ranked = ranker.rank_block(rules, items[is_known], *pairs, threads=threads)
        rows = pa.record_batch(self._columns(item_ids, ranked, "item", "similar"))
        return ListBatch(rows, counts | self._list_counts(ranked, candidates is not None))

    def _join(self, keys: pa.Array, name: str, pairs: Pairs | None, counts: dict[str, int]) -> Interactions | None:
        """Return the pairs with a row for each of the `keys`, and count those whose item the model cannot list.

        `pairs.to_blocks` counts all else. It has only the model's ids, and the model may have an item's id and yet
        have learned nothing of it. To exclude such an item is no fault, so that is not counted.
        """
        if pairs is None:
            return None
        rows = {
            USER: pc.index_in(pa.array(pairs.user, pa.uint64()), keys).fill_null(-1).to_numpy(),
            ITEM: self._items.indices(pa.array(pairs.item, pa.uint64())),
        }
        if name == "history":
            count = np.ones(len(pairs.user), np.int32) if pairs.count is None else pairs.count
            first = pairs.time if pairs.first is None else pairs.first
            columns = {COUNT: count, LAST: pairs.time, FIRST: first, WEIGHT: pairs.weight}
            rows |= {column: array for column, array in columns.items() if array is not None}
        is_ours = rows[USER] >= 0
        is_kept = is_ours & (rows[ITEM] >= 0) & self._ranker.model.known[rows[ITEM]]
        if name != "exclude":
            counts[f"{name}_unknown_items"] = int(is_ours.sum() - is_kept.sum())
        return Interactions.from_rows([select(rows, is_kept)], (len(keys), len(self._items)))

    def _columns(self, ids: pa.Array, ranked: Ranked, asked: str, listed: str) -> dict[str, object]:
        """Return the columns that all lists have, with these names for the two of ids."""
        filled = ranked.items >= 0
        row, rank = np.nonzero(filled)
        items = narrow_ids(self._items.ids.take(ranked.items[filled]))
        return {
            asked: ids.take(row),
            "rank": (rank + 1).astype(np.int32),
            listed: items,
            "score": ranked.scores[filled],
        }

    def _list_counts(self, ranked: Ranked, has_candidates: bool) -> dict[str, int]:
        lengths = (ranked.items >= 0).sum(axis=1)
        counts = {"short_lists": int((lengths < self._request.k).sum()), "listed": int(lengths.sum())}
        counts["empty_lists"] = int((lengths == 0).sum())
        if self._rules.caps:
            counts["capped_lists"] = int(np.sum(ranked.is_capped))
        if has_candidates:  # No cap keeps out the first item.
            counts["empty_candidate_sets"] = counts["empty_lists"]
        return counts

    def _known_items(self, item_ids: pa.Array) -> np.ndarray:
        """Return a mask of those items that the model knows, or stop if there are none."""
        if not (mask := self._model.item_mask(self._items.indices(id_keys(item_ids)))).any():
            example = self._items.ids[0].as_py()
            raise UsageError(
                f"The model knows none of the {len(item_ids):,} items given. Its ids are like {example!r}."
            )
        return mask
