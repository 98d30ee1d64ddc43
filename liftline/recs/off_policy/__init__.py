"""Off-policy evaluation on Arrow batches. `liftline.stats.ranking.off_policy` has the estimators.

The log is read twice. The first pass (`log`) fits the reward model and finds which positions the log has, and surveys
the policy (`policies`). The second (`evaluation`) weighs each impression. `checks` then decides whether the log can
answer, and `report` words the answer.
"""
