"""The second pass over a log: look up each impression's probability under a policy, and sum the estimators' terms."""

import dataclasses
import functools
import itertools
from typing import NoReturn

import numpy as np
import pandas as pd
import pyarrow as pa

from liftline.aggregates import Mergeable, add
from liftline.errors import UsageError
from liftline.recs.click_counts import ITEM_KEY_MULTIPLIER
from liftline.recs.off_policy.log import BanditLog, KeyIndex, LogProfile, Rows
from liftline.recs.off_policy.policies import Policy, PolicyTable
from liftline.stats.ranking.off_policy import OffPolicySums

BLOCK_ROWS = 1 << 17
MAX_SUM_ERROR = 0.005  # by which a slot's probabilities may miss 1 through rounding. They are then scaled to 1


@dataclasses.dataclass(frozen=True)
class PolicySums(Mergeable):
    """What some impressions add up to, for one policy.

    Attributes:
        sums: Of those for which the policy says what to show.
        counts: `in_filled_positions`, and among those the rows `without_policy`. For a model, also the rows of
            `unknown_users`, the `rewarded` rows, and among those the ones whose pair is `in_training`. With
            `listed_` before them, the last two count only the rows that agree with the model's lists.
    """

    sums: OffPolicySums | None
    counts: dict[str, int]


@dataclasses.dataclass(frozen=True)
class _Slots:
    """A policy's rows, indexed by slot: a context with a position.

    Attributes:
        slots: Finds a slot by its key.
        entries: Finds a slot's item by the key of the two.
        probabilities: Of each entry. The last is 0, for an item that the policy does not show there.
        mean_factors: By [fold, slot], the mean under the policy of the reward model's item factors.
        unshown: Each slot's probability of items that the log never has in its position.
    """

    slots: KeyIndex
    entries: KeyIndex
    probabilities: np.ndarray
    mean_factors: np.ndarray
    unshown: np.ndarray


class PolicyEvaluator:
    """Evaluates one policy on a log, some rows at a time. Several threads may use it at once.

    Args:
        policy: The policy.
        log: What the first pass found.
        held: All rows of the policy, if `evaluate` is to be given only the log's.
    """

    def __init__(self, policy: Policy, log: LogProfile, held: pa.Table | None) -> None:
        self._policy, self._log = policy, log
        self._model = None
        if isinstance(policy.source, str):
            from liftline.recs.off_policy.run_lists import RunLists  # the models' libraries are slow to load

            self._model = RunLists(policy.source, policy.positions[-1] - policy.shift)
        self._items, self._cells, self._single_cells = map(KeyIndex, (log.items, log.cells, log.single_cells))
        self._places = np.full(log.positions[-1] + 2, -1)  # of the filled positions among the log's, by their numbers
        self._places[list(policy.positions)] = np.searchsorted(log.positions, policy.positions)
        self._held = None if held is None else self._index(Rows.from_arrow(held))

    def read(self, batch: pa.RecordBatch, log: BanditLog) -> Rows:
        """Check a batch of the log, and return its rows with the context on which the policy depends."""
        if self._model:
            self._model.refuse_respelled(batch, log)
        return log.read(batch, self._policy.by_user, self._policy.context)

    def evaluate(self, impressions: Rows) -> PolicySums:
        """Return the sums of some of the log's rows, under the policy that is held."""
        assert self._held is not None
        return self._sum(impressions, self._held)

    def evaluate_contexts(self, rows: Rows) -> PolicySums:
        """Return the sums of some contexts, given all their rows in the log and in the policy, sorted by key."""
        cuts = np.unique([*np.searchsorted(rows.key, rows.key[::BLOCK_ROWS]), len(rows)])
        blocks = (self._evaluate_block(rows.take(slice(*cut))) for cut in itertools.pairwise(cuts))
        return functools.reduce(add, blocks, PolicySums(None, {}))

    def _evaluate_block(self, rows: Rows) -> PolicySums:
        is_policy = np.isnan(rows.reward)
        impressions = rows.where(~is_policy & (self._place(rows) >= 0))
        if self._model is None:
            return self._sum(impressions, self._index(rows.take(is_policy)))
        lists = self._index(self._model.rows(pd.unique(rows.key)))
        counts = self._model.count_known(impressions, lists.entries[_entry_keys(impressions)] >= 0)
        return self._sum(impressions, lists) + PolicySums(None, counts)

    def _index(self, rows: Rows) -> _Slots:
        """Check all of a policy's rows in some contexts, and index those of the positions that it fills."""
        source, positions = self._policy.source, self._policy.positions
        if isinstance(source, PolicyTable):
            rows = _normalized(rows, source)
        if isinstance(source, PolicyTable) and source.position is None:
            position = np.tile(positions, len(rows))
            rows = dataclasses.replace(rows.take(np.arange(len(rows)).repeat(len(positions))), position=position)
        else:
            rows = dataclasses.replace(rows, position=rows.position + self._policy.shift)
        rows = rows.where((self._place(rows) >= 0) & (rows.probability > 0))

        item, (slot, slots) = self._items[rows.item], pd.factorize(_slot_keys(rows))
        is_unshown = self._cells[item * len(self._log.positions) + self._place(rows)] < 0
        factors = self._log.rewards.item_factors
        return _Slots(
            slots=KeyIndex(slots),
            entries=KeyIndex(_entry_keys(rows)),
            probabilities=np.append(rows.probability, 0),
            mean_factors=np.array([np.bincount(slot, rows.probability * of_fold[item]) for of_fold in factors]),
            unshown=np.bincount(slot, rows.probability * is_unshown),
        )

    def _place(self, rows: Rows) -> np.ndarray:
        """Return the index of each row's position among the log's, or -1 if the policy does not fill it."""
        return self._places.take(rows.position, mode="clip")

    def _sum(self, rows: Rows, policy: _Slots) -> PolicySums:
        rows = rows.where(self._place(rows) >= 0)
        slot = policy.slots[_slot_keys(rows)]
        counts = {"in_filled_positions": len(rows), "without_policy": int((slot < 0).sum())}
        if counts["without_policy"]:
            rows, slot = rows.take(slot >= 0), slot[slot >= 0]

        model, fold, place, item = self._log.rewards, rows.fold, self._place(rows), self._items[rows.item]
        position_means = _of_fold(model.position_means, fold, place)
        probability = policy.probabilities[policy.entries[_entry_keys(rows)]]
        # Where the logging policy had no choice, it would never have shown any other item.
        had_choice = rows.probability < 1
        sums = OffPolicySums.from_rows(
            buckets=rows.origin,
            reward=rows.reward,
            weight=probability / rows.probability,
            predicted=position_means * _of_fold(model.item_factors, fold, item),
            policy_predicted=position_means * _of_fold(policy.mean_factors, fold, slot),
            unshown=np.where(had_choice, policy.unshown[slot], 1 - probability),
            shown_once=had_choice & (self._single_cells[item * len(self._log.positions) + place] >= 0),
        )
        return PolicySums(sums, counts)


def _of_fold(by_fold: np.ndarray, fold: np.ndarray, index: np.ndarray) -> np.ndarray:
    """Return `by_fold[fold, index]` for indices from 0, in half of NumPy's time."""
    return by_fold.ravel().take(fold * by_fold.shape[1] + index)


def _slot_keys(rows: Rows) -> np.ndarray:
    return np.asarray(rows.key + rows.position.astype(np.uint64))  # keys are hashes, so no two lie that close


def _entry_keys(rows: Rows) -> np.ndarray:
    return np.asarray(_slot_keys(rows) + ITEM_KEY_MULTIPLIER * rows.item)


def _normalized(rows: Rows, table: PolicyTable) -> Rows:
    """Return a table's rows with each slot's probabilities scaled to add up to 1, or stop if they are far from it."""
    repeats = pd.Index(_entry_keys(rows)).duplicated()
    if table.probability and repeats.any():
        _refuse(table, rows, repeats, "An item has a second probability in one position", "Give it one.")
    rows = rows.where(~repeats)
    slot, _ = pd.factorize(_slot_keys(rows))
    totals = np.bincount(slot, rows.probability)[slot]
    if (is_off := np.abs(totals - 1) > MAX_SUM_ERROR).any():
        if not table.probability:
            fix = "Give each user one list, and call the column of users as the log does, or `user`."
            _refuse(table, rows, is_off, "A list has two items of one rank", fix)
        problem = f"The probabilities of one position add up to {totals[is_off.argmax()]:.4g}, and not to 1"
        _refuse(table, rows, is_off, problem, "Give every item that the policy may show there, with all its digits.")
    if not table.probability and (again := pd.Index(rows.key + ITEM_KEY_MULTIPLIER * rows.item).duplicated()).any():
        _refuse(table, rows, again, "A list has one item at two ranks", "List each item once.")
    return dataclasses.replace(rows, probability=rows.probability / totals)


def _refuse(table: PolicyTable, rows: Rows, bad: np.ndarray, problem: str, fix: str) -> NoReturn:
    context = " If the policy depends on other columns, name them with --context." if table.probability else ""
    raise UsageError(f"{problem}: see {table.locate(rows.origin[bad.argmax()])}. {fix}{context}")
