"""The tally of a trial's arms and outcomes, and what must hold of it before anything else is computed."""

import dataclasses
import itertools

import numpy as np

from liftline.errors import UsageError, suggestion
from liftline.schemas.trial import Trial
from liftline.stats.effects import OutcomeSums, Strata, effect_metrics, size_metrics
from liftline.stats.intervals import BUCKETS, Estimate, Metric, buckets, replicates
from liftline.stats.moments import Moments
from liftline.transforms.formats.names import fold
from liftline.transforms.sums import Summary
from liftline.transforms.uplift.units import OF_THE_ARM_RECEIVED, Units, refuse_many_labels

FALSE_STOP = 0.001  # the chance that one kind of check stops a sound trial
STOP_WEIGHT_GAP = 0.05
STOP_UNUSABLE_STRATA = 0.5
NO_ARM = {
    "NA",
    "#N/A",
    "NaN",
    "nan",
    "<NA>",
    "NULL",
    "null",
    "\\N",
}  # how programs write a blank, unless --arms names it


@dataclasses.dataclass(frozen=True)
class Outcomes:
    """What the tally says, once the labels are settled."""

    trial: Trial  # with the arms spelled as in the data, and their shares
    metrics: list[Metric]
    binary: bool
    rows: dict[str, int]  # read, used, and left out for each reason
    strata: Strata
    arms: dict[str, OutcomeSums]
    moments: Moments  # of the outcome in all arms


@dataclasses.dataclass(frozen=True)
class Tally(Summary):
    label_counts: dict[str, int]
    cells: dict[tuple[str, str], OutcomeSums]  # by (arm, stratum)
    blank_outcomes: int
    non_binary: int
    moments: Moments

    @classmethod
    def of(cls, units: Units) -> "Tally":
        names = list(itertools.product(units.arm.names, units.stratum.names))
        cell = (units.arm.codes.astype(int) * len(units.stratum.names) + units.stratum.codes) * BUCKETS
        sums = OutcomeSums.of(
            cell + buckets(units.keys), units.outcome, units.weight, units.logged, len(names) * BUCKETS
        )
        by_name = zip(names, *(array.reshape(-1, BUCKETS) for array in sums.arrays), strict=True)
        cells = {name: OutcomeSums(*arrays) for name, *arrays in by_name if arrays[0].any()}
        non_binary = np.count_nonzero((units.outcome != 0) & (units.outcome != 1))
        return cls(units.label_counts, cells, units.blank_outcomes, int(non_binary), Moments.of(units.outcome))

    def settle(self, trial: Trial) -> Outcomes:
        trial = settled(trial, self.label_counts)
        names = self._usable_strata(trial)
        by_stratum = [
            OutcomeSums(*map(np.stack, zip(*(self.cells[arm, name].arrays for name in names), strict=True)))
            for arm in trial.labels
        ]
        strata = Strata.of(by_stratum)
        arms = {arm: strata.pooled(number, by_stratum[number]) for number, arm in enumerate(trial.labels)}
        read, in_arms = sum(self.label_counts.values()), sum(self.label_counts[arm] for arm in trial.labels)
        used, tallied = (sum(int(sums.rows.sum()) for sums in each.values()) for each in (arms, self.cells))
        if tallied - used > STOP_UNUSABLE_STRATA * tallied:
            raise UsageError(f"Most rows are in strata of {trial.strata!r} that lack an arm. Use coarser strata.")
        rows = {
            "read": read,
            "used": used,
            "other_arms": read - in_arms,
            "blank_outcome": self.blank_outcomes,
            "in_strata_lacking_an_arm": tallied - used,
        }
        shares = dict(zip(names, map(tuple, strata.shares.T.tolist()), strict=True))
        filled = np.sum([sums.rows for sums in arms.values()], axis=0) > 0
        means = {arm: sums.means(filled) for arm, sums in arms.items()}
        metrics = size_metrics(arms) + effect_metrics(means, arms, self.moments.lump)
        trial = dataclasses.replace(trial, shares=shares)
        return Outcomes(trial, metrics, not self.non_binary, rows, strata, arms, self.moments)

    def check_propensities(self, trial: Trial) -> None:
        """In each arm, the inverse propensities must add up to about the number of rows in the whole log."""
        if not trial.propensity:
            return
        mass = np.sum([sums.mass for sums in self.cells.values()], axis=0)
        filled, kept = mass > 0, sum(int(sums.rows.sum()) for sums in self.cells.values())
        read = sum(self.label_counts.values())
        whole = read / sum(self.label_counts[arm] for arm in trial.labels)
        for arm in trial.labels:
            covered = Estimate.of(replicates(self.cells[arm, ""].weight, filled) / replicates(mass, filled) / whole)
            # A log of the arms in use may carry their chances among themselves, or among all arms.
            gap = min(abs(covered.value - 1), abs(covered.value - 1 / whole))
            if gap - covered.margin(FALSE_STOP / len(trial.labels)) > STOP_WEIGHT_GAP:
                raise UsageError(
                    f"The weights 1/{trial.propensity} of the arm {arm!r} add up to {covered.value:.2f} times the "
                    f"{round(kept * whole):,} rows, but should match them. {OF_THE_ARM_RECEIVED} "
                    "Every row must also have had some chance of every arm."
                )

    def _usable_strata(self, trial: Trial) -> list[str]:
        """Only a stratum with every arm says anything about the effects."""
        names = sorted({name for _, name in self.cells})
        refuse_many_labels(len(names), "--strata", trial.strata)
        usable = [name for name in names if all((arm, name) in self.cells for arm in trial.labels)]
        if not usable and trial.strata:
            raise UsageError(f"No stratum of {trial.strata!r} has rows of every arm. Use coarser strata.")
        if not usable:
            raise UsageError("Every outcome of one arm is blank, so it cannot be compared.")
        return usable


def settled(trial: Trial, counts: dict[str, int]) -> Trial:
    """The trial with its control and arms as the data spell them. A blank is never an arm."""
    refuse_many_labels(len(counts), "--treatment", trial.treatment)
    found = ", ".join(f"{repr(label) if label else '(blank)'}: {counts[label]:,}" for label in sorted(counts))
    rows = f"The rows by label in {trial.treatment!r} are {found}."
    labels = sorted(label for label in counts if label)

    def spelled(wanted: str, option: str) -> str:
        matches = [label for label in labels if fold(label).rstrip(".") == fold(wanted).rstrip(".")]
        if fold(wanted) not in map(fold, matches):
            raise UsageError(f"{option} {wanted!r} is not a label.{suggestion(wanted, labels)} {rows}")
        if len(matches) > 1:
            raise UsageError(
                f"Some labels differ only in letter case, accents or a full stop. {rows} Spell each arm one way."
            )
        return matches[0]

    control = spelled(trial.control, "--control")
    arms = dict.fromkeys(spelled(arm, "--arms") for arm in trial.arms or labels)
    arms.pop(control, None)
    if not arms:
        raise UsageError(f"There is only one arm, and a trial needs a treated one beside the control. {rows}")
    if not trial.arms and ("" in counts or NO_ARM & arms.keys()):
        raise UsageError(
            f"Some rows have no arm. {rows} Fill them in, or name the treated arms with --arms to leave the rest out."
        )
    return dataclasses.replace(trial, control=control, arms=tuple(arms))
