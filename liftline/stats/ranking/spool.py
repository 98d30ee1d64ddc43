"""Large arrays, such as those with an entry for each pair of a log, which need not fit in memory.

A long one lies in an unnamed temporary file, which is mapped into memory. It is a NumPy array like any other, so the
same code serves every size of log. That code walks it in blocks, and calls `release` on the way.
"""

import mmap
import tempfile
from collections.abc import Iterable, Iterator
from typing import IO

import numpy as np

MAX_HELD_BYTES = 64 << 20  # of one array. A longer one goes to a file.
BLOCK_ENTRIES = 1 << 20


class Spool:
    """A one-dimensional array that is being written, piece by piece. It has the type of its first piece."""

    def __init__(self) -> None:
        self._held: list[np.ndarray] = []
        self._file: IO[bytes] | None = None
        self._dtype: np.dtype | None = None
        self.length = 0

    def append(self, piece: np.ndarray) -> None:
        """Add entries at the end."""
        self._dtype = piece.dtype if self._dtype is None else self._dtype
        self._held.append(np.ascontiguousarray(piece, self._dtype))
        self.length += len(piece)
        if self.length * self._dtype.itemsize > MAX_HELD_BYTES:
            self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115 (`finish` closes it)
            self._file.writelines(held.data for held in self._held)
            self._held.clear()

    def finish(self) -> np.ndarray:
        """Return the whole array. Any file is deleted once nothing refers to that."""
        if self._file is None:
            held, self._held = self._held, []
            return held[0] if len(held) == 1 else np.concatenate(held)
        with self._file:
            self._file.flush()
            return np.ndarray(self.length, self._dtype, mmap.mmap(self._file.fileno(), 0))


def concatenate(pieces: Iterable[np.ndarray]) -> np.ndarray:
    """Return at least one piece end to end, without holding them all."""
    whole = Spool()
    for piece in pieces:
        whole.append(piece)
    return whole.finish()


def blocks(length: int) -> Iterator[slice]:
    """Cut an array of this length into blocks. There is at least one."""
    return (slice(start, min(start + BLOCK_ENTRIES, length)) for start in range(0, length or 1, BLOCK_ENTRIES))


def is_finite(array: np.ndarray) -> bool:
    """Return whether all entries of an array of any shape are finite, without holding them all."""
    entries = array.ravel(order="K")
    for block in blocks(len(entries)):
        if not np.isfinite(entries[block]).all():
            return False
        release(entries)
    return True


def release(*arrays: np.ndarray) -> None:
    """Hand the pages of mapped arrays back to the system's file cache. They return when they are next read."""
    for array in arrays:
        owner: object = array
        while isinstance(owner, np.ndarray):
            owner = owner.base
        if isinstance(owner, mmap.mmap):
            owner.madvise(mmap.MADV_DONTNEED)
