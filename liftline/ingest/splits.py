"""A `FileSplit`: the part of a file that one worker takes from bytes to typed batches by itself.

A split is small, can be pickled, and carries all that reading it needs: the file, a span of it, the number of its
first row, and the table's `ReadPlan`. Whatever must hold for the whole table, such as a column's decimal mark, was
decided before and stands in the plan. So splits can be read in any order and any process, and read again.
"""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from liftline import storage
from liftline.config.read_options import ReadOptions
from liftline.errors import UsageError
from liftline.ingest import typed_copy
from liftline.ingest.formats import CountingFormat, FileFormat, detect_format
from liftline.ingest.formats.base import (
    FileHeader,
    FileSource,
    FileSpan,
    ParsedBatch,
    check_fields,
    check_width,
    explain_read_errors,
)
from liftline.ingest.formats.names import ColumnMatcher, normalize_column_name, partition_values
from liftline.ingest.rejects import Reject, RejectLog, drop_unparseable
from liftline.ingest.schema import TableSchema
from liftline.ingest.values import FILE, FILE_NUMBER, ROW, describe_row
from liftline.threads import map_ahead


@dataclasses.dataclass(frozen=True)
class ReadPlan:
    """How all the files of a table are read.

    Attributes:
        options: What the user said of the files.
        named: The normalized names of columns, by which to know the header below a title.
        rejects: Where malformed rows go. Without it, the first one stops the run.
        schema: The types and formats of the columns.
        needs_every_row: Whether no option may allow rejects.
    """

    options: ReadOptions = dataclasses.field(default_factory=ReadOptions)
    named: frozenset[str] = frozenset()
    rejects: RejectLog | None = None
    schema: TableSchema = dataclasses.field(default_factory=TableSchema)
    needs_every_row: bool = False

    def naming(self, columns: Iterable[str]) -> "ReadPlan":
        """Return the plan for a table that is known to have these columns too."""
        return dataclasses.replace(self, named=self.named.union(map(normalize_column_name, columns)))


class SplitBatch(NamedTuple):
    """Some rows of a split, perhaps none, and how many rows among them were rejected."""

    batch: pa.RecordBatch
    rejected: int = 0


@dataclasses.dataclass(frozen=True)
class FileSplit:
    """A span of one of a table's files, by default all of it.

    Attributes:
        file: The user's file.
        file_number: Its place among the table's files.
        span: The part to read.
        first_row: The number in the file of the span's first row.
        plan: How to read it.
        copy: The parts of the typed copy that hold the span's rows, which are then read instead.
    """

    file: storage.File
    file_number: int
    span: FileSpan = dataclasses.field(default_factory=FileSpan)
    first_row: int = 0
    plan: ReadPlan = dataclasses.field(default_factory=ReadPlan)
    copy: tuple[str, ...] | None = None

    @property
    def format(self) -> FileFormat:
        """The file's format."""
        return detect_format(self.file, self.plan.options)

    @property
    def source(self) -> FileSource:
        """What the format needs to know of the file."""
        in_path = set(map(normalize_column_name, partition_values(self.file)))
        return FileSource(self.file, self.plan.options, self.plan.named - in_path)

    def header(self) -> FileHeader:
        """Read the names of the file's own columns."""
        with explain_read_errors(self.file):
            header = self.format.header(self.source)
        check_width(self.file, header.names)
        return header

    def partition_values(self, header: FileHeader) -> dict[str, str | None]:
        """Return the columns in the file's path, but for those that it has itself."""
        in_path = partition_values(self.file)
        own = set(map(normalize_column_name, header.names)) if in_path else set()
        return {name: value for name, value in in_path.items() if normalize_column_name(name) not in own}

    def cut(self, size: int) -> Iterator["FileSplit"]:
        """Yield splits of about `size` bytes, or one for each part of the copy, without reading the file.

        `number_rows` must follow, since only a count of its rows confirms that a split ends between two of them.
        """
        if self.copy is not None:
            for number, path in enumerate(self.copy):
                yield dataclasses.replace(self, span=FileSpan(number), copy=(path,))
            return
        with explain_read_errors(self.file):
            yield from (dataclasses.replace(self, span=span) for span in self.format.cut(self.source, size))

    def count_rows(self) -> "FileSplit":
        """Return the split with its rows counted, as `number_rows` would. Workers can do this for one split each.

        A split that cannot be read is returned as it is, since it may only have been cut within a row.
        """
        with contextlib.suppress(UsageError):
            return self._counted()
        return self

    def _counted(self) -> "FileSplit":
        """Return the split with its number of rows, malformed ones included, if a later split needs to know that."""
        if self.span.rows is not None or self.span.stop is None:
            return self
        if isinstance(file_format := self.format, CountingFormat):
            with explain_read_errors(self.file):
                return dataclasses.replace(self, span=file_format.count(self.source, self.span))
        blocks = self._parse([]) if self.header().names else ()
        rows = sum(len(block.batch) + len(block.malformed) for block in blocks)
        return dataclasses.replace(self, span=dataclasses.replace(self.span, rows=rows))

    def batches(self, columns: Sequence[str], optional: Sequence[str] = ()) -> Iterator[pa.RecordBatch]:
        """Yield the typed batches of `read` that have rows."""
        return (batch for batch, _ in self.read(columns, optional) if len(batch))

    def read(self, columns: Sequence[str], optional: Sequence[str] = (), threads: int = 0) -> Iterator[SplitBatch]:
        """Yield the rows in order, with the declared columns in their types.

        Args:
            columns: Those to read. They are named as they were asked for, however the file spells them.
            optional: Others to read if the file has them. They stay as they are stored.
            threads: How many batches of a text file to convert on other threads while the next is parsed.
        """
        if self.copy is not None:
            for path in self.copy:
                for batch in typed_copy.read_part(path, [*columns, *optional]):
                    yield SplitBatch(self._with_file(batch))
            return
        schema = self.schema()

        def convert(rows: SplitBatch) -> SplitBatch:
            return SplitBatch(schema.convert(rows.batch, columns), rows.rejected)

        yield from map_ahead(convert, self.read_stored(columns, optional), 0 if self.format.TYPED else threads)

    def read_stored(self, columns: Sequence[str], optional: Sequence[str] = ()) -> Iterator[SplitBatch]:
        """Yield the rows as the file stores them, but without the malformed ones."""
        header, log, next_row = self.header(), self.plan.rejects, self.first_row
        constants = self.partition_values(header)
        matcher = ColumnMatcher([*header.names, *constants])
        columns = [*columns, *(name for name in optional if len(matcher.matches(name)) == 1)]
        strict = self.plan.schema.strict_columns if log else []  # every pass must reject the same rows
        needed = [*columns, *(column.feature.name for column in strict)] if header.names else []
        sources = {name: matcher.resolve(name, self.file.name, header.fix) for name in needed}
        in_file = [name for name in dict.fromkeys(sources.values()) if name not in constants]
        for block in self._parse(in_file) if header.names else ():
            batch = self._assemble(block, next_row, sources, constants)
            rejects = [
                Reject(next_row + row.position + earlier, row.problem, row.text)
                for earlier, row in enumerate(block.malformed)
            ]
            next_row += len(batch) + len(rejects)
            if log:
                batch, unparseable = drop_unparseable(batch, strict)
                rejects += unparseable
                log.record(self.file, rejects)
                batch = batch.select([*dict.fromkeys(columns), FILE, FILE_NUMBER, ROW])
            elif rejects:
                advice = (
                    "Correct it, since no row of this table may be left out."
                    if self.plan.needs_every_row
                    else "Correct or remove it, or allow a share of such rows with --max-rejects."
                )
                raise UsageError(
                    f"A row is malformed: {describe_row(self.file.name, rejects[0].row)} {rejects[0].problem}: "
                    f"{rejects[0].text[:200]!r}. {advice}"
                )
            yield SplitBatch(batch, len(rejects))
        if log and self.span.stop is None:
            log.record_length(self.file, next_row)

    def schema(self) -> TableSchema:
        """Return the plan's schema as it holds for this file.

        Where 1.234 is a fraction by custom, decimal commas in other rows or files do not make it thousands.
        """
        schema = self.plan.schema
        commas = {name: column_format for name, column_format in schema.formats.items() if column_format.decimal == ","}
        if not commas or self.plan.options.decimal or not self.header().decimal_point:
            return schema
        ungrouped = {name: dataclasses.replace(column_format, grouped=False) for name, column_format in commas.items()}
        return dataclasses.replace(schema, formats={**schema.formats, **ungrouped})

    def _parse(self, names: Sequence[str]) -> Iterator[ParsedBatch]:
        with explain_read_errors(self.file):
            for block in self.format.read(self.source, self.span, names):
                check_fields(self.file, block.batch)
                yield block
        storage.require_unchanged([self.file])  # every pass must have read the same bytes

    def _assemble(
        self, block: ParsedBatch, first_row: int, sources: Mapping[str, str], constants: Mapping[str, str | None]
    ) -> pa.RecordBatch:
        """Return a block's columns under the names in `sources`, with the file and number of each row."""
        size = len(block.batch)
        rows = np.arange(first_row, first_row + size)
        if block.malformed:
            rows += np.searchsorted([first_row + row.position for row in block.malformed], rows, side="right")

        def column(name: str) -> pa.Array:
            return pa.repeat(pa.scalar(constants[name], pa.string()), size) if name in constants else block.batch[name]

        columns = {name: column(source) for name, source in sources.items()}
        return pa.record_batch({**columns, **self._file_columns(size), ROW: rows})

    def _with_file(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        columns = dict(zip(batch.schema.names, batch.columns, strict=True))
        return pa.record_batch(columns | self._file_columns(len(batch)))

    def _file_columns(self, size: int) -> dict[str, pa.Array]:
        return {
            FILE: pa.DictionaryArray.from_arrays(np.zeros(size, np.int8), [self.file.name]),
            FILE_NUMBER: pa.array(np.full(size, self.file_number, np.int32)),
        }


def number_rows(splits: Iterable[FileSplit]) -> Iterator[FileSplit]:
    """Yield all the splits of one file in order, each with its `first_row`.

    A split that was cut within a row is made to start where the one before it ends, and is counted again.
    """
    row, start = 0, None
    for split in sorted(splits, key=lambda split: split.span.start):
        if start is not None and split.span.start != start:
            if split.span.stop is not None and split.span.stop <= start:
                continue
            split = dataclasses.replace(split, span=FileSpan(start, split.span.stop))
        split = split._counted()
        yield dataclasses.replace(split, first_row=row)
        row, start = row + (split.span.rows or 0), split.span.stop
