"""`recs run`, and the commands that do a part of it.

    recs propensities    count                                  report
    recs prepare         count and split                        report
    recs train                              train    evaluate   report
    recs run             count and split    train    evaluate   report

Each reads the log once at most, so none needs the ingest stage. The evaluation's Beam job also writes the lists.
"""

import numpy as np
import pyarrow as pa

from liftline import progress, storage
from liftline.artifacts.click_files import SEARCH, SearchRecord, write_given_propensities
from liftline.artifacts.click_log import LOG_FILE, PROPENSITIES, ClickColumns, ClickFilter
from liftline.artifacts.record import HELD_OUT, MODEL, PREPARED, REPORT_FILES
from liftline.artifacts.serialization import to_json
from liftline.artifacts.vocabulary import Vocabulary
from liftline.config.settings import DEFAULT_CLIP, DEFAULT_ETA, PropensitySettings
from liftline.errors import UsageError, quote_names
from liftline.ingest import values
from liftline.ingest.casts import to_text
from liftline.ingest.features import Feature
from liftline.ingest.table import Table
from liftline.pipelines.recs import count_clicks, prepare_clicks
from liftline.pipelines.serving import write_lists
from liftline.recs.attributes import open_attributes
from liftline.recs.click_counts import ClickCounts, ClickLog, describe_click_log, format_rounded_time, format_time
from liftline.recs.commands.evaluate import evaluate_own_tests
from liftline.recs.ids import read_item_values, write_item_table
from liftline.recs.non_clicks import CLICKS_CHECK, advise_events, refuse_absent_labels, refuse_non_clicks
from liftline.recs.recommender import ModelFolder
from liftline.recs.report import RecsReport, build_report, most_recommended
from liftline.recs.serving.lists import ListRequest
from liftline.recs.settings import ClickLogSettings, RecsPrepareSettings, RecsRunSettings, RecsTrainSettings
from liftline.recs.unbiased import LIKED, describe_sample, write_sample
from liftline.recs.weights import parse_event_weights
from liftline.runtime.job import Job, resume_job, start_job
from liftline.runtime.result import Result
from liftline.runtime.table_io import TableIO
from liftline.stats.ranking.propensities import popularity_propensities

OUTPUTS = (*REPORT_FILES, LOG_FILE, PROPENSITIES, PREPARED, MODEL, HELD_OUT, SEARCH, "lists")
COUNT_OUTPUTS = (PROPENSITIES, LOG_FILE, "report.html")


def run(options: RecsRunSettings) -> Result:
    """Count and split a click log, train a model, evaluate it, and list items for every user."""
    with start_job(
        "recs run", options.out, options, OUTPUTS, follows="recs propensities", same=ClickLogSettings
    ) as job:
        findings = run_stages(job, options)
        job.write_report(build_report(findings, job.record))
    return Result(options.out)


def propensities(options: ClickLogSettings) -> Result:
    """Count a click log, and write each item's propensity."""
    with start_job("recs propensities", options.out, options, COUNT_OUTPUTS) as job:
        log, propensity_table = _open_inputs(job.tables, options)
        with progress.stage("count"):
            counts = count_clicks(job.engine, log)
        _check_clicks(counts, log, options)
        given = _read_given_propensities(propensity_table, options.item, counts)
        job.record.rows |= _write_counts(job.path(), counts, given, options)
        job.write_report(build_report(RecsReport.from_folder(job.path()), job.record))
    return Result(options.out)


def prepare(options: RecsPrepareSettings) -> Result:
    """Count and split a click log, and write the trainer's input for a later `recs train`."""
    with start_job(
        "recs prepare", options.out, options, OUTPUTS, follows="recs propensities", same=ClickLogSettings
    ) as job:
        _prepare_stages(job, options)
        job.write_report(build_report(RecsReport.from_folder(job.path()), job.record))
    return Result(options.out)


def train(options: RecsTrainSettings) -> Result:
    """Finish a prepared run. The propensities are written anew, since it may be given another eta or clip."""
    with resume_job("recs train", options.run, options, OUTPUTS, kept=(PREPARED,)) as job:
        prepared = ModelFolder(storage.join(job.out, PREPARED))
        options = options.inheriting(vars(prepared.card))
        job.record.settings |= {"eta": options.eta, "clip": options.clip}
        _write_propensities(job.path(), prepared.items, prepared.clickers, prepared.given_propensities, options)
        storage.write(job.path(LOG_FILE), storage.read(storage.join(job.out, LOG_FILE)))
        findings = _train_stages(job, prepared.folder, options)
        job.write_report(build_report(findings, job.record))
    return Result(options.run)


def run_stages(job: Job, options: RecsRunSettings) -> RecsReport:
    """Do all of `recs run` but its report, and return what goes into that."""
    _prepare_stages(job, options)
    return _train_stages(job, job.path(PREPARED), options)


def _prepare_stages(job: Job, options: RecsPrepareSettings) -> None:
    """Count and split the log, and write its statistics, its propensities and the trainer's input."""
    log, propensity_table = _open_inputs(job.tables, options)
    split_at = _parse_split_time(options.split_at, log.columns.time)
    sample = None
    if options.unbiased is not None:
        table = job.tables.open(options.unbiased, "unbiased", columns=[options.liked or LIKED])
        sample = describe_sample(table, options.user, options.item, options.liked, options.clicked)
    attributes = open_attributes(job.tables, options, options.user, options.item)
    prepared = prepare_clicks(job.engine, log, split_at, options, job.path(PREPARED), attributes)
    _check_clicks(prepared.counts, log, options)

    given = _read_given_propensities(propensity_table, options.item, prepared.counts)
    write_given_propensities(job.path(PREPARED), given)
    job.record.rows |= _write_counts(job.path(), prepared.counts, given, options) | prepared.split_rows
    job.record.rows |= prepared.counts.attribute_rows
    if log.columns.time:
        # A boundary that the user did not give is the time of somebody's click.
        formatter = format_time if options.split_at else format_rounded_time
        job.record.settings["split_at"] = formatter(prepared.boundaries.test, log.columns.time)
    if sample:
        job.record.rows |= write_sample(sample, job.path(PREPARED))
        job.tables.count_rejects()


def _train_stages(job: Job, prepared: str, options: RecsRunSettings | RecsTrainSettings) -> RecsReport:
    """Train on a prepared folder, evaluate the held-out models, and write every user's list."""
    search = job.train(prepared, SearchRecord, options)
    job.write(SEARCH, to_json(search))

    lists = write_lists(ListRequest(job.path(MODEL), options.k), job.path("lists"))
    evaluations, counts = evaluate_own_tests(job.engine, job.path(), prepared, options, lists)
    job.record.rows |= counts

    top_items = most_recommended(job.path(MODEL), options.k)
    return RecsReport.from_folder(job.path(), search=search, evaluations=evaluations, top_items=top_items)


def _open_inputs(tables: TableIO, options: ClickLogSettings) -> tuple[ClickLog, Table | None]:
    """Return the log, and the table of --propensities if there is one."""
    columns = _named_columns(options)
    table = tables.open(options.data, columns=[columns.clicked.column] if columns.clicked else [])
    log = describe_click_log(table, columns, options.time)
    return log, None if options.propensities is None else tables.open(options.propensities, "propensities")


def _named_columns(options: ClickLogSettings) -> ClickColumns:
    """Return the columns that the options name, but for the time, whose kind only the data can tell."""
    if options.event and not options.event_weights:
        raise UsageError("--event needs --event-weights, such as view=1,buy=5.")
    if options.event_weights and not options.event:
        raise UsageError("--event-weights needs --event, the column that holds those labels.")
    if options.position and not options.clicked:
        raise UsageError("--position needs --clicked, and a log that has the rows that were shown and not clicked.")
    if options.repeats and not options.time:
        raise UsageError("--repeats needs --time, to tell a user's later clicks from her earlier ones.")
    return ClickColumns(
        options.user,
        options.item,
        clicked=ClickFilter.parse(options.clicked) if options.clicked else None,
        weight=options.weight,
        event=options.event,
        event_weights=parse_event_weights(options.event_weights),
        position=options.position,
        repeats=options.repeats,
        impressions=bool(options.clicked),
    )


def _parse_split_time(split_at: str | None, time: Feature | None) -> float | None:
    """Return --split-at on the scale of the log's times."""
    if not split_at:
        return None
    if time is None:
        raise UsageError("--split-at needs --time.")
    return values.parse_time(split_at, time, "--split-at")


def _check_clicks(counts: ClickCounts, log: ClickLog, options: ClickLogSettings) -> None:
    """Stop if the wrong rows seem to have been counted as clicks."""
    refuse_absent_labels(log.columns.clicked, counts.rows.label_rows)
    counts.rows.weights.refuse_lost_clicks(log.columns, counts.rows.clicks)
    if CLICKS_CHECK not in options.accept:
        refuse_non_clicks(counts.non_clicks, also=advise_events(counts.non_clicks))


def _read_given_propensities(table: Table | None, item: str, counts: ClickCounts) -> np.ndarray | None:
    """Return the user's own propensity of each item, if she gave any. One that nobody clicked may take the median."""
    if table is None:
        return None
    given = read_item_values(
        table, item, "propensity", counts.items, lambda p: (p > 0) & (p <= 1), "not above 0 and at most 1"
    )
    if (missing := np.isnan(given) & (counts.clickers > 0)).any():
        ids = to_text(counts.items.ids.filter(missing)).to_pylist()
        raise UsageError(f"--propensities has none for the clicked items {quote_names(ids)}. Give one for each.")
    return np.nan_to_num(given, nan=np.nanmedian(given))


def _write_counts(
    folder: str, counts: ClickCounts, given: np.ndarray | None, options: ClickLogSettings
) -> dict[str, int]:
    """Write the propensities and log.json, and return the counts of rows for run.json."""
    statistics = counts.statistics
    _write_propensities(folder, counts.items, counts.clickers, given, options)
    storage.write(storage.join(folder, LOG_FILE), to_json(statistics))
    rows = {
        "read": statistics.rows,
        "rejected": statistics.rejected,
        "repeats": statistics.repeats,
        "pairs": statistics.pairs,
    }
    if options.clicked:
        rows |= {"not_clicked": statistics.not_clicked, "impressions": statistics.impressions}
    if options.position:
        rows["blank_position"] = statistics.blank_positions
    return rows | statistics.left_out


def _write_propensities(
    folder: str, items: Vocabulary, clickers: np.ndarray, given: np.ndarray | None, options: PropensitySettings
) -> None:
    """Publish each item's propensity: the user's own with any --clip as its floor, or else that of its popularity."""
    if given is None:
        propensity = popularity_propensities(clickers, *options.eta_and_clip(DEFAULT_ETA, DEFAULT_CLIP))
    else:
        propensity = np.maximum(given, options.clip or 0)
    table = pa.table({"item": items.ids, "clickers": clickers, "propensity": propensity})
    write_item_table(storage.join(folder, PROPENSITIES), table, largest_first="clickers")
