"""A run's held_out/*.parquet: its test rows, scored, from which its curves and any policy can be evaluated.

The files have the columns named below, and those that `uplift score` writes. For a cross-fitted trial they hold all
rows, and those columns are their out-of-fold scores.
"""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from liftline.artifacts.trial import Trial
from liftline.ingest import values
from liftline.ingest.features import Feature, Kind
from liftline.stats.uplift.observational import propensity_floors
from liftline.uplift.aipw import CrossFittedBatch
from liftline.uplift.score_evaluation import read_scores

UNIT, ARM, STRATUM, OUTCOME = "unit", "arm", "stratum", "outcome"
WEIGHT, PROPENSITY = "weight", "propensity"  # if the trial has sampling weights, or logged propensities
AIPW_SCORE = "robust_{}"  # by the arm's number
OVERLAPS = "overlaps"  # if observational: whether the row could have been in every arm
# For an estimand other than all rows, by a treated arm's number: the row's weight, which is 0 in other treated arms,
# and its AIPW scores in the control and in that arm.
REWEIGHTED = "estimand_weight_{}", "estimand_control_{}", "estimand_treated_{}"
GIVEN_SCORE = "score_{}"  # by the name of a column that `uplift evaluate` was given
PUBLISHED = "published_{}"  # if cross-fitted, by the name of an arm's score: that of the model of all rows
GUARDRAIL = "guardrail_{}"  # by the guardrail's name: its observed value
GUARDRAIL_AIPW_SCORE = "robust_{}_{}"  # by the guardrail's name and the arm's number
# A column of --keep, or a feature that has one value a row: a float32, a timestamp or a label's text. A blank is null.
COLUMN = "column_{}"


def held_out_rows(
    fitted: CrossFittedBatch, features: Sequence[Feature], kept: Mapping[str, pa.DataType], given: Sequence[str] = ()
) -> pa.RecordBatch | None:
    """Return a batch's test rows as they are stored, or None if it has none.

    `kept` are the columns of --keep, and `given` those of --score.
    """
    units, test, scores = fitted.units, fitted.test_rows, fitted.test_scores
    if not len(test):
        return None
    raw, design = units.batch.take(test), {WEIGHT: units.weight, PROPENSITY: units.logged_propensity}
    copied = {name: values.stored_column(raw, name, kind) for name, kind in kept.items()}
    for feature in features:
        if feature.kind is Kind.NUMBER or not (feature.is_list or feature.name in copied):
            copied[feature.name] = _feature_column(raw, feature)
    guardrails = zip(fitted.trial.guardrails, units.guardrails[test].T, strict=True)
    columns = {
        # Short enough to be keyed as a number.
        UNIT: (units.resampling_keys(fitted.trial)[test] >> np.uint64(5)).view(np.int64),
        ARM: units.arm[test].to_arrow(),
        STRATUM: units.stratum[test].to_arrow(),
        OUTCOME: units.outcome[test],
        **{name: column[test] for name, column in design.items() if column is not None},
        **dict(zip(scores.schema.names, scores.columns, strict=True)),
        **{AIPW_SCORE.format(arm): column for arm, column in enumerate(fitted.aipw_scores.T)},
        **{GUARDRAIL.format(name): column for name, column in guardrails},
        **{COLUMN.format(name): column for name, column in copied.items()},
        **{GIVEN_SCORE.format(name): read_scores(units, name)[test] for name in given},
    }
    for name in fitted.trial.guardrails:
        by_arm = enumerate(fitted.for_guardrail(name, fitted.trial.labels).aipw_scores.T)
        columns |= {GUARDRAIL_AIPW_SCORE.format(name, arm): column for arm, column in by_arm}
    if fitted.propensities is not None:
        columns[OVERLAPS] = (fitted.propensities[test] >= propensity_floors(fitted.trial.overall_shares)).all(axis=1)
    for number, part in enumerate(fitted.comparisons if fitted.trial.is_reweighted else (), 1):
        stored = np.zeros((len(REWEIGHTED), len(test)))
        stored[:, np.isin(units.rows[test], part.units.rows)] = [part.test_weights, *part.aipw_scores.T]
        columns |= {name.format(number): column for name, column in zip(REWEIGHTED, stored, strict=True)}
    if fitted.trial.cross_fitted:
        assert fitted.scored
        names = (f"uplift_{arm}" for arm in fitted.trial.arms)
        columns |= {PUBLISHED.format(name): fitted.scored.scores[name].take(units.rows) for name in names}
    return pa.record_batch(columns)


def _feature_column(batch: pa.RecordBatch, feature: Feature) -> pa.Array:
    if feature.kind is Kind.NUMBER:
        return pa.array(values.numbers(batch, feature.name), pa.float32(), from_pandas=True)
    if feature.kind is Kind.TIME:
        return values.parse_feature(batch[feature.name], feature)
    labels = values.feature_values(batch, feature)
    return pc.if_else(pc.equal(labels, ""), None, labels)


def as_trial(trial: Trial) -> Trial:
    """Return the settled trial that the stored rows make: if it is observational, those that `as_randomised` gives."""
    return dataclasses.replace(
        Trial(ARM, trial.control, OUTCOME, UNIT, trial.arms),
        weight=WEIGHT if trial.weight or trial.observational else None,
        strata=trial.strata and STRATUM,
        propensity=trial.propensity and PROPENSITY,
        shares=trial.shares,
        blocks=trial.blocks,
        nested=trial.nested,
        minimize=trial.minimize,
    )


def evaluation_columns(trial: Trial, scores: Sequence[str]) -> list[str]:
    """Return the stored columns that the curves of these `scores` need."""
    aipw_scores = [AIPW_SCORE.format(arm) for arm in range(len(trial.labels))] if trial.observational else []
    if trial.is_reweighted:
        aipw_scores = [name.format(arm) for arm in range(1, len(trial.labels)) for name in REWEIGHTED]
    design = [name for name, declared in ((WEIGHT, trial.weight), (PROPENSITY, trial.propensity)) if declared]
    return [UNIT, ARM, STRATUM, OUTCOME, *design, *aipw_scores, *scores]


def as_randomised(batch: pa.RecordBatch, trial: Trial, comparison: Trial) -> pa.RecordBatch:
    """Return observational rows as a trial would have them: each once in every arm, with its AIPW score as outcome.

    A difference in means among any of these rows is then the AIPW estimate of their effect. Each copy has half of the
    row's weight, so that a pair of arms still stands for N rows. The arms are those of the `comparison`.
    """
    scores = [AIPW_SCORE.format(number) for number in range(len(trial.labels))]
    weight = batch[WEIGHT].to_numpy() if trial.weight else np.ones(len(batch))
    if trial.is_reweighted:
        weight_column, *scores = (name.format(trial.labels.index(comparison.arms[0])) for name in REWEIGHTED)
        batch = batch.filter(batch[weight_column].to_numpy() > 0)
        weight = batch[weight_column].to_numpy()
    columns = dict(zip(batch.schema.names, batch.columns, strict=True))
    copies = (
        columns | {ARM: pa.repeat(arm, len(batch)), OUTCOME: batch[score], WEIGHT: pa.array(weight / 2)}
        for arm, score in zip(comparison.labels, scores, strict=True)
    )
    return pa.concat_batches(map(pa.record_batch, copies))
