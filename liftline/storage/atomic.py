"""Writes that no reader, and no other writer, can find half done."""

import contextlib
import fcntl
import glob
import os
import uuid
from collections.abc import Callable

from apache_beam.io.filesystems import FileSystems
from google.api_core.exceptions import NotFound, PreconditionFailed

from liftline.storage.files import read, remove, write
from liftline.storage.listing import exists, matching
from liftline.storage.paths import is_local, join, online


def replace(path: str, content: str | bytes) -> None:
    """`write`, such that a reader finds the old content or the new, whole. An object store always writes so."""
    if not is_local(path):
        write(path, content)
        return
    folder, name = os.path.split(path)
    temporary = os.path.join(folder, f".{name}-{uuid.uuid4().hex}")
    try:
        write(temporary, content)
        sync(temporary)
        os.replace(temporary, path)
    finally:
        remove(temporary)


def revise(path: str, change: Callable[[str], str | None]) -> None:
    """Replace a small file's text with `change(text)`, unless that is None, with no other writer in between.

    A local folder's lock dies with its process, and gs:// has conditional writes. Other stores give no such promise.
    """
    if FileSystems.get_scheme(path) == "gs":
        _revise_in_bucket(path, change)
        return
    with contextlib.ExitStack() as held:
        if is_local(path):
            held.callback(os.close, folder := os.open(os.path.dirname(path), os.O_RDONLY))
            fcntl.flock(folder, fcntl.LOCK_EX)
        if (text := change(read(path).decode(errors="replace") if exists(path) else "")) is not None:
            replace(path, text)


def _revise_in_bucket(path: str, change: Callable[[str], str | None]) -> None:
    from apache_beam.io.gcp import gcsio

    name, key = gcsio.parse_gcs_path(online(path))
    bucket = gcsio.GcsIO(pipeline_options=FileSystems._pipeline_options).client.bucket(name)
    while True:
        found = bucket.get_blob(key)
        generation = found.generation if found else 0
        with contextlib.suppress(PreconditionFailed, *([NotFound] if found else [])):
            if (text := change(found.download_as_text() if found else "")) is not None:
                bucket.blob(key).upload_from_string(text, if_generation_match=generation)
            return


def sync(path: str) -> None:
    """Put a local file, or a folder's files, on the disk, so that they outlast a power cut."""
    if is_local(path):
        for each in [file.path for file in matching(join(glob.escape(path), "**"))] if os.path.isdir(path) else [path]:
            with open(each, "rb") as file:
                os.fsync(file.fileno())
