"""The answer for a click log, in plain words: how good the lists are, and whether debiasing helped."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from liftline.errors import listed
from liftline.report.figures import Figures, counted, direction, number, with_interval
from liftline.schemas.click_files import PUBLISHED, Search
from liftline.schemas.click_log import LogStatistics
from liftline.stats.intervals import Metric
from liftline.stats.ranking import HEAD_SHARE, tail_items


@dataclasses.dataclass(frozen=True)
class Judged:
    models: list[str]  # the chosen one first
    metrics: list[Metric]
    on: str  # the test, in words
    k: int
    users: int
    weighted: bool  # whether the weights differ from item to item
    gaps: list[str]  # where a given test does not match the run

    @property
    def figures(self) -> Figures:
        return Figures(self.metrics)

    @property
    def measure(self) -> str:
        return f"{'propensity-weighted ' if self.weighted else ''}NDCG@{self.k}"


def verdict(log: LogStatistics, clickers: np.ndarray, search: Search | None, judged: Judged | None) -> list[str]:
    """Paragraphs, the most important first."""
    paragraphs = []
    if judged:
        paragraphs.append(_quality(judged))
        if search and judged.models[0] == search.chosen:
            paragraphs.append(_debiasing(judged, search))
        if "lists" in judged.models[1:]:
            paragraphs.append(f"The published model {_compared(judged, PUBLISHED, 'lists', 'the other lists')}.")
        paragraphs += [" ".join(["Take care.", *judged.gaps])] if judged.gaps else []
        if judged.figures.all("true_ndcg"):
            paragraphs.append(_truth(judged))
    head = clickers[~tail_items(clickers)].sum() / log.pairs
    sentences = [
        f"The log has {log.pairs:,} distinct clicks by {log.users:,} users on {log.items:,} items.",
        f"The most popular {HEAD_SHARE:.0%} of the items take {head:.0%} of them.",
    ]
    if log.not_clicked:
        sentences.append(f"{log.not_clicked:,} rows that are not clicks were left out.")
    if log.rejected:
        sentences.append(f"{log.rejected:,} rows with a blank user or item were left out.")
    if log.accepted_columns:
        sentences.append(f"In the log, {accepted(log.accepted_columns)}")
    paragraphs.append(" ".join(sentences))
    return paragraphs


def accepted(columns: Sequence[str]) -> str:
    """The end of a sentence that says that the check for non-clicks was overruled."""
    return f"every row counts as a click, as --accept said, though {listed(columns)} suggests otherwise."


def served(counts: Mapping[str, int], k: int) -> str:
    notes = {
        "fallback_users": "Unknown users, who got the fallback list",
        "short_lists": f"Lists with fewer than {k:,} items",
        "unknown_items": "Items of --items that the model does not know, and left out",
    }
    return " ".join([f"Users served: {counts['users_served']:,}.", *counted(notes, counts)])


def _quality(judged: Judged) -> str:
    model = judged.models[0]
    ndcg = with_interval(judged.figures.get("ndcg_weighted", model=model), label="95% interval ")
    text = f'For {judged.users:,} users, on {judged.on}, "{model}" has a {judged.measure} of {ndcg}'
    if "popularity" in judged.models[1:]:
        return f"{text}, and {_compared(judged, model, 'popularity', 'a list of bestsellers')}."
    return f"{text}."


def _compared(judged: Judged, model: str, baseline: str, name: str) -> str:
    difference = judged.figures.get("ndcg_weighted_difference", model=f"{model} - {baseline}")
    verb = {1: "beats", 0: "cannot be told from", -1: "loses to"}[direction(difference)]
    return f"{verb} {name}, whose figure is {number(judged.figures.get('ndcg_weighted', model=baseline).value)}"


def _debiasing(judged: Judged, search: Search) -> str:
    model, get = search.chosen, judged.figures.get
    if not search.debiased:
        tried = any(not each.model.startswith(model) for each in search.candidates)
        return "Debiasing did not help: a plain model won on validation." if tried else "This model is not debiased."
    if "wmf" not in judged.models:
        return "Whether debiasing helped was not measured: `--model auto` compares it with a plain model."
    sign = direction(get("ndcg_weighted_difference", model=f"{model} - wmf"))
    lead = {1: "Debiasing helped", 0: "No evidence that debiasing helped", -1: "Debiasing did not help on this test"}
    ours, theirs = (get("recall", model=each, slice="tail").value for each in (model, "wmf"))
    tail = "" if np.isnan(ours) else f" It finds {ours:.1%} of the relevant long-tail items, against {theirs:.1%}."
    if judged.weighted and direction(get("ndcg_difference", model=f"{model} - wmf")) < 0:
        tail += " Unweighted, it predicts the logged clicks less well."
    return f"{lead[sign]}: the model {_compared(judged, model, 'wmf', 'plain matrix factorisation')}.{tail}"


def _truth(judged: Judged) -> str:
    true = {each.model: each.estimate.value for each in judged.figures.all("true_ndcg")}
    found = ", ".join(f'{number(value)} for "{model}"' for model, value in true.items())
    return f"This log is simulated, so what users like is known. By that truth, NDCG@{judged.k} is {found}."
