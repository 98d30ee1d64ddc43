"""Fitted candidates, compared in pairs on validation clicks."""

import dataclasses
import functools
import time
from collections.abc import Callable

import numpy as np

from liftline.stats.clicks import Clicks
from liftline.stats.intervals import Estimate
from liftline.trainer.recs.blend import Blend
from liftline.trainer.recs.model import Factors, Model
from liftline.trainer.recs.validation import Validation

# The standard errors by which a candidate must beat the favourite. One blend is mostly the favourite already;
# the others are many, and a wrong pick among them costs far more.
SURE_OF_NEIGHBOUR, SURE_OF_OTHER = 1.5, 3.5
FEWEST_FACTORS = 4


@dataclasses.dataclass(frozen=True)
class Trial:
    """A candidate and its `validation.METRIC`, which is NaN without validation clicks."""

    model: Model
    score: Estimate
    seconds: float


class Contest:
    """The candidates so far, with their fits and paired validation figures."""

    def __init__(self, train: Clicks, validation: Validation, report: Callable[[Trial], None] | None) -> None:
        self.train, self._validation, self._report = train, validation, report
        self.trials: list[Trial] = []
        self.fits: dict[Model, Factors] = {}
        self._figures: dict[Model, np.ndarray] = {}

    def enter(self, model: Model, fit: Callable[[], Factors]) -> None:
        started = time.perf_counter()
        self.fits[model] = fit()
        self._figures[model] = self._validation.figures(self.fits[model])
        self.trials.append(Trial(model, Estimate.of(self._figures[model]), time.perf_counter() - started))
        if self._report:
            self._report(self.trials[-1])

    def blend(self, parts: tuple[Model, ...], weights: tuple[float, ...]) -> Blend:
        blend = Blend(parts, weights)
        self.enter(blend, lambda: blend.combine([self.fits[part] for part in parts], self.train))
        return blend

    def trimmed(self, model: Model) -> Model:
        """With half its factors, again and again while that is surely better. The weakest often hold only noise."""
        while model.nested and (factors := model.settings["factors"] // 2) >= FEWEST_FACTORS:
            fewer = model.given({"factors": factors})
            self.enter(fewer, functools.partial(self.fits[model].leading, factors))
            if self._sure_gain(fewer, model, SURE_OF_NEIGHBOUR) <= 0:
                break
            model = fewer
        return model

    def best(self, *names: str) -> Model:
        return max((model for model in self.fits if model.name in names), key=lambda m: self._figures[m][0])

    def winner(self, favourite: Model, neighbour: Model) -> Model:
        """The candidate that is surest to beat `favourite`, if any is: noise alone picks nothing."""
        return max(
            [favourite, *self.fits],
            key=lambda model: self._sure_gain(
                model, favourite, SURE_OF_NEIGHBOUR if model == neighbour else SURE_OF_OTHER
            ),
        )

    def _sure_gain(self, model: Model, over: Model, errors: float) -> float:
        gain = Estimate.of(self._figures[model] - self._figures[over])
        return float(np.nan_to_num(gain.value - errors * gain.error))
