"""The stages of `uplift run`, on batches in memory: check, prepare, train and cross-fit.

Each stage calls the functions that its PTransform applies on Beam, and adds up their results as Beam's combiners do.
Importing this module loads TensorFlow.
"""

import dataclasses
import functools
import os
import tempfile
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from liftline.aggregates import add
from liftline.artifacts import shards
from liftline.artifacts.checks import Checks
from liftline.artifacts.prepared import EpochLosses, Manifest
from liftline.artifacts.trial import Split, Trial
from liftline.config.settings import UpliftModelSettings
from liftline.ingest.features import Feature
from liftline.trainer.distribution import group_for_trial
from liftline.trainer.uplift.export import RawInputModel
from liftline.trainer.uplift.task import fit_model, require_enough_rows
from liftline.uplift import held_out, preprocessing
from liftline.uplift.aipw import AipwSums, CrossFittedBatch
from liftline.uplift.checks.survey import run_checks, survey_batch
from liftline.uplift.drift_profile import ProfileSample
from liftline.uplift.estimator.analyzers import EagerTransform
from liftline.uplift.estimator.gain import evaluate_held_out
from liftline.uplift.report import UpliftReport
from liftline.uplift.score_ranges import ScoreRanges
from liftline.uplift.scorer import Scorer


@dataclasses.dataclass(frozen=True)
class TrialFit:
    """A model that was fitted to all of a trial's rows, and what cross-fitting gave.

    Attributes:
        model: The model, with its preprocessing.
        report: The checks, the average effects, and the curves of the out-of-fold scores.
        held_out: The rows of held_out/.
        profile: The sample from which the drift gates' profile is made.
        cross_fitted: Every row's out-of-fold `outcomes` and any `propensities`, by [row, arm].
        ranges: The uplift that was measured in each range of the out-of-fold scores.
    """

    model: RawInputModel
    report: UpliftReport
    held_out: list[pa.RecordBatch]
    profile: ProfileSample
    cross_fitted: dict[str, np.ndarray]
    ranges: ScoreRanges


def fit_trial(
    batches: Sequence[pa.RecordBatch], trial: Trial, features: Sequence[Feature], settings: UpliftModelSettings
) -> TrialFit:
    """Check a trial, fit a model to all its rows and cross-fit them. A check that stops raises `CheckFailed`."""
    trial = dataclasses.replace(trial, cross_fitted=True)
    checks = run_checks(_total(survey_batch(batch, trial, features) for batch in batches), trial, features)
    checks.raise_if_stopped()

    with group_for_trial(checks.rows["read"]), tempfile.TemporaryDirectory(prefix="liftline-") as folder:
        manifest, transform = prepare(batches, checks, folder)
        predictor, losses = fit_model(folder, manifest, settings)
    return _cross_fit(RawInputModel(predictor, manifest.card, transform), settings.model, batches, checks, losses)


def prepare(batches: Sequence[pa.RecordBatch], checks: Checks, folder: str) -> tuple[Manifest, EagerTransform]:
    """Fit the preprocessing, and write the trainer's shards to a local `folder`, as `PrepareTrial` does."""
    trial = checks.trial
    split_rows = [preprocessing.RowsToPrepare.from_batch(batch, trial) for batch in batches]
    counts = _total(preprocessing.count_rows(rows, trial) for rows in split_rows)
    require_enough_rows(preprocessing.build_manifest(counts, checks, 0, warm=False))

    sample = pa.concat_batches(_present(preprocessing.analysis_inputs(batch, checks, 0) for batch in batches))
    transform = EagerTransform(sample, checks.features, preprocessing.passthrough_fields(checks, 0))
    inputs = _present(preprocessing.transform_inputs(rows, checks) for rows in split_rows)
    shard_rows = [transform.shard_rows(batch) for batch in inputs]
    for split in (Split.TRAIN, Split.VALIDATION):
        rows = pa.Table.from_batches(_present(preprocessing.select_split(batch, split) for batch in shard_rows))
        os.mkdir(of_split := os.path.join(folder, split.name.lower()))
        with pa.OSFile(os.path.join(of_split, "part.arrow"), "wb") as file, pa.ipc.new_file(file, rows.schema) as shard:
            shards.write_segment(shard, rows, np.random.default_rng(0))
    vocabulary_size = max(map(preprocessing.largest_token, shard_rows))
    return preprocessing.build_manifest(counts, checks, vocabulary_size, warm=False), transform


def _cross_fit(
    model: RawInputModel, name: str, batches: Sequence[pa.RecordBatch], checks: Checks, losses: Sequence[EpochLosses]
) -> TrialFit:
    """Score the trial's own rows, estimate its average effects and evaluate the model, as `score_trial` does."""
    trial, features = checks.trial, checks.features
    scored = list(map(Scorer(model, trial), batches))
    fitted = [CrossFittedBatch.from_scored(batch, trial) for batch in scored]
    effects, checks = _total(AipwSums.from_batch(batch, checks) for batch in fitted).estimate_effects(checks)
    checks.raise_if_stopped()
    profile = _total(ProfileSample.from_batch(batch, features, None) for batch in scored)
    rows = _present(held_out.held_out_rows(batch, features, {}) for batch in fitted)
    evaluation = evaluate_held_out(rows, trial, {name: model.card.uplift_columns}, out_of_fold=True)
    report = UpliftReport(checks, effects + evaluation.metrics, evaluation.curves, losses)
    cross_fitted = {key: np.vstack([batch.cross_fitted[key] for batch in scored]) for key in scored[0].cross_fitted}
    ranges = ScoreRanges({arm: evaluation.ranges[arm, name] for arm in trial.arms})
    return TrialFit(model, report, rows, profile, cross_fitted, ranges)


def _total(parts: Iterable[Any]) -> Any:
    return functools.reduce(add, parts)


def _present(batches: Iterable[pa.RecordBatch | None]) -> list[pa.RecordBatch]:
    return [batch for batch in batches if batch is not None]
