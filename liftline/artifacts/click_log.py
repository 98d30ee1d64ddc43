"""The description of a click log: which columns and rows hold its clicks, and its statistics as log.json has them."""

import csv
import dataclasses
import enum
from typing import Literal

from liftline.ingest.features import Feature
from liftline.stats.ranking.position_bias import PositionBias

LOG_FILE = "log.json"  # a `LogStatistics`
PROPENSITIES = "propensities"  # a folder of Parquet, with a row for each item


@dataclasses.dataclass(frozen=True)
class ClickFilter:
    """The rule for which rows of a log are clicks.

    Attributes:
        column: The column that tells.
        labels: The values that mark a click, in any letter case. Without any, a click is true or above 0.
    """

    column: str
    labels: tuple[str, ...] = ()

    @classmethod
    def parse(cls, option: str) -> "ClickFilter":
        """Parse the value of --clicked, which is `COL` or `COL=A,B`."""
        column, _, labels = option.partition("=")
        return cls(column, tuple(filter(None, next(csv.reader([labels], skipinitialspace=True)))))


@dataclasses.dataclass(frozen=True)
class Exposure:
    """How the rows of a log count as impressions.

    Attributes:
        separate_clicks: Whether a click is a second row beside its impression, and so is not another impression.
        position_bias: If the log has positions, how much an impression counts in each.
        compared_within: Whether that was estimated within user-item "pairs", or only within "items". The latter
            overstates the bias of a ranker that puts each user's own favourites on top.
    """

    separate_clicks: bool = False
    position_bias: PositionBias | None = None
    compared_within: Literal["pairs", "items"] | None = None


class LeftOut(enum.StrEnum):
    """Why a row is left out of a log, other than for a blank id. The values are the names of counts in run.json."""

    BLANK_WEIGHT = "blank_weight"
    NON_POSITIVE_WEIGHT = "non_positive_weight"
    BLANK_EVENT = "blank_event"
    IGNORED_EVENT = "ignored_event"
    UNNAMED_EVENT = "unnamed_event"
    UNTIMED_IMPRESSION = "untimed_impression"


def describe_left_out(left_out: dict[str, int]) -> str:
    """Return a sentence for each count of rows by their `LeftOut` reason."""
    rows = {
        LeftOut.BLANK_WEIGHT: "with a blank weight",
        LeftOut.NON_POSITIVE_WEIGHT: "with a weight of 0 or less",
        LeftOut.BLANK_EVENT: "with a blank event",
        LeftOut.IGNORED_EVENT: "whose event has the weight 0",
        LeftOut.UNNAMED_EVENT: "whose event is not in --event-weights",
        LeftOut.UNTIMED_IMPRESSION: "that were only shown and have no time",
    }
    return " ".join(f"{left_out[reason]:,} rows {rows[reason]} were left out." for reason in rows if reason in left_out)


@dataclasses.dataclass(frozen=True)
class ClickColumns:
    """The columns of a click log, as `CountClicks` reads them.

    Args:
        user: The column that names the user.
        item: The column that names the item.
        time: The column with each click's time, of the kind `NUMBER` or `TIME`.
        others: Columns that are only summarised, and searched for signs that some rows are not clicks.
        clicked: Which rows are clicks, or None if all are.
        weight: The column with each click's strength.
        event: The column with each click's kind of event.
        event_weights: The weight of each label in `event`.
        position: The column with each impression's position. It needs `impressions`.
        repeats: Whether to count a pair's clicks, and to let all of them set the boundaries of the splits.
        impressions: Whether the rows that are not `clicked` are kept as impressions.
        exposure: How the impressions count, if that is known and not to be estimated from this log.
    """

    user: str
    item: str
    time: Feature | None = None
    others: tuple[str, ...] = ()
    clicked: ClickFilter | None = None
    weight: str | None = None
    event: str | None = None
    event_weights: dict[str, float] = dataclasses.field(default_factory=dict, hash=False)
    position: str | None = None
    repeats: bool = False
    impressions: bool = False
    exposure: Exposure | None = None

    @property
    def by_option(self) -> dict[str, str]:
        """The columns that options name, by the options' names."""
        time, clicked = self.time and self.time.name, self.clicked and self.clicked.column
        optional = {"time": time, "clicked": clicked, "weight": self.weight, "event": self.event}
        named = {"user": self.user, "item": self.item, **optional, "position": self.position}
        return {option: name for option, name in named.items() if name}

    @property
    def required(self) -> list[str]:
        """The columns that every file of the log must have."""
        return list(dict.fromkeys(self.by_option.values()))


@dataclasses.dataclass(frozen=True)
class ColumnSummary:
    """A summary of one of the log's other columns. The counts are of all clicks, and the rest is from a sample."""

    name: str
    count: int
    missing: int
    quantiles: dict[str, float]  # and the mean, if it holds numbers
    commonest: list[tuple[str, float]]  # values, with their shares


@dataclasses.dataclass(frozen=True)
class LogStatistics:
    """The statistics of a whole click log.

    Attributes:
        rows: All rows that were read.
        rejected: The rows that were left out for a blank user or item.
        pairs: The distinct user-item pairs that were clicked.
        repeats: The further clicks on those pairs.
        users: The users with a click.
        items: The items with a click.
        sparsity: The share of all possible pairs that were not clicked.
        clicks_per_user: The quantiles and the mean of the users' distinct clicks.
        clicks_per_item: The same for items.
        time_range: When the clicks begin and end, to the hour, and without the earliest and the latest users.
        columns: Summaries of the other columns.
        not_clicked: The rows that --clicked says are not clicks.
        accepted_columns: Columns that seem to mark non-clicks, so that the run needed --accept.
        days: The days that `time_range` spans, the first and the last both counted, if it is of dates.
        left_out: The number of rows that were left out for each `LeftOut` reason that occurred.
        exposure: If the log has impressions, how they count.
        impressions: Their number.
        blank_positions: The rows that have no position, and so count as average impressions.
        users_without_clicks: The users who were only shown items. They are not among `users`.
        items_without_clicks: Likewise.
    """

    rows: int
    rejected: int
    pairs: int
    repeats: int
    users: int
    items: int
    sparsity: float
    clicks_per_user: dict[str, float]
    clicks_per_item: dict[str, float]
    time_range: tuple[str, str] | None
    columns: list[ColumnSummary]
    not_clicked: int = 0
    accepted_columns: tuple[str, ...] = ()
    days: int | None = None
    left_out: dict[str, int] = dataclasses.field(default_factory=dict)
    exposure: Exposure | None = None
    impressions: int = 0
    blank_positions: int = 0
    users_without_clicks: int = 0
    items_without_clicks: int = 0

    @property
    def clicks(self) -> int:
        """The rows that count as clicks, repeats included."""
        return self.pairs + self.repeats
