"""The tally of a trial's arms and outcomes, and what must hold of it before anything else is computed."""

import dataclasses

import numpy as np

from liftline.errors import UsageError, suggestion
from liftline.stats.effects import OutcomeSums, trial_metrics
from liftline.stats.intervals import Metric, buckets
from liftline.transforms.sums import Summary
from liftline.transforms.table import fold
from liftline.transforms.units import Units, refuse_many_labels
from liftline.trial import Trial


@dataclasses.dataclass(frozen=True)
class Outcomes:
    """What the tally says, once the labels are settled."""

    trial: Trial  # with the control and every treated arm spelled as in the data
    metrics: list[Metric]
    binary: bool
    rows: dict[str, int]  # read, used, in other arms, and with a blank outcome


@dataclasses.dataclass(frozen=True)
class Tally(Summary):
    label_counts: dict[str, int]
    outcomes: dict[str, OutcomeSums]
    blank_outcomes: int
    non_binary: int

    @classmethod
    def of(cls, units: Units) -> "Tally":
        bucket, outcome = buckets(units.keys), units.outcome
        sums = {label: OutcomeSums.of(bucket[rows], outcome[rows]) for label, rows in units.by_label()}
        non_binary = np.count_nonzero((outcome != 0) & (outcome != 1))
        return cls(units.label_counts, sums, units.blank_outcomes, int(non_binary))

    def settle(self, trial: Trial) -> Outcomes:
        trial = settled(trial, self.label_counts)
        for label in trial.labels:
            if label not in self.outcomes:
                raise UsageError(f"Every outcome of the arm {label!r} is blank, so it cannot be compared.")
        read, in_arms = sum(self.label_counts.values()), sum(self.label_counts[arm] for arm in trial.labels)
        rows = {
            "read": read,
            "used": sum(int(self.outcomes[label].rows.sum()) for label in trial.labels),
            "other_arms": read - in_arms,
            "blank_outcome": self.blank_outcomes,
        }
        metrics = trial_metrics({label: self.outcomes[label] for label in trial.labels})
        return Outcomes(trial, metrics, not self.non_binary, rows)


def settled(trial: Trial, counts: dict[str, int]) -> Trial:
    """The trial with its control and arms as the data spell them. A blank is never an arm."""
    refuse_many_labels(len(counts), trial.treatment)
    found = ", ".join(f"{repr(label) if label else '(blank)'}: {counts[label]:,}" for label in sorted(counts))
    rows = f"The rows by label in {trial.treatment!r} are {found}."
    labels = sorted(label for label in counts if label)

    def spelled(wanted: str, option: str) -> str:
        matches = [label for label in labels if fold(label) == fold(wanted)]
        if not matches:
            raise UsageError(f"{option} {wanted!r} is not a label.{suggestion(wanted, labels)} {rows}")
        if len(matches) > 1:
            raise UsageError(f"Some labels differ only in letter case. {rows} Spell each arm one way.")
        return matches[0]

    control = spelled(trial.control, "--control")
    arms = dict.fromkeys(spelled(arm, "--arms") for arm in trial.arms or labels)
    arms.pop(control, None)
    if not arms:
        raise UsageError(f"There is only one arm, and a trial needs a treated one beside the control. {rows}")
    if "" in counts and not trial.arms:
        raise UsageError(
            f"Some rows have no arm. {rows} Fill them in, or name the treated arms with --arms to leave them out."
        )
    return dataclasses.replace(trial, control=control, arms=tuple(arms))
