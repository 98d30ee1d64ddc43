"""Whether all of a night's input has come.

A `ready` marker is the only proof. Without one, a night looks for signs that an export is still at work: shards that
are missing by their names, the markers of Spark and Hadoop, fewer files than usual, or files that trickle in.
"""

import collections
import datetime
import itertools
import re
import statistics
import time
from collections.abc import Sequence

from liftline import storage
from liftline.errors import NoInput
from liftline.nightly import fingerprints
from liftline.nightly.gates import WEEK
from liftline.nightly.jobs import JOBS
from liftline.nightly.schedule import Schedule, fill_date
from liftline.nightly.store import Delivery, NightStore

SHARD = re.compile(r"(?P<prefix>.*\D)?\d{3,}-of-(?P<total>\d{3,})(?P<suffix>[^/]*)")  # as Beam and TensorFlow write
DONE, WRITING = "_SUCCESS", "_temporary"  # as Spark and Hadoop mark their folders
MAX_WAIT_SECONDS = 3600  # after the newest file, when no further one is expected
MIN_USUAL_BYTES = 0.95  # the share of a usual night's size at which fewer files still count as all


def require_complete_input(store: NightStore, schedule: Schedule, date: datetime.date) -> None:
    """Raise `NoInput` while a date's input seems incomplete. A `ready` marker decides alone."""
    if schedule.file.ready:
        if not storage.exists(marker := fill_date(schedule.file.ready, date)):
            raise NoInput(f"There is no {marker}.")
    elif "rows" not in schedule.file.accept:
        other_inputs = map(schedule.job_options.get, JOBS[schedule.file.job].table_options)
        for path in filter(None, (schedule.file.data, *other_inputs, *schedule.attribute_paths(date).values())):
            _require_all_shards(fill_date(path, date))
        _require_no_more_coming(store, schedule, date)


def measure_delivery(schedule: Schedule, date: datetime.date) -> Delivery | None:
    """Return the size of a date's `data`, if it has any files."""
    files = _find(schedule.data_path(date))
    return _delivery(files) if files else None


def _delivery(files: Sequence[storage.File]) -> Delivery:
    return Delivery(len(files), sum(file.size for file in files))


def _find(path: str) -> list[storage.File]:
    """Return an input's files, which may be none: a day of clicks that has been counted needs them no more."""
    try:
        return fingerprints.input_files(path) if path else []
    except NoInput:
        return []


def _require_all_shards(path: str) -> None:
    """Raise `NoInput` if names such as part-00000-of-00004 show that files are missing. One named file is all."""
    shards = collections.defaultdict(list)
    for file in _find(path):
        if file.name != path and (shard := SHARD.fullmatch(file.name)):
            shards[shard["prefix"], int(shard["total"]), shard["suffix"]].append(file.name)
    for (_, total, _), names in shards.items():
        if len(names) < total:
            raise NoInput(
                f"Only {len(names):,} of the {total:,} files like {names[0]} are there. "
                "If no more will come, set `ready`, or run with --accept rows."
            )


def _require_no_more_coming(store: NightStore, schedule: Schedule, date: datetime.date) -> None:
    """Raise `NoInput` while the newest file is recent, and something shows that more are to come."""
    files = _find(schedule.data_path(date))
    if not files:
        return
    idle_seconds = time.time() - max(file.modified for file in files)
    if idle_seconds > MAX_WAIT_SECONDS or _has_marker(files, DONE):
        return
    if sign := _sign_of_more(files, idle_seconds, store, schedule, date):
        raise NoInput(
            f"{sign}, and the last came {max(idle_seconds, 0):,.0f} seconds ago, so more may follow. The night waits "
            "for at most an hour after its last file. If none will come, set `ready`, or run with --accept rows."
        )


def _sign_of_more(
    files: Sequence[storage.File], idle_seconds: float, store: NightStore, schedule: Schedule, date: datetime.date
) -> str | None:
    """Return what shows that more files will come, if anything does."""
    delivery = _delivery(files)
    last_week = [name for day, name in store.history().items() if day <= str(date)][-WEEK:]
    nights = [night for _, night in store.records(last_week)]
    if any(night.date == date and night.delivery == delivery for night in nights):  # published with these very files
        return None
    if _has_marker(files, WRITING) or _has_marker(_find(schedule.data_path(date - datetime.timedelta(1))), DONE):
        return f"The export has not written its {DONE} yet"
    if earlier := [night.delivery for night in nights if night.delivery]:
        usual_files = statistics.median_high(other.files for other in earlier)
        usual_bytes = statistics.median_high(other.bytes for other in earlier)
        if delivery.files < usual_files and delivery.bytes < MIN_USUAL_BYTES * usual_bytes:
            return f"Only {delivery.files:,} files are there, where earlier nights had {usual_files:,}"
        return None
    times = sorted(file.modified for file in files)
    longest_gap = max((after - before for before, after in itertools.pairwise(times)), default=0)
    if longest_gap >= 1 and idle_seconds < 3 * longest_gap:
        return f"The files have come up to {longest_gap:,.0f} seconds apart"
    return None


def _has_marker(files: Sequence[storage.File], marker: str) -> bool:
    """Return whether the folder of the first file has `marker`."""
    return bool(files) and storage.exists(storage.join(files[0].path.rpartition("/")[0], marker))
