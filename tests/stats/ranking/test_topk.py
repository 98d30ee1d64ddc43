"""Top-K search against brute force."""

import numpy as np
import pytest
from scipy.sparse import csr_array
from scipy.special import expit

from liftline.stats.ranking import csr
from liftline.stats.ranking.factorization import Factorization, SparseFactors
from liftline.stats.ranking.topk import TopKIndex, UpliftTopKIndex, top_scored


def brute_force(users, items, k, open_pairs):
    scores = np.pad(np.where(open_pairs, users @ items.T, -np.inf), [(0, 0), (0, k)], constant_values=-np.inf)
    order = np.argsort(-scores, kind="stable")[:, :k]
    scores = np.take_along_axis(scores, order, axis=1)
    return np.where(scores > -np.inf, order, -1), scores


def small_integers(rng, rows):
    """Factors with exact products, many ties and very uneven norms."""
    return (rng.integers(-2, 3, (rows, 4)) * rng.geometric(0.4, (rows, 1))).astype(np.float32)


@pytest.mark.parametrize(
    ("n_users", "n_items", "k"), [(600, 2500, 10), (40, 6000, 1), (30, 3000, 700), (5, 7, 20), (0, 5, 3)]
)
@pytest.mark.parametrize("seen_share", [0.0, 0.1, 0.995])
def test_lists_equal_brute_force(n_users, n_items, k, seen_share):
    rng = np.random.default_rng(n_items)
    users, items = small_integers(rng, n_users), small_integers(rng, n_items)
    seen, allowed = rng.random((n_users, n_items)) < seen_share, rng.random(n_items) < 0.8
    lists = TopKIndex(items, allowed).top(users, k, csr.from_pairs(*seen.nonzero(), seen.shape), threads=2)
    np.testing.assert_equal(lists, brute_force(users, items, k, allowed & ~seen))


@pytest.mark.parametrize(("n_users", "n_items", "k"), [(600, 6000, 10), (20, 3000, 700), (5, 7, 20)])
@pytest.mark.parametrize("scale", [1, 100])
def test_sparse_scores_are_added_exactly_also_to_items_that_the_scan_never_reaches(n_users, n_items, k, scale):
    rng = np.random.default_rng(n_items)
    users, items = small_integers(rng, n_users), small_integers(rng, n_items)
    left, right = (
        np.float32(rng.integers(-3, 4, (rows, 30)) * (rng.random((rows, 30)) < 0.1)) for rows in (n_users, n_items)
    )
    sparse = SparseFactors(csr_array(scale * left), csr_array(right.T))
    seen, allowed = rng.random((n_users, n_items)) < 0.1, rng.random(n_items) < 0.8
    lists = TopKIndex(items, allowed).top(users, k, csr.from_pairs(*seen.nonzero(), seen.shape), sparse=sparse)
    all_users, all_items = np.c_[users, scale * left], np.c_[items, right]
    np.testing.assert_equal(lists, brute_force(all_users, all_items, k, allowed & ~seen))

    user, item = rng.integers(-1, n_users, 2000), rng.integers(n_items, size=2000)
    expected = np.where(user < 0, items[item] @ users[0], (all_users[user] * all_items[item]).sum(axis=1))
    np.testing.assert_array_equal(Factorization(users, items, users[0], sparse=sparse).scores(user, item), expected)


def test_real_valued_scores_equal_brute_force():
    rng = np.random.default_rng(0)
    users, items = rng.normal(size=(100, 16)), rng.normal(size=(5000, 16)) * rng.lognormal(size=(5000, 1))
    np.testing.assert_allclose(TopKIndex(items).top(users, 50)[1], brute_force(users, items, 50, True)[1], 1e-4)


def test_seen_and_withdrawn_items_leave_a_short_list():
    index = TopKIndex(np.arange(5.0, 0, -1)[:, None], allowed=np.array([0, 1, 3, 4]))
    items, _ = index.top(np.ones((1, 1)), 4, csr.from_pairs([0, 0], [0, 1], (1, 5)))
    assert items.tolist() == [[3, 4, -1, -1]]


@pytest.mark.parametrize(("allowed", "expected"), [([0, 0, 1, 2], [0, 1, 2]), ([], [-1, -1, -1])])
def test_each_allowed_item_is_listed_once(allowed, expected):
    assert TopKIndex(np.ones((4, 1)), np.array(allowed)).top(np.ones((1, 1)), 3)[0].tolist() == [expected]


def test_equal_scores_go_to_the_lowest_items():
    lists, _ = TopKIndex(np.zeros((100, 2))).top(np.zeros((100, 2)), 10)
    assert (lists == np.arange(10)).all()


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_non_finite_factor_fails(bad):
    damaged = np.array([[0.0], [bad]])
    with pytest.raises(FloatingPointError, match="item"):
        TopKIndex(damaged)
    with pytest.raises(FloatingPointError, match="user"):
        TopKIndex(np.ones((2, 1))).top(damaged, 1)


def test_ranking_among_shown_items_equals_brute_force():
    rng = np.random.default_rng(0)
    users, items, shown = small_integers(rng, 50), small_integers(rng, 40), rng.random((50, 40)) < 0.1
    lists = top_scored(csr.from_pairs(*shown.nonzero(), shown.shape), (users @ items.T)[shown], 5)[0]
    np.testing.assert_equal(lists, brute_force(users, items, 5, shown)[0])


def test_uplift_lists_equal_brute_force():
    rng = np.random.default_rng(0)
    users, shown, unshown = rng.normal(size=(40, 4)), rng.normal(size=(1500, 4)), rng.normal(size=(1500, 4))
    margins, allowed = rng.uniform(1, 9, 1500), rng.random(1500) < 0.9
    exact = np.where(allowed, (expit(users @ shown.T) - expit(users @ unshown.T)) * margins, -np.inf)
    lists, scores = UpliftTopKIndex(shown, unshown, allowed, margins).top(users, 5)
    assert (lists == np.argsort(-exact)[:, :5]).all()
    assert scores == pytest.approx(np.take_along_axis(exact, lists, 1), abs=1e-5)
