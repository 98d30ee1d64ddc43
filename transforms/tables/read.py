"""Read a table with Beam, sharing large files among workers."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence

import apache_beam as beam
import pyarrow as pa

from liftline import progress, storage
from liftline.reading import Reading
from liftline.threads import prefetch
from liftline.transforms.parallel import Bulk, in_process
from liftline.transforms.tables.piece import Piece, Terms
from liftline.transforms.tables.table import Table

PIECE_BYTES = 128 << 20


class ReadTable(beam.PTransform):
    """Arrow record batches with `columns`, and each row's file and row number.

    `data` is a file, folder or glob. A file larger than `piece_bytes` is shared among workers. By default
    the in-process runner reads files whole, since cutting costs a pass and it has no second worker.
    A batch has the `optional` columns only if its file does. `options` say what the files leave open.
    """

    def __init__(
        self,
        data: str | Table,
        columns: Sequence[str],
        piece_bytes: int | None = None,
        optional: Sequence[str] = (),
        options: Reading | None = None,
    ) -> None:
        super().__init__()
        self._table = data if isinstance(data, Table) else Table.at(str(data), options)
        self._columns, self._optional = tuple(dict.fromkeys(columns)), tuple(optional)
        self._piece_bytes = piece_bytes

    def expand(self, begin: beam.pvalue.PBegin) -> beam.PCollection:
        size = self._piece_bytes or (2**62 if in_process(begin.pipeline) else PIECE_BYTES)
        terms = self._table.settled(self._columns)
        return (
            begin
            | beam.Create(list(enumerate(self._table.files)), reshuffle=False)
            | "SpreadFiles" >> Spread()
            | "Cut" >> beam.FlatMap(_cut, size, terms)
            | "SpreadSpans" >> Spread()
            | "Count" >> beam.Map(_counted)
            | "GatherFile" >> beam.GroupByKey()
            | "Number" >> beam.FlatMap(_numbered)
            | "SpreadPieces" >> Spread()
            | "Read" >> beam.FlatMap(_read, self._columns, self._optional).with_output_types(Bulk())
        )


def read_again(
    job: beam.Pipeline, table: Table, columns: Sequence[str], times: int = 2
) -> tuple[beam.PCollection, ...]:
    """For a transform with several passes: reading again is cheaper than having the runner keep the rows."""
    return tuple(job | f"Read {number + 1}" >> ReadTable(table, columns) for number in range(times))


class Spread(beam.PTransform):
    """Hand keyed elements to different workers. Unlike Reshuffle, it keeps a local run's order repeatable."""

    def expand(self, keyed: beam.PCollection) -> beam.PCollection:
        return keyed | beam.GroupByKey() | beam.FlatMapTuple(lambda key, values: [(key, v) for v in values])


def _cut(numbered: tuple[int, storage.File], size: int, terms: Terms) -> Iterator[tuple[str, Piece]]:
    number, file = numbered
    return ((f"{number}/{piece.span.start}", piece) for piece in Piece(file, number, terms=terms).cut(size))


def _counted(keyed: tuple[str, Piece]) -> tuple[int, Piece]:
    """Count a piece's rows if a later piece needs them to number its own."""
    piece = keyed[1]
    if piece.span.rows is None and piece.span.stop is not None:
        piece = dataclasses.replace(piece, span=dataclasses.replace(piece.span, rows=piece.count()))
    return piece.file_number, piece


def _numbered(file: tuple[int, Iterable[Piece]]) -> Iterator[tuple[str, Piece]]:
    row = 0
    for piece in sorted(file[1], key=lambda piece: piece.span.start):
        yield f"{piece.file_number}/{piece.span.start}", dataclasses.replace(piece, first_row=row)
        row += piece.span.rows or 0


def _read(keyed: tuple[str, Piece], columns: Sequence[str], optional: Sequence[str]) -> Iterator[pa.RecordBatch]:
    for batch in prefetch(keyed[1].batches(columns, optional)):
        yield batch
        progress.advance(len(batch))
