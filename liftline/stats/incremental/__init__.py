"""Estimators of what an impression causes, in NumPy and SciPy.

The unit is a user-item pair on one occasion: a visit, a period, or the whole log. The treatment is an impression (the
item was shown to the user), and the outcome is whether the user then bought the item. In the order in which a run uses
them:

- `pairs`: the units, and which of them are held out from training.
- `windows`: the outcome of a unit, in a window of the same length whether or not it was shown.
- `assignment`: whether impressions were decided user by user, or for whole item-periods.
- `propensity`: the probability that a unit is shown, estimated from the log or read from it.
- `panel`: the effect of the logged impressions where periods are the controls, with its placebo.
- `effects`: AIPW estimates of the effects of lists and of impressions, and their sensitivity to hidden bias.
- `metrics`: the rows of metrics.csv and curve.csv.
"""
