"""The threads on which recommendation computes. They run large NumPy calls, which release the GIL."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import pyarrow as pa
import threadpoolctl

MAX_THREADS = 12  # ALS and top-K search hold the GIL for about a tenth of their time, so more would wait for it

T = TypeVar("T")
R = TypeVar("R")

_BLAS = threadpoolctl.ThreadpoolController().select(user_api="blas")
_blas_lock = threading.Lock()
_blas_limit = contextlib.ExitStack()
_blas_holders: list[None] = []


def thread_count() -> int:
    """Return how many threads to compute on. OMP_NUM_THREADS lowers it."""
    return int(min(pa.cpu_count(), MAX_THREADS))


def in_parallel(function: Callable[[T], R], tasks: Sequence[T]) -> list[R]:
    """Return `function(task)` for each task, computed on all cores."""
    with one_blas_thread():
        if len(tasks) == 1:
            return [function(tasks[0])]
        with ThreadPoolExecutor(thread_count()) as pool:
            return list(pool.map(function, tasks))


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    """Keep BLAS from starting threads within the block. They would compete with ours, and spin after each product.

    The limit holds for the whole process, so it is lifted when the last thread leaves such a block.
    """
    with _blas_lock:
        if not _blas_holders:
            _blas_limit.enter_context(_BLAS.limit(limits=1))
        _blas_holders.append(None)
    try:
        yield
    finally:
        with _blas_lock:
            _blas_holders.pop()
            if not _blas_holders:
                _blas_limit.close()
