"""The tally of a trial's arms and outcomes, and what must hold of it before anything else is computed."""

import dataclasses

import numpy as np

from liftline.errors import UsageError, listed, suggestion
from liftline.schemas.trial import Lookup, Trial
from liftline.stats import strata
from liftline.stats.effects import Cells, Design, effect_metrics
from liftline.stats.hashing import label_keys
from liftline.stats.intervals import Estimate, Metric
from liftline.stats.moments import Moments
from liftline.transforms.formats.names import fold
from liftline.transforms.sample import CountedSample, Sample
from liftline.transforms.sums import Summary
from liftline.transforms.uplift.cells import ARM, CellTable
from liftline.transforms.uplift.units import Units, refuse_many_labels

STOP_UNUSABLE_STRATA = 0.5
SAMPLED_MEMBERSHIPS = 50_000
# How programs write a blank, unless --arms names it.
NO_ARM = {"NA", "#N/A", "NaN", "nan", "<NA>", "NULL", "null", "\\N"}
TRUTH_VALUES = ({"1", "true", "yes"}, {"0", "false", "no"})


@dataclasses.dataclass(frozen=True)
class Outcomes:
    """What the tally says, once the labels are settled."""

    trial: Trial  # with the arms spelled as in the data, and their shares
    binary: bool
    rows: dict[str, int]  # read, used, and left out for each reason
    label_counts: dict[str, int]  # of all rows that were read
    strata: np.ndarray  # the key of each usable one
    cells: Cells  # of those strata
    moments: Moments  # of the outcome in all arms
    population: Moments  # the same, by the sampling weights
    weight_sums: np.ndarray  # see `Tally`
    nonzero: dict[str, int]

    @property
    def blocks(self) -> np.ndarray:
        return self.trial.blocks[self.strata][:, 0] > 0

    @property
    def tail_weight(self) -> float:
        """The typical sampling weight of the rows with large outcomes."""
        return float(self.weight_sums[1, 1] / self.weight_sums[1, 0]) if self.weight_sums[1, 0] else 1.0

    def by_arm(self, column: np.ndarray) -> np.ndarray:
        """The sums of one of the cells' columns."""
        return np.bincount(self.cells.arm, column, len(self.trial.labels))

    def metrics(self, binary: bool | None = None) -> list[Metric]:
        """The arms' sizes, mean outcomes and effects. For a tally of errors, say if the outcome is `binary`."""
        rows, labels = self.by_arm(self.cells.rows), self.trial.labels
        sizes = [
            Metric(name, Estimate(value), arm)
            for arm, count in zip(labels, rows, strict=True)
            for name, value in (("rows", count), ("share", count / rows.sum()))
        ]
        binary = self.binary if binary is None else binary
        thinning = max(self.weight_sums[0, 1] / self.weight_sums[0, 0] / self.tail_weight, 1)
        nonzero, read = np.array([(self.nonzero[arm], self.label_counts[arm]) for arm in labels]).T
        frequencies = np.maximum(nonzero / read / max(nonzero.sum() / read.sum(), 1e-12), 1)
        design = Design(self.blocks, self.trial.nested, thinning)
        return sizes + effect_metrics(self.cells, design, labels, self.population, frequencies, binary)


@dataclasses.dataclass(frozen=True)
class Tally(Summary):
    label_counts: dict[str, int]
    table: CellTable
    blank_outcomes: int
    non_binary: int
    nonzero: dict[str, int]  # rows with an outcome, by arm
    moments: Moments
    population: Moments
    weight_sums: np.ndarray  # of the sampling weights and of their squares; then of both times the squared outcome
    memberships: Sample | None  # of a stratified trial: some units, each with every stratum that it is in

    @classmethod
    def of(cls, units: Units, predicted: np.ndarray | None = None) -> "Tally":
        """See `CellTable.of` for `predicted`."""
        non_binary = int(np.count_nonzero((units.outcome != 0) & (units.outcome != 1)))
        arm, weight, squares = units.arm, units.weight, units.outcome**2
        nonzero = dict(
            zip(arm.names, np.bincount(arm.codes[squares > 0], minlength=len(arm.names)).tolist(), strict=True)
        )
        moments = population = Moments.of(units.outcome)
        weight_sums = np.array([[len(squares)] * 2, [squares.sum()] * 2])
        if weight is not None:
            population, powers = Moments.weighted(units.outcome, weight), np.column_stack([weight, weight**2])
            weight_sums = np.array([powers.sum(axis=0), squares @ powers])
        memberships = None
        if units.stratum.names != [""]:
            columns = {"unit": units.keys, "stratum": units.stratum.keys[units.stratum.codes]}
            memberships = CountedSample.of(columns, units.keys, SAMPLED_MEMBERSHIPS)
        counts = units.blank_outcomes, non_binary, nonzero
        return cls(
            units.label_counts, CellTable.of(units, predicted), *counts, moments, population, weight_sums, memberships
        )

    def rows_of(self, arm: str) -> int:
        """How many rows of an arm were tallied, in usable strata or not."""
        table = self.table.table
        return int(table["rows"].to_numpy() @ (table[ARM].to_numpy() == label_keys([arm])))

    def settle(self, trial: Trial) -> Outcomes:
        """Settle the labels and the strata, unless these are the rows of a `trial` that is settled already."""
        given, trial = trial, trial if trial.shares else settled(trial, self.label_counts)
        keys, cells = self.table.compacted().cells(trial.labels)
        tallied = int(cells.rows.sum())
        if not given.shares:
            usable = _usable_strata(cells.by_arm(None, len(keys)) > 0, trial)
            all_keys, keys, cells = keys, keys[usable], cells[usable[cells.stratum]]
            cells = dataclasses.replace(cells, stratum=(usable.cumsum() - 1)[cells.stratum])
            shares, blocks = np.zeros((len(usable), len(trial.labels))), np.zeros((len(usable), 1))
            shares[usable] = strata.shares_of(cells, len(keys))
            # A block must hold its units whole, which it cannot if they have rows in several strata.
            if nested := self.memberships is None or _are_nested(self.memberships):
                blocks[usable, 0] = strata.blocks_of(cells, len(keys))
            trial = dataclasses.replace(
                trial, shares=_lookup(all_keys, shares), blocks=_lookup(all_keys, blocks), nested=nested
            )
        read, used = sum(self.label_counts.values()), int(cells.rows.sum())
        if tallied - used > STOP_UNUSABLE_STRATA * tallied:
            raise UsageError(f"Most rows are in strata of {trial.strata!r} that lack an arm. {_coarser(trial)}")
        rows = {
            "read": read,
            "used": used,
            "other_arms": read - sum(self.label_counts.get(arm, 0) for arm in trial.labels),
            "blank_outcome": self.blank_outcomes,
            "in_strata_lacking_an_arm": tallied - used,
        }
        shape = self.moments, self.population, self.weight_sums, self.nonzero
        return Outcomes(trial, not self.non_binary, rows, self.label_counts, keys, cells, *shape)


def _usable_strata(present: np.ndarray, trial: Trial) -> np.ndarray:
    """Which strata have the control and a treated arm, from the arms that are `present` in each."""
    refuse_many_labels(len(present), "--strata", trial.strata)
    compared = present[:, :1] & present[:, 1:]
    if lacking := [arm for arm, anywhere in zip(trial.arms, compared.any(axis=0), strict=True) if not anywhere]:
        if not trial.strata:
            raise UsageError("Every outcome of one arm is blank, so it cannot be compared.")
        fix = _coarser(trial) if len(lacking) == len(trial.arms) else "Name the other arms with --arms."
        raise UsageError(f"No stratum of {trial.strata!r} has rows of both {listed(lacking)} and the control. {fix}")
    return np.asarray(compared.any(axis=1))


def _coarser(trial: Trial) -> str:
    return f"Use coarser strata or, if each {trial.strata!r} was given one arm, name it with --cluster instead."


def _are_nested(memberships: Sample) -> bool:
    """Whether all but a hundredth of the units lie in one stratum. One in very many leaves the sample empty."""
    units = memberships.rows()["unit"]
    return len(units.unique()) > 0.99 * len(units)


def _lookup(keys: np.ndarray, rows: np.ndarray) -> Lookup:
    """With the median row as its default, which is that of most strata if they are alike."""
    return Lookup.of(keys, rows, np.median(rows, axis=0))


def settled(trial: Trial, counts: dict[str, int]) -> Trial:
    """The trial with its control and arms as the data spell them. A blank is never an arm."""
    refuse_many_labels(len(counts), "--treatment", trial.treatment)
    found = ", ".join(f"{repr(label) if label else '(blank)'}: {counts[label]:,}" for label in sorted(counts))
    rows = f"The rows by label in {trial.treatment!r} are {found}."
    labels = sorted(label for label in counts if label)
    if any(len(alike.intersection(map(fold, labels))) > 1 for alike in TRUTH_VALUES):
        raise UsageError(f"Some labels are two spellings of one truth value. {rows} Spell each arm one way.")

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
    allocation = tuple((spelled(arm, "--allocation"), share) for arm, share in trial.allocation)
    if allocation and (unplanned := {control, *arms} - dict(allocation).keys()):
        raise UsageError(f"--allocation has no share for {listed(sorted(unplanned))}. Give one for every arm.")
    return dataclasses.replace(trial, control=control, arms=tuple(arms), allocation=allocation)
