"""The tests of uplift models: real trials, real trials with planted effects, simulations and ACIC 2016.

A folder must hold `hillstrom.csv.gz`, `starbucks.csv.gz`, `welfare.csv.gz`, `charity.csv.gz`, `pennsylvania.csv.gz` and
`acic2016/`. The NSW trial and Thornton's are taken from the package `causaldata`.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from packages import packaged_file
from scipy.stats import norm, rankdata
from sklearn.ensemble import ExtraTreesRegressor, HistGradientBoostingRegressor
from sklearn.linear_model import RidgeCV
from sklearn.model_selection import KFold, cross_val_predict

import liftline

FOLDS = 3


@dataclasses.dataclass(frozen=True)
class Case:
    """Rows with their features, arm and outcome, of which some are for testing."""

    name: str
    features: pd.DataFrame
    treated: np.ndarray
    outcome: np.ndarray
    test: np.ndarray
    truth: np.ndarray | None = None  # each row's CATE
    observational: bool = False


@dataclasses.dataclass(frozen=True)
class RealTrial:
    """A trial of two arms, in which all rows had the same propensity."""

    features: pd.DataFrame
    treated: np.ndarray
    outcome: np.ndarray
    cost: float | None = None  # of a treatment, in outcomes, if that was published

    @functools.cached_property
    def normal_scores(self) -> pd.DataFrame:
        """The features as numbers: a column for each category, and ranks mapped to a standard normal."""
        numbers = pd.get_dummies(self.features).astype(float)
        scores = numbers.fillna(numbers.median()).apply(lambda column: norm.ppf(rankdata(column) / (len(column) + 1)))
        return (scores - scores.mean()) / scores.std()

    @functools.cached_property
    def level(self) -> np.ndarray:
        """Each row's expected outcome over both arms, as cross-fitted by two models that never see the arm."""
        trees = HistGradientBoostingRegressor(learning_rate=0.05, max_depth=3, min_samples_leaf=50, random_state=0)
        folds = KFold(5, shuffle=True, random_state=0)
        fits = [cross_val_predict(model, self.normal_scores, self.outcome, cv=folds) for model in (trees, RidgeCV())]
        return np.mean(fits, axis=0)

    @functools.cached_property
    def effect_scores(self) -> np.ndarray:
        """An unbiased estimate of each row's effect. Taking out the level only lowers its noise."""
        share = self.treated.mean()
        return (self.outcome - self.level) * (self.treated - share) / (share * (1 - share))

    def splits(self, name: str, seed: int) -> Iterator[Case]:
        """Yield `FOLDS` random splits, which between them test every row once."""
        fold = np.random.default_rng(seed).permutation(len(self.outcome)) % FOLDS
        for number in range(FOLDS):
            yield Case(f"{name}, split {seed}.{number}", self.features, self.treated, self.outcome, fold == number)


def causaldata(name: str) -> pd.DataFrame:
    """Read a table of the package `causaldata`."""
    return pd.read_stata(packaged_file("causaldata==0.1.5", f"causaldata/{name}/{name}.dta"))


@functools.cache
def real_trials(folder: Path) -> dict[str, RealTrial]:
    """Read the trials. Years and quarters in which the arms had other shares are left out."""

    def trial(rows: pd.DataFrame, features: Any, treated: Any, outcome: Any, cost: float | None = None) -> RealTrial:
        return RealTrial(
            rows[list(features)].reset_index(drop=True), treated.to_numpy(bool), outcome.to_numpy(float), cost
        )

    mails = pd.read_csv(folder / "hillstrom.csv.gz")
    women, men = (mails[mails.segment != other] for other in ("Mens E-Mail", "Womens E-Mail"))
    offers = pd.read_csv(folder / "starbucks.csv.gz")
    survey = pd.read_csv(folder / "welfare.csv.gz").query("year not in (1987, 2006)")
    gifts = pd.read_csv(folder / "charity.csv.gz")
    claims = pd.read_csv(folder / "pennsylvania.csv.gz").query("quarter not in ('q1', 'q6')")
    claimant = [*claims.loc[:, "female":"dep"], *claims.loc[:, "recall":"quarter"]]
    tests, jobs = causaldata("thornton_hiv").dropna(subset=["got", "any"]), causaldata("nsw_mixtape")
    return {
        "Hillstrom, women's e-mail": trial(women, mails.columns[:8], women.segment != "No E-Mail", women.visit),
        "Hillstrom, men's e-mail": trial(men, mails.columns[:8], men.segment != "No E-Mail", men.visit),
        "Starbucks": trial(offers, offers.loc[:, "V1":"V7"], offers.Promotion == "Yes", offers.purchase, 0.015),
        "welfare": trial(survey, survey.drop(columns=["w", "y"]), survey.w, survey.y),
        "charity": trial(gifts, gifts.columns[4:], gifts.treatment, gifts.out_gavedum),
        "Pennsylvania": trial(claims, claimant, claims.tg > 0, -claims.inuidur1),
        "Thornton": trial(tests, ["distvct", "age", "hiv2004"], tests["any"], tests.got),
        "NSW": trial(jobs, jobs.loc[:, "age":"re75"], jobs.treat, jobs.re78),
    }


# Planted effects. Each shape is a function of a trial's real features, with random parts.


def _subgroup(trial: RealTrial, rng: np.random.Generator) -> np.ndarray:
    while True:
        first, second = (trial.normal_scores[name] for name in rng.choice(trial.normal_scores.columns, 2, False))
        inside = (first >= first.quantile(rng.uniform(0.2, 0.6))) & (second <= second.quantile(rng.uniform(0.4, 0.8)))
        if 0.1 < inside.mean() < 0.7:
            return inside.to_numpy(float)


def _smooth(trial: RealTrial, rng: np.random.Generator) -> np.ndarray:
    a, b, c, d = trial.normal_scores[rng.choice(trial.normal_scores.columns, 4, False)].to_numpy().clip(-3, 3).T
    return np.tanh(a + b) + 0.5 * np.sin(1.5 * c) + 0.4 * a * d


def _codes(trial: RealTrial, rng: np.random.Generator) -> np.ndarray:
    counts = trial.features.nunique()
    level = pd.factorize(trial.features[rng.choice(counts.index[counts.between(3, 30)])], use_na_sentinel=False)[0]
    return rng.standard_normal(level.max() + 1)[level]


def _borrowed(trial: RealTrial, rng: np.random.Generator) -> np.ndarray:
    """Return a forest's prediction of one real feature from the others, which has a real shape."""
    name = rng.choice(trial.normal_scores.columns)
    others = trial.normal_scores.drop(columns=name)
    forest = ExtraTreesRegressor(30, min_samples_leaf=len(others) // 100, max_features=0.5, random_state=0)
    return forest.fit(others, trial.normal_scores[name]).predict(others)


def _proportional(trial: RealTrial, rng: np.random.Generator) -> np.ndarray:
    """Return the level as a function of the features alone, which the cross-fitted one is not."""
    trees = HistGradientBoostingRegressor(max_depth=3, max_iter=40, min_samples_leaf=50, random_state=0)
    return trees.fit(trial.normal_scores, trial.level).predict(trial.normal_scores)


SHAPES: dict[str, Callable[[RealTrial, np.random.Generator], np.ndarray]] = {
    "constant": lambda trial, rng: np.zeros(len(trial.outcome)),
    "proportional": _proportional,
    "subgroup": _subgroup,
    "linear": lambda trial, rng: trial.normal_scores.to_numpy() @ rng.standard_normal(trial.normal_scores.shape[1]),
    "smooth": _smooth,
    "codes": _codes,
    "borrowed": _borrowed,
}
PLANTED_IN = ("Hillstrom, men's e-mail", "welfare", "charity", "Pennsylvania")
PLANTED_ROWS = (3_000, 10_000, 30_000)  # to train on, or two thirds of the trial
PLANTED_Z_SCORES = (3, 6, 12)  # the effects' standard deviation, in standard errors of the average effect


def planted(folder: Path, seed: int) -> Iterator[Case]:
    """Yield semi-synthetic trials: real rows, randomised anew, with an effect added to their real outcomes.

    A binary outcome is raised from 0 to 1 at random, in the treated arm for a gain and in the control for a loss. The
    probability of that needs the row's level, which is estimated, so the truth is off by the level's error times the
    effect.
    """
    for number, (source, shape) in enumerate((source, shape) for source in PLANTED_IN for shape in SHAPES):
        trial, rng = real_trials(folder)[source], np.random.default_rng([seed, number])
        count = len(trial.outcome)
        rows, share = min(rng.choice(PLANTED_ROWS), count * 2 // 3), rng.choice([0.5, 0.5, 0.8])
        spread = rng.choice(PLANTED_Z_SCORES) * trial.outcome.std() / np.sqrt(rows * share * (1 - share))
        surface = SHAPES[shape](trial, rng)
        effect = spread * (1 + ((surface - surface.mean()) / (surface.std() or 1)).clip(-3, 3))
        treated, outcome = rng.random(count) < share, trial.outcome
        if np.isin(outcome, (0, 1)).all():
            zeros = 1 - _proportional(trial, rng).clip(0, 0.95)
            effect = effect.clip(-0.8 * zeros, 0.8 * zeros)
            outcome = np.maximum(outcome, (treated == (effect > 0)) & (rng.random(count) < np.abs(effect) / zeros))
        else:
            outcome = outcome + treated * effect
        test = rng.permutation(count) >= rows
        yield Case(f"{shape} in {source}, seed {seed}", trial.features, treated, outcome, test, effect)


SIMULATIONS: list[dict[str, Any]] = [
    {"rows": 5_000, "effect": "smooth", "outcome": "amount"},
    {"rows": 8_000, "effect": "stepped", "outcome": "binary"},
    {"rows": 20_000, "effect": "linear", "outcome": "binary"},
    {"rows": 20_000, "effect": "none", "outcome": "count"},
    {"rows": 30_000, "effect": "constant", "outcome": "binary"},
    {"rows": 30_000, "effect": "grouped", "outcome": "count"},
    {"rows": 30_000, "effect": "peaked", "outcome": "amount", "numbers": 50},
    {"rows": 60_000, "effect": "smooth", "outcome": "revenue"},
    {"rows": 100_000, "effect": "stepped", "outcome": "amount"},
    {"rows": 200_000, "effect": "smooth", "outcome": "rare", "treated": 0.85},
]


def simulated(seed: int) -> Iterator[Case]:
    """Yield simulated campaigns, with the last quarter of each for testing."""
    for number, settings in enumerate(SIMULATIONS, 100 * seed):
        trial = liftline.simulate.campaign(**settings, seed=number)
        rows = trial.table.to_pandas().drop(columns="day")
        treated, outcome = rows.pop("mailed").to_numpy(bool), rows.pop("outcome").to_numpy(float)
        name = "{effect} effect, {outcome} outcome, {rows:,} rows, seed {seed}".format(**settings, seed=seed)
        yield Case(name, rows, treated, outcome, np.arange(len(rows)) >= 0.75 * len(rows), trial.uplift)


def acic(folder: Path, seed: int) -> Iterator[Case]:
    """Yield each of ACIC 2016's simulated observational studies."""
    features = pd.read_csv(folder / "acic2016" / "x.csv")
    test = np.random.default_rng(seed).permutation(len(features)) >= 0.75 * len(features)
    for path in sorted(folder.glob("acic2016/zymu_*.csv")):
        drawn = pd.read_csv(path)
        treated, truth = drawn.z.to_numpy(bool), (drawn.mu1 - drawn.mu0).to_numpy()
        outcome = np.where(treated, drawn.y1, drawn.y0)
        yield Case(f"ACIC {path.stem[-1]}, seed {seed}", features, treated, outcome, test, truth, observational=True)
