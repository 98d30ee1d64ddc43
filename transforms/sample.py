"""A hash sample of bounded size, the same however the rows were ordered or sharded."""

import dataclasses

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from liftline.stats.hashing import Salt, uniform

DRAW = "liftline.draw"


@dataclasses.dataclass(frozen=True)
class Sample:
    """All rows whose draw is below `rate`. Rows with equal keys stay or go together."""

    held: pa.Table
    limit: int
    rate: float = 1.0

    @classmethod
    def of(cls, columns: dict[str, pa.Array | np.ndarray], keys: np.ndarray, limit: int) -> "Sample":
        return cls(pa.table({**columns, DRAW: uniform(keys, Salt.SAMPLE)}), limit)

    def __add__(self, other: "Sample") -> "Sample":
        rate = min(self.rate, other.rate)
        held = pa.concat_tables([self.below(rate), other.below(rate)], promote_options="permissive")
        merged = Sample(held, self.limit, rate)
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
        return Sample(self.below(rate).combine_chunks(), self.limit, rate)

    def rows(self) -> pa.Table:
        """At most `limit` rows, in the order of their draws."""
        return self.trimmed().held.sort_by(DRAW).combine_chunks()
