"""Stream prepared shards in shuffled chunks of bounded size."""

import functools
import itertools
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf

from liftline.prepared import PILES

CHUNK_BYTES = 32 << 20
SAMPLE_CHUNKS = 8
OPEN_FILES = 128

Rows = dict[str, Any]  # dense and ragged tensors with one first axis


class Shards:
    def __init__(self, folder: str) -> None:
        paths = [os.path.join(folder, name) for name in sorted(tf.io.gfile.listdir(folder))]
        self._segments = {path: _open(path).num_record_batches // PILES for path in paths}

    def sample(self, random: np.random.Generator, rows: int) -> list[pa.RecordBatch]:
        """A uniform sample of `rows` rows, or fewer if there are fewer or they pass `SAMPLE_CHUNKS`."""
        sample = []
        for chunk in itertools.islice(self.chunks(random), SAMPLE_CHUNKS):
            sample.append(chunk[:rows])
            if (rows := rows - len(chunk)) <= 0:
                break
        return sample

    def chunks(self, random: np.random.Generator) -> Iterator[pa.RecordBatch]:
        """Every row once. A chunk is made of whole piles where they fit, so it is a sample of all files."""
        blocks: list[pa.RecordBatch] = []
        size = rows = 0
        for block in self._blocks(random):
            blocks.append(block)
            size, rows = size + block.nbytes, rows + len(block)
            if size >= CHUNK_BYTES:
                yield pa.concat_batches(blocks).take(random.permutation(rows))
                blocks, size, rows = [], 0, 0
        if rows:
            yield pa.concat_batches(blocks).take(random.permutation(rows))

    def _blocks(self, random: np.random.Generator) -> Iterator[pa.RecordBatch]:
        segments = [(path, segment) for path, count in self._segments.items() for segment in range(count)]
        opened = functools.lru_cache(OPEN_FILES)(_open)
        for pile in random.permutation(PILES):
            for index in random.permutation(len(segments)):
                path, segment = segments[index]
                yield opened(path).get_batch(segment * PILES + pile)


def tensors(batch: pa.RecordBatch) -> Rows:
    return {name: _tensor(batch[name]) for name in batch.schema.names}


def _tensor(column: pa.Array) -> Any:
    if pa.types.is_fixed_size_list(column.type):
        return tf.constant(column.flatten().to_numpy().reshape(-1, column.type.list_size))
    if pa.types.is_large_list(column.type):
        splits = column.offsets.to_numpy()
        return tf.RaggedTensor.from_row_splits(column.flatten().to_numpy(), splits - splits[0], validate=False)
    return tf.constant(column.to_numpy())


def _open(path: str) -> pa.ipc.RecordBatchFileReader:
    return pa.ipc.open_file(_File(path, "rb"))


class _File(tf.io.gfile.GFile):
    closed = False  # Arrow asks
