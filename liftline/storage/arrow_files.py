"""Liftline's own Parquet and Arrow files. A user's files go through `liftline.ingest` instead."""

import functools
import urllib.parse
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Protocol

import pyarrow as pa
import pyarrow.fs
import pyarrow.parquet as pq

from liftline.storage.files import concurrency, create, open_input, read
from liftline.storage.listing import files_under, find, is_file
from liftline.storage.paths import File, is_local
from liftline.threads import map_ahead

SAMPLED_ROW_GROUPS = 16
MAX_OPEN_FILES = 128
CONCURRENT_READS = 64
HELD_BYTES = 1 << 30  # remote files that fit in this are read whole, once


def read_parquet(path: str) -> pa.Table:
    """Read a Parquet file, or a folder of them, that fits in memory."""
    # Listing would load Beam's file systems, which a model in a user's own process must do without.
    paths = [path] if is_local(path) and is_file(path) else [file.path for file in find(path)]
    contents = map_ahead(read, paths, concurrency(path))
    return pa.concat_tables(pq.read_table(pa.BufferReader(content)) for content in contents)


def write_parquet(path: str, table: pa.Table) -> None:
    """Write a table as one Parquet file."""
    with create(path) as file:
        pq.write_table(table, file)


def sample_parquet(files: Sequence[File], columns: Sequence[str], rows: int) -> pa.RecordBatch:
    """Return about `rows` rows of Parquet files, from the starts of row groups spread evenly over them."""
    parts, chosen = [], files[:: len(files) // SAMPLED_ROW_GROUPS + 1]
    for file in chosen:
        with open_input(file.path, file.size) as raw:
            reader = pq.ParquetFile(raw, pre_buffer=False)
            groups = range(0, reader.num_row_groups, reader.num_row_groups * len(chosen) // SAMPLED_ROW_GROUPS + 1)
            size = rows // (len(chosen) * len(groups)) + 1
            parts += [batch for group in groups for batch in islice(reader.iter_batches(size, [group], columns), 1)]
    return pa.concat_batches(parts)


class BatchFiles(Protocol):
    """Random access to the record batches of Arrow IPC files, such as the trainer's shards.

    Attributes:
        counts: The number of batches in each file.
    """

    counts: list[int]

    def read(self, places: Sequence[tuple[int, int]]) -> Iterator[pa.RecordBatch]:
        """Yield the batches at these places: the number of a file, and that of a batch in it."""


def batch_files(folders: Sequence[str]) -> BatchFiles:
    """Open the Arrow IPC files in some folders, folder by folder and in order of name."""
    return LocalBatchFiles(folders) if is_local(folders[0]) else RemoteBatchFiles(folders)


class LocalBatchFiles:
    """`BatchFiles` on a disk, of which only so many are open at a time."""

    def __init__(self, folders: Sequence[str]) -> None:
        self._paths = [file.path for folder in folders for file in files_under(folder)]
        self.counts = [_open_ipc(path).num_record_batches for path in self._paths]
        self._open = functools.lru_cache(MAX_OPEN_FILES)(_open_ipc)

    def read(self, places: Sequence[tuple[int, int]]) -> Iterator[pa.RecordBatch]:
        """Yield the batches at these places, one by one."""
        return (self._open(self._paths[file]).get_batch(batch) for file, batch in places)


def _open_ipc(path: str) -> pa.ipc.RecordBatchFileReader:
    return pa.ipc.open_file(open_input(path))


class RemoteBatchFiles:
    """`BatchFiles` in an object store. A batch is small and a request slow, so many are made at once.

    This alone goes through Arrow's file systems, whose requests leave the GIL to the training loop.
    """

    def __init__(self, folders: Sequence[str]) -> None:
        files = []
        for folder in folders:
            system, path = pyarrow.fs.FileSystem.from_uri(urllib.parse.quote(folder, safe=":/"))
            entries = system.get_file_info(pyarrow.fs.FileSelector(path))
            files += sorted((entry for entry in entries if entry.is_file), key=lambda entry: entry.path)
        fits_in_memory = sum(file.size for file in files) <= HELD_BYTES

        def open_reader(info: pyarrow.fs.FileInfo) -> pa.ipc.RecordBatchFileReader:
            file = system.open_input_file(info.path)
            return pa.ipc.open_file(file.read_buffer() if fits_in_memory else file)

        self._threads = ThreadPoolExecutor(CONCURRENT_READS)
        self._readers = list(self._threads.map(open_reader, files))
        self.counts = [reader.num_record_batches for reader in self._readers]

    def read(self, places: Sequence[tuple[int, int]]) -> Iterator[pa.RecordBatch]:
        """Yield the batches at these places, in order, while threads fetch the next ones."""
        for start in range(0, len(places), 4 * CONCURRENT_READS):
            window = places[start : start + 4 * CONCURRENT_READS]
            yield from self._threads.map(lambda place: self._readers[place[0]].get_batch(place[1]), window)
