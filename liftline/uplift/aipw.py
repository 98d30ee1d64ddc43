"""Augmented inverse propensity weighting (AIPW), from a model's cross-fitted predictions for all rows of a trial.

With m_a the predicted outcome in arm a, and e the propensity of the arm that the row received, a row's AIPW score is

    score_a = m_a + 1(row is in arm a) * (y - m_a) / e

Its expectation is the row's mean outcome in arm a if either m or e is right, which makes it doubly robust (Robins,
Rotnitzky and Zhao 1994). So the mean of score_a - score_control over any group of rows estimates that group's average
treatment effect. Each row's m and e come from networks that did not train on its unit (cross-fitting, Chernozhukov
et al. 2018), so that overfitting does not bias it.

In a randomised trial e is known, and AIPW only takes the noise that the features explain out of the effect:
`effect_adjusted`. In an observational study e is estimated too, and AIPW is the only `effect` there is.
`liftline.stats.uplift.observational` has its estimands.
"""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from liftline.aggregates import HashSample, Mergeable
from liftline.artifacts.checks import Checks, Finding, Levels
from liftline.artifacts.trial import Split, Trial
from liftline.config.settings import TrialCheck
from liftline.errors import quote_names
from liftline.ingest.features import Feature, Kind
from liftline.ingest.values import feature_values
from liftline.stats.common.intervals import Estimate, Metric
from liftline.stats.uplift.balance import Crosstab, design_effect
from liftline.stats.uplift.effects import fixed_effects_shift
from liftline.stats.uplift.observational import ALL, EstimandWeights, pair_propensities, robustness_values
from liftline.uplift.batches import TrialBatch
from liftline.uplift.checks.overlap import StudySample
from liftline.uplift.levels import assign_levels
from liftline.uplift.scores import ScoredBatch
from liftline.uplift.segments import SegmentSums, segment_metrics
from liftline.uplift.tally import TrialTally, guardrail_metrics

MIN_DEGREES = 20  # with fewer, what a model seems to explain of the clusters' noise is itself mostly noise
MANY_LEVELS = 20  # from which a confounder gets fixed effects
CONFOUNDER_SIGMAS = 5.0  # standard errors of a design effect, whose distribution is skewed
SAMPLED_ROWS, SAMPLED_VALUES = 1_000_000, 10_000_000

# The columns that the sample has beside the features.
_UNIT, _ARM, _RESIDUAL, _WEIGHT = "liftline.unit", "liftline.arm", "liftline.residual", "liftline.weight"
_PERSON, _PROPENSITY = "liftline.person", "liftline.propensity_{}"
_GUARDRAIL, _LEVEL = "liftline.guardrail.{}", "liftline.level.{}"  # a guardrail's residual, and a segment's level


@dataclasses.dataclass(frozen=True)
class CrossFittedBatch:
    """A batch of a trial with predictions from networks that did not train on its rows.

    Attributes:
        trial: The settled trial.
        units: The rows that it uses.
        predictions: Their predicted outcomes, by [row, arm].
        propensities: Their estimated propensities, by [row, arm], if the study is observational.
        scored: The whole batch with the model's scores.
        estimand: That of the `aipw_scores`. Only the `comparisons` have another than all rows.
    """

    trial: Trial
    units: TrialBatch
    predictions: np.ndarray
    propensities: np.ndarray | None = None
    scored: ScoredBatch | None = None
    estimand: str = ALL

    @classmethod
    def from_scored(cls, scored: ScoredBatch, trial: Trial) -> "CrossFittedBatch":
        """Take the trial's rows from a batch that `ScoreUplift` was given with that trial."""
        units = scored.units
        assert units
        propensities = scored.cross_fitted["propensities"][units.rows] if trial.observational else None
        return cls(trial, units, scored.cross_fitted["outcomes"][units.rows], propensities, scored)

    @functools.cached_property
    def arm(self) -> np.ndarray:
        """The number of each row's arm."""
        return self.units.arm.indices_in(self.trial.labels)

    @property
    def comparisons(self) -> list["CrossFittedBatch"]:
        """The batch for each of the trial's `comparisons`, with only the rows and the predictions of its arms."""
        # A batch that cached itself would stay in memory until the garbage collector's next, rare, pass.
        return self._pairs_of_arms if self.trial.is_reweighted else [self]

    @functools.cached_property
    def _pairs_of_arms(self) -> list["CrossFittedBatch"]:
        assert self.propensities is not None
        batches = []
        for trial in self.trial.comparisons:
            units, arms = TrialBatch.from_batch(self.units.batch, trial), [0, self.trial.labels.index(trial.arms[0])]
            estimates = self.predictions[units.rows][:, arms], pair_propensities(self.propensities[units.rows], arms)
            units = dataclasses.replace(units, rows=self.units.rows[units.rows])
            batches.append(CrossFittedBatch(trial, units, *estimates, self.scored, trial.estimand))
        return batches

    @functools.cached_property
    def weights(self) -> EstimandWeights | None:
        """In an observational study, the rows' weights under the `estimand`."""
        if self.propensities is None:
            return None
        return EstimandWeights.from_propensities(self.estimand, self.propensities, self.arm, self.trial.overall_shares)

    @functools.cached_property
    def residuals(self) -> TrialBatch:
        """The rows with their residuals as the outcome, and any estimated propensities as if they were logged."""
        received = np.arange(len(self.arm)), self.arm
        residuals = dataclasses.replace(self.units, outcome=self.units.outcome - self.predictions[received])
        if self.weights is None:
            return residuals
        return dataclasses.replace(residuals, logged_propensity=self.weights.propensity)

    def for_guardrail(self, name: str, labels: Sequence[str]) -> "CrossFittedBatch":
        """Return the batch with a guardrail as its outcome. `labels` are the arms of the model."""
        assert self.scored
        number, arms = self.trial.guardrails.index(name), list(map(labels.index, self.trial.labels))
        predictions = self.scored.cross_fitted["guardrails"][self.units.rows, number][:, arms]
        units = dataclasses.replace(self.units, outcome=self.units.guardrails[:, number])
        return dataclasses.replace(self, units=units, predictions=predictions)

    def tally(self) -> TrialTally:
        """Tally the residuals and the predictions."""
        return TrialTally.from_batch(self.residuals, self.trial, self.predictions, self.weights)

    @functools.cached_property
    def test_rows(self) -> np.ndarray:
        """The indices of the test rows among the `units`. In a cross-fitted trial every row serves as one."""
        if self.trial.cross_fitted:
            return np.arange(len(self.units.rows))
        return np.flatnonzero(self.units.split(self.trial) == Split.TEST)

    @functools.cached_property
    def test_scores(self) -> pa.RecordBatch:
        """The model's scores for the test rows, which rest on none of their outcomes."""
        assert self.scored
        scores = self.scored.out_of_fold_scores if self.trial.cross_fitted else self.scored.scores
        return scores.take(self.units.rows[self.test_rows])

    @property
    def test_weights(self) -> np.ndarray:
        """The weights of the test rows in a mean of their AIPW scores."""
        return self.units.weighted(self.weights.tilt if self.weights else np.ones(len(self.arm)))[self.test_rows]

    @functools.cached_property
    def aipw_scores(self) -> np.ndarray:
        """The AIPW scores, by [test row, arm]."""
        residuals, test = self.residuals, self.test_rows
        propensity = residuals.propensity(self.trial) if self.propensities is None else residuals.logged_propensity
        corrections = np.zeros((len(test), len(self.trial.labels)))
        corrections[np.arange(len(test)), self.arm[test]] = (residuals.outcome / propensity)[test]
        if self.trial.strata:  # where a stratum lacks an arm, that arm's effect is left as predicted
            corrections = np.where(residuals.shares(self.trial)[test] > 0, corrections, corrections[:, :1])
        return np.asarray(self.predictions[test] + corrections)


@dataclasses.dataclass(frozen=True)
class AipwSums(Mergeable):
    """What the AIPW estimates of the average effects need from some batches. `+` merges two.

    Attributes:
        residuals: The tally of the residuals and the predictions, by the treated arms of each comparison.
        sample: In an observational study, a sample of the rows, in which to look at overlap and confounding.
        guardrails: In an observational study, the tallies by (guardrail, treated arms). A trial's checks have its own.
        segments: Likewise, the sums by (segment, treated arms).
    """

    residuals: dict[tuple[str, ...], TrialTally]
    sample: HashSample | None = None
    guardrails: dict[tuple[str, tuple[str, ...]], TrialTally] = dataclasses.field(default_factory=dict)
    segments: dict[tuple[str, tuple[str, ...]], SegmentSums] = dataclasses.field(default_factory=dict)

    @classmethod
    def from_batch(cls, fitted: CrossFittedBatch, checks: Checks) -> "AipwSums":
        """Sum one batch."""
        tallies = {part.trial.arms: part.tally() for part in fitted.comparisons}
        if fitted.propensities is None:
            return cls(tallies)
        residuals, labels, guardrails, segments = fitted.residuals, fitted.trial.labels, {}, {}
        for part in fitted.comparisons:
            for name in part.trial.guardrails:
                guardrails[name, part.trial.arms] = part.for_guardrail(name, labels).tally()
            for levels in checks.segments:
                segments[levels.feature.name, part.trial.arms] = SegmentSums.from_batch(
                    part.units, levels, part.trial, (), part.predictions, part.weights
                )
        features = {feature.name: feature_values(residuals.batch, feature) for feature in _scalar_features(checks)}
        columns = {
            _UNIT: residuals.keys,
            _PERSON: residuals.person_keys(fitted.trial),
            _ARM: fitted.arm,
            _RESIDUAL: residuals.outcome,
            _WEIGHT: residuals.weighted(np.ones(len(fitted.arm))),
            **{_PROPENSITY.format(arm): column for arm, column in enumerate(fitted.propensities.T)},
        }
        for name in fitted.trial.guardrails:
            columns[_GUARDRAIL.format(name)] = fitted.for_guardrail(name, labels).residuals.outcome
        for levels in checks.segments:
            column = feature_values(residuals.batch, levels.feature)
            columns[_LEVEL.format(levels.feature.name)] = assign_levels(levels, column)
        limit = min(SAMPLED_ROWS, SAMPLED_VALUES // max(len(features), 1))
        sample = HashSample.from_columns(columns | features, residuals.row_keys(fitted.trial), limit)
        return cls(tallies, sample, guardrails, segments)

    def estimate_effects(self, checks: Checks) -> tuple[list[Metric], Checks]:
        """Estimate each arm's average effect by AIPW, with the formula and the interval of `EffectEstimator`.

        Returns:
            For a trial, each arm's `effect_adjusted`, and the checks as they were. For an observational study, also
            all that a trial's checks estimate and the robustness values, and the checks with the segments' effects and
            with what the model shows of overlap, balance and confounding.
        """
        trial = checks.trial
        if self.sample is None:
            contrasts = self.residuals[trial.arms].settle(trial).estimator(checks.binary).contrasts
            effects = {arm: contrast.effect for arm, contrast in zip(trial.arms, contrasts, strict=True)}
            plain = (metric for metric in checks.metrics if metric.metric == "effect")
            effects |= {metric.arm: metric.estimate for metric in plain if metric.estimate.degrees < MIN_DEGREES}
            metrics: list[Metric] = []
        else:
            metrics, checks = self._estimate_study(_as_study(self.sample.rows(), trial), checks)
            effects = {metric.arm: metric.estimate for metric in metrics if metric.metric == "effect"}
        return metrics + [Metric("effect_adjusted", effects[arm], arm) for arm in trial.arms], checks

    def _estimate_study(self, sample: StudySample, checks: Checks) -> tuple[list[Metric], Checks]:
        trial = checks.trial
        metrics: list[Metric] = []
        fixed_effects = {arm: _FixedEffects.from_sample(sample, arm, checks) for arm in trial.arms}

        def shifts(part: Trial, residual: str = _RESIDUAL, level: tuple[str, int] | None = None) -> dict[int, Estimate]:
            by_arm = {number: fixed_effects[arm].shift(residual, level) for number, arm in enumerate(part.arms, 1)}
            return {number: shift for number, shift in by_arm.items() if shift}

        def segment_shifts(part: Trial, levels: Levels, level: int) -> dict[int, Estimate]:
            return shifts(part, level=(_LEVEL.format(levels.feature.name), level))

        for part in trial.comparisons:
            metrics += self.residuals[part.arms].settle(part).metrics(checks.binary, shifts(part))
            for name in trial.guardrails:
                tally, binary = self.guardrails[name, part.arms].settle(part), name in checks.binary_guardrails
                metrics += guardrail_metrics(name, tally.estimator(binary, shifts(part, _GUARDRAIL.format(name))), part)
        # The checks have the arms' sizes. Where each arm has a population of its own, the control has no one mean.
        metrics = [metric for metric in metrics if metric.metric not in ("rows", "share")]
        metrics = [metric for metric in metrics if metric.arm != trial.control or len(trial.comparisons) == 1]

        findings = list(checks.findings)
        for effect in [metric for metric in metrics if metric.metric == "effect"]:
            metrics += _sensitivity(effect.estimate, sample, effect.arm)
            findings += (found.with_overrides(trial.accept) for found in fixed_effects[effect.arm].findings(effect))
        in_segments = segment_metrics(self.segments, checks, segment_shifts)
        return metrics, sample.added_to(dataclasses.replace(checks, findings=findings, segment_metrics=in_segments))


def _as_study(rows: pa.Table, trial: Trial) -> StudySample:
    propensities = np.column_stack([rows[_PROPENSITY.format(arm)].to_numpy() for arm in range(len(trial.labels))])
    arm, weight, persons = (rows[name].to_numpy() for name in (_ARM, _WEIGHT, _PERSON))
    return StudySample(trial, rows, arm, weight, persons, propensities)


def _sensitivity(effect: Estimate, sample: StudySample, arm: str) -> list[Metric]:
    """Return the robustness values of an arm's effect, and of its interval."""
    rows, weights = sample.rows_of(arm), sample.estimand_weights(arm)
    weight = sample.weight[rows]
    # The mean of g is over the rows that are compared, which for the estimand `all` are those of every arm.
    total = weight.sum() if sample.trial.is_reweighted else sample.weight.sum()
    population = weight @ weights.population if sample.trial.is_reweighted else total
    values = robustness_values(effect, sample.rows[_RESIDUAL].to_numpy()[rows], weights, weight * total / population**2)
    names = "robustness_value", "robustness_value_interval"
    return [Metric(name, Estimate(value), arm) for name, value in zip(names, values, strict=True)]


@dataclasses.dataclass(frozen=True)
class _FixedEffects:
    """Corrects an arm's effects for what the model left of confounders with many levels.

    Attributes:
        rows: The sampled rows of that arm and the control.
        factors: For each such confounder, every row's level.
        units: Each row's unit, numbered from 0.
        weight: Each row's weight under the estimand.
    """

    rows: pa.Table
    factors: dict[Feature, np.ndarray]
    units: np.ndarray
    weight: np.ndarray

    @classmethod
    def from_sample(cls, sample: StudySample, arm: str, checks: Checks) -> "_FixedEffects":
        rows = sample.rows.take(sample.rows_of(arm)).combine_chunks()
        treated, units = rows[_ARM].to_numpy() > 0, np.unique(rows[_UNIT].to_numpy(), return_inverse=True)[1]
        control, own = (rows[_PROPENSITY.format(number)].to_numpy() for number in (0, checks.trial.labels.index(arm)))
        factors = dict(_find_confounders(rows, treated, treated - own / (control + own), units, checks))
        weight = rows[_WEIGHT].to_numpy() * sample.estimand_weights(arm).balancing
        return cls(rows if factors else rows[:0], factors, units, weight)

    def shift(self, residual: str = _RESIDUAL, level: tuple[str, int] | None = None) -> Estimate | None:
        """Return the `fixed_effects_shift` of a column of residuals, or None if there are no such confounders.

        With `level`, it is among the rows that have that value in that column.
        """
        if not self.factors:
            return None
        rows = self.rows[level[0]].to_numpy() == level[1] if level else np.ones(len(self.rows), bool)
        if not rows.any():
            return Estimate(np.nan)
        factors, treated = [levels[rows] for levels in self.factors.values()], self.rows[_ARM].to_numpy()[rows] > 0
        residuals = self.rows[residual].to_numpy()[rows]
        return fixed_effects_shift(factors, treated, residuals, self.weight[rows], self.units[rows])

    def findings(self, effect: Metric) -> Iterator[Finding]:
        """Say what was found, given the arm's corrected effect."""
        if (shift := self.shift()) is None:
            return
        arm, check, names = effect.arm, TrialCheck.CONFOUNDING, quote_names(feature.name for feature in self.factors)
        codes = [feature.name for feature in self.factors if feature.kind is Kind.NUMBER]
        if np.isnan(shift.value):
            message = f"No level of {names} has both arms, so it cannot be told from the effect of {arm!r}."
            yield Finding(check, "stop", message)
        elif codes and abs(shift.value) > 2 * effect.estimate.error:
            # The shift mends the average effect, but a model that took codes for amounts would give confounded scores.
            message = (
                f"The values of {quote_names(codes)} each have their own share of {arm!r} and their own outcome, as "
                "the numbers of stores would, and the model takes them for amounts. Name such columns in --categorical."
            )
            yield Finding(check, "stop", message)
        else:
            yield Finding(check, "pass", f"The effect of {arm!r} is measured within the levels of {names}.")


def _find_confounders(
    rows: pa.Table, treated: np.ndarray, arm_residual: np.ndarray, units: np.ndarray, checks: Checks
) -> Iterator[tuple[Feature, np.ndarray]]:
    """Yield the features on whose many levels the arm depends, each with every row's level.

    A number counts only if the arm depends on it more than the propensities allow for, which shows in the
    `arm_residual`: whether the row is treated, less its propensity for that.
    """
    one_per_unit = np.unique(units, return_index=True)[1]
    for feature in _scalar_features(checks):
        levels = rows[feature.name].combine_chunks().dictionary_encode().indices.to_numpy()
        table = Crosstab.from_units(levels[one_per_unit], treated[one_per_unit])
        if len(table.units) < MANY_LEVELS or table.units.sum() < len(one_per_unit) / 2:
            continue
        if feature.kind is Kind.CATEGORY:
            confounds = table.shares_differ(0.05)
        else:
            clustering = design_effect(levels[one_per_unit], arm_residual[one_per_unit], 1.0)
            confounds = clustering.value - 1 > CONFOUNDER_SIGMAS * clustering.error
        if confounds:
            yield feature, levels


def _scalar_features(checks: Checks) -> list[Feature]:
    return [feature for feature in checks.features if not feature.is_list]
