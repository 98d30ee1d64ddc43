"""Overlap work with its consumer. Arrow, NumPy and TensorFlow release the GIL, so one thread is a real gain."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import pyarrow as pa

MOST_THREADS = 8  # each holds a batch, and past this many the GIL is the limit

T = TypeVar("T")


def count() -> int:
    """How many threads to compute on. OMP_NUM_THREADS lowers it."""
    return int(min(pa.cpu_count(), MOST_THREADS))


def prefetch(items: Iterable[T]) -> Iterator[T]:
    """Yield `items`, none of them None, while a thread makes the next one."""
    iterator = iter(items)
    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(next, iterator, None)
        while (item := coming.result()) is not None:
            coming = thread.submit(next, iterator, None)
            yield item
