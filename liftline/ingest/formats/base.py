"""What a format is given and what it gives back, how it opens its file, and the limits on input.

A format gets a `FileSource`, cuts it into `FileSpan`s, and reads each span as `ParsedBatch`es. A span is plain data,
so any worker can read it by itself. The limits are far above real use, and keep a wrong file from taking all memory.
"""

import contextlib
import dataclasses
import itertools
import lzma
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized

import numpy as np
import pyarrow as pa

from liftline import storage
from liftline.config.read_options import ReadOptions
from liftline.errors import UsageError
from liftline.threads import map_ahead

BATCH_BYTES = 8 << 20
MAX_COLUMNS = 20_000
MAX_FIELD_BYTES = 1 << 20
MAX_ROW_BYTES = 8 << 20
PROBE_BYTES = 1 << 16  # that are read at a time to find where a row starts

LITTER = re.compile(r"/(~\$[^/]*|thumbs\.db|desktop\.ini|[^/]*_\$folder\$|)$", re.IGNORECASE)
COMPRESSION_SUFFIX = r"\.(?:gz|gzip|zst|zstd|bz2|xz|lz4)"
_CODEC_SIGNATURES = {
    "gzip": rb"\x1f\x8b",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
    "bz2": rb"BZh[1-9](1AY&SY|\x17rE8P\x90)",
    "xz": rb"\xfd7zXZ\x00",
    "lz4": rb"\x04\x22\x4d\x18",
}
_OFFSET_TYPES = {pa.string(): np.int32, pa.binary(): np.int32, pa.large_string(): np.int64, pa.large_binary(): np.int64}


@dataclasses.dataclass(frozen=True)
class FileSource:
    """A file, with what the command knows about it.

    Attributes:
        file: The stored file.
        options: What the user said about its form.
        expected_columns: Normalised names of columns, by which to find the header below a title.
        member: If `file` is a zip archive, the file within it that is meant.
    """

    file: storage.File
    options: ReadOptions = dataclasses.field(default_factory=ReadOptions)
    expected_columns: frozenset[str] = frozenset()
    member: str = ""


@dataclasses.dataclass(frozen=True)
class FileSpan:
    """The part of a file that one worker reads. The default is the whole file.

    Attributes:
        start: In the format's own unit, such as bytes or row groups.
        stop: None for the end of the file.
        rows: How many rows it has, if that is known without reading them.
        is_preview: Whether only its first batch will be read, so that little should be fetched ahead.
    """

    start: int = 0
    stop: int | None = None
    rows: int | None = None
    is_preview: bool = False


@dataclasses.dataclass(frozen=True)
class FileHeader:
    """The columns of a file.

    Attributes:
        names: As the file spells them.
        decimal_point: Whether 1.234 is, by the custom of such files, a little more than 1.
        fix: Sentences to add to the message if a column is missing, each after a space.
        names_may_be_data: Whether the names are only the first row, which in a bare list of ids is an id.
    """

    names: Sequence[str]
    decimal_point: bool = True
    fix: str = ""
    names_may_be_data: bool = False


@dataclasses.dataclass(frozen=True)
class MalformedRow:
    """A row that cannot be read, or is no data.

    Attributes:
        position: How many sound rows of its batch come before it.
        problem: Continues the sentence "The row ...".
        text: The row as it stands in the file.
    """

    position: int
    problem: str
    text: str


@dataclasses.dataclass(frozen=True)
class ParsedBatch:
    """Some consecutive rows of a file: the sound ones as a batch, and the malformed ones that lay among them."""

    batch: pa.RecordBatch
    malformed: Sequence[MalformedRow] = ()


def group_parts(parts: Iterable[tuple[int, int | None]], size: int) -> Iterator[FileSpan]:
    """Yield spans of about `size` bytes over a file's numbered parts, such as its row groups.

    Args:
        parts: The bytes of each part, and its rows or None if those are unknown.
        size: The bytes after which a span ends.
    """
    start, span_bytes = 0, 0
    span_rows: int | None = 0
    for number, (part_bytes, part_rows) in enumerate(parts):
        if span_bytes >= size:
            yield FileSpan(start, number, span_rows)
            start, span_bytes, span_rows = number, 0, 0
        span_bytes += part_bytes
        span_rows = None if span_rows is None or part_rows is None else span_rows + part_rows
    yield FileSpan(start, None, span_rows)


def cut_bytes(
    source: FileSource, size: int, find_start: Callable[[bytes], int | None], overlap: int = 0, least_last: int = 1
) -> Iterator[FileSpan]:
    """Yield spans of about `size` bytes of an uncompressed file, reading only a little at each cut.

    Args:
        source: The file.
        size: The distance between the places at which to look.
        find_start: Gives the offset at which a row starts within some of the file's bytes, or None.
        overlap: The length of the mark that it looks for, which may lie across two reads.
        least_last: The least bytes of the last span.
    """
    last_start = source.file.size - least_last

    def next_start(offset: int) -> int:
        with _open_stored(source) as stored:
            for position in range(offset, min(offset + size, offset + MAX_ROW_BYTES, last_start), PROBE_BYTES):
                if (start := find_start(stored.read_at(PROBE_BYTES + overlap, position))) is not None:
                    return position + start
        return 0

    found = set(map_ahead(next_start, range(size, last_start, size), storage.concurrency(source.file.path)))
    starts = sorted(start for start in found if 0 < start <= last_start)
    return itertools.starmap(FileSpan, zip([0, *starts], [*starts, None], strict=True))


@contextlib.contextmanager
def open_span(source: FileSource, span: FileSpan) -> Iterator[pa.NativeFile]:
    """Open a span of bytes as a stream. A whole file is decompressed, if its first bytes show that it needs to be."""
    with _open_stored(source) as stored:
        if span.start or span.stop is not None:
            yield stored.get_stream(span.start, (span.stop or source.file.size) - span.start)
        elif (codec := _detect_codec(stored)) == "xz":
            with lzma.open(stored) as unpacked:
                yield pa.PythonFile(unpacked, "r")
        else:  # Arrow's gzip reader, unlike Beam's, notices a cut-off file
            yield pa.CompressedInputStream(stored, codec) if codec else stored


@contextlib.contextmanager
def open_seekable(source: FileSource) -> Iterator[pa.NativeFile]:
    """Open a file for random access. One that is compressed as a whole is first unpacked to a temporary file."""
    if not source.member and not (re.search(f"{COMPRESSION_SUFFIX}$", source.file.path) and is_compressed(source)):
        with storage.open_input(source.file.path, source.file.size) as stored:
            yield stored
        return
    with open_span(source, FileSpan()) as stream, tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(stream, copy, BATCH_BYTES)
        copy.seek(0)
        yield pa.PythonFile(copy, "r")


def is_compressed(source: FileSource) -> bool:
    """Return whether the file is compressed as a whole, and so can only be read from its start."""
    if source.member:
        return True
    with _open_stored(source) as stored:
        return _detect_codec(stored) is not None


@contextlib.contextmanager
def _open_stored(source: FileSource) -> Iterator[pa.NativeFile]:
    with storage.open_input(source.file.path, source.file.size) as stored:
        if not source.member:
            yield stored
            return
        with zipfile.ZipFile(stored) as archive, archive.open(source.member) as member:
            yield pa.PythonFile(member, "r")


def _detect_codec(stored: pa.NativeFile) -> str | None:
    start = stored.read(10)
    stored.seek(0)
    return next((codec for codec, signature in _CODEC_SIGNATURES.items() if re.match(signature, start)), None)


@contextlib.contextmanager
def explain_read_errors(file: storage.File) -> Iterator[None]:
    """Turn what libraries raise for bytes that they cannot read into a message that names the file."""
    try:
        yield
    except (PermissionError, FileNotFoundError, NotImplementedError) as error:
        is_too_wide = "more than 64 bits" in str(error)  # Arrow then opens no column of the file
        fix = " Save it without its Int128 columns, or with those as text." if is_too_wide else ""
        raise UsageError(f"Cannot read {file.name}: {describe_error(error)}.{fix}") from error
    except UnicodeError as error:
        raise UsageError(
            f"{file.name} has text in another encoding than its start shows. "
            "Name it with --encoding, such as cp1252, or save the file as UTF-8."
        ) from error
    except (pa.ArrowInvalid, OSError, EOFError, zipfile.BadZipFile, zlib.error, lzma.LZMAError) as error:
        raise damaged_file_error(file, describe_error(error)) from error


def describe_error(error: Exception) -> str:
    """Return a library's error as part of a sentence."""
    return " ".join(str(error).split())[:300].rstrip(".")


def damaged_file_error(file: storage.File, cause: str) -> UsageError:
    """Return the error for a cut-off or damaged file, which no share of rejects excuses."""
    return UsageError(f"Cannot read {file.name}, which is cut off or damaged: {cause}. Write it again.")


def long_row_error(file: storage.File) -> UsageError:
    """Return the error for a row of more than `MAX_ROW_BYTES`."""
    return UsageError(f"{file.name} has a row of more than 8 MiB, which is the limit. Correct it.")


def check_width(file: storage.File, names: Sized) -> None:
    """Refuse a file with more than `MAX_COLUMNS` columns."""
    if len(names) > MAX_COLUMNS:
        raise UsageError(
            f"{file.name} has more than {MAX_COLUMNS:,} columns, which is the limit. Leave out those that are not "
            "needed, or store a wide vector as one list column."
        )


def check_fields(file: storage.File, batch: pa.RecordBatch) -> None:
    """Refuse a batch with a value of more than `MAX_FIELD_BYTES`."""
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        column = column.dictionary if pa.types.is_dictionary(column.type) else column
        if column.type in _OFFSET_TYPES and len(column) and _has_long_value(column):
            raise UsageError(f"{file.name} has a value in {name!r} of more than 1 MiB, which is the limit. Shorten it.")


def _has_long_value(column: pa.Array) -> bool:
    offsets = np.frombuffer(column.buffers()[1], _OFFSET_TYPES[column.type], column.offset + len(column) + 1)
    offsets = offsets[column.offset :]
    by_the_thousand = np.diff(offsets[::1000], append=offsets[-1])  # which nearly always settles it
    return bool(by_the_thousand.max() > MAX_FIELD_BYTES and np.diff(offsets).max() > MAX_FIELD_BYTES)
