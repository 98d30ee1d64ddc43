"""The one ranking function, through a loaded model and through the blocks of a batch job."""

import itertools

import numpy as np
import pyarrow as pa
import pytest
from served_models import (
    GENRES,
    ITEMS,
    KINDS,
    MODELS,
    N_ITEMS,
    N_USERS,
    USERS,
    all_scores,
    greedy_list,
    simulate,
    write_model,
)

from liftline import storage
from liftline.artifacts import click_files
from liftline.artifacts.serialization import to_npz
from liftline.errors import UsageError
from liftline.ingest.values import to_keys
from liftline.recs import recommender
from liftline.recs.recommender import ModelFolder
from liftline.recs.serving.lists import ListMaker, ListRequest, Pairs
from liftline.recs.serving.loaded import LoadedModel
from liftline.stats.ranking import csr, single_search, topk

CAPS = [{}, {"genre": 1}, {"brand": 2, "tags": 2}, {"rare": 1}, {"genre": 3, "brand": 1}]
MARGINS = np.where(np.arange(N_ITEMS) % 17, np.random.default_rng(1).normal(2, 1.5, N_ITEMS), np.nan)
MARGINS_BY_ID = {item: margin for item, margin in zip(ITEMS, MARGINS, strict=True) if not np.isnan(margin)}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """For each kind, its loaded model and its factors."""
    folders = {kind: tmp_path_factory.mktemp(kind) for kind in KINDS}
    factors = {kind: write_model(folder, kind) for kind, folder in folders.items()}
    return {kind: (LoadedModel(folders[kind]), factors[kind]) for kind in KINDS}


@pytest.fixture(autouse=True)
def short_scans(monkeypatch):
    """Make the norms rule out items of so small a catalogue."""
    monkeypatch.setattr(single_search, "FIRST_ITEMS", 4)
    monkeypatch.setattr(single_search, "HEAD_FACTORS", 3)


def ids(items):
    return None if items is None else [ITEMS[item] for item in items]


def numbers(items):
    return [int(item.removeprefix("sku")) for item in items]


def some_items(rng, most):
    return rng.integers(0, N_ITEMS, rng.integers(0, most)).tolist()


def clicks_of(user):
    rows = simulate()[1]
    return {name: column[rows["user"] == user] for name, column in rows.items()}


def pairs_of(items_by_user):
    users = [user for user, items in items_by_user.items() for _ in items]
    items = pa.array(itertools.chain(*items_by_user.values()), pa.string())
    return Pairs(to_keys(pa.array(users)).to_numpy(), to_keys(items).to_numpy())


@pytest.mark.parametrize("kind", KINDS)
def test_lists_are_those_of_a_walk_down_all_scores(models, kind):
    (model, factors), rng = models[kind], np.random.default_rng(0)
    scores, folder = all_scores(factors), ModelFolder(model.folder)
    for _ in range(150):
        user, k, caps = rng.choice([-1, *rng.integers(0, N_USERS, 4)]), rng.integers(1, 12), rng.choice(CAPS)
        allowed, candidates = (some_items(rng, 200) if rng.random() < 0.4 else None for _ in range(2))
        exclude, include_seen = some_items(rng, 30), bool(rng.random() < 0.3)
        eligible = set(range(N_ITEMS - 1)) - set(exclude)
        for only in (allowed, candidates):
            eligible &= set(range(N_ITEMS) if only is None else only)
        if kind == "logged" and candidates is None and user >= 0:
            eligible &= set(folder.candidates[[user]].indices)
        if not include_seen and kind != "repeats":
            eligible -= set(clicks_of(user)["item"])
        expected = greedy_list(sorted(eligible, key=lambda item: (-scores[user, item], item)), k, caps)

        ruled = model.with_rules(items=ids(allowed), caps=caps, include_seen=include_seen)
        found = ruled.recommend(
            USERS[user] if user >= 0 else "nobody", k, candidates=ids(candidates), exclude=ids(exclude)
        )
        assert found.items == ids(expected)
        np.testing.assert_allclose(found.scores, scores[user, expected], rtol=1e-4, atol=1e-5)
        assert ("capped_lists" in found.counts) == (len(expected) < min(k, len(eligible)))
        assert ("empty_candidate_sets" in found.counts) == (candidates is not None and not eligible)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("case", range(5))
def test_a_batch_gives_the_lists_of_a_loaded_model(models, kind, case, tmp_path):
    model, rng, users = models[kind][0], np.random.default_rng(case), [*USERS[:20], 1, 2, 3, 4, 5]
    caps, explain, has_margins = CAPS[case], case in (1, 2), case in (2, 3)
    allowed = ids(range(0, N_ITEMS, 2)) if case == 4 else None
    own = {"history": {user: ids(some_items(rng, 4)) for user in users}} if case else {}
    own |= {"exclude": {user: ids(some_items(rng, 40)) for user in users}} if case else {}
    own |= {"candidates": {user: ids(some_items(rng, 120)) for user in users}} if case in (1, 3) else {}
    storage.write(margins := str(tmp_path / "margins.npz"), to_npz(margin=MARGINS))
    request = ListRequest(model.folder, 6, False, margins if has_margins else None, False, tuple(caps.items()), explain)

    maker = ListMaker(request, allowed and pa.array(allowed))
    batch = maker.make_lists(pa.array(users), **{name: pairs_of(items) for name, items in own.items()})

    ruled = model.with_rules(items=allowed, caps=caps, margins=MARGINS_BY_ID if has_margins else None)
    singles = [ruled.recommend(user, 6, explain=explain, **{name: own[name][user] for name in own}) for user in users]
    rows = batch.rows.to_pydict()
    assert rows["item"] == [item for single in singles for item in single.items]
    assert rows["source"] == [single.source for single in singles for _ in single.items]
    np.testing.assert_allclose(rows["score"], [score for single in singles for score in single.scores], 1e-4, 1e-6)
    if explain:
        assert rows["reason_1"] == [reasons[0][0] if reasons else None for one in singles for reasons in one.reasons]
    left_to_the_join = {"exclude_unknown_items", *(f"{name}_repeated" for name in own)}
    for name in {"capped_lists", "short_lists"}.union(*(single.counts for single in singles)) - left_to_the_join:
        assert batch.counts.get(name, 0) == sum(single.counts.get(name, 0) for single in singles), name


def test_a_user_without_logged_candidates_may_get_any_item(tmp_path):
    write_model(tmp_path, "logged")
    logged = ModelFolder(str(tmp_path)).candidates
    click_files.write_clicks(
        str(tmp_path), click_files.CANDIDATES, csr.filter_pairs(logged, csr.row_indices(logged) > 0)
    )
    model = LoadedModel(tmp_path)
    expected = model.with_rules(any_item=True).recommend(USERS[0], 5).items
    batch = ListMaker(ListRequest(str(tmp_path), 5)).make_lists(pa.array(USERS[:1]))
    assert len(expected) == 5 and model.recommend(USERS[0], 5).items == batch.rows["item"].to_pylist() == expected


def test_a_batch_counts_what_it_leaves_out(models):
    maker = ListMaker(ListRequest(models["wmf"][0].folder, 3, include_seen=True, caps=(("Genre", 1),)))
    candidates = pairs_of({1000: ["sku0", "sku0", "sku5", "gone"], 1001: ["gone"], 7: ["sku1"], 8: ["sku1"]})
    batch = maker.make_lists(pa.array([1000, 1001, 1002, 7]), candidates=candidates)
    assert batch.rows["user"].to_pylist() == [1000, 7]
    expected = {"candidates_unknown_items": 2, "empty_candidate_sets": 2, "capped_lists": 1, "short_lists": 4}
    assert expected.items() <= batch.counts.items()


@pytest.mark.parametrize("kind", KINDS)
def test_a_block_without_users_or_pairs_is_empty(models, kind):
    maker, nothing = ListMaker(ListRequest(models[kind][0].folder, 3, explain=True)), pairs_of({})
    for users in ([], [1000, 7]):
        assert not len(maker.make_lists(pa.array(users, pa.int64()), candidates=nothing, history=nothing).rows)
    assert not len(maker.similar_items(pa.array(["gone"])).rows)


def test_exclusions_of_a_whole_shortlist_still_leave_a_full_list(models, monkeypatch):
    monkeypatch.setattr(recommender, "MAX_SCANNED_PAIRS", 0)
    monkeypatch.setattr(recommender, "MIN_SHORTLIST", 5)
    monkeypatch.setattr(topk, "MIN_SHORTLIST", 5)
    model = models["uplift"][0]
    exclude = model.recommend(1000, N_ITEMS).items[:-3]
    batch = ListMaker(ListRequest(model.folder, 3)).make_lists(pa.array([1000]), exclude=pairs_of({1000: exclude}))
    assert batch.rows["item"].to_pylist() == model.recommend(1000, N_ITEMS).items[-3:]


# New sessions


def expected_clicks(user, items):
    return simulate()[0][user, numbers(items)].sum()


def as_history(user):
    clicks = clicks_of(user)
    return {"history": ids(clicks["item"]), "times": clicks["last"], "weights": clicks["weight"]}


@pytest.mark.parametrize("kind", ["wmf", "ease", "blend", "repeats"])
def test_a_new_session_does_as_well_as_her_trained_self(models, kind):
    model, users = models[kind][0], range(150)
    trained = sum(expected_clicks(user, model.recommend(USERS[user]).items) for user in users)
    session = sum(expected_clicks(user, model.recommend(**as_history(user)).items) for user in users)
    fallback = sum(expected_clicks(user, model.recommend(exclude=as_history(user)["history"]).items) for user in users)
    assert session > 0.95 * trained > 1.2 * fallback


@pytest.mark.parametrize("kind", ["wmf", "ease", "blend"])
def test_a_single_click_does_no_worse_than_none(models, kind):
    model, firsts = models[kind][0], {user: ids(clicks_of(user)["item"][:1]) for user in range(N_USERS)}
    session = sum(expected_clicks(user, model.recommend(history=first).items) for user, first in firsts.items())
    assert session > sum(expected_clicks(user, model.recommend(exclude=first).items) for user, first in firsts.items())


def test_a_session_gets_exactly_the_sparse_factors_of_training(models):
    model, factors = models["repeats"]
    sessions = model._ranker.sessions
    for user in range(30):
        clicks = sessions.stored_clicks(user)
        profile = sessions.profile(-1, clicks)
        np.testing.assert_allclose(profile.weights, factors.sparse.users[[user]].toarray()[0, profile.factors], 1e-4)
        assert len(profile.factors) == factors.sparse.users[[user]].nnz


@pytest.mark.parametrize("kind", ["wmf", "ease", "blend", "uplift"])
def test_clicks_that_the_model_saw_change_nothing_and_new_ones_do(models, kind):
    model, plain = models[kind][0], models[kind][0].recommend(1003)
    again = model.recommend(1003, history=ids(clicks_of(3)["item"][:2]))
    assert again.items == plain.items and again.scores == pytest.approx(plain.scores, rel=1e-4)
    moved = model.recommend(1003, history=plain.items[:3])
    assert not set(moved.items) & set(plain.items[:3]) and moved.scores[0] != pytest.approx(plain.scores[3])


def test_a_known_users_history_draws_her_list_to_its_genre(models):
    model, history = models["blend"][0], ids(np.flatnonzero(GENRES == 2)[:12])

    def share(**options):
        return np.mean([GENRES[numbers(model.recommend(user, **options).items)] == 2 for user in USERS[:60]])

    assert share(history=history) > share(exclude=history) + 0.25


# Reasons


@pytest.mark.parametrize("kind", ["wmf", "ease", "blend", "uplift"])
@pytest.mark.parametrize("margins", [None, MARGINS_BY_ID], ids=["plain", "margins"])
def test_reasons_are_the_clicks_without_which_the_score_falls_most(models, kind, margins):
    model = models[kind][0].with_rules(margins=margins)
    for length in (1, 2, 9):
        history = ids(range(20, 20 + 3 * length, 3))
        found = model.recommend(None, 4, history=history, explain=True)
        without = {own: model.rank(None, found.items, history=set(history) - {own}) for own in history}
        for item, score, reasons in zip(found.items, found.scores, found.reasons, strict=True):
            falls = {own: score - other.scores[other.items.index(item)] for own, other in without.items()}
            largest = sorted((fall for fall in falls.values() if fall > 1e-4 * abs(found.scores[0])), reverse=True)[:3]
            assert [fall for _, fall in reasons] == pytest.approx(largest, rel=1e-2, abs=1e-6)
            assert [falls[own] for own, _ in reasons] == pytest.approx(largest, rel=1e-2, abs=1e-6)


def test_a_known_users_reason_matters_most_to_her_exact_least_squares_fit(models):
    (model, factors), wmf = models["wmf"], MODELS["wmf"]
    items, seen = factors.items.astype(float), ModelFolder(model.folder).seen
    gram = items.T @ items + wmf.ridge(seen) * np.eye(items.shape[1])

    def solve(own):
        return np.linalg.solve(
            gram + (wmf.confidence - 1) * items[own].T @ items[own], wmf.confidence * items[own].sum(0)
        )

    shares = []
    for user in range(60):
        own, found = seen[[user]].indices, model.recommend(USERS[user], 1, explain=True)
        falls = {click: (solve(own) - solve(own[own != click])) @ items[numbers(found.items)[0]] for click in own}
        shares.append(falls[numbers([found.reasons[0][0][0]])[0]] / max(falls.values()))
    assert np.mean(shares) > 0.85


def test_a_list_that_no_click_shapes_has_no_reasons(models):
    assert models["popularity"][0].recommend(1000, 3, explain=True).reasons == [[], [], []]
    assert models["blend"][0].recommend("nobody", 2, explain=True).reasons == [[], []]


# Margins


@pytest.mark.parametrize("kind", MODELS)
def test_equal_margins_keep_the_order_and_a_larger_one_never_lowers_an_item(models, kind):
    model, equal = models[kind][0], dict.fromkeys(ITEMS, 2.0)
    plain = model.recommend(1005, N_ITEMS)
    alike = model.with_rules(margins=equal).recommend(1005, N_ITEMS)
    assert alike.items[:30] == plain.items[:30] and min(alike.scores) > 0
    last = plain.items[-1]  # whose score is negative in most models
    assert model.with_rules(margins=equal | {last: 1e12}).recommend(1005).items[0] == last
    assert model.with_rules(margins=equal | {plain.items[0]: -1}).recommend(1005, N_ITEMS).items[-1] == plain.items[0]


@pytest.mark.parametrize("kind", ["popularity", "wmf", "ease", "blend"])
def test_margins_earn_more_and_their_scores_are_near_the_expected_margin(models, kind):
    margins, truth = np.random.default_rng(2).lognormal(0, 0.7, N_ITEMS), simulate()[0]
    model, earned, scores = models[kind][0], {"plain": 0, "margins": 0}, 0
    ruled = model.with_rules(margins=dict(zip(ITEMS, margins, strict=True)))
    for user in range(150):
        chances = truth[user] / np.delete(truth[user], clicks_of(user)["item"]).sum()
        for name, ranking in (("plain", model.recommend(USERS[user])), ("margins", ruled.recommend(USERS[user]))):
            earned[name] += (chances * margins)[numbers(ranking.items)].sum()
        scores += sum(ranking.scores)
    assert earned["margins"] > 1.1 * earned["plain"]
    assert scores == pytest.approx(earned["margins"], rel=0.2)


def test_an_uplift_is_multiplied_by_its_margin(models):
    model, factors = models["uplift"]
    found = model.with_rules(margins=MARGINS_BY_ID, include_seen=True).recommend(1001, 5)
    assert found.scores == pytest.approx(-np.sort(-(all_scores(factors)[1] * MARGINS)[:-1])[:5], rel=1e-4)


# Similar items


@pytest.mark.parametrize("kind", KINDS)
def test_similar_items_share_their_genre_and_obey_the_rules(models, kind):
    model = models[kind][0]
    assert np.mean([GENRES[numbers(model.similar(ITEMS[item], 5).items)] == GENRES[item] for item in range(60)]) > 0.7

    allowed, asked = ITEMS[:100], [*ITEMS[:20], "gone"]
    ruled, maker = (
        model.with_rules(items=allowed, caps={"genre": 2}),
        ListMaker(ListRequest(model.folder, 5, caps=(("genre", 2),)), pa.array(allowed)),
    )
    batch = maker.similar_items(pa.array(asked), exclude=pairs_of(dict.fromkeys(asked, ("sku5",))))
    assert batch.rows["similar"].to_pylist() == [
        one for item in asked for one in ruled.similar(item, 5, exclude=["sku5"]).items
    ]
    assert (batch.counts["items_served"], batch.counts["unknown_queries"]) == (20, 1)
    everything = numbers(model.similar("sku0", N_ITEMS).items)
    assert sorted(everything) == list(range(1, N_ITEMS - 1))
    assert numbers(ruled.similar("sku0", 5).items) == greedy_list([i for i in everything if i < 100], 5, {"genre": 2})


@pytest.mark.parametrize(("caps", "message"), [({"colour": 1}, "colour"), ({"genre": 0}, "at least 1")])
def test_a_cap_that_cannot_be_applied_is_refused(models, caps, message):
    with pytest.raises(UsageError, match=message):
        ListMaker(ListRequest(models["wmf"][0].folder, 3, caps=tuple(caps.items())))
