"""Checks of the columns that the user named: the features, the outcome and the ids."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa

from liftline.artifacts.checks import FALSE_STOP_RATE, Finding, Level
from liftline.artifacts.trial import Trial
from liftline.config.settings import TrialCheck
from liftline.errors import quote_names
from liftline.ingest.features import Feature, Kind
from liftline.stats.common.intervals import Metric, jackknife_buckets
from liftline.stats.uplift.balance import RandomisationTest, auc, randomisation_test, treated_only_share
from liftline.stats.uplift.observational import OVERLAP
from liftline.uplift.checks.samples import OUTCOME, PERSON, ArmComparison, discretize, scalar_views
from liftline.uplift.tally import IS_TEST, UNIT, SettledTally

STOP_AUC = 0.53  # one feature reaches this when the arms' means are 0.1 standard deviations apart
STOP_TREATED_ONLY = 0.01  # the share of treated rows with values that the control never has
STOP_TREATED_ONLY_OBSERVATIONAL = 0.05
LEAKAGE_AUC = 0.98  # from which one feature all but gives the outcome away
MOSTLY_UNIQUE = 0.8  # the share of distinct values from which a category is likelier to be an id
MAX_OUTCOME_OFFSET = 1e5  # the mean in standard deviations, which float32 must resolve
DOMINANT_SHARE = 0.25  # of the outcome's variance, from which one value sways the figures
MIN_EXPECTED_EVENTS = 10
STOP_SHARED_IDS = 0.05  # the share of ids that are in more than one arm


def check_balance(
    comparisons: Sequence[ArmComparison], features: Sequence[Feature], are_scores: bool
) -> tuple[list[Finding], list[Metric]]:
    """Test whether the features tell each treated arm from the control, once the design's weights are applied.

    Returns:
        The finding on features recorded after treatment and each arm's on its randomisation, then each arm's AUC.
    """
    randomisation, aucs, treated_only, alpha = [], [], {}, FALSE_STOP_RATE / len(comparisons)
    for pair in comparisons:
        views = [
            (feature.name, discretize(view))
            for feature in features
            for view in scalar_views(pair.rows[feature.name].combine_chunks())
        ]
        test = randomisation_test(np.stack([levels for _, levels in views]), pair.treated, pair.keys, pair.weight)
        randomisation.append(_randomisation_finding(test, [name for name, _ in views], pair, alpha, are_scores))
        aucs.append(Metric("randomisation_auc", test.auc, pair.arm))
        for name, levels in views:
            if (share := _treated_only_share(pair, levels, alpha / len(views))) >= STOP_TREATED_ONLY:
                treated_only[name] = share
    option = "--score" if are_scores else "--features"
    return [_after_treatment_finding(treated_only, comparisons[0].trial, option), *randomisation], aucs


def check_unlikely_features(samples: Mapping[str, pa.Table], features: Sequence[Feature]) -> Iterator[Finding]:
    """Warn of features that are probably mistakes, though they leave the comparison of the arms sound."""
    rows = pa.concat_tables(samples.values(), promote_options="permissive")
    rows = rows.take(np.unique(rows[PERSON].to_numpy(), return_index=True)[1])
    event, bucket = rows[OUTCOME].to_numpy() != 0, jackknife_buckets(rows[PERSON].to_numpy())
    for feature in features:
        column = scalar_views(rows[feature.name].combine_chunks())[0]
        levels = discretize(column)
        rates = np.bincount(levels, event) / np.maximum(np.bincount(levels), 1)
        if min(event.sum(), (~event).sum()) > 100 and auc(rates[levels], event, bucket).value > LEAKAGE_AUC:
            message = f"{feature.name!r} all but gives the outcome away. Leave it out if it was recorded with it."
            yield Finding(TrialCheck.AFTER_TREATMENT, "warn", message)
        if feature.kind is Kind.CATEGORY and len(column.unique()) > max(MOSTLY_UNIQUE * len(column), 100):
            message = f"{feature.name!r} is read as a category, but hardly a value repeats. Is it an id, or a number?"
            yield Finding("Feature types", "warn", message)


def check_outcome(tally: SettledTally) -> Iterator[Finding]:
    """Look for an outcome that is constant, far from zero, swayed by one value or too rare, and for rows left out."""
    name, moments, binary = tally.trial.outcome, tally.outcome.moments, tally.outcome.binary
    if moments.low == moments.high:
        message = f"The outcome {name!r} is {moments.low:g} in every row. Name a column that varies."
        yield Finding("Outcome", "stop", message)
        return
    if abs(moments.mean) > MAX_OUTCOME_OFFSET * moments.deviation:
        message = f"The outcome {name!r} varies too little beside its size for a model. Subtract {moments.mean:.6g}."
        yield Finding("Outcome", "stop", message)

    yield from _check_extreme("Outcome", name, tally)

    expected = min(moments.mean, 1 - moments.mean) * tally.sum_by_arm(tally.cells.rows).min()
    if binary and 0 < expected < MIN_EXPECTED_EVENTS:
        message = (
            f"The smallest arm is expected to show the rarer outcome only {expected:.1f} times, so little can be told."
        )
        yield Finding("Outcome", "warn", message)

    if lacking := tally.rows["in_strata_lacking_an_arm"]:
        message = (
            f"{lacking:,} rows are in strata that lack the control or have nothing else. The figures leave them out."
        )
        yield Finding("Strata", "warn", message)
    if (blanks := tally.rows["blank_outcome"]) and tally.trial.blank_outcome == "drop":
        message = (
            f"{blanks:,} rows with a blank {name!r} were left out. "
            "That is fair only if the treatment has no bearing on which outcomes are known."
        )
        yield Finding("Outcome", "warn", message)


def check_guardrail(name: str, tally: SettledTally) -> Iterator[Finding]:
    """Warn of a guardrail that is constant, as a broken export leaves it, or that is swayed by one value."""
    moments = tally.outcome.moments
    if moments.low == moments.high:
        message = f"The guardrail {name!r} is the same in every row, so it shows no harm. Make sure it was recorded."
        yield Finding("Guardrails", "warn", message)
    else:
        yield from _check_extreme("Guardrails", name, tally)


def _check_extreme(check: str, name: str, tally: SettledTally) -> Iterator[Finding]:
    moments = tally.outcome.moments
    extreme = max(moments.low, moments.high, key=lambda value: abs(value - moments.mean))
    is_dominant = (extreme - moments.mean) ** 2 > DOMINANT_SHARE * moments.squares
    if is_dominant and moments.count > 100 and not tally.outcome.binary:
        end = "largest" if extreme > moments.mean else "smallest"
        message = f"The {end} {name!r} sways the figures on its own. Make sure that it is no error."
        yield Finding(check, "warn", message)


def check_ids(by_arm: Sequence[pa.Table], sizes: np.ndarray, sampled: bool, trial: Trial) -> list[Finding]:
    """Look for ids or clusters that repeat, that are in two arms, or that are in both DATA and --test.

    Args:
        by_arm: Each arm's sample of units, all at one rate.
        sizes: The number of rows of each distinct unit in them.
        sampled: Whether that rate is below 1.
        trial: The settled trial.
    """
    ids = f"{len(sizes):,} {'sampled ' if sampled else ''}{'clusters' if trial.cluster else 'ids'}"
    message = f"None of {ids} is repeated."
    if repeated := int((sizes > 1).sum()):
        message = f"{repeated:,} of {ids} have several rows. Each stays in one split and counts as one unit."
    findings = [Finding("Repeated ids", "pass", message)]

    arm_counts = np.unique(np.concatenate([units[UNIT].unique() for units in by_arm]), return_counts=True)[1]
    shared = int((arm_counts > 1).sum())
    level: Level = "warn" if shared and not trial.crossover else "pass"
    message = f"{shared:,} of {ids} are in more than one arm." if shared else f"Each of {ids} is in one arm."
    if shared > STOP_SHARED_IDS * len(sizes) and not trial.crossover:
        level = "stop"
        message += " Repair the log or, if each row was randomised on its own, pass --crossover."
    findings.append(Finding(TrialCheck.SHARED_IDS, level, message))

    units = pa.concat_tables(by_arm)
    keys, is_test = units[UNIT].to_numpy(), units[IS_TEST].to_numpy()
    if is_test.any() and (leaked := len(np.intersect1d(keys[is_test], keys[~is_test]))):
        message = f"{leaked:,} of {ids} are in both DATA and --test, so the test is not held out. Remove them."
        findings.append(Finding("Test rows", "stop", message))
    return findings


def _treated_only_share(pair: ArmComparison, levels: np.ndarray, alpha: float) -> float:
    """Return the share of treated units whose value of one feature the control certainly never has."""
    rows = pair.one_per_unit
    # A number that only the treated have is spread over its bins, each of which may be too rare to tell.
    versions = levels[rows], np.minimum(levels[rows], 1)
    return max(treated_only_share(version, pair.treated[rows], pair.weight[rows], alpha / 2) for version in versions)


def _after_treatment_finding(treated_only: Mapping[str, float], trial: Trial, option: str) -> Finding:
    """Word the result for the features that have values only among the treated, given with their shares."""
    if not treated_only:
        return Finding(TrialCheck.AFTER_TREATMENT, "pass", "No feature has common values that only the treated show.")
    share = max(treated_only.values())
    if trial.observational:  # nothing says that the arms should be alike, so this is no sign of when it was recorded
        message = (
            f"Lack of overlap. {share:.1%} of treated rows have values of {quote_names(treated_only)} that never occur "
            "in the control, so nothing shows how they would fare untreated. If the treatment itself sets those "
            "values, leave the feature out."
        )
        column = max(treated_only, key=treated_only.__getitem__)
        if trial.estimand == OVERLAP or share < STOP_TREATED_ONLY_OBSERVATIONAL:
            return Finding(TrialCheck.OVERLAP, "warn", message, column)
        message += " Otherwise ask for the effect on rows that could have been in either arm, with --estimand overlap."
        return Finding(TrialCheck.OVERLAP, "stop", message, column)
    message = (
        f"{quote_names(treated_only)} seems to be recorded after treatment, or to have decided it: {share:.1%} "
        f"of treated rows have values that never occur in control. Leave it out of {option} if it came after."
    )
    return Finding(TrialCheck.AFTER_TREATMENT, "stop", message)


def _randomisation_finding(
    test: RandomisationTest, names: Sequence[str], pair: ArmComparison, alpha: float, are_scores: bool
) -> Finding:
    """Word the result of one arm's randomisation test, whose features have these `names`."""
    joint, trial, check = test.auc, pair.trial, TrialCheck.RANDOMISATION
    if np.isnan(joint.low):
        return Finding(check, "warn", f"There are too few units to test how {pair.arm!r} was assigned.")
    message = (
        f"A classifier tells {pair.arm!r} from control with a held-out AUC of {joint.value:.3f} "
        f"(95% interval {max(joint.low, 0):.3f} to {min(joint.high, 1):.3f}), where random assignment gives 0.5."
    )
    if not test.exceeds_chance(joint, alpha):
        return Finding(check, "pass", message)

    ranked = sorted(zip(names, test.feature_aucs, strict=True), key=lambda named: -named[1].value)
    uneven = [name for name, alone in ranked if test.exceeds_chance(alone, 0.05 / len(names))] or [ranked[0][0]]
    message += f" The arms differ in {'the score ' * are_scores}{quote_names(dict.fromkeys(uneven))}."
    if trial.observational:
        return Finding(check, "pass", f"{message} The estimates adjust for that.")
    if joint.value < STOP_AUC:
        message += " The difference is small, but leave that out if it came after treatment."
        return Finding(check, "warn", message)

    observational = "--observational with --features" if are_scores else "--observational"
    if trial.strata or trial.propensity:
        fix = f"The declared design does not explain that. Correct it, or use {observational} instead."
    else:
        fix = (
            "If that set the probability of treatment, declare the design: "
            "--strata COL for groups with one probability each, "
            f"--propensity COL for logged probabilities, or {observational} if they are unknown."
        )
    if are_scores:
        fix = f"So this is no randomised trial as declared, or the score's model saw these rows' arms. {fix}"
    else:
        fix += " If it came after treatment, leave it out of --features."
    return Finding(check, "stop", f"{message} {fix}")
