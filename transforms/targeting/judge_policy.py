"""Judge a targeting policy on a run's held-out rows."""

import dataclasses
from collections.abc import Mapping

import apache_beam as beam
import numpy as np
import pyarrow as pa

from liftline.stats import policy
from liftline.stats.budget import MICROS
from liftline.stats.intervals import Metric
from liftline.stored import Curve
from liftline.transforms.columns import values
from liftline.transforms.sample import Sample
from liftline.transforms.sums import Summarise
from liftline.transforms.tables.read import ReadTable
from liftline.transforms.tables.table import Table
from liftline.transforms.targeting.offers import Campaign
from liftline.transforms.uplift import held_out

JUDGED_ROWS = 1_000_000


@dataclasses.dataclass(frozen=True)
class Judged:
    metrics: list[Metric]
    curves: list[Curve]  # the points of profit.csv
    rows: int


@dataclasses.dataclass(frozen=True)
class Population:
    """The units that the list was drawn from."""

    size: float
    means: Mapping[str, float]  # of the campaign's columns, which stand in where the held-out rows lack them
    best_profits: np.ndarray  # of a sample of the units


def judge_policy(
    population: beam.PCollection, rows: Table, labels: tuple[str, ...], campaign: Campaign
) -> beam.PCollection:
    """From one `Population` to one `Judged`."""
    wanted = {held_out.COLUMN.format(name).casefold() for name in campaign.columns}
    columns = [
        name for name in rows.header() if not name.startswith(held_out.COLUMN.format("")) or name.casefold() in wanted
    ]

    def sampled(batch: pa.RecordBatch) -> Sample:
        return Sample.of(
            {name: values.plain(batch[name]) for name in columns}, batch[held_out.UNIT].to_numpy(), JUDGED_ROWS
        )

    sample = population.pipeline | "Read test rows" >> ReadTable(rows, columns) | Summarise(sampled)
    return sample | "Judge" >> beam.Map(_judge, labels, campaign, beam.pvalue.AsSingleton(population))


def _judge(sample: Sample, labels: tuple[str, ...], campaign: Campaign, population: Population) -> Judged:
    (rows,), means = sample.rows().to_batches(), population.means
    stored = {name.casefold(): name for name in rows.schema.names}

    def column(name: str) -> np.ndarray:
        found = stored.get(held_out.COLUMN.format(name).casefold())
        return np.nan_to_num(values.numbers(rows, found), nan=means[name]) if found else np.full(len(rows), means[name])

    value, cost = campaign.amounts(len(rows), column)
    uplift = np.stack([rows[f"uplift_{arm}"].to_numpy() for arm in campaign.costs], axis=1)
    control, *treated = (
        rows[held_out.ROBUST.format(labels.index(arm))].to_numpy() for arm in (labels[0], *campaign.costs)
    )
    tested = policy.TestedOffers(
        offers=campaign.offers(rows[held_out.UNIT].to_numpy(), value[:, np.newaxis] * uplift, cost),
        earned=(value * (np.array(treated) - control)).T - cost,
        baseline=value * rows["baseline"].to_numpy(),
        weight=rows[held_out.WEIGHT].to_numpy() if held_out.WEIGHT in stored else np.ones(len(rows)),
        population=population.size,
    ).resembling(population.best_profits)
    metrics, points = policy.compare(tested, list(campaign.costs), np.inf if campaign.limit is None else campaign.limit)
    return Judged(metrics, [each | {"budget": each["budget"] / MICROS} for each in points], len(rows))
