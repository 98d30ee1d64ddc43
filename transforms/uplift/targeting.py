"""The PTransforms of `uplift target`: make offers of scored rows, spend the budget on them, and evaluate that policy.

`liftline.uplift.targeting` has what they do to each batch.
"""

import apache_beam as beam

from liftline.ingest.preview import IdList
from liftline.stats.uplift.budget import BudgetCutoff
from liftline.stats.uplift.limits import CoreProblem
from liftline.transforms.combiners import Summarise, sum_collections
from liftline.transforms.io import ReadIds, ReadTable
from liftline.transforms.spill import GroupByKeyRange
from liftline.uplift.scores import RowIdentity
from liftline.uplift.targeting.campaign import Campaign
from liftline.uplift.targeting.evaluation import evaluate_policy
from liftline.uplift.targeting.held_out_sample import HeldOutTable, sample_held_out
from liftline.uplift.targeting.offers import (
    AllocatedUnits,
    Contenders,
    EligibleUnits,
    OfferSummary,
    build_offer_rows,
    build_suppression_rows,
    core_problem,
    spend_histogram,
)


class MakeOffers(beam.PTransform):
    """Turns scored batches into one offer row for each unit that may be treated.

    Args:
        campaign: The values and costs.
        identity: The columns that identify a row.
        suppress: The ids that must not be treated, if any.
        group_by_key: The transform that brings rows with the same key together.
    """

    def __init__(
        self, campaign: Campaign, identity: RowIdentity, suppress: IdList | None, group_by_key: GroupByKeyRange
    ) -> None:
        super().__init__()
        self._campaign = campaign
        self._identity = identity
        self._suppress = suppress
        self._group_by_key = group_by_key

    def expand(self, scored: beam.PCollection) -> tuple[beam.PCollection, beam.PCollection]:
        """Return batches of the eligible units' offer rows, and one `OfferSummary` of them all."""
        campaign, identity, suppress = self._campaign, self._identity, self._suppress
        rows = [scored | "Offer rows" >> beam.Map(build_offer_rows, campaign, identity, suppress is not None)]
        if suppress:
            entries = scored.pipeline | "Read suppression list" >> ReadIds(suppress)
            rows.append(entries | beam.Map(build_suppression_rows, suppress.column, campaign, identity))
        units = tuple(rows) | self._group_by_key | "Eligible" >> beam.Map(EligibleUnits.from_rows, campaign, identity)
        summary = sum_collections(
            scored | "Summarise amounts" >> beam.Map(OfferSummary.from_scores, campaign),
            units | "Summarise units" >> beam.Map(OfferSummary.from_units, campaign),
        )
        suppression_file = suppress.table.files[0].name if suppress else None
        return (
            units | "Eligible rows" >> beam.Map(lambda eligible: eligible.rows),
            summary | "Validate" >> beam.Map(OfferSummary.validated, suppression_file, identity.id),
        )


class AllocateBudget(beam.PTransform):
    """Gives each eligible unit its arm, or none, in three passes over the offer rows.

    Args:
        campaign: The budget and the costs.
        summary: The one `OfferSummary` of the rows.
    """

    PASSES = 3

    def __init__(self, campaign: Campaign, summary: beam.PCollection) -> None:
        super().__init__()
        self._campaign = campaign
        self._summary = summary

    def expand(self, passes: tuple[beam.PCollection, ...]) -> beam.PCollection:
        """Return `AllocatedUnits`, from `PASSES` separate reads of the same rows."""
        campaign, singleton = self._campaign, beam.pvalue.AsSingleton
        for_histogram, for_contenders, for_assignment = passes
        edges = singleton(self._summary | "Bin edges" >> beam.Map(OfferSummary.priority_edges))
        spend = for_histogram | Summarise(spend_histogram, campaign, edges)
        cutoff = singleton(spend | "Cutoff" >> beam.Map(BudgetCutoff.from_histogram, edges, campaign.quantised_limit))
        contenders = for_contenders | Summarise(Contenders.from_rows, campaign, cutoff)
        contender_arms = singleton(contenders | "Fill" >> beam.Map(Contenders.fill_budget))
        return for_assignment | "Assign" >> beam.Map(AllocatedUnits.from_cutoff, campaign, cutoff, contender_arms)


class AllocateWithinLimits(AllocateBudget):
    """Does the same where guardrails have limits too, in two passes."""

    PASSES = 2

    def expand(self, passes: tuple[beam.PCollection, ...]) -> beam.PCollection:
        """Return `AllocatedUnits`, from `PASSES` separate reads of the same rows."""
        campaign, singleton = self._campaign, beam.pvalue.AsSingleton
        for_core, for_assignment = passes
        policies = singleton(self._summary | "Prices" >> beam.Map(OfferSummary.candidate_policies, campaign))
        limits = campaign.resource_limits(campaign.quantised_limit)
        problem = for_core | Summarise(core_problem, campaign, policies)
        allocation = singleton(problem | "Solve" >> beam.Map(CoreProblem.solve, limits))
        return for_assignment | "Assign" >> beam.Map(AllocatedUnits.from_limits, campaign, allocation)


class SampleHeldOut(beam.PTransform):
    """Reads a run's held-out rows, and gives one `HashSample` of them."""

    def __init__(self, held_out: HeldOutTable) -> None:
        super().__init__()
        self._held_out = held_out

    def expand(self, begin: beam.pvalue.PBegin) -> beam.PCollection:
        """Return the sample."""
        columns = self._held_out.columns
        return begin | ReadTable(self._held_out.table, columns) | Summarise(sample_held_out, columns)


class EvaluatePolicy(beam.PTransform):
    """Estimates the campaign's profit on the held-out rows of its model's run.

    Args:
        held_out: Those rows.
        labels: The trial's arms, with the control first.
        campaign: The values, the costs and the limits.
        compare: The column of the user's own policy, if any.
    """

    def __init__(
        self, held_out: HeldOutTable, labels: tuple[str, ...], campaign: Campaign, compare: str | None
    ) -> None:
        super().__init__()
        self._held_out = held_out
        self._arguments = labels, campaign, compare

    def expand(self, summary: beam.PCollection) -> beam.PCollection:
        """Return one `PolicyEvaluation`, from the one `OfferSummary` of the campaign's units."""
        sample = summary.pipeline | SampleHeldOut(self._held_out)
        return sample | "Evaluate" >> beam.Map(evaluate_policy, beam.pvalue.AsSingleton(summary), *self._arguments)
