"""`uplift score`, and what `uplift target` shares with it."""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from liftline import gates
from liftline.errors import UsageError
from liftline.job import Job
from liftline.result import Result
from liftline.schemas.gates import check_names
from liftline.schemas.prepared import ModelCard
from liftline.stats.drift import Profile
from liftline.transforms.formats.names import fold
from liftline.transforms.tables.preview import Preview
from liftline.transforms.tables.table import Table
from liftline.transforms.uplift.identity import Identity
from liftline.transforms.uplift.model_card import read_card
from liftline.transforms.uplift.reference import read_reference
from liftline.uplift import settings

if TYPE_CHECKING:
    from liftline.pipelines.uplift_score import Totals

OUTPUTS = ("scores",)


def score(options: settings.Score) -> Result:
    job = Job("uplift score", options.out, options)
    with job.writing(OUTPUTS):
        apply_gates(job, options, score_in(job, options))
    return Result(options.out)


def score_in(job: Job, options: settings.Score) -> Profile | None:
    model, card, table = open_rows(job, options)
    identity = identity_of(table, card, options.id, options.keep, score_columns(card.labels))
    with job.stage("score"):
        from liftline.pipelines import uplift_score

        totals = uplift_score.run(job.engine, table, model, job.path("scores"), identity)
    note_scored(job, totals)
    job.record.rows["read"] = rows = job.record.rows["scored"]
    new = ", ".join(f"{count:,} in {name!r}" for name, count in job.record.unseen.items())
    unseen = f" Rows with a category that training did not see: {new}." if new else ""
    job.record.verdict = f"Scored {rows:,} row{'s' * (rows != 1)}.{unseen}"
    return totals.profile


def apply_gates(job: Job, options: settings.Score, profile: Profile | None) -> None:
    """Raise unless the scored rows pass the gates, and add their warnings to the verdict."""
    assert profile
    findings = gates.judge_segment(profile, read_reference(job.model_of(options.run)))
    findings = gates.accepting(findings, options.accept)
    if stops := [each for each in findings if each.level == "stop"]:
        raise UsageError(gates.reasons(stops))
    job.record.verdict = "\n".join([job.record.verdict, *(each.message for each in findings)])


def open_rows(job: Job, options: settings.Score) -> tuple[str, ModelCard, Table]:
    """The model's folder and card, and the rows to score."""
    check_names(options.accept)
    model = job.model_of(options.run)
    card = read_card(model)
    columns = [*filter(None, [card.id]), *(feature.name for feature in card.features)]
    return model, card, job.table(options.data, columns=columns).expecting(card.features)


def note_scored(job: Job, totals: "Totals") -> None:
    job.record.rows["scored"] = totals.rows
    job.record.unseen = {name: count for name, count in totals.unseen.items() if count}


def score_columns(labels: Sequence[str]) -> list[str]:
    return ["uplift", "best_arm", "baseline", *(f"uplift_{arm}" for arm in labels[1:])]


def identity_of(
    table: Table, card: ModelCard, id_option: str | None, keep: Sequence[str], taken: Collection[str]
) -> Identity:
    """For new rows, which must have the model's features too."""
    if id_option is None and card.id and fold(card.id) not in map(fold, table.header()):
        raise UsageError(
            f"{table.files[0].name} has no column {card.id!r}, which is the run's id. "
            "Name the id column with --id, or pass --id '' to identify rows by file and number."
        )
    Preview.of(table, [feature.name for feature in card.features])
    return Identity.of(table, card.id if id_option is None else id_option, table.expand(keep), taken)
