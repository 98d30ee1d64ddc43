"""The exact sums over all of a trial's rows, from which its design is settled and its average effects follow.

    TrialBatch -> TrialTally -> (+ over all batches) -> TrialTally.settle -> SettledTally.metrics

A batch cannot know which labels the other batches hold, so a tally keeps its sums by the keys of the labels. Settling
then picks the control and the treated arms, leaves out the strata that cannot compare them, and numbers what is left.
The estimators themselves are in `liftline.stats.uplift.effects`.
"""

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np
import pyarrow as pa

from liftline.aggregates import CountedHashSample, HashSample, Mergeable
from liftline.artifacts.trial import KeyedRows, Trial
from liftline.errors import UsageError, quote_names, suggestion
from liftline.ingest.formats.names import normalize_name
from liftline.ingest.inference import label_value
from liftline.stats.common.hashing import Salt, label_keys, splitmix64
from liftline.stats.common.intervals import JACKKNIFE_BUCKETS, Estimate, Metric
from liftline.stats.common.moments import Moments
from liftline.stats.uplift.comparisons import arm_differences, dose_metrics, with_p_values
from liftline.stats.uplift.effects import CellSums, EffectEstimator, OutcomeSums, VarianceDesign, ipw_weights
from liftline.stats.uplift.observational import EstimandWeights
from liftline.stats.uplift.strata import arm_shares, find_blocks
from liftline.uplift.batches import LabelColumn, TrialBatch, refuse_many_labels

# A cell's cluster is the low bits of its unit's hash. The table keeps the most bits at which it has at most
# `EXACT_CELLS` entries, so a small trial's units stay apart, and a large one's are pooled into its jackknife buckets.
CLUSTER_MASKS = (2**32 - 1, 2**12 - 1, JACKKNIFE_BUCKETS - 1)
EXACT_CELLS, MAX_CELLS = 1 << 15, 30_000_000
SAMPLED_UNITS = 500_000  # of each arm
NESTING_SAMPLE = 50_000  # pairs of a unit and a stratum, which show whether units span strata
MAX_UNUSABLE_SHARE = 0.5  # of the rows, in strata that lack an arm

BLANK_LABELS = {"NA", "#N/A", "NaN", "nan", "<NA>", "NULL", "null", "\\N", "."}  # no arms, unless --arms names them
TRUTH_VALUES = ({"1", "true", "yes"}, {"0", "false", "no"})

# The columns of the sample of units.
UNIT, UNIT_STRATUM, IS_TEST = "unit", "stratum", "is_test"
# The columns of the cell table.
_STRATUM, _ARM, _CLUSTER = _KEYS = ("stratum", "arm", "cluster")
_SUMS, _PREDICTED = ("rows", "mass", "weight", "total", "squares"), "predicted_{}"


@dataclasses.dataclass(frozen=True)
class CellTable:
    """A trial's `CellSums` while they are being added up: a sparse table that merges in any order.

    Attributes:
        table: The keys and the sums of the cells. A cell may have several entries.
        mask: The one of the `CLUSTER_MASKS` to which the clusters are to be pooled.
        distinct: A lower bound on the number of cells.
        limit: The most entries at which the clusters are pooled no further than to the second mask.
    """

    table: pa.Table
    mask: int
    distinct: int
    limit: int = EXACT_CELLS

    @classmethod
    def from_batch(
        cls,
        units: TrialBatch,
        predictions: np.ndarray | None = None,
        estimand: EstimandWeights | None = None,
        strata: tuple[np.ndarray, np.ndarray] | None = None,
    ) -> "CellTable":
        """Sum a batch by cell. The first arguments are those of `TrialTally.from_batch`.

        `strata` are other groups than the batch's strata: their keys, and each row's index among those.
        """
        stratum_keys, stratum = strata or (units.stratum.name_keys, units.stratum.codes)
        hashes, arms = splitmix64(units.keys, Salt.BUCKET).view(np.int64), len(units.arm.names)
        head = np.sort(hashes[: EXACT_CELLS + EXACT_CELLS // 8] & CLUSTER_MASKS[0])
        mask = CLUSTER_MASKS[1 if np.count_nonzero(np.diff(head)) >= EXACT_CELLS else 0]
        code = (stratum.astype(np.int64) * arms + units.arm.codes) * (mask + 1) + (hashes & mask)
        if (size := len(stratum_keys) * arms * (mask + 1)) <= 4 * len(code):
            codes, cell = np.arange(size), code  # so few cells are possible that no sort is needed
        else:
            codes, cell = np.unique(code, return_inverse=True)

        mass, weight = units.weight, ipw_weights(units.weight, units.logged_propensity)
        if estimand:
            mass, weight = units.weighted(estimand.population), units.weighted(estimand.balancing)
        sums = OutcomeSums.from_rows(cell, units.outcome, mass, weight, len(codes))
        squares = sums.rows if weight is None else np.bincount(cell, weight**2, len(codes))
        columns = dict(zip(_SUMS, (*sums.arrays, squares), strict=True))
        for number, predicted in enumerate(() if predictions is None else predictions.T):
            weighted = predicted if mass is None else predicted * mass
            columns[_PREDICTED.format(number)] = np.bincount(cell, weighted, len(codes))

        filled = np.flatnonzero(sums.rows)
        stratum, arm = np.divmod(codes[filled] // (mask + 1), max(arms, 1))
        keys = stratum_keys[stratum], units.arm.name_keys[arm], codes[filled] & mask
        table = pa.table([*keys, *(column[filled].astype(float) for column in columns.values())], [*_KEYS, *columns])
        return cls(table, mask, len(table))

    def __add__(self, other: "CellTable") -> "CellTable":
        coarser = max(self, other, key=lambda cells: (-cells.mask, cells.distinct))
        merged = dataclasses.replace(coarser, table=pa.concat_tables([self.table, other.table]))
        return merged.compacted() if len(merged.table) > 3 * max(merged.distinct, EXACT_CELLS // 2) else merged

    def compacted(self) -> "CellTable":
        """Return the table with one entry for each cell, pooling the clusters further if they are too many."""
        table, names = self.table, self.table.schema.names
        for mask in CLUSTER_MASKS[CLUSTER_MASKS.index(self.mask) :]:
            table = table.set_column(_KEYS.index(_CLUSTER), _CLUSTER, pa.array(table[_CLUSTER].to_numpy() & mask))
            table = table.group_by(_KEYS, use_threads=False).aggregate([(name, "sum") for name in names[len(_KEYS) :]])
            table = table.rename_columns(names)
            if len(table) <= (EXACT_CELLS if mask == CLUSTER_MASKS[0] else self.limit):
                break
        if len(table) > MAX_CELLS:
            raise UsageError(
                "The strata are both too many and too large to tally. Use coarser ones, or give each row's "
                "probability with --propensity."
            )
        # The chunks are slices of one buffer, which each would take along whole to another worker.
        return CellTable(table.combine_chunks(), mask, len(table), self.limit)

    def with_strata(self, relabel: Callable[[np.ndarray], np.ndarray]) -> "CellTable":
        """Return the table with other keys for its strata. Those that get the same key are merged."""
        keys = pa.array(relabel(self.table[_STRATUM].to_numpy()))
        return dataclasses.replace(self, table=self.table.set_column(_KEYS.index(_STRATUM), _STRATUM, keys))

    def count_rows(self, arm: str) -> int:
        """Return the number of an arm's rows, in usable strata or not."""
        return int(self.table["rows"].to_numpy() @ (self.table[_ARM].to_numpy() == label_keys([arm])))

    def to_cell_sums(self, labels: Sequence[str]) -> tuple[np.ndarray, CellSums]:
        """Return the key of each stratum, and the cells with the arms numbered as in `labels`."""
        table = self.compacted().table
        columns = {name: table[name].to_numpy() for name in table.schema.names}
        stratum_keys, stratum = np.unique(columns[_STRATUM], return_inverse=True)
        predicted = [columns.get(_PREDICTED.format(arm), np.zeros(len(table))) for arm in range(len(labels))]
        return stratum_keys, CellSums(
            stratum=stratum,
            arm=(columns[_ARM][:, np.newaxis] == label_keys(labels)).argmax(axis=1),
            cluster=np.unique(columns[_CLUSTER], return_inverse=True)[1],
            bucket=columns[_CLUSTER] & (JACKKNIFE_BUCKETS - 1),
            predicted=np.column_stack(predicted),
            **{name: columns[name] for name in _SUMS},
        )


@dataclasses.dataclass(frozen=True)
class OutcomeShape(Mergeable):
    """The distribution of the outcome over all arms, as the checks and the skewness correction need it.

    Attributes:
        moments: Of the rows as they are.
        population: Of the rows under their sampling weights.
        non_binary: The number of outcomes that are neither 0 nor 1.
        nonzero: By arm, the number of outcomes that are not 0.
        weight_sums: The sums of the sampling weights and of their squares.
        tail_weight_sums: The same, with each row's term multiplied by its squared outcome.
    """

    moments: Moments
    population: Moments
    non_binary: int
    nonzero: dict[str, int]
    weight_sums: np.ndarray
    tail_weight_sums: np.ndarray

    @classmethod
    def from_rows(cls, outcome: np.ndarray, arm: LabelColumn, weight: np.ndarray | None) -> "OutcomeShape":
        """Describe the outcomes of some rows, given their arms and any sampling weights."""
        squares = outcome**2
        non_binary, nonzero = int(np.count_nonzero((outcome != 0) & (outcome != 1))), arm[squares > 0].counts()
        moments = Moments.from_values(outcome)
        if weight is None:
            return cls(moments, moments, non_binary, nonzero, np.full(2, len(outcome)), np.full(2, squares.sum()))
        population = Moments.from_weighted_values(outcome, weight)
        powers = np.column_stack([weight, weight**2])
        return cls(moments, population, non_binary, nonzero, powers.sum(axis=0), squares @ powers)

    @property
    def binary(self) -> bool:
        """Whether every outcome is 0 or 1."""
        return not self.non_binary

    @property
    def tail_weight(self) -> float:
        """The typical sampling weight of the rows with large outcomes."""
        total, squares = self.tail_weight_sums
        return float(squares / total) if total else 1.0

    @property
    def thinning(self) -> float:
        """The typical sampling weight of all rows over the `tail_weight`, and at least 1."""
        total, squares = self.weight_sums
        return float(max(squares / total / self.tail_weight, 1))

    def frequencies(self, rows: Mapping[str, float]) -> np.ndarray:
        """Return `OutcomeSkew.frequencies` for each arm, given its number of `rows`."""
        nonzero, counts = np.array([(self.nonzero.get(arm, 0), count) for arm, count in rows.items()]).T
        return np.asarray(np.maximum(nonzero / np.maximum(counts, 1) / max(nonzero.sum() / counts.sum(), 1e-12), 1))


@dataclasses.dataclass(frozen=True)
class SettledTally:
    """A whole trial's sums, once its arms and its usable strata are known.

    Attributes:
        trial: The settled trial.
        rows: The numbers of rows that were read, used, and left out for each reason.
        label_counts: The number of rows with each treatment label, used or not.
        stratum_keys: The key of each usable stratum.
        cells: The sums in those strata.
        outcome: The distribution of the outcome.
    """

    trial: Trial
    rows: dict[str, int]
    label_counts: dict[str, int]
    stratum_keys: np.ndarray
    cells: CellSums
    outcome: OutcomeShape

    @property
    def cluster_counts(self) -> np.ndarray:
        """The number of clusters, by [usable stratum, arm]."""
        return self.cells.cluster_counts(len(self.stratum_keys))

    def sum_by_arm(self, column: np.ndarray) -> np.ndarray:
        """Return each arm's sum of one of the cells' columns."""
        return np.bincount(self.cells.arm, column, len(self.trial.labels))

    def estimator(self, binary: bool | None = None, shifts: Mapping[int, Estimate] | None = None) -> EffectEstimator:
        """Return what compares the arms.

        Args:
            binary: Whether the outcome is 0 or 1. Give it for a tally of residuals, which does not show that.
            shifts: As in `EffectEstimator`.
        """
        trial, outcome = self.trial, self.outcome
        frequencies = outcome.frequencies({arm: self.label_counts[arm] for arm in trial.labels})
        design = VarianceDesign(trial.is_block(self.stratum_keys), trial.nested, outcome.thinning)
        binary = outcome.binary if binary is None else binary
        return EffectEstimator(self.cells, design, outcome.population, frequencies, binary, shifts or {})

    def metrics(self, binary: bool | None = None, shifts: Mapping[int, Estimate] | None = None) -> list[Metric]:
        """Return the arms' sizes, mean outcomes and average effects, how they differ, and any response to the dose.

        The arguments are those of `estimator`.
        """
        trial, estimator, rows = self.trial, self.estimator(binary, shifts), self.sum_by_arm(self.cells.rows)
        metrics = []
        for arm, count in zip(trial.labels, rows, strict=True):
            metrics += [Metric("rows", Estimate(count), arm), Metric("share", Estimate(count / rows.sum()), arm)]
        metrics += estimator.metrics(trial.labels, trial.direction)
        effects = {arm: contrast.effect for arm, contrast in enumerate(estimator.contrasts, 1)}
        differences = arm_differences(estimator, effects, trial.labels, trial.direction)
        metrics += with_p_values(differences, math.comb(len(trial.arms), 2))
        if trial.dose:
            metrics += dose_metrics(estimator.contrasts, trial.labels, np.array(trial.doses), rows)
        return metrics

    def with_outcome(self, other: "TrialTally") -> "SettledTally":
        """Return the tally of another outcome of the same rows, such as a guardrail, in the same strata."""
        keys, cells = other.cells.to_cell_sums(self.trial.labels)
        cells = cells[np.isin(keys, self.stratum_keys)[cells.stratum]]
        cells = dataclasses.replace(cells, stratum=np.searchsorted(self.stratum_keys, keys)[cells.stratum])
        return dataclasses.replace(self, cells=cells, outcome=other.outcome)


@dataclasses.dataclass(frozen=True)
class TrialTally(Mergeable):
    """The sums of some batches of a trial. `+` merges two tallies.

    Attributes:
        label_counts: The number of rows with each treatment label, used or not.
        blank_outcomes: The number of rows whose outcome was blank.
        cells: The sums by stratum, arm and cluster.
        outcome: The distribution of the outcome.
        units: By arm, a sample of the distinct clusters or ids, with each `UNIT`'s rows counted by `UNIT_STRATUM` and
            `IS_TEST`. It is empty if every row is its own unit, or if the trial is settled already.
    """

    label_counts: dict[str, int]
    blank_outcomes: int
    cells: CellTable
    outcome: OutcomeShape
    units: dict[str, HashSample]

    @classmethod
    def from_batch(
        cls,
        units: TrialBatch,
        trial: Trial,
        predictions: np.ndarray | None = None,
        estimand: EstimandWeights | None = None,
        sample_units: bool = True,
    ) -> "TrialTally":
        """Tally a batch.

        Args:
            units: Its rows.
            trial: Their trial.
            predictions: Predicted outcomes by [row, arm]. The batch's outcomes must then be their residuals.
            estimand: In an observational study, the rows' weights under its estimand.
            sample_units: Whether to fill in `units`. Of several tallies of the same rows, only one needs them.
        """
        samples: dict[str, HashSample] = {}
        if sample_units and trial.unit and not trial.is_settled:
            columns = {UNIT: units.keys, UNIT_STRATUM: units.stratum.row_keys, IS_TEST: units.in_test_files(trial)}
            for label, rows in units.arm.groups():
                of_arm = {name: column[rows] for name, column in columns.items()}
                samples[label] = CountedHashSample.from_columns(of_arm, of_arm[UNIT], SAMPLED_UNITS)
        cells = CellTable.from_batch(units, predictions, estimand)
        outcome = OutcomeShape.from_rows(units.outcome, units.arm, units.weight)
        return cls(units.label_counts, units.blank_outcomes, cells, outcome, samples)

    def settle(self, declared: Trial) -> SettledTally:
        """Settle the labels and the strata of the trial, unless that was done on all of its rows before.

        Raises:
            UsageError: The labels make no trial, or too few strata can compare the arms.
        """
        trial = declared if declared.is_settled else resolve_labels(declared, self.label_counts)
        stratum_keys, cells = self.cells.to_cell_sums(trial.labels)
        tallied = int(cells.rows.sum())
        if not declared.is_settled:
            usable = _usable_strata(cells.cluster_counts(len(stratum_keys)) > 0, trial)
            cells = cells[usable[cells.stratum]]
            cells = dataclasses.replace(cells, stratum=(usable.cumsum() - 1)[cells.stratum])
            nested = not (trial.strata and self.units) or _units_are_nested(self.units.values())
            trial = _with_strata(dataclasses.replace(trial, nested=nested), stratum_keys, usable, cells)
            stratum_keys = stratum_keys[usable]

        read, used = sum(self.label_counts.values()), int(cells.rows.sum())
        if tallied - used > MAX_UNUSABLE_SHARE * tallied:
            raise UsageError(f"Most rows are in strata of {trial.strata!r} that lack an arm. {_strata_advice(trial)}")
        rows = {
            "read": read,
            "used": used,
            "other_arms": read - sum(self.label_counts.get(arm, 0) for arm in trial.labels),
            "blank_outcome": self.blank_outcomes,
            "in_strata_lacking_an_arm": tallied - used,
        }
        return SettledTally(trial, rows, self.label_counts, stratum_keys, cells, self.outcome)


def guardrail_metrics(name: str, estimator: EffectEstimator, trial: Trial) -> list[Metric]:
    """Return each treated arm's effect on a guardrail, which is treated minus control, and the mean in that arm."""
    metrics = []
    for arm, contrast in zip(trial.arms, estimator.contrasts, strict=True):
        metrics += [
            Metric(f"effect_{name}", contrast.effect, arm),
            Metric("guardrail_mean", contrast.mean, arm, slice=name),
        ]
    return metrics


def resolve_labels(trial: Trial, counts: dict[str, int]) -> Trial:
    """Return the trial with its control and its arms spelled as in the data. A blank is never an arm.

    Args:
        trial: The trial as the user declared it.
        counts: The number of rows with each label in the treatment column.

    Raises:
        UsageError: A label is missing or spelled in two ways, some rows have none, or there is only one.
    """
    refuse_many_labels(len(counts), "--treatment", trial.treatment)
    listing = ", ".join(f"{repr(label) if label else '(blank)'}: {counts[label]:,}" for label in sorted(counts))
    rows = f"The rows by label in {trial.treatment!r} are {listing}."
    labels = sorted(label for label in counts if label)
    # Ingest gives a truth value one spelling in all files, but a caller's own batches do not pass through it.
    if any(len(spellings.intersection(map(normalize_name, labels))) > 1 for spellings in TRUTH_VALUES):
        raise UsageError(f"Some labels are two spellings of one truth value. {rows} Spell each arm one way.")

    def find_label(wanted: str, option: str) -> str:
        name = normalize_name(wanted)
        matches = [label for label in labels if normalize_name(label).rstrip(".") == name.rstrip(".")]
        if name not in map(normalize_name, matches):
            raise UsageError(f"{option} {wanted!r} is not a label.{suggestion(wanted, labels)} {rows}")
        if len(matches) > 1:
            raise UsageError(
                f"Some labels differ only in letter case, accents or a full stop. {rows} Spell each arm one way."
            )
        return matches[0]

    control = find_label(trial.control, "--control")
    arms = dict.fromkeys(find_label(arm, "--arms") for arm in trial.arms or labels)
    arms.pop(control, None)
    if not arms:
        raise UsageError(f"There is only one arm, and a trial needs a treated one beside the control. {rows}")
    if not trial.arms and ("" in counts or BLANK_LABELS & arms.keys()):
        raise UsageError(
            f"Some rows have no arm. {rows} Fill them in, or name the treated arms with --arms to leave the rest out."
        )
    named = {control, *(arms if trial.arms else ())}
    for arm in (control, *arms):
        value = label_value(arm, {})
        alike = {label for label in labels if value is not None and label_value(label, {}) == value}
        if len(alike) > 1 and not alike <= named:
            raise UsageError(
                f"The labels {quote_names(sorted(alike))} are the same number. {rows} Spell each arm one way or, if "
                "they are different arms, name them all with --arms."
            )
    allocation = tuple((find_label(arm, "--allocation"), share) for arm, share in trial.allocation)
    if allocation and (unplanned := {control, *arms} - dict(allocation).keys()):
        raise UsageError(f"--allocation has no share for {quote_names(sorted(unplanned))}. Give one for every arm.")
    resolved = dataclasses.replace(trial, control=control, arms=tuple(arms), allocation=allocation)
    if not trial.dose:
        return resolved
    doses = dict(zip(resolved.labels, resolved.doses, strict=True))  # refuses labels that are no amounts
    return resolved if trial.arms else dataclasses.replace(resolved, arms=tuple(sorted(arms, key=doses.__getitem__)))


def _usable_strata(present: np.ndarray, trial: Trial) -> np.ndarray:
    """Return which strata have the control and a treated arm, from which arms are `present`, by [stratum, arm]."""
    refuse_many_labels(len(present), "--strata", trial.strata)
    compared = present[:, :1] & present[:, 1:]
    if lacking := [arm for arm, anywhere in zip(trial.arms, compared.any(axis=0), strict=True) if not anywhere]:
        if not trial.strata:
            raise UsageError("Every outcome of one arm is blank, so it cannot be compared.")
        fix = _strata_advice(trial) if len(lacking) == len(trial.arms) else "Name the other arms with --arms."
        raise UsageError(
            f"No stratum of {trial.strata!r} has rows of both {quote_names(lacking)} and the control. {fix}"
        )
    return np.asarray(compared.any(axis=1))


def _strata_advice(trial: Trial) -> str:
    return f"Use coarser strata or, if each {trial.strata!r} was given one arm, name it with --cluster instead."


def _units_are_nested(by_arm: Collection[HashSample]) -> bool:
    """Return whether all but a hundredth of the units lie in one stratum. One in very many leaves the sample empty."""
    rate = min(sample.rate for sample in by_arm)
    pairs = pa.concat_tables(sample.below(rate).drop_columns(IS_TEST) for sample in by_arm)
    units = CountedHashSample(pairs, NESTING_SAMPLE, rate).trimmed().table[UNIT]
    return len(units.unique()) > 0.99 * len(units)


def _with_strata(trial: Trial, stratum_keys: np.ndarray, usable: np.ndarray, cells: CellSums) -> Trial:
    """Return the trial with its `shares` and `blocks`, from the `cells` of those strata that are `usable`."""
    shares, blocks = np.zeros((len(usable), len(trial.labels))), np.zeros((len(usable), 1))
    shares[usable] = arm_shares(cells, int(usable.sum()))
    if trial.nested:  # a block must hold its units whole, which it cannot if they have rows in several strata
        blocks[usable, 0] = find_blocks(cells, int(usable.sum()))

    def pack(rows: np.ndarray) -> KeyedRows:
        return KeyedRows.from_arrays(stratum_keys, rows, np.median(rows, axis=0))  # strata that are alike take no room

    return dataclasses.replace(trial, shares=pack(shares), blocks=pack(blocks))
