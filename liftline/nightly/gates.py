"""The gates of a night: whether it is like enough to earlier nights to be published.

The drift gates of `liftline.uplift.drift_gates` compare features and scores with a baseline. A night has a history, so
its baseline is the nearest of the earlier nights, and it has further gates that only a history allows:

    rows     its counts are in line with earlier ones, and its ids repeat no more than usual
    stale    its data is no copy of an earlier night's
    schema   its columns have kept their types

A day of clicks is put to the same gates. Every function takes the `earlier` nights nearest first.
"""

import dataclasses
import math
import statistics
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from liftline.artifacts.checks import Finding
from liftline.config.settings import GATES
from liftline.errors import quote_names
from liftline.nightly.store import NightRecord
from liftline.stats.common.corruption import UNIT_CHANGE_FACTOR
from liftline.stats.common.drift import SEVERE, ColumnSketch, DataProfile
from liftline.uplift import drift_gates
from liftline.uplift.drift_gates import STOP_SIGMAS, TRAINING

WEEK = 7
COMPARED_NIGHTS = 14  # two of each weekday
EARLIER_NIGHTS = "earlier nights"  # how messages name them as a baseline
MIN_BASELINE_ROWS = 200  # of a night, for it to vouch for a larger one
MIN_CHANGING_NIGHTS = 3  # that all differ, after which a copy is a fault
MIN_WEEKLY_PAIRS = 5  # of nights a week apart, to tell how much a weekday's count varies
MIN_CLICK_DAYS = 3  # to tell how much a day's count of clicks varies
MIN_COUNT_FACTOR, MAX_COUNT_FACTOR = 1.2, 2.0  # by which a count may leave the range of earlier ones
MAX_REPEATED_SHARE = 0.02  # of the rows, beyond that of earlier nights

# The counts that have rules of their own, as night.json and the messages name them.
SUPPRESSED, CATALOGUE, MARGINS = "suppressed units", "items in the catalogue", "items with a margin"
LISTED, TARGETED = "listed items", "targeted units"
CLICKS, DISTINCT_CLICKS = "clicks", "distinct clicks"
EXCLUSIONS = "rows of exclusions"
MAY_GROW = {SUPPRESSED, CATALOGUE, MARGINS, EXCLUSIONS}  # these lists do harm only when they are cut short


def check_night(
    night: NightRecord, earlier: Sequence[NightRecord], trained: DataProfile | None, accept: Collection[str]
) -> list[Finding]:
    """Put a night to every gate, and return the findings.

    Args:
        night: The night, with its unredacted profile.
        earlier: The nights to compare with.
        trained: The profile of the model's training rows, which is the baseline until there are earlier nights.
        accept: The gates whose stops are overruled.
    """
    findings = [
        *drift_gates.check_scores(night.profile),
        *_check_counts(night, earlier),
        *_check_repeated_ids(night, earlier),
        *_check_stale(night, earlier),
        *_check_amounts(night, earlier),
        *_check_schema(night, earlier),
        *_check_feature_drift(night, earlier, trained),
        *_check_score_drift(night, earlier, trained),
    ]
    if trained and not drift_gates.stops_among(findings):
        findings += _check_new_corruption(night.profile, earlier, trained)
    if trained and earlier:
        findings += _check_slow_drift(night.profile, trained)
    return drift_gates.apply_accept(findings, accept)


def check_history(damaged: Sequence[str], earlier: Sequence[NightRecord]) -> Iterator[Finding]:
    """Yield a warning for `damaged` records, or a stop if no other can be read, since the counts then go unchecked."""
    if damaged and earlier:
        yield Finding("rows", "warn", f"The gates left out {quote_names(damaged)}, which cannot be read.")
    elif damaged:
        problem = f"The gates have nothing to compare with, since {quote_names(damaged)} cannot be read."
        advice = "Restore it, run its date again with --force, or check the count yourself."
        yield Finding("rows", "stop", f"{problem} {advice}")


def largest_drift(night: NightRecord, earlier: Sequence[NightRecord]) -> float | None:
    """Return the largest drift of any feature from its nearest earlier night, or None if there is none."""
    if not earlier:
        return None
    drifts = (
        min(map(sketch.distance, _feature_baselines(name, night, earlier)), default=0.0)
        for name, sketch in night.profile.features.items()
    )
    return max(drifts, default=None)


class _CountTolerance(NamedTuple):
    """A count passes if it is within `factor` of the range of the `usual` ones, which messages call `source`."""

    usual: list[int]
    factor: float
    source: str


def _check_counts(night: NightRecord, earlier: Sequence[NightRecord]) -> Iterator[Finding]:
    """Yield a stop for each count that is out of line. What a night gives out depends on its options and model."""
    same_options = [other for other in earlier if other.options == night.options]
    comparable = {LISTED: same_options, TARGETED: [other for other in same_options if other.scale == night.scale]}
    for name in night.counts:
        yield from _check_count(name, night, [other for other in comparable.get(name, earlier) if name in other.counts])


def _check_count(name: str, night: NightRecord, earlier: Sequence[NightRecord]) -> Iterator[Finding]:
    """Yield a stop if a count is beyond its tolerance, like no accepted one, and beyond Poisson noise."""
    count, by_age = night.counts[name], {(night.date - other.date).days: other.counts[name] for other in earlier}
    if not by_age or min(by_age.values()) <= count <= (math.inf if name in MAY_GROW else max(by_age.values())):
        return
    usual, factor, source = _count_tolerance(name, by_age)
    low, high = min(usual), max(usual)
    accepted = [other.counts[name] for other in earlier if "rows" in other.accepted]
    if low / factor < count < high * factor or any(level / factor < count < level * factor for level in accepted):
        return
    nearest = min(max(count, low), high)
    if abs(count - nearest) > STOP_SIGMAS * math.sqrt(count + nearest):
        usual_range = f"{low:,}" if low == high else f"{low:,} to {high:,}"
        yield Finding("rows", "stop", f"There are {count:,} {name}, where {source} had {usual_range}.")


def _count_tolerance(name: str, by_age: dict[int, int]) -> _CountTolerance:
    """Return the tolerance of a count, given the earlier ones by their age in days.

    After seven nights, it narrows from 2x to as little as 1.2x, as far as the counts are steady. Once there are
    enough nights a week apart, a night is compared with its own weekday alone.
    """
    counts = list(by_age.values())
    logs = {age: math.log(max(count, 1)) for age, count in by_age.items()}
    if name in (LISTED, TARGETED):  # they vary more than the input, and a new model or option starts their history over
        return _CountTolerance(counts, MAX_COUNT_FACTOR if len(counts) >= WEEK else UNIT_CHANGE_FACTOR, EARLIER_NIGHTS)
    if name in (CLICKS, DISTINCT_CLICKS):  # a small site's days may differ tenfold, so the factor follows their spread
        spread = statistics.stdev(logs.values()) if len(counts) > 1 else 0
        factor = max(math.exp(3 * spread), UNIT_CHANGE_FACTOR if len(counts) < MIN_CLICK_DAYS else 0)
        if factor > MAX_COUNT_FACTOR:
            return _CountTolerance(counts, factor, "earlier days")

    weekly_changes = [log - logs[age + WEEK] for age, log in logs.items() if age + WEEK in logs]
    same_weekday = [count for age, count in by_age.items() if age % WEEK == 0]
    if len(weekly_changes) >= MIN_WEEKLY_PAIRS and same_weekday:
        usual, source = same_weekday, "the same weekday"
        noise = math.hypot(*weekly_changes) / math.sqrt(len(weekly_changes))
    else:
        usual, source = counts, EARLIER_NIGHTS
        noise = statistics.stdev(logs.values()) if len(counts) >= WEEK else 1
    return _CountTolerance(usual, min(max(math.exp(STOP_SIGMAS * noise), MIN_COUNT_FACTOR), MAX_COUNT_FACTOR), source)


def _check_repeated_ids(night: NightRecord, earlier: Sequence[NightRecord]) -> Iterator[Finding]:
    """Yield a stop if more ids repeat than usual. Some tables repeat them by design, so a first night only warns."""
    if night.ids is None:
        return
    shares = [other.ids.spare / other.ids.rows for other in earlier if other.ids]
    spare, rows, usual = night.ids.spare, night.ids.rows, max(shares, default=0)
    if spare > (usual * MIN_COUNT_FACTOR + MAX_REPEATED_SHARE) * rows + STOP_SIGMAS * math.sqrt(usual * rows + 1):
        before = f", against {usual:.0%} in earlier nights" if shares else ""
        message = f"The id is blank or a repeat in {spare / rows:.0%} of rows{before}. A file may be doubled."
        yield Finding("rows", "stop" if shares else "warn", message)


def _check_stale(night: NightRecord, earlier: Sequence[NightRecord]) -> Iterator[Finding]:
    """Yield a stop if the data is a copy of an earlier night's, or a warning if it has stood still before."""
    contents = [other.content for other in earlier if other.content]
    if night.content in contents:
        original = next(other.date for other in earlier if other.content == night.content)
        always_changes = len(set(contents)) == len(contents) >= MIN_CHANGING_NIGHTS
        yield Finding("stale", "stop" if always_changes else "warn", f"The data is the same as that of {original}.")


def _check_amounts(night: NightRecord, earlier: Sequence[NightRecord]) -> Iterator[Finding]:
    """Yield a stop for each column of value or cost that seems to have changed its unit."""
    for name, size in night.amounts.items():
        sizes = [other.amounts[name] for other in earlier if name in other.amounts]
        if sizes and not min(sizes) / UNIT_CHANGE_FACTOR < size < max(sizes) * UNIT_CHANGE_FACTOR:
            message = f"The column {name!r} has drifted: it is about {size:.4g}, and was {sizes[0]:.4g}."
            yield Finding("drift", "stop", message)


def _check_schema(night: NightRecord, earlier: Sequence[NightRecord]) -> Iterator[Finding]:
    """Yield a stop for each column whose type has changed, and a warning for other columns that came or went."""
    if not earlier:
        return
    last = earlier[0]
    for name, kind in night.schema.items():
        if last.schema.get(name, kind) != kind:
            yield Finding("schema", "stop", f"The schema changed: {name} is {kind}, but was {last.schema[name]}.")
    if changed := sorted(set(night.other_columns) ^ set(last.other_columns)):
        yield Finding("schema", "warn", f"Columns that are not read came or went: {quote_names(changed)}.")


def _check_feature_drift(
    night: NightRecord, earlier: Sequence[NightRecord], trained: DataProfile | None
) -> Iterator[Finding]:
    """Yield what changed in each feature since earlier nights or, if none of them read it, since training."""
    is_new_model = bool(earlier) and all(other.scale != night.scale for other in earlier)
    for name, sketch in night.profile.features.items():
        baselines, since = _feature_baselines(name, night, earlier), EARLIER_NIGHTS
        # Beside a tiny night any change is within chance, and the nearest night counts.
        baselines = [other for other in baselines if other.rows >= min(sketch.rows / 2, MIN_BASELINE_ROWS)] or baselines
        if not baselines and trained and name in trained.features:
            baselines, since = [trained.features[name]], TRAINING
        if sketch.labels and is_new_model:  # it knows other categories, and the labels' shares still tell
            baselines = [dataclasses.replace(other, unseen=max(other.unseen, sketch.unseen)) for other in baselines]
        yield from drift_gates.check_feature(name, sketch, baselines, since)


def _feature_baselines(name: str, night: NightRecord, earlier: Sequence[NightRecord]) -> list[ColumnSketch]:
    """Return a feature's earlier sketches.

    A column of dates may stay, as birthdays do, or move on with the calendar, as last visits do, so it gets both.
    """
    dated = [(other.profile.features[name], other.date) for other in earlier if name in other.profile.features]
    moved_on = [sketch.shifted((night.date - date).days) for sketch, date in dated if sketch.dates]
    return [sketch for sketch, _ in dated] + moved_on


def _check_score_drift(
    night: NightRecord, earlier: Sequence[NightRecord], trained: DataProfile | None
) -> Iterator[Finding]:
    """Yield the drift of each score. After a change of model it is expected, and is only reported."""
    if not earlier:
        profiles, since, may_stop = [trained] if trained else [], TRAINING, True
    elif same_model := [other.profile for other in earlier if other.scale == night.scale]:
        profiles, since, may_stop = same_model, EARLIER_NIGHTS, True
    else:
        profiles, since, may_stop = [other.profile for other in earlier], "the last model", False
    for name, sketch in night.profile.scores.items():
        baselines = [profile.scores[name] for profile in profiles if name in profile.scores]
        yield from drift_gates.check_drift(f"The score {name!r}", sketch, baselines, since, may_stop)


def _check_new_corruption(profile: DataProfile, earlier: Sequence[NightRecord], trained: DataProfile) -> list[Finding]:
    """Return the stops of `uplift score`, which the comparison with earlier nights can miss, if they are new."""
    stops = drift_gates.check_corruption(profile, trained)
    gates = {stop.check for stop in stops}
    if stops and any(
        other.accepted & gates or drift_gates.check_corruption(other.profile, trained) for other in earlier
    ):
        # Marked as accepted, so that the next night knows even if this one's sketches are too small to keep.
        return drift_gates.apply_accept(stops, GATES)
    return stops


def _check_slow_drift(profile: DataProfile, trained: DataProfile) -> Iterator[Finding]:
    """Yield a warning for features that have moved far from training, however small each night's step was."""
    moved = [
        name
        for name, sketch in profile.features.items()
        if name in trained.features and sketch.distance(trained.features[name]) >= SEVERE
    ]
    if moved:
        yield Finding("drift", "warn", f"{quote_names(moved)} moved far from training. Consider retraining.")
