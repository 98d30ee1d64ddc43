"""The training task of `uplift run` and `uplift train`: from a prepared folder to a SavedModel."""

import contextlib
import dataclasses
import pkgutil
import random
from collections.abc import Iterator

import numpy as np
import tensorflow as tf
from tf_keras.src import backend as keras_backend
from threadpoolctl import threadpool_limits

from liftline import storage
from liftline.artifacts import prepared
from liftline.artifacts.prepared import EpochLosses
from liftline.artifacts.record import MODEL
from liftline.artifacts.serialization import from_json
from liftline.config.settings import UPLIFT_MODELS, UpliftModelSettings
from liftline.errors import UsageError
from liftline.trainer.distribution import current_group
from liftline.trainer.uplift.calibration import calibrate
from liftline.trainer.uplift.export import RawInputModel, UpliftPredictor, export_model
from liftline.trainer.uplift.guardrails import GuardrailModel
from liftline.trainer.uplift.loop import EpochCallback
from liftline.trainer.uplift.wide_deep import WideDeepEnsemble, fitted_shards

MIN_ROWS_PER_ARM = 10  # in the training split


def train(source: str, out: str, settings: UpliftModelSettings) -> list[EpochLosses]:
    """Train on the prepared folder `source`, write `out/model` and `out/tensorboard`, and return the losses."""
    manifest = _read_manifest(source)
    tensorboard = tf.summary.create_file_writer(storage.join(out, "tensorboard"))

    def log_epoch(number: int, losses: EpochLosses) -> None:
        with tensorboard.as_default(step=number):
            for name, value in dataclasses.asdict(losses).items():
                tf.summary.scalar(name, value)

    model, history = fit_model(source, manifest, settings, log_epoch)
    tensorboard.close()
    preprocessing = tf.saved_model.load(storage.join(source, prepared.TRANSFORM))
    export_model(RawInputModel(model, manifest.card, preprocessing), storage.join(out, MODEL))
    return history


def assist(source: str, settings: UpliftModelSettings) -> None:
    """Take this worker's share of the gradient steps while the chief runs `train`."""
    fit_model(source, _read_manifest(source), settings)


def fit_model(
    source: str, manifest: prepared.Manifest, settings: UpliftModelSettings, on_epoch: EpochCallback = lambda *_: None
) -> tuple[UpliftPredictor, list[EpochLosses]]:
    """Fit the model that `settings` name, fit it again if a warm start is worth it, add any guardrails, and calibrate.

    Returns:
        The model, and the losses of the cold fit. Those of a warm fit are against other targets.
    """
    model_class = pkgutil.resolve_name(UPLIFT_MODELS[settings.model])
    if manifest.card.observational and not getattr(model_class, "estimates_propensities", False):
        raise UsageError(
            f"--model {settings.model} cannot estimate the propensities that --observational needs. Use --model auto."
        )
    distillation = None
    with _seeded_initializers(settings.seed):
        model = model_class(source, manifest, np.random.default_rng(settings.seed))
        history = model.fit(settings.epochs, on_epoch)
        if isinstance(model, WideDeepEnsemble) and (distillation := model.suggested_targets):
            # A new generator: every worker must draw the same sample, and the chief has drawn more from the first.
            model = WideDeepEnsemble(source, manifest, np.random.default_rng(settings.seed), distillation)
            model.fit(settings.epochs, lambda *_: None)
    if not current_group().is_chief:
        return model, history
    shards = fitted_shards(source, distillation)
    with threadpool_limits(1, "blas"):  # the matrices are small, and its threads would fight TensorFlow's
        if manifest.card.guardrails:
            model = GuardrailModel(model, shards, manifest, np.random.default_rng(settings.seed))
        return calibrate(model, shards, manifest, np.random.default_rng(settings.seed)), history


@contextlib.contextmanager
def _seeded_initializers(seed: int) -> Iterator[None]:
    """Seed the initial weights of the layers that this thread builds in the block.

    Keras's public `set_random_seed` also reseeds Python, NumPy and TensorFlow, whose generators are the caller's.
    """
    seeds = keras_backend._SEED_GENERATOR
    earlier, seeds.generator = getattr(seeds, "generator", None), random.Random(seed)
    try:
        yield
    finally:
        seeds.generator = earlier


def _read_manifest(source: str) -> prepared.Manifest:
    """Read the prepared folder's manifest, and stop if it counts too few rows to train on."""
    manifest = from_json(prepared.Manifest, storage.read(storage.join(source, prepared.MANIFEST)), source)
    require_enough_rows(manifest)
    return manifest


def require_enough_rows(manifest: prepared.Manifest) -> None:
    """Raise `UsageError` if the manifest counts too few rows to train on."""
    arm_rows = manifest.rows["train"]
    if min(arm_rows) < MIN_ROWS_PER_ARM:
        raise UsageError(
            f"There are too few rows to train on: the arm {manifest.card.labels[np.argmin(arm_rows)]!r} has "
            f"{min(arm_rows)} training rows, and each arm needs {MIN_ROWS_PER_ARM} or more, with some left for "
            "validation. Give more rows, or leave a small arm out with --arms."
        )
    if not sum(manifest.rows["validation"]):
        raise UsageError("There are too few rows or clusters to train on: none is left for validation. Give more.")
