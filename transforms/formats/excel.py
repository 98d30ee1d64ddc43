"""Workbooks. A sheet is small, so one worker reads it whole."""

import bisect
import dataclasses
import datetime
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import python_calamine as calamine

from liftline.errors import UsageError, listed
from liftline.transforms.formats import footer, formulas, sums
from liftline.transforms.formats.cells import column_of, text_of
from liftline.transforms.formats.names import TITLE_ROWS, header_row, held, refuse_data_above
from liftline.transforms.formats.source import Header, Rows, Source, batch_of
from liftline.transforms.formats.span import Span
from liftline.transforms.formats.workbook import merged_down, sheets_of

SUFFIX = "xlsx|xlsm|xlsb|xls|ods"
TYPED = False
BATCH_ROWS = 1 << 16
EXACT = 1e15  # a spreadsheet keeps 15 digits of a number


@dataclasses.dataclass(frozen=True)
class _Sheet:
    cells: calamine.CalamineSheet
    names: list[str]
    first_row: int  # of data


def header(source: Source) -> Header:
    sheet = _chosen(source)
    fix = f" That is the sheet {sheet.cells.name!r}; --sheet names another." if sheet else ""
    return Header(sheet.names if sheet else [], decimal_point=False, fix=fix)


def cut(source: Source, size: int) -> Iterator[Span]:
    yield Span()


def read(source: Source, span: Span, columns: Sequence[str]) -> Iterator[Rows]:
    sheet = _chosen(source)
    assert sheet is not None
    rows = _unmerged(source, sheet)
    filled = [at for at in range(sheet.first_row, len(rows)) if rows[at] != sheet.names and _filled(rows[at])]
    faults = footer.faults(
        filled[-1] + 1 if filled else 0,
        lambda at: [text_of(_value(cell)) for cell in rows[at]],
        lambda at, column: sum(row[column] == rows[at][column] for row in rows),
        ",",
    )

    def texts(places: Iterable[int]) -> pa.RecordBatch:
        cells = ([text_of(_value(cell)).strip() or None for cell in rows[at]] for at in places)
        arrays = [pa.array(column, pa.string()) for column in zip(*cells, strict=True)]
        return pa.record_batch(arrays, list(map(str, range(len(arrays)))))

    def table() -> Iterator[pa.RecordBatch]:
        return (texts(filled[start : start + BATCH_ROWS]) for start in range(0, len(filled), BATCH_ROWS))

    faults += sums.faults(np.array(filled, int), texts, table, (True, True), len(faults), source.file.name, ",")
    faulty = {each.after for each in faults}
    kept = [at for at in filled if at not in faulty]
    faults.sort(key=lambda each: each.after)
    places = {sheet.names.index(name): name for name in columns}
    _refuse_uncalculated(source, sheet, range(sheet.first_row, kept[-1] + 1 if kept else 0), places)
    found = batch_of(
        {name: _column(source, name, [rows[at][place] for at in kept]) for place, name in places.items()}, len(kept)
    )
    for start in range(0, len(kept) + 1, BATCH_ROWS):
        placed = (dataclasses.replace(each, after=bisect.bisect(kept, each.after) - start) for each in faults)
        yield Rows(found[start : start + BATCH_ROWS], [each for each in placed if 0 <= each.after < BATCH_ROWS])


def _refuse_uncalculated(source: Source, sheet: _Sheet, rows: range, columns: dict[int, str]) -> None:
    top, left = sheet.cells.start or (0, 0)
    for row, column in formulas.uncalculated(source.file, sheet.cells.name):
        if row - top in rows and column - left in columns:
            raise UsageError(
                f"{source.file.name} has a formula without a saved result in {columns[column - left]!r}, in row "
                f"{row + 1}. Open the workbook in a spreadsheet program, let it calculate, and save it."
            )


def _rows(sheet: calamine.CalamineSheet, most: int | None = None) -> list[list[Any]]:
    return sheet.to_python(nrows=most, preserve_errors=True, empty_as_none=True)


def _unmerged(source: Source, sheet: _Sheet) -> list[list[Any]]:
    """A cell that is merged down several rows holds its value for them all. The file has it only in the first."""
    rows, (top, left) = _rows(sheet.cells), sheet.cells.start or (0, 0)
    for first, last, column in merged_down(source.file, sheet.cells):
        if first - top >= sheet.first_row and 0 <= column - left < sheet.cells.width:
            for row in rows[first - top + 1 : last - top + 1]:
                row[column - left] = rows[first - top][column - left]
    return rows


def _filled(row: list[Any]) -> bool:
    return any(text_of(cell).strip() for cell in row)


def _column(source: Source, name: str, cells: list[Any]) -> pa.Array:
    """Given dates in a foreign order, a spreadsheet swaps day and month where it can, and keeps the rest as text."""
    days = {cell.day for cell in cells if isinstance(cell, datetime.date)}
    texts = (cell for cell in cells if isinstance(cell, str) and re.match(r"\d\d?[-/.]\d\d?[-/.]\d", cell))
    if days and max(days) <= 12 and (text := next(texts, None)):
        raise UsageError(
            f"{source.file.name} has both dates and text such as {text[:40]!r} in {name!r}, so days and months may "
            "have been swapped. Give the file that it was made from, or import that again with its order of dates."
        )
    return column_of([_value(cell) for cell in cells])


def _value(cell: Any) -> Any:
    """A longer number has lost digits, and is spelled as a spreadsheet shows that, so that it cannot pass for an id."""
    if isinstance(cell, datetime.timedelta):
        return cell / datetime.timedelta(days=1)
    if isinstance(cell, int | float) and not isinstance(cell, bool):
        return f"{cell:.15E}" if abs(cell) >= EXACT else int(cell) if cell % 1 == 0 else cell
    return cell.value if isinstance(cell, calamine.CellError) else None if cell == "" else cell


def _chosen(source: Source) -> _Sheet | None:
    """The one sheet that has the named columns; with none named, the longest."""
    sheets = []
    for cells in sheets_of(source.file, source.options.sheet):
        top = [[text_of(_value(cell)) for cell in row] for row in _rows(cells, TITLE_ROWS + 1)]
        if (at := header_row(top, source.named)) is not None:
            if held(top[at], source.named):
                refuse_data_above(top, at, source.file.name)
            sheets.append(_Sheet(cells, top[at], at + 1))
    most = max((held(sheet.names, source.named) for sheet in sheets), default=0)
    best = [sheet for sheet in sheets if held(sheet.names, source.named) == most]
    chosen = max(best, key=lambda sheet: sheet.cells.height, default=None)
    rivals = [sheet.cells.name for sheet in best if most or (chosen and sheet.names == chosen.names)]
    if len(rivals) > 1:
        raise UsageError(
            f"In {source.file.name}, the sheets {listed(rivals)} all have the columns. "
            "Name one with --sheet, or save each as a file of its own."
        )
    return chosen
