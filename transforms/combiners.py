"""Add up summaries on Beam. Each batch gives a summary that has `+`, as `liftline.aggregates` describes.

A partial sum can be hundreds of MB. Runners copy an element many times on its way through a shuffle, and Flink limits
its size. So each bundle adds up its own summaries and parks a large sum in a file, and only the file's path is
shuffled. Files are written and read in DoFns; the CombineFn between them only adds. Where there are
several workers, the files are added up in two rounds, so that no worker reads more than the square root of them.
"""

import argparse
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.transforms.window import GlobalWindows
from apache_beam.utils.windowed_value import WindowedValue

from liftline.aggregates import Mergeable, add
from liftline.artifacts import codec, parking
from liftline.transforms.parallel import LargeElement, MapBatches, Redistribute, local_workers

MAX_SHUFFLED_BYTES = 2000
MIN_FILES_PER_MERGE = 4


class SumOptions(PipelineOptions):
    """The pipeline option that lets large sums travel as files. Without it they are shuffled."""

    @classmethod
    def _add_argparse_args(cls, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("--partial_sums_folder", help="Where workers hand large partial sums to each other.")


class Summarise(beam.PTransform):
    """Compute `summary(batch, *arguments)` for every batch, and add the results up."""

    def __init__(self, summary: Callable[..., Any], *arguments: Any) -> None:
        super().__init__()
        self._summary, self._arguments = summary, arguments

    def default_label(self) -> str:
        """Name the step after its function."""
        return f"Summarise({self._summary.__qualname__})"

    def expand(self, batches: beam.PCollection) -> beam.PCollection:
        """Return one element: the sum, or None if there are no batches."""
        return batches | "Batch" >> MapBatches(self._summary, *self._arguments) | SumGlobally()


class SumGlobally(beam.PTransform):
    """Add up all the summaries of a collection."""

    def expand(self, summaries: beam.PCollection) -> beam.PCollection:
        """Return one element: the sum, or None if the collection is empty."""
        folder = summaries.pipeline.options.view_as(SumOptions).partial_sums_folder
        partial = summaries | _ParkSums(folder)
        if folder and local_workers(summaries.pipeline) != 1:
            groups = partial | "Group" >> beam.FlatMap(_group_parked) | Redistribute() | beam.Values()
            merged = groups | "Merge" >> beam.Map(_fetch_total).with_output_types(LargeElement())
            partial = merged | "Again" >> _ParkSums(folder)
        return partial | "Fetch" >> beam.Map(_fetch_total).with_output_types(LargeElement())


class _ParkSums(beam.PTransform):
    """Add up each bundle's summaries, and give one `_PartialSum` for all bundles, or None."""

    def __init__(self, folder: str | None) -> None:
        super().__init__()
        self._folder = folder

    def expand(self, summaries: beam.PCollection) -> beam.PCollection:
        by_bundle = summaries | "Bundle" >> beam.ParDo(_SumBundleFn(self._folder)).with_output_types(LargeElement())
        return by_bundle | beam.CombineGlobally(AddFn())


def sum_collections(*summaries: beam.PCollection) -> beam.PCollection:
    """Return the sum of several collections. Each is added up first, so that the runner holds little at their join."""
    sums = [part | f"Add part {number}" >> SumGlobally() for number, part in enumerate(summaries)]
    return sums | "Parts" >> beam.Flatten() | "Add parts" >> SumGlobally()


class AddFn(beam.CombineFn):
    """Combines elements with `add`, for which None is zero."""

    def create_accumulator(self) -> Any:
        """Return zero."""
        return None

    def add_input(self, total: Any, summary: Any) -> Any:
        """Return the sum of the two."""
        return add(total, summary)

    def merge_accumulators(self, totals: Iterable[Any]) -> Any:
        """Return the sum of all."""
        return functools.reduce(add, totals, None)

    def extract_output(self, total: Any) -> Any:
        """Return the sum as it is."""
        return total


@dataclasses.dataclass(frozen=True)
class _PartialSum(Mergeable):
    """The sum of `inline` and of the contents of the `parked` files."""

    inline: Any = None
    parked: tuple[str, ...] = ()


class _SumBundleFn(beam.DoFn):
    """Emits the `_PartialSum` of each bundle. A retry parks another file, and only one path is ever heard of."""

    def __init__(self, folder: str | None) -> None:
        self._folder = folder

    def start_bundle(self) -> None:
        self._total: Any = None

    def process(self, summary: Any) -> None:
        self._total = add(self._total, summary)

    def finish_bundle(self) -> Iterator[WindowedValue]:
        total, self._total = self._total, None
        if total is not None:
            yield GlobalWindows.windowed_value(self._park_if_large(total))

    def _park_if_large(self, total: Any) -> _PartialSum:
        if self._folder is None or len(content := codec.encode(total)) < MAX_SHUFFLED_BYTES:
            return _PartialSum(total)
        return _PartialSum(parked=(parking.park_encoded(content, self._folder),))


def _group_parked(partial: _PartialSum | None) -> Iterator[tuple[int, _PartialSum]]:
    """Yield numbered parts of a sum, each with about the square root of its files."""
    if partial is not None:
        size = max(math.isqrt(len(partial.parked)), MIN_FILES_PER_MERGE)
        for start in range(0, max(len(partial.parked), 1), size):
            yield start, _PartialSum(None if start else partial.inline, partial.parked[start : start + size])


def _fetch_total(partial: _PartialSum | None) -> Any:
    """Add up the parked files, one at a time."""
    if partial is None:
        return None
    return functools.reduce(add, map(parking.fetch, partial.parked), partial.inline)
