"""A batch of a trial's log as arrays: each row's unit key, arm, outcome, weights and split."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from liftline.errors import UsageError
from liftline.schemas.prepared import FOLDS
from liftline.schemas.trial import Split, Trial
from liftline.stats.hashing import Salt, uniform
from liftline.transforms.columns import values
from liftline.transforms.columns.places import FILE_NUMBER
from liftline.transforms.formats.names import fold

TRAIN_SHARE, VALIDATION_SHARE = 0.6, 0.15
MOST_LABELS = {"--treatment": 50, "--strata": 1000}
OF_THE_ARM_RECEIVED = (
    "--propensity is the probability of the arm that the row received. Other tools mean the probability of "
    "being treated: for those, give control rows one minus it."
)


@dataclasses.dataclass(frozen=True)
class Labels:
    """A column of few distinct values."""

    names: list[str]
    codes: np.ndarray

    @classmethod
    def of(cls, batch: pa.RecordBatch, column: str | None, option: str) -> "Labels":
        if column is None:
            return cls([""], np.zeros(len(batch), np.int32))

        def encoded(array: pa.Array) -> pa.DictionaryArray:  # first, so that few values are turned into text
            stored = pc.dictionary_encode(values.plain(array), null_encoding="encode")
            return values.to_label(stored.dictionary).dictionary_encode().take(stored.indices)

        found = values.converted(batch, column, encoded, "one label a row")
        refuse_many_labels(len(found.dictionary), option, column)
        return cls(found.dictionary.to_pylist(), found.indices.to_numpy())

    def __getitem__(self, rows: np.ndarray) -> "Labels":
        return Labels(self.names, self.codes[rows])

    def numbered(self, names: Sequence[str]) -> np.ndarray:
        """Each row's place in `names`, or -1."""
        places = {name: place for place, name in enumerate(names)}
        return np.array([places.get(name, -1) for name in self.names], int).take(self.codes)

    def groups(self) -> Iterator[tuple[str, np.ndarray]]:
        """Each label that occurs, with the indices of its rows."""
        for code, name in enumerate(self.names):
            if len(rows := np.flatnonzero(self.codes == code)):
                yield name, rows

    def arrow(self) -> pa.DictionaryArray:
        return pa.DictionaryArray.from_arrays(self.codes, pa.array(self.names, pa.string()))


@dataclasses.dataclass(frozen=True)
class Units:
    """The rows that the trial uses. Those of other arms and unusable strata, and dropped blanks, are left out."""

    batch: pa.RecordBatch
    rows: np.ndarray  # their indices in the batch that was given
    keys: np.ndarray
    arm: Labels
    stratum: Labels
    outcome: np.ndarray
    weight: np.ndarray | None
    logged: np.ndarray | None  # the propensity
    label_counts: dict[str, int]  # of every row of the batch, used or not
    blank_outcomes: int

    @classmethod
    def of(cls, batch: pa.RecordBatch, trial: Trial) -> "Units":
        arm, stratum = Labels.of(batch, trial.treatment, "--treatment"), Labels.of(batch, trial.strata, "--strata")
        counts = dict(zip(arm.names, np.bincount(arm.codes, minlength=len(arm.names)).tolist(), strict=True))
        wanted = {fold(label) for label in trial.labels}
        used = np.array([not trial.arms or fold(label) in wanted for label in arm.names], bool).take(arm.codes)
        if trial.strata and trial.shares:
            used &= stratum.numbered(list(trial.shares)) >= 0
        rows = np.flatnonzero(used)
        batch = batch if used.all() else batch.take(rows)
        outcome = values.numbers(batch, trial.outcome)
        values.refuse(batch, np.isinf(outcome), f"{trial.outcome!r} is infinite", "Correct the value.")
        blank = np.isnan(outcome)
        if trial.blank_outcome == "stop":
            fix = "Say what that means: --blank-outcome zero (nothing happened) or drop (unknown)."
            values.refuse(batch, blank, f"The outcome {trial.outcome!r} is blank", fix)
        elif trial.blank_outcome == "zero":
            outcome[blank] = 0
        else:
            batch, rows, outcome = batch.filter(~blank), rows[~blank], outcome[~blank]
        weight = _positive(batch, trial.weight, np.inf, "above 0", "Correct it, or remove the row.")
        logged = _positive(batch, trial.propensity, 1, "above 0 and at most 1", OF_THE_ARM_RECEIVED)
        if len(rows) < len(used):
            arm, stratum = arm[rows], stratum[rows]
        return cls(
            batch, rows, unit_keys(batch, trial.id), arm, stratum, outcome, weight, logged, counts, int(blank.sum())
        )

    def propensity(self, trial: Trial) -> np.ndarray:
        """Each row's chance of its arm, among the arms in use. The trial must be settled."""
        assert trial.shares is not None
        table = np.array(list(trial.shares.values()))
        share = table[self.stratum.numbered(list(trial.shares)), self.arm.numbered(trial.labels)]
        return np.asarray(share if self.logged is None else share * self.logged)

    @property
    def fold(self) -> np.ndarray:
        return (uniform(self.keys, Salt.FOLD) * FOLDS).astype(np.int8)

    def split(self, trial: Trial) -> np.ndarray:
        draw = uniform(self.keys, Salt.SPLIT)
        if trial.first_test_file is None:
            return (draw >= TRAIN_SHARE).astype(np.int8) + (draw >= TRAIN_SHARE + VALIDATION_SHARE)
        rest = draw >= TRAIN_SHARE / (TRAIN_SHARE + VALIDATION_SHARE)
        is_test = self.batch[FILE_NUMBER].to_numpy() >= trial.first_test_file
        return np.where(is_test, Split.TEST, rest).astype(np.int8)


def refuse_many_labels(count: int, option: str, column: str | None) -> None:
    if count > MOST_LABELS[option]:
        fix = "Give each row's chance with --propensity." if option == "--strata" else "Name the column with the arm."
        raise UsageError(f"{option} {column!r} has more than {MOST_LABELS[option]:,} labels. {fix}")


def unit_keys(batch: pa.RecordBatch, id_column: str | None) -> np.ndarray:
    if not id_column:
        return values.position_keys(batch)
    keys = values.keys(batch, id_column)
    blank = keys.is_null().to_numpy(zero_copy_only=False)
    values.refuse(batch, blank, f"The id {id_column!r} is blank", "Give every row an id, or leave out --id.")
    return keys.to_numpy()


def _positive(batch: pa.RecordBatch, column: str | None, most: float, expected: str, fix: str) -> np.ndarray | None:
    if column is None:
        return None
    numbers = values.numbers(batch, column)
    values.refuse(batch, ~((numbers > 0) & (numbers <= most)) | np.isinf(numbers), f"{column!r} is not {expected}", fix)
    return numbers
