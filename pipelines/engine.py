"""Run one Beam job on the chosen runner, and bring back its one result."""

import dataclasses
import enum
import tempfile
import uuid
from collections.abc import Callable
from typing import Any

import apache_beam as beam

from liftline import storage
from liftline.errors import UsageError
from liftline.pipelines import plan
from liftline.pipelines.runners import DATAFLOW, DIRECT, Runner
from liftline.pipelines.submission import submit
from liftline.stored import from_json, to_json

Build = Callable[[beam.Pipeline], beam.PCollection]

SHARE = "Keep data, models and --out on a file system that they share with this machine, such as gs:// or s3://."


class Step(enum.Enum):
    """A command of one job can be run as two processes, which share its work folder."""

    WHOLE = enum.auto()
    SUBMIT = enum.auto()  # ends with `Submitted`
    COLLECT = enum.auto()  # carries on from the job's result


class Submitted(BaseException):
    pass


class Unfinished(Exception):
    pass


@dataclasses.dataclass
class Engine:
    work: str  # a folder of this run's own, which the workers can reach
    runner: Runner = dataclasses.field(default_factory=Runner)
    title: str = ""
    dry_run: bool = False
    step: Step = Step.WHOLE
    notes: list[str] = dataclasses.field(default_factory=list)  # for a dry run's plan

    def needs(self, path: str) -> None:
        """Tell of a path that workers will open, as the user named it."""
        if self.runner.unreachable(path):
            problem = f"Dataflow's workers cannot reach {path}."
            if not self.dry_run:
                raise UsageError(f"{problem} {SHARE}")
            self.notes.append(f"Note: {problem}")

    def run(self, build: Build, kind: type | None = None) -> Any:
        """Run the pipeline that `build` wires up, and return the only element of what it gives.

        An element of a known `kind` is kept as JSON, so that another process can carry on from it.
        """
        path = storage.join(self.work, f"{kind.__name__}.json" if kind else f"result-{uuid.uuid4().hex}")
        if self.step is not Step.COLLECT:
            self._compute(lambda job: build(job) | "Report" >> beam.Map(_report, path, kind is not None))
        elif not storage.exists(path):
            raise Unfinished(
                "The job that was submitted has no result. Let it finish or, if it failed, submit it again."
            )
        content = storage.read(path)
        return from_json(kind, content, path) if kind else beam.coders.FastPrimitivesCoder().decode(content)

    def run_together(self, *builds: Build) -> list[Any]:
        """`run` for several pipelines in one job, since a job can take minutes to start."""

        def build(job: beam.Pipeline) -> beam.PCollection:
            parts = [job | f"Part {number + 1}" >> _Part(each) for number, each in enumerate(builds)]
            return parts[0] | "Join" >> beam.Map(lambda *each: list(each), *map(beam.pvalue.AsSingleton, parts[1:]))

        return self.run(build)

    def _compute(self, build: Build) -> None:
        with tempfile.TemporaryDirectory() as local:
            job = self.runner.pipeline(self.runner.job_options(self.title, self.work, local, self.dry_run))
            build(job)
            if self.dry_run:
                raise plan.Planned(plan.of_pipeline(self.runner, job))
            if self.runner.kind != DIRECT:
                storage.write(marker := storage.join(self.work, "launched"), "")
                _ = job | "Shared folder" >> beam.Create([marker], reshuffle=False) | beam.Map(_reach)
            # Airflow follows a Dataflow job by itself, and stops listening to the process that submitted it.
            submit(self.runner, job, wait=not (self.step is Step.SUBMIT and self.runner.kind == DATAFLOW))
        if self.step is Step.SUBMIT:
            raise Submitted


class _Part(beam.PTransform):
    def __init__(self, build: Build) -> None:
        super().__init__()
        self._build = build

    def expand(self, begin: beam.pvalue.PBegin) -> beam.PCollection:
        return self._build(begin.pipeline)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return beam.PTransform, ()  # Beam pickles composites too, but workers run only their parts


def _reach(marker: str) -> None:
    """Workers with disks of their own would otherwise write results that nobody finds."""
    if not storage.exists(marker):
        raise UsageError(f"The workers cannot reach {marker.partition('/_unfinished')[0]}. {SHARE}")


def _report(result: Any, path: str, as_json: bool) -> None:
    storage.replace(path, to_json(result) if as_json else beam.coders.FastPrimitivesCoder().encode(result))
