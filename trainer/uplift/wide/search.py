"""Fit a sparse regression by a stochastic search over terms.

Each round does three things:

1. It linearises the loss at the current model, as in iteratively reweighted least squares.
2. It proposes terms (`terms.py`), and sums the normal equations of those and of the terms that are already likely.
3. It averages over models (`averaging.py`). The pruned posterior mean is the next current model.

Early rounds use only some of the rows. A search's result is the mean over the later rounds and a longer last run.
Each member of the ensemble has a search of its own, which never sees that member's folds. Their mean is published.
"""

import itertools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from liftline import threads
from liftline.trainer.uplift.wide.averaging import (
    NormalEquations,
    Selection,
    SpikeSlabPrior,
    average_models,
    prune_terms,
)
from liftline.trainer.uplift.wide.data import (
    MIN_ROWS_FOR_THREADS,
    Linearisation,
    WideTrainingData,
    sum_normal_equations,
)
from liftline.trainer.uplift.wide.terms import (
    BASELINE,
    BLOCK_ROWS,
    Ramp,
    Term,
    TermEvaluator,
    TermProposer,
    WideModel,
)

ROUNDS = 6
MIN_ROUND_ROWS = 20_000
ROW_GROWTH = 1.5  # from one round to the next
BURN_IN_ROUNDS = 3
SWEEPS = 4
FINAL_SWEEPS = 12
MAX_TERMS = 200  # in a fitted model
# A round hands on at most so many terms to the next, and only those with a higher inclusion probability than this.
MAX_LIKELY_TERMS = 300
MIN_INCLUSION = 0.01
JITTER = 1e-5  # of the diagonal, so that terms which repeat each other leave the equations well conditioned
MIN_EFFECT_ROWS = 15  # the effective number of treated rows, and of control rows, that a term of an effect needs
# How likely a column is to matter: a number, its logarithm, one of its codes, a token; and the networks' level.
BLOCK_WEIGHTS, LEVEL_WEIGHT = (1.0, 0.5, 0.1, 0.5), 2.0

Coefficients = dict[Term, float]


def fit_sparse_model(data: WideTrainingData, rng: np.random.Generator) -> WideModel:
    """Return the members' sparse regressions and their mean. The outputs are each arm's logit less `mean_logit`."""

    def search(member: int, member_rng: np.random.Generator) -> Coefficients:
        rows = data.without(member)
        return _TermSearch(rows, member_rng).run() if len(rows.arm) else {}

    with ThreadPoolExecutor(threads.count() if len(data.arm) >= MIN_ROWS_FOR_THREADS else 1) as pool:
        fits = list(pool.map(search, range(data.members), rng.spawn(data.members)))
    terms = list(dict.fromkeys([Term(BASELINE), *(term for fit in fits for term in fit)]))
    by_member = np.array([[fit.get(term, 0.0) for term in terms] for fit in fits])
    published = by_member.mean(axis=0)
    if len(terms) > MAX_TERMS:
        at_level = data.linearise(data.columns[data.level_column, : 4 * MIN_ROUND_ROWS])
        gram = _sum_equations(data, terms, at_level)[0].gram * len(data.arm) / len(at_level.logit)
        kept, coefficients = prune_terms(gram, published, MAX_TERMS)
        published = np.bincount(kept, coefficients, len(terms))
    applies = data.scopes[[term.scope for term in terms]]
    return WideModel(terms, np.vstack([by_member, published])[..., np.newaxis] * applies)


class _TermSearch:
    """The state of one search between rounds."""

    def __init__(self, data: WideTrainingData, rng: np.random.Generator) -> None:
        self._data = data
        self._rng = rng
        self._constants = [Term(scope) for scope in range(len(data.scopes))]
        if data.family.link != "identity":  # `additive_scale` makes a term add to the outcome, and not to its logit
            self._constants += [term._replace(scaled=True) for term in self._constants[1:]]
        # The networks' level may have ramps like any feature, so that an effect can depend on the baseline.
        column_weights = np.append(np.repeat(BLOCK_WEIGHTS, data.block_widths), LEVEL_WEIGHT)
        self._proposer = TermProposer(data.columns, data.scopes[:, data.arm], self._constants, column_weights, rng)
        level, *covariates = (
            Ramp(column, values.min(), values.max(), values.mean())
            for column, values in enumerate(data.columns[data.level_column : -1], data.level_column)
        )
        if data.level_column in self._proposer.knots:
            level = self._proposer.knots[data.level_column].line
        self._level_term = Term(BASELINE, (level,))
        self._forced_terms = [Term(BASELINE), *(Term(BASELINE, (line,)) for line in covariates)]

        self._inclusion: dict[Term, float] = {}  # of the likely terms
        self._last_slabs: dict[Term, int] = {}  # the sampler's last draw
        self._supported: set[Term] = set()  # the terms of effects that are known to have enough rows
        self._model: Coefficients = {Term(BASELINE): level.zero - data.family.mean_logit, self._level_term: 1.0}

    def run(self) -> Coefficients:
        """Search, and return the posterior mean."""
        rows = len(self._data.arm)
        averaged = []
        for number in range(ROUNDS):
            round_rows = min(rows, max(MIN_ROUND_ROWS, int(rows / ROW_GROWTH ** (ROUNDS - 1 - number))))
            self._run_round(round_rows)
            if number >= BURN_IN_ROUNDS and round_rows > rows / 2:
                averaged.append(self._model)

        terms = self._with_known_terms([term for model in averaged for term in model])
        current = self._linearise(rows)
        equations, prior = self._regression(terms, current)
        final = average_models(equations, prior, self._last_selection(terms), FINAL_SWEEPS, self._rng).mean
        earlier = [[model.get(term, 0.0) for term in terms] for model in averaged]
        mean = np.average([*earlier, final], axis=0, weights=[SWEEPS] * len(earlier) + [FINAL_SWEEPS])
        self._step(terms, equations, mean, current)
        return self._model

    def _run_round(self, rows: int) -> None:
        """Propose terms and average over models, on the first `rows` rows."""
        current = self._linearise(rows)
        screened = list(self._proposer.screen(self._inclusion, current.score, current.information))
        terms = self._with_known_terms([*screened, *self._proposer.mutate(self._inclusion)])
        equations, prior = self._regression(terms, current)
        posterior = average_models(equations, prior, self._last_selection(terms), SWEEPS, self._rng)

        likeliest = np.argsort(-posterior.inclusion, kind="stable")[:MAX_LIKELY_TERMS]
        self._inclusion = {
            terms[index]: posterior.inclusion[index]
            for index in likeliest
            if posterior.inclusion[index] > MIN_INCLUSION
        }
        self._last_slabs = {terms[index]: slab for index, slab in posterior.last_selection.items()}
        self._step(terms, equations, posterior.mean, current)

    def _with_known_terms(self, proposed: Sequence[Term]) -> list[Term]:
        """Return the distinct terms of a round, with the forced ones first."""
        known = [*self._forced_terms, *self._constants, self._level_term, *self._last_slabs, *self._inclusion]
        return list(dict.fromkeys([*known, *proposed]))

    def _last_selection(self, terms: Sequence[Term]) -> Selection:
        return {index: self._last_slabs[term] for index, term in enumerate(terms) if term in self._last_slabs}

    def _logits(self, model: Coefficients, rows: int) -> np.ndarray:
        """Return a model's logits for the first rows, in their own arms."""
        data, terms = self._data, list(model)
        kernel = data.scopes[[term.scope for term in terms]].T * np.array(list(model.values()), np.float32)
        evaluate, columns = TermEvaluator(terms), data.columns[:, :rows]
        logits = np.hstack([kernel @ evaluate(columns[:, at : at + BLOCK_ROWS]) for at in range(0, rows, BLOCK_ROWS)])
        return np.asarray(data.family.mean_logit + logits[data.arm[:rows], np.arange(rows)])

    def _linearise(self, rows: int) -> Linearisation:
        return self._data.linearise(self._logits(self._model, rows), len(self._last_slabs))

    def _step(
        self, terms: Sequence[Term], equations: NormalEquations, mean: np.ndarray, current: Linearisation
    ) -> None:
        """Move the current model toward the pruned posterior `mean`, as far as the linearisation holds."""
        kept, coefficients = prune_terms(equations.gram, mean, MAX_TERMS)
        goal = {terms[index]: coefficient for index, coefficient in zip(kept, coefficients, strict=True)}
        step = self._data.step_length(current, self._logits(goal, len(current.logit)))
        start = self._model if step < 1 else {}
        self._model = {term: (1 - step) * start.get(term, 0) + step * goal.get(term, 0) for term in start | goal}

    def _unsupported(self, terms: Sequence[Term], current: Linearisation) -> np.ndarray:
        """Return whether each term would vary an effect on the strength of a few rows, as a whole or in one factor."""
        parts = {
            term: {term, *(Term(term.scope, (ramp,)) for ramp in term.ramps)}
            for term in terms
            if term.scope != BASELINE and term.ramps
        }
        if untested := sorted(set().union(*parts.values()) - self._supported):
            self._supported.update(itertools.compress(untested, ~_rests_on_few_rows(self._data, untested, current)))
        return np.array([not parts.get(term, set()) <= self._supported for term in terms])

    def _regression(self, terms: Sequence[Term], current: Linearisation) -> tuple[NormalEquations, SpikeSlabPrior]:
        """Return the terms' normal equations, and their prior."""
        equations, score_variance = _sum_equations(self._data, terms, current)
        odds = self._proposer.prior_odds(terms, self._inclusion)
        odds[self._unsupported(terms, current)] = 1e-300
        odds[: len(self._forced_terms)] = np.inf
        information = np.diag(equations.gram)
        centred_information = np.maximum(information - equations.gram[0] ** 2 / information[0], 0.01 * information)
        return equations, SpikeSlabPrior(
            odds,
            unit_variance=1 / centred_information,
            # Where a term's rows scatter more than the rest, as around one huge order, its evidence is overstated.
            evidence_weight=information / np.maximum(score_variance, information),
            positive=np.array([term == self._level_term for term in terms]),
        )


def _arm_blocks(data: WideTrainingData, arm: int, rows: int) -> list[np.ndarray]:
    """Return the indices of an arm's rows among the first `rows`, in blocks of about equal size."""
    arm_rows = np.flatnonzero(data.arm[:rows] == arm)
    return np.array_split(arm_rows, len(arm_rows) // BLOCK_ROWS + 1) if len(arm_rows) else []


def _sum_equations(
    data: WideTrainingData, terms: Sequence[Term], current: Linearisation
) -> tuple[NormalEquations, np.ndarray]:
    """Return the terms' normal equations, and the empirical (sandwich) variance of each one's score."""
    count, applies = len(terms), data.scopes[[term.scope for term in terms]]
    target, weight = current.working_response - data.family.mean_logit, current.information
    squared_scores = current.score**2 / np.maximum(weight, 1e-30)
    gram, moment, score_variance = np.zeros((count, count)), np.zeros(count), np.zeros(count)
    for arm in range(data.arms):
        active = np.flatnonzero(applies[:, arm]).tolist()
        evaluate, factors = TermEvaluator([terms[index] for index in active]), applies[active, arm]

        def design(rows: np.ndarray, evaluate: TermEvaluator = evaluate) -> np.ndarray:
            return np.asarray(evaluate(data.columns.take(rows, axis=1)))

        rows = np.flatnonzero(data.arm[: len(target)] == arm)
        sums = sum_normal_equations(design, rows, target, weight, squared_scores, sharing=data.members)
        gram[np.ix_(active, active)] += sums[0] * factors * factors[:, np.newaxis]
        moment[active] += factors * sums[1]
        score_variance[active] += factors**2 * sums[2]
    return NormalEquations(gram + np.diag(JITTER * np.diag(gram) + 1e-20), moment), score_variance


def _rests_on_few_rows(data: WideTrainingData, terms: Sequence[Term], current: Linearisation) -> np.ndarray:
    """Return whether each term varies among too few rows of the control, or of its treated arms, to be an effect.

    The effective number of rows is Kish's (1965). It is of the centred term, since one that is zero for only a few rows
    singles those out too.
    """
    evaluate, powers = TermEvaluator(terms), np.zeros((2, data.arms, len(terms)))
    for arm in range(data.arms):
        for block in _arm_blocks(data, arm, len(current.logit)):
            values = evaluate(data.columns.take(block, axis=1))
            squares = np.square(values - values.mean(axis=1, keepdims=True)) * current.information[block]
            powers[:, arm] += squares.sum(axis=1), np.einsum("ij,ij->i", squares, squares)
    factors = data.scopes[[term.scope for term in terms]].T
    treated = (powers * [factors**2, factors**4])[:, 1:].sum(axis=1)
    return np.any([second**2 <= MIN_EFFECT_ROWS * fourth for second, fourth in (powers[:, 0], treated)], axis=0)
