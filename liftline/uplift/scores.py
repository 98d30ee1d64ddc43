"""What scoring gives: a batch with its scores, the totals of a scoring job, and the columns that identify a row.

Nothing here loads TensorFlow, so commands can plan a job and read its result without it. `scorer` has the model.
"""

import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Self

import numpy as np
import pyarrow as pa

from liftline.aggregates import Mergeable
from liftline.artifacts.prepared import GUARDRAIL_BASELINE, GUARDRAIL_EFFECT, ModelCard
from liftline.artifacts.trial import Trial
from liftline.errors import UsageError
from liftline.ingest import values
from liftline.ingest.preview import Preview
from liftline.ingest.table import Table
from liftline.ingest.values import FILE, ROW
from liftline.stats.common.drift import DataProfile
from liftline.uplift.batches import TrialBatch
from liftline.uplift.repeated_ids import IdTally

POSITION_COLUMNS = {"file": FILE, "row": ROW}  # in an output without an id, and the batch's columns behind them
OUT_OF_FOLD = "out_of_fold_{}"  # in a cross-fitted run's scores/, by the name of a score
PROPENSITY = "propensity_{}"  # in an observational run's scores/, by the label of an arm or the control


def any_out_of_fold(columns: Sequence[str]) -> bool:
    """Return whether some of these columns are named as scores from cross-validation on their own rows."""
    return any(column.casefold().startswith(OUT_OF_FOLD.removesuffix("_{}")) for column in columns)


def score_columns(labels: Sequence[str], guardrails: Sequence[str] = ()) -> list[str]:
    """Return the names of the columns that scoring writes, given the arms' labels with the control first."""
    names = [*(f"uplift_{arm}" for arm in labels[1:]), "uplift", "best_arm", "baseline"]
    for guardrail in guardrails:
        names += [GUARDRAIL_EFFECT.format(guardrail, arm) for arm in labels[1:]]
        names.append(GUARDRAIL_BASELINE.format(guardrail))
    if repeated := next((name for name in names if names.count(name) > 1), None):
        raise UsageError(f"Two guardrails would both have the score {repeated!r}. Rename one of their columns.")
    return names


def scores_from(card: ModelCard, outputs: Mapping[str, np.ndarray]) -> pa.RecordBatch:
    """Return the `score_columns`, given the model's `outputs`, which are all of those but the best arm's two."""
    uplifts = [outputs[name] for name in card.uplift_columns.values()]
    largest, best = uplifts[0], np.zeros(len(uplifts[0]), np.int8)
    for number, uplift in enumerate(uplifts[1:], 1):  # several times faster than argmax along so short an axis
        largest, best = np.maximum(largest, uplift), np.where(uplift > largest, np.int8(number), best)
    columns = {**outputs, "uplift": largest, "best_arm": pa.DictionaryArray.from_arrays(best, list(card.labels[1:]))}
    return pa.record_batch({name: columns[name] for name in score_columns(card.labels, card.guardrails)})


@dataclasses.dataclass(frozen=True)
class ScoredBatch:
    """A batch of rows with a model's scores for them.

    Attributes:
        batch: The rows as they came.
        scores: Row for row, `uplift_ARM` for each treated arm, the largest of those as `uplift`, its arm as
            `best_arm`, and the predicted outcome under control as `baseline`. A guardrail has `effect_GUARDRAIL_ARM`
            and `baseline_GUARDRAIL`.
        unseen: For each categorical feature, the number of rows with a category that training did not see.
        cross_fitted: Only for a run's own rows: the out-of-fold `outcomes` and `propensities`, by [row, arm], and
            `guardrails` by [row, guardrail, arm].
        units: Only for a run's own rows: their arms, outcomes and keys.
        recased: For each feature, about how many of the unseen rows differ from a known category only in letter case.
        card: That of the model.
        reasons: Only if they were asked for: the features that moved each `uplift` most, as `reason_columns`.
    """

    batch: pa.RecordBatch
    scores: pa.RecordBatch
    unseen: dict[str, int]
    cross_fitted: dict[str, np.ndarray]
    units: TrialBatch | None = None
    recased: dict[str, float] = dataclasses.field(default_factory=dict)
    card: ModelCard | None = None
    reasons: pa.RecordBatch | None = None

    @functools.cached_property
    def out_of_fold_scores(self) -> pa.RecordBatch:
        """What `scores` would be from members that did not train on the rows. They must be a run's own."""
        card = self.card
        assert card
        baseline, *treated = self.cross_fitted["outcomes"].T
        uplifts = (card.direction * (outcome - baseline) for outcome in treated)
        outputs = dict(zip(card.uplift_columns.values(), uplifts, strict=True)) | {"baseline": baseline}
        for number, guardrail in enumerate(card.guardrails):
            baseline, *treated = self.cross_fitted["guardrails"][:, number].T
            outputs |= zip(card.guardrail_columns(guardrail).values(), treated - baseline, strict=True)
            outputs[GUARDRAIL_BASELINE.format(guardrail)] = baseline
        return scores_from(card, outputs)

    def output_columns(self, trial: Trial | None = None) -> dict[str, pa.Array]:
        """Return the columns of scores/. Give the `trial` if these are a run's own rows."""
        columns = dict(zip(self.scores.schema.names, self.scores.columns, strict=True))
        if trial and trial.cross_fitted:
            scores = self.out_of_fold_scores
            columns |= {OUT_OF_FOLD.format(name): scores[name] for name in scores.schema.names}
        if trial and trial.observational:
            by_arm = zip(trial.labels, self.cross_fitted["propensities"].T, strict=True)
            columns |= {PROPENSITY.format(arm): pa.array(propensity) for arm, propensity in by_arm}
        if self.reasons is not None:
            columns |= zip(self.reasons.schema.names, self.reasons.columns, strict=True)
        return columns


@dataclasses.dataclass(frozen=True)
class ScoringSummary(Mergeable):
    """The totals of a scoring job.

    Attributes:
        rows: The number of rows that were scored.
        unseen: For each categorical feature, the number of rows with a category that training did not see.
        profile: The distributions of the features and scores. Partial sums have none.
        ids: How often the ids repeat, if that was asked for.
    """

    rows: int
    unseen: dict[str, int]
    profile: DataProfile | None = None
    ids: IdTally | None = None


@dataclasses.dataclass(frozen=True)
class RowIdentity:
    """The input columns that are copied into an output, by which a user finds her rows there.

    Attributes:
        id: The id column. Without one, rows go by file and row number.
        copied: The types of the id and of any columns of `--keep`.
    """

    id: str | None
    copied: dict[str, pa.DataType]

    @classmethod
    def from_table(cls, table: Table, id_column: str | None, keep: Sequence[str], taken: Collection[str]) -> Self:
        """Look up the columns' types. Raise if a name is among those `taken` by the output's own columns."""
        names = list(dict.fromkeys([id_column, *keep] if id_column else keep))
        for name in names:
            if name in taken or (not id_column and name in POSITION_COLUMNS):
                raise UsageError(f"The results have a column {name!r} of their own. Rename yours.")
        preview = Preview.from_table(table, names)
        return cls(id_column or None, {name: preview.stored_type(name) for name in names})

    @property
    def kept(self) -> dict[str, pa.DataType]:
        """The copied columns other than the id."""
        return {name: kind for name, kind in self.copied.items() if name != self.id}

    @property
    def names(self) -> list[str]:
        """The names of the `columns`, in order."""
        return [*([] if self.id else POSITION_COLUMNS), *self.copied]

    def columns(self, batch: pa.RecordBatch) -> dict[str, pa.Array]:
        """Return the columns with which the output for `batch` begins."""
        position = {} if self.id else {name: batch[source] for name, source in POSITION_COLUMNS.items()}
        return position | {name: values.stored_column(batch, name, kind) for name, kind in self.copied.items()}
