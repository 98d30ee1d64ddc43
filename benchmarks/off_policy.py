"""Off-policy evaluation: Open Bandit beside `obp`, coverage and false stops in simulations, and speed."""

import argparse
import collections
import json
import shutil
import sys
from pathlib import Path

from measure import DATA, LIFTLINE, PEERS, apart, measure
from packages import packaged_file

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "helpers"))

FOLDER = DATA / "off-policy"
OBP, POSITIONS, THOMPSON_DRAWS = "obp==0.4.1", 3, 100_000
OPEN_BANDIT_NAMES = {"item": "item_id", "propensity": "propensity_score", "reward": "click"}
SOUND = {
    "plain": {},
    "rare clicks": {"rows": 10_000, "rate": 0.005, "items": 80},
    "rare clicks, heavy weights": {"rows": 10_000, "rate": 0.005, "items": 80, "skew": 1.6},
    "heavy weights": {"skew": 2.0},
    "100 rows a user": {"rows_per_user": 100, "rate": 0.1, "skew": 0.5},
    "fixed lists": {"greedy": True, "skew": 0.5},
    "amounts": {"amounts": True},
    "rare amounts, heavy weights": {"amounts": True, "rate": 0.01, "skew": 1.6},
    "more items than rows": {"items": 20_000, "rows": 10_000, "positions": 1},
}
UNSOUND = {"a tenth of the items unexplored": {"unexplored": 0.1}, "a fortieth unexplored": {"unexplored": 0.025}}


def simulations(runs: int) -> None:
    """Print how often the checks stop, and how often the intervals of the other runs cover the truth."""
    import bandit_logs
    import numpy as np

    from liftline.recs.off_policy.checks import check_estimates

    for name, design in (SOUND | UNSOUND).items():
        stops, figures, sizes = collections.Counter(), collections.defaultdict(list), []
        for seed in range(runs):
            bandit = bandit_logs.simulate(seed, **design)
            estimates = bandit_logs.evaluate(bandit.log, bandit.policy)[1].sums.estimates()
            sizes.append(estimates.effective_rows)
            if failed := [finding.check for finding in check_estimates(estimates) if finding.level == "stop"]:
                stops.update([*failed, "any"])
                continue
            for estimator, value in estimates.values.items():
                difference, gain = estimates.differences[estimator], bandit.value - bandit.logging_value
                covers = value.low <= bandit.value <= value.high, difference.low <= gain <= difference.high
                error, width = value.value / bandit.value - 1, (value.high - value.low) / bandit.value
                figures[estimator].append((*covers, error**2, width))
        print(f"{name}: median effective sample size {np.median(sizes):,.0f}; stops in {runs}: {dict(stops)}")
        for estimator, rows in figures.items():
            value, difference, error, width = np.mean(rows, axis=0)
            covered = f"covers {value:.1%}, difference {difference:.1%}"
            print(f"  {estimator:5} {covered}; relative RMSE {error**0.5:.3f}, width {width:.2f}", flush=True)


def write_policy(policy: object, path: Path) -> None:
    """Write probabilities by [item, position] as a table for Liftline, and as an array for `obp`."""
    import numpy as np
    import pandas as pd

    item, position = np.indices(policy.shape).reshape(2, -1)
    table = pd.DataFrame({"item_id": item, "position": position, "probability": policy.ravel()})
    table.to_csv(path.with_suffix(".csv"), index=False)
    np.save(path.with_suffix(".npy"), policy)


def thompson_policy(campaign: str) -> object:
    """Return how often Thompson sampling, with the prior that ZOZO published, puts each item in each position."""
    import numpy as np
    import yaml

    prior = yaml.safe_load(packaged_file(OBP, "obp/policy/conf/prior_bts.yaml"))[campaign]
    draws = np.random.default_rng(0).beta(prior["alpha"], prior["beta"], (THOMPSON_DRAWS, len(prior["alpha"])))
    lists = np.argsort(-draws, axis=1)[:, :POSITIONS]
    return np.stack([np.bincount(items, minlength=draws.shape[1]) for items in lists.T], axis=1) / THOMPSON_DRAWS


def write_reward_model(log: Path, policy: Path, path: Path) -> None:
    """Write the predictions that Liftline's doubly robust estimate uses, for `obp` to use too."""
    import bandit_logs
    import numpy as np
    import pyarrow as pa
    import pyarrow.csv

    from liftline.ingest.values import to_keys

    names = {theirs: ours for ours, theirs in OPEN_BANDIT_NAMES.items()}
    rows = pyarrow.csv.read_csv(log).rename_columns(names)
    table = pyarrow.csv.read_csv(policy).rename_columns({"item_id": "item"})
    _, _, described, profile = bandit_logs.evaluate(rows, table)
    items = np.searchsorted(profile.items, to_keys(pa.array(np.arange(len(profile.items)))))
    predictions = profile.rewards.item_factors[:, items, None] * profile.rewards.position_means[:, None]
    np.savez(path, predictions=predictions, fold=described.read(bandit_logs.as_read(rows)[0]).fold)


def open_bandit(peers: str) -> None:
    """Estimate each policy's click rate from the other's log, and compare with `obp` and with its own log."""
    import numpy as np
    import pandas as pd

    import liftline
    from liftline.errors import CheckFailed

    for campaign in ("all", "men", "women"):
        logs = {name: FOLDER / f"{name}-{campaign}.csv" for name in ("random", "bts")}
        for name, path in logs.items():
            with path.open("wb") as file:
                shutil.copyfileobj(packaged_file(OBP, f"obp/dataset/obd/{name}/{campaign}/{campaign}.csv"), file)
        thompson = thompson_policy(campaign)
        policies = {"bts": thompson, "random": np.full_like(thompson, 1 / len(thompson))}
        for target, logger in (("bts", "random"), ("random", "bts")):
            policy, model = FOLDER / "policy.csv", FOLDER / "model.npz"
            write_policy(policies[target], policy)
            write_reward_model(logs[logger], policy, model)
            options = {"log": logs[logger], "policy": policy, "clicked": "click", "quiet": True, "overwrite": True}
            own = pd.read_csv(logs[target])["click"].mean()
            print(f"{campaign}: {target} from the log of {logger}. Its own rate is {own:.3%}.")
            try:
                result = liftline.recs.evaluate(**options, out=FOLDER / "out")
            except CheckFailed as refusal:
                print(f"  Refused: {refusal}")
                result = liftline.recs.evaluate(**options, out=FOLDER / "out", accept="sample-size")
            metrics = result.metrics.set_index("metric")
            print(f"  effective sample size {metrics.loc['effective_sample_size', 'value']:,.0f}")
            peer = measure(peers, PEERS / "off_policy.py", logs[logger], policy.with_suffix(".npy"), model)
            for name, theirs in json.loads(peer.output).items():
                value, low, high = metrics.loc[f"value_{name}", ["value", "low", "high"]]
                print(
                    f"  {name:5} {value:.3%} ({low:.3%} to {high:.3%}), covers: {low <= own <= high}; "
                    f"obp differs by {abs(value - theirs[0]):.0e}, covers: {theirs[1] <= own <= theirs[2]}"
                )


def write_log(path: Path, rows: int) -> None:
    """Write a log in the shape of Open Bandit's, with a policy that has no context, and each user's list."""
    import bandit_logs
    import numpy as np
    import pyarrow as pa
    import pyarrow.parquet as pq

    bandit = bandit_logs.simulate(0, rows, items=80, rate=0.005, rows_per_user=10)
    pq.write_table(bandit.log.rename_columns(OPEN_BANDIT_NAMES), path)
    write_policy(
        bandit.policy["probability"].to_numpy().reshape(2, POSITIONS, -1)[0].T, path.with_suffix(".policy.csv")
    )
    user, rank = np.indices((rows // 10, POSITIONS)).reshape(2, -1)
    pq.write_table(
        pa.table({"user": user, "rank": rank + 1, "item": (user + rank) % 80}), path.with_suffix(".lists.parquet")
    )


def speed(peers: str, sizes: list[int]) -> None:
    """Time whole processes. `obp` runs only on the first size, since its memory grows with the rows."""
    for rows in sizes:
        if not (log := FOLDER / f"log-{rows}.parquet").exists():
            apart(write_log, log, rows)
        command = [*LIFTLINE, "recs", "evaluate", "--log", log, "--clicked", "click", "--out", FOLDER / "out"]
        ours = measure(*command, "--overwrite", "--policy", log.with_suffix(".policy.csv"))
        print(f"{rows:,} rows: {ours}\n  {ours.output.splitlines()[1]}")
        lists = measure(*command, "--overwrite", "--lists", log.with_suffix(".lists.parquet"))
        print(f"  with a list for each of {rows // 10:,} users: {lists}", flush=True)
        if rows == sizes[0]:
            theirs = measure(peers, PEERS / "off_policy.py", log, log.with_suffix(".policy.npy"))
            print(f"  obp: {theirs}, {theirs.seconds / ours.seconds:.1f} times as long\n  {theirs.output}")


def main() -> None:
    """Run one of the three parts."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["open-bandit", "simulations", "speed"])
    parser.add_argument("--peers", default=".venv-peers/bin/python", help="the interpreter that has obp")
    parser.add_argument("--runs", type=int, default=1000, help="of each simulation")
    parser.add_argument("--rows", type=int, nargs="+", default=[10_000_000, 40_000_000])
    options = parser.parse_args()
    FOLDER.mkdir(parents=True, exist_ok=True)
    if options.part == "open-bandit":
        open_bandit(options.peers)
    elif options.part == "simulations":
        simulations(options.runs)
    else:
        speed(options.peers, options.rows)


if __name__ == "__main__":
    main()
