"""The job behind `uplift target`: score, spend the budget, write who gets what, and judge that policy."""

import dataclasses
from collections.abc import Callable

import apache_beam as beam

from liftline import storage
from liftline.pipelines.engine import Engine
from liftline.pipelines.uplift_score import Totals, totals
from liftline.stats.intervals import Estimate, Metric
from liftline.transforms.spill import Regroup
from liftline.transforms.sums import Summarise
from liftline.transforms.tables.id_list import IdList
from liftline.transforms.tables.read import ReadTable
from liftline.transforms.tables.table import Table
from liftline.transforms.tables.write import WriteParquet, read_back
from liftline.transforms.targeting import allocate
from liftline.transforms.targeting.judge_policy import Judged, Population, judge_policy
from liftline.transforms.targeting.make_offers import Offered, make_offers
from liftline.transforms.targeting.offers import Campaign
from liftline.transforms.uplift.identity import Identity
from liftline.transforms.uplift.model_card import read_card
from liftline.transforms.uplift.score import ScoreUplift


@dataclasses.dataclass(frozen=True)
class Inputs:
    model: str
    table: Table
    identity: Identity
    suppress: IdList | None
    held_out: Table | None  # the run's test rows


@dataclasses.dataclass(frozen=True)
class Targeted:
    scored: Totals
    rows: dict[str, int]
    totals: list[Metric]
    judged: Judged | None


def run(engine: Engine, inputs: Inputs, campaign: Campaign, folders: dict[str, str]) -> Targeted:
    """`folders` are those of the `allocate.TARGETS` and `allocate.ASSIGNMENTS`."""
    card, identity = read_card(inputs.model), inputs.identity
    columns = [*identity.copied, *campaign.columns, *(feature.name for feature in card.features)]
    lists: dict[str, Callable[..., object]] = {allocate.TARGETS: allocate.targets}
    if campaign.holdback:
        lists[allocate.ASSIGNMENTS] = allocate.assignments

    def build(job: beam.Pipeline) -> beam.PCollection:
        scored = job | ReadTable(inputs.table, columns) | ScoreUplift(inputs.model)
        regroup = Regroup(storage.join(engine.work, "units"), inputs.table.bytes)
        offers, offered = make_offers(scored, campaign, identity, inputs.suppress, regroup)
        written = offers | "Write offers" >> WriteParquet(storage.join(engine.work, "offers"))
        steps = offered | "Steps" >> beam.Map(lambda each: each.steps)
        chosen = read_back(written, "offers", 3) | allocate.Allocate(campaign, steps)
        for name, rows in lists.items():
            listed = chosen | f"Rows of {name}" >> beam.Map(rows, campaign, identity, card.labels[0])
            _ = listed | f"Write {name}" >> WriteParquet(folders[name])
        parts = [totals(scored, card.features, identity.id), chosen | Summarise(allocate.totals, campaign)]
        if inputs.held_out:
            population = offered | "Population" >> beam.Map(_population, campaign)
            parts.append(judge_policy(population, inputs.held_out, card.labels, campaign))
        return offered | "Finish" >> beam.Map(_targeted, *map(beam.pvalue.AsSingleton, parts))

    return engine.run(build, Targeted)


def _population(offered: Offered, campaign: Campaign) -> Population:
    assert offered.best_profits
    return Population(
        size=offered.rows["eligible"] * (1 - campaign.holdback),
        amounts=offered.amounts,
        best_profits=offered.best_profits.rows()["profit"].to_numpy(),
    )


def _targeted(
    offered: Offered, scored: Totals, spent: dict[tuple[str, str], float], judged: Judged | None = None
) -> Targeted:
    metrics = [Metric(name, Estimate(total), arm) for (name, arm), total in spent.items()]
    return Targeted(scored, offered.rows, metrics, judged)
