"""Fit embeddings under Gaussian priors, by damped diagonal Newton steps on the users and the items in turn.

A maximum a posteriori fit takes its gradients at the current parameters. A variational fit keeps a Gaussian posterior
for each parameter and takes them at a draw from it, with the inverse curvature as the posterior's variance. What a
few clicks cannot pin down is then averaged over rather than fitted, which matters most on sparse logs. It can also
learn the prior's variance for each column (empirical Bayes), so that a factor without support fades away.

References:
    Khan et al. (2018), "Fast and scalable Bayesian deep learning by weight-perturbation in Adam", ICML, describes
    updates of this kind, as variational online Newton.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from scipy.sparse import csr_array

from liftline.stats.ranking import csr
from liftline.stats.ranking.backend import NUMPY, Array, Backend
from liftline.trainer.checkpoints import Checkpoint, decode_list, decode_metadata, encode_list, encode_metadata
from liftline.trainer.recs.gradients import (
    BIAS,
    EXPOSURE,
    FACTORS,
    ITEMS,
    USERS,
    PairGradients,
    PairLoss,
    gradient_function,
    sample_columns,
)
from liftline.trainer.recs.linalg import relative_change
from liftline.trainer.recs.model import copy_earlier_rows

LEARNING_RATE, MOMENTUM = 0.1, 0.8
SAMPLED_COLUMNS = 256
HYPERPRIOR_ROWS = 100  # A learned variance leans toward its start as if that had this many rows behind it.
WINDOW_STEPS = 10  # Steps are noisy, so the fit is updated, and convergence tested, after this many.
STEP_COPIES = 17  # of the parameters, at the peak: with their priors, momentum, gradients, curvatures and means
FIXED_VARIANCE = 1e-8  # a prior variance that holds a parameter at its prior mean


@dataclasses.dataclass(eq=False)
class EmbeddingParams:
    """A table of parameters, such as the users' or the items', and its Gaussian prior.

    Attributes:
        mean: By [row, column]: the parameters, or in a variational fit their posterior means.
        prior_mean: Broadcasts against `mean`.
        prior_variance: Of each column.
        initial_variance: Of each column: what a learned `prior_variance` is shrunk toward.
        learns_variance: A mask of the columns whose prior variance is fitted too.
    """

    mean: np.ndarray
    prior_mean: np.ndarray
    prior_variance: np.ndarray
    initial_variance: np.ndarray
    learns_variance: np.ndarray

    @classmethod
    def initial(
        cls,
        exposure: np.ndarray,
        bias: float,
        factors: np.ndarray,
        *,
        exposure_std: float,
        bias_std: float,
        factor_std: float,
    ) -> Self:
        """Lay out starting values in the columns of `gradients`, under priors with these standard deviations.

        The priors are centred on the starting exposure and bias, and on 0 for the factors. A standard deviation of
        0 holds a parameter there.
        """
        mean = np.column_stack([exposure, np.full(len(factors), bias), factors]).astype(np.float32)
        prior_mean = np.zeros_like(mean)
        prior_mean[:, EXPOSURE], prior_mean[:, BIAS] = exposure, bias
        std = np.repeat([exposure_std, bias_std, factor_std], [1, 1, factors.shape[1]])
        variance = np.maximum(np.square(std), FIXED_VARIANCE).astype(np.float32)
        # The two variances are one array, so a model that adjusts its prior before the fit adjusts both.
        return cls(mean, prior_mean, variance, variance, np.zeros(len(variance), bool))

    def warm_start(self, earlier: "EmbeddingParams") -> None:
        """Take over the rows and the learned variances of an earlier fit. Fixed parameters keep their new values."""
        self.mean = copy_earlier_rows(self.mean, earlier.mean)
        self.prior_variance = np.where(self.learns_variance, earlier.prior_variance, self.prior_variance)
        self.mean = np.where(self.prior_variance <= FIXED_VARIANCE, self.prior_mean, self.mean)


class OptimizerState:
    """One table of parameters while it is being fitted.

    Its arrays with a row for each user or item, `params.mean` among them, are those of the `backend`. So on a GPU a
    step copies nothing to or from the host but a few numbers for each column.

    Attributes:
        params: The table, which `step` updates.
        draw: Where to take the next gradient: a draw from the posterior, or the mean if the fit is not variational.
        velocity: The last step, for momentum.
    """

    def __init__(self, params: EmbeddingParams, backend: Backend = NUMPY) -> None:
        self.params, self._backend, self._prior_mean = params, backend, backend.put(params.prior_mean)
        self.velocity = backend.put(np.zeros_like(params.mean))
        self.draw = params.mean = backend.put(params.mean)

    @property
    def arrays(self) -> list[np.ndarray]:
        """All that a step can change, for a checkpoint."""
        params = self.params
        return [params.mean, params.prior_variance, params.initial_variance, self.draw, self.velocity]

    @arrays.setter
    def arrays(self, arrays: list[np.ndarray]) -> None:
        params = self.params
        mean, params.prior_variance, params.initial_variance, draw, velocity = arrays
        params.mean, self.draw, self.velocity = map(self._backend.put, (mean, draw, velocity))

    def step(self, gradient: Array, curvature: Array, prior_weight: float, rng: np.random.Generator | None) -> None:
        """Take one Newton step with momentum on the loss plus `prior_weight` times the negative log prior.

        Args:
            gradient: Of the loss at `draw`. It is overwritten.
            curvature: The diagonal of the loss's Hessian, or a positive stand-in for it. It is overwritten.
            prior_weight: 1 is Bayes' rule.
            rng: Makes the step variational: it draws the next point, and updates any learned prior variances.
        """
        params, backend, prior_precision = self.params, self._backend, prior_weight / self.params.prior_variance
        curvature += prior_precision
        gradient += (params.mean - self._prior_mean) * prior_precision
        gradient /= curvature
        self.velocity *= MOMENTUM
        # Where the loss is flat a Newton step is far too long, so none is longer than 1.
        self.velocity -= LEARNING_RATE * backend.clip(gradient, 1)
        self.draw = params.mean = params.mean + self.velocity
        if rng is None:
            return
        posterior_variance = prior_weight / curvature
        self.draw = params.mean + posterior_variance**0.5 * backend.normal(rng, params.mean.shape)
        if params.learns_variance.any():
            variance = backend.column_means((params.mean - self._prior_mean) ** 2 + posterior_variance)
            pull = (params.initial_variance - variance) * HYPERPRIOR_ROWS / (HYPERPRIOR_ROWS + len(params.mean))
            params.prior_variance = np.where(params.learns_variance, variance + pull, params.prior_variance)


def minimize(
    loss: PairLoss,
    clicks: csr_array,
    users: EmbeddingParams,
    items: EmbeddingParams,
    *,
    prior_weight: float,
    variational: bool,
    steps: int,
    tolerance: float,
    seed: int,
) -> None:
    """Fit `users` and `items` in place. The result is the mean of the later half of the steps that were taken.

    Args:
        loss: Of one pair. It is summed over all pairs.
        clicks: The users x items matrix.
        users: Their starting values and prior.
        items: Likewise.
        prior_weight: The factor on the negative log prior.
        variational: Whether to take gradients at draws from the posterior, rather than at its mean.
        steps: The most steps, rounded down to whole windows of `WINDOW_STEPS`, but at least one window.
        tolerance: Stop once a window changes the products of the factors by less than this share of their norm.
        seed: Of the sampled columns and the draws.
    """
    rng, checkpoint = np.random.default_rng(seed), Checkpoint()
    counts = csr.row_counts(clicks), csr.column_counts(clicks)
    window, last_window = 0, max(steps // WINDOW_STEPS, 1)
    average = [users.mean, items.mean]
    gradients = PairGradients(gradient_function(loss), clicks, STEP_COPIES * sum(mean.nbytes for mean in average))
    states = OptimizerState(users, gradients.backend), OptimizerState(items, gradients.backend)
    recent_means: list[list[np.ndarray]] = []  # by window, then by side
    if saved := restore_progress(checkpoint, states, rng):
        (window, last_window), average, *recent_means = saved

    while window < last_window:
        means: list[Array] = [0, 0]
        for _ in range(WINDOW_STEPS):
            for side, other_side in ((USERS, ITEMS), (ITEMS, USERS)):
                own, fixed = states[side], states[other_side]
                sample, weights = sample_columns(counts[other_side], SAMPLED_COLUMNS, rng)
                gradient, curvature = gradients(side, own=own.draw, fixed=fixed.draw, sample=sample, weights=weights)
                own.step(gradient, curvature, prior_weight, rng if variational else None)
                means[side] += own.params.mean / WINDOW_STEPS
        window += 1
        recent_means = [*recent_means, list(map(np.asarray, means))][-((window + 1) // 2) :]
        previous, average = average, [np.mean(side_means, axis=0) for side_means in zip(*recent_means, strict=True)]
        if relative_change(_factor_columns(previous), _factor_columns(average)) < tolerance:
            last_window = window
        if checkpoint.is_due(finished=window == last_window):
            save_progress(checkpoint, states, rng, [window, last_window], average, *recent_means)
    users.mean, items.mean = average


def _factor_columns(tables: Sequence[np.ndarray]) -> list[np.ndarray]:
    return [table[:, FACTORS] for table in tables]


def save_progress(
    checkpoint: Checkpoint, states: Sequence[OptimizerState], rng: np.random.Generator, *extras: list[Any]
) -> None:
    """Save the optimizer states and the generator, with `extras`: lists of arrays or numbers."""
    groups = [*(state.arrays for state in states), *extras]
    arrays = encode_metadata(random=rng.bit_generator.state, groups=len(groups))
    for number, group in enumerate(groups):
        arrays |= encode_list(str(number), group)
    checkpoint.save(arrays)


def restore_progress(
    checkpoint: Checkpoint, states: Sequence[OptimizerState], rng: np.random.Generator
) -> list[list[Any]]:
    """Put the states and the generator back as `save_progress` left them, and return its `extras`.

    If nothing was saved, nothing changes and the result is empty.
    """
    if not (saved := checkpoint.load()):
        return []
    metadata = decode_metadata(saved)
    rng.bit_generator.state = metadata["random"]
    # `[()]` turns an array without dimensions back into a number, and leaves any other as it is.
    groups = [[array[()] for array in decode_list(str(number), saved)] for number in range(metadata["groups"])]
    for state in states:
        state.arrays = groups.pop(0)
    return groups
