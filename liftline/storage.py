"""Files on any of Beam's file systems."""

import contextlib
import dataclasses
import glob
import os
import shutil
import tempfile
from collections.abc import Iterator
from typing import BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq
from apache_beam.io.filesystem import CompressionTypes
from apache_beam.io.filesystems import FileSystems

from liftline.errors import UsageError

join = FileSystems.join


@dataclasses.dataclass(frozen=True)
class File:
    name: str  # as the user knows it, for messages and outputs
    path: str
    size: int
    modified: float


def is_local(path: str) -> bool:
    return FileSystems.get_scheme(path) is None


def absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path)) if is_local(path) else path.rstrip("/")


def resolved(path: str) -> str:
    return os.path.realpath(path) if is_local(path) else path


def is_pattern(path: str) -> bool:
    return glob.escape(path) != path


def exists(path: str) -> bool:
    """Whether there is a file or a folder. On an object store a folder is only a prefix of its files."""
    if is_local(path):
        return os.path.lexists(path)
    return FileSystems.exists(path) or bool(_match(join(glob.escape(path), "**"), limit=1))


def find(data: str) -> list[File]:
    """The files that a file, folder or glob stands for, sorted, less hidden ones and markers like _SUCCESS."""
    data = os.path.expanduser(data)
    pattern = glob.escape(data) if exists(data) else data
    found = _match(join(pattern, "**")) + ([] if os.path.isdir(data) else _match(pattern))
    named = data.rstrip("/").split("/")
    visible = [
        file
        for file in found
        if not any(part.startswith((".", "_")) and part not in named for part in file.name.split("/"))
    ]
    if not visible:
        raise UsageError(f"No file matches {data!r}. Give a file, a folder with files, or a glob.")
    return sorted(visible, key=lambda file: file.name)


def open_input(path: str) -> pa.NativeFile:
    """The file's bytes as they are stored, with random access."""
    if is_local(path):
        return pa.OSFile(path)
    return pa.PythonFile(FileSystems.open(path, compression_type=CompressionTypes.UNCOMPRESSED), "r")


def read(path: str) -> bytes:
    with open_input(path) as file:
        return file.read()


def create(path: str) -> BinaryIO:
    return FileSystems.create(path, compression_type=CompressionTypes.UNCOMPRESSED)


def write(path: str, content: str | bytes) -> None:
    with create(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)


def read_parquet(path: str) -> pa.Table:
    """A file or folder of Liftline's own that fits in memory."""
    return pa.concat_tables(pq.read_table(pa.BufferReader(read(file.path))) for file in find(path))


def write_parquet(path: str, table: pa.Table) -> None:
    with create(path) as file:
        pq.write_table(table, file)


def remove(path: str) -> None:
    """Delete a file or a folder, if it is there."""
    if not is_local(path):
        if exists(path):
            FileSystems.delete([path, path + "/"] if FileSystems.exists(path) else [path + "/"])
    elif os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path)
    elif os.path.lexists(path):
        os.remove(path)


def remove_if_empty(folder: str) -> None:
    if os.path.isdir(folder) and not os.listdir(folder):
        os.rmdir(folder)


def move(source: str, target: str) -> None:
    """Rename a file or a folder; on an object store, file by file."""
    inside = [] if is_local(source) else [file.path for file in _match(join(glob.escape(source), "**"))]
    sources = inside or [source]
    FileSystems.rename(sources, [target + path.removeprefix(source) for path in sources])


@contextlib.contextmanager
def local_copy(folder: str) -> Iterator[str]:
    """A temporary copy for TensorFlow, which reads fewer file systems than Beam and takes paths as globs."""
    folder = absolute(folder)
    with tempfile.TemporaryDirectory() as copy:
        for file in _match(join(glob.escape(folder), "**")):
            write(copy + file.path.removeprefix(folder), read(file.path))
        yield copy


def _match(pattern: str, limit: int | None = None) -> list[File]:
    return [
        File(found.path, absolute(found.path), found.size_in_bytes, found.last_updated_in_seconds)
        for found in FileSystems.match([pattern], [limit])[0].metadata_list
    ]
