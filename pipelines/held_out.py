"""The Beam job of `uplift rules` and `uplift plan`, which read only a run's held-out rows."""

from collections.abc import Callable
from typing import Any, TypeVar

import apache_beam as beam

from liftline.runtime.engine import Engine
from liftline.transforms.uplift.targeting import SampleHeldOut
from liftline.uplift.targeting.held_out_sample import HeldOutTable

R = TypeVar("R")


def analyse_held_out(engine: Engine, held_out: HeldOutTable, analyse: Callable[..., R], *arguments: Any) -> R:
    """Return `analyse(sample, *arguments)`, where the sample is a `HashSample` of the rows, of bounded size."""
    return engine.run(lambda pipeline: pipeline | SampleHeldOut(held_out) | "Analyse" >> beam.Map(analyse, *arguments))
