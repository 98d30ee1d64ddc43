"""A sliding window of a campaign's daily logs, rewritten as one trial on which a model can be retrained.

A log is not a trial: only rows that could have received either arm say anything about the effect. So rows whose
propensity is blank or 1 are dropped, and every other row is written with its propensity, whether that was logged or is
the arm's share within its day and stratum. The first pass counts (`WindowCounts`), and the second writes the rows
(`window_rows`). Each row also carries the current model's predictions, on which the models are later compared.

A campaign's holdback randomises only the targeted units, each between one arm and control. A model of those rows alone
would extrapolate to all else, so it also gets the current model's predictions as pseudo-labels: for units like none in
the window, and for the arms that a unit was not offered. No model is ever evaluated on such rows.
"""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from liftline.aggregates import Mergeable
from liftline.artifacts.prepared import GUARDRAIL_BASELINE, ModelCard
from liftline.artifacts.trial import Trial
from liftline.ingest import casts, values
from liftline.ingest.features import Feature, Kind
from liftline.ingest.formats.names import normalize_name
from liftline.ingest.values import FILE_NUMBER, ROW
from liftline.stats.common.bins import assign_bins, quantile_edges
from liftline.stats.common.hashing import Salt, hash_uniform, pair_keys
from liftline.stats.uplift.promotion import EvaluationRows, LevelShift
from liftline.uplift.batches import LabelColumn, TrialBatch, in_test_quarter
from liftline.uplift.checks.samples import discretize, scalar_views
from liftline.uplift.scores import ScoredBatch

# A window's rows have the model's features, outcomes and id, and these. Users see the first four in reports.
ARM, PROPENSITY, WEIGHT = "arm received", "chance of the arm", "row weight"
CLUSTER = "randomised unit"  # if the log has clusters
KEY = "liftline.key"  # the hash of the row's unit
EVALUATED = "liftline.evaluated"  # whether the models are compared on the row
PREDICTED = "liftline.predicted_{}"  # by arm number: the current model's predicted outcome
PREDICTED_GUARDRAIL = "liftline.guardrail_{}_{}"  # by the guardrail's number and the arm's
OFFERED = "liftline.offered"  # the number of the one treated arm that the row might have received, or `ANY_ARM`
ANY_ARM = 0

# The folders of a written window. The trial has two parts, and the others are copies on which models are compared.
TRIAL, FITTED, TEST = "trial", "trial/fitted", "trial/test"
EVALUATION, UNCOVERED = "evaluation", "uncovered"


@dataclasses.dataclass(frozen=True)
class WindowLog:
    """How to read the files of a window.

    Attributes:
        card: The current model's card.
        trial: The design, in the log's own column names and with the model's arms. Its segments are those that are
            no features.
        offered: The column with the one treated arm that a row might have received, if there is one.
        days: Each file's day.
        file_keys: A hash of each file's name. Without an id, a row's key comes from that and its row number, since a
            file's own number changes as the window slides.
        fresh: For each file, whether the current model is sure not to have trained on its test rows.
        kept: The columns that are copied for `--keep`, with their types.
    """

    card: ModelCard
    trial: Trial
    offered: str | None
    days: tuple[str, ...]
    file_keys: tuple[int, ...]
    fresh: tuple[bool, ...]
    kept: Mapping[str, pa.DataType] = dataclasses.field(default_factory=dict)

    @property
    def columns(self) -> list[str]:
        """The columns that are read."""
        others = *filter(None, [self.offered]), *self.trial.segments, *self.kept
        return [*self.trial.columns_with(self.card.features), *others]

    def randomised_rows(self, batch: pa.RecordBatch) -> tuple[TrialBatch, int]:
        """Return the rows whose arm was drawn by chance, and the number of those whose arm was certain."""
        logged = values.numbers(batch, self.trial.propensity) if self.trial.propensity else np.zeros(len(batch))
        certain = np.isnan(logged) | (logged == 1)
        units = TrialBatch.from_batch(batch.filter(~certain), self.trial)
        if not self.trial.unit:
            files = np.array(self.file_keys, np.uint64)[units.batch[FILE_NUMBER].to_numpy()]
            units = dataclasses.replace(units, keys=pair_keys(files, units.batch[ROW].to_numpy()))
        return units, int(certain.sum())

    def arm_numbers(self, labels: LabelColumn) -> np.ndarray:
        """Return the model's number for each row's arm, however the log spells it."""
        normalized = LabelColumn([normalize_name(name) for name in labels.names], labels.codes)
        return normalized.indices_in([normalize_name(label) for label in self.trial.labels])

    def cells(self, units: TrialBatch) -> Iterator[tuple[tuple[str, str], np.ndarray]]:
        """Yield each day and stratum with the positions of its rows. Unless logged, propensities are equal in one."""
        days, codes = np.unique(self.days, return_inverse=True)
        for day, rows in LabelColumn(days.tolist(), codes[units.batch[FILE_NUMBER].to_numpy()]).groups():
            for stratum, inner in units.stratum[rows].groups():
                yield (day, stratum), rows[inner]


@dataclasses.dataclass(frozen=True)
class WindowCounts(Mergeable):
    """What the first pass over a window counts.

    Attributes:
        read: All rows.
        certain: The rows whose propensity is blank or 1.
        labels: The other rows, by the label of their arm.
        cells: For each day and stratum, the rows in each of the model's arms.
        inverse_propensities: The sum of the inverses of the logged propensities.
    """

    read: int
    certain: int
    labels: dict[str, int]
    cells: dict[tuple[str, str], np.ndarray]
    inverse_propensities: float

    @classmethod
    def from_batch(cls, batch: pa.RecordBatch, log: WindowLog) -> Self:
        """Count one batch of the log."""
        units, certain = log.randomised_rows(batch)
        arm, arms = log.arm_numbers(units.arm), len(log.card.labels)
        cells = {cell: np.bincount(arm[rows], minlength=arms) for cell, rows in log.cells(units)}
        inverses = 0.0 if units.logged_propensity is None else float((1 / units.logged_propensity).sum())
        return cls(len(batch), certain, units.label_counts, cells, inverses)

    def propensities(self, units: TrialBatch, log: WindowLog) -> np.ndarray:
        """Return the probability of each row's arm, among the model's arms.

        It is NaN where a day or stratum lacks an arm, and so was no trial.
        """
        if units.logged_propensity is not None:
            model_arms = {normalize_name(label) for label in log.trial.labels}
            if log.offered or all(normalize_name(label) in model_arms for label in self.labels if label):
                return units.logged_propensity
            # The log has other arms too, so condition on the row being in one of the model's.
            kept = np.sum(list(self.cells.values()))
            return np.minimum(units.logged_propensity * self.inverse_propensities / len(model_arms) / kept, 1)
        propensity, arm = np.full(len(units.keys), np.nan), log.arm_numbers(units.arm)
        for cell, rows in log.cells(units):
            if (counts := self.cells[cell]).all():
                propensity[rows] = counts[arm[rows]] / counts.sum()
        return propensity


@dataclasses.dataclass(frozen=True)
class WindowSummary:
    """What came of writing a window.

    Attributes:
        counts: Those of the log.
        rows: The number of its rows that were written.
        evaluated: How many of those the models are compared on.
        uncovered: The share of the night's units that are like hardly any row of the window.
        shift: How far the window's level is from the current model's.
    """

    counts: WindowCounts
    rows: int = 0
    evaluated: int = 0
    uncovered: float = 0.0
    shift: LevelShift = dataclasses.field(default_factory=lambda: LevelShift((), ()))


def window_rows(batch: pa.RecordBatch, log: WindowLog, counts: WindowCounts) -> Iterator[pa.RecordBatch]:
    """Yield the randomised rows of a batch of the log with the window's columns, unless there are none."""
    units, card = log.randomised_rows(batch)[0], log.card
    if not len(units.keys):
        return
    propensity, offered = counts.propensities(units, log), np.full(len(units.keys), ANY_ARM)
    if log.offered:
        offered = log.arm_numbers(LabelColumn.from_batch(units.batch, log.offered, "--treatment"))
        propensity = np.where(offered > 0, propensity, np.nan)
    columns = {
        **model_columns(units.batch, card, log.trial.id),
        **_storable_columns(units.batch, log.trial.segment_features),
        **{name: values.stored_column(units.batch, name, kind) for name, kind in log.kept.items()},
        card.outcome: units.outcome,
        **dict(zip(log.trial.guardrails, units.guardrails.T, strict=True)),
        ARM: pa.array(card.labels).take(log.arm_numbers(units.arm)),
        PROPENSITY: propensity,
        WEIGHT: np.ones(len(propensity)) if units.weight is None else units.weight,
        KEY: units.keys,
        OFFERED: offered.astype(np.int8),
        EVALUATED: in_test_quarter(units.keys) & np.array(log.fresh)[units.batch[FILE_NUMBER].to_numpy()],
    }
    if log.trial.cluster:
        columns[CLUSTER] = values.stored_column(units.batch, log.trial.cluster, pa.string())
    if len(rows := pa.record_batch(columns).filter(~np.isnan(propensity))):
        yield rows


def rows_for(rows: pa.RecordBatch, folder: str) -> Iterator[pa.RecordBatch]:
    """Yield those of a window's `rows` that belong in one of its folders, unless there are none."""
    wanted = rows[EVALUATED] if folder == EVALUATION else in_test_quarter(rows[KEY].to_numpy()) == (folder != FITTED)
    if len(chosen := rows.filter(wanted)):
        yield chosen


def model_columns(batch: pa.RecordBatch, card: ModelCard, id_column: str | None) -> dict[str, pa.Array]:
    """Return the features and the id, in types that Parquet holds and that are read back as the same kinds."""
    columns = _storable_columns(batch, card.features)
    if card.id and id_column:
        columns[card.id] = values.stored_column(batch, id_column, pa.string())
    return columns


def _storable_columns(batch: pa.RecordBatch, features: Iterable[Feature]) -> dict[str, pa.Array]:
    return {feature.name: _storable(values.feature_values(batch, feature), feature) for feature in features}


def _storable(column: pa.Array, feature: Feature) -> pa.Array:
    """Return `feature_values` in a type from which the feature's kind is inferred again."""
    if feature.kind is Kind.TIME:
        days = pc.if_else(pc.is_nan(column), None, column)
        microseconds = pc.round(pc.multiply(days, casts.MICROSECONDS_PER_DAY))
        return microseconds.cast(pa.int64(), safe=False).cast(pa.timestamp("us"))
    if feature.kind is Kind.WEIGHTED_CATEGORIES:
        keys, weights = column.values.flatten()
        return pa.MapArray.from_arrays(column.offsets.cast(pa.int32()), keys, weights.cast(pa.float64()))
    types = {Kind.NUMBER: pa.float64(), Kind.NUMBER_LIST: pa.large_list(pa.float64())}
    return column.cast(types.get(feature.kind, column.type))


def predicted_outcomes(scored: ScoredBatch, card: ModelCard) -> np.ndarray:
    """Return a batch's scores as predicted outcomes by [row, arm], with the control first."""
    baseline = scored.scores["baseline"].to_numpy().astype(np.float64)
    treated = (baseline + card.direction * scored.scores[name].to_numpy() for name in card.uplift_columns.values())
    return np.column_stack([baseline, *treated])


def prediction_columns(card: ModelCard, pattern: str = PREDICTED) -> list[str]:
    """Return the names of the columns that hold a model's predicted outcome under each arm."""
    return [pattern.format(arm) for arm in range(len(card.labels))]


def with_predictions(scored: ScoredBatch, card: ModelCard) -> pa.RecordBatch:
    """Return the scored rows with their `prediction_columns`, which are out-of-fold if the rows were cross-fitted."""
    outcomes = scored.cross_fitted["outcomes"].astype(np.float64) if scored.units else predicted_outcomes(scored, card)
    columns = dict(zip(prediction_columns(card), outcomes.T, strict=True))
    for number, guardrail in enumerate(card.guardrails):
        baseline = scored.scores[GUARDRAIL_BASELINE.format(guardrail)].to_numpy().astype(np.float64)
        effects = [0, *(scored.scores[name].to_numpy() for name in card.guardrail_columns(guardrail).values())]
        columns |= {PREDICTED_GUARDRAIL.format(number, arm): baseline + effect for arm, effect in enumerate(effects)}
    return _with_columns(scored.batch, columns)


def read_predictions(rows: pa.RecordBatch | pa.Table, card: ModelCard, pattern: str = PREDICTED) -> np.ndarray:
    """Return the rows' `prediction_columns` by [row, arm], times the card's `direction`, so that higher is better."""
    return card.direction * np.column_stack([rows[name].to_numpy() for name in prediction_columns(card, pattern)])


def evaluation_rows(
    rows: pa.RecordBatch | pa.Table, arm: np.ndarray, card: ModelCard, new: np.ndarray | None = None
) -> EvaluationRows:
    """Return a window's rows as arrays. `arm` numbers their arms, and `new` is a challenger's predictions, if any.

    The outcomes are times the card's `direction`, as `read_predictions` are.
    """
    keys, outcome, weight, propensity = (rows[name].to_numpy() for name in (KEY, card.outcome, WEIGHT, PROPENSITY))
    offered, current = rows[OFFERED].to_numpy()[:, None], read_predictions(rows, card)
    possible = (offered == ANY_ARM) | (offered == np.arange(1, len(card.labels)))
    outcome, new = card.direction * outcome, current if new is None else new
    return EvaluationRows(keys, arm, outcome, weight, propensity, possible, current, new)


SCORE_BINS = 32
MIN_COVERAGE = 0.1  # a bin is not covered if the window has less than this of its share among the night's units
MIN_EXPECTED_ROWS = 25  # of a bin, below which their absence may be chance


def find_uncovered(window: pa.Table, night: pa.Table, card: ModelCard) -> np.ndarray:
    """Return which of the night's units have a predicted uplift, or a feature's value, that the window all but lacks.

    Dates move on, and a column with one value a night changes by design, so those say nothing.
    """
    outcomes = np.concatenate([read_predictions(rows, card) for rows in (window, night)])
    uplifts = (outcomes[:, 1:] - outcomes[:, :1]).T
    binnings = [
        assign_bins(uplift, quantile_edges(uplift[len(window) :], SCORE_BINS))
        for uplift in (*uplifts, uplifts.max(axis=0))
    ]
    for feature in card.features:
        if feature.kind not in (Kind.TIME, Kind.WEIGHTED_CATEGORIES):
            column = pa.concat_arrays([*window[feature.name].chunks, *night[feature.name].chunks])
            binnings += map(discretize, scalar_views(column))

    uncovered = np.zeros(len(night), bool)
    for window_bins, night_bins in (np.split(bins, [len(window)]) for bins in binnings):
        in_night = np.bincount(night_bins)
        in_window = np.bincount(window_bins, minlength=len(in_night))[: len(in_night)]
        expected = in_night * len(window) / len(night)
        scarce = (in_window < MIN_COVERAGE * expected) & (np.minimum(expected, in_night) >= MIN_EXPECTED_ROWS)
        uncovered |= (scarce & (in_night < len(night)))[night_bins]
    return uncovered


def shift_predictions(rows: pa.RecordBatch, card: ModelCard, shift: LevelShift) -> pa.RecordBatch:
    """Return the rows with their predictions moved to the window's level."""
    outcomes = card.direction * shift(read_predictions(rows, card))
    return _with_columns(rows, dict(zip(prediction_columns(card), outcomes.T, strict=True)))


def label_every_arm(units: pa.RecordBatch, card: ModelCard) -> pa.RecordBatch:
    """Return a pseudo-labelled copy of the `units` in every arm. They must have their predictions."""
    arms = len(card.labels)
    return pa.concat_batches(_pseudo_label(units, card, arm, 1 / arms) for arm in range(arms))


def add_unoffered_arms(rows: pa.RecordBatch, card: ModelCard) -> Iterator[pa.RecordBatch]:
    """Yield a window's rows, and a pseudo-labelled copy of each in every arm that it could not have received.

    That multiplies the rows, so the propensities are divided to match.
    """
    offered, treated_arms = rows[OFFERED].to_numpy(), len(card.labels) - 1
    if (offered == ANY_ARM).all():
        yield rows
        return
    yield _with_columns(rows, {PROPENSITY: rows[PROPENSITY].to_numpy() / treated_arms})
    for arm in range(1, treated_arms + 1):
        if len(unoffered := rows.filter(offered != arm)):
            yield _pseudo_label(unoffered, card, arm, 1 / treated_arms)


def _pseudo_label(rows: pa.RecordBatch, card: ModelCard, arm: int, propensity: float) -> pa.RecordBatch:
    """Return the rows as if they had received `arm`, with the predicted outcome.

    A binary outcome is drawn with one random number for all of a unit's arms, so their difference has little noise.
    """
    outcome = rows[PREDICTED.format(arm)].to_numpy()
    if card.binary:
        outcome = (hash_uniform(rows[KEY].to_numpy(), Salt.TIE) < outcome).astype(np.float64)
    columns = {
        card.outcome: outcome,
        **{name: rows[PREDICTED_GUARDRAIL.format(number, arm)] for number, name in enumerate(card.guardrails)},
        ARM: pa.repeat(card.labels[arm], len(rows)),
        PROPENSITY: np.full(len(rows), propensity),
        EVALUATED: np.zeros(len(rows), bool),
    }
    return _with_columns(rows, columns)


def _with_columns(rows: pa.RecordBatch, columns: dict[str, np.ndarray | pa.Array]) -> pa.RecordBatch:
    return pa.record_batch(dict(zip(rows.schema.names, rows.columns, strict=True)) | columns)
