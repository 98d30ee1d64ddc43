"""The job behind `recs propensities`."""

import pyarrow as pa

from liftline import storage
from liftline.click_log import ClickColumns
from liftline.pipelines.engine import Engine
from liftline.transforms.count_clicks import CountClicks, CountedClicks
from liftline.transforms.read import ReadTable
from liftline.transforms.table import Table


def run(
    engine: Engine, table: Table, columns: ClickColumns, id_types: tuple[pa.DataType, pa.DataType]
) -> CountedClicks:
    count = CountClicks(columns, storage.join(engine.work, "pairs"), table.bytes, id_types)
    return engine.run(lambda job: job | ReadTable(table, columns.required, optional=columns.others) | count)
