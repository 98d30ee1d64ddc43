"""What the file layer asks of Beam's file systems: everything about remote files, and the matching of globs.

Beam takes seconds to load, so the rest of the package imports this module only when it meets a URL or a glob.
It uses a few of Beam's private members, marked below, which is why Beam's minor version is pinned.
"""

import contextlib
import functools
import glob
import importlib.util
import io
import os
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from http import HTTPStatus
from typing import Any, BinaryIO

import pyarrow as pa
import requests
from apache_beam.internal.gcp import auth
from apache_beam.io.aws import s3io
from apache_beam.io.aws.clients.s3.messages import S3ClientError
from apache_beam.io.filesystem import BeamIOError, CompressionTypes
from apache_beam.io.filesystemio import UploaderStream
from apache_beam.io.filesystems import FileSystems
from apache_beam.io.gcp import gcsio
from apache_beam.options.pipeline_options import GoogleCloudOptions, PipelineOptions
from apache_beam.utils import retry as beam_retry
from google.api_core.exceptions import NotFound, PreconditionFailed, RequestRangeNotSatisfiable
from google.auth.credentials import AnonymousCredentials

from liftline.errors import AccessDenied, StorageFault, UsageError
from liftline.storage.paths import File, Offline, absolute, is_local, join
from liftline.storage.ranges import CONCURRENT_REQUESTS, RangeReader, RemoteInput

_offline = False
_io: dict[bool, tuple[Any, Any, Any]] = {}  # see `_io_for`
_io_lock = threading.Lock()


class _CachedOptions(PipelineOptions):
    """Beam asks for a view at every step of a pipeline, and would build a new argument parser for each."""

    view_as = functools.lru_cache(64)(PipelineOptions.view_as)


_new_gcs_client = gcsio.create_storage_client
_gcs_clients: dict[tuple[Any, ...], Any] = {}


def _shared_gcs_client(options: PipelineOptions, use_credentials: bool = True) -> Any:
    """Return this process's client for the options. Beam would make one, and a connection, for each file operation."""
    cloud = options.view_as(GoogleCloudOptions)
    credentials = auth.get_service_credentials(options) if use_credentials else None
    headers = cloud.job_name, str(cloud.gcs_custom_audit_entries)
    key = os.getpid(), os.environ.get("STORAGE_EMULATOR_HOST"), credentials, cloud.project, headers
    if (client := _gcs_clients.get(key)) is None:
        client = _new_gcs_client(options, use_credentials)
        for adapter in client._http.adapters.values():  # private; by default it keeps only ten connections
            adapter.init_poolmanager(requests.adapters.DEFAULT_POOLSIZE, 2 * CONCURRENT_REQUESTS)
        _gcs_clients.clear()  # each job has a name of its own
        _gcs_clients[key] = client
    return client


gcsio.create_storage_client = _shared_gcs_client


def beam_options(beam_args: Sequence[str]) -> PipelineOptions:
    """Parse the user's options for Beam."""
    return _CachedOptions(list(beam_args))


@contextlib.contextmanager
def opened_with(beam_args: Sequence[str], offline: bool) -> Iterator[None]:
    """Hand Beam's options to its file systems. See `liftline.storage.opened_with`."""
    global _offline
    options = beam_options(beam_args)
    FileSystems.set_options(options)
    if beam_args and options.view_as(GoogleCloudOptions).no_auth:
        # Private: Beam's gs:// and BigQuery ignore --no_auth, and would look for credentials.
        auth._Credentials._credentials = auth._ApitoolsCredentialsAdapter(AnonymousCredentials())
        auth._Credentials._credentials_init = True
    was_offline, _offline = _offline, offline or _offline
    try:
        yield
    finally:
        _offline = was_offline


def match(pattern: str, limit: int | None = None) -> list[File]:
    """Return the objects that a glob matches, in which `**` crosses folders."""
    try:
        (result,) = FileSystems.match([_reachable(pattern)], [limit])
    except BeamIOError as error:
        cause = _root_cause(error)
        fault = AccessDenied if getattr(cause, "code", None) == HTTPStatus.FORBIDDEN else StorageFault
        raise fault(f"Cannot list {pattern.removesuffix('/**')}: {cause}") from error
    return [
        File(
            entry.path,
            absolute(entry.path) if is_local(entry.path) else entry.path,
            entry.size_in_bytes,
            entry.last_updated_in_seconds,
        )
        for entry in result.metadata_list
    ]


def compile_glob(pattern: str) -> re.Pattern[str]:
    """Return the regular expression by which `match` applies a glob."""
    return re.compile(FileSystems.get_filesystem(pattern).translate_pattern(pattern))


def objects_in(folder: str, limit: int | None = None) -> list[File]:
    """Return the objects below a folder, with the empty ones that stand for folders in a bucket."""
    return match(join(glob.escape(folder), "**"), limit)


def is_object(path: str) -> bool:
    """Return whether a URL names an object, and not a bucket or a mere prefix."""
    try:
        return "/" in path.partition("://")[2].rstrip("/") and FileSystems.exists(_reachable(path))
    except BeamIOError as error:
        raise StorageFault(f"Cannot look for {path}: {_root_cause(error)}") from error


def open_input(path: str, size: int | None) -> pa.NativeFile:
    """Open an object for reading, without decompressing it. Without its `size`, that takes a request."""
    if _reachable(path).startswith("gs://"):
        reader = RangeReader(functools.partial(_download, path), _gcs_size(path) if size is None else size)
    elif path.startswith("s3://"):
        reader = _s3_reader(path, size)
    else:
        return pa.PythonFile(FileSystems.open(path, compression_type=CompressionTypes.UNCOMPRESSED), "r")
    return RemoteInput(reader, "r")


def read(path: str) -> bytes:
    """Return an object's content, or raise `FileNotFoundError`."""
    if _reachable(path).startswith("gs://"):
        return _download(path)
    with open_input(path, None) as file:
        return bytes(file.read())


def _download(path: str, start: int | None = None, stop: int | None = None) -> bytes:
    with _gcs_blob(path) as (blob, retry), contextlib.suppress(RequestRangeNotSatisfiable):
        return bytes(blob.download_as_bytes(start=start, end=stop and stop - 1, raw_download=True, retry=retry))
    return b""  # the object has shrunk since it was listed


def _gcs_size(path: str) -> int:
    with _gcs_blob(path) as (blob, retry):
        blob.reload(retry=retry)
        return int(blob.size)


@contextlib.contextmanager
def _gcs_blob(path: str) -> Iterator[tuple[Any, Any]]:
    """Yield an object's handle in Google's client, and Beam's policy for retries."""
    bucket, name = gcsio.parse_gcs_path(path)
    system = _io_for(path)
    try:
        yield system.client.bucket(bucket).blob(name), system._storage_client_retry  # private
    except NotFound as error:
        raise FileNotFoundError(path) from error


def _s3_reader(path: str, size: int | None) -> RangeReader:
    client, (bucket, key) = _io_for(path).client, s3io.parse_s3_path(path)

    @beam_retry.with_exponential_backoff(num_retries=3, initial_delay_secs=1, retry_filter=_is_broken_stream)
    def fetch(start: int, stop: int) -> bytes:
        try:
            answer = client.client.get_object(Bucket=bucket, Key=key, Range=f"bytes={start}-{stop - 1}")
        except client.client.exceptions.NoSuchKey as error:
            raise FileNotFoundError(path) from error
        return bytes(answer["Body"].read())

    return RangeReader(fetch, s3io.S3Downloader(client, path, 0).size if size is None else size)


def _is_broken_stream(error: Exception) -> bool:
    """Return whether a download broke off midway, which is the one fault that boto3 does not retry."""
    from botocore import exceptions  # type: ignore[import-untyped]

    return isinstance(
        error, exceptions.ResponseStreamingError | exceptions.ReadTimeoutError | exceptions.IncompleteReadError
    )


def _io_for(path: str) -> Any:
    """Return Beam's `GcsIO` or `S3IO` for the current options. They are slow to make, and threads may share them."""
    options, is_gcs = _job_options(path), path.startswith("gs://")
    place = os.getpid(), os.environ.get("STORAGE_EMULATOR_HOST" if is_gcs else "AWS_ENDPOINT_URL")
    with _io_lock:
        known = _io.get(is_gcs)
        if not known or known[0] is not options or known[1] != place:
            made = gcsio.GcsIO(pipeline_options=options) if is_gcs else s3io.S3IO(options=options)
            known = _io[is_gcs] = options, place, made
    return known[2]


def _job_options(path: str) -> Any:
    """Return the options with which Beam opens a path. On a worker, only its file systems know them."""
    system = FileSystems.get_filesystem(path)
    return system._pipeline_options if path.startswith("gs://") else system._options  # private


def create(path: str) -> BinaryIO:
    """Open an object for writing. It appears, whole, when the file is closed."""
    if FileSystems.get_scheme(_reachable(path)) != "s3":
        return FileSystems.create(path, compression_type=CompressionTypes.UNCOMPRESSED)
    client = _io_for(path).client
    try:
        return io.BufferedWriter(UploaderStream(_S3Uploader(client, path), mode="wb"))
    except S3ClientError as error:
        raise StorageFault(f"Cannot write {path}: {error.message}") from error


class _S3Uploader(s3io.S3Uploader):
    """Beam's uploader, mended for an empty file. S3 completes no upload without a part, but that may be empty."""

    def finish(self) -> None:
        if not self.parts and not self.buffer:
            self._write_to_s3(b"")  # private
        super().finish()


def remove(path: str) -> None:
    """Delete an object, and all those below its path."""
    literal = glob.escape(path) if path.startswith("gs://") else path  # only there does Beam delete by pattern
    targets = [literal] if is_object(path) else []
    if objects_in(path, limit=1):
        targets.append(path + "/")
    FileSystems.delete(targets)


def move(source: str, target: str) -> None:
    """Rename an object, or one by one all those below its path."""
    sources = [file.path for file in objects_in(source)] or [source]
    FileSystems.rename(sources, [target + path.removeprefix(source) for path in sources])


def revise_in_gcs(path: str, change: Callable[[str], str | None]) -> None:
    """Replace an object's text by a conditional write, and start again if another writer came first."""
    bucket_name, key = gcsio.parse_gcs_path(_reachable(path))
    bucket = _io_for(path).client.bucket(bucket_name)
    while True:
        blob = bucket.get_blob(key)
        generation = blob.generation if blob else 0
        with contextlib.suppress(PreconditionFailed, *([NotFound] if blob else [])):
            if (text := change(blob.download_as_text() if blob else "")) is not None:
                bucket.blob(key).upload_from_string(text, if_generation_match=generation)
            return


def _reachable(path: str) -> str:
    """Return a path that is about to be opened. Raise if this is a dry run, or if nothing here can open it."""
    if is_local(path):
        return path
    if path.startswith("s3://") and not _offline and not importlib.util.find_spec("boto3"):
        raise UsageError("s3:// needs boto3. Install Liftline's s3 extra: pip install '.[s3]'.")
    require_known_scheme(path)
    if _offline:
        raise Offline(path.removesuffix("/**"))
    return path


def require_known_scheme(path: str) -> None:
    """Raise `UsageError` unless Beam has a file system for a path. It contacts nothing."""
    try:
        FileSystems.get_filesystem(path)
    except ValueError as error:
        folder = path.removesuffix("/**")
        raise UsageError(f"Beam has no file system for {folder}. Check the part before ://.") from error


def _root_cause(error: Exception) -> Exception:
    while isinstance(error, BeamIOError) and error.exception_details:
        error = next(iter(error.exception_details.values()))
    return error
