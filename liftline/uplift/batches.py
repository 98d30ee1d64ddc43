"""A batch of a trial's log as arrays: each row's unit, arm, stratum, outcome, weights, split and fold.

Every stage starts by turning its Arrow batch into a `TrialBatch`, so all agree on which rows the trial uses.

Units go 60% to training, 15% to validation and 25% to test, by a hash of their key. A block, such as a matched pair,
goes whole. An arm with too few units for a hash to divide evenly has them assigned in turn (`assign_splits`).

A `cross_fitted` trial trains on its test quarter too, and deals the units to the model's five members, each of which
leaves its own out. The first member's own are the test quarter. So even a model of all rows has a member that never saw
a test unit, which a later run can learn from, or be compared with, and still have held-out rows.
"""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from liftline.artifacts.prepared import CROSS_FITTED_MEMBERS, FOLDS, ModelCard
from liftline.artifacts.trial import KeyedRows, Split, Trial
from liftline.errors import UsageError
from liftline.ingest import casts, values
from liftline.ingest.formats.names import normalize_name
from liftline.stats.common.hashing import Salt, hash_uniform, label_keys, pair_keys

TRAIN_SHARE, VALIDATION_SHARE, TEST_SHARE = 0.6, 0.15, 0.25
TEST_FOLD = 0  # of a cross-fitted trial: one of those of the member that leaves out the test quarter
MAX_LABELS = {"--treatment": 50, "--strata": 2_000_000}
PROPENSITY_ADVICE = (
    "--propensity is the probability of the arm that the row received. Other tools mean the probability of "
    "being treated: for those, give control rows one minus it."
)
_FIXED_SPLIT, _FIXED_FOLD, _FIXED_CROSS_FITTED_FOLD = range(3)  # the columns of `Trial.fixed_splits`


@dataclasses.dataclass(frozen=True)
class LabelColumn:
    """A dictionary-encoded column of labels, such as the arms or the strata.

    Attributes:
        names: The distinct labels of this batch, with "" for a blank.
        codes: Each row's index in `names`.
    """

    names: list[str]
    codes: np.ndarray

    @classmethod
    def from_batch(cls, batch: pa.RecordBatch, column: str | None, option: str) -> "LabelColumn":
        """Read the `column` that `option` names. Without one, every row has the blank label."""
        if column is None:
            return cls([""], np.zeros(len(batch), np.int32))

        def encode(array: pa.Array) -> pa.DictionaryArray:  # first, so that few values are turned into text
            stored = pc.dictionary_encode(casts.to_plain(array), null_encoding="encode")
            return casts.to_label(stored.dictionary).dictionary_encode().take(stored.indices)

        encoded = values.convert_column(batch, column, encode, "one label a row")
        refuse_many_labels(len(encoded.dictionary), option, column)
        return cls(encoded.dictionary.to_pylist(), encoded.indices.to_numpy())

    def __getitem__(self, rows: np.ndarray) -> "LabelColumn":
        return LabelColumn(self.names, self.codes[rows])

    @functools.cached_property
    def name_keys(self) -> np.ndarray:
        """The key of each of the `names`, which unlike its code is the same in every batch."""
        return label_keys(self.names)

    @property
    def row_keys(self) -> np.ndarray:
        """The key of each row's label."""
        return np.asarray(self.name_keys[self.codes])

    def counts(self) -> dict[str, int]:
        """Return the number of rows with each of the `names`."""
        return dict(zip(self.names, np.bincount(self.codes, minlength=len(self.names)).tolist(), strict=True))

    def indices_in(self, names: Sequence[str]) -> np.ndarray:
        """Return the index of each row's label in `names`, or -1."""
        indices = {name: index for index, name in enumerate(names)}
        return np.array([indices.get(name, -1) for name in self.names], int).take(self.codes)

    def groups(self) -> Iterator[tuple[str, np.ndarray]]:
        """Yield each label that occurs, with the indices of its rows."""
        for code, name in enumerate(self.names):
            if len(rows := np.flatnonzero(self.codes == code)):
                yield name, rows

    def to_arrow(self) -> pa.DictionaryArray:
        """Return the labels as an Arrow column."""
        return pa.DictionaryArray.from_arrays(self.codes, pa.array(self.names, pa.string()))


@dataclasses.dataclass(frozen=True)
class TrialBatch:
    """The rows of a batch that the trial uses. Those of other arms or unusable strata, and dropped blanks, are not.

    Attributes:
        batch: Those rows, with all their columns.
        rows: Their indices in the batch that was given.
        keys: The key of each row's randomised unit: its cluster, its id or the row itself.
        arm: Each row's arm.
        stratum: Each row's stratum.
        outcome: Each row's outcome.
        weight: Each row's sampling weight, if the trial has them.
        logged_propensity: Each row's probability of the arm that it received, if the trial logged that.
        label_counts: The number of rows with each treatment label, used or not.
        blank_outcomes: The number of rows whose outcome was blank.
        guardrails: The other outcomes, by [row, guardrail]. None is blank.
    """

    batch: pa.RecordBatch
    rows: np.ndarray
    keys: np.ndarray
    arm: LabelColumn
    stratum: LabelColumn
    outcome: np.ndarray
    weight: np.ndarray | None
    logged_propensity: np.ndarray | None
    label_counts: dict[str, int]
    blank_outcomes: int
    guardrails: np.ndarray

    @classmethod
    def from_batch(cls, batch: pa.RecordBatch, trial: Trial) -> "TrialBatch":
        """Read the trial's columns. A value that cannot be right raises a `UsageError` that names its row."""
        arm = LabelColumn.from_batch(batch, trial.treatment, "--treatment")
        stratum = LabelColumn.from_batch(batch, trial.strata, "--strata")
        label_counts, used = arm.counts(), _is_used(arm, stratum, trial)
        rows = np.flatnonzero(used)
        batch = batch if used.all() else batch.take(rows)

        outcome = _read_outcome(batch, trial.outcome)
        blank = np.isnan(outcome)
        if trial.blank_outcome == "stop":
            fix = "Say what that means: --blank-outcome zero (nothing happened) or drop (unknown)."
            values.refuse_rows(batch, blank, f"The outcome {trial.outcome!r} is blank", fix)
        elif trial.blank_outcome == "zero":
            outcome[blank] = 0
        else:
            batch, rows, outcome = batch.filter(~blank), rows[~blank], outcome[~blank]
        if len(rows) < len(used):
            arm, stratum = arm[rows], stratum[rows]

        weight = _read_positive(batch, trial.weight, np.inf, "above 0", "Correct it, or remove the row.")
        propensity = _read_positive(batch, trial.propensity, 1, "above 0 and at most 1", PROPENSITY_ADVICE)
        keys = unit_keys(batch, trial.unit, "--cluster" if trial.cluster else "--id")
        blanks, guardrails = int(blank.sum()), _read_guardrails(batch, trial)
        return cls(batch, rows, keys, arm, stratum, outcome, weight, propensity, label_counts, blanks, guardrails)

    def weighted(self, by_row: np.ndarray) -> np.ndarray:
        """Return a value for each row times its sampling weight."""
        return by_row if self.weight is None else by_row * self.weight

    def shares(self, trial: Trial) -> np.ndarray:
        """Return the arms' shares of each row's stratum, by [row, arm]. The trial must be settled."""
        return trial.stratum_shares(self.stratum.name_keys).take(self.stratum.codes, axis=0)

    def propensity(self, trial: Trial) -> np.ndarray:
        """Return each row's probability of its arm, among the arms in use. The trial must be settled."""
        share = _own_shares(self.arm, self.stratum, trial)
        return share if self.logged_propensity is None else share * self.logged_propensity

    def resampling_keys(self, trial: Trial) -> np.ndarray:
        """Return the key by which each row is split and resampled: that of its block, or else of its unit."""
        is_block = trial.is_block(self.stratum.name_keys)
        if not is_block.any():
            return self.keys
        return np.where(is_block[self.stratum.codes], self.stratum.row_keys, self.keys)

    def row_keys(self, trial: Trial) -> np.ndarray:
        """Return keys that differ among a unit's rows, so that a few large units cannot fill a sample."""
        if not trial.unit:
            return self.keys
        has_positions = values.ROW in self.batch.schema.names
        return pair_keys(self.keys, values.position_keys(self.batch) if has_positions else np.arange(len(self.keys)))

    def person_keys(self, trial: Trial) -> np.ndarray:
        """Return the key of each row's id, or else of the row: what the disclosure rule counts."""
        if not trial.cluster:
            return self.keys
        return unit_keys(self.batch, trial.id) if trial.id else self.row_keys(trial)

    def split(self, trial: Trial) -> np.ndarray:
        """Return each row's `Split`."""
        return self._split(self.resampling_keys(trial), trial)

    def split_and_fold(self, trial: Trial) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's `Split`, and its fold for cross-fitting. A test row's fold is not used."""
        keys = self.resampling_keys(trial)
        draw = hash_uniform(keys, Salt.FOLD)
        if not trial.cross_fitted:
            return self._split(keys, trial), _unless_dealt((draw * FOLDS).astype(np.int8), keys, trial, _FIXED_FOLD)
        others = CROSS_FITTED_MEMBERS - 1
        turn, other = np.divmod((draw * (FOLDS // CROSS_FITTED_MEMBERS * others)).astype(np.int8), others)
        fold = turn * CROSS_FITTED_MEMBERS + (other + 1) * ~in_test_quarter(keys)
        return self._split(keys, trial), _unless_dealt(fold, keys, trial, _FIXED_CROSS_FITTED_FOLD)

    def in_test_files(self, trial: Trial) -> np.ndarray:
        """Return for each row whether it was given with --test."""
        if trial.first_test_file is None:
            return np.zeros(len(self.rows), bool)
        return np.asarray(self.batch[values.FILE_NUMBER].to_numpy() >= trial.first_test_file)

    def _split(self, keys: np.ndarray, trial: Trial) -> np.ndarray:
        draw, fitted_share = hash_uniform(keys, Salt.SPLIT), TRAIN_SHARE + VALIDATION_SHARE
        if trial.first_test_file is None:
            split = (draw >= TRAIN_SHARE).astype(np.int8) + (draw >= fitted_share)
            split = _unless_dealt(split, keys, trial, _FIXED_SPLIT)
            return split * (split != Split.TEST) if trial.cross_fitted else split  # `Split.TRAIN` is 0
        split = _unless_dealt(draw >= TRAIN_SHARE / fitted_share, keys, trial, _FIXED_SPLIT)
        return np.where(self.in_test_files(trial), Split.TEST, split).astype(np.int8)


def in_test_quarter(keys: np.ndarray) -> np.ndarray:
    """Return which units the hash holds out. It is the same ones in every trial that has the same ids."""
    return hash_uniform(keys, Salt.SPLIT) >= TRAIN_SHARE + VALIDATION_SHARE


def unit_keys(batch: pa.RecordBatch, id_column: str | None, option: str = "--id") -> np.ndarray:
    """Return the key of each row's value in `id_column`, or without one, of its file and row number."""
    if not id_column:
        return values.position_keys(batch)
    keys = values.keys(batch, id_column)
    blank = keys.is_null().to_numpy(zero_copy_only=False)
    values.refuse_rows(batch, blank, f"The id {id_column!r} is blank", f"Give every row one, or leave out {option}.")
    return keys.to_numpy()


def assign_splits(groups: Sequence[np.ndarray], with_test: bool) -> KeyedRows:
    """Deal each group's unit keys to the splits and the folds in turn, so that each gets its share of every group.

    They go in the order of the hash that splits a larger trial, so most land where that would put them.

    Args:
        groups: The distinct keys of each group, such as the clusters of each arm.
        with_test: Whether to hold out test units. Pass False if the user brought test rows.

    Returns:
        The value for `Trial.fixed_splits`.
    """
    keys, splits, members = [], [], []
    for group in groups:
        count = len(group)
        test = max(round(count * TEST_SHARE), 2 if count >= 5 else min(count - 1, 1)) if with_test else 0
        validation = max(round(count * VALIDATION_SHARE), 1) if count - test > 1 else 0
        keys.append(group[np.argsort(hash_uniform(group, Salt.SPLIT))])
        splits.append(np.repeat(list(Split), [count - test - validation, validation, test]))
        members.append(np.arange(count)[::-1] * CROSS_FITTED_MEMBERS // count)
    split = np.concatenate(splits)
    fold = np.cumsum(split != Split.TEST) % FOLDS
    cross_fitted_fold = (np.concatenate(members) + np.arange(len(split)) * CROSS_FITTED_MEMBERS) % FOLDS
    dealt = np.column_stack([split, fold, cross_fitted_fold])
    return KeyedRows.from_arrays(np.concatenate(keys), dealt, np.array(Trial.fixed_splits.default))


def for_warm_start(trial: Trial, earlier: ModelCard) -> Trial:
    """Return a settled trial with test rows that the `earlier` model, or its first member, cannot have trained on.

    Cross-fitting will not do: the earlier model may have seen these rows, and would pass their outcomes on.
    """
    dealt, keys = trial.fixed_splits, trial.fixed_splits.listed
    if earlier.cross_fitted and len(keys):  # of dealt units that member left out a fifth, and not the whole quarter
        rows = dealt[keys]
        seen = (rows[:, _FIXED_SPLIT] == Split.TEST) & (rows[:, _FIXED_CROSS_FITTED_FOLD] % CROSS_FITTED_MEMBERS > 0)
        rows[seen, _FIXED_SPLIT] = Split.TRAIN
        dealt = dealt.updated(keys, rows)
    return dataclasses.replace(trial, cross_fitted=False, fixed_splits=dealt)


def refuse_many_labels(count: int, option: str, column: str | None) -> None:
    """Raise if the column of --treatment or --strata has more distinct labels than it can sensibly have."""
    if count > MAX_LABELS[option]:
        fix = (
            "Give each row's probability with --propensity."
            if option == "--strata"
            else "Name the column with the arm."
        )
        raise UsageError(f"{option} {column!r} has more than {MAX_LABELS[option]:,} labels. {fix}")


def _is_used(arm: LabelColumn, stratum: LabelColumn, trial: Trial) -> np.ndarray:
    """Return which rows are in the arms to use and, once the trial is settled, in strata that can compare theirs."""
    wanted = {normalize_name(label) for label in trial.labels}
    used = np.array([not trial.arms or normalize_name(label) in wanted for label in arm.names], bool).take(arm.codes)
    if trial.strata and trial.is_settled:
        used &= _own_shares(arm, stratum, trial) > 0
    return used


def _own_shares(arm: LabelColumn, stratum: LabelColumn, trial: Trial) -> np.ndarray:
    """Return the share that each row's arm has of its stratum."""
    return np.asarray(trial.stratum_shares(stratum.name_keys)[stratum.codes, arm.indices_in(trial.labels)])


def _unless_dealt(by_hash: np.ndarray, keys: np.ndarray, trial: Trial, column: int) -> np.ndarray:
    """Return the split or the fold that the hash gave, but for the units that have a fixed one."""
    if not trial.fixed_splits.keys:
        return by_hash
    fixed = trial.fixed_splits[keys][:, column]
    return np.where(fixed < 0, by_hash, fixed).astype(np.int8)


def _read_outcome(batch: pa.RecordBatch, column: str) -> np.ndarray:
    """Read a column of finite numbers, with NaN for a blank."""
    outcome = values.numbers(batch, column)
    values.refuse_rows(batch, np.isinf(outcome), f"{column!r} is infinite", "Correct the value.")
    return outcome


def _read_guardrails(batch: pa.RecordBatch, trial: Trial) -> np.ndarray:
    """Read the guardrails. A blank one never drops its row, or adding a guardrail would change the outcome's effect."""
    guardrails = np.empty((len(trial.guardrails), len(batch)))
    for column, name in zip(guardrails, trial.guardrails, strict=True):
        column[:] = _read_outcome(batch, name)
        if trial.blank_outcome == "zero":
            column[np.isnan(column)] = 0
        fix = "Fill it in, pass --blank-outcome zero if nothing happened, or make it the --outcome of a run of its own."
        values.refuse_rows(batch, np.isnan(column), f"The guardrail {name!r} is blank", fix)
    return guardrails.T


def _read_positive(
    batch: pa.RecordBatch, column: str | None, maximum: float, expected: str, fix: str
) -> np.ndarray | None:
    """Read an optional column of finite numbers above 0 and at most `maximum`."""
    if column is None:
        return None
    numbers = values.numbers(batch, column)
    in_range = (numbers > 0) & (numbers <= maximum) & np.isfinite(numbers)
    values.refuse_rows(batch, ~in_range, f"{column!r} is not {expected}", fix)
    return numbers
