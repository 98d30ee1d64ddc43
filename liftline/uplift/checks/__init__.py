"""The checks of a trial: whether its log is what the user declared, so that its effects can be trusted.

| module          | holds                                                                                   |
|-----------------|-----------------------------------------------------------------------------------------|
| `survey`        | the one pass over the rows, and `run_checks`, which calls every check                   |
| `named_columns` | checks of the features, the outcome and the ids                                         |
| `assignment`    | checks for undeclared clusters, unequal shares, duplicate rows and wrong arm sizes      |
| `other_columns` | which of the columns that the user did not name are read, and what each seems to be     |
| `overlap`       | the overlap and the balance of an observational study                                   |
| `samples`       | the sampled rows on which the checks compare an arm with the control                    |

The statistical tests are in `liftline.stats.uplift.balance`, and the check that needs a model's predictions in
`liftline.uplift.aipw`.

A finding stops a run only if it is both large enough to matter and certain: each kind of check may stop a sound trial
with probability `FALSE_STOP_RATE`. To add a check, write a function that returns `Finding`s, call it in
`survey.check_settled`, name it in `TrialCheck` if --accept may overrule it, and measure its false stops with
`benchmarks/uplift_false_stops.py`.
"""
