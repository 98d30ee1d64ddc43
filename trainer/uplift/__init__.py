"""Train a model of the conditional average treatment effect (CATE) from a trial's prepared shards.

task.py          the entry point: fit, calibrate, export
wide_deep.py     `WideDeepEnsemble`, the default model. Start here for the method
  design_matrix.py   the columns that its three models learn from
  deep.py            its neural networks
  wide/              its sparse regression and its ridge regression, and the average of all three
  residual_ridge.py  a fit to its residuals, on observational data
  warm_start.py      distillation from an earlier model
two_tower.py     `TwoTowerModel`, the reference network behind `--model plain`
guardrails.py    regressions of other outcomes, beside either model
dose.py          the priors by which arms that are amounts share a response curve
calibration.py   the shift that makes any model's scores average to the trial's effect
family.py        the outcome's link function and loss
data.py          shards to shuffled batches of tensors
loop.py          gradient steps, replicas and early stopping
export.py        what a model must provide, and the SavedModel that is made of it
"""
