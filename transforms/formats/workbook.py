"""The sheets in a workbook's file."""

import contextlib
import functools
import io
import re
import zipfile
import zlib
from collections.abc import Iterator
from xml.etree import ElementTree

import python_calamine as calamine

from liftline import storage
from liftline.errors import UsageError, listed, suggestion
from liftline.transforms.formats import limits
from liftline.transforms.formats.names import fold
from liftline.transforms.formats.source import damaged

ODS_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"


@functools.lru_cache(2)
def sheets_of(file: storage.File, wanted: str | None) -> list[calamine.CalamineSheet]:
    with _workbook(file) as book:
        about = [each for each in book.sheets_metadata if each.typ == calamine.SheetTypeEnum.WorkSheet]
        names = [each.name for each in about if each.visible == calamine.SheetVisibleEnum.Visible]
        if wanted and len(about) > 1:
            every = [each.name for each in about]
            if not (names := [name for name in every if fold(name) == fold(wanted)]):
                raise UsageError(
                    f"{file.name} has no sheet {wanted!r}.{suggestion(wanted, every)} Its sheets are {listed(every)}."
                )
        sheets = []
        for name in names:
            sheets.append(book.get_sheet_by_name(name, load_merged_cells=not file.path.lower().endswith(".ods")))
            if sum(sheet.height * sheet.width for sheet in sheets) > limits.WORKBOOK_CELLS:
                raise _too_large(file)
        return sheets


def merged_down(file: storage.File, sheet: calamine.CalamineSheet) -> Iterator[tuple[int, int, int]]:
    """Yield the first row, the last row and the column of each merged cell, counted from 0."""
    try:
        yield from ((first, last, column) for (first, column), (last, _) in sheet.merged_cell_ranges)
    except (calamine.MergedCellsNotSupported, calamine.MergedCellsNotLoaded):
        yield from _merged_in_ods(file, sheet.name)


def _merged_in_ods(file: storage.File, sheet: str) -> Iterator[tuple[int, int, int]]:
    """The library does not read these."""
    content = zipfile.ZipFile(io.BytesIO(storage.read(file.path))).read("content.xml")
    if not re.search(rb'number-rows-spanned="(?!1")', content):
        return
    tables = ElementTree.fromstring(content).iter(f"{ODS_TABLE}table")
    first = 0
    for row in next(each for each in tables if each.get(f"{ODS_TABLE}name") == sheet).iter(f"{ODS_TABLE}table-row"):
        column = 0
        for cell in row:
            if (height := int(cell.get(f"{ODS_TABLE}number-rows-spanned", 1))) > 1:
                yield first, first + height - 1, column
            column += int(cell.get(f"{ODS_TABLE}number-columns-repeated", 1))
        first += int(row.get(f"{ODS_TABLE}number-rows-repeated", 1))


@contextlib.contextmanager
def _workbook(file: storage.File) -> Iterator[calamine.CalamineWorkbook]:
    if file.size > limits.WORKBOOK_BYTES:
        raise _too_large(file)
    content = io.BytesIO(storage.read(file.path))
    try:
        if zipfile.is_zipfile(content) and not limits.workbook_fits(zipfile.ZipFile(content)):
            raise _too_large(file)
        content.seek(0)
        yield calamine.CalamineWorkbook.from_filelike(content)
    except calamine.PasswordError as error:
        raise UsageError(f"{file.name} has a password. Save a copy without one.") from error
    except (calamine.CalamineError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        if "Cannot detect" in str(error):
            raise UsageError(
                f"{file.name} is cut off or damaged, or is a web page or text with a workbook's name. "
                "If a spreadsheet program opens it, save it there as .xlsx or CSV."
            ) from error
        raise _too_large(file) if "limit exceeded" in str(error) else damaged(file, str(error)[:200]) from error


def _too_large(file: storage.File) -> UsageError:
    return UsageError(
        f"{file.name} is past the limit for a workbook: {limits.WORKBOOK_CELLS:,} cells, counted up to the furthest "
        "in use, and 1 GiB unpacked. Save the table as CSV."
    )
