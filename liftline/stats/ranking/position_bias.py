"""Position bias: how likely each position of a list is to be examined, estimated from a log of impressions.

The position-based model says that `P(click) = examination[position] * attractiveness`. Click rates by position do not
give `examination`, because a ranker puts attractive items on top. So positions are compared only within strata in
which attractiveness is taken to be constant: one user-item pair, or one item.
"""

import dataclasses
from typing import Self

import numpy as np
from scipy import special
from scipy.sparse import csr_array

from liftline.stats.common.intervals import ALPHA

MAX_POSITION = 1_000_000
EXACT_POSITIONS = 20  # deeper ones are binned, which bounds the size of the sums
BIN_STARTS = np.unique(np.r_[:EXACT_POSITIONS, np.geomspace(EXACT_POSITIONS, MAX_POSITION, 50).round()]).astype(int)
MIN_EXAMINATION = 0.02
MIN_REFERENCE_SHARE = 0.01  # of the impressions. A thinner position is too noisy to set the scale of all others
# The prior's standard deviations, in log examination for each unit of log rank: of the slope of a power law, and of
# the random walk around it.
SLOPE_SD, WALK_SD = 1.0, 0.4
MIN_EXPECTED_REPEATS = 5


@dataclasses.dataclass(frozen=True)
class PositionBias:
    """An examination curve.

    Attributes:
        positions: Rising, as the log numbers them. Each stands for those up to the next, too.
        examination: The probability that each is examined, relative to the most examined one.
        low: The lower ends of approximate 95% intervals.
        high: Their upper ends.
        average: The examination of the average impression, which stands in for a blank position.
    """

    positions: tuple[int, ...]
    examination: tuple[float, ...]
    low: tuple[float, ...]
    high: tuple[float, ...]
    average: float

    def by_bin(self) -> np.ndarray:
        """Return the examination of each of `position_bins`, with the average last, so that bin -1 finds it."""
        return np.append(np.array(self.examination)[_last_at_or_before(self.positions, BIN_STARTS)], self.average)


def position_bins(positions: np.ndarray) -> np.ndarray:
    """Return the index in `BIN_STARTS` of each position's bin, or -1 for NaN."""
    return np.where(np.isnan(positions), -1, _last_at_or_before(BIN_STARTS, positions)).astype(np.int8)


def _last_at_or_before(starts: np.ndarray | tuple[int, ...], positions: np.ndarray) -> np.ndarray:
    return np.maximum(np.searchsorted(starts, positions, "right") - 1, 0)


@dataclasses.dataclass(frozen=True)
class PositionComparisons:
    """The Mantel-Haenszel sums that compare positions within strata. Those of different strata add up.

    With `c` clicks and `n` impressions of stratum `s` in each bin of positions,

        wins[p, q] = sum over s of c[s, p] * n[s, q] / sum(n[s])

    Its expectation is `examination[p]` times a matrix that is symmetric, whatever the strata's attractiveness.

    Attributes:
        wins: As above.
        impressions: By bin.
        repeats: Over all ordered pairs of two impressions in one stratum: their number, those whose first was
            clicked, and those that were both clicked.
    """

    wins: np.ndarray
    impressions: np.ndarray
    repeats: np.ndarray

    @classmethod
    def from_counts(cls, strata: np.ndarray, bins: np.ndarray, impressions: np.ndarray, clicks: np.ndarray) -> Self:
        """Sum whole strata, numbered from 0. Several rows may count towards one stratum and bin."""
        shape = strata.max(initial=0) + 1, len(BIN_STARTS)
        shown, clicked = (csr_array((counts.astype(float), (strata, bins)), shape) for counts in (impressions, clicks))
        clicked = clicked.minimum(shown)  # a double click, or a click and a purchase, answer one impression
        n, c = shown.sum(axis=1), clicked.sum(axis=1)
        wins = (clicked.T @ (shown / np.maximum(n, 1)[:, np.newaxis])).toarray()
        return cls(wins, shown.sum(axis=0), np.array([n @ (n - 1), c @ (n - 1), c @ (c - 1)]))

    def __add__(self, other: Self) -> Self:
        return type(self)(self.wins + other.wins, self.impressions + other.impressions, self.repeats + other.repeats)

    def pooled(self, kept: np.ndarray) -> Self:
        """Return the sums for only the `kept` bins. Each takes in those that follow it, and the first all before."""
        pool = np.eye(len(kept))[_last_at_or_before(kept, np.arange(len(self.impressions)))]
        return type(self)(pool.T @ self.wins @ pool, self.impressions @ pool, self.repeats)

    @property
    def informative_clicks(self) -> float:
        """The clicks, each counted by the share of its stratum's impressions that were in other positions."""
        return float(self.wins.sum() - self.wins.trace())

    @property
    def clicks_recur(self) -> bool:
        """Whether a stratum is clicked twice at least half as often as independent clicks would be.

        It is not if a click ends a pair's impressions, or the user's interest. Clicks then fall on the pair's last
        positions whatever their examination, and a comparison within pairs is biased.
        """
        all_pairs, first_clicked, both_clicked = self.repeats
        expected = first_clicked**2 / max(all_pairs, 1)
        return bool(expected >= MIN_EXPECTED_REPEATS and both_clicked >= expected / 2)


def estimate_position_bias(comparisons: PositionComparisons, positions: np.ndarray) -> PositionBias:
    """Estimate the examination curve of the position-based model.

    The estimand is `P(examined | position) / max P(examined | position)`. With `b` its logarithm, the estimate
    maximises the Bradley-Terry pseudo-likelihood

        2 * sum over p, q of wins[p, q] * log(sigmoid(b[p] - b[q]))

    plus the log of a Gaussian prior: a random walk around a power law in the rank. The score has mean zero at the
    truth. The factor 2 gives it the information of a Poisson model when positions are examined alike, so the prior
    matters only where clicks are few, and its curvature gives the intervals.

    Args:
        comparisons: Pooled to the `positions`.
        positions: At least two, rising.

    References:
        Mantel and Haenszel (1959), "Statistical aspects of the analysis of data from retrospective studies of
        disease", JNCI.
        Agarwal et al. (2019), "Estimating position bias without intrusive interventions", WSDM.
    """
    # Rounding makes the result independent of the order in which the sums were added.
    wins = 2 * comparisons.wins.astype(np.float32).astype(float) * (1 - np.eye(len(positions)))
    log_examination, covariance = _posterior(wins, np.diff(np.log(positions - positions[0] + 1)))

    shares = comparisons.impressions / comparisons.impressions.sum()
    references = np.flatnonzero(shares >= min(MIN_REFERENCE_SHARE, shares.max()))
    log_ratios = np.subtract.outer(log_examination, log_examination)[:, references]
    variances = (np.add.outer(covariance.diagonal(), covariance.diagonal()) - 2 * covariance)[:, references]
    margins = special.ndtri(1 - ALPHA / 2) * np.sqrt(np.maximum(variances, 0))
    # The ratio to the most examined position is the least of the ratios to all, and so are its bounds.
    examination, low, high = (
        tuple(np.exp((log_ratios + shift).min(axis=1)).clip(MIN_EXAMINATION, 1).round(4).tolist())
        for shift in (0, -margins, margins)
    )
    return PositionBias(tuple(positions.tolist()), examination, low, high, round(float(shares @ examination), 4))


def _posterior(wins: np.ndarray, log_rank_steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mode and Laplace's covariance of the log examination, which is 0 in the first position."""
    from scipy import optimize  # slow to load, and every model's card needs this module

    prior = np.linalg.inv(WALK_SD**2 * np.diag(log_rank_steps) + SLOPE_SD**2 * np.outer(log_rank_steps, log_rank_steps))
    cumulate = np.tri(len(wins), len(wins) - 1, k=-1)  # the parameters are the steps from one position to the next

    def differences(steps: np.ndarray) -> np.ndarray:
        return np.subtract.outer(cumulate @ steps, cumulate @ steps)

    def loss_and_gradient(steps: np.ndarray) -> tuple[float, np.ndarray]:
        loss = steps @ prior @ steps / 2 - (wins * special.log_expit(differences(steps))).sum()
        residuals = wins * special.expit(-differences(steps))
        return loss, prior @ steps - (residuals.sum(axis=1) - residuals.sum(axis=0)) @ cumulate

    def hessian(steps: np.ndarray) -> np.ndarray:
        information = (wins + wins.T) * special.expit(differences(steps)) * special.expit(-differences(steps))
        return np.asarray(prior + cumulate.T @ (np.diag(information.sum(axis=1)) - information) @ cumulate)

    mode = optimize.minimize(loss_and_gradient, np.zeros(len(prior)), method="trust-exact", jac=True, hess=hessian).x
    return cumulate @ mode, cumulate @ np.linalg.solve(hessian(mode), cumulate.T)
