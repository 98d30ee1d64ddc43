"""Copies of folders."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator

from liftline.storage.files import create, open_input
from liftline.storage.listing import sizes
from liftline.storage.paths import absolute, is_local, join


@contextlib.contextmanager
def local_copy(folder: str) -> Iterator[str]:
    """A temporary copy for TensorFlow, which reads fewer file systems than Beam and takes paths as globs."""
    with tempfile.TemporaryDirectory() as copy:
        copy_folder(absolute(folder), copy)
        yield copy


@contextlib.contextmanager
def written_locally(folder: str) -> Iterator[str]:
    """A local folder for TensorFlow to write in, whose files then go to `folder`."""
    if is_local(folder):
        yield folder
        return
    with tempfile.TemporaryDirectory() as near:
        yield near
        copy_folder(near, folder)


def copy_folder(source: str, target: str) -> None:
    for name in sizes(source):
        copy_file(join(source, name), join(target, name))


def copy_file(source: str, target: str) -> None:
    with open_input(source) as reader, create(target) as writer:
        shutil.copyfileobj(reader, writer, 1 << 24)
