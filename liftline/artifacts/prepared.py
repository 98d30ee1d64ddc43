"""The files through which Beam and the uplift trainer talk: prepared shards one way, and a model the other.

    prepared/manifest.json     a `Manifest`
    prepared/transform_fn/     tf.Transform's preprocessing graph, as a SavedModel
    prepared/<split>/          shards of preprocessed rows, with the columns named below
    model/liftline.json        the trained SavedModel's `ModelCard`

A shard is an Arrow IPC file of shuffled segments, each cut into `SHUFFLE_BUCKETS` record batches. Batch b of every
segment makes shuffle bucket b. That is a uniform sample of all rows, so the trainer can shuffle in bounded memory.
"""

import dataclasses

from liftline import storage
from liftline.artifacts.serialization import from_json
from liftline.errors import UsageError
from liftline.ingest.features import Feature

MANIFEST = "manifest.json"
TRANSFORM = "transform_fn"
MODEL_CARD = "liftline.json"
FITTED_SPLITS = ("train", "validation")  # test rows never reach the trainer

SHUFFLE_BUCKETS = 256
FOLDS = 20
CROSS_FITTED_MEMBERS = 5  # of the model of a trial without test rows. A row's member is its fold modulo this
MAX_CROSS_FITTED_ROWS = 400_000  # a larger trial can spare a quarter as test rows
NO_FOLD = -1  # of a row that no network trained on
UNSEEN_TOKEN = 0

# The columns of the trial's design.
ARM = "arm"  # its number, with 0 for the control
OUTCOME = "outcome"
WEIGHT = "weight"  # how many units the row stands for, over the mean of that
PROPENSITY = "propensity"  # of the row's own arm, by the design; on observational data, only the arm's share
FOLD = "fold"  # a hash of the unit, for cross-fitting
ARMS_OF_STRATUM = "arms_of_stratum"  # only if some stratum lacks an arm: a bit for each arm that the row's has
GUARDRAIL = "guardrail_{}"  # by its number, from 1
TEACHER_PREDICTION = "earlier_{}"  # only with a warm start: the earlier model's out-of-fold outcome in that arm

# The columns of the features.
DENSE = "dense"  # scaled numbers and missing flags
CODES = "codes"  # a token for each category feature
BAG = "bag_{}"  # the tokens of the list or map feature with that number
BAG_WEIGHTS = "bag_{}_weights"
UNSEEN = "unseen"  # a row's unseen values, for each categorical feature

# A model's outputs for a guardrail: its effect in an arm, by their names, and its level under control.
GUARDRAIL_EFFECT = "effect_{}_{}"
GUARDRAIL_BASELINE = "baseline_{}"


@dataclasses.dataclass(frozen=True)
class ModelCard:
    """What an uplift model takes and gives."""

    format_version: int
    features: tuple[Feature, ...]
    labels: tuple[str, ...]  # the control, then the treated arms
    outcome: str
    binary: bool  # whether the outcome is 0 or 1
    id: str | None
    observational: bool
    cross_fitted: bool = False  # whether it trained on all rows, those of the test quarter included
    minimize: bool = False  # whether uplift is the reduction of the outcome
    guardrails: tuple[str, ...] = ()  # the other outcomes whose effects it predicts
    dose: bool = False  # whether the arms share one response curve

    @property
    def direction(self) -> int:
        """The sign that turns an effect, which is treated minus control, into an uplift."""
        return -1 if self.minimize else 1

    @property
    def uplift_columns(self) -> dict[str, str]:
        """The name of each treated arm's score, by the arm's label."""
        return {arm: f"uplift_{arm}" for arm in self.labels[1:]}

    def guardrail_columns(self, guardrail: str) -> dict[str, str]:
        """Return the name of each treated arm's predicted effect on a guardrail, by the arm's label."""
        return {arm: GUARDRAIL_EFFECT.format(guardrail, arm) for arm in self.labels[1:]}


@dataclasses.dataclass(frozen=True)
class EpochLosses:
    """The mean losses of one epoch of training."""

    train_loss: float
    validation_loss: float


@dataclasses.dataclass(frozen=True)
class Manifest:
    """What the trainer needs to know of a prepared folder before it reads the shards."""

    card: ModelCard
    tokens: int  # in the vocabulary, the unseen token included
    rows: dict[str, list[int]]  # for each split, by arm
    rows_a_unit: float = 1.0  # how many rows the typical row's unit has
    warm: bool = False  # whether the shards have `TEACHER_PREDICTION` columns
    uneven_arms: bool = False  # whether they have `ARMS_OF_STRATUM`
    estimand: str = "all"  # of an observational study, to which the scores are calibrated
    doses: tuple[float, ...] = ()  # each arm's amount, if they share one response curve

    @property
    def arm_shares(self) -> list[float]:
        """Each arm's share of the rows in the shards."""
        by_arm = [sum(rows) for rows in zip(*(self.rows[split] for split in FITTED_SPLITS), strict=True)]
        return [rows / sum(by_arm) for rows in by_arm]

    @property
    def fitted_rows(self) -> int:
        """The number of rows in the shards."""
        return sum(sum(self.rows[split]) for split in FITTED_SPLITS)

    @property
    def outcome_columns(self) -> list[str]:
        """The shards' column of the outcome, and then those of the guardrails."""
        return [OUTCOME, *(GUARDRAIL.format(number) for number, _ in enumerate(self.card.guardrails, 1))]


def read_model_card(model: str) -> ModelCard:
    """Return the card of the uplift model in the folder `model`. Raise `UsageError` if there is none."""
    path = storage.join(model, MODEL_CARD)
    if not storage.exists(path):
        raise UsageError(f"There is no uplift model in {model}. Make one with `liftline uplift run`.")
    return from_json(ModelCard, storage.read(path), path)
