"""A hash sample of bounded size, the same however the rows were ordered or sharded."""

import dataclasses
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from liftline.stats.hashing import Salt, uniform

DRAW, COUNT = "liftline.draw", "liftline.count"


@dataclasses.dataclass(frozen=True)
class Sample:
    """All rows whose draw is below `rate`. Rows with equal keys stay or go together."""

    held: pa.Table
    limit: int
    rate: float = 1.0

    @classmethod
    def of(cls, columns: dict[str, pa.Array | np.ndarray], keys: np.ndarray, limit: int) -> Self:
        return cls(pa.table({**columns, DRAW: uniform(keys, Salt.SAMPLE)}), limit)

    def __add__(self, other: "Sample") -> "Sample":
        rate = min(self.rate, other.rate)
        held = pa.concat_tables([self.below(rate), other.below(rate)], promote_options="permissive")
        merged = type(self)(held, self.limit, rate)
        return merged.trimmed() if len(held) > 2 * self.limit else merged

    def with_columns(self, columns: dict[str, pa.Array]) -> "Sample":
        """The same rows with other columns, which are often cheaper to make once the rows are drawn."""
        return dataclasses.replace(self, held=pa.table({**columns, DRAW: self.held[DRAW]}))

    def below(self, rate: float) -> pa.Table:
        return self.held if rate >= self.rate else self.held.filter(pc.less(self.held[DRAW], rate))

    def trimmed(self) -> "Sample":
        """With at most `limit` rows."""
        if len(self.held) <= self.limit:
            return self
        rate = float(np.partition(self.held[DRAW].to_numpy(), self.limit)[self.limit])
        return type(self)(self.below(rate).combine_chunks(), self.limit, rate)

    def rows(self) -> pa.Table:
        """At most `limit` rows, in the order of their draws."""
        return self.trimmed().held.sort_by(DRAW).combine_chunks()


class CountedSample(Sample):
    """A sample of distinct rows, each with how often it occurs, so that one frequent key cannot fill it."""

    @classmethod
    def of(cls, columns: dict[str, pa.Array | np.ndarray], keys: np.ndarray, limit: int) -> Self:
        return super().of({**columns, COUNT: np.ones(len(keys), np.int64)}, keys, limit)

    def trimmed(self) -> Sample:
        names = [name for name in self.held.schema.names if name != COUNT]
        counted = self.held.group_by(names, use_threads=False).aggregate([(COUNT, "sum")])
        held = counted.rename_columns([*names, COUNT]).select(self.held.schema.names).combine_chunks()
        return Sample.trimmed(dataclasses.replace(self, held=held))
