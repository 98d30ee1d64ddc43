"""Read a remote object in few requests, and few of its bytes twice.

A request to an object store takes tens of milliseconds whatever its size. Beam's readers keep one buffer and refill it
after every seek, which suits text but fetches a columnar file several times over.
"""

import bisect
import dataclasses
import io
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import pyarrow as pa

from liftline.threads import map_ahead

CONCURRENT_REQUESTS = 32
MIN_WINDOW_BYTES, MAX_WINDOW_BYTES = 1 << 16, 1 << 22  # the least is what Arrow reads of a Parquet file's end
MAX_REQUEST_BYTES = 16 << 20  # into which neighbouring ranges are joined
MAX_GAP_BYTES = 1 << 14  # that is fetched in vain to save a request

Fetch = Callable[[int, int], bytes]  # gives the bytes from a start up to a stop


class ByteRange(NamedTuple):
    """Some bytes of a file, and how many of them to fetch at a time."""

    start: int
    stop: int
    window: int


class RemoteInput(pa.PythonFile):
    """A `RangeReader` as a file for Arrow."""

    def __init__(self, reader: "RangeReader", _mode: str) -> None:
        self.reader = reader


def read_ahead(file: pa.NativeFile, ranges: Iterable[ByteRange]) -> None:
    """Announce the ranges of a file that will be read next, each from its start, in place of any earlier ones.

    A local file needs no notice.
    """
    if isinstance(file, RemoteInput):
        file.reader.read_ahead(ranges)


@dataclasses.dataclass
class _Buffer:
    """The part of a range that was fetched last."""

    start: int
    stop: int
    window: int  # the least to fetch at a time
    offset: int = -1
    data: bytes | memoryview = b""


class RangeReader(io.RawIOBase):
    """A seekable file of `size` bytes, with a buffer for each announced range and one for all other reads."""

    def __init__(self, fetch: Fetch, size: int) -> None:
        self._fetch, self._size, self._position = fetch, size, 0
        self._announced: list[_Buffer] = []
        self._other = _Buffer(0, size, MIN_WINDOW_BYTES)

    def read_ahead(self, ranges: Iterable[ByteRange]) -> None:
        """Fetch the first windows of all the ranges at once."""
        within = ((start, min(stop, self._size), window) for start, stop, window in sorted(ranges))
        self._announced = [
            _Buffer(start, stop, min(window, stop - start)) for start, stop, window in within if 0 <= start < stop
        ]
        for _ in map_ahead(self._fill, _neighbours(self._announced), CONCURRENT_REQUESTS):
            pass

    def _fill(self, buffers: Sequence[_Buffer]) -> None:
        start = buffers[0].start
        data = memoryview(self._fetch(start, buffers[-1].start + buffers[-1].window))
        for buffer in buffers:
            buffer.offset, buffer.data = buffer.start, data[buffer.start - start :][: buffer.window]

    def read(self, size: int | None = -1) -> bytes:
        """Return the next `size` bytes, or fewer at the end of the file."""
        stop = self._size if size is None or size < 0 else min(self._position + size, self._size)
        parts = []
        while self._position < stop and (part := self._read_some(stop)):
            parts.append(part)
            self._position += len(part)
        return b"".join(parts)

    def _read_some(self, stop: int) -> bytes | memoryview:
        position = self._position
        index = bisect.bisect_right(self._announced, position, key=lambda buffer: buffer.start)
        buffer = self._announced[index - 1] if index and position < self._announced[index - 1].stop else self._other
        if not 0 <= position - buffer.offset < len(buffer.data):
            if buffer is self._other:  # it reads further ahead for as long as the reads follow each other
                follows = position == buffer.offset + len(buffer.data)
                buffer.window = min(4 * buffer.window, MAX_WINDOW_BYTES) if follows else MIN_WINDOW_BYTES
            buffer.data = self._fetch(position, min(max(stop, position + buffer.window), buffer.stop))
            buffer.offset = position
        return buffer.data[position - buffer.offset : stop - buffer.offset]

    def readinto(self, target: memoryview) -> int:  # type: ignore[override]
        """Fill `target`, and return the number of bytes read."""
        data = self.read(len(target))
        target[: len(data)] = data
        return len(data)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        """Move to a position, and return it. Nothing is fetched."""
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readable(self) -> bool:
        """Return True."""
        return True

    def seekable(self) -> bool:
        """Return True."""
        return True


def _neighbours(buffers: Iterable[_Buffer]) -> list[list[_Buffer]]:
    """Group sorted buffers whose first windows one request can fetch."""
    groups: list[list[_Buffer]] = []
    for buffer in buffers:
        is_near = groups and buffer.start - groups[-1][-1].start - groups[-1][-1].window <= MAX_GAP_BYTES
        if is_near and buffer.start + buffer.window - groups[-1][0].start <= MAX_REQUEST_BYTES:
            groups[-1].append(buffer)
        else:
            groups.append([buffer])
    return groups
