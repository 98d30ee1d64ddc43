"""The one file layer of the launcher, Beam's workers and the trainer.

A path is a string: a local one, or a URL on any of Beam's file systems, such as gs:// or s3://. Local files go
straight to the operating system, so the trainer loads Beam only if it is given a URL. An object store has no folders
and no atomic rename, and each function says what it promises there.
"""

from liftline.storage.arrow_files import BatchFiles, batch_files, read_parquet, sample_parquet, write_parquet
from liftline.storage.changes import await_next_timestamp, current, digest, require_unchanged
from liftline.storage.files import (
    concurrency,
    copy_file,
    copy_folder,
    create,
    local_copy,
    move,
    open_input,
    opened_with,
    read,
    read_ranges,
    remove,
    remove_if_empty,
    replace,
    revise,
    sync,
    write,
    written_locally,
)
from liftline.storage.listing import exists, files_in, files_under, find, is_file, matching, sizes
from liftline.storage.lock import locked
from liftline.storage.paths import File, Offline, absolute, is_local, is_pattern, join, resolved
from liftline.storage.ranges import ByteRange, read_ahead

__all__ = [
    "BatchFiles",
    "ByteRange",
    "File",
    "Offline",
    "absolute",
    "await_next_timestamp",
    "batch_files",
    "concurrency",
    "copy_file",
    "copy_folder",
    "create",
    "current",
    "digest",
    "exists",
    "files_in",
    "files_under",
    "find",
    "is_file",
    "is_local",
    "is_pattern",
    "join",
    "local_copy",
    "locked",
    "matching",
    "move",
    "open_input",
    "opened_with",
    "read",
    "read_ahead",
    "read_parquet",
    "read_ranges",
    "remove",
    "remove_if_empty",
    "replace",
    "require_unchanged",
    "resolved",
    "revise",
    "sample_parquet",
    "sizes",
    "sync",
    "write",
    "write_parquet",
    "written_locally",
]
