"""The policies that can be evaluated: a run's lists, anyone's lists, and a table of probabilities.

All three come down to rows that give an item's probability in a context and a position. A list gives its item the
probability 1 at the position of its rank, in the context of its user.
"""

import dataclasses
from typing import Self

import numpy as np
import pyarrow as pa

from liftline.artifacts.click_files import OTHER_LISTS, PUBLISHED
from liftline.errors import UsageError
from liftline.ingest import values
from liftline.ingest.table import Table
from liftline.recs.off_policy.log import (
    LogProfile,
    Rows,
    context_keys,
    read_positions,
    read_probabilities,
    required_keys,
)

GIVEN_POLICY = "policy"  # the name of a table of probabilities, as a model in metrics.csv
TITLES = {PUBLISHED: "the run's lists", OTHER_LISTS: "the given lists", GIVEN_POLICY: "the policy"}
MAX_HELD_ROWS = 1_000_000  # of a policy that every worker holds. A larger one is joined with the log by context
ROW_BITS = 40  # of `Rows.origin`. The bits above them number the file
MIN_TOP_SHARE = 0.5  # of the next position's rows. A lowest position with fewer may only stand for "unknown"


@dataclasses.dataclass(frozen=True)
class PolicyTable:
    """A user's table of lists or of probabilities.

    Attributes:
        table: The files, with their columns' types declared.
        item: The column of items.
        position: The column of positions or ranks. Without it, the probabilities hold in every position.
        probability: The column of probabilities. Lists have none.
        user: The column of users, if the policy depends on the user.
        context: Other columns on which it depends, which the log has too.
    """

    table: Table
    item: str
    position: str | None
    probability: str | None
    user: str | None
    context: tuple[str, ...] = ()

    @property
    def option(self) -> str:
        """The option that gave the table."""
        return "--policy" if self.probability else "--lists"

    @property
    def columns(self) -> list[str]:
        """The names of the columns to read."""
        return [name for name in (self.item, self.position, self.probability, self.user, *self.context) if name]

    def read(self, batch: pa.RecordBatch) -> Rows:
        """Check a batch, and return its rows, with the positions as the table numbers them."""
        return Rows(
            key=context_keys(batch, required_keys(batch, self.user) if self.user else None, self.context),
            position=read_positions(batch, self.position),
            item=required_keys(batch, self.item),
            probability=read_probabilities(batch, self.probability) if self.probability else np.ones(len(batch)),
            reward=np.full(len(batch), np.nan),
            origin=batch[values.FILE_NUMBER].to_numpy().astype(np.int64) << ROW_BITS | batch[values.ROW].to_numpy(),
        )

    def locate(self, origin: int) -> str:
        """Return words that lead a user to the row with this `Rows.origin`."""
        file, row = divmod(int(origin), 1 << ROW_BITS)
        return values.describe_row(self.table.files[file].name, row)


@dataclasses.dataclass(frozen=True)
class PolicySurvey:
    """What the first pass finds in a policy's table.

    Attributes:
        rows: Their number.
        positions: Those that occur.
        held: The rows themselves, unless they are too many and have a context by which to join them.
        may_join: Whether they have one.
    """

    rows: int
    positions: frozenset[int]
    held: pa.Table | None
    may_join: bool

    @classmethod
    def from_batch(cls, batch: pa.RecordBatch, policy: PolicyTable) -> Self:
        """Check and survey one batch."""
        rows = policy.read(batch)
        positions = frozenset(np.unique(rows.position).tolist())
        return cls(len(rows), positions, pa.table(rows.to_arrow()), bool(policy.user or policy.context))

    def __add__(self, other: "PolicySurvey") -> "PolicySurvey":
        rows = self.rows + other.rows
        held = None if self.may_join and rows > MAX_HELD_ROWS else pa.concat_tables([self.held, other.held])
        return PolicySurvey(rows, self.positions | other.positions, held, self.may_join)


@dataclasses.dataclass(frozen=True)
class Policy:
    """A policy, fitted to a log's positions.

    Attributes:
        name: Its `model` in metrics.csv.
        source: Its table, or the folder of the model whose lists it shows.
        positions: The log's positions that it fills.
        shift: What to add to its own positions or ranks to get the log's. A model's ranks count from 1.
    """

    name: str
    source: PolicyTable | str
    positions: tuple[int, ...]
    shift: int = 0

    @classmethod
    def from_model(cls, folder: str, k: int, log: LogProfile, first_position: int | None) -> Self:
        """Return the policy that shows the first `k` items of the published model's lists."""
        top = _top_position(log, first_position, k)
        return cls(PUBLISHED, folder, _filled(log, range(top, top + k), TITLES[PUBLISHED]), top - 1)

    @classmethod
    def from_table(
        cls, name: str, table: PolicyTable, own: frozenset[int], k: int, log: LogProfile, first_position: int | None
    ) -> Self:
        """Return the policy of a table that has the positions `own`. Lists are cut to `k` items.

        Either file may count positions from 0 or from 1. If it is in doubt which belong together, this stops.
        """
        logged, lowest = frozenset(log.positions.tolist()), min(own)
        if table.position is None or (table.probability and own == logged and first_position is None):
            return cls(name, table, tuple(sorted(logged)))
        if lowest > 1:
            raise UsageError(
                f"In {table.option}, {table.position!r} begins at {lowest}, so it is unclear which of the log's "
                "positions it means. Count from 0 or from 1."
            )
        shift = _top_position(log, first_position, len(own) if table.probability else min(len(own), k)) - lowest
        shifted = {position + shift for position in own if table.probability or position < lowest + k}
        if shift and table.probability and first_position is None and shifted != logged:
            raise UsageError(
                f"--log has the positions {describe_positions(logged)}, and --policy has {describe_positions(own)}. "
                f"If the policy's {lowest} is the log's {min(logged)}, pass --first-position {min(logged)}. "
                "Otherwise give both files the same positions."
            )
        if shift > 0 and log.has_positions and not table.probability and first_position is None:
            raise UsageError(
                "The ranks in --lists count from 0, and --log has no position 0. If the log counts from 1, pass "
                "--first-position 1. If it lacks its top position, pass --first-position 0."
            )
        return cls(name, table, _filled(log, shifted, table.option), shift)

    @property
    def title(self) -> str:
        """What messages call it."""
        return TITLES[self.name]

    @property
    def by_user(self) -> bool:
        """Whether it depends on the user."""
        return isinstance(self.source, str) or self.source.user is not None

    @property
    def context(self) -> tuple[str, ...]:
        """The log's other columns on which it depends."""
        return () if isinstance(self.source, str) else self.source.context


def describe_positions(positions: frozenset[int] | tuple[int, ...]) -> str:
    """Return words such as "1 to 10", or "1, 2, 5"."""
    rising = sorted(positions)
    is_range = len(rising) > 2 and rising[-1] - rising[0] == len(rising) - 1
    return f"{rising[0]} to {rising[-1]}" if is_range else ", ".join(map(str, rising[:10])) + "..." * (len(rising) > 10)


def _top_position(log: LogProfile, first_position: int | None, length: int) -> int:
    """Return the number that the log gives to the top of a list of this `length`, or stop if that is in doubt."""
    if not log.has_positions:
        if length > 1 and first_position is None:
            raise UsageError(
                f"The policy fills {length} positions, so name the column of positions in --log with --position. "
                "If each row is the top of its list, pass --first-position 1 instead."
            )
        return 1
    if first_position is not None:
        return first_position
    lowest, rows = int(log.positions[0]), log.position_rows
    is_rare = lowest == 0 and len(rows) > 1 and bool(rows[0] < MIN_TOP_SHARE * rows[1])
    if lowest > 1 or is_rare:
        raise UsageError(
            f"The lowest position in --log is {lowest}{', which few rows have' * is_rare}, so it is unclear whether "
            "the log counts from 0 or from 1. Give the number of the top position with --first-position."
        )
    return lowest


def _filled(log: LogProfile, positions: range | set[int], what: str) -> tuple[int, ...]:
    """Return those of the log's positions that are among `positions`, or stop if there are none."""
    if not (filled := tuple(position for position in log.positions.tolist() if position in positions)):
        logged = describe_positions(tuple(log.positions.tolist()))
        raise UsageError(f"The log's positions are {logged}, and {what} can fill none. Check --first-position and --k.")
    return filled
