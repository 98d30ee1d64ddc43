"""Check and estimate a trial that is held in memory, without Beam. Its columns are `arm` (C or T) and `y`."""

import dataclasses
import functools

import numpy as np
import pandas as pd
import pyarrow as pa

from liftline.aggregates import add
from liftline.artifacts.trial import Trial
from liftline.ingest.preview import Preview
from liftline.ingest.values import FILE, FILE_NUMBER, ROW
from liftline.uplift.batches import TrialBatch
from liftline.uplift.checks.survey import run_checks, survey_batch
from liftline.uplift.segments import sum_segments, with_segments
from liftline.uplift.tally import TrialTally


def log_of(treated, y, **columns):
    """Return a trial's log as a DataFrame."""
    return pd.DataFrame({"arm": np.where(treated, "T", "C"), "y": y, **columns})


def batch_of(log, file="log.csv", number=0):
    """Return a DataFrame as `ReadTable` would give it from a file."""
    (columns,) = pa.Table.from_pandas(log, preserve_index=False).combine_chunks().to_batches()
    rows = len(columns)
    places = {FILE: pa.repeat(file, rows).dictionary_encode(), FILE_NUMBER: np.full(rows, number), ROW: np.arange(rows)}
    return pa.record_batch(dict(zip(columns.schema.names, columns.columns, strict=True)) | places)


def features_of(batch, names):
    """Return the features that these columns would be in a typed file."""
    return [Preview([batch], [True]).feature(name) for name in names]


def checks_of(log, features=("x",), **design):
    """Return the checks of a DataFrame, or of a dictionary of them by file name."""
    files = log if isinstance(log, dict) else {"log.csv": log}
    batches = [batch_of(rows, name, number) for number, (name, rows) in enumerate(files.items())]
    trial = Trial(**{"treatment": "arm", "control": "C", "outcome": "y"} | design)
    typed = features_of(batches[0], features)
    trial = dataclasses.replace(trial, segment_features=tuple(features_of(batches[0], trial.segments)))
    checks = run_checks(functools.reduce(add, (survey_batch(batch, trial, typed) for batch in batches)), trial, typed)
    if not trial.segments or trial.observational:
        return checks
    return with_segments(functools.reduce(add, (sum_segments(batch, checks) for batch in batches)), checks)


def tally_of(batch, trial, parts=1):
    """Return the settled tally of a batch, added up from so many parts."""
    pieces = (batch.take(rows) for rows in np.array_split(np.arange(len(batch)), parts)) if parts > 1 else [batch]
    tallies = (TrialTally.from_batch(TrialBatch.from_batch(piece, trial), trial) for piece in pieces)
    return functools.reduce(add, tallies).settle(trial)


def estimate_of(metrics, name="effect", arm="T", slice="all"):
    """Return the estimate of one metric."""
    (estimate,) = (row.estimate for row in metrics if (row.metric, row.arm, row.slice) == (name, arm, slice))
    return estimate


def effect_of(log, arm="T", parts=1, **design):
    """Return the estimate of an arm's average effect in a DataFrame."""
    return estimate_of(tally_of(batch_of(log), Trial("arm", "C", "y", **design), parts).metrics(), arm=arm)


def stratified_difference(log, strata, arm="T", weight=None):
    """Return the stratified difference in means by its definition, with pandas."""
    rows = log[log.arm.isin(["C", arm])].assign(w=lambda rows: rows[weight] if weight else 1)
    sums = rows.assign(total=rows.y * rows.w).groupby([strata, "arm"])[["total", "w"]].sum().unstack().dropna()
    means = sums["total"] / sums["w"]
    return np.average(means[arm] - means["C"], weights=sums["w"].sum(axis=1))


def levels_of(checks):
    """Return the level of each check that did not pass."""
    return {finding.option or finding.check: finding.level for finding in checks.findings if finding.level != "pass"}
