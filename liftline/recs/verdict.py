"""The verdict on a click log, in plain words: how good the lists are, and whether debiasing helped.

It only words what the metrics and their intervals say, and stops no run.
"""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from liftline.artifacts.click_files import (
    CLICK_RATE,
    FALLBACK,
    OTHER_LISTS,
    OWN_COUNTS,
    PUBLISHED,
    RANDOM,
    UNCORRECTED,
    Placement,
    SearchRecord,
)
from liftline.artifacts.click_log import LogStatistics, describe_left_out
from liftline.artifacts.record import RunRecord
from liftline.errors import quote_names
from liftline.recs.attributes import describe_attributes
from liftline.report.formatting import MetricLookup, format_interval, format_number, significant_sign
from liftline.stats.common.intervals import ALPHA, Estimate, Metric
from liftline.stats.ranking.metrics import COLD_ITEMS, COLD_USERS, HEAD_SHARE, LIST_METRICS, tail_items

VERBS = {1: "beats", 0: "cannot be told from", -1: "loses to"}  # by the significant sign of a difference
UNCOMPARED = "has too few test users to be compared with"
SECONDARY_METRICS = {
    "recall": "recall",
    "map": "mean average precision",
    "precision": "precision",
    "ndcg_weighted": "weighted NDCG",
}
BASELINE_NAMES = {
    RANDOM: "a random order",
    OTHER_LISTS: "the other lists",
    "popularity": "a list of bestsellers",
    "wmf": "plain matrix factorisation",
    OWN_COUNTS: "each user's most clicked items",
    CLICK_RATE: "the items' click rates",
    FALLBACK: "the list of an unknown user",
}
COLD_TESTS = {  # by slice
    COLD_ITEMS: "items that were hidden from training, ranked among themselves by their attributes",
    COLD_USERS: "the clicks of users who were hidden from training, and known only by their attributes",
}
VALIDATION_DATA = {  # by `SearchRecord.evidence`
    "clicks": "validation clicks",
    "impressions": "validation impressions",
    "unbiased": "the validation half of the randomly shown items",
}
SAMPLE_LEFT_OUT = {
    "unbiased_unknown_user": "whose user is not in the log",
    "unbiased_unknown_item": "whose item is not in the log",
    "unbiased_in_the_log": "that the log has too",
}


@dataclasses.dataclass(frozen=True)
class RankingEvaluation:
    """How some models' lists did on one test.

    Attributes:
        models: Their names, the chosen one first.
        metrics: Each model's metrics, and the paired differences from the baselines.
        test_name: The test, in words that follow "on".
        k: The length of a list.
        users: The number of users who were evaluated.
        weighted: Whether the IPS weights differ from item to item.
        gaps: Sentences on where a given test does not match the run.
        lists_fall_short: Whether another tool's lists lack users, or are shorter than `k`.
        among_shown: Whether each user's shown items were ranked among themselves, and not the whole catalogue.
        randomised: Whether the test's items were shown at random.
        prefix: What sets its metrics' names in metrics.csv apart from those of the run's other tests.
        slice: If the test is one of the `COLD_TESTS`, the slice that its figures are in metrics.csv.
    """

    models: list[str]
    metrics: list[Metric]
    test_name: str
    k: int
    users: int
    weighted: bool
    gaps: list[str]
    lists_fall_short: bool = False
    among_shown: bool = False
    randomised: bool = False
    prefix: str = ""
    slice: str = ""

    @property
    def served_model(self) -> str:
        """The model that makes the lists. That has seen the held-out clicks, so on those it is the fit that has not."""
        return PUBLISHED if PUBLISHED in self.models else self.models[0]

    @property
    def csv_rows(self) -> list[Metric]:
        """Its rows of metrics.csv. Only the test without a prefix has weights, so the others repeat no figure."""
        rows = (row for row in self.metrics if not ((self.prefix or self.slice) and "_weighted" in row.metric))
        if self.slice:
            kept = (row for row in rows if row.slice == "all" and row.metric.partition("_")[0] in LIST_METRICS)
            return [dataclasses.replace(row, slice=self.slice) for row in kept]
        return [dataclasses.replace(row, metric=self.prefix + row.metric) for row in rows]

    @property
    def lookup(self) -> MetricLookup:
        """The metrics, to look up by name."""
        return MetricLookup(self.metrics)

    def difference(self, metric: str, model: str, baseline: str) -> Estimate:
        """Return the paired difference in a metric, `model` less `baseline`."""
        return self.lookup.get(f"{metric}_difference", model=f"{model} - {baseline}")

    def figure(self, metric: str, model: str, slice: str = "all") -> float:
        """Return the value of one of a model's metrics, or NaN if it is not estimable."""
        return float(self.lookup.get(metric, model=model, slice=slice).value)


def verdict(
    log: LogStatistics,
    clickers: np.ndarray,
    search: SearchRecord | None,
    evaluations: Sequence[RankingEvaluation],
    run: RunRecord,
) -> list[str]:
    """Return the paragraphs of the verdict, the most important first.

    Args:
        log: The log's statistics.
        clickers: The distinct clickers of each item.
        search: How the model was chosen, if one was trained.
        evaluations: One for each test, with the headline's first.
        run: The record of the command that prepared or trained the run.
    """
    paragraphs, cold = [], [evaluation for evaluation in evaluations if evaluation.slice]
    evaluations = [evaluation for evaluation in evaluations if not evaluation.slice]
    if evaluations:
        headline, chosen = evaluations[0], evaluations[0].models[0]
        paragraphs.append(_describe_served_model(headline))
        if gaps := [gap for evaluation in evaluations for gap in evaluation.gaps]:
            paragraphs.append(" ".join(["Take care.", *gaps]))
        if headline.served_model != chosen:
            # The baselines saw only training clicks, so they are compared with the fit that saw no more.
            quality = _describe_quality(headline, chosen)
            paragraphs.append(f'Fitted on the training clicks alone, as the baselines were, "{chosen}" {quality}')
        for other in evaluations[1:]:
            caveat = "" if other.among_shown else " That test also rewards guessing what was shown."
            paragraphs.append(_describe_served_model(other) + caveat)
        if search and chosen == search.chosen:
            if search.eta is None:
                paragraphs.append(_describe_debiased_model(headline, search))
            else:
                paragraphs.append(_describe_correction(evaluations, search, run))
        if evaluations[-1].lookup.all("true_ndcg"):
            paragraphs.append(_describe_truth(evaluations[-1]))
    if sentences := [*describe_attributes(run.rows), *_describe_cold_start(cold, evaluations, search, run)]:
        paragraphs.append(" ".join(sentences))
    sentences = [*_describe_log(log, clickers), *_describe_sample(run.rows)]
    if search:
        sentences += [*_describe_signals(search), *search.notes]
        if run.settings.get("event"):
            sentences.append("In validation and in the run's own test, a held-out click counts by its weight.")
    return [*paragraphs, " ".join(sentences)]


def describe_accepted_columns(columns: Sequence[str]) -> str:
    """Return the end of a sentence which says that the check for non-clicks was overruled."""
    return f"every row counts as a click, as --accept said, though {quote_names(columns)} suggests otherwise."


def _describe_log(log: LogStatistics, clickers: np.ndarray) -> list[str]:
    head_share = clickers[~tail_items(clickers)].sum() / log.pairs
    sentences = [
        f"The log has {log.pairs:,} distinct clicks by {log.users:,} users on {log.items:,} items.",
        f"The most popular {HEAD_SHARE:.0%} of the items take {head_share:.0%} of them.",
    ]
    if log.not_clicked:
        fate = "count as impressions" if log.exposure else "were left out"
        sentences.append(f"{log.not_clicked:,} rows that are not clicks {fate}.")
    if log.exposure and log.exposure.separate_clicks:
        sentences.append("Each click was taken to be a second row beside its impression.")
    if log.exposure and log.exposure.position_bias:
        sentences.append("Impressions count by how likely their position is to be seen, in training and in the tests.")
    if log.blank_positions:
        sentences.append(f"{log.blank_positions:,} rows without a position count as average impressions.")
    if log.rejected:
        sentences.append(f"{log.rejected:,} rows with a blank user or item were left out.")
    if log.left_out:
        sentences.append(describe_left_out(log.left_out))
    if log.accepted_columns:
        sentences.append(f"In the log, {describe_accepted_columns(log.accepted_columns)}")
    return sentences


def _describe_cold_start(
    cold: Sequence[RankingEvaluation], others: Sequence[RankingEvaluation], search: SearchRecord | None, run: RunRecord
) -> list[str]:
    """Return sentences on how well items and users without clicks are placed, and on how far they are."""
    if not (search and search.placement):
        return []
    sentences, tested = [], {evaluation.slice for evaluation in cold}
    for evaluation in cold:
        if evaluation.slice == COLD_USERS and search.placement.user_ridge is None:
            continue
        sentences.append(f"On {COLD_TESTS[evaluation.slice]}, the model")
        model, p_value = evaluation.models[0], search.cold_items_p_value
        if evaluation.slice == COLD_ITEMS and p_value is not None and p_value > ALPHA:
            # The intervals are over users, and would take the luck of which items were hidden for a difference.
            sentences.append(
                f"{_describe_ndcg(evaluation, model)} It is not shown to beat {BASELINE_NAMES[RANDOM]} "
                f"({format_number(evaluation.figure('ndcg', RANDOM))}), since shuffled attributes did as well in "
                f"{p_value:.0%} of tries."
            )
        else:
            sentences.append(_describe_quality(evaluation, model))
    for side, name in (("item", COLD_ITEMS), ("user", COLD_USERS)):
        figures = [evaluation.figure("ndcg", evaluation.served_model, name) for evaluation in others]
        if figures and not np.isnan(figures[0]):
            sentences.append(f"On the test's {side}s without clicks, NDCG is {format_number(figures[0])}.")
        elif f"{side}s_with_attributes" in run.rows and name not in tested:
            sentences.append(f"The attributes of {side}s were not tested here.")
    if run.rows.get("cold_items"):
        share = search.placement.max_share
        reason = "as validation chose" if share > Placement.max_share else "since validation showed no gain from more"
        sentences.append(f"Items without clicks take at most {100 * share:g}% of the slots in lists of 10, {reason}.")
    if "users_with_attributes" in run.rows and search.placement.user_ridge is None:
        sentences.append(
            "Users without clicks get the fallback list, which did better on validation than their attributes."
        )
    return sentences


def _describe_signals(search: SearchRecord) -> list[str]:
    """Return a sentence on which of the log's signals the model uses, if the log has more than its clicks."""
    if not search.signals:
        return []
    kept, dropped = ([name for name, used in search.signals.items() if used == side] for side in (True, False))
    clauses = [f"uses the log's {_join(kept)}"] if kept else []
    if dropped:
        whose = "its" if kept else "the log's"
        clauses.append(f"leaves out {whose} {_join(dropped)}, which showed no gain on validation")
    return [f"The model {', and '.join(clauses)}."]


def _describe_sample(counts: Mapping[str, int]) -> list[str]:
    """Return sentences on the pairs of --unbiased that were used, and on those that were not."""
    if "unbiased_test" not in counts:
        return []
    validation, test = counts["unbiased_validation"], counts["unbiased_test"]
    used = f"Of --unbiased, {validation:,} pairs are for validation and {test:,} for the test."
    left_out = [f"{counts[name]:,} {words}" for name, words in SAMPLE_LEFT_OUT.items() if counts.get(name)]
    return [used, f"Pairs left out: {_join(left_out)}."] if left_out else [used]


def _describe_served_model(evaluation: RankingEvaluation) -> str:
    among = " ranked among themselves" if evaluation.among_shown else ""
    lead = f"For {evaluation.users:,} users, on {evaluation.test_name}{among},"
    model = evaluation.served_model
    name = "the published model" if model == PUBLISHED else f'"{model}"'
    sentences = [lead, name, _describe_quality(evaluation, model)]
    if evaluation.lists_fall_short and model != OTHER_LISTS:
        sentences.append("That comparison is unfair to the other lists, which lack users or are shorter.")
    return " ".join(sentences)


def _describe_ndcg(evaluation: RankingEvaluation, model: str) -> str:
    """Return what follows a model's name: its NDCG, and with repeats that on those and on first clicks."""
    ndcg = format_interval(evaluation.lookup.get("ndcg", model=model), label="95% interval ")
    repeat, first = (evaluation.figure("ndcg", model, part) for part in ("repeat", "first"))
    apart = f": {format_number(repeat)} on repeats and {format_number(first)} on first clicks"
    return f"has an NDCG@{evaluation.k} of {ndcg}{'' if np.isnan(repeat + first) else apart}."


def _describe_quality(evaluation: RankingEvaluation, model: str) -> str:
    """Return what follows a model's name: its NDCG, and how it fares against those that it was compared with."""
    return " ".join([_describe_ndcg(evaluation, model), *_describe_comparisons(evaluation, model)])


def _describe_comparisons(evaluation: RankingEvaluation, model: str) -> list[str]:
    """Return how `model` fares on NDCG against each baseline, losses first, and any loss on another metric."""
    by_verb: dict[str, list[str]] = {verb: [] for verb in (VERBS[-1], VERBS[0], VERBS[1], UNCOMPARED)}
    other_losses = []
    for baseline, name in BASELINE_NAMES.items():
        difference = evaluation.difference("ndcg", model, baseline)
        if np.isnan(difference.value):
            continue
        verb = UNCOMPARED if np.isnan(difference.error) else VERBS[significant_sign(difference)]
        by_verb[verb].append(f"{name} ({format_number(evaluation.figure('ndcg', baseline))})")
        losses = [
            f"{label} ({_both_values(evaluation, metric, model, baseline)})"
            for metric, label in SECONDARY_METRICS.items()
            if significant_sign(evaluation.difference(metric, model, baseline), len(SECONDARY_METRICS)) < 0
            and (evaluation.weighted or metric != "ndcg_weighted")
        ]
        if losses and verb != VERBS[-1]:
            other_losses.append(f"But it loses to {name} on {_join(losses)}.")
    joined = {verb: _join(names, "or" if verb == VERBS[0] else "and") for verb, names in by_verb.items() if names}
    return [f"It {verb} {names}." for verb, names in joined.items()] + other_losses


def _describe_correction(evaluations: Sequence[RankingEvaluation], search: SearchRecord, run: RunRecord) -> str:
    """Return which correction `auto` took and why, and what it cost and bought."""
    headline, data = evaluations[0], VALIDATION_DATA[search.evidence]
    if run.settings.get("eta") is not None:
        reason = "as --eta says"
    elif not search.corrections:
        reason = "since there was nothing to validate on"
    elif search.evidence != "clicks":
        reason = f"as fitted to {data}" if search.eta else f"since {data} gave no evidence for one"
    elif search.eta:
        reason = f"the strongest that was shown to cost next to no accuracy on {data}"
    else:
        reason = f"since none was shown to cost next to no accuracy on {data}"
    subject = "by your propensities" if run.settings.get("propensities") else "for popularity"
    sentences = [f"The correction {subject} is eta {search.eta:g}{'' if search.eta else ' (none)'}, {reason}."]
    if search.eta and search.corrections:
        sentences.append(_describe_trade_off(search))
    if UNCORRECTED in headline.models:
        verbs = {1: "raises NDCG", 0: "is not shown to change NDCG", -1: "lowers NDCG"}
        verb = verbs[significant_sign(headline.difference("ndcg", search.chosen, UNCORRECTED))]
        figures = _both_values(headline, "ndcg", search.chosen, UNCORRECTED)
        sentences.append(f"On {headline.test_name} it {verb} ({figures} without it).")
    if not headline.randomised and search.evidence == "clicks":
        sentences.append(
            "Held-out clicks cannot show that debiasing helps. Randomly shown items can: give them as --unbiased."
        )
    return " ".join(sentences)


def _describe_trade_off(search: SearchRecord) -> str:
    """Return how the chosen correction moved accuracy, coverage and tail recall on validation data."""
    none, chosen = search.corrections[0], next(point for point in search.corrections if point.eta == search.eta)
    changes = [
        f"NDCG@10 from {none.ndcg:.4f} to {chosen.ndcg:.4f}",
        f"the share of items in any list from {none.coverage:.1%} to {chosen.coverage:.1%}",
    ]
    if none.tail_recall is not None:
        changes.append(f"long-tail recall from {none.tail_recall:.1%} to {chosen.tail_recall:.1%}")
    return f"On validation it took {_join(changes)}."


def _describe_debiased_model(evaluation: RankingEvaluation, search: SearchRecord) -> str:
    """Return whether a model that has no eta from a search gained by debiasing, going by plain matrix factorisation."""
    model = search.chosen
    if not search.debiased:
        if any(not candidate.model.startswith(model) for candidate in search.candidates):
            return "Debiasing did not help: a plain model won on validation."
        return "This model is not debiased."
    if "wmf" not in evaluation.models:
        return "Whether debiasing helped was not measured: `--model auto` compares it with a plain model."

    plain, weighted = (
        significant_sign(evaluation.difference(name, model, "wmf")) for name in ("ndcg", "ndcg_weighted")
    )
    leads = {1: "Debiasing helped", 0: "No evidence that debiasing helped", -1: "Debiasing did harm on this test"}
    lead, metric, label = leads[plain], "ndcg", "NDCG"
    if plain <= 0 < weighted:  # The weights assume what debiasing assumes, so a win by them alone proves nothing.
        lead = "Debiasing helped only if the assumed propensities are right"
        metric, label = "ndcg_weighted", "weighted NDCG"
    ours, theirs = (evaluation.figure("recall", name, "tail") for name in (model, "wmf"))
    tail = (
        "" if np.isnan(ours) else f" The model finds {ours:.1%} of the relevant long-tail items, against {theirs:.1%}."
    )
    return f"{lead}: {label} is {_both_values(evaluation, metric, model, 'wmf')} for {BASELINE_NAMES['wmf']}.{tail}"


def _both_values(evaluation: RankingEvaluation, metric: str, model: str, baseline: str) -> str:
    return " against ".join(format_number(evaluation.figure(metric, name)) for name in (model, baseline))


def _join(phrases: Sequence[str], word: str = "and") -> str:
    """Return "a", "a and b" or "a, b and c"."""
    return f" {word} ".join(filter(None, [", ".join(phrases[:-1]), *phrases[-1:]]))


def _describe_truth(evaluation: RankingEvaluation) -> str:
    """Return the demo's paragraph on the models' true NDCG."""
    truths = ", ".join(
        f'{format_number(metric.estimate.value)} for "{metric.model}"' for metric in evaluation.lookup.all("true_ndcg")
    )
    return f"This log is simulated, so what users like is known. By that truth, NDCG@{evaluation.k} is {truths}."
