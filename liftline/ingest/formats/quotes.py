r"""Rewrite the quoting of a CSV file in the one style that Arrow parses, in blocks of whole rows.

Programs treat a quote within a value in three ways:

- most double it, as RFC 4180 says: `"27"" screen"`
- Spark and R put a backslash before it: `"27\" screen"`
- writers of tab-separated files often quote nothing, so that a value may even start with one: `"Unfinished title`

A dialect that is chosen from a file's first rows fails where the first such quote comes later, and two stray quotes
then make one field of all the rows between them. So the style is chosen row by row: it is the first in which the row
has as many fields as the header. Nearly all lines read the same in every style, and NumPy passes over those in bulk.
"""

import contextlib
import functools
import itertools
import re
import sys
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from liftline.errors import UsageError
from liftline.ingest.formats.base import MAX_FIELD_BYTES, MAX_ROW_BYTES, damaged_file_error, long_row_error
from liftline.storage import File

QUOTE, BACKSLASH, TAB, LINE_FEED, CARRIAGE_RETURN = b'"\\\t\n\r'
MIN_SHARE_OF_ROWS = 0.8  # among a field's lines, for it to have swallowed rows
MIN_CERTAIN_ROWS = 3  # fewer lines with a row's number of separators may be a coincidence
MAX_SAMPLED_ROWS = 10_000
MASK_BYTES = 1 << 18
MAX_GUESSED_LINES, CONFIRMING_ROWS = 200, 3

_LINE_BREAKS = re.compile(rb"[\r\n]+")
_SPARK_ESCAPE, _R_ESCAPE = re.compile(rb'\\(["\\])|""'), re.compile(rb'\\(")|""')


class RowBlock(NamedTuple):
    """Whole rows in standard quoting."""

    text: bytes | memoryview
    end: int  # the offset in the stream at which they end
    is_regular: bool  # whether none was rewritten, in which case each is one line


class _Row(NamedTuple):
    fields: list[bytes]  # in standard quoting
    end: int
    had_escapes: bool = False


class _QuotingStyle:
    """Splits a row whose quoted fields have the given `content`, a regular expression."""

    def __init__(
        self,
        content: bytes,
        separator: bytes,
        padded: bool,
        escape: re.Pattern[bytes] | None = None,
        allows_strays: bool = False,
    ) -> None:
        mark, first_byte = re.escape(separator), re.escape(separator[:1])
        opening, closing = b' *"' if padded else b'"', b'"' if separator == b" " else b'" *'
        quoted = rb"%s(%s)%s(?=%s|[\r\n]|\Z)" % (opening, content, closing, mark)
        unquoted = rb"((?:[^%s\r\n]++|(?!%s)%s)*+)" % (first_byte, mark, first_byte)
        field = rb"(?>%s|%s%s)" % (quoted, b"" if allows_strays else b"(?!%s)" % opening, unquoted)
        self._row = re.compile(rb"(?:%s%s)*%s(?=[\r\n]|\Z)" % (field, mark, field), re.DOTALL)
        self._field = re.compile(field + mark, re.DOTALL)
        self._separator, self._escape, self.has_escapes = separator, escape, escape is not None

    def split(self, text: bytes, start: int, stop: int) -> _Row | None:
        """Return the row that begins at `start`, or None if it is not in this style."""
        if not (row := self._row.match(text, start, stop)):
            return None
        fields = []
        for content, unquoted in self._field.findall(row[0] + self._separator):
            if unquoted.startswith(b'"'):
                content = unquoted.replace(b'"', b'""')
            elif self._escape and b"\\" in content:
                content = self._escape.sub(lambda escape: b"\\" if escape[1] == b"\\" else b'""', content)
            fields.append(b'"%s"' % content if content else unquoted)
        return _Row(fields, row.end(), self.has_escapes)


class QuoteNormalizer:
    """Rewrites the rows of one file.

    Args:
        file: The file, for messages.
        separator: What stands between fields.
        width: How many fields a row has.
        padded: Whether a space follows each separator, even before a quote.
        sample: The file's first rows. If one of them needs backslashes, that style is tried first from then on.
        is_from_r: Whether R wrote the file. Unlike Spark, it does not double a backslash.
    """

    def __init__(
        self, file: File, separator: bytes, width: int, padded: bool, sample: bytes, is_from_r: bool = False
    ) -> None:
        self._file, self._separator, self._width, self._padded = file, separator, width, padded
        doubled = _QuotingStyle(rb'(?:[^"]++|"")*+', separator, padded)
        escaped = _QuotingStyle(rb'(?:[^"\\]++|\\.|"")*+', separator, padded, _SPARK_ESCAPE)
        if is_from_r:
            escaped = _QuotingStyle(rb'(?:[^"\\]++|\\"?)*', separator, padded, _R_ESCAPE)  # it may end in \ too
        self._with_strays = _QuotingStyle(rb'(?:[^"\r\n]++|"")*+', separator, padded, allows_strays=True)
        self._styles = [doubled, escaped]
        if b'\\"' in sample:
            with contextlib.suppress(UsageError):  # the sample may end within a row
                rows = self._irregular_rows(sample, sample.rfind(b"\n") + 1, is_last=True)
                if any(row and row.had_escapes for _, row in itertools.islice(rows, MAX_SAMPLED_ROWS)):
                    self._styles.reverse()
        self._sample, self._is_style_known = sample, is_from_r or self._styles[0].has_escapes

    def refuse_unclear_backslashes(self, name: str, column: pa.Array) -> None:
        """Stop at a value whose backslashes Spark may have doubled, if the file does not show who wrote it.

        Another part of the same table may show it, and one id would then be read in two ways.
        """
        if self._is_style_known or BACKSLASH not in np.frombuffer(column.buffers()[2] or b"", np.uint8):
            return
        unclear = column.filter(pc.match_substring_regex(column, r'^[^\\"]*(\\\\[^\\"]*)+$'))
        if not self._sample.startswith(b'"'):  # then only values that need quotes have them, and so escapes
            unclear = unclear.filter(pc.match_substring_regex(unclear, rf"[\r\n]|\Q{self._separator.decode()}\E"))
        if len(unclear) and not self._shows_plain_backslashes:
            raise UsageError(
                f"{self._file.name} has the value {unclear[0].as_py()[:80]} in {name!r}, where two backslashes may "
                "stand for one, as Spark writes it. Save the table as Parquet."
            )

    @functools.cached_property
    def _shows_plain_backslashes(self) -> bool:
        """Whether a quoted value in the sample has a doubled quote or a lone backslash, as Spark writes neither."""
        contents = (content.replace(b"\\\\", b"") for content in re.findall(rb'"((?:[^"]++|"")*+)"', self._sample))
        return any(b'""' in content or b"\\" in content for content in contents)

    def guess_row_start(self, text: bytes) -> int | None:
        """Return where a row probably starts in some bytes from the middle of the file, or None if no line does.

        Only the text before them could tell for sure whether a line break is within quotes.
        """
        starts = [match.end() for match in itertools.islice(_LINE_BREAKS.finditer(text), MAX_GUESSED_LINES)]
        likely = (start for start in starts if b'"' not in text or self._starts_rows(text, start))
        return next(likely, starts[0]) if starts else None

    def _starts_rows(self, text: bytes, start: int) -> bool:
        for _ in range(CONFIRMING_ROWS):
            rows = (style.split(text, start, len(text)) for style in self._styles)
            if not (row := next((row for row in rows if row and len(row.fields) == self._width), None)):
                return False
            if not (line_break := _LINE_BREAKS.match(text, row.end)) or (start := line_break.end()) == len(text):
                break
        return True

    def blocks(self, stream: pa.NativeFile, size: int, skip: int = 0, until: int = sys.maxsize) -> Iterator[RowBlock]:
        """Yield the rows of a stream, about `size` bytes at a time.

        Args:
            stream: It starts with a row.
            size: How many bytes to read at a time.
            skip: How many of its first bytes to leave out.
            until: The start of a line. Rows that start there or later are left out.
        """
        pending, offset, chunk = b"", 0, stream.read(size)
        while chunk and offset - len(pending) < until:
            following = stream.read(size)
            text = pending + (chunk[skip - offset :] if offset < skip else chunk)
            offset += len(chunk)
            block = self._normalize(text, not following, max(until - offset + len(text), 0))
            pending, chunk = text[block.end :], following
            if len(pending) > MAX_ROW_BYTES and offset - len(pending) < until:
                raise long_row_error(self._file)
            if block.text:
                yield block._replace(end=offset - len(pending))

    def _normalize(self, text: bytes, is_last: bool, until: int) -> RowBlock:
        """Return the whole rows of `text` that start before `until`, rewritten."""
        stop = len(text) if is_last else text.rfind(b"\n") + 1 or text.rfind(b"\r") + 1
        parts, position, end = [], 0, min(stop, until)
        for start, row in self._irregular_rows(text, stop, is_last, until):
            if not row:
                end = start
                break
            parts += [text[position:start], self._separator.join(row.fields)]
            position, end = row.end, max(end, min(row.end + 1, stop))
        rest = memoryview(text)[position:end]
        return RowBlock(b"".join([*parts, rest]) if parts else rest, end, is_regular=not parts)

    def _irregular_rows(
        self, text: bytes, stop: int, is_last: bool, until: int = sys.maxsize
    ) -> Iterator[tuple[int, _Row | None]]:
        """Yield the start of each row before `until` that may need rewriting, with the result of `_split`."""
        position, until = 0, min(stop, until)
        for start in self._irregular_lines(text, until) if text.find(b'"', 0, until) >= 0 else ():
            if start >= position:  # and so not within the last row, which may have had several lines
                row = self._split(text, start, stop, is_last)
                yield start, row
                position = row.end if row else stop

    def _irregular_lines(self, text: bytes, stop: int) -> list[int]:
        """Return the starts of the lines whose quotes do not simply open and close their fields."""
        data = np.frombuffer(text, np.uint8, stop)
        breaks = b"\r\n" if b"\r" in text else b"\n"
        if b"\\" not in text and len(self._separator) == 1:
            marks = _bits_of(data, b'"'), _bits_of(data, breaks), _bits_of(data, self._separator)
            if _all_quotes_enclose(*marks, may_hold_separator=self._separator != b"\t"):
                return []
        line_starts, quotes = line_starts_in(data, breaks), np.flatnonzero(data == QUOTE)
        counts = np.diff(np.searchsorted(quotes, line_starts), append=len(quotes))
        is_irregular = counts % 2 == 1
        if is_irregular.any():
            quotes = quotes[np.repeat(~is_irregular, counts)]

        # The other lines have their quotes in pairs. A doubled quote closes one pair and opens the next.
        opening, closing = quotes[0::2], quotes[1::2]
        may_adjoin = np.zeros(256, bool)
        may_adjoin[[QUOTE, LINE_FEED, CARRIAGE_RETURN, self._separator[0], self._separator[-1]]] = True
        suspects = [
            opening[~may_adjoin[data.take(opening - 1, mode="clip")]],
            closing[~may_adjoin[data.take(closing + 1, mode="clip")]],
        ]
        if b"\\" in text:
            backslashes = np.flatnonzero(data == BACKSLASH)
            before_quote = data.take(backslashes + 1, mode="clip") == QUOTE
            suspects.append(backslashes[before_quote | self._styles[0].has_escapes])
        if self._separator == b"\t":  # values seldom hold a tab, so quotes around one may well be two strays
            tabs = np.flatnonzero(data == TAB)
            suspects.append(tabs[np.searchsorted(quotes, tabs) % 2 == 1])
        is_irregular[np.searchsorted(line_starts, np.concatenate(suspects), side="right") - 1] = True
        return list(line_starts[is_irregular].tolist())

    def _split(self, text: bytes, start: int, stop: int, is_last: bool) -> _Row | None:
        """Return the row that begins at `start`, or None if that takes more of the text."""
        has_lost_bounds = False
        for style in self._styles:
            row = style.split(text, start, stop)
            fields = row.fields if row and len(row.fields) == self._width else []
            position = self._find_swallowed_rows(fields)
            if fields and position is None:
                return row
            if not is_last and stop - start <= MAX_FIELD_BYTES:  # a quote may yet be closed
                return None
            if position is not None and not self._is_between_strays(fields, position):
                raise self._swallowing_error(fields[position])
            has_lost_bounds |= row is not None and text.count(b"\n", start, row.end) > 0

        row = self._split_with_strays(text, start, stop)
        line = text[start : row.end]
        if has_lost_bounds and len(row.fields) != self._width:
            raise self._swallowing_error(line)
        if is_last and row.end == stop and line.count(b'"') % 2 and row.fields[-1].startswith(b'"""'):
            raise damaged_file_error(self._file, f"it ends within the row {line[:80].decode(errors='replace')!r}")
        return row

    def _split_with_strays(self, text: bytes, start: int, stop: int) -> _Row:
        """Return the line that begins at `start` as a row, in which a quote that encloses no field is only text."""
        row = self._with_strays.split(text, start, stop)
        assert row is not None  # any line is in this style
        between_tabs = text[start : row.end].split(b"\t")
        if self._separator == b"\t" and len(row.fields) < len(between_tabs) == self._width:
            return _Row([b'"%s"' % field.replace(b'"', b'""') for field in between_tabs], row.end)
        return row

    def _find_swallowed_rows(self, fields: list[bytes]) -> int | None:
        """Return the position of a field whose lines have the shape of rows, if there is one."""
        for position, field in enumerate(fields):
            if b"\n" not in field and b"\r" not in field:
                continue
            inner = self._separator_counts(field)[1:-1]
            like_rows = inner.count(self._width - 1)
            if like_rows >= MIN_SHARE_OF_ROWS * len(inner) and (
                like_rows >= (1 if self._width > 3 else MIN_CERTAIN_ROWS) or self._completes_rows(position, field)
            ):
                return position
        return None

    def _is_between_strays(self, fields: list[bytes], position: int) -> bool:
        """Return whether a field that has the shape of rows is surely rows, and not a value of several lines."""
        field = fields[position]
        if self._width == 1 or not self._completes_rows(position, field):  # with one column, any lines are like rows
            return False
        first, *inner, last = field[1:-1].split(b"\n") if b"\n" in field else field[1:-1].split(b"\r")
        if len(inner) >= MIN_CERTAIN_ROWS:
            return True
        # A few lines must also have numbers in the same columns as the row around them, and no sign of quoting.
        around = [*fields[:position], *fields[position + 1 :]]
        within = [*last.split(self._separator)[:-1], *first.split(self._separator)[1:]]
        shows_quoting = b'""' in field or any(other.startswith(b'"') for other in around)
        return not shows_quoting and _has_digits(around) == _has_digits(within)

    def _completes_rows(self, position: int, field: bytes) -> bool:
        """Return whether a field's first line would end the row before it, and its last begin the row after it."""
        counts = self._separator_counts(field)
        if len(counts) < 2 or (counts[0], counts[-1]) != (self._width - 1 - position, position):
            return False
        # Prose has a space after a comma, and rows have digits.
        is_like_prose = (self._separator + b" " in field and not self._padded) or not re.search(rb"\d", field)
        return self._width == 1 or self._separator == b"\t" or not is_like_prose

    def _separator_counts(self, field: bytes) -> list[int]:
        return [line.count(self._separator) for line in field[1:-1].splitlines() if line]

    def _swallowing_error(self, text: bytes) -> UsageError:
        return UsageError(
            f"{self._file.name} has a quote that is never closed or swallows whole rows, starting at "
            f"{text[:60].decode(errors='replace')!r}. Remove the stray quote, or save the file as Parquet."
        )


def _all_quotes_enclose(
    quotes: np.ndarray, breaks: np.ndarray, separators: np.ndarray, may_hold_separator: bool
) -> bool:
    """Return whether every pair of quotes encloses a field within one line, as in nearly all blocks.

    A file that quotes every field has too many quotes to look at each, so this works on `_bits_of`, 64 bytes at a time.
    """
    inside = quotes.copy()  # by a running XOR, the bits from each opening quote up to its closing one
    for shift in (1, 2, 4, 8, 16, 32):
        inside ^= inside << shift
    inside[1:] ^= -np.bitwise_xor.accumulate(inside >> 63)[:-1]

    bounds = quotes | breaks | separators
    follows_bound = bounds << 1 | np.append(np.uint64(1), bounds[:-1] >> 63)
    precedes_bound = bounds >> 1 | np.append(bounds[1:] << 63, np.uint64(0))
    misplaced = quotes & (inside & ~follows_bound | ~inside & ~precedes_bound)
    enclosed = inside & (breaks if may_hold_separator else breaks | separators)
    return not (misplaced.any() or enclosed.any() or inside[-1] >> 63)


def line_starts_in(data: np.ndarray, breaks: bytes) -> np.ndarray:
    """Return 0, and the offset after each of the `breaks` in some bytes."""
    return np.concatenate([[0], *(np.flatnonzero(mask) + start + 1 for start, mask in _masks(data, breaks))])


def _masks(data: np.ndarray, marks: bytes) -> Iterator[tuple[int, np.ndarray]]:
    """Yield which bytes are among the `marks`, with the offset of each part. A part fits in the processor's cache."""
    for start in range(0, len(data), MASK_BYTES):
        yield start, functools.reduce(np.logical_or, (data[start : start + MASK_BYTES] == mark for mark in marks))


def _bits_of(data: np.ndarray, marks: bytes) -> np.ndarray:
    packed = np.concatenate([np.packbits(mask, bitorder="little") for _, mask in _masks(data, marks)])
    return np.pad(packed, (0, -len(packed) % 8)).view("<u8")


def _has_digits(fields: list[bytes]) -> list[bool]:
    return [re.search(rb"\d", field) is not None for field in fields]
