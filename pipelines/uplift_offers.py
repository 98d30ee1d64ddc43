"""The first job of `uplift target`: score the units, leave out repeats and the suppressed, and write their offers."""

import dataclasses

import apache_beam as beam
import pyarrow as pa

from liftline import storage
from liftline.pipelines.engine import Engine
from liftline.stats.moments import Moments
from liftline.transforms import values
from liftline.transforms.allocate import SAMPLED_STEPS, sampled_steps
from liftline.transforms.id_list import IdList
from liftline.transforms.identity import Identity
from liftline.transforms.model_card import read_card
from liftline.transforms.offers import Campaign, eligible, offer_rows, suppressing_rows
from liftline.transforms.read import ReadTable
from liftline.transforms.sample import Sample
from liftline.transforms.score import Scored, ScoreUplift
from liftline.transforms.spill import Regroup
from liftline.transforms.sums import Summary, total
from liftline.transforms.table import Table
from liftline.transforms.write import WriteParquet


@dataclasses.dataclass(frozen=True)
class Offered(Summary):
    rows: dict[str, int] | None = None
    steps: Sample | None = None
    best_profits: Sample | None = None
    unseen: dict[str, int] | None = None
    amounts: dict[str, Moments] | None = None  # of the campaign's columns


def run(
    engine: Engine,
    table: Table,
    model: str,
    campaign: Campaign,
    identity: Identity,
    suppress: IdList | None,
    folder: str,
) -> Offered:
    columns = [*identity.copied, *campaign.columns, *(feature.name for feature in read_card(model).features)]

    def of_scores(scored: Scored) -> Offered:
        amounts = {name: Moments.of(values.numbers(scored.batch, name)) for name in campaign.columns}
        return Offered(unseen=scored.unseen, amounts=amounts)

    def of_units(kept: tuple[pa.RecordBatch, dict[str, int]]) -> Offered:
        offers = campaign.offers_in(kept[0])
        best = Sample.of({"profit": offers.profit.max(axis=1)}, offers.keys, SAMPLED_STEPS).trimmed()
        return Offered(kept[1], sampled_steps(offers), best)

    def build(job: beam.Pipeline) -> beam.PCollection:
        scored = job | ReadTable(table, columns) | ScoreUplift(model)
        rows = [scored | "Offers" >> beam.Map(lambda each: offer_rows(each.batch, each.scores, campaign, identity))]
        if suppress:
            rows.append(
                suppress.read(job, "suppressed") | beam.Map(suppressing_rows, suppress.column, campaign, identity)
            )
        units = (
            tuple(rows)
            | Regroup(storage.join(engine.work, "units"), table.bytes)
            | beam.Map(eligible, campaign, identity)
        )
        _ = units | beam.Keys() | WriteParquet(folder)
        return total(scored | beam.Map(of_scores), units | beam.Map(of_units))

    return engine.run(build)
