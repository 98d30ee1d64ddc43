"""Judge a night beside earlier ones, with the gates of `liftline.gates` and those that need a history."""

import dataclasses
from collections.abc import Collection, Iterator, Sequence

from liftline import gates
from liftline.errors import listed
from liftline.gates import TRAINING
from liftline.nights import counts
from liftline.nights.ledger import Night
from liftline.schemas.checks import Finding
from liftline.schemas.gates import GATES
from liftline.stats.drift import SEVERE, Profile, Sketch
from liftline.stats.segments import OTHER_UNIT

COMPARED_NIGHTS = 14  # two of each weekday
FEWEST_COMPARED = 200  # rows of a night, for it to vouch for a larger one
FEWEST_CHANGES = 3  # nights that all differ, after which a copy is a fault


def judge(night: Night, earlier: Sequence[Night], trained: Profile | None, accept: Collection[str]) -> list[Finding]:
    """`earlier` nights come nearest first. Until there are any, the rows that the model was `trained` on stand in."""
    profile, profiles = night.profile, [each.profile for each in earlier] or list(filter(None, [trained]))
    alike = [each.profile for each in earlier if each.scale == night.scale] if earlier else profiles
    since = "earlier nights" if earlier else TRAINING
    findings = [*gates.scores(profile), *counts.judge(night, earlier), *_stale(night, earlier)]
    findings += _amounts(night, earlier)
    findings += _schema(night, earlier[0]) if earlier else ()
    for name, sketch in profile.features.items():
        known, source = _earlier(name, night, earlier), "earlier nights"
        # Beside a tiny night any change is within chance, and the nearest night counts.
        known = [each for each in known if each.rows >= min(sketch.rows / 2, FEWEST_COMPARED)] or known
        if not known and trained and name in trained.features:
            known, source = [trained.features[name]], TRAINING
        if sketch.labels and not alike:  # another model knows other categories, and the labels' shares still tell
            known = [dataclasses.replace(each, unseen=max(each.unseen, sketch.unseen)) for each in known]
        findings += gates.feature(name, sketch, known, source)
    for name, sketch in profile.scores.items():
        known = [each.scores[name] for each in alike or profiles if name in each.scores]
        findings += gates.drift(f"The score {name!r}", sketch, known, since if alike else "the last model", bool(alike))
    if trained and all(each.level != "stop" for each in findings):
        findings += _implausible(profile, earlier, trained)
    if trained and earlier:
        moved = [name for name, each in profile.features.items() if _moved(each, trained.features.get(name)) >= SEVERE]
        if moved:
            findings.append(Finding("drift", "warn", f"{listed(moved)} moved far from training. Consider retraining."))
    return gates.accepting(findings, accept)


def _implausible(profile: Profile, earlier: Sequence[Night], trained: Profile) -> list[Finding]:
    """Return the stops of `uplift score` that the comparison with earlier nights can miss, unless they are not new."""
    findings = gates.corrupted(profile, trained)
    for night in earlier if findings else ():
        if night.accepted & {each.check for each in findings} or gates.corrupted(night.profile, trained):
            # Marked as accepted, so that the next night knows even if this one's sketches are too small to keep.
            return gates.accepting(findings, GATES)
    return findings


def lost_history(damaged: Sequence[str], earlier: Sequence[Night]) -> Iterator[Finding]:
    """Yield a stop if no earlier record can be read, since the counts then go unchecked, or a warning if some can."""
    if damaged and earlier:
        yield Finding("rows", "warn", f"The gates left out {listed(damaged)}, which cannot be read.")
    elif damaged:
        told = f"The gates have nothing to compare with, since {listed(damaged)} cannot be read."
        yield Finding(
            "rows", "stop", f"{told} Restore it, run its date again with --force, or check the count yourself."
        )


def largest_drift(night: Night, earlier: Sequence[Night]) -> float | None:
    """Of any feature, from the nearest earlier night."""
    features = night.profile.features.items() if earlier else ()
    moves = (min(map(each.distance, _earlier(name, night, earlier)), default=0.0) for name, each in features)
    return max(moves, default=None)


def _earlier(name: str, night: Night, earlier: Sequence[Night]) -> list[Sketch]:
    """A column of dates may stay, as birthdays do, or move on with the calendar, as last visits do."""
    known = [(each.profile.features[name], each.date) for each in earlier if name in each.profile.features]
    moved = [sketch.shifted((night.date - date).days) for sketch, date in known if sketch.dates]
    return [sketch for sketch, _ in known] + moved


def _moved(sketch: Sketch, earlier: Sketch | None) -> float:
    return sketch.distance(earlier) if earlier else 0.0


def _stale(night: Night, earlier: Sequence[Night]) -> Iterator[Finding]:
    """Data that has stood still before may do so again."""
    known = [each.content for each in earlier if each.content]
    if night.content in known:
        same = next(each.date for each in earlier if each.content == night.content)
        changing = len(set(known)) == len(known) >= FEWEST_CHANGES
        yield Finding("stale", "stop" if changing else "warn", f"The data is the same as that of {same}.")


def _amounts(night: Night, earlier: Sequence[Night]) -> Iterator[Finding]:
    for name, size in night.amounts.items():
        known = [each.amounts[name] for each in earlier if name in each.amounts]
        if known and not min(known) / OTHER_UNIT < size < max(known) * OTHER_UNIT:
            yield Finding(
                "drift", "stop", f"The column {name!r} has drifted: it is about {size:.4g}, and was {known[0]:.4g}."
            )


def _schema(night: Night, last: Night) -> Iterator[Finding]:
    for name, kind in night.schema.items():
        if last.schema.get(name, kind) != kind:
            yield Finding("schema", "stop", f"The schema changed: {name} is {kind}, but was {last.schema[name]}.")
    if changed := sorted(set(night.other_columns) ^ set(last.other_columns)):
        yield Finding("schema", "warn", f"Columns that are not read came or went: {listed(changed)}.")
