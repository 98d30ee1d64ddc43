"""Checks of how the arms were assigned: what any column shows of it, and whether the arms have their planned sizes.

Arms that are off their planned or logged sizes mean that rows were lost, or that the design is another. The checks of
the columns look for three faults that the user did not declare:

* Clusters: each value of a column, such as a store, lies in one arm. The intervals are then too narrow.
* Unequal shares: the treated share depends on a column, as in a ramped rollout. The effect is then confounded.
* Duplicate rows, which would each count as a unit of their own.

A column that was recorded after the treatment may differ by arm without harm, and its values cannot show when it was
recorded. So the same statistical evidence may stop, warn or pass, by the column's `ColumnRole`.
"""

import dataclasses
import itertools
import shlex
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow.compute as pc
from scipy.special import bdtrc

from liftline.artifacts.checks import FALSE_STOP_RATE, Finding, Level
from liftline.artifacts.trial import Trial
from liftline.config.settings import TrialCheck
from liftline.errors import quote_names
from liftline.ingest import casts
from liftline.ingest.features import Feature, Kind
from liftline.stats.common.hashing import pair_keys
from liftline.stats.common.intervals import JACKKNIFE_BUCKETS, Estimate, Metric, jackknife_replicates, safe_divide
from liftline.stats.uplift import balance
from liftline.stats.uplift.balance import Crosstab, confounding_bias, design_effect, kruskal_wallis_p_value
from liftline.uplift.batches import PROPENSITY_ADVICE
from liftline.uplift.checks.other_columns import ColumnRole, SampledColumn, sampled_columns
from liftline.uplift.checks.samples import ArmComparison
from liftline.uplift.tally import SettledTally

CLUSTERED_KAPPA = 0.8  # from which a level's units count as assigned together
UNEVEN_KAPPA = 0.015  # that of shares of 44% and 56%. A treatment seldom moves another outcome so far
MANY_UNEVEN_COLUMNS = 4
HARMLESS_DESIGN_EFFECT = 1.2  # a 95% interval then still covers 93%
MATERIAL_BIAS = 0.5  # in standard errors, which costs a 95% interval three points of coverage
MAX_HASH_BUCKETS = 100  # more levels than this are likelier to be households than the buckets of a hash
MIN_REPEATED_ROWS = 20
VARIED_SHARE, MIN_VARIED_VALUES = 0.2, 100  # the share and the number of distinct values that rule out chance repeats


@dataclasses.dataclass(frozen=True)
class AssignmentFindings:
    """What the columns show of how one arm and the control were assigned.

    Attributes:
        findings: The faults that were found.
        post_treatment: The columns that differ by arm without a finding, as those recorded after the treatment may.
    """

    findings: list[Finding]
    post_treatment: list[str]


def check_assignment(pair: ArmComparison, features: Sequence[Feature], error: float) -> AssignmentFindings:
    """Look for clusters, unequal shares and duplicate rows. `error` is the standard error of the arm's effect."""
    trial, others = pair.trial, sampled_columns(pair.rows)
    named = [column for feature in features if (column := _as_grouping_column(pair, feature))]
    alpha = FALSE_STOP_RATE / len(trial.arms) / max(len(others) + len(named), 1)

    candidates = [column for column in (*others, *named) if not column.is_placeholder(~pair.treated)]
    candidates.sort(key=lambda column: (column.role is not ColumnRole.PLACE, len(column.labels)))
    findings: list[Finding] = []
    in_one_arm = set()
    for column in candidates:
        if (levels := _single_arm_levels(pair, column, alpha)) is not None:
            in_one_arm.add(column.name)
            findings += filter(None, [_check_clusters(pair, column, levels, alpha)])
    if stops := [finding for finding in findings if finding.with_overrides(trial.accept).level == "stop"]:
        # Whatever describes a cluster then repeats and differs by arm too, which is no further finding.
        return AssignmentFindings(stops[:1], [])

    warnings: list[Finding] = []
    post_treatment: list[str] = []
    # The randomisation check looks at the features, but may find a ramp along one too small to matter.
    ramps = [column for column in named if column.role <= ColumnRole.GROUP and not trial.observational]
    for column in (*others, *ramps):
        if column.name in in_one_arm or (levels := _uneven_levels(pair, column, alpha)) is None:
            continue
        if finding := _check_unequal_shares(pair, column, levels, error):
            (warnings if finding.level == "warn" else findings).append(finding)
        elif column.role is not ColumnRole.FILE and not any(column is feature for feature in ramps):
            post_treatment.append(column.name)
    if len(warnings) >= MANY_UNEVEN_COLUMNS and not trial.observational:
        message = (
            f"The arms differ in {quote_names(warning.column or '' for warning in warnings)}, and so does the outcome. "
            "Unless all these came after treatment, this is no randomised trial: use `uplift run --observational`."
        )
        warnings = [Finding(TrialCheck.SHARES, "stop", message)]

    if not trial.unit and (duplicates := _check_duplicates(pair, features, others, alpha)):
        findings.append(duplicates)
    return AssignmentFindings(findings + warnings, post_treatment)


def gravest_findings(by_arm: Sequence[AssignmentFindings]) -> list[Finding]:
    """Return the gravest finding of each check and column over all arms, or one that says that there is none."""
    findings = [finding for of_arm in reversed(by_arm) for finding in of_arm.findings]
    findings.sort(key=lambda finding: finding.level == "stop")
    gravest = {(finding.check, finding.column): finding for finding in findings}  # the last of each stays
    message = "No column shows undeclared clusters, a ramp or duplicate rows."
    return list(gravest.values()) or [Finding("Assignment", "pass", message)]


def _as_grouping_column(pair: ArmComparison, feature: Feature) -> SampledColumn | None:
    """Return a feature as a column if it may group the rows: a category, a time or whole numbers."""
    column = pair.rows[feature.name].combine_chunks()
    if feature.kind is Kind.TIME:  # the name makes a date of it, though its values are numbers by now
        return dataclasses.replace(SampledColumn.from_labels("date", casts.to_label(column)), name=feature.name)
    if feature.kind is Kind.CATEGORY or (feature.kind is Kind.NUMBER and _are_whole(column[:1000].to_numpy())):
        return SampledColumn.from_labels(feature.name, casts.to_label(column))
    return None


def _are_whole(numbers: np.ndarray) -> bool:
    return bool(np.all((numbers == np.round(numbers)) | np.isnan(numbers)))


def _is_assigned_by_level(table: Crosstab, alpha: float) -> bool:
    """Return whether all or nearly all units of each level are in one arm, beyond chance."""
    return table.kappa >= CLUSTERED_KAPPA and table.shares_differ(alpha)


# Clusters


def _single_arm_levels(pair: ArmComparison, column: SampledColumn, alpha: float) -> np.ndarray | None:
    """Return the column's coarsest levels that each lie in one arm, if it has such."""
    if column.role is ColumnRole.FRACTION:
        return None
    groupings = (levels for levels in column.groupings if levels is not column.ranges)
    return next((levels for levels in groupings if _is_assigned_by_level(pair.crosstab(levels), alpha)), None)


def _check_clusters(pair: ArmComparison, column: SampledColumn, levels: np.ndarray, alpha: float) -> Finding | None:
    """Return the finding for levels that each lie in one arm, or None if they are harmless, as a hash's buckets are.

    What tells clusters from those is that the outcome differs among the levels of one arm, above all of the control.
    """
    if _restates_the_arm(pair, column):
        return None
    rows, outcome = pair.one_per_unit, pair.outcome
    control, treated = arms = rows[~pair.treated[rows]], rows[pair.treated[rows]]
    if levels is column.days and _ran_apart(levels[control], levels[treated], ordered=column.ranges is not None):
        message = (
            f"By {column.name!r}, {pair.arm!r} and the control ran at different times, so whatever else changed "
            "between them would pass for an effect. Only a control that runs at the same time can measure one."
        )
        return Finding(TrialCheck.SHARES, "stop", message, column.name)

    effects = [design_effect(levels[arm], outcome[arm], rate) for arm, rate in zip(arms, pair.rates, strict=True)]
    if all(effect.value + 2 * effect.error < HARMLESS_DESIGN_EFFECT for effect in effects):
        return None
    p_control, p_treated = (kruskal_wallis_p_value(levels[arm], outcome[arm]) for arm in arms)
    is_place_or_day = column.role is ColumnRole.PLACE or levels is column.days
    certain = is_place_or_day or p_control < alpha or (p_treated < alpha and not p_control > 0.05)
    count = np.count_nonzero(np.bincount(levels[rows] + 1)[1:])
    if not (certain or count > MAX_HASH_BUCKETS or np.fmin(p_control, p_treated) < 0.01):
        return None

    message = (
        f"All or nearly all rows with the same {column.name!r} are in one arm, so its {count:,} values seem to have "
        "been assigned whole, and intervals that take the rows to be independent are too narrow. "
    )
    if column.role is ColumnRole.FILE:  # shards of a log that was sorted by arm and time look the same
        message += "If so, give them a column to name in --cluster."
        return Finding(TrialCheck.CLUSTERS, "warn", message, column.name)
    message += f"Name what was assigned: --cluster {shlex.quote(column.name)}."
    if not pair.trial.unit:
        message += " If it is the id of units with several or duplicate rows, give it as --id."
    return Finding(TrialCheck.CLUSTERS, "stop" if certain else "warn", message, column.name)


def _ran_apart(control: np.ndarray, treated: np.ndarray, ordered: bool) -> bool:
    """Return whether one arm's days all but end before the other's begin."""
    if not ordered:
        return len(np.unique(control)) == len(np.unique(treated)) == 1
    (first, last), (start, end) = (np.quantile(days[days >= 0], [0.05, 0.95]) for days in (control, treated))
    return bool(last <= start or end <= first)


def _restates_the_arm(pair: ArmComparison, column: SampledColumn) -> bool:
    """Return whether both arms have the same values but for the arm's label, as "mail-may" and "control-may" do."""
    remainders = []
    for label, rows in ((pair.trial.control, ~pair.treated), (pair.arm, pair.treated)):
        labels = pc.utf8_lower(column.labels.take(np.flatnonzero(np.bincount(column.levels[rows] + 1)[1:])))
        remainders.append(set(pc.replace_substring(labels, label.lower(), "").to_pylist()))
    return min(len(pair.trial.control), len(pair.arm)) > 2 and remainders[0] == remainders[1]


# Unequal shares


def _uneven_levels(pair: ArmComparison, column: SampledColumn, alpha: float) -> np.ndarray | None:
    """Return the column's coarsest levels among which the arms' shares certainly differ. Blanks are tested last."""
    groupings = column.groupings
    if column.levels.min(initial=0) < 0:
        groupings.append(np.minimum(column.levels, 0) + 1)
    for levels in groupings:
        table = pair.crosstab(levels)
        # Files and row numbers with both arms in at most one level are merely how the rows were sorted.
        is_order = column.role is ColumnRole.FILE or (levels is column.ranges and column.role is not ColumnRole.DATE)
        if not (is_order and table.mixed_levels < 2) and table.shares_differ(alpha / len(groupings)):
            return levels
    return None


def _check_unequal_shares(
    pair: ArmComparison, column: SampledColumn, levels: np.ndarray, error: float
) -> Finding | None:
    """Return the finding for a column on which the arms' shares depend, or None if it is harmless or came later."""
    rows, table = pair.unweighted, pair.crosstab(levels)
    treated, outcome = pair.treated[rows], pair.outcome[rows]
    only_blanks_differ = not any(levels is grouping for grouping in column.groupings)
    role = ColumnRole.OTHER if only_blanks_differ else column.role
    is_unknown = role > ColumnRole.FILE
    if column.is_placeholder(~pair.treated) and not (role <= ColumnRole.PARTITION and table.mixed_levels > 1):
        return None
    if _gives_outcome_away(column.levels[rows], outcome) or (is_unknown and _follows_treatment(table)):
        return None

    # Adjusting for a column that has no bearing on the outcome moves the effect too, by chance.
    explained = np.clip(table.kappa, 0, 0.9)
    by_chance = 3 * np.sqrt(explained / (1 - explained)) if is_unknown else 0
    is_material = not abs(confounding_bias(levels[rows], treated, outcome)) < max(MATERIAL_BIAS, by_chance) * error
    if role > ColumnRole.PARTITION and not (is_material and (role is ColumnRole.PLACE or table.kappa >= UNEVEN_KAPPA)):
        return None

    how = "differs from file to file" if role is ColumnRole.FILE else f"depends on {column.name!r}"
    message = (
        f"The share of {pair.arm!r} {how}, so whatever else changes with that would pass for an effect. If that was "
        f"known before treatment, as when a rollout is ramped up, {_unequal_shares_advice(pair, column, role)}. "
        "If it was recorded after, it does no harm."
    )
    level: Level = "warn" if pair.trial.observational or is_unknown else "stop"
    return Finding(TrialCheck.SHARES, level, message, column.name)


def _unequal_shares_advice(pair: ArmComparison, column: SampledColumn, role: ColumnRole) -> str:
    trial, levels = pair.trial, column.levels[pair.unweighted]
    if trial.observational:
        return "add it to --features"
    if role is ColumnRole.FILE:
        return "give the rows a column that says which period or group they are of, and name that with --strata"
    if trial.strata:
        return f"join it with {trial.strata!r} in one column for --strata"
    if trial.propensity:
        return "correct the propensities"
    if np.count_nonzero(np.bincount(levels + 1) == 1) > len(levels) / 10:
        return "make a column of its day or range, and name that with --strata"
    return f"pass --strata {shlex.quote(column.name)}"


def _gives_outcome_away(levels: np.ndarray, outcome: np.ndarray) -> bool:
    """Return whether the rows with the commonest value, or all the others, never have an outcome or always do.

    So it is with a date of purchase, the step of a funnel, or the state of an order.
    """
    commonest, happened = levels == np.bincount(levels + 1).argmax() - 1, outcome != 0
    for rows, event in itertools.product((commonest, ~commonest), (happened, ~happened)):
        expected = rows.sum() * event.mean()
        if expected > 20 and event[rows].sum() < 0.02 * expected:
            return True
    return False


def _follows_treatment(table: Crosstab) -> bool:
    """Return whether some levels occur only among the treated, and next to none only in the control."""
    only_treated, only_control = (table.units[table.shares == share].sum() / table.units.sum() for share in (1, 0))
    return bool(only_treated > max(0.01, 10 * only_control) and (only_control < 0.001 or len(table.units) < 100))


# Duplicate rows


def _check_duplicates(
    pair: ArmComparison, features: Sequence[Feature], others: Sequence[SampledColumn], alpha: float
) -> Finding | None:
    """Look for rows that repeat beyond chance. Rows that are alike by chance fall in either arm, and copies in one."""
    fix = (
        "Each would count as a unit of its own, and the intervals would be too narrow. Remove the copies or, if units "
        "really have several rows, name their column with --id."
    )
    by_features = np.zeros(len(pair.rows), np.uint64)
    for feature in features:
        if feature.kind in (Kind.NUMBER, Kind.TIME, Kind.CATEGORY):
            codes = pair.rows[feature.name].combine_chunks().dictionary_encode().indices.to_numpy()
            by_features = pair_keys(by_features, codes)
    outcome_codes = np.unique(pair.outcome, return_inverse=True)[1]

    # Where the features decide the arm, rows that share them share an arm too. Only the outcome can then show copies.
    by_outcome_alone = pair.trial.observational and _is_varied(outcome_codes, pair.treated)
    fingerprints = {} if by_outcome_alone else {"feature": by_features}
    for name, levels in (
        {column.name: column.levels for column in others} | {pair.trial.outcome: outcome_codes}
    ).items():
        if _is_varied(levels, pair.treated):
            fingerprints[f"feature and in {name!r}"] = pair_keys(by_features, levels)
    for columns, keys in fingerprints.items():
        if _repeats_within_arms(pair, keys, alpha):
            message = f"Rows repeat: those that are equal in every {columns} are also in one arm, beyond chance. {fix}"
            return Finding(TrialCheck.DUPLICATES, "stop", message)

    # Where rows vary little, chance explains any one repeat, but not that most counts are even.
    keys = pair_keys(by_features, outcome_codes)
    for arm, copies in itertools.product((pair.treated, ~pair.treated), (2, 3)):
        counts = np.unique(keys[arm], return_counts=True)[1]
        multiples = np.count_nonzero(counts % copies == 0)
        if len(np.unique(counts)) > 2 and bdtrc(multiples - 1, len(counts), 1 / copies) < alpha / 4:
            message = f"Rows occur {copies} times far more often than by chance. {fix}"
            return Finding(TrialCheck.DUPLICATES, "stop", message)
    return None


def _repeats_within_arms(pair: ArmComparison, keys: np.ndarray, alpha: float) -> bool:
    """Return whether rows with equal `keys` share an arm, and are many enough for the variance to be understated."""
    levels, rate = np.unique(keys, return_inverse=True)[1], np.take(pair.rates, pair.treated.astype(int)).mean()
    table = pair.crosstab(levels)
    by_count = 1 + table.units @ (table.units - 1) / len(pair.unweighted) / rate
    # A join to the orders copies only the buyers, who are few but make most of the variance.
    inflation = np.fmax(by_count, design_effect(levels, pair.outcome, rate).value)
    is_material = len(table.units) >= MIN_REPEATED_ROWS and inflation > HARMLESS_DESIGN_EFFECT
    if pair.trial.observational:  # one arm may be a population of its own, with capped or rounded values
        is_repeated = np.bincount(levels)[levels] > 1
        shares = [is_repeated[arm].mean() for arm in (pair.treated, ~pair.treated)]
        is_material = is_material and min(shares) > max(shares) / 2
    return bool(is_material and _is_assigned_by_level(table, alpha))


def _is_varied(levels: np.ndarray, treated: np.ndarray) -> bool:
    """Return whether a column has so many distinct values in both arms that rows seldom share one by chance."""
    return all(
        np.count_nonzero(np.bincount(levels[arm] + 1)) >= max(VARIED_SHARE * arm.sum(), MIN_VARIED_VALUES)
        for arm in (treated, ~treated)
    )


# How far an arm's IPW weights may certainly miss the number of rows, as a share of it.
WARN_WEIGHT_GAP, STOP_WEIGHT_GAP = 0.01, 0.05
WARN_CONVENTION_ALPHA = 0.002


def check_allocation(tally: SettledTally, units: np.ndarray) -> Iterator[Finding]:
    """Look for a sample-ratio mismatch, given the effective number of `units` in each arm.

    With --allocation a mismatch stops the run. Without it, a split that is near a round one but certainly not it warns.
    """
    trial = tally.trial
    cause = "Rows were probably lost from one arm, or added to it, which biases the effect."
    observed = f"The arms are split {_format_split(units)} ({' : '.join(trial.labels)})"
    if trial.allocation:
        planned = np.array([dict(trial.allocation)[arm] for arm in trial.labels])
        split = f"{observed}, where {_format_split(planned)} was planned."
        if balance.is_sample_ratio_mismatch(units, planned / planned.sum(), FALSE_STOP_RATE):
            message = f"Sample-ratio mismatch. {split} {cause} Find and restore those rows."
            yield Finding(TrialCheck.ALLOCATION, "stop", message)
        else:
            yield Finding(TrialCheck.ALLOCATION, "pass", f"{split} Chance explains the gap.")
    elif not (trial.propensity or trial.observational or _shares_vary(tally)):
        missed = balance.missed_round_split(units, FALSE_STOP_RATE)
        if missed is not None and not _is_part_of_round_split(tally):
            message = (
                f"Possible sample-ratio mismatch. {observed}, which is near {_format_split(missed)} but certainly not "
                f"that. {cause} Say what was planned with --allocation."
            )
            yield Finding(TrialCheck.ALLOCATION, "warn", message)


def check_cluster_sizes(sizes: Sequence[np.ndarray], trial: Trial) -> Iterator[Finding]:
    """Look for an arm whose clusters have more or fewer rows than the control's, given the `sizes` in each arm."""
    control = sizes[0]
    for arm, treated in zip(trial.arms, sizes[1:], strict=True):
        if balance.cluster_sizes_differ(control, treated, FALSE_STOP_RATE / len(trial.arms)):
            message = (
                f"Sample-ratio mismatch. The clusters of {arm!r} have {treated.mean() / control.mean():.2f} times as "
                "many rows as the control's. Rows were lost, or the treatment changes which rows there are."
            )
            yield Finding(TrialCheck.ALLOCATION, "stop" if trial.allocation else "warn", message)


def check_arm_sizes(metrics: Sequence[Metric], trial: Trial) -> Iterator[Finding]:
    """Warn of an arm of one unit. Its effect has no interval, which must not read as no evidence."""
    if arms := [metric.arm for metric in metrics if metric.metric == "effect" and np.isnan(metric.estimate.error)]:
        message = (
            f"{quote_names(arms)} or the control has a single {trial.unit or 'row'}, so chance cannot be told from an "
            "effect. Leave a stray arm out by naming the others with --arms."
        )
        yield Finding("Arm sizes", "warn", message)


def check_propensities(tally: SettledTally) -> Finding:
    """Test whether the logged propensities fit how often each arm was received.

    If e is the probability of the arm received, then E[1(row is in arm a) / e] = 1 for every arm. So each arm's IPW
    weights must add up to the number of all rows, within their jackknife interval.
    """
    trial, cells, check = tally.trial, tally.cells, TrialCheck.PROPENSITIES
    used = np.bincount(cells.bucket, cells.mass, JACKKNIFE_BUCKETS) > 0

    def replicate_sums(column: np.ndarray) -> np.ndarray:
        return jackknife_replicates(np.bincount(cells.bucket, column, JACKKNIFE_BUCKETS), used)

    mass, share_in_use = replicate_sums(cells.mass), 1 - tally.rows["other_arms"] / tally.rows["read"]
    gaps, factors, harmonic_means = [], [], []
    for arm in range(len(trial.labels)):
        weight = replicate_sums(cells.weight * (cells.arm == arm))
        harmonic_means.append(safe_divide(replicate_sums(cells.mass * (cells.arm == arm)), weight))
        mean_weight = Estimate.from_replicates(weight / mass)
        # A log of the arms in use may carry their propensities among themselves, or among all arms.
        expected = _nearest(mean_weight.value, 1, 1 / share_in_use)
        # An arm that is short of rows by chance also has too small an error.
        margin = mean_weight.margin(FALSE_STOP_RATE / len(trial.labels)) * max(expected / mean_weight.value, 1)
        gaps.append((abs(mean_weight.value - expected) - margin) / expected)
        factors.append(mean_weight.value / expected)
    if np.isnan(gaps).any():
        return Finding(check, "warn", "There are too few units to test the logged propensities.")

    worst, total = int(np.argmax(gaps)), Estimate.from_replicates(np.sum(harmonic_means, axis=0))
    if gaps[worst] <= STOP_WEIGHT_GAP and (finding := _check_convention(total, share_in_use, tally)):
        return finding
    if gaps[worst] <= WARN_WEIGHT_GAP:
        return Finding(check, "pass", "The logged propensities fit how often each arm was received.")
    message = (
        f"The weights 1/{trial.propensity} of the arm {trial.labels[worst]!r} add up to {factors[worst]:.2f} times the "
        f"number of rows, but should match it. Rows may have been lost. {PROPENSITY_ADVICE} Every row must also have "
        "had some chance of every arm."
    )
    return Finding(check, "stop" if gaps[worst] > STOP_WEIGHT_GAP else "warn", message)


def _check_convention(total: Estimate, share_in_use: float, tally: SettledTally) -> Finding | None:
    """Test the `total` of the arms' harmonic mean propensities, which is 1 if each is that of the arm received.

    The arms' sizes cancel in it, so it shows the other convention even where the weights all but add up.
    """
    cells = tally.cells
    expected = _nearest(total.value, 1, share_in_use)
    error = np.hypot(total.error, np.sqrt(expected * (1 - expected) / tally.rows["read"]))
    gap = Estimate(abs(total.value - expected), error, total.degrees)
    weight, squares, rows = (tally.sum_by_arm(column) for column in (cells.weight, cells.squares, cells.rows))
    # Propensities that hardly vary may be rounded, as a third is, but can do no harm.
    if not 1e-9 < gap.value <= 4 * (rows * squares / weight**2 - 1).max() or gap.bounds(WARN_CONVENTION_ALPHA)[0] <= 0:
        return None
    message = f"{tally.trial.propensity!r} does not fit how often each arm was received. {PROPENSITY_ADVICE}"
    return Finding(TrialCheck.PROPENSITIES, "stop" if gap.bounds(FALSE_STOP_RATE / 10)[0] > 0 else "warn", message)


def _nearest(value: float, *candidates: float) -> float:
    return min(candidates, key=lambda candidate: abs(value - candidate))


def _shares_vary(tally: SettledTally) -> bool:
    """Return whether the arms' shares differ among the strata, so that their overall split means nothing."""
    cells, strata = tally.cells, len(tally.stratum_keys)
    counts = tally.cluster_counts if tally.trial.cluster else cells.sum_by_stratum_and_arm(cells.rows, strata)
    units = counts.sum(axis=1)
    return any(balance.Crosstab(units, arm)[units > 1].shares_differ(0.05) for arm in counts.T)


def _is_part_of_round_split(tally: SettledTally) -> bool:
    """Return whether --arms picked some arms of a round split, which need not make a round split themselves."""
    counts, control = tally.label_counts, tally.trial.control
    all_arms = np.array([counts[control], *(counts[arm] for arm in counts if arm not in ("", control))])
    return len(all_arms) != len(tally.trial.labels) and balance.fits_round_split(all_arms, FALSE_STOP_RATE)


def _format_split(amounts: np.ndarray) -> str:
    return " : ".join(f"{100 * share:.3g}" for share in amounts / amounts.sum())
