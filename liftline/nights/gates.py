"""Judge a night by itself and beside earlier ones. A gate stops it only for a change that is both certain and large."""

import dataclasses
from collections.abc import Collection, Iterator, Sequence

from liftline.errors import listed
from liftline.nights import counts
from liftline.nights.counts import OTHER_UNIT, SURE
from liftline.nights.ledger import ACCEPTED, Night
from liftline.nights.settings import GATES
from liftline.schemas.checks import Finding
from liftline.stats.drift import Profile, Sketch, margin

COMPARED_NIGHTS = 14  # two of each weekday
MILD, SEVERE = 0.1, 0.3  # as `Sketch.distance` measures them
TOLD_REASONS = 5
TRAINING = "training"
FEWEST_CHANGES = 3  # nights that all differ, after which a copy is a fault
FEWEST_ROWS = 30  # below this, equal scores may be chance


def judge(night: Night, earlier: Sequence[Night], trained: Profile | None, accept: Collection[str]) -> list[Finding]:
    """`earlier` nights come nearest first. Until there are any, the rows that the model was `trained` on stand in."""
    profile, profiles = night.profile, [each.profile for each in earlier] or list(filter(None, [trained]))
    alike = [each.profile for each in earlier if each.scale == night.scale] if earlier else profiles
    since = "earlier nights" if earlier else TRAINING
    findings = [*_scores(profile), *counts.judge(night, earlier), *_stale(night, earlier)]
    findings += _amounts(night, earlier)
    findings += _schema(night, earlier[0]) if earlier else ()
    for name, sketch in profile.features.items():
        known, source = _earlier(name, night, earlier), "earlier nights"
        if not known and trained and name in trained.features:
            known, source = [trained.features[name]], TRAINING
        if sketch.labels and not alike:  # another model knows other categories, and the labels' shares still tell
            known = [dataclasses.replace(each, unseen=max(each.unseen, sketch.unseen)) for each in known]
        findings += _feature(name, sketch, known, source)
    for name, sketch in profile.scores.items():
        known = [each.scores[name] for each in alike or profiles if name in each.scores]
        findings += _drift(f"The score {name!r}", sketch, known, since if alike else "the last model", bool(alike))
    if trained and earlier:
        moved = [name for name, each in profile.features.items() if _moved(each, trained.features.get(name)) >= SEVERE]
        if moved:
            findings.append(Finding("drift", "warn", f"{listed(moved)} moved far from training. Consider retraining."))
    return accepting(findings, accept)


def accepting(findings: Sequence[Finding], accept: Collection[str]) -> list[Finding]:
    return [
        dataclasses.replace(each, level="warn", message=ACCEPTED + each.message)
        if each.level == "stop" and each.check in accept
        else each
        for each in findings
    ]


def reasons(stops: Sequence[Finding]) -> str:
    told = " ".join(each.message for each in stops[:TOLD_REASONS]) + (" And more." if stops[TOLD_REASONS:] else "")
    gates = list(dict.fromkeys(each.check for each in stops))
    overrule = (
        f" If that is as it should be, run again with --accept {','.join(gates)}." if {*gates} <= {*GATES} else ""
    )
    return f"Not published. {told}{overrule}"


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


def _scores(profile: Profile) -> Iterator[Finding]:
    if profile.not_finite:
        message = f"{profile.not_finite:,} rows have a score that is not finite. Restore or retrain the model."
        yield Finding("finite", "stop", message)
    elif profile.constant and next(iter(profile.scores.values())).rows >= FEWEST_ROWS:
        yield Finding("constant", "stop", "Every row has the same score, so the scores rank nobody.")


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


def _feature(name: str, sketch: Sketch, known: Sequence[Sketch], since: str) -> Iterator[Finding]:
    def gone(other: Sketch) -> bool:
        expected = (1 - other.blank) * min(sketch.rows, other.rows)
        emptied = sketch.blank == 1 and expected > SURE**2
        return emptied or sketch.blank - other.blank - margin(sketch.rows, other.rows) >= SEVERE

    def had_values(other: Sketch) -> bool:
        return other.nonzero.rows * min(sketch.rows / other.rows, 1) > SURE**2 and not other.constant

    if known and all(map(gone, known)):
        most = max(each.blank for each in known)
        message = f"The column {name!r} is blank in {sketch.blank:.0%} of rows, against {most:.0%} in {since}."
        yield Finding("blank", "stop", message)
    elif known and sketch.numbers.rows and not sketch.nonzero.rows and all(map(had_values, known)):
        yield Finding("blank", "stop", f"The column {name!r} holds only zeros, unlike in {since}.")
    else:  # by design, dates leave training behind, and a column with one value a night, such as the weekday, changes
        designed = sketch.dates if since == TRAINING else sketch.constant and all(each.constant for each in known)
        yield from _drift(f"The column {name!r}", sketch, known, since, not designed)


def _drift(what: str, sketch: Sketch, known: Sequence[Sketch], since: str, may_stop: bool) -> Iterator[Finding]:
    """The nearest night counts, so that a weekend is judged by a weekend."""
    distance = min(map(sketch.distance, known), default=0)
    if distance >= MILD:
        middle = [
            each.numbers.quantiles[len(each.numbers.quantiles) // 2] for each in (sketch, known[0]) if each.numbers.rows
        ]
        detail = " Its median is {:.4g}, and was {:.4g}.".format(*middle) if len(set(middle)) == 2 else ""
        detail = "" if sketch.dates else detail
        if sketch.unseen >= MILD:
            detail = f" The model does not know its value in {sketch.unseen:.0%} of rows."
        message = f"{what} has drifted from {since}: {distance:.0%} of rows or more moved.{detail}"
        yield Finding("drift", "stop" if may_stop and distance >= SEVERE else "warn", message)
