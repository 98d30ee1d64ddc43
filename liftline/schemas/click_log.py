"""What a click log is, and its statistics: the content of log.json."""

import dataclasses

from liftline.schemas.features import Feature


@dataclasses.dataclass(frozen=True)
class ClickColumns:
    user: str
    item: str
    time: Feature | None = None  # a number or a time
    others: tuple[str, ...] = ()  # only summarised

    @property
    def required(self) -> list[str]:
        return [self.user, self.item, *([self.time.name] if self.time else [])]


@dataclasses.dataclass(frozen=True)
class ColumnSummary:
    """The counts are of all rows, the rest of a sample."""

    name: str
    count: int
    missing: int
    quantiles: dict[str, float]
    commonest: list[tuple[str, float]]


@dataclasses.dataclass(frozen=True)
class LogStatistics:
    rows: int
    rejected: int  # for a blank user or item
    pairs: int
    repeats: int
    users: int
    items: int
    sparsity: float  # the share of all possible pairs that were not clicked
    clicks_per_user: dict[str, float]  # quantiles and mean, of distinct clicks
    clicks_per_item: dict[str, float]
    time_range: tuple[str, str] | None
    columns: list[ColumnSummary]
