"""Relevance models by name, and from stored settings. A model's module, and so TensorFlow, loads only on demand."""

import pkgutil

from liftline.artifacts.click_files import ModelSettings
from liftline.config.settings import RECS_MODELS
from liftline.errors import UsageError
from liftline.trainer.recs.blend import Blend
from liftline.trainer.recs.model import RelevanceModel

# The models that only a blend has. Each needs more than clicks, or is no ranking by itself.
BLEND_PARTS = {
    "impression-mf": "liftline.trainer.recs.als:ImpressionMF",
    "click-rate": "liftline.trainer.recs.item_biases:ClickRate",
    "trend": "liftline.trainer.recs.item_biases:Trend",
    "correction": "liftline.trainer.recs.item_biases:PopularityCorrection",
    "repurchase": "liftline.trainer.recs.repeats:Repurchase",
}
PATHS = RECS_MODELS | BLEND_PARTS
TRAINED_MODULES = ("liftline.trainer.recs.als:", "liftline.trainer.recs.logistic:")


def model_from_settings(settings: ModelSettings) -> RelevanceModel:
    """Return the model that a card describes: the inverse of `RelevanceModel.to_settings`."""
    if settings.name == Blend.name:
        return Blend(tuple(map(model_from_settings, settings.parts)), settings.weights)
    try:
        model: RelevanceModel = pkgutil.resolve_name(PATHS[settings.name])(**settings.parameters)
    except (KeyError, TypeError) as error:
        raise UsageError(f"This Liftline has no model {settings.name!r} with {settings.parameters}") from error
    return model


def direct_part(settings: ModelSettings) -> RelevanceModel | None:
    """Return the part of a stored model that is computed directly, without training, or None if it has none."""
    if settings.name != Blend.name:
        path = PATHS.get(settings.name)
        return None if path is None or path.startswith(TRAINED_MODULES) else model_from_settings(settings)
    parts = [(direct_part(part), weight) for part, weight in zip(settings.parts, settings.weights, strict=True)]
    direct = [(part, weight) for part, weight in parts if part]
    return Blend(*zip(*direct, strict=True)) if direct else None
