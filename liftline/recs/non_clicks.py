"""Rows of a log that are not clicks: tell them apart as --clicked says, or find a column that seems to mark some.

A log of impressions that is taken for a log of clicks trains a model of what was shown, and nothing else would reveal
the mistake. So a log, a test set and a night's data are all put to the check in this module.

Values alone cannot tell `clicked` from `is_mobile`, so a column of numbers is judged by the words of its name too:
`is_click` marks non-clicks, while `click_position` and `is_first_click` do not. A column of labels is judged by the
words of its labels.
"""

import dataclasses
import re
import shlex
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from liftline.artifacts.click_log import ClickColumns, ClickFilter
from liftline.errors import UsageError, quote_names
from liftline.ingest import casts, values
from liftline.ingest.formats.names import normalize_column_name, normalize_name
from liftline.ingest.inference import truth_values
from liftline.ingest.table import Table

CLICKS_CHECK = "clicks"  # the check's name in --accept
MIN_NON_CLICK_SHARE = 0.01  # of the rows. Fewer non-clicks than this change no result that matters
MIN_LABEL_SHARE = MIN_NON_CLICK_SHARE / 10
MAX_OTHER_COLUMNS = 30
SHOWN_NAMES = ("shown", "was_shown", "is_shown")  # of a column that tells impressions from held-back candidates


def _word_set(words: str) -> frozenset[str]:
    return frozenset(words.split())


CLICKS = _word_set("click clicks clicked clickthrough clk ctr tap taps tapped klick klicks geklickt clic clique")
# Counts and ratings in which 0 says that the user did not respond.
AMOUNTS = CLICKS | _word_set(
    "purchases buys orders conversions likes interactions plays playcount play listens rating ratings stars reward "
    "relevance engagement feedback"
)
# What a user does with an item that she wants.
RESPONSES = AMOUNTS | _word_set(
    "purchase purchased buy bought order ordered transaction sold checkout cart addtocart basket conversion convert "
    "converted like liked fav favorite favorited favourite favourited wishlist rated engaged interacted interaction "
    "responded relevant positive watch watched played listen listened read open opened booked booking install "
    "installed download downloaded accepted apply applied chosen select selected redeemed"
)
TARGETS = _word_set("label target y outcome response truth action event")
# These make a flag such as `is_first_click` tell one kind of click from another.
KINDS_OF_CLICK = _word_set(
    "first last repeat double paid organic sponsored promoted bot valid invalid fraud unique duplicate previous "
    "previously prior already ever long short right mobile desktop app web weekend"
)
IMPRESSIONS = _word_set("impression impressions imp shown exposure exposed served")
NON_RESPONSES = IMPRESSIONS | _word_set(
    "skip skipped dismiss dismissed ignore ignored dislike disliked negative noclick nonclick unclicked"
)
VIEWS = _word_set("view views viewed pageview pv seen displayed")  # clicks, unless beside a response
EVENTS = _word_set("event events action response behavior behaviour activity type kind status")
NEGATIONS = _word_set("no non not")
STOP_WORDS = _word_set(
    "is was has had did got any user item product ad page detail list rec flag yn ind indicator bool binary n num nb "
    "number count cnt total of on to add added through thru value score ground true actual class within in by "
    "d h day days recommendation banner link offer article video"
)
CLICK_ATTRIBUTES = _word_set("at time timestamp ts date datetime id")
PLACE_COLUMN = re.compile("page|source|refer|placement|widget")  # its labels say where a click was, not what it was


@dataclasses.dataclass(frozen=True)
class NonClickSign:
    """A column by which some rows seem not to be clicks.

    Attributes:
        column: Its name.
        share: The share of such rows.
        holding: What those rows hold, in words.
        clicked: The value of --clicked that would leave them out, if any would.
        holds_events: Whether it holds labels of events, which --event could weigh instead.
    """

    column: str
    share: float
    holding: str
    clicked: str | None
    holds_events: bool = False


def choose_other_columns(table: Table, columns: ClickColumns) -> tuple[str, ...]:
    """Return the columns to read besides the named ones. In a wide table, those that may mark non-clicks come first."""
    options: dict[str, str] = {}
    for option, name in columns.by_option.items():
        other = options.setdefault(normalize_column_name(name), option)
        if other != option and (other, option) not in (("clicked", "weight"), ("clicked", "event")):
            raise UsageError(f"--{other} and --{option} must name different columns.")
    header = dict.fromkeys(table.header(*columns.required))
    others = [name for name in header if normalize_column_name(name) not in options]
    kept = sorted(others, key=may_mark_non_clicks, reverse=True)[:MAX_OTHER_COLUMNS]
    return tuple(name for name in others if name in kept)


def find_clicks(batch: pa.RecordBatch, clicked: ClickFilter) -> tuple[np.ndarray, dict[str, int]]:
    """Return which rows are clicks, and how many hold each of the filter's labels. A blank is no click."""
    if not clicked.labels:
        fix = advise_labels(clicked)
        flags = values.convert_column(batch, clicked.column, casts.to_number, "true and false, or numbers", fix)
        return pc.greater(flags, 0).fill_null(False).to_numpy(zero_copy_only=False), {}
    masks = match_labels(batch, clicked.column, clicked.labels)
    return np.any(list(masks.values()), axis=0), {label: int(mask.sum()) for label, mask in masks.items()}


def filter_clicks(batch: pa.RecordBatch, clicked: ClickFilter) -> tuple[pa.RecordBatch, dict[str, int]]:
    """Return what `find_clicks` does, with the rows in the place of their mask."""
    is_click, label_rows = find_clicks(batch, clicked)
    return batch.filter(is_click), label_rows


def match_labels(batch: pa.RecordBatch, column: str, labels: Sequence[str]) -> dict[str, np.ndarray]:
    """Return a mask of the rows that hold each label, in any letter case."""
    encoded = values.convert_column(batch, column, casts.to_label, "one label a row").dictionary_encode()
    distinct = [normalize_name(label) for label in encoded.dictionary.to_pylist()]
    texts, truths = np.array(distinct, str), np.array(truth_values(distinct), float)
    codes, masks = encoded.indices.to_numpy(), {}
    for label in labels:
        matches = texts == normalize_name(label)
        if (truth := truth_values([normalize_name(label)])[0]) is not None:  # one file writes 1, and another True
            matches |= truths == truth
        masks[label] = matches[codes]
    return masks


def advise_labels(clicked: ClickFilter) -> str:
    """Return how the advice goes on when the column of --clicked holds something other than flags."""
    return f", or name the labels that are clicks: --clicked {clicked.column}=A,B"


def refuse_absent_labels(clicked: ClickFilter | None, label_rows: Mapping[str, int]) -> None:
    """Stop if no row has one of the labels of --clicked, since a misspelt label would drop its clicks in silence."""
    if clicked and (absent := [label for label, rows in label_rows.items() if not rows]):
        raise UsageError(
            f"No row has {quote_names(absent)} in {clicked.column!r}. Correct --clicked, or leave that out."
        )


def describe_non_clicks(signs: Sequence[NonClickSign], accepted: Collection[str] = ()) -> str:
    """Return why the rows cannot all be clicks, or "" if there is no sign outside the `accepted` columns."""
    return " ".join(
        f"The column {sign.column!r} is {sign.holding} in {sign.share:.0%} of the rows, which seem not to be clicks."
        for sign in _unaccepted(signs, accepted)
    )


def refuse_non_clicks(signs: Sequence[NonClickSign], accepted: Collection[str] = (), also: str = "") -> None:
    """Stop if there is a sign outside the `accepted` columns. `also` is a sentence with another way out."""
    if problem := describe_non_clicks(signs, accepted):
        clicked = next((sign.clicked for sign in _unaccepted(signs, accepted) if sign.clicked), None)
        fix = f"name the clicks with --clicked {shlex.quote(clicked)}." if clicked else "remove them."
        raise UsageError(
            f"{problem} If those rows were merely shown, {fix}{also} If every row is a click, and the column "
            f"tells what followed it, pass --accept {CLICKS_CHECK}."
        )


def advise_events(signs: Sequence[NonClickSign]) -> str:
    """Return the sentence for `refuse_non_clicks` that offers --event, if one of the signs is in a column of events."""
    if column := next((sign.column for sign in signs if sign.holds_events), None):
        return f" If they show a weaker interest, weigh them with --event {shlex.quote(column)} and --event-weights."
    return ""


def _unaccepted(signs: Sequence[NonClickSign], accepted: Collection[str]) -> list[NonClickSign]:
    accepted_names = set(map(normalize_column_name, accepted))
    return [sign for sign in signs if normalize_column_name(sign.column) not in accepted_names]


def may_mark_non_clicks(name: str) -> bool:
    """Return whether a column's name alone makes it worth reading."""
    return bool(_words(name) & (RESPONSES | TARGETS | NON_RESPONSES | EVENTS))


def find_non_clicks(name: str, text: pa.Array) -> NonClickSign | None:
    """Return the sign of non-clicks in a sample of one column, if it has one. `text` is as `to_text` gives it."""
    words, is_blank = _words(name), casts.to_tokens(text).is_null().to_numpy(zero_copy_only=False)
    if is_blank.all():
        return None
    sign: NonClickSign | None
    if words & CLICK_ATTRIBUTES and _all_in(words - CLICK_ATTRIBUTES, CLICKS):  # the click's time or id, if it was one
        sign = NonClickSign(name, is_blank.mean(), "blank", None)
    elif casts.is_convertible(text, casts.to_number):
        sign = _sign_in_numbers(name, casts.to_number(text).to_numpy(zero_copy_only=False), text)
    elif _all_in(words, CLICKS) and is_blank.any() and len(marks := text.filter(~is_blank).unique()) == 1:  # such as x
        sign = NonClickSign(name, is_blank.mean(), "blank", f"{name}={marks[0].as_py()}")
    else:
        sign = _sign_in_labels(name, text)
    return sign if sign and sign.share >= MIN_NON_CLICK_SHARE else None


def _sign_in_numbers(name: str, numbers: np.ndarray, text: pa.Array) -> NonClickSign | None:
    """Look for a flag such as `skipped` that is true, or a flag, count or rating of responses that is not above 0."""
    words, present = _words(name), numbers[~np.isnan(numbers)]
    is_flag = np.isin(present, (-1, 0, 1)).all()
    if is_flag and _is_non_response(words) and not words & IMPRESSIONS:  # a click was shown too
        clicked = f"{name}={text.filter(numbers == 0)[0].as_py()}" if (numbers == 0).any() else None
        return NonClickSign(name, (numbers > 0).mean(), "true", clicked)

    ends_in_click = CLICKS.intersection(_split_words(name)[-1:]) and not words & KINDS_OF_CLICK  # `banner_clicked`
    flags_response = is_flag and (ends_in_click or _all_in(words, RESPONSES | TARGETS))
    if not (flags_response or _all_in(words, AMOUNTS)):
        return None
    if (present == 1).all() or words & CLICKS:  # a missing rating is no refusal, but a missing flag is
        return NonClickSign(name, 1 - (numbers > 0).mean(), "0, false or blank", name)
    return NonClickSign(name, (numbers <= 0).mean(), "0, false or negative", name)


def _sign_in_labels(name: str, text: pa.Array) -> NonClickSign | None:
    """Look for labels such as "impression", or such as "view" beside "click" or "buy"."""
    counts = {entry["values"]: entry["counts"] for entry in text.value_counts().to_pylist()}
    words = {label: _words(label) for label, count in counts.items() if count >= MIN_LABEL_SHARE * len(text)}
    responses = sorted(label for label in words if _all_in(words[label], RESPONSES))
    has_click_label = any(words[label] & CLICKS for label in responses)
    holds_events = bool(responses) and not PLACE_COLUMN.search(name.casefold())

    views = VIEWS | {"show", "display"} if has_click_label else VIEWS
    non_clicks = [
        label for label in words if _is_non_response(words[label]) or (holds_events and _all_in(words[label], views))
    ]
    others = [label for label in words if label not in responses]
    if holds_events and has_click_label and 2 * sum(counts[label] for label in others) > len(text):
        non_clicks = others  # whatever they are called, such as "sent" or "delivered", they are not the clicks
    if not non_clicks or not (responses or may_mark_non_clicks(name)):
        return None
    share = sum(counts[label] for label in non_clicks) / len(text)
    holding = " or ".join(map(repr, sorted(non_clicks)))
    return NonClickSign(name, share, holding, f"{name}={','.join(responses) or 'A,B'}", holds_events=True)


def _split_words(name: str) -> list[str]:
    """Return the words of a name or label that say something: of `hasClicked_7d`, only "clicked"."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name.partition(":")[0][:100])  # a type may follow, as in "label:float"
    plain = re.sub(r"^is(?=click)|\Wor\Wnot$", "", normalize_name(spaced).replace("_", " "))
    return [word for word in re.findall(r"[^\W\d]+", plain) if word not in STOP_WORDS]


def _words(name: str) -> frozenset[str]:
    return frozenset(_split_words(name))


def _all_in(words: frozenset[str], allowed: frozenset[str]) -> bool:
    """Return whether there are words, and all are `allowed`."""
    return bool(words) and words <= allowed


def _is_non_response(words: frozenset[str]) -> bool:
    """Return whether the words say that the user did not respond, as "skipped" and "not clicked" do."""
    return _all_in(words, NON_RESPONSES) or bool(words & NEGATIONS and _all_in(words - NEGATIONS, RESPONSES | EVENTS))
