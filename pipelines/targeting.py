"""The Beam job of `uplift target`.

    user's table -> ScoreUplift -> MakeOffers -> offer rows on disk -> AllocateBudget -> targets/, assignments/
                                       |
    held-out rows ---------------------+-------> EvaluatePolicy

The user's table is read and scored once. The allocation's passes read the offer rows, which are few and typed columns.
"""

import dataclasses

import apache_beam as beam

from liftline import storage
from liftline.artifacts.prepared import ModelCard
from liftline.ingest.preview import IdList
from liftline.ingest.table import Table
from liftline.pipelines.scoring import summarise_scores
from liftline.runtime.engine import Engine
from liftline.stats.common.intervals import Estimate, Metric
from liftline.transforms.combiners import Summarise
from liftline.transforms.io import ReadTable, WriteParquet, read_back
from liftline.transforms.spill import GroupByKeyRange
from liftline.transforms.uplift.scoring import ScoreUplift
from liftline.transforms.uplift.targeting import AllocateBudget, AllocateWithinLimits, EvaluatePolicy, MakeOffers
from liftline.uplift.scores import RowIdentity, ScoringSummary
from liftline.uplift.targeting.campaign import Campaign
from liftline.uplift.targeting.composition import Composition, describe_list, sample_arms, sample_features
from liftline.uplift.targeting.evaluation import PolicyEvaluation
from liftline.uplift.targeting.held_out_sample import HeldOutTable
from liftline.uplift.targeting.offers import AllocatedUnits, OfferSummary


@dataclasses.dataclass(frozen=True)
class TargetingInputs:
    """What the job reads."""

    model: str  # its folder
    card: ModelCard
    table: Table  # the units to choose from
    identity: RowIdentity
    suppress: IdList | None
    held_out: HeldOutTable | None  # the test rows of the model's run
    compare: str | None = None  # their column with the user's own policy


@dataclasses.dataclass(frozen=True)
class TargetingResult:
    """What the job reports back."""

    scoring: ScoringSummary
    counts: dict[str, int]  # of the rows that were read, repeated, suppressed and eligible
    totals: list[Metric]  # of the list, by arm
    composition: Composition
    evaluation: PolicyEvaluation | None  # only with held-out rows


def target_units(
    engine: Engine, inputs: TargetingInputs, campaign: Campaign, targets_folder: str, assignments_folder: str
) -> TargetingResult:
    """Score the units, spend the budget, write who gets what, and evaluate that policy.

    The assignments are written only if the campaign has a holdback.
    """
    card, identity = inputs.card, inputs.identity
    columns = [*identity.copied, *campaign.columns, *(feature.name for feature in card.features)]

    def build(pipeline: beam.Pipeline) -> beam.PCollection:
        scored = pipeline | ReadTable(inputs.table, columns) | ScoreUplift(inputs.model)
        group_by_key = GroupByKeyRange(storage.join(engine.work, "units"), inputs.table.bytes)
        offer_rows, summary = scored | MakeOffers(campaign, identity, inputs.suppress, group_by_key)
        written = offer_rows | "Write offers" >> WriteParquet(storage.join(engine.work, "offers"))
        allocate = AllocateWithinLimits if campaign.guardrail_limits else AllocateBudget
        allocated = read_back(written, "offers", allocate.PASSES) | allocate(campaign, summary)

        targets = allocated | "Target rows" >> beam.Map(AllocatedUnits.target_rows, campaign, identity)
        _ = targets | "Write targets" >> WriteParquet(targets_folder)
        if campaign.holdback:
            control = card.labels[0]
            assigned = allocated | "Assignments" >> beam.Map(
                AllocatedUnits.assignment_rows, campaign, identity, control
            )
            _ = assigned | "Write assignments" >> WriteParquet(assignments_folder)

        scoring = summarise_scores(scored, card.features, identity.id)
        features = scored | Summarise(sample_features, card.features, identity.id)
        arms = beam.pvalue.AsSingleton(allocated | Summarise(sample_arms))
        composition = features | "Describe" >> beam.Map(describe_list, arms, card.features, list(campaign.costs))
        results = [scoring, allocated | Summarise(AllocatedUnits.totals, campaign), composition]
        if inputs.held_out:
            results.append(summary | EvaluatePolicy(inputs.held_out, card.labels, campaign, inputs.compare))
        return summary | "Finish" >> beam.Map(_to_result, *map(beam.pvalue.AsSingleton, results))

    return engine.run(build)


def _to_result(
    summary: OfferSummary,
    scoring: ScoringSummary,
    totals: dict[tuple[str, str], float],
    composition: Composition,
    evaluation: PolicyEvaluation | None = None,
) -> TargetingResult:
    metrics = [Metric(name, Estimate(total), arm) for (name, arm), total in totals.items()]
    return TargetingResult(scoring, summary.counts, metrics, composition, evaluation)
