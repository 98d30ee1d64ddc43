"""Which rows of a table are clicks. A log, a test set and a night's data are all read by these rules."""

import shlex
from collections.abc import Collection, Mapping, Sequence

from liftline.errors import UsageError, listed
from liftline.schemas.click_log import ClickColumns, ClickFilter
from liftline.schemas.features import Feature
from liftline.transforms.formats.names import loose
from liftline.transforms.recs.non_clicks import NonClicks, may_mark_non_clicks
from liftline.transforms.tables.table import Table

CHECK = "clicks"  # its name in --accept
MOST_SUMMARISED = 30


def click_columns(
    table: Table, user: str, item: str, clicked: ClickFilter | None, time: Feature | None = None
) -> ClickColumns:
    """The columns to read. Of the others in a wide table, those that may mark non-clicks are kept first."""
    named = ClickColumns(user, item, time, clicked=clicked).required
    taken = set(map(loose, named))
    if len(taken) < len(named):
        raise UsageError("--user, --item, --time and --clicked must name different columns.")
    others = [name for name in dict.fromkeys(table.header(*named)) if loose(name) not in taken]
    kept = sorted(others, key=may_mark_non_clicks, reverse=True)[:MOST_SUMMARISED]
    return ClickColumns(user, item, time, tuple(name for name in others if name in kept), clicked)


def non_clicks_problem(found: Sequence[NonClicks], accepted: Collection[str] = ()) -> str:
    """Why the rows cannot all be clicks, or "" if nothing was `found` outside the `accepted` columns."""
    return " ".join(
        f"The column {each.column!r} is {each.holding} in {each.share:.0%} of the rows, which seem not to be clicks."
        for each in _unaccepted(found, accepted)
    )


def refuse_non_clicks(found: Sequence[NonClicks], accepted: Collection[str] = (), also: str = "") -> None:
    """Stop if there is a `non_clicks_problem`. `also` is a sentence with another way out."""
    if problem := non_clicks_problem(found, accepted):
        clicked = next((each.clicked for each in _unaccepted(found, accepted) if each.clicked), None)
        fix = f"count only the clicks with --clicked {shlex.quote(clicked)}." if clicked else "remove them."
        raise UsageError(
            f"{problem} If those rows were merely shown, {fix}{also} If every row is a click, and the column "
            f"tells what followed it, pass --accept {CHECK}."
        )


def refuse_absent_labels(clicked: ClickFilter | None, label_rows: Mapping[str, int]) -> None:
    """A misspelt label would drop its clicks in silence."""
    if clicked and (absent := [label for label, rows in label_rows.items() if not rows]):
        raise UsageError(f"No row has {listed(absent)} in {clicked.column!r}. Correct --clicked, or leave that out.")


def _unaccepted(found: Sequence[NonClicks], accepted: Collection[str]) -> list[NonClicks]:
    return [each for each in found if loose(each.column) not in map(loose, accepted)]
