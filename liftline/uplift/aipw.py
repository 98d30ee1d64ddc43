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
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from liftline.aggregates import HashSample, Mergeable
from liftline.artifacts.checks import Checks, Finding
from liftline.artifacts.trial import Split, Trial
from liftline.config.settings import TrialCheck
from liftline.errors import quote_names
from liftline.ingest.features import Feature, Kind
from liftline.ingest.values import feature_values
from liftline.stats.common.intervals import Estimate, Metric
from liftline.stats.uplift.balance import Crosstab, design_effect
from liftline.stats.uplift.effects import fixed_effects_shift, minimum_detectable_effect
from liftline.stats.uplift.observational import ALL, EstimandWeights, pair_propensities, robustness_values
from liftline.uplift.batches import TrialBatch
from liftline.uplift.checks.overlap import StudySample
from liftline.uplift.scores import ScoredBatch
from liftline.uplift.tally import TrialTally

MIN_DEGREES = 20  # with fewer, what a model seems to explain of the clusters' noise is itself mostly noise
MANY_LEVELS = 20  # from which a confounder gets fixed effects
CONFOUNDER_SIGMAS = 5.0  # standard errors of a design effect, whose distribution is skewed
SAMPLED_ROWS, SAMPLED_VALUES = 1_000_000, 10_000_000

# The columns that the sample has beside the features.
_UNIT, _ARM, _RESIDUAL, _WEIGHT = "liftline.unit", "liftline.arm", "liftline.residual", "liftline.weight"
_PERSON, _PROPENSITY = "liftline.person", "liftline.propensity_{}"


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

    @functools.cached_property
    def comparisons(self) -> list["CrossFittedBatch"]:
        """The batch for each of the trial's `comparisons`, with only the rows and the predictions of its arms."""
        if not self.trial.is_reweighted:
            return [self]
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
    """

    residuals: dict[tuple[str, ...], TrialTally]
    sample: HashSample | None = None

    @classmethod
    def from_batch(cls, fitted: CrossFittedBatch, checks: Checks) -> "AipwSums":
        """Sum one batch."""
        tallies = {
            part.trial.arms: TrialTally.from_batch(part.residuals, part.trial, part.predictions, part.weights)
            for part in fitted.comparisons
        }
        if fitted.propensities is None:
            return cls(tallies)
        residuals = fitted.residuals
        features = {feature.name: feature_values(residuals.batch, feature) for feature in _scalar_features(checks)}
        columns = {
            _UNIT: residuals.keys,
            _PERSON: residuals.person_keys(fitted.trial),
            _ARM: fitted.arm,
            _RESIDUAL: residuals.outcome,
            _WEIGHT: residuals.weighted(np.ones(len(fitted.arm))),
            **{_PROPENSITY.format(arm): column for arm, column in enumerate(fitted.propensities.T)},
        }
        limit = min(SAMPLED_ROWS, SAMPLED_VALUES // max(len(features), 1))
        return cls(tallies, HashSample.from_columns(columns | features, residuals.row_keys(fitted.trial), limit))

    def estimate_effects(self, checks: Checks) -> tuple[list[Metric], Checks]:
        """Estimate each arm's average effect by AIPW, with the formula and the interval of `effect_metrics`.

        Returns:
            For a trial, each arm's `effect_adjusted`, and the checks as they were. For an observational study,
            `mean_outcome`, `effect`, `smallest_detectable` and the robustness values too, and the checks with what the
            model shows of overlap, balance and confounding.
        """
        trial = checks.trial
        aipw = [
            row for part in trial.comparisons for row in self.residuals[part.arms].settle(part).metrics(checks.binary)
        ]
        effects = {metric.arm: metric.estimate for metric in aipw if metric.metric == "effect"}
        metrics = []
        if self.sample is None:
            plain = (metric for metric in checks.metrics if metric.metric == "effect")
            effects |= {metric.arm: metric.estimate for metric in plain if metric.estimate.degrees < MIN_DEGREES}
        else:
            # Where each arm has a population of its own, the control has no one mean.
            arms = trial.labels if len(trial.comparisons) == 1 else trial.arms
            metrics = [metric for metric in aipw if metric.metric == "mean_outcome" and metric.arm in arms]
            sample, findings = _as_study(self.sample.rows(), trial), []
            for arm in trial.arms:
                effects[arm], confounding = _with_fixed_effects(effects[arm], sample, arm, checks)
                detectable = Estimate(minimum_detectable_effect(effects[arm]))
                metrics += [Metric("effect", effects[arm], arm), Metric("smallest_detectable", detectable, arm)]
                metrics += _sensitivity(effects[arm], sample, arm)
                findings += [finding.with_overrides(trial.accept) for finding in confounding]
            checks = sample.added_to(dataclasses.replace(checks, findings=[*checks.findings, *findings]))
        return metrics + [Metric("effect_adjusted", effects[arm], arm) for arm in trial.arms], checks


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


def _with_fixed_effects(
    effect: Estimate, sample: StudySample, arm: str, checks: Checks
) -> tuple[Estimate, list[Finding]]:
    """Correct an effect for what the model left of confounders with many levels, and say what was found."""
    number, check = checks.trial.labels.index(arm), TrialCheck.CONFOUNDING
    rows = sample.rows.take(sample.rows_of(arm)).combine_chunks()
    treated, units = rows[_ARM].to_numpy() > 0, np.unique(rows[_UNIT].to_numpy(), return_inverse=True)[1]
    control, own = rows[_PROPENSITY.format(0)].to_numpy(), rows[_PROPENSITY.format(number)].to_numpy()
    factors = dict(_find_confounders(rows, treated, treated - own / (control + own), units, checks))
    if not factors:
        return effect, []

    residuals, weight = rows[_RESIDUAL].to_numpy(), rows[_WEIGHT].to_numpy() * sample.estimand_weights(arm).balancing
    shift = fixed_effects_shift(list(factors.values()), treated, residuals, weight, units)
    names = quote_names(feature.name for feature in factors)
    if np.isnan(shift.value):
        message = f"No level of {names} has both arms, so it cannot be told from the effect of {arm!r}."
        return effect, [Finding(check, "stop", message)]
    corrected = dataclasses.replace(effect, value=effect.value + shift.value, error=np.hypot(effect.error, shift.error))

    # That mends the average effect, but a model that took codes for amounts would still give confounded scores.
    codes = [feature.name for feature in factors if feature.kind is Kind.NUMBER]
    if codes and abs(shift.value) > 2 * corrected.error:
        message = (
            f"The values of {quote_names(codes)} each have their own share of {arm!r} and their own outcome, as the "
            "numbers of stores would, and the model takes them for amounts. Name such columns in --categorical."
        )
        return corrected, [Finding(check, "stop", message)]
    return corrected, [Finding(check, "pass", f"The effect of {arm!r} is measured within the levels of {names}.")]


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
