"""What no night's data can mend is a mistake in the job file, and is told before any night runs."""

import datetime
import os
import re
from collections.abc import Callable
from typing import Any, TypeVar

from liftline import storage
from liftline.errors import UsageError
from liftline.nights.schedule import DATE, Schedule
from liftline.recs import serving
from liftline.transforms.recs.fits import read_click_card
from liftline.transforms.uplift.model_card import read_card
from liftline.uplift import settings
from liftline.uplift.campaign import campaign_of

WEIGHTS = "variables/variables.index"

C = TypeVar("C")


def check(options: Any, schedule: Schedule, last: datetime.date) -> None:
    """Of the job's command. A damaged model is no mistake: it stops the night, which tells monitoring."""
    file = schedule.file
    if os.path.isfile(file.out):
        raise UsageError(f"`out` must be a folder, but {file.out} is a file.")
    if storage.is_pattern(file.out):
        raise UsageError("`out` cannot hold * ? or [, which Beam reads as a glob.")
    for path in filter(None, (file.data, file.ready)):
        if not DATE.search(path) and (found := re.search(r"\{.*\}", path)):
            raise UsageError(f"{found[0]} in {path} stands for nothing. Write the night's date as {{date}}.")
    tomorrow = datetime.datetime.now(datetime.UTC).date() + datetime.timedelta(1)
    if last > tomorrow and not any(
        DATE.search(str(each)) for each in (file.data, file.ready, *schedule.passed.values())
    ):
        raise UsageError(
            f"{last} has not come yet, and no input would wait for it. LATEST would stay there until then."
        )
    if not schedule.execution["dry_run"] or storage.is_local(options.run):
        _model(options, file.job)


def _model(options: Any, job: str) -> None:
    uplift, clicks = _card(read_card, options.run), _card(read_click_card, options.run)
    wanted, other = (uplift, clicks) if job.startswith("uplift") else (clicks, uplift)
    if other and not wanted:
        raise UsageError(f"The model in {options.run} is not one for `{job}`.")
    if uplift and isinstance(options, settings.Target) and storage.exists(storage.join(options.run, WEIGHTS)):
        campaign_of(options, uplift, options.run)
    if clicks:
        serving.check(options, clicks)


def _card(read: Callable[[str], C], model: str) -> C | None:
    try:
        return read(model)
    except UsageError:
        return None
