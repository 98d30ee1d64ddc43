"""Check a trial in one pass: exact sums over all rows, and hash samples for the rest."""

import dataclasses
from collections.abc import Sequence

import apache_beam as beam
import pyarrow as pa

from liftline.errors import UsageError
from liftline.schemas.checks import Checks
from liftline.schemas.features import Feature
from liftline.schemas.trial import Split, Trial
from liftline.stats.effects import inverse_weights
from liftline.stats.hashing import pair_keys
from liftline.stats.intervals import Metric
from liftline.stats.moments import Moments
from liftline.transforms.columns import values
from liftline.transforms.columns.feature_values import feature_values
from liftline.transforms.columns.places import ROW
from liftline.transforms.sample import Sample
from liftline.transforms.sums import Summarise, Summary
from liftline.transforms.uplift import findings
from liftline.transforms.uplift.arms import Tally
from liftline.transforms.uplift.profiles import feature_sums, profile
from liftline.transforms.uplift.units import Units

SAMPLED_ROWS = 100_000  # of each arm; fewer where that would pass SAMPLED_VALUES
SAMPLED_VALUES = 4_000_000
SAMPLED_IDS = 500_000


class CheckTrial(beam.PTransform):
    """From record batches to one `Checks`."""

    def __init__(self, trial: Trial, features: Sequence[Feature]) -> None:
        super().__init__()
        self._trial, self._features = trial, tuple(features)

    def expand(self, batches: beam.PCollection) -> beam.PCollection:
        arguments = self._trial, self._features
        return batches | Summarise(survey, *arguments) | "Conclude" >> beam.Map(conclude, *arguments)


@dataclasses.dataclass(frozen=True)
class Survey(Summary):
    tally: Tally
    present: dict[tuple[str, str], int]  # by (arm, feature)
    moments: dict[tuple[str, str], Moments]
    rows: dict[str, Sample]  # by arm, so that a small arm is sampled as well as a large one
    ids: dict[str, Sample]


def survey(batch: pa.RecordBatch, trial: Trial, features: Sequence[Feature]) -> Survey:
    units = Units.of(batch, trial)
    columns = {feature.name: feature_values(units.batch, feature) for feature in features}
    row_keys = units.keys  # rows are sampled singly, so that one busy id cannot fill the sample
    if trial.id and ROW in batch.schema.names:
        row_keys = pair_keys(units.keys, values.position_keys(units.batch))
    is_test, weight = units.split(trial) == Split.TEST, inverse_weights(units.weight, units.logged)
    limit = min(SAMPLED_ROWS, SAMPLED_VALUES // len(features))
    found = Survey(Tally.of(units), {}, {}, {}, {})
    for label, rows in units.arm.groups():
        of_arm, keys = {name: column.take(rows) for name, column in columns.items()}, units.keys[rows]
        for feature in features:
            found.present[label, feature.name], found.moments[label, feature.name] = feature_sums(of_arm[feature.name])
        design = {findings.KEY: keys, findings.STRATUM: units.stratum[rows].arrow()}
        design[findings.OUTCOME] = units.outcome[rows]
        design |= {} if weight is None else {findings.WEIGHT: weight[rows]}
        found.rows[label] = Sample.of(design | of_arm, row_keys[rows], limit)
        if trial.id:
            ids = {findings.KEY: keys, findings.IS_TEST: is_test[rows]}
            found.ids[label] = Sample.of(ids, keys, SAMPLED_IDS)
    return found


def conclude(total: Survey | None, trial: Trial, features: Sequence[Feature]) -> Checks:
    if total is None:
        raise UsageError("There are no rows to check.")
    outcomes = total.tally.settle(trial)
    trial = outcomes.trial
    total.tally.check_propensities(trial)
    samples = {label: total.rows[label].rows() for label in trial.labels}
    tallied = {
        arm: sum(int(sums.rows.sum()) for (label, _), sums in total.tally.cells.items() if label == arm)
        for arm in samples
    }
    profiles = [
        profile(
            feature, arm, tallied[arm], total.present[arm, feature.name], total.moments[arm, feature.name], samples[arm]
        )
        for feature in features
        for arm in trial.labels
    ]
    incomplete = {each.feature for each in profiles if each.missing}
    features = tuple(dataclasses.replace(each, flag_missing=each.name in incomplete) for each in features)
    found, aucs = findings.of_features(samples, features, trial)
    found += findings.of_unlikely_features(samples, features) + findings.of_outcome(outcomes)
    of_ids, rows_a_unit = findings.of_ids([total.ids[arm] for arm in trial.labels], trial) if trial.id else ([], 1.0)
    rows = outcomes.rows | {"sampled": sum(map(len, samples.values()))}
    mean_weight = float(sum(sums.mass.sum() for sums in outcomes.arms.values())) / rows["used"]
    metrics = _unadjusted(outcomes.metrics) if trial.observational else outcomes.metrics
    return Checks(
        trial, features, outcomes.binary, rows, metrics + aucs, found + of_ids, profiles, mean_weight, rows_a_unit
    )


def _unadjusted(metrics: list[Metric]) -> list[Metric]:
    """Without random assignment, a plain difference in means must not pass for an effect."""
    names = {"rows": "rows", "share": "share", "mean_outcome": "raw_mean", "effect": "raw_difference"}
    return [dataclasses.replace(each, metric=names[each.metric]) for each in metrics if each.metric in names]
