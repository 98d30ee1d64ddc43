"""Beam's file sink, mended so that a retried bundle neither loses nor doubles rows."""

import argparse
import os
import re
import uuid
from collections.abc import Callable
from typing import Any, BinaryIO

from apache_beam.io.filebasedsink import FileBasedSink
from apache_beam.io.filesystem import CompressionTypes
from apache_beam.options.pipeline_options import PipelineOptions

from liftline import storage

ATTEMPTED = re.compile(r"part-\d+-of-\d+\.|_?beam-temp-")  # how the names of a sink's files and folders begin


class WriteOptions(PipelineOptions):
    @classmethod
    def _add_argparse_args(cls, parser: argparse.ArgumentParser) -> None:
        told = "The written folders are this job's own, so any other shards in them are from an earlier attempt."
        parser.add_argument("--clear_earlier_attempts", action="store_true", help=told)


class ShardSink(FileBasedSink):
    """Writes `folder/part-*`. `opener` wraps each file in something with `write` and `close`."""

    def __init__(self, folder: str, suffix: str, opener: Callable[[BinaryIO], Any], options: PipelineOptions) -> None:
        prefix = storage.join(folder, "part")
        super().__init__(prefix, None, suffix, compression_type=CompressionTypes.UNCOMPRESSED, skip_if_empty=True)
        self._folder, self._opener = folder, opener
        self._clears = options.view_as(WriteOptions).clear_earlier_attempts

    def initialize_write(self) -> str:
        """Only name the temporary folder, so that a retry leaves no empty one."""
        name = f"beam-temp-{uuid.uuid4().hex}"
        if not storage.is_local(self._folder):
            return storage.join(self._folder, f"_{name}")  # hidden, since an abandoned upload can arrive after the job
        os.makedirs(self._folder, exist_ok=True)
        return storage.join(self._folder, name)

    def finalize_write(self, temporary: str, written: list[str], prepared: object) -> list[str]:
        """Beam's own leaves failed bundles' files in a bucket, and when retried omits those that it had renamed."""
        list(super().finalize_write(temporary, written, prepared))
        storage.remove(temporary)
        paths = [self._get_final_name(number, len(written)) for number in range(len(written))]
        if self._clears:  # Flink may run a finished step again, and cut it into other bundles
            names = {name.partition("/")[0] for name in storage.sizes(self._folder) if ATTEMPTED.match(name)}
            for stale in {storage.join(self._folder, name) for name in names} - set(paths):
                storage.remove(stale)
        return paths

    def open(self, temp_path: str) -> Any:
        return self._opener(super().open(temp_path))

    def write_record(self, file_handle: Any, value: Any) -> None:
        file_handle.write(value)
