"""The interface of a relevance model, and the simplest model that has it.

A model is a frozen dataclass whose fields are its hyperparameters. It holds nothing learned: `fit` returns that as
`Factors`. So a model can be a dictionary key in a search, and can be stored as JSON and fitted again later.

To add one, extend `RelevanceModel` and name it in `RECS_MODELS` in `liftline.config.settings`. That gives it `--model`,
stored settings and the tests in `test_model_contract.py`. List it in `search.CLICK_PARTS` to let `auto` blend it.

This module loads no TensorFlow.
"""

import abc
import dataclasses
from typing import Any, ClassVar, Self

import numpy as np
from scipy.sparse import csr_array

from liftline.artifacts.click_files import ModelSettings
from liftline.stats.ranking import csr, spool
from liftline.stats.ranking.factorization import Factorization
from liftline.stats.ranking.interactions import Interactions
from liftline.stats.ranking.propensities import item_propensities
from liftline.trainer.recs import memory


@dataclasses.dataclass(frozen=True, eq=False)
class Factors(Factorization):
    """A fitted model, whose scores rank the items by their relevance to each user.

    Attributes:
        state: Whatever else a warm start needs. It is not stored.
        trained: How many of the leading dense factors were trained by iteration. The rest, and any sparse factors,
            were computed directly, which is cheap enough to do again every night.
    """

    state: Any = None
    trained: int = 0

    @classmethod
    def from_fit(cls, users: np.ndarray, items: np.ndarray, clicks: csr_array, state: Any = None) -> Self:
        """Check that a trained fit is finite, and give each user without `clicks` the mean factors of the others.

        It takes over the arrays, which are too large to copy.
        """
        users, items = np.asarray(users, np.float32), np.asarray(items, np.float32)
        if not (spool.is_finite(users) and spool.is_finite(items)):
            raise FloatingPointError("Training diverged: some factors are not finite.")
        active = csr.row_counts(clicks) > 0
        fallback = (active / max(active.sum(), 1)).astype(np.float32) @ users
        users[~active] = fallback
        return cls(users, items, fallback, state, trained=len(fallback))

    @classmethod
    def from_item_scores(cls, scores: np.ndarray, n_users: int) -> Self:
        """Return the fit that gives all users the same score for each item."""
        return cls(np.ones((n_users, 1), np.float32), scores.astype(np.float32)[:, None], np.ones(1, np.float32))

    def spooled(self) -> Self:
        """Return the fit with its users' factors in a file if they are large, to be kept while another is made."""
        return dataclasses.replace(self, users=spool.concatenate([self.users.ravel()]).reshape(self.users.shape))

    def truncated(self, columns: int) -> "Factors":
        """Return a copy with only the leading `columns`."""
        users, items, fallback = (array[..., :columns].copy() for array in (self.users, self.items, self.fallback))
        return Factors(users, items, fallback, trained=columns)


@dataclasses.dataclass(frozen=True)
class RelevanceModel(abc.ABC):
    """An algorithm with its hyperparameters, which are the fields: numbers or booleans, each with a default.

    Attributes:
        name: What `--model` and stored settings call it.
        can_truncate: Whether a fit's leading columns are nearly a fit with fewer `factors`.
        is_logit: Whether its scores are log odds or log ratios, which a blend need not standardise.
        factor_copies: How many arrays of the size of all factors are held at the peak of training.
        pair_bytes: The memory that it holds for each pair. Most models read the pairs block by block, and hold none.
    """

    name: ClassVar[str]
    can_truncate: ClassVar[bool] = False
    is_logit: ClassVar[bool] = False
    factor_copies: ClassVar[float] = 2.25
    pair_bytes: ClassVar[int] = 0

    @abc.abstractmethod
    def fit(
        self, log: Interactions, *, propensities: np.ndarray | None = None, start: Factors | None = None, seed: int = 0
    ) -> Factors:
        """Learn factors from a log.

        Args:
            log: The pairs and their columns. Most models read only its `clicks`.
            propensities: One for each item, in place of those that popularity implies. Not every model uses them.
            start: An earlier fit of this algorithm with as many factors, for a warm start. Users and items may have
                been added at the end since.
            seed: Of all random draws.

        Returns:
            Factors for every user and item, also for those without clicks.
        """

    @property
    def is_debiased(self) -> bool:
        """Whether the model corrects for exposure, which the verdict reports."""
        return False

    @property
    def parameters(self) -> dict[str, Any]:
        """The hyperparameters by name."""
        return dict(vars(self))

    def factor_bytes(self, log: Interactions) -> int:
        """Return the size of the dense factors of a fit to this log."""
        return int(4 * self.parameters.get("factors", 1) * sum(log.shape))

    def peak_bytes(self, log: Interactions) -> float:
        """Return about the most memory that its own arrays take while it is trained on this log."""
        return float(self.factor_copies * self.factor_bytes(log) + self.pair_bytes * log.pairs.nnz)

    def require_memory(self, log: Interactions) -> None:
        """Raise a `UsageError` if this machine is too small to train it on this log."""
        advice = "Give fewer --factors" if self.name == "wmf" else "Give --model wmf or fewer --factors"
        memory.require_memory(self.name, log.shape, self.peak_bytes(log), advice)

    def with_parameters(self, **overrides: Any) -> Self:
        """Return a copy with the overrides, skipping those that are None and those that this model lacks."""
        own = {key: value for key, value in overrides.items() if value is not None and key in self.parameters}
        return dataclasses.replace(self, **own)

    def to_settings(self) -> ModelSettings:
        """Return what a model card stores. `registry.model_from_settings` is the inverse."""
        return ModelSettings(self.name, self.parameters)

    def __str__(self) -> str:
        """Return a label for people, such as `wmf(factors=64, ...)`. Nothing parses it."""
        return f"{self.name}({', '.join(f'{key}={value:g}' for key, value in self.parameters.items())})"


@dataclasses.dataclass(frozen=True)
class DebiasedModel(RelevanceModel):
    """A model that corrects for each item's propensity to be seen.

    Attributes:
        eta: The exponent that turns relative popularity into a propensity. 0 turns the correction off.
        clip: The floor of the propensities.
    """

    eta: float = 0.5
    clip: float = 0.3

    @property
    def is_debiased(self) -> bool:
        """Whether it corrects at all."""
        return self.eta > 0 and self.clip < 1

    def clipped_propensities(self, clicks: csr_array, given: np.ndarray | None) -> np.ndarray:
        """Return the `given` propensities over their largest, or else those of popularity, floored at `clip`."""
        return item_propensities(csr.column_counts(clicks), given, self.eta, self.clip).astype(np.float32)


@dataclasses.dataclass(frozen=True)
class Popularity(RelevanceModel):
    """The same list for everyone: an item's score is the share of users who clicked it."""

    name = "popularity"

    def fit(
        self, log: Interactions, *, propensities: np.ndarray | None = None, start: Factors | None = None, seed: int = 0
    ) -> Factors:
        """Count each item's clickers. See `RelevanceModel.fit`."""
        return Factors.from_item_scores(csr.column_counts(log.clicks) / log.shape[0], log.shape[0])


def noise_level(clicks: csr_array, item_weights: np.ndarray | float = 1.0) -> float:
    """Return about the largest singular value of as many weighted clicks placed at random.

    It is the unit of regularization: under an unweighted loss, a ridge of this size takes as much off every
    singular value of the targets, and so removes the directions that noise alone would give.
    """
    n_users, n_items = clicks.shape
    sum_of_squares = max(float(np.sum(csr.column_counts(clicks) * np.square(item_weights))), 1.0)
    return float(np.sqrt(sum_of_squares / n_users) + np.sqrt(sum_of_squares / n_items))


def copy_earlier_rows(initial: np.ndarray, earlier: np.ndarray) -> np.ndarray:
    """Overwrite the first rows of `initial` with those of an `earlier` fit, for a warm start, and return it."""
    initial[: len(earlier)] = earlier
    spool.release(earlier)
    return initial
