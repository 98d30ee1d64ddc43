"""Count a log and prepare it: the stages before training."""

import dataclasses

import numpy as np
import pyarrow as pa

from liftline import click_files, storage
from liftline.click_files import ClickCard
from liftline.click_log import ClickColumns
from liftline.errors import UsageError, listed
from liftline.features import Feature, Kind
from liftline.job import PREPARED, Job
from liftline.options import Data
from liftline.pipelines import recs_prepare, recs_propensities
from liftline.recs import settings
from liftline.settings import CLIP, ETA, Debiasing
from liftline.stats import clicks as click_stats
from liftline.stored import FORMAT_VERSION, to_json
from liftline.transforms import values
from liftline.transforms.count_clicks import CountedClicks, spelled_time, times
from liftline.transforms.ids import Vocabulary
from liftline.transforms.pack_clicks import Cuts
from liftline.transforms.preview import Preview
from liftline.transforms.table import Piece, fold
from liftline.trial import Split

LOG, PROPENSITIES = "log.json", "propensities"
MOST_SUMMARISED = 30


@dataclasses.dataclass(frozen=True)
class Counted:
    columns: ClickColumns
    clicks: CountedClicks
    given: np.ndarray | None  # the user's own propensities


def count(job: Job, options: settings.Log) -> Counted:
    """Write the propensities and the statistics of the whole log."""
    table, named = job.table(options.data), [options.user, options.item, *filter(None, [options.time])]
    taken = {fold(name) for name in named}
    if len(taken) < len(named):
        raise UsageError("--user, --item and --time must name different columns.")
    preview = Preview.of(table, named)
    time = None
    if options.time:
        time = Feature(options.time, Kind.NUMBER if preview.feature(options.time).kind is Kind.NUMBER else Kind.TIME)
    others = [name for name in dict.fromkeys(table.header()) if fold(name) not in taken]
    columns = ClickColumns(options.user, options.item, time, tuple(others[:MOST_SUMMARISED]))
    id_types = preview.stored_type(options.user), preview.stored_type(options.item)
    with job.stage("count"):
        clicks = recs_propensities.run(job.engine, table, columns, id_types)
    given = None if options.propensities is None else _given(job, options.propensities, options.item, clicks.items)
    write_propensities(job, clicks.items, clicks.clickers, given, options)
    log = clicks.statistics
    job.write(LOG, to_json(log))
    job.record.rows |= {"read": log.rows, "rejected": log.rejected, "repeats": log.repeats, "pairs": log.pairs}
    return Counted(columns, clicks, given)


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


def prepare(job: Job, counted: Counted, options: settings.Prepare) -> None:
    clicks, columns, folder = counted.clicks, counted.columns, job.path(PREPARED)
    cuts = _cuts(clicks.first_times, columns.time, options.split_at)
    card = ClickCard(
        FORMAT_VERSION, columns.user, columns.item, len(clicks.users), len(clicks.items), options.eta, options.clip
    )
    with job.stage("prepare"):
        storage.write(storage.join(folder, click_files.CARD), to_json(card))
        clicks.users.write(storage.join(folder, click_files.USERS))
        clicks.items.write(storage.join(folder, click_files.ITEMS))
        storage.write(storage.join(folder, click_files.CLICKERS), click_files.packed(clickers=clicks.clickers))
        if counted.given is not None:
            storage.write(storage.join(folder, click_files.GIVEN), click_files.packed(propensity=counted.given))
        sizes = recs_prepare.run(job.engine, clicks.pair_files, cuts, folder)
    job.record.rows |= {split.name.lower(): int(sizes[split]) for split in Split}
    if columns.time:
        job.record.settings["split_at"] = spelled_time(cuts.test, columns.time)


def _cuts(first_times: np.ndarray, time: Feature | None, split_at: str | None) -> Cuts:
    if time is None:
        if split_at:
            raise UsageError("--split-at needs --time.")
        return Cuts()
    test = None
    if split_at:
        test = times(pa.record_batch({"--split-at": [split_at]}), dataclasses.replace(time, name="--split-at"))[0]
        if not first_times.min() < test <= first_times.max():
            first, last = (spelled_time(each, time) for each in (first_times.min(), first_times.max()))
            raise UsageError(f"--split-at {split_at} leaves one side empty: new clicks run from {first} to {last}.")
    cuts = Cuts.in_time(first_times, test)
    if cuts.test == -np.inf:
        raise UsageError(f"Every click has the same {time.name!r}, so it cannot split the log. Leave out --time.")
    return cuts


def _given(job: Job, data: Data, item: str, items: Vocabulary) -> np.ndarray:
    table = job.table(data, "propensities")
    item, found = table.column(item, "item"), np.full(len(items), np.nan)
    for number, file in enumerate(table.files):
        for batch in Piece(file, number).batches([item, "propensity"]):
            given, at = values.numbers(batch, "propensity"), items.numbers(values.keys(batch, item))
            values.refuse(
                batch, ~((given > 0) & (given <= 1)), "The propensity is not above 0 and at most 1", "Correct it."
            )
            earlier, known = np.append(found, np.nan)[at], at >= 0
            found[at[known]] = given[known]
            differs = known & ((found[at] != given) | (np.isfinite(earlier) & (earlier != given)))
            values.refuse(batch, differs, "An item has two different propensities, one of them", "Give each item one.")
    if (missing := np.isnan(found)).any():
        ids = values.to_text(items.ids.filter(missing)).to_pylist()
        raise UsageError(f"--propensities has none for the clicked items {listed(ids)}. Give one for each.")
    return found
