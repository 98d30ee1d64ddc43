"""The wide model's basis functions, the model that adds them up, and the proposals of new terms.

A term is a product of up to three ramps, and applies to some of the arms. The logit of arm a is

    z(x, a) = intercept + sum over the terms j that apply to a of coefficient_j * term_j(x)

So a term that applies to all arms is part of the baseline, and any other is part of an effect. The basis is like that
of MARS (Friedman 1991, "Multivariate adaptive regression splines"), but a ramp can level off at both ends.

There are far too many products of ramps to try them all, so each round has two sources of candidates. Screening
multiplies likely terms by every coarse ramp of every column, and keeps the products with the largest score test
against the current residuals. Mutation makes small random changes to likely terms, which also fine-tunes their knots.
"""

import bisect
import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from liftline.trainer.uplift.data import mix_members

MAX_RAMPS = 3  # in a term
BLOCK_ROWS = 2048  # few enough for their terms to stay in the processor's cache
BASELINE = 0  # the scope of a term that applies to all arms


class Ramp(NamedTuple):
    """`clip(x, low, high) - zero`: a line if it spans the column, a hinge if it reaches one end, a step if narrow."""

    column: int
    low: float
    high: float
    zero: float


class Term(NamedTuple):
    """A product of ramps, and the arms that it applies to. Without ramps it is a constant."""

    scope: int  # a row of `WideTrainingData.scopes`
    ramps: tuple[Ramp, ...] = ()
    scaled: bool = False  # whether it is multiplied by the last column

    @property
    def factors(self) -> tuple[Ramp, ...]:
        """The ramps, and for a scaled term also the last column."""
        return (*self.ramps, Ramp(-1, 0.0, np.inf, 0.0)) if self.scaled else self.ramps

    def times(self, ramp: Ramp) -> "Term":
        """Return this term multiplied by `ramp`."""
        return self._replace(ramps=tuple(sorted((*self.ramps, ramp))))

    def without(self, ramp: Ramp) -> "Term":
        """Return this term with `ramp` taken out."""
        return self._replace(ramps=tuple(other for other in self.ramps if other != ramp))


def arm_scopes(arms: int) -> np.ndarray:
    """Return the sets of arms that a term can apply to, as 0 or 1 by [scope, arm].

    They are all arms, then each treated arm alone, and then, if there are several, the treated arms together.
    """
    scopes = np.vstack([np.ones(arms), np.eye(arms)[1:], np.arange(arms) > 0]).astype(np.float32)
    return scopes if arms > 2 else scopes[:-1]


class TermEvaluator:
    """Computes the values of some terms, whatever their scopes. A ramp that they share is computed once."""

    def __init__(self, terms: Sequence[Term]) -> None:
        one = Ramp(0, 0.0, 0.0, -1.0)  # pads all terms to the same number of factors
        factors = [term.factors for term in terms]
        degree = max(1, *map(len, factors))
        padded = [(*of_term, *[one] * degree)[:degree] for of_term in factors]
        ramps = list(dict.fromkeys(itertools.chain(*zip(*padded, strict=True))))
        ramp_index = {ramp: index for index, ramp in enumerate(ramps)}
        self._starts_in_order = len({of_term[0] for of_term in padded}) == len(terms)
        self._factors = np.array([[ramp_index[ramp] for ramp in factors] for factors in padded]).T
        self._columns = np.array([ramp.column for ramp in ramps])
        self._low, self._high, self._zero = np.array(ramps, np.float32).T[1:, :, np.newaxis]

    def __call__(self, columns: Any) -> Any:
        """Turn inputs by [column, row] into values by [term, row], as an array or a tensor like the inputs."""
        library, gather = (np, operator.getitem) if isinstance(columns, np.ndarray) else (tf, tf.gather)
        inputs = gather(columns, self._columns % columns.shape[0])
        ramps = library.minimum(library.maximum(inputs, self._low), self._high) - self._zero
        values = ramps[: self._factors.shape[1]] if self._starts_in_order else gather(ramps, self._factors[0])
        for factor in self._factors[1:]:
            values = values * gather(ramps, factor)
        return values


class WideModel:
    """Terms with their coefficients, from one fit for each member of the ensemble and one to publish.

    Args:
        terms: The terms. Their scopes play no part, since the `kernels` say which outputs a term adds to.
        kernels: By [fit, term, output]. Fit k left out the folds of member k, and the last is the published one.
    """

    def __init__(self, terms: Sequence[Term], kernels: np.ndarray) -> None:
        published = np.union1d(0, np.flatnonzero(kernels[-1].any(axis=1)))
        self._evaluate_published = TermEvaluator([terms[index] for index in published])
        self._evaluate = TermEvaluator(terms)
        # By [..., output, term]. TensorFlow multiplies four times faster if it need not transpose the terms' values.
        self._published_kernel = kernels[-1, published].T.astype(np.float32)
        self._member_kernels = kernels[:-1].transpose(0, 2, 1).astype(np.float32)

    def __call__(self, columns: tf.Tensor, member_weights: tf.Tensor | None = None) -> tf.Tensor:
        """Turn inputs by [column, row] into outputs by [row, output].

        They come from the published fit or, given `out_of_fold_weights`, from the members' fits.
        """
        if member_weights is None:
            return tf.transpose(tf.matmul(self._published_kernel, self._evaluate_published(columns)))
        members, outputs, terms = self._member_kernels.shape
        joined = tf.matmul(self._member_kernels.reshape(-1, terms), self._evaluate(columns))
        by_row = tf.reshape(member_weights, [members, 1, -1])
        return tf.transpose(mix_members(tf.reshape(joined, [members, outputs, -1]), by_row))


FINE_QUANTILES = 512
COARSE_QUANTILES = 14
KNOT_SAMPLE_ROWS = 50_000

# How many of each a round draws or keeps.
PARENTS = 24
SCREENED_PRODUCTS = 40
SCREENED_LINES = 100
MUTATIONS = 150
MAX_SCREENED_COLUMNS, PROMISING_COLUMNS = 256, 64  # of more than the first, only so many are screened
RAMP_PENALTY = 6  # in squared standard errors, for each ramp of a parent in screening

# The prior.
EXPECTED_TERMS = (1.0, 0.4, 0.1)  # of one, two and three ramps, before any are found
LINE_ODDS = 30  # a line is this many times as likely as any one other ramp of its column
NO_EFFECT_ODDS = 0.1  # the factor on the odds of a varying effect, while no other term shows an effect
ADDITIVE_ODDS = (
    0.15  # the factor on those of a term that adds to the outcome: effects more often grow with the baseline
)

Inclusion = Mapping[Term, float]  # each term's posterior probability of being in the model


class Knots:
    """The quantiles of one column, at which its ramps may start and end.

    Attributes:
        spans: The (low, high) of the ramps that screening tries. The first is the line over the whole column.
        bins: Each row's bin between the coarse quantiles.
        binned_ramps: Each span's ramp at each bin's mean, by [span, bin].
    """

    def __init__(self, column: int, values: np.ndarray) -> None:
        sample = values[:KNOT_SAMPLE_ROWS]
        self._column = column
        self._quantiles = np.sort(sample)[np.linspace(0, len(sample) - 1, FINE_QUANTILES + 1).astype(int)]
        self._fine: list[float] = np.unique(self._quantiles).tolist()
        coarse = np.unique(self._quantiles[np.linspace(0, FINE_QUANTILES, COARSE_QUANTILES + 1).astype(int)]).tolist()
        steps = [(low, self._fine[bisect.bisect_right(self._fine, low)]) for low in coarse[:-1]]
        line = (coarse[0], coarse[-1])
        self.spans = [line, *sorted({*itertools.combinations(coarse, 2), *steps} - {line})]
        self.bins = np.zeros(len(values), np.uint8)
        for edge in coarse[:-1]:  # so few comparisons take a third of the time of a binary search
            self.bins += values > edge
        sample_bins = self.bins[:KNOT_SAMPLE_ROWS]
        counts = np.maximum(np.bincount(sample_bins, minlength=len(coarse)), 1)
        bin_means = np.bincount(sample_bins, sample, len(coarse)) / counts
        lows, highs = np.array(self.spans).T[..., np.newaxis]
        self.binned_ramps = np.clip(bin_means, lows, highs) - lows

    @property
    def bin_count(self) -> int:
        """The number of bins, which is 1 for a constant column."""
        return int(self.binned_ramps.shape[1])

    @property
    def line(self) -> Ramp:
        """The centred ramp over the whole column."""
        return self.ramps(*self.spans[0])[0]

    def is_line(self, ramp: Ramp) -> bool:
        """Return whether `ramp` spans the whole column."""
        return (ramp.low, ramp.high) == self.spans[0]

    def ramps(self, low: float, high: float) -> list[Ramp]:
        """Return a span's three ramps: zero on average, zero below it, and zero above it. In a product they differ."""
        zeros = np.minimum(np.maximum(self._quantiles, low), high).sum() / len(self._quantiles), low, high
        return [Ramp(self._column, float(low), float(high), float(zero)) for zero in zeros]

    def perturb(self, ramp: Ramp, rng: np.random.Generator) -> Ramp:
        """Return `ramp` with one knot or both moved at random, or narrowed to a step."""
        last, ends = len(self._fine) - 1, [bisect.bisect_left(self._fine, end) for end in (ramp.low, ramp.high)]
        distance = max(last * 10 ** rng.uniform(-2.5, -0.7), 1) * rng.standard_normal()
        start, end, middle = ends[0] + distance, ends[1] + distance, sum(ends) / 2 + distance
        moved = [(start, ends[1]), (ends[0], end), (start, end), (middle, middle + 1)][rng.integers(4)]
        low, high = sorted(min(max(round(place), 0), last) for place in moved)
        if low == high:
            return ramp
        same_zero = {ramp.low: 1, ramp.high: 2}.get(ramp.zero, 0)
        return self.ramps(self._fine[low], self._fine[high])[same_zero]


class TermProposer:
    """Proposes terms, and gives their prior odds.

    Args:
        columns: The inputs, by [column, row].
        applies: The factor by which each scope applies to each row's arm, by [scope, row].
        constants: The constant term of each scope, scaled or not. Every other term is one of these times ramps.
        column_weights: For each of the first columns, which may have ramps, how likely it is to matter.
        rng: The source of the random choices.
    """

    def __init__(
        self,
        columns: np.ndarray,
        applies: np.ndarray,
        constants: Sequence[Term],
        column_weights: np.ndarray,
        rng: np.random.Generator,
    ) -> None:
        all_knots = (Knots(column, values) for column, values in enumerate(columns[: len(column_weights)]))
        self.knots = {column: knots for column, knots in enumerate(all_knots) if knots.bin_count > 1}
        self._column_shares = column_weights / (column_weights[list(self.knots)].sum() or 1)
        self._columns = columns
        self._applies = applies
        self._constants = constants
        self._rng = rng

    def screen(self, inclusion: Inclusion, score: np.ndarray, information: np.ndarray) -> Iterator[Term]:
        """Yield the products of a likely term and a ramp that best fit the residuals.

        `score` and `information` are those of each of the first rows' logits under the current model.
        """
        if not self.knots:
            return
        parents = self._draw_parents(inclusion)
        products = self._parent_products(parents, score, information)
        knots = [self.knots[column] for column in self._promising_columns(products, len(score), inclusion)]
        statistics = list(map(_score_statistics, knots, _sum_by_bin(knots, products, len(score))))

        of_lines = np.array([by_span[0, : len(self._constants)] for by_span in statistics])
        for column, constant in _largest_cells(of_lines, SCREENED_LINES):
            yield self._constants[constant].times(knots[column].line)

        of_best_spans = np.array([by_span.max(axis=0) for by_span in statistics])
        penalties = [RAMP_PENALTY * len(parent.ramps) for parent in parents]
        for column, parent in _largest_cells(of_best_spans - penalties, SCREENED_PRODUCTS):
            ramps = knots[column].ramps(*knots[column].spans[statistics[column][:, parent].argmax()])
            yield from map(parents[parent].times, ramps[:1] if parent == 0 else ramps)
            yield Term(BASELINE, parents[parent].ramps).times(ramps[0])

    def mutate(self, inclusion: Inclusion) -> Iterator[Term]:
        """Yield neighbours of likely terms: with another scope, a ramp fewer, another zero, or moved knots."""
        mutable = {term: probability for term, probability in inclusion.items() if self._is_mutable(term)}
        for term in self._draw_terms(mutable, MUTATIONS):
            ramp, move = term.ramps[self._rng.integers(len(term.ramps))], self._rng.random()
            knots, rest = self.knots[ramp.column], term.without(ramp)
            if move < 0.2:
                yield self._with_random_scope(term)
            elif move < 0.3:
                yield rest
            elif move < 0.45:
                yield from map(rest.times, knots.ramps(ramp.low, ramp.high))
            else:
                yield rest.times(knots.perturb(ramp, self._rng))

    def prior_odds(self, terms: Sequence[Term], inclusion: Inclusion) -> np.ndarray:
        """Return the odds that each term is in the model.

        This is empirical Bayes: the odds are higher for the kinds of term, and the columns, that the model's other
        terms have been found to use. A term's own `inclusion` is left out of its odds.
        """
        terms_by_kind: dict[tuple[int, ...], float] = {}
        terms_by_column = np.zeros(len(self._columns))
        for term in filter(self._is_mutable, inclusion):
            terms_by_kind[self._kind(term)] = terms_by_kind.get(self._kind(term), 0) + inclusion[term]
            terms_by_column[[ramp.column for ramp in term.ramps]] += inclusion[term]
        columns_in_use = np.minimum(terms_by_column, 1).sum() + 1
        effect_terms = sum(probability for term, probability in inclusion.items() if term.scope != BASELINE)

        odds = np.ones(len(terms))
        for index, term in enumerate(terms):
            own = inclusion.get(term, 0)
            if self._is_mutable(term):
                odds[index] = EXPECTED_TERMS[len(term.ramps) - 1] + max(terms_by_kind.get(self._kind(term), 0) - own, 0)
                for number, ramp in enumerate(term.ramps, 1):
                    # Half of the prior is spread over all columns, and half over those in use.
                    use = min(max(terms_by_column[ramp.column] - own, 0), 1)
                    column_share = (self._column_shares[ramp.column] + use / columns_in_use) / 2
                    odds[index] *= number * column_share / (1 if self.knots[ramp.column].is_line(ramp) else LINE_ODDS)
            if term.scaled:
                odds[index] *= ADDITIVE_ODDS
            if term.scope != BASELINE:  # an effect that varies is unlikely until there is a sign of any effect at all
                factor = min(1, NO_EFFECT_ODDS + effect_terms - own) if term.ramps else 1
                odds[index] *= factor / (len(self._constants) - 1)
        return odds

    def _parent_products(
        self, parents: Sequence[Term], score: np.ndarray, information: np.ndarray
    ) -> Callable[[slice], np.ndarray]:
        """Return a function that gives, by [..., row], some rows' score of each parent and then the information."""
        applies = self._applies[:, : len(score)].copy()
        applies[1:] -= (applies[1:] @ information / information.sum())[:, np.newaxis]  # as if the baseline adapted
        evaluate, scopes = TermEvaluator(parents), [parent.scope for parent in parents]

        def products(block: slice) -> np.ndarray:
            values = evaluate(self._columns[:, block]) * applies[scopes, block]
            return np.vstack([values * score[block], values**2 * information[block]])

        return products

    def _promising_columns(self, products: Callable[[slice], np.ndarray], rows: int, inclusion: Inclusion) -> list[int]:
        """Return the columns to screen. Of very many, they are those in use and those that best fit as a line or a V.

        That is sure independence screening (Fan and Lv 2008), at a thirtieth of the cost of trying every ramp.
        """
        columns = list(self.knots)
        if len(columns) <= MAX_SCREENED_COLUMNS:
            return columns
        sample = self._columns[columns, :BLOCK_ROWS]
        centre = sample.mean(axis=1, keepdims=True)
        spread = np.abs(sample - centre).mean(axis=1, keepdims=True)

        def sum_block(block: slice) -> np.ndarray:
            line = self._columns[columns, block] - centre
            shapes, (score, information) = np.array([line, np.abs(line) - spread]), np.vsplit(products(block), 2)
            return np.array([shapes @ score.T, shapes**2 @ information.T])

        score, information = np.sum([sum_block(block) for block in _row_blocks(rows)], axis=0)
        best = np.argsort(-(score**2 / (information + 1e-30)).max(axis=(0, 2)), stable=True)[:PROMISING_COLUMNS]
        likely = (term for term in filter(self._is_mutable, inclusion) if inclusion[term] > 0.5)
        return sorted({*(columns[index] for index in best), *(ramp.column for term in likely for ramp in term.ramps)})

    def _with_random_scope(self, term: Term) -> Term:
        return self._constants[int(self._rng.integers(len(self._constants)))]._replace(ramps=term.ramps)

    def _kind(self, term: Term) -> tuple[int, ...]:
        """Return what terms must have in common to raise each other's prior odds."""
        has_only_lines = all(self.knots[ramp.column].is_line(ramp) for ramp in term.ramps)
        return term.scope != BASELINE, term.scaled, len(term.ramps), has_only_lines

    def _is_mutable(self, term: Term) -> bool:
        """Return whether the term has ramps, and all of them on searchable columns."""
        return bool(term.ramps) and all(ramp.column in self.knots for ramp in term.ramps)

    def _draw_parents(self, inclusion: Inclusion) -> list[Term]:
        """Return the terms to multiply in screening: the constants, then likely terms and parts of them."""
        weights: dict[Term, float] = {}
        for term in filter(self._is_mutable, inclusion):
            for parent in (term, self._with_random_scope(term), *map(term.without, term.ramps)):
                if 0 < len(parent.ramps) < MAX_RAMPS:
                    weight = inclusion[term] * (1 if parent.scope == term.scope else 0.3)
                    weights[parent] = weights.get(parent, 0) + weight
        return list(dict.fromkeys([*self._constants, *self._draw_terms(weights, PARENTS)]))

    def _draw_terms(self, weights: Mapping[Term, float], count: int) -> list[Term]:
        """Draw terms with replacement. Those of an effect matter most, so they get three times their weight."""
        terms = list(weights)
        if not terms:
            return []
        boosted = np.array([weights[term] * (1 if term.scope == BASELINE else 3) for term in terms])
        return [terms[index] for index in self._rng.choice(len(terms), count, p=boosted / boosted.sum())]


def _row_blocks(rows: int) -> list[slice]:
    return [slice(start, min(start + BLOCK_ROWS, rows)) for start in range(0, rows, BLOCK_ROWS)]


def _sum_by_bin(all_knots: Sequence[Knots], products: Callable[[slice], np.ndarray], rows: int) -> list[np.ndarray]:
    """Return for each column the sums of the first rows' `products`, by [bin, ...]."""
    bin_counts = [knots.bin_count for knots in all_knots]
    bin_numbers = np.concatenate([np.arange(count, dtype=np.uint8) for count in bin_counts])[:, np.newaxis]

    def sum_block(block: slice) -> np.ndarray:
        in_bin = np.repeat([knots.bins[block] for knots in all_knots], bin_counts, axis=0) == bin_numbers
        return np.asarray(in_bin.astype(np.float32) @ products(block).T, np.float64)

    return np.split(sum(map(sum_block, _row_blocks(rows)), np.zeros(())), np.cumsum(bin_counts[:-1], dtype=int))


def _score_statistics(knots: Knots, sums: np.ndarray) -> np.ndarray:
    """Return the score test of each ramp times each parent by [span, parent], with a penalty for all but the line."""
    score, information = np.hsplit(sums, 2)
    squares, totals = knots.binned_ramps**2 @ information, knots.binned_ramps @ information
    means = totals / (information.sum(axis=0) + 1e-30)
    centred_score = knots.binned_ramps @ score - means * score.sum(axis=0)
    statistics = centred_score**2 / (squares * 1.001 - means * totals + 1e-30)
    statistics[1:] -= np.log(LINE_ODDS)
    return np.asarray(statistics)


def _largest_cells(table: np.ndarray, count: int) -> list[tuple[int, int]]:
    """Return the row and column of the `count` largest cells, the largest first."""
    return [divmod(int(cell), table.shape[1]) for cell in np.argsort(-table, axis=None, kind="stable")[:count]]
