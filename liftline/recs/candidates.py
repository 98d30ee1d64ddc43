"""Refuse each user's own candidates where they are given as `--users` and `--items`, which would pool them."""

import dataclasses
import re
from collections.abc import Mapping

import pyarrow as pa
import pyarrow.compute as pc

from liftline.errors import UsageError
from liftline.transforms.columns import values
from liftline.transforms.formats.names import Names, loose
from liftline.transforms.recs.fits import Fits
from liftline.transforms.recs.ids import Vocabulary
from liftline.transforms.tables.id_list import IdList

USER_COLUMN = re.compile(r"(user|customer|cust|member|visitor|shopper|client|subscriber|household)_?(id|key|no)?|uid")
SEARCHED_COLUMNS, SEARCHED_ROWS = 30, 1000
MOSTLY = 0.5
POOLED = (
    "Every user may get any item of --items, so users would get each other's candidates. If that is meant, give "
    "--items each item once and no column of users. If not, run once for each group of users who share their "
    "candidates, or ask for a larger --k and filter the lists."
)


def refuse_user_column(items: IdList, users: IdList | None, fits: Fits) -> None:
    """Stop if the table of items has a column of users, as its name or its values show."""
    names = {loose(fits.card.user), loose(users.column) if users else "user"}
    header = items.table.header(items.column)
    others = [name for name in header if loose(name) != loose(items.column)]
    found = [name for name in others if loose(name) in names]
    if others and not found:
        readable = [name for name in others[:SEARCHED_COLUMNS] if len(Names(header).matches(name)) == 1]
        first = next(
            dataclasses.replace(items.table, files=items.table.files[:1]).batches([items.column, *readable]), None
        )
        # A catalogue lists each item once, whoever its seller or client is.
        if first and len(first[items.column].unique()) < len(first):
            found = [
                name
                for name in readable
                if USER_COLUMN.fullmatch(loose(name)) or holds_users(first[name][:SEARCHED_ROWS], fits.users)
            ]
    if found:
        raise UsageError(f"--items has a column of users, {found[0]!r}, so it seems to pair them with items. {POOLED}")


def refuse_aligned(rows: Mapping[str, int], users_served: int) -> None:
    """Stop if the two tables look like the two columns of one: equally long, with several rows for each user."""
    if 1 < users_served <= rows["users"] / 2 and rows["users"] == rows["items"]:
        raise UsageError(
            f"--users and --items have {rows['users']:,} rows each, and users repeat, so the rows seem to be "
            f"pairs. {POOLED}"
        )


def holds_users(column: pa.Array, users: Vocabulary) -> bool:
    """Whether most values are known users. Whole numbers prove nothing: a store's number may equal a user's."""
    if not values.converts(column, values.to_keys):
        return False
    labels = values.to_text(column).unique()
    known = pc.and_not(users.numbers(values.to_keys(labels)) >= 0, pc.ascii_is_decimal(labels))
    return bool(known.true_count > MOSTLY * len(labels))
