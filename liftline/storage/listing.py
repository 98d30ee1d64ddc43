"""Which files there are."""

import dataclasses
import glob
import os
import re
from collections.abc import Iterable, Iterator

from apache_beam.io.filesystem import BeamIOError, FileMetadata
from apache_beam.io.filesystems import FileSystems

from liftline.errors import InputChanged, NoInput, StorageFault
from liftline.storage.paths import absolute, is_local, is_pattern, join, online


@dataclasses.dataclass(frozen=True)
class File:
    name: str  # as the user knows it, for messages and outputs
    path: str
    size: int
    modified: float
    changed: int = 0  # a local file's ctime in nanoseconds, which no copy can preserve; 0 if unknown

    @property
    def is_copy(self) -> bool:
        """Whether Liftline wrote it, from a table in memory or in BigQuery."""
        return self.name.startswith("<")


def exists(path: str) -> bool:
    """Whether there is a file or a folder. On an object store a folder is only a prefix of its files."""
    if is_local(path):
        return os.path.lexists(path)
    return bool(objects_in(path, limit=1)) or is_object(path)


def find(data: str) -> list[File]:
    """The files that a file, folder or glob stands for, sorted, less hidden ones and markers like _SUCCESS."""
    data = os.path.expanduser(data)
    pattern = glob.escape(data) if exists(data) else data
    is_folder = os.path.isdir(data) or not (is_local(data) or is_pattern(data) or is_object(data))
    patterns = [join(pattern, "**"), *([] if is_folder else [pattern])]
    found = [file for each in patterns for file in matching(each)]
    if is_local(data) and not os.path.isfile(data):
        found += _behind_links(patterns, found)
    named = data.rstrip("/").split("/")
    visible = [
        file
        for file in found
        if not any(part.startswith((".", "_")) and part not in named for part in file.name.split("/"))
    ]
    if not visible:
        raise NoInput(f"No file matches {data!r}. Give a file, a folder with files, or a glob.")
    return sorted(map(_with_ctime, visible), key=lambda file: file.name)


def _with_ctime(file: File) -> File:
    try:
        return dataclasses.replace(file, changed=os.stat(file.path).st_ctime_ns) if is_local(file.path) else file
    except FileNotFoundError as error:
        raise InputChanged(f"{file.name} was deleted while it was being listed. Run again.") from error


def _behind_links(patterns: list[str], found: list[File]) -> list[File]:
    """The matching files in linked subfolders, which Beam passes over. One that is reached twice counts once."""
    root = os.path.dirname(re.split(r"[*?[]", patterns[0])[0])
    # A pattern's folders are matched one by one up to a `**`, so that no link is followed in vain.
    parts = patterns[0].removeprefix(root).lstrip("/").partition("**")[0].split("/")[:-1]
    expressions = [re.compile(FileSystems.get_filesystem(root).translate_pattern(each)) for each in patterns]
    behind = [
        file
        for link in _linked_folders(root, parts, frozenset())
        for file in matching(join(glob.escape(link), "**"))
        if any(each.match(file.name) for each in expressions)
    ]
    known = {os.path.realpath(file.path) for file in found} if behind else set()
    return [file for path, file in {os.path.realpath(file.path): file for file in behind}.items() if path not in known]


def _linked_folders(folder: str, parts: list[str], above: frozenset[str]) -> Iterator[str]:
    """The visible links to folders below `folder`. The first names of their paths must match `parts`.

    Raises for a folder that cannot be read, which Beam passes over too.
    """
    above |= {os.path.realpath(folder)}
    pattern = parts[0] if parts else "[!_]*"
    for inner in sorted(glob.glob(os.path.join(glob.escape(folder), pattern, ""))):
        if os.path.realpath(inner := inner.rstrip("/")) not in above:
            if not os.access(inner, os.R_OK | os.X_OK) and not inner.endswith("lost+found"):
                raise StorageFault(f"Cannot list {inner}: permission denied. Its files would be left out.")
            if os.path.islink(inner):
                yield inner
            yield from _linked_folders(inner, parts[1:], above)


def files_in(folder: str, names: Iterable[str]) -> list[str]:
    """The files that are called `names` in a folder, or lie below those, by their paths from the folder."""
    found = []
    for name in names:
        path = join(folder, name)
        is_file = os.path.isfile(path) if is_local(path) else is_object(path)
        found += [name] if is_file else [f"{name}/{inner}" for inner in sizes(path)]
    return sorted(found)


def sizes(folder: str) -> dict[str, int]:
    """Of every file in a folder, by its path from there."""
    root = absolute(folder) + "/"
    return {file.path.removeprefix(root): file.size for file in matching(glob.escape(root) + "**")}


def matching(pattern: str) -> list[File]:
    """All files that a glob matches, hidden ones too, but not the empty objects that stand for folders in a bucket."""
    return [
        File(found.path, absolute(found.path), found.size_in_bytes, found.last_updated_in_seconds)
        for found in _objects(pattern)
        if not found.path.endswith("/")
    ]


def is_object(path: str) -> bool:
    try:
        return "/" in path.partition("://")[2].rstrip("/") and FileSystems.exists(online(path))
    except BeamIOError as error:
        raise StorageFault(f"Cannot look for {path}: {_first_cause(error)}") from error


def objects_in(folder: str, limit: int | None = None) -> list[FileMetadata]:
    return _objects(join(glob.escape(folder), "**"), limit)


def _objects(pattern: str, limit: int | None = None) -> list[FileMetadata]:
    try:
        (matched,) = FileSystems.match([online(pattern)], [limit])
    except BeamIOError as error:
        raise StorageFault(f"Cannot list {pattern.removesuffix('/**')}: {_first_cause(error)}") from error
    return list(matched.metadata_list)


def _first_cause(error: Exception) -> Exception:
    while isinstance(error, BeamIOError) and error.exception_details:
        error = next(iter(error.exception_details.values()))
    return error
