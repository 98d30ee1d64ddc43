"""From options to a trial and its features, with the mistakes that the first rows already show."""

import dataclasses

from liftline.errors import UsageError, listed
from liftline.features import Feature
from liftline.job import Job
from liftline.transforms.feature_values import feature_values
from liftline.transforms.preview import Preview
from liftline.transforms.table import Table, fold
from liftline.transforms.units import Units
from liftline.trial import Trial
from liftline.uplift.settings import Study, TrialLog


def trial_of(options: TrialLog, first_test_file: int | None = None) -> Trial:
    shared = {field.name for field in dataclasses.fields(Trial)} & vars(options).keys()
    given = {name: getattr(options, name) for name in shared if getattr(options, name) != ""}
    trial = Trial(**given, first_test_file=first_test_file)
    if len({fold(name) for name in trial.columns}) < len(trial.columns):
        raise UsageError(f"One column has two roles among {listed(trial.columns)}. Name a different one for each.")
    if sum(map(bool, (trial.strata, trial.propensity, trial.observational))) > 1:
        raise UsageError("Declare one design: --strata, --propensity or --observational.")
    return trial


def open_study(job: Job, options: Study, keep: bool = False) -> tuple[Table, Trial, list[Feature]]:
    """All rows given, those of --test last. `keep` stores tables in memory for a later stage."""
    table, first_test_file = job.table(options.data, keep=keep), None
    if options.test is not None:
        test = job.table(options.test, "test", keep)
        if shared := {file.path for file in table.files} & {file.path for file in test.files}:
            raise UsageError(f"{listed(shared)} is in both DATA and --test. Test rows must be held out.")
        table, first_test_file = Table(table.files + test.files), len(table.files)
    trial = trial_of(options, first_test_file)
    names = _feature_names(table, options, trial)
    categorical = {fold(name) for name in table.expand(options.categorical, trial.columns)}
    if strays := categorical - {fold(name) for name in names}:
        raise UsageError(f"--categorical names {listed(strays)}, which --features does not.")
    preview = Preview.of(table, [*trial.columns, *names])
    features = [preview.feature(name, fold(name) in categorical) for name in names]
    for batch in preview.batches:
        used = Units.of(batch, trial).batch
        for feature in features:
            feature_values(used, feature)
    return table, trial, features


def _feature_names(table: Table, options: Study, trial: Trial) -> list[str]:
    if any(not pattern.strip("*") for pattern in options.features):
        raise UsageError(
            "--features '*' would let in whatever was recorded after treatment. Name the columns known before it."
        )
    reserved = [name for name in trial.columns if name not in (trial.strata, trial.weight)]
    names = table.expand(options.features, reserved)
    for name in names:
        if fold(name) in map(fold, reserved):
            raise UsageError(f"{name!r} is the treatment, outcome, id or propensity. Leave it out of --features.")
    return names
