"""The rows of a report that are no data: empty rows, repeats of the header, totals and closing notes.

Empty rows and repeated headers are dropped. Totals and notes count as malformed, so they stop the run unless the user
allows rejects. A footer is known by its labels. A row of totals is also known by its numbers alone, where they match
the sums of the other rows too closely for chance. `benchmarks/row_of_sums.py` measures how often sound tables stop.
"""

import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from liftline.errors import UsageError
from liftline.ingest import parsing
from liftline.ingest.formats.base import FileSpan, MalformedRow, ParsedBatch
from liftline.ingest.formats.dialect import COMMON_SEPARATORS, UNIT_SEPARATOR, CsvLayout
from liftline.ingest.formats.quotes import CARRIAGE_RETURN, LINE_FEED, QUOTE, line_starts_in
from liftline.storage import File

SHORT_BLOCK_BYTES = 1 << 20
MAX_JOINED_MALFORMED = 1000

MAX_FOOTER_ROWS = 50
_TOTAL_LABEL = re.compile(
    r"((grand |sub)?totals?|sum|summe|gesamt(summe|ergebnis)?|ergebnis|somme|total général|totale|totaal)"
    r":?( \(\d.*\))?",
    re.IGNORECASE,
)
_SUMMARY_LABEL = re.compile(rf"{_TOTAL_LABEL.pattern}|(count|avg|average|mean|min|max|all):?", re.IGNORECASE)
_SUMMARY_CELL = re.compile(rf"{_SUMMARY_LABEL.pattern}|\W+|.*\d.*", re.IGNORECASE)

EDGE_ROWS = 3  # the rows at each end that may hold the totals: a mean or a count often stands beside them
WINDOW_ROWS = 500  # with which those are compared, before the whole table is added up
MAX_SUMMED_COLUMNS = 200
TOLERANCE = 0.01  # reports show rounded numbers, but add up the exact ones
# For the estimated probability of a coincidence, times the rows: true totals stand out more in a longer table.
MAX_COINCIDENCE = 0.02
MAX_CANCELLATION = 1e4  # even terms of mixed signs seldom cancel to so small a part of their absolute sum
_AMOUNT = re.compile(rb"(\W*|\w{1,3}\W+)\d[^a-z/:]*(e[-+]?\d+)?(\W+\w{1,4}\W*)?", re.IGNORECASE)

ReadBatches = Callable[[], Iterable[pa.RecordBatch]]


# The blocks of a CSV file


@dataclasses.dataclass(frozen=True)
class _Block:
    parsed: ParsedBatch
    is_dropped: np.ndarray  # for each row of the batch

    def joined(self, following: "_Block") -> "_Block":
        first, second = self.parsed, following.parsed
        moved = [dataclasses.replace(row, position=row.position + len(first.batch)) for row in second.malformed]
        parsed = ParsedBatch(pa.concat_batches([first.batch, second.batch]), [*first.malformed, *moved])
        return _Block(parsed, np.concatenate([self.is_dropped, following.is_dropped]))

    def rejecting(self, rows: Sequence[MalformedRow]) -> "_Block":
        is_dropped = self.is_dropped.copy()
        is_dropped[[row.position for row in rows]] = True
        malformed = sorted([*self.parsed.malformed, *rows], key=lambda row: row.position)
        return _Block(ParsedBatch(self.parsed.batch, malformed), is_dropped)

    def remaining(self) -> ParsedBatch:
        if not self.is_dropped.any():
            return self.parsed
        kept_before = np.cumulative_sum(~self.is_dropped, include_initial=True)
        malformed = [dataclasses.replace(row, position=int(kept_before[row.position])) for row in self.parsed.malformed]
        return ParsedBatch(self.parsed.batch.filter(~self.is_dropped), malformed)


def drop_non_data_rows(
    batches: Iterator[ParsedBatch],
    layout: CsvLayout,
    file: File,
    span: FileSpan,
    whole_file: Callable[[], Iterator[ParsedBatch]],
) -> Iterator[ParsedBatch]:
    """Yield the `batches` of a span of a CSV file with only their rows of data.

    `whole_file` reads all of the file's batches, which is needed only to confirm a row of totals.
    """
    blocks = _mark_dropped(batches, layout, file)
    with_ends = zip(blocks, itertools.repeat(False)) if span.stop else _with_is_last(blocks)
    for number, (block, is_last) in enumerate(with_ends):
        is_first = not number and not span.start
        if is_first or is_last:

            def table(only_block: _Block | None = block if is_first and is_last else None) -> Iterator[pa.RecordBatch]:
                all_blocks = [only_block] if only_block else _mark_dropped(whole_file(), layout, file)
                return (part.remaining().batch for part in all_blocks)

            footer = _block_footer(block, layout.separator) if is_last else []
            positions, take = np.flatnonzero(~block.is_dropped), block.parsed.batch.take
            totals = find_totals(positions, take, table, (is_first, is_last), len(footer), file.name, layout.separator)
            block = block.rejecting(footer + totals)
        yield block.remaining()


def count_rows(batches: Iterator[ParsedBatch], layout: CsvLayout, file: File) -> int:
    """Return how many rows `drop_non_data_rows` would give, sound or malformed."""
    blocks = _mark_dropped(batches, layout, file)
    return sum(int((~block.is_dropped).sum()) + len(block.parsed.malformed) for block in blocks)


def count_plain_lines(text: bytes, layout: CsvLayout) -> int | None:
    """Return `count_rows` of some rows of one line each, unparsed, or None if one may be empty or a header."""
    pieces = (piece for name in layout.names for piece in re.split(r'["\\]', name))
    if max(pieces, key=len).encode() in text:
        return None
    data = np.frombuffer(text, np.uint8)
    starts = line_starts_in(data[:-1], b"\r\n" if b"\r" in text else b"\n")
    starts = starts[(data[starts] != LINE_FEED) & (data[starts] != CARRIAGE_RETURN)]
    marks = f"{COMMON_SEPARATORS}{UNIT_SEPARATOR}{layout.separator} \ufeff".encode()
    starts_blank = (data[starts] == QUOTE) & (data.take(starts + 1, mode="clip") == QUOTE)
    return None if starts_blank.any() or np.isin(data[starts], list(marks)).any() else len(starts)


def _mark_dropped(batches: Iterator[ParsedBatch], layout: CsvLayout, file: File) -> Iterator[_Block]:
    for parsed in batches:
        is_dropped = _is_empty(parsed.batch) | _is_header(parsed.batch, layout.names, file)
        if parsed.malformed or not is_dropped.all():
            yield _Block(parsed, is_dropped)


def _with_is_last(blocks: Iterator[_Block]) -> Iterator[tuple[_Block, bool]]:
    """Yield each block with whether it is the last. A short last block joins the one before, to be compared with it."""
    block = next(blocks, None)
    while block:
        following = next(blocks, None)
        while (
            following
            and following.parsed.batch.nbytes < SHORT_BLOCK_BYTES
            and len(block.parsed.malformed) < MAX_JOINED_MALFORMED
        ):
            block, following = block.joined(following), next(blocks, None)
        yield block, following is None
        block = following


def _is_empty(batch: pa.RecordBatch) -> np.ndarray:
    if not all(column.null_count for column in batch.columns):
        return np.zeros(len(batch), bool)
    return np.asarray(functools.reduce(pc.and_, map(pc.is_null, batch.columns)))


def _is_header(batch: pa.RecordBatch, header: list[str], file: File) -> np.ndarray:
    """Return which rows repeat the header, as they do where files were joined end to end."""
    names, is_header = pa.array([name for name in header if name], pa.binary()), np.zeros(len(batch), bool)
    columns = [column for column, name in zip(batch.columns[1:], header[1:], strict=True) if name]
    if not columns or not _holds_any(columns[0], names):
        return is_header
    is_suspect = functools.reduce(pc.and_, (pc.is_in(column, names) for column in columns))
    first = pc.replace_substring_regex(batch.column(0), b'^\xef\xbb\xbf"?|"$', b"").fill_null(b"")  # a byte-order mark
    is_suspect = pc.and_(is_suspect, pc.is_in(first, names)) if header[0] else is_suspect
    for index in np.flatnonzero(is_suspect).tolist():
        cells = [first[index].as_py().decode(errors="replace"), *_row_text(batch, index)[1:]]
        is_header[index] = cells == header
        if cells != header and sorted(cells) == sorted(header):
            raise UsageError(
                f"{file.name} repeats its header with the columns in another order. Save each table as its own file."
            )
    return is_header


def _holds_any(column: pa.Array, names: pa.Array) -> bool:
    # Letters come after digits, so its highest byte clears a column of numbers.
    highest = np.frombuffer(column.buffers()[2] or b"", np.uint8).max(initial=0)
    return bool(highest >= min(map(max, names.to_pylist())) and pc.is_in(column, names).true_count)


def _block_footer(block: _Block, separator: str) -> list[MalformedRow]:
    batch = block.parsed.batch
    end = len(batch) - int(block.is_dropped[::-1].argmin()) if len(batch) else 0

    def occurrences(row: int, column: int) -> int:
        return int(pc.equal(batch.column(column), batch.column(column)[row]).true_count)

    return find_footer(end, functools.partial(_row_text, batch), occurrences, separator)


def _row_text(batch: pa.RecordBatch, index: int) -> list[str]:
    cells = (column[index].as_py() or "" for column in batch.columns)
    return [cell.decode(errors="replace") if isinstance(cell, bytes) else cell for cell in cells]


# A footer, by its labels


def find_footer(
    end: int, row_text: Callable[[int], Sequence[str]], occurrences: Callable[[int, int], int], separator: str
) -> list[MalformedRow]:
    """Return the rows of a footer, which starts with labelled totals, or with a sentence below an empty row.

    Args:
        end: The index after that of the last row that is not empty. Each result's position is such an index.
        row_text: Gives the cells of a row.
        occurrences: Counts the cells of a column that are like the one at a row and column. Total may be a brand.
        separator: Joins a row's cells in a message.
    """
    candidates, start, has_sentence = [], end, False
    for index in reversed(range(end)[-MAX_FOOTER_ROWS:]):
        row = row_text(index)
        filled = [cell.strip() for cell in row if cell.strip()]
        if not filled:
            start = index if has_sentence else start
        elif len(row) > 1 and _SUMMARY_LABEL.fullmatch(filled[0]) and all(map(_SUMMARY_CELL.fullmatch, filled)):
            candidates.append(MalformedRow(index, "is a row of totals", separator.join(row)))
            column = [cell.strip() for cell in row].index(filled[0])
            start = index if _TOTAL_LABEL.fullmatch(filled[0]) and occurrences(index, column) == 1 else start
        elif len(row) > len(filled) == 1:
            candidates.append(MalformedRow(index, "is a note below the table", filled[0]))
            has_sentence |= " " in filled[0]
        else:
            break
    return [row for row in reversed(candidates) if row.position >= start]


# Totals, by their numbers


def find_totals(
    positions: np.ndarray,
    take: Callable[[np.ndarray], pa.RecordBatch],
    table: ReadBatches,
    ends: tuple[bool, bool],
    footer_rows: int,
    file: str,
    separator: str,
) -> list[MalformedRow]:
    """Return the row of totals at either end of a table, and any other summary rows beside it.

    Args:
        positions: Those of some consecutive rows that are not empty. Each result's position is one of them.
        take: Gives the rows at some positions, as text with nulls for blanks.
        table: Gives all the table's rows in that form.
        ends: Whether these rows start the table, and whether they end it.
        footer_rows: How many of the last rows are already known to be no data.
        file: The file's name, for a message.
        separator: Joins a row's cells in a message.

    Raises:
        UsageError: The table has subtotals. To set aside one of them would leave the others.
    """
    totals = {}
    for at_end in itertools.compress((False, True), ends):
        chosen = positions[-WINDOW_ROWS:] if at_end else positions[: min(WINDOW_ROWS, len(positions) - footer_rows)]
        window = take(chosen)
        for index in _summary_indices(window, at_end, table, file, footer_rows * at_end):
            position, text = int(chosen[index]), separator.join(_row_text(window, index))
            totals[position] = MalformedRow(position, "holds totals of the other rows", text)
    return list(totals.values())


def _summary_indices(
    window: pa.RecordBatch, at_end: bool, table: ReadBatches, file: str, footer_rows: int
) -> list[int]:
    """Return the indices of the summary rows in `window`, which holds the table's first or last rows."""
    if len(window) - footer_rows < 3:
        return []
    window = window.select(range(min(window.num_columns, MAX_SUMMED_COLUMNS)))
    edge_last = slice(None) if at_end else slice(None, None, -1)
    edge = range(max(len(window) - footer_rows - EDGE_ROWS, 2), len(window) - footer_rows)
    indices = np.arange(len(window))[edge_last]
    if not (columns := _amount_columns(window.take(indices[edge]))):
        return []
    numbers, blanks = _to_numbers(window, columns)[edge_last], _is_blank(window)[edge_last]
    for row in edge:
        # Summary rows leave the same cells blank. That marks them only if few rows do.
        alike = np.asarray(blanks[:, blanks[row]].all(axis=1))
        is_marked = bool(blanks[row].any()) and 3 * alike[:row].sum() <= row
        is_alone = is_marked and not alike[: edge.start].any()
        others = numbers[:row][~alike[:row]] if is_marked else numbers[:row]
        suspect = (np.abs(numbers[row]) > (0 if is_alone else 2 * np.abs(others).max(axis=0))).any(axis=1)
        if not suspect.any():
            continue
        values, others = numbers[row, suspect], others[:, suspect]
        sums = _sum_columns(table(), np.array(columns)[suspect].tolist(), blanks[row] & is_marked, np.abs(values).max())
        if sums is None:
            continue
        rarity = max(alike[:row].sum(), 1) / (row + 1) if is_marked else 1
        limit = MAX_COINCIDENCE / (sums.rows * len(columns) * EDGE_ROWS * rarity)
        totals = sums.totals - numbers[row:, suspect].sum(axis=0)
        if _coincidence_probability(values, totals, others, sums.rows) < limit:
            return sorted(indices[[other for other in edge if alike[other]] if is_alone else [row]].tolist())
        if is_marked and len(sums.groups) > 2:
            beyond = int(alike[row:].sum())
            subtotals = sums.groups[-1 - beyond if at_end else beyond]
            if _coincidence_probability(values, subtotals, others, sums.rows // len(sums.groups)) < limit:
                raise UsageError(
                    f"{file} has rows of subtotals, such as {','.join(_row_text(window, indices[row]))[:200]!r}. "
                    "Remove them, so that only the rows that they add up remain."
                )
    return []


@dataclasses.dataclass(frozen=True)
class _ColumnSums:
    rows: int
    totals: np.ndarray  # by [column, decimal mark]
    groups: np.ndarray  # the same for each run of rows before, between and after the summary rows


def _sum_columns(
    table: Iterable[pa.RecordBatch], columns: Sequence[int], summary_blanks: np.ndarray, largest: float
) -> _ColumnSums | None:
    """Add up the `columns`, or give up once they far exceed `largest`. A summary row has the `summary_blanks`."""
    rows, (totals, magnitudes) = 0, np.zeros((2, len(columns), 2))
    groups = [np.zeros((len(columns), 2))]
    for batch in filter(len, table):
        numbers = _to_numbers(batch, columns)
        rows, totals = rows + len(batch), totals + numbers.sum(axis=0)
        magnitudes += np.abs(numbers).sum(axis=0)
        if magnitudes.max(axis=1).min() > MAX_CANCELLATION * largest:
            return None
        if summary_blanks.any():
            is_summary = _is_blank(batch.select(np.flatnonzero(summary_blanks).tolist())).all(axis=1)
            sums = np.zeros((is_summary.sum() + 1, len(columns), 2))
            np.add.at(sums, is_summary.cumsum()[~is_summary], numbers[~is_summary])
            groups[-1:] = [groups[-1] + sums[0], *sums[1:]]
    return _ColumnSums(rows, totals, np.array(groups))


def _coincidence_probability(values: np.ndarray, totals: np.ndarray, others: np.ndarray, rows: int) -> float:
    """Estimate the probability that a row of data has `values` as near to the `totals`.

    A value exceeds n other terms once in n times. Zeros are not counted, since sorting puts them out of the way.
    It then misses their sum by at most a gap, or one step of its column's scale, about as often as that is a part of
    it. Equal values count once, since one column may be a copy of another.
    """
    nearness: dict[float, float] = {}
    exceeded = 1.0
    for column, is_near in enumerate(np.abs(values - totals) < TOLERANCE * np.abs(values)):
        for mark in np.flatnonzero(is_near)[:1]:
            value, terms = values[column, mark], others[:, column, mark]
            if np.count_nonzero(terms) > 1 or rows > 2 * len(terms):
                step = np.diff(np.unique([0, value, *terms])).min()
                nearness[value] = max(step, 2 * abs(value - totals[column, mark])) / abs(value)
                if abs(value) > np.abs(terms).max():
                    exceeded = max(exceeded, rows * np.count_nonzero(terms) / len(terms))
    return float(np.prod(list(nearness.values())) / exceeded) if nearness else np.inf


def _amount_columns(edge: pa.RecordBatch) -> list[int]:
    """Return the columns in which some cell may be a number, to spare the others the slower reading."""
    columns = (column.drop_null().cast(pa.binary()).to_pylist() for column in edge.columns)
    return [index for index, cells in enumerate(columns) if any(_AMOUNT.fullmatch(cell[:100]) for cell in cells)]


def _is_blank(batch: pa.RecordBatch) -> np.ndarray:
    return np.stack([column.is_null().to_numpy(zero_copy_only=False) for column in batch.columns], axis=1)


def _to_numbers(batch: pa.RecordBatch, columns: Sequence[int]) -> np.ndarray:
    """Return numbers by [row, column, decimal mark], since the mark is not settled yet. Whatever is no number is 0."""
    numbers, formatted = np.zeros((len(batch), len(columns), 2)), {}
    for index, column in enumerate(map(batch.column, columns)):
        try:
            numbers[:, index] = column.cast(pa.float64()).to_numpy(zero_copy_only=False)[:, None]
        except pa.ArrowInvalid:
            formatted[index] = column.cast(pa.binary()).fill_null(b"")
        else:
            if (np.floor(numbers[:, index, 0]) < numbers[:, index, 0]).any():
                may_be_thousands = pc.match_substring_regex(column, parsing.AMBIGUOUS_NUMBER).fill_null(False)
                numbers[may_be_thousands.to_numpy(zero_copy_only=False), index, 1] *= 1000
    if formatted:
        encoded = pa.concat_arrays(list(formatted.values())).dictionary_encode()
        tokens = [token.decode(errors="replace").strip().lower() for token in encoded.dictionary.to_pylist()]
        readings = parsing.NumberReadings.parse(pa.array(tokens, pa.string()))
        by_mark = np.stack([readings.point, readings.comma], axis=1)[encoded.indices.to_numpy()]
        numbers[:, list(formatted)] = by_mark.reshape(len(formatted), len(batch), 2).swapaxes(0, 1)
    return np.nan_to_num(numbers, posinf=0, neginf=0)
