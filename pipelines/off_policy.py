"""The two Beam jobs of off-policy evaluation. Each function returns a builder for `Engine.run_together`."""

import functools

import apache_beam as beam
import pyarrow as pa
from apache_beam.utils.shared import Shared

from liftline import storage
from liftline.artifacts.parking import fetch, park
from liftline.recs.off_policy.evaluation import PolicyEvaluator, PolicySums
from liftline.recs.off_policy.log import BanditLog, BanditLogSums, LogProfile, Rows
from liftline.recs.off_policy.policies import Policy, PolicySurvey, PolicyTable
from liftline.runtime.engine import PipelineBuilder
from liftline.transforms.combiners import Summarise
from liftline.transforms.io import ReadTable
from liftline.transforms.parallel import MapBatches
from liftline.transforms.spill import PARTITION_BYTES, GroupByKeyRange

RANGE_ROWS = 1_000_000  # of the log and the policy, in one range of contexts


def sum_log(log: BanditLog) -> PipelineBuilder:
    """Return a pipeline that gives a log's `BanditLogSums`, or None if it has no rows."""
    return lambda pipeline: pipeline | ReadTable(log.table, log.columns) | Summarise(BanditLogSums.from_batch, log)


def survey_policy(table: PolicyTable) -> PipelineBuilder:
    """Return a pipeline that gives a table's `PolicySurvey`, or None if it has no rows."""
    return lambda pipeline: pipeline | ReadTable(table.table, table.columns) | Summarise(PolicySurvey.from_batch, table)


def evaluate_policy(
    log: BanditLog, profile: LogProfile, policy: Policy, survey: PolicySurvey | None, work: str
) -> PipelineBuilder:
    """Return a pipeline that gives a policy's `PolicySums`.

    Every worker holds a small policy, and the log streams past it. A large one is regrouped by context together with
    the log. For a model the log alone is regrouped, so that each user's list is made once.

    Args:
        log: The log.
        profile: What the first job found of it.
        policy: The policy.
        survey: What that job found of the policy's table, if it has one.
        work: A folder that the workers can reach.
    """
    held = survey.held if survey else None
    steps = _Steps(log, policy, park((profile, held), work))

    def build(pipeline: beam.Pipeline) -> beam.PCollection:
        batches = pipeline | "Read log" >> ReadTable(log.table, [*log.columns, *policy.context])
        if held is not None:
            return batches | Summarise(steps.evaluate)
        rows = [batches | "Pack log" >> MapBatches(steps.pack)]
        if isinstance(table := policy.source, PolicyTable):
            entries = pipeline | "Read policy" >> ReadTable(table.table, table.columns)
            rows.append(entries | "Pack policy" >> MapBatches(lambda batch: table.read(batch).to_arrow()))
        # The rows have been counted, which is a better guide than the size of compressed files.
        size = (profile.rows + (survey.rows if survey else 0)) // RANGE_ROWS * PARTITION_BYTES
        ranges = tuple(rows) | GroupByKeyRange(storage.join(work, policy.name), size)
        return ranges | Summarise(steps.evaluate_contexts)

    return build


class _Steps:
    """The functions of the second job. Each worker builds one `PolicyEvaluator`, from the file `parked`."""

    def __init__(self, log: BanditLog, policy: Policy, parked: str) -> None:
        self._log, self._policy, self._parked, self._shared = log, policy, parked, Shared()

    def pack(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        return self._evaluator.read(batch, self._log).to_arrow()

    def evaluate(self, batch: pa.RecordBatch) -> PolicySums:
        return self._evaluator.evaluate(self._evaluator.read(batch, self._log))

    def evaluate_contexts(self, rows: pa.RecordBatch) -> PolicySums:
        return self._evaluator.evaluate_contexts(Rows.from_arrow(rows))

    @functools.cached_property
    def _evaluator(self) -> PolicyEvaluator:
        evaluator: PolicyEvaluator = self._shared.acquire(lambda: PolicyEvaluator(self._policy, *fetch(self._parked)))
        return evaluator
