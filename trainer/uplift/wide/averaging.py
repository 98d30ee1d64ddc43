"""Bayesian model averaging over the terms of a linear model, from its normal equations alone.

Each coefficient has a spike-and-slab prior. It is zero or, with the term's prior odds, it is normal with one of a few
variances, the slabs. With the coefficients integrated out, the Bayes factor for adding a term to a model is

    exp(score^2 * v / (2 * (1 + v * information))) / sqrt(1 + v * information)

where v is the slab's variance, and the term's score and information are conditional on the model's other terms. A
Gibbs sampler walks over models by these factors, and the estimate is the mean of the models' ridge coefficients.
That shrinks a doubtful term nearly to zero, and leaves a clear one nearly whole.

References:
    George and McCulloch (1997). Approaches for Bayesian variable selection. Statistica Sinica 7(2).
    Hoeting, Madigan, Raftery and Volinsky (1999). Bayesian model averaging: a tutorial. Statistical Science 14(4).
"""

import dataclasses

import numpy as np

# The slabs' variances, in units of a coefficient's own sampling variance, and their prior probabilities.
SLAB_VARIANCES = np.array([[4.0], [25.0], [400.0], [1e5]])
SLAB_PROBABILITIES = np.array([[0.45], [0.35], [0.15], [0.05]])
FREE_SLOTS = 12  # the most terms by which one run of the sampler can grow a model
PRUNING_TOLERANCE = 0.25  # in squared standard errors, over all coefficients together

Selection = dict[int, int]  # a model: the index of each of its terms, and of that term's slab


@dataclasses.dataclass(frozen=True)
class NormalEquations:
    """`gram @ coefficients = moment`, scaled so that `gram` is the Fisher information."""

    gram: np.ndarray
    moment: np.ndarray


@dataclasses.dataclass(frozen=True)
class SpikeSlabPrior:
    """The prior of each term."""

    odds: np.ndarray  # that the term is in the model; infinite if it must be
    unit_variance: np.ndarray  # its coefficient's sampling variance, were it alone
    evidence_weight: np.ndarray  # the share of its squared score that counts
    positive: np.ndarray  # whether it may only enter with a positive coefficient


@dataclasses.dataclass(frozen=True)
class ModelAverage:
    """A summary of the posterior over models."""

    mean: np.ndarray  # of each coefficient
    inclusion: np.ndarray  # the probability that each term is in the model
    last_selection: Selection  # the sampler's last draw, from which a later run can start


def average_models(
    equations: NormalEquations, prior: SpikeSlabPrior, start: Selection, sweeps: int, rng: np.random.Generator
) -> ModelAverage:
    """Average over models by collapsed Gibbs sampling, from the model `start`.

    A model's terms sit in slots. A move empties one slot and then draws any term and slab for it, or none, so one move
    can swap a term for a similar one. A sweep makes a move in every slot. The first quarter of the sweeps is burn-in.
    """
    term_count, slab_count = len(prior.odds), len(SLAB_VARIANCES)
    forced = np.isinf(prior.odds)
    selection = start | dict.fromkeys(np.flatnonzero(forced).tolist(), slab_count - 1)
    variances = SLAB_VARIANCES * prior.unit_variance  # [slab, term]
    log_prior = np.log(SLAB_PROBABILITIES * np.where(forced, 1, prior.odds))
    slots: list[int | None] = [*(term for term in selection if not forced[term]), *[None] * FREE_SLOTS]
    mean, inclusion, burn_in = np.zeros(term_count), np.zeros(term_count), sweeps // 4
    fit = _RidgeFit(equations, variances, selection)
    for sweep in range(sweeps):
        for slot in rng.permutation(len(slots)):
            removed, slots[slot] = slots[slot], None
            before = None if removed is None else (selection.pop(removed), removed)
            score, information = fit.conditional_scores(removed)
            inflation = 1 + variances * np.maximum(information, 0)
            log_odds = log_prior + (prior.evidence_weight * score**2 * variances / inflation - np.log(inflation)) / 2
            log_odds[:, [*selection, *np.flatnonzero(prior.positive & (score < 0))]] = -np.inf
            # The last choice leaves the slot empty. Its weight offsets the many ways of placing a term in the slots.
            slab, term = divmod(_draw_index(np.append(log_odds, np.log(slots.count(None))), rng), term_count)
            after = (slab, term) if slab < slab_count else None
            if after:
                selection[term], slots[slot] = slab, term
            if after != before:
                fit = _RidgeFit(equations, variances, selection)
            if sweep >= burn_in:
                mean[fit.terms] += fit.coefficients
                inclusion[fit.terms] += 1
    draws = (sweeps - burn_in) * len(slots)
    return ModelAverage(mean / draws, inclusion / draws, selection)


def _draw_index(log_weights: np.ndarray, rng: np.random.Generator) -> int:
    cumulative = np.cumsum(np.exp(np.maximum(log_weights - log_weights.max(), -60)))
    return int(np.searchsorted(cumulative, rng.random() * cumulative[-1]))


class _RidgeFit:
    """The posterior mean of one model. It is made afresh for each, since updates are unstable for near-equal terms."""

    def __init__(self, equations: NormalEquations, variances: np.ndarray, selection: Selection) -> None:
        self.terms = np.array(list(selection), int)
        gram_rows = equations.gram[self.terms]
        prior_precision = np.diag(1 / variances[list(selection.values()), self.terms])
        covariance = np.linalg.inv(gram_rows[:, self.terms] + prior_precision)
        self.coefficients = covariance @ equations.moment[self.terms]
        self._variances = covariance.diagonal()
        self._projections = covariance @ gram_rows  # of every term on the model's terms
        self._score = equations.moment - self.coefficients @ gram_rows
        self._information = equations.gram.diagonal() - np.einsum("ij,ij->j", gram_rows, self._projections)

    def conditional_scores(self, removed: int | None) -> tuple[np.ndarray, np.ndarray]:
        """Return every term's score and information, given the model's terms other than `removed`."""
        if removed is None:
            return self._score, self._information
        position = (self.terms == removed).argmax()
        freed = self._projections[position] / self._variances[position]
        score = self._score + freed * self.coefficients[position]
        return score, self._information + freed * self._projections[position]


def prune_terms(gram: np.ndarray, coefficients: np.ndarray, max_terms: int) -> tuple[np.ndarray, np.ndarray]:
    """Find a few terms that predict nearly as an average over models does, by greedy forward selection.

    Args:
        gram: The terms' Gram matrix.
        coefficients: The average's coefficients.
        max_terms: The most terms to keep.

    Returns:
        The indices of the kept terms, and the coefficients of the least-squares projection on them.
    """
    candidates = np.union1d(0, np.flatnonzero(coefficients))  # never empty
    # The candidates' Gram matrix, and their products with the average, after projecting out the terms kept so far.
    residual_gram, residual_moment = gram[np.ix_(candidates, candidates)], gram[candidates] @ coefficients
    floor = 1e-6 * np.diag(residual_gram) + 1e-12
    error = coefficients[candidates] @ residual_moment
    kept: list[int] = []
    while not kept or (error > PRUNING_TOLERANCE and len(kept) < max_terms):
        norms = np.diag(residual_gram)
        gains = np.where(norms > floor, residual_moment**2 / np.maximum(norms, floor), 0)
        best = gains.argmax()
        if kept and not gains[best]:
            break
        kept.append(candidates[best])
        direction = residual_gram[best] / norms[best]
        error -= gains[best]
        residual_moment = residual_moment - direction * residual_moment[best]
        residual_gram = residual_gram - np.outer(direction, residual_gram[best])
    return np.array(kept), np.linalg.solve(gram[np.ix_(kept, kept)], gram[kept] @ coefficients)
