"""Write what a job found: metrics.csv, the verdict and the report."""

import dataclasses

import numpy as np

from liftline import disclosure, storage
from liftline.job import Job
from liftline.recs.counting import LOG, PROPENSITIES
from liftline.report import recs_page
from liftline.report.recs_page import Favourite
from liftline.report.recs_verdict import Judged, verdict
from liftline.schemas import click_files
from liftline.schemas.click_files import Search
from liftline.schemas.click_log import LogStatistics
from liftline.stats.ranking import tail_items
from liftline.stored import from_json
from liftline.transforms.columns.values import to_text
from liftline.transforms.recs.fits import Fits

SAMPLED_USERS, SHOWN_ITEMS = 200, 10


@dataclasses.dataclass(frozen=True)
class Summary:
    log: LogStatistics
    clickers: np.ndarray  # of each item, the largest first
    search: Search | None = None
    judged: Judged | None = None
    favourites: list[Favourite] = dataclasses.field(default_factory=list)

    @classmethod
    def of_log(cls, folder: str) -> "Summary":
        clickers = storage.read_parquet(storage.join(folder, PROPENSITIES))["clickers"].to_numpy()
        return cls(from_json(LogStatistics, storage.read(storage.join(folder, LOG)), folder).screened(), clickers)

    def write(self, job: Job) -> None:
        answer = verdict(self.log, self.clickers, self.search, self.judged)
        job.summarise(answer, self.judged.metrics if self.judged else None)
        job.write("report.html", recs_page.render(answer, **vars(self), record=job.record))


def most_recommended(model: str, k: int) -> list[Favourite]:
    """In the lists of the first users, who are a random sample, since users are numbered by hash."""
    fits = Fits(model)
    users, clickers = np.arange(min(SAMPLED_USERS, fits.card.users)), fits.seen.clickers
    lists, _ = fits.model(click_files.PUBLISHED).lists(users, min(k, fits.card.items), fits.seen.take(users))
    counts, tail = np.bincount(lists[lists >= 0], minlength=len(clickers)), tail_items(clickers)
    named = np.flatnonzero((counts > 0) & (clickers >= disclosure.FEWEST_UNITS))
    top = named[np.argsort(-counts[named], stable=True)[:SHOWN_ITEMS]]
    return [
        Favourite(name, counts[item] / len(users), int(clickers[item]), bool(tail[item]))
        for item, name in zip(top, to_text(fits.items.ids.take(top)).to_pylist(), strict=True)
    ]
