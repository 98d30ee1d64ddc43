"""`uplift score`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from liftline.errors import UsageError
from liftline.job import Job
from liftline.result import Result
from liftline.transforms.model_card import read_card
from liftline.transforms.preview import Preview
from liftline.transforms.table import Table, fold
from liftline.uplift import settings

if TYPE_CHECKING:
    from liftline.pipelines.uplift_score import HeldOut


def score(options: settings.Score) -> Result:
    job = Job("uplift score", options.out, options)
    model = job.model_of(options.run)
    card = read_card(model)
    job.claim(["scores"])
    with job.running():
        table, id_column = job.table(options.data), card.id if options.id is None else options.id
        if id_column and not options.id and fold(id_column) not in map(fold, table.header()):
            raise UsageError(
                f"{table.files[0].name} has no column {id_column!r}, which is the run's id. "
                "Name the id column with --id, or pass --id '' to identify rows by file and number."
            )
        score_table(job, table, model, id_column, table.expand(options.keep))
        job.record.rows["read"] = rows = job.record.rows["scored"]
        new = ", ".join(f"{count:,} in {name!r}" for name, count in job.record.unseen.items())
        unseen = f" Rows with a category that training did not see: {new}." if new else ""
        job.record.verdict = f"Scored {rows:,} rows.{unseen}"
    return Result(options.out)


def score_table(
    job: Job,
    table: Table,
    model: str,
    id_column: str | None,
    keep: Sequence[str],
    held_out: "HeldOut | None" = None,
    rows: int | None = None,
) -> None:
    card = read_card(model)
    names = output_columns(id_column, keep, list(card.uplift_columns.values()))
    preview = Preview.of(table, [*names, *(feature.name for feature in card.features)])
    copied = {name: preview.stored_type(name) for name in names}
    with job.stage("score", rows):
        from liftline.pipelines import uplift_score

        counts = uplift_score.run(job.engine, table, model, job.path("scores"), copied, not id_column, held_out)
    job.record.rows["scored"] = counts.rows
    job.record.unseen = {name: count for name, count in counts.unseen.items() if count}


def output_columns(id_column: str | None, keep: Sequence[str], uplifts: Sequence[str] = ()) -> list[str]:
    """The user's columns that go beside the scores."""
    names = list(dict.fromkeys([id_column, *keep] if id_column else keep))
    for name in names:
        if name in ("uplift", "best_arm", "baseline", *uplifts) or (not id_column and name in ("file", "row")):
            raise UsageError(f"The scores have a column {name!r} of their own. Rename yours.")
    return names
