"""Keep a runner's cores busy with large elements.

Elements here are Arrow batches of several MiB, where Beam expects small rows. `Redistribute` hands them to different
workers: a cluster's, or the `direct` runner's processes. A local worker that has several cores to itself uses them
through the threads of `MapBatches`, since Arrow and NumPy release the GIL.

Each step that does real work counts its `milliseconds` in Beam's metrics, under `liftline`.
"""

import collections
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import apache_beam as beam
import pyarrow as pa
from apache_beam.metrics import Metrics
from apache_beam.options.pipeline_options import DirectOptions, GoogleCloudOptions, PipelineOptions
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from apache_beam.transforms.window import GlobalWindows
from apache_beam.typehints.typehints import AnyTypeConstraint

from liftline import threads

ASSUMED_ELEMENT_BYTES = 1 << 20
MILLISECONDS = Metrics.counter("liftline", "milliseconds")

T = TypeVar("T")

_DEFAULT_CODER = beam.coders.FastPrimitivesCoder()


def is_local(pipeline: beam.Pipeline) -> bool:
    """Return whether the pipeline runs on this machine. On a cluster the runner keeps the cores busy, not threads."""
    return isinstance(pipeline.runner, FnApiRunner)


def local_workers(pipeline: beam.Pipeline) -> int | None:
    """Return the number of a local pipeline's workers, or None on a cluster."""
    if not is_local(pipeline):
        return None
    return int(pipeline.options.view_as(DirectOptions).direct_num_workers or pa.cpu_count())


def timed(function: Callable[..., T], *arguments: Any) -> tuple[T, float]:
    """Return a call's result and its seconds. Only a step's own thread can count those, with `count_time`."""
    started = time.perf_counter()
    return function(*arguments), time.perf_counter() - started


def count_time(seconds: float) -> None:
    """Add to the current step's `milliseconds`."""
    MILLISECONDS.inc(round(1000 * seconds))


def worker_accelerator(options: PipelineOptions) -> str | None:
    """Return the GPUs that Dataflow's service option `worker_accelerator` gives each worker, if any."""
    given = options.view_as(GoogleCloudOptions).dataflow_service_options or []
    return next((option.partition("=")[2] for option in given if option.startswith("worker_accelerator=")), None)


class LargeElement(AnyTypeConstraint):
    """The type hint for large elements of any kind. Beam would pickle a sample of them only to count their bytes."""


class _LargeElementCoder(beam.coders.Coder):
    """Beam's default coder, with a free estimate of an element's size."""

    def encode(self, value: Any) -> bytes:
        return bytes(_DEFAULT_CODER.encode(value))

    def decode(self, encoded: bytes) -> Any:
        return _DEFAULT_CODER.decode(encoded)

    def estimate_size(self, value: Any) -> int:
        return int(value.get_total_buffer_size()) if isinstance(value, pa.RecordBatch) else ASSUMED_ELEMENT_BYTES


beam.coders.registry.register_coder(LargeElement, _LargeElementCoder)


class Redistribute(beam.PTransform):
    """Hand keyed elements to different workers. Unlike Reshuffle, it keeps a local run's order repeatable."""

    def expand(self, keyed: beam.PCollection) -> beam.PCollection:
        """Return the same pairs of key and value."""
        return keyed | beam.GroupByKey() | beam.FlatMapTuple(lambda key, group: [(key, value) for value in group])


class MapBatches(beam.PTransform):
    """`beam.Map` for large elements, on several threads where that helps.

    It keeps the elements' order but not their timestamps, and drops any result that is None.
    """

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        super().__init__()
        self._function, self._arguments = function, arguments

    def default_label(self) -> str:
        """Name the step after its function."""
        return f"Map({self._function.__qualname__})"

    def expand(self, batches: beam.PCollection) -> beam.PCollection:
        """Return `function(batch, *arguments)` for each batch. An argument may be a side input."""
        threaded = is_local(batches.pipeline) and batches.windowing.is_default()
        step = beam.ParDo(_MapAheadFn(self._function, threaded), *self._arguments)
        return batches | "Each" >> step.with_output_types(LargeElement())


class _MapAheadFn(beam.DoFn):
    """Emits each result once every spare thread has been handed a later element."""

    def __init__(self, function: Callable[..., Any], threaded: bool) -> None:
        self._function, self._threaded = function, threaded

    def setup(self) -> None:
        self._ahead = threads.spare() if self._threaded else 0
        self._threads = ThreadPoolExecutor(max(self._ahead, 1))

    def start_bundle(self) -> None:
        self._pending: collections.deque[Future[Any]] = collections.deque()

    def process(self, batch: Any, *arguments: Any) -> Iterator[Any]:
        self._pending.append(self._threads.submit(timed, self._function, batch, *arguments))
        if len(self._pending) > self._ahead:
            yield from self._oldest_result()

    def finish_bundle(self) -> Iterator[Any]:
        while self._pending:
            yield from map(GlobalWindows.windowed_value, self._oldest_result())

    def teardown(self) -> None:
        # After a failure, threads must not go on writing into a draft that is being removed.
        self._threads.shutdown(cancel_futures=True)

    def _oldest_result(self) -> list[Any]:
        result, seconds = self._pending.popleft().result()
        count_time(seconds)
        return [] if result is None else [result]
