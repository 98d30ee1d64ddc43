"""The Beam jobs of a trial. Each function is one stage of a command: it builds one job, runs it and returns its result.

TensorFlow is imported only inside the stages that need it, so checking and evaluating a trial never load it.
"""

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING

import apache_beam as beam

from liftline import progress, storage
from liftline.artifacts.checks import Checks
from liftline.artifacts.parking import fetch, park
from liftline.artifacts.prepared import Manifest
from liftline.artifacts.trial import Trial
from liftline.errors import UsageError
from liftline.ingest.features import Feature
from liftline.ingest.table import Table
from liftline.runtime.engine import Engine
from liftline.runtime.runners import DIRECT
from liftline.stats.uplift.curves import CurveEvaluation
from liftline.transforms.combiners import Summarise
from liftline.transforms.io import ReadTable, WriteParquet, read_back, read_passes
from liftline.transforms.parallel import MapBatches
from liftline.transforms.uplift.trial import CheckTrial, EvaluateUplift
from liftline.uplift import held_out
from liftline.uplift.aipw import AipwSums, CrossFittedBatch
from liftline.uplift.score_evaluation import ScoreColumns, UpliftEvaluation, column_names
from liftline.uplift.scores import RowIdentity, ScoringSummary, any_out_of_fold

if TYPE_CHECKING:
    from liftline.uplift.explanation import UpliftGroupSums


@dataclasses.dataclass(frozen=True)
class RunFolders:
    """Where `score_trial` reads the model, and writes the scores of all rows and the held-out rows."""

    model: str
    scores: str
    held_out: str


@dataclasses.dataclass(frozen=True)
class ScoredTrial:
    """What scoring a run's own rows gives, besides the files.

    Attributes:
        summary: The counts and the profile of the scored rows.
        aipw: The sums of all rows, for the adjusted average effects.
        groups: The sums of the test rows, for the model's explanation.
        evaluation: The model's curves and their metrics, on the test rows.
    """

    summary: ScoringSummary
    aipw: AipwSums
    groups: "UpliftGroupSums"
    evaluation: CurveEvaluation


def check_trial(
    engine: Engine, table: Table, trial: Trial, features: Sequence[Feature], other_columns: Sequence[str]
) -> Checks:
    """Check a trial and estimate its average effects, in one pass that also reads its `other_columns`.

    The effects in a randomised trial's segments take a second pass, over fewer columns.
    """
    with progress.stage("check"):

        def build(pipeline: beam.Pipeline) -> beam.PCollection:
            passes = pipeline | ReadTable(
                table, [*trial.columns_with(features), *trial.segments], optional=other_columns
            )
            if trial.segments and not trial.observational:
                passes = passes, pipeline | "Read segments" >> ReadTable(table, [*trial.columns, *trial.segments])
            return passes | CheckTrial(trial, features)

        return engine.run(build)


def require_tensorflow_access(engine: Engine, folder: str) -> None:
    """Raise unless `prepare_trial` can write to `folder`.

    tf.Transform hands its graphs from step to step through TensorFlow, which has fewer file systems than Beam.
    """
    if engine.runner.kind != DIRECT and not (storage.is_local(folder) or folder.startswith("gs://")):
        raise UsageError(
            f"TensorFlow cannot open {folder.partition('://')[0]}:// on a cluster's workers. Put --out in gs:// or on "
            "a shared disk. DATA can stay where it is, and the finished run can be moved."
        )


def prepare_trial(engine: Engine, table: Table, checks: Checks, folder: str, start: str | None) -> Manifest:
    """Write the trainer's input to `folder`, in two passes. `start` is the folder of a model to start from."""
    with progress.stage("prepare", 2 * checks.rows["read"]):
        engine.start_workers("liftline.transforms.uplift.prepare")
        from liftline.transforms.uplift.prepare import PrepareTrial

        columns, in_process = checks.trial.columns_with(checks.features), engine.runner.kind == DIRECT
        with storage.written_locally(folder) if in_process else contextlib.nullcontext(folder) as destination:
            return engine.run(
                lambda pipeline: read_passes(pipeline, table, columns) | PrepareTrial(checks, destination, start)
            )


def score_trial(
    engine: Engine, table: Table, checks: Checks, identity: RowIdentity, folders: RunFolders, models: ScoreColumns
) -> ScoredTrial:
    """Score a run's own rows with its model, in one pass, and evaluate the model on the held-out rows that it writes.

    Args:
        engine: Runs the job.
        table: The rows that were prepared.
        checks: Their checks.
        identity: The columns to copy into the results.
        folders: Where to find the model and to write the results.
        models: The model's name, with its score column for each treated arm.
    """
    with progress.stage("score", checks.rows["read"]):
        engine.start_workers("liftline.transforms.uplift.scoring")
        from liftline.pipelines.scoring import summarise_scores, write_scores
        from liftline.uplift.explanation import UpliftGroupSums

        trial, features = checks.trial, checks.features
        columns = [*identity.copied, *(feature.name for feature in features), *trial.columns]

        def build(pipeline: beam.Pipeline) -> beam.PCollection:
            scored, fitted = _cross_fit(pipeline | ReadTable(table, columns), folders.model, trial)
            test_rows = fitted | MapBatches(held_out.held_out_rows, features, identity.kept)
            evaluated = _evaluate_held_out(
                test_rows | WriteParquet(folders.held_out), trial, models, trial.cross_fitted
            )
            aipw = _park_aipw_sums(fitted, checks, engine.work)
            groups = fitted | Summarise(UpliftGroupSums.from_batch, checks)
            write_scores(scored, identity, folders.scores, trial)
            summary = summarise_scores(scored, features, identity.id)
            return summary | "Collect" >> beam.Map(_to_tuple, *map(beam.pvalue.AsSingleton, (aipw, groups, evaluated)))

        summary, parked, groups, evaluated = engine.run(build)
        return ScoredTrial(summary, fetch(parked), groups, evaluated)


def evaluate_scores(
    engine: Engine, table: Table, trial: Trial, scores: Sequence[str], other_columns: Sequence[str]
) -> UpliftEvaluation:
    """Check a trial and evaluate its `scores`, in two passes. The first also reads its `other_columns`."""
    with progress.stage("evaluate"):
        columns = [*trial.columns, *trial.segments, *scores]

        def build(pipeline: beam.Pipeline) -> beam.PCollection:
            first = pipeline | "Read 1" >> ReadTable(table, columns, optional=other_columns)
            second = pipeline | "Read 2" >> ReadTable(table, columns)
            return (first, second) | EvaluateUplift(trial, scores, any_out_of_fold(scores))

        return engine.run(build)


def evaluate_study(
    engine: Engine, table: Table, checks: Checks, scores: Sequence[str], model: str, folder: str
) -> tuple[AipwSums, CurveEvaluation]:
    """Evaluate the `scores` of an observational study on the AIPW scores of a `model` that was cross-fitted to it.

    It makes one pass over the table, and keeps the rows that it evaluates in `folder`.
    """
    with progress.stage("evaluate", checks.rows["read"]):
        engine.start_workers("liftline.transforms.uplift.scoring")
        trial, models = checks.trial, {name: held_out.GIVEN_SCORE.format(name) for name in scores}
        columns = [*trial.columns_with(checks.features), *scores]

        def build(pipeline: beam.Pipeline) -> beam.PCollection:
            _, fitted = _cross_fit(pipeline | ReadTable(table, columns), model, trial)
            written = fitted | MapBatches(held_out.held_out_rows, (), {}, scores) | WriteParquet(folder)
            evaluated = beam.pvalue.AsSingleton(_evaluate_held_out(written, trial, models, any_out_of_fold(scores)))
            return _park_aipw_sums(fitted, checks, engine.work) | "Collect" >> beam.Map(_to_tuple, evaluated)

        parked, evaluation = engine.run(build)
        return fetch(parked), evaluation


def _park_aipw_sums(fitted: beam.PCollection, checks: Checks, work: str) -> beam.PCollection:
    """Give the path of the `AipwSums`. A study's sample is large, and the runner would hold several copies of it."""
    return fitted | Summarise(AipwSums.from_batch, checks) | "Park AIPW sums" >> beam.Map(park, work)


def _cross_fit(batches: beam.PCollection, model: str, trial: Trial) -> tuple[beam.PCollection, beam.PCollection]:
    """Return the `ScoredBatch`es and the `CrossFittedBatch`es of a model's own rows."""
    from liftline.transforms.uplift.scoring import ScoreUplift

    scored = batches | ScoreUplift(model, trial)
    return scored, scored | "CrossFit" >> MapBatches(CrossFittedBatch.from_scored, trial)


def _evaluate_held_out(
    written: beam.PCollection, trial: Trial, models: ScoreColumns, out_of_fold: bool
) -> beam.PCollection:
    """Read the held-out rows back twice from the files that were `written`, and give their `CurveEvaluation`."""
    stored = read_back(written, "test rows", 2, held_out.evaluation_columns(trial, column_names(models)))
    evaluations = []
    for number, comparison in enumerate(trial.comparisons):
        passes = stored
        if trial.observational:
            passes = tuple(
                rows | f"In every arm {number}.{turn}" >> beam.Map(held_out.as_randomised, trial, comparison)
                for turn, rows in enumerate(stored)
            )
        evaluate = EvaluateUplift(held_out.as_trial(comparison), models, out_of_fold)
        evaluations.append(passes | f"EvaluateUplift {number}" >> evaluate)
    first, *others = evaluations
    return first | "Join curves" >> beam.Map(_join_curves, *map(beam.pvalue.AsSingleton, others))


def _join_curves(*evaluated: UpliftEvaluation) -> CurveEvaluation:
    return functools.reduce(operator.add, (part.evaluation for part in evaluated))


def _to_tuple(*results: object) -> tuple[object, ...]:
    return results
