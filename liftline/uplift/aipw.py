"""Augmented inverse propensity weighting (AIPW), from a model's cross-fitted predictions for all rows of a trial.

With m_a the predicted outcome in arm a, and e the propensity of the arm that the row received, a row's AIPW score is

    score_a = m_a + 1(row is in arm a) * (y - m_a) / e

Its expectation is the row's mean outcome in arm a if either m or e is right, which makes it doubly robust (Robins,
Rotnitzky and Zhao 1994). So the mean of score_a - score_control over any group of rows estimates that group's average
treatment effect. Each row's m and e come from networks that did not train on its unit (cross-fitting, Chernozhukov
et al. 2018), so that overfitting does not bias it.

In a randomised trial e is known, and AIPW only takes the noise that the features explain out of the effect:
`effect_adjusted`. In an observational study e is estimated too, and AIPW is the only `effect` there is.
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
from liftline.stats.uplift.effects import fixed_effects_shift, ipw_weights, minimum_detectable_effect
from liftline.uplift.batches import TrialBatch
from liftline.uplift.scores import ScoredBatch
from liftline.uplift.tally import TrialTally

MIN_PROPENSITY = 0.02  # an estimate below this is raised to it, and counts as a lack of overlap
WARN_NO_OVERLAP, STOP_NO_OVERLAP = 0.05, 0.5  # shares of the rows
MIN_DEGREES = 20  # with fewer, what a model seems to explain of the clusters' noise is itself mostly noise
MANY_LEVELS = 20  # from which a confounder gets fixed effects
CONFOUNDER_SIGMAS = 5.0  # standard errors of a design effect, whose distribution is skewed
SAMPLED_ROWS, SAMPLED_VALUES = 1_000_000, 10_000_000

# The columns that the sample has beside the features.
_UNIT, _ARM, _RESIDUAL, _WEIGHT = "liftline.unit", "liftline.arm", "liftline.residual", "liftline.weight"
_PROPENSITY = "liftline.propensity_{}"


@dataclasses.dataclass(frozen=True)
class CrossFittedBatch:
    """A batch of a trial with predictions from networks that did not train on its rows.

    Attributes:
        trial: The settled trial.
        units: The rows that it uses.
        predictions: Their predicted outcomes, by [row, arm].
        propensities: Their estimated propensities, by [row, arm], if the study is observational.
        scored: The whole batch with the model's scores.
    """

    trial: Trial
    units: TrialBatch
    predictions: np.ndarray
    propensities: np.ndarray | None = None
    scored: ScoredBatch | None = None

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
    def residuals(self) -> TrialBatch:
        """The rows with their residuals as the outcome, and any estimated propensities as if they were logged."""
        received = np.arange(len(self.arm)), self.arm
        residuals = dataclasses.replace(self.units, outcome=self.units.outcome - self.predictions[received])
        if self.propensities is None:
            return residuals
        propensity = np.maximum(self.propensities[received].astype(np.float64), MIN_PROPENSITY)
        return dataclasses.replace(residuals, logged_propensity=propensity)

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
        scores = self.scored.out_of_fold_scores(self.trial.labels) if self.trial.cross_fitted else self.scored.scores
        return scores.take(self.units.rows[self.test_rows])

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
        residuals: The tally of the residuals and the predictions.
        without_overlap: In an observational study, the number of rows that had next to no propensity for some arm.
        sample: In an observational study, a sample of the rows, in which to look for confounding that is left.
    """

    residuals: TrialTally
    without_overlap: int = 0
    sample: HashSample | None = None

    @classmethod
    def from_batch(cls, fitted: CrossFittedBatch, checks: Checks) -> "AipwSums":
        """Sum one batch."""
        residuals, propensities = fitted.residuals, fitted.propensities
        tally = TrialTally.from_batch(residuals, fitted.trial, fitted.predictions)
        if propensities is None:
            return cls(tally)
        features = {feature.name: feature_values(residuals.batch, feature) for feature in _scalar_features(checks)}
        columns = {
            _UNIT: residuals.keys,
            _ARM: fitted.arm,
            _RESIDUAL: residuals.outcome,
            _WEIGHT: ipw_weights(residuals.weight, residuals.logged_propensity),
            **{_PROPENSITY.format(arm): column for arm, column in enumerate(propensities.T)},
        }
        limit = min(SAMPLED_ROWS, SAMPLED_VALUES // max(len(features), 1))
        sample = HashSample.from_columns(columns | features, residuals.row_keys(fitted.trial), limit)
        return cls(tally, int((propensities < MIN_PROPENSITY).any(axis=1).sum()), sample)

    def estimate_effects(self, checks: Checks) -> tuple[list[Metric], list[Finding]]:
        """Estimate each arm's average effect by AIPW, with the formula and the interval of `effect_metrics`.

        Returns:
            For a trial, each arm's `effect_adjusted`, and no findings. For an observational study, `mean_outcome`,
            `effect` and `smallest_detectable` too, and the findings on overlap and confounding.
        """
        trial, aipw = checks.trial, self.residuals.settle(checks.trial).metrics(checks.binary)
        effects = {metric.arm: metric.estimate for metric in aipw if metric.metric == "effect"}
        metrics, findings = [], []
        if self.sample is None:
            plain = (metric for metric in checks.metrics if metric.metric == "effect")
            effects |= {metric.arm: metric.estimate for metric in plain if metric.estimate.degrees < MIN_DEGREES}
        else:
            metrics, rows = [metric for metric in aipw if metric.metric == "mean_outcome"], self.sample.rows()
            findings.append(_check_overlap(self.without_overlap / checks.rows["used"]))
            for arm in trial.arms:
                effects[arm], confounding = _with_fixed_effects(effects[arm], rows, arm, checks)
                detectable = Estimate(minimum_detectable_effect(effects[arm]))
                metrics += [Metric("effect", effects[arm], arm), Metric("smallest_detectable", detectable, arm)]
                findings += confounding
        metrics += [Metric("effect_adjusted", effects[arm], arm) for arm in trial.arms]
        return metrics, [finding.with_overrides(trial.accept) for finding in findings]


def _check_overlap(share: float) -> Finding:
    """Return the finding for a study in which this share of the rows had next to no propensity for some arm."""
    message = f"{share:.1%} of rows had an estimated chance below {MIN_PROPENSITY:.0%} of one of the arms."
    if share > STOP_NO_OVERLAP:
        fix = "Keep only rows that could have received every arm, and leave out features that came after treatment."
        return Finding(TrialCheck.OVERLAP, "stop", f"{message} The arms are too unlike to compare. {fix}")
    if share > WARN_NO_OVERLAP:
        message += " For them the effects rest on the model, not on like rows."
        return Finding(TrialCheck.OVERLAP, "warn", message)
    return Finding(TrialCheck.OVERLAP, "pass", message)


def _with_fixed_effects(effect: Estimate, rows: pa.Table, arm: str, checks: Checks) -> tuple[Estimate, list[Finding]]:
    """Correct an effect for what the model left of confounders with many levels, and say what was found."""
    number, check = checks.trial.labels.index(arm), TrialCheck.CONFOUNDING
    rows = rows.filter(np.isin(rows[_ARM], (0, number))).combine_chunks()
    treated, units = rows[_ARM].to_numpy() > 0, np.unique(rows[_UNIT].to_numpy(), return_inverse=True)[1]
    control, own = rows[_PROPENSITY.format(0)].to_numpy(), rows[_PROPENSITY.format(number)].to_numpy()
    factors = dict(_find_confounders(rows, treated, treated - own / (control + own), units, checks))
    if not factors:
        return effect, []

    residuals, weight = rows[_RESIDUAL].to_numpy(), rows[_WEIGHT].to_numpy()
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
