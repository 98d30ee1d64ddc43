"""`recs recommend`."""

import pyarrow as pa

from liftline.job import Job
from liftline.options import Data
from liftline.pipelines import recs_recommend
from liftline.pipelines.recs_recommend import IdList
from liftline.recs import settings
from liftline.report.recs_verdict import served
from liftline.result import Result
from liftline.transforms import values
from liftline.transforms.formats import format_of
from liftline.transforms.ids import Vocabulary
from liftline.transforms.preview import Preview
from liftline.transforms.recommender import Fits
from liftline.transforms.table import fold


def recommend(options: settings.Recommend) -> Result:
    job = Job("recs recommend", options.out, options)
    model = job.model_of(options.run)
    fits = Fits(model)
    job.claim(["lists"])
    with job.running():
        users = None if options.users is None else _id_list(job, options.users, "user", fits.card.user, fits.users)
        items = None if options.items is None else _id_list(job, options.items, "item", fits.card.item, fits.items)
        write_lists(job, model, options.k, options.include_seen, users, items)
        job.record.verdict = served(job.record.rows, options.k)
    return Result(options.out)


def write_lists(
    job: Job, model: str, k: int, include_seen: bool = False, users: IdList | None = None, items: IdList | None = None
) -> None:
    with job.stage("recommend"):
        job.record.rows |= recs_recommend.run(job.engine, model, job.path("lists"), k, include_seen, users, items)


def _id_list(job: Job, data: Data, role: str, trained: str, known: Vocabulary) -> IdList:
    """The column of that name or, in a file of one column, that one. A CSV of one column needs no header."""
    table = job.table(data, f"{role}s")
    header, column = table.header(), table.column(trained, role)
    if len(header) == 1 and fold(header[0]) != fold(column):
        column = header[0]
        is_id = known.numbers(values.to_keys(pa.array(header)))[0] >= 0 or any(map(str.isdigit, column))
        if is_id and not format_of(table.files[0]).TYPED:
            return IdList(table, column, pa.string(), headless=True)
    return IdList(table, column, Preview.of(table, [column]).stored_type(column))
