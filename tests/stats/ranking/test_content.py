import numpy as np
from scipy.sparse import csr_array
from sklearn.linear_model import Ridge
from sklearn.preprocessing import normalize

from liftline.stats.ranking import content
from liftline.stats.ranking.content import ContentFeatures
from liftline.stats.ranking.content_kernel import ContentKernel


def labelled(*columns):
    rows = np.arange(len(columns[0]))
    return ContentFeatures.from_attributes([content.encode_tokens(rows, column, None, len(rows)) for column in columns])


def test_imputed_rows_are_those_of_a_ridge_regression_and_no_other_row_changes():
    rng = np.random.default_rng(0)
    features = labelled(*rng.integers(6, size=(3, 200))).take(np.append(np.arange(200), -1))
    factors, learned = rng.normal(size=(201, 4)).astype(np.float32), np.arange(201) < 150
    imputed, placed = content.impute_rows(features, factors, learned)
    design = normalize(features.matrix.toarray())
    expected = Ridge(content.DEFAULT_RIDGE).fit(design[:150], factors[:150]).predict(design[150:200])
    assert np.flatnonzero(placed).tolist() == list(range(150, 200))
    np.testing.assert_allclose(imputed[placed], expected, atol=1e-5)
    np.testing.assert_array_equal(imputed[~placed], factors[~placed])


def test_the_regression_with_interactions_learns_what_no_sum_of_attributes_can():
    first, second = np.random.default_rng(0).integers(2, size=(2, 200))
    features, targets = labelled(first, second), np.float32(first ^ second)[:, None]
    arguments = features, np.arange(150), targets[:150], np.arange(150, 200)
    truth = targets[150:] - targets[:150].mean()
    np.testing.assert_allclose(content.regress_with_interactions(*arguments), truth, atol=0.06)
    assert np.abs(content.regress(*arguments) - truth).mean() > 0.4


def test_numbers_are_alike_by_their_ranks_and_a_missing_one_only_like_another():
    values = np.append(np.arange(98.0) ** 5, [0, 0])
    encoded = content.unit_rows(content.encode_number(values, np.arange(100) >= 98)).toarray()
    cosines = encoded @ encoded.T
    assert cosines[50, 51] > cosines[50, 58] > cosines[50, 90] == 0
    assert cosines[98, 99] == 1 and not cosines[98, :98].any()


def test_the_kernel_weighs_the_attribute_that_clicks_follow_and_not_the_noise():
    rng = np.random.default_rng(0)
    genre, noise = rng.integers(4, size=(2, 120))
    clicks = csr_array(rng.random((300, 120)) < np.where(np.arange(300)[:, None] % 4 == genre, 0.3, 0.01))
    items = np.arange(120)
    neighbours = (items[:, None] + np.arange(1, 61)) % 120
    similarities = labelled(genre, noise).similarities(items, neighbours)
    kernel = ContentKernel.fit(similarities, neighbours, clicks.T.tocsr(), clicks)
    assert kernel.weights[0] > 3 and kernel.weights[1] < 0.5
    expected = (kernel.rates(similarities) * clicks.sum(axis=0)[neighbours]).sum()
    assert 0.8 < expected / clicks.nnz <= 1.01
