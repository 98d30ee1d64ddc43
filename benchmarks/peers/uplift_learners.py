"""Fit the usual uplift learners, and save each one's predicted effects: `uplift_learners.py ROWS.parquet OUT.npz`.

ROWS holds the features, then `treated`, `outcome`, `test` and `randomised`. Learners fit the rows that are not test
rows, and predict those that are. Where the rows were randomised, the propensity is the treated share.
"""

import sys
import warnings

import lightgbm
import numpy as np
import pandas as pd
from causalml.inference.meta import BaseXRegressor
from econml.dml import CausalForestDML
from econml.dr import DRLearner
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV, RidgeCV
from sklearn.preprocessing import StandardScaler

BOOSTING = {"learning_rate": 0.05, "num_leaves": 15, "min_data_in_leaf": 20, "feature_fraction": 0.8, "verbose": -1}


class StoppedBoosting(RegressorMixin, BaseEstimator):
    """LightGBM with its number of trees chosen on a fifth of the rows. Its defaults overfit effects badly."""

    def fit(self, x: np.ndarray, y: np.ndarray) -> "StoppedBoosting":
        settings = BOOSTING | {"objective": "binary" if np.isin(y, (0, 1)).all() else "regression"}
        held = np.arange(len(y)) % 5 == 0
        fitted, checked = lightgbm.Dataset(x[~held], y[~held]), lightgbm.Dataset(x[held], y[held])
        stopping = lightgbm.early_stopping(30, verbose=False)
        search = lightgbm.train(settings, fitted, 1500, [checked], callbacks=[stopping])
        self.booster_ = lightgbm.train(settings, lightgbm.Dataset(x, y), search.best_iteration)
        return self

    def predict(self, x: np.ndarray) -> np.ndarray:
        return self.booster_.predict(x)


def linear(x: np.ndarray, y: np.ndarray, new: np.ndarray) -> np.ndarray:
    if np.isin(y, (0, 1)).all():
        return LogisticRegression(max_iter=1000).fit(x, y).predict_proba(new)[:, 1]
    return RidgeCV(np.geomspace(0.1, 1e5, 13)).fit(x, y).predict(new)


def effects(x: np.ndarray, t: np.ndarray, y: np.ndarray, new: np.ndarray, randomised: bool) -> dict[str, np.ndarray]:
    single = StoppedBoosting().fit(np.column_stack([x, t]), y)
    without, with_it = (single.predict(np.column_stack([new, np.full(len(new), arm)])) for arm in (0, 1))
    if randomised:
        arm_model = DummyClassifier()
        fitted_propensity, new_propensity = np.full(len(x), t.mean()), np.full(len(new), t.mean())
    else:
        arm_model = LogisticRegressionCV(Cs=5, cv=3, scoring="neg_log_loss", max_iter=300)
        of_arm = StoppedBoosting().fit(x, t)
        fitted_propensity, new_propensity = (of_arm.predict(rows).clip(0.01, 0.99) for rows in (x, new))

    def x_learner(base: BaseEstimator) -> np.ndarray:
        learner = BaseXRegressor(base)
        learner.fit(x, t, y, fitted_propensity)
        return learner.predict(new, p=new_propensity).ravel()

    leaf_rows = int(np.clip(len(y) // 20, 10, 200))
    fixed = lightgbm.LGBMRegressor(
        n_estimators=150, num_leaves=8, learning_rate=0.03, min_child_samples=leaf_rows, verbose=-1
    )
    shared = {"random_state": 0, "cv": 3}

    def forest(leaves: int) -> np.ndarray:
        nuisances = {"model_y": StoppedBoosting(), "model_t": arm_model, "discrete_treatment": True}
        learner = CausalForestDML(min_samples_leaf=max(5, len(y) // leaves), **nuisances, **shared)
        return learner.fit(y, t, X=x).effect(new)

    doubly_robust = DRLearner(
        model_propensity=arm_model,
        model_regression=StoppedBoosting(),
        model_final=StoppedBoosting(),
        min_propensity=0.02,
        **shared,
    )
    return {
        "X-learner": x_learner(fixed),
        "X-learner, stopped": x_learner(StoppedBoosting()),
        "causal forest": forest(500),
        "causal forest, large leaves": forest(80),
        "DR-learner": doubly_robust.fit(y, t, X=x).effect(new),
        "linear T-learner": linear(x[t == 1], y[t == 1], new) - linear(x[t == 0], y[t == 0], new),
        "S-learner": with_it - without,
    }


def main(source: str, out: str) -> None:
    warnings.simplefilter("ignore")
    rows = pd.read_parquet(source)
    kinds = {"treated": int, "outcome": float, "test": bool, "randomised": bool}
    t, y, test, randomised = (rows.pop(name).to_numpy(kind) for name, kind in kinds.items())
    numbers = pd.get_dummies(rows).astype(float)
    blanks = numbers.isna().loc[:, lambda flags: flags.any()]
    x = StandardScaler().fit_transform(np.hstack([numbers.fillna(numbers[~test].median()), blanks]))
    np.savez(out, **effects(x[~test], t[~test], y[~test], x[test], randomised.all()))


if __name__ == "__main__":
    main(*sys.argv[1:])
