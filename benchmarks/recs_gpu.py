"""What predicts recommendation's speed on a GPU, measured by running its GPU path on TensorFlow's CPU device.

A GPU gains if few bytes are copied to it, each launched operation has much work, and every operation has a GPU kernel.
"""

import collections
import contextlib
from collections.abc import Callable, Iterator
from unittest import mock

import numpy as np
import tensorflow as tf
from tensorflow.python.framework import constant_op, kernels, op_callbacks

import liftline
from liftline import devices
from liftline.stats.ranking import csr
from liftline.stats.ranking.interactions import Interactions
from liftline.stats.ranking.topk import TopKIndex
from liftline.trainer.recs import gpu, gradients
from liftline.trainer.recs.als import WMF
from liftline.trainer.recs.logistic import ExposureMF

USERS, ITEMS, CLICKS, LISTED_USERS, K = 20_000, 20_000, 1_000_000, 4096, 50
used_operations: set[str] = set()


class CountedBackend(gpu.TensorBackend):
    """Converts in Python the arrays that TensorFlow would convert in compiled code, where they are not counted."""

    def take(self, table: tf.Tensor, rows: np.ndarray) -> tf.Tensor:
        return super().take(table, tf.constant(rows))

    def add_at(self, matrix: tf.Tensor, places: np.ndarray, values: np.ndarray) -> tf.Tensor:
        tf.constant(np.c_[places, places])  # as large as the rows and columns that it sends
        return super().add_at(matrix, places, tf.constant(values))


@contextlib.contextmanager
def counted() -> Iterator[collections.Counter]:
    """Count the `bytes` that go from NumPy to TensorFlow, and the `calls` that Python makes to it, on one thread."""
    counts, convert = collections.Counter(), constant_op.convert_to_eager_tensor

    def converting(value: object, *arguments: object, **options: object) -> object:
        counts["bytes"] += getattr(value, "nbytes", 0)
        return convert(value, *arguments, **options)

    def calling(kind: str | bytes, *_: object, graph: object = None, **__: object) -> None:
        used_operations.add(tf.compat.as_str(kind))
        counts["calls"] += graph is None

    class SameThread(contextlib.nullcontext):  # Callbacks are local to a thread.
        def __enter__(self) -> object:
            return mock.Mock(map=map)

    op_callbacks.add_op_callback(calling)
    with (
        mock.patch.object(gradients, "_shared_tensor", tf.constant),
        mock.patch.object(constant_op, "convert_to_eager_tensor", converting),
        mock.patch("liftline.trainer.recs.cpu.ThreadPoolExecutor", SameThread),
        mock.patch("liftline.stats.ranking.topk.ThreadPoolExecutor", SameThread),
    ):
        yield counts
    op_callbacks.remove_op_callback(calling)


def report(work: str, run: Callable[[int], object], fewer: int, more: int) -> None:
    """Print what one more unit of work adds."""
    with counted() as first:
        run(fewer)
    with counted() as second:
        run(more)
    megabytes, calls = ((second[name] - first[name]) / (more - fewer) for name in ("bytes", "calls"))
    print(f"| {work} | {megabytes / 1e6:.3f} | {calls:.0f} |")


def main() -> None:
    """Print the copies and calls for each kind of work, the traces, and the operations without a GPU kernel."""
    table = liftline.simulate.clicks(USERS, ITEMS, CLICKS).table
    log = Interactions(csr.from_pairs(table["user"], table["item"], (USERS, ITEMS)))
    fit, backend = WMF(sweeps=2).fit(log), CountedBackend(devices.CPU)
    print(f"{CLICKS:,} clicks, {USERS:,} users, {ITEMS:,} items\n\n| Work | MB to the device | Calls |\n|---|---|---|")
    with mock.patch.object(gpu, "choose_backend", lambda *_: backend):
        report("a step of exposure-mf", lambda steps: ExposureMF(steps=steps, tolerance=0).fit(log), 10, 20)
        report("a sweep of wmf", lambda sweeps: WMF(sweeps=sweeps, tolerance=0).fit(log), 1, 2)
    index = TopKIndex(fit.items, backend=backend)

    def make_lists(blocks: int) -> None:
        index.top(fit.users[: blocks * LISTED_USERS], K, log.pairs[: blocks * LISTED_USERS])

    report(f"lists of {LISTED_USERS:,} users", make_lists, 1, 2)
    missing = [
        kind
        for kind in sorted(used_operations)
        if (found := {each.device_type for each in kernels.get_registered_kernels_for_op(kind).kernel})
        and not found & {"GPU", "DEFAULT"}
    ]
    print(f"\nGraphs traced: {gradients._compiled.cache_info().misses}")
    if tf.test.is_built_with_cuda():
        print(f"Of {len(used_operations)} operations, these have no GPU kernel: {missing}")


if __name__ == "__main__":
    main()
