"""Which files there are."""

import dataclasses
import glob
import os

from apache_beam.io.filesystem import BeamIOError, FileMetadata
from apache_beam.io.filesystems import FileSystems

from liftline.errors import NoInput, StorageFault
from liftline.storage.paths import absolute, is_local, is_pattern, join, online


@dataclasses.dataclass(frozen=True)
class File:
    name: str  # as the user knows it, for messages and outputs
    path: str
    size: int
    modified: float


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
    found = matching(join(pattern, "**")) + ([] if is_folder else matching(pattern))
    named = data.rstrip("/").split("/")
    visible = [
        file
        for file in found
        if not any(part.startswith((".", "_")) and part not in named for part in file.name.split("/"))
    ]
    if not visible:
        raise NoInput(f"No file matches {data!r}. Give a file, a folder with files, or a glob.")
    return sorted(visible, key=lambda file: file.name)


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
    return "/" in path.partition("://")[2].rstrip("/") and FileSystems.exists(online(path))


def objects_in(folder: str, limit: int | None = None) -> list[FileMetadata]:
    return _objects(join(glob.escape(folder), "**"), limit)


def _objects(pattern: str, limit: int | None = None) -> list[FileMetadata]:
    try:
        (matched,) = FileSystems.match([online(pattern)], [limit])
    except BeamIOError as error:
        cause = error
        while isinstance(cause, BeamIOError) and cause.exception_details:
            cause = next(iter(cause.exception_details.values()))
        raise StorageFault(f"Cannot list {pattern.removesuffix('/**')}: {cause}") from error
    return list(matched.metadata_list)
