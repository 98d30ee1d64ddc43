"""`uplift target`."""

import dataclasses
import math
import zlib

import pandas as pd

from liftline import storage, tables
from liftline.errors import UsageError, listed, suggestion
from liftline.job import HELD_OUT, SUMMARY, Job
from liftline.pipelines import uplift_policy, uplift_target
from liftline.pipelines.uplift_target import ASSIGNMENTS, TARGETS
from liftline.prepared import ModelCard
from liftline.report import target_page
from liftline.report.target_page import Plan
from liftline.result import Result
from liftline.stats.intervals import Estimate, Metric
from liftline.transforms import held_out
from liftline.transforms.id_list import IdList
from liftline.transforms.model_card import read_card
from liftline.transforms.offers import LARGEST_COST, Amount, Campaign
from liftline.transforms.preview import Preview
from liftline.transforms.table import Piece, Table, fold
from liftline.uplift import settings
from liftline.uplift.scoring import identity_of


def target(options: settings.Target) -> Result:
    job = Job("uplift target", options.out, options)
    model = job.model_of(options.run)
    card = read_card(model)
    campaign = _campaign(options, card, model)
    with job.writing([*SUMMARY, TARGETS, ASSIGNMENTS, "targets.csv", "profit.csv"]):
        table = job.table(options.data)
        identity = identity_of(
            table, card, options.id, options.keep, ("arm", "cost", "expected_gain", "propensity", "offered")
        )
        Preview.of(table, campaign.columns)
        suppress = None
        if options.suppress is not None:
            if identity.id is None:
                raise UsageError("--suppress needs an id column. Name it with --id.")
            # Taking a header for an id bars nobody, while taking an id for a header would contact her.
            suppress = IdList.of(job.table(options.suppress, "suppress"), [identity.id], is_id=lambda _: True)
        with job.stage("score"):
            from liftline.pipelines import uplift_offers

            offered = uplift_offers.run(job.engine, table, model, campaign, identity, suppress, job.scratch("offers"))
        assert offered.rows and offered.steps and offered.best_profits and offered.amounts is not None
        job.record.rows, job.record.unseen = offered.rows, {name: n for name, n in (offered.unseen or {}).items() if n}
        if suppress and not offered.rows["suppressed"]:
            raise UsageError(
                f"No id in {suppress.table.files[0].name} is among the {identity.id!r} of DATA. "
                "Spell them alike or, if nobody needs suppressing, leave out --suppress."
            )
        if not offered.rows["eligible"]:
            raise UsageError("Every unit is suppressed, so there is nobody to target.")
        with job.stage("allocate", 3 * offered.rows["eligible"]):
            offers = Table.at(job.scratch("offers"))
            totals = uplift_target.run(job.engine, offers, offered.steps, campaign, identity, card.labels[0], job.path)
        if options.csv:
            _write_csv(job)
        metrics = [Metric(name, Estimate(total), arm) for (name, arm), total in totals.items()]
        plan = Plan(campaign.budget, campaign.count, card.outcome, card.observational, list(campaign.costs), metrics)
        job.record.rows |= {name: round(plan.total(name)) for name in ("treated", "held_back")}
        population = uplift_policy.Population(
            size=offered.rows["eligible"] * (1 - campaign.holdback),
            means={name: moments.mean for name, moments in offered.amounts.items()},
            best_profits=offered.best_profits.rows()["profit"].to_numpy(),
        )
        _summarise(job, _judged(job, plan, model, card, campaign, population))
    return Result(options.out)


def _judged(
    job: Job, plan: Plan, model: str, card: ModelCard, campaign: Campaign, population: uplift_policy.Population
) -> Plan:
    """A model that was moved out of its run has no held-out rows to be judged on."""
    folder = storage.join(model.removesuffix("/model"), HELD_OUT)
    if not storage.exists(folder):
        return plan
    rows = Table.at(folder)
    with job.stage("evaluate"):
        metrics, curves, tested = uplift_policy.run(job.engine, rows, card.labels, campaign, population)
    job.record.rows["test"], stored = tested, {fold(name) for name in rows.header()}
    averaged = [name for name in campaign.columns if fold(held_out.COLUMN.format(name)) not in stored]
    return dataclasses.replace(plan, metrics=plan.metrics + metrics, curves=curves, averaged=averaged)


def _summarise(job: Job, plan: Plan) -> None:
    answer = target_page.verdict(plan, job.record.rows)
    job.record.verdict = "\n".join(answer)
    job.write("metrics.csv", tables.to_csv(tables.metrics_frame(plan.metrics)))
    if plan.curves:
        job.write("profit.csv", tables.to_csv(tables.curve_frame(plan.curves)))
    job.write("report.html", target_page.render(answer, plan, job.record))


def _campaign(options: settings.Target, card: ModelCard, model: str) -> Campaign:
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
