"""A user's files as one table: its columns, and its rows in batches that know where they came from."""

import contextlib
import dataclasses
import fnmatch
import unicodedata
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from liftline import storage
from liftline.errors import UsageError, listed, suggestion
from liftline.transforms.formats import format_of
from liftline.transforms.formats.span import Span

# Added to every batch. Rows count from 0 in each file, without the header and empty rows.
FILE, FILE_NUMBER, ROW = "liftline.file", "liftline.file_number", "liftline.row"


@dataclasses.dataclass(frozen=True)
class Piece:
    """What one worker reads at a time."""

    file: storage.File
    file_number: int
    span: Span = dataclasses.field(default_factory=Span)
    first_row: int = 0

    def batches(self, columns: Sequence[str], optional: Sequence[str] = ()) -> Iterator[pa.RecordBatch]:
        """The rows, with `columns` named as they were asked for, and those `optional` that the file has."""
        header = header_of(self.file)
        if not header:
            return
        columns = [*columns, *(name for name in optional if header.count(name) == 1)]
        stored = [_stored_name(name, header, self.file) for name in columns]
        row = self.first_row
        with reading(self.file):
            for batch in format_of(self.file).read(self.file, self.span, list(dict.fromkeys(stored))):
                if size := len(batch):
                    yield pa.record_batch(
                        {
                            **{name: batch[source] for name, source in zip(columns, stored, strict=True)},
                            FILE: pa.DictionaryArray.from_arrays(np.zeros(size, np.int8), [self.file.name]),
                            FILE_NUMBER: np.full(size, self.file_number, np.int32),
                            ROW: np.arange(row, row + size),
                        }
                    )
                    row += size


@dataclasses.dataclass(frozen=True)
class Table:
    files: tuple[storage.File, ...]

    @classmethod
    def at(cls, data: str) -> "Table":
        """The table in a file, folder or glob."""
        return cls(tuple(storage.find(data)))

    def __post_init__(self) -> None:
        for file in self.files:
            format_of(file)

    @property
    def bytes(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def no_rows(self) -> UsageError:
        return UsageError(f"There are no rows in {listed(file.name for file in self.files)}.")

    def header(self) -> list[str]:
        """The names of the columns in the first file that has any."""
        for file in self.files:
            if names := header_of(file):
                return names
        raise self.no_rows

    def column(self, *names: str) -> str:
        """The first of `names` that the table has; failing that the first, so that reading it says what is wrong."""
        header = {fold(name) for name in self.header()}
        return next((name for name in names if fold(name) in header), names[0])

    def expand(self, patterns: Iterable[str], reserved: Iterable[str] = ()) -> list[str]:
        """The columns that names and wildcards such as `f*` stand for. Wildcards skip `reserved` columns."""
        header, skipped = self.header(), {fold(name) for name in reserved}
        found: dict[str, str] = {}
        for pattern in patterns:
            matches = [pattern]
            if storage.is_pattern(pattern) and not any(fold(name) == fold(pattern) for name in header):
                free = [name for name in header if fold(name) not in skipped]
                matches = [name for name in free if fnmatch.fnmatchcase(fold(name), fold(pattern))]
                if not matches:
                    raise UsageError(f"No column matches {pattern!r}. The columns are {listed(header)}.")
            found |= {name if name in header else fold(name): name for name in matches}
        return list(found.values())


def fold(name: str) -> str:
    """A name without the differences that people do not mean: letter case, spaces around it, Unicode forms."""
    return unicodedata.normalize("NFKC", name).strip().casefold()


def header_of(file: storage.File) -> list[str]:
    with reading(file):
        return format_of(file).names(file)


@contextlib.contextmanager
def reading(file: storage.File) -> Iterator[None]:
    """Name the file when its bytes cannot be read."""
    try:
        yield
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError, OSError) as error:
        fix = "Save it as UTF-8." if "UTF8" in str(error) else "Repair the file or write it again."
        raise UsageError(f"Cannot read {file.name}: {str(error)[:300].rstrip('.')}. {fix}") from error


def _stored_name(name: str, header: list[str], file: storage.File) -> str:
    matches = [each for each in header if each == name] or [each for each in header if fold(each) == fold(name)]
    if len(matches) > 1:
        raise UsageError(f"{file.name} has {len(matches)} columns named {name!r}. Rename all but one.")
    if not matches:
        raise UsageError(
            f"{file.name} has no column {name!r}.{suggestion(name, header)} Its columns are {listed(header)}."
        )
    return matches[0]
