"""Overlap work with its consumer. Arrow, NumPy and TensorFlow release the GIL, so threads are a real gain."""

import collections
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import pyarrow as pa

MAX_THREADS = 8  # each holds a batch, and past this many the GIL is the limit

T = TypeVar("T")
R = TypeVar("R")


def count() -> int:
    """Return how many threads to compute on. OMP_NUM_THREADS lowers it."""
    return int(min(pa.cpu_count(), MAX_THREADS))


def spare() -> int:
    """Return how many threads should work ahead of their consumer: none where there is only one core to share."""
    return count() if count() > 1 else 0


def prefetch(items: Iterable[T]) -> Iterator[T]:
    """Yield `items`, none of them None, while a thread makes the next one."""
    iterator = iter(items)
    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(next, iterator, None)
        while (item := coming.result()) is not None:
            coming = thread.submit(next, iterator, None)
            yield item


def map_ahead(function: Callable[[T], R], items: Iterable[T], threads: int) -> Iterator[R]:
    """Yield `function(item)` in order, while `threads` threads work on the next items. With 0, this is `map`."""
    if not threads:
        yield from map(function, items)
        return
    pending: collections.deque[Future[R]] = collections.deque()
    with ThreadPoolExecutor(threads) as pool:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
