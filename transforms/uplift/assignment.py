"""Checks that the arms were assigned as declared: unit by unit, with the stated chances, and with no rows lost."""

import dataclasses
import shlex
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow.compute as pc

from liftline.schemas.checks import FALSE_STOP, Check, Finding, Level
from liftline.schemas.features import Feature, Kind
from liftline.schemas.trial import Trial
from liftline.stats import allocation
from liftline.stats.balance import Crosstab, auc, auc_exceeds_chance, auc_null_error, confounding, design_effect
from liftline.stats.hashing import pair_keys
from liftline.stats.intervals import BUCKETS, Estimate, buckets, replicates
from liftline.transforms.columns import values
from liftline.transforms.uplift.arms import Outcomes
from liftline.transforms.uplift.findings import STOP_AUC
from liftline.transforms.uplift.other_columns import Column, Role, from_sample
from liftline.transforms.uplift.samples import LOGGED, OUTCOME, Comparison
from liftline.transforms.uplift.units import OF_THE_ARM_RECEIVED

ONE_ARM = 0.8  # the agreement from which a level's units count as assigned together
FEWEST_CLUSTERS, FEWEST_REPEATS = 6, 20  # levels. Fewer are likelier to be other names for the arms
HARMLESS_DESIGN_EFFECT = 1.2  # a 95% interval then still covers 93%
MATERIAL_BIAS = 0.5  # in standard errors, which costs a 95% interval three points of coverage
VARIED, FEWEST_VARIED = 0.2, 100  # the share and the number of distinct values that rule out chance repeats
WARN_WEIGHT_GAP, STOP_WEIGHT_GAP = 0.01, 0.05


@dataclasses.dataclass(frozen=True)
class Assignment:
    """What the columns show of how one arm and the control were assigned."""

    findings: list[Finding]
    taken_as_later: list[str]  # columns that differ by arm, as those recorded after treatment may


def of_columns(pair: Comparison, features: Sequence[Feature], error: float) -> Assignment:
    """Look for clusters, unequal shares and duplicate rows. `error` is the standard error of the arm's effect."""
    others = from_sample(pair.rows)
    categories = [
        Column.of(each.name, values.to_label(pair.rows[each.name].combine_chunks()))
        for each in features
        if each.kind is Kind.CATEGORY or (each.kind is Kind.NUMBER and _is_code(pair, each.name))
    ]
    alpha = FALSE_STOP / len(pair.trial.arms) / max(len(others) + len(categories), 1)
    coarsest_first = sorted(
        [*others, *categories], key=lambda column: (column.role is not Role.GROUP, len(column.labels))
    )
    clusters = [found for column in coarsest_first if (found := _clusters(pair, column, alpha))]
    if standing := [found for found in clusters if found.reviewed(pair.trial.accept).level == "stop"]:
        # Whatever describes a cluster then repeats and differs by arm too, which is no further finding.
        return Assignment(standing[:1], [])
    duplicates = None if pair.trial.unit else _duplicates(pair, features, others, alpha)
    findings, later = [*clusters, *filter(None, [duplicates])], []
    for column in others:
        if any(found.column == column.name for found in clusters) or (levels := _uneven(pair, column, alpha)) is None:
            continue
        if found := _unequal_shares(pair, column, levels, error):
            findings.append(found)
        elif column.role is not Role.FILE:
            later.append(column.name)
    return Assignment(findings, later)


def _is_code(pair: Comparison, name: str) -> bool:
    first = pair.rows[name][:1000].to_numpy()
    return bool(np.all((first == np.round(first)) | np.isnan(first)))


def _crosstab(pair: Comparison, levels: np.ndarray) -> Crosstab:
    return Crosstab.of(levels[pair.unweighted], pair.treated[pair.unweighted])


def _clusters(pair: Comparison, column: Column, alpha: float) -> Finding | None:
    """A column whose every level is in one arm, so that the levels were assigned and not the units in them."""
    if column.role in (Role.FILE, Role.FRACTION) or _spells_the_arm(pair, column):
        return None
    for levels in (column.levels, *column.periods[1:]):
        table = _crosstab(pair, levels)
        in_treated = int((table.shares > 0.5).sum())
        thinner = min(in_treated, len(table.units) - in_treated)
        # An offer or a dose has several levels too, but only one in the control.
        named = column.role is Role.GROUP and len(table.units) >= 4
        if (named or (thinner > 1 and len(table.units) >= FEWEST_CLUSTERS)) and _in_one_arm(table, alpha):
            message = f"All or nearly all rows with the same {column.name!r} are in one arm"
            if _is_harmless(pair, levels, column.is_hash):
                return Finding(Check.CLUSTERS, "pass", f"{message}, but their outcomes are independent.", column.name)
            message += (
                f", so its {len(table.units):,} values seem to have been assigned whole, and intervals that take the "
                f"rows to be independent are too narrow. Name what was assigned: --cluster {shlex.quote(column.name)}."
            )
            if not pair.trial.unit:
                message += " If it is the id of units with several or duplicate rows, give it as --id."
            return Finding(Check.CLUSTERS, "stop", message, column.name)
    return None


def _in_one_arm(table: Crosstab, alpha: float) -> bool:
    return table.agreement >= ONE_ARM and table.shares_differ(alpha)


def _spells_the_arm(pair: Comparison, column: Column) -> bool:
    """Whether the values hold their arm's label, as "mail-january" and "control-january" do."""
    for label, rows in ((pair.trial.control, ~pair.treated), (pair.arm, pair.treated)):
        holds = pc.match_substring(column.labels, label, ignore_case=True).to_numpy(zero_copy_only=False)
        if len(label) > 2 and np.append(holds, False)[column.levels[rows]].all():
            return True
    return False


def _is_harmless(pair: Comparison, levels: np.ndarray, is_hash: bool) -> bool:
    """Whether the outcomes within a level are surely as good as independent. Those of a hash are, unless shown not."""
    rows, outcome = pair.one_each, pair.rows[OUTCOME].to_numpy()
    arms = rows[~pair.treated[rows]], rows[pair.treated[rows]]
    effects = [design_effect(levels[arm], outcome[arm], rate) for arm, rate in zip(arms, pair.rates, strict=True)]
    if is_hash:
        return not any(each.value - 1 > 10 * each.error for each in effects)
    return all(each.value + 2 * each.error < HARMLESS_DESIGN_EFFECT for each in effects)


def _duplicates(
    pair: Comparison, features: Sequence[Feature], others: Sequence[Column], alpha: float
) -> Finding | None:
    """Rows that repeat beyond chance. Rows that are alike by chance fall in either arm, and copies only in one."""
    alike = np.zeros(len(pair.rows), np.uint64)
    for feature in features:
        if feature.kind in (Kind.NUMBER, Kind.TIME, Kind.CATEGORY):
            alike = pair_keys(alike, pair.rows[feature.name].combine_chunks().dictionary_encode().indices.to_numpy())
    rest = {column.name: column.levels for column in others if column.role is not Role.FILE}
    rest[pair.trial.outcome] = np.unique(pair.rows[OUTCOME].to_numpy(), return_inverse=True)[1]
    fix = (
        "Each would count as a unit of its own, and the intervals would be too narrow. Remove the copies or, if units "
        "really have several rows, name their column with --id."
    )
    varied = {name: pair_keys(alike, levels) for name, levels in rest.items() if _is_varied(levels, pair.treated)}
    rate = np.take(pair.rates, pair.treated.astype(int)).mean()
    for name, keys in [(None, alike), *varied.items()]:
        table = _crosstab(pair, np.unique(keys, return_inverse=True)[1])
        inflation = 1 + table.units @ (table.units - 1) / len(pair.unweighted) / rate  # of the variance, by copies
        if len(table.units) >= FEWEST_REPEATS and inflation > HARMLESS_DESIGN_EFFECT and _in_one_arm(table, alpha):
            columns = "feature" if name is None else f"feature and in {name!r}"
            message = f"Rows repeat: those that are equal in every {columns} are also in one arm, beyond chance. {fix}"
            return Finding(Check.DUPLICATES, "stop", message)
    for levels in (*rest.values(), pair.treated):
        alike = pair_keys(alike, levels)
    counts = np.unique(alike, return_counts=True)[1]
    # Where rows vary little, chance explains any one repeat, but not that every count is even.
    if len(counts) >= 2 * FEWEST_REPEATS and len(np.unique(counts)) > 2 and (copies := np.gcd.reduce(counts)) > 1:
        return Finding(Check.DUPLICATES, "stop", f"Every row occurs {copies} times, or a multiple of that. {fix}")
    return None


def _is_varied(levels: np.ndarray, treated: np.ndarray) -> bool:
    distinct = ((np.count_nonzero(np.bincount(levels[arm] + 1)), arm.sum()) for arm in (treated, ~treated))
    return all(count >= max(VARIED * rows, FEWEST_VARIED) for count, rows in distinct)


def _uneven(pair: Comparison, column: Column, alpha: float) -> np.ndarray | None:
    """The column's levels, or those of a period of it, if the arms' shares certainly differ among them."""
    for levels in (*column.periods, column.levels):
        table = _crosstab(pair, levels)
        if column.role is not Role.DATE and not table.mixed.any():
            continue  # the arm under another name
        # Files of one arm are merely how the rows were sorted.
        if (table[table.mixed] if column.role is Role.FILE else table).shares_differ(alpha / (1 + len(column.periods))):
            return levels
    return None


def _unequal_shares(pair: Comparison, column: Column, levels: np.ndarray, error: float) -> Finding | None:
    """The finding for a column on which the arms' shares depend. None if it seems to have come after the treatment."""
    rows, trial = pair.unweighted, pair.trial
    treated, outcome, blank = pair.treated[rows], pair.rows[OUTCOME].to_numpy()[rows], levels[rows] < 0
    # A date of purchase is blank where nothing was bought, and a date of sending in the control.
    if any(Crosstab.of(blank.astype(int), each).agreement > 0.2 for each in (treated, outcome != 0)):
        return None
    if column.role >= Role.COUNT or (column.role is Role.LABEL and _follows_treatment(levels[rows], treated, outcome)):
        return None
    is_material = not abs(confounding(levels[rows], treated, outcome)) < MATERIAL_BIAS * error
    if column.role > Role.PARTITION and not is_material:
        return None
    if column.role is Role.FILE:
        message = (
            f"The share of {pair.arm!r} differs from file to file, and so does the outcome, so the arms are unlike. "
            "Give the rows a column that says which period or group they are of, and name it with --strata."
        )
        return Finding(Check.SHARES, "warn" if trial.observational else "stop", message, column.name)
    if trial.observational:
        fix = "add it to --features"
    elif trial.strata or trial.propensity:
        fix = (
            f"join it with {trial.strata!r} in one column for --strata" if trial.strata else "correct the propensities"
        )
    elif column.periods and len(column.labels) > 2 * (column.periods[1].max() + 1):
        fix = "make a column of its day, and name that with --strata"
    else:
        fix = f"pass --strata {shlex.quote(column.name)}"
    message = (
        f"The share of {pair.arm!r} depends on {column.name!r}, so whatever else changes with it would pass for an "
        f"effect. If it was known before treatment, as when a rollout is ramped up, {fix}. If it was recorded after "
        "treatment, it does no harm."
    )
    level: Level = "warn" if trial.observational or column.role is Role.LABEL else "stop"
    return Finding(Check.SHARES, level, message, column.name)


def _follows_treatment(levels: np.ndarray, treated: np.ndarray, outcome: np.ndarray) -> bool:
    """Whether some common level occurs in one arm only, or the levels all but give the outcome away."""
    table = Crosstab.of(levels, treated)
    return table.units[~table.mixed].sum() > 0.01 * len(levels) or Crosstab.of(levels, outcome != 0).agreement > 0.5


def of_allocation(outcomes: Outcomes, units: np.ndarray) -> Iterator[Finding]:
    """Look for a sample-ratio mismatch, given the (effective) number of `units` in each arm."""
    trial = outcomes.trial
    cause = "Rows were probably lost from one arm, or added to it, which biases the effect."
    if trial.allocation:
        planned = np.array([dict(trial.allocation)[arm] for arm in trial.labels])
        split = f"The arms are split {_split(units, trial)}, where {_split(planned)} was planned."
        if allocation.mismatched(units, planned / planned.sum(), FALSE_STOP):
            message = f"Sample-ratio mismatch. {split} {cause} Find and restore those rows."
            yield Finding(Check.ALLOCATION, "stop", message)
        else:
            yield Finding(Check.ALLOCATION, "pass", f"{split} Chance explains the gap.")
    elif not (trial.propensity or trial.observational or _shares_vary(outcomes)):
        missed, counts = allocation.missed_round_split(units, FALSE_STOP), outcomes.label_counts
        # Some of a round split's arms need not make a round split.
        everybody = np.array(
            [counts[trial.control], *(counts[arm] for arm in counts if arm not in ("", trial.control))]
        )
        if missed is not None and (len(everybody) == len(units) or not allocation.is_round(everybody, FALSE_STOP)):
            message = (
                f"Possible sample-ratio mismatch. The arms are split {_split(units, trial)}, which is near "
                f"{_split(missed)} but certainly not that. {cause} Say what was planned with --allocation."
            )
            yield Finding(Check.ALLOCATION, "warn", message)


def _shares_vary(outcomes: Outcomes) -> bool:
    """Whether the arms' shares differ among the strata, so that their overall split means nothing."""
    cells = outcomes.cells
    counts = cells.by_arm(None if outcomes.trial.cluster else cells.rows, len(outcomes.strata))
    units = counts.sum(axis=1)
    return any(Crosstab(units, arm)[units > 1].shares_differ(0.05) for arm in counts.T)


def _split(amounts: np.ndarray, trial: Trial | None = None) -> str:
    shares = " : ".join(f"{100 * share:.3g}" for share in amounts / amounts.sum())
    return f"{shares} ({' : '.join(trial.labels)})" if trial else shares


def of_propensities(outcomes: Outcomes, pairs: Sequence[Comparison]) -> Finding:
    """Whether the logged propensities fit how often each arm was received."""
    trial, cells = outcomes.trial, outcomes.cells
    if len(outcomes.label_counts) == 2 and (found := _convention(pairs[0])):
        return found
    mass = np.bincount(cells.bucket, cells.mass, BUCKETS)
    in_use = 1 - outcomes.rows["other_arms"] / outcomes.rows["read"]
    gaps = {}
    for number, arm in enumerate(trial.labels):
        weight = np.bincount(cells.bucket, cells.weight * (cells.arm == number), BUCKETS)
        covered = Estimate.of(replicates(weight, mass > 0) / replicates(mass, mass > 0))
        # A log of the arms in use may carry their chances among themselves, or among all arms.
        expected = min(1, 1 / in_use, key=lambda each: abs(covered.value - each))
        # An arm that is short of rows by chance also has too small an error.
        margin = covered.margin(FALSE_STOP / len(trial.labels)) * max(expected / covered.value, 1)
        gaps[arm, covered.value / expected] = (abs(covered.value - expected) - margin) / expected
    if np.isnan(list(gaps.values())).any():
        return Finding(Check.PROPENSITIES, "warn", "There are too few units to test the logged propensities.")
    (arm, factor), gap = max(gaps.items(), key=lambda item: item[1])
    if gap <= WARN_WEIGHT_GAP:
        return Finding(Check.PROPENSITIES, "pass", "The logged propensities fit how often each arm was received.")
    message = (
        f"The weights 1/{trial.propensity} of the arm {arm!r} add up to {factor:.2f} times the number of rows, but "
        f"should match it. Rows may have been lost. {OF_THE_ARM_RECEIVED} Every row must also have had some chance of "
        "every arm."
    )
    return Finding(Check.PROPENSITIES, "stop" if gap > STOP_WEIGHT_GAP else "warn", message)


def _convention(pair: Comparison) -> Finding | None:
    """With two arms, the weights must balance the probability of treatment itself, whichever way it was logged."""
    logged, treated, bucket = pair.rows[LOGGED].to_numpy(), pair.treated, buckets(pair.keys)

    def balance(treatment: np.ndarray) -> tuple[Estimate, float]:
        weight = pair.weight * logged / np.maximum(np.where(treated, treatment, 1 - treatment), 1e-9)
        found = auc(treatment.round(6), treated, bucket, weight)
        found = dataclasses.replace(found, value=0.5 + abs(found.value - 0.5))
        return found, auc_null_error(treated, pair.keys, weight)

    (as_declared, null_error), as_treated = balance(np.where(treated, logged, 1 - logged)), balance(logged)
    name = pair.trial.propensity
    if auc_exceeds_chance(as_declared, null_error, FALSE_STOP / 2):
        if not auc_exceeds_chance(*as_treated, 0.005):
            message = f"{name!r} fits the log as the probability of being treated. {OF_THE_ARM_RECEIVED}"
            return Finding(Check.PROPENSITIES, "stop", message)
        message = f"{name!r} does not fit how often rows were treated. {OF_THE_ARM_RECEIVED}"
        return Finding(Check.PROPENSITIES, "stop" if as_declared.value >= STOP_AUC else "warn", message)
    if auc_exceeds_chance(as_declared, null_error, 0.01) and not auc_exceeds_chance(*as_treated, 0.05):
        message = f"{name!r} fits the log better as the probability of being treated. {OF_THE_ARM_RECEIVED}"
        return Finding(Check.PROPENSITIES, "warn", message)
    return None
