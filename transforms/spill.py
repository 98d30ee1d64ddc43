"""Bring rows with equal keys together: an external sort whose rows travel in files.

Beam's GroupByKey would encode every row as an element of its own. Here each worker sorts a few million packed rows,
and cuts them into a piece for each range of keys. The pieces are spilled to a file, and only their places are shuffled.
A worker then gathers one range from all the files, and sorts that.

The pieces get smaller as the input grows, and their number grows with its square. So on a cluster, where each would
cost a request, the small ones go through the runner's own shuffle instead. The local runner's shuffle is in memory.
"""

import contextlib
import uuid
from collections.abc import Callable

import apache_beam as beam
import numpy as np
import pyarrow as pa

from liftline import storage
from liftline.aggregates import KEY
from liftline.artifacts.codec import ipc_stream
from liftline.stats.common.hashing import argsort_keys
from liftline.transforms.parallel import LargeElement, MapBatches, is_local

SPILLED_ROWS = 2_000_000
PARTITION_BYTES = 16 << 20  # of input files
MAX_PARTITIONS = 4096
MAX_SHUFFLED_BYTES = 1 << 19  # of a piece
GATHERED_BYTES = 8 << 20  # up to which small ranges are gathered together

Reduce = Callable[[pa.RecordBatch], pa.RecordBatch]
Piece = bytes | tuple[str, int, int]  # an Arrow stream of one batch, or a file with the range of bytes that holds one


class GroupByKeyRange(beam.PTransform):
    """Regroup record batches that have a uniform uint64 `KEY` into one batch for each range of keys, sorted by key.

    Args:
        folder: Where to spill, which all workers can reach.
        input_bytes: The size of the input files, which sets the number of ranges.
        reduce: Shrinks sorted rows. It runs before they are spilled too, so a key that repeats is never hot.
        min_partitions: The fewest ranges, for files that may hold far more rows than their size suggests. Ranges that
            turn out small then share a batch.
    """

    def __init__(self, folder: str, input_bytes: int, reduce: Reduce | None = None, min_partitions: int = 1) -> None:
        super().__init__()
        self._folder, self._reduce, self._joins_ranges = folder, reduce, min_partitions > 1
        self._partitions = max(min(input_bytes // PARTITION_BYTES + 1, MAX_PARTITIONS), min_partitions)

    def expand(self, sources: beam.PCollection | tuple[beam.PCollection, ...]) -> beam.PCollection:
        """Return the ranges' batches, from one collection or from a tuple of them.

        All have the same columns. One that a collection has no values for may have the type null there.
        """
        sources = sources if isinstance(sources, tuple) else (sources,)
        shuffled_bytes = 0 if is_local(sources[0].pipeline) else MAX_SHUFFLED_BYTES
        spilled = [
            batches
            | f"Gather {number}"
            >> beam.BatchElements(SPILLED_ROWS, SPILLED_ROWS, element_size_fn=len).with_output_types(LargeElement())
            | f"Spill {number}" >> MapBatches(_spill, self._folder, self._partitions, self._reduce, shuffled_bytes)
            | f"Places {number}" >> beam.FlatMap(iter)
            for number, batches in enumerate(sources)
        ]
        ranges = (
            spilled
            | beam.Flatten()
            | beam.GroupByKey()
            | beam.MapTuple(lambda _, pieces: list(pieces)).with_output_types(LargeElement())
        )
        if self._joins_ranges:
            together = beam.BatchElements(GATHERED_BYTES, GATHERED_BYTES, element_size_fn=_size)
            ranges |= "Small ranges" >> together.with_output_types(LargeElement())
            ranges |= "Their pieces" >> beam.Map(_all_pieces).with_output_types(LargeElement())
        return ranges | "Merge" >> MapBatches(_gather, self._reduce)


def _size(pieces: list[Piece]) -> int:
    return sum(len(piece) if isinstance(piece, bytes) else piece[2] - piece[1] for piece in pieces)


def _all_pieces(ranges: list[list[Piece]]) -> list[Piece]:
    return [piece for pieces in ranges for piece in pieces]


def _spill(
    batches: list[pa.RecordBatch], folder: str, partitions: int, reduce: Reduce | None, shuffled_bytes: int
) -> list[tuple[int, Piece]]:
    """Return each partition that has rows with its piece. Those of more than `shuffled_bytes` go to one file."""
    rows = _sort(batches, reduce)
    bounds = np.array([partition * 2**64 // partitions for partition in range(partitions)], np.uint64)
    cuts = [*np.searchsorted(rows[KEY].to_numpy(), bounds), len(rows)]
    path = storage.join(folder, f"{uuid.uuid4().hex}.arrows")  # a retry writes another, and only one is heard of
    pieces: list[tuple[int, Piece]] = []
    with contextlib.ExitStack() as stack:
        file, written = None, 0
        for partition in np.flatnonzero(np.diff(cuts)).tolist():
            encoded = ipc_stream(rows[cuts[partition] : cuts[partition + 1]])
            if len(encoded) <= shuffled_bytes:
                pieces.append((partition, encoded.to_pybytes()))
                continue
            file = file or stack.enter_context(storage.create(path))
            file.write(memoryview(encoded))
            pieces.append((partition, (path, written, written + len(encoded))))
            written += len(encoded)
    return pieces


def _gather(pieces: list[Piece], reduce: Reduce | None) -> pa.RecordBatch:
    """Join the pieces of one partition."""
    spilled = storage.read_ranges([piece for piece in pieces if not isinstance(piece, bytes)])
    streams = (piece if isinstance(piece, bytes) else next(spilled) for piece in pieces)
    return _sort([pa.ipc.open_stream(stream).read_next_batch() for stream in streams], reduce)


def _sort(batches: list[pa.RecordBatch], reduce: Reduce | None) -> pa.RecordBatch:
    schema = pa.unify_schemas([batch.schema for batch in batches])
    rows = pa.concat_batches([batch if batch.schema == schema else batch.cast(schema) for batch in batches])
    rows = rows.take(argsort_keys(rows[KEY].to_numpy()))
    return reduce(rows) if reduce and len(rows) else rows
