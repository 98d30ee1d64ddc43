"""Whether new rows can be trained on from an earlier model. `trainer/warm.py` does that."""

from liftline.schemas.checks import Checks
from liftline.transforms.uplift.model_card import read_card


def obstacle(model: str, checks: Checks) -> str | None:
    """Why training on these rows cannot start from the folder `model`, if it cannot."""
    card, trial = read_card(model), checks.trial
    given = {(feature.name, feature.kind) for feature in checks.features}
    reasons = {
        "it has other arms": card.labels != trial.labels,
        "it has another outcome": (card.outcome, card.binary) != (trial.outcome, checks.binary),
        "it needs other features": any((feature.name, feature.kind) not in given for feature in card.features),
        "it has another id column, and so may have trained on the test rows": card.id != trial.id,
        "observational estimates need a fit of their own": card.observational or trial.observational,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)
