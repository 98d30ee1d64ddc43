"""Count a log and prepare it: the stages before training."""

import dataclasses

import numpy as np
import pyarrow as pa

from liftline import storage
from liftline.errors import UsageError, listed
from liftline.job import PREPARED, Job
from liftline.pipelines import recs_prepare, recs_propensities
from liftline.pipelines.engine import Build
from liftline.recs import click_tables, settings
from liftline.recs.item_values import by_item
from liftline.schemas import click_files
from liftline.schemas.click_log import ClickColumns, ClickFilter
from liftline.schemas.features import Feature
from liftline.schemas.trial import Split
from liftline.settings import CLIP, ETA, Debiasing
from liftline.stats import clicks as click_stats
from liftline.stored import to_json
from liftline.transforms.columns import values
from liftline.transforms.recs.count_clicks import CountedClicks, rough_time, spelled_time, times
from liftline.transforms.recs.ids import Vocabulary
from liftline.transforms.tables.preview import Preview
from liftline.transforms.tables.table import Table

LOG, PROPENSITIES = "log.json", "propensities"


def count(job: Job, options: settings.Log) -> None:
    """Write the propensities and the statistics of the whole log."""
    columns, counting = open_log(job, options, keeps_pairs=False)
    given = _given_table(job, options)
    with job.stage("count"):
        clicks = job.engine.run(counting)
    _check_rows(clicks, columns, options)
    _write_counts(job, clicks, given, options)


def prepare(job: Job, options: settings.Prepare) -> None:
    """`count`, and write the trainer's input."""
    (columns, counting), folder = open_log(job, options), job.path(PREPARED)
    given, split_at = _given_table(job, options), _split_time(options.split_at, columns.time)
    with job.stage("prepare"):
        packed = recs_prepare.run(job.engine, counting, columns, split_at, folder, options)
    _check_rows(packed.clicks, columns, options)
    if (propensity := _write_counts(job, packed.clicks, given, options)) is not None:
        storage.write(storage.join(folder, click_files.GIVEN), click_files.packed(propensity=propensity))
    job.record.rows |= {split.name.lower(): int(packed.sizes[split]) for split in Split}
    if columns.time:
        spelled = spelled_time if options.split_at else rough_time  # a cut of our own is the time of some click
        job.record.settings["split_at"] = spelled(packed.cuts.test, columns.time)


def open_log(job: Job, options: settings.Log, keeps_pairs: bool = True) -> tuple[ClickColumns, Build]:
    """The log's columns, and the pipeline that counts it."""
    clicked = ClickFilter.parse(options.clicked) if options.clicked else None
    table = job.table(options.data, columns=[clicked.column] if clicked else [])
    named = [options.user, options.item, *filter(None, [options.time, clicked.column if clicked else None])]
    preview, time = Preview.of(table, list(dict.fromkeys(named))), None
    if options.time:
        time = preview.time(options.time)
        table = table.expecting([time])
    columns = click_tables.click_columns(table, options.user, options.item, clicked, time)
    id_types = preview.stored_type(options.user), preview.stored_type(options.item)
    return columns, recs_propensities.counting(job.engine, table, columns, id_types, keeps_pairs)


def write_propensities(
    job: Job, items: Vocabulary, clickers: np.ndarray, given: np.ndarray | None, options: Debiasing
) -> None:
    if given is None:
        propensity = click_stats.propensities(clickers, *options.or_else(ETA, CLIP))
    else:
        propensity = np.maximum(given, options.clip or 0)
    published = pa.table({"item": items.ids, "clickers": clickers, "propensity": propensity})
    path = storage.join(job.path(PROPENSITIES), "part-00000-of-00001.parquet")
    storage.write_parquet(path, published.sort_by([("clickers", "descending"), ("item", "ascending")]))


def _check_rows(clicks: CountedClicks, columns: ClickColumns, options: settings.Log) -> None:
    """Stop if rows that were counted seem not to be clicks."""
    click_tables.refuse_absent_labels(columns.clicked, clicks.label_rows)
    if click_tables.CHECK not in options.accept:
        click_tables.refuse_non_clicks(clicks.non_clicks)


def _write_counts(job: Job, clicks: CountedClicks, table: Table | None, options: settings.Log) -> np.ndarray | None:
    """Returns the user's own propensities, if she gave a `table` of them."""
    given, log = _given(table, options.item, clicks.items) if table else None, clicks.statistics
    write_propensities(job, clicks.items, clicks.clickers, given, options)
    job.write(LOG, to_json(log))
    job.record.rows |= {"read": log.rows, "rejected": log.rejected, "repeats": log.repeats, "pairs": log.pairs}
    job.record.rows |= {"not_clicked": log.not_clicked} if options.clicked else {}
    return given


def _split_time(split_at: str | None, time: Feature | None) -> float | None:
    if not split_at:
        return None
    if time is None:
        raise UsageError("--split-at needs --time.")
    return times(pa.record_batch({"--split-at": [split_at]}), dataclasses.replace(time, name="--split-at"))[0]


def _given_table(job: Job, options: settings.Log) -> Table | None:
    return None if options.propensities is None else job.table(options.propensities, "propensities")


def _given(table: Table, item: str, items: Vocabulary) -> np.ndarray:
    found = by_item(table, item, "propensity", items, lambda p: (p > 0) & (p <= 1), "not above 0 and at most 1")
    if (missing := np.isnan(found)).any():
        ids = values.to_text(items.ids.filter(missing)).to_pylist()
        raise UsageError(f"--propensities has none for the clicked items {listed(ids)}. Give one for each.")
    return found
