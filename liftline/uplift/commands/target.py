"""`uplift target`: choose whom to treat within a budget, and estimate what that earns."""

import dataclasses

import pandas as pd

from liftline import progress, storage
from liftline.artifacts import csv_tables
from liftline.artifacts.record import REPORT_FILES
from liftline.errors import UsageError
from liftline.ingest.preview import IdList, Preview
from liftline.ingest.table import Table
from liftline.runtime.job import Job, start_job
from liftline.runtime.result import Result
from liftline.stats.common.drift import DataProfile
from liftline.uplift.commands.score import apply_drift_gates, open_scoring_inputs, record_scoring, row_identity
from liftline.uplift.targeting.campaign import parse_campaign
from liftline.uplift.targeting.held_out_sample import HeldOutTable
from liftline.uplift.targeting.offers import EXPECTED_EFFECT
from liftline.uplift.targeting.own_policy import validate_compared
from liftline.uplift.targeting.report import PROFIT_CURVES, CampaignSummary, build_report
from liftline.uplift.targeting.settings import TargetSettings

TARGETS = "targets"
ASSIGNMENTS = "assignments"
TARGETS_CSV = "targets.csv"
OUTPUTS = (*REPORT_FILES, TARGETS, ASSIGNMENTS, TARGETS_CSV, PROFIT_CURVES)
OUTPUT_COLUMNS = ("arm", "cost", "expected_gain", "propensity", "offered")  # which the user's own must not be named


def target(options: TargetSettings) -> Result:
    """Run the command, and publish the list if the scored rows pass the drift gates."""
    with start_job("uplift target", options.out, options, OUTPUTS) as job:
        profile = target_stages(job, options)
        apply_drift_gates(job, options, profile)
    return Result(options.out)


def target_stages(job: Job, options: TargetSettings) -> DataProfile | None:
    """Run the command's stages in `job`, and return the profile of the scored rows, for the caller's gates."""
    # Open the inputs. The table is read in one pass, so it is parsed on the way and needs no typed copy.
    model, card, table = open_scoring_inputs(job, options)
    campaign = parse_campaign(options, card, model)
    table = table.with_types(numbers=campaign.columns)
    taken = [*OUTPUT_COLUMNS, *map(EXPECTED_EFFECT.format, card.guardrails)]
    identity = row_identity(table, card, options.id, options.keep, taken)
    Preview.from_table(table, campaign.columns)  # a wrong column stops the command before Beam and TensorFlow load
    held_out = HeldOutTable.from_model(model, [*campaign.columns, *filter(None, [options.compare])])
    if options.compare:
        validate_compared(options.compare, card, held_out)
    suppress = None
    if options.suppress is not None:
        if identity.id is None:
            raise UsageError("--suppress needs an id column. Name it with --id.")
        suppression_table = job.tables.open(options.suppress, "suppress", columns=[identity.id])
        # Taking a header for an id bars nobody, while taking an id for a header would contact her.
        suppress = IdList.from_table(suppression_table, [identity.id], is_id=lambda _: True)

    # Score, allocate and evaluate.
    with progress.stage("target"):
        from liftline.pipelines.targeting import TargetingInputs, target_units

        inputs = TargetingInputs(model, card, table, identity, suppress, held_out, options.compare)
        result = target_units(job.engine, inputs, campaign, job.path(TARGETS), job.path(ASSIGNMENTS))
    if options.csv:
        _copy_to_csv(job.path(TARGETS), job.path(TARGETS_CSV))

    # Report.
    summary = CampaignSummary.from_results(campaign, card, result.totals, result.evaluation, result.composition)
    record_scoring(job, result.scoring)
    job.record.rows |= result.counts | summary.counts
    job.write_report(build_report(summary, job.record))

    profile = result.scoring.profile
    if profile and result.evaluation:
        return dataclasses.replace(profile, rescaled_amounts=result.evaluation.rescaled_columns)
    return profile


def _copy_to_csv(parquet_folder: str, path: str) -> None:
    """Write the rows of a folder of Parquet files as one CSV file, a batch at a time."""
    table = Table.from_path(parquet_folder)
    names = table.header()
    with storage.create(path) as file:
        file.write(csv_tables.to_csv(pd.DataFrame(columns=names)).encode())
        for batch in table.batches(names):
            frame = batch.select(names).to_pandas(types_mapper=pd.ArrowDtype)
            file.write(csv_tables.to_csv(frame, header=False).encode())
