"""The two Beam jobs of `recs incremental`: one before training, and one after it."""

import dataclasses

import apache_beam as beam
from apache_beam.pvalue import AsSingleton

from liftline import progress, storage
from liftline.artifacts import click_files
from liftline.artifacts.click_files import RecsModelCard
from liftline.artifacts.impression_files import ImpressionColumns
from liftline.artifacts.serialization import FORMAT_VERSION
from liftline.incremental.checks import estimate_earlier_purchases, sample_events
from liftline.incremental.events import Event
from liftline.incremental.inputs import ImpressionLogs
from liftline.incremental.pairing import PackedImpressions
from liftline.pipelines.attributes import write_attributes
from liftline.recs.click_counts import ColumnSamples
from liftline.recs.non_clicks import NonClickSign
from liftline.runtime.engine import Engine, PipelineBuilder
from liftline.stats.common.intervals import Estimate
from liftline.stats.incremental.metrics import evaluate_clusterings
from liftline.stats.uplift.curves import CurveEvaluation
from liftline.transforms.combiners import SumGlobally, Summarise
from liftline.transforms.incremental import EvaluateImpressions, PackImpressions
from liftline.transforms.io import ReadIds, ReadTable


@dataclasses.dataclass(frozen=True)
class PreparedImpressions:
    """What preparing the logs finds.

    Attributes:
        packed: The counts of rows and pairs.
        non_outcomes: Signs that some rows of OUTCOMES are no outcomes.
        earlier_purchases: The result of `estimate_earlier_purchases`, if the logs have times that were not named.
    """

    packed: PackedImpressions
    non_outcomes: list[NonClickSign]
    earlier_purchases: Estimate | None = None


def prepare_impressions(engine: Engine, logs: ImpressionLogs, folder: str) -> PreparedImpressions:
    """Pair the two logs, and write the trainer's input to `folder`. This is the stage "prepare".

    The same pass takes the samples for the checks that come before training.
    """
    shown, outcomes = Event.SHOWN.name, Event.OUTCOME.name
    by_event = {shown: logs.shown, outcomes: logs.outcomes}

    def build(pipeline: beam.Pipeline) -> beam.PCollection:
        batches, columns, event_samples = {}, {}, []
        for name, log in by_event.items():
            read = ReadTable(log.table, log.columns.required, optional=log.columns.others)
            batches[name], columns[name] = pipeline | f"Read {name}" >> read, log.columns
            if time := log.columns.unnamed_time:
                sample = Summarise(sample_events, log.columns, time, name == shown)
                event_samples.append(batches[name] | f"Sample {name}" >> sample)
        if users := logs.eligible_users:
            batches[Event.ELIGIBLE.name] = pipeline | "Read users" >> ReadIds(users)
            columns[Event.ELIGIBLE.name] = ImpressionColumns(users.column, users.column)

        work, size = storage.join(engine.work, "events"), logs.shown.table.bytes + logs.outcomes.table.bytes
        described = write_attributes(engine, pipeline, logs.attributes, folder)
        packed = batches | PackImpressions(columns, logs.occasions, logs.id_types, folder, work, size, described)
        for_checks = [
            batches[outcomes]
            | Summarise(ColumnSamples.from_batch, columns[outcomes].user, columns[outcomes].others)
            | "Non-outcomes" >> beam.Map(lambda samples: samples.non_click_signs() if samples else [])
        ]
        if event_samples:
            both = event_samples | "Both samples" >> beam.Flatten() | SumGlobally()
            for_checks.append(both | "Earlier purchases" >> beam.Map(estimate_earlier_purchases))
        return packed | "Prepared" >> beam.Map(PreparedImpressions, *map(AsSingleton, for_checks))

    with progress.stage("prepare"):
        prepared: PreparedImpressions = engine.run(build)
    _write_card(folder, logs.shown.columns, prepared.packed)
    return prepared


def _write_card(folder: str, columns: ImpressionColumns, packed: PackedImpressions) -> None:
    card = RecsModelCard(
        format_version=FORMAT_VERSION,
        user=columns.user,
        item=columns.item,
        users=packed.counts["users"],
        items=packed.counts["items"],
        eta=None,
        clip=None,
        incremental=True,
        candidates=bool(columns.propensity),
        repeats=packed.occasions.repeat,
    )
    click_files.write_card(folder, card, models=())


def evaluate_and_recommend(
    engine: Engine, prepared: str, held_out: str, model: str, k: int, lists: PipelineBuilder
) -> tuple[CurveEvaluation, dict[str, int]]:
    """Evaluate the models and write the lists, in one job. This is the stage "evaluate".

    Args:
        engine: Runs the job.
        prepared: The folder with the shards of pairs.
        held_out: The folder of the models that never saw the held-out pairs.
        model: The folder of the published model.
        k: The length of a list.
        lists: The pipeline that writes the lists.

    Returns:
        The metrics and curves, and the counts that `lists` gives.
    """
    shards = [file.path for file in storage.find(storage.join(prepared, click_files.SHARDS))]

    def evaluate(pipeline: beam.Pipeline) -> beam.PCollection:
        sums = pipeline | beam.Create(shards) | EvaluateImpressions(held_out, model, k)
        return sums | "Metrics" >> beam.Map(evaluate_clusterings)

    with progress.stage("evaluate"):
        evaluation, counts = engine.run_together(evaluate, lists)
    return evaluation, counts
