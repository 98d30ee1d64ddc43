"""Matrix factorisation with squared loss, by alternating least squares (ALS): WMF, Rel-MF, ExpoMF and more.

With the item factors fixed, each user's factors solve a small ridge regression, and the other way round. A sweep
solves the users and then the items. The models differ only in each pair's target and weight.

In the formulas, `y[u, i]` is 1 for a click and 0 otherwise, `s[u, i] = users[u] @ items[i]` is the score, sums are
over all pairs, and `penalty = |users|^2 + |items|^2`. Its weight is given in units of `noise_level`, so one default
serves any size of log.

The clicks are read block by block, so only the factors must fit in memory. This module loads no TensorFlow, unless
WMF has enough work for a GPU.
"""

import dataclasses
import math
from collections.abc import Callable

import numpy as np
from scipy.sparse import csr_array

from liftline import threads
from liftline.errors import UsageError
from liftline.stats.ranking import csr, spool
from liftline.stats.ranking.backend import Array, Backend
from liftline.stats.ranking.interactions import COUNT, IMPRESSIONS, Interactions, transpose
from liftline.trainer.checkpoints import Checkpoint
from liftline.trainer.recs import gpu, linalg
from liftline.trainer.recs.blocks import PaddedBlocks, row_scores, weighted_sum
from liftline.trainer.recs.cpu import in_parallel, one_blas_thread
from liftline.trainer.recs.item_biases import relative_click_rates
from liftline.trainer.recs.model import DebiasedModel, Factors, RelevanceModel, copy_earlier_rows, noise_level

WMF_CG_STEPS, CG_STEPS = 2, 3  # of conjugate gradients, in each half sweep
MAX_PAIR_IMPRESSIONS = 3.0  # Showing an item to the same user again tells ever less.
MAX_EXPOMF_PAIRS = 20_000_000
GPU_BLOCK_SCALE = 64  # A GPU pays for each call, however small.

# From one side's factors, which it may overwrite, and the other's, to the first side's solved.
HalfSweep = Callable[[np.ndarray, np.ndarray], np.ndarray]


@dataclasses.dataclass(frozen=True)
class WMF(RelevanceModel):
    """Weighted matrix factorisation, also known as implicit ALS. It predicts clicks, with no regard to exposure.

        minimise  sum c[u, i] * (y[u, i] - s[u, i])^2 + ridge * penalty

    where `c` is `confidence` for a click and 1 for any other pair.

    Attributes:
        factors: The length of each user's and item's vector.
        confidence: The weight of a click.
        regularization: The ridge, in units of `confidence * noise_level`.
        sweeps: The most sweeps to take.
        tolerance: Stop once a sweep changes the scores by less than this share of their norm.

    References:
        Hu, Koren and Volinsky (2008), "Collaborative filtering for implicit feedback datasets", ICDM.
    """

    name = "wmf"
    can_truncate = True
    factors: int = 64
    confidence: float = 6.0
    regularization: float = 0.6
    sweeps: int = 15
    tolerance: float = 0.15

    def ridge(self, clicks: csr_array) -> float:
        """Return the weight of the penalty for this log."""
        return self.regularization * self.confidence * noise_level(clicks)

    def fit(
        self, log: Interactions, *, propensities: np.ndarray | None = None, start: Factors | None = None, seed: int = 0
    ) -> Factors:
        """Fit by ALS with conjugate gradients, ignoring `propensities`. See `RelevanceModel.fit`."""
        clicks = log.clicks
        backend = gpu.choose_backend(gpu.suits_als(clicks.nnz, self.factors), self.factor_bytes(log))
        scale = GPU_BLOCK_SCALE if backend.on_gpu else int(np.clip(64 // self.factors, 1, 4))
        by_user, by_item = threads.map_ahead(
            lambda by_item: PaddedBlocks.from_matrix(transpose(clicks) if by_item else clicks, scale), (False, True), 2
        )
        ridge = self.ridge(clicks)
        return _alternate(
            self,
            lambda users, items: _solve_wmf(users, items, by_user, self.confidence, ridge, backend),
            lambda items, users: _solve_wmf(items, users, by_item, self.confidence, ridge, backend),
            clicks,
            start,
            seed,
        )


def _solve_wmf(
    own: np.ndarray, fixed: np.ndarray, blocks: PaddedBlocks, confidence: float, ridge: float, backend: Backend
) -> np.ndarray:
    """Improve each row `x` of `own` in `(F'F + ridge * I + (confidence - 1) * C'C) x = confidence * C'1`.

    `F` is `fixed`, and `C` holds its rows that this row clicked.
    """
    # Whitened by the Gram matrix, each row's system is the identity plus its few clicks: two steps suffice.
    cholesky = np.linalg.cholesky(linalg.ridge_gram(fixed, ridge))
    root, inverse = cholesky.astype(np.float32), np.linalg.inv(cholesky).astype(np.float32)
    padded = np.zeros((len(fixed) + 1, fixed.shape[1]), np.float32)
    linalg.transform(fixed, inverse.T, out=padded[:-1])
    whitened, extra_weight = backend.put(padded), confidence - 1

    def solve_block(rows: np.ndarray, columns: np.ndarray) -> Array:
        clicked, solution = backend.take(whitened, columns), backend.put(rows) @ root
        residual = weighted_sum(clicked, confidence - extra_weight * row_scores(clicked, solution)) - solution
        solution = linalg.conjugate_gradient(
            lambda direction: direction + weighted_sum(clicked, extra_weight * row_scores(clicked, direction)),
            solution,
            residual,
            WMF_CG_STEPS,
        )
        return solution @ inverse

    return blocks.update(own, solve_block)


@dataclasses.dataclass(frozen=True)
class RelMF(DebiasedModel):
    """Relevance matrix factorisation with squared loss. Its scores estimate relevance rather than clicks.

        minimise  sum (y[u, i] / theta[i] - s[u, i])^2 + ridge * penalty

    where `theta` is the item's propensity. If `P(click) = theta * P(relevant)`, this inverse propensity scoring
    (IPS) loss has the expectation of the squared loss on true relevance, plus a constant. That holds for `clip=0`;
    a higher floor trades bias for variance.

    Attributes:
        eta: The exponent that turns relative popularity into a propensity.
        clip: The floor of the propensities.
        factors: The length of each user's and item's vector.
        regularization: The ridge, in units of the `noise_level` of the weighted clicks.
        sweeps: The most sweeps to take.
        tolerance: Stop once a sweep changes the scores by less than this share of their norm.

    References:
        Saito et al. (2020), "Unbiased recommender learning from missing-not-at-random implicit feedback", WSDM.
    """

    name = "rel-mf"
    can_truncate = True
    factors: int = 64
    regularization: float = 0.95
    sweeps: int = 15
    tolerance: float = 0.05

    def fit(
        self, log: Interactions, *, propensities: np.ndarray | None = None, start: Factors | None = None, seed: int = 0
    ) -> Factors:
        """Fit by exact ALS. See `RelevanceModel.fit`."""
        clicks = log.clicks
        weights = 1 / self.clipped_propensities(clicks, propensities)
        ridge = self.regularization * noise_level(clicks, weights)
        by_item, item_weights = transpose(clicks), weights[:, None]
        return _alternate(
            self,
            lambda users, items: _solve_rel_mf(users, items, clicks, item_weights, ridge),
            lambda items, users: item_weights * _solve_rel_mf(items, users, by_item, None, ridge),
            clicks,
            start,
            seed,
        )


def _solve_rel_mf(
    own: np.ndarray, fixed: np.ndarray, clicks: csr_array, column_weights: np.ndarray | None, ridge: float
) -> np.ndarray:
    """Return `targets @ F @ inverse(F'F + ridge * I)`. All pairs weigh the same, so one Gram matrix serves all rows."""
    weighted = fixed if column_weights is None else fixed * column_weights
    inverse = np.linalg.inv(linalg.ridge_gram(fixed, ridge)).astype(np.float32)

    def solve_rows(rows: slice) -> None:
        own[rows] = clicks[rows] @ weighted @ inverse
        spool.release(clicks.indices, clicks.data)

    in_parallel(solve_rows, csr.row_ranges(clicks.indptr))
    return own


@dataclasses.dataclass(frozen=True)
class ExpoMF(RelevanceModel):
    """Exposure matrix factorisation, which learns each item's exposure `mu` by expectation-maximisation.

    A pair is seen with probability `mu[i]`. If it is, `y[u, i]` is normal around its score, and otherwise it is 0.

        E step:  p[u, i] = P(seen | y[u, i]), from `exposure_posterior`
        M step:  minimise  sum p[u, i] * (y[u, i] - s[u, i])^2 + ridge * penalty
                 mu[i] = (sum_u p[u, i] + 1) / (the number of users + 2)

    Every sweep touches every pair, so it suits only small logs.

    Attributes:
        factors: The length of each user's and item's vector.
        exposure: Every item's `mu` at the start.
        precision: The inverse variance of `y` around its score, once the item is seen.
        regularization: The ridge, in units of `noise_level`.
        sweeps: The most sweeps to take.
        tolerance: Stop once a sweep changes the scores by less than this share of their norm.

    References:
        Liang, Charlin, McInerney and Blei (2016), "Modeling user exposure in recommendation", WWW.
    """

    name = "expomf"
    factors: int = 32
    exposure: float = 0.1
    precision: float = 1.0
    regularization: float = 0.5
    sweeps: int = 10
    tolerance: float = 0.05

    @property
    def is_debiased(self) -> bool:
        """Always true, since it learns exposure."""
        return True

    def fit(
        self, log: Interactions, *, propensities: np.ndarray | None = None, start: Factors | None = None, seed: int = 0
    ) -> Factors:
        """Fit by ALS with an E step before each half sweep, ignoring `propensities`. See `RelevanceModel.fit`."""
        clicks = log.clicks
        if (pairs := math.prod(clicks.shape)) > MAX_EXPOMF_PAIRS:
            raise UsageError(
                f"Cannot fit expomf: it touches every user-item pair, and this log has {pairs:,}, past its limit of "
                f"{MAX_EXPOMF_PAIRS:,}. Use the model wmf, rel-mf or auto."
            )
        n_users, n_items = clicks.shape
        clicked = clicks.astype(np.float32).toarray()
        ridge = self.regularization * noise_level(clicks)
        exposure = np.full((1, n_items), self.exposure, np.float32)

        def solve_users(users: np.ndarray, items: np.ndarray) -> np.ndarray:
            return _solve_expomf(users, items, clicked, exposure, self.precision, ridge)[0]

        def solve_items(items: np.ndarray, users: np.ndarray) -> np.ndarray:
            nonlocal exposure
            items, times_seen = _solve_expomf(items, users, clicked.T, exposure.T, self.precision, ridge)
            exposure = (times_seen[None, :] + 1) / (n_users + 2)
            return items

        return _alternate(self, solve_users, solve_items, clicks, start, seed)


def exposure_posterior(clicked: np.ndarray, scores: np.ndarray, exposure: np.ndarray, precision: float) -> np.ndarray:
    """Return the posterior probability that each pair was seen, under ExpoMF.

    It is 1 for a click. Otherwise it is `mu * d / (mu * d + 1 - mu)`, where `d` is the normal density of 0 around
    the score.
    """
    seen_and_ignored = exposure * math.sqrt(precision / (2 * math.pi)) * np.exp(-precision / 2 * np.square(scores))
    return np.asarray(np.maximum(clicked, seen_and_ignored / (seen_and_ignored + (1 - exposure))))


def _solve_expomf(
    own: np.ndarray,
    fixed: np.ndarray,
    clicked: np.ndarray,
    exposure: np.ndarray,
    precision: float,
    ridge: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the improved `own` factors, and the expected number of each row's pairs that were seen."""
    scores = own @ fixed.T
    seen = exposure_posterior(clicked, scores, exposure, precision)
    solution = linalg.conjugate_gradient(
        lambda direction: (seen * (direction @ fixed.T)) @ fixed + ridge * direction,
        own,
        (clicked - seen * scores) @ fixed - ridge * own,
        CG_STEPS,
    )
    return solution, seen.sum(axis=1)


@dataclasses.dataclass(frozen=True)
class ImpressionMF(RelevanceModel):
    """Matrix factorisation of the pairs that were shown. It needs no guess at exposure, and learns from non-clicks.

        minimise  sum_shown n[u, i] * (clicks[u, i] / impressions[u, i] - rate[u, i] - s[u, i])^2 + ridge * penalty

    where `n` is the pair's impressions, up to 3, and `rate` is what `relative_click_rates` expects of the user and the
    item. So the scores hold only personal taste. An impression counts by the probability that its position is
    examined. Under the position-based model the ratio is then unbiased for the pair's attractiveness, and a non-click
    far down a page weighs little.

    Attributes:
        factors: The length of each user's and item's vector.
        regularization: The ridge, in units of the `noise_level` of the residuals.
        sweeps: The most sweeps to take.
        tolerance: Stop once a sweep changes the scores by less than this share of their norm.

    References:
        Joachims, Swaminathan and Schnabel (2017), "Unbiased learning-to-rank with biased feedback", WSDM.
    """

    name = "impression-mf"
    pair_bytes = 60
    factors: int = 16
    regularization: float = 1.1
    sweeps: int = 15
    tolerance: float = 0.05

    def fit(
        self, log: Interactions, *, propensities: np.ndarray | None = None, start: Factors | None = None, seed: int = 0
    ) -> Factors:
        """Fit by ALS with conjugate gradients, ignoring `propensities`. See `RelevanceModel.fit`."""
        shown, impressions = log.pairs, log.columns[IMPRESSIONS]
        user_rates, item_factors = relative_click_rates(log)
        user, item, weights = csr.row_indices(shown), shown.indices, np.minimum(impressions, MAX_PAIR_IMPRESSIONS)
        weighted_targets = weights * (log.columns[COUNT] / impressions - user_rates[user] * item_factors[item])
        ridge = self.regularization * noise_level(shown, np.sqrt(np.mean(np.square(weighted_targets))))

        def half_sweep(rows: np.ndarray, columns: np.ndarray, n_rows: int) -> HalfSweep:
            # The blocks hold the pairs' numbers, by which each pair's column, weight and target are looked up.
            blocks = PaddedBlocks.from_matrix(csr.from_pairs(rows, np.arange(shown.nnz), (n_rows, shown.nnz)))
            weight_of, target_of = (np.pad(array.astype(np.float32), (0, 1)) for array in (weights, weighted_targets))
            column_of = np.pad(columns, (0, 1))
            return lambda own, fixed: _solve_shown(own, fixed, blocks, column_of, weight_of, target_of, ridge)

        n_users, n_items = log.shape
        return _alternate(self, half_sweep(user, item, n_users), half_sweep(item, user, n_items), shown, start, seed)


def _solve_shown(
    own: np.ndarray,
    fixed: np.ndarray,
    blocks: PaddedBlocks,
    columns: np.ndarray,
    weights: np.ndarray,
    weighted_targets: np.ndarray,
    ridge: float,
) -> np.ndarray:
    """Improve each row `x` of `own` in `(S'WS + ridge * I) x = S'Wt`, where `S` has the `fixed` rows of its pairs."""

    def solve_block(solution: np.ndarray, pairs: np.ndarray) -> np.ndarray:
        shown, weight = fixed.take(columns[pairs], axis=0), weights[pairs]

        def matvec(vectors: np.ndarray) -> np.ndarray:
            return weighted_sum(shown, weight * row_scores(shown, vectors)) + ridge * vectors

        residual = weighted_sum(shown, weighted_targets[pairs]) - matvec(solution)
        return np.asarray(linalg.conjugate_gradient(matvec, solution, residual, CG_STEPS))

    return blocks.update(own, solve_block)


def _initial_factors(
    clicks: csr_array, factors: int, start: Factors | None, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the user and item factors from which ALS begins: random ones, or those of an earlier fit."""
    n_users, n_items = clicks.shape
    users = np.zeros((n_users, factors), np.float32)
    items = np.random.default_rng(seed).standard_normal((n_items, factors), np.float32)
    # The leading singular vectors grow with the root of popularity, so a start that does is nearer to them.
    items *= np.sqrt((csr.column_counts(clicks)[:, None] + 1) / (clicks.nnz + n_items), dtype=np.float32)
    if start is not None:
        # The little noise that is kept lets a factor that had shrunk to nothing grow again.
        items = copy_earlier_rows(np.zeros_like(items), start.items) + 0.01 * items
        users = copy_earlier_rows(users, start.users)
    return users, items


def _alternate(
    model: WMF | RelMF | ExpoMF | ImpressionMF,
    solve_users: HalfSweep,
    solve_items: HalfSweep,
    clicks: csr_array,
    start: Factors | None,
    seed: int,
) -> Factors:
    """Solve the users and the items in turn, until the model's `tolerance` or its cap on `sweeps` is reached.

    It continues from a checkpoint if there is one.
    """
    users, items = _initial_factors(clicks, model.factors, start, seed)
    checkpoint, left = Checkpoint(), model.sweeps
    if saved := checkpoint.load():
        users, items, left = saved["users"], saved["items"], int(saved["left"])
    while left > 0:
        before = linalg.compared_users(users), items.copy()
        with one_blas_thread():
            users = solve_users(users, items)
            items = solve_items(items, users)
            linalg.balance(users, items)  # Alternating alone takes many sweeps to even out the sides.
            left = 0 if linalg.relative_change(before, (users, items)) < model.tolerance else left - 1
        if checkpoint.is_due(finished=not left):
            checkpoint.save({"users": users, "items": items, "left": np.array(left)})
    return Factors.from_fit(users, items, clicks)
