"""What `--dry-run` prints of a pipeline that it has built but not submitted."""

import os
from collections.abc import Sequence

import apache_beam as beam
from apache_beam.options.pipeline_options import GoogleCloudOptions, SetupOptions, WorkerOptions
from apache_beam.runners.pipeline_utils import validate_pipeline_graph

from liftline.pipelines.runners import DATAFLOW, Runner
from liftline.transforms.accelerators import accelerator


class Planned(BaseException):
    """Ends a dry run where work would begin. Holds the lines of the plan."""

    def __init__(self, lines: Sequence[str] = ()) -> None:
        self.lines = list(lines)


def of_pipeline(runner: Runner, job: beam.Pipeline) -> list[str]:
    graph = job.to_runner_api()
    validate_pipeline_graph(graph)
    steps = graph.components.transforms
    outer = [steps[name].unique_name for root in graph.root_transform_ids for name in steps[root].subtransforms]
    cloud, workers = job.options.view_as(GoogleCloudOptions), job.options.view_as(WorkerOptions)
    settings = {
        "Project": cloud.project and f"{cloud.project} in {cloud.region}",
        "Image": workers.sdk_container_image or ("Beam's own" if runner.kind == DATAFLOW else None),
        "Machine": workers.machine_type,
        "GPUs": accelerator(job.options),
        "Staged": ", ".join(map(os.path.basename, job.options.view_as(SetupOptions).extra_packages or [])),
        "First job": f"valid, with {sum(not step.subtransforms for step in steps.values())} steps in these parts:",
    }
    return [
        *(f"{name}: {value}" for name, value in settings.items() if value),
        *(f"  {name}" for name in outer),
    ]
