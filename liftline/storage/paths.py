"""Paths on any of Beam's file systems, and the options with which those are opened."""

import contextlib
import functools
import glob
import importlib.util
import os
from collections.abc import Iterator, Sequence

from apache_beam.internal.gcp import auth
from apache_beam.io.filesystems import FileSystems
from apache_beam.options.pipeline_options import GoogleCloudOptions, PipelineOptions
from google.auth.credentials import AnonymousCredentials

from liftline.errors import UsageError

_offline = False


class Offline(BaseException):
    """A dry run has come to a file that is not on this machine."""


class _Options(PipelineOptions):
    """Beam asks for a view at every step of a pipeline, and would build a new argument parser for each."""

    view_as = functools.lru_cache(64)(PipelineOptions.view_as)


def beam_options(beam_args: Sequence[str]) -> PipelineOptions:
    """By default Beam fetches 16 MB from gs:// after every seek, and Parquet and spilled files are read by seeking."""
    return _Options([f"--gcs_read_buffer_size_bytes={1 << 20}", *beam_args])


@contextlib.contextmanager
def opened_with(beam_args: Sequence[str], offline: bool = False) -> Iterator[None]:
    """Let the file systems see Beam's options, such as S3's keys, before there is a pipeline to hand them over."""
    global _offline
    options = beam_options(beam_args)
    FileSystems.set_options(options)
    if beam_args and options.view_as(GoogleCloudOptions).no_auth:
        # Beam's gs:// and BigQuery ignore that option, and would look for credentials.
        auth._Credentials._credentials = auth._ApitoolsCredentialsAdapter(AnonymousCredentials())
        auth._Credentials._credentials_init = True
    before, _offline = _offline, offline or _offline
    try:
        yield
    finally:
        _offline = before


def join(folder: str, *names: str) -> str:
    try:
        return FileSystems.join(folder, *names)
    except ValueError as error:
        raise UsageError(f"Beam has no file system for {folder}. Check the part before ://.") from error


def is_local(path: str) -> bool:
    return FileSystems.get_scheme(path) is None


def absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path)) if is_local(path) else path.rstrip("/")


def resolved(path: str) -> str:
    return os.path.realpath(path) if is_local(path) else path


def is_pattern(path: str) -> bool:
    return glob.escape(path) != path


def online(path: str) -> str:
    """The path, which is about to be opened. Raises if this is a dry run, or if its store's library is missing."""
    if _offline and not is_local(path):
        raise Offline(path.removesuffix("/**"))
    if path.startswith("s3://") and not importlib.util.find_spec("boto3"):
        raise UsageError("s3:// needs boto3. Install Liftline's s3 extra: pip install '.[s3]'.")
    return path
