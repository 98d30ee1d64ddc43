"""Submit a pipeline, wait for it, and say in few words why it failed."""

import re

import apache_beam as beam
from apache_beam.options.pipeline_options import GoogleCloudOptions
from apache_beam.runners.runner import PipelineResult, PipelineState

from liftline import errors, progress
from liftline.errors import Failure, UsageError
from liftline.pipelines.runners import DATAFLOW, DIRECT, Runner

CONSOLE = "https://console.cloud.google.com/dataflow/jobs/{region}/{id}?project={project}"
WORKERS_MISTAKE = re.compile(r"^(?:Caused by: .*)?liftline\.errors\.(\w+): (.*)", re.MULTILINE)
STEP = " [while running"  # Beam adds its step names to an error
TOLD_CHARACTERS = 2000


def submit(runner: Runner, job: beam.Pipeline, wait: bool = True) -> None:
    """Return once the job has succeeded or, without `wait`, once a service has it."""
    if runner.kind == DIRECT:
        try:
            job.run().wait_until_finish()
        except Exception as error:
            raise _first_mistake(error) or error from None
        return
    running = _started(runner, job)
    name = _announce(runner, job, running)
    if not wait:
        return
    try:
        state = running.wait_until_finish()
    except BaseException as error:
        _cancel(running, name)
        if not isinstance(error, Exception):
            raise
        if mistake := WORKERS_MISTAKE.search(str(error)):
            raise getattr(errors, mistake[1], UsageError)(mistake[2].split(STEP)[0]) from error
        raise Failure(f"{name} failed: {_shortened(error)}") from error
    if state != PipelineState.DONE:
        raise Failure(f"{name} ended in the state {state}.")


def _started(runner: Runner, job: beam.Pipeline) -> PipelineResult:
    try:
        return job.run()
    except Exception as error:
        if getattr(error, "code", None) in (400, 401, 403, 404):
            raise UsageError(
                f"{runner.kind.title()} refused the job: {_shortened(error)}. "
                "Check the options after `--`, and your permissions."
            ) from error
        reason = _shortened(error) or "its job server does not answer"
        raise Failure(f"Cannot submit the job to {runner.kind.title()}: {reason}") from error


def _cancel(running: PipelineResult, name: str) -> None:
    """Its folder is about to go, and it costs money."""
    try:
        if not PipelineState.is_terminal(running.state):
            running.cancel()
    except Exception:
        progress.say(f"{name} could not be cancelled, and may still be running.")


def _announce(runner: Runner, job: beam.Pipeline, running: PipelineResult) -> str:
    cloud = job.options.view_as(GoogleCloudOptions)
    if runner.kind == DATAFLOW:
        name = f"Dataflow job {running.job_id()}"
        progress.say(f"{name}: {CONSOLE.format(region=cloud.region, id=running.job_id(), project=cloud.project)}")
    else:
        name = f"{runner.kind.title()} job {cloud.job_name}"
        progress.say(f"{name} was submitted.")
    return name


def _shortened(error: BaseException) -> str:
    return str(error).strip().rstrip(".")[-TOLD_CHARACTERS:]


def _first_mistake(error: BaseException | None) -> UsageError | None:
    mistake = None
    while error is not None:
        mistake = error if isinstance(error, UsageError) else mistake
        error = error.__cause__ or error.__context__
    return mistake and type(mistake)(str(mistake).split(STEP)[0])
