"""Write the trainer's shards, which `liftline.artifacts.prepared` describes."""

import itertools

import numpy as np
import pyarrow as pa

from liftline.artifacts.prepared import SHUFFLE_BUCKETS


def write_segment(writer: pa.ipc.RecordBatchFileWriter, segment: pa.Table, rng: np.random.Generator) -> None:
    """Shuffle some rows, and write them to a shard as `SHUFFLE_BUCKETS` record batches."""
    rows = pa.concat_batches(segment.to_batches()).take(rng.permutation(len(segment)))
    cuts = (np.arange(SHUFFLE_BUCKETS + 1) * len(rows) + rng.integers(SHUFFLE_BUCKETS)) // SHUFFLE_BUCKETS
    for start, stop in itertools.pairwise(cuts):
        writer.write_batch(rows[start:stop])
