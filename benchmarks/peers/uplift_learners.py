"""Fit the usual uplift learners, and save each one's predicted effects: `uplift_learners.py ROWS.parquet OUT.npz`.

ROWS holds the features, then `treated`, `outcome` and `test`. Learners fit the rows that are not test rows, and
predict those that are.
"""

import sys

import lightgbm
import numpy as np
import pandas as pd
from econml.dml import CausalForestDML
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.preprocessing import StandardScaler

BOOSTING = {"learning_rate": 0.05, "num_leaves": 15, "min_data_in_leaf": 20, "feature_fraction": 0.8, "verbose": -1}


def boosted(x: np.ndarray, y: np.ndarray) -> lightgbm.Booster:
    """Choose the number of trees on a fifth of the rows, then fit all. LightGBM's defaults overfit effects badly."""
    settings = BOOSTING | {"objective": "binary" if np.isin(y, (0, 1)).all() else "regression"}
    held = np.arange(len(y)) % 5 == 0
    fitted, checked = lightgbm.Dataset(x[~held], y[~held]), lightgbm.Dataset(x[held], y[held])
    search = lightgbm.train(settings, fitted, 1500, [checked], callbacks=[lightgbm.early_stopping(30, verbose=False)])
    return lightgbm.train(settings, lightgbm.Dataset(x, y), search.best_iteration)


def linear(x: np.ndarray, y: np.ndarray, new: np.ndarray) -> np.ndarray:
    if np.isin(y, (0, 1)).all():
        return LogisticRegression(max_iter=1000).fit(x, y).predict_proba(new)[:, 1]
    return LinearRegression().fit(x, y).predict(new)


def effects(x: np.ndarray, t: np.ndarray, y: np.ndarray, new: np.ndarray) -> dict[str, np.ndarray]:
    single = boosted(np.column_stack([x, t]), y)
    without, with_it = (single.predict(np.column_stack([new, np.full(len(new), arm)])) for arm in (0, 1))
    control, treated = boosted(x[~t], y[~t]), boosted(x[t], y[t])
    of_control, of_treated = boosted(x[~t], treated.predict(x[~t]) - y[~t]), boosted(x[t], y[t] - control.predict(x[t]))
    chance = boosted(x, t.astype(float)).predict(new)
    forest = CausalForestDML(
        model_y=lightgbm.LGBMRegressor(**BOOSTING),
        model_t=lightgbm.LGBMClassifier(**BOOSTING),
        discrete_treatment=True,
        min_samples_leaf=max(5, len(y) // 500),
        random_state=0,
    )
    return {
        "S-learner": with_it - without,
        "T-learner": treated.predict(new) - control.predict(new),
        "X-learner": chance * of_control.predict(new) + (1 - chance) * of_treated.predict(new),
        "causal forest": forest.fit(y, t, X=x).effect(new),
        "linear T-learner": linear(x[t], y[t], new) - linear(x[~t], y[~t], new),
    }


def main(source: str, out: str) -> None:
    rows = pd.read_parquet(source)
    t, y, test = (
        rows.pop(name).to_numpy(kind) for name, kind in (("treated", bool), ("outcome", float), ("test", bool))
    )
    x = StandardScaler().fit_transform(pd.get_dummies(rows).to_numpy(float))
    np.savez(out, **effects(x[~test], t[~test], y[~test], x[test]))


if __name__ == "__main__":
    main(*sys.argv[1:])
