"""A batch of a trial's log as arrays: each row's unit key, arm, outcome and split."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from liftline.errors import UsageError
from liftline.stats.hashing import Salt, uniform
from liftline.transforms import values
from liftline.transforms.table import FILE_NUMBER, fold
from liftline.trial import Split, Trial

TRAIN_SHARE, VALIDATION_SHARE = 0.6, 0.15
MOST_LABELS = 50


@dataclasses.dataclass(frozen=True)
class Units:
    """The rows that the trial uses. Those of other arms, and dropped blanks, are left out."""

    batch: pa.RecordBatch
    rows: np.ndarray  # their indices in the batch that was given
    keys: np.ndarray
    labels: list[str]
    arm: np.ndarray  # an index into `labels`
    outcome: np.ndarray
    label_counts: dict[str, int]  # of every row of the batch, used or not
    blank_outcomes: int

    @classmethod
    def of(cls, batch: pa.RecordBatch, trial: Trial) -> "Units":
        labels, arm = _labels(batch, trial.treatment)
        counts = dict(zip(labels, np.bincount(arm, minlength=len(labels)).tolist(), strict=True))
        wanted = {fold(label) for label in trial.labels}
        used = np.array([not trial.arms or fold(label) in wanted for label in labels], bool)[arm]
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
        return cls(batch, rows, _keys(batch, trial.id), labels, arm[rows], outcome, counts, int(blank.sum()))

    def by_label(self) -> Iterator[tuple[str, np.ndarray]]:
        """Each label that occurs, with the indices of its rows."""
        for number, label in enumerate(self.labels):
            if len(rows := np.flatnonzero(self.arm == number)):
                yield label, rows

    def numbered(self, labels: Sequence[str]) -> np.ndarray:
        """Each row's place in `labels`, or -1."""
        return np.array([labels.index(label) if label in labels else -1 for label in self.labels], int)[self.arm]

    def split(self, trial: Trial) -> np.ndarray:
        draw = uniform(self.keys, Salt.SPLIT)
        if trial.first_test_file is None:
            return (draw >= TRAIN_SHARE).astype(np.int8) + (draw >= TRAIN_SHARE + VALIDATION_SHARE)
        rest = draw >= TRAIN_SHARE / (TRAIN_SHARE + VALIDATION_SHARE)
        is_test = self.batch[FILE_NUMBER].to_numpy() >= trial.first_test_file
        return np.where(is_test, Split.TEST, rest).astype(np.int8)


def refuse_many_labels(count: int, column: str) -> None:
    if count > MOST_LABELS:
        raise UsageError(
            f"--treatment {column!r} has more than {MOST_LABELS} labels. Name the column that holds the arm."
        )


def _labels(batch: pa.RecordBatch, column: str) -> tuple[list[str], np.ndarray]:
    """Encode first, so that only the few distinct values are turned into text."""

    def encoded(array: pa.Array) -> pa.DictionaryArray:
        stored = pc.dictionary_encode(values.plain(array), null_encoding="encode")
        return values.to_text(stored.dictionary).dictionary_encode().take(stored.indices)

    arms = values.converted(batch, column, encoded, "one label a row")
    refuse_many_labels(len(arms.dictionary), column)
    return arms.dictionary.to_pylist(), arms.indices.to_numpy()


def _keys(batch: pa.RecordBatch, id_column: str | None) -> np.ndarray:
    if id_column is None:
        return values.position_keys(batch)
    keys = values.keys(batch, id_column)
    blank = keys.is_null().to_numpy(zero_copy_only=False)
    values.refuse(batch, blank, f"The id {id_column!r} is blank", "Give every row an id, or leave out --id.")
    return keys.to_numpy()
