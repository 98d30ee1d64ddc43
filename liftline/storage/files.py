"""Read, write, copy, move and delete files, wherever they are."""

import contextlib
import errno
import fcntl
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import BinaryIO

import pyarrow as pa

from liftline.storage.listing import exists, files_under, sizes
from liftline.storage.paths import absolute, is_local, join
from liftline.storage.ranges import CONCURRENT_REQUESTS
from liftline.threads import map_ahead

COPY_BUFFER_BYTES = 1 << 24
CONCURRENT_COPIES = 8  # each holds a buffer


def opened_with(beam_args: Sequence[str], offline: bool = False) -> contextlib.AbstractContextManager[None]:
    """Let the file systems see Beam's options, such as S3's keys, before there is a pipeline to hand them over.

    If `offline`, as in a dry run, any access to a remote file during the block raises `Offline`.
    """
    from liftline.storage import beam_filesystems

    return beam_filesystems.opened_with(beam_args, offline)


def open_input(path: str, size: int | None = None) -> pa.NativeFile:
    """Open a file for random access to its bytes as they are stored. Its `size`, if known, saves a request."""
    if is_local(path):
        return pa.OSFile(path)
    from liftline.storage import beam_filesystems

    return beam_filesystems.open_input(path, size)


def read_ranges(ranges: Sequence[tuple[str, int, int]]) -> Iterator[pa.Buffer]:
    """Yield the bytes of each path from a start up to a stop. Remote ones take one request each, many at a time."""

    def read_range(place: tuple[str, int, int]) -> pa.Buffer:
        path, start, stop = place
        with open_input(path, stop) as file:  # as if it ended there, so that nothing is read ahead
            file.seek(start)
            return file.read_buffer(stop - start)

    return map_ahead(read_range, ranges, concurrency(ranges[0][0]) if ranges else 0)


def concurrency(path: str) -> int:
    """Return how many threads should share many small reads of files like this one: none on a disk."""
    return 0 if is_local(path) else CONCURRENT_REQUESTS


def read(path: str) -> bytes:
    """Return a file's content, or raise `FileNotFoundError`."""
    if is_local(path):
        with open_input(path) as file:
            return file.read()
    from liftline.storage import beam_filesystems

    return beam_filesystems.read(path)


def create(path: str) -> BinaryIO:
    """Open a file for writing, and make any folders above it."""
    if is_local(path):
        _make_parent(path)
        return open(path, "wb")
    from liftline.storage import beam_filesystems

    return beam_filesystems.create(path)


def write(path: str, content: str | bytes) -> None:
    """Write a whole file, with text in UTF-8."""
    with create(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)


def replace(path: str, content: str | bytes) -> None:
    """Write a file atomically: a reader finds the old content or the new, whole. An object store always writes so."""
    if not is_local(path):
        write(path, content)
        return
    folder, name = os.path.split(path)
    temporary = os.path.join(folder, f".{name}-{uuid.uuid4().hex}")
    try:
        write(temporary, content)
        sync(temporary)
        os.replace(temporary, path)
    finally:
        remove(temporary)


def revise(path: str, change: Callable[[str], str | None]) -> None:
    """Replace a small file's text with `change(text)`, unless that is None, with no other writer in between.

    A local folder's lock dies with its process, and gs:// has conditional writes. Other stores give no such promise.
    """
    if path.startswith("gs://"):
        from liftline.storage import beam_filesystems

        beam_filesystems.revise_in_gcs(path, change)
        return
    with contextlib.ExitStack() as held:
        if is_local(path):
            held.callback(os.close, folder := os.open(os.path.dirname(path), os.O_RDONLY))
            fcntl.flock(folder, fcntl.LOCK_EX)
        if (text := change(read(path).decode(errors="replace") if exists(path) else "")) is not None:
            replace(path, text)


def sync(path: str) -> None:
    """Put a local file, or a folder's files, on the disk, so that they outlast a power cut."""
    if is_local(path):
        for inner in [file.path for file in files_under(path)] if os.path.isdir(path) else [path]:
            with open(inner, "rb") as file:
                os.fsync(file.fileno())


def remove(path: str) -> None:
    """Delete a file or a folder, if it is there. A symbolic link is deleted, and not what it leads to.

    Another process may be deleting it too, as when two nightly runs prune the same old night.
    """
    if not is_local(path):
        from liftline.storage import beam_filesystems

        beam_filesystems.remove(path)
        return
    while os.path.lexists(path):
        with contextlib.suppress(FileNotFoundError):
            if os.path.isdir(path) and not os.path.islink(path):
                shutil.rmtree(path)
            else:
                os.remove(path)


def remove_if_empty(folder: str) -> None:
    """Delete a local folder that holds nothing, unless another process deletes or fills it first."""
    try:
        if os.path.isdir(folder) and not os.path.islink(folder) and not os.listdir(folder):
            os.rmdir(folder)
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTEMPTY):
            raise


def move(source: str, target: str) -> None:
    """Rename a file or a folder within one file system. On an object store that goes file by file."""
    if is_local(source):
        _make_parent(target)
        os.rename(source, target)
    else:
        from liftline.storage import beam_filesystems

        beam_filesystems.move(source, target)


def copy_file(source: str, target: str) -> None:
    """Copy a file, between any two file systems."""
    with open_input(source) as reader, create(target) as writer:
        shutil.copyfileobj(reader, writer, COPY_BUFFER_BYTES)


def copy_folder(source: str, target: str) -> None:
    """Copy every file below a folder, between any two file systems."""
    threads = min(max(concurrency(source), concurrency(target)), CONCURRENT_COPIES)
    for _ in map_ahead(lambda name: copy_file(join(source, name), join(target, name)), sizes(source), threads):
        pass


@contextlib.contextmanager
def local_copy(folder: str) -> Iterator[str]:
    """Yield a temporary copy of a folder for TensorFlow, which has fewer file systems and takes paths as globs."""
    with tempfile.TemporaryDirectory() as copy:
        copy_folder(absolute(folder), copy)
        yield copy


@contextlib.contextmanager
def written_locally(folder: str) -> Iterator[str]:
    """Yield a local folder for TensorFlow to write in, whose files then go to `folder`."""
    if is_local(folder):
        yield folder
        return
    with tempfile.TemporaryDirectory() as local:
        yield local
        copy_folder(local, folder)


def _make_parent(path: str) -> None:
    if parent := os.path.dirname(path):
        os.makedirs(parent, exist_ok=True)
