"""`recs incremental`."""

import numpy as np
import pyarrow as pa

from liftline import storage
from liftline.folder import MODEL
from liftline.job import HELD_OUT, PREPARED, SUMMARY, Job
from liftline.pipelines import recs_incremental_finish, recs_recommend
from liftline.recs import settings, showing_logs
from liftline.recs.counting import PROPENSITIES
from liftline.report import incremental_checks, incremental_page
from liftline.report.incremental_verdict import Findings, verdict
from liftline.result import Result
from liftline.schemas import click_files
from liftline.stats.showing_metrics import within_possible
from liftline.transforms.columns.values import to_text
from liftline.transforms.recs.fits import Fits
from liftline.transforms.recs.recommend import Wanted

ITEMS = "items"
OUTPUTS = (*SUMMARY, "curve.csv", PROPENSITIES, ITEMS, PREPARED, MODEL, HELD_OUT, "lists")
SAMPLED_USERS, PAIRS_AT_ONCE = 300, 200_000


def run(options: settings.Incremental) -> Result:
    job = Job("recs incremental", options.out, options)
    with job.writing(OUTPUTS):
        write(job, run_in(job, options))
    return Result(options.out)


def run_in(job: Job, options: settings.Incremental) -> Findings:
    packed, users = showing_logs.prepare(job, options)
    job.train(job.path(PREPARED), options, type(None))
    shards = storage.join(job.path(PREPARED), click_files.SHARDS)
    # Most candidates were shown, so those left unbought are the poor ones, by more than a model can tell.
    keeps_bought = bool(options.propensity)
    listing = recs_recommend.listing(Wanted(job.path(MODEL), options.k, keeps_bought), job.path("lists"), users)
    with job.stage("evaluate"):
        evaluation, counts = recs_incremental_finish.run(
            job.engine, shards, job.path(HELD_OUT), job.path(MODEL), options.k, listing
        )
    fits = Fits(job.path(MODEL))
    incremental_checks.stop_if_not_comparable(evaluation.metrics, fits.card.candidates)

    shown, items = packed.showings, _items(fits, packed.showings)
    published = {"item": fits.items.ids, "shown": shown, "propensity": shown / packed.counts["eligible_users"]}
    for name, table, order in ((PROPENSITIES, pa.table(published), "shown"), (ITEMS, items, "uplift")):
        path = storage.join(job.path(name), "part-00000-of-00001.parquet")
        storage.write_parquet(path, table.sort_by([(order, "descending"), ("item", "ascending")]))
    unknown = ~fits.model(click_files.PUBLISHED).known
    always = int((unknown & (2 * shown > fits.card.users)).sum())
    nobody = int((shown == 0).sum()) + packed.counts["items_only_bought"]
    counts |= {"items_shown_to_everybody": always, "items_shown_to_nobody": nobody}
    job.record.rows |= counts | {"items_not_comparable": int((unknown & (shown > 0)).sum()) - always}
    named = items.set_column(0, "item", to_text(fits.items.ids)).drop_null().to_pandas()
    k = min(options.k, fits.card.items)
    design = options.window, fits.card.candidates, packed.by_day
    metrics = within_possible(incremental_checks.allowing_for_bias(evaluation.metrics), k)
    return Findings(metrics, evaluation.curves, named, job.record.rows, k, *design)


def write(job: Job, findings: Findings) -> None:
    answer = verdict(findings)
    job.summarise(answer, findings.metrics, findings.curves)
    job.write("report.html", incremental_page.render(answer, findings, job.record))


def _items(fits: Fits, shown: np.ndarray) -> pa.Table:
    """Each item's predicted chances, averaged over the first users: a random few, since they are numbered by hash."""
    model, count = fits.model(click_files.PUBLISHED), fits.card.items
    users = np.arange(min(SAMPLED_USERS, fits.card.users))
    chances = sum(
        model.chances(part.repeat(count), np.tile(np.arange(count), len(part))).reshape(-1, count, 2).sum(axis=0)
        for part in np.array_split(users, min(-(-len(users) * count // PAIRS_AT_ONCE), len(users)))
    )
    baseline, if_shown = np.asarray(chances).T / len(users)
    figures = {"baseline": baseline, "uplift": if_shown - baseline}
    masked = {name: pa.array(each, mask=~model.known) for name, each in figures.items()}
    return pa.table({"item": fits.items.ids, "shown": shown} | masked)
