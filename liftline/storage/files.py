"""Read, write, move and delete."""

import glob
import os
import shutil
from typing import BinaryIO

import pyarrow as pa
from apache_beam.io.filesystem import CompressionTypes
from apache_beam.io.filesystems import FileSystems
from google.api_core.exceptions import NotFound

from liftline.storage import s3
from liftline.storage.listing import is_object, objects_in
from liftline.storage.paths import is_local, online


def open_input(path: str) -> pa.NativeFile:
    """The file's bytes as they are stored, with random access."""
    if is_local(path):
        return pa.OSFile(path)
    return pa.PythonFile(FileSystems.open(online(path), compression_type=CompressionTypes.UNCOMPRESSED), "r")


def read(path: str) -> bytes:
    try:
        with open_input(path) as file:
            return file.read()
    except NotFound as error:
        raise FileNotFoundError(path) from error


def create(path: str) -> BinaryIO:
    if FileSystems.get_scheme(path) == "s3":
        return s3.create(online(path))
    return FileSystems.create(online(path), compression_type=CompressionTypes.UNCOMPRESSED)


def write(path: str, content: str | bytes) -> None:
    with create(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)


def remove(path: str) -> None:
    """Delete a file or a folder, if it is there."""
    if not is_local(path):
        literal = glob.escape(path) if path.startswith("gs://") else path  # only there does Beam delete by pattern
        named = [literal] if is_object(path) else []
        FileSystems.delete([*named, path + "/"] if objects_in(path, limit=1) else named)
    elif os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path)
    elif os.path.lexists(path):
        os.remove(path)


def remove_if_empty(folder: str) -> None:
    if os.path.isdir(folder) and not os.path.islink(folder) and not os.listdir(folder):
        os.rmdir(folder)


def move(source: str, target: str) -> None:
    """Rename a file or a folder; on an object store, file by file."""
    inside = [] if is_local(source) else [each.path for each in objects_in(source)]
    sources = inside or [source]
    if is_local(target):
        os.makedirs(os.path.dirname(target), exist_ok=True)
    FileSystems.rename(sources, [target + path.removeprefix(source) for path in sources])
