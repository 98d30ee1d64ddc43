"""The second job of `uplift target`: spend the budget, and write who gets what."""

from collections.abc import Callable

import apache_beam as beam
import numpy as np
import pyarrow as pa

from liftline.pipelines.engine import Engine
from liftline.transforms.allocate import Allocate, Allocated
from liftline.transforms.identity import Identity
from liftline.transforms.offers import OWN, Campaign
from liftline.transforms.read import read_again
from liftline.transforms.sample import Sample
from liftline.transforms.sums import Summarise
from liftline.transforms.table import Table
from liftline.transforms.write import WriteParquet

TARGETS, ASSIGNMENTS = "targets", "assignments"


def run(
    engine: Engine,
    offers: Table,
    steps: Sample,
    campaign: Campaign,
    identity: Identity,
    control: str,
    path_of: Callable[[str], str],
) -> dict[tuple[str, str], float]:
    """Write the lists to the folders that `path_of` names. Returns totals by (metric, arm)."""
    arms = pa.array([*campaign.costs, control])

    def own(chosen: Allocated) -> dict[str, pa.Array]:
        return {name: chosen.rows[OWN.format(name)] for name in identity.names}

    def targets(chosen: Allocated) -> pa.RecordBatch:
        columns = own(chosen) | {"arm": arms.take(chosen.arm), "cost": chosen.cost, "expected_gain": chosen.gain}
        return pa.record_batch(columns).filter(chosen.treated)

    def assignments(chosen: Allocated) -> pa.RecordBatch:
        propensity = np.where(chosen.treated, 1 - campaign.holdback, campaign.holdback)
        received = arms.take(np.where(chosen.treated, chosen.arm, len(arms) - 1))
        offered = {"offered": arms.take(chosen.arm)} if len(campaign.costs) > 1 else {}
        return pa.record_batch(own(chosen) | {"arm": received, "propensity": propensity} | offered)

    def totals(chosen: Allocated) -> dict[tuple[str, str], float]:
        figures = {"treated": chosen.treated, "held_back": ~chosen.treated}
        figures |= {"spend": chosen.cost * chosen.treated, "expected_gain": chosen.gain * chosen.treated}
        return {
            (name, arm): float(column[chosen.arm == number].sum())
            for name, column in figures.items()
            for number, arm in enumerate(campaign.costs)
        }

    folders = {name: path_of(name) for name in (TARGETS, ASSIGNMENTS)}

    def build(job: beam.Pipeline) -> beam.PCollection:
        chosen = read_again(job, offers, offers.header(), 3) | Allocate(campaign, steps)
        outputs = {TARGETS: beam.Map(targets)}
        if campaign.holdback:
            outputs[ASSIGNMENTS] = beam.Map(assignments)
        for name, rows in outputs.items():
            _ = chosen | f"Rows of {name}" >> rows | f"Write {name}" >> WriteParquet(folders[name])
        return chosen | Summarise(totals)

    return engine.run(build)
