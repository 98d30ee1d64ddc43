"""Matrix factorisation with squared loss, by alternating least squares (ALS): WMF, Rel-MF, ExpoMF and more.

With the item factors fixed, each user's factors solve a small ridge regression, and the other way round. A sweep
solves the users and then the items. The models differ only in each pair's target and weight.

In the formulas, `y[u, i]` is 1 for a click and 0 otherwise, `s[u, i] = users[u] @ items[i]` is the score, sums are
over all pairs, and `penalty = |users|^2 + |items|^2`. Its weight is given in units of `noise_level`, so one default
serves any size of log.
"""

import dataclasses
import math
from collections.abc import Callable

import numpy as np
import tensorflow as tf
from scipy.sparse import csr_array

from liftline.errors import UsageError
from liftline.stats.ranking import csr
from liftline.stats.ranking.interactions import COUNT, IMPRESSIONS, Interactions
from liftline.trainer.checkpoints import Checkpoint
from liftline.trainer.recs import linalg
from liftline.trainer.recs.item_biases import relative_click_rates
from liftline.trainer.recs.linalg import (
    BLOCKS,
    INDICES,
    MATRIX,
    SCALAR,
    VECTOR,
    RowBlocks,
    row_scores,
    weighted_sum,
    with_padding_row,
)
from liftline.trainer.recs.model import DebiasedModel, Factors, RelevanceModel, copy_earlier_rows, noise_level

WMF_CG_STEPS, CG_STEPS = 2, 3  # of conjugate gradients, in each half sweep
MAX_PAIR_IMPRESSIONS = 3.0  # Showing an item to the same user again tells ever less.
MAX_EXPOMF_PAIRS = 20_000_000

HalfSweep = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]  # (one side's factors, the other's) -> the first, solved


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
        by_user, by_item = RowBlocks.from_matrix(clicks), RowBlocks.from_matrix(clicks.T.tocsr())
        ridge = self.ridge(clicks)
        return _alternate(
            self,
            lambda users, items: _solve_wmf(users, items, by_user, self.confidence, ridge),
            lambda items, users: _solve_wmf(items, users, by_item, self.confidence, ridge),
            clicks,
            start,
            seed,
        )


@tf.function(input_signature=[MATRIX, MATRIX, BLOCKS, SCALAR, SCALAR], autograph=False)
def _solve_wmf(
    own: tf.Tensor, fixed: tf.Tensor, blocks: RowBlocks, confidence: tf.Tensor, ridge: tf.Tensor
) -> tf.Tensor:
    """Improve each row `x` of `own` in `(F'F + ridge * I + (confidence - 1) * C'C) x = confidence * C'1`.

    `F` is `fixed`, and `C` holds its rows that this row clicked.
    """
    # Whitened by the Gram matrix, each row's system is the identity plus its few clicks: two steps suffice.
    root = tf.linalg.cholesky(linalg.ridge_gram(fixed, ridge))
    inverse = tf.cast(tf.linalg.inv(root), tf.float32)
    whitened = with_padding_row(tf.matmul(fixed, inverse, transpose_b=True))
    current = own @ tf.cast(root, tf.float32)
    extra_weight = confidence - 1

    def solve_block(rows: tf.Tensor, columns: tf.Tensor) -> tf.Tensor:
        clicked, solution = tf.gather(whitened, columns), tf.gather(current, rows)
        residual = weighted_sum(clicked, confidence - extra_weight * row_scores(clicked, solution)) - solution
        return linalg.conjugate_gradient(
            lambda direction: direction + weighted_sum(clicked, extra_weight * row_scores(clicked, direction)),
            solution,
            residual,
            WMF_CG_STEPS,
        )

    return blocks.map(solve_block) @ inverse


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
        by_user, by_item = _coordinates(clicks), _coordinates(clicks.T.tocsr())
        item_weights, one = tf.constant(weights[:, None]), tf.ones([1, 1])
        return _alternate(
            self,
            lambda users, items: _solve_rel_mf(users, items, *by_user, one, item_weights, ridge),
            lambda items, users: _solve_rel_mf(items, users, *by_item, item_weights, one, ridge),
            clicks,
            start,
            seed,
        )


def _coordinates(matrix: csr_array) -> tuple[tf.Tensor, tf.Tensor]:
    """Return the row and the column of each pair, sorted by row."""
    return tf.constant(csr.row_indices(matrix)), tf.constant(matrix.indices)


@tf.function(input_signature=[MATRIX, MATRIX, INDICES, INDICES, MATRIX, MATRIX, SCALAR], autograph=False)
def _solve_rel_mf(
    own: tf.Tensor,
    fixed: tf.Tensor,
    rows: tf.Tensor,
    columns: tf.Tensor,
    row_weights: tf.Tensor,
    column_weights: tf.Tensor,
    ridge: tf.Tensor,
) -> tf.Tensor:
    """Return `targets @ F @ inverse(F'F + ridge * I)`. All pairs weigh the same, so one Gram matrix serves all rows."""
    weighted, middle = fixed * column_weights, tf.size(rows) // 2
    # The op uses one core, so it runs as two halves side by side.
    sums = tf.add_n(
        [
            tf.sparse.segment_sum(weighted, columns[half], rows[half], num_segments=tf.shape(own)[0])
            for half in (slice(None, middle), slice(middle, None))
        ]
    )
    return row_weights * (sums @ tf.cast(tf.linalg.inv(linalg.ridge_gram(fixed, ridge)), tf.float32))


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
        by_user = tf.constant(clicks.astype(np.float32).toarray())
        by_item = tf.transpose(by_user)
        ridge = self.regularization * noise_level(clicks)
        exposure = tf.fill([1, n_items], self.exposure)

        def solve_users(users: tf.Tensor, items: tf.Tensor) -> tf.Tensor:
            return _solve_expomf(users, items, by_user, exposure, self.precision, ridge)[0]

        def solve_items(items: tf.Tensor, users: tf.Tensor) -> tf.Tensor:
            nonlocal exposure
            items, times_seen = _solve_expomf(items, users, by_item, tf.transpose(exposure), self.precision, ridge)
            exposure = (times_seen[None, :] + 1) / (n_users + 2)
            return items

        return _alternate(self, solve_users, solve_items, clicks, start, seed)


def exposure_posterior(clicked: tf.Tensor, scores: tf.Tensor, exposure: tf.Tensor, precision: tf.Tensor) -> tf.Tensor:
    """Return the posterior probability that each pair was seen, under ExpoMF.

    It is 1 for a click. Otherwise it is `mu * d / (mu * d + 1 - mu)`, where `d` is the normal density of 0 around
    the score.
    """
    log_odds = tf.math.log(exposure / (1 - exposure) * tf.sqrt(precision / (2 * math.pi)))
    return tf.maximum(clicked, tf.sigmoid(log_odds - precision / 2 * tf.square(scores)))


@tf.function(input_signature=[MATRIX, MATRIX, MATRIX, MATRIX, SCALAR, SCALAR], autograph=False)
def _solve_expomf(
    own: tf.Tensor,
    fixed: tf.Tensor,
    clicked: tf.Tensor,
    exposure: tf.Tensor,
    precision: tf.Tensor,
    ridge: tf.Tensor,
) -> tuple[tf.Tensor, tf.Tensor]:
    """Return the improved `own` factors, and the expected number of each row's pairs that were seen."""
    scores = tf.matmul(own, fixed, transpose_b=True)
    seen = exposure_posterior(clicked, scores, exposure, precision)
    solution = linalg.conjugate_gradient(
        lambda direction: (seen * tf.matmul(direction, fixed, transpose_b=True)) @ fixed + ridge * direction,
        own,
        (clicked - seen * scores) @ fixed - ridge * own,
        CG_STEPS,
    )
    return solution, tf.reduce_sum(seen, axis=1)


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
            blocks = RowBlocks.from_matrix(csr.from_pairs(rows, np.arange(shown.nnz), (n_rows, shown.nnz)))
            by_pair = [tf.constant(np.pad(array.astype(np.float32), (0, 1))) for array in (weights, weighted_targets)]
            column_of = tf.constant(np.pad(columns, (0, 1)), tf.int32)
            return lambda own, fixed: _solve_shown(own, fixed, blocks, column_of, *by_pair, ridge)

        n_users, n_items = log.shape
        return _alternate(self, half_sweep(user, item, n_users), half_sweep(item, user, n_items), shown, start, seed)


@tf.function(input_signature=[MATRIX, MATRIX, BLOCKS, INDICES, VECTOR, VECTOR, SCALAR], autograph=False)
def _solve_shown(
    own: tf.Tensor,
    fixed: tf.Tensor,
    blocks: RowBlocks,
    columns: tf.Tensor,
    weights: tf.Tensor,
    weighted_targets: tf.Tensor,
    ridge: tf.Tensor,
) -> tf.Tensor:
    """Improve each row `x` of `own` in `(S'WS + ridge * I) x = S'Wt`, where `S` has the `fixed` rows of its pairs."""

    def solve_block(rows: tf.Tensor, pairs: tf.Tensor) -> tf.Tensor:
        shown, weight = tf.gather(fixed, tf.gather(columns, pairs)), tf.gather(weights, pairs)

        def matvec(vectors: tf.Tensor) -> tf.Tensor:
            return weighted_sum(shown, weight * row_scores(shown, vectors)) + ridge * vectors

        solution = tf.gather(own, rows)
        residual = weighted_sum(shown, tf.gather(weighted_targets, pairs)) - matvec(solution)
        return linalg.conjugate_gradient(matvec, solution, residual, CG_STEPS)

    return blocks.map(solve_block)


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
    users, items = tf.constant(users), tf.constant(items)
    while left > 0:
        before = users.numpy(), items.numpy()
        users = solve_users(users, items)
        items = solve_items(items, users)
        users, items = linalg.balance(users, items)  # Alternating alone takes many sweeps to even out the sides.
        after = users.numpy(), items.numpy()
        left = 0 if linalg.relative_change(before, after) < model.tolerance else left - 1
        if checkpoint.is_due(finished=not left):
            checkpoint.save({"users": after[0], "items": after[1], "left": np.array(left)})
    return Factors.from_fit(users.numpy(), items.numpy(), clicks)
