"""The inputs of `recs incremental`: which columns of SHOWN and OUTCOMES to read, and as what.

Besides the columns that options name, three kinds are found by their names, because leaving them unread would give
a wrong answer in silence: a flag that marks candidates as held back, times by which purchases may precede
impressions, and columns by which some rows of OUTCOMES are no outcomes. All is settled from one look at each log's
first rows.
"""

import dataclasses
import itertools
import re
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from liftline.artifacts.click_log import ClickColumns
from liftline.artifacts.impression_files import ImpressionColumns
from liftline.errors import UsageError
from liftline.incremental.settings import IncrementalSettings
from liftline.ingest import casts, values
from liftline.ingest.features import Feature, Kind
from liftline.ingest.formats.names import normalize_name
from liftline.ingest.preview import IdList, Preview
from liftline.ingest.table import Table
from liftline.recs.attributes import AttributeSource
from liftline.recs.ids import IdTypes
from liftline.recs.non_clicks import SHOWN_NAMES, choose_other_columns, may_mark_non_clicks

DEFAULT_FLAG = SHOWN_NAMES[0]
TIME_NAME = re.compile(r"time|date|day|when|created|(^|[_ ])(at|on|ts|dt)$", re.IGNORECASE)
NEEDS_HOLDBACK = (
    "Logged propensities must cover unshown pairs too, as in a log of candidates with a random holdback. "
    "Give one, with 1 or 0 in the column that --was-shown names, or leave out --propensity. To learn from a log of "
    "shown rows alone what another policy would have earned, use `liftline recs evaluate --log`."
)


@dataclasses.dataclass(frozen=True)
class EventLog:
    """One of the two logs, with the types of its columns declared and ready to be read."""

    table: Table
    columns: ImpressionColumns


@dataclasses.dataclass(frozen=True)
class Occasions:
    """What makes a unit besides a user and an item, and how long its outcome counts.

    Attributes:
        window: The length of an outcome window in days, or None if outcomes are not matched by time.
        period: The length of a period in days, or None if the log is one period.
        are_named: Whether a column names the occasions.
    """

    window: float | None = None
    period: float | None = None
    are_named: bool = False

    @property
    def repeat(self) -> bool:
        """Whether a pair may be a unit more than once."""
        return self.are_named or self.period is not None


@dataclasses.dataclass(frozen=True)
class ImpressionLogs:
    """All inputs of a run.

    Attributes:
        shown: The log of impressions, or of candidates.
        outcomes: The log of outcomes.
        eligible_users: The list of --users, if there is one.
        id_types: The types of the ids in SHOWN.
        occasions: What the units are.
        attributes: The tables of --item-features and --user-features.
    """

    shown: EventLog
    outcomes: EventLog
    eligible_users: IdList | None
    id_types: IdTypes
    occasions: Occasions
    attributes: Sequence[AttributeSource] = ()


def check_options(options: IncrementalSettings) -> None:
    """Stop if the options contradict each other."""
    if options.period and options.occasion:
        raise UsageError("--period and --occasion both say when a pair counts again. Give one of them.")
    if options.period and not options.time:
        raise UsageError("--period needs --time, the column with each row's time.")
    if options.period and options.window and options.window > options.period:
        raise UsageError(
            f"A --window of {options.window:g} days would reach into the next --period of {options.period:g} days, "
            "and credit a purchase twice. Give a shorter window or a longer period."
        )
    if options.occasion and not options.propensity:
        raise UsageError(
            "--occasion counts the draws of a random holdback, so it needs --propensity. "
            "For a log of impressions alone, give --time and --period."
        )
    window = options.window or options.period
    if ((options.time is None) != (window is None) and not (options.occasion and options.time)) or (
        options.outcome_time and not window
    ):
        raise UsageError("--time and --window go together: give both, such as --time at --window 7, or neither.")
    named = _named_columns(options)
    if len(set(map(normalize_name, named))) < len(named):
        raise UsageError(
            "--user, --item, --time, --occasion, --propensity and --was-shown must name different columns."
        )


def describe_logs(shown: Table, outcomes: Table, users: Table | None, options: IncrementalSettings) -> ImpressionLogs:
    """Look at the first rows of the tables, and settle which columns to read and as what."""
    if {file.path for file in shown.files} & {file.path for file in outcomes.files}:
        raise UsageError("SHOWN and OUTCOMES share a file. Give the impressions and the purchases in separate ones.")
    occasions = Occasions(options.window or options.period, options.period, bool(options.occasion))
    user, item = options.user, options.item
    outcome_time = options.outcome_time or options.time if occasions.window else None
    outcome_occasion = None if occasions.window else options.occasion
    if outcome_occasion and normalize_name(outcome_occasion) not in map(normalize_name, outcomes.header(user, item)):
        raise UsageError(
            f"OUTCOMES has no column {outcome_occasion!r} to tell on which occasion an outcome came. "
            "Add it, or give --time and --window."
        )
    named_in_shown = _named_columns(options)
    named_in_outcomes = [user, item, *filter(None, [outcome_time, outcome_occasion])]

    unnamed = _other_columns(shown, named_in_shown)
    flag_names = [] if options.was_shown else [name for name in SHOWN_NAMES if name in map(normalize_name, unnamed)]
    no_holdback = UsageError(f"SHOWN does not say which pairs were held back. {NEEDS_HOLDBACK}")
    if options.propensity and not (options.was_shown or flag_names):  # before any column is missed, such as the user
        raise no_holdback
    shown_time_names, outcome_time_names = [], []
    if not options.time and not options.propensity:  # a random holdback makes earlier purchases alike in both arms
        shown_time_names = list(filter(TIME_NAME.search, unnamed))
        outcome_time_names = list(filter(TIME_NAME.search, _other_columns(outcomes, named_in_outcomes)))
    shown_preview = Preview.from_table(shown, [*named_in_shown, *flag_names, *shown_time_names])
    outcome_preview = Preview.from_table(outcomes, [*named_in_outcomes, *outcome_time_names])

    was_shown = options.was_shown or next((name for name in flag_names if _is_flag(shown_preview, name)), None)
    if options.propensity and not was_shown:
        raise no_holdback
    unnamed_times = _pair_times(_times(shown_preview, shown_time_names), _times(outcome_preview, outcome_time_names))

    shown_columns = ImpressionColumns(
        user,
        item,
        time=shown_preview.time(options.time) if options.time else None,
        was_shown=was_shown,
        propensity=options.propensity,
        unnamed_time=unnamed_times[0],
        occasion=options.occasion,
    )
    time = outcome_preview.time(outcome_time) if outcome_time else None
    others = choose_other_columns(outcomes, ClickColumns(user, item, time or unnamed_times[1]))
    others = tuple(name for name in others if normalize_name(name) != normalize_name(outcome_occasion or ""))
    outcome_columns = ImpressionColumns(
        user,
        item,
        time=time,
        unnamed_time=unnamed_times[1],
        others=tuple(filter(may_mark_non_clicks, others)),
        occasion=outcome_occasion,
    )
    return ImpressionLogs(
        shown=_declare_types(shown, shown_columns),
        outcomes=_declare_types(outcomes, outcome_columns),
        eligible_users=None if users is None else _user_list(users, user, shown_preview),
        id_types=(shown_preview.stored_type(user), shown_preview.stored_type(item)),
        occasions=occasions,
    )


def _named_columns(options: IncrementalSettings) -> list[str]:
    """Return the columns of SHOWN that options name."""
    optional = options.time, options.was_shown, options.propensity, options.occasion
    return [options.user, options.item, *filter(None, optional)]


def _other_columns(table: Table, named: Sequence[str]) -> list[str]:
    taken = set(map(normalize_name, named))
    return [name for name in table.header(*named) if normalize_name(name) not in taken]


def _is_flag(preview: Preview, name: str) -> bool:
    """Return whether a column holds 0 and 1 for held back and shown, and not, say, a count or a time."""
    column = preview.stored_batches[0][name]
    is_text = casts.unparseable(column, casts.to_number)
    if is_text.mean() > 0.5:
        return False
    # A few cells that are no numbers stop the run later, with their place.
    numbers = set(pc.unique(casts.to_number(column.filter(~is_text))).drop_null().to_pylist())
    return 0 in numbers or numbers == {1}


def _times(preview: Preview, names: Sequence[str]) -> list[Feature]:
    """Return those of the columns `names` that hold dates or numbers."""
    flat = (name for name in names if not pa.types.is_nested(preview.stored_type(name)))
    return [preview.time(name) for name in flat if preview.feature(name).kind in (Kind.TIME, Kind.NUMBER)]


def _pair_times(of_shown: Sequence[Feature], of_outcomes: Sequence[Feature]) -> tuple[Feature | None, Feature | None]:
    """Return a column of each log whose times can be compared: two of one name, or else any two of dates.

    Numbers under different names may well have different units.
    """
    pairs = [(first, second) for first, second in itertools.product(of_shown, of_outcomes) if first.kind is second.kind]
    same_name = [pair for pair in pairs if normalize_name(pair[0].name) == normalize_name(pair[1].name)]
    dates = [pair for pair in pairs if pair[0].kind is Kind.TIME]
    return next(iter(same_name + dates), (None, None))


def _declare_types(table: Table, columns: ImpressionColumns) -> EventLog:
    """Declare a log's numbers and times. A column that the user did not name never stops the run."""
    numbers = columns.was_shown, columns.propensity
    table = table.with_types(numbers=numbers, times=[columns.time], lenient=[columns.unnamed_time])
    return EventLog(table, columns)


def _user_list(table: Table, user: str, shown: Preview) -> IdList:
    """Return the list of --users. Its first line is an id, and no header, if it has a digit or SHOWN begins with it."""

    def is_id(text: str) -> bool:
        key = casts.to_keys(pa.array([text]))[0]
        in_shown = (pc.index(values.keys(batch, user), key).as_py() >= 0 for batch in shown.stored_batches)
        return any(map(str.isdigit, text)) or any(in_shown)

    return IdList.from_table(table, [user, "user"], is_id)
