"""`recs recommend`."""

import numpy as np
import pyarrow as pa

from liftline import storage
from liftline.errors import UsageError
from liftline.job import Job
from liftline.options import Data
from liftline.pipelines import recs_recommend
from liftline.recs import candidates, settings
from liftline.recs.item_values import by_item
from liftline.report.recs_verdict import served
from liftline.result import Result
from liftline.schemas import click_files
from liftline.transforms.columns import values
from liftline.transforms.recs.fits import Fits
from liftline.transforms.recs.ids import Vocabulary
from liftline.transforms.recs.recommend import Wanted
from liftline.transforms.tables.id_list import IdList

OUTPUTS = ("lists",)
LARGEST_MARGIN = 1e30


def recommend(options: settings.Recommend) -> Result:
    job = Job("recs recommend", options.out, options)
    with job.writing(OUTPUTS):
        recommend_in(job, options)
    return Result(options.out)


def recommend_in(job: Job, options: settings.Recommend) -> None:
    model = job.model_of(options.run)
    fits = Fits(model)
    check(options, fits.card)
    users = None if options.users is None else _id_list(job, options.users, "user", fits.card.user, fits.users)
    items = None if options.items is None else _id_list(job, options.items, "item", fits.card.item, fits.items)
    if items:
        candidates.refuse_user_column(items, users, fits)
    margins = None if options.margins is None else _margins(job, options.margins, fits)
    wanted = Wanted(model, options.k, options.include_seen, margins, options.any_item)
    listing = recs_recommend.listing(wanted, job.path("lists"), users, items)
    with job.stage("recommend"):
        counts = job.engine.run(listing, dict)
    if users and items:
        rows = {label: counts.pop(recs_recommend.ROWS.format(label)) for label in ("users", "items")}
        if len(users.table.header(users.column)) == 1:  # a wider table may be a log, whose users repeat anyway
            candidates.refuse_aligned(rows, counts["users_served"])
    job.record.rows |= counts
    job.record.verdict = served(job.record.rows, options.k)
    if fits.card.incremental:
        job.record.verdict += _ranked_by(job.record.rows, margins is not None)
    if fits.card.candidates and (options.any_item or not options.include_seen):
        job.record.verdict += " The run's report judged other lists: of logged candidates, bought ones included."


def check(options: settings.Recommend, card: click_files.ClickCard) -> None:
    if not card.incremental and (options.margins is not None or options.any_item):
        raise UsageError("--margins and --any-item need a run of `liftline recs incremental`, which predicts uplifts.")


def _margins(job: Job, data: Data, fits: Fits) -> str:
    """Store each item's margin for the workers, NaN where there is none, and give the path."""
    table = job.table(data, "margins", columns=["item", "margin"])
    found = by_item(table, fits.card.item, "margin", fits.items, lambda x: abs(x) < LARGEST_MARGIN, "blank or infinite")
    if (missing := np.isnan(found)).all():
        raise UsageError(f"--margins has none of the model's items, whose ids are like {fits.items.ids[0].as_py()!r}.")
    job.record.rows["items_without_margin"] = int(missing.sum())
    storage.write(path := job.scratch("margins.npz"), click_files.packed(margin=found))
    return path


def _ranked_by(counts: dict[str, int], margins: bool) -> str:
    missing = counts.get("items_without_margin")
    left_out = f" Items without a margin, which were left out: {missing:,}." if missing else ""
    return f" The lists are ranked by uplift{' times margin' if margins else ''}.{left_out}"


def _id_list(job: Job, data: Data, role: str, trained: str, known: Vocabulary) -> IdList:
    def is_id(text: str) -> bool:
        return any(map(str.isdigit, text)) or known.numbers(values.to_keys(pa.array([text])))[0] >= 0

    return IdList.of(job.table(data, f"{role}s", columns=[trained]), [trained, role], is_id)
