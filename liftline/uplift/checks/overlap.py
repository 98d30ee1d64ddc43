"""Whether the arms of an observational study are alike enough to compare, and how well weighting balances them.

The same diagnostics are made twice. The checks fit a logistic model to their sample, so that a study without overlap
stops before anything is trained. A run then replaces the results with those of its model's propensities.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa
from scipy import sparse
from scipy.special import expit, softmax

from liftline.artifacts.checks import Checks, Finding, Level, PropensityHistogram
from liftline.artifacts.trial import Trial
from liftline.config.settings import TrialCheck
from liftline.ingest import casts
from liftline.ingest.features import Feature
from liftline.stats.common import disclosure
from liftline.stats.common.hashing import Salt, hash_uniform
from liftline.stats.common.intervals import Estimate, Metric, safe_divide
from liftline.stats.uplift import observational
from liftline.stats.uplift.observational import ALL, TREATED, EstimandWeights, pair_propensities, propensity_floors
from liftline.uplift.checks.samples import KEY, OUTCOME, PERSON, WEIGHT, discretize, scalar_views

WARN_NO_OVERLAP, STOP_NO_OVERLAP = 0.05, 0.5  # shares of the estimand's rows
STOP_NO_OVERLAP_AT_ALL = 0.9  # the share of both arms from which even the estimand `overlap` has too little to go by
BALANCE_METRICS = RAW_BALANCE, WEIGHTED_BALANCE = "standardised_difference", "standardised_difference_weighted"
PROPENSITY_EDGES = expit(np.arange(-9, 9.5, 0.5))  # even in log odds. Rows beyond them count in the outermost bins

FITTED_ROWS, MIN_FITTED_ROWS, FITTED_VALUES = 10_000, 1000, 200_000  # of each arm, for the logistic model
MAX_Z_SCORE = 5.0
MAX_BENCHMARK_COLUMNS = 1000


@dataclasses.dataclass(frozen=True)
class StudySample:
    """Sampled rows of an observational study, with their estimated propensities.

    Attributes:
        trial: The settled trial.
        rows: Their features.
        arm: The number of each row's arm.
        weight: How many units each stands for, up to a factor.
        persons: The key of each row's id, which the disclosure rule counts.
        propensities: By [row, arm].
    """

    trial: Trial
    rows: pa.Table
    arm: np.ndarray
    weight: np.ndarray
    persons: np.ndarray
    propensities: np.ndarray

    def rows_of(self, arm: str) -> np.ndarray:
        """Return the indices of the rows of a treated arm and the control."""
        return np.flatnonzero(np.isin(self.arm, (0, self.trial.labels.index(arm))))

    def estimand_weights(self, arm: str) -> EstimandWeights:
        """Return the weights of the `rows_of` a treated arm."""
        trial, rows = self.trial.comparison(arm), self.rows_of(arm)
        numbers = [self.trial.labels.index(label) for label in trial.labels]
        propensities, own = (
            pair_propensities(self.propensities[rows], numbers),
            np.searchsorted(numbers, self.arm[rows]),
        )
        return EstimandWeights.from_propensities(trial.estimand, propensities, own, trial.overall_shares)

    def added_to(self, checks: Checks) -> Checks:
        """Return the checks with this sample's overlap and balance, in place of any earlier ones."""
        finding = self._check_overlap().with_overrides(self.trial.accept)
        findings = [other for other in checks.findings if other.check != finding.check or other.column]
        metrics = [metric for metric in checks.metrics if metric.metric not in BALANCE_METRICS]
        return dataclasses.replace(
            checks,
            findings=[*findings, finding],
            metrics=[*metrics, *(metric for arm in self.trial.arms for metric in self._balance(arm, checks.features))],
            overlap=tuple(histogram for arm in self.trial.arms for histogram in self._histograms(arm)),
        )

    def _check_overlap(self) -> Finding:
        """Test whether the rows that the estimand is about have counterparts in the other arms."""
        trial, limit = self.trial, STOP_NO_OVERLAP
        causes = "leave out any feature that the treatment itself sets."
        either = "the rows that could have been in either arm with --estimand overlap"
        if trial.estimand == ALL:
            lacking = (self.propensities < propensity_floors(trial.overall_shares)).any(axis=1)
            share = float(np.average(lacking, weights=self.weight))
            rows = f"{share:.1%} of rows had next to no chance of one of the arms"
            fix = f"Ask for the effect on the treated with --estimand treated, or on {either}, and {causes}"
        elif trial.estimand == TREATED:
            share, arm = max((self._shares_lacking(arm)[1], arm) for arm in trial.arms)
            rows = f"{share:.1%} of the rows of {arm!r} had next to no chance of being in the control"
            fix = f"Ask for the effect on {either}, and {causes}"
        else:
            share, arm = max((min(self._shares_lacking(arm)), arm) for arm in trial.arms)
            rows = f"At least {share:.1%} of both {arm!r} and the control had next to no chance of the other arm"
            fix, limit = f"Find a control that is more like it, and {causes}", STOP_NO_OVERLAP_AT_ALL

        level: Level = "pass"
        message = f"{rows}."
        if share > limit:
            level, message = "stop", f"Lack of overlap. {rows}, so the arms are too unlike to compare. {fix}"
        elif share > WARN_NO_OVERLAP and trial.estimand in (ALL, TREATED):
            level, message = "warn", f"Poor overlap. {rows}. For them the effects rest on the model, not on like rows."
        return Finding(TrialCheck.OVERLAP, level, message)

    def _shares_lacking(self, arm: str) -> tuple[float, float]:
        """Return the share of the control that lacks overlap with a treated arm, and that of the arm itself."""
        numbers = 0, self.trial.labels.index(arm)
        floors = propensity_floors(self.trial.comparison(arm).overall_shares)
        lacking = pair_propensities(self.propensities, numbers) < floors
        control, treated = (self.weight * (self.arm == number) for number in numbers)
        return float(np.average(lacking[:, 1], weights=control)), float(np.average(lacking[:, 0], weights=treated))

    def _balance(self, arm: str, features: Sequence[Feature]) -> Iterator[Metric]:
        """Yield each feature's standardised mean difference between an arm and the control, unweighted and weighted.

        Both are over the root of the arms' mean unweighted variance (Austin and Stuart 2015). A category has the
        difference of its most unbalanced level, without the sign.
        """
        rows = self.rows_of(arm)
        treated, weight, persons = self.arm[rows] > 0, self.weight[rows], self.persons[rows]
        if not all(disclosure.has_enough_units(persons[side]) for side in (treated, ~treated)):
            return
        balancing = weight * self.estimand_weights(arm).balancing
        for feature in (feature for feature in features if not feature.is_list):
            column = self.rows[feature.name].combine_chunks().take(rows)
            is_category = casts.is_text(column.type)
            if is_category:
                levels = discretize(column)
                views = [levels == level for level in np.flatnonzero(disclosure.may_show_codes(levels, persons))]
            else:
                views = [column.to_numpy()] if disclosure.may_show_moments(column.to_numpy(), persons) else []
            if views:
                gaps = np.array([_standardised_differences(view, treated, weight, balancing) for view in views])
                for name, gap in zip(BALANCE_METRICS, np.abs(gaps).max(0) if is_category else gaps[0], strict=True):
                    yield Metric(name, Estimate(gap), arm, slice=feature.name)

    def _histograms(self, arm: str) -> Iterator[PropensityHistogram]:
        """Yield how the propensity for a treated arm is spread in the control, and in that arm."""
        numbers = 0, self.trial.labels.index(arm)
        bins = np.searchsorted(PROPENSITY_EDGES[1:-1], pair_propensities(self.propensities, numbers)[:, 1])
        for number in numbers:
            own = self.arm == number
            if edges := _disclosable_edges(bins[own], self.persons[own]):
                mass = np.bincount(bins[own], self.weight[own], len(PROPENSITY_EDGES))
                shares = [float(mass[start:stop].sum() / mass.sum()) for start, stop in itertools.pairwise(edges)]
                yield PropensityHistogram(arm, self.trial.labels[number], PROPENSITY_EDGES[edges].tolist(), shares)


def check_overlap(checks: Checks, samples: Mapping[str, pa.Table]) -> Checks:
    """Return the checks with the overlap and the balance under a logistic model, and each arm's `benchmark_strength`.

    `samples` are the sampled rows of each arm, in random order.
    """
    trial, limit = checks.trial, min(max(FITTED_VALUES // len(checks.features), MIN_FITTED_ROWS), FITTED_ROWS)
    tables = [samples[label][:limit] for label in trial.labels]
    rows = pa.concat_tables(tables, promote_options="permissive").combine_chunks()
    arm = np.repeat(np.arange(len(tables)), [len(table) for table in tables])
    # Each arm was sampled at a rate of its own, which shifts only the intercept (Prentice and Pyke 1979).
    weight, thinning = rows[WEIGHT].to_numpy().astype(np.float64), np.array(trial.overall_shares) / np.bincount(arm)
    weight /= (np.bincount(arm, weight) / np.bincount(arm))[arm]

    linear, steps = {}, []
    for feature in checks.features:
        views = scalar_views(rows[feature.name].combine_chunks())
        linear[feature.name] = sparse.hstack([_linear_terms(view) for view in views], "csr")
        steps += [_one_hot(discretize(view)) for view in views if not casts.is_text(view.type)]
    design, draw = sparse.hstack([*linear.values(), *steps], "csr"), hash_uniform(rows[KEY].to_numpy(), Salt.FOLD)
    log_odds = [observational.cross_fit_log_odds(design, arm, weight, draw, number) for number in range(1, len(tables))]
    propensities = softmax(np.column_stack([np.zeros(len(arm)), *log_odds]) + np.log(thinning), axis=1)

    sample = StudySample(trial, rows, arm, weight * thinning[arm], rows[PERSON].to_numpy(), propensities)
    checks = sample.added_to(checks)
    return dataclasses.replace(checks, metrics=[*checks.metrics, *_benchmarks(sample, linear)])


def _benchmarks(sample: StudySample, linear: Mapping[str, sparse.csr_array]) -> Iterator[Metric]:
    """Yield for each arm the feature that would be the strongest confounder if it were hidden, with its strength."""
    ends = np.cumsum([terms.shape[1] for terms in linear.values()])
    if ends[-1] > MAX_BENCHMARK_COLUMNS:
        return
    design, columns = sparse.hstack(list(linear.values()), "csr"), np.split(np.arange(ends[-1]), ends[:-1])
    for arm in sample.trial.arms:
        if len(rows := sample.rows_of(arm)) > 2 * ends[-1]:
            study = sample.arm[rows] > 0, sample.rows[OUTCOME].to_numpy()[rows], sample.weight[rows]
            strengths = observational.feature_strengths(design[rows].toarray(), columns, *study)
            strength, name = max(zip(strengths, linear, strict=True))
            yield Metric("benchmark_strength", Estimate(strength), arm, slice=name)


def _linear_terms(column: pa.Array) -> sparse.csr_array:
    """Return a number's z-score, with 0 for a blank, or an indicator for each of a category's commonest levels."""
    if casts.is_text(column.type):
        return _one_hot(discretize(column))
    numbers = np.ma.masked_invalid(column.to_numpy(zero_copy_only=False).astype(np.float64))
    z = ((numbers - numbers.mean()) / numbers.std()).filled(0)
    return sparse.csr_array(z.clip(-MAX_Z_SCORE, MAX_Z_SCORE)[:, np.newaxis])


def _one_hot(levels: np.ndarray) -> sparse.csr_array:
    return sparse.csr_array((np.ones(len(levels)), (np.arange(len(levels)), levels)))


def _standardised_differences(numbers: np.ndarray, treated: np.ndarray, *weights: np.ndarray) -> np.ndarray:
    """Return the arms' difference in means under each of the `weights`, in standard deviations under the first."""
    known = np.isfinite(numbers)
    numbers, sides = np.where(known, numbers, 0).astype(np.float64), np.stack([treated, ~treated]) & known

    def means(values: np.ndarray, weight: np.ndarray) -> np.ndarray:
        return safe_divide((sides * values) @ weight, sides @ weight)

    variances = means((numbers - means(numbers, weights[0])[:, np.newaxis]) ** 2, weights[0])
    return safe_divide(np.array([means(numbers, weight) @ [1, -1] for weight in weights]), np.sqrt(variances.mean()))


def _disclosable_edges(bins: np.ndarray, persons: np.ndarray) -> list[int]:
    """Return the edges that are left once bins are joined until each has enough units. Too few units leave none."""
    edges = [int(bins.min())]
    for stop in range(edges[0] + 1, bins.max() + 2):
        if disclosure.has_enough_units(persons[(bins >= edges[-1]) & (bins < stop)]):
            edges.append(stop)
    return [*edges[:-1], int(bins.max()) + 1] if len(edges) > 1 else []
