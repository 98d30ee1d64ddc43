"""A log of impressions with their propensities and rewards: how its rows are read, and what the first pass sums."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa

from liftline.aggregates import KEY, Mergeable
from liftline.artifacts.click_log import ClickFilter
from liftline.artifacts.vocabulary import MAX_UNMERGED_GROWTH
from liftline.errors import UsageError
from liftline.ingest import values
from liftline.ingest.features import Feature
from liftline.ingest.table import Table
from liftline.recs.click_counts import required_times
from liftline.recs.non_clicks import find_clicks, refuse_absent_labels
from liftline.stats.common.hashing import pair_keys
from liftline.stats.common.intervals import jackknife_buckets
from liftline.stats.ranking.off_policy import FOLDS, RewardModel
from liftline.stats.ranking.position_bias import MAX_POSITION

MIN_PROPENSITY = 1e-30  # below which the cube of a weight could overflow


@dataclasses.dataclass(frozen=True)
class Rows:
    """Rows of a log or of a policy, in the one form in which the two are regrouped by context.

    Attributes:
        key: The key of the context, on which the policy depends.
        position: The position, as the log numbers it.
        item: The item's key.
        probability: The propensity in a log, and the policy's probability in a policy.
        reward: NaN in a policy.
        origin: In a log, the row's jackknife bucket. In a policy, its file and row, for messages.
    """

    key: np.ndarray
    position: np.ndarray
    item: np.ndarray
    probability: np.ndarray
    reward: np.ndarray
    origin: np.ndarray

    @classmethod
    def from_arrow(cls, rows: pa.RecordBatch | pa.Table) -> Self:
        """Return the rows that `to_arrow` was given."""
        return cls(*(column.to_numpy() for column in rows.columns))

    def to_arrow(self) -> pa.RecordBatch:
        """Return the rows as a batch, with the `KEY` by which `transforms.spill` regroups them."""
        return pa.record_batch(list(vars(self).values()), [KEY, *list(vars(self))[1:]])

    def __len__(self) -> int:
        return len(self.key)

    @property
    def fold(self) -> np.ndarray:
        """Each log row's fold for the reward model."""
        return self.origin & (FOLDS - 1)

    def take(self, rows: np.ndarray | slice) -> Self:
        """Return some rows, given as a mask, as indices or as a slice."""
        return type(self)(*(column[rows] for column in vars(self).values()))

    def where(self, keep: np.ndarray) -> Self:
        """Return the rows of a mask, without a copy if that is all of them."""
        return self if keep.all() else self.take(keep)


def required_keys(batch: pa.RecordBatch, name: str) -> np.ndarray:
    """Return the keys of a column's ids. A blank stops the run."""
    keys = values.keys(batch, name)
    if keys.null_count:
        values.refuse_rows(batch, keys.is_null().to_numpy(zero_copy_only=False), f"{name!r} is blank", "Fill it in.")
    return np.asarray(keys.to_numpy())


def read_positions(batch: pa.RecordBatch, name: str | None) -> np.ndarray:
    """Return each row's position or rank, which is 1 without a column. A bad or blank one stops the run."""
    if name is None:
        return np.ones(len(batch), np.int32)
    numbers = values.numbers(batch, name)
    is_valid = (numbers >= 0) & (numbers <= MAX_POSITION) & (numbers == np.floor(numbers))
    values.refuse_rows(batch, ~is_valid, f"{name!r} is not a whole number from 0 to {MAX_POSITION:,}", "Correct it.")
    return numbers.astype(np.int32)


def read_probabilities(batch: pa.RecordBatch, name: str) -> np.ndarray:
    """Return a column of probabilities. A blank, or a number outside 0 to 1, stops the run."""
    numbers = values.numbers(batch, name)
    values.refuse_rows(batch, np.isnan(numbers), f"{name!r} is blank", "Every row needs its probability.")
    values.refuse_rows(batch, numbers < 0, f"{name!r} is negative", "Give a probability, and not its logarithm.")
    fix = "Give a probability from 0 to 1, and not a percentage or a weight."
    values.refuse_rows(batch, numbers > 1 + 1e-6, f"{name!r} is above 1", fix)
    return numbers


def context_keys(batch: pa.RecordBatch, users: np.ndarray | None, columns: Sequence[str]) -> np.ndarray:
    """Return a key for each row's user and values in `columns`, among which a blank is a value like any other."""
    parts = [values.keys(batch, name).fill_null(0).to_numpy() for name in columns]
    parts += [] if users is None else [users]
    return functools.reduce(pair_keys, parts) if parts else np.zeros(len(batch), np.uint64)


@dataclasses.dataclass(frozen=True)
class BanditLog:
    """A user's log, with a row for each item that was shown.

    Attributes:
        table: The files, with their columns' types declared.
        item: The column of items.
        propensity: The column with the probability that the logging policy put this item in this position.
        clicked: Which rows earned a reward of 1, unless `reward` is given.
        reward: The column with each row's reward.
        position: The column of positions, unless the log has only one.
        user: The column of users. Without it, and where it is blank, each row is a unit of its own.
        time: The column of times, if rows are to be left out by it.
        after: The time up to which they are, since a model was trained on that.
    """

    table: Table
    item: str
    propensity: str
    clicked: ClickFilter | None = None
    reward: str | None = None
    position: str | None = None
    user: str | None = None
    time: Feature | None = None
    after: float = -np.inf

    @property
    def columns(self) -> list[str]:
        """The names of the columns to read, besides any that a policy depends on."""
        clicked, time = self.clicked and self.clicked.column, self.time and self.time.name
        names = (self.item, self.propensity, clicked, self.reward, self.position, self.user, time)
        return [name for name in names if name]

    def read(self, batch: pa.RecordBatch, by_user: bool = False, context: Sequence[str] = ()) -> Rows:
        """Check a batch, and return its rows. Their context is made of the `context` columns, and perhaps the user."""
        if self.time:
            batch = batch.filter(
                required_times(batch, self.time, np.ones(len(batch), bool), "Fill it in.") > self.after
            )
        propensity = read_probabilities(batch, self.propensity)
        fix = "An item that was shown had a chance above 0. If the figure was rounded, export it with all its digits."
        values.refuse_rows(batch, propensity < MIN_PROPENSITY, f"{self.propensity!r} is 0", fix)
        units = self._units(batch)
        return Rows(
            key=context_keys(batch, units if by_user else None, context),
            position=read_positions(batch, self.position),
            item=required_keys(batch, self.item),
            probability=propensity,
            reward=self._rewards(batch),
            origin=jackknife_buckets(units),
        )

    def _units(self, batch: pa.RecordBatch) -> np.ndarray:
        if self.user is None:
            return values.position_keys(batch)
        keys = values.keys(batch, self.user)
        return np.asarray(
            (keys.fill_null(pa.array(values.position_keys(batch))) if keys.null_count else keys).to_numpy()
        )

    def _rewards(self, batch: pa.RecordBatch) -> np.ndarray:
        if self.clicked:
            return find_clicks(batch, self.clicked)[0].astype(float)
        assert self.reward
        rewards = values.numbers(batch, self.reward)
        fix = "A reward is a finite number of 0 or more, or blank for none."
        values.refuse_rows(batch, (rewards < 0) | np.isinf(rewards), f"{self.reward!r} is negative or infinite", fix)
        return np.nan_to_num(rewards, copy=False)


@dataclasses.dataclass(frozen=True)
class RewardSums:
    """The `rows` and the `reward` of each `item` and `place`, which is position * FOLDS + fold. They add up.

    A cell may be in the table several times, until `merged`. `merged_rows` is the length of its largest merged part.
    """

    table: pa.Table
    merged_rows: int = 0

    def merged(self) -> "RewardSums":
        """Return the same sums, with one row for each cell."""
        sums = self.table.group_by(["item", "place"], use_threads=False).aggregate([("rows", "sum"), ("reward", "sum")])
        return RewardSums(sums.rename_columns(self.table.schema.names), len(sums))

    def __add__(self, other: "RewardSums") -> "RewardSums":
        both = RewardSums(pa.concat_tables([self.table, other.table]), max(self.merged_rows, other.merged_rows))
        return both.merged() if len(both.table) > MAX_UNMERGED_GROWTH * both.merged_rows else both


@dataclasses.dataclass(frozen=True)
class BanditLogSums(Mergeable):
    """What the first pass sums of a log.

    Attributes:
        read: All rows, with those that are left out by their time.
        cells: The sums of the others.
        squared_rewards: The sum of the squares of their rewards.
        amounts: The number of rewards that are neither 0 nor 1.
        label_rows: The number of rows with each label of `BanditLog.clicked`.
    """

    read: int
    cells: RewardSums
    squared_rewards: float
    amounts: int
    label_rows: dict[str, int]

    @classmethod
    def from_batch(cls, batch: pa.RecordBatch, log: BanditLog) -> Self:
        """Check and sum one batch."""
        rows = log.read(batch)
        place, rewards = rows.position * FOLDS + rows.fold, rows.reward.compress(rows.reward > 0)
        cells = pa.table({"item": rows.item, "place": place, "rows": np.ones(len(rows), int), "reward": rows.reward})
        labels = find_clicks(batch, log.clicked)[1] if log.clicked and log.clicked.labels else {}
        squares, amounts = float(np.square(rewards).sum()), int((rewards != 1).sum())
        return cls(len(batch), RewardSums(cells).merged(), squares, amounts, labels)


@dataclasses.dataclass(frozen=True)
class LogProfile:
    """What the second pass needs to know of the whole log. Items and positions are numbered as they stand here.

    Attributes:
        read: The number of rows that were read.
        binary: Whether every reward is 0 or 1.
        has_positions: Whether the log has a column of them. If not, every row is in position 1.
        items: The items' keys.
        positions: The positions, rising.
        position_rows: The impressions in each.
        cells: Each pair of an item and a position that the log has, as item * len(positions) + position.
        single_cells: Those that it has just once.
        rewards: The reward model.
    """

    read: int
    binary: bool
    has_positions: bool
    items: np.ndarray
    positions: np.ndarray
    position_rows: np.ndarray
    cells: np.ndarray
    single_cells: np.ndarray
    rewards: RewardModel

    @classmethod
    def from_sums(cls, sums: BanditLogSums | None, log: BanditLog) -> Self:
        """Fit the reward model to a whole log's sums, or stop if its rows cannot tell policies apart."""
        if sums is None:
            raise log.table.no_rows
        refuse_absent_labels(log.clicked, sums.label_rows)
        item_keys, place, rows, reward = (column.to_numpy() for column in sums.cells.merged().table.columns)
        if not len(rows):
            raise UsageError(
                "No row of --log is later than the run's last click, so the model may have learned from all of them. "
                "Give a later log, or train on an earlier one."
            )
        name = log.clicked.column if log.clicked else log.reward
        if not reward.any():
            raise UsageError(f"By {name!r}, no row of --log has a reward. Check that column.")
        if not sums.amounts and reward.sum() == rows.sum():
            raise UsageError(f"By {name!r}, every row of --log has a reward. It needs those that were only shown, too.")
        (items, item), (positions, position) = (
            np.unique(of, return_inverse=True) for of in (item_keys, place // FOLDS)
        )
        cells, cell = np.unique(item * len(positions) + position, return_inverse=True)
        return cls(
            read=sums.read,
            binary=not sums.amounts,
            has_positions=log.position is not None,
            items=items,
            positions=positions,
            position_rows=np.bincount(position, rows).astype(int),
            cells=cells,
            single_cells=cells[np.bincount(cell, rows) == 1],
            rewards=RewardModel.fit(place % FOLDS, item, position, rows, reward, sums.squared_rewards / reward.sum()),
        )

    @property
    def rows(self) -> int:
        """The number of impressions that count."""
        return int(self.position_rows.sum())


class KeyIndex:
    """A hash table from distinct integers to their places, in which several threads may look at once."""

    def __init__(self, keys: np.ndarray) -> None:
        self._index = pd.Index(keys)
        self._index.get_indexer(keys[:1])  # builds the table, which threads must not do at once

    def __getitem__(self, keys: np.ndarray) -> np.ndarray:
        """Return the place of each key, or -1."""
        return np.asarray(self._index.get_indexer(keys)) if len(self._index) else np.full(len(keys), -1)
