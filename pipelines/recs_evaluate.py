"""The job behind `recs evaluate`."""

import dataclasses
from collections.abc import Iterator

import apache_beam as beam
import pyarrow as pa
from apache_beam.utils.shared import Shared

from liftline import storage
from liftline.pipelines.engine import Build, Engine
from liftline.schemas.click_log import ClickColumns, ClickFilter
from liftline.transforms.recs.evaluate_lists import EvaluateLists, Yardstick
from liftline.transforms.recs.fits import Fits
from liftline.transforms.recs.non_clicks import clicked_rows
from liftline.transforms.recs.other_columns import OtherColumns
from liftline.transforms.recs.user_blocks import Block, given_blocks, given_rows, held_out_blocks
from liftline.transforms.spill import Regroup
from liftline.transforms.sums import Summarise, Summary
from liftline.transforms.tables.read import ReadTable, Spread
from liftline.transforms.tables.table import Table


@dataclasses.dataclass(frozen=True)
class Pairs:
    """A test set, or with `rank` another tool's lists."""

    table: Table
    user: str
    item: str
    liked: str | None = None
    rank: str | None = None
    clicked: ClickFilter | None = None

    @property
    def columns(self) -> list[str]:
        clicked = self.clicked.column if self.clicked else None
        return [name for name in (self.user, self.item, self.liked, self.rank, clicked) if name]

    def packed(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        rows = clicked_rows(batch, self.clicked)[0] if self.clicked else batch
        return given_rows(rows, self.user, self.item, self.liked, self.rank)


def on_held_out(folder: str, yardstick: Yardstick, most_users: int) -> Build:
    """Judge the models in `folder` on the test clicks beside them. Gives one `Ranked`, or None."""
    return lambda job: (
        job
        | beam.Create([folder])
        | "Blocks" >> beam.FlatMap(lambda path: enumerate(held_out_blocks(Fits(path), most_users)))
        | Spread()
        | beam.Values()
        | EvaluateLists([folder], yardstick)
    )


@dataclasses.dataclass(frozen=True)
class Survey(Summary):
    """What tells whether the right rows of a test set were taken for clicks."""

    others: OtherColumns
    label_rows: dict[str, int]  # for each label of `ClickColumns.clicked`

    @classmethod
    def of(cls, batch: pa.RecordBatch, columns: ClickColumns) -> "Survey":
        if columns.clicked:
            return cls(OtherColumns({}, {}), clicked_rows(batch, columns.clicked)[1])
        return cls(OtherColumns.of(batch, columns.user, columns.others), {})


def surveying(table: Table, columns: ClickColumns) -> Build:
    """Gives one `Survey`, or None."""
    return lambda job: job | ReadTable(table, columns.required, optional=columns.others) | Summarise(Survey.of, columns)


def on_given(
    engine: Engine, ids: str, folders: list[str], yardstick: Yardstick, test: Pairs, lists: Pairs | None
) -> Build:
    """Judge the models in `folders`, and `lists`, on `test`. The folder `ids` has the run's vocabularies.

    Gives one `Ranked`, or None.
    """
    sources = {"test": test} | ({"lists": lists} if lists else {})
    among_shown, shared = test.liked is not None and lists is None, Shared()

    def blocks(rows: pa.RecordBatch) -> Iterator[Block]:
        return given_blocks(rows, shared.acquire(lambda: Fits(ids)), yardstick.k, among_shown, lists is not None)

    def build(job: beam.Pipeline) -> beam.PCollection:
        size, work = sum(each.table.bytes for each in sources.values()), storage.join(engine.work, "test")
        rows = [
            job | f"Read {name}" >> ReadTable(each.table, each.columns) | f"Pack {name}" >> beam.Map(each.packed)
            for name, each in sources.items()
        ]
        return tuple(rows) | Regroup(work, size) | beam.FlatMap(blocks) | EvaluateLists(folders, yardstick)

    return build
