"""The wide part of the default model: two linear regressions, and their average with the networks.

model.py       the average. Start here
sample.py      the rows to which it is fitted, for any outcome
stacking.py    its weights
ridge.py       the ridge regression
search.py      the sparse regression: rounds that alternate between the next two
terms.py       the basis functions, a fitted `WideModel`, and which terms to try next
averaging.py   the posterior over sparse models, given the normal equations of some terms
data.py        the rows, and the quadratic approximation of their likelihood
"""
