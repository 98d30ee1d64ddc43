"""The effect in each level of the columns of --segments, and the tests of whether it differs.

    pass 1:  the checks                                settle the trial, and find the levels on a sample
    pass 2:  sum_segments -> (+) -> with_segments      tally each level, and estimate

An observational study's second pass is the one that scores it, and `liftline.uplift.aipw` makes the same calls there.

A level's effect is what `EffectEstimator` gives for its rows alone, with one exception. A level cuts through the
strata, and may leave too little of one to compare the arms in, such as half of a matched pair. Those strata are pooled,
and their rows weighted by the inverse of their arm's share of the whole stratum. A block then counts as one cluster.

`segment_difference` is a level's effect minus that of the other levels. Its p-value allows for all levels of all
columns in all arms.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa

from liftline.aggregates import Mergeable
from liftline.artifacts.checks import FALSE_STOP_RATE, Checks, Finding, Levels
from liftline.artifacts.trial import Trial
from liftline.config.settings import TrialCheck
from liftline.ingest.values import feature_values
from liftline.stats.common import disclosure
from liftline.stats.common.intervals import Estimate, Metric
from liftline.stats.uplift.balance import share_differences
from liftline.stats.uplift.comparisons import arm_differences, level_differences, with_p_values
from liftline.stats.uplift.effects import CellSums, Contrast, EffectEstimator, VarianceDesign
from liftline.stats.uplift.observational import EstimandWeights
from liftline.uplift.batches import TrialBatch
from liftline.uplift.levels import assign_levels
from liftline.uplift.tally import CellTable, OutcomeShape, SettledTally

MAX_MAIN_STRATA, MAX_GROUPS = 100, 500  # the strata that are tallied apart, and those times the levels
MIN_EXPECTED_CLUSTERS = 10  # in the thinnest arm of a stratum in a level, for the arms to be compared within it
MIN_CLUSTERS = 3  # of each arm in a level, with --cluster
MIN_EFFECTIVE_ROWS = 10  # of each arm in a level, by Kish's formula
MAX_CELLS = 1 << 17  # up to which the clusters are pooled into 4,096 buckets rather than 256

# The key of a group of rows has three fields: their level, their stratum's rank from 1 among the main ones or else 0,
# and a bit for each arm that their stratum has.
_LEVEL_SHIFT, _RANK_SHIFT = np.uint64(57), np.uint64(50)
_RANK_BITS = np.uint64(127) << _RANK_SHIFT

SumsBySegment = Mapping[tuple[str, tuple[str, ...]], "SegmentSums"]  # by the column and the treated arms
FindShifts = Callable[[Trial, Levels, int], Mapping[int, Estimate]]  # `EffectEstimator.shifts` in one level


@dataclasses.dataclass(frozen=True)
class SegmentSums(Mergeable):
    """The sums of some batches by the levels of one column. `+` merges two.

    Attributes:
        cells: The sums by group, arm and cluster.
        outcomes: By level, the distribution of the outcome or of its residuals.
        nonzero: By [level, arm], the number of outcomes that are not 0.
    """

    cells: CellTable
    outcomes: dict[int, OutcomeShape]
    nonzero: np.ndarray

    @classmethod
    def from_batch(
        cls,
        units: TrialBatch,
        levels: Levels,
        trial: Trial,
        main_strata: Sequence[int] = (),
        predictions: np.ndarray | None = None,
        estimand: EstimandWeights | None = None,
    ) -> "SegmentSums":
        """Sum a batch.

        Args:
            units: Its rows.
            levels: Those of the column.
            trial: The settled trial.
            main_strata: As in `Checks`.
            predictions: In an observational study, the predicted outcomes by [row, arm].
            estimand: And the rows' weights under its estimand.
        """
        level, count = assign_levels(levels, feature_values(units.batch, levels.feature)), len(levels.names)
        arm, arms = units.arm.indices_in(trial.labels), len(trial.labels)
        nonzero = np.bincount((level.astype(int) * arms + arm)[units.outcome != 0], minlength=count * arms)
        if predictions is not None:
            units = dataclasses.replace(units, outcome=units.outcome - predictions[np.arange(len(arm)), arm])
        if trial.strata:
            keys, propensity = units.resampling_keys(trial), units.propensity(trial)
            units = dataclasses.replace(units, keys=keys, logged_propensity=propensity)

        kinds, kind = _kinds_of_strata(units.stratum.name_keys, trial, main_strata[: MAX_GROUPS // count])
        group_keys = (np.arange(count, dtype=np.uint64)[:, np.newaxis] << _LEVEL_SHIFT | kinds).ravel()
        group = level.astype(int) * len(kinds) + kind[units.stratum.codes]
        cells = CellTable.from_batch(units, predictions, estimand, (group_keys, group))

        outcomes, ends = {}, np.bincount(level, minlength=count).cumsum()
        for number, rows in enumerate(np.split(np.argsort(level, stable=True), ends[:-1])):
            if len(rows):
                weight = None if units.weight is None else units.weight[rows]
                outcomes[number] = OutcomeShape.from_rows(units.outcome[rows], units.arm[rows], weight)
        return cls(dataclasses.replace(cells, limit=MAX_CELLS), outcomes, nonzero.reshape(count, arms))

    def settle(self, trial: Trial, main_strata: Sequence[int]) -> tuple[np.ndarray, CellSums]:
        """Pool the strata that are too thin in a level, and return the key of each group that is left and the cells."""
        keys, cells = self.cells.to_cell_sums(trial.labels)
        if not main_strata:
            return keys, cells
        shares = trial.stratum_shares(np.array(main_strata, np.uint64))
        smallest_share = np.append(1, np.where(shares > 0, shares, 1).min(axis=1))[(keys & _RANK_BITS) >> _RANK_SHIFT]
        # Going by the arms' actual counts would select on the assignment, and bias the pooled rows.
        thin = keys[cells.cluster_counts(len(keys)).sum(axis=1) * smallest_share < MIN_EXPECTED_CLUSTERS]
        pooled = self.cells.with_strata(lambda groups: np.where(np.isin(groups, thin), groups & ~_RANK_BITS, groups))
        return pooled.to_cell_sums(trial.labels)


def main_strata(tally: SettledTally) -> tuple[int, ...]:
    """Return the value for `Checks.main_strata`."""
    if not tally.trial.strata:
        return ()
    keys = tally.stratum_keys[np.argsort(-np.bincount(tally.cells.stratum, tally.cells.rows), stable=True)]
    return tuple(keys[~tally.trial.is_block(keys)][:MAX_MAIN_STRATA].tolist())


def sum_segments(batch: pa.RecordBatch, checks: Checks) -> SumsBySegment:
    """Sum one batch of a randomised trial by the levels of each of its segments."""
    trial, units = checks.trial, TrialBatch.from_batch(batch, checks.trial)
    return {
        (levels.feature.name, trial.arms): SegmentSums.from_batch(units, levels, trial, checks.main_strata)
        for levels in checks.segments
    }


def with_segments(sums: SumsBySegment, checks: Checks) -> Checks:
    """Return a randomised trial's checks with its segments' effects and findings, given the sums of all rows."""
    trial, findings = checks.trial, []
    # The features have been checked for this already, and the design may well depend on its own columns.
    checked = {*(feature.name for feature in checks.features), trial.strata, trial.propensity}
    unchecked = [levels for levels in checks.segments if levels.feature.name not in checked]
    for levels in () if checks.stops else unchecked:
        keys, cells = sums[levels.feature.name, trial.arms].settle(trial, checks.main_strata)
        findings.append(_check_timing(keys, cells, levels, trial, len(unchecked)).with_overrides(trial.accept))
    checks = dataclasses.replace(checks, findings=checks.findings + findings)
    return checks if checks.stops else dataclasses.replace(checks, segment_metrics=segment_metrics(sums, checks))


def segment_metrics(sums: SumsBySegment, checks: Checks, find_shifts: FindShifts | None = None) -> tuple[Metric, ...]:
    """Return the value for `Checks.segment_metrics`, given the sums of all rows."""
    metrics: dict[tuple[str, str, str], Metric] = {}  # comparisons of different populations each count the control
    between_levels: list[list[Metric]] = []
    between_arms, pairs = [], 0
    for trial in checks.trial.comparisons:
        for levels in checks.segments:
            estimates = list(
                _estimate_levels(sums[levels.feature.name, trial.arms], levels, trial, checks, find_shifts)
            )
            for level in estimates:
                for metric in level.metrics(trial, with_control=len(checks.trial.comparisons) == 1):
                    metrics[metric.metric, metric.arm, metric.slice] = metric
                effects = {arm: contrast.effect for arm, contrast in level.contrasts.items()}
                differences = arm_differences(level.estimator, effects, trial.labels, trial.direction)
                between_arms += [dataclasses.replace(difference, slice=level.slice) for difference in differences]
                pairs += math.comb(len(effects), 2)
            between_levels += (list(_compare_levels(estimates, arm, trial)) for arm in range(1, len(trial.labels)))
    return (*metrics.values(), *_test_levels(between_levels), *with_p_values(between_arms, pairs))


@dataclasses.dataclass(frozen=True)
class _LevelEstimates:
    """One level's `slice`, its `estimator`, and the `contrasts` of the arms that it has enough rows of, by number."""

    slice: str
    estimator: EffectEstimator
    contrasts: dict[int, Contrast]

    def metrics(self, trial: Trial, with_control: bool) -> Iterator[Metric]:
        cells, unknown = self.estimator.cells, Estimate(np.nan)
        for arm, rows in enumerate(np.bincount(cells.arm, cells.rows, len(trial.labels))):
            figures, contrast = {"rows": Estimate(rows)}, self.contrasts.get(arm)
            if arm:
                figures["mean_outcome"] = contrast.mean if contrast else unknown
                figures["effect"] = contrast.effect if contrast else unknown
                figures["relative_lift"] = contrast.relative_lift if contrast else unknown
            elif with_control:
                figures["mean_outcome"] = self.estimator.control_mean() if self.contrasts else unknown
            yield from (Metric(name, figure, trial.labels[arm], slice=self.slice) for name, figure in figures.items())


def _estimate_levels(
    sums: SegmentSums, levels: Levels, trial: Trial, checks: Checks, find_shifts: FindShifts | None
) -> Iterator[_LevelEstimates]:
    """Yield the estimates of each level that has rows."""
    keys, all_cells = sums.settle(trial, checks.main_strata)
    for level, outcome in sorted(sums.outcomes.items()):
        cells = all_cells[(keys >> _LEVEL_SHIFT == level)[all_cells.stratum]]
        rows = np.bincount(cells.arm, cells.rows, len(trial.labels))
        design = VarianceDesign(np.zeros(len(keys), bool), trial.nested, outcome.thinning)
        frequencies = outcome.frequencies(dict(zip(trial.labels, rows, strict=True)))
        shifts = find_shifts(trial, levels, level) if find_shifts else {}
        estimator = EffectEstimator(cells, design, outcome.population, frequencies, checks.binary, shifts)
        arms = (arm for arm in range(1, len(rows)) if _is_estimable(estimator, arm, sums.nonzero[level], trial))
        contrasts = {arm: contrast for arm in arms if np.isfinite((contrast := estimator.compare(arm)).effect.low)}
        yield _LevelEstimates(levels.slices[level], estimator, contrasts)


def _is_estimable(estimator: EffectEstimator, arm: int, nonzero: np.ndarray, trial: Trial) -> bool:
    """Return whether a level has enough of an arm and of the control for an honest interval that gives nobody away.

    Only a plain rate has an interval that holds however few its events are. `nonzero` counts those by arm.
    """
    both = [estimator.cells[estimator.cells.arm == number] for number in (0, arm)]
    for cells in both:
        clusters = len(np.unique(cells.cluster))
        if not disclosure.may_show(clusters if trial.id and not trial.cluster else cells.rows.sum()):
            return False
        if clusters < MIN_CLUSTERS or cells.weight.sum() ** 2 <= MIN_EFFECTIVE_ROWS * cells.squares.sum():
            return False
    events = nonzero[[0, arm]].sum()
    if estimator.binary:
        events = min(events, sum(cells.rows.sum() for cells in both) - events) if trial.observational else math.inf
    return disclosure.may_show(events) and estimator.can_compare(arm)


def _compare_levels(estimates: Sequence[_LevelEstimates], arm: int, trial: Trial) -> Iterator[Metric]:
    """Yield an arm's `segment_difference` in each level, if at least two are estimable."""
    known = [level for level in estimates if arm in level.contrasts]
    if len(known) > 1:
        sizes = np.array([level.estimator.cells.mass.sum() for level in known])
        differences = level_differences([level.contrasts[arm] for level in known], sizes)
        for level, difference in zip(known, differences, strict=True):
            yield Metric("segment_difference", difference, trial.labels[arm], slice=level.slice)


def _test_levels(by_column_and_arm: Sequence[Sequence[Metric]]) -> Iterator[Metric]:
    """Yield the differences with their p-values. Two levels make only one comparison, so they share its p-value."""
    tested = [levels[:1] if len(levels) == 2 else levels for levels in by_column_and_arm]
    tests = iter(with_p_values([difference for levels in tested for difference in levels])[1::2])
    for levels in by_column_and_arm:
        own = [next(tests)] * 2 if len(levels) == 2 else [next(tests) for _ in levels]
        for difference, test in zip(levels, own, strict=True):
            yield from (difference, dataclasses.replace(test, slice=difference.slice))


def _check_timing(keys: np.ndarray, cells: CellSums, levels: Levels, trial: Trial, columns: int) -> Finding:
    """Test whether the arms have the levels in the same proportions, as they must if those came before treatment."""
    name, alpha = levels.feature.name, FALSE_STOP_RATE / columns / len(trial.arms) / len(levels.names)
    for arm, label in enumerate(trial.arms, 1):
        pair = cells[(keys >> np.uint64(arm) & np.uint64(1) > 0)[cells.stratum] & np.isin(cells.arm, (0, arm))]
        level = (keys >> _LEVEL_SHIFT).astype(int)[pair.stratum]
        low, high = share_differences(level, pair.arm > 0, pair.cluster, pair.weight, pair.squares).bounds(alpha)
        if ((low > 0) | (high < 0)).any():
            message = (
                f"The segment {name!r} is spread differently in {label!r} than in the control, so it seems to be "
                "recorded after treatment, or to have decided it. The arms cannot be compared within its levels. Leave "
                "it out of --segments or, to see the treatment's effect on it, name it in --guardrails."
            )
            return Finding(TrialCheck.AFTER_TREATMENT, "stop", message, name)
    return Finding(TrialCheck.AFTER_TREATMENT, "pass", f"The segment {name!r} is spread alike in the arms.", name)


def _kinds_of_strata(keys: np.ndarray, trial: Trial, main: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct last two fields of a group's key among these strata, and each stratum's index in those."""
    present = trial.stratum_shares(keys) > 0
    kinds = present @ (np.uint64(1) << np.arange(present.shape[1], dtype=np.uint64))
    for rank, key in enumerate(main, 1):
        kinds[keys == np.uint64(key)] |= np.uint64(rank) << _RANK_SHIFT
    distinct, index = np.unique(kinds, return_inverse=True)
    return distinct, index
