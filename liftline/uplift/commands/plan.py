"""`uplift plan`: the size of the next trial."""

import math

from liftline import progress, storage
from liftline.artifacts.checks import Checks
from liftline.artifacts.prepared import read_model_card
from liftline.artifacts.record import CHECKS_FILE, MODEL, REPORT_FILES, run_of
from liftline.artifacts.serialization import from_json
from liftline.errors import UsageError
from liftline.pipelines.held_out import analyse_held_out
from liftline.runtime.dry_run import DryRunFinished
from liftline.runtime.job import Job, start_job
from liftline.runtime.result import Result
from liftline.stats.common.intervals import Estimate
from liftline.uplift.targeting import planning
from liftline.uplift.targeting.campaign import parse_terms
from liftline.uplift.targeting.held_out_sample import HeldOutTable
from liftline.uplift.targeting.plan_report import build_report
from liftline.uplift.targeting.settings import PlanSettings


def plan(options: PlanSettings) -> Result:
    """Size a trial from an earlier run, or from a base rate."""
    planning.validate(options)
    with start_job("uplift plan", options.out, options, REPORT_FILES) as job:
        sizes = _plan_from_run(job, options.run, options) if options.run else planning.plan_from_assumptions(options)
        if options.dry_run:
            raise DryRunFinished(["Note: no Beam job is needed, since there are no held-out rows to read."])
        job.write_report(build_report(sizes, options, job.record))
    return Result(options.out)


def _plan_from_run(job: Job, given: str, options: PlanSettings) -> planning.TrialPlan:
    run = run_of(job.open_model(given))
    if not storage.exists(path := storage.join(run, CHECKS_FILE)):
        raise UsageError(f"{given} has no {CHECKS_FILE}. Give the folder of `uplift run` or `uplift check`.")
    checks = from_json(Checks, storage.read(path), path)
    checks.raise_if_stopped(" So the run is no basis for a plan. Give a --base-rate instead.")

    effects = dict.fromkeys(checks.trial.arms, Estimate(math.nan))
    overall = Result(run).metrics.query("slice == 'all'")
    means = {row["arm"]: row["value"] for row in overall.query("metric == 'mean_outcome'").to_dict("records")}
    for row in overall.query("metric == 'effect'").to_dict("records"):
        effects[row["arm"]] = Estimate(row["value"], degrees=math.inf).with_margins(
            row["value"] - row["low"], row["high"] - row["value"]
        )
    is_given = any(option is not None for option in (options.effect, options.lift, options.units))
    if not is_given and any(math.isnan(effect.value) for effect in effects.values()):
        raise UsageError("The run has measured no effect. Give the --effect or the --lift to detect.")

    model, targeting = storage.join(run, MODEL), None
    if storage.exists(model):
        card = read_model_card(model)
        campaign = parse_terms(card, options.value or "1", options.cost, (), None)
        if held_out := HeldOutTable.from_model(model, campaign.columns):
            held_out.require(campaign.columns, "--value or --cost")
            terms = (
                card.labels,
                campaign,
                None if options.cost else options.top_share,
                checks.rows_a_unit,
                options.alpha,
            )
            with progress.stage("plan"):
                targeting = analyse_held_out(job.engine, held_out, planning.measure_targeting, *terms)
    return planning.plan_from_run(options, checks, effects, means, targeting)
