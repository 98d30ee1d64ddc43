"""The job that prepares `recs incremental`."""

import apache_beam as beam
import pyarrow as pa

from liftline import storage
from liftline.pipelines.engine import Engine
from liftline.schemas.showing_files import ShowingColumns
from liftline.stats.intervals import Estimate
from liftline.transforms.incremental.event_order import earlier_purchases, sampled_events
from liftline.transforms.incremental.events import Event
from liftline.transforms.incremental.pack_showings import Packed, PackShowings
from liftline.transforms.sums import AddUp, Summarise
from liftline.transforms.tables.id_list import IdList
from liftline.transforms.tables.read import ReadTable
from liftline.transforms.tables.table import Table

Log = tuple[Table, ShowingColumns]


def run(
    engine: Engine,
    shown: Log,
    outcomes: Log,
    users: IdList | None,
    window: float | None,
    id_types: tuple[pa.DataType, pa.DataType],
    folder: str,
) -> tuple[Packed, Estimate | None]:
    """Pack the pairs. Where the logs have unnamed times, also return their `event_order.earlier_purchases`."""
    logs = {Event.SHOWN.name: shown, Event.OUTCOME.name: outcomes}

    def build(job: beam.Pipeline) -> beam.PCollection:
        batches = {name: job | f"Read {name}" >> ReadTable(log[0], log[1].required) for name, log in logs.items()}
        columns = {name: log[1] for name, log in logs.items()}
        if users:
            batches[Event.ELIGIBLE.name] = users.read(job, "users")
            columns[Event.ELIGIBLE.name] = ShowingColumns(users.column, users.column)
        size, work = shown[0].bytes + outcomes[0].bytes, storage.join(engine.work, "events")
        packed = batches | PackShowings(columns, window, id_types, folder, work, size)
        samples = [
            batches[name] | f"Sample {name}" >> Summarise(sampled_events, each, time, name == Event.SHOWN.name)
            for name, each in columns.items()
            if (time := each.unnamed_time)
        ]
        if not samples:
            return packed | "Alone" >> beam.Map(lambda each: (each, None))
        earlier = samples | "Both samples" >> beam.Flatten() | AddUp() | beam.Map(earlier_purchases)
        return packed | "With order" >> beam.Map(lambda *both: both, beam.pvalue.AsSingleton(earlier))

    return engine.run(build)
