"""From scored rows to one offer for each unit that may be treated."""

import dataclasses

import apache_beam as beam
import numpy as np
import pyarrow as pa

from liftline.errors import UsageError
from liftline.stats.moments import Moments
from liftline.transforms.columns import values
from liftline.transforms.sample import Sample
from liftline.transforms.spill import Regroup
from liftline.transforms.sums import Summary, total
from liftline.transforms.tables.id_list import IdList
from liftline.transforms.targeting.allocate import SAMPLED_STEPS, sampled_steps
from liftline.transforms.targeting.offers import Campaign, Eligible, offer_rows, suppressing_rows
from liftline.transforms.targeting.suppression import stop_if_foreign
from liftline.transforms.uplift.identity import Identity
from liftline.transforms.uplift.score import Scored


@dataclasses.dataclass(frozen=True)
class Offered(Summary):
    rows: dict[str, int] = dataclasses.field(default_factory=dict)
    steps: Sample | None = None
    best_profits: Sample | None = None
    kinds: np.ndarray | None = None  # see `Eligible`
    amounts: dict[str, Moments] = dataclasses.field(default_factory=dict)  # of the campaign's columns


def make_offers(
    scored: beam.PCollection, campaign: Campaign, identity: Identity, suppress: IdList | None, regroup: Regroup
) -> tuple[beam.PCollection, beam.PCollection]:
    """Batches of `offer_rows`, without repeats and the suppressed, and one `Offered`."""

    def of_scores(scored: Scored) -> Offered:
        return Offered(amounts={name: Moments.of(values.numbers(scored.batch, name)) for name in campaign.columns})

    def of_units(kept: Eligible) -> Offered:
        offers = campaign.offers_in(kept.rows)
        best = Sample.of({"profit": offers.profit.max(axis=1)}, offers.keys, SAMPLED_STEPS).trimmed()
        return Offered(kept.counts, sampled_steps(offers), best, kept.kinds)

    def checked(offered: Offered) -> Offered:
        # Matches by a prefix alone may be chance, in a list of another system's ids.
        if suppress and offered.rows["suppressed"] == offered.rows["suppressed_by_prefix"]:
            raise UsageError(
                f"No id in {suppress.table.files[0].name} is among the {identity.id!r} of DATA. "
                "Spell them alike or, if nobody needs suppressing, leave out --suppress."
            )
        if suppress and offered.kinds is not None:
            of_ids, of_unmatched = offered.kinds
            stop_if_foreign(of_ids, of_unmatched, suppress.table.files[0].name, str(identity.id))
        if not offered.rows["eligible"]:
            raise UsageError("Every unit is suppressed, so there is nobody to target.")
        return offered

    def offers_of(scored: Scored) -> pa.RecordBatch:
        return offer_rows(scored.batch, scored.scores, campaign, identity, suppressing=suppress is not None)

    rows = [scored | "Offers" >> beam.Map(offers_of)]
    if suppress:
        ids = suppress.read(scored.pipeline, "suppressed")
        rows.append(ids | beam.Map(suppressing_rows, suppress.column, campaign, identity))
    units = tuple(rows) | regroup | "Eligible" >> beam.Map(Eligible.of, campaign, identity)
    eligible = units | "Eligible rows" >> beam.Map(lambda each: each.rows)
    return eligible, total(scored | beam.Map(of_scores), units | beam.Map(of_units)) | beam.Map(checked)
