"""The verdict on a trial, in plain words for whoever decides on the campaign.

Its first sentence is the main finding. It goes on to whether the treatment can be targeted, to the questions that the
options asked, and to whether the trial is sound.

A finding is "clear" if it holds once the number of comparisons is allowed for. One whose plain interval excludes zero
but that is not clear "may" hold. Only one whose interval holds zero has "no evidence".
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence

from liftline.artifacts.checks import Checks, Levels
from liftline.artifacts.trial import Trial
from liftline.errors import quote_names
from liftline.ingest.features import Kind
from liftline.report.formatting import MetricLookup, format_interval, format_number, format_p_value, significant_sign
from liftline.stats.common.intervals import ALPHA, Estimate, Metric
from liftline.stats.uplift.observational import OVERLAP, TREATED

MAX_NAMED = 3  # findings of one kind. The page has the rest
POPULATIONS = {
    TREATED: "the rows that received {arm}",
    OVERLAP: "the rows that could have received {arm} or the control",
}


def verdict(checks: Checks, figures: MetricLookup, own_model: bool = True) -> list[str]:
    """Return the verdict's paragraphs, the most important first."""
    if checks.stops:
        return ["This trial cannot be analysed as it stands.", *checks.stops]
    trial, gains = checks.trial, figures.all("gain")
    if not figures.all("effect"):
        paragraphs = [_describe_raw_differences(trial, figures)]
    else:
        paragraphs = [_describe_effect(trial, figures)] if len(trial.arms) == 1 else []
        paragraphs = paragraphs or _describe_response(trial, figures) or _describe_arms(trial, figures)
        if trial.is_reweighted:
            whom = POPULATIONS[trial.estimand].format(arm="it")
            paragraphs[-1] += f" An arm's effect is that among {whom}, not among all."
        paragraphs += [_describe_dose(trial, figures)] if trial.dose else []
        targeting = _describe_gains(trial, figures, own_model)
        if len({gain.model for gain in gains}) > 1:
            paragraphs = [_name_best_score(trial, figures), *targeting, *_compare_scores(trial, figures), *paragraphs]
        else:
            paragraphs += targeting
        paragraphs += [" ".join(_describe_segments(checks, figures))] if checks.segment_metrics else []
        paragraphs += [_describe_guardrail(checks, figures, name) for name in trial.guardrails]
    basis = [_describe_assumptions(checks)]
    basis += [_describe_sensitivity(trial, figures, value.arm) for value in figures.all("robustness_value")[:MAX_NAMED]]
    if own_model and trial.cross_fitted and gains:
        basis.append("The model is fitted to all rows. To test it, each was held out in turn and scored by the rest.")
    paragraphs += [" ".join(basis), *_describe_findings(checks)]
    if figures.all("true_effect"):
        paragraphs.append(_describe_truth(figures, trial.arms[0]))
    return paragraphs


def name_arm(trial: Trial, arm: str, quote: str = '"') -> str:
    """Quote an arm's label. A bare 1 or True says nothing without its column."""
    is_word = any(map(str.isalpha, arm)) and arm.lower() not in ("true", "yes")
    return f"{quote}{arm}{quote}" if is_word else f"{trial.treatment} = {arm}"


def ranked_arms(trial: Trial, figures: MetricLookup) -> list[str]:
    """Return the treated arms from the best effect to the worst."""
    return sorted(trial.arms, key=lambda arm: _descending(trial.direction * figures.get("effect", arm).value))


def ranked_gains(figures: MetricLookup) -> list[Metric]:
    """Return the `gain` of each arm and score, the highest first."""
    return sorted(figures.all("gain"), key=lambda gain: _descending(gain.estimate.value))


def for_guardrail(checks: Checks, figures: MetricLookup, name: str) -> MetricLookup:
    """Return the same figures, to be written in a guardrail's units."""
    return dataclasses.replace(figures, binary=name in checks.binary_guardrails)


def control_mean(treated: Estimate, effect: Estimate) -> Estimate:
    """Return the control's mean in the strata of one arm's comparison, which need not be all."""
    return Estimate(round(treated.value - effect.value, 12))


def _descending(value: float) -> float:
    return math.inf if math.isnan(value) else -value


def _join(names: Sequence[str], word: str = "and", limit: int = 2 * MAX_NAMED) -> str:
    if len(names) > limit:
        names = [*names[: limit - 1], f"{len(names) - limit + 1} others"]
    return f" {word} ".join(filter(None, (", ".join(names[:-1]), names[-1])))


def _verb(sign: float) -> str:
    return "raised" if sign > 0 else "lowered"


def _size(figures: MetricLookup, change: Estimate) -> str:
    """Write how large a change is, for a sentence that gives its direction in words."""
    return format_interval(change, math.copysign(figures.scale, change.value), figures.unit and f" {figures.unit}")


# The average effects


def _before_and_after(figures: MetricLookup, arm: str) -> list[str]:
    treated = figures.get("mean_outcome", arm)
    return figures.levels([control_mean(treated, figures.get("effect", arm)), treated])


def _describe_change(figures: MetricLookup, arm: str) -> str:
    """Return the words that follow "raised visit"."""
    (before, after), lift = _before_and_after(figures, arm), figures.get("relative_lift", arm)
    size = figures.change(figures.get("effect", arm), figures.unit, "95% interval ")
    text = f"from {before} to {after}{'' if figures.binary else ' on average'}: a change of {size}"
    percent = format_number(abs(100 * lift.value), 2)
    return text if math.isnan(lift.value) else f"{text}, which is {percent}% {'more' if lift.value > 0 else 'less'}"


def _describe_effect(trial: Trial, figures: MetricLookup) -> str:
    """Describe the effect of the only treated arm."""
    arm, outcome = trial.arms[0], trial.outcome
    effect, adjusted, name = figures.get("effect", arm), figures.get("effect_adjusted", arm), name_arm(trial, arm)
    if sign := significant_sign(effect):
        meaning = f" Lower is better, so it {'helps' if sign < 0 else 'does harm'}." if trial.minimize else ""
        return f"{name} {_verb(sign)} {outcome} {_describe_change(figures, arm)}.{meaning}"
    before, after = _before_and_after(figures, arm)
    comparison = f"{after} against {before}, a difference of {figures.change(effect, figures.unit, '95% interval ')}"
    if sign := significant_sign(adjusted):
        return (
            f"{name} may have {_verb(sign)} {outcome}: {comparison}. With the noise that the features explain taken "
            f"out, it is {figures.change(adjusted)}."
        )
    return f"No evidence that {name} changed {outcome} on average: {comparison}.{_describe_power(trial, figures)}"


def _describe_power(trial: Trial, figures: MetricLookup) -> str:
    sizes = sorted(size for arm in trial.arms if (size := figures.get("smallest_detectable", arm).value) > 0)
    if not sizes:
        return ""
    typical = f"{format_number(figures.scale * sizes[len(sizes) // 2], 2)} {figures.unit}".strip()
    return f" These rows could reliably show a change of {'about ' * (len(sizes) > 1)}{typical}."


def _describe_arms(trial: Trial, figures: MetricLookup) -> list[str]:
    """Return one sentence with the main finding among several arms, and a paragraph on the rest."""
    arms, count, outcome = ranked_arms(trial, figures), len(trial.arms), trial.outcome
    effects = {arm: figures.get("effect", arm) for arm in arms}
    clear = {arm: sign for arm in arms if (sign := significant_sign(effects[arm], count))}
    helped = [arm for arm, sign in clear.items() if sign == trial.direction]
    adjusted = {arm: figures.get("effect_adjusted", arm) for arm in arms}
    # Those that are not clear, with whichever estimate excludes zero.
    leads = {
        arm: of[arm] for of in (adjusted, effects) for arm in arms if arm not in clear and significant_sign(of[arm])
    }

    improved, leader = _verb(trial.direction), None
    if len(helped) > 1:
        is_best = len(_beaten_arms(trial, figures, helped[0])) == count - 1
        surest = max(helped, key=lambda arm: min(abs(effects[arm].low), abs(effects[arm].high)))
        leader, every = helped[0] if is_best else surest, "Both" if count == 2 else f"All {count}"
        subject = every if len(helped) == count else f"{len(helped)} of the {count}"
        degree = "the most" if is_best else "most clearly"
        lead = f"{subject} arms {improved} {outcome}, {name_arm(trial, leader)} {degree},"
    elif helped:
        leader = helped[0]
        lead = f"Of the {count} arms, only {name_arm(trial, leader)} clearly {improved} {outcome},"
    elif clear:
        leader = list(clear)[-1]
        lead = f"No arm clearly {improved} {outcome}, and {name_arm(trial, leader)} {_verb(clear[leader])} it"
    elif leads:
        lead = f"None of the {count} arms clearly changed {outcome}."
    else:
        lead = f"No evidence that any of the {count} arms changed {outcome} on average."

    rest = []
    for sign in (trial.direction, -trial.direction):
        others = [arm for arm in clear if clear[arm] == sign and arm != leader]
        if len(others) > MAX_NAMED:
            rest.append(f"{len(others)} other arms clearly {_verb(sign)} {outcome}.")
        else:
            rest += [f"{name_arm(trial, arm)} {_verb(sign)} it by {_size(figures, effects[arm])}." for arm in others]
    if leads:
        rest.append(f"{_describe_leads(trial, figures, leads, 'it')}, but among {count} arms that could be chance.")
    rest += [] if trial.is_reweighted or trial.dose else [_compare_arms(trial, figures, arms)]
    rest += [f"Lower {outcome} is better."] if trial.minimize else []
    details = (" ".join(rest) + ("" if clear else _describe_power(trial, figures))).strip()
    return [f"{lead} {_describe_change(figures, leader)}." if leader else lead, *filter(None, [details])]


def _describe_leads(trial: Trial, figures: MetricLookup, leads: dict[str, Estimate], outcome: str) -> str:
    """Describe effects whose plain intervals exclude zero, but that are not clear."""
    if len(leads) > 1:
        signs = {significant_sign(effect) for effect in leads.values()}
        verb = "changed" if len(signs) > 1 else _verb(signs.pop())
        return f"{_join([name_arm(trial, arm) for arm in leads])} may have {verb} {outcome}"
    ((arm, effect),) = leads.items()
    return f"{name_arm(trial, arm)} may have {_verb(effect.value)} {outcome} by {_size(figures, effect)}"


def _beaten_arms(trial: Trial, figures: MetricLookup, arm: str) -> dict[str, Estimate]:
    """Return the arms that do clearly worse than `arm`, each with their difference in either order."""
    beaten = {}
    for other in trial.arms:
        for pair, sign in ((f"{arm} - {other}", trial.direction), (f"{other} - {arm}", -trial.direction)):
            difference = figures.get("arm_difference", pair)
            if figures.get("arm_difference_p", pair).value < ALPHA and sign * difference.value > 0:
                beaten[other] = difference
    return beaten


def _compare_arms(trial: Trial, figures: MetricLookup, ranked: Sequence[str]) -> str:
    for arm in ranked:
        if beaten := _beaten_arms(trial, figures, arm):
            by = f", by {_size(figures, *beaten.values())}" if len(beaten) == 1 else ""
            return f"{name_arm(trial, arm)} does better than {_join([name_arm(trial, other) for other in beaten])}{by}."
    return "No arm does clearly better than another."


def _describe_raw_differences(trial: Trial, figures: MetricLookup) -> str:
    sizes = {arm: figures.change(figures.get("raw_difference", arm), figures.unit) for arm in trial.arms}
    differences = [f"{name_arm(trial, arm)} differs from control by {size}" for arm, size in sizes.items()]
    also = ", also in the segments and on the guardrails" if trial.segments or trial.guardrails else ""
    return f"In {trial.outcome}, {_join(differences)}. That is no effect: `uplift run` estimates one{also}."


# Targeting


def _name_score(trial: Trial, gain: Metric) -> str:
    return f'"{gain.model}"' + (f" for {name_arm(trial, gain.arm)}" if len(trial.arms) > 1 else "")


def _describe_gains(trial: Trial, figures: MetricLookup, own_model: bool) -> list[str]:
    """Say where targeting beats random targeting, and in another paragraph where it does not."""
    gains, several_scores = ranked_gains(figures), len({gain.model for gain in figures.all("gain")}) > 1

    def subject(some: Sequence[Metric], word: str = "and") -> str:
        if several_scores:
            return f"targeting by {_join([_name_score(trial, gain) for gain in some], word)}"
        named = {gain.arm for gain in some}
        arms = _join([name_arm(trial, arm) for arm in trial.arms if arm in named], word) + " "
        if len(some) == len(trial.arms):
            arms = "" if len(some) == 1 else "any arm " if word == "or" else "each arm "
        return f"targeting {arms}by " + ("the model" if own_model else f'"{some[0].model}"')

    untested = [gain for gain in gains if math.isnan(gain.estimate.low)]
    by_signs: dict[tuple[int, int], list[Metric]] = {}
    for gain in (gain for gain in gains if not math.isnan(gain.estimate.low)):
        sign = significant_sign(gain.estimate)
        by_signs.setdefault((sign, significant_sign(gain.estimate, len(gains))), []).append(gain)

    found, missed, by_chance = [], [], f"but among {len(gains)} comparisons that could be chance"
    if winners := by_signs.get((1, 1)):
        best, rows = winners[0], "held-out rows" if own_model else "rows"
        top, everyone = (figures.get(f"uplift_at_{percent}", best.arm, best.model) for percent in (30, 100))
        found.append(
            f"T{subject(winners[:1])[1:]} beats random. In the 30% of {rows} that it ranks highest, "
            f"{f'the treatment cuts {trial.outcome} by' if trial.minimize else 'the effect is'} "
            f"{figures.change(top, figures.unit)}, against {figures.change(everyone)} in all of them."
        )
        found += [f"T{subject(winners[1:])[1:]} beats random too."] if winners[1:] else []
    if leads := by_signs.get((1, 0)):
        found.append(f"T{subject(leads)[1:]} may beat random, {by_chance}.")
    if unproven := by_signs.get((0, 0)):
        reason = "" if winners else " The effect may be alike for all, or the rows too few to tell."
        missed.append(f"No evidence that {subject(unproven, 'or')} beats random.{reason}")
    if losers := by_signs.get((-1, -1)):
        missed.append(f"T{subject(losers)[1:]} did worse than random on these rows.")
    if doubtful := by_signs.get((-1, 0)):
        missed.append(f"T{subject(doubtful)[1:]} may do worse than random, {by_chance}.")
    if untested:
        missed.append(
            f"No evidence that {subject(untested, 'or')} beats random: an arm has too few units to test it on."
        )
    return [" ".join(sentences) for sentences in (found, missed) if sentences]


def _beaten_scores(figures: MetricLookup, gain: Metric) -> list[str]:
    """Return the scores that target the same arm clearly worse."""
    comparisons = len(figures.all("gain_difference"))

    def sign(first: str, second: str) -> int:
        return significant_sign(figures.get("gain_difference", gain.arm, f"{first} - {second}"), comparisons)

    others = (other.model for other in ranked_gains(figures) if other.arm == gain.arm)
    return [other for other in others if sign(gain.model, other) > 0 or sign(other, gain.model) < 0]


def _name_best_score(trial: Trial, figures: MetricLookup) -> str:
    """Return one sentence with the main finding among several scores."""
    gains = ranked_gains(figures)
    count = len({gain.model for gain in gains})
    winners = [gain for gain in gains if significant_sign(gain.estimate, len(gains)) > 0]
    if not winners:
        return f"None of the {count} scores clearly targets better than random."
    name = _name_score(trial, winners[0])
    if len(_beaten_scores(figures, winners[0])) == count - 1:
        return f"Of the {count} scores, {name} targets best, and it beats random."
    return f"Of the {count} scores, {name} ranks first and beats random, though it does not clearly beat every other."


def _compare_scores(trial: Trial, figures: MetricLookup) -> list[str]:
    """Compare each arm's best score with its others."""
    sentences, gains = [], ranked_gains(figures)
    for arm in list(dict.fromkeys(gain.arm for gain in gains))[:MAX_NAMED]:
        best, *others = (gain for gain in gains if gain.arm == arm)
        beaten, where = _beaten_scores(figures, best), f" for {name_arm(trial, arm)}" * (len(trial.arms) > 1)
        if beaten:
            names = _join([f'"{model}"' for model in beaten])
            sentences.append(f'"{best.model}" targets better than {names}{where}.')
        if close := [f'"{gain.model}"' for gain in others if gain.model not in beaten]:
            names = _join([f'"{best.model}"', *close], "or")
            sentences.append(f"These rows cannot tell whether {names} targets better{where}.")
    return [" ".join(sentences)]


# Doses, segments and guardrails


def _describe_response(trial: Trial, figures: MetricLookup) -> list[str]:
    """Return the main finding as the response curve has it, if there are many doses and it is clear of zero."""
    points = figures.all("dose_response")
    if len(points) <= MAX_NAMED or not any(significant_sign(point.estimate, len(points)) for point in points):
        return []
    best = max(points, key=lambda point: trial.direction * point.estimate.value)
    named = [point for point in points if point in (points[0], best, points[-1])]
    sizes = figures.changes(point.estimate for point in named)
    parts = _join([f"{size} at {point.arm}" for point, size in zip(named, sizes, strict=True)])
    unit = f", in {figures.unit}," if figures.unit else ""
    meaning = f" Lower {trial.outcome} is better." * trial.minimize
    return [f"On the response curve, the effect of {trial.treatment} on {trial.outcome}{unit} is {parts}.{meaning}"]


def _describe_dose(trial: Trial, figures: MetricLookup) -> str:
    slope, doses = figures.get("dose_slope"), [point.arm for point in figures.all("dose_response")]
    if math.isnan(slope.low):
        return "There is no response curve: it takes two doses with enough rows, compared on one population."
    span = f"From {doses[0]} to {doses[-1]}, each rise of 1 in {trial.treatment}"
    if sign := significant_sign(slope):
        return f"The dose matters. {span} {_verb(sign)} {trial.outcome} by {_size(figures, slope)} on average."
    # A response that rises and then falls has no trend, and yet the dose matters.
    trend = f"{span} changed {trial.outcome} by {figures.change(slope, figures.unit)}."
    return f"The doses show no clear trend. {trend} {_compare_arms(trial, figures, ranked_arms(trial, figures))}"


def _describe_segments(checks: Checks, figures: MetricLookup) -> Iterator[str]:
    """Yield a sentence for each of the columns by which the effect differs most clearly, and one for the others."""
    trial, tests = checks.trial, sorted(figures.all("segment_difference_p"), key=lambda test: test.estimate.value)
    differing = []
    alike: list[str] = []
    untested: list[str] = []
    uncut: list[str] = []
    for levels in checks.segments:
        strongest = next((test for test in tests if test.slice in levels.slices), None)
        if strongest and strongest.estimate.value < ALPHA:
            differing.append((strongest, levels))
        elif levels.feature.kind is Kind.NUMBER and not (levels.edges or levels.values):
            uncut.append(levels.feature.name)
        else:
            (alike if strongest else untested).append(levels.feature.name)
    differing.sort(key=lambda pair: pair[0].estimate.value)
    for test, levels in differing[:MAX_NAMED]:
        yield _describe_difference(trial, figures, test, levels)
    if further := [levels.feature.name for _, levels in differing[MAX_NAMED:]]:
        yield f"It differs by {_join(further)} too."
    if alike:
        yield f"The effect does not clearly differ by {_join(alike, 'or')}."
    if untested:
        reason = f"fewer than two levels have enough {'clusters' if trial.cluster else 'rows'}"
        yield f"A difference by {_join(untested, 'or')} is not estimable, since {reason}."
    if uncut:
        yield (
            f"A difference by {_join(uncut, 'or')} is not estimable, since its values are too few, or differ only in "
            "last digits that a report may not show. In that case, subtract a constant from them."
        )


def _describe_difference(trial: Trial, figures: MetricLookup, test: Metric, levels: Levels) -> str:
    """Set the level that stands out beside the one that most surely lies on the other side."""
    differences = {part: figures.get("segment_difference", test.arm, slice=part) for part in levels.slices}
    sign, column = math.copysign(1, differences[test.slice].value), levels.feature.name
    known = (part for part, difference in differences.items() if not math.isnan(difference.value))
    opposite = min(known, key=lambda part: sign * differences[part].value / (differences[part].error or math.inf))
    pair = sorted((test.slice, opposite), key=lambda part: -trial.direction * differences[part].value)
    sizes = figures.changes(figures.get("effect", test.arm, slice=part) for part in pair)
    names = [levels.names[levels.slices.index(part)] for part in pair]
    p_value, of_arm = format_p_value(test.estimate.value), f" of {name_arm(trial, test.arm)}" * (len(trial.arms) > 1)
    first = sizes[0].replace(" (", f" {figures.unit} (") if figures.unit else sizes[0]
    return (
        f"The effect{of_arm} differs by {column} (p {'' if '<' in p_value else '= '}{p_value}, with all comparisons "
        f"allowed for): it is {first} where {column} is {names[0]}, and {sizes[1]} where it is {names[1]}."
    )


def _describe_guardrail(checks: Checks, figures: MetricLookup, name: str) -> str:
    """Say which way a guardrail moved. Whether that is harm is for the reader to say."""
    trial, figures = checks.trial, for_guardrail(checks, figures, name)
    effects = {arm: figures.get(f"effect_{name}", arm) for arm in trial.arms}
    count, guardrail = len(effects) * len(trial.guardrails), f"the guardrail {name}"
    clear = {arm: effect for arm, effect in effects.items() if significant_sign(effect, count)}
    leads = {arm: effect for arm, effect in effects.items() if arm not in clear and significant_sign(effect)}
    sentences = []
    if clear:
        largest = sorted(clear, key=lambda arm: -abs(clear[arm].value))
        changes = [
            f"{name_arm(trial, arm)} {_verb(clear[arm].value)} {what} by {_size(figures, clear[arm])}"
            for arm, what in zip(largest, (guardrail, "it", "it"), strict=False)
        ]
        sentences.append(f"{_join(changes)}.")
        sentences += [f"In all, {len(clear)} arms clearly changed it."] * (len(clear) > len(changes))
    if leads:
        described = _describe_leads(trial, figures, leads, "it" if clear else guardrail)
        sentences.append(f"{described}, though among {count} comparisons that could be chance.")
    if sentences:
        return " ".join(sentences)
    known = [effect for effect in effects.values() if not math.isnan(effect.low)]
    if not known:
        return f"The effect on {guardrail} is not estimable."
    if len(effects) == 1:
        return f"The guardrail {name} shows no clear change: {figures.change(known[0], figures.unit)}."
    low, high = figures.changes([Estimate(min(part.low for part in known)), Estimate(max(part.high for part in known))])
    return (
        f"No arm clearly changed {guardrail}. Their intervals reach from {low} to {high} {figures.unit}".strip() + "."
    )


# Whether the trial is sound


def _describe_assumptions(checks: Checks) -> str:
    trial = checks.trial
    if trial.observational:
        text = (
            "Nothing was randomised. These figures assume that the features hold everything that bore on both who "
            "was treated and the outcome, which no check can confirm."
        )
    else:
        unit = "row" if trial.crossover or not trial.unit else repr(trial.unit)
        design = "the same chances for all"
        if trial.strata:
            design = f"the same chances within each {trial.strata!r}"
        elif trial.propensity:
            design = f"the chances in {trial.propensity!r}"
        text = f"These figures assume that each {unit} was randomised on its own, with {design}."
    if checks.post_treatment_columns:
        text += f" The arms differ in {quote_names(checks.post_treatment_columns)}, taken to have come after treatment."
    return text


def _describe_sensitivity(trial: Trial, figures: MetricLookup, arm: str) -> str:
    """Say how strong a hidden confounder would have to be to overturn an arm's effect."""

    def percent(estimate: Estimate) -> str:
        return f"{format_number(100 * estimate.value, 2)}%"

    of_estimate, of_interval = (figures.get(name, arm) for name in ("robustness_value", "robustness_value_interval"))
    text = (
        f"To erase the estimated effect of {name_arm(trial, arm)}, a hidden confounder would have to explain "
        f"{percent(of_estimate)} of what the features leave unexplained, both of who was treated and of "
        f"{trial.outcome}."
    )
    if of_interval.value > 0:
        text += f" With {percent(of_interval)}, the interval would reach zero."
    for benchmark in figures.all("benchmark_strength"):
        if benchmark.arm == arm:
            text += (
                f" On that scale the strongest feature, {benchmark.slice!r}, has about {percent(benchmark.estimate)}."
            )
    return text


def _describe_findings(checks: Checks) -> list[str]:
    """Give the warnings and the overruled checks. Say "passed" only if there are none."""
    warnings = [finding.message for finding in checks.findings if finding.level == "warn"]
    paragraphs = [" ".join(["Take care.", *warnings])] if warnings else []
    paragraphs += [
        f"A check failed and was overruled with --accept {finding.option}. {finding.message}"
        for finding in checks.findings
        if finding.level == "accepted"
    ]
    return paragraphs or [f"The {'log' if checks.trial.observational else 'trial'} passed its checks."]


def _describe_truth(figures: MetricLookup, arm: str) -> str:
    """Set the true figures of the demo's simulated trial beside the estimates."""
    effect, top = figures.get("true_effect", arm), figures.get("true_uplift_at_30", arm)
    earned = figures.get("true_gain", arm).value / figures.get("best_possible_gain", arm).value
    correlation = figures.get("true_correlation", arm).value
    return (
        f"This trial is simulated, so the truth is known. The average effect is {figures.change(effect, figures.unit)},"
        f" and {figures.change(top)} in the model's top 30%. Its ranking earns {earned:.0%} of the"
        f" best possible gain, and its predictions correlate {correlation:.2f} with the true effects."
    )
