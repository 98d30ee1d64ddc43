"""Read tables as Arrow record batches, and write record batches as files.

Reading shuffles only descriptions of work. Files are cut into `FileSplit`s, those are handed to workers, and each
worker reads its own. Writing goes through Beam's file sink, with one file for each bundle.

The steps count `rows_read`, `rows_rejected` and `rows_written` in Beam's metrics, under `liftline`.
"""

import argparse
import dataclasses
import os
import re
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, BinaryIO

import apache_beam as beam
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from apache_beam.io.filebasedsink import FileBasedSink
from apache_beam.io.filesystem import CompressionTypes
from apache_beam.metrics import Metrics
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.worker import statesampler

from liftline import progress, storage, threads
from liftline.artifacts import shards
from liftline.config.read_options import ReadOptions
from liftline.ingest import typed_copy
from liftline.ingest.preview import IdList, with_inferred_types
from liftline.ingest.splits import FileSplit, ReadPlan, SplitBatch, number_rows
from liftline.ingest.table import Table
from liftline.transforms.parallel import LargeElement, Redistribute, count_time, is_local, local_workers, timed

SPLIT_BYTES, MIN_SPLIT_BYTES = 128 << 20, 4 << 20
SPLITS_PER_WORKER = 6  # of a local run, whose bundles are even only if each has several
SEGMENT_BYTES = 32 << 20  # that are encoded at a time
READ_BACK_ROWS = 1 << 17
SINK_FILE = re.compile(r"part-\d+-of-\d+\.|_?beam-temp-")  # how the names of a sink's files and folders begin

ROWS_READ, ROWS_REJECTED = Metrics.counter("liftline", "rows_read"), Metrics.counter("liftline", "rows_rejected")
ROWS_WRITTEN = Metrics.counter("liftline", "rows_written")


class ReadTable(beam.PTransform):
    """Read files as Arrow record batches with some of their columns, and each row's file and row number.

    Columns come as the files store them, so those of CSV are text. Only numbers and dates that are not written as
    programs write them, such as 1.234,5 and 31/01/2026, are converted. A `Table` says itself which columns to convert.

    Args:
        data: A file, folder or glob, or a `Table`.
        columns: The columns to read.
        piece_bytes: A larger file is shared among workers. By default that is 128 MiB on a cluster, and suits
            the number of workers on this machine.
        optional: Other columns, which a batch has only if its file does.
        options: What the files leave open, such as their encoding.
    """

    def __init__(
        self,
        data: str | Table,
        columns: Sequence[str],
        piece_bytes: int | None = None,
        optional: Sequence[str] = (),
        options: ReadOptions | None = None,
    ) -> None:
        super().__init__()
        self._columns, self._optional = tuple(dict.fromkeys(columns)), tuple(optional)
        if not isinstance(data, Table):
            data = with_inferred_types(Table.from_path(str(data), options), self._columns)
        self._table, self._split_bytes = data, piece_bytes

    def expand(self, begin: beam.pvalue.PBegin) -> beam.PCollection:
        """Return the batches."""
        splits = _cut_files(begin, self._table.splits(self._columns, self._optional), self._split_bytes)
        read = beam.FlatMap(_read_split, self._columns, self._optional, is_local(begin.pipeline))
        return splits | "Read" >> read.with_output_types(LargeElement())


def read_passes(job: beam.Pipeline, table: Table, columns: Sequence[str]) -> tuple[beam.PCollection, ...]:
    """Read a table once for each of a transform's two passes, which is cheaper than having the runner keep the rows."""
    return tuple(job | f"Read {number}" >> ReadTable(table, columns) for number in (1, 2))


class ReadIds(beam.PTransform):
    """Read a list of ids as batches with the list's `column`. Ids may repeat."""

    def __init__(self, ids: IdList) -> None:
        super().__init__()
        self._ids = ids

    def expand(self, begin: beam.pvalue.PBegin) -> beam.PCollection:
        """Return the batches, with the first line of a file that has no header."""
        column = self._ids.column
        batches = begin | ReadTable(self._ids.table, [column])
        if not self._ids.headless:
            return batches
        first = begin | "First" >> beam.Create([pa.record_batch({column: [column]})])
        return (batches, first) | beam.Flatten()


@dataclasses.dataclass(frozen=True, order=True)
class CopiedSplit:
    """The parts of a typed copy that one split gave. They sort in the order of the table's rows."""

    file_number: int
    start: int
    paths: list[str]


class WriteTypedCopy(beam.PTransform):
    """Parse those of a table's files that declare no types, and write their rows to a folder.

    The arguments are those of `pipelines.ingest.ingest_table`.
    """

    def __init__(
        self, table: Table, columns: Sequence[str], folder: str, optional: Sequence[str], verbatim: Sequence[str]
    ) -> None:
        super().__init__()
        self._table, self._folder = table, folder
        self._columns, self._optional, self._verbatim = columns, optional, verbatim

    def expand(self, begin: beam.pvalue.PBegin) -> beam.PCollection:
        """Return a `CopiedSplit` for each split."""
        files = [split for split in self._table.splits(self._columns, self._optional) if not split.format.TYPED]
        arguments = self._columns, self._optional, is_local(begin.pipeline), self._folder, self._verbatim
        return _cut_files(begin, files, None) | "Copy" >> beam.Map(_copy_split, *arguments)


def _cut_files(begin: beam.pvalue.PBegin, files: Sequence[FileSplit], split_bytes: int | None) -> beam.PCollection:
    """Cut whole files into splits that know the numbers of their rows, and hand those to different workers."""
    size = split_bytes or _split_bytes(files, local_workers(begin.pipeline))
    # All have one plan, which is long for a wide table. So it stands in the pipeline's graph once.
    bare = [(file.file_number, dataclasses.replace(file, plan=ReadPlan())) for file in files]
    return (
        begin
        | beam.Create(bare, reshuffle=False)
        | "SpreadFiles" >> Redistribute()
        | "Cut" >> beam.FlatMap(_cut, files[0].plan, size)
        | "SpreadSpans" >> Redistribute()
        | "Count" >> beam.MapTuple(lambda _, split: (split.file_number, split.count_rows()))
        | "GatherFile" >> beam.GroupByKey()
        | "Number" >> beam.FlatMapTuple(lambda _, splits: map(_keyed, number_rows(splits)))
        | "SpreadSplits" >> Redistribute()
        | "Splits" >> beam.Values()
    )


def _split_bytes(files: Sequence[FileSplit], workers: int | None) -> int:
    """Return the size of a split for so many local workers. A lone one reads files whole, since cutting has a cost."""
    if workers is None:
        return SPLIT_BYTES
    total = sum(split.file.size for split in files)
    return 2**62 if workers == 1 else min(max(total // (workers * SPLITS_PER_WORKER), MIN_SPLIT_BYTES), SPLIT_BYTES)


def _cut(numbered: tuple[int, FileSplit], plan: ReadPlan, size: int) -> Iterator[tuple[str, FileSplit]]:
    return map(_keyed, dataclasses.replace(numbered[1], plan=plan).cut(size))


def _keyed(split: FileSplit) -> tuple[str, FileSplit]:
    return f"{split.file_number}/{split.span.start}", split


def _read_split(
    split: FileSplit, columns: Sequence[str], optional: Sequence[str], threaded: bool
) -> Iterator[pa.RecordBatch]:
    """Yield a split's typed batches while the next is read, and count their rows."""
    batches = split.read(columns, optional, threads.spare() if threaded else 0)
    for (batch, rejected), seconds in threads.prefetch(_timed_each(batches)):
        count_time(seconds)
        ROWS_READ.inc(len(batch))
        ROWS_REJECTED.inc(rejected)
        if len(batch):
            yield batch
            progress.advance(len(batch))


def _timed_each(batches: Iterator[SplitBatch]) -> Iterator[tuple[SplitBatch, float]]:
    while True:
        batch, seconds = timed(next, batches, None)
        if batch is None:
            return
        yield batch, seconds


def _copy_split(
    split: FileSplit,
    columns: Sequence[str],
    optional: Sequence[str],
    threaded: bool,
    folder: str,
    verbatim: Sequence[str],
) -> CopiedSplit:
    batches = _read_split(split, columns, optional, threaded)
    paths = typed_copy.write_parts(batches, folder, [*columns, *optional], verbatim)
    return CopiedSplit(split.file_number, split.span.start, paths)


class WriteParquet(beam.PTransform):
    """Write record batches as `part-*.parquet`.

    Args:
        folder: Where to write, on any of Beam's file systems.
    """

    def __init__(self, folder: str) -> None:
        super().__init__()
        self._folder = storage.absolute(folder)

    def expand(self, batches: beam.PCollection) -> beam.PCollection:
        """Return the files' paths."""
        return batches | beam.io.Write(_ShardSink(self._folder, ".parquet", _ParquetFile, batches.pipeline.options))


def read_back(
    paths: beam.PCollection, label: str, times: int, columns: Sequence[str] | None = None
) -> tuple[beam.PCollection, ...]:
    """Read the files of `WriteParquet` once for each of several passes, so that the runner need not keep the rows."""
    keyed = paths | f"Name {label}" >> beam.Map(lambda path: (path, None))
    return tuple(
        keyed
        | f"Spread {label} {number}" >> Redistribute()
        | f"Read {label} {number}" >> beam.FlatMap(_read_written, columns).with_output_types(LargeElement())
        for number in range(1, times + 1)
    )


def _read_written(keyed: tuple[str, None], columns: Sequence[str] | None) -> Iterator[pa.RecordBatch]:
    with storage.open_input(keyed[0]) as file:
        reader = pq.ParquetFile(file, pre_buffer=False)
        yield from reader.iter_batches(READ_BACK_ROWS, columns=columns, use_threads=False)


class WriteShards(beam.PTransform):
    """Write record batches as the trainer's shuffled shards, which `liftline.artifacts.prepared` describes."""

    def __init__(self, folder: str) -> None:
        super().__init__()
        self._folder = storage.absolute(folder)

    def expand(self, batches: beam.PCollection) -> beam.PCollection:
        """Return the files' paths."""
        return batches | beam.io.Write(_ShardSink(self._folder, ".arrow", _ShardFile, batches.pipeline.options))


class WriteOptions(PipelineOptions):
    """The pipeline option that lets a sink delete what an earlier attempt at the same job wrote."""

    @classmethod
    def _add_argparse_args(cls, parser: argparse.ArgumentParser) -> None:
        parser.add_argument(
            "--clear_earlier_attempts",
            action="store_true",
            help="The written folders are this job's own, so any other shards in them are from an earlier attempt.",
        )


class _ShardSink(FileBasedSink):
    """Beam's file sink for `folder/part-*`, mended so that a retried bundle neither loses nor doubles rows."""

    def __init__(
        self, folder: str, suffix: str, opener: Callable[[BinaryIO], "_BatchFile"], options: PipelineOptions
    ) -> None:
        self._folder, self._prefix, self._suffix = folder, storage.join(folder, "part"), suffix
        super().__init__(self._prefix, None, suffix, compression_type=CompressionTypes.UNCOMPRESSED, skip_if_empty=True)
        self._opener = opener
        self._clears = options.view_as(WriteOptions).clear_earlier_attempts

    def initialize_write(self) -> str:
        """Only name the temporary folder, so that a retry leaves no empty one."""
        name = f"beam-temp-{uuid.uuid4().hex}"
        if not storage.is_local(self._folder):
            return storage.join(self._folder, f"_{name}")  # hidden, since an abandoned upload can arrive after the job
        os.makedirs(self._folder, exist_ok=True)
        return storage.join(self._folder, name)

    def finalize_write(self, temporary: str, written: list[str], prepared: object) -> list[str]:
        """Rename the files, and return all their paths.

        Beam's own leaves failed bundles' files in a bucket, and when it is retried omits those that it had renamed.
        """
        list(super().finalize_write(temporary, written, prepared))
        storage.remove(temporary)
        # As Beam's documented template -SSSSS-of-NNNNN names them.
        paths = [f"{self._prefix}-{number:05}-of-{len(written):05}{self._suffix}" for number in range(len(written))]
        if self._clears:  # Flink may run a finished step again, and cut it into other bundles
            names = {name.partition("/")[0] for name in storage.sizes(self._folder) if SINK_FILE.match(name)}
            for stale in {storage.join(self._folder, name) for name in names} - set(paths):
                storage.remove(stale)
        return paths

    def open_writer(self, temporary: str, uid: str) -> Any:
        """Begin a bundle's file. Beam numbers the files by name, so a local bundle's begins with its own number."""
        bundle = statesampler.get_current_instruction_id() or ""
        return super().open_writer(temporary, f"{bundle}-{uid}" if bundle.isdecimal() else uid)

    def open(self, temp_path: str) -> "_BatchFile":
        return self._opener(super().open(temp_path))

    def write_record(self, file_handle: "_BatchFile", value: pa.RecordBatch) -> None:
        ROWS_WRITTEN.inc(len(value))
        file_handle.write(value)


class _BatchFile:
    """Gathers batches into segments, and encodes each on a thread while the next is made."""

    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        self._writer: Any = None
        self._batches: list[pa.RecordBatch] = []
        self._bytes = 0
        self._thread = ThreadPoolExecutor(1)
        self._writing = self._thread.submit(timed, lambda: None)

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
            count_time(self._writing.result()[1])
            self._writer.close()

    def _flush(self) -> None:
        segment = pa.Table.from_batches(self._batches)
        self._batches, self._bytes = [], 0
        count_time(self._writing.result()[1])
        self._writer = self._writer or self.new_writer(segment.schema)
        self._writing = self._thread.submit(timed, self.write_segment, self._writer, segment)


class _ParquetFile(_BatchFile):
    """Parquet that is quick to write: floats hardly compress, and only labels are worth a dictionary."""

    def new_writer(self, schema: pa.Schema) -> pq.ParquetWriter:
        labels = [field.name for field in schema if pa.types.is_dictionary(field.type)]
        codecs = {field.name: "none" if pa.types.is_floating(field.type) else "snappy" for field in schema}
        options = {"use_dictionary": labels, "compression": codecs, "write_batch_size": 1 << 16}
        return pq.ParquetWriter(self.file, schema, store_schema=False, **options)

    def write_segment(self, writer: pq.ParquetWriter, segment: pa.Table) -> None:
        writer.write_table(segment)


class _ShardFile(_BatchFile):
    """Arrow IPC in which each segment is shuffled and cut into its shuffle buckets."""

    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file)
        self._random = np.random.default_rng(0)

    def new_writer(self, schema: pa.Schema) -> pa.ipc.RecordBatchFileWriter:
        return pa.ipc.new_file(self.file, schema)

    def write_segment(self, writer: pa.ipc.RecordBatchFileWriter, segment: pa.Table) -> None:
        shards.write_segment(writer, segment, self._random)
