"""What `UpliftModel` makes of its arguments, and `gain_score`. Nothing here trains a model."""

import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
import sklearn
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import KFold, cross_validate
from sklearn.utils import estimator_checks

import liftline
from liftline import Kind, UpliftModel, UsageError, gain_score, gain_scorer
from liftline.uplift.estimator.inputs import FeatureTable, TrialColumns

ROWS = 400
RNG = np.random.default_rng(0)
X = pd.DataFrame({"age": RNG.normal(size=ROWS), "store": RNG.integers(5, size=ROWS)}, np.arange(ROWS) * 2)
T = pd.Series(RNG.integers(2, size=ROWS), X.index, name="mailed")
Y = pd.Series(RNG.normal(size=ROWS) + T * X.age, name="spend")


def declared(treatment, control=None):
    columns = TrialColumns.from_arguments({"y": np.zeros(len(treatment)), "treatment": treatment}, len(treatment), None)
    return columns.declare(control, pa.table({"x": np.zeros(len(treatment))}))[0]


def test_importing_the_package_or_the_estimator_loads_no_more_than_it_needs():
    program = (
        "import sys, liftline; assert 'sklearn' not in sys.modules; liftline.UpliftModel(); liftline.gain_scorer; "
        "assert not {'tensorflow', 'apache_beam', 'polars'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(
    "check", ["parameters_default_constructible", "no_attributes_set_in_init", "set_params", "estimator_cloneable"]
)
def test_it_passes_scikit_learns_checks_of_parameters(check):
    getattr(estimator_checks, f"check_{check}")("UpliftModel", UpliftModel())
    assert clone(UpliftModel(categorical=["a"])).categorical == ["a"]


@pytest.mark.parametrize(
    ("treatment", "control", "labels"),
    [
        ([0, 1], None, ("0", "1")),
        ([10.0, 2.0, 0.0], None, ("0", "2", "10")),
        ([True, False], None, ("false",)),
        ([True, False], 1, ("true",)),
        ([1, 0], True, ("1", "0")),
        (["Yes", "No"], None, ("No",)),
        (pd.Series(["mail", "Control"], dtype="category"), None, ("Control",)),
        (pl.Series(["b", "a"], dtype=pl.Categorical), "b", ("b",)),
        ([1, 2], 2.0, ("2", "1")),
    ],
)
def test_the_control_is_found(treatment, control, labels):
    assert declared(treatment, control).labels == labels


@pytest.mark.parametrize("treatment", [["a", "b"], [1, 2], [-1, 0, 1], ["no", "control", "yes"]])
def test_an_ambiguous_control_is_asked_for(treatment):
    with pytest.raises(UsageError, match="Say which is the control"):
        declared(treatment)


@pytest.mark.parametrize(
    ("parameters", "arguments", "message"),
    [
        ({}, {"y": Y[::-1]}, "indexes of y and X differ"),
        ({}, {"X": X.to_numpy(), "treatment": T.reset_index(drop=True)}, "indexes of treatment and y differ"),
        ({}, {"y": Y.to_numpy()[1:]}, "y has 399 rows, but X has 400"),
        ({}, {"y": Y.where(X.store > 0)}, "y is missing in"),
        ({}, {"y": Y.where(X.store > 0, np.inf)}, "'spend' is infinite in data row"),
        ({}, {"y": Y * 0}, "'spend'"),
        ({}, {"treatment": None}, "give y two columns"),
        ({}, {"treatment": "mailed"}, "one value for each row"),
        ({}, {"treatment": X.age.round(2)}, "more than 50 labels"),
        ({}, {"treatment": T * 0}, "only one arm"),
        ({}, {"y": pd.concat([Y, T], axis=1)}, "holds 'treatment' already"),
        ({}, {"y": pd.concat([Y, T, X.age], axis=1), "treatment": None}, "Any others must be named"),
        ({}, {"X": X.assign(copy=Y)}, "'copy' of X is the same as y"),
        ({}, {"X": X.assign(mailed=T * 1.0)}, "'mailed' of X is the same as treatment"),
        ({}, {"X": X.assign(opened=T * RNG.random(ROWS))}, r'out of X.*accept=\["recorded-after-treatment'),
        ({}, {"treatment": (X.age + RNG.normal(size=ROWS) > 0)}, "`observational=True`"),
        ({}, {"X": X.assign(customer_id=np.arange(ROWS))}, "looks like an id"),
        ({}, {"X": X.assign(Age=1)}, "the same name"),
        ({}, {"X": X.assign(mixed=[1, "a"] * (ROWS // 2))}, "'mixed' of X must hold values of one type"),
        ({}, {"X": X.age}, r"X.to_frame\(\)"),
        ({}, {"X": X[[]]}, "0 columns"),
        ({}, {"X": scipy.sparse.eye(ROWS, 5000)}, "without one-hot encoding"),
        ({}, {"X": X[:12], "y": Y[:12], "treatment": T[:12]}, "too few rows"),
        ({}, {"sample_weight": -np.ones(ROWS)}, "'sample_weight' is not above 0"),
        ({}, {"propensity": np.full(ROWS, 0.9)}, "`propensity` is the probability of the arm"),
        ({"observational": True}, {"strata": X.store}, "Declare one design"),
        ({"estimand": "treated"}, {"strata": X.store}, "`estimand` is for"),
        ({"estimand": "att"}, {}, "`estimand` must be"),
        ({"observational": "no"}, {}, "True or False"),
        ({"control": 7}, {}, "`control` '7' is not a label"),
        ({"categorical": ["stores"]}, {}, "Did you mean 'store'"),
        ({"categorical": [2]}, {}, "positions from 0 to 1"),
        ({"model": "forest"}, {}, "`model`"),
        ({"random_state": -1}, {}, "`random_state` must be"),
        ({"accept": "all"}, {}, "no check 'all'"),
    ],
)
def test_a_mistake_is_named_in_terms_of_the_parameters(parameters, arguments, message):
    model = UpliftModel(**parameters)
    with pytest.raises(UsageError, match=message) as raised:
        model.fit(**{"X": X, "y": Y, "treatment": T} | arguments)
    assert "--" not in str(raised.value)
    with pytest.raises(NotFittedError):
        model.predict(X)


def test_every_kind_of_table_gives_the_same_columns():
    array = X.to_numpy()
    sparse_frame = X.astype(pd.SparseDtype(float, 0))
    tables = X, pl.from_pandas(X), pl.from_pandas(X).lazy(), pa.Table.from_pandas(X, preserve_index=False), sparse_frame
    for table in (*tables, array, array.tolist(), array.astype(object), scipy.sparse.csr_matrix(array)):
        rows = FeatureTable.from_argument(table)
        np.testing.assert_array_equal(rows.table.to_pandas(), array)
        assert [feature.kind for feature in rows.infer_features([1])] == [Kind.NUMBER, Kind.CATEGORY]


def test_numbers_in_an_array_of_text_are_numbers():
    rows = FeatureTable.from_argument(np.column_stack([X.age, np.where(T, "a", "b")]))
    assert [feature.kind for feature in rows.infer_features([])] == [Kind.NUMBER, Kind.CATEGORY]


def test_columns_go_by_name_unless_one_side_has_none():
    def first_row(table, needed):
        return list(FeatureTable.from_argument(table, needed).table.to_pylist()[0].values())

    assert first_row(pd.DataFrame({"other": [{}], "b": [2], "A": [1]}), ["a", "b"]) == [1, 2]
    assert first_row(pd.DataFrame([[2, 1]], columns=[1, 0]), ["0", "1"]) == [1, 2]
    assert first_row(pd.DataFrame([[1, 2]]), ["a", "b"]) == first_row(np.array([[1, 2]]), ["x1", "x0"]) == [1, 2]
    assert first_row(pd.DataFrame({"b": [1], "a": [2]}), ["x0", "x1"]) == [1, 2]
    with pytest.raises(UsageError, match="X has no column 'b'"):
        first_row(pd.DataFrame({"a": [1], "c": [2]}), ["a", "b"])
    with pytest.raises(UsageError, match="X has 3 columns, but the model takes 2"):
        first_row(np.ones((1, 3)), ["a", "b"])


def test_an_outcome_may_have_the_name_of_a_feature():
    trial, table = TrialColumns.from_arguments({"y": Y, "treatment": T}, ROWS, None).declare(
        None, pa.table({"Spend": T})
    )
    assert table[trial.outcome].to_pylist() == Y.tolist() and table["Spend"].to_pylist() == T.tolist()


def test_the_gain_is_near_its_estimand_in_a_stratified_trial():
    rng, rows = np.random.default_rng(1), 200_000
    x, late = rng.random(rows), rng.random(rows) < 0.5
    share = np.where(late & (x > 0.5), 0.8, 0.3)
    treated = rng.random(rows) < share
    y = treated * x + 2 * (share > 0.5) + rng.normal(0, 0.1, rows)
    truth = pytest.approx(1 / 12, abs=0.005)  # the integral of q * ((1 - q / 2) - 1 / 2)
    assert gain_score(y, x, treated, strata=share) == truth
    assert gain_score(y, x, treated, propensity=np.where(treated, share, 1 - share)) == truth
    assert gain_score(y, x, treated) != truth
    assert gain_score(y, np.zeros(rows), treated) == pytest.approx(0, abs=1e-12)


def test_the_gain_is_that_of_evaluate_and_the_mean_over_arms(tmp_path):
    log = pd.DataFrame({"y": Y, "arm": np.resize(["none", "a", "b"], ROWS), "uplift_b": -X.age, "uplift_a": X.age})
    options = {"treatment": "arm", "control": "none", "outcome": "y", "score": ["uplift_a", "uplift_b"]}
    metrics = liftline.uplift.evaluate(log, **options, out=tmp_path).metrics
    expected = metrics[(metrics.metric == "gain") & (metrics.model == "uplift_" + metrics.arm)].value.mean()
    for uplift in (log[["uplift_b", "uplift_a"]], log[["uplift_a", "uplift_b"]].to_numpy()):
        assert gain_score(log.y, uplift, log.arm, control="none") == pytest.approx(expected)


def test_the_scorer_takes_other_estimators_with_routing():
    with sklearn.config_context(enable_metadata_routing=True):
        scoring = {"gain": gain_scorer}
        result = cross_validate(LinearRegression(), X[["age"]], Y, params={"treatment": T}, scoring=scoring, cv=2)
    expected = [gain_score(Y.iloc[test], X.age.iloc[test], T.iloc[test]) for _, test in KFold(2).split(X)]
    np.testing.assert_allclose(result["test_gain"], expected)
