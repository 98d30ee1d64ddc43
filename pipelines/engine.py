"""Run one Beam job on the chosen runner, and bring back its one result."""

import dataclasses
import uuid
from collections.abc import Callable
from typing import Any

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.portability.api import beam_provision_api_pb2
from apache_beam.runners.portability.fn_api_runner.fn_runner import ExtendedProvisionInfo, FnApiRunner
from apache_beam.runners.portability.portable_runner import JobServiceHandle
from apache_beam.runners.runner import PipelineRunner, create_runner

from liftline import storage
from liftline.errors import UsageError

IN_PROCESS = ("direct", "directrunner", "fnapirunner")


@dataclasses.dataclass(frozen=True)
class Engine:
    work: str  # a folder of this run's own, which the workers can reach
    runner: str = "direct"
    beam_args: tuple[str, ...] = ()

    def run(self, build: Callable[[beam.Pipeline], beam.PCollection]) -> Any:
        """Run the pipeline that `build` wires up, and return the only element of what it gives."""
        path = storage.join(self.work, f"result-{uuid.uuid4().hex}")
        job = pipeline(self.runner, *self.beam_args)
        _ = build(job) | "Report" >> beam.Map(_report, path)
        try:
            job.run().wait_until_finish()
        except Exception as error:
            raise _users_mistake(error) or error from None
        return beam.coders.FastPrimitivesCoder().decode(storage.read(path))


def pipeline(runner: str = "direct", *beam_args: str) -> beam.Pipeline:
    """A pipeline on `runner`. "direct" runs in this process, downloads nothing and opens no port."""
    options = PipelineOptions(list(beam_args))
    return beam.Pipeline(_runner(runner, options), options)


def _runner(name: str, options: PipelineOptions) -> PipelineRunner:
    if name.lower() in IN_PROCESS:
        encoded = JobServiceHandle.encode_pipeline_options(options.get_all_options())
        provision = beam_provision_api_pb2.ProvisionInfo(pipeline_options=encoded)
        return FnApiRunner(provision_info=ExtendedProvisionInfo(provision))
    try:
        return create_runner(name)
    except ValueError as error:
        raise UsageError(
            f"There is no runner {name!r}. Use direct, flink, dataflow or a Beam runner's name."
        ) from error


def _report(result: Any, path: str) -> None:
    storage.write(path, beam.coders.FastPrimitivesCoder().encode(result))


def _users_mistake(error: BaseException | None) -> UsageError | None:
    """Beam adds its step names to an error. Find the one that was first raised."""
    mistake = None
    while error is not None:
        mistake = error if isinstance(error, UsageError) else mistake
        error = error.__cause__ or error.__context__
    return mistake and UsageError(str(mistake).split(" [while running")[0])
