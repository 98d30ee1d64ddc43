"""The runners, the Beam options that Liftline adds for each, and the wheel that brings it to their workers.

`direct` is the `LocalRunner`. Any other runner gets this Liftline staged for its workers, and its working files in the
command's draft.
"""

import argparse
import base64
import dataclasses
import hashlib
import importlib.metadata
import importlib.util
import os
import re
import urllib.parse
import uuid
import zipfile
from collections.abc import Iterator

import apache_beam as beam
from apache_beam.options.pipeline_options import (
    DebugOptions,
    GoogleCloudOptions,
    PipelineOptions,
    PortableOptions,
    SetupOptions,
    StandardOptions,
    TestOptions,
    WorkerOptions,
)
from apache_beam.options.pipeline_options_validator import PipelineOptionsValidator
from apache_beam.runners.runner import PipelineRunner, create_runner
from apache_beam.utils.interactive_utils import is_in_ipython
from packaging.requirements import Requirement

from liftline import storage
from liftline.errors import UsageError
from liftline.runtime.local import LocalRunner
from liftline.storage.beam_filesystems import beam_options
from liftline.transforms.combiners import SumOptions
from liftline.transforms.io import WriteOptions
from liftline.transforms.parallel import worker_accelerator

INPUT_EXTRAS = ("delta", "iceberg", "s3")
PACKAGE = os.path.dirname(os.path.dirname(__file__))
WHEEL_FILE = "Wheel-Version: 1.0\nGenerator: liftline\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def build_wheel(folder: str, pinned: bool = True) -> str:
    """Write a wheel into a local folder, and return its path. If `pinned`, it asks for this machine's libraries."""
    version = importlib.metadata.version("liftline")
    dist_info = f"liftline-{version}.dist-info"
    headers = ["Metadata-Version: 2.1", "Name: liftline", f"Version: {version}"]
    headers += [f"Requires-Dist: {requirement}" for requirement in _requirements(pinned)]
    files = dict(_sources()) | {
        f"{dist_info}/METADATA": "\n".join(headers).encode(),
        f"{dist_info}/WHEEL": WHEEL_FILE.encode(),
    }
    record = [f"{name},sha256={_digest(content)},{len(content)}" for name, content in files.items()]
    files[f"{dist_info}/RECORD"] = "\n".join([*record, f"{dist_info}/RECORD,,"]).encode()
    path = os.path.join(folder, f"liftline-{version}-py3-none-any.whl")
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return path


def _sources() -> Iterator[tuple[str, bytes]]:
    """Yield each file of the package, by its path in the wheel."""
    for folder, _, names in sorted(os.walk(PACKAGE, followlinks=True)):
        for name in sorted(names):
            if name.endswith((".py", ".html", ".typed")):
                with open(os.path.join(folder, name), "rb") as file:
                    yield os.path.relpath(file.name, os.path.dirname(PACKAGE)), file.read()


def _requirements(pinned: bool) -> Iterator[str]:
    """Yield Liftline's requirements, with those of any installed extra that workers need to read the input."""
    for requirement in map(Requirement, importlib.metadata.requires("liftline") or []):
        marker, name = requirement.marker, requirement.name
        reads_input = marker and any(marker.evaluate({"extra": extra}) for extra in INPUT_EXTRAS)
        if marker is None or (reads_input and importlib.util.find_spec(name)):
            requirement.marker = None
            yield f"{name}=={importlib.metadata.version(name).partition('+')[0]}" if pinned else str(requirement)


def _digest(content: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()


DIRECT, DATAFLOW = "direct", "dataflow"
UNREACHABLE_TEMP_LOCATION = "gs://unreachable/temp"  # for a dry run, which gets by with a local --out
# By default Flink starts Python, and TensorFlow, anew for every stage. But it keeps a dead worker as long, too.
IDLE_WORKER_MILLISECONDS = 5000
# Dataflow runs a Python process on each core, and its default machine gives that 3.75 GB. These give it 6.5 GB or more.
MACHINE_TYPE, MACHINE_TYPE_FOR_GPUS = "e2-highmem-2", "n1-highmem-4"


class NetworkOptions(PipelineOptions):
    """The pipeline option by which a user says that her private network has a way out."""

    @classmethod
    def _add_argparse_args(cls, parser: argparse.ArgumentParser) -> None:
        parser.add_argument(
            "--workers_reach_pypi",
            action="store_true",
            help="Workers without public addresses can install packages, as they can through Cloud NAT.",
        )


@dataclasses.dataclass(frozen=True)
class Runner:
    """A runner as the user named it, with her options for Beam."""

    name: str = DIRECT
    beam_args: tuple[str, ...] = ()

    @property
    def kind(self) -> str:
        """The runner's name in one spelling: DataflowRunner is `dataflow`."""
        kind = self.name.rpartition(".")[2].lower().removesuffix("runner")
        return DIRECT if kind == "fnapi" else kind

    def options(self) -> PipelineOptions:
        """Return the user's options for Beam, parsed anew."""
        return beam_options(self.beam_args)

    def unreachable(self, path: str) -> bool:
        """Return whether workers surely cannot open `path`. A cluster's may share a disk, as a mock's do."""
        return self._is_service and storage.is_local(path)

    def check(self, out: str) -> None:
        """Raise what would keep a job for `out` from being submitted, before any is paid for. It contacts nothing."""
        if self.kind != DIRECT:
            options = self._cluster_options("check", storage.join(out, "work"), dry_run=True)
            if problems := PipelineOptionsValidator(options, self._beam_runner(options)).validate():
                raise _invalid_options(problems)

    def pipeline(self, options: PipelineOptions) -> beam.Pipeline:
        """Return an empty pipeline on this runner."""
        runner = self._beam_runner(options)
        if is_in_ipython() and int(importlib.metadata.version("pandas").split(".")[0]) >= 3:
            # There Beam labels each step through its DataFrame API, which cannot be imported with pandas 3.
            beam.pipeline.alter_label_if_ipython = lambda *_: None
        try:
            return beam.Pipeline(runner, options)
        except ValueError as error:
            raise _invalid_options(
                str(error).removeprefix("Pipeline has validations errors: \n").splitlines()
            ) from error

    def job_options(self, title: str, work: str, local: str, dry_run: bool) -> PipelineOptions:
        """Return the user's options, completed for one job.

        Args:
            title: Starts the job's name.
            work: A folder that the workers can reach.
            local: A temporary folder on this machine.
            dry_run: Whether the job will only be built.
        """
        if self.kind == DIRECT:
            options = self.options()
            options.view_as(SumOptions).partial_sums_folder = local
            return options
        options = self._cluster_options(title, work, dry_run)
        setup, stock_image = options.view_as(SetupOptions), options.view_as(WorkerOptions).sdk_container_image is None
        setup.extra_packages = [build_wheel(local, pinned=stock_image), *(setup.extra_packages or [])]
        return options

    @property
    def _is_service(self) -> bool:
        """Whether this is Google's Dataflow, and no mock of it."""
        endpoint = self.options().view_as(GoogleCloudOptions).dataflow_endpoint if self.kind == DATAFLOW else None
        return self.kind == DATAFLOW and urllib.parse.urlparse(endpoint or "").hostname != "localhost"

    def _cluster_options(self, title: str, work: str, dry_run: bool) -> PipelineOptions:
        """Return the options for a job on any runner but `direct`, without the staged package."""
        options = self.options()
        cloud, portable = options.view_as(GoogleCloudOptions), options.view_as(PortableOptions)
        cloud.job_name = cloud.job_name or re.sub("[^a-z0-9]+", "-", f"liftline {title} {uuid.uuid4().hex[:8]}")
        portable.environment_cache_millis = portable.environment_cache_millis or IDLE_WORKER_MILLISECONDS
        options.view_as(SumOptions).partial_sums_folder = storage.join(work, "sums")
        options.view_as(WriteOptions).clear_earlier_attempts = True
        options.view_as(TestOptions).dry_run = dry_run
        if self.kind == DATAFLOW:
            self._complete_for_dataflow(options, work)
        return options

    def _complete_for_dataflow(self, options: PipelineOptions, work: str) -> None:
        cloud, debug = options.view_as(GoogleCloudOptions), options.view_as(DebugOptions)
        if not cloud.project or not cloud.region:
            raise UsageError("Dataflow needs a project and a region. Add `-- --project P --region R`.")
        # Without a valid folder Beam would create a bucket, and it would do so in a dry run too.
        cloud.temp_location = cloud.temp_location or (UNREACHABLE_TEMP_LOCATION if self.unreachable(work) else work)
        if self._is_service and PipelineOptionsValidator(options, None).validate_gcs_path(cloud, "temp_location"):
            raise UsageError(
                f"Dataflow cannot keep its temporary files in {cloud.temp_location}. "
                "End the command with `-- --temp_location gs://BUCKET/FOLDER`."
            )
        _choose_machine_type(options)
        _require_installable(options)
        if worker_accelerator(options):
            if not options.view_as(WorkerOptions).sdk_container_image:
                raise UsageError(
                    "Beam's own image has no CUDA, so the workers' GPUs would stay idle. Give --sdk_container_image "
                    "an image built with deploy/gpu.Dockerfile, or leave out worker_accelerator."
                )
            debug.add_experiment("no_use_multiple_sdk_containers")  # one process, so one copy of a model on the GPU

    def _beam_runner(self, options: PipelineOptions) -> PipelineRunner:
        if self.kind == DIRECT:
            return LocalRunner(options)
        try:
            return create_runner(self.name)
        except (ValueError, ImportError, AttributeError) as error:
            raise UsageError(
                f"There is no runner {self.name!r}. Use direct, flink, dataflow or a Beam runner's name."
            ) from error


def _choose_machine_type(options: PipelineOptions) -> None:
    """Ask for workers with enough memory, unless the user chose them, or has Dataflow fit them to her hints."""
    workers, services = options.view_as(WorkerOptions), options.view_as(GoogleCloudOptions).dataflow_service_options
    is_fitted = options.view_as(StandardOptions).resource_hints or "enable_prime" in (services or ())
    if not workers.machine_type and not is_fitted:
        workers.machine_type = MACHINE_TYPE_FOR_GPUS if worker_accelerator(options) else MACHINE_TYPE


def _require_installable(options: PipelineOptions) -> None:
    """Raise if workers would have to install TensorFlow without a way to PyPI. They would try for an hour."""
    workers = options.view_as(WorkerOptions)
    has_libraries = workers.sdk_container_image or options.view_as(SetupOptions).prebuild_sdk_container_engine
    if workers.use_public_ips is False and not has_libraries and not options.view_as(NetworkOptions).workers_reach_pypi:
        raise UsageError(
            "Workers without public addresses cannot install TensorFlow, which Beam's own image lacks. Give "
            "--sdk_container_image an image built with deploy/cpu.Dockerfile or, if their network has Cloud NAT, add "
            "--workers_reach_pypi. Both follow `--`."
        )


def pipeline(runner: str = DIRECT, *beam_args: str) -> beam.Pipeline:
    """Return an empty Beam pipeline, to which Liftline's transforms and your own can be applied.

    Args:
        runner: `direct`, which runs in this process, downloads nothing and opens no port; or a Beam runner's name.
        *beam_args: Options for Beam, as on a command line.

    Returns:
        The pipeline. In a `with` statement it runs at the end of the block.
    """
    chosen = Runner(runner, beam_args)
    return chosen.pipeline(chosen.options())


def _invalid_options(problems: list[str]) -> UsageError:
    return UsageError(f"{' '.join(problems)} Beam's options follow `--`, as in `-- --project P --region R`.")
