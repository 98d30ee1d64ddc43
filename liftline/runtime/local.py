"""The `direct` runner: Beam's `FnApiRunner`, with its bundles shared among worker processes.

Beam's default runner tries a download, and `FnApiRunner`'s own threads and processes talk through unauthenticated ports
on every interface. So the runner stays in its in-memory mode, in which it schedules stages, shuffles and keeps side
inputs. Where a stage has several input elements, such as splits of files, `LocalRunner` cuts them into bundles, and
each worker process runs those on an in-memory worker of Beam's own.

Bundles are runs of consecutive elements, and their outputs are taken in that order, whichever finishes first. So rows
keep their order, and the same number of workers gives the same result every time.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import apache_beam as beam
from apache_beam.coders.coder_impl import CoderImpl, create_InputStream
from apache_beam.metrics import monitoring_infos
from apache_beam.options.pipeline_options import DirectOptions, PipelineOptions
from apache_beam.options.value_provider import RuntimeValueProvider
from apache_beam.portability.api import beam_fn_api_pb2, beam_provision_api_pb2
from apache_beam.runners.portability.fn_api_runner import worker_handlers
from apache_beam.runners.portability.fn_api_runner.execution import BundleContextManager
from apache_beam.runners.portability.fn_api_runner.fn_runner import BundleManager, ExtendedProvisionInfo, FnApiRunner
from apache_beam.runners.portability.portable_runner import JobServiceHandle
from apache_beam.runners.runner import PipelineResult
from apache_beam.runners.worker import statesampler

from liftline import devices, storage
from liftline.runtime.workers import WorkerPool, current_pool

BUNDLES_PER_WORKER = 2  # more would even out slow cores better, but each writes its own files and partial sums

Elements = tuple[str, bytes]  # the name of one of a stage's inputs or outputs, and some encoded elements


class LocalRunner(FnApiRunner):
    """Runs a pipeline on this machine, with as many worker processes as the option `direct_num_workers` says."""

    def __init__(self, options: PipelineOptions) -> None:
        encoded = JobServiceHandle.encode_pipeline_options(options.get_all_options())
        provision = beam_provision_api_pb2.ProvisionInfo(pipeline_options=encoded)
        super().__init__(provision_info=ExtendedProvisionInfo(provision))
        self._beam_args = tuple(options._flags)  # with which workers open the file systems as the launcher does
        self._pool = WorkerPool(requested=1)

    def run_pipeline(self, pipeline: beam.Pipeline, options: PipelineOptions) -> PipelineResult:
        """Run the pipeline to its end: on the command's workers or, for a user's own pipeline, on new ones."""
        direct = options.view_as(DirectOptions)
        requested = direct.direct_num_workers
        with contextlib.ExitStack() as stack:
            stack.enter_context(devices.on_cpu())
            if direct.direct_running_mode == "in_memory":  # a user who names another gets Beam's own workers
                shared = current_pool()
                self._pool = shared if shared.size == requested else stack.enter_context(WorkerPool(requested))
                self._pool.start_for(0, requested)
                direct.direct_num_workers = 1  # as far as `FnApiRunner` knows
                stack.callback(setattr, direct, "direct_num_workers", requested)
            return super().run_pipeline(pipeline, options)

    def _get_bundle_manager(self, context: BundleContextManager) -> BundleManager:
        in_launcher = super()._get_bundle_manager(context)
        if self._pool.size == 1 or context.stage.is_stateful():
            return in_launcher
        return _PooledBundleManager(context, in_launcher, self._pool, self._beam_args)


class _PooledBundleManager(BundleManager):
    """Runs one stage on a pool's workers or, if it has only one element, `in_launcher`."""

    def __init__(
        self, context: BundleContextManager, in_launcher: BundleManager, pool: WorkerPool, beam_args: tuple[str, ...]
    ) -> None:
        super().__init__(context)
        self._in_launcher, self._pool, self._beam_args = in_launcher, pool, beam_args

    def process_bundle(
        self, inputs: Mapping[str, Iterable[bytes]], outputs: Mapping[str, bytes], *timers: Any, **options: Any
    ) -> Any:
        context, bundles = self.bundle_context_manager, []
        if len(inputs) == 1:
            ((name, encoded),) = inputs.items()
            parts = _cut(b"".join(encoded or ()), context.get_input_coder_impl(name), self._pool.size)
            bundles = list(enumerate((name, part) for part in parts))
        if len(bundles) <= 1:
            return self._in_launcher.process_bundle(inputs, outputs, *timers, **options)

        descriptor = context.process_bundle_descriptor
        servicer, is_rehearsal = context.execution_context.state_servicer, options.get("dry_run")
        state = servicer._checkpoint if is_rehearsal else servicer._state  # Beam rehearses to test retries
        side_inputs = {key: b"".join(chunks) for key, chunks in state.items() if _reader(key) in descriptor.transforms}
        merged = beam_fn_api_pb2.ProcessBundleResponse()
        stage = _Stage(descriptor.SerializeToString(), side_inputs, self._beam_args)
        for response, elements in self._pool.map(stage, bundles):
            merged.MergeFromString(response)
            for output, content in () if is_rehearsal else elements:
                context.get_buffer(outputs[output], output).append(content)
        metrics = list(monitoring_infos.consolidate(merged.monitoring_infos))
        result = {"monitoring_infos": metrics, "residual_roots": merged.residual_roots}
        return beam_fn_api_pb2.InstructionResponse(process_bundle=result), []


def _cut(encoded: bytes, coder: CoderImpl, workers: int) -> list[bytes]:
    """Cut encoded elements into bundles of about equally many."""
    stream, ends = create_InputStream(encoded), [0]
    while stream.size():
        coder.decode_from_stream(stream, True)
        ends.append(len(encoded) - stream.size())
    elements = len(ends) - 1
    count = min(elements, workers * BUNDLES_PER_WORKER)
    cuts = [ends[number * elements // count] for number in range(count)]
    return [encoded[start:stop] for start, stop in itertools.pairwise([*cuts, len(encoded)])]


def _reader(state_key: bytes) -> str | None:
    """Return the name of the step that a piece of the runner's state is for."""
    key = beam_fn_api_pb2.StateKey.FromString(state_key)
    return getattr(getattr(key, key.WhichOneof("type")), "transform_id", None)


@dataclasses.dataclass
class _Stage:
    """All that a worker needs to run a stage's bundles. Entering it there gives the function that runs one."""

    descriptor: bytes  # Beam's messages cannot be pickled, so they travel encoded
    side_inputs: dict[bytes, bytes]  # by Beam's state key
    beam_args: tuple[str, ...]

    def __enter__(self) -> Callable[[tuple[int, Elements]], tuple[bytes, list[Elements]]]:
        RuntimeValueProvider.set_runtime_options({})
        manager = worker_handlers.WorkerHandlerManager({}, ExtendedProvisionInfo())
        self._descriptor = beam_fn_api_pb2.ProcessBundleDescriptor.FromString(self.descriptor)
        manager.register_process_bundle_descriptor(self._descriptor)
        for key, content in self.side_inputs.items():
            manager.state_servicer.append_raw(beam_fn_api_pb2.StateKey.FromString(key), content)
        self._worker = worker_handlers.EmbeddedWorkerHandler(
            None, manager.state_servicer, ExtendedProvisionInfo(), manager
        )
        return self._run

    def __exit__(self, *_error: object) -> None:
        self._worker.close()

    def _run(self, bundle: tuple[int, Elements]) -> tuple[bytes, list[Elements]]:
        """Run a numbered bundle. Return Beam's response, which has its metrics, and the elements that it gave."""
        number, (name, elements) = bundle
        worker, instruction = self._worker, f"{number:06}"  # by which the sinks order their files
        stream = worker.data_conn.output_stream(instruction, name)
        stream.write(elements)
        stream.close()
        request = {"process_bundle_descriptor_id": self._descriptor.id}
        with storage.opened_with(self.beam_args, offline=False), statesampler.instruction_id(instruction):
            response = worker.push(
                beam_fn_api_pb2.InstructionRequest(instruction_id=instruction, process_bundle=request)
            ).get()
            if response.process_bundle.requires_finalization:
                worker.push(beam_fn_api_pb2.InstructionRequest(finalize_bundle={"instruction_id": instruction}))
        outputs = [(data.transform_id, data.data) for data in worker.data_conn.input_elements(instruction, ())]
        return response.process_bundle.SerializeToString(), outputs
