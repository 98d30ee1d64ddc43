"""A night's current tables of attributes, by which its model places the items and users that have no clicks yet.

A table takes the place of the one that the model has. If it cannot be read, or has lost most of the ids that have
clicks, the earlier one stays, and the night has a warning.
"""

import datetime
from collections.abc import Mapping

from liftline import progress, storage
from liftline.artifacts import click_files
from liftline.artifacts.click_files import read_recs_card
from liftline.artifacts.vocabulary import Vocabulary
from liftline.errors import InputChanged, NoInput, StorageFault, UsageError
from liftline.nightly import fingerprints
from liftline.nightly.schedule import Schedule
from liftline.pipelines.attributes import prepare_attributes
from liftline.recs.attributes import SIDES, AttributeSource, add_attribute_ids, check_attribute_ids
from liftline.runtime.job import Job
from liftline.stats.ranking.interactions import ITEM

MIN_KEPT_SHARE = 0.5  # of the ids with clicks that the earlier table described


def validate(schedule: Schedule, date: datetime.date) -> None:
    """Raise `UsageError` unless the configured model has learned how to use each table that the job file names."""
    for side in schedule.attribute_paths(date):
        model = schedule.model_folder()
        if read_recs_card(model).incremental:
            raise UsageError(f"A model of `recs incremental` takes no `{side}_features` on a night. Make a new run.")
        if not storage.exists(storage.join(model, click_files.ATTRIBUTES.format(side))):
            raise UsageError(
                f"`{side}_features` needs a model that has learned what the attributes are worth. Make the run with "
                f"--{side}-features too."
            )


def table_fingerprints(schedule: Schedule, date: datetime.date) -> dict[str, str]:
    """Return the fingerprint of each of a date's tables, by its side. Raise `NoInput` if one has no files."""
    options = fingerprints.hashed_options(schedule.read_options)
    return {
        side: fingerprints.digest(options, fingerprints.file_versions(fingerprints.input_files(path)))
        for side, path in schedule.attribute_paths(date).items()
    }


def write_current(
    job: Job,
    schedule: Schedule,
    paths: Mapping[str, str],
    parent: str,
    logged: tuple[Vocabulary, Vocabulary],
    folder: str,
) -> dict[str, str]:
    """Write the attribute files of a renewed model: those of the new tables, and otherwise its parent's.

    Args:
        job: The renewal.
        schedule: The job file.
        paths: The tables that the parent lacks, by side.
        parent: The folder of the model that is renewed.
        logged: The users and the items of the renewed model's log.
        folder: Where to write.

    Returns:
        By side, a warning for each of those tables that was left out.
    """
    sources, warnings = dict.fromkeys(SIDES, parent), {}
    for side, path in paths.items():
        staged = storage.join(job.engine.work, f"{side}-attributes")
        try:
            _prepare(job, side, path, parent, staged)
            check_attribute_ids(staged, *logged)
            now, before = (add_attribute_ids(one, *logged)[2][f"{side}s_with_attributes"] for one in (staged, parent))
            if now < MIN_KEPT_SHARE * before and "rows" not in schedule.file.accept:
                raise UsageError(
                    f"It describes {now:,} {side}s with clicks, and the one before it {before:,}. Give the whole "
                    "table, or run with --accept rows."
                )
            sources[side] = staged
        except (NoInput, InputChanged, StorageFault):
            raise
        except UsageError as error:
            warnings[side] = f"The night's `{side}_features` are left out of the model. {schedule.redact(str(error))}"
    for side, source in sources.items():
        click_files.copy_attributes(source, folder, side)
    return warnings


def _prepare(job: Job, side: str, path: str, parent: str, folder: str) -> None:
    card = read_recs_card(parent)
    name = card.item if side == ITEM else card.user
    table = job.tables.open(path, f"{side}_features", columns=[name])
    with progress.stage(f"{side} attributes"):
        prepare_attributes(job.engine, AttributeSource.from_table(table, side, name, card.categorical), folder)
