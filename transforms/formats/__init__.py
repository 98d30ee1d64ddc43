"""File formats. Each is a module with the members of `Format`, and a line in `FORMATS`."""

import re
from collections.abc import Iterator, Sequence
from typing import Protocol

from liftline.errors import UsageError
from liftline.storage import File
from liftline.transforms.formats import csv, excel, json_lines, parquet, tfrecord
from liftline.transforms.formats.source import Header, Rows, Source
from liftline.transforms.formats.span import CODECS, Span


class Format(Protocol):
    SUFFIX: str  # its spellings, with | between and the usual one first
    TYPED: bool  # whether text in such a file was meant as text

    def header(self, source: Source) -> Header:
        """The names of the columns, if there are any."""

    def cut(self, source: Source, size: int) -> Iterator[Span]:
        """Spans of about `size` bytes that can be read apart and together hold every row once."""

    def read(self, source: Source, span: Span, columns: Sequence[str]) -> Iterator[Rows]:
        """The span's rows, in order. With no `columns`, the batches still have their lengths."""


FORMATS: tuple[Format, ...] = (csv, parquet, json_lines, excel, tfrecord)


def format_of(file: File) -> Format:
    for candidate in FORMATS:
        if re.search(rf"\.({candidate.SUFFIX})(-\d+-of-\d+)?(\.({'|'.join(CODECS)}))?$", file.path, re.IGNORECASE):
            return candidate
    known = ", ".join(f".{each.SUFFIX.partition('|')[0]}" for each in FORMATS)
    raise UsageError(
        f"Cannot tell the format of {file.name} from its name. Liftline reads {known}; text and records also as .gz or "
        ".zst. Rename the file, or leave it out with a glob such as 'log/*.csv'."
    )
