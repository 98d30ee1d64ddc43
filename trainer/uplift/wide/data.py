"""The rows that the wide models are fitted to, and the quadratic approximation of their likelihood."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence

import numpy as np
from scipy.special import ndtri

from liftline import threads
from liftline.trainer.uplift.design_matrix import midranks
from liftline.trainer.uplift.dose import dose_scopes
from liftline.trainer.uplift.family import OutcomeFamily
from liftline.trainer.uplift.wide.terms import BLOCK_ROWS, arm_scopes

# Of the mean variance. Where an outcome is next to certain, a Newton step could otherwise move the logit anywhere.
MIN_VARIANCE_SHARE = 0.03
VARIANCE_SHRINKAGE = 0.25
ROWS_PER_VARIANCE_BIN, MAX_VARIANCE_BINS = 200, 12
LOG_WEIGHT_LIMITS = (-6.0, 1.0)  # a weight that is too high costs far more than one that is too low
MAX_HALVINGS = 8
STEP_TOLERANCE = 2.0  # of the log-likelihood
MIN_ROWS_FOR_THREADS = 10_000  # with fewer, a fit mostly holds the GIL


@dataclasses.dataclass(frozen=True)
class Linearisation:
    """The quadratic approximation of the log-likelihood in each row's logit."""

    logit: np.ndarray
    score: np.ndarray
    information: np.ndarray
    dispersion: float  # by which those two are divided

    @property
    def working_response(self) -> np.ndarray:
        """The target of the weighted least squares that is one Newton step."""
        return np.asarray(self.logit + self.score / np.maximum(self.information, 1e-30))


@dataclasses.dataclass(frozen=True)
class WideTrainingData:
    """A sample of rows, in random order."""

    family: OutcomeFamily
    columns: np.ndarray  # [column, row]: the design matrix, the networks' level, any covariates, `additive_scale`
    block_widths: Sequence[int]  # see `DesignMatrix`
    arms: int
    arm: np.ndarray
    target: np.ndarray  # see `OutcomeFamily.to_target`
    weight: np.ndarray
    members: int
    member: np.ndarray  # the member of the ensemble that leaves the row out
    design_effect: float  # how many rows are worth one independent row
    doses: Sequence[float] = ()  # each arm's amount, if they share one response curve

    @functools.cached_property
    def scopes(self) -> np.ndarray:
        """The factors by which a term can apply to the arms, by [scope, arm]."""
        return dose_scopes(self.doses) if self.doses else arm_scopes(self.arms)

    @property
    def level_column(self) -> int:
        """The index of the first column after the design matrix."""
        return sum(self.block_widths)

    def without(self, member: int) -> "WideTrainingData":
        """Return the rows that a member may be fitted to."""
        rows = np.flatnonzero((self.member != member) & (self.weight > 0))
        by_row = {name: getattr(self, name).take(rows, axis=-1) for name in ("columns", "arm", "target", "weight")}
        return dataclasses.replace(self, member=self.member[rows], **by_row)

    def reweighted_by_variance(self) -> "WideTrainingData":
        """Return the rows weighted by how little the targets scatter at their level, beyond what the family expects.

        Amounts such as wealth scatter far more at a high level. Unweighted, those rows' noise would drown all others.
        The weights depend on the features alone, so they leave the expected target as it is.
        """
        bins = min(len(self.arm) // ROWS_PER_VARIANCE_BIN, MAX_VARIANCE_BINS)
        if self.family.link == "logit" or bins < 3:
            return self
        current = self.linearise(self.columns[self.level_column])
        index = current.logit.argsort(stable=True).argsort() * bins // len(self.arm)
        normal_scores = ndtri(midranks(current.logit) / (len(self.arm) + 1))
        centres = np.bincount(index, normal_scores) / np.bincount(index)
        ratios = np.bincount(index, current.score**2) / np.bincount(index, current.information)
        powers = np.arange(3)  # a parabola in the normal scores goes on rising among the few highest rows
        curve = np.linalg.lstsq(centres[:, np.newaxis] ** powers, np.log(ratios + 1e-6))[0]
        log_weight = -(normal_scores[:, np.newaxis] ** powers) @ curve
        factor = np.exp((log_weight - np.median(log_weight)).clip(*LOG_WEIGHT_LIMITS))
        return dataclasses.replace(self, weight=(self.weight * factor).astype(np.float32))

    def precision(self, mean: np.ndarray, predicted: np.ndarray | None = None) -> np.ndarray:
        """Return each target's weight over its variance.

        The variance follows the expected target `mean`, and its scale is that of the errors of `predicted`, which is
        `mean` by default. It is shrunk to a constant, so that no few rows with a wrongly small one can dominate.
        """
        variance = self.family.variance(mean.astype(float))
        precision = self.weight / (variance + VARIANCE_SHRINKAGE * variance.mean() + 1e-12)
        errors = self.target - (mean if predicted is None else predicted)
        dispersion = (precision * self.weight) @ errors**2 / self.weight.sum()
        return np.asarray(precision / (max(dispersion, 1e-8) * self.design_effect))

    def linearise(self, logit: np.ndarray, terms: int = 0) -> Linearisation:
        """Linearise at the logits of the first rows, which a model of so many `terms` gave.

        The dispersion is estimated from the residuals and multiplied by the design effect, so that the evidence is
        right for any noise and for clusters.
        """
        rows, family = len(logit), self.family
        logit = np.clip(logit, *family.logit_limits).astype(np.float32)
        mean = np.asarray(family.mean_target(logit))
        score, variance = self.weight[:rows] * (self.target[:rows] - mean), family.variance(mean)
        information = self.weight[:rows] * np.maximum(variance, MIN_VARIANCE_SHARE * variance.mean())
        residual_share = max(1 - terms / rows, 0.5)  # of the degrees of freedom
        dispersion = max(float(score @ score / information.sum()) / residual_share, 1e-4) * self.design_effect
        return Linearisation(logit, score / dispersion, information / dispersion, dispersion)

    def step_length(self, current: Linearisation, goal: np.ndarray) -> float:
        """Return the share of the way to the logits `goal` over which the linearisation holds, by step halving.

        A Newton step overshoots where an event happened that the model thought next to impossible.
        """
        if self.family.link == "identity":
            return 1.0
        rows = len(goal)

        def loss(logit: np.ndarray) -> np.ndarray:
            return self.weight[:rows] * np.asarray(self.family.loss(self.target[:rows], logit), float)

        at_start = loss(current.logit)
        for step in 0.5 ** np.arange(MAX_HALVINGS):
            logit = (current.logit + step * (goal - current.logit)).clip(*self.family.logit_limits).astype(np.float32)
            change = logit - current.logit
            expected = current.information @ change**2 / 2 - current.score @ change
            if (loss(logit) - at_start).sum() / current.dispersion - expected < STEP_TOLERANCE + abs(expected) / 2:
                return float(step)
        return 0.0


def sum_normal_equations(
    design: Callable[[np.ndarray], np.ndarray],
    rows: np.ndarray,
    target: np.ndarray,
    weight: np.ndarray,
    squared_scores: np.ndarray | None = None,
    sharing: int = 1,
) -> list[np.ndarray]:
    """Return the Gram matrix and the moments of weighted least squares, which is one Newton step of any wide model.

    Args:
        design: Gives the regressors of some rows, by [regressor, row].
        rows: The indices of the rows to sum over.
        target: Every row's target.
        weight: Every row's weight.
        squared_scores: Every row's squared score over its weight. With these, each regressor's sandwich variance is
            returned too.
        sharing: The number of fits that run at once, and so share the cores.
    """

    def sum_block(block: np.ndarray) -> list[np.ndarray]:
        root_weight = np.sqrt(weight[block]).astype(np.float32)
        single = design(block) * root_weight
        values = single.astype(np.float64)  # near-equal regressors need the digits
        sums = [values @ values.T, values @ (target[block] * root_weight)]
        return sums if squared_scores is None else [*sums, (np.square(single) @ squared_scores[block]).astype(float)]

    helpers = threads.count() // sharing if len(rows) >= MIN_ROWS_FOR_THREADS else 0
    blocks = np.array_split(rows, len(rows) // BLOCK_ROWS + 1)
    by_block = threads.map_ahead(sum_block, blocks, helpers if helpers > 1 else 0)
    return functools.reduce(lambda totals, sums: list(map(operator.iadd, totals, sums)), by_block)
