"""The job that prepares `recs incremental`."""

import dataclasses

import apache_beam as beam
import pyarrow as pa

from liftline import storage
from liftline.pipelines.engine import Engine
from liftline.schemas.showing_files import ShowingColumns
from liftline.stats.intervals import Estimate
from liftline.transforms.incremental.event_order import earlier_purchases, sampled_events
from liftline.transforms.incremental.events import Event
from liftline.transforms.incremental.pack_showings import Packed, PackShowings
from liftline.transforms.recs.other_columns import OtherColumns
from liftline.transforms.sums import AddUp, Summarise
from liftline.transforms.tables.id_list import IdList
from liftline.transforms.tables.read import ReadTable
from liftline.transforms.tables.table import Table

Log = tuple[Table, ShowingColumns]


@dataclasses.dataclass(frozen=True)
class Prepared:
    packed: Packed
    others: OtherColumns | None  # of OUTCOMES
    earlier: Estimate | None = None  # `earlier_purchases`, where the logs have times that were not named


def run(
    engine: Engine,
    shown: Log,
    outcomes: Log,
    users: IdList | None,
    window: float | None,
    id_types: tuple[pa.DataType, pa.DataType],
    folder: str,
) -> Prepared:
    logs = {Event.SHOWN.name: shown, Event.OUTCOME.name: outcomes}

    def build(job: beam.Pipeline) -> beam.PCollection:
        batches = {
            name: job | f"Read {name}" >> ReadTable(log[0], log[1].required, optional=log[1].others)
            for name, log in logs.items()
        }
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
        found = [batches[Event.OUTCOME.name] | Summarise(OtherColumns.of, outcomes[1].user, outcomes[1].others)]
        if samples:
            found.append(samples | "Both samples" >> beam.Flatten() | AddUp() | beam.Map(earlier_purchases))
        return packed | "Prepared" >> beam.Map(Prepared, *map(beam.pvalue.AsSingleton, found))

    return engine.run(build)
