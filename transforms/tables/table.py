"""A user's files as one table: its columns, and its rows in batches."""

import dataclasses
import fnmatch
import re
from collections.abc import Iterable, Iterator, Sequence

import pyarrow as pa

from liftline import storage
from liftline.errors import UsageError, listed
from liftline.reading import Reading
from liftline.schemas.features import Feature, Kind, Spelling
from liftline.transforms.columns import values
from liftline.transforms.formats import format_of, hive
from liftline.transforms.formats.names import loose
from liftline.transforms.tables import evidence, lakehouse
from liftline.transforms.tables.piece import Piece, Terms
from liftline.transforms.tables.rejects import Rejects

PREVIEW_FILES = 8
PREVIEW_ROWS = 50_000
LITTER = re.compile(r"/(~\$[^/]*|thumbs\.db|desktop\.ini|[^/]*_\$folder\$|)$", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Table:
    files: tuple[storage.File, ...]
    terms: Terms = dataclasses.field(default_factory=Terms, hash=False)
    _spellings: dict[str, Spelling] = dataclasses.field(default_factory=dict, init=False, compare=False, repr=False)

    @classmethod
    def at(cls, data: str, options: Reading | None = None) -> "Table":
        """The table in a file, folder or glob."""
        found = storage.find(data)
        lakehouse.refuse_table_files(found)
        files = [file for file in found if not LITTER.search(file.path)]
        return cls(tuple(files or found), Terms(options or Reading()))

    def __post_init__(self) -> None:
        for file in self.files:
            format_of(file)

    def on_terms(self, **changes: object) -> "Table":
        return dataclasses.replace(self, terms=dataclasses.replace(self.terms, **changes))  # type: ignore[arg-type]

    def expecting(self, features: Iterable[Feature] = (), numbers: Iterable[str | None] = ()) -> "Table":
        """The same table, known to have these columns. A row in which one does not fit may then be rejected."""
        known = [*features, *(Feature(name, Kind.NUMBER) for name in numbers if name)]
        checked = [feature for feature in known if feature.kind in (Kind.NUMBER, Kind.TIME)]
        named = self.terms.naming([feature.name for feature in known]).named
        table = self.on_terms(named=named, expected=(*self.terms.expected, *checked))
        table._spellings.update(self._spellings)
        return table

    @property
    def bytes(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def no_rows(self) -> UsageError:
        return UsageError(f"There are no rows in {listed(file.name for file in self.files)}.")

    def header(self, *named: str) -> list[str]:
        """The names of the columns in the first file that has any. Those `named` help to find them below a title."""
        for piece in self._pieces(self.terms.naming(named)):
            if names := piece.header().names:
                own = set(map(loose, names))
                return [*names, *(name for name in hive.varying(self.files) if loose(name) not in own)]
        raise self.no_rows

    def column(self, *names: str) -> str:
        """The first of `names` that the table has; failing that the first, so that reading it says what is wrong."""
        header = set(map(loose, [*self.header(*names), *hive.partitions(self.files[0])]))
        return next((name for name in names if loose(name) in header), names[0])

    def expand(self, patterns: Iterable[str], reserved: Iterable[str] = ()) -> list[str]:
        """The columns that names and wildcards such as `f*` stand for. Wildcards skip `reserved` columns."""
        patterns, skipped = list(patterns), set(map(loose, reserved))
        header = self.header(*(pattern for pattern in patterns if not storage.is_pattern(pattern)))
        alike = {name: loose(name) for name in header}
        found: dict[str, str] = {}
        for pattern in patterns:
            matches = [pattern]
            if storage.is_pattern(pattern) and (shape := loose(pattern)) not in alike.values():
                matches = [
                    name for name, key in alike.items() if key not in skipped and fnmatch.fnmatchcase(key, shape)
                ]
                if not matches:
                    raise UsageError(f"No column matches {pattern!r}. The columns are {listed(header)}.")
            found |= {name if name in alike else loose(name): name for name in matches}
        return list(found.values())

    def settled(self, columns: Sequence[str]) -> Terms:
        """The terms on which to read the `columns`, with their spellings."""
        if not all(format_of(file).TYPED for file in self.files) and not self._spellings.keys() >= set(columns):
            self.first_rows(columns)
        spellings = {name: self._spellings.get(name, evidence.declared(self.terms.options)) for name in columns}
        return dataclasses.replace(self.terms.naming(columns), spellings=spellings)

    def batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        """All rows, read here and now: for small tables."""
        for piece in self._pieces(self.settled(columns)):
            yield from piece.batches(columns)

    def first_rows(self, columns: Sequence[str]) -> list[tuple[Piece, pa.RecordBatch]]:
        """The first batch of a few files, spread evenly, and of one file of each format."""
        terms = self.terms.naming(columns)
        pieces = self._pieces(dataclasses.replace(terms, rejects=terms.rejects and Rejects()))
        by_format = {format_of(piece.file): piece.file_number for piece in pieces}
        chosen = dict.fromkeys([*range(0, len(pieces), -(-len(pieces) // PREVIEW_FILES)), *by_format.values()])
        starts: list[tuple[Piece, pa.RecordBatch]] = []
        for number in dict.fromkeys([*chosen, *range(len(pieces))]):
            if starts and number not in chosen:
                break
            if (batch := next(pieces[number].batches(columns), None)) is not None:
                starts.append((pieces[number], batch[:PREVIEW_ROWS]))
        if unsettled := [name for name in columns if name not in self._spellings]:
            self._spellings.update(evidence.spellings(unsettled, starts, pieces, terms.options))
        return [(piece, values.with_spellings(batch, self._spellings)) for piece, batch in starts]

    def _pieces(self, terms: Terms) -> list[Piece]:
        return [Piece(file, number, terms=terms) for number, file in enumerate(self.files)]
