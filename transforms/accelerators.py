"""The GPUs that a pipeline's options give its workers."""

from apache_beam.options.pipeline_options import GoogleCloudOptions, PipelineOptions


def accelerator(options: PipelineOptions) -> str | None:
    """The value of Dataflow's `worker_accelerator`, if it is given."""
    given = options.view_as(GoogleCloudOptions).dataflow_service_options or []
    return next((each.partition("=")[2] for each in given if each.startswith("worker_accelerator=")), None)
