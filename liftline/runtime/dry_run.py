"""`--dry-run`: what a command would do, found out without contacting anything.

A dry run is the command itself, run until its work would begin: until its first Beam job has been built and
validated, or until it would open a remote file. It ends there with an exception, which becomes the plan.
"""

import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import Any

import apache_beam as beam
import pyarrow as pa
from apache_beam.options.pipeline_options import GoogleCloudOptions, SetupOptions, WorkerOptions
from apache_beam.runners.pipeline_utils import validate_pipeline_graph

from liftline import storage
from liftline.config.options import Names, fields
from liftline.config.settings import ExecutionSettings
from liftline.runtime.runners import DATAFLOW, Runner
from liftline.transforms.parallel import worker_accelerator

_UPLIFT_BEFORE, _UPLIFT_AFTER = ("check", "prepare"), ("score and evaluate",)
_RECS_BEFORE, _RECS_AFTER = ("count and prepare",), ("evaluate and recommend",)
BEAM_JOBS = {  # of the commands that have more than one, or one of another name
    "uplift run": (*_UPLIFT_BEFORE, *_UPLIFT_AFTER),
    "uplift prepare": _UPLIFT_BEFORE,
    "uplift train": _UPLIFT_AFTER,
    "recs run": (*_RECS_BEFORE, *_RECS_AFTER),
    "recs train": _RECS_AFTER,
    "recs incremental": ("prepare", *_RECS_AFTER),
}
DEMO = "uplift demo"  # the first of the three runs of `liftline demo`, and the one that plans them
BEAM_JOBS[DEMO] = (*BEAM_JOBS["uplift run"], *BEAM_JOBS["recs run"], *BEAM_JOBS["recs incremental"])


@dataclasses.dataclass(frozen=True)
class DryRunPlan:
    """What a command returns after a dry run."""

    lines: Sequence[str]

    def to_dict(self) -> dict[str, Sequence[str]]:
        """Return what `--json` prints."""
        return {"plan": self.lines}

    def __str__(self) -> str:
        return "\n".join(["Dry run: nothing was contacted, submitted or kept.", *self.lines])

    __repr__ = __str__


class DryRunFinished(BaseException):
    """Ends a dry run where work would begin, with the `lines` of the plan."""

    def __init__(self, lines: Sequence[str] = ()) -> None:
        self.lines = list(lines)


def plan_of(run_command: Callable[[], Any]) -> Any:
    """Run a command whose settings ask for a dry run, and return its plan."""
    try:
        return run_command()
    except DryRunFinished as finished:
        return DryRunPlan(finished.lines)
    except storage.Offline as offline:
        return DryRunPlan([unbuilt_note(str(offline))])


def describe_command(command: str, runner: str, ingests: bool = False, own_jobs: Sequence[str] = ()) -> list[str]:
    """Return the first lines of a plan: the command, the runner, and the Beam jobs, with any that `ingests`."""
    jobs = [*(["ingest"] if ingests else []), *(own_jobs or BEAM_JOBS.get(command, command.split()[1:]))]
    name = "demo" if command == DEMO else command
    return [f"Command: {name}", f"Runner: {runner}", f"Beam jobs: {len(jobs)} ({'; '.join(jobs)})"]


def describe_pipeline(runner: Runner, pipeline: beam.Pipeline) -> list[str]:
    """Validate a pipeline that has been built, and return the lines of a plan that describe it."""
    graph = pipeline.to_runner_api()
    validate_pipeline_graph(graph)
    steps = graph.components.transforms
    outer = [steps[name].unique_name for root in graph.root_transform_ids for name in steps[root].subtransforms]
    options = pipeline.options
    cloud, workers = options.view_as(GoogleCloudOptions), options.view_as(WorkerOptions)
    facts = {
        "Project": cloud.project and f"{cloud.project} in {cloud.region}",
        "Image": workers.sdk_container_image or ("Beam's own" if runner.kind == DATAFLOW else None),
        "Machine": workers.machine_type,
        "GPUs": worker_accelerator(options),
        "Staged": ", ".join(map(os.path.basename, options.view_as(SetupOptions).extra_packages or [])),
        "First job": f"valid, with {sum(not step.subtransforms for step in steps.values())} steps in these parts:",
    }
    return [*(f"{name}: {value}" for name, value in facts.items() if value), *(f"  {name}" for name in outer)]


def unbuilt_note(path: str) -> str:
    """Return the line of a plan that could go no further than a remote `path`."""
    return f"Note: No job was built, since that would mean opening {path}."


def placeholder_table(settings: ExecutionSettings, columns: Sequence[str] = ()) -> pa.Table:
    """Return one row with `columns` and every column that the options name, for files that a dry run may not open."""
    names = list(columns)
    for field in fields(settings):
        value = getattr(settings, field.name)
        if value and (field.type == Names or "COL" in field.metadata["metavar"]):
            names += [entry.rpartition("=")[2] for entry in (value if field.type == Names else [value])]
    row: dict[str, object] = dict.fromkeys(names, 1.0)
    if (time := getattr(settings, "time", None)) and (split_at := getattr(settings, "split_at", None)):
        row[time] = split_at  # which shows whether times are dates
    return pa.table({name: [value] for name, value in row.items()})
