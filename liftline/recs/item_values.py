"""A user's table with one number for each item."""

from collections.abc import Callable

import numpy as np

from liftline.transforms.columns import values
from liftline.transforms.recs.ids import Vocabulary
from liftline.transforms.tables.table import Table


def by_item(
    table: Table, item: str, name: str, items: Vocabulary, valid: Callable[[np.ndarray], np.ndarray], problem: str
) -> np.ndarray:
    """The column `name` in the order of `items`, with NaN for one that has no row."""
    item, found = table.column(item, "item"), np.full(len(items) + 1, np.nan)  # the last is for unknown items
    for batch in table.batches([item, name]):
        given, at = values.numbers(batch, name), items.numbers(values.keys(batch, item))
        values.refuse(batch, ~valid(given), f"The {name} is {problem}", "Correct it.")
        earlier = found[at]
        found[at] = given
        differs = (at >= 0) & ((found[at] != given) | (np.isfinite(earlier) & (earlier != given)))
        values.refuse(batch, differs, f"An item has two different values of {name!r}, one", "Give each item one.")
    return found[:-1]
