"""A job file, read and checked: what runs every night, on which files, and where the results go.

The keys of the [nightly] table are of three kinds: its own (`JobFile`), those for running and reading, which the
command line may override, and options of the job's command. `{date}` in any of them stands for the night's date.
"""

import contextlib
import dataclasses
import datetime
import os
import re
from typing import Any, Self, TypeVar

from liftline import storage
from liftline.artifacts.prepared import MODEL_CARD
from liftline.artifacts.publishing import RECORD
from liftline.artifacts.record import model_folder, run_of
from liftline.config.options import build_settings, fields, is_required, normalize_keys, option_names, read_toml
from liftline.config.read_options import ReadOptions
from liftline.config.settings import ReadingSettings, validate_accepted
from liftline.errors import UsageError, quote_names, suggestion
from liftline.nightly.settings import JobFile, NightlySettings, RetrainSettings
from liftline.stats.common import disclosure

S = TypeVar("S")

DATE_PLACEHOLDER = re.compile(r"\{date(?:([+-]\d+))?(?::([^{}]+))?\}")  # {date}, {date-1}, {date:%Y/%m/%d}
QUOTED = re.compile(r"""(?<!\w)(['"])((?:\\.|(?!\1).)*)\1""")  # as `repr` writes text


def fill_date(value: Any, date: datetime.date) -> Any:
    """Return a setting with the date filled in. Other braces, and values that are no text, stay as they are."""

    def spell(placeholder: re.Match[str]) -> str:
        offset, pattern = placeholder.groups()
        return format(date + datetime.timedelta(int(offset or 0)), pattern or "")

    if isinstance(value, dict):
        return {name: fill_date(item, date) for name, item in value.items()}
    return DATE_PLACEHOLDER.sub(spell, value) if isinstance(value, str) else value


@dataclasses.dataclass(frozen=True)
class Schedule:
    """A job file, with the command line's options over its own.

    Attributes:
        file: The [nightly] table's own keys.
        execution: Where the night runs, and how it reads its files.
        job_options: The options for the job's command, which may hold `{date}`.
        retrain: The [nightly.retrain] table, if there is one.
    """

    file: JobFile
    execution: ReadingSettings
    job_options: dict[str, Any]
    retrain: RetrainSettings | None

    @classmethod
    def read(cls, options: NightlySettings) -> Self:
        """Read the job file that `options` name. Raise `UsageError` for a mistake in it."""
        table = read_toml(options.job_file).get("nightly")
        if not isinstance(table, dict):
            raise UsageError(f"{options.job_file} has no [nightly] table. It needs one, with job, model, data and out.")
        table = normalize_keys(table)
        retrain_table = table.pop("retrain", None)
        if not isinstance(retrain_table, dict | None):
            raise UsageError("`retrain` must be a table: [nightly.retrain].")
        if missing := [field.name for field in fields(JobFile) if is_required(field) and field.name not in table]:
            raise UsageError(f"[nightly] in {options.job_file} lacks {quote_names(missing)}.")
        if "to_bigquery" in table or any(str(value).startswith("bq://") for value in table.values()):
            raise UsageError("A night reads and writes files. Export a table first, and load what LATEST names after.")

        file = _take_settings(JobFile, table)
        file = dataclasses.replace(file, accept=file.accept + options.accept, out=storage.absolute(file.out))
        _validate_job_file(file)
        execution = _take_settings(ReadingSettings, table)
        retrain = None
        if retrain_table is not None:
            retrain = _overridden(_retrain_settings(retrain_table, file, execution), options)
        return cls(file, _overridden(execution, options), table, retrain)

    @property
    def read_options(self) -> ReadOptions:
        """How the night's own files are read."""
        return ReadOptions(**{name: getattr(self.execution, name) for name in option_names(ReadOptions)})

    @property
    def waits_for_date(self) -> bool:
        """Whether any input depends on the date."""
        values = (self.file.data, self.file.ready, self.file.item_features, self.file.user_features)
        return any(DATE_PLACEHOLDER.search(str(value)) for value in (*values, *self.job_options.values()))

    def data_path(self, date: datetime.date) -> str:
        """Return the `data` of a date, or nothing if the job has none."""
        return str(fill_date(self.file.data or "", date))

    def attribute_paths(self, date: datetime.date) -> dict[str, str]:
        """Return the tables of attributes that a date has, by whom they describe: "item" or "user"."""
        paths = {"item": self.file.item_features, "user": self.file.user_features}
        return {side: fill_date(path, date) for side, path in paths.items() if path}

    def model_folder(self) -> str:
        """Return the folder of the configured model."""
        return model_folder(self.file.model, self.file.job.split()[0])

    def job_settings(self, settings_type: type[S], date: datetime.date, **overrides: Any) -> S:
        """Return the settings of the job's command for one night."""
        known = [field.name for cls in (settings_type, JobFile) for field in fields(cls) if field.name != "run"]
        for name in self.job_options.keys() - known:
            raise UsageError(f"[nightly] has no option {name!r} for `{self.file.job}`.{suggestion(name, known)}")
        return build_settings(settings_type, fill_date(self.job_options, date) | vars(self.execution) | overrides)

    def redact(self, message: str) -> str:
        """Return an error's message in a form that may be stored.

        Whatever it quotes may be a cell or an id, and is withheld unless the job file or the run names it too.
        """
        public = repr(self)
        with contextlib.suppress(OSError, UsageError):
            model = self.model_folder()
            for path in (storage.join(model, MODEL_CARD), storage.join(run_of(model), RECORD)):
                public += storage.read(path).decode(errors="replace")

        def redacted(quoted: re.Match[str]) -> str:
            is_public = not quoted[2] or any(mark + quoted[2] + mark in public for mark in "'\"")
            return quoted[0] if is_public else disclosure.WITHHELD

        return QUOTED.sub(redacted, message)


def _take_settings(settings_type: type[S], table: dict[str, Any]) -> S:
    """Build settings from their keys in `table`, and remove those keys."""
    names = [field.name for field in fields(settings_type) if field.name in table]
    return build_settings(settings_type, {name: table.pop(name) for name in names})


def _overridden(settings: Any, options: NightlySettings) -> Any:
    """Return settings with the command line's options for running and reading over them. Beam's options add up."""
    overrides = {name: value for name, value in options.given.items() if name in option_names(ReadingSettings)}
    return dataclasses.replace(settings, **overrides | {"beam_args": settings.beam_args + options.beam_args})


def _validate_job_file(file: JobFile) -> None:
    validate_accepted(file.accept)
    if DATE_PLACEHOLDER.search(file.out):
        raise UsageError("`out` cannot hold {date}: Liftline makes a folder for each date inside it.")
    if os.path.isfile(file.out):
        raise UsageError(f"`out` must be a folder, but {file.out} is a file.")
    if storage.is_pattern(file.out):
        raise UsageError("`out` cannot hold * ? or [, which Beam reads as a glob.")
    if (file.item_features or file.user_features) and file.job != "recs recommend":
        raise UsageError("`item_features` and `user_features` are for `recs recommend`.")
    for path in filter(None, (file.data, file.ready, file.item_features, file.user_features)):
        if not DATE_PLACEHOLDER.search(path) and (braces := re.search(r"\{.*\}", path)):
            raise UsageError(f"{braces[0]} in {path} stands for nothing. Write the night's date as {{date}}.")


def _retrain_settings(table: dict[str, Any], file: JobFile, execution: ReadingSettings) -> RetrainSettings:
    """Return the settings in the [nightly.retrain] table. It runs and reads as the night does, unless it says not."""
    if not file.job.startswith("uplift"):
        raise UsageError(
            "[nightly.retrain] is for uplift. To keep a recommender fresh, give the day's clicks as `data`."
        )
    table = normalize_keys(table)
    if "data" not in table:
        raise UsageError('[nightly.retrain] lacks `data`: a day of the trial\'s log, such as "outcomes/{date}/*".')
    for name in table.keys() & {"dry_run", "to_bigquery"}:
        raise UsageError(f"[nightly.retrain] has no option {name!r}.")
    try:
        retrain = build_settings(RetrainSettings, vars(execution) | table)
    except UsageError as error:
        raise UsageError(f"In [nightly.retrain]: {str(error).removeprefix('--')}") from error
    if not DATE_PLACEHOLDER.search(retrain.data) or retrain.data.startswith("bq://"):
        raise UsageError(
            "`data` in [nightly.retrain] must be files with {date} in their path, so the window can slide."
        )
    if retrain.propensity and (retrain.randomised or retrain.strata):
        raise UsageError("Declare one design in [nightly.retrain]: `propensity`, or `randomised = true`.")
    if retrain.strata and not retrain.randomised:
        raise UsageError("`strata` in [nightly.retrain] needs `randomised = true`.")
    return retrain
