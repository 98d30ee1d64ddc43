"""Read what a stored model takes and gives, without loading TensorFlow."""

from liftline import storage
from liftline.errors import UsageError
from liftline.schemas import prepared
from liftline.stored import from_json


def read_card(model: str) -> prepared.ModelCard:
    path = storage.join(model, prepared.MODEL_CARD)
    if not storage.exists(path):
        raise UsageError(f"There is no uplift model in {model}. Make one with `liftline uplift run`.")
    return from_json(prepared.ModelCard, storage.read(path), path)
