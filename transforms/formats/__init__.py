"""File formats. Each is a module with the members of `Format`, and a line in `FORMATS`."""

import re
from collections.abc import Iterator, Sequence
from typing import Protocol

import pyarrow as pa

from liftline.errors import UsageError
from liftline.storage import File
from liftline.transforms.formats import csv, parquet, tfrecord
from liftline.transforms.formats.span import Span


class Format(Protocol):
    SUFFIX: str  # a regular expression
    TYPED: bool  # whether text in such a file was meant as text

    def names(self, file: File) -> list[str]:
        """The names of the columns."""

    def cut(self, file: File, size: int) -> Iterator[Span]:
        """Spans of about `size` bytes that can be read apart and together hold every row once."""

    def read(self, file: File, span: Span, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        """The span's rows, in order. With no `columns`, the batches still have their lengths."""


FORMATS: tuple[Format, ...] = (csv, parquet, tfrecord)


def format_of(file: File) -> Format:
    for candidate in FORMATS:
        if re.search(rf"\.({candidate.SUFFIX})(-\d+-of-\d+)?(\.gz)?$", file.path, re.IGNORECASE):
            return candidate
    raise UsageError(
        f"Cannot tell the format of {file.name} from its name. Liftline reads .parquet, .csv and .tfrecord "
        "files, the last two also as .gz. Rename the file, or leave it out with a glob such as 'folder/*.csv'."
    )
