"""Tell whether files are still as they were listed."""

import glob
import hashlib
import os
import time
from collections.abc import Collection

from liftline.errors import InputChanged
from liftline.storage.files import open_input
from liftline.storage.listing import File, matching
from liftline.storage.paths import is_local

LISTED_SINGLY = 8


def require_unchanged(files: Collection[File]) -> None:
    """Raise `InputChanged` if one of a table's files has been rewritten, replaced or deleted."""
    files = [file for file in files if not file.is_copy]
    listed = {file.path: file for file in _listed_again([file.path for file in files if not is_local(file.path)])}
    for file in files:
        now = current(file) if is_local(file.path) else listed.get(file.path)
        same = now is not None and (now.size, now.modified) == (file.size, file.modified)
        if not (now and same and file.changed in (0, now.changed)):
            raise InputChanged(
                f"{file.name} has changed or is gone since it was first read, so the results would mix two versions. "
                "Start again once it is complete, or give a copy that nothing writes to."
            )


def _listed_again(paths: list[str]) -> list[File]:
    """The objects at `paths`, and maybe others. Many are listed by their common prefix, to save requests."""
    if len(paths) <= LISTED_SINGLY:
        return [file for path in paths for file in matching(glob.escape(path))]
    buckets = {"/".join(path.split("/")[:3]) + "/" for path in paths}
    by_bucket = [[path for path in paths if path.startswith(bucket)] for bucket in buckets]
    prefixes = map(os.path.commonprefix, by_bucket)
    return [file for prefix in prefixes for file in matching(glob.escape(prefix) + "**")]


def current(file: File) -> File | None:
    """A local file as it is now, or None if it is gone."""
    try:
        found = os.stat(file.path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return File(file.name, file.path, found.st_size, found.st_mtime, found.st_ctime_ns)


def await_next_timestamp(files: Collection[File]) -> None:
    """Wait until a change to any of the files would show in its time, which S3 keeps only to the second."""
    times = [file.modified for file in files if not is_local(file.path)]
    if any(modified % 1 == 0 and abs(time.time() - modified) < 2 for modified in times):
        time.sleep(1)


def digest(path: str) -> str:
    with open_input(path) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
