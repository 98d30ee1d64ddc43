"""The Beam job of `uplift score`, parts of which `uplift run` and `uplift target` reuse.

One pass reads the rows, scores them, writes the scores, and sums what the drift gates need.
"""

import dataclasses
from collections.abc import Sequence

import apache_beam as beam
import pyarrow as pa

from liftline.artifacts.prepared import read_model_card
from liftline.artifacts.trial import Trial
from liftline.ingest.features import Feature
from liftline.ingest.table import Table
from liftline.runtime.engine import Engine
from liftline.transforms.combiners import Summarise
from liftline.transforms.io import ReadTable, WriteParquet
from liftline.transforms.parallel import LargeElement
from liftline.transforms.uplift.scoring import ProfileScores, ScoreUplift
from liftline.uplift.reasons import Reference
from liftline.uplift.repeated_ids import IdTally
from liftline.uplift.score_ranges import ScoreRanges, read_score_ranges
from liftline.uplift.scores import RowIdentity, ScoredBatch, ScoringSummary


def score_table(
    engine: Engine,
    table: Table,
    model: str,
    folder: str,
    identity: RowIdentity,
    explain: int = 0,
    reference: Reference | None = None,
    tally_ids: bool = False,
) -> ScoringSummary:
    """Score every row of `table` with `model`, write the scores to `folder`, and return the totals.

    `explain` and `reference` are those of `ScoreUplift`. With `tally_ids`, the totals say how often ids repeat.
    """
    engine.start_workers("liftline.uplift.scorer")
    card = read_model_card(model)
    features, ranges = card.features, read_score_ranges(model) or ScoreRanges({arm: [] for arm in card.labels[1:]})
    columns = [*identity.copied, *(feature.name for feature in features)]

    def build(pipeline: beam.Pipeline) -> beam.PCollection:
        scored = pipeline | ReadTable(table, columns) | ScoreUplift(model, None, explain, reference)
        write_scores(scored, identity, folder, ranges=ranges)
        summary = summarise_scores(scored, features, identity.id)
        if not (tally_ids and identity.id):
            return summary
        ids = beam.pvalue.AsSingleton(scored | Summarise(_tally_ids, identity.id))
        return summary | "Ids" >> beam.Map(dataclasses.replace, ids=ids)

    return engine.run(build)


def write_scores(
    scored: beam.PCollection,
    identity: RowIdentity,
    folder: str,
    trial: Trial | None = None,
    ranges: ScoreRanges | None = None,
) -> None:
    """Write `ScoredBatch`es to `folder` as Parquet: each row's identity, then its scores.

    `trial` is a run's own. With `ranges`, each row also gets the uplift that was measured for like scores.
    """
    rows = scored | beam.Map(_output_rows, identity, trial, ranges).with_output_types(LargeElement())
    _ = rows | "WriteScores" >> WriteParquet(folder)


def summarise_scores(scored: beam.PCollection, features: Sequence[Feature], id_column: str | None) -> beam.PCollection:
    """Return one `ScoringSummary` for all `ScoredBatch`es, with a profile of the scores and the `features`."""
    profile = beam.pvalue.AsSingleton(scored | ProfileScores(features, id_column))
    return scored | Summarise(_count_rows) | "Profile" >> beam.Map(dataclasses.replace, profile=profile)


def _output_rows(
    scored: ScoredBatch, identity: RowIdentity, trial: Trial | None, ranges: ScoreRanges | None
) -> pa.RecordBatch:
    measured = ranges.columns(scored.scores) if ranges else {}
    similar = {name: pa.array(column, from_pandas=True) for name, column in measured.items()}
    return pa.record_batch(identity.columns(scored.batch) | scored.output_columns(trial) | similar)


def _tally_ids(scored: ScoredBatch, column: str) -> IdTally:
    return IdTally.from_batch(scored.batch, column)


def _count_rows(scored: ScoredBatch) -> ScoringSummary:
    return ScoringSummary(len(scored.scores), scored.unseen)
