"""run.json: what was run, on what, and with what result."""

import dataclasses
import datetime
import importlib.metadata
import platform
from typing import Annotated, Any

import pydantic

from liftline import storage
from liftline.errors import UsageError
from liftline.stored import FORMAT_VERSION, from_json

RECORD = "run.json"
PACKAGES = (
    "liftline",
    "apache-beam",
    "tensorflow",
    "tf-keras",
    "tensorflow-transform",
    "tfx-bsl",
    "pyarrow",
    "numpy",
)


OutputName = Annotated[str, pydantic.Field(pattern=r"^\w[\w.]*$")]


def _versions() -> dict[str, str]:
    return {"python": platform.python_version()} | {name: importlib.metadata.version(name) for name in PACKAGES}


def _now() -> str:
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")


@dataclasses.dataclass(kw_only=True)
class Record:
    format_version: int = FORMAT_VERSION
    command: str
    started: str = dataclasses.field(default_factory=_now)
    verdict: str = ""
    settings: dict[str, Any]
    inputs: list[storage.File] = dataclasses.field(default_factory=list)
    outputs: list[OutputName] = dataclasses.field(default_factory=list)  # all that --overwrite may remove
    versions: dict[str, str] = dataclasses.field(default_factory=_versions)
    rows: dict[str, int] = dataclasses.field(default_factory=dict)
    rejects: dict[str, int] = dataclasses.field(default_factory=dict)  # malformed rows set aside, by file
    unseen: dict[str, int] = dataclasses.field(default_factory=dict)  # scored rows with a new category
    timings: dict[str, float] = dataclasses.field(default_factory=dict)  # seconds


def read_record(folder: str, half: str = "") -> Record:
    path = storage.join(folder, RECORD)
    if not storage.exists(path):
        raise UsageError(f"{folder} holds no finished run: it has no {RECORD}.")
    record = from_json(Record, storage.read(path), path)
    if not record.command.startswith(half):
        raise UsageError(f"{folder} was written by `liftline {record.command}`. Give the folder of a `{half}` run.")
    return record
