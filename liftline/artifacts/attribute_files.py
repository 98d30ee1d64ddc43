"""The files in which a prepared folder or a model folder holds the attributes of its items.

    item_attributes.parquet    the ids of `--item-features`, and then its other columns as the user's files hold them

The rows are those of the user's table, one for each id. The reader puts them in the order of the folder's vocabulary,
so the file stays valid when that grows.
"""

import pyarrow as pa

from liftline import storage
from liftline.artifacts import click_files
from liftline.artifacts.vocabulary import Vocabulary

ITEM_ATTRIBUTES = "item_attributes.parquet"


def read_item_attributes(folder: str) -> pa.Table | None:
    """Return the items' raw attributes, or None if the folder has none.

    Row `i` belongs to the item with index `i`, and is all null if the user's table lacks that item. It has no ids.
    """
    with click_files.reading_file(folder, ITEM_ATTRIBUTES) as path:
        if not storage.exists(path):
            return None
        table = storage.read_parquet(path)
    rows = Vocabulary(table[0]).indices(Vocabulary.read(storage.join(folder, click_files.ITEMS)).keys)
    return table.remove_column(0).take(pa.array(rows, mask=rows < 0))
