"""Write record batches, as Parquet or as the trainer's shards."""

import itertools
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, BinaryIO

import apache_beam as beam
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from liftline import storage
from liftline.schemas.prepared import PILES
from liftline.transforms.parallel import Bulk
from liftline.transforms.tables.read import Spread
from liftline.transforms.tables.sink import ShardSink

SEGMENT_BYTES = 32 << 20
READ_ROWS = 1 << 17


class WriteParquet(beam.PTransform):
    """Record batches to `folder/part-*.parquet`. Gives the files' paths."""

    def __init__(self, folder: str) -> None:
        super().__init__()
        self._folder = storage.absolute(folder)

    def expand(self, batches: beam.PCollection) -> beam.PCollection:
        return batches | beam.io.Write(ShardSink(self._folder, ".parquet", _ParquetFile, batches.pipeline.options))


def read_back(
    paths: beam.PCollection, label: str, times: int, columns: Sequence[str] | None = None
) -> tuple[beam.PCollection, ...]:
    """The batches in the files of `WriteParquet`, once for each pass, so that the runner need not keep them."""
    keyed = paths | f"Name {label}" >> beam.Map(lambda path: (path, None))
    return tuple(
        keyed
        | f"Spread {label} {number}" >> Spread()
        | f"Read {label} {number}" >> beam.FlatMap(_written, columns).with_output_types(Bulk())
        for number in range(1, times + 1)
    )


def _written(keyed: tuple[str, None], columns: Sequence[str] | None) -> Iterator[pa.RecordBatch]:
    with storage.open_input(keyed[0]) as file:
        yield from pq.ParquetFile(file, pre_buffer=False).iter_batches(READ_ROWS, columns=columns, use_threads=False)


class WriteShards(beam.PTransform):
    """Record batches to shuffled shards, as `liftline.schemas.prepared` describes them. Gives the files' paths."""

    def __init__(self, folder: str) -> None:
        super().__init__()
        self._folder = storage.absolute(folder)

    def expand(self, batches: beam.PCollection) -> beam.PCollection:
        return batches | beam.io.Write(ShardSink(self._folder, ".arrow", _Shard, batches.pipeline.options))


class _BatchFile:
    """Gathers batches into segments, and encodes each on a thread while the next is made."""

    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        self._writer: Any = None
        self._batches: list[pa.RecordBatch] = []
        self._bytes = 0
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[None] = self._thread.submit(lambda: None)

    def new_writer(self, schema: pa.Schema) -> Any:
        raise NotImplementedError

    def write_segment(self, writer: Any, segment: pa.Table) -> None:
        raise NotImplementedError

    def write(self, batch: pa.RecordBatch) -> None:
        self._batches.append(batch)
        self._bytes += batch.nbytes
        if self._bytes >= SEGMENT_BYTES:
            self._flush()

    def close(self) -> None:
        with self.file, self._thread:
            if self._batches:
                self._flush()
            self._writing.result()
            self._writer.close()

    def _flush(self) -> None:
        segment = pa.Table.from_batches(self._batches)
        self._batches, self._bytes = [], 0
        self._writing.result()
        self._writer = self._writer or self.new_writer(segment.schema)
        self._writing = self._thread.submit(self.write_segment, self._writer, segment)


class _ParquetFile(_BatchFile):
    def new_writer(self, schema: pa.Schema) -> pq.ParquetWriter:
        labels = [field.name for field in schema if pa.types.is_dictionary(field.type)]
        codecs = {field.name: "none" if pa.types.is_floating(field.type) else "snappy" for field in schema}
        options = {"use_dictionary": labels, "compression": codecs, "write_batch_size": 1 << 16}
        return pq.ParquetWriter(self.file, schema, store_schema=False, **options)

    def write_segment(self, writer: pq.ParquetWriter, segment: pa.Table) -> None:
        writer.write_table(segment)


class _Shard(_BatchFile):
    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file)
        self._random = np.random.default_rng(0)

    def new_writer(self, schema: pa.Schema) -> pa.ipc.RecordBatchFileWriter:
        return pa.ipc.new_file(self.file, schema)

    def write_segment(self, writer: pa.ipc.RecordBatchFileWriter, segment: pa.Table) -> None:
        rows = pa.concat_batches(segment.to_batches()).take(self._random.permutation(len(segment)))
        cuts = (np.arange(PILES + 1) * len(rows) + self._random.integers(PILES)) // PILES
        for start, stop in itertools.pairwise(cuts):
            writer.write_batch(rows[start:stop])
