"""The files in which a prepared folder or a model folder holds the attributes of its items and its users.

    item_attributes.parquet    the ids of `--item-features`, and then its other columns as the user's files hold them
    user_attributes.parquet    only the ids of `--user-features`, so that a model shows nobody's attributes
    item_features.npz          the `ContentFeatures` of the same rows
    user_features.npz

Each has a row for each id of the user's table. The readers put those in the order of a vocabulary, so the files stay
valid when that grows.
"""

import numpy as np
import pyarrow as pa
from scipy.sparse import csr_array

from liftline import storage
from liftline.artifacts.click_files import ATTRIBUTES, CSR_PARTS, FEATURES, ITEMS, USERS, reading_file
from liftline.artifacts.serialization import from_npz, to_npz
from liftline.artifacts.vocabulary import Vocabulary
from liftline.stats.ranking.content import ContentFeatures
from liftline.stats.ranking.interactions import ITEM

ITEM_ATTRIBUTES = ATTRIBUTES.format(ITEM)


def read_item_attributes(folder: str) -> pa.Table | None:
    """Return the items' raw attributes, or None if the folder has none.

    Row `i` belongs to the item with index `i`, and is all null if the user's table lacks that item. It has no ids.
    """
    if (table := _read_table(folder, ITEM)) is None:
        return None
    rows = Vocabulary(table[0]).indices(_read_vocabulary(folder, ITEM).keys)
    return table.remove_column(0).take(pa.array(rows, mask=rows < 0))


def read_described_ids(folder: str, side: str) -> Vocabulary | None:
    """Return the ids in the table of the `side`, "item" or "user", or None if the folder has no such table."""
    table = _read_table(folder, side)
    return None if table is None else Vocabulary(table[0])


def read_features(folder: str, side: str, ids: Vocabulary | None = None) -> ContentFeatures | None:
    """Return the features of the folder's items or users, or of other `ids`. It is None if the folder has none."""
    if (described := read_described_ids(folder, side)) is None:
        return None
    with reading_file(folder, FEATURES.format(side)) as path:
        arrays = from_npz(storage.read(path))
        matrix = csr_array(tuple(arrays[part] for part in CSR_PARTS), (len(described), len(arrays["attribute"])))
        matrix.check_format()  # SciPy's compiled code trusts the indices
    features = ContentFeatures(matrix, arrays["attribute"], np.ones(len(described), bool))
    return features.take(described.indices((_read_vocabulary(folder, side) if ids is None else ids).keys))


def write_attributes(folder: str, side: str, table: pa.Table, features: ContentFeatures) -> None:
    """Write a table of ids and their raw attributes, and the features of its rows."""
    storage.write_parquet(storage.join(folder, ATTRIBUTES.format(side)), table if side == ITEM else table.select([0]))
    arrays = {part: getattr(features.matrix, part) for part in CSR_PARTS}
    storage.write(storage.join(folder, FEATURES.format(side)), to_npz(attribute=features.attribute, **arrays))


def _read_table(folder: str, side: str) -> pa.Table | None:
    with reading_file(folder, ATTRIBUTES.format(side)) as path:
        return storage.read_parquet(path) if storage.exists(path) else None


def _read_vocabulary(folder: str, side: str) -> Vocabulary:
    with reading_file(folder, ITEMS if side == ITEM else USERS) as path:
        return Vocabulary.read(path)
