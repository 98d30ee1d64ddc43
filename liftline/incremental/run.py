"""`recs incremental`: rank items by the outcomes that an impression causes.

Its stages are prepare, train and evaluate, with a validity gate after the first and the last. Preparing reads SHOWN
and OUTCOMES once, and makes its later passes over packed events, so neither log needs the ingest stage.
"""

import dataclasses

import pyarrow as pa

from liftline.artifacts.click_log import PROPENSITIES
from liftline.artifacts.record import HELD_OUT, MODEL, PREPARED, REPORT_FILES
from liftline.incremental import checks
from liftline.incremental.evaluation import count_inestimable_items, predict_item_effects, shown_users
from liftline.incremental.inputs import DEFAULT_FLAG, ImpressionLogs, check_options, describe_logs
from liftline.incremental.report import IncrementalReport, build_report
from liftline.incremental.settings import IncrementalSettings
from liftline.pipelines.incremental import PreparedImpressions, evaluate_and_recommend, prepare_impressions
from liftline.pipelines.serving import write_lists
from liftline.recs.attributes import open_attributes
from liftline.recs.ids import write_item_table
from liftline.recs.recommender import ModelFolder
from liftline.recs.serving.lists import ListRequest
from liftline.runtime.job import Job, start_job
from liftline.runtime.result import Result
from liftline.runtime.table_io import TableIO
from liftline.stats.incremental.metrics import clip_to_possible
from liftline.stats.incremental.panel import DesignFindings

ITEMS = "items"
OUTPUTS = (*REPORT_FILES, "curve.csv", PROPENSITIES, ITEMS, PREPARED, MODEL, HELD_OUT, "lists")


def run(options: IncrementalSettings) -> Result:
    """Estimate what impressions cause, train a model of it, and list the items that gain most from being shown."""
    with start_job("recs incremental", options.out, options, OUTPUTS) as job:
        findings = run_stages(job, options)
        job.write_report(build_report(findings, job.record))
    return Result(options.out)


def run_stages(job: Job, options: IncrementalSettings) -> IncrementalReport:
    """Do all of `recs incremental` but its report, and return what goes into that."""
    logged = bool(options.propensity)
    logs = open_logs(job.tables, options)
    if users := logs.eligible_users:  # both Beam jobs read them
        users = dataclasses.replace(users, table=job.ingest(users.table, [users.column]))
        logs = dataclasses.replace(logs, eligible_users=users)

    prepared = prepare_impressions(job.engine, logs, job.path(PREPARED))
    check_prepared(prepared, logs)
    packed = prepared.packed
    job.record.rows |= packed.counts

    design = job.train(job.path(PREPARED), DesignFindings)

    # Most logged candidates were shown, so those left unbought are the poor ones, by more than a model can tell.
    request = ListRequest(job.path(MODEL), options.k, include_seen=logged)
    lists = write_lists(request, job.path("lists"), users)
    evaluation, list_counts = evaluate_and_recommend(
        job.engine, job.path(PREPARED), job.path(HELD_OUT), job.path(MODEL), options.k, lists
    )
    evidence = checks.Evidence(checks.combine_metrics(evaluation.metrics, design.panel), logged, design.assignment)
    checks.check_comparability(evidence)
    checks.check_placebo(evidence)
    job.record.rows |= list_counts | ({"item_periods_off_sale": design.off_sale} if design.off_sale else {})

    published, impressions = ModelFolder(job.path(MODEL)), packed.item_impressions
    items = predict_item_effects(published, shown_users(ModelFolder(job.path(HELD_OUT))), impressions)
    shares = pa.array(impressions / packed.counts["eligible_users"])
    write_item_table(job.path(ITEMS), items, largest_first="uplift")
    propensities = items.select(["item", "shown"]).append_column("propensity", shares)
    write_item_table(job.path(PROPENSITIES), propensities, largest_first="shown")
    logged_users = published.card.users - packed.counts.get("cold_users", 0)
    job.record.rows |= count_inestimable_items(published, impressions, logged_users, packed.counts["items_only_bought"])

    k = min(options.k, published.card.items)
    metrics = clip_to_possible(checks.widen_for_bias(evidence.metrics), k)
    return IncrementalReport(
        metrics, evaluation.curves, items, job.record.rows, k, logs.occasions, logged, packed.by_day, design.assignment
    )


def open_logs(tables: TableIO, options: IncrementalSettings) -> ImpressionLogs:
    """Open the command's tables, and settle how to read them."""
    check_options(options)
    shown = tables.open(options.shown, "shown", columns=[DEFAULT_FLAG])
    outcomes = tables.open(options.outcomes, "outcomes")
    users = None if options.users is None else tables.open(options.users, "users")
    logs = describe_logs(shown, outcomes, users, options)
    return dataclasses.replace(logs, attributes=open_attributes(tables, options, options.user, options.item))


def check_prepared(prepared: PreparedImpressions, logs: ImpressionLogs) -> None:
    """Put the prepared logs to the gates that come before training."""
    checks.check_outcome_rows(prepared.non_outcomes)
    shown_time, outcome_time = logs.shown.columns.unnamed_time, logs.outcomes.columns.unnamed_time
    if prepared.earlier_purchases and shown_time and outcome_time:
        checks.check_event_order(prepared.earlier_purchases, shown_time.name, outcome_time.name)
    checks.check_pair_counts(prepared.packed.counts, logs.occasions, logged=bool(logs.shown.columns.propensity))
