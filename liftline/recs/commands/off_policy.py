"""`recs evaluate --log`: estimate what a run's lists, other lists or a table of probabilities would have earned."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from liftline import progress, storage
from liftline.artifacts import click_files
from liftline.artifacts.click_files import OTHER_LISTS, RecsModelCard
from liftline.artifacts.click_log import ClickFilter
from liftline.artifacts.publishing import RECORD
from liftline.artifacts.record import MODEL, PREPARED, REPORT_FILES, RunRecord, read_record
from liftline.errors import CheckFailed, UsageError
from liftline.ingest.formats.names import normalize_column_name
from liftline.ingest.preview import Preview
from liftline.ingest.table import Table
from liftline.pipelines.off_policy import evaluate_policy, sum_log, survey_policy
from liftline.recs.evaluate_settings import RecsEvaluateSettings
from liftline.recs.non_clicks import SHOWN_NAMES, advise_labels
from liftline.recs.off_policy.checks import check_policy
from liftline.recs.off_policy.log import BanditLog, LogProfile
from liftline.recs.off_policy.policies import GIVEN_POLICY, Policy, PolicySurvey, PolicyTable
from liftline.recs.off_policy.report import build_report
from liftline.runtime.job import start_job
from liftline.runtime.result import Result
from liftline.stats.ranking.interactions import LAST

USER_NAMES = tuple(name + suffix for name in ("user", "visitor", "customer", "member") for suffix in ("", "_id"))
ITEM_NAMES, EVENT_NAMES = ("item", "item_id"), ("event", "event_type", "event_name", "action", "type")
POSITION_LIKE_NAMES = ("slot", "rank", "pos")


def evaluate_off_policy(options: RecsEvaluateSettings) -> Result:
    """Evaluate each policy that the options give on their log, beside the policy that made it."""
    if options.test is not None or options.liked:
        raise UsageError("--log is a test of its own, so leave out --test and --liked.")
    if options.clicked and options.reward:
        raise UsageError("--clicked and --reward both say what a row of --log earned. Give one of them.")
    if options.context and options.policy is None:
        raise UsageError("--context names columns of --policy. Give that too, or leave it out.")
    model, card = _find_model(options)
    if model is None and options.lists is None and options.policy is None:
        raise UsageError("There is no policy to evaluate on --log. Give a trained run, --lists or --policy.")
    if options.time and not (model and card and card.time):
        raise UsageError("--time leaves out the rows that a run has seen, so it needs one that `recs run --time` made.")

    with start_job("recs evaluate", options.out, options, REPORT_FILES) as job:
        job.beam_jobs = ("count", "evaluate")
        log = _describe_log(job.tables.open(options.log, "log"), options, card)
        if model and card and options.run:
            job.open_model(options.run)
            log = _after_training(log, model, card, options.time)
        tables = {}
        if options.lists is not None:
            tables[OTHER_LISTS] = _describe_lists(job.tables.open(options.lists, "lists", columns=["rank"]), log)
            _refuse_lists_of_the_log(options, log)
        if options.policy is not None:
            table = job.tables.open(options.policy, "policy", columns=["probability"])
            tables[GIVEN_POLICY] = _describe_policy(table, log, options.context)
        if log.user is None and (model or any(table.user for table in tables.values())):
            raise UsageError("The policy depends on the user. Name the column of users in --log with --user.")
        log = dataclasses.replace(log, table=job.ingest(log.table, [*log.columns, *options.context]))

        with progress.stage("count"):
            sums, *surveys = job.engine.run_together(sum_log(log), *map(survey_policy, tables.values()))
        profile = LogProfile.from_sums(sums, log)
        placing = options.k, profile, options.first_position
        policies: dict[Policy, PolicySurvey | None] = {Policy.from_model(model, *placing): None} if model else {}
        for (name, policy_table), survey in zip(tables.items(), surveys, strict=True):
            if survey is None:
                raise policy_table.table.no_rows
            policies[Policy.from_table(name, policy_table, survey.positions, *placing)] = survey
        with progress.stage("evaluate"):
            parts = (evaluate_policy(log, profile, *policy, job.engine.work) for policy in policies.items())
            totals = job.engine.run_together(*parts)

        results = [check_policy(*evaluated, log, options.accept) for evaluated in zip(policies, totals, strict=True)]
        job.record.rows |= {"read": profile.read, "not_after_training": profile.read - profile.rows}
        job.record.rows |= {f"{result.policy.name}_impressions": result.estimates.rows for result in results}
        job.write_report(build_report(results, log, profile, job.record))
    return Result(options.out)


def read_run(run: str, out: str) -> RunRecord:
    """Return the record of a run that `recs evaluate` can judge, and whose folder its results would not replace."""
    record = read_record(run, "recs")
    if storage.resolved(storage.absolute(out)) == storage.resolved(storage.absolute(run)):
        raise UsageError("--out is the run's own folder, and the results would replace it. Choose another.")
    return record


def _find_model(options: RecsEvaluateSettings) -> tuple[str | None, RecsModelCard | None]:
    """Return the folder of the run's model, if it has one, and the card that names its columns, if there is a run."""
    if options.run is None:
        return None, None
    read_run(options.run, options.out)
    model, prepared = (storage.join(storage.absolute(options.run), name) for name in (MODEL, PREPARED))
    is_trained = storage.exists(model)
    return model if is_trained else None, click_files.read_recs_card(model if is_trained else prepared)


def _find_column(table: Table, *names: str | None) -> str | None:
    """Return the first of `names` that the table has, or None."""
    candidates = [name for name in names if name]
    first = table.column(*candidates)
    return first if normalize_column_name(first) in map(normalize_column_name, table.header(*candidates)) else None


def _describe_log(table: Table, options: RecsEvaluateSettings, card: RecsModelCard | None) -> BanditLog:
    """Settle the log's columns: those that the options name, or else the run's, or else the usual names."""
    clicked = ClickFilter.parse(options.clicked) if options.clicked else None
    if not (clicked or options.reward):
        if not (card and card.clicked):
            raise UsageError("Say what each row of --log earned, with --clicked COL or, for an amount, --reward COL.")
        clicked = card.clicked
    user, item, position = (card.user, card.item, card.position) if card else (None, None, None)
    log = BanditLog(
        table,
        item=options.item or _find_column(table, item, *ITEM_NAMES) or "item",
        propensity=options.propensity or table.column("propensity", "propensity_score"),
        clicked=clicked,
        reward=options.reward,
        position=options.position or _find_column(table, position, "position"),
        user=options.user or _find_column(table, user, *USER_NAMES),
    )
    if len(set(map(normalize_column_name, log.columns))) < len(log.columns):
        raise UsageError("The user, item, position, propensity and reward of --log must be different columns.")
    if not log.position and options.first_position is None and (name := _find_column(table, *POSITION_LIKE_NAMES)):
        raise UsageError(
            f"If {name!r} in --log holds the positions, pass --position {name}. "
            "If each row is the top of its list, pass --first-position 1 instead."
        )
    if (name := _find_column(table, *SHOWN_NAMES)) and name not in log.columns:
        raise UsageError(
            f"By its column {name!r}, --log may have candidates that were held back, which would count as impressions. "
            "Keep only the rows that were shown, and drop that column."
        )
    if clicked and "impressions" not in options.accept and _has_separate_clicks(clicked, card):
        raise CheckFailed(
            f"By its column {clicked.column!r}, --log may have each click as a second row beside its impression, which "
            "would count twice. Give one row for each impression. If it has that already, pass --accept impressions."
        )
    if clicked and not clicked.labels:
        table = table.with_types(numbers=[clicked.column], fix=advise_labels(clicked))
    return dataclasses.replace(log, table=table.with_types(numbers=[log.propensity, log.reward, log.position]))


def _has_separate_clicks(clicked: ClickFilter, card: RecsModelCard | None) -> bool:
    """Return whether a log's clicks may be rows of their own: as the run's were, or else by their column's name."""
    if card and card.exposure and card.clicked == clicked:
        return card.exposure.separate_clicks
    return bool(clicked.labels) and normalize_column_name(clicked.column) in map(normalize_column_name, EVENT_NAMES)


def _after_training(log: BanditLog, model: str, card: RecsModelCard, time: str | None) -> BanditLog:
    """Return the log without its rows up to the model's last click, if both have times."""
    last_clicks = click_files.read_interactions(model, card).columns.get(LAST) if card.time else None
    if card.time is None or last_clicks is None or not (name := time or _find_column(log.table, card.time.name)):
        return log
    feature = Preview.from_table(log.table, [name]).time(name)
    if feature.kind is not card.time.kind:
        raise UsageError(
            f"Only one of {name!r} in --log and the run's {card.time.name!r} holds dates. Make them alike."
        )
    after = float(np.fmax.reduce(last_clicks))
    if not (last_clicks % 1 > 0).any():  # dates without hours, so the run has seen the whole of its last day
        after = float(np.nextafter(after + 1, after))
    table = log.table.with_types(times=[feature])
    return dataclasses.replace(log, table=table, time=feature, after=after)


def _refuse_lists_of_the_log(options: RecsEvaluateSettings, log: BanditLog) -> None:
    """Stop if --lists are in a folder of results, and their model was trained on this very log."""
    if not isinstance(options.lists, str) or log.time or "leak" in options.accept:
        return
    folder, read = storage.absolute(options.lists).rpartition("/lists")[0], set()
    for _ in ("the lists' own folder", "the run that `recs recommend` served"):
        if folder and storage.exists(storage.join(folder, RECORD)):
            record = read_record(folder)
            read |= {file.path for file in record.inputs}
            folder = str(record.settings.get("run") or "").removesuffix(f"/{MODEL}")
    if read & {file.path for file in log.table.files}:
        raise CheckFailed(
            "--lists come from a run that read --log, so they have learned from the rewards that would judge them. "
            "Give a later log. To overrule this, pass --accept leak."
        )


def _describe_lists(table: Table, log: BanditLog) -> PolicyTable:
    """Find the columns of lists, under the log's names or the usual ones."""
    user, rank = _find_column(table, log.user, *USER_NAMES), _find_column(table, "rank", log.position, "position")
    item, rank = table.column(log.item, *ITEM_NAMES), rank or "rank"
    return PolicyTable(table.with_types(numbers=[rank]), item, rank, None, user)


def _describe_policy(table: Table, log: BanditLog, context: Sequence[str]) -> PolicyTable:
    """Find the columns of a table of probabilities, under the log's names or the usual ones."""
    user, position = _find_column(table, log.user, *USER_NAMES), _find_column(table, log.position, "position", "rank")
    item, table = table.column(log.item, *ITEM_NAMES), table.with_types(numbers=[position, "probability"])
    return PolicyTable(table, item, position, "probability", user, tuple(context))
