"""Merging. Each batch gives a summary that has `+`, and the summaries of a collection are added up."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any, Self

import apache_beam as beam


def add(first: Any, second: Any) -> Any:
    """`+`, but None is zero, and dictionaries are added key by key."""
    if first is None or second is None:
        return second if first is None else first
    if isinstance(first, dict):
        return {key: add(first.get(key), second.get(key)) for key in first | second}
    return first + second


@dataclasses.dataclass(frozen=True)
class Summary:
    """A dataclass that adds field by field."""

    def __add__(self, other: Self) -> Self:
        return type(self)(**add(vars(self), vars(other)))


class Summarise(beam.PTransform):
    """One element: the sum of `summary(batch, *arguments)` over all batches, or None if there are none."""

    def __init__(self, summary: Callable[..., Any], *arguments: Any) -> None:
        super().__init__()
        self._summary, self._arguments = summary, arguments

    def default_label(self) -> str:
        return f"Summarise({self._summary.__qualname__})"

    def expand(self, batches: beam.PCollection) -> beam.PCollection:
        return batches | "Batch" >> beam.Map(self._summary, *self._arguments) | beam.CombineGlobally(AddFn())


def total(*summaries: beam.PCollection) -> beam.PCollection:
    """The sum of several collections. Each is added up first, so that the runner holds little at their join."""
    summed = [each | f"Add part {number}" >> beam.CombineGlobally(AddFn()) for number, each in enumerate(summaries)]
    return summed | "Parts" >> beam.Flatten() | "Add parts" >> beam.CombineGlobally(AddFn())


class AddFn(beam.CombineFn):
    def create_accumulator(self) -> Any:
        return None

    def add_input(self, total: Any, summary: Any) -> Any:
        return add(total, summary)

    def merge_accumulators(self, totals: Iterable[Any]) -> Any:
        return functools.reduce(add, totals, None)

    def extract_output(self, total: Any) -> Any:
        return total
