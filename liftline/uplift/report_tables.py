"""The tables of an uplift report. They are built by column, so that all figures in one have the same precision."""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence

from liftline.artifacts.checks import Checks, Levels
from liftline.artifacts.trial import Trial
from liftline.report.formatting import MetricLookup, format_column, format_p_value, significant_sign
from liftline.stats.common.intervals import Estimate
from liftline.stats.uplift.curves import TOP_PERCENTS, ScoreRange
from liftline.uplift.report_plots import effect_label
from liftline.uplift.verdict import control_mean, for_guardrail, name_arm, ranked_gains

# For each predicted group: its customary name, what was predicted, and the sign that its measured uplift should have.
GROUP_NAMES = {
    "persuadables": ("Persuadables", "predicted to gain", 1),
    "sure_things": ("Sure things", "predicted to do well either way", 0),
    "lost_causes": ("Lost causes", "predicted to do poorly either way", 0),
    "do_not_disturbs": ("Do-not-disturbs", "predicted to be put off", -1),
}
NEARLY_ALL = 0.95


@dataclasses.dataclass(frozen=True)
class Table:
    """A table's cells, as text.

    Attributes:
        labels: The first columns, which hold words, by their headings.
        figures: The columns of numbers.
        notes: Any last columns, which hold words again.
    """

    labels: dict[str, list[str]]
    figures: dict[str, list[str]]
    notes: dict[str, list[str]] = dataclasses.field(default_factory=dict)

    @property
    def columns(self) -> list[tuple[str, list[str], bool]]:
        """Each column's heading, its cells, and whether they are words."""
        parts = (self.labels, True), (self.figures, False), (self.notes, True)
        return [(heading, cells, is_text) for part, is_text in parts for heading, cells in part.items()]

    def __len__(self) -> int:
        return len(self.columns[0][1])


def effects(trial: Trial, figures: MetricLookup) -> Table:
    """Return each arm's size, mean outcome and effect. An observational study that is only checked has raw figures."""
    is_raw = not figures.all("effect")

    def of_all(metric: str) -> list[Estimate]:
        return [figures.get(metric, arm) for arm in trial.labels]

    means = figures.levels(of_all("raw_mean" if is_raw else "mean_outcome"))
    columns = {
        "Rows": _counts(of_all("rows")),
        "Share": _shares(of_all("share")),
        f"Mean {trial.outcome}": ["" if len(trial.comparisons) > 1 and not is_raw else means[0], *means[1:]],
    }
    if is_raw:
        columns[f"Raw difference, {figures.unit}".strip(", ")] = ["", *figures.changes(of_all("raw_difference")[1:])]
    else:
        has_adjusted = bool(figures.all("effect_adjusted")) and not trial.observational
        names = {"effect": f"Effect, {figures.unit}".strip(", "), "effect_adjusted": "Adjusted" * has_adjusted}
        names = {
            metric: name for metric, name in (names | {"smallest_detectable": "Smallest detectable"}).items() if name
        }
        changes = _alike(figures, {name: of_all(metric)[1:] for metric, name in names.items()})
        first, *others = ((name, ["", *cells]) for name, cells in changes.items())
        columns |= dict([first, ("Relative lift", ["", *_percents(of_all("relative_lift")[1:])]), *others])
    return Table({"Arm": [f"{trial.control} (control)", *trial.arms]}, columns)


def arm_differences(trial: Trial, figures: MetricLookup) -> Table:
    """Return each pair of treated arms with the difference of their effects."""
    pairs = {f"{first} - {second}": (first, second) for first in trial.arms for second in trial.arms}
    rows = [row for row in figures.all("arm_difference") if row.slice == "all"]
    labels = {
        heading: [name_arm(trial, pairs[row.arm][side], "") for row in rows]
        for side, heading in enumerate(("Arm", "Against"))
    }
    columns = {
        f"Difference, {figures.unit}".strip(", "): figures.changes(row.estimate for row in rows),
        "p-value": [format_p_value(figures.get("arm_difference_p", row.arm).value) for row in rows],
    }
    return Table(labels, columns)


def guardrail(checks: Checks, figures: MetricLookup, name: str) -> Table:
    """Return each treated arm's effect on a guardrail."""
    arms, figures = checks.trial.arms, for_guardrail(checks, figures, name)
    changes = [figures.get(f"effect_{name}", arm) for arm in arms]
    treated = [figures.get("guardrail_mean", arm, slice=name) for arm in arms]
    control = list(map(control_mean, treated, changes))
    means = figures.levels([*control, *treated])
    columns = {
        f"Mean {name} without it": means[: len(arms)],
        "With it": means[len(arms) :],
        effect_label(name, figures): figures.changes(changes),
    }
    return Table({"Arm": list(arms)}, columns)


def segment(trial: Trial, figures: MetricLookup, levels: Levels) -> Table:
    """Return each arm's effect in each level of a column that has rows, and its difference from the other levels."""
    named = [
        pair
        for pair in zip(levels.names, levels.slices, strict=True)
        if figures.get("rows", trial.control, slice=pair[1]).value >= 0
    ]
    rows = [(arm, name, part) for arm in trial.arms for name, part in named]

    def column(metric: str, label: str | None = None) -> list[Estimate]:
        return [figures.get(metric, label or arm, slice=part) for arm, _, part in rows]

    changes, treated = column("effect"), column("mean_outcome")
    control = list(map(control_mean, treated, changes))
    sizes = zip(column("rows"), column("rows", trial.control), strict=True)
    alike = _alike(figures, {"effect": changes, "difference": column("segment_difference")})

    def if_estimable(cells: Sequence[str]) -> list[str]:
        return [cell * (not math.isnan(change.value)) for cell, change in zip(cells, changes, strict=True)]

    labels = {"Arm": [arm if name == named[0][0] else "" for arm, name, _ in rows]} if len(trial.arms) > 1 else {}
    columns = {
        "Rows": _counts(Estimate(own.value + other.value) for own, other in sizes),
        "Control's mean": if_estimable(figures.levels(control)),
        f"Effect, {figures.unit}".strip(", "): alike["effect"],
        "Relative lift": if_estimable(_percents(column("relative_lift"))),
        "Against the other levels": if_estimable(alike["difference"]),
        "p-value": [format_p_value(test.value) for test in column("segment_difference_p")],
    }
    return Table(labels | {"Level": [name for _, name, _ in rows]}, columns)


def gains(figures: MetricLookup, own_model: bool) -> Table:
    """Return the uplift at the top of each ranking, and its gain."""
    rows = ranked_gains(figures)
    labels = {"Arm": [row.arm for row in rows]} | ({} if own_model else {"Score": [row.model for row in rows]})
    tops = {
        "Everyone" if percent == 100 else f"Top {percent}%": [
            figures.get(f"uplift_at_{percent}", row.arm, row.model) for row in rows
        ]
        for percent in TOP_PERCENTS
    }
    return Table(labels, _alike(figures, tops) | {"Gain over random": figures.changes(row.estimate for row in rows)})


def gain_differences(trial: Trial, figures: MetricLookup) -> Table:
    """Return each pair of an arm's scores with the difference of their gains."""
    rows = figures.all("gain_difference")
    labels = {"Arm": [row.arm for row in rows]} if len(trial.arms) > 1 else {}
    differences = figures.changes(row.estimate for row in rows)
    return Table(labels | {"Scores": [row.model for row in rows]}, {"Difference in gain": differences})


def score_ranges(figures: MetricLookup, ranges: Sequence[ScoreRange]) -> Table:
    """Return each range of an arm's scores with the uplift that was measured in it."""
    edges = figures.changes(Estimate(part.lowest) for part in ranges[:-1])
    bounds = zip([*edges, ""], ["", *edges], strict=True)
    names = [
        f"{low} to {high}" if low and high else f"{low} or more" if low else f"under {high}" if high else "any"
        for low, high in bounds
    ]
    columns = {
        "Share": _shares(Estimate(part.share) for part in ranges),
        "Measured uplift": figures.changes(part.uplift for part in ranges),
    }
    return Table({f"Score, {figures.unit}".strip(", "): names}, columns)


def groups(
    figures: MetricLookup, arm: str, model: str, traits: Mapping[tuple[str, str], list[str]], is_proven: bool
) -> Table:
    """Return the predicted groups that have rows. Only those that the held-out rows bear out go by their names."""
    present = [group for group in GROUP_NAMES if figures.get("group_share", arm, model, group).value > 0]

    def column(metric: str) -> list[Estimate]:
        return [figures.get(metric, arm, model, group) for group in present]

    measured, shares = dict(zip(present, column("observed_uplift"), strict=True)), column("group_share")
    names, notes = [], []
    for group, share in zip(present, shares, strict=True):
        name, prediction, _ = GROUP_NAMES[group]
        is_real = is_borne_out(group, measured, is_proven)
        names.append(f"{name}: {prediction}" if is_real else f"{prediction.capitalize()}, but not borne out")
        fallback = "nearly everyone" if share.value >= NEARLY_ALL else "no single feature stands out"
        notes.append("; ".join(traits[arm, group]) or fallback if is_real else "")
    columns = {"Share": _shares(shares), "If untreated": figures.levels(column("baseline"))}
    columns |= _alike(
        figures, {"Predicted uplift": column("predicted_uplift"), "Measured uplift": [*measured.values()]}
    )
    return Table({"Group": names}, columns, {"What sets them apart": notes} if any(notes) else {})


def is_borne_out(group: str, measured: Mapping[str, Estimate], is_proven: bool) -> bool:
    """Return whether a group's `measured` uplift is as its name says.

    Those who gain or are put off must have an interval on that side of zero. An interval that holds zero is not enough
    to call a group unmoved: the ranking must be proven, and the interval must rule out half the uplift of one that
    moved.
    """
    uplift = measured[group]
    if sign := GROUP_NAMES[group][2]:
        return significant_sign(uplift) == sign
    moved = [
        abs(measured[other].value)
        for other in measured
        if GROUP_NAMES[other][2] and is_borne_out(other, measured, is_proven)
    ]
    return is_proven and uplift.low <= 0 <= uplift.high and max(-uplift.low, uplift.high) < max(moved, default=0) / 2


def _alike(figures: MetricLookup, columns: Mapping[str, Sequence[Estimate]]) -> dict[str, list[str]]:
    """Write several columns of differences to one precision."""
    cells = iter(figures.changes(estimate for column in columns.values() for estimate in column))
    return {heading: [next(cells) for _ in column] for heading, column in columns.items()}


def _counts(counts: Iterable[Estimate]) -> list[str]:
    return [f"{count.value:,.0f}" for count in counts]


def _shares(shares: Iterable[Estimate]) -> list[str]:
    return [f"{share.value:.1%}" for share in shares]


def _percents(ratios: Iterable[Estimate]) -> list[str]:
    return format_column(ratios, 100, "%")
