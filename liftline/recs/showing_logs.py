"""Check the two logs of `recs incremental`, and prepare them."""

import dataclasses
import itertools
import re

import pyarrow as pa
import pyarrow.compute as pc

from liftline import storage
from liftline.errors import UsageError
from liftline.job import PREPARED, Job
from liftline.pipelines import recs_incremental_prepare
from liftline.recs import settings
from liftline.recs.click_tables import click_columns
from liftline.report.incremental_checks import stop_if_bought_first
from liftline.schemas import click_files
from liftline.schemas.click_files import ClickCard
from liftline.schemas.features import Kind
from liftline.schemas.showing_files import FEWEST_SHOWINGS, ShowingColumns
from liftline.stored import FORMAT_VERSION, to_json
from liftline.transforms.columns import values
from liftline.transforms.formats.names import fold
from liftline.transforms.incremental.pack_showings import Packed
from liftline.transforms.recs.non_clicks import may_mark_non_clicks
from liftline.transforms.tables.id_list import IdList
from liftline.transforms.tables.preview import Preview
from liftline.transforms.tables.table import Table

WAS_SHOWN = "shown"
FLAGS = (WAS_SHOWN, "was_shown", "is_shown")
TIME_NAME = re.compile(r"time|date|day|when|created|(^|[_ ])(at|on|ts|dt)$", re.IGNORECASE)
UNCOVERED = (
    "Logged propensities must cover unshown pairs too, as in a log of candidates with a random holdback. "
    "Give one, with 1 or 0 in the column that --was-shown names, or leave out --propensity."
)


def prepare(job: Job, options: settings.Incremental) -> tuple[Packed, IdList | None]:
    """Gives the eligible users too, if they are listed."""
    if (options.time is None) != (options.window is None) or (options.outcome_time and not options.time):
        raise UsageError("--time and --window go together: give both, such as --time at --window 7, or neither.")
    named = [
        fold(name) for name in (options.user, options.item, options.time, options.propensity, options.was_shown) if name
    ]
    if len(set(named)) < len(named):
        raise UsageError("--user, --item, --time, --propensity and --was-shown must name different columns.")
    shown, outcomes = job.table(options.shown, "shown", columns=[WAS_SHOWN]), job.table(options.outcomes, "outcomes")
    if {file.path for file in shown.files} & {file.path for file in outcomes.files}:
        raise UsageError("SHOWN and OUTCOMES share a file. Give the showings and the purchases in separate ones.")
    was_shown = options.was_shown or next((name for name in FLAGS if name not in named and _is_flag(shown, name)), None)
    if options.propensity and not was_shown:
        raise UsageError(f"SHOWN does not say which pairs were held back. {UNCOVERED}")
    shown, of_shown, preview = _columns(shown, options, options.time, was_shown, options.propensity)
    outcomes, of_outcomes, _ = _columns(outcomes, options, options.outcome_time or options.time)
    if not options.time and not options.propensity:  # a random holdback makes earlier purchases alike in both arms
        of_shown, of_outcomes = _with_unnamed_times((shown, of_shown), (outcomes, of_outcomes))
    time = of_outcomes.time or of_outcomes.unnamed_time
    others = click_columns(outcomes, options.user, options.item, None, time).others
    of_outcomes = dataclasses.replace(of_outcomes, others=tuple(filter(may_mark_non_clicks, others)))
    users = None if options.users is None else _eligible(job, options, preview)

    id_types, folder = (preview.stored_type(options.user), preview.stored_type(options.item)), job.path(PREPARED)
    with job.stage("prepare"):
        prepared = recs_incremental_prepare.run(
            job.engine, (shown, of_shown), (outcomes, of_outcomes), users, options.window, id_types, folder
        )
    if prepared.others and (unlike := prepared.others.non_clicks()):
        raise UsageError(
            f"The column {unlike[0].column!r} of OUTCOMES is {unlike[0].holding} in {unlike[0].share:.0%} of the rows, "
            "which seem not to be outcomes. Remove those rows or, if every row is an outcome, drop that column."
        )
    if prepared.earlier and of_shown.unnamed_time and of_outcomes.unnamed_time:
        stop_if_bought_first(prepared.earlier, of_shown.unnamed_time.name, of_outcomes.unnamed_time.name)
    counts = prepared.packed.counts
    if counts["showings"] < min(counts["unfinished_windows"], FEWEST_SHOWINGS):
        raise UsageError(
            f"Only {counts['showings']:,} showings have a whole window of {options.window:g} days between the first "
            "and the last outcome. Check that the logs cover the same days, with times written alike, "
            "or give a shorter --window."
        )
    if options.propensity and not counts["held_back"]:
        raise UsageError(f"SHOWN has no pair that was held back by chance. {UNCOVERED}")
    if options.window and counts["showings"] and not counts["outcomes_in_windows"]:
        raise UsageError(
            f"No outcome falls in a window of {options.window:g} days. Check that the logs cover the same days."
        )
    if counts["showings_with_outcomes"] == counts["showings"] >= FEWEST_SHOWINGS:
        raise UsageError("Every showing is in OUTCOMES too. Check that it holds only outcomes, and SHOWN all showings.")
    card = ClickCard(FORMAT_VERSION, options.user, options.item, counts["users"], counts["items"], None, None)
    card = dataclasses.replace(card, incremental=True, candidates=bool(options.propensity))
    storage.write(storage.join(folder, click_files.CARD), to_json(card))
    job.record.rows |= counts
    return prepared.packed, users


def _is_flag(shown: Table, name: str) -> bool:
    """Whether SHOWN has such a column of 0 and 1. Left unread, it would make showings of the rows held back."""
    if fold(name) not in map(fold, shown.header()):
        return False
    column = Preview.of(shown, [name]).batches[0][name]
    unreadable = values.unreadable(column, values.to_number)
    if unreadable.mean() > 0.5:
        return False
    column = column.filter(~unreadable)  # a few such cells stop the run later, with their place
    found = set(pc.unique(values.to_number(column)).drop_null().to_pylist())
    return 0 in found or found == {1}


def _columns(
    table: Table, options: settings.Incremental, time: str | None, flag: str | None = None, chance: str | None = None
) -> tuple[Table, ShowingColumns, Preview]:
    preview = Preview.of(table, [options.user, options.item, *filter(None, [time, flag, chance])])
    feature = preview.time(time) if time else None
    table = table.expecting([feature] if feature else [], (flag, chance))
    return table, ShowingColumns(options.user, options.item, feature, flag, chance), preview


def _with_unnamed_times(*logs: tuple[Table, ShowingColumns]) -> list[ShowingColumns]:
    """Return the logs' columns, each with its likeliest column of times if both have one of the same kind."""
    times = []
    for table, columns in logs:
        others = [name for name in table.header(*columns.required) if fold(name) not in map(fold, columns.required)]
        named = [name for name in others if TIME_NAME.search(name)]
        preview = Preview.of(table, [*columns.required, *named])
        features = (preview.feature(name) for name in named if not pa.types.is_nested(preview.stored_type(name)))
        times.append([each for each in features if each.kind in (Kind.TIME, Kind.NUMBER)])
    pairs = [(first, second) for first, second in itertools.product(*times) if first.kind is second.kind]
    # Numbers under different names may well have different units.
    alike = [pair for pair in pairs if fold(pair[0].name) == fold(pair[1].name)]
    chosen = next(iter(alike + [pair for pair in pairs if pair[0].kind is Kind.TIME]), (None, None))
    return [dataclasses.replace(columns, unnamed_time=time) for (_, columns), time in zip(logs, chosen, strict=True)]


def _eligible(job: Job, options: settings.Incremental, shown: Preview) -> IdList:
    def is_id(text: str) -> bool:
        key, known = values.to_keys(pa.array([text]))[0], (values.keys(each, options.user) for each in shown.batches)
        return any(map(str.isdigit, text)) or any(pc.index(keys, key).as_py() >= 0 for keys in known)

    return IdList.of(job.table(options.users, "users"), [options.user, "user"], is_id)
