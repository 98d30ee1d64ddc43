"""Off-policy estimates by `obp`, printed as JSON. Install it with `--no-deps`, since its pins are old.

Usage: off_policy.py LOG POLICY [REWARD_MODEL]

LOG has Open Bandit's columns, and POLICY is an .npy file by [item, position]. REWARD_MODEL is an .npz file with each
row's `fold` and the `predictions` by [fold, item, position]. Without it, the predictions are each cell's click rate,
which spares `obp` the fitting of its own `RegressionModel`. Its arrays by [row, item, position] are then views of
float32 that take no memory, since 10M rows would need 38 GB. The intervals are its default: 100 bootstrap samples.
"""

import json
import sys
from unittest import mock

import numpy as np
import pandas as pd

# obp imports PyTorch, and needs it only to train policies. Standing in for it saves obp that time.
sys.modules |= {
    "torch": mock.Mock(Tensor=type("Tensor", (), {})),
    "obp.policy.offline": mock.Mock(NNPolicyLearner=object, IPWLearner=object),
}

from obp import ope  # noqa: E402

ESTIMATORS = {
    "ips": ope.InverseProbabilityWeighting,
    "snips": ope.SelfNormalizedInverseProbabilityWeighting,
    "dr": ope.DoublyRobust,
}


def main(log_path: str, policy_path: str, model_path: str | None = None) -> None:
    columns = ["item_id", "position", "click", "propensity_score"]
    is_csv = log_path.endswith(".csv")
    log = pd.read_csv(log_path, usecols=columns) if is_csv else pd.read_parquet(log_path, columns=columns)
    item, position, click, propensity = (log[name].to_numpy() for name in columns)
    policy, position = np.load(policy_path), position - 1
    shape = (len(log), *policy.shape)
    if model_path:
        model = np.load(model_path)
        predictions = model["predictions"][model["fold"]]
    else:
        cell = item * policy.shape[1] + position
        rates = np.bincount(cell, click, policy.size) / np.maximum(np.bincount(cell, minlength=policy.size), 1)
        policy = policy.astype(np.float32)
        predictions = np.broadcast_to(rates.astype(np.float32).reshape(policy.shape), shape)
    evaluation = ope.OffPolicyEvaluation(
        {"action": item, "position": position, "reward": click, "pscore": propensity},
        [estimator(estimator_name=name) for name, estimator in ESTIMATORS.items()],
    )
    inputs = {"action_dist": np.broadcast_to(policy, shape), "estimated_rewards_by_reg_model": predictions}
    values, intervals = evaluation.estimate_policy_values(**inputs), evaluation.estimate_intervals(**inputs)
    print(json.dumps({name: [values[name], *list(intervals[name].values())[1:]] for name in ESTIMATORS}, default=float))


if __name__ == "__main__":
    main(*sys.argv[1:])
