"""Measure what `--dose` gains over separate arms: on simulated curves, and on the doses of two real trials.

    python benchmarks/uplift_doses.py [--seeds 4] [--data FOLDER]

A simulation's error is the root mean square of the predicted less the true effect, over new rows and all doses. A real
trial has no truth, so there the measure is the mean squared error of the out-of-fold effects, less that of separate
arms, which an AIPW-style score estimates without bias. Below zero is better.
"""

import argparse
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
from trial_splits import causaldata

import liftline

DOSES = np.array([0, 5, 10, 15, 20, 30, 40])
ROWS, FEATURES = 7000, 6

# Each takes features by [row, feature] and gives the effects by [row, dose].
CURVES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "line": lambda x: np.outer(0.5 + 0.4 * x[:, 0] + 0.3 * (x[:, 1] > 0), DOSES / 40),
    "saturating, sooner for some": lambda x: (0.6 + 0.3 * x[:, :1]) * DOSES / (DOSES + 8 * np.exp(x[:, 1:2])),
    "peak": lambda x: np.outer(0.6 + 0.4 * x[:, 0], np.sin(DOSES / 40 * 2.6)),
    "zigzag": lambda x: np.outer(0.5 + 0.4 * x[:, 0], [0, 1, 0, 1, -0.3, 1, 0]),
    "a feature for each dose": lambda x: np.column_stack([0 * x[:, 0], 0.3 + 0.4 * x]),
}


def fit(features: object, outcome: object, arm: object, dose: bool, seed: int = 0) -> liftline.UpliftModel:
    """Fit the default model, with shared doses or with separate arms."""
    model = liftline.UpliftModel(control=0, dose=dose, accept=["randomisation"], random_state=seed)
    return model.fit(features, outcome, arm)


def simulated(seeds: int) -> None:
    """Print both models' errors on each curve."""
    for name, curve in CURVES.items():
        errors = np.zeros((seeds, 2))
        for seed in range(seeds):
            rng = np.random.default_rng(seed)
            x, new = rng.normal(size=(2, ROWS, FEATURES))
            arm = rng.integers(len(DOSES), size=ROWS)
            outcome = x[:, 0] + 0.5 * x[:, 2] + curve(x)[np.arange(ROWS), arm] + rng.normal(size=ROWS)
            for number, dose in enumerate((False, True)):
                predicted = fit(x, outcome, DOSES[arm], dose).predict(new)
                errors[seed, number] = np.sqrt(np.mean((predicted - curve(new)[:, 1:]) ** 2))
        (apart, shared), wins = errors.mean(axis=0), np.sum(errors[:, 1] < errors[:, 0])
        print(f"{name}: {apart:.3f} apart, {shared:.3f} with --dose, which wins {wins} of {seeds}", flush=True)


def real(name: str, features: pd.DataFrame, outcome: pd.Series, doses: pd.Series, folds: int) -> None:
    """Print the paired difference in error, from predictions for rows that neither model saw."""
    amounts, arm = np.unique(doses, return_inverse=True)
    fold, predicted = np.random.default_rng(0).permutation(len(arm)) % folds, np.zeros((2, len(arm), len(amounts) - 1))
    for number in range(folds):
        train = fold != number
        for dose in (False, True):
            model = fit(features[train], outcome[train], doses[train], dose)
            predicted[int(dose), ~train] = model.predict(features[~train])
    means = outcome.groupby(arm).mean().to_numpy()
    scores = means + np.eye(len(amounts))[arm] / (np.bincount(arm) / len(arm)) * (outcome.to_numpy()[:, None] - means)
    apart, shared = ((predicted - (scores[:, 1:] - scores[:, :1])) ** 2).mean(axis=2)
    change, error = np.mean(shared - apart), np.std(shared - apart) / np.sqrt(len(arm))
    print(f"{name}: squared error changes by {change:.3g} (standard error {error:.2g})")
    by_dose = {"measured": means[1:] - means[0], "apart": predicted[0].mean(axis=0), "dose": predicted[1].mean(axis=0)}
    print(pd.DataFrame(by_dose, amounts[1:]).T.round(4).to_string(), flush=True)


def main() -> None:
    """Run the simulations, and the real trials if their folder is given."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=4)
    parser.add_argument("--data", type=Path, help="The folder with charity.csv.gz.")
    options = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)
    if options.seeds:
        simulated(options.seeds)
    if options.data:
        tests = causaldata("thornton_hiv").dropna(subset=["got", "tinc"])
        dollars = np.ceil(2 * tests.tinc.astype(float)).clip(upper=6) / 2  # its 27 amounts, in steps of 50 cents
        real("Thornton", tests[["distvct", "age", "hiv2004"]], tests.got.astype(float), dollars, folds=5)
        gifts = pd.read_csv(options.data / "charity.csv.gz")
        ratio = pd.to_numeric(gifts.ratio, errors="coerce").fillna(0).astype(int)
        real("charity", gifts[gifts.columns[4:]], gifts.out_gavedum.astype(float), ratio, folds=2)


if __name__ == "__main__":
    main()
