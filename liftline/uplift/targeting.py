"""`uplift target`."""

import dataclasses

import pandas as pd

from liftline import storage, tables
from liftline.errors import UsageError
from liftline.folder import run_of
from liftline.job import HELD_OUT, SUMMARY, Job
from liftline.report import target_page
from liftline.report.target_page import Plan
from liftline.result import Result
from liftline.stats.drift import Profile
from liftline.transforms.tables.id_list import IdList
from liftline.transforms.tables.piece import Piece
from liftline.transforms.tables.preview import Preview
from liftline.transforms.tables.table import Table
from liftline.transforms.targeting.allocate import ASSIGNMENTS, TARGETS
from liftline.uplift import settings
from liftline.uplift.campaign import campaign_of
from liftline.uplift.scoring import apply_gates, identity_of, note_scored, open_rows

OUTPUTS = (*SUMMARY, TARGETS, ASSIGNMENTS, "targets.csv", "profit.csv")
OWN_COLUMNS = ("arm", "cost", "expected_gain", "propensity", "offered")


def target(options: settings.Target) -> Result:
    job = Job("uplift target", options.out, options)
    with job.writing(OUTPUTS):
        apply_gates(job, options, target_in(job, options))
    return Result(options.out)


def target_in(job: Job, options: settings.Target) -> Profile | None:
    model, card, table = open_rows(job, options)
    campaign = campaign_of(options, card, model)
    identity = identity_of(table, card, options.id, options.keep, OWN_COLUMNS)
    Preview.of(table, campaign.columns)
    suppress = None
    if options.suppress is not None:
        if identity.id is None:
            raise UsageError("--suppress needs an id column. Name it with --id.")
        # Taking a header for an id bars nobody, while taking an id for a header would contact her.
        barred = job.table(options.suppress, "suppress", columns=[identity.id])
        suppress = IdList.of(barred, [identity.id], is_id=lambda _: True)
    folder = storage.join(run_of(model), HELD_OUT)
    tested = Table.at(folder) if storage.exists(folder) else None  # a model that was moved out of its run has none
    with job.stage("target"):
        from liftline.pipelines import uplift_target

        inputs = uplift_target.Inputs(model, table, identity, suppress, tested)
        found = uplift_target.run(
            job.engine, inputs, campaign, {name: job.path(name) for name in (TARGETS, ASSIGNMENTS)}
        )
    note_scored(job, found.scored)
    if options.csv:
        _write_csv(job)
    plan = Plan(campaign.budget, campaign.count, card.outcome, card.observational, list(campaign.costs), found.totals)
    job.record.rows |= found.rows | {name: round(plan.total(name)) for name in ("treated", "held_back")}
    rows = job.record.rows
    rows["randomised"] = rows["treated"] + rows["held_back"] if campaign.holdback else 0
    if judged := found.judged:
        job.record.rows["test"], metrics = judged.rows, plan.metrics + judged.metrics
        plan = dataclasses.replace(plan, metrics=metrics, curves=judged.curves, lacking=judged.lacking)
    _summarise(job, plan)
    profile = found.scored.profile
    return dataclasses.replace(profile, rescaled_amounts=judged.rescaled) if profile and judged else profile


def _summarise(job: Job, plan: Plan) -> None:
    answer = target_page.verdict(plan, job.record.rows)
    job.summarise(answer, plan.metrics, plan.curves, "profit.csv")
    job.write("report.html", target_page.render(answer, plan, job.record))


def _write_csv(job: Job) -> None:
    table = Table.at(job.path(TARGETS))
    with storage.create(job.path("targets.csv")) as file:
        names = table.header()
        file.write(tables.to_csv(pd.DataFrame(columns=names)).encode())
        for part in table.files:
            for batch in Piece(part, 0).batches(names):
                file.write(
                    tables.to_csv(batch.select(names).to_pandas(types_mapper=pd.ArrowDtype), header=False).encode()
                )
