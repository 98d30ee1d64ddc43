"""A model in the caller's own process, which takes and gives the user's own ids. It loads no Beam or TensorFlow."""

import collections
import copy
import dataclasses
import decimal
import json
import numbers
import os
import re
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, Self, cast

import numpy as np
import pyarrow as pa

from liftline import storage
from liftline.artifacts import click_files
from liftline.artifacts.publishing import RECORD
from liftline.artifacts.record import model_folder, run_of
from liftline.artifacts.vocabulary import Vocabulary, id_keys, narrow_ids
from liftline.errors import StorageFault, UsageError
from liftline.ingest import casts, values
from liftline.recs.serving.model import PublishedModel
from liftline.recs.serving.ranker import MAX_MARGIN, Query, Ranked, Ranker, Rules
from liftline.recs.serving.sessions import merge_clicks
from liftline.recs.serving.spellings import Spellings
from liftline.stats.ranking.interactions import FIRST, ITEM, LAST, WEIGHT, Rows, select

MAX_HASHED_IDS = 2_000_000  # Fewer are kept in a dict, which is 50 times quicker than keys and takes 150 bytes an id.
PLAIN_ID = re.compile(r"[\w-]+", re.ASCII)  # text that is its own label
LOAD_ATTEMPTS = 3
LATEST, NIGHT_RECORD = "LATEST", "night.json"  # of a nightly folder
RENEWED_MODEL = re.compile(r"models/[\d-]{10}/[^/]+/model$")  # likewise

Id = Any  # as the log has it. 7, "7" and 7.0 are one id


@dataclasses.dataclass(frozen=True, slots=True)
class Ranking:
    """One list.

    Attributes:
        items: The ids, from the best.
        scores: Theirs.
        source: "model" for a known user or item, "history" for an unknown user whom her history placed, "fallback"
            for any other unknown user, and "unknown" for an unknown item, which has no similar ones.
        reasons: With `explain`, for each item up to three of the user's own, each with how far the score would fall
            without it.
        counts: What was amiss, under the names that a batch job counts it by, such as `candidates_unknown_items` or
            `capped_lists`. It is empty if nothing was.
    """

    items: list[Id]
    scores: list[float]
    source: Literal["model", "history", "fallback", "unknown"]
    reasons: list[list[tuple[Id, float]]] | None
    counts: dict[str, int]


class LoadedModel:
    """A recommender in memory, as `liftline.recs.load` returns it. Any number of threads may use it at once.

    It gives the lists of `recs recommend` and `recs similar`. It holds all that it needs, so its folder may be
    replaced or deleted.

    Args:
        run: A run's folder, its `model/`, or the `out` of a nightly job, whose latest night's model is taken.

    Attributes:
        folder: The model folder that was read.
    """

    def __init__(self, run: str | os.PathLike[str]) -> None:
        self._model = _read_whole(os.path.expanduser(run))
        self.folder: str = self._model.folder
        self._ranker, self._rules = self._model.ranker, Rules(k=1)
        self._users, self._items = _IdIndex(self._model.users), _IdIndex(self._model.items)
        self._item_ids: list[Id] = self._model.items.ids.to_pylist()
        self._is_known = np.append(self._ranker.model.known, False)  # also of item -1
        # These are built now, so that no request waits for them.
        _ = self._ranker.index, self._ranker.sessions.regression, self._ranker.sessions.habits

    def with_rules(
        self,
        *,
        items: Iterable[Id] | None = None,
        margins: Mapping[Id, float] | None = None,
        caps: Mapping[str, int] | None = None,
        include_seen: bool | None = None,
        any_item: bool | None = None,
    ) -> Self:
        """Return the same model with rules for all its lists. It shares the arrays, and this one stays as it is.

        A rule that is left out stays as this model has it.

        Args:
            items: The only items that may be listed, such as those in stock.
            margins: What each item earns, as a dict or a pandas Series. Lists are then ranked by expected margin, and
                leave out the items that have none.
            caps: For columns of the items' attributes, the most items with one value that a list may have.
            include_seen: Whether to list a user's own items too.
            any_item: For a model of logged candidates, whether to list items beyond each user's own.
        """
        changes: dict[str, Any] = {"include_seen": include_seen, "any_item": any_item}
        changes = {name: value for name, value in changes.items() if value is not None}
        if items is not None:
            changes["allowed"] = self._model.item_mask(self._some_known("items", _as_list("items", items)))
        if margins is not None:
            changes["margins"] = self._margins(margins)
            _ = self._model.card.incremental or self._ranker.link
        if caps is not None:
            changes["caps"] = self._model.caps(_entries("caps", caps))
        other = copy.copy(self)
        other._rules = self._rules._replace(**changes)
        return other

    def recommend(
        self,
        user: Id = None,
        k: int = 10,
        *,
        history: Iterable[Id] | None = None,
        times: Iterable[Any] | None = None,
        weights: Iterable[float] | None = None,
        candidates: Iterable[Id] | None = None,
        exclude: Iterable[Id] | None = None,
        explain: bool = False,
    ) -> Ranking:
        """Return a user's best items.

        Args:
            user: Her id. Leave it out for a new session.
            k: The most items to list.
            history: Items that she has clicked and the model has not seen.
            times: When she clicked each of those, spelled as in the log. Without them, all count as just clicked.
            weights: The weight of each of those clicks, on the scale of the log's.
            candidates: The only items that she may get.
            exclude: Items that she may not get.
            explain: Whether to give reasons.
        """
        counts: dict[str, int] = {}
        index = -1 if user is None else self._users.index(user)
        if history is None and (times is not None or weights is not None):
            raise UsageError("The times and the weights are those of a history, so give that too.")
        clicks = None if history is None else self._history(history, times, weights, counts)
        source = "model" if index >= 0 else "history" if clicks and len(clicks[ITEM]) else "fallback"
        query = Query(index, self._own("candidates", candidates, counts), self._own("exclude", exclude, counts), clicks)
        return self._ranking(self._ranker, self._rules, k, explain, query, source, counts)

    def rank(
        self,
        user: Id,
        items: Iterable[Id],
        k: int | None = None,
        *,
        history: Iterable[Id] | None = None,
        times: Iterable[Any] | None = None,
        weights: Iterable[float] | None = None,
        explain: bool = False,
    ) -> Ranking:
        """Return some items in a user's order: `recommend` with them as the candidates, and by default all of them.

        Items that the model does not know, or that a rule keeps from her, are left out.
        """
        items = _as_list("items", items)
        k = max(len(items), 1) if k is None else k
        return self.recommend(user, k, history=history, times=times, weights=weights, candidates=items, explain=explain)

    def similar(
        self, item: Id, k: int = 10, *, candidates: Iterable[Id] | None = None, exclude: Iterable[Id] | None = None
    ) -> Ranking:
        """Return the items that are most like one, within the allowed items and the caps.

        Args:
            item: Its id.
            k: The most items to list.
            candidates: The only items that may be listed.
            exclude: Items that may not be.
        """
        if not self._is_known[index := self._items.index(item)]:
            return Ranking([], [], "unknown", None, {"unknown_queries": 1})
        counts: dict[str, int] = {}
        query = Query(index, self._own("candidates", candidates, counts), self._own("exclude", exclude, counts))
        rules = Rules(1, self._rules.allowed, caps=self._rules.caps)
        return self._ranking(self._model.item_ranker, rules, k, False, query, "model", counts)

    def _ranking(
        self, ranker: Ranker, rules: Rules, k: int, explain: bool, query: Query, source: Any, counts: dict[str, int]
    ) -> Ranking:
        """Make one list, and return it with ids."""
        if not isinstance(k, int | np.integer) or k < 1:
            raise UsageError(f"k is {k!r}, but it must be a whole number of at least 1.")
        ranked = ranker.rank(rules._replace(k=min(int(k), len(self._item_ids)), explain=explain), query)
        items = [self._item_ids[item] for item in ranked.items.tolist()]
        if len(items) < k:
            is_empty = not items
            faults = {"short_lists": True, "empty_lists": is_empty, "capped_lists": ranked.is_capped}
            faults["empty_candidate_sets"] = is_empty and query.candidates is not None
            counts |= {name: 1 for name, holds in faults.items() if holds}
        return Ranking(items, ranked.scores.tolist(), source, self._reasons(ranked), counts)

    def _reasons(self, ranked: Ranked) -> list[list[tuple[Id, float]]] | None:
        if ranked.reasons is None or ranked.contributions is None:
            return None
        rows = zip(ranked.reasons.tolist(), ranked.contributions.tolist(), strict=True)
        return [[(self._item_ids[item], fall) for item, fall in zip(*row, strict=True) if item >= 0] for row in rows]

    def _own(self, name: str, ids: Iterable[Id] | None, counts: dict[str, int]) -> np.ndarray | None:
        """Return the indices of a user's own candidates or exclusions, in rising order."""
        if ids is None:
            return None
        return self._merged(name, {ITEM: self._items.indices(_as_list(name, ids))}, counts)[ITEM]

    def _history(
        self, ids: Iterable[Id], times: Iterable[Any] | None, weights: Iterable[float] | None, counts: dict[str, int]
    ) -> Rows:
        clicks = {ITEM: self._items.indices(_as_list("history", ids))}
        if times is not None and len(clicks[ITEM]) and (column := self._model.card.time):
            batch = pa.record_batch({column.name: _to_arrow("times", _as_list("times", times))})
            clicks[FIRST] = clicks[LAST] = values.times(batch, column)
        if weights is not None:
            batch = pa.record_batch({"weights": _to_arrow("weights", _as_list("weights", weights))})
            clicks[WEIGHT] = values.numbers(batch, "weights")
            if not (np.isfinite(clicks[WEIGHT]) & (clicks[WEIGHT] > 0)).all():
                raise UsageError("Each of the weights must be a number above 0.")
        if len(clicks) > 1 and len(set(map(len, clicks.values()))) > 1:
            raise UsageError(f"The history has {len(clicks[ITEM]):,} items, so it needs as many times or weights.")
        return self._merged("history", clicks, counts)

    def _merged(self, name: str, rows: Rows, counts: dict[str, int]) -> Rows:
        """Return a row for each distinct item that the model knows, and add the other rows to `counts`."""
        if not (is_known := self._is_known[rows[ITEM]]).all():
            rows, counts[f"{name}_unknown_items"] = select(rows, is_known), int((~is_known).sum())
        merged = merge_clicks(rows)
        if repeated := len(rows[ITEM]) - len(merged[ITEM]):
            counts[f"{name}_repeated"] = repeated
        return merged

    def _some_known(self, name: str, ids: list[Id]) -> np.ndarray:
        """Return the indices of items, or stop if there are some and the model knows none."""
        if (indices := self._items.indices(ids)).max(initial=-1) < 0 and ids:
            raise UsageError(f"The model knows no id in {name}. Its ids are like {self._item_ids[0]!r}.")
        return indices

    def _margins(self, margins: Mapping[Id, float]) -> np.ndarray:
        """Return each item's margin, with NaN where it has none."""
        given = _entries("margins", margins)
        for item, margin in given:
            if not (isinstance(margin, numbers.Real | decimal.Decimal) and abs(float(margin)) < MAX_MARGIN):
                raise UsageError(f"The margin of item {item!r} is {margin!r}, but it must be a finite number.")
        indices = self._some_known("margins", [item for item, _ in given])
        amounts = np.array([margin for _, margin in given], np.float32)
        by_item = np.full(len(self._item_ids) + 1, np.nan, np.float32)
        by_item[indices] = amounts
        if len(conflicts := np.flatnonzero((by_item[indices] != amounts) & (indices >= 0))):
            raise UsageError(f"Item {given[conflicts[0]][0]!r} has two different margins.")
        return by_item[:-1]


class _IdIndex:
    """Finds the indices of Python's values in a vocabulary, with -1 for one that it lacks."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary, self._spellings = vocabulary, Spellings(vocabulary)
        self._spellings.prepare()
        ids = vocabulary.ids.to_pylist() if len(vocabulary) <= MAX_HASHED_IDS else []
        self._hashed = dict(zip(ids, range(len(ids)), strict=True))
        labels = values.to_label(narrow_ids(vocabulary.ids[: len(ids)])).to_pylist()
        self._loose_hashes = np.sort(np.fromiter(map(_loose_hash, labels), np.int64, len(labels)))

    def index(self, value: Id) -> int:
        """Return the index of one id."""
        return int(self.indices([value])[0])

    def indices(self, ids: Sequence[Id]) -> np.ndarray:
        """Return the index of each id. One of another type than the log's is found by its key.

        Raises:
            UsageError: If an id is the model's own but for leading zeros or letter case.
        """
        try:
            found = list(map(self._hashed.get, ids))
        except TypeError as error:
            raise UsageError(f"An id must be one number or text ({error}).") from error
        if None in found:
            by_type = collections.defaultdict(list)  # An Arrow array has one type.
            for place, index in enumerate(found):
                if index is None and self._is_plainly_unknown(ids[place]):
                    found[place] = -1
                elif index is None:
                    by_type[type(ids[place])].append(place)
            for places in by_type.values():
                for place, index in zip(places, self._by_key([ids[place] for place in places]), strict=True):
                    found[place] = index
        return np.array(found, np.intp)

    def _is_plainly_unknown(self, value: Id) -> bool:
        """Return whether an id resembles no known one. To learn that from its key would take longer than a list."""
        if not (self._hashed and type(value) in (str, int) and PLAIN_ID.fullmatch(text := str(value))):
            return False
        wanted, hashes = _loose_hash(text), self._loose_hashes
        return bool(hashes[min(int(hashes.searchsorted(wanted)), len(hashes) - 1)] != wanted)

    def _by_key(self, ids: list[Id]) -> list[int]:
        """Return the indices of ids that are all of one type."""
        if isinstance(ids[0], int) and not isinstance(ids[0], bool):  # which Arrow holds only up to 64 bits
            ids = list(map(str, ids))
            if None not in (found := list(map(self._hashed.get, ids))):  # as when the log was CSV
                return cast(list[int], found)
        try:
            array = pa.array(ids, from_pandas=True)
            keys = id_keys(array)
        except (*casts.CAST_ERRORS, UnicodeError) as error:
            raise UsageError(f"Cannot take ids such as {str(ids[0])[:80]!r}: {error}.") from error
        indices = self._vocabulary.indices(keys)
        self._spellings.refuse_respelled_ids(array.filter((indices < 0) & np.asarray(keys.is_valid())))
        return list(indices.tolist())


def _loose_hash(label: str) -> int:
    """Return a hash that neither leading zeros nor letter case change."""
    return zlib.crc32(label.lower().lstrip("0").encode())


def _as_list(name: str, given: Iterable[Any]) -> list[Any]:
    """Return a list of Python's own values, from any collection of them."""
    if isinstance(given, list):
        return given
    if isinstance(given, str | bytes | dict) or not isinstance(given, Iterable) or getattr(given, "ndim", 1) != 1:
        raise UsageError(f"{name} has the type {type(given).__name__}, but it must be a list or a column.")
    if isinstance(given, pa.Array | pa.ChunkedArray):
        return list(given.to_pylist())
    return list(given.tolist() if isinstance(given, np.ndarray) and given.dtype.kind != "M" else given)


def _entries(name: str, given: Mapping[Any, Any]) -> list[tuple[Any, Any]]:
    """Return the keys and values of a dict or a pandas Series."""
    if not hasattr(given, "items"):
        raise UsageError(f"{name} has the type {type(given).__name__}, but it must be a dict.")
    return list(given.items())


def _to_arrow(name: str, column: list[Any]) -> pa.Array:
    try:
        return pa.array(column, from_pandas=True)
    except (*casts.CAST_ERRORS, UnicodeError, OverflowError) as error:
        raise UsageError(f"The {name} must all be of one type ({error}).") from error


def _read_whole(run: str) -> PublishedModel:
    """Read all files of a model. If a command replaces them meanwhile, start again, so that none are mixed."""
    for _ in range(LOAD_ATTEMPTS):
        folder = model_folder(_nightly_model(run) or run, "recs")
        version = _version(folder)
        try:
            model = PublishedModel(folder)
            if click_files.PUBLISHED not in model.card.models:
                raise UsageError(f"{folder} has no published model. Give the folder of a finished run, or its model/.")
            _ = model.users, model.items, model.attributes, model.ranker.sessions
        except (UsageError, ValueError):
            if _version(folder) == version:
                raise
        else:
            if _version(folder) == version:
                return model
    raise StorageFault(f"{run} was replaced {LOAD_ATTEMPTS} times while it was read. Load it again.")


def _version(folder: str) -> bytes:
    """Return the record of a model's run, which each command writes anew, or nothing if it has none."""
    try:
        return storage.read(storage.join(run_of(folder), RECORD))
    except OSError:
        return b""


def _nightly_model(folder: str) -> str | None:
    """Return the model of the latest night that a nightly job published in `folder`, or None if none did."""
    if not storage.exists(pointer := storage.join(root := storage.absolute(folder), LATEST)):
        return None
    try:
        night = storage.read(pointer).decode().strip()
        model = str(json.loads(storage.read(storage.join(root, night, NIGHT_RECORD)))["model"])
    except (OSError, ValueError, KeyError) as error:
        raise UsageError(f"Cannot read the night that {pointer} names ({error}).") from error
    # The record has the path that the job saw. A server may hold a copy of the folder, or mount it elsewhere.
    renewed = RENEWED_MODEL.search(model)
    return (
        storage.join(root, renewed[0])
        if renewed and storage.exists(storage.join(root, renewed[0], click_files.CARD))
        else model
    )
