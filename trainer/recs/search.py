"""Choose a model: the one that was named, or for `auto` a blend that is fitted to the log.

No single model is best on every real log, and tuning one gains less than blending several untuned ones. So `auto`
fits a fixed set of parts, each once, and spends the validation data on how to combine them:

1. Fit the `CLICK_PARTS`, and those for any times, repeats and impressions.
2. Choose how the item-to-item parts weight a user's history, by its times and weights.
3. Stack the parts: on held-out clicks, or on held-out impressions if the log has them, and then on any unbiased sample.
4. Correct for popularity, as far as the evidence supports.
"""

import dataclasses
import functools
import math
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from liftline.artifacts import click_files
from liftline.artifacts.click_files import CandidateRecord, CorrectionRecord, ModelSettings, SearchRecord
from liftline.config.settings import RECS_MODELS
from liftline.errors import UsageError, quote_names, suggestion
from liftline.stats.common.intervals import Estimate, safe_divide
from liftline.stats.ranking.interactions import COUNT, IMPRESSIONS, LAST, WEIGHT, Interactions
from liftline.stats.ranking.propensities import check_eta_and_clip
from liftline.trainer.recs.als import WMF, ImpressionMF
from liftline.trainer.recs.blend import Blend, top_spread
from liftline.trainer.recs.item_biases import ClickRate, PopularityCorrection, Trend
from liftline.trainer.recs.item_to_item import EASE, ItemToItemModel, RP3Beta
from liftline.trainer.recs.model import DebiasedModel, Factors, Popularity, RelevanceModel
from liftline.trainer.recs.registry import model_from_settings
from liftline.trainer.recs.repeats import OwnCounts, Repurchase
from liftline.trainer.recs.selection import VALIDATION_K, Holdout, Validation, is_gain

# The parts that learn from clicks. Each has its weight before validation has a say, and the largest log that it is
# fitted to, as measured by `_log_size`. Those that need TensorFlow are given as settings, so that only a fit loads it.
SMALL, LARGE = 500_000, 3_000_000
CLICK_PARTS: tuple[tuple[RelevanceModel | ModelSettings, float, float], ...] = (
    (Popularity(), 0.02, math.inf),
    (WMF(tolerance=0.07), 0.14, math.inf),
    (WMF(factors=128, confidence=10, regularization=0.35, tolerance=0.07), 0.1, LARGE),
    (ModelSettings("exposure-mf", {"eta": 0}), 0.3, LARGE),
    (ModelSettings("exposure-mf", {"eta": 0, "level": -1.5, "taste": 1.5, "prune": False}), 0.09, SMALL),
    (EASE(regularization=0.7), 0.06, math.inf),
    (EASE(regularization=4), 0.19, math.inf),
    (RP3Beta(beta=0.15), 0.05, math.inf),
    (RP3Beta(beta=0.5), 0.05, math.inf),
)
# The other parts' weights before validation has a say, where those above add up to 1. A trend must earn its weight.
REPURCHASE_WEIGHT, CLICK_RATE_WEIGHT, IMPRESSION_MF_WEIGHT = 5.0, 8.0, 0.5
MAX_LOGIT_WEIGHT = 3.0  # A part that needs more is nearly flat by chance, and would swamp the rest on more data.
TREND_HALF_LIVES = (0.25, 2.0)  # in validation periods
MIN_USERS_TO_DROP_TASTE = 500  # Fewer users' impressions may miss a gain that is there.

# For each column that can weight a history: its name in the report, the parameter, and the values to try in turn.
HISTORY_WEIGHTINGS = {
    LAST: ("recency", "recency", (0.25, 0.5, 1.0, 1.5)),
    WEIGHT: ("weights", "strength", (0.25, 0.5, 1.0, 2.0)),
}
STANDARD_ERRORS = 1.5  # paired ones, by which one candidate must beat another to replace it
STACKED_ERRORS = 2.5  # the same for a blend, whose weights were fitted to the same users
MIN_FACTORS = 4

ETAS = (0.0, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.5, 0.75, 1.0)
CORRECTION_K = 10
# Lifting rare items costs less accuracy than demoting bestsellers. So where nothing tells how exposure goes with
# popularity, the correction begins with the tail: its further exponent is a multiple of eta, up to a limit.
TAIL_ETA_FACTOR, MAX_TAIL_ETA = 5, 0.5
MAX_HIDDEN_COST = 0.025  # the share of NDCG that the 95% interval of a correction's cost must stay under
# Clicks that are held out at random flatter rare items, whose clicks come in bursts. On a grocery log an eta of 0.3
# seemed free by those, and cost a tenth of the NDCG in later weeks. So only a later period can justify more than this.
MAX_UNTIMED_ETA = 0.1

LabelledPairs = tuple[csr_array, csr_array]  # those that were liked, and all that were shown


@dataclasses.dataclass(frozen=True, eq=False)
class SearchResult:
    """The chosen model, and how it was chosen.

    Attributes:
        model: The winner.
        fits: By name, on the training part: the winner's first, and then those of the baselines.
        record: What the report says of the choice.
    """

    model: RelevanceModel
    fits: dict[str, Factors]
    record: SearchRecord

    @property
    def factors(self) -> Factors:
        """The winner's fit on the training part."""
        return self.fits[self.model.name]


def select_model(
    holdout: Holdout,
    model: str = "auto",
    *,
    unbiased: LabelledPairs | None = None,
    eta: float | None = None,
    clip: float | None = None,
    factors: int | None = None,
    propensities: np.ndarray | None = None,
    seed: int = 0,
    on_fit: Callable[[], None] = lambda: None,
) -> SearchResult:
    """Fit one model, or build the blend of `auto`.

    Args:
        holdout: The log to fit on, and that to validate on.
        model: A name in `RECS_MODELS`, or "auto".
        unbiased: Randomly shown pairs for `auto` to choose on.
        eta: If given, the strength of the blend's correction, or the hyperparameter of a named model that has it.
        clip: The floor of the propensities, likewise.
        factors: For every model that has them. Without it, a model may keep only the factors that help.
        propensities: The user's own, one for each item.
        seed: Of all random draws.
        on_fit: Called after each candidate, to show progress.
    """
    if model != "auto" and model not in RECS_MODELS:
        names = ["auto", *RECS_MODELS]
        raise UsageError(f"There is no model {model!r}.{suggestion(model, names)} Use one of {quote_names(names)}.")
    if factors is not None and factors < 1:
        raise UsageError(f"factors is {factors}, but a model needs at least 1. Leave it out for the default.")
    if not holdout.train.clicks.nnz:
        raise UsageError("There are no clicks to train on. Give a log of at least 1,000 clicks.")
    check_eta_and_clip(eta or 0, clip or 0)

    search = _Search(holdout, propensities, seed, on_fit)
    if model == "auto":
        return search.blend(unbiased, 0.0 if clip == 1 else eta, clip or 0.0, factors)
    named = model_from_settings(ModelSettings(model)).with_parameters(eta=eta, clip=clip, factors=factors)
    return search.single(named, may_truncate=not factors)


@dataclasses.dataclass(frozen=True, eq=False)
class _Candidate:
    """A model, its fit on the training part, and its validation lists with their `Validation.ndcg`."""

    model: RelevanceModel
    fit: Factors
    lists: np.ndarray
    ndcg: np.ndarray


class _Search:
    """The steps of a search, and the record of what they tried."""

    def __init__(
        self, holdout: Holdout, propensities: np.ndarray | None, seed: int, on_fit: Callable[[], None]
    ) -> None:
        self._holdout, self._log = holdout, holdout.train
        self._propensities, self._seed, self._on_fit = propensities, seed, on_fit
        self._has_impressions = IMPRESSIONS in self._log.columns
        shown = holdout.validation.pairs if self._has_impressions else None
        self._validation = Validation(holdout, holdout.relevant(holdout.validation), shown, propensities, seed)
        self._tried: list[CandidateRecord] = []
        self._notes: list[str] = []
        self._signals: dict[str, bool] = {}

    def single(self, model: RelevanceModel, may_truncate: bool) -> SearchResult:
        """Return a named model, with only the factors or the weighting of histories chosen."""
        model.require_memory(self._log)
        candidate = self._try(model, propensities=self._propensities)
        (candidate,) = self._weight_histories([self._drop_weak_factors(candidate) if may_truncate else candidate])
        if self._log.columns and not isinstance(model, ItemToItemModel):
            self._notes.append(f"{model.name} learns from the clicks alone. `--model auto` uses the other columns too.")
        return self._result(candidate.model, {model.name: candidate.fit})

    def blend(
        self, unbiased: LabelledPairs | None, eta: float | None, clip: float, factors: int | None
    ) -> SearchResult:
        """Return the blend of `auto`. See `select_model` for the arguments."""
        parts, prior = self._fit_parts(factors)
        parts = self._weight_histories(parts)
        has_exposure = self._has_impressions or unbiased or self._propensities is not None
        stack = _Stack(parts, self._log, self._propensities, clip, 0.0 if has_exposure else MAX_TAIL_ETA)
        validation, evidence = self._validation, "impressions" if self._has_impressions else "clicks"
        # Labels of shown items can tell how strong the correction should be. Clicks would always ask for none.
        # It is fitted even if eta is given, so that each point of the report's curve is what that eta gives.
        stacked = stack.learn(validation, prior, fits_eta=self._has_impressions, standardise=True)
        if not stacked:
            self._notes.append("There is too little validation data, so the parts keep their default weights.")
        weights, fitted_eta = stacked or (prior, 0.0)
        if self._has_impressions and self._click_rate_suffices(parts, stack.combine(weights, fitted_eta)[1]):
            weights, fitted_eta = np.array([isinstance(part.model, ClickRate) for part in parts], float), 0.0
        if unbiased:
            sample = Validation(self._holdout, *unbiased, seed=self._seed)
            if stacked := stack.learn(sample, weights, fits_eta=True):
                validation, evidence, (weights, fitted_eta) = sample, "unbiased", stacked
        if eta is None and evidence != "clicks":
            eta = round(fitted_eta, 2)

        around = [round(share * fitted_eta, 2) for share in (0.75, 1, 1.25)] if fitted_eta > ETAS[-1] else []
        etas = sorted({*ETAS, *around, eta or 0.0}) if len(validation.users) else []
        corrections, costs = _measure_corrections(validation, etas, lambda value: stack.combine(weights, value)[1])
        if eta is None:
            eta = max((value for value in etas if self._is_free(value, costs[value])), default=0.0)
        blend, fit = stack.combine(weights, eta)
        self._try(blend, lambda: fit)
        self._note_signals(blend, parts)

        fits = {blend.name: fit}
        if plain := [part for part in parts if isinstance(part.model, WMF)]:
            fits[WMF.name] = max(plain, key=lambda part: part.ndcg[0]).fit
        if evidence == "unbiased" and eta:
            fits[click_files.UNCORRECTED] = stack.combine(weights, 0)[1]
        return self._result(blend, fits, evidence=evidence, eta=eta, corrections=corrections)

    def _is_free(self, eta: float, cost: Estimate) -> bool:
        """Return whether a correction costs no accuracy beyond noise.

        The user's own propensities are evidence for a correction, so that is all that they need. Popularity is not,
        so the noise must also be too small to hide a real cost.
        """
        is_within_noise = (cost.value <= cost.margin()).all()
        if self._propensities is not None:
            return bool(is_within_noise)
        is_small = (cost.value + cost.margin() < MAX_HIDDEN_COST).all()
        return bool(is_within_noise and is_small and (self._holdout.period or eta <= MAX_UNTIMED_ETA))

    def _click_rate_suffices(self, parts: list[_Candidate], blend: Factors) -> bool:
        """Return whether many users' impressions show no gain of the `blend` over the click rate, and note it if so."""
        rate = next(part for part in parts if isinstance(part.model, ClickRate))
        ndcg = self._validation.ndcg(self._validation.lists(blend))
        if len(self._validation.users) < MIN_USERS_TO_DROP_TASTE or is_gain(ndcg, rate.ndcg, STACKED_ERRORS):
            return False
        self._notes.append("On validation impressions, no personal order did better than the items' click rates.")
        return True

    def _fit_parts(self, factors: int | None) -> tuple[list[_Candidate], np.ndarray]:
        """Fit the parts that suit the log, and return them with their prior weights."""
        size, period, prior = _log_size(self._log), self._holdout.period, {}
        for part, weight, largest in CLICK_PARTS:
            if size <= largest:
                model = model_from_settings(part) if isinstance(part, ModelSettings) else part
                # The time to make lists grows with the neighbours.
                fewer = model.neighbours // 2 if isinstance(model, ItemToItemModel) and size > LARGE else None
                prior[model.with_parameters(factors=factors, neighbours=fewer)] = weight
        if size > LARGE:
            self._notes.append("exposure-mf and the wider wmf were skipped to save time on a log this large.")
        if period:
            prior |= {Trend(float(f"{share * period:.3g}")): 0.0 for share in TREND_HALF_LIVES}
        if self._holdout.repeats and (self._log + self._holdout.validation).columns[COUNT].max() < 2:
            self._signals["repeats"] = False
        elif self._holdout.repeats:
            repurchase = Repurchase().with_parameters(horizon=period)
            repurchase.require_memory(self._log)
            if period:
                repurchase = repurchase.learn(self._log, self._holdout.validation.clicks, self._seed)
            prior[repurchase] = REPURCHASE_WEIGHT
        if self._has_impressions:
            prior |= {
                ClickRate(): CLICK_RATE_WEIGHT,
                ImpressionMF().with_parameters(factors=factors): IMPRESSION_MF_WEIGHT,
            }
        Blend(tuple(prior), tuple(prior.values())).require_memory(self._log)
        parts = [self._try(model) for model in prior]
        if size > LARGE and not factors:  # WMF is then the only factor model
            parts = [self._drop_weak_factors(part) for part in parts]
        return parts, np.array(list(prior.values()))

    def _weight_histories(self, parts: list[_Candidate]) -> list[_Candidate]:
        """Return the parts with the weighting of histories that suits the best item-to-item model among them.

        Each parameter rises for as long as that gains, and is kept only if the whole gain is significant.
        """
        weighable = [part for part in parts if isinstance(part.model, ItemToItemModel)]
        if not weighable:
            return parts
        probe = start = max(weighable, key=lambda part: part.ndcg[0])
        chosen = {}
        for column, (signal, parameter, values) in HISTORY_WEIGHTINGS.items():
            if column not in self._log.columns:
                continue
            best = probe
            for value in values:
                tried = self._reweighted(probe, {parameter: value})
                if not tried.ndcg[0] >= best.ndcg[0]:
                    break
                best = tried
            self._signals[signal] = is_gain(best.ndcg, probe.ndcg, STANDARD_ERRORS)
            if self._signals[signal]:
                probe, chosen[parameter] = best, best.model.parameters[parameter]
        if not chosen:
            return parts
        return [
            probe if part is start else self._reweighted(part, chosen) if part in weighable else part for part in parts
        ]

    def _reweighted(self, part: _Candidate, parameters: Mapping[str, float]) -> _Candidate:
        model, sparse = part.model.with_parameters(**parameters), part.fit.sparse
        assert isinstance(model, ItemToItemModel)
        assert sparse
        return self._try(model, lambda: model.with_similarities(sparse.items, self._log))

    def _drop_weak_factors(self, candidate: _Candidate) -> _Candidate:
        """Halve the factors for as long as that is significantly better. The weakest often hold only noise."""
        while candidate.model.can_truncate and (factors := candidate.model.parameters["factors"] // 2) >= MIN_FACTORS:
            model = candidate.model.with_parameters(factors=factors)
            smaller = self._try(model, functools.partial(candidate.fit.truncated, factors))
            if not is_gain(smaller.ndcg, candidate.ndcg, STANDARD_ERRORS):
                break
            candidate = smaller
        return candidate

    def _note_signals(self, blend: Blend, parts: list[_Candidate]) -> None:
        """Record which of the log's other columns the blend's parts use."""
        kinds = {"recency": (Trend,), "repeats": (Repurchase,), "impressions": (ClickRate, ImpressionMF)}
        weights_histories = any(isinstance(part, ItemToItemModel) for part in blend.parts)
        self._signals = {signal: kept and weights_histories for signal, kept in self._signals.items()}
        for signal, kind in kinds.items():
            if any(isinstance(part.model, kind) for part in parts):
                is_kept = any(isinstance(part, kind) for part in blend.parts)
                self._signals[signal] = self._signals.get(signal, False) or is_kept

    def _try(
        self,
        model: RelevanceModel,
        make_fit: Callable[[], Factors] | None = None,
        propensities: np.ndarray | None = None,
    ) -> _Candidate:
        """Fit a model, or take the fit that `make_fit` gives, and score and record it."""
        started = time.perf_counter()
        fit = make_fit() if make_fit else model.fit(self._log, propensities=propensities, seed=self._seed)
        lists = self._validation.lists(fit)
        candidate = _Candidate(model, fit, lists, self._validation.ndcg(lists))
        self._tried.append(CandidateRecord(str(model), float(candidate.ndcg[0]), time.perf_counter() - started))
        self._on_fit()
        return candidate

    def _result(self, model: RelevanceModel, fits: dict[str, Factors], **details: Any) -> SearchResult:
        """Return the result, with the fits of the baselines that apply to the log."""
        baselines = [Popularity(), *[OwnCounts()] * self._holdout.repeats, *[ClickRate()] * self._has_impressions]
        fits |= {baseline.name: baseline.fit(self._log) for baseline in baselines}
        weighted = self._propensities is not None and not self._has_impressions
        metric = f"NDCG@{VALIDATION_K}{', weighted by the inverse of your propensities' if weighted else ''}"
        debiased = model.is_debiased or (isinstance(model, DebiasedModel) and self._propensities is not None)
        record = SearchRecord(model.name, debiased, metric, self._tried, self._notes, signals=self._signals, **details)
        return SearchResult(model, fits, record)


class _Stack:
    """Fitted parts, from which blends are made without fitting anything again."""

    def __init__(
        self,
        parts: list[_Candidate],
        log: Interactions,
        propensities: np.ndarray | None,
        clip: float,
        max_tail_eta: float,
    ) -> None:
        self._parts, self._log, self._propensities = parts, log, propensities
        self._clip, self._max_tail_eta = clip, max_tail_eta
        self._spreads = np.array([top_spread(part.model, part.fit) for part in parts])

    def combine(self, weights: np.ndarray, eta: float) -> tuple[Blend, Factors]:
        """Return the blend of the parts that have weight, with the correction of this `eta`, and its fit."""
        terms = [
            (part.model, part.fit, float(weight), spread)
            for part, weight, spread in zip(self._parts, weights, self._spreads, strict=True)
            if weight
        ]
        if eta or self._propensities is not None:  # or the other parts would take those
            correction = PopularityCorrection(eta, self._clip, min(TAIL_ETA_FACTOR * eta, self._max_tail_eta))
            terms.append((correction, correction.fit(self._log, propensities=self._propensities), 1.0, 1.0))
        models, fits, kept_weights, spreads = zip(*terms, strict=True)
        blend = Blend(models, kept_weights)
        return blend, blend.combine(fits, spreads)

    def learn(
        self, validation: Validation, prior: np.ndarray, fits_eta: bool, standardise: bool = False
    ) -> tuple[np.ndarray, float] | None:
        """Return the parts' stacked weights and the correction's eta, or None if `validation` tells nothing.

        Args:
            validation: The data to stack on.
            prior: The weights to fall back on. A trend that has none must earn its weight.
            fits_eta: Whether to stack the correction too, whose weight is then its eta. Otherwise that is 0.
            standardise: Whether `prior` is for scores of equal spread among the candidates, and not a blend's own.
        """
        # Among the other parts' lists a user's own items would be few, and weights that suit the rest misrank them.
        rivals = [part for part in self._parts if isinstance(part.model, Repurchase)] or self._parts
        choices = validation.choices([part.lists for part in rivals])
        if not len(choices.users):
            return None
        users, items = validation.users[choices.users], choices.items
        scores = np.column_stack([part.fit.scores(users, items) for part in self._parts]) / self._spreads
        if standardise:
            prior = prior / (choices.spreads(scores) + 1e-12)
        optional = (prior == 0) & [isinstance(part.model, Trend) for part in self._parts]
        correction = PopularityCorrection(float(fits_eta)).biases(self._log, self._propensities)[items]
        *weights, eta = choices.stack(np.c_[scores, correction], np.append(prior, 0), np.append(optional, False))
        limits = [MAX_LOGIT_WEIGHT if part.model.is_logit else np.inf for part in self._parts]
        return (np.minimum(weights, limits), float(eta) if fits_eta else 0.0) if any(weights) else None


def _measure_corrections(
    validation: Validation, etas: Iterable[float], corrected: Callable[[float], Factors]
) -> tuple[list[CorrectionRecord], dict[float, Estimate]]:
    """Measure the fit that is `corrected` by each of the `etas`, which rise from 0.

    Returns:
        The accuracy, the coverage and the tail recall under each. And by eta, the share of NDCG that it costs, with
        lists of `CORRECTION_K` and of `VALIDATION_K`.
    """
    records, scores = [], {}
    for eta in etas:
        fit = corrected(eta)
        lists = validation.lists(fit)
        short = lists[:, :CORRECTION_K]
        scores[eta] = np.column_stack([validation.ndcg(short), validation.ndcg(lists)])  # by [replicate, length]
        margin = Estimate.from_replicates(scores[eta][:, 0] - scores[0][:, 0]).margin()
        coverage, tail_recall = validation.reach(fit, short)
        records.append(
            CorrectionRecord(eta, float(scores[eta][0, 0]), _or_none(margin), coverage, _or_none(tail_recall))
        )
    costs = {eta: safe_divide(scores[0] - score, scores[0][0]) for eta, score in scores.items()}
    return records, {eta: Estimate.from_replicates(cost) for eta, cost in costs.items()}


def _or_none(figure: float) -> float | None:
    return None if math.isnan(figure) else float(figure)


def _log_size(log: Interactions) -> int:
    """Return the work of a fit, in clicks. A user or an item costs about as much as 20."""
    return int(log.clicks.nnz + 20 * sum(log.shape))
