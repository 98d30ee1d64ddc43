"""The gates that count: rows, the length of lists, what a night gives out, and ids that repeat."""

import math
import statistics
from collections.abc import Iterator, Sequence

from liftline.gates import SURE
from liftline.nights.ledger import Night
from liftline.schemas.checks import Finding
from liftline.stats.segments import OTHER_UNIT

WEEK = 7
FEWEST_PAIRS = 5  # of nights a week apart, to tell how much a weekday's count varies
FEWEST_DAYS = 3  # of clicks, to tell how much their count varies
NARROWEST, WIDEST = 1.2, 2.0  # the factor by which a count may leave the range of earlier ones
MOST_REPEATED = 0.02  # a share of the rows, beyond that of earlier nights
SUPPRESSED, CATALOGUE, MARGINS = "suppressed units", "items in the catalogue", "items with a margin"
LISTED, TARGETED = "listed items", "targeted units"
CLICKS, DISTINCT_CLICKS = "clicks", "distinct clicks"
MAY_GROW = {SUPPRESSED, CATALOGUE, MARGINS}  # a list does harm when it is cut short


def judge(night: Night, earlier: Sequence[Night]) -> Iterator[Finding]:
    alike = [each for each in earlier if each.options == night.options]
    comparable = {LISTED: alike, TARGETED: [each for each in alike if each.scale == night.scale]}
    for name, count in night.counts.items():
        yield from _count(name, count, night, comparable.get(name, earlier))
    yield from _repeats(night, earlier)


def _count(name: str, count: int, night: Night, earlier: Sequence[Night]) -> Iterator[Finding]:
    known = {(night.date - each.date).days: each.counts[name] for each in earlier if name in each.counts}
    if not known or min(known.values()) <= count <= (math.inf if name in MAY_GROW else max(known.values())):
        return
    usual, factor, which = _usual(known)
    if name in (LISTED, TARGETED):  # they vary more than the input, and a new model or option starts their history over
        usual, factor, which = [*known.values()], WIDEST if len(known) >= WEEK else OTHER_UNIT, "earlier nights"
    elif name in (
        CLICKS,
        DISTINCT_CLICKS,
    ):  # a small site's days may differ tenfold, so the margin follows their spread
        spread = statistics.stdev(math.log(max(each, 1)) for each in known.values()) if len(known) > 1 else 0
        if (wider := max(math.exp(3 * spread), OTHER_UNIT if len(known) < FEWEST_DAYS else 0)) > WIDEST:
            usual, factor, which = [*known.values()], wider, "earlier days"
    low, high = min(usual), max(usual)
    nearest = min(max(count, low), high)
    accepted = [each.counts[name] for each in earlier if "rows" in each.accepted and name in each.counts]
    if low / factor < count < high * factor or any(each / factor < count < each * factor for each in accepted):
        return
    if abs(count - nearest) > SURE * math.sqrt(count + nearest):
        had = f"{low:,}" if low == high else f"{low:,} to {high:,}"
        yield Finding("rows", "stop", f"There are {count:,} {name}, where {which} had {had}.")


def _usual(known: dict[int, int]) -> tuple[list[int], float, str]:
    """From counts by days ago: those to compare with, the factor by which a count may differ, and what they are."""
    logs = {ago: math.log(max(count, 1)) for ago, count in known.items()}
    weekly = [each - logs[ago + WEEK] for ago, each in logs.items() if ago + WEEK in logs]
    if len(weekly) >= FEWEST_PAIRS and (alike := [count for ago, count in known.items() if ago % WEEK == 0]):
        usual, noise, which = alike, math.hypot(*weekly) / math.sqrt(len(weekly)), "the same weekday"
    else:
        noise = statistics.stdev(logs.values()) if len(known) >= WEEK else 1
        usual, which = list(known.values()), "earlier nights"
    return usual, min(max(math.exp(SURE * noise), NARROWEST), WIDEST), which


def _repeats(night: Night, earlier: Sequence[Night]) -> Iterator[Finding]:
    """Some tables have several rows for each id by design, so a first night is only warned of."""
    if night.ids is None:
        return
    known = [each.ids.spare / each.ids.rows for each in earlier if each.ids]
    spare, rows = night.ids.spare, night.ids.rows
    usual = max(known, default=0)
    if spare > (usual * NARROWEST + MOST_REPEATED) * rows + SURE * math.sqrt(usual * rows + 1):
        before = f", against {usual:.0%} in earlier nights" if known else ""
        message = f"The id is blank or a repeat in {spare / rows:.0%} of rows{before}. A file may be doubled."
        yield Finding("rows", "stop" if known else "warn", message)
