"""A trial's sums by stratum, arm and cluster, in a sparse table that merges in any order."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from liftline.errors import UsageError
from liftline.stats.effects import Cells, OutcomeSums, inverse_weights
from liftline.stats.hashing import Salt, label_keys, mix
from liftline.stats.intervals import BUCKETS
from liftline.transforms.uplift.units import Units

# A cluster is the low bits of a unit's hash. The table keeps the most bits at which it has at most `EXACT_CELLS`
# entries, so a small trial's units stay apart, and a large one's are pooled until they are its resampling buckets.
CLUSTER_MASKS = (2**32 - 1, 2**12 - 1, BUCKETS - 1)
EXACT_CELLS, MOST_CELLS = 1 << 15, 30_000_000
STRATUM, ARM, CLUSTER = KEYS = ("stratum", "arm", "cluster")
SUMS, PREDICTED = ("rows", "mass", "weight", "total", "squares"), "predicted_{}"


@dataclasses.dataclass(frozen=True)
class CellTable:
    table: pa.Table  # in which a cell may have several entries
    mask: int
    distinct: int  # a lower bound on the number of cells

    @classmethod
    def of(cls, units: Units, predicted: np.ndarray | None = None) -> "CellTable":
        """The sums of a batch. With outcomes `predicted` by [row, arm], the units' outcomes are their errors."""
        hashes, arms = mix(units.keys, Salt.BUCKET).view(np.int64), len(units.arm.names)
        head = np.sort(hashes[: EXACT_CELLS + EXACT_CELLS // 8] & CLUSTER_MASKS[0])
        mask = CLUSTER_MASKS[int(np.count_nonzero(np.diff(head)) >= EXACT_CELLS)]
        code = (units.stratum.codes.astype(np.int64) * arms + units.arm.codes) * (mask + 1) + (hashes & mask)
        if (size := len(units.stratum.names) * arms * (mask + 1)) <= 4 * len(code):
            codes, cell = np.arange(size), code
        else:
            codes, cell = np.unique(code, return_inverse=True)
        sums, weight = (
            OutcomeSums.of(cell, units.outcome, units.weight, units.logged, len(codes)),
            inverse_weights(units.weight, units.logged),
        )
        squares = sums.rows if weight is None else np.bincount(cell, weight**2, len(codes))
        columns = dict(zip(SUMS, (*sums.arrays, squares), strict=True))
        for number, outcomes in enumerate(() if predicted is None else predicted.T):
            weighted = outcomes if units.weight is None else outcomes * units.weight
            columns[PREDICTED.format(number)] = np.bincount(cell, weighted, len(codes))
        filled = np.flatnonzero(sums.rows)
        stratum, arm = np.divmod(codes[filled] // (mask + 1), max(arms, 1))
        keys = {STRATUM: units.stratum.keys[stratum], ARM: units.arm.keys[arm], CLUSTER: codes[filled] & mask}
        table = pa.table(keys | {name: column[filled].astype(float) for name, column in columns.items()})
        return cls(table, mask, len(table))

    def __add__(self, other: "CellTable") -> "CellTable":
        coarser = max(self, other, key=lambda each: (-each.mask, each.distinct))
        merged = dataclasses.replace(coarser, table=pa.concat_tables([self.table, other.table]))
        return merged.compacted() if len(merged.table) > 3 * max(merged.distinct, EXACT_CELLS // 2) else merged

    def compacted(self) -> "CellTable":
        """With one entry for each cell."""
        table = self.table
        for mask in CLUSTER_MASKS[CLUSTER_MASKS.index(self.mask) :]:
            table = table.set_column(KEYS.index(CLUSTER), CLUSTER, pa.array(table[CLUSTER].to_numpy() & mask))
            names = table.schema.names
            table = table.group_by(KEYS, use_threads=False).aggregate([(name, "sum") for name in names[len(KEYS) :]])
            table = table.rename_columns(names)
            if len(table) <= EXACT_CELLS:
                break
        if len(table) > MOST_CELLS:
            raise UsageError(
                "The strata are both too many and too large to tally. Use coarser ones, or give each row's chance "
                "with --propensity."
            )
        # The chunks are slices of one buffer, which each would take along whole to another worker.
        return CellTable(table.combine_chunks(), mask, len(table))

    def cells(self, labels: Sequence[str]) -> tuple[np.ndarray, Cells]:
        """The key of each stratum, and the cells of a compacted table, with the arms numbered as in `labels`."""
        columns = {name: self.table[name].to_numpy() for name in self.table.schema.names}
        strata, stratum = np.unique(columns[STRATUM], return_inverse=True)
        arm = (columns[ARM][:, np.newaxis] == label_keys(labels)).argmax(axis=1)
        cluster, bucket = np.unique(columns[CLUSTER], return_inverse=True)[1], columns[CLUSTER] & (BUCKETS - 1)
        none = np.zeros(len(arm))
        predicted = np.column_stack([columns.get(PREDICTED.format(number), none) for number in range(len(labels))])
        return strata, Cells(
            stratum, arm, cluster, bucket, **{name: columns[name] for name in SUMS}, predicted=predicted
        )
