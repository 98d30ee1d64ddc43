"""What the search makes of a log, on simulations with known truth, and the settings from which it is fitted again."""

import dataclasses
import functools

import numpy as np
import pytest

from liftline.artifacts.click_files import ModelSettings
from liftline.artifacts.serialization import from_json, to_json
from liftline.errors import UsageError
from liftline.simulate.click_logs import clicks as simulate
from liftline.stats.ranking import csr
from liftline.stats.ranking.interactions import Interactions
from liftline.trainer.recs import search
from liftline.trainer.recs.als import WMF, RelMF
from liftline.trainer.recs.blend import Blend
from liftline.trainer.recs.item_biases import PopularityCorrection, Trend
from liftline.trainer.recs.item_to_item import EASE
from liftline.trainer.recs.logistic import ExposureMF
from liftline.trainer.recs.model import Popularity
from liftline.trainer.recs.registry import BLEND_PARTS, direct_part, model_from_settings
from liftline.trainer.recs.search import CLICK_PARTS, select_model
from liftline.trainer.recs.selection import Holdout
from tests.helpers.rankings import all_scores, top_items

SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 6))]
SHAPE = 500, 300


def holdout_of(shape, user, item, held_out=None, repeats=False, **columns):
    """Hold out the given rows, or else a random tenth."""
    held_out = np.random.default_rng(0).random(len(user)) < 0.1 if held_out is None else held_out
    rows = {name: np.asarray(column) for name, column in {"user": user, "item": item, **columns}.items()}
    parts = ({name: column[part] for name, column in rows.items()} for part in (~held_out, held_out))
    return Holdout.from_splits(*(Interactions.from_rows([part], shape) for part in parts), repeats)


@functools.cache
def promoted(seed):
    log = simulate(*SHAPE, 10_000, "promoted", seed=seed)
    return log, holdout_of(SHAPE, log.table["user"], log.table["item"])


@pytest.fixture(autouse=True, scope="module")
def fits_are_shared():
    """Let the many searches of one log share their slowest fits, which only the model, log and seed decide."""
    with pytest.MonkeyPatch.context() as patch:
        for model in (ExposureMF, WMF):
            patch.setattr(model, "fit", cached_without_arrays(model.fit))
        yield


def cached_without_arrays(fit):
    cached = functools.cache(fit)
    return lambda *given, **options: (cached if options.get("propensities") is None else fit)(*given, **options)


@functools.cache
def searched(seed, **options):
    return select_model(promoted(seed)[1], **options)


def true_precision(fit, seed=0):
    log, holdout = promoted(seed)
    lists = top_items(fit, 10, holdout.train.clicks + holdout.validation.clicks)
    return np.take_along_axis(log.truth.relevance(np.arange(SHAPE[0])), lists, axis=1).mean()


TINY_LOG = simulate(150, 150, 1000, "boutique").table
TINY = holdout_of((150, 150), TINY_LOG["user"], TINY_LOG["item"])


@pytest.fixture
def few_parts(monkeypatch):
    monkeypatch.setattr(search, "CLICK_PARTS", [(Popularity(), 0.2, np.inf), (EASE(), 0.8, np.inf)])


@pytest.mark.parametrize("seed", SEEDS)
def test_auto_beats_the_baselines_on_true_relevance(seed):
    result, holdout = searched(seed), promoted(seed)[1]
    assert list(result.fits) == ["blend", "wmf", "popularity"]
    assert (result.record.notes, result.record.signals, result.record.evidence) == ([], {}, "clicks")
    chosen, wmf, popularity = (true_precision(fit, seed) for fit in result.fits.values())
    assert chosen > wmf > 1.2 * popularity
    assert true_precision(result.model.fit(holdout.train + holdout.validation), seed) > chosen


@pytest.mark.parametrize("seed", SEEDS)
def test_without_labels_the_correction_costs_no_accuracy_and_a_stronger_one_lists_more(seed):
    record = searched(seed).record
    by_eta = {correction.eta: correction for correction in record.corrections}
    assert by_eta[record.eta].ndcg >= by_eta[0].ndcg - min(by_eta[record.eta].margin, 0.025 * by_eta[0].ndcg)
    assert record.eta < 1
    assert by_eta[1].coverage > by_eta[0].coverage
    assert by_eta[1].tail_recall > by_eta[0].tail_recall


@pytest.mark.parametrize(
    ("costs", "error", "period", "eta"),
    [
        ((0, 0, 0), 1e-4, 7, 0.3),
        ((0, 0, 0), 1e-4, None, 0.1),  # a random holdout justifies no more
        ((0, 0, 0.005), 1e-4, 7, 0.2),
        ((0.005, 0.005, 0.005), 1e-4, 7, 0),
        ((0, 0, 0), 0.02, 7, 0),  # the noise could hide a real cost
    ],
)
def test_the_strongest_correction_without_a_significant_cost_is_taken(
    monkeypatch, few_parts, costs, error, period, eta
):
    monkeypatch.setattr(search, "ETAS", (0, 0.1, 0.2, 0.3))
    noise = np.array([0, error, -error])
    scores = iter([np.ones(3)] * 4 + [1 - cost + noise for cost in np.repeat(costs, 2)] + [np.ones(3)])
    monkeypatch.setattr(search.Validation, "ndcg", lambda *_: next(scores))
    monkeypatch.setattr(search, "TREND_HALF_LIVES", ())
    assert select_model(dataclasses.replace(TINY, period=period)).record.eta == eta


def test_a_given_eta_is_the_blends_and_is_measured_too():
    result = searched(0, eta=0.65, clip=0.1)
    assert (result.record.eta, result.model.parts[-1]) == (0.65, PopularityCorrection(0.65, 0.1, tail_eta=0.5))
    assert 0.65 in [correction.eta for correction in result.record.corrections]
    assert true_precision(result.factors) > true_precision(searched(0, eta=0).factors)
    assert not searched(0, eta=0).record.debiased


@pytest.mark.parametrize("seed", SEEDS)
def test_an_unbiased_sample_gets_the_strong_correction_that_random_exposure_calls_for(seed):
    log, holdout = promoted(seed)
    user, item = np.nonzero((np.random.default_rng(seed).random(SHAPE) < 0.1) & ~holdout.train.clicks.toarray())
    liked = log.truth.likes(user, item)
    sample = csr.from_pairs(user[liked], item[liked], SHAPE), csr.from_pairs(user, item, SHAPE)
    result = select_model(holdout, unbiased=sample)
    assert result.record.evidence == "unbiased"
    assert result.record.eta > 0.3
    assert select_model(holdout, unbiased=sample, eta=result.record.eta).model == result.model
    others = (np.random.default_rng([seed, 1]).random(SHAPE) > 0.1) | holdout.train.clicks.toarray()

    def likes_in_another_sample(fit):
        best = np.where(others, -np.inf, all_scores(fit)).argsort()[:, -5:]
        return log.truth.likes(np.arange(SHAPE[0]).repeat(5), best.ravel()).mean()

    assert likes_in_another_sample(result.factors) > 1.03 * likes_in_another_sample(searched(seed).factors)
    assert likes_in_another_sample(result.factors) > likes_in_another_sample(result.fits["uncorrected"])


def genre_clicks(rng, genres):
    """Return a user and an item for each cell of `genres`, which are by [user, click]. A genre has 30 items."""
    return np.indices(genres.shape)[0].ravel(), (30 * genres + rng.integers(30, size=genres.shape)).ravel()


def share_in_genre(result, holdout, genre):
    return np.mean(top_items(result.factors, 5, holdout.train.clicks) // 30 == np.reshape(genre, (-1, 1)))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("come_back", [True, False])
def test_recency_follows_a_change_of_taste_even_if_users_come_only_once(few_parts, seed, come_back):
    rng = np.random.default_rng(seed)
    old, new = rng.integers(10, size=(2, 500, 1))
    step = np.tile(np.arange(20.0), 500)
    user, item = genre_clicks(rng, np.where(np.arange(20) < 12, old, new))
    time = step if come_back else 20 * user + step
    holdout = holdout_of(SHAPE, user, item, time >= 0.9 * time.max(), first=time, last=time)
    assert (holdout.period is not None) == come_back
    result = select_model(holdout)
    assert result.record.signals == {"recency": True}
    assert share_in_genre(result, holdout, new) > 0.85


@pytest.mark.parametrize("seed", SEEDS)
def test_a_trend_retires_items_that_are_no_longer_clicked(few_parts, seed):
    rng = np.random.default_rng(seed)
    user, time = rng.integers(500, size=10_000), rng.uniform(0, 100, 10_000)
    item = (2.5 * time + rng.uniform(0, 50, 10_000)).astype(int)  # each is on offer for 20 days
    holdout = holdout_of(SHAPE, user, item, time >= 95, first=time, last=time)
    result = select_model(holdout)
    assert any(isinstance(part, Trend) for part in result.model.parts)
    assert np.mean(top_items(result.factors, 5, holdout.train.clicks) > 230) > 0.9


@pytest.mark.parametrize("seed", SEEDS)
def test_weights_that_mark_real_interest_are_kept(few_parts, seed):
    rng = np.random.default_rng(seed)
    liked, glanced = rng.integers(10, size=(2, 500, 1))
    step = np.tile(np.arange(20), 500)
    user, item = genre_clicks(rng, np.where(np.arange(20) < 11, glanced, liked))
    holdout = holdout_of(SHAPE, user, item, step >= 18, weight=np.where(step < 11, 1.0, 5))
    result = select_model(holdout)
    assert result.record.signals == {"weights": True}
    assert share_in_genre(result, holdout, liked) > 0.85


@pytest.mark.slow
def test_weights_and_times_that_are_noise_are_seldom_kept(few_parts):
    kept = []
    for seed in range(6):
        rng, table = np.random.default_rng(seed), promoted(0)[0].table
        time, weight = rng.uniform(0, 100, 10_000), rng.lognormal(size=10_000)
        holdout = holdout_of(SHAPE, table["user"], table["item"], time > 90, first=time, last=time, weight=weight)
        kept += select_model(holdout, eta=0).record.signals.values()
    assert len(kept) == 12
    assert sum(kept) <= 3


@pytest.mark.parametrize("seed", SEEDS)
def test_with_repeats_the_blend_beats_a_users_own_counts_where_habits_lapse(few_parts, seed):
    rng = np.random.default_rng(seed)
    habit = rng.integers(10_000, size=80_000)
    user, item, begins = rng.integers(500, size=10_000), rng.integers(300, size=10_000), rng.uniform(-30, 120, 10_000)
    time = begins[habit] + rng.uniform(0, 40, len(habit))
    habit, later, time = (array[(time > 0) & (time < 110)] for array in (habit, time >= 100, time))
    columns = {"first": time, "last": time, "count": np.ones(len(time), int)}
    holdout = holdout_of(SHAPE, user[habit], item[habit], later, repeats=True, **columns)
    result = select_model(holdout)
    bought = holdout.validation.clicks.toarray()
    ours, counts = (
        np.take_along_axis(bought, top_items(result.fits[name], 3), 1).mean() for name in ("blend", "own-counts")
    )
    assert result.record.signals["repeats"]
    assert ours > 2 * counts


@pytest.mark.parametrize("seed", SEEDS)
def test_with_impressions_lists_follow_what_is_liked_and_not_what_is_shown(few_parts, seed):
    rng, truth = np.random.default_rng(seed), promoted(seed)[0].truth
    user, item = np.nonzero(rng.random(SHAPE) < rng.permutation(np.geomspace(0.05, 1, 300)))
    liked = truth.likes(user, item)
    result = select_model(holdout_of(SHAPE, user, item, count=liked.astype(int), impressions=np.ones(len(user))))
    assert (result.record.evidence, result.record.signals) == ("impressions", {"impressions": True})
    blind = select_model(holdout_of(SHAPE, user[liked], item[liked]))
    relevance = truth.relevance(np.arange(500))
    ours, by_rate, by_clicks = (
        np.take_along_axis(relevance, top_items(fit, 10, csr.from_pairs(user[liked], item[liked], SHAPE)), 1).mean()
        for fit in (result.factors, result.fits["click-rate"], blind.factors)
    )
    assert ours > 1.1 * max(by_rate, by_clicks)


@pytest.mark.parametrize("seed", SEEDS)
def test_items_that_are_clicked_less_only_for_their_positions_are_listed(few_parts, seed):
    """The last 30 items are twice as attractive, and are examined a quarter as often."""
    rng, shape = np.random.default_rng(seed), (1300, 60)
    user, item = np.nonzero(rng.random(shape) < 0.5)
    examined = np.where(item < 30, 0.8, 0.2)
    clicked = rng.random(len(user)) < examined * np.where(item < 30, 0.3, 0.6)
    result = select_model(holdout_of(shape, user, item, count=clicked.astype(int), impressions=examined))
    assert np.mean(top_items(result.factors, 10) >= 30) > 0.95


def test_a_correction_does_not_favour_items_that_were_seldom_shown_and_never_clicked():
    user, item = np.nonzero(np.random.default_rng(0).random((300, 50)) < np.where(np.arange(50) < 40, 0.5, 0.01))
    count = ((item < 40) & (user % (2 + item // 10) == 0)).astype(int)
    log = Interactions.from_rows(
        [{"user": user, "item": item, "count": count, "impressions": count * 0 + 1.0}], (300, 50)
    )
    lift = PopularityCorrection(3).biases(log, None)
    assert lift[40:].max() < lift[30:40].min()


@pytest.mark.parametrize("seed", SEEDS)
def test_event_weights_turn_the_lists_to_what_is_bought_though_views_are_commoner(few_parts, seed):
    rng = np.random.default_rng(seed)
    bought, viewed = rng.integers(10, size=(2, 500, 1))
    user, item = genre_clicks(rng, np.where(np.arange(20) < 14, viewed, bought))
    holdout = holdout_of(SHAPE, user, item, weight=np.tile(np.where(np.arange(20) < 14, 1.0, 10), 500))
    result = select_model(dataclasses.replace(holdout, graded=True))
    assert share_in_genre(result, holdout, bought) > 0.85


def test_impressions_without_personal_taste_are_ranked_by_click_rate(few_parts):
    dropped = []
    for seed in range(4):
        rng, shape = np.random.default_rng(seed), (1500, 100)
        user, item = np.nonzero(rng.random(shape) < 0.5)
        liked = rng.random(len(user)) < rng.uniform(0.1, 0.7, 100)[item]
        holdout = holdout_of(shape, user, item, count=liked.astype(int), impressions=np.ones(len(user)))
        dropped.append([part.name for part in select_model(holdout).model.parts] == ["click-rate"])
    assert sum(dropped) >= 3


@pytest.mark.parametrize("seed", SEEDS)
def test_true_propensities_get_a_strong_correction(few_parts, seed):
    rng, truth = np.random.default_rng(seed), promoted(seed)[0].truth
    seen = rng.permutation(np.geomspace(0.1, 1, 300))
    user, item = np.nonzero(rng.random(SHAPE) < seen)
    liked = truth.likes(user, item)
    assert select_model(holdout_of(SHAPE, user[liked], item[liked]), propensities=seen).record.eta >= 0.3


def test_nothing_is_recommended_again_where_nobody_has_repeated(few_parts):
    time = np.arange(3000.0)
    columns = {"first": time, "last": time, "count": np.ones(3000, int)}
    result = select_model(holdout_of((3000, 50), np.arange(3000), np.arange(3000) % 50, time > 2700, True, **columns))
    assert result.record.signals["repeats"] is False
    assert "repurchase" not in str(result.model)


def test_the_final_fit_uses_given_propensities_as_the_validated_one_did(monkeypatch):
    monkeypatch.setattr(search, "CLICK_PARTS", [(ExposureMF(eta=0, factors=4, steps=10), 1, np.inf)])
    given = np.geomspace(0.1, 1, 150)
    result = select_model(TINY, eta=0, propensities=given)
    np.testing.assert_allclose(all_scores(result.model.fit(TINY.train, propensities=given)), all_scores(result.factors))


def test_without_validation_clicks_the_parts_keep_their_weights_and_a_note_says_so(few_parts):
    result = select_model(Holdout(TINY.train, Interactions(csr.from_pairs([], [], TINY.train.shape))))
    assert result.model == Blend((Popularity(), EASE()), (0.2, 0.8))
    assert (result.record.eta, result.record.corrections) == (0, [])
    assert "too little validation data" in result.record.notes[-1]


def test_a_large_log_gets_fewer_parts_and_says_what_was_skipped(monkeypatch):
    monkeypatch.setattr(search, "_log_size", lambda log: 10**8)
    record = select_model(TINY, factors=4).record
    names = [tried.model.partition("(")[0] for tried in record.candidates[:-1]]
    assert names == ["popularity", "wmf", "ease", "ease", "rp3beta", "rp3beta"]
    assert "factors=4" in record.candidates[1].model
    assert record.notes[0].startswith("exposure-mf")


def test_a_named_model_does_no_search_and_takes_the_given_settings():
    result = select_model(TINY, "rel-mf", eta=0.2, clip=0.0, factors=5)
    assert [tried.model for tried in result.record.candidates] == [str(result.model)] == [str(RelMF(0.2, 0.0, 5))]
    assert result.factors.users.shape == (150, 5)


def test_a_named_model_drops_factors_that_only_fit_noise(monkeypatch):
    monkeypatch.setattr(search, "model_from_settings", lambda _: WMF(regularization=0.05))
    holdout = promoted(0)[1]
    trimmed, whole = select_model(holdout, "wmf"), select_model(holdout, "wmf", factors=64)
    assert trimmed.factors.items.shape[1] == trimmed.model.factors < whole.model.factors
    assert true_precision(trimmed.model.fit(holdout.train, start=trimmed.factors)) > 1.1 * true_precision(whole.factors)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "relmf"}, "Did you mean 'rel-mf'"),
        ({"factors": 0}, "at least 1"),
        ({"model": "exposure-mf", "eta": -1}, "eta"),
        ({"propensities": np.zeros(150)}, "above 0"),
    ],
)
def test_a_wrong_option_names_the_fix(options, message):
    with pytest.raises(UsageError, match=message):
        select_model(TINY, **options)


def stored_and_read(model):
    return model_from_settings(from_json(ModelSettings, to_json(model.to_settings()), "liftline.json"))


CLICK_MODELS = [model_from_settings(part) if isinstance(part, ModelSettings) else part for part, _, _ in CLICK_PARTS]
OTHER_PARTS = [model_from_settings(ModelSettings(name)) for name in BLEND_PARTS]


@pytest.mark.parametrize("model", [*CLICK_MODELS, *OTHER_PARTS, RelMF(eta=1 / 3)], ids=str)
def test_stored_settings_give_back_the_model_with_the_types_of_its_parameters(model):
    read = stored_and_read(model)
    assert read == model
    assert list(map(type, read.parameters.values())) == list(map(type, model.parameters.values()))


def test_stored_settings_keep_the_exact_weights_of_a_blend_and_tell_its_direct_part():
    blend = Blend((ExposureMF(), EASE(), Popularity()), (1 / 3, 1 / 6, 1 / 2))
    assert stored_and_read(blend) == blend
    assert direct_part(blend.to_settings()) == Blend(blend.parts[1:], blend.weights[1:])


@pytest.mark.parametrize("settings", [ModelSettings("slim"), ModelSettings("wmf", {"depth": 3})])
def test_settings_that_this_version_lacks_are_refused(settings):
    with pytest.raises(UsageError, match="has no model"):
        model_from_settings(settings)
