"""Each arm's mean outcome and average treatment effect (ATE), with cluster-robust intervals.

The estimand is ATE = E[Y(arm) - Y(control)], over the population for which the rows stand. One estimator serves every
design. With w the row's sampling weight, e its propensity and m_a a model's prediction of its outcome in arm a:

    ATE       = sum_s N_s / N * (mean_s(arm) - mean_s(control)), over the strata s that have both arms
    mean_s(a) = sum(w * m_a) / sum(w)  +  sum_a(w / e * (y - m_a)) / sum_a(w / e)

where `sum` runs over all rows of the stratum, `sum_a` over those in arm a, and N_s is the weight of its rows in the
two arms. The designs are special cases:

| design                | given                     | the estimator becomes                                      |
|-----------------------|---------------------------|------------------------------------------------------------|
| completely randomised | one stratum, e = 1, m = 0 | the difference in means                                    |
| stratified, or paired | e = 1, m = 0              | the stratified difference in means (Imbens and Rubin 2015) |
| logged propensities   | m = 0                     | normalised inverse propensity weighting, IPW (Hájek 1971)  |
| regression-adjusted   | cross-fitted m            | augmented IPW, AIPW (Robins, Rotnitzky and Zhao 1994)      |
| observational         | cross-fitted m and e      | cross-fitted AIPW (Chernozhukov et al. 2018)               |

The other estimands of an observational study change only the two weights (see `observational`).

It needs only the `CellSums`. `_StratifiedMeans` has the variance, and `EffectEstimator` picks the interval.

A cross-fitted model learns little about a level that has only a few rows, such as a small store, and AIPW takes what
it leaves for an effect. `fixed_effects_shift` compares the arms within each level, which has no such bias.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence

import numpy as np
from scipy.special import ndtri

from liftline.stats.common.intervals import (
    JACKKNIFE_BUCKETS,
    Estimate,
    Metric,
    OutcomeSkew,
    SampleMean,
    fieller_interval,
    jackknife_replicates,
    newcombe_interval,
    safe_divide,
    skew_corrected_interval,
    welch_degrees,
    wilson_interval,
)
from liftline.stats.common.moments import Moments

POWER = 0.8  # at which the minimum detectable effect is stated
_NO_VARIANCE = np.array([np.nan]), 0.0  # the influences and the degrees of freedom of an estimate without an interval


def ipw_weights(sampling_weight: np.ndarray | None, propensity: np.ndarray | None) -> np.ndarray | None:
    """Return each row's sampling weight over its propensity. None stands for all ones, and saves the work."""
    if propensity is None:
        return sampling_weight
    return (1 if sampling_weight is None else sampling_weight) / propensity


@dataclasses.dataclass(frozen=True)
class OutcomeSums:
    """The sums from which weighted mean outcomes follow, by cell, in arrays of one shape.

    Attributes:
        rows: The number of rows.
        mass: The sum of their sampling weights, which is the size of the population that they stand for.
        weight: The sum of their `ipw_weights`.
        total: The sum of their outcomes, each times its IPW weight.
    """

    rows: np.ndarray
    mass: np.ndarray
    weight: np.ndarray
    total: np.ndarray

    @classmethod
    def from_rows(
        cls,
        cell: np.ndarray,
        outcome: np.ndarray,
        sampling_weight: np.ndarray | None = None,
        ipw_weight: np.ndarray | None = None,
        cells: int = JACKKNIFE_BUCKETS,
    ) -> "OutcomeSums":
        """Sum the rows into so many `cells`, given the number of each row's `cell`.

        Without sampling weights they are all 1, and without IPW weights those are the sampling weights.
        """
        ipw_weight = sampling_weight if ipw_weight is None else ipw_weight
        rows = np.bincount(cell, minlength=cells)
        mass = rows if sampling_weight is None else np.bincount(cell, sampling_weight, cells)
        if ipw_weight is None:
            return cls(rows, mass, rows, np.bincount(cell, outcome, cells))
        return cls(rows, mass, np.bincount(cell, ipw_weight, cells), np.bincount(cell, outcome * ipw_weight, cells))

    def __add__(self, other: "OutcomeSums") -> "OutcomeSums":
        return OutcomeSums(*(mine + theirs for mine, theirs in zip(self.arrays, other.arrays, strict=True)))

    @property
    def arrays(self) -> tuple[np.ndarray, ...]:
        """The four arrays, in the order of the fields."""
        return self.rows, self.mass, self.weight, self.total

    def replicate_means(self, used: np.ndarray) -> np.ndarray:
        """Return the weighted mean outcome of each jackknife replicate, if the cells are jackknife buckets."""
        return safe_divide(jackknife_replicates(self.total, used), jackknife_replicates(self.weight, used))


@dataclasses.dataclass(frozen=True)
class CellSums:
    """A trial's sums, with an entry for each cell that has rows. A cell is one cluster in one stratum and arm.

    A cluster is a randomised unit or, in a large trial, a hash bucket of such units.

    Attributes:
        stratum: The cell's stratum, numbered from 0.
        arm: Its arm. The control is 0.
        cluster: Its cluster, numbered from 0.
        bucket: The cluster's jackknife bucket.
        rows: As in `OutcomeSums`.
        mass: As in `OutcomeSums`.
        weight: As in `OutcomeSums`.
        total: As in `OutcomeSums`. With predictions it sums the residuals rather than the outcomes.
        squares: The sum of the squared IPW weights.
        predicted: By [cell, arm], the sum of the predicted outcomes times the sampling weights. Zero without a model.
    """

    stratum: np.ndarray
    arm: np.ndarray
    cluster: np.ndarray
    bucket: np.ndarray
    rows: np.ndarray
    mass: np.ndarray
    weight: np.ndarray
    total: np.ndarray
    squares: np.ndarray
    predicted: np.ndarray

    def __getitem__(self, entries: np.ndarray) -> "CellSums":
        return CellSums(**{name: column[entries] for name, column in vars(self).items()})

    @property
    def arm_count(self) -> int:
        """The number of arms, with the control."""
        return int(self.predicted.shape[1])

    def sum_by_stratum_and_arm(self, column: np.ndarray | None, strata: int) -> np.ndarray:
        """Return the sums of a value per cell, by [stratum, arm]."""
        arms = self.arm_count
        return np.bincount(self.stratum * arms + self.arm, column, strata * arms).reshape(strata, arms)

    def cluster_counts(self, strata: int) -> np.ndarray:
        """Return the number of clusters, by [stratum, arm]."""
        return self.sum_by_stratum_and_arm(None, strata)


@dataclasses.dataclass(frozen=True)
class VarianceDesign:
    """How a trial's strata and weights bear on its variance.

    Attributes:
        blocks: For each stratum, whether it counts as one observation, as a matched pair does.
        nested: Whether each cluster lies in one stratum.
        thinning: The typical row's sampling weight over that of the rows with large outcomes, and at least 1.
    """

    blocks: np.ndarray
    nested: bool
    thinning: float


@dataclasses.dataclass(frozen=True)
class Contrast:
    """One arm's mean outcome against that of another, which is usually the control.

    Attributes:
        effect: The first mean minus the second, with its corrected interval.
        mean: The first mean, with its corrected interval.
        reference: The second mean in the strata that have both arms, with its plain interval.
        error: The effect's plain standard error.
        correlation: That of the effect with the `reference`.
        influence: What each stratum, as a block, and then each cluster adds to the effect's error. It gives the
            correlation with other contrasts of the same cells.
    """

    effect: Estimate
    mean: Estimate
    reference: Estimate
    error: float
    correlation: float
    influence: np.ndarray

    @property
    def relative_lift(self) -> Estimate:
        """The effect as a share of the reference mean. It is not estimable unless that is clearly above zero."""
        return fieller_interval(self.effect, self.reference, self.correlation)


@dataclasses.dataclass(frozen=True)
class EffectEstimator:
    """Compares the arms of a trial, or of some of its rows.

    Plain rates get Wilson's and Newcombe's intervals, and everything else the correction for skewness.

    Attributes:
        cells: The rows' sums.
        design: How their strata and weights bear on the variance.
        outcome: The moments of what `cells.total` sums: the outcome, or a model's residuals.
        frequencies: By arm, as in `OutcomeSkew`.
        binary: Whether the outcome itself is 0 or 1.
        shifts: By arm, any `fixed_effects_shift` of its effect.
    """

    cells: CellSums
    design: VarianceDesign
    outcome: Moments
    frequencies: np.ndarray
    binary: bool
    shifts: Mapping[int, Estimate] = dataclasses.field(default_factory=dict)

    def control_mean(self) -> Estimate:
        """Estimate the control's mean outcome."""
        return self._corrected_mean(self._stratified_means(0, 0).mean(0), self._skew(0, 0))

    def can_compare(self, arm: int, reference: int = 0) -> bool:
        """Return whether some stratum has both arms."""
        return bool(self._present[:, [arm, reference]].all(axis=1).any())

    def compare(self, arm: int, reference: int = 0) -> Contrast:
        """Estimate an arm's ATE against the `reference` arm, in the strata that have both."""
        means, skew = self._stratified_means(arm, reference), self._skew(arm, reference)
        own, other, (difference, influence) = means.mean(arm), means.mean(reference), means.difference(arm, reference)
        if self._is_rate:
            effect = newcombe_interval(difference, own, other)
        else:
            pooled = dataclasses.replace(skew, deviation=_pooled_deviation(difference, own, other))
            effect = skew_corrected_interval(difference, pooled, own.effective_rows, other.effective_rows)
        effect, error = effect.clipped(-1, 1) if self.binary else effect, difference.error
        covariance = (own.estimate.error**2 - other.estimate.error**2 - error**2) / 2
        for number, sign in ((arm, 1), (reference, -1)):
            if shift := self.shifts.get(number):
                value, error = effect.value + sign * shift.value, float(np.hypot(error, shift.error))
                effect = dataclasses.replace(effect, value=value, error=np.hypot(effect.error, shift.error))
        correlation = float(np.nan_to_num(safe_divide(covariance, error * other.estimate.error)).clip(-1, 1))
        return Contrast(effect, self._corrected_mean(own, skew), other.estimate, error, correlation, influence)

    @functools.cached_property
    def contrasts(self) -> list[Contrast]:
        """Each treated arm against the control."""
        return [self.compare(arm) for arm in range(1, self.cells.arm_count)]

    def metrics(self, labels: Sequence[str], direction: int = 1) -> list[Metric]:
        """Return each arm's `mean_outcome`, and each treated arm's `effect`, `smallest_detectable` and `relative_lift`.

        Args:
            labels: The arms' names, with the control first.
            direction: The sign of a good effect.
        """
        means, effects = [Metric("mean_outcome", self.control_mean(), labels[0])], []
        for label, contrast in zip(labels[1:], self.contrasts, strict=True):
            means.append(Metric("mean_outcome", contrast.mean, label))
            effects += [
                Metric("effect", contrast.effect, label),
                Metric("smallest_detectable", Estimate(minimum_detectable_effect(contrast.effect, direction)), label),
                Metric("relative_lift", contrast.relative_lift, label),
            ]
        return means + effects

    @functools.cached_property
    def _present(self) -> np.ndarray:
        return self.cells.cluster_counts(len(self.design.blocks)) > 0

    @property
    def _is_rate(self) -> bool:
        return self.binary and not self.cells.predicted.any()

    def _stratified_means(self, arm: int, reference: int) -> "_StratifiedMeans":
        compared = self._present[:, arm] & self._present[:, reference]
        cells = self.cells if compared.all() else self.cells[compared[self.cells.stratum]]
        return _StratifiedMeans(cells, self.design, self.outcome, arm, reference)

    def _skew(self, arm: int, reference: int) -> OutcomeSkew:
        frequencies = self.frequencies[arm], self.frequencies[reference]
        return OutcomeSkew(self.outcome.skew_scale, self.outcome.deviation, frequencies=frequencies)

    def _corrected_mean(self, own: SampleMean, skew: OutcomeSkew) -> Estimate:
        if self._is_rate:
            mean = wilson_interval(own)
        else:
            mean = skew_corrected_interval(own.estimate, skew, own.effective_rows, np.inf)
        return mean.clipped(0, 1) if self.binary else mean


def minimum_detectable_effect(effect: Estimate, direction: int = 1) -> float:
    """Return the smallest true effect whose interval would exclude zero in a share `POWER` of such trials.

    For a symmetric interval this is (t(0.975) + z(POWER)) * error, about 2.8 standard errors (Bloom 1995). For an
    uneven one it depends on the effect's sign, which is `direction`.
    """
    return float(effect.margin() - direction * effect.shift + ndtri(POWER) * effect.error)


def _pooled_deviation(difference: Estimate, *arms: SampleMean) -> float:
    """Return the standard deviation of a row's outcome in the arms together, less what pairs or strata take out."""
    variances, rows = np.array([(arm.estimate.error**2, arm.effective_rows) for arm in arms]).T
    remaining = np.nan_to_num(safe_divide(difference.error**2, variances.sum()))
    return float(np.sqrt(rows**2 @ variances / rows.sum() * remaining))


class _StratifiedMeans:
    """The module's estimator for one arm and a reference arm, with its cluster-robust variance.

    The strata are weighted by their rows in those two arms, so an arm's effect does not depend on which others there
    are. For the control alone they are weighted by all rows.

    The variance is Bell and McCaffrey's (2002) CR2. For a weighted mean it is

        sum_c (weighted residual sum of cluster c / total weight)^2 / (1 - h_c)

    where the leverage h_c is the cluster's share of the weight. For single rows this is Welch's variance. The
    Satterthwaite degrees of freedom follow from a working model with the data's intraclass correlation (Imbens and
    Kolesár 2016). A block, such as a matched pair, counts as one observation of the contrast, which gives the paired
    t-test. Blocks and larger strata may occur together (Pashley and Miratrix 2021).
    """

    def __init__(self, cells: CellSums, design: VarianceDesign, outcome: Moments, arm: int, reference: int) -> None:
        self._cells, self._design, strata = cells, design, len(design.blocks)

        # By [stratum, arm].
        arm_weight = cells.sum_by_stratum_and_arm(cells.weight, strata)
        self._clusters = cells.cluster_counts(strata)
        self._mean = np.nan_to_num(safe_divide(cells.sum_by_stratum_and_arm(cells.total, strata), arm_weight))

        # By stratum.
        counted = cells.mass * ((cells.arm == reference) | (cells.arm == arm)) if arm != reference else cells.mass
        self._stratum_mass = np.bincount(cells.stratum, cells.mass, strata)
        self._stratum_share = np.bincount(cells.stratum, counted, strata) / counted.sum()

        # By cell. Its group is its stratum and arm, as an index into the flattened arrays above.
        self._group = cells.stratum * cells.arm_count + cells.arm
        self._cell_share = counted / counted.sum()
        self._leverage = cells.weight / arm_weight.ravel()[self._group]
        self._residual = cells.total - cells.weight * self._mean.ravel()[self._group]
        # What a row's weighted outcome adds to its arm's mean over all strata.
        self._scale = self._stratum_share[cells.stratum] / arm_weight.ravel()[self._group]
        # The variance of the cell's term in that mean under the working model, for an outcome of variance 1.
        correlation = self._intraclass_correlation(outcome.deviation**2)
        self._working_variance = self._scale**2 * ((1 - correlation) * cells.squares + correlation * cells.weight**2)

    def mean(self, arm: int) -> SampleMean:
        """Estimate an arm's mean outcome."""
        effective_rows = self._design.thinning / self._working_variance[self._cells.arm == arm].sum()
        return SampleMean(self._contrast(np.eye(self._cells.arm_count)[arm])[0], float(effective_rows))

    def difference(self, arm: int, reference: int) -> tuple[Estimate, np.ndarray]:
        """Estimate an arm's mean outcome minus the reference's, and return `Contrast.influence` too."""
        own, other = np.eye(self._cells.arm_count)[[arm, reference]]
        return self._contrast(own - other)

    def _contrast(self, signs: np.ndarray) -> tuple[Estimate, np.ndarray]:
        """Estimate the sum of the arms' means with these `signs`, one for each arm, and return its influences."""
        by_stratum = self._mean @ signs + self._mean_prediction(signs)
        value = self._stratum_share @ by_stratum
        single = (self._clusters == 1) & (signs != 0)  # by [stratum, arm]: a lone cluster leaves no residual
        find_influences = self._nested_influences if self._design.nested else self._crossed_influences
        influences, degrees = find_influences(signs, by_stratum - value, single)
        return Estimate(value, np.sqrt(influences @ influences), degrees), influences

    def _nested_influences(self, signs: np.ndarray, gaps: np.ndarray, single: np.ndarray) -> tuple[np.ndarray, float]:
        """Return the influences and the degrees of freedom where each cluster lies in one stratum.

        `gaps` are the strata's contrasts less the overall one.
        """
        cells, strata, sign = self._cells, len(self._design.blocks), signs[self._cells.arm]
        stratum_share = self._stratum_share
        is_block = (self._design.blocks | single.any(axis=1)) & (self._stratum_mass > 0)
        if (stratum_share[is_block] == 1).any():
            return _NO_VARIANCE  # a single observation has no variance to go by
        outside_blocks = ~is_block[cells.stratum]
        inner = np.flatnonzero(outside_blocks & (sign != 0))

        # Each cell's influence on the estimate has three parts. Besides its residual, which units were drawn matters,
        # as far as the predictions differ within a stratum and the contrasts differ between strata.
        influence = self._prediction_influence(signs) * outside_blocks
        within = (sign * self._scale * self._residual)[inner] / np.sqrt(1 - self._leverage[inner])
        share = self._cell_share * outside_blocks
        between = share * gaps[cells.stratum]
        if between.any():  # the contrasts also differ by noise, which `within` has counted already
            noise = np.nan_to_num(safe_divide(np.bincount(cells.stratum[inner], within**2, strata), stratum_share**2))
            expected = share**2 @ (noise * (1 - stratum_share))[cells.stratum]
            influence += between * np.sqrt(max(1 - expected / (between @ between), 0))
        influence[inner] += within
        by_block = np.zeros(strata)
        by_block[is_block] = (stratum_share * gaps)[is_block] / np.sqrt(1 - stratum_share[is_block])
        influences = np.append(by_block, np.bincount(cells.cluster, influence))

        working = self._working_variance * sign**2
        block_working = np.bincount(cells.stratum, working, strata)[is_block]
        traces = _cr2_traces(self._group[inner], self._leverage[inner], working[inner])
        traces += _cr2_traces(np.zeros(is_block.sum(), int), stratum_share[is_block], block_working, working.sum())
        observations = np.count_nonzero(np.bincount(cells.cluster[inner])) + is_block.sum()
        return influences, np.clip(traces[0] ** 2 / traces[1], 1, max(observations - 1, 1))

    def _crossed_influences(self, signs: np.ndarray, gaps: np.ndarray, single: np.ndarray) -> tuple[np.ndarray, float]:
        """Return the same where clusters have rows in several strata, as stores have in days.

        A cluster's influence is summed over its strata, and the degrees of freedom follow each arm's clusters.
        """
        cells, sign, gap = self._cells, signs[self._cells.arm], gaps[self._cells.stratum]
        weights = (self._scale * cells.weight * (cells.arm == arm) for arm in np.flatnonzero(signs))
        cluster_share = np.column_stack([np.bincount(cells.cluster, weight) for weight in weights])  # of each arm
        if np.count_nonzero(cluster_share, axis=0).min() < 2:
            return _NO_VARIANCE
        influence = sign * self._scale * self._residual / np.sqrt(np.maximum(1 - self._leverage, 1e-12))
        # An arm's only cluster in a stratum has no residual there, so it answers for that stratum's contrast.
        thin = (single.sum(axis=1) > 0)[cells.stratum]
        alone = thin & (single.argmax(axis=1)[cells.stratum] == cells.arm)
        leverage = cluster_share.max(axis=1)[cells.cluster]
        influence = np.where(alone, self._stratum_share[cells.stratum] * gap / np.sqrt(1 - leverage), influence)
        influence += self._cell_share * gap * ~thin + self._prediction_influence(signs)
        influences = np.append(np.zeros(len(gaps)), np.bincount(cells.cluster, influence))
        return influences, np.minimum(welch_degrees(cluster_share), len(cluster_share) - 1)

    def _mean_prediction(self, signs: np.ndarray) -> np.ndarray:
        """Return the mean predicted contrast in each stratum."""
        totals = np.bincount(self._cells.stratum, self._cells.predicted @ signs, len(self._stratum_mass))
        return np.asarray(np.nan_to_num(safe_divide(totals, self._stratum_mass)))

    def _prediction_influence(self, signs: np.ndarray) -> np.ndarray:
        """Return what each cell's predictions add to the contrast, beyond those of an average cell of its stratum."""
        cells = self._cells
        share = cells.mass / self._stratum_mass[cells.stratum]
        own = cells.predicted @ signs / self._stratum_mass[cells.stratum]
        gap = own - share * self._mean_prediction(signs)[cells.stratum]
        return np.asarray(self._stratum_share[cells.stratum] * gap / np.sqrt(1 - share + 1e-12))

    def _intraclass_correlation(self, variance: float) -> float:
        """Estimate it by moments, from how much more the clusters' sums vary than those of independent rows would."""
        cells, has_residual = self._cells, self._clusters.ravel()[self._group] > 1
        observed = (self._residual[has_residual] ** 2 / (1 - self._leverage[has_residual])).sum()
        independent = variance * cells.squares[has_residual].sum()
        pairs = variance * (cells.weight**2 - cells.squares)[has_residual & (cells.rows > 1)].sum()
        return float(np.clip((observed - independent) / pairs, 0, 1)) if pairs > 0 else 0.0


def _cr2_traces(
    group: np.ndarray, leverage: np.ndarray, variance: np.ndarray, group_variance: float | None = None
) -> np.ndarray:
    """Return tr(M) and tr(M^2), where M is the covariance of the CR2 residuals under the working model.

    For normal terms these are the expectation of the variance estimate and half its variance, so Satterthwaite's
    degrees of freedom are tr(M)^2 / tr(M^2). M is diagonal plus low rank, so it is never formed.

    Args:
        group: The number of the weighted mean to which each independent term belongs.
        leverage: Each term's share of the weight in that mean.
        variance: Each term's variance.
        group_variance: The variance of the mean, if it has further terms than these.
    """

    def group_sums(terms: np.ndarray) -> np.ndarray:
        return np.bincount(group, terms / (1 - leverage))

    total = np.bincount(group, variance)[group] if group_variance is None else group_variance
    # The residuals' covariance is diag(variance) + leverage cross' + cross leverage'.
    cross = leverage * total / 2 - variance
    diagonal = group_sums(variance * (variance + 4 * leverage * cross) / (1 - leverage))
    low_rank = group_sums(leverage**2) * group_sums(cross**2) + group_sums(leverage * cross) ** 2
    return np.array([group_sums(variance + 2 * leverage * cross).sum(), (diagonal + 2 * low_rank).sum()], float)


SWEEPS = 20  # of alternating projections. One is exact for a single factor


def fixed_effects_shift(
    factors: Sequence[np.ndarray], treated: np.ndarray, residuals: np.ndarray, weight: np.ndarray, units: np.ndarray
) -> Estimate:
    """Estimate how far the arms' weighted difference in mean residuals moves once each level has a fixed effect.

    The shift is b_within - b_pooled, where each b is the coefficient of the arm in a weighted regression of the
    residuals, with the fixed effects and without. They are taken out by demeaning (the Frisch-Waugh-Lovell theorem),
    for several factors in turn (Gaure 2013).

    Args:
        factors: For each confounder, every row's level, numbered from 0.
        treated: Whether each row is in the treated arm.
        residuals: Each row's outcome minus its cross-fitted prediction.
        weight: Each row's IPW weight.
        units: Each row's unit, numbered from 0. The variances are clustered by it.

    Returns:
        The shift, with the square root of the variance that it adds as its error. It is NaN if no level has both arms.
    """
    arm, one_level = treated.astype(float), np.zeros_like(units)
    pooled, pooled_variance = _within_coefficient([one_level], arm, residuals, weight, units)
    within, within_variance = _within_coefficient(factors, arm, residuals, weight, units)
    return Estimate(within - pooled, np.sqrt(np.maximum(within_variance - pooled_variance, 0)))


def _within_coefficient(
    factors: Sequence[np.ndarray], arm: np.ndarray, outcome: np.ndarray, weight: np.ndarray, units: np.ndarray
) -> tuple[float, float]:
    """Return the arm's coefficient in a weighted regression with these fixed effects, and its sandwich variance."""
    masses = [np.bincount(levels, weight)[levels] for levels in factors]
    for _ in range(SWEEPS if len(factors) > 1 else 1):
        for levels, mass in zip(factors, masses, strict=True):
            arm = arm - np.bincount(levels, weight * arm)[levels] / mass
            outcome = outcome - np.bincount(levels, weight * outcome)[levels] / mass
    information = weight @ arm**2
    coefficient = safe_divide(weight @ (arm * outcome), np.where(information > 1e-6, information, 0))
    leverage = np.max([weight / mass for mass in masses], axis=0)
    scores = np.bincount(units, weight * arm * (outcome - coefficient * arm) / np.sqrt(1 - leverage + 1e-9))
    return float(coefficient), float(safe_divide(scores @ scores, information**2))
