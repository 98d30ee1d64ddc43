"""A recommender's next factors. Folding in drifts from a true fit as clicks mount, so at times it is fitted anew."""

import dataclasses

import numpy as np

from liftline import storage
from liftline.errors import UsageError
from liftline.folder import run_of
from liftline.job import PREPARED, Job
from liftline.schemas.record import read_record
from liftline.trainer.recs.model import Factors
from liftline.trainer.recs.popularity import Popularity
from liftline.transforms.recs.fits import Fits, read_click_card
from liftline.transforms.recs.grown import Grown

MOST_FOLDED = 0.08  # new clicks, as a share of those in the last fit


@dataclasses.dataclass(frozen=True)
class Made:
    fitted: int  # the clicks in the last fit
    warnings: tuple[str, ...] = ()


def write(job: Job, folder: str, grown: Grown, base: str, fitted: int) -> Made:
    """`base` is the folder of the configured model."""
    counted, warnings = read_click_card(base).settings == str(Popularity()), []
    if counted or len(grown.clicks) > (1 + MOST_FOLDED) * fitted:
        try:
            with job.stage("fit"):
                fit = Popularity().fit(grown.clicks) if counted else _fit(grown, base)
            grown.write(folder, fit.users, fit.items, fit.fallback)
            return Made(len(grown.clicks))
        except (UsageError, FloatingPointError) as error:
            cause = str(error).partition(". ")[0].rstrip(".")
            warnings.append(
                f"The model is due for a new fit, which failed ({cause}). Renew it with `liftline recs run`."
            )
    with job.stage("fold in"):
        grown.write(folder, *grown.folded())
    return Made(fitted, tuple(warnings))


def _fit(grown: Grown, base: str) -> Factors:
    """Only the run says whether the user gave propensities. A new item gets their median."""
    run = run_of(base)
    settings, given = read_record(run).settings, None
    if settings.get("propensities"):
        prepared = Fits(storage.join(run, PREPARED))
        if (known := prepared.given_propensities) is None:
            raise UsageError(f"{prepared.folder} lacks the propensities that the run was given")
        given = np.append(known, np.median(known))[prepared.items.numbers(grown.items.keys)]

    from liftline.trainer.recs import fold  # other nights need no TensorFlow

    model = fold.described_by(read_click_card(base).settings)
    return model.fit(grown.clicks, propensities=given, seed=settings.get("seed", 0))
