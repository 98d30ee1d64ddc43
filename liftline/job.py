"""One command at work on one folder. Results are built aside and moved in when all are complete, so a
failure costs nothing that was there before, and no earlier shard outlives its run."""

import contextlib
import dataclasses
import uuid
from collections.abc import Collection, Iterator
from typing import Any

import pyarrow as pa

from liftline import progress, storage
from liftline.errors import UsageError, listed
from liftline.options import fields
from liftline.pipelines.engine import Engine
from liftline.prepared import MODEL_CARD
from liftline.record import RECORD, Record, read_record
from liftline.settings import Execution, Output
from liftline.stored import to_json
from liftline.transforms.table import Table

OUTPUTS = (
    "assignments",
    "checks.json",
    "curve.csv",
    "held_back",
    "held_out",
    "input",
    "lists",
    "log.json",
    "metrics.csv",
    "model",
    "prepared",
    "profit.csv",
    "propensities",
    "report.html",
    "scores",
    "search.json",
    "targets",
    "targets.csv",
    "tensorboard",
)
UNFINISHED = "_unfinished-"


class Job:
    def __init__(self, command: str, out: str, settings: Execution) -> None:
        self.out = storage.absolute(out)
        if storage.is_pattern(self.out):
            raise UsageError(f"The path {self.out} has one of * ? [ in it, which Beam reads as a glob. Use another.")
        self._draft = storage.join(self.out, UNFINISHED + uuid.uuid4().hex[:8])
        self._overwrite = settings.overwrite
        self.engine = Engine(self.scratch("beam"), settings.runner, settings.beam_args)
        self.record = Record(command=command, settings=_storable(settings))
        self.kept: Collection[str] = ()  # outputs of an earlier stage that stay

    @classmethod
    def finishing(cls, half: str, run: str, settings: Execution, kept: Collection[str]) -> "Job":
        """The `train` that finishes a prepared folder, whose record it carries on."""
        earlier, job = read_record(run), cls(f"{half} train", run, settings)
        if not all(storage.exists(storage.join(job.out, name)) for name in kept if name != "input"):
            raise UsageError(f"{run} is not prepared. Run `liftline {half} prepare` first.")
        job.kept = kept
        job.claim(OUTPUTS, continues=earlier.command == f"{half} prepare")
        given = {name: value for name, value in job.record.settings.items() if value is not None}
        job.record.settings = job.record.settings | earlier.settings | given
        job.record.inputs, job.record.rows, job.record.timings = earlier.inputs, earlier.rows, earlier.timings
        return job

    def model_of(self, run: str) -> str:
        """The model folder that `run` is, or holds."""
        folder = storage.absolute(run)
        if not storage.exists(storage.join(folder, MODEL_CARD)):
            read_record(run)
            folder = storage.join(folder, "model")
        self.refuse_inside(folder.removesuffix("/model"))
        return folder

    def refuse_inside(self, run: str) -> None:
        if run == self.out:
            raise UsageError("--out is the run's own folder, and the results would replace it. Choose another.")

    def path(self, name: str) -> str:
        """Where to write the output `name`."""
        return storage.join(self._draft, name)

    def scratch(self, name: str) -> str:
        return storage.join(self._draft, "work", name)

    def write(self, name: str, content: str) -> None:
        storage.write(self.path(name), content)

    def stage(self, name: str, rows: int | None = None) -> contextlib.AbstractContextManager[None]:
        return progress.stage(name, self.record.timings, rows)

    def earlier(self) -> Record | None:
        """The record of what the folder holds now."""
        with contextlib.suppress(UsageError):
            return read_record(self.out)
        return None

    def continues(self, command: str, settings: type) -> bool:
        """Whether the folder holds only that earlier stage, with the same `settings` as this job."""
        earlier = self.earlier()
        if earlier is None or earlier.command != command or self.record.command == command:
            return False
        names = {field.name for field in fields(settings)} - {field.name for field in fields(Output)}
        return all(earlier.settings.get(name) == self.record.settings[name] for name in names)

    def claim(self, writes: Collection[str], continues: bool = False) -> None:
        """Refuse to replace anything unasked. A job that `continues` an earlier stage replaces its summary."""
        earlier = self.earlier()
        continues |= earlier is not None and earlier.command == self.record.command == "demo"
        self._replaced = [*(OUTPUTS if earlier else writes), RECORD]
        there = [name for name in self._replaced if storage.exists(storage.join(self.out, name))]
        if there and not (self._overwrite or continues):
            raise UsageError(f"{self.out} already has {listed(there)}. Choose another --out, or pass --overwrite.")

    def table(self, data: Any, name: str = "data", keep: bool = False) -> Table:
        """The user's files. A table in memory is written out first, and stays in the folder if `keep`."""
        if not isinstance(data, str):
            path = storage.join(self.path("input") if keep else self.scratch("input"), f"{name}.parquet")
            storage.write_parquet(path, _arrow(data))
            table = Table((dataclasses.replace(Table.at(path).files[0], name=f"<{name}>"),))
        else:
            table = Table.at(data)
        for file in table.files:
            for output in set(self._replaced) - set(self.kept):
                if f"{file.path}/".startswith(storage.join(self.out, output) + "/"):
                    raise UsageError(f"The results would replace the input {file.name}. Choose another --out.")
        self.record.inputs += table.files
        return table

    def publish(self) -> None:
        for name in [RECORD, *self._replaced]:
            if name not in self.kept:
                storage.remove(storage.join(self.out, name))
        for name in OUTPUTS:
            if storage.exists(self.path(name)):
                storage.move(self.path(name), storage.join(self.out, name))
        self.record.inputs = [
            dataclasses.replace(file, path=file.path.removeprefix(self._draft + "/")) for file in self.record.inputs
        ]
        self.write(RECORD, to_json(self.record))
        storage.move(self.path(RECORD), storage.join(self.out, RECORD))

    @contextlib.contextmanager
    def running(self) -> Iterator["Job"]:
        """Publish if the block succeeds, and leave no draft either way."""
        new = not storage.exists(self.out)
        try:
            storage.write(self.scratch("started"), "")
        except (OSError, ValueError) as error:
            raise UsageError(f"Cannot write to the folder {self.out}: {error}") from error
        try:
            yield self
            self.publish()
        finally:
            storage.remove(self._draft)
            if new:
                storage.remove_if_empty(self.out)


def _storable(settings: Execution) -> dict[str, Any]:
    """Beam's options are left out, since they may hold secrets."""
    plain = str | int | float | None
    return {
        name: list(value) if isinstance(value, tuple) else value if isinstance(value, plain) else "<table>"
        for name, value in vars(settings).items()
        if name != "beam_args"
    }


def _arrow(data: Any) -> pa.Table:
    try:
        return pa.table(data)
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise UsageError(f"DATA must be a path, or a table whose columns each have one type: {error}") from error
