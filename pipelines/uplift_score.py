"""The job behind `uplift score`. Within a run it also sets the test rows' scores aside for evaluation."""

import dataclasses
from collections.abc import Mapping

import apache_beam as beam
import numpy as np
import pyarrow as pa

from liftline.pipelines.engine import Engine
from liftline.transforms import values
from liftline.transforms.model_card import read_card
from liftline.transforms.read import ReadTable
from liftline.transforms.score import Scored, ScoreUplift
from liftline.transforms.sums import Summarise, Summary
from liftline.transforms.table import FILE, ROW, Table
from liftline.transforms.units import Units
from liftline.transforms.write import WriteParquet
from liftline.trial import Split, Trial

POSITION = {"file": FILE, "row": ROW}


@dataclasses.dataclass(frozen=True)
class Counts(Summary):
    rows: int
    unseen: dict[str, int]


@dataclasses.dataclass(frozen=True)
class HeldOut:
    trial: Trial
    folder: str

    @property
    def as_written(self) -> Trial:
        """The trial in the columns of the files in `folder`."""
        return Trial("arm", self.trial.control, "outcome", "unit", self.trial.arms)


def run(
    engine: Engine,
    table: Table,
    model: str,
    folder: str,
    copied: Mapping[str, pa.DataType],
    by_position: bool,
    held_out: HeldOut | None = None,
) -> Counts:
    """Write to `folder` each row's file and number if `by_position`, its `copied` columns and its scores."""
    columns = [*copied, *(feature.name for feature in read_card(model).features)]
    columns += held_out.trial.columns if held_out else []

    def build(job: beam.Pipeline) -> beam.PCollection:
        scored = job | ReadTable(table, columns) | ScoreUplift(model)
        _ = scored | beam.Map(_output, copied, by_position) | "WriteScores" >> WriteParquet(folder)
        if held_out:
            _ = scored | beam.Map(_test_rows, held_out.trial) | "WriteTestRows" >> WriteParquet(held_out.folder)
        return scored | Summarise(_counts)

    return engine.run(build)


def _counts(scored: Scored) -> Counts:
    return Counts(len(scored.scores), scored.unseen)


def _output(scored: Scored, copied: Mapping[str, pa.DataType], by_position: bool) -> pa.RecordBatch:
    columns = {name: scored.batch[source] for name, source in POSITION.items() if by_position}
    columns |= {name: values.unchanged(scored.batch, name, kind) for name, kind in copied.items()}
    return pa.record_batch(columns | dict(zip(scored.scores.schema.names, scored.scores.columns, strict=True)))


def _test_rows(scored: Scored, trial: Trial) -> pa.RecordBatch:
    units = Units.of(scored.batch, trial)
    test = np.flatnonzero(units.split(trial) == Split.TEST)
    arm = pa.DictionaryArray.from_arrays(units.numbered(trial.labels)[test].astype(np.int8), list(trial.labels))
    scores = scored.scores.take(units.rows[test])
    uplifts = {name: scores[name] for name in scores.schema.names if name.startswith("uplift_")}
    return pa.record_batch({"unit": units.keys[test], "arm": arm, "outcome": units.outcome[test], **uplifts})
