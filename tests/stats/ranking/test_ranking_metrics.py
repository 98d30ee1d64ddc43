"""Ranking metrics against scikit-learn, worked examples and a known truth."""

import numpy as np
import pytest
from scipy.sparse import csr_array
from sklearn import metrics as oracle

from liftline.stats.ranking import csr
from liftline.stats.ranking.metrics import RankingSums, gini, tail_items


def sums_of(lists, relevant, propensities=None, tail=None, keys=None):
    n_users, n_items = relevant.shape
    return RankingSums.from_lists(
        np.array(lists),
        csr.from_pairs(*relevant.nonzero(), relevant.shape),
        np.arange(n_users) if keys is None else keys,
        np.ones(n_items) if propensities is None else propensities,
        np.zeros(n_items, bool) if tail is None else tail,
    )


def values(sums, part="all"):
    return {row.metric: row.estimate.value for row in sums.metrics() if row.slice == part}


def sample(seed, n_users=200, n_items=30):
    rng = np.random.default_rng(seed)
    scores = rng.random((n_users, n_items))
    return scores, np.argsort(-scores), rng.random(scores.shape) < 0.2 * scores, rng.uniform(0.2, 1, n_items)


def test_one_hit_at_rank_two_of_two_relevant_items_gives_the_textbook_values():
    result = values(sums_of([[0, 1, 2, 3]], np.array([[0, 1, 0, 0, 1]])))
    textbook = {"dcg": 0.6309, "ndcg": 0.3869, "recall": 0.5, "precision": 0.25, "map": 0.25}
    assert {name: result[name] for name in textbook} == pytest.approx(textbook, abs=1e-4)


def test_graded_relevance_gives_scikit_learns_dcg_in_every_slice():
    scores, order, relevant, _ = sample(0)
    gains, tail = relevant * np.random.default_rng(1).uniform(1, 9, relevant.shape), np.arange(30) >= 10
    sums = RankingSums.from_lists(order[:, :5], csr_array(gains), np.arange(200), np.ones(30), tail)
    for part, truth in {"all": gains, "tail": gains * tail}.items():
        users = truth.any(axis=1)
        assert values(sums, part)["dcg"] == pytest.approx(oracle.dcg_score(truth[users], scores[users], k=5))


@pytest.mark.parametrize("part", ["all", "head", "tail"])
def test_metrics_equal_scikit_learn(part):
    scores, order, relevant, theta = sample(0)
    tail = np.arange(30) >= 10
    result, whole = (values(sums_of(order[:, :k], relevant, theta, tail), part) for k in (5, 30))
    truth = relevant & {"all": True, "head": ~tail, "tail": tail}[part]
    has_relevant = truth.any(axis=1)
    truth, scores, listed = truth[has_relevant], scores[has_relevant], np.argsort(order)[has_relevant] < 5
    assert result["dcg"] == pytest.approx(oracle.dcg_score(truth, scores, k=5))
    assert result["dcg_weighted"] == pytest.approx(oracle.dcg_score(truth / theta, scores, k=5))
    assert result["ndcg"] == pytest.approx(oracle.ndcg_score(truth, scores, k=5))
    assert result["recall"] == pytest.approx(oracle.recall_score(truth, listed, average="samples"))
    assert result["precision"] == pytest.approx(oracle.precision_score(truth, listed, average="samples"))
    assert whole["map"] == pytest.approx(oracle.average_precision_score(truth, scores, average="samples"))


def test_padding_is_never_a_hit():
    result = values(sums_of([[0, -1]], np.array([[0, 0, 1]])))
    assert (result["recall"], result["coverage"]) == (0, 1 / 3)


def test_the_best_weighted_list_scores_one():
    _, _, relevant, theta = sample(1)
    result = values(sums_of(np.argsort(-(relevant / theta))[:, :3], relevant, theta))
    assert [result["ndcg_weighted"], result["map_weighted"]] == pytest.approx([1, 1])


def test_weights_recover_what_exposure_hid():
    rng = np.random.default_rng(0)
    theta, lists = np.linspace(0.1, 1, 20), np.tile(np.arange(15, 20), (40_000, 1))
    liked = np.eye(20, dtype=bool)[rng.integers(20, size=len(lists))]
    ideal = values(sums_of(lists, liked))
    seen = values(sums_of(lists, liked & (rng.random(liked.shape) < theta), theta))
    for name in ("ndcg", "recall", "map"):
        assert seen[f"{name}_weighted"] == pytest.approx(ideal[name], rel=0.04)
        assert seen[name] > 1.5 * ideal[name]


def test_blocks_merge_to_the_whole():
    _, order, relevant, theta = sample(2)
    tail = tail_items(relevant.sum(axis=0))
    blocks = np.split(np.random.default_rng(0).permutation(200), [0, 1, 70])
    first, *others = (sums_of(order[rows, :5], relevant[rows], theta, tail, rows) for rows in blocks)
    merged = sum(others, first)
    whole = sums_of(order[:, :5], relevant, theta, tail)
    assert merged.users == relevant.any(axis=1).sum()
    np.testing.assert_allclose(merged.terms, whole.terms)
    assert values(merged) == pytest.approx(values(whole))


def test_paired_intervals_cover_no_difference_95_times_in_100():
    covered = []
    for seed in range(200):
        _, order, relevant, _ = sample(seed)
        relevant = np.random.default_rng([seed, 1]).permuted(relevant, axis=1)
        rows = sums_of(order[:, :5], relevant).differences(sums_of(order[:, 2:7], relevant))
        estimate = next(row.estimate for row in rows if row.metric == "ndcg_difference")
        covered.append(estimate.low <= 0 <= estimate.high)
    assert 0.91 <= np.mean(covered) <= 0.99


def test_a_slice_without_relevant_items_is_not_estimable():
    assert np.isnan(values(sums_of([[0]], np.array([[1, 0]])), "tail")["recall"])


def test_the_effective_sample_size_is_that_of_kish():
    result = values(sums_of([[0]], np.array([[1, 1]]), np.array([1, 1 / 3])))
    assert result["effective_sample_size"] == pytest.approx(16 / 10)


def test_gini_is_half_the_relative_mean_difference():
    counts = np.random.default_rng(0).geometric(0.2, 50)
    assert gini(counts) == pytest.approx(np.abs(counts - counts[:, None]).mean() / counts.mean() / 2)


def test_the_head_is_the_most_clicked_fifth():
    assert np.flatnonzero(~tail_items(np.array([1, 5, 1, 9, 5, 0, 0, 0, 2, 2]))).tolist() == [1, 3]
