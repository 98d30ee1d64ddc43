"""The job behind `recs propensities`."""

import pyarrow as pa

from liftline import storage
from liftline.pipelines.engine import Build, Engine
from liftline.schemas.click_log import ClickColumns
from liftline.transforms.recs.count_clicks import CountClicks
from liftline.transforms.tables.read import ReadTable
from liftline.transforms.tables.table import Table


def counting(
    engine: Engine, table: Table, columns: ClickColumns, id_types: tuple[pa.DataType, pa.DataType], keeps_pairs: bool
) -> Build:
    """Gives one `CountedClicks`."""
    count = CountClicks(columns, storage.join(engine.work, "pairs"), table.bytes, id_types, keeps_pairs)
    return lambda job: job | ReadTable(table, columns.required, optional=columns.others) | count
