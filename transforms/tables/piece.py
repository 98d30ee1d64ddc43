"""What one worker reads at a time: a span of a file, as batches that know where they came from."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa

from liftline import storage
from liftline.errors import UsageError
from liftline.reading import Reading
from liftline.schemas.features import Feature, Spelling
from liftline.transforms.columns import places, values
from liftline.transforms.columns.places import FILE, FILE_NUMBER, ROW
from liftline.transforms.formats import format_of, hive, limits
from liftline.transforms.formats.names import Names, loose
from liftline.transforms.formats.source import Header, Rows, Source, reading
from liftline.transforms.formats.span import Span
from liftline.transforms.tables.rejects import Reject, Rejects, misfits


@dataclasses.dataclass(frozen=True)
class Terms:
    """How all the files of a table are read."""

    options: Reading = dataclasses.field(default_factory=Reading)
    named: frozenset[str] = frozenset()  # the `loose` names of columns by which to know a header
    rejects: Rejects | None = None  # None stops at a malformed row
    expected: tuple[Feature, ...] = ()  # with `rejects`, a row is malformed too if one of these does not fit
    spellings: Mapping[str, Spelling] = dataclasses.field(default_factory=dict)

    def naming(self, columns: Sequence[str]) -> "Terms":
        return dataclasses.replace(self, named=self.named.union(map(loose, columns)))


@dataclasses.dataclass(frozen=True)
class Piece:
    file: storage.File
    file_number: int
    span: Span = dataclasses.field(default_factory=Span)
    first_row: int = 0
    terms: Terms = dataclasses.field(default_factory=Terms)

    @property
    def source(self) -> Source:
        return Source(self.file, self.terms.options, self.terms.named - set(map(loose, hive.partitions(self.file))))

    def header(self) -> Header:
        with reading(self.file):
            header = format_of(self.file).header(self.source)
        limits.check_width(self.file, header.names)
        return header

    def cut(self, size: int) -> Iterator["Piece"]:
        """Pieces of about `size` bytes, whose `first_row` is still to be set."""
        with reading(self.file):
            yield from (dataclasses.replace(self, span=span) for span in format_of(self.file).cut(self.source, size))

    def count(self) -> int:
        """The rows, malformed ones included."""
        return sum(len(rows.batch) + len(rows.faults) for rows in self._rows([])) if self.header().names else 0

    def batches(self, columns: Sequence[str], optional: Sequence[str] = ()) -> Iterator[pa.RecordBatch]:
        """The rows, with `columns` named as they were asked for, and those `optional` that the file has."""
        header, terms, row = self.header(), self.terms, self.first_row
        if not header.names:
            return
        constants = self._constants(header)
        names = Names([*header.names, *constants])
        columns = [*columns, *(name for name in optional if len(names.matches(name)) == 1)]
        expected = terms.expected if terms.rejects else ()  # every pass must reject the same rows
        checked = [*columns, *(feature.name for feature in expected)]
        stored = {name: names.stored(name, self.file.name, header.fix) for name in checked}
        spellings = self._spellings(header)
        for rows in self._rows([name for name in dict.fromkeys(stored.values()) if name not in constants]):
            batch = self._placed(rows, row, stored, constants)
            found = [Reject(row + each.after + n, each.problem, each.text) for n, each in enumerate(rows.faults)]
            row += len(batch) + len(found)
            if terms.rejects:
                batch, unfit = misfits(batch, expected)
                terms.rejects.keep(self.file, found + unfit)
                batch = batch.select([*dict.fromkeys(columns), FILE, FILE_NUMBER, ROW])
            elif found:
                raise UsageError(
                    f"A row is malformed: {places.spelled(self.file.name, found[0].row)} {found[0].problem}: "
                    f"{found[0].text[:200]!r}. Correct or remove it, or allow a share of such rows with --max-rejects."
                )
            if len(batch):
                yield values.with_spellings(batch, spellings)
        if terms.rejects and self.span.stop is None:
            terms.rejects.close(self.file, row)

    def _spellings(self, header: Header) -> Mapping[str, Spelling]:
        """Where 1.234 is a fraction by custom, decimal commas in other rows or files do not make it thousands."""
        if not header.decimal_point or self.terms.options.decimal:
            return self.terms.spellings
        return {
            name: dataclasses.replace(spelling, grouped=False) if spelling.decimal == "," else spelling
            for name, spelling in self.terms.spellings.items()
        }

    def _constants(self, header: Header) -> dict[str, str | None]:
        """The columns in the file's path, unless it has them itself."""
        found = hive.partitions(self.file)
        own = set(map(loose, header.names)) if found else set()
        return {name: value for name, value in found.items() if loose(name) not in own}

    def _rows(self, stored: Sequence[str]) -> Iterator[Rows]:
        with reading(self.file):
            for rows in format_of(self.file).read(self.source, self.span, stored):
                limits.check_fields(self.file, rows.batch)
                yield rows
        storage.require_unchanged([self.file])  # every pass must have read the same bytes

    def _placed(
        self, rows: Rows, first: int, stored: Mapping[str, str], constants: Mapping[str, str | None]
    ) -> pa.RecordBatch:
        size = len(rows.batch)
        numbers = np.arange(first, first + size)
        if rows.faults:
            numbers += np.searchsorted([first + fault.after for fault in rows.faults], numbers, side="right")

        def column(name: str) -> pa.Array:
            return pa.repeat(pa.scalar(constants[name], pa.string()), size) if name in constants else rows.batch[name]

        return pa.record_batch(
            {
                **{name: column(source) for name, source in stored.items()},
                FILE: pa.DictionaryArray.from_arrays(np.zeros(size, np.int8), [self.file.name]),
                FILE_NUMBER: np.full(size, self.file_number, np.int32),
                ROW: numbers,
            }
        )
