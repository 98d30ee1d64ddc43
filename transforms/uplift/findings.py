"""Judge a trial from its samples. A finding stops a run only if it is both certain and large enough to matter."""

from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from liftline.errors import listed
from liftline.schemas.checks import Finding
from liftline.schemas.features import Feature, Kind
from liftline.schemas.trial import Trial
from liftline.stats.balance import Randomisation, auc, randomisation_test, treated_only_share
from liftline.stats.intervals import Estimate, Metric, buckets
from liftline.transforms.sample import Sample
from liftline.transforms.uplift.arms import FALSE_STOP, Outcomes
from liftline.transforms.uplift.levels import levels_of, views_of

KEY, IS_TEST, STRATUM, WEIGHT, OUTCOME = (
    f"liftline.{name}" for name in ("key", "is_test", "stratum", "weight", "outcome")
)

STOP_AUC = 0.53  # one feature reaches this when the arms' means are 0.1 deviations apart
STOP_TREATED_ONLY, STOP_TREATED_ONLY_OBSERVED = 0.01, 0.05
STOP_SHARED_IDS = 0.05
LARGEST_OFFSET, DOMINANT_SHARE = 1e5, 0.25  # in deviations, which float32 must resolve; of the variance
FEW_OUTCOMES, TELLTALE_AUC, MOSTLY_UNIQUE = 10, 0.98, 0.8


def of_features(
    samples: Mapping[str, pa.Table], features: Sequence[Feature], trial: Trial
) -> tuple[list[Finding], list[Metric]]:
    """Compare each treated arm's features with the control's, once the design's weights are applied."""
    usable = pa.array(list(trial.shares or ()), pa.string())
    samples = {arm: rows.filter(pc.is_in(rows[STRATUM].cast(pa.string()), usable)) for arm, rows in samples.items()}
    randomisation, aucs, late = [], [], {}
    for arm in trial.arms:
        pair = pa.concat_tables([samples[trial.control], samples[arm]], promote_options="permissive")
        treated, keys = np.arange(len(pair)) >= len(samples[trial.control]), pair[KEY].to_numpy()
        weight = np.concatenate([_weights(samples[label], label, trial) for label in (trial.control, arm)])
        views = [(each.name, view) for each in features for view in views_of(pair[each.name].combine_chunks())]
        names, levels = [name for name, _ in views], np.stack([levels_of(view) for _, view in views])
        test, alpha = randomisation_test(levels, treated, keys, weight), FALSE_STOP / len(trial.arms)
        randomisation.append(_randomisation(test, names, arm, alpha, trial))
        aucs.append(Metric("randomisation_auc", test.auc, arm))
        single = np.unique(keys, return_index=True)[1]
        for name, row in zip(names, levels, strict=True):
            share = treated_only_share(row[single], treated[single], weight[single], alpha / len(names))
            if share >= STOP_TREATED_ONLY:
                late[name] = share
    return [_after_treatment(late, trial), *randomisation], aucs


def _weights(sample: pa.Table, arm: str, trial: Trial) -> np.ndarray:
    """Row weights over propensities, with a mean of 1, since each arm was sampled at its own rate."""
    assert trial.shares is not None
    shares = np.array([each[trial.labels.index(arm)] for each in trial.shares.values()])
    weight = 1 / shares[pc.index_in(sample[STRATUM].cast(pa.string()), pa.array(list(trial.shares))).to_numpy()]
    weight *= sample[WEIGHT].to_numpy() if WEIGHT in sample.schema.names else 1
    return np.asarray(weight / weight.mean())


def of_unlikely_features(samples: Mapping[str, pa.Table], features: Sequence[Feature]) -> list[Finding]:
    """Features that are probably mistakes, though they leave the comparison of the arms sound."""
    rows = pa.concat_tables(samples.values(), promote_options="permissive")
    rows = rows.take(np.unique(rows[KEY].to_numpy(), return_index=True)[1])
    happened, bucket, found = rows[OUTCOME].to_numpy() != 0, buckets(rows[KEY].to_numpy()), []
    for feature in features:
        column = views_of(rows[feature.name].combine_chunks())[0]
        levels = levels_of(column)
        rates = np.bincount(levels, happened) / np.maximum(np.bincount(levels), 1)
        if min(happened.sum(), (~happened).sum()) > 100 and auc(rates[levels], happened, bucket).value > TELLTALE_AUC:
            message = f"{feature.name!r} all but gives the outcome away. Leave it out if it was recorded with it."
            found.append(Finding("Recorded after treatment", "warn", message))
        if feature.kind is Kind.CATEGORY and len(column.unique()) > max(MOSTLY_UNIQUE * len(column), 100):
            message = f"{feature.name!r} is read as a category, but hardly a value repeats. Is it an id, or a number?"
            found.append(Finding("Feature types", "warn", message))
    return found


def of_outcome(outcomes: Outcomes) -> list[Finding]:
    name, blanks, found = outcomes.trial.outcome, outcomes.rows["blank_outcome"], []
    moments = outcomes.moments
    if moments.low == moments.high:
        message = f"The outcome {name!r} is {moments.low:g} in every row. Name a column that varies."
        return [Finding("Outcome", "stop", message)]
    if abs(moments.mean) > LARGEST_OFFSET * moments.deviation:
        message = f"The outcome {name!r} varies too little beside its size for a model. Subtract {moments.mean:.6g}."
        found.append(Finding("Outcome", "stop", message))
    extreme = max(moments.low, moments.high, key=lambda value: abs(value - moments.mean))
    if not outcomes.binary and moments.count > 100 and (extreme - moments.mean) ** 2 > DOMINANT_SHARE * moments.squares:
        message = f"One {name!r} of {extreme:,.6g} sways the figures on its own. Make sure that it is no error."
        found.append(Finding("Outcome", "warn", message))
    rarer = min(moments.mean, 1 - moments.mean)
    expected = rarer * min(int(sums.rows.sum()) for sums in outcomes.arms.values())
    if outcomes.binary and 0 < expected < FEW_OUTCOMES:
        message = (
            f"The smallest arm is expected to show the rarer outcome only {expected:.1f} times, so little can be told."
        )
        found.append(Finding("Outcome", "warn", message))
    if lacking := outcomes.rows["in_strata_lacking_an_arm"]:
        message = f"{lacking:,} rows are in strata that lack an arm. The figures leave them out."
        found.append(Finding("Strata", "warn", message))
    if blanks and outcomes.trial.blank_outcome == "drop":
        message = (
            f"{blanks:,} rows with a blank {name!r} were left out. "
            "That is fair only if the treatment has no bearing on which outcomes are known."
        )
        found.append(Finding("Outcome", "warn", message))
    return found


def of_ids(samples: Sequence[Sample], trial: Trial) -> tuple[list[Finding], float]:
    """Also how many rows the typical row's id has."""
    rate = min(sample.trimmed().rate for sample in samples)
    by_arm = [sample.below(rate) for sample in samples]
    rows = pa.concat_tables(by_arm)
    keys, is_test = rows[KEY].to_numpy(), rows[IS_TEST].to_numpy()
    rows_each = np.unique(keys, return_counts=True)[1]
    arms_each = np.unique(np.concatenate([arm[KEY].unique() for arm in by_arm]), return_counts=True)[1]
    repeated, shared = int((rows_each > 1).sum()), int((arms_each > 1).sum())
    leaked = len(np.intersect1d(keys[is_test], keys[~is_test]))
    ids = f"{len(rows_each):,} {'sampled ' if rate < 1 else ''}ids"

    repeats = f"{repeated:,} of {ids} have several rows. Each stays in one split and counts as one unit."
    found = [Finding("Repeated ids", "pass", repeats if repeated else f"None of {ids} is repeated.")]
    level: Literal["pass", "warn", "stop"] = "warn" if shared else "pass"
    message = f"{shared:,} of {ids} are in more than one arm." if shared else f"Each of {ids} is in one arm."
    if shared > STOP_SHARED_IDS * len(rows_each) and not trial.crossover:
        level = "stop"
        message += " Repair the log or, if each row was randomised on its own, pass --crossover."
    found.append(Finding("Ids in two arms", "pass" if trial.crossover else level, message))
    if leaked:
        message = f"{leaked:,} of {ids} are in both DATA and --test, so the test is not held out. Remove them."
        found.append(Finding("Test rows", "stop", message))
    return found, float(rows_each @ rows_each / len(keys)) if len(keys) else 1.0


def _after_treatment(shares: Mapping[str, float], trial: Trial) -> Finding:
    if not shares:
        return Finding("Recorded after treatment", "pass", "No feature has common values that only the treated show.")
    message = (
        f"{listed(shares)} seems to be recorded after treatment, or to have decided it: {max(shares.values()):.1%} "
        "of treated rows have values that never occur in control. Leave it out of --features if it came after."
    )
    tolerated = trial.observational and max(shares.values()) < STOP_TREATED_ONLY_OBSERVED
    return Finding("Recorded after treatment", "warn" if tolerated else "stop", message)


def _randomisation(test: Randomisation, names: Sequence[str], arm: str, alpha: float, trial: Trial) -> Finding:
    def certain(found: Estimate, alpha: float) -> bool:
        return bool(found.value - found.margin(2 * alpha) > 0.5)

    found = test.auc
    if np.isnan(found.low):
        return Finding("Randomisation", "warn", f"There are too few rows to test how {arm!r} was assigned.")
    message = (
        f"A classifier tells {arm!r} from control with a held-out AUC of {found.value:.3f} "
        f"(95% interval {found.low:.3f} to {found.high:.3f}), where random assignment gives 0.5."
    )
    if not certain(found, alpha):
        return Finding("Randomisation", "pass", message)
    ranked = sorted(zip(names, test.feature_aucs, strict=True), key=lambda pair: -pair[1].value)
    uneven = [name for name, alone in ranked if certain(alone, 0.05 / len(names))] or [ranked[0][0]]
    message += f" The arms differ in {listed(dict.fromkeys(uneven))}."
    if trial.observational:
        return Finding("Randomisation", "pass", f"{message} The estimates adjust for that.")
    if found.value < STOP_AUC:
        return Finding(
            "Randomisation",
            "warn",
            f"{message} The difference is small, but leave that out if it came after treatment.",
        )
    fix = (
        "The declared design does not explain that. Correct it, or use --observational instead."
        if trial.strata or trial.propensity
        else "If that set the chance of treatment, declare the design: --strata COL for groups with one chance each, "
        "--propensity COL for logged chances, or --observational if they are unknown."
    )
    return Finding("Randomisation", "stop", f"{message} {fix} If it came after treatment, leave it out of --features.")
