"""The answer, in plain words: does the treatment work, can it be targeted, and is the trial sound."""

import math

from liftline.errors import listed
from liftline.report.figures import Figures, direction
from liftline.schemas.checks import Checks
from liftline.schemas.trial import Trial
from liftline.stats.intervals import Estimate, Metric


def verdict(checks: Checks, figures: Figures, own_model: bool = True) -> list[str]:
    """Paragraphs, the most important first."""
    if checks.stops:
        return ["This trial cannot be analysed as it stands.", *checks.stops]
    trial, paragraphs = checks.trial, []
    for arm in trial.arms:
        paragraphs.append(_effect(trial, figures, arm) if figures.all("effect") else _raw(trial, figures, arm))
        paragraphs += [_targeting(figures, gain, not own_model) for gain in figures.all("gain") if gain.arm == arm]
    paragraphs += [_comparison(figures, difference) for difference in figures.all("gain_difference")]
    paragraphs += [_assumptions(checks), *_soundness(checks)]
    if figures.all("true_effect"):
        paragraphs.append(_truth(figures, trial.arms[0]))
    return paragraphs


def _assumptions(checks: Checks) -> str:
    trial = checks.trial
    if trial.observational:
        text = (
            "Nothing was randomised. These figures assume that the features hold everything that bore on both who "
            "was treated and the outcome, which no check can confirm."
        )
    else:
        unit = "row" if trial.crossover or not trial.unit else repr(trial.unit)
        chances = "the same chances for all"
        if trial.strata:
            chances = f"the same chances within each {trial.strata!r}"
        elif trial.propensity:
            chances = f"the chances in {trial.propensity!r}"
        text = f"These figures assume that each {unit} was randomised on its own, with {chances}."
    if checks.taken_as_later:
        text += f" The arms differ in {listed(checks.taken_as_later)}, taken to have come after treatment."
    return text


def _soundness(checks: Checks) -> list[str]:
    """It says "passed" only if every check was computed, and none warned or was overruled."""
    warnings = [finding.message for finding in checks.findings if finding.level == "warn"]
    paragraphs = [" ".join(["Take care.", *warnings])] if warnings else []
    paragraphs += [
        f"A check failed and was overruled with --accept {finding.option}. {finding.message}"
        for finding in checks.findings
        if finding.level == "accepted"
    ]
    return paragraphs or [f"The {'log' if checks.trial.observational else 'trial'} passed its checks."]


def _named(trial: Trial, arm: str) -> str:
    """A bare 1 or True says nothing without its column."""
    return (
        f'"{arm}"'
        if any(map(str.isalpha, arm)) and arm.lower() not in ("true", "yes")
        else f"{trial.treatment} = {arm}"
    )


def _effect(trial: Trial, figures: Figures, arm: str) -> str:
    effect, name, outcome = figures.get("effect", arm), _named(trial, arm), trial.outcome
    # The control's mean in the strata of this comparison, which need not be all of them.
    treated = figures.get("mean_outcome", arm)
    before, after = figures.level(Estimate(round(treated.value - effect.value, 12))), figures.level(treated)
    size = figures.change(effect, figures.unit, "95% interval ")
    if sign := direction(effect, len(trial.arms)):
        return f"{name} {'raised' if sign > 0 else 'lowered'} {outcome} from {before} to {after}: a change of {size}."
    allowing = f"once the {len(trial.arms)} arms are allowed for" if direction(effect) else "on average"
    text = f"No evidence that {name} changed {outcome} {allowing}: {after} against {before}, a difference of {size}."
    smallest = figures.get("smallest_detectable", arm)
    return text + (
        f" These rows could reliably show {figures.change(smallest, figures.unit)}." if smallest.value > 0 else ""
    )


def _raw(trial: Trial, figures: Figures, arm: str) -> str:
    difference = figures.change(figures.get("raw_difference", arm), figures.unit)
    return f"{_named(trial, arm)} differs from control by {difference}. That is no effect: `uplift run` estimates one."


def _targeting(figures: Figures, gain: Metric, named: bool) -> str:
    gains = figures.all("gain")
    arm = f' "{gain.arm}"' if len({each.arm for each in gains}) > 1 else ""
    subject = f'targeting{arm} by "{gain.model}"' if named else f"targeting{arm} by the model"
    sign = direction(gain.estimate, len(gains))
    if math.isnan(gain.estimate.low):
        return f"No evidence that {subject} beats random: an arm has too few units to test it on."
    if sign < 0:
        return f"No evidence that {subject} beats random. On these rows it does worse."
    if sign == 0 and direction(gain.estimate) > 0:
        return f"No evidence that {subject} beats random, once the {len(gains)} comparisons are allowed for."
    if sign == 0:
        return f"No evidence that {subject} beats random. The effect may be alike for all, or the rows too few to tell."
    top, everyone = (figures.get(f"uplift_at_{percent}", gain.arm, gain.model) for percent in (30, 100))
    return (
        f"T{subject[1:]} beats random. In the 30% of {'rows' if named else 'held-out rows'} that it ranks highest, "
        f"the effect is {figures.change(top, figures.unit)}, against {figures.change(everyone)} in all of them."
    )


def _comparison(figures: Figures, difference: Metric) -> str:
    models = [gain.model for gain in figures.all("gain")]
    first, second = next((a, b) for a in models for b in models if f"{a} - {b}" == difference.model)
    arm = f' for "{difference.arm}"' if len({gain.arm for gain in figures.all("gain")}) > 1 else ""
    sign = direction(difference.estimate, len(figures.all("gain_difference")))
    if not sign:
        return f'These rows cannot tell whether "{first}" or "{second}" targets better{arm}.'
    better, worse = (first, second)[::sign]
    return f'"{better}" targets better than "{worse}"{arm}.'


def _truth(figures: Figures, arm: str) -> str:
    effect, top, gain, best, correlation = (
        figures.get(name, arm)
        for name in (
            "true_effect",
            "true_uplift_at_30",
            "true_gain",
            "best_possible_gain",
            "true_correlation",
        )
    )
    return (
        f"This trial is simulated, so the truth is known. The average effect is {figures.change(effect, figures.unit)},"
        f" and {figures.change(top)} in the model's top 30%. Its ranking earns {gain.value / best.value:.0%} of the"
        f" best possible gain, and its predictions correlate {correlation.value:.2f} with the true effects."
    )
