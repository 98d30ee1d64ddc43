"""Run one Beam job on the chosen runner, and bring back its one result.

A stage hands the engine a function that wires up a pipeline whose last collection has one element. A worker writes
that element to the work folder, as data (see `liftline.artifacts.codec`), and the engine reads it from there. So a
result comes back in the same way from this process, from Flink and from Dataflow.
"""

import dataclasses
import enum
import re
import tempfile
from collections.abc import Callable
from typing import Any

import apache_beam as beam
from apache_beam.options.pipeline_options import DirectOptions, GoogleCloudOptions
from apache_beam.runners.runner import PipelineResult, PipelineState

from liftline import errors, progress, storage
from liftline.artifacts import codec
from liftline.errors import STEP_SUFFIX, Failure, UsageError, original_usage_error
from liftline.runtime.dry_run import DryRunFinished, describe_pipeline
from liftline.runtime.runners import DATAFLOW, DIRECT, Runner
from liftline.runtime.workers import current_pool, requested_in

PipelineBuilder = Callable[[beam.Pipeline], beam.PCollection]

SHARED_STORAGE_HINT = (
    "Keep data, models and --out on a file system that they share with this machine, such as gs:// or s3://."
)
DATAFLOW_CONSOLE = "https://console.cloud.google.com/dataflow/jobs/{region}/{id}?project={project}"
WORKER_ERROR = re.compile(r"^(?:Caused by: .*)?liftline\.errors\.(\w+): (.*)", re.MULTILINE)
MAX_ERROR_CHARACTERS = 2000


class JobStep(enum.Enum):
    """Which part of a command this process runs. A command of one Beam job can be split over two processes."""

    WHOLE = enum.auto()
    SUBMIT = enum.auto()  # ends with `JobSubmitted`
    COLLECT = enum.auto()  # carries on from the job's result, in the same work folder


class JobSubmitted(BaseException):
    """Ends the `SUBMIT` step of a command, once a runner has its job."""


class JobUnfinished(Exception):
    """The `COLLECT` step of a command finds that its job has not finished."""


@dataclasses.dataclass
class Engine:
    """Runs a command's Beam jobs, one after another.

    Attributes:
        work: A folder of this command's own, which the workers can reach.
        runner: Where the jobs run.
        title: Starts each job's name on a cluster.
        dry_run: Whether to end with `DryRunFinished` once the first job has been built.
        step: Which part of the command this process runs.
        notes: For a dry run's plan.
        after_job: Called when a job has succeeded, before its result is returned.
        input_bytes: Gives the size of the command's inputs so far, which decides how many local workers pay.
        model: The folder of the model that the jobs load, if any. A large one is not copied to local workers.
    """

    work: str
    runner: Runner = dataclasses.field(default_factory=Runner)
    title: str = ""
    dry_run: bool = False
    step: JobStep = JobStep.WHOLE
    notes: list[str] = dataclasses.field(default_factory=list)
    after_job: Callable[[], None] = lambda: None
    input_bytes: Callable[[], int] = int
    model: str | None = None
    _jobs: int = dataclasses.field(default=0, init=False)

    def require_reachable(self, path: str) -> None:
        """Raise if the workers surely cannot open a path, as the user named it. A dry run only takes a note."""
        if self.runner.unreachable(path):
            problem = f"Dataflow's workers cannot reach {path}."
            if not self.dry_run:
                raise UsageError(f"{problem} {SHARED_STORAGE_HINT}")
            self.notes.append(f"Note: {problem}")

    def start_workers(self, module: str | None = None) -> None:
        """Start any local worker processes that the inputs call for, and have them import a `module` meanwhile."""
        if self.runner.kind != DIRECT or self.dry_run:
            return
        current_pool().start_for(self.input_bytes(), requested_in(self.runner.beam_args), self._model_bytes)
        if module:
            current_pool().preload(module)

    def _model_bytes(self) -> int:
        return sum(storage.sizes(self.model).values()) if self.model else 0

    def run(self, build: PipelineBuilder) -> Any:
        """Run the pipeline that `build` wires up, and return the only element of the collection that it gives."""
        self._jobs += 1
        path = storage.join(self.work, f"result-{self._jobs}")  # a name that the `COLLECT` step arrives at too
        if self.step is not JobStep.COLLECT:
            self._compute(lambda pipeline: build(pipeline) | "Report" >> beam.Map(_write_result, path))
        elif not storage.exists(path):
            raise JobUnfinished(
                "The job that was submitted has no result. Let it finish or, if it failed, submit it again."
            )
        self.after_job()
        return codec.decode(storage.read(path))

    def run_together(self, *builds: PipelineBuilder) -> list[Any]:
        """Run several pipelines as one job, since a job can take minutes to start, and return their results."""

        def build(pipeline: beam.Pipeline) -> beam.PCollection:
            first, *others = (pipeline | f"Part {number}" >> _Part(part) for number, part in enumerate(builds, 1))
            return first | "Join" >> beam.Map(lambda *results: list(results), *map(beam.pvalue.AsSingleton, others))

        return self.run(build)

    def _compute(self, build: PipelineBuilder) -> None:
        with tempfile.TemporaryDirectory() as local:
            options = self.runner.job_options(self.title, self.work, local, self.dry_run)
            if self.runner.kind == DIRECT:
                self.start_workers()
                if (workers := current_pool().size) > 1:
                    options.view_as(DirectOptions).direct_num_workers = workers
            pipeline = self.runner.pipeline(options)
            build(pipeline)
            if self.dry_run:
                raise DryRunFinished(describe_pipeline(self.runner, pipeline))
            if self.runner.kind != DIRECT:
                storage.write(marker := storage.join(self.work, "launched"), "")
                _ = pipeline | "Shared folder" >> beam.Create([marker], reshuffle=False) | beam.Map(_require_marker)
            # Airflow follows a Dataflow job by itself, and stops listening to the process that submitted it.
            submit(self.runner, pipeline, wait=not (self.step is JobStep.SUBMIT and self.runner.kind == DATAFLOW))
        if self.step is JobStep.SUBMIT:
            raise JobSubmitted


class _Part(beam.PTransform):
    """A whole pipeline as one transform, which keeps its labels apart from those of the other parts."""

    def __init__(self, build: PipelineBuilder) -> None:
        super().__init__()
        self._build = build

    def expand(self, begin: beam.pvalue.PBegin) -> beam.PCollection:
        return self._build(begin.pipeline)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return beam.PTransform, ()  # Beam pickles composites too, but workers run only their parts


def _require_marker(marker: str) -> None:
    """Raise unless this worker sees the launcher's file. With a disk of its own, nobody would find its results."""
    if not storage.exists(marker):
        raise UsageError(f"The workers cannot reach {marker.partition('/_unfinished')[0]}. {SHARED_STORAGE_HINT}")


def _write_result(result: Any, path: str) -> None:
    storage.replace(path, codec.encode(result))


def submit(runner: Runner, pipeline: beam.Pipeline, wait: bool = True) -> None:
    """Run a pipeline, and return once it has succeeded or, without `wait`, once a service has it.

    A `UsageError` on a worker is raised here as it was there. If the wait ends in any other way than with the job,
    the job is cancelled.
    """
    if runner.kind == DIRECT:
        try:
            pipeline.run().wait_until_finish()
        except Exception as error:
            raise original_usage_error(error) or error from None
        return
    running = _start(runner, pipeline)
    name = _announce(runner, pipeline, running)
    if not wait:
        return
    try:
        state = running.wait_until_finish()
    except BaseException as error:
        _cancel(running, name)
        if not isinstance(error, Exception):
            raise
        if match := WORKER_ERROR.search(str(error)):
            raise getattr(errors, match[1], UsageError)(match[2].split(STEP_SUFFIX)[0]) from error
        raise Failure(f"{name} failed: {_shorten(error)}") from error
    if state != PipelineState.DONE:
        raise Failure(f"{name} ended in the state {state}.")


def _start(runner: Runner, pipeline: beam.Pipeline) -> PipelineResult:
    try:
        return pipeline.run()
    except Exception as error:
        if getattr(error, "code", None) in (400, 401, 403, 404):
            raise UsageError(
                f"{runner.kind.title()} refused the job: {_shorten(error)}. "
                "Check the options after `--`, and your permissions."
            ) from error
        reason = _shorten(error) or "its job server does not answer"
        raise Failure(f"Cannot submit the job to {runner.kind.title()}: {reason}") from error


def _announce(runner: Runner, pipeline: beam.Pipeline, running: PipelineResult) -> str:
    """Tell the user where to follow a job, and return its name."""
    cloud = pipeline.options.view_as(GoogleCloudOptions)
    if runner.kind == DATAFLOW:
        name = f"Dataflow job {running.job_id()}"
        link = DATAFLOW_CONSOLE.format(region=cloud.region, id=running.job_id(), project=cloud.project)
        progress.say(f"{name}: {link}")
    else:
        name = f"{runner.kind.title()} job {cloud.job_name}"
        progress.say(f"{name} was submitted.")
    return name


def _cancel(running: PipelineResult, name: str) -> None:
    """Cancel a job that is still running, since it costs money and its folder is about to go."""
    try:
        if not PipelineState.is_terminal(running.state):
            running.cancel()
    except Exception:
        progress.say(f"{name} could not be cancelled, and may still be running.")


def _shorten(error: BaseException) -> str:
    return str(error).strip().rstrip(".")[-MAX_ERROR_CHARACTERS:]
