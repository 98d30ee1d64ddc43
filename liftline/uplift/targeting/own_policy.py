"""Read the user's own policy, which `uplift target --compare` names, from a column of the held-out rows."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Literal

import numpy as np
import pyarrow as pa

from liftline.artifacts.prepared import ModelCard
from liftline.artifacts.trial import Trial
from liftline.errors import UsageError, quote_names
from liftline.ingest import values
from liftline.ingest.features import MAX_EXACT_NUMBER
from liftline.ingest.formats.names import normalize_column_name, normalize_name
from liftline.stats.uplift.budget import NO_ARM
from liftline.stats.uplift.policy import EVERYBODY, LIKELIEST, NOBODY, POLICY, RANDOM, GivenPolicy
from liftline.uplift import held_out
from liftline.uplift.targeting.held_out_sample import HeldOutTable, stored_name

MIN_SCORE_STEPS = 100  # of single precision, between the least and the greatest score


@dataclasses.dataclass(frozen=True)
class OwnPolicy:
    """A column with a policy, and whether it was found to hold arms, flags for whom to treat, or scores."""

    column: str
    kind: Literal["arms", "flags", "scores"]

    @property
    def name(self) -> str:
        """What the `model` column of metrics.csv calls it."""
        is_taken = self.column in (POLICY, NOBODY, EVERYBODY, RANDOM, LIKELIEST)
        return f"own_{self.column}" if is_taken else self.column


def validate_compared(column: str, card: ModelCard, rows: HeldOutTable | None) -> None:
    """Raise unless a column can be evaluated as a policy."""
    if normalize_column_name(column) in map(normalize_column_name, (card.outcome, *card.guardrails)):
        raise UsageError(f"--compare names the outcome {column!r}. Name a column that was known before treatment.")
    if rows is None:
        raise UsageError("--compare needs the trial's held-out rows. Give the run's folder, not only its model.")
    rows.require([column], "--compare")


def _arms_by_amount(texts: pa.Array, labels: Sequence[str]) -> dict[str, str]:
    """Return the arm that each bare number stands for, as 20 does for "20%". Only 0 and 1 are flags instead."""
    with contextlib.suppress(UsageError, pa.ArrowInvalid):  # the arms are no amounts, or the column has no numbers
        arms = dict(zip(Trial("the run", labels[0], "", arms=tuple(labels[1:])).doses, labels, strict=True))
        numbers = dict(zip(texts.to_pylist(), values.to_number(texts).to_pylist(), strict=True))
        if not set(numbers.values()) <= {0, 1, None}:
            return {normalize_name(text): arms[number] for text, number in numbers.items() if number in arms}
    return {}


def _refuse_merged_scores(stored: pa.Array, column: str) -> None:
    """Raise if a feature's values are so large and so close that single precision has lost their order."""
    if not pa.types.is_float32(stored.type) or not len(scores := stored.drop_null().to_numpy()):
        return
    if (size := np.abs(scores).max()) >= MAX_EXACT_NUMBER and np.ptp(scores) < MIN_SCORE_STEPS * np.spacing(size):
        raise UsageError(
            f"--compare names {column!r}, whose values differ only in last digits that the run did not store. "
            "Subtract a constant from them, and train again."
        )


def read_own_policy(
    rows: pa.RecordBatch, column: str, labels: Sequence[str], offered: Sequence[str]
) -> tuple[OwnPolicy, list[GivenPolicy]]:
    """Return how a column is read, and the policies that it stands for. A blank means to leave the row alone.

    Labels of arms make one policy. Flags and scores name no arm, so they make one for each arm that is `offered`.
    """
    stored = rows[stored_name(rows.schema.names, column)]
    _refuse_merged_scores(stored, column)
    cells = values.to_label(stored).dictionary_encode()
    texts, codes = cells.dictionary.to_pylist(), cells.indices.to_numpy()
    known = {normalize_name(label): label for label in labels} | {"": labels[0]}
    known = _arms_by_amount(cells.dictionary, labels) | known
    if not any(texts):
        raise UsageError(f"--compare names {column!r}, which is blank in all of the run's held-out rows.")

    if not (others := [text for text in texts if normalize_name(text) not in known]):
        named = [known[normalize_name(text)] for text in texts]
        if (np.array(named)[codes] == np.array(rows[held_out.ARM])).all():
            raise UsageError(
                f"--compare names {column!r}, which is the arm that the trial gave. "
                "Name a column with the arm that your own rule would have given."
            )
        if left_out := [arm for arm in named if arm not in (labels[0], *offered)]:
            raise UsageError(
                f"{column!r} gives {quote_names(left_out)}, which --leave-out names. Give it a cost instead."
            )
        own, arms = OwnPolicy(column, "arms"), np.array([[labels[0], *offered].index(arm) for arm in named]) + NO_ARM
        return own, [GivenPolicy(own.name, "", arms[codes])]

    if not values.is_convertible(cells.dictionary, values.to_number):
        raise UsageError(
            f"--compare needs arms, yes and no, or scores, but {column!r} holds {others[0][:80]!r}. "
            f"The arms are {quote_names(labels)}."
        )
    score = values.to_number(cells.dictionary).to_numpy(zero_copy_only=False)[codes]
    is_flag = np.isin(score[~np.isnan(score)], (0, 1)).all()
    own, chosen = OwnPolicy(column, "flags" if is_flag else "scores"), score == 1 if is_flag else ~np.isnan(score)
    return own, [
        GivenPolicy(own.name, arm, np.where(chosen, number, NO_ARM), None if is_flag else score)
        for number, arm in enumerate(offered)
    ]
