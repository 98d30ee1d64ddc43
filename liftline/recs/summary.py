"""Write what a job found: metrics.csv, the verdict and the report."""

import dataclasses

import numpy as np

from liftline import storage
from liftline.job import Job
from liftline.recs.counting import LOG, PROPENSITIES
from liftline.report import recs_page
from liftline.report.recs_page import SampleList
from liftline.report.recs_verdict import Judged, verdict
from liftline.schemas import click_files
from liftline.schemas.click_files import Search
from liftline.schemas.click_log import LogStatistics
from liftline.stats.ranking import tail_items
from liftline.stored import from_json
from liftline.transforms.columns.values import to_text
from liftline.transforms.recs.fits import Fits

SAMPLED_USERS, SHOWN_ITEMS = 5, 10


@dataclasses.dataclass(frozen=True)
class Summary:
    log: LogStatistics
    clickers: np.ndarray  # of each item, the largest first
    search: Search | None = None
    judged: Judged | None = None
    samples: list[SampleList] = dataclasses.field(default_factory=list)

    @classmethod
    def of_log(cls, folder: str) -> "Summary":
        clickers = storage.read_parquet(storage.join(folder, PROPENSITIES))["clickers"].to_numpy()
        return cls(from_json(LogStatistics, storage.read(storage.join(folder, LOG)), folder).screened(), clickers)

    def write(self, job: Job) -> None:
        answer = verdict(self.log, self.clickers, self.search, self.judged)
        job.summarise(answer, self.judged.metrics if self.judged else None)
        job.write("report.html", recs_page.render(answer, **vars(self), record=job.record))


def sample_lists(model: str, k: int) -> list[SampleList]:
    """Of the first few users, which is a random few, since users are numbered by hash."""
    fits = Fits(model)
    users, tail = np.arange(min(SAMPLED_USERS, fits.card.users)), tail_items(fits.seen.clickers)
    seen = fits.seen.take(users)
    lists, _ = fits.model(click_files.PUBLISHED).lists(users, min(k, SHOWN_ITEMS), seen)

    def named(items: np.ndarray) -> list[tuple[str, bool]]:
        items = items[items >= 0][:SHOWN_ITEMS]
        return list(zip(to_text(fits.items.ids.take(items)).to_pylist(), tail[items].tolist(), strict=True))

    return [
        SampleList(name, int(seen.degrees[user]), named(seen.take(users[[user]]).items), named(lists[user]))
        for user, name in enumerate(to_text(fits.users.ids.take(users)).to_pylist())
    ]
