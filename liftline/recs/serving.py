"""`recs recommend`."""

import pyarrow as pa

from liftline.job import Job
from liftline.options import Data
from liftline.pipelines import recs_recommend
from liftline.recs import settings
from liftline.report.recs_verdict import served
from liftline.result import Result
from liftline.transforms import values
from liftline.transforms.id_list import IdList
from liftline.transforms.ids import Vocabulary
from liftline.transforms.recommender import Fits


def recommend(options: settings.Recommend) -> Result:
    job = Job("recs recommend", options.out, options)
    model = job.model_of(options.run)
    fits = Fits(model)
    with job.writing(["lists"]):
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
    def is_id(text: str) -> bool:
        return any(map(str.isdigit, text)) or known.numbers(values.to_keys(pa.array([text])))[0] >= 0

    return IdList.of(job.table(data, f"{role}s"), [trained, role], is_id)
