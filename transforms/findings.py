"""Judge a trial from its samples. A finding stops a run only if it is both certain and large enough to matter."""

from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from liftline.checks import Finding
from liftline.errors import listed
from liftline.features import Feature
from liftline.stats.balance import Randomisation, randomisation_test, treated_only_share
from liftline.stats.bins import bin_of, rank_edges
from liftline.stats.intervals import Estimate, Metric
from liftline.transforms import values
from liftline.transforms.arms import FALSE_STOP, Outcomes
from liftline.transforms.sample import Sample
from liftline.trial import Trial

KEY, IS_TEST, STRATUM, LOGGED = (f"liftline.{name}" for name in ("key", "is_test", "stratum", "logged"))

STOP_AUC = 0.53  # one feature reaches this when the arms' means are 0.1 deviations apart
STOP_TREATED_ONLY, STOP_TREATED_ONLY_OBSERVED = 0.01, 0.05
STOP_SHARED_IDS = 0.05
NUMBER_BINS = 8
CATEGORY_LEVELS = 30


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
        views = [(each.name, view) for each in features for view in _views(pair[each.name].combine_chunks())]
        names, levels = [name for name, _ in views], np.stack([_levels(view) for _, view in views])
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
    """Inverse propensities with a mean of 1, since each arm was sampled at its own rate."""
    assert trial.shares is not None
    shares = np.array([each[trial.labels.index(arm)] for each in trial.shares.values()])
    weight = 1 / shares[pc.index_in(sample[STRATUM].cast(pa.string()), pa.array(list(trial.shares))).to_numpy()]
    weight /= sample[LOGGED].to_numpy() if trial.propensity else 1
    return np.asarray(weight / weight.mean())


def of_outcome(outcomes: Outcomes) -> list[Finding]:
    name, blanks, found = outcomes.trial.outcome, outcomes.rows["blank_outcome"], []
    means = {each.estimate.value for each in outcomes.metrics if each.metric == "mean_outcome"}
    if outcomes.binary and means in ({0.0}, {1.0}):
        message = f"The outcome {name!r} is {means.pop():g} in every row. Name a column that varies."
        found.append(Finding("Outcome", "stop", message))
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


def of_ids(samples: Sequence[Sample], trial: Trial) -> list[Finding]:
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
    return found


def items(lists: pa.Array) -> pa.Array:
    """The values in a list feature; of weighted categories, the keys."""
    flat = lists.flatten()
    return flat.field("key") if pa.types.is_struct(flat.type) else flat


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
    def certain(auc: Estimate, alpha: float) -> bool:
        return bool(auc.value - auc.margin(2 * alpha) > 0.5)

    auc = test.auc
    if np.isnan(auc.low):
        return Finding("Randomisation", "warn", f"There are too few rows to test how {arm!r} was assigned.")
    message = (
        f"A classifier tells {arm!r} from control with a held-out AUC of {auc.value:.3f} "
        f"(95% interval {auc.low:.3f} to {auc.high:.3f}), where random assignment gives 0.5."
    )
    if not certain(auc, alpha):
        return Finding("Randomisation", "pass", message)
    ranked = sorted(zip(names, test.feature_aucs, strict=True), key=lambda pair: -pair[1].value)
    uneven = [name for name, alone in ranked if certain(alone, 0.05 / len(names))] or [ranked[0][0]]
    message += f" The arms differ in {listed(dict.fromkeys(uneven))}."
    if trial.observational:
        return Finding("Randomisation", "pass", f"{message} The estimates adjust for that.")
    if auc.value < STOP_AUC:
        return Finding("Randomisation", "warn", f"{message} The difference is real but small.")
    fix = (
        "The declared design does not explain that. Correct it, or use --observational instead."
        if trial.strata or trial.propensity
        else "If that set the chance of treatment, declare the design: --strata COL for groups with one chance each, "
        "--propensity COL for logged chances, or --observational if they are unknown."
    )
    return Finding("Randomisation", "stop", f"{message} {fix} If it came after treatment, leave it out of --features.")


def _views(column: pa.Array) -> list[pa.Array]:
    """Plain columns that stand for a feature: for a list, its length and its first value."""
    if not values.is_list(column.type):
        return [column]
    lengths = pc.list_value_length(column)
    starts = pa.array(column.offsets[:-1].to_numpy() - column.offsets[0].as_py(), mask=lengths.to_numpy() == 0)
    return [lengths, items(column).take(starts)]


def _levels(column: pa.Array) -> np.ndarray:
    """Small integers for the classifier: the commonest categories or rank bins, with one more for the rest."""
    if values.is_text(column.type):
        codes = column.fill_null("").dictionary_encode().indices.to_numpy()
        rank = np.argsort(np.argsort(-np.bincount(codes), kind="stable"))
        return np.minimum(rank, CATEGORY_LEVELS)[codes].astype(np.int16)
    numbers = column.to_numpy(zero_copy_only=False)
    missing = np.isnan(numbers)
    return np.where(missing, 0, 1 + bin_of(numbers, rank_edges(numbers[~missing], NUMBER_BINS))).astype(np.int16)
