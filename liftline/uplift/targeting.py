"""`uplift target`."""

import dataclasses
import math
import zlib

import pandas as pd

from liftline import storage, tables
from liftline.errors import UsageError, listed, suggestion
from liftline.folder import run_of
from liftline.job import HELD_OUT, SUMMARY, Job
from liftline.report import target_page
from liftline.report.target_page import Plan
from liftline.result import Result
from liftline.schemas.prepared import ModelCard
from liftline.stats.drift import Profile
from liftline.transforms.formats.names import fold
from liftline.transforms.tables.id_list import IdList
from liftline.transforms.tables.piece import Piece
from liftline.transforms.tables.preview import Preview
from liftline.transforms.tables.table import Table
from liftline.transforms.targeting.allocate import ASSIGNMENTS, TARGETS
from liftline.transforms.targeting.offers import LARGEST_COST, Amount, Campaign
from liftline.transforms.uplift import held_out
from liftline.uplift import settings
from liftline.uplift.scoring import identity_of, note_scored, open_rows

OUTPUTS = (*SUMMARY, TARGETS, ASSIGNMENTS, "targets.csv", "profit.csv")
OWN_COLUMNS = ("arm", "cost", "expected_gain", "propensity", "offered")


def target(options: settings.Target) -> Result:
    job = Job("uplift target", options.out, options)
    with job.writing(OUTPUTS):
        target_in(job, options)
    return Result(options.out)


def target_in(job: Job, options: settings.Target, watched: bool = False) -> Profile | None:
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
            job.engine, inputs, campaign, {name: job.path(name) for name in (TARGETS, ASSIGNMENTS)}, watched
        )
    note_scored(job, found.scored)
    if options.csv:
        _write_csv(job)
    plan = Plan(campaign.budget, campaign.count, card.outcome, card.observational, list(campaign.costs), found.totals)
    job.record.rows |= found.rows | {name: round(plan.total(name)) for name in ("treated", "held_back")}
    rows = job.record.rows
    rows["randomised"] = rows["treated"] + rows["held_back"] if campaign.holdback else 0
    if tested and (judged := found.judged):
        job.record.rows["test"], stored = judged.rows, {fold(name) for name in tested.header()}
        averaged = [name for name in campaign.columns if fold(held_out.COLUMN.format(name)) not in stored]
        plan = dataclasses.replace(plan, metrics=plan.metrics + judged.metrics, curves=judged.curves, averaged=averaged)
    _summarise(job, plan)
    return found.scored.profile


def _summarise(job: Job, plan: Plan) -> None:
    answer = target_page.verdict(plan, job.record.rows)
    job.summarise(answer, plan.metrics, plan.curves, "profit.csv")
    job.write("report.html", target_page.render(answer, plan, job.record))


def campaign_of(options: settings.Target, card: ModelCard, model: str) -> Campaign:
    if options.budget is not None and options.count is not None:
        raise UsageError("Give --budget or --count, not both.")
    if not options.cost and options.count is None:
        raise UsageError("Missing --cost: one for all arms, such as 0.5, or ARM=X for each. Say 0 if they are free.")
    arms = card.labels[1:]
    given: dict[str | None, Amount] = {}
    for each in options.cost or ["0"]:
        name, equals, amount = each.rpartition("=")
        arm = next((arm for arm in arms if fold(arm) == fold(name)), None) if equals else None
        if equals and arm is None:
            raise UsageError(f"--cost names no arm {name!r}.{suggestion(name, arms)} The arms are {listed(arms)}.")
        if arm in given or (not equals and given and amount.isdigit()):
            raise UsageError(
                f"--cost {','.join(options.cost)} is ambiguous. Write numbers like 1200.5, give each arm one cost, "
                "and put a cost for all other arms first."
            )
        given[arm] = _amount(amount, "--cost", 0)
    costs = {arm: given[arm if arm in given else None] for arm in arms if arm in given or None in given}
    if missing := [arm for arm in arms if arm not in costs and fold(arm) not in map(fold, options.leave_out)]:
        raise UsageError(f"There is no --cost for {listed(missing)}. Give one, or name the arm in --leave-out.")
    if strays := [arm for arm in options.leave_out if fold(arm) not in map(fold, arms)]:
        raise UsageError(f"--leave-out names no arm {listed(strays)}. The arms are {listed(arms)}.")
    offered = {arm: costs[arm] for arm in arms if fold(arm) not in map(fold, options.leave_out)}
    if not offered:
        raise UsageError("--leave-out leaves no arm to offer.")
    # Another model holds other units back, so that nobody is left out for ever.
    seed = zlib.crc32(storage.read(storage.join(model, "variables", "variables.index")), options.seed)
    value = _amount(options.value, "--value", -LARGEST_COST)
    return Campaign(value, offered, options.budget, options.count, options.holdback, seed)


def _amount(text: str, option: str, least: float) -> Amount:
    try:
        number = float(text)
    except ValueError:
        return text.strip()
    if not (math.isfinite(number) and least <= number <= LARGEST_COST):
        raise UsageError(f"{option} cannot be {text}. Give a number from {least:g} to {LARGEST_COST:g}, or a column.")
    return number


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
