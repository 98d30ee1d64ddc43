"""File formats: from the bytes of a user's file to Arrow batches.

A format is a module with the members of `ListedFormat`. To add one, copy `orc.py`, which is the shortest, and list the
copy in `FORMATS`. Globs, Hive folders, zip archives, rejects and the limits then work for it as they do for the others.

The modules that are no format hold what several formats share:

- `base`: what a format is given and gives back, how it opens its file, and the limits on input
- `arrays`: nested, extension and cell-by-cell types as plain Arrow columns
- `names`: how columns are matched by name, which row of a grid is its header, and Hive partitions
- `text`, `dialect`, `quotes`: a text file's encoding, and a CSV file's layout and quoting
- `non_data_rows`: the empty rows, notes and sums of a report
- `lakehouse`: whether a file belongs to a Delta, Iceberg or Hudi table
"""

import functools
import re
from collections.abc import Iterator, Sequence
from typing import Protocol, runtime_checkable

from liftline import storage
from liftline.config.read_options import ReadOptions
from liftline.errors import NoInput, UsageError, suggestion
from liftline.ingest.formats import (
    archive,
    avro,
    csv,
    delta,
    feather,
    iceberg,
    json_lines,
    lakehouse,
    orc,
    parquet,
    tfrecord,
    workbook,
)
from liftline.ingest.formats.base import (
    COMPRESSION_SUFFIX,
    LITTER,
    FileHeader,
    FileSource,
    FileSpan,
    ParsedBatch,
    explain_read_errors,
    open_span,
)


class FileFormat(Protocol):
    """Reads files of one kind, in spans that workers can take one each.

    `explain_read_errors` knows only the errors of Arrow and of Python's files and archives. A format must turn its own
    library's errors into `damaged_file_error`.
    """

    @property
    def TYPED(self) -> bool:
        """Whether the file declares its columns' types. If not, its text may hold numbers and dates in any spelling."""

    def header(self, source: FileSource) -> FileHeader:
        """Return the names of the columns, of which an empty file has none."""

    def cut(self, source: FileSource, size: int) -> Iterator[FileSpan]:
        """Yield spans of about `size` bytes that together hold every row once. It must read little of the file."""

    def read(self, source: FileSource, span: FileSpan, columns: Sequence[str]) -> Iterator[ParsedBatch]:
        """Yield the span's rows in order. With no `columns`, the batches still have their lengths."""


@runtime_checkable
class CountingFormat(Protocol):
    """A format that counts a span's rows for less than it takes to read them.

    Its `cut` may then guess where rows start, since `count` shows where the span before truly ends.
    """

    def count(self, source: FileSource, span: FileSpan) -> FileSpan:
        """Return the span with its `rows`, malformed ones included, and extended to the end of the last of them."""


class ListedFormat(FileFormat, Protocol):
    """A format, with the marks by which its files are known."""

    @property
    def SUFFIXES(self) -> tuple[str, ...]:
        """The suffixes of its files, without the dot. `--format` takes any of them, and messages show the first."""

    @property
    def SIGNATURE(self) -> bytes | None:
        """A regular expression for the first bytes of its files, if they have any in common."""


FORMATS: tuple[ListedFormat, ...] = (csv, parquet, json_lines, workbook, orc, avro, feather, tfrecord)

_BY_SUFFIX = {suffix: file_format for file_format in FORMATS for suffix in file_format.SUFFIXES}
_AFTER_SUFFIX = re.compile(rf"(-\d+-of-\d+)?({COMPRESSION_SUFFIX})?$")
_SIGNATURE_BYTES = 512

_WITH_PANDAS = "Convert it in Python: pandas.{}.to_csv('data.csv', index=False)."
_KEEP_CODES = " To get codes in place of value labels, also pass convert_categoricals=False."
# Files that are known but not read: their suffixes, their signature, what they are, and what to do.
_UNSUPPORTED = (
    (["dta"], rb"<stata_dta>", "a Stata file", _WITH_PANDAS.format("read_stata(PATH)") + _KEEP_CODES),
    (
        ["sav", "zsav"],
        rb"\$FL[23]",
        "an SPSS file",
        f"Run `pip install pyreadstat`. {_WITH_PANDAS.format('read_spss(PATH)')}{_KEEP_CODES}",
    ),
    (
        ["sas7bdat", "xpt"],
        rb"HEADER RECORD\*{7}",
        "a SAS file",
        _WITH_PANDAS.format("read_sas(PATH, encoding='latin-1')"),
    ),
    (["rds", "rda", "rdata"], rb"RDX[23]\n", "an R file", "Save the table in R with write.csv()."),
    (["tar", "tgz", "7z", "rar"], rb".{257}ustar", "an archive other than zip", "Unpack it."),
)


def find_files(data: str) -> list[storage.File]:
    """List the files that a file, folder or glob stands for.

    A Delta or Iceberg table is one file: its current commit. That file never changes, so every pass reads the same
    version of the table, whatever is committed in the meantime.
    """
    try:
        files = storage.find(data)
    except NoInput:  # all of a table's files are hidden if it is partitioned by a column such as _day
        if commit := lakehouse.find_commit(data, storage.files_under(data)):
            return [commit]
        raise
    files = [file for file in files if not LITTER.search(file.path)] or files
    never_in_tables = {*csv.SUFFIXES, *json_lines.SUFFIXES, *workbook.SUFFIXES}
    if commit := lakehouse.find_commit(data, [file for file in files if _suffix(file.path) not in never_in_tables]):
        return [commit]
    lakehouse.refuse_several_versions(files)
    return files


def data_bytes(file: storage.File) -> int:
    """Return the stored size of a file's rows. For a table's commit, those are in the files that it lists."""
    if lakehouse.DELTA.is_commit(file.path):
        return delta.data_bytes(file)
    if lakehouse.ICEBERG.is_commit(file.path):
        return iceberg.data_bytes(file)
    return file.size


def stable_path(file: storage.File) -> str:
    """Return a path that stays the same when the file gains rows. For a table's commit, that is the table's folder."""
    return lakehouse.root_of(file) if lakehouse.is_commit(file) else file.path


def detect_format(file: storage.File, options: ReadOptions | None = None) -> FileFormat:
    """Return the format of a file, going by `--format`, then its suffix, then its first bytes.

    The options hold for all of a command's inputs, so `--format` leaves alone a file that its first bytes show to be
    of another format. `--separator` and `--columns` say that a file of no other known format is CSV.
    """
    if lakehouse.DELTA.is_commit(file.path):
        return delta
    if lakehouse.ICEBERG.is_commit(file.path):
        return iceberg
    return _detect(FileSource(file, options or ReadOptions()))


def _detect(source: FileSource) -> FileFormat:
    options, suffix = source.options, _suffix(source.member or source.file.path)
    requested = _requested_format(options)
    if suffix in _BY_SUFFIX and requested in (None, _BY_SUFFIX[suffix]):
        return _BY_SUFFIX[suffix]

    start = _first_bytes(source)
    for file_format in FORMATS:
        if file_format.SIGNATURE and re.match(file_format.SIGNATURE, start, re.DOTALL):
            return file_format
    if start.startswith(archive.SIGNATURE) and not source.member:
        return _archive_format(source)
    for suffixes, signature, description, advice in _UNSUPPORTED:
        if (suffix in suffixes and not requested) or re.match(signature, start, re.DOTALL):
            raise UsageError(f"{source.file.name} is {description}, which Liftline does not read. {advice}")

    if requested:
        return requested
    if options.separator or options.columns:
        return csv
    if re.match(json_lines.USUAL_START, start):
        return json_lines
    if not suffix and b"\0" not in start:  # such as Hadoop's part-00000, which may be empty
        return csv
    raise UsageError(
        f"Cannot tell the format of {source.file.name} from its name or its first bytes. Name it with --format, as "
        f"one of {_format_names()}, or leave the file out with a glob such as 'log/*.csv'."
    )


def _archive_format(source: FileSource) -> FileFormat:
    member_formats = {_detect(member) for member in archive.members(source)}
    if len(member_formats) > 1:
        raise UsageError(f"{source.file.name} holds files of several formats. Unpack it, and name the files to read.")
    inner = member_formats.pop()
    return archive.ZipFormat(inner.TYPED, inner.header, inner.read)


def _requested_format(options: ReadOptions) -> ListedFormat | None:
    name = (options.format or "").lower().removeprefix(".")
    if name in ("", "zip", "delta", "iceberg"):  # these always show what they are
        return None
    if name not in (formats := _BY_SUFFIX | {"excel": workbook}):
        raise UsageError(f"--format cannot be {name!r}.{suggestion(name, formats)} Give one of {_format_names()}.")
    return formats[name]


def _format_names() -> str:
    return ", ".join(file_format.SUFFIXES[0] for file_format in FORMATS)


def _suffix(path: str) -> str:
    """Return the suffix that names a format: csv for `log.CSV-00000-of-00010.gz`."""
    name = _AFTER_SUFFIX.sub("", path.rpartition("/")[2].lower(), count=1)
    return name.rpartition(".")[2] if "." in name else ""


@functools.lru_cache(1 << 16)
def _first_bytes(source: FileSource) -> bytes:
    with explain_read_errors(source.file), open_span(source, FileSpan()) as stream:
        return stream.read(_SIGNATURE_BYTES)
