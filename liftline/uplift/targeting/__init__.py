"""The logic of the commands that decide: `uplift target`, `uplift rules` and `uplift plan`.

    campaign.py          values, costs and limits, for all three
    held_out_sample.py   the run's held-out rows as offers, for all three

    offers.py            batches of rows on their way from scores to arms
    suppression.py       matching an opt-out list to the units
    evaluation.py        the list's profit on the held-out rows
    own_policy.py        the user's own policy, to compare it with
    composition.py       who is on the list
    report.py            its verdict and report

    conditions.py, rules.py, rules_report.py     the rules
    planning.py, plan_report.py                  the size of the next trial

The methods are in `liftline.stats.uplift`: `budget`, `limits`, `policy`, `policy_tree` and `power`.
"""
