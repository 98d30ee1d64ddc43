"""Compare Liftline's default uplift model with its peers, and print the tables of docs/quality.md.

`trial_splits` has the tests. The peers take most of the time, so their predictions are kept.
"""

import argparse
import hashlib
import subprocess
import tempfile
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import trial_splits
from measure import DATA, PEERS
from scipy.stats import rankdata
from trial_splits import Case, RealTrial

import liftline

OURS = "Liftline"
TESTS = ("real", "planted", "simulated", "acic")


def peer_predictions(case: Case, python: str) -> dict[str, np.ndarray]:
    """Return each peer's effects for the test rows."""
    script = PEERS / "uplift_learners.py"
    design = {"treated": case.treated, "outcome": case.outcome, "test": case.test, "randomised": not case.observational}
    rows, code = case.features.assign(**design), script.read_bytes() + (PEERS / "requirements.txt").read_bytes()
    digest = hashlib.sha256(code + pd.util.hash_pandas_object(rows).to_numpy().tobytes())
    kept = DATA / "peer-effects" / f"{digest.hexdigest()[:16]}.npz"
    if not kept.exists():
        kept.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as work:
            rows.to_parquet(source := Path(work, "rows.parquet"))
            subprocess.run([python, script, source, kept], check=True)
    return dict(np.load(kept))


def predictions(case: Case, python: str) -> pd.DataFrame:
    """Return Liftline's and the peers' effects, by test row."""
    fitted = ~case.test
    # The peers run no checks. NSW's arms differ in schooling, and ACIC has rows without overlap by design.
    model = liftline.UpliftModel(observational=case.observational, accept=["randomisation", "overlap"])
    with warnings.catch_warnings(action="ignore"):
        model.fit(case.features[fitted], case.outcome[fitted], case.treated[fitted])
    return pd.DataFrame({OURS: model.predict(case.features[case.test])} | peer_predictions(case, python))


class TrialResult:
    """Each row's part in the figures of a real trial, as the mean over the repeats.

    Every figure is a mean over rows, so the difference between two models has a paired standard error. That allows for
    the noise of the test rows, and not for that of the training rows.

    Attributes:
        gain: By [row, model]. Its mean is the area between the uplift curve and random targeting.
        profit: Likewise, of treating the rows whose score passes the cost. Where no cost was published it is the
            average effect in the training rows, so that only the choice of rows can earn.
        slope_parts: Likewise, the numerator and the denominator of the slope of observed on predicted uplift.
    """

    def __init__(self, trial: RealTrial, tested: Sequence[pd.DataFrame]) -> None:
        effects = pd.Series(trial.effect_scores)
        costs = [trial.cost or effects.drop(scores.index).mean() for scores in tested]

        def by_row(factors: Iterable[pd.DataFrame]) -> pd.DataFrame:
            return pd.concat(factors).groupby(level=0).mean()

        ranks = by_row((scores.apply(rankdata) - 0.5) / len(scores) - 0.5 for scores in tested)
        self.gain = ranks.mul(effects - effects.mean(), axis=0)
        self.profit = by_row(
            (scores > cost).mul(effects[scores.index] - cost, axis=0)
            for scores, cost in zip(tested, costs, strict=True)
        )
        centred = [(scores - scores.mean()) / effects.std() for scores in tested]
        observed = (effects - effects.mean()) / effects.std()
        self.slope_parts = by_row(centred).mul(observed, axis=0), by_row(scores**2 for scores in centred)
        self.gain_error = effects.std() / np.sqrt(12 * len(effects))  # of a random ranking


def with_interval(by_row: pd.Series) -> str:
    """Format a thousand times a mean, with its 95% interval."""
    mean, margin = 1000 * by_row.mean(), 1960 * by_row.sem()
    digits = max(0, 1 - int(np.floor(np.log10(margin or 1))))
    return f"{mean:+,.{digits}f} ± {margin:,.{digits}f}"


def print_table(rows: Sequence[dict[str, str]]) -> None:
    """Print rows as a Markdown table."""
    lines = [rows[0].keys(), ["---"] * len(rows[0]), *(row.values() for row in rows)]
    print(*(f"| {' | '.join(cells)} |" for cells in lines), "", sep="\n", flush=True)


def compare_on_real_trials(folder: Path, seeds: Sequence[int], python: str) -> None:
    """Print the gain and the profit on each trial, and the pooled figures."""
    results = {}
    for name, trial in trial_splits.real_trials(folder).items():
        cases = (case for seed in seeds for case in trial.splits(name, seed))
        results[name] = TrialResult(trial, [predictions(case, python) for case in cases])
    for figure in ("gain", "profit"):
        rows = []
        for name, result in results.items():
            by_row = getattr(result, figure)
            best = by_row.mean().drop(OURS).idxmax()
            ours, lead = with_interval(by_row[OURS]), with_interval(by_row[OURS] - by_row[best])
            rows.append({"Trial": name, f"1000 x {figure}": ours, "Best peer": best, "Lead over it": lead})
        print_table(rows)

    # Each trial's gain is pooled in units of its own standard error.
    gains = pd.concat(result.gain / (len(result.gain) * result.gain_error) for result in results.values())
    products, squares = (pd.concat(parts) for parts in zip(*(r.slope_parts for r in results.values()), strict=True))
    rows = []
    for model in gains:
        lead, slope = (gains[OURS] - gains[model]) / gains[model].sum(), products[model].sum() / squares[model].sum()
        margin = 1.96 * np.linalg.norm(products[model] - slope * squares[model]) / squares[model].sum()
        row = {"Model": model, "Pooled gain": f"{gains[model].sum():.1f}"}
        row["Liftline's lead"] = "" if model == OURS else f"{lead.sum():+.1%} ± {1.96 * np.linalg.norm(lead):.1%}"
        rows.append(row | {"Slope": f"{slope:.2f} ± {margin:.2f}"})
    print_table(rows)


def compare_with_truth(cases: Iterable[Case], python: str) -> None:
    """Print the RMSE of every case, and its geometric means."""
    errors = {}
    for case in cases:
        assert case.truth is not None
        errors[case.name] = np.sqrt((predictions(case, python).sub(case.truth[case.test], axis=0) ** 2).mean())
    table = pd.DataFrame(errors).T
    peers = table.drop(columns=OURS)
    ratios = table[OURS] / peers.min(axis=1)
    cells = {"RMSE": table[OURS].map("{:.3g}".format), "Best peer": peers.idxmin(axis=1)}
    print_table(
        pd.DataFrame(cells).assign(Ratio=ratios.map("{:.2f}".format)).reset_index(names="Case").to_dict("records")
    )
    is_constant = table.index.str.contains("^constant|^none")
    for kind, chosen in (("all", slice(None)), ("varying", ~is_constant), ("constant", is_constant)):
        if len(part := ratios[chosen]):
            to_each = np.exp(np.log(peers[chosen].rdiv(table[OURS][chosen], axis=0)).mean())
            print(
                f"{kind}, {len(part)} cases: {np.exp(np.log(part).mean()):.2f} of each case's best peer, at most "
                f"{part.max():.2f}, {(part > 1.05).sum()} above 1.05; {to_each.max():.2f} of the {to_each.idxmax()}"
            )
    print(flush=True)


def main() -> None:
    """Run the comparisons that the arguments ask for."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder with the trials")
    parser.add_argument("--peers", default=".venv-peers/bin/python", help="the peers' interpreter")
    parser.add_argument("--tests", nargs="+", default=TESTS, choices=TESTS)
    parser.add_argument("--seed", type=int, default=1, help="the model was developed on 100, and on simulations of 0")
    parser.add_argument("--repeats", type=int, default=2, help="how often each row of a real trial is tested")
    options = parser.parse_args()
    if "real" in options.tests:
        compare_on_real_trials(options.data, range(options.seed, options.seed + options.repeats), options.peers)
    if "planted" in options.tests:
        compare_with_truth(trial_splits.planted(options.data, options.seed), options.peers)
    if "simulated" in options.tests:
        compare_with_truth(trial_splits.simulated(options.seed), options.peers)
    if "acic" in options.tests:
        compare_with_truth(trial_splits.acic(options.data, options.seed), options.peers)


if __name__ == "__main__":
    main()
