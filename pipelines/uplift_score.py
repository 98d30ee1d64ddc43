"""The job behind `uplift score`."""

import dataclasses
from collections.abc import Sequence

import apache_beam as beam
import pyarrow as pa

from liftline.pipelines.engine import Engine
from liftline.schemas.features import Feature
from liftline.stats.drift import Profile
from liftline.transforms.parallel import Bulk
from liftline.transforms.sums import Summarise, Summary
from liftline.transforms.tables.read import ReadTable
from liftline.transforms.tables.table import Table
from liftline.transforms.tables.write import WriteParquet
from liftline.transforms.uplift.identity import Identity
from liftline.transforms.uplift.model_card import read_card
from liftline.transforms.uplift.score import Scored, ScoreUplift
from liftline.transforms.uplift.watch import Watch


@dataclasses.dataclass(frozen=True)
class Totals(Summary):
    rows: int
    unseen: dict[str, int]
    profile: Profile | None = None  # only of the whole


def run(engine: Engine, table: Table, model: str, folder: str, identity: Identity) -> Totals:
    features = read_card(model).features

    def build(job: beam.Pipeline) -> beam.PCollection:
        scored = job | ReadTable(table, [*identity.copied, *(each.name for each in features)]) | ScoreUplift(model)
        write_scores(scored, identity, folder)
        return totals(scored, features, identity.id)

    return engine.run(build, Totals)


def write_scores(scored: beam.PCollection, identity: Identity, folder: str) -> None:
    _ = scored | beam.Map(_output, identity).with_output_types(Bulk()) | "WriteScores" >> WriteParquet(folder)


def totals(scored: beam.PCollection, features: Sequence[Feature], id_column: str | None) -> beam.PCollection:
    """One `Totals`, with a profile of the scores and the `features`."""
    profile = beam.pvalue.AsSingleton(scored | Watch(features, id_column))
    return scored | Summarise(_count) | "Profile" >> beam.Map(dataclasses.replace, profile=profile)


def _output(scored: Scored, identity: Identity) -> pa.RecordBatch:
    scores = dict(zip(scored.scores.schema.names, scored.scores.columns, strict=True))
    return pa.record_batch({**identity.columns(scored.batch), **scores})


def _count(scored: Scored) -> Totals:
    return Totals(len(scored.scores), scored.unseen)
