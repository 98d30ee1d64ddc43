"""How often the ids of scored rows are blank or repeat, by which a night notices a doubled file."""

import dataclasses
from typing import Self

import numpy as np
import pyarrow as pa

from liftline.aggregates import KEY, HashSample, Mergeable
from liftline.ingest import values

SAMPLED_IDS = 20_000


@dataclasses.dataclass(frozen=True)
class IdTally(Mergeable):
    """The number of rows and of blank ids, and a sample that is drawn by id, so that repeats are drawn together."""

    rows: int
    blank: int
    sample: HashSample

    @classmethod
    def from_batch(cls, batch: pa.RecordBatch, column: str) -> Self:
        """Count and sample one batch."""
        keys = values.keys(batch, column).drop_null().to_numpy()
        return cls(
            len(batch), len(batch) - len(keys), HashSample.from_columns({KEY: keys}, keys, SAMPLED_IDS).trimmed()
        )

    @property
    def distinct_share(self) -> float:
        """The estimated number of distinct ids, over the number of rows."""
        keys = self.sample.rows()[KEY].to_numpy()
        return len(np.unique(keys)) / max(len(keys), 1) * (1 - self.blank / self.rows)
